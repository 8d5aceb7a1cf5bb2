"""Column names and sparse matrices as the input of a module."""

import io
import subprocess
import sys

import pandas as pd
import polars as pl
import pytest
import torch
from problems import make_table

from torchlogit import InputError, LogisticRegression
from torchlogit.nn import MLP, Logistic, evaluate, optimality_gap, train

X, y = make_table()
FRAME = pd.DataFrame(X, columns=list("abcd"))
CALLS = {
    "predict": lambda module, frame: module.predict(frame).tolist(),
    "evaluate": lambda module, frame: evaluate(module, frame, y).log_loss,
    "evaluate a list": lambda module, frame: evaluate(module, [frame, y]).log_loss,
    "evaluate batches": lambda module, frame: evaluate(module, [(frame, y)]).log_loss,
    "evaluate compiled": lambda module, frame: (
        evaluate(torch.compile(module, backend="eager"), frame, y).log_loss
    ),
    "optimality_gap": lambda module, frame: optimality_gap(module, (frame, y)).objective,
    "train": lambda module, frame: train(module, (frame, y), epochs=1).loss,
    "train on batches": lambda module, frame: train(module, [(frame, y)], epochs=1).loss,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("Frame", [pd.DataFrame, pl.DataFrame])
def test_frames_are_matched_by_name_or_rejected(call, Frame):
    to_module = LogisticRegression().fit(FRAME, y).to_module
    reordered = Frame(FRAME.iloc[:, ::-1].to_dict("list"))
    assert call(to_module(), reordered) == pytest.approx(call(to_module(), X))
    with pytest.raises(InputError, match=r"missing \['a'\], unexpected \['z'\]"):
        call(to_module(), Frame(FRAME.rename(columns={"a": "z"}).to_dict("list")))


@pytest.mark.parametrize("make_module", [lambda: MLP(4), lambda: torch.nn.Linear(4, 1)])
def test_training_records_the_names(make_module):
    module, renamed = make_module(), FRAME.add_prefix("x")
    with pytest.raises(InputError, match="column names"):
        train(module, (renamed, y), validation=(FRAME, y))
    train(module, [(FRAME, y)], epochs=1)
    with pytest.raises(InputError, match="column names"):
        evaluate(module, renamed, y)


def test_a_saved_state_keeps_the_names():
    file, loaded = io.BytesIO(), Logistic(4)
    torch.save(LogisticRegression().fit(FRAME, y).to_module().state_dict(), file)
    file.seek(0)
    loaded.load_state_dict(state := torch.load(file))
    assert loaded.feature_names == list("abcd")
    assert set(state) == {"weight", "bias"}


def test_the_first_sparse_input_gives_no_warning_and_leaves_the_filters():
    """PyTorch warns once in a process, so this needs a new one."""
    script = """
import warnings, scipy.sparse, torch, torch._dynamo  # Its import adds filters.
from torchlogit.backends import as_matrix, dispatch
from torchlogit.nn import Logistic
warnings.simplefilter("error")
expected, X = list(warnings.filters), scipy.sparse.eye_array(3)
dispatch.COMPILED_DEVICES = set()
Logistic(3).predict(X)
as_matrix(X, torch.device("cpu")).matmul(torch.ones(1, 3, dtype=torch.float64))
assert warnings.filters == expected
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def fit_named_estimator():
    X, y = make_table()
    frame = pd.DataFrame(X).add_prefix("x")
    return LogisticRegression().fit(frame, y), frame, y


def test_a_series_is_one_row_matched_by_name():
    estimator, frame, _ = fit_named_estimator()
    module, row = estimator.to_module(), frame.iloc[0]
    assert module.predict_proba(row[::-1]).tolist() == pytest.approx(
        estimator.predict_proba(frame)[0]
    )
    with pytest.raises(InputError, match="missing"):
        module.predict(row.add_prefix("other_"))


def test_a_sequential_has_the_names_of_its_first_layer():
    estimator, frame, y = fit_named_estimator()
    actual = evaluate(torch.nn.Sequential(estimator.to_module()), frame.iloc[:, ::-1], y)
    assert actual.log_loss == pytest.approx(evaluate(estimator, frame, y).log_loss)


def test_batches_of_frames_keep_their_names_for_an_estimator():
    estimator, frame, y = fit_named_estimator()
    expected, reordered = evaluate(estimator, frame, y).log_loss, frame.iloc[:, ::-1]
    for data in [reordered, y], [(reordered[:50], y[:50]), (frame[50:], y[50:])]:
        assert evaluate(estimator, data).log_loss == pytest.approx(expected)
