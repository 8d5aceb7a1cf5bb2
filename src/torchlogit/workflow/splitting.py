"""Split the rows into training, validation and test sets, and the training set into folds."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.tables import quote_value
from torchlogit.workflow.column_roles import TypedTable
from torchlogit.workflow.settings import SplitFractions

_FOLD_COUNT = 5
# Up to this many rows, the stratified split reproduces scikit-learn's. A longer table is split by a
# method that needs only a few bytes for each row.
_MAX_SCIKIT_LEARN_COMPATIBLE_ROWS = 2**20
# Limits on the fraction of the rows that are duplicates, and on the fraction in the largest group.
# Above either, `_move_groups_together` could not rebalance the split, so whole groups are drawn.
_MAX_DUPLICATE_FRACTION, _MAX_DUPLICATE_GROUP_FRACTION = 0.3, 0.05


class Subset(IntEnum):
    """The set that a row belongs to. It also indexes `SplitFractions`."""

    TRAINING, VALIDATION, TEST = 0, 1, 2


class FoldRows(NamedTuple):
    """The row indices of one cross-validation fold."""

    train: Array
    held_out: Array


@dataclass(frozen=True)
class Split:
    """The row indices of each subset. A validation set, if there is one, is the only fold."""

    train: Array
    validation: Array
    test: Array
    folds: list[FoldRows]


def assign_subsets(table: TypedTable, fractions: SplitFractions, seed: int) -> Array:
    """Return each row's `Subset` in a split by time, by group, or else stratified by class."""
    codes, classes = table.labels.codes, table.labels.classes
    if table.times is not None or table.roles.group or _has_many_duplicates(table):
        positions = _compute_positions(table, np.arange(len(codes)), seed)
        subsets = np.cumsum(fractions)[:-1].searchsorted(positions, "right").astype(np.int8)
    else:
        subsets = _draw_stratified_subsets(codes, len(classes), fractions, seed)
        if table.groups is not None:
            subsets = _move_groups_together(subsets, table.groups, codes, seed)
    for subset in Subset:
        if fractions[subset] and not (subsets == subset).any():
            raise _create_split_error(table, f"no {subset.name.lower()} rows")
    class_counts = np.bincount(codes[subsets == Subset.TRAINING], minlength=len(classes))
    if not class_counts.all():
        absent_class = quote_value(classes[class_counts.argmin()])
        raise _create_split_error(table, f"no row of class {absent_class} to train on")
    return subsets


def build_split(table: TypedTable, subsets: Array, seed: int) -> Split:
    """Return the rows of each subset, and the folds whose training rows include every class."""
    codes, class_count = table.labels.codes, len(table.labels.classes)
    train, validation, test = (np.flatnonzero(subsets == subset) for subset in Subset)
    folds = [FoldRows(train, validation)] if len(validation) else _draw_folds(table, train, seed)
    folds = [
        fold
        for fold in folds
        if len(fold.held_out) and np.bincount(codes[fold.train], minlength=class_count).all()
    ]
    if not folds:
        raise _create_split_error(table, "too few training rows to tune on")
    return Split(train, validation, test, folds)


def _create_split_error(table: TypedTable, problem: str) -> InputError:
    key = table.roles.time or table.roles.group
    message = f"The split{f' by {quote_value(key)}' if key else ''} leaves {problem}."
    if table.groups is not None or table.duplicate_row_count:
        message += " To split the rows freely, pass group=False (--no-groups)."
    return InputError(message)


def _has_many_duplicates(table: TypedTable) -> bool:
    if table.groups is None:
        return False
    row_count, largest_size = len(table.groups), np.bincount(table.groups).max()
    return bool(
        table.duplicate_row_count > _MAX_DUPLICATE_FRACTION * row_count
        or largest_size > max(_MAX_DUPLICATE_GROUP_FRACTION * row_count, 2)
    )


def _draw_stratified_subsets(
    codes: Array, class_count: int, fractions: SplitFractions, seed: int
) -> Array:
    """Return a random `Subset` for each row, with about equal class frequencies in each subset."""
    subsets = np.full(len(codes), Subset.TRAINING, np.int8)
    if len(codes) > _MAX_SCIKIT_LEARN_COMPATIBLE_ROWS:
        rng = np.random.default_rng(seed)
        for code in range(class_count):
            is_member = codes == code
            ends = (np.cumsum([0, *fractions]) * np.count_nonzero(is_member)).round()
            class_subsets = np.arange(len(Subset), dtype=np.int8).repeat(np.diff(ends).astype(int))
            rng.shuffle(class_subsets)
            subsets[is_member] = class_subsets
        return subsets
    if fractions.test:
        subsets[draw_stratified_holdout(codes, fractions.test, seed)] = Subset.TEST
    if fractions.validation:
        rows = np.flatnonzero(subsets == Subset.TRAINING)
        fraction = fractions.validation / (1 - fractions.test)
        subsets[rows[draw_stratified_holdout(codes[rows], fraction, seed)]] = Subset.VALIDATION
    return subsets


