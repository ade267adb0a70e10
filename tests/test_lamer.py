import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from factories import SAMPLE_RATE, generate_noise, generate_sentences, join_tones, load_backbone, save_backbone
from training_utils import (
    assert_identical,
    compute_test_cer,
    copy_backbone_weights,
    create_fixed_plan,
    fail_initial_validation,
    get_replay_directory,
    load_ctc_model,
    read_state,
    record_around_stages,
)

from newtongue import DataError, Model
from newtongue.backbones import EncoderAdapters
from newtongue.backends import select_backend
from newtongue.config import RunOptions
from newtongue.data import read_utterances
from newtongue.modules.config import ExpertConfig
from newtongue.modules.lora import MoeLora, MoeLoraLayer, Routing, compute_balance_loss
from newtongue.modules.packing import PackedBatch
from newtongue.storage import UNTRANSCRIBED_KEY
from newtongue.storage.replay import load_replay_recordings
from newtongue.training.methods.lamer import create_expert_config
from newtongue.training.step import StepRunner
from newtongue.training.tasks.ctc import CtcTask
from newtongue.training.tasks.masked_prediction import UnitPredictor

pytestmark = pytest.mark.usefixtures("tiny_ulp")

EXPERT_CONFIG = ExpertConfig((1, 4, 6), rank=3, top=2)


def randomize_weights(module):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return module


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_untrained_experts_do_not_change_the_output(encoder):
    batch, experts = encoder.extract_features([generate_noise(9000)]), MoeLora(32, 48, EXPERT_CONFIG)
    actual = encoder(batch, 3, EncoderAdapters(experts=experts))
    torch.testing.assert_close(list(actual), list(encoder(batch, 3)), atol=1e-5, rtol=0)
    assert not experts.is_trained
    assert randomize_weights(experts).is_trained


