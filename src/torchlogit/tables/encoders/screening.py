"""Screen single columns: find those that are uninformative, and those that leak the target.

Throughout, `class_indices` has the class of each row of the column.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse
lazy from scipy.special import rel_entr

from torchlogit.common.arrays import Array
from torchlogit.tables.encoders.statistics import TermStatistics
from torchlogit.tables.parsing.columns import CategoricalColumn, Column, NumericColumn
from torchlogit.tables.parsing.text import TextColumn

MIN_REPEAT_COUNT = 2
"""A level or a term in fewer rows cannot generalize. `privacy.py` can require more."""
MIN_IMPLAUSIBLE_AUC = 0.99
"""Strong legitimate features, such as those of the breast cancer data, reach 0.975 alone."""

# A column is a certain or a possible leak if predicting from it alone makes at most this fraction
# of the errors of predicting the majority class. A leak may disagree with the target in a few rows.
_MAX_CERTAIN_ERROR_RATIO, _MAX_POSSIBLE_ERROR_RATIO = 0.02, 0.06
# A default value, such as an amount of 0 or the level "not canceled", can stand for a missing one.
# It is flagged if it is present (or absent) in at least the first fraction of one class, and in at
# most the second fraction of the other rows.
_MIN_DEFAULT_COVERAGE, _MAX_DEFAULT_OTHER_RATE = 0.75, 0.01
# Coverage is the fraction of a class in which a column is missing (or filled). These are the
# minimums for full and for partial coverage.
_MIN_CLASS_COVERAGE, _MIN_PARTIAL_CLASS_COVERAGE = 0.8, 0.05
# In those two cases, the largest rate in the other classes, relative to the rate in that class.
_MAX_RATE_RATIO, _MAX_PARTIAL_RATE_RATIO = 0.06, 0.02
# If that class has a smaller fraction of the missing (or filled) rows, the leak is not certain.
_MIN_PRECISION = 0.75
# Small enough that thousands of unrelated columns give no false positive.
_MAX_P_VALUE = 1e-6
# This many leading rows rule out most continuous columns, without sorting the whole column.
_DISCRETE_PREVIEW_ROWS = 1000
# Likewise, the AUC of this many rows rules out most columns.
_AUC_PREVIEW_ROWS, _MIN_PREVIEW_AUC = 2000, 0.9
# The values that a class needs for an AUC: in a mostly filled column, and in a subset of the rows.
_MIN_CLASS_VALUES, _MIN_SUBSET_CLASS_VALUES = 3, 20


def describe_uninformative_column(column: Column) -> str | None:
    """Return the reason to exclude a column that cannot predict anything, or None."""
    if (is_missing := column.is_missing).all():
        return "missing in every training row"
    if isinstance(column, TextColumn):
        has_terms = TermStatistics.from_column(column).select_terms().any()
        return None if has_terms else "text whose words are all rare or personal"
    values = column.values if isinstance(column, NumericColumn) else column.codes
    if not is_missing.any() and values.min() == values.max():
        return "constant: the same in every training row"
    return None


def describe_certain_leak(
    column: Column, class_indices: Array, independent_fraction: float = 1
) -> str | None:
    """Return the reason to exclude a column that reveals the target, or None.

    `independent_fraction` is (independent groups) / rows. It scales the G-test's sample size.
    """
    leaks = _find_missingness_leaks(column, class_indices, independent_fraction)
    if any(leak.is_certain for leak in leaks):
        return "target leakage: its missing values reveal the class"
    codes = _to_discrete_codes(column, class_indices.max() + 1)
    if codes is not None and _predicts_class(codes, class_indices, _MAX_CERTAIN_ERROR_RATIO):
        return "target leakage: its values reveal the class"
    return None


def describe_possible_leak(
    column: Column, class_indices: Array, independent_fraction: float = 1
) -> str | None:
    """Return a phrase for a warning, such as "separates the classes by itself", or None."""
    if isinstance(column, TextColumn) and _has_class_term(column, class_indices):
        return "separates the classes by itself"
    if isinstance(column, NumericColumn) and (
        auc := _find_implausible_auc(column.values, class_indices)
    ):
        return f"{'almost ' * (auc < 1)}separates the classes by itself (AUC {auc:.3f})"
    for leak in _find_missingness_leaks(column, class_indices, independent_fraction):
        return f"is {leak.state} almost only in rows of one class"
    codes = _to_discrete_codes(column, class_indices.max() + 1)
    if codes is not None and _predicts_class(codes, class_indices, _MAX_POSSIBLE_ERROR_RATIO):
        return "almost separates the classes by itself"
    if isinstance(column, CategoricalColumn) and np.count_nonzero(counts := column.counts) > 2:
        is_default, condition = column.codes == counts.argmax(), "has its most frequent level"
    elif isinstance(column, NumericColumn) and codes is None:
        is_default, condition = column.values == 0, "is 0"
    else:
        return None
    if _is_class_marker(is_default, class_indices, independent_fraction):
        return f"separates one class from the others by whether it {condition}"
    return None


def _is_class_marker(is_default: Array, class_indices: Array, independent_fraction: float) -> bool:
    """Return whether `is_default` or its negation holds in most of one class and few other rows."""
    if not is_default.any():
        return False
    sizes = np.bincount(class_indices)
    default_counts = np.bincount(class_indices[is_default], minlength=len(sizes))
    for counts in default_counts, sizes - default_counts:
        is_rare_elsewhere = counts.sum() - counts <= _MAX_DEFAULT_OTHER_RATE * (sizes.sum() - sizes)
        is_marked = is_rare_elsewhere & (counts >= _MIN_DEFAULT_COVERAGE * sizes)
        for class_index in np.flatnonzero(is_marked).tolist():
            if _compute_p_value(counts, sizes, class_index, independent_fraction) < _MAX_P_VALUE:
                return True
    return False


class _MissingnessLeak(NamedTuple):
    state: str
    """What the column is in the rows of one class: "filled" or "missing"."""
    is_certain: bool


def _find_missingness_leaks(
    column: Column, class_indices: Array, independent_fraction: float
) -> Iterator[_MissingnessLeak]:
    """Yield a leak for each class that has almost all the filled rows, or the missing ones."""
    if not (is_missing := column.is_missing).any():
        return
    sizes = np.bincount(class_indices)
    missing_counts = np.bincount(class_indices[is_missing], minlength=len(sizes))
    for state, counts in ("filled", sizes - missing_counts), ("missing", missing_counts):
        coverage = counts / sizes.clip(1)
        other_rate = (counts.sum() - counts) / (sizes.sum() - sizes).clip(1)
        is_covered = coverage >= _MIN_CLASS_COVERAGE
        max_ratio = np.where(is_covered, _MAX_RATE_RATIO, _MAX_PARTIAL_RATE_RATIO)
        is_suspect = (other_rate <= max_ratio * coverage) & (
            coverage >= _MIN_PARTIAL_CLASS_COVERAGE
        )
        for index in np.flatnonzero(is_suspect).tolist():
            p_value = _compute_p_value(counts, sizes, index, independent_fraction)
            if p_value < _MAX_P_VALUE or counts[index] == counts.sum() == sizes[index]:
                is_precise = counts[index] >= _MIN_PRECISION * counts.sum()
                # A column that is missing in only part of one class has useful values elsewhere.
                is_certain = is_precise and (state == "filled" or is_covered[index])
                yield _MissingnessLeak(state, is_certain)


def _compute_p_value(
    counts: Array, sizes: Array, class_index: int, independent_fraction: float
) -> float:
    """Return the one-sided G-test p-value for one class's higher rate `counts / sizes`."""
    by_class = np.array([counts, sizes - counts]) * independent_fraction
    observed = np.c_[by_class[:, class_index], np.delete(by_class, class_index, axis=1).sum(1)]
    expected = np.outer(observed.sum(1), observed.sum(0)) / observed.sum()
    return math.erfc(math.sqrt(max(rel_entr(observed, expected).sum(), 0))) / 2


