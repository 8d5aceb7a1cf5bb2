"""The predictions, explanations and drift warnings of a fitted model."""

import csv
import io
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import logit
from tabular import NEGATIVE_WORDS, POSITIVE_WORDS, make_loans, make_mixed_loans

import torchlogit
from torchlogit import InputError
from torchlogit.tables.io import delimited, files, frames


@pytest.fixture(scope="module")
def model():
    return torchlogit.fit(make_mixed_loans(rows=600), "outcome")


@pytest.fixture
def new():
    return make_mixed_loans(rows=60, seed=1).drop(columns="outcome")


def write_and_parse(model, table, **options):
    model.write_predictions(table, file := io.BytesIO(), **options)
    return list(csv.reader(io.StringIO(file.getvalue().decode(), newline="")))


def test_columns_match_by_name_and_levels_by_meaning(model, new):
    changed = new.assign(region=" " + new.region.str.upper(), extra=1).iloc[::-1, ::-1]
    predictions = model.predict(changed.rename(columns=str.title))
    pd.testing.assert_frame_equal(predictions, model.predict(new)[::-1])
    assert list(predictions) == ["prediction", "probability"]
    assert ((predictions.prediction == "bad") == (predictions.probability > model.threshold)).all()


def test_batches_change_nothing(model, new, tmp_path, monkeypatch):
    new.to_csv(path := tmp_path / "new.csv", index=False)
    expected = write_and_parse(model, path, keep="id", explain=True)
    monkeypatch.setattr(files, "BLOCK_SIZE", 200)
    monkeypatch.setattr(delimited, "BLOCKS_PER_BATCH", 1)
    monkeypatch.setattr(frames, "BATCH_ROWS", 7)
    assert write_and_parse(model, path, keep="id", explain=True) == expected
    assert [row[:3] for row in write_and_parse(model, new, keep="id")] == [
        row[:3] for row in expected
    ]
    assert [row[0] for row in expected] == ["id", *new.id]


def test_no_rows_give_no_predictions(model, new, tmp_path):
    new[:0].to_csv(path := tmp_path / "new.csv", index=False)
    assert write_and_parse(model, path, explain=True) == [
        ["prediction", "probability", "reason_1", "reason_2", "reason_3"]
    ]
    assert model.predict(new[:0]).shape == (0, 2)


def test_a_row_of_missing_values_is_predicted_and_an_empty_line_is_skipped(tmp_path):
    model, path = torchlogit.fit(make_loans(), "outcome"), tmp_path / "new.csv"
    path.write_text("income,region\n40000,east\n\n,\n60000,west\n\n")
    with pytest.warns(UserWarning, match="1 of 3 rows are empty"):
        predictions = model.predict(path, keep="region")
    assert predictions["region"].to_list() == ["east", None, "west"]


def test_file_of_one_column(tmp_path):
    model, path = (
        torchlogit.fit(make_mixed_loans()[["note", "outcome"]], "outcome"),
        tmp_path / "new.csv",
    )
    path.write_text('note\nrude and late\n\n"kind, tidy"\n')
    with pytest.warns(UserWarning, match="1 of 3 rows are empty"):
        assert model.predict(path)["prediction"].gather([0, 2]).to_list() == ["bad", "good"]


@pytest.mark.parametrize(
    "classes", [(0, 1), (False, True), (-1, 0, 5), ("007", "012"), ("a", "b", "c")]
)
def test_predictions_have_the_targets_type(classes):
    frame = make_loans(classes)
    predictions = torchlogit.fit(frame, "outcome").predict(frame)
    assert predictions.prediction.dtype == frame.outcome.dtype
    assert (predictions.prediction == frame.outcome).mean() > 0.5
    if len(classes) > 2:
        assert list(predictions)[1:] == [f"probability_{label}" for label in classes]
        np.testing.assert_allclose(predictions.iloc[:, 1:].sum(axis=1), 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"region": ["South"] * 7 + ["east"] * 53},
            "'region': 7 of 60 rows have a level .* 'South'",
        ),
        ({"age": None}, "'age': it is missing in all 60 rows"),
        ({"note": None}, "'note': it is missing in all 60 rows"),
        (
            {"income": lambda f: f.income.mask(f.index < 2)},
            "'income': it is missing in 2 of 60 rows",
        ),
        ({"income": lambda f: f.income / 1000}, "'income': 60 of 60 rows lie outside .* units"),
        ({"age": lambda f: f.age * 12}, r"'age': 5\d of 60 rows lie outside"),
        ({"opened": "2099-01-01"}, "'opened': 60 of 60 rows lie far outside .* about 20"),
        ({"note": "völlig andere Sprache"}, "'note': 60 of 60 rows have no word"),
    ],
)
def test_rows_unlike_the_training_rows_get_one_warning(model, new, change, message):
    with pytest.warns(UserWarning, match=message) as caught:
        assert len(model.predict(new.assign(**change))) == 60
    assert [warning.filename for warning in caught] == [__file__]


