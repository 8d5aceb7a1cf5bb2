"""Newton's method in one compiled call, for small problems with rows in host memory.

On such problems a Python call costs more than a pass over the rows. The kernels have few
safeguards: they report a failure on any difficult problem, which a general solver then takes.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from torchlogit.backends.cpu import create_loss_kernel
from torchlogit.backends.cpu.kernels import small_newton, small_path
from torchlogit.backends.cpu.kernels.loss_kernel import (
    GRADIENT,
    HESSIAN_DIAGONAL,
    HESSIAN_PRODUCT,
    create_row_accumulators,
)
from torchlogit.backends.cpu.kernels.memory import aligned_zeros
from torchlogit.backends.cpu.kernels.products import BLOCK_SIZE
from torchlogit.backends.cpu.kernels.small_linalg import get_row_stride
from torchlogit.backends.cpu.kernels.small_passes import (
    PARAMETERS,
    VECTOR_COUNT,
    LossKernels,
    Workspace,
)
from torchlogit.common.arrays import Array
from torchlogit.objective import Objective, get_host_matrix, get_in_memory_rows
from torchlogit.objective.batch import BatchObjective
from torchlogit.solvers.config import estimate_costs
from torchlogit.solvers.quadratic_model import (
    FactorWorkspace,
    allocate_hessian,
    allocate_model,
    find_shiftable_variables,
    stack_penalty,
)
from torchlogit.solvers.solution import SolverResult, build_result
from torchlogit.solvers.stages import Algorithm
from torchlogit.solvers.tolerance import Tolerance

MAX_STEPS = 40
"""A problem that needs more Newton steps is not well behaved."""
MAX_BOUND_RATIO = 1e4
"""How far the bound on the decrement may exceed its estimate, which an outlier row can falsify."""

_MAX_TIME_PER_CALL = 20_000_000  # Nanoseconds for one step at each alpha, between Ctrl-C checks.
# Relative to the objective. The duality gap of the next stage is then usually within its tolerance.
_MAX_WARM_UP_ESTIMATE = 1e-10
_NO_LIMIT = 1e100  # It is finite, since the kernel may multiply it by zero.
_GRAM_CHUNK_SIZE = 120  # The rows that are scaled at a time, which stay in the cache.
_TASKS = GRADIENT, HESSIAN_PRODUCT, HESSIAN_DIAGONAL


class SmallRun(NamedTuple):
    """The end of one run of a kernel."""

    method: str
    values: list[float]
    """The objective at the start and after each iteration."""
    decrement: float
    """A bound on the squared Newton decrement, which is infinite unless the run converged."""
    parameters: Array


def run_small_newton(
    objective: Objective, start: Array, tolerance: Tolerance, max_iter: int
) -> SmallRun:
    """Minimize `objective` from `start`, in at most `max_iter` iterations."""
    if objective.nonsmooth:
        return next(_run_proximal_newton(objective, start, [1.0], tolerance, max_iter))
    limits = _convert_tolerance(tolerance)
    if not tolerance.requires_certificate:
        estimate = min(tolerance.relative_target, _MAX_WARM_UP_ESTIMATE)
        limits = small_newton.DecrementLimits(estimate, _NO_LIMIT, _NO_LIMIT)
    is_diagonal = objective.is_penalized and not estimate_costs(objective).is_small_gram_cheap
    parameters = start[None].copy()
    [history], [decrement] = _run_newton(
        parameters[:0],  # No designs: the workspace holds the only one.
        objective.l2_weight[None],
        _create_kernels(objective),
        limits,
        parameters,
        _load_workspace(objective, is_diagonal),
        min(max_iter, MAX_STEPS),
    )
    is_exact = objective.shape.output_count == 1 and not is_diagonal
    method = Algorithm.NEWTON_CHOLESKY if is_exact else Algorithm.NEWTON_CG
    values = history[history > 0].tolist()
    return SmallRun(method, values, float(decrement), parameters[0])


def solve_small_path(
    objective: Objective,
    start: Array,
    alpha_ratios: Sequence[float],
    tolerance: Tolerance,
    max_iter: int,
) -> Iterator[SolverResult]:
    """Yield the minima with the penalty times each of the decreasing `alpha_ratios`.

    It stops at the first ratio that is zero, or whose problem the kernel cannot solve.
    """
    for run in _run_proximal_newton(objective, start, alpha_ratios, tolerance, max_iter):
        if run.decrement < math.inf:
            yield build_result(run.method, objective, run.values, run.decrement, run.parameters)


def _run_proximal_newton(
    objective: Objective,
    start: Array,
    alpha_ratios: Sequence[float],
    tolerance: Tolerance,
    max_iter: int,
) -> Iterator[SmallRun]:
    """Yield a run for each of `alpha_ratios`, up to and including the first failure."""
    penalty, parameters = stack_penalty(objective), start[None]
    kernels, workspace = _create_kernels(objective), _load_workspace(objective)
    shiftable = find_shiftable_variables(np.ones(start.shape, bool))
    model = allocate_model(allocate_hessian(parameters.size), shiftable, penalty, FactorWorkspace())
    batch_size = int(_MAX_TIME_PER_CALL / estimate_costs(objective).small_proximal_step_time) + 1
    for batch in batched(filter(None, alpha_ratios), batch_size, strict=False):
        parameters, decrements = parameters[-1:].repeat(len(batch), 0), np.empty(len(batch))
        histories = np.zeros((len(batch), min(max_iter, MAX_STEPS) + 1))
        solved_count = small_path.solve_path(
            penalty,
            np.array(batch),
            kernels,
            _convert_tolerance(tolerance),
            parameters,
            histories,
            workspace,
            model,
            decrements,
        )
        if has_failed := solved_count < len(batch):
            parameters[solved_count] = workspace.vectors[PARAMETERS, :, : start.shape[1]]
            decrements[solved_count] = math.inf
        for index, history in enumerate(histories[: solved_count + 1]):
            values, minimum = history[history > 0].tolist(), parameters[index]
            yield SmallRun(Algorithm.PROXIMAL_NEWTON, values, float(decrements[index]), minimum)
        if has_failed:
            return


def minimize_small_batch(
    objective: BatchObjective, limits: small_newton.DecrementLimits, is_diagonal: bool
) -> tuple[Array, Array]:
    """Return the minimum of each problem in the batch, and the mask of those that converged."""
    designs, l2_weights, kernels = _read_batch(objective)
    parameters = np.zeros((len(l2_weights), objective.loss.output_count, designs.shape[2]))
    row_count, column_count = designs.shape[1:]
    workspace = _allocate_workspace(row_count, parameters.shape[1], column_count, is_diagonal)
    _, decrements = _run_newton(
        designs, l2_weights, kernels, limits, parameters, workspace, MAX_STEPS
    )
    return parameters, decrements < math.inf


def solve_small_hessians(
    objective: BatchObjective, parameters: Array, right_sides: Array, error: float
) -> tuple[Array, Array]:
    """Solve each problem's Hessian system, and mark those within the relative `error`."""
    solutions, is_solved = right_sides.copy(), np.empty(len(parameters), bool)
    workspace = _allocate_workspace(objective.design.shape[1], *parameters.shape[1:])
    parameters = np.ascontiguousarray(parameters)
    small_newton.solve_hessians(
        *_read_batch(objective), error, parameters, solutions, workspace, is_solved
    )
    return solutions, is_solved


