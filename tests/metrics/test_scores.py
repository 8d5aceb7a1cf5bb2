"""Scores match closed-form values and those of scikit-learn."""

from math import log

import numpy as np
import pytest
from sklearn import metrics

from torchlogit.metrics import compute_scores


def test_binary_scores():
    positive_probability = np.array([0.1, 0.2, 0.6, 0.4, 0.8])
    scores = compute_scores(
        np.array([0, 0, 0, 1, 1]),
        np.log(np.c_[1 - positive_probability, positive_probability]),
        majority_code=1,
    )
    assert (scores.rows, scores.accuracy, scores.baseline_accuracy) == (5, 0.6, 0.4)
    assert scores.auc == pytest.approx(5 / 6)
    assert scores.log_loss == pytest.approx(-log(0.9 * 0.8 * 0.4 * 0.4 * 0.8) / 5)
    assert scores.confusion == ((2, 1), (1, 1))


def test_multiclass_auc_is_the_one_vs_rest_mean():
    probabilities = np.array([[0.6, 0.3, 0.1], [0.5, 0.2, 0.3], [0.1, 0.1, 0.8]])
    scores = compute_scores(np.array([0, 1, 2]), np.log(probabilities), majority_code=0)
    assert scores.auc == pytest.approx((1 + 0.5 + 1) / 3)
    assert scores.confusion == ((1, 0, 0), (1, 0, 0), (0, 0, 1))


@pytest.mark.parametrize("class_count", [2, 5])
def test_tied_probabilities_score_as_in_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.ones(class_count), 6)[rng.integers(6, size=300)]
    codes, predicted = rng.integers(class_count, size=300), probabilities.argmax(1)
    scores = compute_scores(codes, np.log(probabilities), majority_code=0)
    ranking_scores = probabilities[:, 1] if class_count == 2 else probabilities
    assert scores.auc == pytest.approx(
        metrics.roc_auc_score(codes, ranking_scores, multi_class="ovr")
    )
    by_class = metrics.precision_recall_fscore_support(
        codes, predicted, average=None, zero_division=0
    )
    np.testing.assert_allclose(
        [scores.precision, scores.recall, scores.f1, scores.support], by_class
    )
    assert scores.macro_f1 == pytest.approx(metrics.f1_score(codes, predicted, average="macro"))


def test_means_omit_a_class_that_is_neither_present_nor_predicted():
    probabilities = np.array([[0.6, 0.1, 0.3], [0.5, 0.1, 0.4], [0.2, 0.1, 0.7]])
    scores = compute_scores(np.array([0, 2, 2]), np.log(probabilities), majority_code=2)
    assert (scores.precision, scores.recall) == ((0.5, 0, 1), (1, 0, 0.5))
    assert (scores.macro_f1, scores.auc) == pytest.approx((2 / 3, 1))


def test_one_class_has_no_auc():
    scores = compute_scores(np.array([1, 1]), np.log([[0.3, 0.7], [0.6, 0.4]]), majority_code=1)
    assert np.isnan(scores.auc)
    assert scores.accuracy == 0.5


@pytest.mark.parametrize(("threshold", "accuracy"), [(0, 0.75), (0.3, 1), (0.5, 0.5), (1, 0.25)])
def test_the_second_class_is_predicted_above_the_threshold(threshold, accuracy):
    positive_probability = np.array([0.2, 0.4, 0.5, 0.9])
    scores = compute_scores(
        np.array([0, 1, 1, 1]),
        np.log(np.c_[1 - positive_probability, positive_probability]),
        1,
        threshold,
    )
    assert scores.accuracy == accuracy
