"""Matrix products over the rows of a dense matrix, computed one cache-sized tile at a time.

A tile is a padded buffer that `load_tile` fills with standardized rows and any intercept column.
X is its filled part, of `shape` (`count`, `width`), and `pitch` is its row stride in elements.
`lanes` is the number of elements in a SIMD vector, and a `panel` is the (rows, SIMD vectors) of X
that one microkernel call reads. `at(array, index)` is a pointer to `array[index]`.
"""

from torchlogit.backends.cpu.kernels.jit import inlined, kernel, routine
from torchlogit.backends.cpu.kernels.loss_kernel import LossKernel, apply_loss_kernel
from torchlogit.backends.cpu.kernels.memory import CACHE_LINE, at, prefetch
from torchlogit.backends.cpu.kernels.products import (
    BLOCK_SIZE,
    PANEL_SIZE,
    SINGLE_OUTPUT_PANEL_SIZE,
    VECTOR_BYTES,
    add_rows_block,
    add_rows_one,
    dots_block,
    dots_one,
)
from torchlogit.backends.cpu.kernels.tiles import DenseSource, load_tile
from torchlogit.common.arrays import Array

type AddressRange = tuple[int, int]
"""The (start, end) byte addresses to prefetch, so that memory loads overlap with arithmetic."""

type GradientBuffers = tuple[Array, Array, Array]
"""The float64 logits, the residuals in the dtype of the tile, and the accumulators in which the
loss kernel sums the loss and records the largest logit change."""

MIN_FLOAT32_WEIGHT = 1e-30
"""Smaller row weights and residuals are flushed to zero, to avoid slow float32 subnormals."""

_PREFETCH_LINES_PER_BLOCK = 32  # Cache lines that load during one `add_rows_block` call, roughly.
_GRAM_BAND_ROWS = 128  # The number of Gram matrix rows updated together, which stay in cache.
_SCALED_RUN_LENGTH = 32  # This many rows stay in cache between their load and their scaling.
_MIRROR_COLUMNS = 16  # The number of columns transposed together: two cache lines of float64.


@routine
def _locate_rows(source: DenseSource, first: int, count: int) -> AddressRange:
    """Return the addresses of `count` rows from `first`, or an empty range if not contiguous."""
    # `addresses` has one entry per column, `prototype` has the dtype, and `rows` selects a subset.
    start = source.addresses[0] + first * source.row_stride
    is_packed = source.row_stride == len(source.addresses) * source.prototype.itemsize
    is_contiguous = is_packed and source.is_row_major and not len(source.rows)
    return start, start + count * source.row_stride * is_contiguous


@routine
def _compute_logits(
    coef: Array, tile: Array, count: int, width: int, next_tile: AddressRange, logits: Array
) -> None:
    """Set logits = coef @ X.T, while prefetching the first half of `next_tile`."""
    pitch, (address, end) = tile.shape[1], next_tile
    lines_per_block = (end - address) * BLOCK_SIZE // (2 * CACHE_LINE * count)
    for i in range(0, count, BLOCK_SIZE):
        x = at(tile, (i, 0))
        for _ in range(lines_per_block):
            prefetch(address)
            address += CACHE_LINE
        if len(coef) == 1:
            dots_one(at(logits, (0, i)), 0, at(coef, (0, 0)), x, pitch, width)
        else:
            for k in range(0, len(coef), BLOCK_SIZE):
                dots_block(at(logits, (k, i)), logits.shape[1], at(coef, (k, 0)), x, pitch, width)


