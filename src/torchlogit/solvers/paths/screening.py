"""Select the columns for a block of L1 path points, and verify the other columns afterwards.

This is a variant of the sequential strong rule (Tibshirani et al., 2012, "Strong rules for
discarding predictors in lasso-type problems"). A zero coefficient is optimal while its KKT ratio,
abs(gradient) / L1 weight, is at most 1. The ratios at the last two minimizers are extrapolated to
predict which columns will exceed that. The prediction can be wrong, so every result is checked.
"""

import math
from collections.abc import Mapping, Sequence

from torchlogit.common.arrays import DeviceArray, flatnonzero, get_namespace
from torchlogit.objective import Objective
from torchlogit.solvers.paths.planner import can_replicate_models
from torchlogit.solvers.paths.shared_hessian import replicate_rows
from torchlogit.solvers.solution import SolverResult, scatter_result
from torchlogit.solvers.working_set import select_working_set

# The predicted KKT ratio from which a column is included. The margin absorbs prediction errors.
_MIN_KKT_RATIO = 0.95
# A block may double the working set, or add min(this, rows) columns, so a small set grows quickly.
_MIN_GROWTH_LIMIT = 400


class ColumnScreen:
    """Keeps the KKT ratios of recent path points, and selects working sets from them."""

    def __init__(self, objective: Objective, alpha_ratios: Sequence[float]) -> None:
        assert objective.nonsmooth is not None
        self._objective, self._nonsmooth = objective, objective.nonsmooth
        self._alpha_ratios = alpha_ratios
        self.kkt_ratios: dict[int, DeviceArray] = {}
        """Every column's KKT ratio, by path index, also for the results that were rejected."""

    def select_columns(
        self,
        results: Mapping[int, SolverResult],
        first_index: int,
        last_index: int,
        predicted_parameters: DeviceArray,
    ) -> DeviceArray:
        """Return the indices of the working set for the points `first_index` to `last_index`.

        `results` holds the earlier points, and `predicted_parameters` a point within the block.
        """
        xp, kkt_ratios = get_namespace(predicted_parameters), self.kkt_ratios
        recent_indices = first_index - 1, max(first_index - 2, 0)
        self._update_kkt_ratios(
            {index: results[index] for index in recent_indices if index not in kkt_ratios}
        )
        latest, previous = (kkt_ratios[index] for index in recent_indices)
        if first_index > 1:
            trend = latest - previous
            trend = xp.where(xp.isnan(trend), 0.0, trend)  # Unpenalized columns give inf - inf.
            extrapolated = latest + trend * (last_index - first_index + 1)
        else:
            extrapolated = latest * self._alpha_ratios[0] / self._alpha_ratios[last_index]
        measured = [kkt_ratios[i] for i in range(first_index, last_index + 1) if i in kkt_ratios]
        priorities = xp.max(xp.stack([latest, extrapolated, *measured]), axis=0)
        if first_index in kkt_ratios:  # This is a retry, which must include the known violators.
            priorities = xp.where(kkt_ratios[first_index] > 1, math.inf, priorities)

        is_nonzero = (results[first_index - 1].parameters != 0) | (predicted_parameters != 0)
        is_kept = xp.any(is_nonzero, axis=0) | self._nonsmooth.smooth_mask
        max_added = max(int(is_kept.sum()), min(_MIN_GROWTH_LIMIT, self._objective.shape.row_count))
        return flatnonzero(select_working_set(is_kept, priorities, max_added, _MIN_KKT_RATIO))

    def verify_results(
        self, results: Mapping[int, SolverResult], columns: DeviceArray
    ) -> dict[int, SolverResult]:
        """Expand `results` from `columns` to all columns, and return those that remain optimal."""
        column_count = self._objective.shape.column_count
        expanded = {
            i: scatter_result(result, columns, column_count) for i, result in results.items()
        }
        self._update_kkt_ratios(expanded)

        def is_optimal(index: int) -> bool:
            is_satisfied = self.kkt_ratios[index] <= 1
            is_satisfied[columns] = True
            return bool(is_satisfied.all())

        return {index: result for index, result in expanded.items() if is_optimal(index)}

    def _update_kkt_ratios(self, results: Mapping[int, SolverResult]) -> None:
        """Compute the KKT ratios at `results`, in one pass over the rows if the loss allows it."""
        rows = self._objective.rows
        points = [result.parameters for result in results.values()]
        if len(points) > 1 and can_replicate_models(rows):
            stacked = get_namespace(points[0]).concat(points)
            gradients = replicate_rows(rows, len(points)).evaluate(stacked, "float64").gradient
            gradients = gradients[:, None]
        else:
            gradients = [rows.evaluate(parameters, "float64").gradient for parameters in points]
        for index, gradient in zip(results, gradients, strict=True):
            kkt_ratios = self._nonsmooth.compute_kkt_ratios(gradient)
            self.kkt_ratios[index] = kkt_ratios / self._alpha_ratios[index]
