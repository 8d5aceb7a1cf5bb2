"""Validate the arguments that define a penalty. Every interface calls these functions."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError, reraise_as_input_error
lazy from torchlogit.data import Dataset, format_column, to_host
lazy from torchlogit.penalties import ElasticNet

MAX_GRID_SIZE = 10_000  # A longer list of alphas or L1 ratios is a mistake.

# The built-in types come first, since `isinstance` checks them faster than `Real`.
_NUMBER_TYPES: Any = (float, int, Real)


def validate_alpha(alpha: Any, name: str = "alpha") -> float:
    """Return `alpha` as a float. Raise `InputError` about `name` unless it is finite and >= 0."""
    if not (isinstance(alpha, _NUMBER_TYPES) and 0 <= alpha < math.inf):
        raise InputError(f"{name} must be a finite number, 0 or more, but it is {alpha!r}.")
    return float(alpha)


def validate_l1_ratio(l1_ratio: Any, name: str = "l1_ratio") -> float:
    """Return `l1_ratio` as a float. Raise `InputError` about `name` unless it is in [0, 1]."""
    if not (isinstance(l1_ratio, _NUMBER_TYPES) and 0 <= l1_ratio <= 1):
        raise InputError(f"{name} must be a number from 0 to 1, but it is {l1_ratio!r}.")
    return float(l1_ratio)


def validate_alphas(values: Any, name: str = "alpha") -> Array:
    """Return `values` as a float64 array of any shape, if `validate_alpha` accepts each of them."""
    alphas = _to_float_array(name, values)
    if (is_invalid := ~((alphas >= 0) & (alphas < math.inf))).any():
        raise InputError(
            f"{name} must be finite and not negative, but it holds {alphas[is_invalid][0]}."
        )
    return alphas


def read_grid(name: str, values: Any) -> Array:
    """Return a number, or a flat list of at most `MAX_GRID_SIZE` numbers, as a float64 vector."""
    grid = np.atleast_1d(_to_float_array(name, values))
    _validate_grid_size(name, len(grid) if grid.ndim == 1 else 0)
    return grid


def read_alpha_grid(name: str, values: Any) -> int | Array:
    """Return an integer as the number of alphas to generate, and other input as their vector."""
    if isinstance(values, int | np.integer):
        return _validate_grid_size(name, int(values))
    return validate_alphas(read_grid(name, values), name)


def _validate_grid_size(name: str, size: int) -> int:
    if not 1 <= size <= MAX_GRID_SIZE:
        raise InputError(f"{name} must give from 1 to {MAX_GRID_SIZE:,} values, in a flat list.")
    return size


def build_penalty(
    dataset: Dataset,
    alpha: Any,
    l1_ratio: Any = 0.0,
    penalty_factor: Any = None,
    bounds: Any = None,
) -> ElasticNet:
    """Return the penalty for these `LogisticRegression` parameters, validated against `dataset`."""
    factors = None
    if penalty_factor is not None:
        factors = _read_column_values("penalty_factor", penalty_factor, dataset, math.nan)
        is_valid = (factors >= 0) & (factors < math.inf)
        _validate_columns(
            "penalty_factor must be finite and not negative", is_valid, [factors], dataset
        )
    return ElasticNet(
        validate_alpha(alpha), validate_l1_ratio(l1_ratio), factors, _read_bounds(bounds, dataset)
    )


def _read_bounds(bounds: Any, dataset: Dataset) -> tuple[Array, Array] | None:
    if bounds is None:
        return None
    is_sequence = isinstance(bounds, tuple | list | np.ndarray) and np.iterable(bounds)
    if not (is_sequence and len(bounds) == 2):
        raise InputError("bounds must be a pair (low, high), of numbers or of one for each column.")
    lower = _read_column_values("bounds[0]", bounds[0], dataset, -math.inf)
    upper = _read_column_values("bounds[1]", bounds[1], dataset, math.inf)
    is_valid = (lower <= upper) & (lower < math.inf) & (upper > -math.inf)
    _validate_columns(
        "bounds must leave some finite value from low to high", is_valid, [lower, upper], dataset
    )
    return None if np.isinf(lower).all() and np.isinf(upper).all() else (lower, upper)


def _read_column_values(name: str, values: Any, dataset: Dataset, default: float) -> Array:
    """Return one number for each column, with `default` for None.

    A scalar applies to every column, and a pandas Series is aligned by the column names.
    """
    names, column_count = dataset.feature_names, dataset.matrix.feature_count
    if names and hasattr(values, "reindex") and set(values.index) == set(names):
        values = values.reindex(names)
    if values is None:
        values = default
    elif isinstance(values, list | tuple):
        values = [default if value is None else value for value in values]
    array = _to_float_array(name, values)
    if array.shape not in ((), (column_count,)):
        raise InputError(
            f"{name} has shape {array.shape}, but X has {column_count} columns. Pass one "
            "number, or one for each column."
        )
    return array if array.ndim else np.full(column_count, array)


def _validate_columns(
    requirement: str, is_valid: Array, vectors: Sequence[Array], dataset: Dataset
) -> None:
    if not is_valid.all():
        column = int(is_valid.argmin())
        values = " and ".join(f"{vector[column]:g}" for vector in vectors)
        label = format_column(column, dataset.feature_names)
        raise InputError(f"{requirement}, but column {label} has {values}.")


def _to_float_array(name: str, values: Any) -> Array:
    with reraise_as_input_error(name, TypeError):
        return np.array(to_host(values), dtype=np.float64)
