"""Find the groups of dependent rows that a split must keep together.

Groups come from an ID column, from duplicate rows, and from a column of subject codes: one that
identifies a subject, such as a patient, although its name does not show that it is an ID. A model
that is trained on some rows of a subject can recognize the others, which inflates the test scores
to the extent that a subject's rows have the same class.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import NamedTuple

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.common.errors import warn
from torchlogit.model import (
    MAX_GROUP_FRACTION,
    DuplicateFinder,
    DuplicateLinks,
    RowHashes,
    merge_groups,
    read_groups,
)
from torchlogit.tables import (
    PERSONAL_DATA_PREFIX,
    CategoricalColumn,
    Column,
    Columns,
    NumericColumn,
    describe_certain_leak,
    quote_value,
)
from torchlogit.workflow.column_roles import GROUP_REASON, TypedTable
from torchlogit.workflow.settings import FitSettings

type ColumnLoader = Callable[[Array, Sequence[str]], Columns]
"""Returns the named typed columns at ascending row indices."""
type CellLoader = Callable[[str], pl.Series]
"""Returns the raw cells of a column, in all rows."""

SUBJECT_REASON = "it may hold subject codes, whose rows tend to have the same class"

# Duplicates in a smaller fraction of the rows change no score noticeably, so they cause no warning.
_MIN_WARNED_FRACTION = 0.02
# The sample size for the preliminary checks of a column: its values, and whether it leaks.
_PREVIEW_ROWS = 5_000

# A column with fewer repeated levels than _MIN_SUBJECTS is an ordinary category. With fewer than
# _MIN_TYPICAL_SUBJECTS, it needs a strong correlation, values that look like codes, and the layout
# of panel data: the rows of each level are adjacent, or most levels have the same row count.
_MIN_SUBJECTS, _MIN_TYPICAL_SUBJECTS = 10, 20
# The largest row count of a typical row's level that suggests repeated measurements.
_MAX_ROWS_PER_SUBJECT = 30
# Intraclass correlations of the target. An ordinary category rarely has a strong one, and a column
# below the weak one is ignored.
_STRONG_CORRELATION, _WEAK_CORRELATION = 0.5, 0.1
# The z-score of a significant correlation. It keeps false positives rare in thousands of columns.
_MIN_Z_SCORE = 4.5
# A numeric column's correlation is recomputed against neighboring values only. That local
# correlation needs this z-score, and this ratio to the overall correlation.
_MIN_LOCAL_Z_SCORE, _MIN_LOCAL_RATIO = 2.5, 0.5
# The fraction of levels that must look like codes, be contiguous or have the same size.
_MIN_REGULAR_FRACTION = 0.8
# A subject's attributes, such as age, correlate almost as strongly as its code does. So every
# column with at least this ratio to the highest correlation remains a candidate.
_NEAR_BEST_RATIO = 0.8
# These bound the time and the memory of the search for subject codes.
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS = 5_000, 50_000, 500_000
# A value such as "P017" or "subject 17".
_CODE_PATTERN = r"^\S*\d\S*$|^\pL+ \d+$"


def build_duplicate_finder(table: TypedTable, columns: Columns = frozendict()) -> DuplicateFinder:
    """Return a finder for `table`, reusing any `columns` that were already built from its cells.

    Columns that leak the target are not compared. Otherwise rows that are equal by chance would
    always have the same class, which the finder treats as evidence that they are copies.
    """
    codes, schema = table.labels.codes, table.schema
    rows = np.random.default_rng(0).choice(len(codes), min(len(codes), _PREVIEW_ROWS), False)

    def is_leaking(name: str) -> bool:
        if schema.column_types[name] == "text":
            return False
        column = columns.get(name) or schema.build_column(table.cells[name])
        return describe_certain_leak(column.take(rows), codes[rows]) is not None

    names = list(filterfalse(is_leaking, schema.column_types)) or list(schema.column_types)
    return DuplicateFinder(schema.rename_columns({name: name for name in names}), table.cells)


def group_dependent_rows(
    table: TypedTable,
    settings: FitSettings,
    finder: DuplicateFinder,
    hashes: RowHashes,
    load_columns: ColumnLoader,
    load_cells: CellLoader,
) -> TypedTable:
    """Return `table` with its duplicate rows and any detected subjects merged into `groups`.

    A split by time ignores `groups`, so each row then also gets the earliest time of its group.
    """
    codes, roles = table.labels.codes, table.roles
    links = finder.link_duplicates(
        hashes,
        codes,
        is_weighted=roles.weights is not None,
        copies_only=table.times is not None or settings.group is False,
    )
    if settings.group is False:
        if (count := _count_linked_rows(links)) > _MIN_WARNED_FRACTION * len(codes):
            warn(
                f"{count:,} of {len(codes):,} rows have a duplicate, and group=False (--no-groups) "
                "lets a split separate them, so the scores may be too good."
            )
        return table

    groups, applied_links = merge_groups(table.groups, links)
    if not table.unenforced_group and (
        subject := _find_subject_column(table, groups, load_columns, load_cells)
    ):
        can_group = not (roles.group or roles.time or subject.name in table.requested)
        if can_group and subject.should_group:
            table = _group_by_subject(table, subject, load_cells(subject.name))
            groups, applied_links = merge_groups(table.groups, links)
        elif subject.should_flag:
            table = _flag_subject(table, subject.name)
    skipped = {x.description for x in links} - {x.description for x in applied_links}
    for description in sorted(skipped):
        warn(
            f"Rows with the same {description} cannot be kept together: they join more than "
            f"{MAX_GROUP_FRACTION:.0%} of the rows into one group. The scores may be too good."
        )

    duplicate_count = _count_linked_rows(applied_links)
    if table.times is None or groups is None:
        return replace(table, groups=groups, duplicate_row_count=duplicate_count)
    if (times := _assign_earliest_times(table.times, groups)) is not None:
        return replace(table, groups=groups, times=times, duplicate_row_count=duplicate_count)
    if not table.unenforced_group:
        warn(
            f"{duplicate_count:,} of {len(codes):,} rows have a duplicate, and they span too much "
            f"of {quote_value(roles.time)} to be kept together, so the scores may be too good."
        )
    return replace(table, groups=groups)


def warn_of_copied_rows(
    source: str, finder: DuplicateFinder, hashes: Sequence[RowHashes], class_codes: Sequence[Array]
) -> None:
    """Warn if the test table `source` has copies of training rows.

    `hashes` and `class_codes` hold those of the training table, and then those of the test table.
    """
    training_count, test_count = map(len, class_codes)
    all_hashes, all_codes = RowHashes.concatenate(hashes), np.concatenate(class_codes)
    is_copy = np.zeros(test_count, bool)
    for link in finder.link_duplicates(all_hashes, all_codes, copies_only=True):
        is_copy |= link.first_rows[training_count:] < training_count
    if is_copy.mean() > _MIN_WARNED_FRACTION:
        warn(
            f"{source}: {is_copy.sum():,} of {test_count:,} test rows are copies of training "
            "rows, so their scores may be too good."
        )


def _count_linked_rows(links: Sequence[DuplicateLinks]) -> int:
    is_linked = [np.bincount(link.first_rows)[link.first_rows] > 1 for link in links]
    return int(np.any(is_linked, axis=0).sum())


def _assign_earliest_times(times: Array, groups: Array) -> Array | None:
    """Give each row the earliest time of its group, since a later copy adds no information.

    Return None if too many rows then share one time, as in panel data with constant features.
    """
    first_times = np.full(groups.max() + 1, np.inf)
    np.minimum.at(first_times, groups, times)
    before, after = (np.unique_counts(x).counts.max() for x in (times, first_times[groups]))
    return first_times[groups] if after <= before + MAX_GROUP_FRACTION * len(times) else None


def _group_by_subject(table: TypedTable, subject: _SubjectColumn, cells: pl.Series) -> TypedTable:
    return replace(
        table,
        roles=replace(table.roles, group=subject.name),
        groups=read_groups(cells),
        excluded=({subject.name: GROUP_REASON} if subject.is_category else {}) | table.excluded,
    )


def _flag_subject(table: TypedTable, name: str) -> TypedTable:
    warn(
        f"Column {quote_value(name)} may hold subject codes: rows with the same value tend to "
        "have the same class, so the scores may be too good for new subjects. To split by it, "
        "pass it as group (--group). To accept the scores, pass group=False (--no-groups)."
    )
    return replace(table, flagged={name: SUBJECT_REASON})


class _SubjectColumn(NamedTuple):
    """A column that may hold subject codes."""

    name: str
    is_category: bool
    level_count: int
    correlation: float
    """The intraclass correlation of the target within the column's levels."""
    should_group: bool
    """Whether the evidence suffices to group by the column, and not only to flag it."""

    @property
    def should_flag(self) -> bool:
        """Whether to warn of the column if it does not group the rows."""
        return self.is_category or self.correlation >= _STRONG_CORRELATION


