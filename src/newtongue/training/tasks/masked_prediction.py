"""The task of `adapt`: masked prediction of a teacher's k-means units, as in HuBERT and Lamer-SSL.

Departures from the papers: the teacher's frames are centered within each clip, unmasked frames are scored too, and
replayed audio is also regressed to the earlier encoder's features. `PAPER_OBJECTIVE` has none of these.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from newtongue.backbones import EncoderAdapters
from newtongue.modules.dropout import create_generator
from newtongue.modules.lora import MoeLora, Routing
from newtongue.modules.packing import PackedBatch
from newtongue.training.data.example import Example
from newtongue.training.data.loader import Extractor, FeatureLoader
from newtongue.training.tasks import Step, ValidationResult

# These stand in for language labels. They are stored in the model's history.
NEW_AUDIO, REPLAYED_AUDIO = "new audio", "replayed audio"
MASK_SPAN_FRAMES = 10
KMEANS_ITERATIONS = 8


@dataclass(frozen=True)
class Objective:
    """What is masked, and what is scored.

    Attributes:
        mask_start_probability: A quarter of HuBERT's: in minutes of training, the unmasked frames contribute more.
        mask_training_fraction: The part of the stage in which the mask embedding trains, which costs a sixth of a step.
        centers_frames: Whether to subtract each clip's mean, which mostly encodes the speaker and the microphone.
        regression_weight: The weight of replayed frames' distance from the earlier encoder's.
    """

    mask_start_probability: float = 0.02
    mask_training_fraction: float = 0.1
    scores_unmasked_frames: bool = True
    centers_frames: bool = True
    regression_weight: float = 4.0


DEFAULT_OBJECTIVE = Objective()
PAPER_OBJECTIVE = Objective(0.08, 1.0, scores_unmasked_frames=False, centers_frames=False, regression_weight=0.0)


class UnitPredictor(nn.Module):
    """The mask embedding, the projection to units, and the units' centroids in the teacher's space."""

    centroids: Tensor
    teacher_scale: Tensor
    student_scale: Tensor

    def __init__(
        self, hidden_size: int, teacher_hidden_size: int, unit_count: int, objective: Objective = DEFAULT_OBJECTIVE
    ) -> None:
        super().__init__()
        self.objective = objective
        self.mask_embedding = nn.Parameter(torch.zeros(hidden_size))
        self.output = nn.Linear(hidden_size, unit_count)
        nn.init.zeros_(self.output.weight)
        self.register_buffer("centroids", torch.zeros(unit_count, teacher_hidden_size))
        self.register_buffer("teacher_scale", torch.ones(teacher_hidden_size))
        self.register_buffer("student_scale", torch.ones(hidden_size))

    def calibrate(self, student_features: Sequence[Tensor]) -> None:
        """Set a fixed scale per channel, since a few channels of a backbone are far larger than the rest.

        A scale taken from each clip would leave the features' magnitude unconstrained, and in a long run they would
        shrink into rounding noise.
        """
        self.student_scale.copy_(_compute_inverse_rms(torch.cat(list(map(self._center_frames, student_features)))))

    def fit_centroids(self, teacher_features: Sequence[Tensor]) -> None:
        """Run k-means from random frames. With fewer frames than units, some centroids repeat and stay unused."""
        frames = torch.cat(list(map(self._center_frames, teacher_features)))
        if self.objective.centers_frames:
            self.teacher_scale.copy_(_compute_inverse_rms(frames))
        frames *= self.teacher_scale
        self.centroids.copy_(frames[torch.randperm(len(frames))[torch.arange(len(self.centroids)) % len(frames)]])
        for _ in range(KMEANS_ITERATIONS):
            units = self._find_nearest_centroids(frames)
            counts = units.bincount(minlength=len(self.centroids))[:, None]
            sums = torch.zeros_like(self.centroids).index_add_(0, units, frames)
            self.centroids.copy_(torch.where(counts > 0, sums / counts, self.centroids))

    def assign_units(self, teacher_frames: Tensor) -> Tensor:
        return self._find_nearest_centroids(self._center_frames(teacher_frames) * self.teacher_scale)

    def forward(self, student_features: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return `(frames, unit_count)` logits for each clip."""
        scaled = [self._center_frames(frames) * self.student_scale for frames in student_features]
        batch = PackedBatch.from_sequences(scaled)
        return batch.with_data(self.output(batch.data))

    def _center_frames(self, frames: Tensor) -> Tensor:
        frames = frames.float()
        return frames - frames.mean(0) if self.objective.centers_frames else frames

    def _find_nearest_centroids(self, frames: Tensor) -> Tensor:
        return (frames @ self.centroids.T - self.centroids.square().sum(1) / 2).argmax(1)


