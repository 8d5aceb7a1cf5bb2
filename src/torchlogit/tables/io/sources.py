"""Read a table from any source. This is the entry point, which chooses the reader of each file.

Each reader yields batches of rows, from which `summary_rows.py` removes totals and notes.
"""

import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeIs

import numpy as np
import polars as pl

from torchlogit.common.atomic import FilePath
from torchlogit.common.errors import InputError, warn
from torchlogit.common.resources import create_temporary_path
from torchlogit.tables.cells import find_empty_rows
from torchlogit.tables.dialect import Dialect
from torchlogit.tables.io.delimited import read_delimited, read_grids
from torchlogit.tables.io.directories import (
    add_partition_columns,
    align_columns,
    list_files,
    merge_small_batches,
)
from torchlogit.tables.io.files import (
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    STATISTICAL_SUFFIXES,
    WORKBOOK_SUFFIXES,
    decompress,
    detect_compression,
    get_data_suffix,
    is_delta_table,
    open_compressed,
)
from torchlogit.tables.io.frames import read_observations
from torchlogit.tables.io.headers import HEADER_SEARCH_ROWS, find_header, find_layout
from torchlogit.tables.io.records import SAMPLE_RECORD_COUNT, parse_separator
from torchlogit.tables.io.summary_rows import remove_summary_rows
from torchlogit.tables.io.text_formats import is_json, is_libsvm, read_arff, read_json, read_libsvm
from torchlogit.tables.table import (
    MAX_COLUMNS,
    ROWS_PER_FILE,
    Table,
    quote_value,
    validate_column_count,
    validate_column_names,
)
lazy from torchlogit.tables.io.binary_formats import (
    count_delta_cells,
    count_parquet_cells,
    count_statistical_cells,
    read_delta,
    read_parquet,
    read_sheets,
    read_statistical,
)

type Source = Any
"""The path of a file or a directory, or a pandas or Polars data frame."""

_SAMPLE_BYTES = 2**16  # The bytes read to detect a file's format and its cells per byte.
_MIN_PREFETCH_BYTES = 2**20  # A smaller grid is usually the last, and not worth starting a thread.

# The estimated bytes of memory that a fit needs for each byte of a file, and for each cell.
_MEMORY_PER_BYTE, _MEMORY_PER_CELL = 8, 60
_DECOMPRESSED_SAMPLE_BYTES = 2**22  # Large, so that read-ahead barely biases the compression ratio.
_BYTES_PER_BINARY_CELL = 4  # Assumed if a binary file does not state its dimensions.


def is_path(source: object) -> TypeIs[FilePath]:
    """Return whether `source` names a file or a directory, as opposed to being a data frame."""
    return isinstance(source, str | PathLike)


def read_table(source: Source, expected_names: Sequence[str], dialect: Dialect) -> Table:
    """Return all the nonempty rows of `source`. See `read_batches`."""
    table = Table.concatenate(list(read_batches(source, expected_names, dialect)))
    table = table.filter(~find_empty_rows(table.cells))
    if table.row_numbers.is_empty():
        raise InputError(f"{table.source} has no rows of data.")
    return table


def read_batches(
    source: Source, expected_names: Sequence[str], dialect: Dialect, shard: tuple[int, int] = (0, 1)
) -> Iterator[Table]:
    """Yield the rows of `source` in batches. A source without rows gives one empty batch.

    The header of a text file or a sheet is the row that has the most of `expected_names`. `shard`
    is this process's rank and the number of ranks. Each rank reads a contiguous range of the
    files, and yields nothing if that is empty.
    """
    _validate_options(dialect)
    if not is_path(source):
        yield from read_observations(source)
        return
    with _convert_os_errors(source):
        if Path(source).is_dir() and not is_delta_table(Path(source)):
            yield from merge_small_batches(_read_directory(source, expected_names, dialect, shard))
        elif shard[0] == 0:
            yield from _read_file(
                Path(source), _get_file_state(Path(source)), expected_names, dialect
            )


