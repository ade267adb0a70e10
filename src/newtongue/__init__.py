"""Train a frozen speech model on a new language in minutes, and keep the languages it knows."""

from typing import TYPE_CHECKING, Any

from newtongue.data.writers import render
from newtongue.errors import AudioError, DataError, ModelError, NewtongueError, TrainingError, WriteError
from newtongue.transcript import Segment, Transcript, Word
from newtongue.version import __version__ as __version__

if TYPE_CHECKING:
    from newtongue.api import Model
    from newtongue.data.checks import check

__all__ = [
    "AudioError",
    "DataError",
    "Model",
    "ModelError",
    "NewtongueError",
    "Segment",
    "TrainingError",
    "Transcript",
    "Word",
    "WriteError",
    "check",
    "render",
]


def __getattr__(name: str) -> Any:
    # PyTorch takes a second to import, which `--help` should not wait for.
    if name == "Model":
        from newtongue.api import Model

        return Model
    if name == "check":
        from newtongue.data.checks import check

        return check
    raise AttributeError(f"module 'newtongue' has no attribute {name!r}")
