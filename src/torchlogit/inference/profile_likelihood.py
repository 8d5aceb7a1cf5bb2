"""Likelihood-ratio tests and profile likelihood intervals, from fits under linear constraints.

A *contrast* is a vector c for which c @ parameters is the quantity of interest, usually one
coefficient. With Firth's method, the likelihood is the penalized one throughout.
"""

import math

import numpy as np
lazy from scipy.optimize import brentq

from torchlogit.common.arrays import Array
from torchlogit.fitting import Diagnostic, issue_warnings
from torchlogit.fitting.unpenalized import invert_positive_definite, minimize_objective
from torchlogit.fitting.unpenalized.objectives import FirthObjective
from torchlogit.inference.estimate import Estimate
from torchlogit.solvers import apply_bfgs_update

ELEMENT_CHUNK_SIZE = 2**21  # Limits the probabilities and Hessians of one batch of searches.
# Beyond this squared distance in standard errors, the quadratic model may give a poor start.
MAX_TRUSTED_SQUARED_DISTANCE = 25
LIMIT_TOLERANCE = 1e-9  # The error of a confidence limit, in standard errors.
# A search that exceeds either of these has diverged, and its limit is found by bracketing.
MAX_SEARCH_STEPS = 40
MAX_SQUARED_STEP = 1e3
# The bracket grows geometrically from its first width, in standard errors, up to the maximum.
FIRST_BRACKET, BRACKET_GROWTH, MAX_BRACKET = 0.5, 1.5, 2**20


def compute_constrained_minimum(
    estimate: Estimate, contrasts: Array, values: Array | float = 0.0
) -> float:
    """Return the minimum of the objective subject to `contrasts @ parameters == values`."""
    norms = np.linalg.norm(contrasts, axis=1)
    contrasts, values = contrasts / norms[:, None], values / norms
    objective, optimum = estimate.problem.objective, estimate.parameters
    # Start from the constrained minimum of the quadratic model, or a projection of 0 or `optimum`.
    directions = estimate.inverse_hessian @ contrasts.T
    step = directions @ np.linalg.lstsq(contrasts @ directions, values - contrasts @ optimum)[0]
    starts = np.array([optimum + step, np.zeros_like(optimum), optimum])
    starts += np.linalg.lstsq(contrasts, values[:, None] - contrasts @ starts.T)[0].T
    # Under separation the Hessian is almost zero, so it cannot measure the distance.
    is_far = estimate.separation or step @ estimate.hessian @ step > MAX_TRUSTED_SQUARED_DISTANCE
    must_compare = is_far or estimate.has_bounded_domain
    start = starts[np.nanargmin(objective.evaluate(starts).values) if must_compare else 0]
    null_space = np.linalg.qr(contrasts.T, "complete").Q[:, len(contrasts) :]
    result = minimize_objective(objective, start, null_space)
    if not result.converged:
        message = (
            "A constrained fit did not converge, so a likelihood-ratio test or a profile interval "
            "may be inaccurate. Look for outliers in X and the offset."
        )
        issue_warnings([Diagnostic("convergence", message)])
    return result.value


def compute_lr_statistic(estimate: Estimate, contrasts: Array) -> float:
    """Return the likelihood-ratio statistic of the hypothesis `contrasts @ parameters == 0`."""
    return 2 * max(compute_constrained_minimum(estimate, contrasts) - estimate.value, 0)


def compute_drop_statistic(estimate: Estimate, columns: list[int]) -> tuple[int, float]:
    """Return the df and the likelihood-ratio statistic for dropping these `columns` of X."""
    if not len(contrasts := estimate.reparameterization.build_drop_constraints(columns)):
        return 0, 0.0
    return len(contrasts), compute_lr_statistic(estimate, contrasts)


