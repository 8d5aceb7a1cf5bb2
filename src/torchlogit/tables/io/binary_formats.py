"""Read Parquet files, Delta tables, Stata, SPSS and SAS files, and workbooks.

Each format's library is imported only when a file needs it.
"""

import glob
import json
import re
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import IO, Any, Literal
lazy import zipfile
lazy import zlib

import polars as pl
lazy import deltalake
lazy import fastexcel
lazy import pyreadstat

from torchlogit.common.errors import InputError, warn
from torchlogit.tables.io.frames import convert_periods, create_tables, get_batch_size
from torchlogit.tables.io.text_formats import connect_duckdb
from torchlogit.tables.table import Table, quote_value, validate_column_count

_MICROSECONDS_PER_UNIT = {"s": 10**6, "ms": 10**3, "us": 1, "ns": 1e-3}
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
# A time zone such as +05:30, as a string of the serialized Arrow schema.
_FIXED_OFFSET = re.compile(rb"[\x03\x05\x06]\0\0\0[+-]\d\d(?::?\d\d)?\0")

type ValueLabels = Mapping[Any, str]
type ReadstatReader = Callable[..., tuple[Any, Any]]

# The name of each format, and that of its pyreadstat function.
_STATISTICAL_FORMATS: dict[str, tuple[str, str]] = {
    ".dta": ("Stata", "read_dta"),
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".por": ("SPSS", "read_por"),
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".xpt": ("SAS", "read_xport"),
}
# A compressed file is parsed from its start for each chunk, so a chunk holds several batches.
_BATCHES_PER_CHUNK = 5
_MISSING_LABEL = re.compile(
    r"(?i)\W*(?:missing|refus(?:ed|al)|do(?:n.?t| not) know|dk|unknown|not (?:applicable|asked|"
    r"answered|ascertained|stated|known|available)|no (?:answer|response)|n/?a|inapplicable)\b.*"
)

# A sheet is rejected if it spans more than this many cells, and under this fraction is filled.
_MAX_UNCHECKED_CELLS, _MIN_FILLED_FRACTION = 5_000_000, 0.01
XML_BLOCK_BYTES = 2**22
_DAY_ZERO = "1899-12-31"  # The date that fastexcel gives a time of day.
_EARLY_DATE = r"^(?:189|19[01])\d-\d\d-\d\d \d\d:"  # May be a duration of up to 20 years.
_DIMENSION = re.compile(rb'<dimension ref="\w+:([A-Z]+)(\d+)"')
_FILLED_CELL = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>/]*><[fiv]')


def read_parquet(source: str, path: Path) -> Iterator[Table]:
    """Yield the batches of a Parquet file. Rows are numbered from 0."""
    with _scan_parquet(source, path) as (scan, pandas_metadata):
        yield from _read_scan(source, scan, pandas_metadata)


def read_delta(source: str, path: Path) -> Iterator[Table]:
    """Yield the rows of the table's current version."""
    with _scan_delta(source, path) as scan:
        yield from _read_scan(source, scan, {})


def count_parquet_cells(path: Path) -> int:
    """Return rows times columns, from the metadata of a Parquet file."""
    with _scan_parquet(str(path), path) as (scan, _):
        return _count_cells(scan)


def count_delta_cells(path: Path) -> int:
    """Return the number of cells in a Delta table's current version."""
    with _scan_delta(str(path), path) as scan:
        return _count_cells(scan)


def _count_cells(scan: pl.LazyFrame) -> int:
    return scan.select(pl.len()).collect().item() * len(scan.collect_schema())


@contextmanager
def _scan_parquet(source: str, path: Path) -> Iterator[tuple[pl.LazyFrame, Mapping[str, Any]]]:
    """Yield the rows, and the metadata that pandas stored with them."""
    try:
        with path.open("rb") as file:
            metadata = pl.read_parquet_metadata(file)
        pandas_metadata = json.loads(metadata.get("pandas", "{}"))
        if not _FIXED_OFFSET.search(b64decode(metadata.get("ARROW:schema", ""))):
            yield pl.scan_parquet(path.absolute(), glob=False), pandas_metadata
            return
        with connect_duckdb(source, "Parquet") as database:  # Polars panics at such a time zone.
            rows = database.read_parquet(glob.escape(str(path.absolute())), hive_partitioning=False)
            scan = _restore_pandas_types(pl.scan_arrow_c_stream(rows), pandas_metadata)
            yield scan, pandas_metadata
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, json.JSONDecodeError) as error:
        raise InputError(f"{source} cannot be read as Parquet: {error}") from None


