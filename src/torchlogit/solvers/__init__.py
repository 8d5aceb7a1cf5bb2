"""The algorithms that minimize an objective, the planner that selects them, and their runner."""

lazy from torchlogit.solvers.config import estimate_costs, solver_config
lazy from torchlogit.solvers.cost_model import CostModel
lazy from torchlogit.solvers.dense_newton import DenseResult, apply_bfgs_update, minimize_dense
lazy from torchlogit.solvers.planner import Capabilities, plan_solver_stages
lazy from torchlogit.solvers.runner import solve
lazy from torchlogit.solvers.solution import (
    Solution,
    SolverResult,
    Status,
    scatter_columns,
    scatter_result,
)
lazy from torchlogit.solvers.stages import Algorithm, Stage, StageOutcome, StageResult, StageRole
lazy from torchlogit.solvers.tolerance import (
    DEFAULT_MAX_ITER,
    DEFAULT_TOL,
    Tolerance,
    get_tolerance,
)

__all__ = [
    "DEFAULT_MAX_ITER",
    "DEFAULT_TOL",
    "Algorithm",
    "Capabilities",
    "CostModel",
    "DenseResult",
    "Solution",
    "SolverResult",
    "Stage",
    "StageOutcome",
    "StageResult",
    "StageRole",
    "Status",
    "Tolerance",
    "apply_bfgs_update",
    "estimate_costs",
    "get_tolerance",
    "minimize_dense",
    "plan_solver_stages",
    "scatter_columns",
    "scatter_result",
    "solve",
    "solver_config",
]
