"""`logit(..., ordinal=)` against R, a direct likelihood, and simulations."""

import importlib.util
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference_data import SHARED
from scipy.optimize import minimize
from scipy.special import expit

from torchlogit import CollinearityWarning, DataWarning, InputError, SeparationWarning, logit
from torchlogit.inference.convex_model import _diagnose_convergence

LEVELS = ["none", "mild", "moderate", "severe"]
HOUSING = SHARED / "reference" / "ordinal_housing.json"


def assert_close(actual, expected, rtol=1e-7, atol=1e-10):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def simulate_rows(row_count=300, seed=0, latent_noise=0.0):
    rng = np.random.default_rng(seed)
    x, dose = rng.normal(size=row_count), rng.choice(["high", "low"], row_count)
    latent = 0.8 * x - 0.6 * (dose == "low") + latent_noise + rng.logistic(size=row_count)
    y = np.searchsorted([-1.2, 0.0, 1.3], latent)
    frame = pd.DataFrame({"y": y, "grade": np.array(LEVELS)[y], "x": x, "dose": dose})
    return frame.assign(w=rng.integers(1, 4, row_count), o=rng.normal(size=row_count) / 2)


@pytest.fixture(scope="module")
def frame():
    return simulate_rows()


def compute_probabilities(parameters, frame, offset=0.0):
    """Return the textbook probabilities, for two coefficients followed by the thresholds."""
    logits = parameters[0] * frame.x + parameters[1] * (frame.dose == "low") + offset
    cumulative = expit(parameters[2:] - logits.to_numpy()[:, None])
    return np.diff(cumulative, prepend=0, append=1)


def compute_row_logliks(parameters, frame, offset=0.0):
    return np.log(compute_probabilities(parameters, frame, offset)[np.arange(len(frame)), frame.y])


def differentiate(function, parameters, step=1e-4):
    """Return central differences, with the parameters along the last axis."""
    steps = step * np.eye(len(parameters))
    differences = [function(parameters + x) - function(parameters - x) for x in steps]
    return np.stack(differences, -1) / (2 * step)


def get_parameters(fit):
    return np.r_[fit.coef, fit.thresholds]


def get_errors(fit):
    return np.r_[fit.se, fit.thresholds_se]


@pytest.mark.skipif(not HOUSING.exists(), reason="The reference cases are absent.")
def test_matches_polr():
    spec = importlib.util.spec_from_file_location("cases", HOUSING.parent / "load.py")
    spec.loader.exec_module(cases := importlib.util.module_from_spec(spec))
    data, *_, case = cases.load(HOUSING)
    expect = case["expect"]
    fit = logit(case["formula"], data, weights="Freq", ordinal=case["prepare"]["classes"])
    assert fit.terms == case["terms"]
    for name in [
        "coef",
        "se",
        "z",
        "vcov",
        "thresholds",
        "thresholds_se",
        "nobs",
        "n_params",
        "loglik",
        "aic",
        "bic",
    ]:
        assert_close(getattr(fit, name), expect[name], rtol=1e-8, atol=0)
    assert_close(fit.loglik_null, expect["loglik_null"])
    assert_close(fit.conf_int(), expect["wald_ci"])
    assert_close(fit.predict(data[:5]), expect["predict_first5"]["prob"])
    assert_close(fit.lr_tests(), pd.DataFrame(expect["lr_tests"]).T)


@pytest.mark.parametrize("row_count", [300, 30_000])
def test_weighted_fit_with_offset_maximizes_the_likelihood(row_count):
    frame = simulate_rows(row_count)
    options = {"weights": "w", "weight_kind": "frequency", "ordinal": LEVELS}
    fit = logit("grade ~ x + dose + offset(o)", frame, **options)

    def compute_loglik(parameters):
        return frame.w @ compute_row_logliks(parameters, frame, frame.o)

    parameters = get_parameters(fit)
    covariance = -np.linalg.inv(
        differentiate(lambda x: differentiate(compute_loglik, x), parameters)
    )
    assert_close(fit.loglik, compute_loglik(parameters), rtol=1e-12)
    assert_close(covariance @ differentiate(compute_loglik, parameters), 0, atol=1e-7)
    assert_close(get_errors(fit), np.sqrt(covariance.diagonal()), rtol=1e-5)
    assert_close(fit.predict(frame), compute_probabilities(parameters, frame, frame.o))
    assert_close(fit.loglik_null, logit("grade ~ offset(o)", frame, **options).loglik)


