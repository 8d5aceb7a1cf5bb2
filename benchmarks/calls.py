"""Compare inference and prediction with other libraries: `python -m benchmarks.calls`."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
from sklearn import linear_model
lazy import statsmodels.api as sm
lazy import statsmodels.formula.api as smf
lazy from firthmodels import FirthLogisticRegression

from benchmarks import datasets
from benchmarks.harness import Benchmark, PeerCall, run_benchmarks
from torchlogit import LogisticRegression, infer, logit

FORMULA = "y ~ x0 + x1 + x2 + x3 + x4 + x5 + x6 + x7 + region + product + x2:channel"
# The time of a prediction does not depend on the fit, so the peer is fitted to few rows.
PEER_TRAINING_ROWS = 2_000


def define_standard_errors(row_count, column_count):
    load = partial(datasets.make_table, 1, row_count, column_count)

    def prepare():
        X, y = load()
        return lambda: infer(LogisticRegression(alpha=0).fit(X, y), X, y).se

    def prepare_peer():
        X, y = load()
        design = sm.add_constant(X)
        return PeerCall(
            "statsmodels",
            lambda: sm.Logit(y, design, check_rank=False).fit(disp=0).bse,
            tolerance=1e-5,
        )

    name = f"Fit and standard errors, {row_count:,} x {column_count}"
    return Benchmark(name, prepare, prepare_peer)


def define_formula(row_count):
    def load_frame():
        (X, y), rng = datasets.make_table(1, row_count, 8), np.random.default_rng(0)
        frame = pd.DataFrame(X).add_prefix("x").assign(y=y)
        for name, level_count in {"region": 12, "product": 20, "channel": 3}.items():
            frame[name] = rng.choice([f"{name} {i}" for i in range(level_count)], row_count)
        return frame

    def prepare():
        frame = load_frame()
        return lambda: str(logit(FORMULA, frame).table())

    def prepare_peer():
        frame, peer_logit = load_frame(), smf.logit  # The lazy import must not be timed.
        return PeerCall(
            "statsmodels", lambda: str(peer_logit(FORMULA, frame).fit(disp=0).summary())
        )

    return Benchmark(f"Formula to table, {row_count:,} rows with categories", prepare, prepare_peer)


def define_firth(row_count, column_count):
    load = partial(datasets.make_table, 1, row_count, column_count)

    def compute_intervals(X, y):
        model = LogisticRegression(alpha=0, firth=True).fit(X, y)
        return infer(model, X, y).conf_int(method="profile")

    def compute_peer_intervals(X, y):
        intervals = FirthLogisticRegression().fit(X, y).conf_int(method="pl")
        return np.roll(intervals, 1, 0)  # It lists the intercept last.

    return Benchmark(
        f"Firth with profile intervals, {row_count:,} x {column_count}",
        lambda: partial(compute_intervals, *load()),
        lambda: PeerCall("firthmodels", partial(compute_peer_intervals, *load()), tolerance=1e-3),
    )


def define_diagnostics(row_count):
    """Return the benchmarks of three calls on a finished fit."""
    load = partial(datasets.make_table, 1, row_count, 10)

    def fit_model():
        X, y = load()
        return infer(LogisticRegression(alpha=0).fit(X, y), X, y)

    def prepare_peer_effects():
        X, y = load()
        result = sm.Logit(y, sm.add_constant(X)).fit(disp=0)
        return PeerCall("statsmodels", lambda: result.get_margeff().summary_frame())

    def prepare_peer_intervals():
        X, y = load()
        result = sm.GLM(y, design := sm.add_constant(X), sm.families.Binomial()).fit()
        return PeerCall("statsmodels", lambda: result.get_prediction(design).summary_frame())

    def prepare_peer_tests():
        X, y = load()
        design = sm.add_constant(X)
        return PeerCall(
            "statsmodels",
            lambda: [sm.Logit(y, np.delete(design, j, 1)).fit(disp=0).llf for j in range(1, 11)],
        )

    shape = f"{row_count:,} x 10"
    return [
        Benchmark(
            f"Marginal effects, {shape}", lambda: fit_model().marginal_effects, prepare_peer_effects
        ),
        Benchmark(
            f"Confidence intervals of predictions, {shape}",
            lambda: partial(fit_model().predict_interval, load()[0]),
            prepare_peer_intervals,
        ),
        Benchmark(
            f"Likelihood-ratio tests, {shape}", lambda: fit_model().lr_tests, prepare_peer_tests
        ),
    ]


def define_prediction(name, load, convert, row_count):
    """Return the benchmark of `predict_proba` on the first `row_count` rows, or all for None."""

    def prepare():
        X, y = load()
        model = LogisticRegression().fit(convert(X), y)
        return partial(model.predict_proba, convert(X[:row_count]))

    def prepare_peer():
        X, y = load()
        model = linear_model.LogisticRegression()
        model.fit(convert(X[:PEER_TRAINING_ROWS]), y[:PEER_TRAINING_ROWS])
        return PeerCall("scikit-learn", partial(model.predict_proba, convert(X[:row_count])))

    rows = "one row" if row_count == 1 else "all rows"
    return Benchmark(f"predict_proba, {name}, {rows}", prepare, prepare_peer)


load_table = partial(datasets.make_table, 3, 200_000, 40)
PREDICTION_INPUTS = [
    ("NumPy, 200,000 x 40", load_table, np.asarray),
    ("pandas, 200,000 x 40", load_table, lambda X: pd.DataFrame(X).add_prefix("x")),
    ("Polars, 200,000 x 40", load_table, pl.DataFrame),
    (
        "float32, 50,000 x 256, 20 classes",
        partial(datasets.make_embeddings, 3, 50_000, 256, 20),
        np.asarray,
    ),
    ("sparse, 50,000 x 80,000", partial(datasets.make_documents, 3, 50_000, 80_000), lambda X: X),
]
GROUPS = {
    "standard-errors": [define_standard_errors(200_000, 50), define_standard_errors(1_000, 10)],
    "formulas": [define_formula(200_000), define_formula(1_000)],
    "firth": [define_firth(20_000, 30), define_firth(2_000, 20), define_firth(200, 6)],
    "diagnostics": [*define_diagnostics(1_000), *define_diagnostics(100_000)],
    "prediction": [define_prediction(*x, rows) for x in PREDICTION_INPUTS for rows in (1, None)],
}

if __name__ == "__main__":
    run_benchmarks(__doc__, GROUPS)
