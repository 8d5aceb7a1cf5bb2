"""The likelihood-ratio test between two nested fits to the same rows."""

from collections.abc import Mapping
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import chdtrc

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError, warn
from torchlogit.inference.design_matrices import is_nested, repeat_rows, to_dense
from torchlogit.inference.protocols import ModelStructure
from torchlogit.inference.result_table import ResultTable

if TYPE_CHECKING:
    from torchlogit.inference.result import Inference

SPAN_TOLERANCE = 1e-6  # The relative residual of a column that is a combination of others.
CENTERING_TOLERANCE = 1e-13  # The rounding error of a centered column, relative to its norm.
# A larger model's log likelihood may be lower than the smaller one's by this convergence error.
LOGLIK_TOLERANCE = 1e-3
MIN_BOUNDARY_STATISTIC = 1e-8  # A smaller statistic comes from a variance that is estimated as 0.

type _Covariance = tuple[str, str, str]
"""A parameter of the random effects: a group and two of its terms, equal for a variance."""


class ModelComparison(ResultTable):
    """A likelihood-ratio test, with `statistic`, `df` and `p`. Its table has a row for each fit."""

    _scalar_names = "statistic", "df", "p"
    _decimals = 2

    def __init__(
        self, smaller: Inference, larger: Inference, df: int, added_variance_count: int
    ) -> None:
        statistic = max(2 * (larger.loglik - smaller.loglik), 0.0)
        self.statistic, self.df, self.p = statistic, df, float(chdtrc(df, statistic))
        notes = []
        if added_variance_count:
            # This mixture is exact for one variance (Self and Liang, 1987), and otherwise a bound.
            tail = float(chdtrc(df - 1, statistic)) if df > 1 else 0.0
            self.p = (self.p + tail) / 2 if statistic > MIN_BOUNDARY_STATISTIC else 1.0
            notes.append(
                f"A variance is tested on its boundary, 0, so p comes from an equal mixture of "
                f"chi-square distributions with {df - 1} and {df} degrees of freedom."
            )
        if added_variance_count > 1:
            notes.append(f"With {added_variance_count} such variances, p is an upper bound.")
        fits = smaller, larger
        columns: dict[str, Any] = {"model": [x.formula or " + ".join(x.terms) for x in fits]}
        for name in "n_params", "loglik", "aic", "bic":
            columns[name] = np.array([getattr(fit, name) for fit in fits])
        title = (
            f"Likelihood-ratio test: chi-square = {statistic:.4g}, df = {df:,}, p = {self.p:.3g}"
        )
        super().__init__(columns, [title], notes)


def compare_fits(first: Inference, second: Inference) -> ModelComparison:
    """Test the smaller fit against the larger. Raise `InputError` unless that test is valid."""
    if first.firth or second.firth:
        raise InputError(
            "Firth's penalty depends on the terms, so two Firth fits cannot be compared. Use "
            "lr_tests() or wald_test() of the larger fit."
        )
    _validate_same_rows(first, second)
    _validate_same_likelihood(first._structure, second._structure)
    smaller, larger = sorted([first, second], key=_count_parameters)
    covariances, larger_covariances = (
        _list_covariances(x._structure, larger._structure.random_groups) for x in (smaller, larger)
    )
    if extra := sorted(covariances - larger_covariances):
        group, term, other_term = extra[0]
        effect = term if term == other_term else f"correlation of {term} and {other_term}"
        raise InputError(
            f"The models are not nested: the larger one lacks the random {effect} by {group}. "
            "Compare their aic instead."
        )
    _validate_nested_columns(smaller, larger)
    if not (df := _count_parameters(larger) - _count_parameters(smaller)):
        raise InputError("The two fits are of the same model, so there is nothing to test.")
    if larger.loglik < smaller.loglik - LOGLIK_TOLERANCE:
        warn("The larger model has the lower log likelihood, so its fit is not at the optimum.")
    added_variances = [x for x in larger_covariances - covariances if x[1] == x[2]]
    return ModelComparison(smaller, larger, df, len(added_variances))


def _list_covariances(structure: ModelStructure, groups: Mapping[str, Array]) -> set[_Covariance]:
    """Return the covariance parameters, named by the first of `groups` with the same partition."""
    names = {}
    for name, codes in structure.random_groups.items():
        matches = (other for other in groups if _are_same_partition(codes, groups[other]))
        names[name] = next(matches, f"{name}, whose levels differ" if name in groups else name)
    return {
        (names[group], *pair)
        for group, terms in structure.random_terms
        for pair in combinations_with_replacement(sorted(terms), 2)
    }


def _count_parameters(result: Inference) -> int:
    """Return the number of coefficients and covariances, in which nested models can differ."""
    return int((~result._is_aliased).sum()) + len(_list_covariances(result._structure, {}))


