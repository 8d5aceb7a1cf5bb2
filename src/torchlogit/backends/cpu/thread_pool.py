"""The thread pool that runs the kernels, and the thread limits that apply during a fit."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg  # noqa: F401  It loads SciPy's own BLAS, which must precede the library scan.
from threadpoolctl import ThreadpoolController

from torchlogit.common.warning_filters import share_warning_filters_lock

type RowRanges = Iterator[tuple[int, int]]
"""The (start, stop) ranges of rows that one thread processes."""

_MIN_THREAD_NANOSECONDS = 100_000  # Less work does not amortize the cost of waking a thread.
_MAX_RANGE_NANOSECONDS = 50_000_000  # KeyboardInterrupt is handled only between ranges.
_OMP_PAUSE_SOFT = 1  # From omp.h.

_fit_thread_count: ContextVar[int] = ContextVar("fit_thread_count", default=0)
"""The thread count of the enclosing `fit_context`, or 0 outside one."""


def _get_torch_thread_count() -> int:
    """Return PyTorch's thread count, or 0 if PyTorch has not been imported."""
    get_num_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return get_num_threads() if get_num_threads else 0


def get_thread_count() -> int:
    """Return PyTorch's thread count if it is imported, else OMP_NUM_THREADS or the CPU count."""
    if count := _fit_thread_count.get() or _get_torch_thread_count():
        return count
    # The variable may list one count for each nesting level.
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(requested) if requested.isdecimal() else 0) or os.process_cpu_count() or 1


class _ThreadLimit(NamedTuple):
    """The functions that read and set the thread count of one library."""

    get_count: Callable[[], int]
    set_count: Callable[[int], Any]


class _Libraries(NamedTuple):
    """The loaded BLAS and OpenMP libraries."""

    per_thread_limits: list[_ThreadLimit]
    process_wide_limits: list[_ThreadLimit]
    gnu_openmp: list[Any]


def _bind_thread_limit(library: Any) -> _ThreadLimit:
    """Return the thread limit of a threadpoolctl `library`.

    OpenBLAS is called directly, because threadpoolctl ignores a limit that any thread but the first
    sets. The last of several concurrent fits must restore the limit, and can be on any thread.
    """
    if library.internal_api == "openblas" and library.threading_layer == "pthreads":
        for prefix, suffix in product(("", "scipy_"), ("", "64_", "_64")):
            names = [f"{prefix}openblas_{verb}_num_threads{suffix}" for verb in ("get", "set")]
            if all(hasattr(library.dynlib, name) for name in names):
                return _ThreadLimit(*(getattr(library.dynlib, name) for name in names))
    return _ThreadLimit(library.get_num_threads, library.set_num_threads)


@cache
def _scan_libraries(is_torch_imported: bool) -> _Libraries:
    """Return the loaded libraries. The argument is a cache key, to rescan after PyTorch loads."""
    libraries = _Libraries([], [], [])
    for library in ThreadpoolController().lib_controllers:
        layer = getattr(library, "threading_layer", None)
        is_per_thread = library.internal_api in ("openmp", "mkl") or layer == "openmp"
        limits = libraries.per_thread_limits if is_per_thread else libraries.process_wide_limits
        limits.append(_bind_thread_limit(library))
        if library.prefix == "libgomp":
            libraries.gnu_openmp.append(library.dynlib)
    return libraries


def _get_libraries() -> _Libraries:
    # PyTorch's first call in a thread resets that thread's OpenMP limit, so it must precede ours.
    return _scan_libraries(_get_torch_thread_count() > 0)


def _limit_threads(limits: list[_ThreadLimit]) -> list[tuple[_ThreadLimit, int]]:
    """Set `limits` to one thread, and return the previous counts of those that changed."""
    previous_counts = [(limit, count) for limit in limits if (count := limit.get_count()) != 1]
    for limit, _ in previous_counts:
        limit.set_count(1)
    return previous_counts


def _restore_threads(previous_counts: list[tuple[_ThreadLimit, int]]) -> None:
    for limit, count in previous_counts:
        limit.set_count(count)


class _SharedLimit:
    """Limits the process-wide libraries to one thread while any fit (a `holder`) is running."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: set[object] = set()
        self._previous_counts: list[tuple[_ThreadLimit, int]] = []

    def acquire(self, holder: object, limits: list[_ThreadLimit]) -> None:
        with self._lock:
            is_first = not self._holders
            self._holders.add(holder)
            if is_first:
                self._previous_counts = _limit_threads(limits)

    def release(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            if not self._holders:
                _restore_threads(self._previous_counts)
                self._previous_counts = []

    def reset_after_fork(self) -> None:
        """Release the holders of the parent's threads, which do not exist in the child."""
        self._lock, self._holders = threading.Lock(), set()
        self.release(None)


