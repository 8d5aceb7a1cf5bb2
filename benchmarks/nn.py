"""Compare `torchlogit.nn` with the code that it replaces: `python -m benchmarks.nn`.

`solve` is compared with a loop over scikit-learn fits, and with itself plus its backward pass.
`train` is compared with a plain training loop, and `evaluate` with scikit-learn's metrics.
"""

import copy
import math
import timeit
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import logsumexp
from sklearn import metrics
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import datasets
from benchmarks.harness import (
    MAX_SUBOPTIMALITY,
    TOLERANCE_GRID,
    Benchmark,
    PeerCall,
    run_benchmarks,
)
from benchmarks.workloads import MAX_CHOLESKY_PARAMETERS
from torchlogit.nn import MLP, Logistic, evaluate, solve, train

ALPHA = 1.0
# A loop's time is proportional to its length, so scikit-learn fits only this many problems.
LOOP_LENGTH = 40
FEATURE_COUNT, CLASS_COUNT, LEARNING_RATE = 30, 3, 0.02
# The final losses of two training loops differ by up to this fraction, since they shuffle apart.
TRAINING_LOSS_TOLERANCE = 0.2


class Batch(NamedTuple):
    """Stacked problems, or with `weights` one problem under each row of weights."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None = None

    @property
    def size(self):
        return len(self.y if self.weights is None else self.weights)

    def get_problem(self, index):
        if self.weights is None:
            return self.X[index], self.y[index], None
        return self.X, self.y, self.weights[index]


def make_gaussian_episodes(episode_count, class_count, shot_count, feature_count):
    shape = episode_count, class_count * shot_count, feature_count
    X = np.random.default_rng(0).standard_normal(shape, np.float32)
    return Batch(X, np.tile(np.arange(class_count).repeat(shot_count), (episode_count, 1)))


def make_digit_episodes():
    rng, (X, y) = np.random.default_rng(0), load_digits(return_X_y=True)
    digit_rows = [np.flatnonzero(y == digit) for digit in range(10)]
    rows = [
        [rng.choice(digit_rows[digit], 5, replace=False) for digit in rng.permutation(10)[:5]]
        for _ in range(1000)
    ]
    episodes = (X / 16).astype(np.float32)[np.reshape(rows, (1000, 25))]
    return Batch(episodes, np.tile(np.arange(5).repeat(5), (1000, 1)))


def make_bootstraps():
    X, y = datasets.load_breast_cancer()
    counts = np.random.default_rng(0).multinomial(len(y), np.full(len(y), 1 / len(y)), 1000)
    return Batch(X.astype(np.float32), y, counts.astype(np.float32))


def solve_batch(batch):
    return solve(batch.X, batch.y, alpha=ALPHA, sample_weight=batch.weights)


def fit_in_loop(batch, solver, tol, count=LOOP_LENGTH):
    """Fit `count` problems with scikit-learn on one thread, which is fastest at this size."""
    model = LogisticRegression(alpha=ALPHA, solver=solver, tol=tol, max_iter=1_000)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        models = (model.fit(*batch.get_problem(index)) for index in range(count))
        return [(fitted.coef_, fitted.intercept_) for fitted in models]


def compute_objectives(batch, fits):
    objectives = []
    for index, (coef, intercept) in enumerate(fits):
        (X, y, weights), coef = batch.get_problem(index), np.asarray(coef, np.float64)
        logits = X @ coef.T + np.asarray(intercept)
        logits = np.c_[np.zeros(len(X)), logits] if len(coef) == 1 else logits
        losses = logsumexp(logits, axis=1) - logits[np.arange(len(y)), y]
        loss = np.sum(losses * (1 if weights is None else weights))
        objectives.append(loss + ALPHA / 2 * np.sum(coef**2))
    return np.array(objectives)


def prepare_fastest_loop(batch):
    """Return scikit-learn's fastest solver, at the loosest tolerance that keeps it accurate."""
    exact_fits = fit_in_loop(batch._replace(X=batch.X.astype(np.float64)), "newton-cg", 1e-10)
    max_objectives = compute_objectives(batch, exact_fits) * (1 + MAX_SUBOPTIMALITY)

    def is_accurate(fits):
        return (compute_objectives(batch, fits) <= max_objectives[: len(fits)]).all()

    our_fits = list(zip(*solve_batch(batch), strict=True))
    assert is_accurate(our_fits[:LOOP_LENGTH])
    solvers, times = ["lbfgs", "newton-cg"], {}
    if our_fits[0][0].numel() <= MAX_CHOLESKY_PARAMETERS:
        solvers.append("newton-cholesky")
    for solver in solvers:
        for tol in TOLERANCE_GRID:
            run_loop = partial(fit_in_loop, batch, solver, tol)
            if is_accurate(run_loop(2)) and is_accurate(run_loop()):
                times[solver, tol] = min(timeit.repeat(partial(run_loop, 10), number=1, repeat=3))
                break
    solver, tol = min(times, key=times.get)
    name = f"scikit-learn loop, {solver}, tol={tol:g}"
    return PeerCall(name, partial(fit_in_loop, batch, solver, tol), batch.size / LOOP_LENGTH)


def define_solve(name, make_batch):
    return Benchmark(
        f"solve, {name}",
        lambda: partial(solve_batch, make_batch()),
        lambda: prepare_fastest_loop(make_batch()),
    )


