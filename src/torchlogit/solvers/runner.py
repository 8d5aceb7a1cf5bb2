"""Execute a plan: run its stages in order, and pass the parameters from each to the next."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torchlogit.common.arrays import DeviceArray, take_columns
from torchlogit.objective import Objective, Problem
from torchlogit.solvers.certificate import find_saturated_block
from torchlogit.solvers.config import get_cost_model, get_solver_config
from torchlogit.solvers.lbfgs import run_lbfgs
from torchlogit.solvers.newton import FactorizedSystem, run_newton
from torchlogit.solvers.newton_cg import ConjugateGradientSystem
from torchlogit.solvers.newton_cholesky import CholeskySystem
from torchlogit.solvers.owlqn import run_owlqn
from torchlogit.solvers.planner import (
    SUBSAMPLE_MAX_ITER,
    get_capabilities,
    plan_solver_stages,
    plan_subsample_stages,
    plan_working_set_stages,
)
from torchlogit.solvers.proximal_gradient import run_proximal_gradient
from torchlogit.solvers.proximal_newton import ProximalSystem
from torchlogit.solvers.row_space import find_row_space
from torchlogit.solvers.solution import SolverResult, Status, build_result, scatter_result
from torchlogit.solvers.stages import Algorithm, Stage, StageOutcome, StageResult, StageRole
from torchlogit.solvers.state import Callback, IterationLog, Progress, SolverState
from torchlogit.solvers.subsampling import draw_subsample
from torchlogit.solvers.tolerance import DEFAULT_MAX_ITER, DEFAULT_TOL, Tolerance, get_tolerance
from torchlogit.solvers.working_set import find_nonempty_columns, solve_on_working_sets
lazy from torchlogit.solvers.coordinate_descent import run_coordinate_descent
lazy from torchlogit.solvers.dual_coordinate_descent import run_dual_coordinate_descent
lazy from torchlogit.solvers.small import run_small_newton

_SUBSAMPLE_STEP_WOLFE_C2 = 0.5
_SLIGHT_L2_FRACTION = 1e-4  # It hardly moves the minimum, and still gives a usable duality gap.


def solve(
    problem: Problem,
    start: DeviceArray | None = None,
    *,
    tol: float = DEFAULT_TOL,
    max_iter: int = DEFAULT_MAX_ITER,
    polish: bool = False,
    tolerance: Tolerance | None = None,
    progress: Progress | None = None,
    callback: Callback | None = None,
    plan: Sequence[Stage] | None = None,
) -> SolverResult:
    """Minimize the objective of `problem`.

    Parameters
    ----------
    start : array or None
        Standardized parameters for a warm start.
    tol : float
        How far above its minimum the objective may end, as a fraction of itself.
    max_iter : int
        The limit on iterations, over all stages. It does not affect the plan.
    polish : bool
        Whether to continue towards the rounding error of float64, whatever the problem's size.
    tolerance : Tolerance or None
        If given, it replaces `tol` and `polish`.
    progress : callable or None
        Called with the index and the objective of each iteration. The start has index 0.
    callback : callable or None
        Also receives the parameters, and returns True to stop the fit. Only general solvers are
        then planned, since the specialized ones do not expose their iterates.
    plan : sequence of Stage or None
        By default, the result of `plan_solver_stages`.

    Raises
    ------
    FloatingPointError
        If the data are not finite, or the arithmetic overflows.
    """
    objective, column_count = problem.objective, problem.objective.shape.column_count
    tolerance = tolerance or get_tolerance(objective, tol, polish)
    log = IterationLog(max_iter, objective.weight_scale, progress, callback)
    plan = plan or get_solver_config().plan
    if (columns := find_nonempty_columns(objective)) is None:
        result = _solve_problem(problem, start, tolerance, log, plan)
        step = (
            find_saturated_block(problem, result.parameters) if result.solution.converged else None
        )
        return result if step is None else result.as_separated(step)
    start = None if start is None else take_columns(start, columns)
    with log.select_columns(columns, column_count):
        result = _solve_problem(problem.select_columns(columns), start, tolerance, log, plan)
    return scatter_result(result, columns, column_count)


def _solve_problem(
    problem: Problem,
    start: DeviceArray | None,
    tolerance: Tolerance,
    log: IterationLog,
    plan: Sequence[Stage] | None = None,
) -> SolverResult:
    objective = problem.objective
    if not plan:
        capabilities = get_capabilities(
            objective, is_isotropic=problem.has_isotropic_penalty, has_callback=bool(log.callback)
        )
        cost_model, has_start = get_cost_model(objective), start is not None
        plan = plan_solver_stages(
            objective.shape, capabilities, cost_model, tolerance, has_start=has_start
        )
    return _Runner(problem, tolerance, log, plan, start).run()


class _Runner:
    """Runs the plan of one problem. Subsamples, row spaces and working sets nest their own."""

    def __init__(
        self,
        problem: Problem,
        tolerance: Tolerance,
        log: IterationLog,
        plan: Sequence[Stage],
        start: DeviceArray | None = None,
        state: SolverState | None = None,
    ) -> None:
        self._problem, self._plan, self._tolerance, self._log = problem, plan, tolerance, log
        self._objective: Objective = state.objective if state else problem.objective
        self._start, self._state = start, state
        self.system: FactorizedSystem | None = None
        """The last factorized Hessian: a subsample's, until a Newton stage forms its own."""

    def run(self) -> SolverResult:
        """Return the result of the stage that ends the fit."""
        log, stage_results = self._log, list[StageResult]()
        for stage in self._plan:
            if self._is_redundant(stage):
                continue
            start, iterations_before = self._start, log.iterations
            result = self._run_stage(stage)
            iterations, name = log.iterations - iterations_before, stage.algorithm.value
            if result and self._ends_fit(stage, result):
                stages = (*stage_results, StageResult(name, StageOutcome.FINISHED, iterations))
                solution = replace(result.solution, stages=stages)
                return SolverResult(solution, result.parameters, result.next_step)
            has_moved = iterations > 0 or self._start is not start
            outcome = StageOutcome.HANDED_OVER if has_moved else StageOutcome.DISCARDED
            stage_results.append(StageResult(name, outcome, iterations))
        names = [stage.algorithm.value for stage in self._plan]
        raise ValueError(f"No stage of plan={names} ended the fit. Append a final Newton stage.")

    def _is_redundant(self, stage: Stage) -> bool:
        """Return whether a warm start or an earlier stage has made `stage` pointless."""
        if stage.algorithm in (Algorithm.ROW_SPACE, Algorithm.SUBSAMPLE):
            return self._start is not None or self._state is not None
        if stage.algorithm is Algorithm.RELAXATION and self._start is not None:
            return self._objective.separable.has_active_bound(self._start)
        if stage.skip_with_hessian:
            self._get_state()  # This rejects the subsample's Hessian if it rejects its parameters.
            return self.system is not None
        return False

    def _ends_fit(self, stage: Stage, result: SolverResult) -> bool:
        if result.solution.converged:
            return stage.role is not StageRole.WARM_UP
        is_at_limit = result.solution.status is Status.MAX_ITER and not self._log.iterations_left
        return is_at_limit or stage.role is StageRole.FINAL

    def _get_state(self) -> SolverState:
        """Return the state of the iterative solvers, and evaluate their start on the first call."""
        if self._state is None:
            self._state = SolverState(self._objective, self._tolerance, self._log)
            if not self._state.initialize(self._start, self._problem.null_parameters):
                self.system = None
        return self._state

    def _run_stage(self, stage: Stage) -> SolverResult | None:
        match stage.algorithm:
            case Algorithm.RELAXATION:
                return self._solve_without_bounds()
            case Algorithm.SMALL_NEWTON:
                if stage.role is StageRole.WARM_UP:
                    self._warm_up_with_penalty()
                    return None
                return self._run_small_newton()
            case Algorithm.DUAL_COORDINATE_DESCENT:
                return self._run_dual(stage)
            case Algorithm.ROW_SPACE:
                self._warm_up_in_row_space()
                return None
            case Algorithm.SUBSAMPLE:
                self._warm_up_on_subsample()
                return None
            case Algorithm.COORDINATE_DESCENT:
                return self._run_coordinate_descent()
            case Algorithm.WORKING_SET:
                return solve_on_working_sets(self._get_state(), self._solve_working_set)
            case Algorithm.LBFGS:
                return run_lbfgs(self._get_state(), stage.max_steps, stage.preconditioner)
            case Algorithm.OWLQN:
                return run_owlqn(self._get_state(), stage.max_steps, stage.needs_certificate)
            case Algorithm.NEWTON_CG:
                return run_newton(state := self._get_state(), ConjugateGradientSystem(state))
            case Algorithm.NEWTON_CHOLESKY:
                return self._run_factorized_newton(CholeskySystem)
            case Algorithm.PROXIMAL_NEWTON:
                return self._run_factorized_newton(ProximalSystem)
            case Algorithm.PROXIMAL_GRADIENT:
                return run_proximal_gradient(self._get_state())

    def _solve_without_bounds(self) -> SolverResult | None:
        """Return the result of the relaxed problem if it is feasible, or else start from there."""
        relaxed = self._problem.remove_bounds()
        result = _solve_problem(relaxed, self._start, self._tolerance, self._log)
        is_final = result.solution.converged or not self._log.iterations_left
        if is_final and not self._objective.separable.has_active_bound(result.parameters):
            return result
        self._log.values.clear()  # Infeasible iterates are no part of the history.
        self._start = result.parameters
        return None

    def _run_small_newton(self) -> SolverResult | None:
        objective, log, state = self._objective, self._log, self._state
        if state:
            start = state.current.parameters
        elif self._start is None:
            start = self._problem.null_parameters
            start = objective.nonsmooth.project(start) if objective.nonsmooth else start
        else:
            start = objective.project(self._start)
        run = run_small_newton(objective, start, self._tolerance, log.iterations_left)
        if run.decrement < math.inf:
            log.extend(run.values)
            return build_result(run.method, objective, log.values, run.decrement, run.parameters)
        if len(run.values) > max(log.iterations_left, 1):
            # It reached `max_iter`. The next stage only finds which columns are still changing.
            log.extend(run.values)
            self._state = state or SolverState(objective, self._tolerance, log)
            self._state.move_to(run.parameters)
        elif state:
            state.move_to(start)  # The kernel has overwritten the rows' cached logits.
        return None

    def _warm_up_with_penalty(self) -> None:
        """Start from the small solver's minimum with a slight L2 weight on every feature."""
        objective = self._objective
        l2_weight = objective.l2_weight.clip(min=_SLIGHT_L2_FRACTION * objective.l2_weight.mean())
        l2_weight[objective.shape.feature_count :] = 0
        penalized, start = replace(objective, l2_weight=l2_weight), self._problem.null_parameters
        tolerance = replace(self._tolerance, requires_certificate=False)
        run = run_small_newton(penalized, start, tolerance, DEFAULT_MAX_ITER)
        if run.decrement < math.inf:
            self._start = run.parameters

    def _run_dual(self, stage: Stage) -> SolverResult | None:
        objective, log = self._objective, self._log
        if not log.iterations_left:
            return None
        run = run_dual_coordinate_descent(
            objective, self._start, self._tolerance, stage.max_curvature_ratio
        )
        if run is None:
            return None
        if run.decrement == math.inf:
            self._start = run.parameters
            return None
        log.extend(run.values)
        return build_result(stage.algorithm, objective, log.values, run.decrement, run.parameters)

    def _warm_up_in_row_space(self) -> None:
        if row_space := find_row_space(self._problem):
            result = _solve_problem(row_space.problem, None, self._tolerance, self._log)
            self._start = row_space.to_columns(result.parameters)

    def _warm_up_on_subsample(self) -> None:
        if (subsample := draw_subsample(self._objective)) is None:
            return
        objective, tolerance = subsample
        plan = plan_subsample_stages(
            objective.shape, get_capabilities(objective), get_cost_model(objective), tolerance
        )
        problem = replace(self._problem, objective=objective)
        runner = _Runner(problem, tolerance, IterationLog(SUBSAMPLE_MAX_ITER), plan)
        result = runner.run()
        self._start = result.parameters
        if result.solution.converged and result.next_step is not None:
            self._start = result.parameters + result.next_step
            # A stage that forms no Hessian leaves the Hessian of a smaller subsample.
            has_own_hessian = runner.system and runner.system.name == result.solution.method
            self.system = runner.system if has_own_hessian else None

    def _run_coordinate_descent(self) -> SolverResult | None:
        state, log = self._get_state(), self._log
        start, value_count = state.current.parameters, len(log.values)
        result = run_coordinate_descent(state)
        if result is None and log.iterations_left and not self._objective.shape.is_dense:
            # It may have left far too many variables nonzero, which slows the next stage.
            del log.values[value_count:]
            state.move_to(start)
        return result

    def _solve_working_set(self, state: SolverState) -> SolverResult:
        objective = state.objective
        plan = plan_working_set_stages(
            objective.shape,
            get_capabilities(objective, has_callback=bool(self._log.callback)),
            get_cost_model(objective),
            state.tolerance,
            # If it was planned on all columns, it has failed there.
            allow_coordinate_descent=all(
                stage.algorithm is not Algorithm.COORDINATE_DESCENT for stage in self._plan
            ),
        )
        return _Runner(self._problem, state.tolerance, self._log, plan, state=state).run()

    def _run_factorized_newton(self, system_type: type[FactorizedSystem]) -> SolverResult:
        state = self._get_state()
        is_worth_a_step = state.costs.is_hessian_cheap and not self._objective.shape.caches_hessian
        if self.system and is_worth_a_step and self._log.iterations_left:
            # This step ends so close to the minimum that one Hessian of all rows suffices.
            direction = self.system.compute_step_from(state.current).direction
            state.take_step(direction, "float64", _SUBSAMPLE_STEP_WOLFE_C2)
        self.system = system_type(state)
        return run_newton(state, self.system)
