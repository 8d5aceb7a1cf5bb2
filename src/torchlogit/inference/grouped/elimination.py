"""Solve linear systems with H = Z'WZ + diag(ridge), for a `CategoricalMatrix` Z.

The primary factor's part of H is block diagonal, and is eliminated exactly. That leaves the Schur
complement S on the secondary columns. The subclasses factorize S, invert it, or apply conjugate
gradients to it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import lapack

from torchlogit.backends.cpu.kernels import categorical as kernels
from torchlogit.backends.cpu.kernels.products import GROUP_SIZE
from torchlogit.common.arrays import Array
from torchlogit.common.linalg import cholesky, cholesky_solve
from torchlogit.fitting.unpenalized import invert_positive_definite
from torchlogit.inference.grouped.matrix import (
    ENTRY_NANOSECONDS,
    CategoricalMatrix,
    LevelRanges,
    SchurBlocks,
)

MAX_SCHUR_SIZE = 5000
"""The largest dense block of S. It takes 200 MB, and seconds to invert."""
MAX_SCHUR_ELEMENTS = 2 * MAX_SCHUR_SIZE**2
"""The limit on the elements of all dense blocks together."""

_MAX_THREAD_LOCAL_ELEMENTS = 2**22  # A larger S is summed by one thread, to bound memory.
# Without a ridge, S is singular. This fraction of the diagonal of Z'WZ exceeds its rounding error,
# and grows by the second factor if it does not.
_RELATIVE_SHIFT, _SHIFT_GROWTH, _MAX_SHIFT_COUNT = 1e-12, 100, 6
_MIN_PIVOT = 1e-9  # Relative to the diagonal of Z'WZ, a smaller pivot is rounding error.
_MIN_FRACTION = 1e-8  # Bounds the preconditioner: the diagonal of S is 0 for a redundant column.
_MIN_RELATIVE_RESIDUAL = 1e-13  # Relative to the targets before elimination: their rounding error.
_NO_GROUPS = np.empty((0, GROUP_SIZE))


class IterationLimitError(ArithmeticError):
    """Conjugate gradients did not reach their tolerance."""


class Elimination(ABC):
    """H with its primary factor eliminated. `weights` must not change while it is in use."""

    def __init__(self, matrix: CategoricalMatrix, weights: Array, ridge: Array) -> None:
        self._matrix, self._weights = matrix, weights
        self._secondary_ridge = ridge[matrix.primary_count :]
        _, level_count, width = matrix.factors[0]
        blocks = np.empty((level_count, width, width))

        def sum_blocks(ranges: LevelRanges) -> None:
            for first, last in ranges:
                kernels.sum_level_blocks(matrix.entries, weights, blocks, first, last)

        matrix.split_levels(sum_blocks, width**2)
        np.einsum("ljj->lj", blocks)[:] += ridge[: matrix.primary_count].reshape(-1, width)
        self._primary_log_determinant = _invert_blocks(blocks)
        self._inverse_blocks = blocks

    def solve(self, targets: Array) -> Array:
        """Return inv(H) @ `targets`, a vector or a matrix."""
        matrix, columns = self._matrix, targets if targets.ndim == 2 else targets[:, None]
        if not matrix.secondary_count:
            blocks = self._inverse_blocks
            by_level = columns.reshape(*blocks.shape[:2], columns.shape[1])
            solution = blocks * by_level if blocks.shape[1] == 1 else blocks @ by_level
            return solution.reshape(targets.shape)
        solution = np.empty(columns.shape)
        for start in range(0, columns.shape[1], GROUP_SIZE):
            part = columns[:, start : start + GROUP_SIZE]
            padded, count = np.zeros((len(part), GROUP_SIZE)), part.shape[1]
            padded[:, :count] = part
            primary, secondary = np.split(padded, [matrix.primary_count])
            known = self._substitute(primary, _NO_GROUPS, len(secondary))[1]
            secondary = self._solve_schur(secondary - known, abs(secondary) + abs(known))
            primary = self._substitute(primary, np.ascontiguousarray(secondary), 0)[0]
            np.concatenate(
                [primary[:, :count], secondary[:, :count]], out=solution[:, start:][:, :count]
            )
        return solution.reshape(targets.shape)

    def solve_quadratic(self, targets: Array) -> tuple[Array, Array]:
        """Return inv(H) @ `targets`, and the quadratic form `targets`.T @ inv(H) @ `targets`."""
        solution = self.solve(targets)
        return solution, targets.T @ solution

    @abstractmethod
    def _solve_schur(self, targets: Array, magnitudes: Array) -> Array:
        """Return inv(S) @ `targets`, which are differences of values of size `magnitudes`."""

    def _substitute(self, targets: Array, secondary: Array, out_count: int) -> tuple[Array, Array]:
        """Return the primary solution given `secondary`, and the secondary rows of Z'WZ @ both.

        An empty `secondary` stands for zeros, and `out_count=0` skips the second result.
        """
        entries, primary = self._matrix.entries, np.empty_like(targets)
        arguments = entries, self._weights, self._inverse_blocks, targets, primary, secondary

        def sum_levels(ranges: LevelRanges) -> Array:
            out = np.zeros((out_count, GROUP_SIZE))
            for first, last in ranges:
                kernels.substitute_primary(*arguments, out, first, last)
            return out

        parts = self._matrix.split_levels(sum_levels, ENTRY_NANOSECONDS * len(entries.columns))
        return primary, np.sum(parts, 0)

    def _create_scratch(self) -> kernels.LevelScratch:
        count, width = self._matrix.secondary_count, self._matrix.entries.width
        return kernels.LevelScratch(*np.zeros((3, count), np.intp), *np.empty((2, width, count)))

    def _sum_schur(self, layout: kernels.SchurLayout, size: int, is_diagonal: bool) -> Array:
        """Return the flat matrix T for which S = T + T'."""
        matrix = self._matrix
        arguments = matrix.entries, self._weights, self._inverse_blocks, layout, is_diagonal

        def sum_levels(ranges: LevelRanges) -> Array:
            out, scratch = np.zeros(size), self._create_scratch()
            for first, last in ranges:
                kernels.add_schur_complement(*arguments, scratch, out, first, last)
            return out

        if size > _MAX_THREAD_LOCAL_ELEMENTS:
            total = sum_levels(iter([(0, matrix.factors[0].level_count)]))
        else:
            total, *others = matrix.split_levels(sum_levels, estimate_schur_nanoseconds(matrix))
            for other in others:
                total += other
        total[layout.row_offsets + layout.positions] += self._secondary_ridge / 2
        return total

    def _compute_schur(self, blocks: SchurBlocks) -> Array:
        """Return the flat dense blocks of S."""
        elements = self._sum_schur(blocks.layout, blocks.element_count, is_diagonal=False)
        for stack in blocks.split_elements(elements):
            stack += stack.mT
        return elements


