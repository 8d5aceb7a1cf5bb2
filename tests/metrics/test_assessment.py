"""Scores match scikit-learn's, and confidence intervals have their nominal coverage."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from benchmarks.interval_coverage import SCENARIOS, measure_coverage
from torchlogit.metrics import Predictions, compute_assessment, compute_ranking_curves


def draw_predictions(row_count, class_count=2, seed=0, **fields):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(row_count, class_count)).round(1) - np.arange(class_count) / 2
    codes = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return Predictions(codes, log_softmax(logits.round(1), 1), logits.argmax(1), 0, **fields)


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("weights", [None, np.linspace(0.1, 3, 400)])
def test_scores_match_scikit_learn(class_count, weights):
    predictions = draw_predictions(400, class_count, weights=weights)
    actual = compute_assessment(predictions, with_intervals=False).measures()
    log_probabilities, y = predictions.log_probabilities, predictions.codes
    labels, scores = (
        (y, log_probabilities[:, 1] - log_probabilities[:, 0])
        if class_count == 2
        else (np.eye(class_count)[y], log_probabilities)
    )
    weight_options = {"sample_weight": weights}
    expected = {
        "accuracy": metrics.accuracy_score(y, predictions.predicted, **weight_options),
        "auc": metrics.roc_auc_score(labels, scores, **weight_options),
        "average_precision": metrics.average_precision_score(labels, scores, **weight_options),
        "log_loss": metrics.log_loss(y, np.exp(log_probabilities), **weight_options),
        "brier": metrics.brier_score_loss(y, np.exp(log_probabilities), **weight_options),
    }
    for mean in "macro", "weighted":
        values = metrics.precision_recall_fscore_support(
            y, predictions.predicted, average=mean, **weight_options
        )
        expected |= zip([f"{mean}_precision", f"{mean}_recall", f"{mean}_f1"], values, strict=False)
    if class_count > 2:
        scores, y = (
            stats.logistic.ppf(np.exp(log_probabilities.max(1))),
            y == log_probabilities.argmax(1),
        )
    calibration_model = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12).fit(
        scores[:, None], y, **weight_options
    )
    assert actual == pytest.approx(expected | {"calibration_slope": calibration_model.coef_.item()})


def test_first_class_may_be_the_positive_one():
    predictions = draw_predictions(300, positive_code=0)
    logits = predictions.log_probabilities[:, 0] - predictions.log_probabilities[:, 1]
    expected = metrics.average_precision_score(predictions.codes == 0, logits)
    assessment = compute_assessment(predictions, with_intervals=False)
    assert assessment.average_precision == pytest.approx(expected)
    [curve] = compute_ranking_curves(predictions)
    area = np.trapezoid(curve.recall, curve.false_positive_rate)
    assert area == pytest.approx(metrics.roc_auc_score(predictions.codes == 0, logits), abs=1e-3)


@pytest.mark.parametrize("is_perfect", [False, True])
def test_accuracy_has_wilsons_interval(is_perfect):
    predictions = draw_predictions(100)
    if is_perfect:
        predictions = predictions.take(predictions.codes == predictions.predicted)
    wilson = stats.binomtest(
        int(sum(predictions.codes == predictions.predicted)), len(predictions.codes)
    )
    actual = compute_assessment(predictions, with_intervals=True).intervals["accuracy"]
    assert actual == pytest.approx(wilson.proportion_ci(method="wilson"), abs=0.003)


def test_intervals_have_nominal_coverage():
    true_scores = compute_assessment(draw_predictions(200_000), with_intervals=False).measures()
    samples = (
        compute_assessment(draw_predictions(120, seed=i), with_intervals=True, max_blocks=12)
        for i in range(200)
    )
    covered = [
        [low <= true_scores[name] <= high for name, (low, high) in x.intervals.items()]
        for x in samples
    ]
    assert (np.abs(np.mean(covered, 0) - 0.95) < 0.045).all()


@pytest.mark.parametrize(
    "name",
    ["2 positives in 80", "6 positives in 300", "AUC 0.998, 60 rows", "20 one-class groups"],
)
def test_interval_covers_or_is_undefined_with_few_observations(name):
    coverage = measure_coverage(SCENARIOS[name], repetitions=80, population_rows=100_000)
    miss_rates = {score: (1 - covered) * defined for score, (covered, defined) in coverage.items()}
    assert {score: rate for score, rate in miss_rates.items() if rate > 0.1} == {}
    assert coverage["accuracy"][1] == coverage["log_loss"][1] == 1


def test_auc_interval_of_a_large_sample_has_about_delongs_width():
    predictions = draw_predictions(3000)
    logits = predictions.log_probabilities[:, 1] - predictions.log_probabilities[:, 0]
    concordance = (
        np.sign(logits[predictions.codes == 1, None] - logits[predictions.codes == 0]) + 1
    ) / 2
    error = np.hypot(stats.sem(concordance.mean(0)), stats.sem(concordance.mean(1)))
    low, high = compute_assessment(predictions, with_intervals=True).intervals["auc"]
    assert high - low == pytest.approx(2 * 1.96 * error, rel=0.12)


def test_ranking_intervals_are_undefined_with_one_positive_row():
    predictions = draw_predictions(200)
    predictions = predictions.take(
        np.r_[np.flatnonzero(predictions.codes == 0), predictions.codes.argmax()]
    )
    intervals = compute_assessment(predictions, with_intervals=True).intervals
    undefined = {name for name, interval in intervals.items() if np.isnan(interval).all()}
    assert undefined == {"auc", "average_precision", "calibration_slope"}


def test_every_interval_is_undefined_with_three_groups():
    scores = compute_assessment(
        draw_predictions(300, groups=np.arange(300) % 3), with_intervals=True
    )
    assert np.isnan(list(scores.intervals.values())).all()
    assert np.isnan(list(scores.class_intervals.values())).all()


def test_grouped_duplicates_do_not_narrow_intervals():
    predictions = draw_predictions(80)
    duplicates = Predictions(**vars(predictions) | {"groups": np.arange(80)}).take(
        np.arange(400) // 5
    )
    original_intervals, duplicated_intervals = (
        compute_assessment(x, with_intervals=True).intervals for x in (predictions, duplicates)
    )
    np.testing.assert_allclose(
        list(duplicated_intervals.values()), list(original_intervals.values()), rtol=1e-5
    )


def test_undefined_scores_are_null_in_to_dict():
    values = compute_assessment(draw_predictions(50).take([0]), with_intervals=True).to_dict()
    assert (values["auc"], values["calibration_slope"]) == (None, None)
    assert values["intervals"]["accuracy"] == [None, None]


def test_auc_interval_covers_where_some_rare_positives_are_undetectable():
    rng, codes = np.random.default_rng(0), np.repeat([0, 1], [300, 25])
    expected, covered_count = 0.9 * stats.norm.cdf(4 / np.sqrt(2)) + 0.1 / 2, 0
    for _ in range(400):
        scores = rng.normal(size=325) + 4 * codes * (rng.random(325) < 0.9) - 2
        log_probabilities = log_softmax(np.c_[np.zeros(325), scores], 1)
        predictions = Predictions(codes, log_probabilities, log_probabilities.argmax(1), 0)
        low, high = compute_assessment(predictions, with_intervals=True, max_blocks=10).intervals[
            "auc"
        ]
        covered_count += low <= expected <= high
    assert covered_count >= 0.95 * 400