_shared_limit = _SharedLimit()


@contextmanager
def fit_context() -> Iterator[None]:
    """Reserve the CPU for the kernels, and silence NumPy's floating-point warnings.

    Idle BLAS and OpenMP threads spin after each operation, on the cores that the kernels need, so
    both are limited to one thread. Overflow and NaN are detected from the results instead.
    """
    if _fit_thread_count.get():
        with np.errstate(all="ignore"):
            yield
        return
    holder, libraries = object(), _get_libraries()
    with _fit_thread_count.set(get_thread_count()), np.errstate(all="ignore"):
        previous_counts = _limit_threads(libraries.per_thread_limits)
        try:
            _shared_limit.acquire(holder, libraries.process_wide_limits)
            yield
        finally:
            _shared_limit.release(holder)
            _restore_threads(previous_counts)


@cache
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.process_cpu_count(), "torchlogit", partial(np.seterr, "ignore"))


_worker_state = threading.local()


def _run_in_worker[T](task: Callable[..., T], *args: Any) -> T:
    """Run `task` in a pool thread, after limiting any library that it has not limited yet."""
    if (libraries := _get_libraries()) is not getattr(_worker_state, "limited_libraries", None):
        _limit_threads(libraries.per_thread_limits)
        _worker_state.limited_libraries = libraries
    return task(*args)


def _stop_openmp_threads() -> None:
    """Stop GNU OpenMP's idle threads, for which a forked child would wait forever.

    The parent and the child each start new ones at their next parallel operation.
    """
    for library in _get_libraries().gnu_openmp:
        if pause := getattr(library, "omp_pause_resource_all", None):  # Since OpenMP 5.
            pause(_OMP_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_openmp_threads, after_in_child=_get_executor.cache_clear)
    os.register_at_fork(after_in_child=_shared_limit.reset_after_fork)


def run_interruptibly[T](task: Callable[[], T]) -> T:
    """Run a long library call in the pool, so that Ctrl-C interrupts the wait, not the call."""
    return _get_executor().submit(_run_in_worker, share_warning_filters_lock(task)).result()


def split_rows[T](
    job: Callable[[RowRanges], T],
    row_count: int,
    nanoseconds: float,
    max_range_rows: int = sys.maxsize,
    find_row: Callable[[float], int] | None = None,
) -> list[T]:
    """Run `job` on each thread's ranges of rows, and return the results in row order.

    `job` is called once per thread, with ranges of at most `max_range_rows` rows. `nanoseconds`
    estimates the serial time of the whole pass. The partition depends only on the arguments and
    the thread count, so results are reproducible. If rows differ in cost, `find_row` maps a
    fraction of the work to the row at which that fraction is complete.
    """
    thread_count = max(1, min(int(nanoseconds // _MIN_THREAD_NANOSECONDS), row_count))
    if thread_count > 1:
        thread_count = min(thread_count, get_thread_count())
    step = max(1, min(max_range_rows, int(row_count * _MAX_RANGE_NANOSECONDS / (nanoseconds + 1))))
    fractions = (thread / thread_count for thread in range(1, thread_count))
    bounds = [0, *(find_row(f) if find_row else int(row_count * f) for f in fractions), row_count]
    is_cancelled = False

    def iter_ranges(thread: int) -> RowRanges:
        for start in range(bounds[thread], bounds[thread + 1], step):
            if not is_cancelled:
                yield start, min(start + step, bounds[thread + 1])

    job = share_warning_filters_lock(job)
    futures = [
        _get_executor().submit(_run_in_worker, job, iter_ranges(thread))
        for thread in range(1, thread_count)
    ]
    try:
        results = [job(iter_ranges(0))]
        for thread, future in enumerate(futures, 1):
            # Run a task that has not started in this thread, to avoid a deadlock: every pool thread
            # can be blocked on the compilation lock, which this thread may hold.
            results.append(job(iter_ranges(thread)) if future.cancel() else future.result())
        return results
    except BaseException:
        is_cancelled = True
        wait([future for future in futures if not future.cancel()])
        raise


def split_tasks[T](
    job: Callable[[Iterator[int]], T],
    task_count: int,
    max_thread_count: int,
    find_task: Callable[[float], int],
) -> list[T]:
    """Run `job` on each thread's consecutive task indices, as `split_rows` does for rows.

    A task may be a whole fit. It has the caller's context variables, and its kernels run serially.
    """
    context = copy_context()

    def run_serially(ranges: RowRanges) -> T:
        _fit_thread_count.set(1)
        return job(index for index, _ in ranges)

    return split_rows(
        lambda ranges: context.copy().run(run_serially, ranges),
        task_count,
        max_thread_count * _MIN_THREAD_NANOSECONDS,
        max_range_rows=1,
        find_row=find_task,
    )
