"""A training example: an utterance's audio with its transcript as tokens."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from newtongue.audio import Recording
from newtongue.audio.augment import get_speed_factor
from newtongue.data.arrays import get_content_id
from newtongue.storage.replay import ClipRecord, ClipSource
from newtongue.training.hashing import hash_text, hash_values


@dataclass(frozen=True, eq=False)
class Example:
    """A nonzero `copy_index` selects an augmented copy of the audio.

    `record` is set for a clip of a stored replay set, and for a new clip that has been compared with one.
    `raw_text` is as in `ClipRecord`.
    """

    audio: Recording
    tokens: tuple[str, ...]
    language: str
    origin: str = ""
    speaker: str = ""
    copy_index: int = 0
    record: ClipRecord | None = None
    raw_text: str = ""

    @property
    def is_stored(self) -> bool:
        return bool(self.record and self.record.path)

    def create_record(self, source: ClipSource) -> ClipRecord:
        """Return a record with no stored audio and no fingerprint."""
        return ClipRecord(self.text, self.speaker, source=source, raw_text=self.raw_text)

    @cached_property
    def text(self) -> str:
        return "".join(self.tokens)

    @cached_property
    def augmentation_seed(self) -> str:
        """Empty for an original. It does not depend on the path, so a moved corpus trains the same weights."""
        return hash_values(self.copy_index, self.tokens, self.speaker) if self.copy_index else ""

    @cached_property
    def speed_factor(self) -> float:
        return get_speed_factor(self.augmentation_seed) if self.copy_index else 1.0

    @cached_property
    def audio_id(self) -> str:
        return get_audio_id(self.audio)

    @property
    def min_ctc_frames(self) -> int:
        """CTC needs a frame per token, and a blank frame between equal tokens."""
        return len(self.tokens) + sum(left == right for left, right in pairwise(self.tokens))


def get_audio_id(audio: Recording) -> str:
    """Return a digest of the file's path, size and modification time, and of the time range and channel.

    It keys caches and checkpoints, for which a miss is harmless. `storage.identity` compares clips by content. Audio
    in memory has no path, so the digest of its bytes is used.
    """
    if content_id := get_content_id(audio):
        return hash_values(content_id, audio.start, audio.end, audio.channel)
    status = audio.path.stat()
    file = (audio.path.resolve(), status.st_size, status.st_mtime_ns)
    embedded = f"Embedded(name={audio.embedded.name!r})" if audio.embedded else None
    return hash_text(f"({file!r}, {audio.start!r}, {audio.end!r}, {audio.channel!r}, {embedded})")
