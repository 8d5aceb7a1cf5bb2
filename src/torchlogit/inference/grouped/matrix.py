"""The matrix of indicators, or of slopes, that fixed effects and random effects share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from torchlogit.backends.cpu import split_rows
from torchlogit.backends.cpu.kernels import categorical as kernels
from torchlogit.common.arrays import Array

type LevelRanges = Iterator[tuple[int, int]]
"""The (first, last) ranges of primary levels that one thread processes."""

ROW_CHUNK_SIZE = 2**14  # A chunk's temporary arrays stay in the cache.
ENTRY_NANOSECONDS = 2  # The time to read or write one entry through its column index.


class FactorColumns(NamedTuple):
    """One factor's columns: `width` of them for each level."""

    codes: Array
    """Each row's level."""
    level_count: int
    width: int = 1


def label_components(
    sources: Array, source_count: int, targets: Sequence[Array], target_count: int
) -> tuple[Array, Array]:
    """Label the connected components of a bipartite graph, for its source and its target nodes.

    It has an edge from each of `sources` to the same index of each array in `targets`.
    """
    parents = np.arange(source_count + target_count)
    for nodes in targets:
        kernels.merge_components(sources, nodes, source_count, parents)
    labels = (np.cumsum(parents == np.arange(len(parents))) - 1)[parents]
    return labels[:source_count], labels[source_count:]


class SchurBlocks(NamedTuple):
    """The diagonal blocks of the Schur complement, one for each connected component."""

    layout: kernels.SchurLayout
    column_stacks: list[Array]
    """For each size of block, the secondary columns, with shape (blocks, size)."""

    @property
    def max_size(self) -> int:
        return max((stack.shape[1] for stack in self.column_stacks), default=0)

    @property
    def element_count(self) -> int:
        return sum(stack.size * stack.shape[1] for stack in self.column_stacks)

    def split_elements(self, elements: Array) -> Iterator[Array]:
        """Yield a view of the flat `elements` for each stack, with shape (blocks, size, size)."""
        for stack in self.column_stacks:
            start, (count, size) = self.layout.row_offsets[stack[0, 0]], stack.shape
            yield elements[start : start + count * size * size].reshape(count, size, size)