@pytest.mark.parametrize("formula", ["y ~ x + dose", "I(y > 1) ~ x + I(2 * x) + o", "y ~ x + rare"])
@pytest.mark.filterwarnings("ignore::torchlogit.CollinearityWarning")
@pytest.mark.filterwarnings("ignore::torchlogit.SeparationWarning")
def test_many_rows_in_one_kernel_match_weighted_rows(frame, formula):
    frame = frame.assign(rare=1.0 * (frame.index == frame.y.idxmax()), n=200, kept=frame.w > 1)
    options = {"weight_kind": "frequency", "ordinal": True}
    fit = logit(formula, pd.concat([frame] * 200), weights="kept", **options)
    expected = logit(formula, frame[frame.kept], weights="n", **options)
    assert_close(get_parameters(fit), get_parameters(expected))
    assert_close(get_errors(fit), get_errors(expected), rtol=1e-6)
    assert_close(fit.lr_tests(), expected.lr_tests(), rtol=1e-6, atol=1e-6)


def test_sparse_indicators_match_dense_ones(monkeypatch):
    frame = simulate_rows(9000).assign(site=[f"site_{index % 120}" for index in range(9000)])
    fit = logit("y ~ x + site", frame, ordinal=True)
    monkeypatch.setattr("torchlogit.inference.formula.design.MAX_DENSE_LEVELS", 1000)
    expected = logit("y ~ x + site", frame, ordinal=True)
    assert_close(get_parameters(fit), get_parameters(expected), atol=1e-8)
    assert_close(get_errors(fit), get_errors(expected), rtol=1e-5)


@pytest.mark.parametrize("options", [{"cov": "HC0"}, {"cluster": "site"}])
def test_sandwich_matches_numerical_scores(frame, options):
    frame = frame.assign(site=np.arange(len(frame)) % 25)
    fit = logit("y ~ x + dose", frame, ordinal=True, **options)
    parameters = get_parameters(fit)

    def compute_scores(parameters):
        return differentiate(lambda x: compute_row_logliks(x, frame), parameters)

    bread = np.linalg.inv(differentiate(lambda x: compute_scores(x).sum(0), parameters))
    scores = compute_scores(parameters)
    if "cluster" in options:
        scores = pd.DataFrame(scores).groupby(frame.site).sum().to_numpy() * (25 / 24) ** 0.5
    assert_close(get_errors(fit), np.linalg.norm(scores @ bread, axis=0), rtol=1e-5)


def test_two_levels_are_binary_logistic_regression(frame):
    binary = logit("I(y > 1) ~ x + dose", frame)
    fit = logit("I(y > 1) ~ x + dose", frame, ordinal=True)
    assert_close(np.r_[-fit.thresholds, fit.coef], binary.coef)
    assert_close(fit.predict_interval(frame), binary.predict_interval(frame))
    assert_close(fit.conf_int(method="profile"), binary.conf_int(method="profile")[1:])
    with pytest.raises(InputError, match="at least three levels"):
        fit.proportional_odds_test()


def test_intervals_of_predictions_use_the_delta_method(frame):
    fit, rows = logit("grade ~ x + dose", frame, ordinal=LEVELS), frame[:4].copy()
    parameters = get_parameters(fit)
    hessian = differentiate(
        lambda x: differentiate(lambda y: compute_row_logliks(y, frame).sum(), x), parameters
    )
    gradients = differentiate(lambda x: compute_probabilities(x, rows), parameters)
    expected = np.sqrt(np.vecdot(gradients @ np.linalg.inv(-hessian), gradients))
    assert_close(fit.predict_interval(rows).xs("se", axis=1, level=1), expected, rtol=1e-5)
    rows.loc[0, "x"] = np.nan
    assert fit.predict_interval(rows).isna().all(axis=1).tolist() == [True, False, False, False]


def test_profile_limit_has_the_critical_deviance(frame):
    fit = logit("y ~ x + dose", frame, ordinal=True)
    for limit in fit.conf_int(method="profile")[0]:
        result = minimize(
            lambda others, limit=limit: -compute_row_logliks(np.r_[limit, others], frame).sum(),
            get_parameters(fit)[1:],
        )
        assert_close(2 * (result.fun + fit.loglik), 3.841458820694124, rtol=1e-6)


