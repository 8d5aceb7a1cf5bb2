"""The estimator's options, and its compatibility with scikit-learn."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import sklearn
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_exact
from problems import make_documents, make_table
from scipy.special import log_softmax
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression as SklearnLogisticRegression
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from torchlogit import LogisticRegression


@pytest.mark.filterwarnings("default")
@parametrize_with_checks([LogisticRegression(), LogisticRegression(l1_ratio=1, alpha=0.1)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("class_weight", [None, "balanced", {1: 4}])
def test_it_solves_the_same_problem_as_scikit_learn(Model, classes, class_weight):
    X, y = make_table(classes=classes)
    params = {"alpha": 3, "class_weight": class_weight, "solver": "newton-cholesky"}
    actual, expected = (
        Model(**params).fit(X, y),
        SklearnLogisticRegression(tol=1e-12, **params).fit(X, y),
    )
    for name in "coef_", "intercept_", "classes_", "n_features_in_":
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-8, strict=True)
    for method in "predict", "predict_proba", "predict_log_proba", "decision_function":
        assert_allclose(
            getattr(actual, method)(X), getattr(expected, method)(X), atol=1e-8, strict=True
        )
    assert actual.score(X, y) == expected.score(X, y)


def test_a_parallel_grid_search_over_a_pipeline():
    X, y = make_table(classes=3)
    grid = {"logisticregression__alpha": [0.01, 1, 100]}
    scores = [
        GridSearchCV(
            make_pipeline(StandardScaler(), model), grid, scoring="neg_log_loss", n_jobs=jobs
        )
        .fit(X, y)
        .cv_results_["mean_test_score"]
        for model, jobs in [
            (LogisticRegression(), 2),
            (SklearnLogisticRegression(solver="newton-cg", tol=1e-10), 1),
        ]
    ]
    assert_allclose(*scores, rtol=1e-7)


def test_sample_weight_is_routed_without_a_request():
    X, y = make_table()
    weights = np.arange(len(y)) % 4
    with sklearn.config_context(enable_metadata_routing=True):
        actual, expected = (
            cross_validate(model, X, y, params={"sample_weight": weights})["test_score"]
            for model in (LogisticRegression(), SklearnLogisticRegression(tol=1e-10))
        )
    assert_allclose(actual, expected)


def test_clone_and_pickle():
    X, y = make_table(classes=3)
    model = LogisticRegression(C=0.5).fit(X, y)
    for copied in pickle.loads(pickle.dumps(model)), clone(model).fit(X, y):
        assert_array_equal(copied.predict_proba(X), model.predict_proba(X))
        assert copied.solution_ == model.solution_
    assert_array_equal(LogisticRegression(alpha=2).fit(X, y).coef_, model.coef_)


@pytest.mark.parametrize("classes", [3, 4])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_a_class_without_weight_is_ignored(Model, classes, class_weight):
    X, y = make_table(classes=classes)
    offset, kept = np.random.default_rng(0).normal(size=(len(y), classes)), y != 1
    reduced_offset = np.delete(offset, 1, axis=1)
    reduced_offset = reduced_offset[:, 1] - reduced_offset[:, 0] if classes == 3 else reduced_offset
    model = Model(class_weight=class_weight).fit(X, y, kept, offset)
    reduced_model = Model(class_weight=class_weight).fit(
        X[kept], y[kept], offset=reduced_offset[kept]
    )
    expected = np.insert(reduced_model.predict_proba(X, reduced_offset), 1, 0, axis=1)
    assert_allclose(model.predict_proba(X, offset), expected, atol=1e-9)
    assert not model.predict_proba(X)[:, 1].any()


@pytest.mark.parametrize(
    ("class_count", "row_count"), [(2, 40_000), (3, 30_000), (7, 9000), (300, 500)]
)
def test_probabilities_of_many_rows_match_scipy(class_count, row_count):
    rng, output_count = np.random.default_rng(0), 1 if class_count == 2 else class_count
    model, X = LogisticRegression(), rng.normal(size=(row_count, 3))
    model.classes_, model.n_features_in_ = np.arange(class_count), 3
    model.coef_, model.intercept_ = rng.normal(size=(output_count, 3)), np.zeros(output_count)
    logits = X @ model.coef_.T
    expected = log_softmax(np.c_[0 * logits, logits] if class_count == 2 else logits, axis=1)
    assert_allclose(model.predict_log_proba(X), expected, atol=1e-12)
    assert_allclose(model.predict_proba(X), np.exp(expected), atol=1e-12)


def test_log_probabilities_stay_finite():
    X, y = make_table()
    model = LogisticRegression().fit(X, y)
    logits = model.decision_function(1e4 * X)
    assert_allclose(model.predict_log_proba(1e4 * X)[:, 0], -np.logaddexp(0, logits))


def test_a_warm_start_saves_iterations_and_a_poor_one_still_converges(Model, algorithm):
    X, y = make_table(classes=3)
    model = Model(warm_start=True).fit(X, y)
    cold_iterations = model.n_iter_[0]
    assert model.set_params(alpha=1.01).fit(X, y).n_iter_[0] < cold_iterations
    for other_X, labels in (-1e6 * X + 1e9, y), (X[:, :2], y), (X[:, :2], y > 0):
        assert_exact(model.fit(other_X, labels), other_X, labels)


def test_the_history_decreases_and_is_printed(Model, algorithm, capsys):
    X, y = make_table()
    model = Model(verbose=1).fit(X, y)
    history, output = model.solution_.history, capsys.readouterr()
    positive_fraction = y.mean()
    assert history[0] == pytest.approx(
        -len(y)
        * (
            positive_fraction * np.log(positive_fraction)
            + (1 - positive_fraction) * np.log(1 - positive_fraction)
        )
    )
    assert history[-1] == model.solution_.objective
    assert np.diff(history).max() < 1e-6 * history[-1]
    assert len(output.err.splitlines()) == len(history) == model.n_iter_[0] + 1
    assert not output.out


@pytest.mark.parametrize("max_iter", [0, 1])
def test_reaching_max_iter_issues_scikit_learns_warning(Model, algorithm, max_iter):
    with pytest.warns(
        sklearn.exceptions.ConvergenceWarning, match=f"max_iter={max_iter} .* Raise max_iter"
    ):
        model = Model(max_iter=max_iter).fit(*make_table())
    assert model.solution_.status == "max_iter"
    assert model.n_iter_[0] == max_iter


@pytest.mark.parametrize(
    "data",
    [
        make_table(),
        make_table(40_000, 40),
        make_table(500, 300, 5),
        make_documents(500, 3000),
        make_documents(500, 20, 3),
    ],
)
def test_a_fit_neither_depends_on_nor_changes_pytorch_settings(Model, data):
    X, y = data
    expected, threads, state = (
        Model().fit(X, y).predict_proba(X),
        torch.get_num_threads(),
        torch.get_rng_state(),
    )
    with torch.device("meta"), torch.inference_mode():
        assert_allclose(Model().fit(X, y).predict_proba(X), expected, atol=1e-3)
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("sparse", [False, True])
def test_results_stay_on_the_device_of_the_input(sparse):
    X, y = make_table(classes=3)
    on_gpu, labels = torch.tensor(X).cuda(), torch.tensor(y).cuda()
    on_gpu = on_gpu.to_sparse() if sparse else on_gpu
    model, expected = LogisticRegression().fit(on_gpu, labels), LogisticRegression().fit(X, y)
    assert model.predict(on_gpu).is_cuda
    assert_allclose(model.predict_proba(on_gpu).cpu(), expected.predict_proba(X), atol=1e-8)
    assert model.score(on_gpu, labels) == expected.score(X, y)


def test_sparse_coefficients_predict_the_same():
    X, y = make_table()
    model = LogisticRegression().fit(X, y)
    expected = model.predict_proba(X)
    assert scipy.sparse.issparse(model.sparsify().coef_)
    assert_array_equal(model.predict_proba(X), expected)
