"""Fixed effects agree with a dense fit that has an indicator column for each level."""

import json
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from grouped_oracle import TRUE_COEF, build_indicators, fit_dense, simulate_groups
from numpy.testing import assert_allclose
from scipy.special import expit, log_expit

from torchlogit import logit
from torchlogit.common.errors import CollinearityWarning, InputError
from torchlogit.common.fit_warnings import ConvergenceWarning, SeparationWarning
from torchlogit.inference.grouped import absorption, elimination


def drop_constant_levels(frame, factors):
    while True:
        masks = [frame.groupby(name)["y"].transform("nunique") == 2 for name in factors]
        if (is_kept := np.all(masks, 0)).all():
            return frame
        frame = frame[is_kept]


def build_design(frame, factors, columns=("x", "z")):
    return np.hstack([frame[list(columns)], *(build_indicators(frame[x]) for x in factors)])


@pytest.fixture(params=["cholesky", "conjugate_gradients"])
def solver_method(request, monkeypatch):
    if request.param == "conjugate_gradients":
        monkeypatch.setattr(elimination, "MAX_SCHUR_SIZE", 0)
    else:
        monkeypatch.setattr(absorption, "_MIN_CG_ITERATIONS", np.inf)


@pytest.mark.usefixtures("solver_method")
@pytest.mark.parametrize("factors", ["a", "ab", "ba", "abc"])
def test_fit_matches_indicator_columns(factors):
    frame = simulate_groups(0, 700, (120, 9, 5), (1.5, 0.6, 0.5))
    rng = np.random.default_rng(1)
    frame = frame.assign(w=rng.integers(0, 4, len(frame)), shift=rng.normal(size=len(frame)))
    formula = f"y ~ x + z | {' + '.join(factors)}"
    options = {"weights": "w", "weight_kind": "frequency", "offset": "shift"}
    result = logit(formula, frame, **options)
    kept = drop_constant_levels(frame[frame["w"] > 0], factors)
    design, (y, weights, offset) = build_design(kept, factors), kept[["y", "w", "shift"]].T.values
    parameters, hessian = fit_dense(design, y, weights, offset)
    bread, logits = np.linalg.pinv(hessian, 1e-12)[:2], design @ parameters + offset
    assert_allclose(result.coef, parameters[:2], 1e-9)
    assert_allclose(result.vcov, bread[:, :2], 1e-8)
    assert_allclose(result.predict(kept), expit(logits), 1e-8)
    assert result.loglik == pytest.approx(weights @ log_expit((2 * y - 1) * logits), rel=1e-12)
    assert result.n_params == np.linalg.matrix_rank(design)
    assert result.nobs == weights.sum()
    assert result.constant_outcome_rows == (frame["w"] > 0).sum() - len(kept) > 0
    assert result.level_counts == {name: kept[name].nunique() for name in factors}
    effects = sum(result.fixed_effects(name)[kept[name]].to_numpy() for name in factors)
    assert_allclose(design[:, :2] @ result.coef + effects + offset, logits, atol=1e-8)

    influences = (design * (y - expit(logits))[:, None]) @ bread.T
    totals = build_indicators(kept["a"]).T @ (influences * weights[:, None])
    expected = totals.T @ totals * len(totals) / (len(totals) - 1)
    assert_allclose(logit(formula, frame, cluster="a", **options).vcov, expected, 1e-8)
    expected = (influences.T * weights) @ influences * result.nobs / (result.nobs - result.n_params)
    assert_allclose(logit(formula, frame, cov="HC1", **options).vcov, expected, 1e-8)


def test_sampling_weights_have_no_scale():
    frame = simulate_groups(19).assign(w=lambda x: 1 + x.index % 3)
    expected = logit("y ~ x + z | a", frame, weights="w", weight_kind="frequency", cluster="a")
    result = logit(
        "y ~ x + z | a", frame, weights=frame["w"] * 1e-7, weight_kind="sampling", cluster="a"
    )
    assert_allclose([result.coef, result.se], [expected.coef, expected.se], 1e-8)
    assert result.residual_df == result.level_counts["a"] - 1 - 2


