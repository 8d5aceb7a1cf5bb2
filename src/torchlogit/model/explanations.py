"""Explain each row's prediction by the largest contributions of its columns and text terms.

A *reason* is one formatted contribution to the log odds, such as "age = 71 (+0.85)".
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError, validate_integer
from torchlogit.model.predictor import Predictor, TableClassifier
from torchlogit.tables import (
    Columns,
    Table,
    TextEncoder,
    casefold,
    encode_sparse,
    mask_missing_cells,
    quote_value,
)

DEFAULT_REASON_COUNT = 3
MAX_REASON_COUNT = 1000
_MIN_CONTRIBUTION = 0.005  # A smaller one would be printed as 0.00.
_MAX_PRINTED_CONTRIBUTION = 1e9  # A larger one could overflow the decimal type.
_MAX_CELL_LENGTH = 40  # A longer value is truncated in a reason.
_ABLATION_CHUNK_SIZE = 2**20  # Terms times layer width, which bounds the memory for a long text.


@dataclass(frozen=True)
class ExplanationOptions:
    """The validated `towards` and `top` arguments."""

    class_index: int | None
    """The class that a positive contribution favors, or None for each row's predicted class."""
    reason_count: int


def parse_explanation_options(
    rule: TableClassifier, explain: bool, towards: object, top: int | None
) -> ExplanationOptions | None:
    """Return None if no explanation is requested. `towards` and `top` each imply `explain`."""
    if not explain and towards is None and top is None:
        return None
    top = DEFAULT_REASON_COUNT if top is None else top
    validate_integer("top (--top)", top, 1)
    if top > MAX_REASON_COUNT:
        raise InputError(f"top (--top) is {top}, and the limit is {MAX_REASON_COUNT:,}.")
    if rule.ordinal:
        return ExplanationOptions(_find_direction(rule.classes, towards), int(top))
    if towards is not None:
        return ExplanationOptions(_find_class(rule.classes, towards), int(top))
    return ExplanationOptions(None if rule.positive is None else rule.positive_index, int(top))


def _find_direction(classes: Sequence[str], towards: object) -> int:
    """Return the index in `ORDINAL_DIRECTIONS` that the class `towards` stands for."""
    index = len(classes) - 1 if towards is None else _find_class(classes, towards)
    if 0 < index < len(classes) - 1:
        raise InputError(
            "An ordinal model explains the odds of a lower or a higher class, so towards "
            f"(--towards) must be {quote_value(classes[0])} or {quote_value(classes[-1])}."
        )
    return min(index, 1)


def _find_class(classes: Sequence[str], requested: object) -> int:
    """Return the index of a class. Without an exact match, ignore letter case and a final ".0"."""
    if (label := str(requested)) in classes:
        return classes.index(label)
    matches = [
        i for i, x in enumerate(classes) if casefold(x) == casefold(label).removesuffix(".0")
    ]
    if len(matches) != 1:
        raise InputError(
            f"towards (--towards) is {quote_value(requested)}, but it must be one of the model's "
            f"classes, {quote_value(list(classes))}."
        )
    return matches[0]


class _Contrast(NamedTuple):
    """Each row's log odds of the explained class against the most probable other class."""

    predictor: Predictor
    preactivations: Array
    """The (rows, units) outputs of the first layer, before any ReLU."""
    logits: Array
    explained: Array
    """The index of each row's explained class."""
    reference_classes: Array

    def compute_contributions(self, removed: Array, rows: Array | slice) -> Array:
        """Return the decrease in log odds if the preactivations of `rows` decrease by `removed`."""
        decrease = self.logits[rows] - self.predictor.compute_logits(
            self.preactivations[rows] - removed
        )
        indices = np.arange(len(decrease))
        return (
            decrease[indices, self.explained[rows]]
            - decrease[indices, self.reference_classes[rows]]
        )


