"""Incremental transcription of sample blocks and pipes."""

import io
import itertools
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr
import torch
from factories import SAMPLE_RATE, generate_noise, generate_sentences, join_tones

from newtongue import DataError, Model, Segment
from newtongue.audio.live import PipeReader, convert_sample_blocks
from newtongue.inference import streaming
from newtongue.inference.greedy import convert_path_to_words, decode_greedy
from newtongue.inference.multilingual import MultilingualRecognizer
from newtongue.inference.recognizer import Recognizer
from newtongue.results import Identification
from newtongue.text.normalizer import Orthography
from newtongue.text.vocabulary import Vocabulary

HOP_LENGTH = 320


class LabelRecognizer(Recognizer):
    """Decodes logits without looking at the waveform, which holds labels and not speech."""

    def decode_chunk(self, chunk, logits, language_probability=None):
        text, words = convert_path_to_words(*decode_greedy(logits), self.model.vocabulary.tokens, chunk.start)
        return Segment(words[0].start, words[-1].end, text, self.language, tuple(words)) if words else None


@pytest.fixture(scope="module")
def model(long_form_model_dir):
    return Model.open(long_form_model_dir)


@pytest.fixture(scope="module")
def talk_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("stream") / "talk.wav"
    join_tones(path, generate_sentences("abcde", 8, "stream"), "abcde", pause=0.6)
    return path


@pytest.fixture
def create_recognizer(monkeypatch):
    """A function that returns a recognizer whose label for each frame is the value of the frame's first sample."""

    def compute_posteriors(recognizer, waveform):
        labels = torch.from_numpy(waveform[::HOP_LENGTH]).long()
        return [(0.0, torch.eye(len(recognizer.model.vocabulary.tokens))[labels])]

    def create_recognizer(tokens, language="one"):
        ctc_model = SimpleNamespace(backbone=SimpleNamespace(hop_length=HOP_LENGTH), vocabulary=Vocabulary(tokens))
        return LabelRecognizer(ctc_model, language, Orthography(), 8.0)

    monkeypatch.setattr(streaming, "compute_posteriors", compute_posteriors)
    return create_recognizer


def encode_labels(text, tokens):
    """Return 0.1 s of each character's label and 0.1 s of blanks, for the recognizers of `create_recognizer`."""
    labels = [label for character in text for label in (tokens.index(character), 0)]
    return np.repeat(np.float32(labels), 5 * HOP_LENGTH)


def split_blocks(waveform, block_size):
    return [waveform[start : start + block_size] for start in range(0, len(waveform), block_size)]


def transcribe_labels(recognizer, blocks):
    return list(streaming.transcribe_blocks(streaming.StreamDecoder(recognizer), blocks, lambda: 0.0))


def list_words(segments):
    return [word for segment in segments for word in segment.words]


def test_streamed_letters_equal_the_whole_files(model, talk_path):
    """The tone model's spaces between sentences depend on where the audio is cut."""
    expected = list_words(model.transcribe(talk_path).segments)
    waveform = soxr.resample(soundfile.read(talk_path, dtype="int16")[0], SAMPLE_RATE, 44_100)
    words = list_words(model.transcribe_stream(split_blocks(np.stack([waveform] * 2, 1), 1023), rate=44_100))
    assert len(expected) >= 8
    assert "".join(word.word for word in words) == "".join(word.word for word in expected)
    assert (words[0].start, words[-1].end) == pytest.approx((expected[0].start, expected[-1].end), abs=0.1)


def test_segments_equal_the_whole_files(model, talk_path):
    expected = model.transcribe(talk_path).segments
    assert len(expected) > 1
    assert tuple(model.transcribe_segments(talk_path)) == expected


@pytest.mark.parametrize("block_size", [317, SAMPLE_RATE, 60 * SAMPLE_RATE])
@pytest.mark.parametrize("text", ["ab ba aab b " * 8 + "a", "山水水山 ab 山" * 6, "กาก ขา" * 10, "ab" * 60])
def test_each_character_is_emitted_once(create_recognizer, text, block_size):
    tokens = ("", *sorted({*text, " "}))
    segments = transcribe_labels(create_recognizer(tokens), split_blocks(encode_labels(text, tokens), block_size))
    assert "".join(segment.text for segment in segments).replace(" ", "") == text.replace(" ", "")
    assert all(previous.end <= word.start for previous, word in itertools.pairwise(list_words(segments)))


