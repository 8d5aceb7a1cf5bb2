"""The syntax of strata, fixed effects and random effects, and its encoding as level codes."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from torchlogit import InputError, logit
from torchlogit.inference.formula.group_syntax import split_group_terms
from torchlogit.inference.formula.groups import MISSING_LEVEL_CODE, UNSEEN_LEVEL, GroupDesign
from torchlogit.inference.formula.model_frame import build_model_frame
from torchlogit.inference.formula.syntax import Environment
from torchlogit.tables import Dialect


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "y": rng.integers(2, size=60),
            "x": rng.normal(size=60),
            "arm": rng.choice(["drug", "placebo"], 60),
            "a": np.tile([999, 3, 20], 20),
            "b": np.repeat(["east", "west"], 30),
        }
    )


def build_groups(formula, data, row_copies=1):
    syntax = split_group_terms(formula)
    model_frame = build_model_frame(syntax, data, {}, {}, Environment({}), Dialect())
    return GroupDesign(syntax, model_frame, row_copies)


@pytest.mark.parametrize(
    ("formula", "remainder", "groupings"),
    [
        ("y ~ x + strata(g)", "y ~ x", [("g",)]),
        ("y ~ strata(g, `h i`) + x - 1", "y ~ x - 1", [("g", "h i")]),
        ("y ~ x + strata(g) + strata(factor(h))", "y ~ x", [("g", "h")]),
        ("y ~ I(x > 0 | z) | a + b^c + a", "y ~ I(x > 0 | z)", [("a",), ("b", "c")]),
        ("y ~ (1 | g)", "y ~ 1", [("g",)]),
        ("y ~ 0 + (1 | a/b) + (x + z)^2", "y ~ 0 + (x + z)^2", [("a",), ("b", "a")]),
        ("y ~ x + (log(x + 1) || school-id)", "y ~ x", [("school-id",)]),
        ("y ~ `a|b` + I(t == '(1|g)') + {p | q}", "y ~ `a|b` + I(t == '(1|g)') + {p | q}", []),
    ],
)
def test_group_terms_are_separated(formula, remainder, groupings):
    syntax = split_group_terms(formula)
    assert (syntax.formula, syntax.groupings) == (remainder, groupings)


@pytest.mark.parametrize("formula", ["y ~ . + strata(g)", "y ~ . - g + strata(g)"])
def test_labels_that_are_equal_as_numbers_stay_distinct(frame, tmp_path, formula):
    labels = np.tile(["1.1", "1.10", "1.2"], 20)
    frame[["y", "x"]].assign(g=labels).to_csv(path := tmp_path / "rows.csv", index=False)
    assert logit(formula, path).n_strata == 3


def test_subtracting_a_grouping_column_inside_an_expression_uses_its_numbers(frame):
    assert logit("y ~ I(x - a) + strata(a)", frame).coef == pytest.approx(
        logit("y ~ x + strata(a)", frame).coef
    )


def test_a_function_named_strata_keeps_its_meaning(frame):
    fit = logit("y ~ strata(x)", frame, context={"strata": np.abs})
    assert fit.terms == ["Intercept", "strata(x)"]


@pytest.mark.parametrize(
    ("term", "blocks"),
    [
        ("(1 + x | a)", [("a", ["Intercept", "x"])]),
        ("(arm | a)", [("a", ["Intercept", "arm[T.placebo]"])]),
        ("(0 + x | a:b)", [("a:b", ["x"])]),
        ("(x || a)", [("a", ["Intercept"]), ("a", ["x"])]),
        ("(1 | b/a)", [("b", ["Intercept"]), ("a:b", ["Intercept"])]),
    ],
)
def test_random_terms_encode_new_rows_as_the_training_rows(frame, term, blocks):
    groups = build_groups(f"y ~ {term}", frame)
    assert [(x.group.name, x.column_names) for x in groups.random] == blocks
    for rows in frame[5:9], pl.DataFrame(frame[5:9].to_dict("list")):
        codes, slopes = groups.encode_levels(rows), groups.encode_slopes(rows)
        for random_term, Z in zip(groups.random, slopes, strict=True):
            np.testing.assert_array_equal(Z, random_term.Z[5:9])
            group = random_term.group
            np.testing.assert_array_equal(codes[group.name], group.codes[5:9])


def test_codes_index_the_labels_of_the_complete_rows(frame):
    frame.loc[0, "a"], frame.loc[1, "x"] = np.nan, np.nan
    first, second = build_groups("y ~ x | a + a:b", frame, row_copies=2).fixed
    assert first.levels.tolist() == [3, 20, 999]
    assert first.levels[first.codes].tolist() == 2 * frame.a[2:].tolist()
    assert second.levels[second.codes[:2]].tolist() == ["20:east", "999:east"]


def test_unseen_and_missing_levels_have_their_own_codes(frame):
    groups = build_groups("y ~ x | a + a:b", frame)
    codes = groups.encode_levels({"a": [20, 7, None, 3], "b": ["west", "west", "west", "north"]})
    assert codes["a"].tolist() == [1, UNSEEN_LEVEL, MISSING_LEVEL_CODE, 0]
    assert codes["a:b"].tolist() == [3, UNSEEN_LEVEL, MISSING_LEVEL_CODE, UNSEEN_LEVEL]


def test_new_levels_match_across_types(frame):
    assert build_groups("y ~ x | a", frame).encode_levels({"a": ["20", "3.0"]})["a"].tolist() == [
        1,
        0,
    ]
    groups = build_groups("y ~ x | a", frame.astype({"a": str}))
    assert groups.encode_levels({"a": [20, 3]})["a"].tolist() == [0, 1]


def test_cluster_takes_names_columns_or_a_matrix(frame):
    frame = frame.assign(p=np.arange(60) % 12, q=np.arange(60) // 5)
    expected, labels = logit("y ~ 1", frame, cluster=["p", "q"]).se, frame[["p", "q"]]
    for cluster in ["p", frame.q], labels, labels.to_numpy(), labels.to_dict("list"):
        np.testing.assert_allclose(logit("y ~ 1", frame, cluster=cluster).se, expected)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + (1 | a)", {"firth": True}, "random effects does not support firth. It supports"),
        ("y ~ x", {"quadrature_points": 5}, "Use quadrature_points with a model with random"),
        ("y ~ x + strata(a)", {"bias_correction": True}, "with a model with fixed effects"),
        ("a ~ x + strata(b)", {"keep_sentinels": True}, "does not support more than two classes"),
        ("y ~ x + (1 | a) | b", {}, "fixed effects cannot also be a model with random effects"),
        ("y ~ x | a", {"ordinal": True}, "An ordinal model cannot also be"),
        ("y ~ x | a | b", {}, "at most one"),
        ("y ~ x | a[x]", {}, "must be a column's name"),
        ("y ~ x * strata(a)", {}, "must be added with"),
        ("y ~ x + (1 | arn)", {}, "no column 'arn'. Did you mean 'arm'"),
        ("y ~ x + (0 | a)", {}, "no intercept and no slope"),
        ("y ~ x + (1 | a) + (x | a)", {}, "Intercept for a twice"),
    ],
)
def test_invalid_group_terms_raise(frame, formula, options, message):
    with pytest.raises(InputError, match=message):
        logit(formula, frame, **options)
