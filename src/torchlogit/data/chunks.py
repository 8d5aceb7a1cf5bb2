"""A chunk of validated rows, and the statistics that merge across chunks and ranks.

A chunk is one item of a stream, one rank's shard, or the whole of an input that is in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse
lazy import torch

from torchlogit.backends import as_host_array, validate_csr
from torchlogit.common.arrays import Array, DeviceArray, is_tensor, or_ones
from torchlogit.common.errors import InputError, reraise_as_input_error
from torchlogit.data.features import read_values
from torchlogit.data.targets import (
    encode_device_labels,
    encode_labels,
    merge_classes,
    read_sample_weight,
    sum_class_weights,
    to_host,
)


class ChunkSchema(NamedTuple):
    """The properties that must be equal in all chunks."""

    column_count: int
    feature_names: list[str] | None
    has_offset: bool

    def validate_equal(self, other: ChunkSchema) -> None:
        """Raise `InputError` if the schemas differ. The message calls the chunk of `other` "X"."""
        if other.column_count != self.column_count:
            raise InputError(
                f"X has {other.column_count} columns, and {self.column_count} elsewhere."
            )
        if other.feature_names != self.feature_names:
            raise InputError(
                f"X has the column names {other.feature_names}, and {self.feature_names} elsewhere."
            )
        if other.has_offset != self.has_offset:
            raise InputError("Some rows have an offset, and others have none.")


class DatasetStatistics(NamedTuple):
    """A summary of one or more chunks."""

    schema: ChunkSchema
    is_sparse: bool
    """Whether any chunk is sparse."""
    row_count: int
    positive_weight_count: int
    """The number of rows whose sample weight is positive."""
    classes: Array
    class_totals: Array
    """The sum of each class's sample weights."""

    def merge(self, other: DatasetStatistics) -> DatasetStatistics:
        """Return the combined statistics of `self` and `other`."""
        self.schema.validate_equal(other.schema)
        classes, indices = merge_classes([self.classes, other.classes])
        totals = np.concatenate([self.class_totals, other.class_totals])
        return DatasetStatistics(
            self.schema,
            self.is_sparse or other.is_sparse,
            self.row_count + other.row_count,
            self.positive_weight_count + other.positive_weight_count,
            classes,
            np.bincount(np.concatenate(indices), totals),
        )


@dataclass(frozen=True)
class Chunk:
    """Validated rows. `classes` lists the classes of this chunk, not those of the whole dataset."""

    values: Any
    """An array, a tensor, a sparse matrix or a list of columns, not yet copied."""
    feature_names: list[str] | None
    classes: Array
    labels: DeviceArray
    """Each row's index into `classes`."""
    weights: Array | None
    offset: Array | None
    class_totals: Array | None = None
    """The row count of each class if `labels` is on an accelerator, and otherwise None."""

    @classmethod
    def read(
        cls, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, device: Any = None
    ) -> Self:
        """Return a validated chunk. Unweighted labels on the accelerator `device` stay there."""
        values, names = read_values(X)
        row_count = len(values[0]) if isinstance(values, list) else values.shape[0]
        if offset is not None:
            # Its full shape can be validated only once the classes of all chunks are known.
            with reraise_as_input_error("offset"):
                offset = np.ma.filled(np.asanyarray(to_host(offset), np.float64), np.nan)
            if offset.ndim and len(offset) != row_count:
                raise InputError(f"offset has shape {offset.shape}, but X has {row_count} rows.")
        if sample_weight is None and (encoded := encode_device_labels(y, row_count, device)):
            classes, labels, counts = encoded
            return cls(values, names, classes, labels, None, offset, counts)
        classes, labels = encode_labels(y, row_count)
        weights = read_sample_weight(sample_weight, row_count)
        return cls(values, names, classes, labels, weights, offset)

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        """Return one chunk with the rows of all `chunks`, which come from `to_host`."""
        classes, indices = merge_classes([chunk.classes for chunk in chunks])
        labels = np.concatenate(
            [index[chunk.labels] for index, chunk in zip(indices, chunks, strict=True)]
        )
        if any(chunk.is_sparse for chunk in chunks):
            blocks = [scipy.sparse.csr_array(chunk.values) for chunk in chunks]
            values = scipy.sparse.vstack(blocks, "csr")
        else:
            values = np.concatenate([chunk.values for chunk in chunks])
        weights = offset = None
        if any(chunk.weights is not None for chunk in chunks):
            weights = np.concatenate([chunk.row_weights for chunk in chunks])
        if chunks[0].offset is not None:
            with reraise_as_input_error("offset"):
                offset = np.concatenate([np.asarray(chunk.offset) for chunk in chunks])
        return cls(values, chunks[0].feature_names, classes, labels, weights, offset)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_sparse(self) -> bool:
        if is_tensor(self.values):
            return self.values.layout != torch.strided
        return not isinstance(self.values, np.ndarray | list)

    @property
    def row_weights(self) -> Array:
        return or_ones(self.weights, len(self))

    @property
    def schema(self) -> ChunkSchema:
        column_count = len(self.values) if isinstance(self.values, list) else self.values.shape[1]
        return ChunkSchema(column_count, self.feature_names, self.offset is not None)

    def compute_statistics(self) -> DatasetStatistics:
        totals, row_count = self.class_totals, len(self)
        if totals is None:
            totals = sum_class_weights(self.labels, self.weights, len(self.classes))
        weighted_count = row_count if self.weights is None else int(np.count_nonzero(self.weights))
        return DatasetStatistics(
            self.schema, self.is_sparse, row_count, weighted_count, self.classes, totals
        )

    def to_host(self) -> Self:
        """Return the chunk with NumPy or CSR `values`, and a scalar offset repeated per row."""
        values, offset = self.values, self.offset
        if is_tensor(values):
            values = as_host_array(values.detach().cpu())
        elif isinstance(values, list):
            values = np.stack(values).T
        if offset is not None and offset.ndim == 0:
            offset = np.full(len(self), offset)
        return replace(
            self, values=validate_csr(values) if self.is_sparse else values, offset=offset
        )

    def take_rows(self, rows: Array | slice) -> Self:
        """Return some rows of a chunk that comes from `to_host`."""
        weights, offset = (None if x is None else x[rows] for x in (self.weights, self.offset))
        values, labels = self.values[rows], self.labels[rows]
        return replace(self, values=values, labels=labels, weights=weights, offset=offset)


def has_no_rows(X: Any, y: Any) -> bool:
    """Return whether `X` and `y` are both None or empty, as is valid for a chunk or a shard."""
    return _is_empty(X) and _is_empty(y)


def _is_empty(values: Any) -> bool:
    shape = getattr(values, "shape", None)
    return values is None or (shape[:1] == (0,) if shape is not None else values in ([], ()))
