"""Compare the estimator with other libraries, at equal accuracy."""

import argparse
import math
import os
import shutil
import statistics
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from benchmarks.comparison import (
    MIN_ROUND_SECONDS,
    format_timings,
    open_workers,
    search_tolerances,
    time_solvers,
)
from benchmarks.harness import format_duration, format_table, log_progress
from benchmarks.worker import measure_added_memory, time_fits
from benchmarks.workloads import (
    DENSE_CONTAINERS,
    GROWTH_CALLS,
    GROWTH_DATASETS,
    SPARSE_CONTAINERS,
    WORKLOADS,
    Problem,
    draw_random_workload,
)

EXTERNAL_PEERS = "snapml", "glum", "skglm", "adelie"
# Dense binary, dense multinomial and two sparse shapes, which may need different kernels.
FIRST_FIT_WORKLOADS = "small", "tall", "probe", "reviews", "documents"
# A random workload is omitted from the mean if no peer is accurate within twice this time.
RANDOM_WORKLOAD_SECONDS = 3.0


def measure_best_time(function):
    return min(timeit.repeat(function, number=1, repeat=10))


@cache
def measure_memory_bandwidth():
    """Return the bytes per second of the faster of two ways to read a 512 MB array."""
    array, vector = np.ones((64_000, 1_000)), np.ones(1_000)
    chunks = np.array_split(array, os.process_cpu_count())
    with ThreadPoolExecutor(len(chunks)) as pool:
        scan_seconds = measure_best_time(lambda: list(pool.map(np.max, chunks)))
    return array.nbytes / min(scan_seconds, measure_best_time(lambda: array @ vector))


@cache
def measure_flop_rate(dtype):
    """Return the floating-point operations per second of a large matrix product."""
    left, right = np.ones((2, 1_500, 1_500), dtype)
    return 2 * len(left) ** 3 / measure_best_time(lambda: left @ right)


def estimate_min_gradient_time(problem):
    """Return the seconds to read X once, or to compute a multinomial gradient if that is longer."""
    seconds = problem.byte_count / measure_memory_bandwidth()
    if problem.class_count == 2:
        return seconds
    flops = 4 * problem.X.size * problem.class_count  # Two products. A sparse size is its nonzeros.
    return max(seconds, flops / measure_flop_rate(problem.X.dtype.name))


class Race(NamedTuple):
    """The result of one problem."""

    speedup: float
    row: dict
    tolerances: list
    """The peers that became accurate within twice the fastest one's time, and their tolerances."""


def race_problem(problem, peer_pythons, round_count, previous_tolerances=None):
    """Time torchlogit and the peers, and log the results of all that were timed."""
    log_progress(f"{problem.name}: {problem.describe()}")
    with open_workers(problem.X, problem.y, problem.options, peer_pythons) as workers:
        tolerances = search_tolerances(problem, workers, previous=previous_tolerances)
        ours, peers = time_solvers(problem, workers, tolerances, round_count)
        added_bytes = workers["torchlogit"].measure_added_memory()
    for timing in ours, *peers:
        fastest, slowest = (format_duration(f(timing.round_seconds)) for f in (min, max))
        log_progress(
            f"  result  {timing.peer.name}: {format_duration(timing.seconds)} "
            f"({fastest} to {slowest}), suboptimality {timing.suboptimality:.0e}"
        )
    row = {
        "Workload": problem.name,
        "Data": problem.describe(),
        **format_timings(ours, peers),
        "Target": f"{problem.workload.target_speedup:g}x",
        "Added memory": "-" if added_bytes is None else f"{added_bytes / problem.byte_count:.0%}",
        "Ideal passes": f"{ours.seconds / estimate_min_gradient_time(problem):,.1f}",
    }
    peer_seconds = min((timing.seconds for timing in peers), default=math.inf)
    return Race(peer_seconds / ours.seconds, row, tolerances)


