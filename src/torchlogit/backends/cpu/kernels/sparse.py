"""Products with a CSR matrix, whose column indices may be unsorted or duplicated within a row.

The gradient kernel uses a `table` that stores each column's coefficients next to its gradient, so
that the logits and the gradient use the same cache line. The table is shaped
(columns, 2) for one output, and otherwise (columns, 2, outputs padded to GROUP_SIZE).
`index` is a row's position among the selected rows, and `i` is its column in `logits`.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from torchlogit.backends.cpu.kernels.jit import OPTIONS, kernel, routine
from torchlogit.backends.cpu.kernels.loss_kernel import LossKernel, apply_loss_kernel
from torchlogit.backends.cpu.kernels.memory import CACHE_LINE, address, at, prefetch
from torchlogit.backends.cpu.kernels.products import GROUP_SIZE, add_group, allocate_group
from torchlogit.common.arrays import Array


class CsrSource(NamedTuple):
    """The arrays of the user's CSR matrix."""

    indptr: Array
    indices: Array
    values: Array
    rows: Array
    """The indices of the rows to read. It is empty to read all rows."""
    intercept: int
    """The index of the implicit column of ones, or -1 if there is none."""


@routine
def get_row_entries(source: CsrSource, index: int) -> tuple[Any, Any, Any]:
    """Return pointers to the column indices and the values of a selected row, and their count."""
    row = at(source.rows, index)[0] if len(source.rows) else index
    bounds = at(source.indptr, row)
    count = np.intp(bounds[1] - bounds[0])
    return at(source.indices, bounds[0]), at(source.values, bounds[0]), count


@routine
def _prefetch_row(source: CsrSource, index: int) -> None:
    """Start loading a row, while earlier rows are processed in cache."""
    columns, values, count = get_row_entries(source, index)
    for offset in range(0, count * source.values.itemsize, CACHE_LINE):
        prefetch(address(values) + offset)
    for offset in range(0, count * source.indices.itemsize, CACHE_LINE):
        prefetch(address(columns) + offset)


@routine
def _dot(columns: Any, values: Any, count: int, table: Array, stride: int) -> Any:
    """Return a row's product with every `stride`-th element of `table`, in four parallel sums."""
    coef, cast = at(table, (0, 0)), table.dtype.type
    a = b = c = d = cast(0)
    for e in range(0, count - 3, 4):
        a += cast(values[e]) * coef[stride * columns[e]]
        b += cast(values[e + 1]) * coef[stride * columns[e + 1]]
        c += cast(values[e + 2]) * coef[stride * columns[e + 2]]
        d += cast(values[e + 3]) * coef[stride * columns[e + 3]]
    for e in range(count - count % 4, count):
        a += cast(values[e]) * coef[stride * columns[e]]
    return (a + b) + (c + d)


def _gather_one(source: CsrSource, index: int, table: Array, logits: Array, i: int) -> None:
    """Set logits[0, i] to the logit of a row."""
    columns, values, count = get_row_entries(source, index)
    coef = at(table, (0, 0))
    intercept = coef[2 * source.intercept] if source.intercept >= 0 else 0.0
    at(logits, (0, i))[0] = _dot(columns, values, count, table, 2) + intercept


def _scatter_one(source: CsrSource, index: int, table: Array, residuals: Array, i: int) -> None:
    """Add residuals[0, i] times a row to the gradient."""
    columns, values, count = get_row_entries(source, index)
    gradient, cast = at(table, (0, 1)), table.dtype.type
    residual = cast(at(residuals, (0, i))[0])
    for e in range(count):
        gradient[2 * columns[e]] += residual * cast(values[e])
    if source.intercept >= 0:
        gradient[2 * source.intercept] += residual


def _gather_many(source: CsrSource, index: int, table: Array, logits: Array, i: int) -> None:
    """Set logits[:, i] to the logits of a row."""
    columns, values, count = get_row_entries(source, index)
    for k in range(0, table.shape[2], GROUP_SIZE):
        group = allocate_group(table)
        for e in range(count):
            add_group(group, values[e], at(table, (columns[e], 0, k)))
        if source.intercept >= 0:
            add_group(group, 1, at(table, (source.intercept, 0, k)))
        for lane in range(GROUP_SIZE):
            at(logits, (k + lane, i))[0] = group[lane]


