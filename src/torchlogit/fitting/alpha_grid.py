"""The values of alpha that cross-validation tries when it is given only their count."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchlogit.common.arrays import Array, to_numpy
from torchlogit.data import Dataset

# A decade is a factor of ten. scikit-learn's grid runs from 1e4 down to 1e-4.
_TOP_DECADE, _GRID_DECADES = 4, 8
# The grid is not shifted if the column scales and the weights are within this many decades of 1.
_TOLERATED_DECADES = 1.5
_EXTENSION_DECADES = 2  # Enough to show whether the score has passed its maximum.
_MAX_EXTENSION_DECADES = 24  # Spans the ridge alphas of columns whose scales differ by 1e12.
_MAX_SHIFT_DECADES = 250  # Every alpha stays within float64.

# A scale is needed only to the nearest decade, so a small sample of rows and columns suffices.
_SAMPLE_ROW_COUNT, _MAX_SAMPLE_COLUMN_COUNT, _MIN_DEVIATION_COUNT = 256, 2048, 5
_STD_PER_MEDIAN_DEVIATION = 1.48  # The ratio for a normal distribution.
_MIN_STANDARD_ROW_NORM = 10**-0.5  # Half a decade below a row norm of 1.


@dataclass(frozen=True)
class AlphaGrid:
    """A decreasing geometric sequence of alphas, indexed by all integers."""

    count: int
    """How many consecutive values span eight decades. The estimator reports this many."""
    top_decade: float
    """The log10 of the alpha at index 0."""
    required_decades: Sequence[float] = ()
    """The log10 of alphas that the search must reach, even if the score has stopped improving."""

    @property
    def _step_decades(self) -> float:
        return _GRID_DECADES / max(self.count - 1, 1)

    def get_alphas(self, indices: range) -> Array:
        return 10.0 ** (self.top_decade - self._step_decades * np.array(indices))

    def get_initial_indices(self) -> range:
        """Return `range(count)`, extended to cover `required_decades`."""
        required = [(self.top_decade - x) / self._step_decades for x in self.required_decades]
        start, last = math.floor(min([0, *required])), math.ceil(max([self.count - 1, *required]))
        return self._clip_indices(start, last + 1)

    def extend_indices(self, indices: range, upward: bool) -> range:
        """Add larger alphas if `upward`, otherwise smaller. At the limit, return `indices`."""
        added = math.ceil(_EXTENSION_DECADES / self._step_decades)
        if upward:
            return self._clip_indices(indices.start - added, indices.stop)
        return self._clip_indices(indices.start, indices.stop + added)

    def select_window(self, indices: range, best_index: int) -> range:
        """Return `count` indices that include `best_index`, as near `range(count)` as possible.

        The window also includes the neighbors of `best_index`, so that the scores show a maximum.
        """
        margin = int(self.count > 2)
        start = min(max(0, best_index + margin + 1 - self.count), best_index - margin)
        start = min(max(start, indices.start), indices.stop - self.count)
        return range(start, start + self.count)

    def _clip_indices(self, start: int, stop: int) -> range:
        limit = int(_MAX_EXTENSION_DECADES / self._step_decades) if self.count > 1 else 0
        return range(max(start, -limit), min(stop, self.count + limit))


def build_alpha_grid(
    count: int, dataset: Dataset, l1_ratios: Sequence[float], factors: Array | None
) -> AlphaGrid:
    """Shift scikit-learn's grid to the scale of the columns, the weights and the penalty factors.

    The search also has to reach an alpha that leaves the smallest column lightly penalized: the
    score can be flat for many decades before such a column enters the model.
    """
    sample = _measure_scales(dataset, factors)
    if not len(sample.scale_decades):
        return AlphaGrid(count, _TOP_DECADE)
    row_count = (
        len(dataset.labels) if dataset.weights is None else len(dataset.positive_weight_rows)
    )
    weight_decades = math.log10(dataset.class_totals.sum() / row_count) - sample.factor_decades

    scale_decade = float(np.median(sample.scale_decades))
    # Rows of unit length, such as TF-IDF vectors and embeddings, count as standardized too.
    is_standard = scale_decade <= _TOLERATED_DECADES and sample.row_norm >= _MIN_STANDARD_ROW_NORM
    scale_decade = 0 if is_standard else round(scale_decade)
    weight_shift = float(np.median(weight_decades))
    # Shift by whole steps, so that integer weights and repeated rows give the same alphas.
    step = _GRID_DECADES / max(count - 1, 1)
    weight_shift = step * round(weight_shift / step) * (abs(weight_shift) > _TOLERATED_DECADES)
    shifts = [round(float(_convert_scale(scale_decade, x))) + weight_shift for x in l1_ratios]
    top_decade = _TOP_DECADE + min(max(shifts[0], -_MAX_SHIFT_DECADES), _MAX_SHIFT_DECADES)

    required = [shift for shift in shifts[1:] if shift != shifts[0]]
    for l1_ratio in l1_ratios:
        decades = _convert_scale(sample.scale_decades, l1_ratio) + weight_decades
        # A column beyond the limit is rounding noise, such as a null principal component.
        reachable = decades > top_decade - _GRID_DECADES - _MAX_EXTENSION_DECADES
        required.append(decades.min(initial=top_decade - 1, where=reachable))
    return AlphaGrid(count, top_decade, required)


def _convert_scale(scale_decades: Array | float, l1_ratio: float) -> Array:
    """Return log10 of the alpha that penalizes a column of scale s as alpha=1 does at scale 1.

    That alpha is 1 / (l1_ratio / s + (1 - l1_ratio) / s**2), where s = 10**scale_decades.
    """
    log_scales = np.multiply(scale_decades, math.log(10))
    with np.errstate(divide="ignore"):
        l1_term, l2_term = np.log(l1_ratio) - log_scales, np.log(1 - l1_ratio) - 2 * log_scales
    return -np.logaddexp(l1_term, l2_term) / math.log(10)


class _ScaleSample(NamedTuple):
    """The log10 of the scale and of the penalty factor of each penalized column that varies."""

    scale_decades: Array
    factor_decades: Array
    row_norm: float
    """The root mean square of the centered rows' lengths."""


