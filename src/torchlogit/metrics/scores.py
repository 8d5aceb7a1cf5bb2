"""Point estimates of classification scores: accuracy, AUC, log loss and the confusion matrix.

A class is identified by its code, which is its index in the list of classes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from torchlogit.common.arrays import Array

_ROW_FIELDS = "codes", "log_probabilities", "predicted", "weights", "groups"


@dataclass(frozen=True)
class Scores:
    """The classification scores of a set of rows.

    `baseline_accuracy` is the accuracy of always predicting the majority class. With more than two
    classes, `auc` is the mean one-vs-rest AUC of the classes that occur. It is NaN if only one
    class occurs. `confusion[i][j]` counts the rows of class i that were predicted as class j.
    """

    rows: int
    accuracy: float
    baseline_accuracy: float
    auc: float
    log_loss: float
    confusion: tuple[tuple[int | float, ...], ...]

    @property
    def support(self) -> tuple[float, ...]:
        """The number of rows in each class."""
        return tuple(map(sum, self.confusion))

    @property
    def precision(self) -> tuple[float, ...]:
        """The precision of each class, or 0 for a class that is never predicted."""
        confusion = np.array(self.confusion)
        return _divide_diagonal(confusion, confusion.sum(0))

    @property
    def recall(self) -> tuple[float, ...]:
        """The recall of each class, or 0 for a class that does not occur."""
        confusion = np.array(self.confusion)
        return _divide_diagonal(confusion, confusion.sum(1))

    @property
    def f1(self) -> tuple[float, ...]:
        """The harmonic mean of the precision and the recall of each class."""
        confusion = np.array(self.confusion)
        return _divide_diagonal(confusion, (confusion.sum(0) + confusion.sum(1)) / 2)

    @property
    def macro_f1(self) -> float:
        """The mean F1 score of the classes that occur or are predicted."""
        return self.compute_averages("f1")[0]

    def compute_averages(self, name: str) -> tuple[float, float]:
        """Return the macro and the support-weighted mean of "precision", "recall" or "f1"."""
        values, confusion = np.array(getattr(self, name)), np.array(self.confusion)
        support = confusion.sum(1)
        macro_mean = values[support + confusion.sum(0) > 0].mean()
        return float(macro_mean), float(values @ support / confusion.sum())


def _divide_diagonal(confusion: Array, totals: Array) -> tuple[float, ...]:
    """Return each class's true positives divided by `totals`, with 0 where the total is 0."""
    return tuple((np.diagonal(confusion) / np.where(totals, totals, 1)).tolist())


class Ranking:
    """Rows sorted by a score once, so that ranking metrics need no new sort for new weights.

    `values` holds the distinct scores in descending order.
    """

    def __init__(self, scores: Array, is_positive: Array) -> None:
        negated_values, ranks = np.unique(-scores, return_inverse=True)
        self.values = -negated_values
        self._flat_indices = ranks + len(self.values) * is_positive

    def count_by_score(self, weights: Array | None) -> Array:
        """Return the weighted counts of negative rows and of positive rows at each of `values`.

        The shape is (2, len(values)), with the negative rows first.
        """
        return np.bincount(self._flat_indices, weights, 2 * len(self.values)).reshape(2, -1)

    def expand_to_rows(self, table: Array) -> Array:
        """Return each row's element of `table`, which is indexed as in `count_by_score`."""
        return table.ravel()[self._flat_indices]


def compute_auc(counts: Array) -> float:
    """Return the area under the ROC curve from the result of `Ranking.count_by_score`.

    It is the probability that a positive row outranks a negative row, where a tie counts as half.
    """
    negatives, positives = counts
    pair_count = float(negatives.sum()) * float(positives.sum())
    if not pair_count:
        return math.nan
    return float((negatives * (positives.cumsum() - positives / 2)).sum() / pair_count)


