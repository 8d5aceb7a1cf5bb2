"""Convert and validate a module's inputs: arrays, sparse matrices, data frames and loaders."""

import reprlib
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError, reraise_as_input_error
lazy from torchlogit.backends import as_host_array
lazy from torchlogit.backends.torch import discard_csr_beta_warning
lazy from torchlogit.data import is_frame, reorder_columns

type TensorPair = tuple[Tensor, Tensor]

ROW_CHUNK_SIZE = 8192
"""The number of rows in one forward pass without gradients. It limits that pass's memory."""

# `Logistic` and `MLP` document this attribute. Any other module gets a name that cannot collide.
_PUBLIC_NAMES_ATTRIBUTE, _PRIVATE_NAMES_ATTRIBUTE = "feature_names", "_torchlogit_feature_names"


def as_tensor(values: Any, name: str) -> Tensor:
    """Return `values` as a real tensor, without a copy if possible. `name` is used in errors."""
    if scipy.sparse.issparse(values):
        if values.ndim != 2:
            raise InputError(f"A sparse {name} must be one matrix, not {values.shape}.")
        values = _convert_csr(values.tocsr())
    if not isinstance(values, Tensor):
        values = torch.from_numpy(_as_shareable_array(values, name))
    if values.is_complex():
        raise InputError(f"{name} must hold real numbers, not {values.dtype}.")
    return values


def _as_shareable_array(values: Any, name: str) -> Array:
    """Return an array whose dtype, strides and flags `torch.from_numpy` accepts."""
    advice = " Number the classes from 0." if name == "y" else ""
    try:
        array = np.asarray(values)
        if array.dtype.kind == "O":
            array = array.astype(np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of real numbers: {error}.{advice}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}.{advice}")
    is_long_double = array.itemsize > np.dtype(np.float64).itemsize
    dtype = np.float64 if is_long_double else array.dtype.newbyteorder("=")
    has_unsupported_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    return array.astype(dtype, copy=has_unsupported_strides or not array.flags.writeable)


def _convert_csr(matrix: Any) -> Tensor:
    """Return a SciPy CSR matrix as a CSR tensor."""
    if not matrix.has_canonical_format:  # PyTorch needs sorted, distinct column indices.
        matrix = matrix.copy()
        matrix.sum_duplicates()
    indptr, indices, values = (
        as_tensor(array, "X") for array in (matrix.indptr, matrix.indices, matrix.data)
    )
    discard_csr_beta_warning()
    return torch.sparse_csr_tensor(
        indptr, indices, values, matrix.shape, device="cpu", check_invariants=False
    )


def clone_if_inference(tensor: Tensor) -> Tensor:
    """Copy a tensor that was created in inference mode, since autograd cannot save one."""
    return tensor.clone() if tensor.is_inference() and torch.is_grad_enabled() else tensor


def as_class_indices(labels: Tensor, class_count: int) -> Tensor:
    """Return `labels` as int64, after checking that each is an integer in [0, `class_count`)."""
    class_indices = labels.long()
    is_invalid = (class_indices < 0) | (class_indices >= class_count)
    if labels.is_floating_point():
        is_invalid |= class_indices != labels
    if is_invalid.any():
        index = is_invalid.nonzero()[0].tolist()
        raise InputError(
            f"Labels must be integers from 0 to {class_count - 1}, but y{index} is "
            f"{labels[*index].item()}. To encode other labels, use "
            "numpy.unique(y, return_inverse=True)."
        )
    return class_indices


def validate_probabilities(targets: Tensor) -> None:
    if not (is_valid := (targets >= 0) & (targets <= 1)).all():
        raise InputError(
            f"This loss needs targets from 0 to 1, but y holds {targets[~is_valid][0].item()}."
        )


def validate_finite(X: Tensor) -> None:
    """Raise an InputError that locates the first NaN or infinity in a dense or sparse `X`."""
    is_dense = X.layout == torch.strided
    values = X if is_dense else X._values() if X.is_sparse else X.values()
    if not X.is_floating_point() or values.sum().isfinite():
        return
    if is_dense:
        indices = (~X.isfinite()).nonzero()
    else:
        X = X.to_sparse_coo().coalesce()
        indices = X.indices().T[~X.values().isfinite()]
    if len(indices):  # Otherwise only the sum overflowed.
        raise InputError(
            f"X{indices[0].tolist()} is NaN or infinite in {X.dtype}. Impute or drop such values "
            "first."
        )


class InputPlacement:
    """Moves inputs to the device and the dtype of a module's parameters."""

    def __init__(self, module: nn.Module) -> None:
        parameter = next((p for p in module.parameters() if p.is_floating_point()), None)
        self.device = None if parameter is None else parameter.device
        self.dtype = torch.get_default_dtype() if parameter is None else parameter.dtype

    def move(self, X: Tensor) -> Tensor:
        """Return `X` on the device. Integers keep their dtype, since they may be token indices."""
        return clone_if_inference(X.to(self.device, self.dtype if X.is_floating_point() else None))


