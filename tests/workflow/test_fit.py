"""`torchlogit.fit` against a pipeline built from scikit-learn, and on unusable tables."""

from dataclasses import FrozenInstanceError

import numpy as np
import polars as pl
import pytest
import torch
from reference_data import SHARED
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from tabular import NEGATIVE_WORDS, POSITIVE_WORDS, make_loans, make_mixed_loans

import torchlogit
from torchlogit import InputError
from torchlogit.workflow import fitting

PLACEMENT = SHARED / "data" / "placement.csv"


def fit_labels(labels, **options):
    noise = np.random.default_rng(0).normal(size=len(labels))
    return torchlogit.fit(pl.DataFrame({"x": noise, "y": labels}), "y", **options)


@pytest.mark.parametrize("classes", [("bad", "good"), ("bad", "fair", "good")])
@pytest.mark.parametrize("seed", [42, 7])
def test_matches_a_scikit_learn_pipeline(classes, seed):
    frame = make_loans(classes)
    model = torchlogit.fit(
        frame, "outcome", seed=seed, cost="fn=1,fp=1" if len(classes) == 2 else None
    )
    train, test = train_test_split(frame, test_size=0.2, stratify=frame.outcome, random_state=seed)
    reference = make_pipeline(
        make_column_transformer((StandardScaler(), ["income"]), (OneHotEncoder(), ["region"])),
        LogisticRegression(alpha=model.alpha, solver="newton-cholesky", tol=1e-10),
    ).fit(train, train.outcome)

    assert model.classes == classes
    assert model.predictor.encoder.numbers[0].mean == pytest.approx(train.income.mean(), rel=1e-12)
    assert model.test.accuracy == reference.score(test, test.outcome)
    assert model.test.baseline_accuracy == np.mean(test.outcome == train.outcome.mode()[0])
    expected = log_loss(test.outcome, reference.predict_proba(test))
    assert model.test.log_loss == pytest.approx(expected, rel=1e-6)


def test_every_kind_of_source_gives_the_same_model(tmp_path):
    frame = make_mixed_loans()
    frame.loc[:9, "outcome"] = None
    frame.to_csv(clean := tmp_path / "loans.csv", index=False)
    german = tmp_path / "loans.txt"
    frame.to_csv(
        german,
        sep=";",
        decimal=",",
        date_format="%d.%m.%Y",
        na_rep="#N/A",
        index=False,
        encoding="utf-16",
    )
    polars = pl.read_csv(clean, try_parse_dates=True)
    polars.write_parquet(parquet := tmp_path / "loans.parquet")
    polars.write_excel(workbook := tmp_path / "loans.xlsx")
    sources = frame, clean, german, polars, parquet, workbook
    first, *others = (torchlogit.fit(source, "Outcome").to_dict() for source in sources)
    assert all(other == first for other in others)
    assert (first["blank_targets"], first["train"]["rows"], first["test"]["rows"]) == (10, 232, 58)
    assert list(first["columns"].values()) == ["number", "category", "number", "date", "text"]
    assert list(first["excluded"]) == ["id"]


def test_use_drop_and_types_override():
    frame = make_mixed_loans().assign(echo=lambda f: f.outcome.str.upper())
    assert list(torchlogit.fit(frame, "outcome").excluded) == ["id", "echo"]
    with pytest.warns(UserWarning, match="'echo' reveals the target"):
        model = torchlogit.fit(
            frame, "outcome", use="Echo", drop="note,opened", types={"age": "category"}
        )
    assert list(model.excluded) == ["id", "opened", "note"]
    assert (model.schema.column_types["age"], model.test.accuracy) == ("category", 1)


@pytest.mark.parametrize(
    ("boundary", "options"),
    [
        (lambda a, b: a * b > 0, {"interactions": True}),
        (lambda a, b: a * b > 0, {"interactions": ["a:b"]}),
        (lambda a, b: a * b > 0, {"model": "mlp"}),
        (lambda a, b: a * a + b * b > 1.4, {"splines": True}),
        (lambda a, b: np.sin(3 * a) > b, {"splines": "a"}),
    ],
)
def test_curved_boundaries_can_be_learned(boundary, options):
    a, b = np.random.default_rng(0).normal(size=(2, 600))
    frame = pl.DataFrame({"a": a, "b": b, "y": boundary(a, b)})
    assert torchlogit.fit(frame, "y").test.auc < 0.92
    assert torchlogit.fit(frame, "y", **options).test.auc > 0.98


