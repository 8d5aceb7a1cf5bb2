"""Describe why a fit did not converge, with the columns involved and the remedy.

Fits return these descriptions as data. The public interfaces pass them to `issue_warnings`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from torchlogit.common.arrays import Array, to_numpy
from torchlogit.common.errors import CollinearityWarning, warn
from torchlogit.data import format_columns
from torchlogit.matrices import Scaling
from torchlogit.objective import Problem
from torchlogit.solvers import Solution, SolverResult, Status
lazy from torchlogit.common.fit_warnings import ConvergenceWarning, SeparationWarning

# A column can add a large term to the logits that another term then cancels. Above these sizes,
# float64 rounding of that term, in the input's units, exceeds the tolerance on the objective.
_MAX_INTERCEPT_SHIFT = 4e12  # Canceled by the intercept, which is rounded once.
_MAX_COMMON_LOGIT = 1e10  # Shared by all classes, and rounded in every row.
_LISTED_COLUMN_RATIO = 20  # A message names the columns within this factor of the largest.

_LARGE_INTERCEPT_MESSAGE = (
    "The values of {} differ only in their last digits, so the intercept is too large to hold "
    "precisely. Subtract a typical value, or drop the column if it is meant to be constant."
)
_LARGE_COMMON_LOGIT_MESSAGE = (
    "The bounds on {} make every class's logit so large that rounding hides their differences. "
    "Let the bounds include 0, or use smaller units."
)


class Diagnostic(NamedTuple):
    """A problem with a fit, of which the user should be warned."""

    kind: Literal["convergence", "separation", "collinearity"]
    message: str


def issue_warnings(diagnostics: Iterable[Diagnostic]) -> None:
    """Issue a `ConvergenceWarning`, `SeparationWarning` or `CollinearityWarning` for each one."""
    for kind, message in diagnostics:
        if kind == "collinearity":
            warn(CollinearityWarning(message))
        else:  # Only these two classes import scikit-learn.
            warn((SeparationWarning if kind == "separation" else ConvergenceWarning)(message))


def diagnose_convergence(
    results: Sequence[SolverResult], problem: Problem, feature_names: Sequence[str] | None
) -> tuple[list[Solution], tuple[Diagnostic, ...]]:
    """Return the solutions, and a diagnostic for the first that has not converged, if any.

    A fit that converged in standardized variables is marked as stalled if its coefficients lose
    that accuracy in the units of the input.
    """
    solutions = [result.solution for result in results]
    features = slice(problem.objective.shape.feature_count)
    diagnostics = {
        index: _explain_status(result, features, feature_names)
        for index, result in enumerate(results)
        if not result.solution.converged
    }
    coefs = np.array([to_numpy(result.parameters) for result in results])[..., features]
    for ratios, message in _measure_cancellation(coefs, problem.scaling):
        for index, ratio in enumerate(abs(ratios).max((1, 2)).tolist()):
            if index not in diagnostics and not ratio < 1:
                solutions[index] = replace(solutions[index], status=Status.STALLED)
                columns = _format_largest_columns(ratios[index], feature_names)
                diagnostics[index] = Diagnostic("convergence", message.format(columns))
    return solutions, (diagnostics[min(diagnostics)],) if diagnostics else ()


@np.errstate(all="ignore")
def _measure_cancellation(coefs: Array, scaling: Scaling) -> list[tuple[Array, str]]:
    """Return (ratios, message template) for each cancellation limit. A ratio >= 1 violates it.

    `coefs` is standardized, with shape (fits, outputs, features). The ratios broadcast to it.
    """
    measures = []
    if scaling.center is not None and scaling.scale is not None:
        shifts = to_numpy(scaling.center) / to_numpy(scaling.scale)
        measures.append((coefs * (shifts / _MAX_INTERCEPT_SHIFT), _LARGE_INTERCEPT_MESSAGE))
    if coefs.shape[1] > 1:
        low, high = coefs.min(1, keepdims=True), coefs.max(1, keepdims=True)
        measures.append((low / ((high - low + 1) * _MAX_COMMON_LOGIT), _LARGE_COMMON_LOGIT_MESSAGE))
    return measures


def _explain_status(
    result: SolverResult, features: slice, feature_names: Sequence[str] | None
) -> Diagnostic:
    solution = result.solution
    assert result.next_step is not None
    columns = _format_largest_columns(to_numpy(result.next_step)[:, features], feature_names)
    if solution.status is Status.SEPARATED:
        return Diagnostic(
            "separation",
            f"No finite estimate exists: there is perfect separation of some or all rows by "
            f"{columns}, whose coefficients grow without limit. Set alpha above 0, and "
            "penalty_factor too for those columns, or use LogisticRegression's firth=True.",
        )
    distance = f"{solution.optimality:.1g} (relative) " if solution.optimality < 1 else ""
    consequence = f"The objective may be {distance}above its minimum"
    if solution.status is Status.MAX_ITER:
        return Diagnostic(
            "convergence",
            f"The fit reached max_iter={solution.iterations} with {columns} still changing. "
            f"{consequence}. Raise max_iter, or alpha.",
        )
    return Diagnostic(
        "convergence",
        f"Rounding error stopped the fit with {columns} still changing. {consequence}. Check "
        "them for outliers or near duplicates of other columns, or raise alpha.",
    )


def _format_largest_columns(values: Array, feature_names: Sequence[str] | None) -> str:
    """Name the columns of `values`, of shape (outputs, features), with the largest magnitudes."""
    magnitudes = np.nan_to_num(abs(values).max(0))
    largest = np.flatnonzero(magnitudes >= magnitudes.max() / _LISTED_COLUMN_RATIO)
    return format_columns(largest.tolist(), feature_names)
