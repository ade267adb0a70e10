"""The CPU backend: oneDNN's prepacked and quantized matrix products, and the probes that select among them.

Only this module calls PyTorch's private operators. Where one is missing or raises, plain PyTorch takes over.
`int8_kernels` is imported on first use, because importing numba is slow.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn

from newtongue.backends.base import Backend, LinearKernel, apply_activation

logger = logging.getLogger(__name__)

# What a private operator raises if it is missing, has a new signature, or does not support its arguments.
OPERATOR_ERRORS = (AttributeError, RuntimeError, TypeError)
# oneDNN's post-op name and algorithm for each activation that it fuses.
POST_OPS = {None: ("none", ""), "gelu": ("gelu", "none"), "relu": ("relu", ""), "silu": ("swish", "")}
# The batch size for which oneDNN chooses the weight layout.
PREPACK_FRAMES = 1024
# With fewer input or output features, quantization costs more than the faster product saves.
MIN_INT8_FEATURES = 256
# x86 multiplies unsigned bytes by signed bytes, so activations are offset.
ZERO_POINT = 128

# Above this, bf16 skips integers, so the gradient through an attention score is noise.
# The top layers of wav2vec2-base-960h reach thousands.
MAX_EXACT_BF16 = 256
# Sequences are padded to a multiple of this, because oneDNN compiles a kernel for each shape.
FRAME_MULTIPLE = 32
# The number of attention scores that fit in one core's cache.
MAX_BLOCK_SCORES = 2**19

# Frames, input features and output features of the timed product: 1 to 2 ms in float32.
PROBE_SHAPE = (256, 1024, 256)
# On that product, native kernels are at least 1.5 times as fast as float32, and emulated ones slower than it.
# A threshold far from both makes the selection repeatable, which seeded runs need.
MIN_SPEEDUP = 1.2
# Timing continues beyond the minimum only while the speedup is within this range.
AMBIGUOUS_SPEEDUPS = (0.8, 1.5)
MIN_PROBE_ROUNDS = 3
MAX_PROBE_ROUNDS = 16


@dataclass(frozen=True)
class OneDnnBackend(Backend):
    """`prepack` enables oneDNN's kernel for `dtype`. `weight_bits`, 7 or 8, enables its int8 kernel."""

    prepack: bool = False
    weight_bits: int | None = None

    @property
    def int8(self) -> bool:
        return self.weight_bits is not None

    @property
    def precision(self) -> str:
        return f"int{self.weight_bits}+{super().precision}" if self.int8 else super().precision

    def linear(self, weight: Tensor, bias: Tensor) -> LinearKernel:
        # The Hadamard rotation needs a multiple of 4 features, in the backward pass too.
        is_quantizable = all(size >= MIN_INT8_FEATURES and size % 4 == 0 for size in weight.shape)
        try:
            if self.weight_bits is not None and is_quantizable:
                return Int8Kernel(weight, bias, self, self.weight_bits)
            if self.prepack:
                return PrepackedKernel(weight, bias, self)
        except OPERATOR_ERRORS as error:
            _log_fallback(str(error))
        return super().linear(weight, bias)

    def _attend_sequence(self, qkv: Tensor, bias: Tensor | None) -> Tensor:
        if qkv.dtype != torch.bfloat16:
            return super()._attend_sequence(qkv, bias)
        # In bf16, PyTorch's fused CPU kernel takes several times as long as separate matrix products.
        needs_grad = qkv.requires_grad or (bias is not None and bias.requires_grad)
        return _attend_differentiably(qkv, bias) if needs_grad else _attend_in_blocks(qkv, bias)


