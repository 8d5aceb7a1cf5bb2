"""Parse cells as dates and times, in days since 1970. A time with a zone is converted to UTC.

The text is rewritten into three space-separated fields and a time, which Polars then parses.
"""

import re
from collections.abc import Sequence
from datetime import date
from functools import partial
from typing import Literal

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.tables.cells import (
    apply_to_distinct,
    mask_missing_cells,
    mask_placeholders,
    to_string,
)
from torchlogit.tables.dialect import DATE_ORDERS
from torchlogit.tables.parsing.numbers import ParseCandidates
from torchlogit.tables.table import Table, quote_value

_SECONDS_PER_DAY = 86_400
# January 1 of the years 2 and 2999. Databases write 0001-01-01 or 9999-12-31 for a missing date.
_FIRST_VALID_DAY, _FIRST_INVALID_DAY = -718_797, 375_835
_ISO_FORMATS = {10: "%Y-%m-%d", 19: "%Y-%m-%d %H:%M:%S"}  # By length.
_WEEKDAY = r"^((mon|tue|wed|thu|fri|sat|sun)[a-z]*|\pL+(di|dì|tag|dag)|dimanche|mittwoch)\.?,? "
# In English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTH_NAMES = {
    "jan": "january januar jänner jän janvier janv enero ene gennaio gen janeiro januari",
    "feb": "february februar février fevrier févr fév febrero febbraio fevereiro fev februari",
    "mar": "march märz maerz mär mrz mars marzo março maart mrt",
    "apr": "april avril avr abril abr aprile",
    "may": "mai mayo maggio mag maio mei",
    "jun": "june juni juin junio giugno giu junho",
    "jul": "july juli juillet juil julio luglio lug julho",
    "aug": "august août aout agosto ago augustus",
    "sep": "september sept septembre septiembre settembre setembro set",
    "oct": "october oktober okt octobre octubre ottobre ott outubro out",
    "nov": "november novembre noviembre novembro",
    "dec": "december dezember dez décembre decembre déc diciembre dicembre dic dezembro",
}
_WORD_REPLACEMENTS = {
    f" {name} ": f" {month} " for month, names in _MONTH_NAMES.items() for name in names.split()
}
_FILLER_WORD = r"\b(the|of|de|del|den|le)\b"
_TIME = (
    r"(?:^|,? (?:at |- |um |à )?|t)"
    r"(?<hour>\d{1,3}):(?<minute>[0-5]\d)(?::(?<second>[0-5]\d(?:\.\d+)?))?"
    r" ?(?:(?<meridiem>[ap])\.?m\.?)? ?(?:z|utc|gmt)?"
    r"(?:(?<offset_hours>[+-]\d\d):?(?<offset_minutes>\d\d)?)?$"
)
# The UTC offset of each zone abbreviation. The US zones are those of RFC 2822.
_ZONE_OFFSETS = {
    f" {zone}{season}t": f" {hours + (season == 'd'):03}"
    for zone, hours in {"e": -5, "c": -6, "m": -7, "p": -8}.items()
    for season in "sd"
}
_ZONE_OFFSETS |= {" bst": " +01", " cet": " +01", " cest": " +02", " eet": " +02", " eest": " +03"}
_ZONE_OFFSETS |= {" ist": " +0530", " sgt": " +08", " hkt": " +08", " jst": " +09", " kst": " +09"}
_ZONE_OFFSETS |= {" aest": " +10", " aedt": " +11", " nzst": " +12", " nzdt": " +13"}
# Other spellings of a time, each with its replacement in the form that _TIME matches.
_TIME_SPELLINGS = {
    r"(:\d\d.*?) ?(\[[a-z_/+-]+\]|\([a-z ]+\))$": "$1",  # A zone's name after its offset.
    r"^(\d\d?/?[a-z]{3}/?\d{2,4}):(\d\d?:)": "$1 $2",  # SAS, and web server logs.
    r"^(\d{8})[t_ -]?(\d\d)([0-5]\d)([0-5]\d)": "$1 $2:$3:$4",
    r"^(\d{8})[t_ -]?(\d\d)([0-5]\d)(z?)$": "$1 $2:$3$4",
    r"^(\d{4}-\d\d-\d\d|\d\d?\S\w+\S\d{2,4})[t_ -](\d\d?)[.-](\d\d)[.-](\d\d)": "$1 $2:$3:$4",
    r"^(\d{4}-\d\d-\d\d)_": "$1 ",
    r" (\d\d?)h([0-5]\d)$": " $1:$2",
    r" (\d\d?) ?([ap]m)$": " $1:00 $2",
    r"(:\d\d),(\d+)": "$1.$2",
}
_MAX_LENGTH_WITHOUT_TIME = len("2024-02-13")
_ISO_WEEK = r"^(\d{4})-?w(\d\d)(?:-?([1-7]))?$"
_TWO_DIGIT_FIELDS = r"^\s*([0-9]{2})[-/.]([0-9]{2})[-/.]([0-9]{2})\b"
_YEAR_AFTER_TIME = r"^([a-z]+ \d\d?) (\d\d?:.+) (\d{4})$"
_QUARTER_MONTHS = {"q1": "jan", "q2": "apr", "q3": "jul", "q4": "oct"}
# A spreadsheet stores a date as days since 1900. This matches the years 1927 to 2064.
_SERIAL_DATE, _SERIAL_OF_1970 = r"^[1-5]\d{4}(\.\d+)?$", 25_569
_FIELD_PATTERNS = {"%d": r"\d\d?", "%m": r"\d\d?", "%b": "[a-z]{3}", "%Y": r"\d{4}"}
_UNAMBIGUOUS_FORMATS = ["%Y %m %d", "%Y %b %d", "%d %b %Y", "%b %d %Y"]
# The fields of a date in the order "ymd" are reversed before they are parsed.
_FORMATS_BY_ORDER = {"dmy": "%d %m %Y", "mdy": "%m %d %Y", "ymd": "%d %m %Y"}
# The maximum of a day field is usually one of these, and that of a two-digit year seldom is.
_MONTH_LENGTHS = range(28, 32)

