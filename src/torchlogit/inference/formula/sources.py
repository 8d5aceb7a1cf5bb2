"""Find how a formula uses each column, and load those columns from a file or a data frame.

This works on the formula's text, since parsing it needs the names of the columns.
"""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import polars as pl

from torchlogit.common.errors import InputError, reraise_as_input_error
from torchlogit.inference.formula.values import get_sort_key
from torchlogit.tables import Dialect, Table, is_path, mask_summary_rows, read_frame, read_table

_NAME = r"(?:`([^`]*)`|([\w.-]+?))"  # Two groups: a name in backticks, or a plain name.
_DOT_TERM = re.compile(r"~.*(?<![\w.)\]])\.(?![\w.])")  # R's ".", for all other columns.
_PLAIN_OUTCOME = re.compile(rf"\s*(?:(?:C|factor|as\.factor|relevel)\(\s*)?{_NAME}\s*(?:[,)].*)?")
_GROUPED_OUTCOME = re.compile(r"cbind\(|/")
SUBTRACTED_TERM = re.compile(rf"(?<=[\s.])-\s*{_NAME}(?=\s*$|\s+[-+])(?![^(]*\))")
_NUMBER = r"-?\d+\.?\d*"
_NUMBER_COMPARISON = re.compile(
    rf"{_NAME}(?:\s*[=!<>]=?|\s*%in%\s*c\(|\.isin\([\[(])((?:\s*{_NUMBER},?)+)"
)
_USE_AS_TEXT = re.compile(
    rf"""{_NAME}(?:\.str\b|(?:\s*[=!]=|\s*%in%\s*c\(|\.(?:isin|map|eq|ne)\([\[{{(]?)\s*['"])"""
)


def find_mentioned_names(text: str, names: Iterable[Any]) -> list[str]:
    """Return the `names` that occur in `text`, or all of them if it has the term "."."""
    strings = [name for name in names if isinstance(name, str)]
    if _DOT_TERM.search(text):
        return strings
    return [name for name in strings if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)]


@dataclass(frozen=True)
class ColumnRoles:
    """The uses of columns that change how their cells are read."""

    outcome: str | None
    """The column on the left side, unless that is a computed expression."""
    categorical: frozenset[str]
    """The columns that the caller declared as categories, in which 1.1 and 1.10 differ."""
    textual: frozenset[str]
    """The columns that the formula compares with strings, or applies string methods to."""
    removed: frozenset[str]
    """The columns that are only subtracted from ".", so their invalid cells are ignored."""
    without_sentinels: frozenset[str]
    """The columns in which a value such as 999 is never a missing value."""
    compared_numbers: frozenset[tuple[str, float]]
    """Each column and number that the formula compares, as in I(days == 999)."""

    @classmethod
    def from_formula(
        cls,
        formula: str,
        names: list[str],
        categorical: Collection[str],
        option_columns: Collection[str],
    ) -> Self:
        """Return the roles of `names`. `option_columns` hold weights, offsets or clusters."""
        left = formula.partition("~")[0]
        match = _PLAIN_OUTCOME.fullmatch(left)
        trial_counts = find_mentioned_names(left, names) if _GROUPED_OUTCOME.search(left) else []
        subtracted = {quoted or plain for quoted, plain in SUBTRACTED_TERM.findall(formula)}
        other_text = SUBTRACTED_TERM.sub(" ", formula).replace("~", " ")
        removed = subtracted.intersection(names) - {*find_mentioned_names(other_text, names)}
        return cls(
            outcome=match and (match[1] or match[2]),
            categorical=frozenset(categorical),
            textual=frozenset(quoted or plain for quoted, plain in _USE_AS_TEXT.findall(formula)),
            removed=frozenset(removed.difference(option_columns)),
            without_sentinels=frozenset([*categorical, *option_columns, *trial_counts, *removed]),
            compared_numbers=frozenset(
                (quoted or plain, float(number))
                for quoted, plain, numbers in _NUMBER_COMPARISON.findall(formula)
                for number in re.findall(_NUMBER, numbers)
            ),
        )


@dataclass
class FormulaSource:
    """The columns that a formula mentions, split into unparsed and already typed ones."""

    table: Table
    """The columns whose cells still have to be parsed."""
    typed: dict[str, Any]
    """The columns that already have their final type, as NumPy or pandas arrays."""
    index: pd.Index
    used_names: list[str]
    all_names: list[str]

    def has_column(self, name: str) -> bool:
        return name.lower() in map(str.lower, self.all_names)

    def to_frame(self, columns: dict[str, Any]) -> pd.DataFrame:
        """Return a frame of the parsed `columns` and the typed ones, in the original order."""
        columns = self.typed | columns
        return pd.DataFrame({x: columns[x] for x in self.used_names}, self.index, copy=False)


