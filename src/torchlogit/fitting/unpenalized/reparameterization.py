"""A change of variables that makes an unpenalized problem well conditioned and of full rank.

The *terms* are any intercept and then the columns of X. The *design* is the centered terms times a
matrix, and *parameters* are the coefficients of the design. Coefficients and parameters are both
flat vectors, with one block for each class after the first, which is the reference.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from torchlogit.common.arrays import Array, to_numpy
from torchlogit.common.linalg import solve_triangular
from torchlogit.fitting.problem import Coefficients
from torchlogit.fitting.unpenalized.rank import TINY, RankDecomposition
from torchlogit.matrices import Scaling

MAX_PRODUCT_TERMS = 50  # Up to here, a matrix product scales columns faster than broadcasting.
ESTIMABILITY_TOLERANCE = 1e-6  # The relative error allowed in `is_estimable`.
MIN_SINGULAR_VALUE = 1e-7  # For unit vectors, a smaller singular value counts as zero.


@dataclass(frozen=True)
class Reparameterization:
    """Converts between X and the design, and between coefficients and parameters."""

    class_count: int
    has_intercept: bool
    center: Array
    transform: Array
    """Shape (terms, design columns): the design is the centered terms times this matrix."""
    rank: RankDecomposition | None
    """None if a Gram matrix proved full rank. `transform` then only scales and reorders terms."""

    @classmethod
    def from_scaling(cls, class_count: int, scaling: Scaling, feature_count: int) -> Self:
        """Return the solver's standardized variables, in which the intercept is last."""
        center, scale = np.zeros(feature_count), np.ones(feature_count)
        if scaling.center is not None and scaling.scale is not None:
            center, scale = to_numpy(scaling.center), to_numpy(scaling.scale)
        has_intercept = scaling.has_intercept
        transform = np.zeros((feature_count + has_intercept,) * 2)
        np.fill_diagonal(transform[has_intercept:], 1 / scale)
        transform[:has_intercept, feature_count:] = 1
        return cls(class_count, has_intercept, center, transform, None)

    @classmethod
    def from_rank(
        cls, class_count: int, center: Array, rank: RankDecomposition, row_count: int
    ) -> Self:
        """Return variables whose design has orthogonal columns, each with a mean square of 1."""
        column_count = len(rank.independent)
        term_count = column_count + len(rank.aliased)
        transform = np.zeros((term_count, column_count))
        scaled_identity = row_count**0.5 * np.eye(column_count)
        transform[rank.independent] = solve_triangular(rank.triangle, scaled_identity, lower=False)
        return cls(class_count, term_count > len(center), center, transform, rank)

    @property
    def term_count(self) -> int:
        return len(self.transform)

    @property
    def aliased(self) -> Array:
        """The indices of the terms that are linear combinations of earlier ones."""
        return np.zeros(0, int) if self.rank is None else self.rank.aliased

    @property
    def feature_transform(self) -> Array:
        """The rows of `transform` for the columns of X. It maps a change in X to the design."""
        return self.transform[self.has_intercept :]

    @property
    def log_jacobian(self) -> float:
        """The log determinant of the map from parameters to the independent coefficients."""
        assert self.rank
        diagonal = self.transform[self.rank.independent].diagonal()
        return float((self.class_count - 1) * np.log(np.abs(diagonal)).sum())

    @cached_property
    def class_coefficient_map(self) -> Array:
        """Shape (terms, design columns): maps one class's parameters to its coefficients."""
        coefficient_map = self.transform.copy()
        if self.has_intercept:
            coefficient_map[0] -= self.center @ self.feature_transform
        return coefficient_map

    @cached_property
    def coefficient_map(self) -> Array:
        """The matrix that maps all parameters to all coefficients."""
        return self._repeat_for_classes(self.class_coefficient_map)

    def _repeat_for_classes(self, block: Array) -> Array:
        return block if self.class_count == 2 else np.kron(np.eye(self.class_count - 1), block)

    def build_design(self, X: Array) -> Array:
        """Return the design of the dense rows `X`."""
        if self.rank is None and self.term_count > MAX_PRODUCT_TERMS:
            design = np.ones((len(X), self.term_count))
            columns = np.subtract(X, self.center, out=design[:, : X.shape[1]])
            columns *= self.feature_transform.diagonal()
            return design
        design = (X - self.center) @ self.feature_transform
        if self.has_intercept:  # The intercept's row has few entries that are not zero.
            for index in np.flatnonzero(self.transform[0]):
                design[:, index] += self.transform[0, index]
        return design

    def compute_logits(self, parameters: Array, design: Array, offsets: Array | float) -> Array:
        """Return logits of shape (rows, classes), given `offsets` of shape (classes - 1, rows)."""
        logits = np.zeros((self.class_count, len(design)))
        logits[1:] = parameters.reshape(self.class_count - 1, -1) @ design.T + offsets
        return logits.T  # NumPy reduces slowly along a short contiguous axis.

    def to_parameters(self, coefficients: Coefficients) -> Array:
        """Return the parameters that give the same probabilities as an estimator's coefficients."""
        coef, rank = coefficients.coef, self.rank
        if self.has_intercept:
            coef = np.column_stack([coefficients.intercept + coef @ self.center, coef])
        coef = coef if self.class_count == 2 else coef[1:] - coef[0]
        if rank is None:
            columns, rows = self.transform.T.nonzero()  # Each column has one entry.
            return (coef[:, rows] / self.transform[rows, columns]).ravel()
        coef = coef[:, rank.independent] + coef[:, rank.aliased] @ rank.combinations.T
        return solve_triangular(self.transform[rank.independent], coef.T, lower=False).T.ravel()

    def to_coefficients(self, parameters: Array) -> Coefficients:
        """Return an estimator's coefficients, which for a multinomial sum to zero over classes."""
        coef = parameters.reshape(self.class_count - 1, -1) @ self.class_coefficient_map.T
        if self.class_count > 2:
            coef = np.r_[np.zeros_like(coef[:1]), coef]
            coef -= coef.mean(0)
        intercept = coef[:, 0].copy() if self.has_intercept else np.zeros(len(coef))
        return Coefficients(coef[:, self.has_intercept :].copy(), intercept)

    def is_estimable(self, rows: Array) -> Array:
        """Return whether each row satisfies the linear dependences among the training columns.

        Only then is its product with the coefficients unique. `rows` has a column for each term,
        or holds differences between rows of X, without the intercept's column.
        """
        if (rank := self.rank) is None:
            return np.ones(len(rows), bool)
        rows = np.pad(rows, ((0, 0), (self.term_count - rows.shape[1], 0)))
        if self.has_intercept:
            rows[:, 1:] -= rows[:, :1] * self.center
        independent, norms = rows[:, rank.independent], rank.column_norms
        errors = np.abs(rows[:, rank.aliased] - independent @ rank.combinations)
        row_scales = np.abs(independent / norms).sum(1, keepdims=True)
        scales = row_scales * (norms @ np.abs(rank.combinations))
        return (errors <= ESTIMABILITY_TOLERANCE * scales).all(1)

    def build_drop_constraints(self, columns: list[int]) -> Array:
        """Return the matrix A for which A @ parameters = 0 is the model without these `columns`.

        An aliased column can replace one that is dropped, which then needs no constraint.
        """
        is_dropped = np.zeros(self.term_count, bool)
        is_dropped[self.has_intercept :][columns] = True
        if (rank := self.rank) is None:
            return self._repeat_for_classes(self.class_coefficient_map[is_dropped])
        norms, is_removed = rank.column_norms[:, None], is_dropped[rank.independent]
        replacements = (rank.combinations * norms)[:, ~is_dropped[rank.aliased]]
        replacement_norms = np.linalg.norm(replacements, axis=0).clip(min=TINY)
        vectors, singular_values, _ = np.linalg.svd(replacements[is_removed] / replacement_norms)
        # Constrain only the directions that the remaining aliased columns do not span.
        unreplaced = vectors[:, (singular_values > MIN_SINGULAR_VALUE).sum() :]
        removed_map = (self.class_coefficient_map[rank.independent] * norms)[is_removed]
        return self._repeat_for_classes(unreplaced.T @ removed_map)
