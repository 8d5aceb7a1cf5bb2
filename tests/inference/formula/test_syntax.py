"""A formula's names and operators, and the limit on its size."""

import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from commands import run
from comparisons import close
from problems import make_table

from torchlogit import InputError, logit


@pytest.fixture
def data():
    X, y = make_table(400, 3)
    town = np.where(X[:, 2] > 0, "east", "north")
    return pd.DataFrame({"a": X[:, 0], "b": np.exp(X[:, 1]), "town": town, "y": y})


@pytest.mark.parametrize("name", ["town-size", "town-size-2", "a/km", "log-a"])
def test_column_name_with_an_operator_is_fitted(data, name, tmp_path):
    expected = logit("y ~ a + b + log(b)", data)
    renamed = data.rename(columns={"b": name, "y": "is-bad"})
    renamed.to_csv(path := tmp_path / "table.csv", index=False)
    formula = f"is-bad ~ a + {name} + log({name})"
    for source in renamed, path:
        result = logit(formula, source)
        assert result.terms == ["Intercept", "a", name, f"log({name})"]
        close(result.predict(source), expected.predict(data))
    assert f"log({name})" in run("summary", path, "--formula", formula).stdout


def test_column_name_that_is_also_a_difference_raises(data):
    data["a-b"] = data.a * data.b
    with pytest.raises(InputError, match="a-b is ambiguous"):
        logit("y ~ a-b", data)
    assert logit("y ~ `a-b`", data).terms == ["Intercept", "a-b"]
    assert logit("y ~ a - b", data).terms == ["Intercept", "a"]


@pytest.mark.parametrize(
    "terms",
    [
        "a + town-size",
        ". - size",
        ". - `size`",
        "a - log(size)",
        "a * b - a:size",
        "a - (b + size)",
    ],
)
@pytest.mark.parametrize("context", [{}, {"size": np.ones(400)}])
def test_removed_name_must_be_a_column(data, terms, context):
    with pytest.raises(InputError, match="no column 'size'"):
        logit(f"y ~ {terms}", data, context=context)


@pytest.mark.parametrize("name", ["scale", "np", "Inf", "number"])
@pytest.mark.parametrize("operator", ["+", "-"])
def test_function_or_scalar_is_not_a_term(data, name, operator):
    with pytest.raises(InputError, match=f"no column '{name}'"):
        logit(f"y ~ a {operator} {name}", data, context={"number": 3})


def test_column_or_variable_can_have_the_name_of_a_function(data):
    expected = logit("y ~ town + I(a > 0.5) + cut(b, c(0, 1, Inf))", data)
    renamed = data.rename(columns={"town": "cut"})
    result = logit("y ~ cut + I(a > c) + cut(b, c(0, 1, Inf))", renamed, context={"c": 0.5})
    close(result.predict(renamed), expected.predict(data))


@pytest.mark.parametrize(
    "terms",
    [
        *("a + a**2", "a + a^2", "log(b)^2", "(a + 1)^2", "b^0.5", "(a + b)^0.5", "town:a^2"),
        *("a * a", "a - 2", "a^-1", "a > 0", "(a) & b"),
    ],
)
def test_arithmetic_outside_a_function_suggests_the_identity_function(data, terms):
    with pytest.raises(InputError, match=r"\bI\("):
        logit(f"y ~ {terms}", data)


def test_outcome_can_be_a_condition(data):
    close(logit("a > 0 & y ~ b", data).coef, logit("I((a > 0) * y) ~ b", data).coef)
    with pytest.raises(InputError, match="must be one column"):
        logit("y + a ~ b", data)


@pytest.mark.parametrize(
    "terms",
    [
        ".^9",
        ".^1000000",
        ".^2:.^2",
        " * ".join(f"x{index}" for index in range(30)),
        ":".join(f"C(x{index} > 0)" for index in range(30)),
        " * ".join(f"poly(x{index}, 9)" for index in range(5)),
    ],
)
def test_formula_past_the_coefficient_limit_raises(terms):
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 30))).add_prefix("x")
    with pytest.raises(InputError, match="3,000"):
        logit(f"y ~ {terms}", wide.assign(y=wide.index % 2))


def test_large_exponent_of_few_terms_is_fitted(data):
    assert logit("y ~ (a + b)^1000000", data).terms == ["Intercept", "a", "b", "a:b"]


