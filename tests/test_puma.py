import math
import shutil
from dataclasses import replace

import pytest
import torch
from factories import KINDS, generate_noise, load_backbone, read_model_files, save_backbone
from training_utils import (
    assert_identical,
    compute_test_cer,
    copy_backbone_weights,
    create_fixed_plan,
    load_ctc_model,
    read_state,
    record_around_stages,
)

from newtongue import DataError, Model
from newtongue.cli.formatting import format_result
from newtongue.config import AddOptions
from newtongue.models.config import SHARED_PART, LanguageConfig, PumaConfig
from newtongue.models.multilingual import FeatureKey, MultilingualCtcModel, PumaLanguageModule, PumaSharedModule
from newtongue.modules.config import HeadConfig, UlpConfig
from newtongue.modules.packing import PackedBatch
from newtongue.results import RegressionCheck
from newtongue.storage import ModelStore
from newtongue.training.methods.puma import PumaMethod
from newtongue.training.regression import RegressionGuard
from newtongue.training.step import StepRunner
from newtongue.training.tasks import ValidationResult
from newtongue.training.tasks.ctc import CtcTask

pytestmark = pytest.mark.usefixtures("tiny_ulp")

PUMA_CONFIG = PumaConfig(2, UlpConfig(16, 2, 2, 24), HeadConfig(16), ("",))
VOCABULARIES = {"p": ("", "a", "b"), "q": ("", "c", "a", "d")}


def create_ctc_model(encoder, noise_scale=0.2):
    """Return a model with the PUMA languages `p` and `q` and the adapter language `r`. Noise simulates training."""
    torch.manual_seed(0)
    model = MultilingualCtcModel(encoder)
    model.add_shared_module(PUMA_CONFIG)
    for language, tokens in VOCABULARIES.items():
        model.add_language(language, LanguageConfig("puma", 2, tokens, own_rows=language == "q"))
    model.add_language("r", LanguageConfig("adapter", 3, ("", "z"), head=HeadConfig(16)))
    for part in model.parts.values():
        for parameter in part.requires_grad_(False).parameters():
            parameter += noise_scale * torch.randn_like(parameter)
    return model


def test_logits_have_the_input_frames_and_the_languages_vocabulary(encoder):
    model, batch = create_ctc_model(encoder), encoder.extract_features([generate_noise(400), generate_noise(9000)])
    assert [logits.shape for logits in model.compute_logits(batch.with_languages("pq"))] == [(1, 3), (len(batch[1]), 4)]
    assert model.puma_config.vocabulary == ("", "a", "b", "c", "d")


def test_ulp_matches_the_papers_equations(encoder):
    model, (features,) = create_ctc_model(encoder), encoder.extract_features([generate_noise(9000)])
    ulp = model.shared.ulp

    def apply_rms_norm(inputs, module):
        return inputs * (inputs.square().mean(1, keepdim=True) + 1e-6).rsqrt() * module.weight

    hidden = torch.cat([model.puma_languages["p"].token, features]) @ ulp.input_proj.weight.T
    for block in ulp.blocks:
        query, key, value = (apply_rms_norm(hidden, block.attention_norm) @ block.qkv_proj.weight.T).split(16, 1)
        heads = [
            (query[:, head] @ key[:, head].T / 8**0.5).softmax(1) @ value[:, head] for head in (slice(8), slice(8, 16))
        ]
        hidden = hidden + torch.cat(heads, 1) @ block.out_proj.weight.T
        gate, up = (apply_rms_norm(hidden, block.feed_forward_norm) @ block.gate_up_proj.weight.T).split(24, 1)
        hidden = hidden + (gate * gate.sigmoid() * up) @ block.down_proj.weight.T
    update = (apply_rms_norm(hidden, ulp.norm) @ ulp.output_proj.weight.T)[1:]
    expected = encoder(PackedBatch.from_sequences([features + update]), 2)[0]
    actual = model.encode(PackedBatch.from_sequences([features], ["p"]))[0]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_untrained_modules_do_not_change_the_encoder_output(encoder):
    model, batch = create_ctc_model(encoder, noise_scale=0), encoder.extract_features([generate_noise(9000)])
    for language, layer in [("p", 2), ("r", 3)]:
        assert torch.equal(model.encode(batch.with_languages([language]))[0], encoder(batch, layer)[0])
        assert model.get_feature_key(language) == FeatureKey(layer)
    trained_keys = set(map(create_ctc_model(encoder).get_feature_key, "pqr"))
    assert len(trained_keys | {FeatureKey(2), FeatureKey(3)}) == 5


def test_output_depends_on_the_language_token(encoder):
    model, batch = create_ctc_model(encoder), encoder.extract_features([generate_noise(9000)]).with_languages("p")
    initial_logits = model.compute_logits(batch)[0]
    model.puma_languages["p"].token.copy_(model.puma_languages["q"].token)
    assert (model.compute_logits(batch)[0] - initial_logits).abs().max() > 1e-3


