"""Sentinel values and named missing values, through `fit`, `predict`, `evaluate` and `logit`."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from commands import run
from numpy.testing import assert_allclose
from tabular import parse_table, read_table

import torchlogit
from torchlogit import DataWarning, InputError, logit

AGES = list(range(18, 86)) * 3


def find_missing_values(values, name="x"):
    """Return the distinct `values` that are read as missing."""
    cells = parse_table(read_table(pl.DataFrame({name: values}, strict=False), []))[name]
    return {value for value, cell in zip(values, cells, strict=True) if cell is None}


@pytest.fixture
def patients():
    rng = np.random.default_rng(0)
    age, dose = rng.integers(18, 86, 400).astype(float), rng.normal(size=400).round(2)
    outcome = (age - 50) / 15 + dose > rng.logistic(size=400)
    age[::25] = np.nan
    return pd.DataFrame({"age": age, "dose": dose, "y": outcome.astype(int)})


@pytest.mark.parametrize(
    ("values", "sentinels"),
    [
        (AGES, [-999] * 9),
        (AGES, [-999]),
        (AGES, [998, 999, 999]),
        (AGES, [-999, -999, 9999, 9999]),
        (AGES, [99] * 8),
        (AGES, [-1] * 8),
        (AGES, [-999] * 500),
        (AGES, [2**31 - 1] * 2),
        ([*AGES, 97, 98, 99], [999] * 3),
        ([1, 2, 3, 4, 5] * 20, [-9, -9, -8, -1, -1]),
        ([1, 2, 3, 4, 5] * 20, [77, 88, 99, 99]),
        ([0, 1] * 20, [-9, -9]),
        (np.linspace(-30, 40, 99).tolist(), [-999.9] * 2),
        (np.linspace(-30, 40, 99).tolist(), [9.96921e36]),
        ([0, *np.geomspace(500, 2e6, 99).round().tolist()], [-9999] * 2),
    ],
)
def test_conventional_codes_beyond_the_other_values_are_missing(values, sentinels):
    assert find_missing_values(values + sentinels) == set(sentinels)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("score", list(range(40, 100)) * 5),
        ("vote", [-1, 0, 1] * 20),
        ("contrast", [-1, 1] * 20),
        ("change", list(range(-9, 10)) * 5),
        ("visits", [0, 1, 2, 3, 5, 8, 13] * 9 + [99]),
        ("amount", [19, 49, 99, 149, 199, 299, 999] * 9),
        ("price", [*range(5, 300, 2), 999, 999, 999]),
        ("year", [0, 1, 2, 3, 97, 98, 99] * 9),
        ("level", [0, 1, 5, 50, 500, 650, 800, 999, 999]),
        ("return", [-1.0] * 9 + np.linspace(-0.5, 0.5, 99).tolist()),
    ],
)
def test_real_values_that_resemble_codes_are_kept(name, values):
    assert find_missing_values(values, name) == set()


def test_an_epoch_among_recent_dates_is_missing():
    dates = pd.date_range("2020-01-01", periods=50).strftime("%Y-%m-%d").tolist()
    assert find_missing_values([*dates, "1900-01-01", "1970-01-01"]) == {"1900-01-01", "1970-01-01"}
    births = pd.date_range("1970-01-01", periods=50, freq="200D").strftime("%Y-%m-%d").tolist()
    assert find_missing_values(births) == set()


@pytest.mark.parametrize("stream", [False, True])
def test_fit_counts_sentinels_and_the_saved_model_masks_them(patients, stream, tmp_path):
    expected = torchlogit.fit(patients, "y", alpha=1)
    patients.fillna(-999).to_csv(path := tmp_path / "patients.csv", index=False)

    with pytest.warns(DataWarning, match="'age' has the sentinel value -999 in 16 rows"):
        torchlogit.fit(path, "y", alpha=1, stream=stream).save(tmp_path / "model.safetensors")

    model = torchlogit.load(tmp_path / "model.safetensors")
    assert model.to_dict()["sentinels"] == {"age": 16}
    assert "Sentinel values read as missing: 16 in age" in repr(model)
    assert_allclose(
        model.predict(path)["probability"], expected.predict(patients).probability, 1e-6
    )
    assert model.evaluate(path).auc == pytest.approx(expected.evaluate(patients).auc)


def test_a_sentinel_that_training_lacked_is_missing_in_new_rows(patients):
    model, result = torchlogit.fit(patients, "y", alpha=1), logit("y ~ age", patients)
    rows = pd.DataFrame({"age": [np.nan, -999, 999, 40], "dose": 0.0})
    assert np.ptp(model.predict(rows).probability[:3]) == 0
    assert np.isnan(result.predict(rows)).tolist() == [True, True, True, False]


@pytest.mark.parametrize("source", ["pandas", "polars", "file"])
def test_logit_drops_the_rows_with_a_sentinel(patients, source, tmp_path):
    data = patients.fillna(999)
    if source == "polars":
        data = pl.DataFrame(data.to_dict("list"))
    elif source == "file":
        data.to_csv(data := tmp_path / "patients.csv", index=False)

    with pytest.warns(DataWarning, match="sentinel value 999 in 16 rows"):
        result = logit("y ~ age + dose", data)

    assert_allclose(result.predict(data), logit("y ~ age + dose", patients).predict(patients))
    assert result.dropped_rows == 16
    assert logit("y ~ age + dose", data, keep_sentinels=True).nobs == 400


def test_counts_and_cluster_codes_have_no_sentinels():
    counts = pd.DataFrame({"x": range(62), "wins": [*range(60), 999, 999], "losses": 9})
    result = logit("cbind(wins, losses) ~ x", counts.assign(g=counts.wins), cluster="g")
    assert result.dropped_rows == 0


@pytest.mark.parametrize("na_values", [[-5], {"AGE": -5}, "-5.0"])
def test_named_missing_values_are_remembered(patients, na_values):
    coded = patients.assign(dose=patients.dose.abs()).fillna(-5)
    clean = coded.replace(-5, np.nan)
    model = torchlogit.fit(coded, "y", alpha=1, na_values=na_values)
    expected = torchlogit.fit(clean, "y", alpha=1).predict(clean).probability
    assert_allclose(model.predict(coded).probability, expected)
    result = logit("y ~ age", coded, na_values=na_values)
    assert_allclose(result.predict(coded), logit("y ~ age", clean).predict(clean))


@pytest.mark.filterwarnings("ignore:.*are not scored")
def test_named_missing_values_on_the_command_line(patients, tmp_path):
    coded = patients.fillna(5).assign(y=patients.y.mask(patients.index % 40 == 1, "refused"))
    coded.to_csv(path := tmp_path / "patients.csv", index=False)
    options = "--na-values", "age=5,6", "--na-values", "refused", "--json"
    model_path = tmp_path / "model.safetensors"

    fitted = json.loads(run("fit", path, "--target", "y", "-o", model_path, *options).stdout)
    summary = json.loads(run("summary", path, "--formula", "y ~ age", *options).stdout)
    scores = json.loads(run("evaluate", model_path, path, "--json").stdout)

    assert (fitted["classes"], fitted["blank_targets"], scores["test"]["rows"]) == (
        ["0", "1"],
        10,
        390,
    )
    assert summary["nobs"] == (patients.age.notna() & (coded.y != "refused")).sum()


def test_missing_values_of_an_unknown_column_are_an_error(patients):
    with pytest.raises(InputError, match="'agee'"):
        torchlogit.fit(patients, "y", na_values={"agee": 5})
    with pytest.raises(InputError, match="'agee'"):
        logit("y ~ age", patients, na_values={"agee": 5})


@pytest.mark.parametrize("as_file", [False, True])
def test_a_period_is_missing_among_numbers_and_levels(patients, as_file, tmp_path):
    clean = patients.assign(site=pd.Series(["east", "west", "east", None] * 100))
    data = clean.astype(object).fillna(".")
    if as_file:
        data.to_csv(data := tmp_path / "patients.csv", index=False)
    result = logit("y ~ age + site", data)
    assert_allclose(result.predict(data), logit("y ~ age + site", clean).predict(clean))
    model = torchlogit.fit(data, "y", alpha=1)
    expected = torchlogit.fit(clean, "y", alpha=1).predict(clean).probability
    assert_allclose(model.predict(data)["probability"], expected)


def test_logit_ignores_the_cells_of_a_row_without_an_outcome(tmp_path):
    rng = np.random.default_rng(0)
    rows = [f"{x:.3f},{rng.choice(['no', 'yes'])}\n" for x in rng.normal(size=60)]
    (clean := tmp_path / "clean.csv").write_text("x,y\n" + "".join(rows))
    (damaged := tmp_path / "damaged.csv").write_text("x,y\n14.6 9,\n" + "".join(rows))
    np.testing.assert_allclose(*(torchlogit.logit("y ~ x", x).coef for x in (damaged, clean)))
