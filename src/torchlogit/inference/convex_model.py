"""The maximization and the result that ordinal and conditional models share.

Each is an `UnpenalizedProblem` with one logit and its own convex objective. Its coefficients are
any thresholds, followed by those of the columns of X.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit

from torchlogit.backends import fit_context
from torchlogit.common.arrays import Array
from torchlogit.common.progress import ProgressCallback
from torchlogit.data import format_columns, read_offset
from torchlogit.fitting import Diagnostic
from torchlogit.fitting.unpenalized import (
    Separation,
    UnpenalizedProblem,
    compute_pseudoinverse,
    minimize_objective,
)
from torchlogit.fitting.unpenalized.objectives import BatchedObjective, ObjectiveEvaluation
from torchlogit.fitting.unpenalized.separation import find_separation
from torchlogit.inference.estimate import Estimate
from torchlogit.inference.estimate_result import EstimateInference
from torchlogit.inference.profile_likelihood import compute_drop_statistic, compute_profile_limits
from torchlogit.losses import MAX_LOGIT_GAP
from torchlogit.solvers import DenseResult

SEPARATION_REMEDY = "Remove the term, or merge its levels."
# The Hessian is recomputed after a last step with a larger squared decrement for each row. Such a
# step changes a typical logit, and so the standard errors, by more than 1e-9.
_MAX_FINAL_DECREMENT_PER_ROW = 1e-18
_OUTLIER_CURVATURE = 1e6  # Per unit of weight. A standardized column has less than 1.
_SATURATING_STEP_LENGTH = 5 * MAX_LOGIT_GAP
_MIN_RELATIVE_GAIN = 1e-12  # A smaller decrease of the objective is rounding error.
_MAX_FINAL_STEP = 1e-3  # In standardized variables, a longer Newton step shows no convergence.


class _ReportingObjective:
    """Reports each evaluation of an objective as progress."""

    def __init__(self, objective: BatchedObjective, report_progress: ProgressCallback) -> None:
        self._objective, self._report_progress = objective, report_progress
        self.weight_scale, self.is_hessian_exact = objective.weight_scale, True

    def evaluate(self, parameters: Array) -> ObjectiveEvaluation:
        evaluation = self._objective.evaluate(parameters)
        self._report_progress(f"Log likelihood {-evaluation.values[0]:,.2f}")
        return evaluation


class ConvexEstimate(Estimate):
    """The `Estimate` of an ordinal or conditional problem."""

    has_bounded_domain = True

    def _compute_information(self) -> Array:
        return self.hessian


def _minimize_past_outliers(
    objective: BatchedObjective, start: Array, total_weight: float
) -> DenseResult:
    """Run Newton's method, and continue it wherever an outlier row supplies most of the curvature.

    Such a row keeps the decrement small until its probability saturates, although the minimum may
    be much lower. Each Newton step raises its margin by at least 1, so a long one saturates it.
    """
    result = minimize_objective(objective, start)
    while result.hessian.diagonal().max() > _OUTLIER_CURVATURE * total_weight:
        _, [gradient], [hessian] = objective.evaluate(result.parameters[None])
        step = -_SATURATING_STEP_LENGTH * compute_pseudoinverse(hessian) @ gradient
        candidate = minimize_objective(objective, result.parameters + step)
        if not candidate.value < result.value * (1 - _MIN_RELATIVE_GAIN):
            break
        result = candidate
    return result


def maximize_likelihood(
    problem: UnpenalizedProblem, start: Array, report_progress: ProgressCallback
) -> tuple[Estimate, list[Diagnostic]]:
    """Run Newton's method from `start`, and diagnose any separation or failure to converge."""
    objective = problem.objective
    reporting = _ReportingObjective(objective, report_progress)
    result = _minimize_past_outliers(reporting, start, problem.weights.sum())
    parameters, value, hessian = result.parameters, result.value, result.hessian
    is_flat = problem.has_flat_direction(hessian)
    if is_flat and (separation := problem.find_separation(parameters)):
        estimate = ConvexEstimate.refine(problem, parameters, separation)
        return estimate, [_diagnose_separation(problem, separation)]
    diagnostics = []
    max_decrement = _MAX_FINAL_DECREMENT_PER_ROW * problem.weights.sum()
    if is_flat or not (result.converged and result.decrement <= max_decrement):
        [value], [gradient], [hessian] = objective.evaluate(parameters[None])
        step = compute_pseudoinverse(hessian) @ gradient
        if not (result.converged and np.abs(step).max() <= _MAX_FINAL_STEP):
            diagnostics.append(_diagnose_convergence(problem, step))
    return ConvexEstimate(problem, parameters, float(value), hessian), diagnostics


