"""Passes over the rows of a small dense problem, whose matrix is copied into a workspace.

The rows of all problems of a batch are concatenated in the loss kernels' arrays, where the current
problem starts at `first_row`. `l2_weight` has one L2 penalty weight for each column.
"""

from typing import NamedTuple, cast

import numpy as np

from torchlogit.backends.cpu.kernels.jit import inlined, shared_routine
from torchlogit.backends.cpu.kernels.loss_kernel import (
    LOGIT_CHANGE_ROW,
    LOSS_ROW,
    LossKernel,
    apply_loss_kernel,
)
from torchlogit.backends.cpu.kernels.memory import at
from torchlogit.backends.cpu.kernels.products import BLOCK_SIZE, dots_one
from torchlogit.backends.cpu.kernels.small_linalg import add_product, clear
from torchlogit.common.arrays import Array

# Indices into `Workspace.vectors`. They are NumPy integers, because numba would recompile a routine
# for each literal. A line search sets PARAMETERS to START - length * STEP. RESIDUAL, DIRECTION and
# PRODUCT are the vectors of conjugate gradients. MEANS and SCALES belong to the preconditioner.
VECTOR_COUNT = 9
PARAMETERS, START, STEP, RESIDUAL, DIRECTION, PRODUCT, MEANS, SCALES, SCRATCH = cast(
    list[int], list(np.arange(VECTOR_COUNT))
)

_TRANSPOSE_CHUNK_SIZE = 32  # This many rows stay in cache while they are transposed.


class LossKernels(NamedTuple):
    """One loss, bound to the same rows for each task."""

    gradient: LossKernel
    hessian_product: LossKernel
    hessian_diagonal: LossKernel


class Workspace(NamedTuple):
    """The zero-initialized buffers of one problem, with rows padded to whole SIMD vectors."""

    design: Array
    """The matrix with its intercept column, followed in memory by BLOCK_SIZE rows of zeros."""
    transposed: Array
    """The transpose of `design`. It, `weighted` and `gram` are empty if the preconditioner is
    diagonal."""
    weighted: Array
    """A chunk of `transposed`, multiplied by the rows' curvatures."""
    gram: Array
    """The curvature-weighted Gram matrix. The preconditioner inverts it in place."""
    diagonal: Array
    """The diagonal of `gram` before centering and inversion."""
    row_values: Array
    """One value for each output and row: the logits, which a loss kernel turns into residuals."""
    accumulators: Array
    vectors: Array
    """Arrays shaped like the parameters: (VECTOR_COUNT, output_count, row stride)."""


@shared_routine
def copy_parameters(
    source: Array, source_index: int, target: Array, target_index: int, column_count: int
) -> None:
    """Set target[target_index] = source[source_index], whose rows may be padded differently."""
    for k in range(source.shape[1]):
        for j in range(column_count):
            at(target, (target_index, k, j))[0] = at(source, (source_index, k, j))[0]


@shared_routine
def load_problem(designs: Array, parameters: Array, index: int, work: Workspace) -> None:
    """Copy problem `index` of a batch into `work`.

    If `designs` has length 1, all problems share it. If it is empty, `work.design` is kept.
    """
    for i in range(designs.shape[1] if index < len(designs) else 0):
        for j in range(designs.shape[2]):
            at(work.design, (i, j))[0] = at(designs, (index, i, j))[0]
    row_count = len(work.design) if index < max(len(designs), 1) else 0
    for start in range(0, row_count, _TRANSPOSE_CHUNK_SIZE):
        for j in range(len(work.transposed)):
            for i in range(start, min(start + _TRANSPOSE_CHUNK_SIZE, row_count)):
                at(work.transposed, (j, i))[0] = at(work.design, (i, j))[0]
    clear(at(work.vectors, (0, 0, 0)), work.vectors.size)
    copy_parameters(parameters, index, work.vectors, PARAMETERS, parameters.shape[2])


@inlined
def _add_wide_rows(out: Array, residuals: Array, design: Array) -> None:
    """Compute out += residuals @ design, reading `design` in memory order."""
    stride = design.shape[1]
    for i in range(0, len(design), BLOCK_SIZE):
        for k in range(len(out)):
            x, y, r = at(design, (i, 0)), at(out, (k, 0)), at(residuals, (k, i))
            a, b, c, d = r[0], r[1], r[2], r[3]
            for j in range(stride):
                y[j] += a * x[j] + b * x[j + stride] + c * x[j + 2 * stride] + d * x[j + 3 * stride]


@shared_routine
def run_pass(
    loss_kernel: LossKernel,
    first_row: int,
    l2_weight: Array,
    source: int,
    target: int,
    work: Workspace,
) -> None:
    """Set vectors[target] = loss_kernel(v @ X.T) @ X + l2_weight * v, for v = vectors[source]."""
    vector, out, values = work.vectors[source], work.vectors[target], work.row_values
    design, output_count, column_count = work.design, len(vector), len(l2_weight)
    row_count, stride = design.shape
    if len(work.transposed):
        clear(at(values, (0, 0)), output_count * values.shape[1])
        shape = output_count, column_count, row_count
        add_product(values, vector, work.transposed, 0, shape, False)
    else:
        for i in range(0, row_count, BLOCK_SIZE):
            for k in range(output_count):
                rows = at(design, (i, 0))
                dots_one(at(values, (k, i)), 0, at(vector, (k, 0)), rows, stride, column_count)
    apply_loss_kernel(loss_kernel, values, first_row, row_count, work.accumulators)
    for k in range(output_count):
        x, y = at(vector, (k, 0)), at(out, (k, 0))
        for j in range(column_count):
            y[j] = at(l2_weight, j)[0] * x[j]
    if len(work.transposed):
        add_product(out, values, design, 0, (output_count, row_count, column_count), False)
    else:
        _add_wide_rows(out, values, design)


@shared_routine
def evaluate(
    gradient_kernel: LossKernel, first_row: int, l2_weight: Array, work: Workspace
) -> tuple[float, float]:
    """Return the objective and the largest logit change, and store the gradient as RESIDUAL."""
    accumulators, parameters = work.accumulators, work.vectors[PARAMETERS]
    clear(at(accumulators, (LOSS_ROW, 0)), 2 * accumulators.shape[1])
    run_pass(gradient_kernel, first_row, l2_weight, PARAMETERS, RESIDUAL, work)
    value = max_logit_change = 0.0
    for i in range(len(work.design)):
        value += at(accumulators, (LOSS_ROW, i))[0]
        max_logit_change = max(max_logit_change, at(accumulators, (LOGIT_CHANGE_ROW, i))[0])
    for k in range(len(parameters)):
        for j in range(len(l2_weight)):
            value += at(l2_weight, j)[0] * at(parameters, (k, j))[0] ** 2 / 2
    return value, max_logit_change


@shared_routine
def compute_gram(weights: Array, work: Workspace) -> None:
    """Set work.gram = X.T @ diag(weights) @ X."""
    gram, row_count, size = work.gram, len(work.design), len(work.gram)
    clear(at(gram, (0, 0)), gram.size)
    for start in range(0, row_count, work.weighted.shape[1]):
        count, factors = min(work.weighted.shape[1], row_count - start), at(weights, start)
        for j in range(size):
            weighted, column = at(work.weighted, (j, 0)), at(work.transposed, (j, start))
            for i in range(count):
                weighted[i] = column[i] * factors[i]
        add_product(gram, work.weighted, work.design, start, (size, count, size), True)
    for j in range(size):
        for i in range(j):
            at(gram, (i, j))[0] = at(gram, (j, i))[0]
