"""Mixed models maximize a dense Laplace approximation, or a brute-force integral."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from grouped_oracle import (
    TRUE_COEF,
    build_indicators,
    compute_exact_loglik,
    compute_laplace_loglik,
    differentiate_twice,
    fit_dense,
    simulate_groups,
)
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.special import expit

from torchlogit import logit
from torchlogit.common.errors import CollinearityWarning, InputError
from torchlogit.common.fit_warnings import ConvergenceWarning, SeparationWarning
from torchlogit.inference.grouped import elimination


def get_slopes(frame, names):
    return frame.assign(Intercept=1.0)[list(names)].to_numpy()


def get_covariance(result, group):
    sds = np.array(list(result.random_sd[group].values()))
    return result.random_correlation.get(group, 1) * np.outer(sds, sds)


def assert_is_maximum(result, compute_loglik, parameters):
    """Check the value, the stationarity and the standard errors against `compute_loglik`."""
    gradient, hessian = differentiate_twice(compute_loglik, parameters)
    covariance = np.linalg.inv(-hessian)
    assert result.loglik == pytest.approx(compute_loglik(parameters), abs=2e-6)
    assert 0 <= gradient @ covariance @ gradient < 1e-10
    assert_allclose(result.se, np.sqrt(covariance.diagonal()[: len(result.se)]), 1e-5)


def assert_same_fit(result, expected, tolerance=1e-6):
    is_finite = np.isfinite(result.coef)
    assert_allclose(result.coef[is_finite], expected.coef, atol=tolerance)
    assert_allclose(result.se[is_finite], expected.se, tolerance)
    assert result.loglik == pytest.approx(expected.loglik, abs=tolerance)


@pytest.mark.parametrize(
    "terms",
    [
        "(1 | a)",
        "(1 | b) + (1 | a)",
        "(1 + x | a)",
        "(1 + x || a)",
        "(1 + x | a) + (1 | b)",
        "(1 | cell) + (1 + x | a)",
        "(1 | cell) + (1 | a) + (1 | b)",
    ],
)
def test_laplace_fit_maximizes_the_dense_approximation(terms):
    frame = simulate_groups(1, 400, (12, 6, 36), (1.2, 0.9, 0.0), slope_sd=0.9)
    frame["cell"] = frame["a"] * 3 + frame["c"] % 3  # Nested in a.
    frame["y"] |= frame["cell"] % 7 == 0
    result = logit(f"y ~ x + {terms}", frame, quadrature_points=1)
    assert not result.singular_groups
    groups, X = list(result.random_sd), get_slopes(frame, result.terms)
    roots = [np.linalg.cholesky(get_covariance(result, group)) for group in groups]
    stops = np.cumsum([2, *map(np.count_nonzero, roots)])

    def compute_loglik(parameters):
        coef, *parts = np.split(parameters, stops[:-1])
        dense_terms = []
        for group, root, values in zip(groups, roots, parts, strict=True):
            changed = np.zeros_like(root)
            changed[root != 0] = values
            dense_terms.append((frame[group], get_slopes(frame, result.random_sd[group]), changed))
        return compute_laplace_loglik(frame["y"], X @ coef, dense_terms)

    parameters = np.concatenate([result.coef, *(root[root != 0] for root in roots)])
    assert_is_maximum(result, compute_loglik, parameters)
    assert result.n_params == len(parameters)


@pytest.mark.parametrize(
    ("rows_per_level", "sd", "term"),
    [(2, 2.0, "Intercept"), (4, 6.0, "Intercept"), (60, 0.5, "Intercept"), (10, 0.0, "x")],
)
def test_default_quadrature_maximizes_the_exact_likelihood(rows_per_level, sd, term):
    frame = simulate_groups(1, 360, [360 // rows_per_level], [sd], slope_sd=float(term == "x"))
    result = logit(f"y ~ x + ({'0 + x' if term == 'x' else 1} | a)", frame)
    X, slopes = get_slopes(frame, result.terms), get_slopes(frame, [term])[:, 0]

    def compute_loglik(parameters):
        return compute_exact_loglik(
            frame["y"], X @ parameters[:2], frame["a"], parameters[2] * slopes
        )

    assert_is_maximum(result, compute_loglik, np.r_[result.coef, result.random_sd["a"][term]])
    assert f"quadrature with {result.quadrature_points} points" in repr(result)


def test_conditional_modes_and_predictions_match_a_ridge_fit():
    frame = simulate_groups(1, 500, (15, 6), slope_sd=0.8)
    result = logit("y ~ x + z + (1 + x | a) + (1 | b)", frame)
    logits, blocks, roots = get_slopes(frame, result.terms) @ result.coef, [], []
    for group, sds in result.random_sd.items():
        indicators = build_indicators(frame[group])
        blocks.append((indicators[:, :, None] * get_slopes(frame, sds)[:, None]).reshape(500, -1))
        roots.append(
            np.kron(np.eye(indicators.shape[1]), np.linalg.cholesky(get_covariance(result, group)))
        )
    design, root = np.hstack(blocks), block_diag(*roots)
    modes, hessian = fit_dense(design @ root, frame["y"], offset=logits, ridge=1.0)
    errors = np.sqrt(np.diag(root @ np.linalg.inv(hessian) @ root.T))
    first, second = result.random_effects("a"), result.random_effects("b")
    for suffix, expected in (("", root @ modes), ("_se", errors)):
        values = first[[f"Intercept{suffix}", f"x{suffix}"]].to_numpy().ravel()
        assert_allclose(np.r_[values, second[f"Intercept{suffix}"]], expected, atol=1e-8)
    assert_allclose(result.predict(frame), expit(logits + design @ root @ modes), 1e-8)
    assert_allclose(result.predict(frame[["x", "z"]], random_effects=False), expit(logits))
    assert_allclose(result.predict(frame.assign(a=99, b=99)), expit(logits))
    assert np.isnan(result.predict(frame.assign(a=None))).all()
    X, intervals = get_slopes(frame, result.terms), result.predict_interval(frame)
    assert_allclose(intervals["link_se"], np.sqrt(np.vecdot(X @ result.vcov, X)))


def test_risk_difference_integrates_over_the_random_effects():
    frame = simulate_groups(3).assign(z=lambda x: np.where(x["z"] > 0, "high", "low"))
    result = logit("y ~ z + (1 | a)", frame)
    X = np.c_[np.ones(len(frame)), frame["z"] == "low"]
    parameters = np.r_[result.coef, result.random_sd["a"]["Intercept"]]
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)

    def compute_difference(values):
        logits = values[0] + values[2] * nodes
        return np.average(expit(logits + values[1]) - expit(logits), weights=weights)

    def compute_loglik(values):
        return compute_exact_loglik(frame["y"], X @ values[:2], frame["a"], X[:, 0] * values[2])

    gradient = differentiate_twice(compute_difference, parameters)[0]
    variance = gradient @ np.linalg.solve(
        -differentiate_twice(compute_loglik, parameters)[1], gradient
    )
    effect = result.marginal_effects().iloc[0]
    assert_allclose(
        effect[["estimate", "se"]], [compute_difference(parameters), variance**0.5], 1e-5
    )


def compute_mean_risk(result, frame, slope_values):
    """Integrate over the intercept and the slope for the group a, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    slopes = np.c_[np.ones(len(frame)), slope_values]
    sds = np.sqrt(np.vecdot(slopes @ get_covariance(result, "a"), slopes))
    logits = result.predict_interval(frame)["link"].to_numpy()
    return np.average(expit(logits + np.outer(nodes, sds)).mean(1), weights=weights)


