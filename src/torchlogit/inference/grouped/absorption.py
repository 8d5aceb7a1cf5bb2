"""Maximum likelihood with a free effect for each level, which is absorbed and never a column of X.

Each Newton step eliminates the effects, and solves a dense system in the coefficients alone.
Matrices named `columns` have the shape (columns, rows).
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.common.progress import ProgressCallback
from torchlogit.fitting.unpenalized import compute_pseudoinverse
from torchlogit.fitting.unpenalized.rank import (
    QrFactor,
    RankDecomposition,
    decompose_rank,
    factorize_rows,
)
from torchlogit.inference.grouped.elimination import (
    CholeskyElimination,
    IndicatorSystem,
    IterationLimitError,
    IterativeElimination,
    can_store_schur,
    estimate_schur_nanoseconds,
)
from torchlogit.inference.grouped.levels import find_separating_effects
from torchlogit.inference.grouped.matrix import (
    ENTRY_NANOSECONDS,
    ROW_CHUNK_SIZE,
    CategoricalMatrix,
    SchurBlocks,
)
from torchlogit.inference.grouped.objective import EffectsObjective, Outcomes, minimize_effects
from torchlogit.objective import Iterate

MAX_CG_ITERATIONS = 20_000
"""The limit for one linear system whose Schur complement is too large to factorize."""

_MIN_CG_ITERATIONS = 4  # If factorizing costs fewer iterations, conjugate gradients are not tried.
_FLOPS_PER_NANOSECOND = 30  # Of a dense Cholesky factorization.
_ELEMENT_NANOSECONDS = 20  # To clear, sum, symmetrize and copy an element of the Schur complement.
_MAX_ITERATIONS_FOR_REUSE = 10  # Of a preconditioner, which costs about five iterations.
# A Newton step needs a relative accuracy of this multiple of the typical error of a logit.
_CG_FORCING_FACTOR = 0.1
# The error of the information is of the order of the squared tolerance.
_MIN_CG_TOLERANCE, _MAX_CG_TOLERANCE = 1e-7, 1e-2
_MAX_LOGIT_ERROR = 1e-9  # After a shorter last step, the information needs no update.
_TARGET_DECREMENT = 1e-10  # An error of 1e-5 standard errors, which the last step then squares.
_MAX_DECREMENT = 1e-6  # Where rounding error prevents the target, this still counts as converged.
# An outlier that dominates a column's curvature hides its gradient from the decrement. So the
# gradient must also be below this multiple of sqrt(rows), which is about its standard deviation.
_MAX_GRADIENT = 1e-2
_SEPARATED_MARGIN = 80.0  # A row that starts here stays saturated.
_MAX_EFFECT_STEP = 20.0  # Damping limits the step of a level whose probabilities have saturated.
_RELATIVE_SHIFT = 1e-14  # Of the diagonal of X'WX: the rounding error of the information.
_MIN_RESIDUAL_RATIO = 100  # Of the rank tolerance, since absorption is less exact than a QR step.


class EffectsSolver:
    """Solves systems with Z'WZ. It factorizes once conjugate gradients prove to be slower."""

    def __init__(self, matrix: CategoricalMatrix) -> None:
        self.matrix, self._prefers_cholesky = matrix, not matrix.secondary_count
        self._fractions: Array | None = None

    @cached_property
    def blocks(self) -> SchurBlocks:
        return self.matrix.find_schur_blocks()

    @property
    def is_well_connected(self) -> bool:
        """Whether conjugate gradients solved the last system in a few iterations."""
        return self._fractions is not None and not self._prefers_cholesky

    @cached_property
    def _affordable_iterations(self) -> int:
        """The number of iterations of conjugate gradients that cost as much as a factorization."""
        matrix = self.matrix
        flops = sum(x.size * x.shape[1] ** 2 / 3 for x in self.blocks.column_stacks)
        nanoseconds = (
            flops / _FLOPS_PER_NANOSECOND + _ELEMENT_NANOSECONDS * self.blocks.element_count
        )
        row_nanoseconds = nanoseconds / matrix.row_count + estimate_schur_nanoseconds(matrix)
        return int(row_nanoseconds / (ENTRY_NANOSECONDS * len(matrix.factors)))

    def solve(
        self, system: IndicatorSystem, targets: Array, tolerance: float
    ) -> tuple[Array, Array]:
        """Return a solution x of H @ x = `targets`, and the quadratic form `targets`.T @ x."""
        if not self._prefers_cholesky and targets.size:
            can_factorize = can_store_schur(self.blocks)
            limit = self._affordable_iterations if can_factorize else MAX_CG_ITERATIONS
            try:
                if limit >= _MIN_CG_ITERATIONS:
                    return self._solve_iteratively(system, targets, tolerance, limit)
            except IterationLimitError:
                if not can_factorize:
                    raise InputError(
                        f"The fixed effects did not converge in {limit:,} conjugate gradient "
                        "iterations, because few rows connect the levels of their factors. Use "
                        "fewer factors, or a well-connected subset of the rows."
                    ) from None
            self._prefers_cholesky = True
        return CholeskyElimination(system, self.blocks).solve_quadratic(targets)

    def _solve_iteratively(
        self, system: IndicatorSystem, targets: Array, tolerance: float, max_iter: int
    ) -> tuple[Array, Array]:
        elimination = IterativeElimination(system, tolerance, max_iter, self._fractions)
        result = elimination.solve_quadratic(targets)
        is_fast = elimination.iteration_count <= _MAX_ITERATIONS_FOR_REUSE
        self._fractions = elimination.fractions if is_fast else None
        return result

    def compute_information(
        self, columns: Array, weights: Array, tolerance: float = _MIN_CG_TOLERANCE
    ) -> tuple[Array, Array]:
        """Return X'WX after absorbing the effects from X, and before."""
        gram, cross = self.matrix.compute_cross_products(columns, weights)
        form = self.solve(IndicatorSystem.from_weights(self.matrix, weights), cross, tolerance)[1]
        return gram - (form + form.T) / 2, gram

    def absorb(self, columns: Array, weights: Array) -> tuple[Array, Array]:
        """Return the residuals and the effects of the weighted regression of `columns` on Z."""
        matrix, system = self.matrix, IndicatorSystem.from_weights(self.matrix, weights)
        residuals, effects = columns.copy(), np.zeros((matrix.column_count, len(columns)))
        # A second pass removes the error of the Schur complement's shift and tolerance.
        for _ in range(2 if matrix.secondary_count else 1):
            cross = matrix.compute_cross_products(residuals, weights)[1]
            change = self.solve(system, cross, _MIN_CG_TOLERANCE)[0]
            effects += change
            for residual, effect in zip(residuals, change.T, strict=True):
                matrix.add_product(-effect, residual)
        return residuals, effects


