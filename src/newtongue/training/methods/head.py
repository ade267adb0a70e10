"""A separate head per language, trained on cached features."""

from collections.abc import Mapping

from newtongue.models.config import LanguageConfig
from newtongue.text.normalizer import Orthography
from newtongue.training.methods.base import HEAD_WEIGHT, Method, list_head_parameters
from newtongue.training.stage import MIN_SCRATCH_STEPS, ParameterGroup, Stage


class HeadMethod(Method):
    name = "head"
    requires_backbone_stage = False

    def add_modules(
        self, vocabularies: Mapping[str, tuple[str, ...]], orthographies: Mapping[str, Orthography], layer: int
    ) -> list[str]:
        for language, tokens in vocabularies.items():
            config = LanguageConfig(
                self.name, layer, tokens, orthographies[language], head=self.head_config, experts=self.base_experts
            )
            self._add_language(language, config)
            if not self.options.uses_paper_recipe:
                self.model.language_modules[language].output.tie_related_tokens(tokens)
        return list(vocabularies)

    def create_stages(self) -> list[Stage]:
        return list(map(self._create_head_stage, self.languages))

    def _add_language(self, language: str, config: LanguageConfig) -> None:
        self.model.add_language(language, config)

    def _create_head_stage(self, language: str) -> Stage:
        return Stage(
            "head",
            [language],
            lambda: [ParameterGroup(list_head_parameters(self.model, [language]))],
            HEAD_WEIGHT,
            min_steps=MIN_SCRATCH_STEPS,
            flat_start=True,
        )
