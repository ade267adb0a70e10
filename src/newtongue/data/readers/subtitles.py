"""SRT and WebVTT subtitles."""

import html
import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from newtongue.data.drafts import RECORD_NAME, Draft, compute_fingerprint, parse_drafts
from newtongue.data.manifest import ReadError, SourceLocation, parse_seconds
from newtongue.data.output_index import find_indexed_drafts, is_draft_file
from newtongue.data.readers.annotations import AnnotationFile, Span, Tier
from newtongue.data.readers.textfile import read_text
from newtongue.text.normalizer import join_words

TIMING_PATTERN = re.compile(r"\s*(\S+?)\s*-->\s*(\S+)")
# Ruby annotations, HTML and WebVTT tags, word timestamps, and the override codes of SubStation Alpha and MicroDVD.
MARKUP_PATTERN = re.compile(
    r"<rt>[^<]*|</?(?:[biusc]|v|em|strong|span|font|lang|ruby|rt)(?:[\s.][^<>]*)?>|<[\d:.]+>"
    r"|\{(?:\\|[cfpsy]:)[^{}]*\}|\{/?[biu]\}",
    re.IGNORECASE,
)
LINE_BREAK_PATTERN = re.compile(r"<br ?/?>|\\[Nnh]")
VOICE_PATTERN = re.compile(r"<v(?:\.[\w.]+)?\s([^<>]+)>")
# Rolling captions follow each other within this time, and a cue that only scrolls the display lasts less.
ROLL_SECONDS = 0.15
MAX_ROLLING_LINES = 4


class _Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]
    speaker: str = ""


def read_subtitles(path: Path) -> AnnotationFile:
    """Return the cues as one tier, without markup. A cue's first WebVTT voice is its speaker.

    A line break is a space, except in a script that has no spaces between words.
    """
    text = read_text(path)
    cues = [_remove_markup(cue, path.suffix.lower() == ".vtt") for cue in _parse_cues(path, text)]
    lines = [Draft(cue.start, cue.end, compute_fingerprint(join_words(cue.lines))) for cue in cues]
    if note := re.search(rf"[\r\n]NOTE\s{RECORD_NAME}\s[^\r\n]*", text):
        drafts = parse_drafts(note[0])
    else:
        drafts = lines if is_draft_file(path, text) else find_indexed_drafts(path, lines)
    # Our own cues never roll, although their lines may repeat.
    if {draft.fingerprint for draft in drafts}.isdisjoint(line.fingerprint for line in lines):
        cues = _unroll_cues(cues)
    spans = [Span(cue.start, cue.end, join_words(cue.lines), cue.speaker) for cue in cues]
    return AnnotationFile(path, [Tier("cue", spans)], drafts=drafts or None)


def _remove_markup(cue: _Cue, has_entities: bool) -> _Cue:
    lines = [LINE_BREAK_PATTERN.sub(" ", MARKUP_PATTERN.sub("", line)) for line in cue.lines]
    lines = [_unescape_text(line, has_entities) for line in lines]
    voice = VOICE_PATTERN.search(" ".join(cue.lines))
    speaker = _unescape_text(voice[1], has_entities) if voice else ""
    return _Cue(cue.start, cue.end, [line.strip() for line in lines if line.strip()], speaker)


def _unescape_text(text: str, has_entities: bool) -> str:
    # The writers insert U+2060 after a sign that would start markup.
    return re.sub(r"(?<=[<{\\&-])\u2060", "", html.unescape(text) if has_entities else text)


def _unroll_cues(cues: list[_Cue]) -> list[_Cue]:
    """Return each line once, if the cues are rolling captions, which repeat the previous lines above each new one."""
    repeat_counts = [0, *(_count_repeated_lines(previous, cue) for previous, cue in pairwise(cues))][: len(cues)]
    multiline_counts = [count for cue, count in zip(cues, repeat_counts, strict=True) if len(cue.lines) > 1]
    # In ordinary subtitles, a line that recurs was spoken again.
    if 2 * sum(map(bool, multiline_counts)) <= len(multiline_counts):
        return cues
    unrolled = (cue._replace(lines=cue.lines[count:]) for cue, count in zip(cues, repeat_counts, strict=True))
    return [cue for cue in unrolled if cue.lines]


def _count_repeated_lines(previous: _Cue, cue: _Cue) -> int:
    """Return how many leading lines of `cue` are the trailing lines of `previous`."""
    if cue.start - previous.end > ROLL_SECONDS and len(cue.lines) < 2:
        return 0
    max_count = min(len(previous.lines), len(cue.lines) - (cue.end - cue.start > ROLL_SECONDS), MAX_ROLLING_LINES)
    return next((count for count in range(max_count, 0, -1) if cue.lines[:count] == previous.lines[-count:]), 0)


def _parse_cues(path: Path, text: str) -> list[_Cue]:
    lines = text.splitlines()
    cues: list[_Cue] = []
    cue_lines: list[str] = []
    in_cue = False
    for line_number, line in enumerate(lines, 1):
        if timing := TIMING_PATTERN.match(line):
            # Without a blank line between cues, the previous line is the number of this cue.
            if in_cue and cue_lines and cue_lines[-1].strip().isdecimal():
                cue_lines.pop()
            location, cue_lines, in_cue = SourceLocation(path, line_number), [], True
            start, end = parse_seconds(timing[1], "start", location), parse_seconds(timing[2], "end", location)
            cues.append(_Cue(start, end, cue_lines))
        elif in_cue and line.strip():
            cue_lines.append(line)
        elif in_cue:
            # A blank line ends the cue, unless it separates the timing line from the text.
            following = "\n".join(lines[line_number : line_number + 2])
            in_cue = not cue_lines and "-->" not in following and not following.startswith("NOTE")
    if not cues and len(text.split()) > 1:
        raise ReadError(path, "contains no subtitles: expected a timing line such as 00:00:01,000 --> 00:00:02,500")
    return cues
