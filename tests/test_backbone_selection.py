"""The planner's choice of backbone: as a pure function, and through `add` with tiny stand-ins for the hub's."""

import logging
from dataclasses import replace

import pytest
from factories import save_backbone
from hypothesis import given
from hypothesis import strategies as st
from test_planner import DEFAULTS, HOUR_FRAMES, LAPTOP, create_workload, sample_logarithmically
from training_utils import interrupt_at_step, open_model

from newtongue import ModelError
from newtongue.backbones import Checkpoint
from newtongue.config import DEFAULT_BACKBONE
from newtongue.pipelines import backbone_selection
from newtongue.pipelines.segmentation import estimate_segmentation_frames
from newtongue.progress import PlanCreated
from newtongue.training.backbone_planner import BACKBONE_SPECS, W2V_BERT, BackboneSpec, rank_backbones

# 400 GFLOP/s, at which the default backbone encodes at about 60 times real time.
FLOP_SECONDS = 2.5e-12


def select_spec(seconds, frames=HOUR_FRAMES, slowdown=1, vocabulary_size=30, **workload_fields):
    workload = replace(create_workload(frames, backbone_stage=None), **workload_fields)
    specs, device = BACKBONE_SPECS.values(), LAPTOP.scale(slowdown)
    return rank_backbones(specs, seconds, slowdown * FLOP_SECONDS, device, workload, vocabulary_size, DEFAULTS)[0]


@pytest.mark.parametrize(
    ("seconds", "slowdown", "expected"),
    [(1, 1, DEFAULT_BACKBONE), (25, 1, DEFAULT_BACKBONE), (600, 1, W2V_BERT), (600, 25, DEFAULT_BACKBONE)],
)
def test_the_large_backbone_needs_enough_time_for_the_machine(seconds, slowdown, expected):
    assert select_spec(seconds, slowdown=slowdown).name == expected


def test_a_large_vocabulary_favors_the_backbone_that_encodes_more_audio():
    assert [select_spec(60, vocabulary_size=size).name for size in (30, 220)] == [W2V_BERT, DEFAULT_BACKBONE]


def test_mandarin_stays_on_whisper_where_an_alphabet_would_not():
    assert [select_spec(600, vocabulary_size=size).name for size in (220, 1400)] == [W2V_BERT, DEFAULT_BACKBONE]


def test_clips_that_must_be_cut_need_more_time_for_the_large_backbone():
    frames = estimate_segmentation_frames(HOUR_FRAMES)
    names = [select_spec(seconds, segmentation_frames=frames).name for seconds in (600, 3600)]
    assert names == [DEFAULT_BACKBONE, W2V_BERT]


@given(sample_logarithmically(20, 3600), st.sampled_from([HOUR_FRAMES // 6, HOUR_FRAMES, 10 * HOUR_FRAMES]))
def test_twice_the_time_never_selects_a_smaller_backbone(seconds, frames):
    assert select_spec(2 * seconds, frames).frame_flops >= select_spec(seconds, frames).frame_flops


@pytest.fixture
def specs(backbone, tmp_path, monkeypatch):
    """Replace the hub's backbones, and return the large and the fast one. Every plan prefers the first of the list."""
    save_backbone("w2v-bert", tmp_path / "large")
    fast = BackboneSpec(str(backbone), 1e9, None, 1e3, 1.0)
    large = BackboneSpec(str(tmp_path / "large"), 2e9, 1, 1e3, 0.5)
    specs = [large, fast]
    monkeypatch.setattr(backbone_selection, "BACKBONE_SPECS", {spec.name: spec for spec in specs})
    monkeypatch.setattr(
        backbone_selection,
        "rank_backbones",
        lambda allowed, *_: [spec for spec in specs if spec in allowed],
    )
    return specs


def add_briefly(model_dir, tone_corpora, **options):
    """Train with a time limit for the 40 steps that the tiny corpus is allowed, whatever CER they reach."""
    model = open_model(model_dir, min_step_limit=40, max_epochs=0, max_cer=100)
    options = {"time": "1h", "method": "head"} | options
    return model.add({"one": tone_corpora / "one" / "train.tsv"}, **options).languages["one"]


def test_add_reports_and_uses_the_planned_backbone_and_layer(specs, tone_corpora, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        result = add_briefly(tmp_path / "model", tone_corpora)
    assert (result.backbone, result.layer) == (specs[0].name, 1)
    assert f"backbone: {specs[0].name} up to layer 1 (2.0 GB" in caplog.text
    assert "will transcribe at about" in caplog.text


def test_the_backbone_option_overrides_the_planner(specs, tone_corpora, tmp_path):
    assert add_briefly(tmp_path / "model", tone_corpora, backbone=specs[1].name).backbone == specs[1].name


def test_a_resumed_run_keeps_its_backbone_when_the_plan_would_change(specs, tone_corpora, tmp_path):
    expected = specs[0].name
    with pytest.raises(KeyboardInterrupt):
        add_briefly(tmp_path / "model", tone_corpora, progress=interrupt_at_step(2))
    specs.reverse()
    assert add_briefly(tmp_path / "model", tone_corpora).backbone == expected


def test_a_downloaded_backbone_replaces_one_that_cannot_be_downloaded(specs, tone_corpora, tmp_path, monkeypatch):
    def download_weights(checkpoint):
        if checkpoint.name == specs[0].name:
            raise ModelError("no network")

    monkeypatch.setattr(Checkpoint, "download_weights", download_weights)
    monkeypatch.setattr(backbone_selection, "is_downloaded", lambda name, _: name == specs[1].name)
    assert add_briefly(tmp_path / "model", tone_corpora).backbone == specs[1].name


def test_a_run_with_no_limit_gets_the_default_one_if_it_would_take_longer(backbone, tone_corpora, tmp_path):
    def stop_at_plan(event):
        if isinstance(event, PlanCreated):
            raise KeyboardInterrupt(event)

    def get_planned_steps(default_seconds):
        model = open_model(tmp_path / str(default_seconds), min_step_limit=10**6, batch_frames=400)
        model.hyperparameters = replace(model.hyperparameters, default_seconds=default_seconds)
        with pytest.raises(KeyboardInterrupt) as interruption:
            model.add({"one": tone_corpora / "one" / "train.tsv"}, backbone=backbone, progress=stop_at_plan)
        return sum(stage.steps for stage in interruption.value.args[0].stages)

    assert get_planned_steps(0.001) < get_planned_steps(10**6) / 2
