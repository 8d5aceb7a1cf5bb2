"""Normalize raw cells, so that equal values compare equal and missing values are null."""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

MISSING_TEXTS = ["", "?", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n"]
"""The lowercase strings that are a missing value in a column of any type."""

_SPREADSHEET_ERRORS = ["#n/a", "#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"]
# These are missing values among numbers and dates, but can be the name of a class or a level.
_PLACEHOLDERS = ["-", "--", ".", "\N{EN DASH}", "\N{EM DASH}", "missing", "none", "unknown"]
_ALL_MISSING_TEXTS = frozenset(MISSING_TEXTS + _SPREADSHEET_ERRORS + _PLACEHOLDERS)
_UNNORMALIZED = r"[^ -~]|  |^ | $"  # Normalization does not change a string without a match.
# Above this fraction of distinct values, deduplication costs more than it saves.
_MAX_DISTINCT_FRACTION = 0.8
# Up to this many values and keys, a Python dict is faster than Polars' query planning.
_MAX_DICT_LOOKUP_SIZE = 2000


def to_string(cells: pl.Series) -> pl.Series:
    """Return cells of any dtype as strings. 7.0 becomes "7", and NaN becomes null."""
    if cells.dtype == pl.Boolean:
        return cells.cast(pl.String).str.to_titlecase()
    if cells.dtype.is_float():
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary, pl.Duration):
        texts = [None if cell is None else str(cell) for cell in cells.to_list()]
        return pl.Series(cells.name, texts, pl.String)
    return cells.cast(pl.String)


def normalize_text(cells: pl.Series) -> pl.Series:
    """Return the strings in Unicode form NFKC, stripped, with runs of whitespace collapsed."""
    indices = cells.str.contains(_UNNORMALIZED).arg_true()
    if indices.is_empty():
        return cells
    normalized = (
        _separate_special_digits(cells.gather(indices))
        .str.normalize("NFKC")
        .str.replace_all(r"[\s\x00]+", " ")
    )
    return cells.clone().scatter(indices, normalized.str.strip_chars())


def _separate_special_digits(cells: pl.Series) -> pl.Series:
    """Separate digits that NFKC would merge into one number: 10² becomes 10^2, not 102."""
    if not cells.str.contains(r"\p{No}").any():
        return cells
    cells = cells.str.replace_all(r"(\d)([⁺⁻]?[⁰¹²³⁴-⁹])", "${1}^${2}")
    return cells.str.replace_all(r"(\d)(\p{No})|(\p{No})(\d)", "${1}${3}_${2}${4}")


def casefold(text: str) -> str:
    """Return `text` normalized and in lowercase, the form in which names are compared."""
    return casefold_list([text])[0]


def casefold_list(texts: Sequence[str | None]) -> list[str]:
    """Return the `casefold` of each of `texts`, or "" for None. ASCII needs no Polars call."""
    results = [text.lower() if text else "" for text in texts]
    if indices := _find_unnormalized(texts):
        for index, text in zip(indices, casefold_all(texts[x] for x in indices), strict=True):
            results[index] = text
    return results


def normalize_list(texts: Sequence[str | None]) -> list[str]:
    """Return the `normalize_text` of each of `texts`, or "" for None."""
    if _find_unnormalized(texts):
        texts = normalize_text(pl.Series(texts, dtype=pl.String)).to_list()
    return [text or "" for text in texts]


def _find_unnormalized(texts: Sequence[str | None]) -> list[int]:
    """Return the indices of the `texts` that match `_UNNORMALIZED`."""

    def is_normalized(text: str) -> bool:
        return text.isascii() and text.isprintable() and "  " not in f" {text} "

    # With a space between them, one test finds a leading or trailing space in any of the texts.
    if is_normalized(" ".join(filter(None, texts))):
        return []
    return [index for index, text in enumerate(texts) if text and not is_normalized(text)]


def casefold_all(texts: Iterable[str | None]) -> pl.Series:
    """Return the `casefold` of each of `texts`."""
    return normalize_text(pl.Series(list(texts), dtype=pl.String)).str.to_lowercase()


def mask_missing_cells(cells: pl.Series) -> pl.Series:
    """Return the cells as normalized strings, with null for "NA", "#DIV/0!" and the like."""
    cells = normalize_text(to_string(cells))
    return cells.set(cells.str.to_lowercase().is_in(MISSING_TEXTS + _SPREADSHEET_ERRORS), None)


def mask_placeholders(cells: pl.Series) -> pl.Series:
    """Return `mask_missing_cells` in lowercase, with null for "-", "unknown" and the like too."""
    cells = mask_missing_cells(cells).str.to_lowercase()
    return cells.set(cells.is_in(_PLACEHOLDERS), None)


def clear_placeholders(texts: Sequence[str | None]) -> list[str]:
    """Return `mask_placeholders` of a short list, with "" for null."""
    return ["" if text in _ALL_MISSING_TEXTS else text for text in casefold_list(texts)]


def find_empty_rows(cells: pl.DataFrame) -> pl.Series:
    """Return a mask of the rows in which every cell is null or whitespace."""
    candidates = pl.int_range(cells.height, eager=True)
    for column in cells:
        if candidates.is_empty():
            break
        values = column if len(candidates) == len(column) else column.gather(candidates)
        if values.dtype == pl.String:
            values = values.str.strip_chars(" \t\0\N{NO-BREAK SPACE}").replace("", None)
        candidates = candidates.filter(values.is_null())
    return pl.repeat(False, cells.height, eager=True).scatter(candidates, True)


def find_indices(values: pl.Series, keys: pl.Series, default: int) -> NDArray[np.int32]:
    """Return the index of each of `values` in the distinct `keys`, or `default` if it is absent."""
    if len(values) + len(keys) <= _MAX_DICT_LOOKUP_SIZE:
        index_by_key = {key: index for index, key in enumerate(keys.to_list())}
        return np.array([index_by_key.get(value, default) for value in values.to_list()], np.int32)
    key_indices = pl.int_range(len(keys), dtype=pl.Int32, eager=True)
    indices = values.replace_strict(keys, key_indices, default=default, return_dtype=pl.Int32)
    return indices.cast(pl.Int32).to_numpy()


def apply_to_distinct(
    cells: pl.Series, function: Callable[[pl.Series], dict[str, pl.Series]]
) -> dict[str, pl.Series]:
    """Return the elementwise `function(cells)`, computed on the distinct cells if many repeat."""
    distinct = cells.unique()
    if len(distinct) > _MAX_DISTINCT_FRACTION * len(cells):
        return function(cells)
    indices = pl.Series(find_indices(cells, distinct, 0), dtype=pl.UInt32)
    return {key: values.gather(indices) for key, values in function(distinct).items()}


def sample_evenly(cells: pl.Series, max_count: int) -> pl.Series:
    """Return at most `max_count` cells at equal intervals."""
    return cells.gather_every(len(cells) // max_count + 1)


def split_name(name: str) -> list[str]:
    """Return the words of a name in lowercase: ["customer", "id"] for "customerID"."""
    spaced = re.sub(r"([a-z])([A-Z])", r"\1 \2", name)
    return [word.lower() for word in re.findall(r"[^\W_]+", spaced)]
