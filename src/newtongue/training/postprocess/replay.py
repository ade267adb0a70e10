"""Writing a dataset as the replay set that the model stores."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from newtongue.audio.fingerprint import compute_fingerprint
from newtongue.backends import map_parallel
from newtongue.storage.identity import PieceResolver, SourceResolver, fill_fingerprints
from newtongue.storage.inheritance import write_inheritance
from newtongue.storage.replay import (
    ARCHIVED_MANIFEST,
    TRAIN_MANIFEST,
    VALIDATION_MANIFEST,
    ClipRecord,
    ReplayClip,
    write_replay_clips,
    write_replay_texts,
)
from newtongue.training.data.dataset import ARCHIVED_TEXT_NAME, LanguageDataset
from newtongue.training.data.example import Example
from newtongue.training.data.loader import FeatureLoader


def save_language_replay_set(
    directory: Path,
    dataset: LanguageDataset,
    texts: Sequence[tuple[str, str]],
    loader: FeatureLoader,
    max_seconds: float,
) -> None:
    """Replace `directory` with the validation clips, `max_seconds` of training clips and a record of all the others."""
    resolver = SourceResolver()
    # Clips that the model already stores remain, even if there was no time to encode them.
    decoded = dict.fromkeys([*dataset.originals, *(example for example in dataset.split.train if example.is_stored)])
    kept = _take_seconds(decoded, loader, max_seconds)
    _write_splits(directory, kept, dataset.held_out, loader)
    archived = create_records(list(decoded)[len(kept) :], loader)
    archived += (
        example.record or example.create_record(resolver.get_source(example.audio))
        for example in dataset.split.train
        if example not in decoded
    )
    clips = (ReplayClip(replace(record, path="")) for record in archived + dataset.archived_records)
    write_replay_clips(directory, ARCHIVED_MANIFEST, clips)
    write_replay_texts(directory, (text for name, text in texts if name != ARCHIVED_TEXT_NAME))
    write_inheritance(directory, dataset.inheritance)


def save_replay_set(
    directory: Path, train: Iterable[Example], validation: Sequence[Example], loader: FeatureLoader, max_seconds: float
) -> None:
    """Replace `directory` with all of `validation` and up to `max_seconds` of `train`."""
    _write_splits(directory, _take_seconds(train, loader, max_seconds), validation, loader)


def create_records(examples: Sequence[Example], loader: FeatureLoader) -> list[ClipRecord]:
    """Return each example's record, with its current transcript and with a fingerprint."""
    resolver = PieceResolver()

    def create_record(example: Example) -> ClipRecord:
        if example.record:
            return replace(example.record, text=example.text)
        record, fingerprint = (
            resolver.create_record(example.audio),
            compute_fingerprint([loader.load_waveform(example)]),
        )
        speaker = example.speaker or record.speaker
        return replace(record, text=example.text, speaker=speaker, fingerprint=fingerprint, raw_text=example.raw_text)

    return fill_fingerprints(map_parallel(create_record, examples))


def _take_seconds(examples: Iterable[Example], loader: FeatureLoader, max_seconds: float) -> list[Example]:
    taken, seconds = [], 0.0
    for example in examples:
        seconds += example.audio.read_info().seconds if example.is_stored else loader.sum_seconds([example])
        if seconds > max_seconds:
            break
        taken.append(example)
    return taken


def _write_splits(
    directory: Path, train: Sequence[Example], validation: Sequence[Example], loader: FeatureLoader
) -> None:
    def iter_clips(examples: Sequence[Example]) -> Iterator[ReplayClip]:
        for example, record in zip(examples, create_records(examples, loader), strict=True):
            yield ReplayClip(record, None if record.path else loader.load_waveform(example))

    shutil.rmtree(directory, ignore_errors=True)
    write_replay_clips(directory, TRAIN_MANIFEST, iter_clips(train))
    write_replay_clips(directory, VALIDATION_MANIFEST, iter_clips(validation))
