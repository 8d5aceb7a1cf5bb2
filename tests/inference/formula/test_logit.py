"""`logit` and `torchlogit summary`."""

import json
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from commands import run
from comparisons import close
from problems import make_table
from scipy.special import expit

import torchlogit
from torchlogit import InputError, logit
from torchlogit.inference import estimate
from torchlogit.inference.formula import design


@pytest.fixture
def frame():
    X, y = make_table(400, 3)
    town = np.array(["east", "north", "<b>south"])[np.digitize(X[:, 2], [-0.5, 0.5])]
    return pd.DataFrame({"a": X[:, 0], "b": np.exp(X[:, 1]), "town": town, "y": y})


@pytest.mark.parametrize(
    ("terms", "patsy_terms"),
    [
        ("a * town + log(b)", "a * town + np.log(b)"),
        (".", "a + b + town"),
        ("1", "1"),
        ("0 + town + I(a^2)", "0 + town + I(a**2)"),
        ("0 + big + town:I(a > 0)", "0 + big + town:I(a > 0)"),
        ("as.factor(town) + abs(a) + ns(b, 1)", "town + abs(a) + b"),
        ("relevel(town, 'north')", "town"),
        ("bs(a, df=5) + b", "bs(a, df=5) + b"),
        ("ns(a, 3)", "cr(a, knots=np.quantile(a, [1/3, 2/3]), constraints='center')"),
    ],
)
def test_formulas_match_statsmodels(frame, terms, patsy_terms):
    frame = frame.assign(big=frame.b > 1) if "big" in terms else frame
    result, expected = (
        logit(f"y ~ {terms}", frame),
        smf.logit(f"y ~ {patsy_terms}", frame).fit(disp=0),
    )
    close([result.loglik, result.aic], [expected.llf, expected.aic])
    close(result.predict(frame[5:7]), expected.predict()[5:7], 1e-6)


def test_file_polars_and_dict_match_pandas(frame, tmp_path):
    expected = logit("y ~ a + town", frame)
    frame.to_csv(path := tmp_path / "table.csv", sep=";", decimal=",", index=False)
    for data in (path, pl.DataFrame(frame.to_dict("list")), frame.to_dict("list")):
        result = logit("y ~ a + town", data)
        assert result.terms == expected.terms
        close(result.predict(data), expected.predict(frame))


def test_reference_level_and_positive_class_can_be_set(frame):
    frame["y"], default = np.where(frame.y, "yes", "no"), logit("y ~ town", frame)
    result = logit("y ~ town", frame, reference={"town": "north"}, positive="no")
    assert result.terms == ["Intercept", "town[T.<b>south]", "town[T.east]"]
    close(result.coef[1], default.coef[2])
    assert "the odds of no against yes" in str(result)


def test_grouped_counts_match_individual_rows(frame):
    counts = frame.groupby("town", as_index=False).y.agg(wins="sum", n="count")
    expected = logit("y ~ town", frame).se
    close(logit("cbind(wins, n - wins) ~ town", counts).se, expected)
    close(logit("I(wins / n) ~ town", counts, weights="n").se, expected)


def test_offset_term_applies_to_new_rows(frame):
    result = logit("y ~ a + offset(log(b))", frame)
    close(result.coef, logit("y ~ a", frame, offset=np.log(frame.b)).coef)
    close(result.predict({"a": [0], "b": [2]}), expit(result.coef[0] + np.log(2)))


def test_rows_with_missing_values_are_dropped_and_counted(frame):
    frame.loc[[1, 2], "a"], frame.loc[3, "town"], frame.loc[4, "b"] = np.nan, None, np.nan
    result = logit("y ~ a + town", frame)
    assert "Observations: 397 (rows dropped for missing values: 3)" in str(result)
    assert np.isnan(result.predict(frame[:5])).tolist() == [False, True, True, True, False]


def test_lr_tests_drop_whole_terms(frame):
    tests = logit("y ~ a * b + town", frame).lr_tests()
    full, reduced = (smf.logit(f"y ~ a * b{x}", frame).fit(disp=0).llf for x in (" + town", ""))
    assert list(tests.index) == ["town", "a:b"]
    close(tests.loc["town", ["df", "statistic"]], [2, 2 * (full - reduced)])


@pytest.mark.parametrize("terms", ["a * town + log(b^2)", "0 + a + a:town", "I(a > 0) + offset(b)"])
def test_the_direct_copy_of_a_large_frame_gives_the_same_fit(frame, terms, monkeypatch):
    expected = logit(f"y ~ {terms}", frame)
    monkeypatch.setattr("torchlogit.inference.formula.model_matrix.MIN_DIRECT_ELEMENTS", 0)
    result = logit(f"y ~ {terms}", frame)
    assert result.terms == expected.terms
    close(result.coef, expected.coef)
    close(result.predict(frame[::-1]), expected.predict(frame)[::-1])
    close(result.marginal_effects(), expected.marginal_effects())