def _invert_blocks(blocks: Array) -> float:
    """Invert a stack of positive definite matrices in place, and sum their log determinants."""
    if blocks.shape[1] > 1:
        return float(invert_positive_definite(blocks).sum())
    return -float(np.log(np.reciprocal(blocks, out=blocks)).sum())


def estimate_schur_nanoseconds(matrix: CategoricalMatrix) -> float:
    """Estimate the time for each row to sum the dense S, which is quadratic in a level's size."""
    entries = matrix.entries
    counts = np.diff(entries.indptr) * float(len(entries.columns) - entries.width)
    counts = np.minimum(counts, matrix.secondary_count)
    pair_count = entries.width * float(counts @ counts) / 2
    return ENTRY_NANOSECONDS * (len(entries.columns) ** 2 + pair_count / matrix.row_count)


def can_store_schur(blocks: SchurBlocks) -> bool:
    """Return whether the dense blocks of S are within the limits on their size."""
    return blocks.max_size <= MAX_SCHUR_SIZE and blocks.element_count <= MAX_SCHUR_ELEMENTS


class IndicatorSystem(NamedTuple):
    """H for a matrix of indicators, with a ridge that may be 0."""

    matrix: CategoricalMatrix
    weights: Array
    ridge: Array
    diagonal: Array
    """The diagonal of Z'WZ."""

    @classmethod
    def from_weights(cls, matrix: CategoricalMatrix, weights: Array) -> Self:
        return cls(
            matrix, weights, np.zeros(matrix.column_count), matrix.multiply_transposed(weights)
        )


