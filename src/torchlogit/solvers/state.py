"""The state that the stages of a fit share: the current iterate and the log of iterations."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

from torchlogit.common.arrays import DeviceArray, Precision, take_columns
from torchlogit.common.linalg import dot
from torchlogit.objective import Iterate, Objective
from torchlogit.solvers.config import estimate_costs
from torchlogit.solvers.cost_model import CostEstimates
from torchlogit.solvers.line_search import Trial, search_line
from torchlogit.solvers.solution import SolverResult, Status, build_result, scatter_columns
from torchlogit.solvers.tolerance import Tolerance

type Progress = Callable[[int, float], None]
"""Receives the index and the objective of each iteration."""
type Callback = Callable[[int, float, DeviceArray], bool]
"""Also receives the standardized parameters, and returns True to stop the fit."""

_RELATIVE_ROUNDING_ERROR = {"float32": 1e-6, "float64": 1e-12}  # Of a sum over rows.
# The limit on a line search. In float32, a longer one is usually misled by rounding error.
_MAX_TRIALS = {"float32": 6, "float64": 60}
_OVERFLOW_LOGIT_CHANGE = 1e3  # Replaces a change that overflowed. No Hessian is reused after it.


class IterationLog:
    """The objective at the start and after each iteration, across all stages of a fit."""

    def __init__(
        self,
        max_iter: int,
        weight_scale: float = 1.0,
        progress: Progress | None = None,
        callback: Callback | None = None,
    ) -> None:
        self.values: list[float] = []
        self.max_iter, self.callback, self.is_stopped = max_iter, callback, False
        self._weight_scale, self._progress = weight_scale, progress

    @property
    def iterations(self) -> int:
        return max(len(self.values) - 1, 0)

    @property
    def iterations_left(self) -> int:
        return 0 if self.is_stopped else max(self.max_iter - self.iterations, 0)

    def append(self, value: float, parameters: DeviceArray | None = None) -> None:
        """Record an iteration. A compiled solver has no `parameters` for the callback."""
        self.values.append(value)
        if self._progress:
            self._progress(self.iterations, value * self._weight_scale)
        if self.callback and parameters is not None:
            self.is_stopped = self.callback(self.iterations, value * self._weight_scale, parameters)

    def extend(self, values: list[float]) -> None:
        """Record a compiled solver's run, whose first value is at the last recorded parameters."""
        for value in values[1:] if self.values else values:
            self.append(value)

    @contextmanager
    def select_columns(self, columns: DeviceArray, column_count: int) -> Iterator[None]:
        """Accept parameters of the indices `columns`, and pass all columns to the callback."""
        if callback := self.callback:
            self.callback = lambda iteration, value, parameters: callback(
                iteration, value, scatter_columns(parameters, columns, column_count)
            )
        try:
            yield
        finally:
            self.callback = callback