def _read_directory(
    source: FilePath, expected_names: Sequence[str], dialect: Dialect, shard: tuple[int, int]
) -> Iterator[Table]:
    """Yield the batches of this rank's files, all with the columns of the first."""
    files, first = list_files(Path(source)), None
    states = [_get_file_state(Path(file)) for file in files]
    sizes = np.array([state.size + 1 for state in states])
    # The total bytes are split equally among the ranks. Each file goes to the rank of its midpoint.
    rank, rank_count = shard
    ranks = ((sizes.cumsum() - sizes / 2) / sizes.sum() * rank_count).astype(int)
    for file_index in (ranks == rank).nonzero()[0].tolist():
        path = Path(files[file_index])
        for batch in _read_file(path, states[file_index], expected_names, dialect):
            row_numbers = batch.row_numbers + file_index * ROWS_PER_FILE
            # Each file's Enum may have other levels, and its times another zone.
            cells = batch.cells.cast({pl.selectors.enum(): pl.Categorical})
            if zoned_columns := [x for x in cells if getattr(x.dtype, "time_zone", None)]:
                cells = cells.with_columns(x.dt.convert_time_zone("UTC") for x in zoned_columns)
            batch = replace(
                batch, source=str(source), cells=cells, row_numbers=row_numbers, files=files
            )
            batch = add_partition_columns(batch, path.relative_to(source))
            yield align_columns(batch, first := first or batch.take(slice(0)))


class _FileState(NamedTuple):
    """The metadata that a write to a regular file changes. It is zero for a pipe or a directory."""

    size: int = 0
    modified_ns: int = 0
    inode: int = 0


def _get_file_state(path: Path) -> _FileState:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        return _FileState()
    return _FileState(status.st_size, status.st_mtime_ns, status.st_ino)


def _validate_options(dialect: Dialect) -> None:
    """Raise InputError for an invalid `separator`, `header` or `column_names`."""
    if dialect.separator is not None:
        parse_separator(dialect.separator)
    if dialect.header is not True and dialect.header is not False:
        raise InputError(f"header must be True or False, not {dialect.header!r}.")
    if (names := dialect.column_names) is not None:
        # An iterator would be exhausted by the first file.
        is_reusable = hasattr(names, "__len__")
        if not (is_reusable and (name_list := dialect.get_column_names()) and all(name_list)):
            raise InputError(
                "column_names (--column-names) must list a nonempty name for each column, "
                f"not {quote_value(names)}."
            )
        validate_column_names("column_names (--column-names)", name_list)


