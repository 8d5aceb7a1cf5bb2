"""Read the text formats other than delimited text: JSON, ARFF and LIBSVM."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
lazy import duckdb

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.common.resources import create_temporary_path
from torchlogit.tables.io.delimited import parse_text, quote_field, read_grids
from torchlogit.tables.io.files import read_blocks
from torchlogit.tables.io.frames import create_tables, get_batch_size
from torchlogit.tables.io.headers import Layout
from torchlogit.tables.table import Table, validate_column_count, validate_column_names

# DuckDB would otherwise download extensions.
_DUCKDB_SETTINGS = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_MAX_CAUSE_LENGTH = 300

# Any other type is read as text: DuckDB would guess at the order of a date's fields, and round
# very long integers.
_NATIVE_JSON_TYPES = {"boolean", "bigint", "double"}
# Every record is sampled, since a key may first appear in the last one.
_JSON_DETECTION_OPTIONS = {
    "sample_size": -1,
    "map_inference_threshold": -1,
    "field_appearance_threshold": 0,
}

_ARFF_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_ARFF_ATTRIBUTE = re.compile(rf"(?im)^[ \t]*@attribute\s+({_ARFF_QUOTED}|[^\s{{]+)")
_ARFF_QUOTED_FIELD = re.compile(rf"(?m)(?:^|(?<=,))[ \t]*({_ARFF_QUOTED})[ \t]*(?=,|$)")

_LIBSVM_LINE = re.compile(rb"\s*[-+]?[\d.,]+(?:\s+qid:\d+)?(?:\s+\d+:[-+.\w]+)*\s*(?:#.*)?")
_LIBSVM_FEATURE_NAME = re.compile(r"x(0|[1-9]\d{0,3})")
_LIBSVM_SAMPLE_LINES = 20
# A line without its comment and its query ID, and with single spaces. Numbers are checked later.
_LIBSVM_RECORD = r"^[^ :]+(?: [0-9]+:[^ :]+)*$"


@contextmanager
def connect_duckdb(source: str, format_name: str) -> Iterator[duckdb.DuckDBPyConnection]:
    """Yield a DuckDB connection for reading `source`. DuckDB's errors become InputError."""
    # Without a temp_directory, DuckDB spills no rows to files that a killed process would leave.
    with duckdb.connect(config={**_DUCKDB_SETTINGS, "temp_directory": ""}) as database:
        try:
            yield database
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # DuckDB's message for Ctrl-C.
                raise KeyboardInterrupt from None
            raise
        except (duckdb.Error, pl.exceptions.PolarsError) as error:
            # The rest of the message is about DuckDB's options, which the user cannot set.
            cause = re.split(r"\n|\. Try ", str(error).split(" Error: ")[-1])[0]
            cause = re.sub(r' in file "[^"]*",?', "", cause)[:_MAX_CAUSE_LENGTH]
            # DuckDB numbers the record after the malformed one.
            location = r"at byte \d+ in (?:line|record/value) (\d+)"
            cause = re.sub(location, lambda match: f"in record {int(match[1]) - 1}", cause).strip()
            raise InputError(f"{source} cannot be read as {format_name}: {cause}") from None


def is_json(start: bytes) -> bool:
    """Return whether a file that starts with these bytes holds JSON objects."""
    return re.match(rb'(?:\xef\xbb\xbf)?[\s\[]*\{\s*"[^"\n]*"\s*:', start) is not None


