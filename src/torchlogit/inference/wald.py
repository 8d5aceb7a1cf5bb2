"""Joint Wald tests of linear hypotheses about the coefficients."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.linalg import qr
from scipy.special import chdtrc, fdtrc
lazy import pandas as pd

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError, reraise_as_input_error
from torchlogit.common.linalg import solve_triangular
from torchlogit.inference.covariance import compute_delta_errors
from torchlogit.inference.hypothesis_parser import Hypotheses, format_hypotheses, parse_hypotheses
from torchlogit.inference.result_table import ResultTable

if TYPE_CHECKING:
    from torchlogit.inference.result import Inference

RANK_TOLERANCE = 1e-10  # A unit row this close to the span of the others repeats them.
MIN_CORRELATION_EIGENVALUE = 1e-12  # A smaller eigenvalue is rounding error.


class WaldTest(ResultTable):
    """A joint test. Its table has each equation's `estimate`, `se` and hypothesized `value`.

    `statistic` is chi-square with `df` degrees of freedom. With sampling weights, `p` comes from
    the F distribution of `f`, which is `statistic / df`, with `df` and `df_denominator`.
    """

    _scalar_names = "statistic", "df", "df_denominator", "p"

    def __init__(
        self, columns: dict[str, Any], statistic: float, df: int, result: Inference
    ) -> None:
        self.statistic, self.df, self.df_denominator = statistic, df, result.residual_df
        self.f, self.p = statistic / df, _compute_p_value(statistic, df, result.residual_df)
        test = f"chi-square = {statistic:.4g}, df = {df:,}"
        if self.df_denominator is not None:
            test = f"F = {self.f:.4g}, df = {df:,} and {self.df_denominator:,}"
        notes = []
        if not np.isfinite(columns["estimate"]).all():
            notes.append(f"Separation leaves no finite estimate for {', '.join(result.separated)}.")
        elif np.isnan(statistic):
            notes.append(
                "The covariance of these estimates is not positive definite. A joint test needs "
                "more clusters than equations."
            )
        header = [f"Wald test: {test}, p = {self.p:.3g}", f"Standard errors: {result.cov}."]
        super().__init__(columns, header, notes)


def run_wald_test(result: Inference, hypotheses: Any, values: Any) -> WaldTest:
    """Return the test of `hypotheses`, as `Inference.wald_test` documents them."""
    names = _get_coefficient_names(result)
    equations = _read_hypotheses(result, hypotheses, values, names)
    if len(aliased := np.flatnonzero(equations.matrix.any(0) & result._is_aliased)):
        raise InputError(
            f"The hypothesis uses {names[aliased[0]]}, which has no estimate because it is a "
            "linear combination of earlier terms."
        )
    estimates, gradients = result._evaluate_combinations(equations.matrix)
    rows = _select_independent_rows(equations)
    differences = (estimates - equations.values)[rows]
    statistic = _compute_statistic(differences, gradients[rows], result._covariance)
    columns = {
        "hypothesis": format_hypotheses(equations, names),
        "estimate": estimates,
        "se": compute_delta_errors(gradients, result._covariance),
        "value": equations.values,
    }
    return WaldTest(columns, statistic, len(rows), result)


def run_term_tests(result: Inference) -> dict[str, list[Any]]:
    """Return the columns of a table that tests all coefficients of each term against 0."""
    indices_by_term, coefficient_count = _get_term_indices(result), result.coef.size
    df, statistics = [len(indices) for indices in indices_by_term.values()], []
    estimates, gradients = result._evaluate_combinations(np.eye(coefficient_count))
    for indices in indices_by_term.values():
        statistics.append(
            _compute_statistic(estimates[indices], gradients[indices], result._covariance)
        )
    columns: dict[str, list[Any]] = {"term": list(indices_by_term), "df": df}
    columns["statistic"] = statistics
    if result.residual_df is not None:
        columns["f"] = [x / max(y, 1) for x, y in zip(statistics, df, strict=True)]
        columns["df_denominator"] = [result.residual_df] * len(df)
    p = [_compute_p_value(x, y, result.residual_df) for x, y in zip(statistics, df, strict=True)]
    return columns | {"p": p}


def _compute_p_value(statistic: float, df: int, df_denominator: int | None) -> float:
    if not df or df_denominator == 0:
        return np.nan
    if df_denominator is None:
        return float(chdtrc(df, statistic))
    return float(fdtrc(df, df_denominator, statistic / df))


def _get_coefficient_names(result: Inference) -> list[str]:
    """Return a name for each entry of `coef.ravel()`, which is "class:term" in a multinomial."""
    if result.coef.ndim == 1:
        return result.terms
    return [f"{label}:{term}" for label in result.classes[1:] for term in result.terms]


def _get_term_indices(result: Inference) -> dict[str, list[int]]:
    """Return the indices in `coef.ravel()` of each term's coefficients that are not aliased."""
    indices, is_aliased = result._column_indices, result._is_aliased
    return {
        term: [j for j in indices[:, columns].ravel().tolist() if not is_aliased[j]]
        for term, columns in result._design.term_columns.items()
    }


