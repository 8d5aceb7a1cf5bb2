"""Files with common variations in format, and data frames, give the expected columns."""

from calendar import month_name
from itertools import accumulate

import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from tabular import parse_table, read_table

from torchlogit import InputError
from torchlogit.tables.io import binary_formats, files

CLEAN_CSV = "size,town,sold\n1.5,Orléans,yes\n2250.25,Besançon,no\n,Orléans,yes\n-4,,no\n"
EXPECTED_COLUMNS = {
    "size": [1.5, 2250.25, None, -4.0],
    "town": ["orléans", "besançon", "orléans", ""],
    "sold": ["yes", "no", "yes", "no"],
}
MONTH_LENGTHS = [31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]
SEMICOLON_CSV = CLEAN_CSV.replace(",", ";")
FILE_VARIANTS = {
    "clean": CLEAN_CSV.encode(),
    "bom": CLEAN_CSV.encode("utf-8-sig"),
    "utf-16": CLEAN_CSV.encode("utf-16"),
    "windows-1252": CLEAN_CSV.encode("cp1252"),
    "crlf": CLEAN_CSV.replace("\n", "\r\n").encode(),
    "mixed line ends": CLEAN_CSV.replace("\n", "\r", 2).encode(),
    "tabs": CLEAN_CSV.replace(",", "\t").encode(),
    "decimal commas": SEMICOLON_CSV.replace(".", ",").encode(),
    "thousands points": SEMICOLON_CSV.replace(".", ",").replace("2250", "2.250").encode(),
    "thousands commas": CLEAN_CSV.replace("2250.25", '"2,250.25"').encode(),
    "title": f"Houses, spring\n\n{CLEAN_CSV}".encode(),
    "title as wide as the table": f"Houses, spring, page 1\n{CLEAN_CSV}".encode(),
    "note that holds the target": f"sold,in spring\n{CLEAN_CSV}".encode(),
    "empty rows": CLEAN_CSV.replace("no\n", "no\n\n,,\n  \n").encode(),
    "spaces": CLEAN_CSV.replace(",", " , ").encode(),
    "trailing separator": CLEAN_CSV.replace("\n", ",\n").encode(),
    "letter case": CLEAN_CSV.replace("Orléans", "ORLÉANS", 1).encode(),
    "separate accents": CLEAN_CSV.replace("é", "e\N{COMBINING ACUTE ACCENT}", 1).encode(),
    "missing values": CLEAN_CSV.replace("\n,", "\n#N/A,").replace(",,", ",NULL,").encode(),
    "joined files": CLEAN_CSV.replace("no\n", "no\n\ufeffsize,town,sold\n", 1).encode("utf-8-sig"),
    "dash for a number": CLEAN_CSV.replace("\n,", "\n-,").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read_content(content, target="sold", encoding=None):
        path = tmp_path / "houses [1].csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, [target], encoding=encoding)

    return read_content


@pytest.mark.parametrize("content", FILE_VARIANTS.values(), ids=FILE_VARIANTS)
def test_file_variants_give_the_same_columns(read, content):
    assert parse_table(read(content)) == EXPECTED_COLUMNS


@pytest.mark.parametrize("content", FILE_VARIANTS.values(), ids=FILE_VARIANTS)
def test_blocks_may_end_anywhere(read, content, monkeypatch):
    header = content.split(b"yes")[0]
    monkeypatch.setattr(files, "BLOCK_SIZE", len(header))
    monkeypatch.setattr(files, "ENCODING_SAMPLE_BYTES", len(content) // 4 * 2)
    assert parse_table(read(content)) == EXPECTED_COLUMNS


def test_late_stray_quote_and_late_accent_lose_no_row(read, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_SIZE", 100)
    monkeypatch.setattr(files, "ENCODING_SAMPLE_BYTES", 100)
    rows = [f'"line\n{i}, ""a""",yes' for i in range(50)] + ['5" pipe,no', "café crème,yes"] * 20
    table = read("\n".join(["part,sold", *rows]).encode("cp1252"))
    assert table.row_numbers.to_list() == list(range(2, 92))
    assert table.cells["part"][49:52].to_list() == ['line\n49, "a"', '5" pipe', "café crème"]


@pytest.mark.parametrize(
    "lines",
    [
        ["sold,part", "yes,a", 'no,"big', "yes,b", "no,c", 'yes,12"', "no,d"],
        ["part,n,sold", "a,1,no", '"big,2,yes', '12",4,yes', "d,5,no"],
        ["n,part,sold", "1,a,no", '2,",yes', '3,",no', "4,b,yes", '5,",no', '6,",no', "7,c,no"],
    ],
)
def test_rows_between_two_stray_quotes_are_restored(read, lines):
    with pytest.warns(UserWarning, match="a stray quote"):
        table = read("\n".join(lines))
    assert table.cells.rows() == [tuple(line.split(",")) for line in lines[1:]]
    assert table.row_numbers.to_list() == list(range(2, len(lines) + 1))


@pytest.mark.parametrize(
    "text",
    [
        'sold,part\nyes,a\nno,"big\nwell, small"\n',
        'sold,part\nyes,a\nno,"Hello\nsir, hi\nwell, so\nbye, Al"\n',
        'sold,part\nyes,"a\nb"\nno,"big\nyes, small"\n',
    ],
)
def test_text_with_the_separators_of_a_row_stays_one_cell(read, text):
    assert len(read(text).row_numbers) == 2


def test_rows_that_may_lie_between_stray_quotes_give_a_warning(read):
    with pytest.warns(UserWarning, match="row 3: one quoted cell holds 4 lines that look like"):
        read('sold,part\nyes,"a\nb"\nno,"big\nyes,b\nno,c\nyes,12"\nno,d\n')


def test_second_sheet_like_the_first_gives_a_warning(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "houses.xlsx") as book:
        for year in "2023", "2024":
            pl.read_csv(CLEAN_CSV.encode()).write_excel(book, year)
    with pytest.warns(UserWarning, match=r"only sheet '2023' is read, though \['2024'\]"):
        read_table(path, ["sold"])


def test_short_years_on_both_sides_of_1950_are_in_one_century(read):
    expected = parse_table(read("x,sold\n1952-03-25,no\n1948-03-25,yes\n"))
    assert parse_table(read("x,sold\n25/03/52,no\n25/03/48,yes\n")) == expected


def test_named_encoding(read):
    assert read("town,sold\nŁódź,yes\n".encode("cp1250"), encoding="cp1250").cells[0, 0] == "Łódź"
    with pytest.raises(InputError, match="'klingon' is not an encoding"):
        read(CLEAN_CSV, encoding="klingon")


def test_workbook_with_a_cover_sheet_and_a_title(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "houses.xlsx") as book:
        book.add_worksheet().write_column(0, 0, ["Notes", "sold"])
        (hidden := book.add_worksheet()).hide()
        hidden.write_row(0, 0, ["old", "sold"])
        sheet, day = book.add_worksheet(), book.add_format({"num_format": "dd/mm/yy"})
        sheet.write(1, 0, "Houses")
        sheet.write_row(3, 0, ["size", "day", "sold"])
        for row, cells in enumerate([(1.5e-12, 45323, True), ("n/a", 45324.5, False)], 4):
            sheet.write_row(row, 0, cells)
            sheet.write(row, 1, cells[1], day)
    table = read_table(path, ["sold"])
    assert table.row_numbers.to_list() == [5, 6]
    expected = {"size": [1.5e-12, None], "day": [19754, 19755.5], "sold": [1, 0]}
    assert parse_table(table) == expected


@pytest.mark.parametrize("block_bytes", [200, 2**22])
def test_stray_cell_far_from_the_table_is_rejected(tmp_path, monkeypatch, block_bytes):
    def read_workbook(value):
        with xlsxwriter.Workbook(path := tmp_path / "houses.xlsx") as book:
            pl.read_csv(CLEAN_CSV.encode()).write_excel(book, sheet := book.add_worksheet())
            sheet.write("XFD1048576", value, book.add_format({"bold": True}))
        return read_table(path, ["sold"])

    monkeypatch.setattr(binary_formats, "XML_BLOCK_BYTES", block_bytes)
    assert parse_table(read_workbook(None)) == EXPECTED_COLUMNS
    with pytest.raises(InputError, match="reaches to column XFD and row 1,048,576"):
        read_workbook("oops")


def test_parquet(tmp_path):
    pl.read_csv(CLEAN_CSV.encode()).write_parquet(path := tmp_path / "houses [1].parquet")
    assert parse_table(read_table(path, ["sold"])) == EXPECTED_COLUMNS


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_file_with_the_wrong_suffix_is_rejected(tmp_path, suffix):
    (path := tmp_path / f"houses.{suffix}").write_text(CLEAN_CSV)
    with pytest.raises(InputError, match=rf"houses\.{suffix} cannot be read as"):
        read_table(path, ["sold"])


def test_rows_are_numbered_as_in_a_spreadsheet(read):
    assert read('Title\n\nx,sold\n"a\nb",yes\n\nc,no\n').row_numbers.to_list() == [4, 6]


def test_unnamed_column_is_named_by_position(read):
    assert read(",x,sold\n0,a,yes\n").cells.columns == ["column 1", "x", "sold"]


def test_value_is_not_taken_for_the_header(read):
    assert read(CLEAN_CSV, target="yes").cells.columns == ["size", "town", "sold"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,sold\n", "no rows of data"),
        ("^x$,sold\n1,yes\n", "cannot be named"),
        (bytes(range(256)) * 4, "is not text"),
        ("x,x,sold\n1,2,yes\n", "columns 1 and 2 are both named 'x'"),
        (CLEAN_CSV + "3,Paris,France,yes\n", "row 6: 'yes' lies beyond the header's 3 columns"),
        ("x,sold\n" + "1,yes\n" * 30_000 + "1,2,no\n", "row 30002: 'no' lies beyond"),
        (CLEAN_CSV + '3,"Paris,yes\n4,Lyon,no\n', "quote"),
        (",".join(map(str, range(5_001))) + "\n", "5,001 columns, and the limit is 5,000"),
        ("x," * 400_000 + "sold\n", "400,001 columns, and the limit is 5,000"),
        ("x,sold\n" + "a" * 2**23 + ",yes\n", "a row longer than 4 MiB"),
    ],
    ids=[
        "empty",
        "header",
        "pattern",
        "binary",
        "duplicate names",
        "long row",
        "late long row",
        "quote",
        "wide",
        "very wide",
        "endless row",
    ],
)
def test_unreadable_file_is_named_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=rf"houses \[1\]\.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x,sold\n1.250,yes\n900,no\n", [1.25, 900]),
        ('x,sold\n"1,250",yes\n900,no\n', [1250, 900]),
        ("x;other;sold\n1.250;0,5;yes\n900;2;no\n", [1250, 900]),
        ("x;other;sold\n1.250;0.5;yes\n900;2;no\n", [1.25, 900]),
        ("x;sold\n1 250,5;yes\n9e2;no\n", [1250.5, 900]),
        ('x,sold\n"$1,250.50",yes\n-$9,no\n', [1250.5, -9]),
        ("x,sold\n(12.5),yes\n9-,no\n", [-12.5, -9]),
        ('x,sold\n"12,34,567.5",yes\n9,no\n', [1234567.5, 9]),
        ("x,sold\n($12.5),yes\n0,no\n", [-12.5, 0]),
        ("x,sold\nEUR 12.5,yes\nEUR 9,no\n", [12.5, 9]),
        ("x,sold\n12.5 EUR,yes\n9EUR,no\n", [12.5, 9]),
        ("x,sold\n12 USD/h,yes\n9 USD/h,no\n", [12, 9]),
        ("x,sold\nEUR 12,yes\nUSD 9,no\n", ["eur 12", "usd 9"]),
        ("x;sold\nR$ 1.250,5;yes\n-R$ 9;no\n", [1250.5, -9]),
        ("x,sold\n36 months,yes\n60 months,no\n", [36, 60]),
        ("x,sold\n36 kg,yes\n60 lb,no\n", ["36 kg", "60 lb"]),
        ("x,sold\nA11,yes\nA14,no\n", ["a11", "a14"]),
    ],
)
def test_number_notations(read, content, expected):
    assert parse_table(read(content))["x"] == expected


