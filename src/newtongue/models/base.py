"""The model interface for decoding and alignment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from newtongue.backbones import Backbone
from newtongue.modules.packing import PackedBatch
from newtongue.text.vocabulary import Vocabulary


class CtcModel(Protocol):
    """A CTC model for one language, from a model directory or a pretrained checkpoint."""

    @property
    def backbone(self) -> Backbone: ...

    @property
    def vocabulary(self) -> Vocabulary: ...

    def compute_logits(self, batch: PackedBatch) -> Sequence[Tensor]:
        """Map the output of `backbone.extract_features` to `(num_frames, vocabulary_size)` logits per sequence."""


@dataclass(frozen=True)
class BoundCtcModel:
    """A `CtcModel` whose logits come from `forward`, as `bind_language` returns it."""

    backbone: Backbone
    vocabulary: Vocabulary
    forward: Callable[[PackedBatch], Sequence[Tensor]]

    def compute_logits(self, batch: PackedBatch) -> Sequence[Tensor]:
        return self.forward(batch)
