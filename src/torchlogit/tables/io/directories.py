"""List the files of a directory that make up one table, align their columns, and merge them."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from torchlogit.common.errors import InputError
from torchlogit.tables.cells import find_empty_rows
from torchlogit.tables.io.files import (
    ARCHIVE_SUFFIXES,
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    get_data_suffix,
    is_delta_table,
    is_possible_table,
)
from torchlogit.tables.table import Table, quote_value

MIN_BATCH_BYTES = 2**23
"""The estimated memory up to which the batches of small files are merged."""

_BYTES_PER_CELL = 16  # The size of a string's view, which Polars' estimate omits.
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# These formats list their current files in a transaction log, which is not supported.
_LOGGED_TABLE_MARKERS = {
    ".hoodie": "an Apache Hudi table",
    "metadata/*.metadata.json": "an Apache Iceberg table",
    "snapshot/snapshot-*": "an Apache Paimon table",
    "_spark_metadata": "the output of a Spark stream",
    "ducklake-*.parquet": "a DuckLake table",
}


def list_files(directory: Path) -> tuple[str, ...]:
    """Return the table files in `directory`, at any depth, with part-2 before part-10.

    A name that starts with . or _ is another tool's metadata, and is skipped. A Delta table is one
    entry: its directory.
    """
    for parent in directory.resolve().parents:
        if is_delta_table(parent) or (parent / ".hoodie").exists() or _is_iceberg_data(parent):
            raise InputError(
                f"{directory} is part of the table {parent}, and may hold files that were deleted "
                f"from it. Pass {parent} instead."
            )
    visible = list(_walk_directory(directory, set()))
    tables = [x for x in visible if x.is_dir() or get_data_suffix(x.name) in TABLE_SUFFIXES]
    tables = tables or [x for x in visible if is_possible_table(x.name)]
    for file in sorted({*visible} - {*tables}):
        if file.suffix.lower() == ".zip":  # Its name need not say what it holds.
            tables.append(file)
        elif file.suffix.lower() in WORKBOOK_SUFFIXES | ARCHIVE_SUFFIXES:
            raise InputError(
                f"{file} would be left out of the table. Unpack it, save it as CSV, or move it."
            )
    if not tables:
        raise InputError(
            f"{directory} is a directory without a table, such as a .csv or .parquet file."
        )
    _validate_no_copies(tables)
    return tuple(sorted(map(str, tables), key=_get_sort_key))


def _get_sort_key(path: object) -> tuple[str, str]:
    """Return a key that sorts the numbers in a path by their values."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), str(path)


def _is_iceberg_data(parent: Path) -> bool:
    return (parent / "data").is_dir() and any(parent.glob("metadata/*.metadata.json"))


def _walk_directory(directory: Path, visited: set[object]) -> Iterator[Path]:
    """Yield the files and Delta tables in `directory`. Follow symlinks, but to each target once."""
    if is_delta_table(directory):
        yield directory
        return
    for pattern, description in _LOGGED_TABLE_MARKERS.items():
        if any(directory.glob(pattern)):
            raise InputError(
                f"{directory} is {description}, whose files may include deleted rows. Export its "
                "current rows as Parquet or CSV."
            )
    visited.add(_get_identity(directory))
    parents = directory.resolve().parents
    for path in sorted(directory.iterdir(), key=lambda x: (x.is_symlink(), _get_sort_key(x))):
        if path.name.startswith((".", "_")):
            continue
        if not path.exists():
            raise InputError(f"{path} is a symlink whose target, {path.readlink()}, is missing.")
        # A link to a parent directory is a cycle.
        if (identity := _get_identity(path)) not in visited and path.resolve() not in parents:
            visited.add(identity)
            yield from _walk_directory(path, visited) if path.is_dir() else [path] * path.is_file()


def _get_identity(path: Path) -> object:
    """Return a value that all links to a file share. Some file systems have no inode numbers."""
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def _validate_no_copies(files: Sequence[Path]) -> None:
    """Raise InputError if `files` has a file and its compressed copy, which duplicates rows."""
    paths = set(files)
    for file in files:
        stem = file.with_suffix("")
        if file.suffix.lower() in ARCHIVE_SUFFIXES and (
            copies := paths & {stem, Path(f"{stem}.csv")}
        ):
            raise InputError(f"{file} seems to be a compressed copy of {min(copies)}. Move one.")


