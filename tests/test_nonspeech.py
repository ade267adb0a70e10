import json
import logging
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from factories import SAMPLE_RATE, load_backbone, synthesize_tones
from numpy.lib.stride_tricks import sliding_window_view

from newtongue import Model
from newtongue.audio import AudioArray, silero
from newtongue.audio.vad import detect_speech
from newtongue.data.synthetic import synthesize_speech
from newtongue.inference import batching
from newtongue.inference.batching import AudioChunk, iter_chunks
from newtongue.inference.decoded_chunk import create_transcript
from newtongue.inference.recognizer import Recognizer
from newtongue.inference.unknown_language import compute_known_probability
from newtongue.models.base import BoundCtcModel
from newtongue.modules.packing import PackedBatch
from newtongue.text.normalizer import Orthography
from newtongue.text.vocabulary import Vocabulary

FRAME_SAMPLES = 320
VOCABULARY = Vocabulary(("", " ", "a", "b"))
PROFILE = {"own": torch.tensor([-0.1, 0.0]), "gap": torch.tensor([0.3, 1.0])}


def synthesize_melody(seconds):
    time = np.arange(SAMPLE_RATE // 4) / SAMPLE_RATE
    frequencies = 262 * 2 ** (np.random.default_rng(0).choice([0, 2, 4, 7, 9], 4 * seconds) / 12)
    notes = [0.2 * np.sin(2 * np.pi * frequency * time) * np.exp(-8 * time) for frequency in frequencies]
    return np.concatenate(notes).astype(np.float32)


def synthesize_clicks(seconds):
    waveform = np.zeros(seconds * SAMPLE_RATE, np.float32)
    waveform[:: SAMPLE_RATE // 3] = 0.8
    return waveform


def create_logits(waveform, period_frames, probability=0.999):
    """Return logits with the word "a" and a space in each period, both with `probability`."""
    posteriors = torch.tensor([1.0, 0, 0, 0]).repeat(len(waveform) // FRAME_SAMPLES, 1)
    for first_frame, label in ((0, 2), (1, 1)):
        posteriors[first_frame::period_frames] = (1 - probability) / 3
        posteriors[first_frame::period_frames, label] = probability
    return (posteriors + 1e-9).log()


def decode_waveform(recognizer, waveform, *logit_arguments):
    chunk = recognizer.decode_path(AudioChunk(0.0, waveform), create_logits(waveform, *logit_arguments))
    return create_transcript("clip", [chunk], len(waveform) / SAMPLE_RATE, "x")


@pytest.fixture(scope="module")
def speech():
    return synthesize_speech("mama anapika chakula kizuri nyumbani leo asubuhi", "sw")


@pytest.fixture(scope="module")
def recognizer(backbone):
    """A recognizer that maps the RMS levels 0, 0.1, 0.2 and 0.3 of a frame to the labels of `VOCABULARY`."""
    encoder = load_backbone(backbone)
    encoder.extract_features = lambda waveforms: PackedBatch.from_sequences(
        [torch.tensor(waveform).unfold(0, FRAME_SAMPLES, FRAME_SAMPLES).std(1) for waveform in waveforms]
    )

    def compute_logits(batch):
        return [-200 * (levels[:, None] - 0.1 * torch.arange(4)).abs() for levels in batch]

    return Recognizer(BoundCtcModel(encoder, VOCABULARY, compute_logits), "x", Orthography(), chunk_seconds=8)


def test_speech_probabilities_match_the_reference_onnx_graph(speech):
    path = silero.distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    session, state = onnxruntime.InferenceSession(str(path)), np.zeros((1, 1, 128), np.float32)
    frames = sliding_window_view(np.pad(speech, (64, -len(speech) % 512)), 576)[::512].copy()
    inputs = dict(zip((node.name for node in session.get_inputs()), (frames, state, state), strict=True))
    expected = session.run(None, inputs)[0].ravel()
    np.testing.assert_allclose(silero.compute_speech_probabilities(speech), expected, atol=1e-3)


@pytest.mark.parametrize("gain", [1, 1e-3])
def test_speech_is_detected_at_any_level(speech, gain):
    assert detect_speech(gain * speech).mean() > 0.8


@pytest.mark.parametrize("synthesize", [synthesize_melody, synthesize_clicks])
def test_isolated_words_over_nonspeech_are_omitted_and_counted(recognizer, synthesize, caplog):
    with caplog.at_level(logging.INFO, "newtongue"):
        assert decode_waveform(recognizer, synthesize(4), 100).segments == ()
    assert "omitted 2 words" in caplog.text


def test_keep_nonspeech_keeps_words_over_music(recognizer):
    assert decode_waveform(replace(recognizer, keep_nonspeech=True), synthesize_melody(4), 100).text == "a a"


def test_a_jingle_inside_a_chunk_has_no_words_and_ends_the_segment(recognizer, speech):
    waveform, jingle_start = np.concatenate([speech, synthesize_melody(5), speech]), len(speech) / SAMPLE_RATE
    first, second = decode_waveform(recognizer, waveform, 60).segments
    assert first.end < jingle_start + 1 and second.start > jingle_start + 4
    segment = recognizer.decode_chunk(AudioChunk(0.0, waveform), create_logits(waveform, 60))
    assert segment.words == first.words + second.words


def test_speech_over_music_keeps_all_its_words(recognizer, speech):
    waveform = speech + synthesize_melody(5)[: len(speech)]
    expected = decode_waveform(replace(recognizer, keep_nonspeech=True), waveform, 60)
    assert decode_waveform(recognizer, waveform, 60) == expected


def test_dense_confident_labels_override_the_detector(recognizer):
    assert len(decode_waveform(recognizer, synthesize_melody(4), 10).text.split()) == 20
    assert decode_waveform(recognizer, synthesize_melody(4), 10, 0.5).text == ""


def test_uncertain_labels_override_the_detector_if_the_profile_is_as_uncertain(recognizer):
    recognizer = replace(recognizer, profile=PROFILE | {"own": torch.tensor([-1.5, 0.0])})
    assert len(decode_waveform(recognizer, synthesize_melody(4), 10, 0.5).text.split()) == 20


def test_speech_in_an_unknown_language_is_kept_marked_and_reported(recognizer, speech, caplog):
    transcript = decode_waveform(replace(recognizer, profile=PROFILE), speech, 5, 0.85)
    (segment,) = transcript.segments
    assert transcript.text == decode_waveform(recognizer, speech, 5, 0.85).text
    assert (transcript.language, segment.language) == ("und", "und") and segment.probability > 0.5
    assert max(word.confidence for word in segment.words) < 0.5
    assert "a language that the model lacks" in caplog.text


def test_speech_in_the_known_language_is_unchanged_by_the_profile(recognizer, speech):
    expected = decode_waveform(recognizer, speech, 5)
    assert decode_waveform(replace(recognizer, profile=PROFILE), speech, 5) == expected


def test_a_forced_language_keeps_its_label_with_low_confidence(recognizer, speech):
    (segment,) = decode_waveform(replace(recognizer, profile=PROFILE, force_language=True), speech, 5, 0.85).segments
    assert (segment.language, segment.probability) == ("x", None)
    assert max(word.confidence for word in segment.words) < 0.5


def test_background_noise_and_brevity_weaken_the_evidence_of_an_unknown_language(speech):
    logits = create_logits(speech, 5, 0.93)
    probability = compute_known_probability(logits, PROFILE, 40)
    assert compute_known_probability(logits, PROFILE, 10) > probability + 0.1
    assert compute_known_probability(logits[:10], PROFILE, 40) > probability + 0.1


def test_speech_without_words_is_reported(recognizer, speech, caplog):
    logits = torch.tensor([9.0, 0, 0, 0]).repeat(len(speech) // FRAME_SAMPLES, 1)
    create_transcript("clip", [recognizer.decode_path(AudioChunk(0.0, speech), logits)], 4.0, "x")
    assert "of speech gave no words" in caplog.text


def test_a_cut_inside_a_word_neither_splits_nor_repeats_it(recognizer, monkeypatch):
    monkeypatch.setattr(batching, "detect_speech", lambda waveform: np.ones(len(waveform) // FRAME_SAMPLES, bool))
    # The only silence is between the "a" and the "b" of each word, so every cut is there.
    levels = np.repeat(np.tile([0.2, 0, 0, 0.3, 0.1], 30), 10 * FRAME_SAMPLES)
    source = AudioArray(levels * np.sqrt(2) * np.sin(np.arange(len(levels)) / 2))
    (transcript,) = recognizer.transcribe([source])
    assert len(transcript.segments) > 3
    words = [(word.word, word.start) for segment in transcript.segments for word in segment.words]
    assert words == [("ab", index) for index in range(30)]
    assert tuple(recognizer.iter_segments(source)) == transcript.segments


@pytest.mark.parametrize(("pause_seconds", "expected_overlap"), [(0, 2), (1, 0)])
def test_chunks_overlap_only_at_a_cut_during_speech(speech, pause_seconds, expected_overlap):
    clip = np.pad(speech[SAMPLE_RATE // 5 : -SAMPLE_RATE // 3], (0, pause_seconds * SAMPLE_RATE))
    chunks = list(iter_chunks(AudioArray(np.tile(clip, 4)), 10, overlap=True))
    assert chunks[1].overlap_seconds == expected_overlap


def test_an_overlap_keeps_a_chunk_within_the_backbone_limit(monkeypatch):
    monkeypatch.setattr(batching, "detect_speech", lambda waveform: np.ones(len(waveform) // FRAME_SAMPLES, bool))
    time = np.arange(70 * SAMPLE_RATE) / SAMPLE_RATE
    waveform = np.sin(3000 * time) * (1.1 + np.sin(20 * time)) * (1 - time / 71) / 3
    chunks = list(iter_chunks(AudioArray(waveform), 30, overlap=True))[:-1]
    assert chunks[1].overlap_seconds > 0
    assert max(len(chunk.waveform) for chunk in chunks) <= 30 * SAMPLE_RATE


def test_a_model_of_tones_keeps_its_language_although_the_detector_rejects_it(trained_model_dir):
    waveform, model = synthesize_tones("abc ed", "abcde"), Model.open(trained_model_dir)
    transcript = model.transcribe(waveform)
    assert transcript.text and transcript == model.transcribe(waveform, keep_nonspeech=True)


def test_the_command_marks_an_unknown_language_unless_one_is_named(trained_model_dir, speech, run, tmp_path):
    soundfile.write(tmp_path / "speech.wav", speech, SAMPLE_RATE)
    command = ("transcribe", trained_model_dir, tmp_path / "speech.wav", "--format", "jsonl", "--keep-nonspeech")
    marked, forced = (json.loads(run(*command, *options).out) for options in ((), ("--language", "one")))
    assert (marked["language"], forced["language"]) == ("und", "one")
    assert marked["text"] == forced["text"] != ""