def compare_workload(name, seeds, peer_pythons, round_count):
    """Return the row of the seed with the median speedup. The first seed selects the peers."""
    races = []
    for seed in seeds:
        problem = Problem(name, seed, WORKLOADS[name])
        tolerances = races[0].tolerances if races else None
        races.append(race_problem(problem, peer_pythons, round_count, tolerances))
    races.sort(key=lambda race: race.speedup)
    speedup_range = f"{races[0].speedup:.1f}x to {races[-1].speedup:.1f}x"
    log_progress(row := races[(len(races) - 1) // 2].row | {"Range": speedup_range})
    return row


def compare_random_workload(seed, round_count):
    workload, kind, container = draw_random_workload(seed)
    problem = Problem("random", seed, workload)
    X = (DENSE_CONTAINERS | SPARSE_CONTAINERS)[container](problem.X)
    with open_workers(X, problem.y, problem.options, {}) as workers:
        tolerances = search_tolerances(problem, workers, RANDOM_WORKLOAD_SECONDS)
        ours, peers = time_solvers(problem, workers, tolerances, round_count)
    description = f"{kind}, {container}, {problem.describe()}"
    log_progress(row := {"Seed": str(seed), "Data": description, **format_timings(ours, peers)})
    return row


def measure_first_fit(name, seed):
    """Return the times of the first fit after installation, and of the first in a later process."""
    workload = WORKLOADS[name]
    options = {"alpha": workload.alpha, "l1_ratio": workload.l1_ratio}
    with (
        TemporaryDirectory() as kernel_cache,
        open_workers(*workload.load(seed), options, {}) as workers,
    ):
        worker = workers["torchlogit"]
        worker.environment["NUMBA_CACHE_DIR"] = kernel_cache
        [compiling_fit] = worker.time_fits({})
        worker.stop()
        [loading_fit] = worker.time_fits({})
        [warm_fit] = worker.time_fits({})
    return {
        "Workload": name,
        "First fit, empty cache": format_duration(compiling_fit.seconds),
        "First fit, next process": format_duration(loading_fit.seconds),
        "Second fit": format_duration(warm_fit.seconds),
    }


def measure_growth(name):
    """Return the time and the added memory of each call, at one and at ten times a size."""
    row, tables = {"Ten times": name}, [GROWTH_DATASETS[name](factor) for factor in (1, 10)]
    for call_name, call in GROWTH_CALLS.items():
        small, large = ((measure_added_memory(call, *table) or 0) / 1e6 for table in tables)
        times = [min(x[0] for x in time_fits(call, *table, MIN_ROUND_SECONDS)) for table in tables]
        durations = " to ".join(map(format_duration, times))
        row[call_name] = f"{durations}, {small:.0f} to {large:.0f} MB"
    log_progress(row)
    return row


def parse_peer_python(text):
    library, _, path = text.partition("=")
    if library not in EXTERNAL_PEERS:
        raise argparse.ArgumentTypeError(f"the peer must be one of {', '.join(EXTERNAL_PEERS)}")
    if not (python := shutil.which(Path(path).expanduser())):
        raise argparse.ArgumentTypeError(f"no executable at {path!r}")
    return library, Path(python).absolute()  # Resolving the link would leave its environment.


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="default: all")
    parser.add_argument("--seed", type=int, default=1, help="the first seed of the data")
    parser.add_argument("--shapes", type=int, default=3, help="seeds for each workload")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds for each solver")
    parser.add_argument(
        "--peer-python",
        type=parse_peer_python,
        action="append",
        default=[],
        metavar="PEER=PATH",
        help=f"add one of {', '.join(EXTERNAL_PEERS)}, given the Python of its environment",
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--random", type=int, metavar="COUNT", help="draw workloads at random")
    modes.add_argument("--first-fit", action="store_true", help="time the kernels' compilation")
    modes.add_argument("--growth", action="store_true", help="time fits at ten times the size")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.shapes) < 1:
        parser.error("--rounds and --shapes must be at least 1")
    if {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"} & os.environ.keys():
        parser.error("OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE slow the peers: use `make bench`")
    return arguments


def main():
    arguments = parse_arguments()
    names, seed, round_count = arguments.workloads, arguments.seed, arguments.rounds
    if arguments.first_fit:
        print(format_table([measure_first_fit(x, seed) for x in names or FIRST_FIT_WORKLOADS]))
    elif arguments.growth:
        print(format_table([measure_growth(name) for name in GROWTH_DATASETS]))
    elif arguments.random:
        rows = [compare_random_workload(seed + i, round_count) for i in range(arguments.random)]
        print(format_table(rows))
        if speedups := [float(row["Speedup"][:-1]) for row in rows if row["Speedup"] != "-"]:
            mean = statistics.geometric_mean(speedups)
            print(f"\nGeometric mean {mean:.2f}x, minimum {min(speedups):.2f}x")
    else:
        log_progress(
            f"This machine reads {measure_memory_bandwidth() / 1e9:.0f} GB/s, and multiplies "
            f"float32 matrices at {measure_flop_rate('float32') / 1e9:.0f} GFLOP/s."
        )
        pythons, seeds = dict(arguments.peer_python), range(seed, seed + arguments.shapes)
        rows = [compare_workload(name, seeds, pythons, round_count) for name in names or WORKLOADS]
        print(format_table(rows))


if __name__ == "__main__":
    main()
