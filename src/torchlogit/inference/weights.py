"""Decide whether weights can be read as frequencies without an explicit `weight_kind`.

Frequency and sampling weights give very different standard errors, so `weight_kind` is required
unless the data are recognizably a contingency table or the result of merging duplicate rows.
"""

from collections.abc import Callable

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.data import Dataset

HASH_CHUNK_SIZE = 2**20  # Matrix elements that are dense at one time.
INTEGER_TOLERANCE = 1e-9  # A count that was computed as a product can be off by this much.
COUNT_COLUMN_NAMES = frozenset({"count", "counts", "freq", "frequency", "len", "n", "size"})
# Unaggregated rows contain no duplicate with a probability of about exp(-expected duplicates).
MIN_EXPECTED_DUPLICATES = 7
# This lowers that threshold for few rows. A complete two-class table expects about 1/4 per row.
MIN_EXPECTED_DUPLICATES_PER_ROW = 1 / 7
# In a table, most predictor patterns (distinct rows of X) occur with more than one class.
MIN_SHARED_FRACTION = 0.5


def validate_weight_kind(
    weight_kind: str | None,
    dataset: Dataset,
    weights: Array | None,
    column_name: object = None,
    outcome_codes: Array | None = None,
    load_column_codes: Callable[[], list[Array]] = list,
) -> None:
    """Raise unless `weight_kind` is given, or `weights` are the counts of a table.

    `weights` belong to the first rows of `dataset`, and come from the column `column_name`.
    `outcome_codes` replace the class indices with integer codes of the outcome's source columns.
    `load_column_codes` returns codes for the data's columns, which may be variables of the table
    that the model omits. All ranks must call this.
    """
    communicator = dataset.communicator
    if weight_kind is not None or not any(communicator.all_gather(weights is not None)):
        return
    local_weights = np.ones(len(dataset.labels)) if weights is None else weights
    all_weights = np.concatenate(communicator.all_gather(local_weights))
    counts = all_weights.round()
    if (np.abs(all_weights - counts) > INTEGER_TOLERANCE).any():
        cause = "The weights are not whole numbers"
    elif _are_duplicate_counts(counts):
        return
    else:
        hashes = _hash_rows(dataset, len(local_weights))
        patterns = _factorize(np.concatenate(communicator.all_gather(hashes)))
        codes = np.concatenate(communicator.all_gather(dataset.class_indices)).astype(int)
        codes = codes if outcome_codes is None else outcome_codes
        has_count_name = any(
            communicator.all_gather(str(column_name).casefold() in COUNT_COLUMN_NAMES)
        )
        if _is_table(patterns, codes, counts, has_count_name, load_column_codes):
            return
        cause = (
            f"The {len(counts):,} rows are not a table of counts, and their weights sum to "
            f"{counts.sum():,.0f}"
        )
    raise InputError(
        f"{cause}, so weight_kind is required: 'frequency' if each weight counts observations, or "
        "'sampling' for survey weights. The command's option is --weight-kind."
    )


def _are_duplicate_counts(counts: Array) -> bool:
    """Return whether most counts are 1, and 2 is the next most common, as after deduplication.

    Survey weights of 1, for respondents who represent only themselves, are rare.
    """
    values, row_counts = np.unique(counts[counts > 0], return_counts=True)
    most_common = values[np.argsort(-row_counts, kind="stable")[:2]].tolist()
    return most_common in ([1], [1, 2]) and bool(2 * row_counts[0] > row_counts.sum())


def _hash_rows(dataset: Dataset, row_count: int) -> Array:
    """Return a random projection of the first rows of X, in which equal rows have equal values."""
    column_count = dataset.matrix.feature_count
    direction = np.random.default_rng(0).normal(size=column_count)
    hashes, step = np.empty(row_count), HASH_CHUNK_SIZE // column_count + 1
    for start in range(0, row_count, step):
        rows = np.arange(start, min(start + step, row_count))
        # A BLAS product can round equal rows differently.
        hashes[rows] = np.ascontiguousarray(dataset.read_rows(rows) * direction).sum(1)
    return hashes


def _factorize(values: Array) -> Array:
    """Return the index of each value among the distinct values."""
    return np.unique(values, return_inverse=True)[1]


def _cross_codes(first: Array, second: Array) -> Array:
    """Return a code for each distinct pair of codes."""
    return _factorize(first * (int(second.max()) + 1) + second)


def _count_equal_pairs(codes: Array) -> int:
    """Return the number of pairs of rows that have the same code."""
    sizes = np.bincount(codes)
    return int(sizes @ (sizes - 1)) // 2


def _is_table(
    patterns: Array,
    codes: Array,
    counts: Array,
    has_count_name: bool,
    load_column_codes: Callable[[], list[Array]],
) -> bool:
    """Return whether the rows are a contingency table of `patterns` by the outcome's `codes`.

    A cell, which is a pattern and an outcome, has one row, unless the model omits a variable of the
    table. Unaggregated rows fall into the cells at random, or each have a unique pattern.
    """
    cells = _cross_codes(patterns, codes)
    cell_sizes, first_rows = np.bincount(cells), np.unique(cells, return_index=True)[1]
    is_shared = np.bincount(patterns[first_rows])[patterns] > 1
    if not is_shared.any():
        return False
    are_distinct, is_dense = cell_sizes.max() == 1, is_shared.mean() >= MIN_SHARED_FRACTION
    if (are_distinct and is_dense) or (has_count_name and (are_distinct or is_dense)):
        return True
    is_balanced = (cell_sizes[cells] * (codes.max() + 1) == np.bincount(patterns)[patterns]).all()
    # A case-control sample is balanced too, but the rows of a cell have one weight.
    if is_balanced and patterns.any() and (counts != counts[first_rows][cells]).any():
        return True
    if not are_distinct:  # The data's other columns may be the variables that were omitted.
        for column in sorted(load_column_codes(), key=np.max):
            refined = _cross_codes(patterns, column)
            refined_cells = _cross_codes(refined, codes)
            # Skip a column that determines the outcome, such as a row number or its label.
            if refined_cells.max() > refined.max():
                patterns, cells = refined, refined_cells
            if cells.max() + 1 == len(cells):
                break
        else:
            return False
    # No cell repeats. Accept that as a table if random observations would have repeated some.
    row_count = len(codes)
    match_probability = _count_equal_pairs(codes) / (row_count * (row_count - 1) / 2)
    threshold = min(MIN_EXPECTED_DUPLICATES, MIN_EXPECTED_DUPLICATES_PER_ROW * row_count)
    return _count_equal_pairs(patterns) * match_probability >= threshold
