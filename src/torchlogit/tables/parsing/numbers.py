"""Parse cells as numbers, with either decimal mark, thousands marks, currencies and units."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl

from torchlogit.tables.cells import apply_to_distinct, mask_placeholders, to_string
from torchlogit.tables.dialect import DECIMAL_MARKS

type ParseCandidates = dict[str, pl.Series]
"""A column as Float64 under each notation that may fit it: a decimal mark, or a date order.

Null is a missing value, and NaN a cell that cannot be parsed. The key is "" if the notation makes
no difference."""

# A currency or percent sign, which people omit in some cells of a column.
_OPTIONAL_UNIT = r"\p{Sc}|%$"
# Any other letters before the digits indicate a code, such as A11, and not a unit.
_CURRENCIES = "aud|brl|cad|chf|cny|dkk|eur|gbp|inr|jpy|mxn|nok|nzd|pln|sek|usd|zar"
_UNIT = rf"([a-z/]*m[23]$|[^\d\s.,+-]+$|[a-z]{{0,3}}\p{{Sc}}|\b(?:{_CURRENCIES})\b)"
_ACCOUNTING_NEGATIVE = r"^\((.+)\)$|^(.+)-$"
_POWER_OF_TEN = r"^([+-]?[\d.,]+) ?[x\u00d7*\u00b7] ?10\^"
_FRACTION = r"^-?(0|1|0?[.,]\d+)$"
_BOOLEAN_DIGITS = {"false": "0", "true": "1"}
# The numbers of leading cells inspected to choose a fast path, and to find a column's unit.
_PREVIEW_SIZE, _UNIT_PREVIEW_SIZE = 1000, 50
# Among cells such as 90%, this many distinct values from 0 to 1 without "%" are fractions.
_MIN_FRACTION_COUNT = 5
# If this fraction of the percentages is below 1%, a cell such as 0.9 is a percentage too.
_MIN_SMALL_PERCENTAGE_FRACTION = 0.1


def parse_numbers(cells: pl.Series, decimal_marks: Sequence[str]) -> ParseCandidates:
    """Parse `cells` with each of `decimal_marks` that may fit. A duration becomes seconds."""
    if cells.dtype == pl.Duration:
        cells = cells.dt.total_seconds(fractional=True)
    if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
        return {"": cells.cast(pl.Float64).fill_nan(None)}
    cells = to_string(cells)
    # This runs for each column of each batch, so the common cases take few Polars calls.
    starts_with_integer = str(cells.first()).isdigit()
    if starts_with_integer and (values := parse_plain_numbers(cells, pl.Int64)) is not None:
        return {"": values}
    if list(decimal_marks) == ["."] and (values := parse_plain_numbers(cells)) is not None:
        return {".": values}
    for mark in decimal_marks:
        if candidates := _parse_unformatted(cells, mark):
            return candidates
    return apply_to_distinct(cells, partial(_parse_formatted, decimal_marks=decimal_marks))


def parse_plain_numbers(
    cells: pl.Series, dtype: type[pl.DataType] = pl.Float64
) -> pl.Series | None:
    """Return `cells` as Float64, or None unless each is null or a finite literal of `dtype`."""
    values = cells.cast(dtype, strict=False).cast(pl.Float64)
    return values if count_finite(values) == cells.count() else None


def count_finite(values: pl.Series) -> int:
    """Return the number of finite values. On a short column NumPy takes a tenth of Polars' time."""
    return int(np.count_nonzero(np.isfinite(values.to_numpy())))


def count_unparsed(values: pl.Series) -> int:
    """Return the number of NaNs, which mark the cells that could not be parsed."""
    return int(np.count_nonzero(np.isnan(values.to_numpy()))) - values.null_count()


def find_unit(cells: pl.Series) -> str | None:
    """Return the unit that the first numbers are written with, such as "kg" or "$", or None."""
    if cells.dtype != pl.String:
        return None
    preview = cells.drop_nulls().head(_UNIT_PREVIEW_SIZE)
    if parse_plain_numbers(preview) is not None:
        return None
    units = _extract_units(mask_placeholders(preview).str.strip_chars("()")).drop_nulls()
    return str(units[0]) if len(units) else None


def _extract_units(text: pl.Series) -> pl.Series:
    """Return the unit of each cell that has a digit, or null if it has none."""
    return text.filter(text.str.contains(r"\d")).str.extract(_UNIT)


def _parse_unformatted(cells: pl.Series, decimal_mark: str) -> ParseCandidates | None:
    """Parse cells that hold only digits and an unambiguous `decimal_mark`, or return None."""
    notation = decimal_mark
    if not _is_clearly_decimal(cells, decimal_mark):
        thousands_mark = _get_other_mark(decimal_mark)
        if cells.head(_PREVIEW_SIZE).str.contains(thousands_mark, literal=True).any():
            return None
        if cells.str.contains_any(list(DECIMAL_MARKS)).any():
            return None
        notation = ""
    elif decimal_mark == ",":
        if cells.str.contains(".", literal=True).any():
            return None
        cells = cells.str.replace(",", ".", literal=True)
    values = cells.cast(pl.Float64, strict=False)
    has_failures = values.null_count() > cells.null_count()
    if has_failures and mask_placeholders(cells.filter(values.is_null()).unique()).count():
        return None
    return {notation: values.fill_nan(None)}


