"""Tables that would give wrong results if they were read naively."""

import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from tabular import parse_table, read_table
from xlsxwriter import Workbook

import torchlogit
from torchlogit import InputError
from torchlogit.report import describe_cautions


def fit_cells(values, cells, tmp_path=None, **options):
    """Fit an outcome that increases with `values`, which the table spells as `cells`."""
    noise = np.random.default_rng(0).logistic(size=len(values))
    frame = pd.DataFrame({"x": cells, "y": 3 * (values - values.mean()) / values.std() > noise})
    if tmp_path:
        frame.to_csv(frame := tmp_path / "table.csv", sep=";", index=False)
    return torchlogit.fit(frame, "y", alpha=1, **options)


def predict_cells(model, cells):
    return model.predict(pd.DataFrame({"x": cells})).probability


def parse_cells(cells):
    return parse_table(read_table(pd.DataFrame({"x": cells}), []))["x"]


PERCENTS = np.arange(200) % 99 + 1


def test_fractions_and_percents_agree():
    in_percent, in_fractions = (
        fit_cells(PERCENTS, [f"{x}%" for x in PERCENTS]),
        fit_cells(PERCENTS, PERCENTS / 100),
    )
    expected = predict_cells(in_percent, ["90%", "15%"])
    assert_allclose(predict_cells(in_percent, [90, 15]), expected)
    assert_allclose(predict_cells(fit_cells(PERCENTS, PERCENTS), ["90%", "15%"]), expected)
    for model, cells in (in_percent, [0.9, 0.15]), (in_fractions, ["90%", "15%"]):
        with pytest.warns(UserWarning, match="look like fractions"):
            assert_allclose(predict_cells(model, cells), expected)
    assert_allclose(predict_cells(in_percent, [1, 2]), predict_cells(in_percent, ["1%", "2%"]))
    with pytest.raises(InputError, match="may be a fraction or a percentage"):
        predict_cells(in_percent, [1.5])
    with pytest.raises(InputError, match=r"'0\.5' is not a number"):
        predict_cells(in_percent, ["20%", "0.5"])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["90%", "0.45", "1", "0.1", "0.2", "0"], [90, 45, 100, 10, 20, 0]),
        (["90%", "0.45", "30", "12%"], [90, 0.45, 30, 12]),
        (["0.9%", "0.45", "0.2%"], [0.9, 0.45, 0.2]),
    ],
)
def test_cells_that_lost_their_percent_format(cells, expected):
    assert parse_cells(cells) == expected


def test_one_row_is_read_in_the_notation_of_the_training_rows(tmp_path):
    days = pd.date_range("2022-01-01", periods=300)
    model = fit_cells(np.arange(300), days.strftime("%m.%d.%Y"))
    with pytest.warns(UserWarning, match="if it is not 'mdy'"):
        assert_allclose(predict_cells(model, ["09.01.2022"]), predict_cells(model, ["2022-09-01"]))
    with pytest.warns(UserWarning, match="'13.02.2022' makes the whole column 'dmy'"):
        predict_cells(model, [*(f"0{month}.02.2022" for month in range(1, 10)), "13.02.2022"])

    for factor, expected in (100, 9000), (0.1, 9):
        cells = [f"{x * factor:,.1f}".translate(str.maketrans(",.", ".,")) for x in PERCENTS]
        model = fit_cells(PERCENTS, cells, tmp_path)
        with pytest.warns(UserWarning, match="suits the training data"):
            assert_allclose(predict_cells(model, ["9.000"]), predict_cells(model, [expected]))


def test_dates_as_programs_write_them():
    assert parse_cells(["Jan-24", "Feb-99"]) == parse_cells(["2024-01-01", "1999-02-01"])
    assert parse_cells(["1970-01-03", "9999-12-31", "0001-01-01"]) == [2, None, None]
    days = pd.date_range("2021-01-01", periods=900)
    assert parse_cells(days.strftime("%d-%m-%y")) == parse_cells(days)
    with pytest.raises(InputError, match="may start with the year"):
        parse_cells(days.strftime("%y-%m-%d"))
    ends = pd.date_range("2002-01-01", "2030-12-31", freq="ME")
    assert parse_cells(ends.strftime("%d/%m/%y")) == parse_cells(ends)
    assert parse_cells(days.strftime("%b-%d"))[0] == "jan-01"
    with pytest.raises(InputError, match="nor is any other cell"):
        fit_cells(PERCENTS, [f"week {x}" for x in PERCENTS], types={"x": "date"})


def test_a_time_of_day_is_the_same_in_a_workbook(tmp_path):
    with Workbook(path := tmp_path / "times.xlsx", {"default_date_format": "hh:mm"}) as book:
        sheet = book.add_worksheet()
        for i, row in enumerate([["x", "y"], [datetime.time(6), 1], [datetime.time(18), 0]]):
            sheet.write_row(i, 0, row)
    assert (
        parse_table(read_table(path, ["y"]))["x"] == parse_cells(["06:00", "18:00"]) == [0.25, 0.75]
    )


def test_a_repeated_outlier_gives_a_warning():
    with pytest.warns(UserWarning, match="repeats -1234, far beyond"):
        fit_cells(PERCENTS, np.where(np.arange(200) % 20, PERCENTS, -1234))


