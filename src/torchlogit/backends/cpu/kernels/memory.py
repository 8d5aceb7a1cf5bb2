"""Aligned buffers, raw pointers and prefetching.

Inner loops index raw pointers, because numba's handling of negative array indices prevents
vectorization. Each `@intrinsic` function returns its signature and a function that emits LLVM IR.
"""

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from torchlogit.common.arrays import Array

CACHE_LINE = 64
"""The size of a cache line in bytes."""

# The locality hints of llvm.prefetch.
_NON_TEMPORAL, _KEEP_IN_L2 = 0, 2


def aligned_empty(row_count: int, column_count: int, dtype: DTypeLike) -> Array:
    """Return a matrix that starts on a cache line, so that no vector load spans two lines."""
    return _align(np.empty(row_count * column_count + CACHE_LINE, dtype), row_count, column_count)


def aligned_zeros(row_count: int, column_count: int, dtype: DTypeLike) -> Array:
    """Return a matrix of zeros that starts on a cache line."""
    return _align(np.zeros(row_count * column_count + CACHE_LINE, dtype), row_count, column_count)


def _align(buffer: Array, row_count: int, column_count: int) -> Array:
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))  # `.ctypes.data` is slower.
    start = -address % CACHE_LINE // buffer.itemsize
    return buffer[start : start + row_count * column_count].reshape(row_count, column_count)


@intrinsic
def at(_: Any, array: Any, index: Any) -> Any:
    """Return a pointer to `array[index]`, like C's `&array[index]`. `index` may be a tuple."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        typed_indices = [(args[1], index)]
        if isinstance(index, types.BaseTuple):
            typed_indices = list(zip(cgutils.unpack_tuple(builder, args[1]), index, strict=True))
        indices = [context.cast(builder, *typed_index, types.intp) for typed_index in typed_indices]
        view = context.make_array(array)(context, builder, args[0])
        return cgutils.get_item_pointer(context, builder, array, view, indices)

    return types.CPointer(array.dtype)(array, index), emit


@intrinsic
def pointer(_: Any, address: Any, prototype: Any) -> Any:
    """Cast the integer `address` to a pointer to the element type of the array `prototype`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(prototype.dtype)(types.intp, prototype), emit


@intrinsic
def address(_: Any, target: Any) -> Any:
    """Cast the pointer `target` to an integer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(args[0], cgutils.intp_t)

    return types.intp(target), emit


def emit_prefetch(builder: Any, address: Any, locality: int = _KEEP_IN_L2) -> None:
    """Emit the instruction that prefetches the cache line at the integer `address`."""
    int32, byte_pointer = ir.IntType(32), ir.IntType(8).as_pointer()
    function_type = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    for_reading, data_cache = int32(0), int32(1)
    target = builder.inttoptr(address, byte_pointer)
    builder.call(function, [target, for_reading, int32(locality), data_cache])


def _create_prefetch(locality: int) -> Any:
    @intrinsic
    def prefetch(_: Any, address: Any) -> Any:
        """Start loading the cache line at an integer address. An invalid address is harmless."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            emit_prefetch(builder, args[0], locality)

        return types.void(types.intp), emit

    return prefetch


prefetch = _create_prefetch(_KEEP_IN_L2)
prefetch_once = _create_prefetch(_NON_TEMPORAL)
"""Prefetch a line that is read only once, and should not evict other data."""
