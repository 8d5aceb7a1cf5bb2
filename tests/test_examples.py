"""Each example runs as a script, and prints the results that the manual explains."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch

ROOT = Path(__file__).parent.parent
PLACEMENT = ROOT.parent / "shared" / "data" / "placement.csv"


class ScriptOutput(str):
    def parse_numbers(self, heading):
        """Return the named numbers on the line `heading: ...` and the indented lines below it."""
        [entry] = re.findall(rf"^{re.escape(heading)}: (.*(?:\n  .*)*)", self, re.MULTILINE)
        pairs = re.findall(r"([A-Za-z][A-Za-z1 ]*) (-?\d[\d.e+-]*)", entry)
        return {name: float(number) for name, number in pairs}


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "not" / "yet" / "made"


@pytest.fixture
def run_example(output_directory, monkeypatch, capsys):
    """Return a function that runs an example in this process, which saves the import time."""
    plt.switch_backend("agg")
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run_example(name, *arguments, plots=None):
        script = str(ROOT / "examples" / f"{name}.py")
        monkeypatch.setattr(sys, "argv", [script, "--output", str(output_directory), *arguments])
        with torch.random.fork_rng(devices=[]):
            runpy.run_path(script, run_name="__main__")
        assert sorted(path.stem for path in output_directory.glob("*.png")) == (plots or [name])
        for path in output_directory.glob("*.png"):
            assert plt.imread(path).std() > 0
            assert (ROOT / "docs" / "images" / path.name).exists()
        return ScriptOutput(capsys.readouterr().out)

    return run_example


def test_one_logit(run_example, output_directory):
    stdout = run_example("one_logit")
    assert stdout.parse_numbers("Adam") == {"accuracy": 0.7125, "AUC": 0.770}
    assert stdout.parse_numbers("Exact fit") == stdout.parse_numbers("Adam")
    assert stdout.parse_numbers("Baseline") == {"accuracy": 0.5}
    default, chosen = stdout.parse_numbers("Default"), stdout.parse_numbers("Chosen")
    assert chosen["threshold"] < default["threshold"]
    assert chosen["recall"] > default["recall"]
    saved = torch.load(output_directory / "one_logit.pt", weights_only=True)
    assert saved["threshold"] == chosen["threshold"]
    assert saved["mean"].shape == saved["scale"].shape == (6,)
    assert stdout.parse_numbers("Loaded from one_logit.pt")["accuracy"] == chosen["accuracy"]


def test_two_logits(run_example):
    stdout = run_example("two_logits")
    sgd, exact, unpenalized = map(stdout.parse_numbers, ["SGD", "Exact, alpha=1", "No penalty"])
    assert sgd["accuracy"] == pytest.approx(0.974, abs=0.01)  # One test row is 0.009.
    assert re.search(r"precision +recall +F1", stdout)
    assert stdout.parse_numbers("Baseline")["accuracy"] == 0.623
    assert exact["accuracy"] == 0.974
    assert exact["log loss"] / sgd["log loss"] == pytest.approx(0.5, abs=0.1)
    # With no optimum to reach, the test accuracy depends on where the solver stops.
    assert unpenalized["training accuracy"] == 1
    assert 0.88 < unpenalized["accuracy"] < 0.96
    assert "SeparationWarning" in stdout


def test_line(run_example):
    stdout = run_example("lines_and_xor", "--task", "logistic", plots=["line"])
    line = stdout.parse_numbers("Line")
    assert "training (600, 2), validation (200, 2), test (200, 2)" in stdout
    assert min(line["accuracy"], line["macro F1"]) >= 0.95
    assert line["baseline"] < 0.6
    assert line["final training loss"] < line["first training loss"] / 2
    assert line["best validation loss"] < line["first training loss"] / 2
    assert re.search(r"confusion matrix .*\(\(\d+, \d+\), \(\d+, \d+\)\)", stdout)


def test_xor(run_example):
    stdout = run_example("lines_and_xor", "--task", "mlp", plots=["xor"])
    for name in "Linear", "Without ReLU":
        assert stdout.parse_numbers(name)["accuracy"] == pytest.approx(0.5, abs=0.1)
        assert stdout.parse_numbers(name)["best validation loss"] == pytest.approx(0.693, abs=0.01)
    for name in "ReLU network", "Linear with x1*x2":
        assert stdout.parse_numbers(name)["accuracy"] >= 0.99
        assert stdout.parse_numbers(name)["baseline"] == 0.5
    assert stdout.parse_numbers("Overfitting 16 rows") == pytest.approx(
        {"accuracy": 1, "loss": 0}, abs=1e-3
    )


def test_momentum(run_example):
    stdout = run_example("momentum")
    for momentum, expected in {0: 0.115, 0.9: 0.037}.items():
        first_sample, samples = map(
            stdout.parse_numbers, [f"Momentum {momentum}", f"Samples at {momentum}"]
        )
        assert samples["mean"] == pytest.approx(expected, abs=0.005)
        assert first_sample["final loss"] == pytest.approx(expected, abs=0.02)
        assert first_sample["first loss"] == 0.693
        assert max(first_sample["weights"], first_sample["losses"]) < 1e-10
        assert first_sample["test accuracy"] > 0.95 > first_sample["baseline"]


def test_overfitting(run_example):
    stdout = run_example("overfitting")
    headings = [
        "Random initialization, no penalty",
        "Zero initialization, no penalty",
        "Random initialization, alpha=1",
    ]
    random, zero, penalized, exact = map(stdout.parse_numbers, [*headings, "Exact fit, alpha=1"])
    for model in random, zero, penalized, exact:
        assert model["training accuracy"] == model["low noise test"] == 1
    assert stdout.parse_numbers("Baseline")["accuracy"] < random["high noise test"] < 0.9
    assert random["high noise test"] < zero["high noise test"] < penalized["high noise test"] == 1
    assert random["orthogonal weight"] > zero["orthogonal weight"] > penalized["orthogonal weight"]
    assert zero["boundary"] < 0.3
    assert [penalized["boundary"], exact["boundary"]] == pytest.approx([0.5, 0.5], abs=0.05)


def test_learning_through_solve(run_example):
    stdout = run_example("learning_through_solve")
    start, tuned, grid = map(stdout.parse_numbers, ["Start", "By gradient", "By grid"])
    assert tuned["validation loss"] < grid["validation loss"] + 0.0002
    assert tuned["test loss"] < start["test loss"] / 2
    assert tuned["test accuracy"] > 0.95 > stdout.parse_numbers("Baseline")["accuracy"]
    pixels, untrained, trained = map(
        stdout.parse_numbers, ["Pixels", "Untrained encoder", "Trained encoder"]
    )
    assert (
        trained["known digits"]
        > 0.95
        > 0.8
        > max(pixels["known digits"], untrained["known digits"])
    )
    assert stdout.parse_numbers("Chance")["accuracy"] < trained["new digits"] < pixels["new digits"]


@pytest.mark.skipif(not PLACEMENT.exists(), reason="the placement data is not distributed")
def test_real_table(run_example):
    stdout = run_example("real_table", str(PLACEMENT))
    expected = {"training": 0.95, "validation": 0.84, "test": 0.74}
    assert stdout.parse_numbers("Momentum 0.9") == pytest.approx(expected, abs=0.01)
    fitted = stdout.parse_numbers("torchlogit.fit")
    assert fitted["test rows"] == 43
    assert fitted["to"] - fitted["from"] > 0.2


@pytest.mark.filterwarnings("ignore:.*Py_tp_repr:DeprecationWarning")  # From transformers' imports.
def test_text(run_example):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "config.json")
    except OSError:
        pytest.skip("the encoder cannot be downloaded")
    stdout = run_example("text", "--rows", "500")
    for name in "counts", "binary", "tfidf", "embeddings":
        assert stdout.parse_numbers(name)["from"] > 0.5
