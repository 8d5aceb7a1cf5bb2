"""The labeled rows of a table, behind one interface for memory and disk.

Preparation, training and scoring are written once against `TableStore`. A store decides how many
rows each step uses. `InMemoryStore` always returns all of them. `DiskStore` returns bounded samples
for type detection, tuning and scoring, and streams all training rows to the final fit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self, override

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array, or_ones
from torchlogit.model import (
    DuplicateFinder,
    LabeledRowFilter,
    RowHashes,
    compute_log_probabilities,
    expand_binary_logits,
)
from torchlogit.tables import (
    MIN_REPEAT_COUNT,
    ColumnEncoder,
    Columns,
    EncoderConfig,
    FeatureReader,
    FullTable,
    Matrix,
    Range,
    Schema,
    Source,
    Table,
    match_labels,
    read_table,
    take_rows,
)
from torchlogit.workflow.column_roles import TypedTable
from torchlogit.workflow.grouping import build_duplicate_finder
from torchlogit.workflow.splitting import FoldRows
lazy from torchlogit.data import Dataset, build_dataset, prefer_numpy


class TrainingRows(Protocol):
    """Encoded rows to fit a model to: `EncodedRows` in memory, or `StreamedRows` on disk."""

    @property
    def encoder(self) -> ColumnEncoder: ...

    def build_dataset(self, feature_names: list[str] | None = None) -> Dataset: ...

    def compute_feature_means(self) -> Array: ...


class EncodedRows(NamedTuple):
    """A design matrix in memory, with its encoder, labels and weights."""

    encoder: ColumnEncoder
    matrix: Matrix
    class_codes: Array
    weights: Array | None

    def build_dataset(self, feature_names: list[str] | None = None) -> Dataset:
        """Return the rows as the input of `torchlogit.fitting`."""
        with prefer_numpy():
            return build_dataset(
                self.matrix,
                self.class_codes,
                sample_weight=self.weights,
                feature_names=feature_names,
                streaming=False,
            )

    def compute_feature_means(self) -> Array:
        """Return the weighted mean of each column of the matrix."""
        weights = or_ones(self.weights, len(self.class_codes))
        return weights @ self.matrix / weights.sum()

    def compute_log_losses(self, logits: Array, thresholds: Array | None = None) -> Array:
        """Return each row's log loss. `logits` has a column per class, or one of log odds."""
        log_probabilities = compute_log_probabilities(expand_binary_logits(logits), thresholds)
        return -log_probabilities[np.arange(len(logits)), self.class_codes]


class HeldOutLosses(NamedTuple):
    """The log loss of each of `rows`, under a model that was not trained on it."""

    rows: Array
    losses: Array


class RowBatch(NamedTuple):
    """Typed feature columns, with the labels and weights of their rows."""

    columns: Columns
    class_codes: Array
    weights: Array | None

    def take(self, rows: Array, names: Sequence[str] | None = None) -> RowBatch:
        """Return `rows` of the columns `names`, or of all columns."""
        columns = self.columns if names is None else {x: self.columns[x] for x in names}
        weights = None if self.weights is None else self.weights[rows]
        return RowBatch(take_rows(columns, rows), self.class_codes[rows], weights)


@dataclass(frozen=True)
class Sample:
    """Typed rows in memory, for tuning and effects. Each fold fits its own encoder to them."""

    columns: Columns
    encoder_config: EncoderConfig
    class_count: int
    class_codes: Array
    weights: Array | None
    groups: Array | None

    def get_weights(self, rows: Array) -> Array | None:
        """Return the weights of `rows`, if the table has weights."""
        return None if self.weights is None else self.weights[rows]

    def get_groups(self, rows: Array) -> Array | None:
        """Return the groups of `rows`, if the table has groups."""
        return None if self.groups is None else self.groups[rows]

    def take(self, rows: Array) -> Self:
        """Return a sample that has only `rows`."""
        return replace(
            self,
            columns=take_rows(self.columns, rows),
            class_codes=self.class_codes[rows],
            weights=self.get_weights(rows),
            groups=self.get_groups(rows),
        )

    def encode(self, encoder: ColumnEncoder | None = None) -> EncodedRows:
        """Encode the rows with `encoder`, or with a new one that is fitted to them."""
        encoder = encoder or ColumnEncoder.fit(self.columns, self.encoder_config, self.weights)
        return EncodedRows(encoder, encoder.encode(self.columns), self.class_codes, self.weights)

    def encode_fold(self, fold: FoldRows) -> tuple[EncodedRows, EncodedRows]:
        """Encode both sides of `fold` with an encoder that is fitted to its training side."""
        training = self.take(fold.train).encode()
        return training, self.take(fold.held_out).encode(training.encoder)


