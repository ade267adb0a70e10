"""Error analysis: confidence intervals, per-speaker scores, confusions and the worst utterances."""

import heapq
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from newtongue.data import Utterance
from newtongue.errors import DataError
from newtongue.inference.snapshot import ModelSnapshot
from newtongue.metrics import compute_score, count_edits
from newtongue.results import DetailedScore, UtteranceError
from newtongue.storage.identity import ClipIndex, SourceResolver, fill_fingerprints, read_fingerprint
from newtongue.storage.replay import ClipRecord, read_replay_set

logger = logging.getLogger(__name__)

BOOTSTRAP_RESAMPLES = 1000
WORST_UTTERANCE_COUNT = 5
# Diacritics above a letter that orthographies use for tone, and tone letters. Excludes dots below and tildes.
TONE_MARKS = re.compile("[\u0300-\u0302\u0304\u030b-\u030d\u030f\u1dc4-\u1dc9˥-˩⁰¹²³⁴-⁹]")


class TranscriptPair(NamedTuple):
    """An utterance's reference and hypothesis, both normalized."""

    reference: str
    hypothesis: str
    origin: str = ""
    speaker: str = ""

    @property
    def cer(self) -> float:
        return Levenshtein.distance(self.reference, self.hypothesis) / len(self.reference)


def exclude_trained_utterances(
    snapshot: ModelSnapshot, label: str, utterances: Sequence[Utterance]
) -> list[Utterance] | None:
    """Return the `utterances` that the language has not trained or validated on, or `None` if that is unknown."""
    records = read_replay_set(snapshot.store.get_replay_directory(snapshot.state, label)).records
    if not records:
        logger.warning("%s: the model has no record of its training clips, so any of them are scored too", label)
        return None
    index, resolver = ClipIndex(fill_fingerprints(records)), SourceResolver()

    def is_trained(utterance: Utterance) -> bool:
        if index.find_matches(ClipRecord(source=resolver.get_source(utterance.audio))):
            return True
        return bool(index.find_matches(ClipRecord(fingerprint=read_fingerprint(utterance.audio))))

    remaining = [utterance for utterance in utterances if not is_trained(utterance)]
    if not remaining:
        raise DataError(
            f"{label}: the model trained or validated on all {len(utterances)} clips, so their score would not predict "
            "its accuracy; give other recordings, or add --include-trained to score them anyway"
        )
    return remaining


def compute_detailed_score(pairs: Sequence[TranscriptPair]) -> DetailedScore:
    overall_score = compute_score(pair[:2] for pair in pairs)
    toneless_score = compute_score((_strip_tones(pair.reference), _strip_tones(pair.hypothesis)) for pair in pairs)
    cer_interval, wer_interval = _bootstrap_intervals(pairs)
    pairs_by_speaker = defaultdict(list)
    for pair in pairs:
        pairs_by_speaker[pair.speaker].append(pair[:2])
    return DetailedScore(
        **vars(overall_score),
        cer_interval=cer_interval,
        wer_interval=wer_interval,
        cer_without_tones=toneless_score.cer,
        speakers={speaker: compute_score(group) for speaker, group in pairs_by_speaker.items() if speaker},
        worst=find_worst_utterances(pairs, WORST_UTTERANCE_COUNT),
    )


def find_worst_utterances(pairs: Iterable[TranscriptPair], count: int) -> tuple[UtteranceError, ...]:
    """Return up to `count` utterances that have errors, highest CER first."""
    return tuple(
        UtteranceError(pair.origin, pair.cer, pair.reference, pair.hypothesis, _format_diff(pair))
        for pair in heapq.nlargest(count, pairs, key=lambda pair: pair.cer)
        if pair.cer > 0
    )


def count_confusions(pairs: Iterable[TranscriptPair]) -> Counter[tuple[str, str]]:
    """Count the edits by `(reference character, hypothesis character)`. An insertion or deletion has "" on one side."""
    return Counter(
        (
            "" if edit.tag == "insert" else pair.reference[edit.src_pos],
            "" if edit.tag == "delete" else pair.hypothesis[edit.dest_pos],
        )
        for pair in pairs
        for edit in Levenshtein.editops(pair.reference, pair.hypothesis)
    )


def _bootstrap_intervals(pairs: Sequence[TranscriptPair]) -> list[tuple[float, float]]:
    """Return the 95% percentile intervals of CER and WER, from resampling utterances with replacement."""
    counts, generator = np.array([count_edits(*pair[:2]) for pair in pairs], float), np.random.default_rng(0)
    resamples = (generator.integers(len(pairs), size=len(pairs)) for _ in range(BOOTSTRAP_RESAMPLES))
    totals = np.array([np.bincount(indices, minlength=len(pairs)) @ counts for indices in resamples])
    error_rates = totals[:, ::2] / totals[:, 1::2]
    return [(low, high) for low, high in np.percentile(error_rates, (2.5, 97.5), axis=0).T.tolist()]


def _strip_tones(text: str) -> str:
    return unicodedata.normalize("NFC", TONE_MARKS.sub("", unicodedata.normalize("NFD", text)))


def _format_diff(pair: TranscriptPair) -> str:
    """Return the reference with `[reference→hypothesis]` at each run of adjacent edits."""
    segments: list[list[str]] = []
    for tag, *bounds in Levenshtein.opcodes(pair.reference, pair.hypothesis).as_list():
        reference, hypothesis = pair.reference[bounds[0] : bounds[1]], pair.hypothesis[bounds[2] : bounds[3]]
        if tag != "equal" and segments and len(segments[-1]) == 2:
            segments[-1] = [segments[-1][0] + reference, segments[-1][1] + hypothesis]
        else:
            segments.append([reference] if tag == "equal" else [reference, hypothesis])
    return "".join(segment[0] if len(segment) == 1 else f"[{segment[0]}→{segment[1]}]" for segment in segments)
