"""A small change to a problem keeps its fast algorithm, and the accuracy guarantee."""

import numpy as np
import pytest
import scipy.sparse
from nonsmooth_oracle import NonsmoothOracle
from numpy.testing import assert_array_equal
from problems import make_documents, make_table
from scipy.special import softmax

from torchlogit import ConvergenceWarning, LogisticRegression, path


def list_stages(model):
    return [stage.name for stage in model.solution_.stages]


def assert_optimal(model, X, y):
    """Assert the KKT conditions in the input's units, with a duality gap where that is finite."""
    X = scipy.sparse.csr_array(X)
    logits, coef = X @ model.coef_.T + model.intercept_, model.coef_
    logits = logits if len(coef) > 1 else np.c_[0 * logits, logits]
    residuals = (softmax(logits, 1) - np.eye(logits.shape[1])[y])[:, -len(coef) :]
    factors = np.ones(X.shape[1]) if model.penalty_factor is None else model.penalty_factor
    l1_weight = model.alpha * model.l1_ratio * factors
    l2_weight = model.alpha * factors - l1_weight
    gradient = (X.T @ residuals).T + l2_weight * coef
    subgradient = gradient + np.where(
        coef == 0, -gradient.clip(-l1_weight, l1_weight), l1_weight * np.sign(coef)
    )
    is_penalized = l2_weight > 0
    gap = (subgradient[:, is_penalized] ** 2 / l2_weight[is_penalized]).sum() / 2
    assert model.solution_.converged
    assert gap <= 2e-6 * model.solution_.objective  # It omits the centering of the columns.
    assert abs(subgradient[:, ~is_penalized]).max(initial=0) < 1e-2


DATA = {
    "l-bfgs": lambda: make_table(2_000, 150, 12),
    "row-space": lambda: make_table(100, 3_500),
    "small-newton": lambda: make_table(400, 400),
    "dual-cd": lambda: make_documents(2_000, 6_000),
}


@pytest.mark.parametrize("name", DATA)
def test_inactive_bounds_give_the_unbounded_fit(name):
    X, y = DATA[name]()
    model = LogisticRegression(bounds=(-100, 100)).fit(X, y)
    assert list_stages(model) == ["relaxation"]
    np.testing.assert_allclose(model.coef_, LogisticRegression().fit(X, y).coef_, atol=1e-12)


@pytest.mark.parametrize("classes", [2, 3])
def test_active_bounds_discard_the_infeasible_iterates(nonsmooth_algorithm, classes):
    X, y = make_table(150, 8, classes)
    model = LogisticRegression(bounds=(-0.2, 0.2)).fit(X, y)
    error = NonsmoothOracle(X, y, bounds=(-0.2, 0.2)).measure_error(model.coef_, model.intercept_)
    assert error.excess <= 1e-6
    assert abs(model.coef_).max() == 0.2
    assert min(model.solution_.history) >= model.solution_.objective * (1 - 1e-6)


@pytest.mark.parametrize("name", DATA)
def test_an_unpenalized_column_needs_no_hessian_of_all_columns(name):
    X, y = DATA[name]()
    model = LogisticRegression(penalty_factor=1.0 * (np.arange(X.shape[1]) > 0)).fit(X, y)
    assert list_stages(model)[-1] == "l-bfgs"
    assert name == "dual-cd" or list_stages(model)[0] == name
    assert_optimal(model, X, y)


def test_the_row_space_takes_any_penalty_factors():
    X, y = DATA["row-space"]()
    model = LogisticRegression(penalty_factor=np.linspace(0, 5, X.shape[1])).fit(X, y)
    assert list_stages(model) == ["row-space", "l-bfgs"]
    assert model.solution_.stages[-1].iterations <= 2
    assert_optimal(model, X, y)


@pytest.mark.parametrize("l1_ratio", [0, 0.01, 1])
@pytest.mark.parametrize("name", ["row-space", "small-newton", "dual-cd"])
def test_an_unpenalized_column_that_separates_a_few_rows_is_reported(name, l1_ratio):
    X, y = DATA[name]()
    flag = ((y == 1) & (np.cumsum(y == 1) <= 5))[:, None] * 1.0
    X = scipy.sparse.hstack([flag, X], "csr") if scipy.sparse.issparse(X) else np.c_[flag, X]
    factors = 1.0 * (np.arange(X.shape[1]) > 0)
    with pytest.warns(ConvergenceWarning):
        model = LogisticRegression(l1_ratio=l1_ratio, penalty_factor=factors).fit(X, y)
    assert model.solution_.status == "separated"


@pytest.mark.parametrize("name", ["l-bfgs", "row-space", "dual-cd"])
def test_a_weak_l1_term_ends_on_a_duality_gap(Model, name):
    X, y = DATA[name]()
    model = Model(l1_ratio=0.01).fit(X, y)
    assert list_stages(model) == ["orthant-l-bfgs"]
    assert_optimal(model, X, y)


