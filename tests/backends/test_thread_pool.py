"""The thread count, and the limits that `fit_context` sets and restores."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from torchlogit.backends import fit_context
from torchlogit.backends.cpu import get_thread_count, split_rows, thread_pool

TIMEOUT_SECONDS = 60


def get_blas_thread_counts():
    return {
        library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    }


@pytest.fixture
def two_blas_threads():
    with fit_context():  # This loads every BLAS that a fit uses.
        pass
    with threadpool_limits(2, "blas"):
        if get_blas_thread_counts() != {2}:
            pytest.skip("The thread count of this BLAS cannot be set.")
        yield


def test_thread_count_follows_pytorch_if_it_is_imported(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    expected = torch.get_num_threads()
    with fit_context():
        assert get_thread_count() == expected
    assert get_thread_count() == torch.get_num_threads() == expected


@pytest.mark.parametrize(
    ("variable", "expected"), [("7", 7), ("3,2", 3), ("", None), ("0", None), ("many", None)]
)
def test_thread_count_without_pytorch(monkeypatch, variable, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(thread_pool, "_get_torch_thread_count", lambda: 0)
    assert get_thread_count() == (expected or os.process_cpu_count())


@pytest.mark.usefixtures("two_blas_threads")
def test_blas_limit_lasts_until_the_last_of_overlapping_fits_ends():
    has_entered, may_exit = threading.Event(), threading.Event()

    def hold_context():
        with fit_context():
            has_entered.set()
            may_exit.wait(TIMEOUT_SECONDS)

    with ThreadPoolExecutor(1) as executor:
        with fit_context():
            executor.submit(hold_context)
            assert has_entered.wait(TIMEOUT_SECONDS)
        counts_between = get_blas_thread_counts()
        may_exit.set()
    assert (counts_between, get_blas_thread_counts()) == ({1}, {2})


@pytest.mark.usefixtures("two_blas_threads")
def test_limits_are_restored_after_an_error():
    error_state = np.geterr()
    with pytest.raises(ZeroDivisionError), fit_context(), fit_context():
        raise ZeroDivisionError
    assert (get_blas_thread_counts(), np.geterr()) == ({2}, error_state)


def test_overflow_issues_no_warning_in_any_thread(monkeypatch):
    monkeypatch.setattr(thread_pool, "get_thread_count", lambda: 2)
    barrier = threading.Barrier(2)

    def overflow(_):
        barrier.wait(TIMEOUT_SECONDS)
        return np.exp(np.float64(1e3))

    with fit_context():
        assert split_rows(overflow, 2, nanoseconds=1e9) == [np.inf, np.inf]


def test_cpu_backend_does_not_import_pytorch():
    script = """
import sys, numpy as np, scipy.sparse
from torchlogit.backends import as_matrix, fit_context, resolve_device
from torchlogit.losses import create_log_loss
from torchlogit.objective.rows import RawBatch

for X in np.eye(4), scipy.sparse.eye_array(4):
    batch = RawBatch(as_matrix(X, resolve_device("cpu")), np.int32([0, 1, 0, 1]), None, None)
    with fit_context():
        scaling = batch.matrix.estimate_scaling(batch.select_typical_rows(), True, 1.0)
        sums = batch.standardize(create_log_loss(2), 1, scaling)
        assert np.isclose(sums.evaluate(np.zeros((1, 5)), "float64").losses[0], 4 * np.log(2))
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