class RowIndexer:
    """Selects rows of a dense or sparse tensor. PyTorch cannot index a sparse one quickly."""

    def __init__(self, X: Tensor) -> None:
        self._X = X
        self._csr = None if X.layout == torch.strided else as_host_array(X.detach().cpu()).tocsr()

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        if self._csr is not None:
            host_rows = rows if isinstance(rows, slice) else rows.cpu().numpy()
            return _convert_csr(self._csr[host_rows]).to(self._X.device, self._X.dtype)
        return self._X[rows] if isinstance(rows, slice) else self._X.index_select(0, rows)

    def iter_chunks(self, row_count: int) -> Iterator[Tensor]:
        """Yield consecutive chunks of at most `row_count` rows."""
        return (self[start : start + row_count] for start in range(0, len(self._X), row_count))


def unwrap_module(module: nn.Module) -> nn.Module:
    """Remove `torch.compile` and data-parallel wrappers, which keep the inputs and outputs."""
    if isinstance(module, DistributedDataParallel | DataParallel):
        return unwrap_module(module.module)
    original = module._modules.get("_orig_mod")
    return module if original is None else unwrap_module(original)


class FeatureNamesMixin:
    feature_names: list[str] | None = None
    """The column names of the data frame that the module was trained on."""


class ColumnAligner:
    """Reorders a data frame's columns to match the names that a module was trained on.

    If the module has no names, the first frame sets them.
    """

    def __init__(self, module: object) -> None:
        self._module = unwrap_module(module) if isinstance(module, nn.Module) else None
        layers = self._module if type(self._module) is nn.Sequential else ()
        if layers and isinstance(layers[0], FeatureNamesMixin):  # It receives X unchanged.
            self._module = layers[0]
        is_public = isinstance(self._module, FeatureNamesMixin)
        self._attribute = _PUBLIC_NAMES_ATTRIBUTE if is_public else _PRIVATE_NAMES_ATTRIBUTE
        self._names: list[Any] | None = getattr(self._module, self._attribute, None)

    def align(self, X: Any) -> Any:
        """Return a data frame `X` with its columns in training order, and any other `X` as is."""
        if not (hasattr(X, "columns") and is_frame(X)):
            return X
        columns = list(X.columns)
        if self._names is None and len(set(columns)) == len(columns):
            self._names = columns
        if self._names is None or columns == self._names:
            return X
        if set(columns) == set(self._names):
            with reraise_as_input_error("X"):  # For example, a duplicate name.
                return reorder_columns(X, self._names)
        # pandas numbers the columns of a frame without names, which is then read by position.
        if any(names == list(range(len(names))) for names in (columns, self._names)):
            return X
        missing = [name for name in self._names if name not in columns]
        unexpected = [name for name in columns if name not in self._names]
        raise InputError(
            "The column names of X differ from the module's feature_names: "
            f"missing {reprlib.repr(missing)}, unexpected {reprlib.repr(unexpected)}. "
            "Rename the columns, or pass an array to match them by position."
        )

    def store_names(self) -> None:
        """Record the column names on the module, for later calls."""
        if self._names is not None:
            setattr(self._module, self._attribute, self._names)


def read_pair(pair: Any, name: str, aligner: ColumnAligner | None = None) -> TensorPair:
    """Return a pair (X, y) as tensors with the same, nonzero number of rows."""
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise InputError(f"{name} must be a pair (X, y), or a DataLoader that yields such pairs.")
    X = pair[0] if aligner is None else aligner.align(pair[0])
    X, y = as_tensor(X, "X"), as_tensor(pair[1], "y")
    if not (X.ndim and len(X)):
        raise InputError(f"{name} has no rows: X has shape {tuple(X.shape)}.")
    if y.shape[:1] != X.shape[:1]:
        raise InputError(f"{name} has {len(X)} rows in X, but y has shape {tuple(y.shape)}.")
    return X, y


def read_source(
    data: Any, name: str, aligner: ColumnAligner | None = None
) -> TensorPair | Iterable[Any]:
    """Return `data` as a tuple of two tensors, or else as a reusable iterable of batches."""
    if isinstance(data, TensorDataset):
        data = data.tensors
    if isinstance(data, Iterator):
        raise InputError(f"{name} can be read only once. Pass a DataLoader, or a list of batches.")
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise InputError(f"{name} is a Dataset: wrap it in a DataLoader.")
    if isinstance(data, tuple | list) and data:
        holds_pairs = all(isinstance(item, tuple | list) and len(item) == 2 for item in data)
        if holds_pairs and hasattr(data[0][0], "shape"):
            return list(data)
    elif isinstance(data, Iterable) and not hasattr(data, "shape"):
        return data
    return read_pair(data, name, aligner)


def count_rows(data: Any) -> int:
    """Return the number of rows in one epoch, which may take a pass over the batches."""
    source = read_source(data, "data")
    if isinstance(source, tuple):
        return len(source[0])
    if isinstance(source, DataLoader) and source.batch_size and isinstance(source.sampler, Sized):
        return len(source.sampler)
    return sum(len(read_pair(batch, "Each batch of data")[1]) for batch in source)
