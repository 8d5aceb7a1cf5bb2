"""The `Dataset` that every fit takes, and the one function that builds it.

`build_dataset` reads the local rows as chunks, merges their statistics across chunks and ranks,
and then encodes the labels as indices into the merged classes. Input in memory is a single chunk.
A rank is one process of a distributed fit.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse

from torchlogit.backends import as_matrix, fit_context
from torchlogit.common.arrays import Array, DeviceArray, to_device
from torchlogit.common.communicator import LOCAL_COMMUNICATOR, Communicator
from torchlogit.common.errors import InputError
from torchlogit.data.chunks import Chunk, DatasetStatistics, has_no_rows
from torchlogit.data.features import read_features, select_device, validate_values
from torchlogit.data.streams import ChunkSource, detect_source
from torchlogit.data.targets import (
    apply_class_weight,
    argsort_classes,
    combine_weights,
    count_logits,
    merge_classes,
    read_offset,
    sum_class_weights,
    to_host,
    validate_class_count,
)
from torchlogit.matrices import Matrix
lazy from torchlogit.common.resources import get_available_memory

# Smaller allocations are assumed to succeed: a free-memory query is slower than a small fit.
_MIN_CHECKED_BYTES = 2**28

MAX_NUMPY_WORK = 750_000
"""The largest rows * columns * logits to which `prefer_numpy` applies. Up to here, tuning and
fitting with NumPy adds about as much time as importing numba would."""

_LOSS_COST_IN_COLUMNS = 20  # The loss of one logit takes as long as this many columns.
_prefers_numpy = ContextVar("prefers_numpy", default=False)


@contextmanager
def prefer_numpy() -> Iterator[None]:
    """Make `build_dataset` give a small dataset a matrix that needs no compiled kernel."""
    with _prefers_numpy.set(True):
        yield


class DatasetStream(NamedTuple):
    """The local rows of a dataset that is not held in memory."""

    read_chunks: Callable[[], Iterator[Dataset]]
    positive_weight_count: int
    """The number of rows whose sample weight is positive."""


@dataclass(frozen=True)
class Dataset:
    """Validated rows and their classes.

    `matrix`, `labels`, `weights` and `offsets` hold the rows that this process has in memory: all
    rows, one rank's shard, or a weighted sample of `stream`. `classes` and `class_totals` describe
    all rows of all ranks.
    """

    matrix: Matrix
    feature_names: list[str] | None
    classes: Array
    labels: DeviceArray
    """Each row's int32 index into `classes`: a NumPy array, or a tensor on the matrix's device."""
    weights: Array | None
    """Each row's sample weight times its class weight, or None if all are 1."""
    class_totals: Array
    """The sum of the weights of each class."""
    offsets: Array | None = None
    """Constants that are added to the logits, with shape (logits, rows)."""
    stream: DatasetStream | None = None
    communicator: Communicator = LOCAL_COMMUNICATOR

    @classmethod
    def from_class_indices(
        cls, X: Any, class_indices: Any, class_count: int, weights: Any = None
    ) -> Self:
        """Return a dataset with the classes 0 to `class_count` - 1, without validating them."""
        labels = np.ascontiguousarray(to_host(class_indices), np.int32)
        if weights is not None:
            weights = np.ascontiguousarray(to_host(weights), np.float64)
        totals = sum_class_weights(labels, weights, class_count)
        return cls(*read_features(X), np.arange(class_count), labels, weights, totals)

    @cached_property
    def class_indices(self) -> Array:
        """`labels` as a NumPy array."""
        return to_host(self.labels)

    @property
    def positive_weight_rows(self) -> Array:
        """The indices of the rows in memory that have a positive weight."""
        return np.arange(len(self.labels)) if self.weights is None else self.weights.nonzero()[0]

    def iter_chunks(self) -> Iterator[Dataset]:
        """Iterate over all rows of this process, in nonempty datasets that are in memory."""
        if self.stream:
            return self.stream.read_chunks()
        return iter([self] if len(self.labels) else [])

    def read_rows(self, rows: Array) -> Array:
        """Return a dense float64 copy of some of the rows in memory."""
        return self.matrix.read_rows(self.to_device(rows))

    def to_device(self, array: DeviceArray) -> DeviceArray:
        """Return `array` as a NumPy array or a tensor, to match the device of `matrix`."""
        return to_device(array, self.matrix.device)

    def validate_values(self, limit: float) -> None:
        """Raise on every rank if one has a value that is NaN or whose magnitude exceeds `limit`."""
        self.communicator.run_synchronized(
            lambda: validate_values(self.matrix, self.feature_names, limit)
        )

    def validate_for_solver(self) -> None:
        """Raise on every rank if the logits exceed memory, or a zero-weight row is not finite."""
        row_count, class_count = len(self.labels), len(self.classes)
        if class_count > 2:
            is_on_host = str(self.matrix.device) == "cpu"
            byte_count = np.dtype(np.float32).itemsize * row_count * class_count * is_on_host
            self.communicator.run_synchronized(
                lambda: validate_allocation(  # The solver caches every row's logits.
                    byte_count,
                    f"{row_count:,} rows of {class_count:,} classes",
                    "Merge rare classes, or pass the rows as a source of chunks.",
                )
            )
        has_zero_weights = self.weights is not None and not self.weights.all()
        if any(self.communicator.all_gather(has_zero_weights)):
            self.validate_values(sys.float_info.max)  # The solver never reads those rows.


