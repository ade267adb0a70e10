"""CTC forced alignment: word and letter timestamps for a known transcript, in a recording of any length."""

import logging
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from newtongue.audio.vad import find_audible_regions
from newtongue.errors import DataError
from newtongue.inference.alignment_search import LineLabels, LinePath, compute_skip_cost, search_lines
from newtongue.inference.batching import AudioChunk, AudioSource, group_by_recording, map_chunks
from newtongue.inference.emissions import LETTER_GAP, SENTENCE_GAP, UNKNOWN_TOKEN, WORD_GAP, Emissions
from newtongue.inference.recognizer import Recognizer
from newtongue.modules.packing import PackedBatch
from newtongue.text.units import split_units
from newtongue.transcript import AlignedWord, Segment, Transcript, Word

logger = logging.getLogger(__name__)

SENTENCE_END_CHARACTERS = tuple(".!?…。！？।።؟။។།")
# A transcript is refused unless the lines that were found are this fraction of it, or of the recording's speech.
MIN_COVERAGE = 0.4
# With fewer tokens, a wrong transcript cannot be told from a badly recognized one.
MIN_TOKENS_TO_REFUSE = 20
# The cues' own times are used if their gain is at least this fraction of the gain without them.
MIN_CUE_GAIN_FRACTION = 0.9
MAX_LISTED_LINES = 10

# `(start, end, text)`, with times in seconds.
type Cue = tuple[float, float, str]


@dataclass(frozen=True)
class _Line:
    """A line without its markup. Each of `words` is `(text, start, end)`, and corresponds to `tokens[start:end]`."""

    number: int
    text: str
    words: list[tuple[str, int, int]]
    tokens: list[str]
    labels: LineLabels

    @property
    def known_letter_count(self) -> int:
        return int(np.count_nonzero(self.labels.labels != UNKNOWN_TOKEN)) - self.tokens.count(" ")


def align(recognizer: Recognizer, source: AudioSource, text: str | Sequence[Cue], force: bool = True) -> Transcript:
    """Return a transcript with one segment per line of `text`, or per cue.

    Without `force`, lines that are not in the recording are logged and left out, and `DataError` is raised if the
    transcript as a whole does not match.
    """
    texts = text.splitlines() if isinstance(text, str) else [cue_text for _, _, cue_text in text]
    lines = list(_tokenize_lines(texts, recognizer))
    if not lines:
        raise DataError("the transcript has no letters to align")
    emissions, end_seconds = _compute_emissions(recognizer, source, lines)
    skip_cost, token_count = compute_skip_cost(emissions), sum(len(line.tokens) for line in lines)
    must_place_all = force or token_count < MIN_TOKENS_TO_REFUSE
    paths = search_lines(emissions, [line.labels for line in lines], skip_cost, not must_place_all)
    is_complete = all(paths)
    if not must_place_all:
        paths = [path if path and path.gain > 0 else None for path in paths]
    if not isinstance(text, str):
        cue_paths = [
            _search_cue(emissions, line, text[line.number - 1], skip_cost, recognizer.frame_seconds) for line in lines
        ]
        if _are_cue_times_right(cue_paths, paths) and (all(cue_paths) or not force):
            paths, is_complete = cue_paths, all(cue_paths)
        elif any(paths):
            logger.warning("%s: the transcript's times do not fit the speech, so only its text was used", source)

    coverage = 1.0 if force else _measure_coverage(emissions, lines, paths)
    if (must_place_all and not is_complete) or (coverage < MIN_COVERAGE and token_count > emissions.frame_count):
        raise DataError(f"{source}: the transcript is longer than the speech; check that the two files match")
    if coverage < MIN_COVERAGE:
        message = f"{source}: only {coverage:.0%} of the transcript matches the speech as {recognizer.language}"
        if not must_place_all:
            raise DataError(f"{message}; check the two files and --language, or pass --force to align it anyway")
        logger.warning("%s, so its times may be wrong", message)
    _log_missing_lines(source, lines, paths)
    segments = [_create_segment(line, path, recognizer) for line, path in zip(lines, paths, strict=True) if path]
    segments.sort(key=lambda segment: segment.start)
    return Transcript.from_segments(str(source), segments, end_seconds, recognizer.language)


def _tokenize_lines(texts: Sequence[str], recognizer: Recognizer) -> Iterator[_Line]:
    """Yield the lines that have tokens, with a space token between words if the vocabulary has one."""
    orthography, vocabulary = recognizer.orthography, recognizer.model.vocabulary
    token_ids = {token.lower(): token_id for token_id, token in enumerate(vocabulary.tokens)}
    token_ids |= {token: token_id for token_id, token in enumerate(vocabulary.tokens)}
    # Markup is not spoken, even if the language was trained with a rule that kept it.
    markup_rule = replace(orthography, version=2).fit(texts) if orthography.version == 1 else orthography
    for number, raw_text in enumerate(texts, 1):
        parts = markup_rule.remove_markup(unicodedata.normalize("NFC", raw_text)).split()
        words: list[tuple[str, int, int]] = []
        tokens: list[str] = []
        gaps: dict[int, int] = {}
        for part in parts:
            for unit_index, unit in enumerate(split_units(part)):
                if unit_tokens := orthography.tokenize(unit):
                    if " " in token_ids and tokens and unit_index == 0:
                        tokens.append(" ")
                    words.append((unit, len(tokens), len(tokens) + len(unit_tokens)))
                    gaps.setdefault(len(tokens), WORD_GAP)
                    tokens += unit_tokens
                gaps[len(tokens)] = SENTENCE_GAP if unit.endswith(SENTENCE_END_CHARACTERS) else WORD_GAP
        if words:
            gaps[0] = SENTENCE_GAP
            labels = np.array([token_ids.get(token, UNKNOWN_TOKEN) for token in tokens], np.int32)
            blank_labels = np.array([gaps.get(index, LETTER_GAP) for index in range(len(tokens))], np.int32)
            yield _Line(number, " ".join(parts), words, tokens, LineLabels(labels, blank_labels))


