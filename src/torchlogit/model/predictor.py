"""The forward pass and the decision rule of a fitted table model, in NumPy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.metrics import Predictions, predict_codes
from torchlogit.model.report_data import CellValue
from torchlogit.tables import (
    Column,
    ColumnEncoder,
    Columns,
    ColumnType,
    LabelType,
    Matrix,
    Schema,
    build_column,
)
lazy from torchlogit.losses import compute_ordinal_log_probabilities

ORDINAL_DIRECTIONS = "lower", "higher"


@dataclass(frozen=True)
class Layer:
    """The affine map `x @ weight + bias`, where `weight` has the shape (inputs, outputs)."""

    weight: Array
    bias: Array


@dataclass(frozen=True)
class Predictor:
    """A column encoder, followed by affine layers with a ReLU between them.

    A logistic regression has one layer. The last layer outputs a logit for each class or, with two
    classes, only the log odds of the second. An ordinal model outputs one logit too, so that its
    effects and explanations are those of a binary model of the `ORDINAL_DIRECTIONS`.
    """

    encoder: ColumnEncoder
    layers: tuple[Layer, ...]
    feature_means: Array
    """The mean of each encoded feature over the training rows."""
    thresholds: Array | None = None
    """For an ordinal model, logit P(y <= class j) is `thresholds[j]` minus the output."""

    def has_consistent_shapes(self, class_count: int) -> bool:
        """Return whether the shapes of the arrays match each other and `class_count`."""
        encoder, thresholds = self.encoder, self.thresholds
        sizes = [encoder.feature_count, *(len(layer.bias) for layer in self.layers)]
        return (
            [layer.weight.shape for layer in self.layers] == list(pairwise(sizes))
            and sizes[-1] == (1 if class_count == 2 or thresholds is not None else class_count)
            and (thresholds is None or thresholds.shape == (class_count - 1,))
            and self.feature_means.shape == (encoder.feature_count,)
            and all(len(text.vocabulary.terms) == text.feature_count for text in encoder.texts)
        )

    def apply_first_layer(self, matrix: Matrix) -> Array:
        """Return the first layer's preactivations, which are additive over the encoded columns."""
        return matrix @ self.layers[0].weight + self.layers[0].bias

    def compute_logits(self, preactivations: Array) -> Array:
        """Return the (rows, classes) logits for the first layer's `preactivations`."""
        outputs = preactivations
        for layer in self.layers[1:]:
            outputs = np.maximum(outputs, 0) @ layer.weight + layer.bias
        return expand_binary_logits(outputs)

    def predict_log_probabilities(self, columns: Columns) -> Array:
        """Return the (rows, classes) log probabilities of typed `columns`."""
        preactivations = self.apply_first_layer(self.encoder.encode(columns))
        return compute_log_probabilities(self.compute_logits(preactivations), self.thresholds)


@dataclass(frozen=True)
class DecisionRule:
    """The classes of a target, and the rule that turns probabilities into a predicted class.

    With more than two classes, `positive` and `threshold` are None.
    """

    target: str
    classes: tuple[str, ...]
    label_type: LabelType
    """The data type of the target column, to which predicted labels are converted."""
    positive: str | None
    threshold: float | None
    """The decision threshold on the probability of `positive`."""
    majority: str
    """The most frequent class of the training rows, which the baseline always predicts."""

    @property
    def positive_index(self) -> int:
        """The index of `positive` in `classes`, or 1 with more than two classes."""
        return 1 if self.positive is None else self.classes.index(self.positive)

    def predict_class_codes(self, log_probabilities: Array) -> Array:
        """Return the index in `classes` of each row's predicted class."""
        return predict_codes(log_probabilities, self.threshold, self.positive_index)

    def build_predictions(
        self,
        class_codes: Array,
        log_probabilities: Array,
        weights: Array | None,
        groups: Array | None,
    ) -> Predictions:
        """Pair the predicted classes with the true `class_codes`, for scoring."""
        predicted = self.predict_class_codes(log_probabilities)
        majority, positive = self.classes.index(self.majority), self.positive_index
        return Predictions(
            class_codes, log_probabilities, predicted, majority, positive, weights, groups
        )


@dataclass(frozen=True)
class TableClassifier(DecisionRule):
    """The part of a `Model` that prediction needs: how to read a row, score it and classify it."""

    schema: Schema
    predictor: Predictor

    @property
    def ordinal(self) -> bool:
        """Whether the model is proportional odds. Its `classes` then ascend from the lowest."""
        return self.predictor.thresholds is not None


def expand_binary_logits(logits: Array) -> Array:
    """Return a logit for each class, by prepending 0 to a single column of log odds."""
    return np.c_[np.zeros(len(logits)), logits] if logits.shape[1] == 1 else logits


def compute_log_probabilities(logits: Array, thresholds: Array | None) -> Array:
    """Return the (rows, classes) log probabilities, which are ordinal if there are `thresholds`."""
    if thresholds is None:
        return log_softmax(logits)
    return np.ascontiguousarray(compute_ordinal_log_probabilities(logits.T[1:], thresholds).T)


def log_softmax(logits: Array) -> Array:
    """Return the log probabilities of (rows, classes) `logits`, without overflow."""
    if logits.shape[1] == 2:
        log_odds = logits[:, 1] - logits[:, 0]
        correction = np.log1p(np.exp(-np.abs(log_odds)))
        return np.c_[np.minimum(-log_odds, 0) - correction, np.minimum(log_odds, 0) - correction]
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def build_column_from_values(
    name: str, values: Sequence[CellValue], column_types: Mapping[str, ColumnType]
) -> Column:
    """Return the typed column `name` with already parsed `values`. None is a missing value."""
    dtype = pl.String if column_types[name] in ("category", "text") else pl.Float64
    return build_column(pl.Series(name, values, dtype), column_types[name])
