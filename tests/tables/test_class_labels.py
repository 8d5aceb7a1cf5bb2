"""The spellings of a target's classes, and the choice of the positive class."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import torchlogit
from torchlogit import logit


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300).round(3)
    return pd.DataFrame({"x": x, "y": (1.5 * x + 0.7 > rng.logistic(size=300)).astype(int)})


def replace_labels(frame, primary, other=None):
    """Return `frame` with the labels `primary`, and `other` in every third row."""
    labels = np.array(primary, object)[frame.y]
    labels[::3] = np.array(other or primary, object)[frame.y[::3]]
    return frame.assign(y=labels)


@pytest.mark.parametrize(
    ("primary", "other"),
    [
        (["no", "yes"], ["N", "Y"]),
        (["0", "1"], ["FALSE", "TRUE"]),
        (["no", "yes"], ["no", "1"]),
        (["negative", "positive"], ["neg", "pos"]),
        (["<=50K", ">50K"], ["<=50K.", ">50K."]),
        (["B", "M"], ["b", "m"]),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_two_spellings_are_one_class(frame, primary, other, stream, tmp_path):
    replace_labels(frame, primary, other).to_csv(path := tmp_path / "table.csv", index=False)
    expected = torchlogit.fit(frame, "y", alpha=1)

    model = torchlogit.fit(path, "y", alpha=1, positive=other[1], stream=stream)

    assert (list(model.classes), model.positive) == (primary, primary[1])
    assert model.evaluate(path).auc == pytest.approx(expected.evaluate(frame).auc)
    for data in path, replace_labels(frame, primary, other):
        assert_allclose(logit("y ~ x", data).coef, logit("y ~ x", frame).coef)


@pytest.mark.parametrize(
    "classes",
    [["A", "AB", "B"], ["low", "lower", "high"], ["no", "yes", "unknown"], ["AA", "Aa", "aa"]],
)
def test_similar_names_stay_distinct_classes(frame, classes):
    frame["y"] = np.array(classes)[np.arange(300) % 3]
    model = torchlogit.fit(frame, "y", alpha=1)
    assert set(model.classes) == set(logit("y ~ x", frame).classes) == set(classes)
    assert np.sum(model.evaluate(frame).confusion, 1).tolist() == [100] * 3


@pytest.mark.parametrize(
    ("classes", "missing"),
    [(["0", "1"], "."), (["no", "yes"], "."), (["no", "yes"], "-"), (["0", "1"], "-999")],
)
def test_a_missing_target_is_no_class(frame, classes, missing, tmp_path):
    labeled = replace_labels(frame, classes)
    labeled.loc[:19, "y"] = missing
    labeled.to_csv(path := tmp_path / "table.csv", index=False)

    model = torchlogit.fit(path, "y", alpha=1)

    assert (list(model.classes), model.blank_targets) == (classes, 20)
    assert_allclose(logit("y ~ x", path).coef, logit("y ~ x", frame[20:]).coef)


@pytest.mark.parametrize(
    "classes",
    [
        ["notckd", "ckd"],
        ["not fire", "fire"],
        ["NoShow", "Attended"],
        ["nonsmoker", "smoker"],
        ["unpaid", "paid"],
        ["didn't buy", "bought"],
        ["tested_negative", "tested_positive"],
        ["-", "+"],
        ["nein", "ja"],
        [1, 2],
        [2, 4],
        [-1, 1],
        ["01", "02"],
    ],
)
def test_fit_and_logit_model_the_affirmative_or_larger_class(frame, classes):
    """The second of `classes` is the more common one, so rarity would choose the first."""
    labeled = frame.assign(y=np.array(classes)[frame.y])
    assert torchlogit.fit(labeled, "y", alpha=1).positive == str(classes[1])
    assert_allclose(logit("y ~ x", labeled).coef, logit("y ~ x", frame).coef)


def test_an_explicit_order_overrides_the_names(frame):
    labeled, expected = replace_labels(frame, ["notckd", "ckd"]), -logit("y ~ x", frame).coef
    assert_allclose(logit("y ~ x", labeled, reference={"y": "ckd"}).coef, expected)
    assert_allclose(logit("y ~ x", labeled, positive="notckd").coef, expected)
    assert_allclose(logit("factor(y, c('ckd', 'notckd')) ~ x", labeled).coef, expected)


def test_names_that_imply_nothing_leave_the_rarer_class_positive(frame):
    assert (
        torchlogit.fit(replace_labels(frame, ["normal", "novel"]), "y", alpha=1).positive
        == "normal"
    )


@pytest.mark.parametrize(
    ("levels", "positive"), [(["survived", "died"], "died"), (["Yes", "No"], "Yes")]
)
def test_value_labels_follow_their_codes_unless_the_larger_is_a_negation(
    frame, levels, positive, tmp_path
):
    labeled = frame.assign(y=pd.Categorical.from_codes(frame.y, levels))
    labeled.to_stata(path := tmp_path / "table.dta", write_index=False)
    assert torchlogit.fit(path, "y", alpha=1).positive == positive
    assert logit("y ~ x", path).classes[1] == positive


@pytest.mark.parametrize(("missing", "classes"), [("-999", ("0", "1")), ("-", ("no", "yes"))])
def test_missing_target_in_files_of_one_class(tmp_path, missing, classes):
    rng = np.random.default_rng(0)
    for code, label in enumerate(classes):
        labels = [missing] * 10 + [label] * 90
        rows = "".join(f"{rng.normal(code):.3f},{cell}\n" for cell in labels)
        (tmp_path / f"{code}.csv").write_text(f"x,y\n{rows}")
    model = torchlogit.fit(tmp_path, "y", alpha=1, stream=True)
    assert model.classes == classes
    with pytest.warns(torchlogit.DataWarning, match="20 of 200 rows"):
        assert model.evaluate(tmp_path).to_dict()["rows"] == 180
