"""Rows in the user's units, before they are standardized for a solver."""

import math
from typing import NamedTuple

import numpy as np

from torchlogit.common.arrays import (
    DeviceArray,
    flatnonzero,
    get_namespace,
    take_columns,
    to_device_of,
)
from torchlogit.losses import Loss
from torchlogit.matrices import Matrix, Scaling
from torchlogit.objective.rows.in_memory import InMemoryRowSums

# One point in each of 15 equal strata of [0, 1), which is enough to estimate quartiles. The points
# are jittered by multiples of the golden ratio, so that they do not alias with periodic rows.
_STRATA, _GOLDEN_RATIO = np.arange(15), (math.sqrt(5) - 1) / 2
_SAMPLE_FRACTIONS = (_STRATA + (_STRATA + 1) ** 2 * _GOLDEN_RATIO % 1) / len(_STRATA)
_MAX_SCANNED_WEIGHTS = 100_000  # More weights are subsampled, to keep their running sum cheap.


class RawBatch(NamedTuple):
    """An unstandardized matrix with its labels, weights and offsets, all on one device."""

    matrix: Matrix
    labels: DeviceArray
    """The int32 class indices."""
    weights: DeviceArray | None
    offsets: DeviceArray | None
    """The constants added to the logits, shaped (outputs, rows)."""

    def drop_zero_weight_rows(self) -> tuple[RawBatch, DeviceArray | None]:
        """Return the rows with a nonzero weight, and their indices unless that is all rows."""
        matrix, labels, weights, offsets = self
        if weights is None or weights.all():
            return self, None
        rows = flatnonzero(weights)
        offsets = None if offsets is None else take_columns(offsets, rows)
        return RawBatch(matrix.select_rows(rows), labels[rows], weights[rows], offsets), rows

    def select_typical_rows(self) -> DeviceArray:
        """Return the indices of a small systematic sample, drawn in proportion to the weights."""
        if self.weights is None:
            rows = (_SAMPLE_FRACTIONS * len(self.labels)).astype(np.int64)
            return to_device_of(rows, self.labels)
        stride = len(self.weights) // _MAX_SCANNED_WEIGHTS + 1
        totals = self.weights[::stride].cumsum(0)
        targets = to_device_of(_SAMPLE_FRACTIONS, totals) * totals[-1]
        return get_namespace(totals).searchsorted(totals, targets) * stride

    def standardize(self, loss: Loss, weight_unit: float, scaling: Scaling) -> InMemoryRowSums:
        """Return the sums of `loss`, after `scaling`, with weights divided by `weight_unit`."""
        matrix, labels, weights, offsets = self
        xp, device = get_namespace(labels), labels.device
        if weight_unit != 1:
            if weights is None:
                weights = xp.ones(len(labels), dtype=xp.float64, device=device)
            weights = weights / weight_unit
        cached_logits = xp.zeros(
            (loss.cached_logit_count, len(labels)), dtype=xp.float32, device=device
        )
        matrix = matrix.standardize(scaling)
        return InMemoryRowSums(matrix, loss, labels, weights, offsets, cached_logits)
