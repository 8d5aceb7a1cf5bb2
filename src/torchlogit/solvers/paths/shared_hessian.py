"""Solve a binary problem at many penalty strengths with a few shared Hessians.

This is the chord method: proximal Newton with a Hessian that stays fixed. Minimizers that are close
together on a path share the Hessian of one *checkpoint*, and one pass over the rows computes the
gradients of all of them. A path point that converges too slowly is left to the general solver.
`is_well_conditioned` is relative to the precision in which a Hessian was computed.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

import numpy as np

from torchlogit.backends.cpu import RowRanges, split_rows
from torchlogit.backends.cpu.kernels.tolerances import DECREMENT_ROUNDING, MAX_FINAL_LOGIT_CHANGE
from torchlogit.common.arrays import (
    Array,
    DeviceArray,
    Precision,
    get_diagonal,
    to_device,
    to_numpy,
)
from torchlogit.objective import InMemoryRowSums, Objective, Problem, RowSums, get_in_memory_rows
from torchlogit.solvers.config import estimate_costs
from torchlogit.solvers.quadratic_model import (
    FactorWorkspace,
    QuadraticModel,
    expand_hessian,
    stack_penalty,
)
from torchlogit.solvers.solution import SolverResult, build_result
from torchlogit.solvers.tolerance import TINY, Tolerance

METHOD = "shared-newton"

# A checkpoint serves minimizers whose logits differ from its own by about this much (the root of
# the curvature-weighted mean square). Within it, the chord method needs only a few iterations.
_CHECKPOINT_LOGIT_RADIUS = 0.2
# The typical ratio of the summed curvature p(1 - p) to the summed loss. It saves a pass.
_CURVATURE_PER_LOSS = 0.3
# Prediction stops after more than this many consecutive checkpoints that serve no path point.
_MAX_UNUSED_CHECKPOINTS = 4
# If subtracting the held-out rows leaves a smaller fraction of a diagonal entry, cancellation has
# lost too many digits, and the fold's Hessian is computed directly.
_MIN_REMAINING_CURVATURE = 0.05

# A path point that exceeds one of these three limits is cheaper to solve with its own Hessian.
_MAX_EVALUATIONS = 20
_MAX_CUMULATIVE_LOGIT_CHANGE = 10.0
_MAX_CONTRACTION = 0.4
# The contraction that predicts the next decrement, to switch to float64 one iteration early.
_TYPICAL_CONTRACTION = 0.01
# Relative to the objective, a smaller decrement may be the rounding error of a float32 gradient.
_FLOAT32_DECREMENT_FLOOR = 1e-9
_MAX_EXPONENT = 50  # Keeps exp() and its products finite.


class HessianCheckpoint(NamedTuple):
    """The Hessian of the loss, without the penalty, at `parameters` of shape (1, columns)."""

    parameters: DeviceArray
    hessian: DeviceArray
    precision: Precision
    path_indices: list[int]
    """The indices of the path points that use this Hessian."""


def create_checkpoints(
    problem: Problem, alpha_ratios: Sequence[float], first_index: int
) -> list[HessianCheckpoint]:
    """Return checkpoints that cover the path from `first_index` on, without solving it.

    Each checkpoint's quadratic model predicts the minimizers ahead, and one of those becomes the
    next checkpoint. There is no line search, so on difficult data the list ends before the path.
    """
    objective, rows = problem.objective, problem.objective.rows
    parameters = objective.project(problem.null_parameters)
    precision = estimate_costs(objective).hessian_precision
    penalty = stack_penalty(objective)
    checkpoints: list[HessianCheckpoint] = []
    unused_count = 0
    while first_index < len(alpha_ratios) and unused_count <= _MAX_UNUSED_CHECKPOINTS:
        device_gradient, [loss], _ = rows.evaluate(parameters, "float64")
        gradient = to_numpy(device_gradient)[0]
        if not np.isfinite(gradient).all():
            break
        checkpoint = HessianCheckpoint(parameters, rows.compute_hessian(precision), precision, [])
        predictor = _PathPredictor(checkpoint, gradient, loss, penalty, alpha_ratios)
        last_index = predictor.find_last_within_radius(predictor.origin, first_index)
        if not predictor.is_well_conditioned:
            if precision == "float64":
                break
            precision = "float64"
            continue
        if last_index >= first_index:
            served_indices = list(range(first_index, last_index + 1))
            checkpoints.append(checkpoint._replace(path_indices=served_indices))
            first_index, unused_count = last_index + 1, 0
        else:
            unused_count += 1
        if first_index < len(alpha_ratios):
            # One radius beyond the first uncovered point, a checkpoint serves both directions.
            center = predictor.find_last_within_radius(predictor.predict(first_index), first_index)
            next_index = first_index if unused_count else max(center, first_index)
            parameters = to_device(predictor.predict(next_index)[None], rows.device)
    return checkpoints


def restrict_checkpoint(
    checkpoint: HessianCheckpoint, training_rows: RowSums, held_out_rows: RowSums | None
) -> HessianCheckpoint:
    """Return a checkpoint of all rows with the Hessian of a fold's `training_rows` instead.

    If `held_out_rows` is given, their Hessian is subtracted from the total, which is cheaper.
    """

    def compute_hessian(rows: RowSums) -> DeviceArray:
        rows.evaluate(checkpoint.parameters, "float64")
        return rows.compute_hessian(checkpoint.precision)

    if held_out_rows is not None:
        hessian = checkpoint.hessian - compute_hessian(held_out_rows)
        min_diagonal = _MIN_REMAINING_CURVATURE * get_diagonal(checkpoint.hessian)
        if (get_diagonal(hessian) >= min_diagonal).all():
            return checkpoint._replace(hessian=hessian)
    return checkpoint._replace(hessian=compute_hessian(training_rows))


def replicate_rows(rows: RowSums, model_count: int) -> InMemoryRowSums:
    """Return `rows` with `model_count` binary models, which one pass evaluates together."""
    in_memory_rows = get_in_memory_rows(rows)
    assert in_memory_rows is not None
    return in_memory_rows.replicate_models(to_device(np.zeros(model_count, np.intp), rows.device))


class _PathPredictor:
    """Predicts minimizers by minimizing the penalized quadratic model at one checkpoint."""

    def __init__(
        self,
        checkpoint: HessianCheckpoint,
        gradient: Array,
        loss: float,
        penalty: Array,
        alpha_ratios: Sequence[float],
    ) -> None:
        self.origin = to_numpy(checkpoint.parameters)[0]
        self.is_well_conditioned = True
        """False once the precision of the Hessian has been too low for a prediction."""
        self._curvature = expand_hessian(checkpoint.hessian, 1, checkpoint.precision)
        self._gradient, self._penalty, self._alpha_ratios = gradient, penalty, alpha_ratios
        self._squared_radius = _CHECKPOINT_LOGIT_RADIUS**2 * _CURVATURE_PER_LOSS * loss

    def predict(self, index: int) -> Array:
        """Return the predicted minimizer at `alpha_ratios[index]`."""
        alpha_ratio, l2_weight = self._alpha_ratios[index], self._penalty[0]
        model = QuadraticModel(self._curvature, self._penalty, alpha_ratio)
        gradient = self._gradient + alpha_ratio * l2_weight * self.origin
        minimizer = model.minimize(self.origin, gradient)[0].copy()
        self.is_well_conditioned &= model.is_well_conditioned
        return minimizer

    def find_last_within_radius(self, center: Array, first_index: int) -> int:
        """Return the last index whose predicted minimizer is within the radius of `center`.

        Distance is measured in the Hessian's norm, and is assumed to grow from `first_index` on.
        If that point is already outside, the result is `first_index - 1`.
        """
        hessian = self._curvature.matrix[:, : len(center)]

        def is_outside(index: int) -> bool:
            difference = self.predict(index) - center
            return not difference @ hessian @ difference <= self._squared_radius

        if is_outside(first_index):
            return first_index - 1
        indices = range(len(self._alpha_ratios))
        return bisect_left(indices, True, first_index + 1, key=is_outside) - 1


@dataclass
class _ChordIteration:
    """The state of the chord method at one path point. Its vectors are in host memory."""

    path_index: int
    model: QuadraticModel
    l2_weight: Array
    l1_weight: Array
    parameters: Array
    gradient: Array
    """The gradient of the loss plus the L2 term."""
    next_parameters: Array = field(init=False)
    values: list[float] = field(default_factory=list)
    """The objective after each iteration."""
    decrement: float = math.inf
    """The squared Newton decrement, as the checkpoint's Hessian measures it."""
    contraction: float = 0.0
    """The ratio of `decrement` to the previous one."""
    max_logit_change: float = math.inf
    cumulative_logit_change: float = 0.0
    float64_evaluation_count: int = 0

    def compute_step(self, neighbor: QuadraticModel | None) -> None:
        """Set `next_parameters`. A first step reuses the factorization of `neighbor`."""
        self.next_parameters, decrement = self.model.minimize(
            self.parameters, self.gradient, None if self.values else neighbor
        )
        self.contraction, self.decrement = decrement / (self.decrement + TINY), decrement

    def accept_step(
        self,
        parameters: Array,
        loss_gradient: Array,
        loss: float,
        max_logit_change: float,
        precision: Precision,
    ) -> None:
        """Move to `parameters`, at which the loss has just been evaluated in `precision`."""
        l2_gradient = self.l2_weight * parameters
        penalty = l2_gradient @ parameters / 2 + self.l1_weight @ abs(parameters)
        self.parameters, self.gradient = parameters, loss_gradient + l2_gradient
        self.values.append(loss + float(penalty))
        self.max_logit_change = max_logit_change
        self.cumulative_logit_change += max_logit_change
        self.float64_evaluation_count += precision == "float64"

    @property
    def staleness(self) -> float:
        """A bound on the factor by which any row's curvature has fallen since the checkpoint."""
        return math.exp(min(self.cumulative_logit_change, _MAX_EXPONENT))

    @property
    def decrement_bound(self) -> float:
        """A bound on the squared Newton decrement with the current Hessian."""
        return self.decrement * self.staleness

    def has_converged(self, tolerance: Tolerance) -> bool:
        bound, value = self.decrement_bound, self.values[-1]
        is_reliable = self.float64_evaluation_count > 0 and self.model.is_well_conditioned
        is_step_small = self.max_logit_change * self.staleness <= MAX_FINAL_LOGIT_CHANGE
        if not (is_reliable and is_step_small and bound <= tolerance.get_required(value)):
            return False
        is_at_target = bound <= tolerance.get_target(value) and not self.model.sets_zero
        return is_at_target or (
            self.contraction > _MAX_CONTRACTION and bound <= DECREMENT_ROUNDING * value
        )

    def has_failed(self) -> bool:
        """Return whether the checkpoint is too far away, or its Hessian too imprecise."""
        is_contraction_measured = len(self.values) > 1 and (
            self.float64_evaluation_count > 1
            or self.decrement > _FLOAT32_DECREMENT_FLOOR * self.values[-1]
        )
        is_near = self.cumulative_logit_change <= _MAX_CUMULATIVE_LOGIT_CHANGE
        is_slow = is_contraction_measured and self.contraction > _MAX_CONTRACTION
        return is_slow or not (is_near and self.model.is_well_conditioned)

    def needs_float64(self, tolerance: Tolerance) -> bool:
        """Return whether the next decrement should reach the target or float32's rounding error."""
        value = self.values[-1]
        expected = self.decrement * min(self.contraction, _TYPICAL_CONTRACTION)
        target = tolerance.get_target(value) / self.staleness
        return expected <= max(target, _FLOAT32_DECREMENT_FLOOR * value)