class PrepackedKernel(LinearKernel):
    """A float32 or bf16 product with the weight in oneDNN's blocked layout."""

    def __call__(self, inputs: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        try:
            return self._compute_output(inputs, activation, residual)
        except OPERATOR_ERRORS as error:
            # An error in the arguments is raised again here, before anything is logged.
            output = LinearKernel(self.unpack_weight(), self.bias, self.backend)(inputs, activation, residual)
            _log_fallback(str(error))
            return output

    def _compute_output(self, inputs: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
        if residual is None and activation in POST_OPS:
            return _multiply_float(inputs, self._weight, self.bias, activation)
        return apply_activation(_multiply_float(inputs, self._weight, self.bias), activation, residual)

    def _pack_weight(self, weight: Tensor) -> Tensor:
        return _prepack_float(super()._pack_weight(weight))


class Int8Kernel(PrepackedKernel):
    """A dynamically quantized product: weight rows and input frames are rotated alike, and each has its own scale.

    So there is no calibration or clipping, and a frame's output does not depend on the rest of its batch.
    """

    def __init__(self, weight: Tensor, bias: Tensor, backend: Backend, weight_bits: int) -> None:
        self._weight_bits = weight_bits
        super().__init__(weight, bias, backend)
        self.bias = self.bias.float()

    def unpack_weight(self) -> Tensor:
        from newtongue.backends import int8_kernels

        return int8_kernels.invert_rotation(self._weight.to_dense().T * self._scales[:, None])

    def multiply(self, quantized: Tensor) -> Tensor:
        """Return the float32 product of uint8 inputs and the weight, before the inputs' scales and the bias."""
        return _multiply_int8(quantized, self._weight, self._scales, self._zero_points)

    def _compute_output(self, inputs: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
        from newtongue.backends import int8_kernels

        quantized, scales = int8_kernels.quantize(inputs, 127, ZERO_POINT)
        products = self.multiply(quantized)
        return int8_kernels.dequantize(products, scales, self.bias, activation, residual, inputs.dtype)

    def _pack_weight(self, weight: Tensor) -> Tensor:
        from newtongue.backends import int8_kernels

        quantized, self._scales = int8_kernels.quantize(weight.float(), 2 ** (self._weight_bits - 1) - 1, 0)
        self._zero_points = torch.zeros(len(weight), dtype=torch.int32)
        return _prepack_int8(quantized.view(torch.int8))


def _prepack_float(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, PREPACK_FRAMES)


def _multiply_float(inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
    post_op, algorithm = POST_OPS[activation]
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, post_op, [], algorithm)


def _prepack_int8(weight: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(weight, [PREPACK_FRAMES, weight.shape[1]])


def _multiply_int8(inputs: Tensor, weight: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_pointwise(
        inputs, 1.0, ZERO_POINT, weight, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


@cache
def _log_fallback(reason: str) -> None:
    """Warn once for each distinct `reason`."""
    logger.warning("a oneDNN operator failed, so a slower PyTorch kernel is used: %s", reason)


def _attend_differentiably(qkv: Tensor, bias: Tensor | None) -> Tensor:
    frame_count = qkv.shape[2]
    padding = -frame_count % FRAME_MULTIPLE
    query, key, value = nn.functional.pad(qkv, (0, 0, 0, padding))
    mask = nn.functional.pad(qkv.new_zeros(frame_count), (0, padding), value=-torch.inf)
    if bias is not None:
        mask = mask + nn.functional.pad(bias.expand(qkv.shape[1], frame_count, frame_count), (0, padding, 0, padding))
    scores = (query * query.shape[-1] ** -0.5) @ key.mT + mask
    if scores.amax() > MAX_EXACT_BF16:
        scores = scores.detach()
    return (scores.softmax(-1) @ value)[:, :frame_count]


def _attend_in_blocks(qkv: Tensor, bias: Tensor | None) -> Tensor:
    """Attend with a few heads at a time, so that their scores stay in the cache."""
    from newtongue.backends import int8_kernels

    _, num_heads, frame_count, head_dim = qkv.shape
    padded_count = frame_count + -frame_count % FRAME_MULTIPLE
    query, key, value = padded = qkv.new_empty(3, num_heads, padded_count, head_dim)
    padded[:, :, :frame_count], padded[:, :, frame_count:] = qkv, 0
    # Softmax is invariant to the mean key, which would use up the few significant bits of the scores.
    key -= key.mean(1, keepdim=True)
    output, block_size = torch.empty_like(value), max(1, MAX_BLOCK_SCORES // padded_count**2)
    for start in range(0, num_heads, block_size):
        heads = slice(start, start + block_size)
        scores = torch.bmm(query[heads], key[heads].mT)
        if bias is not None:
            scores[:, :frame_count, :frame_count].add_(bias.expand(num_heads, -1, -1)[heads], alpha=head_dim**0.5)
        int8_kernels.apply_softmax(scores.view(-1, padded_count), frame_count, head_dim**-0.5)
        torch.bmm(scores, value[heads], out=output[heads])
    return output[:, :frame_count]


@cache
def has_float_kernel(dtype: torch.dtype = torch.float32) -> bool:
    """Return whether the prepacked kernel runs in `dtype` and is correct. False on Arm, where it is untested."""
    capabilities = torch.cpu.get_capabilities()
    if not torch.backends.mkldnn.is_available() or capabilities["architecture"] != "x86_64":
        return False
    # Flags can only rule bf16 out. That avoids timing an emulated kernel, which would double the cost of the probes.
    if dtype == torch.bfloat16 and not any(map(capabilities.get, ("avx512_bf16", "amx_bf16"))):
        return False
    matrix = torch.arange(16, dtype=dtype).view(4, 4) - 8
    try:
        return torch.equal(_multiply_float(matrix, _prepack_float(matrix), None), (matrix[:, None] * matrix).sum(2))
    except OPERATOR_ERRORS:
        return False


@cache
def find_exact_weight_bits() -> int | None:
    """Return the widest weights, 8 or 7 bits, for which a worst-case int8 product is exact, or `None`.

    Without VNNI, oneDNN adds pairs of products in saturating int16. 2 × 255 × 127 overflows, but 2 × 255 × 63 fits.
    """
    inputs = torch.tensor([255, 1], dtype=torch.uint8).repeat(16)[:, None].repeat(1, MIN_INT8_FEATURES)
    for weight_bits in (8, 7):
        max_weight = 2 ** (weight_bits - 1) - 1
        column = torch.tensor([max_weight, -max_weight], dtype=torch.int8).repeat(32)
        expected = (inputs[:, :1].float() - ZERO_POINT) * column * MIN_INT8_FEATURES
        try:
            if torch.equal(_prepare_int8_product(inputs, column[:, None].repeat(1, MIN_INT8_FEATURES))(), expected):
                return weight_bits
        except OPERATOR_ERRORS:
            break
    return None


@cache
def is_int8_faster() -> bool:
    """Return whether the int8 kernel is exact and at least `MIN_SPEEDUP` times as fast as the float32 one."""
    return find_exact_weight_bits() is not None and _is_faster_than_float32(torch.int8)


@cache
def is_bf16_faster() -> bool:
    """Return whether the bf16 kernel is correct and at least `MIN_SPEEDUP` times as fast as the float32 one."""
    return has_float_kernel(torch.bfloat16) and _is_faster_than_float32(torch.bfloat16)


def _is_faster_than_float32(dtype: torch.dtype) -> bool:
    """Compare the minimum durations over interleaved runs on one thread, which other processes hardly affect."""
    if not has_float_kernel():
        return False
    with _use_one_thread():
        baseline, candidate = _prepare_probe(torch.float32), _prepare_probe(dtype)
        baseline_seconds = candidate_seconds = math.inf
        # The first round includes kernel compilation.
        for round_count in range(1, MAX_PROBE_ROUNDS + 1):
            baseline_seconds = min(baseline_seconds, _measure_seconds(baseline))
            candidate_seconds = min(candidate_seconds, _measure_seconds(candidate))
            speedup = baseline_seconds / candidate_seconds
            if round_count >= MIN_PROBE_ROUNDS and not AMBIGUOUS_SPEEDUPS[0] < speedup < AMBIGUOUS_SPEEDUPS[1]:
                break
    return speedup >= MIN_SPEEDUP


def _prepare_probe(dtype: torch.dtype) -> Callable[[], Tensor]:
    frame_count, in_features, out_features = PROBE_SHAPE
    weight = torch.ones(out_features, in_features, dtype=dtype)
    if dtype == torch.int8:
        return _prepare_int8_product(torch.ones(frame_count, in_features, dtype=torch.uint8), weight)
    return partial(_multiply_float, torch.ones(frame_count, in_features, dtype=dtype), _prepack_float(weight), None)


def _prepare_int8_product(inputs: Tensor, weight: Tensor) -> Callable[[], Tensor]:
    scales, zero_points = torch.ones(len(weight)), torch.zeros(len(weight), dtype=torch.int32)
    return partial(_multiply_int8, inputs, _prepack_int8(weight), scales, zero_points)


def _measure_seconds(function: Callable[[], object]) -> float:
    """Return the thread CPU time of one call, or the wall time where the CPU clock is too coarse, as on Windows."""
    wall_start, cpu_start = time.perf_counter(), time.thread_time()
    function()
    cpu_seconds, wall_seconds = time.thread_time() - cpu_start, time.perf_counter() - wall_start
    return min(cpu_seconds, wall_seconds) if cpu_seconds > 0 else wall_seconds


@contextmanager
def _use_one_thread() -> Iterator[None]:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
