"""Contrasts, against predictions on edited copies of the data."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from inference_data import make_patients
from scipy.special import expit

from torchlogit import (
    CollinearityWarning,
    InputError,
    LogisticRegression,
    SeparationWarning,
    infer,
    logit,
)
from torchlogit.inference import Inference
from torchlogit.inference.formula import design

LEVELS = "a", "b-1", "c, d"
PAIRS = (1, 0), (2, 0), (2, 1)
SCALES = "odds_ratio", "risk_difference", "risk_ratio"


@pytest.fixture
def frame():
    return make_patients()


def test_odds_ratios_are_those_of_a_refit_with_another_reference(frame):
    contrast = logit("y ~ arm * age + dose", frame).contrast("arm", at={"age": [40, 60]})
    refit = logit("y ~ arm * I(age - 60) + dose", frame, reference={"arm": "b-1"})
    row, index = contrast.to_pandas().loc["60", "c, d", "b-1"], refit.terms.index("arm[T.c, d]")
    assert (row.estimate, row.log_se) == pytest.approx((refit.odds_ratios[index], refit.se[index]))
    assert [row.low, row.high] == pytest.approx(np.exp(refit.conf_int()[index]))


def test_an_unset_interaction_is_averaged_and_named(frame):
    result = logit("y ~ arm * age", frame)
    contrast = result.contrast("arm")
    assert contrast.estimate == pytest.approx(
        result.contrast("arm", {"age": frame.age.mean()}).estimate
    )
    assert "averaged over the fitted rows' age" in repr(contrast)


@pytest.mark.parametrize("scale", SCALES[1:])
def test_risks_match_the_numerical_delta_method(frame, scale):
    options = {"weights": "count", "weight_kind": "sampling", "cluster": "clinic"}
    result = logit("y ~ arm + age + smoke + offset(dose)", frame, **options)

    def compute_comparisons(coef):
        shared = coef[0] + coef[3] * frame.age + coef[4] + frame.dose
        risks = [np.average(expit(shared + x), weights=frame["count"]) for x in (0, *coef[1:3])]
        combine = np.subtract if scale == "risk_difference" else np.divide
        return np.array([combine(risks[i], risks[j]) for i, j in PAIRS])

    steps = 1e-6 * np.eye(5)
    jacobian = (
        np.array(
            [
                compute_comparisons(result.coef + x) - compute_comparisons(result.coef - x)
                for x in steps
            ]
        ).T
        / 2e-6
    )
    contrast = result.contrast("arm", {"smoke": 1}, scale)
    assert contrast.estimate == pytest.approx(compute_comparisons(result.coef))
    assert contrast.se == pytest.approx(np.sqrt(np.vecdot(jacobian @ result.vcov, jacobian)))


def test_multinomial_contrasts_have_a_row_for_each_class(frame):
    result = logit("grade ~ smoke + ns(age, 2)", frame)
    ratios = result.contrast("smoke")
    assert ratios["class"] == ["1", "2"]
    assert ratios.estimate == pytest.approx(result.odds_ratios[:, 1])
    risks = [result.predict(frame.assign(age=age)).mean(0) for age in (40, 65)]
    contrast = result.contrast("age", {"age": [40, 65]}, "risk_difference")
    assert contrast.estimate == pytest.approx(risks[1] - risks[0])
    result = logit("grade ~ C(smoke) + age", frame)
    effects = result.marginal_effects().xs("smoke[T.1]", level=1)
    assert result.contrast("smoke", scale="risk_difference").se == pytest.approx(
        effects.se.to_numpy()
    )


@pytest.mark.parametrize("scale", SCALES)
def test_coding_counts_and_storage_do_not_change_a_contrast(frame, scale, monkeypatch):
    def compute_table(formula, data):
        return logit(formula, data).contrast("arm", scale=scale).to_pandas().to_numpy()

    expected = compute_table("y ~ arm * smoke", frame)
    counts = frame.groupby(["arm", "smoke"], as_index=False).y.agg(["sum", "size"])
    assert compute_table("cbind(sum, size - sum) ~ arm * smoke", counts) == pytest.approx(expected)
    assert compute_table("y ~ C(arm, contr.sum) * smoke", frame) == pytest.approx(expected)
    monkeypatch.setattr(design, "_is_sparse", lambda *_: True)
    assert compute_table("y ~ 0 + arm * smoke", frame[::-1]) == pytest.approx(expected)


def test_a_date_is_set_by_its_text(frame):
    frame["day"] = np.datetime64("2020-01-01") + frame.month.to_numpy().astype("timedelta64[D]")
    contrast = logit("y ~ day * smoke", frame).contrast("smoke", {"day": "2020-01-04"})
    expected = logit("y ~ month * smoke", frame).contrast("smoke", {"month": 3})
    assert contrast.estimate == pytest.approx(expected.estimate)


def test_a_matrix_has_contrasts_of_its_columns(frame):
    X = frame[["smoke", "age"]]
    result = infer(LogisticRegression(alpha=0).fit(X, frame.y), X, frame.y)
    expected = logit("y ~ smoke + age", frame).contrast("smoke", {"age": 30}, "risk_ratio")
    assert result.contrast("smoke", {"age": 30}, "risk_ratio").se == pytest.approx(expected.se)


@pytest.mark.parametrize("scale", SCALES)
def test_only_the_comparisons_without_an_estimate_are_undefined(frame, scale):
    with pytest.warns(CollinearityWarning):
        result = logit("y ~ arm * smoke", frame.query("arm != 'a' or smoke == 0"))
    assert np.isnan(result.contrast("arm", {"smoke": 1}, scale).estimate).tolist() == [1, 1, 0]
    assert np.isfinite(result.contrast("arm", {"smoke": 0}, scale).se).all()
    frame.loc[frame.arm == "a", "y"] = 0
    with pytest.warns(SeparationWarning):
        contrast = logit("y ~ arm + dose", frame).contrast("arm", scale=scale)
    assert np.isnan(contrast.p).tolist() == [1, 1, 0]
    assert contrast.p_holm[2] == contrast.p[2]
    assert len(contrast.plot().get_yticklabels()) == 3
    plt.close()


@pytest.mark.parametrize("formula", ["y ~ arm * age + ns(dose, 2)", "grade ~ arm + log(age)"])
def test_general_marginal_effects_match_the_analytical_ones(frame, formula):
    result = logit(formula, frame)
    expected = dict(result._iter_marginal_effects())
    for name, effects in Inference._iter_marginal_effects(result):
        assert effects == pytest.approx(expected.pop(name), rel=1e-6)
    assert not expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"factor": "height"}, "'height' is not a variable"),
        ({"factor": "age"}, "two or more values"),
        ({"at": {"height": 1}}, "'height' is not a variable"),
        ({"at": [1]}, "at must map"),
        ({"at": {"age": None}}, "needs a value"),
        ({"at": {"age": []}}, "needs a value"),
        ({"at": {"age": "old"}}, "'age'"),
        ({"at": {"age": np.inf}}, "inf"),
        ({"at": {"arm": ["a", "z"]}}, "'z'"),
        ({"at": {"dose": 1}}, "offset"),
        ({"at": {"age": range(2000)}}, "limit is 5,000"),
        ({"scale": "hazard"}, "scale must be"),
        ({"adjust": "none"}, "adjust must be"),
        ({"level": 95}, "level must"),
    ],
)
def test_invalid_arguments_are_explained(frame, arguments, message):
    result = logit("y ~ arm + age + dose + offset(dose)", frame)
    with pytest.raises(InputError, match=message):
        result.contrast(**{"factor": "arm"} | arguments)


def test_intervals_cover_the_true_contrasts():
    rng, coverage = np.random.default_rng(0), []
    X = np.c_[rng.integers(2, size=400), rng.normal(size=400)]
    risks = [expit(-1 + 0.8 * level + X[:, 1]).mean() for level in (0, 1)]
    expected = np.exp(0.8), risks[1] - risks[0], risks[1] / risks[0]
    for y in rng.random((400, len(X))) < expit(X @ [0.8, 1] - 1):
        result = infer(LogisticRegression(alpha=0).fit(X, y), X, y)
        contrasts = [result.contrast("x0", scale=scale) for scale in SCALES]
        covers = [
            x.low[0] < value < x.high[0] for x, value in zip(contrasts, expected, strict=True)
        ]
        coverage.append([*covers, result.wald_test("x0 = 0.8, x1 = 1").p > 0.05])
    assert np.mean(coverage, 0) == pytest.approx(0.95, abs=0.03)
