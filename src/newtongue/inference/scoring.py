"""Transcription of a corpus for comparison with its reference transcripts."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from newtongue.data import Utterance
from newtongue.errors import DataError
from newtongue.filesystem import write_atomically
from newtongue.inference.evaluation import TranscriptPair, compute_detailed_score
from newtongue.inference.recognizer import Recognizer
from newtongue.results import DetailedScore

logger = logging.getLogger(__name__)

HYPOTHESES_PREFIX = b'{"cer":'


def score_utterances(
    recognizer: Recognizer, label: str, utterances: Sequence[Utterance], unseen: Sequence[Utterance] | None
) -> tuple[DetailedScore, list[TranscriptPair]]:
    """Score `unseen`, the `utterances` that were not trained on, or all of them if that is unknown."""
    pairs = transcribe_pairs(recognizer, label, unseen or utterances)
    excluded_count = None if unseen is None else len(utterances) - len(unseen)
    return replace(compute_detailed_score(pairs), excluded=excluded_count), pairs


def check_hypotheses_path(path: Path) -> None:
    """Raise `DataError` before the work is done, if `write_hypotheses` would fail or destroy another kind of file."""
    if not path.parent.is_dir():
        raise DataError(f"--hypotheses {path}: {path.parent} is not a directory")
    if path.exists() and not (path.is_file() and _read_prefix(path) == HYPOTHESES_PREFIX):
        raise DataError(f"--hypotheses {path} exists, and does not hold hypotheses; choose another name")


def write_hypotheses(path: Path, pairs: Mapping[str, Sequence[TranscriptPair]]) -> None:
    """Write a JSON line for each of the `pairs`, which are by language."""
    records = [
        {"cer": pair.cer, "language": label, **pair._asdict()} for label, group in pairs.items() for pair in group
    ]
    write_atomically(path, msgspec.json.Encoder().encode_lines(records))


def transcribe_pairs(recognizer: Recognizer, label: str, utterances: Sequence[Utterance]) -> list[TranscriptPair]:
    """Return a pair for each utterance that has a complete transcript, and log the count of the others."""
    orthography = recognizer.orthography
    references = [(utterance, orthography.parse(utterance.text)) for utterance in utterances]
    scored = [(utterance, reference) for utterance, reference in references if not reference.skip_reason]
    if incomplete_count := sum(bool(reference.untranscribed) for _, reference in references):
        logger.warning("%s: skipped %d recordings with speech marked as unintelligible", label, incomplete_count)
    if not scored:
        raise DataError(f"{label}: none of the recordings has a transcript to score against")
    if empty_count := len(utterances) - len(scored) - incomplete_count:
        logger.warning("%s: skipped %d recordings with no transcript", label, empty_count)
    transcripts = replace(recognizer, force_language=True).transcribe([utterance.audio for utterance, _ in scored])
    return [
        TranscriptPair(
            reference.text,
            orthography.normalize(transcript.text),
            utterance.origin,
            utterance.speaker or reference.speaker,
        )
        for (utterance, reference), transcript in zip(scored, transcripts, strict=True)
    ]


def _read_prefix(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(HYPOTHESES_PREFIX))
