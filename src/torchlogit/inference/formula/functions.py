"""The functions that every formula can use. They follow R's in arguments and output columns.

A `stateful_transform` fills `_state` from the training rows, and reuses it for new rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from formulaic import transforms
from formulaic.materializers.types import FactorValues
from formulaic.transforms import TRANSFORMS, stateful_transform
lazy from scipy.interpolate import BSpline

from torchlogit.common.arrays import Array
from torchlogit.inference.formula.factors import (
    contr,
    cut,
    factor,
    relevel,
    set_contrasts,
    validate_size,
)
from torchlogit.inference.formula.values import match_levels

_FROM_FORMULAIC = (
    *("np", "cc", "center", "cr", "cs", "lag", "scale", "standardize"),
    *("Diff", "Helmert", "Poly", "Sum", "Treatment"),
)


def to_logical(values: Any) -> Any:
    """Return booleans. As in R, a nonzero number is true, and a missing value stays missing."""
    if np.ndim(values) == 0 and not isinstance(values, bool | np.bool):
        raise ValueError(f"the constant {values!r} is not a condition")
    if np.ndim(values) == 0 or getattr(values, "dtype", None) in (bool, "boolean"):
        return values
    column = pd.Series(getattr(values, "__wrapped__", values))
    is_missing = column.isna().to_numpy()
    if not pd.api.types.is_numeric_dtype(column):
        matched = match_levels(column, [False, True])
        if (is_text := matched.isna().to_numpy() & ~is_missing).any():
            raise ValueError(f"the value {column[is_text].iloc[0]!r} is neither true nor false")
        column = matched.cat.codes
    return mask_missing(column.to_numpy(float, na_value=np.nan) != 0, is_missing)


def mask_missing(conditions: Any, is_missing: Any) -> Any:
    """Return `conditions`, as a nullable array if any is missing."""
    if np.ndim(conditions) != 1 or not np.any(is_missing):
        return conditions
    nullable = pd.array(conditions, "boolean")
    nullable[np.broadcast_to(is_missing, len(nullable))] = pd.NA
    return nullable


def _select_values(test: Any, yes: Any, no: Any) -> Any:
    """Implement `ifelse`."""
    conditions = to_logical(test)
    choices = [np.asarray(choice) for choice in (yes, no)]
    if any(choice.dtype.kind not in "biuf" for choice in choices):
        choices = [choice.astype(object) for choice in choices]
    if not isinstance(conditions, pd.arrays.BooleanArray):
        return np.where(conditions, *choices)
    selected = np.where(conditions.to_numpy(bool, na_value=False), *choices)
    if selected.dtype == bool:
        return mask_missing(selected, conditions.isna())
    return np.where(conditions.isna(), np.nan, selected)


def _apply_unary(function: Callable[[Any], Any], x: Any) -> Any:
    """Return `function(x)`. A second argument is not accepted, since a ufunc takes it as `out`."""
    return function(x * 1.0)  # NumPy computes with booleans in float16.


def _compute_log(x: Any, base: Any = np.e) -> Any:
    return np.log(x * 1.0) / np.log(base)


def _concatenate_values(*values: Any) -> list[Any]:
    """Implement `c`, which flattens its arguments."""
    return [item for value in values for item in (value if np.ndim(value) else [value])]


def _bind_columns(*columns: Any, **named_columns: Any) -> Any:
    """Implement `cbind`, which repeats a scalar."""
    if columns and named_columns:
        raise ValueError("name all arguments of cbind or none, so that their order is known")
    arrays = [np.asarray(column, float) for column in (*columns, *named_columns.values())]
    row_count = max(len(np.atleast_1d(array)) for array in arrays)
    return np.column_stack([x if x.ndim else np.full(row_count, x) for x in arrays])


def _hash_levels(data: Any, levels: int, *arguments: Any, **options: Any) -> Any:
    return TRANSFORMS["hashed"](data, validate_size("levels", levels), *arguments, **options)


def _name_columns(basis: Array) -> Any:
    """Number the columns from 1, as R does."""
    return FactorValues(basis, column_names=tuple(range(1, basis.shape[1] + 1)))


def _select_knots(
    x: Array, df: Any, min_df: int, knots: Any, boundary_knots: Any
) -> tuple[float, Array, float]:
    """Return the lower, interior and upper knots. Without `knots`, use `df - min_df` quantiles."""
    if boundary_knots is None:
        boundary_knots = np.nanmin(x), np.nanmax(x)
    if np.shape(boundary_knots) != (2,) or not np.ptp(boundary_knots) > 0:
        raise ValueError("the boundary knots must be two different finite numbers")
    lower, upper = sorted(map(float, boundary_knots))
    if knots is None:
        count = 0 if df is None else validate_size("df", df, min_df) - min_df
        knots = np.quantile(x[(x >= lower) & (x <= upper)], np.arange(1, count + 1) / (count + 1))
    interior = np.sort(np.ravel(knots).astype(float))
    if not ((interior >= lower) & (interior <= upper)).all():
        raise ValueError(f"knots must lie between the boundary knots, {lower:g} and {upper:g}")
    return lower, interior, upper


@stateful_transform
def ns(
    x: Any,
    df: Any = None,
    knots: Any = None,
    intercept: bool = False,
    boundary_knots: Any = None,
    _state: Any = None,
) -> Any:
    """Return a natural cubic spline basis, which is linear beyond the boundary knots."""
    x = np.asarray(x, float)
    if not _state:
        lower, interior, upper = _select_knots(x, df, 1 + intercept, knots, boundary_knots)
        # Tied values can put a quantile on the boundary, where it adds nothing to the spline space.
        interior = interior[(interior > lower) & (interior < upper)]
        sequence = np.r_[[lower] * 4, interior, [upper] * 4]
        # Keep the combinations of cubic B-splines whose second derivative is 0 at both ends.
        splines = np.eye(len(interior) + 4)[:, 1 - intercept :]
        curvatures = BSpline(sequence, splines, 3)([lower, upper], nu=2)
        null_space = np.linalg.qr(curvatures.T, "complete").Q[:, 2:]
        _state.update(knots=sequence, coefficients=splines @ null_space)
    spline = BSpline(_state["knots"], _state["coefficients"], 3)
    clipped = x.clip(spline.t[0], spline.t[-1])
    basis, is_outside = spline(clipped), x != clipped
    basis[is_outside] += (x - clipped)[is_outside, None] * spline(clipped[is_outside], nu=1)
    return _name_columns(basis)


@stateful_transform
def bs(
    x: Any,
    df: Any = None,
    knots: Any = None,
    degree: int = 3,
    intercept: bool = False,
    boundary_knots: Any = None,
    _state: Any = None,
    **options: Any,
) -> Any:
    """Return a B-spline basis, extrapolated as polynomials. `options` are formulaic's."""
    x, degree = np.asarray(x, float), validate_size("degree", degree, 0)
    options = {"extrapolation": "extend", "include_intercept": intercept} | options
    if not _state:
        if boundary_knots is None:
            lower = options.get("lower_bound", np.nanmin(x))
            boundary_knots = lower, options.get("upper_bound", np.nanmax(x))
        min_df = degree + bool(options["include_intercept"])
        lower, interior, upper = _select_knots(x, df, min_df, knots, boundary_knots)
        options |= {"lower_bound": lower, "knots": interior, "upper_bound": upper}
    return transforms.basis_spline(x, degree=degree, **options, _state=_state)


