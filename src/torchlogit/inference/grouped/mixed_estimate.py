"""The estimate of a mixed model: its problem, its optimum and its diagnostics."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.common.progress import ProgressCallback
from torchlogit.data import Dataset
from torchlogit.fitting.diagnostics import Diagnostic
from torchlogit.inference.formula.groups import RandomTerm
from torchlogit.inference.grouped.elimination import (
    MAX_SCHUR_ELEMENTS,
    MAX_SCHUR_SIZE,
    can_store_schur,
)
from torchlogit.inference.grouped.levels import count_components
from torchlogit.inference.grouped.marginal import (
    ConditionalModes,
    LaplaceLikelihood,
    MixedProblem,
    QuadratureLikelihood,
    approximate_information,
)
from torchlogit.inference.grouped.matrix import FactorColumns, sort_rows
from torchlogit.inference.grouped.mixed_optimizer import (
    FIRST_NODE_COUNT,
    MAX_NODE_COUNT,
    MAX_ROOT,
    MIN_CURVATURE,
    MarginalOptimizer,
    Optimum,
)
from torchlogit.inference.grouped.objective import Outcomes
from torchlogit.inference.grouped.random_terms import RandomFactor, RootLayout, build_random_factors

# An eigenvalue of a root is 0 if it is below this fraction of 1 / sqrt(a level's mean weight),
# which is about the standard error of one level's effect.
_ZERO_THRESHOLD = 1e-4
_SATURATED_MARGIN = 1e4  # No coefficient or random effect brings such a row back.
_MIN_LOADING = 0.1  # A unit direction involves the factors in which its norm exceeds this.


class RandomStructure:
    """The random factors of a model and the matrix of their slopes, in the matrix's order."""

    def __init__(self, terms: Sequence[RandomTerm], dataset: Dataset) -> None:
        """Raise `InputError` if the terms are beyond the limits, or cannot be estimated."""
        rows = dataset.positive_weight_rows
        factors = build_random_factors(terms, rows)
        columns = [FactorColumns(x.group.codes, len(x.group.levels), len(x.names)) for x in factors]
        matrix, self.rows, indices, self.level_masks = sort_rows(columns, rows)
        self.factors: list[RandomFactor] = [factors[index] for index in indices]
        self.layout, self.blocks = RootLayout(self.factors), matrix.find_schur_blocks()
        slopes = [term.Z for term in terms]
        values = [x.transform.T @ x.stack_slopes(slopes).take(self.rows, 0).T for x in self.factors]
        self.matrix = matrix.with_values(np.concatenate(values))
        self.outcomes = Outcomes.from_dataset(dataset, self.rows)
        self._validate_size()
        self._validate_groups()

    def _validate_size(self) -> None:
        if not can_store_schur(self.blocks):
            largest, *others = (repr(factor.group.name) for factor in self.factors)
            raise InputError(
                f"Besides those of {largest}, the model has {self.matrix.secondary_count:,} random "
                f"effects of {', '.join(others)}, of which {self.blocks.max_size:,} are crossed or "
                f"otherwise connected. The limit is {MAX_SCHUR_SIZE:,} in a connected set, and "
                f"{MAX_SCHUR_ELEMENTS:,} for the sum of the sets' squared sizes. Remove a term, or "
                "use fixed effects: | a + b."
            )

    def _validate_groups(self) -> None:
        pairs = list(zip(self.factors, self.matrix.factors, strict=True))
        for factor, columns in pairs:
            if columns.level_count < 2:
                raise InputError(
                    f"The group {factor.group.name!r} has one level, and a random effect needs at "
                    "least two."
                )
            if columns.level_count == len(self.rows) and self.outcomes.weights.max() <= 1:
                raise InputError(
                    f"The group {factor.group.name!r} has one observation in each level, so its "
                    "variance cannot be estimated. Remove its random term."
                )
        for (first, first_columns), (second, second_columns) in combinations(pairs, 2):
            counts = {first_columns.level_count, second_columns.level_count}
            may_be_equal = len(counts) == 1 and {*first.names} & {*second.names}
            if may_be_equal and count_components(first_columns, second_columns) in counts:
                raise InputError(
                    f"The groups {first.group.name!r} and {second.group.name!r} divide the rows in "
                    "the same way, so only the sum of their variances can be estimated. Remove "
                    "one of them."
                )

    def saturate_rows(self, is_separated: Array) -> None:
        """Give the dataset's separated rows the offsets of their limit, where they have no loss."""
        is_separated = is_separated[self.rows]
        self.outcomes.offsets[is_separated] = _SATURATED_MARGIN * self.outcomes.signs[is_separated]

    @property
    def is_scalar(self) -> bool:
        """Whether each row has one random effect."""
        return len(self.matrix.entries.columns) == 1


