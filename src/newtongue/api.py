"""The Python API: every command is a method of `Model`."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from newtongue.arguments import validate_arguments, validate_methods
from newtongue.audio import SAMPLE_RATE
from newtongue.backbones import is_downloaded
from newtongue.backends import Backend, select_backend
from newtongue.config import EXPORT_FORMATS, SEARCH_THRESHOLD, AdaptOptions, AddOptions, Hyperparameters, Paths
from newtongue.data import (
    PathSource,
    ReadOptions,
    Utterance,
    as_sources,
    read_languages,
    read_recordings,
    validate_label,
)
from newtongue.data.arrays import CorpusSources, load_clips
from newtongue.errors import DataError, ModelError
from newtongue.filesystem import expand_path, translate_write_errors
from newtongue.inference.batching import ErrorHandler
from newtongue.inference.diarization.labeling import transcribe_with_speakers
from newtongue.inference.evaluation import (
    exclude_trained_utterances,
    find_worst_utterances,
)
from newtongue.inference.multilingual import MultilingualRecognizer
from newtongue.inference.posteriors import Posteriors, compute_posteriors
from newtongue.inference.punctuation import punctuate_transcript
from newtongue.inference.recognizer import Recognizer
from newtongue.inference.scoring import check_hypotheses_path, score_utterances, transcribe_pairs, write_hypotheses
from newtongue.inference.snapshot import ModelSnapshot, PretrainedSnapshot
from newtongue.inference.sources import Audio, LiveAudio, create_live_source, create_source, create_sources
from newtongue.inference.streaming import StreamDecoder, transcribe_blocks
from newtongue.progress import ProgressCallback, ProgressLogger
from newtongue.results import Adaptation, Addition, Erasure, Evaluation, Identification, Info, SearchHit, UtteranceError
from newtongue.storage import MANIFEST_NAME, ModelStore
from newtongue.text.normalizer import Orthography
from newtongue.training.planner import TrainingPlan
from newtongue.transcript import UNDETERMINED, Segment, Transcript

if TYPE_CHECKING:
    from newtongue.pipelines.context import RunRequest
    from newtongue.pipelines.search import Searcher

MAX_LISTED_LANGUAGES = 20

# One label, or several in a list or separated by commas.
Languages = str | Sequence[str] | None


@validate_methods
class Model:
    """A model directory, which the first `add` creates, an exported model by hub name, or a CTC checkpoint.

    Weights are loaded at first use. Any number of threads may transcribe at once, also during an `add`.
    """

    hyperparameters = Hyperparameters()

    def __init__(self, name: PathSource, backend: Backend) -> None:
        self.name, self.backend = str(name), backend
        self._store = ModelStore(expand_path(name).absolute())
        self._snapshot: ModelSnapshot | PretrainedSnapshot | None = None
        self._snapshot_lock = threading.Lock()

    @classmethod
    @validate_arguments
    def open(cls, name: PathSource, *, device: str = "auto", precision: str = "auto") -> Model:
        return cls(name, select_backend(device, precision))

    @property
    def languages(self) -> list[str]:
        """Empty for a checkpoint that does not name its language."""
        return list(self._get_snapshot().languages)

    @property
    def directory(self) -> Path | None:
        """`None` for a checkpoint, or for a model on the hub."""
        is_local = isinstance(self._get_snapshot(), ModelSnapshot) and self._store.exists()
        return self._store.directory if is_local else None

    def add(
        self,
        data: CorpusSources,
        *,
        rate: int = SAMPLE_RATE,
        started: float | None = None,
        progress: ProgressCallback | None = None,
        plan: TrainingPlan | None = None,
        **options: Any,
    ) -> Addition:
        """Train the languages of `data`, with any of `AddOptions`.

        `data` holds paths, or clips as `(samples, text)` or `(samples, text, speaker)` with samples at `rate`. With
        `replace`, or with `more` and `text`, it may be only labels, which then use the clips that the model keeps.
        `time` counts from `started` on the monotonic clock, by default from this call. `progress` receives each
        `ProgressEvent`, which is otherwise logged. A `plan` is followed in place of the planner's.
        """

        def train(request: RunRequest) -> Addition:
            from newtongue.pipelines.add import add_languages
            from newtongue.pipelines.more import train_further
            from newtongue.pipelines.retrain import find_retrained_labels

            read_options = ReadOptions(
                channel=settings.channel, tiers=settings.tier, split="train", checked=settings.checked
            )
            labels = find_retrained_labels(self._store, sources := load_clips(data, rate), settings)
            corpora = {label: [] for label in labels} if labels else read_languages(sources, read_options)
            return (train_further if settings.more else add_languages)(request, corpora, settings)

        settings = AddOptions(**options)
        return self._run_training(train, started, progress, plan)

    def adapt(
        self, audio: Paths, *, started: float | None = None, progress: ProgressCallback | None = None, **options: Any
    ) -> Adaptation:
        """Adapt the backbone to untranscribed recordings, with any of `AdaptOptions`. See `add` for the others."""

        def train(request: RunRequest) -> Adaptation:
            from newtongue.pipelines.adapt import adapt_backbone

            read_options = ReadOptions(channel=settings.channel, split="train")
            replay_sources = () if isinstance(settings.replay, bool) else settings.replay
            recordings, replay = (read_recordings(sources, read_options) for sources in (audio, replay_sources))
            return adapt_backbone(request, recordings, replay, settings)

        settings = AdaptOptions(**options)
        return self._run_training(train, started, progress)

    def transcribe(
        self,
        audio: Audio,
        language: Languages = None,
        *,
        rate: int = SAMPLE_RATE,
        channel: int | None = None,
        **decoding: Any,
    ) -> Transcript:
        """Transcribe one file, or one array of samples at `rate`, with any options of `transcribe_all`."""
        return next(self.transcribe_all([create_source(audio, rate, channel)], language, **decoding))

    def transcribe_all(
        self,
        audio: Audio | Iterable[Audio],
        language: Languages = None,
        *,
        rate: int = SAMPLE_RATE,
        channel: int | None = None,
        greedy: bool = False,
        favour: str | Sequence[str] = (),
        keep_nonspeech: bool = False,
        speakers: int | str | None = None,
        on_error: ErrorHandler = None,
    ) -> Iterator[Transcript]:
        """Yield a transcript for each recording of some files, directories, tables or arrays, in order.

        Unless exactly one language is possible, each segment's is identified. `favour` lists words to prefer. A
        recording that cannot be decoded raises `AudioError`, or is passed to `on_error` and skipped. Words over
        music and noise are omitted, unless `keep_nonspeech`. With `speakers`, a count or "auto", segments are cut at
        changes of speaker and labelled.
        """
        transcribe = self._select_recognizer(language, greedy, favour, keep_nonspeech).transcribe
        transcripts = transcribe_with_speakers(transcribe, create_sources(audio, rate, channel), on_error, speakers)
        return map(self.punctuate, transcripts)

    def punctuate(self, transcript: Transcript) -> Transcript:
        """Return a copy with the `display_words` that subtitles use. `transcribe` has already done this."""
        snapshot = self._get_snapshot()
        if not isinstance(snapshot, ModelSnapshot):
            return transcript
        return punctuate_transcript(transcript, snapshot.get_punctuation_model)

    def transcribe_segments(
        self,
        audio: Audio,
        language: Languages = None,
        *,
        rate: int = SAMPLE_RATE,
        channel: int | None = None,
        greedy: bool = False,
        favour: str | Sequence[str] = (),
        keep_nonspeech: bool = False,
    ) -> Iterator[Segment]:
        """Yield the segments of `transcribe` as they are decoded."""
        recognizer = self._select_recognizer(language, greedy, favour, keep_nonspeech)
        return recognizer.iter_segments(create_source(audio, rate, channel))

    def transcribe_stream(
        self,
        audio: LiveAudio,
        language: Languages = None,
        *,
        rate: int = SAMPLE_RATE,
        channel: int | None = None,
        greedy: bool = False,
        favour: str | Sequence[str] = (),
        keep_nonspeech: bool = False,
    ) -> Iterator[Segment]:
        """Yield the final words of live audio: arrays of samples at `rate`, or a file object with an encoded stream."""
        decoder = StreamDecoder(self._select_recognizer(language, greedy, favour, keep_nonspeech))
        return transcribe_blocks(decoder, create_live_source(audio, rate, channel))

    def identify(
        self, audio: Audio, language: Languages = None, *, rate: int = SAMPLE_RATE, channel: int | None = None
    ) -> Identification:
        """Return which of the model's languages, or of those in `language`, one file or array is in."""
        return next(self.identify_all([create_source(audio, rate, channel)], language))

    def identify_all(
        self,
        audio: Audio | Iterable[Audio],
        language: Languages = None,
        *,
        rate: int = SAMPLE_RATE,
        channel: int | None = None,
        on_error: ErrorHandler = None,
    ) -> Iterator[Identification]:
        snapshot = self._get_model_snapshot("identify languages")
        recognizers = [snapshot.get_recognizer(label, greedy=True) for label in self._resolve_languages(language)]
        return snapshot.create_multilingual_recognizer(recognizers).identify(
            create_sources(audio, rate, channel), on_error
        )

    def align(
        self,
        audio: Audio,
        text: str | Sequence[tuple[float, float, str]],
        language: str | None = None,
        *,
        rate: int = SAMPLE_RATE,
        channel: int | None = None,
        force: bool = False,
    ) -> Transcript:
        """Return the times of the words and letters of `text`, with a segment for each of its lines.

        `text` may also be a list of `(start, end, text)` cues. Lines that are not in the audio are logged and left
        out, and a transcript that does not match raises `DataError`. With `force`, every line is aligned.
        """
        from newtongue.inference.alignment import align

        source = create_source(audio, rate, channel)
        return align(self._select_greedy_recognizer(source, language), source, text, force)

    def compute_posteriors(
        self, audio: Audio, language: Languages = None, *, rate: int = SAMPLE_RATE, channel: int | None = None
    ) -> Posteriors:
        """Return each frame's log-probabilities and time for one file or array, in its most probable language."""
        source = create_source(audio, rate, channel)
        return compute_posteriors(self._select_greedy_recognizer(source, language), source)

    def search(
        self,
        audio: Audio | Iterable[Audio],
        query: str | Sequence[str],
        language: Languages = None,
        *,
        threshold: float = SEARCH_THRESHOLD,
        rate: int = SAMPLE_RATE,
        channel: int | None = None,
        on_error: ErrorHandler = None,
    ) -> list[SearchHit]:
        """Return where each word or phrase of `query` is said. Files are indexed at their first search."""
        queries = [query] if isinstance(query, str) else query
        return self.create_searcher(language).search(create_sources(audio, rate, channel), queries, threshold, on_error)

    def create_searcher(self, language: Languages = None) -> Searcher:
        """Return the object behind `search`, with which the server indexes in the background."""
        from newtongue.pipelines.search import Searcher

        return Searcher.from_snapshot(self.name, self._store, self._get_snapshot(), self._resolve_languages(language))

    def evaluate(
        self,
        data: CorpusSources,
        *,
        rate: int = SAMPLE_RATE,
        channel: int | None = None,
        tier: str | Sequence[str] = (),
        checked: bool = False,
        greedy: bool = False,
        favour: str | Sequence[str] = (),
        keep_nonspeech: bool = False,
        include_trained: bool = False,
        hypotheses: PathSource | None = None,
    ) -> Evaluation:
        """Score against the transcripts of `data`. Both sides are normalized as the language was in training.

        `data` and `rate` are as in `add`. Clips that the language was trained or validated on are left out and
        counted, unless `include_trained`. The file `hypotheses` receives a JSON line for each scored clip.
        """
        if hypotheses:
            check_hypotheses_path(expand_path(hypotheses))
        known = self.languages or [UNDETERMINED]
        read_options = ReadOptions(channel=channel, tiers=tier, split="test", checked=checked)
        corpora = read_languages(load_clips(data, rate), read_options, default=known[0] if len(known) == 1 else "")
        self._resolve_languages(list(corpora))
        snapshot, scores, pairs = self._get_snapshot(), {}, {}
        for label, utterances in corpora.items():
            unseen = None
            if isinstance(snapshot, ModelSnapshot) and not include_trained:
                unseen = exclude_trained_utterances(snapshot, label, utterances)
            recognizer = replace(self._get_recognizer(label, greedy, favour), keep_nonspeech=keep_nonspeech)
            scores[label], pairs[label] = score_utterances(recognizer, label, utterances, unseen)
        if hypotheses:
            write_hypotheses(expand_path(hypotheses), pairs)
        return Evaluation(scores)

    def find_suspect_transcripts(
        self, corpora: Mapping[str, Sequence[Utterance]], count: int
    ) -> tuple[UtteranceError, ...]:
        """Return the `count` utterances with the highest CER under greedy decoding."""
        self._resolve_languages(list(corpora))
        pairs = (
            pair
            for label, utterances in corpora.items()
            if utterances
            for pair in transcribe_pairs(self._get_greedy_recognizer(label), label, utterances)
        )
        return find_worst_utterances(pairs, count)

    def get_orthography(self, language: str) -> Orthography:
        return self._get_greedy_recognizer(language).orthography

    def report(self) -> str:
        """Return an HTML page with the model's learning curves and most frequent confusions."""
        from newtongue.export.report import render_report

        return render_report(self._store.directory.name, self._get_model_snapshot("be reported on"))

    def export(self, output: PathSource, format: str = "folder", *, ngram: bool = False) -> None:
        """Write a new directory: the model without recordings or transcripts, an ONNX graph, or ARPA files."""
        from newtongue.export import export_model

        if format not in EXPORT_FORMATS:
            raise DataError(f"unknown format {format!r}; choose from {', '.join(EXPORT_FORMATS)}")
        snapshot, output_directory = self._get_model_snapshot("be exported"), expand_path(output).absolute()
        with translate_write_errors(output_directory):
            export_model(snapshot, output_directory, format, ngram)

    def refresh(self) -> None:
        """Load any change that another process has made to the directory."""
        if isinstance(snapshot := self._snapshot, ModelSnapshot) and snapshot.version != snapshot.store.get_version():
            self._snapshot = None

    def get_documents_directory(self) -> Path | None:
        """Return the private directory for recordings that are being corrected. A checkpoint has none."""
        return self._store.get_documents_directory() if self.directory else None

    def info(self) -> Info:
        return self._get_snapshot().get_info()

    def remove(self, language: str) -> None:
        """Remove a language. Its files stay until the next change, for `undo`."""
        self._require_directory()
        with translate_write_errors(self._store.directory), self._store.lock_for_writing():
            state = self._store.read_state()
            self._require_language(language, list(state.languages))
            self._store.commit(state.drop_languages([language]), {}, {})
        self._snapshot = None

    def erase(self, recordings: Paths = (), speakers: str | Sequence[str] = (), *, dry_run: bool = False) -> Erasure:
        """Erase recordings and speakers from everything but the trained weights. It cannot be undone.

        A recording is matched by its audio, or by its name if the file is gone. With neither argument, only the undo
        state, interrupted runs, feature caches and the search index are deleted.
        """
        from newtongue.pipelines.erase import erase_cached_index, erase_data

        if result := erase_cached_index(self.name, self._store, bool(recordings or speakers), dry_run):
            return result
        if not self._store.is_initialized():
            self._require_directory()
        names = [speakers] if isinstance(speakers, str) else list(speakers)
        with translate_write_errors(self._store.directory):
            result = erase_data(self._store, list(as_sources(recordings)), names, dry_run)
        self._snapshot = None
        return result

    def undo(self) -> None:
        """Restore the model as it was before the last change. A second `undo` reverts the first."""
        self._require_directory()
        with translate_write_errors(self._store.directory), self._store.lock_for_writing():
            self._store.undo()
        self._snapshot = None

    def _run_training[Result](
        self,
        train: Callable[[RunRequest], Result],
        start_time: float | None,
        progress: ProgressCallback | None,
        plan: TrainingPlan | None = None,
    ) -> Result:
        start_time = time.monotonic() if start_time is None else start_time
        from newtongue.pipelines.context import RunRequest
        from newtongue.training.parallel import run_on_leader

        if not self._store.directory.exists() and is_downloaded(self.name, "config.json"):
            raise ModelError(f"{self.name} is a hub checkpoint; name a new directory, and add --backbone {self.name}")
        if not self._store.directory.exists() and is_downloaded(self.name, MANIFEST_NAME):
            raise ModelError(f"{self.name} is a hub model; `newtongue export` makes a directory of it that can change")
        callback = ProgressLogger() if progress is None else progress
        request = RunRequest(self._store, self.backend, self.hyperparameters, start_time, callback, plan)
        with translate_write_errors(self._store.directory):
            result = run_on_leader(lambda: train(request), self.backend)
        self._snapshot = None
        return result

    def _get_snapshot(self) -> ModelSnapshot | PretrainedSnapshot:
        with self._snapshot_lock:
            if self._snapshot is None and self._store.is_initialized():
                self._require_directory()
                self._snapshot = ModelSnapshot(self._store, self.backend)
            if self._snapshot is None:
                store = ModelStore.from_hub(self.name)
                self._snapshot = (
                    ModelSnapshot(store, self.backend) if store else PretrainedSnapshot(self.name, self.backend)
                )
            return self._snapshot

    def _get_model_snapshot(self, action: str) -> ModelSnapshot:
        if not isinstance(snapshot := self._get_snapshot(), ModelSnapshot):
            raise ModelError(f"{self.name} is a checkpoint, and only a model directory can {action}")
        return snapshot

    def _select_recognizer(
        self, language: Languages, greedy: bool, favour: str | Sequence[str], keep_nonspeech: bool = False
    ) -> Recognizer | MultilingualRecognizer:
        labels = self._resolve_languages(language)
        is_forced = bool(language) and len(labels) == 1
        recognizers = [self._get_recognizer(label, greedy, favour) for label in labels]
        recognizers = [replace(item, keep_nonspeech=keep_nonspeech, force_language=is_forced) for item in recognizers]
        if len(recognizers) == 1:
            return recognizers[0]
        return self._get_model_snapshot("choose among languages").create_multilingual_recognizer(recognizers)

    def _get_recognizer(self, label: str, greedy: bool, favour: str | Sequence[str]) -> Recognizer:
        if greedy and favour:
            raise DataError("--favour needs beam search; omit --greedy")
        return self._get_snapshot().get_recognizer(
            label, greedy, (favour,) if isinstance(favour, str) else tuple(favour)
        )

    def _get_greedy_recognizer(self, language: str) -> Recognizer:
        return self._get_snapshot().get_recognizer(self._resolve_languages(language)[0], True, ())

    def _select_greedy_recognizer(self, source: Audio, language: Languages) -> Recognizer:
        if len(labels := self._resolve_languages(language)) == 1:
            return self._get_greedy_recognizer(labels[0])
        probabilities = self.identify(source, labels).probabilities
        return self._get_greedy_recognizer(max(probabilities, key=probabilities.__getitem__))

    def _resolve_languages(self, language: Languages) -> list[str]:
        """Return the labels in `language`, or by default all of the model's."""
        snapshot = self._get_snapshot()
        labels = language.replace(",", " ").split() if isinstance(language, str) else language or ()
        labels = list(dict.fromkeys(labels))
        if isinstance(snapshot, PretrainedSnapshot) and not snapshot.languages:
            return [validate_label(label) for label in labels or [UNDETERMINED]]
        if isinstance(snapshot, PretrainedSnapshot) and not labels and len(snapshot.languages) > 1:
            raise DataError(f"{self.name} knows {_format_labels(snapshot.languages)}; choose one with --language")
        return [self._require_language(label, snapshot.languages) for label in labels or snapshot.languages or [""]]

    def _require_directory(self) -> None:
        if self._store.exists():
            return
        if self._store.is_initialized():
            raise ModelError(f"{self.name}: its first `add` or `adapt` has not finished; run it again to resume it")
        raise ModelError(f"{self.name}: not a newtongue model directory")

    def _require_language(self, language: str, known: list[str]) -> str:
        if not known:
            raise ModelError(f"{self.name} knows no language; train one with `newtongue add`")
        if language not in known:
            raise DataError(f"{self.name} does not know {language!r}, only {_format_labels(known)}")
        return language


def _format_labels(labels: list[str]) -> str:
    extra_count = len(labels) - MAX_LISTED_LANGUAGES
    return ", ".join(labels[:MAX_LISTED_LANGUAGES]) + (f" and {extra_count} more" if extra_count > 0 else "")
