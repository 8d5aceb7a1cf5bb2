"""Convert `X`, in any container, to a matrix and its column names, and validate its values."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
lazy import narwhals.stable.v2 as nw
lazy import torch
lazy from sklearn.utils import check_array

from torchlogit.backends import as_matrix, resolve_device
from torchlogit.common.arrays import Array, is_tensor
from torchlogit.common.errors import InputError, reraise_as_input_error
from torchlogit.common.forking import has_inherited_polars_pools
from torchlogit.common.warning_filters import lock_warning_filters
from torchlogit.matrices import Matrix

MAX_VALUE = 1e100
"""The largest magnitude in `X`. Its square can be summed over any row count in float64."""

# A frame below one of these (row count, element count) limits is copied into one array. A larger
# one is read column by column, which copies nothing but has a fixed cost for each column.
_FRAME_COPY_LIMITS = (2000, math.inf), (20_000, 6_000_000), (math.inf, 1_000_000)
_MAX_LISTED_COLUMNS = 8  # A message counts the remaining ones.
_REAL_KINDS = "biuf"  # NumPy's codes for bool, signed, unsigned and floating-point dtypes.


class Features(NamedTuple):
    """A matrix, and its column names if `X` was a frame with string names."""

    matrix: Matrix
    names: list[str] | None


def read_features(X: Any, device: Any = None) -> Features:
    """Wrap `X` in a matrix on `device`, which defaults to the device of `X`.

    NaN and infinity are not rejected here: they make the first product non-finite, and only then
    does `validate_values` search for them.
    """
    device = select_device(device, X)
    values, names = read_values(X)
    return Features(as_matrix(values, device), names)


def select_device(device: Any, X: Any) -> Any:
    """Return the device on which to compute: `device` if it is usable, by default that of `X`."""
    if device is None:
        return resolve_device(X.device if is_tensor(X) else None)
    if isinstance(device, str) and device == "cpu":
        return resolve_device(device)
    try:
        return resolve_device(torch.zeros(1, dtype=torch.float64, device=device).device)
    except (RuntimeError, AssertionError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"device={device!r} cannot be used here: {cause}") from None


def is_frame(X: Any) -> bool:
    """Return whether `X` is a data frame of pandas, Polars or any library that Narwhals wraps."""
    is_matrix = type(X) is np.ndarray or is_tensor(X) or scipy.sparse.issparse(X)
    return not is_matrix and nw.dependencies.is_into_dataframe(X)


def reorder_columns(X: Any, expected_names: Sequence[str] | None) -> Any:
    """Order a frame's columns as `expected_names`, if it has exactly those. Else return `X`."""
    if expected_names is None or not is_frame(X):
        return X
    frame, expected = nw.from_native(X, eager_only=True), list(expected_names)
    if frame.columns == expected or set(frame.columns) != set(expected):
        return X
    return frame[expected].to_native()  # Polars' select would hang in a forked process.


def read_values(X: Any) -> tuple[Any, list[str] | None]:
    """Return `X` as an array, tensor, sparse matrix or list of columns, and its column names."""
    if not is_frame(X):
        return _read_array(X), None
    with reraise_as_input_error("X"):
        frame = nw.from_native(X, eager_only=True)
    columns = frame.columns
    is_string = {isinstance(name, str) for name in columns}
    if len(is_string) > 1:
        raise InputError("Some of X's column names are strings and some are not: use one type.")
    return _read_frame(frame), columns if all(is_string) else None


def _read_array(X: Any) -> Any:
    if is_tensor(X):
        is_hybrid_sparse = X.layout != torch.strided and X.dense_dim()
        if X.ndim != 2 or 0 in X.shape or X.is_complex() or is_hybrid_sparse:
            raise InputError(
                f"X must be a real matrix with at least one row and one column, but it is "
                f"{X.dtype} with shape {tuple(X.shape)}."
            )
        return X
    if np.ma.is_masked(X):
        X = X.astype(float).filled(np.nan)
    X = np.asarray(X) if isinstance(X, np.memmap) else X
    if (type(X) is np.ndarray or scipy.sparse.issparse(X)) and X.ndim == 2:
        if 0 not in X.shape and X.dtype.kind in _REAL_KINDS:
            return X
        if X.shape[0] == 0:
            raise InputError(f"X has no rows: found 0 sample(s) (shape={X.shape}).")
    with reraise_as_input_error("X"):
        return lock_warning_filters(check_array)(
            X, accept_sparse=True, ensure_all_finite=False, input_name="X"
        )


