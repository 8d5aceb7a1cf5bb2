"""Maximize a `MarginalLikelihood`, whose gradient is exact and whose Hessian is not available.

Quasi-Newton steps find a stationary point. A Hessian from differences of the gradient then confirms
that it is a minimum of the negative log likelihood, or starts another round.
"""

from typing import NamedTuple

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.common.progress import ProgressCallback
from torchlogit.fitting.unpenalized import compute_pseudoinverse
from torchlogit.inference.grouped.marginal import MarginalLikelihood
from torchlogit.inference.grouped.random_terms import RootLayout
from torchlogit.solvers import apply_bfgs_update, minimize_dense

FIRST_NODE_COUNT, MAX_NODE_COUNT = 8, 4096
"""Automatic quadrature doubles the number of nodes between these."""
MAX_ROOT = 50.0
"""A standard deviation beyond this, in log odds, is diverging."""
MIN_CURVATURE = 1e-4
"""A direction with less curvature, a standard error above 100 in log odds, is not identified."""

# Parameters are standardized, so that this is about the change of a typical logit.
_MAX_STEP, _DIFFERENCE_STEP = 1.0, 1e-6
# Binomial counts in the millions add rounding error to the gradient. Beyond this value of the
# objective, the difference step grows with its square root, up to a factor.
_LARGE_VALUE, _MAX_STEP_FACTOR = 1e6, 30
_MIN_RELATIVE_DECREMENT = 1e-18  # Newton's method stops at a tenth of this fraction of the value.
_MAX_ROUNDS, _MAX_ROUND_ITERATIONS = 20, 60
_MIN_DIVERGING_NODES = 256  # Fewer nodes can make a large variance look infinite.
_MAX_DECREMENT = 1e-10  # An error of 1e-5 standard errors, which the last step then squares.
# Twice as many nodes may change the log likelihood, and the estimate in standard errors, this much.
_QUADRATURE_TOLERANCE = 1e-6
_ESCAPE_LENGTHS = 0.5 ** np.arange(20)


class Optimum(NamedTuple):
    """The result of `MarginalOptimizer.minimize`."""

    parameters: Array
    hessian: Array
    converged: bool
    is_quadrature_converged: bool


def _make_definite(hessian: Array, gradient: Array) -> Array:
    """Raise the eigenvalues, so that the step descends and is at most `_MAX_STEP` along each."""
    values, vectors = np.linalg.eigh(hessian)
    values = np.maximum(np.abs(values), np.abs(gradient @ vectors) / _MAX_STEP)
    return (vectors * values.clip(min=MIN_CURVATURE)) @ vectors.T


