"""Lamer-SSL (Xu et al. 2026, arXiv 2602.12746): layer-aware LoRA experts, trained with replay.

The experts are in `modules/lora.py`, and the paper's objective, which `adapt` uses, in `tasks/masked_prediction.py`.
The methods here are a departure from the paper: they train the same experts with CTC, under the guard.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from torch import nn

from newtongue.config import DEFAULT_RANK, DEFAULT_TOP, RunOptions
from newtongue.errors import DataError
from newtongue.models.config import PumaConfig, find_latest_experts
from newtongue.modules.config import ExpertConfig
from newtongue.text.normalizer import Orthography
from newtongue.training.methods.base import (
    BACKBONE_WEIGHT,
    REPLAY_FRACTION,
    Method,
    create_backbone_stage,
    list_head_parameters,
    list_parameters,
)
from newtongue.training.methods.head import HeadMethod
from newtongue.training.methods.puma import PumaMethod
from newtongue.training.stage import Stage

# The paper's fraction of earlier audio in each batch of `adapt`.
ADAPT_REPLAY_FRACTION = 0.18
EXPERT_LEARNING_RATE_SCALE = 0.4


def create_expert_config(options: RunOptions, layer_count: int, existing: ExpertConfig | None = None) -> ExpertConfig:
    """Spread `options.allocation` over equal parts of the layers.

    A model's `existing` experts are the result, and an option that contradicts them raises `DataError`.
    """
    layer_count = len(existing.allocation) if existing else layer_count
    counts = options.allocation
    allocation = tuple(counts[(2 * layer + 1) * len(counts) // (2 * layer_count)] for layer in range(layer_count))
    if existing is None:
        return ExpertConfig(allocation, options.rank or DEFAULT_RANK, options.top or DEFAULT_TOP)
    has_other_allocation = options.experts is not None and allocation != existing.allocation
    if has_other_allocation or options.rank not in (None, existing.rank) or options.top not in (None, existing.top):
        raise DataError(
            f"the model's first experts fixed --experts {','.join(map(str, existing.allocation))}, "
            f"--rank {existing.rank} and --top {existing.top}; omit these options"
        )
    return existing


class _ExpertTraining(Method):
    """Adds training of the shared experts to another method."""

    requires_backbone_stage, has_paper_recipe = True, False

    @classmethod
    def can_join(cls, puma_config: PumaConfig | None, expert_names: Iterable[str]) -> bool:
        return super().can_join(puma_config, expert_names) or bool(find_latest_experts(expert_names))

    def list_affected_languages(self) -> list[str]:
        affected = super().list_affected_languages()
        return [
            language
            for language, config in self.model.languages.items()
            if language in affected or (self.base_experts and config.experts == self.base_experts)
        ]

    def _add_experts(self, layer: int) -> list[str]:
        model = self.model
        if not self.base_experts and not self.is_frozen:
            previous = model.latest_experts
            self.base_experts = model.add_experts(create_expert_config(self.options, layer))
            if previous:
                # The new experts serve PUMA languages that `adapt` could not refit. Its own remain the latest.
                model.experts[previous] = model.experts.pop(previous)
        return [self.base_experts] if self.base_experts else []

    def _list_expert_parameters(self) -> list[nn.Parameter]:
        return list_parameters(self.model.experts[self.base_experts])

    def _check_guard_options(self) -> None:
        """Both are supported."""

    def _check_expert_options(self) -> None:
        if self.base_experts:
            create_expert_config(self.options, 0, self.model.experts[self.base_experts].config)


class LamerMethod(_ExpertTraining, HeadMethod):
    name = "lamer"

    def add_modules(
        self, vocabularies: Mapping[str, tuple[str, ...]], orthographies: Mapping[str, Orthography], layer: int
    ) -> list[str]:
        expert_parts = self._add_experts(layer)
        return [*super().add_modules(vocabularies, orthographies, layer), *expert_parts]

    def create_stages(self) -> list[Stage]:
        def list_heads() -> list[nn.Parameter]:
            return [parameter for name in self.languages for parameter in list_head_parameters(self.model, [name])]

        if self.is_frozen:
            return super().create_stages()
        weight = len(self.languages) * BACKBONE_WEIGHT
        experts = create_backbone_stage(
            "experts", self.languages, self._list_expert_parameters, list_heads, weight, REPLAY_FRACTION
        )
        return [*super().create_stages(), experts]


class PumaLamerMethod(_ExpertTraining, PumaMethod):
    name = "puma+lamer"

    @property
    def _ulp_replay_fraction(self) -> float:
        return REPLAY_FRACTION

    def _add_experts(self, layer: int) -> list[str]:
        parts = super()._add_experts(layer)
        for language in self.model.puma_languages:
            self.model.languages[language] = replace(self.model.languages[language], experts=self.base_experts)
        return parts
