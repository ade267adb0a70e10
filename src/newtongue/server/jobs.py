"""Training on the page's corrections, in a child process so that the server stays responsive."""

import math
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from newtongue.errors import ModelError, TimeLimitError
from newtongue.progress import ProgressEvent, ValidationCompleted
from newtongue.results import Addition
from newtongue.server import training_worker
from newtongue.server.corpus import TrainingTable
from newtongue.server.project import Project
from newtongue.server.training_worker import JobRequest, WorkerMessage
from newtongue.storage import ModelStore
from newtongue.storage.document_schema import LanguageSettings

# -P keeps the working directory out of `sys.path`. `multiprocessing` would import from it, and rerun `__main__`.
WORKER_COMMAND = (sys.executable, "-P", "-m", training_worker.__name__)


@dataclass(frozen=True)
class JobStatus:
    """The latest job's state. `blocked` means that it would discard an interrupted run of the command.

    Attributes:
        fraction: The estimated completion, which never decreases.
        curve: `(elapsed_seconds, cer)` at each validation, with greedy decoding.
        cer: The validation CER with the decoder that transcription uses. `cer_before` is the same before the job, if
            that is known.
        greedy_cers: The validation CER with greedy decoding, before and after the job.
        skipped: A message for each line that was not trained on.
    """

    state: Literal["idle", "running", "done", "failed", "blocked", "canceled", "undone"] = "idle"
    language: str = ""
    fraction: float = 0.0
    message: str = ""
    curve: tuple[tuple[float, float], ...] = ()
    cer: float | None = None
    wer: float | None = None
    cer_before: float | None = None
    greedy_cers: tuple[float | None, float | None] = None, None
    validation_count: int = 0
    skipped: tuple[str, ...] = ()


