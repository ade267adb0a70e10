"""Output files for transcripts: one per recording, or a copy of each ELAN or Praat input with added tiers."""

import logging
import os
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from newtongue.audio import Recording
from newtongue.data.drafts import Draft, compute_fingerprint
from newtongue.data.filling import Transcriber, fill_annotation_file
from newtongue.data.output_index import append_index_entry, get_output_channel, stamp_draft_file
from newtongue.data.readers.dispatch import get_suffix
from newtongue.data.readers.options import ReadOptions
from newtongue.data.sources import PathSource, read_recordings
from newtongue.data.tier_names import COPY_QUALIFIER
from newtongue.data.writers import ANNOTATION_SUFFIXES, render
from newtongue.data.writers.cue_options import DEFAULT_CUE_OPTIONS, CueOptions
from newtongue.data.writers.cues import create_cues
from newtongue.data.writers.lines import create_lines
from newtongue.data.writers.subtitles import list_cue_drafts
from newtongue.distributed import barrier, shard_items
from newtongue.errors import DataError
from newtongue.filesystem import expand_path, translate_write_errors, write_atomically
from newtongue.transcript import Transcript

logger = logging.getLogger(__name__)


def get_annotation_format(source: PathSource) -> str | None:
    """Return `"eaf"` for an ELAN file, `"textgrid"` for a Praat file, and otherwise None."""
    format = get_suffix(Path(str(source)))[1:]
    return format if format in ANNOTATION_SUFFIXES else None


def save_transcripts(
    transcribe: Transcriber,
    sources: Sequence[PathSource],
    options: ReadOptions,
    output_directory: Path,
    format: str,
    overwrite: bool = False,
    cue_options: CueOptions = DEFAULT_CUE_OPTIONS,
) -> list[Path]:
    """Transcribe this rank's shard of `sources` into `output_directory`, and return the paths written.

    An existing file may contain manual corrections, so it is skipped unless `overwrite` is set. A filled copy
    that is its own output is updated, which preserves its corrections.
    """
    annotation_paths = [expand_path(source) for source in sources if get_annotation_format(source) == format]
    recordings = read_recordings([source for source in sources if get_annotation_format(source) != format], options)
    input_paths = {*annotation_paths, *(Path(str(recording)) for recording in recordings)}
    output_paths = _map_output_paths(input_paths, output_directory, format)
    channels = {path: options.channel or get_output_channel(path) for path in annotation_paths}
    new_paths, updated_paths = {}, {}
    for path in shard_items(sorted(output_paths)):
        output_path = output_paths[path]
        # The suffixes may differ in case, as in .textgrid and .TextGrid.
        if path in channels and output_path.with_suffix(path.suffix).resolve() == path.resolve():
            if COPY_QUALIFIER in path.stem:
                updated_paths[path] = path
                continue
            output_path = output_path.with_stem(path.stem + COPY_QUALIFIER)
        new_paths[path] = _get_channel_path(output_path, channels.get(path, options.channel))
    pending = _skip_existing(new_paths, output_directory, format, overwrite) | updated_paths

    written = []
    try:
        for path in annotation_paths:
            if path in pending:
                text = fill_annotation_file(transcribe, path, options, pending[path].parent)
                written.append(_write_output(pending[path], text, channels[path]))
        recordings = [recording for recording in recordings if Path(str(recording)) in pending]
        for transcript in _transcribe_by_file(transcribe, recordings):
            path = pending[Path(transcript.audio)]
            written.append(_write_transcript(path, transcript, format, options.channel, cue_options))
    finally:
        # If this rank exited on a bad file, `torchrun` would terminate the ranks that are still writing.
        barrier()
    return written


def render_transcripts(
    transcribe: Transcriber,
    sources: Sequence[PathSource],
    options: ReadOptions,
    format: str,
    cue_options: CueOptions = DEFAULT_CUE_OPTIONS,
) -> Iterator[str]:
    """Yield the transcripts of `sources` for standard output. Only `txt` and `jsonl` allow several recordings."""
    if len(sources) == 1 and get_annotation_format(sources[0]) == format:
        yield fill_annotation_file(transcribe, expand_path(sources[0]), options, Path())
        return
    recordings = read_recordings(sources, options)
    is_line_based = format in ("txt", "jsonl")
    if not is_line_based and (len(sources) > 1 or len(set(map(str, recordings))) > 1):
        raise DataError(f"the {format} format needs one file per recording; add --output DIR")
    for transcript in transcribe(recordings) if is_line_based else _transcribe_by_file(transcribe, recordings):
        prefix = f"{transcript.audio}\t" if format == "txt" and len(recordings) > 1 else ""
        yield textwrap.indent(render(transcript, format, **asdict(cue_options)), prefix, lambda _: True)


