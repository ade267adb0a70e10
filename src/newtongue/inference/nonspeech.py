"""Selection of the frames whose labels are kept. The others are music, noise or clicks.

Losing speech is worse than keeping music, so evidence from either the voice activity detector or the CTC head suffices.
"""

import numpy as np
from torch import Tensor

from newtongue.audio.vad import FrameMask, dilate_mask, find_runs
from newtongue.inference.greedy import decode_greedy
from newtongue.inference.language_profile import Profile
from newtongue.inference.unknown_language import compute_entropy_score

# A head emits 8 to 17 labels per second on speech, and few and uncertain ones on music. Each label counts with a power
# of its probability.
MIN_LABELS_PER_SECOND, LABEL_PROBABILITY_EXPONENT = 3.5, 4
# An interval with this many labels is kept if its `compute_entropy_score` is above that of reversed speech.
MIN_SCORED_LABELS, MIN_ENTROPY_SCORE = 3, -1.0
MARGIN_SECONDS = 0.4
MIN_NONSPEECH_SECONDS = 0.8


def find_kept_frames(
    is_speech: FrameMask, logits: Tensor, blank_id: int, frame_seconds: float, profile: Profile | None
) -> FrameMask:
    """Return which frames of `(frames, labels)` logits to keep. `is_speech` is the detector's decision per frame."""
    path, confidences = decode_greedy(logits)
    is_label_start = (path != blank_id) & (np.diff(path, prepend=-1) != 0)
    weights, radius = is_label_start * confidences**LABEL_PROBABILITY_EXPONENT, round(0.5 / frame_seconds)
    label_rates = np.convolve(weights, np.ones(2 * radius + 1))[radius:-radius]
    is_recognized = dilate_mask(label_rates >= MIN_LABELS_PER_SECOND, radius)
    for start, end in find_runs(~extend_speech(is_speech, frame_seconds, MIN_NONSPEECH_SECONDS)):
        if profile and is_label_start[start:end].sum() >= MIN_SCORED_LABELS:
            is_recognized[start:end] |= compute_entropy_score(logits[start:end], profile) > MIN_ENTROPY_SCORE
    return extend_speech(is_speech | (is_label_start & is_recognized), frame_seconds, MIN_NONSPEECH_SECONDS)


def extend_speech(is_speech: FrameMask, frame_seconds: float, min_gap_seconds: float) -> FrameMask:
    """Add `MARGIN_SECONDS` around speech, and then fill the gaps that are shorter than `min_gap_seconds`."""
    extended = dilate_mask(is_speech, round(MARGIN_SECONDS / frame_seconds))
    if extended.any():
        for start, end in find_runs(~extended):
            extended[start:end] = (end - start) * frame_seconds < min_gap_seconds
    return extended
