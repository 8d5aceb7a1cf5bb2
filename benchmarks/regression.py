"""Time this checkout against another one, to find performance regressions.

    python -m benchmarks.regression --baseline OTHER_CHECKOUT/src [NAME ...]

A NAME is a group, the name of a row, or a shell-style pattern for rows such as 'path-*'. --list
prints them all. By default every group runs except "growth".

Each checkout runs in one persistent process, and is called through its public interface only.
After a warm-up call, the two run in alternating rounds, and the table shows the medians. A ratio
above 1 means that this checkout is slower. On a busy machine, prefer the ratio of CPU times.
"""

import argparse
import compileall
import os
import pickle
import resource
import statistics
import subprocess
import sys
import time
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import torchlogit
from benchmarks import calls, nn, tables
from benchmarks.harness import (
    ROOT,
    Benchmark,
    format_duration,
    format_table,
    log_progress,
    sample_durations,
)
from benchmarks.worker import build_torchlogit_fit, open_reply_channel
from benchmarks.workloads import GROWTH_CALLS, GROWTH_DATASETS, WORKLOADS

# Shorter than the harness's pause, to keep the run short. Both sides are affected alike.
PAUSE_SECONDS = 0.1
# A call that takes longer than `SLOW_CALL_SECONDS` gets fewer rounds.
ROUND_COUNT, SLOW_CALL_ROUND_COUNT, SLOW_CALL_SECONDS = 5, 3, 1.0
MAX_ACCEPTABLE_RATIO = 1.1


def prepare_fit(workload):
    X, y = workload.load(0)
    return partial(build_torchlogit_fit(**workload.get_fit_options(X, y)), X, y)


def prepare_command(name, directory):
    command = tables.prepare_command(name, 0, directory)
    return partial(subprocess.check_output, command, stderr=subprocess.STDOUT)


def prepare_growth(call, load, factor):
    return partial(call, *load(factor))


def define_groups(output_directory=None):
    """Return the benchmarks by group. The commands write their files in `output_directory`."""
    return {
        "estimator": [Benchmark(x, partial(prepare_fit, WORKLOADS[x])) for x in WORKLOADS],
        **calls.GROUPS,
        **nn.GROUPS,
        "commands": [
            Benchmark(f"command-{name}", partial(prepare_command, name, output_directory))
            for name in tables.WORKLOAD_NAMES
        ],
        "growth": [
            Benchmark(
                f"{call_name}, {factor} x {name}", partial(prepare_growth, call, load, factor)
            )
            for name, load in GROWTH_DATASETS.items()
            for call_name, call in GROWTH_CALLS.items()
            for factor in (1, 10)
        ],
    }


def get_cpu_seconds():
    """Return the CPU time of this process and of the children that it has waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def serve_requests(source_directory):
    """Answer each benchmark name on standard input with one round's wall and CPU time per call."""
    send_reply = open_reply_channel()
    if not Path(torchlogit.__file__).is_relative_to(source_directory):
        sys.exit(f"torchlogit was imported from {torchlogit.__file__}, not {source_directory}.")
    warnings.simplefilter("ignore")
    with TemporaryDirectory() as directory:
        groups = define_groups(Path(directory)).values()
        benchmarks = {benchmark.name: benchmark for group in groups for benchmark in group}
        prepared_name = run = None
        while name := sys.stdin.readline().strip():
            try:
                if name != prepared_name:
                    prepared_name = run = None  # Free the previous data first.
                    prepared_name, run = name, benchmarks[name].prepare()
                cpu_start, durations = get_cpu_seconds(), sample_durations(run)
                cpu_seconds = (get_cpu_seconds() - cpu_start) / len(durations)
                send_reply((statistics.median(durations), cpu_seconds))
            except Exception as error:
                traceback.print_exc()
                log_progress(getattr(error, "output", ""))
                send_reply(None)


class BenchmarkError(Exception):
    """A benchmark raised an exception in one of the checkouts."""


