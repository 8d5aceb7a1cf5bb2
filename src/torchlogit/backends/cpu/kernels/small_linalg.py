"""Linear algebra on matrices that fit in the cache, with rows padded to whole SIMD vectors."""

import math

from torchlogit.backends.cpu.kernels.jit import kernel, routine, shared_routine, summing_routine
from torchlogit.backends.cpu.kernels.memory import at
from torchlogit.backends.cpu.kernels.products import (
    BLOCK_SIZE,
    GROUP_SIZE,
    PANEL_SIZE,
    SINGLE_OUTPUT_PANEL_SIZE,
    VECTOR_BYTES,
    add_group,
    add_rows_block,
    add_rows_one,
)
from torchlogit.backends.cpu.kernels.tolerances import MIN_CURVATURE, MIN_PIVOT
from torchlogit.common.arrays import Array

_LANES = VECTOR_BYTES // 8  # The float64 values in one vector.


def get_row_stride(length: int) -> int:
    """Round `length` up to an odd number of cache lines, so that rows use different cache sets."""
    return (-(-length // GROUP_SIZE) | 1) * GROUP_SIZE


@routine
def clear(target: Array, count: int) -> None:
    """Set `count` values at the pointer `target` to zero."""
    for j in range(count):
        target[j] = 0.0


@summing_routine
def dot(left: Array, right: Array, count: int) -> float:
    """Return the inner product of `count` values at two pointers."""
    total = 0.0
    for j in range(count):
        total += left[j] * right[j]
    return total


@shared_routine
def add_product(
    out: Array, left: Array, right: Array, first: int, shape: tuple[int, int, int], lower: bool
) -> None:
    """Compute out += left @ right[first:], where `shape` is the (m, k, n) of the product.

    `out` and `right` have the same row stride. `lower` skips most elements above the diagonal.
    """
    (row_count, inner_count, column_count), stride = shape, right.shape[1]
    left_strides, blocked_count = (left.shape[1], 1), row_count - row_count % BLOCK_SIZE
    for j in range(0, column_count, PANEL_SIZE * _LANES):
        x = at(right, (first, j))
        vector_count = min(PANEL_SIZE, (column_count - j + _LANES - 1) // _LANES)
        for k in range(j * lower, blocked_count, BLOCK_SIZE):
            to_diagonal = (k - j + BLOCK_SIZE - 1) // _LANES + 1
            panel = inner_count, min(vector_count, to_diagonal) if lower else vector_count
            add_rows_block(at(out, (k, j)), at(left, (k, 0)), left_strides, x, stride, panel)
    for j in range(0, column_count, SINGLE_OUTPUT_PANEL_SIZE * _LANES):
        x = at(right, (first, j))
        panel = (
            inner_count,
            min(SINGLE_OUTPUT_PANEL_SIZE, (column_count - j + _LANES - 1) // _LANES),
        )
        for k in range(blocked_count, row_count):
            add_rows_one(at(out, (k, j)), at(left, (k, 0)), left_strides, x, stride, panel)


@kernel
def invert_all(matrices: Array, factor: Array, log_determinants: Array) -> None:
    """Invert symmetric `matrices` in place by Cholesky factorization. `factor` is scratch space.

    A log determinant of NaN marks a matrix that is not positive definite.
    """
    count, size, _ = matrices.shape
    for b in range(count):
        log_determinants[b] = 0.0
        for i in range(size):
            row = at(factor, (i, 0))
            for j in range(i + 1):
                remainder = matrices[b, i, j] - dot(row, at(factor, (j, 0)), j)
                row[j] = remainder / factor[j, j] if j < i else math.sqrt(remainder)
            log_determinants[b] += 2 * math.log(row[i]) if row[i] > 0 else math.nan
        # Store inverse(L).T in `matrices[b]`, where L is `factor`. The result is its Gram matrix.
        for j in range(size):
            column = at(matrices, (b, j, 0))
            clear(column, size)
            for i in range(j, size):
                known = dot(at(factor, (i, j)), at(matrices, (b, j, j)), i - j)
                column[i] = ((i == j) - known) / factor[i, i]
        for i in range(size):
            for j in range(i + 1):
                factor[i, j] = dot(at(matrices, (b, i, i)), at(matrices, (b, j, i)), size - i)
        for i in range(size):
            for j in range(size):
                matrices[b, i, j] = factor[max(i, j), min(i, j)]


@routine
def invert_by_elimination(matrix: Array, diagonal: Array) -> bool:
    """Invert `matrix` in place by Gauss-Jordan elimination.

    Returns False if a pivot is too small, relative to `diagonal`, for float64 to resolve.
    """
    size, stride = matrix.shape
    for j in range(size):
        row = at(matrix, (j, 0))
        if not (row[j] >= MIN_PIVOT * diagonal[j] and MIN_CURVATURE < diagonal[j] < math.inf):
            return False
        scale, row[j] = 1 / row[j], 1.0
        for column in range(stride):
            row[column] *= scale
        for i in range(size):
            if i != j:
                element = at(matrix, (i, j))
                factor, element[0] = -element[0], 0.0
                for column in range(0, size, GROUP_SIZE):
                    add_group(at(matrix, (i, column)), factor, at(matrix, (j, column)))
    return True
