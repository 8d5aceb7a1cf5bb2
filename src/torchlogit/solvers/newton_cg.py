"""Newton-CG: Newton steps by preconditioned conjugate gradients, from Hessian-vector products.

See Nocedal and Wright, Numerical Optimization, algorithms 5.3 and 7.1.
"""

import math
from collections.abc import Callable

from torchlogit.common.arrays import DeviceArray, Precision, copy_array, get_namespace
from torchlogit.common.linalg import add_scaled, dot
from torchlogit.objective import Objective
from torchlogit.solvers.newton import NewtonStep
from torchlogit.solvers.preconditioner import Preconditioner
from torchlogit.solvers.stages import Algorithm
from torchlogit.solvers.state import SolverState

MAX_CG_ITERATIONS = 2000

_REBUILD_LOGIT_CHANGE = 0.1  # A smaller change leaves the curvature almost as it was.
_SQUARED_FORCING_TERM = 0.1**2  # Every solve reduces the squared residual at least this much.
_MAX_FINAL_ERROR = 1e-4  # The relative error of a decrement that may end the fit.
# The factor by which each preconditioner may overstate the curvature in its worst direction.
_GRAM_SAFETY_FACTOR, _DIAGONAL_SAFETY_FACTOR = 1e12, 1e22
# A smaller residual is rounding error. Reducing it would send the step along exact dependences.
_MIN_GRAM_RESIDUAL, _MIN_DIAGONAL_RESIDUAL = 1e-16, 1e-21


class ConjugateGradientSystem:
    """Inexact Newton steps. The bound adds what the residual can contribute to the decrement."""

    name: str = Algorithm.NEWTON_CG
    ill_conditioned_columns: DeviceArray | None = None

    def __init__(self, state: SolverState) -> None:
        self._state, self._logit_change_at_build = state, -math.inf

    def compute_step(self) -> NewtonStep:
        state, has_gram = self._state, self._state.costs.is_gram_cheap
        if state.cumulative_logit_change - self._logit_change_at_build > _REBUILD_LOGIT_CHANGE:
            self._logit_change_at_build = state.cumulative_logit_change
            gram_precision: Precision | None = "float64" if has_gram else None
            self._preconditioner = Preconditioner(state.objective, "float64", gram_precision)
        preconditioner = self._preconditioner
        safety_factor = _GRAM_SAFETY_FACTOR if has_gram else _DIAGONAL_SAFETY_FACTOR
        min_residual = _MIN_GRAM_RESIDUAL if has_gram else _MIN_DIAGONAL_RESIDUAL
        target, descent = state.tolerance.get_target(state.current.value), -state.current.gradient
        has_duality_gap = state.objective.is_penalized
        if has_duality_gap and (bound := preconditioner.bound_decrement(descent)) <= target:
            return NewtonStep(preconditioner(descent), bound, bound, is_global_bound=True)
        solver, error = ConjugateGradients(state.objective, preconditioner, descent), math.inf
        initial_residual = solver.residual_norm
        for _ in range(MAX_CG_ITERATIONS):
            if not solver.iterate():
                error = safety_factor * abs(solver.residual_norm)
                break
            if solver.residual_norm <= min_residual:
                error = 0.0
                break
            if solver.residual_norm <= _SQUARED_FORCING_TERM * initial_residual:
                error = safety_factor * solver.residual_norm
                if has_duality_gap:
                    error = min(error, preconditioner.bound_decrement(solver.residual))
                if solver.decrement > target or error <= _MAX_FINAL_ERROR * solver.decrement:
                    break
        decrement = solver.decrement
        curvature_ratio = 1.0 if error <= decrement else math.inf
        return NewtonStep(solver.solution, decrement, decrement + error, curvature_ratio)


class ConjugateGradients:
    """Solves Hessian @ solution = right_side, with one Hessian-vector product per iteration."""

    def __init__(
        self,
        objective: Objective,
        preconditioner: Callable[[DeviceArray], DeviceArray],
        right_side: DeviceArray,
        precision: Precision = "float64",
    ) -> None:
        self._objective, self._preconditioner = objective, preconditioner
        self._precision = precision
        self.solution = get_namespace(right_side).zeros_like(right_side)
        self.residual = copy_array(right_side)
        self._direction = preconditioner(right_side)
        self.residual_norm = dot(right_side, self._direction)
        """The squared norm residual @ preconditioner(residual)."""
        self.decrement = 0.0
        """The squared norm solution @ Hessian @ solution."""

    def iterate(self) -> bool:
        """Take one iteration. Returns False if rounding error prevents it."""
        direction, residual, norm = self._direction, self.residual, self.residual_norm
        product = self._objective.hessian_vector_product(direction, self._precision)
        if not (norm > 0 and (curvature := dot(direction, product)) > 0):
            return False
        add_scaled(self.solution, direction, norm / curvature)
        add_scaled(residual, product, -norm / curvature)
        if self._objective.shape.layout.is_redundant:
            # Rounding error in the Hessian's null space never shrinks.
            residual -= residual.mean(0)
        self.decrement += norm * norm / curvature
        preconditioned = self._preconditioner(residual)
        self.residual_norm = dot(residual, preconditioned)
        self._direction = add_scaled(preconditioned, direction, self.residual_norm / norm)
        return True
