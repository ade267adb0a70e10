"""The options of `add`, `adapt` and `serve`, with their defaults. It imports nothing heavy, so `--help` is quick."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike

from newtongue.arguments import validate_fields
from newtongue.errors import DataError

DEFAULT_BACKBONE = "openai/whisper-small"
METHODS = ("auto", "head", "lora", "adapter", "puma", "lamer", "puma+lamer")
EXPORT_FORMATS = ("folder", "onnx", "arpa")
PRECISIONS = ("auto", "int8", "bf16", "float32")
PUMA_SIZES = ("auto", "small", "large", "paper")
RECIPES = ("default", "paper")
UNIT_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
DEFAULT_EXPERTS, DEFAULT_RANK, DEFAULT_TOP = (2, 4, 6, 8), 12, 2
SEARCH_THRESHOLD = 0.5
# The sample rates of audio that has no header, in Hz.
MIN_RATE, MAX_RATE = 4000, 768_000
MAX_COUNTS = {"experts": 64, "rank": 256, "units": 10_000, "batch_size": 4096}

Paths = str | PathLike[str] | Sequence[str | PathLike[str]]


@dataclass(frozen=True)
class Hyperparameters:
    """Training settings that are not options. Tests scale them down to their tiny networks.

    Attributes:
        batch_frames: The largest batch on cached features. A short run may use a smaller one.
        backbone_batch_frames: The batch of a stage that runs the backbone.
        batch_divisors: The factors by which a time limit may reduce `batch_frames`.
        babble_ramp_steps: The steps over which babble noise grows to full strength.
        max_epochs: More passes only overfit, so a stage with spare time ends early, though not before
            `min_step_limit` steps.
        min_averaging_steps: A head that trains from scratch for this long ends with its weights' moving average.
        last_weights_margin: Validation is noisy, so a stage's annealed last weights are kept unless their CER is
            higher than the best by this factor.
        cer_tolerance: How far an earlier language's CER may exceed its best.
        max_cer: A new language with a higher validation CER has not been learned.
        max_cache_bytes: About 80 hours with the default backbone. What does not fit is recomputed at each use.
        default_seconds: The time limit of an `add` that has no limit, and would take longer.
        replay_seconds: The training audio that the model stores per language.
    """

    batch_frames: int = 2000
    backbone_batch_frames: int = 1000
    batch_divisors: tuple[int, ...] = (1, 2, 4)
    head_width: int = 256
    babble_ramp_steps: int = 200
    max_epochs: int = 30
    min_step_limit: int = 500
    min_averaging_steps: int = 300
    last_weights_margin: float = 1.03
    cer_tolerance: float = 0.005
    max_cer: float = 0.7
    max_cache_bytes: int = 32 * 2**30
    default_seconds: float = 1800
    replay_seconds: float = 3600
    checkpoint_interval_seconds: float = 20


@validate_fields
@dataclass(frozen=True)
class RunOptions:
    """The options that `add` and `adapt` share.

    `experts` lists expert counts for equal parts of the layers in use. For it, `rank` and `top`, `None` selects the
    value of the model's experts, or the default if it has none. For `learning_rate` and `batch_size`, it selects the
    recipe's.
    """

    backbone: str | PathLike[str] | None = None
    time: float | str | None = None
    steps: int | None = None
    seed: int = 0
    layer: int | None = None
    channel: int | None = None
    restart: bool = False
    cache: str | PathLike[str] | None = None
    experts: int | str | Sequence[int] | None = None
    rank: int | None = None
    top: int | None = None
    balance: float = 0.001
    recipe: str = "default"
    learning_rate: float | None = None
    batch_size: int | None = None
    guard: bool = True

    def __post_init__(self) -> None:
        _check_choice("recipe", self.recipe, RECIPES)
        for name in ("steps", "layer", "channel", "rank", "top", "units", "teacher_layer", "batch_size"):
            if (count := getattr(self, name, None)) is not None:
                _check_count(name, count)
        for count in self.allocation:
            _check_count("experts", count)
        if not 0 <= self.balance < math.inf:
            raise DataError("--balance must be zero or more")
        if self.seconds is not None and not 0 < self.seconds < math.inf:
            raise DataError("--time must be more than zero")
        if self.learning_rate is not None and not 0 < self.learning_rate < 1:
            raise DataError("--learning-rate must be more than 0 and less than 1")

    @property
    def uses_paper_recipe(self) -> bool:
        return self.recipe == "paper"

    @property
    def is_guarded(self) -> bool:
        return self.guard

    @property
    def allocation(self) -> tuple[int, ...]:
        if self.experts is None:
            return DEFAULT_EXPERTS
        counts = self.experts if isinstance(self.experts, list | tuple) else str(self.experts).replace(",", " ").split()
        if not counts or not all(str(count).isdecimal() for count in counts):
            raise DataError(f"--experts {self.experts!r}: write comma-separated numbers, such as 2,4,6,8")
        return tuple(map(int, counts))

    @property
    def overrides_experts(self) -> bool:
        return (self.experts, self.rank, self.top) != (None, None, None)

    @property
    def seconds(self) -> float | None:
        return parse_duration(self.time) if isinstance(self.time, str) else self.time


@validate_fields
@dataclass(frozen=True)
class AddOptions(RunOptions):
    """See docs/teaching.md, docs/puma.md and docs/lamer.md. Each method checks the options that depend on it."""

    method: str = "auto"
    text: Paths | Mapping[str, Paths] = ()
    validation: Paths | Mapping[str, Paths] = ()
    tier: str | Sequence[str] = ()
    letters: str | Sequence[str] = ()
    keep_case: bool = False
    keep_markup: bool = False
    checked: bool = False
    replace: bool = False
    more: bool = False
    size: str = "auto"
    freeze: bool = False
    token: bool = True
    replay: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_choice("method", self.method, METHODS)
        _check_choice("size", self.size, PUMA_SIZES)
        changes_language = self.method != AddOptions.method or self.layer or self.letters or self.keep_case
        if self.more and (changes_language or self.keep_markup or self.replace):
            raise DataError("--more keeps the language's method, layer and spelling; to change them, use --replace")
        if self.more and self.validation:
            raise DataError("--more keeps the language's validation clips; to change them, use --replace")

    @property
    def is_guarded(self) -> bool:
        """PUMA's recipe has no guard, and no stage whose weights a guard could fall back to."""
        return self.guard and not self.uses_paper_recipe

    @property
    def uses_paper_architecture(self) -> bool:
        """Whether the head is linear, and by default on the last layer."""
        return self.size == "paper" or (self.size == AddOptions.size and self.uses_paper_recipe)

    @property
    def declared_letters(self) -> tuple[str, ...]:
        """`letters` as a tuple. A string is split at spaces and commas, but a comma by itself is a letter."""
        if not isinstance(self.letters, str):
            return tuple(self.letters)
        groups = ([item] if item == "," else item.split(",") for item in self.letters.split())
        return tuple(letter for group in groups for letter in group if letter)


