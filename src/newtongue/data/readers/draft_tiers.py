"""Recognition of the tiers that newtongue wrote, and of the lines that are still machine drafts."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from newtongue.data.drafts import FINGERPRINT_PATTERN, Draft, DraftRecord, has_same_characters
from newtongue.data.intervals import IntervalIndex, has_same_times
from newtongue.data.readers.annotations import AnnotationFile, Span, Tier
from newtongue.data.readers.tier_selection import is_transcript_name
from newtongue.data.tier_names import ADDED_TIER_PATTERN, TIER_ROLES, TierRole, get_tier_name

CONFIDENCE_PATTERN = re.compile(r"[01]\.\d\d")


def mark_drafts(document: AnnotationFile) -> AnnotationFile:
    """Return `document` with `Tier.role`, `Tier.source` and `Span.is_draft` set."""
    tiers = _assign_roles(document)
    drafts = document.drafts
    if draft_tiers := [tier for tier in tiers if tier.role == "draft"]:
        spans = (span for tier in draft_tiers for span in tier.spans)
        # Praat concatenates the labels of merged intervals.
        entries = (Draft(*span[:2], value) for span in spans for value in FINGERPRINT_PATTERN.findall(span.text))
        drafts = [*(drafts or ()), *entries]
    if drafts is None and all(tier.role in (None, "checked") for tier in tiers):
        return document
    document = replace(document, tiers=tiers, drafts=drafts)
    tiers = [replace(tier, spans=_mark_spans(document, tier)) for tier in tiers]
    return replace(document, tiers=[_link_to_source(tier, tiers) for tier in tiers])


def _assign_roles(document: AnnotationFile) -> list[Tier]:
    # `utterance` and `word` are also common names of manual tiers, so they count only beside our other tiers.
    patterns = {"confidence": CONFIDENCE_PATTERN, "draft": FINGERPRINT_PATTERN}
    stems = {tier.name: tier.name.partition("@")[0] for tier in document.tiers}
    is_new_file = any(
        (stem == "word" and tier.role) or (stem in patterns and patterns[stem].match(tier.first_text))
        for tier in document.tiers
        for stem in [stems[tier.name]]
    ) or {*stems.values()} >= {*TIER_ROLES}

    def get_role(tier: Tier) -> TierRole | None:
        if match := ADDED_TIER_PATTERN.fullmatch(tier.name):
            return cast("TierRole", match[1] or "utterance")
        if (stem := stems[tier.name]) in TIER_ROLES and is_new_file:
            return stem
        return "checked" if stem.lower() == "checked" else tier.role

    return [replace(tier, role=get_role(tier)) for tier in document.tiers]


def _mark_spans(document: AnnotationFile, tier: Tier) -> list[Span]:
    if tier.role not in (None, "utterance"):
        return [span._replace(is_draft=True) for span in tier.spans]
    # Our `checked` tier applies to its own utterance tier, and a renamed or user-made one to its parent or speaker.
    names = {other.name for other in document.tiers if other.role == "utterance"} - {tier.name}
    foreign_names = {get_tier_name(name, "checked") for name in names}
    marks = IntervalIndex(
        span
        for other in document.tiers
        if other.role == "checked" and other.name not in foreign_names
        if other.parent == tier.name or other.speaker in ("", tier.speaker)
        for span in other.transcribed_spans
    )
    record = DraftRecord(document.drafts or ())
    # Without a record, as in files of version 0.5 and exports from ELAN to Praat, the word tier shows the draft.
    word_tier_name = get_tier_name(tier.name, "word") if tier.role else None
    words = IntervalIndex(
        span
        for other in document.tiers
        if document.drafts is None
        and other.role == "word"
        and (other.name == word_tier_name or other.parent == tier.name)
        for span in other.transcribed_spans
    )

    def is_draft(span: Span) -> bool:
        if not span.text or marks.find_matching(span):
            return False
        if has_same_characters(span.text, (word.text for word in words.find_overlapping(span))):
            return True
        return record.is_unchanged(span, span.text, is_draft_tier=tier.role is not None or len(document.tiers) == 1)

    return [span._replace(is_draft=True) if is_draft(span) else span for span in tier.spans]


def _link_to_source(tier: Tier, tiers: Sequence[Tier]) -> Tier:
    """Return an added utterance tier with the name and speaker of the tier that has the same segment boundaries."""
    if tier.role != "utterance" or not ADDED_TIER_PATTERN.fullmatch(tier.name):
        return tier
    index = IntervalIndex(tier.transcribed_spans)

    def count_matches(spans: list[Span]) -> int:
        return sum(any(has_same_times(span, other) for other in index.find_overlapping(span)) for span in spans)

    def get_score(other: Tier) -> tuple[bool, bool, int]:
        match_count = count_matches(other.spans)
        return match_count > 0, is_transcript_name(other), count_matches(other.untranscribed_spans)

    # An earlier utterance tier is the source in a draft that was filled again by version 0.5.
    earlier_tiers = [other for other in tiers[: tiers.index(tier)] if other.role == "utterance"]
    manual_tiers = [other for other in tiers if other.role is None and other.spans]
    suffix = tier.name.partition("@")[2]
    candidates = [other for other in manual_tiers + earlier_tiers if suffix in ("", other.voice)]
    if not candidates and tier.speaker:
        # `--speakers` divides the segments of a tier that names no speaker among a tier for each speaker.
        unnamed = (other for other in manual_tiers if not other.speaker and is_transcript_name(other))
        source = max((other for other in unnamed if count_matches(other.spans)), key=get_score, default=None)
        return replace(tier, source=source.name) if source else tier
    source = max(candidates, key=get_score, default=None)
    if source is None or not (
        count_matches(source.spans) or (is_transcript_name(source) and source.untranscribed_spans)
    ):
        return tier
    return replace(tier, speaker=source.speaker, source=source.name)
