"""The loss kernels of the proportional odds loss. `losses.ordinal` derives the formulas.

`kernel.table` has a column for each class. For a gradient, its rows are the upper and the lower
threshold, the barrier, its derivative and its log curvature. For the other tasks, they are the
changes in the upper threshold, the lower threshold and the gap.
"""

from typing import Any

import numpy as np

from torchlogit.backends.cpu.kernels.elementary import exp_negative
from torchlogit.backends.cpu.kernels.jit import routine
from torchlogit.backends.cpu.kernels.log_loss import compute_variance, differentiate_margin
from torchlogit.backends.cpu.kernels.loss_kernel import (
    LOSS_ROW,
    SCRATCH_ROW,
    LossKernel,
    add_offsets,
    load_weights,
)
from torchlogit.backends.cpu.kernels.memory import at
from torchlogit.common.arrays import Array
from torchlogit.losses.protocol import (
    GRADIENT,
    HESSIAN_BLOCKS,
    HESSIAN_DIAGONAL,
    HESSIAN_PRODUCT,
    HESSIAN_TRACE,
)


@routine
def _add_gap_gradient(
    kernel: LossKernel,
    labels: Any,
    residual: Any,
    gap_residual: Any,
    count: int,
    accumulators: Array,
) -> None:
    """Accumulate the gradient of each gap, as `OrdinalLoss.sum_extra_gradient` does."""
    for k in range(kernel.extra_count):
        total = at(accumulators, (LOSS_ROW + 1 + k, 0))
        for i in range(count):
            from_higher_class = -residual[i] if labels[i] > k + 1 else 0.0
            total[i] += gap_residual[i] if labels[i] == k + 1 else from_higher_class


def _differentiate_ordinal(
    kernel: LossKernel, logits: Array, first: int, count: int, accumulators: Array
) -> None:
    """Compute the loss, the residuals and the gaps' gradient, and update the cached logits."""
    weight, labels = load_weights(kernel, first, count, accumulators), at(kernel.labels, first)
    add_offsets(kernel, logits, first, count)
    logit, table, cached_logits = at(logits, (0, 0)), kernel.table, kernel.cached_logits
    total_loss = at(accumulators, (LOSS_ROW, 0))
    max_change = at(accumulators, (LOSS_ROW + 1 + kernel.extra_count, 0))
    gap_residual, cached = at(accumulators, (SCRATCH_ROW + 2, 0)), at(cached_logits, (2, first))
    upper, lower = at(accumulators, (SCRATCH_ROW, 0)), at(accumulators, (SCRATCH_ROW + 1, 0))
    for i in range(count):  # The table lookups have their own loop, so that the next vectorizes.
        upper[i] = at(table, (0, labels[i]))[0] - logit[i]
        lower[i] = logit[i] - at(table, (1, labels[i]))[0]
        total_loss[i] += weight[i] * at(table, (2, labels[i]))[0]
        gap_residual[i], log_curvature = at(table, (3, labels[i]))[0], at(table, (4, labels[i]))[0]
        max_change[i] = max(max_change[i], abs(log_curvature - cached[i]))
        cached[i] = log_curvature
    for side in range(2):  # Each margin is replaced by sigmoid(-margin).
        margin, cached = at(accumulators, (SCRATCH_ROW + side, 0)), at(cached_logits, (side, first))
        for i in range(count):
            loss, margin[i], clipped = differentiate_margin(margin[i])
            total_loss[i] += weight[i] * loss
            max_change[i] = max(max_change[i], abs(clipped - cached[i]))
            cached[i] = clipped
    for i in range(count):
        logit[i] = weight[i] * (upper[i] - lower[i])
        gap_residual[i] = weight[i] * (gap_residual[i] - upper[i])
    _add_gap_gradient(kernel, labels, logit, gap_residual, count, accumulators)


def _multiply_ordinal(
    kernel: LossKernel, logits: Array, first: int, count: int, accumulators: Array
) -> None:
    """Compute a Hessian product. The other tasks are products with a unit logit change."""
    weight, labels = load_weights(kernel, first, count, accumulators), at(kernel.labels, first)
    logit, table, cached_logits = at(logits, (0, 0)), kernel.table, kernel.cached_logits
    upper, lower = at(accumulators, (SCRATCH_ROW, 0)), at(accumulators, (SCRATCH_ROW + 1, 0))
    gap_residual = at(accumulators, (SCRATCH_ROW + 2, 0))
    for i in range(count):
        change = logit[i] if kernel.task == HESSIAN_PRODUCT else 1.0
        upper[i] = at(table, (0, labels[i]))[0] - change
        lower[i] = change - at(table, (1, labels[i]))[0]
        gap_residual[i] = at(table, (2, labels[i]))[0]
    for side in range(2):
        margin, cached = at(accumulators, (SCRATCH_ROW + side, 0)), at(cached_logits, (side, first))
        for i in range(count):
            margin[i] *= compute_variance(cached[i])
    log_curvature = at(cached_logits, (2, first))
    for i in range(count):
        logit[i] = weight[i] * (lower[i] - upper[i])
        # exp_negative is also accurate for positive arguments, up to its overflow at 709.
        curvature = exp_negative(np.float64(log_curvature[i]))
        gap_residual[i] = weight[i] * (upper[i] + curvature * gap_residual[i])
    _add_gap_gradient(kernel, labels, logit, gap_residual, count, accumulators)


ORDINAL_KERNELS = {
    GRADIENT: _differentiate_ordinal,
    **dict.fromkeys(
        [HESSIAN_PRODUCT, HESSIAN_DIAGONAL, HESSIAN_TRACE, HESSIAN_BLOCKS], _multiply_ordinal
    ),
}
