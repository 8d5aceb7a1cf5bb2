"""The conditional log likelihood of each stratum given its number of events, with its derivatives.

Adding a constant to a stratum's logits does not change that likelihood. With the constant at which
independent rows would have about the observed number of events, it is the likelihood of independent
rows divided by the probability of that number. A recursion over the rows computes this from
probabilities alone, so nothing overflows (Chen, Dempster and Liu, 1994).

The Hessian X' Cov(y) X is the symmetric part of `left.T @ right`. A row of `left` is a centered row
of X. A row of `right` is its product with its variance, plus twice the earlier rows' products with
their covariances. That costs O(columns) in each step of the recursion, and not O(columns**2).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from torchlogit.backends.cpu.kernels.column_products import (
    TILE_ROWS,
    add_column_products,
    combine_groups,
)
from torchlogit.backends.cpu.kernels.elementary import exp_negative
from torchlogit.backends.cpu.kernels.jit import kernel, routine, shared_routine, summing_routine
from torchlogit.backends.cpu.kernels.log_loss import differentiate_margin
from torchlogit.backends.cpu.kernels.memory import CACHE_LINE, address, at, prefetch
from torchlogit.backends.cpu.kernels.products import (
    BLOCK_SIZE,
    GROUP_SIZE,
    add_group,
    allocate_group,
    dots_one,
)
from torchlogit.common.arrays import Array

_PREFETCH_ROWS = 16  # Rows load from memory this far ahead of their arithmetic.
_MAX_EVENT_ERROR = 0.25  # The shift only has to keep the observed number of events probable.
_MAX_SHIFT_STEPS = 200  # Bisection then resolves logits that span 1e60.


class StrataArrays(NamedTuple):
    """Rows that are sorted by stratum. At least one and at most half of a stratum's are events."""

    X: Array
    """Padded with zeros to a multiple of GROUP_SIZE columns, and by BLOCK_SIZE rows."""
    column_count: int
    offsets: Array
    is_event: Array
    starts: Array
    """The first row of each stratum, and then the number of rows."""
    event_counts: Array
    half_widths: Array
    """For each stratum, the largest tracked distance of a partial event count from its mean."""
    weights: Array
    is_symmetric: bool
    """Whether every stratum has one event, so that the lower triangle of the product suffices."""


class Workspace(NamedTuple):
    """The buffers of one thread. `left` and `right` hold TILE_ROWS rows and one more stratum."""

    left: Array
    right: Array
    row_values: Array
    """Three rows: the logits, and the probabilities of an event and of none."""
    bands: Array
    """Two rows: the lowest and highest tracked number of events before each row."""
    forward: Array
    """At k + 1, the probability of k events in the earlier rows."""
    moments: Array
    """At k + 1, the expected sum of their residuals times `left`, on the outcomes with k events."""
    backward: Array
    """For each row and tracked count, the probability that the rest completes the total."""


@summing_routine
def _copy_row(X: Array, row: int, factors: Array, target: Any) -> float:
    """Copy X[row] to the pointer `target`, and return its L1 norm after scaling by `factors`."""
    norm, factor = 0.0, at(factors, 0)
    for j in range(X.shape[1]):
        target[j] = value = at(X, (row, j))[0]
        norm += abs(value) * factor[j]
    return norm


@kernel
def gather_differences(
    X: Array,
    factors: Array,
    rows: Array,
    starts: Array,
    signs: Array,
    start: int,
    stop: int,
    out: Array,
) -> None:
    """Set `out` to X[rows] minus one row of each stratum, times its sign, for some strata.

    That row is the smallest after scaling by `factors`, since an outlier would round the others.
    """
    for stratum in range(start, stop):
        origin, min_norm, sign = starts[stratum], np.inf, signs[stratum]
        for i in range(starts[stratum], starts[stratum + 1]):
            norm = _copy_row(X, rows[i], factors, at(out, (i, 0)))
            origin, min_norm = i if norm < min_norm else origin, min(norm, min_norm)
        for j in range(0, X.shape[1], GROUP_SIZE):
            values = allocate_group(out)
            add_group(values, 1.0, at(out, (origin, j)))
            for i in range(starts[stratum], starts[stratum + 1]):
                combine_groups(at(out, (i, j)), sign, at(out, (i, j)), -sign, values)


