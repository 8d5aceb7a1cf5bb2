"""The loss kernels of the binary and the multinomial log loss.

They follow the convention in `loss_kernel`, and the formulas in `losses.binary` and
`losses.multinomial`. Each `*_KERNELS` table maps a task to the function that performs it.
"""

import numpy as np

from torchlogit.backends.cpu.kernels.elementary import exp_negative, log1p
from torchlogit.backends.cpu.kernels.jit import routine
from torchlogit.backends.cpu.kernels.loss_kernel import (
    LOGIT_CHANGE_ROW,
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
    MAX_LOGIT_GAP,
    MAX_TRUE_CLASS_GAP,
)


@routine
def differentiate_margin(margin: float) -> tuple[float, float, float]:
    """Return log(1 + exp(-margin)), the negative of its derivative, and the clipped margin."""
    odds = exp_negative(-abs(margin))
    loss = log1p(odds) + max(-margin, 0.0)
    error_probability = (odds if margin > 0 else 1.0) / (1 + odds)
    return loss, error_probability, min(max(margin, -MAX_TRUE_CLASS_GAP), MAX_LOGIT_GAP)


@routine
def compute_variance(margin: float) -> float:
    """Return p * (1 - p), where p is the sigmoid of `margin`."""
    odds = exp_negative(-abs(np.float64(margin)))
    return odds / ((1 + odds) * (1 + odds))


def _apply_binary(
    kernel: LossKernel, logits: Array, first: int, count: int, accumulators: Array
) -> None:
    """Perform any `kernel.task`. For a gradient, row k of `logits` belongs to model k."""
    weight, labels = load_weights(kernel, first, count, accumulators), at(kernel.labels, first)
    if kernel.task != GRADIENT:
        logit, cached = at(logits, (0, 0)), at(kernel.cached_logits, (0, first))
        for i in range(count):
            change = logit[i] if kernel.task == HESSIAN_PRODUCT else 1.0
            logit[i] = change * weight[i] * compute_variance(cached[i])
        return
    add_offsets(kernel, logits, first, count)
    for k in range(kernel.model_count):
        logit, cached = at(logits, (k, 0)), at(kernel.cached_logits, (k, first))
        total_loss = at(accumulators, (LOSS_ROW + k, 0))
        max_change = at(accumulators, (LOSS_ROW + kernel.model_count + k, 0))
        for i in range(count):
            sign = 1.0 if labels[i] else -1.0
            loss, error_probability, clipped = differentiate_margin(sign * logit[i])
            total_loss[i] += weight[i] * loss
            logit[i] = -sign * weight[i] * error_probability
            max_change[i] = max(max_change[i], abs(clipped - cached[i]))
            cached[i] = clipped


def _differentiate_multinomial(
    kernel: LossKernel, logits: Array, first: int, count: int, accumulators: Array
) -> None:
    """Compute the loss and the residuals, and update the cached logits."""
    weight, labels = load_weights(kernel, first, count, accumulators), at(kernel.labels, first)
    add_offsets(kernel, logits, first, count)
    class_count = len(kernel.cached_logits)
    total_loss, max_change = (
        at(accumulators, (LOSS_ROW, 0)),
        at(accumulators, (LOGIT_CHANGE_ROW, 0)),
    )
    max_logit, true_logit = (
        at(accumulators, (SCRATCH_ROW, 0)),
        at(accumulators, (SCRATCH_ROW + 1, 0)),
    )
    other_odds, factor = (
        at(accumulators, (SCRATCH_ROW + 2, 0)),
        at(accumulators, (SCRATCH_ROW + 3, 0)),
    )
    for i in range(count):
        max_logit[i] = true_logit[i] = at(logits, (labels[i], i))[0]
        other_odds[i] = 0
    for k in range(class_count):
        logit = at(logits, (k, 0))
        for i in range(count):
            max_logit[i] = max(max_logit[i], logit[i])
    for k in range(class_count):
        logit, cached = at(logits, (k, 0)), at(kernel.cached_logits, (k, first))
        for i in range(count):
            gap = logit[i] - max_logit[i]
            clipped = max(gap, -MAX_TRUE_CLASS_GAP if labels[i] == k else -MAX_LOGIT_GAP)
            max_change[i] = max(max_change[i], abs(clipped - cached[i]))
            cached[i] = clipped
            logit[i] = exp_negative(gap)
            other_odds[i] += 0.0 if labels[i] == k else logit[i]
    for i in range(count):
        true_gap = true_logit[i] - max_logit[i]
        true_odds = exp_negative(true_gap)
        total_loss[i] += weight[i] * (log1p(other_odds[i] + (true_odds - 1)) - true_gap)
        factor[i] = weight[i] / (other_odds[i] + true_odds)
    for k in range(class_count):
        logit = at(logits, (k, 0))
        for i in range(count):
            logit[i] = factor[i] * (-other_odds[i] if labels[i] == k else logit[i])


