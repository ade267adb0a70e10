"""Media links as ELAN writes them: the path itself after `file://`, as ELAN never decodes percent escapes."""

import mimetypes
import os
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from newtongue.data.readers.annotations import MediaLink
from newtongue.data.readers.elan import list_descriptors, list_linked_paths
from newtongue.data.readers.media import find_linked_file


def add_media_link(header: Element, media_path: Path, output_directory: Path | None) -> None:
    """Link to `media_path` from `output_directory`, or by its file name alone if that is None."""
    descriptor = Element("MEDIA_DESCRIPTOR", MIME_TYPE=_get_mime_type(media_path))
    _set_media_urls(descriptor, media_path, output_directory)
    header.insert(len(header.findall("MEDIA_DESCRIPTOR")), descriptor)


def update_media_links(header: Element, path: Path, media_paths: Sequence[Path], output_directory: Path) -> None:
    """Make the links of the EAF file at `path` valid in `output_directory`, and include `media_paths` in them."""
    descriptors = list_descriptors(header)
    targets = [find_linked_file(path, MediaLink(list_linked_paths(path, descriptor))) for descriptor in descriptors]
    linked_paths = {target.resolve() for target in targets if target}
    unlinked = [media_path for media_path in media_paths if media_path.resolve() not in linked_paths]
    # A single recording that was found by its stem stands in for the first link, whose time offset it was given.
    if descriptors and unlinked and len(media_paths) == 1:
        targets[0] = unlinked.pop()
        descriptors[0].set("MIME_TYPE", _get_mime_type(media_paths[0]))
    for descriptor, target in zip(descriptors, targets, strict=True):
        if target:
            _set_media_urls(descriptor, target, output_directory)
    for media_path in unlinked:
        add_media_link(header, media_path, output_directory)


def _get_mime_type(path: Path) -> str:
    return "audio/x-wav" if path.suffix.lower() == ".wav" else mimetypes.guess_file_type(path)[0] or "audio/*"


def _set_media_urls(descriptor: Element, media_path: Path, output_directory: Path | None) -> None:
    if output_directory is None:
        descriptor.set("MEDIA_URL", f"file:///{media_path.name}")
        descriptor.set("RELATIVE_MEDIA_URL", f"./{media_path.name}")
        return
    absolute = Path(os.path.normpath(media_path.absolute()))
    posix_path = absolute.as_posix()
    # A network share keeps its two slashes.
    descriptor.set("MEDIA_URL", f"file:{posix_path}" if posix_path[:2] == "//" else f"file:///{posix_path.lstrip('/')}")
    # There is no relative path between Windows drives.
    if absolute.anchor == output_directory.absolute().anchor:
        relative = Path(os.path.relpath(absolute, output_directory)).as_posix()
        descriptor.set("RELATIVE_MEDIA_URL", relative if relative.startswith("../") else f"./{relative}")
