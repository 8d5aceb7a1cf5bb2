"""An approximate inverse Hessian, for problems whose Hessian is too expensive to form.

Each class has its curvature on different rows, so each class centers the columns on its own
curvature-weighted mean, which decouples them from its intercept. The covariance about those means
is similar across classes, so all classes share one Gram matrix, or only its diagonal.

Without an intercept, the means add a term of rank one to that matrix. It dominates the Hessian if
the columns are far from zero, and the Sherman-Morrison formula inverts it.
"""

import math
from copy import copy
from functools import partial
from typing import NamedTuple, Self

from torchlogit.backends.cpu import run_interruptibly
from torchlogit.backends.cpu.kernels.tolerances import INTERCEPT_SAFETY_FACTOR
from torchlogit.common.arrays import (
    DeviceArray,
    Precision,
    copy_array,
    get_diagonal,
    get_namespace,
    is_tensor,
    to_precision,
)
from torchlogit.common.linalg import cholesky, cholesky_solve, dot
from torchlogit.objective import Objective
from torchlogit.solvers.tolerance import MIN_TOTAL_CURVATURE

# Added to a diagonal, relative to it, so that rounding error cannot make a variance negative.
_JITTER = {"float32": 1e-5, "float64": 1e-10}
_LARGER_JITTERS = 1e-3, 1e-1
# For text, many eigenvalues are close to the L2 weight. The full diagonal would spread them out.
_SPARSE_DAMPING = 0.3
_MAX_QUICK_FACTOR_SIZE = 3000  # A larger factorization takes seconds, and must be interruptible.


class _MeanTerm(NamedTuple):
    """How the coefficients stand in for an intercept, in a model without one."""

    direction: DeviceArray
    """For each output, the cheapest step that adds about 1 to its mean logit."""
    class_fractions: DeviceArray
    """The weights of a mean over the classes, whose common shift changes no probability."""


