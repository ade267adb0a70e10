"""The optimizer and the batch size that `--recipe`, `--learning-rate` and `--batch-size` select."""

from dataclasses import dataclass, replace

from newtongue.config import AdaptOptions, RunOptions
from newtongue.training.optim import DEFAULT_CONFIG, OptimizerConfig


@dataclass(frozen=True)
class Recipe:
    """`batch_size` is in clips. With `None`, the planner sizes batches in frames."""

    optimizer: OptimizerConfig = DEFAULT_CONFIG
    batch_size: int | None = None


# Oukid et al. state the rate, the decay and the batch size. The betas are PyTorch's defaults.
PUMA_RECIPE = Recipe(OptimizerConfig(1e-3, (0.9, 0.999), weight_decay=1e-3, is_plain_adamw=True), batch_size=32)
# Lamer-SSL continues HuBERT's pretraining, so these are HuBERT's settings.
LAMER_RECIPE = Recipe(OptimizerConfig(5e-4, (0.9, 0.98), weight_decay=0.01, is_plain_adamw=True))


def create_recipe(options: RunOptions) -> Recipe:
    paper_recipe = LAMER_RECIPE if isinstance(options, AdaptOptions) else PUMA_RECIPE
    recipe = paper_recipe if options.uses_paper_recipe else Recipe()
    optimizer = replace(recipe.optimizer, learning_rate=options.learning_rate or recipe.optimizer.learning_rate)
    return Recipe(optimizer, options.batch_size or recipe.batch_size)
