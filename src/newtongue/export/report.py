"""`newtongue report`: a self-contained HTML page, with no scripts, on a model's training history and errors."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import torch

from newtongue.backbones import MAX_CLIP_SECONDS
from newtongue.data import Utterance
from newtongue.inference.batching import AudioChunk, map_chunks
from newtongue.inference.evaluation import TranscriptPair, count_confusions
from newtongue.inference.snapshot import ModelSnapshot
from newtongue.modules.lora import Routing
from newtongue.modules.packing import PackedBatch
from newtongue.storage.replay import load_replay_set
from newtongue.text.normalizer import format_letter

# Both limits are per language.
MAX_UTTERANCES = 60
MAX_CONFUSIONS = 10
MIN_AXIS_ERROR_RATE = 0.05


@dataclass(frozen=True)
class LearningCurve:
    """`stages` holds `(step, error_rate)` points by stage name. Steps are cumulative over the stages."""

    stages: dict[str, list[tuple[float, float]]]
    step_count: float
    max_error_rate: float


@dataclass(frozen=True)
class Confusion:
    """A character error that occurred `count` times, in `reference_count` occurrences of `reference`."""

    reference: str
    hypothesis: str
    count: int
    reference_count: int


def render_report(name: str, snapshot: ModelSnapshot) -> str:
    """Return the page. It contains scores and single characters, but no recording or sentence."""
    state, validation_sets = snapshot.state, _load_validation_sets(snapshot)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("newtongue.export"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("report.html").render(
        name=name,
        backbones=[(Path(backbone.name).name, backbone.labels) for backbone in state.backbones],
        has_experts=any(backbone.experts for backbone in state.backbones),
        state=state,
        curves={
            f"{number}. {entry.command}: {label}": _concatenate_stages(stages)
            for number, entry in enumerate(state.history, 1)
            for label, stages in entry.curves.items()
        },
        confusions={
            label: _find_confusions(snapshot, label, utterances) for label, utterances in validation_sets.items()
        },
        expert_usage={
            label: _measure_expert_usage(snapshot, label, utterances)
            for label, utterances in validation_sets.items()
            if state.languages[label].without_lora.experts
        },
        missing_labels=[label for label in state.languages if label not in validation_sets],
    )


def _load_validation_sets(snapshot: ModelSnapshot) -> dict[str, list[Utterance]]:
    """Return the stored validation utterances by label, omitting languages whose recordings are missing."""
    store, state = snapshot.store, snapshot.state
    return {
        label: replay_set.validation[:MAX_UTTERANCES]
        for label in state.languages
        if label in state.samples and (replay_set := load_replay_set(store.get_replay_directory(state, label)))
    }


def _concatenate_stages(stages: Mapping[str, list[list[float]]]) -> LearningCurve:
    shifted_stages, step_count = {}, 0.0
    for stage, points in stages.items():
        shifted_stages[stage] = [(step_count + step, error_rate) for step, error_rate in points]
        step_count += points[-1][0]
    error_rates = (error_rate for points in stages.values() for _, error_rate in points)
    return LearningCurve(shifted_stages, step_count, max(MIN_AXIS_ERROR_RATE, *error_rates))


def _find_confusions(snapshot: ModelSnapshot, label: str, utterances: Sequence[Utterance]) -> list[Confusion]:
    """Return the most frequent character errors of greedy decoding."""
    recognizer = snapshot.get_recognizer(label, greedy=True)
    transcripts = recognizer.transcribe(utterance.audio for utterance in utterances)
    counts = count_confusions(
        TranscriptPair(utterance.text, recognizer.orthography.normalize(transcript.text))
        for utterance, transcript in zip(utterances, transcripts, strict=True)
    )
    reference_counts = Counter("".join(utterance.text for utterance in utterances))
    return [
        Confusion(_format_character(reference), _format_character(hypothesis), count, reference_counts[reference])
        for (reference, hypothesis), count in counts.most_common(MAX_CONFUSIONS)
    ]


def _format_character(character: str) -> str:
    return {"": "∅", " ": "␣"}.get(character) or format_letter(character)


def _measure_expert_usage(snapshot: ModelSnapshot, label: str, utterances: Sequence[Utterance]) -> list[list[float]]:
    """Return the fraction of frames that is routed to each expert, indexed by layer and then by expert."""
    model = snapshot.get_ctc_model(label)
    batch_routings: list[list[Routing]] = []

    def encode_batch(_: list[AudioChunk], batch: PackedBatch) -> PackedBatch:
        # Batches run concurrently, so each needs a separate list.
        routings: list[Routing] = []
        batch_routings.append(routings)
        return model.encode(batch.with_languages([label] * len(batch)), routings)

    recordings = (utterance.audio for utterance in utterances)
    deque(map_chunks(recordings, MAX_CLIP_SECONDS, model.backbone, encode_batch), maxlen=0)
    return [
        (torch.cat([routing.gates for routing in layer_routings]) > 0).float().mean(0).tolist()
        for layer_routings in zip(*batch_routings, strict=True)
    ]
