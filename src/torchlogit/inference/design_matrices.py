"""Operations on a dense or sparse design matrix, and on the level codes of its rows."""

from typing import Any

import numpy as np
from scipy import sparse

from torchlogit.common.arrays import Array


def to_dense(X: Any) -> Array:
    return X.toarray() if sparse.issparse(X) else X


def repeat_rows(values: Any, copies: int) -> Any:
    """Stack `copies` of an array or a sparse matrix. None stays None."""
    if values is None or copies == 1:
        return values
    return (sparse.vstack if sparse.issparse(values) else np.concatenate)([values] * copies)


def replace_columns(X: Any, columns: list[int], values: Array) -> Any:
    """Return a copy of `X` with `values` in `columns`. One row of `values` applies to all rows."""
    if not sparse.issparse(X):
        X = np.array(X, float)
        X[:, columns] = values
        return X
    block = sparse.csr_array(values)[np.arange(X.shape[0]) % len(values)]
    others = np.setdiff1d(range(X.shape[1]), columns)
    return sparse.hstack([block, X[:, others]], "csr")[:, np.argsort([*columns, *others])]


def is_nested(inner_codes: Array, outer_codes: Array) -> bool:
    """Return whether rows with equal `inner_codes` always have equal `outer_codes`."""
    outer_by_inner = np.empty(int(inner_codes.max()) + 1, outer_codes.dtype)
    outer_by_inner[inner_codes] = outer_codes
    return np.array_equal(outer_by_inner[inner_codes], outer_codes)
