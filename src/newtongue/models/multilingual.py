"""A frozen backbone with the trainable modules of every language.

waveform → front end → [+ ULP(token)] → layers 1..n [experts, adapters] → head → output layer
"""

import copy
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from newtongue.backbones import Backbone, EncoderAdapters
from newtongue.models.base import BoundCtcModel, CtcModel
from newtongue.models.config import (
    SHARED_PART,
    LanguageConfig,
    PumaConfig,
    create_experts_part_name,
    find_latest_experts,
    get_lora_part_name,
)
from newtongue.models.tensor_keys import get_stored_key
from newtongue.modules.adapter import Adapter
from newtongue.modules.config import ExpertConfig
from newtongue.modules.ctc_head import CtcHead
from newtongue.modules.lora import MoeLora, Routing
from newtongue.modules.output_layer import OutputLayer
from newtongue.modules.packing import PackedBatch, map_groups
from newtongue.modules.ulp import Ulp
from newtongue.text.vocabulary import Vocabulary

# The initial bias of a token that is added to a trained language, low enough not to change its transcripts.
NEW_TOKEN_BIAS = -5.0


class FeatureKey(NamedTuple):
    """Everything except the backbone that determines a language's encoder features.

    `experts_digest` hashes the experts' weights, and `language_digest` the adapters, or the ULP and language token.
    A digest is `""` if the module is absent or still the identity.
    """

    layer: int
    experts_digest: str = ""
    language_digest: str = ""


class PumaSharedModule(nn.Module):
    def __init__(self, hidden_size: int, config: PumaConfig) -> None:
        super().__init__()
        self.ulp = Ulp(hidden_size, config.ulp)
        self.head = CtcHead(hidden_size, config.head)
        self.output = OutputLayer(self.head.output_size, len(config.vocabulary))


class LanguageModule(nn.Module):
    """The modules of a language with a private head: every method except PUMA."""

    def __init__(self, hidden_size: int, config: LanguageConfig) -> None:
        super().__init__()
        assert config.head
        num_adapters = config.layer if config.has_adapters else 0
        self.adapters = nn.ModuleList(Adapter(hidden_size) for _ in range(num_adapters))
        self.head = CtcHead(hidden_size, config.head)
        self.output = OutputLayer(self.head.output_size, len(config.letters))


class PumaLanguageModule(nn.Module):
    """The parameters of one PUMA language: `token` conditions the ULP, and `shift` conditions the head.

    The logits of `output`, if present, are added to the shared output layer's. Its input also includes the encoder
    features, because a frozen head may discard the sounds that are new in this language.
    """

    def __init__(self, hidden_size: int, config: LanguageConfig, puma_config: PumaConfig) -> None:
        super().__init__()
        head_size = puma_config.head.width if puma_config.head.blocks else 0
        self.token = nn.Parameter(torch.randn(1 if puma_config.token else 0, hidden_size))
        self.shift = nn.Parameter(torch.zeros(head_size if puma_config.token else 0))
        self.output = OutputLayer(head_size + hidden_size, len(config.letters)) if config.own_rows else None


