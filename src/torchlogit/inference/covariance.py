"""The covariance of the parameters: model-based, or a sandwich estimator.

A sandwich is inv(I) @ M @ inv(I), where I is the information and M sums the outer products of the
scores of independent units. The variants follow R's sandwich package (Zeileis, 2006).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd
lazy from scipy import sparse

from torchlogit.common.arrays import Array, or_ones
from torchlogit.common.communicator import LOCAL_COMMUNICATOR, Communicator
from torchlogit.common.errors import InputError, warn
from torchlogit.data import Dataset, to_host
from torchlogit.inference.estimate import Estimate, compute_deletion_residuals

MIN_RELIABLE_CLUSTERS = 10  # With fewer clusters, a sandwich is clearly biased downward.
MAX_CLUSTER_VARIABLES = 5  # The covariance has a summand for each subset of the variables.
NEGATIVE_VARIANCE_TOLERANCE = 1e-9  # Relative to the other variances, less is rounding error.


class Clustering(NamedTuple):
    """A partition of the rows into clusters."""

    indices: Array
    """The cluster of each local row, numbered from 0 over all ranks."""
    size: int
    """The number of clusters. Without survey strata, it omits those that have no weight."""


@dataclass(frozen=True)
class CovarianceOptions:
    """The validated `cov`, `cluster`, `survey_strata` and `weight_kind` arguments."""

    hc_type: str | None = None
    """One of "HC0", "HC1" and "HC3", or None."""
    has_sampling_weights: bool = False
    clusterings: tuple[Clustering, ...] = ()
    """One for each cluster variable. With `cluster_strata`, the primary sampling units."""
    cluster_strata: Array | None = None
    """The survey stratum of each cluster, numbered from 0."""
    row_count: int = 0
    """The number of rows of all ranks that have a positive weight."""
    design_df: int | None = None
    """The sampling units minus the strata that have any weight. None without sampling weights."""
    row_frequencies: Array | None = None
    """The frequency weight of each (successes, failures) row of grouped binomial data, or None."""

    @property
    def is_clustered(self) -> bool:
        return bool(self.clusterings)

    @property
    def is_design_based(self) -> bool:
        """Whether clusters or sampling weights define the independent units."""
        return self.has_sampling_weights or self.is_clustered

    @property
    def is_sandwich(self) -> bool:
        """Whether the covariance needs the scores."""
        return self.is_design_based or self.hc_type is not None

    @property
    def stratum_count(self) -> int:
        return 1 if self.cluster_strata is None else int(self.cluster_strata.max()) + 1

    def describe(self) -> str:
        """Return the name of the covariance estimator, for a table's header."""
        sizes = " and ".join(f"{clustering.size:,}" for clustering in self.clusterings)
        if self.cluster_strata is not None:
            return f"survey design ({sizes} sampling units in {self.stratum_count:,} strata)"
        if len(self.clusterings) > 1:
            return f"{len(self.clusterings)}-way clustered ({sizes} clusters)"
        if self.is_clustered:
            return f"clustered ({sizes} clusters)"
        if self.hc_type and self.row_frequencies is not None:
            return f"{self.hc_type}, with each row of counts as one unit"
        return "survey sandwich" if self.has_sampling_weights else self.hc_type or "model-based"


def read_covariance_options(
    dataset: Dataset,
    cov: Any,
    cluster: Any,
    weight_kind: Any,
    firth: bool,
    survey_strata: Any = None,
) -> CovarianceOptions:
    """Return `build_covariance_options` for the rows of `dataset`. All ranks must call this."""
    weights = or_ones(dataset.weights, len(dataset.labels))
    options = build_covariance_options(
        weights, cov, cluster, weight_kind, survey_strata, dataset.communicator
    )
    if firth and options.is_sandwich:
        raise InputError(
            "Firth's estimate has no sandwich: omit cov, cluster and sampling weights."
        )
    return options


