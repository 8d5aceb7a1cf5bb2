"""Compressed files, binary and JSON formats, and directories."""

import bz2
import datetime
import gzip
import json
import lzma
import os
import subprocess
import sys
import zipfile
from base64 import b64decode, b64encode
from compression import zstd

import deltalake
import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
import xlsxwriter
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from tabular import parse_table, read_table

from torchlogit import DataWarning, InputError
from torchlogit.tables import Dialect, estimate_fit_bytes, read_batches
from torchlogit.tables.io import binary_formats, files, frames

CSV = b"x,y\n1.5,no\n2.5,yes\n"
VALUES = {"x": [1.5, 2.5], "y": ["no", "yes"]}
COMPRESSORS = {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd}


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_file(tmp_path, suffix):
    (path := tmp_path / f"a.csv.{suffix}").write_bytes(COMPRESSORS[suffix].compress(CSV))
    assert (
        parse_table(read_table(path, ["y"])) == parse_table(read_table(tmp_path, ["y"])) == VALUES
    )
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(InputError, match=rf"a\.csv\.{suffix} cannot be decompressed"):
        read_table(path, ["y"])


def test_zip_archive(tmp_path):
    members = {"data/a.csv": CSV, "README.txt": "x", "__MACOSX/data/._a.csv": "x"}
    assert parse_table(read_table(write_zip(tmp_path / "a.zip", members), ["y"])) == VALUES
    assert parse_table(read_table(tmp_path, ["y"])) == VALUES
    with pytest.raises(InputError, match=r"holds \['train.csv', 'test.csv'\]"):
        read_table(write_zip(tmp_path / "b.zip", {"train.csv": CSV, "test.csv": CSV}), ["y"])


def test_decompression_bomb_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_UNCHECKED_BYTES", 10**5)
    (path := tmp_path / "a.csv.bz2").write_bytes(bz2.compress(CSV + b"1,no\n" * 10**5))
    with pytest.raises(InputError, match="expands to more than 100,000 bytes"):
        read_table(path, ["y"])


