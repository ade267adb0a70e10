"""Each backend agrees with the plain PyTorch one. Their speed is measured in benchmarks/."""

import copy
import os
import pickle
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest
import torch
from factories import FLOAT32, load_backbone

from newtongue import DataError
from newtongue.backends import PORTABLE_BACKEND, map_batches, map_parallel, onednn, select_backend
from newtongue.backends.cuda import CudaBackend
from newtongue.data import synthetic
from newtongue.modules.linear import FrozenLinear

WEIGHT_BITS = onednn.find_exact_weight_bits()
BF16 = select_backend("cpu", "bf16")
needs_int8 = pytest.mark.skipif(WEIGHT_BITS is None, reason="oneDNN has no exact int8 kernel on this CPU")
needs_prepack = pytest.mark.skipif(not FLOAT32.prepack, reason="oneDNN's float kernel is not used on this CPU")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
INT8 = replace(FLOAT32, weight_bits=WEIGHT_BITS)
# Each backend, with the relative error that it may have.
FLOAT_BACKENDS = [
    pytest.param(PORTABLE_BACKEND, 1e-5, id="plain"),
    pytest.param(FLOAT32, 1e-5, id="float32"),
    pytest.param(BF16, 0.03, id="bf16"),
    pytest.param(CudaBackend(torch.device("cuda"), torch.float32), 1e-4, id="cuda-float32", marks=needs_cuda),
    pytest.param(CudaBackend(torch.device("cuda"), torch.bfloat16), 0.03, id="cuda-bf16", marks=needs_cuda),
]
BACKENDS = [
    *FLOAT_BACKENDS,
    pytest.param(INT8, 0.03, id="int8+float32", marks=needs_int8),
    pytest.param(replace(FLOAT32, weight_bits=7), 0.03, id="int7+float32", marks=needs_int8),
    pytest.param(replace(BF16, weight_bits=WEIGHT_BITS), 0.03, id="int8+bf16", marks=needs_int8),
]
OPERATORS = [
    pytest.param("mkldnn", "_reorder_linear_weight", FLOAT32, marks=needs_prepack),
    pytest.param("mkldnn", "_linear_pointwise", FLOAT32, marks=needs_prepack),
    pytest.param("onednn", "qlinear_prepack", INT8, marks=needs_int8),
    pytest.param("onednn", "qlinear_pointwise", INT8, marks=needs_int8),
]


def compute_error(actual, expected):
    return ((actual.float().cpu() - expected).norm() / expected.norm()).item()


def generate_operands():
    """Return `(weight, bias, inputs, residual)`, large enough to be quantized."""
    torch.manual_seed(0)
    return torch.randn(320, 512) / 20, torch.randn(320), torch.randn(70, 512), torch.randn(70, 320)


def run_python(program, **environment):
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=120).split()


@pytest.fixture
def uncached_probes():
    probes = onednn.has_float_kernel, onednn.find_exact_weight_bits, onednn.is_int8_faster, onednn.is_bf16_faster
    for probe in probes:
        probe.cache_clear()
    yield
    for probe in probes:
        probe.cache_clear()


@pytest.fixture
def set_core_count():
    thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("activation", [None, "gelu", "relu", "silu"])
@pytest.mark.parametrize(("backend", "tolerance"), BACKENDS)
def test_linear_matches_pytorch(backend, tolerance, activation):
    weight, bias, inputs, residual = generate_operands()
    layer = FrozenLinear(weight, bias, backend, activation)
    activate = getattr(torch.nn.functional, activation) if activation else torch.clone
    output = layer(backend.to_device(inputs))
    assert output.dtype == backend.dtype
    assert compute_error(output, activate(inputs @ weight.T + bias)) < tolerance
    output = layer(backend.to_device(inputs), backend.to_device(residual.clone()))
    assert compute_error(output, activate(inputs @ weight.T + bias + residual)) < tolerance


@pytest.mark.parametrize(("backend", "tolerance"), BACKENDS)
def test_linear_gradient_matches_pytorch(backend, tolerance):
    weight, bias, inputs, _ = generate_operands()
    inputs.requires_grad_()
    output = FrozenLinear(weight, bias, backend, "gelu")(backend.to_device(inputs))
    (actual,) = torch.autograd.grad(output.float().square().sum(), inputs)
    (expected,) = torch.autograd.grad(torch.nn.functional.gelu(inputs @ weight.T + bias).square().sum(), inputs)
    assert compute_error(actual, expected) < tolerance


def test_unknown_activation_is_rejected():
    with pytest.raises(ValueError, match="'mish'"):
        FrozenLinear(torch.eye(2), None, FLOAT32, "mish")


