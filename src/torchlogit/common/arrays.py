"""Array types, and the few operations that NumPy arrays and PyTorch tensors spell differently.

The solvers are written once, on the array API standard. They hold NumPy arrays for data in host
memory, and tensors for data on a device. This module never imports PyTorch unless given a tensor.
"""

import sys
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
lazy import array_api_compat.torch as torch_namespace

type Array = NDArray[Any]
type DeviceArray = Any
"""A NumPy array, or a tensor on any device."""
type Precision = Literal["float32", "float64"]
"""A floating-point dtype, named so that it applies to either library."""
type Device = Any
"""Where an array is stored, and so its library: `HOST` for NumPy, or a `torch.device`."""

HOST: Device = "cpu"
"""The `device` attribute of every NumPy array."""


def is_tensor(value: object) -> bool:
    """Return whether `value` is a PyTorch tensor, without importing PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def get_namespace(array: DeviceArray) -> Any:
    """Return the array API namespace of `array`, conventionally named `xp`."""
    return np if isinstance(array, np.ndarray | np.generic) else torch_namespace


def get_device_namespace(device: Device) -> Any:
    """Return the array API namespace that creates arrays on `device`."""
    return np if isinstance(device, str) else torch_namespace


def to_precision(array: DeviceArray, precision: Precision) -> DeviceArray:
    """Return `array` in `precision`, without a copy if it has that dtype."""
    if isinstance(array, np.ndarray | np.generic):
        return array.astype(precision, copy=False)
    return array.to(getattr(torch_namespace, precision))


def to_numpy(array: DeviceArray) -> Array:
    """Return `array` in host memory, without a copy if it is there."""
    return array.numpy(force=True) if is_tensor(array) else array


def to_device(array: DeviceArray, device: Device) -> DeviceArray:
    """Return `array` in the library of `device` and on it, without a copy if it is there."""
    if isinstance(device, str):
        return to_numpy(array)
    if is_tensor(array):
        return array.to(device)
    array = np.asarray(array)
    # PyTorch cannot share memory that is read-only or has a negative stride.
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    return torch_namespace.asarray(array, device=device)


def to_device_of(array: DeviceArray, reference: DeviceArray) -> DeviceArray:
    """Return `array` in the library and on the device of `reference`, with its own dtype."""
    return to_device(array, reference.device)


def copy_array(array: DeviceArray) -> DeviceArray:
    """Return a copy of `array` on the same device."""
    return array.clone() if is_tensor(array) else array.copy()


def flatnonzero(mask: DeviceArray) -> DeviceArray:
    """Return the indices of the nonzero elements of a vector."""
    return mask.nonzero()[:, 0] if is_tensor(mask) else mask.nonzero()[0]


def take_columns(matrix: DeviceArray, indices: DeviceArray) -> DeviceArray:
    """Return matrix[:, indices] in C order, which NumPy's indexing does not preserve."""
    return matrix.index_select(1, indices) if is_tensor(matrix) else matrix.take(indices, 1)


def get_diagonal(matrices: DeviceArray) -> DeviceArray:
    """Return a writable view of the diagonal over the last two axes."""
    if is_tensor(matrices):
        return matrices.diagonal(dim1=-2, dim2=-1)
    return np.einsum("...ii->...i", matrices)


def or_ones(weights: Array | None, count: int) -> Array:
    """Return `weights`, or `count` ones if it is None."""
    return np.ones(count) if weights is None else weights
