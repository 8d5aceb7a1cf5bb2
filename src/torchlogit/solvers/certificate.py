"""End a first-order method on a duality gap, even if a few columns have no penalty.

Those columns make the gap infinite unless their gradient is zero. So a Newton step in them alone
comes first, which needs only their small block of the Hessian.
"""

import math

from torchlogit.backends.cpu.kernels.tolerances import (
    INTERCEPT_SAFETY_FACTOR,
    MAX_FINAL_LOGIT_CHANGE,
    MIN_PIVOT,
)
from torchlogit.common.arrays import DeviceArray, flatnonzero, get_diagonal, take_columns
from torchlogit.common.linalg import cholesky, cholesky_solve, dot
from torchlogit.objective import Objective, Problem
from torchlogit.solvers.newton import FLAT_DECREMENT, MIN_SEPARATING_STEP
from torchlogit.solvers.preconditioner import Preconditioner
from torchlogit.solvers.solution import scatter_columns
from torchlogit.solvers.state import SolverState

# A Newton step that changes a logit by more may be a sign of separation, or of an outlier row.
_MAX_LOGIT_CHANGE = 0.1
_MIN_CERTIFYING_PIVOT = 1e-6  # Columns that are closer to collinear are left to Newton's method.
_MAX_BLOCK_STEPS = 40  # Under separation, each divides the decrement by about e.
_CENTERING_ROUNDS = 3


def certify_decrement(state: SolverState, preconditioner: Preconditioner) -> float:
    """Return a float64 bound on the decrement, or infinity if only Newton's method can give one.

    `state` may move, and its objective must have `unpenalized_columns`.
    """
    state.reevaluate_in_float64()
    start, columns = state.current, state.objective.unpenalized_columns
    assert columns is not None
    if len(columns) == state.objective.shape.has_intercept:
        return _bound_penalized(state, preconditioner)
    if (step := _compute_block_step(state, columns, _MIN_CERTIFYING_PIVOT)) is None:
        return math.inf
    state.move_to(start.parameters + step)
    if not (logit_change := state.current.max_logit_change) <= _MAX_LOGIT_CHANGE:
        state.move_to(start.parameters)
        return math.inf
    # The step that remains in those columns is at most `logit_change` times this one.
    step_bound = preconditioner.bound_decrement(state.current.gradient - start.gradient)
    step_bound += INTERCEPT_SAFETY_FACTOR * abs(dot(step, start.gradient))
    bound = _bound_penalized(state, preconditioner)
    return (math.sqrt(bound) + logit_change * math.sqrt(step_bound)) ** 2


def find_separating_step(state: SolverState) -> DeviceArray | None:
    """Return a Newton step along which a few unpenalized columns can grow without limit, if any.

    `state` moves by such steps until they become short, or until they no longer lower the loss.
    """
    if (columns := _find_unbounded_block(state.objective)) is None:
        return None
    for _ in range(_MAX_BLOCK_STEPS):
        start, step = state.current, _compute_block_step(state, columns, MIN_PIVOT)
        if step is None:
            return None
        state.move_to(start.parameters + step)
        is_long = state.current.max_logit_change > MAX_FINAL_LOGIT_CHANGE
        if is_long and abs(dot(step, start.gradient)) <= FLAT_DECREMENT:
            return step if abs(step).max() > MIN_SEPARATING_STEP else None
        if not (is_long and state.current.value <= start.value):
            state.move_to(start.parameters)
            return None
    return None


def find_saturated_block(problem: Problem, parameters: DeviceArray) -> DeviceArray | None:
    """Return the `parameters` of a few unpenalized columns, if those have lost their curvature.

    A long step or a warm start can move separated rows so far that their gradient and curvature are
    zero, which looks like a minimum. `parameters` must have been evaluated last.
    """
    objective = problem.objective
    if (columns := _find_unbounded_block(objective)) is None:
        return None
    if _factorize_block(objective.select_columns(columns), MIN_PIVOT) is not None:
        return None
    objective.evaluate(problem.null_parameters, "float64")
    null_factor = _factorize_block(objective.select_columns(columns), _MIN_CERTIFYING_PIVOT)
    objective.evaluate(parameters, "float64")
    if null_factor is None:  # The columns are collinear whatever the parameters.
        return None
    return scatter_columns(take_columns(parameters, columns), columns, objective.shape.column_count)


def _find_unbounded_block(objective: Objective) -> DeviceArray | None:
    """Return the columns that no penalty or bound holds, if they are few and include a feature."""
    if objective.is_penalized:
        return None
    is_unbounded = ~objective.penalized_mask
    if objective.nonsmooth:
        is_unbounded &= objective.nonsmooth.smooth_mask
    columns = flatnonzero(is_unbounded)
    has_feature = len(columns) > objective.shape.layout.trailing_count
    return columns if has_feature and objective.is_small_block(columns) else None


def center_subgradient(
    state: SolverState, preconditioner: Preconditioner
) -> tuple[DeviceArray, DeviceArray]:
    """Return the least subgradient once the mean logits are optimal, and their own gradient."""
    penalty, (parameters, _, gradient, *_) = state.objective.separable, state.current

    def compute_subgradient(intercept_gradient: DeviceArray) -> DeviceArray:
        centered = preconditioner.center(gradient, intercept_gradient)
        return penalty.min_norm_subgradient(parameters, centered)

    if state.objective.shape.has_intercept:
        return compute_subgradient(gradient[:, -1:]), gradient[:, -1:]
    # Only the parameters that can move stand in for an intercept, and they depend on its gradient.
    is_free = is_interior = penalty.find_interior(parameters)
    subgradient = penalty.min_norm_subgradient(parameters, gradient)
    for _ in range(_CENTERING_ROUNDS):
        intercept_gradient = preconditioner.restrict(is_free).get_intercept_gradient(subgradient)
        centered = compute_subgradient(intercept_gradient)
        is_free = is_interior | (centered != 0)
        subgradient = preconditioner.center(centered, -intercept_gradient)
    return centered, intercept_gradient


def _bound_penalized(state: SolverState, preconditioner: Preconditioner) -> float:
    if state.objective.nonsmooth:
        return preconditioner.bound_centered(*center_subgradient(state, preconditioner))
    return preconditioner.bound_decrement(state.current.gradient)


def _factorize_block(block: Objective, min_pivot: float) -> DeviceArray | None:
    """Return the Hessian's Cholesky factor, or None if a relative pivot is below `min_pivot`."""
    factor, has_failed = cholesky(hessian := block.compute_hessian("float64"))
    pivots = get_diagonal(factor) ** 2 / get_diagonal(hessian)
    return None if has_failed or not pivots.min() >= min_pivot else factor


def _compute_block_step(
    state: SolverState, columns: DeviceArray, min_pivot: float
) -> DeviceArray | None:
    """Return the Newton step in `columns` alone, or None if their Hessian is ill-conditioned."""
    objective = state.objective
    if len(columns) == objective.shape.layout.trailing_count:  # A matrix needs a feature.
        return None
    block = objective.select_columns(columns)
    if (factor := _factorize_block(block, min_pivot)) is None:
        return None
    gradient = block.to_free(take_columns(state.current.gradient, columns))
    step = block.from_free(cholesky_solve(factor, -gradient))
    return scatter_columns(step, columns, objective.shape.column_count)
