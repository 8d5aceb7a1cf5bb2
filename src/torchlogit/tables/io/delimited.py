"""Read delimited text, such as CSV, a block at a time.

Each block becomes a grid: a data frame of strings whose columns are not yet named. `read_grids`
turns grids, from here or from a workbook, into tables.

Polars parses every block. It is correct only where each quote encloses a field and no record has
extra fields. Such records are called regular, and the others are rewritten in that form first.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain
from pathlib import Path

import numpy as np
import polars as pl

from torchlogit.common.errors import InputError, warn
from torchlogit.tables.cells import find_empty_rows, mask_missing_cells
from torchlogit.tables.dialect import Dialect
from torchlogit.tables.io.files import MAX_ROW_BYTES, read_blocks
from torchlogit.tables.io.headers import (
    Layout,
    Row,
    count_expected_names,
    find_layout,
    starts_with_number,
)
from torchlogit.tables.io.records import (
    NO_SEPARATOR,
    SAMPLE_RECORD_COUNT,
    WHITESPACE,
    Record,
    RecordParser,
    detect_separator,
    parse_separator,
    sample_records,
)
from torchlogit.tables.io.summary_rows import is_footnote
from torchlogit.tables.table import Table, quote_value, validate_column_count

EMPTY_LINE = "\0"
"""The first cell of a line that has only spaces. Polars would skip the line, and misnumber rows."""
# A grid's last column: each row's first value beyond the field count, "" if its extra fields are
# all empty, or null if it has none.
_EXTRA_FIELD = "extra"

BLOCKS_PER_BATCH = 8
"""With `files.BLOCK_SIZE`, it makes a batch of about 16 MB of text."""

_MAX_CHECKED_COLUMNS = 200  # For `_split_merged_rows`, whose pattern grows with the columns.
_MIN_SUSPICIOUS_LINE_BREAKS = 3  # A shorter text often has the separators of a row by chance.
_QUOTED_TEXT = re.compile(r'(?:[^"\\]++|""|\\"?)*+')  # Quoted text that is not yet closed.
_MAX_SAMPLE_BYTES = 2**22
_LINES_PER_SAMPLED_RECORD = 4  # A quoted field may span lines.

_MIN_LEVEL_FRACTION = 0.1  # A value this frequent in the last column is a level, not a note.


def read_delimited(
    source: str, path: Path, expected_names: Sequence[str], dialect: Dialect
) -> tuple[Iterator[pl.DataFrame], Layout, bool]:
    """Return the grids below the header, their layout, and `Table.prefers_decimal_point`."""
    separator = None if dialect.separator is None else parse_separator(dialect.separator)
    blocks = _read_marked_blocks(source, path, dialect.encoding)
    head, text = _read_head(blocks)
    if not re.search(r'[^\0\s,;|"]', text):
        raise InputError(f"{source} is empty.")
    first_line = re.sub(r'"[^"]*"', "", text.partition("\n")[0])
    validate_column_count(source, max(map(first_line.count, ",;\t|")) + 1)
    names = dialect.get_column_names()
    separator = separator or detect_separator(text, expected_names, (names and len(names)) or None)
    records = sample_records(text, separator)
    # By default R quotes its row names.
    may_split_cells = separator in ",;" and 2 * text.count('\n"') < len(records) - 1
    rows = [record.fields for record in records]
    layout = find_layout(source, rows, expected_names, dialect, may_split_cells)
    is_unsplit = separator == NO_SEPARATOR and dialect.header and not names and expected_names
    if is_unsplit and not any(count_expected_names([layout.names], expected_names)):
        raise InputError(
            f"{source} reads as one column, {quote_value(layout.names[0])}. If it has more, name "
            "their separator with separator= (--separator)."
        )
    skipped = text[: records[layout.first_data_row - 1].end] if layout.first_data_row else ""
    body = chain([head[len(skipped.encode()) :]], blocks)
    grids = _BlockParser(source, separator, layout).parse_blocks(body)
    batches = (pl.concat(group) for group in batched(grids, BLOCKS_PER_BATCH, strict=False))
    if separator in (NO_SEPARATOR, WHITESPACE):
        return batches, layout, re.search(r"\d,\d", re.sub(r'"[^"]*"', "", text)) is None
    return batches, layout, separator == ","


def parse_text(source: str, text: str, separator: str, layout: Layout) -> Iterator[pl.DataFrame]:
    """Yield the rows of `text`, which has no header and ends in a newline."""
    blocks = iter([_mark_empty_lines(text.encode())])
    return _BlockParser(source, separator, layout).parse_blocks(blocks)


def _read_marked_blocks(source: str, path: Path, encoding: str | None) -> Iterator[bytes]:
    """Yield blocks that end in a newline, with `EMPTY_LINE` for each line without a field."""
    for block in read_blocks(source, path, encoding):
        if not block.endswith(b"\n"):
            if len(block) - block.rfind(b"\n") > MAX_ROW_BYTES:
                raise InputError(f"{source} has a row longer than {MAX_ROW_BYTES >> 20} MiB.")
            block = block.removesuffix(b"\x1a")  # The end-of-file character of DOS.
            block += b"" if block.endswith(b"\n") else b"\n"
        yield _mark_empty_lines(block)


def _mark_empty_lines(block: bytes) -> bytes:
    """Return `block` with `EMPTY_LINE` in each line that has only spaces."""
    # Few lines end in a space or a newline, and NumPy finds that faster than a pattern does.
    codes = np.frombuffer(block, np.uint8)
    may_have_empty = ((codes[1:] == ord("\n")) & (codes[:-1] <= ord(" "))).any()
    has_empty = may_have_empty and _contains_pattern(block, "\n *\n")
    if has_empty or re.match(rb" *\n", block):
        return re.sub(rb"(?m)^ *\n", f"{EMPTY_LINE}\n".encode(), block)
    return block


def _read_head(blocks: Iterator[bytes]) -> tuple[bytes, str]:
    """Return the first blocks, and their first lines as the sample for detection."""
    line_count = SAMPLE_RECORD_COUNT * _LINES_PER_SAMPLED_RECORD
    head, end, lines = b"", 0, 0
    while end < _MAX_SAMPLE_BYTES and (lines < line_count or head.count(b'"', 0, end) % 2):
        if end == len(head):
            if (block := next(blocks, None)) is None:
                break
            head += block
        end, lines = head.index(b"\n", end) + 1, lines + 1
        if lines > 2 * line_count:  # The quote is never closed.
            break
    return head, head[:end].decode()


def _contains_pattern(block: bytes, pattern: str) -> bool:
    """Return whether `pattern` occurs in `block`. Polars searches far faster than `re`."""
    return bool(pl.Series([block]).cast(pl.String).str.contains(pattern).item())


class _BlockParser:
    """Parses consecutive blocks of the rows below a header."""

    def __init__(self, source: str, separator: str, layout: Layout) -> None:
        self._source, self._separator, self._field_count = source, separator, layout.field_count
        self._records = RecordParser(separator, layout.field_count)
        self._next_row = layout.first_data_row + 1
        self._escaped = escaped = rf"\x{ord(separator):02x}"
        field, extra_count = self._records.get_field_pattern(), layout.field_count - 1
        self._regular_block = rf"\A(?:{field}[{escaped}\n])*\z"
        record = rf"(?:{field}{escaped}){{0,{extra_count}}}+{field}"
        if separator == WHITESPACE:  # A missing field could be any of them.
            record = rf"\0|(?:(?![ \n]){field} ){{{extra_count}}}(?![ \n]){field}"
        self._regular_records = re.compile(rf"(?:(?:{record})\n)*+")

    def parse_blocks(self, blocks: Iterator[bytes]) -> Iterator[pl.DataFrame]:
        """Yield a grid for each block."""
        remainder = b""
        for block in chain(blocks, [None]):
            if block is None and not remainder:
                return
            data, remainder = remainder + (block or b""), b""
            if (grid := self._parse_regular_block(data)) is None:
                text, rest = self._rewrite_records(data.decode(), is_last=block is None)
                grid, remainder = self._parse_csv(text.encode(), has_extra=True), rest.encode()
            if b'"' in data and data.count(b"\n") > grid.height:
                grid = self._split_merged_rows(grid)
            self._next_row += grid.height
            yield grid

    def _parse_csv(
        self, data: bytes, has_extra: bool, quote_char: str | None = '"'
    ) -> pl.DataFrame:
        """Parse regular records. With `has_extra`, they may have a field for `_EXTRA_FIELD`."""
        names = [f"column{index}" for index in range(self._field_count)] + [
            _EXTRA_FIELD
        ] * has_extra
        data = f"{self._separator.join(names)}\n".encode() + data
        grid = pl.read_csv(
            data, separator=self._separator, quote_char=quote_char, infer_schema=False
        )
        if has_extra:
            return grid
        return grid.hstack(
            [pl.Series(_EXTRA_FIELD, [None], pl.String).new_from_index(0, grid.height)]
        )

    def _parse_regular_block(self, block: bytes) -> pl.DataFrame | None:
        """Return the grid of `block`, or None if a record needs rewriting."""
        quote_char: str | None = '"'
        if b'"' in block and not _contains_pattern(block, self._regular_block):
            if _contains_pattern(block, rf'(?m)(?:^|{self._escaped})[ \t]*"'):
                return None
            quote_char = None  # No field starts with a quote, so all are literal.
        if self._separator == WHITESPACE and _contains_pattern(block, r"(?m)^ | $|  |\t"):
            if b'"' in block:
                return None
            lines = pl.Series([block]).cast(pl.String).str.replace_all(r"[ \t]+", " ")
            block = lines.str.replace_all(r"(?m)^ | $", "").cast(pl.Binary).item()
        try:
            grid = self._parse_csv(block, has_extra=False, quote_char=quote_char)
        except pl.exceptions.PolarsError:
            return None
        if self._separator == WHITESPACE:
            is_short = grid[:, -2].is_null() & grid[:, 0].ne_missing(EMPTY_LINE)
            return None if is_short.any() else grid
        return grid

    def _rewrite_records(self, text: str, is_last: bool) -> tuple[str, str]:
        """Return the records in regular form, and any incomplete record for the next block."""
        segments, start = list[str](), 0
        while (regular := self._regular_records.match(text, start)) and regular.end() < len(text):
            segments.append(regular[0])
            start = regular.end()
            record = self._records.parse_record(text, start)
            may_continue = record.has_unclosed_quote and len(text) - start < MAX_ROW_BYTES
            if may_continue and not is_last and _QUOTED_TEXT.fullmatch(text, record.end):
                return "".join(segments), text[start:]
            segments.append(self._format_record(record, text[start : record.end - 1], segments))
            start = record.end
        return "".join(segments) + text[start:], ""

    def _format_record(self, record: Record, line: str, preceding: list[str]) -> str:
        """Return `record` with every field quoted. `preceding` locates it in an error message."""
        fields, count, problem = record.fields, self._field_count, None
        is_spaced = self._separator == WHITESPACE
        if len(fields) != count and (not line.strip() or is_footnote(line)):
            fields = [line]
        elif record.has_unclosed_quote and not self._records.allows_unclosed_quotes:
            problem = 'a cell starts with a quote (") and does not end with one.'
        elif is_spaced and len(fields) < count:
            problem = (
                f"spaces separate only {len(fields)} of {count} values. Write NA for a missing one."
            )
        if problem:
            row = self._next_row + self._parse_csv("".join(preceding).encode(), True).height
            raise InputError(f"{self._source}, row {row}: {problem}")
        quoted = [quote_field(field) if field else "" for field in fields[:count]]
        if len(fields) > count:
            quoted.append(quote_field(next(filter(str.strip, fields[count:]), "")))
        return self._separator.join(quoted) + "\n"

    def _split_merged_rows(self, grid: pl.DataFrame) -> pl.DataFrame:
        """Restore the rows that two stray quotes have merged into one cell."""
        count, field = self._field_count, rf"[^{self._escaped}\n]*"
        candidates, multiline_count = dict[int, int](), 0
        for column in range(count if 1 < count <= _MAX_CHECKED_COLUMNS else 0):
            cells = grid.to_series(column)
            if not (is_multiline := cells.str.contains("\n", literal=True)).any():
                continue
            multiline_count += int(is_multiline.sum())
            first, middle, last = (
                rf"{field}(?:{self._escaped}{field}){{{separator_count}}}"
                for separator_count in (count - 1 - column, count - 1, column)
            )
            is_merged = cells.str.contains(rf"\A{first}\n(?:{middle}\n)*{last}\z")
            candidates |= dict.fromkeys(is_merged.arg_true(), column)
        segments, start = list[pl.DataFrame](), 0
        for index, column in sorted(candidates.items()):
            rows = _split_row(grid.row(index)[:count], column, self._separator)
            if not _resemble_rows(rows, column, grid):
                continue
            location = f"{self._source}, row {self._next_row + index}"
            # Where other cells span lines too, the quotes are probably intentional.
            if multiline_count == len(candidates):
                if not segments:
                    warn(f'{location}: a stray quote (") is read as an ordinary character.')
                restored = [[cell or None for cell in (*row, "")] for row in rows]
                segments += [grid[start:index], pl.DataFrame(restored, grid.schema, orient="row")]
                start = index + 1
            elif len(rows) > _MIN_SUSPICIOUS_LINE_BREAKS:
                warn(
                    f"{location}: one quoted cell holds {len(rows)} lines that look like rows. If "
                    'they are, remove the quote (") that opens it.'
                )
                break
        return pl.concat([*segments, grid[start:]])


def _split_row(row: Sequence[str | None], column: int, separator: str) -> list[list[str]]:
    """Return the rows that result if the quotes around cell `column` are ordinary characters."""
    rows = [line.split(separator) for line in f'"{row[column]}"'.split("\n")]
    rows[0][:0] = (cell or "" for cell in row[:column])
    rows[-1] += (cell or "" for cell in row[column + 1 :])
    return rows


def _resemble_rows(rows: Sequence[Sequence[str]], column: int, grid: pl.DataFrame) -> bool:
    """Return whether most cells split from cell `column` resemble their new columns in `grid`."""
    are_suitable = []
    for index in set(range(len(rows[0]))) - {column}:
        values = set(grid.to_series(index).head(SAMPLE_RECORD_COUNT).drop_nulls())
        # With two columns, one number after a line break is too little evidence.
        takes_numbers = len(rows[0]) > 2 and all(map(starts_with_number, values))
        cells = (row[index] for row in (rows[1:] if index < column else rows[:-1]))
        are_suitable += [
            x in values or (takes_numbers and starts_with_number(x)) for x in cells if x
        ]
    return 2 * sum(are_suitable) > len(are_suitable)


def quote_field(field: str) -> str:
    """Return `field` in quotes, as RFC 4180 specifies."""
    return '"' + field.replace('"', '""') + '"'


def read_grids(
    source: str, grids: Iterable[pl.DataFrame], layout: Layout, prefers_decimal_point: bool
) -> Iterator[Table]:
    """Yield a table for each of the consecutive grids. Rows are numbered as in a spreadsheet."""
    width, start, has_warned = len(layout.names), layout.first_data_row + 1, False
    for grid in grids:
        row_numbers = pl.int_range(start, start := start + grid.height, eager=True)
        cells = grid[:, :width].rename(dict(zip(grid.columns, layout.names, strict=False)))
        table = Table(
            source, cells, row_numbers, prefers_decimal_point, index_names=layout.index_names
        )
        for column in grid[:, width:]:
            if column.name == _EXTRA_FIELD:
                _validate_extra_fields(table, column)
            elif (notes := mask_missing_cells(column)).count():
                _validate_notes(table, notes)
                if not has_warned:
                    first, has_warned = notes.is_not_null().arg_true()[0], True
                    warn(
                        f"{source}, row {row_numbers[first]}: {quote_value(notes[first])} is in an "
                        f"unnamed column after the header's {width}. Such columns are ignored; "
                        "give one a name to use it."
                    )
        # With one column, an empty line is a missing value, and a cell may equal the name.
        if width > 1:
            table = table.filter(cells[:, 0].ne_missing(EMPTY_LINE))
            table = (
                _remove_repeated_headers(table, layout.header[:width]) if layout.header else table
            )
        yield table


def _validate_extra_fields(table: Table, extra: pl.Series) -> None:
    """Raise InputError if `extra`, the `_EXTRA_FIELD` column, suggests shifted values."""
    if extra.null_count() == len(extra):
        return
    if (is_filled := (extra != "").fill_null(False)).any():
        raise _create_shift_error(table, extra, is_filled)
    # An empty extra field is a harmless trailing separator, unless other rows have an empty last
    # cell: then it may be that cell, shifted right by an unquoted separator.
    is_filled = ~find_empty_rows(table.cells)
    is_ambiguous = extra.is_not_null() & is_filled
    if (
        is_ambiguous.any()
        and (extra.is_null() & is_filled & find_empty_rows(table.cells[:, -1:])).any()
    ):
        raise InputError(
            f"{table.source}, row {table.row_numbers[is_ambiguous.arg_true()[0]]} has more fields "
            "than the other rows, so its values may be in the wrong columns. Put quotes around a "
            "cell that holds the separator, or remove the extra separator."
        )


def _validate_notes(table: Table, notes: pl.Series) -> None:
    """Raise InputError if `notes`, an unnamed column, has a value shifted from the last one."""
    last = mask_missing_cells(table.cells[:, -1])
    counts = last.filter(notes.is_null()).drop_nulls().rename("value").value_counts()
    levels = counts.filter(pl.col("count") >= _MIN_LEVEL_FRACTION * pl.sum("count"))["value"]
    is_shifted = notes.is_in(levels.implode()) & ~last.is_in(counts["value"].implode())
    if (is_shifted := is_shifted.fill_null(False)).any():
        raise _create_shift_error(table, notes, is_shifted)


def _create_shift_error(table: Table, extra: pl.Series, is_shifted: pl.Series) -> InputError:
    first = is_shifted.arg_true()[0]
    return InputError(
        f"{table.source}, row {table.row_numbers[first]}: {quote_value(extra[first])} lies beyond "
        f"the header's {table.cells.width} columns. Put quotes around a cell that holds the "
        "separator, or name the extra column."
    )


def _remove_repeated_headers(table: Table, header: Row) -> Table:
    """Remove the headers that concatenated files repeat, each with any byte-order mark."""
    is_header = table.cells[:, -1].eq_missing(header[-1] or None)
    for column, name in zip(table.cells, header, strict=True):
        if not is_header.any():
            return table
        is_header &= (
            column.str.strip_prefix("\N{BYTE ORDER MARK}")
            .replace("", None)
            .eq_missing(name or None)
        )
    return table.filter(~is_header)
