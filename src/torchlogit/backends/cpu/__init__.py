"""Matrices in host memory, with numba kernels and a thread pool."""

lazy from torchlogit.backends.cpu.base import (
    CsrMatrix,
    HostMatrix,
    compute_row_curvatures,
    create_loss_kernel,
    find_loss_kernel,
    sum_in_place,
)
lazy from torchlogit.backends.cpu.dense import NumbaDense
lazy from torchlogit.backends.cpu.numpy_dense import NumpyDense
lazy from torchlogit.backends.cpu.sparse import NumbaSparse
lazy from torchlogit.backends.cpu.thread_pool import (
    RowRanges,
    get_thread_count,
    run_interruptibly,
    split_rows,
    split_tasks,
)

__all__ = [
    "CsrMatrix",
    "HostMatrix",
    "NumbaDense",
    "NumbaSparse",
    "NumpyDense",
    "RowRanges",
    "compute_row_curvatures",
    "create_loss_kernel",
    "find_loss_kernel",
    "get_thread_count",
    "run_interruptibly",
    "split_rows",
    "split_tasks",
    "sum_in_place",
]