@pytest.mark.parametrize("text", ["ab ba ", "ab", " "])
def test_buffers_of_a_long_stream_are_bounded(create_recognizer, text):
    tokens = ("", " ", "a", "b")
    decoder = streaming.StreamDecoder(create_recognizer(tokens))
    for block in split_blocks(encode_labels(text * (300 // len(text)), tokens), SAMPLE_RATE):
        decoder.update(block)
        assert len(decoder._waveform) == len(decoder._posteriors) * HOP_LENGTH < 12 * SAMPLE_RATE


@pytest.mark.parametrize(("speed", "max_delay_seconds"), [(10, 3), (3, 5), (1.6, 20)])
def test_delay_is_bounded_on_an_endless_stream(create_recognizer, monkeypatch, speed, max_delay_seconds):
    """The clock advances by each window's duration divided by `speed`, and to the end of each block."""
    tokens, seconds, compute_posteriors = ("", " ", "a", "b"), 0.0, streaming.compute_posteriors

    def compute_slowly(recognizer, waveform):
        nonlocal seconds
        seconds += len(waveform) / SAMPLE_RATE / speed
        return compute_posteriors(recognizer, waveform)

    def generate_blocks():
        nonlocal seconds
        blocks = split_blocks(encode_labels("ab ", tokens), SAMPLE_RATE // 10)
        for block_count, block in enumerate(itertools.cycle(blocks), 1):
            seconds = max(seconds, block_count / 10)
            yield block

    monkeypatch.setattr(streaming, "compute_posteriors", compute_slowly)
    decoder = streaming.StreamDecoder(create_recognizer(tokens))
    segments = streaming.transcribe_blocks(decoder, generate_blocks(), lambda: seconds)
    for segment in itertools.takewhile(lambda segment: segment.end < 150, segments):
        assert seconds - segment.words[0].end < max_delay_seconds


def test_language_follows_the_identification(create_recognizer, monkeypatch):
    def identify_window(_, sources):
        language = "two" if sources[0].array.max() == 3 else "one"
        yield Identification("", language, 0.9, {language: 0.9})

    monkeypatch.setattr(MultilingualRecognizer, "identify", identify_window)
    recognizers = [create_recognizer(("", " ", "a"), "one"), create_recognizer(("", " ", "x", "y"), "two")]
    waveform = encode_labels("aa" + " " * 25 + "bb bb", ("", " ", "a", "b"))
    segments = transcribe_labels(MultilingualRecognizer(recognizers, None), split_blocks(waveform, SAMPLE_RATE))
    assert [(segment.text, segment.language) for segment in segments] == [("aa", "one"), ("yy yy", "two")]


def test_short_blocks_convert_like_one_array():
    stereo = np.stack([generate_noise(SAMPLE_RATE, seed) for seed in (0, 1)], 1)
    blocks = [stereo[:800].T, stereo[:0], stereo[800:801], *split_blocks(stereo[801:], 7)]
    converted = np.concatenate(list(convert_sample_blocks(blocks, SAMPLE_RATE, None)))
    np.testing.assert_allclose(converted, stereo.mean(1), atol=1e-6)


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        ([b"\0\0"], "np.frombuffer"),
        (np.zeros(10), "iterable of arrays"),
        ([np.full(10, np.nan)], "NaN"),
        (io.BytesIO(b"not audio"), "cannot be decoded"),
    ],
)
def test_invalid_streams_name_the_cause(model, audio, message):
    with pytest.raises(DataError, match=message):
        list(model.transcribe_stream(audio))


def test_empty_and_silent_streams_have_no_words(model):
    assert [list(model.transcribe_stream(blocks)) for blocks in ([], [np.zeros(5)], [np.zeros(48_000)])] == [[]] * 3


def test_words_arrive_before_the_pipe_is_closed(model, talk_path):
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb") as source, ThreadPoolExecutor(1) as pool:
        with os.fdopen(write_descriptor, "wb") as target:
            segments = model.transcribe_stream(source)
            target.write(talk_path.read_bytes()[: 5 * 2 * SAMPLE_RATE])
            target.flush()
            assert pool.submit(next, segments).result(60).end < 5
        assert list(segments)[-1].end > 3


def test_stop_ends_an_endless_pipe():
    reader = PipeReader(SimpleNamespace(read=bytes), "zeros", pcm_rate=SAMPLE_RATE)
    blocks = iter(reader)
    assert len(next(blocks))
    reader.stop()
    assert len(list(itertools.islice(blocks, 3))) <= 1


def test_command_streams_standard_input(run, model, long_form_model_dir, talk_path, monkeypatch):
    def run_stream(data, *arguments, **options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return run("transcribe", long_form_model_dir, "-", "--stream", *arguments, **options)

    expected = model.transcribe(talk_path).text.replace(" ", "")
    assert "".join(run_stream(talk_path.read_bytes()).out.split()) == expected
    pcm = soxr.resample(soundfile.read(talk_path, dtype="int16")[0], SAMPLE_RATE, 22_050).astype("<i2").tobytes()
    lines = run_stream(pcm, "--rate=22050", "--format=jsonl").out.splitlines()
    assert "".join(word["word"] for line in lines for word in json.loads(line)["words"]) == expected
    for option in ("--format=srt", "--output=directory", "--rate=0"):
        assert option.partition("=")[0] in run_stream(b"", option, status=2).err
