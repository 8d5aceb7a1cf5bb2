"""The estimator on a source of chunks."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from oracle import assert_exact
from problems import draw_hard_problem, make_documents, make_table
from torch.utils.data import DataLoader, TensorDataset

from torchlogit import CollinearityWarning, InputError, LogisticRegression, SeparationWarning
from torchlogit.data import streams


class Chunks:
    def __init__(self, *arrays, size=70):
        self.arrays, self.size, self.pass_count = arrays, size, 0

    def __iter__(self):
        self.pass_count += 1
        for start in range(0, len(self.arrays[1]), self.size):
            yield [None if x is None else x[start : start + self.size] for x in self.arrays]


@pytest.fixture
def small_memory(monkeypatch):
    monkeypatch.setattr(streams, "MIN_CHUNK_ELEMENTS", 500)
    monkeypatch.setattr(streams, "MAX_CHUNK_ELEMENTS", 1000)
    monkeypatch.setattr(streams, "SAMPLE_ELEMENTS", 1200)


def assert_same_model(actual, expected):
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-7)
    np.testing.assert_allclose(actual.intercept_, expected.intercept_, atol=1e-7)
    assert actual.classes_.tolist() == expected.classes_.tolist()


@pytest.mark.parametrize("container", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "options", [{}, {"alpha": 0}, {"alpha": 9, "l1_ratio": 0.7, "class_weight": "balanced"}]
)
def test_chunks_give_the_same_model_as_an_array(Model, small_memory, container, classes, options):
    X, y = make_table(500, 4, classes)
    X, y = container(X[np.argsort(y)]), np.array(["a", "bb", "ccc"])[np.sort(y)]
    weights = np.arange(500) // 90 * 7.5
    offset = np.random.default_rng(0).normal(size=(500,) if classes == 2 else (500, 3))
    actual = Model(**options).fit(Chunks(X, y, weights, offset))
    assert_same_model(actual, Model(**options).fit(X, y, weights, offset))


@pytest.mark.parametrize("seed", range(2, 12))
def test_combined_numerical_difficulties(small_memory, seed):
    X, y, params, fit = draw_hard_problem(seed, rows=(60, 400), columns=(1, 3, 6))
    params["alpha"] = params["alpha"] or 1e-3
    source = Chunks(X, y, fit.get("sample_weight"), fit.get("offset"))
    assert_exact(LogisticRegression(**params).fit(source), X, y, **fit)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_many_sparse_columns(l1_ratio):
    X, y = make_documents(2000, 6000)
    actual, expected = (
        LogisticRegression(l1_ratio=l1_ratio).fit(*rows)
        for rows in ([Chunks(X, y, size=900)], (X, y))
    )
    assert actual.solution_.objective == pytest.approx(expected.solution_.objective, rel=1e-6)


@pytest.mark.parametrize("case", ["plain", "sorted", "rare indicator", "rare class"])
def test_a_tall_fit_takes_six_passes_at_most(monkeypatch, case):
    monkeypatch.setattr(streams, "SAMPLE_ELEMENTS", 100_000)
    X, y = make_table(300_000, 10)
    if case == "rare indicator":
        X[:, 3] = np.isin(np.arange(len(y)), [*y.nonzero()[0][::14_000], (y == 0).argmax()])
    if case == "rare class":
        y = y * (np.arange(len(y)) % 500 == 0)
    order = np.argsort(y) if case == "sorted" else slice(None)
    source = Chunks(X[order], y[order], size=30_000)
    assert_exact(LogisticRegression().fit(source), X, y)
    assert source.pass_count <= 6


def test_a_shuffled_data_loader(Model):
    X, y = make_table()
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(y)), 32, shuffle=True)
    assert_same_model(Model().fit(loader), Model().fit(X, y))


def test_frames_from_a_function_keep_their_names():
    X, y = make_table()
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = LogisticRegression().fit(lambda: iter(Chunks(frame, y)))
    assert model.feature_names_in_.tolist() == list("abcd")
    assert_exact(model, X, y)


def test_a_source_may_reuse_its_buffer():
    (X, y), buffer = make_table(), np.empty((50, 4))

    def source():
        for rows, labels in Chunks(X, y, size=50):
            buffer[:] = rows
            yield buffer, labels

    assert_exact(LogisticRegression().fit(source), X, y)


@pytest.mark.parametrize("available_bytes", [0, 2**40])
def test_a_memory_map(tmp_path, monkeypatch, small_memory, available_bytes):
    monkeypatch.setattr(streams, "get_available_memory", lambda: available_bytes)
    X, y = make_table(900)
    np.save(path := tmp_path / "X.npy", X)
    assert_same_model(
        LogisticRegression().fit(np.load(path, mmap_mode="r"), y, 2.0),
        LogisticRegression().fit(X, y, 2.0),
    )


def test_collinearity_and_separation_are_reported(small_memory):
    X, y = make_table(500)
    with pytest.warns(CollinearityWarning, match="so column 4"):
        model = LogisticRegression(alpha=0).fit(Chunks(np.c_[X, X[:, 0] - X[:, 1]], y))
    np.testing.assert_allclose(model.coef_[0], [*LogisticRegression(alpha=0).fit(X, y).coef_[0], 0])
    with pytest.warns(SeparationWarning, match="column 4,"):
        LogisticRegression(alpha=0).fit(Chunks(np.c_[X, y * (X[:, 0] > 1)], y))


def generate_invalid_sources():
    (X, y), rng = make_table(), np.random.default_rng(0)
    exhausted, with_nan = iter(Chunks(X, y)), X.copy()
    with_nan[75, 2] = np.nan
    yield iter(Chunks(X, y)), "only once"
    yield lambda: exhausted, "only once"
    yield lambda: [(X + rng.normal(size=X.shape) / 1e3, y)], "changed between passes: its values"
    yield lambda: [(X, rng.permutation(y))], "changed between passes"
    yield lambda: [(X[: (n := rng.integers(50, 200))], y[:n])], r"it had \d+ rows, and then"
    yield Chunks(with_nan, y), "Chunk 1, whose row 0 is row 70 .* NaN in column 2, row 5"
    yield [(X, y), (X[:, :3], y)], "Chunk 1.* 3 columns, and 4"
    yield lambda: [X], r"must be \(X, y\)"
    yield lambda: [], "no rows"
    yield Chunks(X, 0 * y), "only one class"


@pytest.mark.parametrize(("source", "message"), list(generate_invalid_sources()))
def test_an_invalid_source_raises(source, message):
    with pytest.raises(InputError, match=message):
        LogisticRegression().fit(source)


def test_a_loader_that_drops_rows_is_rejected():
    rows = TensorDataset(*map(torch.from_numpy, make_table(100)))
    with pytest.raises(InputError, match="would lose its last rows"):
        LogisticRegression().fit(DataLoader(rows, 64, drop_last=True))
