"""Convert the values of a variable to numbers or a category, and match them to known levels."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime
from typing import Any

import numpy as np
import pandas as pd

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError

_BOOLEAN_WORDS = {"false": False, "true": True}
_EPOCH = pd.Timestamp(0, unit="s", tz="UTC")


def align_rows(name: str, values: Any, index: pd.Index | None, row_count: int) -> Array:
    """Return one value for each row. A Series is first reordered to a pandas frame's `index`."""
    if isinstance(values, pd.Series) and index is not None and not values.index.equals(index):
        if not (values.index.is_unique and index.isin(values.index).all()):
            raise InputError(f"{name} has another index than the data. Pass an array instead.")
        values = values.loc[index]
    if np.shape(values)[:1] != (row_count,):
        raise InputError(
            f"{name} must name a column, or have a value for each of {row_count} rows."
        )
    return np.asarray(values)


def get_sort_key(level: str) -> tuple[str, str]:
    """Sort as R does in an English locale: ignoring case, and then lowercase first."""
    return level.casefold(), level.swapcase()


def factorize_integers(values: Array) -> tuple[Array, Array]:
    """Return the rank of each value among the distinct values, and those values in order."""
    low = int(values.min())
    if int(values.max()) - low > 2 * len(values):
        return pd.factorize(values, sort=True)
    shifted = (values - low).astype(np.intp, copy=False)  # A lookup table is faster than hashing.
    is_present = np.bincount(shifted) > 0
    return (is_present.cumsum() - 1)[shifted], np.flatnonzero(is_present).astype(values.dtype) + low


def to_category(values: pd.Series) -> pd.Series:
    """Return a categorical without unused levels, in its existing order or else sorted as in R."""
    if values.dtype == "category":
        return values.cat.remove_unused_categories()
    if values.dtype == np.int64 and len(values):
        codes, distinct = factorize_integers(values.to_numpy())
        return pd.Series(pd.Categorical.from_codes(codes, distinct), values.index, name=values.name)
    levels = (values := values.astype("category")).cat.categories
    if levels.inferred_type != "string":
        return values
    return values.cat.reorder_categories(sorted(levels, key=get_sort_key))


def convert_to_numbers(values: pd.Series) -> pd.Series:
    """Convert decimals to floats, dates to days since 1970, and durations to seconds."""
    match pd.api.types.infer_dtype(values):
        case "decimal":
            return values.astype(float)
        case "date" | "datetime" | "datetime64":
            return (pd.to_datetime(values, utc=True) - _EPOCH) / pd.Timedelta(days=1)
        case "timedelta" | "timedelta64":
            return pd.to_timedelta(values).dt.total_seconds()
    return values


def convert_constant(constant: Any, values: Any) -> Any:
    """Return `constant` as it would have been read in the column `values`, for a comparison."""
    dtype = getattr(values, "dtype", None)
    if dtype is None or np.ndim(values) != 1 or not pd.api.types.is_scalar(constant):
        return constant
    if isinstance(dtype, pd.CategoricalDtype):
        return _find_level(constant, dtype.categories)
    if not pd.api.types.is_numeric_dtype(dtype):
        return constant
    if isinstance(constant := parse_level(constant), str):
        try:
            constant = datetime.fromisoformat(constant)
        except ValueError:
            raise ValueError(f"it compares numbers or dates with the text {constant!r}") from None
    # A duration is not converted, since a difference of dates is in days, and not in seconds.
    is_date = isinstance(constant, date | np.datetime64)
    return convert_to_numbers(pd.Series([constant])).item() if is_date else constant


def _find_level(value: Any, levels: pd.Index) -> Any:
    """Return the level that matches `value`, ignoring type and case, or else `value`."""
    if value in levels:
        return value
    if not (matched := match_levels(pd.Series([value]), levels)).hasnans:
        return matched.item()
    # The reader merges spellings that differ only in case.
    candidates = [x for x in levels if str(x).casefold() == str(value).casefold()]
    return candidates[0] if len(candidates) == 1 else value


def set_reference_level(values: pd.Series, level: Any) -> pd.Series:
    """Return a category whose first level is `level`, which is matched by value or by text."""
    values = to_category(cast_whole_numbers(values))
    levels = list(values.cat.categories)
    matches = [x for x in levels if x == level] or [
        x for x in levels if str(x).lower() == str(level).lower()
    ]
    if not matches:
        raise ValueError(f"{level!r} is not a level of {values.name!r}, which has {levels[:20]}")
    reordered = matches + [x for x in levels if x not in matches]
    return values.cat.reorder_categories(
        reordered, ordered=values.cat.ordered and reordered == levels
    )


def cast_whole_numbers(values: pd.Series) -> pd.Series:
    """Return whole numbers as integers, which name levels without a ".0"."""
    is_float = pd.api.types.is_float_dtype(values)
    is_whole = is_float and ((values == values.round()) & (values.abs() < 2**63)).all()
    return values.astype(int) if is_whole else values


def parse_level(value: Any) -> Any:
    """Parse a string as a number or a boolean if possible, and otherwise return `value`."""
    if not isinstance(value, str):
        return value
    for number_type in int, float:
        with suppress(ValueError):
            return number_type(value)
    return _BOOLEAN_WORDS.get(value.strip().casefold(), value)


def match_levels(values: pd.Series, levels: Iterable[Any]) -> pd.Series:
    """Return `values` as a category with these `levels`, and missing where none matches.

    A value also matches a level of another type: True, 1 and "TRUE" are equal, and so are 2 and
    "2". Two strings that parse to the same number, such as "1.1" and "1.10", do not match.
    """
    dtype = pd.CategoricalDtype(list(levels))
    exact_codes = {level: code for code, level in enumerate(dtype.categories)}
    parsed_levels: dict[Any, list[Any]] = {}
    for level in exact_codes:
        parsed_levels.setdefault(parse_level(level), []).append(level)

    def find_code(value: Any) -> int:
        if value in exact_codes:
            return exact_codes[value]
        if len(candidates := parsed_levels.get(parse_level(value), [])) != 1:
            return -1
        [level] = candidates
        are_strings = isinstance(value, str) and isinstance(level, str)
        return -1 if are_strings and type(parse_level(level)) is not bool else exact_codes[level]

    category = values.astype("category").array
    codes = np.array([*map(find_code, category.categories), -1])[category.codes]
    return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype), values.index, name=values.name)


def validate_levels(description: str, values: pd.Series, levels: Iterable[Any]) -> pd.Series:
    """Return `values` as a category with the training `levels`, or raise for an unseen value."""
    matched = match_levels(values, levels)
    if (is_unseen := matched.isna().to_numpy()).any():
        raise InputError(
            f"{description} has the level {values[is_unseen].tolist()[0]!r} in row "
            f"{values.index[is_unseen][0]}, which the fit did not see."
        )
    return matched
