"""The statistics of the training rows from which the encoders are built.

The statistics of two batches merge into those of their union, so a table on disk or across ranks
gives the same encoders as one in memory.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.tables.encoders.privacy import MIN_COMMON_ROW_COUNT, select_terms
from torchlogit.tables.parsing.columns import CategoricalColumn, Column, Columns, NumericColumn
from torchlogit.tables.parsing.text import TextColumn, Vocabulary, count_column_entries
from torchlogit.tables.ranges import select_tails

_FINGERPRINT_BITS = 32
_FINGERPRINT_MASK = 2**_FINGERPRINT_BITS - 1


@dataclass(frozen=True)
class NumberStatistics:
    """The weighted moments and the extreme values of a column of numbers or dates."""

    mean: float
    std: float
    weight: float
    """The total weight of the values that are not missing."""
    tails: Array
    """The result of `select_tails`, or only the minimum and the maximum."""
    value_count: int
    missing_count: int

    @classmethod
    def from_column(cls, column: NumericColumn, weights: Array | None, *, with_tails: bool) -> Self:
        """Compute the statistics of `column`. Merging, and a date's bounds, need `with_tails`."""
        values, is_missing = column.values, column.is_missing
        if missing_count := int(np.count_nonzero(is_missing)):
            values, weights = values[~is_missing], None if weights is None else weights[~is_missing]
        if not len(values):
            return cls(0.0, 0.0, 0.0, values, 0, missing_count)
        tails = select_tails(values) if with_tails else np.array([values.min(), values.max()])
        weight = float(len(values) if weights is None else weights.sum())
        mean, std = _compute_moments(values, weights, tails)
        return cls(mean, std, weight, tails, len(values), missing_count)

    @classmethod
    def merge(cls, batches: Sequence[NumberStatistics]) -> Self:
        """Return the statistics of the rows of all `batches`."""
        missing_count = sum(batch.missing_count for batch in batches)
        tails = select_tails(np.concatenate([batch.tails for batch in batches]))
        if not (batches := [batch for batch in batches if batch.value_count]):
            return cls(0.0, 0.0, 0.0, tails, 0, missing_count)
        # The two values mean - std and mean + std have the same moments as their batch.
        values = np.array([batch.mean + sign * batch.std for batch in batches for sign in (-1, 1)])
        weights = np.repeat([batch.weight / 2 for batch in batches], 2)
        mean, std = _compute_moments(values, weights, tails)
        value_count = sum(batch.value_count for batch in batches)
        return cls(mean, std, float(weights.sum()), tails, value_count, missing_count)


def _compute_moments(values: Array, weights: Array | None, tails: Array) -> tuple[float, float]:
    """Return the weighted mean and standard deviation of `values`, whose extremes are `tails`."""
    if tails[0] == tails[-1]:
        return float(tails[0]), 0.0
    # Divide by the largest magnitude, so that squares neither overflow nor underflow.
    values = values / (unit := max(-tails[0], tails[-1]))
    mean = np.average(values, weights=weights)
    std = np.average(np.square(values - mean), weights=weights) ** 0.5
    return float(unit * mean), float(unit * std)


@dataclass(frozen=True)
class LevelCounts:
    """The number of rows of each level of a category."""

    levels: CategoricalColumn
    """A column with one row for each level that occurs."""
    counts: Array
    """The row count of each of `levels.keys`."""

    @classmethod
    def from_counts(cls, column: CategoricalColumn, counts: Array) -> Self:
        """Pair the levels of `column` with their `counts`."""
        return cls(replace(column, codes=np.flatnonzero(counts).astype(np.int32)), counts)

    @classmethod
    def merge(cls, batches: Sequence[LevelCounts]) -> Self:
        """Return the counts of the rows of all `batches`."""
        levels = CategoricalColumn.concatenate([batch.levels for batch in batches])
        weights = np.concatenate([batch.counts[batch.levels.codes] for batch in batches])
        counts = np.bincount(levels.codes, weights, len(levels.keys))
        return cls.from_counts(levels, counts.astype(np.int64))


