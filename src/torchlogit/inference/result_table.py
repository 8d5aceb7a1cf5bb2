"""`ResultTable`, the base class of the results of tests, contrasts and validations."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

lazy import polars as pl

from torchlogit.inference.protocols import TableSection
lazy from torchlogit.metrics import replace_non_finite
lazy from torchlogit.report import Document, tabulate_columns, to_indexed_frame, to_records

if TYPE_CHECKING:
    import pandas as pd


class ResultTable:
    """A table that prints, shows in a notebook and converts to frames.

    Each of its `columns` is also an attribute and an item: `table.se` or `table["se"]`.
    """

    _scalar_names: tuple[str, ...] = ()
    """The attributes that `to_dict` includes beside the rows."""
    _decimals: int | None = None
    """The decimal places that are printed, or None for four significant digits."""

    def __init__(
        self,
        columns: Mapping[str, Any],
        header: Sequence[str],
        notes: Sequence[str] = (),
        sections: Sequence[TableSection] = (),
    ) -> None:
        self.columns = dict(columns)
        self._header, self._notes, self._sections = header, notes, sections

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def __getattr__(self, name: str) -> Any:
        if name not in (columns := vars(self).get("columns", {})):
            raise AttributeError(f"{type(self).__name__} has no attribute or column {name!r}.")
        return columns[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.columns]

    def to_pandas(self) -> pd.DataFrame:
        """Return the table as a pandas frame, indexed by its labels."""
        return to_indexed_frame(self.columns)

    def to_polars(self) -> pl.DataFrame:
        """Return the table as a Polars frame."""
        return pl.DataFrame(self.columns)

    def to_dict(self) -> dict[str, Any]:
        """Return the result for JSON, with None for a value that is not finite."""
        values = {name: getattr(self, name) for name in self._scalar_names}
        values["rows"] = to_records(self.columns)
        return replace_non_finite(values | {x.key: to_records(x.columns) for x in self._sections})

    def _get_printed_columns(self) -> Mapping[str, Any]:
        return self.columns

    def _build_document(self) -> Document:
        tables = [
            ("", self._get_printed_columns()),
            *((x.title, x.columns) for x in self._sections),
        ]
        texts = [(title, tabulate_columns(columns, self._decimals)) for title, columns in tables]
        return Document(self._header, texts, self._notes)

    def __repr__(self) -> str:
        return self._build_document().to_text()

    def _repr_html_(self) -> str:
        return self._build_document().to_html()