class MarginalOptimizer:
    """Minimizes `likelihood`. With `is_adaptive`, it also raises its number of nodes."""

    def __init__(
        self,
        likelihood: MarginalLikelihood,
        layout: RootLayout,
        is_adaptive: bool,
        report_progress: ProgressCallback | None,
    ) -> None:
        self._likelihood, self._layout, self._is_adaptive = likelihood, layout, is_adaptive
        self._report_progress = report_progress

    def _evaluate(self, parameters: Array) -> tuple[float, Array]:
        if self._report_progress:
            self._report_progress("Fitting the mixed model")
        return self._likelihood.evaluate(parameters)

    def _compute_hessian(self, parameters: Array, value: float) -> Array:
        """Return the Hessian, by central differences of the gradient."""
        length = _DIFFERENCE_STEP * np.clip(np.sqrt(value / _LARGE_VALUE), 1, _MAX_STEP_FACTOR)
        differences = np.nan_to_num(
            [
                self._evaluate(parameters + step)[1] - self._evaluate(parameters - step)[1]
                for step in length * np.eye(len(parameters))
            ]
        )
        return (differences + differences.T) / (4 * length)

    def _extend_hessian(self, parameters: Array, information: Array) -> Array:
        """Extend the coefficients' `information` to all parameters, by forward differences."""
        gradient, hessian = self._evaluate(parameters)[1], np.zeros((len(parameters),) * 2)
        hessian[: len(information), : len(information)] = information
        for index, step in enumerate(_DIFFERENCE_STEP * np.eye(len(parameters))):
            if index >= len(information):
                change = self._evaluate(parameters + step)[1] - gradient
                hessian[index] = hessian[:, index] = change / _DIFFERENCE_STEP
        return np.nan_to_num(hessian)

    def _descend(self, start: Array, hessian: Array) -> tuple[Array, Array]:
        """Return the point and the Hessian approximation that BFGS reaches."""
        previous: tuple[Array, Array] | None = None

        def evaluate(parameters: Array) -> tuple[float, Array, Array]:
            nonlocal hessian, previous
            value, gradient = self._evaluate(parameters)
            if not np.isfinite(value):
                return np.inf, gradient, hessian
            if previous is None:
                hessian = _make_definite(hessian, np.zeros_like(gradient))
            else:
                hessian = apply_bfgs_update(
                    hessian, parameters - previous[0], gradient - previous[1]
                )
            previous = parameters, gradient
            return value, gradient, _make_definite(hessian, gradient)

        result = minimize_dense(
            evaluate, start, compute_pseudoinverse, weight_scale=1.0, max_iter=_MAX_ROUND_ITERATIONS
        )
        coef, roots = np.split(result.parameters, [len(start) - self._layout.parameter_count])
        return np.r_[coef, self._layout.to_semidefinite(roots)], hessian

    def _has_enough_nodes(
        self, parameters: Array, value: float, gradient: Array, hessian: Array
    ) -> bool:
        """Return whether twice as many nodes would give the same log likelihood and estimate."""
        self._likelihood.node_count *= 2
        finer_value, finer_gradient = self._evaluate(parameters)
        self._likelihood.node_count //= 2
        change = finer_gradient - gradient
        error = np.sqrt(abs(change @ compute_pseudoinverse(hessian) @ change))
        return bool(max(abs(finer_value - value), error) <= _QUADRATURE_TOLERANCE)

    def _escape_saddle(self, parameters: Array, value: float, direction: Array) -> Array | None:
        """Return a lower point along a `direction` of negative curvature, if there is one."""
        trials = (parameters + length * direction for length in _ESCAPE_LENGTHS)
        max_value = value - _MAX_DECREMENT
        return next((trial for trial in trials if self._evaluate(trial)[0] < max_value), None)

    def minimize(self, start: Array, information: Array) -> Optimum:
        """Return the minimum from `start`, where the coefficients have about this `information`."""
        parameters, likelihood, has_enough_nodes = start, self._likelihood, True
        hessian = self._extend_hessian(start, information)
        for _ in range(_MAX_ROUNDS):
            parameters, hessian = self._descend(parameters, hessian)
            value, gradient = self._evaluate(parameters)
            is_diverging = np.abs(parameters[-self._layout.parameter_count :]).max() > MAX_ROOT
            if self._is_adaptive and not (
                is_diverging and likelihood.node_count >= _MIN_DIVERGING_NODES
            ):
                has_enough_nodes = self._has_enough_nodes(parameters, value, gradient, hessian)
                if not has_enough_nodes and likelihood.node_count < MAX_NODE_COUNT:
                    likelihood.node_count *= 2
                    continue
            hessian = self._compute_hessian(parameters, value)
            if is_diverging:
                break
            values, vectors = np.linalg.eigh(hessian)
            if values[0] < -MIN_CURVATURE:
                direction = vectors[:, 0] * (-1 if gradient @ vectors[:, 0] > 0 else 1)
                if (lower := self._escape_saddle(parameters, value, direction)) is not None:
                    parameters = lower
                    continue
            step = compute_pseudoinverse(_make_definite(hessian, gradient)) @ -gradient
            if -step @ gradient <= max(_MAX_DECREMENT, _MIN_RELATIVE_DECREMENT * value):
                return Optimum(parameters + step, hessian, True, has_enough_nodes)
        return Optimum(parameters, hessian, False, has_enough_nodes)
