"""Resolution of the audio paths in a manifest."""

import unicodedata
from pathlib import Path

from newtongue.data.manifest import ReadError, SourceLocation


class AudioPathResolver:
    """Resolves relative paths against the first of `base_directories` that contains the file.

    The first match fixes the base directory for all later paths, so a missing file never resolves to a file of
    the same name in another corpus.
    """

    def __init__(self, *base_directories: Path) -> None:
        self._base_directories = base_directories

    @classmethod
    def for_recipe(cls, manifest_path: Path) -> AudioPathResolver:
        """Return a resolver for Kaldi and Lhotse, whose paths start at a recipe directory above the manifest."""
        return cls(manifest_path.parent, Path(), *manifest_path.absolute().parents[1:4])

    def resolve_path(self, name: str, location: SourceLocation) -> Path:
        # Windows writes backslashes, and macOS stores file names in NFD.
        normalized = (unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))
        variants = dict.fromkeys([name, *normalized])
        for directory in self._base_directories:
            if path := next(filter(Path.is_file, map(directory.joinpath, variants)), None):
                if not Path(name).is_absolute():
                    self._base_directories = (directory,)
                return path
        raise ReadError(location, f"there is no audio file {self._base_directories[0] / name}")
