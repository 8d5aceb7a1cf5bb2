"""Keep a table in temporary files, if it exceeds memory or is sharded across ranks.

Column types are detected on one bounded sample of the rows (the typing sample), and the model is
tuned on another (the tuning sample). The encoders and the final fit use every training row. A table
that is no larger than those samples gives the same model as it would in memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from tempfile import gettempdir
from typing import NamedTuple, cast, override

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array, or_ones
from torchlogit.common.communicator import Communicator
from torchlogit.common.errors import InputError
from torchlogit.model import DuplicateFinder, LabeledRowFilter, RowHashes
from torchlogit.tables import (
    MAX_CLASSES,
    MAX_DISCRETE_VALUES,
    MIN_CLASS_ROWS,
    CategoricalColumn,
    ColumnEncoder,
    Columns,
    ColumnStatistics,
    DiskList,
    FeatureReader,
    Matrix,
    NumericColumn,
    Range,
    Schema,
    Source,
    SpilledTable,
    Table,
    compute_typical_range,
    concatenate_columns,
    concatenate_optional,
    find_missing_labels,
    is_path,
    mask_missing_cells,
    match_labels,
    read_batches,
    read_labels,
    to_string,
)
from torchlogit.workflow.column_roles import TypedTable
from torchlogit.workflow.grouping import build_duplicate_finder
from torchlogit.workflow.stores import (
    RowBatch,
    RowSelection,
    Sample,
    StoreFactory,
    TableStore,
    TrainingSummary,
)
lazy from torchlogit.data import Dataset, build_dataset

# The target sizes of the two samples, which bound the memory of a streamed fit.
_TYPING_SAMPLE_BYTES, _TUNING_SAMPLE_BYTES = 2**24, 2**25
_MAX_SCORED_ELEMENTS = 2**21  # Rows times classes, which bounds the memory of the scores.
_MIN_SAMPLE_ROWS = 2000  # It overrides the target sizes if the rows are wide.
_MIN_TUNING_ROWS_PER_CLASS = 500  # A rarer class is oversampled, and its weight is reduced.
_MIN_SAMPLED_VALUES = 50  # A sample with fewer values does not show a column's type or range.
_PREVIEW_ROWS = 200  # The leading rows of a batch that show whether a column is discrete.
# More distinct labels in a batch are an error. The factor allows several spellings of each class.
_MAX_BATCH_LABELS = 10 * MAX_CLASSES

type MaskedStores = Sequence[tuple[DiskStore, Array | None]]
"""Stores, each with a mask over its rows, or None for all of them."""
type EncodedChunks = DiskList[tuple[Matrix, Array, Array | None]]


@contextmanager
def open_disk_storage(communicator: Communicator) -> Iterator[StoreFactory]:
    """Yield a factory of stores whose temporary files are deleted on exit."""
    try:
        with ExitStack() as files:
            yield partial(DiskStore, files=files, communicator=communicator)
    except OSError as error:
        raise InputError(
            f"Temporary files cannot be written in {gettempdir()}: {error.strerror or error}. "
            "Set TMPDIR to a directory with free space of four times the table's size as text."
        ) from None


class StreamedRows(NamedTuple):
    """This rank's (matrix, labels, weights) chunks on disk, with their encoder."""

    encoder: ColumnEncoder
    chunks: EncodedChunks
    weighted_sums: Array
    """Over all ranks, the weighted sum of each feature, followed by the total weight."""
    communicator: Communicator

    def build_dataset(self, feature_names: list[str] | None = None) -> Dataset:
        """Return the chunks as the input of `torchlogit.fitting`. All ranks must call this."""
        return build_dataset(
            self.chunks, feature_names=feature_names, communicator=self.communicator
        )

    def compute_feature_means(self) -> Array:
        """Return the weighted mean of each feature."""
        return self.weighted_sums[:-1] / self.weighted_sums[-1]