def decompose_absorbed_rank(
    residuals: Array, columns: Array, raw_norms: Array
) -> RankDecomposition:
    """Find dependences among the `residuals` of `columns`, whose uncentered norms are given."""
    starts = range(0, residuals.shape[1], ROW_CHUNK_SIZE)
    blocks = (residuals[:, start : start + ROW_CHUNK_SIZE].T for start in starts)
    triangle = factorize_rows(blocks, np.zeros(len(columns)), has_intercept=False).triangle
    norms = np.maximum(raw_norms, _MIN_RESIDUAL_RATIO * np.sqrt(np.vecdot(columns, columns)))
    return decompose_rank(QrFactor(triangle, norms))


class AbsorbedFit(NamedTuple):
    """Coefficients and effects, with the derivatives of each row's weighted loss there."""

    coef: Array
    effects: Array
    value: float
    """The weighted loss."""
    information: Array
    """X'WX, after absorbing the effects from the columns that were fitted."""
    margins: Array
    residuals: Array
    curvatures: Array
    converged: bool


def fit_absorbed(
    solver: EffectsSolver,
    columns: Array,
    outcomes: Outcomes,
    report_progress: ProgressCallback | None = None,
    effects: Array | None = None,
) -> AbsorbedFit:
    """Minimize the loss, whose weights should average 1, from zero coefficients and `effects`.

    Under separation, the result converges to the infimum in value.
    """
    matrix, count = solver.matrix, len(columns)
    objective = EffectsObjective(matrix, columns, outcomes)
    if effects is None:
        effects = _estimate_effects(matrix, outcomes)
        if not solver.is_well_connected:
            # Newton's method would approach this limit slowly, through ill-conditioned systems.
            effects += _SEPARATED_MARGIN * find_separating_effects(matrix, outcomes.signs)
    start = objective.evaluate(np.r_[np.zeros(count), effects])
    steps = _NewtonSteps(solver, objective, report_progress)
    iterate, step = minimize_effects(
        objective, start, steps.compute_direction, _TARGET_DECREMENT, is_penalized=False
    )
    state, information = objective.state, steps.information
    if abs(step.decrement) <= _TARGET_DECREMENT:  # So short a last step needs no line search.
        iterate = objective.evaluate(iterate.parameters + step.direction)
    if not (steps.is_exact and abs(step.decrement) <= _MAX_LOGIT_ERROR**2 * state.curvatures.sum()):
        information = solver.compute_information(columns, state.curvatures)[0]
    coef, effects = np.split(iterate.parameters, [count])
    max_gradient = np.abs(iterate.gradient[:count]).max(initial=0) / math.sqrt(matrix.row_count)
    converged = bool(abs(step.decrement) <= _MAX_DECREMENT and max_gradient <= _MAX_GRADIENT)
    rows = state.margins, state.residuals, state.curvatures
    return AbsorbedFit(coef, effects, iterate.value, information, *rows, converged)


