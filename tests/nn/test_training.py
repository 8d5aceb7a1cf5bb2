"""`train`, against loops written by hand."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from markers import needs_cuda
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from problems import make_table
from scipy.special import expit
from sklearn import datasets
from sklearn.linear_model import LogisticRegression as Reference
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale
from torch import nn, optim
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

from torchlogit import InputError, LogisticRegression
from torchlogit.nn import MLP, Logistic, evaluate, optimality_gap, train

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CS. tensor support is in beta")


@pytest.fixture(autouse=True)
def seeded_and_serial():
    """Use one thread, since synchronizing at every tiny step is slow on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def make_tensors(rows=50, classes=2, seed=0):
    X, y = make_table(rows, 4, classes, seed)
    return torch.tensor(X).float(), torch.tensor(y)


X, y = make_tensors()


def train_by_hand(module, optimizer, epochs, loss=functional.cross_entropy):
    """Return the mean loss of each of `epochs`, which are sequences of batches."""
    means = []
    for batches in epochs:
        total = rows = 0
        for inputs, labels in batches:
            optimizer.zero_grad()
            value = loss(module(inputs), labels)
            value.backward()
            optimizer.step()
            total, rows = total + value.item() * len(labels), rows + len(labels)
        means.append(total / rows)
    return means


def pair_with_copy(module):
    return module, copy.deepcopy(module)


def assert_same_state(left, right):
    assert_close(list(left.state_dict().values()), list(right.state_dict().values()))


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_gradient_descent_is_the_heavy_ball(momentum):
    X, y = make_table()
    module = Logistic.from_weights(torch.zeros(1, 4).double(), torch.zeros(1).double())
    history = train(module, (X, y), optimizer="sgd", momentum=momentum, epochs=30, alpha=5)
    design, l2_weight = np.c_[X, np.ones(200)], np.r_[np.full(4, 5 / 200), 0]
    parameters, velocity, losses = np.zeros(5), 0, []
    for _ in range(30):
        p = expit(design @ parameters)
        losses.append(log_loss(y, p) + l2_weight @ parameters**2 / 2)
        velocity = momentum * velocity - 0.1 * (design.T @ (p - y) / 200 + l2_weight * parameters)
        parameters = parameters + velocity
    assert_allclose(history.loss, losses)
    assert_allclose(torch.cat([module.weight[0], module.bias]).detach(), parameters)
    assert (history.validation_loss, history.best_epoch, history.gap) == ((), 29, None)


@pytest.mark.parametrize(
    ("settings", "create"),
    [
        ({}, partial(optim.Adam, lr=0.02)),
        ({"optimizer": "Adam", "lr": 0.05}, partial(optim.Adam, lr=0.05)),
        ({"optimizer": optim.RMSprop, "momentum": 0.5}, partial(optim.RMSprop, momentum=0.5)),
        (None, optim.Adagrad),
    ],
)
def test_any_optimizer_trains_any_module(settings, create):
    data = make_tensors(classes=3)
    module, reference = pair_with_copy(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)))
    settings = {"optimizer": create(module.parameters())} if settings is None else settings
    history = train(module, data, epochs=10, **settings)
    assert_allclose(
        history.loss, train_by_hand(reference, create(reference.parameters()), [[data]] * 10), 1e-5
    )
    assert_same_state(module, reference)


@pytest.mark.parametrize(
    "form", [lambda X: X, torch.Tensor.to_sparse, scipy.sparse.csr_array, pd.DataFrame]
)
def test_mini_batches_use_a_private_generator(form):
    module, reference = pair_with_copy(MLP(4, logits=2))
    rows, random_state = (
        form(X if form is torch.Tensor.to_sparse else X.numpy()),
        torch.get_rng_state(),
    )
    history = train(module, (rows, y), batch_size=16, epochs=3, seed=7, optimizer="sgd")
    assert torch.equal(torch.get_rng_state(), random_state)
    generator = torch.Generator().manual_seed(7)
    orders = [torch.randperm(50, generator=generator).split(16) for _ in range(3)]
    epochs = [[(X[chosen], y[chosen]) for chosen in order] for order in orders]
    assert_allclose(
        history.loss, train_by_hand(reference, optim.SGD(reference.parameters(), 0.1), epochs), 1e-5
    )
    assert_same_state(module, reference)


