"""A small dense matrix in plain NumPy, which neither imports numba nor compiles a kernel."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from torchlogit.common.arrays import HOST, Array, Precision
from torchlogit.matrices import (
    UNSCALED,
    PassSums,
    RowFunction,
    RowWeights,
    Scaling,
    estimate_dense_scaling,
)


@dataclass(frozen=True)
class NumpyDense:
    """Implements `Matrix` with a standardized copy, in float64 at every `precision`.

    It is not a `HostMatrix`, so the planner selects only general solvers, and each loss uses its
    reference formula.
    """

    values: Array
    scaling: Scaling = UNSCALED

    device = HOST

    @property
    def row_count(self) -> int:
        return len(self.values)

    @property
    def feature_count(self) -> int:
        return self.values.shape[1]

    @property
    def mean_row_length(self) -> float:
        return self.feature_count

    @cached_property
    def _design(self) -> Array:
        """The standardized columns, followed by any intercept column."""
        scaling, count = self.scaling, self.feature_count
        design = np.ones((self.row_count, count + scaling.has_intercept))
        design[:, :count] = self.values
        if scaling.center is not None and scaling.scale is not None:
            design[:, :count] -= scaling.center
            design[:, :count] /= scaling.scale
        return design

    def select_rows(self, rows: Array) -> Self:
        return replace(self, values=self.values[rows])

    def select_columns(self, features: Array) -> Self:
        scaling = self.scaling.select_columns(features)
        return replace(self, values=self.values[:, features], scaling=scaling)

    def read_rows(self, rows: Array | None) -> Array:
        return self.values if rows is None else self.values[rows]

    def estimate_scaling(self, rows: Array, has_intercept: bool, min_scale: float) -> Scaling:
        return estimate_dense_scaling(self.read_rows(rows), has_intercept, min_scale)

    def standardize(self, scaling: Scaling) -> Self:
        return replace(self, scaling=scaling)

    def find_invalid_value(self, limit: float) -> tuple[int, int, float] | None:
        for row, column in np.argwhere(~(abs(self.values) <= limit))[:1].tolist():
            return row, column, float(self.values[row, column])
        return None

    def matmul(self, coef: Array) -> Array:
        return self.values @ coef.T

    def accumulate_gradient(
        self, coef: Array, row_function: RowFunction, precision: Precision
    ) -> PassSums:
        residuals, sums, maxima = row_function.apply(coef @ self._design.T, slice(None))
        return PassSums(residuals @ self._design, sums.tolist(), maxima.tolist())

    def compute_grams(self, weights: RowWeights, count: int, precision: Precision) -> Array:
        design = self._design
        return np.stack([(design.T * weight) @ design for weight in weights(slice(None))])

    def compute_gram_diagonal(self, weights: RowWeights) -> Array:
        return weights(slice(None)) @ np.square(self._design)
