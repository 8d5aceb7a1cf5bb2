"""Find linearly dependent columns, and invert matrices that may be singular.

As in R, a column is *aliased* if it is a linear combination of earlier columns. A Gram matrix
proves cheaply that none is. Where it cannot, a QR factorization decides, with twice the digits.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import lapack

from torchlogit.backends.cpu.kernels.small_linalg import invert_all
from torchlogit.common.arrays import Array, to_device, to_numpy
from torchlogit.common.linalg import solve_triangular
from torchlogit.data import format_columns
from torchlogit.matrices import Matrix

TINY = 1e-300  # Replaces a divisor of zero.
RANK_TOLERANCE = 1e-11  # R's glm drops a column whose residual is this fraction of its norm.
MIN_INVOLVEMENT = 1e-6  # A smaller relative coefficient in a linear dependence is rounding error.
MAX_VARIANCE_INFLATION = 1e7  # Up to here, the inverse of a Gram matrix keeps nine digits.
MIN_EIGENVALUE = 1e-13  # With a unit diagonal, a smaller eigenvalue is rounding error.
MIN_DIAGONAL = 1e-290  # Keeps the products of inverse square roots finite.
QR_BLOCK_SIZE = 64  # LAPACK's workspace for each column, which lets it factorize in blocks.
MAX_KERNEL_MATRIX_SIZE = 100  # LAPACK inverts larger matrices faster than the kernel.
# A sample of the rows usually proves independence, which saves a pass over a large matrix.
SAMPLE_ROWS_PER_COLUMN = 30
MIN_SAMPLE_STRIDE = 5
MIN_SAMPLED_ELEMENTS = 20_000


def invert_positive_definite(matrices: Array) -> Array:
    """Invert a stack of symmetric matrices in place, and return their log determinants.

    The log determinant is NaN, and the inverse undefined, unless a matrix is positive definite.
    """
    count, size, _ = matrices.shape
    log_determinants = np.empty(count)
    if size <= MAX_KERNEL_MATRIX_SIZE:
        invert_all(matrices, np.empty((size, size)), log_determinants)
        return log_determinants
    for index, matrix in enumerate(matrices):
        factor, error_code = lapack.dpotrf(matrix.T, lower=True)
        if error_code:
            matrix[:] = log_determinants[index] = np.nan
            continue
        log_determinants[index] = 2 * np.log(factor.diagonal()).sum()
        triangle, _ = lapack.dpotri(factor, lower=True, overwrite_c=True)
        np.add(triangle, triangle.T, out=matrix)
        np.fill_diagonal(matrix, triangle.diagonal())
    return log_determinants


def compute_pseudoinverse(hessian: Array, basis: Array | None = None) -> Array:
    """Return the inverse of `hessian`, which is zero along any direction without curvature.

    With a `basis` Z, invert within the span of its columns: Z inv(Z' H Z) Z'.
    """
    if basis is not None:
        return basis @ compute_pseudoinverse(basis.T @ hessian @ basis) @ basis.T
    inverse, diagonal = hessian.copy(), hessian.diagonal()
    is_definite = invert_positive_definite(inverse[None])[0] < np.inf
    if is_definite and inverse.diagonal() @ diagonal < 1 / MIN_EIGENVALUE:
        return inverse
    scale = diagonal.clip(min=MIN_DIAGONAL) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(hessian * scale * scale[:, None])
    is_well_conditioned = eigenvalues > MIN_EIGENVALUE
    eigenvectors = eigenvectors[:, is_well_conditioned] * scale[:, None]
    return (eigenvectors / eigenvalues[is_well_conditioned]) @ eigenvectors.T


def is_well_conditioned(gram: Array) -> bool:
    """Return whether the Gram matrix X'X proves that the columns of X are independent."""
    inverse = gram[None].copy()
    if not invert_positive_definite(inverse)[0] < np.inf:
        return False
    return bool((inverse[0].diagonal() * gram.diagonal()).max() < MAX_VARIANCE_INFLATION)


def has_independent_columns(matrix: Matrix) -> bool:
    """Return whether the Gram matrix of a standardized `matrix`, or a sample, proves full rank."""
    row_count, column_count = matrix.row_count, matrix.feature_count + 1
    stride = row_count // (SAMPLE_ROWS_PER_COLUMN * column_count)
    if stride >= MIN_SAMPLE_STRIDE and row_count * column_count > MIN_SAMPLED_ELEMENTS:
        sample = matrix.select_rows(to_device(np.arange(0, row_count, stride), matrix.device))
        if is_well_conditioned(_compute_gram(sample)):
            return True
    return is_well_conditioned(_compute_gram(matrix))


def _compute_gram(matrix: Matrix) -> Array:
    weights = to_device(np.ones((1, matrix.row_count)), matrix.device)
    return to_numpy(matrix.compute_grams(lambda rows: weights[:, rows], 1, "float64")[0])


class QrFactor(NamedTuple):
    """The triangle R of the QR factorization of some centered rows, with any intercept first."""

    triangle: Array
    column_norms: Array
    """The norms before centering, to which the rank tolerance is relative."""

    def merge(self, other: QrFactor) -> QrFactor:
        """Return the factor of the stacked rows of `self` and `other`."""
        triangle = np.concatenate([self.triangle, other.triangle])
        if len(triangle):  # NumPy's `qr` has several times this overhead on a small matrix.
            term_count = triangle.shape[1]
            triangle = np.triu(lapack.dgeqrf(triangle, QR_BLOCK_SIZE * term_count)[0][:term_count])
        return QrFactor(triangle, np.hypot(self.column_norms, other.column_norms))


def factorize_rows(blocks: Iterable[Array], center: Array, has_intercept: bool) -> QrFactor:
    """Return the factor of all rows in `blocks`, of which one is in memory at a time."""
    term_count = len(center) + has_intercept
    factor = QrFactor(np.zeros((0, term_count)), np.zeros(term_count))
    for block in blocks:
        design = np.ones((len(block), term_count), order="F")
        design[:, has_intercept:] = block
        magnitudes = np.abs(design).max(0).clip(min=TINY)  # Scaling prevents overflow.
        scaled = design.T / magnitudes[:, None]
        column_norms = np.sqrt(np.vecdot(scaled, scaled)) * magnitudes
        design[:, has_intercept:] -= center
        factor = factor.merge(QrFactor(design, column_norms))
    return factor


@dataclass(frozen=True)
class RankDecomposition:
    """Splits the terms (any intercept, then the centered columns) into independent and aliased."""

    independent: Array
    """The indices of the terms that have a coefficient."""
    aliased: Array
    """The indices of the terms that are linear combinations of earlier ones."""
    combinations: Array
    """Shape (independent, aliased): aliased terms = independent terms @ `combinations`."""
    triangle: Array
    """R of the QR factorization of the independent terms."""

    @property
    def column_norms(self) -> Array:
        """The norms of the independent terms."""
        return np.linalg.norm(self.triangle, axis=0)

    def describe(self, feature_names: Sequence[object] | None, has_intercept: bool) -> str:
        """Return a message that names the aliased columns, and those that they depend on."""
        parts = np.abs(self.combinations) * self.column_norms[:, None]
        is_involved = (parts > MIN_INVOLVEMENT * parts.max(0, initial=0)).any(1)
        columns = np.union1d(self.independent[is_involved], self.aliased) - has_intercept
        columns = columns[columns >= 0]
        intercept_text = " and the intercept" if has_intercept and len(columns) < 2 else ""
        return (
            f"There is a linear dependence among {format_columns(columns, feature_names)}"
            f"{intercept_text}, so {format_columns(self.aliased - has_intercept, feature_names)} "
            "cannot be estimated. The model is fitted without the redundant columns; remove them."
        )


def decompose_rank(factor: QrFactor) -> RankDecomposition:
    """Keep each term, in order, unless it lies in the span of the terms kept before it."""
    triangle, column_norms = factor
    term_count, thresholds = len(column_norms), RANK_TOLERANCE * column_norms
    if len(triangle) == term_count and (np.abs(triangle.diagonal()) > thresholds).all():
        no_combinations = np.zeros((term_count, 0))
        return RankDecomposition(np.arange(term_count), np.zeros(0, int), no_combinations, triangle)
    basis, independent = np.zeros((len(triangle), term_count)), list[int]()
    for index, residual in enumerate(triangle.T):
        earlier = basis[:, : len(independent)]
        for _ in range(2):  # Gram-Schmidt needs a second pass to be orthogonal to rounding error.
            residual = residual - earlier @ (residual @ earlier)
        if (norm := np.hypot.reduce(residual)) > thresholds[index]:
            basis[:, len(independent)] = residual / norm
            independent.append(index)
    aliased = np.setdiff1d(range(term_count), independent)
    rotated = basis[:, : len(independent)].T @ triangle
    triangle = np.triu(rotated[:, independent])
    combinations = solve_triangular(triangle, rotated[:, aliased], lower=False)
    return RankDecomposition(np.array(independent, int), aliased, combinations, triangle)