@pytest.mark.parametrize("wrap", [lambda loader: loader, list])
def test_a_loader_keeps_its_batches(wrap):
    loader, (module, reference) = (
        DataLoader(TensorDataset(X, y), 16),
        pair_with_copy(Logistic(4, logits=2)),
    )
    history = train(module, wrap(loader), validation=loader, epochs=3, optimizer="sgd", alpha=2)

    def penalized_loss(logits, labels):
        return functional.cross_entropy(logits, labels) + reference.weight.square().sum() / 50

    expected = train_by_hand(
        reference, optim.SGD(reference.parameters(), 0.1), [loader] * 3, penalized_loss
    )
    assert_allclose(history.loss, expected, 1e-5)
    assert history.validation_loss[-1] == pytest.approx(reference.loss(reference(X), y).item())


@pytest.mark.parametrize(
    ("outputs", "loss", "labels", "passed_labels"),
    [
        (1, nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0)), y[:, None].float(), y),
        (1, functional.mse_loss, X[:, :1] / 2, X[:, 0] / 2),
        (2, nn.BCEWithLogitsLoss(), (X[:, :2] > 0).float(), X[:, :2] > 0),
        (2, nn.CrossEntropyLoss(label_smoothing=0.1), y, y.float()[:, None]),
        (2, nn.CrossEntropyLoss(), y.where(X[:, 0] > 0, -100), None),
        (2, functional.cross_entropy, X[:, :2].softmax(1), None),
        (2, lambda logits, fraction: (logits[:, 0] * fraction).mean(), X[:, 0].sigmoid(), None),
    ],
)
def test_a_custom_loss_receives_labels_in_the_expected_dtype(outputs, loss, labels, passed_labels):
    module, reference = pair_with_copy(nn.Linear(4, outputs))
    history = train(
        module, (X, labels if passed_labels is None else passed_labels), loss=loss, epochs=5
    )
    expected = train_by_hand(
        reference, optim.Adam(reference.parameters(), 0.02), [[(X, labels)]] * 5, loss
    )
    assert_allclose(history.loss, expected, atol=1e-5)


@pytest.mark.parametrize("patience", [None, 1, 5])
def test_the_best_state_is_kept_and_patience_stops(patience):
    rows, labels = make_tensors(120)
    module, validation = MLP(4), (rows[30:], labels[30:])
    history = train(
        module, (rows[:30], labels[:30]), validation=validation, epochs=50, patience=patience
    )
    best = np.argmin(history.validation_loss)
    assert 0 < best == history.best_epoch < 40
    assert (
        len(history.loss)
        == len(history.validation_loss)
        == (best + patience + 1 if patience else 50)
    )
    actual_loss = log_loss(validation[1], module.predict_proba(validation[0]).numpy(force=True))
    assert actual_loss == pytest.approx(history.validation_loss[best], 1e-5)
    assert f"in epoch {best}" in repr(history)


@pytest.mark.parametrize("mode", [True, False])
def test_dropout_and_batch_norm_see_only_the_training_rows(mode):
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2)).train(mode)
    history = train(module, (X, y), validation=(X + 9, y), epochs=6)
    assert all(part.training == mode for part in module.modules())
    assert module[0].num_batches_tracked == history.best_epoch + 1
    actual_loss = functional.cross_entropy(module.eval()(X + 9), y).item()
    assert actual_loss == pytest.approx(min(history.validation_loss))


def test_frozen_submodules_stay_frozen():
    module = nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False).eval(), Logistic(4))
    before = copy.deepcopy(module[0])
    train(module, (X, y), validation=(X, y), optimizer=optim.Adam(module[1].parameters()), epochs=3)
    assert_same_state(module[0], before)
    assert not module[0].training


@pytest.mark.parametrize(
    ("create", "rows"),
    [
        (lambda: nn.Sequential(nn.EmbeddingBag(2, 3), Logistic(3)), (X > 0).long()),
        (lambda: nn.Sequential(nn.Flatten(), nn.LazyLinear(2)), X.view(50, 2, 2)),
        (lambda: nn.Sequential(nn.Linear(4, 2), nn.LogSoftmax(1)), X),
        (lambda: torch.compile(MLP(4), backend="aot_eager", fullgraph=True), X),
        (lambda: Logistic(4, dtype=torch.bfloat16), X),
    ],
)
def test_other_modules_learn(create, rows):
    history = train(create(), (rows, y), epochs=30)
    assert history.loss[-1] < 0.95 * history.loss[0]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("outputs", [1, 2])
