"""Wald tests, and the parser of their hypotheses."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from inference_data import make_patients
from scipy.stats import chi2

from torchlogit import CollinearityWarning, InputError, SeparationWarning, logit


@pytest.fixture(scope="module")
def result():
    return logit("y ~ arm + age + dose + I(age > 50)", make_patients())


def compute_statistic(result, matrix, values=0):
    differences = matrix @ result.coef.ravel() - values
    return differences @ np.linalg.solve(matrix @ result.vcov @ matrix.T, differences)


B, C, AGE, DOSE, OLD = np.eye(6)[1:]


@pytest.mark.parametrize(
    ("hypotheses", "rows", "values"),
    [
        ("age", [AGE], 0),
        ("dose = 0.5", [DOSE], 0.5),
        ("2*age-dose==-1e-2", [2 * AGE - DOSE], -0.01),
        ("-(age + dose) / 4 + 1 = dose * .5", [-AGE / 4 - 0.75 * DOSE], -1),
        ("arm[T.b-1]-arm[T.c, d], age", [B - C, AGE], 0),
        ("`arm[T.b-1]` = arm[T.c, d] = 1", [B, C], 1),
        (["arm", "I(age > 50) = 0.1"], [B, C, OLD], [0, 0, 0.1]),
    ],
)
def test_strings_and_matrices_give_the_quadratic_form(result, hypotheses, rows, values):
    expected = compute_statistic(result, np.array(rows), np.array(values))
    for test in result.wald_test(hypotheses), result.wald_test(rows, values):
        assert test.df == len(rows)
        assert (test.statistic, test.p) == pytest.approx((expected, chi2.sf(expected, len(rows))))
    labels = [f"{x} = {y}" for x, y in zip(test.hypothesis, test.value, strict=True)]
    assert result.wald_test(labels).statistic == pytest.approx(expected)


def test_a_redundant_equation_adds_no_degree_of_freedom(result):
    test = result.wald_test("age = 1, dose = 2, age + dose = 3")
    assert test.df == 2
    assert test.statistic == pytest.approx(result.wald_test("age = 1, dose = 2").statistic)


@pytest.mark.parametrize(
    ("hypotheses", "message"),
    [
        ("agee = 0", "'agee' is not a coefficient.*'age'"),
        ("print(1)", "is not a coefficient"),
        ("age * dose", "not linear"),
        ("1 / age", "not linear"),
        ("age > 0", "linear equation"),
        ("age / 0", "not finite"),
        ("age - age", "does not depend"),
        ("age =", "incomplete"),
        ("", "incomplete"),
        ("2 age", "'age' is unexpected"),
        ("(age", "incomplete"),
        ("(" * 2000 + "age", "nested"),
        ("arm = age", "terms of 2 and 1"),
        ("age = 1, 2 * age = 1", "contradict"),
        ([[1, 0]], "each of the 6 coefficients"),
        ([], "each of the 6 coefficients"),
        (np.zeros((1, 6)), "all zeros"),
        (np.full(6, np.nan), "finite"),
        ({"age": 1}, "hypotheses cannot be used"),
        (pd.DataFrame({"height": [1]}), "'height'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_hypotheses_are_explained(result, hypotheses, message):
    with pytest.raises(InputError, match=message):
        result.wald_test(hypotheses)


def test_values_must_match_a_matrix(result):
    with pytest.raises(InputError, match="for a matrix"):
        result.wald_test("age", 1)
    with pytest.raises(InputError, match="each of 1 hypotheses"):
        result.wald_test([AGE], [1, 2])


def test_a_multinomial_name_covers_every_class_unless_it_has_one():
    result, unit = logit("grade ~ age + dose", make_patients()), np.eye(6)
    both = compute_statistic(result, unit[[2, 5]])
    assert result.wald_test("dose").statistic == pytest.approx(both)
    assert result.wald_tests().loc["dose"].tolist()[:2] == pytest.approx([2, both])
    expected = compute_statistic(result, unit[[2]] - unit[[5]])
    assert result.wald_test("1:dose = 2:dose").statistic == pytest.approx(expected)


def test_joint_tests_do_not_depend_on_units():
    frame = make_patients().eval("year = 2000 + age / 10").eval("tiny = dose * 1e-12")
    raw = logit("y ~ year + I(year^2) + tiny", frame).wald_test("year, I(year ** 2), tiny")
    scaled = logit("y ~ poly(age, 2) + dose", frame).wald_test("poly(age, 2), dose")
    assert (raw.df, raw.statistic) == pytest.approx((3, scaled.statistic), rel=1e-6)


def test_aliased_and_separated_terms_have_no_test():
    frame = make_patients().eval("twice = 2 * dose")
    with pytest.warns(CollinearityWarning):
        result = logit("y ~ dose + twice", frame)
    with pytest.raises(InputError, match="twice, which has no estimate"):
        result.wald_test("twice")
    assert result.wald_tests().df.tolist() == [1, 0]
    frame.loc[frame.arm == "a", "y"] = 0
    with pytest.warns(SeparationWarning):
        result = logit("y ~ arm + dose", frame)
    assert np.isnan(result.wald_test("arm").p)
    assert "Separation" in repr(result.wald_test("arm"))
    expected = logit("y ~ arm + dose", frame[frame.arm != "a"]).p[1]
    assert result.wald_test("arm[T.b-1] = arm[T.c, d]").p == pytest.approx(expected)


def test_more_equations_than_clusters_give_no_statistic():
    test = logit("y ~ C(clinic)", make_patients(1500), cluster="month").wald_test("C(clinic)")
    assert np.isnan(test.statistic)
    assert "more clusters than equations" in repr(test)


def test_results_convert_and_escape_their_labels():
    frame = make_patients().replace({"b-1": "<b>\x1b[2J"})
    test = pickle.loads(
        pickle.dumps(logit("y ~ arm", frame, reference={"arm": "a"}).wald_test("arm"))
    )
    assert "\x1b" not in repr(test)
    assert "<b>" not in test._repr_html_()
    assert test.to_pandas().index.tolist() == test.to_polars()["hypothesis"].to_list()
    assert json.loads(json.dumps(test.to_dict()))["df"] == 2


def test_a_series_is_aligned_by_its_labels(result):
    series = pd.Series(AGE - DOSE, result.terms)
    expected = compute_statistic(result, (AGE - DOSE)[None])
    for hypotheses in series[::-1], series[["dose", "age"]], series.reset_index(drop=True):
        assert result.wald_test(hypotheses).statistic == pytest.approx(expected)
