"""After `adapt`: moving the model's languages to the new experts, where that causes no regression."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from newtongue.models.config import SHARED_PART
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.pipelines.context import BaseModel, RunContext
from newtongue.pipelines.job import Job, ModelUpdate, TrainingResult
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.methods.base import calibrate_heads, list_head_parameters
from newtongue.training.recipe import Recipe
from newtongue.training.regression import RegressionGuard
from newtongue.training.stage import ParameterGroup, Stage

logger = logging.getLogger(__name__)

# With `--steps`, each language gets this many times as many, since a step on cached features costs a tenth.
STEP_MULTIPLIER = 3
LEARNING_RATE_SCALE = 0.7


def load_refittable_groups(base: BaseModel) -> tuple[list[list[str]], dict[str, LanguageDataset]]:
    """Return the groups of languages that share a head and all have their replay sets, and those datasets."""
    model = base.model
    datasets = {language: dataset for language in model.languages if (dataset := base.load_dataset(language))}
    groups = [*([language] for language in model.language_modules), list(model.puma_languages)]
    groups = [group for group in groups if group and datasets.keys() >= set(group)]
    refittable = {language for group in groups for language in group}
    if missing := [language for language in model.languages if language not in refittable]:
        logger.warning("%s: cannot be refitted, as recordings are missing from private/", ", ".join(missing))
    return groups, {language: dataset for language, dataset in datasets.items() if language in refittable}


class RefitJob(Job):
    """Commits `pretraining`, whose experts are the latest in `model`, together with the groups that can move."""

    name = "refit"

    def __init__(
        self,
        run: RunContext,
        model: MultilingualCtcModel,
        groups: Sequence[Sequence[str]],
        datasets: Mapping[str, LanguageDataset],
        pretraining: ModelUpdate,
    ) -> None:
        super().__init__(run, model, datasets)
        self.groups, self.pretraining, self.recipe = groups, pretraining, Recipe()
        self.layer = len(model.experts[model.latest_experts].layers)
        self.stages = list(map(self._create_stage, groups))
        self.steps = STEP_MULTIPLIER * self.steps * len(datasets) if self.steps else None

    def convert_required_seconds(self, seconds: float) -> None:
        """The experts are already trained, and a language that there is no time to refit stays as it was."""

    def add_modules(self, layer: int) -> list[str]:
        model = self.model
        for language in self.datasets:
            config = model.languages[language].without_lora
            # The experts' last layer has learned the most, but adapters and the ULP are tied to their layers.
            is_tied = config.has_adapters or language in model.puma_languages
            new_layer = config.layer if is_tied else max(config.layer, layer)
            model.languages[language] = replace(config, experts=model.latest_experts, layer=new_layer)
        return self._list_parts(list(self.datasets))

    def create_guard(self) -> RegressionGuard:
        return self.measure_guard(self.datasets)

    def initialize(self) -> None:
        calibrate_heads(self.model, self.datasets, self.run.loader)

    def accept(self, result: TrainingResult) -> ModelUpdate:
        model, base_model = self.model, self.run.base.model
        regressions = set(result.guard.find_regressions(result.scores))
        moved = [language for group in self.groups if regressions.isdisjoint(group) for language in group]
        unchanged = [language for language in model.languages if language not in moved]
        model.load_weights(base_model.get_weights(self._list_parts(unchanged)))
        model.languages |= {language: base_model.languages[language] for language in unchanged}
        return replace(
            self.pretraining,
            part_names=[*self.pretraining.part_names, *self._list_parts(moved)],
            scores={language: result.scores[language] for language in moved},
        )

    def _create_stage(self, group: Sequence[str]) -> Stage:
        def get_parameter_groups() -> list[ParameterGroup]:
            return [ParameterGroup(list_head_parameters(self.model, group), LEARNING_RATE_SCALE)]

        return Stage("refit", group, get_parameter_groups, len(group), keeps_initial_weights=True)

    def _list_parts(self, languages: list[str]) -> list[str]:
        return [*languages, SHARED_PART] if self.model.puma_languages.keys() & languages else languages
