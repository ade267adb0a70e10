"""Corpus statistics and validation for `newtongue check`."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import Protocol, runtime_checkable

import numpy as np

from newtongue.arguments import validate_arguments
from newtongue.audio import SAMPLE_RATE, AudioInfo, Recording
from newtongue.data.manifest import ReadError, SourceLocation, Utterance
from newtongue.data.readers.options import ReadOptions
from newtongue.data.sources import DataSources, read_languages
from newtongue.data.speakers import unify_speakers
from newtongue.data.transcript_checks import TranscriptSurvey, create_problem
from newtongue.errors import AudioError
from newtongue.results import CheckReport, Problem, UtteranceError
from newtongue.text.normalizer import Orthography, ParsedText
from newtongue.transcript import UNDETERMINED

# Decoding dominates the run time, so above either limit only a random sample of the clips is decoded.
MAX_DECODED_CLIPS = 20_000
MAX_DECODED_SECONDS = 2 * 3600
SUSPECT_COUNT = 20
MAX_TOKENS_PER_SECOND = 50
# The maximum ratio between a clip's speaking rate and the median of its corpus, in either direction.
MAX_RATE_RATIO = 3.0
SILENCE_AMPLITUDE = 10 ** (-60 / 20)
CLIPPING_AMPLITUDE = 0.99
MAX_CLIPPED_FRACTION = 0.002


@runtime_checkable
class TranscriptRanker(Protocol):
    """The part of `newtongue.Model` that `check` uses."""

    @property
    def languages(self) -> Sequence[str]: ...

    def get_orthography(self, language: str, /) -> Orthography: ...

    def find_suspect_transcripts(
        self, corpora: Mapping[str, Sequence[Utterance]], count: int, /
    ) -> tuple[UtteranceError, ...]: ...


@validate_arguments
def check(
    data: DataSources,
    model: TranscriptRanker | None = None,
    *,
    orthography: Orthography | None = None,
    tier: str | Sequence[str] = (),
    channel: int | None = None,
    checked: bool = False,
    thorough: bool = False,
) -> CheckReport:
    """Return the statistics of `data` and the problems in its manifests, transcripts and audio.

    With a `model`, the report also lists the transcripts that differ most from the model's hypotheses.
    With `thorough` or a `model`, every clip is decoded instead of a sample. With `checked`, machine drafts are read.
    """
    read_errors: list[ReadError] = []
    drafts: list[Utterance] = []
    model_languages = model.languages if model else []
    default_language = "" if len(model_languages) > 1 else next(iter(model_languages), UNDETERMINED)
    options = ReadOptions(channel=channel, tiers=tier, errors=read_errors, checked=checked, drafts=drafts)
    corpora = read_languages(data, options, default_language)
    if not corpora:
        raise read_errors[0]
    problems = [create_problem("unreadable", error.location, error.reason) for error in read_errors]
    problems += _check_drafts(drafts)
    duration_checker = _DurationChecker()
    surveys = {}
    for label, corpus in corpora.items():
        if model and not orthography and label in model_languages:
            rule = model.get_orthography(label)
        else:
            rule = (orthography or Orthography()).fit(utterance.text for utterance in corpus)
        surveys[label] = survey = TranscriptSurvey(corpus, rule)
        problems += survey.iter_problems()
        problems += duration_checker.check_durations(corpus, survey.transcripts)
        problems += _check_overlap(corpus)

    utterances = [utterance for corpus in corpora.values() for utterance in corpus]
    durations = duration_checker.durations
    nonempty = {recording: seconds for recording, seconds in durations.items() if seconds}
    decoded = list(nonempty) if thorough or model else _sample_recordings(nonempty)
    first_locations = {utterance.audio: utterance.location for utterance in reversed(utterances)}
    signal_problems = {
        recording: problem for recording in decoded if (problem := _check_signal(recording, first_locations[recording]))
    }
    problems += signal_problems.values()

    suspects: tuple[UtteranceError, ...] = ()
    if model:
        corrupt = {recording for recording, problem in signal_problems.items() if problem.kind == "unreadable"}
        suspects = _find_suspects(model, corpora, nonempty.keys() - corrupt)
    speaker_seconds = _sum_speaker_seconds(surveys.values(), durations)
    alphabet = sum((survey.token_counts for survey in surveys.values()), Counter())
    del alphabet[" "]
    return CheckReport(
        utterances=len(utterances),
        seconds=round(sum(speaker_seconds.values()), 2),
        alphabet=dict(alphabet.most_common()),
        problems=tuple(problems),
        speakers={speaker: round(seconds, 2) for speaker, seconds in speaker_seconds.items() if speaker},
        removed=dict(sum((survey.removed for survey in surveys.values()), Counter()).most_common()),
        unheard=len(nonempty) - len(decoded),
        suspects=suspects,
        markup=dict(sum((survey.markup for survey in surveys.values()), Counter()).most_common()),
    )


def _check_drafts(drafts: Iterable[Utterance]) -> Iterator[Problem]:
    for path, count in Counter(draft.location.path for draft in drafts).items():
        lines = "1 line is an unchanged machine draft" if count == 1 else f"{count} lines are unchanged machine drafts"
        message = f"{lines}, so left out; correct each, mark it as checked, or pass --checked"
        yield create_problem("draft", SourceLocation(path), message)


def _check_overlap(utterances: Iterable[Utterance]) -> Iterator[Problem]:
    for utterance in utterances:
        if utterance.is_overlapped:
            message = f"another speaker overlaps it for {utterance.overlap_seconds:.1f} s, so it is not trained on"
            yield create_problem("overlap", utterance.location, message)


def _find_suspects(
    model: TranscriptRanker, corpora: Mapping[str, Sequence[Utterance]], decodable: Container[Recording]
) -> tuple[UtteranceError, ...]:
    """Rank the utterances whose audio is in `decodable`, and whose transcript the model can be scored against."""
    scorable = {}
    for label, corpus in corpora.items():
        # The model itself refuses a language that it lacks.
        rule = model.get_orthography(label) if label in model.languages else Orthography()
        scorable[label] = [
            utterance
            for utterance in corpus
            if utterance.audio in decodable and not rule.parse(utterance.text).skip_reason
        ]
    return model.find_suspect_transcripts(scorable, SUSPECT_COUNT)


def _sum_speaker_seconds(surveys: Iterable[TranscriptSurvey], durations: Mapping[Recording, float]) -> dict[str, float]:
    """Return the seconds of each speaker, longest first. The key of unnamed speakers is `""`."""
    utterances = [
        replace(utterance, speaker=transcript.speaker) if transcript.speaker and not utterance.speaker else utterance
        for survey in surveys
        for utterance, transcript in zip(survey.utterances, survey.transcripts, strict=True)
    ]
    speaker_seconds: dict[str, float] = defaultdict(float)
    for utterance in unify_speakers(utterances):
        speaker_seconds[utterance.speaker] += durations.get(utterance.audio, 0)
    return dict(sorted(speaker_seconds.items(), key=lambda item: -item[1]))


class _DurationChecker:
    """Validates clips against their files' headers, reading each header once."""

    def __init__(self) -> None:
        # The duration in seconds of each readable clip checked so far.
        self.durations: dict[Recording, float] = {}
        self._info_cache: dict[Recording, AudioInfo | AudioError] = {}

    def check_durations(self, utterances: Sequence[Utterance], transcripts: Sequence[ParsedText]) -> Iterator[Problem]:
        """Yield the problems of one language's utterances, and add their durations to `durations`."""
        valid_clips = []
        for utterance, transcript in zip(utterances, transcripts, strict=True):
            audio, location = utterance.audio, utterance.location
            info = self._read_info(replace(audio, start=0.0, end=None))
            if isinstance(info, AudioError):
                yield create_problem("unreadable", location, str(info))
                continue
            end = info.seconds if audio.end is None else audio.end
            seconds = self.durations[audio] = max(0.0, min(end, info.seconds) - audio.start)
            if info.truncated and end >= info.seconds:
                yield create_problem("truncated", location, f"{audio} is truncated after {info.seconds:.1f} s")
            elif end > info.seconds + 0.5:
                yield create_problem("times", location, f"the end is {end:g} s, but {audio} lasts {info.seconds:.1f} s")
            elif seconds < 0.1:
                yield create_problem("silent", location, f"{audio} is empty or shorter than 0.1 s")
            elif not transcript.skip_reason:
                valid_clips.append((location, len(transcript.tokens), seconds))
        yield from _check_speaking_rates(valid_clips)

    def _read_info(self, recording: Recording) -> AudioInfo | AudioError:
        if recording not in self._info_cache:
            try:
                self._info_cache[recording] = recording.read_info()
            except AudioError as error:
                self._info_cache[recording] = error
        return self._info_cache[recording]


