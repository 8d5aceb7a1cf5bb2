"""Every container gives the same model, and invalid input raises an error that locates it."""

import copy
import datetime
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose, assert_array_equal
from problems import make_table

from torchlogit import InputError, LogisticRegression
from torchlogit.data import features

X, Y = make_table(80, 3)
X = np.round(X * 4).clip(0)
NAMES = ["age", "income", "visits"]


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def make_noncanonical_csr(X):
    """Return `X` with each entry split in two, unsorted columns and 64-bit indices."""
    columns = np.tile(np.arange(X.shape[1])[::-1], 2)
    arrays = (
        X[:, columns].ravel() / 2,
        np.tile(columns, len(X)),
        np.arange(len(X) + 1) * len(columns),
    )
    matrix = sp.csr_array(arrays, X.shape)
    matrix.indices, matrix.indptr = (make_read_only(array.astype(np.int64)) for array in arrays[1:])
    matrix.data = make_read_only(matrix.data)
    return matrix


def make_sparse_converter(layout):
    def convert(X):
        with warnings.catch_warnings(action="ignore"):
            return torch.tensor(X).to_sparse(layout=layout)

    return convert


CONTAINERS = {
    "list": np.ndarray.tolist,
    "fortran": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "read-only": make_read_only,
    **{
        dtype: lambda X, dtype=dtype: X.astype(dtype)
        for dtype in ("float16", "float32", "longdouble", "uint8", "int64", ">f8", "object")
    },
    "tensor": torch.tensor,
    "tensor with grad": lambda X: torch.tensor(X.T.copy(), requires_grad=True).T,
    "bfloat16": lambda X: torch.tensor(X).bfloat16(),
    "pandas": lambda X: pd.DataFrame(X, columns=NAMES),
    "pandas, mixed": lambda X: pd.DataFrame(X).astype({0: "Int64", 1: "float32", 2: object}),
    "pandas, sparse": lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 0)),
    "pandas, sparse with fill value 1": lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 1)),
    "polars": lambda X: pl.DataFrame(X, NAMES).cast({"age": pl.Int8, "income": pl.Decimal(9, 2)}),
    **{
        matrix_type.__name__: matrix_type
        for matrix_type in (sp.csr_matrix, sp.csc_array, sp.coo_array, sp.lil_array)
    },
    "noncanonical csr": make_noncanonical_csr,
    "torch coo": make_sparse_converter(torch.sparse_coo),
    "torch csr": make_sparse_converter(torch.sparse_csr),
    "torch csc": make_sparse_converter(torch.sparse_csc),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_model(Model, name):
    converted, expected = CONTAINERS[name](X), Model().fit(X, Y)
    model = Model().fit(converted, Y)
    assert model.coef_.dtype == model.intercept_.dtype == np.float64
    assert_allclose(model.coef_, expected.coef_, atol=1e-9)
    for method in "predict", "predict_proba", "predict_log_proba", "decision_function":
        result = getattr(model, method)(converted)
        assert isinstance(result, torch.Tensor if torch.is_tensor(converted) else np.ndarray)
        assert_allclose(result, getattr(expected, method)(X), atol=1e-8)


@pytest.mark.parametrize(
    "name", [name for name in CONTAINERS if "pandas" in name or "polars" in name]
)
def test_long_frames_are_read_by_column(monkeypatch, name):
    monkeypatch.setattr(features, "_FRAME_COPY_LIMITS", ())
    model = LogisticRegression().fit(CONTAINERS[name](X), Y)
    assert_allclose(model.coef_, LogisticRegression().fit(X, Y).coef_, atol=1e-9)


def test_inputs_are_not_modified(Model):
    arguments = X + 1e9, Y.astype(np.int32) + 1, np.arange(80.0) % 3, np.linspace(0, 1, 80)
    before = copy.deepcopy(arguments)
    Model(class_weight="balanced").fit(*arguments).predict(arguments[0], arguments[3])
    for actual, original in zip(arguments, before, strict=True):
        assert_array_equal(actual, original)


