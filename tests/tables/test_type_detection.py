"""The type that is detected for a column, or the reason to exclude it."""

import numpy as np
import polars as pl
import pytest
from tabular import make_mixed_loans, read_table

from torchlogit import InputError, fit
from torchlogit.tables import (
    Dialect,
    NumericParser,
    detect_column_types,
)

ROWS = range(100)
CLASS_INDICES = np.array([0] * 60 + [1] * 40)


def detect_type(name, cells, **options):
    table = read_table(pl.DataFrame({name: cells, "y": CLASS_INDICES}), [])
    return detect_column_types(table, [name], NumericParser(Dialect()), **options)


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("n", [1000 + 37 * i % 100 for i in ROWS], "row ID"),
        ("ticket no", [7 * i * i for i in ROWS], "row ID"),
        ("customerID", [i // 2 * 977 for i in ROWS], "ID"),
        ("patient_nbr", [i // 2 * 977 for i in ROWS], "ID"),
        ("childid", [i // 4 for i in ROWS], "ID"),
        ("patient_id", [i % 12 for i in ROWS], "ID"),
        ("order_id", [10**18 + i for i in ROWS], "ID"),
        ("caseid", [f"2:{i // 4}:1" for i in ROWS], "ID"),
        ("ref", [f"K{i}" for i in ROWS], "ID"),
        ("Name", [f"Mr A. B{i}" for i in ROWS], "ID or a name"),
        ("ticket", [f"{i}" if i % 4 else f"PC {i}" for i in ROWS], "mixed with text, as in row 0"),
    ],
)
def test_column_is_excluded_unless_it_is_required(name, cells, reason):
    assert reason in detect_type(name, cells).excluded[name]
    assert list(detect_type(name, cells, required=[name]).column_types) == [name]


@pytest.mark.parametrize(
    ("name", "cells", "column_type"),
    [
        ("income", [20_000 + i * i for i in ROWS], "number"),
        ("paid", [i % 50 for i in ROWS], "number"),
        ("class rank", [37 * i % 100 for i in ROWS], "number"),
        ("store_id", [i % 12 for i in ROWS], "category"),
        ("has_id", [i % 2 for i in ROWS], "number"),
        ("late", ["NA"] * 99 + ["2.5"], "number"),
        ("children", [str(i % 3) if i else "3+" for i in ROWS], "category"),
        ("zip", [10_000 + i % 30 * 91 for i in ROWS], "category"),
        ("price", [20_240_101 + i * i for i in ROWS], "number"),
        ("serial", [45_323 + i * i for i in ROWS], "number"),
        ("quarter", [f"Q{i % 4 + 1}" for i in ROWS], "category"),
        ("cover", ["none", "unknown"] * 50, "category"),
        ("answer", ["neither agree nor disagree", "agree very much"] * 50, "category"),
        ("note", [f"called back on day {i}" for i in ROWS], "text"),
        ("subject", [f"your order of day {i}" for i in ROWS], "text"),
        ("评论", [f"这部电影很好看{i}" for i in ROWS], "text"),
        ("day", [f"{i % 9 + 1}.2.2024 10:30" for i in ROWS], "date"),
    ],
)
def test_column_type_is_detected(name, cells, column_type):
    assert detect_type(name, cells).column_types == {name: column_type}


def test_rare_text_that_makes_a_category_gives_a_warning():
    frame = make_mixed_loans(rows=100).assign(kids=["2o" if i == 7 else str(i % 4) for i in ROWS])
    with pytest.warns(UserWarning, match="row 7, column 'kids': '2o' is not a number, so"):
        assert fit(frame, "outcome", alpha=1).schema.column_types["kids"] == "category"
    fit(frame, "outcome", alpha=1, types={"kids": "category"})


@pytest.mark.parametrize(
    ("template", "cell", "problem", "column_type"),
    [
        ("{}.5", "-inf", "infinite", "number"),
        ("{}.5", "about 7", "not a number", "number"),
        ("19{:02}-03-01", "1950-02-30", "not a date", "date"),
    ],
)
def test_invalid_cell_is_an_error_unless_the_type_is_declared(template, cell, problem, column_type):
    cells = [cell if i == 7 else template.format(i) for i in ROWS]
    with pytest.raises(InputError, match=f"row 7, column 'x': '{cell}' is {problem}"):
        detect_type("x", cells)
    assert (
        detect_type("x", cells, declared={"x": column_type}).cells["x"].is_null().arg_true().item()
        == 7
    )
