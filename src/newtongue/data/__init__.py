"""Corpus readers, transcript writers and corpus checks.

The re-exports are lazy: the readers import NumPy, and `newtongue --help` imports this package for `writers`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "DataSources",
    "PathSource",
    "ReadOptions",
    "SourceLocation",
    "Utterance",
    "as_sources",
    "parse_labeled_sources",
    "read_languages",
    "read_recordings",
    "read_text",
    "read_utterances",
    "validate_label",
]

if TYPE_CHECKING:
    from newtongue.data.manifest import SourceLocation, Utterance
    from newtongue.data.readers.options import ReadOptions
    from newtongue.data.readers.textfile import read_text
    from newtongue.data.sources import (
        DataSources,
        PathSource,
        as_sources,
        parse_labeled_sources,
        read_languages,
        read_recordings,
        read_utterances,
        validate_label,
    )
else:
    _MODULE_BY_NAME = dict.fromkeys(__all__, "sources") | {
        "ReadOptions": "readers.options",
        "SourceLocation": "manifest",
        "Utterance": "manifest",
        "read_text": "readers.textfile",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
