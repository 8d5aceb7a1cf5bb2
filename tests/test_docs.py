"""The examples in the README and the manual run as they are written."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import polars as pl
import pytest

from torchlogit import Inference, LogisticRegression, Model, OrdinalLogisticRegression
from torchlogit.datasets import make_loans
from torchlogit.nn import Evaluation, History

ROOT = Path(__file__).parent.parent
RESULT_TYPES = LogisticRegression, OrdinalLogisticRegression, Model, History, Evaluation, Inference
# These have run before any test does.
SETUP_COMMANDS = [["pip", "install", "."], ["make", "test"]]


def read_code_blocks(page):
    """Return the language and the code of each fenced block, in order."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


PYTHON_EXAMPLES = {
    page.name: blocks
    for page in sorted((ROOT / "docs").glob("*.md"))
    if (blocks := [code for language, code in read_code_blocks(page) if language == "python"])
}


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def is_successful(result):
    match result:
        case History():
            return min(result.loss) < result.loss[0]
        case Evaluation():
            return result.accuracy > result.baseline_accuracy
        case Inference():
            return not result.separated and result.loglik < 0
        case Model():
            return result.test.auc > 0.5
    return result.solution_.converged


def assert_results_are_successful(namespace):
    results = [value for value in namespace.values() if isinstance(value, RESULT_TYPES)]
    assert results
    assert all(map(is_successful, results))


def run_command_line(line):
    prompt, *arguments = shlex.split(line, comments=True)
    assert prompt == "$"
    if arguments not in SETUP_COMMANDS:
        assert arguments[0] == "torchlogit"
        result = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "Warning" not in result.stderr


@pytest.mark.parametrize("page", ["README.md", "docs/command-line.md"])
def test_commands_and_python_run_in_order_in_an_empty_directory(page):
    namespace = {}
    for language, code in read_code_blocks(ROOT / page):
        if language == "python":
            exec(code, namespace)
        else:
            for line in code.splitlines():
                run_command_line(line)
    assert_results_are_successful(namespace)
    assert Path("loans.html").read_text().startswith("<!doctype html>")
    assert len(pl.read_csv("predictions.csv")) == len(make_loans())


@pytest.mark.parametrize("page", PYTHON_EXAMPLES)
def test_python_examples_run(page):
    make_loans().write_csv("loans.csv")
    namespace = {}
    for code in PYTHON_EXAMPLES[page]:
        exec(code, namespace)
    assert_results_are_successful(namespace)
