"""The script that each rank runs in test_distributed.py. The first argument selects a function."""

import os
import signal
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path

import torch
from training_utils import TINY_HYPERPARAMETERS

from newtongue import Model, ModelError
from newtongue.backbones import Checkpoint, load_backbone
from newtongue.backends import select_backend
from newtongue.cli.main import main
from newtongue.data import read_utterances
from newtongue.distributed import get_rank
from newtongue.models.config import LanguageConfig
from newtongue.models.multilingual import FeatureKey, MultilingualCtcModel
from newtongue.modules.config import ExpertConfig, HeadConfig
from newtongue.training.data.example import Example
from newtongue.training.data.feature_cache import FeatureCache
from newtongue.training.data.loader import FeatureLoader
from newtongue.training.optim import Optimizer
from newtongue.training.parallel import ReplicatedFunction, run_on_leader
from newtongue.training.stage import ParameterGroup
from newtongue.training.step import StepRunner
from newtongue.training.tasks import Step
from newtongue.training.tasks.ctc import CtcTask
from newtongue.training.tasks.masked_prediction import MaskedPredictionTask, UnitPredictor

FLOAT32 = select_backend("cpu", "float32")


class RecordingOptimizer(Optimizer):
    """Records each step's flattened gradient by part name, or `None` for a part without one.

    Recording precedes clipping, which would hide an error in the gradient's scale.
    """

    def __init__(self, model):
        parameters = [parameter for part in model.parts.values() for parameter in part.parameters()]
        super().__init__(model.parts.values(), [ParameterGroup(parameters)], FLOAT32)
        self.parts, self.gradients = model.parts, []

    def step(self, loss, learning_rate_scale):
        gradients = {
            name: [parameter.grad.flatten() for parameter in part.parameters() if parameter.grad is not None]
            for name, part in self.parts.items()
        }
        self.gradients.append({name: torch.cat(tensors) if tensors else None for name, tensors in gradients.items()})
        return super().step(loss, learning_rate_scale)


def compute_gradients(backbone, tone_corpora, work_dir, balance_loss_weight=1.0):
    """Return the gradients of three CTC steps, and then of two masked prediction steps."""
    torch.manual_seed(0)
    model = MultilingualCtcModel(load_backbone(Checkpoint(str(backbone)), FLOAT32))
    loader = FeatureLoader(FeatureCache(Path(work_dir, "cache"), 2**30), model.backbone)
    # With 48 experts and top-1 routing, some experts receive no frame of a clip.
    experts = model.experts[model.add_experts(ExpertConfig((4, 48), rank=2, top=1))]
    examples = {}
    for language in ("one", "two"):
        utterances = read_utterances(Path(tone_corpora, language, "test.tsv"))
        examples[language] = [Example(utterance.audio, tuple(utterance.text), language) for utterance in utterances]
        tokens = ("", *sorted({token for utterance in utterances for token in utterance.text}))
        config = LanguageConfig("lamer", 2, tokens, head=HeadConfig(16, 1), experts=model.latest_experts)
        model.add_language(language, config)
    one, two = examples.values()
    predictor = model.auxiliary["predictor"] = UnitPredictor(32, 32, 5)
    teacher_extractor = loader.create_layer_extractor(FeatureKey(3))
    predictor.fit_centroids(teacher_extractor(one))
    for part in model.parts.values():
        for parameter in part.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)

    ctc_task = CtcTask(model, model, loader, list(examples), replayed=[], runs_backbone=True, babble_ramp_steps=1)
    unit_task = MaskedPredictionTask(loader, experts, predictor, teacher_extractor, teacher_extractor)
    task_batches = {ctc_task: [[one[0], two[0]], one[1:2], one[2:5] + two[1:2]], unit_task: [one[:3], two[:1]]}
    gradients = []
    for task, batches in task_batches.items():
        optimizer = RecordingOptimizer(model)
        run_step = ReplicatedFunction(StepRunner(model, task, optimizer, balance_loss_weight))
        for seed, batch in enumerate(batches):
            assert run_step(Step(batch, index=0, seed=seed, progress=0, learning_rate_scale=0.001))
        gradients += optimizer.gradients
    return gradients


def save_gradients(backbone, tone_corpora, work_dir):
    path = Path(work_dir, "gradients.pt")
    run_on_leader(lambda: torch.save(compute_gradients(backbone, tone_corpora, work_dir), path), FLOAT32)


def run_command(max_steps, *arguments):
    """Run a command with a checkpoint after every step. Rank 1 kills itself after `max_steps` steps."""
    run_step, counter = StepRunner.__call__, count(1)

    def run_step_or_die(runner, step):
        if get_rank() == 1 and next(counter) > int(max_steps):
            os.kill(os.getpid(), signal.SIGKILL)
        return run_step(runner, step)

    StepRunner.__call__ = run_step_or_die
    Model.hyperparameters = replace(Model.hyperparameters, checkpoint_interval_seconds=0)
    sys.exit(main(arguments))


def save_outcomes(backbone, tone_corpora, model_dir):
    """Write this rank's result of an `adapt`, and its error from adding a language that the model already has."""
    model = Model.open(model_dir)
    outcomes = repr(model.adapt(Path(tone_corpora, "two"), teacher=backbone, steps=5, units=8))
    try:
        model.add({"one": Path(tone_corpora, "one", "train.tsv")})
    except ModelError as error:
        outcomes += str(error)
    Path(model_dir).with_name(f"rank{get_rank()}.txt").write_text(outcomes)


if __name__ == "__main__":
    Model.hyperparameters = TINY_HYPERPARAMETERS
    functions = {function.__name__: function for function in (save_gradients, run_command, save_outcomes)}
    functions[sys.argv[1]](*sys.argv[2:])
