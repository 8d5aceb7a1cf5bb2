"""Proximal Newton on a small dense problem, at one penalty strength after another.

Each step minimizes a quadratic model of the loss plus the penalty exactly (Lee, Sun and Saunders,
2014, "Proximal Newton-type methods for minimizing composite functions"), and is halved until the
objective does not rise. The Hessian is reused, across steps and strengths, until the logits have
changed by more than `max_drift`. One call solves all strengths, because Python's overhead exceeds
the arithmetic of a small problem. `Model` is the quadratic subproblem, not the fitted classifier.
"""

import math
from typing import Any

import numpy as np

from torchlogit.backends.cpu.kernels import active_set
from torchlogit.backends.cpu.kernels.active_set import (
    L1_WEIGHT,
    L2_WEIGHT,
    SOLUTION,
    START_GRADIENT,
    Model,
)
from torchlogit.backends.cpu.kernels.jit import inlined, kernel, shared_routine
from torchlogit.backends.cpu.kernels.loss_kernel import LossKernel, apply_loss_kernel
from torchlogit.backends.cpu.kernels.memory import at
from torchlogit.backends.cpu.kernels.small_linalg import clear
from torchlogit.backends.cpu.kernels.small_newton import (
    MAX_BINARY_DRIFT,
    MAX_DRIFT,
    DecrementLimits,
)
from torchlogit.backends.cpu.kernels.small_passes import (
    PARAMETERS,
    RESIDUAL,
    SCRATCH,
    LossKernels,
    Workspace,
    compute_gram,
    copy_parameters,
    evaluate,
    load_problem,
)
from torchlogit.backends.cpu.kernels.tolerances import (
    DAMPING,
    DECREMENT_NOISE,
    DECREMENT_ROUNDING,
    MAX_DAMPING_RATIO,
    MAX_FINAL_LOGIT_CHANGE,
    MIN_CURVATURE,
    VALUE_ROUNDING,
)
from torchlogit.common.arrays import Array

# If `drift` exceeds this, the previous active set is a poor initial estimate, so coordinate
# descent runs before the active-set method.
_MAX_WARM_LOGIT_CHANGE = 1.0


@shared_routine
def _compute_hessian(
    product_kernel: LossKernel, first_row: int, hessian: Array, work: Workspace
) -> None:
    """Fill `hessian` for all outputs. Block (k, m) is X.T @ diag(row Hessians[k, m]) @ X."""
    row_values, output_count, column_count = work.row_values, work.vectors.shape[1], len(work.gram)
    for k in range(output_count):
        # The product with the unit vector k is column k of every row's Hessian.
        clear(at(row_values, (0, 0)), output_count * row_values.shape[1])
        row_values[k] = 1.0
        apply_loss_kernel(
            product_kernel, row_values, first_row, len(work.design), work.accumulators
        )
        for m in range(k + 1):
            compute_gram(row_values[m], work)
            for i in range(column_count):
                lower = at(hessian, (k * column_count + i, m * column_count))
                upper = at(hessian, (m * column_count + i, k * column_count))
                gram_row = at(work.gram, (i, 0))
                for j in range(column_count):
                    lower[j] = upper[j] = gram_row[j]


@shared_routine
def _update_model(model: Model, penalty: Array, alpha_ratio: float, work: Workspace) -> None:
    """Set the start, gradient and penalty weights of `model` at the current parameters.

    Each column's damping is added to its L2 weight, and stored in SCRATCH for `_can_skip_step`.
    """
    vectors, output_count, column_count = model.vectors, work.vectors.shape[1], len(work.gram)
    for j in range(column_count):
        l2_weight, max_curvature = alpha_ratio * penalty[L2_WEIGHT, j], 0.0
        for index in range(j, output_count * column_count, column_count):
            max_curvature = max(max_curvature, model.hessian[index, index])
        damping = work.vectors[SCRATCH, 0, j] = DAMPING * max_curvature + MIN_CURVATURE
        for k in range(output_count):
            index, parameter = k * column_count + j, work.vectors[PARAMETERS, k, j]
            vectors[L2_WEIGHT, index] = l2_weight + damping
            vectors[L1_WEIGHT, index] = alpha_ratio * penalty[L1_WEIGHT, j]
            vectors[active_set.START, index] = parameter
            vectors[START_GRADIENT, index] = work.vectors[RESIDUAL, k, j] + l2_weight * parameter


@shared_routine
def _compute_penalty(penalty: Array, work: Workspace) -> float:
    """Return sum(l1_weight * abs(w) + l2_weight * w**2 / 2) at the current parameters w."""
    total = 0.0
    for k in range(work.vectors.shape[1]):
        for j in range(len(work.gram)):
            magnitude = abs(work.vectors[PARAMETERS, k, j])
            total += magnitude * (penalty[L1_WEIGHT, j] + penalty[L2_WEIGHT, j] * magnitude / 2)
    return total


@inlined
def _can_skip_step(model: Model, work: Workspace) -> bool:
    """Return whether the solver may stop without taking the step from START to SOLUTION.

    The step must set no nonzero coefficient to zero. Its damping-weighted squared norm must also be
    negligible, because damping makes the decrement too small along nearly dependent columns.
    """
    output_count, column_count, damped_norm = work.vectors.shape[1], len(work.gram), 0.0
    variable_count = output_count * column_count
    start, target = at(model.vectors, (active_set.START, 0)), at(model.vectors, (SOLUTION, 0))
    for j in range(column_count):
        mean_step = 0.0  # A step that all classes share changes no probability.
        for index in range(j, variable_count if output_count > 1 else 0, column_count):
            mean_step += (target[index] - start[index]) / output_count
        for index in range(j, variable_count, column_count):
            if target[index] == 0 and start[index] != 0:
                return False
            step = target[index] - start[index] - mean_step
            damped_norm += work.vectors[SCRATCH, 0, j] * step**2
    return MAX_DAMPING_RATIO * damped_norm <= DECREMENT_NOISE


