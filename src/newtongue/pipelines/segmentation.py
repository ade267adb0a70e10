"""Cutting clips that are too long to train on, by aligning their transcripts with a temporary head."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from newtongue.audio import SAMPLE_RATE
from newtongue.backbones import MAX_CLIP_SECONDS
from newtongue.config import AddOptions
from newtongue.data import Utterance
from newtongue.errors import DataError, TimeLimitError
from newtongue.inference.alignment import align
from newtongue.inference.batching import AudioChunk, iter_chunks
from newtongue.inference.recognizer import Recognizer
from newtongue.pipelines.context import RunContext
from newtongue.pipelines.job import Job, TrainingResult
from newtongue.pipelines.runner import run_pipeline
from newtongue.text.normalizer import Orthography, join_words, split_words
from newtongue.training.checkpoint import CheckpointManager, RunState, TimedText
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.methods import HeadMethod
from newtongue.training.planner import FRAMES_PER_SECOND, SEGMENTATION_FRACTION, Workload
from newtongue.training.recipe import Recipe
from newtongue.training.throughput import measure_encoding
from newtongue.transcript import Word

logger = logging.getLogger(__name__)

# A long clip with a shorter transcript is not worth cutting.
MIN_LONG_CHARACTERS = 40
# After this many consecutive short clips, in order of falling transcript length, the rest are assumed to be short.
MAX_SHORT_CLIPS_OPENED = 200
MAX_PIECE_SECONDS, MAX_PAUSE_SECONDS, MARGIN_SECONDS = 10.0, 1.5, 0.25
# The aligner trains for this many steps, on this many batches of audio (about ten minutes) from the short clips.
ALIGNER_STEPS, ALIGNER_BATCHES, MAX_SHORT_CLIPS = 200, 15, 150
# With fewer short clips, this much long audio is cut at a constant speaking rate, and realigned in some rounds.
MIN_SHORT_CLIPS, BOOTSTRAP_SECONDS, BOOTSTRAP_ROUNDS = 30, 600, 2
# An aligner with a higher CER places words at random.
MAX_ALIGNER_CER = 0.8


def segment_long_utterances(
    run: RunContext, language: str, utterances: Sequence[Utterance], orthography: Orthography
) -> list[Utterance]:
    """Return `utterances` with each long one replaced by its pieces. One that cannot be cut stays, to be skipped."""
    segments = run.checkpoint.state.segments
    spoken = [_remove_markup(utterance, orthography) for utterance in utterances]
    if language not in segments:
        segments[language] = _find_pieces(run, language, spoken, orthography)
    pieces = segments[language]
    return [
        part
        for index, utterance in enumerate(utterances)
        for part in (_create_utterances(spoken[index], pieces[index]) if index in pieces else [utterance])
    ]


def estimate_segmentation_frames(long_frames: int) -> int:
    """Return the most frames that are encoded to cut `long_frames` of audio. Each round trains, and then aligns."""
    return long_frames + (2 * BOOTSTRAP_ROUNDS + 1) * min(long_frames, BOOTSTRAP_SECONDS * FRAMES_PER_SECOND)


class AlignerJob(Job):
    """Trains a temporary head within `seconds`. It has no checkpoint, and commits nothing.

    A `TimeLimitError` suggests time for `job_count` such jobs, and for `alignment_seconds` of other work.
    """

    name = "aligner"

    def __init__(
        self,
        run: RunContext,
        dataset: LanguageDataset,
        orthography: Orthography,
        job_count: int,
        alignment_seconds: float,
        deadline_seconds: float,
    ) -> None:
        model, budget = run.base.model.clone(), run.budget
        model.puma_languages.pop(dataset.language, None)
        run = replace(run, checkpoint=CheckpointManager(None, RunState("", ""), budget), fixed_plan=None)
        super().__init__(run, model, {dataset.language: dataset})
        self.method = HeadMethod(model, [dataset.language], AddOptions(), run.head_config)
        self.orthography, self.job_count, self.alignment_seconds = orthography, job_count, alignment_seconds
        self.stages, self.steps, self.recipe = self.method.create_stages(), ALIGNER_STEPS, Recipe()
        self.layer = run.options.layer or model.backbone.default_layer
        if budget.is_limited:
            seconds = (deadline_seconds - budget.elapsed_seconds - alignment_seconds) / job_count
            self.reserved_seconds = budget.remaining_seconds - seconds

    def describe_workload(self) -> Workload:
        max_frames = ALIGNER_BATCHES * self.run.hyperparameters.batch_frames
        return replace(super().describe_workload(), max_frames=max_frames, finalization_frames=0)

    def convert_required_seconds(self, seconds: float) -> float:
        return (self.job_count * seconds + self.alignment_seconds) / SEGMENTATION_FRACTION

    def add_modules(self, layer: int) -> list[str]:
        vocabularies = {language: dataset.vocabulary for language, dataset in self.datasets.items()}
        return self.method.add_modules(vocabularies, dict.fromkeys(vocabularies, self.orthography), layer)

    def initialize(self) -> None:
        self.method.initialize_heads(self.datasets, self.run.loader)

    def accept(self, result: TrainingResult) -> None:
        return None


def _remove_markup(utterance: Utterance, orthography: Orthography) -> Utterance:
    """Return a copy to align. An incomplete transcript becomes empty, because any piece could hold the gap."""
    parsed = orthography.parse(utterance.text)
    text = "" if parsed.untranscribed else orthography.remove_markup(utterance.text)
    return replace(utterance, text=text, speaker=utterance.speaker or parsed.speaker)


def _find_pieces(
    run: RunContext, language: str, utterances: Sequence[Utterance], orthography: Orthography
) -> dict[int, list[TimedText]]:
    """Return the pieces of each long utterance that could be aligned, by its index."""
    durations = _find_long_durations(utterances)
    if not durations:
        return {}
    logger.info("%s: aligning %d clips of over %d s, to cut them", language, len(durations), MAX_CLIP_SECONDS)
    long_indices = sorted(durations, key=durations.__getitem__)
    short = [utterance for index, utterance in enumerate(utterances) if index not in durations][:MAX_SHORT_CLIPS]
    bootstrap_indices = []
    if len(short) < MIN_SHORT_CLIPS:
        starts = accumulate(map(durations.__getitem__, long_indices), initial=0.0)
        bootstrap_indices = [
            index for index, start in zip(long_indices, starts, strict=False) if start < BOOTSTRAP_SECONDS
        ]
    round_count = BOOTSTRAP_ROUNDS if bootstrap_indices else 0

    budget, backbone = run.budget, run.loader.backbone
    deadline_seconds = budget.elapsed_seconds + SEGMENTATION_FRACTION * budget.remaining_seconds
    real_time_factor = (
        measure_encoding(backbone, run.options.layer or backbone.default_layer) / run.loader.frame_seconds
    )
    round_seconds = real_time_factor * sum(map(durations.__getitem__, bootstrap_indices))
    final_seconds = real_time_factor * sum(durations.values())
    if not bootstrap_indices:
        # The short clips are enough to train on, so it is better to cut only some of the long ones than to fail.
        final_seconds = min(final_seconds, (deadline_seconds - budget.elapsed_seconds) / 2)

    pieces = {index: _cut_at_constant_rate(utterances[index]) for index in bootstrap_indices}
    found: dict[int, list[TimedText]] = {}
    try:
        for remaining_rounds in range(round_count, -1, -1):
            parts = [part for index in pieces for part in _create_utterances(utterances[index], pieces[index])]
            dataset = LanguageDataset.from_utterances(language, [*short, *parts], orthography)
            dataset.verify_split(run.loader)
            alignment_seconds = final_seconds + remaining_rounds * round_seconds
            job = AlignerJob(run, dataset, orthography, 1 + remaining_rounds, alignment_seconds, deadline_seconds)
            cer = run_pipeline(job).training.scores[language].cer
            recognizer = Recognizer(job.model.bind_language(language), language, orthography, MAX_PIECE_SECONDS)
            if remaining_rounds:
                pieces = {index: _align_utterance(recognizer, utterances[index]) for index in pieces}
        if cer > MAX_ALIGNER_CER:
            raise DataError("give more --time, a few minutes of short clips, or times for some sentences")
        for index in long_indices:
            # A little over the deadline only shortens training, and losing a recording costs more.
            if (
                budget.elapsed_seconds + real_time_factor * durations[index]
                > (deadline_seconds + budget.limit_seconds) / 2
            ):
                raise DataError("--time is too short")
            if aligned := _align_utterance(recognizer, utterances[index]):
                found[index] = aligned
    except (DataError, TimeLimitError) as error:
        if isinstance(error, TimeLimitError) and bootstrap_indices:
            raise
        logger.warning("%s: %d long clips could not be cut: %s", language, len(durations) - len(found), error)
    return found


def _find_long_durations(utterances: Sequence[Utterance]) -> dict[int, float]:
    """Return the seconds of each utterance that is too long, by its index."""
    durations, short_count = {}, 0
    for index, utterance in sorted(enumerate(utterances), key=lambda pair: -len(pair[1].text)):
        if len(utterance.text) < MIN_LONG_CHARACTERS:
            break
        audio, short_count = utterance.audio, short_count + 1
        with suppress(DataError):
            end = audio.end or (audio.read_info().seconds if short_count <= MAX_SHORT_CLIPS_OPENED else 0)
            if end - audio.start > MAX_CLIP_SECONDS:
                durations[index], short_count = end - audio.start, 0
    return dict(sorted(durations.items()))


def _create_utterances(utterance: Utterance, pieces: Sequence[TimedText]) -> list[Utterance]:
    return [
        replace(
            utterance,
            audio=replace(utterance.audio, start=start, end=end),
            text=text,
            origin=f"{utterance.origin} from {start:.1f} s",
        )
        for start, end, text in pieces
    ]


def _align_utterance(recognizer: Recognizer, utterance: Utterance) -> list[TimedText]:
    try:
        transcript = align(recognizer, utterance.audio, " ".join(utterance.text.split()))
    except DataError as error:
        logger.warning("%s: %s", utterance.origin, error)
        return []
    return list(_cut_at_pauses(transcript.segments[0].words, utterance.audio.start, transcript.end))


def _cut_at_constant_rate(utterance: Utterance) -> list[TimedText]:
    """Return the speech regions, with the words distributed among them in proportion to their durations."""
    chunks = [chunk for chunk in iter_chunks(utterance.audio, MAX_PIECE_SECONDS) if isinstance(chunk, AudioChunk)]
    words = split_words(utterance.text)
    sample_ends = np.cumsum([0, *(len(chunk.waveform) for chunk in chunks)])
    character_ends = np.cumsum([len(word) + 1 for word in words])
    boundaries = np.searchsorted(character_ends / character_ends[-1], sample_ends / max(sample_ends[-1], 1), "right")
    return [
        (chunk.start, chunk.start + len(chunk.waveform) / SAMPLE_RATE, join_words(words[first:stop]))
        for chunk, (first, stop) in zip(chunks, pairwise(boundaries), strict=True)
    ]


def _cut_at_pauses(words: Sequence[Word], start: float, end: float) -> Iterator[TimedText]:
    """Split at the longest pause until each piece is short, and has no pause that could hide untranscribed speech."""
    pauses = np.array([0, *(right.start - left.end for left, right in pairwise(words))])
    midpoints = (word.start - pause / 2 for word, pause in zip(words[1:], pauses[1:].tolist(), strict=True))
    boundaries = [start, *midpoints, end]
    stack = [(0, len(words))]
    while stack:
        first, stop = stack.pop()
        if stop - first > 1:
            split = first + 1 + int(pauses[first + 1 : stop].argmax())
            if words[stop - 1].end - words[first].start > MAX_PIECE_SECONDS or pauses[split] > MAX_PAUSE_SECONDS:
                stack += [(split, stop), (first, split)]
                continue
        yield (
            max(boundaries[first], words[first].start - MARGIN_SECONDS),
            min(boundaries[stop], words[stop - 1].end + MARGIN_SECONDS),
            join_words(word.word for word in words[first:stop]),
        )
