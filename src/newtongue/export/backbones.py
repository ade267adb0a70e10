"""Copying a backbone that is a local directory into an export, where its path would be private and useless."""

import json
import shutil
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from newtongue.backbones import Checkpoint
from newtongue.storage import BackboneState

CONFIG_FILENAMES = ("config.json", "preprocessor_config.json", "processor_config.json", "vocab.json")
# In the order in which `Checkpoint` prefers them. Each also matches the shards and their index.
WEIGHT_PATTERNS = ("model*.safetensors*", "pytorch_model*.bin*")


def copy_backbone(backbone: BackboneState, target_directory: Path) -> None:
    """Copy only the files that loading reads, and verify that they have the revision that the model was trained on."""
    source_directory = Checkpoint(backbone.name, backbone.revision).directory
    assert source_directory
    target_directory.mkdir(parents=True)
    for path in next(filter(None, (list(source_directory.glob(pattern)) for pattern in WEIGHT_PATTERNS)), []):
        shutil.copyfile(path, target_directory / path.name)
    for filename in CONFIG_FILENAMES:
        if (path := source_directory / filename).is_file():
            config = json.loads(path.read_bytes(), object_hook=_remove_paths)
            (target_directory / filename).write_text(json.dumps(config, indent=1), encoding="utf-8")
    Checkpoint(str(target_directory), backbone.revision)


def _remove_paths(config: dict[str, Any]) -> dict[str, Any]:
    """`transformers` records the directory that a checkpoint was loaded from, and training scripts add others."""

    def is_path(key: str, value: object) -> bool:
        if not isinstance(value, str):
            return False
        return (
            key.endswith(("_path", "_dir"))
            or PurePosixPath(value).is_absolute()
            or PureWindowsPath(value).is_absolute()
        )

    return {key: value for key, value in config.items() if not is_path(key, value)}