@lock_warning_filters
def _read_frame(frame: Any) -> Any:
    native = frame.to_native()
    if 0 in frame.shape:
        return _read_array(np.empty(frame.shape))
    should_copy = any(
        len(frame) < row_limit and math.prod(frame.shape) < element_limit
        for row_limit, element_limit in _FRAME_COPY_LIMITS
    )
    if frame.implementation.is_pandas():
        dtypes = set(native.dtypes.tolist())
        # If every column has a pandas sparse dtype with fill value 0, return a sparse matrix.
        if all(_is_zero(getattr(dtype, "fill_value", None)) for dtype in dtypes):
            sparse_dtype = type(next(iter(dtypes)))
            common = sparse_dtype(np.result_type(*(dtype.subtype for dtype in dtypes)), 0)
            return (native.astype(common) if len(dtypes) > 1 else native).sparse.to_coo()
        if should_copy and all(
            isinstance(dtype, np.dtype) and dtype.kind in _REAL_KINDS for dtype in dtypes
        ):
            return native.to_numpy(np.result_type(*dtypes))
    # Converting a whole Polars frame needs its thread pools, and would cast dates silently.
    elif (
        should_copy
        and frame.implementation.is_polars()
        and all(x.is_float() or (x.is_integer() and not _is_128_bit(x)) for x in set(native.dtypes))
        and not has_inherited_polars_pools()
    ):
        return native.to_numpy()
    return [_read_column(column) for column in frame.iter_columns()]


def _is_zero(value: Any) -> bool:
    return isinstance(value, Real | np.bool_) and bool(value == 0)


def _is_128_bit(dtype: Any) -> bool:
    """Return whether `dtype` is one of the integer types that NumPy lacks."""
    return str(dtype) in ("Int128", "UInt128")


def _read_column(column: Any) -> Array:
    column = column.cast(nw.Float64) if _is_128_bit(column.dtype) else column
    values: Array = column.to_numpy()
    if values.dtype.kind in _REAL_KINDS:
        return values
    if values.dtype.kind == "O":
        try:
            return np.where(column.is_null().to_numpy(), np.nan, values).astype(np.float64)
        except TypeError, ValueError:
            pass
    raise InputError(
        f"Column {column.name!r} of X holds {column.dtype}, not numbers. Encode it first, or "
        "pass the table to torchlogit.fit, which encodes it."
    )


def validate_values(matrix: Matrix, names: Sequence[str] | None, limit: float) -> None:
    """Raise `InputError`, with the row and column, if a value is NaN or its magnitude > `limit`."""
    if (invalid := matrix.find_invalid_value(limit)) is None:
        return
    row, column, value = invalid
    if math.isnan(value):
        description, remedy = "NaN", "Impute or drop missing values first."
    elif math.isinf(value):
        description, remedy = "infinity", "Replace or drop such values first."
    else:
        description = f"{value:g}"
        remedy = f"Values must be smaller than {limit:g}: rescale the column."
    raise InputError(
        f"X contains {description} in column {format_column(column, names)}, row {row}. {remedy}"
    )


def format_column(index: int, names: Sequence[object] | None) -> str:
    """Return a column's quoted name for a message, or its index if there are no names."""
    return str(index) if names is None else repr(names[index])


def format_columns(indices: Iterable[int], names: Sequence[object] | None) -> str:
    """Return a phrase for a message, such as "column 'age'" or "columns 0, 3"."""
    labels = [format_column(int(index), names) for index in indices]
    listed = ", ".join(labels[:_MAX_LISTED_COLUMNS])
    if len(labels) > _MAX_LISTED_COLUMNS:
        listed += f" and {len(labels) - _MAX_LISTED_COLUMNS} more"
    return f"columns {listed}" if len(labels) > 1 else f"column {listed}"
