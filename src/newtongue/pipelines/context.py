"""One run of `add` or `adapt`: the locked model, and the workspace from which the run can resume."""

import logging
import math
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from newtongue.backbones import Checkpoint
from newtongue.backends import Backend
from newtongue.config import DEFAULT_BACKBONE, Hyperparameters, RunOptions
from newtongue.errors import DataError, ModelError, TimeLimitError, TrainingError
from newtongue.filesystem import expand_path
from newtongue.inference.language_profile import ProfileTable, compute_replay_profile, select_profiles
from newtongue.inference.snapshot import load_ctc_model
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.modules.config import HeadConfig
from newtongue.progress import ProgressCallback, format_duration
from newtongue.storage import ModelState, ModelStore, Weights
from newtongue.storage.replay import load_replay_set
from newtongue.training.budget import TimeBudget
from newtongue.training.checkpoint import CheckpointManager, RunState
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.data.feature_cache import FeatureCache
from newtongue.training.data.loader import FeatureLoader
from newtongue.training.hashing import derive_seed, hash_values
from newtongue.training.planner import TrainingPlan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunRequest:
    """What the caller provides besides the data and the options. `start_time` is on the monotonic clock."""

    store: ModelStore
    backend: Backend
    hyperparameters: Hyperparameters
    start_time: float
    progress: ProgressCallback
    fixed_plan: TrainingPlan | None = None


@dataclass(frozen=True)
class BaseModel:
    """The stored model before the run.

    Attributes:
        state: The view of the run's backbone.
        model: The model of `state`. It is never trained; jobs train clones of it.
        directory_state: The state of all backbones, into which the commit merges the view.
        weights: The tensors of `directory_state`.
    """

    store: ModelStore
    state: ModelState
    model: MultilingualCtcModel
    directory_state: ModelState
    weights: Mapping[str, Weights]

    @cached_property
    def profiles(self) -> ProfileTable:
        """The stored profiles. Format 1 has none, so they are computed from the replay sets of `fast_models`."""
        state = self.directory_state
        profiles = select_profiles(state, self.weights)
        for label, name in state.backbone_names.items():
            if (name, label) in profiles or name not in self.fast_models:
                continue
            if replay_set := load_replay_set(self.store.get_replay_directory(state, label)):
                profiles[name, label] = compute_replay_profile(self.fast_models[name], label, replay_set)
        return profiles

    @cached_property
    def fast_models(self) -> dict[str, MultilingualCtcModel]:
        """By backbone name: `model`, and the model of each other backbone that has languages and is no wider.

        A run may encode audio with these. It never loads a wider backbone, which could use up its time limit.
        """
        models, backbone = {self.state.backbone: self.model}, self.model.backbone
        for name in dict.fromkeys(self.directory_state.backbone_names.values()):
            if name not in models and self.get_hidden_size(name) <= backbone.hidden_size:
                try:
                    models[name] = load_ctc_model(self.directory_state, self.weights, name, backbone.backend)
                except ModelError as error:
                    logger.warning("identification is not checked against the languages on another backbone: %s", error)
        return models

    def get_hidden_size(self, backbone_name: str) -> int:
        """Return a backbone's width without loading it, or 0 for one of format 1, which stored no profiles."""
        if backbone_name == self.state.backbone:
            return self.model.backbone.hidden_size
        profiles = select_profiles(self.directory_state, self.weights)
        return next((profile["mean"].shape[1] for (name, _), profile in profiles.items() if name == backbone_name), 0)

    def load_dataset(self, language: str) -> LanguageDataset | None:
        """Return the replay set of a stored language on any backbone, or `None` if the user has deleted it."""
        state = self.directory_state
        replay_set = load_replay_set(self.store.get_replay_directory(state, language))
        if replay_set is None:
            return None
        return LanguageDataset.from_replay_set(language, replay_set, state.languages[language].orthography)


