"""An unpenalized problem in full-rank variables, with its objective and its separation check.

The module `reparameterization` defines *terms*, *design* and *parameters*.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from torchlogit.backends import as_matrix
from torchlogit.backends.cpu import NumbaDense
from torchlogit.common.arrays import Array, or_ones
from torchlogit.common.errors import InputError
from torchlogit.data import MAX_VALUE, Dataset, format_columns
from torchlogit.fitting.diagnostics import Diagnostic
from torchlogit.fitting.problem import FitOptions, fit_penalized, prepare_problem
from torchlogit.fitting.unpenalized.objectives import (
    BatchedLogLoss,
    BatchedObjective,
    FirthObjective,
    TiledLogLoss,
)
from torchlogit.fitting.unpenalized.rank import (
    QrFactor,
    decompose_rank,
    factorize_rows,
    has_independent_columns,
    invert_positive_definite,
    is_well_conditioned,
)
from torchlogit.fitting.unpenalized.reparameterization import Reparameterization
from torchlogit.fitting.unpenalized.separation import Separation, find_separation
from torchlogit.matrices import Scaling, create_identity_scaling
from torchlogit.objective import Problem, RawBatch
from torchlogit.penalties import ElasticNet

MAX_PARAMETERS = 3000  # Inference inverts a dense Hessian, which takes about a second at this size.
MAX_SMALL_ELEMENTS = 50_000  # Up to here, a copy of X costs less than the overhead it avoids.
MAX_SEPARATION_ELEMENTS = 100_000_000  # The separation check builds a dense matrix of this size.
ELEMENT_CHUNK_SIZE = 2**20  # Elements of X that are dense at one time.
CENTER_SAMPLE_SIZE = 100  # Centering only reduces rounding error, so a sample's median suffices.
# A direction with less curvature than this fraction of one row's weight suggests separation.
MIN_CURVATURE = 1e-2


def subtract_reference_class(offsets: Array) -> Array:
    """Return offsets relative to the first class, with one row for each later class."""
    return offsets if len(offsets) == 1 else offsets[1:] - offsets[0]


class _SmallDesign(NamedTuple):
    """A dense copy of a small matrix in the solver's standardized variables."""

    scaling: Scaling
    design: Array


def _copy_small_design(dataset: Dataset, has_intercept: bool) -> _SmallDesign | None:
    """Return None unless X is small, dense and all in host memory, and no weight is zero."""
    matrix, weights = dataset.matrix, dataset.weights
    if dataset.communicator.size > 1 or dataset.stream or not isinstance(matrix, NumbaDense):
        return None
    element_count = matrix.row_count * matrix.feature_count * (len(dataset.class_totals) - 1)
    if element_count > MAX_SMALL_ELEMENTS or not (weights is None or weights.all()):
        return None
    device_weights = None if weights is None else dataset.to_device(weights)
    batch = RawBatch(matrix, dataset.to_device(dataset.labels), device_weights, None)
    scaling = matrix.estimate_scaling(batch.select_typical_rows(), has_intercept, 0.0)
    design = np.ones((matrix.feature_count + has_intercept, matrix.row_count)).T
    matrix.standardize(scaling).copy_into(design[:, : matrix.feature_count])
    return _SmallDesign(scaling, design)