def test_comparison_favors_an_mlp_only_where_it_is_better():
    a, b = np.random.default_rng(0).normal(size=(2, 400))
    crossed = torchlogit.fit(pl.DataFrame({"a": a, "b": b, "y": a * b > 0}), "y", compare="mlp")
    assert crossed.comparison.is_mlp_better
    assert len(crossed.predictor.layers) == 1
    assert not torchlogit.fit(make_loans(), "outcome", compare="mlp").comparison.is_mlp_better


def test_mlp_is_reproducible_and_preserves_the_global_random_state():
    frame, state = make_mixed_loans(("bad", "fair", "good")), torch.get_rng_state()
    first, second = (torchlogit.fit(frame, "outcome", model="mlp", split="60/20/20") for _ in "ab")
    assert first.to_dict() == second.to_dict()
    assert first.test.auc > 0.7
    assert torch.equal(state, torch.get_rng_state())


def test_effects_are_the_odds_ratios_of_the_predictions():
    model = torchlogit.fit(make_mixed_loans(), "outcome", drop="note")
    odds_ratios = {(e.column, e.change): e.odds_ratio for e in model.effects}
    rows = pl.DataFrame(
        {"income": [1e3, 11e3, 1e3, 1e3], "region": ["west", "west", "east", "west"], "age": 30}
    ).with_columns(opened=pl.Series(["2021-01-01"] * 3 + ["2022-01-01 06:00"]))
    with pytest.warns(UserWarning, match="outside"):
        probability = model.predict(pl.concat([rows, rows]))["probability"].to_numpy()
    odds = probability / (1 - probability)
    assert model.effects[0].column == "income"
    assert odds_ratios["income", "per 10,000 more"] == pytest.approx(odds[1] / odds[0])
    assert odds_ratios["region", "east, not west"] == pytest.approx(odds[2] / odds[0])
    assert odds_ratios["opened", "per year later"] == pytest.approx(odds[3] / odds[0])


def test_word_that_marks_a_class_is_flagged():
    frame = make_mixed_loans()
    frame["note"] += np.where(frame.outcome == "bad", " charged off", "")
    with pytest.warns(UserWarning, match="'note' separates the classes"):
        assert list(torchlogit.fit(frame, "outcome").flagged) == ["note"]


def test_levels_that_may_be_subjects_give_a_warning():
    frame = make_loans().assign(tree=lambda f: f.outcome + (f.index % 6).astype(str))
    with pytest.warns(UserWarning, match="pass group='tree'"):
        torchlogit.fit(frame, "outcome")


def test_top_words():
    words = torchlogit.fit(
        make_mixed_loans(rows=1000), "outcome", bag="binary"
    ).report_data.top_words
    assert [set(top.terms[:4]) for top in words] == [set(NEGATIVE_WORDS), set(POSITIVE_WORDS)]


def test_lasso_excludes_noise():
    noise = np.random.default_rng(1).normal(size=(300, 10))
    frame = make_loans().assign(**{f"noise {j}": column for j, column in enumerate(noise.T)})
    model = torchlogit.fit(frame, "outcome", l1_ratio=1, rule="1se")
    used = {effect.column for effect in model.effects if effect.odds_ratio != 1}
    assert "income" in used
    assert sum(name.startswith("noise") for name in used) <= 2


def test_demo_data_equals_that_of_scikit_learn():
    actual, expected = fitting.load_breast_cancer(), load_breast_cancer()
    assert actual.columns == [*expected.feature_names, "diagnosis"]
    np.testing.assert_array_equal(actual.drop("diagnosis"), expected.data)
    assert list(actual["diagnosis"]) == list(expected.target_names[expected.target])


def test_model_is_frozen():
    model = torchlogit.fit(make_loans(), "outcome")
    assert isinstance(model, torchlogit.Model)
    with pytest.raises(FrozenInstanceError):
        model.positive = "good"


