"""Working sets: solve on the few columns that can be nonzero, and check the KKT conditions of all.

The set doubles with the support, as in Johnson and Guestrin's Blitz (2015).
"""

import math
from collections.abc import Callable

import numpy as np

from torchlogit.common.arrays import (
    DeviceArray,
    copy_array,
    flatnonzero,
    get_namespace,
    is_tensor,
)
from torchlogit.objective import Objective, get_csr_matrix
from torchlogit.solvers.config import get_cost_model
from torchlogit.solvers.solution import SolverResult, Status, scatter_result
from torchlogit.solvers.stages import Algorithm
from torchlogit.solvers.state import SolverState
from torchlogit.solvers.tolerance import Tolerance

# The KKT ratio from which a column joins. Sparse columns that join late rarely become nonzero.
_MIN_KKT_RATIO, _MIN_LATE_SPARSE_KKT_RATIO = 0.7, 0.85
_INEXACT_TOLERANCE = Tolerance(1e-4, math.inf, polish=False, requires_certificate=False)
# The support is stable once the violations are this fraction of it, and a round gains this
# fraction of the objective.
_STABLE_VIOLATION_FRACTION, _STABLE_GAIN_FRACTION = 0.1, 0.003
_MAX_REPORTED_KKT_RATIO = 1e9  # Keeps `next_step` finite.


def solve_on_working_sets(
    state: SolverState, solve_subproblem: Callable[[SolverState], SolverResult]
) -> SolverResult:
    """Solve inexactly until the support is stable, then exactly until no other column can move."""
    penalty, costs, shape = state.objective.nonsmooth, state.costs, state.objective.shape
    assert penalty is not None
    is_selected = get_namespace(penalty.smooth_mask).zeros_like(penalty.smooth_mask)
    result, is_exact, previous_value = None, False, state.current.value
    while True:
        current = state.current
        is_active = penalty.expand_to_blocks((current.parameters != 0).any(0) | penalty.smooth_mask)
        kkt_ratios = penalty.compute_kkt_ratios(current.gradient)
        violation_count = int(((kkt_ratios > 1) & ~(is_selected | is_active)).sum())
        active_count = int(is_active.sum())
        if result and is_exact and not (violation_count and result.solution.converged):
            return result
        if not state.log.iterations_left:
            next_step = kkt_ratios[None].clip(max=_MAX_REPORTED_KKT_RATIO)
            return state.finish(Algorithm.WORKING_SET, Status.MAX_ITER, math.inf, next_step)

        # Once the solves are exact the set only grows, so the rounds must end.
        is_kept = is_active | is_selected if is_exact else is_active
        is_stable = (
            violation_count <= _STABLE_VIOLATION_FRACTION * active_count
            and previous_value - current.value <= _STABLE_GAIN_FRACTION * current.value
        )
        is_exact, previous_value = is_exact or is_stable or not violation_count, current.value
        if violation_count or not result or not shape.is_dense:
            is_selected = select_working_set(
                is_kept,
                kkt_ratios,
                max(2 * active_count, costs.first_working_set_size),
                _MIN_LATE_SPARSE_KKT_RATIO if is_exact and not shape.is_dense else _MIN_KKT_RATIO,
                shape.layout.trailing_count,
            )
            is_selected = penalty.expand_to_blocks(is_selected)
        if int(is_selected.sum()) > costs.max_working_set_size:
            is_selected[:], is_exact = True, True

        columns = flatnonzero(is_selected)
        tolerance = state.tolerance if is_exact else _INEXACT_TOLERANCE
        with state.log.select_columns(columns, shape.column_count):
            result = solve_subproblem(state.select_columns(columns, tolerance))
        if len(columns) == shape.column_count:
            return result
        result = scatter_result(result, columns, shape.column_count)
        state.move_to(result.parameters)


def select_working_set(
    is_kept: DeviceArray,
    kkt_ratios: DeviceArray,
    max_added: int,
    min_kkt_ratio: float,
    trailing_count: int = 1,
) -> DeviceArray:
    """Return the mask `is_kept`, plus the largest `max_added` ratios above `min_kkt_ratio`.

    A matrix needs a feature, so the first is added to a set that may be only trailing columns.
    """
    candidates = flatnonzero((kkt_ratios > min_kkt_ratio) & ~is_kept)
    if len(candidates) > max_added:
        ratios = kkt_ratios[candidates]
        if is_tensor(ratios):
            candidates = candidates[ratios.topk(max_added, sorted=False).indices]
        else:
            candidates = candidates[np.argpartition(-ratios, max_added)[:max_added]]
    is_selected = copy_array(is_kept)
    is_selected[candidates] = True
    is_selected[0] |= is_selected.sum() <= max(trailing_count, 1)
    return is_selected


def find_nonempty_columns(objective: Objective) -> DeviceArray | None:
    """Return the indices of the sparse columns that store a value, or None to keep all columns.

    The penalty must hold the empty columns at zero, and they must be worth a copy of the others.
    """
    if (matrix := get_csr_matrix(objective.rows)) is None:
        return None
    model, penalty = get_cost_model(objective), objective.nonsmooth
    column_count = objective.shape.column_count
    if not 0 < matrix.nonzero_count <= model.max_values_per_column_with_empty * column_count:
        return None
    if not objective.is_penalized or (penalty and (penalty.is_bounded or not penalty.is_separable)):
        return None
    columns = np.flatnonzero(matrix.find_nonempty_columns())
    is_worth_copying = len(columns) <= model.max_dense_working_set_fraction * column_count
    return columns if is_worth_copying else None
