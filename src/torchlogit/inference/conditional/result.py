"""`ConditionalInference`, the result of a conditional fit."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy import sparse

from torchlogit.backends import fit_context
from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.fitting import issue_warnings
from torchlogit.inference.conditional.problem import ConditionalProblem
from torchlogit.inference.conditional.strata import StrataLayout, arrange_strata
from torchlogit.inference.convex_model import (
    SEPARATION_REMEDY,
    ConvexInference,
    maximize_likelihood,
    tabulate_intervals,
)
from torchlogit.inference.covariance import (
    CovarianceOptions,
    compute_delta_errors,
    compute_sandwich,
)
from torchlogit.inference.design_matrices import to_dense
from torchlogit.inference.distributions import compute_critical_value
from torchlogit.inference.formula.groups import GroupDesign, GroupingFactor
from torchlogit.inference.formula.model_data import ModelData
from torchlogit.inference.predictions import INTERVAL_COLUMNS
from torchlogit.inference.protocols import FittedRows, ModelDescription, ModelStructure
from torchlogit.inference.result import round_count


def fit_conditional(data: ModelData) -> ConditionalInference:
    """Maximize the exact likelihood of `data`, given the number of events in each stratum."""
    if not data.design.term_columns:
        raise InputError("A conditional model has no intercept, so it needs a predictor.")
    layout = arrange_strata(data)
    # The independent units are the strata, and not the rows.
    stratum_count = int(np.count_nonzero(layout.all_weights))
    options = replace(data.covariance_options, row_count=stratum_count, row_frequencies=None)
    if options.has_sampling_weights and not options.is_clustered:
        options = replace(options, design_df=stratum_count - 1)
    stratum_options = _assign_strata_to_clusters(data, options, layout)
    problem = ConditionalProblem(data.dataset, layout)
    issue_warnings(problem.diagnose_rank())
    start = np.zeros(problem.reparameterization.transform.shape[1])
    estimate, diagnostics = maximize_likelihood(problem, start, data.report_progress)
    issue_warnings(diagnostics)
    return ConditionalInference(
        **replace(data, covariance_options=options).get_result_fields(),
        _estimate=estimate,
        _groups=data.groups,
        _stratum_options=stratum_options,
    )


def _assign_strata_to_clusters(
    data: ModelData, options: CovarianceOptions, layout: StrataLayout
) -> CovarianceOptions:
    """Return `options` with a cluster index for each stratum, instead of each row."""
    strata, clusterings = data.groups.strata, []
    assert strata is not None
    for clustering in options.clusterings:
        rows = data.dataset.positive_weight_rows
        codes, indices = strata.codes[rows], np.zeros(len(layout.all_weights), int)
        indices[codes] = clustering.indices[rows]
        for code in codes[indices[codes] != clustering.indices[rows]][:1]:
            raise InputError(
                f"The stratum {strata.name} = {strata.levels[code]} has rows in several clusters. "
                "cluster and survey_strata must be constant within each stratum."
            )
        clusterings.append(clustering._replace(indices=indices))
    return replace(options, clusterings=tuple(clusterings))


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ConditionalInference(ConvexInference):
    """A fit in which each stratum's intercept is eliminated by conditioning on its event count."""

    _groups: GroupDesign
    _stratum_options: CovarianceOptions

    @property
    def _problem(self) -> ConditionalProblem:
        return cast(ConditionalProblem, self._estimate.problem)

    @property
    def _strata(self) -> GroupingFactor:
        return cast(GroupingFactor, self._groups.strata)

    @property
    def n_strata(self) -> float:
        """The number of strata, including those whose outcome is constant."""
        return round_count(float(self._stratum_counts.sum()))

    @property
    def _stratum_counts(self) -> Array:
        """The number of strata that each level stands for."""
        weights = self._problem.layout.all_weights
        return np.sign(weights) if self._covariance_options.has_sampling_weights else weights

    @property
    def _rows(self) -> FittedRows:
        problem = self._problem
        return FittedRows(problem.dataset.class_indices, problem.weights, problem.offsets)

    @property
    def _structure(self) -> ModelStructure:
        return ModelStructure("conditional", [self._strata.codes])

    @property
    @fit_context()
    def _fitted_probabilities(self) -> Array:
        probabilities = self._problem.compute_event_probabilities(self._estimate.parameters)
        return np.column_stack([1 - probabilities, probabilities])

    def _compute_sandwich(self) -> Array:
        problem, estimate = self._problem, self._estimate
        scores, weights = problem.compute_scores(estimate.parameters), problem.layout.all_weights
        return compute_sandwich(
            scores, weights, estimate.inverse_information, self._stratum_options
        )

    def _predict_choices(self, data: Any, offset: Any) -> tuple[Array, Array, Array, Array]:
        """Return a mask of the complete rows, and their strata, X and log probabilities.

        X holds each row's difference from the first row of its stratum.
        """
        X, offsets = self._encode_rows(data, offset)
        X, codes = to_dense(X), self._groups.partition_rows(data)
        is_complete = (codes >= 0) & ~np.isnan(X).any(1)
        _, first_rows, codes = np.unique(codes[is_complete], return_index=True, return_inverse=True)
        X = X[is_complete]
        X -= X[first_rows[codes]]
        coef = self._coefficient_map @ self._estimate.parameters
        logits, maxima = X @ coef + offsets[is_complete], np.full(len(first_rows), -np.inf)
        np.maximum.at(maxima, codes, logits)
        logits -= maxima[codes]
        # Omitting one largest term from each sum keeps a probability near 1 distinct from 1.
        ties = np.bincount(codes, logits == 0) - 1
        others = np.bincount(codes, np.where(logits < 0, np.exp(logits), 0)) + ties
        return is_complete, codes, X, logits - np.log1p(others)[codes]

    @fit_context()
    def predict(self, data: Any, offset: Any = None) -> Array:
        """Return each row's probability of being the event, if its stratum in `data` has one event.

        The strata need not be those of the fit. A row with a missing value gives NaN, and is not
        among the alternatives of its stratum.
        """
        is_complete, *_, log_probabilities = self._predict_choices(data, offset)
        probabilities = np.full(len(is_complete), np.nan)
        probabilities[is_complete] = np.exp(log_probabilities)
        return probabilities

    @fit_context()
    def predict_interval(self, data: Any, level: float = 0.95, offset: Any = None) -> pd.DataFrame:
        is_complete, codes, X, log_probabilities = self._predict_choices(data, offset)
        estimate, critical_value = self._estimate, compute_critical_value(level, self.residual_df)
        entries = np.exp(log_probabilities), codes, np.arange(len(codes) + 1)
        X -= (sparse.csc_array(entries, (len(is_complete), len(codes))) @ X)[codes]
        gradients = X @ self._coefficient_map
        is_known = estimate.reparameterization.is_estimable(X) & estimate.is_determined(gradients)
        errors = np.where(is_known, compute_delta_errors(gradients, self._covariance), np.nan)
        table = np.full((len(is_complete), len(INTERVAL_COLUMNS)), np.nan)
        table[is_complete] = tabulate_intervals(log_probabilities, errors, critical_value)
        index = data.index if isinstance(data, pd.DataFrame) else None
        return pd.DataFrame(table, index, INTERVAL_COLUMNS)

    def _describe_model(self, level: float) -> ModelDescription:
        layout, counts = self._problem.layout, self._stratum_counts.copy()
        counts[layout.codes] = 0
        stratum_count = round_count(float(counts.sum()))
        row_count = round_count(float(counts @ layout.all_sizes))
        details = f"Strata of {self._strata.name}: {self.n_strata:,}"
        if stratum_count:
            details += (
                f" (with a constant outcome, and so no information: {stratum_count:,}, which have "
                f"{row_count:,} rows)"
            )
        return ModelDescription(
            "Conditional logistic regression",
            odds=f"of {self.classes[1]} against {self.classes[0]}, within a stratum",
            details=[details],
            json_fields={
                "strata": self.n_strata,
                "strata_uninformative": stratum_count,
                "rows_uninformative": row_count,
            },
            separation_remedy=SEPARATION_REMEDY,
        )
