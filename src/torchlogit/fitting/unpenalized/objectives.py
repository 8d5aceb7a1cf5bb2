"""The negative log likelihood and Firth's penalized form, with their dense Hessians.

Each objective takes a stack of parameter vectors, so that one pass over the rows can serve all the
searches for profile likelihood limits. `minimize_objective` evaluates one vector at a time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from torchlogit.backends.cpu import RowRanges, split_rows, sum_in_place
from torchlogit.backends.cpu.kernels import firth, firth_search
from torchlogit.backends.cpu.kernels.firth import TILE_SIZE
from torchlogit.backends.cpu.kernels.memory import aligned_empty, aligned_zeros
from torchlogit.backends.cpu.kernels.products import GROUP_SIZE
from torchlogit.common.arrays import Array, to_device_of, to_numpy
from torchlogit.fitting.unpenalized.rank import compute_pseudoinverse, invert_positive_definite
from torchlogit.objective import Problem
from torchlogit.solvers import DenseResult, minimize_dense
from torchlogit.solvers.dense_newton import TARGET_DECREMENT

DEFAULT_MAX_ITER = 200  # Under separation, the decrement needs up to about 35 steps.
# A Hessian is reused until a logit has changed by this much, which changes no standard error by
# more than 1e-5 of its value.
MAX_STALE_LOGIT_CHANGE = 2e-5
# Nanoseconds of one evaluation. Beyond this, two threads gain more than Python's overhead costs.
MAX_COMPILED_SEARCH_WORK = 25_000
# A row with more leverage often gives Firth's objective several minima, among which the general
# line search must choose.
MAX_COMPILED_LEVERAGE = 0.6
MIN_THREADED_WORK = 200_000  # Nanoseconds. A second thread would not speed up a shorter pass.
# Firth's penalty does not grow with the weights, and may be all that keeps a coefficient finite.
# So its tolerance scales with the mean weight only above 1e12, where rounding error requires it.
FIRTH_WEIGHT_SCALE_FACTOR = 1e-12


class ObjectiveEvaluation(NamedTuple):
    """An objective's values and derivatives. The first axes index the parameter vectors."""

    values: Array
    gradients: Array
    hessians: Array


class BatchedObjective(Protocol):
    """A nonnegative function that is summed over the rows, with their original weights."""

    weight_scale: float
    """The factor that multiplies tolerances, which is usually about the mean row weight."""
    is_hessian_exact: bool

    def evaluate(self, parameters: Array) -> ObjectiveEvaluation:
        """Return the value and derivatives at each row of `parameters`."""


def minimize_objective(
    objective: BatchedObjective,
    start: Array,
    basis: Array | None = None,
    max_iter: int = DEFAULT_MAX_ITER,
) -> DenseResult:
    """Minimize `objective` by Newton's method. With a `basis`, search only `start + basis @ z`.

    That reparameterization imposes linear constraints. The result's parameters are then those of
    the full space, and its Hessian is with respect to z.
    """
    if basis is None and isinstance(objective, FirthObjective) and objective.has_compiled_searches:
        result = objective.minimize_compiled(start)
        if result and len(result.history) <= max_iter + 1:
            return result

    def evaluate(coordinates: Array) -> tuple[float, Array, Array]:
        parameters = coordinates if basis is None else start + basis @ coordinates
        values, gradients, hessians = objective.evaluate(parameters[None])
        if basis is None:
            return float(values[0]), gradients[0], hessians[0]
        return float(values[0]), gradients[0] @ basis, basis.T @ hessians[0] @ basis

    result = minimize_dense(
        evaluate,
        start if basis is None else np.zeros(basis.shape[1]),
        compute_pseudoinverse,
        weight_scale=objective.weight_scale,
        max_iter=max_iter,
        is_hessian_exact=objective.is_hessian_exact,
    )
    return (
        result if basis is None else result._replace(parameters=start + basis @ result.parameters)
    )


