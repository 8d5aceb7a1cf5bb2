"""The interface between solvers and data: every quantity that a solver needs is a sum over rows.

No method takes or returns a per-row array, so an implementation may keep its rows in memory,
on a device, in a stream of chunks or in several processes.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torchlogit.common.arrays import Device, DeviceArray, Precision
from torchlogit.losses import Loss, ParameterLayout

# With fewer multiply-adds, a float32 Hessian saves too little to risk recomputing it in float64.
_MIN_FLOAT32_HESSIAN_PRODUCTS = 2e7
_SPARSE_PRODUCT_COST = 20  # The cost of a sparse multiply-add, relative to a dense one.
# Up to this many multiply-adds per value, a Hessian is cheaper than reading a stream again.
_MAX_CACHED_HESSIAN_PRODUCTS = 2500
_MAX_CACHED_HESSIAN_SIZE = 2500  # In free parameters. Such a Hessian takes 50 MB.


class LossSums(NamedTuple):
    """The result of one evaluation. Each list has an entry for each model in the pass."""

    gradient: DeviceArray
    losses: list[float]
    max_logit_changes: list[float]
    """The largest change in a row's cached logits since the previous evaluation."""


@dataclass(frozen=True)
class ProblemShape:
    """The dimensions of a problem, from which solvers estimate costs."""

    row_count: int
    mean_row_length: float
    """The mean number of stored values in a row."""
    layout: ParameterLayout
    is_streamed: bool = False
    """Whether each pass reads the rows again, which costs more than the arithmetic."""

    @property
    def output_count(self) -> int:
        return self.layout.output_count

    @property
    def column_count(self) -> int:
        """The number of columns of the parameter array."""
        return self.layout.column_count

    @property
    def feature_count(self) -> int:
        return self.layout.feature_count

    @property
    def has_intercept(self) -> bool:
        return self.layout.has_intercept

    @property
    def free_output_count(self) -> int:
        return self.layout.free_output_count

    @property
    def free_parameter_count(self) -> int:
        return self.layout.free_parameter_count

    @property
    def hessian_block_count(self) -> int:
        """The number of distinct Gram matrices in the Hessian: one per pair of free outputs."""
        return self.free_output_count * (self.free_output_count + 1) // 2

    @property
    def is_dense(self) -> bool:
        return self.mean_row_length >= (self.feature_count + self.has_intercept) / 2

    @property
    def hessian_precision(self) -> Precision:
        """The initial precision of a Hessian. A solver may then recompute it in float64."""
        products = self.row_count * self.mean_row_length * self.free_parameter_count
        is_large = self.is_dense and products > _MIN_FLOAT32_HESSIAN_PRODUCTS
        return "float32" if is_large else "float64"

    @property
    def caches_hessian(self) -> bool:
        """Whether each evaluation also computes the Hessian, to save a pass over a stream."""
        products = self.hessian_block_count * self.mean_row_length
        return (
            self.is_streamed
            and products * (1 if self.is_dense else _SPARSE_PRODUCT_COST)
            <= _MAX_CACHED_HESSIAN_PRODUCTS
            and self.free_parameter_count <= _MAX_CACHED_HESSIAN_SIZE
        )


class RowSums(Protocol):
    """The weighted, unpenalized loss of a set of rows, and its derivatives.

    Parameters, directions and results are float64, and are arranged as `shape.layout` describes.
    Curvature is that of the parameters last evaluated. A `precision` applies to the products only.
    """

    @property
    def shape(self) -> ProblemShape: ...

    @property
    def loss(self) -> Loss: ...

    @property
    def device(self) -> Device: ...

    def evaluate(self, parameters: DeviceArray, precision: Precision) -> LossSums:
        """Return the loss and its gradient at `parameters`."""

    def hessian_vector_product(self, direction: DeviceArray, precision: Precision) -> DeviceArray:
        """Return the Hessian times `direction`, which is shaped like the parameters."""

    def compute_hessian(self, precision: Precision) -> DeviceArray:
        """Return the Hessian of the flattened parameters, without a redundant first output."""

    def compute_curvature_sums(self, precision: Precision) -> DeviceArray:
        """Return, for each output, the sum of the rows weighted by that output's curvature.

        With an intercept, this is the intercept's row in each output's block of the Hessian.
        """

    def compute_curvature_totals(self) -> DeviceArray:
        """Return each output's curvature summed over the rows, shaped (outputs, 1)."""

    def compute_pooled_gram(self, precision: Precision) -> DeviceArray:
        """Return the sum of the diagonal blocks of the Hessian, one for each output."""

    def compute_pooled_diagonal(self) -> DeviceArray:
        """Return the diagonal of `compute_pooled_gram`."""

    def sample_rows(self, count: int) -> RowSums:
        """Return about `count` rows that oversample rare classes, weighted to represent all."""

    def select_columns(self, columns: DeviceArray) -> RowSums:
        """Return a `RowSums` restricted to the parameter `columns`, with the same curvature.

        `columns` are sorted, and include at least one feature and all the trailing columns.
        """
