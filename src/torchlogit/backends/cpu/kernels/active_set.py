"""An active-set method for the exact minimum of a quadratic plus an L1 term, within bounds.

The penalty's breakpoints are zero and the bounds. A variable is free while it lies strictly between
two of them. Each round takes a Newton step in the free variables by Cholesky factorization, and
then frees others by coordinate descent. The factor is kept between calls. The variables closest to
a breakpoint come last in it, so that removing one invalidates few of its rows. A `gain` is a
decrease of the objective.
"""

import math
from typing import NamedTuple

import numpy as np

from torchlogit.backends.cpu.kernels.jit import kernel, routine, shared_routine
from torchlogit.backends.cpu.kernels.memory import at
from torchlogit.backends.cpu.kernels.products import BLOCK_SIZE, GROUP_SIZE, add_group, dots_block
from torchlogit.backends.cpu.kernels.small_linalg import clear, dot
from torchlogit.common.arrays import Array

INITIAL_SWEEPS = 8
"""The number of coordinate descent sweeps that estimate the free variables on a cold start."""
EXTRA_ROUNDS = 20
"""The callers' limit on the rounds is based on the number of variables plus this."""

_RELATIVE_ROUNDING = 1e-13  # A smaller relative difference is treated as rounding error.
_MIN_SHIFT_SLOPE = 1e-6  # As a fraction of the L1 weight. A smaller slope does not shift classes.
# With an even number of classes, a column's shift can leave the lasso's value unchanged. The
# gradient of its class at zero then equals the L1 weight, and rounding error must not free it.
_MIN_MULTINOMIAL_EXCESS = 1e-7
_STEP_SHRINK, _MIN_CLIPPED_LENGTH = 0.25, 0.02  # The backtracking factor and limit in `_take_step`.

# Indices into `Model.vectors`. The caller fills the first six. START_GRADIENT and GRADIENT are
# those of the quadratic, at START and at SOLUTION.
L2_WEIGHT, L1_WEIGHT, LOWER, UPPER, START, START_GRADIENT, SOLUTION, GRADIENT = range(8)
VECTOR_COUNT = 12
_STEP, _TRIAL, _GRADIENT_CHANGE, _DISTANCE = range(8, VECTOR_COUNT)


class Model(NamedTuple):
    """The subproblem, whose curvature is hessian + diag(L2_WEIGHT). Rows are padded with zeros."""

    hessian: Array
    vectors: Array
    factor: Array
    """The free variables' Cholesky factor, with reciprocals on its diagonal, and padding rows."""
    order: Array
    """The variable of each row of `factor`."""
    block: Array
    """Scratch space of BLOCK_SIZE rows and columns."""
    shiftable: Array
    """The variable indices (columns, classes) of the multinomial columns that have every class."""


@routine
def _get_curvature(model: Model, j: int) -> float:
    return at(model.hessian, (j, j))[0] + at(model.vectors, (L2_WEIGHT, j))[0]


@shared_routine
def _get_breakpoints(vectors: Array, j: int) -> tuple[float, float]:
    """Return the breakpoints on either side of variable `j`, which may lie on one of them."""
    x, lower, upper = vectors[SOLUTION, j], vectors[LOWER, j], vectors[UPPER, j]
    if vectors[L1_WEIGHT, j] > 0:
        return (max(lower, 0.0), upper) if x >= 0 else (lower, min(upper, 0.0))
    return lower, upper


@shared_routine
def _add_column(model: Model, j: int, factor: float, target: np.intp) -> None:
    """Add `factor` times column `j` of the curvature to vectors[target]."""
    for i in range(0, len(model.hessian), GROUP_SIZE):
        add_group(at(model.vectors, (target, i)), factor, at(model.hessian, (j, i)))
    at(model.vectors, (target, j))[0] += factor * at(model.vectors, (L2_WEIGHT, j))[0]


@shared_routine
def _sweep(model: Model, include_free: np.bool_) -> bool:
    """Run one sweep of coordinate descent, and return whether the set of free variables changed."""
    vectors, has_changed = model.vectors, False
    min_excess = _MIN_MULTINOMIAL_EXCESS if len(model.shiftable) else _RELATIVE_ROUNDING
    for j in range(len(model.hessian)):
        x, l1_weight = vectors[SOLUTION, j], vectors[L1_WEIGHT, j]
        lower, upper = _get_breakpoints(vectors, j)
        if include_free or not lower < x < upper:
            curvature = _get_curvature(model, j)
            numerator = curvature * x - vectors[GRADIENT, j]
            excess, new = abs(numerator) - l1_weight, 0.0
            if excess > (min_excess if x == 0 else _RELATIVE_ROUNDING) * l1_weight:
                new = math.copysign(excess / curvature, numerator)
            new = min(max(new, vectors[LOWER, j]), vectors[UPPER, j])
            if new != x:
                has_changed |= not (lower < x < upper and lower < new < upper)
                vectors[SOLUTION, j] = new
                _add_column(model, j, new - x, np.intp(GRADIENT))
    return has_changed