def draw_stratified_holdout(codes: Array, fraction: float, seed: int) -> Array:
    """Return a mask of the held-out rows of a stratified split.

    They are the test rows of scikit-learn's `train_test_split(test_size=fraction, stratify=codes,
    random_state=seed)`, which requires the same random numbers in the same order.
    """
    classes, class_counts = np.unique(codes, return_counts=True)
    # Without `round`, the rounding error of a fraction such as 0.2 / 0.8 could add a row.
    held_out_count = math.ceil(round(fraction, 12) * len(codes))
    train_count = len(codes) - held_out_count
    if min(train_count, held_out_count) < len(classes) or class_counts.min() < 2:
        raise InputError(
            f"The split cannot be used: it would train on {train_count:,} rows and hold out "
            f"{held_out_count:,}, and each side needs a row of each of the {len(classes)} classes."
        )
    rng = np.random.RandomState(seed)
    train_counts = _apportion_rows(class_counts, train_count, rng)
    # The result is unused. The call only advances `rng` as scikit-learn does.
    _apportion_rows(class_counts - train_counts, held_out_count, rng)
    is_held_out = np.zeros(len(codes), bool)
    for code, count in zip(classes, train_counts, strict=True):
        is_held_out[rng.permutation(np.flatnonzero(codes == code))[count:]] = True
    return is_held_out


def _apportion_rows(class_counts: Array, total: int, rng: np.random.RandomState) -> Array:
    """Divide `total` rows among the classes by the largest remainder method, with random ties."""
    quotas = class_counts / class_counts.sum() * total
    counts = quotas.astype(int)
    remainders = quotas - counts
    for remainder in np.unique(remainders)[::-1]:
        if (unassigned := total - counts.sum()) <= 0:
            break
        counts[rng.permutation(np.flatnonzero(remainders == remainder))[:unassigned]] += 1
    return counts


def _move_groups_together(subsets: Array, groups: Array, codes: Array, seed: int) -> Array:
    """Return a copy of `subsets` in which each group is in the subset of its first row.

    Rows without a duplicate are then moved to restore the class counts of each subset. So a few
    duplicates leave most of the split as it would be without them.
    """
    _, first_rows, indices, sizes = np.unique(groups, True, True, True)
    moved, is_single = subsets[first_rows][indices], sizes[indices] == 1
    rng, subset_codes = np.random.default_rng(seed), np.arange(len(Subset), dtype=np.int8)
    for code in np.unique(codes[moved != subsets]):
        is_member = codes == code
        before, after = (np.bincount(x[is_member], minlength=len(Subset)) for x in (subsets, moved))
        surplus_rows = np.concatenate(
            [
                rng.permutation(np.flatnonzero(is_member & is_single & (moved == subset)))[:count]
                for subset, count in enumerate((after - before).clip(0))
            ]
        )
        moved[surplus_rows] = subset_codes.repeat((before - after).clip(0))[: len(surplus_rows)]
    return moved


def _draw_folds(table: TypedTable, train: Array, seed: int) -> list[FoldRows]:
    """Return stratified group folds or, with a time column, expanding-window folds."""
    block_count = _FOLD_COUNT + (table.times is not None)
    blocks = (_compute_positions(table, train, seed) * block_count).astype(np.int8)
    if table.times is None:
        return [FoldRows(train[blocks != k], train[blocks == k]) for k in range(block_count)]
    return [FoldRows(train[blocks < k], train[blocks == k]) for k in range(1, block_count)]


def _compute_positions(table: TypedTable, rows: Array, seed: int) -> Array:
    """Return a position in (0, 1) for each of `rows`, with an approximately uniform distribution.

    Subsets and folds are intervals of positions. Rows with the same time or group get the same
    position. Positions increase with time. Without a time column, the groups of each class are
    evenly spaced in a random order, which stratifies every interval.
    """
    if table.times is not None:
        _, groups, sizes = np.unique(table.times[rows], return_inverse=True, return_counts=True)
        return _compute_midpoints(sizes)[groups]
    codes, groups = table.labels.codes[rows], np.arange(len(rows))
    if table.groups is not None:
        groups = np.unique(table.groups[rows], return_inverse=True)[1]
    sizes = np.bincount(groups)
    # A group is stratified by the rarest class among its rows.
    frequency_ranks = np.bincount(codes).argsort(kind="stable").argsort()
    strata = np.full(len(sizes), len(frequency_ranks))
    np.minimum.at(strata, groups, frequency_ranks[codes])
    order, positions = np.random.default_rng(seed).permutation(len(sizes)), np.empty(len(sizes))
    for stratum in np.flatnonzero(np.bincount(strata)):
        members = order[strata[order] == stratum]
        positions[members] = _compute_midpoints(sizes[members])
    return positions[groups]


def _compute_midpoints(sizes: Array) -> Array:
    """Return the midpoints of consecutive segments of (0, 1) with lengths in the ratio `sizes`."""
    return (sizes.cumsum() - sizes / 2) / sizes.sum()
