"""Find the header among the first rows of a text file or a sheet, and name the columns."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise

from torchlogit.common.errors import InputError, warn
from torchlogit.tables.cells import casefold_list, clear_placeholders, normalize_list
from torchlogit.tables.dialect import Dialect
from torchlogit.tables.table import quote_value, validate_column_count, validate_column_names

HEADER_SEARCH_ROWS = 100
"""The number of leading rows searched for the header, which titles and notes may precede."""

type Row = Sequence[str | None]

_NUMBER_START = re.compile(r"[-+(<>\N{MINUS SIGN}$€£¥ ]*[.,]?\d")
_DECIMAL = re.compile(r"-?\d*\.\d+")
_COMMENT = re.compile(r"\s*(?:#(?!N/A|[A-Z/0]+[!?])|%|\||//)")
_ROW_LABEL_NAME = re.compile(r"|Unnamed: 0|__index_level_0__")
_ID_NAME = re.compile(r"(?i)(?:(?:.*[\W_])?id|(?-i:.*[a-z]I[Dd])|index|row|n[or]\.?|#)\s*")
_MIN_MAJORITY_FRACTION = 0.8  # Leaves a margin for typos, totals and gaps.
_MIN_SENTENCE_WORDS = 5  # A cell this long is data, not a column name.
_MAX_LEVEL_FRACTION = 1 / 3  # Up to this fraction of distinct values, a column is a category.
_MAX_HEADER_REPEAT_FRACTION = 0.25  # A row equal to more of the rows below it is data.
MAX_CLASSIFIED_COLUMNS = 100  # Enough to classify a row, and cheap in a wide table.


@dataclass(frozen=True)
class Layout:
    """The position and the column names of a table among the rows of a file."""

    first_data_row: int
    """The index of the first row below the header."""
    field_count: int
    """The number of fields in a row. Those beyond `names` are not part of the table."""
    names: list[str]
    header: Row | None
    """The header's cells as written, by which a repeated header is recognized."""
    index_names: tuple[str, ...] = ()
    """The name of the first column, if it labels the rows."""


def starts_with_number(cell: str) -> bool:
    """Return whether `cell` starts as a number or a numeric date does."""
    return _NUMBER_START.match(cell) is not None


def _is_numeric_column(values: Sequence[str]) -> bool:
    """Return whether the non-missing `values` are mostly numbers or dates."""
    return bool(values) and sum(map(starts_with_number, values)) >= _MIN_MAJORITY_FRACTION * len(
        values
    )


def normalize_rows(rows: Sequence[Row]) -> list[list[str]]:
    """Return the leading cells of `rows` in lowercase, padded to equal length. "" is missing."""
    width = min(max(map(len, rows)), MAX_CLASSIFIED_COLUMNS)
    padded = (islice(chain(row, [None] * width), width) for row in rows)
    # A byte order mark remains where files were joined.
    cells = [x and x.removeprefix("\N{BYTE ORDER MARK}") for x in chain.from_iterable(padded)]
    values = clear_placeholders(cells)
    return [values[start : start + width] for start in range(0, len(values), width)]


def count_expected_names(rows: Sequence[Row], expected_names: Sequence[str]) -> list[int]:
    """Return how many of `expected_names` each row holds."""
    names = set(casefold_list(expected_names))
    remaining = iter(casefold_list(list(chain.from_iterable(rows))))
    counts = []
    for row in rows:
        keys = list(islice(remaining, len(row)))
        # NumPy writes the header as a comment.
        counts.append(len(names & {*keys, keys[0].lstrip("# ")}))
    return counts


def find_header(rows: Sequence[Row], expected_names: Sequence[str]) -> tuple[int, int]:
    """Return the index of the header, and how many of `expected_names` it holds."""
    first_rows = rows[:HEADER_SEARCH_ROWS]
    filled_counts = [sum(map(_is_filled, row)) for row in first_rows]
    name_counts = count_expected_names(first_rows, expected_names)
    matches = [index for index, count in enumerate(name_counts) if count]
    typical_count = _get_mode(
        [count for count in filled_counts if count > 1] or [max(filled_counts)]
    )
    # Below the first full row, a cell may equal a name by chance. A match there is the header only
    # if it is the only match, and its row has no number.
    candidates = [index for index in matches if index <= filled_counts.index(max(filled_counts))]
    if not candidates and len(matches) == 1 and filled_counts[matches[0]] >= typical_count:
        candidates = (
            [] if any(starts_with_number(x or "") for x in first_rows[matches[0]]) else matches
        )
    if candidates:
        candidates.sort(key=lambda index: (-name_counts[index], -filled_counts[index]))
        tied = [index for index in candidates if name_counts[index] == name_counts[candidates[0]]]
        headers = (index for index in tied if len(tied) == 1 or not _is_data(rows, index, 2))
        header = next(headers, min(tied))
        return header, name_counts[header]
    header = next(index for index, count in enumerate(filled_counts) if count >= typical_count)
    # A header with an unnamed column has fewer filled cells, so it may be the previous row.
    if header and 2 * filled_counts[header - 1] > typical_count and _is_data(rows, header, 1):
        return header - 1, 0
    return header, 0


