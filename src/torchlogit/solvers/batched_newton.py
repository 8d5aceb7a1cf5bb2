"""Truncated Newton on many small problems at once, in batched array operations.

Each step is solved by preconditioned conjugate gradients (Nocedal and Wright, "Numerical
Optimization", algorithm 7.1). `BatchObjective.compute_pooled_hessian` preconditions every class.
The preconditioned gradient norm only estimates the squared Newton decrement, so convergence also
requires a lower bound on the ratio of the true curvature to the preconditioner's. A problem that
does not converge is reported as unsolved, and the caller gives it to the general solver.

On the CPU, the compiled solver for small problems runs the same algorithm, with the same constants.
"""

import math

import numpy as np

from torchlogit.backends import is_compiled
from torchlogit.backends.cpu.kernels.small_newton import (
    FORCING_EXPONENT,
    MAX_CG_ITERATIONS,
    MAX_DRIFT,
    MAX_FORCING_TERM,
    SATURATED_LOGIT,
    DecrementLimits,
)
from torchlogit.backends.cpu.kernels.tolerances import MIN_PIVOT, VALUE_ROUNDING
from torchlogit.common.arrays import (
    Array,
    DeviceArray,
    copy_array,
    flatnonzero,
    get_diagonal,
    get_namespace,
    to_device,
    to_numpy,
)
from torchlogit.common.linalg import add_scaled, cholesky, solve_triangular
from torchlogit.objective import ProblemShape
from torchlogit.objective.batch import (
    BatchHessianProduct,
    BatchIterate,
    BatchObjective,
    add_product,
    batch_dot,
)
from torchlogit.solvers.cost_model import CostEstimates, CostModel
from torchlogit.solvers.small import (
    MAX_BOUND_RATIO,
    MAX_STEPS,
    minimize_small_batch,
    solve_small_hessians,
)
from torchlogit.solvers.tolerance import TINY

# The number of trial steps. If 1/2048 of a step still raises the objective, the problem has failed.
_MAX_TRIAL_STEPS = 12
# In nanoseconds. With a slower Gram matrix, the general solver is faster on a difficult problem.
_MAX_RETRY_GRAM_TIME = 2_000_000


def minimize_batch(
    objective: BatchObjective, relative_error: float
) -> tuple[DeviceArray, DeviceArray]:
    """Return each problem's minimizer to about `relative_error`, and whether it was found.

    The shapes are (problems, outputs, columns) and (problems,).
    """
    xp, device = get_namespace(objective.design), objective.design.device
    # These limit the squared decrement's estimate and its upper bound, relative to the objective.
    estimate_tolerance, bound_tolerance = relative_error**2, MAX_BOUND_RATIO * relative_error**2
    if is_compiled(device):
        limits = DecrementLimits(estimate_tolerance, bound_tolerance, math.inf)
        minimizers, is_solved = _minimize_compiled(objective.to_numpy(), limits)
        return to_device(minimizers, device), to_device(is_solved, device)

    problem_count, _, column_count = objective.l2_weight.shape
    shape = problem_count, objective.loss.output_count, column_count
    minimizers = xp.zeros(shape, dtype=xp.float64, device=device)
    is_solved = xp.zeros(problem_count, dtype=xp.bool, device=device)
    active_indices = xp.arange(problem_count, device=device)
    iterate, cumulative_logit_change = objective.evaluate(copy_array(minimizers)), math.inf
    for _ in range(MAX_STEPS):
        if cumulative_logit_change > MAX_DRIFT:
            inverse, diagonal = _invert_pooled_hessian(objective, iterate.cached_logits)
            cumulative_logit_change = 0.0
        direction = iterate.gradient @ inverse
        decrement, target = (
            batch_dot(iterate.gradient, direction),
            estimate_tolerance * iterate.value,
        )
        if not (decrement > target).all():
            curvature_ratio = _bound_curvature_ratio(objective, iterate.cached_logits, diagonal)
            target = xp.minimum(target, bound_tolerance * iterate.value * curvature_ratio)
            # A problem whose decrement is NaN has failed, and is neither converged nor active.
            has_converged, is_active = (decrement < target).ravel(), (decrement > target).ravel()
            minimizers[active_indices[has_converged]] = iterate.parameters[has_converged]
            is_solved[active_indices] = has_converged
            if not len(kept := flatnonzero(is_active)):
                break
            objective = objective.select_problems(kept)
            iterate = BatchIterate(*(array[kept] for array in iterate))
            active_indices, inverse, diagonal, direction, decrement, target = (
                array[kept]
                for array in (active_indices, inverse, diagonal, direction, decrement, target)
            )
        forcing = ((decrement / iterate.value) ** FORCING_EXPONENT).clip(max=MAX_FORCING_TERM)
        step, _ = _run_conjugate_gradients(
            objective.create_hessian_product(iterate.cached_logits),
            inverse,
            iterate.gradient,
            direction,
            # There is no need to solve far below the target.
            xp.maximum(decrement * forcing, target / 4),
        )
        previous, iterate = iterate, _backtrack(objective, iterate, -step)
        logit_changes = xp.amax(abs(iterate.cached_logits - previous.cached_logits), axis=(1, 2))
        cumulative_logit_change += _compute_nanmedian(logit_changes)
    return minimizers, is_solved