def _compute_emissions(recognizer: Recognizer, source: AudioSource, lines: list[_Line]) -> tuple[Emissions, float]:
    """Return the emissions of the speech in `source`, and the time of its end."""
    model = recognizer.model
    letters, labels = model.vocabulary.tokens, np.concatenate([line.labels.labels for line in lines])
    # Smoothed, because a short transcript has few distinct letters.
    counts = np.bincount(labels[labels >= 0], minlength=len(letters)) + np.array(list(map(bool, letters))) / 4
    frequencies = (counts / counts.sum()).astype(np.float32)

    def score_batch(chunks: list[AudioChunk], batch: PackedBatch) -> Iterator[Emissions]:
        for chunk, logits in zip(chunks, model.compute_logits(batch), strict=True):
            times = chunk.start + recognizer.frame_seconds * np.arange(len(logits))
            yield Emissions.from_logits(logits, times, letters, frequencies)

    # A word in a region that voice activity detection missed would displace its neighbors.
    items = map_chunks([source], recognizer.chunk_seconds, model.backbone, score_batch, find_audible_regions)
    (recording,) = group_by_recording(items, None)
    if not recording.results:
        raise DataError(f"{source}: the transcript is longer than the speech, as the recording has none")
    return Emissions.concatenate(recording.results), recording.end_seconds


def _search_cue(emissions: Emissions, line: _Line, cue: Cue, skip_cost: float, frame_seconds: float) -> LinePath | None:
    """Return the path of `line` through the frames that lie wholly within the cue."""
    start, stop = np.searchsorted(emissions.times, [cue[0] - 1e-6, cue[1] - frame_seconds + 1e-6]).tolist()
    return search_lines(emissions.slice_frames(start, stop), [line.labels], skip_cost, False)[0]


def _are_cue_times_right(cue_paths: Sequence[LinePath | None], free_paths: Sequence[LinePath | None]) -> bool:
    """Compare the gains within the cues to those of the search that ignores their times."""
    total_cue_gain = total_free_gain = 0.0
    for cue, free in zip(cue_paths, free_paths, strict=True):
        cue_gain, free_gain = (max(path.gain, 0) if path else 0 for path in (cue, free))
        # A line that matches in two separate intervals was spoken twice, which is no evidence against its cue.
        if cue and free and cue_gain and (cue.starts[0] > free.starts[-1] or free.starts[0] > cue.starts[-1]):
            free_gain = cue_gain
        total_cue_gain, total_free_gain = total_cue_gain + cue_gain, total_free_gain + free_gain
    return total_cue_gain >= MIN_CUE_GAIN_FRACTION * total_free_gain


def _measure_coverage(emissions: Emissions, lines: Sequence[_Line], paths: Sequence[LinePath | None]) -> float:
    """Return the letters that match, as a fraction of the transcript or of the speech, whichever is shorter."""
    pairs = zip(lines, paths, strict=True)
    matched_count = sum(line.known_letter_count for line, path in pairs if path and path.gain > 0)
    decoded_count = np.count_nonzero(np.diff(emissions.labels[:, 0], prepend=0)[emissions.mismatch_costs > 0])
    letter_count = sum(len(line.tokens) - line.tokens.count(" ") for line in lines)
    return float(matched_count / min(letter_count, max(int(decoded_count), 5 * MIN_TOKENS_TO_REFUSE)))


def _log_missing_lines(source: AudioSource, lines: Sequence[_Line], paths: Sequence[LinePath | None]) -> None:
    if missing := [line for line, path in zip(lines, paths, strict=True) if not path]:
        listing = "".join(f"\n  {line.number}: {line.text[:60]}" for line in missing[:MAX_LISTED_LINES])
        message = "%s: left out %d of %d lines that were not found in the speech; --force aligns every line:%s%s"
        logger.warning(
            message, source, len(missing), len(lines), listing, "\n  ..." * (len(missing) > MAX_LISTED_LINES)
        )


def _create_segment(line: _Line, path: LinePath, recognizer: Recognizer) -> Segment:
    timings = np.stack([path.starts, path.last_starts + recognizer.frame_seconds, np.exp(path.log_probs)], 1)
    letters = tuple(Word(token, *timing) for token, timing in zip(line.tokens, timings.round(3).tolist(), strict=True))
    words = tuple(_create_word(text, letters[start:end]) for text, start, end in line.words)
    return Segment(words[0].start, words[-1].end, line.text, recognizer.language, words)


def _create_word(text: str, letters: tuple[Word, ...]) -> AlignedWord:
    return AlignedWord(text, letters[0].start, letters[-1].end, min(letter.confidence for letter in letters), letters)
