"""The estimate of a model with fixed effects: its rank, separation and bias correction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.linalg import null_space

from torchlogit.common.arrays import Array
from torchlogit.common.progress import ProgressCallback
from torchlogit.data import MAX_VALUE, Dataset, format_columns
from torchlogit.fitting.diagnostics import Diagnostic
from torchlogit.fitting.unpenalized import Reparameterization, Separation
from torchlogit.fitting.unpenalized.problem import MIN_CURVATURE
from torchlogit.fitting.unpenalized.rank import MIN_INVOLVEMENT, RankDecomposition
from torchlogit.fitting.unpenalized.separation import (
    MAX_PRUNED_COEFFICIENTS,
    MIN_SEPARATED_MARGIN,
    ZERO_TOLERANCE,
)
from torchlogit.inference.grouped.absorption import (
    AbsorbedFit,
    EffectsSolver,
    decompose_absorbed_rank,
    fit_absorbed,
    invert_information,
)
from torchlogit.inference.grouped.elimination import (
    CholeskyElimination,
    IndicatorSystem,
    can_store_schur,
)
from torchlogit.inference.grouped.levels import bound_effect_rank, find_essential_factors
from torchlogit.inference.grouped.matrix import SortedRows, sort_rows
from torchlogit.inference.grouped.objective import Outcomes, copy_columns

# Up to this variance inflation, by the effects and the other columns, the information keeps nine
# digits. Beyond it, the effects are subtracted from the columns and these are made orthogonal.
_MAX_INFLATION = 1e3
_RANK_TOLERANCE = 1e-4  # Of conjugate gradients. Its square is far below 1 / _MAX_INFLATION.
_SCALING_SAMPLE_SIZE = 1000  # Scaling only conditions the problem, so a sample suffices.
_MAX_INFORMATIVE_MARGIN = 25.0  # A level whose rows are all beyond this adds no bias.
_MAX_LOSS_INCREASE = 1e-4  # Two fits whose losses are this close separate the same rows.


@dataclass(frozen=True)
class FixedEffectsProblem:
    """The sorted rows, in variables that have full rank once the effects are absorbed."""

    solver: EffectsSolver
    outcomes: Outcomes
    """The weights are divided by `weight_scale`, their mean."""
    weight_scale: float
    reparameterization: Reparameterization
    columns: Array
    """Shape (parameters, rows): the design, minus Z @ `column_effects` unless that is None."""
    column_effects: Array | None = None
    absorbed: Sequence[int] = ()
    """The aliased columns of X that the effects span by themselves."""

    @classmethod
    def from_dataset(cls, dataset: Dataset, X: Any, sorted_rows: SortedRows) -> Self:
        rows, solver = sorted_rows.rows, EffectsSolver(sorted_rows.matrix)
        outcomes = Outcomes.from_dataset(dataset, rows)
        weight_scale = float(outcomes.weights.mean())
        outcomes = outcomes._replace(weights=outcomes.weights / weight_scale)
        columns = copy_columns(X, rows)
        center, scale = np.transpose([_standardize_column(column) for column in columns])
        information, gram = solver.compute_information(columns, np.ones(len(rows)), _RANK_TOLERANCE)
        if not np.isfinite(gram).all():
            dataset.validate_values(MAX_VALUE)
        scaling = Reparameterization(2, False, center, np.diag(1 / scale), None)
        problem = cls(solver, outcomes, weight_scale, scaling, columns)
        norms = np.sqrt(gram.diagonal())
        relative = np.nan_to_num(information / norms / norms[:, None])
        is_well_conditioned = np.linalg.eigvalsh(relative)[0] > 1 / _MAX_INFLATION
        return problem if is_well_conditioned else problem._orthogonalize(scale)

    def _orthogonalize(self, scale: Array) -> Self:
        """Return the problem without aliased columns, given the `scale` of each column of X."""
        columns, center = self.columns, self.reparameterization.center
        row_count = columns.shape[1]
        residuals, effects = self.solver.absorb(columns, np.ones(row_count))
        raw_norms = np.abs(center) / scale * row_count**0.5
        rank = decompose_absorbed_rank(residuals, columns, raw_norms)
        absorbed = [
            index
            for index in rank.aliased.tolist()
            if len(
                decompose_absorbed_rank(
                    residuals[[index]], columns[[index]], raw_norms[[index]]
                ).aliased
            )
        ]
        combinations = np.where(np.isin(rank.aliased, absorbed), 0, rank.combinations)
        combinations *= scale[rank.aliased] / scale[rank.independent, None]
        triangle = rank.triangle * scale[rank.independent]
        rank = replace(rank, combinations=combinations, triangle=triangle)
        reparameterization = Reparameterization.from_rank(2, center, rank, row_count)
        transform = reparameterization.transform * scale[:, None]
        columns = transform.T @ columns
        # Absorption spreads an outlier over other rows, so it applies only where it is needed.
        is_inflated = np.vecdot(columns, columns) > _MAX_INFLATION * row_count
        columns[is_inflated] = transform.T[is_inflated] @ residuals
        return replace(
            self,
            reparameterization=reparameterization,
            columns=columns,
            column_effects=effects @ (transform * is_inflated),
            absorbed=absorbed,
        )

    def fit(
        self, basis: Array | None = None, report_progress: ProgressCallback | None = None
    ) -> AbsorbedFit:
        """Return the maximum likelihood fit, with the parameters in the span of any `basis`."""
        columns = self.columns if basis is None else basis.T @ self.columns
        fit = fit_absorbed(self.solver, columns, self.outcomes, report_progress)
        return fit if basis is None else fit._replace(coef=basis @ fit.coef)

    def count_effects(self) -> int:
        """Return the number of identified effects, or an upper bound if S cannot be stored."""
        matrix = self.solver.matrix
        factors = find_essential_factors(matrix)
        if len(factors) <= 2 or not can_store_schur(self.solver.blocks):
            return bound_effect_rank(factors)
        system = IndicatorSystem.from_weights(matrix, np.ones(matrix.row_count))
        return CholeskyElimination(system, self.solver.blocks).compute_rank()

    def diagnose_collinearity(self, names: Sequence[str]) -> list[Diagnostic]:
        """Return one diagnostic for the absorbed columns, and one for the other aliased ones."""
        if (rank := self.reparameterization.rank) is None:
            return []
        messages = []
        # The formula `y ~ 1 | g` has a column of ones, whose absorption is no news.
        if self.absorbed and list(names) != ["Intercept"]:
            messages.append(
                f"The fixed effects absorb {format_columns(self.absorbed, names)}: a column that "
                "is constant within the levels of a factor, or a sum of such columns, cannot be "
                "estimated. The model is fitted without the redundant columns; remove them."
            )
        if (is_other := ~np.isin(rank.aliased, self.absorbed)).any():
            rank = replace(
                rank, aliased=rank.aliased[is_other], combinations=rank.combinations[:, is_other]
            )
            messages.append(
                f"{rank.describe(names, False)} The dependence may involve the fixed effects."
            )
        return [Diagnostic("collinearity", message) for message in messages]


def _standardize_column(values: Array) -> tuple[float, float]:
    """Subtract the median and divide by the median nonzero deviation in place, and return both."""
    stride = len(values) // _SCALING_SAMPLE_SIZE + 1
    center = float(np.sort(sample := values[::stride])[len(sample) // 2])
    values -= center
    deviations = sample[sample != 0] if sample.any() else values[values != 0]
    scale = float(np.median(np.abs(deviations))) if len(deviations) else 1.0
    values *= 1 / scale
    return center, scale


@dataclass(frozen=True)
class FixedEffectsEstimate:
    """A fit of `problem`, and the information about its coefficients."""

    problem: FixedEffectsProblem
    fit: AbsorbedFit
    min_loss: float
    """The loss at the maximum likelihood estimate, even if `fit` is bias-corrected."""
    information: Array
    separation: Separation | None

    @classmethod
    def from_problem(cls, problem: FixedEffectsProblem, report_progress: ProgressCallback) -> Self:
        fit = problem.fit(None, report_progress)
        is_flat = np.linalg.eigvalsh(fit.information).min(initial=np.inf) < MIN_CURVATURE
        separation = _find_separation(problem, fit, report_progress) if is_flat else None
        return cls(problem, fit, fit.value, fit.information, separation)

    @cached_property
    def inverse_information(self) -> Array:
        """The model-based covariance, for the weights of `problem.outcomes`."""
        basis = null_space(self.separation.undetermined_directions.T) if self.separation else None
        return invert_information(self.information, basis)

    def absorb_columns(self) -> Array:
        """Return the columns' residuals from Z, whose products with the residuals are scores."""
        return self.problem.solver.absorb(self.problem.columns, self.fit.curvatures)[0]

    def correct_bias(self, report_progress: ProgressCallback) -> Self:
        """Subtract the leading incidental-parameter bias, and fit the effects again.

        It is the analytical correction of Fernández-Val and Weidner (2016), for exogenous columns.
        """
        problem, fit, solver = self.problem, self.fit, self.problem.solver
        variances = sum(  # Of each row's estimated effects.
            (1 / np.bincount(factor.codes, fit.curvatures))[factor.codes]
            for factor in find_essential_factors(solver.matrix)
        )
        skewness = -problem.outcomes.signs * np.tanh(fit.margins / 2)  # This is 1 - 2 * p.
        skewness[fit.margins > _MAX_INFORMATIVE_MARGIN] = 0
        bias = self.absorb_columns() @ (fit.curvatures * skewness * variances) / 2
        coef = fit.coef + self.inverse_information @ bias / problem.weight_scale
        outcomes = problem.outcomes._replace(
            offsets=problem.outcomes.offsets + coef @ problem.columns
        )
        refit = fit_absorbed(solver, problem.columns[:0], outcomes, report_progress, fit.effects)
        fit = refit._replace(coef=coef, converged=fit.converged and refit.converged)
        information = solver.compute_information(problem.columns, fit.curvatures)[0]
        return replace(self, fit=fit, information=information)