@inlined
def _take_step(model: Model, step_length: float, work: Workspace) -> None:
    """Move toward the model's minimizer. A full step reproduces its zeros and bounds exactly."""
    start, target = at(model.vectors, (active_set.START, 0)), at(model.vectors, (SOLUTION, 0))
    for k in range(work.vectors.shape[1]):
        for j in range(len(work.gram)):
            index = k * len(work.gram) + j
            remainder = (1 - step_length) * (start[index] - target[index])
            work.vectors[PARAMETERS, k, j] = target[index] + remainder


@kernel
def solve_path(
    penalty: Array,
    alpha_ratios: Array,
    loss_kernels: LossKernels,
    limits: DecrementLimits,
    minimizers: Array,
    histories: Array,
    work: Workspace,
    model: Model,
    decrements: Array,
) -> int:
    """Solve at each of `alpha_ratios`, and return how many succeeded before the first failure.

    `penalty` holds each column's L1_WEIGHT and L2_WEIGHT, which each of `alpha_ratios` multiplies.
    `minimizers` has the shape (ratios, outputs, columns).
    On entry, `minimizers[0]` is the start, `work` holds the design matrix, and `model` the bounds.
    For each ratio this writes the minimizer, the objective after each iteration to `histories`, and
    a bound on the squared Newton decrement to `decrements`.
    """
    # These constants are NumPy scalars, because numba would recompile a routine for each literal.
    first_row: Any = np.intp(0)
    is_resumed: Any = np.bool_(False)
    factor_size = first_row  # The number of reusable rows of the Cholesky factor, initially 0.
    # The empty `designs` argument keeps the design matrix that `work` already holds.
    load_problem(minimizers[:0], minimizers, first_row, work)
    # `work.diagonal` is all zeros here, so `evaluate` returns the loss without a penalty.
    zero_l2_weight = work.diagonal
    # A row's curvature changes by a factor of at most exp(curvature_exponent * logit change).
    curvature_exponent = min(minimizers.shape[1], 2)
    # Along a path every start is near its minimizer, so a fresh Hessian saves more steps.
    max_drift = MAX_BINARY_DRIFT * curvature_exponent if len(alpha_ratios) > 1 else MAX_DRIFT / 2
    loss = evaluate(loss_kernels.gradient, first_row, zero_l2_weight, work)[0]
    drift = math.inf  # The cumulative logit change since the Hessian was formed.
    for path_index in range(len(alpha_ratios)):
        alpha_ratio, history, value_count = alpha_ratios[path_index], histories[path_index], 0
        step_length, max_logit_change, decrement, staleness = 1.0, math.inf, math.inf, 1.0
        # Discard the Cholesky factor if it includes L2 weights, which change with `alpha_ratio`.
        factor_size *= not penalty[L2_WEIGHT].any()
        for _ in range(2 * len(history)):  # On average, each step may be halved once.
            value = loss + alpha_ratio * _compute_penalty(penalty, work)
            if value_count == 0 or value <= history[value_count - 1] * (1 + VALUE_ROUNDING):
                history[value_count] = value
                value_count += 1
                sweep_count = active_set.INITIAL_SWEEPS * (drift > _MAX_WARM_LOGIT_CHANGE)
                if drift > max_drift:
                    _compute_hessian(loss_kernels.hessian_product, first_row, model.hessian, work)
                    drift, factor_size = 0.0, 0
                _update_model(model, penalty, alpha_ratio, work)
                max_rounds = len(model.order) + active_set.EXTRA_ROUNDS
                gain, factor_size, _ = active_set.minimize(
                    model, factor_size, is_resumed, sweep_count, max_rounds
                )
                if not (gain < math.inf and 0 < value < math.inf):
                    return path_index
                # `gain` is the decrease of the quadratic model. `staleness` bounds the factor by
                # which the reused Hessian overestimates the curvature, and so shortens a step.
                previous_staleness, staleness = staleness, math.exp(curvature_exponent * drift)
                full_logit_change = max_logit_change * max(previous_staleness, staleness)
                previous_decrement, decrement = decrement, 2 * gain * staleness
                # If the decrement fell by less than half, raise `target` to its rounding error.
                rounding_error = DECREMENT_ROUNDING * value * (decrement > previous_decrement / 2)
                target = min(
                    max(limits.relative_estimate * value, rounding_error), limits.absolute_bound
                )
                is_step_small = step_length == 1 and full_logit_change <= MAX_FINAL_LOGIT_CHANGE
                if is_step_small and decrement <= target and _can_skip_step(model, work):
                    decrements[path_index] = decrement
                    break
                if value_count == len(history):
                    return path_index
                step_length = 1.0
            else:
                step_length /= 2
            _take_step(model, step_length, work)
            loss, max_logit_change = evaluate(
                loss_kernels.gradient, first_row, zero_l2_weight, work
            )
            drift += max_logit_change
        else:
            return path_index
        copy_parameters(work.vectors, PARAMETERS, minimizers, path_index, minimizers.shape[2])
    return len(alpha_ratios)
