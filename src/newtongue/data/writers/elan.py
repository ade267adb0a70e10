"""ELAN annotation (EAF) files. A copy is made by editing the XML tree, which preserves unknown elements."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from newtongue.data.drafts import RECORD_NAME, Draft, format_drafts
from newtongue.data.intervals import IntervalIndex
from newtongue.data.readers.annotations import AnnotationFile, Span
from newtongue.data.readers.elan import DRAFTS_PROPERTY_PATH, parse_eaf
from newtongue.data.tier_names import LINGUISTIC_TYPES, TierRole, get_tier_name
from newtongue.data.writers.elan_links import add_media_link, update_media_links
from newtongue.data.writers.lines import INVALID_CHARACTER_PATTERN
from newtongue.data.writers.tiers import TierUpdate, create_tier_spans, list_unrecorded_drafts

SCHEMA_ATTRIBUTES = {
    "{http://www.w3.org/2001/XMLSchema-instance}noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv3.0.xsd"
}
# The order of top-level elements that the EAF schema requires.
TAG_ORDER = ("LICENSE", "HEADER", "TIME_ORDER", "TIER", "LINGUISTIC_TYPE", "LOCALE", "LANGUAGE", "CONSTRAINT")
CONSTRAINT_BY_ROLE: dict[TierRole, str] = {"word": "Included_In", "checked": "Symbolic_Association"}
SLOT_ATTRIBUTES = ("TIME_SLOT_REF1", "TIME_SLOT_REF2")


def render_eaf(updates: Sequence[TierUpdate], media_path: Path, output_directory: Path | None) -> str:
    """Return a new EAF document that links to the recording from `output_directory`, or by file name if None."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    root = Element("ANNOTATION_DOCUMENT", SCHEMA_ATTRIBUTES, AUTHOR="newtongue", DATE=now, FORMAT="3.0", VERSION="3.0")
    add_media_link(SubElement(root, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds"), media_path, output_directory)
    return _EafBuilder(root).render_with_tiers(updates, None)


def extend_eaf(
    document: AnnotationFile,
    updates: Sequence[TierUpdate],
    media_paths: Sequence[Path] = (),
    output_directory: Path | None = None,
) -> str:
    """Return the EAF file of `document` with `updates` applied.

    With an `output_directory`, the links are made valid there, and include the transcribed `media_paths`.
    """
    root = parse_eaf(document.path)
    if output_directory is not None:
        update_media_links(root.findall("HEADER")[0], document.path, media_paths, output_directory)
    return _EafBuilder(root).render_with_tiers(updates, document)


class _EafBuilder:
    """Edits the tiers of an EAF document. New annotation and time slot IDs are above every existing ID."""

    def __init__(self, root: Element) -> None:
        self._root = root
        time_order = root.find("TIME_ORDER")
        self._time_order = SubElement(root, "TIME_ORDER") if time_order is None else time_order
        self._slot_values = {slot.get("TIME_SLOT_ID"): slot.get("TIME_VALUE") for slot in self._time_order}
        self._freed_slot_ids: set[str | None] = set()
        ids = (element.get("ANNOTATION_ID") or element.get("TIME_SLOT_ID") or "" for element in root.iter())
        numbers = (int(match[1]) for value in ids if (match := re.fullmatch(r"(?:a|ts)(\d{1,18})", value)))
        self._id_counter = count(1 + max(numbers, default=0))

    def render_with_tiers(self, updates: Sequence[TierUpdate], document: AnnotationFile | None) -> str:
        root = self._root
        self._declare_types()
        drafts = [*((document and document.drafts) or ()), *list_unrecorded_drafts(document)]
        for update in updates:
            spans_by_role = create_tier_spans(update, document)
            self._apply_update(update, spans_by_role)
            drafts += (Draft(*span[:3]) for span in spans_by_role["draft"])
        self._remove_orphans()
        self._sort_time_slots()
        if (record := root.find(DRAFTS_PROPERTY_PATH)) is None:
            record = SubElement(root.findall("HEADER")[0], "PROPERTY", NAME=RECORD_NAME)
        # ELAN may drop a property that has no value.
        record.text = format_drafts(dict.fromkeys(drafts)) or "none"
        for last_id in root.iterfind("HEADER/PROPERTY[@NAME='lastUsedAnnotationId']"):
            last_id.text = str(next(self._id_counter))
        root[:] = sorted(
            root, key=lambda child: TAG_ORDER.index(child.tag) if child.tag in TAG_ORDER else len(TAG_ORDER)
        )
        ElementTree.indent(root, "    ")
        body = INVALID_CHARACTER_PATTERN.sub("", ElementTree.tostring(root, "unicode"))
        return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'

    def _declare_types(self) -> None:
        declared = {element.get("LINGUISTIC_TYPE_ID") or element.get("STEREOTYPE") for element in self._root}
        for role in ("utterance", "word", "checked"):
            name, constraint = LINGUISTIC_TYPES[role], CONSTRAINT_BY_ROLE.get(role)
            if name not in declared:
                attributes = {"LINGUISTIC_TYPE_ID": name, "TIME_ALIGNABLE": "false" if role == "checked" else "true"}
                SubElement(
                    self._root, "LINGUISTIC_TYPE", attributes | ({"CONSTRAINTS": constraint} if constraint else {})
                )
            if constraint and constraint not in declared:
                SubElement(self._root, "CONSTRAINT", STEREOTYPE=constraint, DESCRIPTION=constraint.replace("_", " "))

    def _apply_update(self, update: TierUpdate, spans_by_role: dict[TierRole, list[Span]]) -> None:
        tiers = {role: self._get_or_add_tier(update, role) for role in LINGUISTIC_TYPES}
        # An utterance keeps its element, as the user's own child tiers may refer to it.
        utterances = {self._get_times(element[0]): element for element in tiers["utterance"]}
        marks = {element[0].get("ANNOTATION_REF"): element[0] for element in tiers["checked"]}
        for span, mark in zip(spans_by_role["utterance"], spans_by_role["checked"], strict=True):
            existing = utterances.pop((round(1000 * span.start), round(1000 * span.end)), None)
            annotation = self._add_aligned_annotation(tiers["utterance"], span) if existing is None else existing[0]
            annotation.findall("ANNOTATION_VALUE")[0].text = span.text
            if (parent_id := annotation.attrib["ANNOTATION_ID"]) in marks:
                marks[parent_id].findall("ANNOTATION_VALUE")[0].text = mark.text
            else:
                self._add_annotation(tiers["checked"], "REF_ANNOTATION", {"ANNOTATION_REF": parent_id}, mark.text)
        if update.clears_tier:
            self._remove_annotations(tiers["utterance"], set(utterances.values()))
        replaced = IntervalIndex(spans_by_role["utterance"])
        for role in ("word", "confidence"):
            times = {element: self._get_times(element[0]) for element in tiers[role]}
            stale = (
                element
                for element, (start_ms, end_ms) in times.items()
                if update.clears_tier or replaced.find_matching(Span(start_ms / 1000, end_ms / 1000, ""))
            )
            self._remove_annotations(tiers[role], set(stale))
            for span in spans_by_role[role]:
                self._add_aligned_annotation(tiers[role], span)
        for tier in (tiers["utterance"], tiers["word"], tiers["confidence"]):
            tier[:] = sorted(tier, key=lambda element: self._get_times(element[0]))

    def _get_or_add_tier(self, update: TierUpdate, role: TierRole) -> Element:
        name = get_tier_name(update.name, role)
        for tier in self._root.iter("TIER"):
            if tier.get("TIER_ID") == name:
                return tier
        attributes = {"TIER_ID": name, "LINGUISTIC_TYPE_REF": LINGUISTIC_TYPES[role], "PARTICIPANT": update.speaker}
        attributes["PARENT_REF"] = "" if role == "utterance" else update.name
        return SubElement(self._root, "TIER", {key: value for key, value in attributes.items() if value})

    def _get_times(self, annotation: Element) -> tuple[int, int]:
        """Return the start and end in milliseconds. An untimed slot counts as 0."""
        start, end = (int(self._slot_values.get(annotation.get(key)) or 0) for key in SLOT_ATTRIBUTES)
        return start, end

    def _add_aligned_annotation(self, tier: Element, span: Span) -> Element:
        slots = {key: self._add_time_slot(seconds) for key, seconds in zip(SLOT_ATTRIBUTES, span[:2], strict=True)}
        return self._add_annotation(tier, "ALIGNABLE_ANNOTATION", slots, span.text)

    def _add_annotation(self, tier: Element, tag: str, attributes: dict[str, str], text: str) -> Element:
        annotation_id = f"a{next(self._id_counter)}"
        annotation = SubElement(SubElement(tier, "ANNOTATION"), tag, attributes, ANNOTATION_ID=annotation_id)
        SubElement(annotation, "ANNOTATION_VALUE").text = text
        return annotation

    def _add_time_slot(self, seconds: float) -> str:
        slot_id, value = f"ts{next(self._id_counter)}", str(max(0, round(1000 * seconds)))
        SubElement(self._time_order, "TIME_SLOT", TIME_SLOT_ID=slot_id, TIME_VALUE=value)
        self._slot_values[slot_id] = value
        return slot_id

    def _remove_annotations(self, tier: Element, elements: set[Element]) -> None:
        self._freed_slot_ids.update(element[0].get(key) for element in elements for key in SLOT_ATTRIBUTES)
        tier[:] = [element for element in tier if element not in elements]

    def _remove_orphans(self) -> None:
        """Remove the references to removed annotations, and the time slots that only those annotations used."""
        while True:
            annotations = self._root.findall("TIER/ANNOTATION/*")
            valid_ids = {None, *(annotation.get("ANNOTATION_ID") for annotation in annotations)}
            if all(annotation.get("ANNOTATION_REF") in valid_ids for annotation in annotations):
                break
            for tier in self._root.iter("TIER"):
                tier[:] = [element for element in tier if element[0].get("ANNOTATION_REF") in valid_ids]
        unused = self._freed_slot_ids - {annotation.get(key) for annotation in annotations for key in SLOT_ATTRIBUTES}
        self._time_order[:] = [slot for slot in self._time_order if slot.get("TIME_SLOT_ID") not in unused]

    def _sort_time_slots(self) -> None:
        """Sort TIME_ORDER as ELAN's loader requires: by time, with each untimed slot after its predecessor."""
        predecessors = defaultdict(list)
        for annotation in self._root.iter("ALIGNABLE_ANNOTATION"):
            predecessors[annotation.get("TIME_SLOT_REF2")].append(annotation.get("TIME_SLOT_REF1"))
        times: dict[str | None, int] = {}
        time = 0
        for slot_id in (slot.get("TIME_SLOT_ID") for slot in self._time_order):
            known_times = (times[other] for other in predecessors[slot_id] if other in times)
            value = self._slot_values[slot_id]
            time = times[slot_id] = max(known_times, default=time) if value is None else int(value)
        self._time_order[:] = sorted(self._time_order, key=lambda slot: times[slot.get("TIME_SLOT_ID")])