class SharedHessianResult(NamedTuple):
    results: dict[int, SolverResult]
    """The path points that converged, by index."""
    contraction: float
    """The largest ratio of successive decrements in the first two iterations."""
    is_well_conditioned: bool
    """False if some Hessian needs a higher precision."""


class SharedHessianSolver:
    """Runs the chord method on all path points of some checkpoints at once."""

    def __init__(self, alpha_ratios: Sequence[float], tolerance: Tolerance, max_iter: int) -> None:
        self._alpha_ratios, self._tolerance = alpha_ratios, tolerance
        # The first evaluation is at the start, which is not an iteration.
        self._max_evaluations = min(max_iter + 1, _MAX_EVALUATIONS)
        # Reused between calls, since allocation costs as much as the factorizations.
        self._workspaces: defaultdict[int, FactorWorkspace] = defaultdict(FactorWorkspace)

    def solve(
        self,
        objective: Objective,
        checkpoints: Sequence[HessianCheckpoint],
        rows: InMemoryRowSums,
        gradients: DeviceArray,
    ) -> SharedHessianResult:
        """Solve the path points of `checkpoints`.

        `rows` holds one model for each checkpoint, and was last evaluated at their parameters.
        That evaluation returned `gradients`.
        """
        active, parent_indices = self._start_iterations(objective, checkpoints, to_numpy(gradients))
        results, contraction, is_well_conditioned = {}, 0.0, True
        model_count = len(checkpoints)
        precision = _select_gradient_precision(objective, len(active))
        for iteration in range(self._max_evaluations):
            if parent_indices != list(range(model_count)):
                rows = rows.replicate_models(to_device(np.array(parent_indices), rows.device))
                model_count = len(parent_indices)
            _evaluate_steps(active, rows, precision)
            _compute_steps(active)
            if iteration <= 1:
                contraction = max(contraction, *(state.contraction for state in active))

            parent_indices = []
            for index, state in enumerate(active):
                is_well_conditioned &= state.model.is_well_conditioned
                if state.has_converged(self._tolerance):
                    parameters = to_device(state.parameters[None], rows.device)
                    results[state.path_index] = build_result(
                        METHOD, objective, state.values, state.decrement_bound, parameters
                    )
                elif not state.has_failed():
                    parent_indices.append(index)
            active = [active[index] for index in parent_indices]
            if not active:
                break
            # The points share each pass, so all switch once at least half of them need float64.
            if precision == "float32" and median(x.needs_float64(self._tolerance) for x in active):
                precision = "float64"
        return SharedHessianResult(results, contraction, is_well_conditioned)

    def _start_iterations(
        self, objective: Objective, checkpoints: Sequence[HessianCheckpoint], gradients: Array
    ) -> tuple[list[_ChordIteration], list[int]]:
        """Return each path point's state with its first step, and the index of its checkpoint."""
        penalty = stack_penalty(objective)
        states: list[_ChordIteration] = []
        checkpoint_indices = []
        for checkpoint_index, checkpoint in enumerate(checkpoints):
            curvature = expand_hessian(checkpoint.hessian, 1, checkpoint.precision)
            start = to_numpy(checkpoint.parameters)[0]
            for path_index in checkpoint.path_indices:
                alpha_ratio, workspace = (
                    self._alpha_ratios[path_index],
                    self._workspaces[len(states)],
                )
                model = QuadraticModel(curvature, penalty, alpha_ratio, workspace)
                l2_weight, l1_weight = alpha_ratio * penalty[:2]
                gradient = gradients[checkpoint_index] + l2_weight * start
                states.append(
                    _ChordIteration(path_index, model, l2_weight, l1_weight, start, gradient)
                )
                checkpoint_indices.append(checkpoint_index)
        _compute_steps(states)
        return states, checkpoint_indices


