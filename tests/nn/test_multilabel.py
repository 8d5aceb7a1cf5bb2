"""Modules whose logits are independent binary labels."""

import io

import pytest
import safetensors.torch
import torch
from sklearn.metrics import log_loss, roc_auc_score
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from torchlogit import InputError
from torchlogit.nn import MLP, Logistic, evaluate, optimality_gap, plot_regions, train

X = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, :3] > -0.5).float()


def assert_uses_sigmoid(module):
    assert_close(module.predict_proba(X), module(X).sigmoid())
    assert_close(module.predict_log_proba(X), functional.logsigmoid(module(X)))
    assert_close(module.predict(X), (module(X) > 0).long())


@pytest.mark.parametrize("Module", [Logistic, MLP])
@pytest.mark.parametrize(
    "loss",
    [
        nn.BCEWithLogitsLoss(),
        nn.MultiLabelSoftMarginLoss(),
        lambda logits, y: functional.binary_cross_entropy(logits.sigmoid(), y),
    ],
)
@pytest.mark.parametrize("data", [(X, Y), DataLoader(TensorDataset(X, Y), batch_size=64)])
def test_training_on_a_label_matrix_selects_the_sigmoid(Module, loss, data):
    module = Module(4, classes=3)
    train(module, data, validation=data, loss=loss, epochs=2)
    assert_uses_sigmoid(module)


def test_the_default_loss_of_a_multilabel_module():
    module = Logistic(4, classes=2, multilabel=True)
    expected = functional.binary_cross_entropy_with_logits(module(X), Y[:, :2])
    assert_close(module.loss(module(X), Y[:, :2]), expected)
    assert train(module, (X, Y[:, :2].long()), epochs=2).loss[0] == pytest.approx(expected.item())
    assert_uses_sigmoid(module)


@pytest.mark.parametrize(
    ("y", "loss"),
    [
        (X[:, :3].argmax(1), None),
        (X[:, :3].softmax(1), nn.CrossEntropyLoss()),
        (X[:, :3].softmax(1), lambda logits, y: functional.cross_entropy(logits, y)),
    ],
)
def test_training_on_classes_selects_the_softmax(y, loss):
    module = Logistic(4, classes=3)
    if loss is None:
        train(module, (X, Y), loss=nn.BCEWithLogitsLoss(), epochs=1)
    train(module, (X, y), loss=loss, epochs=1)
    assert_close(module.predict_proba(X), module(X).softmax(1))
    assert set(module.state_dict()) == {"weight", "bias"}


@pytest.mark.parametrize("Module", [Logistic, MLP])
def test_a_saved_state_keeps_the_sigmoid(Module):
    module, file = Module(4, classes=3), io.BytesIO()
    train(module, (X, Y), loss=nn.BCEWithLogitsLoss(), epochs=1)
    torch.save(module.state_dict(), file)
    file.seek(0)
    tensors_only = safetensors.torch.load(safetensors.torch.save(module.state_dict()))
    for state in torch.load(file), tensors_only:
        for loaded in Module(4, classes=3), Module(4, classes=3):
            loaded.load_state_dict(state)
            assert_uses_sigmoid(loaded)
    assert_close(torch.export.export(module, (X,)).module()(X), module(X))


@pytest.mark.parametrize(
    "make_module",
    [
        lambda: Logistic(4, 3),
        lambda: nn.Linear(4, 3),
        lambda: nn.Sequential(nn.Tanh(), Logistic(4, 3)),
    ],
)
def test_each_label_is_evaluated(make_module):
    module = make_module()
    train(module, (X, Y), loss=nn.BCEWithLogitsLoss(), epochs=5)
    probabilities = module(X).detach().double().sigmoid()
    for scores in evaluate(module, X, Y), evaluate(module, [(X[:50], Y[:50]), (X[50:], Y[50:])]):
        assert scores.accuracy == pytest.approx(((probabilities > 0.5) == Y).double().mean())
        assert scores.log_loss == pytest.approx(log_loss(Y.ravel(), probabilities.ravel()))
        assert scores.auc == pytest.approx(roc_auc_score(Y, probabilities))
    assert "Label 2" in str(scores)


def test_single_label_functions_reject_a_multilabel_module():
    module, classes = Logistic(4, 3, multilabel=True), Y.argmax(1)
    with pytest.raises(InputError, match="multi-label"):
        evaluate(module, X, classes)
    with pytest.raises(InputError, match="multi-label"):
        plot_regions(module, X)
    with pytest.raises(InputError, match="multilabel"):
        optimality_gap(module, (X, classes))