def test_lr_test_of_a_strong_predictor_matches_a_refit(frame):
    frame = frame.assign(strong=frame.y + np.random.default_rng(1).normal(size=len(frame)) / 4)
    full, reduced = (logit(f"y ~ x{x}", frame, ordinal=True) for x in (" + strong", ""))
    assert_close(full.lr_tests().statistic["strong"], 2 * (full.loglik - reduced.loglik))
    assert_close(full.lr_model()["statistic"], 2 * (full.loglik - full.loglik_null))


def test_results_do_not_depend_on_units_row_order_or_direction(frame):
    fit = logit("y ~ x + dose", frame, ordinal=True)
    changed = frame.assign(x=1e9 + 1e3 * frame.x)[::-1]
    other = logit("grade ~ 0 + x + dose", changed, ordinal=LEVELS[::-1])
    assert_close(other.coef * [-1e3, -1], fit.coef)
    assert_close(other.se * [1e3, 1], fit.se)
    assert_close(other.predict(changed)[::-1, ::-1], fit.predict(frame))
    assert_close(other.proportional_odds_test(), fit.proportional_odds_test(), rtol=1e-6)


def test_ill_conditioned_polynomial_matches_the_orthogonal_one(frame):
    frame = frame.assign(year=2000 + 3 * frame.x)
    raw = logit("y ~ poly(year, 3, raw=True)", frame, ordinal=True)
    orthogonal = logit("y ~ poly(year, 3)", frame, ordinal=True)
    assert_close(raw.predict(frame), orthogonal.predict(frame), rtol=1e-6)
    assert_close(raw.z[-1], orthogonal.z[-1], rtol=1e-5)
    assert_close(raw.proportional_odds_test()[:1], orthogonal.proportional_odds_test()[:1], 1e-5)


def test_each_ordered_type_gives_the_same_fit(frame, tmp_path):
    expected = logit("y ~ x", frame, ordinal=True).coef
    ordered = frame.assign(grade=pd.Categorical(frame.grade, LEVELS, ordered=True))
    enum = pl.DataFrame({"grade": pl.Series(frame.grade.tolist(), dtype=pl.Enum(LEVELS))})
    frame.to_csv(path := tmp_path / "rows.csv")
    for formula, data, ordinal in [
        ("grade ~ x", ordered, True),
        ("grade ~ x", enum.with_columns(x=frame.x.to_numpy()), True),
        ("grade ~ x", path, "None, Mild, Moderate, Severe"),
        (f"factor(grade, levels={LEVELS}, ordered=TRUE) ~ x", frame, True),
        ("I(y / 2 + 9) ~ x", frame, True),
        ("y ~ x", path, range(4)),
    ]:
        assert_close(logit(formula, data, ordinal=ordinal).coef, expected)


@pytest.mark.parametrize("levels", [("satisfied", "unsatisfied"), ("yes", "no")])
def test_two_level_enum_keeps_its_order(frame, tmp_path, levels):
    labels = pl.Series(np.array(levels)[1 * (frame.y > 1)].tolist(), dtype=pl.Enum(levels))
    data = pl.DataFrame({"y": labels, "x": frame.x.to_numpy()})
    data.write_parquet(path := tmp_path / "rows.parquet")
    assert [logit("y ~ x", x, ordinal=True).classes for x in (data, path)] == [levels, levels]


def test_warning_explains_a_listed_level_that_is_read_as_missing(frame):
    with pytest.warns(DataWarning, match="levels .'N/A'.*count as missing"):
        logit("grade ~ x", frame.replace("mild", "N/A"), ordinal=["none", "N/A", *LEVELS[2:]])