@shared_routine
def _shift_column(model: Model, column: int, sign: float) -> bool:
    """Add one shift to all classes of `column`, and return whether it reached a breakpoint.

    The shift has the given `sign`, and changes only the penalty. A Newton step in this nearly flat
    direction would reach a breakpoint after a tiny fraction of its length, and stall the others.
    """
    vectors, l1_weight = model.vectors, model.vectors[L1_WEIGHT, model.shiftable[column, 0]]
    slope, curvature, max_length = _MIN_SHIFT_SLOPE * l1_weight, 0.0, math.inf
    for i in model.shiftable[column]:
        x = sign * vectors[SOLUTION, i]
        slope += sign * vectors[GRADIENT, i] + (l1_weight if x >= 0 else -l1_weight)
        curvature += vectors[L2_WEIGHT, i]
        bound = sign * vectors[UPPER if sign > 0 else LOWER, i]
        max_length = min(max_length, (bound if x >= 0 else min(bound, 0.0)) - x)
    if not (slope < 0 < max_length):
        return False
    shift = sign * min(max_length, -slope / curvature)
    for i in model.shiftable[column]:
        shifted = vectors[SOLUTION, i] + shift
        vectors[SOLUTION, i] = min(max(shifted, vectors[LOWER, i]), vectors[UPPER, i])
        vectors[GRADIENT, i] += vectors[L2_WEIGHT, i] * shift
    return abs(shift) == max_length


@shared_routine
def _shift_classes(model: Model) -> None:
    """Minimize the penalty over the common shift of each shiftable column with an L1 weight."""
    column_count, class_count = model.shiftable.shape
    for column in range(column_count):
        has_l1_weight = model.vectors[L1_WEIGHT, model.shiftable[column, 0]] > 0
        for sign in -1.0, 1.0:
            for _ in range(class_count if has_l1_weight else 0):
                if not _shift_column(model, column, sign):
                    break


@shared_routine
def _order_free_variables(model: Model, factor_size: int) -> tuple[int, int]:
    """Update `order`. Returns how many rows of the factor remain valid, and the free count."""
    vectors, order, distances = model.vectors, model.order, at(model.vectors, (_DISTANCE, 0))
    for j in range(len(order)):
        x, (lower, upper) = vectors[SOLUTION, j], _get_breakpoints(vectors, j)
        distances[j] = min(x - lower, upper - x) * math.sqrt(_get_curvature(model, j))
    valid_count = 0
    while valid_count < factor_size and distances[order[valid_count]] > 0:
        distances[order[valid_count]] = 0.0
        valid_count += 1
    free_count = valid_count
    for j in range(len(order)):  # An insertion sort, by decreasing distance.
        if distances[j] > 0:
            index = free_count
            while index > valid_count and distances[order[index - 1]] < distances[j]:
                order[index] = order[index - 1]
                index -= 1
            order[index] = j
            free_count += 1
    return valid_count, free_count


@shared_routine
def _extend_factor(model: Model, valid_count: int, free_count: int) -> bool:
    """Compute the factor's rows from `valid_count` on. Returns False if a pivot is not positive."""
    factor, order, sums, stride = model.factor, model.order, model.block, model.factor.shape[1]
    stop = free_count if valid_count < free_count else 0
    for top in range(valid_count - valid_count % BLOCK_SIZE, stop, BLOCK_SIZE):
        for i in range(top, top + BLOCK_SIZE):
            clear(at(factor, (i, 0)), min(top + BLOCK_SIZE + GROUP_SIZE, stride))
        for left in range(0, top + 1, BLOCK_SIZE):
            rows, earlier_rows = at(factor, (top, 0)), at(factor, (left, 0))
            dots_block(at(sums, (0, 0)), BLOCK_SIZE, rows, earlier_rows, stride, left)
            for j in range(left, min(left + BLOCK_SIZE, free_count)):
                pivot_row = at(factor, (j, 0))
                for i in range(max(top, j), min(top + BLOCK_SIZE, free_count)):
                    row, variable = at(factor, (i, 0)), at(order, i)[0]
                    known = at(sums, (i - top, j - left))[0]
                    for k in range(BLOCK_SIZE - 1):  # `row` is still zero from column j on.
                        known += row[left + k] * pivot_row[left + k]
                    remainder = at(model.hessian, (variable, at(order, j)[0]))[0] - known
                    if i > j:
                        row[j] = remainder * pivot_row[j]
                    else:
                        pivot = remainder + model.vectors[L2_WEIGHT, variable]
                        if not pivot > 0:
                            return False
                        row[j] = 1 / math.sqrt(pivot)
    return True