def find_layout(
    source: str,
    rows: Sequence[Row],
    expected_names: Sequence[str],
    dialect: Dialect,
    may_split_cells: bool = False,
) -> Layout:
    """Return the layout of a table whose first rows are `rows`.

    With `may_split_cells`, an extra field in every row may come from an unquoted separator.
    """
    validate_column_count(source, max(map(len, rows[:HEADER_SEARCH_ROWS])))
    user_names = dialect.get_column_names()
    header_index = _select_header(source, rows, expected_names, dialect)
    has_header = header_index is not None
    first_data_row = _find_first_data_row(rows) if header_index is None else header_index + 1
    body = [row for row in rows[first_data_row:] if any(map(_is_filled, row))]
    typical_count = _get_mode([len(row) for row in body] or [0])

    header: list[str | None] = [None] * typical_count
    if header_index is not None:
        header = _remove_comment_sign(rows[header_index], typical_count, expected_names)
        if typical_count == len(header) + 1 and _has_row_names(body):
            if may_split_cells:
                _validate_row_names(source, header, body)
            header.insert(0, None)

    names = normalize_list(header)
    if has_header or user_names is None or len(user_names) < len(names):
        del names[_count_columns(names, body, has_header) :]
    has_index = has_header and names and _ROW_LABEL_NAME.fullmatch(names[0])
    if user_names is not None and set(user_names) != set(names):
        _validate_name_count(source, user_names, len(names))
        names = user_names
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    validate_column_names(source, names)
    index_names = (names[0],) if has_index and _has_row_labels(body) else ()

    # Where every row ends in a separator that the header lacks, that is the rows' field count.
    is_padded = not any(_is_filled(x) for row in body[:1] for x in row[len(header) :])
    field_count = max(len(header), typical_count if is_padded else 0, len(names))
    return Layout(first_data_row, field_count, names, header if has_header else None, index_names)


def _select_header(
    source: str, rows: Sequence[Row], expected_names: Sequence[str], dialect: Dialect
) -> int | None:
    """Return the index of the header, or None if there is none and the options allow that."""
    if not dialect.header:
        return None
    if (user_names := dialect.get_column_names()) is None:
        index, name_count = find_header(rows, expected_names)
        _validate_header(source, rows, index, expected_names if name_count else None)
        return index
    # The user's names replace the header, if there is one.
    index, name_count = find_header(rows, user_names)
    if name_count != len(user_names) and (
        len(rows) <= index + 1 or _is_data(rows, index, min_votes=1)
    ):
        return None
    if not (name_count or _has_name_above_numbers(rows, index)):
        warn(
            f"{source}: row {index + 1}, {quote_value([cell or '' for cell in rows[index]])}, is "
            "taken as the header, which column_names (--column-names) replaces. If it holds "
            "data, also pass header=False (--no-header)."
        )
    return index


def _remove_comment_sign(
    header: Row, field_count: int, expected_names: Sequence[str]
) -> list[str | None]:
    """Return the cells of `header` without the "#" that NumPy writes before it."""
    cells = list(header)
    if cells and (first := cells[0] or "").startswith("#"):
        uncommented = first.lstrip("# ")
        if not uncommented and len(cells) > field_count > 0:
            del cells[0]
        elif any(count_expected_names([[uncommented]], expected_names)):
            cells[0] = uncommented
    return cells


def _validate_row_names(source: str, header: Row, body: Sequence[Row]) -> None:
    """Raise InputError unless the rows' unquoted extra field can only be R's row numbers."""
    if _ID_NAME.fullmatch(header[0] or "") or not _has_row_numbers(body):
        raise InputError(
            f"{source}: every row has {len(header) + 1} fields, and the header has {len(header)} "
            "names. Put quotes around cells that hold the separator, or name the extra column."
        )


def _is_filled(cell: str | None) -> bool:
    return bool(cell and cell.strip("\0 \t\N{NO-BREAK SPACE}"))


def _get_mode(counts: Sequence[int]) -> int:
    """Return the most frequent of `counts`. A tie goes to the first."""
    return Counter(counts).most_common(1)[0][0]


def _has_name_above_numbers(rows: Sequence[Row], index: int) -> bool:
    """Return whether a row has text above a column of numbers or dates."""
    first, *below = normalize_rows(rows[index:])
    return any(
        _is_numeric_column([row[column] for row in below if row[column] and row != first])
        for column, cell in enumerate(first)
        if cell and not starts_with_number(cell)
    )


