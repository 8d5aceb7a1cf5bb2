"""Compare ordinal and conditional fits, with standard errors, with R's packages.

python -m benchmarks.models --rscript PATH [WORKLOAD ...]

R needs the packages rms, ordinal and survival. Each peer runs at the loosest tolerance whose
objective, which this script computes, is within `MAX_SUBOPTIMALITY` of the best. R times only the
fit, from a data frame or a matrix in memory.
"""

import argparse
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, log_softmax

from benchmarks.harness import (
    MAX_SUBOPTIMALITY,
    PAUSE_SECONDS,
    format_duration,
    format_table,
    load_or_compute,
    log_progress,
    time_call,
)
from torchlogit import logit

STRATUM_SIZE = 5
R_SCRIPT = """
suppressMessages(library({package}))
values <- matrix(readBin("{path}", "double", {size}), ncol = {column_count}, byrow = TRUE)
colnames(values) <- strsplit("{names}", " ")[[1]]
data <- as.data.frame(values)
x <- values[, startsWith(colnames(values), "x")]
formula <- {formula}
tolerance <- {tolerance}
for (round in 1:{round_count}) {{
    seconds <- system.time(parameters <- suppressWarnings({{ {code} }}))[["elapsed"]]
    cat(sprintf("%.17g", c(seconds, parameters)), "\\n")
}}
"""


class Peer(NamedTuple):
    name: str
    package: str
    code: str
    """Computes the covariance, and returns the coefficients followed by any thresholds."""
    max_tolerance: float = 1e5
    """The first tolerance of the search, which is too loose."""


class Workload(NamedTuple):
    description: str
    generate: Callable[[], pd.DataFrame]
    extra_terms: str
    options: dict
    compute_loss: Callable[[pd.DataFrame, np.ndarray], float]
    peers: list[Peer]


