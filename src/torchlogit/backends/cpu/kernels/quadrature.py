"""Adaptive Gauss-Hermite quadrature over one scalar random effect, with its exact gradient.

A level's rows have the margins m + sd * s * u, where u is standard normal. Its integrand is
exp(-h(u)), where h(u) = loss + u**2 / 2. The nodes are centered at the minimizer of h, which is the
mode, and scaled by 1 / sqrt(h'') there (Liu and Pierce, 1994). One node is Laplace's approximation.
"""

import math
from typing import NamedTuple

from torchlogit.backends.cpu.kernels.elementary import exp_negative
from torchlogit.backends.cpu.kernels.jit import kernel, routine, summing_routine
from torchlogit.backends.cpu.kernels.log_loss import differentiate_margin
from torchlogit.backends.cpu.kernels.memory import at
from torchlogit.backends.cpu.kernels.small_linalg import clear, dot
from torchlogit.common.arrays import Array

_MODE_TOLERANCE = 1e-12  # Leaves finite differences of the gradient six digits.
_MAX_MODE_STEPS = 200  # Bisection alone reaches the tolerance in fewer.
NODE_SCRATCH_ROWS = 4
TILE_SIZE = 1024  # The rows of the design that stay in cache between two products.


class LevelRows(NamedTuple):
    """Arrays by row, sorted by level. `slopes` include the sign of the outcome."""

    indptr: Array
    columns: Array
    """The design, with shape (coefficients, rows)."""
    offsets: Array
    signs: Array
    weights: Array
    slopes: Array


class _Level(NamedTuple):
    """Pointers to one level's rows."""

    row_count: int
    weights: Array
    slopes: Array
    margins: Array
    """The margins without the random effect."""
    derivatives: Array
    """Receives the derivative of the objective with respect to each of `margins`."""


@routine
def _compute_error_probability(margin: float) -> float:
    odds = exp_negative(-abs(margin))
    return (odds if margin > 0 else 1.0) / (1 + odds)


@summing_routine
def _sum_derivatives(level: _Level) -> tuple[float, float, float]:
    """Return three derivatives of the loss in sd * u, from error probabilities in `derivatives`."""
    first = second = third = 0.0
    for i in range(level.row_count):
        error, slope = level.derivatives[i], level.slopes[i]
        term = level.weights[i] * error * slope
        first -= term
        term *= (1 - error) * slope
        second += term
        third += term * (2 * error - 1) * slope
    return first, second, third


@routine
def _find_mode(level: _Level, sd: float, mode: float) -> tuple[float, float, float, float]:
    """Return the mode and `_sum_derivatives` there, by Newton's method within a bracket."""
    low, high, previous_step = -math.inf, math.inf, math.inf
    first = second = third = 0.0
    for _ in range(_MAX_MODE_STEPS):
        effect = sd * mode
        for i in range(level.row_count):
            margin = level.margins[i] + effect * level.slopes[i]
            level.derivatives[i] = _compute_error_probability(margin)
        first, second, third = _sum_derivatives(level)
        gradient = mode + sd * first
        step = gradient / (1 + sd * sd * second)
        if not min(abs(step), high - low) > _MODE_TOLERANCE:
            break
        # Since h'' >= 1, the mode is between u and u - h'(u).
        low, high = max(low, min(mode, mode - gradient)), min(high, max(mode, mode - gradient))
        if not (low <= mode - step <= high and abs(step) <= previous_step / 2):
            step = mode - (low + high) / 2
        mode, previous_step = mode - step, abs(step)
    return mode, first, second, third


@routine
def _sum_losses(level: _Level, effect: float, scratch: Array) -> float:
    """Return the loss at sd * u = `effect`. `scratch` is a matrix whose rows serve as a buffer."""
    total, buffer, size = 0.0, at(scratch, (0, 0)), scratch.size
    for start in range(0, level.row_count, size):
        count = min(size, level.row_count - start)
        for i in range(count):
            margin = level.margins[start + i] + effect * level.slopes[start + i]
            buffer[i] = level.weights[start + i] * differentiate_margin(margin)[0]
        total += _sum(buffer, count)
    return total


