"""The search for the recording that an annotation file describes."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from newtongue.audio import SUFFIXES, Recording
from newtongue.data.manifest import ReadError
from newtongue.data.readers.annotations import AnnotationFile, MediaLink, Span, fold_name
from newtongue.data.tier_names import COPY_QUALIFIER
from newtongue.errors import AudioError

MEDIA_DIRECTORY_NAMES = ("audio", "media", "wav", "video", "sound")
MAX_PATH_DEPTH = 64
# An annotation may end this long after its recording.
END_TOLERANCE_SECONDS = 1.0
# A few annotations past the end are timing errors, which `check` lists. A larger fraction means another recording.
MAX_OVERRUN_FRACTION = 0.2


def locate_media(
    document: AnnotationFile, links: Sequence[MediaLink], spans: Sequence[Span] = (), *, by_stem: bool = True
) -> Recording:
    """Return the first recording of `links` that is long enough for `spans`. Its `start` is their time origin.

    With `by_stem`, a recording that has the stem of the annotation file is also accepted.
    """
    rejected = []
    for path, offset, is_certain in _iter_candidates(document.path, links, by_stem):
        duration = _read_duration(path) if spans else math.inf
        if document.time_domain and math.isclose(
            document.time_domain[1] - document.time_domain[0], duration, abs_tol=0.01
        ):
            # Praat can extract a part of a sound with its times preserved, but an audio file always starts at 0.
            offset = 0.0 - document.time_domain[0]
        overrun_count = sum(offset + span.end > duration + END_TOLERANCE_SECONDS for span in spans)
        if not overrun_count:
            return Recording(path, offset)
        rejected.append(
            (path, offset, duration, is_certain and overrun_count <= max(1, MAX_OVERRUN_FRACTION * len(spans)))
        )
    if usable := [Recording(path, offset) for path, offset, _, is_usable in rejected if is_usable]:
        return usable[0]
    if rejected:
        path, offset, duration, _ = rejected[0]
        raise ReadError(
            document.path,
            f"its annotations end at {offset + max(span.end for span in spans):.1f} s, but {path} lasts "
            f"{duration:.1f} s; put the matching recording in the same directory, with the same stem",
        )
    linked_name = f" {links[0].paths[0].name}" if links and links[0].paths else ""
    remedy = "put it in the same directory" + (", with the same stem" if by_stem else "")
    raise ReadError(document.path, f"its recording{linked_name} was not found; {remedy}")


def find_linked_file(annotation_path: Path, link: MediaLink) -> Path | None:
    """Return the file that `link` refers to, at its own path or under its name in a nearby directory."""
    return next((path for path, *_ in _iter_candidates(annotation_path, [link], by_stem=False)), None)


def _iter_candidates(path: Path, links: Sequence[MediaLink], by_stem: bool) -> Iterator[tuple[Path, float, bool]]:
    """Yield `(recording, offset, is_certain)` in order of priority.

    Links break when directories are moved or renamed, so nearby directories are searched as well. Recorders reuse
    names such as ZOOM0001.WAV, so any match beside the annotation file precedes those under the parent directory.
    """
    for link in links:
        yield from ((match, link.offset, True) for match in map(_find_file, link.paths) if match)
    # The name may include a language code or another qualifier, as in talk.ha.srt and talk.newtongue.eaf.
    stems = [path.stem, Path(path.stem).stem, path.stem.partition(COPY_QUALIFIER)[0]]
    if links and not Path(path.stem).suffix.startswith((COPY_QUALIFIER, ".channel")):
        del stems[1:]
    parent = path.parent / ".."
    for root in (path.parent, parent):
        directories = [*_list_media_directories(root)]
        directories = [root, *directories] if root is not parent else [*directories, root]
        for link in links:
            matches = (_find_file(directory / linked.name) for directory in directories for linked in link.paths)
            yield from ((match, link.offset, root is not parent) for match in matches if match)
        for directory in directories if by_stem else ():
            recordings = _index_directory(directory)[1] if directory is not parent else {}
            matches = (recordings.get(fold_name(stem)) for stem in stems)
            yield from ((match, links[0].offset if links else 0.0, True) for match in matches if match)


def _list_media_directories(root: Path) -> Iterator[Path]:
    entries = _index_directory(root)[0]
    return (root / entries[name] for name in MEDIA_DIRECTORY_NAMES if name in entries)


def _find_file(path: Path) -> Path | None:
    """Return the file at `path`, also if the Unicode form or letter case of a component differs."""
    match = _match_path(path)
    return match if match and match.is_file() else None


def _match_path(path: Path) -> Path | None:
    if os.path.exists(path):  # noqa: PTH110 (`Path.exists` raises for a name that is too long.)
        return path
    directory = _match_path(path.parent) if path.name and len(path.parts) < MAX_PATH_DEPTH else None
    name = directory and _index_directory(directory)[0].get(fold_name(path.name))
    return directory / name if directory and name else None


def _index_directory(directory: Path) -> tuple[dict[str, str], dict[str, Path]]:
    """Return the entry names by folded name, and the recordings by folded stem. Both are empty if unreadable."""
    try:
        status = directory.stat()
        return _list_directory(directory, (status.st_ino, status.st_mtime_ns, status.st_size))
    except OSError:
        return {}, {}


@lru_cache(maxsize=32)
def _list_directory(directory: Path, _version: tuple[int, int, int]) -> tuple[dict[str, str], dict[str, Path]]:
    """`_version` only invalidates the cache. For one stem, WAV precedes other audio, and audio precedes video."""
    priority = (".wav", ".flac", *SUFFIXES)
    entries = sorted(directory.iterdir())
    paths = [path for path in entries if path.suffix.lower() in priority]
    paths.sort(key=lambda path: priority.index(path.suffix.lower()), reverse=True)
    return {fold_name(path.name): path.name for path in entries}, {fold_name(path.stem): path for path in paths}


def _read_duration(path: Path) -> float:
    """Return the duration in seconds, or infinity for an empty or undecodable file, which is reported per clip."""
    try:
        return Recording(path).read_info().seconds or math.inf
    except AudioError:
        return math.inf