_CENTURY_DAYS = 36_525  # Exact from March 1900 to February 2100.
_BIRTH_NAME = re.compile(r"birth|born|(?<![a-z])dob(?![a-z])|geb|naiss|nacim", re.IGNORECASE)
_FUTURE_NAME = re.compile(r"due|expir|matur|renew|retire|until|(?<![a-z])end", re.IGNORECASE)
_MIN_GAP_DAYS = 10 * 365  # Without such a gap between dates, the 100 years end this year.

# A day, a month and a year in any language, for dates that the parser may not support.
_DATE_SHAPE = (
    r"^(\pL+\W{1,2})?(\d\d?\W{1,2}(\d\d?|\pL{3,})\W{1,2}(19|20)\d\d|\d\d?/\d\d?/\d\d"
    r"|(19|20)\d\d\W{1,2}([01]?\d|\pL{3,})\W{1,2}[0-3]?\d|\pL{3,}\W{1,2}\d\d?, (19|20)\d\d)"
    r"([T\s,].{0,30})?\.?$"
)
_MIN_DATE_FRACTION = 0.8  # Leaves a margin for typing errors.


def parse_dates(cells: pl.Series, orders: Sequence[str]) -> ParseCandidates:
    """Parse `cells` as days since 1970 in each of `orders`, such as "dmy"."""
    return {
        order: _mask_extreme_dates(days) for order, days in _parse_any_dtype(cells, orders).items()
    }


def _mask_extreme_dates(days: pl.Series) -> pl.Series:
    values = days.to_numpy()
    is_extreme = (values < _FIRST_VALID_DAY) | (values >= _FIRST_INVALID_DAY)
    return days.set(pl.Series(is_extreme), None) if is_extreme.any() else days


def _parse_any_dtype(cells: pl.Series, orders: Sequence[str]) -> ParseCandidates:
    """Convert native dates and uniform ISO 8601 strings directly, and parse all others."""
    if cells.dtype in (pl.Date, pl.Datetime):
        return {"": _to_days(cells)}
    cells = to_string(cells)
    first = cells.drop_nulls().first()
    if isinstance(first, str) and re.match(r"\d{4}-", first) and len(first) in _ISO_FORMATS:
        parsed = cells.str.to_datetime(_ISO_FORMATS[len(first)], strict=False)
        if parsed.count() == cells.count() and (cells.str.len_bytes() == len(first)).all():
            return {"": _to_days(parsed)}
    return apply_to_distinct(cells, partial(_parse_text, orders=orders))


