"""The final linear layer, with one weight row per token."""

import re
import unicodedata
from collections.abc import Sequence

import torch
from anyascii import anyascii
from torch import Tensor, nn

# Pretrained logits are divided by this, so that training does not start from a saturated softmax.
PRETRAINED_TEMPERATURE = 2


class OutputLayer(nn.Module):
    """Between `tie_related_tokens` and `fold_tied_weights`, tokens with a common attribute share a weight term.

    A rare token then receives gradients from related tokens, which makes a syllabary, tone marks or Han characters
    learnable from an hour of speech.
    """

    def __init__(self, input_size: int, vocabulary_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(vocabulary_size, input_size))
        self.bias = nn.Parameter(torch.zeros(vocabulary_size))
        self.tied_weight: nn.Parameter | None = None
        self._attribute_matrix = torch.zeros(0)

    def compute_affine(self) -> tuple[Tensor, Tensor]:
        """Return the effective `(vocabulary_size, input_size)` weight, including tied terms, and the bias."""
        if self.tied_weight is None:
            return self.weight, self.bias
        return self.weight + self._attribute_matrix @ self.tied_weight, self.bias

    def resize_vocabulary(self, vocabulary_size: int) -> None:
        """Append zero rows up to `vocabulary_size`."""
        num_new_tokens = vocabulary_size - len(self.bias)
        self.weight = nn.Parameter(nn.functional.pad(self.weight.detach(), (0, 0, 0, num_new_tokens)))
        self.bias = nn.Parameter(nn.functional.pad(self.bias.detach(), (0, num_new_tokens)))

    def init_from_checkpoint(self, weight: Tensor, bias: Tensor, mean: Tensor, scale: Tensor) -> None:
        """Initialize from a pretrained `weight` and `bias`, converted for inputs `(features - mean) * scale`."""
        weight, bias = (tensor.to(mean) / PRETRAINED_TEMPERATURE for tensor in (weight, bias))
        self.weight.data, self.bias.data = weight / scale, bias + weight @ mean

    def tie_related_tokens(self, tokens: Sequence[str]) -> None:
        """Add one zero-initialized weight row per attribute, shared by all `tokens` with that attribute."""
        token_attributes = [_get_attributes(token) for token in tokens]
        names = sorted(set().union(*token_attributes))
        self._attribute_matrix = self.weight.new_tensor(
            [[name in attributes for name in names] for attributes in token_attributes]
        )
        self.tied_weight = nn.Parameter(self.weight.new_zeros(len(names), self.weight.shape[1]))

    def fold_tied_weights(self) -> None:
        """Merge the tied terms into `weight`. The output does not change."""
        if self.tied_weight is not None:
            self.weight = nn.Parameter(self.compute_affine()[0].detach())
            self.tied_weight = None


def _get_attributes(token: str) -> set[str]:
    """Return the token's romanization, the onset and rhyme of that romanization, and the combining marks."""
    romanized = anyascii(token).lower()
    attributes = {f"mark {mark}" for mark in unicodedata.normalize("NFD", token)[1:]}
    if romanized:
        attributes.add(f"roman {romanized}")
    if romanized and (len(romanized) > 1 or not token.isascii()):
        onset = re.split("[aeiou]", romanized)[0]
        attributes |= {f"onset {onset}", f"rhyme {romanized[len(onset) :]}"}
    return attributes