@validate_fields
@dataclass(frozen=True)
class AdaptOptions(RunOptions):
    """See docs/lamer.md. With `replay=False`, not even the model's own recordings are replayed."""

    replay: Paths | bool = ()
    teacher: str | PathLike[str] | None = None
    teacher_layer: int | None = None
    units: int = 500


@validate_fields
@dataclass(frozen=True)
class ServeOptions:
    """See docs/serving.md. `upload_limit` is in megabytes."""

    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = None
    allow_origin: str | Sequence[str] = ()
    upload_limit: float = 2000
    queue: int = 32
    desk: str | PathLike[str] | None = None
    backbone: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.port < 2**16 or not 0 < self.upload_limit < math.inf:
            raise DataError("--port must be from 0 to 65535, and --upload-limit more than zero")
        _check_count("queue", self.queue)


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as `90`, `90s`, `1,5 min` or `1h30m`."""
    normalized = text.lower().replace(" ", "").replace(",", ".")
    pattern = r"(\d+(?:\.\d+)?)(h|min|m|sec|s|$)"
    if not re.fullmatch(f"(?:{pattern})+", normalized):
        raise DataError(f"{text!r} is not a length of time; write 90s, 10m or 1h30m")
    terms = re.findall(pattern, normalized)
    if len(terms) > 1 and not terms[-1][1]:
        raise DataError(f"{text!r} needs a unit at its end, as in 1h30m")
    return sum(float(number) * UNIT_SECONDS[unit] for number, unit in terms)


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise DataError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def _check_count(name: str, count: int) -> None:
    if not 1 <= count <= MAX_COUNTS.get(name, math.inf):
        allowed = f"from 1 to {MAX_COUNTS[name]:,}" if name in MAX_COUNTS else "1 or more"
        raise DataError(f"--{name.replace('_', '-')} must be {allowed}")
