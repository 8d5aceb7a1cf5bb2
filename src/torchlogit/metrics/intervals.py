"""95% confidence intervals of classification scores. An undefined interval is (NaN, NaN).

The block jackknife measures the effect of weights and groups, but underestimates the error of a
sample that happens to contain few misclassifications. Each interval is therefore at least as wide
as one that depends only on the effective sample sizes.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.special import gammaincinv, stdtrit

from torchlogit.common.arrays import Array, or_ones
from torchlogit.metrics.curves import compute_calibration_data
from torchlogit.metrics.scores import Predictions, Scores, compute_auc, compute_average_precision

type Interval = tuple[float, float]

UNDEFINED: Interval = math.nan, math.nan

_TAIL_PROBABILITY = 0.025
_NORMAL_QUANTILE = 1.959963984540054
# Up to this count of successes or failures, the Wilson interval excludes rates that are too low.
_MAX_POISSON_COUNT = 3.5
# Up to this many groups, the correlation within groups is assumed to be 1. Above it, the sample
# size may exceed the number of groups by a factor that grows as the estimate becomes reliable.
_MAX_GROUPS_WITHOUT_ESTIMATE = 4
_BISECTION_STEPS = 40
# No interval that was simulated keeps its coverage on fewer independent observations.
_MIN_SAMPLE_SIZE = 4.5

_ALL_ROWS = slice(None)
# An error that the sample lacks is assumed to occur on the least confident quarter of the rows.
_UNSEEN_LOSS_QUANTILE = 0.25
# Average precision varies like a proportion of the positive rows. A low one varies much less, which
# the jackknife measures reliably above this many of them.
_MAX_BINOMIAL_POSITIVES = 10
# A proportion this close to 0 or 1, or a standard error this small, is a rounding error.
_PROPORTION_TOLERANCE, _MIN_STANDARD_ERROR = 1e-9, 1e-12


def assign_blocks(row_count: int, groups: Array | None, max_blocks: int) -> Array:
    """Return a random jackknife block index for each row. The rows of a group share a block."""
    units = np.arange(row_count) if groups is None else np.unique(groups, return_inverse=True)[1]
    return (np.random.default_rng(0).permutation(units.max() + 1) % max_blocks)[units]


def compute_jackknife_error(replicates: Array) -> Array:
    """Return the jackknife standard error, sqrt((n - 1) / n * sum((replicates - mean) ** 2)).

    `replicates[i]` is the statistic without block i. Replicates that are not finite are ignored.
    """
    is_defined = np.isfinite(replicates)
    count, values = is_defined.sum(0), np.where(is_defined, replicates, 0)
    squares = np.square((values - values.sum(0) / np.maximum(count, 1)) * is_defined).sum(0)
    return np.where(count > 1, np.sqrt(squares * (count - 1) / np.maximum(count, 1)), np.nan)


def get_critical_value(sample_size: float) -> float:
    """Return the quantile of Student's t for `sample_size` independent observations."""
    return float(stdtrit(sample_size - 1, 1 - _TAIL_PROBABILITY))


class SamplingDesign(NamedTuple):
    """The weight of each row, and its group index if rows are not independent."""

    weights: Array
    groups: Array | None

    def count_groups(self, mask: Array | slice) -> float:
        """Return Kish's effective number of groups (or rows, without groups) in `mask`."""
        return _count_effective(self._sum_by_group(self.weights[mask], mask))

    def estimate_sample_size(self, mask: Array | slice, values: Array) -> float:
        """Return the number of independent rows that estimate the mean of `values[mask]` as
        precisely as these rows do."""
        group_count = self.count_groups(mask)
        if self.groups is None or not group_count or np.ptp(values := values[mask]) == 0:
            return group_count
        weights = self.weights[mask]
        residuals = weights * (values - np.average(values, weights=weights))
        row_variance = np.square(residuals).sum()
        group_squares = np.square(self._sum_by_group(residuals, mask))
        # The variance between groups is uncertain to the extent that a few of them dominate it.
        critical_value = get_critical_value(1 + max(_count_effective(group_squares), 1))
        group_variance = group_squares.sum() * (critical_value / _NORMAL_QUANTILE) ** 2
        design_effect = max(group_variance / row_variance, 1) if row_variance else math.inf
        size = _count_effective(weights) / design_effect
        max_size = group_count * (group_count / _MAX_GROUPS_WITHOUT_ESTIMATE) ** 2
        return float(max(min(size, max_size), group_count))

    def _sum_by_group(self, values: Array, mask: Array | slice) -> Array:
        return values if self.groups is None else np.bincount(self.groups[mask], values)