@dataclass(frozen=True)
class CategoricalMatrix:
    """A sparse matrix Z with a block of columns for each factor, ordered by level.

    The first factor is the *primary* one, and the rows are sorted by its level. The columns of the
    others are *secondary*. Memory is linear in the numbers of rows and levels.
    """

    entries: kernels.Entries
    factors: Sequence[FactorColumns]

    @classmethod
    def from_factors(cls, factors: Sequence[FactorColumns]) -> Self:
        """Return the matrix whose entries are all 1."""
        primary = factors[0]
        indptr = np.r_[0, np.bincount(primary.codes, minlength=primary.level_count).cumsum()]
        columns = np.empty((sum(factor.width for factor in factors), len(primary.codes)), np.int32)
        entry = offset = 0
        for index, (codes, level_count, width) in enumerate(factors):
            np.add(
                codes * width, np.arange(offset, offset + width)[:, None], columns[entry:][:width]
            )
            entry, offset = entry + width, offset + level_count * width * (index > 0)
        return cls(kernels.Entries(indptr, columns, np.ones(columns.shape), primary.width), factors)

    def with_values(self, values: Array) -> Self:
        """Return the matrix that has `values`, of shape (entries, rows), in the same pattern."""
        return replace(self, entries=self.entries._replace(values=values))

    @property
    def row_count(self) -> int:
        return len(self.factors[0].codes)

    @property
    def primary_count(self) -> int:
        """The number of primary columns."""
        return self.factors[0].level_count * self.factors[0].width

    @property
    def secondary_count(self) -> int:
        """The number of secondary columns."""
        return sum(factor.level_count * factor.width for factor in self.factors[1:])

    @property
    def column_count(self) -> int:
        return self.primary_count + self.secondary_count

    def split_by_factor(self, vector: Array) -> list[Array]:
        """Return a view of `vector` for each factor, with shape (levels, width)."""
        parts = np.split(vector, np.cumsum([x.level_count * x.width for x in self.factors[:-1]]))
        return [part.reshape(-1, x.width) for part, x in zip(parts, self.factors, strict=True)]

    def split_levels[T](self, job: Callable[[LevelRanges], T], row_nanoseconds: float) -> list[T]:
        """Run `job` on each thread's ranges of primary levels, and return the results in order."""
        indptr, row_count = self.entries.indptr, self.row_count

        def find_level(fraction: float) -> int:
            return int(indptr.searchsorted(int(fraction * row_count)))

        return split_rows(job, len(indptr) - 1, row_count * row_nanoseconds, find_row=find_level)

    def iter_row_chunks(self, ranges: LevelRanges) -> Iterator[slice]:
        """Yield the rows of the `ranges` of levels, in slices of at most `ROW_CHUNK_SIZE`."""
        for first, last in ranges:
            stop = int(self.entries.indptr[last])
            for start in range(self.entries.indptr[first], stop, ROW_CHUNK_SIZE):
                yield slice(start, min(start + ROW_CHUNK_SIZE, stop))

    def add_product(self, vector: Array, out: Array) -> Array:
        """Add Z @ `vector` to `out`, and return `out`."""
        primary, secondary = np.split(np.ascontiguousarray(vector), [self.primary_count])

        def add_rows(ranges: LevelRanges) -> None:
            for first, last in ranges:
                start, stop = self.entries.indptr[[first, last]]
                kernels.add_product(self.entries, primary, secondary, out, start, stop)

        self.split_levels(add_rows, ENTRY_NANOSECONDS * len(self.entries.columns))
        return out

    def multiply_transposed(self, vector: Array) -> Array:
        """Return Z' @ `vector`."""
        out = np.zeros(self.column_count)

        def sum_rows(ranges: LevelRanges) -> Array:
            secondary = np.zeros(self.secondary_count)
            for first, last in ranges:
                bounds = self.entries.indptr[[first, last]]
                kernels.add_transposed_product(self.entries, vector, out, secondary, *bounds)
            return secondary

        parts = self.split_levels(sum_rows, ENTRY_NANOSECONDS * len(self.entries.columns))
        out[self.primary_count :] = sum(parts)
        return out

    def compute_cross_products(self, columns: Array, weights: Array) -> tuple[Array, Array]:
        """Return X'WX and Z'WX, where X has the dense `columns`, of shape (columns, rows)."""
        count = len(columns)
        cross = np.zeros((self.column_count, count))

        def sum_rows(ranges: LevelRanges) -> tuple[Array, Array]:
            gram, secondary = np.zeros((count, count)), np.zeros((self.secondary_count, count))
            for rows in self.iter_row_chunks(ranges):
                block = columns[:, rows] * weights[rows]
                gram += block @ columns[:, rows].T
                kernels.add_cross_product(self.entries, block, cross, secondary, rows.start)
            return gram, secondary

        nanoseconds = ENTRY_NANOSECONDS * len(self.entries.columns) * count
        grams, parts = zip(*self.split_levels(sum_rows, nanoseconds), strict=True)
        cross[self.primary_count :] = sum(parts)
        return np.sum(grams, 0), cross

    def find_schur_blocks(self) -> SchurBlocks:
        """Group the secondary columns that are connected through rows and primary levels."""
        primary, count = self.factors[0], self.secondary_count
        targets = list(self.entries.columns[primary.width :])
        labels = label_components(primary.codes, primary.level_count, targets, count)[1]
        sizes = np.bincount(labels)[labels]
        order = np.lexsort((labels, sizes))
        row_offsets, positions = np.empty(count, np.intp), np.empty(count, np.intp)
        row_offsets[order] = sizes[order].cumsum() - sizes[order]
        stacks = [order[sizes[order] == size].reshape(-1, size) for size in np.unique(sizes)]
        for stack in stacks:
            positions[stack] = np.arange(stack.shape[1])
        return SchurBlocks(kernels.SchurLayout(row_offsets, positions), stacks)


class SortedRows(NamedTuple):
    """The `CategoricalMatrix` of some rows, and how it reorders rows, factors and levels."""

    matrix: CategoricalMatrix
    rows: Array
    """The input row of each row of `matrix`."""
    factor_indices: list[int]
    """The input factor of each factor of `matrix`."""
    level_masks: list[Array]
    """For each factor of `matrix`, marks the input levels that have a row."""


def sort_rows(factors: Sequence[FactorColumns], rows: Array) -> SortedRows:
    """Build the matrix of `rows`. The factor with the most columns becomes the primary one."""
    codes = [factor.codes.take(rows) for factor in factors]
    counts = [np.bincount(x, minlength=y.level_count) for x, y in zip(codes, factors, strict=True)]
    sizes = [np.count_nonzero(x) * y.width for x, y in zip(counts, factors, strict=True)]
    indices = sorted(range(len(factors)), key=lambda index: -sizes[index])
    order, primary_counts = np.empty(len(rows), np.intp), counts[indices[0]]
    cursors = primary_counts.cumsum() - primary_counts
    kernels.sort_by_code(codes[indices[0]].astype(np.intp, copy=False), cursors, order)
    masks, renumbered = [counts[index] > 0 for index in indices], []
    for index, mask in zip(indices, masks, strict=True):
        new_codes = (mask.cumsum(dtype=np.int32) - 1).take(codes[index]).take(order)
        renumbered.append(FactorColumns(new_codes, int(mask.sum()), factors[index].width))
    return SortedRows(CategoricalMatrix.from_factors(renumbered), rows.take(order), indices, masks)
