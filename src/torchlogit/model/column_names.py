"""Resolve the arguments that name columns, such as `keep`, `by` and `drop`."""

from collections.abc import Iterable

from torchlogit.tables import Table

type ColumnNames = str | Iterable[str]


def parse_column_names(names: ColumnNames | None) -> tuple[str, ...]:
    """Return one name or an iterable of names as a tuple of strings."""
    if names is None:
        return ()
    is_collection = isinstance(names, Iterable) and not isinstance(names, str)
    return tuple(map(str, names)) if is_collection else (str(names),)


def find_columns(table: Table, names: Iterable[str]) -> list[str]:
    """Return the distinct columns of `table` that `names` refer to.

    A name with commas is split into several names, unless it matches a column as a whole.
    """
    columns: list[str] = []
    for name in names:
        is_list = "," in name and not table.has_column(name)
        columns += map(table.find_column, filter(str.strip, name.split(",")) if is_list else [name])
    return list(dict.fromkeys(columns))