def add_partition_columns(batch: Table, file: Path) -> Table:
    """Add a column for each directory in `file` such as year=2024, as Spark and Hive write."""
    pairs = (map(unquote, part.split("=", 1)) for part in file.parent.parts if "=" in part)
    values = {name: value for name, value in pairs if not batch.has_column(name)}
    if not values:
        return batch
    columns = {x: pl.lit(None if y == _NULL_PARTITION else y, pl.String) for x, y in values.items()}
    is_filled = ~find_empty_rows(batch.cells)  # An empty row is no observation of the partition.
    columns = {name: pl.when(is_filled).then(value) for name, value in columns.items()}
    return replace(batch, cells=batch.cells.with_columns(**columns))


def align_columns(batch: Table, first: Table) -> Table:
    """Return `batch` with the column names, order and dtypes of `first`, from the first file.

    Raise InputError if their columns or separators differ.
    """
    if not len(batch.row_numbers):
        return first.take(slice(0))
    names, (source, _) = first.cells.columns, batch.get_location(0)
    if batch.prefers_decimal_point != first.prefers_decimal_point:
        raise InputError(
            f"{source} has another separator than the files before it, so its numbers may be "
            "written in another way. Save all files with the same separator."
        )
    if batch.index_names != first.index_names:  # pandas stores an index only if it is not a range.
        absent = {
            x: pl.lit(None, first.cells[x].dtype)
            for x in first.index_names
            if not batch.has_column(x)
        }
        cells = batch.cells.drop(
            x for x in batch.index_names if not first.has_column(x)
        ).with_columns(**absent)
        batch = replace(batch, cells=cells, index_names=first.index_names)
    if batch.cells.schema == first.cells.schema:
        return batch
    spellings = [replace(batch, source=source).find_column(name) for name in names]
    if extra := [name for name in batch.cells.columns if name not in spellings]:
        raise InputError(
            f"{source} has the column {quote_value(extra[0])}, which earlier files lack."
        )
    cells = batch.cells[spellings].rename(dict(zip(spellings, names, strict=True)))
    dtypes, text_dtypes = first.cells.schema, (pl.String, pl.Categorical)
    casts = {
        x: dtypes[x] for x in names if dtypes[x] in text_dtypes and cells[x].dtype in text_dtypes
    }
    for column in cells:
        contents, expected_contents = (
            _describe_dtype(column.dtype),
            _describe_dtype(dtypes[column.name]),
        )
        if contents and expected_contents and contents != expected_contents and column.count():
            raise InputError(
                f"{source} has {contents} in column {quote_value(column.name)}, where earlier "
                f"files have {expected_contents}. Save all files with the same column types."
            )
    return replace(batch, cells=cells.cast(pl.Schema(casts)))


def merge_small_batches(batches: Iterable[Table]) -> Iterator[Table]:
    """Concatenate consecutive batches of the same dtypes, until they have `MIN_BATCH_BYTES`.

    Parsing and scoring a batch has a fixed cost for each column, which many small files multiply.
    """
    pending, byte_count = list[Table](), 0.0

    def flush_pending() -> Iterator[Table]:
        nonlocal byte_count
        if pending:
            merged = Table.concatenate(pending)
            if len(pending) > 1:
                cells, row_numbers = merged.cells.rechunk(), merged.row_numbers.rechunk()
                merged = replace(merged, cells=cells, row_numbers=row_numbers)
            pending.clear()
            byte_count = 0
            yield merged

    try:
        for batch in batches:
            size = batch.cells.estimated_size() + _BYTES_PER_CELL * math.prod(batch.cells.shape)
            if size >= MIN_BATCH_BYTES or (
                pending and batch.cells.dtypes != pending[0].cells.dtypes
            ):
                yield from flush_pending()
            pending.append(batch)
            if (byte_count := byte_count + size) >= MIN_BATCH_BYTES:
                yield from flush_pending()
    except InputError:
        yield from flush_pending()  # An error in these earlier rows takes precedence.
        raise
    yield from flush_pending()


def _describe_dtype(dtype: pl.DataType) -> str | None:
    """Return what a column of `dtype` holds, or None for strings, which can hold anything."""
    if dtype.is_numeric() or dtype == pl.Boolean:
        return "numbers"
    if dtype in (pl.Date, pl.Datetime):
        return "dates"
    return None if dtype in (pl.String, pl.Categorical, pl.Null) else f"{dtype.base_type()} values"