class MaskedPredictionTask:
    """`base_extractor` gives the student's features as they were before this run."""

    metric = "unit error rate"

    def __init__(
        self,
        loader: FeatureLoader,
        experts: MoeLora,
        predictor: UnitPredictor,
        teacher_extractor: Extractor,
        base_extractor: Extractor,
    ) -> None:
        self.loader, self.experts, self.predictor = loader, experts, predictor
        self.teacher_extractor, self.base_extractor = teacher_extractor, base_extractor

    def count_targets(self, example: Example) -> int:
        return self.loader.count_frames(example)

    def compute_loss(self, examples: Sequence[Example], routings: list[Routing], step: Step) -> Tensor:
        objective = self.predictor.objective
        embedding: Tensor = self.predictor.mask_embedding
        embedding = embedding if step.progress < objective.mask_training_fraction else embedding.detach()
        inputs = self.loader.load_front_end(examples)
        masks = [sample_mask(len(frames), objective.mask_start_probability).to(frames.device) for frames in inputs]
        masked = [
            torch.where(mask[:, None], embedding.to(frames.dtype), frames)
            for mask, frames in zip(masks, inputs, strict=True)
        ]
        outputs = self._encode(PackedBatch.from_sequences(masked), routings)
        predictions, terms = self._predict_units(examples, outputs), []
        for example, mask, frames, (logits, units) in zip(examples, masks, outputs, predictions, strict=True):
            losses = nn.functional.cross_entropy(logits, units, reduction="none")
            terms.append((losses if objective.scores_unmasked_frames else losses[mask[: len(losses)]]).sum())
            if example.language == REPLAYED_AUDIO and objective.regression_weight:
                base_frames = self.base_extractor([example])[0].float()
                drift = (frames - base_frames)[~mask].square() / (base_frames.var(0, correction=0) + 1e-6)
                terms.append(objective.regression_weight * drift.mean(1).sum())
        return torch.stack(terms).sum()

    def validate(self, examples: Sequence[Example], is_initial: bool) -> ValidationResult:
        def find_errors(batch: list[Example]) -> Iterator[Tensor]:
            for logits, units in self._predict_units(batch, self._encode(self.loader.load_front_end(batch))):
                yield logits.argmax(1) != units

        error_rate = torch.cat(list(self.loader.map_examples(find_errors, examples))).float().mean().item()
        return ValidationResult(error_rate, error_rate)

    def _encode(self, batch: PackedBatch, routings: list[Routing] | None = None) -> PackedBatch:
        adapters = EncoderAdapters(experts=self.experts, routings=routings)
        return self.loader.backbone(batch, len(self.experts.layers), adapters)

    def _predict_units(self, examples: Sequence[Example], features: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Return each clip's logits and target units. Two front ends may differ by a frame at a clip's end."""
        targets = list(map(self.predictor.assign_units, self.teacher_extractor(examples)))
        with self.loader.backbone.backend.autocast():
            pairs = zip(self.predictor(features), targets, strict=True)
        return [(logits[: len(units)].float(), units[: len(logits)]) for logits, units in pairs]


def sample_mask(frame_count: int, start_probability: float) -> Tensor:
    """Return a boolean `(frame_count,)` mask of possibly overlapping spans."""
    draws = torch.rand(frame_count + MASK_SPAN_FRAMES - 1, generator=create_generator(frame_count, 0))
    return (draws < start_probability).unfold(0, MASK_SPAN_FRAMES, 1).any(1)


def _compute_inverse_rms(frames: Tensor) -> Tensor:
    return (frames.square().mean(0) + 1e-6).rsqrt()
