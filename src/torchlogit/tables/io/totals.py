"""Find rows that aggregate others. A label alone proves little, so the arithmetic is checked."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.tables.dialect import DECIMAL_MARKS
from torchlogit.tables.parsing.numbers import count_unparsed, parse_numbers, parse_plain_numbers
from torchlogit.tables.table import Table

type BatchReader = Callable[[], Iterator[Table]]

_SUM_WORDS = (
    "(?:sub[- ]?|grand )?totals?|sums?|gesamt|insgesamt|summe|zwischensumme|totale|totaal|"
    "suma|somme|итого|всего|合計|合计|小計|总计"
)
_SUM_LABEL = rf"(?i)^\W*(?:(?:{_SUM_WORDS})\b.*|.*\b(?:sub)?totals?\W*|all|overall)$"
_SUM_LABEL_HINT = rf"(?im){_SUM_WORDS}|all$"
_PLAIN_SUM_LABEL = re.compile(rf"(?i)\W*(?:{_SUM_WORDS})\W*")
_OTHER_STATISTICS: dict[str, Callable[[Array], Any]] = {
    "median": np.median,
    "min(?:imum)?": np.min,
    "max(?:imum)?": np.max,
    r"sd|std|stdev|std\.? ?dev|standard deviation": partial(np.std, ddof=1),
}
_COUNT_LABEL = re.compile(r"(?i)\W*(?:count|n)\W*")
_STATISTIC_LABEL = re.compile(
    r"(?i)\W*(?:(?:grand|overall|column) )?(?:all|overall|combined|means?|averages?|avg|count|"
    rf"mittelwert|durchschnitt|moyenne|promedio|{'|'.join(_OTHER_STATISTICS)})\b(?:\W.*)?"
)
_ISO_DATE = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$"
_FORMATTED_NUMBER = re.compile(r"\W*(\d[\d., ']*)\W*")
_MAX_LABEL_BYTES = 60
LABEL_COLUMN_COUNT = 3  # A subtotal's label is in one of the first columns.
MAX_COMPARED_COLUMNS = 64  # Enough evidence, and cheap in a wide table.
_MAX_TOTALS_ROWS = 10  # The most footer rows with a statistic, such as a sum or a mean.
_MAX_UNLABELED_ROWS = 3  # The most footer rows without a label.
_WINDOW_ROWS = 50  # The adjacent rows that a sum is expected to exceed.
_MAX_FAILURES = 3  # After this many consecutive labels with wrong sums, "total" is a data value.
_MAX_BOUNDARIES = 200  # The most subtotals that one higher subtotal may span.
_MIN_SUM_RATIO = 1.5  # A sum of many rows exceeds each of them by at least this factor.
_MAX_MATCHING_FRACTION = 0.1  # If more rows equal a statistic, a match is not evidence.
_MAX_DECIMALS = 6  # The most decimal places to which sums are compared.
_PREVIEW_ROWS = 1000  # A column without a digit in these rows is not parsed.
_MAX_LISTED_ROWS = 200  # Up to here, searching in Python is faster than a Polars call.
_MAX_MAGNITUDE = 1e150  # Larger values could overflow.
_MIN_DISTINCTIVE_STEPS = 10  # A value with one significant digit often matches by chance.
_LABELED_TOLERANCE = 1e-3  # Published totals are often computed before their terms are rounded.

MIN_ROWS = 3
"""The fewest rows in which a summary row can be distinguished from the observations."""
_MAX_TINY_ROWS = 5  # In so few rows, sums match by chance, so `_is_marked` must hold too.
EDGE_ROWS = _WINDOW_ROWS + _MAX_TOTALS_ROWS
"""The number of last rows that `find_footer_candidates` needs."""


class _Label(NamedTuple):
    text: str
    column: int


class TotalsDetector:
    """Finds the totals in consecutive batches.

    Only a batch with a candidate row is parsed as numbers, so ordinary input costs little. If a
    candidate needs the sums of earlier batches, they come from a second call of `read`.
    """

    def __init__(self, read: BatchReader) -> None:
        self._read, self._reread_batches = read, enumerate(read())
        self._summed_batch_count = 0
        self._sums: Array = np.zeros((3, 1))
        """`_compute_sums` of the observations so far."""
        self._boundaries: list[Array] = []
        """The value of `_sums` at each subtotal."""
        self._failure_count = 0

    def find_rows(
        self, batch: Table, batch_index: int, is_last: bool, ignored: Collection[int]
    ) -> list[int]:
        """Return the row indices of the totals in a batch, other than the `ignored` ones."""
        if len(batch.row_numbers) < MIN_ROWS:
            return []
        if batch.cells.width > MAX_COMPARED_COLUMNS:
            batch = batch.select(batch.cells.columns[:MAX_COMPARED_COLUMNS])
        labels, footer = self._find_subtotal_candidates(batch.cells), dict[int, _Label | None]()
        if is_last:
            start = max(batch.cells.height - EDGE_ROWS - len(ignored), 0)
            rows = enumerate(batch.cells.slice(start).rows(), start)
            footer = find_footer_candidates({x: row for x, row in rows if x not in ignored})
        if not (labels or footer):
            return []
        self._sum_earlier_batches(batch_index)
        totals = self._verify_candidates(batch, labels, footer, ignored, is_first=batch_index == 0)
        self._summed_batch_count = batch_index + 1
        return totals

    def _find_subtotal_candidates(self, cells: pl.DataFrame) -> dict[int, str]:
        """Return the label of each row that may be a subtotal. It is "" for an empty first cell."""
        if self._failure_count >= _MAX_FAILURES:
            return {}
        labels = dict.fromkeys(_find_unlabeled_candidates(cells), "")
        for index, column in enumerate(cells.get_columns()[:LABEL_COLUMN_COUNT]):
            is_text = column.dtype in (pl.String, pl.Categorical, pl.Enum)
            # Of the columns of numbers, only the first may hold a label.
            if is_text and not (index and np.isfinite(_estimate_magnitude(column[-2]))):
                labels |= find_sum_labels(column.cast(pl.String))
        return labels

    def _verify_candidates(
        self,
        batch: Table,
        labels: Mapping[int, str],
        footer: Mapping[int, _Label | None],
        ignored: Collection[int],
        is_first: bool,
    ) -> list[int]:
        """Return the rows of `labels` and `footer` that are totals. Add the others to `_sums`."""
        height, values = batch.cells.height, _parse_matrix(batch)
        values[list(ignored)] = np.nan
        first = next(x for x in range(height + 1) if x not in ignored) if is_first else None
        totals, subtotals, start, is_in_footer = list[int](), list[int](), 0, False
        skips_unlabeled = False  # After one failure, an empty first cell is a missing value.
        for index in sorted({*labels, *footer} - {*ignored}):
            is_skipped = skips_unlabeled and labels.get(index) == ""
            if index not in footer and (is_skipped or self._failure_count >= _MAX_FAILURES):
                continue
            self._sums = self._sums + _compute_sums(values[start:index])
            start, row = index, values[index]
            label = footer.get(index)
            label_text = label.text if label else labels.get(index, "")
            if height <= _MAX_TINY_ROWS and not self._is_marked(batch, index, label_text, row):
                is_total = False
            elif index == first and labels.get(index):
                is_total = self._is_leading_total(values, index)
            elif index in labels and self._is_subtotal(row, labels[index], values):
                is_total, self._failure_count = True, 0
                subtotals += [] if index in footer else [index]
            else:
                self._failure_count += bool(labels.get(index))
                skips_unlabeled |= labels.get(index) == ""
                is_total = index in footer and self._is_footer_row(
                    batch.cells, values, index, label, is_in_footer
                )
            if is_total:
                totals.append(index)
                values[index] = np.nan
                self._boundaries = [*self._boundaries[-_MAX_BOUNDARIES:], self._sums]
            is_in_footer = is_total and index in footer
        self._sums = self._sums + _compute_sums(values[start:])
        # One match among many false labels is a coincidence.
        is_coincidence = len(subtotals) == 1 and self._failure_count >= _MAX_FAILURES
        return [index for index in totals if not (is_coincidence and index in subtotals)]

    def _is_marked(self, batch: Table, index: int, label: str, row: Array) -> bool:
        """Return whether a row has an empty cell, the label "Total", or a label and two sums."""
        if _PLAIN_SUM_LABEL.fullmatch(label) or not all(map(_is_filled, batch.cells.row(index))):
            return True
        return bool(label) and bool(_SumComparison(row, self._sums, 0).is_sum.sum() > 1)

    def _sum_earlier_batches(self, batch_index: int) -> None:
        """Add the batches before `batch_index` that had no candidate to the running sums."""
        while self._summed_batch_count < batch_index:
            reread_number, batch = next(self._reread_batches)
            if reread_number == self._summed_batch_count:
                self._sums = self._sums + _compute_sums(_parse_matrix(batch))
                self._summed_batch_count += 1

    def _is_leading_total(self, values: Array, index: int) -> bool:
        """Return whether the first row is the total of all the rows below it."""
        row = values[index]
        if not _exceeds_window(row, values[index + 1 :][:_WINDOW_ROWS]):
            return False
        sums = sum(_compute_sums(_parse_matrix(batch)) for batch in self._read())
        comparison = _SumComparison(row, sums - _compute_sums(row[None]), _LABELED_TOLERANCE)
        return comparison.is_conclusive(min_terms=2)

    def _is_subtotal(self, row: Array, label: str, values: Array) -> bool:
        """Return whether `row` sums the rows since the start, or since an earlier subtotal."""
        has_gap = bool((np.isnan(row) & np.isfinite(values[:_WINDOW_ROWS]).any(0)).any())
        is_expected = has_gap or bool(self._boundaries) or "subtotal" in label.lower()
        for boundary in [*reversed(self._boundaries), 0]:
            comparison = _SumComparison(row, self._sums - boundary, _LABELED_TOLERANCE)
            is_sum = comparison.is_conclusive(min_terms=2) or (
                is_expected and comparison.is_exact_sum()
            )
            if is_sum and (label or comparison.is_unlabeled_sum(min_column_count=2)):
                return True
        return False

    def _is_footer_row(
        self,
        cells: pl.DataFrame,
        values: Array,
        index: int,
        label: _Label | None,
        follows_total: bool,
    ) -> bool:
        """Return whether one of the last rows is a sum, a mean or another statistic."""
        row, above = values[index], values[:index]
        comparison = _SumComparison(row, self._sums, _LABELED_TOLERANCE if label else 0)
        filled_count = sum(cell not in (None, "") for cell in cells.row(index))
        is_mean = comparison.is_conclusive_mean(above)
        if label is None:
            return comparison.is_unlabeled_sum(min(2, filled_count)) or (follows_total and is_mean)
        if (cells[:, label.column].cast(pl.String) == label.text).sum() > 1:  # It is a level.
            return False
        if np.isfinite(above[:, label.column]).mean() > 0.5:  # A word among numbers.
            return True
        if (
            follows_total
            or is_mean
            or comparison.is_conclusive(2)
            or comparison.is_exact_sum(min_terms=2)
        ):
            return True
        if _PLAIN_SUM_LABEL.fullmatch(label.text):
            if not comparison.is_filled.any():
                return 2 * filled_count <= cells.width
            # The sums are stale if rows were filtered or edited after they were computed.
            is_near = np.abs(row - self._sums[0]) <= np.abs(self._sums[0]) / 2
            is_large = is_near & (
                np.abs(row) > _MIN_SUM_RATIO * np.fmax.reduce(np.abs(above), initial=0)
            )
            return bool(2 * is_large.sum() >= comparison.is_filled.sum())
        return _is_named_statistic(row, above, label.text, self._sums[1])


class _SumComparison:
    """Compares each number of a row with its column's sum and mean, from `_compute_sums`.

    The masks have one element per column. `term_count` is the number of nonzero summands.
    """

    def __init__(self, row: Array, sums: Array, relative_tolerance: float) -> None:
        total, count, self.term_count = sums
        self._precision = precision = _get_precision(row)
        tolerance = precision / 2 + 10**-_MAX_DECIMALS * np.abs(row)
        # The rounding errors of n displayed summands accumulate as sqrt(n).
        accumulated = np.where(precision < 1, precision / 2 * np.sqrt(count), 0)
        self.is_filled = np.isfinite(row) & (count > 0) & ((row != 0) | (total != 0))
        sum_tolerance = tolerance + accumulated + relative_tolerance * np.abs(row)
        self.is_sum = self.is_filled & (np.abs(row - total) <= sum_tolerance)
        self.is_mean = self.is_filled & (np.abs(row - total / np.maximum(count, 1)) <= tolerance)
        self.is_distinctive = np.abs(row) >= _MIN_DISTINCTIVE_STEPS * (precision + 2 * accumulated)

    def is_mostly_matched(self) -> bool:
        """Return whether at least half of the row's numbers are their columns' sums or means."""
        return bool(2 * (self.is_sum | self.is_mean).sum() >= self.is_filled.sum())

    def is_conclusive(self, min_terms: int) -> bool:
        """Return whether the sums that match are unlikely to do so by chance."""
        count = (self.is_sum & self.is_distinctive & (self.term_count >= min_terms)).sum()
        return bool(count > 1 or (count == 1 and self.is_mostly_matched()))

    def is_unlabeled_sum(self, min_column_count: int) -> bool:
        """Return whether the sums that match are conclusive without a label."""
        count = (self.is_sum & (self.term_count >= MIN_ROWS)).sum()
        is_matched = count >= min_column_count and self.is_mostly_matched()
        return bool(is_matched and self.is_conclusive(min_terms=MIN_ROWS))

    def is_conclusive_mean(self, values: Array) -> bool:
        """Return whether the row matches the means of `values` to too many digits for chance."""
        spans = np.fmax.reduce(values, initial=-np.inf) - np.fmin.reduce(values, initial=np.inf)
        digit_count = np.log10(np.maximum(spans / self._precision, 1))[self.is_mean].sum()
        matched_count = (self.is_sum | self.is_mean).sum()
        return bool(digit_count >= 2 and 4 * matched_count >= 3 * self.is_filled.sum())

    def is_exact_sum(self, min_terms: int = 1) -> bool:
        """Return whether every number is its column's sum."""
        has_terms = (self.is_sum & (self.term_count >= min_terms)).any()
        return bool(has_terms and (self.is_sum == self.is_filled).all())


