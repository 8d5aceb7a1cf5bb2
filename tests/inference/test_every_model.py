"""Tests, contrasts, comparisons and residuals of the ordinal, conditional and grouped models."""

import numpy as np
import pytest
from inference_data import make_patients
from scipy.stats import chi2

from torchlogit import CollinearityWarning, InputError, logit

# Each model's outcome, the end of its formula, and its options.
MODELS = {
    "ordinal": ("grade", "", {"ordinal": True}),
    "conditional": ("y", "+ strata(clinic)", {}),
    "fixed": ("y", "| clinic + month", {}),
    "mixed": ("y", "+ (1 | clinic)", {}),
}


@pytest.fixture
def frame():
    return make_patients()


def fit_model(kind, terms, frame):
    outcome, suffix, options = MODELS[kind]
    return logit(f"{outcome} ~ {terms} {suffix}", frame, **options)


@pytest.mark.parametrize("kind", MODELS)
def test_tests_and_odds_ratios_agree_with_the_table(frame, kind):
    result = fit_model(kind, "arm + age + smoke", frame)
    arms = [result.terms.index(f"arm[T.{level}]") for level in ("b-1", "c, d")]
    assert result.wald_test("smoke").p == pytest.approx(result.p[-1])
    expected = result.coef[arms] @ np.linalg.solve(
        result.vcov[np.ix_(arms, arms)], result.coef[arms]
    )
    assert result.wald_tests().statistic["arm"] == pytest.approx(expected)
    contrast = result.contrast("arm")
    assert contrast.estimate[:2] == pytest.approx(result.odds_ratios[arms])
    assert contrast.p[2] == pytest.approx(result.wald_test("arm[T.b-1] = arm[T.c, d]").p)
    assert (result.vif() >= 1).all()
    assert result.residuals().index.equals(frame.index)


@pytest.mark.parametrize("kind", MODELS)
def test_only_nested_fits_of_one_kind_are_compared(frame, kind):
    smaller, larger = (fit_model(kind, x, frame) for x in ("I(2 * age + 7)", "age + arm"))
    test = larger.compare(smaller)
    assert (test.statistic, test.df) == pytest.approx((2 * (larger.loglik - smaller.loglik), 2))
    if kind in ("ordinal", "mixed"):
        assert larger.compare(fit_model(kind, "1", frame)).df == 3
    with pytest.raises(InputError, match="not nested"):
        larger.compare(fit_model(kind, "dose", frame))
    with pytest.raises(InputError, match="not nested"):
        smaller.compare(logit(f"{MODELS[kind][0]} ~ age + arm + dose + smoke", frame))


def test_ordinal_risks_are_means_of_predictions(frame):
    result = fit_model("ordinal", "arm * dose + smoke", frame)

    def predict_means(**values):
        return result.predict(frame.assign(**values)).mean(0)

    expected = predict_means(smoke=1) / predict_means(smoke=0)
    assert result.contrast("smoke", scale="risk_ratio").estimate == pytest.approx(expected)
    slopes = (predict_means(dose=frame.dose + 1e-5) - predict_means(dose=frame.dose - 1e-5)) / 2e-5
    assert result.marginal_effects().estimate[:, "dose"].to_numpy() == pytest.approx(slopes)
    assert (result.residuals() ** 2).sum() == pytest.approx(-2 * result.loglik)
    is_treated = result.predict(frame)[:, 1:].sum(1) >= 0.5
    expected = np.mean(is_treated * np.where(frame.grade >= 1, 1, -1))
    assert result.decision_curve([0.5], event=1).net_benefit == pytest.approx([expected])


def test_a_conditional_model_has_no_absolute_risks(frame):
    result = fit_model("conditional", "smoke + dose", frame)
    assert result.residuals("response").groupby(frame.clinic).sum().abs().max() < 1e-9
    for method in result.validate, result.decision_curve, result.auc, result.marginal_effects:
        with pytest.raises(InputError, match="not available for this model"):
            method()
    with pytest.raises(InputError, match="not available for this model"):
        result.contrast("smoke", scale="risk_ratio")
    with pytest.raises(InputError, match="same strata"):
        result.compare(logit("y ~ dose + strata(month)", frame))


