"""Convert between tables and pandas or Polars data frames. Rows are numbered from 0."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl
lazy import narwhals as nw
lazy import pandas as pd

from torchlogit.common.errors import InputError
from torchlogit.tables.cells import casefold, casefold_all, find_empty_rows
from torchlogit.tables.io.summary_rows import may_be_footnote, may_be_units_row, remove_summary_rows
from torchlogit.tables.io.totals import (
    EDGE_ROWS,
    LABEL_COLUMN_COUNT,
    MAX_COMPARED_COLUMNS,
    MIN_ROWS,
    find_footer_candidates,
    find_sum_labels,
)
from torchlogit.tables.table import Table, validate_column_count, validate_column_names

BATCH_ROWS = 100_000
"""The rows in a batch: few enough to bound memory, and enough to amortize each Polars call."""
_MAX_BATCH_CELLS = 2_000_000  # So a wide file has shorter batches.
_SOURCE = "The data frame"


def read_frame(frame: Any) -> Iterator[Table]:
    """Yield all rows of `frame` in batches. There is at least one."""
    frame, index_names = _copy_index_to_columns(frame)
    cells = frame if isinstance(frame, pl.DataFrame) else _to_polars(frame)
    starts = range(0, max(cells.height, 1), BATCH_ROWS)
    yield from create_tables(_SOURCE, (cells.slice(x, BATCH_ROWS) for x in starts), index_names)


def read_observations(frame: Any) -> Iterator[Table]:
    """Yield the batches of `frame`, with its units, totals and footnotes as empty rows."""
    batches = list(read_frame(frame))
    return remove_summary_rows(lambda: iter(batches), keep_alignment=True)


def mask_summary_rows(frame: Any) -> Any:
    """Return `frame`, pandas or Polars, with missing values for its units, totals and footnotes."""
    if not nw.dependencies.is_pandas_dataframe(frame):
        return Table.concatenate(list(read_observations(frame))).cells
    if not _may_have_summary_rows(frame):
        return frame
    # The conversion is slow, and only the first columns are compared.
    columns = frame.iloc[:, :MAX_COMPARED_COLUMNS]
    columns = columns.set_axis(range(columns.shape[1]), axis=1)
    is_empty = pl.concat(
        find_empty_rows(batch.cells) for batch in read_observations(columns)
    ).to_numpy()
    is_summary = is_empty & columns.notna().any(axis=1).to_numpy()
    return (
        frame.mask(np.broadcast_to(is_summary[:, None], frame.shape)) if is_summary.any() else frame
    )


def _may_have_summary_rows(frame: Any) -> bool:
    """Run the cheap tests of `remove_summary_rows` on a pandas frame, without converting it."""
    if len(frame) < MIN_ROWS:
        return False
    edges = frame.iloc[np.r_[0, max(len(frame) - EDGE_ROWS, 1) : len(frame)], :MAX_COMPARED_COLUMNS]
    first, *last = map(tuple, edges.to_numpy(object, na_value=None))
    columns = (frame.iloc[:, x] for x in range(min(frame.shape[1], LABEL_COLUMN_COUNT)))
    # An object column may hold values that cannot be hashed.
    distinct = (x if x.dtype == object else x.unique() for x in columns if x.dtype.kind == "O")
    texts = (value for values in distinct for value in np.asarray(values))
    return (
        may_be_units_row(first)
        or may_be_footnote(last[-1])
        or bool(first and isinstance(first[0], str) and frame.iloc[:, 0].hasnans)
        or bool(find_footer_candidates(dict(enumerate([first, *last]))))
        or bool(find_sum_labels(pl.Series([x for x in texts if type(x) is str], dtype=pl.String)))
    )


def create_tables(
    source: str,
    frames: Iterable[pl.DataFrame],
    index_names: tuple[str, ...] = (),
    first_row: int = 0,
) -> Iterator[Table]:
    """Yield a table for each of the consecutive typed `frames`, numbered from `first_row`."""
    for cells in frames:
        validate_column_count(source, cells.width)
        validate_column_names(source, cells.columns)
        row_numbers = pl.int_range(first_row, first_row := first_row + cells.height, eager=True)
        if any(dtype == pl.Binary or isinstance(dtype, pl.BaseExtension) for dtype in cells.dtypes):
            cells = pl.DataFrame([_to_builtin_type(column) for column in cells])
        yield Table(source, cells, row_numbers, prefers_decimal_point=True, index_names=index_names)


def get_batch_size(column_count: int) -> int:
    """Return the number of rows to read from a file at a time."""
    return min(BATCH_ROWS, _MAX_BATCH_CELLS // max(column_count, 1) + 1)


def convert_periods(ordinals: pl.Series, frequency: str) -> pl.Series:
    """Return the start time of each pandas period, given its integer ordinal."""
    periods = pd.PeriodIndex.from_ordinals(ordinals.fill_null(0).to_numpy(), freq=frequency)
    starts = pl.Series(ordinals.name, periods.to_timestamp().to_numpy().astype("datetime64[us]"))
    return starts.set(ordinals.is_null(), None)


def _to_builtin_type(column: pl.Series) -> pl.Series:
    """Convert Arrow's extension types, such as JSON, and text that is stored as bytes."""
    if isinstance(dtype := column.dtype, pl.BaseExtension):
        column = column.ext.storage()
        if dtype.ext_name() == "pandas.period":
            return convert_periods(column, json.loads(dtype.ext_metadata() or "")["freq"])
    if column.dtype == pl.Binary:
        texts = [x if x is None else x.decode(errors="backslashreplace") for x in column]
        return pl.Series(column.name, texts, pl.String)
    return column