def test_features_from_inference_mode_train_in_any_mode(mode, outputs):
    with torch.inference_mode():
        data = X.clone(), y.clone()
    module, reference = pair_with_copy(nn.Linear(4, outputs))
    with mode():
        history = train(module, data, epochs=3)
    assert history == train(reference, (X, y), epochs=3)


@pytest.mark.parametrize("optimizer", ["sgd", partial(optim.LBFGS, lr=0.1, max_iter=3)])
@pytest.mark.parametrize("validation", [None, (X, 1 - y)])
def test_an_enclosing_autocast_sees_every_step(optimizer, validation):
    results = []
    for cached, module in zip([True, False], pair_with_copy(MLP(4)), strict=True):
        with torch.autocast("cpu", cache_enabled=cached):
            history = train(module, (X, y), validation=validation, optimizer=optimizer, epochs=5)
            results.append((history, module(X).tolist()))
    assert results[0] == results[1]
    assert history.loss[-1] < history.loss[0]


def test_no_tensor_is_created_on_the_default_device():
    module, reference = pair_with_copy(Logistic(4))
    settings = {"validation": (X, y), "batch_size": 16, "epochs": 2, "check_optimum": True}
    with torch.device("meta"):
        history = train(module, (X.numpy(), y.tolist()), **settings)
    assert history == train(reference, (X, y), **settings)


@needs_cuda
@pytest.mark.parametrize("rows", [X, X.to_sparse()])
def test_a_gpu_module_accepts_host_data(rows):
    module, reference = pair_with_copy(Logistic(4))
    settings = {"validation": (rows, y), "batch_size": 16, "epochs": 5, "check_optimum": True}
    on_gpu, on_cpu = (
        train(module.cuda(), (rows, y), **settings),
        train(reference, (rows, y), **settings),
    )
    assert_allclose(on_gpu.validation_loss, on_cpu.validation_loss, 1e-4)
    assert on_gpu.gap.objective == pytest.approx(on_cpu.gap.objective, 1e-4)


