"""A forked child gives its parent's results, although it lacks the parent's thread pools."""

import io
import multiprocessing
import os
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import polars as pl
import psutil
import pytest
import torch
from problems import make_table
from public_calls import CALLS, create_inputs
from tabular import make_mixed_loans
from worker_functions import exit_process, get_process_id, get_thread_count, write_sum

import torchlogit
from torchlogit import DataWarning, InputError, LogisticRegression
from torchlogit.common.forking import has_inherited_polars_pools

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]

TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module")
def run_in_child():
    """Return a function that runs a function in one forked, daemonic child."""
    pl.LazyFrame({"x": [1, 1]}).group_by("x").len().collect(engine="streaming")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        yield lambda function, *args: pool.apply_async(function, args).get(TIMEOUT_SECONDS)


def call_write_sum(values):
    with warnings.catch_warnings(record=True, action="always") as issued:
        byte_count = write_sum(file := io.BytesIO(), values)
    return byte_count, file.getvalue(), [(x.category, str(x.message), x.filename) for x in issued]


def test_call_runs_in_one_worker_only_after_a_fork(run_in_child):
    assert (has_inherited_polars_pools(), get_process_id()) == (False, os.getpid())
    worker_id = run_in_child(get_process_id)
    assert psutil.Process(worker_id).ppid() == run_in_child(os.getpid)
    assert run_in_child(get_process_id) == worker_id


def test_writes_warnings_and_errors_reach_the_caller(run_in_child):
    expected = 4, b"x\n5\n", [(DataWarning, "summing", __file__)]
    assert run_in_child(call_write_sum, [2, 3]) == expected
    with pytest.raises(InputError, match="values is empty"):
        run_in_child(call_write_sum, [])


def call_with_lock():
    return exit_process(threading.Lock())


def test_failures_of_the_worker_are_named(run_in_child):
    with pytest.raises(RuntimeError, match="exited with status 3"):
        run_in_child(exit_process, 3)
    with pytest.raises(InputError, match="start method 'spawn'"):
        run_in_child(call_with_lock)
    assert run_in_child(call_write_sum, [1])[1] == b"x\n1\n"


def test_busy_worker_exits_when_its_caller_is_killed():
    script = """
import os, signal, time
from torchlogit.common.forking import _call_in_worker

def kill_caller_and_sleep():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(60)
    print("orphaned")

if not os.fork():
    _call_in_worker(kill_caller_and_sleep, [], {})
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    # The output ends only when the worker, which inherits it, has exited too.
    output = subprocess.check_output([sys.executable, "-W", "ignore", "-c", script], text=True)
    assert output.split() == ["-9"]


def test_worker_keeps_the_thread_count_of_its_caller(run_in_child):
    with multiprocessing.get_context("fork").Pool(1, torch.set_num_threads, [1]) as pool:
        assert pool.apply_async(get_thread_count).get(TIMEOUT_SECONDS) == 1


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_pools_are_inherited_only_once_polars_has_run(is_imported_first):
    script = f"""
import os, polars as pl
{"import torchlogit.common.forking" * is_imported_first}
for _ in range(2):
    if not os.fork():
        from torchlogit.common.forking import has_inherited_polars_pools
        print(has_inherited_polars_pools(), flush=True)
        os._exit(0)
    os.wait()
    pl.LazyFrame({{"x": [1, 1]}}).group_by("x").len().collect()
"""
    output = subprocess.check_output([sys.executable, "-W", "ignore", "-c", script], text=True)
    assert output.split() == ["False", "True"]


def fit_in_directory(directory, table):
    os.chdir(directory)
    return torchlogit.fit(table, "outcome", alpha=1).to_dict()


def test_child_fits_a_frame_and_a_relative_path(run_in_child, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_mixed_loans().to_csv("loans.csv", index=False)
    for table in make_mixed_loans(), pl.read_csv("loans.csv"), Path("loans.csv"):
        assert run_in_child(fit_in_directory, tmp_path, table) == fit_in_directory(tmp_path, table)


def predict_tensor():
    X, y = map(torch.tensor, make_table(60_000, 5))
    return torch.get_num_threads(), LogisticRegression().fit(X, y).predict(X).tolist()


def test_child_uses_openmp_after_its_parent():
    expected = predict_tensor()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(predict_tensor).get(TIMEOUT_SECONDS) == expected
    assert predict_tensor() == expected


def run_call(name, inputs):
    return CALLS[name](inputs)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return create_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.mark.parametrize("name", CALLS)
def test_public_call_gives_the_same_result_in_a_child(run_in_child, inputs, name):
    assert run_in_child(run_call, name, inputs) == run_call(name, inputs)
