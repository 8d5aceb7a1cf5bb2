"""The proportional odds loss: P(y <= j) = sigmoid(thresholds[j] - logit) (McCullagh, 1980).

The first threshold is fixed at 0, since it is redundant with the intercept. The extra parameters
are the gaps between consecutive thresholds. The probability of class c factors into:

    P(y = c) = sigmoid(thresholds[c] - logit) * sigmoid(logit - thresholds[c - 1])
               * (1 - exp(thresholds[c - 1] - thresholds[c]))

So the loss is two binary log losses, of an upper and a lower margin, plus a convex barrier that
depends only on the gap of the class. Each term keeps its relative accuracy in both tails.
"""

from collections.abc import Sequence

import numpy as np

from torchlogit.common.arrays import Array, DeviceArray, get_namespace, to_device_of, to_precision
from torchlogit.losses.binary import compute_variances, differentiate_margins
from torchlogit.losses.protocol import (
    GRADIENT,
    MAX_LOGIT_GAP,
    HessianProduct,
    Loss,
    ParameterLayout,
)


class OrdinalLoss(Loss):
    """The loss of ordered classes. It is infinite where a gap is not positive.

    A row has two residuals: the derivatives with respect to its logit and to the gap of its class.
    It caches its two clipped margins and the logarithm of the barrier's curvature.
    """

    name = "ordinal"
    cached_logit_count = 3

    def __init__(self, class_count: int) -> None:
        self.class_count, self.extra_count = class_count, class_count - 2

    def create_null_parameters(
        self,
        layout: ParameterLayout,
        class_totals: Sequence[float],
        typical_offsets: Sequence[float],
    ) -> Array:
        totals = np.asarray(class_totals)
        below, above = totals.cumsum()[:-1], totals[::-1].cumsum()[-2::-1]
        # These are the differences of log(below / above), in a form that does not cancel.
        gaps = np.log1p(totals[1:-1] / below[:-1]) + np.log1p(totals[1:-1] / above[1:])
        linear = np.zeros((1, layout.feature_count + layout.has_intercept))
        if layout.has_intercept:
            linear[0, -1] = np.log(above[0]) - np.log(below[0]) - typical_offsets[0]
        return layout.join(linear, gaps)

    def differentiate(
        self, logits: DeviceArray, labels: DeviceArray, extra_parameters: DeviceArray | None = None
    ) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        xp, logit = get_namespace(logits), logits[0]
        table = _tabulate_gradient(_or_empty(extra_parameters, logits))[:, labels]
        upper, lower, barrier, barrier_derivative, log_curvature = table
        margins = xp.stack([upper - logit, logit - lower])
        losses, (upper_error, lower_error), clipped = differentiate_margins(margins)
        residuals = xp.stack([upper_error - lower_error, barrier_derivative - upper_error])
        return losses.sum(0) + barrier, residuals, xp.concat([clipped, log_curvature[None]])

    def sum_extra_gradient(self, residuals: DeviceArray, labels: DeviceArray) -> DeviceArray:
        xp = get_namespace(residuals)
        logit_sums, gap_sums = (xp.bincount(labels, part, self.class_count) for part in residuals)
        # Widening a gap raises both thresholds of every higher class, as if its logit fell.
        higher_sums = xp.flip(xp.flip(logit_sums[2:]).cumsum(0))
        return gap_sums[1:-1] - higher_sums

    def create_hessian_product(
        self, cached_logits: DeviceArray, labels: DeviceArray
    ) -> HessianProduct:
        xp = get_namespace(cached_logits)
        upper_variance, lower_variance = compute_variances(cached_logits[:2])
        barrier_curvature = xp.exp(to_precision(cached_logits[2], "float64"))

        def multiply(
            logit_change: DeviceArray, gap_changes: DeviceArray | None = None
        ) -> DeviceArray:
            upper, lower, gap_change = _tabulate_changes(_or_empty(gap_changes, logit_change))[
                :, labels
            ]
            upper_part = upper_variance * (upper - logit_change[0])
            lower_part = lower_variance * (logit_change[0] - lower)
            return xp.stack([lower_part - upper_part, upper_part + barrier_curvature * gap_change])

        return multiply

    def compute_hessian_diagonal(self, cached_logits: DeviceArray) -> DeviceArray:
        return compute_variances(cached_logits[:2]).sum(0, keepdims=True)

    def create_kernel_table(self, task: int, extra_values: Array | None) -> Array:
        values = np.zeros(self.extra_count) if extra_values is None else extra_values
        return _tabulate_gradient(values) if task == GRADIENT else _tabulate_changes(values)

    def predict_log_probabilities(
        self, logits: DeviceArray, extra_parameters: DeviceArray | None = None
    ) -> DeviceArray:
        table = _tabulate_gradient(_or_empty(extra_parameters, logits))
        upper, lower, barrier = table[:3, :, None]
        return _log_sigmoid(upper - logits) + _log_sigmoid(logits - lower) - barrier