def test_sampling_weights_count_the_fitted_rows():
    frame = simulate_groups(19, 200).assign(w=lambda x: 1 + x["a"] + x["y"])
    result = logit("y ~ x | a", frame, weights="w", weight_kind="sampling")
    assert result.nobs == len(drop_constant_levels(frame, "a")) < len(frame)


def test_counts_match_expanded_rows():
    frame = simulate_groups(2).assign(x=lambda x: x["x"].round(), z=lambda x: x["z"] > 0)
    table = frame.groupby(["x", "z", "a"])["y"].agg(successes="sum", trials="size").reset_index()
    formula = "cbind(successes, trials - successes) ~ x + z | a"
    for options in ({}, {"cluster": "a"}, {"bias_correction": True}):
        result, expected = (
            logit(formula, table, **options),
            logit("y ~ x + z | a", frame, **options),
        )
        assert_allclose(result.coef, expected.coef, 1e-9)
        assert_allclose(result.vcov, expected.vcov, 1e-8)
    by_row = logit(formula, table, cluster=np.arange(len(table)))
    unit_count = len(table) - by_row.constant_outcome_rows
    assert_allclose(logit(formula, table, cov="HC0").vcov, by_row.vcov * (1 - 1 / unit_count))


@pytest.mark.usefixtures("solver_method")
def test_units_row_order_and_labels_do_not_matter():
    frame = simulate_groups(3)
    expected = logit("y ~ x + z | a + b", frame)
    changed = frame.assign(
        x=frame["x"] * 1e-9 + 1e-6,
        z=frame["z"] * 1e3 + 1e9 * frame["a"] + 1e7 * frame["b"],  # Almost absorbed.
        a=[f"level {-a}" for a in frame["a"]],
    ).sample(frac=1, random_state=0)
    result = logit("y ~ x + z | b + a", changed)
    assert_allclose(result.coef * [1e-9, 1e3], expected.coef, 1e-7)
    assert_allclose(result.se * [1e-9, 1e3], expected.se, 1e-7)
    assert_allclose(result.predict(changed), expected.predict(frame)[changed.index], atol=1e-7)


@pytest.mark.parametrize("outlier", [1e4, 1e12, 1e18])
def test_correctly_predicted_outlier_has_no_influence(outlier):
    frame = simulate_groups(4)
    row = frame.index[frame["y"] == 1][0]
    frame.loc[row, "x"] = outlier
    result = logit("y ~ x + z | a + b", frame, keep_sentinels=True)
    expected = logit("y ~ x + z | a + b", frame.drop(row))
    assert_allclose([result.coef, result.se], [expected.coef, expected.se], 1e-7)


def test_outlier_that_stalls_the_fit_is_reported():
    frame = simulate_groups(4)
    frame.loc[frame.index[frame["y"] == 1][0], "x"] = 1e45
    with pytest.warns(ConvergenceWarning, match="Look for outliers"):
        logit("y ~ x + z | a + b", frame, keep_sentinels=True)


def test_levels_are_dropped_until_none_is_constant():
    frame = simulate_groups(5, 300, (10, 5))
    # Level 100 of a is constant. Without it, so is level 100 of b, and then level 101 of a.
    chain = pd.DataFrame({"a": [100, 101, 101], "b": [100, 100, 0], "y": [1, 0, 1], "x": 1, "z": 0})
    result = logit("y ~ x + z | a + b", pd.concat([frame, chain], ignore_index=True))
    assert_allclose(result.coef, logit("y ~ x + z | a + b", frame).coef)
    assert result.dropped_level_counts == {"a": 2, "b": 1}
    assert "Dropped for a constant outcome: 3 rows (levels: 2 of a, 1 of b)" in repr(result)
    assert "30.0 rows per level" in repr(result)
    assert result.predict(chain).tolist() == [1, 0, 1]
    assert result.fixed_effects("a")[100] == np.inf


