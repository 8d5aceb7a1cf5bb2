"""Diagnostics of a fitted model: influence of rows, variance inflation, and the AUC."""

import math
from typing import NamedTuple

import numpy as np

from torchlogit.common.arrays import Array
from torchlogit.common.communicator import Communicator
from torchlogit.inference.covariance import CovarianceOptions, compute_sandwich
from torchlogit.inference.estimate import Estimate, compute_deletion_residuals
from torchlogit.inference.protocols import FittedRows
from torchlogit.metrics import Ranking, compute_auc

SCORE_DECIMALS = 11  # Equal rows must tie, although a matrix product can round them differently.


def compute_row_influence(estimate: Estimate, row_copies: int) -> tuple[Array, Array]:
    """Return each input row's leverage and Cook's distance (Pregibon, 1981).

    `row_copies` is 2 for grouped binomial data (successes, then failures), and otherwise 1.
    """
    problem = estimate.problem
    weights = problem.weights.reshape(row_copies, -1)
    residuals = estimate.residuals.reshape(*weights.shape, problem.class_count - 1)
    leverages, distances = np.empty((2, weights.shape[1]))
    for rows in estimate.iter_row_blocks(len(leverages)):
        total_weights = weights[:, rows].sum(0)[:, None, None]
        outcome_covariances = estimate.compute_outcome_covariances(rows) * total_weights
        logit_covariances = estimate.compute_logit_covariances(rows)
        summed = (residuals[:, rows] * weights[:, rows, None]).sum(0)
        deleted = compute_deletion_residuals(summed, outcome_covariances, logit_covariances)
        leverages[rows] = np.einsum("nab,nba->n", outcome_covariances, logit_covariances)
        distances[rows] = np.vecdot(deleted, np.matvec(logit_covariances, deleted))
    return leverages, distances / len(estimate.parameters)


def compute_variance_inflation(
    covariance: Array, columns: Array, term_columns: dict[str, list[int]]
) -> dict[str, float]:
    """Return each term's generalized variance inflation factor (Fox and Monette, 1992).

    It is det(R[term]) * det(inv(R)[term]), where R is the correlation matrix of the coefficients
    and [term] selects the rows and columns of the term's `term_columns`. `columns` has the column
    of X for each coefficient in `covariance`.
    """
    errors = np.sqrt(covariance.diagonal())
    correlation = covariance / errors / errors[:, None]
    matrices = correlation, np.linalg.inv(correlation)

    def compute_factor(indices: list[int]) -> float:
        if not (is_in_term := np.isin(columns, indices)).any():
            return np.nan
        block = np.ix_(is_in_term, is_in_term)
        return np.exp(sum(np.linalg.slogdet(matrix[block])[1] for matrix in matrices))

    return {name: compute_factor(indices) for name, indices in term_columns.items()}


class AucEstimate(NamedTuple):
    """The area under the ROC curve, with its standard error and confidence limits."""

    estimate: float
    se: float
    low: float
    high: float


def estimate_auc(
    scores: Array,
    rows: FittedRows,
    options: CovarianceOptions,
    critical_value: float,
    communicator: Communicator,
) -> AucEstimate:
    """Return the AUC on the fitted rows of all ranks, with a Wald interval clipped to [0, 1]."""
    scores = np.where(rows.weights[:, None] > 0, scores.round(SCORE_DECIMALS), 0)
    by_rank = communicator.all_gather((scores, rows.class_indices, rows.weights))
    scores, class_indices, weights = map(np.concatenate, zip(*by_rank, strict=True))
    auc, influence = _compute_auc_influence(scores, class_indices, weights)
    if not options.is_clustered:
        is_sampling = options.has_sampling_weights
        variance = _compute_row_variance(influence, class_indices, weights, is_sampling)
    elif len(options.clusterings) == 1 and options.cluster_strata is None:
        clusters = np.concatenate(communicator.all_gather(options.clusterings[0].indices))
        variance = _compute_cluster_variance(influence, class_indices, weights, clusters)
    else:
        start = sum(len(x[0]) for x in by_rank[: communicator.rank])
        local = influence[start : start + len(rows.weights), None]
        variance = compute_sandwich(local, rows.weights, np.eye(1), options, communicator).item()
    error = math.sqrt(variance) if variance >= 0 else math.nan
    margin = critical_value * error
    return AucEstimate(auc, error, max(auc - margin, 0.0), min(auc + margin, 1.0))


def _compute_auc_influence(
    scores: Array, class_indices: Array, weights: Array
) -> tuple[float, Array]:
    """Return the AUC, and its derivative with respect to each row's weight.

    `scores` has a column for each class, or only for class 1 of two. One-vs-rest AUCs are averaged.
    """
    class_count, scored_count = int(class_indices.max()) + 1, scores.shape[1]
    mean_auc, influence = 0.0, np.zeros(len(class_indices))
    for class_index, class_scores in enumerate(scores.T, class_count - scored_count):
        ranking = Ranking(class_scores, is_positive := class_indices == class_index)
        auc = compute_auc(counts := ranking.count_by_score(weights))
        totals = counts.sum(1)
        fractions_above = (counts.cumsum(1) - counts / 2) / totals[:, None]
        # A row's placement value is the fraction of its positive-negative pairs in correct order.
        placements = ranking.expand_to_rows(np.stack([fractions_above[1], 1 - fractions_above[0]]))
        influence += (placements - auc) / totals[is_positive.astype(int)] / scored_count
        mean_auc += auc / scored_count
    return mean_auc, influence


def _compute_row_variance(
    influence: Array, class_indices: Array, weights: Array, is_sampling: bool
) -> float:
    """Return the variance of DeLong, DeLong and Clarke-Pearson (1988) for independent rows."""
    counts = np.bincount(class_indices, weights > 0 if is_sampling else weights)
    squares = np.bincount(class_indices, (weights**2 if is_sampling else weights) * influence**2)
    return float(squares @ (counts / (counts - 1))) if counts.min() > 1 else math.nan


def _compute_cluster_variance(
    influence: Array, class_indices: Array, weights: Array, clusters: Array
) -> float:
    """Return Obuchowski's (1997) variance, which is DeLong's if each cluster has one row."""
    shape = cluster_count, _ = int(clusters.max()) + 1, int(class_indices.max()) + 1
    indices = np.ravel_multi_index((clusters, class_indices), shape)
    totals, class_weights = (
        np.bincount(indices, values, math.prod(shape)).reshape(shape)
        for values in (weights * influence, weights)
    )
    clusters_per_class = np.count_nonzero(class_weights, axis=0)
    if clusters_per_class.min() < 2:
        return math.nan
    squares = (totals**2).sum(0)
    within_classes = squares @ (clusters_per_class / (clusters_per_class - 1))
    between_classes = (totals.sum(1) ** 2).sum() - squares.sum()
    return max(float(within_classes + between_classes * cluster_count / (cluster_count - 1)), 0.0)
