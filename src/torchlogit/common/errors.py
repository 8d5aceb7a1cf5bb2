"""The exceptions and warnings that need no other library, and the helpers that raise them."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path

# These two modules call a method that a context manager decorates, and a cached property.
_LIBRARY_PREFIXES = (
    f"{Path(__file__).parents[1]}{os.sep}",
    *(str(module.__file__).removesuffix(".py") for module in (contextlib, functools)),
)


class InputError(ValueError):
    """The data or an argument is invalid. The message names the cause."""


class RankError(RuntimeError):
    """Another process of a distributed fit raised an exception or exited."""


class DataWarning(UserWarning):
    """The data may be misread, or may make a result misleading. The message names the cause."""


class CollinearityWarning(UserWarning):
    """Some columns are linear combinations of earlier ones, and have no unpenalized estimate."""


def warn(message: str | Warning) -> None:
    """Issue a warning at the line that called the library. A string becomes a `DataWarning`."""
    warnings.warn(message, DataWarning, skip_file_prefixes=_LIBRARY_PREFIXES)


def validate_integer(name: str, value: object, minimum: int) -> None:
    """Raise `InputError` unless the parameter `name` is an integer of at least `minimum`."""
    if not (isinstance(value, Integral) and int(value) >= minimum):
        raise InputError(f"{name} must be an integer, {minimum} or more, but it is {value!r}.")


@contextmanager
def reraise_as_input_error(name: str, *exception_types: type[Exception]) -> Iterator[None]:
    """Convert a `ValueError`, or one of `exception_types`, to an `InputError` about `name`."""
    caught_types: tuple[type[Exception], ...] = ValueError, *exception_types
    try:
        yield
    except caught_types as error:
        raise InputError(f"{name} cannot be used: {error}") from None
