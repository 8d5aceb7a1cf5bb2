"""Select the backend for a device, and wrap the user's data in its matrix without a copy."""

from collections import Counter
from typing import Any

import numpy as np
import scipy.sparse
lazy import torch

from torchlogit.common.arrays import HOST, Array, Device, DeviceArray, is_tensor
from torchlogit.common.errors import InputError
from torchlogit.matrices import Matrix
lazy from torchlogit.backends.cpu import NumbaDense, NumbaSparse, NumpyDense
lazy from torchlogit.backends.torch import (
    TorchDense,
    TorchSparse,
    TritonDense,
    supports_triton,
    to_coo_tensor,
)

COMPILED_DEVICES = {"cpu"}
"""The device types that use the numba kernels. Tests clear it to run the torch backend on a CPU."""

# A smaller integer matrix is converted to floats, which is faster than compiling a new kernel.
_MIN_INTEGER_KERNEL_ELEMENTS = 2**22


def is_compiled(device: Device) -> bool:
    """Return whether data on `device` uses the numba kernels."""
    return isinstance(device, str) or device.type in COMPILED_DEVICES


def resolve_device(device: Any) -> Device:
    """Return `HOST` or a `torch.device`, given None for the CPU, a name, or a `torch.device`."""
    if device is None or (isinstance(device, str) and device == "cpu"):
        return HOST if "cpu" in COMPILED_DEVICES else torch.device("cpu")
    device = torch.device(device)
    return HOST if is_compiled(device) else device


def as_matrix(X: Any, device: Device, *, use_numpy: bool = False) -> Matrix:
    """Wrap `X` in the `Matrix` implementation for `device`, a result of `resolve_device`.

    `X` is a real two-dimensional array, tensor or SciPy sparse matrix, or a list of columns.
    With `use_numpy`, host data becomes a dense float64 matrix that needs no compiled kernel.
    """
    is_host = is_compiled(device)
    if is_tensor(X):
        if not is_host:
            return _wrap_tensor(X.detach().to(device))
        X = as_host_array(X.detach().cpu())
    if use_numpy and is_host:
        values = validate_csr(X).toarray() if scipy.sparse.issparse(X) else X
        return NumpyDense(np.asarray(np.stack(X, 1) if isinstance(X, list) else values, np.float64))
    if scipy.sparse.issparse(X):
        csr = validate_csr(X)
        return NumbaSparse(csr) if is_host else _wrap_tensor(to_coo_tensor(csr).to(device))
    if is_host:
        return NumbaDense(_unify_columns(X) if isinstance(X, list) else _to_kernel_dtype(X, X.size))
    array = np.stack(X, 1) if isinstance(X, list) else _to_kernel_dtype(X, X.size)
    return _wrap_tensor(torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device))


def _wrap_tensor(X: DeviceArray) -> Matrix:
    if X.layout == torch.strided:
        return TritonDense(X) if supports_triton(X) else TorchDense(X)
    return TorchSparse(X.to_sparse_coo().double().coalesce())


def as_host_array(X: DeviceArray) -> Any:
    """Return the CPU tensor `X` as a NumPy array, or as a SciPy matrix if it is sparse."""
    if X.is_floating_point() and X.element_size() < 4:
        X = X.float()
    if X.layout == torch.strided:
        return X.numpy()
    if X.layout == torch.sparse_csr:
        arrays = X.values().numpy(), X.col_indices().numpy(), X.crow_indices().numpy()
        return scipy.sparse.csr_array(arrays, shape=X.shape)
    X = X.to_sparse_coo().coalesce()
    return scipy.sparse.coo_array((X.values().numpy(), X.indices().numpy()), shape=X.shape)


def _to_kernel_dtype(array: Array, element_count: int) -> Array:
    """Return `array` in a dtype that the kernels read. `element_count` is the matrix's size."""
    dtype = array.dtype
    if dtype in (np.float32, np.float64):
        return array
    if dtype.kind in "biu" and dtype.isnative and element_count >= _MIN_INTEGER_KERNEL_ELEMENTS:
        return array.view(np.uint8) if dtype.kind == "b" else array
    return array.astype(np.float32 if dtype.itemsize <= 2 else np.float64)


def _unify_columns(columns: list[Array]) -> list[Array]:
    """Return `columns` with one float dtype and one stride, copying only those that need it."""
    [((dtype, _), count)] = Counter((c.dtype, c.strides) for c in columns).most_common(1)
    if count == len(columns) and dtype in (np.float32, np.float64):
        return columns
    others = (column for column in columns if column.dtype != np.float32)
    with np.errstate(over="ignore"):
        fits_float32 = all((column.astype(np.float32) == column).all() for column in others)
    return [np.ascontiguousarray(c, np.float32 if fits_float32 else np.float64) for c in columns]


def validate_csr(X: Any) -> Any:
    """Return the sparse `X` in CSR format. Its indices are checked, since the kernels do not."""
    csr = X.tocsr()
    indptr, indices = csr.indptr, csr.indices
    unsigned_indices = indices.view(f"u{indices.itemsize}")  # A negative index becomes too large.
    if not (
        len(indptr) == csr.shape[0] + 1
        and indptr[0] == 0
        and indptr[-1] <= min(len(indices), len(csr.data))
        and (indptr[:-1] <= indptr[1:]).all()
        and unsigned_indices[: indptr[-1]].max(initial=0) < csr.shape[1]
    ):
        raise InputError(
            "X is a damaged sparse matrix: its indptr or indices are out of range for its shape "
            f"{csr.shape}."
        )
    values = _to_kernel_dtype(csr.data, csr.nnz)
    if values is csr.data:
        return csr
    return scipy.sparse.csr_array((values, indices, indptr), shape=csr.shape)
