"""Fit with alpha=0, where the estimate may not be unique or finite, or by Firth's method."""

from dataclasses import replace

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.data import Dataset
from torchlogit.fitting.diagnostics import Diagnostic, diagnose_convergence
from torchlogit.fitting.problem import (
    Coefficients,
    FitOptions,
    FitResult,
    Observer,
    solve_problem,
    to_coefficients,
)
from torchlogit.fitting.unpenalized.objectives import minimize_objective
from torchlogit.fitting.unpenalized.problem import MAX_PARAMETERS, UnpenalizedProblem
from torchlogit.fitting.unpenalized.separation import Separation
from torchlogit.solvers import Solution, SolverResult, Status


def can_check_estimability(dataset: Dataset, fit_intercept: bool) -> bool:
    """Return whether every class has weight and the model is within `MAX_PARAMETERS`."""
    totals, term_count = dataset.class_totals, dataset.matrix.feature_count + fit_intercept
    return bool(totals.all()) and term_count * (len(totals) - 1) <= MAX_PARAMETERS


def fit_unpenalized(
    dataset: Dataset,
    options: FitOptions,
    *,
    start: Coefficients | None = None,
    firth: bool = False,
    observer: Observer | None = None,
) -> FitResult:
    """Return the maximum likelihood or Firth fit. An aliased column gets the coefficient 0."""
    problem = UnpenalizedProblem(dataset, bool(options.fit_intercept), firth=firth)
    return solve_unpenalized(problem, options, start, observer)[0]


def solve_unpenalized(
    problem: UnpenalizedProblem,
    options: FitOptions,
    start: Coefficients | None = None,
    observer: Observer | None = None,
) -> tuple[FitResult, Separation | None]:
    """Return the fit of `problem`, and any separation that a linear program has confirmed."""
    if problem.firth:
        return _fit_firth(problem, options.max_iter), None
    dataset, solver_problem = problem.dataset, problem.solver_problem
    result = _solve_without_aliased_columns(problem, options, start, observer)
    parameters = result.parameters
    if result.solution.converged and result.next_step is not None:
        # The step is already computed, and saves inference one Hessian evaluation.
        parameters = parameters + result.next_step
    coefficients = to_coefficients(dataset, solver_problem, parameters)

    separation = None
    is_suspect = result.solution.status in (Status.SEPARATED, Status.STALLED)
    if is_suspect and problem.can_check_separation:
        separation = problem.find_separation(problem.reparameterization.to_parameters(coefficients))
        status = Status.SEPARATED if separation else Status.STALLED
        result = replace(result, solution=replace(result.solution, status=status))
    [solution], failures = diagnose_convergence([result], solver_problem, dataset.feature_names)
    diagnostics = problem.diagnose_estimability(separation) + (() if separation else failures)
    return FitResult(coefficients, solution, diagnostics), separation


def _solve_without_aliased_columns(
    problem: UnpenalizedProblem,
    options: FitOptions,
    start: Coefficients | None,
    observer: Observer | None,
) -> SolverResult:
    dataset, columns = problem.dataset, None
    aliased = problem.reparameterization.aliased - problem.has_intercept
    # If every column is aliased, all are constant, and the solver leaves them at 0.
    if 0 < len(aliased) < dataset.matrix.feature_count:
        start, columns = None, dataset.to_device(np.setdiff1d(range(problem.term_count), aliased))
    return solve_problem(
        dataset, problem.solver_problem, options, start, columns=columns, observer=observer
    )


def _fit_firth(problem: UnpenalizedProblem, max_iter: int) -> FitResult:
    try:
        result = minimize_objective(
            problem.objective, _compute_firth_start(problem), None, max_iter
        )
    except FloatingPointError:
        raise InputError(
            "The offset makes nearly every row certain, which leaves Firth's method no "
            "information to start from. Check that the offset is in log odds."
        ) from None
    status, diagnostics = Status.CONVERGED, problem.diagnose_estimability(None)
    if not result.converged:
        iteration_count = len(result.history) - 1
        status = Status.MAX_ITER if iteration_count >= max_iter else Status.STALLED
        message = (
            f"Firth's method did not converge in {iteration_count} iterations. Raise max_iter, or "
            "look for outliers in X and the offset."
        )
        diagnostics += (Diagnostic("convergence", message),)
    shift = problem.objective_shift
    history = tuple(value + shift for value in result.history)
    optimality = result.decrement / 2 / max(abs(history[-1]), 1)
    solution = Solution(status, history[-1], optimality, history, "firth")
    coefficients = problem.reparameterization.to_coefficients(result.parameters)
    return FitResult(coefficients, solution, diagnostics)


def _compute_firth_start(problem: UnpenalizedProblem) -> Array:
    """Return the parameters that minimize the sum of squared logits, offsets included."""
    if problem.dataset.offsets is None:
        return np.zeros((problem.class_count - 1) * problem.design.shape[1])
    rows = problem.dataset.positive_weight_rows
    # The design's columns are orthogonal, so the projection needs no solve.
    return -(problem.offsets[:, rows] @ problem.design[rows]).ravel() / len(rows)
