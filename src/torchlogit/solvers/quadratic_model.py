"""The subproblem of proximal Newton: minimize a quadratic plus an L1 term, within bounds.

Its size is that of the working set and not of the data, so it is always solved in host memory,
by the active-set kernel. A variable is one element of the flattened parameters.
"""

import math
from typing import NamedTuple

import numpy as np

from torchlogit.backends.cpu.kernels.tolerances import DAMPING, MIN_CURVATURE
from torchlogit.common.arrays import Array, DeviceArray, Precision, to_numpy
from torchlogit.objective import Objective
from torchlogit.solvers.newton_cholesky import MIN_PIVOTS
lazy from torchlogit.backends.cpu.kernels import active_set
lazy from torchlogit.backends.cpu.kernels.memory import aligned_empty, aligned_zeros
lazy from torchlogit.backends.cpu.kernels.products import BLOCK_SIZE, GROUP_SIZE
lazy from torchlogit.backends.cpu.kernels.small_linalg import get_row_stride

_DAMPING = {"float32": 1e-6, "float64": DAMPING}  # Just above each precision's rounding error.
_DAMPING_GROWTH = 100  # After a pivot that is not positive.
_COPY_CHUNK_SIZE = 128  # In rows of a triangular factor.
_MAX_FLOPS_PER_CALL = 2e10  # Ctrl-C is handled between calls of the kernel.
_MAX_ROUNDS_PER_VARIABLE = 20
_WORKSPACE_GROWTH = 3
# Nanoseconds for each pair of a variable and a free variable, with and without a factor, and for
# the part of a step that holds the GIL.
_UPDATE_TIME, _FACTORIZATION_TIME, _SERIAL_TIME = 0.4, 1.0, 50_000


class HostHessian(NamedTuple):
    """The Hessian of the loss in host memory, including every class."""

    matrix: Array
    """Its rows are padded, as `allocate_hessian` pads them."""
    error_scales: Array
    """For each variable, the curvature to which its rounding error is proportional."""
    precision: Precision
    shiftable: Array
    """The result of `find_shiftable_variables`."""


def find_shiftable_variables(is_included: Array) -> Array:
    """Return the variables' indices (columns, classes) in columns that include every class.

    Adding a constant to such a column of a multinomial model does not change the loss.
    """
    indices = is_included.cumsum().reshape(is_included.shape) - 1
    return np.ascontiguousarray(indices.T[is_included.all(0) & (len(is_included) > 1)])


def allocate_hessian(size: int) -> Array:
    """Return a matrix of zeros with the aligned and padded rows that the kernel reads."""
    return aligned_zeros(size, get_row_stride(size), np.float64)


def expand_hessian(hessian: DeviceArray, output_count: int, precision: Precision) -> HostHessian:
    """Copy a Hessian of the free parameters, and restore a multinomial model's first class."""
    column_count = len(hessian) // max(output_count - 1, 1)
    matrix = allocate_hessian(size := output_count * column_count)
    matrix[-len(hessian) :, size - len(hessian) : size] = to_numpy(hessian)
    if output_count > 1:  # Each row and column sums to zero over the classes.
        blocks = matrix[:, :size].reshape((output_count, column_count) * 2, copy=False)
        blocks[0] -= blocks[1:].sum(0)
        blocks[:, :, 0] -= blocks[:, :, 1:].sum(2)
    error_scales = np.tile(matrix.diagonal().reshape(output_count, -1).max(0), output_count)
    if not np.isfinite(error_scales).all():
        raise FloatingPointError("The Hessian overflows.")
    shiftable = find_shiftable_variables(np.ones((output_count, column_count), bool))
    return HostHessian(matrix, error_scales, precision, shiftable)


def stack_penalty(objective: Objective) -> Array:
    """Return four rows: each variable's L2 weight, L1 weight, lower bound and upper bound."""
    stacked = np.empty((4, objective.shape.output_count, objective.shape.column_count))
    stacked[0] = to_numpy(objective.l2_weight)
    if objective.nonsmooth:
        penalty = objective.separable
        stacked[1:] = [[to_numpy(x)] for x in (penalty.l1_weight, penalty.lower, penalty.upper)]
    else:
        stacked[1], stacked[2], stacked[3] = 0, -math.inf, math.inf
    return stacked.reshape(4, -1)


class FactorWorkspace:
    """Memory for one factor at a time. Allocating it anew would cost as much as filling it."""

    def __init__(self) -> None:
        self._buffer = np.empty(0)

    def get_matrix(self, row_count: int, row_stride: int) -> Array:
        if len(self._buffer) < row_count * row_stride:
            buffer = aligned_empty(_WORKSPACE_GROWTH * row_count, row_stride, np.float64)
            self._buffer = buffer.ravel()
        return self._buffer[: row_count * row_stride].reshape(row_count, row_stride)