def _find_subject_column(
    table: TypedTable,
    groups: Array | None,
    load_columns: ColumnLoader,
    load_cells: CellLoader,
) -> _SubjectColumn | None:
    """Return the column that most probably holds subject codes, if there is one.

    Only the first row of each of the `groups` counts, since the others are not independent.
    """
    features = [name for name in table.schema.column_types if _may_hold_codes(table, name)]
    # A surname or a phone number is not a feature, but the other columns can reveal its subject.
    personal = [
        x for x, reason in table.excluded.items() if reason.startswith(PERSONAL_DATA_PREFIX)
    ]
    if not (names := features + personal):
        return None
    codes = table.labels.codes
    rows = np.arange(len(codes)) if groups is None else np.sort(np.unique(groups, True)[1])
    max_rows = np.clip(_MAX_SAMPLE_CELLS // len(names), _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS)
    if (sampling_rate := min(max_rows / len(rows), 1)) < 1:
        rows = np.sort(np.random.default_rng(0).choice(rows, max_rows, replace=False))
    columns = [*load_columns(rows, features).values()] if features else []
    columns += [CategoricalColumn.from_cells(load_cells(name).gather(rows)) for name in personal]
    assessed = (_assess_column(x, codes[rows], sampling_rate, x.name in personal) for x in columns)
    candidates = list(filter(None, assessed))
    min_correlation = _NEAR_BEST_RATIO * max((x.correlation for x in candidates), default=0)
    return max(
        (x for x in candidates if x.correlation >= min_correlation),
        key=lambda x: (x.is_category, x.should_group, x.level_count),
        default=None,
    )


def _may_hold_codes(table: TypedTable, name: str) -> bool:
    column_type, cells = table.schema.column_types[name], table.cells[name]
    if column_type != "category" and not (
        column_type == "number" and (cells.head(_PREVIEW_ROWS) % 1 == 0).all()
    ):
        return False
    preview = cells.sample(_PREVIEW_ROWS, seed=0) if len(cells) > _PREVIEW_ROWS else cells
    return preview.n_unique() >= _MIN_SUBJECTS


def _assess_column(
    column: Column, codes: Array, sampling_rate: float, is_personal: bool
) -> _SubjectColumn | None:
    """Apply the rules under "Subject codes" in docs/evaluation.md. Return None if none matches.

    `column` and the class `codes` hold a sample of the rows, which was drawn at `sampling_rate`.
    """
    assert isinstance(column, CategoricalColumn | NumericColumn)
    is_present = ~column.is_missing
    values = (column.codes if isinstance(column, CategoricalColumn) else column.values)[is_present]
    distinct, levels, sizes = np.unique(values, return_inverse=True, return_counts=True)
    is_repeated = sizes > 1
    if is_repeated.sum() < _MIN_SUBJECTS:
        return None
    # The sampling rate scales the number of other rows that share a row's level.
    other_rows = np.median(sizes[levels] - 1) if sampling_rate == 1 else (sizes[levels] - 1).mean()
    if (rows_per_level := 1 + other_rows / sampling_rate) < 2:
        return None
    class_count = int(codes.max()) + 1
    counts = np.bincount(levels * class_count + codes[is_present], None, len(sizes) * class_count)
    counts = counts.reshape(-1, class_count)[is_repeated]
    correlation = _measure_correlation(counts, is_ordered=isinstance(column, NumericColumn))
    if correlation < _WEAK_CORRELATION:
        return None
    run_count = 1 + np.count_nonzero(levels[1:] != levels[:-1])
    min_regular = _MIN_REGULAR_FRACTION * len(sizes)
    is_contiguous = _MIN_REGULAR_FRACTION * run_count <= len(sizes)
    is_balanced = np.bincount(sizes)[2:].max() >= min_regular
    is_panel = is_contiguous or is_balanced
    is_strong = correlation >= _STRONG_CORRELATION
    if isinstance(column, CategoricalColumn):
        code_count = column.keys.gather(distinct).str.contains(_CODE_PATTERN).sum()
        is_code = is_personal or code_count >= min_regular
    else:
        # A measurement has gaps in its tails, and many values that occur once.
        is_consecutive = _MIN_REGULAR_FRACTION * np.ptp(distinct) <= len(sizes)
        mostly_repeats = sampling_rate < 1 or is_repeated.mean() > 0.5
        is_code = bool(is_consecutive or is_panel or (is_strong and mostly_repeats))
    evidence = is_code, is_panel, rows_per_level <= _MAX_ROWS_PER_SUBJECT
    evidence_count = sum(map(bool, evidence))
    is_category = isinstance(column, CategoricalColumn)
    is_nominal = is_category or (is_code and is_repeated.all())
    if evidence_count + (is_strong and is_nominal) < 2:
        return None
    # Grouping by a category removes it from the model, whereas a number stays a feature.
    should_group = evidence_count >= 2 and (is_strong or not is_category)
    if is_repeated.sum() < _MIN_TYPICAL_SUBJECTS:
        if not (is_strong and is_code and (is_panel or is_personal)):
            return None
        should_group = not is_category
    should_group |= is_personal
    return _SubjectColumn(column.name, is_category, len(sizes), correlation, should_group)


def _measure_correlation(counts: Array, *, is_ordered: bool) -> float:
    """Return the intraclass correlation of the target, or 0 if it is not significant.

    It is 1 - within / between, the probabilities that two rows differ in class if they have the
    same level and if they have any levels. `counts` holds the (levels, classes) row counts. Levels
    have equal weight, so that one frequent value does not decide the result. With `is_ordered`,
    `between` uses only neighboring levels, which removes any smooth effect of a measurement.
    """
    sizes = counts.sum(1)
    fractions = counts / sizes[:, None]
    disagreement_within = 1 - (counts * (counts - 1)).sum(1) / (sizes * (sizes - 1))

    def compare_levels(other_fractions: Array, min_z_score: float) -> float:
        disagreement_between = 1 - (fractions * other_fractions).sum(1)
        differences = disagreement_between - disagreement_within
        if differences.mean() <= min_z_score * differences.std() / np.sqrt(len(sizes)) + 1e-12:
            return 0.0
        return float(differences.mean() / disagreement_between.mean())

    correlation = compare_levels(fractions.mean(0), _MIN_Z_SCORE)
    if not (is_ordered and correlation):
        return correlation
    padded = np.pad(fractions, ((1, 1), (0, 0)), "reflect")
    local_correlation = compare_levels((padded[:-2] + padded[2:]) / 2, _MIN_LOCAL_Z_SCORE)
    return local_correlation if local_correlation >= _MIN_LOCAL_RATIO * correlation else 0.0