@inlined
def _add_tile(tile: Array, shape: tuple[int, int], weights: Array, first: int, out: Array) -> None:
    """Add weights[:, first:] @ X to `out`."""
    (count, width), pitch, lanes = shape, tile.shape[1], VECTOR_BYTES // tile.itemsize
    panel_size = SINGLE_OUTPUT_PANEL_SIZE if len(weights) == 1 else PANEL_SIZE
    for j in range(0, width, panel_size * lanes):
        x, panel = at(tile, (0, j)), (count, min(panel_size, (width - j + lanes - 1) // lanes))
        if len(weights) == 1:
            add_rows_one(at(out, (0, j)), at(weights, (0, first)), (0, 1), x, pitch, panel)
        else:
            for k in range(0, len(weights), BLOCK_SIZE):
                block, strides = at(weights, (k, first)), (weights.shape[1], 1)
                add_rows_block(at(out, (k, j)), block, strides, x, pitch, panel)


@kernel
def accumulate_gradient(
    source: DenseSource,
    start: int,
    stop: int,
    loss_kernel: LossKernel,
    coef: Array,
    tile: Array,
    buffers: GradientBuffers,
    out: Array,
) -> None:
    """Add loss_kernel(coef @ X.T) @ X to `out`, for the rows from `start` to `stop`."""
    logits, residuals, accumulators = buffers
    min_residual = MIN_FLOAT32_WEIGHT if tile.itemsize == 4 else 0.0
    for first in range(start, stop, len(tile)):
        count = min(len(tile), stop - first)
        width = load_tile(source, first, count, stop, tile)
        _compute_logits(
            coef, tile, count, width, _locate_rows(source, first + count, count), logits
        )
        apply_loss_kernel(loss_kernel, logits, first, count, accumulators)
        # The loss kernel overwrote `logits` with float64 residuals. Cast them to the tile's dtype.
        exact, rounded = at(logits, (0, 0)), at(residuals, (0, 0))
        for i in range(residuals.size):
            rounded[i] = 0.0 if abs(exact[i]) < min_residual else exact[i]
        _add_tile(tile, (count, width), residuals, 0, out)


@kernel
def matmul(
    source: DenseSource, start: int, stop: int, coef: Array, tile: Array, logits: Array, out: Array
) -> None:
    """Set out = X @ coef.T, for the rows from `start` to `stop`."""
    for first in range(start, stop, len(tile)):
        count = min(len(tile), stop - first)
        width = load_tile(source, first, count, stop, tile)
        _compute_logits(coef, tile, count, width, (0, 0), logits)  # (0, 0) prefetches nothing.
        for k in range(out.shape[1]):
            for i in range(count):
                at(out, (first + i, k))[0] = logits[k, i]


@kernel
def add_weighted_rows(source: DenseSource, weights: Array, tile: Array, out: Array) -> None:
    """Add weights @ X to `out`."""
    stop = weights.shape[1]
    for first in range(0, stop, len(tile)):
        count = min(len(tile), stop - first)
        _add_tile(tile, (count, load_tile(source, first, count, stop, tile)), weights, first, out)


@kernel
def add_grams(
    source: DenseSource,
    start: int,
    stop: int,
    weights: Array,
    tile: Array,
    scaled: Array,
    out: Array,
) -> None:
    """Add X.T @ diag(weights[m]) @ X to the lower triangle of out[m].

    The first column of `weights` belongs to row `start`. `scaled` is a buffer with the shape of
    `tile`, for diag(weights[m]) @ X.
    """
    pitch, lanes = tile.shape[1], VECTOR_BYTES // tile.itemsize
    min_weight = MIN_FLOAT32_WEIGHT if tile.itemsize == 4 else 0.0
    for first in range(start, stop, len(tile)):
        count = min(len(tile), stop - first)
        width = load_tile(source, first, count, stop, tile)
        address, end = _locate_rows(source, first + count, count)
        for m in range(len(weights)):
            weight = at(weights, (m, first - start))
            for i in range(count):
                x, product = at(tile, (i, 0)), at(scaled, (i, 0))
                factor = tile.dtype.type(0.0 if abs(weight[i]) < min_weight else weight[i])
                for j in range(pitch):
                    product[j] = factor * x[j]
            for band_start in range(0, width, _GRAM_BAND_ROWS):
                band_stop = min(band_start + _GRAM_BAND_ROWS, width)
                for j in range(0, band_stop, PANEL_SIZE * lanes):
                    x = at(tile, (0, j))
                    for k in range(max(j, band_start), band_stop, BLOCK_SIZE):
                        for _ in range(_PREFETCH_LINES_PER_BLOCK if address < end else 0):
                            prefetch(address)
                            address += CACHE_LINE
                        # Use only the SIMD vectors from column j up to the block's diagonal.
                        panel = count, min(PANEL_SIZE, (k - j + BLOCK_SIZE + lanes - 1) // lanes)
                        left = at(scaled, (0, k))
                        # The strides (1, pitch) read `scaled` as its transpose.
                        add_rows_block(at(out, (m, k, j)), left, (1, pitch), x, pitch, panel)


@kernel
def load_scaled_rows(source: DenseSource, start: int, factors: Array, tile: Array) -> None:
    """Fill `tile` with the rows from `start`, each multiplied by its entry of `factors`."""
    stop = start + len(factors)
    for first in range(0, len(factors), _SCALED_RUN_LENGTH):
        run = tile[first : min(first + _SCALED_RUN_LENGTH, len(factors))]
        width = load_tile(source, start + first, len(run), stop, run)
        for i in range(len(run)):
            x, factor = at(run, (i, 0)), factors[first + i]
            for j in range(width):
                x[j] *= factor


@kernel
def mirror_lower_triangles(matrices: Array, size: int) -> None:
    """Copy the lower triangle of each matrix to its upper triangle."""
    for m in range(len(matrices)):
        for first in range(0, size, _MIRROR_COLUMNS):
            for i in range(first, size):
                for j in range(first, min(first + _MIRROR_COLUMNS, i)):
                    matrices[m, j, i] = matrices[m, i, j]


@kernel
def add_squares(
    source: DenseSource, start: int, stop: int, weights: Array, tile: Array, out: Array
) -> None:
    """Add weights @ X**2 to `out`. The first weight belongs to row `start`."""
    for first in range(start, stop, len(tile)):
        count = min(len(tile), stop - first)
        width = load_tile(source, first, count, stop, tile)
        for i in range(count):
            x, weight = at(tile, (i, 0)), weights[first - start + i]
            for j in range(width):
                out[j] += weight * x[j] * x[j]
