"""OWL-QN (Andrew and Gao, 2007): L-BFGS for an L1 penalty and bounds, without a Hessian.

Each step moves only the free parameters, and stops each parameter at zero or at its bound.
"""

import math

from torchlogit.backends.cpu.kernels.tolerances import MAX_FINAL_LOGIT_CHANGE
from torchlogit.common.arrays import DeviceArray, Precision, get_namespace
from torchlogit.common.linalg import dot
from torchlogit.objective import Iterate, Objective
from torchlogit.solvers.certificate import (
    center_subgradient,
    certify_decrement,
    find_separating_step,
)
from torchlogit.solvers.lbfgs import REBUILD_INTERVAL_GROWTH, LbfgsHistory
from torchlogit.solvers.preconditioner import Preconditioner
from torchlogit.solvers.solution import SolverResult, Status
from torchlogit.solvers.stages import Algorithm
from torchlogit.solvers.state import SolverState
from torchlogit.solvers.tolerance import estimate_remaining_gain

_STEPS_PER_ITERATION = 25  # These cost about as much as one iteration of Newton's method.
_HISTORY_SIZE = 10  # Older pairs come from other sets of free parameters, and mislead the steps.
_FIRST_STEP_LENGTH = 0.25  # Correlated columns make a diagonal step overshoot.
_MIN_FLOAT32_GAIN = 1e-5  # Relative to the objective.
_WARM_UP_GAIN_FRACTION = 0.03  # An uncertified run ends with this fraction of its gain left.
# Relative to the objective. From here on, proximal Newton needs few changes to its active set.
_HANDOVER_GAIN = 1e-7
_POLISHED_GAIN = 1e-10  # Relative to the objective. First-order steps get no closer.
# The bound includes the gain of this fraction of the steps, and of at least these many values.
_GAIN_WINDOW_DIVISOR, _MIN_GAIN_WINDOW, _MIN_WARM_UP_GAIN_WINDOW = 5, 5, 3
_REBUILD_VALUE_RATIO = 0.98  # The preconditioner serves until the objective falls by this ratio.
_MIN_STEPS_BEFORE_REBUILD = 3  # The interval then doubles.
# The inverse of the whole Gram matrix misleads the steps if more parameters are at a breakpoint.
_MIN_GRAM_INTERIOR_FRACTION = 0.65
_MAX_GAP_RATIO = 1e4  # A duality gap this far above the estimate is slower than Newton's method.
_REACHABLE_GAP_MULTIPLE = 10  # Of the tolerance. A few more steps then replace estimate by proof.

_PROJECTION_ROUNDS = 8  # Restoring the mean logits can move other parameters across zero.
_MAX_TRIALS = 30
_ARMIJO_C1 = 1e-4
_MIN_SHRINK, _MAX_SHRINK = 0.1, 0.5  # Limits on the ratio of successive trial lengths.
_ASCENT_SHRINK, _OVERFLOW_SHRINK = 0.25, 0.01