def test_model_without_predictors_has_the_marginal_thresholds(frame):
    fit = logit("y ~ 1", frame, ordinal=True)
    assert_close(expit(fit.thresholds), np.bincount(frame.y).cumsum()[:-1] / len(frame))
    assert (fit.terms, fit.n_params) == ([], 3)
    assert "0|1" in repr(fit)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("grade ~ x", {"ordinal": True}, "text with no order"),
        ("grade ~ x", {"ordinal": LEVELS[:3]}, "the level 'severe', which ordinal"),
        ("grade ~ x", {"ordinal": set(LEVELS)}, "two or more distinct levels"),
        ("grade ~ x", {"ordinal": [*LEVELS, "mild"]}, "two or more distinct levels"),
        ("x ~ dose", {"ordinal": True}, "from 2 to 100 classes, and has 300"),
        ("y ~ x", {"ordinal": True, "positive": 1}, "no positive class"),
        ("y ~ x", {"ordinal": True, "reference": {"y": 1}}, "no reference level"),
        ("ordered(y) ~ x", {}, "For an ordinal outcome, pass ordinal"),
        ("y ~ x", {"ordinal": True, "firth": True}, "does not support firth"),
        ("y ~ x", {"ordinal": True, "cov": "HC3"}, "does not support cov='HC3'"),
        ("cbind(y, w) ~ x", {"ordinal": True}, "does not support cbind"),
        ("y ~ x", {"ordinal": True, "weights": "y", "weight_kind": "frequency"}, "0 has no weight"),
    ],
)
def test_invalid_arguments_raise(frame, formula, options, message):
    with pytest.raises(InputError, match=message):
        logit(formula, frame, **options)


def test_a_listed_level_without_rows_is_omitted(frame):
    with pytest.warns(DataWarning, match="no row with the levels .'fatal'"):
        fit = logit("grade ~ x", frame, ordinal=[*LEVELS, "fatal"])
    assert fit.classes == tuple(LEVELS)


def test_collinear_column_is_named_and_aliased(frame):
    expected = logit("y ~ x + dose", frame, ordinal=True)
    with pytest.warns(CollinearityWarning, match="column 'twice' cannot be estimated"):
        fit = logit("y ~ x + twice + dose", frame.assign(twice=2 * frame.x + 1), ordinal=True)
    assert (fit.aliased, fit.n_params) == (["twice"], 5)
    assert_close(np.delete(get_parameters(fit), 1), get_parameters(expected))
    assert_close(np.delete(get_errors(fit), 1), get_errors(expected))
    assert_close(fit.proportional_odds_test()[:1], expected.proportional_odds_test()[:1])


def test_quasi_separation_is_named_and_the_rest_is_estimated(frame):
    frame = frame.assign(rare=1.0 * ((frame.y == 3) & (frame.index < 40)))
    with pytest.warns(SeparationWarning, match="quasi-complete separation by column 'rare'"):
        fit = logit("y ~ x + rare", frame, ordinal=True)
    expected = logit("y ~ x", frame[frame.rare == 0], ordinal=True)
    assert (fit.separated, fit.coef[1]) == (["rare"], np.inf)
    assert_close(np.delete(get_parameters(fit), 1), get_parameters(expected))
    assert_close(np.delete(get_errors(fit), 1), get_errors(expected))
    assert "Separation leaves no finite estimate for rare" in repr(fit)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_rare_indicators_in_raw_units(frame, unit):
    rows = frame.index
    frame = frame.assign(a=1.0 * rows.isin([7, 8]), b=1.0 * (rows == rows[frame.y == 3][5]))
    fits = []
    for data in frame, frame.assign(a=unit * frame.a, b=unit * frame.b):
        with pytest.warns(SeparationWarning, match="by column 'b'"):
            fits.append(logit("y ~ x + a + b", data, ordinal=True))
    assert_close(fits[0].z, fits[1].z, rtol=1e-6)


@pytest.mark.parametrize("value", [1.5e12, 1.5e37])
def test_a_well_fitted_outlier_is_as_if_removed(frame, value):
    is_outlier = frame.index == frame.y.idxmax()
    fit = logit(
        "y ~ x", frame.assign(x=frame.x.mask(is_outlier, value)), ordinal=True, keep_sentinels=True
    )
    expected = logit("y ~ x", frame[~is_outlier], ordinal=True)
    assert_close([fit.coef, fit.se], [expected.coef, expected.se], rtol=1e-5)


def test_convergence_warning_names_the_thresholds_if_only_they_change(frame):
    problem = logit("y ~ x + dose", frame, ordinal=True)._problem
    last_gap = np.eye(problem.linear_count + 2)[-1]
    assert "with the thresholds still" in _diagnose_convergence(problem, last_gap).message