def allocate_model(
    hessian: Array, shiftable: Array, penalty: Array, workspace: FactorWorkspace
) -> active_set.Model:
    """Return the kernel's buffers, for a padded `hessian` and the result of `stack_penalty`."""
    size, row_stride = hessian.shape
    vectors = aligned_zeros(active_set.VECTOR_COUNT, row_stride, np.float64)
    vectors[: len(penalty), :size] = penalty
    factor, order = workspace.get_matrix(size + BLOCK_SIZE, row_stride), np.empty(size, np.intp)
    block = np.empty((BLOCK_SIZE, BLOCK_SIZE))
    return active_set.Model(hessian, vectors, factor, order, block, shiftable)


class QuadraticModel:
    """Computes proximal Newton steps with one Hessian, and keeps its factor between them.

    `alpha_ratio` multiplies the two weights in `penalty`, which `stack_penalty` returns.
    """

    def __init__(
        self,
        hessian: HostHessian,
        penalty: Array,
        alpha_ratio: float = 1.0,
        workspace: FactorWorkspace | None = None,
        max_rounds: int | None = None,
    ) -> None:
        self._hessian, size = hessian, len(hessian.matrix)
        self._max_rounds = max_rounds or _MAX_ROUNDS_PER_VARIABLE * (size + active_set.EXTRA_ROUNDS)
        self._model = allocate_model(
            hessian.matrix, hessian.shiftable, penalty, workspace or FactorWorkspace()
        )
        self._vectors = self._model.vectors[:, :size]
        self._vectors[: active_set.LOWER] *= alpha_ratio
        self._damping = _DAMPING[hessian.precision] * hessian.error_scales + MIN_CURVATURE
        self._vectors[active_set.L2_WEIGHT] += self._damping
        self._free_count = 0
        self.is_well_conditioned = True
        """Whether the Hessian's precision sufficed for the free variables of the last step."""

    @property
    def parallel_time(self) -> float:
        """The estimated nanoseconds of the next step during which the GIL is released."""
        size, free_count = len(self._damping), self._free_count
        time_per_variable = free_count * _UPDATE_TIME if free_count else size * _FACTORIZATION_TIME
        return size * time_per_variable - _SERIAL_TIME

    @property
    def sets_zero(self) -> bool:
        """Whether the last step sets a nonzero variable to zero."""
        return bool(self._vectors[active_set.START, self._vectors[active_set.SOLUTION] == 0].any())

    def compute_damping(self, step: Array) -> float:
        """Return the part of the model's curvature along `step` that is due to damping."""
        return float(self._damping @ step**2)

    def minimize(
        self, parameters: Array, gradient: Array, neighbor: QuadraticModel | None = None
    ) -> tuple[Array, float]:
        """Return the minimum of the model around `parameters`, and twice its decrease there.

        The minimum is a view that the next call overwrites. A `neighbor` that has just stepped
        from the same parameters with the same Hessian provides a warm start.
        """
        size = len(parameters)
        self._vectors[active_set.START], self._vectors[active_set.START_GRADIENT] = (
            parameters,
            gradient,
        )
        rounds = min(
            2 + int(_MAX_FLOPS_PER_CALL / size**3), size + active_set.EXTRA_ROUNDS, self._max_rounds
        )
        sweeps, is_resumed = 0 if self._free_count else active_set.INITIAL_SWEEPS, False
        if neighbor is not None and neighbor._hessian is self._hessian:
            self._warm_start(neighbor)
            sweeps, is_resumed = 0, True
        for _ in range(0, self._max_rounds, rounds):
            gain, self._free_count, min_pivot = active_set.minimize(
                self._model, self._free_count, is_resumed, sweeps, rounds
            )
            if math.isnan(gain):
                self._vectors[active_set.L2_WEIGHT] += (_DAMPING_GROWTH - 1) * self._damping
                self._damping *= _DAMPING_GROWTH
            elif gain < math.inf:
                break
            is_resumed = gain == math.inf
            sweeps = 0 if is_resumed else active_set.INITIAL_SWEEPS
        self.is_well_conditioned = min_pivot >= MIN_PIVOTS[self._hessian.precision]
        return self._vectors[active_set.SOLUTION], 2 * max(gain, 0) if gain < math.inf else math.inf

    def _warm_start(self, neighbor: QuadraticModel) -> None:
        """Start at the minimum of `neighbor`, and with its factor if the L2 weights are equal."""
        vectors, source = self._vectors, neighbor._vectors
        l2_change = vectors[active_set.L2_WEIGHT] - source[active_set.L2_WEIGHT]
        gradient_change = vectors[active_set.START_GRADIENT] - source[active_set.START_GRADIENT]
        vectors[active_set.SOLUTION] = source[active_set.SOLUTION]
        step = vectors[active_set.SOLUTION] - vectors[active_set.START]
        vectors[active_set.GRADIENT] = (
            source[active_set.GRADIENT] + gradient_change + l2_change * step
        )
        if l2_change.any():
            return
        self._free_count, self._model.order[:] = neighbor._free_count, neighbor._model.order
        for start in range(0, self._free_count, _COPY_CHUNK_SIZE):
            stop = min(start + _COPY_CHUNK_SIZE, self._free_count)
            block = slice(start, stop), slice(stop + GROUP_SIZE)  # The triangle and its padding.
            self._model.factor[block] = neighbor._model.factor[block]
