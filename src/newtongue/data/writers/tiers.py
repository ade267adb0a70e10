"""The contents of the utterance tier and its companions, which the ELAN and TextGrid writers share."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count

from newtongue.data.drafts import Draft, compute_fingerprint
from newtongue.data.intervals import IntervalIndex
from newtongue.data.readers.annotations import AnnotationFile, Span
from newtongue.data.tier_names import ADDED_TIER_PREFIX, TierRole
from newtongue.data.writers.lines import Line

CHECK_MARK = "ok"
# ELAN's resolution is 1 ms, so a shorter interval could round to zero length.
MIN_INTERVAL_SECONDS = 0.001


@dataclass(frozen=True)
class TierUpdate:
    """Lines for the utterance tier `name`, which is created if necessary. Times are from the file's time origin.

    A line replaces the annotation that has its times. With `clears_tier`, all other annotations are removed.
    """

    name: str
    speaker: str
    lines: Sequence[Line]
    clears_tier: bool = False


def group_by_speaker(lines: Sequence[Line], document: AnnotationFile | None = None) -> list[TierUpdate]:
    """Return the updates that make `lines` the contents of a new file, or of the tiers that `document` has of ours."""
    tiers = [tier for tier in document.tiers if tier.role == "utterance"] if document else []
    updates = {tier.name: TierUpdate(tier.name, tier.speaker, (), clears_tier=True) for tier in tiers}
    for speaker in dict.fromkeys(line.speaker for line in lines) or ([] if tiers else [""]):
        new_name = f"{ADDED_TIER_PREFIX if document else 'utterance'}{f'@{speaker}' if speaker else ''}"
        name = next((tier.name for tier in tiers if tier.speaker == speaker), None) or make_unique_name(
            new_name, updates
        )
        updates[name] = TierUpdate(name, speaker, [line for line in lines if line.speaker == speaker], clears_tier=True)
    return list(updates.values())


def make_unique_name(name: str, names: Container[str]) -> str:
    """Return `name`, or if it is in `names`, the name with a number before its `@speaker` suffix."""
    stem, separator, speaker = name.partition("@")
    numbered = (f"{stem} {number}{separator}{speaker}" for number in count(2))
    return next(candidate for candidate in chain([name], numbered) if candidate not in names)


def create_tier_spans(update: TierUpdate, document: AnnotationFile | None) -> dict[TierRole, list[Span]]:
    """Return the new annotations by role. The `checked` tier has one per utterance, and is empty for a draft."""
    lines = list(_remove_overlaps(update.lines))
    words = [word for line in lines for word in line.segment.words]
    utterances = [Span(line.segment.start, line.segment.end, line.segment.text) for line in lines]
    manual_tiers = [tier for tier in document.tiers if not tier.role] if document else []
    manual_spans = IntervalIndex(span for tier in manual_tiers for span in tier.spans if not span.is_draft)

    def create_draft_span(span: Span) -> Span:
        # A person's earlier transcript must not count as a draft because the model agrees with it.
        others = (compute_fingerprint(other.text) for other in manual_spans.find_overlapping(span))
        is_also_manual = compute_fingerprint(span.text) in others
        return span._replace(text=compute_fingerprint(span.text, is_also_manual))

    pairs = list(zip(utterances, lines, strict=True))
    return {
        "utterance": utterances,
        "word": [Span(word.start, word.end, word.word) for word in words],
        "confidence": [Span(word.start, word.end, f"{word.confidence:.2f}") for word in words],
        "checked": [span._replace(text=CHECK_MARK if line.is_checked else "") for span, line in pairs],
        "draft": [create_draft_span(span) for span, line in pairs if not line.is_checked],
    }


def list_unrecorded_drafts(document: AnnotationFile | None, tier_name: str | None = None) -> list[Draft]:
    """Return the drafts that only the word tier identifies, so that the copy's new record includes them."""
    if document is None or document.drafts is not None:
        return []
    tiers = (tier for tier in document.tiers if tier.role in (None, "utterance") and tier_name in (None, tier.name))
    spans = (span for tier in tiers for span in tier.spans if span.is_draft)
    return [Draft(span.start, span.end, compute_fingerprint(span.text)) for span in spans]


def _remove_overlaps(lines: Sequence[Line]) -> Iterator[Line]:
    """Trim `lines` to the formats' constraints: no overlap within a tier, and words inside their utterance."""
    previous_end = -math.inf
    for line in sorted(lines, key=lambda line: line.segment.start):
        segment = line.segment
        start = cursor = max(previous_end, segment.start)
        words = []
        for word in segment.words:
            word_start, word_end = max(cursor, word.start), min(segment.end, word.end)
            if word_end - word_start > MIN_INTERVAL_SECONDS:
                words.append(replace(word, start=word_start, end=word_end))
                cursor = word_end
        if segment.end - start > MIN_INTERVAL_SECONDS:
            yield line._replace(segment=replace(segment, start=start, words=tuple(words)))
            previous_end = segment.end