@dataclass(frozen=True)
class MixedEstimate:
    """The maximum of the marginal likelihood. Lists follow `structure.factors`."""

    structure: RandomStructure
    columns: Array
    optimum: Optimum
    loglik: float
    node_count: int
    roots: list[Array]
    conditional_modes: list[ConditionalModes]

    @classmethod
    def maximize(
        cls,
        structure: RandomStructure,
        columns: Array,
        coef: Array,
        node_count: int | None,
        report_progress: ProgressCallback | None = None,
    ) -> Self:
        """Fit from the coefficients `coef`. `node_count=None` selects the number of nodes."""
        matrix, layout, outcomes = structure.matrix, structure.layout, structure.outcomes
        problem = MixedProblem(matrix, structure.blocks, layout, columns, outcomes)
        likelihood = (
            QuadratureLikelihood(problem, node_count or FIRST_NODE_COUNT)
            if structure.is_scalar
            else LaplaceLikelihood(problem)
        )
        # The random effects start with a total variance of 1.
        sd = len(matrix.entries.columns) ** -0.5
        start = layout.to_parameters([sd * np.eye(factor.width) for factor in matrix.factors])
        is_adaptive = structure.is_scalar and node_count is None
        optimizer = MarginalOptimizer(likelihood, layout, is_adaptive, report_progress)
        optimum = optimizer.minimize(np.r_[coef, start], approximate_information(problem, coef, sd))
        coef, root_parameters = np.split(optimum.parameters, [len(coef)])
        level_counts = np.array([factor.level_count for factor in matrix.factors])
        thresholds = _ZERO_THRESHOLD / np.sqrt(outcomes.weights.sum() / level_counts).clip(min=1)
        root_parameters = layout.to_semidefinite(root_parameters, thresholds)
        optimum = optimum._replace(parameters=np.r_[coef, root_parameters])
        loglik, roots = (
            -likelihood.evaluate(optimum.parameters)[0],
            layout.to_roots(root_parameters),
        )
        modes = likelihood.get_modes()
        return cls(structure, columns, optimum, loglik, likelihood.node_count, roots, modes)

    @property
    def coef(self) -> Array:
        """The coefficients of `columns`."""
        return self.optimum.parameters[: len(self.columns)]

    def compute_covariance(self) -> Array:
        """Return the inverse Hessian, which is 0 along any direction that is not identified."""
        values, vectors = np.linalg.eigh(self.optimum.hessian)
        in_coef = np.linalg.norm(vectors[: len(self.columns)], axis=0) > _MIN_LOADING
        is_kept = values > np.where(in_coef, 0, MIN_CURVATURE)
        return (vectors[:, is_kept] / values[is_kept]) @ vectors[:, is_kept].T

    def _find_unidentified_factors(self) -> list[RandomFactor]:
        """Return the factors whose parameters can change without changing the likelihood."""
        values, vectors = np.linalg.eigh(self.optimum.hessian)
        flat = vectors[len(self.columns) :, values < MIN_CURVATURE]
        parts = zip(
            self.structure.factors, self.structure.layout.split_by_factor(flat), strict=True
        )
        return [factor for factor, part in parts if np.linalg.norm(part) > _MIN_LOADING]

    def _find_diverging_factors(self) -> list[RandomFactor]:
        """Return the factors whose variance is huge, or whose levels all have one outcome."""
        structure, factors = self.structure, []
        signs = structure.outcomes.signs
        for factor, columns, root in zip(
            structure.factors, structure.matrix.factors, self.roots, strict=True
        ):
            is_constant = np.abs(np.bincount(columns.codes, signs)).sum() == len(signs)
            if np.abs(root).max() > (1 if is_constant else MAX_ROOT):
                factors.append(factor)
        return factors

    def diagnose(self) -> list[Diagnostic]:
        """Return a diagnostic if the covariance parameters are not a proper maximum."""

        def format_groups(factors: list[RandomFactor]) -> str:
            return ", ".join(repr(factor.group.name) for factor in factors)

        if factors := self._find_diverging_factors():
            message = (
                f"The variance of the random effects of {format_groups(factors)} may have no "
                "finite estimate, because they separate the classes: the outcome is constant or "
                "perfectly predicted within the levels. The estimates are unreliable."
            )
            return [Diagnostic("separation", message)]
        if not self.optimum.converged:
            message = (
                "The mixed model did not converge, so its estimates may be inaccurate. Simplify "
                "the random terms, and look for outliers in the columns and the offset."
            )
        elif not self.optimum.is_quadrature_converged:
            message = (
                f"Adaptive quadrature did not converge with {MAX_NODE_COUNT} points, because the "
                f"variance for {format_groups(self.structure.factors)} is very large. The "
                "estimates may be inaccurate."
            )
        elif factors := self._find_unidentified_factors():
            message = (
                f"The data do not determine the covariance of the random effects of "
                f"{format_groups(factors)}: other values fit equally well. Remove any random slope "
                "of a column that is constant within the levels, and any redundant term."
            )
        else:
            return []
        return [Diagnostic("convergence", message)]