@pytest.mark.parametrize("name", ["breast_cancer", "iris", "wine", "digits"])
def test_the_defaults_come_close_to_the_optimum(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    module = Logistic(X.shape[1], int(y.max()) + 1)
    assert train(module, (scale(X), y), alpha=1, check_optimum=True).gap.excess < 0.01


def test_the_defaults_suit_many_correlated_columns():
    X, y = make_table(1000, 400, 3)
    history = train(Logistic(400, 3), (scale(X), y), alpha=10, check_optimum=True)
    assert history.gap.excess < 0.01


def test_the_defaults_train_a_network():
    X, y = datasets.make_moons(300, noise=0.1, random_state=0)
    train(module := MLP(2), (scale(X), y))
    assert (module.predict(scale(X)).numpy() == y).mean() > 0.98


@pytest.mark.parametrize(
    ("classes", "logits", "bias"), [(2, 1, True), (2, 2, True), (3, 3, True), (2, 1, False)]
)
def test_the_gap_is_measured_from_the_exact_optimum(classes, logits, bias):
    X, y = make_table(classes=classes)
    module = Logistic(4, classes, logits=logits, bias=bias, dtype=torch.float64)
    gap, p = optimality_gap(module, (X, y), alpha=3), module.predict_proba(X).detach().numpy()
    assert gap.objective == pytest.approx(
        200 * log_loss(y, p) + 1.5 * module.weight.square().sum().item()
    )
    exact = Reference(alpha=1.5 if logits == 2 else 3, fit_intercept=bias, tol=1e-10).fit(X, y)
    assert gap.largest_probability_error == pytest.approx(abs(p - exact.predict_proba(X)).max())

    lbfgs = partial(optim.LBFGS, line_search_fn="strong_wolfe", tolerance_change=1e-14)
    history = train(module, (X, y), optimizer=lbfgs, epochs=3, alpha=3, check_optimum=True)
    assert 200 * history.loss[-1] == pytest.approx(gap.minimum)
    assert gap.excess == pytest.approx(history.loss[0] / history.loss[-1] - 1)
    assert 0 <= history.gap.excess < 1e-9
    assert "above the optimum" in repr(history)


def test_the_gap_is_the_same_from_a_loader_or_sparse_rows():
    module = Logistic(4)
    expected = vars(optimality_gap(module, (X, y)))
    for data in DataLoader(TensorDataset(X, y), 16), (scipy.sparse.csr_array(X), y):
        assert vars(optimality_gap(module, data)) == pytest.approx(expected)


def test_the_gap_rejects_a_loader_without_batches():
    loader = DataLoader(TensorDataset(X, y), len(y) + 1, drop_last=True)
    with pytest.raises(InputError, match="no batch"):
        optimality_gap(Logistic(4), loader)


@pytest.mark.parametrize("progress", [True, False])
def test_the_progress_bar_goes_to_standard_error(progress, capsys):
    history = train(Logistic(4), (X, y), validation=(X, y), epochs=3, progress=progress)
    out, err = capsys.readouterr()
    assert not out
    assert f"validation {history.validation_loss[-1]:.4f}" in err if progress else not err


def test_the_history_plots_its_losses():
    first = train(Logistic(4), (X, y), validation=(X, y), epochs=4)
    second, ax = train(Logistic(4), (X, y), epochs=2), Figure().subplots()
    assert second.plot(first.plot(ax), r"$\nonsense$") is ax
    drawn = [tuple(line.get_ydata()) for line in ax.lines]
    assert drawn == [first.loss, first.validation_loss, second.loss]
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert names == ["training", "validation", r"$\nonsense$"]
    ax.figure.draw_without_rendering()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, functional.one_hot(y)), "y.argmax"),
        ((X, y[1:]), "50 rows in X"),
        ((X, y + 1), r"from 0 to 1, but y\[1\] is 2"),
        ((X, 2 * y - 1), "is -1"),
        ((X, y / 2), "is 0.5"),
        ((X, y / y), "is nan"),
        ((X, ["no", "yes"] * 25), "Number the classes"),
        ((X, pd.Series(["no", "yes"] * 25)), "Number the classes"),
        ((X[:, :3], y), "4 features"),
        ((X[:0], y[:0]), "no rows"),
        ((X.index_fill(1, torch.tensor(2), torch.nan), y), r"X\[0, 2\] is NaN"),
        (((X / 0).to_sparse(), y), r"X\[0, 0\] is NaN or infinite"),
        (X, "must be a pair"),
        (iter([(X, y)]), "only once"),
        (Subset(TensorDataset(X, y), [0]), "wrap it in a DataLoader"),
        (DataLoader(TensorDataset(X, y), 64, drop_last=True), "no batch"),
        (DataLoader(TensorDataset(X, torch.arange(50) // 20), 16), "batch 2 of"),
    ],
)
@pytest.mark.parametrize("role", ["data", "validation"])
def test_invalid_data_raises_input_error(data, role, message):
    with pytest.raises(InputError, match=message):
        train(Logistic(4), **{"data": (X, y), role: data})


@pytest.mark.parametrize(
    ("layers", "loss", "message"),
    [
        ([nn.Linear(4, 1), nn.Sigmoid()], None, "ends in a sigmoid"),
        ([nn.Linear(4, 1), nn.Sigmoid(), nn.Flatten(0)], nn.BCEWithLogitsLoss(), "sigmoid"),
        ([nn.Linear(4, 2), nn.Softmax(1)], None, "ends in a softmax"),
        ([nn.Linear(4, 2), nn.Softmax(1), nn.ReLU()], functional.cross_entropy, "softmax"),
        ([nn.Linear(4, 1)], nn.CrossEntropyLoss(), "one logit"),
        ([nn.Linear(4, 2)], nn.BCEWithLogitsLoss(), "each of the module's 2 logits"),
        ([nn.Linear(5, 2)], None, r"fails on X, of shape \(50, 4\)"),
        ([nn.Linear(4, 4), nn.Unflatten(1, (2, 2))], None, "must return logits of shape"),
        ([nn.RNN(4, 2)], None, "returned tuple"),
        ([nn.Identity()], None, "no parameter"),
    ],
)
def test_a_module_incompatible_with_the_loss_is_rejected(layers, loss, message):
    with pytest.raises(InputError, match=message):
        train(nn.Sequential(*layers), (X, y), loss=loss)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": optim.SGD(Logistic(4).parameters())}, "does not own .* weight, bias"),
        ({"optimizer": optim.SGD(Logistic(4).parameters()), "lr": 1}, "Set lr on"),
        ({"optimizer": "newton"}, "optimizer must be"),
        ({"optimizer": optim.Adam, "momentum": 0.9}, "momentum"),
        ({"momentum": 0.9}, 'optimizer="sgd"'),
        ({"optimizer": "sgd", "momentum": 1}, "below 1"),
        ({"lr": 0}, "lr must"),
        ({"alpha": -1}, "alpha must"),
        ({"epochs": 0}, "epochs must"),
        ({"batch_size": 0.5}, "batch_size must"),
        ({"seed": None}, "seed must"),
        ({"patience": 3}, "needs validation"),
        ({"data": [(X, y)], "batch_size": 8}, "has its own"),
        ({"loss": nn.CrossEntropyLoss}, "loss must be a function"),
        ({"loss": nn.NLLLoss()}, "module returns logits"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"loss": nn.CrossEntropyLoss(), "data": (X, y + 1)}, "from 0 to 1, but"),
        ({"loss": nn.BCEWithLogitsLoss(), "data": (X, X[:, :2])}, "targets from 0 to 1"),
        ({"loss": lambda z, y: (z.argmax(1) != y).float().mean()}, "does not depend"),
        ({"loss": nn.CrossEntropyLoss(), "check_optimum": True}, "default loss"),
        ({"module": MLP(4), "check_optimum": True}, "Only a Logistic"),
        ({"module": Reference()}, "takes an nn.Module"),
    ],
)
def test_invalid_settings_raise_input_error(settings, message):
    with pytest.raises(InputError, match=message):
        train(**{"module": Logistic(4, logits=2), "data": (X, y), **settings})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "sgd", "lr": 1e30}, "The loss is not finite in epoch 1"),
        ({"optimizer": "sgd", "lr": 1e30, "validation": (X, y)}, "validation loss is not finite"),
        ({"loss": lambda z, _: (0 * z).sqrt().mean(), "epochs": 1}, "parameters are not finite"),
    ],
)
def test_divergence_stops_and_leaves_the_module_usable(settings, message):
    module, before = pair_with_copy(MLP(4))
    with pytest.raises(InputError, match=message):
        train(module, (X, y), **settings)
    assert_same_state(module, before)


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True, "drop_last": True}, {"sampler": SubsetRandomSampler(torch.arange(40))}],
)
def test_the_fast_path_for_tensor_loaders_yields_the_same_batches(options):
    rows, seen = TensorDataset(torch.arange(50.0)[:, None], torch.arange(50) % 2), []
    module = Logistic(1)
    module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].tolist()))
    torch.manual_seed(0)
    train(module, loader := DataLoader(rows, 16, **options), epochs=2)
    torch.manual_seed(0)
    expected = [X.tolist() for _ in range(2) for X, _ in loader]
    assert seen[-len(expected) :] == expected


