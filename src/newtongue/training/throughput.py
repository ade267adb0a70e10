"""Measuring a `DeviceProfile` on synthetic input, in a second or two."""

import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn

from newtongue.backbones import Backbone
from newtongue.backends import Backend, map_parallel
from newtongue.inference.beam_search import BeamSearchDecoder, prepare_scores
from newtongue.modules.config import HeadConfig
from newtongue.modules.ctc_head import CtcHead
from newtongue.modules.linear import FrozenLinear
from newtongue.text.language_model import SymbolTable
from newtongue.text.normalizer import Orthography
from newtongue.training.optim import Optimizer
from newtongue.training.planner import DeviceProfile
from newtongue.training.postprocess.language_model import TUNING_BEAM_WIDTH
from newtongue.training.stage import ParameterGroup

CLIP_FRAMES = 192
# Real work over the synthetic work that is timed: a step also reads the cache and computes the loss, and a search
# also queries n-grams. Real encoding also decodes audio, but gains as much from its larger batches.
STEP_OVERHEAD, SEARCH_OVERHEAD = 1.4, 2.0
# The feed-forward block that stands in for a backbone, and a whole layer's time per operation over that block's.
REFERENCE_HIDDEN_SIZE, REFERENCE_FRAMES, LAYER_OVERHEAD = 1024, 512, 1.4
# The backbone is chosen from this measurement alone, whereas the others are revised. A busy moment must not decide it.
REFERENCE_CALL_COUNT = 15


def measure_device(backbone: Backbone, layer: int, head_config: HeadConfig) -> DeviceProfile:
    """Return the throughput of `backbone` up to `layer`, and of a head on it. PyTorch's RNG state is preserved."""
    with torch.random.fork_rng([]):
        step_seconds = _measure_step(backbone.backend, backbone.hidden_size, head_config)
        return DeviceProfile(measure_encoding(backbone, layer), *step_seconds, _measure_search())


def measure_reference_device(backend: Backend, head_config: HeadConfig) -> tuple[float, DeviceProfile]:
    """Return a backbone's seconds per operation, and a profile with no encoding time. No checkpoint is needed."""
    with torch.random.fork_rng([]):
        weight = torch.ones(4 * REFERENCE_HIDDEN_SIZE, REFERENCE_HIDDEN_SIZE)
        block = nn.Sequential(FrozenLinear(weight, None, backend, "silu"), FrozenLinear(weight.T, None, backend))
        frame_count = REFERENCE_FRAMES if backend.is_cpu else backend.batch_frames
        batches = [backend.to_device(torch.randn(frame_count, REFERENCE_HIDDEN_SIZE))]
        batches *= torch.get_num_threads() if backend.is_cpu else 1
        seconds = _time_call(partial(map_parallel, lambda batch: block(batch)[0].cpu(), batches), REFERENCE_CALL_COUNT)
        flop_seconds = LAYER_OVERHEAD * seconds / (4 * weight.numel() * frame_count * len(batches))
        step_seconds = _measure_step(backend, REFERENCE_HIDDEN_SIZE, head_config)
        return flop_seconds, DeviceProfile(0.0, *step_seconds, _measure_search())


def measure_encoding(backbone: Backbone, layer: int) -> float:
    """Return the seconds per frame, with all cores in use."""
    backend = backbone.backend
    waveform = np.random.default_rng(0).standard_normal(CLIP_FRAMES * backbone.hop_length, np.float32)
    batches = [[waveform]] * torch.get_num_threads() if backend.is_cpu else [[waveform] * 16]
    backbone.load_layers(layer)

    @torch.no_grad()
    def encode(waveforms: list[np.ndarray]) -> None:
        backbone(backbone.extract_features(waveforms), layer)[0].cpu()

    seconds = _time_call(partial(map_parallel, encode, batches))
    return seconds / (CLIP_FRAMES * sum(map(len, batches)))


def _measure_step(backend: Backend, feature_size: int, head_config: HeadConfig) -> tuple[float, float]:
    """Return the seconds per frame of the forward and backward passes, and the seconds per update."""
    head = CtcHead(feature_size, head_config).to(backend.device).train()
    parameters = list(head.parameters())
    optimizer = Optimizer([head], [ParameterGroup(parameters)], backend)
    clip = backend.to_device(torch.randn(CLIP_FRAMES, feature_size))
    batches = [[clip] * 2] * min(torch.get_num_threads(), 4) if backend.is_cpu else [[clip] * 10]

    def compute_gradients(clips: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        with backend.autocast():
            loss = torch.cat(list(head([head.standardize(clip) for clip in clips]))).float().square().mean()
        gradients = torch.autograd.grad(loss, parameters)
        gradients[0].cpu()
        return gradients

    def update() -> None:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        optimizer.step(gradients[0].sum(), 1.0)

    gradients = compute_gradients(batches[0])
    frame_seconds = _time_call(partial(map_parallel, compute_gradients, batches)) / CLIP_FRAMES / sum(map(len, batches))
    return STEP_OVERHEAD * frame_seconds, _time_call(update)


def _measure_search() -> float:
    """Return the seconds per frame. The first call after installation also compiles the search."""
    tokens = ("", " ", *"abcdefghijklmnopqrstuvwxyz")
    decoder = BeamSearchDecoder.create(None, None, SymbolTable(tokens, Orthography()))
    logits = 10 * torch.randn(CLIP_FRAMES, len(tokens), generator=torch.Generator().manual_seed(0))
    return (
        SEARCH_OVERHEAD * _time_call(partial(decoder.search, prepare_scores(logits), TUNING_BEAM_WIDTH)) / CLIP_FRAMES
    )


def _time_call(function: Callable[[], object], call_count: int = 3) -> float:
    """Return the shortest of `call_count` durations. The first call builds kernels and touches new memory."""
    return min(timeit.repeat(function, number=1, repeat=call_count))
