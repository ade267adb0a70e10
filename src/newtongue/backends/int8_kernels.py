"""Fused row-wise loops for the CPU backend, compiled by numba on first use and cached on disk.

numba has no bf16, so those tensors are passed as uint16: the upper halves of float32 values.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numba.extending import overload, register_jitable
from numpy.typing import NDArray
from torch import Tensor

from newtongue.backends.base import apply_activation
from newtongue.jit import compile_cached

Array = NDArray[Any]
f32 = np.float32

IDENTITY, GELU, RELU, SILU = range(4)
FUSED_ACTIVATIONS = {None: IDENTITY, "gelu": GELU, "relu": RELU, "silu": SILU}
# An odd polynomial for the normal CDF minus 0.5, on [-GELU_LIMIT, GELU_LIMIT], at whose ends it reaches ±0.5.
GELU_LIMIT = f32(4)
GELU_COEFFICIENTS = tuple(
    map(f32, [2.16571914e-8, -1.5368577e-6, 4.66303706e-5, -8.00037314e-4, 8.69794453e-3, -0.0643912787, 0.397736254])
)
# A polynomial for 2**x on [-0.5, 0.5], accurate to 1/30 of a bf16 ULP.
EXP2_COEFFICIENTS = tuple(map(f32, [0.05508911, 0.24260706, 0.69327645, 0.99992876]))
MAX_EXPONENT = f32(60)
LOG2_E = 1.4426950408889634

kernel = partial(compile_cached, nogil=True, fastmath=True, error_model="numpy")
# Helpers are only called by kernels, so they need no Python wrapper or cache entry.
helper = register_jitable(fastmath=True, error_model="numpy")


def quantize(matrix: Tensor, max_level: int, zero_point: int) -> tuple[Tensor, Tensor]:
    """Rotate each row, and round it to within `max_level` of `zero_point`. Return `(uint8 values, row scales)`.

    The orthogonal rotation spreads each element over 64, so that an outlier does not set the scale.
    Negative values wrap around: view the result as int8 if `zero_point` is 0.
    """
    # A convolution's patches overlap in memory, and are read without a copy.
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    flat = matrix.as_strided([(len(matrix) - 1) * matrix.stride(0) + matrix.shape[1]], [1])
    quantized, scales = torch.empty(matrix.shape, dtype=torch.uint8), torch.empty(len(matrix))
    buffers = np.empty((2, matrix.shape[1]), f32)
    _quantize_rows(_to_array(flat), matrix.stride(0), max_level, zero_point, quantized.numpy(), scales.numpy(), buffers)
    return quantized, scales


def invert_rotation(matrix: Tensor) -> Tensor:
    """Return `matrix` with the rotation of `quantize` undone in each row."""
    for _ in range(3):
        a, b, c, d = matrix.unflatten(1, (-1, 4)).unbind(2)
        matrix = torch.cat([a + b + (c + d), a - b + (c - d), a + b - (c + d), a - b - (c - d)], 1)
    return matrix / 8


def dequantize(
    products: Tensor, scales: Tensor, bias: Tensor, activation: str | None, residual: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return `activation(products * scales[:, None] + bias + residual)` in `dtype`.

    Overwrites the float32 `products` and `residual`, because a new output tensor would cost a pass over memory.
    """
    if activation not in FUSED_ACTIVATIONS:
        return apply_activation(dequantize(products, scales, bias, None, residual, dtype), activation)
    if residual is not None:
        output = residual.contiguous()
    else:
        output = products if dtype == torch.float32 else torch.empty_like(products, dtype=dtype)
    arrays = _to_array(products), _to_array(scales), _to_array(bias), _to_array(output)
    _dequantize_rows(*arrays, FUSED_ACTIVATIONS[activation], residual is not None, output is products)
    return output


def apply_softmax(scores: Tensor, length: int, scale: float) -> None:
    """Replace the first `length` columns by the softmax of `scale` times them, and the other columns by zero."""
    _softmax_rows(_to_array(scores), length, scale, np.empty(scores.shape[1], f32))


def _to_array(tensor: Tensor) -> Array:
    """Return a view of the tensor's memory."""
    return (tensor.detach().view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor.detach()).numpy()


def _decode_float(element: Any) -> Any:
    """Convert an element of a float32 or bf16 array to float32."""
    raise NotImplementedError


def _encode_float(value: Any, array: Array) -> Any:
    """Convert a float32 to the element type of `array`."""
    raise NotImplementedError


@overload(_decode_float, strict=False)
def _overload_decode_float(element: Any) -> Any:
    if element.bitwidth == 32:
        return lambda element: element
    return lambda element: np.uint32(np.uint32(element) << np.uint32(16)).view(f32)


