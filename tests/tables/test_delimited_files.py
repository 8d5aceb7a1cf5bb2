"""Separators, quotes, headers and encodings of delimited text."""

import csv
import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tabular import read_table

from torchlogit import DataWarning, InputError
from torchlogit.tables.io import files

ROWS = [("1.5", "red", "yes"), ("20", "blue", "no"), ("-3", "red", "no"), ("4", "blue", "yes")]
NAMES = ["x", "color", "y"]


@pytest.fixture
def read(tmp_path):
    def read_content(content, expected_names=("y",), **dialect):
        path = tmp_path / "table.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, expected_names, **dialect)

    return read_content


def join_rows(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


def get_rows(table):
    return [tuple(cell and cell.strip() for cell in row) for row in table.cells.rows()]


@pytest.mark.parametrize(
    "content",
    [
        join_rows([NAMES, *ROWS], " "),
        join_rows([NAMES, *ROWS], ", "),
        join_rows([NAMES, *ROWS], " \t "),
        join_rows([[f"{cell:>8}" for cell in row] for row in [NAMES, *ROWS]], ""),
        join_rows([[f"{cell:<8}" for cell in row] for row in [NAMES, *ROWS]], ""),
        join_rows([[f'"{cell}"' for cell in row] for row in [NAMES, *ROWS]], "   "),
        join_rows([[f'"{cell}"' for cell in row] for row in [NAMES, *ROWS]], ", "),
        "# " + join_rows([NAMES, *ROWS], " "),
        "Colors sold\n\n" + join_rows([NAMES, *ROWS], " "),
        "sep=;\n" + join_rows([NAMES, *ROWS], ";"),
        "x,color,y\n" + join_rows([(*row, "") for row in ROWS]),
        join_rows([NAMES, *ROWS]).replace("no\n", "no,\n", 1),
        join_rows([NAMES, *ROWS]) + "\x1a",
    ],
)
def test_layouts_give_the_same_cells(read, content):
    table = read(content)
    assert (table.cells.columns, get_rows(table)) == (NAMES, ROWS)


def test_adjacent_spaces_enclose_a_missing_value(read):
    table = read('x color y\n1  yes\n red no\n3 "dark blue" \n4 red no\n')
    expected = [("1", None, "yes"), (None, "red", "no"), ("3", "dark blue", None)]
    assert get_rows(table)[:3] == expected


def test_space_separated_rows_may_all_have_missing_values(read):
    assert get_rows(read("y a b\n1 2 \n0  \n1  3\n"))[1:] == [("0", None, None), ("1", None, "3")]


def test_aligned_row_with_a_gap_is_rejected(read):
    with pytest.raises(InputError, match="row 3: spaces separate only 2 of 3 values"):
        read("x   color  y\n1   red    yes\n2          no\n3   red    no\n")


@pytest.mark.parametrize("separator", [";", "|", "\t", ", ", " "])
@pytest.mark.parametrize("period", [1, 2, 10])
def test_one_column_may_hold_separators(read, separator, period):
    texts = [f"word{i}{separator}more" if i % period == 0 else f"word{i}" for i in range(30)]
    table = read("\n".join(["text", *texts]), ["text"])
    assert table.cells.to_dict(as_series=False) == {"text": texts}


def test_unknown_separator_is_reported(read):
    with pytest.raises(InputError, match=r"reads as one column, 'x:y'.*--separator"):
        read("x:y\n1:2\n")


def test_semicolons_win_over_decimal_commas(read):
    table = read("1,5;2,5;yes\n3,5;4,5;no\n", header=False)
    assert get_rows(table) == [("1,5", "2,5", "yes"), ("3,5", "4,5", "no")]


@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_output_of_write_table(read, separator):
    rows = [
        ['"x"', '"note"', '"y"'],
        ['"3"', "1.5", r'"say \"hi\", twice"', '"yes"'],
        ['"1"', "NA", r'"5\" pipe"', '"no"'],
        ['"7"', "2", '"plain"', '"no"'],
    ]
    table = read(join_rows(rows, separator))
    assert (table.cells.columns, table.index_names) == (
        ["column 1", "x", "note", "y"],
        ("column 1",),
    )
    assert table.cells["note"].to_list() == ['say "hi", twice', '5" pipe', "plain"]


def test_unnamed_first_column_is_an_index_only_if_it_labels_rows(read):
    assert read(",x,y\n7,1,y\n2,1,n\n").index_names == ("column 1",)
    assert read(",x,y\n7,1,y\n7,1,n\n").index_names == ()
    assert read(",x,y\n0.7,1,y\n0.2,1,n\n").index_names == ()


@pytest.mark.parametrize("block_size", [20, 2**21])
@pytest.mark.parametrize(
    "notes",
    [
        ['"Great" is too strong', "b", "c", "d"],
        ["a", '"never closed', "c", "d"],
        ['"big', "b", "c", '12"'],
        ['"big', '12"', "c", "d"],
        ['"', '"', "c", '"'],
    ],
)
def test_unpaired_quotes_in_tsv_are_literal(read, monkeypatch, notes, block_size):
    monkeypatch.setattr(files, "BLOCK_SIZE", block_size)
    rows = [(x, note, y) for (x, _, y), note in zip(ROWS, notes, strict=True)] * 3
    assert get_rows(read(join_rows([NAMES, *rows], "\t"))) == rows


def test_quoted_field_in_tsv_may_hold_tabs_and_newlines(read):
    table = read('x\tnote\ty\n1\t"a\tb"\tno\n2\t"c\nd"\tyes\n')
    assert table.cells["note"].to_list() == ["a\tb", "c\nd"]


@settings(deadline=None, max_examples=50, derandomize=True)
@given(
    st.lists(st.tuples(*[st.text('a1 ,;"\n\\', max_size=6)] * 2), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
)
def test_valid_csv_round_trips(tmp_path_factory, pairs, separator):
    rows = [("1", *pair, "0") for pair in pairs]
    writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n")
    writer.writerows([["x", "left", "right", "y"], *rows])
    (path := tmp_path_factory.mktemp("csv") / "table.csv").write_text(text.getvalue())
    actual = read_table(path, ["y"]).cells.fill_null("").rows()
    assert [tuple(cell.replace("\0", "") for cell in row) for row in actual] == rows


@pytest.mark.parametrize("row_count", [5, 1000])
@pytest.mark.parametrize("suffix", ["", ","])
def test_extra_separator_in_a_row_that_ends_empty_is_rejected(read, row_count, suffix):
    lines = ["y,x,comment", *["no,900,"] * row_count, "yes,1,250,", "no,800,"]
    with pytest.raises(InputError, match=f"row {row_count + 2} has more fields"):
        read("".join(f"{line}{suffix}\n" for line in lines))


def test_notes_in_unnamed_trailing_columns_are_ignored(read):
    lines = [",".join(row) + ",,," for row in [NAMES, *ROWS]]
    lines[2] = lines[2].removesuffix(",,,") + ",see,other,sheet"
    with pytest.warns(DataWarning, match="row 3: 'see' is in an unnamed column"):
        table = read("\n".join(lines))
    assert (table.cells.columns, get_rows(table)) == (NAMES, ROWS)


def test_filled_unnamed_trailing_column_is_kept(read):
    assert read("x,y,\n1,no,a\n2,yes,b\n").cells.columns == ["x", "y", "column 3"]


def test_value_shifted_into_an_unnamed_column_is_rejected(read):
    with pytest.raises(InputError, match="row 4: 'yes' lies beyond"):
        read("x,y,\n1,no,\n2,yes,\n1,250,yes\n3,no,\n")


@pytest.mark.parametrize("target", ["yes", "y", "column 3"])
def test_first_row_of_data_is_no_header(read, target):
    with pytest.raises(InputError, match=r"row 1 holds data.*--no-header.*--column-names"):
        read(join_rows(ROWS), [target])


@pytest.mark.parametrize(
    ("header", "target"), [("0,1,2", "2"), ("2019,2020,2021", "2021"), ("x,0.5,1", "1")]
)
def test_numbers_may_be_column_names(read, header, target):
    assert read(f"{header}\n5,7,1\n6,2,0\n", [target]).cells.columns == header.split(",")


@pytest.mark.parametrize(
    ("content", "target"),
    [
        ("0.5,0.2,fraud\n0.1,0.9,ok\n0.8,0.1,ok\n", "fraud"),
        ("red,yes\n" * 300 + "blue,no\n", "yes"),
    ],
)
def test_first_row_of_data_may_be_rare_or_repeated(read, content, target):
    with pytest.raises(InputError, match="row 1 holds data"):
        read(content, [target])
    names = list("abc")[: content.split()[0].count(",") + 1]
    assert len(read(content, column_names=names).row_numbers) == content.count("\n")


def test_wavelengths_may_be_column_names(read):
    assert read("400.5,402.5,y\n0.1,0.2,a\n0.3,0.1,b\n").cells.columns == ["400.5", "402.5", "y"]


def test_target_name_may_be_one_of_its_values(read):
    assert read("color,y\nred,y\nblue,n\nred,y\n").cells.columns == ["color", "y"]


@pytest.mark.parametrize("preamble", ["", "|1x3 Cross validator\n", "# x, color, y\n\n"])
@pytest.mark.parametrize("separator", [", ", "  ", "\t"])
def test_file_without_a_header(read, preamble, separator):
    content = preamble + join_rows(ROWS, separator) + "\n"
    table = read(content, header=False)
    assert (table.cells.columns, get_rows(table)) == (["column 1", "column 2", "column 3"], ROWS)
    assert table.row_numbers[0] == preamble.count("\n") + 1
    table = read(content, header=False, column_names="x, color, y")
    assert (table.cells.columns, get_rows(table)) == (NAMES, ROWS)


@pytest.mark.parametrize("header", ["", "a,b,c\n", "x,color,y\n"])
def test_column_names_replace_a_header_and_lose_no_row(read, header):
    table = read(header + join_rows(ROWS), column_names=NAMES)
    assert (table.cells.columns, get_rows(table)) == (NAMES, ROWS)


@pytest.mark.parametrize(("option", "character"), [("tab", "\t"), ("\\t", "\t"), ("^", "^")])
def test_separator_option(read, option, character):
    assert get_rows(read(join_rows([NAMES, *ROWS], character), separator=option)) == ROWS


@pytest.mark.parametrize(
    ("dialect", "message"),
    [
        ({"separator": "::"}, "separator (--separator) must be"),
        ({"separator": '"'}, "separator (--separator) must be"),
        ({"header": 0}, "header must be True or False, not 0"),
        ({"column_names": "a,,b"}, "a nonempty name for each column"),
        ({"column_names": "a,a,b"}, "both named 'a'"),
        ({"column_names": "a,b", "header": False}, "has 3 columns, but column_names"),
        ({"column_names": "a,b,c,d", "header": False}, "has 3 columns, but column_names"),
    ],
)
def test_invalid_options(read, dialect, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(join_rows(ROWS), **dialect)


@pytest.mark.parametrize("row_count", [3, 60_000])
@pytest.mark.parametrize(
    ("cell", "encoding"),
    [
        ("\N{MINUS SIGN}1", "utf-8"),
        ("≤5", "utf-8"),
        ("a\N{SOFT HYPHEN}b", "utf-8"),
        ("€5", "cp1252"),
        ("café", "cp1252"),
        ("≤5", "utf-16"),
        ("plain", "utf-16-be"),
    ],
)
def test_one_late_character_decides_the_encoding(read, cell, encoding, row_count):
    content = "y,x\n" + "1,25\n" * row_count + f"0,{cell}"
    assert read(content.encode(encoding)).cells["x"][-1] == cell


@pytest.mark.parametrize("row", ["Smith{0}, John,1", "{0},60,5", "Jan {0}, 2020,0"])
def test_extra_separator_in_every_row_is_not_a_row_name(read, row):
    with pytest.raises(InputError, match="every row has 3 fields, and the header has 2 names"):
        read("id,y\n" + "".join(row.format(number) + "\n" for number in range(1, 9)))


@pytest.mark.parametrize("row", ['"car {0}",5,1', "{0},5,1", "car{0}\t5\t1"])
def test_row_names_that_are_quoted_numbered_or_before_a_tab(read, row):
    header = "x\ty\n" if "\t" in row else "x,y\n"
    table = read(header + "".join(row.format(number) + "\n" for number in range(1, 9)))
    assert table.index_names == ("column 1",)
    assert table.cells["x"].to_list() == ["5"] * 8


def test_line_of_spaces_is_no_row(read):
    assert read("x,y\n1,a\n   \n2,b\n").row_numbers.to_list() == [2, 4]


def test_only_row_is_data_under_column_names(read):
    assert get_rows(read("34,north\n", column_names="x,y")) == [("34", "north")]


def test_doubtful_header_under_column_names_is_reported(read):
    with pytest.warns(DataWarning, match=r"row 1, \['good film'\], is taken as the header"):
        read("good film\nbad plot\ndull\n", column_names="y")
