"""scikit-learn's parameters, metadata routing and callbacks, on both estimators."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import make_documents, make_table
from sklearn import config_context, linear_model
from sklearn.base import clone
from sklearn.callback import FitCallback, ProgressBar, ScoringMonitor
from sklearn.metrics import accuracy_score, get_scorer, make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from torchlogit import ConvergenceWarning, InputError, LogisticRegression, LogisticRegressionCV

ALPHAS = [100, 10, 0.3]
WEIGHTS = np.random.default_rng(0).exponential(size=200)


@pytest.mark.parametrize(
    ("options", "equivalent"),
    [
        ({"penalty": "l1", "C": 0.1, "solver": "liblinear"}, {"alpha": 10, "l1_ratio": 1}),
        ({"penalty": "l1", "l1_ratio": 1}, {"l1_ratio": 1}),
        ({"penalty": "l2", "l1_ratio": None, "dual": True, "intercept_scaling": 5}, {}),
        ({"penalty": "elasticnet", "l1_ratio": 0.3}, {"l1_ratio": 0.3}),
        ({"multi_class": "ovr", "n_jobs": -1}, {}),
        ({"penalty": None, "C": 1.0}, {"alpha": 0}),
        ({"penalty": "none", "firth": True}, {"alpha": 0, "firth": True}),
    ],
    ids=str,
)
def test_penalty_selects_alpha_and_l1_ratio(options, equivalent):
    expected = LogisticRegression(**equivalent).fit(*make_table())
    for model in clone(LogisticRegression(**options)), LogisticRegression().set_params(**options):
        assert_array_equal(model.fit(*make_table()).coef_, expected.coef_)
        assert options.items() <= model.get_params().items()


def test_a_search_may_cross_penalty_with_C():
    grid = {"penalty": ["l1", "l2", None], "C": [0.01, 1]}
    search = GridSearchCV(LogisticRegression(), grid, scoring="neg_log_loss", error_score="raise")
    with pytest.warns(UserWarning, match="C=0.01 has no effect"):
        scores = search.fit(*make_table()).cv_results_["mean_test_score"]
    assert len(set(scores)) == 5


@pytest.mark.parametrize(
    ("options", "l1_ratio", "message"),
    [
        ({"penalty": "l1", "l1_ratio": 0.5}, 1, "l1_ratio=0.5 has no effect"),
        ({"penalty": "l2", "l1_ratio": 1}, 0, "l1_ratio=1 has no effect"),
        ({"penalty": "elasticnet"}, 0, "has no L1 term"),
    ],
    ids=str,
)
def test_penalty_warns_of_an_ineffective_l1_ratio(options, l1_ratio, message):
    with pytest.warns(UserWarning, match=message):
        actual = LogisticRegression(**options).fit(*make_table())
    assert_array_equal(actual.coef_, LogisticRegression(l1_ratio=l1_ratio).fit(*make_table()).coef_)


def test_penalty_overrides_l1_ratios_with_a_warning():
    with pytest.warns(UserWarning, match="l1_ratios=0.0, 0.5 has no effect"):
        model = LogisticRegressionCV(penalty="l1", l1_ratios=[0, 0.5]).fit(*make_table())
    assert model.l1_ratios_.tolist() == [1]


@pytest.mark.parametrize("Model", [LogisticRegression, LogisticRegressionCV])
def test_three_classes_are_multinomial_and_never_one_versus_rest(Model):
    X, y = make_table(classes=3)
    assert_array_equal(Model(multi_class="multinomial").fit(X, y).coef_, Model().fit(X, y).coef_)
    with pytest.raises(InputError, match="OneVsRestClassifier"):
        Model(multi_class="ovr").fit(X, y)


@pytest.mark.parametrize(("class_count", "fold_count"), [(2, 5), (3, 4), (7, 3), (4, 11)])
def test_a_fold_count_gives_the_folds_of_stratified_k_fold(class_count, fold_count):
    rng = np.random.default_rng(class_count)
    X, y = rng.normal(size=(203, 2)), rng.integers(class_count, size=203)
    actual = LogisticRegressionCV(alphas=ALPHAS, cv=fold_count).fit(X, y)
    expected = LogisticRegressionCV(alphas=ALPHAS, cv=StratifiedKFold(fold_count)).fit(X, y)
    assert_array_equal(actual.scores_, expected.scores_)


def test_cross_validation_takes_penalty():
    actual = LogisticRegressionCV(penalty="l1", dual=False, intercept_scaling=1).fit(*make_table())
    assert actual.l1_ratio_ == 1
    assert_array_equal(actual.coef_, LogisticRegressionCV(l1_ratios=[1]).fit(*make_table()).coef_)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LogisticRegression(multi_class="softmax"), "multi_class must be"),
        (LogisticRegression(penalty=None, alpha=3), "contradicts alpha=3"),
        (LogisticRegression(penalty="elasticnet", l1_ratio=None), "needs l1_ratio"),
        (LogisticRegression(penalty="lasso"), "penalty must be"),
        (LogisticRegression(dual="yes"), "dual must be"),
        (LogisticRegression(intercept_scaling=0), "intercept_scaling must be"),
        (LogisticRegressionCV(penalty=None), "no alpha to select"),
        (LogisticRegressionCV(use_legacy_attributes=True), "use_legacy_attributes must be False"),
    ],
    ids=str,
)
def test_contradictory_parameters_raise(model, message):
    with pytest.raises(InputError, match=message):
        model.fit(*make_table())


def assert_scores_match_scikit_learn(options, **metadata):
    X, y = make_table()
    options = {"alphas": ALPHAS, **options}
    expected = linear_model.LogisticRegressionCV(**options, solver="newton-cholesky", tol=1e-10)
    actual = LogisticRegressionCV(**options).fit(X, y, **metadata)
    assert_allclose(actual.scores_, expected.fit(X, y, **metadata).scores_, atol=1e-6)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("scoring", ["neg_log_loss", "accuracy"])
@pytest.mark.parametrize("class_weight", ["balanced", {0: 5, 1: 0.5}], ids=str)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
def test_class_weights_count_in_the_scores(routing, scoring, class_weight, weights):
    with config_context(enable_metadata_routing=routing):
        options = {"class_weight": class_weight, "scoring": scoring}
        assert_scores_match_scikit_learn(options, sample_weight=weights)


@pytest.mark.parametrize(
    "scoring",
    [lambda model, X, y: model.score(X, y), make_scorer(lambda y, labels: np.mean(y == labels))],
)
def test_a_scorer_without_weights_works_with_class_weights(scoring):
    model = LogisticRegressionCV(alphas=ALPHAS, class_weight={0: 3}, scoring=scoring).fit(
        *make_table()
    )
    correct_counts = model.scores_ * 40
    assert_allclose(correct_counts, correct_counts.round())


@pytest.mark.parametrize(
    "scoring",
    [
        lambda model, X, y, **kwargs: model.score(X, y, **kwargs),
        make_scorer(lambda y, y_pred, **kwargs: accuracy_score(y, y_pred, **kwargs)),
    ],
)
def test_a_scorer_with_kwargs_gets_the_class_weights(scoring):
    assert_scores_match_scikit_learn({"class_weight": {0: 3}, "scoring": scoring})


@pytest.mark.parametrize("request_value", [True, False, "score_weight"])
@config_context(enable_metadata_routing=True)
def test_a_scorers_metadata_request_is_applied(request_value):
    scorer = get_scorer("accuracy").set_score_request(sample_weight=request_value)
    metadata = {"score_weight": WEIGHTS[::-1]} if request_value == "score_weight" else {}
    assert_scores_match_scikit_learn({"scoring": scorer}, sample_weight=WEIGHTS, **metadata)
    model = LogisticRegressionCV(alphas=ALPHAS, scoring=scorer)
    metadata["sample_weight"] = WEIGHTS
    assert cross_validate(model, *make_table(), params=metadata, error_score="raise")[
        "test_score"
    ].all()


def test_a_scorer_that_declines_weights_gets_none_without_routing():
    with config_context(enable_metadata_routing=True):
        scorer = get_scorer("accuracy").set_score_request(sample_weight=False)
        expected = LogisticRegressionCV(alphas=ALPHAS, scoring=scorer).fit(*make_table(), WEIGHTS)
    assert_array_equal(clone(expected).fit(*make_table(), WEIGHTS).scores_, expected.scores_)


@config_context(enable_metadata_routing=True)
def test_a_splitter_takes_groups_by_alias():
    groups, splitter = np.arange(200) % 7, GroupKFold(3).set_split_request(groups="site")
    assert_scores_match_scikit_learn({"cv": splitter, "scoring": "neg_log_loss"}, site=groups)


@pytest.mark.parametrize("Estimator", [LogisticRegression, LogisticRegressionCV])
def test_unrequested_metadata_is_an_error(Estimator):
    with pytest.raises(InputError, match="enable_metadata_routing=True"):
        Estimator().fit(*make_table(), weights=WEIGHTS)
    with config_context(enable_metadata_routing=True), pytest.raises(TypeError, match="weights"):
        Estimator().fit(*make_table(), weights=WEIGHTS)


class Recorder(FitCallback):
    def __init__(self, stop_after=None):
        self.events, self.models, self.stop_after = [], [], stop_after

    def setup(self, estimator, context):
        self.events.append("setup")

    def teardown(self, estimator, context):
        self.events.append("teardown")

    def on_fit_task_begin(self, estimator, context):
        self.events.append(f"begin {context.task_name}")

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        self.events.append(f"end {context.task_name}")
        self.models.append(fitted_estimator)
        return len(self.models) == self.stop_after


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (make_table(), {}),
        (make_table(classes=3), {"l1_ratio": 1}),
        (make_table(classes=3), {"class_weight": {0: 0}}),
        (make_table(), {"alpha": 0}),
        (make_documents(1000, 3000), {}),
        (make_documents(1000, 3000), {"l1_ratio": 1}),
    ],
)
def test_callbacks_see_each_iteration_of_an_exact_fit(data, options):
    recorder, expected = Recorder(), LogisticRegression(**options).fit(*data)
    model = LogisticRegression(**options).set_callbacks(recorder).fit(*data)
    assert model.solution_.converged
    assert model.solution_.objective == pytest.approx(expected.solution_.objective, rel=1e-6)
    iterations = ["begin iteration", "end iteration"] * (len(recorder.models) - 1)
    assert len(iterations) > 4
    assert recorder.events == ["setup", "begin fit", *iterations, "end fit", "teardown"]
    assert_array_equal(recorder.models[-1].coef_, model.coef_)


def test_a_callback_stops_the_fit_without_a_warning():
    X, y = make_table()
    X, recorder = pd.DataFrame(X).add_prefix("x"), Recorder(stop_after=1)
    model = LogisticRegression().set_callbacks(recorder).fit(X, y)
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        expected = LogisticRegression(max_iter=1).set_callbacks(Recorder()).fit(X, y)
    assert model.n_iter_ == 1
    assert_allclose(recorder.models[0].predict_proba(X), expected.predict_proba(X))
    assert_allclose(model.coef_, expected.coef_)


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("max_iter", [0, 2])
def test_callbacks_have_a_subtask_for_each_allowed_iteration(l1_ratio, max_iter):
    recorder, model = Recorder(), LogisticRegression(l1_ratio=l1_ratio, max_iter=max_iter)
    with pytest.warns(ConvergenceWarning, match=f"max_iter={max_iter}"):
        model.set_callbacks(recorder).fit(*make_documents(1000, 3000))
    assert recorder.events.count("end iteration") == max_iter + 1


def test_callbacks_are_torn_down_after_an_error():
    (X, y), recorder = make_table(), Recorder()
    with pytest.raises(InputError, match="NaN"):
        LogisticRegression().set_callbacks(recorder).fit(X * np.nan, y)
    assert recorder.events[-1] == "teardown"


@config_context(enable_metadata_routing=True)
def test_a_scoring_monitor_gets_validation_rows():
    X, y = make_table()
    monitor = ScoringMonitor(scoring_val="neg_log_loss")
    model = LogisticRegression().set_callbacks(monitor)
    model.fit(X[:150], y[:150], X_val=X[150:], y_val=y[150:])
    root, *iterations = monitor.get_logs().val_scores
    assert len(iterations) == model.n_iter_
    assert root["neg_log_loss"] == get_scorer("neg_log_loss")(model, X[150:], y[150:])


def test_cross_validation_reports_each_fold():
    recorder = Recorder()
    model = LogisticRegressionCV(alphas=ALPHAS, cv=3).set_callbacks(recorder).fit(*make_table())
    folds = ["begin fold", "end fold"] * 3
    assert recorder.events == ["setup", "begin fit", *folds, "end fit", "teardown"]
    assert recorder.models[-1].alpha_ == model.alpha_


@pytest.mark.parametrize("Estimator", [LogisticRegression, LogisticRegressionCV])
def test_a_pipeline_propagates_its_progress_bar(Estimator, capsys):
    make_pipeline(StandardScaler(), Estimator()).set_callbacks(ProgressBar()).fit(*make_table())
    assert Estimator.__name__ in capsys.readouterr().out


@pytest.mark.parametrize("Estimator", [LogisticRegression, LogisticRegressionCV])
def test_a_warning_points_to_the_callers_line(Estimator):
    with pytest.warns(ConvergenceWarning) as records:
        Estimator(max_iter=1).set_callbacks(Recorder()).fit(*make_table())
    assert {record.filename for record in records} == {__file__}