@pytest.mark.parametrize("bar", ["|", "||"])
def test_risks_change_a_numeric_random_slope(bar):
    frame = simulate_groups(3, slope_sd=1.5)
    result = logit(f"y ~ z + x + (1 + x {bar} a)", frame)

    def compute_risk(values):
        return compute_mean_risk(result, changed := frame.assign(x=values), changed["x"])

    risks = result.contrast("x", {"x": [0, 2]}, "risk_difference").risks
    assert_allclose(risks["estimate"], [compute_risk(0), compute_risk(2)], 1e-6)
    derivative = (compute_risk(frame["x"] + 1e-4) - compute_risk(frame["x"] - 1e-4)) / 2e-4
    assert result.marginal_effects()["estimate"]["x"] == pytest.approx(derivative, 1e-5)


def test_risks_change_a_categorical_random_slope():
    frame = simulate_groups(3, slope_sd=2).assign(arm=lambda x: np.where(x["x"] > 0, "b", "a"))
    table = frame.groupby(["arm", "a"])["y"].agg(events="sum", trials="size").reset_index()
    result = logit("cbind(events, trials - events) ~ arm + (arm | a)", table)
    first, second = (
        compute_mean_risk(result, table[:1].assign(arm=arm), [arm == "b"]) for arm in "ab"
    )
    contrast = result.contrast("arm", scale="risk_difference")
    assert contrast.estimate[0] == pytest.approx(second - first, 1e-5)
    effect = result.marginal_effects().iloc[0]
    assert_allclose(effect[["estimate", "se"]], [contrast.estimate[0], contrast.se[0]])


