import json

import numpy as np
import pytest
import soundfile
import soxr
import torch
from factories import SAMPLE_RATE, generate_noise, load_backbone, synthesize_tones
from hypothesis import given
from hypothesis import strategies as st

from newtongue import AudioError, Model, Segment, Transcript, Word, render
from newtongue.audio import AudioArray, Recording
from newtongue.audio.vad import find_speech_regions, split_at_pauses
from newtongue.inference.alignment import align
from newtongue.inference.greedy import convert_path_to_words, decode_greedy
from newtongue.inference.recognizer import Recognizer
from newtongue.metrics import compute_score
from newtongue.models.base import BoundCtcModel
from newtongue.modules.packing import PackedBatch
from newtongue.text.normalizer import Orthography
from newtongue.text.vocabulary import Vocabulary


def decode_words(logits, letters, start=0):
    return convert_path_to_words(*decode_greedy(logits), letters, start)


def create_logits(path, letters, uncertain_frames=()):
    logits = 20.0 * torch.nn.functional.one_hot(torch.tensor(path), len(letters))
    for frame in uncertain_frames:
        logits[frame, 0] = 19.5
    return logits


def create_energy_model(checkpoint_dir, vocabulary, compute_columns):
    """Return a stub `CtcModel` whose logit columns are `compute_columns(level)` of each frame's RMS level."""
    backbone = load_backbone(checkpoint_dir)
    backbone.extract_features = lambda waveforms: PackedBatch.from_sequences(
        [torch.tensor(waveform).unfold(0, 320, 320).std(1) for waveform in waveforms]
    )
    return BoundCtcModel(
        backbone, vocabulary, lambda batch: [torch.stack(compute_columns(level), 1) for level in batch]
    )


def test_a_known_path_gives_words_timestamps_and_confidences():
    letters = ["", " ", "e", "kʰ", "\u0301", "|"]
    text, words = decode_words(
        create_logits([1, 3, 3, 0, 3, 1, 0, 1, 2, 4, 5, 0, 1], letters, uncertain_frames=[9]), letters, start=100
    )
    assert text == "kʰkʰ é|"
    assert words == [Word("kʰkʰ", 100.02, 100.1, 1.0), Word("é|", 100.16, 100.22, 0.622)]


def test_each_han_character_has_timestamps():
    letters = ["", "中", "文", "a"]
    text, words = decode_words(create_logits([1, 0, 2, 3, 0, 3], letters), letters)
    assert (text, [word.word for word in words]) == ("中文aa", ["中", "文", "aa"])


@given(st.lists(st.integers(0, 90_000), max_size=6))
def test_chunks_cover_the_stream_exactly(sizes):
    waveform = generate_noise(sum(sizes))
    position = 0
    for start, chunk in split_at_pauses(np.split(waveform, np.cumsum(sizes, dtype=int)), 2):
        assert start == position and 0 < len(chunk) <= 2 * SAMPLE_RATE
        assert np.array_equal(chunk, waveform[start : start + len(chunk)])
        position += len(chunk)
    assert position == len(waveform)


def test_chunks_end_in_pauses():
    waveform = generate_noise(10 * SAMPLE_RATE)
    waveform[5 * SAMPLE_RATE : 5 * SAMPLE_RATE + 8000] = 0
    assert 5 < list(split_at_pauses([waveform], 8))[1][0] / SAMPLE_RATE < 5.5


def test_timestamps_do_not_drift_in_a_long_resampled_recording(backbone, tmp_path):
    model = create_energy_model(backbone, Vocabulary(("", "a")), lambda level: [0.1 - level, level - 0.1])
    recognizer = Recognizer(model, "x", Orthography(), chunk_seconds=8, keep_nonspeech=True)
    with soundfile.SoundFile(tmp_path / "long.flac", "w", 11_025, 1) as file:
        for _ in range(6):
            file.write(np.zeros(299 * 11_025))
            file.write(0.5 * np.sin(np.arange(11_025) / 2))
    full, excerpt = recognizer.transcribe([Recording(tmp_path / "long.flac"), Recording(tmp_path / "long.flac", 1790)])
    assert [segment.start for segment in full.segments] == pytest.approx(range(299, 1800, 300), abs=0.03)
    assert [(segment.start, segment.end) for segment in excerpt.segments] == [pytest.approx((1799, 1800), abs=0.03)]


