"""The iteration and the stopping rule that all variants of Newton's method share.

A `NewtonSystem` computes the steps: by Cholesky factorization, by conjugate gradients, or with a
nonsmooth penalty.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from torchlogit.backends.cpu.kernels.tolerances import MAX_FINAL_LOGIT_CHANGE
from torchlogit.common.arrays import (
    DeviceArray,
    get_diagonal,
    get_namespace,
    to_precision,
)
from torchlogit.objective import Iterate, Objective
from torchlogit.solvers.solution import SolverResult, Status
from torchlogit.solvers.state import SolverState
from torchlogit.solvers.tolerance import TINY

FLAT_DECREMENT = 1e-9
"""Without a penalty, a smaller decrement far from a minimum is a sign of separation."""
MIN_SEPARATING_STEP = 1e-3
"""In standardized units, a longer step moves typical rows, and not only outliers."""
OUTLIER_CURVATURE = 1e18
"""A larger Hessian diagonal per unit of weight can only come from an outlier row."""

_WOLFE_C2 = 0.25
_MAX_STALLED_STEPS = 5
_STALLED_RATIO = 0.9  # A step that keeps this fraction of the decrement has stalled.
_MAX_PENALIZED_FRACTION = 1e-2  # Of a step along which coefficients can grow without limit.
_MAX_FLAT_STEPS = 40  # Enough to saturate a row that is 1e40 times larger than the others.

_MAX_CURVATURE_RATIO = 20  # An older Hessian cannot certify convergence.
_MAX_CLASS_CURVATURE_RATIO = 1e10  # Between the classes of one column, for float64 to resolve.
_MAX_EXPONENT = 50  # Keeps the curvature ratio finite.
# A Hessian is reused until the logits have changed by its cost in passes, plus this.
_MIN_REUSE_LOGIT_CHANGE = 3
_PASSES_AFTER_REFACTORIZING = 1.5  # The steps that a new Hessian still needs.


class NewtonStep(NamedTuple):
    """A search direction, and what it shows about the distance to the minimum."""

    direction: DeviceArray
    decrement: float
    """An estimate of the squared Newton decrement."""
    bound: float
    """An upper bound on the same."""
    curvature_ratio: float = 1.0
    """The factor by which the exact Newton step may be longer."""
    is_global_bound: bool = False
    """Whether `bound` holds all the way to the minimum, and not only for the local curvature."""
    unresolved: DeviceArray | None = None
    """A direction that counts in `bound`, but is too dominated by rounding error to follow."""
    sets_zero: bool = False
    """Whether it sets a coefficient to zero, which is worth a step however small its gain."""


class NewtonSystem(Protocol):
    """Solves for the Newton steps of one `SolverState`."""

    name: str
    ill_conditioned_columns: DeviceArray | None
    """Is 1 in any columns where the last Hessian cannot certify convergence."""

    def compute_step(self) -> NewtonStep:
        """Return the step from the current iterate."""


def run_newton(state: SolverState, system: NewtonSystem) -> SolverResult:
    """Take Newton steps until the fit converges, separates, stalls or reaches `max_iter`.

    A small decrement is not enough while full steps still change some row's logits by about 1.
    One outlier row may then supply all of a column's curvature, which vanishes as its probability
    saturates, and the minimum may be much lower. Or the classes are separated, and such steps
    never end. In the second case typical rows move too.
    """
    state.reevaluate_in_float64()
    tolerance, flat_steps, stalled_steps = state.tolerance, 0, 0
    previous_bound = logit_change = math.inf
    while True:
        step, value = system.compute_step(), state.current.value
        is_near_minimum = (
            logit_change <= MAX_FINAL_LOGIT_CHANGE
            or step.is_global_bound
            or not tolerance.requires_certificate
        )
        is_accurate = step.bound <= tolerance.get_required(value)
        is_at_target = step.bound <= tolerance.get_target(value) and not step.sets_zero
        can_improve = not (is_at_target or step.bound > previous_bound / 2)
        is_flat = not is_near_minimum and step.decrement <= FLAT_DECREMENT
        flat_steps = flat_steps + 1 if is_flat and _is_unpenalized(state.objective, step) else 0
        stalled_steps += is_near_minimum and step.bound > _STALLED_RATIO * previous_bound
        may_be_separated = flat_steps >= 2

        if is_near_minimum and is_accurate and not (can_improve and state.log.iterations_left):
            status = Status.CONVERGED
        elif may_be_separated and (
            flat_steps > _MAX_FLAT_STEPS or abs(step.direction).max() > MIN_SEPARATING_STEP
        ):
            status = Status.SEPARATED
        elif stalled_steps > _MAX_STALLED_STEPS:
            status = Status.STALLED
        elif not state.log.iterations_left:
            status = Status.MAX_ITER
        else:
            has_moved = state.take_step(step.direction, "float64", _WOLFE_C2)
            logit_change = state.full_step_logit_change * step.curvature_ratio
            if has_moved:
                previous_bound = step.bound
                continue
            if is_accurate and (is_near_minimum or logit_change <= MAX_FINAL_LOGIT_CHANGE):
                status = Status.CONVERGED
            else:
                status = Status.SEPARATED if may_be_separated else Status.STALLED
        return _finish(state, system, step, status)


def _is_unpenalized(objective: Objective, step: NewtonStep) -> bool:
    """Return whether `step` lies along columns that the penalty does not keep finite."""
    if objective.is_penalized:
        return False
    sizes = abs(step.direction)
    return bool((sizes * objective.penalized_mask).max() <= _MAX_PENALIZED_FRACTION * sizes.max())


def _finish(
    state: SolverState, system: NewtonSystem, step: NewtonStep, status: Status
) -> SolverResult:
    """Return the result, with a `next_step` that shows the columns behind any failure."""
    if not (state.current.value or state.objective.is_penalized):  # Every probability is 0 or 1.
        return state.finish(system.name, Status.SEPARATED, math.inf, state.current.parameters)
    if status is Status.CONVERGED and system.ill_conditioned_columns is not None:
        return state.finish(system.name, Status.STALLED, math.inf, system.ill_conditioned_columns)
    is_mostly_unresolved = status is Status.STALLED and step.bound > 2 * step.decrement
    if is_mostly_unresolved and step.unresolved is not None:
        return state.finish(system.name, status, step.bound, step.unresolved)
    return state.finish(system.name, status, step.bound, step.direction)


class FactorizedSystem(ABC):
    """A `NewtonSystem` that reuses a factorized Hessian until a new one would finish sooner."""

    name: str
    ill_conditioned_columns: DeviceArray | None = None

    def __init__(self, state: SolverState) -> None:
        self._state, self._objective = state, state.objective
        self._precision = state.costs.hessian_precision
        self._hessian_passes = state.costs.hessian_passes
        self._logit_change_at_hessian = -math.inf
        self._previous, self._previous_decrement = state.current, math.inf

    def compute_step(self) -> NewtonStep:
        if not (step := self._reuse_hessian()):
            self._logit_change_at_hessian = self._state.cumulative_logit_change
            step = self._update_hessian()
        self._previous, self._previous_decrement = self._state.current, step.decrement
        return step

    @abstractmethod
    def compute_step_from(self, start: Iterate) -> NewtonStep:
        """Return the step from any iterate, with the last Hessian."""

    @abstractmethod
    def _update_hessian(self) -> NewtonStep:
        """Form the Hessian at the current iterate, and return the step from there."""

    def _correct_direction(self, direction: DeviceArray) -> DeviceArray:
        """Improve the `direction` of an old Hessian by what the later steps showed."""
        return direction

    def _reuse_hessian(self) -> NewtonStep | None:
        """Return a step with the last Hessian, or None if a new Hessian is needed or faster."""
        state, current, shape = self._state, self._state.current, self._objective.shape
        logit_change = state.cumulative_logit_change - self._logit_change_at_hessian
        if shape.caches_hessian:  # A new Hessian is free, so an old one serves only the last step.
            max_logit_change = MAX_FINAL_LOGIT_CHANGE / 4
        else:
            max_logit_change = self._hessian_passes + _MIN_REUSE_LOGIT_CHANGE
        if logit_change > max_logit_change:
            return None
        # A row's curvature falls by at most exp(logit_change), or by its square if two classes
        # move in opposite directions (self-concordance: Bach, 2010).
        ratio = math.exp(min(logit_change, _MAX_EXPONENT) * min(shape.output_count, 2))
        step = self.compute_step_from(current)
        step = step._replace(bound=step.bound + (ratio - 1) * step.decrement, curvature_ratio=ratio)
        target = state.tolerance.get_target(current.value)
        excess = ratio * step.decrement / (target + TINY)
        can_certify = ratio <= _MAX_CURVATURE_RATIO
        # A Hessian that cannot certify convergence serves until its own estimate meets the target.
        if excess > (1 if can_certify else ratio):
            log_rate = math.log(max(self._previous_decrement / step.decrement, 1))
            if math.log(excess) > log_rate * (self._hessian_passes + _PASSES_AFTER_REFACTORIZING):
                return None
            return step._replace(direction=self._correct_direction(step.direction))
        return (
            None
            if not can_certify or state.full_step_logit_change > 2 * MAX_FINAL_LOGIT_CHANGE
            else step
        )

    def _flag_ill_conditioned_columns(self, hessian: DeviceArray) -> None:
        """Flag columns in which one outlier row dominates the curvature of only some classes.

        The objective then falls if those classes move together, which float64 cannot resolve.
        """
        shape = self._objective.shape
        outlier_curvature = OUTLIER_CURVATURE * self._objective.total_weight
        self.ill_conditioned_columns = None
        if shape.free_output_count == 1 or not get_diagonal(hessian).max() > outlier_curvature:
            return
        xp, block_shape = get_namespace(hessian), (shape.free_output_count, shape.column_count)
        first_class = get_diagonal(hessian.reshape(block_shape * 2).swapaxes(1, 2)).sum((0, 1))
        curvatures = xp.concat([first_class[None], get_diagonal(hessian).reshape(block_shape)])
        limits = (_MAX_CLASS_CURVATURE_RATIO * xp.min(curvatures, axis=0)).clip(
            min=outlier_curvature
        )
        if (is_ill_conditioned := xp.max(curvatures, axis=0) > limits).any():
            self.ill_conditioned_columns = to_precision(is_ill_conditioned, "float64")[None]
