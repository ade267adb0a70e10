"""A language's replay set: the recordings and text that the model keeps, and a record of every clip that it has used.

Formats 1 to 3 stored only a clip's `path`, `text` and `speaker`. `read_replay_set` migrates them in memory, and
`storage.identity.fill_fingerprints` supplies their fingerprints.
"""

import io
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import soundfile
from msgspec.structs import replace

from newtongue.audio import SAMPLE_RATE, Recording, Waveform
from newtongue.data import SourceLocation, Utterance
from newtongue.errors import ModelError
from newtongue.storage.inheritance import has_inheritance
from newtongue.text.arpa import is_arpa

TRAIN_MANIFEST, VALIDATION_MANIFEST, ARCHIVED_MANIFEST = "replay.jsonl", "validation.jsonl", "archived.jsonl"
# In formats 2 and 3 this text holds the transcripts of all training clips, including those whose audio was not kept.
V3_TRANSCRIPTS_FILENAME = "text-00000.txt"


class ClipSource(msgspec.Struct, frozen=True, omit_defaults=True):
    """The interval of the user's file that a clip came from. `path` is absolute, and `file_id` is `get_file_id`."""

    path: str
    file_id: str
    start: float = 0.0
    end: float | None = None
    channel: int | None = None


class ClipRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A row of a manifest.

    Attributes:
        text: The normalized transcript.
        path: The FLAC copy, or `""` if there is none. It is absolute in memory, and a file name on disk.
        source: `None` for a clip from formats 1 to 3.
        fingerprint: Empty if the run had no time to decode the clip, so that only its transcript was used.
        raw_text: The transcript with its capitals and punctuation, without markup. Empty before format 5.
    """

    text: str = ""
    speaker: str = ""
    path: str = ""
    source: ClipSource | None = None
    fingerprint: bytes = b""
    raw_text: str = ""


@dataclass(frozen=True)
class ReplayClip:
    """A clip to store, from `waveform` if given, or else by copying `record.path`."""

    record: ClipRecord
    waveform: Waveform | None = None


@dataclass(frozen=True)
class ReplaySet:
    """`archived_records` are the training clips whose audio is not kept. Their transcripts are in the n-gram."""

    directory: Path
    train_records: list[ClipRecord]
    validation_records: list[ClipRecord]
    archived_records: list[ClipRecord]
    text_paths: list[Path]

    @property
    def records(self) -> list[ClipRecord]:
        return self.train_records + self.validation_records + self.archived_records

    @cached_property
    def train(self) -> list[Utterance]:
        return _create_utterances(self.train_records, self.directory / TRAIN_MANIFEST)

    @cached_property
    def validation(self) -> list[Utterance]:
        return _create_utterances(self.validation_records, self.directory / VALIDATION_MANIFEST)

    def read_texts(self) -> list[tuple[str, str]]:
        """Return `(path, text)` for each text that the n-gram was built from, besides the records' transcripts."""
        return [(str(path), path.read_bytes().decode()) for path in self.text_paths]


def write_replay_clips(directory: Path, manifest_name: str, clips: Iterable[ReplayClip]) -> None:
    """Write a manifest in `directory`, and a FLAC file for each of `clips` that has audio."""
    directory.mkdir(parents=True, exist_ok=True)
    manifest_path, records = directory / manifest_name, []
    for index, clip in enumerate(clips):
        path = directory / f"{manifest_path.stem}-{index}.flac"
        if clip.waveform is not None:
            # libsndfile would not report the cause of a failed write.
            buffer, samples = io.BytesIO(), clip.waveform / abs(clip.waveform).max(initial=1)
            soundfile.write(buffer, samples, SAMPLE_RATE, format="FLAC", compression_level=0)
            path.write_bytes(buffer.getvalue())
        elif clip.record.path:
            shutil.copyfile(clip.record.path, path)
        records.append(replace(clip.record, path=path.name if path.exists() else ""))
    manifest_path.write_bytes(msgspec.json.Encoder().encode_lines(records))


def write_replay_texts(directory: Path, texts: Iterable[str]) -> None:
    """Store the texts that `ReplaySet.read_texts` returns."""
    for index, text in enumerate(dict.fromkeys(filter(None, texts))):
        (directory / f"text-{index:05}.txt").write_bytes(text.encode())


def read_replay_set(directory: Path) -> ReplaySet:
    """Return whatever `directory` still holds. A record whose FLAC file has been deleted has no `path`."""
    train, validation, archived = (
        read_manifest(directory / name) for name in (TRAIN_MANIFEST, VALIDATION_MANIFEST, ARCHIVED_MANIFEST)
    )
    text_paths, transcripts_path = sorted(directory.glob("text-*.txt")), directory / V3_TRANSCRIPTS_FILENAME
    is_v3 = transcripts_path in text_paths and not (directory / ARCHIVED_MANIFEST).exists()
    if is_v3 and not is_arpa(transcripts := transcripts_path.read_bytes().decode()):
        kept_texts = {"", *(record.text for record in train + validation)}
        archived = [ClipRecord(line) for line in transcripts.split("\n") if line not in kept_texts]
        text_paths.remove(transcripts_path)
    return ReplaySet(directory, train, validation, archived, text_paths)


def load_replay_set(directory: Path) -> ReplaySet | None:
    """Return the replay set, or `None` if either split is empty or any of its files has been deleted.

    It is also `None` for a language with an `Inheritance`: replaying or refitting on the few clips that were added
    since would lose what the weights learned from the others.
    """
    if has_inheritance(directory):
        return None
    replay_set = read_replay_set(directory)
    splits = replay_set.train_records, replay_set.validation_records
    return replay_set if all(records and all(record.path for record in records) for records in splits) else None


def load_replay_recordings(directory: Path) -> list[Recording]:
    """Return the audio of the training split, which needs no transcripts."""
    return [Recording(Path(record.path)) for record in read_manifest(directory / TRAIN_MANIFEST) if record.path]


def read_manifest(path: Path) -> list[ClipRecord]:
    """Return no records if the file has been deleted, or if it is private to another user."""
    if not os.access(path, os.R_OK):
        return []
    try:
        records = msgspec.json.Decoder(ClipRecord).decode_lines(path.read_bytes())
    except msgspec.DecodeError as error:
        raise ModelError(f"{path}: damaged ({error}); copy the model again, or delete {path.parent}") from error
    # A manifest from elsewhere must not refer to files outside its directory.
    audio_paths = {audio_path.name: str(audio_path) for audio_path in path.parent.glob("*.flac")}
    return [replace(record, path=audio_paths.get(record.path, "")) for record in records]


def _create_utterances(records: Sequence[ClipRecord], manifest_path: Path) -> list[Utterance]:
    return [
        Utterance(Recording(Path(record.path)), record.text, SourceLocation(manifest_path, line), record.speaker)
        for line, record in enumerate(records, 1)
    ]