@pytest.mark.parametrize("blank_id", [0, 1, 2])
def test_alignment_uses_the_blank_id_of_the_vocabulary(backbone, blank_id):
    def compute_columns(level):
        columns = [20.0 * ((level > 0.1) & (level < 0.3)), 20.0 * (level > 0.3)]
        columns.insert(blank_id, 20.0 * (level < 0.1))
        return columns

    tokens = ["a", "b"]
    tokens.insert(blank_id, "")
    model = create_energy_model(backbone, Vocabulary(tuple(tokens), blank_id), compute_columns)
    # 0.2 s each: silence, "a", a pause inside the word, "b", silence.
    amplitudes = np.repeat([0, 0.3, 0, 0.7, 0], SAMPLE_RATE // 5)
    source = AudioArray(amplitudes * np.sin(np.arange(SAMPLE_RATE) / 2), SAMPLE_RATE, None)
    (segment,) = align(Recognizer(model, "x", Orthography(), chunk_seconds=8), source, "ab").segments
    assert segment.words[0].letters == (Word("a", 0.2, 0.4, 1.0), Word("b", 0.6, 0.8, 1.0))


def test_speech_in_steady_hiss_is_kept():
    time = np.arange(6 * SAMPLE_RATE) / SAMPLE_RATE
    hiss = 0.05 * np.random.default_rng(0).standard_normal(len(time))
    vowels = 0.15 * np.sin(2 * np.pi * 500 * time) * (np.sin(2 * np.pi * 3 * time) > 0)
    assert not list(find_speech_regions(0, hiss.astype(np.float32)))
    assert [len(region) for _, region in find_speech_regions(0, (hiss + vowels).astype(np.float32))] == [len(time)]


def test_long_silences_are_skipped_and_quiet_speech_is_not():
    waveform = 1e-4 * np.random.default_rng(1).standard_normal(20 * SAMPLE_RATE).astype(np.float32)
    waveform[4 * SAMPLE_RATE : 6 * SAMPLE_RATE] += generate_noise(2 * SAMPLE_RATE)
    waveform[12 * SAMPLE_RATE : 14 * SAMPLE_RATE] += generate_noise(2 * SAMPLE_RATE) / 300
    spans = [
        (start / SAMPLE_RATE, (start + len(speech)) / SAMPLE_RATE) for start, speech in find_speech_regions(0, waveform)
    ]
    assert spans == [pytest.approx((3.5, 6.5), abs=0.15), pytest.approx((11.5, 14.5), abs=0.15)]


@pytest.mark.parametrize(
    "waveform",
    [
        np.zeros(0),
        generate_noise(100),
        np.zeros(5 * SAMPLE_RATE),
        0.05 * np.random.default_rng(0).standard_normal(20 * SAMPLE_RATE),
    ],
    ids=["empty", "tiny", "silence", "noise"],
)
def test_no_speech_gives_empty_text(trained_model_dir, waveform):
    assert Model.open(trained_model_dir).transcribe(waveform) == Transcript(
        "<array>", "one", "", (), round(len(waveform) / SAMPLE_RATE, 3)
    )


def test_batched_transcripts_equal_unbatched_transcripts(trained_model_dir, tone_corpora):
    model = Model.open(trained_model_dir)
    paths = sorted((tone_corpora / "one").glob("test*.wav"))
    assert list(model.transcribe_all(paths)) == [model.transcribe(path) for path in paths]


def test_an_array_is_resampled_from_its_sample_rate(trained_model_dir):
    transcript = Model.open(trained_model_dir).transcribe(
        soxr.resample(synthesize_tones("abc ed", "abcde"), SAMPLE_RATE, 44_100), rate=44_100
    )
    assert compute_score([("abc ed", transcript.text)]).cer < 0.2


def test_transcripts_before_an_undecodable_file_are_yielded(trained_model_dir, tone_corpora, tmp_path):
    (tmp_path / "bad.wav").write_text("no")
    transcripts = Model.open(trained_model_dir).transcribe_all(
        [tone_corpora / "one" / "test0.wav", tmp_path / "bad.wav"]
    )
    assert next(transcripts).text
    with pytest.raises(AudioError, match=r"bad\.wav"):
        next(transcripts)


def test_vtt_srt_and_jsonl_rendering():
    words = (Word("<b>", 3599.9996, 3600.5, 0.9), Word("ɓ&", 3600.6, 3601, 1), Word("-->", 3603, 3603.25, 0.5))
    text = "<b> ɓ& -->"
    transcript = Transcript("a.wav", "hau", text, (Segment(words[0].start, 3603.25, text, "hau", words),))
    assert render(transcript, "vtt", checked=[0]) == (
        "WEBVTT\n\n01:00:00.000 --> 01:00:01.000\n&lt;b&gt; ɓ&amp;\n\n01:00:03.000 --> 01:00:04.000\n--&gt;\n\n"
    )
    assert render(transcript, "srt") == (
        "1\n01:00:00,000 --> 01:00:01,000\n<\u2060b> ɓ&\n\n2\n01:00:03,000 --> 01:00:04,000\n--\u2060>\n\n"
    )
    record = json.loads(render(transcript, "jsonl"))
    assert list(record) == ["audio", "language", "text", "segments", "end"]
    assert record["segments"][0]["words"][1] == {"word": "ɓ&", "start": 3600.6, "end": 3601, "confidence": 1}
