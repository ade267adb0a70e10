"""A document as a file in one of the output formats, which records the lines that are still drafts."""

from dataclasses import replace
from pathlib import Path

from newtongue.data.outputs import get_annotation_format
from newtongue.data.writers import ANNOTATION_SUFFIXES, render, render_copy
from newtongue.server.editing import estimate_words
from newtongue.server.project import Project
from newtongue.storage.document_schema import Document
from newtongue.transcript import UNDETERMINED, Segment, Transcript


def render_download(document: Document, format: str, annotation_path: Path | None, project: Project) -> tuple[str, str]:
    """Return the file's name and contents. An imported file in `format` keeps its own tiers."""
    lines = [line for line in document.lines if line.text]
    # Subtitles need word times to split a long line, but a word tier must not show times that no model produced.
    needs_words = format in ("srt", "vtt")
    segments = [
        Segment(
            line.start,
            line.end,
            line.text,
            line.language or UNDETERMINED,
            estimate_words(line) if needs_words else line.words,
            speaker=line.speaker or None if needs_words else None,
        )
        for line in lines
    ]
    transcript = Transcript.from_segments(document.name, segments, document.duration, UNDETERMINED)
    if needs_words and project.can_transcribe(""):
        # A line that a person wrote is context for its neighbors, and keeps its own capitals and punctuation.
        triples = zip(lines, segments, project.model.punctuate(transcript).segments, strict=True)
        displayed = (punctuated if line.text == line.draft else segment for line, segment, punctuated in triples)
        transcript = replace(transcript, segments=tuple(displayed))
    checked = {index for index, line in enumerate(lines) if not line.is_draft}
    speakers = [line.speaker for line in lines]
    if annotation_path and get_annotation_format(annotation_path) == format:
        offset = document.annotation_offset
        return document.annotation_name, render_copy(
            annotation_path, transcript, checked=checked, speakers=speakers, offset=offset
        )
    # These formats cannot record drafts, so their name does.
    qualifier = ".draft" if format in ("txt", "srt") and len(checked) < len(lines) else ""
    filename = f"{Path(document.name).stem}{qualifier}.{ANNOTATION_SUFFIXES.get(format, format)}"
    if format == "txt":
        return filename, "".join(f"{line.text}\n" for line in lines)
    return filename, render(transcript, format, None, checked=checked, speakers=speakers)
