"""Collective operations among the processes (ranks) that share the rows of one dataset.

Every rank must make the same calls in the same order, or the others block until they time out.
"""

from collections.abc import Callable
from typing import Any


class Communicator:
    """The collective operations for a single process.

    A subclass for several processes sets `size` and `rank`, and overrides `run_and_gather` and
    `all_reduce_sum`. The other operations are built on those two.
    """

    size, rank = 1, 0

    def run_and_gather[T](self, task: Callable[[], T]) -> list[T]:
        """Run `task` on every rank, and return all results in rank order.

        If `task` raises on any rank, every rank raises.
        """
        return [task()]

    def all_reduce_sum(self, values: Any) -> Any:
        """Return the elementwise sum over the ranks of a float64 array or tensor."""
        return values

    def all_gather[T](self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order."""
        return self.run_and_gather(lambda: value)

    def broadcast[T](self, value: T) -> T:
        """Return the `value` of rank 0 on every rank."""
        values: list[Any] = self.all_gather(value if self.rank == 0 else None)
        return values[0]

    def run_synchronized[T](self, task: Callable[[], T]) -> T:
        """Run `task` on every rank, and return the local result without transmitting it.

        If `task` raises on any rank, every rank raises, so that none waits for the failed one.
        """
        results: list[T] = []
        self.run_and_gather(lambda: results.append(task()))
        return results[0]

    def run_on_largest_rank[T](self, size: float, task: Callable[[], T]) -> T:
        """Run `task` only on the rank with the largest `size`, and return its result on all."""
        sizes = self.all_gather(size)
        source_rank = sizes.index(max(sizes))
        results: list[Any] = self.run_and_gather(
            lambda: task() if self.rank == source_rank else None
        )
        return results[source_rank]


class _LocalCommunicator(Communicator):
    """Bypasses `run_and_gather`, whose closures cost a small fit several percent of its time."""

    def all_gather[T](self, value: T) -> list[T]:
        return [value]

    def broadcast[T](self, value: T) -> T:
        return value

    def run_synchronized[T](self, task: Callable[[], T]) -> T:
        return task()

    def run_on_largest_rank[T](self, size: float, task: Callable[[], T]) -> T:
        return task()


LOCAL_COMMUNICATOR: Communicator = _LocalCommunicator()
