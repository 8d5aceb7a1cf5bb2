"""Handle the bytes of a file: its suffix, its compression and its encoding. Also write CSV."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, BinaryIO, NamedTuple
lazy import lzma
lazy import zipfile
lazy import zlib
lazy from compression import zstd

import polars as pl
lazy import chardet

from torchlogit.common.errors import InputError
from torchlogit.tables.cells import to_string
from torchlogit.tables.table import quote_value

PARQUET_SUFFIXES = {".parquet", ".pq"}
WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
STATISTICAL_SUFFIXES = {".dta", ".sav", ".zsav", ".por", ".sas7bdat", ".xpt"}
ARCHIVE_SUFFIXES = {".bz2", ".gz", ".xz", ".zip", ".zst"}
NON_DELIMITED_SUFFIXES = (
    PARQUET_SUFFIXES | WORKBOOK_SUFFIXES | JSON_SUFFIXES | STATISTICAL_SUFFIXES | {".arff"}
)
TABLE_SUFFIXES = (
    PARQUET_SUFFIXES | STATISTICAL_SUFFIXES | {".csv", ".tsv", ".jsonl", ".ndjson", ".arff"}
)
"""The suffixes that mark a file as a table among other files."""

AMBIGUOUS_SUFFIXES = {".json", ".txt", ".data", ".dat", ".tab", ".libsvm", ".svm"}
"""The suffixes of files that may be tables, or may be notes or metadata beside a table."""
_DOCUMENTATION = re.compile(r"(?i)read.?me|licen[cs]e|codebook|citation|description")

# These limits reject decompression bombs. Tables seldom compress by more than 50 to 1.
MAX_EXPANSION_RATIO = 200
MAX_UNCHECKED_BYTES = 2**30

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d1AY&SY",
    "lzma": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "zip": rb"PK\x03\x04",
}
_COPY_BYTES = 2**22
_TAR_SIGNATURE_OFFSET = 257

BLOCK_SIZE = 2**21
"""The characters of text that are decoded and parsed at a time."""
MAX_ROW_BYTES = 2**22
"""The maximum row length. It bounds the memory for a file without line ends."""
ENCODING_SAMPLE_BYTES = 2**17

# If it may choose among all code pages, chardet misdetects one file in twenty.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]

# A cell that a spreadsheet would evaluate, which allows CSV injection, unless it is a number.
_FORMULA = r"^[\s\x00]*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}][\s\S]|^[\t\r]"
_SIGNED_NUMBER = r"^ *[+-][\d.,]+([eE][+-]?\d+|%)? *$"
# A spreadsheet may split on a semicolon or a tab, and begin a cell there.
_FORMULA_AFTER_SEPARATOR = r"([;\t][ \x22]*)([=+\-@]\S*[(|!]|=)"


def get_data_suffix(name: str) -> str:
    """Return the suffix in lower case, before that of any compression: ".csv" for "a.csv.gz"."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if path.suffix in ARCHIVE_SUFFIXES else path.suffix


def is_possible_table(name: str) -> bool:
    """Return whether a file counts as a table if no file beside it has a table's suffix."""
    is_documentation = _DOCUMENTATION.search(PurePath(name).name) is not None
    return get_data_suffix(name) in AMBIGUOUS_SUFFIXES and not is_documentation


def is_delta_table(path: Path) -> bool:
    return (path / "_delta_log").is_dir()


class DecompressedFile(NamedTuple):
    stream: IO[bytes]
    suffix: str
    """The suffix of the data inside, such as ".csv"."""
    compressed_file: IO[bytes]


def detect_compression(source: str, path: Path) -> str | None:
    """Return the name of the compression. The content decides, since a pipe has no suffix."""
    if Path(source).suffix.lower() in WORKBOOK_SUFFIXES:  # Most are zip archives.
        return None
    with path.open("rb") as file:
        start = file.read(16)
    return next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, start)), None)


@contextmanager
def open_compressed(source: str, path: Path, compression: str) -> Iterator[DecompressedFile]:
    """Yield the decompressed data as a stream. Errors while it is read become InputError."""
    with path.open("rb") as file:
        try:
            if compression == "zip":
                with zipfile.ZipFile(file) as archive:
                    if "xl/workbook.xml" in archive.namelist():  # A workbook under another name.
                        with path.open("rb") as workbook:
                            yield DecompressedFile(workbook, ".xlsx", workbook)
                        return
                    name = _select_member(source, archive.namelist())
                    with archive.open(name) as stream:
                        yield DecompressedFile(stream, get_data_suffix(name), file)
            else:
                with import_module(f"compression.{compression}").open(file) as stream:
                    yield DecompressedFile(stream, get_data_suffix(source), file)
        except (
            EOFError,
            OSError,
            RuntimeError,  # An encrypted member, or an unsupported method.
            lzma.LZMAError,
            zipfile.BadZipFile,
            zlib.error,
            zstd.ZstdError,
        ) as error:
            cause = "it is encrypted" if "encrypted" in str(error) else str(error).rstrip(".")
            raise InputError(f"{source} cannot be decompressed: {cause}.") from None