@pytest.mark.parametrize(
    "classes",
    [
        np.array([False, True]),
        np.array([-1, 1], np.int8),
        np.array([-100, 100], np.int8),
        np.array([0.0, 3.0], np.float16),
        np.array([7, 2**62]),
        np.array(["no", "yes"]),
        np.array(["no", "yes"], object),
        np.array([2, 5], object),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[D]"),
        np.array([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]),
    ],
    ids=str,
)
def test_labels_of_any_type(classes):
    model, expected = LogisticRegression().fit(X, classes[Y]), LogisticRegression().fit(X, Y)
    assert_array_equal(model.coef_, expected.coef_)
    assert_array_equal(model.predict(X), classes[expected.predict(X)])


@pytest.mark.parametrize(
    "container",
    [list, pd.Series, pd.Categorical, pl.Series, lambda y: pl.Series(y, dtype=pl.Categorical)],
)
def test_labels_in_any_container(container):
    model = LogisticRegression().fit(X, container(np.array(["a", "b"])[Y].tolist()))
    assert model.classes_.tolist() == ["a", "b"]
    assert_array_equal(model.coef_, LogisticRegression().fit(X, Y).coef_)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_columns_are_realigned_by_name(frame):
    converted = frame(dict(zip(NAMES, X.T, strict=True)))
    model = LogisticRegression(warm_start=True).fit(converted, Y)
    assert_array_equal(model.predict_proba(converted[NAMES[::-1]]), model.predict_proba(converted))
    with pytest.raises(ValueError, match="now missing:\n- visits"):
        model.predict(converted[NAMES[:2]])
    assert model.fit(converted[NAMES[::-1]], Y).n_iter_[0] <= 1


def replace_entry(array, index, value):
    array = np.array(array, object if value is None else float)
    array[index] = value
    return array


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("weight", [1, 0])
@pytest.mark.parametrize(
    "name", ["fortran", "float32", "tensor", "pandas", "csr_matrix", "torch csr"]
)
def test_a_value_that_is_not_finite_is_located(Model, name, weight, value):
    invalid = CONTAINERS[name](replace_entry(X, (41, 1), value))
    description, column = (
        "NaN" if np.isnan(value) else "infinity",
        "'income'" if name == "pandas" else 1,
    )
    with pytest.raises(InputError, match=f"{description} in column {column}, row 41"):
        Model().fit(invalid, Y, replace_entry(np.ones(80), 41, weight))
    with pytest.raises(InputError, match=f"{description} in column {column}, row 41"):
        Model().fit(CONTAINERS[name](X), Y).predict(invalid)


