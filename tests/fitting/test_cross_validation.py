"""Cross-validation, through `LogisticRegressionCV`."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from problems import make_documents, make_table
from reference_data import CASES
from sklearn import config_context, linear_model, model_selection
from sklearn.base import clone
from sklearn.metrics import get_scorer, log_loss, roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from torchlogit import InputError, LogisticRegression, LogisticRegressionCV
from torchlogit.solvers.paths.shared_preconditioner import SharedPreconditioners

ALPHAS = [0.3, 100, 10, 2]


def compute_expected_scores(X, y, folds, metric=log_loss, weights=None, offset=None, **options):
    def take_rows(values, rows):
        return None if values is None else values[rows]

    def score(alpha, train, test):
        model = LogisticRegression(alpha=alpha, tol=1e-10, **options)
        model.fit(X[train], y[train], take_rows(weights, train), take_rows(offset, train))
        probabilities = model.predict_proba(X[test], take_rows(offset, test))
        predictions = probabilities[:, 1] if y.max() == 1 else probabilities
        return metric(y[test], predictions, sample_weight=take_rows(weights, test))

    return np.array([[score(alpha, *fold) for alpha in ALPHAS] for fold in folds])


@pytest.mark.filterwarnings("default")
@parametrize_with_checks(
    [LogisticRegressionCV(alphas=3), LogisticRegressionCV(alphas=[1, 0.1], l1_ratios=[0.5])]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:Newton solver did not converge")
@pytest.mark.parametrize("classes", [2, 3])
def test_the_attributes_equal_scikit_learns(classes):
    X, y = make_table(classes=classes)
    options = {"alphas": 6, "l1_ratios": [0.0, 0.5], "scoring": "neg_log_loss"}
    actual = LogisticRegressionCV(**options).fit(X, y)
    expected = linear_model.LogisticRegressionCV(
        **options, solver="newton-cd-gram", tol=1e-9, max_iter=1000
    ).fit(X, y)
    for name in "alphas_", "l1_ratios_", "alpha_", "l1_ratio_", "scores_", "coef_":
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-6, strict=True)
    # scikit-learn does not converge at the weakest multinomial elastic net, whatever its tolerance.
    assert_allclose(actual.coefs_paths_, expected.coefs_paths_, atol=1e-4, strict=True)
    assert actual.n_iter_.shape == expected.n_iter_.shape
    assert actual.score(X, y) == pytest.approx(expected.score(X, y))
    assert pytest.approx(1 / actual.alpha_) == actual.C_


@pytest.mark.parametrize(
    "splitter",
    [
        model_selection.KFold(3, shuffle=True, random_state=0),
        model_selection.ShuffleSplit(3, train_size=0.6, test_size=0.2, random_state=0),
        model_selection.TimeSeriesSplit(3),
        model_selection.GroupKFold(3),
    ],
    ids=lambda splitter: type(splitter).__name__,
)
@pytest.mark.parametrize(("classes", "l1_ratio"), [(2, 0), (2, 1), (3, 0.5)])
def test_any_splitter_with_weights_and_offsets(Model, splitter, classes, l1_ratio):
    X, y = make_table(300, 5, classes)
    rng, groups = (
        np.random.default_rng(0),
        np.arange(300) % 17 if "Group" in str(splitter) else None,
    )
    weights, offset = rng.integers(4, size=300), rng.normal(size=300 if classes == 2 else (300, 3))
    model = LogisticRegressionCV(
        alphas=ALPHAS, l1_ratios=[l1_ratio], cv=splitter, device=Model().device
    )
    model.fit(X, y, weights, offset, groups)
    folds = splitter.split(X, y, groups)
    expected = -compute_expected_scores(X, y, folds, log_loss, weights, offset, l1_ratio=l1_ratio)
    assert_allclose(model.scores_[:, 0], expected, atol=1e-8)
    assert model.alpha_ == ALPHAS[expected.mean(axis=0).argmax()]
    refit = LogisticRegression(alpha=model.alpha_, l1_ratio=l1_ratio).fit(X, y, weights, offset)
    assert_allclose(model.coef_, refit.coef_, atol=1e-8)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_folds_that_share_hessians_are_exact(Model, l1_ratio):
    """An indicator is nonzero only in one test fold, so that fold's training Hessian is 0 there."""
    X, y = make_table(40_000, 25)
    X[:, 0] = np.arange(len(y)) < 15
    model = LogisticRegressionCV(alphas=ALPHAS, l1_ratios=[l1_ratio], device=Model().device).fit(
        X, y
    )
    for fold, (train, _) in enumerate(model_selection.StratifiedKFold(5).split(X, y)):
        for alpha, fit in zip(ALPHAS, model.coefs_paths_[fold, 0], strict=True):
            exact = LogisticRegression(alpha=alpha, l1_ratio=l1_ratio, tol=1e-12).fit(
                X[train], y[train]
            )
            change = X[train] @ (fit[0, :-1] - exact.coef_[0]) + fit[0, -1] - exact.intercept_
            assert exact.predict_proba(X[train]).prod(axis=1) @ change**2 < 0.01**2
    assert model.coefs_paths_[0, 0, :, 0, 0] == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_sparse_text(l1_ratio):
    X, y = make_documents(1500, 4000)
    model = LogisticRegressionCV(alphas=ALPHAS, l1_ratios=[l1_ratio], cv=3).fit(X, y)
    folds = model_selection.StratifiedKFold(3).split(X, y)
    assert_allclose(
        -model.scores_[:, 0], compute_expected_scores(X, y, folds, l1_ratio=l1_ratio), atol=1e-3
    )


