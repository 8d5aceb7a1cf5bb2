"""What all benchmarks share: timers, a disk cache and Markdown output.

Standard output receives only the results. Progress messages go to standard error.
"""

import argparse
import functools
import inspect
import os
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np

ROOT = Path(__file__).parent.parent
CACHE_DIRECTORY = ROOT / ".cache" / "benchmarks"

# A fit is accurate if its objective exceeds the minimum by at most this fraction.
MAX_SUBOPTIMALITY = 1e-6
# The tolerances at which a peer is tried: half decades from 1e3 down to 1e-12.
TOLERANCE_GRID = [float(f"{10 ** (-half / 2):.1e}") for half in range(-6, 25)]
# A library's idle threads spin for a while after a call, and would slow the next measurement.
PAUSE_SECONDS = 0.3
# A faster call is repeated for this long, since one run would measure cold CPU caches.
MIN_SAMPLE_SECONDS = 0.1


def log_progress(message):
    print(message, file=sys.stderr)


def format_duration(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def format_table(rows):
    """Return a Markdown table with aligned columns, from dictionaries with the same keys."""
    widths = {key: max(len(key), *(len(row[key]) for row in rows)) for key in rows[0]}
    header = {key: key for key in widths}
    separator = {key: "-" * width for key, width in widths.items()}
    return "\n".join(
        "| " + " | ".join(row[key].ljust(width) for key, width in widths.items()) + " |"
        for row in (header, separator, *rows)
    )


def create_cache_file(name, write):
    """Return the path of the cached file `name`, calling `write(path)` first if it is absent."""
    path = CACHE_DIRECTORY / name
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        # The rename keeps other processes and later runs from reading an incomplete file.
        write(staging_path := path.with_suffix(f".{os.getpid()}"))
        staging_path.replace(path)
    return path


def load_or_compute(name, key, compute):
    """Return `compute()`, which is called only the first time for this `name` and `key`."""
    file_name = f"{name}-{zlib.crc32(repr(key).encode()):08x}.joblib"
    return joblib.load(create_cache_file(file_name, lambda path: joblib.dump(compute(), path)))


def cache_on_disk(function):
    """Cache the results of `function` until its source code changes."""

    @functools.wraps(function)
    def call_cached(*args, **kwargs):
        key = inspect.getsource(function), args, kwargs
        return load_or_compute(function.__name__, key, lambda: function(*args, **kwargs))

    return call_cached


def time_call(function):
    """Return the seconds that `function()` takes, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def sample_durations(function):
    """Return the durations of as many calls as fill `MIN_SAMPLE_SECONDS`."""
    durations = []
    while sum(durations) < MIN_SAMPLE_SECONDS:
        durations.append(time_call(function)[0])
    return durations


class ProcessResult(NamedTuple):
    seconds: float
    peak_megabytes: float
    output: str


def measure_process(command, memory_limit=None):
    """Run `command`, with `memory_limit` bytes as its RLIMIT_DATA, and return its measurements."""
    # A child's peak memory includes its parent's, so a small intermediate process starts it.
    launcher = (
        "import resource, subprocess, sys;"
        f"{memory_limit} and resource.setrlimit(resource.RLIMIT_DATA, [{memory_limit}] * 2);"
        "subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    arguments = [sys.executable, "-S", "-c", launcher, *map(os.fspath, command)]
    seconds, output = time_call(lambda: subprocess.check_output(arguments, text=True))
    output, _, peak_kilobytes = output.rstrip().rpartition("\n")
    return ProcessResult(seconds, int(peak_kilobytes) / 1024, output)


class PeerCall(NamedTuple):
    """Another library's equivalent of one of our calls."""

    name: str
    run: Callable[[], object]
    time_factor: float = 1
    """Multiplies the measured time, where `run` does only part of the work."""
    tolerance: float | None = None
    """If set, the results of the two calls must agree within this tolerance."""


class Benchmark(NamedTuple):
    """A call to time. The two functions load its data when they are called, which is not timed."""

    name: str
    prepare: Callable[[], Callable[[], object]]
    """Returns our call, which uses only the public interface."""
    prepare_peer: Callable[[], PeerCall] | None = None


def compare_with_peer(benchmark, round_count):
    """Time both calls of `benchmark` in alternating rounds, and return a row of the table."""
    log_progress(benchmark.name)
    run, peer = benchmark.prepare(), benchmark.prepare_peer()
    result = run()  # This loads the compiled kernels, and is not timed.
    if peer.tolerance:
        np.testing.assert_allclose(result, peer.run(), rtol=peer.tolerance, atol=peer.tolerance)

    def time_round(function):
        time.sleep(PAUSE_SECONDS)
        return statistics.median(sample_durations(function))

    rounds = [(time_round(run), time_round(peer.run)) for _ in range(round_count)]
    our_seconds, peer_seconds = map(statistics.median, zip(*rounds, strict=True))
    peer_seconds *= peer.time_factor
    return {
        "Workload": benchmark.name,
        "torchlogit": format_duration(our_seconds),
        "Peer": peer.name,
        "Peer time": format_duration(peer_seconds),
        "Speedup": f"{peer_seconds / our_seconds:.3g}x",
    }


def run_benchmarks(description, groups):
    """Run the groups that the command line selects. `groups` maps a name to its benchmarks."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("groups", nargs="*", choices=groups, help="default: all")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds for each library")
    arguments = parser.parse_args()
    benchmarks = [x for name in arguments.groups or groups for x in groups[name]]
    print(format_table([compare_with_peer(x, arguments.rounds) for x in benchmarks]))
