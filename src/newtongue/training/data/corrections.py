"""Merging new clips into a stored language. A clip with the audio of a stored clip replaces it, in the same split."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from newtongue.audio.fingerprint import Overlap
from newtongue.data.speakers import get_speaker_key
from newtongue.storage.identity import ClipIndex
from newtongue.storage.replay import ClipRecord
from newtongue.text.arpa import is_arpa
from newtongue.text.normalizer import Orthography
from newtongue.training.data.example import Example

# Clips that share this fraction of the longer one are one utterance, even if their speakers' names differ.
SAME_UTTERANCE_FRACTION = 0.8


@dataclass(frozen=True)
class MergeResult:
    """The splits after a merge.

    Attributes:
        new_train: The new examples that train.
        added: Those of `new_train` that replace no clip that has been trained on.
        stored_train: The stored examples that still train.
        superseded: The stored records that new examples replace.
    """

    new_train: list[Example]
    added: list[Example]
    stored_train: list[Example]
    validation: list[Example]
    archived_records: list[ClipRecord]
    superseded: list[ClipRecord]


class ClipMerger:
    """Collects new examples. They and the stored examples must have records with fingerprints."""

    def __init__(self, train: Sequence[Example], validation: Sequence[Example], archived: Sequence[ClipRecord]) -> None:
        self._examples, self._validation_count = [*validation, *train], len(validation)
        self._records = [*map(_get_record, self._examples), *archived]
        self.index = ClipIndex(self._records)
        self._superseded: set[int] = set()
        # By the index of the first validation clip that they replace.
        self._corrections: dict[int, list[Example]] = {}
        self._new_train: list[Example] = []
        self._added: set[Example] = set()

    def add_example(self, example: Example) -> None:
        matches = self.index.find_matches(_get_record(example))
        indices = [match.index for match in matches if self._is_superseded(match, example)]
        self._superseded.update(indices)
        if indices and min(indices) < self._validation_count:
            self._corrections.setdefault(min(indices), []).append(example)
        # Another speaker's part of a validation clip's audio belongs in neither split.
        elif all(match.index >= self._validation_count for match in matches):
            self._new_train.append(example)
            if not any(self._records[index].fingerprint for index in indices):
                self._added.add(example)

    def finish(self) -> MergeResult:
        """Return splits that share no audio and no sentence."""
        moved = self._move_misplaced_corrections()
        validation = [
            example
            for index in range(self._validation_count)
            for example in (self._corrections.get(index, []) if index in self._superseded else [self._examples[index]])
        ]
        validation_texts = {example.text for example in validation}
        stored_train, archived = [], []
        for index, record in enumerate(self._records[self._validation_count :], self._validation_count):
            if index in self._superseded or index in moved:
                continue
            if index < len(self._examples) and self._examples[index].text not in validation_texts:
                stored_train.append(self._examples[index])
            else:
                archived.append(replace(record, path=""))
        new_train = [example for example in self._new_train if example.text not in validation_texts]
        added = [example for example in new_train if example in self._added]
        superseded = [self._records[index] for index in sorted(self._superseded)]
        return MergeResult(new_train, added, stored_train, validation, archived, superseded)

    def _is_superseded(self, match: Overlap, example: Example) -> bool:
        """Two speakers who talk at once have overlapping clips, and neither corrects the other."""
        speakers = {get_speaker_key(name) for name in (example.speaker, self._records[match.index].speaker) if name}
        return len(speakers) < 2 or match.longer_fraction >= SAME_UTTERANCE_FRACTION

    def _move_misplaced_corrections(self) -> set[int]:
        """Format 3 stored a validation clip's correction as a training clip. Return the indices of those moved back."""
        moved = set[int]()
        for index, record in enumerate(self._records[: self._validation_count]):
            if record.source or index in self._superseded:
                continue
            for match in self.index.find_matches(record):
                is_available = match.index not in self._superseded and match.index not in moved
                is_train = self._validation_count <= match.index < len(self._examples)
                if is_train and is_available and match.longer_fraction >= SAME_UTTERANCE_FRACTION:
                    self._superseded.add(index)
                    self._corrections[index] = [self._examples[match.index]]
                    moved.add(match.index)
                    break
        return moved


def remove_sentences(
    texts: Iterable[tuple[str, str]], sentences: Collection[str], orthography: Orthography
) -> list[tuple[str, str]]:
    """Return `(name, text)` pairs without the lines that normalize to one of `sentences`. ARPA stays whole."""
    normalize_word = cache(orthography.normalize)

    def is_retained(line: str) -> bool:
        return line not in sentences and " ".join(filter(None, map(normalize_word, line.split()))) not in sentences

    return [
        (name, "\n".join(filter(is_retained, text.splitlines())) if sentences and not is_arpa(text) else text)
        for name, text in texts
    ]


def _get_record(example: Example) -> ClipRecord:
    assert example.record
    return example.record
