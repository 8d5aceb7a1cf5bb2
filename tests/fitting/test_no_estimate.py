"""Collinearity and separation, where no unique finite estimate exists."""

import numpy as np
import pandas as pd
import pytest
from comparisons import close, fitted
from problems import make_table
from reference_data import load

from torchlogit import CollinearityWarning, LogisticRegression, SeparationWarning, infer, logit


def test_last_collinear_column_is_aliased(Model):
    X, y, _, _, expect = load("collinear_dummies")
    expect = expect["fit_without_x6"]
    with pytest.warns(CollinearityWarning, match="'x4', 'x5', 'x6', so column 'x6'"):
        model = Model(alpha=0).fit(X, y)
    with pytest.warns(CollinearityWarning):
        result = infer(model, X, y, cov="HC0")
    close(model.coef_[0], [*expect["coef"], 0])
    close(result.se, [*expect["se_hc0"], np.nan])
    assert "aliased" in str(result.table()).splitlines()[-3]


def test_complete_separation_has_no_p_values():
    X, y, *_ = load("complete_separation")
    with pytest.warns(SeparationWarning, match="complete separation.*'x1', 'x2', whose.*firth"):
        result = fitted(X, y)
    assert np.isnan(result.p).all()
    assert np.isinf(result.coef[1:3]).all()
    assert np.isfinite(fitted(X, y, firth=True).p).all()


def test_quasi_separation_gives_the_fit_to_the_remaining_rows():
    X, y, _, _, expect = load("quasi_separation")
    expect = expect["limit_without_x3"]
    with pytest.warns(
        SeparationWarning, match="quasi-complete separation of 9 rows by column 'x3'"
    ):
        results = fitted(X, y), logit("y ~ .", X.assign(y=y))
    for result in results:
        close(result.coef, [expect["intercept"], *expect["coef"], np.inf])
        close(result.se, [*expect["se"], np.nan])
        assert result.separated == ["x3"]
        assert "separated" in str(result.table()).splitlines()[-3]
        assert np.isfinite(result.conf_int(method="profile")[:3]).all()


def test_level_without_one_class_separates_only_that_class():
    X, y = make_table(300, 2, 3)
    level = np.where((np.arange(300) % 10 == 0) & (y != 2), "rare", "common")
    frame = pd.DataFrame({"a": X[:, 0], "level": level, "y": y})
    with pytest.warns(SeparationWarning, match=r"level\[T.rare\]"):
        result = logit("y ~ a + level", frame)
    assert np.isnan(result.p).tolist() == [[False] * 3, [False, False, True]]


@pytest.mark.parametrize("rows", [300, 200_000])
@pytest.mark.parametrize("flagged", [1, 12])
def test_separation_by_a_rare_indicator_is_detected(rows, flagged):
    X, y = make_table(rows, 10)
    X[:, 4] = np.isin(np.arange(rows), y.nonzero()[0][-flagged:])
    with pytest.warns(SeparationWarning, match=f"{flagged} rows? by column 4,"):
        assert fitted(X, y).separated == ["x4"]


def test_one_overlapping_pair_prevents_separation():
    X, y = np.arange(200.0)[:, None], np.arange(200) >= 100
    y[[99, 100]] = True, False
    assert LogisticRegression(alpha=0).fit(X, y).solution_.converged
    assert np.isfinite(fitted(X, y).se).all()


@pytest.mark.filterwarnings("ignore::torchlogit.SeparationWarning")
@pytest.mark.parametrize("seed", range(8))
def test_lr_tests_under_separation_match_fits_without_each_column(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(30, 3))
    y = (X @ rng.normal(size=(3, 3)) - 0.1 * np.arange(3)).argmax(1)
    result = fitted(X, y)
    reduced = np.array([fitted(np.delete(X, index, 1), y).loglik for index in range(3)])
    assert result.separated
    np.testing.assert_allclose(
        result.lr_tests().statistic, 2 * (result.loglik - reduced), atol=1e-6
    )
