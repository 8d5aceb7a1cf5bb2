"""Keep a table that is too large for memory in temporary files, as batches of rows."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import batched, pairwise
from tempfile import TemporaryFile
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from torchlogit.common.arrays import Array
from torchlogit.common.communicator import Communicator
from torchlogit.tables.io.directories import align_columns
from torchlogit.tables.parsing.columns import CategoricalColumn
from torchlogit.tables.table import Table, ValueCounts

# A batch is stored in this many groups of columns, so that reading one column skips most others.
_MAX_COLUMN_GROUPS = 64


class DiskList[T]:
    """An append-only list of pickled items in a temporary file, which `exit_stack` closes.

    The file has no name, so the operating system deletes it even after SIGKILL.
    """

    def __init__(self, exit_stack: ExitStack) -> None:
        self._file = exit_stack.enter_context(TemporaryFile())  # noqa: SIM115
        self._offsets, self._lock, self.byte_count = list[int](), Lock(), 0

    @property
    def item_count(self) -> int:
        return len(self._offsets)

    def append(self, item: T) -> None:
        with self._lock:
            self._offsets.append(self._file.seek(self.byte_count))
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
            self.byte_count = self._file.tell()

    def __getitem__(self, index: int) -> T:
        with self._lock:
            self._file.seek(self._offsets[index])
            return pickle.load(self._file)

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(self.item_count))


class _Shard(NamedTuple):
    """The metadata of the batches that one rank has written."""

    first_row: Table | None
    batch_sizes: list[int]
    byte_count: int


class SpilledTable:
    """A table of raw cells on disk. With several ranks, each stores a contiguous range of rows.

    Row indices are global, and batch indices are local to this rank. The constructor and all
    methods but `read_batch` are collective: every rank must call them.
    """

    def __init__(
        self, batches: Iterable[Table], exit_stack: ExitStack, communicator: Communicator
    ) -> None:
        self.communicator = communicator
        self._batch_metadata = DiskList[Table](exit_stack)
        """Each batch without its cells."""
        self._column_groups = DiskList[pl.DataFrame](exit_stack)
        self._first_group_indices: list[int] = []
        shards = communicator.run_and_gather(lambda: self._write_batches(batches))
        sizes = [size for shard in shards for size in shard.batch_sizes]
        slices = [slice(*pair) for pair in pairwise(np.cumsum([0, *sizes]).tolist())]
        start = sum(len(shard.batch_sizes) for shard in shards[: communicator.rank])
        self.batch_slices = slices[start : start + self._batch_metadata.item_count]
        """The row indices of each of this rank's batches."""
        self.batch_count, self.row_count = len(sizes), sum(sizes)
        self.byte_count = sum(shard.byte_count for shard in shards)
        self._first_rows = [shard.first_row for shard in shards if shard.first_row]
        for row in self._first_rows:
            align_columns(row, self.first_row)  # It raises if the ranks' columns differ.

    @property
    def first_row(self) -> Table:
        """The table's first row, which shows its columns."""
        return self._first_rows[0]

    def _write_batches(self, batches: Iterable[Table]) -> _Shard:
        first_row, sizes, byte_count = None, list[int](), 0.0
        for batch in (batch for batch in batches if len(batch.row_numbers)):
            self._first_group_indices.append(self._column_groups.item_count)
            for columns in batched(batch.cells, _get_group_size(batch), strict=False):
                self._column_groups.append(pl.DataFrame(columns))
            self._batch_metadata.append(replace(batch, cells=batch.cells.clear()))
            first_row = first_row or _copy_table(batch.take([0]))
            byte_count += batch.cells.estimated_size()
            sizes.append(len(batch.row_numbers))
        return _Shard(first_row, sizes, int(byte_count))

    def read_batch(self, batch_index: int, names: Sequence[str] | None = None) -> Table:
        """Return one of this rank's batches, with the columns `names` or with all."""
        batch = self._batch_metadata[batch_index]
        names = self.first_row.cells.columns if names is None else names
        stored_names = [batch.find_column(name) for name in names]
        start, size = self._first_group_indices[batch_index], _get_group_size(batch)
        groups = {start + batch.cells.get_column_index(name) // size for name in stored_names}
        columns = {x.name: x for index in sorted(groups) for x in self._column_groups[index]}
        cells = {name: columns[stored] for name, stored in zip(names, stored_names, strict=True)}
        return replace(batch, cells=pl.DataFrame(cells))

    def map_batches[T](self, function: Callable[[int], T]) -> list[T]:
        """Call `function(batch_index)` on each batch's rank, and return all ranks' results."""
        indices = range(len(self.batch_slices))
        results_by_rank = self.communicator.run_and_gather(lambda: list(map(function, indices)))
        return [result for results in results_by_rank for result in results]

    def map_rows[T](self, rows: Array, function: Callable[[int, Array], T]) -> list[T]:
        """Like `map_batches`, for the batches that have any of the sorted row indices `rows`.

        `function` takes the batch index, and the indices of those rows within the batch.
        """

        def apply_to_batch(batch_index: int) -> list[T]:
            bounds = self.batch_slices[batch_index]
            local_rows = rows[slice(*rows.searchsorted([bounds.start, bounds.stop]))] - bounds.start
            return [function(batch_index, local_rows)] if len(local_rows) else []

        return [result for results in self.map_batches(apply_to_batch) for result in results]

    def select_rows(self, select_indices: Callable[[Table], Any]) -> Table:
        """Return the rows at the indices that `select_indices` returns for each batch."""

        def read_selected(batch_index: int) -> Table:
            batch = self.read_batch(batch_index)
            return _copy_table(batch.take(select_indices(batch)))

        return Table.concatenate(self.map_batches(read_selected))

    def read_columns(self, names: Sequence[str], rows: Array | None = None) -> Table:
        """Return the columns `names` at the sorted row indices `rows`, or in all rows."""
        if rows is None:
            return Table.concatenate(self.map_batches(lambda index: self.read_batch(index, names)))

        def read_rows(batch_index: int, local_rows: Array) -> Table:
            return _copy_table(self.read_batch(batch_index, names).take(local_rows))

        return Table.concatenate(self.map_rows(rows, read_rows))

    def count_values(self, name: str) -> ValueCounts:
        """Count the values of column `name` in all rows. Distinct values are counted by hash."""

        def hash_levels(batch_index: int) -> tuple[int, Array]:
            cells = self.read_batch(batch_index, [name]).cells[name]
            column = CategoricalColumn.from_cells(cells, case_sensitive=False)
            hashes = column.keys.filter(column.keys != "").hash().to_numpy(writable=True)
            return int((~column.is_missing).sum()), hashes

        value_counts, batch_hashes = zip(*self.map_batches(hash_levels), strict=True)
        (hashes := np.concatenate(batch_hashes)).sort()
        distinct_count = np.count_nonzero(hashes[1:] != hashes[:-1]) + bool(len(hashes))
        return ValueCounts(sum(value_counts), int(distinct_count))


def _get_group_size(batch: Table) -> int:
    return batch.cells.width // _MAX_COLUMN_GROUPS + 1


def _copy_table(table: Table) -> Table:
    """Return a deep copy. Rows taken from a string column would keep its whole buffer alive."""
    return pickle.loads(pickle.dumps(table))