def make_corrupt_csr():
    matrix = sp.csr_array(X)
    matrix.indices[5] = 99
    return matrix


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": X[:0], "y": Y[:0]}, "X has no rows"),
        ({"X": pd.DataFrame(columns=NAMES), "y": []}, "X has no rows"),
        ({"X": torch.zeros(80)}, r"X must be a real matrix"),
        ({"X": replace_entry(X, (3, 2), 1e200)}, "1e\\+200 in column 2, row 3"),
        ({"X": np.ma.masked_equal(replace_entry(X, (3, 2), -9), -9)}, "NaN in column 2, row 3"),
        ({"X": pd.DataFrame({"a": pd.array([None, *Y[1:]], "Int64")})}, "NaN in column 'a', row 0"),
        ({"X": pl.DataFrame({"a": [None, *map(bool, Y[1:])]})}, "NaN in column 'a', row 0"),
        ({"X": pd.DataFrame({"a": Y, "town": "Leeds"})}, "Column 'town' of X holds"),
        ({"X": pl.DataFrame({"a": Y, "day": [datetime.date.max] * 80})}, "Column 'day' of X holds"),
        ({"X": make_corrupt_csr()}, "damaged sparse matrix"),
        ({"X": X[:, 0]}, "X cannot be used: Expected 2D"),
        ({"X": pd.DataFrame(X, columns=["a", "a", "b"])}, "X cannot be used: Expected unique"),
        ({"X": pd.DataFrame(X, columns=["a", 1, "b"])}, "column names are strings and some"),
        ({"y": np.c_[Y, Y]}, "y cannot be used"),
        ({"y": np.ma.masked_array(Y, np.arange(80) == 6)}, "masked value in row 6"),
        ({"y": Y[:-1]}, "y has 79 labels, but X has 80 rows"),
        ({"y": X[:, 0] + 0.5}, "y is continuous"),
        ({"y": replace_entry(Y, 5, np.nan)}, "y contains NaN in row 5"),
        ({"y": replace_entry(Y, 5, None)}, "y contains NaN or None in row 5"),
        ({"y": ["a", "b", np.nan, "a"] * 20}, "y contains NaN or None in row 2"),
        ({"y": pd.array(["a", "b", None, "a"] * 20, "string")}, "y contains NaN or None in row 2"),
        ({"y": ["a", 1] * 40}, r"no order \(int, str\)"),
        ({"y": ["a"] * 80}, "only one class, 'a'"),
        ({"X": np.ones((3000, 1)), "y": np.arange(3000)}, "3000 different values in 3000 rows"),
        ({"sample_weight": Y}, "only one class among the rows with any weight, 1"),
        ({"sample_weight": 0 * Y}, "Every weight is zero"),
        (
            {"sample_weight": replace_entry(Y, 4, -1)},
            "sample_weight must not be negative, but row 4",
        ),
        (
            {"sample_weight": replace_entry(Y, 4, np.nan)},
            "sample_weight contains NaN or infinity in row 4",
        ),
        ({"sample_weight": np.ones(3)}, r"sample_weight has shape \(3,\)"),
        ({"offset": np.ones((80, 2))}, r"offset has shape \(80, 2\)"),
        ({"offset": replace_entry(Y, 4, np.inf)}, "offset contains NaN or infinity in row 4"),
    ],
)
def test_invalid_input_raises_and_keeps_the_previous_fit(arguments, message):
    model = LogisticRegression().fit(X, Y)
    before = model.predict_proba(X)
    with pytest.raises(InputError, match=message):
        model.fit(**{"X": X, "y": Y} | arguments)
    assert_array_equal(model.predict_proba(X), before)


@pytest.mark.parametrize(
    "params",
    [
        {"alpha": -1},
        {"alpha": np.nan},
        {"C": 0},
        {"C": 2, "alpha": 2},
        {"l1_ratio": -0.5},
        {"class_weight": "auto"},
        {"class_weight": {0: -1}},
        {"class_weight": {7: 2}},
        {"solver": "adam"},
        {"tol": -1},
        {"max_iter": 1.5},
        {"device": "cuda:99"},
        {"device": "abacus"},
    ],
    ids=str,
)
def test_an_invalid_parameter_is_named_in_the_error(params):
    with pytest.raises(InputError, match=next(iter(params))):
        LogisticRegression(**params).fit(X, Y)


@pytest.mark.parametrize(
    "frame",
    [
        lambda a, b: pd.DataFrame({"a": a, "b": b}).astype(
            {"a": pd.SparseDtype(float, 0), "b": pd.SparseDtype(bool, False)}
        ),
        lambda a, b: pd.DataFrame({"a": a, "b": b}).astype(pd.SparseDtype(float, pd.NA)),
        lambda a, b: pl.DataFrame({"a": a, "b": b}).cast(pl.Int128),
    ],
    ids=["sparse floats and booleans", "sparse with a missing fill value", "128 bits"],
)
def test_sparse_and_128_bit_frame_columns_are_converted(frame):
    rows = np.arange(60)
    a, b, y = rows % 7, rows % 3 == 0, rows % 5 < 2
    expected = LogisticRegression().fit(np.c_[a, b], y).coef_
    assert_allclose(LogisticRegression().fit(frame(a, b), y).coef_, expected, atol=1e-8)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_wide_column_major_matrix_gives_the_same_fit(l1_ratio):
    X, y = make_table(40, 6000)
    row_major, column_major = (
        LogisticRegression(l1_ratio=l1_ratio).fit(np.array(X, order=order), y) for order in "CF"
    )
    assert column_major.solution_.objective == pytest.approx(
        row_major.solution_.objective, rel=1e-6
    )
    X[3, 5000] = np.inf
    with pytest.raises(InputError, match="column 5000, row 3"):
        LogisticRegression(l1_ratio=l1_ratio).fit(np.asfortranarray(X), y)
