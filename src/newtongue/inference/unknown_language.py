"""Detection of speech in a language that a CTC head was not trained on, from the entropy of its posteriors."""

import math

from torch import Tensor

from newtongue.inference.language_profile import Profile, compute_confidences
from newtongue.text.vocabulary import DEFAULT_BLANK_ID

# The `compute_entropy_score` at which a known and an unknown language are equally probable.
SCORE_THRESHOLD, SIGMOID_SLOPE = -0.7, 6.0
# In nats per label. A head that fits a few clips almost perfectly has a gap that any new voice would exceed.
MIN_ENTROPY_GAP = 0.25
# The score of few labels is unreliable, so the threshold is lowered by this divided by their count.
SHORT_SEGMENT_ALLOWANCE = 4.0
# Background noise also raises the entropy, so the threshold is lowered for each decibel below a clean recording's.
CLEAN_DYNAMIC_RANGE_DB, NOISE_ALLOWANCE_PER_DB = 30.0, 0.03


def compute_entropy_score(logits: Tensor, profile: Profile) -> float:
    """Return the negative entropy per label of `(frames, labels)` logits or log-probabilities, normalized by `profile`.

    The result is 0 on the language's validation clips, and -1 on those clips reversed.
    """
    negative_entropy = compute_confidences([logits])[0, 0].item()
    return (negative_entropy - profile["own"][0].item()) / max(profile["gap"][0].item(), MIN_ENTROPY_GAP)


def compute_known_probability(logits: Tensor, profile: Profile, dynamic_range_db: float) -> float:
    """Return the probability that speech with these `(frames, labels)` logits is in the language of `profile`."""
    label_count = (1 - logits.float().softmax(1)[:, DEFAULT_BLANK_ID]).sum().item()
    threshold = SCORE_THRESHOLD - SHORT_SEGMENT_ALLOWANCE / (label_count + 1)
    threshold -= NOISE_ALLOWANCE_PER_DB * max(0.0, CLEAN_DYNAMIC_RANGE_DB - dynamic_range_db)
    return (1 + math.tanh(SIGMOID_SLOPE * (compute_entropy_score(logits, profile) - threshold) / 2)) / 2
