"""Select the algorithms that solve a regularization path.

`plan_path` and `plan_block` are pure functions of cost estimates and capabilities. They decide only
how fast a path is solved: every path point has the same tolerance whatever the plan.
"""

from dataclasses import dataclass
from enum import Enum, auto

from torchlogit.backends.cpu import NumpyDense
from torchlogit.losses import LossCapability, MultinomialLoss
from torchlogit.objective import Problem, ProblemShape, RowSums, get_in_memory_rows
from torchlogit.solvers.config import estimate_costs, get_solver_config
from torchlogit.solvers.cost_model import CostEstimates
from torchlogit.solvers.planner import (
    can_solve_small_path,
    get_capabilities,
    plan_solver_stages,
    prefers_row_space,
)
from torchlogit.solvers.stages import Algorithm, Plan
from torchlogit.solvers.tolerance import Tolerance

MAX_BLOCK_SIZE = 24
"""The maximum size of a *block*: consecutive path points that share a Hessian or a working set.
More distant points have too different a curvature or set of nonzero coefficients."""

# Each point of a block holds a Cholesky factor, which is too slow with more columns. On a dense
# working set, the general solver would factorize as many.
_MAX_BLOCK_COLUMNS, _MAX_DENSE_WORKING_SET_COLUMNS = 1500, 3000
_MAX_BLOCK_FACTOR_ELEMENTS = MAX_BLOCK_SIZE * 1100**2
# Coordinate descent is faster than a block if a sparse working set exceeds both of these limits.
_MAX_SPARSE_BLOCK_COLUMNS, _MAX_SPARSE_COLUMNS_PER_ROW = 700, 0.1
# The first limit is this fraction of itself if the points cannot share the rows of a factor.
_UNSHARED_FACTOR_FRACTION = 0.55
# With several outputs, the general solver's own working sets are faster than a larger fraction.
_MAX_MULTINOMIAL_COLUMN_FRACTION = 0.25
# If a Hessian costs more steps of OWL-QN than this, a warm-started OWL-QN is faster.
_MAX_HESSIAN_OWLQN_STEPS = 60
# For an L2 penalty, sharing a Hessian saves about this many gradients of L-BFGS: a fixed number,
# plus some for each path point.
_BASE_SAVED_PASSES, _SAVED_PASSES_PER_POINT = 12, 2
# In nanoseconds. If the small solver takes a step in less time, it is faster than a shared Hessian.
_MIN_SHARED_STEP_TIME = 500_000
# The maximum number of path points that are evaluated in one pass over the rows.
_MAX_CHECKPOINT_BATCH_SIZE = 128


@dataclass(frozen=True)
class PathCapabilities:
    """Everything besides its shape that decides which algorithms can solve a path."""

    supports_shared_hessian: bool = True
    """Whether one pass can evaluate many models, and the penalty is smooth or separable."""
    is_nonsmooth: bool = False
    has_l1_term: bool = False
    suits_small_solver: bool = False
    suits_row_space: bool = False


@dataclass(frozen=True)
class PathPlan:
    """The algorithms to try, in this order. The general solver gets the remaining points."""

    uses_row_space: bool = False
    """Solve the path on a square problem with the same inner products between rows."""
    uses_small_solver: bool = False
    """Solve the path in the compiled solver for small problems."""
    uses_checkpoints: bool = False
    """Compute Hessians of all columns in advance, at predicted minimizers along the path."""
    uses_screening: bool = False
    """Solve blocks of points on working sets of columns."""
    uses_shared_hessian: bool = False
    """Without screening, solve blocks of points on one Hessian of all columns."""


class BlockAlgorithm(Enum):
    """How a block of path points is solved on its working set."""

    SHARED_HESSIAN = auto()
    SEQUENTIAL = auto()
    """One point after another, each from a warm start."""


def get_path_capabilities(problem: Problem, point_count: int) -> PathCapabilities:
    objective, nonsmooth = problem.objective, problem.objective.nonsmooth
    return PathCapabilities(
        supports_shared_hessian=(
            not isinstance(problem.local_matrix, NumpyDense)  # Sharing needs a compiled kernel.
            and can_replicate_models(objective.rows)
            and (nonsmooth is None or nonsmooth.is_separable)
        ),
        is_nonsmooth=nonsmooth is not None,
        has_l1_term=nonsmooth is not None and bool(nonsmooth.sparse_mask.any()),
        suits_small_solver=can_solve_small_path(objective, point_count),
        suits_row_space=prefers_row_space(problem),
    )


