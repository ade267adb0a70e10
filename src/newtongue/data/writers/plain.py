"""Plain text and JSON Lines."""

import dataclasses
import json
from collections.abc import Collection
from itertools import groupby
from typing import Any

from newtongue.data.writers.lines import sanitize_text
from newtongue.text.normalizer import join_words
from newtongue.transcript import Segment, Transcript


def render_text(transcript: Transcript) -> str:
    """Return one line, or if the segments have speakers, a line such as `Speaker 1: text` for each turn."""
    if not any(segment.speaker for segment in transcript.segments):
        return transcript.text + "\n"
    lines = []
    for speaker, segments in groupby(transcript.segments, lambda segment: segment.speaker):
        label = f"{sanitize_text(speaker)}: " if speaker else ""
        lines.append(f"{label}{join_words(segment.text for segment in segments)}\n")
    return "".join(lines)


def render_jsonl(transcript: Transcript, checked: Collection[int]) -> str:
    segments = [
        serialize_segment(segment) | ({"checked": True} if index in checked else {})
        for index, segment in enumerate(transcript.segments)
    ]
    return json.dumps(vars(transcript) | {"segments": segments}, ensure_ascii=False) + "\n"


def serialize_segment(segment: Segment) -> dict[str, Any]:
    """Return the documented JSON fields. `speaker` is present only if speakers were labelled."""
    record = dataclasses.asdict(segment)
    del record["display_words"]
    if segment.speaker is None:
        del record["speaker"]
    return record