def build_covariance_options(
    weights: Array,
    cov: Any,
    cluster: Any,
    weight_kind: Any,
    survey_strata: Any = None,
    communicator: Communicator = LOCAL_COMMUNICATOR,
) -> CovarianceOptions:
    """Validate the arguments, and number the clusters of the rows whose `weights` are positive.

    `cluster` has a label for each row, or is a list, dict, frame or matrix of such columns.
    """
    hc_type = None if cov is None else str(cov).upper()
    if hc_type not in (None, "HC0", "HC1", "HC3"):
        raise InputError(f"cov must be None, 'HC0', 'HC1' or 'HC3', not {cov!r}.")
    if weight_kind not in (None, "frequency", "sampling"):
        raise InputError(f"weight_kind must be 'frequency' or 'sampling', not {weight_kind!r}.")
    columns, has_weight = _split_cluster_columns(cluster), weights > 0
    by_rank = communicator.all_gather((list(columns), int(has_weight.sum())))
    names = max((names for names, _ in by_rank), key=len)
    row_count = sum(count for _, count in by_rank)
    is_sampling = weight_kind == "sampling" or survey_strata is not None
    if (names or is_sampling) and hc_type not in (None, "HC0"):
        raise InputError("Clusters and sampling weights have their own sandwich: omit cov.")
    if len(names) > MAX_CLUSTER_VARIABLES:
        raise InputError(
            f"cluster has {len(names):,} variables, and the limit is {MAX_CLUSTER_VARIABLES}."
        )
    # A stratified survey keeps its units without weight, as the analysis of a subpopulation needs.
    is_counted = has_weight | (survey_strata is not None)
    encoded = [_encode_labels(x, columns.get(x), is_counted, communicator) for x in names]
    clusterings = tuple(Clustering(indices, len(labels)) for indices, labels in encoded)
    unit_count = min((clustering.size for clustering in clusterings), default=row_count)
    cluster_strata, stratum_count = None, 1
    if survey_strata is not None:
        if weight_kind == "frequency":
            raise InputError("survey_strata needs weight_kind='sampling', not 'frequency'.")
        units, cluster_strata = _nest_in_strata(clusterings, survey_strata, is_counted)
        clusterings, weighted_units = (units,), np.unique(units.indices[has_weight])
        unit_count, stratum_count = (
            len(weighted_units),
            len(np.unique(cluster_strata[weighted_units])),
        )
    if names:
        _validate_cluster_count(unit_count)
    design_df = unit_count - stratum_count if is_sampling else None
    return CovarianceOptions(
        hc_type, is_sampling, clusterings, cluster_strata, row_count, design_df
    )


def _split_cluster_columns(cluster: Any) -> dict[str, Any]:
    """Return the labels of each cluster variable, by its name in error messages."""
    if cluster is None:
        return {}
    if hasattr(cluster, "columns"):
        cluster = {name: cluster[name] for name in cluster.columns}
    if isinstance(cluster, Mapping):
        return {f"cluster {name!r}": labels for name, labels in cluster.items()}
    if getattr(cluster, "ndim", 1) == 2:
        cluster = list(to_host(cluster).T)
    if isinstance(cluster, list | tuple) and cluster and np.ndim(cluster[0]) == 1:
        return {f"cluster variable {index}": labels for index, labels in enumerate(cluster)}
    return {"cluster": cluster}


def _encode_labels(
    name: str, labels: Any, has_weight: Array, communicator: Communicator
) -> tuple[Array, pd.Index]:
    """Return each row's index among the distinct `labels` that have weight, and those labels."""
    row_count = len(has_weight)
    rows = slice(None) if has_weight.all() else has_weight
    indices = np.zeros(row_count, int)

    def encode_local_rows() -> pd.Index:
        if (values := np.asarray(to_host(labels) if row_count else [])).shape != (row_count,):
            raise InputError(
                f"{name} needs one label for each of {row_count} rows, not {values.shape}."
            )
        indices[rows], distinct = pd.factorize(values[rows])
        if (indices < 0).any():
            raise InputError(f"{name} has a missing value in row {indices.argmin()}.")
        return pd.Index(distinct)

    labels_by_rank = communicator.run_and_gather(encode_local_rows)
    if communicator.size == 1:
        return indices, labels_by_rank[0]
    distinct = labels_by_rank[0].append(labels_by_rank[1:]).unique()
    indices[rows] = distinct.get_indexer(labels_by_rank[communicator.rank])[indices[rows]]
    return indices, distinct


def _validate_cluster_count(cluster_count: int) -> None:
    if cluster_count < 2:
        raise InputError("Clustered standard errors need at least two clusters.")
    if cluster_count < MIN_RELIABLE_CLUSTERS:
        warn(f"With only {cluster_count} clusters, the standard errors are probably too small.")


