"""Dates, numbers and levels as people write them, read alike by `fit` and `logit`."""

from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from tabular import parse_table, read_table

import torchlogit
from torchlogit import DataWarning, InputError, logit
from torchlogit.workflow import disk_store

FEBRUARY_13_2024 = (date(2024, 2, 13) - date(1970, 1, 1)).days
THIS_YEAR = date.today().year


def parse_cells(cells, name="x", **dialect):
    return parse_table(read_table(pl.DataFrame({name: list(cells)}), []), **dialect)[name]


def add_target(values, cells):
    """Return a frame of `cells`, with a target that rises with `values`."""
    values, noise = np.asarray(values), np.random.default_rng(0).logistic(size=len(values))
    is_event = 1.5 * (values - values.mean()) / values.std() > noise
    return pd.DataFrame({"x": cells, "y": is_event.astype(int)})


@pytest.mark.parametrize(
    ("cell", "hours"),
    [
        ("13FEB2024:18:30:00", 18.5),
        ("13/Feb/2024:18:30:00 +0100", 17.5),
        ("20240213T183000Z", 18.5),
        ("20240213183000", 18.5),
        ("2024-02-13_18-30-00", 18.5),
        ("2024-02-13 18.30.00", 18.5),
        ("2024-02-13 18:30:00,000", 18.5),
        ("2024-02-13T18:30:00+01:00[Europe/Paris]", 17.5),
        ("Tue Feb 13 2024 18:30:00 GMT+0100 (Central European Standard Time)", 17.5),
        ("2024-02-13 18:30 CET", 17.5),
        ("February 13, 2024 at 6:30 PM", 18.5),
        ("13 Feb 2024 6pm", 18),
        ("the 13th of February 2024", 0),
        ("mardi 13 février 2024 à 18h30", 18.5),
        ("Dienstag, 13. Februar 2024", 0),
        ("13 de febrero de 2024", 0),
        ("2024-W07-2", 0),
        ("2024_02_13", 0),
    ],
)
def test_date_formats(cell, hours):
    assert parse_cells([cell]) == pytest.approx([FEBRUARY_13_2024 + hours / 24], abs=1e-6)


@pytest.mark.parametrize(
    ("name", "first_year", "last_year"),
    [
        ("x", 1930, 1990),
        ("x", 1935, 1948),
        ("x", 1985, 2020),
        ("x", THIS_YEAR - 10, THIS_YEAR + 3),
        ("x", THIS_YEAR - 95, THIS_YEAR - 1),
        ("birth_date", THIS_YEAR - 99, THIS_YEAR - 85),
        ("maturity", THIS_YEAR + 2, THIS_YEAR + 30),
    ],
)
def test_two_digit_years_form_one_plausible_period(name, first_year, last_year):
    dates = pd.date_range(f"{first_year}-01-15", f"{last_year}-12-01", freq="47D")
    expected = parse_cells(dates.strftime("%Y-%m-%d"), name)
    assert parse_cells(dates.strftime("%m/%d/%y"), name) == expected


def test_new_rows_take_the_century_of_the_training_dates():
    dates = pd.date_range("1930-01-01", "1990-01-01", periods=300).normalize()
    frame = add_target(np.arange(300), dates)
    short, full = (pd.DataFrame({"x": [cell]}) for cell in ("03/15/45", "1945-03-15"))
    model, result = torchlogit.fit(frame, "y", alpha=1), logit("y ~ x", frame)
    assert_allclose(model.predict(short).probability, model.predict(full).probability)
    assert_allclose(result.predict(short), result.predict(full))


def test_year_first_dates_follow_date_order():
    dates = pd.date_range("2021-01-01", periods=900)
    expected = parse_cells(dates.strftime("%Y-%m-%d"))
    assert parse_cells(dates.strftime("%y-%m-%d"), date_order="ymd") == expected


