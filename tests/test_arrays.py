"""`add` and `evaluate` on clips in memory."""

import math
import tempfile
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from factories import SAMPLE_RATE, generate_noise
from training_utils import filter_events, interrupt_at_step, open_model, read_replay_set, read_state

from newtongue import DataError, Model
from newtongue.data import ReadOptions, read_languages, read_utterances
from newtongue.data.arrays import load_clips
from newtongue.progress import StepCompleted

SAMPLES = generate_noise(SAMPLE_RATE)


def read_clips(table):
    return [(soundfile.read(item.audio.path, dtype="int16")[0], item.text) for item in read_utterances(table)]


def count_suffixes(directory):
    return Counter(path.suffix for path in directory.rglob("*") if path.is_file())


def load_utterances(clips, rate=SAMPLE_RATE, channel=None):
    return read_languages(load_clips({"x": clips}, rate), ReadOptions(channel=channel))["x"]


def test_resumed_run_on_a_generator_trains_the_same_model_as_files(backbone, tone_corpora, tmp_path, monkeypatch):
    table, options = tone_corpora / "one" / "test.tsv", {"backbone": backbone, "layer": 2, "steps": 5}
    open_model(tmp_path / "files", max_cer=math.inf).add({"one": table}, **options)
    (directory := tmp_path / "arrays").mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    model, clips, events = open_model("model", max_cer=math.inf, checkpoint_interval_seconds=0), read_clips(table), []
    with pytest.raises(KeyboardInterrupt):
        model.add({"one": clips}, progress=interrupt_at_step(4), **options)
    tensors = ((torch.from_numpy(samples), text) for samples, text in clips)
    model.add({"one": tensors}, progress=events.append, **options)
    assert len(filter_events(events, StepCompleted)) == 5 - 3
    assert replace(read_state(model.directory), samples={}) == replace(read_state(tmp_path / "files"), samples={})
    assert count_suffixes(directory) == count_suffixes(tmp_path / "files")
    with pytest.raises(DataError, match="validated on all 8 clips"):
        model.evaluate({"one": table})


def test_evaluate_scores_arrays_like_files_and_excludes_trained_clips(trained_model_dir, tone_corpora):
    model, directory = Model.open(trained_model_dir), tone_corpora / "one"
    clips = [(samples, text[:-1]) for samples, text in read_clips(directory / "test.tsv")]
    paths = [(item.audio.path, item.text[:-1]) for item in read_utterances(directory / "test.tsv")]
    score = model.evaluate(clips + read_clips(directory / "train.tsv")[:3]).languages["one"]
    expected = model.evaluate({"one": paths}).languages["one"]
    assert score.cer > 0
    assert score == replace(expected, excluded=3, worst=score.worst)


def test_more_corrects_a_clip_from_an_array_and_erase_finds_its_speaker(model_dir, tone_corpora):
    model = open_model(model_dir, cer_tolerance=math.inf)
    samples, _ = read_clips(tone_corpora / "one" / "test.tsv")[0]
    for text in ("aaa bbb", "ccc ddd"):
        model.add({"one": [(samples, text, 7)]}, more=True, steps=1)
    assert [record.text for record in read_replay_set(model_dir, "one").records if record.speaker] == ["ccc ddd"]
    assert model.erase(speakers="7").clips == {"one": 1}


@pytest.mark.parametrize(
    "convert",
    [np.asarray, np.transpose, torch.from_numpy, lambda array: (array * 2**31).astype(np.int32)],
    ids=["frames first", "channels first", "tensor", "int32"],
)
@pytest.mark.parametrize("channel", [None, 2])
def test_array_decodes_like_a_file(tmp_path, convert, channel):
    soundfile.write(tmp_path / "clip.wav", np.stack([SAMPLES, SAMPLES[::-1]], 1) / 2, 44_100)
    clips = [
        convert(soundfile.read(tmp_path / "clip.wav")[0]),
        (tmp_path / "clip.wav").read_bytes(),
        tmp_path / "clip.wav",
    ]
    *actual, expected = (
        item.audio.load() for item in load_utterances([(clip, "a") for clip in clips], 44_100, channel)
    )
    np.testing.assert_array_equal(actual, [expected, expected])


def test_generator_may_reuse_its_buffer(trained_model_dir, tone_corpora):
    def iter_clips(clips):
        buffer = np.zeros(3 * SAMPLE_RATE, np.int16)
        for samples, text in clips:
            buffer[: len(samples)] = samples
            yield buffer[: len(samples)], text

    model, clips = Model.open(trained_model_dir), read_clips(tone_corpora / "one" / "test.tsv")[:3]
    assert model.evaluate({"one": iter_clips(clips)}) == model.evaluate({"one": clips})


def test_interval_of_an_array_can_be_read():
    (utterance,) = load_utterances([(SAMPLES, "a")])
    np.testing.assert_array_equal(replace(utterance.audio, start=0.25, end=0.5).load(), SAMPLES[4000:8000])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"x": [(SAMPLES,)]}, {}, r"data\['x'\]\[0\] must be a path, or a tuple"),
        ({"x": [(SAMPLES, "a"), (SAMPLES, None)]}, {}, r"the text of data\['x'\]\[1\] must be a string"),
        ({"x": [(SAMPLES, "a", 1.5)]}, {}, "the speaker of"),
        ({"x": [(None, "a")]}, {}, "the audio of"),
        ({"x": [([1, 2, 3], "a")]}, {}, "the audio of"),
        ({"x": [(SAMPLES * 2**15, "a")]}, {}, "from -1 to 1"),
        ({"x": [(SAMPLES * np.nan, "a")]}, {}, "must be finite"),
        ({"x": [(np.zeros((80, 300)), "a")]}, {}, "channels"),
        ({"x": [("missing.wav", "a")]}, {}, "no such file"),
        ({"x": [(SAMPLES, "a")]}, {"rate": 16}, "rate must be from"),
        ({"x": iter([])}, {"replace": True}, "iterator is empty"),
        ([(SAMPLES, "a")], {}, "which language"),
    ],
)
def test_invalid_clips_are_refused_before_anything_is_written(tmp_path, data, options, message):
    with pytest.raises(DataError, match=message):
        Model.open(tmp_path / "model").add(data, **options)
    assert not (tmp_path / "model").exists()