class DiskStore(TableStore):
    """Holds batches on disk, and only the rows' classes and hashes in memory.

    All ranks must call the same methods in the same order.
    """

    full_table: SpilledTable

    def __init__(
        self,
        source: Source,
        row_filter: LabeledRowFilter,
        expected_names: Sequence[str],
        *,
        files: ExitStack,
        communicator: Communicator,
    ) -> None:
        self.row_filter, self._files, self._communicator = row_filter, files, communicator
        shard = communicator.rank, communicator.size
        self._spill(read_batches(source, expected_names, row_filter.dialect, shard), row_filter)
        row_filter.validate_counts(str(source) if is_path(source) else "The data frame")
        if not row_filter.classes and (na_values := self._find_kept_missing_labels()):
            second_filter = LabeledRowFilter(row_filter.target, None, row_filter.dialect, na_values)
            table = self.full_table
            self._spill(map(table.read_batch, range(len(table.batch_slices))), second_filter)
            row_filter.missing_target_count += second_filter.missing_target_count
        self.first_row = self.full_table.first_row

    def _spill(self, batches: Iterable[Table], row_filter: LabeledRowFilter) -> None:
        """Write the rows that pass `row_filter` to temporary files, as `full_table`."""
        filtered = map(row_filter.apply, batches)
        self.full_table = SpilledTable(filtered, self._files, self._communicator)
        row_filter.sum_counts_across_ranks(self._communicator)

    def _find_kept_missing_labels(self) -> list[str]:
        """Return the labels, such as -999, that are missing values but passed the row filter.

        The filter sees one batch at a time, and keeps such a label if the batch has too few other
        classes. This check uses the labels of all batches.
        """
        table, target = self.full_table, self.row_filter.target
        if table.batch_count < 2:
            return []

        def read_distinct_labels(index: int) -> pl.Series:
            return to_string(table.read_batch(index, [target]).cells[target].unique())

        labels = pl.concat(table.map_batches(read_distinct_labels))
        labels = pl.concat([labels, labels])  # Some codes are sentinels only if they repeat.
        is_missing = find_missing_labels(labels, self.row_filter.dialect.keep_sentinels)
        return labels.filter(is_missing).unique().to_list()

    @override
    def read_typing_sample(self) -> Table:
        """Return random rows, plus rows of every class and values of any mostly missing column."""
        table, target = self.full_table, self.first_row.find_column(self.row_filter.target)
        rate = max(_TYPING_SAMPLE_BYTES / table.byte_count, _MIN_SAMPLE_ROWS / table.row_count)
        sample = table.select_rows(lambda batch: _draw_typing_rows(batch, target, rate))
        sparse_names = [
            column.name
            for column in sample.cells
            if mask_missing_cells(column.head(_MIN_SAMPLE_ROWS)).count() < _MIN_SAMPLED_VALUES
        ]
        if rate >= 1 or not sparse_names:
            return sample
        values_per_batch = math.ceil(_MIN_SAMPLED_VALUES / table.batch_count)

        def draw_with_sparse_columns(batch: Table) -> Array:
            masks = (mask_missing_cells(batch.cells[x]).is_not_null() for x in sparse_names)
            extra_rows = (mask.arg_true()[:values_per_batch].to_numpy() for mask in masks)
            rows = [_draw_typing_rows(batch, target, rate), *extra_rows]
            return np.unique(np.concatenate(rows))

        return table.select_rows(draw_with_sparse_columns)

    @override
    def read_cells(self, names: Sequence[str], rows: Array | None = None) -> Table:
        if rows is not None and not len(rows):
            return self.first_row.take(slice(0))
        return self.full_table.read_columns([self.first_row.find_column(x) for x in names], rows)

    @override
    def load_training_features(self, table: TypedTable) -> tuple[Schema, DuplicateFinder]:
        reader = FeatureReader(table.schema, self.row_filter.dialect, is_training_source=True)
        finder = build_duplicate_finder(table)
        self._load_features(table.schema, reader, table.labels.classes, finder)
        counts_by_rank = self._communicator.all_gather(dict(reader.sentinel_counts))
        return table.schema.report_sentinels(*counts_by_rank), finder

    @override
    def load_test_features(self, schema: Schema, finder: DuplicateFinder) -> None:
        reader = FeatureReader(schema, self.row_filter.dialect)
        self._load_features(schema, reader, self.row_filter.classes, finder)

    def _load_features(
        self, schema: Schema, reader: FeatureReader, classes: Sequence[str], finder: DuplicateFinder
    ) -> None:
        self._batches, self._class_count = DiskList[RowBatch](self._files), len(classes)

        def convert_batch(index: int) -> tuple[Array, RowHashes]:
            raw = self.full_table.read_batch(index)
            target = raw.find_column(self.row_filter.target)
            class_codes = match_labels(raw, target, classes).astype(np.int8)
            cells = reader.read_cells(raw)
            columns = {name: schema.build_column(values) for name, values in cells.items()}
            self._batches.append(RowBatch(columns, class_codes, self.row_filter.read_weights(raw)))
            return class_codes, finder.hash_rows(cells, columns)

        class_codes, hashes = zip(*self.full_table.map_batches(convert_batch), strict=True)
        self.class_codes, self.hashes = np.concatenate(class_codes), RowHashes.concatenate(hashes)

    @override
    def hash_rows(self, finder: DuplicateFinder) -> RowHashes:
        table = self.full_table
        reader = FeatureReader(finder.schema, self.row_filter.dialect, is_training_source=True)
        return RowHashes.concatenate(
            table.map_batches(lambda x: finder.hash_rows(reader.read_cells(table.read_batch(x))))
        )

    @override
    def iter_local_batches(
        self, mask: Array | None = None, names: Sequence[str] | None = None
    ) -> Iterator[RowBatch]:
        """Yield this rank's rows, or only those in `mask`, which covers the rows of all ranks."""
        for batch, rows in zip(self._batches, self.full_table.batch_slices, strict=True):
            indices = np.arange(len(batch.class_codes)) if mask is None else mask[rows].nonzero()[0]
            if len(indices):
                yield batch.take(indices, names)

    @override
    def map_batches[T](
        self, rows: Array, names: Sequence[str] | None, function: Callable[[RowBatch], T]
    ) -> list[T]:
        return self.full_table.map_rows(
            rows, lambda index, batch_rows: function(self._batches[index].take(batch_rows, names))
        )

    @override
    def load_columns(self, rows: Array, names: Sequence[str]) -> Columns:
        return self._load_rows(rows, names).columns

    def _load_rows(self, rows: Array, names: Sequence[str] | None) -> RowBatch:
        def compact_batch(batch: RowBatch) -> RowBatch:
            # Concatenation drops the terms that only the unselected rows had.
            return batch._replace(columns=concatenate_columns([batch.columns]))

        columns, codes, weights = zip(*self.map_batches(rows, names, compact_batch), strict=True)
        class_codes = np.concatenate(codes, dtype=int)
        return RowBatch(concatenate_columns(columns), class_codes, concatenate_optional(weights))

    @override
    def load_tuning_rows(self, is_allowed: Array) -> tuple[Array, RowBatch]:
        """Draw a stratified sample, and reduce the weights of any class that is oversampled."""
        byte_count = sum(self._communicator.all_gather(self._batches.byte_count))
        rate = max(_TUNING_SAMPLE_BYTES / byte_count, _MIN_SAMPLE_ROWS / len(is_allowed))
        rows_by_class, class_rates = [], np.empty(self._class_count)
        for code in range(self._class_count):
            count = np.count_nonzero(is_member := is_allowed & (self.class_codes == code))
            class_rates[code] = min(max(rate, _MIN_TUNING_ROWS_PER_CLASS / count), 1)
            rows_by_class.append(_draw_rows(is_member, round(class_rates[code] * count)))
        rows = np.sort(np.concatenate(rows_by_class))
        batch, class_weights = self._load_rows(rows, None), class_rates.min() / class_rates
        if class_weights.min() < 1:
            weights = class_weights[batch.class_codes] * or_ones(batch.weights, len(rows))
            batch = batch._replace(weights=weights)
        return rows, batch

    @override
    def select_scored_rows(self, mask: Array) -> Array:
        return _draw_rows(mask, _MAX_SCORED_ELEMENTS // self._class_count)

    @override
    def summarize_training_rows(self, is_training: Array) -> TrainingSummary:
        self._is_training = is_training
        self._training_statistics, class_totals = self._compute_statistics([(self, is_training)])
        statistics = self._training_statistics
        return TrainingSummary(
            class_totals, statistics.representative_columns, statistics.row_count
        )

    def _compute_statistics(
        self, stores: MaskedStores, names: Sequence[str] | None = None
    ) -> tuple[ColumnStatistics, Array]:
        """Return the column statistics and the class totals of the rows of all ranks."""
        class_totals = np.zeros(self._class_count)

        def iter_statistics() -> Iterator[ColumnStatistics]:
            for store, mask in stores:
                for columns, class_codes, weights in store.iter_local_batches(mask, names):
                    class_totals[:] += np.bincount(class_codes, weights, self._class_count)
                    yield ColumnStatistics.from_columns(columns, weights, len(class_codes))

        by_rank = self._communicator.run_and_gather(
            lambda: ColumnStatistics.merge_incrementally(iter_statistics())
        )
        statistics = ColumnStatistics.merge([x for local in by_rank for x in local])
        return statistics, self._communicator.all_reduce_sum(class_totals)

    @override
    def compute_rare_ranges(self, sample_columns: Columns) -> dict[str, Range]:
        """Return the range of the nonzero values of each column that is mostly 0 or missing."""
        names = [
            name
            for name, column in sample_columns.items()
            if isinstance(column, NumericColumn)
            and len(_select_nonzero(column).values) < _MIN_SAMPLED_VALUES
        ]
        if not names:
            return {}
        by_rank = self._communicator.run_and_gather(
            lambda: [
                {name: _select_nonzero(cast(NumericColumn, batch.columns[name])) for name in names}
                for batch in self.iter_local_batches(self._is_training, names)
            ]
        )
        columns = concatenate_columns([batch for batches in by_rank for batch in batches])
        values = {name: cast(NumericColumn, column).values for name, column in columns.items()}
        return {name: compute_typical_range(x) for name, x in values.items() if len(x)}

    @override
    def encode_training_rows(self, training_sample: Sample) -> StreamedRows:
        return self._encode([(self, self._is_training)], self._training_statistics, training_sample)

    @override
    def encode_all_rows(
        self, sample: Sample, test: RowSelection, schema: Schema
    ) -> tuple[StreamedRows, Sample]:
        assert isinstance(test.store, DiskStore)
        stores = [(store, None) for store in dict.fromkeys([self, test.store])]
        statistics, _ = self._compute_statistics(stores, list(sample.columns))
        return self._encode(stores, statistics, sample), sample

    def _encode(
        self, stores: MaskedStores, statistics: ColumnStatistics, sample: Sample
    ) -> StreamedRows:
        """Encode the rows of `stores`, with the columns and the encoder options of `sample`."""
        names, config = list(sample.columns), sample.encoder_config
        # Spline knots are quantiles, which need all values of one column at a time.
        spline_columns = (_load_numeric_column(stores, name) for name in config.splines)
        encoder = ColumnEncoder.from_statistics(statistics, names, config, spline_columns)
        chunks: EncodedChunks = DiskList(self._files)

        def write_chunks() -> Array:
            sums = np.zeros(encoder.feature_count + 1)
            for store, mask in stores:
                for columns, class_codes, weights in store.iter_local_batches(mask, names):
                    chunks.append((matrix := encoder.encode(columns), class_codes, weights))
                    weights = or_ones(weights, len(class_codes))
                    sums += np.append(weights @ matrix, weights.sum())
            return sums

        communicator = self._communicator
        weighted_sums = communicator.all_reduce_sum(communicator.run_synchronized(write_chunks))
        return StreamedRows(encoder, chunks, weighted_sums, communicator)


def _load_numeric_column(stores: MaskedStores, name: str) -> NumericColumn:
    columns = []
    for store, mask in stores:
        rows = np.arange(len(store.class_codes)) if mask is None else np.flatnonzero(mask)
        columns.append(cast(NumericColumn, store.load_columns(rows, [name])[name]))
    return NumericColumn.concatenate(columns)


def _select_nonzero(column: NumericColumn) -> NumericColumn:
    """Return the values that are neither 0 nor missing."""
    return column.take(np.abs(column.values) > 0)


def _draw_rows(mask: Array, count: int) -> Array:
    """Return up to `count` sorted random indices where `mask` is True, the same on every rank."""
    rows = np.flatnonzero(mask)
    if len(rows) <= count:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, count, replace=False, shuffle=False))


