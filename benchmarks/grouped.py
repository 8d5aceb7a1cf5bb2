"""Compare fixed effects with fixest and mixed ones with GPBoost: `python -m benchmarks.grouped`.

Each library fits a data frame, and computes standard errors. A peer runs in its own process, which
times only that work, after a small fit that loads its code.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.harness import PAUSE_SECONDS, format_duration, format_table, log_progress, time_call
from torchlogit import logit
from torchlogit.backends.cpu import get_thread_count

FEATURES = [f"x{index}" for index in range(10)]

# Both scripts take the file of float64 columns, their names, the thread count and the round count.
FIXEST_SCRIPT = """
arguments <- commandArgs(trailingOnly = TRUE)
names <- strsplit(arguments[2], ",")[[1]]
values <- readBin(arguments[1], "double", file.size(arguments[1]) / 8)
data <- as.data.frame(matrix(values, ncol = length(names), dimnames = list(NULL, names)))
data[c("a", "b")] <- lapply(data[c("a", "b")], as.integer)
terms <- paste(grep("^x", names, value = TRUE), collapse = " + ")
formula <- as.formula(paste("y ~", terms, "| a + b"))
fixest::setFixest_nthreads(as.integer(arguments[3]))
run <- function(rows) {
  fit <- fixest::feglm(formula, rows, binomial, notes = FALSE)
  fixest::se(fit, vcov = "iid")
  fit$loglik
}
invisible(run(transform(head(data, 1000), a = a %% 10, b = b %% 7)))
seconds <- replicate(as.integer(arguments[4]), system.time(loglik <<- run(data))[["elapsed"]])
cat(sprintf("[%f, %.8f]", median(seconds), loglik))
"""
GPBOOST_SCRIPT = """
import statistics, sys, time
import gpboost, numpy as np
path, names, thread_count, round_count = sys.argv[1:]
data = dict(zip(names.split(","), np.fromfile(path).reshape(names.count(",") + 1, -1)))
y = data.pop("y")
groups = np.column_stack([data.pop(name) for name in "ab" if name in data]).astype(int)
X = np.column_stack([np.ones(len(y)), *data.values()])
def run(rows):
    start = time.perf_counter()
    model = gpboost.GPModel(
        group_data=groups[rows],
        likelihood="bernoulli_logit",
        matrix_inversion_method="cholesky",
        num_parallel_threads=int(thread_count),
    )
    model.fit(y[rows], X[rows])
    model.get_coef(std_err=True)
    return time.perf_counter() - start, -model.get_current_neg_log_likelihood()
run(slice(1000))
seconds, logliks = zip(*(run(slice(None)) for _ in range(int(round_count))))
print([statistics.median(seconds), float(logliks[0])])
"""


class Workload(NamedTuple):
    title: str
    row_count: int
    level_counts: dict[str, int]
    effects: str
    options: dict[str, int]
    peer: str


WORKLOADS = {
    "fixed": Workload(
        "Fixed effects, 1,000,000 x 10, 50,000 and 1,000 levels",
        1_000_000,
        {"a": 50_000, "b": 1000},
        "| a + b",
        {},
        "fixest",
    ),
    "intercept": Workload(
        "Random intercept (Laplace), 200,000 x 10, 5,000 groups",
        200_000,
        {"a": 5000},
        "+ (1 | a)",
        {"quadrature_points": 1},
        "GPBoost",
    ),
    "crossed": Workload(
        "Crossed intercepts, 100,000 x 10, 2,000 and 200 groups",
        100_000,
        {"a": 2000, "b": 200},
        "+ (1 | a) + (1 | b)",
        {},
        "GPBoost",
    ),
}


def simulate_rows(workload, seed=0):
    """Return rows in random order, whose levels are drawn independently."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(workload.row_count, len(FEATURES)))
    frame, logits = pd.DataFrame(X, columns=FEATURES), X @ rng.normal(0, 0.3, len(FEATURES)) - 0.3
    for (name, count), sd in zip(workload.level_counts.items(), (0.8, 0.5), strict=False):
        frame[name] = codes = rng.integers(count, size=len(X))
        logits += rng.normal(0, sd, count)[codes]
    return frame.assign(y=(rng.random(len(X)) < expit(logits)).astype(int))


def fit_workload(workload, frame):
    """Fit the model with its standard errors, and return the log likelihood."""
    result = logit(f"y ~ {' + '.join(FEATURES)} {workload.effects}", frame, **workload.options)
    assert np.isfinite(result.se).all()
    return result.loglik


def run_peer(workload, frame, arguments):
    """Return the peer's median seconds and its log likelihood."""
    with tempfile.TemporaryDirectory() as directory:
        data_path, script_path = Path(directory, "columns"), Path(directory, "script")
        frame.to_numpy(float).T.tofile(data_path)
        is_r = workload.peer == "fixest"
        script_path.write_text(FIXEST_SCRIPT if is_r else GPBOOST_SCRIPT)
        program = arguments.rscript if is_r else arguments.gpboost_python
        counts = map(str, (get_thread_count(), arguments.rounds))
        command = [program, script_path, data_path, ",".join(frame), *counts]
        return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def compare_with_peer(workload, arguments):
    log_progress(workload.title)
    frame = simulate_rows(workload)
    loglik = fit_workload(workload, frame)  # This loads the compiled kernels, and is not timed.
    peer_seconds, peer_loglik = run_peer(workload, frame, arguments)
    time.sleep(PAUSE_SECONDS)
    rounds = [time_call(lambda: fit_workload(workload, frame))[0] for _ in range(arguments.rounds)]
    seconds = statistics.median(rounds)
    return {
        "Workload": workload.title,
        "torchlogit": format_duration(seconds),
        "Peer": workload.peer,
        "Peer time": format_duration(peer_seconds),
        "Speedup": f"{peer_seconds / seconds:.3g}x",
        "Log likelihood above the peer's": f"{loglik - peer_loglik:.2g}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="default: all")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds for each library")
    parser.add_argument("--rscript", default="Rscript", help="an Rscript that has fixest")
    parser.add_argument("--gpboost-python", default=sys.executable, help="a Python with gpboost")
    arguments = parser.parse_args()
    names = arguments.workloads or WORKLOADS
    print(format_table([compare_with_peer(WORKLOADS[name], arguments) for name in names]))


if __name__ == "__main__":
    main()