def test_multilingual_batch_equals_unbatched_clips(encoder):
    model, languages = create_ctc_model(encoder), ["q", "p", "r", "q", "p"]
    batch = encoder.extract_features([generate_noise(2000 + 3100 * seed, seed) for seed in range(5)])
    expected = [
        model.compute_logits(PackedBatch.from_sequences([features], [language]))[0]
        for features, language in zip(batch, languages, strict=True)
    ]
    torch.testing.assert_close(model.compute_logits(batch.with_languages(languages)), expected, atol=2e-4, rtol=0)


def test_paper_size_has_thirty_million_parameters(backbone):
    options = AddOptions(method="puma", size="paper")
    method = PumaMethod(MultilingualCtcModel(load_backbone(backbone)), [], options, HeadConfig())
    config = replace(method.create_config(48), vocabulary=tuple(map(chr, range(204))))
    with torch.device("meta"):
        language_modules = [PumaLanguageModule(1280, LanguageConfig("puma", 48, ()), config) for _ in range(10)]
        parts = [PumaSharedModule(1280, config), *language_modules]
    assert 30e6 < sum(parameter.numel() for part in parts for parameter in part.parameters()) < 31e6


@pytest.mark.parametrize(("kind", "method"), [*((kind, "puma") for kind in KINDS), ("mms", "adapter")])
def test_training_updates_the_inner_modules_and_the_backbone_stays_bit_identical(
    kind, method, train_model, tmp_path, monkeypatch
):
    save_backbone(kind, tmp_path / kind)
    snapshots = record_around_stages(monkeypatch, copy_backbone_weights)
    options = {"backbone": tmp_path / kind, "method": method, "steps": 8, "layer": 2}
    hyperparameters = {"last_weights_margin": math.inf, "max_cer": math.inf}
    train_model(tmp_path / "model", "one", hyperparameters=hyperparameters, **options)
    assert len(snapshots) == 4
    assert_identical(snapshots[-1], snapshots[0])
    feature_key = load_ctc_model(tmp_path / "model").get_feature_key("one")
    assert feature_key.language_digest, "the ULP or the adapters must no longer be the identity"


def test_paper_size_uses_the_last_layer_and_a_linear_head(train_model, tmp_path):
    model, _ = train_model(tmp_path, "one", method="puma", size="paper", steps=2, hyperparameters={"max_cer": math.inf})
    info = model.info()
    assert info.languages["one"].layer == 3
    assert info.parameters.per_language == {"one": 32}
    assert info.parameters.shared == 4 * (4 * 768**2 + 3 * 768 * 2048 + 2 * 768) + 768 + 2 * 32 * 768 + 33 * 7


@pytest.fixture(scope="module")
def joint_model_dir(tmp_path_factory, train_model):
    """A model with the PUMA languages `one` and `two`. Tests that modify it use `puma_dir`, which is a copy."""
    model_dir = tmp_path_factory.mktemp("joint") / "model"
    train_model(model_dir, "one", "two", method="puma", plan=create_fixed_plan(132, backbone_steps=[30]))
    return model_dir


@pytest.fixture
def puma_dir(joint_model_dir, tmp_path):
    return shutil.copytree(joint_model_dir, tmp_path / "model")


def compute_cers(model_dir, tone_corpora, *languages):
    model = Model.open(model_dir)
    return [compute_test_cer(model, tone_corpora, language) for language in languages]


def transcribe_earlier_languages(model_dir, tone_corpora):
    model = Model.open(model_dir)
    return [
        list(model.transcribe_all(tone_corpora / language / "test.tsv", language, greedy=True))
        for language in ("one", "two")
    ]


def load_shared_weights(model_dir):
    return ModelStore(model_dir).load_weights(read_state(model_dir))[SHARED_PART]


def assert_added_with_frozen_shared_weights(puma_dir, joint_model_dir, tone_corpora):
    before, after = load_shared_weights(joint_model_dir), load_shared_weights(puma_dir)
    assert_identical({name: after[name][: len(tensor)] for name, tensor in before.items()}, before)
    expected = transcribe_earlier_languages(joint_model_dir, tone_corpora)
    assert transcribe_earlier_languages(puma_dir, tone_corpora) == expected
    assert compute_cers(puma_dir, tone_corpora, "three")[0] < 0.2


def is_replay_stage(task):
    """Return whether the stage that trains `three` also validates the earlier languages."""
    return "one" in task.languages


def test_joint_training_distinguishes_languages_by_the_token_alone(joint_model_dir, tone_corpora):
    assert max(compute_cers(joint_model_dir, tone_corpora, "one", "two")) < 0.1
    assert Model.open(joint_model_dir).info().parameters.per_language == {"one": 32 + 96, "two": 32 + 96}


