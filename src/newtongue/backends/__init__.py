"""Device-specific kernels and precision."""

from newtongue.backends.base import PORTABLE_BACKEND, Backend, LinearKernel, PositionBias, apply_activation
from newtongue.backends.parallel import map_batches, map_parallel
from newtongue.backends.selection import select_backend

__all__ = [
    "PORTABLE_BACKEND",
    "Backend",
    "LinearKernel",
    "PositionBias",
    "apply_activation",
    "map_batches",
    "map_parallel",
    "select_backend",
]
