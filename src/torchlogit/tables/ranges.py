"""Summarize where a column's numbers lie, without disclosing one row's exact extreme value."""

import math
from collections.abc import Callable

import numpy as np

from torchlogit.common.arrays import Array

MIN_ROW_COUNT = 5
"""The privacy threshold: the minimum number of training rows with a category level, or of distinct
texts with a term, for the model file to store it. Statistical agencies commonly suppress smaller
counts."""

type Range = tuple[float, float]

_TYPICAL_TAIL_FRACTION = 0.01
# The limit in `exceeds_range` on the ratio of new to training magnitudes. It is above sampling
# variation, and below the factors of 100 and 1,000 that a misread unit or notation causes.
_MAX_MAGNITUDE_RATIO = 3
# A range's ends are rounded to a power of ten of at most width / count. Trimmed ranges and
# quantiles use the fine count, and outer ranges use the coarse count.
_FINE_STEP_COUNT, _COARSE_STEP_COUNT = 20, 5
_OUTLIER_DISTANCE = 3  # In widths of the trimmed range, as for Tukey's outer fences.
_TAIL_LENGTH = 2 * MIN_ROW_COUNT  # Enough for the quartiles of a short array too.


def select_tails(values: Array) -> Array:
    """Return the `_TAIL_LENGTH` smallest and the `_TAIL_LENGTH` largest values, sorted.

    `compute_trimmed_range` depends only on these values. To merge batches, call this function on
    the concatenation of its results for each batch.
    """
    if len(values) > 2 * _TAIL_LENGTH:
        values = np.partition(values, [_TAIL_LENGTH, -_TAIL_LENGTH])
        values = np.r_[values[:_TAIL_LENGTH], values[-_TAIL_LENGTH:]]
    return np.sort(values)


def _trim_extremes(values: Array) -> Range:
    """Return the `MIN_ROW_COUNT`th value from each end, or the quartiles if those lie farther out.

    The quartiles apply to fewer than 16 values.
    """
    tails = select_tails(values)
    rank = min(MIN_ROW_COUNT - 1, len(tails) // 4)
    return float(tails[rank]), float(tails[-1 - rank])


def _round_to_step(value: float, max_step: float, round_integer: Callable[[float], int]) -> float:
    """Round to a multiple of the largest power of ten that does not exceed `max_step`."""
    if not 1e-300 < max_step < math.inf or not abs(value) < 1e307:
        return value
    exponent = math.floor(math.log10(max_step))
    # The inner rounding removes the division's error, and parsing gives the nearest float.
    return float(f"{round_integer(round(value / 10.0**exponent, 9))}e{exponent}")


def round_coarsely(value: float) -> float:
    """Round to two significant digits."""
    return _round_to_step(value, abs(value) / 10, round)


def compute_trimmed_range(values: Array) -> Range:
    """Return a range that excludes the most extreme values, with its ends rounded inward.

    A minimum or a maximum that occurs at least `MIN_ROW_COUNT` times identifies no row, so it is
    not rounded inward. If both ends are equal, they are rounded to two significant digits.
    """
    low, high = _trim_extremes(tails := select_tails(values))
    if low == high or len(tails) < MIN_ROW_COUNT:
        return round_coarsely(low), round_coarsely(high)
    max_step = (high - low) / _FINE_STEP_COUNT
    if tails[0] != tails[MIN_ROW_COUNT - 1]:
        low = _round_to_step(low, max_step, math.ceil)
    if tails[-1] != tails[-MIN_ROW_COUNT]:
        high = _round_to_step(high, max_step, math.floor)
    return low, high


def round_quantiles(values: Array, quantiles: Array) -> list[float]:
    """Return `quantiles` of `values` rounded, and clipped to their trimmed range."""
    low, high = compute_trimmed_range(values)
    rounded = []
    for value in quantiles.clip(low, high).tolist():
        # Two significant digits keep the small quantiles of a skewed column apart.
        max_step = min((high - low) / _FINE_STEP_COUNT, abs(value) / 10)
        rounded.append(min(max(_round_to_step(value, max_step, round), low), high))
    return rounded


def compute_outer_range(values: Array, tail_fraction: float) -> Range:
    """Return a range with at most `tail_fraction` of the values beyond each end, rounded outward.

    Up to `MIN_ROW_COUNT - 1` outliers at each end are ignored.
    """
    inner_low, inner_high = _trim_extremes(values)
    low = float(np.quantile(values, tail_fraction, method="lower"))
    high = float(np.quantile(values, 1 - tail_fraction, method="higher"))
    margin = _OUTLIER_DISTANCE * (inner_high - inner_low)
    low, high = max(low, inner_low - margin), min(high, inner_high + margin)
    if len(values) < MIN_ROW_COUNT:
        # Widen each end by 10%. An infinite `width` makes the step depend only on `abs(value)`.
        low, high, width = low - abs(low) / 10, high + abs(high) / 10, math.inf
    elif low == high:
        width = abs(high) / 2
    else:
        width = high - low

    def round_up(value: float, is_extreme: bool) -> float:
        # An extreme value moves even if it is a multiple of the step, so that it is not disclosed.
        round_integer = (lambda x: math.floor(x) + 1) if is_extreme else math.ceil
        max_step = min(width / _COARSE_STEP_COUNT, abs(value) or math.inf)
        # If the result is 0, retry with a smaller step. A positive column needs a positive lower
        # end, so that values rescaled to smaller numbers fall out of range.
        rounded = _round_to_step(value, max_step, round_integer)
        return rounded or _round_to_step(value, max_step / 10, round_integer)

    # Negation rounds `low` down. Subtracting from 0.0 avoids returning -0.0.
    return 0.0 - round_up(-low, low < inner_low), round_up(high, high > inner_high)


def compute_typical_range(values: Array) -> Range:
    """Return the range of about the middle 98% of the nonzero values.

    Zeros are omitted because they are the same in every unit, and so cannot show a unit change.
    """
    nonzero = values[values != 0] if values.any() else values
    return compute_outer_range(nonzero, _TYPICAL_TAIL_FRACTION)


def exceeds_range(values: Array, typical_range: Range) -> bool:
    """Return whether the 99th percentile of `abs(values)` is too large for `typical_range`.

    The limit is `_MAX_MAGNITUDE_RATIO` times the larger magnitude of the two ends.
    """
    if not len(magnitudes := abs(values[np.isfinite(values)])):
        return False
    largest = np.quantile(magnitudes, 1 - _TYPICAL_TAIL_FRACTION, method="higher")
    return bool(largest > _MAX_MAGNITUDE_RATIO * max(map(abs, typical_range)))
