"""Simulated tables for the tests, and helpers that show how a table is parsed."""

import numpy as np
import pandas as pd

from torchlogit.tables import (
    CategoricalColumn,
    Dialect,
    NumericParser,
    detect_column_types,
)
from torchlogit.tables.io import sources

POSITIVE_WORDS = ["prompt", "tidy", "kind", "reliable"]
NEGATIVE_WORDS = ["late", "rude", "missed", "arrears"]
FILLER_WORDS = [
    "the",
    "payer",
    "was",
    "seen",
    "at",
    "home",
    "and",
    "at",
    "work",
    "again",
    "this",
    "week",
    "or",
    "last",
]


def read_table(source, expected_names, **dialect):
    return sources.read_table(source, expected_names, Dialect(**dialect))


def parse_table(table, **dialect):
    """Return each column as a list of numbers, strings or the keys of its levels."""
    names = table.cells.columns
    detected = detect_column_types(table, names, NumericParser(Dialect(**dialect)), required=names)
    columns = {}
    for name, cells in detected.cells.items():
        if detected.column_types[name] == "category":
            levels = CategoricalColumn.from_cells(cells)
            cells = levels.keys.gather(levels.codes)
        columns[name] = cells.to_list()
    return columns


def make_loans(classes=("bad", "good"), rows=300, seed=0):
    """Return a pandas frame in which a number and a category predict `outcome`."""
    rng = np.random.default_rng(seed)
    income, region = (
        rng.normal(5e4, 1e4, rows).round(2),
        rng.choice(["east", "north", "west"], rows),
    )
    score = (income - 5e4) / 1e4 + (region == "west") + rng.logistic(size=rows)
    outcome = np.array(classes)[np.digitize(score, [-0.5, 1][: len(classes) - 1])]
    return pd.DataFrame({"income": income, "region": region, "outcome": outcome})


def make_mixed_loans(classes=("bad", "good"), rows=300, seed=0):
    """Return `make_loans` with an ID, a number with missing values, a date and a text."""
    frame, rng = make_loans(classes, rows, seed), np.random.default_rng([seed, 1])
    is_negative = (frame.outcome == classes[0]) ^ (rng.random(rows) < 0.2)
    return frame.assign(
        id=[f"L{i:04}" for i in range(rows)],
        age=np.where(rng.random(rows) < 0.1, np.nan, rng.integers(20, 70, rows)),
        opened=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(1500, size=rows), "D"),
        note=[
            " ".join(
                [*rng.choice(FILLER_WORDS, 5), rng.choice(NEGATIVE_WORDS if x else POSITIVE_WORDS)]
            )
            for x in is_negative
        ],
    )


full_loans = make_mixed_loans  # TRANSITION
