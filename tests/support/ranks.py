"""The script that each of the three ranks of `test_distributed` runs. Each case has one result."""

import os
import pickle
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from ordinal_oracle import HOUSING_CLASSES, load_housing
from problems import make_documents, make_table
from sklearn.callback import FitCallback
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from torchlogit import LogisticRegression, OrdinalLogisticRegression, distributed, nn
from torchlogit.objective import InMemoryRowSums

RANK_COUNT = 3
FITS = {
    "binary": (partial(make_table, 300), {}),
    "multinomial": (partial(make_table, 300, 4, 3), {"class_weight": "balanced"}),
    "elastic net": (partial(make_table, 300, 8, 3), {"alpha": 9, "l1_ratio": 0.5}),
    "unpenalized": (partial(make_table, 300), {"alpha": 0}),
    "tall": (partial(make_table, 60_000, 30), {}),
    "sparse": (partial(make_documents, 1500, 5000), {}),
    "sparse lasso": (partial(make_documents, 1500, 5000, 3), {"l1_ratio": 1}),
}


def make_rows(name):
    """Return X, y and weights, sorted by class."""
    X, y = FITS[name][0]()
    return X[np.argsort(y)], np.sort(y), 1.0 + np.arange(len(y)) % 3


def get_shard(rank, *arrays):
    """Return no rows for rank 0, a few rows of one class for rank 1, and the rest for rank 2."""
    return [x[[slice(0), slice(40), slice(40, None)][rank]] for x in arrays]


def fit(name, rank):
    return distributed.fit(LogisticRegression(**FITS[name][1]), *get_shard(rank, *make_rows(name)))


def fit_chunks(rank):
    X, y, weights = get_shard(rank, *make_rows("binary"))
    return distributed.fit(
        LogisticRegression(), [(X[i::2], y[i::2], weights[i::2]) for i in (0, 1)]
    )


def fit_ordinal(rank, is_streamed):
    """Fit the housing data, of which rank 0 has no rows and rank 1 has one class only."""
    X, y, weights = load_housing()
    is_medium = y == "Medium"
    rows = [np.zeros_like(is_medium), is_medium, ~is_medium][rank]
    X, y, weights = X[rows], y[rows], weights[rows]
    if is_streamed:
        model = OrdinalLogisticRegression(alpha=0, class_order=HOUSING_CLASSES)
        return distributed.fit(model, [(X[i::2], y[i::2], weights[i::2]) for i in (0, 1)])
    y = pd.Categorical(y, HOUSING_CLASSES, ordered=True) if rank else y
    return distributed.fit(OrdinalLogisticRegression(alpha=0), X, y, weights)


def summarize(result):
    tables = result.marginal_effects(), result.lr_tests(), result.auc()
    return [result.coef, result.se, result.aic, result.conf_int(method="profile"), *tables]


def infer(rank, clustered):
    X, y, weights = make_rows("multinomial")
    X, y, weights, groups = get_shard(rank, X, y, weights, np.arange(300) % 20)
    model = distributed.fit(LogisticRegression(alpha=0), X, y, weights)
    options = {"cluster": groups} if clustered else {"cov": "HC3"}
    result = distributed.infer(
        model, X, y, sample_weight=weights, weight_kind="frequency", **options
    )
    return [result.se, str(result) if rank == 0 else ""] if clustered else summarize(result)


def fit_without_estimate(rank):
    X, y, _ = make_rows("binary")
    X = np.c_[X, X[:, 0] + X[:, 1], y * (X[:, 2] > 1)]
    with warnings.catch_warnings(record=True, action="always") as records:
        distributed.fit(LogisticRegression(alpha=0), *get_shard(rank, X, y))
    return [str(warning.message) for warning in records]


def fit_invalid_input(error_case, rank):
    X, y = make_table()
    model, is_last = (
        LogisticRegression(alpha=1 + (error_case == "alpha") * rank),
        rank == RANK_COUNT - 1,
    )
    if is_last and error_case == "NaN":
        X[7, 2] = np.nan
    if is_last and error_case == "source":
        return distributed.fit(model, lambda: [(X, np.random.default_rng().permutation(y))])
    X, y = {"columns": (X[:, 1:], y), "labels": (X, y[1:])}.get(is_last and error_case, (X, y))
    return distributed.fit(model, X, y)


