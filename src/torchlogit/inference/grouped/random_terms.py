"""The covariance matrices of random effects, and their parameters.

A level's effects are T @ R @ u, where u is standard normal. T makes each term's slopes orthonormal
over the rows, so the fit does not depend on their units or origin. The parameters are the lower
triangle of the symmetric root R, and are unconstrained. A singular covariance is then an ordinary
minimum, and unlike with a Cholesky factor, it is one whichever direction has no variance.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.data import format_columns
from torchlogit.fitting.unpenalized import Reparameterization
from torchlogit.fitting.unpenalized.rank import decompose_rank, factorize_rows
from torchlogit.inference.formula.groups import GroupingFactor, RandomTerm

MAX_EFFECTS_PER_LEVEL = 10
MAX_COVARIANCE_PARAMETERS = 100
"""The final Hessian takes two gradients for each parameter."""


class RandomFactor(NamedTuple):
    """All random terms of one grouping factor, as one block-diagonal covariance matrix."""

    group: GroupingFactor
    names: list[str]
    transform: Array
    """T, with shape (effects, effects)."""
    blocks: list[slice]
    """The effects of each term, which are correlated only with each other."""
    term_indices: list[int]

    def stack_slopes(self, slopes: Sequence[Array]) -> Array:
        """Return this factor's columns of `slopes`, which has a matrix for each random term."""
        return np.concatenate([slopes[index] for index in self.term_indices], axis=1)

    @property
    def triangle(self) -> tuple[Array, Array]:
        """The row and the column in R of each parameter."""
        mask = block_diag(*(np.tri(block.stop - block.start) for block in self.blocks))
        rows, columns = mask.nonzero()
        return rows, columns


def build_random_factors(terms: Sequence[RandomTerm], rows: Array) -> list[RandomFactor]:
    """Merge the `terms` of each grouping factor, and standardize their slopes over `rows`."""
    factors = []
    for group in dict.fromkeys(term.group for term in terms):
        indices = [index for index, term in enumerate(terms) if term.group is group]
        names = [name for index in indices for name in terms[index].column_names]
        if len(names) > MAX_EFFECTS_PER_LEVEL:
            raise InputError(
                f"The group {group.name!r} has {len(names):,} random effects for each level, and "
                f"the limit is {MAX_EFFECTS_PER_LEVEL}. For a category with many levels, write "
                f"(1 | {group.name}) + (1 | {group.name}:category) instead of a slope."
            )
        transforms = [_compute_whitening(terms[index], rows) for index in indices]
        stops = np.cumsum([len(transform) for transform in transforms]).tolist()
        blocks = list(starmap(slice, pairwise([0, *stops])))
        factors.append(RandomFactor(group, names, block_diag(*transforms), blocks, indices))
    if (count := sum(len(x.triangle[0]) for x in factors)) > MAX_COVARIANCE_PARAMETERS:
        raise InputError(
            f"The random terms have {count:,} variances and correlations, and the limit is "
            f"{MAX_COVARIANCE_PARAMETERS}. Remove terms, or write || for uncorrelated effects."
        )
    return factors


def _compute_whitening(term: RandomTerm, rows: Array) -> Array:
    """Return T for which the `rows` of `term.Z @ T` have orthogonal columns of mean square 1."""
    names = term.column_names
    if names == ["Intercept"]:
        return np.ones((1, 1))
    center = np.zeros(len(names))
    rank = decompose_rank(factorize_rows([term.Z[rows]], center, has_intercept=False))
    if len(rank.aliased):
        raise InputError(
            f"The random slope of {format_columns(rank.aliased, names)} for {term.group.name!r} "
            "cannot be estimated: it is zero, or a linear combination of the term's other "
            "effects. Remove it from the random term."
        )
    return Reparameterization.from_rank(2, center, rank, len(rows)).transform


class RootLayout:
    """Converts between the covariance parameters and the root R of each factor."""

    def __init__(self, factors: Sequence[RandomFactor]) -> None:
        self._factors = factors
        self._triangles = [factor.triangle for factor in factors]
        self._stops = np.cumsum([len(rows) for rows, _ in self._triangles])
        self.parameter_count = int(self._stops[-1])

    def split_by_factor(self, parameters: Array) -> list[Array]:
        return np.split(parameters, self._stops[:-1])

    def to_roots(self, parameters: Array) -> list[Array]:
        roots = [np.zeros_like(factor.transform) for factor in self._factors]
        parts = self.split_by_factor(parameters)
        for root, (rows, columns), values in zip(roots, self._triangles, parts, strict=True):
            root[rows, columns] = root[columns, rows] = values
        return roots

    def to_parameters(self, roots: Sequence[Array]) -> Array:
        return np.concatenate([x[y] for x, y in zip(roots, self._triangles, strict=True)])

    def to_gradient(self, by_roots: Sequence[Array]) -> Array:
        """Return the gradient in the parameters, from that in each element of each root."""
        return self.to_parameters([x + x.T - np.diag(x.diagonal()) for x in by_roots])

    def iter_blocks(self, roots: Sequence[Array]) -> Iterator[tuple[int, slice, Array]]:
        """Yield the factor's index, the effects, and a view of the root, for each random term."""
        for index, (factor, root) in enumerate(zip(self._factors, roots, strict=True)):
            for block in factor.blocks:
                yield index, block, root[block, block]

    def to_semidefinite(self, parameters: Array, thresholds: Array | None = None) -> Array:
        """Return the parameters of the same covariances whose roots are positive semidefinite.

        With a threshold for each factor, smaller eigenvalues become 0.
        """
        roots = self.to_roots(parameters)
        for index, _, root in self.iter_blocks(roots):
            values, vectors = np.linalg.eigh(root)
            is_kept = np.abs(values) > (0 if thresholds is None else thresholds[index])
            root[:] = (vectors * np.abs(values) * is_kept) @ vectors.T
        return self.to_parameters(roots)
