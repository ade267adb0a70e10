"""Selecting the backbone layer to read, in a few seconds and without gradient descent.

For each candidate layer, a linear map from frames to tokens is fitted in closed form on half of the examples and
scored by CTC on the other half, realigning a few times from an even alignment. Transcripts are romanized, so that a
few minutes of speech are enough in any script.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from anyascii import anyascii
from torch import Tensor

from newtongue.audio import Waveform
from newtongue.backbones import NO_ADAPTERS, EncoderAdapters
from newtongue.training.data.example import Example
from newtongue.training.data.loader import FeatureLoader
from newtongue.training.tasks.losses import compute_ctc_loss, compute_even_alignment, estimate_speech_activity

MAX_CANDIDATES = 7
MIN_EXAMPLES = 4
REALIGNMENT_COUNT = 5
RIDGE = 0.3
# A deeper layer costs time in every later use, so its loss must be lower by this fraction.
DEPTH_MARGIN = 0.01


def select_layer(
    examples: Sequence[Example],
    loader: FeatureLoader,
    adapters: EncoderAdapters = NO_ADAPTERS,
    experts_digest: str = "",
) -> int:
    """Return the 1-based layer whose features predict the tokens best, or the default with too few `examples`.

    `experts_digest` identifies trained `adapters.experts` in the cache, where every candidate's features stay.
    """
    backbone = loader.backbone
    # The lowest layers encode the speaker, and the highest serve the pretraining task.
    lowest, highest = math.ceil(backbone.num_layers / 3), math.ceil(backbone.num_layers * 5 / 6)
    if adapters.experts and experts_digest:
        # A lower layer would bypass what the experts have learned.
        lowest = len(adapters.experts.layers)
        highest = max(lowest, highest)
    layers = torch.linspace(lowest, highest, min(MAX_CANDIDATES, highest - lowest + 1)).round().int().tolist()
    if len(examples) < MIN_EXAMPLES or len(layers) == 1:
        return max(lowest, backbone.default_layer)

    transcripts = [_romanize_tokens(example, loader.count_frames(example)) for example in examples]
    token_ids = {token: index for index, token in enumerate(sorted(set().union(*transcripts)), 1)}
    targets = [torch.tensor([token_ids[token] for token in transcript]) for transcript in transcripts]
    load_layers = partial(loader.load_layers, layers=layers, adapters=adapters, experts_digest=experts_digest)
    features = [[tensor.cpu() for tensor in tensors] for tensors in loader.map_examples(load_layers, examples)]
    posteriors = torch.cat(
        [
            _create_initial_posteriors(loader.load_waveform(example), len(tensors[0]), target, len(token_ids) + 1)
            for example, tensors, target in zip(examples, features, targets, strict=True)
        ]
    )
    losses = [_compute_probe_loss(sequences, targets, posteriors) for sequences in zip(*features, strict=True)]
    return min(layer for layer, loss in zip(layers, losses, strict=True) if loss <= (1 + DEPTH_MARGIN) * min(losses))


def _romanize_tokens(example: Example, frame_count: int) -> Sequence[str]:
    """Return the example's own tokens if romanization gives none, or too many for `frame_count`."""
    text = anyascii(example.text).lower()
    return text if text.strip() and 2 * len(text) <= frame_count else example.tokens


def _create_initial_posteriors(waveform: Waveform, frame_count: int, target: Tensor, vocabulary_size: int) -> Tensor:
    alignment = compute_even_alignment(estimate_speech_activity(waveform, frame_count), len(target))
    posteriors = alignment @ torch.nn.functional.one_hot(target, vocabulary_size).float()
    posteriors[:, 0] = 1 - posteriors.sum(1)
    return posteriors


def _compute_probe_loss(sequences: Sequence[Tensor], targets: list[Tensor], posteriors: Tensor) -> float:
    lengths = [len(sequence) for sequence in sequences]
    frames = torch.cat([sequence.float() - sequence.float().mean(0) for sequence in sequences])
    boundary = [sum(lengths[: len(sequences) // 2])]
    folds = (frames / (frames.std(0) + 1e-6)).tensor_split(boundary)
    factors = [torch.linalg.cholesky(fold.T @ fold + RIDGE * len(fold) * torch.eye(fold.shape[1])) for fold in folds]
    for _ in range(REALIGNMENT_COUNT):
        weights = [
            torch.cholesky_solve(fold.T @ fold_posteriors, factor)
            for fold, fold_posteriors, factor in zip(folds, posteriors.tensor_split(boundary), factors, strict=True)
        ]
        logits = torch.cat([folds[0] @ weights[1], folds[1] @ weights[0]]) / (posteriors.mean(0) + 0.01).sqrt()
        logits = (logits / (logits.std() + 1e-9)).requires_grad_()
        loss = compute_ctc_loss(logits.split(lengths), targets)
        # The gradient of CTC is the prediction minus the alignment posterior.
        posteriors = logits.detach().softmax(1) - torch.autograd.grad(loss, logits)[0]
    return loss.item()
