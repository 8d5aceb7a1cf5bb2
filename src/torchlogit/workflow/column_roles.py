"""Decide each column's role in a fit: target, feature, weight, group, time or excluded."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError, warn
from torchlogit.model import find_columns, read_groups
from torchlogit.tables import (
    CategoricalColumn,
    ColumnType,
    EncoderConfig,
    FullTable,
    Labels,
    NumericParser,
    Schema,
    Table,
    detect_column_types,
    detect_ids,
    order_labels,
    quote_value,
    read_labels,
    resolve_na_values,
    validate_na_names,
)
from torchlogit.workflow.settings import FitSettings

GROUP_REASON = "it groups the rows"

_MAX_INTERACTIONS = 1000  # With interactions=True, the pair count is quadratic in the column count.
# An ID repeats often if at least this fraction of the rows has the ID of an earlier row.
_MIN_REPEAT_FRACTION = 0.1
# An ID with larger groups is selected if it explains the target better by about this many standard
# errors. The standard error of `_compute_class_dependence` is approximated by sqrt(row count).
_MIN_ID_Z_SCORE = 3


@dataclass(frozen=True)
class ColumnRoles:
    """The names of the columns with a special role, spelled as in the table's header."""

    target: str
    weights: str | None
    group: str | None
    time: str | None


@dataclass(frozen=True)
class TypedTable:
    """A training table whose columns have a role and a type.

    If the table is on disk, `raw` and `cells` hold only the sample that decided the types.
    """

    raw: Table
    cells: dict[str, pl.Series]
    """The cells of the feature columns, parsed according to their types."""
    roles: ColumnRoles
    schema: Schema
    labels: Labels
    groups: Array | None
    """Each row's group index. A split keeps the rows of a group in one subset."""
    times: Array | None
    requested: frozenset[str]
    """The columns named in `use` or `types`, which screening must not exclude."""
    excluded: dict[str, str]
    """Maps each column that is not a feature to the reason."""
    sentinel_counts: Mapping[str, Counter[float]]
    unenforced_group: str | None
    """An ID column whose groups a split by time may separate. The user has been warned of it."""
    flagged: dict[str, str] = field(default_factory=dict)
    """Maps each column that may inflate the scores to the reason."""
    duplicate_row_count: int = 0
    """The number of rows that the split keeps together with a duplicate."""

    def select_rows(self, rows: Array | slice, class_codes: Array) -> TypedTable:
        """Return a copy for `rows`, whose labels are `class_codes`, without the typed cells."""
        groups, times = (None if x is None else x[rows] for x in (self.groups, self.times))
        labels = replace(self.labels, codes=class_codes)
        return replace(self, labels=labels, groups=groups, times=times, cells={})


def build_typed_table(
    raw: Table, settings: FitSettings, full_table: FullTable | None
) -> TypedTable:
    """Assign the roles and detect the types of the columns of `raw`.

    If `raw` is a sample of `full_table`, the groups and the times still cover every row.
    """
    weights, group, time = (
        None if name is None or isinstance(name, bool) else raw.find_column(str(name))
        for name in (settings.weights, settings.group, settings.time)
    )
    roles = ColumnRoles(raw.find_column(settings.target), weights, group, time)
    declared_types, requested, excluded = _resolve_column_options(raw, settings, roles)
    validate_na_names(raw, settings.dialect)
    find_columns(raw, settings.by if settings.test is None else ())  # Raises for an unknown name.
    listed = settings.level_order
    labels = read_labels(raw, roles.target, settings.dialect.case_sensitive, listed is not None)
    if listed is not None:
        labels = order_labels(labels, raw.cells[roles.target], listed, settings.target_categories)

    def read_all_rows(name: str) -> Table:
        return full_table.read_columns([name]) if full_table else raw

    def read_column(name: str) -> pl.Series:
        return read_all_rows(name).cells[name]

    parser = NumericParser(settings.dialect)
    names = [name for name in raw.cells.columns if name != roles.target and name not in excluded]
    detected = detect_column_types(
        raw, names, parser, declared_types, requested, full_table=full_table
    )
    for message in detected.warnings:
        warn(message)
    detected.warn_of_outliers()
    schema = replace(
        Schema.from_detected_types(detected, parser, declared_types),
        target_na_values=resolve_na_values(raw, settings.dialect).get(roles.target, ()),
    )
    validate_features(raw, roles.target, excluded | detected.excluded)

    if not (group or settings.group is False or (time and settings.test is not None)):
        # An ID that the user dropped still makes its rows dependent.
        dropped_ids = detect_ids(raw, sorted(excluded.keys() - {weights, time}), full_table)
        id_names = [x for x in raw.cells.columns if x in detected.id_names or x in dropped_ids]
        id_names = [x for x in id_names if not full_table or _has_repeats(full_table, x)]
        group = _select_group_id(map(read_column, id_names), lambda: read_column(roles.target))
        if group and not time:
            roles = replace(roles, group=group)
        elif group:
            warn(
                f"The split by time can put rows of one {quote_value(group)} on both sides, so "
                "the scores may be too good for new ones. To accept that, pass group=False "
                "(--no-groups)."
            )
    return TypedTable(
        raw=raw,
        cells=detected.cells,
        roles=roles,
        schema=schema,
        labels=labels,
        groups=read_groups(read_column(roles.group)) if roles.group else None,
        times=read_times(read_all_rows(time), time, parser, declared_types) if time else None,
        requested=requested,
        excluded=excluded | detected.excluded,
        sentinel_counts=detected.sentinel_counts,
        unenforced_group=group if time else None,
    )


