"""Copy a tile of a dense matrix's rows into a padded buffer, and standardize it during the copy.

This lets the kernels read any memory layout and dtype in place. Each column is centered before any
multiplication, so a large center causes no cancellation in the products.
"""

from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torchlogit.backends.cpu.kernels.jit import routine
from torchlogit.backends.cpu.kernels.memory import at, emit_prefetch, pointer
from torchlogit.backends.cpu.kernels.products import VectorBuilder
from torchlogit.common.arrays import Array

_LANES = 8  # The number of elements that are converted and standardized as one vector.
_PREFETCH_BYTES = 4096  # One page ahead, since hardware prefetchers stop at page boundaries.


class DenseSource(NamedTuple):
    """The location of the user's values in memory, and their standardization."""

    addresses: Array
    """The address of each column's first element."""
    row_stride: int
    """The distance between rows, in bytes."""
    is_row_major: bool
    """Whether the elements of a row are contiguous."""
    prototype: Array
    """An empty array with the dtype of the elements."""
    rows: Array
    """The indices of the rows to read, in increasing order. It is empty to read all rows."""
    center: Array
    inverse_scale: Array
    has_intercept: bool


def _emit_standardize(
    context: Any, builder: Any, signature: Any, args: Any, raw: Any, j: Any
) -> Any:
    """Emit (raw - center[j:]) * factor[j:], for `_copy_row` and `_copy_transposed`."""
    out_dtype, center_dtype, _, raw_dtype = (argument.dtype for argument in signature.args[:4])
    simd = VectorBuilder(context, builder, center_dtype, _LANES)
    center, factor = (simd.load(simd.advance(vector, (j, 1))) for vector in args[1:3])
    row = builder.fmul(builder.fsub(simd.convert(raw, raw_dtype), center), factor)
    return VectorBuilder(context, builder, out_dtype, _LANES).convert(row, center_dtype)


@intrinsic
def _copy_row(_: Any, out: Any, center: Any, factor: Any, prototype: Any, location: Any) -> Any:
    """Standardize one contiguous row of at least _LANES elements into `out`.

    `location` is the row's address, its length, and the address of a row to prefetch.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, length, prefetch_address = cgutils.unpack_tuple(builder, args[4])
        simd, integer = VectorBuilder(context, builder, prototype.dtype, _LANES), cgutils.intp_t
        last = builder.sub(length, integer(_LANES))

        def copy_vector(j: Any) -> None:
            offset = builder.mul(j, integer(prototype.dtype.bitwidth // 8))
            emit_prefetch(builder, builder.add(prefetch_address, offset))
            raw = simd.load(builder.add(address, offset))
            row = _emit_standardize(context, builder, signature, args, raw, j)
            simd.store(row, simd.advance(args[0], (j, 1)))

        with cgutils.for_range_slice(builder, integer(0), last, integer(_LANES)) as (j, _):
            copy_vector(j)
        copy_vector(last)  # It may overlap the previous vector.

    return types.void(out, center, factor, prototype, types.UniTuple(types.intp, 3)), emit


@intrinsic
def _copy_transposed(
    _: Any,
    out: Any,
    center: Any,
    factor: Any,
    prototype: Any,
    columns: Any,
    next_columns: Any,
    location: Any,
) -> Any:
    """Transpose and standardize a square of _LANES contiguous `columns`, given their addresses.

    `location` is the row stride of `out` in elements, the byte offset to read in `columns`, and the
    byte offset to prefetch in `next_columns`.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pitch, offset, prefetch_offset = cgutils.unpack_tuple(builder, args[6])
        simd, vectors = VectorBuilder(context, builder, prototype.dtype, _LANES), []
        for j in range(_LANES):
            column, next_column = (builder.load(simd.advance(args[i], (j, 1))) for i in (4, 5))
            emit_prefetch(builder, builder.add(next_column, prefetch_offset))
            vectors.append(simd.load(builder.add(column, offset)))
        # Interleaving the two halves log2(_LANES) times transposes the square.
        half, interleaved = _LANES // 2, [lane for i in range(_LANES) for lane in (i, i + _LANES)]
        masks = interleaved[:_LANES], interleaved[_LANES:]
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [simd.shuffle(a, b, mask) for a, b in pairs for mask in masks]
        for i, raw in enumerate(vectors):
            row = _emit_standardize(context, builder, signature, args, raw, 0)
            simd.store(row, simd.advance(args[0], (i, pitch)))

    triple = types.UniTuple(types.intp, 3)
    return types.void(out, center, factor, prototype, columns, next_columns, triple), emit


@routine
def load_tile(source: DenseSource, first: int, count: int, stop: int, tile: Array) -> int:
    """Fill `tile` with `count` rows from `first`, and return its number of filled columns.

    `first` and `stop` index the selected rows. With a selection, no row from `stop` is prefetched.
    """
    addresses, stride, is_row_major, prototype, rows, center, inverse_scale, has_intercept = source
    width, pitch = len(addresses), tile.shape[1]
    lookahead = 1 + _PREFETCH_BYTES // (width * prototype.itemsize)
    can_vectorize, i = width >= _LANES, 0
    while i < count:
        # Each iteration copies a run of rows that are consecutive in the source.
        row, run, next_row = first + i, count - i, first + i + lookahead
        if len(rows):
            indices = at(rows, row)
            row, next_row = indices[0], at(rows, min(next_row, stop - 1))[0]
            while indices[run - 1] != row + run - 1:
                run //= 2
        if can_vectorize and is_row_major:
            for k in range(run):
                if len(rows):
                    next_row = at(rows, min(first + i + k + lookahead, stop - 1))[0] - k
                base, out = addresses[0], at(tile, (i + k, 0))
                location = base + (row + k) * stride, width, base + (next_row + k) * stride
                _copy_row(out, at(center, 0), at(inverse_scale, 0), prototype, location)
        elif can_vectorize and stride == prototype.itemsize and run >= _LANES:
            run -= run % _LANES
            for start in range(0, width, _LANES):
                j, is_last = min(start, width - _LANES), start + _LANES >= width
                columns = at(addresses, j)
                next_columns = at(addresses, 0 if is_last else min(j + _LANES, width - _LANES))
                for k in range(0, run, _LANES):
                    location = pitch, (row + k) * stride, (row + k + is_last * run) * stride
                    out, shift, factor = at(tile, (i + k, j)), at(center, j), at(inverse_scale, j)
                    _copy_transposed(out, shift, factor, prototype, columns, next_columns, location)
        else:
            for j in range(width):
                out, address = at(tile, (i, j)), at(addresses, j)[0] + row * stride
                for k in range(run):
                    value = pointer(address + k * stride, prototype)[0]
                    out[k * pitch] = (value - at(center, j)[0]) * at(inverse_scale, j)[0]
        i += run
    if has_intercept:
        for i in range(count):
            at(tile, (i, width))[0] = 1
    return width + has_intercept