def test_separation_at_one_threshold_and_complete_separation(frame):
    with pytest.warns(SeparationWarning, match="quasi-complete separation by column 'high'"):
        fit = logit("y ~ x + high", frame.assign(high=1.0 * (frame.y > 1)), ordinal=True)
    assert np.isfinite(get_errors(fit)).tolist() == [True, False, True, False, False]
    with pytest.warns(SeparationWarning, match="is complete separation by column 'leak'"):
        fit = logit("y ~ x + leak", frame.assign(leak=frame.y + frame.o / 10), ordinal=True)
    assert fit.coef[1] == np.inf


def test_score_test_matches_the_published_cheese_tasting_value():
    """The data are from McCullagh and Nelder (1989). SAS's PROC LOGISTIC reports 17.2866."""
    counts = [
        [0, 0, 1, 7, 8, 8, 19, 8, 1],
        [6, 9, 12, 11, 7, 6, 1, 0, 0],
        [1, 1, 6, 8, 23, 7, 5, 1, 0],
        [0, 0, 0, 1, 3, 7, 14, 16, 11],
    ]
    data = {"additive": np.repeat([*"abcd"], 9), "y": np.tile(range(9), 4), "n": np.ravel(counts)}
    tests = logit("y ~ additive", data, weights="n", ordinal=True).proportional_odds_test()
    assert_close(tests, [[21, 17.2866, 0.6936]] * 2, rtol=1e-4)


def test_score_test_of_one_term_matches_numerical_derivatives(frame):
    fit = logit("y ~ x + dose", frame, ordinal=True)

    def compute_loglik(parameters):
        logits = (parameters[0] * frame.x + parameters[1] * (frame.dose == "low")).to_numpy()
        margins = parameters[2:5] - logits[:, None] - np.outer(frame.x, np.r_[0, parameters[5:]])
        probabilities = np.diff(expit(margins), prepend=0, append=1)
        return np.log(probabilities[np.arange(len(frame)), frame.y]).sum()

    parameters = np.r_[get_parameters(fit), 0, 0]
    gradient = differentiate(compute_loglik, parameters)
    hessian = differentiate(lambda x: differentiate(compute_loglik, x), parameters)
    expected = gradient @ np.linalg.solve(-hessian, gradient)
    assert_close(fit.proportional_odds_test().loc["x", ["df", "statistic"]], [2, expected], 1e-4)


def test_score_test_names_the_term_that_is_not_proportional():
    frame = simulate_rows(1500)
    frame.loc[(frame.dose == "low") & (frame.y == 1), "y"] = 2
    frame.loc[:30, "y"] = 1
    tests = logit("y ~ x + dose", frame, ordinal=True).proportional_odds_test()
    assert (tests.p < 0.001).to_dict() == {"All terms": True, "x": False, "dose": True}


@pytest.mark.parametrize("is_clustered", [False, True])
def test_intervals_cover_and_the_score_test_holds_its_level(is_clustered):
    covered, rejected = [], []
    for seed in range(200):
        frame = simulate_rows(400, seed)
        if is_clustered:  # Each row has two exact copies, which only a sandwich accounts for.
            frame = frame.loc[frame.index.repeat(3)].reset_index(names="id")
        fit = logit("y ~ x + dose", frame, ordinal=True, cluster="id" if is_clustered else None)
        errors = get_parameters(fit) - [0.8, -0.6, -1.2, 0.0, 1.3]
        covered.append(np.abs(errors) < 1.96 * get_errors(fit))
        rejected.append(fit.proportional_odds_test().p < 0.05)
    assert 0.93 < np.mean(covered) < 0.97
    assert 0.025 < np.mean(rejected) < 0.08


def test_result_prints_plots_and_pickles(frame):
    fit = pickle.loads(pickle.dumps(logit("grade ~ x + dose", frame, ordinal=LEVELS)))
    assert "none < mild < moderate < severe" in repr(fit)
    assert "none &lt; mild" in fit._repr_html_()
    values = json.loads(json.dumps(fit.table().to_dict()))
    assert values["thresholds"][0]["threshold"] == "none|mild"
    assert values["proportional_odds_test"][0]["df"] == 4
    assert len(fit.plot().get_yticklabels()) == 2
