"""`predict` takes what the fit took, and no row's prediction depends on the other rows."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from comparisons import close
from problems import make_table
from scipy.special import expit

from torchlogit import InputError, logit


@pytest.fixture
def data():
    X, y = make_table(300, 3)
    columns = {"a": X[:, 0], "b": np.exp(X[:, 1]), "flag": X[:, 2] > 0, "k": np.arange(300) % 3}
    return pd.DataFrame(columns | {"y": y})


@pytest.mark.parametrize(
    "terms",
    [
        "I(a - a.mean())",
        "I((a - a.min()) / (a.max() - a.min()))",
        "I(a > a.median())",
        "I(a >= np.median(a))",
        "I(scale(a) * scale(a))",
        "a.clip(upper=a.quantile(0.9))",
        "I(a - k.map(a.groupby(k).mean()))",
        "cut(a, 2)",
        "C(k, contr.sum)",
        "ns(a, knots=np.quantile(a, [0.3, 0.6]))",
        "a + offset(log(b / b.mean()))",
        "a + offset(scale(b))",
    ],
)
def test_aggregates_keep_their_training_values(data, terms):
    result = pickle.loads(pickle.dumps(logit(f"y ~ {terms}", data)))
    probabilities = result.predict(data)
    close(np.log(np.where(data.y, probabilities, 1 - probabilities)).sum(), result.loglik)
    for rows in data.nsmallest(3, "b"), data.nlargest(1, "a"):
        close(result.predict(rows.reset_index()), probabilities[rows.index])


@pytest.mark.parametrize(
    "code",
    [
        "b.rank() / 300",
        "a.cumsum() / 300",
        "lag(a).fillna(0)",
        "a.groupby(k).transform('mean')",
        "subtract_mean(a)",
        "1 * b.round(2).duplicated(keep=False)",
        "a * other.b / 9",
    ],
)
@pytest.mark.parametrize("function", ["I", "offset"])
def test_other_dependence_on_the_batch_raises(data, code, function):
    context = {"subtract_mean": lambda values: values - values.mean(), "other": data}
    result = logit(f"y ~ b + {function}({code})", data, context=context)
    with pytest.raises(InputError, match=rf"{function}\(.* depends on the other rows"):
        result.predict(data[:3])


@pytest.mark.parametrize("terms", ["a + flag", "C(flag) + C(k)", "I(a > 0 & flag)", "I(a * flag)"])
def test_every_form_of_the_data_has_the_same_predictions(data, terms, tmp_path):
    data.to_csv(path := tmp_path / "table.csv", index=False)
    expected = logit(f"y ~ {terms}", data).predict(data)
    forms = [
        path,
        data.astype({"flag": int}),
        data.astype({"flag": float, "k": "category"}),
        data.astype({"flag": "boolean", "k": str}),
        data.assign(flag=np.where(data.flag, "TRUE", "FALSE")),
        pl.DataFrame(data.to_dict("list")),
    ]
    for result in logit(f"y ~ {terms}", data), logit(f"y ~ {terms}", forms[1]):
        for form in forms:
            close(result.predict(form), expected)


def test_fit_to_a_file_predicts_booleans_and_integers(data, tmp_path):
    data.to_csv(path := tmp_path / "table.csv", index=False)
    result = logit("y ~ flag + C(k)", path)
    for form in data, data.astype({"flag": int}):
        close(result.predict(form), result.predict(path))


@pytest.mark.parametrize("terms", ["flag", "I(a * flag)", "C(k)", "C(k, contr.sum)", "C(k + 1)"])
def test_unseen_level_raises(data, terms):
    with pytest.raises(InputError, match=r"has the level [78] in row 0, which the fit did not see"):
        logit(f"y ~ {terms}", data).predict({"a": 1, "flag": 7, "k": 7})


def test_offset_column_is_read_from_new_rows(data, tmp_path):
    data.loc[3, "b"] = np.nan
    data.to_csv(path := tmp_path / "table.csv", index=False)
    result = logit("y ~ a", data, offset="b")
    expected = expit(result.coef[0] + result.coef[1] * data.a + data.b)
    for source in data, path:
        for offset in None, "b", data.b, data.b.to_numpy():
            close(result.predict(source, offset=offset), expected)
    close(result.predict_interval(data, offset="b").probability, expected)
    with pytest.raises(InputError, match="no column 'b'"):
        result.predict(data[["a"]])


def test_offset_values_are_required_beside_an_offset_term(data):
    result = logit("y ~ a + offset(k)", data, offset=data.b.to_numpy())
    with pytest.raises(InputError, match="pass offset"):
        result.predict(data)


@pytest.mark.parametrize("convert", [pd.Series, np.asarray])
@pytest.mark.parametrize("terms", ["a + w", "I(a * w)"])
def test_variable_of_the_caller_is_a_column_of_new_rows(data, convert, terms):
    data.loc[3, "a"] = np.nan
    result = logit(f"y ~ {terms}", data, context={"w": convert(data.b)})
    rows = data.assign(w=data.b)
    close(result.predict(rows[5:9]), logit(f"y ~ {terms}", rows).predict(rows[5:9]))
    with pytest.raises(InputError, match="no column 'w'"):
        result.predict(data)


def test_labeled_factor_has_marginal_effects_against_its_reference(data):
    effects = logit("y ~ factor(k, c(2, 0, 1), c('u', 'v', 'w'))", data).marginal_effects()
    means = data.groupby("k").y.mean()
    close(effects.estimate[["k[T.0]", "k[T.1]"]], means[[0, 1]] - means[2])