@pytest.mark.parametrize(("backend", "tolerance"), BACKENDS)
def test_state_dict_reads_the_packed_weights(backend, tolerance):
    weight, bias, _, _ = generate_operands()
    layer = FrozenLinear(weight, bias, backend)
    state = torch.nn.Sequential(layer).state_dict()
    assert list(state) == ["0.weight", "0.bias"]
    assert compute_error(state["0.weight"], weight) < tolerance
    assert compute_error(state["0.bias"], bias) < tolerance
    layer.kernel._weight = FrozenLinear(-weight, bias, backend).kernel._weight
    assert compute_error(layer.state_dict()["weight"], -weight) < tolerance


@needs_int8
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_int8_tolerates_outliers_and_is_batch_invariant(dtype):
    weight, bias, inputs, residual = generate_operands()
    # As in real backbones: an outlier channel that the weights ignore, and frames of every magnitude.
    inputs[:, 7], weight[:, 7] = 60, 0
    inputs[0], inputs[1] = 0, 1e4 * inputs[1]
    inputs, residual = inputs.to(dtype), residual.to(dtype)
    layer = FrozenLinear(weight, bias, replace(INT8, dtype=dtype), activation="gelu")
    expected = torch.nn.functional.gelu(inputs.float() @ weight.T + bias + residual)
    actual = layer(inputs, residual.clone())
    assert max(map(compute_error, actual, expected, strict=True)) < (0.04 if WEIGHT_BITS == 8 else 0.07)
    assert torch.equal(layer(inputs[5:6], residual[5:6].clone()), actual[5:6])
    overlapping = inputs.flatten().unfold(0, 512, 256)
    assert torch.equal(layer(overlapping), layer(overlapping.contiguous()))


@needs_int8
def test_int8_preserves_the_features_of_a_real_backbone():
    waveform = synthetic.synthesize_speech("habari za asubuhi rafiki yangu", "sw", "m1")
    backbones = (load_backbone("openai/whisper-tiny", backend) for backend in (select_backend("cpu", "int8"), FLOAT32))
    actual, expected = (backbone(backbone.extract_features([waveform]), 3)[0] for backbone in backbones)
    assert ((actual - expected) / expected.std(0)).abs().median() < 0.06


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("backend", "tolerance"), FLOAT_BACKENDS)
def test_attention_matches_its_definition(backend, tolerance, has_bias, requires_grad, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(onednn, "MAX_BLOCK_SCORES", 10_000)
    qkv, embeddings = torch.randn(256, 3 * 48), torch.randn(150, 16) / 4
    if not requires_grad:
        # A large mean key must not cost precision.
        qkv[:, 48:96] += 30
    qkv = qkv.bfloat16().float()

    def compute_bias(query):
        return query @ embeddings[: query.shape[1]].T.to(query)

    expected = []
    for sequence in qkv[:248].double().split([1, 33, 64, 150]):
        query, key, value = sequence.unflatten(1, (3, 3, 16)).permute(1, 2, 0, 3)
        scores = query @ key.mT / 4 + (compute_bias(query) if has_bias else 0)
        expected.append((scores.softmax(-1) @ value).transpose(0, 1).flatten(1))
    inputs = backend.to_device(qkv).requires_grad_(requires_grad)
    actual = backend.attention(inputs, [0, 1, 34, 98, 248], 3, compute_bias if has_bias else None)
    assert actual.shape == (256, 48)
    assert compute_error(actual[:248], torch.cat(expected)) < tolerance


@pytest.mark.parametrize("error", [AttributeError, RuntimeError])
@pytest.mark.parametrize(("namespace", "operator", "backend"), OPERATORS)
def test_plain_kernel_replaces_a_failing_operator(namespace, operator, backend, error, monkeypatch, uncached_probes):
    def raise_error(*arguments):
        raise error(operator)

    monkeypatch.setattr(getattr(torch.ops, namespace), operator, raise_error)
    weight, bias, inputs, residual = generate_operands()
    expected = FrozenLinear(weight, bias, PORTABLE_BACKEND, "silu")(inputs, residual)
    assert compute_error(FrozenLinear(weight, bias, backend, "silu")(inputs, residual), expected) < 0.03
    assert not select_backend("cpu").int8
    if backend.int8:
        with pytest.raises(DataError, match="int8"):
            select_backend("cpu", "int8")
    else:
        assert not select_backend("cpu", "float32").prepack


@pytest.mark.parametrize(
    ("weight_bits", "faster_dtypes", "expected_auto", "expected_int8"),
    [
        (8, {torch.int8, torch.bfloat16}, "int8+bf16", "int8+bf16"),
        (8, {torch.int8}, "int8+float32", "int8+float32"),
        (7, {torch.int8}, "int7+float32", "int7+float32"),
        (7, set(), "float32", "int7+float32"),
        (8, {torch.bfloat16}, "bf16", "int8+bf16"),
    ],
)
def test_auto_selects_only_faster_kernels(
    uncached_probes, monkeypatch, weight_bits, faster_dtypes, expected_auto, expected_int8
):
    monkeypatch.setattr(onednn, "has_float_kernel", lambda dtype=None: True)
    monkeypatch.setattr(onednn, "find_exact_weight_bits", lambda: weight_bits)
    monkeypatch.setattr(onednn, "_is_faster_than_float32", faster_dtypes.__contains__)
    precisions = [select_backend("cpu", precision).precision for precision in ("auto", "int8", "bf16", "float32")]
    assert precisions == [expected_auto, expected_int8, "bf16", "float32"]


def test_float32_runs_no_speed_probe(uncached_probes, monkeypatch):
    monkeypatch.delattr(onednn, "_is_faster_than_float32")
    assert select_backend("cpu", "float32") == FLOAT32


@needs_prepack
@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="this CPU has no AVX2")
def test_probe_selects_7_bit_weights_on_avx2_without_side_effects():
    program = """
import sys, torch
from newtongue.backends import select_backend

torch.set_num_threads(2)
rng_state = torch.get_rng_state()
print(select_backend("cpu").precision, torch.get_num_threads(), "numba" in sys.modules)
print(torch.equal(rng_state, torch.get_rng_state()))
"""
    assert run_python(program, ONEDNN_MAX_CPU_ISA="AVX2") == ["int7+float32", "2", "False", "True"]


