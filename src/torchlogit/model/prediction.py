"""Apply a fitted model to new rows, one batch at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError, warn
from torchlogit.common.progress import ProgressCallback
from torchlogit.model.column_names import find_columns
from torchlogit.model.explanations import ExplanationOptions, FeatureAttributor
from torchlogit.model.predictor import TableClassifier, build_column_from_values
from torchlogit.model.report_data import DecisionSurface
from torchlogit.tables import (
    EMPTY_LINE,
    Columns,
    Dialect,
    DriftDetector,
    FeatureReader,
    NumericColumn,
    Source,
    Table,
    find_empty_rows,
    quote_value,
    read_batches,
    take_rows,
)

# The limit on a batch's rows times the width of its widest intermediate array. It bounds memory.
_ELEMENT_CHUNK_SIZE = 4_000_000
_GRID_POINTS_PER_AXIS = 120


class FeatureBatch(NamedTuple):
    """One batch in three forms: raw cells, parsed cells, and the columns that the encoders take."""

    table: Table
    cells: dict[str, pl.Series]
    columns: Columns


def predict_batches(
    model: TableClassifier,
    source: Source,
    keep: Sequence[str],
    explanation: ExplanationOptions | None,
    dialect: Dialect,
    advance: ProgressCallback = lambda _: None,
) -> Iterator[pl.DataFrame]:
    """Yield the output of `Model.predict` for each batch of `source`."""
    attributor = FeatureAttributor(model.predictor, explanation) if explanation else None
    reason_count = explanation.reason_count if explanation else 0
    row_count = empty_row_count = 0
    tables = read_batches(source, list(model.schema.column_types), dialect)
    for table, _, columns in read_feature_batches(model, tables, dialect, reason_count):
        log_probabilities = model.predictor.predict_log_probabilities(columns)
        predicted = model.predict_class_codes(log_probabilities)
        results = [
            _build_class_labels(model).gather(predicted),
            *_build_probability_columns(model, log_probabilities),
            *(attributor.explain_rows(table, columns, predicted) if attributor else []),
        ]
        yield pl.DataFrame([*_select_kept_columns(table, keep, results), *results])
        row_count += len(predicted)
        empty_row_count += int(find_empty_rows(table.cells).sum())
        advance(f"{row_count:,} rows")
    if empty_row_count:
        warn(
            f"{table.source}: {empty_row_count:,} of {row_count:,} rows are empty. Each stays in "
            "the output, with the prediction for a row of missing values."
        )


def read_feature_batches(
    model: TableClassifier, tables: Iterator[Table], dialect: Dialect, reason_count: int = 0
) -> Iterator[FeatureBatch]:
    """Yield the model's columns in batches of bounded size, and then warn of any data drift.

    `reason_count`, the number of explanations per row, only affects the batch size.
    """
    schema, predictor = model.schema, model.predictor
    reader = FeatureReader(schema, dialect)
    drift = DriftDetector(predictor.encoder, schema.column_types, schema.ranges)
    max_width = max(
        len(predictor.encoder.encoders) + reason_count,
        len(model.classes),
        *(len(layer.bias) for layer in predictor.layers),
    )
    batch_size = _ELEMENT_CHUNK_SIZE // max_width
    for table in tables:
        for start in range(0, max(len(table.row_numbers), 1), batch_size):
            batch = table.take(slice(start, start + batch_size))
            cells, is_empty = reader.read_cells(batch), find_empty_rows(batch.cells).to_numpy()
            columns = {name: schema.build_column(values) for name, values in cells.items()}
            # Empty rows get a single warning, instead of a drift warning for every column.
            drift.update(
                take_rows(columns, np.flatnonzero(~is_empty)) if is_empty.any() else columns
            )
            yield FeatureBatch(batch, cells, columns)
    drift.issue_warnings(table.source)


def _select_kept_columns(
    table: Table, keep: Sequence[str], results: Sequence[pl.Series]
) -> list[pl.Series]:
    names = find_columns(table, keep)
    if conflicts := [name for name in names if name in {result.name for result in results}]:
        raise InputError(
            f"Column {quote_value(conflicts[0])} cannot be kept, because an output column has "
            "that name."
        )
    columns = map(table.cells.get_column, names)
    return [x.str.replace_all(EMPTY_LINE, "") if x.dtype == pl.String else x for x in columns]


def _build_class_labels(model: TableClassifier) -> pl.Series:
    """Return the classes in the data type of the training target."""
    labels = pl.Series("prediction", model.classes)
    if model.label_type == "boolean":
        return labels == "True"
    numeric_dtypes = {"integer": pl.Int64, "float": pl.Float64}
    return labels.cast(numeric_dtypes.get(model.label_type, pl.String))


def _build_probability_columns(model: TableClassifier, log_probabilities: Array) -> list[pl.Series]:
    if model.positive is not None:
        return [pl.Series("probability", np.exp(log_probabilities[:, model.positive_index]))]
    return [
        pl.Series(f"probability_{label}", np.exp(log_probabilities[:, code]))
        for code, label in enumerate(model.classes)
    ]


def predict_on_grid(
    model: TableClassifier, surface: DecisionSurface
) -> tuple[tuple[Array, Array], Array]:
    """Return the x and y coordinates of a grid, and the (y, x, class) scores at its points.

    The other columns have their typical values. A score is a log probability, and that of the
    positive class is shifted so that the argmax applies the model's threshold.
    """
    size, column_types = _GRID_POINTS_PER_AXIS, model.schema.column_types
    x, y = (np.linspace(*limits, size) for limits in surface.ranges.values())
    columns = {
        name: build_column_from_values(name, [value], column_types).take(np.zeros(size**2, int))
        for name, value in surface.typical_values.items()
    }
    for name, values in zip(surface.ranges, np.meshgrid(x, y), strict=True):
        columns[name] = NumericColumn(name, values.ravel())
    scores = model.predictor.predict_log_probabilities(columns)
    if model.threshold is not None:
        scores[:, model.positive_index] += np.log((1 - model.threshold) / model.threshold)
    return (x, y), scores.reshape(size, size, -1)