@pytest.fixture
def visits():
    rng, people = np.random.default_rng(0), np.arange(60).repeat(8)
    columns = {"x": rng.normal(size=60)[people], "y": rng.integers(2, size=60)[people]}
    return pd.DataFrame(columns).assign(who=[f"p{person}" for person in people])


def detect_group(frame, **options):
    return torchlogit.fit(frame, "y", alpha=1, **options).procedure.group


@pytest.mark.parametrize("name", ["Customer Name", "account", "cust_no", "MRN"])
def test_people_are_kept_together_under_other_names(visits, name):
    assert detect_group(visits.rename(columns={"who": name})) == name


def test_addresses_name_people(visits):
    assert detect_group(visits.assign(who=visits.who + "@example.com")) == "who"


@pytest.mark.parametrize("stream", [False, True])
def test_the_id_that_would_leak_most_is_the_group(visits, stream, tmp_path):
    products = np.random.default_rng(1).integers(150, size=len(visits))
    frame = visits.rename(columns={"who": "customer_id"})
    frame = frame.assign(product_id=products, order_id=np.arange(len(frame)) // 2)
    frame.to_csv(path := tmp_path / "visits.csv", index=False)
    assert detect_group(path, stream=stream) == "customer_id"


def test_a_named_index_groups_the_rows_and_is_not_a_feature(visits):
    frame = visits.rename(columns={"who": "patient_id"}).set_index("patient_id")
    model = torchlogit.fit(frame, "y", alpha=1)
    assert (model.procedure.group, list(model.schema.column_types)) == ("patient_id", ["x"])
    assert model.predict(frame, keep="x").index.equals(frame.index)


def test_names_that_only_resemble_a_code_or_an_address():
    rng = np.random.default_rng(0)
    words = rng.choice([f"word{i}" for i in range(50)], (200, 20))
    columns = {
        "lines_of_code": PERCENTS,
        "opened_email": PERCENTS[::-1],
        "email": list(map(" ".join, words)),
    }
    model = torchlogit.fit(pd.DataFrame(columns).assign(y=rng.integers(2, size=200)), "y", alpha=1)
    assert model.schema.column_types == {
        "lines_of_code": "number",
        "opened_email": "number",
        "email": "text",
    }


def test_a_split_by_time_warns_that_subjects_span_it(visits):
    frame = visits.rename(columns={"who": "patient_id"}).assign(day=np.arange(len(visits)) % 8)
    with pytest.warns(UserWarning, match="rows of one 'patient_id' on both sides"):
        assert detect_group(frame, time="day") is None


def add_outcome(frame, logits):
    return frame.assign(y=logits > np.random.default_rng(9).logistic(size=len(frame)))


@pytest.fixture
def normal():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(3000, 4)), columns=list("abcd"))


def test_a_table_of_counts_gives_about_the_model_of_its_rows(normal):
    rows = normal[["a", "b", "c"]].round().clip(-2, 2).sample(60_000, replace=True, random_state=0)
    rows = add_outcome(rows, rows.a - rows.b / 2)
    model = torchlogit.fit(rows.value_counts().reset_index(), "y", weights="count")
    assert_allclose([x.odds_ratio for x in model.effects[:2]], np.exp([1, -0.5]), rtol=0.1)


def test_a_rare_level_with_a_large_effect_is_reported(normal):
    towns = np.minimum(np.arange(3000) // 152, 19)
    frame = add_outcome(normal.assign(town=[f"t{x}" for x in towns]), 5 * (towns == 19) - 2)
    effects = torchlogit.fit(frame, "y", alpha=1).effects
    assert effects[0].column == "town"
    assert max(effects, key=lambda x: x.odds_ratio).change.startswith("t19, not")


@pytest.mark.parametrize("options", [{"interactions": True}, {"model": "mlp"}])
def test_columns_that_act_only_together_come_first(normal, options):
    model = torchlogit.fit(add_outcome(normal, 6 * normal.b * normal.d), "y", **options)
    assert set(list(dict.fromkeys(x.column for x in model.effects))[:2]) == {"b", "d"}


def test_scores_that_would_mislead_give_a_warning(normal):
    frame = add_outcome(normal, normal.a - 1)
    with pytest.warns(UserWarning, match="500 of 500 test rows are copies"):
        torchlogit.fit(frame, "y", alpha=1, test=frame[:500])
    with pytest.warns(UserWarning, match=r"do not determine the odds ratios of \['.', '.'\]"):
        torchlogit.fit(frame.assign(e=2 * frame.a), "y", alpha=0)
    later = add_outcome(normal[2000:], normal.a[2000:] + 1)
    model = torchlogit.fit(frame[:2000], "y", alpha=1, test=later, positive=True)
    assert any("too low on the test rows" in line for line in describe_cautions(model))


def test_subgroups_of_dates_and_of_codes(normal):
    rows = np.arange(3000)
    days = (pd.Timestamp("2024-01-01") + pd.to_timedelta(rows % 366, "D")).strftime("%Y-%m-%d")
    frame = add_outcome(normal.assign(day=days, zip=10_000 + rows % 20), normal.a)
    subgroups = torchlogit.fit(frame, "y", alpha=1, by=["day", "zip"]).test.subgroups
    assert [name[:5] for name in subgroups["day"]] == ["2024-"] * 4
    assert list(subgroups["zip"]) == [str(10_000 + i) for i in range(20)]
