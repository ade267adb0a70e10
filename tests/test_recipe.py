"""`--recipe paper`, and the other options for experiments."""

import json
import math

import pytest
import torch
from factories import FLOAT32
from training_utils import load_ctc_model, read_replay_set, read_state

from newtongue import DataError, Model
from newtongue.config import AdaptOptions, AddOptions
from newtongue.data import ReadOptions, read_utterances
from newtongue.metrics import compute_score
from newtongue.modules.config import HeadConfig
from newtongue.modules.ctc_head import CtcHead
from newtongue.training.methods.puma import ULP_CONFIGS
from newtongue.training.optim import Optimizer
from newtongue.training.recipe import PUMA_RECIPE, create_recipe
from newtongue.training.stage import ParameterGroup
from newtongue.training.step import StepRunner
from newtongue.training.tasks import masked_prediction

ACCEPT_ANY_CER = {"max_cer": math.inf}


@pytest.fixture
def steps(monkeypatch):
    """A list that receives each training step, with the `StepRunner` that ran it."""
    run_step, steps = StepRunner.__call__, []

    def record_step(runner, step):
        steps.append((runner, step))
        return run_step(runner, step)

    monkeypatch.setattr(StepRunner, "__call__", record_step)
    return steps


def compute_update(options):
    """Return a head's weights before one optimizer step, the gradients, and the weights after it."""
    torch.manual_seed(0)
    parameters = list((head := CtcHead(8, HeadConfig(8))).parameters())
    initial, gradients = [item.detach().clone() for item in parameters], []
    for parameter in parameters:
        parameter.grad = 1e-3 * torch.randn_like(parameter)
        gradients.append(parameter.grad.clone())
    optimizer = Optimizer([head], [ParameterGroup(parameters, 0.2)], FLOAT32, create_recipe(options).optimizer)
    optimizer.step(torch.zeros(()), 1)
    return initial, gradients, [parameter.detach() for parameter in parameters]


def test_paper_optimizer_matches_pytorchs_adamw():
    expected, gradients, actual = compute_update(AddOptions(recipe="paper"))
    for parameter, gradient in zip(expected, gradients, strict=True):
        parameter.grad = gradient
    torch.optim.AdamW(expected, lr=1e-3, weight_decay=1e-3).step()
    torch.testing.assert_close(actual, expected, atol=1e-7, rtol=0)


def test_learning_rate_scales_the_updates_of_muon_and_adamw():
    initial, _, default = compute_update(AddOptions())
    _, _, doubled = compute_update(AddOptions(learning_rate=2 * create_recipe(AddOptions()).optimizer.learning_rate))
    for before, expected, actual in zip(initial, default, doubled, strict=True):
        torch.testing.assert_close(actual - before, 2 * (expected - before), atol=1e-6, rtol=0)


@pytest.mark.parametrize("method", ["puma", "adapter"])
def test_paper_recipe_trains_everything_through_the_backbone_on_original_audio(
    method, train_model, tmp_path, steps, monkeypatch
):
    monkeypatch.setitem(ULP_CONFIGS, "paper", ULP_CONFIGS["small"])
    train_model(tmp_path, "one", method=method, recipe="paper", steps=2, hyperparameters=ACCEPT_ANY_CER)
    assert [len(step.batch) for _, step in steps] == [PUMA_RECIPE.batch_size] * 2
    assert not any(step.is_flat_start or example.copy_index for _, step in steps for example in step.batch)
    (runner, _), model = steps[0], load_ctc_model(tmp_path)
    assert runner.task.runs_backbone
    assert runner.micro_batch_count > 1
    all_parameters = [parameter for part in model.parts.values() for parameter in part.parameters()]
    assert sum(map(torch.numel, runner.optimizer.parameters)) == sum(map(torch.numel, all_parameters))
    assert model.languages["one"].layer == model.backbone.num_layers
    assert (model.languages["one"].head or model.puma_config.head).blocks == 0


@pytest.mark.usefixtures("tiny_ulp")
def test_later_language_of_the_paper_recipe_shares_all_rows_and_is_replayed_without_distillation(
    train_model, tmp_path, steps
):
    options = {"method": "puma", "recipe": "paper", "size": "small", "batch_size": 4, "steps": 2}
    train_model(tmp_path, "one", hyperparameters=ACCEPT_ANY_CER, **options)
    _, addition = train_model(tmp_path, "three", hyperparameters=ACCEPT_ANY_CER | {"cer_tolerance": -1}, **options)
    runner, step = steps[-1]
    assert {example.language for example in step.batch} == {"one", "three"}
    assert not runner.task.replayed
    assert not addition.frozen
    assert not read_state(tmp_path).languages["three"].own_rows