def _validate_same_rows(first: Inference, second: Inference) -> None:
    rows, other_rows = first._rows, second._rows
    if first.nobs != second.nobs or len(rows.weights) != len(other_rows.weights):
        raise InputError(
            f"The fits use different rows: {first.nobs:,} and {second.nobs:,} observations in "
            f"{len(first._design.row_labels):,} and {len(second._design.row_labels):,} rows. Drop "
            "the rows that have a missing value in either model, and fit both again."
        )
    if first.classes != second.classes:
        raise InputError(
            f"The fits model different classes: {first.classes[:10]} and {second.classes[:10]}."
        )
    # Labels tell which rows were dropped. Without any dropped, they may differ for the same rows.
    has_dropped_rows = first.dropped_rows and second.dropped_rows
    if has_dropped_rows and not first._design.row_labels.equals(second._design.row_labels):
        raise InputError(
            "The fits use different rows. Drop the rows that have a missing value in either model, "
            "and fit both again."
        )
    differs = (rows.class_indices != other_rows.class_indices) & (rows.weights > 0)
    if (differs := differs | ~np.isclose(rows.weights, other_rows.weights, atol=0)).any():
        labels = first._design.row_labels
        raise InputError(
            f"The fits use different rows: the outcome or the weight differs in row "
            f"{labels[differs.argmax() % len(labels)]}. Fit both to the same rows, in one order."
        )


def _validate_same_likelihood(first: ModelStructure, second: ModelStructure) -> None:
    if first.family != second.family:
        raise InputError(
            f"The models are not nested: their kinds are {first.family!r} and {second.family!r}."
        )
    factors, other_factors = first.eliminated_factors, second.eliminated_factors
    if len(factors) != len(other_factors) or not all(
        any(_are_same_partition(x, y) for y in other_factors) for x in factors
    ):
        raise InputError("A likelihood-ratio test needs the same strata or fixed effects in both.")
    points = sorted({x.quadrature_points for x in (first, second) if x.quadrature_points})
    if len(points) > 1 and not (first.is_quadrature_automatic and second.is_quadrature_automatic):
        raise InputError(
            f"The fits use {points[0]:,} and {points[1]:,} quadrature points, so their log "
            "likelihoods are not comparable. Fit both with quadrature_points="
            + ("1, which is Laplace's approximation." if points[0] == 1 else "'auto'.")
        )


def _are_same_partition(first: Array, second: Array) -> bool:
    return is_nested(first, second) and is_nested(second, first)


def _extract_columns(result: Inference) -> tuple[list[str], Array]:
    """Return the names and the values of the terms that are not aliased."""
    X = to_dense(repeat_rows(result._design.X, result._row_copies))
    X = np.c_[np.ones((len(X), max(len(result.terms) - X.shape[1], 0))), X]
    kept = np.flatnonzero(~result._is_aliased[: len(result.terms)])
    return [result.terms[index] for index in kept], X[:, kept]


def _validate_nested_columns(smaller: Inference, larger: Inference) -> None:
    """Raise unless the larger model's columns span the smaller's, and any difference in offset."""
    (names, columns), (larger_names, basis) = map(_extract_columns, (smaller, larger))
    shared = dict(zip(larger_names, basis.T, strict=True))
    candidates = {
        f"term {name}": column
        for name, column in zip(names, columns.T, strict=True)
        if name not in shared or not np.array_equal(column, shared[name])
    }
    offset, larger_offset = (
        0 if x._rows.offsets is None else x._rows.offsets for x in (smaller, larger)
    )
    for index, difference in enumerate(np.atleast_2d(np.subtract(offset, larger_offset))):
        if difference.any():
            candidates["offset" + f" of class {index + 1}" * (index > 0)] = difference
    if not candidates:
        return
    rows, structure = smaller._rows.weights > 0, larger._structure
    columns, basis = np.column_stack(list(candidates.values()))[rows], basis[rows]
    rounding_errors = CENTERING_TOLERANCE * np.linalg.norm(columns, axis=0)
    # Center within the groups that have their own intercept.
    is_constant = (basis == basis[0]).all(0)
    if structure.eliminated_factors or structure.family != "logit" or is_constant.any():
        groups = next((x[rows] for x in structure.eliminated_factors), np.zeros(len(basis), int))
        columns, basis = (_center_by_group(x, groups) for x in (columns, basis[:, ~is_constant]))
    orthonormal = np.linalg.qr(basis).Q
    residuals = np.linalg.norm(columns - orthonormal @ (orthonormal.T @ columns), axis=0)
    is_outside = residuals > SPAN_TOLERANCE * np.linalg.norm(columns, axis=0) + rounding_errors
    if is_outside.any():
        raise InputError(
            f"The models are not nested: the smaller one's {list(candidates)[is_outside.argmax()]} "
            "is not a combination of the larger one's terms. Compare their aic instead."
        )


def _center_by_group(columns: Array, groups: Array) -> Array:
    centered, sizes = columns.copy(), np.bincount(groups)[groups]
    for column in centered.T:
        column -= np.bincount(groups, column)[groups] / sizes
    return centered
