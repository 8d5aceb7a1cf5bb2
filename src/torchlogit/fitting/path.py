"""Fit a regularization path: one model for each of many values of alpha."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchlogit.backends import fit_context
from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.common.progress import show_progress
from torchlogit.data import Dataset, count_logits, validate_allocation
from torchlogit.fitting.diagnostics import Diagnostic
from torchlogit.fitting.problem import (
    DEFAULT_OPTIONS,
    Coefficients,
    FitOptions,
    convert_results,
    explain_arithmetic_errors,
    prepare_problem,
    to_coefficients,
    to_parameters,
)
from torchlogit.penalties import ElasticNet
from torchlogit.solvers import Solution
from torchlogit.solvers.paths import compute_max_alpha_ratio, solve_path

# No finite alpha sets a ridge coefficient to 0, so a ridge path takes its largest alpha from an
# elastic net with this L1 ratio, as in glmnet.
_RIDGE_L1_RATIO = 1e-3
# The default ratio of the last alpha to the first. With more columns than rows, the classes are
# separable, and small alphas only overfit.
_TALL_MIN_RATIO, _WIDE_MIN_RATIO = 1e-3, 1e-2


class PathResult(NamedTuple):
    """The models and solutions, in the order of `alphas`."""

    alphas: Array
    coefficients: Coefficients
    solutions: tuple[Solution, ...]
    diagnostics: tuple[Diagnostic, ...]
    """Describes the first fit that has not converged, if any."""


def fit_path(
    dataset: Dataset,
    penalty: ElasticNet,
    alphas: int | Array,
    options: FitOptions = DEFAULT_OPTIONS,
    *,
    min_ratio: float | None = None,
    start: Coefficients | None = None,
) -> PathResult:
    """Fit `penalty` at each of `alphas`, with warm starts. `penalty.alpha` is ignored.

    `alphas` holds values in any order, or is a count. A count gives a geometric sequence from the
    smallest alpha at which all penalized coefficients are 0, down to `min_ratio` times that.
    `start` initializes the fit at the largest alpha, unless `alphas` is a count. The rows must be
    in memory.
    """
    validate_in_memory(dataset)
    alpha_count = alphas if isinstance(alphas, int) else len(alphas)
    validate_fit_memory(alpha_count, len(dataset.classes), dataset.matrix.feature_count)
    with fit_context(), explain_arithmetic_errors(dataset):
        if isinstance(alphas, int):
            alphas, start = _build_default_alphas(dataset, penalty, options, alphas, min_ratio)
        max_alpha, alpha_ratios, path_indices = normalize_alphas(alphas)
        problem = prepare_problem(dataset, replace(penalty, alpha=max_alpha), options)
        with show_progress(len(alpha_ratios), options.verbose) as advance:
            results = solve_path(
                problem,
                alpha_ratios,
                options.tol,
                options.max_iter,
                start=to_parameters(dataset, problem, start),
                on_solved=lambda: advance("path"),
            )
        models, solutions, diagnostics = convert_results(
            dataset, problem, [results[index] for index in path_indices], options
        )
    return PathResult(alphas, models, tuple(solutions), diagnostics)


def _build_default_alphas(
    dataset: Dataset, penalty: ElasticNet, options: FitOptions, count: int, min_ratio: float | None
) -> tuple[Array, Coefficients]:
    """Return `count` decreasing alphas, and the model whose penalized coefficients are all 0."""
    if penalty.factors is not None and not penalty.factors.any():
        raise InputError("penalty_factor is 0 for every column, so alpha has no effect.")
    problem = prepare_problem(dataset, replace(penalty, alpha=1.0, l1_ratio=1.0), options)
    max_lasso_alpha, parameters = compute_max_alpha_ratio(problem)
    if not max_lasso_alpha > 0:
        raise InputError(
            "No penalized column enters at any alpha: each is constant, or fixed by its bounds."
        )
    if min_ratio is None:
        is_tall = len(dataset.positive_weight_rows) >= dataset.matrix.feature_count
        min_ratio = _TALL_MIN_RATIO if is_tall else _WIDE_MIN_RATIO
        min_ratio *= 1 if penalty.l1_ratio else _RIDGE_L1_RATIO
    max_alpha = max_lasso_alpha / (penalty.l1_ratio or _RIDGE_L1_RATIO)
    alphas = np.geomspace(max_alpha, max_alpha * min_ratio, count)
    return alphas, to_coefficients(dataset, problem, parameters, options)


def normalize_alphas(alphas: Array) -> tuple[float, list[float], Array]:
    """Return max(alphas), the distinct alphas / max in decreasing order, and indices into those."""
    negated, path_indices = np.unique(-np.asarray(alphas, float), return_inverse=True)
    max_alpha = float(-negated[0]) or 1.0
    return max_alpha, np.abs(negated / max_alpha).tolist(), path_indices


def validate_in_memory(dataset: Dataset) -> None:
    """Raise `InputError` for a streamed or distributed dataset, which path solvers cannot index."""
    if dataset.stream or dataset.communicator.size > 1:
        raise InputError("Paths and cross-validation need all rows in the memory of one process.")


def validate_fit_memory(fit_count: int, class_count: int, feature_count: int) -> None:
    """Raise `InputError` unless each fit can be stored twice: standardized and in input units."""
    coefficient_count = count_logits(class_count) * feature_count
    validate_allocation(
        2 * np.dtype(np.float64).itemsize * fit_count * coefficient_count,
        f"{fit_count:,} fits of {coefficient_count:,} coefficients",
        "Use fewer alphas, or fewer columns.",
    )
