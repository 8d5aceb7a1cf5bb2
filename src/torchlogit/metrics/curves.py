"""The ROC, precision-recall and calibration curves, and the calibration slope."""

import math
from dataclasses import dataclass

import numpy as np

from torchlogit.common.arrays import Array, or_ones
from torchlogit.metrics.scores import Predictions

type FloatTuple = tuple[float, ...]

# The curves are saved in the model file, so they keep only as much detail as a plot can show.
_MAX_CURVE_POINTS = 200
_CURVE_DECIMALS = 5
_MAX_CURVE_CLASSES = 10
# Calibration is measured by decile, or in fewer bins where a decile would have too few rows.
_MAX_BINS = 10
_MIN_ROWS_PER_BIN = 10
# Beyond this logit, a probability is within a few float64 rounding errors of 0 or 1.
_MAX_LOGIT = 35.0
_MAX_NEWTON_STEPS = 50
# Newton's method converges quadratically, so the error after such a step is about its square.
_NEWTON_STEP_TOLERANCE = 1e-4


@dataclass(frozen=True)
class RankingCurve:
    """The one-vs-rest ROC and precision-recall curves of class `code`, by descending threshold."""

    code: int
    false_positive_rate: FloatTuple
    recall: FloatTuple
    precision: FloatTuple


@dataclass(frozen=True)
class CalibrationCurve:
    """The mean predicted probability and the observed frequency, in bins of equal row count."""

    predicted_probability: FloatTuple
    observed_frequency: FloatTuple


def compute_ranking_curves(predictions: Predictions) -> tuple[RankingCurve, ...]:
    """Return the curve of the positive class, or those of the most frequent of several classes."""
    cumulative_counts = {
        code: ranking.count_by_score(predictions.weights).cumsum(1)
        for code, ranking in predictions.rankings.items()
    }
    codes_by_frequency = sorted(cumulative_counts, key=lambda k: -cumulative_counts[k][1, -1])
    return tuple(
        _build_ranking_curve(code, *cumulative_counts[code])
        for code in sorted(codes_by_frequency[:_MAX_CURVE_CLASSES])
        if cumulative_counts[code][:, -1].all()
    )


def _build_ranking_curve(code: int, false_positives: Array, true_positives: Array) -> RankingCurve:
    """Return the curve at points that are evenly spaced along the ROC curve, from the origin."""
    false_positive_rate = false_positives / false_positives[-1]
    recall = true_positives / true_positives[-1]
    precision = true_positives / (true_positives + false_positives)
    arc_length = false_positive_rate + recall
    indices = np.unique(arc_length.searchsorted(np.linspace(0, arc_length[-1], _MAX_CURVE_POINTS)))
    points = np.stack([false_positive_rate, recall, precision])[:, indices]
    points = np.c_[[0, 0, points[2, 0]], points]
    return RankingCurve(code, *map(tuple, points.round(_CURVE_DECIMALS).tolist()))


def compute_calibration_data(predictions: Predictions) -> tuple[Array, Array]:
    """Return the predicted logit of one class for each row, and whether that class is the true one.

    The class is the positive one of two, and otherwise the row's most probable class.
    """
    log_probabilities, positive = predictions.log_probabilities, predictions.positive_code
    if predictions.class_count == 2:
        logits = log_probabilities[:, positive] - log_probabilities[:, 1 - positive]
        return logits.clip(-_MAX_LOGIT, _MAX_LOGIT), predictions.codes == positive
    largest = log_probabilities.max(1).clip(max=-math.exp(-_MAX_LOGIT))
    return largest - np.log(-np.expm1(largest)), predictions.codes == log_probabilities.argmax(1)


def compute_calibration_curve(predictions: Predictions) -> CalibrationCurve:
    """Return the reliability diagram of the class that `compute_calibration_data` selects."""
    logits, outcomes = compute_calibration_data(predictions)
    bin_count = min(max(len(logits) // _MIN_ROWS_PER_BIN, 2), _MAX_BINS)
    bins = np.quantile(logits, np.linspace(0, 1, bin_count + 1)[1:-1]).searchsorted(logits)
    weights = or_ones(predictions.weights, len(logits))
    bin_weights, *bin_sums = (
        np.bincount(bins, weights * values) for values in (1, _compute_sigmoid(logits), outcomes)
    )
    is_filled = bin_weights > 0
    means = (sums[is_filled] / bin_weights[is_filled] for sums in bin_sums)
    return CalibrationCurve(*(tuple(values.tolist()) for values in means))


def fit_calibration_line(
    logits: Array, outcomes: Array, weights: Array | None, initial_line: Array | None
) -> Array:
    """Return the intercept and the slope of the logistic regression of `outcomes` on `logits`.

    Both are NaN if `logits` separate the outcomes, since no finite estimate exists then.
    """
    weights = or_ones(weights, len(logits))
    positives, negatives = logits[outcomes & (weights > 0)], logits[~outcomes & (weights > 0)]
    has_both_outcomes = len(positives) and len(negatives)
    if not (
        has_both_outcomes
        and positives.min() < negatives.max()
        and negatives.min() < positives.max()
    ):
        return np.full(2, np.nan)
    # The curvature is largest at zero, so Newton steps that start there do not overshoot.
    line = np.zeros(2) if initial_line is None else initial_line
    for _ in range(_MAX_NEWTON_STEPS):
        probabilities = _compute_sigmoid(line[0] + line[1] * logits)
        residuals = weights * (outcomes - probabilities)
        gradient = [residuals.sum(), (residuals * logits).sum()]
        step = np.linalg.lstsq(_compute_information(logits, probabilities, weights), gradient)[0]
        line = line + step
        if np.abs(step).max() < _NEWTON_STEP_TOLERANCE:
            return line
    if initial_line is None:
        return np.full(2, np.nan)
    return fit_calibration_line(logits, outcomes, weights, None)


def compute_slope_error(logits: Array, weights: Array | None, line: Array) -> float:
    """Return the standard error of the slope of `line`, from the Fisher information."""
    relative_weights = 1.0 if weights is None else weights / weights.mean()
    probabilities = _compute_sigmoid(line[0] + line[1] * logits)
    (a, b), (_, c) = _compute_information(logits, probabilities, relative_weights)
    return math.sqrt(a / determinant) if (determinant := a * c - b * b) > 0 else math.inf


def _compute_information(
    logits: Array, probabilities: Array, weights: Array | float
) -> list[list[float]]:
    """Return the 2 x 2 Fisher information of the intercept and the slope."""
    curvature = weights * probabilities * (1 - probabilities)
    moment = curvature * logits
    return [[curvature.sum(), moment.sum()], [moment.sum(), (moment * logits).sum()]]


def _compute_sigmoid(logits: Array) -> Array:
    return (1 + np.tanh(logits / 2)) / 2
