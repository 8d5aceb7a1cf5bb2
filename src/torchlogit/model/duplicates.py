"""Find the rows that are not independent: duplicates, copies of a text, and rows with one ID.

Such rows form a group, which a split and a jackknife must keep together. Rows are compared by
64-bit hashes of their feature columns, so a table on disk needs only one pass.

A *set* is all rows with one hash. Equal rows can also be independent, as with a few categorical
columns, so a set counts as duplicates only if chance does not explain its size or its classes.
"""

import string
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components

from torchlogit.common.arrays import Array
from torchlogit.tables import CategoricalColumn, Columns, Schema, Table, mask_placeholders

type TypedCells = Mapping[str, pl.Series]

# A group with a larger fraction of the rows would exceed a default test set or a fold.
MAX_GROUP_FRACTION = 0.25

# An ID of 0 or -1 means "no ID" if it has this many times the rows of the average ID.
_MIN_SENTINEL_ID_RATIO = 20
# Fewer distinct rows cannot fill a test set and five folds with whole groups.
_MIN_DISTINCT_ROWS = 20
# About six words, not counting spaces. Independent rows repeat shorter texts, such as job titles.
_MIN_LONG_TEXT_BYTES = 30
# An edited copy of a text keeps its first or last `_TEXT_END_LENGTH` characters. So do texts from
# one template, so a match of these parts counts only if such rows tend to have the same class.
_TEXT_PARTS, _TEXT_END_LENGTH = ("text", "start of the text", "end of the text"), 40
# A set is improbable if each row equals this many times more rows than independent columns predict.
_MIN_EXCESS_RATIO = 20
# A set within this row count, or this fraction of the rows, is too small to unbalance a split.
_MAX_SMALL_SET_ROWS = 10
_MAX_SMALL_SET_FRACTION = 0.02
# A text in a larger fraction of the rows, with mixed classes, is a default value or a template.
_MAX_MIXED_TEXT_FRACTION = 0.05
# `classes_agree` needs this intraclass correlation of the target within the sets, and enough
# equal rows that random classes would give at least this expected Gini impurity.
_MIN_CLASS_CORRELATION = 0.75
_MIN_EXPECTED_DISAGREEMENTS = 3
# A set is pure if at least this fraction of its rows has one class. Otherwise it is mixed.
_MIN_SET_PURITY = 0.9
# A column with this fraction of distinct values may be a row ID or a timestamp.
_MIN_ID_DISTINCT_FRACTION = 0.99
# `_find_batch_column` needs this many pairs per row that differ only in one column. Correlated
# columns can cause fewer such pairs among independent rows.
_MIN_BATCH_COPY_FRACTION = 0.1
# The sample size for estimating the probability that two rows are equal by chance.
_SAMPLE_ROWS = 5000
# The text encoder ignores these, so texts that differ only in them are the same to the model.
_SEPARATORS = [*string.whitespace, *string.punctuation, *"\xa0\u3000\u2018\u2019\u201c\u201d\u2026"]


class RowHashes(NamedTuple):
    """The hashes of each row: of all features, of the features that are not IDs, and of each text.

    `texts` has an array for each of the `_TEXT_PARTS` of each text column. A missing text has the
    hash 0. The lowest bit is set only for a whole text of at least `_MIN_LONG_TEXT_BYTES`.
    """

    rows: Array
    rows_without_ids: Array | None
    texts: tuple[Array, ...]

    @classmethod
    def concatenate(cls, parts: Sequence[RowHashes]) -> RowHashes:
        """Return the hashes of the rows of all `parts`, in order."""
        rows, without_ids, texts = zip(*parts, strict=True)
        return cls(
            np.concatenate(rows),
            None if without_ids[0] is None else np.concatenate(without_ids),
            tuple(map(np.concatenate, zip(*texts, strict=True))),
        )


class DuplicateLinks(NamedTuple):
    """For each row, the index of the first row that it duplicates, or else its own index."""

    description: str
    """What the linked rows have in common, such as "values"."""
    first_rows: Array


