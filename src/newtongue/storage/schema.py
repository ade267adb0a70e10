"""The schema of `model.json`. The dataclasses' field names, here and in the configs, are its keys.

Format 2 added `experts`, `ngrams`, `history`, `fusion` and the profiles, and format 3 added per-language LoRA. Every
added field has a default. Format 4 moved what belongs to a backbone into `backbones`, to which older states migrate.
Format 5 has the same keys. It added `ClipRecord.raw_text` and the punctuation model in an n-gram's file, which are
read as absent from older directories.

msgspec validates and converts, but the text goes through `json`: all releases have written it with `json.dumps`, which
emits `NaN` and `Infinity`. msgspec's parser rejects those, and its encoder writes them as `null`, which is no float.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from newtongue.errors import ModelError
from newtongue.models.config import SHARED_PART, LanguageConfig, PumaConfig, find_latest_experts
from newtongue.modules.config import ExpertConfig

FORMAT_VERSION = 5
# The key in `samples` of the untranscribed audio that `adapt` stores. It is not a valid language label.
UNTRANSCRIBED_KEY = "(untranscribed)"
# The names that the store generates. It neither opens nor deletes any other.
STORED_NAME_PATTERN = re.compile(r"[0-9a-f]{24}(\.safetensors)?(\.partial)?")
MAX_CURVE_POINTS = 40

# Label → stage → [step, error rate]. The union keeps a step an integer when the file is rewritten.
Curves = dict[str, dict[str, list[list[int | float]]]]


@dataclass(frozen=True)
class HistoryEntry:
    """One `add` or `adapt`, for the report. `scores` holds every language's validation CER after the command."""

    command: str
    labels: list[str]
    scores: dict[str, float]
    curves: Curves

    @classmethod
    def create(
        cls,
        command: str,
        labels: Iterable[str],
        scores: Mapping[str, float],
        points: Iterable[tuple[str, str, int, float]],
    ) -> HistoryEntry:
        """Group `(stage, label, step, error_rate)` points into curves, subsampled so as to keep each last point."""
        curves: Curves = {}
        for stage, label, step, error_rate in points:
            curves.setdefault(label, {}).setdefault(stage, []).append([step, round(error_rate, 4)])
        for stages in curves.values():
            for stage, curve in stages.items():
                stride = 1 + len(curve) // MAX_CURVE_POINTS
                stages[stage] = curve[::-stride][::-1]
        return cls(command, list(labels), dict(scores), curves)


@dataclass(frozen=True)
class BackboneState:
    """A backbone of a model, and what is valid only on that backbone.

    Attributes:
        name: The hub name, or the absolute path of a directory.
        number: Distinguishes this backbone's keys in `ModelState.weights`.
        labels: The languages whose heads read this backbone.
        shared: The config of the PUMA module, if it has one.
        experts: Shared experts and private LoRAs, by part name. The order selects the latest set.
        is_adapted: Whether `adapt` has trained experts for it. They remain when no language uses them.
    """

    name: str
    revision: str | None = None
    number: int = 1
    labels: tuple[str, ...] = ()
    shared: PumaConfig | None = None
    experts: dict[str, ExpertConfig] = field(default_factory=dict)
    is_adapted: bool = False

    @property
    def is_used(self) -> bool:
        return bool(self.labels) or self.is_adapted

    def get_weights_key(self, part_name: str) -> str:
        """Return the key in `ModelState.weights` of one of this backbone's parts."""
        return part_name if self.number == 1 else f"{part_name} (backbone {self.number})"

    def select_parts[Value](self, table: Mapping[str, Value], all_labels: Iterable[str]) -> dict[str, Value]:
        """Return by part name the entries of `table`, which has the keys of `ModelState.weights`, for this backbone.

        Any language of `all_labels` may have a profile on it.
        """
        shared = [SHARED_PART] if self.shared else []
        part_names = (*shared, *self.experts, *self.labels, *map(get_profile_part_name, all_labels))
        return {name: table[key] for name in part_names if (key := self.get_weights_key(name)) in table}

    def retain_languages(self, languages: Mapping[str, LanguageConfig]) -> BackboneState:
        """Return a copy with only those of its labels that are in `languages`, and without unused parts."""
        configs = {label: languages[label] for label in self.labels if label in languages}
        used_experts = {name for config in configs.values() for name in (config.experts, config.base)}
        if self.is_adapted:
            used_experts.add(find_latest_experts(self.experts))
        return replace(
            self,
            labels=tuple(configs),
            shared=None if all(config.head for config in configs.values()) else self.shared,
            experts={name: config for name, config in self.experts.items() if name in used_experts},
        )


