"""Operations on float64 rows that are padded to a multiple of GROUP_SIZE columns."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from torchlogit.backends.cpu.kernels.jit import routine
from torchlogit.backends.cpu.kernels.memory import at
from torchlogit.backends.cpu.kernels.products import (
    BLOCK_SIZE,
    GROUP_SIZE,
    PANEL_SIZE,
    VECTOR_BYTES,
    VectorBuilder,
    add_rows_block,
)
from torchlogit.common.arrays import Array

TILE_ROWS = 64
"""About this many rows of two narrow matrices stay in the L1 cache for their product."""


@intrinsic
def combine_groups(_: Any, target: Any, a: Any, x: Any, b: Any, y: Any) -> Any:
    """Set the first GROUP_SIZE elements of `target` to a * x + b * y."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        simd = VectorBuilder(context, builder, types.float64, GROUP_SIZE)
        first = builder.fmul(simd.broadcast(args[1]), simd.load(args[2]))
        simd.store(simd.multiply_add(first, simd.broadcast(args[3]), simd.load(args[4])), args[0])

    return types.void(target, types.float64, x, types.float64, y), emit


@routine
def add_column_products(
    left: Array, right: Array, shape: tuple[int, int], is_symmetric: bool, out: Array
) -> None:
    """Add `left.T @ right`, over their leading `shape`, to the square matrix `out`.

    If the product `is_symmetric`, only its lower triangle is complete.
    """
    (row_count, column_count), pitch, lanes = shape, out.shape[1], VECTOR_BYTES // out.itemsize
    for first in range(0, row_count, 2 * TILE_ROWS):
        count = min(2 * TILE_ROWS, row_count - first)
        for k in range(0, column_count, BLOCK_SIZE):
            width = k + BLOCK_SIZE if is_symmetric else column_count
            for j in range(0, width, PANEL_SIZE * lanes):
                panel = count, min(PANEL_SIZE, (width - j + lanes - 1) // lanes)
                weights, x = at(left, (first, k)), at(right, (first, j))
                add_rows_block(at(out, (k, j)), weights, (1, pitch), x, pitch, panel)