class Preconditioner:
    """Multiplies a gradient by the approximate inverse Hessian at the last evaluated parameters.

    It is applied in `precision`. `gram_precision` is that of the shared Gram matrix, or None for
    a diagonal preconditioner.
    """

    def __init__(
        self, objective: Objective, precision: Precision, gram_precision: Precision | None
    ) -> None:
        rows, l2_weight, shape = objective.rows, objective.l2_weight, objective.shape
        xp, self._shape = get_namespace(l2_weight), shape
        sums = rows.compute_curvature_sums(precision)
        totals = sums[:, -1:] if shape.has_intercept else rows.compute_curvature_totals()
        totals = totals.clip(min=MIN_TOTAL_CURVATURE)
        fractions, means = totals / totals.sum(), sums / totals

        if gram_precision:
            gram = rows.compute_pooled_gram(gram_precision)
            get_diagonal(gram)[:] *= 1 + _JITTER[gram_precision]
            gram -= sums.T @ means
            variances = copy_array(get_diagonal(gram))
        else:
            squares = rows.compute_pooled_diagonal()
            variances = xp.maximum(squares - (sums * means).sum(0), _JITTER[precision] * squares)
            if objective.unpenalized_columns is not None and not shape.is_dense:
                variances *= xp.where(l2_weight > 0, _SPARSE_DAMPING, 1.0)

        diagonal = fractions * variances + l2_weight
        diagonal[~(diagonal > 0)] = 1
        if shape.has_intercept:
            diagonal[:, -1:], means[:, -1] = totals, 0
        scale, self._factor = 1 / diagonal, None
        self._means, self._totals = to_precision(means, precision), to_precision(totals, precision)
        self._scale = to_precision(scale, precision)
        if gram_precision:
            gram /= shape.output_count
            factor_precision = precision if precision == "float32" else gram_precision
            self._factor = _factorize_correlations(gram, objective, factor_precision)
            self._factor_precision = factor_precision
            self._scale = to_precision(xp.sqrt(scale), precision)

        self._precision, self._inverse_l2_weight = precision, None
        self._removes_shift = shape.layout.is_redundant
        self._mean_term = None if shape.has_intercept else self._invert_mean_term()
        if objective.unpenalized_columns is not None:
            self._inverse_l2_weight = to_precision(1 / l2_weight, precision)
            self._inverse_l2_weight[objective.unpenalized_columns] = 0

    def __call__(self, gradient: DeviceArray) -> DeviceArray:
        step = self._solve_centered(self.center(gradient, self.get_intercept_gradient(gradient)))
        if self._shape.has_intercept:
            self.restore_mean_logits(step, step)
        if self._removes_shift:
            step -= step.mean(0)
        return step

    def _solve_centered(self, vector: DeviceArray) -> DeviceArray:
        """Multiply `vector`, which is overwritten, by the inverse for the centered columns."""
        vector *= self._scale
        if self._factor is None:
            return vector
        columns = to_precision(vector.T, self._factor_precision)
        return self._scale * cholesky_solve(self._factor, columns).T

    def restrict(self, is_free: DeviceArray) -> Self:
        """Return the preconditioner of the parameters in the mask `is_free`."""
        restricted = copy(self)
        restricted._scale, restricted._removes_shift = self._scale * is_free, False
        restricted._mean_term = self._mean_term and restricted._invert_mean_term()
        return restricted

    def _invert_mean_term(self) -> _MeanTerm:
        direction = self._solve_centered(copy_array(self._means))
        weights = 1 / (1 / self._totals + (direction * self._means).sum(1, keepdims=True))
        fractions = weights / weights.sum() * self._shape.layout.is_redundant
        return _MeanTerm(direction * weights, fractions)

    def get_intercept_gradient(self, gradient: DeviceArray) -> DeviceArray:
        """Return the derivatives with respect to the mean logits, shaped (outputs, 1)."""
        if self._mean_term is None:
            return gradient[:, -1:]
        slopes = (gradient * self._mean_term.direction).sum(1, keepdims=True)
        return slopes - self._mean_term.class_fractions * slopes.sum()

    def center(self, gradient: DeviceArray, intercept_gradient: DeviceArray) -> DeviceArray:
        """Return the gradient with respect to the coefficients of the centered columns."""
        centered = self._means * -intercept_gradient
        centered += gradient
        return centered

    def restore_mean_logits(self, parameters: DeviceArray, change: DeviceArray) -> None:
        """Adjust `parameters` in place, to cancel the effect of `change` on the mean logits."""
        shifts = get_namespace(change).linalg.vecdot(change, self._means)
        if self._mean_term is None:
            parameters[:, -1] -= shifts
        else:
            direction, class_fractions = self._mean_term
            parameters -= (shifts - shifts @ class_fractions)[:, None] * direction

    def bound_decrement(self, gradient: DeviceArray) -> float:
        """Return the decrement if only the L2 term had curvature, which is twice a duality gap.

        It omits any unpenalized columns other than the intercept: see `certify_decrement`.
        """
        if self._inverse_l2_weight is None:
            return math.inf
        gradient = to_precision(gradient, self._precision)
        intercept_gradient = self.get_intercept_gradient(gradient)
        return self.bound_centered(self.center(gradient, intercept_gradient), intercept_gradient)

    def bound_centered(self, centered: DeviceArray, intercept_gradient: DeviceArray) -> float:
        """Return the same bound from a result of `center`, or from its subgradient."""
        if self._inverse_l2_weight is None:
            return math.inf
        intercept_bound = dot(intercept_gradient, intercept_gradient / self._totals)
        bound = dot(centered, centered * self._inverse_l2_weight)
        return bound + INTERCEPT_SAFETY_FACTOR * intercept_bound


def _factorize_correlations(
    gram: DeviceArray, objective: Objective, precision: Precision
) -> DeviceArray:
    """Return the Cholesky factor of `gram` plus the L2 term, scaled to a unit diagonal."""
    xp = get_namespace(gram)
    get_diagonal(gram)[:] += objective.l2_weight
    if objective.shape.has_intercept:
        gram[-1] = gram[:, -1] = 0
    scale = 1 / xp.sqrt(get_diagonal(gram))
    scale[~xp.isfinite(scale)] = 0
    gram *= scale
    gram *= scale[:, None]
    correlations = to_precision(gram, precision)
    factorize = partial(cholesky, correlations)
    is_slow = len(gram) > _MAX_QUICK_FACTOR_SIZE and not is_tensor(gram)
    # Rounding error can make the matrix indefinite. The last jitter makes it diagonally dominant.
    for jitter in (_JITTER[precision], *_LARGER_JITTERS, len(gram)):
        get_diagonal(correlations)[:] = 1 + jitter
        factor, has_failed = run_interruptibly(factorize) if is_slow else factorize()
        if not has_failed:
            return factor
    raise FloatingPointError("The Gram matrix is not finite.")