@pytest.mark.parametrize("backend", [PORTABLE_BACKEND, INT8, CudaBackend(torch.device("cuda"), torch.bfloat16)])
def test_backend_survives_pickling_and_copying(backend):
    assert pickle.loads(pickle.dumps(backend)) == copy.deepcopy(backend) == backend


def test_map_batches_preserves_order_and_thread_count_with_bounded_prefetch(set_core_count):
    set_core_count(2)
    consumed, thread_counts = [], []

    def process_batch(batch):
        time.sleep(0.002 * (batch[0] % 3))
        return [(item, torch.is_grad_enabled()) for item in batch]

    def generate_batches():
        for item in range(60):
            consumed.append(item)
            yield [item, item]

    for index, result in enumerate(map_batches(process_batch, generate_batches(), FLOAT32)):
        assert result == (index // 2, False)
        assert len(consumed) <= index // 2 + 5
    thread = threading.Thread(target=lambda: thread_counts.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert index == 119
    assert [torch.get_num_threads(), *thread_counts] == [2, 2]


@pytest.mark.parametrize("core_count", [3, 9, 12, 17])
def test_workers_use_every_core(set_core_count, core_count):
    set_core_count(core_count)

    def describe_worker(_):
        time.sleep(0.02)
        return threading.get_ident(), torch.get_num_threads()

    batch_workers = map_batches(lambda batch: [describe_worker(batch)], [[0]] * 40, FLOAT32)
    assert sum(dict(batch_workers).values()) == core_count
    assert sum(dict(map_parallel(describe_worker, range(2))).values()) == core_count


@pytest.mark.parametrize("item_count", [0, 1, 7])
def test_map_parallel_accepts_any_number_of_items(set_core_count, item_count):
    set_core_count(2)
    assert map_parallel(str, range(item_count)) == list(map(str, range(item_count)))


def test_out_of_memory_batch_is_halved_until_it_fits():
    def negate_batch(batch):
        if sum(batch) > 6:
            raise torch.OutOfMemoryError
        return [-item for item in batch]

    assert list(map_batches(negate_batch, [[1, 2, 3, 4, 5], [6]], FLOAT32)) == [-1, -2, -3, -4, -5, -6]
    with pytest.raises(torch.OutOfMemoryError):
        list(map_batches(negate_batch, [[1], [7]], FLOAT32))


def test_map_batches_works_after_the_main_thread_exits():
    program = """
import threading
from newtongue.backends import PORTABLE_BACKEND, map_batches

def print_total():
    threading.main_thread().join()
    print(sum(map_batches(list, [[1]] * 50, PORTABLE_BACKEND)))

threading.Thread(target=print_total).start()
"""
    assert run_python(program) == ["50"]