@routine
def _compute_logits(strata: StrataArrays, first: int, count: int, coef: Array, out: Array) -> None:
    pitch, logit, offset = len(coef), at(out, (0, 0)), at(strata.offsets, first)
    ahead = address(at(strata.X, (first + _PREFETCH_ROWS, 0)))
    for line in range(min(count, _PREFETCH_ROWS) * pitch // GROUP_SIZE):
        prefetch(ahead + line * CACHE_LINE)
    for i in range(0, count, BLOCK_SIZE):
        dots_one(at(out, (0, i)), 0, at(coef, 0), at(strata.X, (first + i, 0)), pitch, pitch)
    for i in range(count):
        logit[i] += offset[i]


@routine
def _center_rows(
    X: Array, first: int, count: int, workspace: Workspace, position: int, right_factor: float
) -> None:
    """Fill `left` with the rows minus their mean under the weights in `row_values[0]`.

    A row of `right` becomes that of `left` times its weight and `right_factor`.
    """
    weight = at(workspace.row_values, (0, 0))
    for j in range(0, X.shape[1], GROUP_SIZE):
        center = allocate_group(X)
        for i in range(count):
            add_group(center, weight[i], at(X, (first + i, j)))
        for i in range(count):
            left, right = (
                at(workspace.left, (position + i, j)),
                at(workspace.right, (position + i, j)),
            )
            combine_groups(left, 1.0, at(X, (first + i, j)), -1.0, center)
            combine_groups(right, right_factor * weight[i], left, 0.0, left)


@routine
def _differentiate_one_event(
    strata: StrataArrays, stratum: int, workspace: Workspace, position: int, residuals: Array
) -> float:
    """Return the loss of a stratum with one event, whose probabilities are a softmax."""
    first, value = strata.starts[stratum], at(workspace.row_values, (0, 0))
    count = strata.starts[stratum + 1] - first
    largest, event = value[0], 0
    for i in range(count):
        largest, event = max(largest, value[i]), i if strata.is_event[first + i] else event
    event_gap, other_total = value[event] - largest, 0.0
    for i in range(count):
        value[i] = exp_negative(value[i] - largest)
        other_total += 0.0 if i == event else value[i]
    total, residual = other_total + value[event], at(residuals, first)
    for i in range(count):
        value[i] /= total
        residual[i] = -value[i]
    residual[event] = other_total / total
    _center_rows(strata.X, first, count, workspace, position, strata.weights[stratum])
    return math.log(total) - event_gap


@routine
def _shift_logits(row_values: Array, count: int, event_count: int) -> float:
    """Return the shift that makes `event_count` the expected count, and set the probabilities."""
    logit, p, q = at(row_values, (0, 0)), at(row_values, (1, 0)), at(row_values, (2, 0))
    smallest, largest, mean = logit[0], logit[0], 0.0
    for i in range(count):
        smallest, largest, mean = min(smallest, logit[i]), max(largest, logit[i]), mean + logit[i]
    log_odds = math.log(event_count / (count - event_count))
    low, high, shift = log_odds - largest, log_odds - smallest, log_odds - mean / count
    for step in range(_MAX_SHIFT_STEPS, 0, -1):
        excess, variance = -float(event_count), 0.0
        for i in range(count):
            odds = exp_negative(-abs(logit[i] + shift))
            is_probable, larger = logit[i] + shift > 0, 1 / (1 + odds)
            p[i], q[i] = (larger, odds * larger) if is_probable else (odds * larger, larger)
            excess, variance = excess + p[i], variance + p[i] * q[i]
        if step == 1 or not abs(excess) > _MAX_EVENT_ERROR:
            break
        low, high = (low, shift) if excess > 0 else (shift, high)
        shift -= excess / variance
        shift = shift if low < shift < high else (low + high) / 2
    return shift


@routine
def _run_backward(
    workspace: Workspace, count: int, event_count: int, half_width: int, pitch: int
) -> float:
    """Fill `bands` and `backward`, and return the probability of `event_count` events.

    Each row of `backward` has `pitch` entries, and a zero on both sides of its band.
    """
    p, q = at(workspace.row_values, (1, 0)), at(workspace.row_values, (2, 0))
    low, high = at(workspace.bands, (0, 0)), at(workspace.bands, (1, 0))
    mean, middle = 0.0, 0
    for i in range(count + 1):
        low[i] = max(max(0, event_count - (count - i)), middle - half_width)
        high[i] = min(min(i, event_count), middle + half_width)
        if i < count:
            mean += p[i]
            middle += mean >= middle + 1
    if high[count] < event_count or low[count] > event_count:  # The logits are not finite.
        return np.nan
    last = at(workspace.backward, count * pitch)
    last[0], last[1], last[2] = 0.0, 1.0, 0.0
    for i in range(count - 1, -1, -1):
        row, size = at(workspace.backward, i * pitch), high[i] - low[i] + 1
        later = at(workspace.backward, (i + 1) * pitch + 1 + low[i] - low[i + 1])
        for k in range(size):
            row[k + 1] = q[i] * later[k] + p[i] * later[k + 1]
        row[0] = row[size + 1] = 0.0
    return workspace.backward[1]


@routine
def _run_forward(
    strata: StrataArrays,
    stratum: int,
    workspace: Workspace,
    position: int,
    pitch: int,
    residuals: Array,
) -> None:
    """Fill `right` and `residuals`, given `left` and the results of `_run_backward`."""
    first, width, weight = strata.starts[stratum], strata.X.shape[1], strata.weights[stratum]
    low, high = at(workspace.bands, (0, 0)), at(workspace.bands, (1, 0))
    forward, moments = at(workspace.forward, 0), at(workspace.moments, (0, 0))
    for k in range(strata.event_counts[stratum] + 2):
        forward[k] = 1.0 if k == 1 else 0.0
    for k in range((strata.event_counts[stratum] + 2) * width):
        moments[k] = 0.0
    normalizer = 1 / workspace.backward[1]
    for i in range(strata.starts[stratum + 1] - first):
        p, q = workspace.row_values[1, i], workspace.row_values[2, i]
        later = at(workspace.backward, (i + 1) * pitch + 1 - low[i + 1])
        event_probability = complement = 0.0
        for k in range(low[i], high[i] + 1):
            event_probability += forward[k + 1] * later[k + 1]
            complement += forward[k + 1] * later[k]
        event_probability, complement = (
            event_probability * p * normalizer,
            complement * q * normalizer,
        )
        residuals[first + i] = complement if strata.is_event[first + i] else -event_probability
        # Each is the probability of one outcome of this row, times its residual.
        with_event, without_event = p * complement, -q * event_probability
        for j in range(0, width, GROUP_SIZE):
            left, total = at(workspace.left, (position + i, j)), allocate_group(strata.X)
            for k in range(high[i + 1], low[i] - 1, -1):
                moment = at(workspace.moments, (k + 1, j))
                add_group(total, with_event * later[k + 1] + without_event * later[k], moment)
                combine_groups(moment, q, moment, p, at(workspace.moments, (k, j)))
                add_group(moment, with_event * forward[k] + without_event * forward[k + 1], left)
            right, variance = at(workspace.right, (position + i, j)), event_probability * complement
            combine_groups(right, weight * variance, left, 2 * weight * normalizer, total)
        for k in range(high[i + 1], low[i] - 1, -1):
            forward[k + 1] = q * forward[k + 1] + p * forward[k]
        if low[i + 1] > low[i]:
            forward[low[i] + 1] = 0.0
            for j in range(width):
                moments[(low[i] + 1) * width + j] = 0.0


@shared_routine
def _differentiate_several_events(
    strata: StrataArrays, stratum: int, workspace: Workspace, position: int, residuals: Array
) -> float:
    """Return the loss of a stratum with more than one event."""
    first, event_count = strata.starts[stratum], strata.event_counts[stratum]
    count, half_width = strata.starts[stratum + 1] - first, strata.half_widths[stratum]
    values, pitch = workspace.row_values, min(event_count, 2 * half_width) + 3
    shift = _shift_logits(values, count, event_count)
    loss, total_variance = 0.0, 0.0
    for i in range(count):
        sign = 1.0 if strata.is_event[first + i] else -1.0
        loss += differentiate_margin(sign * (values[0, i] + shift))[0]
        total_variance += values[1, i] * values[2, i]
    for i in range(count):  # Centering on the rows that have variance avoids cancellation.
        values[0, i] = values[1, i] * values[2, i] / total_variance if total_variance else 0.0
    _center_rows(strata.X, first, count, workspace, position, 0.0)
    probability = _run_backward(workspace, count, event_count, half_width, pitch)
    if not probability > 0:
        return np.nan
    _run_forward(strata, stratum, workspace, position, pitch, residuals)
    return max(loss + math.log(probability), 0.0)


@kernel
def differentiate_strata(
    strata: StrataArrays,
    start: int,
    stop: int,
    coef: Array,
    workspace: Workspace,
    residuals: Array,
    gradient: Array,
    products: Array,
) -> float:
    """Return the weighted loss of the strata from `start` to `stop`.

    It adds to `gradient` and `products`, which are padded as X is, and fills `residuals` with
    y - P(y = 1).
    """
    loss, position = 0.0, 0
    for stratum in range(start, stop):
        first, weight = strata.starts[stratum], strata.weights[stratum]
        count, residual = strata.starts[stratum + 1] - first, at(residuals, first)
        _compute_logits(strata, first, count, coef, workspace.row_values)
        if strata.event_counts[stratum] == 1:
            value = _differentiate_one_event(strata, stratum, workspace, position, residuals)
        else:
            value = _differentiate_several_events(strata, stratum, workspace, position, residuals)
        loss += weight * value
        for j in range(0, len(gradient), GROUP_SIZE):
            score = allocate_group(gradient)
            for i in range(count):
                add_group(score, residual[i], at(workspace.left, (position + i, j)))
            add_group(at(gradient, j), -weight, score)
        position += count
        if position >= TILE_ROWS or stratum + 1 == stop:
            shape = position, strata.column_count
            add_column_products(
                workspace.left, workspace.right, shape, strata.is_symmetric, products
            )
            position = 0
    return loss
