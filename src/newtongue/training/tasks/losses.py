"""Losses on logits. Each is summed over the given clips, and the trainer divides by the batch's token count."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from newtongue.audio import Waveform

FLAT_START_BLANK_PROBABILITY = 0.3
# The standard deviation of a token's position in an even alignment, as a fraction of the clip's speech.
ALIGNMENT_SPREAD = 0.04


def compute_ctc_loss(logits: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
    log_probs = nn.utils.rnn.pad_sequence([clip_logits.float().log_softmax(1) for clip_logits in logits])
    # Apple GPUs have no CTC kernel.
    device = torch.device("cpu") if log_probs.is_mps else log_probs.device
    input_lengths, target_lengths = (torch.tensor(list(map(len, tensors))) for tensors in (logits, targets))
    loss = nn.functional.ctc_loss(
        log_probs.to(device), torch.cat(list(targets)).to(device), input_lengths, target_lengths, reduction="sum"
    )
    return loss.to(log_probs.device)


def compute_flat_start_loss(logits: Sequence[Tensor], targets: Sequence[Tensor], activity: Sequence[Tensor]) -> Tensor:
    """Return the cross-entropy with each target spread evenly over its speech `activity`, and blanks in the pauses.

    CTC from random weights first learns to emit only blanks, and with a large vocabulary it can stay there. The even
    alignment is wrong in every clip but right on average, which is enough to associate sounds with tokens.
    """
    total = logits[0].new_zeros((), dtype=torch.float32)
    for clip_logits, target, clip_activity in zip(logits, targets, activity, strict=True):
        log_probs = clip_logits.float().log_softmax(1)
        alignment = (1 - FLAT_START_BLANK_PROBABILITY) * compute_even_alignment(clip_activity, len(target))
        alignment = alignment.to(log_probs.device)
        frame_scores = (alignment * log_probs[:, target]).sum(1) + (1 - alignment.sum(1)) * log_probs[:, 0]
        total = total - frame_scores.mean() * len(target)
    return total


def compute_even_alignment(activity: Tensor, token_count: int) -> Tensor:
    """Return `(frames, token_count)` posteriors for a constant speaking rate. Each row sums to its `activity`."""
    positions = (activity.cumsum(0) - activity / 2) / activity.sum()
    distances = positions[:, None] - (torch.arange(token_count) + 0.5) / token_count
    return activity[:, None] * (-0.5 * (distances / ALIGNMENT_SPREAD) ** 2).softmax(1)


def estimate_speech_activity(waveform: Waveform, frame_count: int) -> Tensor:
    """Return `(frame_count,)` values near one at the level of the clip's speech, and near zero in its pauses."""
    power = torch.from_numpy(waveform).diff().square()[None]
    decibels = 10 * (nn.functional.adaptive_avg_pool1d(power, frame_count) + 1e-10).log10()
    decibels = nn.functional.max_pool1d(decibels, 5, 1, 2)[0]
    noise_level, speech_level = decibels.quantile(torch.tensor([0.05, 0.9]))
    threshold = noise_level.lerp(speech_level, 0.35).clamp(speech_level - 30, speech_level - 6)
    return ((decibels - threshold) / 2).sigmoid()


def compute_distillation_loss(logits: Sequence[Tensor], teacher_logits: Sequence[Tensor]) -> Tensor:
    """Return the KL divergence from the teacher's output, summed over frames."""
    student, teacher = (torch.cat(list(clips)).float().log_softmax(1) for clips in (logits, teacher_logits))
    return nn.functional.kl_div(student, teacher, reduction="sum", log_target=True)
