"""Mask the missing values that depend on the column: `na_values`, and sentinel values.

A sentinel value is a conventional code, such as -999 or 1900-01-01, that stands for a missing
value. It is recognized only if a gap separates it from the other values of its column.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.common.errors import warn
from torchlogit.tables.cells import casefold_all, normalize_text, to_string
from torchlogit.tables.dialect import Dialect
from torchlogit.tables.parsing.dates import format_date
from torchlogit.tables.table import NumericType, Table, quote_value

type SentinelBounds = tuple[float, float]
"""A code at or below the first bound, or at or above the second, is a missing value."""

UNBOUNDED: SentinelBounds = -math.inf, math.inf

# Surveys write 999 for no answer, and 998, 997, 888 or 777 for other reasons.
_NINES = re.compile(r"-?99+(\.9+)?|-9(\.9+)?")
_NUMBER_CODE = re.compile(rf"{_NINES.pattern}|-?(9+[678]|77+|88+)|-[1-8]|-999\.25")
_INTEGER_LIMITS = {-(2.0**15), 2.0**15 - 1, 2.0**16 - 1, -(2.0**31), 2.0**31 - 1, 2.0**32 - 1}
_FILL_VALUE_RANGE = 1e20, 3.5e38  # NetCDF and GIS files use values up to float32's maximum.
# The zero or the limit of a date in SQL Server, Excel, SAS, Unix and data warehouses.
_EPOCHS = "1753-01-01", "1800-01-01", "1899-12-30", "1899-12-31", "1900-01-01", "1901-01-01"
_LATER_CODES = "1960-01-01", "1970-01-01", "2099-01-01", "2099-12-31", "2100-01-01", "2199-12-31"
_DATE_CODES = np.array([*_EPOCHS, *_LATER_CODES], "datetime64[D]").astype(float)
_PRICE_NAME = re.compile(r"price|cost|(?<![a-z])fees?\b|msrp", re.IGNORECASE)
_YEAR_NAME = re.compile(r"year(?!s)|(?<![a-z])yr(?!s)", re.IGNORECASE)

# The minimum gap between a sentinel and the other values, divided by their range: for a code of
# all nines, for any other ("weak") code, and for a warning about a value that is not a code.
_MIN_GAP, _MIN_GAP_OF_WEAK_CODE, _MIN_GAP_OF_OTHER_VALUE = 1, 3, 5
# A smaller gap suffices for a spike: a code in `_MIN_REPEAT_COUNT` rows, whose gap exceeds the
# span of the nearest `_NEIGHBOR_COUNT` distinct values.
_NEIGHBOR_COUNT, _MIN_REPEAT_COUNT = 10, 5
_MAX_STEP_OF_SMALL_SCALE = 4  # A larger step, as in -9, -8, -1, 1, 2, indicates survey codes.
_MAX_FRACTION_ENDING_IN_NINE = 0.4  # Above it, 999 is a price like 199 and 499.
_MAX_PRICE = 10_000  # Under a name such as "price", a lower code is a real price.

type NaValues = Mapping[str, tuple[str, ...]]
"""The values that mean missing in each column, as text."""

MISSING_LEVEL = "."
"""SAS and Stata write a period for a missing level, as they do for a missing number."""

_MIDNIGHT = r" 00:00:00(\.0+)?$"
_DECIMAL_COMMA = r",(\d\d?)$"


def find_sentinel_bounds(values: Array, numeric_type: NumericType, name: str) -> SentinelBounds:
    """Return the bounds beyond which a conventional code in column `name` is a missing value.

    They include the codes in `values` that a gap separates from the other values, and codes far
    outside their range, which only later rows may have. NaN in `values` is ignored.
    """
    minimum, maximum = _find_extremes(values)
    if not -math.inf < minimum < maximum < math.inf:
        return UNBOUNDED
    low, high = UNBOUNDED
    if _is_code(minimum, numeric_type) or _is_code(maximum, numeric_type):
        distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        # The high end is tested first, without the low codes, which would widen the range.
        start = min(_count_leading_codes(distinct, numeric_type), max(len(distinct) - 3, 0))
        stop = len(distinct)
        stop -= _count_sentinels(distinct[start:][::-1], counts[start:][::-1], numeric_type, name)
        start = _count_sentinels(distinct[:stop], counts[:stop], numeric_type, name)
        low = distinct[start - 1] if start else low
        high = distinct[stop] if stop < len(distinct) else high
        minimum, maximum = distinct[start], distinct[stop - 1]
    far_low, far_high = _find_far_codes(float(minimum), float(maximum), numeric_type, name)
    return float(max(low, far_low)), float(min(high, far_high))


def find_sentinels(values: Array, bounds: SentinelBounds, numeric_type: NumericType) -> Array:
    """Return the indices of the sentinel values."""
    outside = np.flatnonzero((values <= bounds[0]) | (values >= bounds[1]))
    if not len(outside):
        return outside
    distinct = np.unique(values[outside])
    codes = [value for value in distinct.tolist() if _is_code(value, numeric_type)]
    return outside[np.isin(values[outside], codes)]


def warn_of_sentinels(name: str, counts: Mapping[float, int], numeric_type: NumericType) -> None:
    """Warn that column `name` has sentinel values. `counts` has the row count of each."""
    listed = " or ".join(_format_value(value, numeric_type) for value in sorted(counts))
    row_count = sum(counts.values())
    warn(
        f"Column {quote_value(name)} has the sentinel value {listed} in {row_count:,} "
        f"row{'s' * (row_count > 1)}, and it is read as missing. If it is a real value, pass "
        "keep_sentinels=True (--keep-sentinels)."
    )


def warn_of_repeated_outlier(name: str, values: Array, numeric_type: NumericType) -> None:
    """Warn of a value that repeats far beyond all others, but is not a conventional code."""
    for extreme in _find_extremes(values):
        is_extreme = values == extreme
        if extreme and 2 <= np.count_nonzero(is_extreme) < len(values) / 2:
            # Halved, so that differences cannot overflow.
            low, high = (value / 2 for value in _find_extremes(values[~is_extreme]))
            gap = max(low - extreme / 2, extreme / 2 - high)
            if 0 < high - low < gap / _MIN_GAP_OF_OTHER_VALUE:
                warn(
                    f"Column {quote_value(name)} repeats {_format_value(extreme, numeric_type)}, "
                    "far beyond its other values. If it means missing, pass it in na_values "
                    "(--na-values)."
                )


def _find_extremes(values: Array) -> tuple[float, float]:
    """Return the minimum and the maximum, which are NaN only if every value is."""
    minimum, maximum = (ufunc.reduce(values, initial=math.nan) for ufunc in (np.fmin, np.fmax))
    return float(minimum), float(maximum)


def _format_value(value: float, numeric_type: NumericType) -> str:
    if numeric_type == "date":
        return format_date(value)
    # Seven digits, so that -999.9 is the same code in float32.
    return f"{value:.0f}" if value % 1 == 0 and abs(value) < 2**53 else f"{value:.7g}"


def _is_code(value: float, numeric_type: NumericType) -> bool:
    """Return whether `value` is conventionally used for a missing value."""
    if numeric_type == "date":
        return value // 1 in _DATE_CODES
    is_fill_value = _FILL_VALUE_RANGE[0] <= abs(value) <= _FILL_VALUE_RANGE[1]
    if is_fill_value or value in _INTEGER_LIMITS:
        return True
    return bool(_NUMBER_CODE.fullmatch(_format_value(value, numeric_type)))


def _count_leading_codes(distinct: Array, numeric_type: NumericType) -> int:
    """Return how many of the first `distinct` values are conventional codes."""
    indices = (index for index, value in enumerate(distinct) if not _is_code(value, numeric_type))
    return next(indices, len(distinct))


def _count_sentinels(distinct: Array, counts: Array, numeric_type: NumericType, name: str) -> int:
    """Return how many leading values of `distinct`, sorted from one extreme, are sentinels."""
    for size in range(min(_count_leading_codes(distinct, numeric_type), len(distinct) - 2), 0, -1):
        codes, others, row_count = distinct[:size], distinct[size:], int(counts[:size].sum())
        gap, width = abs(others[0] - codes[-1]), abs(others[-1] - others[0])
        is_spike = (
            counts[:size][abs(codes - codes[-1]) <= gap].sum() >= _MIN_REPEAT_COUNT
            and len(others) > _NEIGHBOR_COUNT
            and gap > abs(others[_NEIGHBOR_COUNT] - others[0])
        )
        if numeric_type == "date":
            if gap > _MIN_GAP * width or (is_spike and gap > width / 2):
                return size
        elif _are_number_sentinels(codes, others, row_count, gap / width, is_spike, name):
            return size
    return 0


def _are_number_sentinels(
    codes: Array, others: Array, row_count: int, relative_gap: float, is_spike: bool, name: str
) -> bool:
    """Return whether `codes`, in `row_count` rows, are too far from `others` to be real values.

    Both arrays are sorted from the extreme inward. `relative_gap` is the gap between them divided
    by the range of `others`. For `is_spike`, see `_NEIGHBOR_COUNT`.
    """
    innermost = float(codes[-1])
    if (innermost < 0) != (innermost < others[0]):  # Such as 99 below values near 1,000.
        return False
    has_nines = any(_NINES.fullmatch(_format_value(code, "number")) for code in codes)
    is_far = relative_gap > (_MIN_GAP if has_nines else _MIN_GAP_OF_WEAK_CODE)
    if np.abs(codes).max() >= _FILL_VALUE_RANGE[0]:
        return relative_gap > _FILL_VALUE_RANGE[0] ** 0.5
    if -10 < innermost < 0:
        # Small negative codes are real values in a column that has other negative ones.
        skips_zero = others[0] > 0 and np.diff([*codes, 0]).max() > _MAX_STEP_OF_SMALL_SCALE
        is_separate = is_spike or (has_nines and (is_far or skips_zero or innermost <= -7))
        return bool(others[0] >= 0 and row_count > 1 and is_separate)
    if innermost < 0:
        return is_far or (has_nines and (is_spike or others[0] >= 0))
    if _PRICE_NAME.search(name) and innermost < _MAX_PRICE:
        return False
    if len(others) > 2 and np.mean(others // 1 % 10 == 9) > _MAX_FRACTION_ENDING_IN_NINE:
        return False
    # A two-digit code is easily a real value, such as a score or a year.
    if innermost < 100 and (row_count == 1 or not has_nines or _YEAR_NAME.search(name)):
        return False
    if row_count == 1:
        return has_nines and relative_gap > _MIN_GAP_OF_WEAK_CODE
    return is_far or (has_nines and is_spike)


def _find_far_codes(
    minimum: float, maximum: float, numeric_type: NumericType, name: str
) -> SentinelBounds:
    """Return bounds for later rows: the nearest codes that even in one row would be sentinels."""
    margin = _MIN_GAP_OF_WEAK_CODE * (maximum - minimum)
    if numeric_type == "date":
        # `_LATER_CODES` can be real dates in a new row.
        last_epoch = float(_DATE_CODES[len(_EPOCHS) - 1])
        return last_epoch if last_epoch < minimum - margin else -math.inf, math.inf
    lows = (-code for code in _generate_nines(2) if minimum >= 0 or -code < minimum - margin)
    highs = (code - 1 for code in _generate_nines(3) if code > maximum + margin)
    return next(lows, -math.inf), math.inf if _PRICE_NAME.search(name) else next(highs, math.inf)


def _generate_nines(min_digit_count: int) -> Iterator[float]:
    return (10.0**digit_count - 1 for digit_count in range(min_digit_count, 16))


def resolve_na_values(table: Table, dialect: Dialect) -> NaValues:
    """Return `dialect.na_values` by the table's column names, omitting the columns it lacks."""
    values_by_name = dialect.get_na_values()
    common_values = values_by_name.pop(None, ())
    resolved = dict.fromkeys(table.cells.columns, common_values) if common_values else {}
    for name, values in values_by_name.items():
        if name is not None and table.has_column(name):
            resolved[table.find_column(name)] = (*common_values, *values)
    return resolved


