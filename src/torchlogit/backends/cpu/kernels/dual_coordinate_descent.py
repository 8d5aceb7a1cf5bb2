"""The row updates of dual coordinate descent, for a sparse binary problem with an L2 penalty.

Each row has one dual variable, a probability that converges to sigmoid(-margin) (Yu, Huang and
Lin, 2011). A row's `curvature_ratio` is the second derivative of the dual's quadratic term in
it, relative to the scale of its entropy term.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from torchlogit.backends.cpu.kernels.jit import kernel, routine, summing_routine
from torchlogit.backends.cpu.kernels.memory import CACHE_LINE, address, at, prefetch, prefetch_once
from torchlogit.backends.cpu.kernels.sparse import CsrSource, get_row_entries
from torchlogit.common.arrays import Array

_PREFETCH_ROWS, _MAX_PREFETCH_BYTES = 4, 4096
# A row is skipped if its duality gap per stored value is below this fraction of the running mean.
_MIN_GAP_FRACTION = 0.04
_MAX_NEWTON_STEPS = 30
_LOG_ODDS_TOLERANCE = 0.05  # A loose tolerance suffices, since later sweeps revisit the row.


class DualVariables(NamedTuple):
    """The solver's state, in which coef = sum(signed_weights * probabilities * X) / alpha."""

    signed_weights: Array
    offsets: Array
    log_odds: Array
    probabilities: Array
    """The dual variables, sigmoid(log_odds)."""
    gaps: Array
    """An estimate of each row's duality gap before its last update."""
    coef: Array
    alpha: float


class DenseBlock(NamedTuple):
    """The dense `features` and any intercept. They add values @ variables to the logits."""

    features: Array
    squared_norms: Array
    """Each row's sum of squares over `features`."""
    values: Array
    variables: Array


@routine
def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


@routine
def _prefetch_range(start: int, byte_count: int) -> None:
    for offset in range(0, min(byte_count + CACHE_LINE, _MAX_PREFETCH_BYTES), CACHE_LINE):
        prefetch_once(start + offset)


@summing_routine
def _compute_logit_and_norm(
    columns: Any, values: Any, count: int, coef: Any
) -> tuple[float, float]:
    """Return x @ coef and x @ x for one sparse row x."""
    logit = squared_norm = np.float32(0)
    for e in range(count):
        value = np.float32(values[e])
        logit += value * coef[columns[e]]
        squared_norm += value * value
    return np.float64(logit), np.float64(squared_norm)


@kernel
def update_rows(
    source: CsrSource, duals: DualVariables, dense: DenseBlock, order: Array, overestimate: float
) -> float:
    """Optimize the dual variable of each row in `order`, and return the sum of their old gaps.

    Each change to `coef` is multiplied by `overestimate`, to anticipate another thread's updates.
    """
    coef, variables, total_gap, total_count = at(duals.coef, 0), at(dense.variables, 0), 0.0, 0
    for index in range(len(order)):
        # The hardware prefetcher cannot predict a random order.
        later = order[min(index + _PREFETCH_ROWS, len(order) - 1)]
        prefetch(address(at(source.indptr, later)))
        prefetch(address(at(duals.log_odds, later)))
        prefetch(address(at(duals.probabilities, later)))
        prefetch(address(at(duals.signed_weights, later)))
        prefetch(address(at(duals.offsets, later)))
        prefetch(address(at(duals.gaps, later)))
        prefetch(address(at(dense.squared_norms, later)))
        prefetch(address(at(dense.values, (later, 0))))
        next_row = order[min(index + 1, len(order) - 1)]
        next_columns, next_values, next_count = get_row_entries(source, next_row)
        _prefetch_range(address(next_columns), next_count * source.indices.itemsize)

        i = order[index]
        columns, values, count = get_row_entries(source, i)
        logit, squared_norm = _compute_logit_and_norm(columns, values, count, coef)
        logit, dense_row = logit + duals.offsets[i], at(dense.values, (i, 0))
        curvature_ratio = max(squared_norm - dense.squared_norms[i], 0.0) / duals.alpha
        for j in range(len(dense.variables)):
            logit += dense_row[j] * variables[j]
            curvature_ratio += dense_row[j] * dense_row[j]
        _prefetch_range(address(next_values), next_count * source.values.itemsize)
        weight, log_odds = duals.signed_weights[i], duals.log_odds[i]
        margin, old = math.copysign(1, weight) * logit, duals.probabilities[i]
        gap = abs(weight * (old - _sigmoid(-margin)) * (log_odds + margin)) / 2
        duals.gaps[i], total_gap, total_count = gap, total_gap + gap, total_count + count
        if gap * total_count < _MIN_GAP_FRACTION * total_gap * count:
            continue

        # Solve x + constant + curvature_ratio * sigmoid(x) = 0. On the root's side of zero, the
        # second derivative has one sign, so Newton's method needs no other safeguard.
        curvature_ratio = overestimate * abs(weight) * curvature_ratio
        constant, new = margin - curvature_ratio * old, old
        root_sign = -math.copysign(1, constant + curvature_ratio / 2)
        for _ in range(_MAX_NEWTON_STEPS):
            step = (log_odds + constant + curvature_ratio * new) / (
                1 + curvature_ratio * new * (1 - new)
            )
            log_odds = root_sign * max(root_sign * (log_odds - step), 0.0)
            new = _sigmoid(log_odds)
            if abs(step) < _LOG_ODDS_TOLERANCE:
                break
        duals.log_odds[i], duals.probabilities[i] = log_odds, new

        change = overestimate * weight * (new - old)
        factor = np.float32(change / duals.alpha)
        for e in range(count):
            coef[columns[e]] += factor * np.float32(values[e])
        for j in range(len(dense.features)):
            coef[dense.features[j]] = 0
        for j in range(len(dense.variables)):
            variables[j] += change * dense_row[j]
    return total_gap


@kernel
def merge_copies(shared: Array, first: Array, second: Array, overestimate: float) -> None:
    """Add both copies' changes, divided by `overestimate`, to `shared`, and reset them to it."""
    total, x, y = at(shared, 0), at(first, 0), at(second, 0)
    factor = shared.dtype.type(1 / overestimate)
    for j in range(len(shared)):
        total[j] = x[j] = y[j] = total[j] + factor * ((x[j] - total[j]) + (y[j] - total[j]))
