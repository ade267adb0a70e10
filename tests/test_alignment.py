import json
from itertools import groupby

import numpy as np
import pytest
import soundfile
from factories import SAMPLE_RATE, generate_sentences, join_tones, synthesize_tones
from hypothesis import given
from hypothesis import strategies as st

from newtongue import DataError, Model
from newtongue.inference import anchors
from newtongue.inference.search_kernels import build_ctc_states, find_viterbi_path
from newtongue.pipelines import add
from newtongue.pipelines.segmentation import segment_long_utterances


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40))
def test_viterbi_finds_a_planted_path(path):
    scores = np.where(np.eye(4)[path], 0, -9).astype(np.float32)
    token_ids = np.array([token_id for token_id, _ in groupby(path) if token_id], int)
    state_tokens, can_skip = build_ctc_states(token_ids)
    assert state_tokens[find_viterbi_path(scores, state_tokens, can_skip, True)].tolist() == path


def test_long_recording_is_aligned_in_pieces_across_untranscribed_speech(long_form_model_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(anchors, "MAX_PIECE_SIZE", 200_000)
    sentences = generate_sentences("abcde", 70, 0)
    spans = join_tones(tmp_path / "long.wav", sentences, "abcde")
    del sentences[30:33], spans[30:33]
    segments = Model.open(long_form_model_dir).align(tmp_path / "long.wav", "\n".join(sentences)).segments
    assert [segment.text for segment in segments] == sentences
    correct_count = sum(
        start - 0.1 <= segment.start < segment.end <= end + 0.1
        for segment, (start, end) in zip(segments, spans, strict=True)
    )
    assert correct_count >= len(spans) - 2


@pytest.fixture
def audio_path(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", synthesize_tones("abc de", "abcde"), SAMPLE_RATE)
    return path


def test_words_keep_their_spelling_and_each_letter_has_times(run, trained_model_dir, audio_path, tmp_path):
    (tmp_path / "a.txt").write_text("\n“Abc,” — dŋ!\n", encoding="utf-16")
    (segment,) = json.loads(run("align", trained_model_dir, audio_path, tmp_path / "a.txt").out)["segments"]
    assert [word["word"] for word in segment["words"]] == ["“Abc,”", "dŋ!"]
    letters = [letter for word in segment["words"] for letter in word["letters"]]
    assert [letter["word"] for letter in letters] == list("abcdŋ")
    midpoints = [(letter["start"] + letter["end"]) / 2 for letter in letters]
    assert midpoints == pytest.approx([0.15, 0.25, 0.35, 0.55, 0.65], abs=0.08)
    assert "abc de" in run("align", trained_model_dir, audio_path, "abc de", "--format", "srt").out


def test_missing_or_too_long_transcript_is_rejected(run, trained_model_dir, audio_path):
    assert "longer than the speech" in run("align", trained_model_dir, audio_path, "abc de " * 99, status=2).err
    assert "missing.txt" in run("align", trained_model_dir, audio_path, "missing.txt", status=2).err
    with pytest.raises(DataError, match="longer than the speech"):
        Model.open(trained_model_dir).align(np.zeros(SAMPLE_RATE), "abc")


@pytest.mark.parametrize(("has_short_clips", "min_accuracy"), [(True, 0.9), (False, 0.6)])
def test_add_segments_long_clips(
    position_free_backbone, long_form_model_dir, tmp_path, monkeypatch, has_short_clips, min_accuracy
):
    sentences, midpoints, pieces = {name: generate_sentences("abcde", 14, name) for name in "abcd"}, {}, []
    for name, texts in sentences.items():
        midpoints[name] = np.mean(join_tones(tmp_path / f"{name}.wav", texts, "abcde", pause=1.8), axis=1)
        (tmp_path / f"{name}.txt").write_text(".\n".join(texts))

    def record_pieces(*arguments):
        utterances = segment_long_utterances(*arguments)
        pieces.extend(utterance for utterance in utterances if utterance.audio.path.stem in sentences)
        return utterances

    def get_expected_text(audio):
        pairs = zip(sentences[audio.path.stem], midpoints[audio.path.stem], strict=True)
        return " ".join(text for text, midpoint in pairs if audio.start < midpoint < audio.end)

    monkeypatch.setattr(add, "segment_long_utterances", record_pieces)
    sources = [tmp_path, long_form_model_dir.with_name("all.tsv")] if has_short_clips else [tmp_path]
    addition = Model.open(tmp_path / "model").add({"one": sources}, backbone=position_free_backbone, steps=60, layer=2)
    assert not addition.languages["one"].skipped
    assert len(pieces) >= 16
    correct_count = sum(piece.text.replace(".", "") == get_expected_text(piece.audio) for piece in pieces)
    assert correct_count >= min_accuracy * len(pieces)