def compute_average_precision(counts: Array) -> float:
    """Return the mean over the positive rows of the precision at the threshold of each."""
    negatives, positives = counts
    if not positives.any():
        return math.nan
    true_positives, has_positives = positives.cumsum(), positives > 0
    predicted_positives = true_positives + negatives.cumsum()
    precision = true_positives[has_positives] / predicted_positives[has_positives]
    return float((positives[has_positives] * precision).sum() / true_positives[-1])


def average_over_classes(metric: Callable[[Array], float], class_counts: list[Array]) -> float:
    """Return the mean of a ranking `metric` over the classes for which it is defined."""
    values = [value for value in map(metric, class_counts) if not math.isnan(value)]
    return sum(values) / len(values) if values else math.nan


@dataclass(frozen=True)
class Predictions:
    """The true classes of some rows, and a model's predictions for them."""

    codes: Array
    """The true class of each row."""
    log_probabilities: Array
    """The predicted log probabilities, of shape (rows, classes)."""
    predicted: Array
    """The predicted class of each row."""
    majority_code: int
    """The class that the baseline always predicts."""
    positive_code: int = 1
    """The positive class. It is ignored unless there are two classes."""
    weights: Array | None = None
    groups: Array | None = None
    """The group of each row. Rows of the same group are not independent."""

    def take(self, indices: Array) -> Self:
        """Return the predictions of the rows at `indices`."""
        arrays = {name: getattr(self, name) for name in _ROW_FIELDS}
        return replace(self, **{name: x[indices] for name, x in arrays.items() if x is not None})

    @property
    def class_count(self) -> int:
        return int(self.log_probabilities.shape[1])

    @cached_property
    def losses(self) -> Array:
        """The log loss of each row."""
        return -self.log_probabilities[np.arange(len(self.codes)), self.codes]

    @cached_property
    def rankings(self) -> dict[int, Ranking]:
        """The one-vs-rest ranking of the positive class, or of every class that occurs."""
        log_probabilities, positive = self.log_probabilities, self.positive_code
        if self.class_count == 2:
            logits = log_probabilities[:, positive] - log_probabilities[:, 1 - positive]
            return {positive: Ranking(logits, self.codes == positive)}
        present_codes = np.bincount(self.codes).nonzero()[0].tolist()
        return {k: Ranking(log_probabilities[:, k], self.codes == k) for k in present_codes}

    def count_by_score(self, weights: Array | None) -> list[Array]:
        """Return `Ranking.count_by_score` for each of `rankings`."""
        return [ranking.count_by_score(weights) for ranking in self.rankings.values()]

    def compute_scores(self, weights: Array | None, class_counts: list[Array]) -> Scores:
        """Return the scores under `weights`, given the result of `count_by_score(weights)`."""
        size = self.class_count
        flat_indices = self.codes * size + self.predicted
        confusion = np.bincount(flat_indices, weights, size**2).reshape(size, size)
        return Scores(
            rows=len(self.codes),
            accuracy=float(confusion.trace() / confusion.sum()),
            baseline_accuracy=float(confusion[self.majority_code].sum() / confusion.sum()),
            auc=average_over_classes(compute_auc, class_counts),
            log_loss=float(np.average(self.losses, weights=weights)),
            confusion=tuple(map(tuple, confusion.tolist())),
        )


def predict_codes(
    log_probabilities: Array, threshold: float | None, positive_code: int = 1
) -> Array:
    """Return the most probable class of each row.

    With a `threshold`, which needs two classes, return `positive_code` wherever its probability
    exceeds `threshold`, and the other class elsewhere.
    """
    if threshold is None:
        return log_probabilities.argmax(axis=1)
    is_positive = np.exp(log_probabilities[:, positive_code]) > threshold
    return np.where(is_positive, positive_code, 1 - positive_code)


def compute_scores(
    codes: Array, log_probabilities: Array, majority_code: int, threshold: float | None = None
) -> Scores:
    """Return the unweighted scores. A `threshold` applies to the second of two classes."""
    predicted = predict_codes(log_probabilities, threshold)
    predictions = Predictions(codes, log_probabilities, predicted, majority_code)
    return predictions.compute_scores(None, predictions.count_by_score(None))
