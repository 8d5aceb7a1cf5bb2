"""Products with a categorical matrix Z, and the elimination of its primary factor from Z'WZ.

Rows are sorted by the level of the primary factor, and `first` and `last` bound a range of those
levels. In the comments, Z'WZ plus a ridge is [[D, B], [B', C]], where the block-diagonal D belongs
to the primary factor. The Schur complement is S = C - B' inv(D) B.
"""

from typing import NamedTuple

from torchlogit.backends.cpu.kernels.jit import kernel, routine, shared_routine, summing_routine
from torchlogit.backends.cpu.kernels.log_loss import differentiate_margin
from torchlogit.backends.cpu.kernels.memory import address, at, prefetch
from torchlogit.backends.cpu.kernels.products import GROUP_SIZE, add_group, allocate_group
from torchlogit.backends.cpu.kernels.small_linalg import clear
from torchlogit.common.arrays import Array

_MIN_VARIANCE = 1e-87  # About exp(-MAX_LOGIT_GAP). It keeps the curvature of every level above 0.
_PREFETCH_DISTANCE = 16  # In rows. It covers the latency of main memory.


class Entries(NamedTuple):
    """The entries of Z. Every row has the same number, and the first `width` are primary."""

    indptr: Array
    """The first row of each primary level, followed by the row count."""
    columns: Array
    """Shape (entries, rows). Primary and secondary columns are each numbered from 0."""
    values: Array
    """Shape (entries, rows)."""
    width: int


class SchurLayout(NamedTuple):
    """Element (a, b) of S is stored at the flat index `row_offsets[a] + positions[b]`."""

    row_offsets: Array
    positions: Array


class LevelScratch(NamedTuple):
    """One primary level's part of B, restricted to the secondary columns that its rows have."""

    indices: Array
    """The index of each secondary column in `columns`. Entries of other levels are stale."""
    columns: Array
    positions: Array
    cross: Array
    """Shape (width, secondary columns): the rows of B."""
    solved: Array
    """The rows of inv(D) B."""


@kernel
def sort_by_code(codes: Array, cursors: Array, order: Array) -> None:
    """Write the stable `order` of `codes`. `cursors` holds each code's first index in `order`."""
    for i in range(len(codes)):
        order[cursors[codes[i]]] = i
        cursors[codes[i]] += 1


@kernel
def copy_transposed(X: Array, rows: Array, out: Array, start: int, stop: int) -> None:
    """Set out[:, start:stop] to the transpose of X[rows[start:stop]]."""
    for i in range(start, stop):
        upcoming = rows[min(i + _PREFETCH_DISTANCE, stop - 1)]
        prefetch(address(at(X, (upcoming, 0))))
        prefetch(address(at(X, (upcoming, len(out) - 1))))
        for j in range(len(out)):
            out[j, i] = at(X, (rows[i], j))[0]


