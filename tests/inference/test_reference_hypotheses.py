"""Wald tests, contrasts, clusters, surveys and validation against R, on the shared cases."""

import importlib.util

import numpy as np
import pandas as pd
import pytest
from reference_data import SHARED

from torchlogit import DataWarning, logit

DIRECTORY = SHARED / "reference-models"


def parametrize_cases(kind):
    paths = sorted(DIRECTORY.glob(f"{kind}_*.json"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def load_case(path):
    spec = importlib.util.spec_from_file_location("cases", DIRECTORY / "load.py")
    spec.loader.exec_module(cases := importlib.util.module_from_spec(spec))
    return cases.load_case(path)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-300)


def assert_fit_matches(result, terms, expect):
    order = [result.terms.index(term) for term in terms]
    assert_close(result.coef[order], expect["coef"])
    assert_close(result.se[order], expect["se"])
    assert_close(result.vcov[np.ix_(order, order)], expect["vcov"])
    return order


@parametrize_cases("contrasts")
def test_wald_tests_and_contrasts_match_r(path):
    frame, case = load_case(path)
    result, options, expect = logit(case["formula"], frame), case["options"], case["expect"]
    assert_fit_matches(result, case["terms"], expect)
    for name, hypothesis in options["hypotheses"].items():
        texts = [
            " + ".join(f"{multiplier} * {term}" for term, multiplier in row.items()) + f" = {value}"
            for row, value in zip(hypothesis["rows"], hypothesis["rhs"], strict=True)
        ]
        matrix = pd.DataFrame(hypothesis["rows"]).fillna(0)
        for test in result.wald_test(texts), result.wald_test(matrix, hypothesis["rhs"]):
            for field, expected in expect["wald"][name].items():
                assert_close(getattr(test, field), expected)

    factor, expected = options["factor"], expect["odds_ratios"]
    ratios = result.contrast(factor, at=options["at"])
    assert (ratios.level, ratios.versus) == (expected["level"], expected["versus"])
    assert_close([ratios.estimate, ratios.log_se], [expected["odds_ratio"], expected["se"]])
    for name in "low", "high", "p", "p_holm":
        assert_close(ratios[name], expected[name])
    tukey = result.contrast(factor, at=options["at"], adjust="tukey")
    assert_close(tukey.p_tukey, expected["p_tukey"])
    for scale in "risk_difference", "risk_ratio":
        contrast = result.contrast(factor, scale=scale)
        for name in expect[scale].keys() - {"level", "versus"}:
            assert_close(contrast[name], expect[scale][name])
        for name in "estimate", "se":
            assert_close(contrast.risks[name], expect["standardised_risk"][name])


@parametrize_cases("two_way_cluster")
def test_two_way_clusters_match_r(path):
    frame, case = load_case(path)
    with pytest.warns(DataWarning, match="only 9 clusters"):
        result = logit(case["formula"], frame, cluster=case["options"]["cluster"])
    assert_fit_matches(result, case["terms"], case["expect"])


@parametrize_cases("survey_design")
def test_survey_designs_match_r(path):
    frame, case = load_case(path)
    for variant in case, *case["variants"].values():
        options, expect = variant["options"], variant["expect"]
        result = logit(
            variant["formula"],
            frame,
            weights=options["weights"],
            weight_kind="sampling",
            cluster=options["psu"],
            survey_strata=options["strata"],
        )
        order = assert_fit_matches(result, case["terms"], expect)
        assert (result.design_df, result.residual_df) == (
            expect["design_df"],
            expect["residual_df"],
        )
        assert_close([result.z[order], result.p[order]], [expect["t"], expect["p"]])
        assert_close(result.conf_int()[order], expect["ci"])
        tests = result.wald_tests()
        for term, fields in expect["wald_by_term"].items():
            assert_close(tests.loc[term, list(fields)], list(fields.values()))
            assert_close(
                [getattr(result.wald_test(term), x) for x in fields], list(fields.values())
            )


@parametrize_cases("validation")
def test_validation_matches_r(path):
    frame, case = load_case(path)
    result, expect = logit(case["formula"], frame), case["expect"]
    resamples, long_run = case["options"]["resamples"], expect["long_run"]
    validation = result.validate(resamples, thresholds=expect["thresholds"])
    for name in "auc", "slope", "intercept", "brier", "net_benefit":
        score, deviation = getattr(validation, name), np.array(long_run[name]["optimism_sd"])
        np.testing.assert_allclose(score.apparent, expect[name]["apparent"], rtol=1e-8, atol=1e-8)
        error = deviation * np.sqrt(1 / resamples + 1 / long_run["resamples"])
        assert (np.abs(score.corrected - np.array(long_run[name]["corrected"])) < 4 * error).all()
        np.testing.assert_allclose(score.monte_carlo_se, deviation / resamples**0.5, rtol=0.1)
    curve = result.decision_curve(expect["thresholds"])
    assert_close(curve.net_benefit, expect["net_benefit"]["apparent"])
    assert_close(curve.treat_all, expect["net_benefit_treat_all"])
