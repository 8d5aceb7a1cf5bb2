"""Coordinate descent on a quadratic model with an L1 term, whose Hessian is never formed.

The kernel stores the step's change in each row's logits, so an update reads only one column. Sweeps
visit the variables in random order, since a cyclic order converges slowly on correlated columns.
From the third sweep on, a line search along the sum of the last two sweeps (the method of parallel
tangents) accelerates ill-conditioned problems. A `gain` is about twice the model's decrease.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from torchlogit.backends.cpu.kernels.jit import kernel, routine, shared_routine, summing_routine
from torchlogit.backends.cpu.kernels.memory import at
from torchlogit.backends.cpu.kernels.tolerances import MIN_CURVATURE
from torchlogit.common.arrays import Array

ITERATE_COUNT = 3
"""The current iterate has slot 0, and those of the last two sweeps alternate in slots 1 and 2."""

# The rows of `Variables.vectors`. The caller fills those up to SOLUTION, except CURVATURE (the
# Hessian's diagonal). The iterate in a slot is row SOLUTION + slot.
L2_WEIGHT, L1_WEIGHT, START, START_GRADIENT, CURVATURE, SOLUTION = range(6)
VECTOR_COUNT = SOLUTION + ITERATE_COUNT

_CURRENT_SLOT: Any = np.intp(0)  # numba would compile a routine again for a literal argument.
_MIN_KKT_RATIO = 0.9  # Later sweeps skip a zero variable with abs(gradient) / l1_weight below this.
_CURVATURE_MARGIN = 1.0001  # Covers the rounding error of float32, so that no update overshoots.
_ROW_ALIGNMENT = 32  # The number of rows in one iteration of a vectorized loop.
_MAX_HALVINGS = 4  # The number of step lengths that `_search_line` tries.
_LCG_MULTIPLIER, _LCG_INCREMENT = 6364136223846793005, 1442695040888963407  # Knuth's MMIX.


def pad_row_count(row_count: int) -> int:
    """Round `row_count` up, so that vectorized loops need no remainder."""
    return -(-row_count // _ROW_ALIGNMENT) * _ROW_ALIGNMENT


class CscMatrix(NamedTuple):
    """A standardized float32 matrix stored by columns, including any intercept column."""

    indptr: Array
    indices: Array
    """The row of each value. It is empty for a dense matrix."""
    values: Array


class Rows(NamedTuple):
    """Each row adds sum(curvatures * (changes - mean change)**2) / 2 to the model, in float32.

    `curvatures` and `factors` are shaped (outputs, rows). For several classes, `factors` are the
    probabilities that weight the mean change, and `curvatures` are those times the row's weight.
    For one output, the mean change is 0 and `factors` are the weighted second derivatives.
    `changes` are then stored multiplied by `factors`, so `curvatures` is 1 / factors.
    """

    curvatures: Array
    factors: Array
    changes: Array
    """(ITERATE_COUNT, output_count + 1, rows): the change in each logit, then the mean change."""


class Variables(NamedTuple):
    """The parameters that a step may change. Variable v is parameters[outputs[v], columns[v]]."""

    columns: Array
    outputs: Array
    vectors: Array
    order: Array
    """The order of the last sweep, with the variables that are still visited first."""


@summing_routine
def _compute_curvature(X: CscMatrix, rows: Rows, j: int, k: int) -> float:
    """Return the Hessian's diagonal element for column `j` and output `k`."""
    start, total, one = X.indptr[j], 0.0, np.float32(1)
    x, indices, is_binary = at(X.values, start), at(X.indices, start), len(rows.curvatures) == 1
    curvatures, factors = at(rows.curvatures, (k, 0)), at(rows.factors, (k, 0))
    for e in range(X.indptr[j + 1] - start):
        i = np.intp(indices[e]) if len(X.indices) else e
        variance = factors[i] if is_binary else curvatures[i] * (one - factors[i])
        total += np.float64(x[e]) ** 2 * variance
    return total