@contextmanager
def _scan_delta(source: str, path: Path) -> Iterator[pl.LazyFrame]:
    if find_spec("deltalake") is None:
        raise InputError(
            f"{source} is a Delta table, which needs the extra 'delta': "
            "pip install 'torchlogit[delta]'."
        )
    try:
        yield pl.scan_delta(deltalake.DeltaTable(path.absolute()))
    except (pl.exceptions.PolarsError, deltalake.exceptions.DeltaError) as error:
        raise InputError(f"{source} cannot be read as a Delta table: {error}") from None


def _read_scan(
    source: str, scan: pl.LazyFrame, pandas_metadata: Mapping[str, Any]
) -> Iterator[Table]:
    """Yield the batches of `scan`, or one empty batch if it has no rows."""
    schema, stored = scan.collect_schema(), pandas_metadata.get("index_columns", [])
    index_names = tuple(name for name in schema if name in stored or _PANDAS_INDEX.fullmatch(name))
    is_empty = True
    batches = scan.collect_batches(chunk_size=get_batch_size(len(schema)))
    for table in create_tables(source, batches, index_names):
        is_empty = False
        yield table
    if is_empty:
        yield from create_tables(source, [pl.DataFrame(schema=schema)], index_names)


def _restore_pandas_types(scan: pl.LazyFrame, pandas_metadata: Mapping[str, Any]) -> pl.LazyFrame:
    """Convert the periods and durations, which DuckDB reads as integers."""
    for column in pandas_metadata.get("columns", []):
        match = re.fullmatch(r"(period|timedelta64)\[(.+)\]", column["numpy_type"])
        if match is None:
            continue
        values, (type_name, unit) = pl.col(column["field_name"]), match.groups()
        if type_name == "period":
            convert = partial(convert_periods, frequency=unit)
            values = values.map_batches(convert, pl.Datetime("us"), is_elementwise=True)
        else:
            values = (values * _MICROSECONDS_PER_UNIT[unit]).cast(pl.Int64).cast(pl.Duration("us"))
        scan = scan.with_columns(values.alias(column["field_name"]))
    return scan


def _get_readstat_errors() -> tuple[type[Exception], ...]:
    """Return what pyreadstat raises for a malformed file. A constant would import it eagerly."""
    return pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError, OverflowError


def count_statistical_cells(path: Path, suffix: str) -> int:
    """Return rows times columns, or 0 if the file does not state them."""
    try:
        _, metadata = getattr(pyreadstat, _STATISTICAL_FORMATS[suffix][1])(
            path, metadataonly=True, output_format="dict"
        )
    except _get_readstat_errors():
        return 0
    return max(metadata.number_rows or 0, 0) * len(metadata.column_names)


def read_statistical(source: str, path: Path, suffix: str, encoding: str | None) -> Iterator[Table]:
    """Yield the batches of a Stata, SPSS or SAS file. Rows are numbered from 1.

    Value labels replace their codes, and user-defined missing values are null.
    """
    format_name, function_name = _STATISTICAL_FORMATS[suffix]
    options = {"encoding": encoding} if encoding and suffix != ".por" else {}
    read = partial(getattr(pyreadstat, function_name), path, output_format="polars", **options)
    try:
        _, metadata = read(metadataonly=True)
        validate_column_count(source, len(metadata.column_names))
        labels = _read_sas_labels(path, metadata) if suffix == ".sas7bdat" else None
        yield from create_tables(
            source, _read_labeled_frames(source, read, metadata, labels), first_row=1
        )
    except _get_readstat_errors() as error:
        raise InputError(f"{source} cannot be read as a {format_name} file: {error}") from None