def test_huge_counts_reveal_the_effects_themselves():
    trial_count, rng = 10**8, np.random.default_rng(0)
    effects = rng.normal(size=30)
    frame = pd.DataFrame({"a": range(30), "successes": rng.binomial(trial_count, expit(effects))})
    result = logit(f"cbind(successes, {trial_count} - successes) ~ 1 + (1 | a)", frame)
    estimates = result.coef[0], result.random_sd["a"]["Intercept"], result.se[0]
    assert_allclose(estimates, [effects.mean(), effects.std(), effects.std() / 30**0.5], 2e-3)


def test_intraclass_correlation_is_on_the_latent_scale():
    result = logit("y ~ x + (1 | a) + (1 | b)", simulate_groups(4))
    variances = np.array([result.random_sd[group]["Intercept"] ** 2 for group in "ab"])
    expected = variances / (variances.sum() + np.pi**2 / 3)
    assert_allclose(list(result.intraclass_correlation.values()), expected)


@pytest.mark.parametrize("terms", ["(1 | a)", "(1 + x | a) + (1 | b)"])
def test_units_row_order_and_labels_do_not_matter(terms):
    frame = simulate_groups(5, slope_sd=0.8)
    expected = logit(f"y ~ x + z + {terms}", frame)
    changed = frame.assign(
        x=frame["x"] * 1e4 + 2e8, z=frame["z"] * 1e-8, a=[f"level {-a}" for a in frame["a"]]
    ).sample(frac=1, random_state=0)
    result = logit(f"y ~ x + z + {terms}", changed)
    assert_allclose(result.coef[1:] * [1e4, 1e-8], expected.coef[1:], 1e-7)
    assert_allclose(result.se[1:] * [1e4, 1e-8], expected.se[1:], 1e-6)
    assert_allclose(result.predict(changed), expected.predict(frame)[changed.index], atol=1e-7)
    assert not result.singular_groups


@pytest.mark.parametrize("terms", ["(1 | a)", "(1 | a) + (1 | b)"])
def test_weights_counts_and_offsets_match_equivalent_rows(terms):
    frame = simulate_groups(6)
    frame["w"] = np.where(frame["a"] == 0, 0, frame.index % 4)
    expected = logit(f"y ~ x + {terms}", frame.loc[frame.index.repeat(frame["w"])].reset_index())
    weighted = logit(f"y ~ x + {terms}", frame, weights="w", weight_kind="frequency")
    assert_same_fit(weighted, expected)
    assert weighted.random_effects("a").loc[0].tolist() == [0, weighted.random_sd["a"]["Intercept"]]
    assert_same_fit(logit(f"cbind(y * w, w - y * w) ~ x + {terms}", frame), expected)
    shifted = logit(f"cbind(y * w, w - y * w) ~ x + offset(2 * x - 5) + {terms}", frame)
    assert_allclose(np.add(shifted.coef, [-5, 2]), expected.coef, atol=1e-7)