class MultilingualCtcModel:
    """Each batch carries its languages and there is no active-language state, so inference is thread-safe."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self.languages: dict[str, LanguageConfig] = {}
        self.puma_config: PumaConfig | None = None
        self.shared: PumaSharedModule | None = None
        self.language_modules: dict[str, LanguageModule] = {}
        self.puma_languages: dict[str, PumaLanguageModule] = {}
        # By part name. New languages build on `latest_experts`; older sets remain while a language uses them.
        self.experts: dict[str, MoeLora] = {}
        # Training-only modules, such as a prediction head. They are checkpointed but never stored in the model.
        self.auxiliary: dict[str, nn.Module] = {}

    @classmethod
    def from_weights(
        cls,
        backbone: Backbone,
        puma_config: PumaConfig | None,
        experts: Mapping[str, ExpertConfig],
        languages: Mapping[str, LanguageConfig],
        weights: Mapping[str, Mapping[str, Tensor]],
    ) -> MultilingualCtcModel:
        """Build the modules and load `weights`, without advancing the global random number generator."""
        model = cls(backbone)
        with torch.random.fork_rng([]):
            if puma_config:
                model.add_shared_module(puma_config)
            for name, expert_config in experts.items():
                model.experts[name] = model._create_experts(expert_config)
            for label, config in languages.items():
                model.add_language(label, config)
        model.load_weights(weights)
        return model

    @property
    def parts(self) -> dict[str, nn.Module]:
        """All trainable modules, by part name. A language's part name is its label."""
        shared = {SHARED_PART: self.shared} if self.shared else {}
        return {**shared, **self.experts, **self.auxiliary, **self.language_modules, **self.puma_languages}

    @property
    def latest_experts(self) -> str:
        """The part name of the newest shared experts, or `""`."""
        return find_latest_experts(self.experts)

    def get_weights(self, names: Iterable[str] | None = None) -> dict[str, dict[str, Tensor]]:
        """Return copies of the tensors of the parts `names` (default: all), by part name and stored tensor name."""
        parts = self.parts
        return {
            name: {self._get_stored_key(name, key): tensor.clone() for key, tensor in parts[name].state_dict().items()}
            for name in (parts if names is None else names)
        }

    def load_weights(self, weights: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Load the output of `get_weights`. Parts that only the model or only `weights` has are skipped."""
        for name, part in self.parts.items():
            if name in weights:
                keys = {self._get_stored_key(name, key): key for key in part.state_dict()}
                part.load_state_dict({keys.get(key, key): tensor for key, tensor in weights[name].items()})

    def clone(self) -> MultilingualCtcModel:
        """Return a deep copy that shares the backbone."""
        return copy.deepcopy(self, {id(self.backbone): self.backbone})

    def without_loras(self) -> MultilingualCtcModel:
        """Return a view of the same weights that bypasses private LoRAs, so languages can share an encoder pass."""
        view = copy.copy(self)
        view.languages = {label: config.without_lora for label, config in self.languages.items()}
        return view

    def bind_language(self, label: str) -> CtcModel:
        """Return a single-language view of the same weights, for decoding and alignment."""

        def compute_logits(batch: PackedBatch) -> list[Tensor]:
            return self.compute_logits(batch.with_languages([label] * len(batch)))

        return BoundCtcModel(self.backbone, Vocabulary(self.languages[label].letters), compute_logits)

    def add_shared_module(self, config: PumaConfig) -> None:
        self.puma_config = config
        self.shared = PumaSharedModule(self.backbone.hidden_size, config).to(self.backbone.backend.device).eval()

    def init_shared_output(self) -> None:
        """Initialize the shared output layer from the checkpoint's CTC layer. Calibrate the shared head first."""
        assert self.puma_config and self.shared
        weight, bias = self.backbone.checkpoint.load_ctc_head(self.puma_config.vocabulary)
        self.shared.output.init_from_checkpoint(weight, bias, self.shared.head.mean, self.shared.head.scale)

    def add_experts(self, config: ExpertConfig, copy_from: str = "", owner: str = "") -> str:
        """Add experts with a zero update, or a copy of the part `copy_from`, and return their part name.

        With a language label as `owner`, they are that language's private LoRA. Otherwise they are `latest_experts`.
        """
        name = get_lora_part_name(owner) if owner else create_experts_part_name(self.experts)
        self.experts[name] = copy.deepcopy(self.experts[copy_from]) if copy_from else self._create_experts(config)
        return name

    def add_language(self, label: str, config: LanguageConfig) -> None:
        """Add a language with newly initialized modules. A PUMA language requires the shared module."""
        hidden_size, device = self.backbone.hidden_size, self.backbone.backend.device
        self.languages[label] = config
        if config.head:
            self.language_modules[label] = LanguageModule(hidden_size, config).to(device).eval()
            return
        assert self.puma_config and self.shared
        vocabulary = tuple(dict.fromkeys(self.puma_config.vocabulary + config.letters))
        self.puma_config = replace(self.puma_config, vocabulary=vocabulary)
        self.shared.output.resize_vocabulary(len(vocabulary))
        self.puma_languages[label] = PumaLanguageModule(hidden_size, config, self.puma_config).to(device).eval()

    def extend_vocabulary(self, label: str, tokens: Sequence[str]) -> None:
        """Append those `tokens` that the language lacks, with zero weights and a bias of `NEW_TOKEN_BIAS`."""
        config, old_state = self.languages[label], self.parts[label].state_dict()
        old_shared_size = len(self.puma_config.vocabulary) if self.puma_config else 0
        self.add_language(label, replace(config, letters=tuple(dict.fromkeys((*config.letters, *tokens)))))
        for key, tensor in self.parts[label].state_dict().items():
            if key == "output.bias":
                tensor.fill_(NEW_TOKEN_BIAS)
            tensor[: len(old_state[key])] = old_state[key]
        if self.shared:
            self.shared.output.bias.data[old_shared_size:] = NEW_TOKEN_BIAS

    def compute_logits(self, batch: PackedBatch) -> list[Tensor]:
        """Map front-end features to logits: `encode`, then `apply_heads`."""
        return self.apply_heads(self.encode(batch))

    def encode(self, batch: PackedBatch, routings: list[Routing] | None = None) -> PackedBatch:
        """Map front-end features to encoder features, with the layer and modules of each of `batch.languages`."""

        def encode_group(part_name: str, indices: Sequence[int]) -> PackedBatch:
            group = batch.select(indices)
            config = self.languages[group.languages[0]]
            adapters: Sequence[nn.Module] = ()
            if part_name == SHARED_PART:
                assert self.shared
                tokens = [self.puma_languages[label].token for label in group.languages]
                with self.backbone.backend.autocast():
                    group = self.shared.ulp(group, tokens, self.backbone.backend)
            else:
                adapters = tuple(self.language_modules[part_name].adapters)
            experts = self.experts.get(config.experts)
            return self.backbone.forward(group, config.layer, EncoderAdapters(adapters, experts, routings))

        part_names = self._get_head_part_names(batch)
        if len(set(part_names)) == 1:
            return encode_group(part_names[0], range(len(batch)))
        return PackedBatch.from_sequences(map_groups(part_names, encode_group), batch.languages)

    def apply_heads(self, batch: PackedBatch) -> list[Tensor]:
        """Map encoder features to `(num_frames, vocabulary_size)` logits, each over its language's vocabulary."""
        part_names = self._get_head_part_names(batch)
        inputs = [self._get_head(name).standardize(features) for name, features in zip(part_names, batch, strict=True)]

        def apply_head(part_name: str, indices: list[int]) -> Sequence[Tensor]:
            shifts = []
            if part_name == SHARED_PART:
                shifts = [self.puma_languages[batch.languages[index]].shift for index in indices]
            head = self._get_head(part_name)
            return head.forward([inputs[index] for index in indices], [shift for shift in shifts if len(shift)])

        def apply_output_layer(label: str, indices: list[int]) -> PackedBatch:
            weight, bias = self._compute_output_affine(label)
            sequences = [hidden_states[index] for index in indices]
            if weight.shape[1] > sequences[0].shape[1]:
                sequences = [torch.cat([hidden_states[index], inputs[index]], dim=1) for index in indices]
            linear = partial(nn.functional.linear, weight=weight, bias=bias)
            return PackedBatch.from_sequences(sequences).map_frames(linear)

        with self.backbone.backend.autocast():
            hidden_states = map_groups(part_names, apply_head)
            return map_groups(batch.languages, apply_output_layer)

    def get_feature_key(self, label: str) -> FeatureKey:
        """Return the key of the language's current encoder features. Languages with equal keys have equal features."""
        config, parameters = self.languages[label], []
        if label in self.language_modules:
            adapters = self.language_modules[label].adapters
            if any(adapter.is_trained for adapter in adapters):
                parameters = list(adapters.parameters())
        elif self.shared and self.shared.ulp.is_trained:
            parameters = [self.puma_languages[label].token, *self.shared.ulp.parameters()]
        key = self.get_common_feature_key(config.layer, config.experts)
        return key._replace(language_digest=_hash_tensors(parameters))

    def get_common_feature_key(self, layer: int, experts: str) -> FeatureKey:
        """Return the key of the features at `layer` with only the part `experts` (or `""`) in the encoder."""
        module = self.experts.get(experts)
        return FeatureKey(layer, _hash_tensors(module.parameters()) if module and module.is_trained else "")

    def get_common_adapters(self, label: str, key: FeatureKey) -> EncoderAdapters:
        """Return the modules that produce the features of a language whose `key` has no `language_digest`."""
        return EncoderAdapters(experts=self.experts[self.languages[label].experts] if key.experts_digest else None)

    def _create_experts(self, config: ExpertConfig) -> MoeLora:
        backbone = self.backbone
        return MoeLora(backbone.hidden_size, backbone.intermediate_size, config).to(backbone.backend.device)

    def _get_stored_key(self, part_name: str, key: str) -> str:
        return key if part_name in self.auxiliary else get_stored_key(key)

    def _get_head_part_names(self, batch: PackedBatch) -> list[str]:
        """Return, for each sequence, the name of the part that contains its language's head."""
        if len(batch.languages) != len(batch):
            raise ValueError(f"batch has {len(batch)} sequences but {len(batch.languages)} languages")
        return [label if label in self.language_modules else SHARED_PART for label in batch.languages]

    def _get_head(self, part_name: str) -> CtcHead:
        return self.shared.head if part_name == SHARED_PART and self.shared else self.language_modules[part_name].head

    def _compute_output_affine(self, label: str) -> tuple[Tensor, Tensor]:
        """Return the output layer's `(weight, bias)`, restricted to the language's vocabulary."""
        if label in self.language_modules:
            return self.language_modules[label].output.compute_affine()
        assert self.puma_config and self.shared
        shared_ids = {token: index for index, token in enumerate(self.puma_config.vocabulary)}
        indices = [shared_ids[token] for token in self.languages[label].letters]
        weight, bias = (tensor[indices] for tensor in self.shared.output.compute_affine())
        if (private_output := self.puma_languages[label].output) is None:
            return weight, bias
        private_weight, private_bias = private_output.compute_affine()
        padded_weight = nn.functional.pad(weight, (0, private_weight.shape[1] - weight.shape[1]))
        return private_weight + padded_weight, private_bias + bias


def _hash_tensors(tensors: Iterable[Tensor]) -> str:
    data = b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(data).hexdigest() if data else ""
