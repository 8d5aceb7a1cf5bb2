"""Dual coordinate descent (Yu, Huang and Lin, 2011), for two classes of sparse text.

Row i has a dual variable p[i] in (0, 1), which at the minimum is the probability of the wrong
class, and coef = sum(sign[i] * weight[i] * p[i] * x[i]) / alpha. An intercept adds the constraint
sum(sign * weight * p) = 0, which `DenseColumns` enforces. It needs a CSR matrix in host memory.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchlogit.backends.cpu import CsrMatrix
from torchlogit.backends.cpu.kernels import dual_coordinate_descent as kernel
from torchlogit.common.arrays import Array
from torchlogit.common.linalg import dot
from torchlogit.objective import InMemoryRowSums, Objective, get_csr_matrix, get_in_memory_rows
from torchlogit.solvers.config import get_cost_model
from torchlogit.solvers.dual_sweeps import DenseColumns, Sweeper, estimate_mean_squares
from torchlogit.solvers.tolerance import TINY, Tolerance

_MAX_SWEEPS = 40
# After the first sweeps, one that keeps more than this fraction of the gap hands over.
_INITIAL_SWEEPS, _MAX_GAP_RATIO = 4, 0.7
_INITIAL_LOG_ODDS = -40.0  # The dual variables start at about zero, as the coefficients do.
_ROW_CHUNK_SIZE = 2**16  # No temporary array is as long as the data.
# The logarithms of the factors that may scale a warm start. They are densest near a factor of 1.
_LOG_FACTORS = [-((index / 16) ** 2) for index in range(64)]


class DualRun(NamedTuple):
    """The end of one run of dual coordinate descent."""

    values: list[float]
    """The objective at zero, and at `parameters` if the run converged."""
    decrement: float
    """Twice the duality gap, or infinity unless the run converged."""
    parameters: Array


def run_dual_coordinate_descent(
    objective: Objective, start: Array | None, tolerance: Tolerance, max_curvature_ratio: float
) -> DualRun | None:
    """Sweep until convergence, or until progress is slow.

    Returns None without a sweep unless mean(norm(row)**2) / alpha is below `max_curvature_ratio`.
    """
    rows, matrix = get_in_memory_rows(objective.rows), get_csr_matrix(objective.rows)
    assert rows is not None
    assert matrix is not None
    mean_squares, alpha = estimate_mean_squares(matrix), float(objective.l2_weight[0])
    if not 0 < mean_squares.sum() < max_curvature_ratio * alpha:
        return None
    state = _DualState(objective, rows, matrix, mean_squares)
    if start is not None:
        state.warm_start(start)
    initial_value = state.compute_loss_and_gap(state.offsets)[0]
    previous_gap, estimated_minimum = math.inf, 0.0
    for sweep in range(_MAX_SWEEPS):
        gap = state.sweep()
        # Each row's gap was measured before its update, so extrapolate by one sweep.
        expected_gap = gap * min(gap / previous_gap, 1)
        if (
            sweep
            and not estimated_minimum
            and expected_gap <= tolerance.get_required(initial_value)
        ):
            estimated_minimum = state.compute_dual_value() + gap
        required = tolerance.get_required(estimated_minimum)
        if expected_gap < required and state.add_infeasibility(expected_gap) <= required:
            value, exact_gap = state.compute_value_and_gap(parameters := state.get_parameters())
            decrement = 2 * state.add_infeasibility(exact_gap)
            if decrement <= tolerance.get_required(value):
                return DualRun([initial_value, value], decrement, parameters)
        if not gap < (_MAX_GAP_RATIO * previous_gap if sweep >= _INITIAL_SWEEPS else math.inf):
            break
        state.update_multipliers()
        previous_gap = gap + TINY
    return DualRun([initial_value], math.inf, state.get_parameters())


def _sigmoid(values: Array) -> Array:
    return 1 / (1 + np.exp(-values))


def _softplus(values: Array) -> Array:
    """Return log(1 + exp(values)). `np.logaddexp` does the same without vectorization."""
    return np.maximum(values, 0) + np.log1p(np.exp(-abs(values)))


class _DualState:
    """The dual variables, and the coefficients that they imply."""

    def __init__(
        self, objective: Objective, rows: InMemoryRowSums, matrix: CsrMatrix, mean_squares: Array
    ) -> None:
        shape, self._rows, self._matrix = objective.shape, rows, matrix
        self._alpha = float(objective.l2_weight[0])
        self._mean_squared_norm = float(mean_squares.sum())
        self._signed_weights = 2.0 * rows.labels - 1
        if rows.weights is not None:
            self._signed_weights *= rows.weights
        # The pages of these zeros are never written, so they take no memory.
        self.offsets = np.zeros(shape.row_count) if rows.offsets is None else rows.offsets[0]
        self._log_odds = np.full(shape.row_count, _INITIAL_LOG_ODDS)
        self._probabilities = np.full(shape.row_count, math.exp(_INITIAL_LOG_ODDS))
        # float32 halves the cache misses, and its rounding enters the gap only at second order.
        self._coef = np.zeros(shape.column_count, np.float32)
        duals = kernel.DualVariables(
            self._signed_weights,
            self.offsets,
            self._log_odds,
            self._probabilities,
            np.zeros(shape.row_count, np.float32),
            self._coef,
            self._alpha,
        )
        self._dense = DenseColumns(matrix, mean_squares, self._alpha)
        self._sweeper = Sweeper(matrix, duals, self._dense, get_cost_model(objective))
        self._infeasibility = np.zeros(len(self._dense.indices))

    def get_parameters(self) -> Array:
        parameters = self._coef.astype(np.float64)
        parameters[self._dense.indices] = self._dense.get_coefficients()
        return parameters[None]

    def warm_start(self, start: Array) -> None:
        """Use the probabilities at `start`, times the factor that maximizes the dual objective."""
        coef = self._rows.evaluate(start, "float64").gradient[0] / -self._alpha
        coef[self._dense.indices] = 0
        curvature, margins = self._alpha * dot(coef, coef), self._rows.cached_logits[0]
        if not math.isfinite(curvature):
            return

        def compute_log_odds(log_factor: float, rows: slice) -> Array:
            """Return logit(factor * sigmoid(-margin))."""
            odds_against = np.exp(margins[rows], dtype=np.float64) - math.expm1(log_factor)
            return log_factor - np.log(odds_against)

        def is_dual_increasing(log_factor: float) -> bool:
            entropy_slope = self._sum_rows(
                lambda rows: _sigmoid(log_odds := compute_log_odds(log_factor, rows)) * log_odds
            )
            return bool(entropy_slope + math.exp(2 * log_factor) * curvature <= 0)

        index = bisect_left(_LOG_FACTORS, True, hi=len(_LOG_FACTORS) - 1, key=is_dual_increasing)
        self._log_odds[:] = compute_log_odds(_LOG_FACTORS[index], slice(None))
        self._probabilities[:] = _sigmoid(self._log_odds)
        self._coef[:] = coef * math.exp(_LOG_FACTORS[index])
        self._dense.set_coefficients(start[0, self._dense.indices])

    def sweep(self) -> float:
        """Update every row once, and return the sum of their gaps before the updates."""
        gap = self._sweeper.sweep()
        self._infeasibility = self._dense.compute_infeasibility(
            self._signed_weights, self._probabilities
        )
        return gap

    def update_multipliers(self) -> None:
        self._dense.update_multipliers(self._infeasibility)

    def compute_value_and_gap(self, parameters: Array) -> tuple[float, float]:
        """Return the primal objective at `parameters`, and the rows' part of the duality gap."""
        feature_count = self._matrix.feature_count
        coef = parameters[:, :feature_count]
        logits = self._matrix.matmul(coef)[:, 0]
        logits += parameters[0, feature_count:].sum()
        logits += self.offsets
        loss, gap = self.compute_loss_and_gap(logits)
        return loss + self._compute_penalty(parameters), gap

    def compute_loss_and_gap(self, logits: Array) -> tuple[float, float]:
        """Return the loss at `logits`, and the sum of the rows' Fenchel-Young gaps."""

        def compute_terms(rows: slice) -> Array:
            margins = np.sign(self._signed_weights[rows]) * logits[rows]
            losses, log_odds = _softplus(-margins), self._log_odds[rows]
            gaps = losses - _softplus(log_odds) + self._probabilities[rows] * (log_odds + margins)
            return np.stack([losses, gaps])

        loss, gap = self._sum_rows(compute_terms).tolist()
        return loss, max(gap, 0)

    def compute_dual_value(self) -> float:
        """Return the dual objective, which needs no pass over the matrix."""
        log_odds, probabilities = self._log_odds, self._probabilities
        entropy = self._sum_rows(
            lambda rows: _softplus(log_odds[rows]) - log_odds[rows] * probabilities[rows]
        )
        return float(entropy) - self._compute_penalty(self.get_parameters())

    def add_infeasibility(self, gap: float) -> float:
        """Return a bound on the duality gap after the dual variables are made feasible."""
        probabilities, alpha = self._probabilities, self._alpha
        curvature = self._sum_rows(lambda rows: probabilities[rows] * (1 - probabilities[rows]))
        intercept_cost = (self._mean_squared_norm / alpha + 1 / (float(curvature) + TINY)) / 2
        of_features, of_intercept = np.split(self._infeasibility, [len(self._dense.features)])
        gap += dot(of_features, of_features) / (2 * alpha)
        root = math.sqrt(gap) + abs(float(of_intercept.sum())) * math.sqrt(intercept_cost)
        return root * root

    def _sum_rows(self, compute_terms: Callable[[slice], Array]) -> Array:
        """Return the weighted sum over rows of `compute_terms`, computed in chunks."""
        weights = self._signed_weights
        chunks = (slice(i, i + _ROW_CHUNK_SIZE) for i in range(0, len(weights), _ROW_CHUNK_SIZE))
        total: Array = np.sum([compute_terms(rows) @ abs(weights[rows]) for rows in chunks], axis=0)
        return total

    def _compute_penalty(self, parameters: Array) -> float:
        coef = parameters[0, : self._matrix.feature_count]
        return self._alpha * dot(coef, coef) / 2