def read_json(source: str, path: Path, encoding: str | None) -> Iterator[Table]:
    """Read JSON Lines, or a JSON array of objects, with a column for each key.

    The key of a nested object becomes the column `outer.inner`. Records are numbered from 1.
    """
    with connect_duckdb(source, "JSON") as database, create_temporary_path() as copy:
        with copy.open("wb") as file:
            file.writelines(read_blocks(source, path, encoding))  # DuckDB reads only UTF-8.
        pattern = glob.escape(str(copy))
        options = ", ".join(f"{name} = {value}" for name, value in _JSON_DETECTION_OPTIONS.items())
        query = f"FROM read_json(?, records = false, hive_partitioning = false, {options})"
        [record_type] = database.sql(query, params=[pattern]).limit(0).types
        if record_type.id != "struct":
            raise InputError(
                f"{source} must hold a JSON object on each line, or one array of objects. "
                "Its keys must be nonempty, and differ by more than letter case."
            )
        paths = list(_list_paths(record_type))
        names = [".".join(keys) for keys in paths]
        validate_column_count(source, len(names))
        validate_column_names(source, names)
        fields = ", ".join(
            f"record.{'.'.join(map(_quote_key, keys))} AS column{number}"
            for number, keys in enumerate(paths)
        )
        record = "{record: '" + _format_type(record_type).replace("'", "''") + "'}"
        location = "'" + pattern.replace("'", "''") + "'"
        rows = database.sql(
            f"SELECT {fields} FROM read_json({location}, records = false, format = 'auto', "
            f"hive_partitioning = false, columns = {record})"
        )
        batches = pl.scan_arrow_c_stream(rows).collect_batches(
            chunk_size=get_batch_size(len(names))
        )
        renamed = (x.rename(dict(zip(x.columns, names, strict=True))) for x in batches)
        yield from create_tables(source, renamed, first_row=1)


def _list_paths(dtype: Any) -> Iterator[tuple[str, ...]]:
    """Yield the key path of each leaf in a nested DuckDB struct type."""
    if dtype.id != "struct":
        yield ()
        return
    for key, child in dtype.children:
        yield from ((key, *keys) for keys in _list_paths(child))


def _format_type(dtype: Any) -> str:
    """Return the DuckDB type in which to read a detected `dtype`."""
    if dtype.id != "struct":
        return dtype.id if dtype.id in _NATIVE_JSON_TYPES else "varchar"
    return f"struct({', '.join(f'{_quote_key(x)} {_format_type(y)}' for x, y in dtype.children)})"


def _quote_key(key: str) -> str:
    return '"' + key.replace('"', '""') + '"'


def read_arff(source: str, path: Path, encoding: str | None) -> Iterator[Table]:
    """Read Weka's ARFF format as comma-separated text. Rows are numbered by line, from 1.

    SciPy's reader rejects string attributes, and the stray spaces and commas of published files.
    """
    text = b"".join(read_blocks(source, path, encoding)).decode() + "\n"
    text = re.sub(r"(?m)^[ \t]*%.*", "", text)
    header, *body = re.split(r"(?im)^[ \t]*@data\b.*\n", text, maxsplit=1)
    names = [_unquote(name) for name in _ARFF_ATTRIBUTE.findall(header)]
    if not (names and body) or re.search(r"(?m)^[ \t]*\{", body[0]):
        raise InputError(
            f"{source} cannot be read as ARFF: it needs @attribute and @data lines, and dense rows."
        )
    validate_column_count(source, len(names))
    validate_column_names(source, names)
    layout = Layout(header.count("\n") + 1, len(names), names, header=None)
    rows = _ARFF_QUOTED_FIELD.sub(lambda match: quote_field(_unquote(match[1])), body[0])
    grids = parse_text(source, rows.rstrip() + "\n", ",", layout)
    return read_grids(source, grids, layout, prefers_decimal_point=True)


def _unquote(text: str) -> str:
    """Return an ARFF value without its quotes and escapes."""
    if text[0] not in "'\"":
        return text
    return re.sub(r"\\(.)", lambda match: " " if match[1] in "nrt" else match[1], text[1:-1])


def is_libsvm(start: bytes) -> bool:
    """Return whether a file that starts with these bytes has the LIBSVM format."""
    lines = [
        x for x in start.splitlines()[:_LIBSVM_SAMPLE_LINES] if x.strip()[:1] not in (b"", b"#")
    ]
    complete = lines[:-1] or [line.rpartition(b" ")[0] for line in lines]
    return any(b":" in line for line in lines) and all(map(_LIBSVM_LINE.fullmatch, complete))


