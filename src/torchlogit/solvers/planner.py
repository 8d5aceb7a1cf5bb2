"""Select the stages that solve a problem.

The `plan_*` functions are pure: they read a shape, capabilities, a cost model and a tolerance,
and never the data. `runner.py` executes their plans.
"""

import math
from dataclasses import dataclass, replace

from torchlogit.backends.cpu import get_thread_count
from torchlogit.common.arrays import flatnonzero
from torchlogit.losses import LossCapability
from torchlogit.objective import (
    Objective,
    Problem,
    ProblemShape,
    get_csr_matrix,
    get_host_matrix,
)
from torchlogit.solvers.config import estimate_costs
from torchlogit.solvers.cost_model import CostEstimates, CostModel
from torchlogit.solvers.stages import Algorithm, Plan, Stage, StageRole
from torchlogit.solvers.tolerance import (
    DEFAULT_MAX_ITER,
    MAX_GUARANTEED_PARAMETERS,
    MAX_POLISHED_ELEMENTS,
    Tolerance,
)

SUBSAMPLE_MAX_ITER = 30
"""A subsample that needs more iterations is too different from the data to be useful."""

_MIN_FIRST_ORDER_STEPS = 10  # L-BFGS and OWL-QN need these to fill their history.
# Without a cheap Hessian, the general solvers' number of steps grows with the number of outputs,
# up to about this many.
_MAX_OUTPUT_SLOWDOWN = 5
_MAX_TIGHT_BOUND_FRACTION = 0.1
# The L1 term outweighs the L2 term on coefficients below l1_weight / l2_weight. It leaves most of
# them nonzero if coefficients of that size would give logits below this.
_MAX_L1_LOGIT = 2


@dataclass(frozen=True)
class Capabilities:
    """Everything besides its shape that decides which algorithms can solve a problem."""

    specialized: LossCapability = LossCapability.NONE
    """The specialized solvers that the loss supports, if the rows are in host memory."""
    is_csr: bool = False
    """Whether the matrix is stored as compressed sparse rows."""
    is_scaled: bool = True
    """Whether the columns are standardized."""
    is_nonsmooth: bool = False
    is_separable: bool = True
    is_bounded: bool = False
    is_relaxable: bool = False
    """Whether it has bounds that may well be inactive, and a minimum without them."""
    is_mostly_smooth: bool = False
    """Whether the nonsmooth term is weak beside an L2 term, which gives a duality gap."""
    has_few_unpenalized: bool = True
    """Whether all columns but a few have an L2 weight."""
    is_penalized: bool = True
    """Whether the penalty keeps every parameter but the intercept finite."""
    is_mostly_penalized: bool = True
    """The same for all columns but a few."""
    is_isotropic: bool = True
    """Whether the penalty is alpha * norm(coef)**2 / 2 in the units of the input."""
    thread_count: int = 1


def get_capabilities(
    objective: Objective, *, is_isotropic: bool = False, has_callback: bool = False
) -> Capabilities:
    """Describe `objective`. The specialized solvers cannot pass their iterates to a callback."""
    matrix, nonsmooth = get_host_matrix(objective.rows), objective.nonsmooth
    is_specialized = matrix is not None and not has_callback
    return Capabilities(
        specialized=objective.rows.loss.capabilities if is_specialized else LossCapability.NONE,
        is_csr=get_csr_matrix(objective.rows) is not None,
        is_scaled=matrix is None or matrix.scaling.scale is not None,
        is_nonsmooth=nonsmooth is not None,
        is_separable=nonsmooth is None or nonsmooth.is_separable,
        is_bounded=nonsmooth is not None and nonsmooth.is_bounded,
        is_relaxable=not has_callback and is_relaxable(objective),
        is_mostly_smooth=_is_mostly_smooth(objective),
        has_few_unpenalized=objective.unpenalized_columns is not None,
        is_penalized=objective.is_penalized,
        is_mostly_penalized=objective.is_penalized
        or objective.is_small_block(flatnonzero(~objective.penalized_mask)),
        is_isotropic=is_isotropic,
        thread_count=get_thread_count(),
    )


def is_relaxable(objective: Objective) -> bool:
    """Return whether `objective` should first be solved without its bounds."""
    nonsmooth = objective.nonsmooth
    if nonsmooth is None or not (nonsmooth.is_bounded and nonsmooth.is_separable):
        return False
    bounded, shape = objective.separable, objective.shape
    is_held = (objective.l2_weight > 0) | bounded.sparse_mask | bounded.smooth_mask
    # A bound that has no room around zero is active for about every second column.
    tight_count = int(((bounded.lower >= 0) | (bounded.upper <= 0)).sum())
    return bool(is_held.all()) and tight_count <= _MAX_TIGHT_BOUND_FRACTION * shape.feature_count


