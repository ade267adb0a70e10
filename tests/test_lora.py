import math
from collections import defaultdict

import pytest
import torch
from factories import read_model_files, synthesize_tones
from training_utils import compute_test_cer, create_fixed_plan, fail_initial_validation, load_ctc_model, read_state

from newtongue.backbones import Backbone
from newtongue.inference.language_id import LanguageClassifier
from newtongue.modules.dropout import add_babble
from newtongue.progress import StepCompleted
from newtongue.training.tasks import ctc


def test_lora_is_private_to_its_language(model_dir, train_model, tone_corpora, monkeypatch, two_threads):
    fail_initial_validation(monkeypatch)
    initial_files = read_model_files(model_dir)
    train_model(model_dir, "two", method="lora", plan=create_fixed_plan(90, backbone_steps=[40]))
    model, _ = train_model(model_dir, "three")
    experts = {language: config.experts for language, config in read_state(model_dir).languages.items()}
    assert experts == {"one": "", "two": "(two LoRA)", "three": ""}
    assert load_ctc_model(model_dir).experts["(two LoRA)"].is_trained
    assert initial_files.keys() < read_model_files(model_dir).keys()
    counts = model.info().parameters
    assert counts.shared == 0
    assert counts.per_language["two"] > counts.per_language["three"]
    assert compute_test_cer(model, tone_corpora, "two") < 0.15

    # Identification uses the backbone pass that all languages share. Only transcription uses the LoRA.
    pass_uses_lora, iter_layers = [], Backbone.iter_layers

    def record_pass(backbone, batch, num_layers, adapters):
        pass_uses_lora.append(adapters.experts is not None)
        return iter_layers(backbone, batch, num_layers, adapters)

    monkeypatch.setattr(Backbone, "iter_layers", record_pass)
    monkeypatch.setattr(LanguageClassifier, "compute_probabilities", lambda *_: torch.tensor([[0.0, 1.0, 0.0]]))
    waveform = synthesize_tones("edc xy", "edcxy")
    assert model.identify(waveform).language == "two"
    assert pass_uses_lora == [False]
    assert model.transcribe(waveform).segments[0].words == model.transcribe(waveform, "two").segments[0].words
    assert pass_uses_lora == [False, False, True, True]
    model.remove("two")
    assert not read_state(model_dir).experts


def test_lora_on_an_adapted_backbone_is_a_copy_of_the_shared_experts(train_model, adapt_model, tmp_path, monkeypatch):
    adapt_model(tmp_path, steps=3)
    shared_experts_hash = read_state(tmp_path).weights["(experts 1)"]
    with monkeypatch.context() as patch:
        fail_initial_validation(patch)
        train_model(tmp_path, "one", method="lora", plan=create_fixed_plan(60, backbone_steps=[10]))
    state = read_state(tmp_path)
    assert state.languages["one"].base == "(experts 1)"
    assert state.weights["(experts 1)"] == shared_experts_hash
    assert state.experts["(one LoRA)"] == state.experts["(experts 1)"]

    # Whether or not the language is refitted, the model stores only the experts in use.
    assert adapt_model(tmp_path, steps=1)[1].guard.keys() == {"one"}
    state = read_state(tmp_path)
    assert state.experts.keys() == {state.languages["one"].experts, state.languages["one"].base, "(experts 2)"} - {""}


@pytest.mark.parametrize(
    ("lora_steps", "improves_cer", "expected_method"), [(5, True, "lora"), (5, False, "head"), (None, True, "head")]
)
def test_auto_keeps_a_lora_only_if_it_is_planned_and_improves_cer(
    train_model, tmp_path, monkeypatch, caplog, lora_steps, improves_cer, expected_method
):
    if improves_cer:
        fail_initial_validation(monkeypatch)
    plan = create_fixed_plan(60, backbone_steps=[lora_steps])
    hyperparameters = {"last_weights_margin": math.inf if improves_cer else 0}
    _, addition = train_model(tmp_path, "one", steps=None, plan=plan, hyperparameters=hyperparameters)
    assert addition.languages["one"].method == expected_method
    assert bool(read_state(tmp_path).experts) == (expected_method == "lora")
    assert "too short" not in caplog.text


def test_babble_ramps_up_in_cached_stages_only(train_model, tmp_path, monkeypatch):
    step_gains, stage_gains = set(), defaultdict(list)

    def record_gain(features, max_gain):
        step_gains.add(max_gain)
        return add_babble(features, max_gain)

    def collect_step_gains(event):
        if isinstance(event, StepCompleted):
            stage_gains[event.stage] += step_gains
            step_gains.clear()

    monkeypatch.setattr(ctc, "add_babble", record_gain)
    plan, hyperparameters = create_fixed_plan(12, backbone_steps=[3]), {"babble_ramp_steps": 8, "max_cer": math.inf}
    train_model(tmp_path, "one", method="lora", plan=plan, progress=collect_step_gains, hyperparameters=hyperparameters)
    assert stage_gains == {"head": [min(1, step / 8) for step in range(12)], "LoRA": []}
