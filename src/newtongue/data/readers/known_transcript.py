"""The transcript that `align` takes: plain text, or the lines of an annotation file."""

from collections.abc import Sequence
from pathlib import Path

from newtongue.data.readers.dispatch import ANNOTATION_SUFFIXES, get_suffix, read_annotations
from newtongue.data.readers.subtitles import TIMING_PATTERN, read_subtitles
from newtongue.data.readers.textfile import read_text
from newtongue.data.readers.tier_selection import list_lines, select_transcript_tiers


def read_known_transcript(path: Path, tier_patterns: Sequence[str]) -> str | list[tuple[float, float, str]]:
    """Return the text of a plain file, or `(start, end, text)` for each annotation or cue, in recording time."""
    if get_suffix(path) in ANNOTATION_SUFFIXES:
        document = read_annotations(path)
    else:
        text = read_text(path)
        # Subtitles are often saved as .txt.
        if not any(":" in line and TIMING_PATTERN.match(line) for line in text.splitlines()[:10]):
            return text
        document = read_subtitles(path)
    offset = document.links[0].offset if document.links else 0.0
    lines = list_lines(select_transcript_tiers(document, tier_patterns))
    return [(offset + span.start, offset + span.end, span.text) for _, span in lines]