def _is_mostly_smooth(objective: Objective) -> bool:
    nonsmooth = objective.nonsmooth
    if nonsmooth is None or not nonsmooth.is_separable or objective.unpenalized_columns is None:
        return False
    has_l2_weight = objective.l2_weight > 0
    thresholds = objective.separable.l1_weight[has_l2_weight] / objective.l2_weight[has_l2_weight]
    return float(thresholds.mean()) * math.sqrt(objective.shape.mean_row_length) <= _MAX_L1_LOGIT


def plan_solver_stages(
    shape: ProblemShape,
    capabilities: Capabilities,
    cost_model: CostModel,
    tolerance: Tolerance,
    *,
    has_start: bool = False,
) -> Plan:
    """Return the stages that solve a whole problem: the fastest first, the most robust last."""
    costs, stages = CostEstimates(cost_model, shape), []
    is_newton_fast = costs.is_hessian_cheap and shape.output_count == 1
    if capabilities.is_relaxable and not is_newton_fast:
        stages.append(Stage(Algorithm.RELAXATION, StageRole.ATTEMPT))
    if tolerance.polish or not _is_row_space_faster(costs, capabilities):
        stages += _plan_small(costs, capabilities, has_start)
    if not tolerance.polish:
        stages += _plan_dual(costs, capabilities, has_start)
    if not has_start and _suits_row_space(costs, capabilities):
        stages.append(Stage(Algorithm.ROW_SPACE, StageRole.WARM_UP))
    subsample = () if has_start else _plan_subsample(costs)
    stages += subsample
    is_sparse = capabilities.is_nonsmooth and not capabilities.is_mostly_smooth
    if is_sparse and not costs.is_nonsmooth_hessian_cheap:
        # If proximal Newton solved a subsample, it is also fast on all columns.
        if _suits_coordinate_descent(costs, capabilities) and not _is_mostly_zero(costs):
            stages.append(
                Stage(Algorithm.COORDINATE_DESCENT, StageRole.ATTEMPT, skip_with_hessian=True)
            )
        stages.append(Stage(Algorithm.WORKING_SET, skip_with_hessian=True))
        if not subsample:
            return tuple(stages)
    return (*stages, *_plan_general_stages(costs, capabilities, tolerance, DEFAULT_MAX_ITER))


def plan_subsample_stages(
    shape: ProblemShape, capabilities: Capabilities, cost_model: CostModel, tolerance: Tolerance
) -> Plan:
    """Return the stages that solve a subsample, which may start from a subsample of its own."""
    costs = CostEstimates(cost_model, shape)
    general = _plan_general_stages(costs, capabilities, tolerance, SUBSAMPLE_MAX_ITER)
    return (*_plan_subsample(costs), *general)


def plan_working_set_stages(
    shape: ProblemShape,
    capabilities: Capabilities,
    cost_model: CostModel,
    tolerance: Tolerance,
    *,
    allow_coordinate_descent: bool = True,
) -> Plan:
    """Return the stages that solve the problem on the columns of one working set."""
    costs, stages = CostEstimates(cost_model, shape), []
    if _suits_small_path(costs, capabilities, alpha_count=1):
        stages.append(Stage(Algorithm.SMALL_NEWTON, StageRole.ATTEMPT))
    if allow_coordinate_descent and _suits_coordinate_descent(costs, capabilities):
        stages.append(Stage(Algorithm.COORDINATE_DESCENT, StageRole.ATTEMPT))
    return (*stages, *_plan_general_stages(costs, capabilities, tolerance, DEFAULT_MAX_ITER))


