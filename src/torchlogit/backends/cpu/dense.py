"""A dense matrix in host memory, which the compiled kernels read in place."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from torchlogit.backends.cpu.base import (
    ALL_ROWS,
    MAX_TILE_ROWS,
    WEIGHT_CHUNK_SIZE,
    compose_rows,
    merge_thread_sums,
    sum_in_place,
)
from torchlogit.backends.cpu.kernels import dense
from torchlogit.backends.cpu.kernels.coordinate_descent import CscMatrix, pad_row_count
from torchlogit.backends.cpu.kernels.memory import aligned_zeros
from torchlogit.backends.cpu.kernels.products import BLOCK_SIZE
from torchlogit.backends.cpu.thread_pool import RowRanges, split_rows
from torchlogit.backends.cpu.tiling import (
    Tiling,
    accumulate_panels,
    compute_wide_gram,
    prefers_panels,
)
from torchlogit.common.arrays import HOST, Array, Precision
from torchlogit.matrices import (
    UNSCALED,
    PassSums,
    RowFunction,
    RowWeights,
    Scaling,
    estimate_dense_scaling,
)

_MAX_EINSUM_PRODUCTS = 100_000  # Up to this many multiplications, einsum is faster than a kernel.
_MIN_BLAS_GRAM_COLUMNS = 1200  # From here on, a tile no longer fits the cache, and BLAS is faster.
_TRANSPOSE_CHUNK_ROWS = 256  # A chunk stays in cache while it is transposed.
_MAX_COPIED_COLUMN_LENGTH = 3000  # Copying a shorter column is faster than creating a view of it.
_SCAN_CHUNK_SIZE = 2**18  # The number of elements that `find_invalid_value` converts at a time.

# Time estimates, from which `split_rows` chooses a thread count. A gather copies one element.
_ROW_NANOSECONDS, _GATHER_NANOSECONDS = 5, 5
_LOAD_NANOSECONDS_PER_BYTE, _PRODUCT_NANOSECONDS_PER_BYTE = 0.03, 0.005


@dataclass(frozen=True)
class NumbaDense:
    """Implements `HostMatrix`. Selecting rows and standardizing copy no values."""

    values: Array | Sequence[Array]
    """A 2-D array with any strides, or a list of columns that share one dtype and one stride."""
    scaling: Scaling = UNSCALED
    rows: Array = field(default_factory=lambda: ALL_ROWS)
    _tilings: dict[Precision, Tiling] = field(default_factory=dict, init=False)

    device = HOST

    def __getstate__(self) -> dict[str, object]:
        """Omit the tilings, whose addresses are not valid for a copy of the values."""
        return vars(self) | {"_tilings": {}}

    @property
    def _columns(self) -> Array | Sequence[Array]:
        return self.values.T if isinstance(self.values, np.ndarray) else self.values

    @cached_property
    def row_count(self) -> int:
        return len(self.rows) or len(self._columns[0])

    @cached_property
    def feature_count(self) -> int:
        return len(self._columns)

    @property
    def mean_row_length(self) -> float:
        return self.feature_count

    def select_rows(self, rows: Array) -> Self:
        return replace(self, rows=compose_rows(self.rows, rows))

    def select_columns(self, features: Array) -> Self:
        scaling, values = self.scaling.select_columns(features), self.values
        if isinstance(values, np.ndarray) and values.flags.c_contiguous:
            copy = np.empty((len(values), len(features)), values.dtype)

            def job(ranges: RowRanges) -> None:
                for start, stop in ranges:
                    values[start:stop].take(features, 1, copy[start:stop], mode="clip")

            split_rows(job, len(copy), _GATHER_NANOSECONDS * copy.size)
            return replace(self, values=copy, scaling=scaling)
        columns = self._columns
        if isinstance(columns, np.ndarray) and columns.shape[1] <= _MAX_COPIED_COLUMN_LENGTH:
            return replace(self, values=columns[features].T, scaling=scaling)
        return replace(self, values=[columns[j] for j in features.tolist()], scaling=scaling)

    def read_rows(self, rows: Array | None) -> Array:
        if rows is None:
            return self._read_values(self.rows if len(self.rows) else slice(None))
        return self._read_values(compose_rows(self.rows, rows))

    def _read_values(self, rows: Array | slice) -> Array:
        """Return `rows` of `values` in float64, regardless of the row selection."""
        if isinstance(self.values, np.ndarray):
            return self.values[rows].astype(np.float64, copy=False)
        return np.stack([column[rows] for column in self.values], 1, dtype=np.float64)

    def estimate_scaling(self, rows: Array, has_intercept: bool, min_scale: float) -> Scaling:
        return estimate_dense_scaling(self.read_rows(rows), has_intercept, min_scale)

    def standardize(self, scaling: Scaling) -> Self:
        return replace(self, scaling=scaling)

    def copy_into(self, out: Array) -> None:
        is_whole_array = isinstance(self.values, np.ndarray) and not len(self.rows)
        raw, scaling = self.values if is_whole_array else self.read_rows(None), self.scaling
        if scaling.center is None or scaling.scale is None:
            out[:] = raw
            return
        with np.errstate(all="ignore"):
            centered = np.subtract(raw, scaling.center, dtype=float)
            out[:] = np.multiply(centered, 1 / scaling.scale, out=centered)

    def to_csc(self) -> CscMatrix:
        row_count, feature_count = self.row_count, self.feature_count
        column_count, pitch = feature_count + self.scaling.has_intercept, pad_row_count(row_count)
        values = aligned_zeros(column_count, pitch, np.float32)
        values[feature_count:, :row_count] = 1
        for start in range(0, row_count, _TRANSPOSE_CHUNK_ROWS):
            stop = min(start + _TRANSPOSE_CHUNK_ROWS, row_count)
            self.select_rows(np.arange(start, stop)).copy_into(values[:feature_count, start:stop].T)
        return CscMatrix(
            np.arange(column_count + 1) * pitch, np.empty(0, np.uint32), values.ravel()
        )

    def find_invalid_value(self, limit: float) -> tuple[int, int, float] | None:
        chunk_rows = max(1, _SCAN_CHUNK_SIZE // self.feature_count)
        for start in range(0, len(self._columns[0]), chunk_rows):
            chunk = self._read_values(slice(start, start + chunk_rows))
            if not -limit <= chunk.min() <= chunk.max() <= limit:
                row, column = np.argwhere(~(np.abs(chunk) <= limit))[0].tolist()
                return start + row, column, float(chunk[row, column])
        return None

    def _get_tiling(self, precision: Precision) -> Tiling:
        if precision not in self._tilings:
            arguments = self._columns, self.rows, self.scaling, np.dtype(precision)
            self._tilings[precision] = Tiling.from_columns(*arguments)
        return self._tilings[precision]

    def _estimate_nanoseconds(self, tiling: Tiling, products_per_element: float) -> float:
        per_byte = _LOAD_NANOSECONDS_PER_BYTE + _PRODUCT_NANOSECONDS_PER_BYTE * products_per_element
        row_bytes = self.feature_count * tiling.dtype.itemsize
        return self.row_count * (_ROW_NANOSECONDS + row_bytes * per_byte)

    def matmul(self, coef: Array) -> Array:
        if self.row_count * coef.size <= _MAX_EINSUM_PRODUCTS:
            with np.errstate(all="ignore"):
                return np.einsum("ij,kj->ik", self.read_rows(None), coef)
        tiling = self._get_tiling("float64")
        padded, out = tiling.pad_coef(coef), np.empty((self.row_count, len(coef)))

        def job(ranges: RowRanges) -> None:
            tile, logits = tiling.allocate_tile(), np.empty((len(padded), tiling.tile_rows))
            for start, stop in ranges:
                dense.matmul(tiling.source, start, stop, padded, tile, logits, out)

        split_rows(job, self.row_count, self._estimate_nanoseconds(tiling, len(coef)))
        return out

    def accumulate_gradient(
        self, coef: Array, row_function: RowFunction, precision: Precision
    ) -> PassSums:
        tiling = self._get_tiling(precision)
        if prefers_panels(tiling, coef) or not (loss_kernel := row_function.create_cpu_kernel()):
            return accumulate_panels(tiling, self.row_count, coef, row_function)
        padded = tiling.pad_coef(coef)

        def job(ranges: RowRanges) -> tuple[Array, Array]:
            tile, out = tiling.allocate_tile(), np.zeros(padded.shape)
            buffers = tiling.allocate_buffers(len(padded), loss_kernel)
            for start, stop in ranges:
                dense.accumulate_gradient(
                    tiling.source, start, stop, loss_kernel, padded, tile, buffers, out
                )
            return out[: len(coef), : tiling.column_count], buffers[-1]

        parts = split_rows(job, self.row_count, self._estimate_nanoseconds(tiling, 2 * len(coef)))
        return merge_thread_sums(parts, loss_kernel.model_count)

    def compute_grams(self, weights: RowWeights, count: int, precision: Precision) -> Array:
        tiling = self._get_tiling(precision)
        size = tiling.column_count
        if count == 1 and size >= _MIN_BLAS_GRAM_COLUMNS:
            return compute_wide_gram(tiling, self.row_count, weights)[None]

        def job(ranges: RowRanges) -> Array:
            tile, scaled = tiling.allocate_tile(MAX_TILE_ROWS), tiling.allocate_tile(MAX_TILE_ROWS)
            out = np.zeros((count, size + BLOCK_SIZE, tiling.pitch))
            for start, stop in ranges:
                chunk = weights(slice(start, stop))
                dense.add_grams(tiling.source, start, stop, chunk, tile, scaled, out)
            return out

        nanoseconds = self._estimate_nanoseconds(tiling, count * self.feature_count / 2)
        grams = sum_in_place(
            split_rows(job, self.row_count, nanoseconds, WEIGHT_CHUNK_SIZE // count)
        )
        dense.mirror_lower_triangles(grams, size)
        return grams[:, :size, :size]

    def compute_gram_diagonal(self, weights: RowWeights) -> Array:
        tiling = self._get_tiling("float64")

        def job(ranges: RowRanges) -> Array:
            tile, out = tiling.allocate_tile(), np.zeros(tiling.column_count)
            for start, stop in ranges:
                chunk = weights(slice(start, stop))
                dense.add_squares(tiling.source, start, stop, chunk, tile, out)
            return out

        nanoseconds = self._estimate_nanoseconds(tiling, products_per_element=4)
        return sum_in_place(split_rows(job, self.row_count, nanoseconds, WEIGHT_CHUNK_SIZE))