class _EqualSets(NamedTuple):
    """The sets of rows that have the same hash."""

    row_sets: Array
    """The index of each row's set."""
    first_rows: Array
    sizes: Array
    is_pure: Array
    classes_agree: bool
    """Whether equal rows have the same class far more often than random rows do."""

    @classmethod
    def find(cls, hashes: Array, codes: Array) -> _EqualSets | None:
        """Partition the rows by hash. Return None if all hashes are distinct, or too few are."""
        ordered = np.sort(hashes)
        distinct_count = 1 + np.count_nonzero(ordered[1:] != ordered[:-1])
        if not _MIN_DISTINCT_ROWS <= distinct_count < len(hashes):
            return None
        _, first_rows, row_sets, sizes = np.unique(hashes, True, True, True)
        class_counts = np.bincount(codes)
        squares, largest = np.zeros((2, len(sizes)))
        for code in range(len(class_counts)):
            counts = np.bincount(row_sets[codes == code], minlength=len(sizes))
            squares, largest = squares + counts**2, np.maximum(largest, counts)
        # Gini impurity within the sets, against its expectation if the classes were random.
        observed = (sizes - squares / sizes).sum()
        expected = (len(codes) - len(sizes)) * (1 - np.square(class_counts / len(codes)).sum())
        classes_agree = bool(
            expected >= _MIN_EXPECTED_DISAGREEMENTS
            and observed <= (1 - _MIN_CLASS_CORRELATION) * expected
        )
        return cls(row_sets, first_rows, sizes, largest >= _MIN_SET_PURITY * sizes, classes_agree)

    def select_duplicates(self, is_improbable: Array, max_mixed_size: float) -> Array:
        """Return a mask of the improbable sets, and of the small sets if `classes_agree`.

        An improbable set is omitted if it is too large, which for a mixed set is `max_mixed_size`.
        """
        row_count = len(self.row_sets)
        max_size = np.where(self.is_pure, MAX_GROUP_FRACTION * row_count, max_mixed_size)
        is_small = self.sizes <= max(_MAX_SMALL_SET_ROWS, _MAX_SMALL_SET_FRACTION * row_count)
        return (is_improbable & (self.sizes <= max_size)) | (is_small & self.classes_agree)

    def link_rows(self, is_selected: Array) -> Array:
        """Return the first row of each row's set if that is selected, and else the row itself."""
        row_indices = np.arange(len(self.row_sets))
        return np.where(is_selected[self.row_sets], self.first_rows[self.row_sets], row_indices)


