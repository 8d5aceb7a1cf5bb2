"""Dense linear algebra on NumPy arrays and on tensors.

Failures are returned as arrays and never raised, so that a device does not wait for the host.
NumPy arrays go to BLAS and LAPACK directly, since the checks in `scipy.linalg` take longer than
the arithmetic on a small matrix. Leading dimensions of a matrix are batch dimensions.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
lazy import torch
lazy from scipy.linalg import get_blas_funcs, get_lapack_funcs

from torchlogit.common.arrays import Array, DeviceArray

# From this length on, `axpy` is faster than NumPy, which needs a temporary for the product.
_MIN_AXPY_LENGTH = 4096
_MAX_AXPY_LENGTH = 2**31 - 1  # BLAS takes a 32-bit length.


@cache
def _get_routine(name: str, dtype: np.dtype[Any]) -> Callable[..., Any]:
    find_routine = get_blas_funcs if name == "axpy" else get_lapack_funcs
    routine: Callable[..., Any] = find_routine(name, dtype=dtype)
    return routine


def dot(left: DeviceArray, right: DeviceArray) -> float:
    """Return the inner product of two arrays of one shape, over all of their elements."""
    if isinstance(left, np.ndarray):
        return float(np.vdot(left, right))
    return float(torch.dot(left.ravel(), right.ravel()))


def add_scaled(target: DeviceArray, values: DeviceArray, factor: float) -> DeviceArray:
    """Add `factor * values` to `target` in place, and return `target`."""
    if not isinstance(target, np.ndarray):
        return target.add_(values, alpha=factor)
    if (
        _MIN_AXPY_LENGTH <= target.size <= _MAX_AXPY_LENGTH
        and target.flags.carray
        and (target.shape, target.dtype) == (values.shape, values.dtype)
    ):
        _get_routine("axpy", target.dtype)(values.ravel(), target.ravel(), a=factor)
    else:
        target += factor * values
    return target


def cholesky(matrix: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """Return the lower triangular L with L @ L.T = `matrix`, and a Boolean array `failed`.

    `failed` marks each symmetric `matrix` that is not positive definite, whose L is undefined.
    """
    if not isinstance(matrix, np.ndarray):
        factor, error_codes = torch.linalg.cholesky_ex(matrix)
        return factor, error_codes != 0
    if matrix.ndim == 2:
        # The transpose is the same matrix in the column-major order that LAPACK reads.
        factor, error_code = _get_routine("potrf", matrix.dtype)(matrix.T, lower=True)
        # OpenBLAS does not report a NaN, which reaches the last pivot.
        return factor, np.isnan(factor[-1:, -1:]).any() | (error_code != 0)
    factors, failed = np.empty_like(matrix), np.empty(matrix.shape[:-2], bool)
    for index in np.ndindex(failed.shape):
        factors[index], failed[index] = cholesky(matrix[index])
    return factors, failed


def solve_triangular(
    factor: DeviceArray, columns: DeviceArray, *, lower: bool = True, transpose: bool = False
) -> DeviceArray:
    """Return X with `factor` @ X = `columns`, or with `factor`.T @ X = `columns` if `transpose`.

    `columns` has at least two dimensions. A singular `factor` gives values that are not finite.
    """
    if not isinstance(factor, np.ndarray):
        matrix = factor.mT if transpose else factor
        return torch.linalg.solve_triangular(matrix, columns, upper=lower == transpose)
    if factor.ndim == columns.ndim == 2:
        return _solve_triangular_on_host(factor, columns, lower, transpose)
    batch_shape = np.broadcast_shapes(factor.shape[:-2], columns.shape[:-2])
    factors = np.broadcast_to(factor, batch_shape + factor.shape[-2:])
    solutions = np.broadcast_to(columns, batch_shape + columns.shape[-2:]).astype(factor.dtype)
    for index in np.ndindex(batch_shape):
        solutions[index] = _solve_triangular_on_host(
            factors[index], solutions[index], lower, transpose
        )
    return solutions


def _solve_triangular_on_host(factor: Array, columns: Array, lower: bool, transpose: bool) -> Array:
    if not columns.size:
        return columns.copy()
    if not factor.flags.f_contiguous:  # LAPACK then reads the transpose without a copy.
        factor, lower, transpose = factor.T, not lower, not transpose
    solve = _get_routine("trtrs", factor.dtype)
    solution, error_code = solve(factor, columns, lower=lower, trans=transpose)
    return np.full_like(solution, np.nan) if error_code else solution


def cholesky_solve(factor: DeviceArray, columns: DeviceArray) -> DeviceArray:
    """Return X with L @ L.T @ X = `columns`, for the lower triangular `factor` L.

    `torch.cholesky_solve` would make the host wait for a GPU, which two triangular solves do not.
    """
    return solve_triangular(factor, solve_triangular(factor, columns), transpose=True)


def eigh(matrix: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """Return the ascending eigenvalues of a symmetric matrix, and its eigenvectors as columns."""
    library = np if isinstance(matrix, np.ndarray) else torch
    eigenvalues, eigenvectors = library.linalg.eigh(matrix)
    return eigenvalues, eigenvectors