class _SparseRows(NamedTuple):
    """A label for each row, and the features in COO format. `indices` are column indices."""

    labels: Array
    rows: Array
    indices: Array
    values: Array


def read_libsvm(source: str, path: Path, expected_names: Sequence[str]) -> Iterator[Table]:
    """Read lines of a label and `index:value` pairs, as the columns `label`, `x1`, `x2` and so on.

    An omitted value is 0. Rows are numbered from 1.
    """
    blocks, line_number, row_count = [], 1, 0
    for data in read_blocks(source, path, "latin-1"):  # Only comments can be other than ASCII.
        lines = pl.Series([data]).cast(pl.String).str.split("\n").item()
        blocks.append(_parse_libsvm_lines(source, lines, line_number, row_count))
        line_number, row_count = line_number + len(lines) - 1, row_count + len(blocks[-1].labels)
    labels, rows, indices, values = map(np.concatenate, zip(*blocks, strict=True))
    del blocks

    # A feature that is 0 throughout a file does not appear in it.
    matches = filter(None, map(_LIBSVM_FEATURE_NAME.fullmatch, expected_names))
    expected_indices = [int(match[1]) for match in matches]
    stop = max([int(indices.max(initial=0)), *expected_indices]) + 1
    start = 0 if 0 in expected_indices or (indices == 0).any() else 1
    validate_column_count(source, stop - start + 1)
    names, batch_size = [f"x{index}" for index in range(start, stop)], get_batch_size(stop)
    label_column = pl.Series("label", labels)
    if ((labels == labels.round()) & (abs(labels) < 2**63)).all():
        label_column = label_column.cast(pl.Int64)

    def build_frame(first_row: int) -> pl.DataFrame:
        batch_labels = label_column.slice(first_row, batch_size)
        entries = slice(*rows.searchsorted([first_row, first_row + batch_size]))
        columns = np.zeros((len(names), len(batch_labels)))
        columns[indices[entries] - start, rows[entries] - first_row] = values[entries]
        return pl.DataFrame({"label": batch_labels} | dict(zip(names, columns, strict=True)))

    yield from create_tables(source, map(build_frame, range(0, row_count, batch_size)), first_row=1)


def _parse_libsvm_lines(
    source: str, lines: pl.Series, first_line_number: int, first_row: int
) -> _SparseRows:
    """Parse consecutive lines. Comments, empty lines and query IDs are skipped."""
    lines = lines.str.replace(r"#.*", "").str.replace_all(r"\s{2,}|[\t\v\f]", " ").str.strip_chars()
    line_numbers = (lines != "").arg_true()
    records = lines.gather(line_numbers).str.replace(r"^(\S+) qid:\S*", "$1")

    def validate_rows(invalid_rows: Array, problem: str) -> None:
        if len(invalid_rows):
            line_number = first_line_number + line_numbers[int(invalid_rows[0])]
            raise InputError(
                f"{source} cannot be read in the LIBSVM format: line {line_number} {problem}."
            )

    is_malformed = ~records.str.contains(_LIBSVM_RECORD).to_numpy()
    validate_rows(np.flatnonzero(is_malformed), "is not a label followed by index:value pairs")
    fields = records.str.replace_all(":", " ", literal=True).str.split(" ")
    field_counts = fields.list.len().to_numpy().astype(np.int64)
    parsed = fields.explode(empty_as_null=False).cast(pl.Float64, strict=False)
    rows = np.arange(len(records)).repeat(field_counts)
    validate_rows(rows[parsed.is_null().to_numpy()], "has a label or a value that is not a number")

    numbers, is_label = parsed.to_numpy(), np.diff(rows, prepend=-1) > 0
    rows, (indices, values) = rows[~is_label][::2], numbers[~is_label].reshape(-1, 2).T
    validate_rows(rows[indices >= 2**31], "has an index that is too large")
    is_unsorted = (np.diff(indices) <= 0) & (np.diff(rows) == 0)
    validate_rows(rows[1:][is_unsorted], "has indices that are not sorted and unique")
    return _SparseRows(numbers[is_label], rows + first_row, indices.astype(np.int32), values.copy())
