"""Record how the training table was parsed, and parse new rows in the same way."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.tables.dialect import Dialect
from torchlogit.tables.parsing.columns import Column, Columns, NumericColumn, build_column
from torchlogit.tables.parsing.missing_values import (
    SentinelBounds,
    mask_na_values,
    mask_sentinels,
    resolve_na_values,
    warn_of_sentinels,
)
from torchlogit.tables.parsing.notation import (
    NumericParser,
    UnitConverter,
    build_typed_cells,
    select_numeric_types,
)
from torchlogit.tables.parsing.numbers import find_unit
from torchlogit.tables.parsing.type_detection import DetectedTypes
from torchlogit.tables.ranges import Range, compute_typical_range
from torchlogit.tables.table import ColumnType, Table, quote_value

# Version 1 of the model file read a two-digit year as 1950 to 2049.
_DEFAULT_FIRST_YEAR = 1950


@dataclass(frozen=True)
class Schema:
    """How each column of the training table was parsed. Each dict is keyed by column name.

    The model file stores these fields in this order.
    """

    column_types: dict[str, ColumnType]
    notations: dict[str, str]
    """The decimal mark or the date order."""
    declared_columns: tuple[str, ...]
    """The columns whose type the user chose, in which an unparsable cell is a missing value."""
    ranges: dict[str, Range]
    """The `compute_typical_range` of the training values."""
    units: dict[str, str]
    na_values: dict[str, tuple[str, ...]] = field(default_factory=dict)
    sentinel_bounds: dict[str, SentinelBounds] = field(default_factory=dict)
    first_years: dict[str, int] = field(default_factory=dict)
    """The first of the 100 years that a two-digit year can mean."""
    case_sensitive: tuple[str, ...] = ()
    """The categorical columns in which letter case distinguishes levels."""
    sentinel_counts: dict[str, int] = field(default_factory=dict)
    """The number of sentinel values in each column that had any."""
    target_na_values: tuple[str, ...] = ()

    @classmethod
    def from_detected_types(
        cls, detected: DetectedTypes, parser: NumericParser, declared_names: Iterable[str]
    ) -> Schema:
        """Return a schema without ranges and units, which `restrict_to` adds after the split."""
        return cls(
            detected.column_types,
            parser.notations,
            tuple(name for name in declared_names if name in detected.column_types),
            ranges={},
            units={},
            na_values=detected.na_values,
            sentinel_bounds=detected.sentinel_bounds,
            first_years=parser.first_years,
            case_sensitive=tuple(detected.case_sensitive),
        )

    def report_sentinels(self, *counts_by_rank: Mapping[str, Counter[float]]) -> Schema:
        """Warn of each column's sentinel values, and return a copy with `sentinel_counts` set."""
        totals = {}
        for name, numeric_type in select_numeric_types(self.column_types).items():
            if counts := sum((x[name] for x in counts_by_rank if name in x), Counter[float]()):
                warn_of_sentinels(name, counts, numeric_type)
                totals[name] = counts.total()
        return replace(self, sentinel_counts=totals)

    def rename_columns(self, new_names: Mapping[str, str]) -> Schema:
        """Return the schema of only the columns in `new_names`, under their new names."""

        def rename_keys(value: Any) -> Any:
            if isinstance(value, dict):
                return {new: value[old] for old, new in new_names.items() if old in value}
            return tuple(new_names[name] for name in value if name in new_names)

        field_names = vars(self).keys() - {"target_na_values"}
        return replace(self, **{name: rename_keys(getattr(self, name)) for name in field_names})

    def restrict_to(self, columns: Columns, training_rows: Array | slice, table: Table) -> Schema:
        """Return the schema of `columns`, with the ranges of the training rows and the units."""
        ranges, units = {}, {}
        for name, column in columns.items():
            if not isinstance(column, NumericColumn):
                continue
            if len(values := column.take(training_rows).non_missing_values):
                ranges[name] = compute_typical_range(values)
            if self.column_types[name] == "number" and (unit := find_unit(table.cells[name])):
                units[name] = unit
        schema = self.rename_columns({name: name for name in columns})
        return replace(schema, ranges=ranges, units=units)

    def build_column(self, cells: pl.Series, min_term_rows: int = 1) -> Column:
        """Return typed `cells` as a `Column`. See `columns.build_column`."""
        is_case_sensitive = cells.name in self.case_sensitive
        return build_column(cells, self.column_types[cells.name], min_term_rows, is_case_sensitive)


class FeatureReader:
    """Parses the batches of one source according to a `Schema`.

    With `is_training_source`, the schema was detected in a sample of this same source, so its
    notations and units apply without being checked again.
    """

    def __init__(
        self, schema: Schema, dialect: Dialect, *, is_training_source: bool = False
    ) -> None:
        self._schema, self._dialect = schema, dialect
        self._is_training_source = is_training_source
        self._source_names: dict[str, str] = {}
        """The source's spelling of each of the schema's column names."""
        self.sentinel_counts = defaultdict[str, Counter[float]](Counter)

    def read_cells(self, table: Table) -> dict[str, pl.Series]:
        """Return Float64 or string cells by the schema's column names, matched ignoring case."""
        if not self._source_names:
            self._bind_to_source(table)
        schema = self._source_schema
        table = mask_na_values(table, self._na_values)
        numeric_types = select_numeric_types(schema.column_types)
        parsed = self._parser.parse(table, numeric_types)
        cells = build_typed_cells(table, schema.column_types, parsed, schema.declared_columns)
        if not self._dialect.keep_sentinels:
            for name, bounds in schema.sentinel_bounds.items():
                counts = self.sentinel_counts[name]
                cells[name] = mask_sentinels(cells[name], bounds, numeric_types[name], counts)
        cells |= self._unit_converter.convert(table, cells)
        return {name: cells[spelling].alias(name) for name, spelling in self._source_names.items()}

    def read_columns(self, table: Table) -> Columns:
        """Return the result of `read_cells` as `Column` objects."""
        return {name: self._schema.build_column(x) for name, x in self.read_cells(table).items()}

    def _bind_to_source(self, table: Table) -> None:
        """Match the schema's columns with those of the first batch, and create the parsers."""
        names = self._schema.column_types
        self._source_names = {name: table.find_column(name, names) for name in names}
        self._source_schema = schema = self._schema.rename_columns(self._source_names)
        if len(schema.column_types) < len(names):  # Names that differ in case matched one column.
            absent = [name for name in names if name not in table.cells.columns]
            raise InputError(f"{table.source} lacks one of the columns {quote_value(absent)}.")
        na_values = resolve_na_values(table, self._dialect)
        self._na_values = {
            name: schema.na_values.get(name, ()) + na_values.get(name, ())
            for name in schema.column_types
        }
        self._parser = NumericParser(self._dialect, schema.notations, schema.ranges)
        self._parser.first_years |= dict.fromkeys(schema.column_types, _DEFAULT_FIRST_YEAR)
        self._parser.first_years |= schema.first_years
        if self._is_training_source:
            self._parser.notations |= schema.notations
            units = {}
        else:
            number_names = (x for x in schema.ranges if schema.column_types[x] == "number")
            units = {name: schema.units.get(name) for name in number_names}
        self._unit_converter = UnitConverter(units, schema.ranges)