def _find_implausible_auc(values: Array, class_indices: Array) -> float | None:
    """Return the AUC of `values` alone if it reaches `MIN_IMPLAUSIBLE_AUC`, and otherwise None."""
    rows = slice(None, None, len(values) // _AUC_PREVIEW_ROWS + 1)
    preview_auc = _compute_lowest_auc(values[rows], class_indices[rows], _MIN_SUBSET_CLASS_VALUES)
    if preview_auc < _MIN_PREVIEW_AUC:
        return None
    is_mostly_missing = np.isnan(values).mean() > 0.5
    min_values = _MIN_SUBSET_CLASS_VALUES if is_mostly_missing else _MIN_CLASS_VALUES
    auc = _compute_lowest_auc(values, class_indices, min_values)
    return auc if auc >= MIN_IMPLAUSIBLE_AUC else None


def _compute_lowest_auc(values: Array, class_indices: Array, min_values: int) -> float:
    """Return the lowest AUC of `values` between adjacent classes, in order of their medians.

    Classes with fewer than `min_values` values are skipped. It is NaN unless two remain.
    """
    has_value, classes = ~np.isnan(values), range(class_indices.max() + 1)
    samples = (np.sort(values[has_value & (class_indices == index)]) for index in classes)
    ordered = sorted((x for x in samples if len(x) >= min_values), key=lambda x: x[len(x) // 2])
    aucs = (
        (low.searchsorted(high).mean() + low.searchsorted(high, "right").mean()) / 2 / len(low)
        for low, high in pairwise(ordered)
    )
    return float(min(aucs, default=math.nan))


def _has_class_term(column: TextColumn, class_indices: Array) -> bool:
    """Return whether some term occurs in almost exactly the rows of one class."""
    sizes, frequencies = np.bincount(class_indices), column.count_rows_by_term()
    max_errors = _MAX_CERTAIN_ERROR_RATIO * sizes
    # Only a term that is about as frequent as a class can match it.
    near_sizes = [
        np.arange(size - int(margin), size + int(margin) + 1)
        for size, margin in zip(sizes, max_errors, strict=True)
    ]
    terms = np.flatnonzero(np.isin(frequencies, np.concatenate(near_sizes)))
    is_present = column.counts[:, terms] > 0
    overlaps = [(class_indices == index).astype(float) @ is_present for index in range(len(sizes))]
    error_counts = frequencies[terms, None] + sizes - 2 * np.transpose(overlaps)
    return bool((error_counts <= max_errors).any())


def _to_discrete_codes(column: Column, class_count: int) -> Array | None:
    """Return each row's code, for a category or for at most `class_count` distinct numbers.

    Return None for text and for other numbers, since a lookup table would fit any measurement.
    """
    if isinstance(column, CategoricalColumn):
        return column.codes
    if isinstance(column, TextColumn):
        return None
    if len(np.unique(column.values[:_DISCRETE_PREVIEW_ROWS])) > class_count + 1:
        return None
    distinct, codes = np.unique(column.values, return_inverse=True)
    return codes if np.isfinite(distinct).sum() <= class_count else None


def _predicts_class(codes: Array, class_indices: Array, max_error_ratio: float) -> bool:
    """Return whether predicting each code's majority class makes at most `max_error_ratio` times
    the errors of predicting the overall majority class.
    """
    # The codes that occur once are pooled, since each would predict its own row.
    codes = np.where(np.bincount(codes)[codes] < MIN_REPEAT_COUNT, 0, codes + 1)
    row_count = len(class_indices)
    contingency = sparse.csr_array((np.ones(row_count), (codes, class_indices)))
    error_count = row_count - contingency.max(axis=1).sum()
    return bool(error_count <= max_error_ratio * (row_count - np.bincount(class_indices).max()))
