"""A stage: one set of parameters trained with one schedule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

# The fewest steps worth running: from random weights, and from weights that already work.
MIN_SCRATCH_STEPS, MIN_FINETUNE_STEPS = 60, 15


@dataclass(frozen=True)
class ParameterGroup:
    parameters: Sequence[nn.Parameter]
    learning_rate_scale: float = 1.0


@dataclass(frozen=True)
class Stage:
    """What to train. The planner decides for how long.

    Attributes:
        name: Shown in progress, stored in the history, and part of the seed.
        languages: The languages to learn.
        get_parameter_groups: Called when the stage starts, so that a stage can be planned before its modules exist.
        weight: Its proportion of the training time or steps.
        min_steps: A time limit must allow this many steps. If it does not, a stage that `runs_backbone` is skipped.
        is_optional: Whether to run it only if that lowers the expected CER. Never with a step limit, since its
            steps cost ten times as much as the others.
        flat_start: Whether it starts from random output weights, with an even alignment in place of CTC.
        runs_backbone: Whether each step runs the backbone, instead of reading cached features.
        keeps_initial_weights: Whether the initial weights compete with the trained ones in validation.
        replay_fraction: If nonzero, earlier languages are validated and make up this fraction of each batch.
        copy_indices: If not empty, `languages` train only on these augmented copies.
    """

    name: str
    languages: Sequence[str]
    get_parameter_groups: Callable[[], Sequence[ParameterGroup]]
    weight: float
    min_steps: int = MIN_FINETUNE_STEPS
    is_optional: bool = False
    flat_start: bool = False
    runs_backbone: bool = False
    keeps_initial_weights: bool = False
    replay_fraction: float = 0.0
    copy_indices: Sequence[int] = ()
