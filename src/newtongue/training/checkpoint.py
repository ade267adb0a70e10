"""A run's checkpoint: the state from which the same command resumes."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import safetensors.torch
from torch import Tensor

from newtongue.errors import ModelError
from newtongue.filesystem import write_atomically
from newtongue.training.budget import TimeBudget
from newtongue.training.planner import TrainingPlan
from newtongue.training.schedule import Schedule
from newtongue.training.tasks import Scores

# Tensors by part name and tensor name.
type PartWeights = dict[str, dict[str, Tensor]]
# A piece of a long clip: start seconds, end seconds and transcript.
type TimedText = tuple[float, float, str]


@dataclass
class TrainState:
    """The stage in progress. `flat_start_end` is the first step that uses CTC."""

    schedule: Schedule
    batch_frames: int
    flat_start_end: int = 0
    has_realigned: bool = False
    best_scores: Scores = field(default_factory=dict)


@dataclass
class JobState:
    """`plan` and `example_count` are set once encoding is complete. A skipped stage's scores are empty."""

    layer: int | None = None
    plan: TrainingPlan | None = None
    example_count: int | None = None
    stage_scores: list[Scores] = field(default_factory=list)
    step_count: int = 0
    current_stage: TrainState | None = None


@dataclass
class RunState:
    """`fingerprint` covers the data, options and base model, and `limits` the kind of limit.

    `is_rejected` marks a run that ended without learning. `segments` maps a language and an utterance's index to
    its pieces. `curves` holds `(stage, language, step, error_rate)` for each validation.
    """

    fingerprint: str
    limits: str
    elapsed_seconds: float = 0.0
    is_rejected: bool = False
    jobs: dict[str, JobState] = field(default_factory=dict)
    segments: dict[str, dict[int, list[TimedText]]] = field(default_factory=dict)
    curves: list[tuple[str, str, int, float]] = field(default_factory=list)


class CheckpointManager:
    """Saves `state` and `weights` in one file. With no `path` they stay in memory.

    `weights` is keyed by a job's name and a slot: `current`, `best`, `average`, `baseline` or `optimizer`.
    """

    def __init__(self, path: Path | None, state: RunState, budget: TimeBudget) -> None:
        self.state = state
        self.weights: dict[tuple[str, str], PartWeights] = {}
        self.is_resumed = False
        self._path, self._budget = path, budget
        self._saved_at_seconds = budget.elapsed_seconds

    @property
    def unsaved_seconds(self) -> float:
        return self._budget.elapsed_seconds - self._saved_at_seconds

    def save(self) -> None:
        if self._path is None:
            return
        self.state.elapsed_seconds = self._budget.elapsed_seconds
        tensors = {
            json.dumps([*slot, part, name]): tensor.detach().to("cpu", copy=True).contiguous()
            for slot, parts in self.weights.items()
            for part, part_tensors in parts.items()
            for name, tensor in part_tensors.items()
        }
        metadata = {"state": msgspec.json.encode(self.state).decode()}
        write_atomically(self._path, safetensors.torch.save(tensors, metadata))
        self._saved_at_seconds = self._budget.elapsed_seconds

    def reject_job(self, name: str) -> None:
        """Save a job that ended without learning, so that the next run plans anew and starts from its weights.

        Stages through the backbone or with replay start again, from the `baseline` that precedes them.
        """
        self.weights[name, "current"] = self.weights.pop((name, "baseline"), {}) or self.weights[name, "current"]
        self.state.jobs[name] = JobState(layer=self.state.jobs[name].layer)
        self.state.curves.clear()
        self.state.is_rejected = True
        self.save()

    def restore(self) -> None:
        """Load the saved checkpoint, if there is one, and charge its elapsed time to the budget.

        A rejected run continues with any limit, and is discarded if its data or other options have changed.
        """
        if self._path is None or not self._path.is_file():
            return
        saved = _read_run_state(self._path)
        if saved.is_rejected and saved.fingerprint != self.state.fingerprint:
            self._path.unlink()
            return
        if saved.fingerprint != self.state.fingerprint or (saved.limits != self.state.limits and not saved.is_rejected):
            raise ModelError(
                "an interrupted run of this command had other data or options, or the model has changed since; "
                "repeat that command to resume it, or add --restart to discard it"
            )
        saved.limits, saved.is_rejected = self.state.limits, False
        self.state, self.is_resumed = saved, True
        for key, tensor in safetensors.torch.load(self._path.read_bytes()).items():
            job, slot, part, name = json.loads(key)
            self.weights.setdefault((job, slot), {}).setdefault(part, {})[name] = tensor
        self._budget.start_time -= saved.elapsed_seconds
        self._saved_at_seconds = self._budget.elapsed_seconds


def is_interrupted(path: Path) -> bool:
    """Return whether `path` is the checkpoint of a run that was stopped, as opposed to rejected."""
    return path.is_file() and not _read_run_state(path).is_rejected


def _read_run_state(path: Path) -> RunState:
    with safetensors.safe_open(path, "pt") as file:
        return msgspec.json.decode(file.metadata()["state"], type=RunState)
