"""Solvers need nothing but the `RowSums` protocol, and its optional capabilities say so."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from oracle import assert_exact
from problems import make_table

from torchlogit.backends import as_matrix, dispatch, resolve_device
from torchlogit.common.arrays import to_device, to_numpy
from torchlogit.fitting import problem as fitting_problem
from torchlogit.losses import create_log_loss
from torchlogit.matrices import UNSCALED
from torchlogit.objective.rows import (
    LossSums,
    RawBatch,
    get_csr_matrix,
    get_host_matrix,
    get_in_memory_rows,
)


class ShardedRowSums:
    """Implements `RowSums` by adding up the results of independent shards."""

    def __init__(self, shards):
        self.shards, self.loss, self.device = shards, shards[0].loss, shards[0].device
        self.shape = replace(shards[0].shape, row_count=sum(x.shape.row_count for x in shards))

    def evaluate(self, parameters, precision):
        results = (shard.evaluate(parameters, precision) for shard in self.shards)
        gradients, losses, changes = zip(*results, strict=True)
        return LossSums(sum(gradients), np.sum(losses, 0).tolist(), np.max(changes, 0).tolist())

    def sample_rows(self, count):
        return ShardedRowSums([x.sample_rows(count // len(self.shards)) for x in self.shards])

    def select_columns(self, columns):
        return ShardedRowSums([shard.select_columns(columns) for shard in self.shards])

    def __getattr__(self, name):
        return lambda *args: sum(getattr(shard, name)(*args) for shard in self.shards)


@pytest.fixture(params=["cpu", "torch"])
def device(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(dispatch, "COMPILED_DEVICES", set())
    return resolve_device(None)


def create_row_sums(X, labels, device):
    batch = RawBatch(as_matrix(X, device), to_device(np.int32(labels), device), None, None)
    return batch.standardize(create_log_loss(max(labels) + 1), 1, UNSCALED)


@pytest.mark.parametrize("class_count", [2, 4])
def test_sharded_rows_give_the_same_fit(Model, algorithm, monkeypatch, class_count):
    build_problem = fitting_problem.build_problem

    def build_sharded_problem(*args, **options):
        problem = build_problem(*args, **options)
        rows = problem.objective.rows
        shard_indices = np.split(np.arange(rows.shape.row_count), [40, 170])
        shards = [rows.select_rows(to_device(x, rows.device)) for x in shard_indices]
        return replace(problem, objective=replace(problem.objective, rows=ShardedRowSums(shards)))

    monkeypatch.setattr(fitting_problem, "build_problem", build_sharded_problem)
    X, y = make_table(300, 6, class_count)
    X, y = X[np.argsort(y)], np.sort(y)  # The first shard has one class only.
    assert_exact(Model().fit(X, y), X, y)


def test_capabilities_depend_on_the_storage_of_the_rows(device):
    def list_capabilities(rows):
        getters = get_in_memory_rows, get_host_matrix, get_csr_matrix
        return [get_capability(rows) is not None for get_capability in getters]

    X, y = make_table()
    dense, sparse = (create_row_sums(x, y, device) for x in (X, scipy.sparse.csr_array(X)))
    is_host = isinstance(device, str)
    assert list_capabilities(dense) == [True, is_host, False]
    assert list_capabilities(sparse) == [True, is_host, is_host]
    assert list_capabilities(ShardedRowSums([dense])) == [False] * 3


def test_sample_keeps_a_rare_class_and_represents_all_rows(device):
    labels = (np.arange(200_000) % 2000 == 0) * 1
    sample = create_row_sums(np.ones((len(labels), 1)), labels, device).sample_rows(20_000)
    sampled_labels, weights = to_numpy(sample.labels), to_numpy(sample.weights)
    assert len(sampled_labels) == pytest.approx(20_000, rel=0.2)
    assert weights[sampled_labels == 1].tolist() == [1] * 100
    assert weights.sum() == pytest.approx(len(labels), rel=0.2)