def _name_columns(problem: UnpenalizedProblem, is_selected: Array) -> str:
    """Name the columns of X that a mask of the coefficients selects."""
    dataset = problem.dataset
    columns = np.flatnonzero(is_selected[-dataset.matrix.feature_count :])
    return format_columns(columns, dataset.feature_names) if len(columns) else "the thresholds"


def _diagnose_separation(problem: UnpenalizedProblem, separation: Separation) -> Diagnostic:
    return Diagnostic(
        "separation",
        "No finite estimate exists: there is "
        f"{'complete' if separation.is_complete else 'quasi-complete'} separation by "
        f"{_name_columns(problem, separation.direction != 0)}, whose coefficients grow without "
        f"limit. {SEPARATION_REMEDY}",
    )


def _diagnose_convergence(problem: UnpenalizedProblem, step: Array) -> Diagnostic:
    coefficient_map = problem.reparameterization.coefficient_map
    changes = np.abs(coefficient_map @ step) / np.linalg.norm(coefficient_map, axis=1)
    changes = np.nan_to_num(changes)
    return Diagnostic(
        "convergence",
        f"The fit stopped with {_name_columns(problem, changes >= changes.max() / 2)} still "
        "changing, so the estimates may be inaccurate. Look for outliers in X and the offset.",
    )


def find_margin_separation(
    gradients: Array, margins: Array, coefficient_map: Array, scales: Array
) -> Separation | None:
    """Call `find_separation` for a likelihood that increases in each of the linear `margins`."""
    logits = np.column_stack([np.zeros(len(margins)), margins])
    return find_separation(gradients, np.ones(len(margins), int), logits, coefficient_map, scales)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ConvexInference(EstimateInference):
    """The `Inference` of a `ConvexEstimate`."""

    @abstractmethod
    def _compute_sandwich(self) -> Array:
        """Return the robust or design-based covariance of the parameters."""

    @property
    def terms(self) -> list[str]:
        return list(self._design.column_names)

    @property
    def _term_rows(self) -> slice:
        """The positions of `terms` among the coefficients of the estimate."""
        return slice(len(self._estimate.coef) - len(self.terms), None)

    @property
    def coef(self) -> Array:
        return self._estimate.coef[self._term_rows]

    @property
    def aliased(self) -> list[str]:
        return self._select_terms(~self._coefficient_map.any(1))

    @property
    def separated(self) -> list[str]:
        return self._select_terms(self._estimate.is_separated[self._term_rows])

    @property
    def loglik(self) -> float:
        return self._estimate.log_likelihood

    @cached_property
    @fit_context()
    def loglik_null(self) -> float:
        return self._estimate.problem.compute_null_log_likelihood()

    @property
    def _coefficient_map(self) -> Array:
        return self._estimate.reparameterization.coefficient_map[self._term_rows]

    @cached_property
    @fit_context()
    def _covariance(self) -> Array:
        if self._covariance_options.is_sandwich:
            return self._compute_sandwich()
        return self._estimate.inverse_information

    @fit_context()
    def _compute_lr_statistic(self, columns: list[int]) -> tuple[int, float]:
        return compute_drop_statistic(self._estimate, columns)

    def _compute_profile_limits(self, deviance: float) -> Array:
        limits = np.full((len(self.terms), 2), np.nan)
        if (is_finite := np.isfinite(self.coef)).any():
            contrasts = self._coefficient_map[is_finite]
            limits[is_finite] = compute_profile_limits(self._estimate, contrasts, deviance)
        return limits

    def _encode_rows(self, data: Any, offset: Any) -> tuple[Any, Array]:
        """Return the dense or sparse X of new rows, and their offsets."""
        X, offset = self._design.encode_rows(data, offset)
        offsets = read_offset(offset, X.shape[0], logit_count=1)
        return X, np.zeros(X.shape[0]) if offsets is None else offsets[0]


def tabulate_intervals(log_probabilities: Array, log_errors: Array, critical_value: float) -> Array:
    """Return `INTERVAL_COLUMNS` for probabilities, given their logarithms and those' errors."""
    complements = -np.expm1(log_probabilities)
    link = log_probabilities - np.log(complements)
    probabilities, link_errors = np.exp(log_probabilities), log_errors / complements
    low, high = (expit(link + x * link_errors) for x in (-critical_value, critical_value))
    return np.column_stack(
        [probabilities, probabilities * log_errors, low, high, link, link_errors]
    )
