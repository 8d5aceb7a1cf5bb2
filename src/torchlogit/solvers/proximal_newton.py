"""Proximal Newton (Lee, Sun and Saunders, 2014), for an L1 penalty and bounds.

Each step minimizes the quadratic model of the smooth terms plus the nonsmooth term exactly. Its
decrement is twice the decrease of that model.
"""

import math

import numpy as np

from torchlogit.backends.cpu.kernels.tolerances import DECREMENT_NOISE, MAX_DAMPING_RATIO
from torchlogit.common.arrays import Array, DeviceArray, to_device_of, to_numpy
from torchlogit.common.linalg import dot
from torchlogit.objective import Iterate, compute_partial_hessian, get_in_memory_rows
from torchlogit.solvers.newton import OUTLIER_CURVATURE, FactorizedSystem, NewtonStep, run_newton
from torchlogit.solvers.quadratic_model import (
    HostHessian,
    QuadraticModel,
    allocate_hessian,
    expand_hessian,
    find_shiftable_variables,
    stack_penalty,
)
from torchlogit.solvers.solution import SolverResult
from torchlogit.solvers.stages import Algorithm
from torchlogit.solvers.state import SolverState
from torchlogit.solvers.working_set import select_working_set

_MAX_DAMPED_FRACTION = 0.25  # A step is extended if damping is more of its curvature than this.

_MIN_KKT_RATIO = 0.9  # A zero variable joins the support from this ratio on.
_SUPPORT_GROWTH, _MIN_ADDED_VARIABLES = 0.25, 200
# A model that needs more rounds, beyond those that these flops pay for, has the wrong support.
_MAX_SUPPORT_ROUNDS, _NEGLIGIBLE_FLOPS = 80, 1e10


class ProximalSystem(FactorizedSystem):
    """Proximal Newton steps with the Hessian of all variables."""

    name: str = Algorithm.PROXIMAL_NEWTON

    _model: QuadraticModel
    _variables: slice | Array = slice(None)
    """The indices of the model's variables in the flattened parameters."""
    _is_shiftable: DeviceArray | bool = True
    """The columns of which the model includes every class."""

    def __init__(self, state: SolverState) -> None:
        super().__init__(state)
        self._penalty = stack_penalty(self._objective)
        # The Hessian of all classes is singular, and only float64's damping is small enough.
        if self._objective.shape.layout.is_redundant:
            self._precision = "float64"

    def compute_step_from(self, start: Iterate) -> NewtonStep:
        objective, variables = self._objective, self._variables
        parameters = to_numpy(start.parameters).ravel()[variables]
        gradient = to_numpy(start.gradient).ravel()[variables]
        minimum, decrement = self._model.minimize(parameters, gradient)
        change = np.zeros(start.parameters.shape)
        change.ravel()[variables] = minimum - parameters
        direction = effective = objective.center_classes(to_device_of(change, start.parameters))
        if objective.shape.layout.is_redundant:  # `Objective.project` later optimizes the shift.
            effective = direction - direction.mean(0) * self._is_shiftable
        damping = self._model.compute_damping(to_numpy(effective).ravel()[variables])
        # Along a direction with less curvature than the damping, the exact step is longer.
        damped_decrement = MAX_DAMPING_RATIO * damping
        if self._precision == "float32" or damped_decrement <= DECREMENT_NOISE:
            return NewtonStep(direction, decrement, decrement, sets_zero=self._model.sets_zero)
        if damping > _MAX_DAMPED_FRACTION * decrement and start is self._state.current:
            direction, decrement = self._extend_step(start, direction, decrement)
            return NewtonStep(direction, decrement, max(decrement, damped_decrement))
        return NewtonStep(direction, decrement, decrement + damped_decrement)

    def _extend_step(
        self, start: Iterate, direction: DeviceArray, decrement: float
    ) -> tuple[DeviceArray, float]:
        """Extend a damped step to the minimum along it, or to the penalty's first breakpoint."""
        penalty = self._objective.separable
        slope = dot(start.gradient, direction) + penalty.compute_change(start.parameters, direction)
        curvature = dot(direction, self._objective.hessian_vector_product(direction))
        length = min(
            -slope / curvature if curvature > 0 else MAX_DAMPING_RATIO,
            MAX_DAMPING_RATIO,
            penalty.max_feasible_step(start.parameters, direction),
        )
        if length > 1:
            return direction * length, max(decrement, -slope * length)
        return direction, decrement

    def _update_hessian(self) -> NewtonStep:
        hessian = self._objective.rows.compute_hessian(self._precision)
        self._flag_ill_conditioned_columns(hessian)
        expanded = expand_hessian(hessian, self._objective.shape.output_count, self._precision)
        self._model = QuadraticModel(expanded, self._penalty)
        step = self.compute_step_from(self._state.current)
        if self._precision == "float32" and not self._model.is_well_conditioned:
            self._precision = "float64"
            return self._update_hessian()
        return step


