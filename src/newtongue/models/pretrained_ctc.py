"""A pretrained CTC checkpoint, used for inference without training."""

import re
from functools import cached_property
from typing import Any

from newtongue.backbones import Backbone, Checkpoint, load_backbone
from newtongue.backends import Backend
from newtongue.errors import ModelError
from newtongue.models.base import BoundCtcModel, CtcModel
from newtongue.modules.linear import FrozenLinear
from newtongue.modules.packing import PackedBatch
from newtongue.text.vocabulary import BLANK_TOKEN, Vocabulary

SPECIAL_TOKEN_PATTERN = re.compile(r"<.+>|\[[A-Z]+\]")


class PretrainedCtcModel:
    """`languages` lists the per-language vocabularies of an MMS checkpoint, and is empty for other checkpoints."""

    def __init__(self, name: str, backend: Backend) -> None:
        self.checkpoint, self.backend = Checkpoint(name), backend
        if not self.checkpoint.has_ctc_weights:
            raise ModelError(
                f"{name}: the checkpoint has no CTC output layer, so it cannot transcribe without training; "
                f"train one with `newtongue add MODEL LANG=DATA --backbone {name}`"
            )
        self._vocabulary_json = self.checkpoint.read_json("vocab.json") or _read_tokenizer_vocabulary(self.checkpoint)
        self.languages = [label for label, entry in self._vocabulary_json.items() if isinstance(entry, dict)]

    @cached_property
    def backbone(self) -> Backbone:
        return load_backbone(self.checkpoint, self.backend)

    def bind_language(self, label: str) -> CtcModel:
        """Load the adapters, output layer and vocabulary for `label`, which is ignored if `languages` is empty."""
        checkpoint, backbone = self.checkpoint, self.backbone
        loaders, token_ids = checkpoint.tensor_loaders, self._vocabulary_json
        if self.languages:
            token_ids = token_ids[label]
            if path := checkpoint.get_first_file([f"adapter.{label}.safetensors", f"adapter.{label}.bin"]):
                loaders = checkpoint.open_tensor_file(path)
                backbone = backbone.with_pretrained_adapters(loaders)
            elif len(self.languages) > 1:
                raise ModelError(f"{checkpoint.name}: there is no adapter.{label}.safetensors")
        output_layer = FrozenLinear(loaders["lm_head.weight"](), loaders["lm_head.bias"](), self.backend)

        def compute_logits(batch: PackedBatch) -> PackedBatch:
            return backbone.apply_ctc_adapter(backbone.forward(batch, backbone.num_layers)).map_frames(output_layer)

        return BoundCtcModel(backbone, self._create_vocabulary(token_ids, output_layer.out_features), compute_logits)

    def count_parameters(self) -> int:
        output_size = sum(tensor.numel() for tensor in self.checkpoint.load_affine("lm_head"))
        return self.backbone.count_parameters(self.backbone.num_layers) + output_size

    def _create_vocabulary(self, token_ids: dict[str, int], vocabulary_size: int) -> Vocabulary:
        tokenizer_config = self.checkpoint.read_json("tokenizer_config.json")

        def get_special_token(key: str, default: str) -> str:
            token = tokenizer_config.get(key) or default
            return str(token["content"] if isinstance(token, dict) else token)

        delimiters = {" ", "▁"} & token_ids.keys() or {get_special_token("word_delimiter_token", "|")}
        tokens = [BLANK_TOKEN] * vocabulary_size
        for token, token_id in token_ids.items():
            if token_id < vocabulary_size and not SPECIAL_TOKEN_PATTERN.fullmatch(token):
                text = token.lower() if tokenizer_config.get("do_lower_case") else token
                tokens[token_id] = " " if token in delimiters else text
        config = self.checkpoint.config
        blank_id = config.get("blank_token_id", config.get("pad_token_id")) or 0
        if self.languages:
            # The blank's id varies between the vocabularies, and config.json has the id for only one of them.
            pad_tokens = (get_special_token("pad_token", "<pad>"), "[PAD]")
            blank_id = next((token_ids[token] for token in pad_tokens if token in token_ids), 0)
        else:
            tokens[blank_id] = BLANK_TOKEN
        return Vocabulary(tuple(tokens), blank_id)


def _read_tokenizer_vocabulary(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return token ids from tokenizer.json (Omnilingual), which has a mapping or a list of `(token, score)`."""
    entries = checkpoint.read_json("tokenizer.json").get("model", {}).get("vocab")
    if not entries:
        raise ModelError(f"{checkpoint.name}: the checkpoint has no vocabulary in vocab.json or tokenizer.json")
    return entries if isinstance(entries, dict) else {token: index for index, (token, _) in enumerate(entries)}
