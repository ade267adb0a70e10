"""Frozen pretrained speech encoders."""

from newtongue.backbones.base import MAX_CLIP_SECONDS, NO_ADAPTERS, Backbone, EncoderAdapters
from newtongue.backbones.hub import is_downloaded
from newtongue.backbones.loading import Checkpoint, load_backbone

__all__ = [
    "MAX_CLIP_SECONDS",
    "NO_ADAPTERS",
    "Backbone",
    "Checkpoint",
    "EncoderAdapters",
    "is_downloaded",
    "load_backbone",
]
