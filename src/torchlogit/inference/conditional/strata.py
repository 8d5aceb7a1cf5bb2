"""Arrange the rows of a conditional model by stratum.

A stratum is *informative* if it has both events and non-events. Exchanging the two, and negating
the logits, leaves its likelihood unchanged, so each is *flipped* if that gives it fewer events.
"""

from dataclasses import dataclass

import numpy as np

from torchlogit.common.arrays import Array, or_ones
from torchlogit.common.errors import InputError
from torchlogit.data.dataset import validate_allocation
from torchlogit.inference.formula.model_data import ModelData

MAX_RECURSION_ENTRIES = 30_000_000  # The float64 table of one stratum, which each thread holds.
# The recursion omits partial event counts whose total probability is below 2 * exp(-this), 2e-20.
_LOG_OMITTED_PROBABILITY = 46
_WEIGHT_TOLERANCE = 1e-9  # Relative. Weights that were computed for each row can differ by this.


@dataclass(frozen=True)
class StrataLayout:
    """The strata of a dataset. Arrays by stratum hold only the informative ones, unless stated."""

    rows: Array
    """The dataset's rows in the order of their strata, repeated as often as their counts."""
    starts: Array
    """The position in `rows` of each stratum's first row, and then the length of `rows`."""
    event_counts: Array
    """The numbers of events after flipping."""
    signs: Array
    """-1 for a flipped stratum, and otherwise 1."""
    codes: Array
    """The index of each stratum among all levels."""
    all_weights: Array
    """The weight of every level, which is 0 if none of its rows has weight."""
    all_sizes: Array
    """The number of observations in every level."""

    @property
    def sizes(self) -> Array:
        return np.diff(self.starts)

    @property
    def weights(self) -> Array:
        return self.all_weights[self.codes]


def compute_half_widths(sizes: Array, event_counts: Array) -> Array:
    """Return how far from its mean a partial event count is tracked, by Bernstein's inequality."""
    variances, linear = np.minimum(sizes / 4, event_counts + 1), _LOG_OMITTED_PROBABILITY / 3
    distances = linear + np.sqrt(linear**2 + 2 * _LOG_OMITTED_PROBABILITY * variances)
    return distances.astype(np.intp) + 2


def count_recursion_entries(sizes: Array, event_counts: Array) -> Array:
    """Return the size of each stratum's recursion table. One event needs no table."""
    pitches = np.minimum(event_counts, 2 * compute_half_widths(sizes, event_counts)) + 3
    return np.where(event_counts > 1, (sizes + 1.0) * pitches, 0)


def _split_weights(data: ModelData) -> tuple[Array | None, Array | None]:
    """Return each row's number of observations and its stratum's weight, or None for all ones."""
    weights, frequencies = data.dataset.weights, data.covariance_options.row_frequencies
    if frequencies is None:
        return None if weights is None or weights.all() else np.sign(weights), weights
    frequencies = np.tile(frequencies, data.row_copies)
    products = or_ones(weights, len(frequencies))
    return (products / np.where(frequencies > 0, frequencies, 1)).round(), frequencies


def _read_stratum_weights(data: ModelData, weights: Array, counts: Array | None) -> Array:
    """Return the weight that the rows of each level share."""
    strata, rows = data.groups.strata, slice(None) if counts is None else counts > 0
    assert strata is not None
    codes, weights, by_level = strata.codes[rows], weights[rows], np.zeros(len(strata.levels))
    by_level[codes] = weights
    for row in np.flatnonzero(np.abs(by_level[codes] - weights) > _WEIGHT_TOLERANCE * weights)[:1]:
        raise InputError(
            f"weights differ within the stratum {strata.name} = {strata.levels[codes[row]]}. In a "
            "conditional model a weight applies to a whole stratum. For rows that count "
            "observations, write the outcome as cbind(successes, failures)."
        )
    return by_level


def arrange_strata(data: ModelData) -> StrataLayout:
    """Return the layout of `data`, or raise if no stratum is informative or one is too large."""
    strata, events = data.groups.strata, data.dataset.class_indices
    assert strata is not None
    codes, level_count = strata.codes, len(strata.levels)
    counts, weights = _split_weights(data)
    all_sizes = np.bincount(codes, counts, level_count).astype(float)
    all_events = np.bincount(codes, events if counts is None else events * counts, level_count)
    all_weights = np.ones(level_count)
    if weights is not None:
        all_weights = _read_stratum_weights(data, weights, counts)
    is_informative = (all_events > 0) & (all_events < all_sizes)
    if not len(informative := np.flatnonzero(is_informative)):
        raise InputError(
            f"The outcome is constant within every stratum of {strata.name}, so a conditional "
            "model has no information."
        )
    sizes, event_counts = all_sizes[informative], all_events[informative]
    signs = np.where(2 * event_counts > sizes, -1.0, 1.0)
    minority_counts = np.minimum(event_counts, sizes - event_counts)
    if (entries := count_recursion_entries(sizes, minority_counts)).max() > MAX_RECURSION_ENTRIES:
        largest = entries.argmax()
        raise InputError(
            f"The stratum {strata.name} = {strata.levels[informative[largest]]} has "
            f"{event_counts[largest]:,.0f} events in {sizes[largest]:,.0f} rows, which is too many "
            "for the exact conditional likelihood. The limit is about 20,000 rows if half are "
            f"events. With strata this large, fixed effects (| {strata.name}) have almost no bias."
        )
    validate_allocation(
        int(sizes.sum()) * 8 * (data.dataset.matrix.feature_count + 4),
        f"The {sizes.sum():,.0f} observations of a conditional model",
        "Use fewer rows or terms.",
    )
    rows = (
        np.arange(len(codes)) if (codes[1:] >= codes[:-1]).all() else codes.argsort(kind="stable")
    )
    rows = rows if is_informative.all() else rows[is_informative[codes[rows]]]
    return StrataLayout(
        rows=rows if counts is None else np.repeat(rows, counts[rows].astype(np.intp)),
        starts=np.r_[0, sizes.astype(np.intp).cumsum()],
        event_counts=minority_counts.astype(np.intp),
        signs=signs,
        codes=informative,
        all_weights=all_weights,
        all_sizes=all_sizes,
    )