def _count_effective(weights: Array) -> float:
    """Return Kish's effective sample size, sum(weights) ** 2 / sum(weights ** 2)."""
    return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0.0


def infer_sample_size(value: float, error: float) -> float:
    """Return the size at which a binomial proportion `value` has the standard error `error`."""
    if _PROPORTION_TOLERANCE < value < 1 - _PROPORTION_TOLERANCE and error > _MIN_STANDARD_ERROR:
        return value * (1 - value) / error**2
    return math.inf


def compute_proportion_interval(value: float, size: float, critical_value: float) -> Interval:
    """Return the Wilson interval, with a Poisson limit where successes or failures are few."""
    if not size > 0 or math.isnan(value):
        return UNDEFINED

    def compute_lower_limit(proportion: float) -> float:
        shrinkage, count = critical_value**2 / size, proportion * size
        radius = math.sqrt(max(shrinkage * proportion * (1 - proportion), 0) + shrinkage**2 / 4)
        limit = (proportion + shrinkage / 2 - radius) / (1 + shrinkage)
        if 0 < count <= _MAX_POISSON_COUNT:
            limit = min(limit, float(gammaincinv(count, _TAIL_PROBABILITY)) / size)
        return max(min(limit, proportion), 0.0)

    return compute_lower_limit(value), max(1 - compute_lower_limit(1 - value), value)