def test_warning_filters_are_unchanged_while_a_formula_is_evaluated(data):
    filters = []

    def record_filters(values):
        filters.append(list(warnings.filters))
        return values

    logit("y ~ a", data)  # An import can add a filter.
    expected = list(warnings.filters)
    logit("y ~ record_filters(a)", data)
    assert filters == [expected]


@pytest.fixture
def records(data):
    index = np.arange(len(data))
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(index * 7 % 700, "D")
    return data.assign(k=index % 5, date=dates, wait=pd.to_timedelta(index % 40, "D"))


@pytest.mark.parametrize(
    ("term", "compute_expected"),
    [
        ("I(2 * k %% 3)", lambda x: 2 * (x.k % 3)),
        ("I((k + 4) %/% 3 %% 2)", lambda x: (x.k + 4) // 3 % 2),
        ("I(a * k %in% 3:1)", lambda x: x.a * x.k.between(1, 3)),
        ("I(!town %in% c('east', '1:2 %% 3') & a > 0)", lambda x: (x.town != "east") & (x.a > 0)),
        ("I(k.map({0:1, 1:0, 2:1, 3:0, 4:7}))", lambda x: np.array([1, 0, 1, 0, 7])[x.k]),
        ("I(-(a > 0))", lambda x: -1 * (x.a > 0)),
        ("I((a > 0) - (b > 1))", lambda x: 1 * (x.a > 0) - 1 * (x.b > 1)),
        ("I(k == '2')", lambda x: x.k == 2),
        ("I('East' == town)", lambda x: x.town == "east"),
        ("I(date >= '2020-09-01')", lambda x: x.date >= "2020-09-01"),
        ("I(date < pd.Timestamp(2021, 1, 1))", lambda x: x.date.dt.year < 2021),
        ("I(pd.to_datetime(date).dt.month)", lambda x: x.date.dt.month),
        ("I(pd.to_timedelta(wait).dt.days)", lambda x: x.wait.dt.days),
    ],
)
def test_expression_equals_a_precomputed_column(records, term, compute_expected):
    extended = records.assign(z=compute_expected(records))
    result, expected = logit(f"y ~ {term}", records), logit("y ~ z", extended)
    close(result.coef, expected.coef)
    close(result.predict(records[:3]), expected.predict(extended[:3]))
    assert len(result.marginal_effects()) >= 1


def test_range_gives_the_order_of_levels(records):
    terms = logit("y ~ factor(k, levels = 4:0)", records).terms[1:]
    assert [term[-3:] for term in terms] == [".3]", ".2]", ".1]", ".0]"]


@pytest.mark.parametrize("term", ["I(-k %% 3)", "I(k^2 %% 3)", "I(k %% 2^2)", "as.numeric(k)"])
def test_syntax_error_shows_the_term(records, term):
    with pytest.raises(InputError, match=r"syntax error in \S+\(.*k"):
        logit(f"y ~ {term}", records)


def test_comparison_of_numbers_with_text_raises(records):
    with pytest.raises(InputError, match="with the text 'high'"):
        logit("y ~ I(k == 'high')", records)


def test_category_with_one_level_warns(data):
    with pytest.warns(UserWarning, match="town has no coefficient"):
        assert logit("y ~ a + town", data[data.town == "east"]).terms == ["Intercept", "a"]


def test_cluster_does_not_change_the_type_of_a_term(records):
    close(logit("y ~ date", records, cluster="date").coef, logit("y ~ date", records).coef)


@pytest.mark.parametrize("name", ["date", "day", "wait", "amount", "town"])
def test_variable_has_the_type_of_a_column(records, name):
    records["day"], records["amount"] = records.date.dt.date, records.k.map(Decimal)
    result = logit("y ~ z", records, context={"z": records[name]})
    expected = logit(f"y ~ {name}", records)
    close(result.coef, expected.coef)
    close(result.predict(records.assign(z=records[name])[:5]), expected.predict(records[:5]))


@pytest.mark.parametrize("condition", ["days == 999", "days>=999", "days %in% c(998, 999)"])
def test_sentinel_that_the_formula_tests_is_kept(data, condition, tmp_path):
    data["days"] = np.where(data.b > 1, 999, data.index % 20)
    data.to_csv(path := tmp_path / "table.csv", index=False)
    expected = logit("y ~ I(b > 1)", data)
    for source in data, path:
        result = logit(f"y ~ I({condition})", source)
        close(result.predict(source), expected.predict(data))
    with pytest.warns(UserWarning, match="sentinel value 999"):
        assert logit("y ~ I(days > 9)", data).nobs == (data.b <= 1).sum()