RECORDS = [
    {"x": 1.5, "user": {"age": 30}, "code": 7, "day": "01/02/2024", "y": True},
    {"y": False, "x": float("nan"), "code": "b", "late": [1]},
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a [1].jsonl", "\n\n".join(map(json.dumps, RECORDS)).encode()),
        ("a.json", json.dumps(RECORDS, indent=2).encode("utf-16")),
        ("a.log.gz", gzip.compress("\r\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig"))),
    ],
)
def test_json_records(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content)
    table = read_table(path, ["y"])
    assert table.cells.fill_nan(None).to_dict(as_series=False) == {
        "x": [1.5, None],
        "user.age": [30, None],
        "code": ["7", "b"],
        "day": ["01/02/2024", None],
        "y": [True, False],
        "late": [None, "[1]"],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            '{"y": 1}\n{"y": 2}\n{"y": }\n{"y": 3}\n',
            "cannot be read as JSON: Malformed JSON in record 3",
        ),
        ("[1, 2]\n", "must hold a JSON object on each line"),
        ("", "must hold a JSON object on each line"),
    ],
)
def test_invalid_json(tmp_path, content, message):
    (path := tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(InputError, match=rf"a\.jsonl {message}"):
        read_table(path, ["y"])


@pytest.mark.parametrize("batch_size", [1, 1000])
@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_value_labels_and_dates(tmp_path, monkeypatch, suffix, batch_size):
    monkeypatch.setattr(frames, "BATCH_ROWS", batch_size)
    table = pd.DataFrame(
        {
            "y": [0, 1] * 5,
            "scale": [1, 5, 1, 5, 1, 5, 1, 5, 3, 9],
            "day": [datetime.date(1970, 1, day) for day in range(1, 11)],
        }
    )
    labels = {"y": {0: "survived", 1: "died"}, "scale": {1: "low", 5: "high", 9: "Refused"}}
    write = getattr(pyreadstat, f"write_{suffix}")
    write(table, path := tmp_path / f"a.{suffix}", variable_value_labels=labels)
    with pytest.warns(DataWarning, match="column 'scale': {9.*'Refused'} are read as missing"):
        actual = read_table(path, ["y"])
    assert actual.cells["y"].dtype == pl.Enum(["survived", "died"])
    assert parse_table(actual) == {
        "y": ["survived", "died"] * 5,
        "scale": [*table.scale[:9], None],
        "day": list(range(10)),
    }


def test_spss_missing_values_and_durations(tmp_path):
    table = pd.DataFrame({"age": [30, 98, 99], "wait": [60, 49 * 3600, 0], "y": [0, 1, 0]})
    options = {
        "missing_ranges": {"age": [{"lo": 98, "hi": 99}]},
        "variable_format": {"wait": "TIME8"},
    }
    pyreadstat.write_sav(table, path := tmp_path / "a.sav", **options)
    actual = parse_table(read_table(path, ["y"]))
    assert (actual["age"], actual["wait"]) == ([30, None, None], [60, 49 * 3600, 0])


def test_sas_transport_file(tmp_path):
    pyreadstat.write_xport(pd.DataFrame(VALUES), path := tmp_path / "a.xpt")
    assert parse_table(read_table(path, ["y"])) == VALUES


@pytest.mark.parametrize("suffix", ["dta", "sav", "sas7bdat", "xpt", "arff"])
def test_content_that_does_not_match_the_suffix(tmp_path, suffix):
    (path := tmp_path / f"a.{suffix}").write_bytes(CSV)
    with pytest.raises(InputError, match=rf"a\.{suffix} cannot be read as"):
        read_table(path, ["y"])
    assert estimate_fit_bytes(path) < 10**4


def test_libsvm(tmp_path):
    (path := tmp_path / "a1a").write_text("# comment\n+1 1:0.5 3:-2e1 \n-1\n-1 2:1 # note\n")
    expected = {"label": [1, -1, -1], "x1": [0.5, 0, 0], "x2": [0, 0, 1], "x3": [-20, 0, 0]}
    assert parse_table(read_table(path, ["label"])) == expected
    assert parse_table(read_table(path, ["x4"])) == expected | {"x4": [0, 0, 0]}
    path.write_text("1 1:1 70000:1\n")
    with pytest.raises(InputError, match="70,001 columns, and the limit is 5,000"):
        read_table(path, ["label"])


@pytest.mark.parametrize("zero_based", [False, True])
@pytest.mark.parametrize("block_size", [50, 2**21])
def test_libsvm_matches_scikit_learn(tmp_path, monkeypatch, zero_based, block_size):
    monkeypatch.setattr(files, "BLOCK_SIZE", block_size)
    monkeypatch.setattr(frames, "BATCH_ROWS", 17)
    rng, path = np.random.default_rng(0), tmp_path / "a.svm"
    X = rng.normal(size=(100, 6)) * 10.0 ** rng.integers(-20, 20, 6) * (rng.random((100, 6)) < 0.3)
    options = {"zero_based": zero_based, "comment": "A comment."}
    dump_svmlight_file(X, rng.normal(size=100), str(path), query_id=np.arange(100), **options)
    path.write_bytes(path.read_bytes().replace(b" 3:", b" \t3:").replace(b"\n", b" # \xe9\r\n\n"))
    features, labels = load_svmlight_file(path)

    table = read_table(path, ["label"])

    assert table.cells.columns[:2] == ["label", "x0" if zero_based else "x1"]
    assert table.row_numbers.to_list() == list(range(1, 101))
    np.testing.assert_array_equal(table.cells.to_numpy(), np.c_[labels, features.toarray()])


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("1 2:1 3", "is not a label followed by index:value pairs"),
        ("1 -2:1", "is not a label followed by index:value pairs"),
        ("1,2 2:1", "has a label or a value that is not a number"),
        ("1 2:x", "has a label or a value that is not a number"),
        ("1 99999999999:1", "has an index that is too large"),
        ("1 2:1 2:3", "has indices that are not sorted and unique"),
    ],
)
def test_invalid_libsvm_line_is_located(tmp_path, monkeypatch, line, problem):
    monkeypatch.setattr(files, "BLOCK_SIZE", 50)
    (path := tmp_path / "a.svm").write_text("0 1:1 5:2\n\n" * 20 + f"{line}\n0 1:1\n")
    with pytest.raises(InputError, match=f"LIBSVM format: line 41 {problem}"):
        read_table(path, ["label"])