def test_counts_with_an_open_top_level_are_a_category_without_a_warning(frame):
    children = np.resize(["0", "1", "2", "3+"], len(frame))
    assert logit("y ~ n", frame.assign(n=children)).terms[-1] == "n[T.3+]"


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ a + Towm", "no column 'Towm'. Did you mean 'town'"),
        ("y a", "A formula is"),
        ("y ~ a +", "cannot be used"),
        ("y ~ log(a)", r"log\(a\) is nan in row"),
        ("b ~ a", "has fractions"),
        ("y ~ a * (1 | town)", "Add a random effect with"),
        ("y ~ rcs(a, 3)", "no function 'rcs'"),
    ],
)
def test_invalid_formula_raises(frame, formula, message):
    with pytest.raises(InputError, match=message):
        logit(formula, frame)


def test_error_names_an_unseen_level(frame):
    with pytest.raises(InputError, match="'town' has the level 'west' in row 0"):
        logit("y ~ town", frame).predict({"town": ["west"]})


def test_table_converts_to_pandas_html_and_a_plot(frame):
    result = logit("town ~ a", frame)
    close(result.table().to_pandas().loc[("north", "a"), "se"], result.se[1, 1])
    assert "<b>" not in result._repr_html_()
    assert [label.get_text() for label in result.plot().get_yticklabels()] == [
        "east: a",
        "north: a",
    ]
    plt.close("all")


def test_summary_command_matches_logit(frame, tmp_path):
    frame.to_csv(path := tmp_path / "table.csv")
    expected = logit("y ~ a + town", frame, firth=True).table(method="profile")
    arguments = "summary", path, "--formula", "y ~ a + town", "--firth", "--profile"
    assert run(*arguments).stdout.strip() == str(expected)
    rows = json.loads(run(*arguments, "--json").stdout)["coefficients"]
    close([row["high"] for row in rows], expected.columns["high"])
    failed = run("summary", path, "--formula", "y ~ c")
    assert (failed.exit_code, "no column 'c'" in failed.stderr) == (1, True)


def test_table_effects_have_intervals_only_without_a_penalty(frame, tmp_path):
    frame = frame[["a", "y"]]
    [effect] = (model := torchlogit.fit(frame, "y", alpha=0, refit=True)).effects
    result = logit("y ~ a", frame)
    close(np.log(effect.high / effect.low) / np.log(effect.odds_ratio), 3.92 / result.z[1], 1e-4)
    model.report(tmp_path / "report.html")
    assert torchlogit.fit(frame, "y").effects[0].low is None


@pytest.mark.parametrize("name", ["Sepal.Length", "class", "scale", "C", "`wt (kg^2)`", "größe"])
def test_column_name_need_not_be_an_identifier(frame, name, tmp_path):
    expected, column = logit("y ~ log(b) + b:C(town)", frame), name.strip("`")
    (renamed := frame.rename(columns={"b": column, "y": "y.1"})).to_csv(path := tmp_path / "t.csv")
    result = logit(f"y.1 ~ log({name}) + {name}:C(town)", path)
    assert result.terms[1] == f"log({column})"
    close(result.predict(renamed), expected.predict(frame))
    close(result.marginal_effects().loc[column], expected.marginal_effects().loc["b"])
    assert column in logit("y.1 ~ .", renamed).lr_tests().index


def test_new_rows_are_read_as_the_training_rows_were(frame, tmp_path):
    frame["n"] = (frame.a * 3e4).astype("int32")
    result = logit("y ~ n + I(n^2)", frame)
    close(result.predict(frame), result.predict(frame.astype({"n": float})))
    frame.assign(n=[f"{x:.3f}".replace(".", ",") for x in frame.b + 1]).to_csv(
        path := tmp_path / "t.csv"
    )
    assert logit("y ~ n", path, decimal=",").predict(path).mean() == pytest.approx(frame.y.mean())
    with pytest.raises(InputError, match="depends on the other rows"):
        logit("y ~ I(a - a.rank())", frame).predict(frame[:3])


@pytest.mark.parametrize("term", ["I(n > 1)", "C(n > 1.5)", "sqrt(n)", "I((n > 1) * 2.0)"])
def test_nondifferentiable_term_has_no_marginal_effect(frame, term):
    effects = logit(f"y ~ a + {term}", frame.assign(n=frame.b.round())).marginal_effects()
    assert effects.estimate.isna().to_dict() == {"a": False, "n": True}


