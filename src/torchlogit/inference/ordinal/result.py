"""`OrdinalInference`, the result of a proportional odds fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy.special import expit

from torchlogit.backends import fit_context
from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.fitting import issue_warnings
from torchlogit.fitting.unpenalized import minimize_objective
from torchlogit.inference.convex_model import (
    SEPARATION_REMEDY,
    ConvexInference,
    maximize_likelihood,
    tabulate_intervals,
)
from torchlogit.inference.covariance import compute_delta_errors
from torchlogit.inference.design_matrices import to_dense
from torchlogit.inference.distributions import compute_critical_value
from torchlogit.inference.formula.model_data import ModelData
from torchlogit.inference.ordinal.problem import OrdinalProblem
from torchlogit.inference.ordinal.score_test import (
    MAX_EXTENDED_PARAMETERS,
    ScoreTest,
    run_score_tests,
)
from torchlogit.inference.predictions import INTERVAL_COLUMNS
from torchlogit.inference.protocols import (
    EventRows,
    FittedRows,
    ModelDescription,
    ModelStructure,
    TableSection,
)
lazy from torchlogit.inference.resampling import ClassFit, Refit, build_sequential_refit


def fit_ordinal(data: ModelData) -> OrdinalInference:
    """Fit proportional odds to `data`, whose classes are in order from the lowest."""
    for index in np.flatnonzero(data.dataset.class_totals == 0):
        raise InputError(
            f"The level {data.classes[index]!r} has no weight, so it has no threshold. Remove its "
            "rows."
        )
    problem = OrdinalProblem(data.dataset)
    if data.design.term_columns:  # Otherwise X is only a placeholder for the intercept.
        issue_warnings(problem.diagnose_estimability(None))
    start = problem.solve_approximately(data.report_progress)
    estimate, diagnostics = maximize_likelihood(problem, start, data.report_progress)
    issue_warnings(diagnostics)
    return OrdinalInference(**data.get_result_fields(), _estimate=estimate)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class OrdinalInference(ConvexInference):
    """A fit of logit P(y <= classes[j]) = thresholds[j] - x'coef, which has no intercept."""

    @property
    def _problem(self) -> OrdinalProblem:
        return cast(OrdinalProblem, self._estimate.problem)

    @property
    def terms(self) -> list[str]:
        return list(self._design.column_names) if self._design.term_columns else []

    @property
    def thresholds(self) -> Array:
        """The threshold between each of `classes` and the next. Separation can make one NaN."""
        return self._estimate.coef[: len(self.classes) - 1]

    @property
    def thresholds_se(self) -> Array:
        """The standard errors of the `thresholds`."""
        gradients = self._estimate.reparameterization.coefficient_map[: len(self.classes) - 1]
        errors = compute_delta_errors(gradients, self._covariance)
        return np.where(np.isfinite(self.thresholds), errors, np.nan)

    @property
    def _rows(self) -> FittedRows:
        problem = self._problem
        return FittedRows(problem.ordinal_dataset.class_indices, problem.weights, problem.offsets)

    @property
    def _structure(self) -> ModelStructure:
        return ModelStructure("ordinal")

    @property
    @fit_context()
    def _fitted_probabilities(self) -> Array:
        problem = self._problem
        logits = problem.compute_logits(
            self._estimate.parameters, problem.design, problem.offsets[0]
        )
        return self._compute_probabilities(logits)

    def _compute_probabilities(self, logits: Array) -> Array:
        return np.exp(self._problem.compute_log_probabilities(self._estimate.parameters, logits))

    def _compute_sandwich(self) -> Array:
        return self._problem.compute_sandwich(self._estimate, self._covariance_options)

    def _iter_blocks(self, X: Any, offsets: Array) -> Iterator[tuple[slice, Array, Array, Array]]:
        """Yield each slice of rows with its dense X, design and logits."""
        estimate = self._estimate
        for rows in estimate.iter_row_blocks(X.shape[0]):
            design = estimate.reparameterization.build_design(block := to_dense(X[rows]))
            logits = self._problem.compute_logits(estimate.parameters, design, offsets[rows])
            yield rows, block, design, logits

    def _compute_mean_probabilities(self, X: Array) -> tuple[Array, Array]:
        problem, parameters = self._problem, self._estimate.parameters
        by_gap, weights = problem.threshold_gradients, problem.weights / problem.weights.sum()
        thresholds = by_gap @ parameters[problem.linear_count :]
        means, cumulative = np.zeros(len(self.classes)), np.zeros((len(by_gap), len(parameters)))
        for rows, _, design, logits in self._iter_blocks(X, problem.offsets[0]):
            means += weights[rows] @ self._compute_probabilities(logits)
            margins = thresholds[:, None] - logits
            densities = expit(margins) * expit(-margins) * weights[rows]
            cumulative += np.hstack([-densities @ design, by_gap * densities.sum(1)[:, None]])
        return means, np.diff(cumulative, axis=0, prepend=0, append=0)

    def _build_refit(self, rows: EventRows) -> Refit:
        dataset = self._problem.ordinal_dataset

        def fit_resample(resample_weights: Array) -> ClassFit:
            weights = np.bincount(rows.indices, resample_weights, len(dataset.labels))
            if not (totals := np.bincount(dataset.class_indices, weights)).all():
                return None
            problem = OrdinalProblem(replace(dataset, weights=weights, class_totals=totals))
            if problem.linear_count < self._problem.linear_count:
                return None
            fit = minimize_objective(problem.objective, problem.solve_approximately(lambda _: None))
            logits = problem.compute_logits(fit.parameters, problem.design, problem.offsets[0])
            log_probabilities = problem.compute_log_probabilities(
                fit.parameters, logits[rows.indices]
            )
            return np.exp(log_probabilities), problem.has_flat_direction(fit.hessian)

        return build_sequential_refit(fit_resample, rows)

    @fit_context()
    def predict(self, data: Any, offset: Any = None) -> Array:
        blocks = self._iter_blocks(*self._encode_rows(data, offset))
        probabilities = np.concatenate([self._compute_probabilities(x) for *_, x in blocks])
        return probabilities[:, 1] if len(self.classes) == 2 else probabilities

    @fit_context()
    def predict_interval(self, data: Any, level: float = 0.95, offset: Any = None) -> pd.DataFrame:
        problem, estimate = self._problem, self._estimate
        X, offsets = self._encode_rows(data, offset)
        critical_value = compute_critical_value(level, self.residual_df)
        arrays = np.empty((len(self.classes), len(offsets), len(INTERVAL_COLUMNS)))
        for rows, block, design, logits in self._iter_blocks(X, offsets):
            log_probabilities = problem.compute_log_probabilities(estimate.parameters, logits)
            is_estimable = estimate.reparameterization.is_estimable(
                np.c_[np.ones(len(block)), block]
            )
            for index, array in enumerate(arrays):
                levels = np.full(len(logits), index)
                scores = problem.compute_scores(estimate.parameters, design, logits, levels)
                is_known = is_estimable & estimate.is_determined(scores)
                errors = np.where(is_known, compute_delta_errors(scores, self._covariance), np.nan)
                array[rows] = tabulate_intervals(
                    log_probabilities[:, index], errors, critical_value
                )
        labels = data.index if isinstance(data, pd.DataFrame) else None
        tables = [pd.DataFrame(array, labels, INTERVAL_COLUMNS) for array in arrays]
        return tables[1] if len(tables) == 2 else pd.concat(tables, axis=1, keys=self.classes)

    def _find_untestable_reason(self) -> str | None:
        """Return why proportional odds cannot be tested, or None if it can."""
        if len(self.classes) == 2 or len(self.aliased) == len(self.terms):
            return "it needs a predictor and at least three levels"
        if self._estimate.separation:
            return "the levels are separated"
        if (len(self.classes) - 1) * self._problem.linear_count > MAX_EXTENDED_PARAMETERS:
            return f"the alternative has more than {MAX_EXTENDED_PARAMETERS:,} parameters"
        return None

    @cached_property
    @fit_context()
    def _score_tests(self) -> dict[str, ScoreTest]:
        options, columns = self._covariance_options, self._design.term_columns
        return run_score_tests(self._problem, self._estimate, options, columns)

    def proportional_odds_test(self) -> pd.DataFrame:
        """Return score tests of the hypothesis that the slopes are equal at all thresholds.

        The first row tests all terms together, and each other row one term. The columns are `df`,
        `statistic` and `p`. The tests use the fit's robust, clustered or survey covariance.
        """
        if reason := self._find_untestable_reason():
            raise InputError(f"Proportional odds cannot be tested, since {reason}.")
        return pd.DataFrame.from_dict(self._score_tests, "index", columns=list(ScoreTest._fields))

    def _describe_model(self, level: float) -> ModelDescription:
        margins = compute_critical_value(level, self.residual_df) * self.thresholds_se
        thresholds = {
            "threshold": [f"{lower}|{upper}" for lower, upper in pairwise(self.classes)],
            "estimate": self.thresholds,
            "se": self.thresholds_se,
            "low": self.thresholds - margins,
            "high": self.thresholds + margins,
        }
        sections, notes = [TableSection("thresholds", "Thresholds", thresholds)], []
        if not (reason := self._find_untestable_reason()):
            values = map(list, zip(*self._score_tests.values(), strict=True))
            tests = {"term": list(self._score_tests)} | dict(
                zip(ScoreTest._fields, values, strict=True)
            )
            title = "Score test of proportional odds (a small p is evidence against them)"
            sections.append(TableSection("proportional_odds_test", title, tests))
        elif self.terms and len(self.classes) > 2:
            notes.append(f"Proportional odds are not tested, since {reason}.")
        return ModelDescription(
            "Ordinal logistic regression",
            odds=f"of a higher level, where {' < '.join(map(str, self.classes))}",
            sections=sections,
            notes=notes,
            separation_remedy=SEPARATION_REMEDY,
        )
