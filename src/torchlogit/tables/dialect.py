"""The options that describe the format of a table's file and of its cells."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from torchlogit.common.errors import InputError

DECIMAL_MARKS = ".", ","
DATE_ORDERS = "dmy", "mdy"
"""The date field orders that are detected. "ymd", as in 24-03-15, must be requested."""

type MissingValues = Mapping[Any, Any] | Iterable[Any] | str | float
"""The values to read as missing: for every column, or as a mapping by column name."""


class DialectOptions(TypedDict, total=False):
    """The fields of `Dialect`, as keyword arguments."""

    encoding: str | None
    decimal: str | None
    date_order: str | None
    separator: str | None
    header: bool
    column_names: Iterable[str] | str | None
    na_values: MissingValues | None
    keep_sentinels: bool
    case_sensitive: bool | None


@dataclass(frozen=True)
class Dialect:
    """The user's options for reading a table. A field that is None is inferred from the table."""

    encoding: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    separator: str | None = None
    header: bool = True
    column_names: Iterable[str] | str | None = None
    na_values: MissingValues | None = None
    keep_sentinels: bool = False
    """Whether to read codes such as -999 as values, instead of as missing."""
    case_sensitive: bool | None = None

    def __post_init__(self) -> None:
        for name, choices in ("decimal", DECIMAL_MARKS), ("date_order", (*DATE_ORDERS, "ymd")):
            if (value := getattr(self, name)) not in (None, *choices):
                listed = " or ".join(map(repr, choices))
                raise InputError(f"{name} must be {listed}, not {value!r}.")

    def get_column_names(self) -> list[str] | None:
        """Return `column_names` as a list. A string is split at its commas."""
        if self.column_names is None:
            return None
        names = self.column_names
        return [
            str(name).strip() for name in (names.split(",") if isinstance(names, str) else names)
        ]

    def get_na_values(self) -> dict[str | None, tuple[str, ...]]:
        """Return `na_values` as text, by column name. The key None stands for every column."""
        if self.na_values is None:
            return {}
        by_name = self.na_values if isinstance(self.na_values, Mapping) else {None: self.na_values}
        return {
            name if name is None else str(name): tuple(map(str, _as_iterable(values)))
            for name, values in by_name.items()
        }


def _as_iterable(values: Any) -> Iterable[Any]:
    return values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