def test_another_written_unit_gets_a_warning():
    frame = make_loans()
    model = torchlogit.fit(frame.assign(income="$" + frame.income.astype(str)), "outcome")
    with pytest.warns(UserWarning, match=r"'income': its numbers are in '€', .* in '\$'"):
        model.predict(frame.assign(income="€" + frame.income.astype(str)))


def test_pandas_gets_its_own_columns_back(model, new):
    new["key"] = pd.array([None, *range(2**60, 2**60 + 59)], "Int64")
    new["opened"] = new.opened.dt.tz_localize("Asia/Tokyo")
    kept = ["key", "opened"]
    pd.testing.assert_frame_equal(model.explain(new, keep=kept).iloc[:, :2], new[kept])


def test_ambiguous_dates_follow_the_training_data(new):
    frame = make_mixed_loans()
    model = torchlogit.fit(frame.assign(opened=frame.opened.dt.strftime("%m/%d/%Y")), "outcome")
    with pytest.warns(
        UserWarning, match="'02/03/2021' may have the day .* 'mdy', which suits the training"
    ):
        predictions = model.predict(new.assign(opened="02/03/2021"))
    pd.testing.assert_frame_equal(predictions, model.predict(new.assign(opened="3 Feb 2021")))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda f: f.rename(columns={"income": "incom"}),
            "no column 'income'. Did you mean 'incom'",
        ),
        (lambda f: f.assign(income=["5e4"] * 59 + ["lots"]), "row 59, column 'income': 'lots'"),
    ],
)
def test_an_error_leaves_the_old_output_intact(model, new, tmp_path, monkeypatch, change, message):
    monkeypatch.setattr(frames, "BATCH_ROWS", 7)
    (output := tmp_path / "out.csv").write_text("old")
    with pytest.raises(InputError, match=message):
        model.write_predictions(change(new), output)
    assert ([*tmp_path.iterdir()], output.read_text()) == ([output], "old")


def test_output_never_replaces_the_input(model, new, tmp_path):
    new.to_csv(path := tmp_path / "new.csv")
    (link := tmp_path / "link.csv").symlink_to(path)
    with pytest.raises(InputError, match="would overwrite"):
        model.write_predictions(path, link)


def test_kept_cells_are_unchanged_but_never_formulas(model, new, tmp_path):
    plain = ["007", "-1.5", "-", "a\n\nb", " NA ", "é", 'say "a, b"', "a@b.org"]
    formulas = ["=1+1", "+cmd|x!A1", "-2+3", "@SUM(A1)", "\t=1", " =1"]
    cells = [*plain, *formulas, "a;=1"]
    new[: len(cells)].assign(**{"=x": cells}).to_csv(path := tmp_path / "new.csv", index=False)
    header, *actual = (row[0] for row in write_and_parse(model, path, keep="=x"))
    assert (header, actual[: len(plain)], actual[-1]) == ("'=x", plain, "a;'=1")
    assert [cell.replace("'", "") for cell in actual] == cells
    assert all(cell.startswith("'") for cell in actual[len(plain) : -1])


