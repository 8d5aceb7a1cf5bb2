"""Predictions, contrasts and average marginal effects, with standard errors by the delta method."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit, logsumexp, softmax

from torchlogit.backends import fit_context
from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.data import Dataset, count_logits, read_offset
from torchlogit.fitting import Coefficients
from torchlogit.fitting.unpenalized import UnpenalizedProblem, subtract_reference_class
from torchlogit.inference.covariance import (
    compute_covariance,
    compute_delta_errors,
    normalize_weights,
    read_covariance_options,
)
from torchlogit.inference.design_matrices import to_dense
from torchlogit.inference.estimate import Estimate, compute_logit_covariances

INTERVAL_COLUMNS = "probability", "se", "low", "high", "link", "link_se"


class RowPredictor:
    """Predicts the rows of a dense or sparse `X`, one block at a time."""

    def __init__(self, estimate: Estimate, X: Any, offsets: Array | None) -> None:
        """`offsets` are relative to the first class, with shape (classes - 1, rows)."""
        self._estimate, self._X, self._offsets = estimate, X, offsets

    @classmethod
    def from_new_rows(cls, estimate: Estimate, X: Any, offset: Any) -> Self:
        """Validate the caller's `offset`."""
        if offset is None and estimate.problem.dataset.offsets is not None:
            raise InputError("The model has an offset, so the new rows need one too: pass offset.")
        offsets = read_offset(offset, X.shape[0], count_logits(estimate.problem.class_count))
        return cls(estimate, X, None if offsets is None else subtract_reference_class(offsets))

    def _iter_blocks(self) -> Iterator[tuple[slice, Array, Array, Array]]:
        """Yield each slice of rows with its dense X, design and logits."""
        estimate, reparameterization = self._estimate, self._estimate.reparameterization
        for rows in estimate.iter_row_blocks(self._X.shape[0]):
            design = reparameterization.build_design(X := to_dense(self._X[rows]))
            offsets = 0.0 if self._offsets is None else self._offsets[:, rows]
            logits = reparameterization.compute_logits(estimate.parameters, design, offsets)
            yield rows, X, design, logits

    def predict_probabilities(self) -> Array:
        """Return the probabilities, with shape (rows, classes)."""
        return np.concatenate([softmax(logits, 1) for *_, logits in self._iter_blocks()])

    def compute_mean_probabilities(self, weights: Array) -> tuple[Array, Array]:
        """Return each class's weighted mean probability, and its gradient in the parameters."""
        class_count = self._estimate.problem.class_count
        means, gradients = (
            np.zeros(class_count),
            np.zeros((class_count, len(self._estimate.parameters))),
        )
        for rows, _, design, logits in self._iter_blocks():
            is_used = weights[rows] > 0
            probabilities, design = softmax(logits[is_used], 1).T, design[is_used]
            weighted = probabilities * (weights[rows][is_used] / weights.sum())
            means += weighted.sum(1)
            for index, indicators in enumerate(np.eye(class_count)[:, 1:, None]):
                gradients[index] += (
                    (indicators - probabilities[1:]) * weighted[index] @ design
                ).ravel()
        return means, gradients

    def predict_intervals(self, covariance: Array, classes: range, critical_value: float) -> Array:
        """Return the `INTERVAL_COLUMNS` of `classes`, with shape (classes, columns, rows).

        Errors and limits are NaN where aliasing or separation leaves a row's logits undetermined.
        """
        estimate, reparameterization = self._estimate, self._estimate.reparameterization
        tables = np.empty((len(classes), len(INTERVAL_COLUMNS), self._X.shape[0]))
        for rows, X, design, logits in self._iter_blocks():
            covariances = compute_logit_covariances(design, covariance)
            if len(reparameterization.aliased):
                intercept = np.ones((len(X), int(reparameterization.has_intercept)))
                covariances[~reparameterization.is_estimable(np.c_[intercept, X])] = np.nan
            if estimate.separation:
                covariances[~estimate.are_logits_determined(design)] = np.nan
            for table, class_index in zip(tables, classes, strict=True):
                table[:, rows] = _compute_interval(logits, covariances, class_index, critical_value)
        return tables


