"""`torchlogit summary` gives the results of `logit` for each kind of model."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from commands import run

from torchlogit import logit
from torchlogit.common.progress import show_delayed_progress


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rng = np.random.default_rng(0)
    person, x = np.repeat(range(60), 12), rng.normal(size=720)
    latent = x + rng.normal(size=60)[person] + rng.logistic(size=720)
    columns = {
        "y": 1 * (latent > 0),
        "grade": np.array(["low", "mid", "high"])[np.searchsorted([-1, 1], latent)],
        "x": x,
        "person": person,
        "month": np.tile(range(12), 60),
        "region": person % 3,
        "w": rng.uniform(1, 3, 720),
    }
    pd.DataFrame(columns).to_csv(path := tmp_path_factory.mktemp("data") / "rows.csv", index=False)
    return path


@pytest.mark.parametrize(
    ("formula", "arguments", "options"),
    [
        ("grade ~ x", "--ordinal low,mid,high", {"ordinal": ["low", "mid", "high"]}),
        ("region ~ x", "--ordinal", {"ordinal": True}),
        ("y ~ x + strata(person)", "", {}),
        ("y ~ x | person + month", "--bias-correction", {"bias_correction": True}),
        ("y ~ x + (1 | person)", "", {}),
        ("y ~ x + (1 | person)", "--quadrature-points 1", {"quadrature_points": 1}),
        ("y ~ x", "--cluster person,month", {"cluster": ["person", "month"]}),
        ("y ~ x", "--cluster person, --cluster person", {"cluster": "person"}),
        ("y ~ x", "--cluster person --cluster month", {"cluster": ["person", "month"]}),
        (
            "y ~ x",
            "--weights w --cluster person --survey-strata region",
            {"weights": "w", "cluster": "person", "survey_strata": "region"},
        ),
    ],
)
def test_summary_matches_logit(path, formula, arguments, options):
    expected = logit(formula, path, **options)
    command = "summary", path, "--formula", formula, *arguments.split()
    assert run(*command).stdout == f"{expected!r}\n"
    values = json.loads(run(*command, "--json").stdout)
    assert values.keys() == expected.table().to_dict().keys()
    np.testing.assert_allclose([row["se"] for row in values["coefficients"]], expected.se, 1e-6)


@pytest.mark.parametrize(
    ("formula", "arguments", "message"),
    [
        ("grade ~ x", "--ordinal", "(--ordinal low,high)"),
        ("y ~ x + (1 | person)", "--firth", "random effects does not support firth"),
        ("y ~ x", "--bias-correction", "with a model with fixed effects"),
        ("y ~ x", "--quadrature-points 5", "with a model with random effects"),
    ],
)
def test_invalid_options_exit_with_one_line(path, formula, arguments, message):
    result = run("summary", path, "--formula", formula, *arguments.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("is_terminal", "delay_seconds", "is_shown"),
    [(True, 0, True), (False, 0, False), (True, 1e6, False)],
)
def test_a_fit_shows_progress_in_a_terminal_after_the_delay(
    path, monkeypatch, is_terminal, delay_seconds, is_shown
):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", stream := io.StringIO())
    stream.isatty = lambda: is_terminal
    with show_delayed_progress(delay_seconds):
        logit("y ~ x + strata(person)", path)
    assert ("Log likelihood" in stream.getvalue()) == is_shown


def test_levels_with_commas_are_listed_in_double_quotes(path, tmp_path):
    labels = {"low": "No", "mid": "Yes, a little", "high": "Yes, a lot"}
    pd.read_csv(path).replace(labels).to_csv(renamed := tmp_path / "rows.csv")
    command = "summary", renamed, "--formula", "grade ~ x", "--json", "--ordinal"
    result = run(*command, 'No,"Yes, a little", "Yes, a lot"')
    assert json.loads(result.stdout)["classes"] == list(labels.values())
    assert "in double quotes" in run(*command, "No,Yes, a little, a lot").stderr
