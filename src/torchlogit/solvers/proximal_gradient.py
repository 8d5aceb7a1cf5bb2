"""FISTA (Beck and Teboulle, 2009) with adaptive restarts (O'Donoghue and Candes, 2015).

It needs only the `NonsmoothPenalty` protocol, so it solves any penalty that is not separable.
It ends a fit on a duality gap, which exists if every column but the intercept is sparse.
"""

import math
from itertools import count

from torchlogit.common.linalg import dot
from torchlogit.solvers.solution import SolverResult, Status
from torchlogit.solvers.stages import Algorithm
from torchlogit.solvers.state import SolverState
from torchlogit.solvers.tolerance import bound_decrement_by_duality

_STEPS_PER_ITERATION = 25  # The duality gap is computed once for each iteration.
_MAX_LOG_LOSS_CURVATURE = 0.25
_STEP_GROWTH, _STEP_SHRINK = 1.1, 0.5
_MAX_TRIALS = 200


def run_proximal_gradient(state: SolverState) -> SolverResult:
    """Take accelerated proximal gradient steps until the duality gap meets the tolerance."""
    state.reevaluate_in_float64()
    objective, penalty, tolerance = state.objective, state.objective.nonsmooth, state.tolerance
    assert penalty is not None
    step_size, momentum = 1 / (_MAX_LOG_LOSS_CURVATURE * objective.total_weight), 1.0
    extrapolated, step = state.current, state.current.gradient
    for step_count in count():
        if is_new_iteration := step_count % _STEPS_PER_ITERATION == 0:
            state.move_to(state.current.parameters)
            bound = bound_decrement_by_duality(objective, state.current)
            has_converged = bound <= tolerance.get_required(state.current.value)
            if has_converged or not state.log.iterations_left:
                break

        step_size *= _STEP_GROWTH
        for _ in range(_MAX_TRIALS):
            unpenalized = extrapolated.parameters - step_size * extrapolated.gradient
            iterate = state.evaluate(penalty.apply_prox(unpenalized, step_size), "float64")
            step = iterate.parameters - extrapolated.parameters
            # By convexity this implies sufficient decrease, and it has no cancellation.
            curvature = dot(iterate.gradient - extrapolated.gradient, step)
            if iterate.is_finite and 2 * step_size * curvature <= dot(step, step):
                break
            step_size *= _STEP_SHRINK
        else:
            state.move_to(state.current.parameters)
            return state.finish(Algorithm.PROXIMAL_GRADIENT, Status.STALLED, bound, step)

        velocity = iterate.parameters - state.current.parameters
        state.accept(iterate, is_new_iteration)
        if dot(step, velocity) < 0:
            momentum = 1.0
        previous, momentum = momentum, (1 + math.sqrt(1 + 4 * momentum**2)) / 2
        parameters = iterate.parameters + (previous - 1) / momentum * velocity
        if not (extrapolated := state.evaluate(parameters, "float64")).is_finite:
            extrapolated, momentum = iterate, 1.0
    status = Status.CONVERGED if has_converged else Status.MAX_ITER
    return state.finish(Algorithm.PROXIMAL_GRADIENT, status, bound, step)