def test_later_language_trains_with_replay_and_can_be_undone(puma_dir, joint_model_dir, train_model, tone_corpora):
    model, addition = train_model(
        puma_dir, "three", method="puma", plan=create_fixed_plan(32, 160, backbone_steps=[20])
    )
    assert not addition.frozen
    assert list(addition.guard) == ["one", "two"]
    assert "earlier language" in format_result(addition)
    assert max(compute_cers(puma_dir, tone_corpora, "one", "two", "three")) < 0.1
    before, after = load_shared_weights(joint_model_dir), load_shared_weights(puma_dir)
    assert not torch.equal(after["head.project.weight"], before["head.project.weight"])
    initial_state = read_state(joint_model_dir)
    assert read_state(puma_dir).shared.vocabulary == (*initial_state.shared.vocabulary, "q", "ɓ", "ẹ")
    model.undo()
    assert read_state(puma_dir) == initial_state
    expected = transcribe_earlier_languages(joint_model_dir, tone_corpora)
    assert transcribe_earlier_languages(puma_dir, tone_corpora) == expected


def test_freeze_trains_only_the_token_and_the_output_rows(puma_dir, joint_model_dir, train_model, tone_corpora):
    plan = create_fixed_plan(96, backbone_steps=[10])
    model, addition = train_model(puma_dir, "three", method="puma", freeze=True, plan=plan)
    assert addition.frozen
    assert_added_with_frozen_shared_weights(puma_dir, joint_model_dir, tone_corpora)
    assert model.info().parameters.per_language["three"] == 32 + 96 + 7 * (96 + 32 + 1)


def test_missing_replay_set_freezes_the_shared_weights(puma_dir, joint_model_dir, train_model, tone_corpora, caplog):
    shutil.rmtree(puma_dir / "private")
    _, addition = train_model(puma_dir, "three", method="puma", plan=create_fixed_plan(96, backbone_steps=[5]))
    assert addition.frozen
    assert "missing from private/" in caplog.text
    assert_added_with_frozen_shared_weights(puma_dir, joint_model_dir, tone_corpora)


@pytest.mark.parametrize("is_guarded", [True, False])
def test_guard_rejects_a_regression(puma_dir, joint_model_dir, train_model, tone_corpora, monkeypatch, is_guarded):
    run_step = StepRunner.__call__

    def run_step_and_suppress_token(runner, step):
        is_applied = run_step(runner, step)
        if is_replay_stage(runner.task):
            runner.model.shared.output.bias.data[runner.model.puma_config.vocabulary.index("b")] = -100
        return is_applied

    monkeypatch.setattr(StepRunner, "__call__", run_step_and_suppress_token)
    plan = create_fixed_plan(68, 20, backbone_steps=[3])
    _, addition = train_model(puma_dir, "three", method="puma", plan=plan, guard=is_guarded, replay=is_guarded)
    assert addition.guard["one"].after > addition.guard["one"].best + 0.05
    assert addition.frozen == is_guarded
    if is_guarded:
        assert_added_with_frozen_shared_weights(puma_dir, joint_model_dir, tone_corpora)
        assert Model.open(puma_dir).info().languages["one"] == Model.open(joint_model_dir).info().languages["one"]
    else:
        assert compute_cers(puma_dir, tone_corpora, "one")[0] > 0.05


def test_update_is_scaled_down_until_there_is_no_regression(puma_dir, joint_model_dir, train_model, monkeypatch):
    initial_bias = load_shared_weights(joint_model_dir)["output.bias"][0].item()

    def shift_bias_by_one(runner, step):
        if is_replay_stage(runner.task):
            runner.model.shared.output.bias.data[0] = initial_bias + 1
        return True

    def regress_above_threshold(task, examples, is_initial):
        return ValidationResult(cer=1 if task.model.shared.output.bias[0] - initial_bias > 0.7 else 0, wer=0)

    monkeypatch.setattr(StepRunner, "__call__", shift_bias_by_one)
    monkeypatch.setattr(CtcTask, "validate", regress_above_threshold)
    _, addition = train_model(puma_dir, "three", method="puma", plan=create_fixed_plan(1, 1, backbone_steps=[None]))
    assert not addition.frozen
    assert load_shared_weights(puma_dir)["output.bias"][0].item() - initial_bias == pytest.approx(0.6, abs=1e-4)


def test_guard_compares_with_the_best_cer_so_regressions_cannot_accumulate():
    guard = RegressionGuard(initial_cers={"a": 0.104}, best_cers={"a": 0.1}, tolerance=0.005)
    tolerated, regressed = ({"a": ValidationResult(cer, wer=1)} for cer in (0.105, 0.106))
    assert guard.find_regressions(tolerated) == []
    assert guard.find_regressions(regressed) == ["a"]
    assert guard.summarize(regressed) == {"a": RegressionCheck(0.1, 0.104, 0.106)}


def test_shared_module_is_removed_with_its_last_language(puma_dir, joint_model_dir, tone_corpora):
    model = Model.open(puma_dir)
    model.remove("one")
    assert compute_cers(puma_dir, tone_corpora, "two") == compute_cers(joint_model_dir, tone_corpora, "two")
    model.remove("two")
    assert read_state(puma_dir).shared is None
    assert not read_state(puma_dir).weights


def test_options_fixed_by_the_first_language_are_rejected(puma_dir, joint_model_dir, train_model):
    with pytest.raises(DataError, match="first PUMA language"):
        train_model(puma_dir, "three", method="puma", size="paper")
    assert read_model_files(puma_dir) == read_model_files(joint_model_dir)