def _is_clearly_decimal(cells: pl.Series, mark: str) -> bool:
    """Return whether the first cells use `mark` where it cannot be a thousands mark: 1.5."""
    other_mark = _get_other_mark(mark)
    ambiguous = _build_grouped_pattern(other_mark)
    # The first cell often decides, which saves several Polars calls.
    if re.fullmatch(rf"(?!{ambiguous})-?\d+[{mark}]\d+", str(cells.first())):
        return True
    preview = cells.head(_PREVIEW_SIZE)
    with_mark = preview.filter(preview.str.contains(rf"\d[{mark}]|[{mark}]\d"))
    has_other_mark = preview.str.contains(other_mark, literal=True).any()
    return not (has_other_mark or with_mark.str.contains(ambiguous).all())


def _parse_formatted(cells: pl.Series, decimal_marks: Sequence[str]) -> ParseCandidates:
    text = _strip_formatting(cells)
    return {mark: _parse_with_mark(text, mark) for mark in decimal_marks}


def _parse_with_mark(text: pl.Series, decimal_mark: str) -> pl.Series:
    """Parse digits with `decimal_mark`. The other mark is valid only between groups of digits."""
    is_grouped = text.str.contains(_build_grouped_pattern(decimal_mark))
    ungrouped = text.str.replace_all(_build_thousands_pattern(decimal_mark), "")
    ungrouped = ungrouped.zip_with(is_grouped, text)
    values = ungrouped.str.replace(decimal_mark, ".", literal=True).cast(pl.Float64, strict=False)
    has_other_mark = ungrouped.str.contains(_get_other_mark(decimal_mark), literal=True)
    return values.set(text.is_not_null() & (values.is_null() | has_other_mark), float("nan"))


def _strip_formatting(cells: pl.Series) -> pl.Series:
    """Return the cells with a plain sign and exponent, and without a unit that is common to all."""
    text = mask_placeholders(cells).str.replace("\N{MINUS SIGN}", "-", literal=True)
    if text.is_in([*_BOOLEAN_DIGITS, *_BOOLEAN_DIGITS.values()]).all():
        return text.replace(_BOOLEAN_DIGITS)
    if text.str.contains("^", literal=True).any():
        text = text.str.replace(r"^10\^", "1x10^").str.replace(_POWER_OF_TEN, "${1}e")
    text = text.str.replace(_ACCOUNTING_NEGATIVE, "-${1}${2}")
    units = _extract_units(text).unique()
    is_omitted_somewhere = units.has_nulls()
    if units.count() != 1:
        return text
    if is_omitted_somewhere and not units.str.contains(_OPTIONAL_UNIT).any():
        return text
    if is_omitted_somewhere and "%" in units:
        text = _convert_fractions_to_percentages(text)
    stripped = text.str.replace(_UNIT, "").str.replace(r"^- ", "-").str.strip_chars()
    return stripped.zip_with(stripped != "", text)


def _convert_fractions_to_percentages(text: pl.Series) -> pl.Series:
    """Rewrite 0.9 as 0.9e2 among cells such as 90%, where a spreadsheet has lost its format.

    Below `_MIN_FRACTION_COUNT` distinct values they get a "?" prefix instead, so parsing fails.
    """
    has_sign = text.str.ends_with("%")
    unsigned = text.filter(~has_sign & text.str.contains(r"\d"))
    small_fraction = text.filter(has_sign).str.contains(r"^-?0?[.,]").to_numpy().mean()
    if small_fraction >= _MIN_SMALL_PERCENTAGE_FRACTION:
        return text
    if not (unsigned.str.contains(_FRACTION).all() and unsigned.str.contains("[.,]").any()):
        return text
    is_certain = unsigned.n_unique() >= _MIN_FRACTION_COUNT
    return text.str.replace(_FRACTION, "${0}e2" if is_certain else "?${0}")


def _get_other_mark(mark: str) -> str:
    return "," if mark == "." else "."


def _build_thousands_pattern(decimal_mark: str) -> str:
    return f"[{_get_other_mark(decimal_mark)} '\N{RIGHT SINGLE QUOTATION MARK}]"


def _build_grouped_pattern(decimal_mark: str) -> str:
    """Return the pattern of a number with thousands marks: 1,234,567, or India's 12,34,567."""
    mark = _build_thousands_pattern(decimal_mark)
    groups = rf"[1-9]\d{{0,2}}({mark}\d{{3}})+|[1-9]\d?({mark}\d\d)+{mark}\d{{3}}"
    return rf"^[+-]?({groups})([{decimal_mark}]\d*)?$"