@summing_routine
def _sum(values: Array, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += values[i]
    return total


@routine
def _weigh_nodes(
    level: _Level, sd: float, mode: float, scale: float, rule: Array, scratch: Array
) -> tuple[float, float, float, float]:
    """Return -log of the quadrature sum, and the posterior means of h', z h' and dh/d(sd).

    Rows 0 and 1 of `scratch` receive each node's u and its posterior probability.
    """
    count, nodes, log_weights = rule.shape[1], at(rule, (0, 0)), at(rule, (1, 0))
    points, posterior, firsts = at(scratch, (0, 0)), at(scratch, (1, 0)), at(scratch, (2, 0))
    clear(firsts, count)
    for k in range(count):
        points[k] = mode + scale * nodes[k]
        posterior[k] = points[k] * points[k] / 2 - log_weights[k]
    for i in range(level.row_count):
        margin, weight, slope = level.margins[i], level.weights[i], level.slopes[i]
        for k in range(count):
            loss, error, _ = differentiate_margin(margin + sd * slope * points[k])
            posterior[k] += weight * loss
            firsts[k] -= weight * slope * error
    shift = math.inf
    for k in range(count):
        shift = min(shift, posterior[k])
    for k in range(count):
        posterior[k] = exp_negative(shift - posterior[k])
    total = _sum(posterior, count)
    by_mode = by_scale = by_sd = 0.0
    for k in range(count):
        posterior[k] /= total
        gradient = posterior[k] * (points[k] + sd * firsts[k])
        by_mode += gradient
        by_scale += gradient * nodes[k]
        by_sd += posterior[k] * points[k] * firsts[k]
    return shift - math.log(total), by_mode, by_scale, by_sd


@routine
def _integrate_level(
    level: _Level, sd: float, start: float, rule: Array, scratch: Array
) -> tuple[float, float, float, float]:
    """Return the negative log likelihood, its derivative in `sd`, the mode and h'' there."""
    node_count, errors = rule.shape[1], at(scratch, (3, 0))
    points, posterior = at(scratch, (0, 0)), at(scratch, (1, 0))
    mode, first, second, third = _find_mode(level, sd, start)
    precision = 1 + sd * sd * second
    scale = 1 / math.sqrt(precision)
    if node_count == 1:
        integral = _sum_losses(level, sd * mode, scratch) + mode * mode / 2
        by_mode, by_scale, by_sd = mode + sd * first, 0.0, mode * first
    else:
        integral, by_mode, by_scale, by_sd = _weigh_nodes(level, sd, mode, scale, rule, scratch)

    # The parameters also move the nodes, through the precision and the mode.
    by_precision = (1 - by_scale * scale) / (2 * precision)
    adjoint = (by_mode + by_precision * sd * sd * sd * third) / precision
    by_sd += by_precision * sd * (2 * second + sd * mode * third)
    by_sd -= adjoint * (first + sd * mode * second)
    direct_factor = 1.0 if node_count == 1 else 0.0
    for i in range(level.row_count):
        error, slope = level.derivatives[i], sd * level.slopes[i]
        indirect = (1 - error) * slope * (by_precision * (2 * error - 1) * slope - adjoint)
        level.derivatives[i] = level.weights[i] * error * (indirect - direct_factor)
    for i in range(level.row_count if node_count > 1 else 0):
        margin, slope = level.margins[i], sd * level.slopes[i]
        for k in range(node_count):
            errors[k] = _compute_error_probability(margin + slope * points[k])
        level.derivatives[i] -= level.weights[i] * dot(errors, posterior, node_count)
    return integral + math.log(precision) / 2, by_sd, mode, precision


@kernel
def integrate_levels(
    rows: LevelRows,
    parameters: Array,
    rule: Array,
    modes: Array,
    row_scratch: Array,
    node_scratch: Array,
    totals: Array,
    first: int,
    last: int,
) -> None:
    """Add the gradient of these levels' negative log likelihood, and then its value, to `totals`.

    `parameters` are the coefficients and sd. The two rows of `rule` are the nodes z, and
    log(weight) + z**2 / 2. The first row of `modes` holds starting values and receives the modes,
    and the second receives h''. `row_scratch` has two rows, each long enough for any level.
    """
    margins, derivatives = at(row_scratch, (0, 0)), at(row_scratch, (1, 0))
    coef_count, indptr = len(rows.columns), rows.indptr
    while first < last:  # Each tile of whole levels reads its part of the design once.
        start, stop = indptr[first], first + 1
        while stop < last and indptr[stop + 1] - start <= TILE_SIZE:
            stop += 1
        count, signs, offsets = indptr[stop] - start, at(rows.signs, start), at(rows.offsets, start)
        clear(margins, count)
        for j in range(coef_count):
            column, coef = at(rows.columns, (j, start)), parameters[j]
            for i in range(count):
                margins[i] += coef * column[i]
        for i in range(count):
            margins[i] = signs[i] * (margins[i] + offsets[i])
        value = sd_derivative = 0.0
        for index in range(first, stop):
            row = indptr[index]
            level = _Level(
                indptr[index + 1] - row,
                at(rows.weights, row),
                at(rows.slopes, row),
                at(row_scratch, (0, row - start)),
                at(row_scratch, (1, row - start)),
            )
            integral, by_sd, modes[0, index], modes[1, index] = _integrate_level(
                level, parameters[coef_count], modes[0, index], rule, node_scratch
            )
            value, sd_derivative = value + integral, sd_derivative + by_sd
        for i in range(count):
            derivatives[i] *= signs[i]
        for j in range(coef_count):
            totals[j] += dot(at(rows.columns, (j, start)), derivatives, count)
        totals[coef_count] += sd_derivative
        totals[coef_count + 1] += value
        first = stop