class SolverState:
    """The iterate of a fit in progress.

    Between calls, `current` is the point that was evaluated last, so Hessians refer to it.
    """

    current: Iterate

    def __init__(self, objective: Objective, tolerance: Tolerance, log: IterationLog) -> None:
        self.objective, self.tolerance, self.log = objective, tolerance, log
        self.cumulative_logit_change = 0.0
        """The sum of every evaluation's `max_logit_change`, which bounds the change of any row."""
        self.full_step_logit_change = math.inf
        """The `max_logit_change` of the last search direction, at step length 1."""

    @cached_property
    def costs(self) -> CostEstimates:
        return estimate_costs(self.objective)

    def initialize(self, start: DeviceArray | None, null_parameters: DeviceArray) -> bool:
        """Move to `start` if it beats uniform probabilities, and return whether it did.

        Otherwise move to `null_parameters`. This completes any iteration that the log holds.
        """
        objective, costs, layout = self.objective, self.costs, self.objective.shape.layout
        is_newton = costs.is_nonsmooth_hessian_cheap if objective.nonsmooth else False
        precision = "float64" if is_newton or costs.is_hessian_cheap else costs.gradient_precision
        if start is not None:
            iterate = self.evaluate(objective.project(start), precision)
            class_count = max(layout.output_count + 1, layout.class_count)
            if iterate.value < objective.total_weight * math.log(class_count) and iterate.is_finite:
                self.accept(iterate, is_new_iteration=not self.log.values)
                return True
        if objective.nonsmooth:
            null_parameters = objective.nonsmooth.project(null_parameters)
        iterate = self.evaluate(null_parameters, precision)
        if not iterate.is_finite:  # It may have overflowed only in float32.
            iterate = self.evaluate(null_parameters, "float64")
            if not iterate.is_finite:
                raise FloatingPointError("The objective is not finite at the null model.")
        self.accept(iterate, is_new_iteration=not self.log.values)
        return False

    def evaluate(self, parameters: DeviceArray, precision: Precision) -> Iterate:
        """Evaluate a trial point. The caller must then accept it, or evaluate another."""
        iterate = self.objective.evaluate(parameters, precision)
        change = iterate.max_logit_change
        self.cumulative_logit_change += change if math.isfinite(change) else _OVERFLOW_LOGIT_CHANGE
        return iterate

    def accept(self, iterate: Iterate, is_new_iteration: bool = True) -> None:
        """Make `iterate` current, as a new iteration or as part of the last one."""
        self.current = iterate
        if is_new_iteration:
            self.log.append(iterate.value, iterate.parameters)
        else:
            self.log.values[-1] = iterate.value

    def move_to(self, parameters: DeviceArray) -> None:
        """Evaluate and accept `parameters` in float64, as part of the last iteration."""
        self.accept(self.evaluate(parameters, "float64"), is_new_iteration=False)

    def reevaluate_in_float64(self) -> None:
        """Recompute a float32 iterate, since only float64 values may end a fit."""
        if self.current.precision != "float64":
            self.move_to(self.current.parameters)

    def select_columns(self, columns: DeviceArray, tolerance: Tolerance) -> SolverState:
        """Return a state that continues on `columns`, which include every nonzero parameter."""
        selected = SolverState(self.objective.select_columns(columns), tolerance, self.log)
        current = self.current
        selected.current = current._replace(
            parameters=take_columns(current.parameters, columns),
            gradient=take_columns(current.gradient, columns),
        )
        return selected

    def get_rounding_error(self, precision: Precision) -> float:
        """Return the rounding error of comparing the current value with one in `precision`."""
        errors = _RELATIVE_ROUNDING_ERROR
        return max(errors[precision], errors[self.current.precision]) * self.current.value

    def take_step(self, direction: DeviceArray, precision: Precision, wolfe_c2: float) -> bool:
        """Take one iteration along `direction` by a line search, and return whether it could."""
        start = iterate = self.current
        # The chord of the convex nonsmooth term is a linear upper bound on it, up to length 1.
        nonsmooth = self.objective.nonsmooth
        chord_slope = nonsmooth.compute_change(start.parameters, direction) if nonsmooth else 0.0
        slope = dot(start.gradient, direction) + chord_slope
        self.full_step_logit_change = 0.0
        if not -math.inf < slope < 0:
            return False

        def evaluate_length(length: float) -> Trial:
            nonlocal iterate
            is_first_trial = iterate is start
            step = direction if length == 1 else length * direction
            parameters = start.parameters + step
            iterate = self.evaluate(
                nonsmooth.project(parameters) if nonsmooth else parameters, precision
            )
            if is_first_trial:
                self.full_step_logit_change = iterate.max_logit_change
            value = iterate.value
            if nonsmooth and length != 1:
                value += length * chord_slope - nonsmooth.compute_change(start.parameters, step)
            return Trial(length, value, dot(iterate.gradient, direction) + chord_slope)

        origin, rounding_error = Trial(0.0, start.value, slope), self.get_rounding_error(precision)
        if search_line(
            evaluate_length, origin, wolfe_c2, rounding_error, not nonsmooth, _MAX_TRIALS[precision]
        ):
            self.accept(iterate)
            return True
        self.current = self.evaluate(start.parameters, start.precision)
        return False

    def finish(
        self, method: str, status: Status, decrement: float, next_step: DeviceArray | None = None
    ) -> SolverResult:
        """Return the result at the current iterate."""
        values, parameters = self.log.values, self.current.parameters
        return build_result(
            method, self.objective, values, decrement, parameters, status, next_step
        )