@summing_routine
def _compute_gradient_change(X: CscMatrix, rows: Rows, j: int, k: int) -> float:
    """Return what the step so far adds to the loss's gradient, for column `j` and output `k`."""
    start, total, output_count = X.indptr[j], np.float32(0), len(rows.curvatures)
    x, indices, count = at(X.values, start), at(X.indices, start), X.indptr[j + 1] - start
    changes, means = at(rows.changes, (0, k, 0)), at(rows.changes, (0, output_count, 0))
    curvatures = at(rows.curvatures, (k, 0))
    if output_count == 1 and len(X.indices):
        for e in range(count):
            total += x[e] * changes[indices[e]]
    elif output_count == 1:
        for i in range(count):
            total += x[i] * changes[i]
    elif len(X.indices):
        for e in range(count):
            total += x[e] * curvatures[indices[e]] * (changes[indices[e]] - means[indices[e]])
    else:
        for i in range(count):
            total += x[i] * curvatures[i] * (changes[i] - means[i])
    return np.float64(total)


@routine
def _set_variable(
    X: CscMatrix, rows: Rows, variables: Variables, slot: int, v: int, value: float
) -> None:
    """Set variable `v` of the iterate in `slot`, and update that iterate's logit changes."""
    j, k, iterate = variables.columns[v], variables.outputs[v], variables.vectors[SOLUTION + slot]
    start, step, iterate[v] = X.indptr[j], np.float32(value - iterate[v]), value
    x, indices, count = at(X.values, start), at(X.indices, start), X.indptr[j + 1] - start
    output_count, factors = len(rows.curvatures), at(rows.factors, (k, 0))
    changes, means = at(rows.changes, (slot, k, 0)), at(rows.changes, (slot, output_count, 0))
    if output_count == 1 and len(X.indices):
        for e in range(count):
            changes[indices[e]] += step * x[e] * factors[indices[e]]
    elif output_count == 1:
        for i in range(count):
            changes[i] += step * x[i] * factors[i]
    elif len(X.indices):
        for e in range(count):
            change, row = step * x[e], indices[e]
            changes[row] += change
            means[row] += change * factors[row]
    else:
        for i in range(count):
            change = step * x[i]
            changes[i] += change
            means[i] += change * factors[i]


@routine
def _get_partial_gradient(vectors: Array, v: int) -> float:
    """Return the smooth gradient at SOLUTION, except for the term `_compute_gradient_change`."""
    step = vectors[SOLUTION, v] - vectors[START, v]
    return vectors[START_GRADIENT, v] + vectors[L2_WEIGHT, v] * step


@shared_routine
def _sweep(
    X: CscMatrix, rows: Rows, variables: Variables, count: int, seed: int
) -> tuple[float, int]:
    """Update the first `count` variables of `order`, shuffled.

    Returns about twice the model's decrease, and how many variables to visit again.
    """
    vectors, order, gain, kept_count = variables.vectors, variables.order, 0.0, 0
    for index in range(count):
        seed = seed * _LCG_MULTIPLIER + _LCG_INCREMENT
        drawn = index + ((seed >> 33 & 0x7FFFFFFF) * (count - index) >> 31)  # 31 random bits.
        v, order[drawn] = order[drawn], order[index]
        old, curvature = vectors[SOLUTION, v], vectors[CURVATURE, v]
        l1_weight, j, k = vectors[L1_WEIGHT, v], variables.columns[v], variables.outputs[v]
        gradient = _get_partial_gradient(vectors, v) + _compute_gradient_change(X, rows, j, k)
        numerator = curvature * old - gradient
        new = math.copysign(max(abs(numerator) - l1_weight, 0.0), numerator) / curvature
        if new != old:
            gain += curvature * (new - old) ** 2
            _set_variable(X, rows, variables, _CURRENT_SLOT, v, new)
        if old != 0 or abs(gradient) >= _MIN_KKT_RATIO * l1_weight:
            order[kept_count], kept_count = v, kept_count + 1
    return gain, kept_count


