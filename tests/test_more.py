"""`add --more`: training a stored language further."""

import math

import numpy as np
import pytest
import soundfile
from factories import SAMPLE_RATE, generate_sentences, read_model_files, synthesize_tones
from training_utils import compute_test_cer, load_ctc_model, open_model, read_replay_set

from newtongue import Model, ModelError, TrainingError
from newtongue.training.step import StepRunner
from newtongue.training.tasks import ValidationResult
from newtongue.training.tasks.ctc import CtcTask


@pytest.fixture
def new_data(tone_corpora):
    return {"one": tone_corpora / "one" / "test.tsv"}


def get_output_bias(ctc_model):
    return ctc_model.language_modules["one"].output.bias.data


@pytest.mark.parametrize("method", ["head", "puma"])
def test_more_adds_a_letter_and_supersedes_earlier_transcripts(train_model, tone_corpora, tmp_path, method):
    # A narrow head learns a new letter slowly, and one error in this validation set is 1.7% CER.
    hyperparameters = {"head_width": 160, "cer_tolerance": 0.04}
    model, addition = train_model(tmp_path / "model", "one", method=method, steps=130, hyperparameters=hyperparameters)
    data_dir, prefixes = tmp_path / "more", [f"{text} " for text in generate_sentences("abcde", 12, 2)]
    data_dir.mkdir()
    padding = SAMPLE_RATE // 10
    for index, prefix in enumerate(prefixes):
        parts = synthesize_tones(prefix, "abcde")[:-padding], synthesize_tones("ŋ", "abcdeŋ")[padding:]
        soundfile.write(data_dir / f"{index}.wav", np.concatenate(parts), SAMPLE_RATE)
    for letter in ("x", "ŋ"):
        for index, prefix in enumerate(prefixes):
            (data_dir / f"{index}.txt").write_text(prefix + letter, encoding="utf-8")
        result = model.add({"one": data_dir}, more=True, steps=120).languages["one"]
    assert result.cer_before is not None
    assert result.validation_utterances == addition.languages["one"].validation_utterances
    assert result.utterances == model.info().languages["one"].utterances == 33 + 12
    assert model.transcribe(data_dir / "0.wav").text.endswith("ŋ")
    assert compute_test_cer(model, tone_corpora) < 0.1
    assert not any("x" in record.text for record in read_replay_set(model.directory, "one").records)


def test_short_run_retains_the_whole_replay_set(model_dir, new_data):
    result = open_model(model_dir, cer_tolerance=math.inf).add(new_data, more=True, steps=1).languages["one"]
    assert result.utterances < 12
    assert len(read_replay_set(model_dir, "one").train) > 33


def test_regression_is_not_saved(model_dir, new_data, monkeypatch):
    def suppress_token(runner, step):
        get_output_bias(runner.model)[2] = -99
        return True

    files = read_model_files(model_dir)
    monkeypatch.setattr(StepRunner, "__call__", suppress_token)
    with pytest.raises(TrainingError, match="would rise"):
        Model.open(model_dir).add(new_data, more=True, steps=3)
    assert read_model_files(model_dir) == files


def test_more_requires_the_language_and_its_replay_set(model_dir, new_data):
    files, model = read_model_files(model_dir), Model.open(model_dir)
    with pytest.raises(ModelError, match="does not have two"):
        model.add({"two": new_data["one"]}, more=True)
    next(model_dir.glob("private/samples/*/validation-0.flac")).unlink()
    with pytest.raises(ModelError, match="--replace"):
        model.add(new_data, more=True)
    assert read_model_files(model_dir) == files


def test_last_weights_win_a_validation_tie(model_dir, new_data, monkeypatch):
    def increment_bias(runner, step):
        get_output_bias(runner.model).add_(0.01)
        return True

    initial_bias = get_output_bias(load_ctc_model(model_dir))
    monkeypatch.setattr(StepRunner, "__call__", increment_bias)
    monkeypatch.setattr(CtcTask, "validate", lambda *_: ValidationResult(cer=0, wer=0))
    Model.open(model_dir).add(new_data, more=True, steps=150)
    change = get_output_bias(load_ctc_model(model_dir)) - initial_bias
    assert change.tolist() == pytest.approx([1.5] * len(initial_bias), abs=0.01)
