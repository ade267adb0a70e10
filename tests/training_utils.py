"""Plans, progress callbacks and injected faults for the training tests."""

import math
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import torch

from newtongue import Model
from newtongue.backends import select_backend
from newtongue.config import Hyperparameters
from newtongue.inference.snapshot import ModelSnapshot
from newtongue.modules.config import UlpConfig
from newtongue.modules.linear import FrozenLinear
from newtongue.progress import StepCompleted
from newtongue.storage import ModelStore
from newtongue.storage.replay import load_replay_set
from newtongue.training.planner import StagePlan, TrainingPlan
from newtongue.training.tasks import ValidationResult
from newtongue.training.tasks.ctc import CtcTask
from newtongue.training.trainer import Trainer

# Two simultaneous pure tones give no cue to which one is the babble, so the babble ramp is long.
TINY_HYPERPARAMETERS = Hyperparameters(
    batch_frames=400, backbone_batch_frames=200, head_width=96, babble_ramp_steps=1000
)
TINY_ULP_CONFIG = UlpConfig(width=32, blocks=2, heads=2, inner=48)


def open_model(model_dir, **hyperparameters):
    model = Model.open(model_dir)
    model.hyperparameters = replace(Model.hyperparameters, **hyperparameters)
    return model


def load_ctc_model(model_dir):
    return ModelSnapshot(ModelStore(model_dir), select_backend("cpu", "float32")).ctc_model


def read_state(model_dir):
    return ModelStore(model_dir).read_state()


def get_replay_directory(model_dir, language):
    return ModelStore(model_dir).get_replay_directory(read_state(model_dir), language)


def read_replay_set(model_dir, language):
    return load_replay_set(get_replay_directory(model_dir, language))


def compute_test_cer(model, tone_corpora, language="one"):
    return model.evaluate({language: tone_corpora / language / "test.tsv"}).languages[language].cer


def create_fixed_plan(*cached_steps, backbone_steps=(), **fields):
    """Return a plan with these steps for each cached stage, then for each backbone stage. `None` skips a stage."""
    stages = [
        *((TINY_HYPERPARAMETERS.batch_frames, steps) for steps in cached_steps),
        *((TINY_HYPERPARAMETERS.backbone_batch_frames, steps) for steps in backbone_steps),
    ]
    return TrainingPlan(tuple(StagePlan(frames, steps) if steps else None for frames, steps in stages), **fields)


def filter_events(events, event_type):
    return [event for event in events if isinstance(event, event_type)]


def interrupt_at_step(step_count):
    """Return a progress callback that raises `KeyboardInterrupt` after `step_count` steps, before the last is saved."""
    counter = count(1)

    def handle_event(event):
        if isinstance(event, StepCompleted) and next(counter) == step_count:
            raise KeyboardInterrupt

    return handle_event


@contextmanager
def use_threads(thread_count):
    initial_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(initial_count)


def fail_initial_validation(monkeypatch):
    """Make a stage's trained weights always win. `last_weights_margin` cannot beat an initial CER of zero."""
    validate = CtcTask.validate

    def validate_or_fail(task, examples, is_initial):
        return ValidationResult(math.inf, math.inf, length_ratio=0) if is_initial else validate(task, examples, False)

    monkeypatch.setattr(CtcTask, "validate", validate_or_fail)


def record_around_stages(monkeypatch, read_value):
    """Return a list that receives `read_value(ctc_model)` before and after each stage."""
    train, values = Trainer.train, []

    def train_and_record(trainer):
        values.append(read_value(trainer.model))
        scores = train(trainer)
        values.append(read_value(trainer.model))
        return scores

    monkeypatch.setattr(Trainer, "train", train_and_record)
    return values


def copy_backbone_weights(ctc_model):
    """Return copies of all frozen tensors, after asserting that they cover every packed linear layer."""
    backbone = ctc_model.backbone
    backbone.load_layers(backbone.num_layers)
    weights = {name: tensor.to_dense().clone() for name, tensor in backbone.state_dict().items()}
    layers = {name: module for name, module in backbone.named_modules() if isinstance(module, FrozenLinear)}
    element_count = sum(weights[f"{name}.weight"].numel() for name in layers)
    assert element_count == sum(layer.in_features * layer.out_features for layer in layers.values())
    # Each layer has four attention projections and two feed-forward projections.
    layer_element_count = 4 * backbone.hidden_size**2 + 2 * backbone.hidden_size * backbone.intermediate_size
    assert element_count >= backbone.num_layers * layer_element_count
    return weights


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
