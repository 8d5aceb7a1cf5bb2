"""Tune the decision threshold of a binary classifier for macro F1."""

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.metrics import assign_blocks, compute_jackknife_error
from torchlogit.model import ThresholdCurve
from torchlogit.workflow.stores import HeldOutLosses, Sample

_DEFAULT_THRESHOLD = 0.5
_JACKKNIFE_BLOCK_COUNT = 100
_PERCENT_STEPS = np.arange(1, 100) / 100
# Finer candidates are added at distances from 0 or 1 in this range, where steps of 0.01 are too
# coarse for a rare class.
_MIN_FINE_THRESHOLD, _MAX_FINE_THRESHOLD = 1e-6, 0.1
_STORED_DECIMALS = 8  # Enough for two significant digits of the smallest threshold.
_TIE_DECIMALS = 12  # Scores that differ only by rounding error are ties.


def tune_threshold(
    sample: Sample, held_out: HeldOutLosses, positive_index: int
) -> tuple[float, ThresholdCurve]:
    """Return the threshold with the best held-out macro F1, and the scores at every candidate.

    The threshold stays at 0.5 unless the increase in macro F1 exceeds its standard error.
    """
    is_positive = sample.class_codes[held_out.rows] == positive_index
    # exp(-loss) is the probability of the actual class. Convert it to that of the positive class.
    probabilities = np.where(is_positive, np.exp(-held_out.losses), -np.expm1(-held_out.losses))
    thresholds = _list_candidates(probabilities, is_positive)
    blocks = assign_blocks(
        len(is_positive), sample.get_groups(held_out.rows), _JACKKNIFE_BLOCK_COUNT
    )
    shape = blocks.max() + 1, 2, len(thresholds) + 1
    bins = np.ravel_multi_index(
        (blocks, is_positive, thresholds.searchsorted(probabilities)), shape
    )
    histogram = np.bincount(bins, sample.get_weights(held_out.rows), np.prod(shape)).reshape(shape)
    below = histogram.cumsum(-1)
    # The axes are the block, the actual class, the predicted class and the threshold.
    block_confusions = np.stack([below[..., :-1], below[..., -1:] - below[..., :-1]], 2)
    confusion = block_confusions.sum(0)

    threshold = _DEFAULT_THRESHOLD
    if _is_gain_significant(block_confusions, thresholds):
        threshold = float(thresholds[_find_best_threshold(confusion, thresholds)])
    (_, false_positives), (false_negatives, true_positives) = confusion
    precision = _compute_fraction(true_positives, false_positives, default=np.nan)
    recall = _compute_fraction(true_positives, false_negatives, default=np.nan)
    curves = thresholds, precision, recall, _compute_macro_f1(confusion)
    return threshold, ThresholdCurve(*(tuple(x.round(_STORED_DECIMALS).tolist()) for x in curves))


def _list_candidates(probabilities: Array, is_positive: Array) -> Array:
    """Return the multiples of 0.01, and any quantiles near 0 or 1 of the rarer class's scores."""
    minority = probabilities[is_positive == (is_positive.mean() < 0.5)]
    quantiles = np.quantile(minority, _PERCENT_STEPS[::2]) if len(minority) else minority
    near_zero, near_one = (
        np.array([float(f"{x:.2g}") for x in gaps if _MIN_FINE_THRESHOLD < x < _MAX_FINE_THRESHOLD])
        for gaps in (quantiles, 1 - quantiles)
    )
    return np.unique(np.r_[_PERCENT_STEPS, near_zero, 1 - near_one].round(_STORED_DECIMALS))


def _find_best_threshold(confusion: Array, thresholds: Array) -> int:
    """Return the index of the threshold with the highest macro F1, and nearest to 0.5 in a tie."""
    scores = _compute_macro_f1(confusion).round(_TIE_DECIMALS)
    return int(np.lexsort([np.abs(thresholds - _DEFAULT_THRESHOLD), -scores])[0])


def _is_gain_significant(block_confusions: Array, thresholds: Array) -> bool:
    """Return whether tuning raises macro F1 over that at 0.5 by over one jackknife standard error.

    The best of many thresholds has an optimistic score. So the even blocks are scored at the best
    threshold of the odd blocks, and the reverse.
    """
    confusion, default = block_confusions.sum(0), int(thresholds.searchsorted(_DEFAULT_THRESHOLD))
    tuned = [
        _find_best_threshold(confusion - block_confusions[parity::2].sum(0), thresholds)
        for parity in (0, 1)
    ]
    paired = np.stack([x[..., [tuned[i % 2], default]] for i, x in enumerate(block_confusions)])
    total = paired.sum(0)
    gain = -np.diff(_compute_macro_f1(total)).item()
    return bool(gain > compute_jackknife_error(-np.diff(_compute_macro_f1(total - paired))).item())


def _compute_macro_f1(confusion: Array) -> Array:
    """Return the macro F1 of confusion matrices with axes (..., actual, predicted, threshold)."""
    errors = confusion[..., 0, 1, :] + confusion[..., 1, 0, :]
    first, second = (_compute_fraction(2 * confusion[..., k, k, :], errors, 0.0) for k in (0, 1))
    return (first + second) / 2


def _compute_fraction(count: Array, other_count: Array, default: float) -> Array:
    """Return count / (count + other_count), or `default` where both are 0."""
    total = count + other_count
    return np.divide(count, total, np.full(count.shape, default), where=total > 0)
