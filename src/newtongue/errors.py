"""Errors that the user can correct. Each message names the cause and, where there is one, the remedy."""


class NewtongueError(Exception):
    """Base class of every error that newtongue raises deliberately."""


class DataError(NewtongueError):
    """An input file, a directory of recordings or an option is invalid."""


class AudioError(DataError):
    """A recording cannot be decoded."""


class ArgumentTypeError(DataError, TypeError):
    """An argument of a public function is missing, unknown or of the wrong type."""


class WriteError(NewtongueError, OSError):
    """The file system is full or read-only. The arguments are those of `OSError`: errno, strerror and filename."""

    def __str__(self) -> str:
        return f"{self.filename}: cannot be written ({self.strerror}); free some disk space, or use another location"


class ModelError(NewtongueError):
    """A model directory or a checkpoint cannot be opened or modified."""


class TrainingError(NewtongueError):
    """Training produced no usable model. The model directory is unchanged."""


class TimeLimitError(TrainingError):
    """The time limit is too short on this machine. A limit of `required_seconds` is expected to be enough."""

    # The default lets `pickle` rebuild the error from its message, before it restores the attribute.
    def __init__(self, message: str, required_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.required_seconds = required_seconds


def create_missing_extra_error(feature: str, error: ModuleNotFoundError, extra: str) -> DataError:
    return DataError(f"{feature} needs {error.name}; install newtongue with its extra, as in pip install '.[{extra}]'")
