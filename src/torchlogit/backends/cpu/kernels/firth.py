"""Kernels for the log loss and Firth's penalty, with Hessians, at several parameter vectors.

The penalty is -log(det(information)) / 2, where `information` is the loss's Hessian (Firth, 1993).
Rows are processed in tiles that stay in cache while every parameter vector is evaluated. There is
one *output* for each class after the first. The first axis of these arrays runs over the vectors:

- `probabilities`, shape (vectors, tiles, 2 * outputs, TILE_SIZE): each output's probability p,
  and then each 1 - p, which is computed without cancellation.
- `sums`, shape (vectors, outputs * columns + 1): the gradient, and then the value.
- `blocks`, shape (vectors, outputs, outputs, columns, padded columns): the Hessian's blocks.

`scratch` is two buffers with rows of TILE_SIZE: one for weighted columns, one for per-row values.
"""

from typing import NamedTuple

from torchlogit.backends.cpu.kernels.elementary import exp_negative, log1p
from torchlogit.backends.cpu.kernels.jit import kernel, routine, shared_routine
from torchlogit.backends.cpu.kernels.memory import at
from torchlogit.backends.cpu.kernels.small_linalg import add_product, clear, dot
from torchlogit.common.arrays import Array

TILE_SIZE = 64  # Rows. A tile of a few dozen columns fits in the L1 cache.


class TiledDesign(NamedTuple):
    """The rows of a design, padded to whole tiles with rows of weight 0."""

    rows: Array
    """Shape (rows, padded columns)."""
    columns: Array
    """Shape (tiles, columns, TILE_SIZE): the same values, transposed within each tile."""
    indicators: Array
    """Shape (tiles, outputs, TILE_SIZE): 1 for the row's own class, and otherwise 0."""
    offsets: Array
    """Shape (tiles, outputs, TILE_SIZE)."""
    weights: Array
    """Shape (tiles, TILE_SIZE)."""


