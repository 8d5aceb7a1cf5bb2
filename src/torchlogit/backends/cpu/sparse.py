"""A CSR matrix in host memory, which the compiled kernels read in place."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from torchlogit.backends.cpu.base import (
    ALL_ROWS,
    MAX_TILE_ROWS,
    WEIGHT_CHUNK_SIZE,
    compose_rows,
    merge_thread_sums,
    sum_in_place,
)
from torchlogit.backends.cpu.kernels import sparse
from torchlogit.backends.cpu.kernels.coordinate_descent import CscMatrix
from torchlogit.backends.cpu.kernels.loss_kernel import create_row_accumulators
from torchlogit.backends.cpu.kernels.memory import aligned_zeros
from torchlogit.backends.cpu.kernels.products import GROUP_SIZE
from torchlogit.backends.cpu.thread_pool import RowRanges, split_rows
from torchlogit.common.arrays import HOST, Array, Precision
from torchlogit.matrices import (
    UNSCALED,
    PassSums,
    RowFunction,
    RowWeights,
    Scaling,
    estimate_sparse_scaling,
    is_well_scaled,
)

_TILE_ENTRIES = 2048  # This many stored values stay in cache from the logits to the gradient.
_MIN_TILE_ROWS = 4  # One SIMD vector of float64 logits.
_ROW_NANOSECONDS = 5
# Each thread allocates its own gradient table, so a pass is serial if it has fewer stored values
# than both of these limits.
_MIN_PARALLEL_ENTRIES_PER_COLUMN, _ALWAYS_PARALLEL_ENTRIES = 8, 500_000


def _view_read_only(array: Array) -> Array:
    """Return a read-only view, so that numba compiles one kernel for all inputs of a dtype."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True)