def _compute_interval(
    logits: Array, covariances: Array, class_index: int, critical_value: float
) -> list[Array]:
    """Return `INTERVAL_COLUMNS`, from a Wald interval of the class's log odds against the rest."""
    if logits.shape[1] == 2:
        link, variance = logits[:, 1], covariances[:, 0, 0]
    else:
        is_selected = np.arange(logits.shape[1]) == class_index
        other_logits = np.where(is_selected, -np.inf, logits)
        log_total = logsumexp(other_logits, 1, keepdims=True)
        link = logits[:, class_index] - log_total[:, 0]
        gradient = (is_selected - np.exp(other_logits - log_total))[:, 1:]
        variance = np.vecdot(gradient, np.matvec(covariances, gradient))
    return tabulate_link_intervals(link, np.sqrt(variance), critical_value)


def tabulate_link_intervals(link: Array, error: Array, critical_value: float) -> list[Array]:
    """Return `INTERVAL_COLUMNS` for the log odds `link`, whose standard error is `error`."""
    probability = expit(link)
    low, high = expit(link - critical_value * error), expit(link + critical_value * error)
    return [probability, error * probability * expit(-link), low, high, link, error]


@fit_context()
def build_contrast_errors(
    dataset: Dataset, coefficients: Coefficients, *, cluster: Any = None
) -> Callable[[Array, int, int], Array]:
    """Return a function for the standard errors of log odds ratios in an unpenalized fit.

    `coefficients` are the fit to `dataset`, with an intercept. Any weights are sampling weights.
    It raises `InputError` if the model is too large or is not at the optimum.
    """
    weight_kind = None if dataset.weights is None else "sampling"
    options = read_covariance_options(dataset, None, cluster, weight_kind, firth=False)
    problem = UnpenalizedProblem(normalize_weights(dataset), has_intercept=True)
    estimate = Estimate.from_coefficients(problem, coefficients)
    covariance = compute_covariance(estimate, options)
    reparameterization, indicators = problem.reparameterization, np.eye(problem.class_count)[:, 1:]

    def compute_errors(changes: Array, first_class: int, second_class: int) -> Array:
        """Return the standard error of each change's effect on log(p[first] / p[second]).

        `changes` has shape (changes, features). An effect that is not estimable gives NaN.
        """
        signs = indicators[first_class] - indicators[second_class]
        gradients = np.kron(signs, changes @ reparameterization.feature_transform)
        is_known = reparameterization.is_estimable(changes) & estimate.is_determined(gradients)
        return np.where(is_known, compute_delta_errors(gradients, covariance), np.nan)

    return compute_errors


class VariableChanges(NamedTuple):
    """How one variable changes some `columns` of X. An array with one row applies to all rows."""

    columns: list[int]
    changes: Iterable[tuple[str, Array]]
    """Pairs of a name and a (rows, columns) array: the derivatives for a numeric variable, or a
    level's difference from `reference`."""
    reference: Array | None = None
    """For a categorical variable, the values of the columns at its reference level."""
    X: Any = None
    """For a categorical variable, the whole training matrix, dense or sparse."""