@routine
def _get_covariance_factor(probabilities: Array, a: int, b: int) -> tuple[float, Array]:
    """Return `sign` and `factor` such that cov(class a, class b) = sign * factor * p[a]."""
    if a == b:
        return 1.0, at(probabilities, (len(probabilities) // 2 + a, 0))
    return -1.0, at(probabilities, (b, 0))


@shared_routine
def _add_information(
    tiles: TiledDesign,
    tile: int,
    probabilities: Array,
    weights: Array,
    scaled: Array,
    blocks: Array,
) -> None:
    """Add X' diag(weights * cov(a, b)) X to the lower triangle of each block with b <= a."""
    column_count, curvature = tiles.columns.shape[1], at(scaled, (len(scaled) - 1, 0))
    for a in range(len(blocks)):
        for b in range(a + 1):
            p, (sign, factor) = (
                at(probabilities, (a, 0)),
                _get_covariance_factor(probabilities, a, b),
            )
            for i in range(TILE_SIZE):
                curvature[i] = sign * weights[i] * p[i] * factor[i]
            for j in range(column_count):
                x, product = at(tiles.columns, (tile, j, 0)), at(scaled, (j, 0))
                for i in range(TILE_SIZE):
                    product[i] = curvature[i] * x[i]
            shape = column_count, TILE_SIZE, column_count
            add_product(blocks[a, b], scaled, tiles.rows, tile * TILE_SIZE, shape, True)


@kernel
def accumulate_log_loss(
    tiles: TiledDesign,
    start: int,
    stop: int,
    parameters: Array,
    scratch: tuple[Array, Array],
    probabilities: Array,
    sums: Array,
    blocks: Array,
) -> None:
    """Add the loss, gradient and information of tiles `start:stop`, and write `probabilities`.

    `parameters` has shape (vectors, outputs, columns).
    """
    (vector_count, output_count, column_count), (scaled, buffers) = parameters.shape, scratch
    max_logit, other_odds, loss = at(buffers, (0, 0)), at(buffers, (1, 0)), at(buffers, (2, 0))
    tie_count = residual = at(buffers, (3, 0))
    for tile in range(start, stop):
        weights = at(tiles.weights, (tile, 0))
        for vector in range(vector_count):
            clear(max_logit, TILE_SIZE)
            clear(loss, TILE_SIZE)
            for a in range(output_count):
                logit = at(probabilities, (vector, tile, a, 0))
                indicator, offset = (
                    at(tiles.indicators, (tile, a, 0)),
                    at(tiles.offsets, (tile, a, 0)),
                )
                for i in range(TILE_SIZE):
                    logit[i] = offset[i]
                for j in range(column_count):
                    x, coefficient = at(tiles.columns, (tile, j, 0)), parameters[vector, a, j]
                    for i in range(TILE_SIZE):
                        logit[i] += coefficient * x[i]
                for i in range(TILE_SIZE):
                    max_logit[i] = max(max_logit[i], logit[i])
                    loss[i] -= indicator[i] * logit[i]
            # Odds are relative to the most likely class. Its own odds of 1 are excluded from the
            # sum, so that log1p and the complements keep their relative accuracy.
            for i in range(TILE_SIZE):
                odds = exp_negative(-max_logit[i])
                other_odds[i], tie_count[i] = (0.0, 1.0) if odds == 1 else (odds, 0.0)
            for a in range(output_count):
                logit = at(probabilities, (vector, tile, a, 0))
                for i in range(TILE_SIZE):
                    logit[i] = odds = exp_negative(logit[i] - max_logit[i])
                    other_odds[i] += 0.0 if odds == 1 else odds
                    tie_count[i] += 1.0 if odds == 1 else 0.0
            for i in range(TILE_SIZE):
                other_odds[i] += tie_count[i] - 1
                loss[i] = (loss[i] + max_logit[i]) + log1p(other_odds[i])
            sums[vector, output_count * column_count] += dot(loss, weights, TILE_SIZE)
            for a in range(output_count):
                p = at(probabilities, (vector, tile, a, 0))
                complements = at(probabilities, (vector, tile, output_count + a, 0))
                indicator = at(tiles.indicators, (tile, a, 0))
                for i in range(TILE_SIZE):
                    odds, scale = p[i], 1 / (1 + other_odds[i])
                    probability, complement = odds * scale, (1 - odds + other_odds[i]) * scale
                    p[i], complements[i] = probability, complement
                    residual[i] = weights[i] * (-complement if indicator[i] else probability)
                for j in range(column_count):
                    x = at(tiles.columns, (tile, j, 0))
                    sums[vector, a * column_count + j] += dot(residual, x, TILE_SIZE)
            tile_probabilities = probabilities[vector, tile]
            _add_information(tiles, tile, tile_probabilities, weights, scaled, blocks[vector])


@kernel
def accumulate_firth_penalty(
    tiles: TiledDesign,
    start: int,
    stop: int,
    inverses: Array,
    scratch: tuple[Array, Array],
    probabilities: Array,
    sums: Array,
    blocks: Array,
) -> None:
    """Add the penalty's gradient to `sums`, and the objective's approximate Hessian to `blocks`.

    `inverses` holds the blocks of the inverse information, with shape (vectors, outputs, outputs,
    columns, columns). For two classes the gradient is X' (h * (p - 1/2)), with the leverages h.
    """
    (vector_count, output_count, _, column_count, _), (scaled, buffers) = inverses.shape, scratch
    quadratic_form = residual = raised_weights = at(buffers, (0, 0))
    leverage = at(buffers, (1, 0))
    for tile in range(start, stop):
        weights = at(tiles.weights, (tile, 0))
        for vector in range(vector_count):
            clear(leverage, TILE_SIZE)
            tile_probabilities = probabilities[vector, tile]
            for a in range(output_count):
                # With the inverse fixed, `derivative` is d(leverage) / d(p[a]) for unit weight.
                p, derivative = at(tile_probabilities, (a, 0)), at(buffers, (2 + a, 0))
                clear(derivative, TILE_SIZE)
                for b in range(output_count):
                    clear(at(scaled, (0, 0)), column_count * TILE_SIZE)
                    clear(quadratic_form, TILE_SIZE)
                    inverse, shape = inverses[vector, a, b], (column_count, column_count, TILE_SIZE)
                    add_product(scaled, inverse, tiles.columns[tile], 0, shape, False)
                    for j in range(column_count):
                        x, product = at(tiles.columns, (tile, j, 0)), at(scaled, (j, 0))
                        for i in range(TILE_SIZE):
                            quadratic_form[i] += x[i] * product[i]
                    other_p = at(tile_probabilities, (b, 0))
                    sign, factor = _get_covariance_factor(tile_probabilities, a, b)
                    for i in range(TILE_SIZE):
                        derivative[i] += quadratic_form[i] * (sign * factor[i] - other_p[i])
                        leverage[i] += quadratic_form[i] * p[i] * sign * factor[i]
            for a in range(output_count):
                p = at(tile_probabilities, (a, 0))
                clear(residual, TILE_SIZE)
                for b in range(output_count):
                    derivative = at(buffers, (2 + b, 0))
                    sign, factor = _get_covariance_factor(tile_probabilities, a, b)
                    for i in range(TILE_SIZE):
                        residual[i] -= sign / 2 * weights[i] * p[i] * factor[i] * derivative[i]
                for j in range(column_count):
                    x = at(tiles.columns, (tile, j, 0))
                    sums[vector, a * column_count + j] += dot(residual, x, TILE_SIZE)
            # In a saturated model, the penalty adds 1/2 to the count of each class in each row.
            count_per_leverage = (output_count + 1) / 2 / output_count
            for i in range(TILE_SIZE):
                raised_weights[i] = weights[i] * (1 + leverage[i] * count_per_leverage)
            _add_information(
                tiles, tile, tile_probabilities, raised_weights, scaled, blocks[vector]
            )


@kernel
def assemble_hessians(blocks: Array, hessians: Array) -> None:
    """Fill the symmetric `hessians` from the lower triangles of the lower `blocks`."""
    vector_count, output_count, _, column_count, _ = blocks.shape
    for vector in range(vector_count):
        for row in range(output_count * column_count):
            a, j = divmod(row, column_count)
            for b in range(output_count):
                for k in range(column_count):
                    entry = blocks[vector, max(a, b), min(a, b), max(j, k), min(j, k)]
                    hessians[vector, row, b * column_count + k] = entry