@pytest.mark.parametrize("terms", ["(1 | a)", "(1 + x | a)", "(1 | a) + (1 | b)"])
def test_zero_variance_is_exact_and_reported(terms):
    rows = simulate_groups(7, 30)  # Identical levels vary less than chance would make them.
    frame = pd.concat([rows.assign(a=i // 3, b=i % 3) for i in range(12)], ignore_index=True)
    result = logit(f"y ~ x + {terms}", frame)
    assert all(sd == 0 for sds in result.random_sd.values() for sd in sds.values())
    assert result.singular_groups == list(result.random_sd)
    assert "for a is estimated as zero" in repr(result)
    assert_same_fit(result, logit("y ~ x", frame))


def test_perfect_correlation_is_exact_and_reported():
    frame = simulate_groups(0)
    result = logit("y ~ x + (1 + x | a)", frame)
    X, covariance = get_slopes(frame, result.terms), get_covariance(result, "a")

    def compute_loglik(parameters):
        terms = [(frame["a"], X, parameters[2:, None])]
        return compute_laplace_loglik(frame["y"], X @ parameters[:2], terms)

    root = covariance[0] / np.sqrt(covariance[0, 0])
    assert_is_maximum(result, compute_loglik, np.r_[result.coef, root])
    assert abs(result.random_correlation["a"][0, 1]) == 1
    assert result.singular_groups == ["a"]
    assert "perfectly correlated" in repr(result)


@pytest.mark.parametrize("terms", ["(1 | a)", "(1 | a) + (1 | b)"])
def test_collinear_and_separating_columns_are_named(terms):
    frame = simulate_groups(8).eval("double = 2 * x")
    frame["rare"] = ((frame["y"] == 1) & (frame.index % 29 == 0)).astype(int)
    with pytest.warns(CollinearityWarning, match="column 'double' cannot be estimated"):
        result = logit(f"y ~ x + double + {terms}", frame)
    assert result.aliased == ["double"]
    assert_same_fit(result, logit(f"y ~ x + {terms}", frame))
    with pytest.warns(SeparationWarning, match="by column 'rare'"):
        result = logit(f"y ~ x + rare + {terms}", frame)
    assert result.coef[2] == np.inf
    assert_same_fit(result, logit(f"y ~ x + {terms}", frame[frame["rare"] == 0]))
    assert result.predict(frame)[frame["rare"] == 1].min() > 0.9999


def test_infinite_variance_is_reported():
    frame = simulate_groups(9, 120, [30]).assign(y=lambda x: x["a"] % 2)
    with pytest.warns(SeparationWarning, match="random effects of 'a' may have no finite"):
        logit("y ~ x + (1 | a)", frame)


def test_unidentified_covariance_is_reported():
    frame = simulate_groups(10).assign(treated=lambda x: x["a"] % 2)
    with pytest.warns(ConvergenceWarning, match="do not determine the covariance .* of 'a'"):
        result = logit("y ~ x + treated + (1 + treated | a)", frame)
    identified = "y ~ x + treated + (0 + treated | a) + (0 + I(1 - treated) | a)"
    assert_same_fit(result, logit(identified, frame), 1e-5)


def test_nested_factors_are_not_limited_by_their_number_of_levels(monkeypatch):
    frame = simulate_groups(11)
    monkeypatch.setattr(elimination, "MAX_SCHUR_SIZE", 5)
    assert logit("y ~ x + (1 | a/b)", frame).random_sd.keys() == {"a", "b:a"}
    with pytest.raises(InputError, match="8 random effects of 'b', of which 8 are crossed"):
        logit("y ~ x + (1 | a) + (1 | b)", frame)


def test_likelihood_ratio_tests_match_refits():
    frame = simulate_groups(12)
    result, reduced, null = (logit(f"y ~ {x} + (1 | a)", frame) for x in ("x + z", "x", "1"))
    assert result.lr_statistics[2] == pytest.approx(2 * (result.loglik - reduced.loglik))
    assert result.lr_model()["statistic"] == pytest.approx(2 * (result.loglik - null.loglik))
    assert logit("y ~ 0 + x + (1 | a)", frame).lr_model()["df"] == 1


def test_intervals_cover_with_small_levels():
    covered = []
    for seed in range(150):
        result = logit("y ~ x + z + (1 | a)", simulate_groups(seed, 450, [150], [1.5]))
        low, high = result.conf_int().T
        covered.append((low < np.r_[0, TRUE_COEF]) & (high > np.r_[0, TRUE_COEF]))
    assert 0.92 < np.mean(covered) < 0.98


def test_intervals_cover_with_slopes_and_crossed_levels():
    covered = []
    for seed in range(40):
        frame = simulate_groups(seed, 1200, (40, 30), slope_sd=0.6)
        low, high = logit("y ~ x + z + (1 + x | a) + (1 | b)", frame).conf_int().T
        covered.append((low < np.r_[0, TRUE_COEF]) & (high > np.r_[0, TRUE_COEF]))
    assert 0.9 < np.mean(covered) < 0.99


def test_result_is_picklable_and_converts_to_json():
    frame = simulate_groups(13, slope_sd=1.0)
    result = pickle.loads(pickle.dumps(logit("y ~ x + (1 + x | a)", frame)))
    assert np.isfinite(result.predict(frame)).all()
    assert "other_term" in json.dumps(result.table().to_dict(), allow_nan=False)
    with pytest.raises(InputError, match="group must be one of 'a', not 'b'"):
        result.random_effects("b")


@pytest.mark.parametrize(
    ("formula", "points", "message"),
    [
        ("y ~ x + (1 | a)", 0, "integer from 1 to 4096"),
        ("y ~ x + (1 | a)", 2.5, "integer from 1 to 4096"),
        ("y ~ x + (1 + x | a)", 5, "needs a single scalar random effect"),
        ("y ~ x + (1 | row)", "auto", "'row' has one observation in each level"),
        ("y ~ x + (1 | one)", "auto", "'one' has one level"),
        ("y ~ x + (1 | a) + (1 | copy)", "auto", "'a' and 'copy' divide the rows in the same way"),
        ("y ~ x + (1 + one | a)", "auto", "random slope of column 'one' for 'a'"),
        ("y ~ x + (C(a) | b)", "auto", "40 random effects for each level, and the limit is 10"),
        ("y ~ x + leak + (1 | a)", "auto", "complete separation .* by column 'leak'"),
    ],
)
def test_invalid_input_is_explained(formula, points, message):
    frame = simulate_groups(14).reset_index(names="row")
    frame = frame.assign(one=1, copy=-frame["a"], leak=frame["y"])
    with pytest.raises(InputError, match=message):
        logit(formula, frame, quadrature_points=points)
