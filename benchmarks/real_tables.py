"""Fit public tables, one-hot encoded and in raw units: `python -m benchmarks.real_tables`.

The peer is scikit-learn's Newton solver, at the loosest tolerance that is accurate.
"""

import warnings
from functools import partial

from benchmarks import datasets
from benchmarks.comparison import Fit
from benchmarks.harness import (
    MAX_SUBOPTIMALITY,
    TOLERANCE_GRID,
    Benchmark,
    PeerCall,
    run_benchmarks,
)
from benchmarks.worker import build_sklearn_fit, build_torchlogit_fit
from benchmarks.workloads import Problem, Workload


def prepare_fit(name, l1_ratio):
    fit = build_torchlogit_fit(alpha=1.0, l1_ratio=l1_ratio)
    return partial(fit, *datasets.load_real_table(name))


def prepare_peer(name, l1_ratio):
    workload = Workload(lambda _: datasets.load_real_table(name), l1_ratio=l1_ratio)
    problem = Problem(name.replace("/", "-"), 0, workload)
    solver = "newton-cd-gram" if l1_ratio else "newton-cholesky"
    for tol in TOLERANCE_GRID:
        fit = build_sklearn_fit(**problem.options, solver=solver, tol=tol)
        run = partial(fit, problem.X, problem.y)
        if problem.compute_suboptimality([Fit(0, *run())]) <= MAX_SUBOPTIMALITY:
            return PeerCall(f"{solver}, tol={tol:g}", run)
    raise RuntimeError(f"{solver} is not accurate on {name} at any tolerance.")


def list_benchmarks(penalty, l1_ratio):
    return [
        Benchmark(
            f"{name}, {penalty}",
            partial(prepare_fit, name, l1_ratio),
            partial(prepare_peer, name, l1_ratio),
        )
        for name in datasets.REAL_TABLES
    ]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn")  # It warns of the loosest tolerances.
    penalties = {"ridge": 0.0, "lasso": 1.0}
    run_benchmarks(__doc__, {name: list_benchmarks(name, x) for name, x in penalties.items()})
