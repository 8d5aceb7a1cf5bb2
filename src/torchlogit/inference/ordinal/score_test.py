"""The score test of proportional odds, against a model with other slopes at each threshold.

In that *extended* model, threshold j has the cumulative logit `design @ parameters[j]`. The test
uses its gradient and observed information at the proportional odds estimate, so it fits nothing.
With a sandwich covariance, it is the generalized score test (Boos, 1992).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, expit

from torchlogit.common.arrays import Array
from torchlogit.fitting import Coefficients
from torchlogit.fitting.unpenalized import compute_pseudoinverse
from torchlogit.inference.covariance import CovarianceOptions, compute_sandwich
from torchlogit.inference.estimate import Estimate
from torchlogit.inference.ordinal.problem import OrdinalProblem

MAX_EXTENDED_PARAMETERS = 1000  # The test decomposes a dense matrix of this size.
ALL_TERMS = "All terms"
_MIN_RELATIVE_VARIANCE = 1e-9  # A direction with less has no information, as an empty cell has.
_MIN_SINGULAR_VALUE = 1e-11  # A smaller one shows that a term's columns are dependent.


class ScoreTest(NamedTuple):
    df: int
    statistic: float
    p: float


class _ExtendedModel:
    """The derivatives of the extended log likelihood. Its parameters are (thresholds, design)."""

    def __init__(self, problem: OrdinalProblem, parameters: Array) -> None:
        self._problem, self._levels = problem, problem.ordinal_dataset.class_indices
        gaps = parameters[problem.linear_count :]
        bounds = np.r_[-np.inf, problem.threshold_gradients @ gaps, np.inf]
        logits = problem.compute_logits(parameters, problem.design, problem.offsets[0])
        lower, upper = logits - bounds[self._levels], bounds[self._levels + 1] - logits
        barrier = 1 / np.expm1(np.diff(bounds))[self._levels]
        self._residuals = expit(-lower) + barrier, -expit(-upper) - barrier
        """Each row's derivatives in the cumulative logits of its lower and its upper threshold."""
        self._variances = [expit(margin) * expit(-margin) for margin in (lower, upper)]
        self._barrier_curvatures = barrier * (1 + barrier)

    def compute_derivatives(self) -> tuple[Array, Array]:
        """Return the gradient and the observed information."""
        problem, size = self._problem, self._problem.linear_count
        count = problem.loss.class_count + 1  # This includes an infinite threshold at each end.
        gradient, information = np.zeros((count, size)), np.zeros((count, size, count, size))
        for level in range(count - 1):
            rows = np.flatnonzero((self._levels == level) & (problem.weights > 0))
            design, weights = problem.design[rows], problem.weights[rows]
            shared = (design.T * (weights * self._barrier_curvatures[rows])) @ design
            information[level, :, level + 1] = information[level + 1, :, level] = -shared
            for side in range(2):
                index, variances = level + side, weights * self._variances[side][rows]
                gradient[index] += (weights * self._residuals[side][rows]) @ design
                information[index, :, index] += shared + (design.T * variances) @ design
        return gradient[1:-1].ravel(), information[1:-1, :, 1:-1].reshape((count - 2) * size, -1)

    def compute_scores(self, directions: Array) -> Array:
        """Return each row's derivatives along the columns of `directions`."""
        problem = self._problem
        by_threshold = directions.reshape(-1, problem.linear_count, directions.shape[1])
        scores = np.zeros((len(self._levels), directions.shape[1]))
        for threshold, block in enumerate(by_threshold):
            for side, residuals in enumerate(self._residuals):
                rows = (self._levels == threshold + 1 - side) & (problem.weights > 0)
                scores[rows] += residuals[rows, None] * (problem.design[rows] @ block)
        return scores


def _compute_column_directions(problem: OrdinalProblem) -> Array:
    """Return the (design, terms) parameters whose logit is 1, or a centered column of X."""
    reparameterization, column_count = problem.reparameterization, problem.term_count - 1
    models = [Coefficients(np.zeros((1, column_count)), np.ones(1))]
    models += [
        Coefficients(unit[None], -reparameterization.center[[index]])
        for index, unit in enumerate(np.eye(column_count))
    ]
    return np.column_stack([reparameterization.to_parameters(model) for model in models])


def _compute_statistic(score: Array, variance: Array, total_variances: Array) -> tuple[float, int]:
    """Return the chi-squared statistic of a `score`, and the rank of its `variance`."""
    scales = np.where(total_variances > 0, total_variances, np.inf) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(variance * scales * scales[:, None])
    is_informative = eigenvalues > _MIN_RELATIVE_VARIANCE
    components = ((score * scales) @ eigenvectors)[is_informative]
    return float(components**2 @ (1 / eigenvalues[is_informative])), len(components)


def run_score_tests(
    problem: OrdinalProblem,
    estimate: Estimate,
    options: CovarianceOptions,
    term_columns: dict[str, list[int]],
) -> dict[str, ScoreTest]:
    """Return the test of all terms together, and of each term while the others are proportional."""
    model, size = _ExtendedModel(problem, estimate.parameters), problem.linear_count
    (gradient, information), gap_count = model.compute_derivatives(), problem.loss.extra_count
    later_thresholds = np.eye(problem.loss.class_count - 1)[:, 1:]
    columns = _compute_column_directions(problem)
    common_slopes = np.tile(np.eye(size), (len(later_thresholds), 1))
    fitted = np.hstack([common_slopes, np.kron(later_thresholds, columns[:, :1])])
    # Each direction changes the parameters at one threshold, and refits the others to first order.
    directions = np.kron(later_thresholds, np.eye(size))
    total_information = directions.T @ information @ directions
    fitted_inverse = compute_pseudoinverse(fitted.T @ information @ fitted)
    directions -= fitted @ (fitted_inverse @ (fitted.T @ information @ directions))
    score = gradient @ directions
    variance = model_variance = directions.T @ information @ directions
    if options.is_sandwich:
        scores, identity = model.compute_scores(directions), np.eye(len(score))
        variance = compute_sandwich(
            scores, problem.weights, identity, options, parameter_count=len(estimate.parameters)
        )

    def test_span(linear_directions: Array, rank: int) -> ScoreTest:
        df, basis = rank * gap_count, np.kron(np.eye(gap_count), linear_directions)
        totals = np.vecdot(basis.T, basis.T @ total_information)
        (statistic, attained_rank), (_, full_rank) = (
            _compute_statistic(score @ basis, basis.T @ matrix @ basis, totals)
            for matrix in (variance, model_variance)
        )
        if not df or attained_rank < full_rank:  # Too few clusters do not span the hypothesis.
            return ScoreTest(df, np.nan, np.nan)
        return ScoreTest(df, statistic, float(chdtrc(df, statistic)))

    # A column counts only by its difference from a constant.
    slopes = columns[:, 1:] - np.outer(columns[:, 0], columns[:, 0] @ columns[:, 1:])
    slopes /= np.abs(columns[:, 1:]).max(0).clip(min=np.finfo(float).tiny)
    tests = {ALL_TERMS: test_span(np.eye(size), size - 1)}
    for term, indices in term_columns.items():
        vectors, lengths, _ = np.linalg.svd(slopes[:, indices], full_matrices=False)
        basis = vectors[:, lengths > _MIN_SINGULAR_VALUE]
        tests[term] = test_span(basis, basis.shape[1])
    return tests
