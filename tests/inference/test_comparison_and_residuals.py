"""Likelihood-ratio comparisons of two fits, and residuals."""

import numpy as np
import pytest
from inference_data import make_patients
from scipy.special import xlogy
from scipy.stats import chi2

from torchlogit import DataWarning, InputError, logit


@pytest.fixture
def frame():
    return make_patients()


@pytest.mark.parametrize(
    ("smaller", "larger", "df"),
    [
        ("y ~ age", "y ~ age + arm", 2),
        ("y ~ 1", "y ~ 0 + arm", 2),
        ("y ~ 0 + dose", "y ~ dose", 1),
        ("y ~ I(age * 1e6 + 1e9)", "y ~ ns(age, 3)", 2),
        ("y ~ I(age + dose)", "y ~ age + dose", 1),
        ("y ~ age + offset(dose / 2)", "y ~ age + dose", 1),
        ("grade ~ age", "grade ~ age + arm", 4),
    ],
)
def test_nested_fits_are_compared_in_either_order(frame, smaller, larger, df):
    first, second = logit(smaller, frame), logit(larger, frame)
    statistic = 2 * (second.loglik - first.loglik)
    for test in first.compare(second), second.compare(first):
        assert (test.statistic, test.df, test.p) == pytest.approx(
            (statistic, df, chi2.sf(statistic, df))
        )
        assert test.to_pandas().aic.to_dict() == {smaller: first.aic, larger: second.aic}


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("y ~ age", "y ~ dose + arm", "not nested.*age"),
        ("y ~ age", "y ~ 0 + age + dose + smoke", "not nested.*Intercept"),
        ("y ~ I(age + 1e9)", "y ~ dose + smoke", "not nested"),
        ("y ~ offset(dose)", "y ~ age", "not nested.*offset"),
        ("y ~ age", "y ~ scale(age)", "same model"),
        ("y ~ age", "smoke ~ age + dose", "different rows"),
        ("y ~ age", "grade ~ age", "different classes"),
        ("y ~ age", "y ~ age + first_missing", "400 and 399 observations"),
        ("y ~ first_missing", "y ~ age + second_missing", "different rows"),
    ],
)
def test_invalid_comparisons_are_refused(frame, first, second, message):
    frame["first_missing"] = frame.dose.drop(frame.index[0])
    frame["second_missing"] = frame.dose.drop(frame.index[1])
    with pytest.raises(InputError, match=message):
        logit(first, frame).compare(logit(second, frame))


def test_a_comparison_needs_a_likelihood(frame):
    smaller = logit("y ~ age", frame)
    with pytest.raises(InputError, match="Firth"):
        smaller.compare(logit("y ~ age + dose", frame, firth=True))
    with pytest.raises(InputError, match="sampling weights"):
        smaller.compare(logit("y ~ age + dose", frame, weight_kind="sampling"))
    with pytest.raises(InputError, match="other must be"):
        smaller.compare("y ~ 1")
    with pytest.warns(DataWarning, match="ignore the clusters"):
        smaller.compare(logit("y ~ age + dose", frame, cluster="clinic"))


def assert_binomial_residuals(result, data, proportions, weights):
    p, y = result.predict(data), proportions
    deviances = 2 * weights * (xlogy(y, y / p) + xlogy(1 - y, (1 - y) / (1 - p)))
    expected = {
        "response": y - p,
        "pearson": (y - p) * np.sqrt(weights / p / (1 - p)),
        "deviance": np.sign(y - p) * np.sqrt(deviances),
    }
    for kind, values in expected.items():
        assert result.residuals(kind).to_dict() == pytest.approx(values.to_dict())


def test_residuals_follow_their_definitions_and_keep_the_row_labels(frame):
    frame.loc[frame.index[:2], ["age", "count"]] = [[np.nan, 1], [50, 0]]
    result = logit("y ~ age + arm", frame, weights="count", weight_kind="frequency")
    assert_binomial_residuals(result, frame[1:], frame.y[1:], frame["count"][1:])
    counts = frame.groupby(["arm", "month"], as_index=False).y.agg(["mean", "size"])
    result = logit("mean ~ arm + month", counts, weights="size")
    assert_binomial_residuals(result, counts, counts["mean"], counts["size"])
    with pytest.raises(InputError, match="kind must be"):
        result.residuals("partial")


def test_multinomial_residuals_have_a_column_for_each_class(frame):
    result = logit("grade ~ age + arm", frame)
    assert (result.residuals() ** 2).sum() == pytest.approx(-2 * result.loglik)
    p = result.predict(frame)
    expected = (np.eye(3)[frame.grade] - p) / np.sqrt(p * (1 - p))
    assert result.residuals("pearson")[[0, 1, 2]].to_numpy() == pytest.approx(expected)
