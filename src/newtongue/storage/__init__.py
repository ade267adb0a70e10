"""The model directory."""

from newtongue.storage.schema import (
    FORMAT_VERSION,
    UNTRANSCRIBED_KEY,
    BackboneState,
    HistoryEntry,
    ModelState,
    get_profile_part_name,
)
from newtongue.storage.store import MANIFEST_NAME, ModelStore, Weights

__all__ = [
    "FORMAT_VERSION",
    "MANIFEST_NAME",
    "UNTRANSCRIBED_KEY",
    "BackboneState",
    "HistoryEntry",
    "ModelState",
    "ModelStore",
    "Weights",
    "get_profile_part_name",
]
