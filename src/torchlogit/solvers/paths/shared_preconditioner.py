"""Preconditioners for L-BFGS that the points and folds of a multinomial L2 path share.

A small Hessian is factorized whole. A larger one is modeled as the Kronecker product of a matrix
over the classes and a Gram matrix of the columns (as in Martens and Grosse, 2015, "Optimizing
neural networks with Kronecker-factored approximate curvature"). Unlike `solvers.preconditioner`,
this captures the low curvature of moving similar classes together. In the eigenvectors of both
factors the penalized Hessian is diagonal at every alpha. They cost too much for a single fit, but
not for a path.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from torchlogit.common.arrays import DeviceArray, get_diagonal, get_namespace, to_precision
from torchlogit.common.linalg import cholesky, cholesky_solve, eigh, solve_triangular
from torchlogit.losses import MultinomialLoss
from torchlogit.objective import Objective, get_in_memory_rows
from torchlogit.solvers.config import estimate_costs
from torchlogit.solvers.tolerance import MIN_TOTAL_CURVATURE

type InverseHessian = Callable[[DeviceArray], DeviceArray]

_JITTER = 1e-5  # Relative to a diagonal. It exceeds the rounding error of a float32 sum.
_MAX_PROBABILITIES = 2**20  # The class matrix is estimated from about this many.
_EIGH_TIME = 0.35  # Nanoseconds, divided by the cube of the size.
# The class factor costs about one step, and is replaced after this many.
_STEPS_PER_CLASS_FACTOR = 6
# Each large factor waits this many times as long as the previous one, which bounds their memory.
_COLUMN_INTERVAL_GROWTH, _HESSIAN_INTERVAL_GROWTH = 2, 1.2
_MAX_HESSIAN_PASSES = 35  # A more expensive Hessian is replaced too rarely to beat the model.


class _ColumnFactor(NamedTuple):
    """A basis that diagonalizes both the Gram matrix, per unit of curvature, and the L2 term."""

    basis: DeviceArray
    variances: DeviceArray
    l2_weights: DeviceArray
    """At an alpha ratio of 1."""


class _KroneckerFactors(NamedTuple):
    means: DeviceArray
    """Each class's curvature-weighted column means, or zeros without an intercept."""
    class_curvatures: DeviceArray
    class_basis: DeviceArray
    columns: _ColumnFactor

    def create_inverse(self, objective: Objective, alpha_ratio: float) -> InverseHessian:
        curvatures = self.class_curvatures[:, None] * self.columns.variances
        scale = 1 / (curvatures + alpha_ratio * self.columns.l2_weights)
        precision = estimate_costs(objective).gradient_precision
        means, class_basis, basis, scale = (
            to_precision(x, precision)
            for x in (self.means, self.class_basis, self.columns.basis, scale)
        )

        def apply(gradient: DeviceArray) -> DeviceArray:
            centered = gradient - means * gradient[:, -1:]
            step = class_basis @ (class_basis.T @ centered @ basis * scale) @ basis.T
            step[:, -1] -= get_namespace(step).linalg.vecdot(step, means)
            step -= step.mean(0)
            return step

        return apply


class _HessianFactor(NamedTuple):
    """The Cholesky factor of a whole Hessian, whose penalty is that of an earlier point."""

    factor: DeviceArray

    def create_inverse(self, objective: Objective, alpha_ratio: float) -> InverseHessian:
        factor = to_precision(self.factor, estimate_costs(objective).gradient_precision)
        return lambda gradient: objective.from_free(
            cholesky_solve(factor, objective.to_free(gradient))
        )