@pytest.mark.skipif(not PLACEMENT.exists(), reason="the placement data is not distributed")
def test_placement_excludes_its_id_and_its_leak():
    model = torchlogit.fit(PLACEMENT, "status")
    assert set(model.excluded) == {"sl_no", "salary"}
    assert model.positive == "Placed"
    assert 0.8 < model.test.auc < 0.99


def test_separating_number_is_kept_with_a_warning():
    frame = pl.DataFrame({"dose": np.linspace(0, 1, 40), "y": [0] * 20 + [1] * 20})
    with pytest.warns(UserWarning, match="'dose' separates the classes"):
        assert "dose" in torchlogit.fit(frame, "y").flagged


@pytest.mark.parametrize(
    ("common", "rare", "requested", "positive"),
    [
        ("Yes", "No", None, "Yes"),
        (True, False, None, "True"),
        (1.0, 0.0, None, "1"),
        ("stayed", "left", None, "left"),
        ("None", "Severe", None, "Severe"),
        ("+", "-", None, "+"),
        ("stayed", "left", "STAYED", "stayed"),
        ("1.0", "0.0", 0, "0"),
    ],
)
def test_positive_class(common, rare, requested, positive):
    assert fit_labels([common] * 30 + [rare] * 20, positive=requested).positive == positive


def test_spellings_of_a_class_are_one_class():
    assert fit_labels(["YES", " yes"] + ["Yes", "No"] * 20).classes == ("No", "Yes")


def test_smallest_class_reaches_the_test_rows():
    assert np.sum(fit_labels(["a"] * 201 + ["b"] * 5).test.confusion[1]) == 1


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([None] * 20, {}, "has no values"),
        (["a"] * 20, {}, "only one class, 'a'"),
        (["a", "b"] * 4, {}, "too few rows"),
        (["yes", "no"] * 10 + ["yse"], {}, "row 20, column 'y': 'yse' is a class with too few"),
        ([1.0, 2.5] * 10, {}, r"row 1, column 'y': 2\.5 .* measurement"),
        ([0.0, 1.0] * 10 + [float("inf")], {}, "row 20, column 'y': inf"),
        (list(range(31)) * 5, {}, "31 different numbers, so it is a measurement"),
        ([f"c{i}" for i in range(101)] * 5, {}, "limit is 100 classes"),
        (["a", "b"] * 10, {"positive": "c"}, "'c' is neither 'a' nor 'b'"),
        (["a", "b", "c"] * 10, {"positive": "c"}, "needs two classes"),
        ([f"P{i}" for i in range(40)], {}, "40 different values in 40 rows, so it is an ID"),
        (["a", "b", "c"] * 10, {"cost": "fn=2"}, "cost needs a target with two classes"),
        *(
            (["a", "b"] * 10, options, message)
            for options, message in [
                ({"seed": -1}, "seed"),
                ({"split": "60/20"}, "add up to 100"),
                ({"split": "99/1"}, "The split cannot be used"),
                ({"cost": "fn=-1"}, "cost must"),
                ({"cost": "miss=5"}, "cost must"),
                ({"alpha": float("nan")}, "alpha must"),
                ({"bag": "words"}, "bag must be 'tfidf' or"),
                ({"hidden": "0"}, "hidden must"),
                ({"drop": "xx"}, "Did you mean 'x'"),
                ({"drop": "y"}, "'y' is the target"),
                ({"use": "x", "drop": "x"}, "both used and dropped"),
                ({"weights": "x"}, "row 1, column 'x': -0.13.* is not a weight"),
                ({"group": "x", "time": "x"}, "not by both"),
                ({"interactions": ["x"]}, "two columns"),
                ({"decimal": ";"}, "decimal must"),
            ]
        ),
    ],
)
def test_unusable_target_or_option(labels, options, message):
    with pytest.raises(InputError, match=message):
        fit_labels(labels, **options)


def test_no_usable_column_gives_the_reasons():
    with pytest.raises(InputError, match=r"no column to predict 'y' from\.\n  'x': constant"):
        torchlogit.fit(pl.DataFrame({"x": [1] * 20, "y": [0, 1] * 10}), "y")
