"""Find performance cliffs: pairs of nearly equal problems whose fits take very different times.

Each seed draws a problem and one small change to it. The table lists the pairs with the largest
ratio of the slower time to the faster one, and the solver stages of both fits.
"""

import argparse
import math
import statistics
import warnings
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from benchmarks import datasets
from benchmarks.harness import format_duration, format_table, log_progress, time_call
from torchlogit import LogisticRegression, path

MAX_ACCEPTABLE_RATIO = 2
GROWTH = 1.1
# Limits a problem's stored values times its logits, so that 200 pairs take a few minutes.
MAX_SIZE, MAX_PATH_SIZE = 1e7, 3e6
PATH_LENGTH = 30
# A pair is timed again until this much time has passed, or this many rounds.
MAX_PAIR_SECONDS, MAX_ROUNDS = 0.3, 7
DOCUMENT_LENGTH = 100  # About the number of stored values in a row of `make_documents`.

GENERATORS = {
    "table": datasets.make_table.__wrapped__,
    "raw table": lambda seed, *shape: datasets.to_raw_units(
        seed, *datasets.make_table.__wrapped__(seed, *shape)
    ),
    "embeddings": datasets.make_embeddings.__wrapped__,
    "documents": datasets.make_documents.__wrapped__,
}
COLUMN_RANGES = {"embeddings": (32, 1024), "documents": (1000, 50_000)}
TABLE_COLUMN_RANGE = 5, 4000


@dataclass(frozen=True)
class Case:
    """The data and the options of one fit."""

    kind: str
    row_count: int
    column_count: int
    class_count: int
    alpha: float
    l1_ratio: float
    is_path: bool
    fit_intercept: bool = True
    has_inactive_bounds: bool = False
    has_unpenalized_column: bool = False
    is_weighted: bool = False
    dtype: str = "float64"
    order: str = "C"

    def describe(self):
        penalty = "path" if self.is_path else f"alpha={self.alpha:g}"
        return (
            f"{self.kind}, {self.row_count:,} x {self.column_count:,}, {self.class_count} classes, "
            f"{penalty}, l1_ratio={self.l1_ratio:g}"
        )

    def prepare_fit(self, X, y):
        """Return a function that fits the top left of `X`, and returns the last `Solution`."""
        X, y = X[: self.row_count, : self.column_count].astype(self.dtype), y[: self.row_count]
        X = X if sparse.issparse(X) else np.asarray(X, order=self.order)
        options = {"l1_ratio": self.l1_ratio, "fit_intercept": self.fit_intercept}
        if self.has_inactive_bounds:
            options["bounds"] = -1e6, 1e6
        if self.has_unpenalized_column:
            # A rare word could separate the classes, so the column is the most frequent one.
            options["penalty_factor"] = np.arange(X.shape[1]) != (X != 0).sum(0).argmax()
        weights = np.linspace(1 / GROWTH, GROWTH, len(y)) if self.is_weighted else None
        if self.is_path:
            options |= {"alphas": PATH_LENGTH, "min_ratio": 0.01, "sample_weight": weights}
            return lambda: path(X, y, **options).solutions[-1]
        model = LogisticRegression(alpha=self.alpha, **options)
        return lambda: model.fit(X, y, sample_weight=weights).solution_


CHANGES = {
    "10% more rows": lambda x: {"row_count": math.ceil(GROWTH * x.row_count)},
    "10% more columns": lambda x: {"column_count": math.ceil(GROWTH * x.column_count)},
    "l1_ratio by 0.01": lambda x: {"l1_ratio": abs(x.l1_ratio - 0.01)},
    "no intercept": lambda x: {"fit_intercept": False},
    "inactive bounds": lambda x: {"has_inactive_bounds": True},
    "one unpenalized column": lambda x: {"has_unpenalized_column": True},
    "weights within 10%": lambda x: {"is_weighted": True},
    "float32": lambda x: {"dtype": "float32"},
    "Fortran order": lambda x: {"order": "F"},
    "10% larger alpha": lambda x: {"alpha": GROWTH * x.alpha},
}
CHANGE_FREQUENCIES = np.array([4, 4, 2, 2, 2, 2, 1, 1, 1, 1])


