"""`fit(..., ordinal=)`, against the formula fit of the same rows."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from commands import run

import torchlogit
from torchlogit import InputError

LEVELS = ["none", "mild", "moderate", "severe"]


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x, arm = rng.normal(50, 10, 600).round(3), rng.choice(["drug", "placebo"], 600)
    latent = 0.1 * (x - 50) + 0.8 * (arm == "placebo") + rng.logistic(size=600)
    grades = np.array(LEVELS)[np.searchsorted([-1, 0.3, 1.5], latent)]
    return pd.DataFrame({"grade": grades, "x": x, "arm": arm})


@pytest.mark.parametrize("stream", [False, True])
def test_unpenalized_refit_equals_the_formula_fit(frame, stream):
    model = torchlogit.fit(
        frame, "grade", ordinal=LEVELS, alpha=0, refit=True, group=False, stream=stream
    )
    expected = torchlogit.logit("grade ~ x + arm", frame, ordinal=LEVELS)
    predictions = model.predict(frame)
    assert list(predictions) == ["prediction", *(f"probability_{x}" for x in LEVELS)]
    np.testing.assert_allclose(predictions.iloc[:, 1:], expected.predict(frame), atol=1e-4)
    assert (model.ordinal, model.classes) == (True, tuple(LEVELS))
    effect = model.effects[0]
    assert (effect.column, effect.change, effect.label) == ("x", "per 10 more", "higher")
    assert effect.odds_ratio == pytest.approx(np.exp(10 * expected.coef[0]), rel=1e-3)
    if not stream:
        limits = np.exp(10 * expected.conf_int()[0])
        np.testing.assert_allclose([effect.low, effect.high], limits, rtol=1e-5)


def test_tuned_model_scores_explains_and_reports(frame, tmp_path):
    model = torchlogit.fit(frame, "grade", ordinal=LEVELS)
    assert min(model.tuning.losses) == pytest.approx(model.train.log_loss, abs=0.03)
    assert model.evaluate(frame).log_loss < model.baseline.log_loss - 0.1
    row = pd.DataFrame({"x": [80.0], "arm": ["drug"]})
    assert model.predict(row).prediction[0] == "severe"
    assert "(+" in model.explain(row).reason_1[0]
    assert "(-" in model.explain(row, towards="none").reason_1[0]
    with pytest.raises(InputError, match="must be 'none' or 'severe'"):
        model.explain(row, towards="mild")
    assert "none < mild < moderate < severe" in repr(model)
    model.report(path := tmp_path / "report.html")
    assert "the odds of a higher class" in path.read_text()


def test_true_takes_the_order_of_the_type(frame):
    categories = [*LEVELS, "fatal"]
    ordered = frame.assign(grade=pd.Categorical(frame.grade, categories, ordered=True))
    enum = pl.DataFrame(frame.to_dict("list"), schema_overrides={"grade": pl.Enum(categories)})
    numbers = frame.assign(grade=frame.grade.map(LEVELS.index) * 5)
    models = [torchlogit.fit(x, "grade", ordinal=True, alpha=1) for x in (ordered, enum, numbers)]
    assert [x.classes for x in models] == [tuple(LEVELS), tuple(LEVELS), ("0", "5", "10", "15")]
    assert len({round(model.test.log_loss, 10) for model in models}) == 1


@pytest.mark.parametrize("levels", [["placebo", "drug"], ["drug", "placebo"]])
def test_two_levels_are_a_binary_target(frame, levels):
    model = torchlogit.fit(frame, "arm", ordinal=levels, alpha=1)
    assert (model.ordinal, model.positive) == (False, levels[1])
    assert model.evaluate(frame).auc > 0.55


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ordinal": True}, "text with no order"),
        ({"ordinal": LEVELS[1:]}, "the level 'none', which ordinal"),
        ({"ordinal": LEVELS, "model": "mlp"}, "not 'mlp'"),
        ({"ordinal": LEVELS, "positive": "mild"}, "no positive class"),
    ],
)
def test_invalid_options_raise(frame, options, message):
    with pytest.raises(InputError, match=message):
        torchlogit.fit(frame, "grade", **options)


def test_commands_take_levels_or_a_bare_flag(frame, tmp_path):
    frame.assign(score=frame.grade.map(LEVELS.index) - 1).to_csv(path := tmp_path / "rows.csv")
    saved = tmp_path / "model.safetensors"
    options = "--target", "grade", "--drop", "score", "-o", saved
    result = json.loads(run("fit", path, "--ordinal", ",".join(LEVELS), *options, "--json").stdout)
    assert (result["model"], result["classes"]) == ("ordinal", LEVELS)
    assert run("predict", saved, path).stdout.startswith("prediction,probability_none,")
    options = "--target", "score", "--drop", "grade", "--json"
    for arguments in ("--ordinal", path), (path, "--ordinal"), (path, "--ordinal", "-1,0,1,2"):
        other = json.loads(run("fit", *arguments, *options).stdout)
        assert other["test"]["log_loss"] == pytest.approx(result["test"]["log_loss"])


@pytest.mark.parametrize("stream", [False, True])
def test_ratings_can_have_fractions(frame, tmp_path, stream):
    ratings = frame.assign(grade=frame.grade.map(dict(zip(LEVELS, [0.5, 2, 9.5, 10], strict=True))))
    ratings.to_csv(path := tmp_path / "rows.csv", index=False)
    model = torchlogit.fit(path, "grade", ordinal=True, alpha=0, refit=True, stream=stream)
    model.save(saved := tmp_path / "model.safetensors")
    model, expected = torchlogit.load(saved), torchlogit.logit("grade ~ .", frame, ordinal=LEVELS)
    predictions = model.predict(ratings)
    assert model.classes == ("0.5", "2", "9.5", "10")
    np.testing.assert_allclose(predictions.iloc[:, 1:], expected.predict(frame), atol=1e-4)
    assert model.evaluate(path).accuracy == (predictions.prediction == ratings.grade).mean() > 0.3
