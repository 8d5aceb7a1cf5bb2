"""Solve a problem at a sequence of penalty strengths, on all rows or on folds."""

lazy from torchlogit.solvers.paths.drivers import (
    FoldPathSolver,
    compute_max_alpha_ratio,
    solve_path,
)

__all__ = ["FoldPathSolver", "compute_max_alpha_ratio", "solve_path"]