@contextmanager
def start_checkout(source_directory):
    """Yield a function that times one round of a benchmark with the code in `source_directory`."""
    compileall.compile_dir(source_directory, quiet=1)  # An installed library has its bytecode too.
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.regression", "--serve", "--baseline", source_directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(source_directory)},
    ) as process:

        def time_round(name):
            time.sleep(PAUSE_SECONDS)
            process.stdin.write(f"{name}\n".encode())
            process.stdin.flush()
            if (times := pickle.load(process.stdout)) is None:
                raise BenchmarkError(f"{name} failed with {source_directory}")
            return times

        yield time_round


def compare_checkouts(name, checkouts, round_count):
    """Return the median wall and CPU time of the benchmark `name` in each checkout."""

    def time_both(index):
        # Alternating the order cancels any advantage of running first or second.
        step = -1 if index % 2 else 1
        return [time_round(name) for time_round in checkouts[::step]][::step]

    time_both(0)  # The warm-up, which may compile kernels.
    rounds = [time_both(0)]
    is_slow = min(wall_seconds for wall_seconds, _ in rounds[0]) > SLOW_CALL_SECONDS
    round_count = round_count or (SLOW_CALL_ROUND_COUNT if is_slow else ROUND_COUNT)
    rounds += [time_both(index) for index in range(1, round_count)]
    return np.median(rounds, axis=0)


def select_names(groups, patterns):
    """Return the names of the benchmarks that `patterns` select, without duplicates."""
    selected = []
    for pattern in patterns or [group for group in groups if group != "growth"]:
        matches = [
            benchmark.name
            for group, benchmarks in groups.items()
            for benchmark in benchmarks
            if pattern == group or fnmatchcase(benchmark.name, pattern)
        ]
        if not matches:
            sys.exit(f"No benchmark matches {pattern!r}. --list prints the names.")
        selected += matches
    return list(dict.fromkeys(selected))


def run_comparison(names, baseline_directory, round_count):
    """Print the table of ratios, and return the names of the benchmarks that failed or slowed."""
    rows, regressions = [], []
    with ExitStack() as stack:
        directories = baseline_directory, ROOT.resolve() / "src"
        checkouts = [stack.enter_context(start_checkout(x)) for x in directories]
        for name in names:
            try:
                baseline, current = compare_checkouts(name, checkouts, round_count)
            except BenchmarkError as error:
                log_progress(error)
                regressions.append(f"{name} (failed)")
                continue
            wall_ratio, cpu_ratio = current / baseline
            if wall_ratio > MAX_ACCEPTABLE_RATIO:
                regressions.append(name)
            rows.append(
                {
                    "Workload": name,
                    "Baseline": format_duration(baseline[0]),
                    "This checkout": format_duration(current[0]),
                    "Ratio": f"{wall_ratio:.2f}",
                    "CPU time ratio": f"{cpu_ratio:.2f}",
                }
            )
            log_progress(" | ".join(rows[-1].values()))
    if rows:
        print(format_table(rows))
    return regressions


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.regression",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="a group, a row or a pattern")
    parser.add_argument("--baseline", type=Path, metavar="SRC_DIRECTORY")
    parser.add_argument("--rounds", type=int, help="default: 5, or 3 for a call that takes seconds")
    parser.add_argument("--list", action="store_true", help="print the groups and their rows")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.list:
        for group, benchmarks in define_groups().items():
            print(group, *(benchmark.name for benchmark in benchmarks), sep="\n  ")
    elif not (arguments.baseline and (arguments.baseline / "torchlogit").is_dir()):
        parser.error("--baseline must be a directory that contains the package torchlogit")
    elif arguments.serve:
        serve_requests(arguments.baseline)
    else:
        names = select_names(define_groups(), arguments.names)
        if regressions := run_comparison(names, arguments.baseline.resolve(), arguments.rounds):
            sys.exit(
                f"\nFailed, or above a ratio of {MAX_ACCEPTABLE_RATIO}: {'; '.join(regressions)}"
            )


if __name__ == "__main__":
    main()
