"""Find each minimizer of a path from the earlier ones, several at a time where that is faster.

`PathSolver` tries the algorithms of a `PathPlan` in this order. Each leaves the path points that it
cannot solve to the next.

1. The compiled solver for small problems, on the whole path.
2. The chord method (see `shared_hessian`), from Hessian checkpoints that were computed in advance.
3. Blocks of consecutive points, on a screened working set, on one shared Hessian, or on both.
4. The general solver, on one point, from an extrapolated start. For several classes and an L2
   penalty, the points share preconditioners (see `shared_preconditioner`). Coordinate descent is
   serial, so each thread then follows its own segment of the path.
"""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import batched, groupby, takewhile
from operator import itemgetter

from torchlogit.backends.cpu import get_thread_count, split_tasks
from torchlogit.common.arrays import DeviceArray, Precision, get_namespace, take_columns
from torchlogit.common.linalg import dot
from torchlogit.objective import Objective, Problem
from torchlogit.solvers.config import estimate_costs
from torchlogit.solvers.paths.planner import (
    MAX_BLOCK_SIZE,
    BlockAlgorithm,
    PathPlan,
    get_checkpoint_batch_size,
    get_max_block_size,
    get_path_capabilities,
    is_working_set_small,
    plan_block,
    plan_preconditioned_point,
)
from torchlogit.solvers.paths.screening import ColumnScreen
from torchlogit.solvers.paths.shared_hessian import (
    HessianCheckpoint,
    SharedHessianSolver,
    replicate_rows,
)
from torchlogit.solvers.paths.shared_preconditioner import SharedPreconditioners
from torchlogit.solvers.runner import solve
from torchlogit.solvers.solution import SolverResult
from torchlogit.solvers.stages import Algorithm
from torchlogit.solvers.tolerance import Tolerance
lazy from torchlogit.solvers.small import solve_small_path

_INITIAL_BLOCK_SIZE = MAX_BLOCK_SIZE / 2
# The block size changes by at most this factor at a time, to reach the target contraction: the
# ratio of successive decrements, which grows with the square of the distance from the checkpoint.
_MAX_BLOCK_GROWTH = 2.0
_TARGET_CONTRACTION = 0.05
_MIN_CONTRACTION = 1e-9  # Avoids a division by zero.
# A block that fails its KKT check has found the missing columns, so a second attempt usually works.
_MAX_BLOCK_ATTEMPTS = 2
_MIN_SHORT_STEP = 0.9  # The ratio of consecutive alphas.
# Screening predicts the working set down to this fraction of the first point's alpha.
_MIN_SCREENED_FRACTION = 0.55
_MIN_SEGMENT_SIZE = 8  # A segment's first point has no warm start, and costs about five points.
_SEGMENT_EXPONENT = 0.75  # Later points are slower, so their segments are shorter.

# A *move* is the difference between consecutive minimizers. This is the assumed ratio of successive
# moves, where too few points are known to measure it.
_DEFAULT_MOVE_RATIO = 0.7
# Moves stay constant where the classes separate. A larger measured ratio is a transient.
_MAX_MOVE_RATIO = 1.05
_MAX_EXTRAPOLATED_MOVES = 32


