"""A separate head, and then an adapter after each layer as in MMS (Pratap et al. 2023)."""

from newtongue.training.methods.base import (
    create_backbone_stage,
    create_paper_stage,
    list_head_parameters,
    list_parameters,
)
from newtongue.training.methods.head import HeadMethod
from newtongue.training.stage import Stage


class AdapterMethod(HeadMethod):
    name = "adapter"
    requires_backbone_stage = has_paper_recipe = True

    def create_stages(self) -> list[Stage]:
        if self.options.uses_paper_recipe:
            return list(map(self._create_paper_stage, self.languages))
        return [*super().create_stages(), *map(self._create_adapter_stage, self.languages)]

    def _create_paper_stage(self, language: str) -> Stage:
        return create_paper_stage("adapters", [language], lambda: list_parameters(self.model.parts[language]))

    def _create_adapter_stage(self, language: str) -> Stage:
        return create_backbone_stage(
            "adapters",
            [language],
            lambda: list_parameters(self.model.language_modules[language].adapters),
            lambda: list_head_parameters(self.model, [language]),
        )