def test_paper_objective_scores_only_masked_frames(adapt_model, tmp_path, steps, monkeypatch):
    _, adaptation = adapt_model(tmp_path, recipe="paper", batch_size=3, steps=2)
    assert adaptation.layer == 3
    runner, step = steps[-1]
    assert len(step.batch) == 3
    monkeypatch.setattr(runner.task.loader.cache, "write_values", lambda *_: None)
    assert runner.task.compute_loss(step.batch, [], step) > 0
    monkeypatch.setattr(masked_prediction, "sample_mask", lambda count, _: torch.zeros(count, dtype=torch.bool))
    assert runner.task.compute_loss(step.batch, [], step) == 0


def test_adapt_without_replay_or_guard_moves_a_regressed_language(model_dir, adapt_model):
    # With a negative tolerance, any score is a regression.
    _, adaptation = adapt_model(model_dir, steps=2, replay=False, guard=False, hyperparameters={"cer_tolerance": -1})
    assert adaptation.replayed_seconds == 0
    assert adaptation.stayed == ()


def test_no_replay_flag_reaches_the_options(run, monkeypatch):
    def raise_options(model, audio, started, progress, **options):
        raise DataError(f"replay={AdaptOptions(**options).replay}")

    monkeypatch.setattr(Model, "adapt", raise_options)
    assert "replay=False" in run("adapt", "model", "audio", "--no-replay", status=2).err


def test_own_validation_set_is_stored_and_not_trained_on(train_model, tone_corpora, tmp_path, caplog):
    train = read_utterances(tone_corpora / "one" / "train.tsv")
    validation = [*read_utterances(tone_corpora / "one" / "test.tsv"), train[0]]
    table = tmp_path / "validation.tsv"
    table.write_text("path\ttext\n" + "".join(f"{clip.audio.path}\t{clip.text}\n" for clip in validation))
    train_model(tmp_path / "model", "one", validation=table, steps=30, hyperparameters=ACCEPT_ANY_CER)
    stored, sentences = read_replay_set(tmp_path / "model", "one"), {clip.text for clip in validation}
    assert {clip.text for clip in stored.validation} == sentences
    assert {clip.text for clip in stored.train} == {clip.text for clip in train} - sentences
    assert "that --validation repeats" in caplog.text


def test_validation_takes_the_development_split_and_never_the_test_split(tone_corpora, tmp_path):
    table, clips = tmp_path / "corpus.tsv", read_utterances(tone_corpora / "one" / "test.tsv")
    rows = [f"{clip.audio.path}\ta\t{split}\n" for clip, split in zip(clips, ("train", "test", "dev"), strict=False)]
    table.write_text("path\ttext\tsplit\n" + "".join(rows))
    assert [clip.audio for clip in read_utterances(table, ReadOptions(split="dev"))] == [clips[2].audio]
    table.write_text("path\ttext\tsplit\n" + "".join(rows[:2]))
    with pytest.raises(DataError, match="has no dev split"):
        read_utterances(table, ReadOptions(split="dev"))


def test_hypotheses_reproduce_the_score_and_replace_no_other_file(run, trained_model_dir, tone_corpora, tmp_path):
    table, path = tone_corpora / "one" / "test.tsv", tmp_path / "hypotheses.jsonl"
    for _ in range(2):
        output = run("evaluate", trained_model_dir, table, "--greedy", "--json", "--hypotheses", path).out
    records = list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))
    score = compute_score((record["reference"], record["hypothesis"]) for record in records)
    assert (score.cer, score.utterances) == (json.loads(output)["languages"]["one"]["cer"], 8)
    assert "does not hold hypotheses" in run("evaluate", trained_model_dir, table, "--hypotheses", table, status=2).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "paper"}, "needs --method puma or adapter"),
        ({"recipe": "paper", "method": "puma+lamer"}, "needs --method puma or adapter"),
        ({"recipe": "paper", "method": "puma", "freeze": True}, "omit --freeze"),
        ({"recipe": "best"}, "unknown recipe"),
        ({"learning_rate": math.nan}, "--learning-rate"),
        ({"more": True, "validation": "dev.tsv"}, "keeps the language's validation clips"),
        ({"batch_size": 0}, "--batch-size"),
    ],
)
def test_invalid_options_are_rejected(train_model, tmp_path, options, message):
    with pytest.raises(DataError, match=message):
        train_model(tmp_path, "one", **options)
