"""One writer per output format. `newtongue --help` imports this module, so it must not import NumPy."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from newtongue.arguments import validate_arguments
from newtongue.data.writers.cue_options import CueOptions
from newtongue.data.writers.cues import create_cues
from newtongue.data.writers.lines import create_lines, shift_segment
from newtongue.data.writers.plain import render_jsonl, render_text
from newtongue.data.writers.subtitles import render_srt, render_vtt
from newtongue.errors import DataError
from newtongue.filesystem import expand_path
from newtongue.transcript import Transcript

FORMATS = ("txt", "jsonl", "srt", "vtt", "eaf", "textgrid")
# The file extension of each annotation format.
ANNOTATION_SUFFIXES = {"eaf": "eaf", "textgrid": "TextGrid"}


@validate_arguments
def render(
    transcript: Transcript,
    format: str = "txt",
    directory: str | Path | None = Path(),
    *,
    checked: Collection[int] = (),
    speakers: Sequence[str] | None = None,
    **limits: Any,
) -> str:
    """Return `transcript` as the contents of a file in one of `FORMATS`.

    An ELAN file links to its recording relative to `directory`. With None, the link assumes that the file will
    be saved next to the recording. `checked` has the indices of the segments that a person corrected or confirmed;
    other recognized text is recorded as a machine draft. With the `speakers` of the segments, an ELAN or Praat file
    has one set of tiers per speaker. `limits` are the fields of `CueOptions`, for subtitles.
    """
    cue_options = CueOptions(**limits)
    if speakers is not None and len(speakers) != len(transcript.segments):
        raise DataError(f"speakers has {len(speakers)} names for {len(transcript.segments)} segments")
    lines = create_lines(transcript.segments, checked, speakers)
    # The annotation writers are imported on demand, because they depend on the readers and therefore on NumPy.
    match format:
        case "txt":
            return render_text(transcript)
        case "jsonl":
            return render_jsonl(transcript, checked)
        case "srt":
            return render_srt(create_cues(lines, transcript.end, cue_options))
        case "vtt":
            return render_vtt(create_cues(lines, transcript.end, cue_options))
        case "eaf":
            from newtongue.data.writers.elan import render_eaf
            from newtongue.data.writers.tiers import group_by_speaker

            output_directory = None if directory is None else expand_path(directory)
            return render_eaf(group_by_speaker(lines), Path(transcript.audio), output_directory)
        case "textgrid":
            from newtongue.data.writers.textgrid import render_textgrid
            from newtongue.data.writers.tiers import group_by_speaker

            return render_textgrid(group_by_speaker(lines), transcript.end)
    raise DataError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")


def render_copy(
    path: Path,
    transcript: Transcript,
    *,
    checked: Collection[int] = (),
    speakers: Sequence[str] | None = None,
    offset: float = 0.0,
) -> str:
    """Return the ELAN or Praat file at `path`, with `transcript` as the contents of newtongue's tiers.

    The user's tiers and media links are unchanged. `offset` is the file's time origin in the recording, in seconds.
    """
    from newtongue.data.readers.dispatch import get_suffix, read_annotations
    from newtongue.data.writers.elan import extend_eaf
    from newtongue.data.writers.textgrid import extend_textgrid
    from newtongue.data.writers.tiers import group_by_speaker

    document = read_annotations(path)
    lines = create_lines([shift_segment(segment, offset) for segment in transcript.segments], checked, speakers)
    updates = group_by_speaker(lines, document)
    return extend_eaf(document, updates) if get_suffix(path) == ".eaf" else extend_textgrid(document, updates)
