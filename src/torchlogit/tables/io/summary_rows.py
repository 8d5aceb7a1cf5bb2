"""Recognize rows that describe a table and are not observations: units, totals and footnotes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from torchlogit.common.errors import warn
from torchlogit.tables.cells import find_empty_rows, to_string
from torchlogit.tables.io.headers import MAX_CLASSIFIED_COLUMNS, normalize_rows, starts_with_number
from torchlogit.tables.io.totals import MIN_ROWS, BatchReader, TotalsDetector
from torchlogit.tables.table import Table, quote_value

_MAX_FOOTER_ROWS = 30  # The last rows, which are searched for footnotes.
_CONTEXT_ROWS = 50  # The adjacent rows that show what each column holds.
# Fewer rows do not show a column's typical values, so stricter tests apply.
_MIN_CONTEXT_ROWS = 10
_MIN_NUMBER_FRACTION = 0.8  # Leaves a margin for typos and totals.
_MAX_UNITS_ROWS = 2
_MAX_UNIT_LENGTH = 30
_MAX_WARNED_ROWS = 10
# In a column of short values, a text with `_MIN_EXTRA_WORDS` more words than any other is a note.
_MAX_SHORT_VALUE_WORDS, _MIN_EXTRA_WORDS = 3, 3
_PLAIN_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?")
# Unlike `starts_with_number`, it excludes levels such as 11th, 18-25 and 2 years.
_NUMBER_OR_DATE = re.compile(
    r"\W*\d[\d.,' ]*(?:e[-+]?\d+)?\W*|\d\d?\W\w+\W\d\d.*|\d{4}\W\d\d?(?:\D.*)?|\d\d?:\d\d.*"
)
_HORIZONTAL_RULE = re.compile(r"\s*(?::?-[-+:]*|={2,}|_{2,}|```)\s*")
_FOOTNOTE = re.compile(
    r"\s*(?:(?:data )?sources?\s*:|(?:foot)?notes?\s*\d*\s*:|n\.?b\.?\s*:|quelle\s*:|fuente\s*:"
    r"|[*†‡©#]+\s*[^\W\d]+ |©|copyright\b|\(\d+ rows?( affected)?\)"
    r"|(?:report |last )?(?:generated|exported|printed|updated|downloaded)(?: on| at| by|\s*:))",
    re.IGNORECASE,
)
_UNIT = re.compile(
    r"[(\[].*(?:[^\W\d]|[%$€£-]).*[)\]]|.*[^\W\d]\d?/[^\W\d].*|.*\d ?= ?[^\W\d].*|(?:in )?(?:"
    r"[%‰$€£¥#]|[°º] ?[cf]?|deg(?:rees)? ?[cf]?|[kcmμn]?(?:m[23]?|g|l|s|v|w|wh|hz|pa|j|mol)|[kc]"
    r"|ha|ft|in|lbs?|oz|mi|mph|mmhg|bpm|bar|psi|ppm|ppb|kcal|db|rpm|h|hrs?|mins?|secs?|yrs?|d"
    r"|(?:second|minute|hour|day|week|month|year|dollar|euro|point|count|unit|meter|metre)s?"
    r"|usd|eur|gbp|chf|jpy|percent|pct|inches|[01]/[01]|1/[a-z]+|(?:x ?)?10\^\d.*|'?000s"
    r"|[ymd]{2,4}[-/.][ymd]{2,4}[-/.][ymd]{2,4}.*|thousands|millions)"
)


def is_footnote(text: str) -> bool:
    """Return whether `text` starts with a footnote marker, such as "Source:"."""
    return _FOOTNOTE.match(text) is not None


def may_be_units_row(row: tuple[object, ...]) -> bool:
    """Return whether `row` has no plain number but "1". This cheap test rules out most rows."""
    return not any(cell != "1" and _PLAIN_NUMBER.fullmatch(str(cell)) for cell in row)


def may_be_footnote(row: tuple[object, ...]) -> bool:
    """Return whether `row` may be a note. This cheap test rules out most multi-value rows."""
    filled = [cell for cell in row if cell not in (None, "")]
    if len(row) < 2 or not filled:
        return len(row) > 1
    if not isinstance(first := filled[0], str):
        return False
    return len(filled) == 1 or is_footnote(first) or (" " in first and may_be_units_row(row))


def remove_summary_rows(read: BatchReader, keep_alignment: bool) -> Iterator[Table]:
    """Yield the batches of `read()` without their units, totals and footnotes, and warn of those.

    Each such row is set to nulls, so that predictions stay aligned with the input. Unless
    `keep_alignment` is set, titles and the rows above and below all observations are then dropped.
    `read` is called again only to verify a total of more than one batch.
    """
    totals = TotalsDetector(lambda: (batch for batch, _ in _mark_last_batch(read)))
    descriptions, source = list[tuple[int, str]](), ""
    for batch_index, (batch, is_last) in enumerate(_mark_last_batch(read)):
        source, height = batch.source, len(batch.row_numbers)
        units_count = _count_units_rows(batch.cells) if batch_index == 0 else 0
        footnotes = _find_footnotes(batch.cells, units_count) if is_last else []
        roles = dict.fromkeys(range(units_count), "units") | dict.fromkeys(footnotes, "a footnote")
        roles = dict.fromkeys(_find_titles(batch), "a title") | roles
        if batch_index == 0 and height >= MIN_ROWS and _is_horizontal_rule(batch.cells.row(0)):
            roles[0] = "dashes"  # It is kept, empty, since it may be a row of missing values.
        total_rows = totals.find_rows(batch, batch_index, is_last, ignored=set(roles))
        roles |= dict.fromkeys(total_rows, "totals")
        if not roles:
            yield batch
            continue
        descriptions += [
            (batch.row_numbers[x], f"{roles[x]}, {_quote_row(batch, x)}") for x in sorted(roles)
        ]
        is_observation = pl.repeat(True, height, eager=True).scatter(sorted(roles), False)
        batch = replace(batch, cells=batch.cells.select(pl.when(is_observation).then(pl.all())))
        if not keep_alignment:
            titles = [index for index, role in roles.items() if role == "a title"]
            batch = batch.filter(pl.repeat(True, height, eager=True).scatter(titles, False))
            filled = (~find_empty_rows(batch.cells)).arg_true()
            end = filled[-1] + 1 if is_last and len(filled) else None
            batch = batch.take(slice(units_count, end))
        yield batch
    if descriptions:
        rows = "; ".join(f"row {row} ({text})" for row, text in descriptions[:_MAX_WARNED_ROWS])
        more = f"; and {len(descriptions) - _MAX_WARNED_ROWS:,} more" * (
            len(descriptions) > _MAX_WARNED_ROWS
        )
        warn(f"{source}: rows that are not observations are ignored: {rows}{more}.")


def _mark_last_batch(read: BatchReader) -> Iterator[tuple[Table, bool]]:
    """Yield each batch and whether it is the last. Short batches merge, so a footer is in one."""
    pending, row_count = list[Table](), 0
    previous: Table | None = None
    for batch in read():
        pending.append(batch)
        if (row_count := row_count + len(batch.row_numbers)) >= _MAX_FOOTER_ROWS + _CONTEXT_ROWS:
            if previous is not None:
                yield previous, False
            previous, pending, row_count = _concatenate(pending), [], 0
    yield _concatenate(pending if previous is None else [previous, *pending]), True


def _concatenate(batches: Sequence[Table]) -> Table:
    return batches[0] if len(batches) == 1 else Table.concatenate(batches)


def _quote_row(batch: Table, index: int) -> str:
    """Return the first value of a row, quoted for a warning."""
    return quote_value(next(cell for cell in batch.cells.row(index) if cell not in (None, "")))


def _is_horizontal_rule(row: Sequence[object]) -> bool:
    """Return whether a row holds only lines of dashes or the like, or a Markdown code fence."""
    filled = [cell for cell in row if cell not in (None, "")]
    return (
        len(row) > 1
        and bool(filled)
        and all(_HORIZONTAL_RULE.fullmatch(str(cell)) for cell in filled)
    )


def _to_text_rows(cells: pl.DataFrame) -> list[list[str]]:
    columns = cells[:, :MAX_CLASSIFIED_COLUMNS]
    return normalize_rows(pl.DataFrame([to_string(column) for column in columns]).rows())


def _holds_numbers(values: Sequence[str]) -> bool:
    """Return whether the non-missing `values` are mostly numbers or dates."""
    count = sum(_NUMBER_OR_DATE.fullmatch(value) is not None for value in values)
    return count > 0 and count >= _MIN_NUMBER_FRACTION * len(values)


def _find_titles(batch: Table) -> list[int]:
    """Return the indices of the titles between the parts of a table.

    A title is alone in its row, next to a gap in `row_numbers`, where the reader removed an empty
    line or a repeated header.
    """
    cells, rows = batch.cells, batch.row_numbers
    if cells.width < 2 or cells.height < MIN_ROWS or rows[-1] - rows[0] < cells.height:
        return []
    after_gap = (rows.diff() > 1).arg_true().to_numpy()
    indices = pl.Series(np.union1d(after_gap - 1, after_gap))
    indices = indices.filter(find_empty_rows(cells[indices, 1:]))
    if not 0 < len(indices) <= cells.height / _MIN_CONTEXT_ROWS:
        return []
    titles = []
    for index in indices:
        start = max(index - _CONTEXT_ROWS // 2, 0)
        context = _to_text_rows(cells.slice(start, _CONTEXT_ROWS))
        row, others = context[index - start], [x for x in context if any(x[1:])]
        if row[0] and _is_footnote_row(row, others, follows_gap=True):
            titles.append(index)
    return titles


def _count_units_rows(cells: pl.DataFrame) -> int:
    """Return the number of leading rows that have text, and no number, above the numbers."""
    if cells.height < MIN_ROWS or not may_be_units_row(cells.row(0)):
        return 0
    rows = _to_text_rows(cells.head(_CONTEXT_ROWS))
    count = 0
    for index in range(min(_MAX_UNITS_ROWS, len(rows) - 2)):
        below = rows[min(_MAX_UNITS_ROWS, len(rows) - 2) :]
        if any(rows[index]):
            if not _is_units_row(rows[index], below):
                break
            count = index + 1
    return count


def _is_units_row(row: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Return whether `row` has units or other text above the numbers of the rows `below`."""
    is_unit = [len(cell) <= _MAX_UNIT_LENGTH and bool(_UNIT.fullmatch(cell)) for cell in row]
    if len(below) < _MIN_CONTEXT_ROWS and (len(row) < 2 or sum(is_unit) < sum(map(bool, row))):
        return False
    unit_count = text_count = 0
    for column, cell in enumerate(row):
        values = [other[column] for other in below if other[column]]
        if cell and cell in values:
            return False
        if cell and _holds_numbers(values):
            if is_unit[column]:
                unit_count += 1
            elif starts_with_number(cell):
                return False
            else:
                text_count += 1
    return unit_count > 0 or text_count > 1


