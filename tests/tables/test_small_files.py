"""A directory of many small files reads as the same rows in one file do."""

import polars as pl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from tabular import make_mixed_loans

import torchlogit
from torchlogit import DataWarning, InputError
from torchlogit.tables import Dialect, cells
from torchlogit.tables.io import directories
from torchlogit.tables.io.sources import read_batches

TEXTS = st.none() | st.sampled_from(["N/A", " none", "#REF!"]) | st.text("aB1 \t\0\x7f²ÉΣİ-")


def write_parts(directory, frame, row_count):
    directory.mkdir()
    for start in range(0, len(frame), row_count):
        frame[start : start + row_count].to_csv(directory / f"part-{start}.csv", index=False)
    return directory


def read_directory(directory):
    return read_batches(directory, ["size"], Dialect())


def test_small_files_give_the_predictions_of_one_file(tmp_path):
    frame = make_mixed_loans()
    frame.to_csv(file := tmp_path / "loans.csv", index=False)
    directory = write_parts(tmp_path / "parts", frame, 10)
    model = torchlogit.fit(file, "outcome", alpha=1)
    assert_frame_equal(model.predict(directory, keep="id"), model.predict(file, keep="id"))
    assert model.evaluate(directory).auc == model.evaluate(file).auc


def test_batches_are_merged_up_to_the_limit_and_keep_their_locations(tmp_path, monkeypatch):
    for index in range(7):
        (tmp_path / f"{index}.csv").write_text(f"size,town\n{index},a\n{index},b\n")
    [merged] = read_directory(tmp_path)
    assert merged.cells["size"].to_list() == list("00112233445566")
    assert merged.get_location(7) == (str(tmp_path / "3.csv"), 3)
    monkeypatch.setattr(directories, "MIN_BATCH_BYTES", 200)  # A file takes 68 bytes.
    assert [batch.cells.height for batch in read_directory(tmp_path)] == [6, 6, 2]


def test_batches_with_other_dtypes_are_not_merged(tmp_path):
    for name, value in zip("abc", [2**53 + 1, 2, 0.5], strict=True):
        pl.DataFrame({"size": [value]}).write_parquet(tmp_path / f"{name}.parquet")
    sizes = [batch.cells["size"].to_list() for batch in read_directory(tmp_path)]
    assert sizes == [[2**53 + 1, 2], [0.5]]


def test_rows_before_an_invalid_file_are_yielded_before_its_error(tmp_path):
    (tmp_path / "a.csv").write_text("size,town\n1,a\n")
    (tmp_path / "b.csv").write_text("size,town\n2,b,c\n3,d\n4,e\n")
    batches = read_directory(tmp_path)
    assert next(batches).cells.rows() == [("1", "a")]
    with pytest.raises(InputError, match=r"b\.csv, row 2"):
        next(batches)


def test_each_small_file_loses_its_own_totals(tmp_path):
    for name in "ab":
        rows = "2024-01-01,12.5,310\n2024-01-02,30.25,47\n2024-01-03,8,152\n,50.75,509\n"
        (tmp_path / f"{name}.csv").write_text(f"day,size,price\n{rows}")
    with pytest.warns(DataWarning, match=r"row 5 \(totals") as caught:
        [merged] = read_directory(tmp_path)
    assert len(caught) == 2
    assert merged.cells["price"].to_list() == ["310", "47", "152"] * 2


@given(st.lists(TEXTS))
@example(["a ", "b"])
@example(["a", " b", "", "C  D", "E F", None, " ", "NA", "\\N"])
def test_lists_are_normalized_as_series_are(texts):
    series = pl.Series(texts, dtype=pl.String)
    assert cells.normalize_list(texts) == cells.normalize_text(series).fill_null("").to_list()
    assert cells.casefold_list(texts) == cells.casefold_all(texts).fill_null("").to_list()
    assert (
        cells.clear_placeholders(texts) == cells.mask_placeholders(series).fill_null("").to_list()
    )
