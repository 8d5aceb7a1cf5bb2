"""The functions of `fitting`, as the interfaces call them."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import make_table
from sklearn.metrics import log_loss

from torchlogit import (
    CollinearityWarning,
    ConvergenceWarning,
    InputError,
    OrdinalLogisticRegression,
    SeparationWarning,
)
from torchlogit.data import build_dataset
from torchlogit.fitting import (
    FitOptions,
    build_penalty,
    build_stratified_folds,
    cross_validate,
    fit_model,
    fit_path,
    issue_warnings,
    validate_alpha,
    validate_l1_ratio,
)
from torchlogit.losses import OrdinalLoss

X, Y = make_table()
ALPHAS = np.array([1.0, 30.0, 5.0])


@pytest.mark.parametrize(
    ("arrays", "alpha", "options", "kind", "category"),
    [
        ((X, Y), 1, FitOptions(max_iter=1), "convergence", ConvergenceWarning),
        ((X, X[:, 0] > 0), 0, FitOptions(), "separation", SeparationWarning),
        ((np.c_[X, X[:, 0]], Y), 0, FitOptions(), "collinearity", CollinearityWarning),
    ],
)
def test_a_fit_returns_diagnostics_without_warning(arrays, alpha, options, kind, category):
    dataset = build_dataset(*arrays)
    [diagnostic] = fit_model(dataset, build_penalty(dataset, alpha), options).diagnostics
    assert diagnostic.kind == kind
    with pytest.warns(category) as records:
        issue_warnings([diagnostic])
    assert [(x.category, str(x.message)) for x in records] == [(category, diagnostic.message)]


def test_paths_and_cross_validation_return_diagnostics_without_warning():
    dataset, options = build_dataset(X, Y), FitOptions(max_iter=1)
    penalty, folds = build_penalty(dataset, 1), build_stratified_folds(Y, 3)
    assert len(fit_path(dataset, penalty, ALPHAS, options).diagnostics) == 1
    assert cross_validate(dataset, penalty, folds, ALPHAS, [0.0], options).diagnostics


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_path_from_a_start_equals_single_fits(l1_ratio):
    dataset = build_dataset(X, Y)
    expected = [fit_model(dataset, build_penalty(dataset, x, l1_ratio)) for x in ALPHAS]
    start = fit_model(dataset, build_penalty(dataset, 50, l1_ratio)).coefficients
    actual = fit_path(dataset, build_penalty(dataset, 1, l1_ratio), ALPHAS, start=start)
    assert_allclose(actual.coefficients.coef, [x.coefficients.coef for x in expected], atol=1e-8)


@pytest.mark.parametrize("weights", [None, [1, 0, 2, 1]], ids=["unweighted", "absent class"])
def test_cross_validation_takes_another_loss(Model, weights):
    X, y = make_table(300, 4, classes=4)
    weights = np.ones(300) if weights is None else np.take(weights, y)
    dataset = build_dataset(X, y, sample_weight=weights, device=Model().device)
    folds, options = build_stratified_folds(y, 3), FitOptions(loss=OrdinalLoss)
    result = cross_validate(dataset, build_penalty(dataset, 1), folds, ALPHAS, [0.5], options)
    for scores, (counts, test) in zip(result.grid.scores[:, 0], folds, strict=True):
        for score, alpha in zip(scores, ALPHAS, strict=True):
            model = OrdinalLogisticRegression(alpha=alpha, l1_ratio=0.5).fit(X, y, counts * weights)
            probabilities = model.predict_proba(X[test])
            assert -score == pytest.approx(
                log_loss(y[test], probabilities, sample_weight=weights[test])
            )


def test_a_default_path_takes_another_loss():
    X, y = make_table(300, 4, classes=4)
    dataset = build_dataset(X, y)
    fits = fit_path(dataset, build_penalty(dataset, 1, 1), 20, FitOptions(loss=OrdinalLoss))
    assert not fits.coefficients.coef[0].any()
    assert fits.coefficients.coef[1].any()
    expected = OrdinalLogisticRegression(alpha=fits.alphas[9], l1_ratio=1).fit(X, y)
    assert_allclose(fits.coefficients.coef[9, 0], expected.coef_, atol=1e-7)
    assert_allclose(fits.coefficients.extra_parameters[9], np.diff(expected.thresholds_), atol=1e-7)


def test_a_path_rejects_a_stream():
    dataset = build_dataset([(X, Y)])
    with pytest.raises(InputError, match="all rows in the memory of one process"):
        fit_path(dataset, build_penalty(dataset, 1), ALPHAS)


@pytest.mark.parametrize("alpha", [0, 1])
def test_an_observer_gets_every_column_and_stops_the_fit(alpha):
    """With alpha=0, the solver runs without the duplicate column."""
    dataset, models = build_dataset(np.c_[X[:, 0], X], Y), []

    def stop_after_two_iterations(model):
        models.append(model)
        return len(models) == 3

    result = fit_model(dataset, build_penalty(dataset, alpha), observer=stop_after_two_iterations)
    assert result.solution.iterations == 2
    assert [x.kind for x in result.diagnostics] == ([] if alpha else ["collinearity"])
    assert_array_equal(models[0].coef, np.zeros((1, 5)))
    assert_allclose(models[-1].coef, result.coefficients.coef)


@pytest.mark.parametrize("validate", [validate_alpha, validate_l1_ratio])
@pytest.mark.parametrize("value", [-1, np.nan, np.inf, "1", None, [0.5]], ids=type)
def test_a_validator_names_the_parameter(validate, value):
    with pytest.raises(InputError, match=r"^--option must be"):
        validate(value, "--option")


def test_arrays_sparse_matrices_and_frames_import_neither_pytorch_nor_scikit_learn():
    script = """
import sys
import numpy as np, polars as pl, scipy.sparse
from torchlogit import data, fitting

rng = np.random.default_rng(0)
X, y = rng.normal(size=(200, 3)), rng.integers(3, size=200)
for values in X, scipy.sparse.csr_array(X), pl.DataFrame(X):
    dataset = data.build_dataset(values, y, class_weight="balanced")
    penalty = fitting.build_penalty(dataset, 1, 0.5, bounds=(-1, 1))
    fitting.fit_model(dataset, fitting.build_penalty(dataset, 0))
    fitting.fit_path(dataset, penalty, 5)
    fitting.cross_validate(dataset, penalty, fitting.build_stratified_folds(y, 3), 3, [0.0])
fitting.issue_warnings(fitting.fit_model(data.build_dataset([(X, y)]), penalty).diagnostics)
print([name for name in ("torch", "sklearn") if name in sys.modules])
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert output.stdout.strip() == "[]", output.stderr
