"""The two ways to read a dense matrix through the cache: tiles of rows, and panels of columns.

A tile is a buffer of whole standardized rows, loaded once for both coef @ X.T and residuals @ X.
Too few rows of a very wide matrix fit in a tile, so it is read twice in panels (subsets of columns)
instead: once for the logits, skipping columns with zero coefficients, and once for the gradient.
"""

import math
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from torchlogit.backends.cpu.base import MAX_TILE_ROWS, sum_in_place
from torchlogit.backends.cpu.kernels import dense
from torchlogit.backends.cpu.kernels.loss_kernel import LossKernel, create_row_accumulators
from torchlogit.backends.cpu.kernels.memory import aligned_zeros
from torchlogit.backends.cpu.kernels.products import BLOCK_SIZE, VECTOR_BYTES
from torchlogit.backends.cpu.kernels.tiles import DenseSource
from torchlogit.backends.cpu.thread_pool import RowRanges, get_thread_count, split_rows
from torchlogit.common.arrays import Array
from torchlogit.matrices import PassSums, RowFunction, RowWeights, Scaling

# A tile fits the L2 cache. A column-major source gets a taller one, to read longer contiguous runs.
_ROW_MAJOR_TILE_BYTES, _COLUMN_MAJOR_TILE_BYTES = 2**18, 2**20
_TILE_ROW_MULTIPLE = 8  # The side of the square that the tile loader transposes.

# Panels replace tiles that have at most this many rows.
_ROW_MAJOR_PANEL_THRESHOLD, _COLUMN_MAJOR_PANEL_THRESHOLD = 8, 24
_MIN_PANEL_COLUMNS, _MIN_PANEL_ELEMENTS = 256, 2**19  # These amortize the setup of a panel.
_MAX_PANEL_OUTPUTS = 32  # The logits of every row are in memory at once.
_MAX_ACTIVE_FRACTION = 0.1  # With more nonzero coefficients, reading whole rows is faster.

# A chunk of rows must amortize the addition of its Gram matrix, and take about a second at most.
_MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS, _MAX_CHUNK_PRODUCTS = 256, 2048, 4e10
_MIN_CHUNKS_PER_THREAD = 2  # The threads' buffers then hold at most half of the rows.
_PRODUCT_NANOSECONDS = 0.01


