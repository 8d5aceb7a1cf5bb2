"""Warn of data drift: columns whose new values are unlike those of the training rows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
lazy from scipy.special import bdtrc

from torchlogit.common.errors import warn
from torchlogit.tables.encoders.features import (
    CategoryEncoder,
    ColumnEncoder,
    NumberEncoder,
    TextEncoder,
)
from torchlogit.tables.parsing.columns import CategoricalColumn, Columns, NumericColumn
from torchlogit.tables.parsing.dates import format_date
from torchlogit.tables.parsing.text import TextColumn
from torchlogit.tables.ranges import Range
from torchlogit.tables.table import ColumnType, quote_value

# A warning needs more than this fraction of the nonzero values to be out of range (for numbers) or
# to be outliers (for dates).
_MIN_DRIFTED_FRACTION = 0.25
_MIN_EVIDENCE_ROWS = 5  # Fewer rows can be unusual by chance.
_MIN_OUTLIER_DISTANCE = 5  # In widths of the typical range.
# The probability of a false warning in each test, low enough for a table of many columns.
_SIGNIFICANCE_LEVEL = 1e-5
# In a small training table, this fraction of the values can lie outside their own typical range.
_MAX_OUTSIDE_FRACTION = 0.05
# Assumed for model files of format version 1, which record only whether any value was missing.
_VERSION_1_MISSING_FRACTION = 0.5
# Fewer than `_MIN_EVIDENCE_ROWS` unknown texts cause a warning only with this many terms in total.
_MIN_UNKNOWN_TERM_COUNT = 30


@dataclass
class _ColumnCounts:
    """The numbers of new rows of one column that meet each condition."""

    missing: int = 0
    nonzero: int = 0
    out_of_range: int = 0
    outliers: int = 0
    """Far outside the typical range, and beyond every training value."""
    unknown_levels: int = 0
    unknown_level_example: str = ""
    unknown_texts: int = 0
    """The non-missing texts that contain no term of the training vocabulary."""
    unknown_terms: int = 0
    """The number of distinct terms in each of those texts, summed."""


class DriftDetector:
    """Counts unusual values over the batches of one source, to warn once for each column."""

    def __init__(
        self,
        encoder: ColumnEncoder,
        column_types: Mapping[str, ColumnType],
        ranges: Mapping[str, Range],
    ) -> None:
        self._column_types, self._ranges = column_types, ranges
        self._encoders: dict[str, NumberEncoder | CategoryEncoder | TextEncoder] = {}
        for group in encoder.numbers, encoder.categories, encoder.texts:
            self._encoders |= {x.column: x for x in group}
        self._row_count, self._counts = 0, defaultdict[str, _ColumnCounts](_ColumnCounts)

    def update(self, columns: Columns) -> None:
        """Add a batch of new rows to the counts."""
        for name, column in columns.items():
            counts, encoder = self._counts[name], self._encoders[name]
            counts.missing += int((is_missing := column.is_missing).sum())
            if isinstance(encoder, CategoryEncoder):
                _count_unknown_levels(counts, encoder, cast(CategoricalColumn, column))
            elif isinstance(encoder, TextEncoder):
                _count_unknown_texts(counts, encoder, cast(TextColumn, column))
            elif name in self._ranges:
                _count_outliers(counts, encoder, cast(NumericColumn, column), self._ranges[name])
        self._row_count += len(is_missing)

    def issue_warnings(self, source: str) -> None:
        """Issue a `DataWarning` for each kind of drift in each column."""
        for name in self._counts:
            for description in self._describe_drift(name):
                warn(f"{source}, column {quote_value(name)}: {description}")

    def _describe_drift(self, name: str) -> Iterator[str]:
        counts, encoder, row_count = self._counts[name], self._encoders[name], self._row_count
        of_rows = f"of {row_count:,} rows"

        was_never_missing = _was_never_missing(encoder)
        if (missing_fraction := encoder.missing_fraction) is None:
            missing_fraction = 0 if was_never_missing else _VERSION_1_MISSING_FRACTION
        if counts.missing == row_count and _is_significant(row_count, row_count, missing_fraction):
            yield f"it is missing in all {row_count:,} rows."
        elif counts.missing and was_never_missing:
            yield (
                f"it is missing in {counts.missing:,} {of_rows}, but was never missing in training."
            )

        min_count = _MIN_DRIFTED_FRACTION * counts.nonzero
        if self._column_types[name] == "date":
            # Later dates are normal in new rows, so test `outliers` instead of `out_of_range`.
            if counts.outliers > min_count:
                first, last = map(format_date, self._ranges[name])
                yield (
                    f"{counts.outliers:,} {of_rows} lie far outside the training rows' dates, "
                    f"about {first} to {last}."
                )
        elif counts.out_of_range > min_count and (
            counts.outliers
            or _is_significant(counts.out_of_range, counts.nonzero, _MAX_OUTSIDE_FRACTION)
        ):
            low, high = self._ranges[name]
            yield (
                f"{counts.out_of_range:,} {of_rows} lie outside the training rows' typical range, "
                f"{low:g} to {high:g}. Have its units changed?"
            )

        if isinstance(encoder, CategoryEncoder) and _is_significant(
            counts.unknown_levels, row_count, encoder.pooled_fraction
        ):
            yield (
                f"{counts.unknown_levels:,} {of_rows} have a level that was unseen or rare in "
                f"training, such as {quote_value(counts.unknown_level_example)}."
            )

        if counts.unknown_texts > (row_count - counts.missing) / 2 and (
            counts.unknown_texts >= _MIN_EVIDENCE_ROWS
            or counts.unknown_terms >= _MIN_UNKNOWN_TERM_COUNT
        ):
            yield f"{counts.unknown_texts:,} {of_rows} have no word that the model knows."


def _count_outliers(
    counts: _ColumnCounts, encoder: NumberEncoder, column: NumericColumn, typical_range: Range
) -> None:
    low, high = typical_range
    values = column.non_missing_values
    values = values[values != 0]  # As in `compute_typical_range`.
    distances = np.maximum(low - values, values - high)
    counts.nonzero += len(values)
    counts.out_of_range += int((distances > 0).sum())
    distant = values[distances > _MIN_OUTLIER_DISTANCE * (high - low)]
    # `max_deviation` is an upper bound on the absolute standardized training values.
    is_new = abs(distant - encoder.mean) > encoder.max_deviation * encoder.scale
    counts.outliers += int(is_new.sum())


def _count_unknown_levels(
    counts: _ColumnCounts, encoder: CategoryEncoder, column: CategoricalColumn
) -> None:
    level_counts = column.counts
    # Unseen and rare levels share the index len(encoder.levels). The key "" is the missing value.
    is_unknown = (encoder.find_feature_indices(column) == len(encoder.levels)) & (level_counts > 0)
    is_unknown &= (column.keys != "").to_numpy()
    if is_unknown.any() and not counts.unknown_levels:
        counts.unknown_level_example = column.spellings[int(is_unknown.argmax())]
    counts.unknown_levels += int(level_counts[is_unknown].sum())


def _count_unknown_texts(counts: _ColumnCounts, encoder: TextEncoder, column: TextColumn) -> None:
    # exp(1 - idf) is about the fraction of training rows with a term, so `mean_term_count` is the
    # mean number of vocabulary terms in a non-missing training text. If it is below 1, a text
    # without any is normal, and is not counted.
    mean_term_count = np.exp(1 - encoder.idf).sum() / (1 - (encoder.missing_fraction or 0))
    known_counts = column.counts @ (column.vocabulary.find_indices_in(encoder.vocabulary) >= 0)
    is_unknown = (known_counts == 0) & ~column.is_missing & (mean_term_count >= 1)
    counts.unknown_texts += int(is_unknown.sum())
    counts.unknown_terms += int(np.diff(column.counts.indptr)[is_unknown].sum())


def _was_never_missing(encoder: NumberEncoder | CategoryEncoder | TextEncoder) -> bool:
    """Return whether the encoder has no missing-value feature, so training saw no missing value.

    It is False for a `TextEncoder`, which needs no such feature.
    """
    if isinstance(encoder, NumberEncoder):
        return not encoder.has_indicator
    return isinstance(encoder, CategoryEncoder) and "" not in encoder.levels


def _is_significant(count: int, total: int, expected_fraction: float) -> bool:
    """Return whether `count / total` is significantly above `expected_fraction`.

    `count` must reach `_MIN_EVIDENCE_ROWS`, have over twice the expected odds, and pass an exact
    one-sided binomial test. If `expected_fraction` is 0, any positive `count` is significant.
    """
    if not expected_fraction:
        return count > 0
    max_normal_count = total * 2 * expected_fraction / (1 + expected_fraction)
    if count < _MIN_EVIDENCE_ROWS or count <= max_normal_count:
        return False
    return bool(bdtrc(count - 1, total, expected_fraction) < _SIGNIFICANCE_LEVEL)