def test_a_variance_is_tested_on_its_boundary(frame):
    rng = np.random.default_rng(0)
    effects = rng.normal(size=(25, 2))[frame.clinic]
    frame["y"] = effects[:, 0] + (1 + effects[:, 1]) * frame.dose > rng.logistic(size=len(frame))
    plain = logit("y ~ dose", frame)
    intercepts, independent, correlated = (
        logit(f"y ~ dose + ({terms} clinic)", frame, quadrature_points=1)
        for terms in ("1 |", "dose ||", "dose |")
    )
    for smaller, larger, df, mixture in [
        (plain, intercepts, 1, [0.5]),
        (intercepts, correlated, 2, [0.5, 0.5]),
        (independent, correlated, 1, [1]),
    ]:
        statistic, test = 2 * (larger.loglik - smaller.loglik), larger.compare(smaller)
        expected = chi2.sf(statistic, np.arange(1, df + 1)) @ mixture
        assert (test.statistic, test.df, test.p) == pytest.approx((statistic, df, expected))
    assert "upper bound" in repr(plain.compare(correlated))
    with pytest.raises(InputError, match="quadrature_points=1"):
        logit("y ~ dose + (1 | clinic)", frame).compare(correlated)
    with pytest.raises(InputError, match="lacks the random Intercept by month"):
        logit("y ~ dose + (1 | month)", frame, quadrature_points=1).compare(correlated)


def test_a_variance_of_zero_has_a_p_value_of_one(frame):
    frame = frame.loc[frame.index.repeat(4)].assign(copy=np.tile(range(4), len(frame)))
    assert logit("y ~ dose + (1 | copy)", frame).compare(logit("y ~ dose", frame)).p == 1


def test_grouped_models_refuse_what_does_not_apply(frame):
    fixed, mixed = (fit_model(kind, "C(smoke) + dose", frame) for kind in ("fixed", "mixed"))
    for method in fixed.validate, fixed.decision_curve, fixed.marginal_effects, mixed.validate:
        with pytest.raises(InputError, match="not available for this model"):
            method()
    effect, difference = (
        mixed.marginal_effects().loc["smoke[T.1]"],
        mixed.contrast("smoke", scale="risk_difference"),
    )
    assert [effect.estimate, effect.se] == pytest.approx([*difference.estimate, *difference.se])
    assert len(mixed.decision_curve().net_benefit) == 99


def test_random_groups_are_compared_by_their_partition(frame):
    smaller = logit("y ~ dose + (1 | clinic)", frame)
    renamed = logit("y ~ dose + age + (1 | site)", frame.assign(site=-frame.clinic))
    assert smaller.compare(renamed).df == 1
    regrouped = logit("y ~ dose + age + (1 | clinic)", frame.assign(clinic=frame.month))
    with pytest.raises(InputError, match="Intercept by clinic, whose levels differ"):
        smaller.compare(regrouped)


def test_different_numbers_of_quadrature_points_are_not_compared(frame):
    larger = logit("y ~ dose + age + (1 | clinic)", frame, quadrature_points=2)
    with pytest.raises(InputError, match="quadrature_points='auto'"):
        logit("y ~ dose + (1 | clinic)", frame).compare(larger)


@pytest.mark.parametrize("kind", ["conditional", "fixed"])
def test_an_absorbed_variable_has_no_contrast(frame, kind):
    result = fit_model(kind, "age + age:urban", frame.assign(urban=frame.clinic % 2))
    with pytest.raises(InputError, match="'urban' is constant within"):
        result.contrast("urban")
    contrast = result.contrast("age", {"age": [0, 1], "urban": [0, 1]})
    assert np.log(contrast.estimate) == pytest.approx(result.coef.cumsum())


@pytest.mark.parametrize("kind", MODELS)
def test_a_contrast_with_an_empty_cell_is_nan(frame, kind):
    frame = frame.assign(old=(frame.age > frame.age.median()).astype(int))
    frame = frame[(frame.old == 0) | (frame.smoke == 1)]
    with pytest.warns(CollinearityWarning):
        result = fit_model(kind, "old * smoke", frame)
    without_smoke, with_smoke = result.contrast("old", {"smoke": [0, 1]}).estimate
    assert np.isnan(without_smoke)
    assert with_smoke == pytest.approx(result.odds_ratios[result.terms.index("old")])