def _get_precision(row: Array) -> Array:
    """Return the unit of each value's last decimal, or 1 for an integer."""
    precision = np.full(len(row), 10.0**-_MAX_DECIMALS)
    for decimals in reversed(range(_MAX_DECIMALS)):
        precision[np.isclose(row.round(decimals), row, rtol=1e-12, atol=1e-12)] = 10.0**-decimals
    return precision


def _is_named_statistic(row: Array, above: Array, label: str, counts: Array) -> bool:
    """Return whether each number in `row` equals the statistic of `above` that `label` names."""
    if not (filled := np.isfinite(row) & (np.isfinite(above).sum(0) > 2)).any():
        return False
    # In a column with few values, such as 0 and 1, an observation often equals the statistic.
    if all(np.mean(above[:, x] == row[x]) > _MAX_MATCHING_FRACTION for x in filled.nonzero()[0]):
        return False
    expected = [counts[filled]] if _COUNT_LABEL.fullmatch(label) else []
    for pattern, statistic in _OTHER_STATISTICS.items():
        if re.fullmatch(rf"(?i)\W*(?:{pattern})\W*", label):
            expected.append(np.array([statistic(x[np.isfinite(x)]) for x in above.T[filled]]))
    return any((np.abs(row[filled] - x) <= _get_precision(row[filled]) / 2).all() for x in expected)


