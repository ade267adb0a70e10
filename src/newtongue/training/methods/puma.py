"""PUMA (Oukid et al., Findings of ACL 2026): one network for all languages, conditioned on a language token.

The network is in `modules/ulp.py`. Departures from the paper: the head trains first, on cached features; except at
`--size paper` it is convolutional and reads a middle layer; and a language that joins a trained model also gets
output rows of its own, which train before anything shared does. `--recipe paper` has none of these.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

from newtongue.config import AddOptions
from newtongue.errors import DataError
from newtongue.models.config import SHARED_PART, LanguageConfig, PumaConfig
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.modules.config import HeadConfig, UlpConfig
from newtongue.text.normalizer import Orthography
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.data.loader import FeatureLoader
from newtongue.training.methods.base import (
    HEAD_WEIGHT,
    REPLAY_FRACTION,
    Method,
    create_backbone_stage,
    create_paper_stage,
    list_head_parameters,
    list_parameters,
    list_puma_output_parameters,
)
from newtongue.training.stage import MIN_SCRATCH_STEPS, ParameterGroup, Stage

ULP_CONFIGS = {
    "small": UlpConfig(width=256, blocks=2, heads=4, inner=512),
    "large": UlpConfig(width=512, blocks=4, heads=8, inner=1344),
    "paper": UlpConfig(width=768, blocks=4, heads=8, inner=2048),
}
OWN_ROWS_WEIGHT = 0.12


class PumaMethod(Method):
    """`is_progressive` means that the model already has PUMA languages, which the new ones join."""

    name = "puma"
    has_paper_recipe = True

    def __init__(
        self, model: MultilingualCtcModel, languages: Sequence[str], options: AddOptions, head_config: HeadConfig
    ) -> None:
        super().__init__(model, languages, options, head_config)
        self.is_progressive = model.puma_config is not None
        if self.is_progressive:
            # PUMA languages share their experts, which may not be the latest if `adapt` could not refit them.
            self.base_experts = model.languages[next(iter(model.puma_languages))].experts

    @classmethod
    def can_join(cls, puma_config: PumaConfig | None, expert_names: Iterable[str]) -> bool:
        return puma_config is not None

    def list_affected_languages(self) -> list[str]:
        return list(self.model.puma_languages)

    def get_fixed_layer(self) -> int | None:
        if self.model.puma_config:
            return self.model.puma_config.layer
        return super().get_fixed_layer()

    def add_modules(
        self, vocabularies: Mapping[str, tuple[str, ...]], orthographies: Mapping[str, Orthography], layer: int
    ) -> list[str]:
        model, uses_paper_recipe = self.model, self.options.uses_paper_recipe
        if not self.is_progressive:
            model.add_shared_module(self.create_config(layer))
        expert_parts = self._add_experts(layer)
        known_tokens = [module.token.detach() for module in model.puma_languages.values()]
        for language, tokens in vocabularies.items():
            config = LanguageConfig(self.name, layer, tokens, orthographies[language], experts=self.base_experts)
            model.add_language(language, replace(config, own_rows=self.is_progressive and not uses_paper_recipe))
            module = model.puma_languages[language]
            if module.output:
                module.output.tie_related_tokens(tokens)
                # The ULP has been trained on the known language tokens, and not on a random one.
                module.token.data = torch.stack(known_tokens).mean(0)
        if not self.is_progressive and not uses_paper_recipe:
            assert model.shared and model.puma_config
            model.shared.output.tie_related_tokens(model.puma_config.vocabulary)
        return [*vocabularies, SHARED_PART, *expert_parts]

    def create_config(self, layer: int) -> PumaConfig:
        size = "paper" if self.options.uses_paper_architecture else self.options.size
        if size == "auto":
            size = "small" if self.model.backbone.backend.is_cpu else "large"
        return PumaConfig(layer, ULP_CONFIGS[size], self.head_config, vocabulary=("",), token=self.options.token)

    def initialize_heads(self, datasets: Mapping[str, LanguageDataset], loader: FeatureLoader) -> None:
        if self.is_progressive:
            return
        super().initialize_heads(datasets, loader)
        if self._reuses_ctc_head:
            self.model.init_shared_output()

    def create_stages(self) -> list[Stage]:
        model, languages = self.model, self.languages

        def list_tokens() -> list[nn.Parameter]:
            return [model.puma_languages[language].token for language in languages]

        def list_inner() -> list[nn.Parameter]:
            assert model.shared
            return [*list_parameters(model.shared.ulp), *list_tokens(), *self._list_expert_parameters()]

        def list_head() -> list[nn.Parameter]:
            return list_head_parameters(model, languages)

        def list_own_rows() -> list[nn.Parameter]:
            return list_puma_output_parameters(model, languages)

        if self.options.uses_paper_recipe:
            return [create_paper_stage("ULP", languages, lambda: list_inner() + list_head(), self._ulp_replay_fraction)]
        ulp = create_backbone_stage("ULP", languages, list_inner, list_head, replay_fraction=self._ulp_replay_fraction)
        if not self.is_progressive:
            is_random = not self._reuses_ctc_head
            head = Stage("head", languages, lambda: [ParameterGroup(list_head(), 1 if is_random else 0.2)], HEAD_WEIGHT)
            return [replace(head, flat_start=is_random, min_steps=MIN_SCRATCH_STEPS * len(languages)), ulp]
        # This stage changes nothing shared, so its result is the baseline that the guard falls back to.
        own_rows = Stage(
            "own rows",
            languages,
            lambda: [ParameterGroup(list_own_rows())],
            HEAD_WEIGHT if self.is_frozen else OWN_ROWS_WEIGHT,
            min_steps=MIN_SCRATCH_STEPS * len(languages),
            flat_start=True,
        )
        if self.is_frozen:
            return [own_rows, create_backbone_stage("token", languages, list_tokens, list_own_rows)]
        head = Stage(
            "head", languages, lambda: [ParameterGroup(list_head(), 0.3)], HEAD_WEIGHT, replay_fraction=REPLAY_FRACTION
        )
        return [own_rows, head, ulp]

    @property
    def _ulp_replay_fraction(self) -> float:
        return REPLAY_FRACTION if self.is_progressive else 0.0

    @property
    def _reuses_ctc_head(self) -> bool:
        """Whether the shared head is linear on the last layer, and so can start from the backbone's CTC layer."""
        backbone, options = self.model.backbone, self.options
        is_linear_on_last_layer = options.size == "paper" and options.layer in (None, backbone.num_layers)
        return is_linear_on_last_layer and backbone.checkpoint.has_ctc_head and not options.uses_paper_recipe

    def _add_experts(self, layer: int) -> list[str]:
        """Return the parts of any experts that train along with the ULP."""
        return []

    def _list_expert_parameters(self) -> list[nn.Parameter]:
        return []

    def _check_puma_options(self) -> None:
        options, config = self.options, self.model.puma_config
        if options.freeze and options.uses_paper_recipe:
            raise DataError("--recipe paper trains the shared weights; omit --freeze")
        if config is None:
            if options.freeze:
                raise DataError("--freeze needs a model that already has a PUMA language")
            return
        has_other_size = options.size != "auto" and ULP_CONFIGS[options.size] != config.ulp
        if has_other_size or options.layer not in (None, config.layer) or (config.token and not options.token):
            raise DataError("the model's first PUMA language fixed --size, --layer and --no-token; omit them")

    def _check_guard_options(self) -> None:
        """Both are supported."""
