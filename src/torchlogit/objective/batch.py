"""The L2-penalized objectives of many small dense problems, stacked along a leading dimension."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torchlogit.common.arrays import (
    DeviceArray,
    get_diagonal,
    get_namespace,
    is_tensor,
    to_numpy,
    to_precision,
)
from torchlogit.common.linalg import add_scaled, cholesky, solve_triangular
from torchlogit.losses import Loss

type BatchHessianProduct = Callable[[DeviceArray], DeviceArray]

ROW_GRAM_JITTER = 1e-14
"""Adding this fraction of its trace to the diagonal keeps X @ X.T positive definite in float64."""

# A result is rejected if that jitter may have changed one of its logits by more than this.
_MAX_LOGIT_ERROR = 1e-9


def batch_dot(left: DeviceArray, right: DeviceArray) -> DeviceArray:
    """Return each problem's inner product, in the shape (problems, 1, 1) that broadcasts."""
    return (left * right).sum(axis=(1, 2), keepdims=True)


def add_product(
    target: DeviceArray, left: DeviceArray, right: DeviceArray, factor: float = 1.0
) -> DeviceArray:
    """Add factor * left * right to `target` in place, which is one operation on a device."""
    if is_tensor(target):
        return target.addcmul_(left, right, value=factor)
    target += factor * left * right
    return target


class BatchIterate(NamedTuple):
    """The objectives (problems, 1, 1) and their gradients at `parameters`.

    `cached_logits`, from `Loss.differentiate`, determines each row's curvature.
    """

    parameters: DeviceArray
    value: DeviceArray
    gradient: DeviceArray
    cached_logits: DeviceArray


@dataclass(frozen=True)
class BatchObjective:
    """sum(weights * loss) + sum(l2_weight * parameters**2) / 2, for each problem.

    Parameters have the shape (problems, outputs, columns), and the intercept is the last column.
    """

    loss: Loss
    design: DeviceArray
    """The design matrix: (problems, rows, columns), or (1, rows, columns) if it is shared."""
    labels: DeviceArray
    """(problems, rows)"""
    weights: DeviceArray
    """(problems, 1, rows)"""
    l2_weight: DeviceArray
    """(problems, 1, columns)"""

    def select_problems(self, indices: DeviceArray) -> Self:
        return replace(
            self,
            design=self.design[indices] if len(self.design) > 1 else self.design,
            labels=self.labels[indices],
            weights=self.weights[indices],
            l2_weight=self.l2_weight[indices],
        )

    def to_numpy(self) -> Self:
        """Return the objective on NumPy arrays, which share the memory of CPU tensors."""
        arrays = self.design, self.labels, self.weights, self.l2_weight
        return type(self)(self.loss, *map(to_numpy, arrays))

    def compute_logits(self, parameters: DeviceArray) -> DeviceArray:
        """Return an array of shape (problems, outputs, rows)."""
        return parameters @ self.design.mT

    def evaluate(self, parameters: DeviceArray) -> BatchIterate:
        logits = self.compute_logits(parameters)
        losses, residuals, cached_logits = self.loss.differentiate(logits, self.labels)
        gradient = self.l2_weight * parameters
        value = batch_dot(losses[:, None], self.weights)
        add_scaled(value, batch_dot(gradient, parameters), 0.5)
        residuals *= self.weights
        gradient += residuals @ self.design
        return BatchIterate(parameters, value, gradient, cached_logits)

    def create_hessian_product(self, cached_logits: DeviceArray) -> BatchHessianProduct:
        """Return a function that multiplies each problem's direction by its Hessian."""
        multiply_row_hessians = self.loss.create_hessian_product(cached_logits, self.labels)

        def multiply(direction: DeviceArray) -> DeviceArray:
            row_products = multiply_row_hessians(self.compute_logits(direction))
            row_products *= self.weights
            return add_product(row_products @ self.design, self.l2_weight, direction)

        return multiply

    def compute_pooled_hessian(self, cached_logits: DeviceArray) -> DeviceArray:
        """Return one matrix for each problem that approximates every output's Hessian block.

        It is the sum of the loss's diagonal blocks divided by max(outputs - 1, 1), plus the L2
        weights. For a binary loss, that is the Hessian itself.
        """
        free_output_count = max(self.loss.output_count - 1, 1)
        curvature = self.loss.compute_hessian_trace(cached_logits)[:, None] / free_output_count
        hessian = (self.design.mT * (curvature * self.weights)) @ self.design
        get_diagonal(hessian)[...] += self.l2_weight[:, 0]
        return hessian