class DuplicateFinder:
    """Distinguishes duplicate rows from rows that are equal by chance.

    It compares the columns of `schema`, and estimates their value frequencies from `cells`, which
    holds some or all of the table's rows.
    """

    def __init__(self, schema: Schema, cells: TypedCells) -> None:
        row_count = len(next(iter(cells.values()), ()))
        rows = np.random.default_rng(0).choice(row_count, min(row_count, _SAMPLE_ROWS), False)
        self.schema, self._sample = schema, {x: cells[x].gather(rows) for x in schema.column_types}
        # A random ID or a timestamp is typed as a feature, and would make every row distinct.
        is_complete = row_count <= _SAMPLE_ROWS
        self._id_names = [
            name for name in schema.column_types if self._may_be_id(name, is_complete)
        ]
        if len(self._id_names) == len(schema.column_types):
            self._id_names = []
        self._id_names += self._find_batch_column(row_count)

    def _find_batch_column(self, row_count: int) -> list[str]:
        """Return a list with the column, if any, in which alone many pairs of rows differ.

        Such a column distinguishes copies of a row, as the batch number of an import does.
        """
        names = [name for name in self._sample if name not in self._id_names]
        if len(names) < 2 or not row_count:
            return []
        hashes = np.stack([self._sample[name].hash().to_numpy() for name in names])
        hashes *= (
            np.random.default_rng(0).integers(2**64, size=(len(names), 1), dtype=np.uint64) | 1
        )
        # A row's hash is the sum over its columns, so subtraction omits one column.
        totals = hashes.sum(0)
        ordered = np.sort(np.vstack([totals - hashes, totals]))
        *counts, exact_count = np.count_nonzero(ordered[:, 1:] == ordered[:, :-1], axis=1)
        # A sample of n in N rows holds (n / N) ** 2 of the pairs.
        if max(counts) - exact_count <= _MIN_BATCH_COPY_FRACTION * len(totals) ** 2 / row_count:
            return []
        name = names[np.argmax(counts)]
        return [name] * (self._compute_max_chance_matches(row_count, [*self._id_names, name]) < 1)

    def _may_be_id(self, name: str, is_complete: bool) -> bool:
        """Return whether a column is unique to each row.

        A continuous measurement looks unique in a sample, so a number must be an integer unless
        the sample `is_complete`.
        """
        column_type, cells = self.schema.column_types[name], self._sample[name]
        is_candidate = column_type == "date" or (
            column_type == "number" and (is_complete or (cells % 1 == 0).all())
        )
        return is_candidate and cells.n_unique() >= _MIN_ID_DISTINCT_FRACTION * len(cells)

    def hash_rows(self, cells: TypedCells, columns: Columns = frozendict()) -> RowHashes:
        """Hash `cells`, reusing any categorical `columns` that were already built from them."""
        values, texts = {}, list[Array]()
        for name, column_type in self.schema.column_types.items():
            values[name] = cells[name]
            if column_type == "text":
                texts += (text_hashes := _hash_texts(cells[name]))
                values[name] = pl.Series(text_hashes[0])
            elif column_type == "category":
                levels = columns.get(name) or self.schema.build_column(cells[name])
                assert isinstance(levels, CategoricalColumn)
                values[name] = levels.keys.hash().gather(levels.codes)
        ids = [values.pop(name) for name in self._id_names]
        hashes = _hash_columns(list(values.values()))
        if not ids:
            return RowHashes(hashes, None, tuple(texts))
        return RowHashes(_hash_columns([pl.Series(hashes), *ids]), hashes, tuple(texts))

    def link_duplicates(
        self,
        hashes: RowHashes,
        codes: Array,
        *,
        is_weighted: bool = False,
        copies_only: bool = False,
    ) -> list[DuplicateLinks]:
        """Return the links for each type of hash that has duplicates. `codes` are class indices.

        With `copies_only`, equal rows count only if they tend to have the same class.
        """
        links = []
        for description, sets, is_selected in self._select_sets(hashes, codes, is_weighted):
            is_selected &= sets.sizes > 1
            if is_selected.any() and (sets.classes_agree or not copies_only):
                links.append(DuplicateLinks(description, sets.link_rows(is_selected)))
        return links

    def group_duplicates(
        self, groups: Array | None, hashes: RowHashes, codes: Array, *, is_weighted: bool
    ) -> Array | None:
        """Return the `groups` of a table that is only scored, merged with its duplicates."""
        return merge_groups(groups, self.link_duplicates(hashes, codes, is_weighted=is_weighted))[0]

    def _select_sets(
        self, hashes: RowHashes, codes: Array, is_weighted: bool
    ) -> Iterator[tuple[str, _EqualSets, Array]]:
        """Yield each hash's description, its sets, and a mask of the sets that are duplicates."""
        row_count = len(codes)
        if sets := _EqualSets.find(hashes.rows, codes):
            is_selected = sets.select_duplicates(self._is_improbable(sets), _MAX_SMALL_SET_ROWS)
            # A frequency table has one weighted row per combination of feature values and class.
            # If equal rows were split, training would see only the classes that the test set lacks.
            if is_weighted and sets.sizes[sets.sizes > 1].sum() > row_count / 2:
                is_selected |= sets.sizes <= max(_MAX_SMALL_SET_ROWS, int(codes.max()) + 1)
            yield "values", sets, is_selected
        without_ids = hashes.rows_without_ids
        if without_ids is not None and (sets := _EqualSets.find(without_ids, codes)):
            is_improbable = self._is_improbable(sets, self._id_names)
            is_selected = sets.select_duplicates(is_improbable, _MAX_SMALL_SET_ROWS)
            yield "values", sets, is_selected & is_improbable & sets.classes_agree
        text_names = (
            name for name, column_type in self.schema.column_types.items() if column_type == "text"
        )
        for (name, part), texts in zip(product(text_names, _TEXT_PARTS), hashes.texts, strict=True):
            # These keep missing texts distinct. They are even, so that none counts as a long text.
            unique_values = 2 * np.arange(row_count, dtype=np.uint64)
            if sets := _EqualSets.find(np.where(texts == 0, unique_values, texts), codes):
                is_long = texts[sets.first_rows] % 2 == 1
                max_size = max(_MAX_SMALL_SET_ROWS, _MAX_MIXED_TEXT_FRACTION * row_count)
                yield f"{part} in {name!r}", sets, sets.select_duplicates(is_long, max_size)

    def _is_improbable(self, sets: _EqualSets, ignored_names: Sequence[str] = ()) -> Array:
        return sets.sizes - 1 > self._compute_max_chance_matches(len(sets.row_sets), ignored_names)

    def _compute_max_chance_matches(self, row_count: int, ignored_names: Sequence[str]) -> float:
        """Return the largest number of rows equal to a given row that chance can explain."""
        probabilities = [
            x for name, x in self._match_probabilities.items() if name not in ignored_names
        ]
        return float(_MIN_EXCESS_RATIO * row_count * np.prod(probabilities))

    @cached_property
    def _match_probabilities(self) -> dict[str, float]:
        """For each column, the estimated probability that two random rows have the same value."""
        probabilities = {}
        for name, cells in self._sample.items():
            counts = cells.unique_counts().to_numpy().astype(float)
            probabilities[name] = counts @ (counts - 1) / max(len(cells) * (len(cells) - 1), 1)
        return probabilities


