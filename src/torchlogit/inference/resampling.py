"""Draw bootstrap resamples as row weights, and refit a model to them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax
lazy import pandas as pd

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.common.linalg import solve_triangular
from torchlogit.fitting.unpenalized import minimize_objective
from torchlogit.fitting.unpenalized.objectives import FirthObjective, TiledLogLoss
from torchlogit.fitting.unpenalized.rank import is_well_conditioned
from torchlogit.inference.covariance import CovarianceOptions
from torchlogit.inference.estimate import Estimate
from torchlogit.inference.events import compute_event_logits
from torchlogit.inference.protocols import EventRows
from torchlogit.solvers.resampled_newton import SharedDesign, minimize_resampled

# Newton's method drives the curvature of a separating direction far below this fraction of the
# original fit's.
MIN_CURVATURE_RATIO = 1e-7

type Refit = Callable[[Array], tuple[Array, Array]]
"""Maps weights of shape (resamples, rows) to the event's logits, and a mask of the separated fits.

The logits of a resample whose columns are linearly dependent are NaN.
"""
type ClassFit = tuple[Array, bool] | None
"""One refit's class probabilities and whether it is separated, or None for dependent columns."""


class Resampler:
    """Draws the independent units of a fit with replacement: observations, rows or clusters."""

    def __init__(self, weights: Array, options: CovarianceOptions, rows: Array) -> None:
        """`weights` belong to the fit's `rows`, whose order decides how the units are numbered."""
        if len(options.clusterings) > 1:
            raise InputError("The bootstrap resamples one cluster variable. Fit with only one.")
        self._weights, self._is_survey = weights, options.has_sampling_weights
        self._units: Array | None = None
        self._has_frequencies = not options.is_design_based and bool((weights != 1).any())
        self._strata = [np.arange(len(weights))]
        self.description = "observations"
        if options.is_clustered:
            self._units, clusters = pd.factorize(options.clusterings[0].indices[rows])
            self._strata = [np.arange(len(clusters))]
            self.description = f"{len(clusters):,} clusters"
            if options.cluster_strata is not None:
                strata = pd.factorize(options.cluster_strata[clusters])[0]
                self._strata = np.split(
                    np.argsort(strata, stable=True), np.bincount(strata).cumsum()[:-1]
                )
                self.description = f"{len(clusters):,} sampling units within their strata"
        self._unit_count = sum(map(len, self._strata))

    def draw_weights(self, generator: np.random.Generator) -> Array:
        """Return the row weights of one resample."""
        weights = self._weights
        if self._has_frequencies:
            return generator.multinomial(round(total := weights.sum()), weights / total)
        counts = np.empty(self._unit_count)
        for units in self._strata:
            # A survey draws one unit less, which makes the variance unbiased (Rao and Wu, 1988).
            draw_count = max(len(units) - self._is_survey, 1)
            draws = generator.integers(len(units), size=draw_count)
            counts[units] = np.bincount(draws, minlength=len(units)) * (len(units) / draw_count)
        return weights * (counts if self._units is None else counts[self._units])


@dataclass(frozen=True)
class BatchedRefit:
    """The `Refit` of a binary maximum likelihood fit, which solves its resamples as one batch."""

    design: SharedDesign
    signs: Array
    margins: Array

    @classmethod
    def from_fit(cls, design: Array, mean_hessian: Array, logits: Array, signs: Array) -> Refit:
        """`mean_hessian` is the fit's Hessian divided by the sum of its weights."""
        columns = (
            solve_triangular(np.linalg.cholesky(mean_hessian), np.eye(len(mean_hessian))) @ design.T
        )
        columns *= signs
        return cls(SharedDesign(columns), signs, logits * signs)

    def __call__(self, weights: Array) -> tuple[Array, Array]:
        weights = weights / weights.sum(1, keepdims=True)
        changes, has_converged = minimize_resampled(self.design, weights, self.margins)
        logits = self.design.multiply(changes)
        logits += self.margins
        logits *= self.signs
        return logits, ~has_converged


def build_sequential_refit(fit_resample: Callable[[Array], ClassFit], rows: EventRows) -> Refit:
    """Return the `Refit` that calls `fit_resample` with each resample's weights of `rows`."""

    def refit(weights: Array) -> tuple[Array, Array]:
        logits, is_separated = np.full_like(weights, np.nan), np.zeros(len(weights), bool)
        for index, fit in enumerate(map(fit_resample, weights)):
            if fit is not None:
                probabilities, is_separated[index] = fit
                logits[index] = compute_event_logits(probabilities, rows.is_event)
        return logits, is_separated

    return refit


def build_refit(estimate: Estimate, rows: EventRows) -> Refit:
    """Return the `Refit` of a binary or multinomial `estimate`, with any Firth penalty."""
    problem = estimate.problem
    design, offsets = problem.design[rows.indices], problem.offsets[:, rows.indices]
    if problem.class_count == 2 and not problem.firth:
        # `rows.logits` come from probabilities, which saturate in an outlier row.
        logits = estimate.logits[rows.indices, 1] * (1 if rows.is_event[1] else -1)
        mean_hessian = estimate.hessian / rows.weights.sum()
        return BatchedRefit.from_fit(design, mean_hessian, logits, rows.signs)
    class_indices = problem.dataset.class_indices[rows.indices]

    def fit_resample(weights: Array) -> ClassFit:
        drawn = design[weights > 0]
        if not is_well_conditioned(drawn.T @ drawn):
            return None
        log_loss = TiledLogLoss(design, class_indices, weights, offsets)
        objective = FirthObjective(log_loss) if problem.firth else log_loss
        result = minimize_objective(objective, estimate.parameters)
        logits = estimate.reparameterization.compute_logits(result.parameters, design, offsets)
        if problem.firth:
            return (softmax(logits, 1), False) if result.converged else None
        curvature_ratios = np.linalg.eigvals(estimate.inverse_hessian @ result.hessian).real
        return softmax(logits, 1), bool(curvature_ratios.min() < MIN_CURVATURE_RATIO)

    return build_sequential_refit(fit_resample, rows)
