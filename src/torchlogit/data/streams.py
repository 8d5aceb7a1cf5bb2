"""Stream (X, y) chunks on each of the solver's passes, and sample their rows on the first pass."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
lazy import torch
lazy from torch.utils.data import BatchSampler, DataLoader, TensorDataset, default_collate

from torchlogit.common.arrays import Array
from torchlogit.common.errors import InputError
from torchlogit.data.chunks import Chunk, ChunkSchema, DatasetStatistics, has_no_rows
from torchlogit.data.features import MAX_VALUE, is_frame, read_features, validate_values
lazy from torchlogit.common.resources import get_available_memory
lazy from torchlogit.objective import MIN_CLASS_FRACTION, create_changed_source_error

# Chunks are merged or split into this range of stored elements. The minimum amortizes the overhead
# per chunk, and the maximum limits the memory of a copy.
MIN_CHUNK_ELEMENTS, MAX_CHUNK_ELEMENTS = 2**18, 2**21
SAMPLE_ELEMENTS = 2**22  # The size of the row sample: 32 MB in float64.

_WEIGHT_SUM_TOLERANCE = 1e-10  # Relative. A shuffled source adds its weights in another order.
_SAMPLE_ROW_OVERHEAD = 6  # A sampled row's label, weight, priority and so on, in elements.
_MIN_SAMPLE_ROW_COUNT = 20  # Even very wide data needs enough rows to estimate column scales.
# Trimming copies the sample, so it is deferred until the sample exceeds capacity by this factor.
_SAMPLE_TRIM_FACTOR = 1.5
_CENTER_ROW_COUNT = 15  # The median of so few rows is close enough to center leverage scores.
_CACHE_BLOCK_ELEMENTS = 2**16  # Squared deviations are computed in blocks that fit the CPU cache.
_MIN_SUM_OF_SQUARES = 1e-280  # A column below it counts as constant: its reciprocal would overflow.


class ChunkSource:
    """Wraps an iterable of (X, y[, sample_weight[, offset]]), or a function that returns one."""

    def __init__(self, chunks: Any) -> None:
        self._chunks = chunks
        self._schema: ChunkSchema | None = None
        self._statistics: DatasetStatistics | None = None

    def scan_chunks(self) -> tuple[DatasetStatistics | None, Chunk | None]:
        """Make the first pass, which validates every value. Return the statistics and a sample."""
        sampler, total = PrioritySampler(), None
        for chunk in _resize_chunks(self._read_chunks(validate=True)):
            statistics = chunk.compute_statistics()
            total = statistics if total is None else total.merge(statistics)
            sampler.add_chunk(chunk)
        self._statistics = total
        return total, sampler.get_sample()

    def iter_chunks(self) -> Iterator[Chunk]:
        """Make a later pass. Raise `InputError` if its row count or total weight has changed."""
        row_count, total_weight = 0, 0.0
        for chunk in _resize_chunks(self._read_chunks(validate=False)):
            row_count += len(chunk)
            total_weight += chunk.row_weights.sum()
            yield chunk
        if (expected := self._statistics) is None:
            return
        if row_count == 0:
            raise _make_single_pass_error()
        if row_count != expected.row_count:
            raise create_changed_source_error(
                f"it had {expected.row_count:,} rows, and then {row_count:,}"
            )
        if not np.isclose(total_weight, expected.class_totals.sum(), _WEIGHT_SUM_TOLERANCE, atol=0):
            raise create_changed_source_error("its weights differ")

    def _read_chunks(self, validate: bool) -> Iterator[Chunk]:
        first_row = 0
        for index, item in enumerate(self._chunks() if callable(self._chunks) else self._chunks):
            with _add_chunk_to_errors(index, first_row):
                if not (isinstance(item, list | tuple) and 2 <= len(item) <= 4):
                    raise InputError(
                        "A chunk must be (X, y), optionally followed by sample_weight and offset."
                    )
                if has_no_rows(*item[:2]):
                    continue
                chunk = Chunk.read(*item).to_host()
                self._schema = self._schema or chunk.schema
                self._schema.validate_equal(chunk.schema)
                if validate:
                    matrix = read_features(chunk.values).matrix
                    validate_values(matrix, chunk.feature_names, MAX_VALUE)
            first_row += len(chunk)
            yield chunk


def detect_source(X: Any, y: Any, sample_weight: Any, offset: Any) -> ChunkSource | None:
    """Return a source if `X` yields chunks or is a large memory map, and otherwise None."""
    if type(X) is np.ndarray:
        return None
    if isinstance(X, np.memmap) and X.ndim == 2 and X.nbytes > get_available_memory() / 2:
        row_arguments = {"y": y, "sample_weight": sample_weight, "offset": offset}
        return ChunkSource(_MemoryMapChunks(X, row_arguments))
    if isinstance(X, list | tuple):
        first = X[0] if X else None
        is_source = (
            y is None and isinstance(first, list | tuple) and first and np.ndim(first[0]) == 2
        )
    elif hasattr(X, "shape") or hasattr(X, "__array__") or is_frame(X):
        is_source = False
    else:
        is_source = not isinstance(X, str | Mapping) and (isinstance(X, Iterable) or callable(X))
    if not is_source:
        return None
    if not (y is None and sample_weight is None and offset is None):
        raise InputError(
            "X is a source of chunks, so y, sample_weight and offset belong in each chunk, and "
            "cannot be passed separately."
        )
    if isinstance(X, Iterator):
        raise _make_single_pass_error()
    if _is_data_loader(X) and X.drop_last and length_hint(X.sampler) % (X.batch_size or 1):
        raise InputError("The DataLoader would lose its last rows. Create it with drop_last=False.")
    return ChunkSource(batch_tensor_loader(X))


def _make_single_pass_error() -> InputError:
    return InputError(
        "The source can be read only once, and an exact fit needs several passes. Pass a list, a "
        "DataLoader, or a function that returns a new iterator each time."
    )


@contextmanager
def _add_chunk_to_errors(index: int, first_row: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        location = f"Chunk {index}, whose row 0 is row {first_row:,} of the source"
        raise InputError(f"{location}: {error}") from None


def _resize_chunks(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Split chunks above `MAX_CHUNK_ELEMENTS`, and merge those below `MIN_CHUNK_ELEMENTS`."""
    buffered, buffered_size = list[Chunk](), 0
    for chunk in chunks:
        if (size := chunk.values.size) > MAX_CHUNK_ELEMENTS:
            piece_count = -(-size // MAX_CHUNK_ELEMENTS)
            step = -(-len(chunk) // piece_count)
            for start in range(0, len(chunk), step):
                yield chunk.take_rows(slice(start, start + step))
        elif size >= MIN_CHUNK_ELEMENTS:
            yield chunk
        else:
            buffered.append(deepcopy(chunk))  # A source may reuse its buffer for the next chunk.
            buffered_size += size + len(chunk)
            if buffered_size >= MIN_CHUNK_ELEMENTS:
                yield Chunk.concatenate(buffered)
                buffered, buffered_size = [], 0
    if buffered:
        yield Chunk.concatenate(buffered)


@dataclass(frozen=True)
class _MemoryMapChunks:
    """Yields consecutive rows of a memory map, with the same rows of the other arguments."""

    X: Any
    row_arguments: dict[str, Any]

    def __iter__(self) -> Iterator[list[Any]]:
        arrays = [self.X]
        for name, values in self.row_arguments.items():
            if np.ndim(values) and len(values := np.asarray(values)) != len(self.X):
                raise InputError(f"{name} has {len(values)} rows, but X has {len(self.X)}.")
            arrays.append(values)
        step = max(MAX_CHUNK_ELEMENTS // self.X.shape[1], 1)
        for start in range(0, len(self.X), step):
            yield [x[start : start + step] if np.ndim(x) else x for x in arrays]


def batch_tensor_loader(loader: Any) -> Any:
    """Return a DataLoader with the same batches that indexes each tensor once for each batch.

    By default, a DataLoader fetches the rows of a `TensorDataset` one at a time. Any other input,
    or a loader with workers, pinned memory or a custom component, is returned unchanged.
    """
    if not _is_data_loader(loader) or type(loader) is not DataLoader:
        return loader
    dataset, sampler = loader.dataset, loader.batch_sampler
    if (
        type(dataset) is not TensorDataset
        or type(sampler) is not BatchSampler
        or loader.collate_fn is not default_collate
        or loader.num_workers
        or loader.pin_memory
        or any(tensor.layout != torch.strided for tensor in dataset.tensors)
    ):
        return loader
    batches: Any = _BatchedTensorDataset(dataset)
    return DataLoader(batches, batch_sampler=sampler, collate_fn=list, generator=loader.generator)


def _is_data_loader(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, DataLoader)


@dataclass(frozen=True)
class _BatchedTensorDataset:
    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, rows: list[Any]) -> list[Any]:
        return list(self.dataset[torch.tensor(list(map(int, rows)), device="cpu")])


class _SampledRows(NamedTuple):
    chunk: Chunk
    importances: Array
    priorities: Array


class PrioritySampler:
    """Draws a weighted sample of a stream in one pass, for the solver's starting point.

    This is priority sampling (Duffield, Lund and Thorup, 2007): a row's priority is its importance
    divided by a uniform random number, and the rows of highest priority are kept. Importance favors
    rare classes and high leverage: a column that is zero in the sample would cost extra passes.
    """

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._sampled: list[_SampledRows] = []
        self._priority_threshold = 0.0
        self._row_count = self._element_count = self._scored_row_count = 0
        self._class_counts = Counter[Any]()
        self._center: Any = None
        self._sums_of_squares: Any = 0.0

    def add_chunk(self, chunk: Chunk) -> None:
        self._row_count += len(chunk)
        self._element_count += chunk.values.size
        scores = self._compute_class_rarity(chunk) + self._compute_leverage(chunk)
        importances = chunk.row_weights * scores
        priorities = importances / (1 - self._rng.random(len(chunk)))
        self._keep_above_threshold(_SampledRows(chunk, importances, priorities))
        if sum(len(rows.chunk) for rows in self._sampled) > _SAMPLE_TRIM_FACTOR * self._capacity:
            self._trim_to_capacity()

    def get_sample(self) -> Chunk | None:
        """Return the rows, weighted by 1 / inclusion probability, or None if no row has weight."""
        if not self._sampled:
            return None
        self._trim_to_capacity()
        chunks, importances, _ = zip(*self._sampled, strict=True)
        sample = Chunk.concatenate(chunks)
        inverse_probabilities = (self._priority_threshold / np.concatenate(importances)).clip(min=1)
        return replace(sample, weights=sample.row_weights * inverse_probabilities)

    @property
    def _capacity(self) -> int:
        row_size = self._element_count / self._row_count + _SAMPLE_ROW_OVERHEAD
        return max(int(SAMPLE_ELEMENTS / row_size), _MIN_SAMPLE_ROW_COUNT)

    def _compute_class_rarity(self, chunk: Chunk) -> Array:
        """Return 1 for rows of common classes, and a factor that oversamples the rare ones."""
        classes = chunk.classes.tolist()
        chunk_counts = np.bincount(chunk.labels, minlength=len(classes)).tolist()
        self._class_counts.update(dict(zip(classes, chunk_counts, strict=True)))
        counts = np.array([max(self._class_counts[label], 1) for label in classes])
        min_count = MIN_CLASS_FRACTION * self._row_count / len(self._class_counts)
        return np.maximum(min_count / counts, 1)[chunk.labels]

    def _compute_leverage(self, chunk: Chunk) -> Array:
        """Return each row's leverage as if the columns were uncorrelated, scaled to a mean of 1."""
        if chunk.is_sparse:
            return self._score_squares(chunk.values.astype(np.float64).power(2))
        if self._center is None:
            self._center = np.median(chunk.values[:_CENTER_ROW_COUNT].astype(np.float64), 0)
        blocks = np.array_split(chunk.values, chunk.values.size // _CACHE_BLOCK_ELEMENTS + 1)
        deviations = (block - self._center for block in blocks)
        return np.concatenate([self._score_squares(np.square(x, out=x)) for x in deviations])

    def _score_squares(self, squares: Any) -> Array:
        """Return each row's mean of `squares`, with the columns divided by their running means."""
        self._scored_row_count += squares.shape[0]
        self._sums_of_squares = self._sums_of_squares + np.ones(squares.shape[0]) @ squares
        is_varying = self._sums_of_squares > _MIN_SUM_OF_SQUARES
        factors = is_varying * self._scored_row_count / max(is_varying.sum(), 1)
        return squares @ (factors / self._sums_of_squares.clip(min=_MIN_SUM_OF_SQUARES))

    def _trim_to_capacity(self) -> None:
        priorities = np.concatenate([rows.priorities for rows in self._sampled])
        if len(priorities) > (capacity := self._capacity):
            self._priority_threshold = np.partition(priorities, -capacity)[-capacity]
        untrimmed, self._sampled = self._sampled, []
        while untrimmed:  # Each block is freed as soon as its rows are copied.
            self._keep_above_threshold(untrimmed.pop())

    def _keep_above_threshold(self, rows: _SampledRows) -> None:
        if len(kept := np.flatnonzero(rows.priorities > self._priority_threshold)):
            chunk = rows.chunk.take_rows(kept)
            self._sampled.append(_SampledRows(chunk, rows.importances[kept], rows.priorities[kept]))
