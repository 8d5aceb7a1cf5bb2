"""Sums of a loss and its derivatives over rows: in memory, streamed or distributed."""

lazy from torchlogit.objective.rows.distributed import DistributedRowSums, distribute_row_sums
lazy from torchlogit.objective.rows.in_memory import (
    MIN_CLASS_FRACTION,
    InMemoryRowSums,
    get_csr_matrix,
    get_host_matrix,
    get_in_memory_rows,
)
lazy from torchlogit.objective.rows.partial_hessian import compute_partial_hessian
lazy from torchlogit.objective.rows.protocol import LossSums, ProblemShape, RowSums
lazy from torchlogit.objective.rows.raw_batch import RawBatch
lazy from torchlogit.objective.rows.streamed import (
    ChunkStream,
    StreamedRowSums,
    create_changed_source_error,
)

__all__ = [
    "MIN_CLASS_FRACTION",
    "ChunkStream",
    "DistributedRowSums",
    "InMemoryRowSums",
    "LossSums",
    "ProblemShape",
    "RawBatch",
    "RowSums",
    "StreamedRowSums",
    "compute_partial_hessian",
    "create_changed_source_error",
    "distribute_row_sums",
    "get_csr_matrix",
    "get_host_matrix",
    "get_in_memory_rows",
]