def _find_footnotes(cells: pl.DataFrame, start: int) -> list[int]:
    """Return the indices of the notes below the last data row. Data begins at row `start`."""
    if cells.height - start < MIN_ROWS or not may_be_footnote(cells.row(-1)):
        return []
    rows = _to_text_rows(cells[start:].tail(_MAX_FOOTER_ROWS + _CONTEXT_ROWS))
    counts = np.array([sum(map(bool, row)) for row in rows])
    context = [row for row, count in zip(rows, counts, strict=True) if 2 * count > counts.max()]
    footnotes = []
    for index in range(len(rows) - 1, max(len(rows) - _MAX_FOOTER_ROWS, 2) - 1, -1):
        if counts[index]:
            others = [row for row in context if row is not rows[index]]
            if not _is_footnote_row(rows[index], others, follows_gap=not counts[index - 1]):
                break
            footnotes.append(cells.height - len(rows) + index)
    return footnotes


def _is_footnote_row(
    row: Sequence[str], others: Sequence[Sequence[str]], follows_gap: bool
) -> bool:
    """Return whether `row` is a note, judging by what its columns hold in the rows `others`."""
    filled = [column for column, cell in enumerate(row) if cell]
    columns = {x: [other[x] for other in others if other[x]] for x in filled}
    if len(filled) == 1 and len(row) > 1 and _HORIZONTAL_RULE.fullmatch(row[filled[0]]):
        return True
    text, values = row[filled[0]], columns[filled[0]]
    if filled[0] > 1 or text in values or not re.search(r"[^\W\d]", text):
        return False
    if not values:  # Such as a column of IDs that were removed before publication.
        return len(filled) == 1 and len(others) >= _MIN_CONTEXT_ROWS and len(text.split()) > 2
    is_numeric = _holds_numbers(values)
    if not is_numeric and len(values) < _MIN_CONTEXT_ROWS:
        return False
    if is_footnote(text) and (is_numeric or len(filled) < len(row)):
        return is_numeric or not any(map(is_footnote, values))
    if any(row[x] in columns[x] or starts_with_number(row[x]) for x in filled[1:]):
        return False
    # A mostly empty row is still an observation if its text resembles the column's other values.
    extra_words = len(text.split()) - max(len(value.split()) for value in values)
    if is_numeric:
        return extra_words > 1 or (
            len(filled) == 1 and not starts_with_number(text) and len(row) > 2
        )
    is_short_column = max(len(value.split()) for value in values) <= _MAX_SHORT_VALUE_WORDS
    min_extra_words = 1 if follows_gap else _MIN_EXTRA_WORDS
    return is_short_column and 2 * len(filled) <= len(row) and extra_words >= min_extra_words
