"""Validation of the public API's arguments against their type annotations."""

import functools
import inspect
import numbers
import reprlib
import typing
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from types import NoneType
from typing import Any

from newtongue.errors import ArgumentTypeError

TYPE_DESCRIPTIONS = {
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "a string",
    NoneType: "None",
    PathLike: "a path",
    Callable: "a function",
    Iterable: "a list",
    Sequence: "a list",
    Mapping: "a dict",
}


class _TypeMismatchError(Exception):
    """`args[0]` is the offending value, which may be an item of the argument."""


def validate_arguments[F: Callable[..., Any]](function: F) -> F:
    """Make `function` raise `ArgumentTypeError` for a call that its signature and annotations do not allow.

    NumPy scalars are converted to Python's, and iterators to lists. `*args`, `**kwargs` and parameters whose type is
    only imported under `TYPE_CHECKING` are not validated.
    """
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)

    @functools.wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(name for name in signature.parameters if name not in ("self", "cls"))
            raise ArgumentTypeError(f"{error}; the parameters are {names}") from None
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.annotation is not parameter.empty and not is_variadic:
                bound.arguments[name] = validate_type(name, value, parameter.annotation)
        return function(*bound.args, **bound.kwargs)

    return typing.cast(F, call_function)


def validate_fields[T](cls: type[T]) -> type[T]:
    """Apply `validate_arguments` to the constructor of a dataclass."""
    cls.__init__ = validate_arguments(cls.__init__)  # type: ignore[method-assign]
    return cls


def validate_methods[T](cls: type[T]) -> type[T]:
    """Apply `validate_arguments` to each public instance method."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(cls, name, validate_arguments(member))
    return cls


def validate_type(name: str, value: Any, annotation: Any) -> Any:
    """Return `value`, converted as in `validate_arguments`, or raise `ArgumentTypeError` for the parameter `name`."""
    try:
        return _convert_value(value, annotation)
    except _TypeMismatchError as error:
        raise create_type_error(name, _describe_type(annotation), value, *error.args) from None


def create_type_error(name: str, expected: str, value: object, *items: object) -> ArgumentTypeError:
    """Return the error for the parameter `name`. `items` holds the offending part of `value`, if that is known."""
    offender = items[0] if items else value
    found = "None" if offender is None else f"{type(offender).__name__} {reprlib.repr(offender)}"
    container = "" if offender is value else f" in a {type(value).__name__}"
    return ArgumentTypeError(f"{name} must be {expected}; got {found}{container}")


def _convert_value(value: Any, annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if isinstance(origin, typing.TypeAliasType):
        return _convert_value(value, origin.__value__)
    if origin is typing.Union:
        return _convert_union(value, arguments)
    if origin is Any or isinstance(origin, ForwardRef):
        return value
    if origin is Mapping and isinstance(value, Mapping):
        return {_convert_value(key, arguments[0]): _convert_value(item, arguments[1]) for key, item in value.items()}
    if origin in (Iterable, Sequence):
        if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) and not _is_scalar(value):
            items = [_convert_value(item, arguments[0]) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
        is_valid = False
    elif origin is tuple and ... not in arguments:
        if isinstance(value, tuple | list) and len(value) == len(arguments):
            return tuple(map(_convert_value, value, arguments, strict=True))
        is_valid = False
    elif origin in (bool, int, float):
        scalar = value.item() if _is_scalar(value) else value
        number_type = numbers.Real if origin is float else int
        if isinstance(scalar, number_type) and isinstance(scalar, bool) == (origin is bool):
            return scalar
        is_valid = False
    elif typing.is_protocol(origin):
        is_valid = all(hasattr(value, member) for member in typing.get_protocol_members(origin))
    else:
        is_valid = isinstance(value, origin)
    if not is_valid:
        raise _TypeMismatchError(value)
    return value


def _convert_union(value: Any, annotations: Sequence[Any]) -> Any:
    for annotation in annotations:
        try:
            return _convert_value(value, annotation)
        except _TypeMismatchError as error:
            # The container matched and an item did not. An iterator cannot be tried again.
            if error.args[0] is not value:
                raise
    raise _TypeMismatchError(value)


def _describe_type(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if isinstance(origin, typing.TypeAliasType):
        return _describe_type(origin.__value__)
    if origin is typing.Union:
        *others, last = dict.fromkeys(map(_describe_type, arguments))
        return f"{', '.join(others)} or {last}" if others else last
    article = "an" if origin.__name__[0] in "AEIOU" else "a"
    return TYPE_DESCRIPTIONS.get(origin, f"{article} {origin.__name__}")


def _is_scalar(value: object) -> bool:
    """Return whether `value` is a NumPy scalar, or an array or tensor with no dimensions."""
    return getattr(value, "ndim", None) == 0