class FeatureAttributor:
    """Attributes a prediction to columns and text terms by ablation.

    A column's contribution is the decrease in the log odds when it is replaced by its training
    mean. A term's contribution is the decrease when its encoded value is replaced by 0.
    """

    def __init__(self, predictor: Predictor, options: ExplanationOptions) -> None:
        self._predictor, self._options = predictor, options
        self._encoder_indices = defaultdict[tuple[str, ...], list[int]](list)
        for index, encoder in enumerate(predictor.encoder.encoders):
            if not isinstance(encoder, TextEncoder):
                self._encoder_indices[encoder.source_columns].append(index)

    def explain_rows(self, table: Table, columns: Columns, predicted: Array) -> list[pl.Series]:
        """Return the `reason_*` columns, in decreasing order of absolute contribution."""
        contrast, count = self._build_contrast(columns, predicted), self._options.reason_count
        # A group is the encoders of one column or one interaction. `features` holds a group's
        # index or, for a term, `group_count` plus the term's column in the design matrix.
        group_count, row_count = len(self._encoder_indices), len(predicted)
        contributions = [self._attribute_columns(contrast, columns)]
        features = [np.broadcast_to(np.arange(group_count), (row_count, group_count))]
        for text, feature_slice in self._predictor.encoder.get_text_slices():
            terms, values = self._attribute_terms(contrast, columns, text, feature_slice)
            contributions.append(values)
            features.append(group_count + feature_slice.start + terms)
        candidates, candidate_features = np.hstack(contributions), np.hstack(features)
        magnitudes, rows, reasons = np.abs(candidates), np.arange(row_count), []
        for rank in range(count):
            reason = pl.repeat(None, row_count, dtype=pl.String, eager=True)
            largest = magnitudes.argmax(1)
            if len(shown := rows[magnitudes[rows, largest] >= _MIN_CONTRIBUTION]):
                selected = shown, largest[shown]
                labels = self._describe_features(table, shown, candidate_features[selected])
                reason = reason.scatter(shown, labels + _format_contributions(candidates[selected]))
                magnitudes[selected] = 0
            reasons.append(reason.alias(f"reason_{rank + 1}"))
        return reasons

    def _build_contrast(self, columns: Columns, predicted: Array) -> _Contrast:
        predictor, class_index = self._predictor, self._options.class_index
        preactivations = predictor.apply_first_layer(predictor.encoder.encode(columns))
        logits = predictor.compute_logits(preactivations)
        explained = predicted if class_index is None else np.full(len(predicted), class_index)
        is_explained = np.arange(logits.shape[1]) == explained[:, None]
        reference_classes = np.where(is_explained, -np.inf, logits).argmax(1)
        return _Contrast(predictor, preactivations, logits, explained, reference_classes)

    def _attribute_columns(self, contrast: _Contrast, columns: Columns) -> Array:
        """Return the (rows, groups) contributions of the non-text columns and the interactions."""
        predictor = self._predictor
        encoder, weight = predictor.encoder, predictor.layers[0].weight
        contributions = np.empty((len(contrast.preactivations), len(self._encoder_indices)))
        for group, indices in enumerate(self._encoder_indices.values()):
            removed = np.zeros_like(contrast.preactivations)
            for index in indices:
                feature_slice = encoder.feature_slices[index]
                removed += encode_sparse([encoder.encoders[index]], columns) @ weight[feature_slice]
                removed -= predictor.feature_means[feature_slice] @ weight[feature_slice]
            contributions[:, group] = contrast.compute_contributions(removed, slice(None))
        return contributions

    def _attribute_terms(
        self, contrast: _Contrast, columns: Columns, text: TextEncoder, feature_slice: slice
    ) -> tuple[Array, Array]:
        """Return the (rows, reasons) indices and contributions of the top terms, padded with 0."""
        matrix, layers = text.encode(columns), self._predictor.layers
        rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        values = np.empty(len(rows))
        chunk_size = _ABLATION_CHUNK_SIZE // max(len(layer.bias) for layer in layers) + 1
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            removed = (
                layers[0].weight[feature_slice][matrix.indices[chunk]] * matrix.data[chunk, None]
            )
            values[chunk] = contrast.compute_contributions(removed, rows[chunk])

        shape = matrix.shape[0], self._options.reason_count
        terms, contributions, magnitudes = np.zeros(shape, int), np.zeros(shape), np.abs(values)
        for rank in range(min(shape[1], np.diff(matrix.indptr).max(initial=0))):
            maxima = np.zeros(shape[0])
            np.maximum.at(maxima, rows, magnitudes)
            entries = np.flatnonzero((magnitudes == maxima[rows]) & (magnitudes > 0))
            entries = entries[np.diff(rows[entries], prepend=-1) > 0]  # The first of a row's ties.
            terms[rows[entries], rank] = matrix.indices[entries]
            contributions[rows[entries], rank] = values[entries]
            magnitudes[entries] = 0
        return terms, contributions

    def _describe_features(self, table: Table, rows: Array, features: Array) -> pl.Series:
        """Return a label for each (row, feature) pair, formatting only the cells that it needs."""
        labels = pl.repeat("", len(rows), dtype=pl.String, eager=True)
        groups = list(self._encoder_indices)
        for group in np.unique(features[features < len(groups)]).tolist():
            indices = np.flatnonzero(features == group)
            labels.scatter(indices, _describe_cells(table, groups[group], rows[indices]))
        for text, feature_slice in self._predictor.encoder.get_text_slices():
            terms = features - len(groups) - feature_slice.start
            if len(indices := np.flatnonzero((terms >= 0) & (terms < text.feature_count))):
                words = pl.Series(text.vocabulary.format_terms(terms[indices]))
                labels.scatter(indices, f'{text.column} has "' + words + '"')
        return labels


def _format_contributions(values: Array) -> pl.Series:
    digits = (
        pl.Series(np.abs(values))
        .clip(0, _MAX_PRINTED_CONTRIBUTION)
        .round(2)
        .cast(pl.Decimal(scale=2))
    )
    signs = pl.Series([" (+", " (-"]).gather((values < 0).astype(int))
    return signs + digits.cast(pl.String) + ")"


def _describe_cells(table: Table, names: tuple[str, ...], rows: Array) -> pl.Series:
    cells = {
        name: mask_missing_cells(table.cells[table.find_column(name)].gather(rows))
        for name in names
    }
    first, *others = (
        f"{name} = " + x.str.head(_MAX_CELL_LENGTH).fill_null("missing")
        for name, x in cells.items()
    )
    return first + " and " + others[0] if others else first