def save_transcript(
    transcript: Transcript,
    output_directory: Path,
    format: str,
    overwrite: bool = False,
    channel: int | None = None,
    cue_options: CueOptions = DEFAULT_CUE_OPTIONS,
) -> list[Path]:
    """Write one transcript. Return its path in a list, or an empty list if an existing file was kept."""
    output_paths = _map_output_paths({Path(transcript.audio)}, output_directory, format)
    output_paths = {path: _get_channel_path(output_path, channel) for path, output_path in output_paths.items()}
    pending = _skip_existing(output_paths, output_directory, format, overwrite)
    return [_write_transcript(path, transcript, format, channel, cue_options) for path in pending.values()]


def _transcribe_by_file(transcribe: Transcriber, recordings: Sequence[Recording]) -> Iterator[Transcript]:
    """Yield one transcript per file, merging the transcripts of the file's intervals.

    A file with an interval that cannot be read is left out, as an incomplete output would later count as finished.
    """
    ordered = sorted(set(recordings), key=lambda recording: (str(recording), recording.start))
    expected_counts = Counter(map(str, ordered))
    for name, group in groupby(transcribe(ordered), key=lambda transcript: transcript.audio):
        parts = list(group)
        if failed_count := expected_counts[name] - len(parts):
            message = "%s: no transcript was written, because %d of its %d intervals cannot be read"
            logger.error(message, name, failed_count, expected_counts[name])
            continue
        if len(parts) == 1:
            # An identified language must stay the one that `identify` returns.
            yield parts[0]
            continue
        segments = (segment for part in parts for segment in part.segments)
        yield Transcript.from_segments(name, segments, max(part.end for part in parts), parts[0].language)


def _write_transcript(
    path: Path, transcript: Transcript, format: str, channel: int | None, cue_options: CueOptions
) -> Path:
    text, lines = render(transcript, format, path.parent, **asdict(cue_options)), create_lines(transcript.segments)
    drafts = []
    if format == "srt":
        drafts = list_cue_drafts(create_cues(lines, transcript.end, cue_options))
    elif format == "txt" and not any(line.is_checked for line in lines):
        drafts = [Draft(0, transcript.end, compute_fingerprint(text))]
    return _write_output(path, text, channel, drafts)


def _write_output(path: Path, text: str, channel: int | None, drafts: Sequence[Draft] = ()) -> Path:
    """Write an output file. `drafts` is the record for a format that cannot hold one."""
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # The entry comes first, so that an interruption cannot leave a draft without its record.
        append_index_entry(path, channel, drafts)
        write_atomically(path, text.encode())
        if drafts:
            stamp_draft_file(path, text)
    return path


def _get_channel_path(path: Path, channel: int | None) -> Path:
    """Return `path`, or a name that includes `channel` if the file exists and is the transcript of another channel."""
    if not path.exists() or get_output_channel(path) == channel:
        return path
    return path.with_stem(f"{path.stem}.{'mixed' if channel is None else f'channel{channel}'}")


def _skip_existing(
    output_paths: dict[Path, Path], output_directory: Path, format: str, overwrite: bool
) -> dict[Path, Path]:
    """Return the entries of `output_paths` that may be written, and log how many were skipped."""
    # An ELAN or Praat file can contain months of manual annotation, so `overwrite` does not apply.
    is_protected = format in ANNOTATION_SUFFIXES
    existing = {path for path in output_paths.values() if (is_protected or not overwrite) and path.exists()}
    if existing:
        hint = (
            "annotation files are never replaced (to renew its drafts, pass a filled copy)"
            if is_protected
            else "--overwrite replaces them"
        )
        logger.warning("kept %d files that already exist in %s; %s", len(existing), output_directory, hint)
    return {input_path: path for input_path, path in output_paths.items() if path not in existing}


def _map_output_paths(input_paths: set[Path], output_directory: Path, format: str) -> dict[Path, Path]:
    """Return the output path of each input, mirroring the directory tree below the inputs' common parent.

    Inputs whose stems collide, such as `a.wav` and `a.mp3`, keep their suffixes in the output name.
    """
    absolute_paths = {path: Path(os.path.normpath(path.absolute())) for path in input_paths}
    root = os.path.commonpath([path.parent for path in absolute_paths.values()])
    stem_counts = Counter(str(path.with_suffix("")).casefold() for path in set(absolute_paths.values()))
    extension = ANNOTATION_SUFFIXES.get(format, format)
    output_paths = {}
    for path, absolute_path in absolute_paths.items():
        stem = absolute_path.with_suffix("")
        base = absolute_path if stem_counts[str(stem).casefold()] > 1 else stem
        output_paths[path] = output_directory / f"{base.relative_to(root)}.{extension}"
    return output_paths