def _scatter_many(source: CsrSource, index: int, table: Array, residuals: Array, i: int) -> None:
    """Add the outer product of residuals[:, i] and a row to the gradient."""
    columns, values, count = get_row_entries(source, index)
    for k in range(0, table.shape[2], GROUP_SIZE):
        group = allocate_group(table)
        for lane in range(GROUP_SIZE):
            group[lane] = at(residuals, (k + lane, i))[0]
        for e in range(count):
            add_group(at(table, (columns[e], 1, k)), values[e], group)
        if source.intercept >= 0:
            add_group(at(table, (source.intercept, 1, k)), 1, group)


def _overload_by_table(for_one_output: Any, for_many_outputs: Any) -> Any:
    """Return a function that numba resolves at compile time, by the dimensions of the table."""

    def overloaded() -> None: ...

    def resolve(source: Any, index: Any, table: Any, logits: Any, i: Any) -> Any:
        return for_one_output if table.ndim == 2 else for_many_outputs

    overload(overloaded, strict=False, jit_options=OPTIONS)(resolve)
    return overloaded


_gather = _overload_by_table(_gather_one, _gather_many)
_scatter = _overload_by_table(_scatter_one, _scatter_many)


@kernel
def accumulate_gradient(
    source: CsrSource,
    start: int,
    stop: int,
    loss_kernel: LossKernel,
    table: Array,
    logits: Array,
    accumulators: Array,
) -> None:
    """Add loss_kernel(coef @ X.T) @ X to the gradient in `table`."""
    for first in range(start, stop, logits.shape[1]):
        count = min(logits.shape[1], stop - first)
        for i in range(count):
            _gather(source, first + i, table, logits, i)
        apply_loss_kernel(loss_kernel, logits, first, count, accumulators)
        for i in range(count):
            _prefetch_row(source, min(first + count + i, stop - 1))
            _scatter(source, first + i, table, logits, i)


@kernel
def matmul(source: CsrSource, start: int, stop: int, coef: Array, out: Array) -> None:
    """Add X @ coef.T to `out`, without the intercept."""
    for index in range(start, stop):
        columns, values, count = get_row_entries(source, index)
        for k in range(len(coef)):
            out[index, k] += _dot(columns, values, count, coef[k : k + 1], 1)


@kernel
def add_half_grams(source: CsrSource, start: int, stop: int, weights: Array, out: Array) -> None:
    """Add A to out[m], where A + A.T = X.T @ diag(weights[m]) @ X.

    The first column of `weights` belongs to row `start`.
    """
    for m in range(len(weights)):
        for index in range(start, stop):
            columns, values, count = get_row_entries(source, index)
            weight = weights[m, index - start]
            for e in range(count):
                row, factor = at(out, (m, columns[e], 0)), weight * values[e]
                for other in range(e):
                    row[columns[other]] += factor * values[other]
                row[columns[e]] += factor * values[e] / 2
                if source.intercept >= 0:
                    row[source.intercept] += factor
            if source.intercept >= 0:
                out[m, source.intercept, source.intercept] += weight / 2


@kernel
def add_squares(source: CsrSource, start: int, stop: int, weights: Array, out: Array) -> None:
    """Add weights @ X**2 to `out`. Duplicate entries of a column are squared separately."""
    for index in range(start, stop):
        columns, values, count = get_row_entries(source, index)
        weight = weights[index - start]
        for e in range(count):
            at(out, columns[e])[0] += weight * values[e] * values[e]
        if source.intercept >= 0:
            out[source.intercept] += weight


@kernel
def count_selected(
    source: CsrSource, start: int, stop: int, new_columns: Array, counts: Array
) -> None:
    """Count each row's entries in the selected columns, those with new_columns[j] >= 0."""
    for index in range(start, stop):
        columns, _, count = get_row_entries(source, index)
        selected_count = 0
        for e in range(count):
            selected_count += at(new_columns, columns[e])[0] >= 0
        counts[index] = selected_count


@kernel
def copy_selected(
    source: CsrSource,
    start: int,
    stop: int,
    new_columns: Array,
    indptr: Array,
    indices: Array,
    out: Array,
) -> None:
    """Copy the entries of the selected columns to `indices` and `out`, given their `indptr`."""
    for index in range(start, stop):
        columns, values, _ = get_row_entries(source, index)
        e, target, end = 0, np.intp(indptr[index]), indptr[index + 1]
        while target < end:  # Every entry is written, since a branch would be mispredicted.
            column = at(new_columns, columns[e])[0]
            at(indices, target)[0], at(out, target)[0] = column, values[e]
            target, e = target + (column >= 0), e + 1
