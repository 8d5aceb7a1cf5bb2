"""On tall data, the first iterations need only a subsample of the rows."""

import math
from dataclasses import replace

from torchlogit.objective import Objective
from torchlogit.solvers.config import estimate_costs
from torchlogit.solvers.tolerance import Tolerance

_MIN_ROWS_PER_PARAMETER = 5  # A stream's sample has a fixed size, which may be too small.
# An L2 weight of this many subsample rows keeps rare columns finite, which a subsample often
# separates.
_MIN_L2_WEIGHT = 1 / 8


def draw_subsample(objective: Objective) -> tuple[Objective, Tolerance] | None:
    """Return the objective of a subsample and its sampling error, or None if it is too small."""
    shape = objective.shape
    rows = objective.rows.sample_rows(estimate_costs(objective).subsample_row_count)
    min_row_count = min(shape.row_count // 2, _MIN_ROWS_PER_PARAMETER * shape.free_parameter_count)
    if rows.shape.row_count < min_row_count:
        return None
    row_weight = objective.total_weight / rows.shape.row_count
    l2_weight = objective.l2_weight.clip(min=_MIN_L2_WEIGHT * row_weight)
    l2_weight[shape.feature_count :] = 0
    # The decrement at the full minimum is about one row's weight for each parameter.
    sampling_error = row_weight * shape.free_parameter_count
    tolerance = Tolerance(math.inf, sampling_error, polish=False, requires_certificate=False)
    return replace(objective, rows=rows, l2_weight=l2_weight), tolerance