def count_all_reduces(rank):
    """Return the number of all-reduces, and of this rank's passes over its rows."""
    X, y = make_table(seed=rank)
    with (
        patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduces,
        patch.object(
            InMemoryRowSums, "evaluate", autospec=True, side_effect=InMemoryRowSums.evaluate
        ) as evaluations,
        patch.object(
            InMemoryRowSums,
            "compute_hessian",
            autospec=True,
            side_effect=InMemoryRowSums.compute_hessian,
        ) as hessians,
    ):
        distributed.fit(LogisticRegression(), X, y)
    return all_reduces.call_count, evaluations.call_count + hessians.call_count


def exit_during_fit(rank):
    with (
        patch.object(InMemoryRowSums, "compute_hessian", lambda *_: os._exit(0))
        if rank == 1
        else patch.dict({})
    ):
        return distributed.fit(LogisticRegression(), *make_table())


class StopImmediately(FitCallback):
    def on_fit_task_end(self, estimator, context):
        return True


def stop_on_last_rank(rank):
    model = LogisticRegression().set_callbacks(*[StopImmediately()] * (rank == RANK_COUNT - 1))
    return distributed.fit(model, *get_shard(rank, *make_rows("binary"))).n_iter_[0]


DDP_ALPHA = 40.0
DDP_SETTINGS = {
    "uneven shards": {"epochs": 300},
    "uneven batch counts": {"epochs": 150, "batch_size": 64, "lr": 0.005},
    "DistributedSampler": {"epochs": 300},
    "L-BFGS": {"epochs": 3, "optimizer": partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")},
    "early stopping": {"epochs": 300, "patience": 3},
}


def get_ddp_rows():
    """Return rows sorted by a column, so that no shard is representative of all rows."""
    X, y = make_table(301, 3)
    order = X[:, 0].argsort()
    return torch.tensor(X[order]), torch.tensor(y[order])


def train_module(case, data, wrap=lambda module: module):
    torch.manual_seed(0)
    module = nn.Logistic(3, dtype=torch.float64)
    validation = data if case == "early stopping" else None
    history = nn.train(
        wrap(module), data, validation=validation, alpha=DDP_ALPHA, **DDP_SETTINGS[case]
    )
    return module.weight.detach().numpy(), history


def train_with_ddp(case, rank):
    X, y = get_ddp_rows()
    data = X.split([20, 81, 200])[rank], y.split([20, 81, 200])[rank]
    if case == "DistributedSampler":
        dataset = TensorDataset(X, y)
        data = DataLoader(dataset, batch_size=128, sampler=DistributedSampler(dataset))
    return train_module(case, data, DistributedDataParallel)


CASES = {
    **{name: partial(fit, name) for name in FITS},
    "chunks": fit_chunks,
    "ordinal": partial(fit_ordinal, is_streamed=False),
    "ordinal chunks": partial(fit_ordinal, is_streamed=True),
    "infer": partial(infer, clustered=False),
    "clusters": partial(infer, clustered=True),
    "no estimate": fit_without_estimate,
    **{x: partial(fit_invalid_input, x) for x in ("NaN", "columns", "labels", "alpha", "source")},
    "callbacks": stop_on_last_rank,
    **{case: partial(train_with_ddp, case) for case in DDP_SETTINGS},
    "all-reduces": count_all_reduces,
    "rank failure": exit_during_fit,
}

if __name__ == "__main__":
    directory, rank, results = Path(sys.argv[1]), int(sys.argv[2]), {}
    dist.init_process_group(
        "gloo", (directory / "store").as_uri(), world_size=RANK_COUNT, rank=rank
    )
    for name, case in CASES.items():
        try:
            results[name] = case(rank)
        except Exception as error:
            results[name] = error
        (directory / str(rank)).write_bytes(pickle.dumps(results))
