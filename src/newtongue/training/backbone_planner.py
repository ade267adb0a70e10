"""Choosing the backbone and its layer, as a pure function of the time, the data and the measured throughput."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from newtongue.config import DEFAULT_BACKBONE, Hyperparameters
from newtongue.text.vocabulary import MIN_CJK_VOCABULARY_SIZE
from newtongue.training.planner import (
    REQUIRED_TIME_MARGIN,
    SEGMENTATION_FRACTION,
    DeviceProfile,
    Workload,
    create_plan,
    rank_plan,
)

W2V_BERT = "facebook/w2v-bert-2.0"
# Reading and quantizing a backbone's weights costs as much as encoding this many frames with it.
LOAD_COST = 3000
# The learning curve is that of an alphabet of this size. With more tokens, more of the errors come from too little
# audio, so the curve's constant term shrinks by this power of the ratio.
REFERENCE_VOCABULARY_SIZE, VOCABULARY_EXPONENT = 35, 0.6


@dataclass(frozen=True)
class BackboneSpec:
    """What the planner knows about a backbone before it is downloaded. docs/benchmarks.md has the runs.

    Attributes:
        layer: The layer to read, or `None` if the layer probe selects it.
        frame_flops: The operations that encode one frame, up to that layer or the probe's usual one.
        relative_cer: A head's CER over that on the default backbone, with equal audio and steps.
        cjk_relative_cer: The same from `MIN_CJK_VOCABULARY_SIZE` tokens, as measured on Mandarin. Whisper was
            trained on transcripts of those languages.
    """

    name: str
    download_bytes: float
    layer: int | None
    frame_flops: float
    relative_cer: float = 1.0
    cjk_relative_cer: float = 1.0


# w2v-BERT's layer is fixed: the lower ones gain too little over Whisper, and the linear probe misranks them.
BACKBONE_SPECS = {
    spec.name: spec
    for spec in (
        BackboneSpec(DEFAULT_BACKBONE, 0.97e9, None, 126e6),
        BackboneSpec(W2V_BERT, 2.32e9, 14, 684e6, relative_cer=0.7, cjk_relative_cer=0.96),
    )
}


def rank_backbones(
    specs: Iterable[BackboneSpec],
    seconds: float,
    flop_seconds: float,
    device: DeviceProfile,
    workload: Workload,
    vocabulary_size: int,
    hyperparameters: Hyperparameters,
) -> list[BackboneSpec]:
    """Return `specs` from the lowest expected CER in `seconds`. If none fits, the fastest is first.

    A backbone takes `flop_seconds` per operation, which replaces `device.encode_frame_seconds`.
    """
    constant_term = min(1.0, REFERENCE_VOCABULARY_SIZE / max(vocabulary_size, 1)) ** VOCABULARY_EXPONENT

    def rank_backbone(spec: BackboneSpec) -> tuple[bool, int, float]:
        frame_seconds = flop_seconds * spec.frame_flops
        segmentation_seconds = workload.segmentation_frames * frame_seconds
        remaining_seconds = seconds - LOAD_COST * frame_seconds - segmentation_seconds
        profile = replace(device, encode_frame_seconds=frame_seconds)
        work = replace(workload, needs_probe=spec.layer is None)
        # The run measures the machine again, and must not then refuse a limit that a faster backbone would meet.
        can_segment = REQUIRED_TIME_MARGIN * segmentation_seconds <= SEGMENTATION_FRACTION * seconds
        can_train = create_plan(remaining_seconds / REQUIRED_TIME_MARGIN, profile, work, hyperparameters).is_feasible
        if not (can_segment and can_train):
            return True, 0, frame_seconds
        plan = create_plan(remaining_seconds, profile, work, hyperparameters)
        _, skipped_count, cer = rank_plan(plan, work, hyperparameters, remaining_seconds)
        relative_cer = spec.relative_cer if vocabulary_size < MIN_CJK_VOCABULARY_SIZE else spec.cjk_relative_cer
        return False, skipped_count, relative_cer * (cer - 1 + constant_term)

    return sorted(specs, key=rank_backbone)
