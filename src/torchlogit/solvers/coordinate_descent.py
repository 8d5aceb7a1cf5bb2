"""Proximal Newton with coordinate descent for each step, as in newGLMNET (Yuan, Ho and Lin, 2012).

It solves an L1 penalty on few rows without forming a Hessian, and needs rows in host memory. Where
it is slower than the Hessian of the nonzero variables would be, that Hessian finishes the fit.
"""

import math

import numpy as np

from torchlogit.backends.cpu.kernels import coordinate_descent as kernel
from torchlogit.backends.cpu.kernels.memory import aligned_zeros
from torchlogit.backends.cpu.kernels.tolerances import MAX_FINAL_LOGIT_CHANGE
from torchlogit.common.arrays import Array
from torchlogit.losses import MultinomialLoss
from torchlogit.objective import InMemoryRowSums, get_host_matrix, get_in_memory_rows
from torchlogit.solvers.implicit_intercept import ImplicitIntercept
from torchlogit.solvers.proximal_newton import (
    compute_variable_kkt_ratios,
    select_variables,
    solve_on_support,
)
from torchlogit.solvers.solution import SolverResult, Status
from torchlogit.solvers.stages import Algorithm
from torchlogit.solvers.state import SolverState
from torchlogit.solvers.tolerance import TINY, bound_decrement_by_duality, estimate_remaining_gain

_MAX_STEPS = 60
_WOLFE_C2 = 0.9
# Each step may add this many variables, or as many as are active.
_MIN_ADDED_DENSE, _MIN_ADDED_SPARSE = 300, 20_000
_WEAK_PENALTY_KKT_RATIO = 100  # Above it, the L1 term is too weak to set variables back to zero.
_WEAK_PENALTY_GROWTH = 0.1  # The fraction of the rank of X that may then still be added.
# A step ends with a sweep that gains less than this fraction of the step's gain.
_EARLY_STEPS, _EARLY_SWEEP_TOLERANCE, _LATE_SWEEP_TOLERANCE = 4, 1e-2, 1e-3
_NEGLIGIBLE_SWEEP_GAIN = 0.02  # As a fraction of the target decrement.
_MIN_SWEEPS, _MAX_SWEEPS = 10, 200
_MAX_TIME_PER_CALL = 2e8  # Nanoseconds. Ctrl-C is handled between calls of the kernel.
_GAP_CHECK_FACTOR = 100  # A step with this multiple of the required decrement may be the last.
_GAP_REDUCTION_PER_STEP = 15
_MIN_PROBABILITY = 1e-12  # Smaller values would lead to slow subnormal numbers in float32.


def run_coordinate_descent(state: SolverState) -> SolverResult | None:
    """Return the converged result, or None."""
    objective, costs, tolerance = state.objective, state.costs, state.tolerance
    subproblem, total_time = _Subproblem(state), 0.0
    # With an L2 term the gap falls with the decrement, and otherwise only with its square root.
    has_l2_term = bool(objective.l2_weight.any())
    gap_check_factor = _GAP_CHECK_FACTOR if has_l2_term else 1
    negligible_gain = _NEGLIGIBLE_SWEEP_GAIN if has_l2_term else 0.0
    for step_count in range(_MAX_STEPS):
        if not state.log.iterations_left:
            return None
        target = tolerance.get_target(state.current.value)
        direction, decrement, step_time = subproblem.solve(step_count, negligible_gain * target)
        if not state.take_step(direction, "float64", _WOLFE_C2):
            break
        if decrement <= target and (
            not tolerance.requires_certificate or _passes_owlqn_test(state, direction, target)
        ):
            return state.finish(Algorithm.COORDINATE_DESCENT, Status.CONVERGED, decrement)

        step_time += 2 * costs.gradient_time
        total_time += step_time
        max_hessian_time = total_time / costs.model.coordinate_budget_hessians
        if is_near := decrement <= gap_check_factor * tolerance.get_required(state.current.value):
            if (bound := bound_decrement_by_duality(objective, state.current)) <= target:
                return state.finish(Algorithm.COORDINATE_DESCENT, Status.CONVERGED, bound)
            remaining_steps = math.log(bound / (target + TINY), _GAP_REDUCTION_PER_STEP)
            max_hessian_time = max(max_hessian_time, remaining_steps * step_time)
            negligible_gain = 0.0
        size = int((state.current.parameters != 0).sum())
        if (
            costs.can_factorize(size)
            and costs.estimate_partial_hessian_time(size) < max_hessian_time
        ):
            break
        owlqn_time = costs.model.coordinate_budget_owlqn_steps * costs.owlqn_step_time
        can_finish = is_near or (objective.shape.is_dense and costs.can_factorize(size))
        if total_time > owlqn_time and not can_finish:
            return None
    return solve_on_support(state)


def _passes_owlqn_test(state: SolverState, direction: Array, target: float) -> bool:
    """Apply OWL-QN's stopping rule, to the sparse problems that it would be allowed to finish.

    A duality gap without an L2 term would take as many sweeps again.
    """
    objective, tolerance, current = state.objective, state.tolerance, state.current
    if objective.shape.is_dense or tolerance.polish or tolerance.absolute < math.inf:
        return False
    return (
        current.max_logit_change <= MAX_FINAL_LOGIT_CHANGE
        and estimate_remaining_gain(objective, tolerance, current, direction) <= target
    )


