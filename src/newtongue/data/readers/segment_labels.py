"""The labels that Praat's silence and speech detection put on intervals."""

import logging
from dataclasses import replace

from newtongue.data.readers.annotations import AnnotationFile, Tier
from newtongue.data.readers.tier_selection import WORD_TIER_PATTERN

logger = logging.getLogger(__name__)

SILENCE_LABELS = {"silent", "non-speech", "nonspeech"}


def remove_segment_labels(document: AnnotationFile) -> AnnotationFile:
    """Return `document` without its silent intervals, and with the intervals labelled as speech made empty."""
    tiers = [_remove_labels(tier) for tier in document.tiers]
    text_counts = [sum(len(tier.transcribed_spans) for tier in group) for group in (document.tiers, tiers)]
    if label_count := text_counts[0] - text_counts[1]:
        logger.info(
            "%s: %d labels such as silent and sounding mark segments, and are not text", document.path, label_count
        )
    return replace(document, tiers=tiers)


def _remove_labels(tier: Tier) -> Tier:
    # On a word tier, these are English words.
    if tier.has_name_word(WORD_TIER_PATTERN):
        return tier
    spans = [span for span in tier.spans if span.text.lower() not in SILENCE_LABELS]
    speech_labels = ("sounding", "speech") if len(spans) < len(tier.spans) else ("sounding",)
    return replace(
        tier, spans=[span._replace(text="") if span.text.lower() in speech_labels else span for span in spans]
    )
