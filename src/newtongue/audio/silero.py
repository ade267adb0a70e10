"""Speech probabilities from Silero VAD (Silero Team, MIT licence), with the weights of the `silero-vad` wheel.

The wheel's own loader is not used: importing it limits PyTorch to one thread, and its TorchScript model is stateful
and takes one call per frame. Here, all frames of a waveform take one stateless pass.
"""

from functools import cache
from importlib.metadata import distribution

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor, nn

from newtongue.audio.io import Waveform

WEIGHTS_PATH = "silero_vad/data/silero_vad_16k.safetensors"
# A frame is 32 ms. The network also reads the end of the previous frame.
HOP_SAMPLES, CONTEXT_SAMPLES = 512, 64
FFT_SIZE, KERNEL_SIZE, HIDDEN_SIZE = 256, 3, 128
CONVOLUTION_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}


@torch.no_grad()
def compute_speech_probabilities(waveform: Waveform) -> NDArray[np.float32]:
    """Return the probability of speech in each `HOP_SAMPLES` of a non-empty `waveform`. The last frame is padded."""
    weights, lstm = _load_network()
    samples = torch.from_numpy(np.pad(waveform, (CONTEXT_SAMPLES, -len(waveform) % HOP_SAMPLES))).float()
    frames = samples.unfold(0, CONTEXT_SAMPLES + HOP_SAMPLES, HOP_SAMPLES)
    windows = nn.functional.pad(frames, (0, CONTEXT_SAMPLES), "reflect").unfold(1, FFT_SIZE, FFT_SIZE // 2)
    features = torch.fft.rfft(windows * torch.hann_window(FFT_SIZE)).abs()
    for name, stride in CONVOLUTION_STRIDES.items():
        # On sequences of at most four steps, a matrix product is several times faster than `conv1d`.
        patches = nn.functional.pad(features, (0, 0, 1, 1)).unfold(1, KERNEL_SIZE, stride).flatten(2)
        features = nn.functional.linear(patches, weights[f"{name}.weight"].flatten(1), weights[f"{name}.bias"]).relu()
    states = lstm(features[:, 0])[0].relu()
    return (states @ weights["final_conv.weight"].flatten() + weights["final_conv.bias"]).sigmoid().numpy()


@cache
def _load_network() -> tuple[dict[str, Tensor], nn.LSTM]:
    weights = load_file(str(distribution("silero-vad").locate_file(WEIGHTS_PATH)))
    # On the meta device, initialization does not advance the global random number generator.
    lstm = nn.LSTM(HIDDEN_SIZE, HIDDEN_SIZE, device="meta")
    lstm.load_state_dict(
        {name: weights[f"lstm_cell.{name.removesuffix('_l0')}"] for name in lstm.state_dict()}, assign=True
    )
    return weights, lstm.eval()