class BatchedLogLoss:
    """The negative log likelihood of a solver's `Problem`, whose rows may be sparse or sharded."""

    is_hessian_exact = True

    def __init__(self, problem: Problem) -> None:
        self._objective, self._null_parameters = problem.objective, problem.null_parameters
        self.weight_scale = problem.objective.weight_scale
        self._hessian, self._hessian_logit_change = np.empty((0, 0)), math.inf

    def evaluate(self, parameters: Array) -> ObjectiveEvaluation:
        parts = zip(*map(self._evaluate_one, parameters), strict=True)
        return ObjectiveEvaluation(*(self.weight_scale * np.array(part) for part in parts))

    def _evaluate_one(self, parameters: Array) -> tuple[float, Array, Array]:
        objective = self._objective
        free_parameters = to_device_of(parameters.copy(), self._null_parameters)
        iterate = objective.evaluate(objective.from_free(free_parameters), "float64")
        # Two logits of a multinomial can move in opposite directions.
        self._hessian_logit_change += iterate.max_logit_change * min(len(iterate.parameters), 2)
        if not self._hessian_logit_change <= MAX_STALE_LOGIT_CHANGE:
            self._hessian = to_numpy(objective.compute_hessian("float64"))
            self._hessian_logit_change = 0.0
        return iterate.value, to_numpy(objective.to_free(iterate.gradient)).ravel(), self._hessian


class TiledLogLoss:
    """The negative log likelihood of a dense copy of the design, evaluated by one kernel.

    For few rows it has far less overhead than `BatchedLogLoss`.
    """

    is_hessian_exact = True

    def __init__(self, design: Array, class_indices: Array, weights: Array, offsets: Array) -> None:
        """Copy the rows into tiles. `offsets` has shape (classes - 1, rows)."""
        (self.row_count, self.column_count), self.output_count = design.shape, len(offsets)
        padded_row_count = math.ceil(self.row_count / TILE_SIZE) * TILE_SIZE
        row_stride = math.ceil(self.column_count / GROUP_SIZE) * GROUP_SIZE
        rows = aligned_zeros(padded_row_count, row_stride, np.float64)
        rows[: self.row_count, : self.column_count] = design

        def to_tiles(values: Array) -> Array:
            padded = np.zeros((len(values), padded_row_count))
            padded[:, : self.row_count] = values
            return padded.reshape(len(values), -1, TILE_SIZE).swapaxes(0, 1).copy()

        columns = aligned_empty(padded_row_count, self.column_count, np.float64)
        columns = columns.reshape(-1, self.column_count, TILE_SIZE)
        columns.mT[:] = rows.reshape(-1, TILE_SIZE, row_stride)[..., : self.column_count]
        self.tiles = firth.TiledDesign(
            rows=rows,
            columns=columns,
            indicators=to_tiles(class_indices == np.arange(1, self.output_count + 1)[:, None]),
            offsets=to_tiles(offsets),
            weights=to_tiles(weights[None])[:, 0],
        )
        self.weight_scale = float(weights.sum()) / self.row_count
        block_count = padded_row_count * self.output_count**2
        self.nanoseconds = block_count * (15 + self.column_count**2 / 15)
        """The estimated time of one evaluation, from its exponentials and outer products."""

    def evaluate(self, parameters: Array) -> ObjectiveEvaluation:
        return self.evaluate_with_probabilities(parameters)[0]

    def evaluate_with_probabilities(self, parameters: Array) -> tuple[ObjectiveEvaluation, Array]:
        """Return `evaluate`'s result, and the probabilities in the layout of `kernels.firth`."""
        tile_count, output_count = len(self.tiles.weights), self.output_count
        probabilities = np.empty((len(parameters), tile_count, 2 * output_count, TILE_SIZE))
        by_class = np.ascontiguousarray(parameters).reshape(-1, output_count, self.column_count)
        return self.run_kernel(firth.accumulate_log_loss, by_class, probabilities), probabilities

    def run_kernel(
        self, kernel: Callable[..., None], inputs: Array, probabilities: Array
    ) -> ObjectiveEvaluation:
        """Sum `kernel` over all tiles, for each parameter vector or inverse Hessian in `inputs`."""
        tiles, output_count, column_count = self.tiles, self.output_count, self.column_count
        batch_size, tile_count, size = len(inputs), len(tiles.weights), output_count * column_count

        def accumulate(tile_ranges: RowRanges) -> tuple[Array, Array]:
            buffer = aligned_empty(column_count + output_count + 4, TILE_SIZE, np.float64)
            scratch = buffer[: column_count + 1], buffer[column_count + 1 :]
            sums = np.zeros((batch_size, size + 1))
            block_shape = column_count, tiles.rows.shape[1]
            blocks = np.zeros((batch_size, output_count, output_count, *block_shape))
            for start, stop in tile_ranges:
                kernel(tiles, start, stop, inputs, scratch, probabilities, sums, blocks)
            return sums, blocks

        if (work := batch_size * self.nanoseconds) < MIN_THREADED_WORK:
            sums, blocks = accumulate(iter([(0, tile_count)]))
        else:
            results = split_rows(accumulate, tile_count, work)
            sums, blocks = (sum_in_place(list(part)) for part in zip(*results, strict=True))
        hessians = np.empty((batch_size, size, size))
        firth.assemble_hessians(blocks, hessians)
        return ObjectiveEvaluation(sums[:, -1], sums[:, :-1], hessians)


