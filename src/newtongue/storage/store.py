"""The model directory. No other module depends on its layout, which docs/model-folder.md describes.

Weights and samples are immutable: each is written once, under a new name. `model.json` lists the names in use, so
replacing that file commits a change atomically, and a crash at any point leaves a consistent model.
"""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from newtongue.errors import ModelError
from newtongue.filesystem import write_atomically
from newtongue.storage.documents import DocumentStore
from newtongue.storage.schema import STORED_NAME_PATTERN, ModelState, decode_manifest, encode_manifest
from newtongue.storage.search_index import delete_stale_indexes, get_cache_directory

# A search of indexed recordings reads only the manifest, and must not wait for PyTorch to be imported.
if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

MANIFEST_NAME = "model.json"
CHECKPOINT_NAME = "state.safetensors"
BACKBONE_LISTING_NAME = "files.json"
COPIED_BACKBONE_PATTERN = re.compile(r"\./backbones/([0-9]+)")

type Weights = dict[str, Tensor]


class ModelStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._manifest_path = directory / MANIFEST_NAME
        self._lock_path = directory / ".lock"
        self._weights_dir = directory / "weights"
        self._private_dir = directory / "private"
        self._samples_dir = self._private_dir / "samples"
        self._ngrams_dir = self._private_dir / "ngrams"
        self._work_dir = self._private_dir / "work"
        self._caches_path = self._private_dir / "caches.json"
        self.documents_directory = self._private_dir / "desk"
        self.search_directory = self._private_dir / "search"

    @classmethod
    def from_hub(cls, name: str) -> ModelStore | None:
        """Return the exported model `name` from the hub, downloading it on first use, or `None` if there is none."""
        from newtongue.backbones.hub import Repository

        repository = Repository(name)
        if (
            repository.directory
            or repository.get_file("config.json")
            or not (manifest := repository.get_file(MANIFEST_NAME))
        ):
            return None
        store, repository.revision = cls(manifest.parent), manifest.parent.name
        state = store.read_state()
        for file_name in (*state.weights.values(), *state.ngrams.values()):
            repository.get_file(f"{store._weights_dir.name}/{file_name}.safetensors")
        for backbone in state.backbones:
            if (relative_name := store._make_relative(backbone.name)) != backbone.name:
                prefix = relative_name.removeprefix("./")
                listing_path = repository.get_file(f"{prefix}/{BACKBONE_LISTING_NAME}")
                for file_name in json.loads(listing_path.read_bytes()) if listing_path else ():
                    repository.get_file(f"{prefix}/{file_name}")
        return store

    def exists(self) -> bool:
        return self._manifest_path.is_file()

    def is_initialized(self) -> bool:
        """Return whether this is a model directory, even if its first `add` has not finished."""
        return self.exists() or self._work_dir.is_dir() or self.documents_directory.is_dir()

    def get_version(self) -> object:
        """Return a value that changes with every commit, or `None` if there is no model."""
        if not self.exists():
            return None
        stat = self._manifest_path.stat()
        return stat.st_ino, stat.st_mtime_ns

    def read_state(self) -> ModelState:
        return self.read_states()[0]

    def load_weights(self, state: ModelState) -> dict[str, Weights]:
        """Return the tensors of every part, by part name."""
        return {part: _read_tensors(self._weights_dir / f"{name}.safetensors") for part, name in state.weights.items()}

    def load_ngram(self, state: ModelState, label: str) -> Weights | None:
        """Return a language's n-gram tensors, or `None` if they are missing.

        An n-gram reveals its training text, so it is in `private/`, or in `weights/` after `export --ngram`.
        """
        file_name = f"{state.ngrams.get(label)}.safetensors"
        paths = (self._ngrams_dir / file_name, self._weights_dir / file_name)
        return next((_read_tensors(path) for path in paths if os.access(path, os.R_OK)), None)

    def get_replay_directory(self, state: ModelState, label: str) -> Path:
        """Return the directory of a language's replay set. The user may have deleted it."""
        return self._samples_dir / state.samples[label]

    def get_documents_directory(self) -> Path:
        """Return the private directory of the recordings and corrections in the server's editor, creating it."""
        return self._create_private_directory(self.documents_directory)

    def get_search_directory(self) -> Path:
        """Return the private directory of the search indexes, creating it."""
        return self._create_private_directory(self.search_directory)

    def list_checkpoints(self) -> set[tuple[Path, int]]:
        """Return the path and modification time of each checkpoint from which an interrupted run can resume."""
        return {(path, path.stat().st_mtime_ns) for path in self._work_dir.glob(f"*/{CHECKPOINT_NAME}")}

    def list_workspaces(self) -> list[Path]:
        return list(self._work_dir.glob("*/"))

    def get_workspace(self, name: str) -> Path:
        """Return the directory of `create_workspace`, which exists only during a run or after an interrupted one."""
        return self._work_dir / name

    def create_workspace(self, name: str) -> Path:
        """Return a private directory for a run's feature cache and checkpoints, and delete those of other runs."""
        workspace = self._create_private_directory(self.get_workspace(name))
        self._clear_leftovers(workspace)
        return workspace

    def register_cache_directory(self, directory: Path) -> None:
        """Record a feature cache outside the model, so that `erase` can empty it."""
        directories = sorted({*map(str, self.list_cache_directories()), str(directory.absolute())})
        self._create_private_directory(self._private_dir)
        write_atomically(self._caches_path, json.dumps(directories).encode())

    def list_cache_directories(self) -> list[Path]:
        return list(map(Path, json.loads(self._caches_path.read_bytes()))) if self._caches_path.is_file() else []

    @contextmanager
    def lock_for_writing(self, clears_leftovers: bool = True) -> Iterator[None]:
        """Exclude other writers, and delete what interrupted runs left if the block succeeds.

        The operating system releases the lock if the process dies.
        """
        if self.directory.exists() and not self.is_initialized() and not self._is_empty():
            raise ModelError(f"{self.directory}: exists and is not a newtongue model; choose a new or empty directory")
        is_new_directory = not self.directory.exists()
        self.directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._lock_path, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise ModelError(f"{self.directory}: locked by another process; wait for that process to finish") from None
        try:
            yield
            if clears_leftovers:
                self._clear_leftovers()
        finally:
            with suppress(OSError):
                self._work_dir.rmdir()
            is_unused = not self.is_initialized()
            if is_unused:
                shutil.rmtree(self._private_dir, ignore_errors=True)
            lock.release()
            if is_unused and is_new_directory:
                with suppress(OSError):
                    self._lock_path.unlink(missing_ok=True)
                    self.directory.rmdir()

    def commit(
        self,
        state: ModelState,
        parts: Mapping[str, Weights],
        samples: Mapping[str, Path],
        ngrams: Mapping[str, Weights] | None = None,
        allows_undo: bool = True,
    ) -> None:
        """Make `state` current, with `parts` and `ngrams` written and the directories in `samples` moved in."""
        weight_names = {part: _write_tensors(self._weights_dir, tensors) for part, tensors in parts.items()}
        ngram_names = {label: _write_tensors(self._ngrams_dir, tensors) for label, tensors in (ngrams or {}).items()}
        sample_names = {label: _hash_bytes(os.urandom(16)) for label in samples}
        for label, directory in samples.items():
            self._samples_dir.mkdir(exist_ok=True)
            directory.rename(self._samples_dir / sample_names[label])
        state = replace(
            state,
            weights=state.weights | weight_names,
            samples=state.samples | sample_names,
            ngrams=state.ngrams | ngram_names,
        )
        self._write_states(state.drop_languages(()), *([self.read_state()] if allows_undo else []))

    def get_backbone_directory(self, number: int) -> Path:
        """Return where an export holds its copy of a local backbone. The manifest names it by a relative path."""
        return self.directory.resolve() / "backbones" / str(number)

    def publish(self, state: ModelState, target: ModelStore, include_ngrams: bool) -> None:
        """Write `state` to the empty store `target`. Of `private/`, only n-grams are copied, if `include_ngrams`."""
        ngram_names = {
            label: _write_tensors(target._weights_dir, tensors)
            for label in state.ngrams
            if include_ngrams and (tensors := self.load_ngram(state, label))
        }
        for weights in self.load_weights(state).values():
            _write_tensors(target._weights_dir, weights)
        for directory in target.directory.glob("backbones/*/"):
            # A hub repository's files can be fetched, also from the cache, only by name.
            (directory / BACKBONE_LISTING_NAME).write_text(
                json.dumps(sorted(path.name for path in directory.iterdir()))
            )
        target._write_states(replace(state, ngrams=ngram_names))

    def undo(self) -> None:
        """Swap the current and previous states, so that a second `undo` reverts the first."""
        current, *previous = self.read_states()
        if not previous:
            raise ModelError(f"{self.directory}: there is no change to undo")
        self._write_states(previous[0], current)

    def read_states(self) -> list[ModelState]:
        """Return the current state, then the state before the last change, if any."""
        if not self.exists():
            return [ModelState()]
        states = decode_manifest(self._manifest_path.read_bytes(), self._manifest_path)
        return [_rename_backbones(state, self._make_absolute) for state in states]

    def _make_absolute(self, backbone_name: str) -> str:
        match = COPIED_BACKBONE_PATTERN.fullmatch(backbone_name)
        return str(self.get_backbone_directory(int(match[1]))) if match else backbone_name

    def _make_relative(self, backbone_name: str) -> str:
        relative_name = f"./backbones/{Path(str(backbone_name)).name}"
        return relative_name if self._make_absolute(relative_name) == backbone_name else backbone_name

    def _write_states(self, *states: ModelState) -> None:
        """Replace the manifest, then delete the stored files that `states` do not refer to."""
        stored_states = [_rename_backbones(state, self._make_relative) for state in states]
        write_atomically(self._manifest_path, encode_manifest(stored_states, self._manifest_path))
        self.delete_unused_files()

    def delete_unused_files(self) -> None:
        """Delete the stored files that no state refers to. The caller must hold the lock."""
        delete_stale_indexes([self.search_directory, get_cache_directory(self.directory)], self.read_state())
        used_names = {name for state in self.read_states() for name in state.file_names}
        for path in (*self._weights_dir.glob("*"), *self._samples_dir.glob("*"), *self._ngrams_dir.glob("*")):
            if STORED_NAME_PATTERN.fullmatch(path.name) and path.stem not in used_names:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()

    def _clear_leftovers(self, active_workspace: Path | None = None) -> None:
        for workspace in self.list_workspaces():
            if workspace != active_workspace:
                if (workspace / CHECKPOINT_NAME).exists():
                    logger.info("discarding the checkpoint of an interrupted run of another command")
                shutil.rmtree(workspace)
        DocumentStore(self.documents_directory).clear_leftovers()

    def _create_private_directory(self, directory: Path) -> Path:
        # On Windows, where `chmod` protects nothing, this mode gives a new directory a private access control list.
        self._private_dir.mkdir(0o700, parents=True, exist_ok=True)
        self._private_dir.chmod(0o700)
        directory.mkdir(parents=True, exist_ok=True)
        (self._private_dir / ".gitignore").write_text("*\n")
        return directory

    def _is_empty(self) -> bool:
        """Ignores the lock file and an empty `private/`, which a run that is killed at startup leaves behind."""
        return self.directory.is_dir() and all(
            path.name in (".lock", ".DS_Store") or (path == self._private_dir and not any(path.iterdir()))
            for path in self.directory.iterdir()
        )


def _rename_backbones(state: ModelState, rename: Callable[[str], str]) -> ModelState:
    return replace(
        state, backbones=tuple(replace(backbone, name=rename(backbone.name)) for backbone in state.backbones)
    )


def _read_tensors(path: Path) -> Weights:
    """Return the tensors in `path`, after verifying that its name is the hash of its contents."""
    import safetensors.torch

    if not path.is_file() or _hash_bytes(data := path.read_bytes()) != path.stem:
        raise ModelError(f"{path}: missing or damaged; copy the whole model directory again")
    return safetensors.torch.load(data)


def _write_tensors(directory: Path, tensors: Weights) -> str:
    """Write `tensors` to a file named by the hash of its contents, and return the hash."""
    import safetensors.torch

    data = safetensors.torch.save({key: value.cpu().contiguous() for key, value in tensors.items()})
    name = _hash_bytes(data)
    directory.mkdir(exist_ok=True)
    write_atomically(directory / f"{name}.safetensors", data)
    return name


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
