"""The result that every solver returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto

from torchlogit.common.arrays import DeviceArray, get_namespace
from torchlogit.objective import Objective
from torchlogit.solvers.stages import StageOutcome, StageResult


class Status(StrEnum):
    """Why a fit ended."""

    CONVERGED = auto()
    """It met the tolerance."""
    MAX_ITER = auto()
    """It reached `max_iter`, or a callback stopped it."""
    SEPARATED = auto()
    """The classes are separated, so the objective has no minimum at finite coefficients."""
    STALLED = auto()
    """Rounding error prevented further progress."""


@dataclass(frozen=True)
class Solution:
    """The convergence record of a fit. An objective is the summed loss plus the penalty."""

    status: Status
    objective: float
    optimality: float
    """A conservative estimate of (objective - minimum) / objective."""
    history: tuple[float, ...]
    """The objective at the start and after each iteration."""
    method: str
    """The algorithm that finished the fit."""
    stages: tuple[StageResult, ...] = ()
    """The solver stages that ran, in order."""

    @property
    def converged(self) -> bool:
        return self.status is Status.CONVERGED

    @property
    def iterations(self) -> int:
        return len(self.history) - 1


@dataclass(frozen=True)
class SolverResult:
    """A solution and its standardized parameters."""

    solution: Solution
    parameters: DeviceArray
    next_step: DeviceArray | None
    """The step that the solver would take next, which shows the columns still changing."""

    def as_separated(self, next_step: DeviceArray | None) -> SolverResult:
        """Return the same parameters, with the status that they diverge along `next_step`."""
        solution = replace(self.solution, status=Status.SEPARATED)
        return SolverResult(solution, self.parameters, next_step)


def build_result(
    method: str,
    objective: Objective,
    values: Sequence[float],
    decrement: float,
    parameters: DeviceArray,
    status: Status = Status.CONVERGED,
    next_step: DeviceArray | None = None,
) -> SolverResult:
    """Return the result of one stage, whose iterations had the `values` of `objective`.

    `decrement` bounds the squared Newton decrement at `parameters`.
    """
    history = tuple([value * objective.weight_scale for value in values])
    optimality = max(decrement, 0) / 2 / values[-1] if values[-1] > 0 else math.inf
    stages = (StageResult(str(method), StageOutcome.FINISHED, len(values) - 1),)
    solution = Solution(status, history[-1], optimality, history, str(method), stages)
    return SolverResult(solution, parameters, next_step)


def scatter_columns(values: DeviceArray, columns: DeviceArray, column_count: int) -> DeviceArray:
    """Return an array that has `values` at the indices `columns`, and zeros elsewhere."""
    shape = len(values), column_count
    scattered = get_namespace(values).zeros(shape, dtype=values.dtype, device=values.device)
    scattered[:, columns] = values
    return scattered


def scatter_result(result: SolverResult, columns: DeviceArray, column_count: int) -> SolverResult:
    """Convert a `result` on the indices `columns` to one on all `column_count` columns."""
    step = result.next_step
    return replace(
        result,
        parameters=scatter_columns(result.parameters, columns, column_count),
        next_step=None if step is None else scatter_columns(step, columns, column_count),
    )
