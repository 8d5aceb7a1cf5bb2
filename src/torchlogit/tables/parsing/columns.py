"""Typed columns, which are the input of the encoders. `text.py` defines `TextColumn`."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.tables.cells import find_indices, mask_missing_cells, to_string
from torchlogit.tables.parsing.text import TextColumn
from torchlogit.tables.table import ColumnType

type Column = NumericColumn | CategoricalColumn | TextColumn
type Columns = Mapping[str, Column]

# A pandas column with missing values turns 7 into 7.0, and a spreadsheet turns 007 into 7.
_ZERO_DECIMALS = r"^(-?\d+)[.,]0{1,2}$"
_LEADING_ZEROS = r"^0+(\d+)$"

# Letter case carries meaning only in short codes: words are typed in any case.
_SHORT_CODE = r"^(\pL{1,2}|\pL{1,2}[/| -]\pL{1,2}|\pL{3,8})$"
_GENOTYPE = re.compile(r"(?:([^\W\d])[/|]?\1+ ?)+")
_ABBREVIATIONS = {"f", "m", "n", "no", "ok", "t", "x", "y"}
# With at most this many levels, an abbreviation in mixed case (m, M) shows that case is arbitrary.
_MAX_ABBREVIATED_LEVELS = 3
# A spelling in fewer rows, or in a smaller fraction of its key's rows, is a typing error.
_MIN_SPELLING_ROWS, _MIN_SPELLING_FRACTION = 3, 0.02
# A single letter is often typed in the wrong case, so each case must be more frequent.
_MIN_LETTER_FRACTION = 0.2


@dataclass(frozen=True)
class NumericColumn:
    """A column of numbers, or of dates as days since 1970. NaN is a missing value."""

    name: str
    values: Array

    @classmethod
    def concatenate(cls, batches: Sequence[NumericColumn]) -> Self:
        """Return one column with the rows of all `batches`."""
        return cls(batches[0].name, np.concatenate([batch.values for batch in batches]))

    def take(self, rows: Array | slice) -> Self:
        """Return the column at the indices `rows`."""
        return replace(self, values=self.values[rows])

    @property
    def is_missing(self) -> Array:
        return np.isnan(self.values)

    @property
    def non_missing_values(self) -> Array:
        return self.values[~self.is_missing]


@dataclass(frozen=True)
class CategoricalColumn:
    """A column of categories, stored as the index of each row's level."""

    name: str
    codes: Array
    """Each row's index into `keys` and `spellings`."""
    keys: pl.Series
    """The sorted levels (distinct values), normalized for comparison. "" is the missing value."""
    spellings: pl.Series
    """The most frequent spelling of each level, for display."""
    case_sensitive: bool = False

    @classmethod
    def from_cells(cls, cells: pl.Series, case_sensitive: bool | None = None) -> Self:
        """Find the levels of `cells`. By default, `case_sensitive` is inferred from them."""
        text = to_string(cells).fill_null("").alias("cell")
        distinct = text.value_counts()
        spellings = mask_missing_cells(distinct["cell"]).fill_null("")
        spellings = spellings.str.replace(_ZERO_DECIMALS, "${1}")
        lowercase = spellings.str.to_lowercase()
        if case_sensitive is None:
            case_sensitive = _infer_case_sensitivity(lowercase, spellings, distinct["count"])
        keys = (spellings if case_sensitive else lowercase).str.replace(_LEADING_ZEROS, "${1}")
        ranks = keys.rank("dense").to_numpy().astype(np.int32) - 1
        codes = ranks[find_indices(text, distinct["cell"], -1)]
        if len(ranks) == ranks.max(initial=-1) + 1:  # Each level has one spelling.
            order = ranks.argsort()
            keys, spellings = keys.gather(order), spellings.gather(order)
            return cls(cells.name, codes, keys, spellings, case_sensitive)
        levels = (
            distinct.with_columns(spelling=spellings, key=keys)
            .group_by("key", "spelling")
            .agg(pl.sum("count"))
            .sort("key", "count", "spelling", descending=[False, True, False])
            .unique("key", keep="first", maintain_order=True)
        )
        return cls(cells.name, codes, levels["key"], levels["spelling"], case_sensitive)

    @classmethod
    def concatenate(cls, batches: Sequence[CategoricalColumn]) -> Self:
        """Return one column with the rows of all `batches`, and the union of their levels."""
        spellings = pl.concat([batch.spellings for batch in batches]).alias(batches[0].name)
        merged = cls.from_cells(spellings, batches[0].case_sensitive)
        offsets = np.cumsum([len(batch.keys) for batch in batches[:-1]], dtype=int)
        mappings = np.split(merged.codes, offsets)
        codes = [mapping[batch.codes] for mapping, batch in zip(mappings, batches, strict=True)]
        return replace(merged, codes=np.concatenate(codes))

    def take(self, rows: Array) -> Self:
        """Return the column at the indices `rows`. It keeps all levels."""
        return replace(self, codes=self.codes[rows])

    def encode_spellings(self, spellings: Sequence[Any]) -> Self:
        """Return a column with the same levels, and a row for each of `spellings`."""
        codes = find_indices(pl.Series(spellings, dtype=pl.String), self.spellings, -1)
        return replace(self, codes=codes)

    @property
    def counts(self) -> Array:
        """The number of rows of each level."""
        return np.bincount(self.codes, minlength=len(self.keys))

    @property
    def is_missing(self) -> Array:
        return (self.codes == 0) & (self.keys.first() == "")