@stateful_transform
def poly(x: Any, degree: Any = 1, raw: bool = False, _state: Any = None) -> Any:
    """Return orthonormal polynomials, or with `raw` the powers of `x`."""
    x, degree = np.asarray(x, float), validate_size("degree", degree)
    if raw:
        return _name_columns(transforms.poly(x, degree, raw=True))
    if not _state and degree >= (value_count := len(np.unique(x))):
        raise ValueError(f"degree must be less than the {value_count} distinct values")
    return transforms.poly(x, degree, _state=_state)


FUNCTIONS: dict[str, Any] = {
    **{name: TRANSFORMS[name] for name in _FROM_FORMULAIC},
    **{
        name: partial(_apply_unary, getattr(np, name))
        for name in ("abs", "exp", "exp2", "log10", "log1p", "log2", "sqrt")
    },
    "C": set_contrasts,
    "I": lambda x: x,
    "Inf": np.inf,
    "bs": bs,
    "c": _concatenate_values,
    "cbind": _bind_columns,
    "contr": contr,
    "cut": cut,
    "exp10": lambda x: 10.0**x,
    "factor": factor,
    "hashed": _hash_levels,
    "ifelse": _select_values,
    "log": _compute_log,
    "ns": ns,
    "offset": lambda x: np.asarray(x, float),
    "poly": poly,
    "relevel": relevel,
}
