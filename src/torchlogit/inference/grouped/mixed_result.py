"""`fit_mixed_effects`, and its result."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from torchlogit.backends import fit_context
from torchlogit.common.arrays import Array, or_ones
from torchlogit.common.errors import InputError
from torchlogit.fitting import FitOptions, issue_warnings
from torchlogit.fitting.unpenalized import UnpenalizedProblem, solve_unpenalized
from torchlogit.inference.covariance import compute_delta_errors
from torchlogit.inference.design_matrices import to_dense
from torchlogit.inference.distributions import compute_critical_value
from torchlogit.inference.estimate import Estimate, is_determined
from torchlogit.inference.formula.groups import MISSING_LEVEL_CODE
from torchlogit.inference.formula.model_data import ModelData
from torchlogit.inference.grouped.grouped_result import (
    SEPARATION_REMEDY,
    GroupedInference,
    diagnose_separation,
    validate_group,
)
from torchlogit.inference.grouped.mixed_estimate import MixedEstimate, RandomStructure
from torchlogit.inference.grouped.mixed_optimizer import MAX_NODE_COUNT
from torchlogit.inference.grouped.objective import copy_columns
from torchlogit.inference.grouped.random_terms import RandomFactor
from torchlogit.inference.predictions import INTERVAL_COLUMNS, tabulate_link_intervals
from torchlogit.inference.protocols import (
    Counterfactual,
    FittedRows,
    ModelDescription,
    ModelStructure,
    TableSection,
)

MAX_COEFFICIENTS = 500
"""The final Hessian takes two gradients for each coefficient."""

_LOGISTIC_VARIANCE = math.pi**2 / 3
_SINGULAR_RATIO = 1e-12  # An eigenvalue that was set to 0 is below this fraction of the largest.
# The trapezoid rule for a mean over a normal effect has an error near 1e-10 with this step, divided
# by the standard deviation, and this range.
_TRAPEZOID_STEP, _TRAPEZOID_RANGE, _MAX_TRAPEZOID_SD = 0.7, 7.0, 50.0


def fit_mixed_effects(
    data: ModelData, *, quadrature_points: int | str = "auto"
) -> MixedEffectsInference:
    """Fit a model with the random terms `data.groups.random`. Call it within `fit_context`."""
    dataset, has_intercept = data.dataset, data.design.has_intercept
    if (count := dataset.matrix.feature_count + has_intercept) > MAX_COEFFICIENTS:
        raise InputError(
            f"The model has {count:,} coefficients, and the limit with random effects is "
            f"{MAX_COEFFICIENTS}. Make a category with many levels a random term: (1 | g)."
        )
    structure = RandomStructure(data.groups.random, dataset)
    node_count = _read_node_count(quadrature_points, structure)

    # Random effects are penalized, so the model without them has the same rank and separation.
    problem = UnpenalizedProblem(dataset, has_intercept)
    fit, separation = solve_unpenalized(problem, FitOptions(has_intercept))
    reparameterization = problem.reparameterization
    plain = Estimate.refine(problem, reparameterization.to_parameters(fit.coefficients), separation)
    diagnostics = list(problem.diagnose_estimability(None))
    if separation:
        diagnostics.append(diagnose_separation(separation, data.design.column_names, has_intercept))
        if separation.is_complete:
            raise InputError(f"{diagnostics[-1].message} No row is left to estimate a variance.")
    basis, origin = _select_variables(plain)
    centered = copy_columns(data.design.X, structure.rows)
    centered -= reparameterization.center[:, None]
    transform = reparameterization.transform @ basis
    columns = transform[has_intercept:].T @ centered
    if has_intercept:
        columns += transform[0][:, None]
    if separation:
        structure.saturate_rows(~plain.are_logits_determined(problem.design))
    coef = np.linalg.lstsq(basis, plain.parameters - origin)[0]
    estimate = MixedEstimate.maximize(structure, columns, coef, node_count, data.report_progress)
    issue_warnings(diagnostics + estimate.diagnose())
    return MixedEffectsInference(
        **data.get_result_fields(),
        _dataset=dataset,
        _groups=data.groups,
        _reparameterization=reparameterization,
        _parameters=origin + basis @ estimate.coef,
        _separation=separation,
        _estimate=estimate,
        _basis=basis,
        _requested_node_count=node_count,
    )


def _read_node_count(quadrature_points: object, structure: RandomStructure) -> int | None:
    """Return the validated number of quadrature nodes, or None to select it."""
    if isinstance(quadrature_points, str) and quadrature_points == "auto":
        return None
    is_integer = isinstance(quadrature_points, Integral) and not isinstance(quadrature_points, bool)
    if not (is_integer and quadrature_points in range(1, MAX_NODE_COUNT + 1)):
        raise InputError(
            f"quadrature_points must be 'auto' or an integer from 1 to {MAX_NODE_COUNT}, but it "
            f"is {quadrature_points!r}."
        )
    if quadrature_points != 1 and not structure.is_scalar:
        raise InputError(
            f"quadrature_points={quadrature_points} needs a single scalar random effect, such as "
            "(1 | g). With several, use 'auto' or 1, which is Laplace's approximation."
        )
    return int(quadrature_points)  # type: ignore[call-overload]


def _select_variables(plain: Estimate) -> tuple[Array, Array]:
    """Return B and b such that the parameters b + B @ x are finite and well conditioned in x.

    b is the part of the plain estimate that separation makes arbitrarily large.
    """
    basis = np.eye(len(plain.parameters)) if plain.basis is None else plain.basis
    origin = plain.parameters - basis @ (plain.parameters @ basis)
    values, vectors = np.linalg.eigh(basis.T @ plain.hessian @ basis)
    totals = plain.problem.dataset.class_totals
    # A unit change of x then has as much curvature as a change of every logit by 1.
    relative_curvatures = values / (totals.prod() / totals.sum())
    return basis @ vectors / np.sqrt(relative_curvatures.clip(min=_SINGULAR_RATIO)), origin


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class MixedEffectsInference(GroupedInference):
    """The `Inference` of a model with random effects, such as "y ~ x + (1 + x | clinic)".

    Standard errors come from the Hessian in all parameters, the variances included.
    """

    _estimate: MixedEstimate
    _basis: Array
    """The derivatives of `_parameters` in the coefficients of `_estimate.columns`."""
    _requested_node_count: int | None

    @property
    def loglik(self) -> float:
        """The marginal log likelihood, as approximated with `quadrature_points`."""
        return self._estimate.loglik

    @property
    def quadrature_points(self) -> int:
        """The number of quadrature points that was used. 1 is Laplace's approximation."""
        return self._estimate.node_count

    @property
    def n_params(self) -> int:
        """The number of coefficients that are not aliased, plus the variances and correlations."""
        return len(self._parameters) + self._estimate.structure.layout.parameter_count

    @cached_property
    def _covariance(self) -> Array:
        return self._estimate.compute_covariance()

    def _pad_gradients(self, by_parameters: Array) -> Array:
        """Convert gradients in `_parameters` to those of `_covariance`, along the last axis."""
        padding = np.zeros((len(by_parameters), self._estimate.structure.layout.parameter_count))
        return np.c_[by_parameters @ self._basis, padding]

    @property
    def _coefficient_map(self) -> Array:
        return self._pad_gradients(self._reparameterization.coefficient_map)

    @property
    def _rows(self) -> FittedRows:
        dataset = self._dataset
        weights = or_ones(dataset.weights, len(dataset.labels))
        return FittedRows(dataset.class_indices, weights, dataset.offsets)

    @property
    def _structure(self) -> ModelStructure:
        terms, points = self._groups.random, self.quadrature_points
        return ModelStructure(
            random_terms=[(term.group.name, term.column_names) for term in terms],
            random_groups={term.group.name: term.group.codes for term in terms},
            quadrature_points=points,
            is_quadrature_automatic=self._requested_node_count is None and points > 1,
        )

    def _maximize_loglik(self, basis: Array) -> float:
        if self._separation:
            raise InputError("Likelihood-ratio tests of a mixed model need finite coefficients.")
        estimate = self._estimate
        subspace = np.linalg.qr(np.linalg.solve(self._basis, basis)).Q
        columns, coef = subspace.T @ estimate.columns, estimate.coef @ subspace
        reduced = MixedEstimate.maximize(
            estimate.structure, columns, coef, self._requested_node_count
        )
        issue_warnings(reduced.diagnose())
        return reduced.loglik

    @property
    def _predictor_columns(self) -> list[int]:
        return [] if self.terms == ["Intercept"] else super()._predictor_columns

    @cached_property
    def _factor_indices(self) -> dict[str, int]:
        """The index in the estimate's lists of each group, in the formula's order."""
        names = [factor.group.name for factor in self._estimate.structure.factors]
        return {term.group.name: names.index(term.group.name) for term in self._groups.random}

    def _get_factor(self, group: str) -> tuple[RandomFactor, Array]:
        """Return the factor, and the matrix that maps its standard normal u to its effects."""
        index = self._factor_indices[group]
        factor = self._estimate.structure.factors[index]
        return factor, factor.transform @ self._estimate.roots[index]

    @property
    def random_sd(self) -> dict[str, dict[str, float]]:
        """The standard deviations of the random effects, by group and then by term."""
        factors = {group: self._get_factor(group) for group in self._factor_indices}
        return {
            group: dict(zip(factor.names, np.hypot.reduce(np.abs(root), 1).tolist(), strict=True))
            for group, (factor, root) in factors.items()
        }

    @property
    def random_correlation(self) -> dict[str, Array]:
        """The correlation matrix of each group with several effects, in the order of `random_sd`.

        The correlations of an effect whose variance is 0 are NaN.
        """
        correlations = {}
        for group, sds in self.random_sd.items():
            if len(sds) > 1:
                with np.errstate(invalid="ignore"):
                    root = self._get_factor(group)[1] / np.array([*sds.values()])[:, None]
                matrix = root @ root.T
                is_perfect = np.abs(matrix) > 1 - _SINGULAR_RATIO
                correlations[group] = np.where(is_perfect, np.sign(matrix), matrix)
                np.fill_diagonal(correlations[group], 1)
        return correlations

    @property
    def singular_groups(self) -> list[str]:
        """The groups whose estimate is on the boundary: a variance of 0, or a correlation of 1."""
        roots = {
            group: self._estimate.roots[index] for group, index in self._factor_indices.items()
        }
        return [
            group
            for group, root in roots.items()
            if np.linalg.matrix_rank(root, rtol=_SINGULAR_RATIO) < len(root)
        ]

    @property
    def intraclass_correlation(self) -> dict[str, float]:
        """Each group's fraction of the variance on the latent scale, where pi**2 / 3 is residual.

        With random slopes, a group's variance is its mean over the observations.
        """
        weights, slopes = self._rows.weights, [term.Z for term in self._groups.random]
        variances = {}
        for group in self._factor_indices:
            factor, root = self._get_factor(group)
            loadings = factor.stack_slopes(slopes) @ root
            variances[group] = float(np.average(np.vecdot(loadings, loadings), weights=weights))
        total = sum(variances.values()) + _LOGISTIC_VARIANCE
        return {group: variance / total for group, variance in variances.items()}

    def _compute_effects(self, group: str) -> tuple[Array, Array]:
        """Return the conditional modes and standard deviations, with shape (levels, effects)."""
        root, index = self._get_factor(group)[1], self._factor_indices[group]
        mask = self._estimate.structure.level_masks[index]
        modes, covariances = self._estimate.conditional_modes[index]
        # A level without any weight keeps the prior distribution.
        effects, variances = (
            np.zeros((len(mask), len(root))),
            np.tile(np.vecdot(root, root), (len(mask), 1)),
        )
        effects[mask], variances[mask] = modes @ root.T, np.vecdot(root @ covariances, root)
        return effects, np.sqrt(variances.clip(min=0))

    def random_effects(self, group: str) -> pd.DataFrame:
        """Return the conditional modes of each level of `group`, in log odds.

        Each term has a column of modes, such as "Intercept", and one of their conditional standard
        deviations, "Intercept_se". Those treat the estimated parameters as known.
        """
        validate_group(group, self._factor_indices)
        factor = self._get_factor(group)[0]
        names = [*factor.names, *(f"{name}_se" for name in factor.names)]
        values = np.hstack(self._compute_effects(group))
        return pd.DataFrame(values, factor.group.levels.rename(group), names)

    def _sum_effects(self, codes: dict[str, Array], slopes: list[Array]) -> Array:
        """Return each row's conditional modes times its slopes. A new level has the modes 0."""
        total = np.zeros(len(slopes[0]))
        for group in self._factor_indices:
            effects = np.pad(self._compute_effects(group)[0], ((0, 2), (0, 0)))
            effects[MISSING_LEVEL_CODE] = np.nan
            total += np.vecdot(
                effects[codes[group]], self._get_factor(group)[0].stack_slopes(slopes)
            )
        return total

    @cached_property
    @fit_context()
    def _fitted_probabilities(self) -> Array:
        terms = self._groups.random
        effects = self._sum_effects(
            {x.group.name: x.group.codes for x in terms}, [x.Z for x in terms]
        )
        return expit((self._compute_training_logits() + effects)[:, None] * [-1, 1])

    @fit_context()
    def predict(self, data: Any, offset: Any = None, *, random_effects: bool = True) -> Array:
        """Return the probability of `classes[1]`, given the conditional modes of a row's levels.

        A new level has the random effects 0. So do all rows with `random_effects=False`, which
        needs no grouping columns. A row with a missing value gives NaN.
        """
        logits = self._compute_column_logits(*self._design.encode_rows(data, offset))
        if random_effects:
            groups = self._groups
            logits += self._sum_effects(groups.encode_levels(data), groups.encode_slopes(data))
        return expit(logits)

    @fit_context()
    def predict_interval(self, data: Any, level: float = 0.95, offset: Any = None) -> pd.DataFrame:
        """Return `predict(data, random_effects=False)` with its `se`, `low` and `high`.

        They are computed from the log odds `link` and its standard error `link_se`.
        """
        X, offset = self._design.encode_rows(data, offset)
        link, reparameterization = self._compute_column_logits(X, offset), self._reparameterization
        design = reparameterization.build_design(X := to_dense(X))
        errors = compute_delta_errors(self._pad_gradients(design), self._covariance)
        terms = np.c_[np.ones((len(X), int(reparameterization.has_intercept))), X]
        errors[~reparameterization.is_estimable(terms)] = np.nan
        errors[~is_determined(design, self._separation)] = np.nan
        values = tabulate_link_intervals(link, errors, compute_critical_value(level))
        index = data.index if isinstance(data, pd.DataFrame) else None
        return pd.DataFrame(np.transpose(values), index, INTERVAL_COLUMNS)

    def _compute_risks(self, X: Array, counterfactual: Counterfactual) -> tuple[Array, Array]:
        """Average over the rows and over the distribution of the random effects."""
        estimate, weights = self._estimate, self._rows.weights / self._rows.weights.sum()
        slopes = self._groups.encode_counterfactual_slopes(counterfactual)
        slopes = [x.stack_slopes(slopes) @ x.transform for x in estimate.structure.factors]
        loadings = [x @ root for x, root in zip(slopes, estimate.roots, strict=True)]
        sds = np.sqrt(sum(np.vecdot(x, x) for x in loadings))
        means, by_logits, by_variances = (
            _average_sigmoid(self._compute_training_logits(X), sds) * weights
        )
        by_coef = by_logits @ self._reparameterization.build_design(to_dense(X)) @ self._basis
        by_roots = [2 * (x.T * by_variances) @ y for x, y in zip(slopes, loadings, strict=True)]
        gradient = np.r_[by_coef, estimate.structure.layout.to_gradient(by_roots)]
        return np.array([1 - means.sum(), means.sum()]), np.array([-gradient, gradient])

    def _tabulate_random_effects(self) -> list[TableSection]:
        sds, correlations = self.random_sd, self.random_correlation
        rows = [(group, term, sd, sd * sd) for group in sds for term, sd in sds[group].items()]
        columns = dict(
            zip(("group", "term", "sd", "variance"), zip(*rows, strict=True), strict=True)
        )
        sections = [TableSection("random_effects", "Random effects", columns)]
        pairs = [
            (group, factor.names[first], factor.names[second], float(matrix[first, second]))
            for group, matrix in correlations.items()
            for factor in [self._get_factor(group)[0]]
            for block in factor.blocks
            for first, second in combinations(range(block.start, block.stop), 2)
        ]
        if pairs:
            names = "group", "term", "other_term", "correlation"
            columns = dict(zip(names, zip(*pairs, strict=True), strict=True))
            sections.append(
                TableSection("random_correlations", "Correlations of random effects", columns)
            )
        return sections

    def _describe_boundary(self, group: str) -> str:
        if terms := ", ".join(term for term, sd in self.random_sd[group].items() if sd == 0):
            return f"Singular fit: the variance of {terms} for {group} is estimated as zero."
        return (
            f"Singular fit: the random effects for {group} are estimated as perfectly correlated "
            "or linearly dependent. A simpler random term may fit as well."
        )

    def _describe_model(self, level: float) -> ModelDescription:
        masks, points = self._estimate.structure.level_masks, self.quadrature_points
        level_counts = {
            group: int(masks[index].sum()) for group, index in self._factor_indices.items()
        }
        correlations = self.intraclass_correlation
        method = f"adaptive Gauss-Hermite quadrature with {points} points"
        return ModelDescription(
            "Mixed-effects logistic regression",
            details=[
                *(
                    f"Random effects of {group}: {count:,} levels, intraclass correlation "
                    f"{correlations[group]:.3f}"
                    for group, count in level_counts.items()
                ),
                f"Likelihood: {method if points > 1 else 'Laplace approximation'}",
            ],
            sections=self._tabulate_random_effects(),
            notes=list(map(self._describe_boundary, self.singular_groups)),
            json_fields={
                "quadrature_points": points,
                "level_counts": level_counts,
                "intraclass_correlation": correlations,
                "singular_groups": self.singular_groups,
            },
            separation_remedy=SEPARATION_REMEDY,
        )


def _average_sigmoid(means: Array, sds: Array) -> Array:
    """Return E[sigmoid(x)] for normal x, and its derivatives in the mean and the variance."""
    step = _TRAPEZOID_STEP / np.clip(np.nan_to_num(sds).max(), 1, _MAX_TRAPEZOID_SD)
    nodes = step * np.arange(-(count := math.ceil(_TRAPEZOID_RANGE / step)), count + 1)
    densities, totals = np.exp(-(nodes**2) / 2), np.zeros((3, len(means)))
    for node, weight in zip(nodes, densities / densities.sum(), strict=True):
        probabilities = expit(means + node * sds)
        slopes = probabilities * (1 - probabilities)
        totals += weight * np.array([probabilities, slopes, slopes * (0.5 - probabilities)])
    return totals