class TrainingSummary(NamedTuple):
    """Statistics that are computed on all training rows, because a sample could distort them."""

    class_totals: Array
    """The total weight of each class."""
    representative_columns: Columns
    """Short columns with every level and the extreme values. It is empty for a table in memory."""
    streamed_row_count: int | None
    """The number of training rows, if they are on disk."""


class RowSelection(NamedTuple):
    """Ascending row indices in a store, with the group of each selected row."""

    store: TableStore
    rows: Array
    groups: Array | None


class TableStore(ABC):
    """The rows of one table that pass `row_filter`.

    A new store holds raw cells. `load_training_features` or `load_test_features` then converts
    them to typed columns, and sets `class_codes` and `hashes`. Row indices count the rows of all
    ranks, and must be ascending.
    """

    row_filter: LabeledRowFilter
    first_row: Table
    """The first raw row, which provides the column names and the name of the source."""
    full_table: FullTable | None
    """Access to all rows, if `read_typing_sample` returns only some."""
    class_codes: Array
    """Each row's class index."""
    hashes: RowHashes
    """Each row's hashes, by which duplicates are found."""

    @abstractmethod
    def read_typing_sample(self) -> Table:
        """Return the raw rows from which the column types are detected."""

    @abstractmethod
    def read_cells(self, names: Sequence[str], rows: Array | None = None) -> Table:
        """Return the raw cells of the columns `names`, in `rows` or in all rows."""

    @abstractmethod
    def load_training_features(self, table: TypedTable) -> tuple[Schema, DuplicateFinder]:
        """Convert the rows of the training table, and warn of their sentinel values.

        Return the schema with the sentinel counts, and the finder that hashed the rows.
        """

    @abstractmethod
    def load_test_features(self, schema: Schema, finder: DuplicateFinder) -> None:
        """Convert the rows of a test table to the training table's `schema`."""

    @abstractmethod
    def hash_rows(self, finder: DuplicateFinder) -> RowHashes:
        """Hash the training rows again, by the columns of another `finder`."""

    @abstractmethod
    def iter_local_batches(self) -> Iterator[RowBatch]:
        """Yield all rows of this rank."""

    @abstractmethod
    def map_batches[T](
        self, rows: Array, names: Sequence[str], function: Callable[[RowBatch], T]
    ) -> list[T]:
        """Apply `function` to the columns `names` of `rows`, one batch at a time."""

    @abstractmethod
    def load_columns(self, rows: Array, names: Sequence[str]) -> Columns:
        """Return the typed columns `names` of `rows`."""

    @abstractmethod
    def load_tuning_rows(self, is_allowed: Array) -> tuple[Array | slice, RowBatch]:
        """Return the indices and the data of the tuning rows, a sample of the mask `is_allowed`.

        The result may also include rows outside the mask, which the caller must not use.
        """

    @abstractmethod
    def select_scored_rows(self, mask: Array) -> Array:
        """Return the indices of the rows in `mask` that the scores are computed on."""

    @abstractmethod
    def summarize_training_rows(self, is_training: Array) -> TrainingSummary:
        """Return the statistics of the rows in the mask `is_training`.

        Call this before `compute_rare_ranges` and `encode_training_rows`, which reuse the mask.
        """

    @abstractmethod
    def compute_rare_ranges(self, sample_columns: Columns) -> dict[str, Range]:
        """Return the typical range of each numeric column with too few values in the sample."""

    @abstractmethod
    def encode_training_rows(self, training_sample: Sample) -> TrainingRows:
        """Fit an encoder to all training rows and encode them.

        `training_sample` holds the training rows among the tuning rows.
        """

    @abstractmethod
    def encode_all_rows(
        self, sample: Sample, test: RowSelection, schema: Schema
    ) -> tuple[TrainingRows, Sample]:
        """Fit an encoder to all rows, including those of a separate test table, and encode them.

        Also return an in-memory sample of those rows. `sample` holds the tuning rows.
        """


type StoreFactory = Callable[[Source, LabeledRowFilter, Sequence[str]], TableStore]
"""Reads a source. The last argument lists expected column names, which identify the header row."""


