"""Threads, forks, interrupts, memory and imports."""

import multiprocessing
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from problems import make_documents, make_table

import torchlogit
from torchlogit import LogisticRegression
from torchlogit.backends.cpu import thread_pool


def fit_coefficients(data):
    return LogisticRegression().fit(*data).coef_


def test_fits_in_several_threads_equal_fits_in_one():
    problems = [
        make_table(40_000, 30),
        make_table(3000, 100, 6),
        make_documents(3000, 5000),
        make_table(),
    ] * 2
    with ThreadPoolExecutor(4) as executor:
        concurrent_results = list(executor.map(fit_coefficients, problems))
    for data, result in zip(problems, concurrent_results, strict=True):
        assert_array_equal(result, fit_coefficients(data))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_fit():
    data = make_table(40_000, 30)
    expected = fit_coefficients(data)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(fit_coefficients, [data]).get(60), expected)


@pytest.fixture
def default_sigint_handler():
    """A shell's background job starts with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.skipif(sys.platform == "win32", reason="needs pthread_kill")
@pytest.mark.usefixtures("default_sigint_handler")
def test_an_interrupt_stops_every_thread_at_its_next_range():
    finished_ranges, interrupted = [], threading.Event()

    def job(ranges):
        for row_range in ranges:
            finished_ranges.append(row_range)
            if row_range[0] == 3:
                interrupted.set()
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            interrupted.wait(0.001)
            threading.Event().wait(0.001)

    with pytest.raises(KeyboardInterrupt):
        thread_pool.split_rows(job, 100_000, nanoseconds=1e18)
    assert len(finished_ranges) < 10_000
    assert LogisticRegression().fit(*make_table(40_000, 30)).solution_.converged


@pytest.mark.parametrize(
    "container",
    [np.array, np.asfortranarray, np.float32, pd.DataFrame, pl.DataFrame, lambda X: (X > 0) * 1],
)
def test_the_matrix_is_not_copied(container):
    X, y = make_table(60_000, 80)
    wrapped = container(X)
    fit_coefficients((wrapped, y))
    tracemalloc.start()
    fit_coefficients((wrapped, y))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4


def test_importing_loads_no_large_library():
    script = "import sys, torchlogit; print({'torch', 'sklearn', 'numba'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("name", torchlogit.__all__)
def test_every_export_exists(name):
    assert getattr(torchlogit, name).__name__.removeprefix("torchlogit.") == name