def test_a_weighted_validation_loss_is_that_of_all_rows():
    X, y = make_tensors(200, classes=3)
    order, module = y.argsort(), nn.Linear(X.shape[1], 3).to(X.dtype)
    loss = nn.CrossEntropyLoss(torch.tensor([1, 5, 25], dtype=X.dtype))
    history = train(
        module, (X, y), validation=(X[order], y[order]), loss=loss, batch_size=32, epochs=1
    )
    assert_allclose(history.validation_loss[0], loss(module(X), y).item(), rtol=1e-5)


def test_batch_norm_never_gets_a_batch_of_one_row():
    X, y = make_tensors(33)
    module = nn.Sequential(nn.BatchNorm1d(X.shape[1]), nn.Linear(X.shape[1], 2)).to(X.dtype)
    train(module, (X, y), batch_size=16, epochs=1)
    assert module[0].num_batches_tracked == 2


def test_data_frames_match_by_name():
    X, y = make_tensors()
    frame = pd.DataFrame(X.numpy()).add_prefix("x")
    reversed_frame, module = frame.iloc[:, ::-1], Logistic(X.shape[1])
    history = train(module, (frame, y), validation=(reversed_frame, y), epochs=5)
    assert_allclose(history.validation_loss[:-1], history.loss[1:], rtol=1e-5)
    for each in module, LogisticRegression().fit(frame, y).to_module():
        assert_close(each.predict_proba(reversed_frame), each.predict_proba(X))
        assert_allclose(
            *(evaluate(each, rows, y).log_loss for rows in (reversed_frame, X)), rtol=1e-6
        )