def _minimize_compiled(objective: BatchObjective, limits: DecrementLimits) -> tuple[Array, Array]:
    """Run the compiled solver, first with a diagonal preconditioner if a Gram matrix is slow."""
    _, row_count, column_count = objective.design.shape
    layout = objective.loss.create_layout(column_count - 1, True)
    costs = CostEstimates(CostModel(), ProblemShape(row_count, column_count - 1, layout))
    is_diagonal = not costs.is_small_gram_cheap
    minimizers, is_solved = minimize_small_batch(objective, limits, is_diagonal)
    if is_diagonal and costs.small_gram_time <= _MAX_RETRY_GRAM_TIME and not is_solved.all():
        failed = flatnonzero(~is_solved)
        retried = objective.select_problems(failed)
        minimizers[failed], is_solved[failed] = minimize_small_batch(retried, limits, False)
    return minimizers, is_solved


def solve_batch_hessians(
    objective: BatchObjective, parameters: DeviceArray, vectors: DeviceArray, relative_error: float
) -> tuple[DeviceArray, DeviceArray]:
    """Return inverse(H) @ vector for each problem, and whether it is within `relative_error`."""
    if is_compiled(device := parameters.device):
        solutions, is_solved = solve_small_hessians(
            objective.to_numpy(), to_numpy(parameters), to_numpy(vectors), relative_error
        )
        return to_device(solutions, device), to_device(is_solved, device)
    cached_logits = objective.evaluate(parameters).cached_logits
    inverse, _ = _invert_pooled_hessian(objective, cached_logits)
    direction = vectors @ inverse
    target = relative_error**2 * batch_dot(vectors, direction)
    solutions, residual_norms = _run_conjugate_gradients(
        objective.create_hessian_product(cached_logits), inverse, vectors, direction, target
    )
    return solutions, (residual_norms <= target).ravel()