def test_weights_are_aligned_by_index(frame):
    weights = frame.b.round() + 1
    shuffled = logit("y ~ a", frame.sort_values("a"), weights=weights, weight_kind="frequency")
    close(shuffled.coef, logit("y ~ a", frame, weights=weights, weight_kind="frequency").coef)


def test_long_cluster_ids_stay_distinct(frame, tmp_path):
    frame.assign(id=10**17 + frame.index // 4).to_csv(path := tmp_path / "t.csv")
    assert logit("y ~ a", path, cluster="id").cov == "clustered (100 clusters)"


def test_class_order_ignores_letter_case(frame):
    assert logit("y ~ a", frame.assign(y=np.where(frame.y, "Yes", "no"))).classes == ("no", "Yes")


def test_file_header_matches_in_any_letter_case(frame, tmp_path):
    frame.rename(columns=str.upper).to_csv(path := tmp_path / "t.csv")
    assert str(logit("y ~ log(b) + town", path)) == str(logit("y ~ log(b) + town", frame))


@pytest.mark.parametrize("period", [2, 5])
@pytest.mark.parametrize("from_file", [False, True])
def test_numbers_mixed_with_text_warn(frame, tmp_path, period, from_file):
    # Each level has both classes.
    dose = np.where(frame.index // 2 % period, (frame.index // 2 % 61).astype(str), "<5")
    data = frame.assign(dose=dose, y=frame.index % 2)
    if from_file:
        data.to_csv(data := tmp_path / "t.csv")
    with pytest.warns(UserWarning, match=r"'dose' mixes numbers with text, such as '<5' in row"):
        logit("y ~ dose", data)
    assert len(logit("y ~ C(dose)", data).terms) == len(set(dose))


def test_codes_in_a_file_keep_their_spelling(frame, tmp_path):
    frame["code"] = np.array(["1.1", "1.10", "1.2"])[frame.index % 3]
    frame["site"] = [f"1.{row % 20 + 1}" for row in frame.index]
    frame.to_csv(path := tmp_path / "t.csv")
    frame[:1].to_csv(first := tmp_path / "first.csv")
    proportions = frame.groupby("code").y.mean()
    for result in logit("y ~ C(code)", path), logit("y ~ code", path, reference={"code": "1.1"}):
        close(result.predict(path)[:3], proportions)
        close(result.predict(first), proportions["1.1"])
    assert logit("y ~ a", path, cluster="site").cov == "clustered (20 clusters)"


@pytest.mark.parametrize("formula", ["y ~ town + a", "y ~ town * a + b", "k ~ town + town:b + a"])
def test_marginal_effects_are_mean_changes_in_the_predictions(frame, formula):
    result = logit(formula, frame := frame.assign(k=frame.y + (frame.index % 3 == 0)))
    effects = result.marginal_effects().estimate
    north, south = (result.predict(frame.assign(town=town)) for town in ("north", "<b>south"))
    high, low = (result.predict(frame.assign(a=frame.a + step)) for step in (1e-5, -1e-5))
    for name, change in {"town[T.north]": north - south, "a": (high - low) / 2e-5}.items():
        close(effects[name] if change.ndim == 1 else effects[:, name], change.mean(0), 1e-6)


def test_level_effect_has_the_error_of_a_difference_of_proportions(frame):
    towns = frame.groupby("town").y.agg(["mean", "count"])
    variances = towns["mean"] * (1 - towns["mean"]) / towns["count"]
    errors = logit("y ~ town", frame).marginal_effects().se
    close(errors, np.sqrt(variances.iloc[1:] + variances.iloc[0]))


@pytest.mark.parametrize("outcome", ["y", "cbind(y + 1, 2 - y)"])
def test_sparse_design_and_row_blocks_match_the_dense_results(frame, outcome, monkeypatch):
    new = frame.assign(a=frame.a.mask(frame.index % 7 == 0))

    def compute_results():
        result = logit(f"{outcome} ~ town * a + bs(b, 4) + offset(a^2)", frame, cov="HC3")
        tables = result.marginal_effects(), result.predict_interval(new), result.lr_tests()
        return result.coef, result.se, result.leverage, result.cooks_distance, *tables

    expected = compute_results()
    monkeypatch.setattr(design, "_is_sparse", lambda level_count, frame: True)
    monkeypatch.setattr(estimate, "ELEMENT_CHUNK_SIZE", 1000)
    for actual, exact in zip(compute_results(), expected, strict=True):
        close(actual, exact, 1e-5)
    with pytest.raises(InputError, match=r"log\(a\) is nan in row"):
        logit("y ~ town + log(a)", frame)


def test_many_levels_match_their_empirical_log_odds():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": np.arange(12_000) % 120, "y": rng.random(12_000) < 0.4})
    result, proportions = logit("y ~ 0 + C(shop)", frame), frame.groupby("shop").y.mean()
    close([expit(result.coef), result.predict(frame)[:120]], [proportions, proportions])
    close(result.se, (100 * proportions * (1 - proportions)) ** -0.5, 1e-6)


@pytest.mark.parametrize("term", ["pd.cut(a, [-1, 0, 1])", "town.map({'east': 'e', 'north': 'n'})"])
def test_term_that_produces_a_missing_level_raises(frame, term):
    with pytest.raises(InputError, match=r"has a missing value in row \d+"):
        logit(f"y ~ {term}", frame)
    result = logit(f"y ~ {term}", frame[(frame.a.abs() < 1) & (frame.town != "<b>south")])
    with pytest.raises(InputError, match=r"has a missing value in row|did not see"):
        result.predict(frame)


def test_series_is_aligned_with_the_index_of_the_data(frame):
    shuffled, variable = frame.sort_values("b"), frame.a.where(frame.index != 7)
    expected = logit("y ~ a", frame.drop(7), offset="b")
    result = logit("y ~ w", shuffled, offset=frame.b, context={"w": variable})
    close(result.coef, expected.coef)
    assert result.dropped_rows == 1
    close(expected.predict(shuffled, frame.b), expected.predict(shuffled, shuffled.b.to_numpy()))


@pytest.mark.parametrize(
    "left", ["relevel(y, ref=1)", "factor(y, levels=c(1, 0))", "C(y, contr.treatment(1))"]
)
def test_formula_can_reorder_the_classes(frame, left):
    close(logit(f"{left} ~ a", frame).coef, -logit("y ~ a", frame).coef)
    assert logit("relevel(town, 'north') ~ a", frame).classes[0] == "north"


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ I((a > 0) + (b > 1))", {}, "adds true and false"),
        ("factor(town, c('east', 'north')) ~ a", {}, "has a missing value in row"),
        ("cbind(y, 1 - y) ~ a", {"positive": "failure"}, "Swap the counts"),
    ],
)
def test_misleading_formula_raises(frame, formula, options, message):
    with pytest.raises(InputError, match=message):
        logit(formula, frame, **options)


