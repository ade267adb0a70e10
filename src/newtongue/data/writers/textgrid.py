"""Praat TextGrid files, in the long text format."""

from collections.abc import Sequence
from typing import Any

from praatio.utilities import textgrid_io

from newtongue.data.intervals import IntervalIndex
from newtongue.data.readers.annotations import AnnotationFile, Span
from newtongue.data.readers.textgrid import INTERVAL_TIER, parse_textgrid
from newtongue.data.readers.trigraphs import escape_trigraphs
from newtongue.data.tier_names import get_tier_name
from newtongue.data.writers.tiers import TierUpdate, create_tier_spans, list_unrecorded_drafts


def render_textgrid(updates: Sequence[TierUpdate], end: float) -> str:
    """Return a new TextGrid that lasts at least until `end` seconds."""
    return _render_with_tiers({"xmin": 0, "xmax": end, "tiers": []}, updates, None)


def extend_textgrid(document: AnnotationFile, updates: Sequence[TierUpdate]) -> str:
    """Return the contents of the TextGrid of `document`, with `updates` applied."""
    return _render_with_tiers(parse_textgrid(document.path), updates, document)


def _render_with_tiers(grid: dict[str, Any], updates: Sequence[TierUpdate], document: AnnotationFile | None) -> str:
    for update in updates:
        spans_by_role = create_tier_spans(update, document)
        replaced = IntervalIndex(spans_by_role["utterance"])
        for role, spans in spans_by_role.items():
            tier = _get_or_add_tier(grid, get_tier_name(update.name, role))
            entries = [*tier["entries"], *(list_unrecorded_drafts(document, update.name) if role == "draft" else ())]
            kept = [Span(*entry) for entry in entries if entry[2] and not update.clears_tier]
            kept = [span for span in kept if not replaced.find_overlapping(span)]
            added = [span._replace(text=escape_trigraphs(span.text)) for span in spans]
            tier["entries"] = sorted(span[:3] for span in kept + added)
    times = [time for tier in grid["tiers"] for entry in tier["entries"] for time in entry[:-1]]
    start = min([grid["xmin"], *times])
    end = max(grid["xmax"], start + 0.001, *times)
    grid["tiers"] = [tier | {"xmin": start, "xmax": end} for tier in grid["tiers"]]
    return textgrid_io.getTextgridAsStr(grid, "long_textgrid", True, start, end, None)


def _get_or_add_tier(grid: dict[str, Any], name: str) -> dict[str, Any]:
    for tier in grid["tiers"]:
        if tier["name"] == name and tier["class"] == INTERVAL_TIER:
            return tier
    grid["tiers"].append({"class": INTERVAL_TIER, "name": name, "entries": []})
    return grid["tiers"][-1]