def _draw_typing_rows(batch: Table, target: str, rate: float) -> Array:
    """Return random rows of `batch` at `rate`, and the first few rows of each class."""
    labels = CategoricalColumn.from_cells(batch.cells[target])
    if len(labels.keys) > _MAX_BATCH_LABELS:
        read_labels(batch, target)  # This raises the InputError for too many classes.
    index_in_class = pl.int_range(pl.len()).over("code")
    is_first = pl.DataFrame({"code": labels.codes}).select(index_in_class < MIN_CLASS_ROWS)
    rng = np.random.default_rng(batch.row_numbers[0])
    is_drawn = is_first.to_series().to_numpy() | (rng.random(len(labels.codes)) < rate)
    if rate < 1:
        is_drawn[_find_first_occurrences(batch.cells)] = True
    return np.flatnonzero(is_drawn)


def _find_first_occurrences(cells: pl.DataFrame) -> Array:
    """Return the index of the first row with each value of each discrete string column.

    A column is discrete if its leading rows have few distinct values, including a number. One rare
    cell such as "3+" makes such a column categorical, so the typing sample must include that cell.
    """
    preview = pl.col(pl.String).head(_PREVIEW_ROWS)
    has_numbers = preview.cast(pl.Float64, strict=False).count() > 0
    is_discrete = (preview.n_unique() <= MAX_DISCRETE_VALUES) & has_numbers
    names = [column.name for column in cells.select(is_discrete) if column.item()]
    rows = cells.select(pl.col(names).arg_unique().head(2 * MAX_DISCRETE_VALUES).implode())
    return np.array([row for column in rows for row in column.item()], int)