class TrainingJobManager:
    """Runs at most one `training_worker` at a time, and updates `status` from its messages."""

    def __init__(self, project: Project) -> None:
        self.status = JobStatus()
        self._project = project
        self._process: subprocess.Popen[bytes] | None = None
        self._monitor: threading.Thread | None = None
        self._is_canceled = False
        # The model's version after the last job that changed it.
        self._trained_version: object = None
        # What failed jobs left behind, as opposed to interrupted runs of the command.
        self._own_checkpoints: set[tuple[Path, int]] = set()
        self._lock = threading.Lock()

    @property
    def can_undo(self) -> bool:
        """Whether the last job's change is the model's latest."""
        store = self._project.store
        return self.status.state == "done" and store is not None and store.get_version() == self._trained_version

    def get_cer(self, language: str) -> float | None:
        """Return the validation CER of the language's current weights, if a job produced them."""
        settings = self._project.documents.read_languages().get(language, LanguageSettings())
        return settings.cers.get(self._project.read_state().weights.get(language, ""))

    def start_job(self, language: str, time_limit_seconds: float, restart: bool = False) -> None:
        """Start `add`, or `add --more`, on the lines in `language` that a person wrote, changed or checked.

        Unless `restart` is set, the job is blocked by an interrupted run of the command.
        """
        project, backend = self._project, self._project.model.backend
        with self._lock:
            if self.status.state == "running":
                raise ModelError("a training job is already running")
            if project.store is None:
                raise ModelError("a checkpoint cannot be trained; run `newtongue serve` on a new directory")
            if not restart and project.store.list_checkpoints() - self._own_checkpoints:
                message = "a run of `newtongue add` or `adapt` is unfinished, and training here would discard it"
                self.status = JobStatus("blocked", language, message=message)
                return
            options = self._create_options(language) | {"time": time_limit_seconds, "restart": True}
            table = TrainingTable(project, language)
            request = JobRequest(
                str(project.store.directory),
                str(backend.device),
                "int8" if backend.int8 else backend.precision,
                project.model.hyperparameters,
                language,
                str(table.path),
                options,
            )
            self._process = subprocess.Popen(WORKER_COMMAND, bufsize=-1, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert self._process.stdin
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            self._is_canceled = False
            message = f"loading the model, to train on {len(table.rows)} lines"
            self.status = JobStatus("running", language, message=message, cer_before=self.get_cer(language))
            arguments = self._process, table, project.store
            self._monitor = threading.Thread(target=self._monitor_job, args=arguments, daemon=True)
            self._monitor.start()

    def cancel_job(self) -> None:
        """End any running job, which leaves the model unchanged unless it had just been saved."""
        with self._lock:
            if self._process and self._process.stdin and self._monitor:
                self._is_canceled = True
                self._process.stdin.close()
                self._monitor.join()

    def undo_job(self) -> None:
        with self._lock:
            if not self.can_undo:
                raise ModelError("the model has changed since the last training on this page; use `newtongue undo`")
            self._project.model.undo()
            self.status = JobStatus("undone", self.status.language)

    def _create_options(self, language: str) -> dict[str, Any]:
        if language in self._project.get_alphabets():
            return {"more": True}
        settings = self._project.documents.read_languages().get(language, LanguageSettings())
        return {
            "letters": settings.letters,
            "keep_case": settings.keep_case,
            "backbone": self._project.options.backbone,
        }

    def _monitor_job(self, process: subprocess.Popen[bytes], table: TrainingTable, store: ModelStore) -> None:
        initial_version, initial_checkpoints = store.get_version(), store.list_checkpoints()
        outcome: WorkerMessage | None = None
        final_status = replace(self.status, state="failed", message="the job failed; see the server's output")
        try:
            with table, process:
                for message in _read_messages(process):
                    if isinstance(message, ProgressEvent):
                        self.status = _apply_event(self.status, message)
                    else:
                        outcome = message
            self._trained_version = store.get_version()
            self._own_checkpoints |= store.list_checkpoints() - initial_checkpoints
            if isinstance(outcome, Addition):
                final_status = self._record_result(outcome, table)
            elif self._is_canceled:
                is_saved = self._trained_version != initial_version
                final_status = JobStatus("done" if is_saved else "canceled", self.status.language)
            else:
                final_status = _describe_failure(self.status, outcome, process.returncode, table)
        finally:
            self.status = final_status

    def _record_result(self, addition: Addition, table: TrainingTable) -> JobStatus:
        language = self.status.language
        result = addition.languages[language]
        score, weights_name = result.beam or result, self._project.read_state().weights[language]
        self._project.documents.update_language(
            language, lambda settings: msgspec.structs.replace(settings, cers=settings.cers | {weights_name: score.cer})
        )
        return replace(
            self.status,
            state="done",
            fraction=1.0,
            message="",
            cer=score.cer,
            wer=score.wer,
            greedy_cers=(result.cer_before, result.cer),
            validation_count=result.validation_utterances,
            skipped=tuple(table.translate_message(f"{item.origin}: {item.reason}") for item in result.skipped),
        )


def _read_messages(process: subprocess.Popen[bytes]) -> Iterator[WorkerMessage]:
    assert process.stdout is not None
    # The last pickle is truncated if the process is killed while writing.
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(process.stdout)


def _apply_event(status: JobStatus, event: ProgressEvent) -> JobStatus:
    if isinstance(event, ValidationCompleted) and status.language in event.error_rates:
        status = replace(status, curve=(*status.curve, (event.elapsed_seconds, event.error_rates[status.language])))
    return replace(status, fraction=max(status.fraction, min(event.run_fraction, 0.99)), message=str(event))


def _describe_failure(status: JobStatus, error: object, exit_status: int, table: TrainingTable) -> JobStatus:
    match error:
        case TimeLimitError():
            # The error's message refers to --time, but the page has a field in minutes.
            minutes = math.ceil(error.required_seconds / 6) / 10
            message = f"the time limit is too short on this machine; allow at least {minutes:g} minutes"
        case None:
            message = f"the training process exited unexpectedly with status {exit_status}; see the server's output"
        case _:
            message = table.translate_message(str(error))
    return replace(status, state="failed", message=message)