def test_a_fold_may_repeat_rows():
    X, y = make_table()
    rng = np.random.default_rng(0)
    folds = [(rng.integers(200, size=200), rng.integers(200, size=90)) for _ in range(2)]
    model = LogisticRegressionCV(alphas=ALPHAS, cv=folds).fit(X, y)
    assert_allclose(-model.scores_[:, 0], compute_expected_scores(X, y, folds), atol=1e-8)


@pytest.mark.parametrize(
    "container", [np.array, pd.DataFrame, torch.tensor, scipy.sparse.coo_array]
)
@pytest.mark.parametrize("scoring", ["roc_auc", get_scorer("roc_auc")])
def test_any_scorer_gets_the_weights_and_the_offset(container, scoring):
    X, y = make_table()
    rng = np.random.default_rng(0)
    weights, offset = rng.random(200), rng.normal(size=200)
    model = LogisticRegressionCV(alphas=ALPHAS, cv=3, scoring=scoring)
    model.fit(container(X), y, weights, offset)
    folds = model_selection.StratifiedKFold(3).split(X, y)
    assert_allclose(
        model.scores_[:, 0], compute_expected_scores(X, y, folds, roc_auc_score, weights, offset)
    )
    assert model.score(container(X), y) == roc_auc_score(y, model.decision_function(X))


def test_default_folds_do_not_split_a_group():
    X, y = make_table()
    groups, seen = np.arange(200) % 20, []

    def scorer(model, X, y):
        seen.append(set(X[:, -1]))
        return model.score(X, y)

    LogisticRegressionCV(alphas=[1], scoring=scorer).fit(np.c_[X, groups], y, groups=groups)
    assert sorted(group for held_out in seen for group in held_out) == list(range(20))


def test_the_one_standard_error_rule():
    X, y = make_table(300, 20)
    best, one_se = (
        LogisticRegressionCV(alphas=30, rule=rule).fit(X, y) for rule in ("best", "1se")
    )
    scores = best.scores_[:, 0]
    means, best_index = scores.mean(axis=0), scores.mean(axis=0).argmax()
    is_near = means >= means[best_index] - scores[:, best_index].std(ddof=1) / 5**0.5
    assert one_se.alpha_ == best.alphas_[is_near].max() > best.alpha_


@pytest.mark.parametrize("rule", ["best", "1se"])
@pytest.mark.parametrize("scoring", [None, "accuracy"])
def test_rare_events_do_not_choose_the_null_model(scoring, rule):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 5))
    y = rng.logistic(size=6000) < 0.8 * X[:, 0] - 4.5
    model = LogisticRegressionCV(l1_ratios=[1], scoring=scoring, rule=rule).fit(X, y)
    assert not model.predict(X).any()
    assert model.coef_[0, 0] > 0.3


def test_a_class_absent_from_a_training_fold_raises():
    X = pd.read_csv(CASES / "cv_missing_class.csv")
    model = LogisticRegressionCV(Cs=[0.01, 0.1, 1], cv=model_selection.KFold(5))
    with pytest.raises(InputError, match="Class 2 is absent from the training rows of fold 0"):
        model.fit(X.drop(columns="y"), X["y"])