def run_owlqn(state: SolverState, max_steps: float, needs_certificate: bool) -> SolverResult | None:
    """Take at most `max_steps` steps, or fewer if a duality gap or an estimate shows convergence.

    With `needs_certificate`, an estimate does not suffice. It then returns None at a good starting
    point for Newton's method, unless the duality gap is within reach.
    """
    objective, tolerance, costs = state.objective, state.tolerance, state.costs
    history = LbfgsHistory(state.current.parameters, "float32", _HISTORY_SIZE)
    precision, is_warm_up = costs.gradient_precision, not tolerance.requires_certificate
    min_window = _MIN_WARM_UP_GAIN_WINDOW if is_warm_up or needs_certificate else _MIN_GAIN_WINDOW
    values, rebuild_step, value_at_build = [state.current.value], 0, math.inf
    has_gram, has_gap = False, not tolerance.polish
    while True:
        start, step_count = state.current, len(values) - 1
        suits_gram = _suits_gram(state, step_count)
        is_stale = start.value < _REBUILD_VALUE_RATIO * value_at_build or suits_gram != has_gram
        if (step_count >= rebuild_step and is_stale) or (has_gram and not suits_gram):
            has_gram = suits_gram
            gram_precision = costs.hessian_precision if has_gram else None
            preconditioner = Preconditioner(objective, "float64", gram_precision)
            growth = REBUILD_INTERVAL_GROWTH if has_gram else 2
            rebuild_step = _MIN_STEPS_BEFORE_REBUILD + growth * step_count
            value_at_build = start.value

        centered, intercept_gradient = center_subgradient(state, preconditioner)
        required = tolerance.get_required(start.value)
        gap = preconditioner.bound_centered(centered, intercept_gradient) if has_gap else math.inf
        if gap <= required:
            if (gap := certify_decrement(state, preconditioner)) <= required:
                return state.finish(Algorithm.OWLQN, Status.CONVERGED, gap)
            start, precision, has_gap = state.current, "float64", gap < math.inf
            centered, intercept_gradient = center_subgradient(state, preconditioner)
        is_free = (centered != 0) | objective.separable.find_interior(start.parameters)
        subgradient = preconditioner.center(centered, -intercept_gradient)
        direction = _compute_direction(history, preconditioner, subgradient, is_free)

        window = min(len(values), max(min_window, step_count // _GAIN_WINDOW_DIVISOR))
        decrement = -dot(direction, subgradient)
        bound = decrement + 2 * (values[-window] - start.value)
        if is_warm_up and step_count >= min_window:
            if bound <= max(required, _WARM_UP_GAIN_FRACTION * (values[0] - start.value)):
                return state.finish(Algorithm.OWLQN, Status.CONVERGED, bound, direction)
        elif needs_certificate:
            is_near = step_count >= min_window and bound <= _HANDOVER_GAIN * start.value
            if is_near and not gap < _MAX_GAP_RATIO * decrement:
                return None
        elif bound <= required and not gap < _REACHABLE_GAP_MULTIPLE * required:
            if start.precision != "float64":
                precision = "float64"
                state.reevaluate_in_float64()
                continue
            if step_count and start.max_logit_change <= MAX_FINAL_LOGIT_CHANGE:
                gain = estimate_remaining_gain(objective, tolerance, start, direction)
                if gain <= (_POLISHED_GAIN * start.value if tolerance.polish else required):
                    return _finish_on_estimate(state, bound, direction)
        is_new_iteration = step_count % _STEPS_PER_ITERATION == 0
        is_at_limit = state.log.is_stopped or (is_new_iteration and not state.log.iterations_left)
        if step_count >= max_steps or is_at_limit:
            return state.finish(Algorithm.OWLQN, Status.MAX_ITER, bound, direction)

        orthant = _select_orthant(state, centered)
        if iterate := _search_orthant(
            state, orthant, subgradient, direction, preconditioner, precision
        ):
            history.update(start, iterate)
            state.accept(_shift_classes(objective, iterate), is_new_iteration)
            values.append(state.current.value)
            is_gain_small = start.value - iterate.value < _MIN_FLOAT32_GAIN * start.value
            if is_gain_small and not is_warm_up:
                precision = "float64"
            continue
        state.move_to(start.parameters)
        if history.is_empty and precision == "float64":  # No more reliable direction remains.
            if needs_certificate:
                return None
            has_converged = decrement <= required and (
                is_warm_up
                or estimate_remaining_gain(objective, tolerance, start, direction) <= required
            )
            if has_converged:
                return _finish_on_estimate(state, decrement, direction)
            return state.finish(Algorithm.OWLQN, Status.STALLED, decrement, direction)
        history.clear()
        precision = "float64"


def _finish_on_estimate(
    state: SolverState, decrement: float, direction: DeviceArray
) -> SolverResult:
    """Return the converged result, unless the objective is flat because of separation."""
    if state.tolerance.requires_certificate and (step := find_separating_step(state)) is not None:
        return state.finish(Algorithm.OWLQN, Status.SEPARATED, math.inf, step)
    return state.finish(Algorithm.OWLQN, Status.CONVERGED, decrement, direction)


def _compute_direction(
    history: LbfgsHistory,
    preconditioner: Preconditioner,
    subgradient: DeviceArray,
    is_free: DeviceArray,
) -> DeviceArray:
    """Return the quasi-Newton direction of the parameters in the mask `is_free`."""
    restricted = preconditioner.restrict(is_free)
    if history.is_empty:
        return -_FIRST_STEP_LENGTH * restricted(subgradient)
    unmasked = history.compute_direction(subgradient, restricted, rescale=True)
    restricted.restore_mean_logits(direction := unmasked * is_free, direction - unmasked)
    return direction


def _suits_gram(state: SolverState, step_count: int) -> bool:
    """Return whether the preconditioner should have the Gram matrix of all columns by now."""
    costs, shape = state.costs, state.objective.shape
    if not (costs.is_gram_cheap and shape.row_count > shape.column_count):
        return False
    if step_count < max(costs.steps_before_gram, 1):
        return False
    is_interior = state.objective.separable.find_interior(state.current.parameters)
    return int(is_interior.sum()) >= _MIN_GRAM_INTERIOR_FRACTION * math.prod(is_interior.shape)


def _shift_classes(objective: Objective, iterate: Iterate) -> Iterate:
    """Minimize the penalty over the shift that all classes share, which needs no pass.

    The loss has no curvature along that shift, so quasi-Newton steps would follow it slowly.
    """
    if not objective.shape.layout.is_redundant:
        return iterate
    parameters = objective.project(iterate.parameters)
    shift = parameters - iterate.parameters
    l2_change = objective.l2_weight * shift
    value = iterate.value + objective.separable.compute_change(iterate.parameters, shift)
    value += dot(l2_change, iterate.parameters) + dot(l2_change, shift) / 2
    return iterate._replace(
        parameters=parameters, value=value, gradient=iterate.gradient + l2_change
    )


def _select_orthant(state: SolverState, subgradient: DeviceArray) -> DeviceArray:
    """Return the sign that each parameter may have after a step, or 0 if it has no L1 weight."""
    parameters = state.current.parameters
    orthant = get_namespace(parameters).sign(parameters - subgradient * (parameters == 0))
    orthant *= state.objective.separable.sparse_mask
    return orthant


def _search_orthant(
    state: SolverState,
    orthant: DeviceArray,
    subgradient: DeviceArray,
    direction: DeviceArray,
    preconditioner: Preconditioner,
    precision: Precision,
) -> Iterate | None:
    """Backtrack along `direction`, projected on the orthant and the bounds, to an Armijo step."""
    start, penalty, length = state.current, state.objective.separable, 1.0
    xp, rounding_error = get_namespace(direction), state.get_rounding_error(precision)

    def project(parameters: DeviceArray) -> DeviceArray:
        return penalty.project(xp.where(parameters * orthant < 0, 0.0, parameters))

    for _ in range(_MAX_TRIALS):
        unprojected = start.parameters + length * direction
        parameters = project(unprojected)
        if state.objective.shape.has_intercept:
            preconditioner.restore_mean_logits(parameters, parameters - unprojected)
        else:
            for _ in range(_PROJECTION_ROUNDS):
                restricted = preconditioner.restrict(penalty.find_interior(parameters))
                restricted.restore_mean_logits(parameters, parameters - unprojected)
                parameters, restored = project(parameters), parameters
                if (parameters == restored).all():
                    break
        step = parameters - start.parameters
        if (expected_change := dot(subgradient, step)) >= 0:
            length *= _ASCENT_SHRINK
            continue
        iterate = state.evaluate(parameters, precision)
        change = iterate.value - start.value
        if abs(change) <= rounding_error:  # The trapezoidal rule on the gradients is more accurate.
            change = expected_change + dot(iterate.gradient - start.gradient, step) / 2
        if change <= _ARMIJO_C1 * expected_change:
            return iterate
        shrink = expected_change / (2 * (expected_change - change))  # A parabola's minimum.
        is_finite = math.isfinite(shrink)
        length *= min(max(shrink, _MIN_SHRINK), _MAX_SHRINK) if is_finite else _OVERFLOW_SHRINK
    return None
