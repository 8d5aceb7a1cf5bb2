"""`fit_fixed_effects`, and its result."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from torchlogit.backends import fit_context
from torchlogit.common.arrays import Array, or_ones
from torchlogit.common.errors import InputError
from torchlogit.fitting import issue_warnings
from torchlogit.fitting.diagnostics import Diagnostic
from torchlogit.inference.covariance import (
    CovarianceOptions,
    build_covariance_options,
    compute_sandwich,
    scale_weights,
    sum_over_trials,
)
from torchlogit.inference.formula.model_data import ModelData
from torchlogit.inference.grouped.fixed_estimate import FixedEffectsEstimate, FixedEffectsProblem
from torchlogit.inference.grouped.grouped_result import (
    SEPARATION_REMEDY,
    GroupedInference,
    diagnose_separation,
    validate_group,
)
from torchlogit.inference.grouped.levels import drop_constant_levels, label_pair
from torchlogit.inference.grouped.matrix import FactorColumns, SortedRows, sort_rows
from torchlogit.inference.protocols import (
    FittedRows,
    ModelDescription,
    ModelStructure,
    TableSection,
)

# The relative bias is of the order of 1 / (rows per level). Below this many, the table says so.
_MIN_ROWS_WITHOUT_NOTE = 50
# A random null vector changes an identified logit by less than this, and any other by about 1.
_MAX_NULL_CHANGE = 1e-4


def fit_fixed_effects(data: ModelData, *, bias_correction: bool = False) -> FixedEffectsInference:
    """Fit a model with the fixed effects `data.groups.fixed`. Call it within `fit_context`."""
    dataset, options, names = data.dataset, data.covariance_options, data.design.column_names
    _validate_options(options, bias_correction)
    factors = [FactorColumns(factor.codes, len(factor.levels)) for factor in data.groups.fixed]
    weighted_rows = dataset.positive_weight_rows
    rows, limits = drop_constant_levels(factors, dataset.class_indices, weighted_rows)
    if not len(rows):
        raise InputError(
            "No row is left to fit, because the outcome is constant within every level of "
            f"{' or '.join(repr(factor.name) for factor in data.groups.fixed)}. A fixed effect "
            "needs rows of both classes in a level."
        )
    if options.has_sampling_weights and dataset.weights is not None:  # `nobs` then counts `rows`.
        dataset = scale_weights(dataset, 1 / dataset.weights[rows].mean())
    sorted_rows = sort_rows(factors, rows)
    problem = FixedEffectsProblem.from_dataset(dataset, data.design.X, sorted_rows)
    estimate = FixedEffectsEstimate.from_problem(problem, data.report_progress)
    if bias_correction:
        estimate = estimate.correct_bias(data.report_progress)
    diagnostics = problem.diagnose_collinearity(names)
    if estimate.separation:
        diagnostics.append(diagnose_separation(estimate.separation, names, 0))
    elif not estimate.fit.converged:
        message = (
            "The fit with fixed effects did not converge, so its estimates may be inaccurate. "
            "Look for outliers in the columns and the offset."
        )
        diagnostics.append(Diagnostic("convergence", message))
    issue_warnings(diagnostics)

    weights = np.zeros(len(dataset.labels))
    weights[rows] = 1 if dataset.weights is None else dataset.weights[rows]
    if len(rows) < len(weighted_rows):
        options = _recount_units(options, weights)
    return FixedEffectsInference(
        **replace(data, covariance_options=options).get_result_fields(),
        bias_corrected=bool(bias_correction),
        _dataset=dataset,
        _groups=data.groups,
        _reparameterization=problem.reparameterization,
        _parameters=estimate.fit.coef,
        _separation=estimate.separation,
        _estimate=estimate,
        _sorted_rows=sorted_rows,
        _limits=limits,
        _weights=weights,
    )


def _validate_options(options: CovarianceOptions, bias_correction: object) -> None:
    if not isinstance(bias_correction, bool | np.bool_):
        raise InputError(f"bias_correction must be True or False, not {bias_correction!r}.")
    if bias_correction and options.has_sampling_weights:
        raise InputError(
            "bias_correction does not hold with sampling weights. It supports frequency weights."
        )


def _recount_units(options: CovarianceOptions, weights: Array) -> CovarianceOptions:
    """Return `options` with only the clusters that keep a row with positive `weights`."""
    if options.cluster_strata is not None:  # A survey's units count even where they add no score.
        return options
    clusters = [clustering.indices for clustering in options.clusterings] or None
    weight_kind = "sampling" if options.has_sampling_weights else None
    recounted = build_covariance_options(weights, options.hc_type, clusters, weight_kind)
    return replace(recounted, row_frequencies=options.row_frequencies)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FixedEffectsInference(GroupedInference):
    """The `Inference` of a model with fixed effects, such as "union ~ wage | person + year".

    Levels whose outcome is constant are dropped with their rows, and do not count in `nobs`.
    """

    bias_corrected: bool
    """Whether `coef` has the analytical correction. `loglik` is the maximum in either case."""
    _estimate: FixedEffectsEstimate
    _sorted_rows: SortedRows
    _limits: list[Array]
    _weights: Array

    @property
    def loglik(self) -> float:
        return -self._estimate.min_loss * self._estimate.problem.weight_scale

    @cached_property
    @fit_context()
    def loglik_null(self) -> float:
        """The log likelihood of the model with only the fixed effects and the offset."""
        return self._maximize_loglik(np.zeros((len(self._parameters), 0)))

    def _maximize_loglik(self, basis: Array) -> float:
        problem = self._estimate.problem
        return -problem.fit(basis).value * problem.weight_scale

    def _compute_lr_statistic(self, columns: list[int]) -> tuple[int, float]:
        if self.bias_corrected:
            raise InputError("Likelihood-ratio tests have no bias correction. Use the Wald ones.")
        return super()._compute_lr_statistic(columns)

    @cached_property
    @fit_context()
    def n_params(self) -> int:
        """The number of coefficients that are not aliased, plus that of identified effects."""
        return len(self._parameters) + self._estimate.problem.count_effects()

    @property
    def residual_df(self) -> int | None:
        """`design_df` less the number of coefficients, or None without sampling weights."""
        return None if self.design_df is None else max(self.design_df - len(self._parameters), 0)

    @property
    def _coefficient_map(self) -> Array:
        return self._reparameterization.coefficient_map

    @cached_property
    @fit_context()
    def _covariance(self) -> Array:
        estimate, options, weights = self._estimate, self._covariance_options, self._weights
        problem = estimate.problem
        bread = estimate.inverse_information / problem.weight_scale
        if not (options.is_sandwich and bread.size):
            return bread
        scores = np.zeros((len(weights), len(bread)))
        residuals = estimate.fit.residuals / problem.outcomes.weights
        scores[self._sorted_rows.rows] = (estimate.absorb_columns() * residuals).T
        if (frequencies := options.row_frequencies) is not None and not options.is_design_based:
            scores, trial_counts = sum_over_trials(scores, weights, frequencies)
            weights = frequencies * (trial_counts > 0)
        parameter_count = self.n_params if options.hc_type == "HC1" else None
        return compute_sandwich(scores, weights, bread, options, parameter_count=parameter_count)

    @property
    def _rows(self) -> FittedRows:
        return FittedRows(self._dataset.class_indices, self._weights, self._dataset.offsets)

    @property
    def _structure(self) -> ModelStructure:
        return ModelStructure("fixed", [factor.codes for factor in self._groups.fixed])

    def _mark_input_rows(self, weights: Array | None) -> Array:
        """Mark the input rows of which a copy has a positive weight."""
        return (or_ones(weights, len(self._weights)) > 0).reshape(self._row_copies, -1).any(0)

    @cached_property
    def _rows_by_level(self) -> dict[str, Array]:
        is_fitted = self._mark_input_rows(self._weights)
        return {
            x.name: np.bincount(x.codes[: len(is_fitted)][is_fitted], minlength=len(x.levels))
            for x in self._groups.fixed
        }

    @property
    def level_counts(self) -> dict[str, int]:
        """The number of fitted levels of each factor."""
        return {name: int((rows > 0).sum()) for name, rows in self._rows_by_level.items()}

    @property
    def dropped_level_counts(self) -> dict[str, int]:
        """The number of levels of each factor that have no fitted row."""
        return {name: int((rows == 0).sum()) for name, rows in self._rows_by_level.items()}

    @property
    def constant_outcome_rows(self) -> int:
        """The number of rows that were dropped with a level whose outcome is constant."""
        is_weighted = self._mark_input_rows(self._dataset.weights)
        return int((is_weighted & ~self._mark_input_rows(self._weights)).sum())

    @cached_property
    def _level_effects(self) -> list[Array]:
        """Each factor's effects for the centered design, and two NaN for the negative codes."""
        fit, column_effects = self._estimate.fit, self._estimate.problem.column_effects
        matrix, _, factor_indices, level_masks = self._sorted_rows
        effects = fit.effects - (0 if column_effects is None else column_effects @ fit.coef)
        primary, *others = (part[:, 0] for part in matrix.split_by_factor(effects))
        for factor, values in zip(matrix.factors[1:], others, strict=True):
            # A constant can move between two factors within a component. Center the smaller one.
            primary_labels, labels = label_pair(matrix.factors[0], factor)
            means = np.bincount(labels, values) / np.bincount(labels)
            primary += means[primary_labels]
            values -= means[labels]
        tables = [np.full(len(limits) + 2, np.nan) for limits in self._limits]
        for index, mask, values in zip(
            factor_indices, level_masks, [primary, *others], strict=True
        ):
            tables[index][:-2][mask] = values
        return tables

    def fixed_effects(self, group: str) -> pd.Series:
        """Return the effect of each level of the factor `group`, in log odds.

        The factor with the most levels includes the intercept, and the others are centered. A
        level that was dropped has an infinite effect, or NaN if it lost its rows to other levels.
        """
        names = [factor.name for factor in self._groups.fixed]
        validate_group(group, names)
        index, reparameterization = names.index(group), self._reparameterization
        effects, limits = self._level_effects[index][:-2], self._limits[index]
        if index == self._sorted_rows.factor_indices[0]:
            coef = reparameterization.coefficient_map @ self._parameters
            effects = effects - reparameterization.center @ coef
        effects = np.where(limits != 0, np.copysign(np.inf, limits), effects)
        return pd.Series(effects, self._groups.fixed[index].levels.rename(group), name="effect")

    def _add_effects(self, logits: Array, codes: list[Array]) -> Array:
        """Return `logits` plus the effects of each factor's `codes`, or NaN where undetermined."""
        effects = sum(table[x] for table, x in zip(self._level_effects, codes, strict=True))
        effects = np.where(self._are_identified(codes), effects, np.nan)
        limits = np.array([np.r_[x, 0, 0][y] for x, y in zip(self._limits, codes, strict=True)])
        dominant = limits.max(0) + limits.min(0)
        is_infinite = (dominant != 0) & (np.min(codes, 0) >= 0)
        return logits + np.where(is_infinite, np.copysign(np.inf, dominant), effects)

    @cached_property
    def _null_effects(self) -> list[Array]:
        """A random null vector of the indicator matrix, split by factor."""
        solver = self._estimate.problem.solver
        matrix = solver.matrix
        effects = np.random.default_rng(0).standard_normal(matrix.column_count)
        logits = matrix.add_product(effects, np.zeros(matrix.row_count))
        effects -= solver.absorb(logits[None], np.ones(matrix.row_count))[1][:, 0]
        return [part[:, 0] for part in matrix.split_by_factor(effects)]

    def _are_identified(self, codes: list[Array]) -> Array:
        """Mark the rows for whose levels the fitted rows determine the sum of the effects."""
        matrix, _, indices, masks = self._sorted_rows
        # An index for each level among the fitted ones. It is arbitrary for any other code.
        fitted = [
            np.r_[x.cumsum() - 1, 0, 0][codes[y]] for x, y in zip(masks, indices, strict=True)
        ]
        is_identified = np.ones(len(codes[0]), bool)
        for first, second in combinations(range(len(indices)), 2):
            labels = label_pair(matrix.factors[first], matrix.factors[second])
            is_identified &= labels[0][fitted[first]] == labels[1][fitted[second]]
        if len(indices) > 2:  # Three factors can also be dependent, as age = period - cohort is.
            changes = sum(x[y] for x, y in zip(self._null_effects, fitted, strict=True))
            is_identified &= np.abs(changes) < _MAX_NULL_CHANGE
        return is_identified

    @cached_property
    @fit_context()
    def _fitted_probabilities(self) -> Array:
        codes = [factor.codes for factor in self._groups.fixed]
        logits = self._add_effects(self._compute_training_logits(), codes)
        logits = np.where(np.isnan(logits), 0, logits)  # Only in rows whose weight is 0.
        return expit(logits[:, None] * [-1, 1])

    @fit_context()
    def predict(self, data: Any, offset: Any = None) -> Array:
        """Return the probability of `classes[1]`, with the effects of each row's levels.

        A level that was dropped for its constant outcome predicts that outcome, 0 or 1. A new
        level or a missing value gives NaN.
        """
        logits = self._compute_column_logits(*self._design.encode_rows(data, offset))
        codes = self._groups.encode_levels(data)
        return expit(self._add_effects(logits, [codes[x.name] for x in self._groups.fixed]))

    def _describe_model(self, level: float) -> ModelDescription:
        rows = [counts[counts > 0] for counts in self._rows_by_level.values()]
        dropped, notes = self.dropped_level_counts, []
        columns = {
            "factor": list(dropped),
            "levels": list(self.level_counts.values()),
            "dropped_levels": list(dropped.values()),
            "min_rows": [int(counts.min()) for counts in rows],
            "mean_rows": [float(counts.mean()) for counts in rows],
            "max_rows": [int(counts.max()) for counts in rows],
        }
        details = [
            f"Fixed effects of {name}: {len(counts):,} levels, {counts.mean():,.1f} rows per level"
            for name, counts in zip(dropped, rows, strict=True)
        ]
        if row_count := self.constant_outcome_rows:
            levels = ", ".join(f"{count:,} of {name}" for name, count in dropped.items() if count)
            details.append(f"Dropped for a constant outcome: {row_count:,} rows (levels: {levels})")
        if self.bias_corrected:
            details.append("Coefficients: corrected analytically for the incidental-parameter bias")
        elif self.nobs < _MIN_ROWS_WITHOUT_NOTE * max(map(len, rows)):
            notes.append(
                "With few rows per level, the coefficients are biased away from 0. Use the bias "
                "correction, or for one factor, the conditional model: strata(g)."
            )
        return ModelDescription(
            "Fixed-effects logistic regression",
            details=details,
            sections=[TableSection("fixed_effects", "Fixed effects, and rows per level", columns)],
            notes=notes,
            json_fields={"bias_corrected": self.bias_corrected, "constant_outcome_rows": row_count},
            separation_remedy=SEPARATION_REMEDY,
        )