def test_without_a_refit_the_folds_are_averaged():
    model = LogisticRegressionCV(Cs=[0.01, 1], refit=False).fit(*make_table())
    assert_array_equal(model.alphas_, [100, 1])
    assert_allclose(model.coef_, model.coefs_paths_[:, 0, 1, :, :-1].mean(axis=0))


def test_folds_are_not_copies():
    X, y = make_table(60_000, 80)
    model = LogisticRegressionCV(alphas=3).fit(X, y)
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4


def test_verbose_shows_a_progress_bar_on_standard_error(capsys):
    LogisticRegressionCV(alphas=3, verbose=1).fit(*make_table())
    out, err = capsys.readouterr()
    assert not out
    assert "100%" in err


def test_the_plot_has_a_curve_for_each_ratio_and_marks_the_choice():
    model = LogisticRegressionCV(l1_ratios=[0, 1]).fit(*make_table())
    *curves, marker = model.plot(Figure().subplots()).lines
    assert_allclose([curve.get_ydata() for curve in curves], model.scores_.mean(axis=0))
    assert marker.get_xdata()[0] == model.alpha_


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alphas": [1, -1]}, "alphas must be finite and not negative"),
        ({"alphas": [1], "Cs": [1]}, "Pass alphas or Cs"),
        ({"Cs": [0]}, "Cs must be above 0"),
        ({"l1_ratios": [2]}, "l1_ratios must be a number from 0 to 1"),
        ({"rule": "worst"}, "rule must be 'best' or '1se'"),
        ({"cv": 1}, "cv cannot be used"),
        ({"cv": []}, "cv gave no fold"),
        ({"cv": [([0, 1, 999], [2])]}, "cv cannot be used"),
        ({"cv": model_selection.GroupKFold(2)}, "cv cannot be used: .*groups"),
        ({"scoring": "unknown"}, "scoring cannot be used"),
        ({"scoring": lambda y, predicted: 0}, r"scoring must take \(estimator, X, y\)"),
        ({"scoring": "roc_auc", "cv": [(range(1, 200), [0])]}, "score of fold 0 is not finite"),
    ],
)
def test_invalid_parameters_raise(options, message):
    with pytest.raises(InputError, match=message):
        LogisticRegressionCV(**options).fit(*make_table())


def test_groups_are_routed_through_a_pipeline():
    (X, y), groups = make_table(), np.arange(200) % 7
    direct = LogisticRegressionCV(alphas=2, cv=model_selection.GroupKFold(3))
    with config_context(enable_metadata_routing=True):
        routed = make_pipeline(clone(direct)).fit(X, y, groups=groups)[-1]
    np.testing.assert_allclose(routed.scores_, direct.fit(X, y, groups=groups).scores_)


@pytest.mark.parametrize("classes", [["no", "yes"], [1, 2]])
def test_a_named_scorer_takes_the_second_class_as_positive(classes):
    X, y = make_table()
    expected = LogisticRegressionCV(alphas=3, scoring="f1").fit(X, y)
    actual = LogisticRegressionCV(alphas=3, scoring="f1").fit(X, np.array(classes)[y])
    np.testing.assert_array_equal(actual.scores_, expected.scores_)


def test_multinomial_folds_share_a_hessian_and_stay_exact(Model, monkeypatch):
    X, y = make_table(12_000, 50, classes=5)
    X, alphas = X * np.geomspace(1, 10, 50), np.geomspace(1e4, 1, 6)
    options = {"alphas": alphas, "cv": 3, "device": Model().device}
    model = LogisticRegressionCV(**options).fit(X, y)
    monkeypatch.setattr(SharedPreconditioners, "update", lambda *arguments: None)
    unshared = LogisticRegressionCV(**options).fit(X, y)
    assert model.n_iter_.sum() < unshared.n_iter_.sum()

    train, _ = list(StratifiedKFold(3).split(X, y))[-1]
    for alpha, parameters in zip(alphas[::2], model.coefs_paths_[-1, 0, ::2], strict=True):
        exact = LogisticRegression(alpha=alpha, tol=1e-12).fit(X[train], y[train])
        assert_allclose(parameters, np.c_[exact.coef_, exact.intercept_], atol=5e-4)
