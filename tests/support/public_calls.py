"""One call of each public function on each kind of input, with a result that `==` compares."""

import io
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
from problems import make_table
from tabular import make_mixed_loans

import torchlogit
from torchlogit import LogisticRegression, LogisticRegressionCV, logit

FORMULA = "outcome ~ ns(income, 2) + region * log(age) + C(age > 40)"


def create_inputs(directory):
    frame, (X, y) = make_mixed_loans(), make_table(200, 3)
    frame.to_csv(path := directory / "loans.csv", index=False)
    model = torchlogit.fit(frame, "outcome", alpha=1)
    model.save(directory / "model")
    return SimpleNamespace(
        directory=directory,
        model=model,
        tables={"pandas": frame, "polars": pl.read_csv(path), "path": path},
        matrices={
            "list": (X.tolist(), y.tolist()),
            "pandas": (pd.DataFrame(X).add_prefix("x"), pd.Series(y).astype(str)),
            "nullable": (pd.DataFrame(X).astype("Float64"), pd.Series(y).astype("category")),
            "polars": (pl.DataFrame(X), pl.Series(y)),
        },
    )


def fit_table(inputs, data):
    return [torchlogit.fit(data, "outcome", alpha=1, stream=x).to_dict() for x in (False, True)]


def use_model(inputs, data):
    model = torchlogit.load(inputs.directory / "model")
    model.write_predictions(data, file := io.BytesIO())
    explained = model.explain(data, keep="id")
    columns = [list(explained[name]) for name in ("id", "probability", "reason_1")]
    return columns, file.getvalue(), model.evaluate(data, by="region").to_dict()


def fit_formula(inputs, data):
    result = logit(FORMULA, data)
    intervals = result.predict_interval(data)
    tables = intervals, result.lr_tests(), result.marginal_effects(), result.vif()
    predictions = np.nan_to_num(result.predict(data)).tolist()
    # As text, NaN equals NaN. `to_csv` would use catch_warnings, outside the lock.
    return str(result), predictions, result.auc(), [str(x.to_numpy().tolist()) for x in tables]


def fit_matrix(inputs, data):
    X = data[0][data[0].columns[::-1]] if isinstance(data[0], pl.DataFrame) else data[0]
    estimator = LogisticRegression(alpha=0).fit(*data)
    search = LogisticRegressionCV(alphas=3, cv=2, scoring="roc_auc").fit(*data)
    arrays = estimator.predict_proba(X), torchlogit.path(*data, alphas=3).coefs
    scores = estimator.score(*data), search.score(*data)
    # A forked child reads a Polars frame by columns, which changes the last bits.
    return [x.round(8).tolist() for x in arrays], scores, str(torchlogit.infer(estimator, *data))


def write_report(inputs):
    inputs.model.report(path := inputs.directory / "report.html")
    return path.read_text()


CALLS = {
    f"{function.__name__}-{kind}": (
        lambda inputs, function=function, kind=kind: function(inputs, inputs.tables[kind])
    )
    for function in (fit_table, use_model, fit_formula)
    for kind in ("pandas", "polars", "path")
}
CALLS |= {
    f"fit_matrix-{kind}": lambda inputs, kind=kind: fit_matrix(inputs, inputs.matrices[kind])
    for kind in ("list", "pandas", "nullable", "polars")
}
CALLS["report"] = write_report