@pytest.mark.parametrize("classes", [2, 4])
def test_a_lasso_without_an_intercept_takes_few_steps_on_columns_far_from_zero(classes):
    X, y = make_table(320, 600 // classes * 2, classes)
    options = {"alpha": 3, "l1_ratio": 1, "fit_intercept": False}
    model = LogisticRegression(**options).fit(X + 100, y)
    assert list_stages(model) == ["coordinate-descent"]
    assert model.n_iter_[0] <= 15
    logits = model.decision_function(X + 100)
    logits = logits if classes > 2 else np.c_[0 * logits, logits]
    residuals = (softmax(logits, 1) - np.eye(classes)[y])[:, -len(model.coef_) :]
    gradient, is_nonzero = residuals.T @ (X + 100), model.coef_ != 0
    assert abs(gradient).max() <= 3.003
    assert_array_equal(np.round(gradient[is_nonzero], 2), -3 * np.sign(model.coef_[is_nonzero]))


@pytest.mark.parametrize("classes", [2, 3])
def test_a_ridge_without_an_intercept_takes_few_steps_on_columns_far_from_zero(Model, classes):
    X, y = make_table(1_500, 1_200, classes)
    model = Model(alpha=100, fit_intercept=False).fit(X + 100, y)
    assert list_stages(model) == ["l-bfgs"]
    assert model.n_iter_[0] <= 50
    expected = Model(alpha=100, fit_intercept=False, tol=1e-12).fit(X + 100, y).solution_
    assert model.solution_.objective == pytest.approx(expected.objective, rel=1e-6)


@pytest.mark.parametrize("shape", [(130, 120, 2), (500, 600, 2), (800, 200, 6)])
def test_a_lasso_keeps_its_algorithm_with_an_unpenalized_column(shape):
    X, y = make_table(*shape)
    factors = 1.0 * (np.arange(X.shape[1]) > 0)
    model = LogisticRegression(alpha=2, l1_ratio=1, penalty_factor=factors).fit(X, y)
    assert list_stages(model) == list_stages(LogisticRegression(alpha=2, l1_ratio=1).fit(X, y))
    logits = model.decision_function(X)
    logits = logits if logits.ndim == 2 else np.c_[0 * logits, logits]
    gradient = (softmax(logits, 1) - np.eye(shape[2])[y])[:, -len(model.coef_) :].T @ X
    violations = gradient + 2 * factors * np.sign(model.coef_)
    assert abs(violations[model.coef_ != 0]).max() < 1e-2
    assert abs(gradient).max() < 2.01


@pytest.mark.parametrize("bound", [100, 0.15], ids=["inactive", "active from the middle on"])
def test_a_path_with_loose_bounds_equals_single_fits(bound):
    X, y = make_table(300, 150, 4)
    fits = path(X, y, alphas=np.geomspace(1000, 3, 8), l1_ratio=0, bounds=(-bound, bound))
    assert abs(fits.coefs[0]).max() < bound
    assert (abs(fits.coefs[-1]).max() == bound) == (bound < 1)
    for alpha, solution in zip(fits.alphas, fits.solutions, strict=True):
        expected = LogisticRegression(alpha=alpha, bounds=(-bound, bound)).fit(X, y).solution_
        assert solution.objective == pytest.approx(expected.objective, rel=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_every_point_of_a_separated_path_says_so(seed):
    X, y = make_table(200, 20)
    rng = np.random.default_rng(seed)
    X = np.c_[X[:, 0] + (y == 1) * rng.uniform(0.01, 1, len(y)) * (rng.random(len(y)) < 0.5), X]
    factors = 1.0 * (np.arange(X.shape[1]) > 1)
    with pytest.warns(ConvergenceWarning):
        fits = path(X, y, alphas=[2, 1, 0.5], l1_ratio=seed % 2 / 2, penalty_factor=factors)
    assert [solution.status for solution in fits.solutions] == ["separated"] * 3


@pytest.mark.parametrize("l1_ratio", [0, 0.01, 1])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_saturated_warm_start_is_reported_as_separated(Model, classes, l1_ratio):
    X, y = make_table(300, 12, classes)
    X[:, 0] = (y == 1) & (np.cumsum(y == 1) <= 5)
    model = Model(l1_ratio=l1_ratio, warm_start=True).fit(X, y)
    model.coef_[classes - 2, 0] = 1e4
    model.set_params(penalty_factor=1.0 * (np.arange(12) > 0))
    with pytest.warns(ConvergenceWarning, match="column 0"):
        assert model.fit(X, y).solution_.status == "separated"


def test_a_saturated_multinomial_with_an_unpenalized_column_uses_the_small_solver():
    X, y = make_table(620, 230, 3)
    model = LogisticRegression(penalty_factor=1.0 * (np.arange(230) > 0)).fit(X, y)
    assert [stage.outcome for stage in model.solution_.stages] == ["handed_over", "finished"]
    assert model.n_iter_[0] <= 5
    assert_optimal(model, X, y)
