"""Compute a regularization path, on all rows or on each fold of a cross-validation.

`alpha_ratios` are non-increasing multipliers of the problem's penalty. A *path point* is the
problem at one of them, and is identified by its index.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, takewhile, zip_longest

from torchlogit.common.arrays import DeviceArray, copy_array, flatnonzero, get_namespace, to_device
from torchlogit.objective import Problem, RowSums, get_in_memory_rows
from torchlogit.solvers.config import estimate_costs
from torchlogit.solvers.paths.path_solver import PathSolver
from torchlogit.solvers.paths.planner import PathPlan, get_path_capabilities, plan_path
from torchlogit.solvers.paths.shared_hessian import (
    HessianCheckpoint,
    create_checkpoints,
    restrict_checkpoint,
)
from torchlogit.solvers.paths.shared_preconditioner import SharedPreconditioners
from torchlogit.solvers.planner import is_relaxable
from torchlogit.solvers.row_space import RowSpace, find_row_space
from torchlogit.solvers.runner import solve
from torchlogit.solvers.solution import SolverResult, Status
from torchlogit.solvers.tolerance import Tolerance, get_tolerance

# Enlarges the largest alpha, so that rounding error makes no L1-penalized coefficient nonzero.
_MAX_ALPHA_MARGIN = 1 + 1e-9


def solve_path(
    problem: Problem,
    alpha_ratios: Sequence[float],
    tol: float,
    max_iter: int,
    *,
    start: DeviceArray | None = None,
    on_solved: Callable[[], None] | None = None,
) -> list[SolverResult]:
    """Return the minimizer at each of `alpha_ratios`, and call `on_solved` after each.

    `start` is the minimizer at the first ratio, in standardized variables, if it is known.
    """
    plan = _plan_problem(problem, len(alpha_ratios))
    warm_starts = [] if start is None else [start]
    checkpoints = []
    if plan.uses_checkpoints:
        checkpoints = create_checkpoints(problem, alpha_ratios, first_index=len(warm_starts))
    return _run_path(
        problem, plan, alpha_ratios, tol, max_iter, checkpoints, warm_starts, on_solved
    )


class FoldPathSolver:
    """Solves the same path on one fold after another.

    The Hessian checkpoints (see `shared_hessian`) are created once on all rows, and restricted to
    each fold. The previous fold's minimizers are the warm starts, and all folds use the first
    one's preconditioners.
    """

    def __init__(
        self,
        problem: Problem,
        alpha_ratios: Sequence[float],
        tol: float,
        max_iter: int,
        fold_count: int,
    ) -> None:
        self._problem, self._alpha_ratios = problem, alpha_ratios
        self._tol, self._max_iter = tol, max_iter
        self._warm_starts: list[DeviceArray] = []
        self._preconditioners = SharedPreconditioners(fold_count)
        self._checkpoints: list[HessianCheckpoint] = []
        if _plan_problem(problem, len(alpha_ratios)).uses_checkpoints:
            self._checkpoints = create_checkpoints(problem, alpha_ratios, first_index=0)

    def solve_fold(
        self, row_counts: DeviceArray, on_solved: Callable[[], None] | None = None
    ) -> list[SolverResult]:
        """Return the path of the fold in which input row i occurs `row_counts[i]` times."""
        row_counts = to_device(row_counts, self._problem.objective.rows.device)
        fold = self._problem.resample(row_counts)
        held_out_rows = self._select_held_out_rows(row_counts, fold)
        checkpoints = [
            restrict_checkpoint(checkpoint, fold.objective.rows, held_out_rows)
            for checkpoint in self._checkpoints
        ]
        results = _run_path(
            fold,
            _plan_problem(fold, len(self._alpha_ratios)),
            self._alpha_ratios,
            self._tol,
            self._max_iter,
            checkpoints,
            self._warm_starts,
            on_solved,
            self._preconditioners,
        )
        self._warm_starts = [result.parameters for result in results]
        return results

    def refit(self, index: int) -> SolverResult:
        """Return the minimizer on all rows at `alpha_ratios[index]`, after at least one fold."""
        alpha_ratio, start = self._alpha_ratios[index], self._warm_starts[index]
        tolerance = get_tolerance(self._problem.objective, self._tol)
        solver = PathSolver(
            self._problem,
            PathPlan(),
            [alpha_ratio],
            tolerance,
            self._max_iter,
            self._preconditioners,
        )
        return next(solver.solve([], [start]))

    def _select_held_out_rows(self, row_counts: DeviceArray, fold: Problem) -> RowSums | None:
        """Return the rows outside `fold`, if subtracting their Hessian is possible and cheaper."""
        fold_size = fold.objective.shape.row_count
        total_size = self._problem.objective.shape.row_count
        if self._checkpoints and total_size / 2 < fold_size < total_size and row_counts.max() == 1:
            return self._problem.resample(1 - row_counts).objective.rows
        return None


def compute_max_alpha_ratio(problem: Problem) -> tuple[float, DeviceArray]:
    """Return the smallest alpha ratio at which no L1-penalized coefficient leaves zero.

    That is the dual norm of the loss gradient, max(abs(gradient) / L1 weight) for the lasso, at the
    minimizer over the other columns. The second value is that minimizer.
    """
    objective, nonsmooth = problem.objective, problem.objective.nonsmooth
    assert nonsmooth is not None
    parameters = nonsmooth.project(problem.null_parameters)
    xp, is_sparse = get_namespace(parameters), nonsmooth.sparse_mask
    # Bounds that exclude 0 make a penalized column nonzero at every alpha.
    is_included = ~is_sparse | xp.any(parameters != 0, axis=0)
    has_features = is_included[: objective.shape.feature_count].any()
    rows = get_in_memory_rows(objective.rows)
    if has_features or rows is None or rows.offsets is not None:  # The null model is not exact.
        is_included[0] = True  # A matrix needs at least one feature.
        bounded = objective.separable
        fixed = replace(
            bounded,
            lower=xp.where(is_sparse, parameters[0], bounded.lower),
            upper=xp.where(is_sparse, parameters[0], bounded.upper),
        )
        columns = flatnonzero(is_included)
        restricted = replace(
            problem, objective=replace(objective, nonsmooth=fixed), null_parameters=parameters
        ).select_columns(columns)
        parameters = copy_array(parameters)
        parameters[:, columns] = solve(restricted, polish=True).parameters
    iterate = objective.evaluate(parameters, "float64")
    if not iterate.is_finite:
        raise FloatingPointError
    kkt_ratios = xp.where(is_sparse, nonsmooth.compute_kkt_ratios(iterate.gradient), 0.0)
    return float(kkt_ratios.max()) * _MAX_ALPHA_MARGIN, parameters


def _plan_problem(problem: Problem, point_count: int) -> PathPlan:
    capabilities = get_path_capabilities(problem, point_count)
    return plan_path(estimate_costs(problem.objective), capabilities, point_count)


def _run_path(
    problem: Problem,
    plan: PathPlan,
    alpha_ratios: Sequence[float],
    tol: float,
    max_iter: int,
    checkpoints: Sequence[HessianCheckpoint],
    warm_starts: Sequence[DeviceArray],
    on_solved: Callable[[], None] | None,
    preconditioners: SharedPreconditioners | None = None,
) -> list[SolverResult]:
    tolerance = get_tolerance(problem.objective, tol)

    def iter_points(problem: Problem, plan: PathPlan) -> Iterator[SolverResult]:
        if plan.uses_row_space and (row_space := find_row_space(problem)):
            return _solve_in_row_space(problem, row_space, alpha_ratios, tolerance, max_iter)
        solver = PathSolver(problem, plan, alpha_ratios, tolerance, max_iter, preconditioners)
        return solver.solve(checkpoints, warm_starts)

    results: list[SolverResult] = []

    def record(points: Iterator[SolverResult]) -> None:
        for result in islice(points, len(results), None):
            # A weaker penalty is separated too, which a saturated warm start hides from a solver.
            is_separated = results and results[-1].solution.status is Status.SEPARATED
            results.append(result.as_separated(results[-1].next_step) if is_separated else result)
            if on_solved is not None:
                on_solved()

    if is_relaxable(problem.objective) and not plan.uses_checkpoints:
        # Until a bound is active, the faster solvers of the relaxed path have the same minimizers.
        relaxed, bounds = problem.remove_bounds(), problem.objective.separable
        points = iter_points(relaxed, _plan_problem(relaxed, len(alpha_ratios)))
        record(takewhile(lambda x: not bounds.has_active_bound(x.parameters), points))
    if len(results) < len(alpha_ratios):
        record(iter_points(problem, plan))
    return results


def _solve_in_row_space(
    problem: Problem,
    row_space: RowSpace,
    alpha_ratios: Sequence[float],
    tolerance: Tolerance,
    max_iter: int,
) -> Iterator[SolverResult]:
    """Solve an L2 path on the square problem of `row_space`, for warm starts on all columns.

    A ratio of 0 gets no warm start.
    """
    positive_ratios = [alpha_ratio for alpha_ratio in alpha_ratios if alpha_ratio]
    plan = _plan_problem(row_space.problem, len(positive_ratios))
    polished = replace(tolerance, polish=True)
    solver = PathSolver(row_space.problem, plan, positive_ratios, polished, max_iter)
    for alpha_ratio, reduced in zip_longest(alpha_ratios, solver.solve([], [])):
        start = None if reduced is None else row_space.to_columns(reduced.parameters)
        scaled = problem.scale_penalty(alpha_ratio)
        yield solve(scaled, start, tolerance=tolerance, max_iter=max_iter)