def _check_speaking_rates(clips: Sequence[tuple[SourceLocation, int, float]]) -> Iterator[Problem]:
    """Yield a problem for each `(location, token_count, seconds)` whose tokens per second are an outlier."""
    if not clips:
        return
    rates = [token_count / seconds for _, token_count, seconds in clips]
    median_rate = median([rate for rate in rates if rate <= MAX_TOKENS_PER_SECOND] or rates)
    for (location, token_count, seconds), rate in zip(clips, rates, strict=True):
        # The lower bound allows for 2 s of silence in any clip.
        is_slow = token_count < median_rate / MAX_RATE_RATIO * (seconds - 2)
        if rate > MAX_TOKENS_PER_SECOND:
            comparison = f"speech has at most {MAX_TOKENS_PER_SECOND}"
        elif is_slow or rate > MAX_RATE_RATIO * median_rate:
            comparison = f"the median of the corpus is {median_rate:.1f}"
        else:
            continue
        message = f"{token_count} letters in {seconds:.1f} s is {rate:.1f} per second, but {comparison}"
        yield create_problem("misfit", location, f"{message}; check the times and the transcript")


def _sample_recordings(durations: dict[Recording, float]) -> list[Recording]:
    """Return a seeded random sample of about `MAX_DECODED_CLIPS` and `MAX_DECODED_SECONDS` at most, in input order."""
    recordings = list(durations)
    fraction = min(MAX_DECODED_CLIPS / max(len(recordings), 1), MAX_DECODED_SECONDS / max(sum(durations.values()), 1))
    if fraction >= 1:
        return recordings
    indices = random.Random(0).sample(range(len(recordings)), math.ceil(fraction * len(recordings)))
    return [recordings[index] for index in sorted(indices)]


def _check_signal(recording: Recording, location: SourceLocation) -> Problem | None:
    """Decode `recording`, and return a problem if it is corrupt, silent or clipped."""
    sample_count = clipped_count = 0
    peak = 0.0
    try:
        for block in filter(len, recording.iter_blocks()):
            sample_count += len(block)
            clipped_count += int(np.count_nonzero(np.abs(block) >= CLIPPING_AMPLITUDE))
            peak = max(peak, float(np.ptp(block)) / 2)
    except AudioError as error:
        return create_problem("unreadable", location, str(error))
    if peak < SILENCE_AMPLITUDE and sample_count >= SAMPLE_RATE // 10:
        return create_problem("silent", location, f"{recording} is silent in this interval")
    if clipped_count > MAX_CLIPPED_FRACTION * sample_count:
        message = f"{clipped_count / sample_count:.1%} of the samples of {recording} are at full scale"
        return create_problem("clipped", location, message)
    return None