def _copy_index_to_columns(frame: Any) -> tuple[Any, tuple[str, ...]]:
    """Return a pandas frame with its named index levels as columns too, and their names.

    An ID in the index can still group the rows. Other frames are returned unchanged.
    """
    if isinstance(frame, pl.DataFrame) or not nw.dependencies.is_pandas_dataframe(frame):
        return frame, ()
    names = tuple(x for x in frame.index.names if isinstance(x, str) and x.strip())
    names = tuple(x for x in names if casefold(x) not in casefold_all(map(str, frame.columns)))
    frame = frame.copy(deep=False) if names else frame
    for name in names:
        frame[name] = frame.index.get_level_values(name)
    return frame, names


def convert_like_frame(cells: pl.DataFrame, frame: Any, new_column_count: int) -> Any:
    """Return the output `cells` as the same kind of data frame as the input `frame`.

    The last `new_column_count` columns are results. For pandas, the others and the index are taken
    from `frame` itself, so that they keep their dtypes.
    """
    if isinstance(frame, pl.DataFrame) or not nw.dependencies.is_pandas_dataframe(frame):
        return cells
    frame, _ = _copy_index_to_columns(frame)
    names = list(map(str, frame.columns))
    kept = frame.iloc[:, [names.index(name) for name in cells.columns[:-new_column_count]]]
    return kept.assign(
        **{column.name: column.to_numpy() for column in cells[:, -new_column_count:]}
    )


def _to_polars(frame: Any) -> pl.DataFrame:
    """Convert any eager data frame that Narwhals supports."""
    if not nw.dependencies.is_into_dataframe(frame):
        raise InputError(
            "The table must be a file's path, or a pandas or Polars DataFrame, "
            f"not {type(frame).__name__}."
        )
    try:
        wrapped = nw.from_native(frame, eager_only=True)
    except nw.exceptions.DuplicateError as error:
        raise InputError(f"{_SOURCE} repeats a column name. {error}") from None
    names = [str(name) for name in wrapped.columns]
    validate_column_count(_SOURCE, len(names))
    validate_column_names(_SOURCE, names)
    return pl.DataFrame(dict(zip(names, map(_convert_column, wrapped.iter_columns()), strict=True)))


def _convert_column(column: Any) -> pl.Series:
    """Convert a Narwhals series.

    Polars' own conversion needs pyarrow, and rejects a column of mixed Python objects.
    """
    dtype, is_missing = column.dtype, pl.Series(column.is_null().to_numpy(), dtype=pl.Boolean)
    if dtype.is_float():
        return pl.Series(column.cast(nw.Float64).to_numpy(), nan_to_null=True)
    if dtype.is_integer() or dtype == nw.Boolean:
        zero = 0 if dtype.is_integer() else False
        return pl.Series(column.fill_null(zero).to_numpy()).set(is_missing, None)
    if dtype == nw.Duration:
        return pl.Series(column.to_numpy().astype("timedelta64[us]"))
    if str(getattr(native := column.to_native(), "dtype", "")).startswith("period["):
        return pl.Series(native.dt.to_timestamp().to_numpy().astype("datetime64[us]"))
    if dtype == nw.Datetime:
        in_utc = column.dt.convert_time_zone("UTC") if dtype.time_zone else column
        naive = in_utc.dt.replace_time_zone(None)
        return pl.Series(naive.to_numpy().astype("datetime64[us]"))
    text = pl.Series(list(map(str, column.to_list())), dtype=pl.String).set(is_missing, None)
    return text.cast(pl.Categorical) if dtype in (nw.Categorical, nw.Enum) else text
