"""Coordinate descent on dense columns that are far from zero, in a model without an intercept.

Such columns are nearly parallel, so each update would undo the previous one. A step d is therefore
computed on the centered columns, with an intercept b and the constraint b = means @ d. The
constraint enters as an augmented Lagrangian: its multiplier shifts the gradient, and its quadratic
term is one more row of the matrix, (-means, 1).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from torchlogit.backends.cpu.kernels.coordinate_descent import CscMatrix, pad_row_count
from torchlogit.backends.cpu.kernels.memory import aligned_zeros
from torchlogit.common.arrays import Array
from torchlogit.solvers.certificate import center_subgradient
from torchlogit.solvers.preconditioner import Preconditioner
from torchlogit.solvers.state import SolverState
from torchlogit.solvers.tolerance import TINY

# The added row's curvature in a typical column, relative to that of the centered rows. More would
# correlate the columns again, and less would enforce the constraint loosely.
_CONSTRAINT_CURVATURE = 0.3
_MIN_SQUARED_NORM = 1e-100  # For a class whose coefficients are all zero.


@dataclass(frozen=True)
class ImplicitIntercept:
    """The augmented matrix, and the conversions to and from its variables."""

    matrix: CscMatrix
    means: Array
    constraint_weight: float
    """The added row's curvature, as a fraction of the total over the other rows."""

    @classmethod
    def create(cls, matrix: CscMatrix, row_count: int) -> Self | None:
        """Return None if `matrix` is sparse, or if its columns' variances outweigh their means."""
        if len(matrix.indices):
            return None
        values = matrix.values.reshape(len(matrix.indptr) - 1, -1)[:, :row_count]
        means, pitch = values.mean(1, dtype=np.float64), pad_row_count(row_count + 1)
        augmented = aligned_zeros(len(means) + 1, pitch, np.float32)
        np.subtract(values, means[:, None].astype(np.float32), out=augmented[:-1, :row_count])
        variance_ratio = float(np.vdot(augmented, augmented) / (row_count * means @ means + TINY))
        if not 0 < variance_ratio < 1:
            return None
        augmented[:-1, row_count], augmented[-1, : row_count + 1] = -means, 1
        matrix = CscMatrix(np.arange(len(augmented) + 1) * pitch, matrix.indices, augmented.ravel())
        return cls(matrix, means, _CONSTRAINT_CURVATURE * variance_ratio)

    def split_gradient(self, state: SolverState) -> tuple[Array, Array]:
        """Return the gradients of the centered columns and of b, which is the multiplier."""
        _, multiplier = center_subgradient(state, Preconditioner(state.objective, "float64", None))
        return state.current.gradient - multiplier * self.means, multiplier

    def append_row(self, curvatures: Array, factors: Array) -> tuple[Array, Array]:
        """Extend these two fields of the kernel's `Rows` by the row of the constraint."""
        if len(factors) == 1:
            weight = self.constraint_weight * factors.sum(1, keepdims=True)
            return np.c_[curvatures, 1 / weight], np.c_[factors, weight]
        # As in the other rows, a shift that all classes share has no curvature.
        weight = self.constraint_weight * np.vecdot(curvatures, 1 - factors)
        return np.c_[curvatures, weight], np.c_[factors, weight / weight.sum()]

    def absorb(self, step: Array, is_nonzero: Array) -> Array:
        """Return `step` without b, made feasible by the least change within `is_nonzero`."""
        coef_step, direction = step[:, :-1], is_nonzero[:, :-1] * self.means
        violation = step[:, -1] - coef_step @ self.means
        weights = 1 / (direction @ self.means + _MIN_SQUARED_NORM)
        if len(step) > 1:
            violation -= np.average(violation, weights=weights)
        lengths = violation * weights
        feasible: Array = coef_step + lengths[:, None] * direction
        return feasible