def _invert_pooled_hessian(
    objective: BatchObjective, cached_logits: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    """Return the pooled Hessian's inverse, which is NaN if ill-conditioned, and its diagonal."""
    hessian = objective.compute_pooled_hessian(cached_logits)
    xp, diagonal = get_namespace(hessian), copy_array(get_diagonal(hessian))
    factor, has_failed = cholesky(hessian)
    min_pivots = xp.amin(get_diagonal(factor) ** 2 / diagonal, axis=1)
    is_well_conditioned = (min_pivots >= MIN_PIVOT) & (has_failed == 0)
    identity = xp.eye(hessian.shape[1], dtype=hessian.dtype, device=hessian.device)
    inverse_factor = solve_triangular(factor, identity[None])
    inverse = xp.where(
        is_well_conditioned[:, None, None], inverse_factor.mT @ inverse_factor, math.nan
    )
    return inverse, diagonal[:, None]


def _bound_curvature_ratio(
    objective: BatchObjective, cached_logits: DeviceArray, diagonal: DeviceArray
) -> DeviceArray:
    """Return a lower bound on true curvature / preconditioner curvature, over all directions.

    It is the larger of two bounds. Below `SATURATED_LOGIT`, every row has a curvature of at least
    exp(-max(abs(logit))) / (4 * outputs), which also rules out separation. Otherwise each
    coefficient still has the penalty's curvature, and each intercept that of its class.
    `diagonal` is the pooled Hessian's diagonal.
    """
    xp, output_count = get_namespace(diagonal), cached_logits.shape[1]
    max_logits = xp.amax(abs(cached_logits), axis=(1, 2), keepdims=True)
    row_bound = xp.exp(-max_logits) * (max_logits < SATURATED_LOGIT) / (4 * output_count)
    row_curvatures = objective.loss.compute_hessian_diagonal(cached_logits) * objective.weights
    intercept_curvature = xp.amin(row_curvatures.sum(axis=2, keepdims=True), axis=1, keepdims=True)
    min_curvatures = xp.concat([objective.l2_weight[..., :-1], intercept_curvature], axis=2)
    return xp.maximum(row_bound, 1 / (diagonal / min_curvatures).sum(axis=2, keepdims=True))


def _run_conjugate_gradients(
    multiply: BatchHessianProduct,
    preconditioner: DeviceArray,
    vectors: DeviceArray,
    direction: DeviceArray,
    target: DeviceArray,
) -> tuple[DeviceArray, DeviceArray]:
    """Solve H @ solution = vectors. Return the solution and its squared residual norm.

    `direction` is vectors @ preconditioner, which also defines the norm. A problem stops changing
    once its squared residual norm is within `target`.
    """
    xp, output_count = get_namespace(vectors), vectors.shape[1]
    solution, residual = xp.zeros_like(vectors), copy_array(vectors)
    residual_norm = batch_dot(vectors, direction)
    for _ in range(MAX_CG_ITERATIONS):
        if not (is_active := residual_norm > target).any():
            break
        product = multiply(direction)
        step_length = xp.where(is_active, residual_norm / batch_dot(direction, product), 0.0)
        add_product(solution, direction, step_length)
        add_product(residual, product, step_length, -1)
        if output_count > 1:  # Remove the rounding error in the multinomial Hessian's null space.
            add_scaled(residual, residual.sum(axis=1, keepdims=True), -1 / output_count)
        preconditioned = residual @ preconditioner
        previous_norm, residual_norm = residual_norm, batch_dot(residual, preconditioned)
        direction = add_product(preconditioned, direction, residual_norm / (previous_norm + TINY))
    return solution, residual_norm


def _backtrack(objective: BatchObjective, start: BatchIterate, step: DeviceArray) -> BatchIterate:
    """Halve each problem's step until its objective does not rise, or set its gradient to NaN."""
    xp = get_namespace(step)
    for _ in range(_MAX_TRIAL_STEPS):
        trial = objective.evaluate(start.parameters + step)
        if not (has_risen := trial.value > start.value * (1 + VALUE_ROUNDING)).any():
            return trial
        step = xp.where(has_risen, step / 2, step)
    return trial._replace(gradient=xp.where(has_risen, math.nan, trial.gradient))


def _compute_nanmedian(values: DeviceArray) -> float:
    """Return the lower median of the values that are not NaN, with one read from the device."""
    host_values = to_numpy(values)
    ordered = np.sort(host_values[~np.isnan(host_values)])
    return float(ordered[(len(ordered) - 1) // 2]) if len(ordered) else math.nan
