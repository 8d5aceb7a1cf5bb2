"""Run Newton's method on any smooth function that returns its dense Hessian.

Inference uses it for Firth's objective and for fits under linear constraints. The iteration, the
line search and the stopping rule are those of `run_newton`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from torchlogit.common.arrays import Array, Precision
from torchlogit.objective import Iterate, Objective
from torchlogit.solvers.newton import NewtonStep, run_newton
from torchlogit.solvers.state import IterationLog, SolverState
from torchlogit.solvers.tolerance import Tolerance

type DenseFunction = Callable[[Array], tuple[float, Array, Array]]
"""Returns the value, which is not negative, the gradient and the Hessian at a NumPy vector."""

TARGET_DECREMENT = 1e-12  # An error of 1e-6 standard errors, which the last step then squares.
_MAX_DECREMENT = 1e-8  # Where rounding error prevents the target, this still counts as converged.
_MAX_REGULARIZED_STEP = 5.0  # In standardized variables, about the typical change of a logit.
_SLOW_DECREMENT_RATIO = 1e-3  # A step that keeps more of the decrement shows an inexact Hessian.
_BFGS_SIGNS = np.array([[1.0], [-1.0]])  # Of the two rank-one terms.


class DenseResult(NamedTuple):
    """The outcome of `minimize_dense`. Decrements are squared, in the units of the function."""

    parameters: Array
    hessian: Array
    history: list[float]
    """The value at the start and after each iteration."""
    first_decrement: float
    decrement: float
    converged: bool

    @property
    def value(self) -> float:
        return self.history[-1]


def minimize_dense(
    function: DenseFunction,
    start: Array,
    invert: Callable[[Array], Array],
    *,
    weight_scale: float,
    max_iter: int,
    is_hessian_exact: bool = True,
) -> DenseResult:
    """Minimize `function` from `start`, to a tolerance that is relative to `weight_scale`.

    `invert` returns a Hessian's pseudoinverse. Where the infimum is not attained, as under
    separation, the result converges to it in value. It raises `FloatingPointError` if the Hessian
    at `start` is not finite.
    """
    objective, target = _FunctionObjective(function), TARGET_DECREMENT * weight_scale
    tolerance = Tolerance(relative=math.inf, absolute=target, polish=False)
    max_decrement = _MAX_DECREMENT * weight_scale

    def run(max_step: float) -> DenseResult:
        state = SolverState(cast(Objective, objective), tolerance, IterationLog(max_iter))
        state.accept(objective.evaluate(start, "float64"))
        if not np.isfinite(objective.hessian).all():
            raise FloatingPointError("The Hessian is not finite at the start.")
        system = _DenseSystem(state, objective, invert, max_step, max_decrement, is_hessian_exact)
        run_newton(state, system)
        current, (direction, decrement, *_) = state.current, system.step
        return DenseResult(
            # So short a last step needs no line search.
            current.parameters + direction if decrement <= target else current.parameters,
            objective.hessian,
            state.log.values,
            system.first_decrement,
            decrement,
            converged=decrement + system.compute_residual() < max_decrement,
        )

    result = run(max_step=math.inf)
    if result.converged or len(result.history) > max_iter:
        return result
    # Where probabilities saturate, the function is linear, and full steps can jump to where it has
    # no curvature left. Start again with short steps.
    retry = run(_MAX_REGULARIZED_STEP)._replace(first_decrement=result.first_decrement)
    return retry if retry.converged or retry.value < result.value else result


def apply_bfgs_update(hessians: Array, steps: Array, changes: Array) -> Array:
    """Return H + yy'/y's - Hss'H/s'Hs for each Hessian H, step s and gradient change y.

    H stays unchanged unless y's is positive. Any leading dimensions are batch dimensions.
    """
    vectors = np.empty((*steps.shape[:-1], 2, steps.shape[-1]))
    vectors[..., 0, :], vectors[..., 1, :] = changes, np.matvec(hessians, steps)
    curvatures = vectors @ steps[..., None]
    update = vectors.mT @ (vectors / (curvatures * _BFGS_SIGNS))
    return np.where(curvatures[..., :1, :] > 0, hessians + update, hessians)


class _FunctionObjective:
    """The members of `Objective` that `run_newton` uses, for a `DenseFunction`."""

    nonsmooth, weight_scale, is_penalized = None, 1.0, True
    hessian: Array
    """The Hessian at the parameters that were evaluated last."""

    def __init__(self, function: DenseFunction) -> None:
        self._function = function

    def evaluate(self, parameters: Array, precision: Precision) -> Iterate:
        value, gradient, self.hessian = self._function(parameters)
        # The change of the logits is unknown, so only the decrement can end the iteration.
        return Iterate(parameters, value, gradient, math.inf, precision)


class _DenseSystem:
    """A `NewtonSystem` that inverts every Hessian, and corrects an inexact one by a BFGS update.

    It adds norm(gradient) / `max_step` to the diagonal, as Levenberg and Marquardt's method does,
    which limits the norm of each step to `max_step`.
    """

    name, ill_conditioned_columns = "newton-dense", None
    step: NewtonStep
    first_decrement: float

    def __init__(
        self,
        state: SolverState,
        objective: _FunctionObjective,
        invert: Callable[[Array], Array],
        max_step: float,
        max_decrement: float,
        is_hessian_exact: bool,
    ) -> None:
        self._state, self._objective, self._invert = state, objective, invert
        self._max_decrement, self._is_hessian_exact = max_decrement, is_hessian_exact
        self._max_step = max_step
        self._previous: Iterate | None = None

    def compute_step(self) -> NewtonStep:
        current, self._hessian = self._state.current, self._objective.hessian
        if self._max_step < math.inf:
            shift = np.linalg.norm(current.gradient) / self._max_step
            self._hessian = self._hessian + shift * np.eye(len(self._hessian))
        inverse = self._invert(self._hessian)
        direction = self._newton_direction = inverse @ -current.gradient
        decrement = -float(direction @ current.gradient)
        if self._previous is None:
            self.first_decrement = decrement
        elif not self._is_hessian_exact and decrement > _SLOW_DECREMENT_RATIO * self.step.decrement:
            step = current.parameters - self._previous.parameters
            change = current.gradient - self._previous.gradient
            direction = (
                self._invert(apply_bfgs_update(self._hessian, step, change)) @ -current.gradient
            )
        is_close = decrement < self._max_decrement
        self._previous = current
        self.step = NewtonStep(direction, decrement, decrement, is_global_bound=is_close)
        return self.step

    def compute_residual(self) -> float:
        """Return the norm of the gradient that the last pseudoinverse left out of the decrement."""
        residual = self._state.current.gradient + self._hessian @ self._newton_direction
        return math.sqrt(residual @ residual)