def _estimate_effects(matrix: CategoricalMatrix, outcomes: Outcomes) -> Array:
    """Return starting effects: each primary level's log odds, less its mean offset."""
    starts, weights = matrix.entries.indptr[:-1], outcomes.weights
    failures = np.add.reduceat(weights * (outcomes.signs < 0), starts)
    successes = np.add.reduceat(weights * (outcomes.signs > 0), starts)
    effects = np.log(successes / failures)
    if outcomes.offsets.any():
        effects -= np.add.reduceat(weights * outcomes.offsets, starts) / (successes + failures)
    return np.r_[effects, np.zeros(matrix.secondary_count)]


class _NewtonSteps:
    """Computes the Newton direction at the iterate that `objective` evaluated last."""

    information: Array
    is_exact: bool
    """Whether `information` was computed without damping, and to the final tolerance."""

    def __init__(
        self,
        solver: EffectsSolver,
        objective: EffectsObjective,
        report_progress: ProgressCallback | None,
    ) -> None:
        self._solver, self._objective, self._report_progress = solver, objective, report_progress
        self._tolerance = _MAX_CG_TOLERANCE

    def compute_direction(self, iterate: Iterate) -> Array:
        if self._report_progress:
            self._report_progress("Fitting the fixed effects")
        objective, matrix = self._objective, self._objective.matrix
        by_coef, by_effects = np.split(iterate.gradient, [len(objective.columns)])
        system = IndicatorSystem.from_weights(matrix, objective.state.curvatures)
        np.maximum(np.abs(by_effects) / _MAX_EFFECT_STEP - system.diagonal, 0, out=system.ridge)
        gram, cross = matrix.compute_cross_products(objective.columns, system.weights)
        solution, form = self._solver.solve(system, np.c_[by_effects, cross], self._tolerance)
        form = (form + form.T) / 2
        self.information = gram - form[1:, 1:]
        self.is_exact = self._tolerance == _MIN_CG_TOLERANCE and not system.ridge.any()
        inverse = invert_information(self.information + np.diag(_RELATIVE_SHIFT * gram.diagonal()))
        coef_step = inverse @ (form[0, 1:] - by_coef)
        direction = np.r_[coef_step, solution @ np.r_[-1, -coef_step]]
        logit_error = math.sqrt(abs(direction @ iterate.gradient) / matrix.row_count)
        self._tolerance = min(
            max(_CG_FORCING_FACTOR * logit_error, _MIN_CG_TOLERANCE), _MAX_CG_TOLERANCE
        )
        return direction


def invert_information(information: Array, basis: Array | None = None) -> Array:
    """Return `compute_pseudoinverse`, also for a matrix or a `basis` without columns."""
    if not (information if basis is None else basis).size:
        return np.zeros_like(information)
    return compute_pseudoinverse(information, basis)
