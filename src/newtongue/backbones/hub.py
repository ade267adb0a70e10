"""File access by name, in a local directory or a Hugging Face Hub repository."""

import logging
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from newtongue.errors import ModelError, WriteError
from newtongue.filesystem import expand_path, translate_write_errors

logger = logging.getLogger(__name__)

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# The hub's HTTP client overflows on timeouts of several weeks.
MAX_TIMEOUT_SECONDS = 3600
WEIGHT_SUFFIXES = (".safetensors", ".bin")
HUB_NAME_PATTERN = re.compile(r"(?!.*(--|\.\.))\w([\w.-]*\w)?/\w([\w.-]*\w)?", re.ASCII)


class Repository:
    """`revision` is a hub commit hash. `None` selects the cached revision, or the latest if none is cached."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.download_seconds = 0.0
        self.name, self.revision = self.resolve_name(name), revision
        self.directory = Path(self.name) if Path(self.name).is_dir() else None
        if not self.directory and not HUB_NAME_PATTERN.fullmatch(name):
            raise ModelError(f"{name}: no such directory, and not a hub name such as openai/whisper-small")
        if not self.directory and not revision:
            self.revision = _find_cached_revision(name)

    @staticmethod
    def resolve_name(name: str) -> str:
        """Return the absolute path if `name` is a directory, and `name` unchanged otherwise."""
        path = expand_path(name)
        return str(path.resolve()) if path.is_dir() else name

    def get_file(self, filename: str) -> Path | None:
        """Return the local path of `filename`, downloaded if necessary, or `None` if there is no such file."""
        if self.directory:
            return self.directory / filename if (self.directory / filename).is_file() else None
        cached = self._look_up_cache(filename)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        listing = self._read_cached_listing()
        if listing is not None and filename not in listing:
            return None
        try:
            return self._download_file(filename)
        except ModelError:
            # Older releases of `snapshot_download` record neither a listing nor the files that do not exist.
            if listing is not None or not self._has_cached_weights():
                raise
            logger.warning("%s: %s is neither cached nor available, so it is assumed not to exist", self.name, filename)
            return None

    def get_first_file(self, filenames: Sequence[str]) -> Path | None:
        """Return the first of the equivalent `filenames` that exists, preferring one that needs no download."""
        if not self.directory:
            filenames = sorted(filenames, key=lambda filename: not isinstance(self._look_up_cache(filename), str))
        return next(filter(None, map(self.get_file, filenames)), None)

    def _look_up_cache(self, filename: str) -> object:
        """Return the cached path as a string, another object if the file is known not to exist, or else `None`."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, filename, revision=self.revision)

    def _read_cached_listing(self) -> set[str] | None:
        """Return the names of all the repository's files, if `snapshot_download` has recorded them."""
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            return {file.path for file in get_cached_repo_tree(self.name, revision=self.revision)}
        except errors.CachedRepoTreeNotFoundError:
            return None

    def _has_cached_weights(self) -> bool:
        snapshot = _get_cache_directory(self.name) / "snapshots" / (self.revision or "")
        return bool(self.revision) and any(path.suffix in WEIGHT_SUFFIXES for path in snapshot.rglob("*"))

    def _download_file(self, filename: str) -> Path | None:
        from huggingface_hub import constants, errors, hf_hub_download

        # These constants come from environment variables, and take precedence over any timeout argument.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
        constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
        start_time = time.monotonic()
        try:
            with translate_write_errors(constants.HF_HUB_CACHE):
                return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except WriteError:
            raise
        except errors.GatedRepoError as error:
            raise ModelError(
                f"{self.name}: the repository is gated; request access at https://huggingface.co/{self.name}, "
                "then log in with `hf auth login` or set HF_TOKEN"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise ModelError(
                f"{self.name}: no such directory, and no such public repository on huggingface.co; check the name, "
                "or for a private repository log in with `hf auth login` or set HF_TOKEN"
            ) from error
        except Exception as error:  # huggingface_hub propagates the exception types of its HTTP library.
            reason = str(error).partition("\n")[0]
            command = f"hf download {self.name}" + (f" --revision {self.revision}" if self.revision else "")
            raise ModelError(
                f"{self.name}: no such directory, and {filename} could not be downloaded from huggingface.co to "
                f"{constants.HF_HUB_CACHE} ({reason}); to work offline, first run `{command}`"
            ) from error
        finally:
            self.download_seconds += time.monotonic() - start_time


def is_downloaded(name: str, filename: str) -> bool:
    """Return whether `name` is a hub repository whose `filename` is in the local cache."""
    from huggingface_hub import try_to_load_from_cache

    return bool(HUB_NAME_PATTERN.fullmatch(name)) and isinstance(try_to_load_from_cache(name, filename), str)


def _find_cached_revision(name: str) -> str | None:
    """Return the cached commit of the main branch, or else the last commit that was downloaded by hash or tag."""
    directory = _get_cache_directory(name)
    snapshots = sorted(directory.glob("snapshots/*/"), key=lambda snapshot: snapshot.stat().st_mtime)
    if not snapshots:
        return None
    return main.read_text() if (main := directory / "refs" / "main").is_file() else snapshots[-1].name


def _get_cache_directory(name: str) -> Path:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
