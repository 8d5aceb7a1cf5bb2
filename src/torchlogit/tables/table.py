"""A table of raw cells, each of which can be traced to its file and row."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from reprlib import Repr
from typing import Any, Literal, NamedTuple, Protocol, Self

import polars as pl

from torchlogit.common.errors import InputError
from torchlogit.tables.cells import casefold, casefold_all

type ColumnType = Literal["number", "date", "category", "text"]
type NumericType = Literal["number", "date"]
"""The column types whose cells are parsed to floats."""

MAX_COLUMNS = 5_000
"""Each column is parsed and encoded separately, which is too slow for a wider table."""
ROWS_PER_FILE = 2**40
"""Row r of a directory's file i has the row number i * ROWS_PER_FILE + r."""

_SHORT_REPR = Repr(maxstring=60, maxlist=20)


def quote_value(value: object) -> str:
    """Return the `repr` of `value`, abbreviated for use in a message."""
    return _SHORT_REPR.repr(value)


@dataclass(frozen=True)
class Table:
    """The cells of a source, before their types are detected."""

    source: str
    """The path or the description that messages show."""
    cells: pl.DataFrame
    """Strings from a text file or a sheet, and any dtype from other sources."""
    row_numbers: pl.Series
    """Each row's number in its source, which messages show."""
    prefers_decimal_point: bool
    """Whether "." is the default decimal mark where the cells are ambiguous, as 1.234 is."""
    files: tuple[str, ...] = ()
    """The files of a directory. See `ROWS_PER_FILE`."""
    index_names: tuple[str, ...] = ()
    """The columns that label the rows: a pandas index, or R's row names."""

    @classmethod
    def concatenate(cls, batches: Sequence[Table]) -> Table:
        """Return one table with the rows of all `batches`, which have the same source."""
        cells = pl.concat([batch.cells for batch in batches], how="vertical_relaxed")
        row_numbers = pl.concat([batch.row_numbers for batch in batches])
        return replace(batches[0], cells=cells, row_numbers=row_numbers)

    def take(self, indices: Any) -> Self:
        """Return the rows at `indices`, which may be a slice."""
        return replace(self, cells=self.cells[indices], row_numbers=self.row_numbers[indices])

    def filter(self, mask: pl.Series) -> Self:
        """Return the rows where `mask` is true."""
        if mask.all():
            return self
        row_numbers = self.row_numbers.filter(mask)
        return replace(self, cells=self.cells.filter(mask), row_numbers=row_numbers)

    def select(self, names: Sequence[str]) -> Self:
        """Return the columns that have exactly these `names`."""
        return replace(self, cells=self.cells[list(names)])

    def get_location(self, index: int) -> tuple[str, int]:
        """Return the file or source of the row at `index`, and its row number there."""
        file_index, row_number = divmod(self.row_numbers[index], ROWS_PER_FILE)
        return self.files[file_index] if self.files else self.source, row_number

    def describe_cell(self, name: str, mask: pl.Series) -> str:
        """Return the location and the value of the first cell of column `name` in `mask`."""
        index = mask.arg_true()[0]
        cell, (source, row_number) = self.cells[index, name], self.get_location(index)
        value = "a missing value" if cell is None else quote_value(cell)
        return f"{source}, row {row_number}, column {quote_value(name)}: {value}"

    def create_cell_error(self, name: str, mask: pl.Series, problem: str) -> InputError:
        """Return an error of `describe_cell` followed by `problem`, such as "is infinite"."""
        return InputError(f"{self.describe_cell(name, mask)} {problem}")

    def has_column(self, name: str) -> bool:
        """Return whether a column has this name, ignoring letter case and spacing."""
        return name in self._names or casefold(name) in self._names_by_casefold

    def find_column(self, name: str, unsuggested_names: Collection[str] = ()) -> str:
        """Return the table's spelling of `name`, ignoring letter case and spacing.

        If there is no such column, the InputError suggests the most similar name that is not in
        `unsuggested_names`.
        """
        if name in self._names:
            return name
        names_by_key, key = self._names_by_casefold, casefold(name)
        if len(matches := names_by_key.get(key, [])) > 1:
            raise InputError(
                f"{self.source} has several columns that {quote_value(name)} could mean."
            )
        if matches:
            return matches[0]
        candidates = names_by_key.keys() - set(casefold_all(unsuggested_names))
        if similar := get_close_matches(key, candidates, n=1):
            hint = f"Did you mean {quote_value(names_by_key[similar[0]][0])}?"
        else:
            hint = f"Its columns are {quote_value(self.cells.columns)}."
        raise InputError(f"{self.source} has no column {quote_value(name)}. {hint}")

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self.cells.columns)

    @cached_property
    def _names_by_casefold(self) -> dict[str, list[str]]:
        names, names_by_key = self.cells.columns, dict[str, list[str]]()
        for key, name in zip(casefold_all(names), names, strict=True):
            names_by_key.setdefault(key, []).append(name)
        return names_by_key


class ValueCounts(NamedTuple):
    """The numbers of non-missing cells and of distinct values in a column."""

    non_missing_count: int
    distinct_count: int


class FullTable(Protocol):
    """A table that is too large for memory, for the queries that need more than a sample."""

    row_count: int

    def count_values(self, name: str) -> ValueCounts:
        """Count the values of column `name` in all rows."""

    def read_columns(self, names: Sequence[str]) -> Table:
        """Return all rows of the columns `names`."""


def validate_column_count(source: str, column_count: int) -> None:
    """Raise InputError if a table has more than `MAX_COLUMNS` columns."""
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{source} has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "For a wider matrix, use torchlogit.LogisticRegression."
        )


def validate_column_names(source: str, names: Sequence[str]) -> None:
    """Raise InputError for a duplicate name, or one that Polars takes for a regular expression."""
    first_numbers: dict[str, int] = {}
    for number, name in enumerate(names, start=1):
        if name.startswith("^") and name.endswith("$"):
            raise InputError(
                f"{source}: a column cannot be named {quote_value(name)}. Remove its ^ or $."
            )
        if (first_number := first_numbers.setdefault(name, number)) != number:
            raise InputError(
                f"{source}: columns {first_number} and {number} are both named "
                f"{quote_value(name)}. Rename one."
            )
