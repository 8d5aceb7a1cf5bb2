"""The calling convention of loss kernels, which turn a tile's logits into residuals in place.

A loss kernel is a function `(kernel, logits, first, count, accumulators)` that processes the data
rows first:first + count, and multiplies each result by the row's weight. The matrix kernels call
it through a pointer, so they are compiled once for all losses.

`logits` has a row for each output and a column for each data row, so loops over the data rows
vectorize. Its last `output_count` rows are scratch space. `accumulators` has the same columns.
Each column keeps its own sums and maxima over all tiles, and the caller reduces them at the end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchlogit.backends.cpu.kernels.jit import callback, kernel, routine
from torchlogit.backends.cpu.kernels.memory import at
from torchlogit.common.arrays import Array
from torchlogit.losses.protocol import GRADIENT as GRADIENT
from torchlogit.losses.protocol import HESSIAN_DIAGONAL as HESSIAN_DIAGONAL
from torchlogit.losses.protocol import HESSIAN_PRODUCT as HESSIAN_PRODUCT

# The rows of the accumulators: the row weights, four scratch rows, the sums, and the maxima. The
# sums are each model's loss and then the gradient of any extra parameters. The maxima are each
# model's largest logit change.
WEIGHT_ROW, SCRATCH_ROW, LOSS_ROW = 0, 1, 5
LOGIT_CHANGE_ROW = LOSS_ROW + 1
"""The row of the largest logit change, if there is one model and no extra parameter."""


class LossKernel(NamedTuple):
    """A compiled loss function with the arrays that it reads. An absent array is empty."""

    labels: Array
    weights: Array
    offsets: Array
    cached_logits: Array
    table: Array
    """The constants from `Loss.create_kernel_table`."""
    task: int
    model_count: int
    extra_count: int
    address: int
    """The address of the compiled function."""


_MATRIX = types.float64[:, ::1]
_ARRAYS = types.int32[::1], types.float64[::1], _MATRIX, types.float32[:, ::1], _MATRIX
_LOSS_KERNEL = types.NamedTuple([*_ARRAYS, *[types.intp] * 4], LossKernel)
_SIGNATURE = types.void(_LOSS_KERNEL, _MATRIX, types.intp, types.intp, _MATRIX)


def compile_loss_function(function: Callable[..., None]) -> int:
    """Compile `function` with the signature of a loss kernel, once, and return its address."""
    return callback(function, _SIGNATURE).address


def create_row_accumulators(tile_rows: int, model_count: int = 1, extra_count: int = 0) -> Array:
    """Return zeroed accumulators, with a weight of 1 for every row."""
    accumulators = np.zeros((LOSS_ROW + 2 * model_count + extra_count, tile_rows))
    accumulators[WEIGHT_ROW] = 1
    return accumulators


@intrinsic
def apply_loss_kernel(
    _: Any, loss_kernel: Any, logits: Any, first: Any, count: Any, accumulators: Any
) -> Any:
    """Replace the `logits` of `count` rows from `first` by their residuals."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in args])
        address = builder.extract_value(args[0], LossKernel._fields.index("address"))
        builder.call(builder.inttoptr(address, function_type.as_pointer()), args)

    return _SIGNATURE, emit


@routine
def load_weights(loss_kernel: LossKernel, first: int, count: int, accumulators: Array) -> Any:
    """Return a pointer to the weights of the rows, which are 1 if there are none."""
    weight = at(accumulators, (WEIGHT_ROW, 0))
    if len(loss_kernel.weights):
        source = at(loss_kernel.weights, first)
        for i in range(count):
            weight[i] = source[i]
    return weight


@routine
def add_offsets(loss_kernel: LossKernel, logits: Array, first: int, count: int) -> None:
    """Add any offsets to the logits of every model."""
    offsets = loss_kernel.offsets
    for k in range(len(offsets) * loss_kernel.model_count):
        logit, offset = at(logits, (k, 0)), at(offsets, (k % len(offsets), first))
        for i in range(count):
            logit[i] += offset[i]


@kernel
def compute_curvatures(
    loss_kernel: LossKernel, start: int, tile: Array, accumulators: Array, out: Array
) -> None:
    """Fill `out` with the weighted curvatures of the rows from `start`, one tile at a time."""
    for first in range(0, out.shape[1], tile.shape[1]):
        count = min(tile.shape[1], out.shape[1] - first)
        apply_loss_kernel(loss_kernel, tile, start + first, count, accumulators)
        for k in range(len(out)):
            source, target = at(tile, (k, 0)), at(out, (k, first))
            for i in range(count):
                target[i] = source[i]
