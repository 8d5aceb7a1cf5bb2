"""`infer`, against statsmodels, closed forms and simulation."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from comparisons import close, fitted
from problems import make_table
from reference_data import load
from scipy.special import expit, logit
from scipy.stats import chi2, mannwhitneyu
from sklearn import linear_model

from torchlogit import InputError, LogisticRegression, LogisticRegressionCV, infer


def fit_glm(X, y, offset=None, **options):
    design = sm.add_constant(X)
    return sm.GLM(y, design, sm.families.Binomial(), offset).fit(tol=1e-14, **options)


@pytest.mark.parametrize("container", [np.array, scipy.sparse.csr_array])
def test_binary_model_matches_statsmodels(Model, container):
    X, y = make_table()
    reference = sm.Logit(y, sm.add_constant(X)).fit(disp=0, tol=1e-14)
    result = infer(Model(alpha=0).fit(container(X), y), container(X), y)
    assert result.terms == ["Intercept", "x0", "x1", "x2", "x3"]
    close([result.coef, result.se, result.p], [reference.params, reference.bse, reference.pvalues])
    close(result.conf_int(0.9), reference.conf_int(0.1))
    close([result.loglik, result.aic, result.bic], [reference.llf, reference.aic, reference.bic])
    close(result.pseudo_r2["mcfadden"], reference.prsquared)
    margins, effects = reference.get_margeff(), result.marginal_effects()
    close([effects.estimate, effects.se], [margins.margeff, margins.margeff_se], 1e-6)


def test_multinomial_model_matches_statsmodels(Model):
    X, y = make_table(400, 3, 4)
    reference = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0, tol=1e-14)
    result = infer(Model(alpha=0).fit(X, y), X, y)
    close([result.coef, result.se], [reference.params.T, reference.bse.T])
    close(result.predict(X), reference.predict())
    close(result.marginal_effects().loc[2, "estimate"], reference.get_margeff().margeff[:, 2])
    reduced = sm.MNLogit(y, sm.add_constant(X[:, 1:])).fit(disp=0, tol=1e-14)
    close(result.lr_tests().loc["x0", ["df", "statistic"]], [3, 2 * (reference.llf - reduced.llf)])


def test_influence_and_prediction_intervals_match_statsmodels():
    X, y = make_table()
    result, reference = fitted(X, y, offset=X[:, 0] ** 2), fit_glm(X, y, X[:, 0] ** 2)
    influence = reference.get_influence()
    close(result.leverage, influence.hat_matrix_diag)
    close(result.cooks_distance, influence.cooks_distance[0])
    expected = reference.get_prediction(sm.add_constant(X), offset=X[:, 0] ** 2).summary_frame()
    actual = result.predict_interval(X, offset=X[:, 0] ** 2)
    close(actual[["probability", "se", "low", "high"]], expected)


def test_variance_inflation_is_that_of_the_weighted_columns():
    X, y = make_table()
    result = fitted(X, y)
    weights = result.predict(X) * (1 - result.predict(X))
    covariance = np.cov(X.T, aweights=weights)
    close(result.vif(), np.linalg.inv(covariance).diagonal() * covariance.diagonal())


def test_sandwich_errors_match_statsmodels():
    X, y = make_table()
    groups, hc0_errors = np.arange(200) % 25, fit_glm(X, y, cov_type="HC0").bse
    close(fitted(X, y, cov="HC0").se, hc0_errors)
    close(fitted(X, y, cov="HC1").se, hc0_errors * (200 / 195) ** 0.5)
    options = {"groups": groups, "use_correction": False}
    clustered = fit_glm(X, y, cov_type="cluster", cov_kwds=options).bse * (25 / 24) ** 0.5
    close(fitted(X, y, cluster=groups.astype(str)).se, clustered)


def test_sampling_weights_give_the_survey_sandwich_at_any_scale():
    X, y = make_table()
    weights = np.random.default_rng(0).uniform(0.2, 3, 200)
    result, design = fitted(X, y, weights * 1e4, weight_kind="sampling"), sm.add_constant(X)
    probabilities = expit(design @ result.coef)
    bread = np.linalg.inv(design.T * (weights * probabilities * (1 - probabilities)) @ design)
    scores = design * (weights * (y - probabilities))[:, None]
    close(result.vcov, bread @ scores.T @ scores @ bread * 200 / 199)


def test_frequency_weights_equal_repeated_rows():
    X, y, weights, _, expect = load("frequency_weights")
    fit_weighted = partial(fitted, X, y, weights)
    result = fit_weighted()
    assert result.nobs == weights.sum()
    close(result.se, expect["se"])
    close(fit_weighted(cov="HC0").se, expect["se_hc0"])
    repeats = np.repeat(X.index, weights.astype(int))
    repeated = fitted(X.loc[repeats], y[repeats], cov="HC3")
    close(fit_weighted(cov="HC3").se, repeated.se)
    close(result.auc(), repeated.auc())


def test_auc_matches_the_mann_whitney_statistic():
    X, y = make_table()
    scores = (result := fitted(X, y)).predict(X)
    is_concordant = scores[y == 1, None] > scores[y == 0]
    error = np.hypot(
        *(is_concordant.mean(k).std(ddof=1) / is_concordant.shape[1 - k] ** 0.5 for k in (0, 1))
    )
    close(
        result.auc()[:2],
        [mannwhitneyu(scores[y == 1], scores[y == 0])[0] / is_concordant.size, error],
    )


def test_profile_limits_reach_the_chi_square_quantile():
    X, y = make_table(40, 2)
    result = fitted(X, y)
    for limit in result.conf_int(0.99, "profile")[1]:
        constrained = fit_glm(X[:, 1:], y, limit * X[:, 0])
        close(2 * (result.loglik - constrained.llf), chi2.ppf(0.99, 1))


def test_standard_errors_follow_column_scales_and_ignore_shifts():
    X, y = make_table()
    scales = np.array([1e-9, 1, 1e9, 1])
    rescaled = fitted((X + np.array([0, 1e7, 0, 0])) * scales, y)
    close(rescaled.se[1:] * scales, fitted(X, y).se[1:], 1e-6)


def test_ill_conditioned_polynomial_matches_its_centered_form():
    X, y = make_table(500, 1)
    years = 2000 + (5 * X).round()
    raw, centered = (fitted(x ** [1, 2, 3], y) for x in (years, years - 2000))
    close([raw.coef[-1], raw.se[-1]], [centered.coef[-1], centered.se[-1]], 1e-5)


@pytest.mark.parametrize("classes", [2, 3])
def test_firth_adds_a_half_to_each_cell_of_a_saturated_table(classes):
    counts = np.array([[7, 3, 2], [0, 5, 4]])[:, :classes]
    X = np.repeat([[0.0], [1.0]], counts.sum(1), 0)
    y = np.concatenate([np.repeat(range(classes), row) for row in counts])
    logs = np.log(counts + 0.5) - np.log(counts[:, :1] + 0.5)
    result = fitted(X, y, firth=True)
    close(result.coef, np.c_[logs[0, 1:], (logs[1] - logs[0])[1:]].squeeze())
    assert np.isfinite(result.conf_int(method="profile")).all()


def test_confidence_intervals_have_nominal_coverage():
    rng, true_coef, covered = np.random.default_rng(0), np.array([-0.5, 1, 0, -0.7]), []
    for _ in range(300):
        X = rng.normal(size=(300, 3))
        result = fitted(X, logit(rng.random(300)) < true_coef[0] + X @ true_coef[1:])
        low, high = np.transpose([result.conf_int(method=x) for x in ("wald", "profile")])
        covered.append((true_coef >= low.T) & (true_coef <= high.T))
    assert np.mean(covered, (0, 2)) == pytest.approx([0.95, 0.95], abs=0.015)


def test_infer_accepts_an_unpenalized_scikit_learn_model():
    X, y = make_table()
    model = linear_model.LogisticRegression(alpha=0, solver="newton-cholesky").fit(X, y)
    close(infer(model, X, y).coef, fit_glm(X, y).params)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (LogisticRegression(), {}, "penalty.*alpha=0"),
        (LogisticRegression(C=1e9), {}, "penalty"),
        (LogisticRegressionCV(), {}, "penalty"),
        (LogisticRegression(alpha=0, class_weight="balanced"), {}, "class_weight"),
        (LogisticRegression(alpha=0, bounds=(0, None)), {}, "bounds"),
        (LogisticRegression(alpha=0), {"offset": np.linspace(-1, 2, 200)}, "not at the optimum"),
        (LogisticRegression(alpha=0), {"sample_weight": np.arange(200) % 2}, "not at the optimum"),
        (LogisticRegression(alpha=0), {"sample_weight": np.full(200, 0.5)}, "weight_kind"),
        (LogisticRegression(alpha=0), {"cov": "HC9"}, "cov must be"),
        (LogisticRegression(alpha=0), {"cluster": np.ones(200)}, "two clusters"),
        (LogisticRegression(alpha=0, firth=True), {"cov": "HC0"}, "no sandwich"),
    ],
)
def test_infer_raises_where_p_values_would_be_wrong(model, options, message):
    X, y = make_table()
    with pytest.raises(InputError, match=message):
        infer(model.fit(X, y), X, y, **options)


@pytest.mark.parametrize("count", [1e5, 1e12])
@pytest.mark.parametrize("offset", [0, 50])
def test_firth_adds_a_half_to_large_counts_with_an_offset(count, offset):
    X, y, weights = np.array([[0.0], [0], [1]]), np.array([1, 0, 0]), np.array([30, count, count])
    result = fitted(X, y, weights, offset + 3 * X[:, 0], firth=True)
    close(result.coef, [np.log(30.5 / (count + 0.5)) - offset, np.log(0.5 / 30.5) - 3])


@pytest.mark.parametrize("seed", range(12))
def test_firth_solves_its_score_equations_for_separated_rows_with_large_weights(seed):
    (X, y), rng = make_table(12, 3, seed=seed), np.random.default_rng(seed)
    X[:, 0] += 3 * y
    weights, offset = 1e5 * rng.integers(1, 4, 12), rng.normal(10, 5, 12)
    design = sm.add_constant(X)
    result = fitted(X, y, weights, offset, firth=True, weight_kind="frequency")
    logits = design @ result.coef + offset
    probabilities, complements = expit(logits), expit(-logits)
    roots = np.sqrt(weights * probabilities * complements)
    basis = np.linalg.qr(design * roots[:, None]).Q
    scores = weights * np.where(y, complements, -probabilities) + (basis**2).sum(1) * (
        0.5 - probabilities
    )
    assert np.linalg.norm(basis.T @ (scores / roots)) < 1e-5


def test_firth_raises_for_an_offset_that_leaves_no_information():
    X, y = make_table(40, 1)
    with pytest.raises(InputError, match="offset makes nearly every row certain"):
        fitted(X, y, offset=1e6 * (-1) ** np.arange(40), firth=True)


def test_infer_accepts_penalty_none():
    X, y = make_table()
    expected = infer(LogisticRegression(alpha=0).fit(X, y), X, y)
    close(infer(LogisticRegression(penalty=None).fit(X, y), X, y).se, expected.se)
