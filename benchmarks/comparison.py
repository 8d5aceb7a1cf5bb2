"""Time torchlogit and other libraries (peers) on one problem, at equal accuracy.

First, a search finds the loosest tolerance at which each peer is accurate. Then the fastest peers
and torchlogit are timed in alternating rounds. The search drops peers by their time and its result
is cached, so run it on an otherwise idle machine.
"""

import math
import os
import pickle
import select
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import joblib
import numpy as np

from benchmarks.harness import (
    MAX_SUBOPTIMALITY,
    PAUSE_SECONDS,
    ROOT,
    TOLERANCE_GRID,
    format_duration,
    load_or_compute,
    log_progress,
)

# Faster fits are repeated for this long within a round, and within a step of the search.
MIN_ROUND_SECONDS, MIN_SEARCH_SECONDS = 0.2, 0.05
# A longer fit needs no warm-up round, and a peer is timed for about the second number in all.
MIN_WARM_SECONDS, MAX_PEER_SECONDS = 1, 4
# A peer that is this many times slower than the fastest peer is not timed further.
MAX_SLOWDOWN = 1.5
# A fit that is inaccurate after this fraction of its timeout cannot become the fastest.
MAX_TIMEOUT_FRACTION = 0.6


class Peer(NamedTuple):
    name: str
    library: str
    """A key of `worker.FIT_BUILDERS`."""
    options: dict


def list_peers(problem):
    """Return the solvers that suit `problem`, with those expected to be fastest first.

    The best time so far sets the timeout of the later ones.
    """
    if problem.l1_ratio:
        return _list_l1_peers(problem)
    solvers = ["newton-cg", "lbfgs"]
    if problem.has_small_hessian:
        solvers = ["newton-cholesky", *solvers, "newton-cd-gram"]
    peers = [Peer(solver, "sklearn", {"solver": solver}) for solver in solvers]
    if problem.class_count > 2 or problem.workload.is_cross_validated:
        return peers  # The others have no multinomial, and no cross-validation by log loss.
    if problem.has_small_hessian:
        peers.append(Peer("glum", "glum", {"solver": "irls-ls"}))

    # These two penalize the intercept. A larger constant column reduces that, but slows them.
    # Snap ML's primal form fits no intercept, so it is left out.
    dual, primal = [], []
    for scaling in (1.0, 0.3, 3.0) if problem.is_sparse else (3.0, 10.0, 30.0):
        options, label = {"intercept_scaling": scaling}, f"intercept_scaling={scaling:g}"
        liblinear = {"solver": "liblinear", **options}
        primal.append(Peer(f"liblinear primal, {label}", "sklearn", liblinear))
        if problem.is_sparse:
            dual.append(Peer(f"liblinear dual, {label}", "sklearn", {"dual": True, **liblinear}))
        dual.append(Peer(f"Snap ML, {label}", "snapml", {"dual": True, **options}))
    return [*dual, *peers, *primal] if problem.is_sparse else [*peers, *primal, *dual]


def _list_l1_peers(problem):
    solvers = ["newton-cd-gram", "newton-cd"] if problem.has_small_hessian else ["newton-cd"]
    peers = [Peer(solver, "sklearn", {"solver": solver}) for solver in solvers]
    if problem.workload.path_min_ratio:
        adelie = [
            Peer(f"adelie, {n} thread{'s' * (n > 1)}", "adelie", {"threads": n}) for n in (1, 2)
        ]
        return adelie + peers
    if problem.class_count > 2:
        return [*peers, Peer("saga", "sklearn", {"solver": "saga"})] if problem.is_sparse else peers
    if problem.has_small_hessian:
        peers.append(Peer("glum", "glum", {"solver": "irls-cd"}))
    liblinear = [
        Peer(
            f"liblinear, intercept_scaling={x:g}",
            "sklearn",
            {"solver": "liblinear", "intercept_scaling": x},
        )
        for x in ((1.0, 10.0) if problem.is_sparse else (100.0,)) * (problem.l1_ratio == 1)
    ]
    return (
        [*liblinear, Peer("skglm", "skglm", {}), *peers] if problem.is_sparse else peers + liblinear
    )