def are_compact_dates(cells: pl.Series) -> bool:
    """Return whether every cell is a date such as 20240213, which is also a valid number."""
    pattern = r"^(19|20)\d{6}(([01]\d|2[0-3])([0-5]\d){1,2})?$"
    if not re.match(pattern, str(cells.drop_nulls().first()).removesuffix(".0")):
        return False
    text = mask_placeholders(cells.unique()).drop_nulls()
    dates = text.str.head(8).str.to_date("%Y%m%d", strict=False)
    return text.str.contains(pattern).all() and not dates.has_nulls()


def get_conventional_order(cell: str) -> str | None:
    """Return "dmy" for a date with periods, as 01.02.2024, and None for other separators."""
    return "dmy" if re.match(r"\s*\d\d?\.", cell) else None


def has_two_digit_year(cells: pl.Series) -> pl.Series:
    """Return a mask of the dates that have no century. It is False for a time alone."""
    if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return pl.repeat(False, len(cells), eager=True)

    def match_cells(distinct: pl.Series) -> dict[str, pl.Series]:
        calendar = _normalize_time(distinct).str.replace(_TIME, "")
        return {"": (calendar != "") & ~calendar.str.contains(r"\d{4}")}

    if to_string(cells).str.contains(r"^[^:]*\d{4}").all():
        return pl.repeat(False, len(cells), eager=True)
    return apply_to_distinct(to_string(cells), match_cells)[""].fill_null(False)


def may_start_with_year(cells: pl.Series) -> bool:
    """Return whether dates such as 24-03-15 seem to have the year first and the day last."""
    if cells.dtype != pl.String or not re.match(_TWO_DIGIT_FIELDS, str(cells.drop_nulls().first())):
        return False
    fields = cells.unique().str.extract_groups(_TWO_DIGIT_FIELDS).struct.unnest().drop_nulls()
    first, middle, last = (set(values) for values in fields.cast(pl.Int8))
    # A day field has more distinct values than a year or month field, and spans a whole month.
    ends_with_day = len(last) > max(len(first), 11) and 1 <= min(last) <= 5
    ends_with_day = ends_with_day and max(last) in _MONTH_LENGTHS
    # Years are nearly consecutive. Month-end days are too, so those are ruled out.
    starts_with_year = max(first) - min(first) < len(first) + 3 and min(first) < _MONTH_LENGTHS[0]
    return ends_with_day and starts_with_year and max(middle) <= 12 < max(first)


def are_days_without_year(text: pl.Series) -> bool:
    """Return whether cells such as Jan-05 are a month and a day, not a month and a year."""
    last = text.str.extract(r"^\pL{3}-([0-9]{2})$").cast(pl.Int8).max()
    return isinstance(last, int) and last in _MONTH_LENGTHS


def format_date(days: float) -> str:
    """Return days since 1970 in ISO 8601, with the time if it is not midnight."""
    unit: Literal["m", "D"] = "m" if days % 1 else "D"
    text = np.datetime_as_string(np.datetime64(round(days * _SECONDS_PER_DAY), "s"), unit)
    return str(text).removeprefix("1970-01-01T").replace("T", " ")


def _to_days(timestamps: pl.Series) -> pl.Series:
    return timestamps.dt.epoch("ms") / (1000 * _SECONDS_PER_DAY)


def _normalize_time(cells: pl.Series) -> pl.Series:
    """Return the cells in lowercase, without a weekday, and with any time at the end."""
    text = mask_placeholders(cells)
    if not (text.str.len_bytes() > _MAX_LENGTH_WITHOUT_TIME).any():
        return text
    text = text.str.replace(_WEEKDAY, "").str.replace_many(_ZONE_OFFSETS)
    if not text.str.contains(r"^[\d/.-]+ \d\d?:\d\d(:\d\d)?( [ap]m)?$").all():
        for pattern, replacement in _TIME_SPELLINGS.items():
            text = text.str.replace(pattern, re.sub(r"\$(\d)", r"${\1}", replacement))
    return text.str.replace(_YEAR_AFTER_TIME, "$1 $3 $2")