@pytest.mark.parametrize("period", [2, 30])
def test_dates_in_both_orders_are_an_error(period):
    dates = pd.date_range("2021-01-01", periods=300)
    cells = np.where(
        np.arange(300) % period, dates.strftime("%d/%m/%Y"), dates.strftime("%m/%d/%Y")
    )
    with pytest.raises(InputError, match="day and the month in the other order"):
        torchlogit.fit(add_target(np.arange(300), cells), "y")


def test_dates_in_an_unknown_format_are_named_and_group_no_rows():
    cells = [f"{row % 28 + 1} lutego {2000 + row % 23}" for row in range(150)] * 2
    frame = add_target(np.arange(300), np.sqrt(np.arange(300))).assign(opened=cells)
    with pytest.warns(DataWarning, match="'opened' is excluded: it has dates in an unknown format"):
        assert torchlogit.fit(frame, "y", alpha=1).procedure.group is None


def test_superscripts_are_not_digits():
    assert parse_cells(["7", "10²", "10⁻³", "1.5\u00d710³"]) == [7, 100, 0.001, 1500]
    assert parse_cells(["12 m²", "30 m²"]) == [12, 30]
    for cell in "45²", "²45", "1½":
        with pytest.raises(InputError, match=f"'{cell}' is not a number"):
            parse_cells([cell, *(f"{number}.5" for number in range(30))])


@pytest.mark.parametrize("levels", [["AA", "Aa", "aa"], ["B/B", "B/b", "b/b"], ["uM", "mM", "MM"]])
@pytest.mark.parametrize("stream", [False, True])
def test_levels_that_differ_only_in_case_can_be_distinct(levels, stream, tmp_path):
    codes = np.arange(600) % 3
    frame = add_target(codes, np.array(levels)[codes])
    frame.to_csv(path := tmp_path / "table.csv", index=False)
    rates = frame.y.groupby(codes).mean()

    torchlogit.fit(path, "y", alpha=0.01, stream=stream, refit=True).save(tmp_path / "model")

    model, rows = torchlogit.load(tmp_path / "model"), [frame[i : i + 1] for i in range(3)]
    assert_allclose([model.predict(row).probability.item() for row in rows], rates, 0.01)
    assert_allclose([logit("y ~ x", path).predict(row).item() for row in rows], rates)


@pytest.mark.parametrize("levels", [["east", "west"], ["m", "f"], ["ca", "ny"], ["aa", "b"]])
def test_words_in_mixed_case_are_one_level(levels):
    codes = np.arange(200) % 2
    cells = pd.Series(levels)[codes].reset_index(drop=True)
    is_upper = (np.arange(200) % 6 < 3) & (cells != "b")
    mixed, clean = (
        add_target(codes, cells.mask(is_upper, cells.str.upper())),
        add_target(codes, cells),
    )
    assert_allclose(logit("y ~ x", mixed).predict(clean), logit("y ~ x", clean).predict(clean))


def test_single_letters_in_both_cases_follow_case_sensitive():
    frame = add_target(np.arange(400) % 4, list("aAbB") * 100)
    with pytest.warns(DataWarning, match="differ only in letter case"):
        assert len(logit("y ~ x", frame).terms) == 4
    assert len(logit("y ~ x", frame, case_sensitive=True).terms) == 4
    assert len(logit("y ~ x", frame, case_sensitive=False).terms) == 2


@pytest.mark.parametrize(
    "convert",
    [
        lambda number: Decimal(number).quantize(Decimal("0.01")),
        lambda number: timedelta(seconds=number),
        lambda number: date(1970, 1, 1) + timedelta(number),
        lambda number: pd.Timestamp(number, unit="D"),
        lambda number: f"${number:,}",
    ],
    ids=["decimal", "timedelta", "date", "timestamp", "currency"],
)
@pytest.mark.parametrize("library", [pd, pl])
def test_objects_in_a_formula_are_numbers(convert, library):
    numbers = 1000 + np.arange(200) % 12 * 50
    frame = add_target(numbers, numbers)
    cells = [convert(number) for number in numbers.tolist()]
    data = library.DataFrame({"x": cells, "y": frame.y.to_list()})

    result = logit("y ~ x", data)

    assert_allclose(result.coef, logit("y ~ x", frame).coef)
    assert_allclose(result.predict(data[:2]), result.predict(frame[:2]))


