"""What a language has learned from recordings that the model never kept, as in a model from `export`.

It is stored beside the replay set, which holds only the clips that were added since. Without these files, the replay
set stands for all of the language's training data.
"""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import safetensors.torch
from torch import Tensor

from newtongue.errors import ModelError

SECONDS_FILENAME, NGRAM_FILENAME = "inherited.json", "inherited-ngram.safetensors"


@dataclass(frozen=True)
class Inheritance:
    """The duration of those recordings, and the tensors of the n-gram that came with the weights, if any."""

    seconds: float
    ngram: dict[str, Tensor] | None = None


def has_inheritance(directory: Path) -> bool:
    return (directory / SECONDS_FILENAME).is_file()


def read_inheritance(directory: Path) -> Inheritance | None:
    """Return the inheritance in the replay set's `directory`, or `None` if it has none."""
    if not has_inheritance(directory):
        return None
    ngram_path = directory / NGRAM_FILENAME
    try:
        seconds = msgspec.json.decode((directory / SECONDS_FILENAME).read_bytes(), type=dict[str, float])["seconds"]
        return Inheritance(seconds, safetensors.torch.load(ngram_path.read_bytes()) if ngram_path.is_file() else None)
    except (msgspec.DecodeError, KeyError, safetensors.SafetensorError) as error:
        raise ModelError(f"{directory}: damaged ({error!r}); copy the model again, or delete this directory") from error


def write_inheritance(directory: Path, inheritance: Inheritance | None) -> None:
    if inheritance is None:
        return
    (directory / SECONDS_FILENAME).write_bytes(msgspec.json.encode({"seconds": inheritance.seconds}))
    if inheritance.ngram:
        (directory / NGRAM_FILENAME).write_bytes(safetensors.torch.save(inheritance.ngram))
