"""Prepare a table for training: detect column types, split the rows and screen for leakage.

The same steps run on a `TableStore` in memory and on disk.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError, warn
from torchlogit.common.progress import ProgressCallback
from torchlogit.model import (
    DuplicateFinder,
    LabeledRowFilter,
    find_columns,
    read_groups,
    read_optional_groups,
)
from torchlogit.tables import (
    NumericParser,
    Schema,
    Source,
    Table,
    choose_positive_class,
    quote_value,
    to_string,
)
from torchlogit.workflow.column_roles import (
    TypedTable,
    build_encoder_config,
    build_typed_table,
    read_times,
)
from torchlogit.workflow.grouping import group_dependent_rows, warn_of_copied_rows
from torchlogit.workflow.screening import screen_columns
from torchlogit.workflow.settings import FitSettings
from torchlogit.workflow.splitting import Split, Subset, assign_subsets, build_split
from torchlogit.workflow.stores import (
    RowSelection,
    Sample,
    StoreFactory,
    TableStore,
    TrainingSummary,
)


@dataclass(frozen=True)
class PreparedData:
    """Everything that training and scoring need from a table."""

    store: TableStore
    table: TypedTable
    """The training table, with its labels, groups and times restricted to the rows in `sample`."""
    schema: Schema
    """The columns that passed screening."""
    positive: str | None
    """The positive class, or None with more than two classes."""
    excluded: dict[str, str]
    flagged: dict[str, str]
    is_ordinal: bool
    """Whether the model is proportional odds, which needs more than two ordered classes."""
    sample: Sample
    """The tuning rows: all rows of a table in memory, or a sample of a table on disk."""
    split: Split
    """The subsets and the folds, as row indices in `sample`."""
    training_summary: TrainingSummary
    scored_rows: dict[Subset, RowSelection]
    """The rows on which the scores of each subset are computed."""
    subgroup_names: list[str]
    """The columns that the `by` option names."""


def prepare_data(
    source: Source, settings: FitSettings, create_store: StoreFactory, advance: ProgressCallback
) -> PreparedData:
    """Read `source` and any test table into stores from `create_store`, and prepare them."""
    advance("Reading")
    row_filter = LabeledRowFilter(settings.target, settings.weights, settings.dialect)
    store = create_store(source, row_filter, [settings.target])

    advance("Detecting the column types")
    table = build_typed_table(store.read_typing_sample(), settings, store.full_table)
    class_count, is_ordered = len(table.labels.classes), settings.level_order is not None
    # Two ordered classes are a binary target, whose positive class is the higher one.
    requested = table.labels.classes[1] if is_ordered and class_count == 2 else settings.positive
    positive = choose_positive_class(table.labels, requested)
    if positive is None and settings.threshold is not None:
        raise InputError(f"cost needs a target with two classes, but it has {class_count}.")
    schema, finder = store.load_training_features(table)
    table = replace(table, schema=schema, labels=replace(table.labels, codes=store.class_codes))

    advance("Splitting the rows")
    table = group_dependent_rows(
        table,
        settings,
        finder,
        store.hashes,
        store.load_columns,
        lambda name: store.read_cells([name]).cells[name],
    )
    subsets = assign_subsets(table, settings.fractions, settings.seed)
    summary = store.summarize_training_rows(subsets == Subset.TRAINING)
    tuning_rows, (columns, codes, weights) = store.load_tuning_rows(subsets != Subset.TEST)
    tuning_table = table.select_rows(tuning_rows, codes)
    split = build_split(tuning_table, subsets[tuning_rows], settings.seed)

    advance("Screening the columns")
    excluded, flagged = screen_columns(
        tuning_table, columns, split.train, summary.representative_columns
    )
    columns = {name: column for name, column in columns.items() if name not in excluded}
    schema = schema.restrict_to(columns, split.train, table.raw)
    schema = replace(schema, ranges=schema.ranges | store.compute_rare_ranges(columns))
    encoder_config = build_encoder_config(table.raw, schema.column_types, settings)

    scored_rows = {x: _select_scored_rows(store, subsets == x, table.groups) for x in Subset}
    if settings.test is not None:
        scored_rows[Subset.TEST] = _prepare_test_table(
            settings, create_store, store, table, finder, schema
        )
    return PreparedData(
        store=store,
        table=tuning_table,
        schema=schema,
        positive=positive,
        excluded=excluded,
        flagged=flagged,
        is_ordinal=is_ordered and class_count > 2,
        sample=Sample(columns, encoder_config, class_count, codes, weights, tuning_table.groups),
        split=split,
        training_summary=summary,
        scored_rows=scored_rows,
        subgroup_names=find_columns(scored_rows[Subset.TEST].store.first_row, settings.by),
    )


def _select_scored_rows(store: TableStore, mask: Array, groups: Array | None) -> RowSelection:
    rows = store.select_scored_rows(mask)
    return RowSelection(store, rows, None if groups is None else groups[rows])


def _prepare_test_table(
    settings: FitSettings,
    create_store: StoreFactory,
    training_store: TableStore,
    training_table: TypedTable,
    training_finder: DuplicateFinder,
    schema: Schema,
) -> RowSelection:
    """Read the separate test table and return its scored rows. Warn of overlap with training."""
    roles, classes = training_table.roles, training_table.labels.classes
    row_filter = LabeledRowFilter(roles.target, roles.weights, settings.dialect, classes=classes)
    store = create_store(settings.test, row_filter, [roles.target, *schema.column_types])
    first_row, groups = store.first_row, None
    row_filter.warn_before_scoring(first_row)
    if (key := roles.group or roles.time) and first_row.has_column(key):
        keys = store.read_cells([key])
        _warn_of_overlap(training_store, training_table, keys, settings)
        groups = read_optional_groups(keys, roles.group)

    # The test table may lack the excluded columns, so rows are compared by the model's columns.
    finder = DuplicateFinder(schema, training_table.cells)
    store.load_test_features(schema, finder)
    has_same_columns = schema.column_types == training_finder.schema.column_types
    training_hashes = (
        training_store.hashes if has_same_columns else training_store.hash_rows(finder)
    )
    warn_of_copied_rows(
        first_row.source,
        finder,
        (training_hashes, store.hashes),
        (training_store.class_codes, store.class_codes),
    )
    is_weighted = row_filter.read_weights(first_row) is not None
    groups = finder.group_duplicates(
        groups, store.hashes, store.class_codes, is_weighted=is_weighted
    )
    return _select_scored_rows(store, np.ones(len(store.class_codes), bool), groups)


def _warn_of_overlap(
    training_store: TableStore, training_table: TypedTable, test_keys: Table, settings: FitSettings
) -> None:
    """Warn if test rows are in a training group, or precede the latest training row.

    `test_keys` holds the test table's group or time column.
    """
    [test_cells], times = test_keys.cells, training_table.times
    if group := training_table.roles.group:
        training_cells = training_store.read_cells([group]).cells[group]
        groups = read_groups(pl.concat([to_string(training_cells), to_string(test_cells)]))
        training_groups, test_groups = np.split(groups, [len(training_cells)])
        count = np.isin(test_groups, training_groups).sum()
        relation = f"share their {quote_value(group)} with"
    else:
        assert times is not None
        parser = NumericParser(settings.dialect, training_table.schema.notations)
        count = (read_times(test_keys, test_cells.name, parser, {}) < times.max()).sum()
        relation = f"are earlier in {quote_value(training_table.roles.time)} than"
    if count:
        warn(
            f"{test_keys.source}: {count:,} of {len(test_cells):,} test rows {relation} some "
            "training rows, so their scores may be too good."
        )
