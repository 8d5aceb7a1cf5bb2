"""The negative log likelihood of a mixed model, integrated over its random effects.

The parameters are the coefficients of `columns`, and then those of a `RootLayout`. Each evaluation
starts from the modes of the previous one.
"""

import math
from functools import cache
from itertools import pairwise, starmap
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import roots_hermitenorm

from torchlogit.backends.cpu.kernels import quadrature
from torchlogit.common.arrays import Array
from torchlogit.inference.grouped.elimination import InverseElimination
from torchlogit.inference.grouped.matrix import CategoricalMatrix, LevelRanges, SchurBlocks
from torchlogit.inference.grouped.objective import EffectsObjective, Outcomes, minimize_effects
from torchlogit.inference.grouped.random_terms import RootLayout
from torchlogit.losses.binary import compute_variances
from torchlogit.objective import Iterate

_MODE_NANOSECONDS, _NODE_NANOSECONDS = 20, 5  # For each row: to find the mode, and for each node.
_MIN_SCRATCH_COLUMNS = 64  # The kernel also uses its scratch space as a buffer for rows.
_MODE_DECREMENT = 1e-18  # The gradient is only as exact as the modes.
_MAX_MODE_DECREMENT = 1e-8  # Where rounding error prevents that, this still counts as converged.


class MixedProblem(NamedTuple):
    """The sorted rows of a mixed model."""

    matrix: CategoricalMatrix
    """Its values are the standardized slopes."""
    blocks: SchurBlocks
    layout: RootLayout
    columns: Array
    """The design, with shape (coefficients, rows)."""
    outcomes: Outcomes


class ConditionalModes(NamedTuple):
    """The normal approximation to the distribution of one factor's u, given the data."""

    modes: Array
    """Shape (levels, effects)."""
    covariances: Array
    """Shape (levels, effects, effects)."""


def approximate_information(problem: MixedProblem, coef: Array, sd: float) -> Array:
    """Approximate the Hessian in `coef`, for independent random effects at 0 with this `sd`."""
    matrix = problem.matrix.with_values(sd * problem.matrix.entries.values)
    logits = coef @ problem.columns + problem.outcomes.offsets
    curvatures = problem.outcomes.weights * compute_variances(logits)
    gram, cross = matrix.compute_cross_products(problem.columns, curvatures)
    return gram - InverseElimination(matrix, curvatures, problem.blocks).solve_quadratic(cross)[1]


class MarginalLikelihood(Protocol):
    """An approximation to the marginal likelihood, with its exact gradient."""

    node_count: int

    def evaluate(self, parameters: Array) -> tuple[float, Array]:
        """Return the negative log likelihood and its gradient."""

    def get_modes(self) -> list[ConditionalModes]:
        """Return each factor's conditional modes, at the parameters that were evaluated last."""


@cache
def _build_rule(node_count: int) -> Array:
    """Return the Gauss-Hermite nodes z, and log(weight) + z**2 / 2, for the standard normal."""
    nodes, weights = roots_hermitenorm(node_count)
    nodes, weights = nodes[weights > 0], weights[weights > 0]
    return np.array([nodes, np.log(weights) - np.log(weights.sum()) + nodes**2 / 2])


class QuadratureLikelihood:
    """Adaptive Gauss-Hermite quadrature, for one factor with one effect."""

    def __init__(self, problem: MixedProblem, node_count: int) -> None:
        self.node_count, self._matrix = node_count, problem.matrix
        (signs, weights, offsets), entries = problem.outcomes, problem.matrix.entries
        slopes, indptr = signs * entries.values[0], entries.indptr
        self._rows = quadrature.LevelRows(indptr, problem.columns, offsets, signs, weights, slopes)
        self._tile_size = max(quadrature.TILE_SIZE, int(np.diff(indptr).max()))
        self._modes = np.zeros((2, problem.matrix.primary_count))

    def evaluate(self, parameters: Array) -> tuple[float, Array]:
        rule = _build_rule(self.node_count)
        arguments = self._rows, parameters, rule, self._modes
        node_shape = quadrature.NODE_SCRATCH_ROWS, max(rule.shape[1], _MIN_SCRATCH_COLUMNS)

        def sum_levels(ranges: LevelRanges) -> Array:
            totals = np.zeros(len(parameters) + 1)
            scratch = np.empty((2, self._tile_size)), np.empty(node_shape)
            for first, last in ranges:
                quadrature.integrate_levels(*arguments, *scratch, totals, first, last)
            return totals

        nanoseconds = _MODE_NANOSECONDS + _NODE_NANOSECONDS * self.node_count + len(parameters)
        totals = np.sum(self._matrix.split_levels(sum_levels, nanoseconds), 0)
        return float(totals[-1]), totals[:-1]

    def get_modes(self) -> list[ConditionalModes]:
        modes, precisions = self._modes.copy()
        return [ConditionalModes(modes[:, None], 1 / precisions[:, None, None])]


