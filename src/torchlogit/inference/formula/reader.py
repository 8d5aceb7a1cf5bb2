"""Read the data of a formula into a pandas frame, with the parsing rules of `torchlogit.fit`.

A *sentinel value* is a number, such as 999, that is detected as a code for a missing value.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

from torchlogit.common.errors import InputError
from torchlogit.common.forking import make_fork_safe
from torchlogit.inference.formula.sources import (
    ColumnRoles,
    FormulaSource,
    find_mentioned_names,
    is_numeric,
    load_source,
)
from torchlogit.inference.formula.syntax import find_compound_names
from torchlogit.inference.formula.values import get_sort_key
from torchlogit.tables import (
    MAX_DISCRETE_VALUES,
    MISSING_LEVEL,
    MISSING_TEXTS,
    CategoricalColumn,
    ColumnType,
    DetectedTypes,
    Dialect,
    FeatureReader,
    NumericColumn,
    NumericParser,
    Schema,
    Table,
    detect_column_types,
    find_indices,
    find_missing_labels,
    find_sentinel_bounds,
    find_sentinels,
    find_unit,
    infer_positive_index,
    is_path,
    mask_missing_cells,
    mask_na_values,
    parse_candidates,
    parse_numeric_labels,
    parse_plain_numbers,
    quote_value,
    read_label_levels,
    resolve_na_values,
    select_numeric_types,
    set_null,
)

_LONG_ID = r"^\d{17,}$"  # float64 cannot tell all such integers apart.
_PLAIN_WORDS = re.compile(r"[A-Za-z]+([ _/-][A-Za-z]+)*|[A-Za-z]+_?[0-9]{1,3}")


@make_fork_safe
def read_training_frame(
    data: Any,
    formula: str,
    dialect: Dialect,
    categorical_names: Collection[str],
    option_columns: Collection[str],
    is_ordinal: bool,
) -> tuple[pd.DataFrame, list[str], FrameReader]:
    """Return the columns that are used, the names of all columns, and a reader for new rows.

    `categorical_names` are declared as categories, and `option_columns` hold weights, offsets or
    clusters. If the outcome `is_ordinal`, its levels keep their order.
    """
    source = _load_training_source(data, formula, dialect, option_columns)
    roles = ColumnRoles.from_formula(formula, source.used_names, categorical_names, option_columns)
    table = _mask_missing_values(source, roles.outcome, dialect)
    declared = _declare_categories(table, roles, is_path(data), dialect)

    parsed = _ParsedColumns(table, source.typed, declared, roles.without_sentinels, dialect)
    # If the formula compares a column with each of its sentinel values, treat those as valid.
    if tested := parsed.find_tested_sentinels(roles.compared_numbers) - roles.without_sentinels:
        without_sentinels = roles.without_sentinels | tested
        parsed = _ParsedColumns(table, source.typed, declared, without_sentinels, dialect)

    reader = FrameReader(dialect, parsed.build_schema(), parsed.levels, parsed.boolean_names)
    columns = parsed.columns
    if roles.outcome in columns and not is_ordinal:
        columns[roles.outcome] = _put_positive_last(columns[roles.outcome], data)
    return source.to_frame(columns), source.all_names, reader


class _ParsedColumns:
    """The training columns with their final types, and the levels and schema that parsing found."""

    def __init__(
        self,
        table: Table,
        typed: dict[str, Any],
        declared: dict[str, ColumnType],
        without_sentinels: Collection[str],
        dialect: Dialect,
    ) -> None:
        self._table, self._parser = table, NumericParser(dialect)
        self._types = types = detect_column_types(
            table,
            table.cells.columns,
            self._parser,
            declared,
            for_formula=True,
            without_sentinels=without_sentinels,
        )
        self._numbers = {
            name: NumericColumn(name, types.cells[name].to_numpy())
            for name in select_numeric_types(types.column_types)
        }
        self.levels: dict[str, list[str]] = {}
        self.boolean_names = {name for name in self._numbers if _is_boolean(table.cells[name])}
        self.columns = {name: self._convert_cells(name) for name in table.cells.columns}
        types.warn_of_outliers()
        for name, values in typed.items():
            has_sentinels = not (dialect.keep_sentinels or name in without_sentinels)
            self.columns[name] = self._register_typed(name, values, has_sentinels)

    def _convert_cells(self, name: str) -> Any:
        """Return a parsed column as floats, booleans or a categorical with sorted levels."""
        cells = self._types.cells[name]
        if cells.dtype.is_float():
            return _to_boolean(cells.to_numpy()) if name in self.boolean_names else cells.to_numpy()
        column = CategoricalColumn.from_cells(cells, name in self._types.case_sensitive)
        spellings = column.spellings.to_list()
        self.levels[name] = sorted(filter(None, spellings), key=get_sort_key)
        return pd.Categorical.from_codes(column.codes, spellings).set_categories(self.levels[name])

    def _register_typed(self, name: str, values: Any, has_sentinels: bool) -> Any:
        """Record the type of a column that needed no parsing, and mask its sentinel values."""
        types = self._types
        types.column_types[name] = "number"
        if isinstance(values, pd.Categorical) and values.categories.inferred_type == "string":
            types.column_types[name], self.levels[name] = "category", values.categories.to_list()
            if MISSING_LEVEL not in self.levels[name]:
                types.na_values[name] = (MISSING_LEVEL,)
        elif pd.api.types.is_bool_dtype(values):
            self.boolean_names.add(name)
        elif has_sentinels and is_numeric(values):
            types.sentinel_bounds[name] = find_sentinel_bounds(_to_floats(values), "number", name)
            return _mask_sentinels(values, types, name, types.sentinel_counts[name])
        return values

    def find_tested_sentinels(self, compared_numbers: Collection[tuple[str, float]]) -> set[str]:
        """Return the columns that have sentinel values, all of which the formula compares with."""
        return {
            name
            for name, counts in self._types.sentinel_counts.items()
            if counts and all((name, value) in compared_numbers for value in counts)
        }

    def build_schema(self) -> Schema:
        """Return the schema by which new rows are read, and warn of any sentinel values."""
        schema = Schema.from_detected_types(self._types, self._parser, ())
        schema = schema.report_sentinels(self._types.sentinel_counts)
        numeric = schema.restrict_to(self._numbers, slice(None), self._table)
        return replace(schema, ranges=numeric.ranges, units=numeric.units)


class FrameReader:
    """Reads new rows with the types, notations and levels of the training data."""

    def __init__(
        self,
        dialect: Dialect,
        schema: Schema,
        levels: dict[str, list[str]],
        boolean_names: set[str],
    ) -> None:
        self._dialect, self._schema = dialect, schema
        self._levels, self._boolean_names = levels, boolean_names

    @make_fork_safe
    def read_frame(self, data: Any, names: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
        """Return those of the columns `names` that `data` has, and the names of all its columns.

        A column that the training data did not use is read as numbers.
        """
        text = " ".join(f"`{name}`" for name in names)

        def are_final_levels(name: str, levels: list[str]) -> bool:
            return name in self._levels and set(levels).issubset(self._levels[name])

        source = load_source(data, text, self._dialect, are_final_levels, self._levels)
        table, schema = source.table, self._schema
        types = {name: schema.column_types.get(name, "number") for name in table.cells.columns}
        table_schema = replace(
            schema.rename_columns({name: name for name in types}), column_types=types
        )
        columns = {
            name: self._match_levels(cells) if name in self._levels else cells.to_numpy()
            for name, cells in FeatureReader(table_schema, self._dialect).read_cells(table).items()
        }
        for name, values in source.typed.items():
            if name in schema.sentinel_bounds and is_numeric(values):
                columns[name] = _mask_sentinels(values, schema, name, Counter())
        for name in self._boolean_names.intersection(source.used_names):
            columns[name] = _to_boolean(columns.get(name, source.typed.get(name)))
        return source.to_frame(columns), source.all_names

    def _match_levels(self, cells: pl.Series) -> pd.Categorical:
        """Map each cell to the matching training level. An unseen value becomes a new level."""
        known, distinct = self._levels[cells.name], cells.unique()
        spellings = pl.concat([pl.Series(known, dtype=pl.String), distinct])
        column = CategoricalColumn.from_cells(spellings, cells.name in self._schema.case_sensitive)
        by_code = dict(enumerate(x or None for x in column.spellings))
        by_code |= {code: x for code, x in zip(column.codes, known, strict=False) if by_code[code]}
        exact, codes = set(known), column.codes[len(known) :]
        levels = [
            x if x in exact else by_code[code] for x, code in zip(distinct, codes, strict=True)
        ]
        return pd.Categorical(levels).take(find_indices(cells, distinct, -1))


def _load_training_source(
    data: Any, formula: str, dialect: Dialect, option_columns: Collection[str]
) -> FormulaSource:
    quoted_names = [*option_columns, *find_compound_names(formula)]
    text = " ".join([*(f"`{name}`" for name in quoted_names), formula])
    left = formula.partition("~")[0]

    def are_final_levels(name: str, levels: list[str]) -> bool:
        return _are_plain_words(levels) and not find_mentioned_names(left, [name])

    source = load_source(data, text, dialect, are_final_levels)
    for name in dialect.get_na_values():
        if name and not source.has_column(name):
            raise InputError(
                f"na_values names the column {quote_value(name)}, which the data lacks."
            )
    return source


def _has_text_outcome(table: Table, outcome: str | None) -> bool:
    return outcome in table.cells.columns and not table.cells[outcome].dtype.is_numeric()


def _mask_missing_values(source: FormulaSource, outcome: str | None, dialect: Dialect) -> Table:
    """Return the cells with null for `na_values`, and throughout each row without an outcome."""
    table = mask_na_values(source.table, resolve_na_values(source.table, dialect))
    if outcome is not None and _has_text_outcome(table, outcome):
        labels = _clean_labels(table.cells[outcome], dialect)
        table = replace(table, cells=table.cells.with_columns(labels))
    return _clear_unlabeled_rows(table, source.typed, outcome)


def _declare_categories(
    table: Table, roles: ColumnRoles, is_file: bool, dialect: Dialect
) -> dict[str, ColumnType]:
    """Return the columns that are categories whatever type detection would decide."""

    def is_category(cells: pl.Series) -> bool:
        if cells.name == roles.outcome and _has_text_outcome(table, cells.name):
            labels = cells.drop_nulls().unique()
            return not _is_boolean(cells) and parse_numeric_labels(labels) is None
        return (
            cells.name in roles.removed
            or (cells.name in roles.textual and cells.dtype == pl.String)
            or _must_keep_spelling(cells, cells.name in roles.categorical, is_file, dialect)
        )

    return {cells.name: "category" for cells in table.cells if is_category(cells)}


def _must_keep_spelling(
    cells: pl.Series, is_categorical: bool, is_file: bool, dialect: Dialect
) -> bool:
    """Return whether `cells` must stay text, although they may parse as numbers or dates."""
    if cells.dtype != pl.String and not cells.dtype.is_integer():
        return is_categorical and not cells.dtype.is_numeric() and cells.dtype != pl.Boolean
    if cells.cast(pl.String).str.contains(_LONG_ID).any():
        return True
    if not is_file and cells.dtype == pl.String:
        # No file reader leaves plain numbers as text, so the user chose that type.
        is_plain = all(parse_plain_numbers(x) is not None for x in (cells.head(), cells))
        return is_categorical or (is_plain and cells.n_unique() <= MAX_DISCRETE_VALUES)
    if not is_categorical:
        return False
    spellings = CategoricalColumn.from_cells(cells).spellings
    candidates = parse_candidates(spellings, "number", dialect.decimal).values()
    # As numbers, the codes 1.1 and 1.10 would merge.
    is_lossy = all(x.is_nan().any() or x.drop_nulls().is_duplicated().any() for x in candidates)
    return is_lossy or find_unit(spellings) is not None


def _to_floats(values: Any) -> Any:
    if isinstance(values, np.ndarray):
        return values.astype(float, copy=False)
    return values.to_numpy(float, na_value=np.nan)


def _mask_sentinels(
    values: Any, schema: Schema | DetectedTypes, name: str, counts: Counter[float]
) -> Any:
    """Return `values` with NaN for each sentinel value, and add those to `counts`."""
    floats = _to_floats(values)
    value_type = select_numeric_types({name: schema.column_types[name]})[name]
    if not len(indices := find_sentinels(floats, schema.sentinel_bounds[name], value_type)):
        return values
    counts.update(floats[indices].tolist())
    floats = floats.copy()
    floats[indices] = np.nan
    return floats


def _clean_labels(cells: pl.Series, dialect: Dialect) -> pl.Series:
    """Return one spelling for each class, and null for a missing one."""
    is_missing = pl.Series(find_missing_labels(cells, dialect.keep_sentinels))
    levels = read_label_levels(set_null(cells, is_missing), dialect.case_sensitive)
    return levels.spellings.replace("", None).gather(levels.codes).alias(cells.name)


def _clear_unlabeled_rows(table: Table, typed: dict[str, Any], outcome: str | None) -> Table:
    """Set the rows without an outcome to null, so that they do not affect type detection."""
    if outcome in typed:
        is_labeled = pl.Series(~pd.isna(typed[outcome]))
    elif outcome in table.cells.columns:
        is_labeled = table.cells[outcome].is_not_null()
    else:
        return table
    if is_labeled.all() or not is_labeled.any():
        return table
    return replace(table, cells=table.cells.select(pl.when(is_labeled).then(pl.all())))


def _put_positive_last(values: Any, data: Any) -> Any:
    """Put the positive one of two classes, such as "yes", last, unless the user set an order."""
    if not isinstance(values, pd.Categorical):
        return values
    if values.ordered and isinstance(data, pd.DataFrame | dict):  # Any Enum is marked as ordered.
        return values
    classes = values.remove_unused_categories().categories
    if len(classes) != 2 or classes.inferred_type != "string":
        return values
    is_alphabetical = list(classes) in (sorted(classes), sorted(classes, key=get_sort_key))
    is_reversed = (is_path(data) or is_alphabetical) and infer_positive_index(list(classes)) == 0
    return values.set_categories(classes[::-1]) if is_reversed else values


def _are_plain_words(levels: list[str]) -> bool:
    """Return whether parsing would leave these levels as they are, so that it can be skipped.

    pandas reads a file's NA as a missing value, so an "NA" among uppercase levels is a real level.
    """
    keys = {level.lower() for level in levels}
    if len(keys) < len(levels) or not all(map(_PLAIN_WORDS.fullmatch, levels)):
        return False
    parsed_keys = keys.intersection([*MISSING_TEXTS, "true", "false", "inf", "infinity"])
    return not parsed_keys or (
        parsed_keys == {"na"} and len(keys) > 1 and "".join(levels).isupper()
    )


def _is_boolean(cells: pl.Series) -> bool:
    if cells.dtype != pl.String:
        return cells.dtype == pl.Boolean
    if parse_plain_numbers(cells.drop_nulls().head()) is not None:
        return False
    words = mask_missing_cells(cells.unique()).drop_nulls().str.to_lowercase()
    return len(words) > 0 and words.is_in(["false", "true"]).all()


def _to_boolean(values: Any) -> Any:
    """Convert 0 and 1 to false and true. Return other values unchanged."""
    if not is_numeric(values) or not np.isin((x := _to_floats(values))[~np.isnan(x)], [0, 1]).all():
        return values
    return pd.array(x, "boolean") if np.isnan(x).any() else x.astype(bool)