def find_sum_labels(texts: pl.Series) -> dict[int, str]:
    """Return the cells such as "Total" or "North total", by index."""
    if len(texts) <= _MAX_LISTED_ROWS:
        joined = "\n".join(filter(None, texts.to_list()))
        if joined.isascii() and not re.search(_SUM_LABEL_HINT, joined):
            return {}
    short = (texts.str.len_bytes() <= _MAX_LABEL_BYTES).arg_true()
    texts = texts if len(short) == len(texts) else texts.gather(short)
    # The full pattern is slow to compile, and one long search is faster than many short ones.
    if not texts.str.join("\n").str.contains(_SUM_LABEL_HINT).any():
        return {}
    is_label = texts.str.contains(_SUM_LABEL)
    return dict(zip(short.filter(is_label), texts.filter(is_label), strict=True))


def _find_unlabeled_candidates(cells: pl.DataFrame) -> list[int]:
    """Return the rows with an empty first cell, if the first of them is as large as a sum."""
    if not (cells.width and (first_column := cells.to_series()).has_nulls()):
        return []
    is_filled = cells.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    indices = (first_column.is_null() & is_filled).arg_true()
    if indices.is_empty() or indices[0] < MIN_ROWS:
        return []
    rows = cells[max(indices[0] - _WINDOW_ROWS, 0) : indices[0] + 1].rows()
    magnitudes = np.array([list(map(_estimate_magnitude, row)) for row in rows])
    return indices.to_list() if _exceeds_window(magnitudes[-1], magnitudes[:-1]) else []