class LaplaceLikelihood:
    """Laplace's approximation, loss + |u|**2 / 2 + log(det(H)) / 2 at the modes u.

    H is I + M'WM, where M is the matrix of slopes times the roots.
    """

    node_count = 1

    def __init__(self, problem: MixedProblem) -> None:
        self._problem, matrix = problem, problem.matrix
        self._matrix = matrix.with_values(np.empty_like(matrix.entries.values))
        outcomes = problem.outcomes._replace(offsets=np.empty(matrix.row_count))
        self._objective = EffectsObjective(self._matrix, problem.columns[:0], outcomes, ridge=1.0)
        self._modes = np.zeros(matrix.column_count)
        self._elimination: InverseElimination | None = None
        stops = np.cumsum([factor.width for factor in matrix.factors]).tolist()
        self._factor_entries = list(starmap(slice, pairwise([0, *stops])))

    def _compute_direction(self, iterate: Iterate) -> Array:
        # The elimination outlives the next change of the values and the curvatures.
        matrix = self._matrix.with_values(self._matrix.entries.values.copy())
        curvatures = self._objective.state.curvatures.copy()
        self._elimination = InverseElimination(matrix, curvatures, self._problem.blocks)
        return -self._elimination.solve(iterate.gradient)

    def _predict_modes(self) -> Iterate:
        """Evaluate the last modes, after a Newton step with the last H if that improves them."""
        start = self._objective.evaluate(self._modes)
        if self._elimination is None:
            return start
        moved = self._objective.evaluate(self._modes - self._elimination.solve(start.gradient))
        if moved.gradient @ moved.gradient < start.gradient @ start.gradient:
            return moved
        return self._objective.evaluate(self._modes)

    def evaluate(self, parameters: Array) -> tuple[float, Array]:
        problem, matrix, objective = self._problem, self._matrix, self._objective
        coef, root_parameters = np.split(parameters, [len(problem.columns)])
        slopes, values = problem.matrix.entries.values, matrix.entries.values
        roots = problem.layout.to_roots(root_parameters)
        for root, entries in zip(roots, self._factor_entries, strict=True):
            np.dot(root, slopes[entries], out=values[entries])
        np.add(coef @ problem.columns, problem.outcomes.offsets, out=objective.offsets)
        iterate, step = minimize_effects(
            objective,
            self._predict_modes(),
            self._compute_direction,
            _MODE_DECREMENT,
            is_penalized=True,
        )
        if not abs(step.decrement) <= _MAX_MODE_DECREMENT:
            self._elimination = None
            return math.inf, np.full(len(parameters), np.nan)
        assert self._elimination is not None
        self._modes, state = iterate.parameters, objective.state
        row_products, self._covariances = self._elimination.compute_inverse_parts()

        # The derivative of log(det(H)) / 2 in each logit. The adjoint carries it through the modes,
        # and also corrects for their remaining error.
        third_derivatives = state.curvatures * (-2 * state.residuals / state.weights - state.signs)
        by_logits = third_derivatives * np.einsum("en,en->n", row_products, values) / 2
        adjoint = self._elimination.solve(matrix.multiply_transposed(by_logits) + iterate.gradient)
        by_logits += state.residuals
        by_logits -= state.curvatures * matrix.add_product(adjoint, np.zeros(matrix.row_count))

        by_values = row_products
        by_values *= state.curvatures
        for entry, columns in enumerate(matrix.entries.columns):
            first = 0 if entry < matrix.entries.width else matrix.primary_count
            by_values[entry] += by_logits * self._modes[first:].take(columns)
            by_values[entry] -= state.residuals * adjoint[first:].take(columns)
        by_roots = [slopes[entries] @ by_values[entries].T for entries in self._factor_entries]
        value = iterate.value + self._elimination.log_determinant / 2 - adjoint @ iterate.gradient
        return float(value), np.r_[
            problem.columns @ by_logits, problem.layout.to_gradient(by_roots)
        ]

    def get_modes(self) -> list[ConditionalModes]:
        modes = self._matrix.split_by_factor(self._modes)
        return list(map(ConditionalModes, modes, self._covariances, strict=True))
