"""`GlmInference`, the result of a binary or multinomial fit whose only terms are columns of X."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
lazy import pandas as pd

from torchlogit.backends import fit_context
from torchlogit.common.arrays import Array
from torchlogit.common.communicator import Communicator
from torchlogit.inference.covariance import compute_covariance
from torchlogit.inference.diagnostics import (
    compute_row_influence,
)
from torchlogit.inference.distributions import compute_critical_value
from torchlogit.inference.estimate_result import EstimateInference
from torchlogit.inference.predictions import INTERVAL_COLUMNS, MarginalEffects, RowPredictor
from torchlogit.inference.profile_likelihood import (
    compute_drop_statistic,
    compute_lr_statistic,
    compute_profile_limits,
)
from torchlogit.inference.protocols import EventRows, FittedRows, ModelDescription
from torchlogit.inference.result import round_count
lazy from torchlogit.inference.resampling import Refit, build_refit


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class GlmInference(EstimateInference):
    """The `Inference` of an `Estimate`. Its parameters are those of the `Reparameterization`."""

    @property
    def terms(self) -> list[str]:
        intercept = ["Intercept"] if self._estimate.problem.has_intercept else []
        return [*intercept, *self._design.column_names]

    @property
    def firth(self) -> bool:
        return self._estimate.problem.firth

    @property
    def aliased(self) -> list[str]:
        return [self.terms[index] for index in self._estimate.reparameterization.aliased]

    @property
    def separated(self) -> list[str]:
        return self._select_terms(self._split_by_class(self._estimate.is_separated))

    @property
    def _is_intercept_only(self) -> bool:
        return self.terms == ["Intercept"]

    def _split_by_class(self, values: Array) -> Array:
        if len(self.classes) == 2:
            return values
        return values.reshape(len(self.classes) - 1, -1, *values.shape[1:])

    @property
    def coef(self) -> Array:
        return self._split_by_class(self._estimate.coef)

    @cached_property
    @fit_context()
    def _covariance(self) -> Array:
        return compute_covariance(self._estimate, self._covariance_options)

    @property
    def _coefficient_map(self) -> Array:
        return self._estimate.reparameterization.coefficient_map

    @property
    def _rows(self) -> FittedRows:
        problem = self._estimate.problem
        return FittedRows(problem.dataset.class_indices, problem.weights, problem.offsets)

    @property
    def _fitted_probabilities(self) -> Array:
        return self._estimate.probabilities

    def _describe_model(self, level: float) -> ModelDescription:
        return ModelDescription(
            "Firth logistic regression" if self.firth else "Logistic regression"
        )

    @property
    def nobs(self) -> float:
        return round_count(float(self._estimate.problem.dataset.class_totals.sum()))

    @cached_property
    @fit_context()
    def loglik(self) -> float:
        return self._estimate.log_likelihood

    @property
    def loglik_penalized(self) -> float:
        return -self._estimate.value - self._estimate.problem.objective_shift

    @cached_property
    @fit_context()
    def loglik_null(self) -> float:
        if self._is_intercept_only:
            return self.loglik
        return self._estimate.problem.compute_null_log_likelihood()

    def _compute_profile_limits(self, deviance: float) -> Array:
        estimate = self._estimate
        limits = np.full((len(estimate.is_estimated), 2), np.nan)
        if estimate.is_estimated.any():
            contrasts = estimate.reparameterization.coefficient_map[estimate.is_estimated]
            limits[estimate.is_estimated] = compute_profile_limits(estimate, contrasts, deviance)
        return limits

    @cached_property
    @fit_context()
    def lr_statistics(self) -> Array:
        self._validate_likelihood("Likelihood-ratio tests")
        estimate = self._estimate
        statistics = np.full(len(estimate.is_estimated), np.nan)
        for index in np.flatnonzero(estimate.is_estimated):
            contrasts = estimate.reparameterization.coefficient_map[[index]]
            statistics[index] = compute_lr_statistic(estimate, contrasts)
        return self._split_by_class(statistics)

    def _compute_lr_statistic(self, columns: list[int]) -> tuple[int, float]:
        return compute_drop_statistic(self._estimate, columns)

    @property
    def _predictor_columns(self) -> list[int]:
        constant = None if self._is_intercept_only else self._estimate.problem.constant_column
        return [index for index in range(len(self._design.column_names)) if index != constant]

    def _iter_marginal_effects(self) -> Iterator[tuple[str, Array]]:
        effects = MarginalEffects(self._estimate, self._covariance, self._reported_classes)
        for variable in self._design.iter_variable_changes():
            yield from effects.compute_effects(variable)

    def _compute_mean_probabilities(self, X: Array) -> tuple[Array, Array]:
        problem = self._estimate.problem
        predictor = RowPredictor(self._estimate, X, problem.offsets)
        return predictor.compute_mean_probabilities(problem.weights)

    def _build_refit(self, rows: EventRows) -> Refit:
        return build_refit(self._estimate, rows)

    @property
    def _is_calibrated(self) -> bool:
        problem = self._estimate.problem
        is_plain = problem.class_count == 2 and not self.firth and problem.dataset.offsets is None
        return is_plain and problem.has_intercept

    @property
    def _communicator(self) -> Communicator:
        return self._estimate.problem.communicator

    @property
    def _ranking_scores(self) -> Array:
        estimate = self._estimate
        return estimate.logits[:, 1:] if len(self.classes) == 2 else estimate.probabilities

    @fit_context()
    def predict(self, data: Any, offset: Any = None) -> Array:
        predictor = RowPredictor.from_new_rows(
            self._estimate, *self._design.encode_rows(data, offset)
        )
        probabilities = predictor.predict_probabilities()
        return probabilities[:, 1] if len(self.classes) == 2 else probabilities

    @fit_context()
    def predict_interval(self, data: Any, level: float = 0.95, offset: Any = None) -> pd.DataFrame:
        predictor = RowPredictor.from_new_rows(
            self._estimate, *self._design.encode_rows(data, offset)
        )
        index = data.index if isinstance(data, pd.DataFrame) else None
        critical_value = compute_critical_value(level, self.residual_df)
        arrays = predictor.predict_intervals(
            self._covariance, self._reported_classes, critical_value
        )
        tables = [pd.DataFrame(values.T, index, INTERVAL_COLUMNS, copy=False) for values in arrays]
        return tables[0] if len(tables) == 1 else pd.concat(tables, axis=1, keys=self.classes)

    @cached_property
    @fit_context()
    def _influence(self) -> tuple[Array, Array]:
        return compute_row_influence(self._estimate, self._row_copies)

    @property
    def leverage(self) -> Array:
        return self._influence[0]

    @property
    def cooks_distance(self) -> Array:
        return self._influence[1]
