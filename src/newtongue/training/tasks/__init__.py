"""Training objectives: CTC on transcripts, and masked prediction of a teacher's units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from newtongue.modules.lora import Routing
from newtongue.training.data.example import Example

# On the CTC plateau, the output is blanks with at most a token or two at the ends of a clip.
MIN_LENGTH_RATIO = 0.2


@dataclass(frozen=True)
class ValidationResult:
    """`length_ratio` is the hypotheses' total length over the references'. The texts are one sample."""

    cer: float
    wer: float
    length_ratio: float = 1.0
    reference: str = ""
    hypothesis: str = ""

    @property
    def is_blank_collapsed(self) -> bool:
        return self.length_ratio < MIN_LENGTH_RATIO


# Results by language.
Scores = dict[str, ValidationResult]


@dataclass(frozen=True)
class Step:
    """Each step has its own `seed`, so a resumed run needs no generator state to match an uninterrupted one."""

    batch: Sequence[Example]
    index: int
    seed: int
    progress: float
    learning_rate_scale: float
    is_flat_start: bool = False


class Task(Protocol):
    """`metric` names the error rate that `validate` returns as `cer`."""

    metric: str

    def count_targets(self, example: Example) -> int:
        """Return the example's part of the count by which a batch's loss is divided."""

    def compute_loss(self, examples: Sequence[Example], routings: list[Routing], step: Step) -> Tensor:
        """Return the summed loss of `examples`, a shard of `step.batch`. Expert routings are appended."""

    def validate(self, examples: Sequence[Example], is_initial: bool) -> ValidationResult:
        """Score one language. `is_initial` means that no step has run yet, so cached features are still valid."""