@np.errstate(all="ignore")  # The solver reports NaN and infinity, by row and column.
def _measure_scales(dataset: Dataset, factors: Array | None) -> _ScaleSample:
    """Estimate each column's scale as its median nonzero absolute deviation from the median.

    That statistic is robust both to outliers and to columns that are mostly zero.
    """
    rows, matrix = dataset.positive_weight_rows, dataset.matrix
    if len(rows) > _SAMPLE_ROW_COUNT:  # At random, since an even stride can match a period of X.
        rows = np.sort(np.random.default_rng(0).choice(rows, _SAMPLE_ROW_COUNT, replace=False))
    matrix = matrix.select_rows(dataset.to_device(rows))
    columns, stride = np.arange(matrix.feature_count), 1
    if len(columns) > _MAX_SAMPLE_COLUMN_COUNT:
        ones = dataset.to_device(np.ones(len(rows)))
        nonzero = np.flatnonzero(to_numpy(matrix.compute_gram_diagonal(lambda part: ones[part])))
        stride = len(nonzero) // _MAX_SAMPLE_COLUMN_COUNT + 1
        columns = nonzero[::stride] if len(nonzero) else columns[:1]
        matrix = matrix.select_columns(dataset.to_device(columns))

    values = np.array(matrix.read_rows(None).T, order="C")
    values.sort(1)
    deviations = np.abs(values - values[:, len(rows) // 2, None])
    deviations.sort(1)
    counts = np.count_nonzero(deviations, 1)
    scales = deviations[np.arange(len(columns)), -1 - counts // 2] * _STD_PER_MEDIAN_DEVIATION
    column_factors = np.ones(len(columns)) if factors is None else factors[columns]
    is_usable = (column_factors > 0) & (scales > 0) & np.isfinite(scales)
    row_norm = math.sqrt(np.square(deviations[is_usable]).sum() * stride / len(rows))
    is_usable &= counts >= min(_MIN_DEVIATION_COUNT, counts.max())
    return _ScaleSample(np.log10(scales[is_usable]), np.log10(column_factors[is_usable]), row_norm)
