"""Which levels of fixed effects have a finite estimate, and how many of them are identified."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components

from torchlogit.common.arrays import Array
from torchlogit.inference.grouped.matrix import CategoricalMatrix, FactorColumns, label_components


class ConstantLevels(NamedTuple):
    """The result of dropping the levels whose outcome is constant, until none is left."""

    rows: Array
    """The rows that remain."""
    limits: list[Array]
    """For each level of each factor: 0, or the sign of its infinite effect divided by the round
    in which it was dropped. Of two infinite effects, the one that was dropped first dominates."""


def drop_constant_levels(
    factors: Sequence[FactorColumns], class_indices: Array, rows: Array
) -> ConstantLevels:
    """Drop from `rows` each level that has only one class, and repeat on the remaining rows."""

    def count_classes(factor: FactorColumns, rows: Array) -> Array:
        cells = 2 * factor.codes.take(rows) + class_indices.take(rows)
        return np.bincount(cells, minlength=2 * factor.level_count).reshape(-1, 2)

    counts = [count_classes(factor, rows) for factor in factors]
    limits, round_number = [np.zeros(factor.level_count) for factor in factors], 1
    while True:
        is_dropped = np.zeros(len(rows), bool)
        for factor, count, limit in zip(factors, counts, limits, strict=True):
            signs = np.sign(count[:, 1]) - np.sign(count[:, 0])
            if signs.any():
                limit += signs / round_number
                is_dropped |= (signs != 0).take(factor.codes.take(rows))
        if not is_dropped.any():
            return ConstantLevels(rows, limits)
        for factor, count in zip(factors, counts, strict=True):
            count -= count_classes(factor, rows[is_dropped])
        rows, round_number = rows[~is_dropped], round_number + 1


def find_separating_effects(matrix: CategoricalMatrix, signs: Array) -> Array:
    """Return effects that add at least 1 to the margin of each row that two factors separate.

    They leave the other margins unchanged. In the graph of two factors' levels, a row is an edge
    whose direction is its outcome. It is separated unless it lies on a cycle.
    """
    effects = np.zeros(matrix.column_count)
    pairs = combinations(zip(matrix.factors, matrix.split_by_factor(effects), strict=True), 2)
    for (first, first_effects), (second, second_effects) in pairs:
        nodes, count = (
            (first.codes, second.codes + first.level_count),
            first.level_count + second.level_count,
        )
        sources, targets = np.where(signs < 0, nodes, nodes[::-1])
        graph = sparse.csr_array((np.ones(len(signs)), (sources, targets)), (count, count))
        labels = connected_components(graph, connection="strong")[1]
        sources, targets = labels[sources], labels[targets]
        sources, targets = sources[sources != targets], targets[sources != targets]
        depths = np.zeros(labels.max() + 1)  # The longest path to each strong component.
        while (is_shallow := depths[targets] <= depths[sources]).any():
            np.maximum.at(depths, targets[is_shallow], depths[sources[is_shallow]] + 1)
        depths = depths[labels] - np.median(depths[labels])
        first_effects[:, 0] += depths[: first.level_count]
        second_effects[:, 0] -= depths[first.level_count :]
    return effects


def label_pair(first: FactorColumns, second: FactorColumns) -> tuple[Array, Array]:
    """Label the levels of two factors by the connected component that their rows form."""
    return label_components(first.codes, first.level_count, [second.codes], second.level_count)


def count_components(first: FactorColumns, second: FactorColumns) -> int:
    """Return the number of connected components, which is that of the redundant effects."""
    return int(label_pair(first, second)[0].max()) + 1


def find_essential_factors(matrix: CategoricalMatrix) -> list[FactorColumns]:
    """Return the factors that are not a coarser partition of the rows than an earlier one."""
    essential: list[FactorColumns] = []
    for factor in matrix.factors:
        if all(count_components(earlier, factor) < factor.level_count for earlier in essential):
            essential.append(factor)
    return essential


def bound_effect_rank(factors: Sequence[FactorColumns]) -> int:
    """Return an upper bound on the rank of Z, which is exact for one or two `factors`."""
    return sum(
        factor.level_count - max((count_components(x, factor) for x in factors[:index]), default=0)
        for index, factor in enumerate(factors)
    )