def _parse_text(cells: pl.Series, orders: Sequence[str]) -> ParseCandidates:
    """Parse the date and the time separately, so that each distinct date is parsed once."""
    text = _normalize_time(cells)
    calendars = apply_to_distinct(
        text.str.replace(_TIME, ""), partial(_parse_calendar_dates, orders=orders)
    )
    seconds, candidates = _parse_times(text), {}
    for order, calendar in calendars.items():
        timestamps = (1000 * (calendar * _SECONDS_PER_DAY + seconds)).round() / (
            1000 * _SECONDS_PER_DAY
        )
        candidates[order] = timestamps.set(text.is_not_null() & timestamps.is_null(), float("nan"))
    return candidates


def _parse_calendar_dates(text: pl.Series, orders: Sequence[str]) -> ParseCandidates:
    """Parse dates without a time. "" is day 0, and a week, month or quarter is its first day."""
    words = _split_fields(text, is_year_first="ymd" in orders)
    days = pl.repeat(None, len(text), dtype=pl.Float64, eager=True).set(text == "", 0.0)
    if (is_serial := text.str.contains(_SERIAL_DATE).fill_null(False)).any():
        days = (text.cast(pl.Float64, strict=False) - _SERIAL_OF_1970).zip_with(is_serial, days)
    if (is_week := text.str.contains(_ISO_WEEK).fill_null(False)).any():
        weeks = text.str.replace(_ISO_WEEK, "$1 $2 $3").str.replace(r" $", " 1")
        days = _to_days(weeks.str.to_date("%G %V %u", strict=False)).zip_with(is_week, days)
    for date_format in _UNAMBIGUOUS_FORMATS:
        days = _apply_format(days, words, date_format)
    return {order: _apply_format(days, words, _FORMATS_BY_ORDER[order]) for order in orders}


def _split_fields(text: pl.Series, is_year_first: bool) -> pl.Series:
    """Rewrite dates as three fields separated by spaces, with a four-digit year."""
    for quarter, month in _QUARTER_MONTHS.items():
        pattern = rf"^(?:(\d{{4}})[-/ ]?{quarter}|{quarter}[-/ ](\d{{4}}))$"
        text = text.str.replace(pattern, month + " ${1}${2}")
    return (
        text.str.replace(r"^(\d{4})(\d\d)(\d\d)$", "$1 $2 $3")  # 20240213
        .str.replace(r"^(\d{4}) ?[年년] ?(\d+) ?[月월] ?(\d+) ?[日일]$", "$1 $2 $3")
        .str.replace(r"^(\d{4})(?:[-/]|m)(\d\d)$", "$1 $2 1")  # 2024-02
        .str.replace(r"^([a-z]{3}-\d\d)$", "1-$1")  # feb-24
        .str.replace(r"^(\d\d?)/((?:19|20)\d\d)$", "$2 $1 1")  # 02/2024
        .str.replace(r"(\d)(st|nd|rd|th|er)\b", "$1")  # 13th
        .str.replace_all(_FILLER_WORD, "")
        .str.replace(r"\pL{3,}", " $0 ")  # 13feb2024
        .str.replace_many(_WORD_REPLACEMENTS)
        .str.replace_all(r"[-/.,_' ]+", " ")
        .str.strip_chars()
        .str.replace(r"^(\d\d) (\S+) (\d\d?)$", "$3 $2 $1" if is_year_first else "$0")
        .str.replace(r"^([a-z]{3} \d{4})$", "1 $1")  # feb 2024
        # These centuries are provisional. `shift_into_century` sets the final one.
        .str.replace(r"^(\S{1,3} \S+) ([0-4]\d)$", "$1 20$2")
        .str.replace(r"^(\S{1,3} \S+) ([5-9]\d)$", "$1 19$2")
    )


def _apply_format(days: pl.Series, words: pl.Series, date_format: str) -> pl.Series:
    """Return `days` with the cells of `words` that have `date_format` replaced by their dates."""
    is_match = words.str.contains(
        f"^{' '.join(_FIELD_PATTERNS[field] for field in date_format.split())}$"
    )
    if not is_match.any():
        return days
    return _to_days(words.str.to_date(date_format, strict=False)).zip_with(
        is_match.fill_null(False), days
    )


