"""SRT and WebVTT subtitles."""

import html
import re
from collections.abc import Sequence

from newtongue.data.drafts import RECORD_NAME, Draft, compute_fingerprint, format_drafts
from newtongue.data.writers.cues import Cue


def render_srt(cues: Sequence[Cue]) -> str:
    return "".join(
        f"{number}\n{_format_timing(cue, ',')}\n{_escape_srt('\n'.join(cue.lines))}\n\n"
        for number, cue in enumerate(cues, 1)
    )


def render_vtt(cues: Sequence[Cue]) -> str:
    blocks = []
    for cue in cues:
        voice_tag = f"<v {_escape_vtt(cue.speaker)}>" if cue.speaker else ""
        blocks.append(f"{_format_timing(cue, '.')}\n{voice_tag}{_escape_vtt('\n'.join(cue.lines))}")
    if drafts := list_cue_drafts(cues):
        blocks.append(f"NOTE {RECORD_NAME} {format_drafts(drafts)}")
    return "".join(f"{block}\n\n" for block in ("WEBVTT", *blocks))


def list_cue_drafts(cues: Sequence[Cue]) -> list[Draft]:
    """Return the record of the cues that are machine drafts."""
    return [Draft(cue.start, cue.end, compute_fingerprint(cue.text)) for cue in cues if not cue.is_checked]


def _escape_vtt(text: str) -> str:
    # A voice tag's own `>` would complete an arrow after a name that ends in two hyphens.
    return re.sub(r"--\Z", "--\u2060", _disable_markup(html.escape(text, quote=False)))


def _disable_markup(text: str) -> str:
    # Players read `{\an8}` and `\N` in both formats, and neither can escape them. An invisible word joiner after
    # the first sign stops a player from parsing the rest.
    return re.sub(r"[{\\]", "\\g<0>\u2060", text)


def _escape_srt(text: str) -> str:
    # SRT also has no escape for a tag, an entity or a timing line.
    return re.sub(r"<|&(?=#?\w+;)|--(?=>)", "\\g<0>\u2060", _disable_markup(text))


def _format_timing(cue: Cue, decimal_separator: str) -> str:
    return " --> ".join(_format_timestamp(seconds, decimal_separator) for seconds in (cue.start, cue.end))


def _format_timestamp(seconds: float, decimal_separator: str) -> str:
    total_seconds, milliseconds = divmod(round(seconds * 1000), 1000)
    hours, minutes = divmod(total_seconds // 60, 60)
    return f"{hours:02}:{minutes:02}:{total_seconds % 60:02}{decimal_separator}{milliseconds:03}"
