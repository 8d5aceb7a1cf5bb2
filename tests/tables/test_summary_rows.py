"""Units, totals and footnotes are not observations, and rows that resemble them are."""

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from tabular import read_table

import torchlogit
from torchlogit import DataWarning
from torchlogit.tables.io import files, frames

NUMBERS = ["age", "income", "y"]


def make_table(row_count=60):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "region": np.repeat(["north", "south", "west"], row_count // 3),
            "age": rng.integers(20, 70, row_count),
            "income": rng.normal(3000, 500, row_count).round(2),
            "y": rng.integers(2, size=row_count),
        }
    )


def format_row(label, values):
    return ",".join([label, *(f"{value:.2f}".removesuffix(".00") for value in values)]) + "\n"


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (path := tmp_path / "table.csv").write_text(text)
        return read_table(path, ["y"])

    return read_text


FOOTERS = {
    "total": lambda x: format_row("Total", x.sum()),
    "after a gap": lambda x: ",,,\n" + format_row("GRAND TOTAL:", x.sum()),
    "unlabeled": lambda x: format_row("", x.sum()),
    "unknown label": lambda x: format_row("Razem", x.sum()),
    "all": lambda x: format_row("All", x.sum()),
    "mean": lambda x: format_row("Mean", x.mean()),
    "sum and means": lambda x: format_row("Total", [x.age.mean(), x.income.sum(), x.y.mean()]),
    "stale": lambda x: format_row("Total", x.sum() * 1.1),
    "one sum": lambda x: f",,{x.income.sum():.2f},\n",
    "label among numbers": lambda x: f",Total,{x.income.sum():.2f},{x.y.sum()}\n",
    "statistics": lambda x: "".join(
        format_row(name, x.agg(name)) for name in ["count", "min", "median", "max", "mean", "std"]
    ),
    "code fence": lambda _: "```\n",
    "source": lambda _: "Source: survey of 2024\n",
    "source with commas": lambda _: "Source: north, south, east, west, and others\n",
    "sentence": lambda _: "\nFigures for 2024 are provisional,,,\n",
    "total and notes": lambda x: format_row("Total", x.sum()) + "\n* Gross income\n(60 rows)\n",
}


@pytest.mark.parametrize("footer", FOOTERS.values(), ids=FOOTERS)
def test_footer_is_removed(read, footer):
    table = make_table()
    with pytest.warns(DataWarning, match=r"not observations are ignored: row 6[23] "):
        actual = read(table.to_csv(index=False) + footer(table[NUMBERS]))
    assert actual.row_numbers.to_list() == list(range(2, 62))


@pytest.mark.parametrize("block_size", [400, 2**21])
@pytest.mark.parametrize("label", ["Subtotal", "{} Total", "Total {}", "All", ""])
def test_subtotals_are_removed(read, monkeypatch, label, block_size):
    monkeypatch.setattr(files, "BLOCK_SIZE", block_size)
    table, text = make_table(1500), "region,age,income,y\n"
    for region, group in table.groupby("region"):
        text += group.to_csv(index=False, header=False)
        text += format_row(label.format(region), group[NUMBERS].sum())
    with pytest.warns(DataWarning, match="row 502 .*row 1003 .*row 1504 .*row 1505 "):
        actual = read(text + format_row(label and "Total", table[NUMBERS].sum()))
    assert actual.cells["age"].cast(int).to_list() == table.age.tolist()


def test_total_above_the_rows_is_removed(read):
    table = make_table()
    header, body = table.to_csv(index=False).split("\n", 1)
    with pytest.warns(DataWarning, match=r"row 2 \(totals, 'Total'\)"):
        assert (
            len(read(f"{header}\n{format_row('Total', table[NUMBERS].sum())}{body}").row_numbers)
            == 60
        )


@pytest.mark.parametrize("batch_size", [100, 150, 299, 10**5])
@pytest.mark.parametrize("label", ["Total", None])
def test_total_in_a_frame_across_batches(monkeypatch, batch_size, label):
    monkeypatch.setattr(frames, "BATCH_ROWS", batch_size)
    table = make_table(300)
    table.loc[300] = [label, *table[NUMBERS].sum()]
    with pytest.warns(DataWarning, match=r"row 300 \(totals"):
        assert read_table(table, ["y"]).row_numbers.to_list() == list(range(300))


@pytest.mark.parametrize(
    "units", [",years,EUR,", "-,(a),[k$],0/1", ",,USD/month,", "text,integer,decimal,flag"]
)
def test_units_row_is_removed(read, units):
    header, body = make_table().to_csv(index=False).split("\n", 1)
    with pytest.warns(DataWarning, match=r"row 2 \(units"):
        assert read(f"{header}\n{units}\n{body}").row_numbers.to_list() == list(range(3, 63))


@pytest.mark.parametrize("rule", [",-,-,", "-,-,-,-", "------,---,:-----:,-"])
def test_row_of_dashes_is_removed(read, rule):
    header, body = make_table().to_csv(index=False).split("\n", 1)
    with pytest.warns(DataWarning, match=r"row 2 \(dashes"):
        assert len(read(f"{header}\n{rule}\n{body}").row_numbers) == 60


