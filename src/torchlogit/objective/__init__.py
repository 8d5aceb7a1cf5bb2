"""The function that solvers minimize: a loss summed over rows, plus a penalty."""

lazy from torchlogit.objective.objective import Iterate, Objective
lazy from torchlogit.objective.problem import Problem, build_problem
lazy from torchlogit.objective.rows import (
    MIN_CLASS_FRACTION,
    ChunkStream,
    InMemoryRowSums,
    ProblemShape,
    RawBatch,
    RowSums,
    compute_partial_hessian,
    create_changed_source_error,
    get_csr_matrix,
    get_host_matrix,
    get_in_memory_rows,
)

__all__ = [
    "MIN_CLASS_FRACTION",
    "ChunkStream",
    "InMemoryRowSums",
    "Iterate",
    "Objective",
    "Problem",
    "ProblemShape",
    "RawBatch",
    "RowSums",
    "build_problem",
    "compute_partial_hessian",
    "create_changed_source_error",
    "get_csr_matrix",
    "get_host_matrix",
    "get_in_memory_rows",
]