def define_backward(name, make_batch):
    def prepare():
        batch = make_batch()
        torch.manual_seed(0)
        output_gradients = [torch.randn_like(output) for output in solve_batch(batch)]

        def solve_and_differentiate():
            X = torch.from_numpy(batch.X).requires_grad_()
            alpha = torch.tensor(ALPHA, requires_grad=True)
            outputs = solve(X, batch.y, alpha=alpha, sample_weight=batch.weights)
            return torch.autograd.grad(outputs, (X, alpha), output_gradients)

        return solve_and_differentiate

    return Benchmark(
        f"solve and backward, {name}",
        prepare,
        lambda: PeerCall("the forward pass alone", partial(solve_batch, make_batch())),
    )


def make_tensors(row_count):
    X, y = datasets.make_gaussian(row_count, FEATURE_COUNT, CLASS_COUNT)
    return torch.from_numpy(X), torch.from_numpy(y)


def train_with_torchlogit(is_mlp, data, **options):
    torch.manual_seed(0)
    sizes = FEATURE_COUNT, CLASS_COUNT
    module = MLP(*sizes, (16, 16)) if is_mlp else Logistic(*sizes)
    return train(module, data, lr=LEARNING_RATE, **options).loss


def train_with_plain_loop(is_mlp, data, epochs, batch_size=None, validation=None):
    torch.manual_seed(0)
    body = [nn.Linear(FEATURE_COUNT, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU()] if is_mlp else []
    head = nn.Linear(16 if is_mlp else FEATURE_COUNT, CLASS_COUNT)
    module = nn.Sequential(*body, head) if is_mlp else head
    optimizer = torch.optim.Adam(module.parameters(), LEARNING_RATE)
    criterion = nn.CrossEntropyLoss()
    losses, best_loss, best_state = [], math.inf, None
    for _ in range(epochs):
        batches = data if isinstance(data, DataLoader) else [data]
        if batch_size:
            order = torch.randperm(len(data[1]))
            batches = ((data[0][rows], data[1][rows]) for rows in order.split(batch_size))
        total_loss = row_count = 0
        for X, y in batches:
            optimizer.zero_grad()
            loss = criterion(module(X), y)
            loss.backward()
            optimizer.step()
            total_loss, row_count = total_loss + loss.item() * len(y), row_count + len(y)
        losses.append(total_loss / row_count)
        if validation:
            module.eval()
            with torch.no_grad():
                validation_loss = criterion(module(validation[0]), validation[1]).item()
            module.train()
            if validation_loss < best_loss:
                best_loss, best_state = validation_loss, copy.deepcopy(module.state_dict())
    if best_state:
        module.load_state_dict(best_state)
    return losses


def define_training(name, *, is_mlp=True, use_loader=False, use_validation=False, **options):
    def prepare_loop(loop):
        X, y = make_tensors(1_250)
        data = X[:1000], y[:1000]
        data = DataLoader(TensorDataset(*data), 64, shuffle=True) if use_loader else data
        validation = (X[1000:], y[1000:]) if use_validation else None
        return partial(loop, is_mlp, data, validation=validation, **options)

    def prepare_peer():
        ours, plain = map(prepare_loop, (train_with_torchlogit, train_with_plain_loop))
        assert math.isclose(ours()[-1], plain()[-1], rel_tol=TRAINING_LOSS_TOLERANCE)
        return PeerCall("a plain training loop", plain)

    prepare = partial(prepare_loop, train_with_torchlogit)
    return Benchmark(f"train, 1,000 x 30, {name}", prepare, prepare_peer)


def evaluate_with_scikit_learn(module, X, y):
    with torch.no_grad():
        probabilities, y = module(X).softmax(1).numpy(), y.numpy()
    predicted = probabilities.argmax(1)
    return (
        metrics.accuracy_score(y, predicted),
        metrics.roc_auc_score(y, probabilities, multi_class="ovr"),
        metrics.log_loss(y, probabilities),
        metrics.precision_recall_fscore_support(y, predicted, average=None),
        metrics.confusion_matrix(y, predicted),
    )


def define_evaluation(row_count):
    def prepare_call(function):
        torch.manual_seed(0)
        return partial(function, Logistic(FEATURE_COUNT, CLASS_COUNT), *make_tensors(row_count))

    return Benchmark(
        f"evaluate, {row_count:,} x 30, 3 classes",
        partial(prepare_call, evaluate),
        lambda: PeerCall("scikit-learn's metrics", prepare_call(evaluate_with_scikit_learn)),
    )


BATCHES = {
    "1,000 of 25 x 64, 5 classes, Gaussian": partial(make_gaussian_episodes, 1000, 5, 5, 64),
    "1,000 of 25 x 64, 5 classes, digits": make_digit_episodes,
    "100 of 100 x 512, 20 classes, Gaussian": partial(make_gaussian_episodes, 100, 20, 5, 512),
    "1,000 bootstraps of breast cancer": make_bootstraps,
}
SINGLE_PROBLEMS = {
    "200,000 x 50": lambda: Batch(*datasets.make_gaussian(200_000, 50, 2)),
    "10,000 x 256, 30 classes": lambda: Batch(*datasets.make_gaussian(10_000, 256, 30)),
}
GROUPS = {
    "solve": [define_solve(*item) for item in BATCHES.items()],
    "backward": [define_backward(*item) for item in (BATCHES | SINGLE_PROBLEMS).items()],
    "train": [
        define_training("Logistic, full batch", is_mlp=False, epochs=200),
        define_training("MLP, batches of 64", epochs=10, batch_size=64),
        define_training("MLP, DataLoader", use_loader=True, epochs=10),
        define_training("MLP, validation and best state", use_validation=True, epochs=100),
    ],
    "evaluate": [define_evaluation(1_000), define_evaluation(200_000)],
}

if __name__ == "__main__":
    run_benchmarks(__doc__, GROUPS)
