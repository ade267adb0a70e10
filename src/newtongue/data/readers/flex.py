"""FLEx interlinear texts (.flextext). Phrases have times if the text came from ELAN or SayMore."""

import logging
from pathlib import Path
from xml.etree.ElementTree import Element

from newtongue.data.manifest import ReadError
from newtongue.data.readers.annotations import AnnotationFile, MediaLink, Span, Tier
from newtongue.data.readers.elan import list_url_paths, parse_xml

logger = logging.getLogger(__name__)


def read_flextext(path: Path) -> AnnotationFile:
    """Return one tier per speaker and writing system, named `txt-LANGUAGE[@SPEAKER]`."""
    spans_by_tier: dict[tuple[str, str], list[Span]] = {}
    root, untimed_count = parse_xml(path), 0
    timed_texts = [text for text in root.iter("interlinear-text") if text.find(".//*[@begin-time-offset]") is not None]
    if not timed_texts:
        raise ReadError(
            path,
            "no phrase has times; in ELAN, use File > Import > FLEx File, link the recording, "
            "align the phrases to it, and pass the .eaf file",
        )
    if len(timed_texts) > 1:
        raise ReadError(path, f"contains {len(timed_texts)} texts with times; export each text to its own file")
    guids = set()
    # Some versions of FLEx name the children of `phrases` `word`.
    for phrase in root.iterfind(".//phrases/*"):
        start, end = phrase.get("begin-time-offset", ""), phrase.get("end-time-offset", "")
        if not (start.isdecimal() and end.isdecimal()):
            untimed_count += 1
            continue
        speaker = phrase.get("speaker", "")
        guids.add(phrase.get("media-file", ""))
        for language, text in _extract_baselines(phrase).items():
            spans_by_tier.setdefault((language, speaker), []).append(Span(int(start) / 1000, int(end) / 1000, text))
    if untimed_count:
        logger.warning("%s: left out %d phrases with no times", path, untimed_count)
    tiers = [
        Tier(f"txt-{language}@{speaker}".removesuffix("@"), spans, speaker, language)
        for (language, speaker), spans in spans_by_tier.items()
    ]
    media = [element for element in timed_texts[0].iter("media") if element.get("guid") in guids or guids == {""}]
    return AnnotationFile(path, tiers, [MediaLink(list_url_paths(path, [item.get("location", "")])) for item in media])


def _extract_baselines(phrase: Element) -> dict[str, str]:
    """Return the text of `phrase` by writing system: its own `txt` item, or else those of its words."""
    words: dict[str, list[str]] = {}
    for item in phrase.iterfind("words/word/item[@type='txt']"):
        words.setdefault(item.get("lang", ""), []).append(item.text or "")
    baselines = {item.get("lang", ""): item.text for item in phrase.iterfind("item[@type='txt']") if item.text}
    return {language: " ".join(parts) for language, parts in words.items()} | baselines
