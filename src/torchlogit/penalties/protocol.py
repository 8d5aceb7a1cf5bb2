"""The interfaces that a penalty implements.

A `Penalty` is stated in the units of the input. `standardize` splits it into the two terms that
solvers see: the L2 term sum(l2_weight * parameters**2) / 2, and an optional `NonsmoothPenalty`.
Parameters are (output_count, column_count), and masks and weights have one value per column.
"""

from typing import Protocol, Self

from torchlogit.common.arrays import DeviceArray
from torchlogit.matrices import Scaling


class NonsmoothPenalty(Protocol):
    """A convex term that is a sum over blocks of columns, in standardized parameters.

    It may include constraints, which `project` enforces and `evaluate` ignores.
    """

    @property
    def is_separable(self) -> bool:
        """Whether it is an L1 term with bounds, in which each parameter is its own block."""

    @property
    def is_bounded(self) -> bool:
        """Whether it constrains any parameter."""

    @property
    def smooth_mask(self) -> DeviceArray:
        """The columns that it neither penalizes nor constrains."""

    @property
    def sparse_mask(self) -> DeviceArray:
        """The columns that it can set to exactly zero."""

    @property
    def penalized_mask(self) -> DeviceArray:
        """The columns whose parameters it keeps finite."""

    def evaluate(self, parameters: DeviceArray) -> float:
        """Return its value at feasible `parameters`."""

    def compute_change(self, parameters: DeviceArray, step: DeviceArray) -> float:
        """Return evaluate(parameters + step) - evaluate(parameters), without cancellation."""

    def apply_prox(self, parameters: DeviceArray, step_size: float) -> DeviceArray:
        """Return the x that minimizes evaluate(x) + norm(x - parameters)**2 / (2 * step_size)."""

    def project(self, parameters: DeviceArray) -> DeviceArray:
        """Return the nearest parameters that satisfy the constraints."""

    def shift_classes(self, parameters: DeviceArray, l2_weight: DeviceArray) -> DeviceArray:
        """Add to each column the constant that minimizes this term plus the L2 term.

        A multinomial model's probabilities do not change. `parameters` may be a stack.
        """

    def compute_kkt_ratios(self, gradient: DeviceArray) -> DeviceArray:
        """Return, for each column, the dual norm of its block of `gradient` over its weight.

        Zero is optimal for a block whose ratio is at most 1. The first axis is reduced.
        """

    def compute_dual_norm(self, gradient: DeviceArray) -> float:
        """Return the largest KKT ratio among the columns of `sparse_mask`."""

    def expand_to_blocks(self, mask: DeviceArray) -> DeviceArray:
        """Return the mask of every column that shares a block with a column in `mask`."""

    def select_columns(self, indices: DeviceArray) -> Self:
        """Return the term of the columns at `indices`, which are whole blocks."""

    def scale(self, factor: float) -> Self | None:
        """Return the term multiplied by `factor`, or None if nothing remains of it."""


class Penalty(Protocol):
    """A penalty on the coefficients, in the units of the input."""

    @property
    def alpha(self) -> float:
        """The factor that multiplies the whole penalty."""

    @property
    def is_bounded(self) -> bool:
        """Whether it constrains any coefficient."""

    @property
    def is_isotropic(self) -> bool:
        """Whether its L2 term has the same weight for every feature."""

    @property
    def min_l2_weight(self) -> float:
        """The smallest L2 weight of any feature."""

    def scale(self, factor: float) -> Self:
        """Return the penalty with `alpha` multiplied by `factor`."""

    def standardize(
        self, template: DeviceArray, feature_count: int, weight_scale: float, scaling: Scaling
    ) -> tuple[DeviceArray, NonsmoothPenalty | None]:
        """Return the L2 weights and the nonsmooth term, both divided by `weight_scale`.

        The weights have the shape and device of `template`, a vector with one value per column.
        The columns from `feature_count` on are not penalized.
        """

    def snap_to_bounds(self, coef: DeviceArray) -> DeviceArray:
        """Remove the rounding error that a change of units gives a coefficient on a bound."""
