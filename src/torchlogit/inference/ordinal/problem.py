"""The unpenalized proportional odds problem, on `OrdinalLoss` and the general solvers.

It extends the binary problem of the lowest level against the others. The parameters are the
coefficients of that problem's design, which are called *linear*, followed by the gaps between
consecutive thresholds.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from torchlogit.backends import as_matrix
from torchlogit.backends.cpu import NumpyDense
from torchlogit.common.arrays import HOST, Array
from torchlogit.common.progress import ProgressCallback
from torchlogit.data import Dataset
from torchlogit.fitting import Coefficients, FitOptions, explain_arithmetic_errors, prepare_problem
from torchlogit.fitting.problem import fit_penalized
from torchlogit.fitting.unpenalized import (
    Reparameterization,
    Separation,
    UnpenalizedProblem,
    compute_pseudoinverse,
)
from torchlogit.fitting.unpenalized.objectives import (
    BatchedObjective,
)
from torchlogit.fitting.unpenalized.problem import MAX_SEPARATION_ELEMENTS, MAX_SMALL_ELEMENTS
from torchlogit.inference.convex_model import find_margin_separation
from torchlogit.inference.covariance import CovarianceOptions, compute_sandwich
from torchlogit.inference.estimate import Estimate
from torchlogit.inference.ordinal.objectives import FusedObjective, create_objective
from torchlogit.losses import OrdinalLoss
from torchlogit.matrices import Scaling, create_identity_scaling
from torchlogit.objective import Problem
from torchlogit.penalties import ElasticNet
from torchlogit.solvers import solve
from torchlogit.solvers.subsampling import draw_subsample
from torchlogit.solvers.tolerance import Tolerance

# Outside this range, a column's curvature would be mistaken for separation, or would hide it.
_UNSCALED_SUMS_OF_SQUARES = 0.1, 1e9
_MAX_SAMPLING_ERRORS = 10  # In squared decrement. A subsample that is farther off is atypical.


@dataclass(frozen=True)
class _OrdinalReparameterization(Reparameterization):
    """Adds the gaps. The coefficients are the thresholds, and then those of the columns of X."""

    gap_count: int

    @cached_property
    def coefficient_map(self) -> Array:
        intercept, slopes = np.split(self.class_coefficient_map, [1])
        cumulative = np.tri(self.gap_count + 1, self.gap_count, -1)
        thresholds = np.hstack([np.repeat(-intercept, len(cumulative), 0), cumulative])
        return np.vstack([thresholds, self._append_gap_columns(slopes)])

    def build_drop_constraints(self, columns: list[int]) -> Array:
        return self._append_gap_columns(super().build_drop_constraints(columns))

    def _append_gap_columns(self, matrix: Array) -> Array:
        return np.pad(matrix, ((0, 0), (0, self.gap_count)))


class OrdinalProblem(UnpenalizedProblem):
    """The likelihood of `dataset`, whose class indices are the levels in order."""

    def __init__(self, dataset: Dataset) -> None:
        totals, matrix = dataset.class_totals, dataset.matrix
        if matrix.row_count * matrix.feature_count <= MAX_SMALL_ELEMENTS:
            dataset = replace(dataset, matrix=NumpyDense(matrix.read_rows(None)))
        self.ordinal_dataset, self.loss = dataset, OrdinalLoss(len(totals))
        labels, totals = dataset.class_indices.clip(max=1), np.array([totals[0], totals[1:].sum()])
        super().__init__(replace(dataset, labels=labels, class_totals=totals), has_intercept=True)
        self.linear_count = self.reparameterization.transform.shape[1]

    def _prepare_solver_problem(self, dataset: Dataset, is_design: bool = False) -> Problem:
        options = FitOptions(fit_intercept=not is_design, loss=OrdinalLoss)
        scaling = create_identity_scaling(self.linear_count, HOST) if is_design else None
        return prepare_problem(dataset, ElasticNet(0.0), options, scaling)

    @cached_property
    def solver_problem(self) -> Problem:
        return self._prepare_solver_problem(self.ordinal_dataset)

    def _get_scaling_if_independent(self) -> Scaling | None:
        """Also reject the scale 1 of a column that was constant in the solver's sample of rows."""
        self._small = None
        scaling, matrix = super()._get_scaling_if_independent(), self.solver_problem.local_matrix
        if scaling is None or matrix is None:
            return None
        is_unscaled = (
            np.ones(matrix.feature_count, bool) if scaling.scale is None else scaling.scale == 1
        )
        if not is_unscaled.any():
            return scaling
        ones = np.ones(matrix.row_count)
        squares = matrix.compute_gram_diagonal(lambda rows: ones[rows])[:-1][is_unscaled]
        low, high = _UNSCALED_SUMS_OF_SQUARES
        return scaling if low <= squares.min() and squares.max() <= high else None

    def _select_reparameterization(self) -> Reparameterization:
        binary = super()._select_reparameterization()
        return _OrdinalReparameterization(
            2, True, binary.center, binary.transform, binary.rank, self.loss.extra_count
        )

    @cached_property
    def _design_problem(self) -> tuple[Problem, Array]:
        """A solver's problem in the parameters, and the index of each of its own among them."""
        problem, dataset = self.solver_problem, self.ordinal_dataset
        if self.reparameterization.rank:
            is_small = isinstance(dataset.matrix, NumpyDense)
            matrix = NumpyDense(self.design) if is_small else as_matrix(self.design, HOST)
            dataset = replace(dataset, matrix=matrix, feature_names=None)
            problem = self._prepare_solver_problem(dataset, is_design=True)
        linear, gaps = np.split(
            np.arange(problem.objective.shape.column_count), [self.linear_count]
        )
        return problem, problem.objective.shape.layout.join(linear[None], gaps)[0]

    @cached_property
    def log_loss(self) -> BatchedObjective:
        return create_objective(*self._design_problem)

    def solve_approximately(self, report_progress: ProgressCallback) -> Array:
        """Return parameters from which Newton's method reaches the estimate in a few steps."""
        problem, order = self._design_problem
        layout = self.solver_problem.objective.shape.layout
        null_linear, null_gaps = layout.split(self.solver_problem.null_parameters)
        null_model = Coefficients(np.zeros((1, layout.feature_count)), null_linear[:, -1])
        start = np.append(
            self.reparameterization.to_parameters(null_model),
            [] if null_gaps is None else null_gaps,
        )
        # Unlike a start, the null parameters let the solver begin with a subsample.
        problem = replace(problem, null_parameters=start[None, order])

        def run_solver(problem: Problem, tolerance: Tolerance | None) -> Array:
            result = solve(
                problem,
                tolerance=tolerance,
                progress=lambda iteration, _: report_progress(f"Iteration {iteration}"),
            )
            parameters = result.parameters
            if result.solution.converged and result.next_step is not None:
                parameters = parameters + result.next_step
            return parameters[0, order.argsort()]

        with explain_arithmetic_errors(self.ordinal_dataset):
            # Fused Newton steps cost less than the solver's, once a subsample has come close.
            objective = self.log_loss
            if isinstance(objective, FusedObjective) and (
                subsample := draw_subsample(problem.objective)
            ):
                sample_objective, tolerance = subsample
                parameters = run_solver(replace(problem, objective=sample_objective), tolerance)
                [value], [gradient], [hessian] = objective.evaluate(parameters[None])
                max_decrement = _MAX_SAMPLING_ERRORS * tolerance.absolute * objective.weight_scale
                is_finite = np.isfinite(value + hessian.sum())
                if (
                    is_finite
                    and gradient @ compute_pseudoinverse(hessian) @ gradient < max_decrement
                ):
                    return parameters
            return run_solver(problem, None)

    def compute_null_log_likelihood(self) -> float:
        dataset = self.ordinal_dataset
        if dataset.offsets is None:
            totals = dataset.class_totals
            return float(totals @ np.log(totals / totals.sum()))
        # A matrix needs a column. The penalty keeps the coefficient of this all-zero one at 0.
        matrix = NumpyDense(np.zeros((len(self.weights), 1)))
        dataset = replace(dataset, matrix=matrix, feature_names=None)
        options = FitOptions(polish=True, loss=OrdinalLoss)
        return -fit_penalized(dataset, ElasticNet(1.0), options).solution.objective

    @property
    def threshold_gradients(self) -> Array:
        """Shape (thresholds, gaps): each threshold is the first one plus the gaps below it."""
        return np.tri(self.loss.extra_count + 1, self.loss.extra_count, -1)

    def compute_logits(self, parameters: Array, design: Array, offsets: Array) -> Array:
        """Return the logits of the rows `design`, measured from the first threshold."""
        return design @ parameters[: self.linear_count] + offsets

    def compute_log_probabilities(self, parameters: Array, logits: Array) -> Array:
        """Return the log probabilities, with shape (rows, levels)."""
        return self.loss.predict_log_probabilities(logits[None], parameters[self.linear_count :]).T

    def compute_scores(
        self, parameters: Array, design: Array, logits: Array, levels: Array
    ) -> Array:
        """Return the gradient of the log probability of each row's entry in `levels`."""
        gaps = parameters[self.linear_count :]
        _, (by_logit, by_gap), _ = self.loss.differentiate(logits[None], levels, gaps)
        # Widening a gap raises both thresholds of every higher level, as if its logit fell.
        distances = levels[:, None] - np.arange(1, len(gaps) + 1)
        gap_scores = (distances > 0) * by_logit[:, None] - (distances == 0) * by_gap[:, None]
        return np.hstack([-by_logit[:, None] * design, gap_scores])

    def compute_sandwich(self, estimate: Estimate, options: CovarianceOptions) -> Array:
        """Return the robust or design-based covariance of the parameters."""
        parameters, levels = estimate.parameters, self.ordinal_dataset.class_indices
        logits = self.compute_logits(parameters, self.design, self.offsets[0])
        scores = self.compute_scores(parameters, self.design, logits, levels)
        return compute_sandwich(scores, self.weights, estimate.inverse_information, options)

    def find_separation(self, parameters: Array) -> Separation | None:
        """Return any separation of the margins between each row's logit and its two thresholds."""
        dataset = self.ordinal_dataset
        rows, levels = dataset.positive_weight_rows, dataset.class_indices
        if 2 * len(rows) * len(parameters) > MAX_SEPARATION_ELEMENTS:
            return None
        below, above = rows[levels[rows] > 0], rows[levels[rows] <= self.loss.extra_count]
        pair_rows, thresholds = np.r_[below, above], np.r_[levels[below] - 1, levels[above]]
        signs = np.repeat([1.0, -1.0], [len(below), len(above)])
        gradients = np.hstack([self.design[pair_rows], -self.threshold_gradients[thresholds]])
        gradients *= signs[:, None]
        margins = gradients @ parameters + signs * self.offsets[0, pair_rows]
        X = dataset.read_rows(rows)
        scales = np.r_[np.zeros(self.loss.class_count - 1), np.abs(X - np.median(X, 0)).mean(0)]
        coefficient_map = self.reparameterization.coefficient_map
        return find_margin_separation(gradients, margins, coefficient_map, scales)