def _select_gradient_precision(objective: Objective, model_count: int) -> Precision:
    """Return the gradient precision for `model_count` models, costed as that many classes."""
    shape = objective.shape
    layout = shape.layout._replace(output_count=model_count)
    return estimate_costs(objective, replace(shape, layout=layout)).gradient_precision


def _evaluate_steps(
    states: Sequence[_ChordIteration], rows: InMemoryRowSums, precision: Precision
) -> None:
    """Move every state to its `next_parameters`, with one pass over the rows."""
    parameters = np.stack([state.next_parameters for state in states])
    gradients, losses, logit_changes = rows.evaluate(to_device(parameters, rows.device), precision)
    for index, gradient in enumerate(to_numpy(gradients)):
        states[index].accept_step(
            parameters[index], gradient, losses[index], logit_changes[index], precision
        )


def _compute_steps(states: Sequence[_ChordIteration]) -> None:
    """Minimize every state's quadratic model, with consecutive states on the same thread."""

    def compute_range(ranges: RowRanges) -> None:
        neighbor = None
        for index, _ in ranges:
            state = states[index]
            state.compute_step(neighbor)
            neighbor = state.model if state.model.is_well_conditioned else None

    parallel_time = sum(state.model.parallel_time for state in states)
    split_rows(compute_range, len(states), parallel_time, 1)
