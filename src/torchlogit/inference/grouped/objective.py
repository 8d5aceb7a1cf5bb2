"""The log loss of the logits offset + X @ coef + Z @ effects, and Newton's method for it.

Fixed effects minimize it as it is. The modes of random effects minimize it with a ridge.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from torchlogit.backends.cpu import RowRanges, split_rows
from torchlogit.backends.cpu.kernels import categorical as kernels
from torchlogit.common.arrays import Array, Precision
from torchlogit.data import Dataset, validate_allocation
from torchlogit.inference.design_matrices import to_dense
from torchlogit.inference.grouped.matrix import CategoricalMatrix, LevelRanges
from torchlogit.objective import Iterate, Objective
from torchlogit.solvers import DEFAULT_MAX_ITER, Tolerance
from torchlogit.solvers.newton import NewtonStep, run_newton
from torchlogit.solvers.state import IterationLog, SolverState

_LOSS_NANOSECONDS = 10  # The time for the loss of one row, without X.
_COPY_NANOSECONDS = 3  # The time to copy one element from a random row.
_SATURATED_MARGIN = 30.0  # Newton's method does not wait for a typical row to move beyond this.
_MAX_CONCLUSIVE_DECREMENT = 1e-8  # With a ridge, only the quadratic region has a smaller one.
_DESIGN_COPIES = 2  # A fit also holds the transformed or the absorbed columns.
_COPY_CHUNK_SIZE = 2**16  # Elements of X that are copied at a time.


class Outcomes(NamedTuple):
    """The outcomes of some rows of a two-class dataset."""

    signs: Array
    """1 for the modeled class, and otherwise -1."""
    weights: Array
    offsets: Array

    @classmethod
    def from_dataset(cls, dataset: Dataset, rows: Array) -> Outcomes:
        weights, offsets = dataset.weights, dataset.offsets
        return cls(
            2.0 * dataset.class_indices.take(rows) - 1,
            np.ones(len(rows)) if weights is None else weights.take(rows),
            np.zeros(len(rows)) if offsets is None else offsets[0].take(rows),
        )


def copy_columns(X: Any, rows: Array) -> Array:
    """Return `rows` of the dense or sparse float64 `X`, with the shape (columns, rows).

    Grouped binomial data have two copies of the rows of `X`, so the indices wrap around.
    """
    validate_allocation(
        _DESIGN_COPIES * X.shape[1] * len(rows) * np.dtype(float).itemsize,
        f"The {X.shape[1]:,} dense columns of {len(rows):,} rows",
        "Make a category with many levels a fixed effect or a random term.",
    )
    columns = np.empty((X.shape[1], len(rows)))
    rows = rows if rows.max() < X.shape[0] else rows % X.shape[0]

    def copy_by_column(ranges: RowRanges) -> None:
        for start, stop in ranges:
            for index in range(start, stop):
                X[:, index].take(rows, out=columns[index], mode="clip")  # Other modes copy twice.

    def copy_by_row(ranges: RowRanges) -> None:
        for start, stop in ranges:
            if is_dense:
                kernels.copy_transposed(X, rows, columns, start, stop)
            else:
                columns[:, start:stop] = to_dense(X[rows[start:stop]]).T

    is_dense, nanoseconds = isinstance(X, np.ndarray), _COPY_NANOSECONDS * columns.size
    if is_dense and X.strides[0] == X.itemsize:
        split_rows(copy_by_column, len(columns), nanoseconds)
    else:
        split_rows(copy_by_row, len(rows), nanoseconds, _COPY_CHUNK_SIZE // len(columns))
    return columns


class EffectsObjective:
    """The members of `Objective` that `run_newton` uses. Parameters are `coef`, then `effects`.

    `state` describes the rows at the parameters that were evaluated last.
    """

    # `is_penalized` disables the solver's separation test, which does not know about the effects.
    nonsmooth, weight_scale, is_penalized = None, 1.0, True

    def __init__(
        self, matrix: CategoricalMatrix, columns: Array, outcomes: Outcomes, ridge: float = 0.0
    ) -> None:
        """`columns` is X, with shape (columns, rows). `ridge` penalizes only the effects."""
        self.matrix, self.columns, self.offsets = matrix, columns, outcomes.offsets
        self._ridge, self._logits = ridge, np.empty(matrix.row_count)
        buffers = np.zeros((3, matrix.row_count))
        # An outlier x can dominate the curvature until exp(-margin) * x**2 is negligible.
        max_margin = _SATURATED_MARGIN + math.log(np.vecdot(columns, columns).max(initial=1))
        self.state = kernels.RowState(outcomes.signs, outcomes.weights, max_margin, *buffers)

    def evaluate(self, parameters: Array, precision: Precision = "float64") -> Iterate:
        matrix, state, logits = self.matrix, self.state, self._logits
        coef, effects = np.split(parameters, [len(self.columns)])
        parts = effects[: matrix.primary_count], effects[matrix.primary_count :]
        gradient = np.zeros(len(parameters))
        effects_gradient = gradient[len(coef) :]

        def sum_rows(ranges: LevelRanges) -> tuple[float, float, Array, Array]:
            values, change = [], 0.0
            by_coef, secondary = np.zeros(len(coef)), np.zeros(matrix.secondary_count)
            for rows in matrix.iter_row_chunks(ranges):
                block, losses = self.columns[:, rows], np.empty(rows.stop - rows.start)
                np.add(self.offsets[rows], coef @ block, out=logits[rows])
                kernels.add_product(matrix.entries, *parts, logits, rows.start, rows.stop)
                kernels.differentiate_rows(state, logits, losses, rows.start)
                values.append(losses.sum())
                change = max(change, logits[rows].max())
                by_coef += block @ state.residuals[rows]
                kernels.add_transposed_product(
                    matrix.entries,
                    state.residuals,
                    effects_gradient,
                    secondary,
                    rows.start,
                    rows.stop,
                )
            return sum(values), change, by_coef, secondary

        results = matrix.split_levels(sum_rows, _LOSS_NANOSECONDS + len(coef))
        values, changes, by_coef, secondary = zip(*results, strict=True)
        gradient[: len(coef)], effects_gradient[matrix.primary_count :] = (
            sum(by_coef),
            sum(secondary),
        )
        effects_gradient += self._ridge * effects
        value = sum(values) + self._ridge * (effects @ effects) / 2
        return Iterate(parameters, float(value), gradient, float(max(changes)), precision)


class NewtonResult(NamedTuple):
    """The last iterate of `minimize_effects`, and the step from there."""

    iterate: Iterate
    step: NewtonStep


class _CallbackSystem:
    """A `NewtonSystem` whose directions come from a function of the current iterate."""

    name, ill_conditioned_columns = "newton-elimination", None
    step: NewtonStep

    def __init__(
        self, state: SolverState, compute_direction: Callable[[Iterate], Array], is_penalized: bool
    ) -> None:
        self._state, self._compute_direction = state, compute_direction
        self._is_penalized = is_penalized

    def compute_step(self) -> NewtonStep:
        direction = self._compute_direction(self._state.current)
        decrement = -float(direction @ self._state.current.gradient)
        # A ridge keeps the curvature from vanishing, so a small decrement is conclusive.
        is_conclusive = self._is_penalized and decrement < _MAX_CONCLUSIVE_DECREMENT
        self.step = NewtonStep(direction, decrement, decrement, is_global_bound=is_conclusive)
        return self.step


def minimize_effects(
    objective: EffectsObjective,
    start: Iterate,
    compute_direction: Callable[[Iterate], Array],
    target_decrement: float,
    *,
    is_penalized: bool,
) -> NewtonResult:
    """Run Newton's method from `start`, which must be the iterate that was evaluated last."""
    tolerance = Tolerance(relative=math.inf, absolute=target_decrement, polish=False)
    state = SolverState(cast(Objective, objective), tolerance, IterationLog(DEFAULT_MAX_ITER))
    state.accept(start)
    system = _CallbackSystem(state, compute_direction, is_penalized)
    run_newton(state, system)
    return NewtonResult(state.current, system.step)
