"""The train/validation split."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from newtongue.audio import Recording
from newtongue.storage.identity import ClipIndex, SourceResolver
from newtongue.storage.replay import ClipRecord
from newtongue.training.data.example import Example

VALIDATION_FRACTION = 0.06
# A small corpus gives up to three times `VALIDATION_FRACTION` to reach the minimum.
MIN_VALIDATION_EXAMPLES, MAX_VALIDATION_EXAMPLES = 20, 200
# A speaker-disjoint split needs this many speakers, and must leave this fraction of the examples for training.
MIN_SPEAKERS, MIN_TRAIN_FRACTION = 5, 0.75


@dataclass(frozen=True)
class Split:
    train: list[Example]
    validation: list[Example]
    is_speaker_disjoint: bool = False


def split_examples(examples: Sequence[Example]) -> Split:
    """Return shuffled splits that share no sentence and, if there are enough speakers, no speaker.

    Examples that would link the splits are in neither. The training seed has no effect, so that runs on the same
    data are comparable.
    """
    shuffled = random.Random(0).sample(examples, len(examples))
    target_count = count_validation_examples(len(examples))
    speakers = {example.speaker for example in examples}
    if len(speakers) >= MIN_SPEAKERS and "" not in speakers:
        split = _split_by_speaker(shuffled, target_count)
        if split.validation and len(split.train) >= MIN_TRAIN_FRACTION * len(examples):
            return split
    held_out = _select_groups(Counter(example.text for example in shuffled), target_count, get_cost=lambda _: 0)
    return Split(
        [example for example in shuffled if example.text not in held_out],
        [example for example in shuffled if example.text in held_out],
    )


def create_disjoint_split(train: Sequence[Example], validation: Sequence[Example]) -> Split:
    """Return shuffled splits, without the examples of `train` that have a sentence or audio of `validation`."""
    sentences = {example.text for example in validation}
    remaining = [example for example in train if example.text not in sentences]
    train_speakers, speakers = ({example.speaker for example in group} for group in (remaining, validation))
    is_speaker_disjoint = train_speakers.isdisjoint(speakers) and "" not in train_speakers | speakers
    shuffled_train, shuffled = (random.Random(0).sample(group, len(group)) for group in (remaining, validation))
    return remove_validation_audio(Split(shuffled_train, shuffled, is_speaker_disjoint))


def remove_validation_audio(split: Split) -> Split:
    """Return `split` without the training examples that repeat a validation example's audio under another transcript.

    Nothing is decoded, so only intervals of one file and of its exact copies are found.
    """
    resolver, get_size = SourceResolver(), cache(_get_file_size)
    index = ClipIndex([ClipRecord(source=resolver.get_source(example.audio)) for example in split.validation])
    sizes = {get_size(example.audio.path) for example in split.validation}

    def is_repeated(audio: Recording) -> bool:
        return get_size(audio.path) in sizes and bool(index.find_matches(ClipRecord(source=resolver.get_source(audio))))

    train = [example for example in split.train if not is_repeated(example.audio)]
    # A corpus that is mostly one clip has no split without it.
    return replace(split, train=train) if 2 * len(train) >= len(split.train) else split


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def count_validation_examples(example_count: int) -> int:
    """Return the size that a split of `example_count` examples aims at for its validation set."""
    nominal_count = VALIDATION_FRACTION * example_count
    return max(1, round(min(max(nominal_count, MIN_VALIDATION_EXAMPLES), 3 * nominal_count, MAX_VALIDATION_EXAMPLES)))


def _split_by_speaker(examples: list[Example], target_count: int) -> Split:
    sizes = Counter(example.speaker for example in examples)
    speaker_counts = Counter(text for text, _ in {(example.text, example.speaker) for example in examples})
    shared_counts = Counter(example.speaker for example in examples if speaker_counts[example.text] > 1)
    speakers = _select_groups(sizes, target_count, get_cost=lambda speaker: shared_counts[speaker] / sizes[speaker])
    train = [example for example in examples if example.speaker not in speakers]
    train_counts = Counter(example.text for example in train)
    # A validation sentence is removed from training, so those that no training speaker read come first.
    candidates = [example for example in examples if example.speaker in speakers]
    candidates.sort(key=lambda example: train_counts[example.text])
    unique_count = sum(not train_counts[example.text] for example in candidates)
    validation = candidates[: min(max(unique_count, (target_count + 1) // 2), MAX_VALIDATION_EXAMPLES)]
    held_out = {example.text for example in validation}
    return Split([example for example in train if example.text not in held_out], validation, is_speaker_disjoint=True)


def _select_groups(sizes: Counter[str], target_count: int, get_cost: Callable[[str], float]) -> set[str]:
    """Return the cheapest groups whose `sizes` sum to between one and two times `target_count`, but never all."""
    selected: set[str] = set()
    total = 0
    for name in sorted(sizes, key=lambda name: (max(sizes[name], 2 * target_count), get_cost(name)))[:-1]:
        if total < target_count and (not selected or total + sizes[name] <= 2 * target_count):
            selected.add(name)
            total += sizes[name]
    return selected