@summing_routine
def _differentiate_rows(rows: Rows, slot: int) -> tuple[float, float]:
    """Return two derivatives of the `Rows` term, along the current iterate minus that in `slot`."""
    output_count, slope, curvature = len(rows.curvatures), 0.0, 0.0
    means = at(rows.changes, (0, output_count, 0))
    old_means = at(rows.changes, (slot, output_count, 0))
    for k in range(output_count):
        changes, old_changes = at(rows.changes, (0, k, 0)), at(rows.changes, (slot, k, 0))
        curvatures = at(rows.curvatures, (k, 0))
        class_slope = class_curvature = np.float32(0)
        for i in range(rows.curvatures.shape[1]):
            direction = (changes[i] - old_changes[i]) - (means[i] - old_means[i])
            class_slope += curvatures[i] * direction * (changes[i] - means[i])
            class_curvature += curvatures[i] * direction * direction
        slope += float(class_slope)
        curvature += float(class_curvature)
    return slope, curvature


@shared_routine
def _search_line(X: CscMatrix, rows: Rows, variables: Variables, slot: int) -> tuple[float, float]:
    """Return a step length along the current iterate minus that in `slot`, and its gain."""
    vectors = variables.vectors
    current, earlier = vectors[SOLUTION], vectors[SOLUTION + slot]
    for v in range(len(current)):
        if current[v] == 0 != earlier[v]:  # A variable that has reached zero stays there.
            _set_variable(X, rows, variables, slot, v, 0.0)
    slope, curvature = _differentiate_rows(rows, slot)
    for v in range(len(current)):
        direction = current[v] - earlier[v]
        l1_gradient = math.copysign(vectors[L1_WEIGHT, v], current[v])
        slope += direction * (_get_partial_gradient(vectors, v) + l1_gradient)
        curvature += vectors[L2_WEIGHT, v] * direction**2
    length = -slope / curvature
    for _ in range(_MAX_HALVINGS if slope < 0 < curvature else 0):
        gain = -length * (2 * slope + length * curvature)
        for v in range(len(current)):  # The L1 term's slope reverses where a sign changes.
            value = current[v] + length * (current[v] - earlier[v])
            gain -= 4 * vectors[L1_WEIGHT, v] * abs(value) * (value * current[v] < 0)
        if gain > 0:
            return length, gain
        length /= 2
    return 0.0, 0.0


@routine
def _extrapolate(current: Array, earlier: Array, count: int, length: Any) -> None:
    """Set both `current` and `earlier` to current + length * (current - earlier)."""
    for i in range(count):
        current[i] = earlier[i] = current[i] + length * (current[i] - earlier[i])


@kernel
def minimize(
    X: CscMatrix,
    rows: Rows,
    variables: Variables,
    tolerance: float,
    min_gain: float,
    max_sweeps: int,
    seed: int,
) -> tuple[float, int]:
    """Update SOLUTION until a sweep's gain is at most max(min_gain, tolerance * total gain).

    Returns about twice the model's decrease, and the number of coordinate updates.
    """
    vectors, size = variables.vectors, len(variables.order)
    for v in range(size):
        curvature = _compute_curvature(X, rows, variables.columns[v], variables.outputs[v])
        curvature = _CURVATURE_MARGIN * curvature + vectors[L2_WEIGHT, v]
        vectors[CURVATURE, v] = curvature + MIN_CURVATURE
    total_gain, count, update_count = 0.0, size, 0
    for sweep in range(max_sweeps):
        update_count += count
        gain, count = _sweep(X, rows, variables, count, seed * max_sweeps + sweep)
        slot = 1 + sweep % 2
        length, line_gain = _search_line(X, rows, variables, slot) if sweep > 1 else (0.0, 0.0)
        _extrapolate(at(vectors, (SOLUTION, 0)), at(vectors, (SOLUTION + slot, 0)), size, length)
        changes, old_changes = at(rows.changes, (0, 0, 0)), at(rows.changes, (slot, 0, 0))
        _extrapolate(changes, old_changes, rows.changes[0].size, np.float32(length))
        total_gain += gain + line_gain
        if not gain + line_gain > max(tolerance * total_gain, min_gain):
            break
    return total_gain, update_count
