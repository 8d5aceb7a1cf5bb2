"""Tables that are fitted from disk, and directories of files."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from commands import LOOPBACK
from problems import make_table
from tabular import make_loans, make_mixed_loans

import torchlogit
from torchlogit import InputError
from torchlogit.tables.io import directories, frames
from torchlogit.workflow import disk_store, fitting


@pytest.fixture(autouse=True)
def read_one_batch_per_file(monkeypatch):
    monkeypatch.setattr(directories, "MIN_BATCH_BYTES", 0)


def write_shards(directory, frame, ends):
    directory.mkdir()
    for number, (start, stop) in enumerate(zip([0, *ends], [*ends, len(frame)], strict=True)):
        columns = frame.columns[:: -1 if number % 2 else 1]
        frame[start:stop][columns].to_csv(directory / f"part-{number * 4}.csv", index=False)
    (directory / "_SUCCESS").touch()
    return directory


def assert_same_model(actual, expected, rows):
    np.testing.assert_allclose(
        actual.predict(rows)[:, 1:], expected.predict(rows)[:, 1:], atol=2e-4
    )
    for name in "alpha", "threshold", "excluded", "blank_targets", "classes":
        assert getattr(actual, name) == getattr(expected, name)
    assert (
        actual.predictor.encoder.get_feature_names()
        == expected.predictor.encoder.get_feature_names()
    )
    assert actual.test.confusion == expected.test.confusion
    assert actual.test.auc == pytest.approx(expected.test.auc, abs=1e-5)


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (("no", "yes"), {}),
        (("a", "b", "c"), {"split": "60/20/20", "by": "region", "refit": True}),
        (("no", "yes"), {"splines": "age", "interactions": ["income:region"], "weights": "w"}),
        (("no", "yes"), {"group": "family", "l1_ratio": 0.5}),
        (("no", "yes"), {"time": "age", "alpha": 2}),
        (("no", "yes"), {"test": True, "refit": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*copies of training rows")
def test_streaming_matches_the_fit_in_memory(tmp_path, classes, options):
    frame = make_mixed_loans(classes)
    frame = frame.assign(w=frame.index % 4, family=frame.index // 3 % 97, age=frame.age.fillna(40))
    frame.loc[5, "outcome"] = None
    frame.to_csv(single_file := tmp_path / "single_file.csv", index=False)
    if "test" in options:
        frame.dropna(subset="outcome")[::3].to_csv(tmp_path / "test.csv")
        options = options | {"test": tmp_path / "test.csv"}
    directory = write_shards(tmp_path / "shards", frame, [7, 7, 150])
    streamed = torchlogit.fit(directory, "outcome", stream=True, **options)
    expected = torchlogit.fit(single_file, "outcome", **options)
    assert_same_model(streamed, expected, single_file)
    assert streamed.row_contents.misclassified_rows == expected.row_contents.misclassified_rows
    assert streamed.procedure.streamed_rows
    streamed.report(tmp_path / "report.html", show_rows=True)


def test_a_table_far_longer_than_its_samples(tmp_path, monkeypatch):
    for name in "_TYPING_SAMPLE_BYTES", "_TUNING_SAMPLE_BYTES":
        monkeypatch.setattr(disk_store, name, 1)
    monkeypatch.setattr(frames, "BATCH_ROWS", 9000)
    (X, y), rows = make_table(60_000, 2), np.arange(60_000)
    order = np.argsort(y)
    cells = pl.DataFrame(X[order], ["a", "b"]).with_columns(
        y=y[order],
        counter=rows,
        amount=rows * 7919 % 200_003,
        town=pl.Series(rows % 5003).cast(pl.String) + "x",
        flag=rows % 20_001 == 20_000,
        late=pl.Series(np.where(rows % 9973 == 9972, np.sin(rows), np.nan), nan_to_null=True),
    )
    cells.write_parquet(path := tmp_path / "table.parquet")
    actual, expected = (
        torchlogit.fit(path, "y", alpha=30, cost="fn=1", stream=x) for x in (True, False)
    )
    assert actual.procedure.tuning_rows < 2500
    assert actual.schema.column_types == expected.schema.column_types
    assert list(actual.excluded) == ["counter"]
    np.testing.assert_allclose(actual.predict(path)[:, 1], expected.predict(path)[:, 1], atol=5e-3)
    assert actual.train.log_loss == pytest.approx(expected.train.log_loss, rel=1e-5)


def test_a_directory_is_one_table(tmp_path):
    (frame := make_mixed_loans()).to_csv(single_file := tmp_path / "single_file.csv", index=False)
    directory = write_shards(tmp_path / "shards", frame, [20, 90, 91, 200])
    model = torchlogit.fit(directory, "outcome")
    assert_same_model(model, torchlogit.fit(single_file, "outcome"), single_file)
    assert model.predict(directory).equals(model.predict(single_file))
    assert model.evaluate(directory).auc == model.evaluate(single_file).auc
    assert model.report_data.misclassifications[0].file.startswith("part-")
    with pytest.raises(InputError, match="lies in the directory"):
        model.write_predictions(directory, directory / "part-0.csv")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x: x.drop(columns="a"), "last.csv has no column 'a'"),
        (lambda x: x.assign(c=1), "last.csv has the column 'c'"),
        (lambda x: x.assign(a=["1", "2", "oops"]), "last.csv, row 4, column 'a': 'oops'"),
    ],
)
def test_an_error_names_its_file(tmp_path, stream, corrupt, message):
    X, y = make_table(columns=2)
    (frame := pd.DataFrame(X, columns=["a", "b"]).assign(y=y)).to_csv(
        tmp_path / "first.csv", index=False
    )
    corrupt(frame[:3]).to_csv(tmp_path / "last.csv", index=False)
    with pytest.raises(InputError, match=message):
        torchlogit.fit(tmp_path, "y", stream=stream)


@pytest.mark.parametrize("stream", [False, True])
def test_parquet_files_may_differ_in_type_but_not_in_meaning(tmp_path, stream):
    X, y = make_table(columns=2)
    frame = pl.DataFrame(X, schema=["a", "b"]).with_columns(y=pl.Series(y).cast(pl.Int64))
    frame[:100].cast({"y": pl.Boolean}).write_parquet(tmp_path / "first.parquet")
    frame[100:].write_parquet(tmp_path / "last.parquet")
    model = torchlogit.fit(tmp_path, "y", alpha=1, stream=stream)
    expected = torchlogit.fit(frame, "y", alpha=1)
    assert model.test.log_loss == pytest.approx(expected.test.log_loss)
    assert model.evaluate(tmp_path).auc == pytest.approx(expected.evaluate(frame).auc)
    frame[100:].with_columns(a=pl.date(2024, 2, 1)).write_parquet(tmp_path / "last.parquet")
    with pytest.raises(InputError, match=r"last\.parquet has dates in column 'a', where earlier"):
        torchlogit.fit(tmp_path, "y", stream=stream)


def test_low_memory_enables_streaming(tmp_path, monkeypatch):
    make_mixed_loans().to_csv(path := tmp_path / "table.csv", index=False)
    monkeypatch.setattr(fitting, "_MIN_STREAMED_BYTES", 0)
    for byte_count, streams in (1e4, True), (1e10, False):
        monkeypatch.setattr(fitting, "get_available_memory", lambda count=byte_count: count)
        assert bool(torchlogit.fit(path, "outcome", alpha=1).procedure.streamed_rows) == streams


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback")
def test_the_command_under_torchrun(tmp_path):
    directory = write_shards(tmp_path / "shards", make_mixed_loans(), [30, 200])
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    saved = tmp_path / "model.safetensors"
    command = ["-m", "torchlogit", "fit", directory, "--target", "outcome", "--json", "-o", saved]
    output = subprocess.check_output(
        [*launcher, "--local-addr=127.0.0.1", *command], env=LOOPBACK, timeout=300
    )
    expected = torchlogit.fit(directory, "outcome")
    assert json.loads(output)["test"]["accuracy"] == expected.test.accuracy
    assert_same_model(torchlogit.load(saved), expected, directory)


@pytest.mark.parametrize("stream", [False, True])
def test_partitions_are_columns_and_no_file_is_skipped(tmp_path, stream):
    frame = pl.DataFrame(make_loans().to_dict("list"))
    for dtype, ([region], part) in zip(
        [pl.Enum(["bad", "good"]), pl.String, pl.Categorical], frame.group_by("region"), strict=True
    ):
        path = tmp_path / f"region={region}" / "0.parquet"
        part.drop("region").cast({"outcome": dtype}).write_parquet(path, mkdir=True)
    model = torchlogit.fit(tmp_path, "outcome", stream=stream)
    assert model.predictor.encoder.categories[0].levels == ("east", "north", "west")
    (tmp_path / "more.xlsx").touch()
    with pytest.raises(InputError, match=r"more\.xlsx would be left out"):
        torchlogit.fit(tmp_path, "outcome", stream=stream)