def build_column(
    cells: pl.Series, column_type: ColumnType, min_term_rows: int = 1, case_sensitive: bool = False
) -> Column:
    """Return typed `cells` as a column. Numbers and dates must be Float64 already.

    A text column drops the terms that occur in fewer than `min_term_rows` rows.
    """
    match column_type:
        case "category":
            return CategoricalColumn.from_cells(cells, case_sensitive)
        case "text":
            return TextColumn.from_cells(cells, min_term_rows)
    return NumericColumn(cells.name, cells.to_numpy())


def take_rows(columns: Columns, rows: Array) -> Columns:
    """Return each of `columns` at the indices `rows`."""
    return {name: column.take(rows) for name, column in columns.items()}


def concatenate_columns(batches: Sequence[Mapping[str, Any]]) -> Columns:
    """Return the columns with the rows of all `batches`."""
    return {
        name: column.concatenate([batch[name] for batch in batches])
        for name, column in batches[0].items()
    }


def concatenate_optional(arrays: Sequence[Array | None]) -> Any:
    """Return the concatenation of `arrays`, or None if they are None, as with no weights."""
    return None if arrays[0] is None else np.concatenate(cast(Sequence[Array], arrays))


def _infer_case_sensitivity(keys: pl.Series, spellings: pl.Series, counts: pl.Series) -> bool:
    """Return whether a column uses letter case to distinguish levels, as in AA, Aa and aa.

    `keys` are the `spellings` in lowercase, and `counts` are their row counts.
    """
    if keys.n_unique() == len(keys) or (keys != spellings).not_().all():
        return False
    is_code = keys.str.contains(_SHORT_CODE) & (counts >= _MIN_SPELLING_ROWS)
    variants: dict[str, Counter[str]] = defaultdict(Counter)
    for key, spelling, count in zip(
        *(x.filter(is_code) for x in (keys, spellings, counts)), strict=True
    ):
        variants[key][spelling] += count
    frequent = {key: _select_spellings(variants[key], _MIN_SPELLING_FRACTION) for key in variants}
    mixed_keys = {key for key in frequent if len(frequent[key]) > 1}
    if mixed_keys & _ABBREVIATIONS and len(frequent) <= _MAX_ABBREVIATED_LEVELS:
        return False
    mixed_keys -= _ABBREVIATIONS
    if any(_are_distinct_codes(key, frequent[key]) for key in mixed_keys):
        return True
    letters = {key for key in mixed_keys if len(key) == 1}
    return any(len(_select_spellings(variants[x], _MIN_LETTER_FRACTION)) > 1 for x in letters)


def _select_spellings(counts: Counter[str], min_fraction: float) -> list[str]:
    return [spelling for spelling in counts if counts[spelling] >= min_fraction * counts.total()]


def _are_distinct_codes(key: str, spellings: list[str]) -> bool:
    """Return whether a spelling is a genotype (Aa) or a unit (mM), whose case is deliberate."""
    if _GENOTYPE.fullmatch(key):
        return any(not (spelling.isupper() or spelling.islower()) for spelling in spellings)
    return len(key) == 2 and any(x[0].islower() and x[1].isupper() for x in spellings)