@dataclass(frozen=True)
class ModelState:
    """One version of a model, or the view of one backbone that `select_backbone` returns.

    `backbones` ends with the one that was trained on last, which `backbone`, `revision`, `shared` and `experts`
    describe. `weights`, `samples` and `ngrams` map to file names that the store generated: the first from
    `BackboneState.get_weights_key`, and the others from labels.
    """

    backbones: tuple[BackboneState, ...] = ()
    languages: dict[str, LanguageConfig] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)
    samples: dict[str, str] = field(default_factory=dict)
    ngrams: dict[str, str] = field(default_factory=dict)
    history: tuple[HistoryEntry, ...] = ()

    @property
    def latest_backbone(self) -> BackboneState:
        return self.backbones[-1] if self.backbones else BackboneState("")

    @property
    def backbone(self) -> str:
        return self.latest_backbone.name

    @property
    def revision(self) -> str | None:
        return self.latest_backbone.revision

    @property
    def shared(self) -> PumaConfig | None:
        return self.latest_backbone.shared

    @property
    def experts(self) -> dict[str, ExpertConfig]:
        return self.latest_backbone.experts

    @property
    def backbone_names(self) -> dict[str, str]:
        """The name of each language's backbone, in the order of `languages`."""
        names = {label: backbone.name for backbone in self.backbones for label in backbone.labels}
        return {label: names[label] for label in self.languages}

    @property
    def file_names(self) -> set[str]:
        return {*self.weights.values(), *self.samples.values(), *self.ngrams.values()}

    def get_backbone(self, name: str) -> BackboneState:
        """Return the state of the backbone `name`, or an empty one with a free number if nothing is trained on it."""
        used = {backbone.name: backbone for backbone in self.backbones if backbone.is_used}
        numbers = {backbone.number for backbone in used.values()}
        return used.get(name) or BackboneState(name, number=next(n for n in count(1) if n not in numbers))

    def select_backbone(self, name: str) -> ModelState:
        """Return a model of only the backbone `name` and its languages, whose `weights` are keyed by part name."""
        backbone = self.get_backbone(name)
        return replace(
            self,
            backbones=(replace(backbone, number=1),),
            languages={label: self.languages[label] for label in backbone.labels},
            weights=backbone.select_parts(self.weights, self.languages),
        )

    def merge_backbone(self, backbone: BackboneState, languages: Mapping[str, LanguageConfig]) -> ModelState:
        """Return a copy in which `backbone`, an updated `get_backbone`, is the latest and has `languages`."""
        others = (other for other in self.backbones if other.is_used and other.name != backbone.name)
        backbones = (*others, replace(backbone, labels=tuple(languages)))
        return replace(self, backbones=backbones, languages={**self.languages, **languages})

    def drop_languages(self, labels: Collection[str]) -> ModelState:
        """Return a copy without `labels`, unused parts and unused backbones. An empty model keeps its latest one."""
        languages = {label: language for label, language in self.languages.items() if label not in labels}
        backbones = tuple(backbone.retain_languages(languages) for backbone in self.backbones)
        used_backbones = tuple(backbone for backbone in backbones if backbone.is_used)
        used_keys = {*languages, UNTRANSCRIBED_KEY}
        return replace(
            self,
            backbones=used_backbones or backbones[-1:],
            languages=languages,
            weights={
                backbone.get_weights_key(part_name): file_name
                for backbone in used_backbones
                for part_name, file_name in backbone.select_parts(self.weights, languages).items()
            },
            samples={key: name for key, name in self.samples.items() if key in used_keys},
            ngrams={key: name for key, name in self.ngrams.items() if key in used_keys},
        )


