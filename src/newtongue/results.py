"""The results of the commands. Field names are the keys of `--json` output. Error rates are fractions."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Score:
    """Edit distances divided by the total reference length. Spaces count as characters."""

    cer: float
    wer: float
    utterances: int


@dataclass(frozen=True)
class SkippedUtterance:
    origin: str
    reason: str


@dataclass(frozen=True)
class LanguageResult:
    """The result of `add` for one language. `cer` and `wer` are from greedy decoding of the validation set.

    `unheard_speakers` is true if no validation speaker is in the training set. `unused` counts valid clips that were
    not trained on: they shared a sentence or speaker with the validation set, or were not loaded within the time
    limit. `removed` counts the characters that normalization removed from the transcripts. `beam` is the score with
    the language model, if that beats greedy decoding. `cer_before` is the CER before `--more`. `markup`
    counts the transcribers' marks that were removed. `beam_before` is `beam` before `--more` with only `--text`.
    """

    method: str
    layer: int
    cer: float
    wer: float
    utterances: int
    seconds: float
    validation_utterances: int
    unheard_speakers: bool
    unused: int
    skipped: tuple[SkippedUtterance, ...]
    removed: dict[str, int]
    beam: Score | None = None
    cer_before: float | None = None
    markup: dict[str, int] = field(default_factory=dict)
    backbone: str = ""
    beam_before: Score | None = None


@dataclass(frozen=True)
class RegressionCheck:
    """An existing language's validation CER: its lowest so far, and before and after shared weights changed."""

    best: float
    before: float
    after: float


@dataclass(frozen=True)
class Addition:
    """The result of `add`. `frozen` is true if the shared weights were not updated.

    `identified` holds each language's identification accuracy on its validation set, as `(before, after)`.
    """

    languages: dict[str, LanguageResult]
    guard: dict[str, RegressionCheck]
    frozen: bool
    seconds: float
    identified: dict[str, tuple[float | None, float]]


@dataclass(frozen=True)
class Adaptation:
    """The result of `adapt`, which adds experts to the layers up to `layer`.

    `unit_error` is the fraction of held-out frames whose unit is mispredicted. The languages in `stayed` keep their
    previous encoder, so their output is unchanged. `identified` is as in `Addition`.
    """

    layer: int
    audio_seconds: float
    replayed_seconds: float
    unit_error: float
    skipped: tuple[SkippedUtterance, ...]
    guard: dict[str, RegressionCheck]
    stayed: tuple[str, ...]
    seconds: float
    identified: dict[str, tuple[float | None, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class UtteranceError:
    """An utterance with errors. `said` is the reference and `heard` the hypothesis.

    `differences` is the reference with `[said→heard]` at each error.
    """

    origin: str
    cer: float
    said: str
    heard: str
    differences: str


@dataclass(frozen=True)
class DetailedScore(Score):
    """The intervals are 95% bootstrap confidence intervals, from resampling utterances.

    `excluded` counts the clips left out because the model trained or validated on them. It is `None` if the model has
    no record of those clips, or if they were included.
    """

    cer_interval: tuple[float, float]
    wer_interval: tuple[float, float]
    cer_without_tones: float
    speakers: dict[str, Score]
    worst: tuple[UtteranceError, ...]
    excluded: int | None = None


@dataclass(frozen=True)
class Evaluation:
    languages: dict[str, DetailedScore]


@dataclass(frozen=True)
class Erasure:
    """What `erase` deleted or, with `dry_run`, would delete.

    Attributes:
        clips: By language, the clips whose audio, transcript and record were erased. The weights still reflect them.
        untranscribed_clips: The same for the clips that `adapt` keeps.
        ngrams: The languages whose n-grams were rebuilt without those transcripts.
        page_lines: The lines erased from the page's store, including those of its `page_recordings`.
        undo_state: Whether the model from before the last change was deleted.
        not_found: The recordings and speakers that matched nothing.
        unidentified_clips: The remaining clips that have no speaker's name, or no source, to compare with.
        indexed_recordings: The files in the search index, all of which is deleted.
    """

    clips: dict[str, int]
    untranscribed_clips: int
    ngrams: tuple[str, ...]
    page_recordings: int
    page_lines: int
    undo_state: bool
    interrupted_runs: int
    cached_files: int
    not_found: tuple[str, ...]
    unidentified_clips: int
    dry_run: bool
    indexed_recordings: int = 0


@dataclass(frozen=True)
class SearchHit:
    """Where `query` is said, in seconds. `score` is in [0, 1], and `context` is the transcript around the hit."""

    query: str
    audio: str
    start: float
    end: float
    score: float
    context: str


@dataclass(frozen=True)
class Identification:
    """`probabilities` covers every candidate. One minus their sum is the probability of an unknown language."""

    audio: str
    language: str
    probability: float
    probabilities: dict[str, float]


@dataclass(frozen=True)
class Problem:
    """`line` is `None` if the file has no line to refer to. `origin` then gives the tier and time, if any."""

    kind: str
    file: str
    line: int | None
    origin: str
    message: str


@dataclass(frozen=True)
class CheckReport:
    """`speakers` maps speakers to seconds of audio. `unheard` counts the clips not checked for silence and clipping."""

    utterances: int
    seconds: float
    alphabet: dict[str, int]
    problems: tuple[Problem, ...]
    speakers: dict[str, float]
    removed: dict[str, int]
    unheard: int
    suspects: tuple[UtteranceError, ...]
    markup: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class LanguageInfo:
    """`seconds` and `utterances` are the size of the training set, and are `None` for a pretrained checkpoint."""

    method: str
    layer: int
    alphabet: tuple[str, ...] = ()
    seconds: float | None = None
    utterances: int | None = None
    validation_cer: float | None = None
    backbone: str = ""


@dataclass(frozen=True)
class Parameters:
    """Parameter counts. `shared` includes all experts. `experts` is the latest set; a frame uses `active_experts`."""

    frozen: int
    shared: int
    per_language: dict[str, int]
    experts: int = 0
    active_experts: int = 0


@dataclass(frozen=True)
class Info:
    """If languages are on several backbones, `backbone` is the one last trained on, and `parameters` has sums."""

    backbone: str
    revision: str | None
    languages: dict[str, LanguageInfo]
    parameters: Parameters