class Tiling:
    """A dense matrix as the kernels read it, and the sizes of its buffers at one precision."""

    def __init__(self, source: DenseSource, dtype: np.dtype) -> None:
        self.source, self.dtype = source, dtype
        self.column_count = len(source.addresses) + source.has_intercept
        lanes = VECTOR_BYTES // dtype.itemsize
        # `pitch` is a tile's row stride in elements. It is an odd number of SIMD vectors, so that
        # rows do not map to the same cache sets.
        self.pitch = (-(-self.column_count // lanes) | 1) * lanes
        tile_bytes = _ROW_MAJOR_TILE_BYTES if source.is_row_major else _COLUMN_MAJOR_TILE_BYTES
        multiples = tile_bytes // (self.pitch * dtype.itemsize * _TILE_ROW_MULTIPLE)
        self.tile_rows = min(max(multiples, 1) * _TILE_ROW_MULTIPLE, MAX_TILE_ROWS)

    @classmethod
    def from_columns(
        cls, columns: Array | Sequence[Array], rows: Array, scaling: Scaling, dtype: np.dtype
    ) -> Self:
        """Return the tiling of the selected `rows` of `columns`, which must outlive it."""
        first = columns[0]
        if isinstance(columns, np.ndarray):
            addresses = first.ctypes.data + np.arange(len(columns)) * columns.strides[0]
        else:
            addresses = np.array([column.ctypes.data for column in columns])
        center, inverse_scale = np.zeros((2, len(columns)), np.result_type(first.dtype, dtype))
        inverse_scale[:] = 1
        if scaling.scale is not None:
            with np.errstate(all="ignore"):
                center[:] = scaling.center
                inverse_scale /= scaling.scale
        is_row_major = bool((addresses[1:] - addresses[:-1] == first.itemsize).all())
        location = addresses, first.strides[0], is_row_major, np.empty(0, first.dtype), rows
        return cls(DenseSource(*location, center, inverse_scale, scaling.has_intercept), dtype)

    def select_panel(self, features: Array | slice) -> Tiling:
        """Return the tiling of `features`, without the intercept."""
        source = self.source._replace(
            addresses=self.source.addresses[features],
            is_row_major=self.source.is_row_major and isinstance(features, slice),
            center=self.source.center[features],
            inverse_scale=self.source.inverse_scale[features],
            has_intercept=False,
        )
        return Tiling(source, self.dtype)

    def allocate_tile(self, row_count: int = 0) -> Array:
        return aligned_zeros(row_count or self.tile_rows, self.pitch, self.dtype)

    def allocate_buffers(self, output_count: int, loss_kernel: LossKernel) -> dense.GradientBuffers:
        """Return one thread's buffers. Half of the logit rows are the kernel's scratch space."""
        counts = loss_kernel.model_count, loss_kernel.extra_count
        return (
            np.zeros((2 * output_count, self.tile_rows)),
            np.empty((output_count, self.tile_rows), self.dtype),
            create_row_accumulators(self.tile_rows, *counts),
        )

    def pad_coef(self, coef: Array) -> Array:
        """Return `coef` in the dtype and pitch of a tile, with several outputs padded to blocks."""
        padded = self.allocate_tile(_round_up_outputs(len(coef)))
        with np.errstate(over="ignore"):
            padded[: len(coef), : self.column_count] = coef
        return padded


def _round_up_outputs(output_count: int) -> int:
    return 1 if output_count == 1 else -(-output_count // BLOCK_SIZE) * BLOCK_SIZE


def prefers_panels(tiling: Tiling, coef: Array) -> bool:
    """Return whether panels compute the gradient at `coef` faster than tiles."""
    if len(coef) > _MAX_PANEL_OUTPUTS:
        return False
    if not tiling.source.is_row_major:
        return tiling.tile_rows <= _COLUMN_MAJOR_PANEL_THRESHOLD
    return (
        tiling.tile_rows <= _ROW_MAJOR_PANEL_THRESHOLD
        and len(coef) > BLOCK_SIZE
        and float(coef.any(0).mean()) <= _MAX_ACTIVE_FRACTION
    )


@np.errstate(all="ignore")  # Non-finite values are reported after the first gradient.
def accumulate_panels(
    tiling: Tiling, row_count: int, coef: Array, row_function: RowFunction
) -> PassSums:
    """Return row_function(coef @ X.T) @ X in two passes, with the loss's reference formula."""
    feature_count = len(tiling.source.addresses)
    logits = _compute_logits(tiling, row_count, coef[:, :feature_count])
    logits += coef[:, feature_count:].sum(1, keepdims=True)
    residuals, sums, maxima = row_function.apply(logits, slice(None))
    gradient = np.empty(coef.shape)
    gradient[:, feature_count:] = residuals.sum(1, keepdims=True)
    _sum_weighted_rows(tiling, residuals, gradient[:, :feature_count])
    return PassSums(gradient, sums.tolist(), maxima.tolist())


def _compute_logits(tiling: Tiling, row_count: int, coef: Array) -> Array:
    """Return coef @ X.T, reading only the columns that have a nonzero coefficient."""
    [active] = coef.any(0).nonzero()

    def job(ranges: RowRanges) -> Array:
        total, product = np.zeros((2, row_count, len(coef)))
        for start, stop in ranges:
            panel = tiling.select_panel(active[start:stop])
            padded = panel.pad_coef(coef[:, active[start:stop]])
            logits = np.empty((len(padded), panel.tile_rows))
            dense.matmul(panel.source, 0, row_count, padded, panel.allocate_tile(), logits, product)
            total += product
        return total

    return np.ascontiguousarray(
        sum_in_place(_split_panels(job, row_count, len(active), len(coef))).T
    )


def _sum_weighted_rows(tiling: Tiling, residuals: Array, out: Array) -> None:
    """Set out = residuals @ X."""
    output_count, row_count = residuals.shape
    padded = np.zeros((_round_up_outputs(output_count), row_count), tiling.dtype)
    min_residual = dense.MIN_FLOAT32_WEIGHT * (tiling.dtype == np.float32)
    padded[:output_count] = np.where(abs(residuals) < min_residual, 0, residuals)

    def job(ranges: RowRanges) -> None:
        for start, stop in ranges:
            panel = tiling.select_panel(slice(start, stop))
            sums = np.zeros((len(padded), panel.pitch))
            dense.add_weighted_rows(panel.source, padded, panel.allocate_tile(), sums)
            out[:, start:stop] = sums[:output_count, : panel.column_count]

    _split_panels(job, row_count, out.shape[1], output_count)


def _split_panels[T](
    job: Callable[[RowRanges], T], row_count: int, column_count: int, output_count: int
) -> list[T]:
    """Run `job` on each thread's ranges of columns."""
    # An element takes about 0.5 ns to load, and 0.04 ns for each output.
    nanoseconds = row_count * column_count * (0.5 + output_count / 25)
    panel_columns = max(_MIN_PANEL_COLUMNS, _MIN_PANEL_ELEMENTS // row_count)
    return split_rows(job, column_count, nanoseconds, panel_columns)


@np.errstate(all="ignore")
def compute_wide_gram(tiling: Tiling, row_count: int, weights: RowWeights) -> Array:
    """Return X.T @ diag(weights) @ X, by BLAS."""
    size, thread_count = tiling.column_count, get_thread_count()
    max_rows = min(_MAX_CHUNK_ROWS, _MAX_CHUNK_PRODUCTS / size**2)
    chunks_per_thread = max(math.ceil(row_count / max_rows / thread_count), _MIN_CHUNKS_PER_THREAD)
    chunk_rows = max(math.ceil(row_count / chunks_per_thread / thread_count), _MIN_CHUNK_ROWS)
    min_weight = dense.MIN_FLOAT32_WEIGHT * (tiling.dtype == np.float32)

    def job(ranges: RowRanges) -> Array:
        tile, total = tiling.allocate_tile(chunk_rows), np.zeros((size, size))
        product = np.empty((size, size), tiling.dtype)
        for index, _ in ranges:
            start = index * chunk_rows
            [chunk] = weights(slice(start, min(start + chunk_rows, row_count)))
            factors = np.sqrt(np.where(abs(chunk) < min_weight, 0, abs(chunk))).astype(tiling.dtype)
            dense.load_scaled_rows(tiling.source, start, factors, tile)
            scaled = tile[: len(factors), :size]
            # NumPy halves the work if both operands are the same array.
            signed = (
                scaled * np.sign(chunk[:, None], dtype=tile.dtype) if chunk.min() < 0 else scaled
            )
            total += np.matmul(signed.T, scaled, out=product)
        return total

    nanoseconds = row_count * size**2 * _PRODUCT_NANOSECONDS
    return sum_in_place(split_rows(job, math.ceil(row_count / chunk_rows), nanoseconds, 1))
