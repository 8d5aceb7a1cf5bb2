"""Concurrent calls leave the process's warning filters unchanged."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from problems import make_table
from public_calls import CALLS, create_inputs
from sklearn.model_selection import KFold

from torchlogit import LogisticRegressionCV
from torchlogit.backends.cpu import thread_pool as pool
from torchlogit.backends.cpu.kernels import jit
from torchlogit.common.warning_filters import WARNING_FILTERS_LOCK, lock_warning_filters

TIMEOUT_SECONDS = 30


@pytest.fixture
def unlocked_callers(monkeypatch):
    """Collect the library lines that reach `warnings.catch_warnings` without the lock.

    Unlike a race between threads, this finds each of them on every run.
    """
    callers, enter = set(), warnings.catch_warnings.__enter__

    def record_and_enter(self):
        frame = sys._getframe(1)
        while frame and not frame.f_globals.get("__name__", "").startswith("torchlogit."):
            # A module's import runs once, and no lock of ours can cover it.
            frame = None if frame.f_code.co_name == "<module>" else frame.f_back
        if frame and not WARNING_FILTERS_LOCK._is_owned():
            callers.add(f"{frame.f_globals['__name__']}:{frame.f_lineno}")
        return enter(self)

    monkeypatch.setattr(warnings.catch_warnings, "__enter__", record_and_enter)
    return callers


def test_holder_of_the_lock_can_wait_for_threads_that_take_it(monkeypatch):
    monkeypatch.setattr(pool, "get_thread_count", lambda: 2)
    count_ranges = lock_warning_filters(lambda ranges: len(list(ranges)))
    assert lock_warning_filters(pool.split_rows)(count_ranges, 2, nanoseconds=1e6) == [1, 1]


def test_holder_of_the_lock_does_not_wait_for_a_pool_that_is_blocked_on_it(monkeypatch):
    monkeypatch.setattr(pool, "get_thread_count", lambda: 2)

    def wait_for_lock():
        if is_acquired := WARNING_FILTERS_LOCK.acquire(timeout=TIMEOUT_SECONDS):
            WARNING_FILTERS_LOCK.release()
        return is_acquired

    with ThreadPoolExecutor(1) as executor:
        monkeypatch.setattr(pool, "_get_executor", lambda: executor)
        with WARNING_FILTERS_LOCK:
            blocked_task = executor.submit(wait_for_lock)
            assert pool.split_rows(list, 2, nanoseconds=1e6) == [[(0, 1)], [(1, 2)]]
        assert blocked_task.result()


def test_users_splitter_and_scorer_run_without_the_lock():
    states = []

    class Splitter(KFold):
        def split(self, *args):
            for pair in super().split(*args):
                states.append(WARNING_FILTERS_LOCK._is_owned())
                yield pair

    def score_model(model, X, y):
        states.append(WARNING_FILTERS_LOCK._is_owned())
        return model.score(X, y)

    LogisticRegressionCV(alphas=[1], cv=Splitter(2), scoring=score_model).fit(*make_table())
    assert states == [False] * 4


def test_compilation_holds_the_lock(monkeypatch, tmp_path):
    states, enter = [], warnings.catch_warnings.__enter__

    def record_and_enter(self):
        states.append(WARNING_FILTERS_LOCK._is_owned())
        return enter(self)

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(warnings.catch_warnings, "__enter__", record_and_enter)
    assert jit.kernel(lambda value: value + 1)(1) == 2
    assert set(states) == {True}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return create_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.mark.parametrize("name", CALLS)
def test_public_call_locks_each_use_of_catch_warnings(inputs, unlocked_callers, name):
    CALLS[name](inputs)
    assert unlocked_callers == set()


def test_concurrent_calls_leave_filters_unchanged(inputs):
    def run_call(name):
        CALLS[name](inputs)

    names = [name for name in CALLS if name != "report"]  # Matplotlib is serial.
    list(map(run_call, names))  # Some libraries add a filter when they are imported.
    expected, interval = list(warnings.filters), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(run_call, names * 3))
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == expected