def compute_profile_limits(estimate: Estimate, contrasts: Array, deviance: float) -> Array:
    """Return the (contrasts, 2) limits at which the likelihood-ratio statistic is `deviance`."""
    problem, parameter_count = estimate.problem, contrasts.shape[1]
    # A lower limit is minus the upper limit of the negated contrast.
    signed = np.stack([-contrasts, contrasts], 1).reshape(-1, parameter_count)
    row_count = sum(problem.communicator.all_gather(len(problem.weights)))
    search_size = row_count * problem.class_count + parameter_count**2
    batch_size = max(ELEMENT_CHUNK_SIZE // search_size, 2)
    limits = _search_small_firth_limits(estimate, signed, deviance)
    remaining = np.flatnonzero(np.isnan(limits))
    for start in range(0, len(remaining), batch_size):
        batch = remaining[start : start + batch_size]
        limits[batch] = _search_upper_limits(estimate, signed[batch], deviance)
    for index in np.flatnonzero(np.isnan(limits)):
        try:
            limits[index] = _bracket_upper_limit(estimate, signed[index], deviance)
        except FloatingPointError:
            message = (
                "A profile likelihood limit is NaN, because nearly every row is certain there. "
                "Look for outliers in X and the offset."
            )
            issue_warnings([Diagnostic("convergence", message)])
    return limits.reshape(-1, 2) * [-1, 1]


def _search_small_firth_limits(estimate: Estimate, contrasts: Array, deviance: float) -> Array:
    """Return the upper limits that a compiled search finds for a small Firth fit, or else NaN."""
    objective = estimate.problem.objective
    if not (isinstance(objective, FirthObjective) and objective.has_compiled_searches):
        return np.full(len(contrasts), np.nan)
    steps = contrasts @ estimate.inverse_hessian
    steps *= np.sqrt(deviance / np.vecdot(steps, contrasts))[:, None]
    starts, value = estimate.parameters + steps, estimate.value + deviance / 2
    return np.vecdot(objective.search_limits(starts, contrasts, value, LIMIT_TOLERANCE), contrasts)


def _search_upper_limits(estimate: Estimate, contrasts: Array, deviance: float) -> Array:
    """Return each contrast's upper limit, or NaN, by the method of Venzon and Moolgavkar (1988).

    Each step maximizes the contrast subject to the local quadratic model's likelihood-ratio
    statistic being `deviance`. The searches are batched, to share each pass over the rows.
    """
    problem, basis, count = estimate.problem, estimate.basis, len(contrasts)
    limits, active, previous_lengths = np.full(count, np.nan), np.arange(count), np.ones(count)
    parameters, remaining_deviance = estimate.parameters, np.full(count, deviance)
    gradients, hessians = np.zeros_like(contrasts), estimate.hessian[None]
    for iteration in range(MAX_SEARCH_STEPS):
        inverses = hessians.copy() if basis is None else basis.T @ hessians @ basis
        invert_positive_definite(inverses)
        inverses = inverses if basis is None else basis @ inverses @ basis.T
        newton_steps, directions = -np.matvec(inverses, gradients), np.matvec(inverses, contrasts)
        model_deviance = remaining_deviance - np.vecdot(gradients, newton_steps)
        distances = np.sqrt(model_deviance / np.vecdot(contrasts, directions))
        steps = newton_steps + distances[:, None] * directions
        parameters, squared_lengths = (
            parameters + steps,
            np.vecdot(steps, np.matvec(hessians, steps)),
        )
        # The limit is stationary in the other parameters, so its error is about the squared step
        # times the Hessian's relative error, estimated by the ratio of successive step lengths.
        errors = squared_lengths * np.sqrt(np.abs(squared_lengths / previous_lengths))
        is_converged, previous_lengths = errors < LIMIT_TOLERANCE, squared_lengths
        if not (is_active := ~is_converged & (squared_lengths < MAX_SQUARED_STEP)).all():
            limits[active[is_converged]] = np.vecdot(parameters, contrasts)[is_converged]
            if not len(active := active[is_active]):
                break
            parameters, contrasts, previous_lengths, steps, gradients = (
                x[is_active] for x in (parameters, contrasts, previous_lengths, steps, gradients)
            )
        previous_gradients = gradients
        values, gradients, hessians = problem.objective.evaluate(parameters)
        remaining_deviance = deviance - 2 * (values - estimate.value)
        if problem.firth and iteration:  # The Firth objective's Hessian is approximate.
            hessians = apply_bfgs_update(hessians, steps, gradients - previous_gradients)
    return limits


def _bracket_upper_limit(estimate: Estimate, contrast: Array, deviance: float) -> float:
    """Return the upper limit by Brent's method on constrained fits, which is slow but reliable."""
    center = contrast @ estimate.parameters
    error = math.sqrt(contrast @ estimate.inverse_information @ contrast)

    def compute_excess_deviance(distance: float) -> float:
        value = np.array([center + distance * error])
        minimum = compute_constrained_minimum(estimate, contrast[None], value)
        return 2 * (minimum - estimate.value) - deviance

    lower, upper = 0.0, FIRST_BRACKET
    while compute_excess_deviance(upper) < 0:
        if upper > MAX_BRACKET:
            return math.inf
        lower, upper = upper, upper * BRACKET_GROWTH
    distance = brentq(compute_excess_deviance, lower, upper, xtol=LIMIT_TOLERANCE / 10)
    return float(center + error * distance)