@dataclass(frozen=True)
class Manifest:
    """`states` holds the current state, then the state before the last change, if any."""

    format: int
    states: list[ModelState]


def get_profile_part_name(label: str) -> str:
    """Return the part name of a language's identification profile."""
    return f"({label} profile)"


def encode_manifest(states: Sequence[ModelState], path: Path) -> bytes:
    """Return the contents of the `model.json` at `path`, in the latest format."""
    # `enc_hook` converts NumPy's floats.
    document = msgspec.to_builtins(Manifest(FORMAT_VERSION, list(states)), enc_hook=float)
    data = json.dumps(document, ensure_ascii=False, indent=1).encode()
    # Dataclasses do not check their fields' types, and an unreadable manifest must never replace a valid one.
    decode_manifest(data, path)
    return data


def decode_manifest(data: bytes, path: Path) -> list[ModelState]:
    """Return `Manifest.states`, or raise a `ModelError` that names `path`."""
    try:
        document = json.loads(data)
        if document["format"] > FORMAT_VERSION:
            raise ModelError(
                f"{path.parent}: written in format {document['format']} by a newer newtongue; upgrade to open it"
            )
        if not document["states"] or not all("languages" in state for state in document["states"]):
            raise ValueError("no model state")
        if document["format"] < 4:
            document["states"] = list(map(_migrate_single_backbone, document["states"]))
        _add_orthography_versions(document)
        # Not strict, because options such as `keep_case=1` are stored as the Python API received them.
        manifest = msgspec.convert(document, Manifest, strict=False)
        _reject_unknown_keys(document, msgspec.to_builtins(manifest))
        for state in manifest.states:
            if sorted(label for backbone in state.backbones for label in backbone.labels) != sorted(state.languages):
                raise ValueError("each language must be in the labels of exactly one backbone")
            if invalid_names := [name for name in state.file_names if not STORED_NAME_PATTERN.fullmatch(name)]:
                raise ValueError(f"invalid file name {invalid_names[0]!r}")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{path}: damaged, or not a newtongue model ({error!r})") from error
    return manifest.states


def _migrate_single_backbone(state: dict[str, Any]) -> dict[str, Any]:
    """Convert a state of formats 1 to 3, which has the keys of its one backbone at the top level."""
    backbone: dict[str, Any] = {key: state.pop(key) for key in ("revision", "shared", "experts") if key in state}
    backbone |= {
        "name": state.pop("backbone"),
        "labels": list(state["languages"]),
        "is_adapted": UNTRANSCRIBED_KEY in state.get("samples", ()),
    }
    return {"backbones": [backbone] if backbone["name"] else [], **state}


def _add_orthography_versions(document: Any) -> None:
    """A language that is stored without a version was trained with the first rule. The default is the latest."""
    for state in document["states"]:
        for language in state["languages"].values():
            language["orthography"] = {"version": 1, **language.get("orthography", {})}


def _reject_unknown_keys(stored: Any, parsed: Any) -> None:
    """msgspec ignores them, so a corrupted `weights` key would read as empty and the files would later be deleted."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            if key not in parsed:
                raise ValueError(f"unknown key {key!r}")
            _reject_unknown_keys(value, parsed[key])
    elif isinstance(stored, list):
        for stored_item, parsed_item in zip(stored, parsed, strict=True):
            _reject_unknown_keys(stored_item, parsed_item)