@pytest.mark.filterwarnings("ignore:.*copies of training rows")
def test_reasons_are_each_columns_part_of_the_log_odds():
    frame = make_loans()
    model = torchlogit.fit(frame, "outcome", test=frame)
    rows = pl.DataFrame({"income": [65e3, frame.income.mean()], "region": "west"})
    predictions = model.explain(rows)
    odds = logit(predictions["probability"].to_numpy())
    assert predictions[0, "reason_1"] == f"income = 65000 ({odds[0] - odds[1]:+.2f})"
    assert predictions[0, "reason_2"] == predictions[1, "reason_1"]
    assert predictions[1, "reason_1"].startswith("region = west (-")
    assert predictions[1, "reason_2"] is None


def test_reasons_name_the_predictive_word(model, new):
    words = model.explain(new)["reason_1"].str.extract(r'note has "(.*)"')[0].dropna()
    assert len(words) > 10
    assert words.str.contains("|".join(NEGATIVE_WORDS + POSITIVE_WORDS)).mean() > 0.9


def parse_reasons(row):
    matches = (re.fullmatch(r"(.*) \(([+-][\d.]+)\)", x) for x in row if isinstance(x, str))
    return {match[1]: float(match[2]) for match in matches if match}


@pytest.mark.parametrize("options", [{"alpha": 1}, {"model": "mlp", "hidden": [4]}])
def test_word_contribution_equals_the_effect_of_removing_the_word(options):
    model = torchlogit.fit(
        make_mixed_loans()[["note", "outcome"]], "outcome", bag="binary", **options
    )
    words = ["rude", "late", "kind"]
    # The unknown word between them prevents pairs of known words.
    texts = [" zzz ".join(x for x in words if x != removed) for removed in [None, *words]]
    explained = model.explain(pd.DataFrame({"note": texts}), top=4)
    logits = logit(explained["probability"].to_numpy())
    expected = {f'note has "{x}"': logits[0] - y for x, y in zip(words, logits[1:], strict=True)}
    expected = {label: value for label, value in expected.items() if abs(value) >= 0.005}
    assert len(expected) >= 2
    assert parse_reasons(explained.iloc[0]) == pytest.approx(expected, abs=0.0051)


def test_towards_reverses_the_signs_and_top_sets_the_count(model, new):
    default, reverse = model.explain(new), model.predict(new, towards="GOOD", top=6)
    assert list(reverse)[2:] == [f"reason_{rank}" for rank in range(1, 7)]
    for index in range(len(new)):
        reasons = parse_reasons(reverse.iloc[index])
        assert sorted(reasons.values(), key=abs, reverse=True) == list(reasons.values())
        negated = {label: -value for label, value in list(reasons.items())[:3]}
        assert parse_reasons(default.iloc[index]) == negated


def test_multiclass_reasons_point_to_the_predicted_class_by_default():
    model = torchlogit.fit(make_loans((0, 1, 2)).drop(columns="region"), "outcome", alpha=1)
    rows = pd.DataFrame({"income": [2.5e4, 7.5e4]})
    assert list(model.predict(rows)["prediction"]) == [0, 2]
    for towards, signs in (None, ["+", "+"]), (2, ["-", "+"]), (0.0, ["+", "-"]):
        reasons = model.explain(rows, towards=towards)["reason_1"]
        assert list(reasons.str.extract(r"\((.)")[0]) == signs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"towards": "fair"}, r"towards .* 'fair'.*\['bad', 'good'\]"),
        ({"top": 0}, "top .* 1 or more"),
        ({"top": 2.5}, "top .* an integer"),
        ({"top": 10**9}, "top .* limit"),
    ],
)
def test_invalid_explanation_option_is_an_error(model, new, options, message):
    with pytest.raises(InputError, match=message):
        model.explain(new, **options)


def test_command_takes_towards_and_top(model, new, tmp_path):
    model.save(model_path := tmp_path / "model.safetensors")
    new.to_csv(path := tmp_path / "new.csv", index=False)
    command = [sys.executable, "-m", "torchlogit", "predict", model_path, path]
    output = subprocess.check_output([*command, "--towards", "good", "--top", "2"], text=True)
    assert list(csv.reader(io.StringIO(output))) == write_and_parse(
        model, path, towards="good", top=2
    )


