"""Serialize the calls into libraries that use `warnings.catch_warnings`.

That context manager saves and restores the filters of the whole process. When two threads overlap
in it, the last to exit restores the other's temporary filters permanently. numba's compiler,
scikit-learn's input validation and pandas' dtype functions all use it.
"""

import concurrent.futures.thread  # noqa: F401  For the order of the fork hooks.
import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from threading import RLock

WARNING_FILTERS_LOCK = RLock()
_is_locked: ContextVar[bool] = ContextVar("is_locked", default=False)

if hasattr(os, "register_at_fork"):
    # A child must inherit neither temporary filters nor a compiler lock that no thread releases.
    # The last hook to be registered runs first. This one must precede those of `logging` and
    # `concurrent.futures`, which take locks that the holder of this lock may still need.
    os.register_at_fork(
        before=WARNING_FILTERS_LOCK.acquire,
        after_in_parent=WARNING_FILTERS_LOCK.release,
        after_in_child=WARNING_FILTERS_LOCK.release,
    )


def lock_warning_filters[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` hold `WARNING_FILTERS_LOCK` while it runs."""

    @wraps(function)
    def call_with_lock(*args: P.args, **kwargs: P.kwargs) -> T:
        if _is_locked.get():
            return function(*args, **kwargs)
        with WARNING_FILTERS_LOCK, _is_locked.set(True):
            return function(*args, **kwargs)

    return call_with_lock


def lock_if_scikit_learn[**P, T](function: Callable[P, T], owner: object) -> Callable[P, T]:
    """Apply `lock_warning_filters` if `owner`, such as a scorer or a splitter, is scikit-learn's.

    A user's own class runs without the lock, since it may wait for threads that need it.
    """
    is_scikit_learn = type(owner).__module__.startswith("sklearn.")
    return lock_warning_filters(function) if is_scikit_learn else function


def share_warning_filters_lock[**P, T](task: Callable[P, T]) -> Callable[P, T]:
    """Let `task` run in another thread under the calling thread's hold on the lock, if any.

    The caller waits for `task`, which would otherwise deadlock as soon as it compiled a kernel.
    """

    def call_with_shared_lock(*args: P.args, **kwargs: P.kwargs) -> T:
        with _is_locked.set(True):
            return task(*args, **kwargs)

    return call_with_shared_lock if _is_locked.get() else task
