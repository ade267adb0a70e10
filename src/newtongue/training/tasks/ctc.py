"""The task of `add`: CTC on transcripts."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from newtongue.inference.greedy import convert_path_to_words, decode_greedy
from newtongue.metrics import compute_score
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.modules.dropout import add_babble
from newtongue.modules.lora import Routing
from newtongue.modules.packing import PackedBatch
from newtongue.training.data.example import Example
from newtongue.training.data.loader import Extractor, FeatureLoader, pack_features
from newtongue.training.tasks import Step, ValidationResult, losses

DISTILLATION_WEIGHT = 0.6


class CtcTask:
    """The `replayed` languages, a subset of `languages`, are also distilled from `base_model`.

    Without babble, a head becomes so confident in its errors that the language model cannot correct them. Babble
    would slow a short run, so it reaches full strength only after `babble_ramp_steps`.
    """

    metric = "CER"

    def __init__(
        self,
        model: MultilingualCtcModel,
        base_model: MultilingualCtcModel,
        loader: FeatureLoader,
        languages: Sequence[str],
        replayed: Sequence[str],
        runs_backbone: bool,
        babble_ramp_steps: int,
    ) -> None:
        self.model, self.base_model, self.loader = model, base_model, loader
        self.languages, self.replayed = languages, replayed
        self.runs_backbone, self.babble_ramp_steps = runs_backbone, babble_ramp_steps
        self.extractor = loader.create_model_extractor(model, languages)
        self.base_extractor = loader.create_model_extractor(base_model, replayed)

    def count_targets(self, example: Example) -> int:
        return len(example.tokens)

    def compute_loss(self, examples: Sequence[Example], routings: list[Routing], step: Step) -> Tensor:
        features = self._run_backbone(examples, routings) if self.runs_backbone else self._load_noisy(examples, step)
        all_logits = self.model.apply_heads(features)
        terms = []
        for language in self.languages:
            if not (indices := [index for index, example in enumerate(examples) if example.language == language]):
                continue
            group, logits = [examples[index] for index in indices], [all_logits[index] for index in indices]
            token_ids = {token: index for index, token in enumerate(self.model.languages[language].letters)}
            targets = [torch.tensor([token_ids[token] for token in example.tokens]) for example in group]
            if step.is_flat_start and language not in self.replayed:
                waveforms = map(self.loader.load_waveform, group)
                activity = list(map(losses.estimate_speech_activity, waveforms, map(len, logits), strict=True))
                terms.append(losses.compute_flat_start_loss(logits, targets, activity))
            else:
                terms.append(losses.compute_ctc_loss(logits, targets))
            if language in self.replayed:
                with torch.no_grad():
                    base_logits = self.base_model.apply_heads(pack_features(self.base_extractor(group), group))
                terms.append(DISTILLATION_WEIGHT * losses.compute_distillation_loss(logits, base_logits))
        return torch.stack(terms).sum()

    def validate(self, examples: Sequence[Example], is_initial: bool) -> ValidationResult:
        extractor = self._run_backbone if self.runs_backbone and not is_initial else self.extractor
        return validate_ctc(self.model, examples, self.loader, extractor)

    def _run_backbone(self, examples: Sequence[Example], routings: list[Routing] | None = None) -> PackedBatch:
        """No babble is added here: the trained modules would rescale the features to overcome it."""
        return self.model.encode(self.loader.load_front_end(examples), routings)

    def _load_noisy(self, examples: Sequence[Example], step: Step) -> PackedBatch:
        """Return cached features, with babble except before a linear head, which cannot memorize."""
        strength, puma_config = min(1, step.index / self.babble_ramp_steps), self.model.puma_config
        is_shared_head_linear = puma_config is not None and not puma_config.head.blocks
        features = [
            frames
            if is_shared_head_linear and example.language in self.model.puma_languages
            else add_babble(frames, strength)
            for frames, example in zip(self.extractor(examples), examples, strict=True)
        ]
        return pack_features(features, examples)


def iter_logits(
    model: MultilingualCtcModel, examples: Sequence[Example], loader: FeatureLoader, extractor: Extractor
) -> Iterator[Tensor]:
    """Yield `(frames, vocabulary_size)` logits for each example."""
    return loader.map_examples(lambda batch: model.apply_heads(pack_features(extractor(batch), batch)), examples)


def validate_ctc(
    model: MultilingualCtcModel, examples: Sequence[Example], loader: FeatureLoader, extractor: Extractor
) -> ValidationResult:
    """Score greedy decoding of `examples`, which are all in one language."""
    config = model.languages[examples[0].language]
    references = [example.text for example in examples]
    hypotheses = [
        config.orthography.normalize(convert_path_to_words(*decode_greedy(logits), config.letters)[0])
        for logits in iter_logits(model, examples, loader, extractor)
    ]
    score = compute_score(zip(references, hypotheses, strict=True))
    length_ratio = sum(map(len, hypotheses)) / sum(map(len, references))
    return ValidationResult(score.cer, score.wer, length_ratio, references[0], hypotheses[0])
