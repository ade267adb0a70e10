"""Selecting the backbone and the layer for `add`, before any backbone is loaded or downloaded."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from newtongue.backbones import MAX_CLIP_SECONDS, Checkpoint, is_downloaded
from newtongue.config import DEFAULT_BACKBONE, AddOptions
from newtongue.data import Utterance
from newtongue.errors import AudioError, ModelError
from newtongue.filesystem import write_atomically
from newtongue.modules.config import HeadConfig
from newtongue.pipelines.context import RunRequest
from newtongue.pipelines.segmentation import estimate_segmentation_frames
from newtongue.storage.store import CHECKPOINT_NAME
from newtongue.training.backbone_planner import BACKBONE_SPECS, BackboneSpec, rank_backbones
from newtongue.training.checkpoint import is_interrupted
from newtongue.training.data.example import Example
from newtongue.training.data.split import VALIDATION_FRACTION
from newtongue.training.methods import METHOD_CLASSES
from newtongue.training.planner import FRAMES_PER_SECOND, Workload
from newtongue.training.postprocess.language_model import MAX_TUNING_FRAMES
from newtongue.training.postprocess.profiles import CONFIDENCE_FRAMES
from newtongue.training.throughput import measure_reference_device

logger = logging.getLogger(__name__)

SELECTION_NAME = "backbone.json"
# A corpus's duration is extrapolated from this many of its recordings.
SAMPLE_SIZE = 24

type Corpora = Mapping[str, Sequence[Utterance | Example]]


@dataclass(frozen=True)
class Selection:
    """With `layer=None`, the method or the layer probe decides. `limit_seconds` is the run's `--time`."""

    backbone: str
    layer: int | None = None
    limit_seconds: float | None = None
    download_seconds: float = 0.0


def select_backbone(request: RunRequest, corpora: Corpora, options: AddOptions, workspace: Path) -> Selection:
    """Return the backbone with the lowest expected CER, among those that the options and the model allow.

    The selection is saved in `workspace`, since an interrupted run's features and checkpoint depend on it.
    """
    state = request.store.read_state()
    name = Checkpoint.resolve_name(str(options.backbone)) if options.backbone else ""
    for backbone in reversed(state.drop_languages(corpora).backbones):
        has_shared_modules = METHOD_CLASSES[options.method].can_join(backbone.shared, backbone.experts)
        if name in ("", backbone.name) and (backbone.is_adapted or has_shared_modules):
            return Selection(backbone.name)

    current_name = next((name for label, name in state.backbone_names.items() if label in corpora), state.backbone)
    has_fixed_layer = options.layer or options.uses_paper_architecture
    # The same steps must give the same weights at any speed.
    has_fixed_steps = options.steps or request.fixed_plan
    if has_fixed_layer or has_fixed_steps or current_name not in ("", *BACKBONE_SPECS):
        name = name or current_name or DEFAULT_BACKBONE
    if name and ((spec := BACKBONE_SPECS.get(name)) is None or spec.layer is None or has_fixed_layer):
        return Selection(name)
    if has_fixed_steps:
        return Selection(name, BACKBONE_SPECS[name].layer)

    if (path := workspace / SELECTION_NAME).is_file() and not options.restart:
        saved = msgspec.json.decode(path.read_bytes(), type=Selection)
        is_same_run = saved.limit_seconds == options.seconds or is_interrupted(workspace / CHECKPOINT_NAME)
        if is_same_run and name in ("", saved.backbone):
            return replace(saved, download_seconds=0.0)
    return _plan_backbone(request, corpora, options, [BACKBONE_SPECS[name]] if name else [*BACKBONE_SPECS.values()])


def save_selection(selection: Selection, workspace: Path) -> None:
    if selection.backbone in BACKBONE_SPECS:
        write_atomically(workspace / SELECTION_NAME, msgspec.json.encode(selection))


def _plan_backbone(
    request: RunRequest, corpora: Corpora, options: AddOptions, specs: Sequence[BackboneSpec]
) -> Selection:
    hyperparameters = request.hyperparameters
    flop_seconds, device = measure_reference_device(request.backend, HeadConfig(width=hyperparameters.head_width))
    frame_counts, long_counts = zip(*map(_estimate_frames, corpora.values()), strict=True)
    workload = _estimate_workload(list(corpora), frame_counts, options)
    workload = replace(workload, segmentation_frames=sum(map(estimate_segmentation_frames, long_counts)))
    seconds = (options.seconds or hyperparameters.default_seconds) - (time.monotonic() - request.start_time)
    vocabulary_size = max(len(set("".join(clip.text for clip in clips).lower())) for clips in corpora.values())
    best, *others = rank_backbones(specs, seconds, flop_seconds, device, workload, vocabulary_size, hyperparameters)

    def fetch_backbone(spec: BackboneSpec) -> Selection:
        logger.info(
            "backbone: %s%s (%.1f GB, %s); the model will transcribe at about %.0f× real time on this machine",
            spec.name,
            f" up to layer {spec.layer}" if spec.layer else "",
            spec.download_bytes / 1e9,
            "already downloaded" if _has_weights(spec) else "to download now",
            1 / (flop_seconds * spec.frame_flops * FRAMES_PER_SECOND),
        )
        checkpoint = Checkpoint(spec.name, request.store.read_state().get_backbone(spec.name).revision)
        checkpoint.download_weights()
        return Selection(spec.name, spec.layer, options.seconds, checkpoint.download_seconds)

    try:
        return fetch_backbone(best)
    except ModelError as error:
        if (fallback := next(filter(_has_weights, others), None)) is None:
            raise
        logger.warning("%s; using %s instead", error, fallback.name)
        return fetch_backbone(fallback)


def _has_weights(spec: BackboneSpec) -> bool:
    return is_downloaded(spec.name, "model.safetensors")


def _estimate_workload(languages: Sequence[str], frame_counts: Sequence[int], options: AddOptions) -> Workload:
    validation_counts = [round(VALIDATION_FRACTION * count) for count in frame_counts]
    return Workload(
        stages=METHOD_CLASSES[options.method].outline_stages(languages),
        language_count=len(languages),
        train_frames=sum(frame_counts) - sum(validation_counts),
        validation_frames=sum(validation_counts),
        finalization_frames=sum(min(count, CONFIDENCE_FRAMES) for count in validation_counts),
        tuning_frames=sum(min(count, MAX_TUNING_FRAMES) for count in validation_counts),
    )


def _estimate_frames(clips: Sequence[Utterance | Example]) -> tuple[int, int]:
    """Return the frames of all clips, and of those that must be cut."""
    durations = []
    for audio in (clip.audio for clip in clips[:: len(clips) // SAMPLE_SIZE + 1]):
        with suppress(AudioError):
            durations.append((audio.read_info().seconds if audio.end is None else audio.end) - audio.start)
    scale = FRAMES_PER_SECOND * len(clips) / max(len(durations), 1)
    long_seconds = sum(seconds for seconds in durations if seconds > MAX_CLIP_SECONDS)
    return max(1, round(scale * sum(durations))), round(scale * long_seconds)