def compute_auc_interval(
    value: float, positive_count: float, negative_count: float, critical_value: float
) -> Interval:
    """Return the score interval under Hanley and McNeil's variance, symmetrized over the classes.

    It depends on the class sizes alone, so it keeps its width when the sample has no misranking.
    A few rows of the smaller class can cause all the misranking, and a sample can lack them. While
    few are expected, the variance is that of the less favorable assignment of the classes.
    """
    smaller_count, larger_count = sorted((positive_count, negative_count))

    def is_inside(auc: float) -> bool:
        first, second = (1 - auc) / (2 - auc), auc / (1 + auc)
        factor = 1 + ((smaller_count + larger_count) / 2 - 1) * (first + second)
        misranked_count = smaller_count * min(auc, 1 - auc)
        asymmetry = _MAX_POISSON_COUNT / max(misranked_count, _MAX_POISSON_COUNT)
        factor += asymmetry * (larger_count - smaller_count) / 2 * abs(first - second)
        variance = auc * (1 - auc) * factor / (positive_count * negative_count)
        return (value - auc) ** 2 <= critical_value**2 * variance

    def find_limit(outside: float) -> float:
        inside = value
        for _ in range(_BISECTION_STEPS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_inside(middle) else (inside, middle)
        return inside

    return find_limit(0.0), find_limit(1.0)


def compute_loss_interval(
    value: float, error: float, unseen_loss: float, critical_value: float
) -> Interval:
    """Return a gamma interval for a mean loss.

    A few large losses dominate the mean, and a sample that lacks them also has a small `error`.
    The upper limit therefore adds half of `unseen_loss`, the effect of one such row on the mean.
    """

    def compute_quantile(mean: float, variance: float, probability: float) -> float:
        variance *= (critical_value / _NORMAL_QUANTILE) ** 2
        if mean <= 0 or variance <= 0:
            return mean
        return float(gammaincinv(mean * mean / variance, probability)) * variance / mean

    low = compute_quantile(value, error * error, _TAIL_PROBABILITY)
    high = compute_quantile(
        value + unseen_loss / 2, error * error + unseen_loss**2 / 2, 1 - _TAIL_PROBABILITY
    )
    return min(low, value), max(high, value)


def average_intervals(
    values: Sequence[float], intervals: Sequence[Interval], weights: Array
) -> Interval:
    """Return the interval of the weighted mean of independent estimates (the MOVER method)."""
    fractions, centers = weights[weights > 0] / weights.sum(), np.array(values)[weights > 0]
    distances = (np.array(intervals)[weights > 0] - centers[:, None]) * fractions[:, None]
    below, above = np.linalg.norm(distances, axis=0).tolist()
    mean = float(fractions @ centers)
    return max(mean - below, 0.0), min(mean + above, 1.0)


class IntervalEstimator:
    """Intervals for the scores of `predictions`, whose jackknife has `block_count` blocks."""

    def __init__(self, predictions: Predictions, block_count: int) -> None:
        weights = or_ones(predictions.weights, len(predictions.codes))
        groups = (
            None
            if predictions.groups is None
            else np.unique(predictions.groups, return_inverse=True)[1]
        )
        self._predictions, self._design = (
            predictions,
            SamplingDesign(weights / weights.mean(), groups),
        )
        self._is_correct = predictions.codes == predictions.predicted
        size = min(self._design.count_groups(_ALL_ROWS), block_count)
        self.is_defined = size >= _MIN_SAMPLE_SIZE
        self._critical_value = get_critical_value(size)

    def estimate_accuracy(self, value: float, error: float) -> Interval:
        """Return the Wilson interval of the accuracy `value`, whose jackknife error is `error`."""
        return self._estimate_proportion(value, error, _ALL_ROWS)

    def estimate_by_class(
        self, name: str, scores: Scores, replicates: Sequence[Scores]
    ) -> tuple[Interval, ...]:
        """Return the interval of "precision", "recall" or "f1" for each class."""
        values = np.array([getattr(x, name) for x in (scores, *replicates)])
        if name == "f1":  # The Jaccard index is a proportion, and F1 is a monotone function of it.
            values = values / (2 - values)
        intervals = []
        for code, error in enumerate(compute_jackknife_error(values[1:]).tolist()):
            is_predicted, is_actual = (
                self._predictions.predicted == code,
                self._predictions.codes == code,
            )
            mask = {"precision": is_predicted, "recall": is_actual}.get(name)
            mask = is_predicted | is_actual if mask is None else mask
            low, high = self._estimate_proportion(float(values[0, code]), error, mask)
            is_f1 = name == "f1"
            intervals.append((2 * low / (1 + low), 2 * high / (1 + high)) if is_f1 else (low, high))
        return tuple(intervals)

    def estimate_class_mean(
        self,
        value: float,
        error: float,
        values: Sequence[float],
        intervals: Sequence[Interval],
        weights: Array,
    ) -> Interval:
        """Return the interval of `value`, the weighted mean of the classes' `values`."""
        intervals = [(0.0, 1.0) if math.isnan(low) else (low, high) for low, high in intervals]
        low, high = average_intervals(values, intervals, weights)
        if math.isfinite(size := infer_sample_size(value, error)):
            jackknife = compute_proportion_interval(value, size, self._critical_value)
            low, high = min(low, jackknife[0]), max(high, jackknife[1])
        return min(low, value), max(high, value)

    def estimate_weighted_mean(
        self,
        value: float,
        error: float,
        values: Sequence[float],
        intervals: Sequence[Interval],
        support: Array,
    ) -> Interval:
        """Return `estimate_class_mean`, widened because the weights, `support`, are random too."""
        low, high = self.estimate_class_mean(value, error, values, intervals, support)
        overall_low, overall_high = self._estimate_proportion(value, error, _ALL_ROWS)
        return min(low, overall_low), max(high, overall_high)

    def estimate_ranking_scores(
        self, values: Mapping[str, float], errors: Mapping[str, float]
    ) -> dict[str, Interval]:
        """Return the intervals of "auc" and "average_precision"."""
        predictions, critical_value = self._predictions, self._critical_value
        aucs, precisions, largest_size = [], [], 0.0
        for code, ranking in predictions.rankings.items():
            counts, is_positive = (
                ranking.count_by_score(predictions.weights),
                predictions.codes == code,
            )
            ranks = ranking.expand_to_rows(np.indices(counts.shape)[1])
            sizes = [
                self._design.estimate_sample_size(x, ranks) for x in (is_positive, ~is_positive)
            ]
            if not min(sizes):
                break
            largest_size = max(largest_size, min(sizes))
            auc, precision = compute_auc(counts), compute_average_precision(counts)
            aucs.append((auc, compute_auc_interval(auc, sizes[0], sizes[1], critical_value)))
            size = min(sizes)
            if precision < 0.5:
                size *= max(size / _MAX_BINOMIAL_POSITIVES, 1)
            precisions.append(
                (precision, compute_proportion_interval(precision, size, critical_value))
            )
        intervals = dict.fromkeys(("auc", "average_precision"), UNDEFINED)
        if largest_size >= _MIN_SAMPLE_SIZE:
            for name, estimates in zip(intervals, (aucs, precisions), strict=True):
                class_values, class_intervals = zip(*estimates, strict=True)
                intervals[name] = self.estimate_class_mean(
                    values[name], errors[name], class_values, class_intervals, np.ones(len(aucs))
                )
        return intervals

    def estimate_log_loss(self, value: float, error: float) -> Interval:
        """Return the gamma interval of the log loss `value`, whose jackknife error is `error`."""
        predictions = self._predictions
        size = self._design.estimate_sample_size(_ALL_ROWS, predictions.losses)
        # An error costs at least the loss of the second most probable class. A calibrated model
        # is expected to make one with a loss of log(size).
        second = np.partition(predictions.log_probabilities, -2, axis=1)[:, -2]
        loss = max(math.log(size), -np.quantile(second, 1 - _UNSEEN_LOSS_QUANTILE, method="lower"))
        return compute_loss_interval(value, error, float(loss) / size, self._critical_value)

    def estimate_brier_score(self, value: float, error: float) -> Interval:
        """Return the gamma interval of the Brier score, limited to the largest possible score."""
        size = self._design.estimate_sample_size(_ALL_ROWS, self._predictions.losses)
        maximum = 1.0 if self._predictions.class_count == 2 else 2.0
        low, high = compute_loss_interval(value, error, maximum / size, self._critical_value)
        return low, min(high, maximum)

    def estimate_calibration_slope(
        self, value: float, error: float, likelihood_error: float
    ) -> Interval:
        """Return the Wald interval of the calibration slope, with the larger standard error.

        `likelihood_error` comes from the Fisher information, with each row as one observation.
        """
        _, outcomes = compute_calibration_data(self._predictions)
        if min(map(self._design.count_groups, (outcomes, ~outcomes))) < _MIN_SAMPLE_SIZE:
            return UNDEFINED
        size = self._design.estimate_sample_size(_ALL_ROWS, self._predictions.losses)
        error = max(error, likelihood_error * math.sqrt(len(outcomes) / size))
        radius = self._critical_value * error
        return (value - radius, value + radius) if math.isfinite(radius) else UNDEFINED

    def _estimate_proportion(self, value: float, error: float, mask: Array | slice) -> Interval:
        """Return the interval of `value`, the fraction of correct predictions in `mask`."""
        size = self._design.estimate_sample_size(mask, self._is_correct.astype(float))
        size = min(size, infer_sample_size(value, error))
        return compute_proportion_interval(value, size, self._critical_value)