def read_groups(cells: pl.Series) -> Array:
    """Return a group index for each row of an ID column.

    A row whose ID is missing, or is a very frequent 0 or -1, forms a group by itself.
    """
    levels = CategoricalColumn.from_cells(cells)
    is_frequent = levels.counts > _MIN_SENTINEL_ID_RATIO * len(cells) / max(len(levels.keys), 1)
    is_sentinel = is_frequent & levels.keys.is_in(["0", "-1"]).to_numpy()
    is_missing = is_sentinel | mask_placeholders(levels.keys).is_null().to_numpy()
    singleton_groups = len(levels.keys) + np.arange(len(cells))
    return np.where(is_missing[levels.codes], singleton_groups, levels.codes)


def read_optional_groups(table: Table, name: str | None) -> Array | None:
    """Return the groups of column `name`, or None if `table` has no such column."""
    if not (name and table.has_column(name)):
        return None
    return read_groups(table.cells[table.find_column(name)])


def merge_groups(
    groups: Array | None, links: Sequence[DuplicateLinks]
) -> tuple[Array | None, list[DuplicateLinks]]:
    """Merge the groups that `links` connect, and return them with the links that were applied.

    An element of `links` is skipped if it would enlarge the largest existing group by more than
    `MAX_GROUP_FRACTION` of the rows, which would leave no balanced split.
    """
    applied_links = []
    for link in links:
        if groups is None:
            merged = link.first_rows
        else:
            sizes = np.bincount(groups)
            edges = np.ones(len(groups), bool), (groups, groups[link.first_rows])
            graph = sparse.coo_array(edges, shape=(len(sizes), len(sizes)))
            merged = connected_components(graph, directed=False)[1][groups]
            if np.bincount(merged).max() > sizes.max() + MAX_GROUP_FRACTION * len(groups):
                continue
        groups = merged
        applied_links.append(link)
    return groups, applied_links


def _hash_columns(columns: Sequence[pl.Series]) -> Array:
    frame = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
    return frame.hash_rows().to_numpy()


def _hash_texts(cells: pl.Series) -> list[Array]:
    """Return the hashes of the `_TEXT_PARTS`, ignoring letter case, whitespace and punctuation."""
    texts = cells.fill_null("").str.to_lowercase().str.replace_many(_SEPARATORS, [""])
    lengths = texts.str.len_bytes().to_numpy()
    parts = texts, texts.str.head(_TEXT_END_LENGTH), texts.str.tail(_TEXT_END_LENGTH)
    whole, *ends = (part.hash().to_numpy() << np.uint64(1) for part in parts)
    whole |= lengths >= _MIN_LONG_TEXT_BYTES
    return [whole * (lengths > 0), *(end * (lengths >= _TEXT_END_LENGTH) for end in ends)]