def test_reading_imports_neither_pytorch_nor_scikit_learn(tmp_path):
    (path := tmp_path / "a.svm").write_text("1 1:0.5\n0 2:1\n")
    script = (
        "import sys\n"
        "from torchlogit import tables\n"
        "[getattr(tables, name) for name in tables.__all__]\n"
        "table = tables.read_table(sys.argv[1], [], tables.Dialect())\n"
        "print(table.cells.shape, sorted({'sklearn', 'torch'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "(2, 3) []\n"


def test_arff(tmp_path):
    header = "% comment\n@relation r\n@attribute 'x' numeric\n@attribute y {no,yes}\n@data\n"
    (path := tmp_path / "a.arff").write_text(header + "1.5,no\n?,yes\n2,?\n")
    assert parse_table(read_table(path, ["y"])) == {"x": [1.5, None, 2], "y": ["no", "yes", ""]}


@pytest.mark.parametrize("number_format", ["[h]:mm", "[mm]:ss"])
@pytest.mark.parametrize("days", [[0.25, 1, 2.0625, 70.5], [0.25, 0.5], [400, 3000.5], [-0.5, 1]])
def test_excel_duration_is_a_number_of_days(tmp_path, days, number_format):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(1, 1, ["y", "wait"])
        sheet.write_column(2, 1, [1] * len(days))
        sheet.write_column(2, 2, days, workbook.add_format({"num_format": number_format}))
    assert parse_table(read_table(path, ["y"]))["wait"] == days


def test_excel_date_in_1900_is_a_date(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["born", "y"])
        sheet.write_column(1, 0, [100, 25569], workbook.add_format({"num_format": "yyyy-mm-dd"}))
    assert parse_table(read_table(path, ["y"]))["born"] == [100 - 25569, 0]


def test_parquet_extension_types(tmp_path):
    period = pl.Extension("pandas.period", pl.Int64, '{"freq": "M"}')
    pl.DataFrame(
        {
            "month": pl.Series([1, None]).ext.to(period),
            "json": pl.Series(["[1]", "{}"]).ext.to(pl.Extension("arrow.json", pl.String, "")),
            "bytes": [b"[1]", b"{}"],
        }
    ).write_parquet(path := tmp_path / "a.parquet")
    expected = {"month": [31, None], "json": ["[1]", "{}"], "bytes": ["[1]", "{}"]}
    assert parse_table(read_table(path, [])) == expected


def test_pandas_periods_and_offsets():
    table = pd.DataFrame({"week": pd.PeriodIndex(["1970-01-07", None], freq="W"), "y": 1})
    table["time"] = pd.to_datetime(["1970-01-02 05:30+05:30", None])
    assert parse_table(read_table(table, [])) == {"week": [4, None], "y": [1, 1], "time": [1, None]}


def test_parquet_time_zone_that_is_an_offset(tmp_path, capfd):
    times = pl.Series("time", [0, 43_200_000]).cast(pl.Datetime("ms", "Turkey"))
    columns = [{"field_name": "month", "numpy_type": "period[M]"}]
    metadata = {"pandas": json.dumps({"columns": columns})}
    path = tmp_path / "a [1].parquet"
    pl.DataFrame({"time": times, "month": [0, 1]}).write_parquet(path, metadata=metadata)
    # Polars cannot write an offset, so it replaces a name of equal length.
    schema = pl.read_parquet_metadata(path.read_bytes())["ARROW:schema"].encode()
    patched = b64encode(b64decode(schema).replace(b"Turkey", b"-03:30"))
    path.write_bytes(path.read_bytes().replace(schema, patched))
    assert parse_table(read_table(path, [])) == {"time": [0, 0.5], "month": [0, 31]}
    assert estimate_fit_bytes(path) > 0
    assert capfd.readouterr().err == ""


def test_parquet_files_may_differ_in_time_zone(tmp_path):
    for zone in "Japan", "Iceland":
        times = pl.Series("time", [0]).cast(pl.Datetime("ms", zone))
        times.to_frame().write_parquet(tmp_path / f"{zone}.parquet")
    assert parse_table(read_table(tmp_path, [])) == {"time": [0, 0]}


def test_pandas_index_in_parquet(tmp_path):
    table = pl.DataFrame(VALUES)
    metadata = {"pandas": json.dumps({"index_columns": ["key"]})}
    table.with_columns(key=1).write_parquet(path := tmp_path / "_named.parquet", metadata=metadata)
    assert read_table(path, ["y"]).index_names == ("key",)
    table.with_columns(__index_level_0__=1).write_parquet(tmp_path / "1.parquet")
    table.write_parquet(tmp_path / "2.parquet")
    actual = read_table(tmp_path, ["y"])
    assert (actual.index_names, actual.cells.shape) == (("__index_level_0__",), (4, 3))
    table.write_parquet(tmp_path / "0.parquet")
    assert read_table(tmp_path, ["y"]).cells.shape == (6, 2)


def test_symlinks_are_followed_once(tmp_path):
    write_files(tmp_path, {"table/a.csv": CSV, "storage/b.csv": CSV, "unrelated.csv": CSV})
    links = {
        "table/linked": "../storage",
        "table/linked-again": "../storage",
        "table/0.csv": "a.csv",
        "table/parent": "..",
        "storage/cycle": "../table",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    (tmp_path / "table/copy.csv").hardlink_to(tmp_path / "table/a.csv")
    paths = read_table(tmp_path / "table", ["y"]).files
    assert paths == (str(tmp_path / "table/a.csv"), str(tmp_path / "table/linked/b.csv"))
    (tmp_path / "table/unmounted").symlink_to("../absent")
    with pytest.raises(InputError, match="unmounted is a symlink whose target"):
        read_table(tmp_path / "table", ["y"])


def test_file_beside_its_compressed_copy_is_rejected(tmp_path):
    write_files(tmp_path, {"a.csv": CSV, "a.csv.gz": gzip.compress(CSV)})
    with pytest.raises(InputError, match="compressed copy of"):
        read_table(tmp_path, ["y"])


def test_delta_table_omits_deleted_rows(tmp_path, monkeypatch):
    path, options = tmp_path / "delta", {"partition_by": "y"}
    pl.DataFrame({"x": [7.0], "y": ["no"]}).write_delta(path, delta_write_options=options)
    pl.DataFrame({"x": [1.5, 9, 2.5], "y": ["no", "no", "yes"]}).write_delta(path, mode="overwrite")
    deltalake.DeltaTable(path).delete("x = 9")
    for source in path, tmp_path:
        assert read_table(source, ["y"]).cells.sort("x").to_dict(as_series=False) == VALUES
    assert 0 < estimate_fit_bytes(path) < 1000
    with pytest.raises(InputError, match="is part of the table"):
        read_table(path / "y=no", ["x"])
    monkeypatch.setattr(binary_formats, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"torchlogit\[delta\]"):
        read_table(path, ["y"])


@pytest.mark.parametrize(
    ("marker", "name"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/1.commit", "Hudi")]
)
def test_other_tables_with_a_log_are_rejected(tmp_path, marker, name):
    write_files(tmp_path, {marker: b"{}", "data/a.csv": CSV})
    with pytest.raises(InputError, match=f"is an Apache {name} table"):
        read_table(tmp_path, ["y"])
    with pytest.raises(InputError, match="is part of the table"):
        read_table(tmp_path / "data", ["y"])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_file_that_shrinks_while_it_is_read(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(files, "BLOCK_SIZE", 1000)
    monkeypatch.setattr(frames, "BATCH_ROWS", 1000)
    table = pl.DataFrame({"x": np.arange(50_000), "y": 1})
    getattr(table, f"write_{suffix}")(path := tmp_path / f"a.{suffix}")
    next(batches := read_batches(path, ["y"], Dialect()))
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(InputError, match="changed while it was being read"):
        list(batches)


def test_later_file_that_changes_after_the_listing(tmp_path, monkeypatch):
    monkeypatch.setattr("torchlogit.tables.io.directories.MIN_BATCH_BYTES", 0)
    write_files(tmp_path, {"a.csv": CSV, "b.csv": CSV})
    next(batches := read_batches(tmp_path, ["y"], Dialect()))
    (tmp_path / "b.csv").write_bytes(CSV[:-8])
    with pytest.raises(InputError, match=r"b\.csv changed while"):
        list(batches)


def test_memory_estimate_is_similar_for_every_format(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(5000, 8)).round(3)).add_prefix("x")
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_csv(tmp_path / "a.csv.gz", index=False)
    table.to_csv(tmp_path / "a.zip", index=False)
    table.to_csv(tmp_path / "a.txt", index=False, sep=" ")
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_stata(tmp_path / "a.dta", write_index=False)
    (tmp_path / "a.libsvm").write_text("1 7:1\n" * 5000)
    expected = estimate_fit_bytes(tmp_path / "a.csv")
    for path in tmp_path.iterdir():
        assert expected / 2 < estimate_fit_bytes(path) < 2 * expected, path


def test_arff_with_strings_and_stray_characters(tmp_path):
    header = "@RELATION r\n@attribute 'a note' string\n@attribute y{no,yes}\n\n@data\n"
    rows = "'it\\'s 5\", or so', yes\n% comment\n\"b\",\tno,\nc,no\t\n\n"
    (path := tmp_path / "a.arff").write_text(header + rows)
    table = read_table(path, ["y"])
    assert parse_table(table)["y"] == ["yes", "no", "no"]
    assert table.cells["a note"].to_list() == ["it's 5\", or so", "b", "c"]
    path.write_text(header + "a,yes\nb,,no\n")
    with pytest.raises(InputError, match="row 7: 'no' lies beyond"):
        read_table(path, ["y"])
