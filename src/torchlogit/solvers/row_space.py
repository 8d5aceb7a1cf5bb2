"""Solve a wide problem with an L2 penalty in the span of its rows (the representer theorem).

The Cholesky factor L of X @ X.T is a square matrix with the same inner products between rows, so
it has the same minimum (Hastie and Tibshirani, 2004). A column with another L2 weight is
rescaled in that product, and one with none stays a column of its own. Forming X @ X.T squares the
condition number, so that minimum is only a starting point for the real problem.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchlogit.common.arrays import (
    Array,
    get_diagonal,
)
from torchlogit.common.linalg import cholesky, solve_triangular
from torchlogit.matrices import Scaling, from_user_units
from torchlogit.objective import (
    Objective,
    Problem,
    get_csr_matrix,
    get_host_matrix,
    get_in_memory_rows,
)
from torchlogit.objective.batch import ROW_GRAM_JITTER
from torchlogit.solvers.config import estimate_costs
lazy from torchlogit.backends.cpu import CsrMatrix, NumbaDense


class RowSpace(NamedTuple):
    """An equivalent problem with one column for each row."""

    problem: Problem
    to_columns: Callable[[Array], Array]
    """Converts its parameters to those of the real problem."""


class _RowProducts(NamedTuple):
    """Products with the matrix X in the units of the input, and with weights for its columns."""

    gram: Array
    """X @ diag(weights) @ X.T"""
    combine_rows: Callable[[Array], Array]
    """Returns row_coefficients @ X."""


def find_row_space(problem: Problem) -> RowSpace | None:
    """Return the row space of a problem that the planner finds eligible.

    Returns None if the products between rows are unavailable or not positive definite.
    """
    objective, scaling, shape = problem.objective, problem.scaling, problem.objective.shape
    rows, matrix = get_in_memory_rows(objective.rows), get_host_matrix(objective.rows)
    input_l2_weight = objective.l2_weight[: shape.feature_count]
    if scaling.scale is not None:
        input_l2_weight = input_l2_weight * scaling.scale**2
    alpha, [unpenalized] = float(input_l2_weight.max()), (input_l2_weight == 0).nonzero()
    weights = np.where(input_l2_weight > 0, alpha / input_l2_weight, 0.0)
    products = _compute_row_products(objective, weights)
    if rows is None or matrix is None or products is None:
        return None
    gram, combine_rows = products
    means, jitter = gram.mean(0) * shape.has_intercept, ROW_GRAM_JITTER * gram.trace()
    gram -= means
    gram -= means[:, None] - means.mean()
    get_diagonal(gram)[:] += jitter
    factor, has_failed = cholesky(gram)
    del products, gram
    if has_failed or not np.isfinite(factor).all():
        return None

    unscaled = Scaling(None, None, shape.has_intercept)
    if len(unpenalized):
        factor = np.pad(factor, ((0, 0), (0, len(unpenalized))))
        matrix.select_columns(unpenalized).copy_into(factor[:, shape.row_count :])
    l2_weight = np.zeros(factor.shape[1] + shape.has_intercept)
    l2_weight[: shape.row_count] = alpha
    null_parameters = problem.null_parameters[:, -len(l2_weight) :].copy()
    square_rows = replace(rows, matrix=NumbaDense(factor, unscaled))
    square_problem = replace(
        problem,
        objective=replace(objective, rows=square_rows, l2_weight=l2_weight),
        scaling=unscaled,
        null_parameters=null_parameters,
    )

    def to_columns(parameters: Array) -> Array:
        size = shape.row_count
        square_coef = parameters[:, :size]
        row_coefficients = solve_triangular(factor[:, :size], square_coef.T, transpose=True).T
        row_coefficients -= row_coefficients.mean(1, keepdims=True) * shape.has_intercept
        intercept = parameters[:, -1] - row_coefficients @ means
        coef = np.multiply(combine_rows(row_coefficients), weights, order="C")
        converted = from_user_units(coef, intercept, scaling)
        converted[:, unpenalized] = parameters[:, size : factor.shape[1]]
        return converted

    return RowSpace(square_problem, to_columns)


def _compute_row_products(objective: Objective, weights: Array) -> _RowProducts | None:
    if sparse := get_csr_matrix(objective.rows):
        return _compute_sparse_products(sparse, weights)
    matrix = get_host_matrix(objective.rows)
    # A data frame's columns are separate arrays, which cannot be transposed without a copy.
    if not (isinstance(matrix, NumbaDense) and isinstance(matrix.values, np.ndarray)):
        return None
    # The products include any rows of the array that the problem leaves out.
    if not estimate_costs(objective).can_form_row_gram(len(matrix.values)):
        return None
    transposed = NumbaDense(matrix.values.T)
    selected = matrix.rows if len(matrix.rows) else slice(None)

    def combine_rows(row_coefficients: Array) -> Array:
        padded = np.zeros((len(row_coefficients), transposed.feature_count))
        padded[:, selected] = row_coefficients
        return transposed.matmul(padded).T

    gram = transposed.compute_grams(lambda span: weights[None, span], 1, "float64")[0]
    return _RowProducts(gram[selected][:, selected], combine_rows)


def _compute_sparse_products(matrix: CsrMatrix, weights: Array) -> _RowProducts:
    values = matrix.to_scipy().astype(np.float64)
    weighted = values.copy()
    weighted.data *= weights[weighted.indices]
    return _RowProducts((weighted @ values.T).toarray(), lambda rows: (values.T @ rows.T).T)