def _read_sas_labels(path: Path, metadata: Any) -> dict[str, ValueLabels]:
    """Return the value labels of a SAS file, from a catalog beside it."""
    for catalog in path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"):
        if catalog.is_file():
            formats = pyreadstat.read_sas7bcat(catalog, output_format="dict")[1].value_labels
            return {x: formats[y] for x, y in metadata.variable_to_label.items() if y in formats}
    return {}


def _read_labeled_frames(
    source: str, read: ReadstatReader, metadata: Any, labels: Mapping[str, ValueLabels] | None
) -> Iterator[pl.DataFrame]:
    """Yield batches with value labels applied: `labels`, or else those in `metadata`."""
    labels = labels or metadata.variable_value_labels
    size = get_batch_size(len(metadata.column_names))
    chunk_size = size * _BATCHES_PER_CHUNK
    converters = {}
    if labels:
        # Whether a column is categorical depends on all of its values.
        chunks = _read_chunks(partial(read, usecols=list(labels)), chunk_size)
        distinct = [{x.name: x.drop_nulls().unique().to_list() for x in chunk} for chunk in chunks]
        for name in distinct[0]:
            values = {value for chunk in distinct for value in chunk[name]} - {""}
            converters[name] = _create_converter(source, name, labels[name], values)
    for chunk in _read_chunks(read, chunk_size):
        chunk = chunk.with_columns(convert(chunk[name]) for name, convert in converters.items())
        yield from chunk.iter_slices(size) if chunk.height else [chunk]


def _read_chunks(read: ReadstatReader, chunk_size: int) -> Iterator[pl.DataFrame]:
    """Yield a file in chunks of `chunk_size` rows, with times as durations."""
    for offset in count(0, chunk_size):
        read_chunk = partial(read, row_offset=offset, row_limit=chunk_size)
        chunk: pl.DataFrame = read_chunk()[0]
        # The time formats also hold durations, which would wrap at 24 hours.
        if times := [column.name for column in chunk if column.dtype == pl.Time]:
            raw, metadata = read_chunk(usecols=times, disable_datetime_conversion=True)
            is_stata = metadata.original_variable_types[times[0]].startswith("%")
            microseconds = (pl.all() * (10**3 if is_stata else 10**6)).round().cast(pl.Int64)
            chunk = chunk.with_columns(raw.select(microseconds.cast(pl.Duration("us"))))
        if chunk.height or not offset:
            yield chunk
        if chunk.height < chunk_size:
            return


def _create_converter(
    source: str, name: str, labels: ValueLabels, values: set[Any]
) -> Callable[[pl.Series], pl.Series]:
    """Return a function that applies a column's value labels.

    If some values have no label, the column is a measurement or a scale, and keeps its numbers.
    """
    present = {code: labels[code] for code in sorted(values) if code in labels}
    missing = {code: label for code, label in present.items() if _MISSING_LABEL.fullmatch(label)}
    if len(present) == len(values) > len(missing):
        dtype = pl.Enum(list(dict.fromkeys(present.values())))
        return lambda x: pl.Series(name, [present.get(code) for code in x], dtype)
    if missing:
        warn(
            f"{source}, column {quote_value(name)}: {quote_value(missing)} are read as missing "
            "values."
        )
    return lambda x: pl.Series(name, [None if code in missing else code for code in x], x.dtype)


