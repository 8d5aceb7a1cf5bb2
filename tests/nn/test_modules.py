"""`Logistic`, `MLP` and `to_module`."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from markers import needs_cuda
from numpy.testing import assert_allclose, assert_array_equal
from problems import make_table
from scipy.special import expit, softmax
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss
from torch.testing import assert_close

from torchlogit import InputError, LogisticRegression
from torchlogit.nn import MLP, Logistic, train

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CS. tensor support is in beta")

module_classes = pytest.mark.parametrize("module_class", [Logistic, MLP])
conventions = pytest.mark.parametrize(("classes", "logits"), [(2, None), (2, 2), (4, None)])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@module_classes
@conventions
def test_loss_probabilities_and_predictions_follow_the_logits(module_class, classes, logits):
    X, y = map(torch.tensor, make_table(classes=classes))
    module = module_class(4, classes, logits=logits, dtype=torch.float64)
    z = module(X).detach().numpy()
    has_one_logit = classes == 2 and logits is None
    assert z.shape == ((200,) if has_one_logit else (200, classes))
    expected = np.c_[expit(-z), expit(z)] if has_one_logit else softmax(z, axis=1)
    assert_allclose(module.predict_proba(X).detach(), expected)
    assert_allclose(module.predict_log_proba(X).detach(), np.log(expected))
    assert_array_equal(module.predict(X), expected.argmax(1))
    for labels in y, y.float(), y.to(torch.uint16), y.numpy(), y.tolist():
        assert module.loss(module(X), labels).item() == pytest.approx(log_loss(y, expected))


def test_the_logits_match_explicit_matrix_products():
    X, linear, network = torch.randn(5, 3), Logistic(3), MLP(3, 4)
    assert_close(linear(X), X @ linear.weight[0] + linear.bias)
    w1, b1, w2, b2, w3, b3 = network.parameters()
    assert [w.shape for w in (w1, w2, w3)] == [(16, 3), (16, 16), (4, 16)]
    assert_close(network(X), ((X @ w1.T + b1).relu() @ w2.T + b2).relu() @ w3.T + b3)
    assert MLP(3, hidden=())(X).shape == MLP(3, hidden=7)(X).shape == (5,)


@pytest.mark.parametrize("logits", [torch.tensor([1e4]), torch.tensor([[0, 1e4]])])
def test_the_loss_is_stable_where_a_probability_rounds_to_zero(logits):
    module, logits = Logistic(1, logits=logits.numel()), logits.clone().requires_grad_()
    loss = module.loss(logits, torch.tensor([0]))
    loss.backward()
    assert (loss.item(), logits.grad.ravel()[-1].item()) == (1e4, 1)


@pytest.mark.parametrize(
    ("logits", "shape", "labels", "message"),
    [
        (1, (3, 2), [0, 1, 0], "gives 1 logit for"),
        (2, (3,), [0, 1, 0], "gives 2 logits for"),
        (1, (3,), [[0], [1], [0]], r"y has \(3, 1\)"),
        (1, (3,), [-1, 1, 1], r"y\[0\] is -1"),
        (2, (3, 2), [0, 0.5, 1], r"y\[1\] is 0.5"),
    ],
)
def test_conventions_cannot_be_mixed(logits, shape, labels, message):
    with pytest.raises(InputError, match=message):
        Logistic(4, logits=logits).loss(torch.zeros(shape), torch.tensor(labels))


@module_classes
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_rows_give_the_dense_logits_and_gradients(module_class, layout):
    X, y = (torch.randn(30, 6).double() - 0.5).relu(), torch.arange(30) % 2
    module = module_class(6)
    dense, sparse = (
        torch.autograd.grad(module.loss(module(rows), y), list(module.parameters()))
        for rows in (X, X.to_sparse(layout=layout))
    )
    assert_close(sparse, dense)
    assert_close(module(X.to_sparse(layout=layout)), module(X))


def test_csr_input_gives_the_dense_second_derivatives():
    X, y = (torch.randn(30, 6).double() - 0.5).relu(), torch.arange(30) % 3
    module = Logistic(6, classes=3, dtype=torch.float64)

    def compute_second_derivative(rows):
        [gradient] = torch.autograd.grad(
            module.loss(module(rows), y), module.weight, create_graph=True
        )
        return torch.autograd.grad(gradient.square().sum(), module.weight)

    assert_close(compute_second_derivative(X.to_sparse_csr()), compute_second_derivative(X))


@module_classes
def test_predictions_take_arrays_and_leading_dimensions(module_class):
    X, module = np.arange(24).reshape(6, 4), module_class(4, 3)
    expected = module.predict_proba(torch.tensor(X).float())
    packed = np.zeros(6, [("flag", "u1"), ("row", "f8", 4)])
    packed["row"] = X
    forms = X.tolist(), X.astype(">f8"), X.astype(np.longdouble), scipy.sparse.coo_array(X)
    for rows in X, packed["row"], *forms:
        assert_close(module.predict_proba(rows), expected)
    assert_close(module.predict_proba(X.reshape(2, 3, 4)), expected.view(2, 3, 3))


@module_classes
@conventions
def test_a_module_survives_saving_copying_and_export(module_class, classes, logits, tmp_path):
    X, module = torch.randn(9, 4), module_class(4, classes, logits=logits)
    torch.save(module.state_dict(), tmp_path / "state.pt")
    loaded = module_class(4, classes, logits=logits)
    loaded.load_state_dict(torch.load(tmp_path / "state.pt"))
    exported = torch.export.export(module, (X[:5],), dynamic_shapes=[{0: torch.export.Dim("n")}])
    for copied in loaded, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert torch.equal(copied.predict_proba(X), module.predict_proba(X))
    assert_close(exported.module()(X), module(X))


@pytest.mark.parametrize(("module_class", "classes"), [(Logistic, 2), (MLP, 3)])
def test_a_whole_step_compiles_to_one_graph(module_class, classes):
    X, y, module = torch.randn(9, 4), torch.arange(9) % classes, module_class(4, classes)

    def step(X, y):
        return module.loss(module(X), y), module.predict_proba(X), module.predict(X)

    compiled, eager = torch.compile(step, backend="aot_eager", fullgraph=True)(X, y), step(X, y)
    assert_close(compiled, eager)
    assert_close(*(torch.autograd.grad(x[0], list(module.parameters())) for x in (compiled, eager)))


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: Logistic(0), "in_features"),
        (lambda: Logistic(3, 1), "classes must be"),
        (lambda: Logistic(3, 3, logits=1), "3 classes need 3 logits"),
        (lambda: MLP(3, hidden=(4, 0)), "hidden"),
        (lambda: MLP(3, activation=torch.nn.ReLU()), "activation must be a class"),
        (lambda: MLP(3, activation=None), "nn.Identity"),
        (lambda: Logistic(3)(torch.ones(2, 4)), r"3 features, but X has shape \(2, 4\)"),
        (lambda: MLP(3)(torch.ones(2, 16)), "3 features"),
        (lambda: MLP(3)(np.ones((2, 3))), "must be a tensor"),
    ],
)
def test_invalid_arguments_raise_input_error(create, message):
    with pytest.raises(InputError, match=message):
        create()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_to_module_gives_the_estimators_probabilities(Model, classes, fit_intercept):
    X, y = make_table(classes=classes)
    X = (X + 1e5 * fit_intercept).astype(np.float32)
    model = Model(fit_intercept=fit_intercept).fit(X, np.array(["a", "b", "c"])[y])
    random_state, module = torch.get_rng_state(), model.to_module()
    assert_allclose(module.predict_proba(torch.tensor(X)).detach(), model.predict_proba(X), 1e-8)
    assert_array_equal(model.classes_[module.predict(X)], model.predict(X))
    assert (module.bias is not None) == fit_intercept
    assert torch.equal(torch.get_rng_state(), random_state)


def test_to_module_is_a_head_to_fine_tune():
    X, y = make_table(classes=3)
    encoder = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    model = LogisticRegression().fit(encoder(torch.tensor(X).float()), y)
    coef, head = model.coef_.copy(), model.to_module()
    history = train(torch.nn.Sequential(encoder, head), (X, y), epochs=20)
    assert history.loss[-1] < history.loss[0]
    assert not np.allclose(head.weight.detach(), coef)
    assert_array_equal(model.coef_, coef)


def test_a_head_with_an_absent_class_can_be_fine_tuned():
    X, y = make_table(classes=3)
    head = LogisticRegression(alpha=100).fit(X, y, sample_weight=1.0 * (y < 2)).to_module()
    history = train(head, (X[y < 2], y[y < 2]), epochs=20)
    assert history.loss[-1] < history.loss[0]
    assert not head.predict_proba(X)[:, 2].any()


def test_to_module_needs_a_fit():
    with pytest.raises(NotFittedError):
        LogisticRegression().to_module()


@needs_cuda
@module_classes
def test_a_module_predicts_the_same_on_a_gpu(module_class):
    X, module = make_table()[0], module_class(4, 3)
    expected = module.predict_proba(X)
    assert_close(module.cuda().predict_proba(X), expected.cuda())


def test_csr_input_modified_before_the_backward_pass_is_rejected():
    X = torch.eye(20, 30).to_sparse_csr()
    total = Logistic(30, 3)(X).sum()
    X.values().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        total.backward()
