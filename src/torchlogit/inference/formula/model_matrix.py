"""Evaluate formulaic's `ModelSpec` on a frame, as a finite dense or sparse matrix."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from torchlogit.backends.cpu import RowRanges, split_rows
from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.inference.formula.syntax import restore_names

# Formulaic copies each column three times. From this many elements, a second call of it costs less.
MIN_DIRECT_ELEMENTS = 2**19
_BLOCK_ELEMENTS = 2**16  # A block of rows stays in cache while it is transposed.
_MIN_BLOCK_ROWS = 1000  # In a shorter block, slicing a column costs more than copying it.
_ELEMENT_NANOSECONDS = 2


def build_model_matrix(spec: Any, frame: pd.DataFrame, values: dict[str, Any]) -> tuple[Any, Any]:
    """Return the fitted `spec` and its matrix. `values` are those of its expressions, by code."""
    is_large = spec.output == "numpy" and frame.size >= MIN_DIRECT_ELEMENTS
    if is_large and all(type(x) is pd.Series for x in values.values()):
        first_row = {code: x.iloc[:1] for code, x in values.items()}
        spec = spec.get_model_matrix(frame.iloc[:1], context=first_row).model_spec
        matrix, total = _stack_columns(_encode_columns(spec, frame, values), len(frame))
    else:
        result = spec.get_model_matrix(frame, context=values)
        spec, matrix = result.model_spec, result.__wrapped__
        matrix = sparse.csr_array(matrix) if sparse.issparse(matrix) else np.asarray(matrix, float)
        total = matrix.sum()
    if not np.isfinite(total):
        entries = sparse.coo_array(matrix)
        for entry in np.flatnonzero(~np.isfinite(entries.data))[:1]:
            name, row = spec.column_names[entries.col[entry]], frame.index[entries.row[entry]]
            raise InputError(f"{restore_names(name)} is {entries.data[entry]} in row {row}.")
    return spec, matrix


def _encode_columns(spec: Any, frame: pd.DataFrame, values: dict[str, Any]) -> list[Array]:
    """Return the columns of a fitted `spec`. A term that is one numeric variable is not copied."""
    variables, columns, other_terms = dict(frame.items()) | values, {}, []
    for term, indices in spec.term_indices.items():
        variable = variables.get(term.factors[0].expr) if len(term.factors) == 1 else None
        if variable is not None and variable.dtype == float:
            columns[indices[0]] = variable.to_numpy()
        elif str(term) == "1":
            columns[indices[0]] = np.broadcast_to(1.0, len(frame))
        else:
            other_terms.append(term)
    if other_terms:
        result = spec.subset(other_terms).get_model_matrix(frame, context=values)
        indices = [spec.column_indices[name] for name in result.model_spec.column_names]
        columns |= dict(zip(indices, np.asarray(result).T, strict=True))
    return [columns[index] for index in range(len(columns))]


def _stack_columns(columns: list[Array], row_count: int) -> tuple[Array, float]:
    """Return the matrix of these `columns`, and the sum of its elements."""
    matrix = np.empty((row_count, len(columns)))

    def copy_rows(ranges: RowRanges) -> float:
        total = 0.0
        for start, stop in ranges:
            block = np.array([column[start:stop] for column in columns], float)
            matrix[start:stop] = block.T
            total += block.sum()
        return total

    block_rows = max(_BLOCK_ELEMENTS // len(columns), _MIN_BLOCK_ROWS)
    totals = split_rows(copy_rows, row_count, _ELEMENT_NANOSECONDS * matrix.size, block_rows)
    return matrix, sum(totals)