@dataclass(frozen=True)
class TermStatistics:
    """How often each term of a text column occurs, and how often as personal data."""

    vocabulary: Vocabulary
    frequencies: Array
    """Shape (3, terms): the number of rows with each term, with it as personal data, and with it
    as a proper noun."""
    text_counts: Array
    """The number of distinct texts with each term. `merge` sets it to 0 for a term in at least
    `MIN_COMMON_ROW_COUNT` rows, where it is not needed."""
    occurrences: Array | None
    """For terms in under `MIN_COMMON_ROW_COUNT` rows: the distinct pairs of a term's index and a
    text's fingerprint, each packed into an int64. Only `merge` needs them."""
    row_count: int
    missing_count: int

    @classmethod
    def from_column(cls, column: TextColumn, *, mergeable: bool = False) -> Self:
        """Compute the statistics of `column`. Making them `mergeable` takes an extra sort."""
        counts, sizes = column.counts, (len(column.is_missing), int(column.is_missing.sum()))
        matrices = counts, column.personal, column.proper_nouns
        frequencies = np.stack(list(map(count_column_entries, matrices)))
        is_duplicate = ~pl.Series(column.fingerprints).is_first_distinct().to_numpy()
        text_counts = frequencies[0] - count_column_entries(counts[np.flatnonzero(is_duplicate)])
        occurrences = None
        if mergeable:
            is_tracked = (frequencies[0] < MIN_COMMON_ROW_COUNT).take(counts.indices)
            fingerprints = (column.fingerprints & _FINGERPRINT_MASK).astype(np.uint32)
            fingerprints = np.repeat(fingerprints, np.diff(counts.indptr))
            occurrences = _pack_distinct(counts.indices[is_tracked], fingerprints[is_tracked])
        return cls(column.vocabulary, frequencies, text_counts, occurrences, *sizes)

    @classmethod
    def merge(cls, batches: Sequence[TermStatistics]) -> Self:
        """Return the statistics of the rows of all `batches`, which must be mergeable."""
        masks = [batch.frequencies[0] > 0 for batch in batches]
        vocabulary, merged_indices = Vocabulary.merge(
            [batch.vocabulary.select(mask) for batch, mask in zip(batches, masks, strict=True)]
        )
        frequencies, unpacked = np.zeros((3, len(vocabulary.terms)), np.int64), []
        for batch, mask, indices in zip(batches, masks, merged_indices, strict=True):
            assert batch.occurrences is not None
            frequencies[:, indices] += batch.frequencies[:, mask]
            terms = indices[(mask.cumsum() - 1)[batch.occurrences >> _FINGERPRINT_BITS]]
            unpacked.append((terms, batch.occurrences & _FINGERPRINT_MASK))
        terms, fingerprints = map(np.concatenate, zip(*unpacked, strict=True))
        is_tracked = frequencies[0, terms] < MIN_COMMON_ROW_COUNT
        occurrences = _pack_distinct(terms[is_tracked], fingerprints[is_tracked])
        return cls(
            vocabulary,
            frequencies,
            np.bincount(occurrences >> _FINGERPRINT_BITS, minlength=len(vocabulary.terms)),
            occurrences,
            sum(batch.row_count for batch in batches),
            sum(batch.missing_count for batch in batches),
        )

    def select_terms(self) -> Array:
        """Return a mask of the terms that the privacy rules allow a model to store."""
        return select_terms(self.vocabulary, self.frequencies, self.text_counts)


def _pack_distinct(terms: Array, fingerprints: Array) -> Array:
    """Return the distinct pairs of a term and a fingerprint, as sorted int64 values."""
    packed = terms.astype(np.int64) << _FINGERPRINT_BITS | fingerprints
    packed.sort()
    return packed[np.diff(packed, prepend=-1) > 0]


@dataclass(frozen=True)
class ColumnStatistics:
    """The statistics of all columns, by name. `ColumnEncoder.from_statistics` takes them."""

    numbers: dict[str, NumberStatistics]
    categories: dict[str, LevelCounts]
    texts: dict[str, TermStatistics]
    row_count: int

    @classmethod
    def from_columns(
        cls,
        columns: Columns,
        weights: Array | None,
        row_count: int,
        *,
        mergeable: bool = True,
        date_names: Collection[str] = (),
    ) -> Self:
        """Compute the statistics of one batch.

        If it is the only batch, `mergeable=False` skips what only `merge` needs. The columns in
        `date_names` then still get their tails.
        """
        statistics = cls({}, {}, {}, row_count)
        for name, column in columns.items():
            if isinstance(column, NumericColumn):
                statistics.numbers[name] = NumberStatistics.from_column(
                    column, weights, with_tails=mergeable or name in date_names
                )
            elif isinstance(column, CategoricalColumn):
                statistics.categories[name] = LevelCounts.from_counts(column, column.counts)
            else:
                statistics.texts[name] = TermStatistics.from_column(column, mergeable=mergeable)
        return statistics

    @classmethod
    def merge(cls, batches: Sequence[ColumnStatistics]) -> ColumnStatistics:
        """Return the statistics of the rows of all `batches`."""
        first = batches[0]
        return cls(
            {x: NumberStatistics.merge([b.numbers[x] for b in batches]) for x in first.numbers},
            {x: LevelCounts.merge([b.categories[x] for b in batches]) for x in first.categories},
            {x: TermStatistics.merge([b.texts[x] for b in batches]) for x in first.texts},
            sum(batch.row_count for batch in batches),
        )

    @classmethod
    def merge_incrementally(cls, batches: Iterable[ColumnStatistics]) -> list[ColumnStatistics]:
        """Merge `batches` as they arrive. Return [result], or [] if there were none.

        Only statistics of similar row counts are merged, as in a merge sort. So O(log n) of n
        batches are in memory, and each takes part in O(log n) merges.
        """
        stack: list[ColumnStatistics] = []
        for batch in batches:
            stack.append(batch)
            while len(stack) > 1 and 2 * stack[-1].row_count > stack[-2].row_count:
                stack[-2:] = [cls.merge(stack[-2:])]
        return [cls.merge(stack)] if stack else []

    @property
    def representative_columns(self) -> Columns:
        """Short columns that have each level, each number's extremes, and any missing value."""
        columns: dict[str, Column] = {name: x.levels for name, x in self.categories.items()}
        for name, statistics in self.numbers.items():
            missing = [np.nan] * (statistics.missing_count > 0)
            columns[name] = NumericColumn(name, np.r_[statistics.tails, missing])
        return columns
