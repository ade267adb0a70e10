"""`add` with a head: results, limits, unusable data and recovery from training faults."""

import math
import shutil
from functools import reduce
from itertools import count

import numpy as np
import pytest
import soundfile
import torch
from factories import SAMPLE_RATE, generate_noise, load_backbone, read_model_files, synthesize_tones
from training_utils import (
    compute_test_cer,
    create_fixed_plan,
    filter_events,
    load_ctc_model,
    read_replay_set,
    read_state,
)

from newtongue import DataError, Model, TrainingError
from newtongue.backbones import Backbone
from newtongue.data import read_utterances
from newtongue.errors import TimeLimitError
from newtongue.modules.output_layer import OutputLayer
from newtongue.progress import FinalizationStarted, StepCompleted, ValidationCompleted
from newtongue.training.data.example import Example
from newtongue.training.data.feature_cache import FeatureCache
from newtongue.training.data.loader import FeatureLoader
from newtongue.training.layer_probe import select_layer
from newtongue.training.step import StepRunner
from newtongue.training.tasks import losses
from newtongue.training.trainer import AVERAGING_HORIZON


def compute_blank_loss(logits, targets):
    """A replacement for the CTC loss that causes blank collapse."""
    return -torch.cat(logits).float().log_softmax(1)[:, 0].sum()


def test_head_learns_and_reloads(trained_model_dir, tone_corpora):
    assert compute_test_cer(Model.open(trained_model_dir), tone_corpora) < 0.1


def test_weights_depend_on_the_seed_and_not_on_the_cache_size(trained_model_dir, train_model, tmp_path):
    # Weight files are named by the hash of their contents.
    expected_names, rng_state = read_model_files(trained_model_dir).keys(), torch.get_rng_state()
    train_model(tmp_path / "same", "one", cache=tmp_path / "cache", hyperparameters={"max_cache_bytes": 200_000})
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "cache").iterdir()) <= 200_000
    assert read_model_files(tmp_path / "same").keys() == expected_names
    assert torch.equal(torch.get_rng_state(), rng_state), "training must preserve the caller's RNG state"
    train_model(tmp_path / "other", "one", seed=1)
    assert read_model_files(tmp_path / "other").keys() != expected_names