def test_ambiguous_number_is_rejected(read):
    table = read("x;sold\n900;no\n1.250;yes\n")
    with pytest.raises(InputError, match=r"row 3, column 'x': '1\.250' may have a decimal mark"):
        parse_table(table)
    assert parse_table(table, decimal=",")["x"] == [900, 1250]
    assert parse_table(table, decimal=".")["x"] == [900, 1.25]


@pytest.mark.parametrize(
    ("cells", "days"),
    [
        (["2024-02-01", "2024/2/13", "2024.02.14", "NA"], [0, 12, 13, None]),
        (["01/02/2024", "13-2-24"], [0, 12]),
        (["02/01/2024", "2/13/24"], [0, 12]),
        (["13/02/74", "13/02/55"], [-18250, -25190]),
        (["01.02.2024", "02.02.2024"], [0, 1]),
        (["1 Feb 2024", "02-FEB-24", "3rd February 2024", "04feb2024"], [0, 1, 2, 3]),
        (["Feb 1, 2024", "Friday, February 2nd, 2024", "Sept. 1, 2024"], [0, 1, 213]),
        (
            [f"1 {name} 2024" for name in month_name[1:]],
            [*accumulate(MONTH_LENGTHS[:-1], initial=-31)],
        ),
        (["Feb-2024", "March 2024", "2024-04", "05/2024"], [0, 29, 60, 90]),
        (["2024Q1", "Q2 2024", "2024-q3", "Q4/2024"], [-31, 60, 151, 243]),
        (["2024年2月1日", "2024년 2월 13일"], [0, 12]),
        ([20240201, None, 20240301], [0, None, 29]),
        (["2024-02-01", "2024-02-02", "45325.5"], [0, 1, 2.5]),
        (["Thu Feb  1 06:00:00 2024", "Thu Feb 01 04:00:00 PST 2024"], [0.25, 0.5]),
        (["Thu Feb 01 13:00:00 +0100 2024", "2024-02-01 2:00 pm EDT"], [0.5, 0.75]),
        (["2024-02-01 06:00:00", "2024-02-01T18:00:00.000Z"], [0.25, 0.75]),
        (["2/13/2024 12:00 AM", "2/13/2024 12:00 pm", "2/13/2024 6:00:00 P.M."], [12, 12.5, 12.75]),
        (["2024-02-01T11:30:00+05:30", "2024-02-01 08:30-0330"], [0.25, 0.5]),
    ],
)
def test_date_spellings(cells, days):
    actual = parse_table(read_table(pl.DataFrame({"x": cells, "y": 1}), []))["x"]
    assert [None if day is None else day - 19754 for day in actual] == days


