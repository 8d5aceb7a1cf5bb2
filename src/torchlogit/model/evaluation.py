"""Score a model on labeled rows, overall and by subgroup."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.common.communicator import Communicator
from torchlogit.common.errors import InputError, warn
from torchlogit.metrics import Assessment, Predictions, compute_assessment
from torchlogit.model.column_names import find_columns
from torchlogit.model.duplicates import DuplicateFinder, RowHashes, read_optional_groups
from torchlogit.model.prediction import read_feature_batches
from torchlogit.model.predictor import TableClassifier
from torchlogit.model.report_data import FitMetadata
from torchlogit.tables import (
    CategoricalColumn,
    ColumnType,
    Dialect,
    NumericParser,
    NumericType,
    Source,
    Table,
    concatenate_optional,
    find_empty_rows,
    find_missing_labels,
    format_date,
    mask_cells,
    match_labels,
    parse_candidates,
    quote_value,
    read_batches,
    resolve_na_values,
    to_string,
)

_MAX_WEIGHT = 1e100  # The limit keeps sums of squared weights finite.
_MAX_SUBGROUPS = 50  # Less frequent levels are pooled as "(all others)".
# With more distinct values, a numeric column is binned, and any other has its rare levels pooled.
_MAX_UNBINNED_LEVELS = 12
_MIN_SUBGROUP_ROWS = 5  # A rarer level could identify a person.
_SUBGROUP_JACKKNIFE_BLOCKS = 30  # Fewer than for all rows, since every subgroup repeats the work.
_NUMERIC_TYPES: tuple[NumericType, ...] = "number", "date"
_MISSING_SUBGROUP = "(missing)"


class LabeledRowFilter:
    """Keeps the rows that have a target value and a positive weight, and counts the others."""

    def __init__(
        self,
        target: str,
        weight_column: str | None,
        dialect: Dialect,
        na_values: Sequence[str] = (),
        classes: Sequence[str] = (),
    ) -> None:
        """Create a filter. `na_values` are missing target values besides those of `dialect`.

        Whether a label such as "-" or -999 is a missing value depends on the other classes. A
        batch may lack some, so pass the `classes` if they are known.
        """
        self.target, self.classes, self.dialect = target, classes, dialect
        self._weight_column, self._na_values = weight_column, na_values
        self._parser = NumericParser(dialect)
        self.row_count = self.missing_target_count = self.zero_weight_count = 0

    def apply(self, batch: Table) -> Table:
        """Return the usable rows of `batch`. Empty rows are removed without being counted."""
        batch = batch.filter(~find_empty_rows(batch.cells))
        target = batch.find_column(self.target)
        labels = batch.cells[target]
        dialect_na_values = resolve_na_values(batch, self.dialect).get(target, ())
        if na_values := (*self._na_values, *dialect_na_values):
            labels = mask_cells(labels, na_values)
        labeled = batch.filter(self._find_labeled_rows(labels))
        self.row_count += len(batch.row_numbers)
        self.missing_target_count += len(batch.row_numbers) - len(labeled.row_numbers)
        if (weights := self.read_weights(labeled)) is None:
            return labeled
        self.zero_weight_count += int((weights == 0).sum())
        return labeled.filter(pl.Series(weights > 0))

    def _find_labeled_rows(self, labels: pl.Series) -> pl.Series:
        """Return a mask of the `labels` that are not missing. A known class is never missing."""
        keep_sentinels = self.dialect.keep_sentinels
        if not self.classes:
            return pl.Series(~find_missing_labels(labels, keep_sentinels))
        classes = pl.Series(self.classes, dtype=pl.String)
        texts = pl.concat([to_string(labels), classes])
        is_class = texts.is_in(classes.implode()).fill_null(False)
        return (is_class | pl.Series(~find_missing_labels(texts, keep_sentinels))).head(len(labels))

    def read_weights(self, table: Table) -> Array | None:
        """Return the sample weights, or None if `table` has no weight column or no rows."""
        name = self._weight_column
        if name is None or not table.has_column(name) or table.row_numbers.is_empty():
            return None
        name = table.find_column(name)
        weights = self._parser.parse(table, {name: "number"})[name]
        if (is_invalid := ~weights.is_between(0, _MAX_WEIGHT).fill_null(False)).any():
            problem = "is not a weight. Each row needs a number, 0 or more."
            raise table.create_cell_error(name, is_invalid, problem)
        return weights.to_numpy(writable=True)

    def sum_counts_across_ranks(self, communicator: Communicator) -> None:
        """Replace the local counts by their totals. All ranks must call this."""
        local_counts = self.row_count, self.missing_target_count, self.zero_weight_count
        totals = map(sum, zip(*communicator.all_gather(local_counts), strict=True))
        self.row_count, self.missing_target_count, self.zero_weight_count = totals

    def validate_counts(self, source: str) -> None:
        """Raise an InputError if no row has passed the filter."""
        if not self.row_count:
            raise InputError(f"{source} has no rows of data.")
        if self.row_count == self.missing_target_count:
            raise InputError(f"{source}: the target {quote_value(self.target)} has no values.")
        if self.row_count == self.missing_target_count + self.zero_weight_count:
            name = quote_value(self._weight_column)
            raise InputError(f"{source}: every weight in column {name} is zero.")

    def warn_before_scoring(self, table: Table) -> None:
        """Warn if rows were skipped, or if `table` lacks the weight column."""
        if self.missing_target_count:
            warn(
                f"{table.source}: {self.missing_target_count:,} of {self.row_count:,} rows have a "
                "missing target, and are not scored."
            )
        if self._weight_column is not None and not table.has_column(self._weight_column):
            warn(
                f"{table.source} has no column {quote_value(self._weight_column)}, so its rows "
                "are scored unweighted."
            )


def evaluate_table(
    model: TableClassifier,
    metadata: FitMetadata,
    source: Source,
    by: Sequence[str],
    dialect: Dialect,
) -> Assessment:
    """Score the labeled rows of `source`, with the weight and group columns of `metadata`."""
    schema, group = model.schema, metadata.group
    row_filter = LabeledRowFilter(
        model.target, metadata.weights, dialect, schema.target_na_values, model.classes
    )
    source_batches = read_batches(source, [model.target, *schema.column_types], dialect)
    finder, hashes, scored_batches = None, [], []
    for table, cells, columns in read_feature_batches(
        model, map(row_filter.apply, source_batches), dialect
    ):
        if table.row_numbers.is_empty():
            continue
        codes = match_labels(table, table.find_column(model.target), model.classes)
        log_probabilities = model.predictor.predict_log_probabilities(columns)
        finder = finder or DuplicateFinder(schema, cells)
        hashes.append(finder.hash_rows(cells, columns))
        key_names = [*by, *([group] if group and table.has_column(group) else [])]
        keys = table.select(find_columns(table, key_names))
        scored_batches.append((keys, codes, log_probabilities, row_filter.read_weights(table)))
    row_filter.validate_counts(table.source)
    row_filter.warn_before_scoring(table)
    assert finder is not None  # validate_counts has raised if there were no rows.

    key_batches, *array_batches = zip(*scored_batches, strict=True)
    keys = Table.concatenate(key_batches)
    codes, log_probabilities, weights = map(concatenate_optional, array_batches)
    groups = finder.group_duplicates(
        read_optional_groups(keys, group),
        RowHashes.concatenate(hashes),
        codes,
        is_weighted=weights is not None,
    )
    predictions = model.build_predictions(codes, log_probabilities, weights, groups)
    subgroup_columns = [keys.cells[name] for name in find_columns(keys, by)]
    return assess_with_subgroups(predictions, subgroup_columns, schema.column_types)


def assess_with_subgroups(
    predictions: Predictions, columns: Iterable[pl.Series], column_types: Mapping[str, ColumnType]
) -> Assessment:
    """Score all rows, and the subgroups of each of `columns`, with confidence intervals."""
    subgroups = {
        cells.name: {
            label: compute_assessment(
                predictions.take(mask), with_intervals=True, max_blocks=_SUBGROUP_JACKKNIFE_BLOCKS
            )
            for label, mask in _find_subgroups(cells, column_types.get(cells.name)).items()
            if mask.any()
        }
        for cells in columns
    }
    return replace(compute_assessment(predictions, with_intervals=True), subgroups=subgroups)


def _find_subgroups(cells: pl.Series, column_type: ColumnType | None) -> dict[str, Array]:
    """Return a row mask for each level, or for each quartile of a column with many numbers."""
    levels = CategoricalColumn.from_cells(cells)
    counts = levels.counts
    named_codes = np.sort(np.argsort(-counts, kind="stable")[:_MAX_SUBGROUPS]).tolist()
    if len(levels.keys) > _MAX_UNBINNED_LEVELS:
        for numeric_type in (x for x in _NUMERIC_TYPES if column_type in (None, x)):
            for values in parse_candidates(cells, numeric_type, None).values():
                if values.is_finite().all() and values.count():
                    return _bin_by_quartiles(values.to_numpy(), numeric_type)
        named_codes = [code for code in named_codes if counts[code] >= _MIN_SUBGROUP_ROWS]
    masks = {levels.spellings[x] or _MISSING_SUBGROUP: levels.codes == x for x in named_codes}
    return masks | {"(all others)": ~np.isin(levels.codes, named_codes)}


def _bin_by_quartiles(values: Array, numeric_type: NumericType) -> dict[str, Array]:
    """Return a row mask for each bin. Labels omit the minimum and the maximum, for privacy."""
    is_missing = np.isnan(values)
    quartiles = np.unique(np.quantile(values[~is_missing], [0.25, 0.5, 0.75], method="lower"))
    edges, bins = [format_value(x, numeric_type) for x in quartiles], quartiles.searchsorted(values)
    labels = [f"{edges[0]} or below", *map(" to ".join, pairwise(edges)), f"{edges[-1]} upward"]
    masks: dict[str, Array] = {}
    for index, label in enumerate(labels):  # Rounding can give two bins the same label.
        masks[label] = masks.get(label, False) | ((bins == index) & ~is_missing)
    return masks | {_MISSING_SUBGROUP: is_missing}


def format_value(value: float, column_type: ColumnType) -> str:
    """Format a date, or a number: as an integer from 1e4 to 1e15, else to 4 significant digits."""
    if column_type == "date":
        return format_date(value)
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
