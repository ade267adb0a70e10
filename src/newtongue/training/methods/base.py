"""The interface of a training method, and the parts of stages that several methods share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

from torch import nn

from newtongue.config import AddOptions
from newtongue.errors import DataError
from newtongue.models.config import PumaConfig
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.modules.config import HeadConfig
from newtongue.text.normalizer import Orthography
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.data.loader import FeatureLoader
from newtongue.training.stage import MIN_SCRATCH_STEPS, ParameterGroup, Stage

# The proportions of a language's time for its cached stage and for its stage through the backbone.
HEAD_WEIGHT, BACKBONE_WEIGHT = 0.6, 1 - 0.6
REPLAY_FRACTION = 0.5
# Augmented copies that cached stages never use, so that modules inside the backbone train on unseen audio.
BACKBONE_COPY_INDICES = range(100, 108)
CALIBRATION_EXAMPLES = 40


class Method(ABC):
    """Adds `languages` to `model`, which has none of them yet.

    Attributes:
        name: The method that the model stores for a language.
        base_experts: The shared experts that the new languages are encoded with, or the empty string.
        is_frozen: Whether weights that earlier languages use must stay unchanged. The caller may set it before
            `create_stages`.
    """

    name: ClassVar[str]
    requires_backbone_stage: ClassVar[bool] = True
    has_paper_recipe: ClassVar[bool] = False

    def __init__(
        self, model: MultilingualCtcModel, languages: Sequence[str], options: AddOptions, head_config: HeadConfig
    ) -> None:
        self.model, self.languages, self.options = model, languages, options
        self.head_config = HeadConfig(blocks=0) if options.uses_paper_architecture else head_config
        self.base_experts = model.latest_experts
        self.is_frozen = options.freeze

    @classmethod
    def outline_stages(cls, languages: Sequence[str]) -> list[Stage]:
        """Return stages of about the cost of `create_stages`, for planning before there is a model."""
        stages = [Stage("head", [name], list, HEAD_WEIGHT, MIN_SCRATCH_STEPS, flat_start=True) for name in languages]
        if cls.requires_backbone_stage:
            stages += [create_backbone_stage("backbone", [name], list, list) for name in languages]
        return stages

    @classmethod
    def can_join(cls, puma_config: PumaConfig | None, expert_names: Iterable[str]) -> bool:
        """Return whether a backbone with these modules has any that the method's languages share."""
        return False

    def check_options(self) -> None:
        """Raise `DataError` for an option that the method does not support, or that the model contradicts."""
        if self.options.uses_paper_recipe and not self.has_paper_recipe:
            raise DataError("--recipe paper needs --method puma or adapter; Lamer-SSL's recipe is an option of `adapt`")
        self._check_puma_options()
        self._check_guard_options()
        self._check_expert_options()

    def list_affected_languages(self) -> list[str]:
        """Return the earlier languages that use weights which this method trains."""
        return []

    def get_fixed_layer(self) -> int | None:
        """Return the backbone layer to read, or `None` if it is to be measured."""
        return self.options.layer or (self.model.backbone.num_layers if self.options.uses_paper_architecture else None)

    @abstractmethod
    def add_modules(
        self, vocabularies: Mapping[str, tuple[str, ...]], orthographies: Mapping[str, Orthography], layer: int
    ) -> list[str]:
        """Add the languages and their modules to the model, and return the names of the parts that train."""

    def initialize_heads(self, datasets: Mapping[str, LanguageDataset], loader: FeatureLoader) -> None:
        """Set whatever depends on the cached features."""
        calibrate_heads(self.model, datasets, loader)

    @abstractmethod
    def create_stages(self) -> list[Stage]:
        """Return the stages in order. Those that can change an earlier language come last."""

    def prune_modules(self) -> None:  # noqa: B027
        """Remove modules that training left without effect."""

    def _check_puma_options(self) -> None:
        if self.options.size != AddOptions.size or self.options.freeze or not self.options.token:
            raise DataError("--size, --freeze and --no-token need --method puma")

    def _check_guard_options(self) -> None:
        if not (self.options.replay and self.options.guard):
            raise DataError("--no-replay and --no-guard need --method puma or lamer")

    def _check_expert_options(self) -> None:
        if self.options.overrides_experts:
            raise DataError("--experts, --rank and --top need --method lamer")


def create_backbone_stage(
    name: str,
    languages: Sequence[str],
    list_inner_parameters: Callable[[], list[nn.Parameter]],
    list_output_parameters: Callable[[], list[nn.Parameter]],
    weight: float = BACKBONE_WEIGHT,
    replay_fraction: float = 0.0,
    learning_rate_scales: tuple[float, float] = (0.2, 0.1),
) -> Stage:
    """Return a stage that trains parameters inside the backbone together with those above it."""

    def get_parameter_groups() -> list[ParameterGroup]:
        return list(
            map(ParameterGroup, (list_inner_parameters(), list_output_parameters()), learning_rate_scales, strict=True)
        )

    return Stage(
        name,
        languages,
        get_parameter_groups,
        weight,
        runs_backbone=True,
        keeps_initial_weights=True,
        replay_fraction=replay_fraction,
        copy_indices=BACKBONE_COPY_INDICES,
    )


def create_paper_stage(
    name: str,
    languages: Sequence[str],
    list_all_parameters: Callable[[], list[nn.Parameter]],
    replay_fraction: float = 0.0,
) -> Stage:
    """Return a stage that trains everything at once, from random weights, on audio that is not augmented."""
    return Stage(
        name,
        languages,
        lambda: [ParameterGroup(list_all_parameters())],
        len(languages),
        MIN_SCRATCH_STEPS,
        runs_backbone=True,
        replay_fraction=replay_fraction,
    )


def calibrate_heads(
    model: MultilingualCtcModel, datasets: Mapping[str, LanguageDataset], loader: FeatureLoader
) -> None:
    """Set the feature mean and scale of these languages' heads. The shared head changes if any of them uses it."""
    extractor = loader.create_model_extractor(model, datasets)
    for language, dataset in datasets.items():
        if language in model.language_modules:
            model.language_modules[language].head.calibrate(extractor(dataset.train[:CALIBRATION_EXAMPLES]))
    if model.shared and (members := [datasets[language] for language in datasets if language in model.puma_languages]):
        count = math.ceil(CALIBRATION_EXAMPLES / len(members))
        model.shared.head.calibrate(extractor([example for dataset in members for example in dataset.train[:count]]))


def list_head_parameters(model: MultilingualCtcModel, languages: Sequence[str]) -> list[nn.Parameter]:
    """Return all parameters above the backbone, for `languages` that have the same head."""
    owner = model.language_modules.get(languages[0]) or model.shared
    assert owner
    return [*list_parameters(owner.head, owner.output), *list_puma_output_parameters(model, languages)]


def list_puma_output_parameters(model: MultilingualCtcModel, languages: Sequence[str]) -> list[nn.Parameter]:
    """Return the parameters above the backbone that the PUMA languages among `languages` do not share."""
    modules = [model.puma_languages[language] for language in languages if language in model.puma_languages]
    return [parameter for module in modules for parameter in (module.shift, *list_parameters(module.output))]


def list_parameters(*modules: nn.Module | None) -> list[nn.Parameter]:
    return [parameter for module in modules if module is not None for parameter in module.parameters()]