def _multiply_multinomial(
    kernel: LossKernel, logits: Array, first: int, count: int, accumulators: Array
) -> None:
    """Compute the Hessian product with the logit changes in `logits`, or the Hessian diagonal."""
    weight, labels = load_weights(kernel, first, count, accumulators), at(kernel.labels, first)
    class_count = len(kernel.cached_logits)
    # The product is p * (change - p @ change), with changes taken relative to the true class.
    true_change, total = at(accumulators, (SCRATCH_ROW, 0)), at(accumulators, (SCRATCH_ROW + 1, 0))
    weighted_change, odds_row = at(accumulators, (SCRATCH_ROW + 2, 0)), len(logits) - class_count
    for i in range(count):
        true_change[i] = at(logits, (labels[i], i))[0]
        total[i] = weighted_change[i] = 0
    for k in range(class_count):
        change, odds = at(logits, (k, 0)), at(logits, (odds_row + k, 0))
        cached = at(kernel.cached_logits, (k, first))
        for i in range(count):
            odds[i] = exp_negative(np.float64(cached[i]))
            total[i] += odds[i]
            weighted_change[i] += odds[i] * (change[i] - true_change[i])
    for i in range(count):
        total[i] = 1 / total[i]
    for k in range(class_count):
        change, odds = at(logits, (k, 0)), at(logits, (odds_row + k, 0))
        for i in range(count):
            probability = odds[i] * total[i]
            deviation = change[i] - true_change[i] - weighted_change[i] * total[i]
            factor = deviation if kernel.task == HESSIAN_PRODUCT else 1 - probability
            change[i] = weight[i] * probability * factor


def _compute_multinomial_curvatures(
    kernel: LossKernel, out: Array, first: int, count: int, accumulators: Array
) -> None:
    """Compute the trace of each row's Hessian, or its lower triangle without the first class."""
    weight, class_count = (
        load_weights(kernel, first, count, accumulators),
        len(kernel.cached_logits),
    )
    other_odds, total = at(accumulators, (SCRATCH_ROW, 0)), at(accumulators, (SCRATCH_ROW + 1, 0))
    factor, odds_row = at(accumulators, (SCRATCH_ROW + 2, 0)), len(out) - class_count
    for i in range(count):
        other_odds[i] = total[i] = 0
    # The most likely class has odds 1. Summing the others gives its 1 - p without cancellation.
    for k in range(class_count):
        odds, cached = at(out, (odds_row + k, 0)), at(kernel.cached_logits, (k, first))
        for i in range(count):
            odds[i] = exp_negative(np.float64(cached[i]))
            total[i] += odds[i]
            other_odds[i] += odds[i] if odds[i] < 1 else 0.0
    trace, block = at(out, (0, 0)), 0
    for i in range(count):
        factor[i] = weight[i] / (total[i] * total[i])
        trace[i] = 0
    is_trace = kernel.task == HESSIAN_TRACE
    for k in range(0 if is_trace else 1, class_count):
        odds = at(out, (odds_row + k, 0))
        for j in range(1, 1 if is_trace else k):
            covariance, earlier_odds = at(out, (block, 0)), at(out, (odds_row + j, 0))
            for i in range(count):
                covariance[i] = -factor[i] * odds[i] * earlier_odds[i]
            block += 1
        variance = at(out, (block, 0))
        for i in range(count):
            rest = other_odds[i] if odds[i] == 1 and total[i] < 2 else total[i] - odds[i]
            variance[i] = factor[i] * odds[i] * rest + (variance[i] if is_trace else 0.0)
        block += not is_trace


BINARY_KERNELS = dict.fromkeys(
    [GRADIENT, HESSIAN_PRODUCT, HESSIAN_DIAGONAL, HESSIAN_TRACE, HESSIAN_BLOCKS], _apply_binary
)
MULTINOMIAL_KERNELS = {
    GRADIENT: _differentiate_multinomial,
    HESSIAN_PRODUCT: _multiply_multinomial,
    HESSIAN_DIAGONAL: _multiply_multinomial,
    HESSIAN_TRACE: _compute_multinomial_curvatures,
    HESSIAN_BLOCKS: _compute_multinomial_curvatures,
}
