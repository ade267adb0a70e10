"""Training plans that benchmarks pass to `Model.add` in place of the planner's."""

from newtongue import Model
from newtongue.training.planner import StagePlan, TrainingPlan


def create_head_plan(language_count: int, steps: int, finalization_scale: float = 1.0) -> TrainingPlan:
    """Return a plan for `method="head"` with `steps` per language and no augmented copies."""
    batch_frames = Model.hyperparameters.batch_frames
    return TrainingPlan(
        stages=(StagePlan(batch_frames, max_steps=steps, expected_steps=steps),) * language_count,
        max_frames=language_count * steps * batch_frames,
        copy_count=0,
        finalization_scale=finalization_scale,
    )
