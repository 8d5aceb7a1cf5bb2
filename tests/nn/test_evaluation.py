"""`evaluate` against scikit-learn's metrics, and `plot_regions` against known boundaries."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch
from markers import needs_cuda
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from problems import make_table
from sklearn import metrics
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchlogit import InputError, LogisticRegression
from torchlogit.nn import MLP, Logistic, evaluate, evaluation, plot_regions

X, y = make_table()
LINEAR_MODULE = Logistic.from_weights(torch.tensor([[2.0, -1, 0, 3]]), torch.tensor([0.5]))


def assert_scores(scores, y, probabilities, classes):
    predicted = np.asarray(classes)[probabilities.argmax(1)]
    ranks = probabilities[:, 1] if len(classes) == 2 else probabilities
    assert (scores.classes, scores.rows) == (tuple(classes), len(y))
    assert scores.accuracy == metrics.accuracy_score(y, predicted)
    assert scores.baseline_accuracy == np.unique_counts(y).counts.max() / len(y)
    assert scores.auc == pytest.approx(metrics.roc_auc_score(y, ranks, multi_class="ovr"))
    assert scores.log_loss == pytest.approx(metrics.log_loss(y, probabilities))
    by_class = metrics.precision_recall_fscore_support(y, predicted, average=None, zero_division=0)
    assert_allclose([scores.precision, scores.recall, scores.f1, scores.support], by_class)
    assert_array_equal(scores.confusion, metrics.confusion_matrix(y, predicted))


@pytest.mark.parametrize(("classes", "logits"), [(2, 1), (2, 2), (4, 4)])
@pytest.mark.parametrize("module_class", [Logistic, MLP, nn.Linear])
def test_a_module_is_scored(module_class, classes, logits):
    torch.manual_seed(0)
    X, y = make_table(classes=classes)
    module = (
        module_class(4, logits)
        if module_class is nn.Linear
        else module_class(4, classes, logits=logits)
    ).double()
    z = module(torch.tensor(X)).detach().reshape(200, -1)
    probabilities = nn.functional.pad(z, (classes - logits, 0)).softmax(1).numpy()
    assert_scores(evaluate(module, X, y), y, probabilities, range(classes))


@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(),
        make_pipeline(StandardScaler(), LogisticRegression()),
        KNeighborsClassifier(60),
    ],
)
@pytest.mark.parametrize("classes", [["no", "yes"], [-1, 5, 7]])
def test_an_estimator_is_scored_in_its_own_labels(model, classes):
    X, codes = make_table(classes=len(classes))
    frame, labels = pd.DataFrame(X, columns=list("abcd")), pd.Series(np.array(classes)[codes])
    probabilities = model.fit(frame, labels).predict_proba(frame)
    assert_scores(evaluate(model, frame, labels), labels, probabilities, classes)


def test_every_input_format_gives_the_same_scores(monkeypatch):
    model = LogisticRegression().fit(X, y)
    module, expected = model.to_module(), evaluate(model, X, y)
    monkeypatch.setattr(evaluation, "ROW_CHUNK_SIZE", 64)
    rows, labels = torch.tensor(X, requires_grad=True), torch.tensor(y)
    for data in [
        [(X, y)],
        [rows, labels[:, None].float()],
        [scipy.sparse.csr_array(X), y == 1],
        [pd.DataFrame(X), pl.Series(y)],
        [TensorDataset(rows, labels)],
        [DataLoader(TensorDataset(rows, labels), 199)],
    ]:
        for scores in evaluate(module, *data), evaluate(model, *data):
            assert (scores.confusion, scores.auc) == (expected.confusion, expected.auc)
            assert scores.log_loss == pytest.approx(expected.log_loss)


def test_a_threshold_and_the_training_majority():
    scores = evaluate(LINEAR_MODULE, X, y, threshold=0.9, train_labels=[0, 1, 1])
    predicted = np.log(9) < X @ [2, -1, 0, 3] + 0.5
    assert_array_equal(scores.confusion, metrics.confusion_matrix(y, predicted))
    assert scores.baseline_accuracy == y.mean()
    assert evaluate(LINEAR_MODULE, X, y, train_labels=[0]).baseline_accuracy == (1 - y).mean()


def test_dropout_is_off_and_then_on_again():
    module = nn.Sequential(nn.Dropout(), LINEAR_MODULE)
    assert evaluate(module, X, y) == evaluate(LINEAR_MODULE, X, y)
    assert module[0].training


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("frozen", [True, False])
def test_a_final_sigmoid_is_detected_without_gradients(mode, frozen):
    module = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()).requires_grad_(not frozen)
    with mode(), pytest.raises(InputError, match="sigmoid"):
        evaluate(module, X, y)


def test_a_module_created_in_inference_mode_is_scored():
    with torch.inference_mode():
        module = nn.Sequential(Logistic.from_weights(LINEAR_MODULE.weight, LINEAR_MODULE.bias))
    assert evaluate(module, X, y) == evaluate(LINEAR_MODULE, X, y)


def test_confident_logits_keep_their_order_and_their_loss():
    module = Logistic.from_weights(torch.ones(1, 1), None)
    scores = evaluate(module, [[200], [300], [400]], [0, 1, 1])
    assert (scores.auc, scores.log_loss) == (1, pytest.approx(200 / 3))


def test_no_tensor_is_created_on_the_default_device():
    with torch.device("meta"):
        scores = evaluate(LINEAR_MODULE, X, y)
    assert scores == evaluate(LINEAR_MODULE, X, y)


@needs_cuda
def test_a_module_on_a_gpu_is_scored():
    model = LogisticRegression().fit(X, y)
    scores = evaluate(model.to_module().cuda(), X, torch.tensor(y).cuda())
    assert_scores(scores, y, model.predict_proba(X), [0, 1])


def test_the_report_shows_every_score():
    model = LogisticRegression().fit([[0], [1]], ["[b]no", "yes"])
    scores = evaluate(model, [[-1], [0], [2], [3]], ["[b]no", "yes", "yes", "yes"])
    assert [" ".join(line.split()) for line in str(scores).splitlines() if line] == [
        "Accuracy 0.750",
        "Majority baseline 0.750",
        "AUC 1.000",
        f"Log loss {scores.log_loss:.3f}",
        "class precision recall F1 rows",
        "[b]no 0.500 1.000 0.667 1",
        "yes 1.000 0.667 0.800 3",
        "macro 0.750 0.833 0.733 4",
        "weighted 0.875 0.750 0.767 4",
        "actual \\ predicted [b]no yes",
        "[b]no 1 0",
        "yes 1 2",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": y + 1}, r"y\[1\] is 2, which is none"),
        ({"y": np.where(y, np.nan, 0)}, "NaN.* row 1"),
        ({"y": [None, "a"] * 100}, "None.* row 0"),
        ({"y": y[1:]}, "199 labels"),
        ({"y": np.eye(2)[y]}, "one label for each row"),
        ({"y": None}, "Without y"),
        ({"X": X[:, :2]}, "4 features"),
        ({"X": X * np.inf}, "infinite"),
        ({"X": X[:0]}, "no rows"),
        ({"threshold": 50}, "threshold"),
        ({"threshold": "half"}, "threshold"),
        ({"threshold": 0.5, "model": Logistic(4, 3)}, "two classes"),
        ({"train_labels": [3]}, r"train_labels\[0\] is 3"),
        ({"train_labels": X}, "train_labels must"),
        ({"model": nn.Sequential(LINEAR_MODULE, nn.Sigmoid())}, "sigmoid"),
        ({"model": Logistic.from_weights(torch.full((1, 4), torch.nan), None)}, "row 0 is NaN"),
        ({"model": StandardScaler()}, "predict_proba"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(**{"model": LINEAR_MODULE, "X": X, "y": y, **arguments})


def test_the_decision_boundary_is_where_the_logit_is_zero():
    ax = plot_regions(LINEAR_MODULE, X, y, columns=(1, 0), ax=Figure().subplots())
    first, boundary, second, _, points = ax.collections
    second_feature, first_feature = boundary.get_paths()[0].vertices.T
    assert_allclose(2 * first_feature - second_feature + 3 * np.median(X[:, 3]) + 0.5, 0, atol=1e-4)
    assert first.get_paths()[0].contains_point((0, -2))
    assert second.get_paths()[0].contains_point((0, 2))
    assert_array_equal(points.get_offsets(), X[:, [1, 0]])
    colors = np.array([first.get_facecolor()[0], second.get_facecolor()[0]])
    assert_allclose(points.get_facecolors()[:, :3], colors[y, :3])


@pytest.mark.parametrize("Frame", [pd.DataFrame, pl.DataFrame])
def test_regions_carry_the_names_of_columns_and_classes(Frame):
    X, codes = make_table(columns=2, classes=3)
    frame, labels = Frame({"$ in $": X[:, 0], "age": X[:, 1]}), np.array(["a", "b", "c"])[codes]
    ax = plot_regions(
        LogisticRegression().fit(frame, labels), frame, labels, ax=Figure().subplots()
    )
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("$ in $", "age")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a", "b", "c"]


def test_a_model_without_a_boundary_fills_a_new_figure():
    ax = plot_regions(Logistic.from_weights(torch.zeros(1, 4), None), X)
    assert ax is plt.gca()
    plt.close(ax.figure)
    region, _ = ax.collections
    assert region.get_paths()[0].contains_points(X[:, :2]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": (0, 0)}, "columns must"),
        ({"columns": (0, 1, 1)}, "columns must"),
        ({"columns": (0, 4)}, "columns must"),
        ({"X": X[:, 0]}, "dense matrix"),
        ({"y": y[1:]}, "199 labels"),
    ],
)
def test_invalid_plot_arguments_raise_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        plot_regions(**{"model": LINEAR_MODULE, "X": X, **arguments})
