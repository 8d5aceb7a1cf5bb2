"""The value, gradient and Hessian of the proportional odds loss, in one pass over a dense matrix.

Apart from a barrier that depends only on its class, a row's loss is two binary log losses, of its
lower and its upper margin (see `losses.ordinal`). This sums those two. Sums *by bound* have an
entry for each threshold, and an infinite bound at each end, so class c is between c and c + 1.
"""

from typing import NamedTuple

from torchlogit.backends.cpu.kernels.column_products import add_column_products, combine_groups
from torchlogit.backends.cpu.kernels.jit import kernel, routine
from torchlogit.backends.cpu.kernels.log_loss import compute_variance, differentiate_margin
from torchlogit.backends.cpu.kernels.memory import at
from torchlogit.backends.cpu.kernels.products import (
    BLOCK_SIZE,
    GROUP_SIZE,
    SINGLE_OUTPUT_PANEL_SIZE,
    VECTOR_BYTES,
    add_group,
    add_rows_one,
    dots_one,
)
from torchlogit.backends.cpu.kernels.tiles import DenseSource, load_tile
from torchlogit.common.arrays import Array

_LANES = VECTOR_BYTES // 8


class OrdinalRows(NamedTuple):
    labels: Array
    weights: Array
    offsets: Array


class OrdinalBuffers(NamedTuple):
    """One thread's scratch space and sums. Each matrix but `row_values` has the tile's pitch."""

    tile: Array
    scaled: Array
    """The tile's rows times their curvatures."""
    row_values: Array
    """For the tile's rows: the lower and upper margins, their variances, and the losses."""
    gradient: Array
    gram: Array
    """Its lower triangle is the Hessian of the coefficients."""
    cross_products: Array
    """By bound, the negative of the Hessian's entries for that threshold and each coefficient."""
    bound_sums: Array
    """Two rows by bound: the threshold's first and second derivatives."""


@routine
def _differentiate_margins(rows: OrdinalRows, first: int, count: int, values: Array) -> float:
    """Replace each margin with the weighted negative of its derivative, and return the loss."""
    weight, losses, total = at(rows.weights, first), at(values, (4, 0)), 0.0
    for side in range(2):
        margin, variance = at(values, (side, 0)), at(values, (2 + side, 0))
        for i in range(count):
            variance[i] = weight[i] * compute_variance(margin[i])
        for i in range(count):
            loss, error_probability, _ = differentiate_margin(margin[i])
            losses[i], margin[i] = weight[i] * loss, weight[i] * error_probability
        for i in range(count):
            total += losses[i]
    return total


@kernel
def accumulate_derivatives(
    source: DenseSource,
    rows: OrdinalRows,
    start: int,
    stop: int,
    coef: Array,
    bounds: Array,
    buffers: OrdinalBuffers,
) -> float:
    """Add the rows from `start` to `stop` to the sums in `buffers`, and return their loss."""
    tile, scaled, values, gradient, gram, cross_products, bound_sums = buffers
    pitch, loss, lower, upper = tile.shape[1], 0.0, at(values, (0, 0)), at(values, (1, 0))
    for first in range(start, stop, len(tile)):
        count, label = min(len(tile), stop - first), at(rows.labels, first)
        width = load_tile(source, first, count, stop, tile)
        for i in range(0, count, BLOCK_SIZE):
            dots_one(at(values, (0, i)), 0, at(coef, 0), at(tile, (i, 0)), pitch, width)
        for i in range(count):
            logit, bound = lower[i] + at(rows.offsets, first + i)[0], at(bounds, label[i])
            lower[i], upper[i] = logit - bound[0], bound[1] - logit
        loss += _differentiate_margins(rows, first, count, values)
        for i in range(count):
            lower_variance, upper_variance = at(values, (2, i))[0], at(values, (3, i))[0]
            first_derivative, curvature = (
                at(bound_sums, (0, label[i])),
                at(bound_sums, (1, label[i])),
            )
            first_derivative[0] += lower[i]
            first_derivative[1] -= upper[i]
            curvature[0] += lower_variance
            curvature[1] += upper_variance
            upper[i] -= lower[i]  # This is the derivative with respect to the logit.
            for j in range(0, pitch, GROUP_SIZE):
                row = at(tile, (i, j))
                combine_groups(at(scaled, (i, j)), lower_variance, row, upper_variance, row)
                add_group(at(cross_products, (label[i], j)), lower_variance, row)
                add_group(at(cross_products, (label[i] + 1, j)), upper_variance, row)
        for j in range(0, width, SINGLE_OUTPUT_PANEL_SIZE * _LANES):
            panel = count, min(SINGLE_OUTPUT_PANEL_SIZE, (width - j + _LANES - 1) // _LANES)
            add_rows_one(at(gradient, j), upper, (0, 1), at(tile, (0, j)), pitch, panel)
        add_column_products(scaled, tile, (count, width), True, gram)
    return loss
