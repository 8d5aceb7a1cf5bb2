"""Multi-way clusters and stratified surveys, against their definitions and in simulations."""

import numpy as np
import pandas as pd
import pytest
from inference_data import make_patients
from scipy.special import expit
from scipy.stats import f, norm

from torchlogit import DataWarning, InputError, LogisticRegression, infer, logit

FORMULA = "y ~ age + dose"


@pytest.fixture
def frame():
    return make_patients().eval("region = clinic % 3")


def fit_matrix(X, y, **options):
    return infer(
        LogisticRegression(alpha=0).fit(X, y, options.get("sample_weight")), X, y, **options
    )


def test_multi_way_clusters_combine_the_one_way_covariances(frame):
    frame["nurse"] = np.arange(len(frame)) % 11

    def compute_one_way(*names):
        return logit(FORMULA, frame, cluster=frame.groupby(list(names)).ngroup()).vcov

    two_way = (
        compute_one_way("clinic") + compute_one_way("month") - compute_one_way("clinic", "month")
    )
    result = logit(FORMULA, frame, cluster=["clinic", "month"])
    assert result.vcov == pytest.approx(two_way)
    assert "2-way clustered (25 and 12 clusters)" in repr(result)
    for labels in frame[["clinic", "month"]], frame[["clinic", "month"]].to_numpy():
        assert fit_matrix(frame[["age", "dose"]], frame.y, cluster=labels).vcov == pytest.approx(
            two_way
        )
    three_way = two_way + compute_one_way("nurse") + compute_one_way("clinic", "month", "nurse")
    three_way -= compute_one_way("nurse", "clinic") + compute_one_way("nurse", "month")
    result = logit("y ~ age + dose", frame, cluster=["clinic", "month", "nurse"])
    with pytest.warns(DataWarning, match="not positive semidefinite") as caught:
        assert result.vcov == pytest.approx(three_way)
    assert caught[0].filename == __file__


def test_a_nested_cluster_variable_changes_nothing(frame):
    one_way = logit(FORMULA, frame, cluster="clinic")
    two_way = logit(FORMULA, frame.eval("ward = 2 * clinic + smoke"), cluster=["clinic", "ward"])
    assert two_way.se == pytest.approx(one_way.se)
    assert two_way.auc().se == pytest.approx(one_way.auc().se, rel=0.01)


def test_a_negative_variance_is_nan_with_a_warning(frame):
    result = logit("y ~ C(month) + dose", frame, cluster=["clinic", "month"])
    with pytest.warns(DataWarning, match="not positive semidefinite"):
        is_negative = result.vcov.diagonal() < 0
    assert is_negative.any()
    assert (np.isnan(result.p) == is_negative).all()


@pytest.mark.parametrize("unit", ["month", None])
def test_strata_center_the_totals_of_their_sampling_units(frame, unit):
    frame.loc[(frame.month == 0) & (frame.region == 0), "count"] = 0
    options = {"weights": "count", "weight_kind": "sampling", "survey_strata": "region"}
    result = logit(FORMULA, frame, cluster=unit, **options)
    X, p = np.c_[np.ones(len(frame)), frame.age, frame.dose], result.predict(frame)
    weights = frame["count"].to_numpy()
    scores = pd.DataFrame(X * (weights * (frame.y.to_numpy() - p))[:, None], frame.index)
    totals = scores.groupby([frame.region, frame[unit] if unit else frame.index]).sum()
    meat = sum(len(x) * np.cov(x.T) for _, x in totals.groupby(level=0))
    bread = np.linalg.inv(X.T * weights * p * (1 - p) @ X)
    assert result.vcov == pytest.approx(bread @ meat @ bread)
    unit_count = totals.any(axis=1).sum()  # A unit without weight adds no degree of freedom.
    assert (result.design_df, result.residual_df) == (unit_count - 3, unit_count - 5)
    test = result.wald_test("age, dose")
    assert test.p == pytest.approx(f.sf(test.statistic / 2, 2, result.residual_df))
    assert [x["p"] for x in result.table().to_dict()["term_tests"]] == pytest.approx(result.p[1:])
    assert "Joint Wald tests" in repr(result)
    labels = {"cluster": frame[unit] if unit else None, "survey_strata": frame.region}
    matrix_result = fit_matrix(X[:, 1:], frame.y, sample_weight=weights, **labels)
    assert matrix_result.vcov == pytest.approx(result.vcov)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": "clinic", "survey_strata": "clinic"}, "has one primary sampling unit"),
        ({"cluster": ["clinic", "month"]}, "must be one variable"),
        ({"weights": "count", "weight_kind": "frequency"}, "needs weight_kind='sampling'"),
        ({"cov": "HC3"}, "omit cov"),
    ],
)
def test_invalid_designs_are_explained(frame, options, message):
    with pytest.raises(InputError, match=message):
        logit(FORMULA, frame, **{"survey_strata": "region"} | options)


def test_two_way_intervals_cover_where_one_way_intervals_do_not():
    rng, coverage = np.random.default_rng(0), []
    labels = np.indices((40, 40)).reshape(2, -1).T

    def draw_crossed():
        return sum(rng.normal(size=40)[x] for x in labels.T) + rng.normal(size=1600)

    for _ in range(300):
        X, y = draw_crossed()[:, None], draw_crossed() > 0
        coverage.append([fit_matrix(X, y, cluster=x).p[1] > 0.05 for x in (labels, labels[:, 0])])
    two_way, one_way = np.mean(coverage, 0)
    assert one_way < 0.88 < 0.91 < two_way < 0.98


def test_survey_intervals_cover_under_informative_sampling():
    rng, coverage = np.random.default_rng(0), []
    units = np.repeat(np.arange(60), 40)
    for _ in range(300):
        x = rng.normal(size=60)[units] + rng.normal(size=len(units))
        # A normal copula makes a unit's outcomes dependent, and keeps the marginal model.
        uniforms = norm.cdf(0.6 * rng.normal(size=60)[units] + 0.8 * rng.normal(size=len(units)))
        y = uniforms < expit(0.5 * x - 1)
        probabilities = np.where(y, 0.9, 0.2 + 0.1 * (units % 4))
        rows = rng.random(len(units)) < probabilities
        design = {"cluster": units[rows], "survey_strata": units[rows] % 4}
        result = fit_matrix(x[rows, None], y[rows], sample_weight=1 / probabilities[rows], **design)
        coverage.append(np.abs(result.coef - [-1, 0.5]) < np.ptp(result.conf_int(), 1) / 2)
    assert np.mean(coverage, 0) == pytest.approx(0.95, abs=0.035)
