"""All the scores of a set of rows, with their confidence intervals."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.metrics.curves import (
    compute_calibration_data,
    compute_slope_error,
    fit_calibration_line,
)
from torchlogit.metrics.intervals import (
    UNDEFINED,
    Interval,
    IntervalEstimator,
    assign_blocks,
    compute_jackknife_error,
)
from torchlogit.metrics.scores import (
    Predictions,
    Scores,
    average_over_classes,
    compute_average_precision,
)

OVERALL_SCORES = "accuracy", "auc", "average_precision", "log_loss", "brier", "calibration_slope"
CLASS_SCORES = "precision", "recall", "f1"

# Each jackknife block costs one pass over the probabilities. The number of blocks lies between
# these limits, and is as large as the budget of array elements allows.
_MIN_BLOCKS, _MAX_BLOCKS = 20, 120
_JACKKNIFE_ELEMENT_BUDGET = 2_000_000


@dataclass(frozen=True)
class Assessment(Scores):
    """`Scores` with further metrics, 95% confidence intervals and the scores of subgroups.

    With weights, every score and count except `rows` is weighted. `intervals` has the confidence
    interval of each of `measures()`, and `class_intervals` those of "precision", "recall" and "f1"
    for each class. An interval is (NaN, NaN) if there are too few rows to define it.
    `subgroups[column][level]` assesses the rows where `column` equals `level`.
    """

    average_precision: float
    brier: float
    calibration_slope: float
    intervals: dict[str, Interval] = field(default_factory=dict)
    class_intervals: dict[str, tuple[Interval, ...]] = field(default_factory=dict)
    subgroups: dict[str, dict[str, Assessment]] = field(default_factory=dict)

    def measures(self) -> dict[str, float]:
        """Return the scalar scores by name, including the macro and weighted means over classes."""
        values = {name: getattr(self, name) for name in OVERALL_SCORES}
        for name in CLASS_SCORES:
            values[f"macro_{name}"], values[f"weighted_{name}"] = self.compute_averages(name)
        return values

    def to_dict(self) -> dict[str, Any]:
        """Return the scores as JSON-compatible values, with None for an undefined score."""
        values = {
            "rows": self.rows,
            "baseline_accuracy": self.baseline_accuracy,
            **self.measures(),
            **{name: getattr(self, name) for name in (*CLASS_SCORES, "support", "confusion")},
        }
        if self.intervals:
            values["intervals"] = self.intervals | self.class_intervals
        if self.subgroups:
            values["subgroups"] = {
                column: {level: subgroup.to_dict() for level, subgroup in levels.items()}
                for column, levels in self.subgroups.items()
            }
        return replace_non_finite(values)


def replace_non_finite(value: Any, convert: Callable[[float], object] = lambda _: None) -> Any:
    """Apply `convert` to each NaN and infinity in nested containers, since JSON has neither."""
    match value:
        case dict():
            return {key: replace_non_finite(item, convert) for key, item in value.items()}
        case tuple() | list():
            return [replace_non_finite(item, convert) for item in value]
    return convert(value) if isinstance(value, float) and not math.isfinite(value) else value


class _WeightedScorer:
    """Scores the same predictions under several weight vectors, sharing the common work."""

    def __init__(self, predictions: Predictions) -> None:
        self._predictions = predictions
        self._logits, self._outcomes = compute_calibration_data(predictions)
        residuals = np.exp(predictions.log_probabilities)
        residuals[np.arange(len(residuals)), predictions.codes] -= 1
        # By convention, the binary Brier score counts one of the two equal squared residuals.
        divisor = 2 if predictions.class_count == 2 else 1
        self._squared_errors = np.einsum("ij,ij->i", residuals, residuals) / divisor
        self._first_line: Array | None = None  # The warm start of later calibration fits.

    def compute_scores(self, weights: Array | None) -> Assessment:
        class_counts = self._predictions.count_by_score(weights)
        line = fit_calibration_line(self._logits, self._outcomes, weights, self._first_line)
        if self._first_line is None and np.isfinite(line).all():
            self._first_line = line
        return Assessment(
            **vars(self._predictions.compute_scores(weights, class_counts)),
            average_precision=average_over_classes(compute_average_precision, class_counts),
            brier=float(np.average(self._squared_errors, weights=weights)),
            calibration_slope=float(line[1]),
        )

    def compute_slope_error(self) -> float:
        if self._first_line is None:
            return math.inf
        return compute_slope_error(self._logits, self._predictions.weights, self._first_line)


def compute_assessment(
    predictions: Predictions, *, with_intervals: bool, max_blocks: int = _MAX_BLOCKS
) -> Assessment:
    """Return all scores, with intervals from a jackknife of at most `max_blocks` if requested."""
    scorer = _WeightedScorer(predictions)
    assessment = scorer.compute_scores(predictions.weights)
    if not with_intervals:
        return assessment
    affordable_blocks = _JACKKNIFE_ELEMENT_BUDGET // predictions.log_probabilities.size
    max_blocks = min(max(affordable_blocks, _MIN_BLOCKS), max_blocks)
    blocks = assign_blocks(assessment.rows, predictions.groups, max_blocks)
    replicates = [assessment]
    if (block_count := int(blocks.max()) + 1) > 1:
        weights = 1.0 if predictions.weights is None else predictions.weights
        replicates = [scorer.compute_scores((blocks != i) * weights) for i in range(block_count)]
    return _add_intervals(assessment, replicates, predictions, scorer.compute_slope_error())


def _add_intervals(
    scores: Assessment, replicates: list[Assessment], predictions: Predictions, slope_error: float
) -> Assessment:
    """Return `scores` with intervals. `replicates[i]` holds the scores without block i."""
    estimator, values = IntervalEstimator(predictions, len(replicates)), scores.measures()
    if not estimator.is_defined:
        return replace(
            scores,
            intervals=dict.fromkeys(values, UNDEFINED),
            class_intervals=dict.fromkeys(CLASS_SCORES, (UNDEFINED,) * predictions.class_count),
        )
    replicate_values = np.array([list(x.measures().values()) for x in replicates])
    errors = dict(zip(values, compute_jackknife_error(replicate_values).tolist(), strict=True))
    intervals = {
        "accuracy": estimator.estimate_accuracy(scores.accuracy, errors["accuracy"]),
        **estimator.estimate_ranking_scores(values, errors),
        "log_loss": estimator.estimate_log_loss(scores.log_loss, errors["log_loss"]),
        "brier": estimator.estimate_brier_score(scores.brier, errors["brier"]),
        "calibration_slope": estimator.estimate_calibration_slope(
            scores.calibration_slope, errors["calibration_slope"], slope_error
        ),
    }
    class_intervals = {
        name: estimator.estimate_by_class(name, scores, replicates) for name in CLASS_SCORES
    }
    support = np.array(scores.support, float)
    for name, by_class in class_intervals.items():
        macro, weighted, class_values = f"macro_{name}", f"weighted_{name}", getattr(scores, name)
        intervals[macro] = UNDEFINED  # The macro mean omits a class that has no test row.
        if support.all():
            intervals[macro] = estimator.estimate_class_mean(
                values[macro], errors[macro], class_values, by_class, np.ones(len(support))
            )
        intervals[weighted] = estimator.estimate_weighted_mean(
            values[weighted], errors[weighted], class_values, by_class, support
        )
    intervals["weighted_recall"] = intervals["accuracy"]  # The two scores are equal.
    return replace(scores, intervals=intervals, class_intervals=class_intervals)