def _find_null_space(rank: RankDecomposition) -> Array:
    """Return an orthonormal basis of the linear dependences of `rank`."""
    directions = np.zeros((len(rank.independent) + len(rank.aliased), len(rank.aliased)))
    directions[rank.independent] = -rank.combinations
    directions[rank.aliased, np.arange(len(rank.aliased))] = 1
    return np.linalg.qr(directions).Q


def _find_separation(
    problem: FixedEffectsProblem, fit: AbsorbedFit, report_progress: ProgressCallback
) -> Separation | None:
    """Return the directions that only rows with a saturated probability determine, if any."""
    remaining = np.flatnonzero(fit.margins <= MIN_SEPARATED_MARGIN)
    directions = np.eye(len(fit.coef))
    if len(remaining) == len(fit.margins):
        return None
    if len(remaining):
        matrix, rows, *_ = sort_rows(problem.solver.matrix.factors, remaining)
        columns = problem.columns.take(rows, 1)
        residuals = EffectsSolver(matrix).absorb(columns, np.ones(len(rows)))[0]
        min_norms = np.full(len(columns), len(rows) ** 0.5)  # The typical value is 1.
        directions = _find_null_space(decompose_absorbed_rank(residuals, columns, min_norms))
    if not directions.size:
        return None
    coefficient_map = problem.reparameterization.coefficient_map
    norms = np.linalg.norm(coefficient_map, axis=1, keepdims=True)
    contrasts = coefficient_map / np.where(norms > 0, norms, 1)

    def find_undetermined(fixed: list[int]) -> Array:
        """Mark the coefficients that can change along `directions` while `fixed` ones do not."""
        changes = contrasts @ directions
        if fixed:
            changes = changes @ null_space(changes[fixed], ZERO_TOLERANCE)
        return np.linalg.norm(changes, axis=1) > MIN_INVOLVEMENT

    # Name as few columns as possible: set each to 0, smallest first, if the loss stays the same.
    is_undetermined, fixed, coef = find_undetermined([]), list[int](), fit.coef
    candidates = np.flatnonzero(is_undetermined)
    if len(candidates) <= MAX_PRUNED_COEFFICIENTS:
        for index in candidates[np.abs(contrasts[candidates] @ coef).argsort()].tolist():
            if find_undetermined(fixed)[index]:
                trial = problem.fit(null_space(contrasts[[*fixed, index]]), report_progress)
                if trial.value <= fit.value + _MAX_LOSS_INCREASE:
                    fixed, coef = [*fixed, index], trial.coef
    direction = np.where(find_undetermined(fixed), coefficient_map @ coef, 0)
    row_count = len(fit.margins) - len(remaining)
    return Separation(directions, direction, is_undetermined, row_count, not len(remaining))
