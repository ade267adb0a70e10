"""One language's examples in a run."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from newtongue.audio import SAMPLE_RATE
from newtongue.backbones import MAX_CLIP_SECONDS
from newtongue.data import Utterance
from newtongue.data.transcript_checks import TranscriptSurvey
from newtongue.errors import AudioError, DataError
from newtongue.results import SkippedUtterance
from newtongue.storage.inheritance import Inheritance, read_inheritance
from newtongue.storage.replay import ClipRecord, ReplaySet
from newtongue.text.normalizer import Orthography
from newtongue.training.data.example import Example
from newtongue.training.data.loader import FeatureLoader
from newtongue.training.data.split import Split, create_disjoint_split, remove_validation_audio, split_examples

logger = logging.getLogger(__name__)

MIN_CLIP_SECONDS = 0.1
MAX_LOGGED_SKIPS = 10
ARCHIVED_TEXT_NAME = "(archived transcripts)"


@dataclass
class LanguageDataset:
    """A split, and the part of it that this run uses.

    Attributes:
        split: All examples, whose audio may not have been decoded yet.
        utterance_count: The utterances given, including those in `skipped`.
        removed: Counts of the characters that normalization removed.
        markup: Counts of the transcribers' marks that it removed.
        skipped: Unusable utterances, by origin.
        held_out: The valid examples of `split.validation`, all of which the model stores.
        validation: The prefix of `held_out` that this run scores.
        train: The encoded examples, augmented copies included.
        archived_records: The clips that are outside `split`, of which only the transcripts are used.
        inheritance: What the language learned from clips of which the model has no record.
        profile_weight: The most weight that this run's clips may have in the language's stored profiles.
    """

    language: str
    split: Split
    utterance_count: int = 0
    removed: Counter[str] = field(default_factory=Counter)
    markup: Counter[str] = field(default_factory=Counter)
    skipped: dict[str, SkippedUtterance] = field(default_factory=dict)
    held_out: list[Example] = field(default_factory=list)
    validation: list[Example] = field(default_factory=list)
    train: list[Example] = field(default_factory=list)
    archived_records: list[ClipRecord] = field(default_factory=list)
    inheritance: Inheritance | None = None
    profile_weight: float = 1.0

    @classmethod
    def from_utterances(
        cls,
        language: str,
        utterances: Sequence[Utterance],
        orthography: Orthography,
        held_out: Sequence[Example] = (),
    ) -> LanguageDataset:
        """Tokenize and split `utterances`. If `held_out` is given, they all go in the training split."""
        dataset = cls(language, Split([], []), len(utterances), held_out=list(held_out))
        examples = dataset.create_examples(utterances, orthography)
        dataset.split = (
            Split(examples, list(held_out)) if held_out else remove_validation_audio(split_examples(examples))
        )
        return dataset

    @classmethod
    def from_splits(
        cls,
        language: str,
        train: Sequence[Utterance],
        validation: Sequence[Utterance],
        orthography: Orthography,
        loader: FeatureLoader,
    ) -> LanguageDataset:
        """Return the user's own split, without the training clips that repeat a validation clip or sentence."""
        dataset = cls(language, Split([], []), len(train) + len(validation))
        examples = dataset.create_examples(train, orthography)
        held_out = list(dataset.filter_valid_examples(dataset.create_examples(validation, orthography), loader))
        dataset.split = create_disjoint_split(examples, held_out)
        if not held_out or next(dataset.filter_valid_examples(dataset.split.train, loader), None) is None:
            dataset.log_skipped()
            raise DataError(f"{language}: --validation and DATA each need a usable clip whose sentence the other lacks")
        if removed_count := len(examples) - len(dataset.split.train):
            logger.warning("%s: left out %d training clips that --validation repeats", language, removed_count)
        return dataset

    @classmethod
    def from_replay_set(cls, language: str, replay_set: ReplaySet, orthography: Orthography) -> LanguageDataset:
        """Return the stored splits. A clip whose file has been deleted becomes an archived record."""

        def create_examples(utterances: Sequence[Utterance], records: Sequence[ClipRecord]) -> list[Example]:
            return [
                Example(
                    clip.audio, tuple(orthography.tokenize(clip.text)), language, clip.origin, clip.speaker, 0, record
                )
                for clip, record in zip(utterances, records, strict=True)
                if record.path
            ]

        train = create_examples(replay_set.train, replay_set.train_records)
        validation = create_examples(replay_set.validation, replay_set.validation_records)
        archived = [record for record in replay_set.records if not record.path]
        split, inheritance = Split(train, validation), read_inheritance(replay_set.directory)
        return cls(language, split, held_out=validation, archived_records=archived, inheritance=inheritance)

    @property
    def archived_text(self) -> tuple[str, str]:
        """The transcripts of `archived_records`, as a named text for the n-gram."""
        return ARCHIVED_TEXT_NAME, "\n".join(record.text for record in self.archived_records)

    @property
    def raw_transcripts(self) -> list[str]:
        """The transcripts of all clips, with their capitals and punctuation."""
        clips = (example.record or example for example in (*self.split.train, *self.held_out))
        return [clip.raw_text for clip in clips] + [record.raw_text for record in self.archived_records]

    @property
    def vocabulary(self) -> tuple[str, ...]:
        """The blank, which is the empty string, and then the sorted tokens."""
        examples = self.split.train + self.split.validation
        return ("", *sorted({token for example in examples for token in example.tokens}))

    @property
    def originals(self) -> list[Example]:
        return [example for example in self.train if not example.copy_index]

    @property
    def is_fully_validated(self) -> bool:
        return len(self.validation) == len(self.held_out)

    def create_examples(self, utterances: Sequence[Utterance], orthography: Orthography) -> list[Example]:
        """Tokenize the `utterances` that have a usable transcript, and skip the others."""
        examples = []
        for utterance in utterances:
            parsed = orthography.parse(utterance.text)
            if parsed.skip_reason:
                self.skip(utterance.origin, parsed.skip_reason)
            else:
                speaker = utterance.speaker or parsed.speaker
                example = Example(utterance.audio, tuple(parsed.tokens), self.language, utterance.origin, speaker)
                examples.append(replace(example, raw_text=orthography.remove_markup(utterance.text)))
        return examples

    def report_normalization(self, utterances: Sequence[Utterance], orthography: Orthography) -> None:
        """Set and log `removed` and `markup`. `utterances` are those given, as cutting a long one drops its markup."""
        survey = TranscriptSurvey(utterances, orthography)
        self.removed, self.markup = survey.removed, survey.markup
        survey.log_summary(self.language)

    def skip(self, origin: str, reason: str) -> None:
        self.skipped[origin] = SkippedUtterance(origin, reason)

    def filter_valid_examples(self, examples: Iterable[Example], loader: FeatureLoader) -> Iterator[Example]:
        """Yield the examples whose audio decodes, lasts 0.1 to 30 s and fits the transcript. Skip the others."""
        for example in loader.prefetch_audio(examples):
            if (reason := _find_skip_reason(example, loader)) is None:
                yield example
            else:
                self.skip(example.origin, reason)

    def iter_copies(self, copy_index: int, loader: FeatureLoader) -> Iterator[Example]:
        """Yield an augmented copy of each original that is still valid at its changed speed."""
        copies = (replace(example, copy_index=copy_index) for example in self.originals)
        return (copy for copy in copies if _find_skip_reason(copy, loader) is None)

    def verify_split(self, loader: FeatureLoader) -> None:
        """Set `held_out`, splitting again if either side has no valid example."""
        self.held_out = list(self.filter_valid_examples(self.split.validation, loader))
        if not self.held_out or next(self.filter_valid_examples(self.split.train, loader), None) is None:
            self.split = split_examples(
                list(self.filter_valid_examples(self.split.train + self.split.validation, loader))
            )
            self.held_out = self.split.validation
        if not self.held_out:
            self.log_skipped()
            raise DataError(
                f"{self.language}: too little data to train on; at least two different sentences need usable "
                f"recordings, and {len(self.skipped)} of the {self.utterance_count} clips are unusable"
            )

    def estimate_train_frames(self, loader: FeatureLoader) -> int:
        """Return the frames of `split.train`, extrapolated by token count from the examples decoded so far."""
        originals = self.originals
        sample = self.held_out + originals
        frames_per_token = loader.sum_frames(sample) / max(_count_tokens(sample), 1)
        pending_tokens = _count_tokens(example for example in self.split.train if example.origin not in self.skipped)
        return loader.sum_frames(originals) + round(frames_per_token * (pending_tokens - _count_tokens(originals)))

    def log_skipped(self) -> None:
        if self.skipped:
            logger.warning("%s: skipped %d of %d clips:", self.language, len(self.skipped), self.utterance_count)
        for skipped in islice(self.skipped.values(), MAX_LOGGED_SKIPS):
            logger.warning("  %s: %s", skipped.origin, skipped.reason)
        if len(self.skipped) > MAX_LOGGED_SKIPS:
            logger.warning("  and %d more, which --json lists", len(self.skipped) - MAX_LOGGED_SKIPS)


def _count_tokens(examples: Iterable[Example]) -> int:
    return sum(len(example.tokens) for example in examples)


def _find_skip_reason(example: Example, loader: FeatureLoader) -> str | None:
    audio = example.audio
    try:
        frame_count = loader.count_frames(example)
        is_whole_wav = not example.copy_index and audio.end is None and audio.path.suffix.lower() == ".wav"
        if is_whole_wav and audio.read_info().truncated:
            return f"{audio} is truncated"
    except AudioError as error:
        return str(error)
    if (seconds := frame_count * loader.frame_seconds) < MIN_CLIP_SECONDS:
        return f"the audio is empty or shorter than {MIN_CLIP_SECONDS} s"
    # The length of a resampled copy is known only to within a frame.
    margin = 1 if example.copy_index else 0
    if frame_count + margin > loader.backbone.count_frames(MAX_CLIP_SECONDS * SAMPLE_RATE):
        return f"the audio is longer than {MAX_CLIP_SECONDS} s and could not be cut; give times for each sentence"
    if frame_count - margin < example.min_ctc_frames:
        return f"{len(example.tokens)} letters cannot fit in {seconds:.1f} s of audio"
    return None