@overload(_encode_float, strict=False)
def _overload_encode_float(value: Any, array: Any) -> Any:
    if array.dtype.bitwidth == 32:
        return lambda value, array: value
    return lambda value, array: np.uint16(np.uint32(f32(value).view(np.uint32) + np.uint32(0x8000)) >> np.uint32(16))


@helper
def _evaluate_polynomial(coefficients: tuple[Any, ...], x: Any) -> Any:
    total = f32(0)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@helper
def _exp2(exponent: Any) -> Any:
    exponent = min(max(exponent, -MAX_EXPONENT), MAX_EXPONENT)
    integer = np.rint(exponent)
    power = np.int32((np.int32(integer) + np.int32(127)) << np.int32(23)).view(f32)
    return power * _evaluate_polynomial(EXP2_COEFFICIENTS, exponent - integer)


@helper
def _flip_negative(bits: Any) -> Any:
    """Map float32 bits to an int32 that sorts in the same order, or back. LLVM vectorizes only integer maxima."""
    return np.int32(bits ^ np.int32((bits >> 31) & 0x7FFFFFFF))


@helper
def _rotate_row(row: Array, output: Array) -> None:
    """Apply a Hadamard transform to each four elements that are a quarter of the row apart. The norm doubles."""
    quarter = len(row) // 4
    second, third, fourth = row[quarter:], row[2 * quarter :], row[3 * quarter :]
    for index in range(quarter):
        a, b = _decode_float(row[index]), _decode_float(second[index])
        c, d = _decode_float(third[index]), _decode_float(fourth[index])
        output[4 * index], output[4 * index + 1] = a + b + (c + d), a - b + (c - d)
        output[4 * index + 2], output[4 * index + 3] = a + b - (c + d), a - b - (c - d)


@kernel
def _quantize_rows(
    flat: Array, stride: int, max_level: int, zero_point: int, quantized: Array, scales: Array, buffers: Array
) -> None:
    width, rotated, scratch = quantized.shape[1], buffers[0], buffers[1]
    for row_index in range(len(quantized)):
        _rotate_row(flat[row_index * stride : row_index * stride + width], rotated)
        _rotate_row(rotated, scratch)
        _rotate_row(scratch, rotated)
        # Magnitudes sort as their bits do, and LLVM vectorizes only integer maxima.
        max_bits = np.int32(0)
        for index in range(width):
            max_bits = max(max_bits, np.int32(f32(rotated[index]).view(np.int32) & 0x7FFFFFFF))
        scale = max(np.int32(max_bits).view(f32) / f32(max_level), f32(1e-30))
        scales[row_index] = scale / f32(8)
        output, inverse, offset = quantized[row_index], f32(1) / scale, f32(zero_point)
        for index in range(width):
            output[index] = np.int32(np.rint(rotated[index] * inverse + offset))


@kernel
def _dequantize_rows(
    products: Array, scales: Array, bias: Array, outputs: Array, activation: int, accumulate: bool, in_place: bool
) -> None:
    """Each step is a separate loop, so that it vectorizes. The row stays in the L1 cache between them."""
    width = products.shape[1]
    for row_index in range(len(products)):
        row, output, scale = products[row_index], outputs[row_index], scales[row_index]
        for index in range(width):
            row[index] = row[index] * scale + bias[index]
        if accumulate:
            for index in range(width):
                row[index] += _decode_float(output[index])
        if activation == GELU:
            for index in range(width):
                x = max(row[index], -GELU_LIMIT)
                clamped = min(x, GELU_LIMIT)
                row[index] = x * (f32(0.5) + clamped * _evaluate_polynomial(GELU_COEFFICIENTS, clamped * clamped))
        elif activation == RELU:
            for index in range(width):
                row[index] = max(row[index], f32(0))
        elif activation == SILU:
            for index in range(width):
                row[index] /= f32(1) + _exp2(row[index] * f32(-LOG2_E))
        if not in_place:
            for index in range(width):
                output[index] = _encode_float(row[index], outputs)


@kernel
def _softmax_rows(scores: Array, length: int, scale: float, powers: Array) -> None:
    width, factor = scores.shape[1], f32(scale * LOG2_E)
    for row_index in range(len(scores)):
        row = scores[row_index]
        for index in range(length, width):
            row[index] = _encode_float(f32(-1e30), scores)
        max_bits = np.int32(-0x80000000)
        for index in range(width):
            max_bits = max(max_bits, _flip_negative(f32(_decode_float(row[index])).view(np.int32)))
        max_score, total = np.int32(_flip_negative(max_bits)).view(f32), f32(0)
        for index in range(width):
            powers[index] = _exp2((_decode_float(row[index]) - max_score) * factor)
            total += powers[index]
        inverse = f32(1) / total
        for index in range(width):
            row[index] = _encode_float(powers[index] * inverse, scores)