class CholeskyElimination(Elimination):
    """Factorizes S for a matrix of indicators. Where H is singular, it returns any solution."""

    def __init__(self, system: IndicatorSystem, blocks: SchurBlocks) -> None:
        super().__init__(system.matrix, system.weights, system.ridge)
        self._blocks, self._diagonal = blocks, system.diagonal[system.matrix.primary_count :]

    def _iter_stacks(self) -> Iterator[tuple[Array, Array]]:
        """Compute S, and yield the columns and the elements of its blocks of each size."""
        stacks = self._blocks.split_elements(self._compute_schur(self._blocks))
        return zip(self._blocks.column_stacks, stacks, strict=True)

    def compute_rank(self) -> int:
        """Return the rank of H, by pivoted Cholesky factorization."""
        scales, rank = self._diagonal**-0.5, self._matrix.primary_count
        for columns, stack in self._iter_stacks():
            for scale, block in zip(scales[columns], stack, strict=True):
                scaled = block * scale * scale[:, None]
                if scaled.max() > _MIN_PIVOT:  # LAPACK does not test the first pivot.
                    rank += lapack.dpstrf(scaled, _MIN_PIVOT)[2]
        return int(rank)

    @cached_property
    def _factors(self) -> list[tuple[Array, Array]]:
        results = []
        for columns, stack in self._iter_stacks():
            for exponent in range(_MAX_SHIFT_COUNT):
                shift = _RELATIVE_SHIFT * _SHIFT_GROWTH**exponent
                np.einsum("bjj->bj", stack)[:] += shift * self._diagonal[columns]
                factors, failed = cholesky(stack)
                if not failed.any():
                    break
            results.append((columns, factors))
        return results

    def _solve_schur(self, targets: Array, magnitudes: Array) -> Array:
        solution = np.empty_like(targets)
        for columns, factors in self._factors:
            solution[columns] = cholesky_solve(factors, targets[columns])
        return solution