class InMemoryStore(TableStore):
    """Holds the table as a single batch, so every sample consists of all rows."""

    full_table = None

    def __init__(
        self, source: Source, row_filter: LabeledRowFilter, expected_names: Sequence[str]
    ) -> None:
        self.row_filter = row_filter
        self._raw = row_filter.apply(read_table(source, expected_names, row_filter.dialect))
        row_filter.validate_counts(self._raw.source)
        self.first_row = self._raw.take(slice(1))

    @override
    def read_typing_sample(self) -> Table:
        return self._raw

    @override
    def read_cells(self, names: Sequence[str], rows: Array | None = None) -> Table:
        table = self._raw.select([self._raw.find_column(name) for name in names])
        return table if rows is None else table.take(rows)

    @override
    def load_training_features(self, table: TypedTable) -> tuple[Schema, DuplicateFinder]:
        schema = table.schema.report_sentinels(table.sentinel_counts)
        self._load_features(schema, table.cells, table.labels.codes, MIN_REPEAT_COUNT)
        finder = build_duplicate_finder(table, self._batch.columns)
        self.hashes = self.hash_rows(finder)
        return schema, finder

    @override
    def load_test_features(self, schema: Schema, finder: DuplicateFinder) -> None:
        raw, row_filter = self._raw, self.row_filter
        class_codes = match_labels(raw, raw.find_column(row_filter.target), row_filter.classes)
        cells = FeatureReader(schema, row_filter.dialect).read_cells(raw)
        self._load_features(schema, cells, class_codes, min_term_rows=1)
        self.hashes = self.hash_rows(finder)

    def _load_features(
        self, schema: Schema, cells: dict[str, pl.Series], class_codes: Array, min_term_rows: int
    ) -> None:
        columns = {x: schema.build_column(cells[x], min_term_rows) for x in schema.column_types}
        self._cells, self.class_codes = cells, class_codes
        self._batch = RowBatch(columns, class_codes, self.row_filter.read_weights(self._raw))

    @override
    def hash_rows(self, finder: DuplicateFinder) -> RowHashes:
        return finder.hash_rows(self._cells, self._batch.columns)

    @override
    def iter_local_batches(self) -> Iterator[RowBatch]:
        yield self._batch

    @override
    def map_batches[T](
        self, rows: Array, names: Sequence[str], function: Callable[[RowBatch], T]
    ) -> list[T]:
        return [function(self._batch.take(rows, names))]

    @override
    def load_columns(self, rows: Array, names: Sequence[str]) -> Columns:
        return self._batch.take(rows, names).columns

    @override
    def load_tuning_rows(self, is_allowed: Array) -> tuple[slice, RowBatch]:
        return slice(None), self._batch  # Removing the test rows would copy the table.

    @override
    def select_scored_rows(self, mask: Array) -> Array:
        return np.flatnonzero(mask)

    @override
    def summarize_training_rows(self, is_training: Array) -> TrainingSummary:
        _, class_codes, weights = self._batch.take(np.flatnonzero(is_training), names=[])
        return TrainingSummary(np.bincount(class_codes, weights), {}, None)

    @override
    def compute_rare_ranges(self, sample_columns: Columns) -> dict[str, Range]:
        return {}

    @override
    def encode_training_rows(self, training_sample: Sample) -> EncodedRows:
        return training_sample.encode()

    @override
    def encode_all_rows(
        self, sample: Sample, test: RowSelection, schema: Schema
    ) -> tuple[EncodedRows, Sample]:
        if test.store is not self:
            sample = self._append_test_rows(sample, test, schema)
        return sample.encode(), sample

    def _append_test_rows(self, sample: Sample, test: RowSelection, schema: Schema) -> Sample:
        assert isinstance(test.store, InMemoryStore)
        test_cells, test_count = test.store._cells, len(test.rows)
        weights, groups = sample.weights, sample.groups
        if weights is not None:
            weights = np.r_[weights, or_ones(test.store._batch.weights, test_count)]
        if groups is not None:
            test_groups = np.arange(test_count) if test.groups is None else test.groups
            groups = np.r_[groups, groups.max() + 1 + test_groups]
        # The columns are rebuilt, since a term that is rare in each table may repeat across both.
        columns = {
            name: schema.build_column(pl.concat([self._cells[name], cells]), MIN_REPEAT_COUNT)
            for name, cells in test_cells.items()
        }
        codes = np.r_[sample.class_codes, test.store.class_codes]
        return replace(sample, columns=columns, class_codes=codes, weights=weights, groups=groups)
