"""Matrix-product microkernels, which hold a small block of the result in vector registers.

BLAS first packs both operands into its own layout, which for a product with ten columns costs more
than the arithmetic. These microkernels work in place on a tile that is already in cache. A `pitch`
is the distance between the rows of a matrix, in elements.
"""

from itertools import batched
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

_CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
VECTOR_BYTES = 64 if "+avx512f" in _CPU_FEATURES else 32 if "+avx" in _CPU_FEATURES else 16

BLOCK_SIZE = 4
"""The number of rows, and of outputs, that a microkernel processes together."""

PANEL_SIZE = 4 if VECTOR_BYTES == 64 else 2
"""The width of a block in SIMD vectors. Its BLOCK_SIZE * PANEL_SIZE sums must fit in registers."""

SINGLE_OUTPUT_PANEL_SIZE = 4
"""The width for one output, which needs this many independent sums to hide multiply-add latency."""

GROUP_SIZE = 8
"""The number of outputs that the sparse kernels treat as one vector."""


_LANE_INDEX = ir.IntType(32)


class VectorBuilder:
    """Emits LLVM operations on vectors of one element type, which LLVM maps to any processor."""

    def __init__(self, context: Any, builder: Any, dtype: Any, lane_count: int = 0) -> None:
        self.builder, self.dtype = builder, dtype
        self.lane_count = lane_count or VECTOR_BYTES * 8 // dtype.bitwidth
        self.type = ir.VectorType(context.get_value_type(dtype), self.lane_count)

    def advance(self, base: Any, *terms: tuple[Any, Any]) -> Any:
        """Return `base` + sum(index * stride) over `terms`, pairs of IR values or integers."""
        for term in terms:
            index, stride = (cgutils.intp_t(x) if isinstance(x, int) else x for x in term)
            base = self.builder.gep(base, [self.builder.mul(index, stride)])
        return base

    def load(self, source: Any) -> Any:
        """Load a vector from a pointer or an integer address, which need not be aligned."""
        is_integer = isinstance(source.type, ir.IntType)
        cast = self.builder.inttoptr if is_integer else self.builder.bitcast
        return self.builder.load(cast(source, self.type.as_pointer()), align=1)

    def store(self, vector: Any, target: Any) -> None:
        self.builder.store(vector, self.builder.bitcast(target, vector.type.as_pointer()), align=1)

    def shuffle(self, first: Any, second: Any, lanes: Any) -> Any:
        """Return the `lanes` of the concatenation of two vectors."""
        mask = ir.Constant(ir.VectorType(_LANE_INDEX, len(lanes)), list(lanes))
        return self.builder.shuffle_vector(first, second, mask)

    def broadcast(self, scalar: Any) -> Any:
        vector = self.builder.insert_element(self.type(None), scalar, _LANE_INDEX(0))
        return self.shuffle(vector, vector, [0] * self.lane_count)

    def allocate_sums(self, row_count: int, column_count: int) -> list[list[Any]]:
        """Return a grid of zero vectors on the stack, which LLVM promotes to registers."""
        return [
            [cgutils.alloca_once_value(self.builder, self.type(None)) for _ in range(column_count)]
            for _ in range(row_count)
        ]

    def multiply_add(self, total: Any, left: Any, right: Any) -> Any:
        product = self.builder.fmul(left, right, flags=("contract",))
        return self.builder.fadd(total, product, flags=("contract",))

    def add_outer_product(self, sums: list[list[Any]], lefts: list[Any], rights: list[Any]) -> None:
        """Add lefts[i] * rights[j] to sums[i][j]."""
        for row, left in zip(sums, lefts, strict=True):
            for total, right in zip(row, rights, strict=True):
                self.builder.store(self.multiply_add(self.builder.load(total), left, right), total)

    def convert(self, vector: Any, dtype: Any) -> Any:
        """Convert a `vector` of `dtype` to this builder's element type, which is a float."""
        if dtype == self.dtype:
            return vector
        if isinstance(dtype, types.Integer):
            return (self.builder.sitofp if dtype.signed else self.builder.uitofp)(vector, self.type)
        is_widening = dtype.bitwidth < self.dtype.bitwidth
        return (self.builder.fpext if is_widening else self.builder.fptrunc)(vector, self.type)

    def sum_lanes(self, vectors: list[Any]) -> Any:
        """Return one vector whose lane i is the sum of the lanes of vectors[i]."""
        joined = vectors
        while len(joined) > 1:
            pairs = zip(joined[::2], joined[1::2], strict=True)
            joined = [self.shuffle(a, b, range(2 * a.type.count)) for a, b in pairs]
        total = joined[0]
        while (width := total.type.count // len(vectors)) > 1:
            low = [i for i in range(total.type.count) if i % width < width // 2]
            high = [i + width // 2 for i in low]
            halves = self.shuffle(total, total, low), self.shuffle(total, total, high)
            total = self.builder.fadd(*halves)
        return total


def _create_dots(output_count: int) -> Any:
    @intrinsic
    def dots(_: Any, out: Any, out_pitch: Any, coef: Any, x: Any, pitch: Any, width: Any) -> Any:
        """Set out[k, i] = coef[k, :width] @ x[i, :width], for BLOCK_SIZE rows i.

        `coef` and `x` share `pitch`. Whole SIMD vectors are read, so the padding must add zero.
        """

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            out, out_pitch, coef, x, pitch, width = args
            simd = VectorBuilder(context, builder, signature.args[3].dtype)
            simd64 = VectorBuilder(context, builder, types.float64, BLOCK_SIZE)
            start, step = cgutils.intp_t(0), cgutils.intp_t(simd.lane_count)
            for outputs in batched(range(output_count), PANEL_SIZE, strict=False):
                sums = simd.allocate_sums(len(outputs), BLOCK_SIZE)
                with cgutils.for_range_slice(builder, start, width, step) as (j, _):
                    coefs = [simd.load(simd.advance(coef, (k, pitch), (j, 1))) for k in outputs]
                    rows = [
                        simd.load(simd.advance(x, (i, pitch), (j, 1))) for i in range(BLOCK_SIZE)
                    ]
                    simd.add_outer_product(sums, coefs, rows)
                for k, row in zip(outputs, sums, strict=True):
                    totals = simd.sum_lanes([builder.load(total) for total in row])
                    simd.store(
                        simd64.convert(totals, simd.dtype), simd.advance(out, (k, out_pitch))
                    )

        return types.void(out, types.intp, coef, x, types.intp, types.intp), emit

    return dots


def _create_add_rows(output_count: int, max_vector_count: int) -> Any:
    @intrinsic
    def add_rows(
        _: Any, out: Any, weights: Any, strides: Any, x: Any, pitch: Any, shape: Any
    ) -> Any:
        """Add weights @ x to the float64 `out`, which has the same `pitch` as `x`.

        `shape` is the (rows, SIMD vectors) of `x`. `strides` are those of `weights`, in elements.
        """

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            out, weights, strides, x, pitch, shape = args
            output_stride, row_stride = cgutils.unpack_tuple(builder, strides)
            row_count, vector_count = cgutils.unpack_tuple(builder, shape)
            simd = VectorBuilder(context, builder, signature.args[3].dtype)
            lanes = simd.lane_count
            simd64 = VectorBuilder(context, builder, types.float64, lanes)
            # Each possible width gets its own fully unrolled loop.
            for count in range(1, max_vector_count + 1):
                is_selected = builder.icmp_signed("==", vector_count, vector_count.type(count))
                with builder.if_then(is_selected):
                    sums = simd.allocate_sums(output_count, count)
                    with cgutils.for_range(builder, row_count) as loop:
                        i = loop.index
                        pointers = [
                            simd.advance(weights, (k, output_stride), (i, row_stride))
                            for k in range(output_count)
                        ]
                        factors = [simd.broadcast(builder.load(pointer)) for pointer in pointers]
                        row = [
                            simd.load(simd.advance(x, (i, pitch), (j, lanes))) for j in range(count)
                        ]
                        simd.add_outer_product(sums, factors, row)
                    for k in range(output_count):
                        for j in range(count):
                            target = simd.advance(out, (k, pitch), (j, lanes))
                            total = simd64.convert(builder.load(sums[k][j]), simd.dtype)
                            simd.store(builder.fadd(simd64.load(target), total), target)

        pair = types.UniTuple(types.intp, 2)
        return types.void(out, weights, pair, x, types.intp, pair), emit

    return add_rows


# The suffix is the number of outputs: one, or BLOCK_SIZE.
dots_one, dots_block = _create_dots(1), _create_dots(BLOCK_SIZE)
add_rows_one = _create_add_rows(1, SINGLE_OUTPUT_PANEL_SIZE)
add_rows_block = _create_add_rows(BLOCK_SIZE, PANEL_SIZE)


@intrinsic
def allocate_group(_: Any, prototype: Any) -> Any:
    """Return a pointer to GROUP_SIZE zeros of the dtype of `prototype`, held in a register."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        [[group]] = VectorBuilder(context, builder, prototype.dtype, GROUP_SIZE).allocate_sums(1, 1)
        return builder.bitcast(group, context.get_value_type(signature.return_type))

    return types.CPointer(prototype.dtype)(prototype), emit


@intrinsic
def add_group(_: Any, target: Any, factor: Any, source: Any) -> Any:
    """Add factor * source[:GROUP_SIZE] to target[:GROUP_SIZE]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        simd = VectorBuilder(context, builder, target.dtype, GROUP_SIZE)
        total = simd.multiply_add(simd.load(args[0]), simd.broadcast(args[1]), simd.load(args[2]))
        simd.store(total, args[0])

    return types.void(target, target.dtype, source), emit
