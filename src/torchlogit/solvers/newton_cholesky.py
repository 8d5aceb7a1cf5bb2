"""Newton steps from a Cholesky factorization of the Hessian, or from its eigenvectors."""

from collections.abc import Callable
from functools import partial

from torchlogit.backends.cpu import run_interruptibly
from torchlogit.backends.cpu.kernels.tolerances import DECREMENT_NOISE, MIN_CURVATURE, MIN_PIVOT
from torchlogit.common.arrays import DeviceArray, Precision, get_diagonal, get_namespace, is_tensor
from torchlogit.common.linalg import cholesky, cholesky_solve, dot, eigh
from torchlogit.objective import Iterate, Objective
from torchlogit.solvers.lbfgs import LbfgsHistory
from torchlogit.solvers.newton import FactorizedSystem, NewtonStep
from torchlogit.solvers.stages import Algorithm
from torchlogit.solvers.state import SolverState

MIN_PIVOTS = {"float32": 3e-5, "float64": MIN_PIVOT}
"""The smallest squared pivot, relative to its diagonal element, that each precision resolves."""

_MIN_CURVATURES = {"float32": 1e-25, "float64": MIN_CURVATURE}  # Less may have underflowed.
_HISTORY_SIZE = 8  # More steps than a factor usually serves.
_MIN_RESOLVED_EIGENVALUE = 1e-9  # Of the Hessian scaled to a unit diagonal.
_MIN_EIGENVALUE = 1e-22  # The square of R's tolerance for the rank of X.
_MIN_PENALIZED_EIGENVALUE = 1e-26  # A penalty makes flatter directions safe to follow.
_MAX_QUICK_EIGH_SIZE = 1000  # A larger decomposition takes seconds, and must be interruptible.


class CholeskySystem(FactorizedSystem):
    """Exact Newton steps. While a factor is reused, L-BFGS updates correct it."""

    name: str = Algorithm.NEWTON_CHOLESKY

    _solve: Callable[[DeviceArray], DeviceArray]

    def __init__(self, state: SolverState) -> None:
        super().__init__(state)
        self._history = LbfgsHistory(state.current.parameters, "float64", _HISTORY_SIZE)

    def compute_step_from(self, start: Iterate) -> NewtonStep:
        direction = -self._apply_inverse(start.gradient)
        decrement = -dot(direction, start.gradient)
        if isinstance(self._solve, _SpectralInverse):
            gradient = self._objective.to_free(start.gradient)
            unresolved = self._solve.compute_unresolved_step(gradient)
            if (unresolved_decrement := dot(unresolved, gradient)) > DECREMENT_NOISE:
                bound = decrement + unresolved_decrement
                unresolved = self._objective.from_free(unresolved)
                return NewtonStep(direction, decrement, bound, unresolved=unresolved)
        return NewtonStep(direction, decrement, decrement)

    def _apply_inverse(self, gradient: DeviceArray) -> DeviceArray:
        return self._objective.from_free(self._solve(self._objective.to_free(gradient)))

    def _correct_direction(self, direction: DeviceArray) -> DeviceArray:
        if self._hessian_passes <= 1:  # The correction would cost about as much as a Hessian.
            return direction
        current = self._state.current
        self._history.update(self._previous, current)
        return self._history.compute_direction(current.gradient, self._apply_inverse, rescale=False)

    def _update_hessian(self) -> NewtonStep:
        self._history.clear()
        while not (solve := self._factorize()):
            self._precision = "float64"
        self._solve = solve
        return self.compute_step_from(self._state.current)

    def _factorize(self) -> Callable[[DeviceArray], DeviceArray] | None:
        objective, gradient = self._objective, self._state.current.gradient
        hessian = objective.compute_hessian(self._precision)
        self._flag_ill_conditioned_columns(hessian)
        return factorize_hessian(objective, hessian, gradient, self._precision)


def factorize_hessian(
    objective: Objective, hessian: DeviceArray, gradient: DeviceArray, precision: Precision
) -> Callable[[DeviceArray], DeviceArray] | None:
    """Return a function that multiplies a column of free parameters by the inverse of `hessian`.

    Returns None if `precision`, in which `hessian` was formed, is float32 and does not suffice.
    """
    xp, diagonal = get_namespace(hessian), get_diagonal(hessian)
    is_flat = diagonal < _MIN_CURVATURES[precision]
    has_underflow = (is_flat & (objective.to_free(gradient)[:, 0] != 0)).any()
    # A column without curvature or gradient is constant, and its coefficient does not move.
    diagonal[is_flat] = 1
    factor, has_failed = cholesky(hessian)
    is_well_conditioned = (get_diagonal(factor) ** 2 / diagonal).min() >= MIN_PIVOTS[precision]
    if is_well_conditioned & ~(has_failed | has_underflow):
        return partial(cholesky_solve, factor)
    if precision == "float32":
        return None
    if has_underflow or not xp.isfinite(hessian).all():
        raise FloatingPointError("The Hessian underflows or overflows in float64.")
    return _SpectralInverse(objective, hessian)


class _SpectralInverse:
    """The pseudoinverse of a Hessian whose columns are nearly or exactly dependent.

    Forming X'DX squares the condition number, and loses the directions whose singular value in X
    is below 1e-8. Hessian-vector products keep them, because they compute X @ v first. So the
    small eigenvalues are computed again from products, as accurately as a QR factorization of X.
    """

    def __init__(self, objective: Objective, hessian: DeviceArray) -> None:
        xp, scale = get_namespace(hessian), get_diagonal(hessian)[:, None] ** -0.5
        eigenvalues, vectors = _decompose(hessian * scale * scale.T)
        vectors *= scale
        is_well_conditioned = eigenvalues > _MIN_RESOLVED_EIGENVALUE
        # The columns of `_basis` are orthonormal in the inner product of the Hessian.
        self._basis = vectors[:, is_well_conditioned] / xp.sqrt(eigenvalues[is_well_conditioned])
        self._unresolved_basis = vectors[:, :0]
        if is_well_conditioned.all():
            return
        flat = vectors[:, ~is_well_conditioned]
        products = [objective.hessian_vector_product(objective.from_free(v)) for v in flat.T]
        hessian_times_flat = xp.concat([objective.to_free(x) for x in products], axis=1)
        overlap = self._basis.T @ hessian_times_flat
        eigenvalues, vectors = _decompose(flat.T @ hessian_times_flat - overlap.T @ overlap)
        floor = _MIN_PENALIZED_EIGENVALUE if objective.is_penalized else _MIN_EIGENVALUE
        refined = (flat - self._basis @ overlap) @ vectors / xp.sqrt(eigenvalues.clip(min=floor))
        self._basis = xp.concat([self._basis, refined[:, eigenvalues > floor]], axis=1)
        self._unresolved_basis = refined[:, eigenvalues <= floor]

    def __call__(self, column: DeviceArray) -> DeviceArray:
        return self._basis @ (self._basis.T @ column)

    def compute_unresolved_step(self, column: DeviceArray) -> DeviceArray:
        """Return the shortest step that the omitted directions could add.

        It is only rounding error if they are exact dependences.
        """
        return self._unresolved_basis @ (self._unresolved_basis.T @ column)


def _decompose(matrix: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    is_on_cpu = not is_tensor(matrix) or matrix.is_cpu
    if is_on_cpu and len(matrix) > _MAX_QUICK_EIGH_SIZE:
        return run_interruptibly(partial(eigh, matrix))
    return eigh(matrix)
