"""The function that solvers minimize: a loss summed over rows, plus a penalty."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torchlogit.common.arrays import (
    DeviceArray,
    Precision,
    flatnonzero,
    get_diagonal,
    get_namespace,
)
from torchlogit.common.linalg import dot
from torchlogit.objective.rows import ProblemShape, RowSums
from torchlogit.penalties import BoundedL1, NonsmoothPenalty

_MAX_BLOCK_PARAMETERS = 200  # The Hessian of this many parameters costs a few passes.


class Iterate(NamedTuple):
    """The objective and its gradient at some parameters."""

    parameters: DeviceArray
    value: float
    gradient: DeviceArray
    """The gradient of the loss and the L2 term. Only `value` includes the nonsmooth term."""
    max_logit_change: float
    """The largest change in any row's logits since the previous evaluation."""
    precision: Precision
    """The precision of the matrix products."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value + float(self.gradient.sum()))


@dataclass(frozen=True)
class Objective:
    """loss(parameters) + sum(l2_weight * parameters**2) / 2 + nonsmooth(parameters).

    Parameters are standardized float64 arrays of shape (output_count, column_count). Hessians
    are those of the loss and the L2 term, at the parameters that were evaluated last.
    """

    rows: RowSums
    l2_weight: DeviceArray
    """One weight per column."""
    total_weight: float
    """The sum of the rows' weights."""
    weight_scale: float
    """The weights and the penalty were divided by this, so that a row weighs about 1."""
    nonsmooth: NonsmoothPenalty | None = None

    @property
    def shape(self) -> ProblemShape:
        return self.rows.shape

    @property
    def separable(self) -> BoundedL1:
        """The nonsmooth term, for the solvers that need each parameter's weight and bounds."""
        if not isinstance(self.nonsmooth, BoundedL1):
            raise TypeError(f"This solver needs a separable penalty, not {self.nonsmooth!r}.")
        return self.nonsmooth

    @cached_property
    def penalized_mask(self) -> DeviceArray:
        """The columns whose parameters the penalty keeps finite."""
        mask = self.l2_weight > 0
        return mask | self.nonsmooth.penalized_mask if self.nonsmooth else mask

    @cached_property
    def is_penalized(self) -> bool:
        """Whether the penalty keeps every parameter but the intercept finite."""
        shape = self.shape
        return bool(self.penalized_mask[: shape.column_count - shape.has_intercept].all())

    @cached_property
    def unpenalized_columns(self) -> DeviceArray | None:
        """The indices of the columns without an L2 weight, which include any intercept.

        It is None unless they are a few, and the nonsmooth term neither penalizes nor bounds them.
        """
        columns = flatnonzero(self.l2_weight == 0)
        is_smooth = not self.nonsmooth or self.nonsmooth.smooth_mask[columns].all()
        return columns if is_smooth and self.is_small_block(columns) else None

    def is_small_block(self, columns: DeviceArray) -> bool:
        """Return whether the Hessian of `columns`, which include the trailing ones, is cheap."""
        shape = self.shape
        max_count = min(_MAX_BLOCK_PARAMETERS / shape.output_count, shape.feature_count / 2)
        return len(columns) - shape.layout.trailing_count <= max_count

    def scale_penalty(self, factor: float) -> Objective:
        """Return the objective with its penalty multiplied by `factor`."""
        nonsmooth = self.nonsmooth and self.nonsmooth.scale(factor)
        return replace(self, l2_weight=self.l2_weight * factor, nonsmooth=nonsmooth)

    def select_columns(self, indices: DeviceArray) -> Objective:
        """Return the objective with the parameters of all other columns fixed at zero.

        `indices` increase, and include at least one feature and every column after the features.
        """
        if len(indices) == len(self.l2_weight):
            return self
        return replace(
            self,
            rows=self.rows.select_columns(indices),
            l2_weight=self.l2_weight[indices],
            nonsmooth=self.nonsmooth and self.nonsmooth.select_columns(indices),
        )

    def center_classes(self, parameters: DeviceArray) -> DeviceArray:
        """Make a multinomial model's classes sum to zero in each column with a smooth penalty."""
        if not self.shape.layout.is_redundant:
            return parameters
        means = parameters.mean(-2, keepdims=True)
        return parameters - (means * self.nonsmooth.smooth_mask if self.nonsmooth else means)

    def project(self, parameters: DeviceArray) -> DeviceArray:
        """Enforce the constraints, then minimize the penalty without changing any probability."""
        if not self.nonsmooth:
            return self.center_classes(parameters)
        parameters = self.nonsmooth.project(parameters)
        if not self.shape.layout.is_redundant:
            return parameters
        return self.nonsmooth.shift_classes(parameters, self.l2_weight)

    def evaluate(self, parameters: DeviceArray, precision: Precision) -> Iterate:
        """Return the value and the gradient, from one pass over the rows."""
        gradient, [loss], [max_logit_change] = self.rows.evaluate(parameters, precision)
        penalty_gradient = self.l2_weight * parameters
        gradient += penalty_gradient
        value = loss + dot(penalty_gradient, parameters) / 2
        if self.nonsmooth:
            value += self.nonsmooth.evaluate(parameters)
        return Iterate(parameters, value, gradient, max_logit_change, precision)

    def hessian_vector_product(
        self, direction: DeviceArray, precision: Precision = "float64"
    ) -> DeviceArray:
        """Return the Hessian times `direction`, which is shaped like the parameters."""
        product = self.rows.hessian_vector_product(direction, precision)
        product += self.l2_weight * direction
        return product

    def compute_hessian(self, precision: Precision) -> DeviceArray:
        """Return the Hessian with respect to the free parameters (see `to_free`)."""
        hessian, shape = self.rows.compute_hessian(precision), self.shape
        diagonal = get_diagonal(hessian).reshape(-1, shape.column_count)
        diagonal += self.l2_weight
        if shape.layout.is_redundant:  # `from_free` centers the classes, which lowers the L2 term.
            blocks = hessian.reshape((shape.free_output_count, shape.column_count) * 2)
            block_diagonals = get_diagonal(blocks.swapaxes(1, 2))
            block_diagonals -= self.l2_weight / shape.output_count
        return hessian

    def to_free(self, gradient: DeviceArray) -> DeviceArray:
        """Return `gradient` as one column, without a multinomial model's redundant first class."""
        return (gradient[1:] if self.shape.layout.is_redundant else gradient).reshape(-1, 1)

    def from_free(self, step: DeviceArray) -> DeviceArray:
        """Return a `step` of the free parameters in the shape of all parameters."""
        direction = step.reshape(-1, self.shape.column_count)
        if not self.shape.layout.is_redundant:
            return direction
        xp = get_namespace(direction)
        direction = xp.concat([xp.zeros_like(direction[:1]), direction])
        direction -= direction.mean(0)
        return direction