def build_dataset(
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    class_weight: Any = None,
    device: Any = None,
    feature_names: Sequence[str] | None = None,
    class_order: Any = None,
    logit_count: int | None = None,
    streaming: bool = True,
    communicator: Communicator = LOCAL_COMMUNICATOR,
) -> Dataset:
    """Return a validated `Dataset`. `X` is not copied if the backend can read it in place.

    `X` is an array, a tensor, a frame or a sparse matrix. With `streaming`, it may instead be a
    source of chunks (see `ChunkSource`), and a large memory map is streamed too.

    `feature_names` replace those of `X`. The classes are sorted, unless `class_order` lists them.
    `logit_count` is the number of columns of `offset`, by default from `count_logits`. Every
    rank of `communicator` must make this call, and invalid input on one raises on all.
    """
    # These options need the labels on the host. Otherwise they can stay on an accelerator.
    needs_host_labels = class_weight is not None or class_order is not None or communicator.size > 1

    def read_local_rows() -> tuple[Any, ChunkSource | None, DatasetStatistics | None, Chunk | None]:
        local_device = select_device(device, X)
        if streaming and (source := detect_source(X, y, sample_weight, offset)):
            with fit_context():
                return local_device, source, *source.scan_chunks()
        if communicator.size > 1 and has_no_rows(X, y):
            return local_device, None, None, None
        chunk = Chunk.read(X, y, sample_weight, offset, None if needs_host_labels else local_device)
        return local_device, None, chunk.compute_statistics(), chunk

    local_device, source, local_statistics, chunk = communicator.run_synchronized(read_local_rows)
    statistics = _merge_rank_statistics(communicator.all_gather(local_statistics))
    classes, totals = statistics.classes, statistics.class_totals
    validate_class_count(len(classes), statistics.row_count)
    if class_order is not None:
        order = argsort_classes(classes, class_order)
        classes, totals = classes[order], totals[order]
    metadata = _GlobalMetadata(
        statistics,
        statistics.schema.feature_names if feature_names is None else list(feature_names),
        classes,
        *apply_class_weight(class_weight, classes, totals),
        logit_count or count_logits(len(classes)),
    )
    row_cost = statistics.schema.column_count + _LOSS_COST_IN_COLUMNS
    work = statistics.row_count * row_cost * metadata.logit_count
    use_numpy = _prefers_numpy.get() and work <= MAX_NUMPY_WORK
    to_matrix = partial(as_matrix, device=local_device, use_numpy=use_numpy)
    encode = partial(_encode_chunk, metadata, to_matrix)
    dataset = communicator.run_synchronized(lambda: encode(chunk))
    if source and local_statistics:
        row_count = local_statistics.positive_weight_count
        stream = DatasetStream(lambda: map(encode, source.iter_chunks()), row_count)
        dataset = replace(dataset, stream=stream)
    if communicator is not LOCAL_COMMUNICATOR:
        dataset = replace(dataset, communicator=communicator)
    return dataset


def _merge_rank_statistics(by_rank: list[DatasetStatistics | None]) -> DatasetStatistics:
    total = None
    for rank, statistics in enumerate(by_rank):
        try:
            total = total.merge(statistics) if total and statistics else total or statistics
        except InputError as error:
            raise InputError(f"Rank {rank}: {error}") from None
    if total is None:
        raise InputError("There are no rows to fit.")
    return total


class _GlobalMetadata(NamedTuple):
    """What the chunks of all ranks have in common."""

    statistics: DatasetStatistics
    feature_names: list[str] | None
    classes: Array
    class_factors: Array | None
    class_totals: Array
    """Each class's total sample weight, times its class weight in `class_factors`."""
    logit_count: int


def _encode_chunk(
    metadata: _GlobalMetadata, to_matrix: Callable[[Any], Matrix], chunk: Chunk | None
) -> Dataset:
    """Return `chunk` as a dataset with the global classes. None gives a dataset without rows."""
    schema, logit_count = metadata.statistics.schema, metadata.logit_count
    if chunk is None:
        values, labels, weights = np.zeros((0, schema.column_count)), np.zeros(0, np.int32), None
        offsets = np.zeros((logit_count, 0)) if schema.has_offset else None
    else:
        values, labels = chunk.values, _reindex_labels(chunk, metadata.classes)
        weights, offsets = chunk.weights, read_offset(chunk.offset, len(labels), logit_count)
        if metadata.statistics.is_sparse and not chunk.is_sparse:
            values = scipy.sparse.csr_array(chunk.to_host().values)
    return Dataset(
        to_matrix(values),
        metadata.feature_names,
        metadata.classes,
        labels,
        combine_weights(weights, metadata.class_factors, labels),
        metadata.class_totals,
        offsets,
    )


def _reindex_labels(chunk: Chunk, classes: Array) -> DeviceArray:
    """Return each row's index into `classes`, which need not be sorted."""
    if chunk.classes is classes or np.array_equal(chunk.classes, classes):
        return chunk.labels
    union, (global_indices, chunk_indices) = merge_classes([classes, chunk.classes])
    if len(union) > len(classes):
        raise InputError("y has a class that was absent in the first pass over the source.")
    return np.argsort(global_indices).astype(np.int32)[chunk_indices][chunk.labels]


def validate_allocation(byte_count: int, subject: str, remedy: str) -> None:
    """Raise `InputError` about `subject` and `remedy` if `byte_count` exceeds the free memory."""
    if byte_count > _MIN_CHECKED_BYTES and byte_count > (available := get_available_memory()):
        raise InputError(
            f"{subject} need {byte_count / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB "
            f"is free. {remedy}"
        )