class IterativeElimination(Elimination):
    """Solves with S by conjugate gradients and a Jacobi preconditioner, for indicators.

    It stores nothing larger than the columns, and raises `IterationLimitError` at `max_iter`.
    """

    def __init__(
        self, system: IndicatorSystem, tolerance: float, max_iter: int, fractions: Array | None
    ) -> None:
        """`fractions` may be those of a similar system, which saves computing them."""
        super().__init__(system.matrix, system.weights, system.ridge)
        self._tolerance, self._max_iter, self.iteration_count = tolerance, max_iter, 0
        self._diagonal = system.diagonal[system.matrix.primary_count :, None]
        self._residuals: list[Array] = []
        diagonal = self._diagonal + self._secondary_ridge[:, None]
        if fractions is None:
            count = len(diagonal)
            layout = kernels.SchurLayout(np.arange(count), np.zeros(count, np.intp))
            fractions = 2 * self._sum_schur(layout, count, is_diagonal=True)[:, None] / diagonal
        self.fractions: Array = fractions
        """The diagonal of S, divided by that of H."""
        self._preconditioner = 1 / (fractions.clip(min=_MIN_FRACTION) * diagonal)

    def solve_quadratic(self, targets: Array) -> tuple[Array, Array]:
        self._residuals = []
        solution, form = super().solve_quadratic(targets)
        # This term leaves an error of the order of the squared tolerance.
        residuals = np.hstack(self._residuals)[:, : len(form)]
        return solution, form + solution[self._matrix.primary_count :].T @ residuals

    def _solve_schur(self, targets: Array, magnitudes: Array) -> Array:
        shift = self._secondary_ridge[:, None] + _RELATIVE_SHIFT * self._diagonal
        no_targets = np.zeros((self._matrix.primary_count, GROUP_SIZE))
        solution, residuals = np.zeros_like(targets), targets.copy()
        directions = self._preconditioner * residuals
        norms = _dot_columns(residuals, directions)
        noise = _MIN_RELATIVE_RESIDUAL**2 * _dot_columns(magnitudes, magnitudes / self._diagonal)
        noise += _MIN_RELATIVE_RESIDUAL**2 * self._diagonal.sum()  # For a gradient close to 0.
        max_norms = np.maximum(self._tolerance**2 * norms, noise)
        for iteration in range(self._max_iter):
            if not (is_active := norms > max_norms).any():
                self._residuals.append(residuals)
                self.iteration_count = max(self.iteration_count, iteration)
                return solution
            products = (
                self._substitute(no_targets, directions, len(directions))[1] + shift * directions
            )
            curvatures = _dot_columns(directions, products)
            is_active &= curvatures > 0
            lengths = np.where(is_active, norms / curvatures, 0)
            solution += lengths * directions
            residuals -= lengths * products
            preconditioned, previous_norms = self._preconditioner * residuals, norms
            norms = np.where(is_active, _dot_columns(residuals, preconditioned), 0)
            directions = (
                preconditioned + np.where(is_active, norms / previous_norms, 0) * directions
            )
        raise IterationLimitError


def _dot_columns(left: Array, right: Array) -> Array:
    return np.einsum("ij,ij->j", left, right)


class InverseParts(NamedTuple):
    """The parts of inv(H) that Laplace's approximation needs."""

    row_products: Array
    """Shape (entries, rows): Z @ inv(H), at the columns where Z has entries."""
    level_blocks: list[Array]
    """For each factor, the diagonal blocks of its levels, with shape (levels, width, width)."""


class InverseElimination(Elimination):
    """Inverts S, which a ridge of 1 keeps well conditioned, and computes log(det(H))."""

    def __init__(self, matrix: CategoricalMatrix, weights: Array, blocks: SchurBlocks) -> None:
        super().__init__(matrix, weights, np.ones(matrix.column_count))
        self._blocks = blocks
        self._inverse = self._compute_schur(blocks) if matrix.secondary_count else np.empty(0)
        self._stacks = list(blocks.split_elements(self._inverse))
        self.log_determinant = sum(map(_invert_blocks, self._stacks), self._primary_log_determinant)

    def _solve_schur(self, targets: Array, magnitudes: Array) -> Array:
        solution = np.empty_like(targets)
        for columns, inverses in zip(self._blocks.column_stacks, self._stacks, strict=True):
            solution[columns] = inverses @ targets[columns]
        return solution

    def compute_inverse_parts(self) -> InverseParts:
        """Return the selected elements of inv(H), without forming the rest."""
        matrix, layout = self._matrix, self._blocks.layout
        products, primary = (
            np.empty_like(matrix.entries.values),
            np.empty_like(self._inverse_blocks),
        )
        arguments = matrix.entries, self._weights, self._inverse_blocks, layout, self._inverse

        def multiply_rows(ranges: LevelRanges) -> None:
            scratch = self._create_scratch()
            for first, last in ranges:
                kernels.multiply_rows_by_inverse(
                    *arguments, scratch, primary, products, first, last
                )

        matrix.split_levels(multiply_rows, estimate_schur_nanoseconds(matrix))
        columns = matrix.split_by_factor(np.arange(-matrix.primary_count, matrix.secondary_count))
        secondary = [
            self._inverse[layout.row_offsets[x][:, :, None] + layout.positions[x][:, None]]
            for x in columns[1:]
        ]
        return InverseParts(products, [primary, *secondary])
