"""The protocols, loss kernels and reductions that the dense and sparse host matrices share."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.losses import Loss
from torchlogit.matrices import Matrix, PassSums
lazy from torchlogit.backends.cpu.kernels import log_loss, ordinal_loss
lazy from torchlogit.backends.cpu.kernels.coordinate_descent import CscMatrix
lazy from torchlogit.backends.cpu.kernels.loss_kernel import (
    LOSS_ROW,
    LossKernel,
    compile_loss_function,
    compute_curvatures,
    create_row_accumulators,
)
lazy from torchlogit.backends.cpu.kernels.sparse import CsrSource

_LOSS_KERNELS: dict[str, Callable[[], dict[int, Callable[..., None]]]] = {
    "binary": lambda: log_loss.BINARY_KERNELS,
    "multinomial": lambda: log_loss.MULTINOMIAL_KERNELS,
    "ordinal": lambda: ordinal_loss.ORDINAL_KERNELS,
}
"""The kernels of each loss by task. A loss or task that is absent uses the reference formula.
The lambdas defer the import of numba."""

ALL_ROWS = np.empty(0, np.int64)
"""The value of a matrix's `rows` that selects every row. Otherwise `rows` holds row indices."""

MAX_TILE_ROWS = 128
"""The most rows processed together. It amortizes the call overhead, and the logits fit in L1."""

WEIGHT_CHUNK_SIZE = 2**16
"""The number of row weights that are computed at a time, so that they stay in cache."""

_NO_WEIGHTS, _NO_OFFSETS = np.empty(0), np.empty((0, 0))


@runtime_checkable
class HostMatrix(Matrix, Protocol):
    """A matrix in host memory, whose values the compiled solvers can copy."""

    def copy_into(self, out: Array) -> None:
        """Write the standardized features, without the intercept, to the dense array `out`."""

    def to_csc(self) -> CscMatrix:
        """Return a standardized float32 copy in column order, with any intercept column."""


@runtime_checkable
class CsrMatrix(HostMatrix, Protocol):
    """A host matrix in CSR format, whose rows the compiled solvers can read in place."""

    @property
    def values(self) -> Any:
        """The SciPy CSR matrix, including any unselected rows."""

    @property
    def source(self) -> CsrSource:
        """The arrays that the kernels read."""

    @property
    def nonzero_count(self) -> int:
        """The number of stored values, including those of unselected rows."""

    def to_scipy(self) -> Any:
        """Return the selected rows as a SciPy CSR matrix, without the intercept."""

    def find_nonempty_columns(self) -> Array:
        """Return a mask of the features that have a stored value, then True for any intercept."""


def find_loss_kernel(loss: Loss, task: int) -> Callable[..., None] | None:
    """Return the function that performs `task` for `loss`, or None if there is none."""
    return _LOSS_KERNELS.get(loss.name, dict)().get(task)


def create_loss_kernel(
    loss: Loss,
    task: int,
    labels: Array,
    weights: Array | None,
    offsets: Array | None,
    cached_logits: Array,
    extra_values: Array | None = None,
) -> LossKernel:
    """Bind the kernel of `loss` for `task` to the arrays of the rows."""
    if (function := find_loss_kernel(loss, task)) is None:
        raise ValueError(f"The {loss.name} loss has no CPU kernel for task {task}.")
    return LossKernel(
        labels,
        _NO_WEIGHTS if weights is None else weights,
        _NO_OFFSETS if offsets is None else offsets,
        cached_logits,
        loss.create_kernel_table(task, extra_values),
        task,
        len(cached_logits) // loss.cached_logit_count,
        loss.extra_count,
        compile_loss_function(function),
    )


def compute_row_curvatures(loss_kernel: LossKernel, rows: slice, count: int) -> Array:
    """Return the weighted curvatures that `loss_kernel` computes, shaped (count, rows)."""
    start, stop, _ = rows.indices(len(loss_kernel.labels))
    out, tile_rows = np.empty((count, stop - start)), min(max(stop - start, 1), MAX_TILE_ROWS)
    tile = np.zeros((count + len(loss_kernel.cached_logits), tile_rows))
    accumulators = create_row_accumulators(tile_rows, 1, loss_kernel.extra_count)
    compute_curvatures(loss_kernel, start, tile, accumulators, out)
    return out


def compose_rows(rows: Array, selected: Array) -> Array:
    """Return rows[selected], where an empty `rows` is `ALL_ROWS`."""
    return rows[selected] if len(rows) else selected


def sum_in_place(parts: list[Array]) -> Array:
    """Add all `parts` to the first, and return it."""
    for part in parts[1:]:
        parts[0] += part
    return parts[0]


def merge_thread_sums(parts: list[tuple[Array, Array]], model_count: int) -> PassSums:
    """Reduce the gradient and the row accumulators of each thread."""
    gradient, accumulators = parts[0]
    total = np.ascontiguousarray(gradient, np.float64)
    sums, maxima = accumulators[LOSS_ROW:-model_count], accumulators[-model_count:]
    for gradient, accumulators in parts[1:]:
        total += gradient
        sums += accumulators[LOSS_ROW:-model_count]
        np.maximum(maxima, accumulators[-model_count:], out=maxima)
    return PassSums(total, sums.sum(1).tolist(), maxima.max(1).tolist())