def decompress(source: str, path: Path, compression: str, output: Path) -> str:
    """Write the decompressed data to `output`, and return its suffix."""
    max_bytes = max(MAX_UNCHECKED_BYTES, MAX_EXPANSION_RATIO * path.stat().st_size)
    with (
        open_compressed(source, path, compression) as (stream, suffix, _),
        output.open("wb") as file,
    ):
        while chunk := stream.read(_COPY_BYTES):
            if not file.tell() and chunk.startswith(b"ustar", _TAR_SIGNATURE_OFFSET):
                raise InputError(f"{source} is a tar archive. Extract it first.")
            if file.tell() + len(chunk) > max_bytes:
                raise InputError(
                    f"{source} expands to more than {max_bytes:,} bytes, the limit for a "
                    "compressed file of its size. If you trust it, decompress it first."
                )
            file.write(chunk)
    return suffix


def _select_member(source: str, names: list[str]) -> str:
    """Return the name of the only table among the members of a zip archive."""
    visible = [
        name
        for name in names
        if not name.endswith("/")
        and not any(part.startswith((".", "__MACOSX")) for part in PurePosixPath(name).parts)
    ]
    tables = [
        name for name in visible if get_data_suffix(name) in TABLE_SUFFIXES | WORKBOOK_SUFFIXES
    ]
    tables = tables or list(filter(is_possible_table, visible)) or visible
    # Unlike a directory's shards, an archive's tables are often a training set and a test set.
    if len(tables) != 1 or PurePosixPath(tables[0]).suffix.lower() in ARCHIVE_SUFFIXES:
        raise InputError(
            f"{source} must hold one uncompressed table, but it holds {quote_value(tables)}. "
            "Extract it, and pass one file, or a directory of the files that make up the table."
        )
    return tables[0]


def _detect_encoding(source: str, path: Path) -> str:
    """Return the encoding of a text file.

    ASCII fits nearly every encoding, so the detector gets the first sample that is not ASCII.
    """
    with path.open("rb") as file:
        first = sample = file.read(ENCODING_SAMPLE_BYTES)
        while sample and sample.isascii():
            sample = file.read(ENCODING_SAMPLE_BYTES)
        if not sample and b"\0" not in first:
            return "utf-8"
        # chardet accepts a truncated last character. At the end of the file that is invalid, so
        # newlines are appended to expose it.
        evidence = (
            sample + (file.read(ENCODING_SAMPLE_BYTES // 16 * 2) or b"\n\n") if sample else first
        )
    if (encoding := chardet.detect(evidence, include_encodings=_ENCODINGS)["encoding"]) is None:
        raise _create_encoding_error(source, "UTF-8, UTF-16 or Windows-1252")
    return encoding


def read_blocks(source: str, path: Path, encoding: str | None) -> Iterator[bytes]:
    """Yield a text file as UTF-8 blocks of whole lines, with "\\n" for every kind of line end.

    A block that would end between two quotes is extended, by up to `MAX_ROW_BYTES`.
    """
    encoding = encoding or _detect_encoding(source, path)
    try:
        with path.open(encoding=encoding) as file:
            start = file.read(1).removeprefix("\N{BYTE ORDER MARK}")
            while block := (start + file.read(BLOCK_SIZE) + file.readline(MAX_ROW_BYTES)).encode():
                lines, size, start = [block], 0, ""
                is_in_quotes = b'"' in block and block.count(b'"') % 2
                while (
                    is_in_quotes and size < MAX_ROW_BYTES and (line := file.readline(MAX_ROW_BYTES))
                ):
                    lines.append(line.encode())
                    is_in_quotes, size = line.count('"') % 2 == 0, size + len(line)
                yield b"".join(lines)
    except UnicodeError:
        raise _create_encoding_error(source, encoding) from None
    except LookupError:
        raise InputError(f"{encoding!r} is not an encoding. Try one such as cp1250.") from None


def _create_encoding_error(source: str, encodings: str) -> InputError:
    return InputError(
        f"{source} is not text in {encodings}. Name its encoding with encoding= (--encoding), or "
        "save it as CSV in UTF-8."
    )


def get_output_separator(path: Path) -> str:
    """Return the separator for an output file. Raise InputError if its suffix is not for text."""
    if path.suffix.lower() in NON_DELIMITED_SUFFIXES | ARCHIVE_SUFFIXES | {".safetensors"}:
        raise InputError(f"{path} would hold CSV. End its name in .csv, or in .tsv for tabs.")
    return "\t" if path.suffix.lower() == ".tsv" else ","


def write_csv(batches: Iterable[pl.DataFrame], file: BinaryIO, separator: str = ",") -> int:
    """Write `batches` as CSV with spreadsheet formulas escaped, and return the row count."""
    row_count = 0
    for index, batch in enumerate(batches):
        if index == 0:
            header = _escape_formulas(pl.Series(batch.columns)).to_frame().transpose()
            file.write(header.write_csv(include_header=False, separator=separator).encode())
        escaped = pl.DataFrame(
            [c if c.dtype.is_numeric() else _escape_formulas(to_string(c)) for c in batch]
        )
        # Polars would turn the error of a closed pipe into one that callers do not recognize.
        file.write(escaped.write_csv(include_header=False, separator=separator).encode())
        row_count += batch.height
    return row_count


def _escape_formulas(cells: pl.Series) -> pl.Series:
    """Return `cells` with an apostrophe, which marks text, before anything like a formula."""
    if not cells.str.contains_any([*"=+-@\t\r", *"\uff1d\uff0b\uff0d\uff20"]).any():
        return cells
    is_formula = cells.str.contains(_FORMULA) & ~cells.str.contains(_SIGNED_NUMBER)
    cells = cells.str.replace_all(_FORMULA_AFTER_SEPARATOR, "${1}'${2}")
    return ("'" + cells).zip_with(is_formula.fill_null(False), cells).alias(cells.name)