def find_footer_candidates(rows: Mapping[int, tuple[object, ...]]) -> dict[int, _Label | None]:
    """Return the possible totals among the last `rows`, as a label or None by row index.

    Unlabeled rows are included from the first one whose numbers are large enough to be sums.
    """
    rows = {index: row for index, row in rows.items() if any(map(_is_filled, row))}
    indices, candidates = list(rows), dict[int, _Label | None]()
    for index in reversed(indices[2:][-_MAX_TOTALS_ROWS:]):
        if (label := _find_label(rows[index])) is None:
            break
        candidates[index] = label
    magnitudes = np.array([list(map(_estimate_magnitude, row)) for row in rows.values()])
    end = len(indices) - len(candidates)
    for index in range(max(end - _MAX_UNLABELED_ROWS, MIN_ROWS), end):
        if _exceeds_window(magnitudes[index], magnitudes[:index]):
            return dict.fromkeys(indices[index:end]) | candidates
    return candidates


def _is_filled(cell: object) -> bool:
    return cell is not None and (not isinstance(cell, str) or cell.strip() != "")


def _find_label(row: tuple[object, ...]) -> _Label | None:
    """Return the first cell of `row` that names a sum or another statistic, or None."""
    for column, cell in enumerate(row):
        text = cell if isinstance(cell, str) and len(cell) <= _MAX_LABEL_BYTES else ""
        if _STATISTIC_LABEL.fullmatch(text) or re.match(_SUM_LABEL, text):
            return _Label(text, column)
    return None


