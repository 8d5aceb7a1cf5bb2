"""The AUC, Brier score and net benefit of many predictions of the same rows."""

from typing import NamedTuple

import numpy as np

from torchlogit.common.arrays import Array

# Logits this close are tied, since a matrix product can round equal rows differently.
TIE_TOLERANCE = 1e-10


class BatchScores(NamedTuple):
    """The scores of each prediction. `net_benefit` has a column for each threshold."""

    auc: Array
    brier: Array
    net_benefit: Array


class PredictionBatch:
    """Sorts `logits`, of shape (predictions, rows), once, to score them under several weights."""

    def __init__(self, logits: Array, signs: Array, thresholds: Array) -> None:
        """`signs` is +1 for an event and otherwise -1. Treatment starts at each threshold."""
        self._signs, self._odds = signs, thresholds / (1 - thresholds)
        self._squared_errors = (1 + np.exp(logits * signs)) ** -2
        self._order = np.argsort(logits, 1)
        self._flat_order = self._order + np.arange(0, logits.size, len(signs))[:, None]
        ordered, cutoffs = logits.take(self._flat_order), np.log(self._odds) - TIE_TOLERANCE
        self._untreated_counts = np.array([row.searchsorted(cutoffs) for row in ordered])
        self._is_tied = np.diff(ordered) <= TIE_TOLERANCE

    def compute_scores(self, weights: Array) -> BatchScores:
        """Return the scores under `weights`, which have the shape (rows,) or that of the logits."""
        signed = (weights * self._signs).take(
            self._order if weights.ndim == 1 else self._flat_order
        )
        positives = np.maximum(signed, 0)
        negatives = positives - signed
        # Entry k is the weight of the k rows with the lowest logits.
        cumulative = np.zeros((2, len(signed), signed.shape[1] + 1))
        np.cumsum(positives, 1, out=cumulative[0, :, 1:])
        np.cumsum(negatives, 1, out=cumulative[1, :, 1:])
        totals = cumulative[..., -1]
        untreated = np.take_along_axis(cumulative, self._untreated_counts[None], 2)
        true_positives, false_positives = (totals[..., None] - untreated) / totals.sum(0)[:, None]
        return BatchScores(
            self._count_ordered_pairs(positives, cumulative[1]) / totals.prod(0),
            np.vecdot(self._squared_errors, weights) / totals.sum(0),
            true_positives - false_positives * self._odds,
        )

    def _count_ordered_pairs(self, positives: Array, cumulative_negatives: Array) -> Array:
        """Return the weight of the pairs whose event has the higher logit. A tie counts half."""
        below, through = cumulative_negatives[:, :-1], cumulative_negatives[:, 1:]
        if not self._is_tied.any():
            return np.vecdot(positives, below)
        below, through = below.copy(), through.copy()
        below[:, 1:][self._is_tied], through[:, :-1][self._is_tied] = 0, np.inf
        through = np.minimum.accumulate(through[:, ::-1], 1)[:, ::-1]
        return np.vecdot(positives, np.maximum.accumulate(below, 1) + through) / 2