def generate_predictors(row_count, column_count):
    """Return correlated columns, their logits, and the random generator."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count)) + 0.5 * rng.normal(size=(row_count, 1))
    logits = X @ rng.normal(size=column_count) * 1.5 / column_count**0.5
    return pd.DataFrame(X).add_prefix("x"), logits, rng


def generate_ordinal():
    frame, logits, rng = generate_predictors(200_000, 30)
    return frame.assign(y=np.searchsorted([-2, -0.7, 0.7, 2], rng.logistic(logits)))


def generate_conditional():
    frame, logits, rng = generate_predictors(50_000 * STRATUM_SIZE, 20)
    utilities = rng.gumbel(logits).reshape(-1, STRATUM_SIZE)
    is_chosen = utilities == utilities.max(1, keepdims=True)
    return frame.assign(y=1 * is_chosen.ravel(), g=np.arange(len(frame)) // STRATUM_SIZE)


def compute_ordinal_loss(frame, parameters):
    X, y = frame.filter(like="x").to_numpy(), frame.y.to_numpy()
    logits, bounds = X @ parameters[: X.shape[1]], np.r_[-np.inf, parameters[X.shape[1] :], np.inf]
    return -np.log(expit(bounds[y + 1] - logits) - expit(bounds[y] - logits)).sum()


def compute_conditional_loss(frame, parameters):
    logits = (frame.filter(like="x").to_numpy() @ parameters).reshape(-1, STRATUM_SIZE)
    return -log_softmax(logits, 1).ravel() @ frame.y.to_numpy()


LRM_OPTIONS = "eps = tolerance, gradtol = Inf"
LRM_RESULT = "infoMxop(fit$info.matrix, invert = TRUE); c(coef(fit)[-(1:4)], -coef(fit)[1:4])"
WORKLOADS = {
    "ordinal": Workload(
        "Ordinal, 200,000 x 30, 5 levels",
        generate_ordinal,
        "",
        {"ordinal": True},
        compute_ordinal_loss,
        [
            Peer("rms lrm", "rms", f"fit <- lrm(formula, data, {LRM_OPTIONS}); {LRM_RESULT}"),
            Peer(
                "rms lrm.fit, from a matrix, without its other statistics",
                "rms",
                f"fit <- lrm.fit(x, data$y, compstats = FALSE, {LRM_OPTIONS}); {LRM_RESULT}",
            ),
            Peer(
                "ordinal clm",
                "ordinal",
                "fit <- clm(update(formula, factor(y) ~ .), data = data, gradTol = tolerance, "
                "relTol = tolerance); c(fit$beta, fit$alpha)",
            ),
        ],
    ),
    "conditional": Workload(
        "Conditional, 50,000 strata of 5 rows x 20",
        generate_conditional,
        " + strata(g)",
        {},
        compute_conditional_loss,
        [  # With one event in each stratum, Breslow's likelihood is the exact one.
            Peer(
                f"survival clogit, {method}",
                "survival",
                f"coef(clogit(formula, data, method = '{method}', eps = tolerance))",
                max_tolerance=1,
            )
            for method in ("exact", "breslow")
        ],
    ),
}


def measure_workload(workload, rscript, round_count, peer_filter):
    """Return a row of the table for each peer."""
    frame = workload.generate()
    formula = f"y ~ {' + '.join(frame.filter(like='x'))}{workload.extra_terms}"

    def fit_model():
        result = logit(formula, frame, **workload.options)
        assert np.isfinite(result.se).all()
        return np.r_[result.coef, getattr(result, "thresholds", [])]

    our_loss = workload.compute_loss(frame, fit_model())  # This also loads the compiled kernels.

    def run_peer(peer, path, tolerance, round_count):
        """Return the median seconds, and the objective relative to ours."""
        script = R_SCRIPT.format(
            package=peer.package,
            code=peer.code,
            path=path.as_posix(),
            size=frame.size,
            column_count=frame.shape[1],
            names=" ".join(frame),
            formula=formula,
            tolerance=tolerance,
            round_count=round_count,
        )
        output = subprocess.check_output([rscript, "-"], input=script, text=True)
        rounds = np.loadtxt(output.splitlines(), ndmin=2)
        return np.median(rounds[:, 0]), workload.compute_loss(frame, rounds[0, 1:]) / our_loss - 1

    def search_tolerance(peer, path):
        tolerances = (peer.max_tolerance / 10**step for step in count())
        return next(x for x in tolerances if run_peer(peer, path, x, 1)[1] <= MAX_SUBOPTIMALITY)

    rows = []
    with TemporaryDirectory() as directory:
        frame.to_numpy(float).tofile(path := Path(directory) / "values")
        for peer in (x for x in workload.peers if peer_filter in x.name):
            log_progress(peer.name)
            tolerance = load_or_compute("r-tolerance", peer, partial(search_tolerance, peer, path))
            peer_seconds, excess = run_peer(peer, path, tolerance, round_count)
            assert abs(excess) <= MAX_SUBOPTIMALITY
            time.sleep(PAUSE_SECONDS)
            seconds = statistics.median(time_call(fit_model)[0] for _ in range(round_count))
            rows.append(
                {
                    "Workload": workload.description,
                    "torchlogit": format_duration(seconds),
                    "Peer": peer.name,
                    "Tolerance": f"{tolerance:g}",
                    "Peer time": format_duration(peer_seconds),
                    "Speedup": f"{peer_seconds / seconds:.3g}x",
                }
            )
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="default: all")
    parser.add_argument("--rscript", default="Rscript", help="the path of R's Rscript")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds for each library")
    parser.add_argument("--peer", default="", help="run only the peers whose name has this text")
    arguments = parser.parse_args()
    rows = [
        row
        for name in arguments.workloads or WORKLOADS
        for row in measure_workload(
            WORKLOADS[name], arguments.rscript, arguments.rounds, arguments.peer
        )
    ]
    print(format_table(rows))


if __name__ == "__main__":
    main()