def _parse_times(text: pl.Series) -> pl.Series:
    """Return the seconds since midnight in UTC, which are 0 for a cell without a time."""
    hour, minute, second, offset_hours, offset_minutes = (
        pl.col(name).cast(pl.Float64).fill_null(0)
        for name in ("hour", "minute", "second", "offset_hours", "offset_minutes")
    )
    meridiem = pl.col("meridiem")
    hour = pl.when(meridiem.is_null()).then(hour).otherwise(hour % 12 + 12 * (meridiem == "p"))
    is_negative = pl.col("offset_hours").str.starts_with("-").fill_null(False)
    offset = 60 * offset_hours + pl.when(is_negative).then(-offset_minutes).otherwise(
        offset_minutes
    )
    fields = text.str.extract_groups(f"(?-u){_TIME}").struct.unnest()
    return fields.select(60 * (60 * hour + minute - offset) + second).to_series()


def choose_first_year(days: Array, has_two_digits: Array, name: str) -> int:
    """Return the first of the 100 years that a two-digit year in column `name` can mean.

    They are centered on the dates with four-digit years, if those are the majority. Otherwise the
    dates are taken as one contiguous period, whose median is in the past unless `name` matches
    `_FUTURE_NAME`. Birth dates are never in a future year.
    """
    today, is_known = np.datetime64(date.today()).astype(float), ~np.isnan(days)
    four_digit_days, two_digit_days = (
        days[is_known & ~has_two_digits],
        days[is_known & has_two_digits],
    )
    if len(four_digit_days) >= max(len(two_digit_days), 1):
        center = np.quantile(four_digit_days, [0.01, 0.99]).mean()
    else:
        # Two-digit years are cyclic, so the period starts after the widest gap between dates.
        offsets = np.sort(days[is_known] % _CENTURY_DAYS)
        gaps = np.diff(offsets, append=offsets[:1] + _CENTURY_DAYS)
        center = today - _CENTURY_DAYS / 2
        if gaps.max(initial=0) >= _MIN_GAP_DAYS:
            period = np.roll(offsets, -1 - gaps.argmax())
            period = period[0] + (period - period[0]) % _CENTURY_DAYS
            latest_median = today + _CENTURY_DAYS / 2 * bool(_FUTURE_NAME.search(name))
            shift = (latest_median - np.median(period)) // _CENTURY_DAYS * _CENTURY_DAYS
            center = (period[0] + period[-1]) / 2 + shift
    start = np.datetime64(round(center - _CENTURY_DAYS / 2), "D").astype("datetime64[Y]")
    first_year = 1971 + int(start.astype(int))
    return min(first_year, date.today().year - 99) if _BIRTH_NAME.search(name) else first_year


def shift_into_century(days: Array, has_two_digits: Array, first_year: int) -> Array:
    """Move the dates that have a two-digit year into the 100 years from `first_year`."""
    start = np.datetime64(first_year - 1970, "Y").astype("datetime64[D]").astype(float)
    return days - (days - start) // _CENTURY_DAYS * _CENTURY_DAYS * has_two_digits


def resemble_dates(cells: pl.Series) -> bool:
    """Return whether most cells have a day, a month and a year, in any language."""
    text = mask_missing_cells(cells)
    return bool(text.str.contains(_DATE_SHAPE).sum() > _MIN_DATE_FRACTION * text.count())


def find_unknown_date(table: Table, name: str) -> int | None:
    """Return the row number of the first cell that parses in neither date order, or None."""
    candidates = parse_dates(table.cells[name], DATE_ORDERS).values()
    is_unknown = pl.DataFrame([x.is_nan().alias(str(i)) for i, x in enumerate(candidates)])
    indices = is_unknown.select(pl.all_horizontal(pl.all())).to_series().arg_true()
    return table.get_location(indices[0])[1] if len(indices) else None


def validate_one_date_order(table: Table, name: str) -> None:
    """Raise InputError if some cells have the day first, and others the month."""
    candidates = parse_dates(table.cells[name], DATE_ORDERS)
    if len(candidates) < len(DATE_ORDERS):
        return
    is_dmy, is_mdy = (values.is_not_nan().fill_null(False) for values in candidates.values())
    rare, common = sorted((is_dmy & ~is_mdy, is_mdy & ~is_dmy), key=lambda mask: mask.sum())
    if rare.any():
        example = common.arg_true()[0]
        raise table.create_cell_error(
            name,
            rare,
            "is not a date like the rest of the column: "
            f"{quote_value(table.cells[example, name])} in row {table.get_location(example)[1]} "
            "has the day and the month in the other order. Save the dates as YYYY-MM-DD, or drop "
            "the column.",
        )