def _plan_general_stages(
    costs: CostEstimates, capabilities: Capabilities, tolerance: Tolerance, iteration_budget: int
) -> Plan:
    """Return stages that need only `RowSums`, and so work for any loss and storage."""
    if capabilities.is_nonsmooth:
        return _plan_nonsmooth_stages(costs, capabilities, tolerance)
    can_factorize = costs.can_factorize(costs.shape.free_parameter_count)
    newton = Stage(Algorithm.NEWTON_CHOLESKY if can_factorize else Algorithm.NEWTON_CG)
    if costs.is_hessian_cheap:
        return (newton,)
    # L-BFGS hands over once it has cost as much as Newton's method would.
    newton_passes = costs.model.newton_hessian_count * costs.hessian_passes
    max_steps = min(int(_MIN_FIRST_ORDER_STEPS + newton_passes), iteration_budget // 2)
    return Stage(Algorithm.LBFGS, StageRole.ATTEMPT, max_steps), newton


def _plan_nonsmooth_stages(
    costs: CostEstimates, capabilities: Capabilities, tolerance: Tolerance
) -> Plan:
    if not capabilities.is_separable:
        return (Stage(Algorithm.PROXIMAL_GRADIENT),)
    if not costs.can_factorize_nonsmooth:
        return (Stage(Algorithm.OWLQN),)
    newton, hessian_steps = Stage(Algorithm.PROXIMAL_NEWTON), costs.hessian_owlqn_steps
    # A mostly smooth problem takes about as few steps as L-BFGS would, and has a duality gap.
    if (
        costs.is_hessian_cheap
        if capabilities.is_mostly_smooth
        else costs.is_nonsmooth_hessian_cheap
    ):
        return (newton,)
    # Only Newton's method can polish, bound standard errors, and detect separation in many columns.
    needs_newton = (
        tolerance.polish or tolerance.absolute < math.inf or not capabilities.is_mostly_penalized
    )
    is_newton_faster = costs.shape.is_dense or hessian_steps <= costs.model.max_handover_owlqn_steps
    needs_certificate = tolerance.requires_certificate and (needs_newton or is_newton_faster)
    is_warm_up = needs_certificate and not capabilities.is_mostly_smooth
    hessian_count = 1 if is_warm_up else costs.model.newton_hessian_count
    max_steps = _MIN_FIRST_ORDER_STEPS + hessian_count * hessian_steps
    owlqn = Stage(
        Algorithm.OWLQN, StageRole.ATTEMPT, max_steps, needs_certificate=needs_certificate
    )
    return owlqn, newton


def _plan_small(costs: CostEstimates, capabilities: Capabilities, has_start: bool) -> Plan:
    # Without a Gram matrix, the small solver needs an L2 weight on every feature.
    can_add_penalty = (
        capabilities.has_few_unpenalized
        and not (capabilities.is_penalized or capabilities.is_nonsmooth or has_start)
        and _suits_small_solver(costs, replace(capabilities, is_penalized=True))
    )
    suits_attempt = _suits_small_solver(costs, capabilities)
    if can_add_penalty and not (suits_attempt and costs.is_small_gram_cheap):
        return (Stage(Algorithm.SMALL_NEWTON, StageRole.WARM_UP),)
    return (Stage(Algorithm.SMALL_NEWTON, StageRole.ATTEMPT),) if suits_attempt else ()


def _plan_dual(costs: CostEstimates, capabilities: Capabilities, has_start: bool) -> Plan:
    model, shape = costs.model, costs.shape
    is_supported = (
        LossCapability.DUAL in capabilities.specialized
        and capabilities.is_isotropic
        and capabilities.is_csr
        and not capabilities.is_scaled
        and shape.column_count > MAX_GUARANTEED_PARAMETERS
    )
    if not is_supported or capabilities.thread_count > model.max_dual_threads:
        return ()
    columns_per_row, max_curvature_ratio = (
        shape.column_count / shape.row_count,
        model.max_dual_curvature_ratio,
    )
    if has_start and columns_per_row < model.min_warm_dual_columns_per_row:
        return ()
    if columns_per_row < 1:  # The dual Hessian is then singular but for its entropy term.
        max_curvature_ratio = min(
            max_curvature_ratio, model.max_tall_dual_curvature_ratio * columns_per_row
        )
    algorithm = Algorithm.DUAL_COORDINATE_DESCENT
    return (Stage(algorithm, StageRole.ATTEMPT, max_curvature_ratio=max_curvature_ratio),)


def _plan_subsample(costs: CostEstimates) -> Plan:
    model, shape = costs.model, costs.shape
    is_tall = costs.subsample_row_count <= shape.row_count // model.min_subsample_reduction
    is_slow = costs.gradient_time >= model.min_subsampled_gradient_time
    is_useful = shape.is_streamed or (is_tall and is_slow)
    return (Stage(Algorithm.SUBSAMPLE, StageRole.WARM_UP),) if is_useful else ()


def _suits_small_solver(costs: CostEstimates, capabilities: Capabilities) -> bool:
    if capabilities.is_nonsmooth:
        return _suits_small_path(costs, capabilities, alpha_count=1)
    model, shape, max_time = costs.model, costs.shape, costs.model.max_small_step_time
    if not (LossCapability.SMALL_DENSE in capabilities.specialized and shape.is_dense):
        return False
    if 2 * costs.small_pass_time > max_time:  # A step takes at least two passes.
        return False
    if capabilities.is_penalized and not costs.is_small_gram_cheap:
        return shape.row_count <= model.max_diagonal_rows_per_column * shape.column_count
    slowdown = 1 if costs.is_hessian_cheap else min(shape.output_count, _MAX_OUTPUT_SLOWDOWN)
    return costs.small_step_time <= max_time * slowdown


def _suits_small_path(costs: CostEstimates, capabilities: Capabilities, alpha_count: int) -> bool:
    shape, max_time = costs.shape, costs.model.max_small_step_time
    is_supported = LossCapability.SMALL_DENSE in capabilities.specialized
    if not (is_supported and capabilities.is_mostly_penalized and capabilities.is_separable):
        return False
    if shape.output_count > 1 and not capabilities.is_nonsmooth:
        return False  # Conjugate gradients are faster than the Hessian of all classes.
    if alpha_count > 1 and LossCapability.SHARED_HESSIAN in capabilities.specialized:
        max_time *= costs.model.max_small_path_fraction
    elif shape.output_count > 1 or shape.row_count <= 2 * shape.column_count:
        # The general solvers would take many more steps.
        max_time *= 1 + min(shape.output_count + 1, _MAX_OUTPUT_SLOWDOWN)
        if alpha_count > 1 and costs.element_count <= MAX_POLISHED_ELEMENTS:
            max_time *= 2  # They would also polish each point with a Hessian of its own.
    return costs.small_proximal_step_time <= max_time


def _suits_row_space(costs: CostEstimates, capabilities: Capabilities) -> bool:
    shape = costs.shape
    is_supported = (
        LossCapability.ROW_SPACE in capabilities.specialized
        and capabilities.has_few_unpenalized
        and not capabilities.is_nonsmooth
        and capabilities.is_csr != capabilities.is_scaled  # Scaled dense, or unscaled sparse.
    )
    if not (is_supported and costs.can_form_row_gram(shape.row_count)):
        return False
    max_products = costs.model.max_row_products_per_sparse_column * shape.feature_count
    return not capabilities.is_csr or shape.row_count**2 <= max_products


def _is_row_space_faster(costs: CostEstimates, capabilities: Capabilities) -> bool:
    """Return whether a dense problem is wide, and too large for the small solver to be faster."""
    model, shape = costs.model, costs.shape
    return (
        capabilities.has_few_unpenalized
        and not capabilities.is_nonsmooth
        and shape.is_dense
        and shape.column_count >= model.min_row_space_columns_per_row * shape.row_count
        and costs.element_count * shape.output_count >= model.min_row_space_elements
    )


def _suits_coordinate_descent(costs: CostEstimates, capabilities: Capabilities) -> bool:
    model, shape = costs.model, costs.shape
    is_supported = (
        LossCapability.COORDINATE_DESCENT in capabilities.specialized
        and capabilities.is_separable
        and not capabilities.is_bounded
        # Only on dense rows does Newton's method finish it, which detects separation.
        and (capabilities.is_penalized or (shape.is_dense and capabilities.is_mostly_penalized))
    )
    if not is_supported or costs.is_nonsmooth_hessian_cheap:
        return False
    if not shape.is_dense:
        value_count = costs.element_count * min(shape.output_count, 2)
        return value_count <= model.max_sparse_coordinate_values
    # Each free output makes the Hessian more expensive, up to about three.
    effective_columns = shape.column_count * min(shape.free_output_count, 3)
    return (
        costs.element_count <= model.max_dense_coordinate_elements
        and shape.row_count <= model.max_coordinate_rows_per_column * effective_columns
    )


def _is_mostly_zero(costs: CostEstimates) -> bool:
    """Return whether a lasso leaves so many dense columns at zero that working sets come first."""
    shape = costs.shape
    for_one_output, for_several = costs.model.working_set_first_columns_per_row
    min_columns_per_row = for_one_output if shape.output_count == 1 else for_several
    return shape.is_dense and shape.column_count >= min_columns_per_row * shape.row_count


def prefers_working_sets(objective: Objective) -> bool:
    """Return whether `objective` is nonsmooth, with too many columns for proximal Newton."""
    return bool(objective.nonsmooth) and not estimate_costs(objective).is_nonsmooth_hessian_cheap


def prefers_row_space(problem: Problem) -> bool:
    """Return whether `problem` can be solved in its row space, and is solved faster there."""
    costs = estimate_costs(problem.objective)
    capabilities = get_capabilities(problem.objective, is_isotropic=problem.has_isotropic_penalty)
    return _is_row_space_faster(costs, capabilities) and _suits_row_space(costs, capabilities)


def can_solve_small_path(objective: Objective, alpha_count: int) -> bool:
    """Return whether the small solver suits a path of `alpha_count` penalties."""
    return _suits_small_path(estimate_costs(objective), get_capabilities(objective), alpha_count)
