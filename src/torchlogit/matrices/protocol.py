"""The operations that the objective requires of a design matrix X.

`coef` is shaped (outputs, columns), and logits and residuals are shaped (outputs, rows).
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

from torchlogit.common.arrays import Array, Device, DeviceArray, Precision
from torchlogit.matrices.scaling import Scaling

type RowWeights = Callable[[slice], DeviceArray]
"""Computes the weights of a range of rows on demand, so that they are never all in memory."""


class RowData(NamedTuple):
    """The arrays with one entry for each row, which a loss reads in addition to the logits."""

    labels: DeviceArray
    weights: DeviceArray | None
    offsets: DeviceArray | None
    cached_logits: DeviceArray


class RowFunction(Protocol):
    """Maps each row's logits to its residuals, such as the derivatives of the row's loss.

    `apply` works on every backend. The other two methods let a backend use a fused kernel instead.
    """

    def apply(
        self, logits: DeviceArray, rows: slice
    ) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """Return the residuals of `rows`, and the `sums` and `maxima` of `PassSums` over them."""

    def create_cpu_kernel(self) -> Any | None:
        """Return the equivalent `LossKernel`, or None if the loss has none for this task."""

    def get_gradient_inputs(self, loss_name: str) -> RowData | None:
        """Return the row data if the task is one model's gradient of `loss_name`, else None."""


class PassSums(NamedTuple):
    """The result of `Matrix.accumulate_gradient`."""

    gradient: DeviceArray
    """residuals @ X, shaped like the coefficients."""
    sums: list[float]
    """The loss of each model, followed by the gradient of the loss's extra parameters."""
    maxima: list[float]
    """For each model, the largest change in a cached logit since the previous evaluation."""


class Matrix(Protocol):
    """A design matrix that reads the user's data in place.

    After `standardize`, X means the centered and scaled columns, followed by a column of ones if
    there is an intercept. Results are float64. A `precision` applies to the products only.
    """

    @property
    def row_count(self) -> int: ...

    @property
    def feature_count(self) -> int:
        """The number of columns, not counting the intercept."""

    @property
    def mean_row_length(self) -> float:
        """The mean number of stored values in a row."""

    @property
    def scaling(self) -> Scaling: ...

    @property
    def device(self) -> Device: ...

    def select_rows(self, rows: DeviceArray) -> Self:
        """Return the matrix of the `rows`, which are indices in increasing order."""

    def select_columns(self, features: DeviceArray) -> Self:
        """Return the matrix of the `features`, which are indices in increasing order."""

    def read_rows(self, rows: DeviceArray | None) -> Array:
        """Return `rows`, or all rows, of an unstandardized matrix as a dense float64 array."""

    def estimate_scaling(self, rows: DeviceArray, has_intercept: bool, min_scale: float) -> Scaling:
        """Return a center and a scale for each column, estimated from the sample `rows`."""

    def standardize(self, scaling: Scaling) -> Self:
        """Return the matrix whose products use the standardized columns."""

    def find_invalid_value(self, limit: float) -> tuple[int, int, float] | None:
        """Return (row, column, value) of the first element that is NaN or has abs > `limit`."""

    def matmul(self, coef: DeviceArray) -> DeviceArray:
        """Return X @ coef.T, for an unstandardized matrix."""

    def accumulate_gradient(
        self, coef: DeviceArray, row_function: RowFunction, precision: Precision
    ) -> PassSums:
        """Return row_function(coef @ X.T) @ X, reading each row once where possible."""

    def compute_grams(self, weights: RowWeights, count: int, precision: Precision) -> DeviceArray:
        """Return X.T @ diag(w) @ X for each of the `count` weight vectors w, stacked."""

    def compute_gram_diagonal(self, weights: RowWeights) -> DeviceArray:
        """Return w @ X**2, the diagonal of the Gram matrix of one weight vector w."""