class NumbaSparse:
    """Implements `CsrMatrix`. The intercept column is implicit."""

    values: Any
    """A SciPy CSR matrix with validated indices, to which `scaling` is already applied."""
    scaling: Scaling = UNSCALED
    rows: Array = field(default_factory=lambda: ALL_ROWS)

    device = HOST

    @property
    def row_count(self) -> int:
        return len(self.rows) or int(self.values.shape[0])

    @property
    def feature_count(self) -> int:
        return int(self.values.shape[1])

    @property
    def nonzero_count(self) -> int:
        return int(self.values.nnz)

    @property
    def mean_row_length(self) -> float:
        return float(self.values.nnz / max(self.values.shape[0], 1))

    @cached_property
    def source(self) -> sparse.CsrSource:
        return sparse.CsrSource(
            _view_read_only(self.values.indptr),
            _view_read_only(self.values.indices),
            _view_read_only(self.values.data),
            self.rows,
            self.feature_count if self.scaling.has_intercept else -1,
        )

    def select_rows(self, rows: Array) -> Self:
        return replace(self, rows=compose_rows(self.rows, rows))

    def select_columns(self, features: Array) -> Self:
        new_columns = np.full(self.feature_count, -1, np.int32)
        new_columns[features] = np.arange(len(features))
        indptr = np.zeros(self.row_count + 1, np.int64)

        def count_entries(ranges: RowRanges) -> None:
            for start, stop in ranges:
                sparse.count_selected(self.source, start, stop, new_columns, indptr[1:])

        def copy_entries(ranges: RowRanges) -> None:
            for start, stop in ranges:
                sparse.copy_selected(self.source, start, stop, new_columns, indptr, indices, values)

        self._split_rows(count_entries, nanoseconds_per_entry=1)
        entry_count = int(np.cumsum(indptr, out=indptr)[-1])
        # The copy keeps the dtypes, so that it needs no newly compiled kernels.
        indices = np.empty(entry_count, self.values.indices.dtype)
        values = np.empty(entry_count, self.values.dtype)
        self._split_rows(copy_entries, nanoseconds_per_entry=2)
        arrays = values, indices, indptr.astype(indices.dtype)
        copy = csr_array(arrays, shape=(self.row_count, len(features)))
        return replace(
            self, values=copy, scaling=self.scaling.select_columns(features), rows=ALL_ROWS
        )

    def to_scipy(self) -> Any:
        return self.values[self.rows] if len(self.rows) else self.values

    def find_nonempty_columns(self) -> Array:
        is_nonempty = (
            np.arange(self.feature_count + self.scaling.has_intercept) >= self.feature_count
        )
        is_nonempty[self.values.indices[: self.values.nnz]] = True
        return is_nonempty

    def read_rows(self, rows: Array | None) -> Array:
        selected = self.to_scipy() if rows is None else self.values[compose_rows(self.rows, rows)]
        return selected.astype(np.float64).toarray()

    def copy_into(self, out: Array) -> None:
        out[:] = self.to_scipy().toarray()

    def to_csc(self) -> CscMatrix:
        csc, one_count = self.to_scipy().tocsc(), self.row_count * self.scaling.has_intercept
        csc.sum_duplicates()
        with np.errstate(over="ignore"):
            return CscMatrix(
                np.concatenate([csc.indptr, [csc.nnz + one_count]], dtype=np.int64),
                np.concatenate(
                    [csc.indices, np.arange(one_count)], dtype=np.uint32, casting="unsafe"
                ),
                np.concatenate([csc.data, np.ones(one_count)], dtype=np.float32),
            )

    def estimate_scaling(self, rows: Array, has_intercept: bool, min_scale: float) -> Scaling:
        rows, indptr = compose_rows(self.rows, rows), self.values.indptr
        values = np.concatenate([self.values.data[indptr[i] : indptr[i + 1]] for i in rows])
        if is_well_scaled(np.abs(values, dtype=float).max(initial=0), min_scale):
            return Scaling(None, None, has_intercept)
        return estimate_sparse_scaling(self.values[rows], has_intercept, min_scale)

    def standardize(self, scaling: Scaling) -> Self:
        if scaling.center is None or scaling.scale is None:
            return replace(self, scaling=scaling)
        ones = csr_array(np.ones((self.values.shape[0], 1)))
        values = csr_array(self.values) - ones @ csr_array(scaling.center[None])
        values.data /= scaling.scale[values.indices]
        return replace(self, values=values, scaling=scaling)

    def find_invalid_value(self, limit: float) -> tuple[int, int, float] | None:
        values = self.values.data[: self.values.nnz]
        if -limit <= float(values.min(initial=0)) <= float(values.max(initial=0)) <= limit:
            return None
        entry = np.argmin(np.abs(values) <= np.float64(limit))
        row = np.searchsorted(self.values.indptr, entry, side="right") - 1
        return int(row), int(self.values.indices[entry]), float(values[entry])

    def _split_rows[T](
        self,
        job: Callable[[RowRanges], T],
        nanoseconds_per_entry: float,
        max_range_rows: int = sys.maxsize,
    ) -> list[T]:
        """Run `job` in the pool, with an equal number of entries for each thread."""

        def find_row(fraction: float) -> int:
            indptr = self.values.indptr
            row = indptr.searchsorted(indptr.dtype.type(fraction * self.values.nnz))
            return int(self.rows.searchsorted(row) if len(self.rows) else row)

        row_nanoseconds = _ROW_NANOSECONDS + self.mean_row_length * nanoseconds_per_entry
        return split_rows(
            job, self.row_count, self.row_count * row_nanoseconds, max_range_rows, find_row
        )

    def matmul(self, coef: Array) -> Array:
        coef, out = np.ascontiguousarray(coef), np.zeros((self.row_count, len(coef)))

        def job(ranges: RowRanges) -> None:
            for start, stop in ranges:
                sparse.matmul(self.source, start, stop, coef, out)

        self._split_rows(job, nanoseconds_per_entry=len(coef))
        return out

    def accumulate_gradient(
        self, coef: Array, row_function: RowFunction, precision: Precision
    ) -> PassSums:
        if not (loss_kernel := row_function.create_cpu_kernel()):
            return self._accumulate_unfused(coef, row_function)
        output_count, column_count = coef.shape
        padded = 1 if output_count == 1 else -(-output_count // GROUP_SIZE) * GROUP_SIZE
        tile_rows = int(_TILE_ENTRIES // (self.mean_row_length + 1))
        tile_rows = min(max(tile_rows, _MIN_TILE_ROWS), MAX_TILE_ROWS)
        counts = loss_kernel.model_count, loss_kernel.extra_count

        def job(ranges: RowRanges) -> tuple[Array, Array]:
            # Row j holds the coefficients of column j, then its gradient. See `kernels.sparse`.
            table = aligned_zeros(column_count, 2 * padded, precision)
            with np.errstate(over="ignore"):
                table[:, :output_count] = coef.T
            view = table if output_count == 1 else table.reshape(column_count, 2, padded)
            logits = np.zeros((2 * padded, tile_rows))
            accumulators = create_row_accumulators(tile_rows, *counts)
            for start, stop in ranges:
                sparse.accumulate_gradient(
                    self.source, start, stop, loss_kernel, view, logits, accumulators
                )
            return table[:, padded : padded + output_count].T, accumulators

        min_entries = min(_MIN_PARALLEL_ENTRIES_PER_COLUMN * column_count, _ALWAYS_PARALLEL_ENTRIES)
        is_serial = self.row_count * self.mean_row_length < min_entries
        parts = self._split_rows(job, nanoseconds_per_entry=0 if is_serial else 2 + padded / 2)
        return merge_thread_sums(parts, loss_kernel.model_count)

    @np.errstate(all="ignore")  # Non-finite values are reported after the first gradient.
    def _accumulate_unfused(self, coef: Array, row_function: RowFunction) -> PassSums:
        """Compute the gradient in two passes, for a loss that has no kernel."""
        feature_count, gradient = self.feature_count, np.empty(coef.shape)
        intercepts = coef[:, feature_count:].sum(1, keepdims=True)
        logits = self.matmul(coef[:, :feature_count]).T + intercepts
        residuals, sums, maxima = row_function.apply(logits, slice(None))
        gradient[:, :feature_count] = residuals @ self.to_scipy()
        gradient[:, feature_count:] = residuals.sum(1, keepdims=True)
        return PassSums(gradient, sums.tolist(), maxima.tolist())

    def compute_grams(self, weights: RowWeights, count: int, precision: Precision) -> Array:
        size = self.feature_count + self.scaling.has_intercept

        def job(ranges: RowRanges) -> Array:
            out = np.zeros((count, size, size))
            for start, stop in ranges:
                chunk = weights(slice(start, stop))
                sparse.add_half_grams(self.source, start, stop, chunk, out)
            return out

        nanoseconds_per_entry = count * self.mean_row_length / 2
        half = sum_in_place(
            self._split_rows(job, nanoseconds_per_entry, WEIGHT_CHUNK_SIZE // count)
        )

        return half + half.mT

    def compute_gram_diagonal(self, weights: RowWeights) -> Array:
        def job(ranges: RowRanges) -> Array:
            out = np.zeros(self.feature_count + self.scaling.has_intercept)
            for start, stop in ranges:
                chunk = weights(slice(start, stop))
                sparse.add_squares(self.source, start, stop, chunk, out)
            return out

        parts = self._split_rows(job, nanoseconds_per_entry=2, max_range_rows=WEIGHT_CHUNK_SIZE)
        return sum_in_place(parts)