def test_fused_experts_match_a_loop_in_outputs_and_gradients(encoder):
    encoder.load_layers(1)
    layer, moe_layer = encoder.layers[0], randomize_weights(MoeLoraLayer(32, 48, 5, EXPERT_CONFIG))
    hidden_states = torch.randn(64, 32, requires_grad=True)
    probabilities = (hidden_states @ moe_layer.router.T).softmax(1)
    top_probabilities = probabilities * (probabilities >= probabilities.sort(1).values[:, -2:-1])
    gates = top_probabilities / top_probabilities.sum(1, keepdim=True)

    def apply_projection(inputs, base_layer, lora):
        base_weights = base_layer.state_dict()
        outputs = inputs @ base_weights["weight"].T + base_weights["bias"]
        for index, (down, up) in enumerate(zip(lora.down.split(3), lora.up.split(3), strict=True)):
            outputs = outputs + gates[:, index, None] * (inputs @ down.T @ up)
        return outputs

    intermediate = torch.nn.functional.gelu(apply_projection(hidden_states, layer.fc1, moe_layer.fc1))
    expected = apply_projection(intermediate, layer.fc2, moe_layer.fc2)
    actual = moe_layer(layer.fc1, layer.fc2, PackedBatch(hidden_states, (64,)))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    leaves = [hidden_states, *moe_layer.parameters()]
    gradients = [torch.autograd.grad(outputs.square().mean(), leaves) for outputs in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_each_frame_is_routed_to_k_experts_and_padding_is_excluded(backbone, precision):
    encoder = load_backbone(backbone, select_backend("cpu", precision))
    batch, routings = encoder.extract_features([generate_noise(9000), generate_noise(5000)]), []
    encoder(batch, 3, EncoderAdapters(experts=randomize_weights(MoeLora(32, 48, EXPERT_CONFIG)), routings=routings))
    for routing, top_k in zip(routings, (1, 2, 2), strict=True):
        assert (routing.gates > 0).sum(1).tolist() == [top_k] * sum(map(len, batch))
        torch.testing.assert_close(routing.gates.sum(1), torch.ones(len(routing.gates)))


def test_batch_through_experts_equals_unbatched_clips(encoder):
    batch = encoder.extract_features([generate_noise(9000), generate_noise(5000, 1)])
    adapters = EncoderAdapters(experts=randomize_weights(MoeLora(32, 48, EXPERT_CONFIG)))
    expected = [encoder(PackedBatch.from_sequences([features]), 3, adapters)[0] for features in batch]
    torch.testing.assert_close(list(encoder(batch, 3, adapters)), expected, atol=2e-4, rtol=0)


def test_balance_loss_matches_the_closed_form():
    routing = Routing(torch.tensor([[0.5, 0.3, 0.2], [0.6, 0.1, 0.3]]), torch.tensor([[0.6, 0.4, 0], [0.7, 0, 0.3]]))
    assert compute_balance_loss([routing], 1).item() == pytest.approx(3 * (0.55 * 1 + 0.2 * 0.5 + 0.25 * 0.5))


def test_balance_loss_recovers_a_collapsed_router():
    torch.manual_seed(0)
    moe_layer, hidden_states = MoeLoraLayer(32, 48, 6, EXPERT_CONFIG), torch.randn(500, 32) + 1
    moe_layer.router.data[:2] += 0.3
    assert moe_layer.compute_routing(hidden_states).expert_fractions[2:].max() < 0.01
    optimizer = torch.optim.Adam([moe_layer.router], 0.005)
    for _ in range(300):
        optimizer.zero_grad()
        compute_balance_loss([moe_layer.compute_routing(hidden_states)], 1).backward()
        optimizer.step()
    assert moe_layer.compute_routing(hidden_states).expert_fractions.tolist() == pytest.approx([1 / 3] * 6, abs=0.08)


def test_deeper_layers_have_more_experts_and_one_expert_is_plain_lora():
    paper_config = create_expert_config(RunOptions(), 24)
    assert paper_config.allocation == (2,) * 6 + (4,) * 6 + (6,) * 6 + (8,) * 6
    with torch.device("meta"):
        experts = MoeLora(1024, 4096, paper_config)
        lora = MoeLora(1024, 4096, create_expert_config(RunOptions(experts=1, rank=24), 24))
    assert count_parameters(experts) == 120 * (2 * 12 * 5120 + 1024)
    assert experts.count_active_parameters() == 48 * 2 * 12 * 5120 + 120 * 1024
    assert lora.count_active_parameters() == count_parameters(lora)


def test_k_means_separates_planted_clusters_despite_per_clip_offsets():
    torch.manual_seed(1)
    centers, cluster_ids = 5 * torch.randn(3, 8), torch.arange(90) % 3
    clips = [centers[cluster_ids] + 0.1 * torch.randn(90, 8) + 20 * torch.randn(8) for _ in range(4)]
    predictor = UnitPredictor(8, 8, 12)
    predictor.fit_centroids(clips)
    units = torch.cat([predictor.assign_units(clip) for clip in clips]).tolist()
    assert len(set(zip(units, cluster_ids.repeat(4).tolist(), strict=True))) == len(set(units))


def test_unit_logits_scale_with_the_features_so_their_magnitude_cannot_drift():
    predictor, features = randomize_weights(UnitPredictor(8, 8, 3)), torch.randn(50, 8)
    predictor.calibrate([features])
    original, scaled = (logits - predictor.output.bias for logits in predictor([features, features / 100]))
    torch.testing.assert_close(scaled, original / 100, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["hubert", "base", "whisper"])
def test_adapt_learns_the_units_and_the_backbone_stays_bit_identical(kind, adapt_model, tmp_path, monkeypatch):
    save_backbone(kind, tmp_path / kind)
    snapshots = record_around_stages(monkeypatch, copy_backbone_weights)
    # A random convolutional front end retains too little of the tones to learn much, in any number of steps.
    steps, max_unit_error = (60, 0.3) if kind == "whisper" else (10, 1)
    model, result = adapt_model(tmp_path / "model", backbone=tmp_path / kind, steps=steps)
    before, after = snapshots
    assert_identical(after, before)
    assert model.languages == []
    assert result.unit_error < max_unit_error
    assert load_ctc_model(tmp_path / "model").experts["(experts 1)"].is_trained


def test_adapt_segments_long_recordings_drops_silence_and_reports_invalid_files(adapt_model, tmp_path):
    (tmp_path / "audio").mkdir()
    spans = join_tones(tmp_path / "audio" / "long.wav", generate_sentences("abcde", 12, 0), "abcde", pause=6)
    (tmp_path / "audio" / "bad.wav").write_text("no")
    _, result = adapt_model(tmp_path / "model", tmp_path / "audio", steps=20)
    assert 1 <= result.audio_seconds / sum(end - start for start, end in spans) < 2.2
    assert [skipped.origin[-7:] for skipped in result.skipped] == ["bad.wav"]


def test_adapt_rejects_silence(adapt_model, tmp_path):
    soundfile.write(tmp_path / "silence.wav", np.zeros(5 * SAMPLE_RATE), SAMPLE_RATE)
    with pytest.raises(DataError, match="too little to adapt on"):
        adapt_model(tmp_path / "model", tmp_path / "silence.wav")
    assert not (tmp_path / "model").exists()


def test_repeated_adapt_refits_earlier_languages_and_serves_later_ones(
    model_dir, run, train_model, backbone, tone_corpora, monkeypatch
):
    # The seven validation clips have only 60 letters.
    monkeypatch.setattr(Model, "hyperparameters", replace(Model.hyperparameters, cer_tolerance=0.05))
    command = ("adapt", model_dir, tone_corpora / "two", "--teacher", backbone, "--steps", 60, "--units", 8)
    result = json.loads(run(*command, "--json").out)
    assert result["replayed_seconds"] > 0
    assert result["stayed"] == []
    assert list(result["guard"]) == ["one"]
    model, _ = train_model(model_dir, "two", steps=200)
    state = read_state(model_dir)
    assert {config.experts for config in state.languages.values()} == set(state.experts) == {"(experts 1)"}

    assert "earlier language" in run(*command).out
    assert load_replay_recordings(get_replay_directory(model_dir, UNTRANSCRIBED_KEY))
    assert list(read_state(model_dir).experts)[-1] == "(experts 2)"
    assert max(compute_test_cer(Model.open(model_dir), tone_corpora, language) for language in ("one", "two")) < 0.2
    assert "fixed --experts" in run(*command, "--rank", 3, status=2).err
    model.undo()
    assert read_state(model_dir) == state


@pytest.mark.parametrize("method", ["adapter", "puma"])
def test_language_with_inner_modules_is_refitted_at_its_layer(method, train_model, adapt_model, tmp_path):
    train_model(tmp_path, "one", method=method, layer=1, plan=create_fixed_plan(54, backbone_steps=[10]))
    _, result = adapt_model(tmp_path, steps=25, hyperparameters={"cer_tolerance": 0.1})
    config = read_state(tmp_path).languages["one"]
    assert not result.stayed
    assert (config.experts, config.layer) == ("(experts 1)", 1)
    assert config.validation_cer == result.guard["one"].after


@pytest.mark.parametrize("cause", ["regression", "missing replay set"])
def test_language_that_cannot_be_refitted_is_unchanged(model_dir, adapt_model, tone_corpora, monkeypatch, cause):
    expected = list(Model.open(model_dir).transcribe_all(tone_corpora / "one" / "test.tsv", greedy=True))
    if cause == "regression":
        validate = CtcTask.validate
        monkeypatch.setattr(CtcTask, "validate", lambda *arguments: replace(validate(*arguments), cer=0.5))
    else:
        shutil.rmtree(model_dir / "private")
    model, result = adapt_model(model_dir, steps=10)
    assert result.stayed == ("one",)
    assert read_state(model_dir).experts
    assert list(model.transcribe_all(tone_corpora / "one" / "test.tsv", greedy=True)) == expected


@pytest.mark.parametrize("method", ["lamer", "puma+lamer"])
def test_experts_train_with_ctc_under_the_guard(method, train_model, tone_corpora, tmp_path):
    options = {"method": method, "hyperparameters": {"last_weights_margin": math.inf}}
    train_model(tmp_path, "one", steps=130, layer=2, **options)
    model, addition = train_model(tmp_path, "two", steps=200, **options)
    assert list(addition.guard) == ["one"]
    assert list(read_state(tmp_path).experts) == ["(experts 1)"]
    assert max(compute_test_cer(model, tone_corpora, language) for language in ("one", "two")) < 0.2
    counts = model.info().parameters
    assert 0 < counts.active_experts < counts.experts <= counts.shared


def test_expert_update_that_causes_a_regression_is_discarded(
    adapt_model, train_model, tone_corpora, tmp_path, monkeypatch
):
    adapt_model(tmp_path, steps=5)
    model, _ = train_model(tmp_path, "one")
    expected, run_step = list(model.transcribe_all(tone_corpora / "one" / "test.tsv")), StepRunner.__call__

    def run_step_and_corrupt_experts(runner, step):
        is_applied = run_step(runner, step)
        if runner.task.runs_backbone:
            randomize_weights(runner.model.experts["(experts 1)"])
        return is_applied

    monkeypatch.setattr(StepRunner, "__call__", run_step_and_corrupt_experts)
    fail_initial_validation(monkeypatch)
    model, addition = train_model(tmp_path, "two", method="lamer", plan=create_fixed_plan(78, backbone_steps=[10]))
    assert addition.frozen
    assert addition.guard["one"].after > addition.guard["one"].best + 0.05
    assert list(model.transcribe_all(tone_corpora / "one" / "test.tsv", "one")) == expected


def test_report_is_self_contained_and_has_no_transcripts(model_dir, adapt_model, train_model, run, tone_corpora):
    adapt_model(model_dir, steps=10)
    train_model(model_dir, "two", steps=40)
    page = run("report", model_dir).out
    assert page.count("<svg") >= 4
    for fragment in ('class="heat"', "3. add two", "hypothesis"):
        assert fragment in page
    references = [utterance.text for utterance in read_utterances(tone_corpora / "one" / "train.tsv")]
    for fragment in (*references, "<script", "http", "src="):
        assert fragment not in page
    shutil.rmtree(model_dir / "private")
    assert "missing from private/" in run("report", model_dir).out