def _intersect_clusterings(
    clusterings: Sequence[Clustering], has_weight: Array, communicator: Communicator
) -> Clustering:
    """Return the partition in which two rows share a cluster if they do in all `clusterings`."""
    result, *others = clusterings
    for other in others:
        pairs = result.indices * other.size + other.indices
        indices, distinct = _encode_labels("cluster", pairs, has_weight, communicator)
        result = Clustering(indices, len(distinct))
    return result


def _nest_in_strata(
    clusterings: Sequence[Clustering], survey_strata: Any, is_counted: Array
) -> tuple[Clustering, Array]:
    """Return the primary sampling units, by default the rows, and the stratum of each unit."""
    if len(clusterings) > 1:
        raise InputError(
            "With survey_strata, cluster is the primary sampling unit, so it must be one variable."
        )
    strata, labels = _encode_labels("survey_strata", survey_strata, is_counted, LOCAL_COMMUNICATOR)
    units = clusterings[0] if clusterings else Clustering(np.arange(len(strata)), len(strata))
    units = _intersect_clusterings(
        [Clustering(strata, len(labels)), units], is_counted, LOCAL_COMMUNICATOR
    )
    unit_strata = np.empty(units.size, int)
    unit_strata[units.indices] = strata
    if (unit_counts := np.bincount(unit_strata)).min() < 2:
        raise InputError(
            f"The survey stratum {labels.tolist()[unit_counts.argmin()]!r} has one primary "
            "sampling unit, so its variance cannot be estimated. Merge it with a similar stratum. "
            "If its other units were dropped for missing values, fill those and give their rows "
            "the weight 0."
        )
    return units, unit_strata


def normalize_weights(dataset: Dataset) -> Dataset:
    """Rescale sampling weights, whose scale is arbitrary, so that the nonzero ones average 1."""
    row_count = sum(dataset.communicator.all_gather(len(dataset.positive_weight_rows)))
    return scale_weights(dataset, row_count / dataset.class_totals.sum())


def scale_weights(dataset: Dataset, factor: float) -> Dataset:
    """Return `dataset` with its weights multiplied by `factor`."""
    weights = or_ones(dataset.weights, len(dataset.labels)) * factor
    return replace(dataset, weights=weights, class_totals=dataset.class_totals * factor)


def compute_covariance(estimate: Estimate, options: CovarianceOptions) -> Array:
    """Return the covariance of `estimate.parameters`. All ranks must call this."""
    bread = estimate.inverse_information
    if not options.is_sandwich:
        return bread
    design, weights, residuals = (
        estimate.problem.design,
        estimate.problem.weights,
        estimate.residuals,
    )
    parameter_count = len(estimate.parameters)
    trial_counts = np.ones(len(design))
    if (frequencies := options.row_frequencies) is not None and not options.is_design_based:
        residuals, trial_counts = sum_over_trials(residuals, weights, frequencies)
        design = design[: len(frequencies)]
        weights, unit_count = frequencies, frequencies[trial_counts > 0].sum()
        if unit_count <= parameter_count:  # A saturated model has no residuals to estimate from.
            return np.full_like(bread, np.nan)
    if options.hc_type == "HC3":
        residuals = _compute_hc3_residuals(estimate, residuals, trial_counts)
    scores = (residuals[:, :, None] * design[:, None, :]).reshape(len(design), parameter_count)
    return compute_sandwich(scores, weights, bread, options, estimate.problem.communicator)


def sum_over_trials(values: Array, weights: Array, frequencies: Array) -> tuple[Array, Array]:
    """Return each grouped binomial row's sum of `values` over its trials, and its trial count.

    `values` has a row for each input row's successes, and then one for its failures.
    """
    counts = weights.reshape(2, -1) / np.where(frequencies > 0, frequencies, 1)
    return np.einsum("cn,cnp->np", counts, values.reshape(*counts.shape, -1)), counts.sum(0)