@routine
def _find_root(parents: Array, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def merge_components(sources: Array, targets: Array, target_offset: int, parents: Array) -> None:
    """Add edges to the union-find forest `parents`, and then point each node at its root."""
    for i in range(len(sources)):
        source = _find_root(parents, sources[i])
        target = _find_root(parents, target_offset + targets[i])
        parents[max(source, target)] = min(source, target)
    for node in range(len(parents)):
        parents[node] = parents[parents[node]]


@kernel
def add_product(
    entries: Entries, primary: Array, secondary: Array, out: Array, start: int, stop: int
) -> None:
    """Add Z @ [primary, secondary] to `out`, in the rows from `start` to `stop`."""
    target = at(out, start)
    for entry in range(len(entries.columns)):
        source = at(primary, 0) if entry < entries.width else at(secondary, 0)
        columns, values = at(entries.columns, (entry, start)), at(entries.values, (entry, start))
        for i in range(stop - start):
            target[i] += values[i] * source[columns[i]]


@kernel
def add_transposed_product(
    entries: Entries, vector: Array, primary: Array, secondary: Array, start: int, stop: int
) -> None:
    """Add Z' @ vector to [primary, secondary], for the rows from `start` to `stop`."""
    source = at(vector, start)
    for entry in range(len(entries.columns)):
        target = at(primary, 0) if entry < entries.width else at(secondary, 0)
        columns, values = at(entries.columns, (entry, start)), at(entries.values, (entry, start))
        for i in range(stop - start):
            target[columns[i]] += values[i] * source[i]


@kernel
def add_cross_product(
    entries: Entries, block: Array, primary: Array, secondary: Array, start: int
) -> None:
    """Add Z' @ block.T to [primary, secondary], where `block` covers the rows from `start`."""
    (count, row_count), source = block.shape, at(block, (0, 0))
    for entry in range(len(entries.columns)):
        out = at(primary, (0, 0)) if entry < entries.width else at(secondary, (0, 0))
        columns, values = at(entries.columns, (entry, start)), at(entries.values, (entry, start))
        for i in range(row_count):
            offset, value = columns[i] * count, values[i]
            for j in range(count):
                out[offset + j] += value * source[j * row_count + i]


@summing_routine
def sum_products(first: Array, second: Array, third: Array, count: int) -> float:
    """Return the sum of the element-wise product of `count` values at three pointers."""
    total = 0.0
    for i in range(count):
        total += first[i] * second[i] * third[i]
    return total


class RowState(NamedTuple):
    """The binary log loss of each row, as a function of its logit."""

    signs: Array
    """1 for a row of the modeled class, and otherwise -1."""
    weights: Array
    max_margin: float
    margins: Array
    """The signed logits, clipped from above at `max_margin`."""
    residuals: Array
    """The first derivatives of the weighted loss."""
    curvatures: Array
    """The second derivatives of the weighted loss."""


@kernel
def differentiate_rows(state: RowState, logits: Array, losses: Array, start: int) -> None:
    """Update `state` in len(losses) rows from `start`, and write their weighted `losses`.

    Each of their `logits` is replaced by the absolute change of its margin.
    """
    signs, weights, max_margin = at(state.signs, start), at(state.weights, start), state.max_margin
    margins, values, out = at(state.margins, start), at(logits, start), at(losses, 0)
    residuals, curvatures = at(state.residuals, start), at(state.curvatures, start)
    # LLVM vectorizes only loops with few pointers, so `curvatures` carries a value between them.
    for i in range(len(losses)):
        loss, error_probability, margin = differentiate_margin(signs[i] * values[i])
        out[i] = weights[i] * loss
        values[i], curvatures[i] = min(margin, max_margin), error_probability
    for i in range(len(losses)):
        error_probability, weight = curvatures[i], weights[i]
        residuals[i] = -signs[i] * weight * error_probability
        curvatures[i] = weight * max(error_probability * (1 - error_probability), _MIN_VARIANCE)
    for i in range(len(losses)):
        values[i], margins[i] = abs(values[i] - margins[i]), values[i]


@kernel
def sum_level_blocks(entries: Entries, weights: Array, out: Array, first: int, last: int) -> None:
    """Write each level's block of Z'WZ to `out`, of shape (levels, width, width)."""
    for level in range(first, last):
        start = entries.indptr[level]
        count = entries.indptr[level + 1] - start
        for j in range(entries.width):
            for k in range(j + 1):
                left, right = at(entries.values, (j, start)), at(entries.values, (k, start))
                total = sum_products(at(weights, start), left, right, count)
                out[level, j, k] = out[level, k, j] = total


@kernel
def substitute_primary(
    entries: Entries,
    weights: Array,
    inverse_blocks: Array,
    targets: Array,
    primary: Array,
    secondary: Array,
    out: Array,
    first: int,
    last: int,
) -> None:
    """Set primary = inv(D) (targets - B secondary), and add B' primary + C secondary to `out`.

    The four arrays have GROUP_SIZE columns. C does not include the ridge. An empty `secondary`
    stands for zeros, and an empty `out` is skipped.
    """
    width, entry_count = entries.width, len(entries.columns)
    known_count = entry_count if len(secondary) else width
    for level in range(first, last):
        start, offset = entries.indptr[level], level * width
        count, weight = entries.indptr[level + 1] - start, at(weights, start)
        clear(at(primary, (offset, 0)), width * GROUP_SIZE)
        for j in range(width):
            total, slopes = allocate_group(primary), at(entries.values, (j, start))
            add_group(total, 1.0, at(targets, (offset + j, 0)))
            for entry in range(width, known_count):
                columns = at(entries.columns, (entry, start))
                values = at(entries.values, (entry, start))
                for i in range(count):
                    factor = -weight[i] * slopes[i] * values[i]
                    add_group(total, factor, at(secondary, (columns[i], 0)))
            for k in range(width):
                add_group(at(primary, (offset + k, 0)), inverse_blocks[level, k, j], total)
        if not len(out):
            continue
        if width == 1 and entry_count == 2:  # The most common case needs no inner loops.
            slopes, values = at(entries.values, (0, start)), at(entries.values, (1, start))
            columns = at(entries.columns, (1, start))
            for i in range(count):
                total = allocate_group(primary)
                add_group(total, slopes[i], at(primary, (offset, 0)))
                if known_count > width:
                    add_group(total, values[i], at(secondary, (columns[i], 0)))
                add_group(at(out, (columns[i], 0)), weight[i] * values[i], total)
            continue
        for i in range(start, start + count):
            total = allocate_group(primary)
            for j in range(width):
                add_group(total, entries.values[j, i], at(primary, (offset + j, 0)))
            for entry in range(width, known_count):
                source = at(secondary, (entries.columns[entry, i], 0))
                add_group(total, entries.values[entry, i], source)
            for entry in range(width, entry_count):
                factor = weights[i] * entries.values[entry, i]
                add_group(at(out, (entries.columns[entry, i], 0)), factor, total)


@shared_routine
def _load_level(
    entries: Entries,
    weights: Array,
    inverse_blocks: Array,
    layout: SchurLayout,
    level: int,
    scratch: LevelScratch,
) -> int:
    """Fill `scratch` for `level`, and return its number of distinct secondary columns."""
    width, count, start = entries.width, 0, entries.indptr[level]
    row_count, weight = entries.indptr[level + 1] - start, at(weights, start)
    indices, distinct = at(scratch.indices, 0), at(scratch.columns, 0)
    for entry in range(width, len(entries.columns)):
        columns = at(entries.columns, (entry, start))
        for i in range(row_count):
            column = columns[i]
            if not (indices[column] < count and distinct[indices[column]] == column):
                indices[column], distinct[count] = count, column
                at(scratch.positions, count)[0] = at(layout.positions, column)[0]
                count += 1
    for j in range(width):
        cross, slopes = at(scratch.cross, (j, 0)), at(entries.values, (j, start))
        clear(cross, count)
        for entry in range(width, len(entries.columns)):
            columns, values = (
                at(entries.columns, (entry, start)),
                at(entries.values, (entry, start)),
            )
            for i in range(row_count):
                cross[indices[columns[i]]] += weight[i] * slopes[i] * values[i]
    for j in range(width):
        solved = at(scratch.solved, (j, 0))
        clear(solved, count)
        for k in range(width):
            cross, factor = at(scratch.cross, (k, 0)), inverse_blocks[level, j, k]
            for a in range(count):
                solved[a] += factor * cross[a]
    return count


@kernel
def add_schur_complement(
    entries: Entries,
    weights: Array,
    inverse_blocks: Array,
    layout: SchurLayout,
    is_diagonal: bool,
    scratch: LevelScratch,
    out: Array,
    first: int,
    last: int,
) -> None:
    """Add a matrix T to the flat `out`, such that T + T' is these levels' part of S.

    The ridge of C is not included. With `is_diagonal`, only the diagonal is computed.
    """
    width, positions = entries.width, at(scratch.positions, 0)
    for level in range(first, last):
        count = _load_level(entries, weights, inverse_blocks, layout, level, scratch)
        for j in range(width):
            cross, solved = at(scratch.cross, (j, 0)), at(scratch.solved, (j, 0))
            for a in range(count):
                row, factor = at(out, layout.row_offsets[scratch.columns[a]]), cross[a]
                row[positions[a]] -= factor * solved[a] / 2
                for b in range(0 if is_diagonal else a):
                    row[positions[b]] -= factor * solved[b]
    for entry in range(width, len(entries.columns)):
        for other in range(entry if is_diagonal else width, entry + 1):
            factor = 0.5 if other == entry else 1.0
            for i in range(entries.indptr[first], entries.indptr[last]):
                row = at(out, layout.row_offsets[entries.columns[entry, i]])
                product = weights[i] * entries.values[entry, i] * entries.values[other, i]
                row[layout.positions[entries.columns[other, i]]] += factor * product


@summing_routine
def _dot_gathered(values: Array, source: Array, indices: Array, count: int) -> float:
    total = 0.0
    for a in range(count):
        total += values[a] * source[indices[a]]
    return total


@kernel
def multiply_rows_by_inverse(
    entries: Entries,
    weights: Array,
    inverse_blocks: Array,
    layout: SchurLayout,
    inverse_schur: Array,
    scratch: LevelScratch,
    covariances: Array,
    out: Array,
    first: int,
    last: int,
) -> None:
    """Write each row of Z inv(Z'WZ + ridge) to `out`, at the columns where Z has entries.

    `covariances` receives each primary level's diagonal block of that inverse.
    """
    width, entry_count, positions = entries.width, len(entries.columns), at(scratch.positions, 0)
    for level in range(first, last):
        count = _load_level(entries, weights, inverse_blocks, layout, level, scratch)
        for j in range(width):
            # Overwrite B with the off-diagonal block of the inverse, -inv(D) B inv(S).
            cross, solved = at(scratch.cross, (j, 0)), at(scratch.solved, (j, 0))
            for a in range(count):
                row = at(inverse_schur, layout.row_offsets[scratch.columns[a]])
                cross[a] = -_dot_gathered(solved, row, positions, count)
            for k in range(width):
                total = inverse_blocks[level, j, k]
                for a in range(count):
                    total -= cross[a] * scratch.solved[k, a]
                covariances[level, j, k] = total
        start = entries.indptr[level]
        row_count, indices = entries.indptr[level + 1] - start, at(scratch.indices, 0)
        for entry in range(entry_count):
            target, columns = at(out, (entry, start)), at(entries.columns, (entry, start))
            clear(target, row_count)
            for other in range(entry_count):
                values = at(entries.values, (other, start))
                others = at(entries.columns, (other, start))
                if max(entry, other) < width:
                    factor = covariances[level, entry, other]
                    for i in range(row_count):
                        target[i] += factor * values[i]
                elif min(entry, other) < width:
                    cross = at(scratch.cross, (min(entry, other), 0))
                    secondary = others if entry < width else columns
                    for i in range(row_count):
                        target[i] += cross[indices[secondary[i]]] * values[i]
                else:
                    for i in range(row_count):
                        row = at(inverse_schur, layout.row_offsets[columns[i]])
                        target[i] += row[layout.positions[others[i]]] * values[i]
