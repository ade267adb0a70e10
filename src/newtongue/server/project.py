"""A served model with its documents. The model may be a directory that has no language yet."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from newtongue.api import Model
from newtongue.config import ServeOptions
from newtongue.filesystem import expand_path
from newtongue.storage import ModelState, ModelStore
from newtongue.storage.documents import DocumentStore
from newtongue.storage.scratch import ScratchDirectory

# For a checkpoint or a hub model, which has no private directory.
FALLBACK_DOCUMENTS_DIRECTORY = "newtongue-desk"


class Project:
    """`store` is `None` for a checkpoint or a hub model, which cannot be trained."""

    def __init__(self, model: Model, options: ServeOptions) -> None:
        self.model, self.options = model, options
        store = ModelStore(expand_path(model.name).absolute())
        self.store = store if store.is_initialized() or _is_new_directory(store.directory) else None
        self._cached_state: tuple[object, ModelState] = None, ModelState()
        if not self.store:
            # A name that is no model must fail before any directory is created.
            model.info()
        directory = options.desk or (
            self.store.get_documents_directory() if self.store else FALLBACK_DOCUMENTS_DIRECTORY
        )
        self.documents = DocumentStore(expand_path(directory).absolute())
        if self.store and options.desk:
            # With --desk, the model directory may be read-only.
            with suppress(OSError):
                DocumentStore(self.store.get_documents_directory()).link_directory(self.documents.directory)
        self.documents.clear_leftovers()
        self.scratch = ScratchDirectory(self.documents.directory)

    def read_state(self) -> ModelState:
        """Return the model directory's current state, and let `model` see any change to it."""
        if self.store and (version := self.store.get_version()) != self._cached_state[0]:
            self._cached_state = version, self.store.read_state()
            self.model.refresh()
        return self._cached_state[1]

    def get_alphabets(self) -> dict[str, tuple[str, ...]]:
        """Return the letters of each language that the model can transcribe."""
        if not self.store:
            return self._fixed_alphabets
        return {label: config.letters[1:] for label, config in self.read_state().languages.items()}

    def can_transcribe(self, language: str) -> bool:
        """An empty `language` stands for whichever of the model's languages is identified."""
        alphabets = self.get_alphabets()
        return language in alphabets if language else bool(alphabets)

    @cached_property
    def _fixed_alphabets(self) -> dict[str, tuple[str, ...]]:
        return {label: info.alphabet for label, info in self.model.info().languages.items()}


def _is_new_directory(path: Path) -> bool:
    """A missing path whose parent is missing too, such as `organization/model`, is a hub name."""
    if path.is_dir():
        return all(child.name.startswith(".") for child in path.iterdir())
    return not path.exists() and path.parent.is_dir()