def validate_features(table: Table, target: str, excluded: Mapping[str, str]) -> None:
    """Raise an InputError with the reasons if every column but `target` is `excluded`."""
    if set(table.cells.columns) <= {target, *excluded}:
        reasons = "".join(f"\n  {x!r}: {excluded[x]}" for x in table.cells.columns if x != target)
        raise InputError(f"{table.source} has no column to predict {target!r} from.{reasons}")


def _resolve_column_options(
    table: Table, settings: FitSettings, roles: ColumnRoles
) -> tuple[dict[str, ColumnType], frozenset[str], dict[str, str]]:
    """Return the declared types, the requested columns, and the reasons for excluding others."""
    declared_types: dict[str, ColumnType] = {}
    for names, column_type in settings.types.items():
        for name in find_columns(table, [names]):
            if declared_types.setdefault(name, column_type) != column_type:
                raise InputError(f"Column {quote_value(name)} is given two types.")
    used, dropped = find_columns(table, settings.use), find_columns(table, settings.drop)
    if roles.target in {*used, *dropped, *declared_types, roles.weights, roles.group, roles.time}:
        raise InputError(
            f"Column {quote_value(roles.target)} is the target, so it cannot also be passed as "
            "use, drop, types, weights, group or time."
        )
    if conflicts := [name for name in used if name in dropped]:
        raise InputError(f"Column {quote_value(conflicts[0])} cannot be both used and dropped.")
    role_reasons = {
        roles.weights: "it holds the weights",
        roles.group: GROUP_REASON,
        roles.time: "it orders the rows",
    }
    excluded = {name: reason for name, reason in role_reasons.items() if name and name not in used}
    assigned = {*used, *declared_types, *excluded, roles.target}
    excluded |= {name: "the table's index" for name in table.index_names if name not in assigned}
    excluded |= {name: "dropped on request" for name in dropped if name not in excluded}
    return declared_types, frozenset([*used, *declared_types]), excluded


def read_times(
    table: Table, name: str, parser: NumericParser, declared_types: dict[str, ColumnType]
) -> Array:
    """Return column `name` as numbers that order the rows."""
    detected = detect_column_types(table, [name], parser, declared_types, required=[name])
    if detected.column_types[name] not in ("number", "date"):
        raise InputError(
            f"{table.source}: time column {quote_value(name)} cannot order the rows, since it "
            "holds neither dates nor numbers."
        )
    if (times := detected.cells[name]).has_nulls():
        problem = "is not a time. A split by time needs a value in every row."
        raise table.create_cell_error(name, times.is_null(), problem)
    return np.asarray(times.to_numpy())


def _has_repeats(table: FullTable, name: str) -> bool:
    counts = table.count_values(name)
    return counts.distinct_count < counts.non_missing_count