def make_messy_table(row_count, seed):
    """Return a table with missing values, rare levels and outliers."""
    rng = np.random.default_rng(seed + 3)
    frame = make_mixed_loans(rows=row_count, seed=seed).assign(
        balance=rng.lognormal(5, 2.5, row_count).round(2),
        bonus=np.where(rng.random(row_count) < 0.8, np.nan, rng.normal(size=row_count)),
        job=[f"job {code}" for code in rng.zipf(2.2, row_count)],
    )
    frame.loc[rng.random(row_count) < 0.3, ["note", "region"]] = None
    frame.loc[:2, "note"] = ["zebra", "quokka sighted", "yak"]
    return frame


@pytest.fixture(scope="module", params=[60, 1000])
def messy_fit(request):
    """With a separate test table, every row of the returned table is a training row."""
    frame, test = make_messy_table(request.param, 0), make_messy_table(40, 1)
    return frame, torchlogit.fit(frame, "outcome", alpha=1, test=test)


@pytest.mark.parametrize("batch_size", [1, 2, 6, 20])
def test_small_batches_of_training_rows_give_no_warning(messy_fit, batch_size, recwarn):
    frame, model = messy_fit
    frame = pd.concat([frame.nlargest(1, "balance"), frame[:59]])
    for start in range(0, len(frame), batch_size):
        model.predict(frame[start : start + batch_size])
    assert [str(warning.message) for warning in recwarn] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"income": 5e7}, "'income': 1 of 1 rows lie outside"),
        ({"income": None}, "'income': it is missing"),
        ({"region": "atlantis"}, "'region': 1 of 1 rows have a level"),
    ],
)
def test_abnormal_single_row_gives_a_warning(model, new, change, message):
    with pytest.warns(torchlogit.DataWarning, match=message):
        model.predict(new[:1].assign(**change))


def test_many_unseen_levels_give_a_warning_although_training_had_rare_levels(messy_fit):
    frame, model = messy_fit
    with pytest.warns(torchlogit.DataWarning, match="'job': 30 of 30 rows have a level"):
        model.predict(frame[:30].assign(job="astronaut"))


@pytest.mark.parametrize(
    "options",
    [{"splines": True, "interactions": True}, {"stream": True}, {"model": "mlp", "hidden": [4]}],
    ids=str,
)
def test_date_trend_is_not_extrapolated(options, tmp_path):
    frame = make_loans()
    days = pd.to_timedelta((frame.pop("income") / 100).round(), "D")
    frame["day"] = pd.Timestamp("2020-01-01") + days
    torchlogit.fit(frame, "outcome", alpha=1, **options).save(path := tmp_path / "m.safetensors")
    first, last, margin = frame.day.min(), frame.day.max(), pd.Timedelta(days=270)
    rows = pd.DataFrame({"day": [first - margin, first, last, last + margin], "region": "east"})
    before, earliest, latest, after = torchlogit.load(path).predict(rows)["probability"]
    assert before == earliest > latest == after


def test_single_ambiguous_date_follows_the_training_data_without_a_warning(new):
    frame = make_mixed_loans()
    model = torchlogit.fit(frame.assign(opened=frame.opened.dt.strftime("%m/%d/%Y")), "outcome")
    actual, expected = (
        model.predict(new[:1].assign(opened=x)) for x in ("02/03/2021", "3 Feb 2021")
    )
    pd.testing.assert_frame_equal(actual, expected)


def test_short_texts_without_known_words_give_no_warning_if_training_had_them(recwarn):
    rng = np.random.default_rng(0)
    words = ["".join(letters) for letters in rng.choice(list("bcdfgaeiou"), (600, 7))]
    titles = [" ".join(words[index : index + 3]) for index in range(0, 600, 3)]
    titles[::5] = [f"{title} deluxe" for title in titles[::5]]
    frame = pd.DataFrame({"title": titles, "x": rng.normal(size=200), "y": np.arange(200) % 2})
    model = torchlogit.fit(frame, "y", alpha=1, types={"title": "text"})
    assert model.predictor.encoder.texts[0].feature_count > 0
    model.predict(frame)
    assert not recwarn.list
