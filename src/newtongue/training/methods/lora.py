"""A separate head, and then a LoRA (Hu et al. 2022) of the language's own on the feed-forward layers."""

from collections.abc import Mapping
from dataclasses import replace

from newtongue.models.config import LanguageConfig, get_lora_part_name
from newtongue.modules.config import ExpertConfig
from newtongue.text.normalizer import Orthography
from newtongue.training.methods.base import HEAD_WEIGHT, create_backbone_stage, list_head_parameters, list_parameters
from newtongue.training.methods.head import HeadMethod
from newtongue.training.stage import Stage

LORA_RANK = 32
LORA_WEIGHT = 2.7 * HEAD_WEIGHT
LEARNING_RATE_SCALES = (0.4, 0.2)
# Fewer steps gain less than the head would in the same time.
MIN_USEFUL_STEPS = 250


class LoraMethod(HeadMethod):
    """On an adapted backbone, the LoRA is a copy of the shared experts."""

    name = "lora"
    requires_backbone_stage = True

    def add_modules(
        self, vocabularies: Mapping[str, tuple[str, ...]], orthographies: Mapping[str, Orthography], layer: int
    ) -> list[str]:
        return [*super().add_modules(vocabularies, orthographies, layer), *map(get_lora_part_name, vocabularies)]

    def create_stages(self) -> list[Stage]:
        return [*super().create_stages(), *map(self._create_lora_stage, self.languages)]

    def prune_modules(self) -> None:
        """A LoRA that was skipped, or did not help, would only slow the language down."""
        model = self.model
        for language in self.languages:
            config = model.languages[language]
            if model.get_feature_key(language) == model.get_common_feature_key(config.layer, self.base_experts):
                del model.experts[config.experts]
                model.languages[language] = config.without_lora

    def _add_language(self, language: str, config: LanguageConfig) -> None:
        base = self.model.experts.get(self.base_experts)
        lora_config = base.config if base else ExpertConfig((1,) * config.layer, LORA_RANK, 1)
        lora = self.model.add_experts(lora_config, copy_from=self.base_experts, owner=language)
        self.model.add_language(language, replace(config, experts=lora, base=self.base_experts))

    def _create_lora_stage(self, language: str) -> Stage:
        return create_backbone_stage(
            "LoRA",
            [language],
            lambda: list_parameters(self.model.experts[get_lora_part_name(language)]),
            lambda: list_head_parameters(self.model, [language]),
            LORA_WEIGHT,
            learning_rate_scales=LEARNING_RATE_SCALES,
        )


class AutoMethod(LoraMethod):
    """The default: the planner trains the LoRA only if that is expected to lower the CER."""

    requires_backbone_stage = False

    def _create_lora_stage(self, language: str) -> Stage:
        return replace(super()._create_lora_stage(language), is_optional=True, min_steps=MIN_USEFUL_STEPS)