def test_prediction_is_nan_where_the_effects_are_not_identified():
    first, second = simulate_groups(6, 300, (10, 5)), simulate_groups(7, 300, (10, 5))
    frame = pd.concat(
        [first, second.assign(a=second["a"] + 10, b=second["b"] + 5)], ignore_index=True
    )
    result = logit("y ~ x + z | a + b", frame)
    assert result.n_params == 2 + 20 + 10 - 2
    rows = pd.DataFrame({"a": [0, 0, 99, None, 0], "b": [0, 5, 0, 0, 0], "x": [0, 0, 0, 0, None]})
    assert np.isnan(result.predict(rows.assign(z=0))).tolist() == [False, True, True, True, True]


@pytest.mark.usefixtures("solver_method")
def test_redundant_factors_change_nothing():
    frame = simulate_groups(8).assign(region=lambda x: x["a"] // 10, era=lambda x: x["b"] // 4)
    for bias_correction in (False, True):
        result, expected = (
            logit(f"y ~ x + z | {factors}", frame, bias_correction=bias_correction)
            for factors in ("region + a + b + era", "a + b")
        )
        assert_allclose([result.coef, result.se], [expected.coef, expected.se], 1e-8)
        assert result.n_params == expected.n_params


def test_rank_of_three_factors_with_a_linear_relation():
    frame = simulate_groups(9, 2000, (8, 6)).assign(cohort=lambda x: x["a"] - x["b"])
    factors = "a", "b", "cohort"
    design = build_design(drop_constant_levels(frame, factors), factors)
    assert logit("y ~ x + z | a + b + cohort", frame).n_params == np.linalg.matrix_rank(design)


@pytest.mark.usefixtures("solver_method")
def test_prediction_is_nan_outside_a_linear_relation_of_three_factors():
    frame = simulate_groups(9, 2000, (8, 6)).assign(cohort=lambda x: x["a"] - x["b"])
    result = logit("y ~ x + z | a + b + cohort", frame)
    assert np.isfinite(result.predict(frame)).all()
    assert np.isnan(result.predict(frame.query("cohort == 1").assign(cohort=2))).all()


@pytest.mark.usefixtures("solver_method")
@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("a * 0.1 + 1e6", "absorb column 'extra'"),
        ("b - sqrt(a)", "absorb column 'extra'"),
        ("0 * x", "absorb column 'extra'"),
        ("2 * x + a", "among columns 'x', 'extra', so column 'extra' cannot"),
    ],
)
def test_collinear_column_is_named(expression, message):
    frame = simulate_groups(10).eval(f"extra = {expression}")
    with pytest.warns(CollinearityWarning, match=message):
        result = logit("y ~ x + extra + z | a + b", frame)
    expected = logit("y ~ x + z | a + b", frame)
    assert result.aliased == ["extra"]
    assert_allclose([result.coef[::2], result.se[::2]], [expected.coef, expected.se], 1e-8)
    assert_allclose(result.predict(frame), expected.predict(frame), atol=1e-8)
    assert result.lr_tests().loc["z", "statistic"] == pytest.approx(expected.lr_statistics[1])


@pytest.mark.usefixtures("solver_method")
@pytest.mark.parametrize("level_part", [0, 1])
def test_quasi_complete_separation_is_named(level_part):
    frame = simulate_groups(11)
    is_separated = (frame["y"] == 0) & (frame.index % 29 == 0)
    frame["rare"] = is_separated + level_part * (frame["a"] % 3 + frame["b"] % 2)
    with pytest.warns(SeparationWarning, match="quasi-complete .* by column 'rare'"):
        result = logit("y ~ x + rare + z | a + b", frame)
    expected = logit("y ~ x + z | a + b", frame[~is_separated])
    assert result.separated == ["rare"]
    assert result.coef[1] == -np.inf
    assert_allclose([result.coef[::2], result.se[::2]], [expected.coef, expected.se], 1e-6)


def test_separation_within_levels_is_named():
    frame = simulate_groups(12).eval("leak = y + 3 * a + 0.1 * z * z / (1 + z * z)")
    with pytest.warns(SeparationWarning, match=" complete .* by column 'leak',"):
        result = logit("y ~ x + leak + z | a", frame)
    assert result.coef[1] == np.inf
    assert "separated" in repr(result)