class _Subproblem:
    """The quadratic model at the current iterate, on a float32 copy of X stored by columns."""

    def __init__(self, state: SolverState) -> None:
        objective = state.objective
        rows, matrix = get_in_memory_rows(objective.rows), get_host_matrix(objective.rows)
        assert rows is not None
        assert matrix is not None
        self._state, self._rows, self._matrix = state, rows, matrix.to_csc()
        self._weights = np.stack([objective.l2_weight, objective.separable.l1_weight])
        self._intercept = None
        if not objective.shape.has_intercept:
            self._intercept = ImplicitIntercept.create(self._matrix, matrix.row_count)
        if self._intercept:
            self._matrix = self._intercept.matrix
            self._weights = np.pad(self._weights, ((0, 0), (0, 1)))

    def solve(self, step_count: int, min_gain: float) -> tuple[Array, float, float]:
        """Return the step, an estimate of its decrement, and its estimated nanoseconds."""
        parameters, _, gradient, *_ = self._state.current
        curvatures, factors = _compute_row_curvatures(self._rows)
        if self._intercept:
            gradient, intercept_gradient = self._intercept.split_gradient(self._state)
        is_selected = self._select_variables(gradient)
        if self._intercept:
            parameters = np.pad(parameters, ((0, 0), (0, 1)))
            is_selected = np.pad(is_selected, ((0, 0), (0, 1)), constant_values=True)
            gradient = np.c_[gradient, intercept_gradient]
            curvatures, factors = self._intercept.append_row(curvatures, factors)
        indices = np.flatnonzero(is_selected)
        outputs, columns = np.divmod(indices, parameters.shape[1])
        vectors = np.zeros((kernel.VECTOR_COUNT, len(indices)))
        vectors[kernel.L2_WEIGHT], vectors[kernel.L1_WEIGHT] = (x[columns] for x in self._weights)
        vectors[kernel.START] = vectors[kernel.SOLUTION] = parameters.ravel()[indices]
        vectors[kernel.START_GRADIENT] = gradient.ravel()[indices]

        indptr = self._matrix.indptr
        mean_length = float((indptr[columns + 1] - indptr[columns]).mean())
        update_time = self._state.costs.estimate_coordinate_time(mean_length)
        affordable_sweeps = _MAX_TIME_PER_CALL / (update_time * len(indices))
        decrement, update_count = kernel.minimize(
            self._matrix,
            _allocate_rows(curvatures, factors),
            kernel.Variables(columns, outputs, vectors, np.arange(len(indices))),
            _EARLY_SWEEP_TOLERANCE if step_count < _EARLY_STEPS else _LATE_SWEEP_TOLERANCE,
            min_gain,
            int(min(_MIN_SWEEPS + affordable_sweeps, _MAX_SWEEPS)),
            step_count,
        )
        direction = np.zeros(parameters.shape)
        direction.ravel()[indices] = vectors[kernel.SOLUTION] - vectors[kernel.START]
        if self._intercept:
            direction = self._intercept.absorb(direction, (parameters + direction) != 0)
        return direction, decrement, update_time * update_count

    def _select_variables(self, gradient: Array) -> Array:
        """Return the mask of the variables that this step may move.

        A weak L1 term would admit far more variables than the rows determine, and drop them slowly.
        """
        kkt_ratios = compute_variable_kkt_ratios(self._state, gradient)
        shape, is_active = self._state.objective.shape, kkt_ratios == math.inf
        active_count = int(np.count_nonzero(is_active))
        max_added = max(active_count, _MIN_ADDED_DENSE if shape.is_dense else _MIN_ADDED_SPARSE)
        max_rank = shape.row_count * shape.free_output_count
        is_underdetermined = active_count + max_added > max_rank
        if is_underdetermined and ((kkt_ratios > _WEAK_PENALTY_KKT_RATIO) & ~is_active).any():
            max_added = max(max_rank - active_count, math.ceil(_WEAK_PENALTY_GROWTH * max_rank))
        return select_variables(kkt_ratios, max_added)


def _compute_row_curvatures(rows: InMemoryRowSums) -> tuple[Array, Array]:
    """Return the first two fields of `kernel.Rows`, at the parameters that were evaluated last."""
    if isinstance(rows.loss, MultinomialLoss):
        factors = rows.loss.recover_probabilities(rows.cached_logits).clip(min=_MIN_PROBABILITY)
        curvatures = rows.apply_weights(factors)
    else:
        variances = rows.loss.compute_hessian_diagonal(rows.cached_logits)
        factors = rows.apply_weights(variances).clip(min=_MIN_PROBABILITY)
        curvatures = 1 / factors
    return curvatures, factors


def _allocate_rows(curvatures: Array, factors: Array) -> kernel.Rows:
    output_count, row_count = factors.shape
    length = kernel.pad_row_count(row_count)
    inputs = aligned_zeros(2 * output_count, length, np.float32).reshape(2, output_count, length)
    inputs[0, :, :row_count], inputs[1, :, :row_count] = curvatures, factors
    changes = aligned_zeros(kernel.ITERATE_COUNT * (output_count + 1), length, np.float32)
    return kernel.Rows(inputs[0], inputs[1], changes.reshape(-1, output_count + 1, length))