def _is_data(rows: Sequence[Row], index: int, min_votes: int) -> bool:
    """Return whether row `index` is data: at least `min_votes` cells resemble those below them.

    They must outnumber the cells that resemble column names.
    """
    if _has_name_above_numbers(rows, index):
        return False
    first, *following = normalize_rows(rows[index:])
    below = [row for row in following if row != first]  # Joined files repeat their header.
    numbers, data_votes, header_votes = [], 0, 0
    for column, cell in enumerate(first):
        values = [row[column] for row in below if row[column]]
        if not (cell and values):
            continue
        if _is_numeric_column(values):
            numbers.append(cell)
        elif cell in values or len(cell.split()) >= _MIN_SENTENCE_WORDS:
            data_votes += 1
        else:
            # The cell is not one of the column's few levels.
            header_votes += len(set(values)) / len(values) <= _MAX_LEVEL_FRACTION
    # Consecutive integers, such as column numbers or years, are column names.
    are_integers = len(numbers) > 2 and all(x.isdecimal() and len(x) < 5 for x in numbers)
    steps = [int(right) - int(left) for left, right in pairwise(numbers)] if are_integers else []
    if steps and min(steps) > 0 and steps.count(1) >= _MIN_MAJORITY_FRACTION * len(steps):
        return False
    if len(following) - len(below) > _MAX_HEADER_REPEAT_FRACTION * len(following):
        return True
    data_votes += len(numbers)
    return data_votes >= min(min_votes, len(first)) and data_votes > header_votes


def _has_typical_measurements(rows: Sequence[Row], index: int) -> bool:
    """Return whether a row has decimal numbers, and most are within their columns' ranges."""
    if not any(map(_DECIMAL.fullmatch, normalize_rows([rows[index]])[0])):
        return False
    first, *below = normalize_rows(rows[index:])
    are_typical = []
    for column, cell in enumerate(first):
        values = [float(row[column]) for row in below if _DECIMAL.fullmatch(row[column])]
        if values and _DECIMAL.fullmatch(cell):
            are_typical.append(min(values) <= float(cell) <= max(values))
    return 2 * sum(are_typical) > len(are_typical)


def _validate_header(
    source: str, rows: Sequence[Row], header: int, matched_names: Sequence[str] | None
) -> None:
    """Raise InputError if row `header` is data. `matched_names` is None if it has none of them."""
    if matched_names is not None:
        # Numbers may be names, such as years or wavelengths, if the user refers to that row.
        recurs = any(count_expected_names(rows[header + 1 :], matched_names))
        is_counter = list(rows[header]) == list(map(str, range(len(rows[header]))))
        if is_counter or not (recurs or _has_typical_measurements(rows, header)):
            return
    if _is_data(rows, header, min_votes=1 if matched_names is None else 2):
        raise InputError(
            f"{source} has no header: row {header + 1} holds data, "
            f"{quote_value([cell or '' for cell in rows[header]])}. Pass header=False "
            "(--no-header), which names the columns 'column 1', 'column 2' and so on, or name "
            "them with column_names= (--column-names)."
        )


def _find_first_data_row(rows: Sequence[Row]) -> int:
    """Return the index of the first row of a headerless file that is not a comment or title."""
    typical_count = _get_mode([len(row) for row in rows if any(map(_is_filled, row))])
    for index, row in enumerate(rows[:HEADER_SEARCH_ROWS]):
        filled_count = sum(map(_is_filled, row))
        is_doubtful = len(row) < typical_count or filled_count == 1 < typical_count
        is_doubtful |= _COMMENT.match(row[0] or "") is not None
        if filled_count and (not is_doubtful or _is_data(rows, index, min_votes=1)):
            return index
    return 0


def _has_row_labels(body: Sequence[Row]) -> bool:
    """Return whether the first column could be an index that pandas or R wrote."""
    labels = [row[0] or "" for row in body]
    is_measurement = all(re.fullmatch(r"-?\d+(?:[.,]\d+)?", x) for x in labels) and not all(
        x.isdigit() for x in labels
    )
    return len(set(labels)) == len(labels) > 1 and not is_measurement


def _has_row_numbers(body: Sequence[Row]) -> bool:
    """Return whether the first column holds R's default row names, which count from 1."""
    return all(row[0] == str(number) for number, row in enumerate(body, 1))


def _has_row_names(body: Sequence[Row]) -> bool:
    """Return whether rows have an extra field because the header omits R's row names."""
    is_rectangular = len({len(row) for row in body}) == 1
    is_labeled = _has_row_labels(body) or (len(body) == 1 and body[0][0] == "1")
    return is_rectangular and is_labeled and any(_is_filled(row[-1]) for row in body)


def _count_columns(names: Sequence[str], body: Sequence[Row], has_header: bool) -> int:
    """Return the number of columns, omitting trailing unnamed ones that are (mostly) empty."""
    min_filled_count = len(body) // 2 + 1 if has_header else 1
    for count in range(len(names), 0, -1):
        cells = (row[count - 1] for row in body if len(row) >= count)
        if names[count - 1] or sum(map(_is_filled, cells)) >= min_filled_count:
            return count
    return len(names)


def _validate_name_count(source: str, names: list[str], column_count: int) -> None:
    if len(names) != column_count:
        raise InputError(
            f"{source} has {column_count:,} columns, but column_names (--column-names) has "
            f"{len(names):,} names."
        )
