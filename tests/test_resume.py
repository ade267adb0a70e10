"""Continuing a run that was interrupted, or that ended without learning."""

import shutil

import pytest
from factories import read_model_files
from training_utils import (
    assert_identical,
    compute_test_cer,
    create_fixed_plan,
    filter_events,
    interrupt_at_step,
    open_model,
    record_around_stages,
)

from newtongue import Model, ModelError, TrainingError
from newtongue.progress import FinalizationStarted, StepCompleted

pytestmark = pytest.mark.usefixtures("tiny_ulp")

SAVE_EVERY_STEP = {"checkpoint_interval_seconds": 0}


@pytest.fixture
def table(tone_corpora, tmp_path):
    """A copy of the training data of `one`, which a test may modify."""
    return shutil.copytree(tone_corpora / "one", tmp_path / "data") / "train.tsv"


def stat_cache_files(model_dir):
    return {path: path.stat().st_mtime_ns for path in model_dir.glob("private/work/*/features/*")}


@pytest.mark.parametrize("method", ["head", "puma"])
def test_resumed_run_equals_an_uninterrupted_run(train_model, tmp_path, method):
    options, resumed_dir, events = {"method": method, "steps": 140}, tmp_path / "resumed", []
    averaging = {"min_averaging_steps": 0}
    train_model(tmp_path / "uninterrupted", "one", hyperparameters=averaging, **options)
    # The second interruption is in PUMA's backbone stage.
    for step_count in (30, 70):
        with pytest.raises(KeyboardInterrupt):
            progress = interrupt_at_step(step_count)
            train_model(resumed_dir, "one", progress=progress, hyperparameters=averaging | SAVE_EVERY_STEP, **options)
    with pytest.raises(ModelError, match="has not finished"):
        Model.open(resumed_dir).info()
    train_model(resumed_dir, "one", progress=events.append, hyperparameters=averaging, **options)
    assert len(filter_events(events, StepCompleted)) == 140 - 29 - 69
    assert read_model_files(resumed_dir).keys() == read_model_files(tmp_path / "uninterrupted").keys()
    assert not (resumed_dir / "private" / "work").exists()


@pytest.mark.parametrize("step_count", [15, 30], ids=["pretraining", "refit"])
def test_resumed_adaptation_equals_an_uninterrupted_one(model_dir, adapt_model, tmp_path, step_count):
    resumed_dir, events = shutil.copytree(model_dir, tmp_path / "resumed"), []
    adapt_model(model_dir, steps=20)
    with pytest.raises(KeyboardInterrupt):
        adapt_model(resumed_dir, steps=20, progress=interrupt_at_step(step_count), hyperparameters=SAVE_EVERY_STEP)
    adapt_model(resumed_dir, steps=20, progress=events.append)
    assert len(filter_events(events, StepCompleted)) == 20 + 60 - (step_count - 1)
    assert read_model_files(resumed_dir).keys() == read_model_files(model_dir).keys()


def test_interrupted_run_needs_restart_if_the_data_changed(backbone, table, tmp_path):
    model, options = Model.open(tmp_path / "model"), {"backbone": backbone, "steps": 60}
    with pytest.raises(KeyboardInterrupt):
        open_model(tmp_path / "model", **SAVE_EVERY_STEP).add({"one": table}, progress=interrupt_at_step(2), **options)
    table.write_text(table.read_text().replace("c", "k"))
    with pytest.raises(ModelError, match="--restart"):
        model.add({"one": table}, **options)
    model.add({"one": table}, **options, restart=True)
    assert "k" in model.info().languages["one"].alphabet


@pytest.mark.parametrize(("language", "replace"), [("two", False), ("one", True)])
def test_rejected_run_leaves_the_model_unchanged(model_dir, train_model, tone_corpora, language, replace):
    files = read_model_files(model_dir)
    with pytest.raises(TrainingError, match="--steps 8 to continue"):
        train_model(model_dir, language, steps=2, replace=replace)
    assert read_model_files(model_dir) == files
    assert compute_test_cer(Model.open(model_dir), tone_corpora) < 0.1


def test_rejected_run_continues_from_its_weights_and_cache(model_dir, train_model, tone_corpora, monkeypatch):
    weights = record_around_stages(monkeypatch, lambda ctc_model: ctc_model.get_weights(["two"]))
    with pytest.raises(TrainingError, match="was not saved"):
        # The plan encodes all the audio, which `steps=2` alone would not.
        train_model(model_dir, "two", method="head", steps=2, plan=create_fixed_plan(2))
    assert len(list(model_dir.glob("private/work/*/state.safetensors"))) == 1
    cache_stats = [stat_cache_files(model_dir)]
    assert cache_stats[0]

    def record_cache(event):
        if isinstance(event, FinalizationStarted):
            cache_stats.append(stat_cache_files(model_dir))

    model, _ = train_model(model_dir, "two", method="head", steps=90, progress=record_cache)
    _, rejected_weights, initial_weights, _ = weights
    assert_identical(initial_weights, rejected_weights)
    assert cache_stats[1] == cache_stats[0]
    assert compute_test_cer(model, tone_corpora, "two") < 0.15
    assert not (model_dir / "private" / "work").exists()


def test_rejected_run_is_discarded_if_the_data_changed(backbone, table, tmp_path):
    rejected_model, fresh_model = Model.open(tmp_path / "rejected"), Model.open(tmp_path / "fresh")
    with pytest.raises(TrainingError, match="was not saved"):
        rejected_model.add({"one": table}, backbone=backbone, steps=2)
    table.write_text(table.read_text().replace("c", "k"))
    for model in (rejected_model, fresh_model):
        model.add({"one": table}, backbone=backbone, steps=45)
    assert read_model_files(tmp_path / "rejected").keys() == read_model_files(tmp_path / "fresh").keys()
