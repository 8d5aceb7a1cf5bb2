"""Fixed and mixed effects match fixest and lme4 on real data."""

import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_data import SHARED

from torchlogit import logit

DIRECTORY = SHARED / "reference-models"
# The level "3+" of the column livch is among numbers.
pytestmark = pytest.mark.filterwarnings("ignore:Column 'livch' mixes numbers with text")


def iter_variants(path):
    """Yield the rows, the terms, and the formula, options and expected values of each fit."""
    frame, case = runpy.run_path(DIRECTORY / "load.py")["load_case"](path)
    for variant in (case, *case["variants"].values()):
        yield frame, case["terms"], variant["formula"], variant["options"], variant["expect"]


def assert_estimates_match(result, terms, expected, tolerance):
    assert result.terms == terms
    assert_allclose([result.coef, result.se], [expected["coef"], expected["se"]], tolerance)
    scales = np.outer(result.se, result.se)
    assert_allclose(result.vcov / scales, expected["vcov"] / scales, 0, tolerance)
    assert result.n_params == expected["n_params"]


@pytest.mark.parametrize("path", sorted(DIRECTORY.glob("fixed_*.json")), ids=lambda x: x.stem)
def test_fixed_effects_match_fixest(path):
    for frame, terms, formula, options, expected in iter_variants(path):
        result = logit(formula, frame)
        assert_estimates_match(result, terms, expected, 1e-8)
        assert_allclose(logit(formula, frame, **options).se, expected["se_cluster_g"], 1e-8)
        assert result.loglik == pytest.approx(expected["loglik"], abs=1e-8)
        assert result.nobs == expected["rows"]
        assert result.constant_outcome_rows == expected["rows_dropped"]
        assert result.level_counts == expected["levels"]
        assert result.dropped_level_counts == expected["levels_dropped"]
        fitted = result.predict(frame)[expected["fitted_first5_positions"]]
        assert_allclose(fitted, expected["fitted_first5"], 1e-8)


@pytest.mark.parametrize("path", sorted(DIRECTORY.glob("mixed_*.json")), ids=lambda x: x.stem)
def test_mixed_effects_match_lme4(path):
    for frame, terms, formula, options, expected in iter_variants(path):
        result = logit(formula, frame, **options)
        assert_estimates_match(result, terms, expected, 1e-6)
        for name in ("loglik", "aic"):
            assert_allclose(
                getattr(result, name), expected[f"{name}_without_binomial_coefficients"]
            )
        for group, correlation in expected["random_correlation"].items():
            assert_allclose(result.random_correlation[group][0, 1], correlation, 1e-6)
        for group, modes in expected["conditional_modes_first5"].items():
            assert result.random_sd[group] == pytest.approx(expected["random_sd"][group], rel=1e-6)
            effects = result.random_effects(group).loc[modes["levels"]]
            for term in modes["modes"]:
                assert_allclose(effects[term], modes["modes"][term], 1e-6)
                assert_allclose(effects[f"{term}_se"], modes["sd"][term], 1e-6)
        for name, random_effects in (("with", True), ("without", False)):
            predictions = result.predict(frame[:5], random_effects=random_effects)
            assert_allclose(predictions, expected[f"predict_first5_{name}_random"], 1e-6)