@pytest.mark.usefixtures("solver_method")
def test_separation_by_effects_alone_leaves_the_coefficients_finite():
    first, second = simulate_groups(13, 300, (10, 5)), simulate_groups(14, 300, (10, 5))
    frame = pd.concat([first, second.assign(a=second["a"] + 10, b=second["b"] + 5)])
    links = pd.DataFrame({"a": [0, 10], "b": [5, 0], "y": [1, 0], "x": 1.0, "z": 0.0})
    result, expected = (
        logit("y ~ x + z | a + b", pd.concat(x, ignore_index=True))
        for x in ([frame, links], [frame])
    )
    assert_allclose([result.coef, result.se], [expected.coef, expected.se], 1e-7)
    assert_allclose(result.predict(links), links["y"], atol=1e-10)


def test_likelihood_ratio_tests_match_refits():
    frame = simulate_groups(15)
    result, reduced, null = (logit(f"y ~ {x} | a + b", frame) for x in ("x + z", "x", "1"))
    assert result.lr_statistics[1] == pytest.approx(2 * (result.loglik - reduced.loglik))
    assert result.loglik_null == pytest.approx(null.loglik)
    assert result.lr_model()["df"] == 2
    assert "Fixed effects of a" in repr(null)


def test_bias_correction_has_its_closed_form_in_two_periods():
    # Each level has x = 0 and x = 1, with one success. The estimate is twice the log odds ratio.
    rises, falls = 30, 12
    y = [0, 1] * rises + [1, 0] * falls
    frame = pd.DataFrame({"y": y, "x": np.arange(len(y)) % 2, "a": np.arange(len(y)) // 2})
    estimate, probability = 2 * np.log(rises / falls), rises / (rises + falls)
    assert logit("y ~ x | a", frame).coef[0] == pytest.approx(estimate)
    bias = (2 * probability - 1) / (2 * probability * (1 - probability))
    result = logit("y ~ x | a", frame, bias_correction=True)
    assert result.coef[0] == pytest.approx(estimate - bias)
    assert result.predict(frame)[1] == pytest.approx(expit(result.coef[0] / 2))


def test_corrected_intervals_cover_where_uncorrected_ones_do_not():
    covered = {True: [], False: []}
    for seed in range(100):
        frame = simulate_groups(seed, 2400, (200, 12), (0.7, 0.4))
        for bias_correction, values in covered.items():
            low, high = (
                logit("y ~ x + z | a + b", frame, bias_correction=bias_correction).conf_int().T
            )
            values.append((low < TRUE_COEF) & (high > TRUE_COEF))
    assert 0.92 < np.mean(covered[True]) < 0.98
    assert np.mean(covered[False]) < 0.85


def test_memory_is_linear_in_rows_and_levels():
    frame = simulate_groups(16, 120_000, (20_000, 10_000), (0.3, 0.3))
    logit("y ~ x + z | a + b", frame[:100].assign(a=lambda x: x["a"] % 3, b=lambda x: x["b"] % 2))
    tracemalloc.start()
    result = logit("y ~ x + z | a + b", frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * len(frame)
    residuals = frame["y"] - result.predict(frame)
    assert max(residuals.groupby(frame[name]).sum().abs().max() for name in "ab") < 1e-7
    assert np.abs(residuals @ frame[["x", "z"]]).max() < 1e-6


def test_result_is_picklable_and_converts_to_json():
    frame = simulate_groups(17)
    result = pickle.loads(pickle.dumps(logit("y ~ x + z | a + b", frame, cluster="a")))
    assert np.isfinite(result.predict(frame)).all()
    assert "mean_rows" in json.dumps(result.table().to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x | row", {}, "constant within every level of 'row'"),
        ("y ~ x | a", {"cov": "HC3"}, "does not support cov='HC3'"),
        ("y ~ x | a", {"bias_correction": "yes"}, "must be True or False"),
        (
            "y ~ x | a",
            {"bias_correction": True, "weights": "row", "weight_kind": "sampling"},
            "does not hold with sampling weights",
        ),
    ],
)
def test_invalid_input_is_explained(formula, options, message):
    with pytest.raises(InputError, match=message):
        logit(formula, simulate_groups(18).reset_index(names="row"), **options)