class SharedPreconditioners:
    """Holds factors by alpha ratio. The first fold computes them, as its steps repay their cost."""

    def __init__(self, fold_count: int = 1) -> None:
        self._fold_count = fold_count
        self._factors: dict[float, _KroneckerFactors | _HessianFactor] = {}
        self._min_alpha_ratio = math.inf
        self._column_factor: _ColumnFactor | None = None
        # The steps of all folds since the last Hessian or column factor, and the last class factor.
        self._step_count = self._class_step_count = 0
        self._interval = 1.0

    def create_inverse(self, objective: Objective, alpha_ratio: float) -> InverseHessian | None:
        """Return the approximate inverse Hessian from the next larger ratio's factors, if any."""
        nearest = min((x for x in self._factors if x >= alpha_ratio), default=None)
        if nearest is None and self._column_factor:  # Kronecker factors serve any ratio.
            nearest = max(self._factors)
        if nearest is None:
            return None
        return self._factors[nearest].create_inverse(objective, alpha_ratio)

    def update(self, objective: Objective, alpha_ratio: float, step_count: int) -> None:
        """Record that L-BFGS took `step_count` steps to the last evaluated parameters.

        `objective` has the penalty of `alpha_ratio`.
        """
        if alpha_ratio >= self._min_alpha_ratio:  # An earlier fold has been here.
            return
        self._min_alpha_ratio = alpha_ratio
        self._step_count += step_count * self._fold_count
        self._class_step_count += step_count * self._fold_count
        costs = estimate_costs(objective)
        can_factorize = objective.shape.free_parameter_count <= costs.model.always_factorized_size
        if not (can_factorize and costs.hessian_passes <= _MAX_HESSIAN_PASSES):
            self._update_kronecker_factors(objective, alpha_ratio)
        elif self._step_count >= self._interval * costs.hessian_passes:
            self._step_count, self._interval = 0, self._interval * _HESSIAN_INTERVAL_GROWTH
            hessian = objective.compute_hessian(costs.hessian_precision)
            get_diagonal(hessian)[:] *= 1 + _JITTER
            factor, has_failed = cholesky(hessian)
            if not has_failed:
                factor = to_precision(factor, costs.gradient_precision)
                self._factors[alpha_ratio] = _HessianFactor(factor)

    def _update_kronecker_factors(self, objective: Objective, alpha_ratio: float) -> None:
        costs, shape = estimate_costs(objective), objective.shape
        eigh_time = _EIGH_TIME * (shape.column_count**3 + shape.output_count**3)
        column_passes = costs.gram_passes + eigh_time / costs.gradient_time
        needs_columns = self._step_count >= self._interval * column_passes
        needs_classes = self._column_factor and self._class_step_count >= _STEPS_PER_CLASS_FACTOR
        if not (needs_columns or needs_classes):
            return

        sums = objective.rows.compute_curvature_sums(costs.gradient_precision)
        class_matrix = _estimate_class_matrix(objective)
        means = get_namespace(sums).zeros_like(sums)
        if shape.has_intercept:
            totals = sums[:, -1].clip(min=MIN_TOTAL_CURVATURE)
            means[:, :-1] = sums[:, :-1] / totals[:, None]
            scale = (totals / get_diagonal(class_matrix)) ** 0.5
            class_matrix *= scale * scale[:, None]
        total = float(get_diagonal(class_matrix).sum())
        if needs_columns:
            self._step_count, self._interval = 0, self._interval * _COLUMN_INTERVAL_GROWTH
            self._column_factor = _factorize_columns(objective, alpha_ratio, sums, means, total)
        if self._column_factor:
            # The common shift of the classes has no curvature, and must not dominate the inverse.
            curvatures, class_basis = eigh(class_matrix + total / shape.output_count**2)
            curvatures = curvatures.clip(min=_JITTER * total)
            self._factors[alpha_ratio] = _KroneckerFactors(
                means, curvatures, class_basis, self._column_factor
            )
            self._class_step_count = 0


def _estimate_class_matrix(objective: Objective) -> DeviceArray:
    """Return the weighted sum of diag(p) - outer(p, p) over the rows' probabilities p."""
    rows = get_in_memory_rows(objective.rows)
    assert rows is not None
    assert isinstance(rows.loss, MultinomialLoss)
    stride = objective.shape.row_count * objective.shape.output_count // _MAX_PROBABILITIES + 1
    sample = slice(None, None, stride)
    probabilities = rows.loss.recover_probabilities(rows.cached_logits[:, sample])
    matrix = rows.apply_weights(probabilities, sample) @ probabilities.T * -stride
    get_diagonal(matrix)[:] = 0  # Each row sums to zero, which avoids cancellation in 1 - p.
    get_diagonal(matrix)[:] = MIN_TOTAL_CURVATURE - matrix.sum(1)
    return matrix


def _factorize_columns(
    objective: Objective, alpha_ratio: float, sums: DeviceArray, means: DeviceArray, total: float
) -> _ColumnFactor | None:
    """Solve the generalized eigenproblem of the centered Gram matrix and the L2 weights.

    `sums` are the curvature sums, and `total` the curvature of all rows and classes. The result is
    None if rounding error makes the matrix indefinite.
    """
    costs, shape, xp = estimate_costs(objective), objective.shape, get_namespace(sums)
    hessian = objective.rows.compute_pooled_gram(costs.hessian_precision)
    get_diagonal(hessian)[:] *= 1 + _JITTER
    hessian -= sums.T @ means
    if shape.has_intercept:
        hessian[-1, :-1] = hessian[:-1, -1] = 0
    hessian /= shape.output_count
    get_diagonal(hessian)[:] += objective.l2_weight
    factor, has_failed = cholesky(hessian)
    identity = xp.eye(shape.column_count, dtype=xp.float64, device=sums.device)
    inverse = solve_triangular(factor, identity)
    if has_failed or not xp.isfinite(inverse).all():
        return None
    # In this basis the penalized Hessian is the identity, so its two terms sum to 1.
    l2_fractions, vectors = eigh(inverse * objective.l2_weight @ inverse.T)
    variances = (1 - l2_fractions).clip(min=_JITTER**2) * shape.output_count / total
    basis = to_precision(inverse.T @ vectors, costs.gradient_precision)
    return _ColumnFactor(basis, variances, l2_fractions.clip(min=0) / alpha_ratio)
