"""The ordinal objective of a solver's `Problem`, in the linear parameters followed by the gaps."""

from dataclasses import replace

import numpy as np

from torchlogit.backends.cpu import NumbaDense, NumpyDense, RowRanges, split_rows
from torchlogit.common.arrays import Array, or_ones
from torchlogit.fitting.unpenalized.objectives import (
    BatchedLogLoss,
    BatchedObjective,
    ObjectiveEvaluation,
)
from torchlogit.losses.protocol import GRADIENT
from torchlogit.objective import Problem
from torchlogit.objective.rows import InMemoryRowSums
lazy from torchlogit.backends.cpu.kernels.column_products import TILE_ROWS
lazy from torchlogit.backends.cpu.kernels.memory import aligned_zeros
lazy from torchlogit.backends.cpu.kernels.ordinal_hessian import (
    OrdinalBuffers,
    OrdinalRows,
    accumulate_derivatives,
)
lazy from torchlogit.backends.cpu.kernels.products import GROUP_SIZE
lazy from torchlogit.backends.cpu.tiling import Tiling

_MAX_FUSED_COLUMNS = 128  # With more, the Gram matrix dominates, and the general one is faster.
_ROW_NANOSECONDS, _PRODUCT_NANOSECONDS = 40, 0.03  # From these, `split_rows` picks a thread count.


def create_objective(problem: Problem, order: Array) -> BatchedObjective:
    """Return the objective of `problem`, whose own parameters are `parameters[order]`."""
    rows = problem.objective.rows
    assert isinstance(rows, InMemoryRowSums)
    if isinstance(rows.matrix, NumbaDense) and rows.matrix.feature_count <= _MAX_FUSED_COLUMNS:
        return FusedObjective(rows, problem.objective.weight_scale)
    if isinstance(rows.matrix, NumpyDense):  # Few rows do not average out float32 curvatures.
        rows = replace(rows, cached_logits=rows.cached_logits.astype(np.float64))
        problem = replace(problem, objective=replace(problem.objective, rows=rows))
    return _ReorderedObjective(problem, order)


class _ReorderedObjective:
    """Works on any matrix, with a pass over the rows for the Hessian's row of each gap."""

    is_hessian_exact = True

    def __init__(self, problem: Problem, order: Array) -> None:
        self._objective, self._order = BatchedLogLoss(problem), order
        self.weight_scale = self._objective.weight_scale

    def evaluate(self, parameters: Array) -> ObjectiveEvaluation:
        values, gradients, hessians = self._objective.evaluate(parameters[:, self._order])
        inverse = self._order.argsort()
        return ObjectiveEvaluation(
            values, gradients[:, inverse], hessians[:, *np.ix_(inverse, inverse)]
        )


class FusedObjective:
    """Needs one pass over a dense matrix, whatever the number of levels."""

    is_hessian_exact = True

    def __init__(self, rows: InMemoryRowSums, weight_scale: float) -> None:
        assert isinstance(rows.matrix, NumbaDense)
        self._matrix, self._loss, self.weight_scale = rows.matrix, rows.loss, weight_scale
        row_count = len(rows.labels)
        offsets = np.zeros(row_count) if rows.offsets is None else rows.offsets[0]
        self._rows = OrdinalRows(rows.labels, or_ones(rows.weights, row_count), offsets)
        self._inner_totals = np.bincount(rows.labels, rows.weights)[1:-1]
        self._last: tuple[Array, tuple[float, Array, Array]] | None = None

    def evaluate(self, parameters: Array) -> ObjectiveEvaluation:
        parts = zip(*map(self._evaluate_once, parameters), strict=True)
        return ObjectiveEvaluation(*(self.weight_scale * np.array(part) for part in parts))

    def _evaluate_once(self, parameters: Array) -> tuple[float, Array, Array]:
        """Reuse the last result, since a start is tested before Newton's method evaluates it."""
        if (last := self._last) is None or not np.array_equal(last[0], parameters):
            self._last = last = parameters.copy(), self._differentiate(parameters)
        return last[1]

    def _differentiate(self, parameters: Array) -> tuple[float, Array, Array]:
        gap_count = self._loss.extra_count
        coef, gaps = np.split(parameters, [size := len(parameters) - gap_count])
        upper, lower, *barrier_table = self._loss.create_kernel_table(GRADIENT, gaps)
        barrier, barrier_derivative, log_curvature = (x[1:-1] for x in barrier_table)
        loss, gradient, gram, cross_products, bound_sums = self._sum_rows(
            coef, np.r_[lower[0], upper]
        )
        # Shape (bounds, gaps). The first threshold is 0, and the outer bounds have zero sums.
        by_gap = np.tri(gap_count + 3, gap_count, -2)
        gram, cross_block = np.tril(gram[:size, :size]), -by_gap.T @ cross_products[:, :size]
        gap_block = (by_gap.T * bound_sums[1]) @ by_gap
        gap_block += np.diag(self._inner_totals * np.exp(log_curvature))
        gap_gradient = bound_sums[0] @ by_gap + self._inner_totals * barrier_derivative
        return (
            float(loss + self._inner_totals @ barrier),
            np.r_[gradient[:size], gap_gradient],
            np.block([[gram + np.tril(gram, -1).T, cross_block.T], [cross_block, gap_block]]),
        )

    def _sum_rows(self, coef: Array, bounds: Array) -> list[Array]:
        """Return the loss without the barrier, and then the sums of `OrdinalBuffers`."""
        matrix, pitch = self._matrix, len(coef) + -len(coef) % GROUP_SIZE
        columns = matrix.values.T if isinstance(matrix.values, np.ndarray) else matrix.values
        source = Tiling.from_columns(columns, matrix.rows, matrix.scaling, np.dtype(float)).source
        padded_coef = np.pad(coef, (0, pitch - len(coef)))

        def accumulate(ranges: RowRanges) -> tuple[float | Array, ...]:
            buffers = OrdinalBuffers(
                tile=aligned_zeros(TILE_ROWS, pitch, float),
                scaled=aligned_zeros(TILE_ROWS, pitch, float),
                row_values=np.zeros((5, TILE_ROWS)),
                gradient=np.zeros(pitch),
                gram=np.zeros((pitch, pitch)),
                cross_products=aligned_zeros(len(bounds), pitch, float),
                bound_sums=np.zeros((2, len(bounds))),
            )
            loss = sum(
                accumulate_derivatives(
                    source, self._rows, start, stop, padded_coef, bounds, buffers
                )
                for start, stop in ranges
            )
            return loss, *buffers[3:]

        nanoseconds = matrix.row_count * (_ROW_NANOSECONDS + _PRODUCT_NANOSECONDS * pitch**2)
        parts = split_rows(accumulate, matrix.row_count, nanoseconds)
        return [np.sum(part, 0) for part in zip(*parts, strict=True)]
