"""The configuration that, with the weights, reconstructs a model. The field names are `model.json` keys."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from newtongue.modules.config import HeadConfig, UlpConfig
from newtongue.text.normalizer import Orthography

# A part is a module that is stored as one file. Language labels cannot contain parentheses, so names cannot collide.
SHARED_PART = "(shared)"
_SHARED_EXPERTS_PATTERN = re.compile(r"\(experts (\d+)\)")


def get_lora_part_name(label: str) -> str:
    """Return the part name of a language's private LoRA."""
    return f"({label} LoRA)"


def create_experts_part_name(existing_names: Iterable[str]) -> str:
    """Return the part name for a new set of shared experts, numbered after those in `existing_names`."""
    numbers = [int(match[1]) for name in existing_names if (match := _SHARED_EXPERTS_PATTERN.fullmatch(name))]
    return f"(experts {max(numbers, default=0) + 1})"


def find_latest_experts(names: Iterable[str]) -> str:
    """Return the last of the part `names` that is a set of shared experts, or `""` if there is none."""
    return ["", *filter(_SHARED_EXPERTS_PATTERN.fullmatch, names)][-1]


@dataclass(frozen=True)
class FusionWeights:
    """Shallow fusion: beam search adds `weight` times the language model's log-probability, and `bonus` per token.

    A word's probability interpolates the word n-gram, with coefficient `words`, and the character n-gram.
    """

    weight: float
    bonus: float
    words: float


@dataclass(frozen=True)
class PumaConfig:
    """The module that all PUMA languages share. `vocabulary` is append-only. `token` enables language tokens."""

    layer: int
    ulp: UlpConfig
    head: HeadConfig
    vocabulary: tuple[str, ...]
    token: bool = True


@dataclass(frozen=True)
class LanguageConfig:
    """One language of a model.

    Attributes:
        layer: The number of encoder layers below the head.
        letters: The output tokens, starting with the blank, which is the empty string.
        window_seconds: The maximum duration of an audio chunk at inference.
        head: The config of the language's private head. `None` for a PUMA language.
        own_rows: Whether a PUMA language has a private output layer, as one added to a trained shared module does.
        experts: The part name of the experts in the language's encoder, or `""`.
        fusion: `None` unless the n-gram language model improves the language's error rate.
        base: If `experts` is a private LoRA, the part name of the shared experts that it was copied from, or `""`.
    """

    method: str
    layer: int
    letters: tuple[str, ...]
    orthography: Orthography = field(default_factory=Orthography)
    window_seconds: float = 30.0
    head: HeadConfig | None = None
    own_rows: bool = False
    seconds: float = 0.0
    utterances: int = 0
    validation_cer: float = 1.0
    best_cer: float = 1.0
    experts: str = ""
    fusion: FusionWeights | None = None
    base: str = ""

    @property
    def has_adapters(self) -> bool:
        return self.method == "adapter"

    @property
    def has_lora(self) -> bool:
        return self.method == "lora"

    @property
    def without_lora(self) -> LanguageConfig:
        """The same head on the `base` encoder, where it still works, with a higher error rate."""
        return replace(self, method="head", experts=self.base, base="") if self.has_lora else self