@pytest.mark.parametrize("term", ["a > a.median()", "a >= a.median()"])
@pytest.mark.parametrize("high", [False, True])
def test_batch_dependence_is_detected_for_any_first_and_last_rows(frame, term, high):
    frame.loc[[0, len(frame) - 1], "a"] = 2.0 if high else -2.0
    context = {"evaluate": lambda a: a.to_frame().eval(term)}
    with pytest.raises(InputError, match="depends on the other rows"):
        logit("y ~ I(evaluate(a))", frame, context=context).predict(frame[:3])


def test_result_pickles_without_unused_variables(frame):
    names = {"pandas": pd, "unrelated": lambda: None}
    frame = frame.rename(columns={"b": "my b"})
    formula = "y ~ ns(a, 3) + log(Q('my b')) + relevel(town, 'north') + pandas.cut(a, [-9, 0, 9])"
    result = logit(formula, frame, context=names)
    close(pickle.loads(pickle.dumps(result)).predict(frame), result.predict(frame))


def test_constant_column_stays_in_the_null_model(frame):
    X = frame[["a", "b"]].assign(const=1.0)
    model = torchlogit.LogisticRegression(alpha=0, fit_intercept=False).fit(X, frame.y)
    result, expected = (
        torchlogit.infer(model, X, frame.y),
        smf.logit("y ~ a + b", frame).fit(disp=0),
    )
    close([result.lr_model()["statistic"], result.loglik_null], [expected.llr, expected.llnull])


def test_series_drops_rows_only_if_it_is_a_term(frame):
    names = {"north": frame.a.where(frame.a > 0), "mean": frame.a.set_axis(frame.index + 1)}
    formula = "y ~ I(b - b.mean()) + relevel(town, 'north') + north.fillna(0)"
    assert logit(formula, frame, context=names).nobs == len(frame)
    assert logit("factor(y, levels=c(2, 1, 0)) ~ a", frame).classes == (1, 0)


def test_a_pickled_fit_of_many_rows_reads_its_own_copy_of_the_matrix(frame):
    result = logit("y ~ a + b", frame.sample(30_000, replace=True, random_state=0))
    copy, expected = pickle.loads(pickle.dumps(result)), result.lr_model()["statistic"]
    result._design.X[:] = np.nan
    close(copy.lr_model()["statistic"], expected)