def _read_hypotheses(
    result: Inference, hypotheses: Any, values: Any, names: list[str]
) -> Hypotheses:
    texts = [hypotheses] if isinstance(hypotheses, str) else hypotheses
    if not (isinstance(texts, list | tuple) and texts and all(isinstance(x, str) for x in texts)):
        return _read_matrix(hypotheses, 0.0 if values is None else values, names)
    if values is not None:
        raise InputError('values is for a matrix. In a string, write the value, as in "age = 1".')
    indices_by_name = {term: x for term, x in _get_term_indices(result).items() if x}
    by_class = np.atleast_2d(np.arange(len(names)).reshape(result.coef.shape))
    indices_by_name |= dict(zip(result.terms, by_class.T.tolist(), strict=True))
    indices_by_name |= {name: [index] for index, name in enumerate(names)}
    return parse_hypotheses(texts, indices_by_name, len(names))


def _read_matrix(hypotheses: Any, values: Any, names: list[str]) -> Hypotheses:
    """Read a matrix with a column for each coefficient, or a frame or Series that names some."""
    if isinstance(hypotheses, pd.Series) and pd.api.types.is_string_dtype(hypotheses.index):
        hypotheses = hypotheses.to_frame().T
    column_names = list(getattr(hypotheses, "columns", ()))
    if unknown := [name for name in column_names if name not in names]:
        raise InputError(f"hypotheses has the column {unknown[0]!r}, which is not a coefficient.")
    with reraise_as_input_error("hypotheses", TypeError):
        matrix = np.atleast_2d(np.asarray(hypotheses, float))
    if column_names:
        matrix = matrix @ np.equal.outer(column_names, names)
    if matrix.ndim != 2 or matrix.shape[1] != len(names) or not len(matrix):
        raise InputError(
            f"hypotheses must be strings, or a matrix with a column for each of the {len(names)} "
            f"coefficients, but its shape is {matrix.shape}."
        )
    with reraise_as_input_error("values", TypeError):
        values = np.asarray(values, float)
    if values.shape not in ((), (len(matrix),)):
        raise InputError(
            f"values needs one number for each of {len(matrix)} hypotheses, not {values.shape}."
        )
    if not (np.isfinite(matrix).all() and np.isfinite(values).all()):
        raise InputError("hypotheses and values must be finite.")
    if not (is_used := matrix.any(1)).all():
        raise InputError(f"Row {is_used.argmin()} of hypotheses is all zeros.")
    return Hypotheses(matrix, values + np.zeros(len(matrix)))


def _select_independent_rows(hypotheses: Hypotheses) -> Array:
    """Return the indices of equations that imply the others. Raise if they contradict them."""
    matrix = hypotheses.matrix[:, hypotheses.matrix.any(0)]
    matrix = matrix / np.abs(matrix).max(0)
    norms = np.linalg.norm(matrix, axis=1)
    triangle, order = qr(matrix.T / norms, mode="r", pivoting=True)
    rank = int((np.abs(triangle.diagonal()) > RANK_TOLERANCE).sum())
    combinations = solve_triangular(triangle[:rank, :rank], triangle[:rank, rank:], lower=False)
    values = (hypotheses.values / norms)[order]
    errors = np.abs(values[:rank] @ combinations - values[rank:])
    if (errors > RANK_TOLERANCE * np.abs(values).max()).any():
        raise InputError("The hypotheses contradict each other.")
    return np.sort(order[:rank])


def _compute_statistic(differences: Array, gradients: Array, covariance: Array) -> float:
    """Return d' inv(G C G') d, or NaN if that covariance is not positive definite.

    G is orthogonalized first, since the coefficients of columns in raw units can be so highly
    correlated that G C G' is singular in float64.
    """
    scales = np.sqrt(np.abs(covariance.diagonal()))
    if not 0 < len(gradients) <= len(scales) or not np.isfinite(gradients.sum() + scales.sum()):
        return np.nan
    scales[scales == 0] = 1
    basis, triangle = np.linalg.qr((gradients * scales).T)
    basis /= scales[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ covariance @ basis)
    if eigenvalues[0] <= MIN_CORRELATION_EIGENVALUE * max(eigenvalues[-1], 1):
        return np.nan
    rotated = solve_triangular(triangle, differences[:, None], lower=False, transpose=True)[:, 0]
    return float(((rotated @ eigenvectors) ** 2 / eigenvalues).sum())
