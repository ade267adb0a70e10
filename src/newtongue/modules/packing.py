"""Variable-length sequences concatenated along time, instead of padded to the longest one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import overload

import torch
from torch import Tensor

# oneDNN compiles and caches a kernel per input shape, so the packed length is rounded up to a multiple of this.
FRAME_MULTIPLE = 64


@dataclass(frozen=True, eq=False)
class PackedBatch(Sequence[Tensor]):
    """One `(total_frames, hidden_size)` tensor, and a sequence of `(lengths[i], hidden_size)` views of that tensor.

    `gap` padding frames follow each sequence, so that a convolution cannot cross a boundary, and `total_frames` is
    a multiple of `FRAME_MULTIPLE`. Padding is zero after `from_sequences`, and arbitrary after any other operation.
    `languages` is empty, or has one label per sequence.

    An ONNX graph takes one sequence of dynamic length, so during export `data` is that sequence, with no padding.
    """

    data: Tensor
    lengths: tuple[int, ...]
    languages: tuple[str, ...] = ()
    gap: int = 0

    @classmethod
    def from_sequences(cls, tensors: Sequence[Tensor], languages: Iterable[str] = (), gap: int = 0) -> PackedBatch:
        """Pack one or more tensors of shape `(num_frames, ...)`."""
        lengths = tuple(tensor.shape[0] for tensor in tensors)
        if torch.compiler.is_exporting():
            return cls(tensors[0], lengths, tuple(languages), gap)
        pad_lengths = _compute_pad_lengths(lengths, gap)
        zeros = tensors[0].new_zeros(pad_lengths[-1], *tensors[0].shape[1:])
        pairs = zip(tensors, (zeros[:length] for length in pad_lengths), strict=True)
        return cls(torch.cat(list(chain.from_iterable(pairs))), lengths, tuple(languages), gap)

    @cached_property
    def cu_seqlens(self) -> list[int]:
        """The cumulative lengths from 0, which are the sequence boundaries if `gap == 0`. Empty during export."""
        return [] if torch.compiler.is_exporting() else [0, *accumulate(self.lengths)]

    def with_data(self, data: Tensor) -> PackedBatch:
        """Return a batch with the same layout and languages. `data` must have `total_frames` frames."""
        return replace(self, data=data)

    def with_languages(self, languages: Iterable[str]) -> PackedBatch:
        return replace(self, languages=tuple(languages))

    def map_frames(self, function: Callable[[Tensor], Tensor]) -> PackedBatch:
        """Apply a frame-wise `function` to all sequences in one call."""
        return self.with_data(function(self.data))

    def select(self, indices: Sequence[int]) -> PackedBatch:
        """Return the sequences at `indices` as a batch. Selecting all of them in order copies nothing."""
        if list(indices) == list(range(len(self))):
            return self
        languages = [self.languages[index] for index in indices] if self.languages else ()
        return PackedBatch.from_sequences([self[index] for index in indices], languages, self.gap)

    def create_mask(self) -> Tensor:
        """Return a mask that broadcasts to `(total_frames, 1)`: 1 for a sequence's frames and 0 for padding."""
        if torch.compiler.is_exporting():
            return self.data.new_ones(1, 1)
        ones = [self.data.new_ones(length, 1) for length in self.lengths]
        return PackedBatch.from_sequences(ones, gap=self.gap).data

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._views)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Tensor]: ...
    def __getitem__(self, index: int | slice) -> Tensor | Sequence[Tensor]:
        return self._views[index]

    @cached_property
    def _views(self) -> Sequence[Tensor]:
        # One cached split, because the backward pass of each split allocates a gradient of the size of `data`.
        if torch.compiler.is_exporting():
            return (self.data,)
        pairs = zip(self.lengths, _compute_pad_lengths(self.lengths, self.gap), strict=True)
        return self.data.split(list(chain.from_iterable(pairs)))[::2]


def _compute_pad_lengths(lengths: Sequence[int], gap: int) -> list[int]:
    """Return the number of padding frames after each sequence."""
    pad_lengths = [gap] * len(lengths)
    pad_lengths[-1] += -(sum(lengths) + sum(pad_lengths)) % FRAME_MULTIPLE
    return pad_lengths


def batch_by_size[Item](items: Iterable[Item], get_size: Callable[[Item], int], min_size: int) -> Iterator[list[Item]]:
    """Group `items` in order. A batch ends when its total size reaches `min_size`; the last one may be smaller."""
    batch: list[Item] = []
    total_size = 0
    for item in items:
        batch.append(item)
        total_size += get_size(item)
        if total_size >= min_size:
            yield batch
            batch, total_size = [], 0
    if batch:
        yield batch


def map_groups[Key, Result](
    keys: Sequence[Key], function: Callable[[Key, list[int]], Iterable[Result]]
) -> list[Result]:
    """Call `function(key, indices)` once per distinct key, and return its per-index results in the order of `keys`."""
    groups: dict[Key, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    results: dict[int, Result] = {}
    for key, indices in groups.items():
        results.update(zip(indices, function(key, indices), strict=True))
    return [results[index] for index in range(len(keys))]


def convolve_frames(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None, groups: int = 1, is_causal: bool = False
) -> Tensor:
    """Convolve `(total_frames, in_channels)` along time to `(total_frames, out_channels)`.

    `weight` is `(out_channels, in_channels / groups, 1, kernel_size)`. Only 2-D convolutions support the
    channels-last layout, which avoids two transpositions.
    """
    image = hidden_states[None, None].permute(0, 3, 1, 2)
    padding = weight.shape[-1] - 1 if is_causal else weight.shape[-1] // 2
    image = torch.conv2d(image, weight, bias, padding=(0, padding), groups=groups)
    return image.permute(0, 2, 3, 1).flatten(0, 2)[: hidden_states.shape[0]]