class Fit(NamedTuple):
    seconds: float
    coef: np.ndarray
    intercept: np.ndarray


class Worker:
    """A library's own process, which starts at the first request and can be killed mid-fit."""

    def __init__(self, python, library, data_file, options):
        self.environment = os.environ.copy()
        self._command = [python, "-m", "benchmarks.worker", library, data_file]
        self._library, self._options = library, options
        self._process = None

    def time_fits(self, options, *, min_seconds=0.0, timeout=None):
        return [Fit(*x) for x in self._send_request("time", options, [min_seconds], timeout)]

    def measure_added_memory(self):
        self.stop()
        return self._send_request("memory", {}, [], None)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _send_request(self, measurement, options, arguments, timeout):
        process = self._process = self._process or subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env=self.environment,
        )
        pickle.dump((measurement, self._options | options, arguments), process.stdin)
        process.stdin.flush()
        try:
            pickle.load(process.stdout)  # The timeout starts once the data and imports are loaded.
            process.stdin.write(b"\n")
            process.stdin.flush()
            if not select.select([process.stdout], [], [], timeout)[0]:
                self.stop()
                raise TimeoutError
            if isinstance(reply := pickle.load(process.stdout), TimeoutError):
                raise reply
            return reply
        except EOFError:
            raise RuntimeError(f"{self._library} failed with {options}: see above.") from None


@contextmanager
def open_workers(X, y, options, peer_pythons):
    """Yield a worker for each available library. `peer_pythons` maps a library to its Python."""
    pythons = {"torchlogit": sys.executable, "sklearn": sys.executable, **peer_pythons}
    with TemporaryDirectory() as directory:
        data_file = Path(directory) / "data.joblib"
        joblib.dump((X, y), data_file)
        workers = {name: Worker(path, name, data_file, options) for name, path in pythons.items()}
        try:
            yield workers
        finally:
            for worker in workers.values():
                worker.stop()


def search_tolerances(problem, workers, best_seconds=60.0, previous=None):
    """Return `(peer, tol)` for each available peer that becomes accurate within its timeout.

    `best_seconds` sets the timeout until a peer has been timed. `previous` is the result for a
    similar problem: only its peers are then tried, starting from its tolerances.
    """
    tolerances = []
    for peer, first_tol in previous or [(peer, None) for peer in list_peers(problem)]:
        if not (worker := workers.get(peer.library)):
            continue
        timeout = 2 * best_seconds + 0.2  # Beyond it, even noise cannot make the peer the fastest.
        tol, seconds = load_or_compute(
            f"tolerance-{problem.name}",
            (problem.cache_key, peer),
            partial(_bisect_tolerance, problem, worker, peer.options, timeout, first_tol),
        )
        if tol:
            tolerances.append((peer, tol))
            best_seconds = min(best_seconds, seconds)
            log_progress(f"  search  {peer.name}: accurate at tol={tol:g}")
        else:
            log_progress(f"  search  {peer.name}: not accurate after {format_duration(seconds)}")
    return tolerances


def _bisect_tolerance(problem, worker, options, timeout, first_tol):
    """Return the loosest accurate tolerance and its time, or None and the longest time tried.

    A tighter tolerance is assumed to be no faster and no less accurate.
    """
    result, longest_seconds = None, 0.0
    low, high = 0, len(TOLERANCE_GRID)
    while low < high:
        middle = TOLERANCE_GRID.index(first_tol) if first_tol else (low + high) // 2
        middle = min(max(middle, low), high - 1)
        tol = TOLERANCE_GRID[middle]
        try:
            fits = worker.time_fits(
                options | {"tol": tol}, min_seconds=MIN_SEARCH_SECONDS, timeout=timeout
            )
        except TimeoutError:
            high, longest_seconds = middle, timeout
            continue
        seconds = min(fit.seconds for fit in fits)
        if problem.compute_suboptimality(fits) <= MAX_SUBOPTIMALITY:
            high, result = middle, (tol, seconds)
        elif not result and seconds > timeout * MAX_TIMEOUT_FRACTION:
            return None, seconds
        else:
            low, longest_seconds = middle + 1, max(longest_seconds, seconds)
    return result or (None, longest_seconds)