def draw_pair(seed):
    """Return a case, the name of a change, and the changed case."""
    rng = np.random.default_rng(seed)

    def draw_log_uniform(low, high):
        return float(f"{math.exp(rng.uniform(math.log(low), math.log(max(low, high)))):.2g}")

    kind = str(rng.choice(list(GENERATORS), p=[0.4, 0.2, 0.2, 0.2]))
    class_count = int(rng.choice([2, 2, 2, 2, 3, 5, 10]))
    change = str(rng.choice(list(CHANGES), p=CHANGE_FREQUENCIES / CHANGE_FREQUENCIES.sum()))
    # A path's alphas depend on `l1_ratio`, and its own `alpha` is unused.
    is_path = rng.random() < 0.2 and "alpha" not in change and "l1_ratio" not in change
    column_count = int(draw_log_uniform(*COLUMN_RANGES.get(kind, TABLE_COLUMN_RANGE)))
    row_size = DOCUMENT_LENGTH if kind == "documents" else column_count
    row_size *= class_count if class_count > 2 else 1
    max_rows = min((MAX_PATH_SIZE if is_path else MAX_SIZE) / row_size, 300_000)
    row_count = int(draw_log_uniform(50 * class_count, max_rows))
    alpha = draw_log_uniform(0.1, 10) if "table" in kind else draw_log_uniform(0.03, 1)
    l1_ratio = float(rng.choice([0, 1, 1, 0.5] if is_path else [0, 0, 0, 0.5, 1]))
    case = Case(kind, row_count, column_count, class_count, alpha, l1_ratio, is_path)
    return case, change, replace(case, **CHANGES[change](case))


def prepare_pair(seed):
    """Return the two fits of `draw_pair(seed)`, which share their data."""
    case, _, changed = draw_pair(seed)
    shape = changed.row_count, changed.column_count, case.class_count
    X, y = GENERATORS[case.kind](seed, *shape)
    return case.prepare_fit(X, y), changed.prepare_fit(X, y)


def describe_stages(solution):
    names = [f"{stage.name} {stage.iterations}" for stage in solution.stages]
    return ", ".join(names if solution.converged else [*names, solution.status])


def time_pair(seed):
    """Return the ratio of the slower fit's best time to the faster one's, and the table row."""
    fits = prepare_pair(seed)
    seconds, solutions = zip(*map(time_call, fits), strict=True)
    total_seconds, best = sum(seconds), np.array(seconds)
    for round_index in range(1, MAX_ROUNDS):
        # A first round may include compilation, so a cliff always gets a second.
        needs_confirmation = round_index == 1 and best.max() > MAX_ACCEPTABLE_RATIO * best.min()
        if total_seconds > MAX_PAIR_SECONDS and not needs_confirmation:
            break
        seconds = [time_call(fit)[0] for fit in fits]
        total_seconds, best = total_seconds + sum(seconds), np.minimum(best, seconds)
    (case, change, _), ratio = draw_pair(seed), best.max() / best.min()
    row = {
        "Seed": str(seed),
        "Ratio": f"{ratio:.2f}",
        "Problem": case.describe(),
        "Change": change,
        "Times": " to ".join(map(format_duration, best)),
        "Stages": " / ".join(map(describe_stages, solutions)),
    }
    log_progress(" | ".join(row.values()))
    return ratio, row


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliffs", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first pair")
    parser.add_argument("--pairs", type=int, default=200, help="the number of pairs")
    parser.add_argument("--rows", type=int, default=15, help="the number of pairs to list")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # The table shows the status of a fit that did not converge.
    seeds = range(arguments.seed, arguments.seed + arguments.pairs)
    results = sorted(map(time_pair, seeds), key=lambda result: -result[0])
    ratios, rows = zip(*results, strict=True)
    print(format_table(rows[: arguments.rows]))
    cliff_count = sum(ratio > MAX_ACCEPTABLE_RATIO for ratio in ratios)
    print(
        f"\n{cliff_count} of {len(ratios)} ratios exceed {MAX_ACCEPTABLE_RATIO}. "
        f"The median is {statistics.median(ratios):.2f}."
    )


if __name__ == "__main__":
    main()