def load_source(
    data: Any,
    text: str,
    dialect: Dialect,
    are_final_levels: Callable[[str, list[str]], bool] = lambda name, levels: True,
    text_names: Collection[str] = (),
) -> FormulaSource:
    """Load the columns that `text` mentions.

    A pandas column of text becomes a categorical without being parsed if
    `are_final_levels(name, levels)`. The columns `text_names` are parsed even if they are numeric.
    """
    if is_path(data):
        return _load_file(data, text, dialect)
    data = mask_summary_rows(_to_data_frame(data))
    names, is_pandas = find_mentioned_names(text, data.columns), isinstance(data, pd.DataFrame)
    columns = {name: _convert_objects(data[name]) if is_pandas else data[name] for name in names}
    na_names = {name and name.lower() for name in dialect.get_na_values()}
    typed = {}
    for name, column in columns.items():
        if not na_names.isdisjoint([None, name.lower()]):  # The parser applies na_values.
            continue
        values = (
            _convert_typed_pandas(column, are_final_levels)
            if is_pandas
            else _convert_typed_polars(column)
        )
        if values is not None and not (name in text_names and is_numeric(values)):
            typed[name] = values
    untyped = {name: column for name, column in columns.items() if name not in typed}
    if untyped and is_pandas:
        cells = pd.DataFrame({name: column.array for name, column in untyped.items()}, copy=False)
    else:
        cells = pl.DataFrame(untyped)
    index = data.index if is_pandas else pd.RangeIndex(data.height)
    table = Table.concatenate(list(read_frame(cells)))
    return FormulaSource(table, typed, index, names, list(map(str, data.columns)))


def _load_file(path: Any, text: str, dialect: Dialect) -> FormulaSource:
    words = [quoted or plain for quoted, plain in re.findall(r"`(.*?)`|([\w.]++)(?!\s*\()", text)]
    table = read_table(path, words, dialect)
    # A file's header may have another letter case than the formula.
    new_names = {table.find_column(word): word for word in words if table.has_column(word)}
    cells = table.cells.rename({old: new for old, new in new_names.items() if old not in words})
    # A column of row labels is used only if the formula names it, and is not part of ".".
    mentioned = find_mentioned_names(text, cells.columns)
    names = [name for name in mentioned if name not in table.index_names or name in words]
    # An Enum, such as a column with value labels, keeps the order of its levels.
    typed = {x: _convert_typed_polars(cells[x]) for x in names if cells[x].dtype == pl.Enum}
    table = replace(table, cells=cells[[name for name in names if name not in typed]])
    return FormulaSource(table, typed, pd.Index(table.row_numbers.to_numpy()), names, cells.columns)


def _to_data_frame(data: Any) -> Any:
    """Convert a dict of columns, or of the scalars of one row, to a pandas frame."""
    if isinstance(data, dict):
        with reraise_as_input_error("The data"):
            data = pd.DataFrame(data, None if any(map(np.ndim, data.values())) else [0])
    if isinstance(data, pd.DataFrame) and not data.columns.is_unique:
        raise InputError("The data frame repeats a column name.")
    return data


def _convert_objects(column: pd.Series) -> pd.Series:
    if column.dtype.name in ("period[D]", "period[M]", "period[Q-DEC]"):
        return column.astype(str)  # As text it reads as a date, and names a level as pandas does.
    is_decimal = column.dtype == object and pd.api.types.infer_dtype(column) == "decimal"
    return column.astype(float) if is_decimal else column.infer_objects()


def _convert_typed_pandas(
    column: pd.Series, are_final_levels: Callable[[str, list[str]], bool]
) -> Any:
    """Return the values as an array, or None if they have to be parsed."""
    if column.dtype == "category" or pd.api.types.is_numeric_dtype(column):
        return column.values
    if pd.api.types.infer_dtype(column) != "string":
        return None
    codes, distinct = pd.factorize(column)
    if not are_final_levels(str(column.name), levels := distinct.tolist()):
        return None
    return pd.Categorical.from_codes(codes, levels).set_categories(sorted(levels, key=get_sort_key))


def _convert_typed_polars(cells: pl.Series) -> Any:
    """Return the values as an array, or None if they have to be parsed."""
    if isinstance(cells.dtype, pl.Enum):
        codes = cells.to_physical().cast(pl.Int32).fill_null(-1).to_numpy()
        return pd.Categorical.from_codes(codes, cells.dtype.categories.to_list(), ordered=True)
    return cells.to_numpy() if cells.dtype.is_float() or cells.dtype.is_integer() else None


def is_numeric(values: Any) -> bool:
    return bool(values.dtype.kind in "iuf")
