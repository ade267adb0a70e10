"""Checks of a file's header against its contents. libsndfile trusts the header, and reads only what it declares."""

import os
import re
from typing import BinaryIO, NamedTuple

import soundfile

# More trailing bytes than padding or an ID3v1 tag would explain.
MAX_TRAILING_BYTES = 1000
TAG_SIGNATURES = (b"ID3", b"TAG", b"APETAGEX")
# The start of an Ogg page with the beginning-of-stream flag.
OGG_STREAM_SIGNATURE = b"OggS\x00\x02"
SCAN_BLOCK_BYTES = 2**20


class HeaderInfo(NamedTuple):
    """The reasons for which libsndfile would misread a file. It only estimates the length of MP3."""

    is_mp3: bool
    is_chained: bool
    has_undeclared_samples: bool


def inspect_header(file: BinaryIO) -> HeaderInfo:
    signature = file.read(4)
    return HeaderInfo(
        signature.startswith((b"ID3", b"\xff")),
        signature == b"OggS" and _has_several_ogg_streams(file),
        signature == b"RIFF" and _has_undeclared_samples(file),
    )


def is_truncated(file: soundfile.SoundFile) -> bool:
    """Detect truncation from libsndfile's log, which is the only report of a data chunk size mismatch."""
    match = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info)
    if not match:
        return False
    declared_bytes, actual_bytes = map(int, match.groups())
    # A declared size near 2 or 4 GB is the placeholder of a streamed file.
    return actual_bytes + MAX_TRAILING_BYTES < declared_bytes < 0x7FFF0000


def _has_undeclared_samples(file: BinaryIO) -> bool:
    """Return whether the `data` chunk of a WAV file is followed by samples, and not by another chunk or a tag.

    A recorder that loses power leaves the size at 0, or at its last update.
    """
    file_size = file.seek(0, os.SEEK_END)
    file.seek(12)
    while len(header := file.read(8)) == 8:
        size = int.from_bytes(header[4:], "little")
        if header[:4] == b"data":
            remaining_bytes = file_size - file.seek(size, os.SEEK_CUR)
            # A pad byte follows a chunk of odd size, unless the writer omitted it.
            header = file.read(9).removeprefix(b"\0" * (size % 2))
            is_chunk = re.match(rb"[\w ]{4}", header) and int.from_bytes(header[4:8], "little") <= remaining_bytes
            return remaining_bytes > MAX_TRAILING_BYTES and not is_chunk and not header.startswith(TAG_SIGNATURES)
        file.seek(size + size % 2, os.SEEK_CUR)
    return False


def _has_several_ogg_streams(file: BinaryIO) -> bool:
    """Return whether another stream begins after the first, as in concatenated files or a paused recording."""
    file.seek(1)
    overlap = b""
    while block := file.read(SCAN_BLOCK_BYTES):
        if OGG_STREAM_SIGNATURE in overlap + block:
            return True
        overlap = block[-len(OGG_STREAM_SIGNATURE) :]
    return False