@contextmanager
def _convert_os_errors(source: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{source} cannot be read: {error.strerror or error}.") from None


def _read_file(
    path: Path, state: _FileState, expected_names: Sequence[str], dialect: Dialect
) -> Iterator[Table]:
    """Yield the batches of a file or a Delta table. Raise InputError if its `state` changes."""
    source = str(path)
    with _convert_os_errors(source), ExitStack() as temporary_files:
        try:
            readable, suffix = (
                (path, "") if path.is_dir() else _make_seekable(path, temporary_files)
            )
            read = partial(_read_format, source, readable, suffix, expected_names, dialect)
            for batch in remove_summary_rows(read, keep_alignment=False):
                _validate_unchanged(path, state)
                yield batch
        except Exception:
            _validate_unchanged(path, state)  # A concurrent write may have caused the error.
            raise


def _validate_unchanged(path: Path, state: _FileState) -> None:
    if state != _FileState() and not (path.exists() and _get_file_state(path) == state):
        raise InputError(
            f"{path} changed while it was being read, so rows may be missing or repeated. Try "
            "again when it is no longer being written."
        ) from None


def _make_seekable(path: Path, temporary_files: ExitStack) -> tuple[Path, str]:
    """Return an uncompressed regular file with the data of `path`, and the data's suffix."""
    source = str(path)
    with path.open("rb") as file:
        if not file.seekable():  # A pipe can be read only once.
            with (path := temporary_files.enter_context(create_temporary_path())).open(
                "wb"
            ) as copy:
                shutil.copyfileobj(file, copy)
    if compression := detect_compression(source, path):
        output = temporary_files.enter_context(create_temporary_path())
        return output, decompress(source, path, compression, output)
    return path, get_data_suffix(source)


def _read_format(
    source: str, path: Path, suffix: str, expected_names: Sequence[str], dialect: Dialect
) -> Iterator[Table]:
    """Return the batches of an uncompressed file, from the reader for its suffix or content."""
    if path.is_dir():
        return read_delta(source, path)
    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
    if suffix in PARQUET_SUFFIXES or start.startswith(b"PAR1\x15"):
        return read_parquet(source, path)
    if suffix in WORKBOOK_SUFFIXES:
        return _read_workbook(source, path, expected_names, dialect)
    if suffix in STATISTICAL_SUFFIXES:
        return read_statistical(source, path, suffix, dialect.encoding)
    if suffix == ".arff":
        return read_arff(source, path, dialect.encoding)
    if suffix in JSON_SUFFIXES or (dialect.separator is None and is_json(start)):
        return read_json(source, path, dialect.encoding)
    if dialect.separator is None and is_libsvm(start):
        return read_libsvm(source, path, expected_names)
    grids, layout, prefers_decimal_point = read_delimited(source, path, expected_names, dialect)
    return read_grids(source, _prefetch(grids), layout, prefers_decimal_point)


def _prefetch(grids: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield each grid while the next one is parsed in another thread."""
    grid = next(grids, None)
    with ThreadPoolExecutor(1) as pool:
        while grid is not None:
            is_large = grid.estimated_size() >= _MIN_PREFETCH_BYTES
            next_grid = pool.submit(next, grids, None) if is_large else None
            yield grid
            grid = next_grid.result() if next_grid else next(grids, None)


def _read_workbook(
    source: str, path: Path, expected_names: Sequence[str], dialect: Dialect
) -> Iterator[Table]:
    """Read the first sheet whose header has the most expected names.

    Ties favor a sheet with several columns, since a single column may list the column names.
    """
    if not (sheets := dict(read_sheets(source, path))):
        raise InputError(f"{source} is empty.")
    scores = {
        name: (find_header(x.head(HEADER_SEARCH_ROWS).rows(), expected_names)[1], x.width > 1)
        for name, x in sheets.items()
    }
    first, *others = (name for name in sheets if scores[name] == max(scores.values()))
    if others and scores[first][0]:
        warn(
            f"{source}: only sheet {quote_value(first)} is read, though {quote_value(others)} "
            "also has the expected columns."
        )
    validate_column_count(source, (grid := sheets[first]).width)
    layout = find_layout(source, grid.head(SAMPLE_RECORD_COUNT).rows(), expected_names, dialect)
    return read_grids(
        source, [grid.slice(layout.first_data_row)], layout, prefers_decimal_point=True
    )


def estimate_fit_bytes(source: Source) -> float:
    """Estimate the memory for fitting `source` in memory, from a sample of it or its metadata.

    Return 0 for a frame, a pipe, or an unreadable file, whose error the reader will raise.
    """
    with suppress(OSError, InputError):
        if is_path(source) and is_delta_table(path := Path(source)):
            return _MEMORY_PER_CELL * count_delta_cells(path)
        if is_path(source) and path.is_dir():
            return sum(map(estimate_fit_bytes, list_files(path)))
        if is_path(source) and path.is_file():
            size, cell_count = _estimate_size(path)
            return _MEMORY_PER_BYTE * size + _MEMORY_PER_CELL * cell_count
    return 0


def _estimate_size(path: Path) -> tuple[float, float]:
    """Return the number of bytes after decompression, and the number of cells."""
    size: float = path.stat().st_size
    suffix = get_data_suffix(path.name)
    if compression := detect_compression(str(path), path):
        with open_compressed(str(path), path, compression) as (stream, suffix, compressed_file):
            start = stream.read(_DECOMPRESSED_SAMPLE_BYTES)
            is_complete = len(start) < _DECOMPRESSED_SAMPLE_BYTES
            size = len(start) * (1 if is_complete else size / compressed_file.tell())
    elif suffix in PARQUET_SUFFIXES:
        return size, count_parquet_cells(path)
    elif suffix in STATISTICAL_SUFFIXES and (cell_count := count_statistical_cells(path, suffix)):
        return size, cell_count
    else:
        with path.open("rb") as file:
            start = file.read(_SAMPLE_BYTES)
    if suffix in PARQUET_SUFFIXES | STATISTICAL_SUFFIXES:
        return size, size / _BYTES_PER_BINARY_CELL
    start = start[:_SAMPLE_BYTES]
    return size, _count_text_cells(start) / max(len(start), 1) * size


def _count_text_cells(text: bytes) -> int:
    """Estimate the number of cells in the start of a text file."""
    line_count = text.count(b"\n")
    if is_json(text):
        return text.count(b'":')
    if is_libsvm(text):  # It is read as a dense table.
        last_index = max(map(int, re.findall(rb"\s(\d{1,9}):", text)), default=0)
        return max(line_count, 1) * min(last_index + 1, MAX_COLUMNS)
    separator_count = max(map(text.count, b",;\t|"))
    return len(text.split()) if 2 * separator_count < line_count else separator_count + line_count