def compute_sandwich(
    scores: Array,
    weights: Array,
    inverse_information: Array,
    options: CovarianceOptions,
    communicator: Communicator = LOCAL_COMMUNICATOR,
    parameter_count: int | None = None,
) -> Array:
    """Return the robust, clustered, multi-way or survey covariance that `options` selects.

    `scores` has the gradient of each row's unweighted log likelihood, with shape (rows,
    parameters). For HC3, the caller corrects them for leverage. `inverse_information` is that of
    the weighted likelihood. HC1 uses `parameter_count`, by default the columns of `scores`.
    """
    if options.is_clustered:
        meat = _compute_cluster_meat(scores, weights, options, communicator)
        covariance = inverse_information @ meat @ inverse_information
        if len(options.clusterings) > 1:
            _warn_if_indefinite(meat, inverse_information)
        return covariance
    # A sampling weight multiplies a score, whereas a frequency repeats its outer product.
    is_sampling = options.has_sampling_weights
    scores = scores * (weights if is_sampling else np.sqrt(weights))[:, None]
    meat = communicator.all_reduce_sum(scores.T @ scores)
    # The small-sample factor is n / (n - parameters) for HC1, and n / (n - 1) for a survey.
    unit_count = sum(communicator.all_gather(float(weights.sum())))
    unit_count, lost_df = (options.row_count, 1) if is_sampling else (unit_count, 0)
    if options.hc_type == "HC1":
        lost_df = parameter_count or scores.shape[1]
    correction = unit_count / (unit_count - lost_df) if unit_count > lost_df else np.nan
    return inverse_information @ meat @ inverse_information * correction


def _sum_by_cluster(values: Array, weights: Array, clustering: Clustering) -> Array:
    """Return the weighted sum of the rows of `values` in each cluster."""
    entries = weights, clustering.indices, np.arange(len(values) + 1)
    return sparse.csc_array(entries, (clustering.size, len(values))) @ values


def _compute_cluster_meat(
    scores: Array, weights: Array, options: CovarianceOptions, communicator: Communicator
) -> Array:
    """Sum the outer products of the clusters' scores, with the factor G / (G - 1) for G clusters.

    Several variables are combined by inclusion and exclusion (Cameron, Gelbach and Miller, 2011).
    """
    if (strata := options.cluster_strata) is not None:
        totals = _sum_by_cluster(scores, weights, options.clusterings[0])
        counts = np.bincount(strata)[strata]
        totals -= _sum_by_cluster(totals, 1 / counts, Clustering(strata, options.stratum_count))[
            strata
        ]
        return (totals.T * (counts / (counts - 1))) @ totals
    meat = np.zeros((scores.shape[1],) * 2)
    for variable_count in range(1, len(options.clusterings) + 1):
        for subset in combinations(options.clusterings, variable_count):
            clustering = _intersect_clusterings(subset, weights > 0, communicator)
            totals = communicator.all_reduce_sum(_sum_by_cluster(scores, weights, clustering))
            factor = clustering.size / (clustering.size - 1)
            meat += (factor if variable_count % 2 else -factor) * (totals.T @ totals)
    return meat


def _warn_if_indefinite(meat: Array, inverse_information: Array) -> None:
    # These are ratios of the robust to the model-based variance, so they do not depend on units.
    ratios = np.linalg.eigvals(inverse_information @ meat).real
    if ratios.min(initial=0) < -NEGATIVE_VARIANCE_TOLERANCE * ratios.max(initial=0):
        warn(
            "The multi-way clustered covariance is not positive semidefinite, which happens when a "
            "cluster variable has few levels or is also a predictor. A negative variance gives NaN."
        )


def _compute_hc3_residuals(estimate: Estimate, residuals: Array, trial_counts: Array) -> Array:
    """Return each unit's deletion residuals, or 0 where its leverage is 1."""
    blocks = [
        compute_deletion_residuals(
            residuals[rows],
            estimate.compute_outcome_covariances(rows) * trial_counts[rows, None, None],
            estimate.compute_logit_covariances(rows),
        )
        for rows in estimate.iter_row_blocks(len(residuals))
    ]
    return np.nan_to_num(np.concatenate(blocks))


def compute_delta_errors(gradients: Array, covariance: Array) -> Array:
    """Return the delta method's standard error sqrt(g' covariance g) for each gradient g.

    It is NaN where a multi-way covariance makes the variance negative by more than rounding error.
    """
    variances = np.vecdot(gradients @ covariance, gradients)
    rounding_errors = NEGATIVE_VARIANCE_TOLERANCE * (gradients**2 @ np.abs(covariance.diagonal()))
    return np.sqrt(np.where(variances < -rounding_errors, np.nan, variances.clip(min=0)))