def validate_na_names(table: Table, dialect: Dialect) -> None:
    """Raise InputError if `dialect.na_values` names a column that the training table lacks."""
    for name in filter(None, dialect.get_na_values()):
        table.find_column(name)


def mask_na_values(table: Table, na_values: NaValues) -> Table:
    """Return `table` with nulls in place of `na_values`."""
    masked = [
        mask_cells(table.cells[name], values)
        for name, values in na_values.items()
        if values and name in table.cells.columns
    ]
    return replace(table, cells=table.cells.with_columns(masked)) if masked else table


def mask_cells(cells: pl.Series, na_values: Collection[str]) -> pl.Series:
    """Return `cells` with nulls for `na_values`, ignoring letter case. -9 matches -9.0."""
    if tuple(na_values) == (MISSING_LEVEL,) and cells.dtype == pl.String:  # The common case.
        return set_null(cells, cells.str.strip_chars() == MISSING_LEVEL)
    texts = casefold_all(na_values)
    numbers = texts.cast(pl.Float64, strict=False).drop_nulls()
    strings = to_string(cells)
    distinct = strings.unique()
    keys = normalize_text(distinct).str.to_lowercase().str.replace(_MIDNIGHT, "")
    is_match = keys.is_in(texts.implode())
    if len(numbers):
        values = keys.str.replace(_DECIMAL_COMMA, ".$1").cast(pl.Float64, strict=False)
        is_match |= values.is_in(numbers.implode())
    if not is_match.any():
        return cells
    return set_null(cells, strings.is_in(distinct.filter(is_match).implode()))


def set_null(cells: pl.Series, is_missing: pl.Series) -> pl.Series:
    """Return `cells`, of any dtype, with nulls where `is_missing` is true."""
    if not is_missing.any():
        return cells
    return pl.select(pl.when(~is_missing).then(cells)).to_series().alias(cells.name)


def mask_sentinels(
    values: pl.Series, bounds: SentinelBounds, numeric_type: NumericType, counts: Counter[float]
) -> pl.Series:
    """Return Float64 `values` with nulls in place of the sentinels, which are added to `counts`."""
    array = values.to_numpy()
    if not len(indices := find_sentinels(array, bounds, numeric_type)):
        return values
    counts.update(array[indices].tolist())
    return values.clone().scatter(indices, None)