class UnpenalizedProblem:
    """A dataset with the variables and the objective of its maximum likelihood or Firth estimate.

    Arrays with an entry for each row hold the rows of this process. Use it within `fit_context`.
    """

    def __init__(self, dataset: Dataset, has_intercept: bool, *, firth: bool = False) -> None:
        self.dataset, self.has_intercept, self.firth = dataset, has_intercept, firth
        self.communicator, self.class_count = dataset.communicator, len(dataset.class_totals)
        self.term_count = dataset.matrix.feature_count + has_intercept
        if (coefficient_count := self.term_count * (self.class_count - 1)) > MAX_PARAMETERS:
            raise InputError(
                f"The model has {coefficient_count:,} coefficients, and the limit for inference "
                f"and Firth's method is {MAX_PARAMETERS:,}."
            )
        if not dataset.class_totals.all():
            raise InputError("A class has no weight, so it has no estimate. Remove its rows.")
        if firth and (dataset.stream or self.communicator.size > 1):
            raise InputError("Firth's method needs every row in the memory of one process.")
        self._small = None if firth else _copy_small_design(dataset, has_intercept)
        self.reparameterization = self._select_reparameterization()

    @cached_property
    def solver_problem(self) -> Problem:
        """The problem on the original columns, in the form that `solve` takes."""
        options = FitOptions(fit_intercept=self.has_intercept)
        scaling = self._small.scaling if self._small else None
        return prepare_problem(self.dataset, ElasticNet(0.0), options, scaling)

    def _select_reparameterization(self) -> Reparameterization:
        """Keep the solver's variables if a Gram matrix proves full rank, or else orthogonalize."""
        dataset, communicator, has_intercept = self.dataset, self.communicator, self.has_intercept
        if not self.firth and (scaling := self._get_scaling_if_independent()):
            feature_count = dataset.matrix.feature_count
            return Reparameterization.from_scaling(self.class_count, scaling, feature_count)
        dataset.validate_values(MAX_VALUE)
        rows = dataset.positive_weight_rows

        def compute_center() -> Array:
            sample = dataset.read_rows(rows[:: len(rows) // CENTER_SAMPLE_SIZE + 1])
            return np.sort(sample, 0)[len(sample) // 2] * has_intercept

        center = communicator.run_on_largest_rank(len(rows), compute_center)
        factors = communicator.run_and_gather(
            lambda: factorize_rows(self._iter_blocks(), center, has_intercept)
        )
        rank = decompose_rank(reduce(QrFactor.merge, factors))
        if not len(rank.independent):
            raise InputError("Every column is zero and there is no intercept: nothing to fit.")
        row_count = sum(communicator.all_gather(len(rows)))
        return Reparameterization.from_rank(self.class_count, center, rank, row_count)

    def _get_scaling_if_independent(self) -> Scaling | None:
        if small := self._small:
            return small.scaling if is_well_conditioned(small.design.T @ small.design) else None
        matrix = self.solver_problem.local_matrix
        # Columns that are independent on the rows of one rank are independent on all rows.
        by_rank = self.communicator.run_and_gather(
            lambda: matrix is not None and has_independent_columns(matrix)
        )
        return self.solver_problem.scaling if any(by_rank) else None

    def _iter_blocks(self) -> Iterator[Array]:
        """Yield this process's rows of X that have a nonzero weight, in dense blocks."""
        size = max(ELEMENT_CHUNK_SIZE // self.term_count, 2 * self.term_count)
        for chunk in self.dataset.iter_chunks():
            rows = chunk.positive_weight_rows
            for start in range(0, len(rows), size):
                yield chunk.read_rows(rows[start : start + size])

    @cached_property
    def weights(self) -> Array:
        return or_ones(self.dataset.weights, len(self.dataset.labels))

    @cached_property
    def offsets(self) -> Array:
        """The offsets relative to the first class, with shape (classes - 1, rows)."""
        if (offsets := self.dataset.offsets) is None:
            return np.zeros((self.class_count - 1, len(self.dataset.labels)))
        return subtract_reference_class(offsets)

    @cached_property
    def design(self) -> Array:
        """The dense (rows, design columns) matrix. A zero-weight row that overflows is zeroed."""
        design = self.reparameterization.build_design(self.dataset.matrix.read_rows(None))
        if not self.weights.all():
            design[(self.weights == 0) & ~(np.abs(design) < MAX_VALUE).all(1)] = 0
        return design

    def _replace_matrix(self, X: Array) -> Dataset:
        matrix = as_matrix(X, self.dataset.matrix.device)
        return replace(self.dataset, matrix=matrix, feature_names=None)

    @cached_property
    def _tiled_log_loss(self) -> TiledLogLoss:
        rows = slice(None) if self.weights.all() else self.weights > 0
        small = None if self.reparameterization.rank else self._small
        design = small.design if small else self.design[rows]
        class_indices = self.dataset.class_indices[rows]
        return TiledLogLoss(design, class_indices, self.weights[rows], self.offsets[:, rows])

    @cached_property
    def log_loss(self) -> BatchedObjective:
        """The negative log likelihood as a function of the parameters."""
        if self.firth or self._small:
            return self._tiled_log_loss
        if self.reparameterization.rank is None:
            return BatchedLogLoss(self.solver_problem)
        dataset, options = self._replace_matrix(self.design), FitOptions(fit_intercept=False)
        scaling = create_identity_scaling(self.design.shape[1], dataset.matrix.device)
        return BatchedLogLoss(prepare_problem(dataset, ElasticNet(0.0), options, scaling))

    @cached_property
    def objective(self) -> BatchedObjective:
        """The function that the estimate minimizes: `log_loss`, with any Firth penalty."""
        return FirthObjective(self._tiled_log_loss) if self.firth else self.log_loss

    @property
    def objective_shift(self) -> float:
        """The constant to add to `objective` for its value in terms of the coefficients of X."""
        if not isinstance(self.objective, FirthObjective):
            return 0.0
        return self.reparameterization.log_jacobian - self.objective.constant

    @cached_property
    def constant_column(self) -> int | None:
        """Without an intercept, the index of any nonzero constant column, which acts as one."""
        if self.has_intercept:
            return None
        local = [x for block in self._iter_blocks() for x in (block.min(0), block.max(0))]
        extremes = np.array([x for part in self.communicator.all_gather(local) for x in part])
        columns = np.flatnonzero((extremes == extremes[0]).all(0) & (extremes[0] != 0))
        return int(columns[0]) if len(columns) else None

    def compute_null_log_likelihood(self) -> float:
        """Return the maximum log likelihood with only the intercept and the offset."""
        totals = self.dataset.class_totals
        has_intercept = self.has_intercept or self.constant_column is not None
        if self.dataset.offsets is None:
            probabilities = totals / totals.sum() if has_intercept else 1 / self.class_count
            return float((totals * np.log(probabilities)).sum())
        # A matrix needs a column. The penalty keeps the coefficient of this all-zero one at 0.
        dataset = self._replace_matrix(np.zeros((len(self.weights), 1)))
        options = FitOptions(fit_intercept=has_intercept, polish=True)
        return -fit_penalized(dataset, ElasticNet(1.0), options).solution.objective

    @property
    def can_check_separation(self) -> bool:
        """Whether the rows are in memory, and few enough for `find_separation`."""
        shape = self.solver_problem.objective.shape
        element_count = shape.row_count * self.term_count * (self.class_count - 1) ** 2
        return element_count <= MAX_SEPARATION_ELEMENTS and not shape.is_streamed

    def has_flat_direction(self, hessian: Array) -> bool:
        """Return whether some direction has almost no curvature, as it has under separation."""
        shifted = hessian - MIN_CURVATURE * self.objective.weight_scale * np.eye(len(hessian))
        return not invert_positive_definite(shifted[None])[0] < np.inf

    def find_separation(self, parameters: Array) -> Separation | None:
        """Return the separation of the rows of all ranks, given the `parameters` of a fit."""
        dataset, reparameterization = self.dataset, self.reparameterization
        local = self.design, dataset.matrix.read_rows(None), dataset.class_indices, self.offsets.T
        rows = dataset.positive_weight_rows
        by_rank = self.communicator.all_gather([values[rows] for values in local])
        design, X, class_indices, offsets = map(np.concatenate, zip(*by_rank, strict=True))
        scales = np.abs(X - np.median(X, 0) * self.has_intercept).mean(0)
        scales = np.tile(np.r_[np.zeros(int(self.has_intercept)), scales], self.class_count - 1)
        logits = reparameterization.compute_logits(parameters, design, offsets.T)
        coefficient_map = reparameterization.coefficient_map
        return find_separation(design, class_indices, logits, coefficient_map, scales)

    def diagnose_estimability(self, separation: Separation | None) -> tuple[Diagnostic, ...]:
        """Return a diagnostic for any aliased columns, and one for any `separation`."""
        names, diagnostics = self.dataset.feature_names, []
        if (rank := self.reparameterization.rank) and len(rank.aliased):
            diagnostics.append(Diagnostic("collinearity", rank.describe(names, self.has_intercept)))
        if separation:
            directions = separation.direction.reshape(-1, self.term_count)[:, self.has_intercept :]
            message = (
                "No finite estimate exists: there is "
                f"{'complete' if separation.is_complete else 'quasi-complete'} separation of "
                f"{separation.row_count:,} rows by "
                f"{format_columns(np.flatnonzero(directions.any(0)), names)}, whose coefficients "
                "grow without limit. Use firth=True, or a penalty with alpha above 0."
            )
            diagnostics.append(Diagnostic("separation", message))
        return tuple(diagnostics)