def _select_group_id(
    id_columns: Iterable[pl.Series], read_target: Callable[[], pl.Series]
) -> str | None:
    """Return the name of the repeated ID that should group the rows, if there is one.

    Among the IDs that repeat often, select the one with the smallest groups (a patient rather than
    a hospital), unless another explains the target significantly better, and so would leak more.
    If no ID repeats often, select the one that repeats most.
    """
    groups = {x.name: read_groups(x) for x in id_columns if x.n_unique() < len(x)}
    fractions = {name: 1 - len(np.unique(x)) / len(x) for name, x in groups.items()}
    candidates = [name for name, fraction in fractions.items() if fraction >= _MIN_REPEAT_FRACTION]
    if len(candidates) < 2:
        return max(filter(fractions.get, fractions), key=fractions.__getitem__, default=None)
    candidates.sort(key=fractions.__getitem__)
    class_codes = CategoricalColumn.from_cells(read_target()).codes
    dependence = {name: _compute_class_dependence(groups[name], class_codes) for name in candidates}
    finest, most_predictive = candidates[0], max(candidates, key=dependence.__getitem__)
    min_gain = _MIN_ID_Z_SCORE * len(class_codes) ** 0.5
    return (
        most_predictive if dependence[most_predictive] - dependence[finest] > min_gain else finest
    )


def _compute_class_dependence(groups: Array, class_codes: Array) -> float:
    """Return (row count - group count) times the intraclass correlation of the target in `groups`.

    The correlation is 1 - (Gini impurity within the groups) / (its expectation for random groups).
    """
    row_count, class_count = len(class_codes), int(class_codes.max()) + 1
    sizes = np.bincount(groups)
    pairs, counts = np.unique_counts(groups.astype(np.int64) * class_count + class_codes)
    impurity_within = row_count - (counts**2 / sizes[pairs // class_count]).sum()
    impurity_per_row = 1 - np.square(np.bincount(class_codes) / row_count).sum()
    return float(row_count - np.count_nonzero(sizes) - impurity_within / impurity_per_row)


def build_encoder_config(
    table: Table, column_types: Mapping[str, ColumnType], settings: FitSettings
) -> EncoderConfig:
    """Resolve the `splines` and `interactions` options against the model's `column_types`."""
    numeric_names = [name for name, x in column_types.items() if x in ("number", "date")]
    splines = numeric_names
    if settings.splines is not True:
        splines = find_columns(table, settings.splines or ())
        _validate_names(splines, numeric_names, "A spline needs a column of numbers or dates")

    non_text_names = [name for name, x in column_types.items() if x != "text"]
    pairs: Iterable[tuple[str, str]] = combinations(non_text_names, 2)
    pair_count = math.comb(len(non_text_names), 2)
    if settings.interactions is not True:
        parsed = (_parse_interactions(table, item) for item in settings.interactions or ())
        pairs = dict.fromkeys(pair for item_pairs in parsed for pair in item_pairs)
        pair_count, names = len(pairs), [name for pair in pairs for name in pair]
        _validate_names(names, non_text_names, "An interaction needs columns other than text")
    if pair_count > _MAX_INTERACTIONS:
        raise InputError(
            f"There would be {pair_count:,} interactions, and the limit is "
            f"{_MAX_INTERACTIONS:,}. Name the pairs that you need."
        )
    dates = tuple(name for name, x in column_types.items() if x == "date")
    return EncoderConfig(settings.bag, tuple(splines), tuple(pairs), dates)


def _parse_interactions(table: Table, item: Any) -> list[tuple[str, str]]:
    """Parse a pair of names, "a:b", or a list such as "a:b,c:d"."""
    if isinstance(item, str) and item.count(":") > 1 and "," in item:
        return [pair for text in item.split(",") for pair in _parse_interactions(table, text)]
    names = item.split(":") if isinstance(item, str) else list(item)
    if len(names) != 2:
        raise InputError(f"An interaction is two columns, such as age:income, not {item!r}.")
    return [(table.find_column(str(names[0])), table.find_column(str(names[1])))]


def _validate_names(names: list[str], allowed: list[str], requirement: str) -> None:
    for name in names:
        if name not in allowed:
            raise InputError(
                f"{requirement} that the model uses, and {quote_value(name)} is not one."
            )