def compute_variable_kkt_ratios(state: SolverState, gradient: Array | None = None) -> Array:
    """Return each variable's KKT ratio, or infinity if it is nonzero or has a smooth penalty."""
    current, penalty = state.current, state.objective.separable
    is_active = (current.parameters != 0) | penalty.smooth_mask
    ratios = penalty.compute_kkt_ratios((current.gradient if gradient is None else gradient)[None])
    return np.where(is_active, math.inf, ratios)


def select_variables(kkt_ratios: Array, max_added: int) -> Array:
    """Return the mask of the active variables, plus at most `max_added` that may leave zero."""
    ratios = kkt_ratios.ravel()
    is_selected = select_working_set(ratios == math.inf, ratios, max_added, _MIN_KKT_RATIO)
    return is_selected.reshape(kkt_ratios.shape)


def solve_on_support(state: SolverState) -> SolverResult | None:
    """Run proximal Newton with the Hessian of only the variables that can be nonzero.

    It needs rows in host memory. Returns None unless it converges.
    """
    if not state.costs.can_factorize(int((state.current.parameters != 0).sum())):
        return None
    try:
        result = run_newton(state, _SupportSystem(state))
    except _UnsuitableSupportError, FloatingPointError:
        return None
    return result if result.solution.converged else None


class _UnsuitableSupportError(Exception):
    """The support is far from the optimal one, or an outlier row needs the whole Hessian."""


class _SupportSystem(ProximalSystem):
    """Selects its variables again with each new Hessian."""

    _is_selected: Array | None = None

    def __init__(self, state: SolverState) -> None:
        super().__init__(state)
        self._precision = "float64"

    def _has_violations(self) -> bool:
        """Return whether a variable outside the model violates its KKT condition."""
        if self._is_selected is None:
            return True
        return bool(((compute_variable_kkt_ratios(self._state) > 1) & ~self._is_selected).any())

    def _reuse_hessian(self) -> NewtonStep | None:
        return None if self._has_violations() else super()._reuse_hessian()

    def _update_hessian(self) -> NewtonStep:
        state = self._state
        costs = self._state.costs
        rows = get_in_memory_rows(self._objective.rows)
        assert rows is not None
        nonzero_count = int((state.current.parameters != 0).sum())
        max_added = max(int(_SUPPORT_GROWTH * nonzero_count), _MIN_ADDED_VARIABLES)
        is_selected = select_variables(compute_variable_kkt_ratios(state), max_added)
        is_selected[0, 0] = True  # A matrix needs at least one feature.
        self._is_selected, self._is_shiftable = is_selected, is_selected.all(0)
        self._variables = np.flatnonzero(is_selected)

        matrix = allocate_hessian(size := len(self._variables))
        matrix[:, :size] = compute_partial_hessian(rows, is_selected)
        if not matrix.diagonal().max() < OUTLIER_CURVATURE * self._objective.total_weight:
            raise _UnsuitableSupportError
        self._hessian_passes = costs.estimate_partial_hessian_time(size) / costs.gradient_time
        shiftable = find_shiftable_variables(is_selected)
        self._model = QuadraticModel(
            HostHessian(matrix, matrix.diagonal(), self._precision, shiftable),
            self._penalty[:, self._variables],
            max_rounds=_MAX_SUPPORT_ROUNDS + int(_NEGLIGIBLE_FLOPS / size**3),
        )
        if (step := self.compute_step_from(state.current)).decrement == math.inf:
            raise _UnsuitableSupportError
        return step._replace(bound=math.inf) if self._has_violations() else step