@shared_routine
def _compute_newton_step(model: Model, free_count: int) -> float:
    """Store the Newton step in _STEP, in the factor's order, and return its squared decrement."""
    vectors, step = model.vectors, at(model.vectors, (_STEP, 0))
    for i in range(free_count):
        j, row = model.order[i], at(model.factor, (i, 0))
        slope = vectors[GRADIENT, j] + math.copysign(vectors[L1_WEIGHT, j], vectors[SOLUTION, j])
        step[i] = (-slope - dot(row, step, i)) * row[i]
    decrement = dot(step, step, free_count)
    for i in range(free_count - 1, -1, -1):
        row = at(model.factor, (i, 0))
        solved = step[i] = step[i] * row[i]
        for k in range(i):
            step[k] -= solved * row[k]
    return decrement


@shared_routine
def _take_step(model: Model, free_count: int, decrement: float) -> bool:
    """Take the Newton step, and return whether it crossed no breakpoint.

    If it would cross one, it ends there, at `max_length`. A longer step, with each variable clipped
    to its breakpoints, is taken instead if it decreases the objective more.
    """
    vectors, order, max_length = model.vectors, model.order, 1.0
    step, trial = at(vectors, (_STEP, 0)), at(vectors, (_TRIAL, 0))
    for i in range(free_count):
        x, (lower, upper) = vectors[SOLUTION, order[i]], _get_breakpoints(vectors, order[i])
        if not lower <= x + step[i] <= upper:
            max_length = min(max_length, ((lower if step[i] < 0 else upper) - x) / step[i])
    length = 1.0
    while True:
        clear(at(vectors, (_GRADIENT_CHANGE, 0)), vectors.shape[1])
        for i in range(free_count):
            x, (lower, upper) = vectors[SOLUTION, order[i]], _get_breakpoints(vectors, order[i])
            limit = lower if step[i] < 0 else upper
            is_clipped = step[i] != 0 and (limit - x) / step[i] <= length
            trial[i] = limit if is_clipped else min(max(x + length * step[i], lower), upper)
            _add_column(model, order[i], trial[i] - x, np.intp(_GRADIENT_CHANGE))
        gain = 0.0
        for i in range(free_count):
            j = order[i]
            x, slope = vectors[SOLUTION, j], vectors[GRADIENT, j] + vectors[_GRADIENT_CHANGE, j] / 2
            gain -= (trial[i] - x) * (slope + math.copysign(vectors[L1_WEIGHT, j], x))
        if length <= max_length or gain > max_length * (1 - max_length / 2) * decrement:
            break
        can_shrink = length > max(max_length / _STEP_SHRINK, _MIN_CLIPPED_LENGTH)
        length = length * _STEP_SHRINK if can_shrink else max_length
    for i in range(free_count):
        vectors[SOLUTION, order[i]] = trial[i]
    for j in range(0, len(order), GROUP_SIZE):
        add_group(at(vectors, (GRADIENT, j)), 1.0, at(vectors, (_GRADIENT_CHANGE, j)))
    return max_length == 1


@shared_routine
def _compute_gain(vectors: Array, size: int) -> float:
    """Return the decrease of the model from START to SOLUTION."""
    gain = 0.0
    for j in range(size):
        start, end = vectors[START, j], vectors[SOLUTION, j]
        slope = (vectors[START_GRADIENT, j] + vectors[GRADIENT, j]) / 2
        gain -= (end - start) * slope + vectors[L1_WEIGHT, j] * (abs(end) - abs(start))
    return gain


@kernel
def minimize(
    model: Model, factor_size: int, is_resumed: bool, sweep_count: int, max_rounds: int
) -> tuple[float, int, float]:
    """Move SOLUTION to the model's minimum. Unless `is_resumed`, it starts from START.

    `factor_size` rows of the factor are left from the last call. `sweep_count` sweeps of
    coordinate descent first estimate the free variables.

    Returns the model's decrease, the new `factor_size`, and the smallest squared pivot relative to
    its diagonal. The decrease is NaN if a pivot is not positive, and infinite at `max_rounds`.
    """
    vectors, size = model.vectors, len(model.order)
    for j in range(0 if is_resumed else size):
        vectors[SOLUTION, j], vectors[GRADIENT, j] = vectors[START, j], vectors[START_GRADIENT, j]
    for _ in range(sweep_count):
        if not _sweep(model, np.bool_(True)):
            break
    previous_gain = -math.inf
    for _ in range(max_rounds):
        _shift_classes(model)
        valid_count, factor_size = _order_free_variables(model, factor_size)
        if not _extend_factor(model, valid_count, factor_size):
            return math.nan, 0, 0.0
        if _take_step(model, factor_size, _compute_newton_step(model, factor_size)):
            gain = _compute_gain(vectors, size)
            has_improved = gain > previous_gain + _RELATIVE_ROUNDING * abs(gain)
            if not (has_improved and _sweep(model, np.bool_(False))):
                min_pivot = 1.0
                for i in range(factor_size):
                    curvature = _get_curvature(model, model.order[i])
                    min_pivot = min(min_pivot, model.factor[i, i] ** -2 / curvature)
                return gain, factor_size, min_pivot
            previous_gain = gain
    return math.inf, factor_size, 0.0