def plan_preconditioned_point(problem: Problem, tolerance: Tolerance) -> Plan | None:
    """Return the plan of a warm-started point if it can use `SharedPreconditioners`, or None."""
    objective, costs = problem.objective, estimate_costs(problem.objective)
    is_supported = isinstance(objective.rows.loss, MultinomialLoss) and objective.l2_weight.any()
    if not (is_supported and objective.shape.is_dense and costs.is_gram_cheap):
        return None
    capabilities = get_capabilities(objective, is_isotropic=problem.has_isotropic_penalty)
    plan = get_solver_config().plan or plan_solver_stages(
        objective.shape, capabilities, costs.model, tolerance, has_start=True
    )
    return tuple(plan) if plan[0].algorithm is Algorithm.LBFGS else None


def can_replicate_models(rows: RowSums) -> bool:
    """Return whether one pass over `rows` can evaluate several models."""
    has_capability = LossCapability.SHARED_HESSIAN in rows.loss.capabilities
    return has_capability and get_in_memory_rows(rows) is not None


def plan_path(costs: CostEstimates, capabilities: PathCapabilities, point_count: int) -> PathPlan:
    """Return the plan for a path of `point_count` penalties."""
    # A lasso selects at most as many columns as there are rows.
    is_mostly_zero = capabilities.has_l1_term and costs.shape.column_count > costs.shape.row_count
    is_hessian_expensive = capabilities.is_nonsmooth and not costs.is_nonsmooth_hessian_cheap
    uses_screening = is_mostly_zero or is_hessian_expensive
    uses_shared_hessian = not uses_screening and _is_sharing_faster(
        costs, capabilities, point_count
    )
    has_faster_solver = capabilities.suits_small_solver or capabilities.suits_row_space
    return PathPlan(
        uses_row_space=capabilities.suits_row_space,
        uses_small_solver=capabilities.suits_small_solver,
        uses_checkpoints=uses_shared_hessian and point_count > 1 and not has_faster_solver,
        uses_screening=uses_screening,
        uses_shared_hessian=uses_shared_hessian,
    )


def plan_block(
    costs: CostEstimates, capabilities: PathCapabilities, is_dense: bool
) -> BlockAlgorithm | None:
    """Return the algorithm for a block on a working set, or None if the general solver is faster.

    `costs` and `capabilities` describe the working set, and `is_dense` the whole matrix.
    """
    is_step_slow = costs.small_proximal_step_time > _MIN_SHARED_STEP_TIME
    if is_step_slow and capabilities.supports_shared_hessian:
        return BlockAlgorithm.SHARED_HESSIAN
    return BlockAlgorithm.SEQUENTIAL if is_dense or capabilities.suits_small_solver else None


def is_working_set_small(shape: ProblemShape, column_count: int, shares_factors: bool) -> bool:
    """Return whether `column_count` of the problem's columns are few enough for a block.

    `shares_factors` is whether neighboring points have nearly the same Cholesky factor.
    """
    max_columns: float = _MAX_DENSE_WORKING_SET_COLUMNS
    if not shape.is_dense:
        max_columns = _MAX_SPARSE_BLOCK_COLUMNS * (
            1 if shares_factors else _UNSHARED_FACTOR_FRACTION
        )
        max_columns = max(max_columns, _MAX_SPARSE_COLUMNS_PER_ROW * shape.row_count)
        max_columns = min(max_columns, _MAX_BLOCK_COLUMNS)
    if shape.output_count > 1:
        max_columns = min(max_columns, _MAX_MULTINOMIAL_COLUMN_FRACTION * shape.column_count)
    return column_count <= max_columns


def get_max_block_size(column_count: int) -> float:
    """Return how many points may share a Hessian, so that their factors fit in bounded memory."""
    return min(MAX_BLOCK_SIZE, _MAX_BLOCK_FACTOR_ELEMENTS / column_count**2)


def get_checkpoint_batch_size(shape: ProblemShape) -> int:
    """Return how many path points to evaluate in one pass, so that they take less memory than X.

    Each point holds a float32 logit for each row and a float64 Cholesky factor. Every batch ends
    with passes for its few slowest points, so larger batches need fewer passes in total.
    """
    float32_values_per_point = shape.row_count + 2 * shape.column_count**2
    point_count = shape.row_count * shape.mean_row_length / float32_values_per_point
    return int(min(max(point_count, MAX_BLOCK_SIZE), _MAX_CHECKPOINT_BATCH_SIZE))


def _is_sharing_faster(
    costs: CostEstimates, capabilities: PathCapabilities, point_count: int
) -> bool:
    """Return whether neighboring points should share a Hessian of all the columns in `costs`."""
    column_count = costs.shape.column_count
    saved_passes = _BASE_SAVED_PASSES + _SAVED_PASSES_PER_POINT * point_count
    return (
        capabilities.supports_shared_hessian
        and column_count <= _MAX_BLOCK_COLUMNS
        and costs.can_factorize(column_count)
        and costs.hessian_owlqn_steps <= _MAX_HESSIAN_OWLQN_STEPS
        and (capabilities.is_nonsmooth or costs.hessian_passes <= saved_passes)
    )