class FirthObjective:
    """The negative log likelihood minus log(det(information)) / 2, plus a constant (Firth, 1993).

    The Hessian is approximated by the information of rows whose weights are raised by their
    leverage. That is exact for a saturated model, and close for others.
    """

    is_hessian_exact = False

    def __init__(self, log_loss: TiledLogLoss) -> None:
        """Take the log loss of a design whose columns are orthogonal, with a mean square of 1."""
        self._log_loss = log_loss
        self.weight_scale = max(log_loss.weight_scale * FIRTH_WEIGHT_SCALE_FACTOR, 1.0)
        max_eigenvalue = log_loss.row_count * log_loss.tiles.weights.max()
        self.constant = log_loss.output_count * log_loss.column_count * math.log(max_eigenvalue) / 2
        """An upper bound on log(det(information)) / 2, which keeps the objective positive."""
        rows = log_loss.tiles.rows
        self.has_compiled_searches = bool(
            log_loss.nanoseconds <= MAX_COMPILED_SEARCH_WORK
            and log_loss.output_count == 1
            and np.vecdot(rows, rows).max() <= MAX_COMPILED_LEVERAGE * log_loss.row_count
        )
        """Whether the problem is small, binary and without an outlier."""

    def _create_search_problem(self) -> firth_search.SearchProblem:
        tiles, row_count, size = (
            self._log_loss.tiles,
            self._log_loss.row_count,
            self._log_loss.column_count,
        )
        return firth_search.SearchProblem(
            tiles.rows[:row_count, :size].T.copy(),
            tiles.indicators.ravel(),
            tiles.offsets.ravel(),
            tiles.weights.ravel(),
            np.empty((firth_search.ROW_BUFFER_COUNT, row_count)),
            np.empty((firth_search.MATRIX_COUNT, size, size)),
            np.zeros((firth_search.VECTOR_COUNT, size)),
            np.empty(firth_search.MAX_EVALUATIONS),
        )

    def minimize_compiled(self, start: Array) -> DenseResult | None:
        """Return the minimum that one compiled search reaches from `start`, or None if it fails."""
        problem, points = self._create_search_problem(), np.array([start], float)
        tolerance = TARGET_DECREMENT * self.weight_scale
        count, first_decrement, decrement = firth_search.run_searches(
            problem, points, points[:0], 0.0, tolerance
        )
        if math.isnan(points[0, 0]):
            return None
        history = (problem.values[:count] + self.constant).tolist()
        return DenseResult(
            points[0], problem.matrices[0], history, first_decrement, decrement, True
        )

    def search_limits(
        self, starts: Array, contrasts: Array, value: float, tolerance: float
    ) -> Array:
        """Return the points of objective `value` that maximize `contrasts`, or NaN on failure."""
        points, problem = starts.copy(), self._create_search_problem()
        firth_search.run_searches(problem, points, contrasts, value - self.constant, tolerance)
        return points

    def evaluate(self, parameters: Array) -> ObjectiveEvaluation:
        log_loss = self._log_loss
        evaluation, probabilities = log_loss.evaluate_with_probabilities(parameters)
        losses, gradients, inverses = evaluation
        log_determinants = invert_positive_definite(inverses)  # Inverts the Hessians in place.
        block_shape = log_loss.output_count, log_loss.column_count
        blocks = inverses.reshape(-1, *block_shape, *block_shape).swapaxes(2, 3).copy()
        penalty = log_loss.run_kernel(firth.accumulate_firth_penalty, blocks, probabilities)
        # fmin turns the NaN of a singular information matrix into infinity.
        values = np.fmin(losses + (self.constant - log_determinants / 2), np.inf)
        return ObjectiveEvaluation(values, gradients + penalty.gradients, penalty.hessians)
