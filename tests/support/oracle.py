"""Measure the error of a fit with an L2 penalty, by Newton's method in extended precision."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

EXTENDED = np.longdouble


class FitError(NamedTuple):
    """The distance of a fit from the optimum, whose `coef` and `intercept` come last."""

    objective: float
    excess: float
    """objective / minimum - 1"""
    standard_errors: float
    """A bound on every coefficient's distance from the optimum."""
    coef: np.ndarray
    intercept: np.ndarray


class Oracle:
    """The objective, implemented independently of the package."""

    def __init__(self, X, y, alpha=1.0, sample_weight=None, offset=None, fit_intercept=True):
        X = X.toarray() if scipy.sparse.issparse(X) else np.asarray(X)
        weights = np.ones(len(X)) if sample_weight is None else np.asarray(sample_weight, float)
        has_weight = weights > 0
        X, self.weights = X[has_weight].astype(EXTENDED), weights[has_weight].astype(EXTENDED)
        self.labels = np.unique(np.asarray(y)[has_weight], return_inverse=True)[1]
        self.classes, self.fit_intercept = self.labels.max() + 1, fit_intercept
        self.center = np.median(X, axis=0) * fit_intercept
        self.design = np.c_[X - self.center, np.ones((len(X), int(fit_intercept)))]
        self.offset = np.zeros((len(X), self.classes))
        if offset is not None:
            self.offset[:, -np.reshape(offset, (len(has_weight), -1)).shape[1] :] = np.reshape(
                offset, (len(has_weight), -1)
            )[has_weight]
        # The free parameters have orthonormal contrasts, so the penalty stays a plain sum.
        binary = np.array([[0.0], [1.0]])
        self.contrasts = binary if self.classes == 2 else scipy.linalg.helmert(self.classes).T
        self.l2_weight = np.r_[np.full(X.shape[1], alpha), np.zeros(int(fit_intercept))]

    def _compute_logits(self, parameters):
        return self.design @ (self.contrasts @ parameters).T + self.offset

    def _evaluate(self, parameters):
        logits = self._compute_logits(parameters)
        logits -= logits[np.arange(len(logits)), self.labels][:, None]
        losses = np.logaddexp.reduce(logits, axis=1)
        return self.weights @ losses + (self.l2_weight * parameters**2).sum() / 2

    def _compute_newton_step(self, parameters):
        """Return the step, and R of the QR factorization of the Hessian's square root."""
        logits = self._compute_logits(parameters)
        p = np.exp(logits - np.logaddexp.reduce(logits, axis=1)[:, None])
        differences = self.contrasts[None] - self.contrasts[self.labels][:, None]
        mean = np.einsum("ik,ikc->ic", p, differences)
        gradient = (mean.T * self.weights) @ self.design + self.l2_weight * parameters
        roots = np.sqrt(p * self.weights[:, None])[..., None] * (differences - mean[:, None])
        stacked = np.einsum("ikc,ij->ikcj", roots, self.design).reshape(-1, parameters.size)
        penalty = np.diag(np.sqrt(np.tile(self.l2_weight, len(parameters))))
        stacked = np.r_[stacked, penalty]
        scale = np.sqrt((stacked**2).sum(axis=0))
        scale[scale == 0] = 1
        factor = np.linalg.qr((stacked / scale).astype(float), mode="r")
        inverse = np.linalg.pinv(factor, rtol=1e-12)
        step = -(inverse @ (inverse.T @ (gradient.ravel() / scale))) / scale
        return step.reshape(parameters.shape), factor * scale

    def measure_error(self, model):
        """Continue from the fitted `model` to the optimum, and compare the two."""
        coef = np.asarray(model.coef_, EXTENDED)
        start = np.c_[coef, model.intercept_ + coef @ self.center] if self.fit_intercept else coef
        start = start if self.classes == 2 else self.contrasts.T @ start
        parameters, value = start, self._evaluate(start)
        for _ in range(60):
            step, factor = self._compute_newton_step(parameters)
            length = 1.0
            while length > 1e-25 and not self._evaluate(parameters + length * step) <= value * (
                1 + 1e-17
            ):
                length /= 2
            parameters = parameters + length * step
            value = self._evaluate(parameters)
            logits = self._compute_logits(parameters)
            is_unsaturated = logits > logits.max(axis=1, keepdims=True) - 200
            is_unsaturated &= is_unsaturated.sum(axis=1, keepdims=True) > 1
            logit_changes = np.abs(self.design @ (self.contrasts @ step).T)[is_unsaturated]
            if logit_changes.max(initial=0) < 1e-5 or length < 1e-25:
                break
        optimum = parameters if self.classes == 2 else self.contrasts @ parameters
        coef = optimum[:, : len(self.center)]
        intercept = optimum[:, -1] - coef @ self.center if self.fit_intercept else 0 * optimum[:, 0]
        return FitError(
            float(self._evaluate(start)),
            float(self._evaluate(start) / value - 1),
            float(np.linalg.norm(factor @ (start - parameters).ravel())),
            coef.astype(float),
            intercept.astype(float),
        )


def assert_exact(model, X, y, **fit):
    """Assert the accuracy guarantee, and return the `FitError` for stricter checks."""
    alpha = model.alpha if model.C is None else 1 / model.C
    error = Oracle(X, y, alpha, fit_intercept=model.fit_intercept, **fit).measure_error(model)
    assert model.solution_.converged
    assert error.excess <= 1e-6
    assert error.standard_errors <= 0.01
    return error