class PathSolver:
    """Solves one path. `alpha_ratios` are non-increasing multipliers of the problem's penalty."""

    def __init__(
        self,
        problem: Problem,
        plan: PathPlan,
        alpha_ratios: Sequence[float],
        tolerance: Tolerance,
        max_iter: int,
        preconditioners: SharedPreconditioners | None = None,
    ) -> None:
        self._problem, self._objective, self._plan = problem, problem.objective, plan
        self._alpha_ratios, self._tolerance, self._max_iter = alpha_ratios, tolerance, max_iter
        self._results: dict[int, SolverResult] = {}
        self._shared_hessian_solver = SharedHessianSolver(alpha_ratios, tolerance, max_iter)
        self._preconditioners = preconditioners or SharedPreconditioners()
        self._screen = (
            ColumnScreen(problem.objective, alpha_ratios) if plan.uses_screening else None
        )
        self._uses_blocks = plan.uses_screening or plan.uses_shared_hessian
        self._block_size = _INITIAL_BLOCK_SIZE
        # An ill-conditioned Hessian switches later blocks to float64, or in float64 ends sharing.
        self._needs_float64_hessian, self._can_share_hessian = False, True

    def solve(
        self, checkpoints: Sequence[HessianCheckpoint], warm_starts: Sequence[DeviceArray]
    ) -> Iterator[SolverResult]:
        """Yield the minimizers in order.

        `warm_starts` holds the first few minimizers, or all, of this problem or a similar one.
        """
        yield from self._solve_small(
            warm_starts[0] if warm_starts else self._problem.null_parameters
        )
        first_unreported = len(self._results)
        self._solve_checkpoints(checkpoints)
        kkt_ratios = self._screen.kkt_ratios if self._screen else {}
        for index in range(first_unreported, len(self._alpha_ratios)):
            # A block is extrapolated from an earlier point, and needs a penalty.
            can_start_block = index > 0 and self._alpha_ratios[index] > 0
            for _ in range(_MAX_BLOCK_ATTEMPTS):
                if can_start_block and self._uses_blocks and index not in self._results:
                    self._solve_block(index)
                if index not in kkt_ratios:  # Retry only after the KKT check rejected a result.
                    break
            if index not in self._results and self._is_solver_serial(index):
                self._solve_segments(index, warm_starts)
            if index not in self._results:
                self._solve_point(index, warm_starts)
                kkt_ratios.pop(index, None)  # These were the ratios of a rejected result.
            kkt_ratios.pop(index - 2, None)  # Screening extrapolates from the last two points.
            yield self._results[index]

    def _solve_small(self, start: DeviceArray) -> Iterator[SolverResult]:
        if not self._plan.uses_small_solver:
            return
        objective, start = self._objective, self._objective.project(start)
        for index, result in enumerate(
            solve_small_path(objective, start, self._alpha_ratios, self._tolerance, self._max_iter)
        ):
            self._results[index] = result
            yield result

    def _solve_checkpoints(self, checkpoints: Sequence[HessianCheckpoint]) -> None:
        batch_size = get_checkpoint_batch_size(self._objective.shape)
        for batch in _batch_checkpoints(checkpoints, batch_size):
            points = [checkpoint.parameters for checkpoint in batch]
            rows = replicate_rows(self._objective.rows, len(batch))
            gradients = rows.evaluate(get_namespace(points[0]).concat(points), "float64").gradient
            solved = self._shared_hessian_solver.solve(self._objective, batch, rows, gradients)
            self._results |= solved.results

    def _is_solver_serial(self, index: int) -> bool:
        """Return whether the points from `index` on would leave all threads but one idle."""
        if index == 0 or self._uses_blocks:
            return False
        return self._results[index - 1].solution.method == Algorithm.COORDINATE_DESCENT

    def _solve_segments(self, first_index: int, warm_starts: Sequence[DeviceArray]) -> None:
        """Solve the rest of the path in consecutive segments, one on each thread."""
        point_count = len(self._alpha_ratios) - first_index
        if (segment_count := min(point_count // _MIN_SEGMENT_SIZE, get_thread_count())) < 2:
            return

        def solve_segment(offsets: Iterator[int]) -> dict[int, SolverResult]:
            solver = copy(self)
            solver._problem, solver._results = self._problem.copy_curvature(), self._results.copy()
            for offset in offsets:
                if first_index + offset not in self._results:
                    solver._solve_point(first_index + offset, warm_starts)
            return solver._results

        def find_offset(fraction: float) -> int:
            return int(point_count * fraction**_SEGMENT_EXPONENT)

        for results in split_tasks(solve_segment, point_count, segment_count, find_offset):
            self._results |= results

    def _solve_point(self, index: int, warm_starts: Sequence[DeviceArray]) -> None:
        if index - 1 in self._results:
            start = self._predict_minimizer(index, index, warm_starts)
        else:
            start = warm_starts[index] if index < len(warm_starts) else None
        alpha_ratio = self._alpha_ratios[index]
        problem = self._problem.scale_penalty(alpha_ratio)
        plan = None if start is None else plan_preconditioned_point(problem, self._tolerance)
        if plan:
            inverse = self._preconditioners.create_inverse(problem.objective, alpha_ratio)
            plan = (replace(plan[0], preconditioner=inverse), *plan[1:])
        result = solve(
            problem, start, tolerance=self._tolerance, max_iter=self._max_iter, plan=plan
        )
        if plan and result.solution.converged:
            self._preconditioners.update(problem.objective, alpha_ratio, result.solution.iterations)
        self._results[index] = result

    def _solve_block(self, first_index: int) -> None:
        """Try the next few points together. If no algorithm suits them, stop using blocks."""
        stop = min(first_index + round(self._block_size), len(self._alpha_ratios))
        min_ratio = _MIN_SCREENED_FRACTION * self._alpha_ratios[first_index] if self._screen else 0
        indices = [
            index
            for index in range(first_index, stop)
            if index not in self._results and self._alpha_ratios[index] > min_ratio
        ]
        midpoint = self._predict_minimizer(first_index, indices[len(indices) // 2])
        results = None
        if self._screen:
            columns = self._screen.select_columns(self._results, first_index, indices[-1], midpoint)
            results = self._solve_working_set(columns, midpoint, indices)
            if results is not None:
                results = self._screen.verify_results(results, columns)
        elif self._can_share_hessian:
            results = self._solve_with_shared_hessian(self._objective, midpoint, indices)
        self._results |= results or {}
        self._uses_blocks = results is not None

    def _solve_working_set(
        self, columns: DeviceArray, midpoint: DeviceArray, indices: list[int]
    ) -> dict[int, SolverResult] | None:
        """Solve a block on `columns` alone. Return None if the general solver would be faster."""
        shape = self._objective.shape
        # An L2 weight changes every row of a factor, and a long step many of its variables.
        alpha_step = self._alpha_ratios[indices[0]] / self._alpha_ratios[indices[0] - 1]
        shares_factors = alpha_step >= _MIN_SHORT_STEP and not self._objective.l2_weight.any()
        if not is_working_set_small(shape, len(columns), shares_factors):
            return None
        problem = self._problem.select_columns(columns)
        capabilities = get_path_capabilities(problem, point_count=1)
        if not self._can_share_hessian:
            capabilities = replace(capabilities, supports_shared_hessian=False)
        costs = estimate_costs(problem.objective)
        algorithm = plan_block(costs, capabilities, shape.is_dense)
        if algorithm is None:
            return None
        if algorithm is BlockAlgorithm.SHARED_HESSIAN:
            return self._solve_with_shared_hessian(
                problem.objective, take_columns(midpoint, columns), indices
            )
        alpha_ratios = [self._alpha_ratios[index] for index in indices]
        plan = PathPlan(uses_small_solver=capabilities.suits_small_solver)
        solver = PathSolver(problem, plan, alpha_ratios, self._tolerance, self._max_iter)
        start = take_columns(self._predict_minimizer(indices[0], indices[0]), columns)
        converged = takewhile(lambda x: x.solution.converged, solver.solve([], [start]))
        return dict(zip(indices, converged, strict=False))

    def _solve_with_shared_hessian(
        self, objective: Objective, midpoint: DeviceArray, indices: list[int]
    ) -> dict[int, SolverResult]:
        """Solve the points `indices` with the Hessian at `midpoint`, and adapt the block size.

        `midpoint` is the predicted minimizer at the middle index. Failed points are omitted.
        """
        precision: Precision = "float64"
        if not self._needs_float64_hessian:
            precision = estimate_costs(objective).hessian_precision
        rows = replicate_rows(objective.rows, 1)
        gradient = rows.evaluate(midpoint, "float64").gradient
        checkpoint = HessianCheckpoint(
            midpoint, rows.compute_hessian(precision), precision, indices
        )
        results, contraction, is_well_conditioned = self._shared_hessian_solver.solve(
            objective, [checkpoint], rows, gradient
        )

        growth = 0.0
        if indices[-1] in results:
            growth = math.sqrt(_TARGET_CONTRACTION / (contraction + _MIN_CONTRACTION))
        growth = min(max(growth, 1 / _MAX_BLOCK_GROWTH), _MAX_BLOCK_GROWTH)
        max_block_size = get_max_block_size(objective.shape.column_count)
        self._block_size = min(max(len(indices) * growth, 1), max_block_size)
        self._can_share_hessian = is_well_conditioned or precision == "float32"
        self._needs_float64_hessian |= not is_well_conditioned
        return results

    def _predict_minimizer(
        self, first_unsolved: int, index: int, warm_starts: Sequence[DeviceArray] = ()
    ) -> DeviceArray:
        """Predict the minimizer at `index` from the results before `first_unsolved`.

        It is the last result plus the corresponding change in `warm_starts`, if that reaches
        `index`, and otherwise plus an extrapolated change.
        """
        earlier_indices = range(first_unsolved - 1, first_unsolved - 4, -1)
        recent_indices = sorted(takewhile(self._results.__contains__, earlier_indices))
        recent = [self._results[i].parameters for i in recent_indices]
        latest = recent[-1]
        if index < len(warm_starts):
            prediction = latest + (warm_starts[index] - warm_starts[first_unsolved - 1])
        else:
            factor = compute_extrapolation_factor(
                recent, [self._alpha_ratios[i] for i in recent_indices], self._alpha_ratios[index]
            )
            prediction = latest + (latest - recent[-2:][0]) * factor
        if self._objective.nonsmooth is not None:
            # The path is nonsmooth at 0, so a coefficient that is 0 or would change sign gets 0.
            prediction = get_namespace(latest).where(prediction * latest <= 0, 0.0, prediction)
        return self._objective.project(prediction)


def compute_extrapolation_factor(
    minimizers: Sequence[DeviceArray], alpha_ratios: Sequence[float], target_ratio: float
) -> float:
    """Return the multiple of the last move between `minimizers` that reaches `target_ratio`.

    Moves over equal intervals of log(alpha) are modeled as a geometric sequence with ratio r, so m
    more intervals add r (1 - r**m) / (1 - r) times the last move. On tall data the moves shrink in
    proportion to alpha, and where the classes separate they stay constant.
    """
    if len(minimizers) < 2 or not 0 < target_ratio < alpha_ratios[-1] < alpha_ratios[-2]:
        return 0.0
    interval, move_ratio = math.log(alpha_ratios[-2] / alpha_ratios[-1]), _DEFAULT_MOVE_RATIO
    if len(minimizers) > 2 and alpha_ratios[-2] < alpha_ratios[-3]:
        last_move, previous_move = minimizers[-1] - minimizers[-2], minimizers[-2] - minimizers[-3]
        previous_interval = math.log(alpha_ratios[-3] / alpha_ratios[-2])
        if squared_norm := dot(previous_move, previous_move):
            move_ratio = dot(last_move, previous_move) / squared_norm * previous_interval / interval
    move_ratio = min(max(move_ratio, alpha_ratios[-1] / alpha_ratios[-2]), _MAX_MOVE_RATIO)
    move_count = min(math.log(alpha_ratios[-1] / target_ratio) / interval, _MAX_EXTRAPOLATED_MOVES)
    if math.isclose(move_ratio, 1, rel_tol=1e-6):  # The limit of the formula.
        return move_count
    return move_ratio * (1 - move_ratio**move_count) / (1 - move_ratio)


def _batch_checkpoints(
    checkpoints: Sequence[HessianCheckpoint], batch_size: int
) -> Iterator[list[HessianCheckpoint]]:
    """Yield groups of checkpoints that serve `batch_size` path points, splitting one if needed."""
    pairs = [
        (checkpoint_index, path_index)
        for checkpoint_index, checkpoint in enumerate(checkpoints)
        for path_index in checkpoint.path_indices
    ]
    for batch in batched(pairs, batch_size, strict=False):
        yield [
            checkpoints[checkpoint_index]._replace(path_indices=[index for _, index in group])
            for checkpoint_index, group in groupby(batch, key=itemgetter(0))
        ]
