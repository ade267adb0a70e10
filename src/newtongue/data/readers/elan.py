"""ELAN annotation (EAF) files."""

import re
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from newtongue.data.drafts import RECORD_NAME, parse_drafts
from newtongue.data.manifest import ReadError
from newtongue.data.readers.annotations import AnnotationFile, MediaLink, Span, Tier
from newtongue.data.tier_names import LINGUISTIC_TYPES, TierRole

# ELAN preserves header properties when it saves a file.
DRAFTS_PROPERTY_PATH = f"HEADER/PROPERTY[@NAME='{RECORD_NAME}']"
# The types identify renamed child tiers. The utterance type does not, as users assign it to their own new tiers.
ROLE_BY_TYPE: dict[str, TierRole] = {LINGUISTIC_TYPES["word"]: "word"}


def parse_xml(path: Path) -> Element:
    """Return the root element of an XML file."""
    try:
        return ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise ReadError(path, f"the XML is malformed ({error})") from error


def parse_eaf(path: Path) -> Element:
    """Return the root element of an EAF document."""
    root = parse_xml(path)
    if root.tag != "ANNOTATION_DOCUMENT" or root.find("HEADER") is None:
        raise ReadError(path, "not an ELAN file: expected an ANNOTATION_DOCUMENT with a HEADER")
    return root


def read_elan(path: Path) -> AnnotationFile:
    root = parse_eaf(path)
    try:
        parser = _TierParser(root)
        links = [
            MediaLink(
                list_linked_paths(path, descriptor),
                int(descriptor.get("TIME_ORIGIN") or 0) / 1000,
                is_video=descriptor.get("MIME_TYPE", "").startswith("video"),
            )
            for descriptor in list_descriptors(root)
        ]
        record = root.findtext(DRAFTS_PROPERTY_PATH)
        tiers = [parser.parse_tier(tier) for tier in root.iter("TIER")]
        return AnnotationFile(path, tiers, links, None if record is None else parse_drafts(record))
    except (KeyError, ValueError, RecursionError) as error:
        raise ReadError(path, f"invalid time value or annotation reference ({error!r})") from error


def list_descriptors(element: Element) -> list[Element]:
    """Return the media descriptors below `element`, those of audio first."""
    # A video and its audio track may both be linked, each with its own offset. Audio is faster to decode.
    descriptors = element.iter("MEDIA_DESCRIPTOR")
    return sorted(descriptors, key=lambda descriptor: not descriptor.get("MIME_TYPE", "").startswith("audio"))


def list_linked_paths(path: Path, descriptor: Element) -> list[Path]:
    """Return the candidate paths of a media descriptor: the relative URL's, then the absolute URL's."""
    return list_url_paths(path, [descriptor.get(key, "") for key in ("RELATIVE_MEDIA_URL", "MEDIA_URL")])


def list_url_paths(path: Path, urls: list[str]) -> list[Path]:
    """Return the candidate paths of `urls`, which the file at `path` contains.

    A URL on another host contributes only its file name. ELAN writes no percent escapes, but other tools do.
    """
    urls = [url.replace("\\", "/") for url in urls if url]
    names = [re.sub(r"^file:(//(localhost)?(?=/))?(/(?=\.|[A-Za-z]:))?", "", url) for url in urls]
    names = [Path(name).name if re.match(r"(\w+:)?//", name) else name for name in names]
    return [path.parent / variant for name in names for variant in dict.fromkeys((name, unquote(name)))]


class _TierParser:
    """Resolves the time slots and annotation references of one document."""

    def __init__(self, root: Element) -> None:
        self._slot_values = {slot.attrib["TIME_SLOT_ID"]: slot.get("TIME_VALUE") for slot in root.iter("TIME_SLOT")}
        self._annotations = {element.attrib["ANNOTATION_ID"]: element for element in root.iterfind("TIER/ANNOTATION/*")}
        # The parts of a subdivided annotation share slots that may have no value. These resolve to a neighbor's.
        aligned = [element.attrib for element in self._annotations.values() if element.tag == "ALIGNABLE_ANNOTATION"]
        self._previous_slots = {attributes["TIME_SLOT_REF2"]: attributes["TIME_SLOT_REF1"] for attributes in aligned}
        self._next_slots = {attributes["TIME_SLOT_REF1"]: attributes["TIME_SLOT_REF2"] for attributes in aligned}

    def parse_tier(self, element: Element) -> Tier:
        """Return a TIER element as a `Tier`. Annotations that resolve to the same interval are joined."""
        texts_by_interval: dict[tuple[float, float], list[str]] = defaultdict(list)
        for annotation in _sort_annotations(element.findall("ANNOTATION/*")):
            text = (annotation.findtext("ANNOTATION_VALUE") or "").strip()
            texts_by_interval[self._resolve_interval(annotation)].append(text)
        spans = [Span(*times, " ".join(filter(None, texts))) for times, texts in sorted(texts_by_interval.items())]
        name, participant = element.attrib["TIER_ID"], element.get("PARTICIPANT", "")
        stem, _, suffix = name.partition("@")
        # `tx@A` and `tx@B`, `A_tx` and `B_tx`, or tiers named after their speakers, have the same kind.
        kind = stem if suffix else stem.replace(participant, "", 1)
        type_name = element.get("LINGUISTIC_TYPE_REF", "")
        parent, role = element.get("PARENT_REF", ""), ROLE_BY_TYPE.get(type_name)
        return Tier(name, spans, participant or suffix, f"{type_name} {kind}", parent, role)

    def _resolve_interval(self, annotation: Element) -> tuple[float, float]:
        if "ANNOTATION_REF" in annotation.attrib:
            return self._resolve_interval(self._annotations[annotation.attrib["ANNOTATION_REF"]])
        start_slot, end_slot = annotation.attrib["TIME_SLOT_REF1"], annotation.attrib["TIME_SLOT_REF2"]
        return self._resolve_time(start_slot, self._previous_slots), self._resolve_time(end_slot, self._next_slots)

    def _resolve_time(self, slot_id: str, neighbors: dict[str, str]) -> float:
        value = self._slot_values[slot_id]
        return self._resolve_time(neighbors[slot_id], neighbors) if value is None else int(value) / 1000


def _sort_annotations(annotations: list[Element]) -> list[Element]:
    """Order subdivisions by their PREVIOUS_ANNOTATION links, which may differ from the document order."""
    successors = {previous: element for element in annotations if (previous := element.get("PREVIOUS_ANNOTATION"))}
    ordered = []
    for element in annotations:
        annotation = None if element.get("PREVIOUS_ANNOTATION") else element
        while annotation is not None:
            ordered.append(annotation)
            annotation = successors.pop(annotation.attrib["ANNOTATION_ID"], None)
    return ordered + list(successors.values())
