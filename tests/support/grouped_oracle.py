"""Simulated grouped data, and dense or brute-force versions of the models with level effects."""

import numpy as np
import pandas as pd
from scipy.special import expit, log_expit, logsumexp

TRUE_COEF = np.array([0.8, -0.5])


def simulate_groups(seed, row_count=600, level_counts=(40, 8), sds=(1.0, 0.6), slope_sd=0.0):
    """Return columns x, z and y, with crossed factors a, b and c for the `level_counts`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.normal(size=row_count), "z": rng.normal(size=row_count)})
    logits = frame.to_numpy() @ TRUE_COEF
    for name, count, sd in zip("abc", level_counts, sds, strict=False):
        frame[name] = codes = rng.permutation(row_count) % count
        logits += rng.normal(0, sd, count)[codes]
    logits += frame["x"] * rng.normal(0, slope_sd, level_counts[0])[frame["a"]]
    return frame.assign(y=(rng.random(row_count) < expit(logits)).astype(int))


def build_indicators(labels):
    return pd.get_dummies(np.asarray(labels)).to_numpy(float)


def fit_dense(design, y, weights=1.0, offset=0.0, ridge=0.0):
    """Return the parameters and the Hessian of a logistic fit, by Newton's method with halving."""
    signs, parameters = 2.0 * np.asarray(y) - 1, np.zeros(design.shape[1])

    def compute_loss(values):
        losses = -weights * log_expit(signs * (design @ values + offset))
        return losses.sum() + ridge * values @ values / 2

    for _ in range(100):
        probabilities = expit(design @ parameters + offset)
        gradient = (weights * (probabilities - np.asarray(y))) @ design + ridge * parameters
        hessian = (design.T * (weights * probabilities * (1 - probabilities))) @ design
        hessian += ridge * np.eye(len(hessian))
        step = np.linalg.pinv(hessian, 1e-12, hermitian=True) @ gradient
        if np.abs(step).max() < 1e-12:
            break
        while compute_loss(parameters - step) > compute_loss(parameters) + 1e-9:
            step /= 2
        parameters = parameters - step
    return parameters, hessian


def compute_laplace_loglik(y, logits, terms):
    """Return Laplace's approximation. A term is (labels, slopes, a root of its covariance)."""
    blocks = [
        (build_indicators(labels)[:, :, None] * (slopes @ root)[:, None]).reshape(len(y), -1)
        for labels, slopes, root in terms
    ]
    design = np.hstack(blocks)
    modes, hessian = fit_dense(design, y, offset=logits, ridge=1.0)
    loglik = log_expit((2.0 * np.asarray(y) - 1) * (logits + design @ modes)).sum()
    return loglik - modes @ modes / 2 - np.linalg.slogdet(hessian)[1] / 2


def compute_exact_loglik(y, logits, labels, loadings):
    """Integrate each level's scalar effect, which `loadings` multiply, over a fine grid."""
    grid, step = np.linspace(-10, 10, 2001, retstep=True)
    margins = (2.0 * np.asarray(y) - 1)[:, None] * (logits[:, None] + np.outer(loadings, grid))
    integrands = build_indicators(labels).T @ log_expit(margins) - grid**2 / 2
    return (logsumexp(integrands, 1) + np.log(step / np.sqrt(2 * np.pi))).sum()


def differentiate_twice(function, point, step=1e-3):
    """Return the gradient and the Hessian of `function` by central differences."""
    steps = step * np.eye(len(point))
    gradient = np.array([function(point + x / 10) - function(point - x / 10) for x in steps])
    hessian = np.zeros((len(point),) * 2)
    for i, j in zip(*np.tril_indices(len(point)), strict=True):
        total, difference = steps[i] + steps[j], steps[i] - steps[j]
        hessian[i, j] = hessian[j, i] = sum(
            function(point + sign * total) - function(point + sign * difference) for sign in (1, -1)
        )
    return gradient / (step / 5), hessian / (4 * step**2)