@np.errstate(divide="ignore", invalid="ignore")
def compute_ordinal_log_probabilities(logits: DeviceArray, thresholds: DeviceArray) -> DeviceArray:
    """Return log P(y = c), shaped (classes, rows), for `logits` shaped (1, rows).

    `thresholds` must not decrease. They may be equal or infinite, for a class of probability 0.
    """
    xp, bounds = get_namespace(logits), _pad(thresholds, -np.inf, np.inf)[:, None]
    lower, upper = bounds[:-1], bounds[1:]
    gaps = xp.where(upper > lower, upper - lower, 0.0)
    return _log_sigmoid(upper - logits) + _log_sigmoid(logits - lower) + xp.log(-xp.expm1(-gaps))


def _log_sigmoid(margins: DeviceArray) -> DeviceArray:
    xp = get_namespace(margins)
    return margins.clip(max=0) - xp.log1p(xp.exp(-abs(margins)))


def _or_empty(gaps: DeviceArray | None, logits: DeviceArray) -> DeviceArray:
    """Return `gaps`, or an empty vector for two classes, which have none."""
    return logits[0, :0] if gaps is None else gaps


def _pad(values: DeviceArray, first: float, last: float) -> DeviceArray:
    """Return the vector [first, *values, last]."""
    ends = to_device_of(np.array([first, last], np.float64), values)
    return get_namespace(values).concat([ends[:1], values, ends[1:]])


def _accumulate_gaps(gaps: DeviceArray) -> DeviceArray:
    """Return the thresholds that have these `gaps`, and of which the first is 0."""
    return _pad(gaps, 0, 0)[:-1].cumsum(0)


@np.errstate(all="ignore")
def _tabulate_gradient(gaps: DeviceArray) -> DeviceArray:
    """Return the per-class constants of the loss, shaped (5, classes).

    The rows are the upper and the lower threshold, the barrier -log(1 - exp(-gap)), its derivative,
    and the logarithm of its second derivative. The first and last class have an infinite gap.
    """
    xp, bounds = get_namespace(gaps), _pad(_accumulate_gaps(gaps), -np.inf, np.inf)
    gaps = _pad(gaps, np.inf, np.inf)
    is_feasible = gaps > 0
    gaps = xp.where(is_feasible, gaps, np.inf)
    # Each form of the barrier is accurate on its side of log(2) (Maechler, 2012).
    barrier = -xp.where(gaps < np.log(2), xp.log(-xp.expm1(-gaps)), xp.log1p(-xp.exp(-gaps)))
    log_curvature = (2 * barrier - gaps).clip(min=-MAX_LOGIT_GAP)
    barrier = xp.where(is_feasible, barrier, np.inf)
    return xp.stack([bounds[1:], bounds[:-1], barrier, -1 / xp.expm1(gaps), log_curvature])


def _tabulate_changes(gap_changes: DeviceArray) -> DeviceArray:
    """Return three rows: the change in each class's upper threshold, lower threshold and gap."""
    bounds = _pad(_accumulate_gaps(gap_changes), 0, 0)
    return get_namespace(bounds).stack([bounds[1:], bounds[:-1], _pad(gap_changes, 0, 0)])