def read_sheets(source: str, path: Path) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield the name and the cells, as strings, of each visible sheet that is not empty."""
    _validate_sheet_sizes(source, path)
    try:
        workbook = fastexcel.read_excel(path)
        for name in workbook.sheet_names:
            sheet = _load_sheet(workbook, name, "string")
            if sheet.visible == "visible" and not (texts := sheet.to_polars()).is_empty():
                numbers = _load_sheet(workbook, name, "float").to_polars()
                columns = [_restore_durations(workbook, name, *x) for x in enumerate(texts)]
                yield name, pl.DataFrame(list(map(_restore_cells, columns, numbers, strict=True)))
    except fastexcel.FastExcelError as error:
        cause = str(error).splitlines()[0].removeprefix("calamine error: ")
        raise InputError(
            f"{source} cannot be read as a workbook ({cause}). If a spreadsheet opens it, save it "
            "from there as .xlsx or CSV."
        ) from None


def _validate_sheet_sizes(source: str, path: Path) -> None:
    """Raise InputError for a huge, nearly empty sheet.

    fastexcel allocates every cell up to the last, and aborts the process if it cannot.
    """
    with suppress(zipfile.BadZipFile, zlib.error), zipfile.ZipFile(path) as workbook:
        for name in workbook.namelist():
            if not re.fullmatch(r"xl/worksheets/[^/]+\.xml", name):
                continue
            with workbook.open(name) as sheet:
                column, row, value_count = _find_last_cell(sheet)
            if _count_cells_up_to(column, row) > max(
                _MAX_UNCHECKED_CELLS, value_count / _MIN_FILLED_FRACTION
            ):
                raise InputError(
                    f"{source} has a nearly empty sheet that reaches to column {column.decode()} "
                    f"and row {row:,}. Delete its stray cells, or save the table as CSV."
                )


def _find_last_cell(sheet: IO[bytes]) -> tuple[bytes, int, int]:
    """Return the last column and row with a value in a sheet's XML, and the number of values.

    A sheet that states a small size is not scanned, and gives (b"", 0, 0).
    """
    column, row, value_count, text = b"", 0, 0, sheet.read(XML_BLOCK_BYTES)
    # The stated size counts cells that only have a format, so it is only an upper bound.
    dimension = _DIMENSION.search(text)
    if dimension and _count_cells_up_to(dimension[1], int(dimension[2])) <= _MAX_UNCHECKED_CELLS:
        return column, row, value_count
    while text:
        next_block = sheet.read(XML_BLOCK_BYTES)
        complete, _, rest = text.rpartition(b"</c>")
        if cells := _FILLED_CELL.findall(complete):
            column = max({column, *(letters for letters, _ in cells)}, key=lambda x: (len(x), x))
            row, value_count = int(cells[-1][1]), value_count + len(cells)
        text = next_block and rest[-XML_BLOCK_BYTES:] + next_block
    return column, row, value_count


def _count_cells_up_to(column: bytes, row: int) -> int:
    """Return the number of cells from A1 to the cell with these column letters and row number."""
    return row * sum(
        26**position * (letter - ord("A") + 1) for position, letter in enumerate(column[::-1])
    )


def _load_sheet(
    workbook: fastexcel.ExcelReader, name: str, dtype: Literal["string", "float"]
) -> fastexcel.ExcelSheet:
    return workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype)


def _restore_durations(
    workbook: fastexcel.ExcelReader, sheet_name: str, column: int, texts: pl.Series
) -> pl.Series:
    """Replace durations, which fastexcel writes as dates from 1900, with their number of days."""
    early_rows = texts.str.contains(_EARLY_DATE).arg_true()
    if early_rows.is_empty():
        return texts
    load = partial(workbook.load_sheet, sheet_name, header_row=None)
    # A clock format such as hh:mm holds durations too, if the values pass midnight.
    days = texts.gather(early_rows).str.head(10)
    is_wrapped = (days == _DAY_ZERO).any() and (days != _DAY_ZERO).any()
    if (
        not is_wrapped
        and load(skip_rows=early_rows[0], n_rows=1).to_polars().dtypes[column] != pl.Duration
    ):
        return texts
    durations = load(skip_rows=0, dtypes="duration").to_polars().to_series(column)
    return (
        durations.dt.total_days(fractional=True).cast(pl.String).fill_null(texts).alias(texts.name)
    )


def _restore_cells(texts: pl.Series, numbers: pl.Series) -> pl.Series:
    """Return a column's `texts`, corrected with the same cells read as `numbers`.

    fastexcel adds a date to a time of day, and rounds to nine decimals, so 1.5e-12 would be 0.
    """
    texts = texts.str.strip_prefix(f"{_DAY_ZERO} ")
    is_rounded = (texts.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    return numbers.cast(pl.String).zip_with(is_rounded, texts) if is_rounded.any() else texts