def _estimate_magnitude(cell: object) -> float:
    """Return a cell's number, or NaN. A guess at its notation suffices to select candidates."""
    try:
        return float(cell)  # type: ignore[arg-type]
    except TypeError, ValueError:
        number = _FORMATTED_NUMBER.fullmatch(cell) if isinstance(cell, str) else None
        if number is None:
            return np.nan
        integer_part = re.sub(r"[.,](?:\d\d?|\d{4,})\s*$", "", number[1])
        return float(re.sub(r"\D", "", integer_part))


def _exceeds_window(row: Array, window: Array) -> bool:
    """Return whether enough numbers in `row` exceed those of adjacent rows for it to be a sum."""
    largest = np.fmax.reduce(np.abs(window), initial=0).clip(max=_MAX_MAGNITUDE)
    # In a long table, a row number also exceeds those before it.
    factor = _MIN_SUM_RATIO if len(window) >= _WINDOW_ROWS else 1
    is_compared = np.isfinite(row) & (row != 0) & (largest > 0)
    exceeding_count = (np.abs(row) > factor * largest)[is_compared].sum()
    return bool(exceeding_count and 3 * exceeding_count >= is_compared.sum())


def _parse_matrix(batch: Table) -> Array:
    """Return the first columns as a matrix, with NaN for a cell that is not a number."""
    columns = batch.cells[:, :MAX_COMPARED_COLUMNS]
    values = np.array([_parse_column(x, batch.prefers_decimal_point) for x in columns]).T
    return np.where(np.abs(values) < _MAX_MAGNITUDE, values, np.nan)


def _parse_column(cells: pl.Series, prefers_decimal_point: bool) -> Array:
    """Return `cells` as floats. Plain numbers, words and ISO dates bypass the general parser."""
    may_hold_numbers = cells.dtype.is_numeric()
    if cells.dtype == pl.String:
        if prefers_decimal_point and (plain := parse_plain_numbers(cells)) is not None:
            return plain.to_numpy()
        is_dates = re.match(_ISO_DATE, str(cells.first())) and cells.str.contains(_ISO_DATE).all()
        preview = cells.head(_PREVIEW_ROWS)
        may_hold_numbers = not is_dates and preview.str.contains(r"^\W*\d").any()
    if not may_hold_numbers:
        return np.full(len(cells), np.nan)
    marks = DECIMAL_MARKS if prefers_decimal_point else DECIMAL_MARKS[::-1]
    return min(parse_numbers(cells, marks).values(), key=count_unparsed).to_numpy()


def _compute_sums(values: Array) -> Array:
    """Return three rows: each column's sum, its count of numbers and its count of nonzeros."""
    is_finite = np.isfinite(values)
    finite = np.where(is_finite, values, 0)
    return np.array([finite.sum(0), is_finite.sum(0), np.count_nonzero(finite, axis=0)])
