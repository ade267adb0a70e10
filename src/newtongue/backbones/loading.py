"""Pretrained checkpoints in the `transformers` layout, from a directory or the Hugging Face Hub."""

import hashlib
import json
import pickle
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from anyascii import anyascii
from safetensors import SafetensorError, safe_open
from torch import Tensor

from newtongue.backbones.base import Backbone, TensorLoaders
from newtongue.backbones.hub import Repository
from newtongue.backbones.w2v_bert import W2vBertBackbone
from newtongue.backbones.wav2vec2 import OmniAsrBackbone, Wav2Vec2Backbone
from newtongue.backbones.whisper import WhisperBackbone
from newtongue.backends import Backend
from newtongue.errors import ModelError
from newtongue.text.vocabulary import BLANK_TOKEN

# Keyed by `model_type` in config.json.
BACKBONE_CLASSES: dict[str, type[Backbone]] = {
    "wav2vec2": Wav2Vec2Backbone,
    "hubert": Wav2Vec2Backbone,
    "omniasr_ctc": OmniAsrBackbone,
    "omniasr_audio": OmniAsrBackbone,
    "wav2vec2-bert": W2vBertBackbone,
    "whisper": WhisperBackbone,
}
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Checkpoint(Repository):
    """Reads files and tensors lazily, all from one revision. Tensor names are those after `tensor_renames`.

    `revision` is a hub commit hash or, for a directory, a digest of the weights. Trained modules are valid only for
    the backbone weights that they were trained on, so a different revision raises `ModelError`.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        super().__init__(name, revision)
        config_path = self.get_file("config.json")
        if config_path is None:
            raise ModelError(f"{name}: neither a newtongue model nor a checkpoint (there is no config.json)")
        self.config = self.read_json("config.json")
        model_type = str(self.config.get("model_type"))
        if model_type not in BACKBONE_CLASSES:
            raise ModelError(f"{name}: {model_type!r} models are not supported, only {', '.join(BACKBONE_CLASSES)}")
        self.backbone_class = BACKBONE_CLASSES[model_type]
        # A composite model nests its encoder's config.
        self.config |= self.config.get("audio_config") or {}
        self.revision = self._compute_digest() if self.directory else config_path.parent.name
        if revision not in (None, self.revision):
            raise ModelError(
                f"{name}: the backbone has changed since the model was trained (revision {self.revision}, "
                f"expected {revision}); restore the original weights"
            )

    @property
    def has_ctc_weights(self) -> bool:
        """Whether the checkpoint has a CTC output layer, with any kind of vocabulary."""
        return self.backbone_class.supports_ctc and "lm_head.weight" in self

    @property
    def has_ctc_head(self) -> bool:
        """Whether a CTC layer over one flat vocab.json reads the last layer directly, as `load_ctc_head` requires."""
        has_adapter = self.config.get("add_adapter") or self.config.get("use_intermediate_ffn_before_adapter")
        token_ids = self.read_json("vocab.json").values() if self.has_ctc_weights and not has_adapter else ()
        return bool(token_ids) and all(isinstance(token_id, int) for token_id in token_ids)

    def __contains__(self, name: str) -> bool:
        return name in self.tensor_loaders

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise ModelError(f"{self.name}: the checkpoint has no tensor for {name}")
        return self.tensor_loaders[name]()

    def load_affine(self, prefix: str) -> tuple[Tensor, Tensor]:
        """Return a layer's `(weight, bias)`. A missing bias is zero."""
        weight = self[f"{prefix}.weight"]
        return weight, self[f"{prefix}.bias"] if f"{prefix}.bias" in self else weight.new_zeros(len(weight))

    def load_ctc_head(self, tokens: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return the CTC layer's `(weight, bias)` with one row per token.

        A token that the checkpoint lacks gets the row of the first letter of its romanization, or else of `<unk>`.
        """
        token_ids = {token.lower(): token_id for token, token_id in self.read_json("vocab.json").items()}

        def get_token_id(token: str) -> int:
            if token == BLANK_TOKEN:
                return int(self.config.get("pad_token_id") or 0)
            token = "|" if token == " " else token.lower()
            return int(token_ids.get(token, token_ids.get(anyascii(token)[:1], token_ids.get("<unk>", 0))))

        weight, bias = self.load_affine("lm_head")
        indices = [get_token_id(token) for token in tokens]
        return weight[indices], bias[indices]

    def download_weights(self) -> list[Path]:
        """Return the paths of the weight files, after downloading any that are not cached."""
        return self._weight_paths

    @cached_property
    def tensor_loaders(self) -> TensorLoaders:
        return {name: loader for path in self._weight_paths for name, loader in self.open_tensor_file(path).items()}

    def open_tensor_file(self, path: Path) -> TensorLoaders:
        """Return a loader for each tensor in a safetensors or `.bin` file."""
        with _translate_read_errors(path):
            if path.suffix == ".bin":
                state_dict = torch.load(path, map_location="cpu", weights_only=True)
                return {self._rename_tensor(name): partial(state_dict.__getitem__, name) for name in state_dict}
            # With a memory map, every page that was read would stay resident beside its packed copy.
            file = safe_open(path, "pt", backend="pread")
            return {self._rename_tensor(name): partial(file.get_tensor, name) for name in file.offset_keys()}

    def read_json(self, filename: str) -> dict[str, Any]:
        """Return the contents of a JSON file, or `{}` if there is no such file."""
        path = self.get_file(filename)
        with _translate_read_errors(path):
            return json.loads(path.read_bytes()) if path else {}

    @cached_property
    def _weight_paths(self) -> list[Path]:
        if (path := self.get_first_file(WEIGHT_FILES)) is None:
            raise ModelError(f"{self.name}: the checkpoint has none of {', '.join(WEIGHT_FILES)}")
        shards = self.read_json(path.name)["weight_map"].values() if path.suffix == ".json" else [path.name]
        return [shard_path for shard in sorted(set(shards)) if (shard_path := self.get_file(shard))]

    def _rename_tensor(self, name: str) -> str:
        for pattern, replacement in self.backbone_class.tensor_renames:
            name = re.sub(pattern, replacement, name)
        return name

    def _compute_digest(self) -> str:
        """Hash 4 KiB at 64 offsets of each weight file. Hashing gigabytes would slow every startup."""
        digest = hashlib.sha256()
        for path in self._weight_paths:
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, size // 64 + 1):
                    file.seek(offset)
                    digest.update(file.read(4096))
        return digest.hexdigest()[:40]


def load_backbone(checkpoint: Checkpoint, backend: Backend) -> Backbone:
    """Return the encoder of `checkpoint`, as the `Backbone` subclass for its `model_type`."""
    return checkpoint.backbone_class(checkpoint, backend)


@contextmanager
def _translate_read_errors(path: Path | None) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path}: not loaded, because the file is corrupt, contains more than weights, or is in the format from "
            "before PyTorch 1.6"
        ) from error
    except (SafetensorError, ValueError, RuntimeError, EOFError) as error:
        raise ModelError(f"{path}: the file is corrupt ({error})") from error