def test_text_that_a_formula_compares_or_calls_a_category_stays_text(tmp_path):
    codes = np.arange(200) % 2
    frame = add_target(codes, np.array(["36 months", "60 months"])[codes])
    frame.to_csv(path := tmp_path / "table.csv", index=False)
    expected = logit("y ~ x", frame.assign(x=codes)).coef
    for data in frame, path:
        assert logit("y ~ C(x)", data).terms[1] == "C(x)[T.60 months]"
        assert_allclose(logit("y ~ I(x == '60 months')", data).coef, expected)
    assert logit("y ~ x", frame.assign(x=codes.astype(str))).terms[1] == "x[T.1]"


def test_a_typing_error_in_a_frame_is_located():
    cells = [f"{row}.5" if row != 7 else "7.S" for row in range(100)]
    with pytest.raises(InputError, match=r"row 7, column 'x': '7\.S' is not a number"):
        logit("y ~ x", frame := add_target(np.arange(100), cells))
    assert logit("y ~ . - x", frame.assign(z=np.arange(100) % 7)).terms == ["Intercept", "z"]


def test_true_and_false_are_alike_in_a_file_and_a_frame(tmp_path):
    frame = add_target(np.arange(200) % 2, np.arange(200) % 2 == 1)
    frame.to_csv(path := tmp_path / "table.csv", index=False)
    expected = logit("y ~ x", frame)
    assert logit("y ~ x", path).terms == expected.terms
    for data in path, frame.astype(int):
        assert_allclose(expected.predict(data), expected.predict(frame))


def test_a_rare_text_makes_a_category_in_a_streamed_table_too(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_store, "_TYPING_SAMPLE_BYTES", 1)
    cells = (np.arange(20_000) % 3).astype(str).astype(object)
    cells[12_345] = "3+"
    add_target(np.arange(20_000) % 3, cells).to_csv(path := tmp_path / "table.csv", index=False)
    with pytest.warns(DataWarning, match=r"row 12347, column 'x': '3\+' is not a number"):
        assert torchlogit.fit(path, "y", alpha=1, stream=True).schema.column_types == {
            "x": "category"
        }


def test_logit_ignores_the_totals_row_of_a_frame():
    frame = pd.DataFrame({"x": range(1, 7), "wins": [12, 15, 19, 22, 27, 30]}).assign(losses=17)
    expected = logit("cbind(wins, losses) ~ x", frame)
    frame.loc["Total"] = frame.sum()
    with pytest.warns(DataWarning, match="totals"):
        assert_allclose(logit("cbind(wins, losses) ~ x", frame).coef, expected.coef)


def test_na_among_the_codes_of_a_pandas_frame_is_a_level():
    frame = add_target(np.arange(300) % 3, ["AS", "EU", "NA"] * 100)
    result = logit("y ~ x", frame, reference={"x": "NA"})
    assert (result.nobs, result.terms) == (300, ["Intercept", "x[T.AS]", "x[T.EU]"])
    assert_allclose(result.predict(frame[2:3]), frame.y[2::3].mean())


def test_periods_are_dates_and_keep_their_names_as_levels():
    months = pd.period_range("2021-01", periods=3, freq="M").repeat(100)
    frame = add_target(np.arange(300) // 100, months)
    assert logit("y ~ C(x)", frame).terms[1] == "C(x)[T.2021-02]"
    expected = logit("y ~ x", frame.assign(x=months.to_timestamp()))
    assert_allclose(logit("y ~ x", frame).coef, expected.coef)