@dataclass(frozen=True)
class RunContext:
    base: BaseModel
    options: RunOptions
    hyperparameters: Hyperparameters
    budget: TimeBudget
    workspace: Path
    loader: FeatureLoader
    checkpoint: CheckpointManager
    progress: ProgressCallback
    fixed_plan: TrainingPlan | None

    @property
    def head_config(self) -> HeadConfig:
        return HeadConfig(width=self.hyperparameters.head_width)


def load_base_model(
    request: RunRequest, options: RunOptions, removed_languages: Collection[str] = (), continued_language: str = ""
) -> BaseModel:
    """Load one backbone's part of the model, without `removed_languages`. The caller must hold the store's lock.

    The backbone is that of `continued_language`, if the model has that language. Otherwise it is `options.backbone`,
    or else that of the first removed language, the model's latest or the default.
    """
    store = request.store
    stored_state = store.read_state()
    stored_names = stored_state.backbone_names
    name = Checkpoint.resolve_name(str(options.backbone)) if options.backbone else ""
    if own_name := stored_names.get(continued_language):
        if name not in ("", own_name):
            raise ModelError(
                f"{continued_language} is on {own_name}; omit --backbone, or use --replace to move it to {name}"
            )
        name = own_name
    name = name or next((stored_names[label] for label in removed_languages), stored_state.backbone or DEFAULT_BACKBONE)
    state = stored_state.drop_languages(removed_languages)
    weights = store.load_weights(state)
    model = load_ctc_model(state, weights, name, request.backend)
    if options.layer and options.layer > model.backbone.num_layers:
        raise DataError(f"--layer {options.layer}: the backbone has {model.backbone.num_layers} layers")
    view = state.select_backbone(name)
    backbone = replace(view.latest_backbone, revision=model.backbone.checkpoint.revision)
    return BaseModel(store, replace(view, backbones=(backbone,)), model, state, weights)


@contextmanager
def open_run(
    request: RunRequest, base: BaseModel, options: RunOptions, name: object, inputs: object
) -> Iterator[RunContext]:
    """Yield a context whose workspace is selected by `name`, and whose checkpoint is valid for the same `inputs`.

    The workspace is deleted at the end, unless the run was interrupted or can continue with a larger limit.
    """
    backbone, hyperparameters = base.model.backbone, request.hyperparameters
    workspace = base.store.create_workspace(hash_values(name))
    if options.restart:
        shutil.rmtree(workspace)
        workspace.mkdir()
    budget = TimeBudget(options.seconds or math.inf, request.start_time + backbone.checkpoint.download_seconds)
    settings = replace(options, time=None, steps=None, restart=False, cache=None, backbone=None)
    experts = [base.state.weights[part] for part in base.state.experts]
    # The time limit may change, so that a resumed run can be given more.
    state = RunState(
        fingerprint=hash_values(inputs, settings, base.state.revision, experts),
        limits=hash_values(options.steps, budget.is_limited),
    )
    checkpoint = CheckpointManager(workspace / "state.safetensors", state, budget)
    checkpoint.restore()
    if checkpoint.is_resumed:
        logger.info("resuming the run that stopped after %s", format_duration(checkpoint.state.elapsed_seconds))
    cache = FeatureCache(expand_path(options.cache or workspace / "features"), hyperparameters.max_cache_bytes)
    if options.cache:
        base.store.register_cache_directory(cache.directory)
    loader = FeatureLoader(cache, backbone)
    try:
        with torch.random.fork_rng():
            torch.manual_seed(derive_seed(options.seed))
            yield RunContext(
                base,
                options,
                hyperparameters,
                budget,
                workspace,
                loader,
                checkpoint,
                request.progress,
                request.fixed_plan,
            )
    except (DataError, TrainingError) as error:
        if not checkpoint.state.is_rejected and not (checkpoint.is_resumed and isinstance(error, TimeLimitError)):
            shutil.rmtree(workspace)
        raise
    shutil.rmtree(workspace)
