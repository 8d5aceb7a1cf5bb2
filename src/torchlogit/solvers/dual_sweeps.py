"""The sweeps of dual coordinate descent: the order of the rows, threads, and dense columns."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from torchlogit.backends.cpu import CsrMatrix, RowRanges, get_thread_count, split_rows
from torchlogit.backends.cpu.kernels import dual_coordinate_descent as kernel
from torchlogit.common.arrays import Array
from torchlogit.common.linalg import cholesky, solve_triangular
from torchlogit.solvers.cost_model import CostModel

_SAMPLE_ROWS = 200
# A column is dense if its mean square is this fraction of the sparse columns' total, and dense
# columns are worth a copy if together they have the second fraction.
_MIN_COLUMN_FRACTION, _MIN_TOTAL_FRACTION = 0.008, 0.15
# The copy is either small, or has one column for this many values in an average row.
_MAX_DENSE_COLUMNS, _MAX_SMALL_COPY_ELEMENTS, _VALUES_PER_DENSE_COLUMN = 64, 1_000_000, 8
# The proximal term leaves one dense column, and all of them, these fractions of a row's
# curvature ratio.
_COLUMN_CURVATURE_RATIO, _TOTAL_CURVATURE_RATIO = 0.02, 0.2
# The sum over all rows. With less, the multipliers would converge slowly.
_MIN_SUMMED_CURVATURE_RATIO = 20

_RUN_LENGTH = 4  # Adjacent rows are visited together, since memory serves them faster.
_RUN_OFFSETS = np.arange(_RUN_LENGTH)
_MAX_VALUES_PER_CALL, _MAX_ROWS_PER_CALL = 20_000_000, 2**16  # Ctrl-C is handled between calls.
_MERGES_PER_SWEEP = 4
_PARALLEL_OVERESTIMATE = 1.2  # Each thread overstates its own updates, to allow for the other's.
_TWO_THREAD_WORK = 1e6  # Nanoseconds, enough for `split_rows` to use a second thread.
# Rows above this multiple of the mean gap are revisited, if they hold this fraction of the total,
# until their gap has fallen by the ratio.
_LARGE_GAP_FACTOR, _LARGE_GAP_FRACTION, _REVISITED_GAP_RATIO = 10, 0.15, 0.003
_MAX_REVISITS = 50


def estimate_mean_squares(matrix: CsrMatrix) -> Array:
    """Return each column's mean square, from a sample of the rows."""
    sample = matrix.values[:: matrix.values.shape[0] // _SAMPLE_ROWS + 1]
    squares = np.square(sample.data, dtype=float) / sample.shape[0]
    return np.bincount(sample.indices, squares, matrix.feature_count)


def _find_dense_features(matrix: CsrMatrix, mean_squares: Array) -> Array:
    """Return the sorted indices of the few features that outweigh many others."""
    row_length, stored = matrix.mean_row_length, np.flatnonzero(mean_squares != 0)
    affordable_count = max(
        row_length / _VALUES_PER_DENSE_COLUMN, _MAX_SMALL_COPY_ELEMENTS / matrix.row_count
    )
    max_count = int(min(_MAX_DENSE_COLUMNS, affordable_count, row_length, len(stored) - 1))
    largest = stored[np.argpartition(-mean_squares[stored], max_count)[:max_count]]
    sparse_total = mean_squares.sum() - mean_squares[largest].sum()
    dense = largest[mean_squares[largest] > _MIN_COLUMN_FRACTION * sparse_total]
    is_worth_copying = mean_squares[dense].sum() > _MIN_TOTAL_FRACTION * sparse_total
    return np.sort(dense) if is_worth_copying else dense[:0]


class DenseColumns:
    """The intercept and the few columns that outweigh many words, by the method of multipliers.

    A row's update would mostly move these coefficients, and the next row's would move them back.
    So the sweeps hold them near a center, by a proximal term proportional to their Gram matrix.
    Between sweeps the center moves to the coefficients, so the term vanishes at convergence.
    `variables` are the coefficients in the basis where it and the L2 term sum to the identity.
    """

    def __init__(self, matrix: CsrMatrix, mean_squares: Array, alpha: float) -> None:
        self.features = _find_dense_features(matrix, mean_squares)
        count, intercept = len(self.features), [matrix.feature_count] * matrix.scaling.has_intercept
        self.indices = np.array([*self.features, *intercept], np.intp)
        block = np.ones((matrix.row_count, len(self.indices)))
        if count:
            selected = matrix.select_columns(self.features)
            selected.copy_into(block[:, :count])
        self.squared_norms = np.einsum("ij,ij->i", block[:, :count], block[:, :count])

        sparse_total = np.delete(mean_squares, self.features).sum()
        curvature_ratio = min(_COLUMN_CURVATURE_RATIO, _TOTAL_CURVATURE_RATIO / (count + 1))
        proximal_weight = alpha / (
            max(curvature_ratio * len(block), _MIN_SUMMED_CURVATURE_RATIO) * sparse_total
        )
        self._l2_weight = alpha * (self.indices < matrix.feature_count)
        self._factor, _ = cholesky(proximal_weight * (block.T @ block) + np.diag(self._l2_weight))
        self._inverse_factor = solve_triangular(self._factor, np.eye(len(self.indices)))
        self.values, self.variables = block @ self._inverse_factor.T, np.zeros(len(self.indices))

    def get_coefficients(self) -> Array:
        coefficients: Array = self.variables @ self._inverse_factor
        return coefficients

    def set_coefficients(self, coefficients: Array) -> None:
        self.variables[:] = coefficients @ self._factor

    def compute_infeasibility(self, signed_weights: Array, probabilities: Array) -> Array:
        """Return X.T @ (signed_weights * probabilities) - l2_weight * coefficients."""
        row_sums = np.einsum("i,i,ij->j", signed_weights, probabilities, self.values)
        infeasibility: Array = self._factor @ row_sums - self._l2_weight * self.get_coefficients()
        return infeasibility

    def update_multipliers(self, infeasibility: Array) -> None:
        """Move the center of the proximal term to the current coefficients."""
        self.variables += self._inverse_factor @ infeasibility


class Sweeper:
    """Visits the rows in random order, on one thread or on two.

    Two threads update their own copies of the coefficients, and then add their changes, as in
    CoCoA+ (Ma et al., 2015). With more threads, that sum can overshoot by more than it gains.
    """

    def __init__(
        self,
        matrix: CsrMatrix,
        duals: kernel.DualVariables,
        dense: DenseColumns,
        cost_model: CostModel,
    ) -> None:
        self._source, self._duals = matrix.source, duals
        self._dense = kernel.DenseBlock(
            dense.features, dense.squared_norms, dense.values, dense.variables
        )
        self._generator = np.random.default_rng(0)
        min_value_count = max(
            cost_model.min_parallel_dual_values,
            cost_model.min_parallel_dual_values_per_column * matrix.feature_count,
        )
        value_count = matrix.row_count * matrix.mean_row_length
        self._is_parallel = get_thread_count() > 1 and value_count >= min_value_count
        max_rows = min(_MAX_VALUES_PER_CALL / (matrix.mean_row_length + 1), _MAX_ROWS_PER_CALL)
        min_call_count = _MERGES_PER_SWEEP if self._is_parallel else 1
        self._call_count = max(int(matrix.row_count / max_rows) + 1, min_call_count)

    def sweep(self) -> float:
        """Update every row once, and return the sum of their duality gaps before the updates."""
        row_count = len(self._duals.gaps)
        starts = np.arange(-self._generator.integers(_RUN_LENGTH), row_count, _RUN_LENGTH)
        self._generator.shuffle(starts)
        runs_per_call = -(-len(starts) // self._call_count)
        chunks = (
            (starts[i : i + runs_per_call, None] + _RUN_OFFSETS).ravel()
            for i in range(0, len(starts), runs_per_call)
        )
        orders = (order[(order >= 0) & (order < row_count)] for order in chunks)
        if self._is_parallel:
            return self._revisit_large_gaps(self._update_in_parallel(orders))
        return self._revisit_large_gaps(sum(map(self._update_rows, orders)))

    def _update_rows(self, order: Array) -> float:
        return kernel.update_rows(self._source, self._duals, self._dense, order, 1.0)

    def _update_in_parallel(self, orders: Iterator[Array]) -> float:
        coef, variables, gap = self._duals.coef, self._dense.variables, 0.0
        duals = [self._duals._replace(coef=coef.copy()) for _ in range(2)]
        dense = [self._dense._replace(variables=variables.copy()) for _ in range(2)]

        def update_half(halves: list[Array], ranges: RowRanges) -> float:
            return sum(
                kernel.update_rows(
                    self._source, duals[i], dense[i], halves[i], _PARALLEL_OVERESTIMATE
                )
                for i, _ in ranges
            )

        for order in orders:
            job = partial(update_half, np.array_split(order, 2))
            gap += sum(split_rows(job, 2, _TWO_THREAD_WORK, 1))
            kernel.merge_copies(coef, duals[0].coef, duals[1].coef, _PARALLEL_OVERESTIMATE)
            kernel.merge_copies(
                variables, dense[0].variables, dense[1].variables, _PARALLEL_OVERESTIMATE
            )
        return gap

    def _revisit_large_gaps(self, total_gap: float) -> float:
        """Repeat the rows with large gaps, and return the new total.

        Nearly duplicate rows undo each other's updates, and come to hold much of the gap.
        """
        gaps = self._duals.gaps
        rows = np.flatnonzero(gaps > _LARGE_GAP_FACTOR * total_gap / len(gaps))
        if not (initial_gap := float(gaps[rows].sum())) > _LARGE_GAP_FRACTION * total_gap:
            return total_gap
        for _ in range(_MAX_REVISITS):
            if (gap := self._update_rows(rows)) < _REVISITED_GAP_RATIO * initial_gap:
                break
        return max(total_gap - initial_gap, 0) + gap
