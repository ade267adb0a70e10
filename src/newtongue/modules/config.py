"""Sizes of the trainable modules. The field names are `model.json` keys."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HeadConfig:
    """`blocks` residual convolutions of `width` channels and `kernel` frames. With `blocks=0` the head is linear."""

    width: int = 256
    blocks: int = 3
    kernel: int = 5


@dataclass(frozen=True)
class UlpConfig:
    """`blocks` Transformer blocks with hidden size `width`, `heads` attention heads and intermediate size `inner`."""

    width: int
    blocks: int
    heads: int
    inner: int


@dataclass(frozen=True)
class ExpertConfig:
    """`allocation[i]` LoRA experts of rank `rank` in encoder layer `i`. Each frame is routed to `top` of them."""

    allocation: tuple[int, ...]
    rank: int
    top: int