class BatchedRidgeObjective:
    """A `BatchObjective` in well-conditioned variables, with conversions to the input's units.

    The columns are centered. If they outnumber the rows, the minimizer is a linear combination of
    the rows (the representer theorem), so the Cholesky factor of X @ X.T replaces X.
    """

    def __init__(
        self,
        loss: Loss,
        X: DeviceArray,
        labels: DeviceArray,
        weights: DeviceArray,
        alpha: DeviceArray,
    ) -> None:
        """`X` is (problems or 1, rows, features), `alpha` (problems,), others (problems, rows)."""
        xp, X = get_namespace(X), to_precision(X, "float64")
        weights, self._alpha = weights[:, None], alpha[:, None, None]
        row_weights = weights if len(X) > 1 else weights.sum(axis=0, keepdims=True)
        self._center = (row_weights / row_weights.sum(axis=2, keepdims=True)) @ X
        self._row_factor, features = None, X - self._center
        if X.shape[2] > X.shape[1]:
            self._centered, row_gram = features, features @ features.mT
            diagonal = get_diagonal(row_gram)
            jitter = ROW_GRAM_JITTER * diagonal.sum(axis=1, keepdims=True)
            diagonal += jitter
            self._row_factor, has_failed = cholesky(row_gram)
            # Without a penalty the minimizer is not unique, if it exists. NaN rejects the result.
            self._jitter = xp.where(((has_failed == 0) & (alpha > 0))[:, None], jitter, math.nan)
            features = self._row_factor
        design = xp.concat([features, xp.ones_like(features[..., :1])], axis=2)
        l2_weight = self._alpha * xp.ones_like(design[:1, :1])
        l2_weight[..., -1] = 0
        self.objective = BatchObjective(loss, design, labels, weights, l2_weight)

    def to_user_units(self, parameters: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        """Return the coefficients in the input's units, with the intercept last, and a mask.

        The mask is False for a problem whose logits the jitter may have changed too much.
        """
        xp, coef = get_namespace(parameters), parameters[..., :-1]
        is_exact = xp.ones(len(parameters), dtype=xp.bool, device=parameters.device)
        if self._row_factor is not None:
            dual_coef = self._compute_dual_coef(coef)
            logit_errors = xp.amax(abs(dual_coef), axis=1) * self._jitter
            is_exact = xp.amax(logit_errors, axis=1) <= _MAX_LOGIT_ERROR
            coef = dual_coef @ self._centered
        return self._undo_centering(coef, parameters[..., -1:]), is_exact

    def standardize_gradient(self, gradient: DeviceArray) -> DeviceArray:
        """Convert a gradient in the input's units to one in the objective's variables."""
        coef_gradient = self._center_gradient(gradient)
        if self._row_factor is not None:
            coef_gradient = solve_triangular(self._row_factor, self._centered @ coef_gradient.mT).mT
        return get_namespace(gradient).concat([coef_gradient, gradient[..., -1:]], axis=2)

    def convert_hessian_solution(
        self, solution: DeviceArray, standardized_gradient: DeviceArray, gradient: DeviceArray
    ) -> DeviceArray:
        """Return inverse(H) @ `gradient` in the input's units.

        `solution` is the same product for `standardized_gradient`, in the objective's variables.
        """
        coef = solution[..., :-1]
        if self._row_factor is not None:
            # Orthogonal to the rows, the Hessian is the penalty's alone: alpha times the identity.
            correction = coef - standardized_gradient[..., :-1] / self._alpha
            coef = self._compute_dual_coef(correction) @ self._centered
            coef += self._center_gradient(gradient) / self._alpha
        return self._undo_centering(coef, solution[..., -1:])

    def _compute_dual_coef(self, coef: DeviceArray) -> DeviceArray:
        """Return each row's weight in the linear combination that `coef` represents."""
        return solve_triangular(self._row_factor, coef.mT, transpose=True).mT

    def _center_gradient(self, gradient: DeviceArray) -> DeviceArray:
        return gradient[..., :-1] - gradient[..., -1:] * self._center

    def _undo_centering(self, coef: DeviceArray, intercept: DeviceArray) -> DeviceArray:
        intercept = intercept - (coef * self._center).sum(axis=2, keepdims=True)
        return get_namespace(coef).concat([coef, intercept], axis=2)
