"""Profiles stay right when a language changes, and a change that harms identification is repaired or refused."""

import math
import shutil

import pytest
import torch
from factories import read_model_files
from training_utils import assert_identical, create_fixed_plan, fail_initial_validation, read_state

from newtongue.errors import TrainingError
from newtongue.inference.language_id import Evidence
from newtongue.inference.language_profile import compute_acoustic_profile
from newtongue.storage import ModelStore
from newtongue.training.identification_guard import (
    IdentificationChange,
    IdentificationSample,
    Outcomes,
    PairedComparison,
)
from newtongue.training.postprocess.profiles import correct_confidence_profile, merge_acoustic_profiles

# These runs have too few steps to learn, or to keep a CER.
UNCHECKED = {"max_cer": math.inf, "cer_tolerance": 10}


def create_change(before, after):
    probabilities = (torch.tensor(values) for values in (before, after))
    return IdentificationChange(*(Outcomes(values, values > 0.5) for values in probabilities))


def read_profile(model_dir, label):
    return ModelStore(model_dir).load_weights(read_state(model_dir))[f"({label} profile)"]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        pytest.param([0.95] * 20, [0.9] * 13 + [0.2] * 7, True, id="a third is lost"),
        pytest.param([0.95] * 20, [0.95] * 19 + [0.0], False, id="one clip is lost"),
        pytest.param([0.95] * 20, [0.7] * 20, False, id="less certain but as accurate"),
        pytest.param([0.9] * 16 + [0.55] * 4, [0.9] * 16 + [0.45] * 4, False, id="borderline clips are lost"),
        pytest.param([0.9] * 14 + [0.1] * 6, [0.1] * 8 + [0.9] * 12, False, id="losses and gains are close"),
    ],
)
def test_only_a_significant_loss_is_a_regression(before, after, expected):
    assert create_change(before, after).is_regression == expected


def test_a_head_that_takes_another_languages_clips_is_rebalanced():
    """The languages sound the same, and the head of `b` becomes more confident on all speech."""
    torch.manual_seed(0)
    true_labels = ["a"] * 20 + ["b"] * 20
    profile = compute_acoustic_profile([torch.randn(1, 200, 4)], [""]) | {"own": torch.zeros(2), "gap": torch.ones(2)}
    profiles = {("backbone", label): profile for label in "ab"}
    confidences = {
        label: torch.tensor([[-0.3 * (label != true)] for true in true_labels]) + 0.03 * torch.randn(40, 2)
        for label in "ab"
    }
    before = Evidence({"backbone": torch.zeros(40, 4)}, confidences)
    after = Evidence(before.mean_features, confidences | {"b": confidences["b"] + 0.35})
    sample = IdentificationSample(true_labels, dict.fromkeys("ab", "backbone"), before, after)
    comparison = PairedComparison(sample, profiles, ["a", "b"])
    assert comparison.compare(profiles)["a"].is_regression
    repaired = profiles | {("backbone", "b"): comparison.rebalance_profile(profiles, ("backbone", "b"))}
    assert comparison.count_lost_clips(repaired) == 0
    assert comparison.rebalance_profile(repaired, ("backbone", "b")) is None


def test_merged_profiles_equal_the_profile_of_all_their_clips():
    torch.manual_seed(0)
    stored_clips, new_clips = list(torch.randn(6, 2, 100, 4)), list(torch.randn(2, 2, 100, 4) + 1)
    stored, sampled, expected = (
        compute_acoustic_profile(clips, [""] * len(clips))
        for clips in (stored_clips, new_clips, stored_clips + new_clips)
    )
    torch.testing.assert_close(merge_acoustic_profiles(stored, sampled, 0.25), expected)


def test_an_unchanged_head_keeps_its_confidence_profile_on_unrepresentative_clips():
    stored = {"own": torch.tensor([-0.5, 7.0]), "gap": torch.tensor([0.4, 0.8])}
    sampled = {"own": torch.tensor([-0.1, 9.0]), "gap": torch.tensor([0.1, 3.0])}
    torch.testing.assert_close(correct_confidence_profile(sampled, sampled, stored, 0.0), stored)


def test_a_short_run_of_more_barely_moves_the_acoustic_profile(model_dir, train_model):
    stored = read_profile(model_dir, "one")
    train_model(model_dir, "one", more=True, plan=create_fixed_plan(1, max_frames=1, finalization_scale=0.001))
    updated = read_profile(model_dir, "one")
    assert (updated["covariance"] - stored["covariance"]).float().norm() < 0.1 * stored["covariance"].float().norm()


@pytest.fixture(scope="module")
def lora_model_dir(tmp_path_factory, adapt_model, train_model):
    """An adapted model, in which `one` has a private LoRA and `three` uses the shared experts."""
    model_dir = tmp_path_factory.mktemp("lora") / "model"
    adapt_model(model_dir, steps=1)
    with pytest.MonkeyPatch.context() as monkeypatch:
        fail_initial_validation(monkeypatch)
        plan = create_fixed_plan(10, backbone_steps=[1])
        train_model(model_dir, "one", method="lora", layer=2, plan=plan, hyperparameters=UNCHECKED)
    train_model(model_dir, "three", method="head", layer=2, plan=create_fixed_plan(10), hyperparameters=UNCHECKED)
    return model_dir


@pytest.fixture
def lora_dir(lora_model_dir, tmp_path):
    return shutil.copytree(lora_model_dir, tmp_path / "lora")


@pytest.fixture
def add_with_lamer(lora_dir, train_model, monkeypatch):
    fail_initial_validation(monkeypatch)
    plan = create_fixed_plan(1, backbone_steps=[2])
    return lambda: train_model(lora_dir, "two", method="lamer", layer=2, plan=plan, hyperparameters=UNCHECKED)[1]


def test_lamer_refreshes_the_profile_of_a_language_with_a_lora(lora_dir, add_with_lamer):
    stored = read_profile(lora_dir, "one")
    assert not add_with_lamer().frozen
    assert read_state(lora_dir).languages["one"].has_lora
    assert not torch.equal(read_profile(lora_dir, "one")["own"], stored["own"])
    assert_identical(read_profile(lora_dir, "one")["mean"], stored["mean"])


def test_shared_weights_stay_frozen_if_they_would_harm_identification(lora_dir, add_with_lamer, monkeypatch):
    stored_weights = read_state(lora_dir).weights
    monkeypatch.setattr(IdentificationChange, "is_regression", True)
    assert add_with_lamer().frozen
    assert read_state(lora_dir).weights.items() > stored_weights.items()


def test_more_is_refused_if_it_would_harm_identification(lora_dir, train_model, monkeypatch):
    stored_files = read_model_files(lora_dir)
    monkeypatch.setattr(IdentificationChange, "is_regression", True)
    with pytest.raises(TrainingError, match=r"one: its identification would fall .* the model is unchanged"):
        train_model(lora_dir, "three", more=True, plan=create_fixed_plan(1), hyperparameters=UNCHECKED)
    assert read_model_files(lora_dir) == stored_files