@dataclass
class Timing:
    """The rounds of one solver at one tolerance."""

    peer: Peer
    tol: float | None = None
    round_seconds: list = field(default_factory=list)
    suboptimality: float = 0.0

    @property
    def seconds(self):
        return statistics.median(self.round_seconds)

    @property
    def is_accurate(self):
        return self.suboptimality <= MAX_SUBOPTIMALITY

    @property
    def label(self):
        return f"{self.peer.name}, tol={self.tol:g}" if self.tol else self.peer.name

    def needs_round(self, round_count):
        is_peer = self.peer.library != "torchlogit"
        is_long = is_peer and sum(self.round_seconds) > MAX_PEER_SECONDS
        return len(self.round_seconds) < round_count and not is_long

    def run_round(self, problem, workers):
        options = self.peer.options | ({"tol": self.tol} if self.tol else {})
        time.sleep(PAUSE_SECONDS)
        fits = workers[self.peer.library].time_fits(options, min_seconds=MIN_ROUND_SECONDS)
        self.round_seconds.append(statistics.median(fit.seconds for fit in fits))
        self.suboptimality = max(self.suboptimality, problem.compute_suboptimality(fits))


def time_solvers(problem, workers, tolerances, round_count):
    """Return our `Timing`, and those of the fastest peers whose timed fits were all accurate."""
    ours = Timing(Peer("torchlogit", "torchlogit", {}))
    Timing(ours.peer).run_round(problem, workers)  # This loads the compiled kernels.
    peers = _select_fastest_peers(problem, workers, tolerances)
    while unfinished := [x for x in (ours, *peers) if x.needs_round(round_count)]:
        for timing in unfinished:
            timing.run_round(problem, workers)
        max_seconds = _compute_time_limit(peers)
        peers = [x for timing in peers if (x := _tighten_if_inaccurate(timing, max_seconds))]
    return ours, peers


def _select_fastest_peers(problem, workers, tolerances):
    """Run a warm-up round, and drop the slow peers. The search's cached times may be stale."""
    timings = [Timing(peer, tol) for peer, tol in tolerances]
    for timing in timings:
        timing.run_round(problem, workers)
        log_progress(f"  warm-up {timing.peer.name}: {format_duration(timing.seconds)}")
    max_seconds = _compute_time_limit(timings)
    fastest = [timing for timing in timings if timing.seconds <= max_seconds]
    return [x if x.seconds > MIN_WARM_SECONDS else Timing(x.peer, x.tol) for x in fastest]


def _compute_time_limit(timings):
    return MAX_SLOWDOWN * min((x.seconds for x in timings if x.is_accurate), default=math.inf)


def _tighten_if_inaccurate(timing, max_seconds):
    """Restart an inaccurate solver at the next tolerance, or return None to drop it.

    A randomized solver may have been accurate in the search by chance.
    """
    if timing.is_accurate:
        return timing
    tighter = [tol for tol in TOLERANCE_GRID if tol < timing.tol]
    return Timing(timing.peer, tighter[0]) if tighter and timing.seconds <= max_seconds else None


def format_timings(ours, peers):
    """Return the table columns that compare `ours` with the fastest of `peers`."""
    fastest = min(peers, key=lambda timing: timing.seconds, default=None)
    return {
        "torchlogit": format_duration(ours.seconds),
        "Suboptimality": f"{ours.suboptimality:.0e}" + " **inexact**" * (not ours.is_accurate),
        "Fastest peer": fastest.label if fastest else "none is accurate",
        "Peer time": format_duration(fastest.seconds) if fastest else "-",
        "Speedup": f"{fastest.seconds / ours.seconds:.2f}x" if fastest else "-",
    }
