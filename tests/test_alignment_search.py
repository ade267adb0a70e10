"""Alignment of transcripts that differ from the speech, on a stub model that reads labels from the amplitude."""

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from corpus_files import write_textgrid
from factories import load_backbone

from newtongue import DataError
from newtongue.audio import AudioArray
from newtongue.data.readers.known_transcript import read_known_transcript
from newtongue.inference import anchors
from newtongue.inference.alignment import align
from newtongue.inference.recognizer import Recognizer
from newtongue.models.base import BoundCtcModel
from newtongue.modules.packing import PackedBatch
from newtongue.text.normalizer import Orthography
from newtongue.text.units import split_units
from newtongue.text.vocabulary import Vocabulary

LETTERS = "abcdefghijklmnopqrstuvw"
TOKENS = ("", " ", *LETTERS, *"กาเมไป")
FRAME_SAMPLES, PAUSE_FRAMES, ERROR_RATE = 320, 25, 0.15


def generate_lines(count, seed):
    generator = random.Random(seed)
    return [" ".join("".join(generator.choices(LETTERS, k=5)) for _ in range(6)) for _ in range(count)]


def synthesize_lines(lines):
    """Return audio with three frames per letter, some of them wrong, and each line's `(start, end)` in seconds."""
    generator, labels, spans = random.Random(0), [], []
    for line in lines:
        start = len(labels) + PAUSE_FRAMES
        labels += [0] * PAUSE_FRAMES
        for letter in line:
            labels += [TOKENS.index(generator.choice(LETTERS) if generator.random() < ERROR_RATE else letter), 0, 0]
        spans.append((start / 50, len(labels) / 50))
    return AudioArray(np.repeat(labels, FRAME_SAMPLES) / 100), spans


@pytest.fixture(scope="module")
def recognizer(backbone):
    encoder = load_backbone(backbone)
    encoder.extract_features = lambda waveforms: PackedBatch.from_sequences(
        [torch.tensor(waveform[::FRAME_SAMPLES] * 100).round() for waveform in waveforms]
    )

    def compute_logits(batch):
        return [8.0 * torch.nn.functional.one_hot(labels.long(), len(TOKENS)) for labels in batch]

    return Recognizer(BoundCtcModel(encoder, Vocabulary(TOKENS), compute_logits), "x", Orthography(), chunk_seconds=8)


LINES = generate_lines(30, "spoken")
AUDIO, SPANS = synthesize_lines(LINES)


def assert_aligned(transcript, indices):
    assert [segment.text for segment in transcript.segments] == [LINES[index] for index in indices]
    for segment, index in zip(transcript.segments, indices, strict=True):
        assert (segment.start, segment.end) == pytest.approx(SPANS[index], abs=0.3)


@pytest.mark.parametrize("max_piece_size", [anchors.MAX_PIECE_SIZE, 100_000])
@pytest.mark.parametrize("indices", [range(30), range(3), range(27, 30), [*range(5), *range(25, 30)]])
def test_untranscribed_speech_is_passed_over(recognizer, monkeypatch, indices, max_piece_size):
    monkeypatch.setattr(anchors, "MAX_PIECE_SIZE", max_piece_size)
    assert_aligned(align(recognizer, AUDIO, "\n".join(LINES[index] for index in indices), force=False), indices)


def test_lines_that_were_not_spoken_are_counted_and_left_out(recognizer, caplog):
    absent = generate_lines(9, "absent")
    text = "\n".join([*absent[:3], *LINES[:10], *absent[3:6], *LINES[10:], *absent[6:]])
    assert_aligned(align(recognizer, AUDIO, text, force=False), range(30))
    assert "left out 9 of 39 lines" in caplog.text


@pytest.mark.parametrize("text", ["\n".join(generate_lines(20, "other")), "привет мир " * 20])
def test_other_text_is_refused_unless_forced(recognizer, text):
    with pytest.raises(DataError, match="--force"):
        align(recognizer, AUDIO, text, force=False)
    words = [word for segment in align(recognizer, AUDIO, text, force=True).segments for word in segment.words]
    assert [word.word for word in words] == text.split()
    assert all(word.start < word.end for word in words)
    assert all(left.end <= right.start for left, right in pairwise(words))


def test_cue_times_choose_between_repetitions(recognizer):
    audio, spans = synthesize_lines([LINES[0]] * 3)
    for start, end in spans:
        (segment,) = align(recognizer, audio, [(start - 0.1, end, LINES[0])], force=False).segments
        assert start - 0.1 <= segment.start < segment.end <= end


def test_shifted_cues_are_aligned_by_their_text(recognizer, caplog):
    cues = [(start + 1.5, end + 1.5, line) for (start, end), line in zip(SPANS, LINES, strict=True)]
    assert_aligned(align(recognizer, AUDIO, cues, force=False), range(30))
    assert "only its text was used" in caplog.text


@pytest.mark.parametrize("name", ["a.srt", "a.txt"])
def test_subtitles_are_read_as_cues(tmp_path, name):
    (tmp_path / name).write_text("1\n00:00:01,000 --> 00:00:02,500\n<i>ab</i>\ncd\n")
    assert read_known_transcript(tmp_path / name, ()) == [(1, 2.5, "ab cd")]


def test_only_the_transcript_tier_is_read(tmp_path):
    write_textgrid(path := tmp_path / "a.TextGrid", {"translation": [(1, 2, "no")], "text": [(1, 2, "ab")]})
    assert read_known_transcript(path, ()) == [(1, 2, "ab")]


def test_text_without_spaces_has_several_timed_units(recognizer):
    audio, _ = synthesize_lines(["กาเมไป" * 5])
    (segment,) = align(recognizer, audio, "กาเมไป" * 5, force=False).segments
    assert [word.word for word in segment.words] == ["กา", "เม", "ไป"] * 5


@pytest.mark.parametrize("units", [["แม่", "น้ำ"], ["ខ្មែ", "រ"], ["བོད་", "སྐད།"], ["你", "好", "ok"], ["word"]])
def test_a_unit_keeps_its_vowels_and_marks(units):
    assert split_units("".join(units)) == units


def test_markup_is_not_aligned_with_an_older_spelling_rule(recognizer):
    recognizer = replace(recognizer, orthography=Orthography(version=1))
    assert_aligned(align(recognizer, AUDIO, f"[music]\n{LINES[0]} [laughs]", force=False), [0])
