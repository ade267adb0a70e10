"""The record of machine drafts, which tells an unchanged draft from a line that a person has edited.

A record stores fingerprints and no text, so a name that is redacted from a transcript does not remain in its file.
"""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from newtongue.data.intervals import Interval, IntervalIndex, has_same_times

# The name of the EAF header property, and the first words of the WebVTT note, that hold a serialized record.
RECORD_NAME = "newtongue drafts"
FINGERPRINT_PATTERN = re.compile(r"\d{1,9}:[0-9a-f]{10}")
ENTRY_PATTERN = re.compile(rf"(\d{{1,12}})-(\d{{1,12}})=({FINGERPRINT_PATTERN.pattern})")


class Draft(NamedTuple):
    """One drafted line. Times are in seconds."""

    start: float
    end: float
    fingerprint: str


def compute_fingerprint(text: str, is_also_manual: bool = False) -> str:
    """Return `length:digest`, ignoring what an editor may change by itself: Unicode form and the kind of whitespace.

    `is_also_manual` gives a distinct digest, for a draft that equals a person's earlier line on another tier.
    """
    text = _canonicalize_text(text)
    digest = hashlib.blake2s(text.encode(errors="replace"), digest_size=5, salt=b"manual" * is_also_manual)
    return f"{len(text)}:{digest.hexdigest()}"


def has_same_characters(text: str, parts: Iterable[str]) -> bool:
    """Return whether `text` is the concatenation of `parts`, ignoring whitespace."""
    return _canonicalize_text(text).replace(" ", "") == _canonicalize_text("".join(parts)).replace(" ", "")


def format_drafts(drafts: Iterable[Draft]) -> str:
    """Serialize `drafts` as `start-end=fingerprint` entries on one line, with times in milliseconds."""
    return " ".join(f"{max(0, round(1000 * start))}-{round(1000 * end)}={value}" for start, end, value in drafts)


def parse_drafts(text: str) -> list[Draft]:
    """Return the entries that `format_drafts` wrote anywhere in `text`."""
    return [Draft(int(start) / 1000, int(end) / 1000, value) for start, end, value in ENTRY_PATTERN.findall(text)]


class DraftRecord:
    """The drafts of one file."""

    def __init__(self, drafts: Iterable[Draft]) -> None:
        drafts = list(drafts)
        self._index = IntervalIndex(drafts)
        self._fingerprints = {draft.fingerprint for draft in drafts}

    def is_unchanged(self, interval: Interval, text: str, is_draft_tier: bool) -> bool:
        """Return whether `text` is a draft that overlaps `interval`, or several consecutive drafts merged.

        On a tier that was written as a draft, the lines may have been shifted, so a draft at any time matches,
        unless the line still has the times of another draft.
        """
        fingerprints = {compute_fingerprint(text), compute_fingerprint(text, is_also_manual=is_draft_tier)}
        drafts = self._index.find_overlapping(interval)
        if any(draft.fingerprint in fingerprints for draft in drafts) or _is_concatenation(text, drafts):
            return True
        is_shifted = is_draft_tier and not any(has_same_times(draft, interval) for draft in drafts)
        return is_shifted and not fingerprints.isdisjoint(self._fingerprints)


def _is_concatenation(text: str, drafts: list[Draft]) -> bool:
    remainder = _canonicalize_text(text)
    for draft in drafts:
        length = int(draft.fingerprint.partition(":")[0])
        if compute_fingerprint(remainder[:length]) == draft.fingerprint:
            remainder = remainder[length:].lstrip()
    return not remainder


def _canonicalize_text(text: str) -> str:
    # The subtitle writers insert U+2060 to disable markup.
    return " ".join(unicodedata.normalize("NFC", text.replace("\u2060", "")).split())
