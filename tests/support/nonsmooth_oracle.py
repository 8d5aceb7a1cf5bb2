"""Measure the error of a fit with an L1 penalty or bounds, in extended precision."""

import numpy as np
import scipy.sparse
from oracle import EXTENDED, FitError


class NonsmoothOracle:
    """The objective, implemented independently of the package.

    Parameters have a row for each output, with the intercept of the centered columns last.
    """

    def __init__(
        self,
        X,
        y,
        alpha=1.0,
        l1_ratio=0.0,
        penalty_factor=None,
        bounds=None,
        fit_intercept=True,
        sample_weight=None,
        offset=None,
    ):
        X = X.toarray() if scipy.sparse.issparse(X) else np.asarray(X)
        weights = np.ones(len(X)) if sample_weight is None else np.asarray(sample_weight, float)
        has_weight, ones = weights > 0, np.ones(X.shape[1])
        self.weights = weights[has_weight].astype(EXTENDED)
        self.labels = np.unique(np.asarray(y)[has_weight], return_inverse=True)[1]
        self.center = np.median(X[has_weight].astype(EXTENDED), axis=0) * fit_intercept
        self.design = np.c_[X[has_weight] - self.center, np.ones(has_weight.sum())]
        self.offset = 0 if offset is None else np.reshape(offset, (len(has_weight), -1))[has_weight]
        penalty_weight = np.r_[alpha * ones * (1 if penalty_factor is None else penalty_factor), 0]
        self.l1_weight, self.l2_weight = penalty_weight * l1_ratio, penalty_weight * (1 - l1_ratio)
        (lower, upper), intercept_bound = (
            bounds or (-np.inf, np.inf),
            np.inf if fit_intercept else 0,
        )
        self.lower = np.r_[lower * ones, -intercept_bound]
        self.upper = np.r_[upper * ones, intercept_bound]

    def to_parameters(self, coef, intercept):
        coef = np.asarray(coef, EXTENDED)
        return np.c_[coef, intercept + coef @ self.center]

    def _compute_log_probabilities(self, parameters):
        logits = self.design @ parameters.T + self.offset
        logits = np.c_[0 * logits, logits] if len(parameters) == 1 else logits
        logits -= logits.max(axis=1, keepdims=True)
        return logits - np.logaddexp.reduce(logits, axis=1)[:, None]

    def evaluate(self, parameters):
        losses = -self._compute_log_probabilities(parameters)[
            np.arange(len(self.labels)), self.labels
        ]
        return (
            self.weights @ losses
            + (self.l1_weight * abs(parameters) + self.l2_weight * parameters**2 / 2).sum()
        )

    def compute_subgradient(self, parameters):
        """Return the subgradient of least norm, which is zero only at the optimum."""
        logs = self._compute_log_probabilities(parameters)
        is_label = np.arange(logs.shape[1]) == self.labels[:, None]
        residuals = np.where(is_label, np.expm1(logs), np.exp(logs))[:, -len(parameters) :]
        gradient = (residuals.T * self.weights) @ self.design + self.l2_weight * parameters
        up = np.where(
            parameters < self.upper, gradient + np.where(parameters < 0, -1, 1) * self.l1_weight, 1
        )
        down = np.where(
            parameters > self.lower, gradient + np.where(parameters > 0, 1, -1) * self.l1_weight, -1
        )
        return np.minimum(up, 0) + np.maximum(down, 0)

    def compute_kkt_violation(self, coef, intercept):
        """Return the largest subgradient, relative to the largest gradient of its column."""
        parameters = self.to_parameters(coef, intercept)
        assert (self.lower <= parameters)[:, :-1].all()
        assert (parameters <= self.upper)[:, :-1].all()
        max_gradient = self.weights @ abs(self.design)
        return float(
            (
                abs(self.compute_subgradient(parameters)) / np.where(max_gradient, max_gradient, 1)
            ).max()
        )

    def _compute_hessian_root(self, parameters):
        p = np.exp(self._compute_log_probabilities(parameters))
        differences = (np.eye(p.shape[1]) - p[:, None])[..., -len(parameters) :]
        roots = np.sqrt(p * self.weights[:, None])[..., None] * differences
        stacked = np.einsum("ikc,ij->ikcj", roots, self.design).reshape(-1, parameters.size)
        return np.r_[stacked, np.diag(np.sqrt(np.tile(self.l2_weight, len(parameters))))]

    def _take_newton_step(self, parameters):
        """Return the parameters after one projected Newton step within the current orthant."""
        subgradient = self.compute_subgradient(parameters)
        root = self._compute_hessian_root(parameters)
        orthant = np.sign(np.where(parameters != 0, parameters, -subgradient)) * (
            self.l1_weight > 0
        )
        lower = np.where((orthant >= 0) & (self.l1_weight > 0), self.lower.clip(0), self.lower)
        upper = np.where(
            (orthant <= 0) & (self.l1_weight > 0), self.upper.clip(None, 0), self.upper
        )
        is_free = ((subgradient != 0) | ((lower < parameters) & (parameters < upper))).ravel()
        scale = np.hypot.reduce(root)
        is_free &= scale > 0
        while True:
            step = np.zeros(parameters.size, EXTENDED)
            scaled = (root[:, is_free] / scale[is_free]).astype(float)
            factor = np.linalg.qr(np.r_[scaled, 1e-10 * np.eye(is_free.sum())], mode="r")
            inverse = np.linalg.inv(factor)
            step[is_free] = (
                -(inverse @ (inverse.T @ (subgradient.ravel()[is_free] / scale[is_free])))
                / scale[is_free]
            )
            step = step.reshape(parameters.shape)
            if not (
                is_blocked := np.where(step < 0, parameters <= lower, parameters >= upper).ravel()
                & is_free
            ).any():
                break
            is_free &= ~is_blocked
        max_feasible_step = (np.where(step < 0, lower, upper) - parameters)[step != 0] / step[
            step != 0
        ]
        lengths = [
            *4.0 ** -np.arange(12),
            min(max_feasible_step.min(initial=1) * (1 + 1e-15), 1),
            1e-12,
            4,
        ]
        return min(
            [parameters, *((parameters + t * step).clip(lower, upper) for t in lengths)],
            key=self.evaluate,
        )

    def measure_error(self, coef, intercept):
        """Continue from a fit to the optimum, and compare the two."""
        start = parameters = self.to_parameters(coef, intercept)
        for _ in range(80):
            if (improved := self._take_newton_step(parameters)) is parameters:
                break
            parameters = improved
        distance = np.hypot.reduce(
            self._compute_hessian_root(parameters) @ (start - parameters).ravel()
        )
        optimum = parameters[:, :-1]
        return FitError(
            float(self.evaluate(start)),
            float(self.evaluate(start) / self.evaluate(parameters) - 1),
            float(distance),
            optimum.astype(float),
            (parameters[:, -1] - optimum @ self.center).astype(float),
        )
