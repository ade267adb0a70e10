"""Splitting, sampling and augmenting training examples."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from factories import SAMPLE_RATE, synthesize_tones
from hypothesis import given
from hypothesis import strategies as st

from newtongue.audio import Recording
from newtongue.audio.augment import augment_waveform
from newtongue.modules.dropout import add_babble
from newtongue.training.data.example import Example
from newtongue.training.data.sampler import compute_sampling_weights, sample_batches
from newtongue.training.data.split import split_examples


def create_example(text, language="x", **fields):
    return Example(Recording("none"), tuple(text), language, **fields)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 7)), min_size=2, max_size=150))
def test_validation_shares_no_sentence_with_training(pairs):
    split = split_examples([create_example(str(sentence), speaker=str(speaker)) for sentence, speaker in pairs])
    assert not {example.text for example in split.train} & {example.text for example in split.validation}
    assert split.train
    assert split.validation or len({sentence for sentence, _ in pairs}) == 1
    if split.is_speaker_disjoint:
        assert not {example.speaker for example in split.train} & {example.speaker for example in split.validation}


@pytest.mark.parametrize(
    ("speaker_count", "sentence_count", "is_speaker_disjoint"), [(10, 500, True), (2, 500, False), (11, 45, False)]
)
def test_speakers_are_held_out_if_enough_training_data_remains(speaker_count, sentence_count, is_speaker_disjoint):
    examples = [create_example(str(index % sentence_count), speaker=str(index % speaker_count)) for index in range(495)]
    split = split_examples(examples)
    assert split.is_speaker_disjoint == is_speaker_disjoint
    assert len(split.train) > 420


def test_batches_mix_languages_and_upsample_the_smaller_one():
    sizes = {"large": 900, "small": 100}
    pools = {language: [create_example("a", language)] * size for language, size in sizes.items()}
    batches = list(islice(sample_batches(pools, compute_sampling_weights(sizes), lambda _: 100, 800, "seed"), 50))
    assert all({example.language for example in batch} == set(pools) for batch in batches)
    assert Counter(example.language for batch in batches for example in batch) == {"large": 300, "small": 100}


def test_grouped_examples_have_similar_lengths_and_occur_once_per_epoch():
    pools = {"x": [create_example("a" * length) for length in range(1, 41)]}
    batches = sample_batches(pools, {"x": 1}, lambda example: len(example.tokens), 1, "seed", group_size=2)
    lengths = [[len(example.tokens) for example in batch] for batch in islice(batches, 20)]
    assert lengths != sorted(lengths)
    assert sorted(lengths) == [[length, length + 1] for length in range(1, 41, 2)]


def test_augmented_copies_are_deterministic_and_varied_with_predictable_lengths():
    waveform = synthesize_tones("abc de", "abcde")
    examples = [create_example("abc de", copy_index=index) for index in range(1, 30)]
    copies = [augment_waveform(waveform, example.augmentation_seed) for example in examples]
    speeds = [example.speed_factor for example in examples]
    assert np.array_equal(copies[3], augment_waveform(waveform, examples[3].augmentation_seed))
    assert list(map(len, copies)) == pytest.approx([len(waveform) / speed for speed in speeds], abs=1)
    assert min(speeds) < 0.9 < 1.1 < max(speeds)
    noisy_count = sum(copy[: SAMPLE_RATE // 20].std() > 0.004 for copy in copies)
    assert 5 < noisy_count < 25
    assert all(np.isfinite(augment_waveform(0 * waveform, example.augmentation_seed)).all() for example in examples)


def test_babble_has_zero_mean_and_scales_with_the_gain():
    features = torch.randn(40, 3) + 5
    babble = add_babble(features, 1) - features
    assert torch.equal(add_babble(features, 0), features)
    assert babble.any()
    assert babble.mean(0).abs().max() < 1e-5
    torch.testing.assert_close(add_babble(features, 0.5) - features, babble / 2)