class MarginalEffects:
    """Computes average marginal effects on the probabilities of some `classes`.

    Intermediate arrays have shape (classes, rows). Each `_compute_mean_*` returns, for each of the
    `classes`, a weighted mean over the local rows followed by its gradient in the parameters.
    """

    def __init__(self, estimate: Estimate, covariance: Array, classes: Sequence[int]) -> None:
        problem = estimate.problem
        self._estimate, self._covariance, self._classes = estimate, covariance, classes
        self._weights = problem.weights / problem.dataset.class_totals.sum()
        self._indicators = np.eye(problem.class_count)[:, 1:, None]
        self._transform = estimate.reparameterization.feature_transform
        coef = estimate.parameters.reshape(problem.class_count - 1, -1) @ self._transform.T
        self._coef = np.vstack([np.zeros(len(self._transform)), coef])

    def compute_effects(self, variable: VariableChanges) -> Iterator[tuple[str, Array]]:
        """Yield each change's name and (classes, 2) array of effects and standard errors."""
        compute_mean: Callable[[Array], Array]
        if variable.reference is None:
            compute_mean = partial(self._compute_mean_derivative, variable.columns)
        else:
            compute_mean = self._build_level_comparison(variable)
        for name, change in variable.changes:
            means = self._estimate.problem.communicator.all_reduce_sum(compute_mean(change))
            means[:, 1] = compute_delta_errors(means[:, 1:], self._covariance)
            yield (
                name,
                np.where(self._is_determined(variable.columns, change), means[:, :2], np.nan),
            )

    def _is_determined(self, columns: list[int], change: Array) -> Array | bool:
        """Return whether the effect and its standard error are estimable: a pair, or True."""
        estimate, reparameterization = self._estimate, self._estimate.reparameterization
        if not (len(reparameterization.aliased) or estimate.separation):
            return True
        full_change = np.zeros((len(change), len(self._transform)))
        full_change[:, columns] = change
        has_effect = reparameterization.is_estimable(full_change).all()
        has_error = (
            has_effect and estimate.are_logits_determined(full_change @ self._transform).all()
        )
        return np.all(estimate.problem.communicator.all_gather([has_effect, has_error]), 0)

    def _build_level_comparison(self, variable: VariableChanges) -> Callable[[Array], Array]:
        """Return a function from a level's change in X to its change in mean probability."""
        columns, _, reference, X = variable
        assert reference is not None
        other_logits = self._estimate.logits.T - (X[:, columns] @ self._coef[:, columns].T).T
        compute_mean = partial(self._compute_mean_probability, other_logits, X, columns)
        at_reference = compute_mean(reference)
        return lambda change: compute_mean(reference + change) - at_reference

    def _compute_mean_probability(
        self, other_logits: Array, X: Any, columns: list[int], values: Array
    ) -> Array:
        """Average the probabilities with `values` in `columns`, given the other columns' logits."""
        probabilities = softmax(other_logits + self._coef[:, columns] @ values.T, 0)
        reparameterization, results = self._estimate.reparameterization, []
        for class_index in self._classes:
            weighted = probabilities[class_index] * self._weights
            jacobian = (self._indicators[class_index] - probabilities[1:]) * weighted
            by_term = np.column_stack([jacobian.sum(1), jacobian @ X])
            by_term[:, 1:][:, columns] = _multiply_rows(jacobian, values)
            by_term = by_term if reparameterization.has_intercept else by_term[:, 1:]
            results.append(
                np.append(weighted.sum(), by_term @ reparameterization.class_coefficient_map)
            )
        return np.array(results)

    def _compute_mean_derivative(self, columns: list[int], derivatives: Array) -> Array:
        """Average dp/dx = p * (dz/dx - sum(p * dz/dx)), where z are the logits."""
        probabilities, results = self._estimate.probabilities.T, []
        logit_derivatives = self._coef[:, columns] @ derivatives.T
        centered = logit_derivatives - (probabilities * logit_derivatives).sum(0)
        for class_index in self._classes:
            weighted = probabilities[class_index] * self._weights
            jacobian = (self._indicators[class_index] - probabilities[1:]) * weighted
            by_logit = (
                jacobian * centered[class_index] - probabilities[1:] * centered[1:] * weighted
            )
            gradient = by_logit @ self._estimate.problem.design
            gradient += _multiply_rows(jacobian, derivatives) @ self._transform[columns]
            results.append(np.append(np.einsum("n,n", weighted, centered[class_index]), gradient))
        return np.array(results)


def _multiply_rows(jacobian: Array, values: Array) -> Array:
    """Return `jacobian @ values`, where a single row of `values` applies to all rows."""
    return (jacobian.sum(1, keepdims=True) if len(values) == 1 else jacobian) @ values