def test_units_and_totals_in_a_sheet(tmp_path):
    table = make_table()
    rows = [table.columns, ["", "years", "EUR"], *table.to_numpy(), ["Sum", *table[NUMBERS].sum()]]
    with xlsxwriter.Workbook(path := tmp_path / "table.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
    with pytest.warns(DataWarning, match=r"row 2 \(units, 'years'\); row 63 \(totals, 'Sum'\)"):
        assert len(read_table(path, ["y"]).row_numbers) == 60


@pytest.mark.parametrize(
    "row",
    [
        "Total,44,3100.5,1",
        "Average,45,2900,0",
        "Max,30,2500,1",
        "All,51,3300,1",
        "north,44,9000000,1",
        "north,999,999999,1",
        "east,,,",
        ",99,9000000,1",
        "north,unknown,n/a,1",
        "north,<20,>5000,1",
        "Note: moved,44,3100,1",
    ],
)
@pytest.mark.parametrize("position", [1, 30, 61])
def test_observation_that_resembles_a_summary_is_kept(read, row, position):
    lines = make_table().to_csv(index=False).splitlines()
    lines.insert(position, row)
    assert len(read("\n".join(lines)).row_numbers) == 61


@pytest.mark.parametrize("seed", range(20))
def test_total_may_be_a_level(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.integers(3, size=(40, 2)), columns=["x", "y"])
    table.insert(0, "surgery", rng.choice(["partial", "total", "subtotal", "all"], 40))
    assert len(read_table(table, ["y"]).row_numbers) == 40


@pytest.mark.parametrize("label", ["Total", "Mean", None])
def test_summary_rows_of_a_pandas_frame_are_masked(label):
    table = make_table(300).astype(dict.fromkeys(NUMBERS, float))
    assert frames.mask_summary_rows(table) is table
    table.loc[300] = [label, *table[NUMBERS].agg("mean" if label == "Mean" else "sum")]
    with pytest.warns(DataWarning, match=r"row 300 \(totals"):
        masked = frames.mask_summary_rows(table)
    assert masked.loc[300].isna().all()
    assert masked[:300].equals(table[:300])


def test_total_may_be_a_name_in_a_table_without_numbers(read):
    assert len(read("firm,y\nShell,no\nEni,yes\nRepsol,no\nTotal,yes\n").row_numbers) == 4


@pytest.mark.filterwarnings("ignore::torchlogit.DataWarning")
def test_predictions_stay_aligned_with_a_frame():
    table = make_table()
    model = torchlogit.fit(table, "y", alpha=1)
    subtotal = pd.DataFrame([["Subtotal", *table[:20][NUMBERS].sum()]], [99], table.columns)
    actual = model.predict(pd.concat([table[:20], subtotal, table[20:]])).drop(index=99)
    np.testing.assert_allclose(actual.probability, model.predict(table).probability)


@pytest.mark.parametrize(
    "columns",
    [
        {"size": ["M", "38", "40", "42"], "color": ["red", "blue", "green", "blue"]},
        {"deck": ["C", "1", "2", "3"]},
        {"school": ["HS-grad"] + ["11th"] * 20, "job": ["none yet"] + ["2 years"] * 20},
        {"text": ["good", "bad film", "so so", "Note: this is great"], "n": [1, 2, 3, None]},
        {"text": ["good", "bad film", "so so", "i did not like it at all"], "n": [1, 2, 3, None]},
        {"band": ["18-25", "26-35", "36-45", "over sixty five"], "city": list("abcd")},
        {"age": [20, 30, 40, 90], "income": [200, 300, 500, 1000]},
        {"plan": ["basic", "plus", "all"], "n": [10, 20, 30]},
        {"quality": ["poor", "good", "average"], "n": [10, 30, 20], "x": [100, 300, 200]},
        {"name": [*"abcdefghijkl", "Max"], "member": [0, 1] * 6 + [1]},
    ],
)
def test_small_table_keeps_its_rows(columns):
    table = pd.DataFrame(columns)
    assert len(read_table(table, []).row_numbers) == len(table)


@pytest.mark.parametrize("label", ["Total", "All", ""])
def test_total_of_a_small_table_is_removed(read, label):
    with pytest.warns(DataWarning, match=r"row 5 \(totals"):
        assert len(read(f"group,n,y\na,40,12\nb,35,17\nc,41,30\n{label},116,59\n").row_numbers) == 3


@pytest.mark.parametrize("repeats_header", [False, True])
@pytest.mark.parametrize("first_column", ["age", "region"])
def test_title_between_stacked_tables_is_removed(tmp_path, repeats_header, first_column):
    table = make_table().set_index(first_column).reset_index()
    parts = table[:30].to_csv(index=False), table[30:].to_csv(index=False, header=repeats_header)
    (path := tmp_path / "table.csv").write_text("\nSecond Survey Wave\n".join(parts))
    model = torchlogit.fit(table, "y", alpha=1)
    with pytest.warns(DataWarning, match=r"row 33 \(a title"):
        actual = model.predict(path)
    np.testing.assert_allclose(actual["probability"], model.predict(table).probability)


def test_footnotes_below_an_empty_column_are_removed(read):
    text = make_table().assign(region=None).to_csv(index=False)
    with pytest.warns(DataWarning, match=r"row 63 \(a footnote.*row 64 \(a footnote"):
        assert (
            len(read(f"{text}\nAmount funded in 2023: 460\nAmount funded in 2024: 0\n").row_numbers)
            == 60
        )