def test_ambiguous_date_follows_other_columns_or_is_rejected(read):
    with pytest.raises(InputError, match=r"row 3, column 'x': '01/02/2024' may have the day or"):
        parse_table(table := read("x,sold\n01/01/2024,no\n01/02/2024,yes\n"))
    assert parse_table(table, date_order="mdy")["x"][1] == 19724
    assert parse_table(read("x,y,sold\n01/02/2024,31/01/2024,yes\n"))["x"] == [19754]


def test_pandas_columns_of_every_dtype():
    frame = pd.DataFrame(
        {
            "integer": pd.array([1, None], dtype="Int64"),
            "real": [float("nan"), 0.5],
            "level": pd.Categorical([" a", None]),
            "flag": pd.array([True, None], dtype="boolean"),
            "mixed": [1, "b"],
            7: pd.to_datetime(["2024-02-01", None], utc=True),
            "wait": pd.to_timedelta(["90s", None]),
        }
    )
    assert parse_table(read_table(frame, [])) == {
        "integer": [1.0, None],
        "real": [None, 0.5],
        "level": ["a", ""],
        "flag": [1, None],
        "mixed": ["1", "b"],
        "7": [19754, None],
        "wait": [90, None],
    }


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ([[1, 2]], "not list"),
        (pl.LazyFrame({"x": [1]}), "not LazyFrame"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "repeats a column name"),
    ],
)
def test_invalid_frame_is_rejected(frame, message):
    with pytest.raises(InputError, match=message):
        read_table(frame, [])
