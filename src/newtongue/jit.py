"""Compilation with numba, cached on disk where that is possible."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache


class _OptionalCache(FunctionCache):
    """A cache whose writes may fail, as on a full disk."""

    def save_overload(self, signature: object, result: object) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)


def compile_cached[F: Callable[..., Any]](function: F, **options: Any) -> F:
    """Return `njit(function, cache=True, **options)`, but with no cache if numba has no writable directory for it."""
    dispatcher = njit(**options)(function)
    # numba raises this if the package's directory and the user's cache directory are both read-only.
    with suppress(RuntimeError):
        dispatcher._cache = _OptionalCache(function)
    return dispatcher