def _run_newton(
    designs: Array,
    l2_weights: Array,
    kernels: LossKernels,
    limits: small_newton.DecrementLimits,
    parameters: Array,
    workspace: Workspace,
    max_steps: int,
) -> tuple[Array, Array]:
    """Update `parameters` in place, and return each problem's history and decrement."""
    histories, decrements = np.zeros((len(parameters), max_steps + 1)), np.empty(len(parameters))
    small_newton.minimize(
        designs, l2_weights, kernels, limits, parameters, histories, workspace, decrements
    )
    return histories, decrements


def _convert_tolerance(tolerance: Tolerance) -> small_newton.DecrementLimits:
    relative_bound = min(tolerance.relative, MAX_BOUND_RATIO * tolerance.relative_target)
    return small_newton.DecrementLimits(
        tolerance.relative_target, relative_bound, tolerance.absolute
    )


def _create_kernels(objective: Objective) -> LossKernels:
    rows = get_in_memory_rows(objective.rows)
    assert rows is not None
    return LossKernels(*map(rows.create_kernel, _TASKS))


def _read_batch(objective: BatchObjective) -> tuple[Array, Array, LossKernels]:
    """Return the designs, the L2 weights, and loss kernels over all problems' rows in order."""
    labels = objective.labels.astype(np.int32, copy=False).ravel()
    weights, loss = objective.weights.ravel(), objective.loss
    cached_logits = np.zeros((loss.output_count, len(labels)), np.float32)
    kernels = (create_loss_kernel(loss, x, labels, weights, None, cached_logits) for x in _TASKS)
    designs = np.ascontiguousarray(objective.design)
    return designs, np.ascontiguousarray(objective.l2_weight[:, 0]), LossKernels(*kernels)


def _load_workspace(objective: Objective, is_diagonal: bool = False) -> Workspace:
    """Return a workspace that holds the standardized matrix and any intercept's column."""
    matrix, shape = get_host_matrix(objective.rows), objective.shape
    assert matrix is not None
    workspace = _allocate_workspace(
        shape.row_count, shape.output_count, shape.column_count, is_diagonal
    )
    matrix.copy_into(workspace.design[:, : shape.feature_count])
    workspace.design[:, shape.feature_count : shape.column_count] = 1
    return workspace


def _allocate_workspace(
    row_count: int, output_count: int, column_count: int, is_diagonal: bool = False
) -> Workspace:
    row_stride, column_length = get_row_stride(column_count), get_row_stride(row_count)
    gram_size = 0 if is_diagonal else column_count
    vectors = aligned_zeros(VECTOR_COUNT * output_count, row_stride, np.float64)
    return Workspace(
        aligned_zeros(row_count + BLOCK_SIZE, row_stride, np.float64)[:row_count],
        aligned_zeros(gram_size, column_length, np.float64),
        aligned_zeros(gram_size, _GRAM_CHUNK_SIZE, np.float64),
        aligned_zeros(gram_size, row_stride, np.float64),
        np.zeros(column_count),
        aligned_zeros(2 * output_count, column_length, np.float64),
        create_row_accumulators(column_length),
        vectors.reshape(VECTOR_COUNT, output_count, row_stride),
    )
