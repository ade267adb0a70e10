"""Immutable models for inference: one version of a model directory, or a pretrained checkpoint."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from newtongue.backbones import MAX_CLIP_SECONDS, Checkpoint, load_backbone
from newtongue.backends import Backend
from newtongue.errors import DataError, ModelError
from newtongue.inference.language_id import LanguageClassifier
from newtongue.inference.language_profile import Profile, compute_replay_profile, select_profiles
from newtongue.inference.multilingual import LanguageIdentifier, MultilingualRecognizer
from newtongue.inference.recognizer import Recognizer
from newtongue.models.config import get_lora_part_name
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.models.pretrained_ctc import PretrainedCtcModel
from newtongue.results import Info, LanguageInfo, Parameters
from newtongue.storage import BackboneState, ModelState, ModelStore, Weights
from newtongue.storage.replay import load_replay_set
from newtongue.text.language_model import LanguageModel, SymbolTable
from newtongue.text.normalizer import Orthography
from newtongue.text.punctuation import PunctuationModel
from newtongue.transcript import UNDETERMINED

if TYPE_CHECKING:
    from newtongue.inference.beam_search import BeamSearchDecoder

logger = logging.getLogger(__name__)


def load_ctc_model(
    state: ModelState, weights: Mapping[str, Weights], backbone_name: str, backend: Backend
) -> MultilingualCtcModel:
    """Load one backbone with its languages in `state`, if any. `weights` has the keys of `state.weights`."""
    stored = state.get_backbone(backbone_name)
    backbone = load_backbone(Checkpoint(stored.name, stored.revision), backend)
    languages = {label: state.languages[label] for label in stored.labels}
    parts = stored.select_parts(weights, ())
    return MultilingualCtcModel.from_weights(backbone, stored.shared, stored.experts, languages, parts)


class ModelSnapshot:
    """The state and trained weights of `store` at construction. Each backbone and n-gram is loaded on first use."""

    def __init__(self, store: ModelStore, backend: Backend) -> None:
        self.store, self.version, self.state = store, store.get_version(), store.read_state()
        self.languages, self._backbone_names = list(self.state.languages), self.state.backbone_names
        self._weights = store.load_weights(self.state)
        self._get_backbone_model = cache(lambda name: load_ctc_model(self.state, self._weights, name, backend))
        self._get_identifier = lru_cache(maxsize=8)(self._create_identifier)
        self._get_replay_profile = cache(self._compute_replay_profile)
        self.get_recognizer = lru_cache(maxsize=256)(self._create_recognizer)
        self.get_language_model = cache(self._load_language_model)

    @property
    def ctc_model(self) -> MultilingualCtcModel:
        """The model with every language, which exists only if they are on one backbone."""
        if len(names := set(self._backbone_names.values())) > 1:
            raise ModelError(f"{self.store.directory}: the languages are on different backbones")
        return self._get_backbone_model(next(iter(names), self.state.backbone))

    def get_ctc_model(self, label: str) -> MultilingualCtcModel:
        """Return the model of the backbone that the language `label` is on."""
        return self._get_backbone_model(self._backbone_names[label])

    def create_multilingual_recognizer(self, recognizers: Sequence[Recognizer]) -> MultilingualRecognizer:
        labels = tuple(recognizer.language for recognizer in recognizers)
        return MultilingualRecognizer(recognizers, self._get_identifier(labels))

    def create_symbol_table(self, label: str) -> SymbolTable:
        config = self.state.languages[label]
        return SymbolTable(config.letters, config.orthography)

    def get_punctuation_model(self, label: str) -> PunctuationModel | None:
        language_model = self.get_language_model(label)
        return language_model.punctuation if language_model else None

    def get_info(self) -> Info:
        state = self.state
        if not state.weights:
            return Info(state.backbone, state.revision, {}, Parameters(0, 0, {}))
        languages = {
            label: LanguageInfo(
                config.method,
                config.layer,
                config.letters[1:],
                config.seconds,
                config.utterances,
                config.validation_cer,
                self._backbone_names[label],
            )
            for label, config in state.languages.items()
        }
        counts = [self._count_parameters(backbone) for backbone in state.backbones]
        per_language = {label: count for entry in counts for label, count in entry.per_language.items()}
        parameters = Parameters(
            frozen=sum(entry.frozen for entry in counts),
            shared=sum(entry.shared for entry in counts),
            per_language={label: per_language[label] for label in languages},
            experts=sum(entry.experts for entry in counts),
            active_experts=sum(entry.active_experts for entry in counts),
        )
        return Info(state.backbone, state.revision, languages, parameters)

    def _count_parameters(self, backbone: BackboneState) -> Parameters:
        model = self._get_backbone_model(backbone.name)
        counts = {name: sum(weight.numel() for weight in part.parameters()) for name, part in model.parts.items()}
        per_language = {
            label: counts.pop(label) + counts.pop(get_lora_part_name(label), 0) for label in backbone.labels
        }
        experts = model.experts.get(model.latest_experts)
        expert_counts = (counts[model.latest_experts], experts.count_active_parameters()) if experts else (0, 0)
        layers = [config.layer for config in model.languages.values()]
        layers += [len(config.allocation) for config in backbone.experts.values()]
        frozen_count = model.backbone.count_parameters(max(layers))
        return Parameters(frozen_count, sum(counts.values()), per_language, *expert_counts)

    def _create_identifier(self, labels: Sequence[str]) -> LanguageIdentifier:
        backbone_names = {label: self._backbone_names[label] for label in labels}
        profiles = select_profiles(self.state, self._weights)
        for label, name in backbone_names.items():
            if (name, label) not in profiles and (profile := self._get_replay_profile(label)):
                profiles[name, label] = profile
        models = {name: self._get_backbone_model(name) for name in backbone_names.values()}
        return LanguageIdentifier(models, LanguageClassifier(backbone_names, profiles))

    def _compute_replay_profile(self, label: str) -> Profile | None:
        """Format 1 has no profiles. The next `add` stores them."""
        replay_set = load_replay_set(self.store.get_replay_directory(self.state, label))
        return compute_replay_profile(self.get_ctc_model(label), label, replay_set) if replay_set else None

    def _create_recognizer(self, label: str, greedy: bool = False, hotwords: tuple[str, ...] = ()) -> Recognizer:
        model, config = self.get_ctc_model(label).bind_language(label), self.state.languages[label]
        decoder = None if greedy else self._create_decoder(label, hotwords)
        profile = select_profiles(self.state, self._weights).get((self._backbone_names[label], label))
        return Recognizer(model, label, config.orthography, config.window_seconds, decoder, profile)

    def _create_decoder(self, label: str, hotwords: Sequence[str]) -> BeamSearchDecoder | None:
        """Return `None` if there is neither a language model nor a usable hotword."""
        fusion, symbols = self.state.languages[label].fusion, self.create_symbol_table(label)
        language_model = self.get_language_model(label) if fusion else None
        if fusion and not language_model and label in self.state.ngrams:
            logger.warning("%s: the n-gram is missing from private/, so the error rate will be higher", label)
        phrases = [phrase for line in hotwords for phrase in symbols.encode_phrases(line)]
        if symbols.oov_count:
            logger.warning(
                "%s: ignoring %d of the --favour words, which have letters outside the vocabulary",
                label,
                symbols.oov_count,
            )
        if not language_model and not phrases:
            return None
        # Imported here because numba is slow to import, and greedy decoding does not need numba.
        from newtongue.inference.beam_search import BeamSearchDecoder

        return BeamSearchDecoder.create(language_model, fusion, symbols, phrases)

    def _load_language_model(self, label: str) -> LanguageModel | None:
        return LanguageModel.from_tensors(tensors) if (tensors := self.store.load_ngram(self.state, label)) else None


class PretrainedSnapshot:
    """A pretrained CTC checkpoint, with the `languages`, `get_recognizer` and `get_info` of a `ModelSnapshot`."""

    def __init__(self, name: str, backend: Backend) -> None:
        self.ctc_model = PretrainedCtcModel(name, backend)
        self.languages = self.ctc_model.languages
        self.get_recognizer = lru_cache(maxsize=8)(self._create_recognizer)

    def get_info(self) -> Info:
        checkpoint, num_layers = self.ctc_model.checkpoint, self.ctc_model.backbone.num_layers
        info = LanguageInfo("pretrained", num_layers, backbone=checkpoint.name)
        languages = dict.fromkeys(self.languages or [UNDETERMINED], info)
        parameters = Parameters(self.ctc_model.count_parameters(), 0, {})
        return Info(checkpoint.name, checkpoint.revision, languages, parameters)

    def _create_recognizer(self, label: str, greedy: bool = False, hotwords: tuple[str, ...] = ()) -> Recognizer:
        """A checkpoint has no language model, so decoding is greedy for either value of `greedy`."""
        if hotwords:
            raise DataError(f"{self.ctc_model.checkpoint.name} is a checkpoint, and --favour needs a model directory")
        return Recognizer(self.ctc_model.bind_language(label), label, Orthography(), MAX_CLIP_SECONDS)
