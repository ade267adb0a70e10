"""Resolution of the `device` and `precision` options to a backend."""

import logging

import torch

from newtongue.backends import onednn
from newtongue.backends.base import Backend
from newtongue.backends.cuda import CudaBackend
from newtongue.config import PRECISIONS
from newtongue.distributed import get_local_rank, get_world_size
from newtongue.errors import DataError

logger = logging.getLogger(__name__)


def select_backend(device: str = "auto", precision: str = "auto") -> Backend:
    """Return the backend for `device` and `precision`, or raise `DataError` if this machine lacks either.

    `auto` selects the best available device, and its fastest precision: never an emulated one. It passes over
    a GPU on which PyTorch cannot run, with a warning.
    """
    target = _resolve_device(device)
    if target.type == "cuda" and (reason := _find_cuda_failure(target)):
        problem = f"PyTorch {torch.__version__} cannot run on this GPU ({reason})"
        remedy = "install a build for the GPU from https://pytorch.org/get-started/locally/"
        if device != "auto":
            raise DataError(f"{problem}; add --device cpu, or {remedy}")
        logger.warning("%s, so the CPU is used; for more speed, %s", problem, remedy)
        target = torch.device("cpu")
    if precision not in PRECISIONS:
        raise DataError(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    if target.type == "cpu":
        return _select_cpu_backend(target, precision)
    if precision == "int8":
        raise DataError(f"precision 'int8' runs only on the CPU, not on {target}; choose another precision")
    if target.type != "cuda":
        return Backend(target, torch.bfloat16 if precision == "bf16" else torch.float32)
    use_bf16 = precision != "float32" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and not use_bf16:
        raise DataError("this GPU does not support precision 'bf16'; choose another precision")
    return CudaBackend(target, torch.bfloat16 if use_bf16 else torch.float32)


def _resolve_device(device: str) -> torch.device:
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device_types = [name for name, is_available in availability.items() if is_available]
    if device == "auto":
        device = device_types[0]
    if device == "cuda" and get_world_size() > 1:
        device = f"cuda:{get_local_rank()}"
    device_type, _, index = device.partition(":")
    if device_type not in device_types or index not in ("", *map(str, range(torch.cuda.device_count()))):
        raise DataError(f"there is no device {device!r} here; choose from auto, {', '.join(device_types)}")
    return torch.device(device)


def _find_cuda_failure(device: torch.device) -> str | None:
    """Return the error from running a kernel, if any. `is_available` is true also for a GPU that has no kernels."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def _select_cpu_backend(device: torch.device, precision: str) -> Backend:
    """Select kernels by running them: CPU flags do not say which instructions oneDNN uses, or how fast they are."""
    weight_bits = None
    if precision == "int8" or (precision == "auto" and onednn.is_int8_faster()):
        weight_bits = onednn.find_exact_weight_bits()
        if weight_bits is None:
            raise DataError("precision 'int8' needs an exact oneDNN kernel, which this CPU lacks; choose another one")
    if precision != "float32" and onednn.is_bf16_faster():
        return onednn.OneDnnBackend(device, torch.bfloat16, prepack=True, weight_bits=weight_bits)
    if precision == "bf16":
        return onednn.OneDnnBackend(device, torch.bfloat16)
    return onednn.OneDnnBackend(device, torch.float32, prepack=onednn.has_float_kernel(), weight_bits=weight_bits)