def test_unusable_clips_are_skipped_and_reported(backbone, tone_corpora, tmp_path, caplog):
    table = shutil.copytree(tone_corpora / "one", tmp_path / "data") / "train.tsv"
    sample_counts = {"empty": 0, "tiny": 200, "repeats": SAMPLE_RATE // 5, "long": 31 * SAMPLE_RATE}
    for name, sample_count in sample_counts.items():
        soundfile.write(table.parent / f"{name}.wav", generate_noise(sample_count), SAMPLE_RATE)
    (table.parent / "broken.wav").write_text("no")
    with table.open("a") as file:
        file.write("empty.wav\tab\ntiny.wav\ta\nrepeats.wav\taaaaaaa\nlong.wav\tb\nbroken.wav\tc\ntrain0.wav\t?\n")
    result = Model.open(tmp_path / "model").add({"one": table}, backbone=backbone, steps=90).languages["one"]
    reasons = {int(skipped.origin.split()[-1]): skipped.reason for skipped in result.skipped}
    expected = ["empty", "empty", "7 letters cannot fit", "longer than 30", "cannot be decoded", "no transcript"]
    assert sorted(reasons) == list(range(42, 48))
    for line_number, fragment in enumerate(expected, 42):
        assert fragment in reasons[line_number]
    assert result.cer < 0.2
    assert result.removed == {"?": 1}
    assert result.utterances + result.validation_utterances == 40
    assert "skipped 6 of 46 clips" in caplog.text


def test_too_little_data_creates_no_model_directory(backbone, tone_corpora, tmp_path):
    (tmp_path / "one.tsv").write_text(f"path\ttext\n{tone_corpora}/one/train0.wav\tab\n")
    with pytest.raises(DataError, match="too little data to train on"):
        Model.open(tmp_path / "model").add({"one": tmp_path / "one.tsv"}, backbone=backbone)
    assert not (tmp_path / "model").exists()


def test_step_limit_bounds_the_audio_that_is_read(train_model, tmp_path, caplog):
    result = train_model(tmp_path, "one", steps=2, hyperparameters={"max_cer": math.inf})[1].languages["one"]
    assert 16 <= result.seconds < 18
    assert result.unused > 10
    assert f"too short to read {result.unused} more clips" in caplog.text


def test_infeasible_time_limit_reports_the_required_time(train_model, tmp_path):
    with pytest.raises(TimeLimitError, match=r"too short.*use --time") as raised:
        train_model(tmp_path / "model", "one", steps=None, time=0.001)
    assert 0.001 < raised.value.required_seconds < math.inf
    assert not (tmp_path / "model").exists()


def test_infeasible_time_limit_exits_with_status_2(run, backbone, tone_corpora, tmp_path):
    data = f"one={tone_corpora}/one/train.tsv"
    assert "use --time" in run("add", tmp_path / "model", data, "--backbone", backbone, "--time", 0.001, status=2).err
    assert not (tmp_path / "model").exists()


def test_skipped_backbone_stage_is_reported_and_the_head_is_trained(train_model, tone_corpora, tmp_path, caplog):
    model, _ = train_model(tmp_path, "one", method="puma", plan=create_fixed_plan(90, backbone_steps=[None]))
    assert "too short to train through the backbone" in caplog.text
    assert compute_test_cer(model, tone_corpora) < 0.1


def test_run_without_limits_terminates(train_model, tone_corpora, tmp_path):
    events, hyperparameters = [], {"max_epochs": 1, "min_step_limit": 120}
    model, _ = train_model(tmp_path, "one", steps=None, progress=events.append, hyperparameters=hyperparameters)
    final_fractions = {event.stage: event.stage_fraction for event in filter_events(events, StepCompleted)}
    assert final_fractions == {"head": 1, "LoRA": 1}
    assert compute_test_cer(model, tone_corpora) < 0.1


def test_partial_validation_stores_all_held_out_clips_and_no_best_cer(train_model, trained_model_dir, tmp_path):
    plan = create_fixed_plan(60, validation_fraction=0.4)
    result = train_model(tmp_path, "one", method="head", plan=plan)[1].languages["one"]
    expected, actual = (
        [utterance.text for utterance in read_replay_set(model_dir, "one").validation]
        for model_dir in (trained_model_dir, tmp_path)
    )
    assert actual == expected
    assert 0 < result.validation_utterances < len(expected)
    config = read_state(tmp_path).languages["one"]
    assert config.validation_cer == result.cer < 1
    assert config.best_cer == 1
    assert read_state(trained_model_dir).languages["one"].best_cer < 1


def test_head_finalization_encodes_only_the_reversed_clips(train_model, tmp_path, monkeypatch):
    extract_features, iter_layers = Backbone.extract_features, Backbone.iter_layers
    waveforms, batch_sizes = [], []

    def record_waveforms(backbone, batch):
        waveforms.extend(batch)
        return extract_features(backbone, batch)

    def record_batch_size(backbone, batch, *arguments):
        batch_sizes.append(len(batch))
        return iter_layers(backbone, batch, *arguments)

    def start_recording(event):
        if isinstance(event, FinalizationStarted):
            monkeypatch.setattr(Backbone, "extract_features", record_waveforms)
            monkeypatch.setattr(Backbone, "iter_layers", record_batch_size)

    options = {"method": "head", "steps": 5, "hyperparameters": {"max_cer": math.inf}}
    train_model(tmp_path, "one", progress=start_recording, **options)
    held_out = [utterance.audio.load() for utterance in read_replay_set(tmp_path, "one").validation]
    assert sum(batch_sizes) == len(waveforms) == len(held_out)
    for waveform in waveforms:
        assert any(len(clip) == len(waveform) and np.allclose(clip[::-1], waveform, atol=1e-3) for clip in held_out)


def test_replay_set_duration_is_bounded(train_model, tmp_path):
    train_model(tmp_path, "one", steps=5, hyperparameters={"replay_seconds": 10, "max_cer": math.inf})
    sample_count = sum(len(utterance.audio.load()) for utterance in read_replay_set(tmp_path, "one").train)
    assert 8 < sample_count / SAMPLE_RATE <= 10


def test_non_finite_gradient_is_not_applied(train_model, tone_corpora, tmp_path, monkeypatch, caplog):
    compute_ctc_loss, call_indices = losses.compute_ctc_loss, count()

    def compute_faulty_loss(logits, targets):
        return compute_ctc_loss(logits, targets) * (math.nan if next(call_indices) % 9 == 3 else 1)

    monkeypatch.setattr(losses, "compute_ctc_loss", compute_faulty_loss)
    model, _ = train_model(tmp_path, "one")
    assert "not finite" in caplog.text
    assert compute_test_cer(model, tone_corpora) < 0.1


def test_blank_collapsed_model_is_not_saved(model_dir, train_model, monkeypatch):
    files = read_model_files(model_dir)
    monkeypatch.setattr(losses, "compute_ctc_loss", compute_blank_loss)
    with pytest.raises(TrainingError, match="writes almost nothing"):
        train_model(model_dir, "two", steps=40)
    assert read_model_files(model_dir) == files


def test_blank_collapse_repeats_the_flat_start(train_model, tone_corpora, tmp_path, monkeypatch):
    compute_ctc_loss, compute_flat_start_loss = losses.compute_ctc_loss, losses.compute_flat_start_loss
    events = []

    def end_fault_on_repeated_flat_start(*arguments):
        if filter_events(events, ValidationCompleted):
            monkeypatch.setattr(losses, "compute_ctc_loss", compute_ctc_loss)
        return compute_flat_start_loss(*arguments)

    monkeypatch.setattr(losses, "compute_ctc_loss", compute_blank_loss)
    monkeypatch.setattr(losses, "compute_flat_start_loss", end_fault_on_repeated_flat_start)
    model, _ = train_model(tmp_path, "one", steps=400, progress=events.append)
    assert compute_test_cer(model, tone_corpora) < 0.2


@pytest.mark.parametrize("informative_layer", [2, 3])
def test_probe_selects_the_only_informative_layer(backbone, tone_corpora, tmp_path, informative_layer):
    encoder = load_backbone(backbone)
    iter_layers = encoder.iter_layers

    def iter_noisy_layers(*arguments):
        for layer, batch in enumerate(iter_layers(*arguments), 1):
            yield batch if layer == informative_layer else batch.map_frames(torch.randn_like)

    encoder.iter_layers = iter_noisy_layers
    utterances = read_utterances(tone_corpora / "one" / "train.tsv")
    examples = [Example(utterance.audio, tuple(utterance.text), "one") for utterance in utterances]
    assert select_layer(examples, FeatureLoader(FeatureCache(tmp_path, 2**30), encoder)) == informative_layer


def test_related_tokens_share_gradients_and_fold_into_plain_weights():
    tokens = ["", "ሉ", "ላ", "ሙ", "ማ", "ብ"]
    output = OutputLayer(1, len(tokens))
    output.tie_related_tokens(tokens)
    output.compute_affine()[0][1].sum().backward()
    torch.optim.SGD(output.parameters(), 1).step()
    weight = output.compute_affine()[0].detach().clone()
    assert [bool(row) for row in weight] == [False, True, True, True, False, False]
    output.fold_tied_weights()
    assert torch.equal(output.weight, weight)
    assert set(output.state_dict()) == {"weight", "bias"}


def test_declared_letters_and_case_apply_to_transcripts_and_scores(backbone, tone_corpora, tmp_path):
    data = shutil.copytree(tone_corpora / "one", tmp_path / "data")
    spelling = str.maketrans({"a": "kʰ", "b": "|", "c": "!", "d": "E"})
    for utterance in read_utterances(data / "train.tsv"):
        utterance.audio.path.with_suffix(".txt").write_text(utterance.text.translate(spelling), encoding="utf-8")
    Model.open(tmp_path / "model").add({"x": data}, backbone=backbone, steps=90, letters="kʰ, !", keep_case=True)
    model = Model.open(tmp_path / "model")
    assert set(model.info().languages["x"].alphabet) == {" ", "kʰ", "|", "!", "E", "e"}
    assert model.transcribe(synthesize_tones("abc de", "abcde")).text == "kʰ|! Ee"
    assert model.evaluate(data, include_trained=True).languages["x"].cer < 0.05


def test_a_long_head_stage_ends_with_the_moving_average_of_its_weights(train_model, tmp_path, monkeypatch):
    biases, run_step = [], StepRunner.__call__

    def run_and_record(runner, step):
        is_applied = run_step(runner, step)
        biases.append(runner.model.language_modules["one"].output.bias.detach().clone())
        return is_applied

    monkeypatch.setattr(StepRunner, "__call__", run_and_record)
    train_model(tmp_path / "model", "one", steps=20, hyperparameters={"min_averaging_steps": 20, "max_cer": 100})
    expected = reduce(lambda average, bias: average.lerp(bias, 1 / (20 * AVERAGING_HORIZON)), biases)
    torch.testing.assert_close(load_ctc_model(tmp_path / "model").language_modules["one"].output.bias, expected)
