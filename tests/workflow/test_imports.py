"""Only an MLP may import PyTorch, and no command on the CPU may import scikit-learn.

A ridge fit of a small table does not import numba, so it never waits for the compiler.
"""

import subprocess
import sys

import pytest
from tabular import make_mixed_loans

import torchlogit

SCRIPT = """
import sys
from torchlogit.cli import app
assert not app(sys.argv[1:], standalone_mode=False)
print("\\nimported:", *sorted({"torch", "sklearn", "numba"} & sys.modules.keys()))
"""
FIT = "fit loans.csv --target outcome"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("imports")
    make_mixed_loans().to_csv(directory / "loans.csv", index=False)
    make_mixed_loans(("bad", "fair", "good")).to_csv(directory / "grades.csv", index=False)
    torchlogit.fit(directory / "loans.csv", "outcome", alpha=1).save(directory / "m.safetensors")
    return directory


def find_imported_libraries(command, directory):
    arguments = [sys.executable, "-c", SCRIPT, *command.split()]
    result = subprocess.run(arguments, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.rpartition("imported:")[2].split()


@pytest.mark.parametrize(
    "command",
    [
        f"{FIT} --stream --refit",
        f"{FIT} --drop note --alpha 0",
        f"{FIT} --drop note --alpha 0 --stream",
        f"{FIT} --l1-ratio 0.5",
        f"{FIT} --l1-ratio 1 --stream",
        "summary loans.csv --formula outcome~income+region",
    ],
)
def test_command_imports_neither_pytorch_nor_scikit_learn(command, directory):
    assert set(find_imported_libraries(command, directory)) <= {"numba"}


@pytest.mark.parametrize(
    "command",
    [
        "demo",
        f"{FIT} --spline age --by region --report report.html -o fitted.safetensors",
        "fit grades.csv --target outcome",
        "predict m.safetensors loans.csv --explain",
        "evaluate m.safetensors loans.csv --by region",
    ],
)
def test_small_table_does_not_import_numba_either(command, directory):
    assert find_imported_libraries(command, directory) == []


def test_mlp_imports_pytorch(directory):
    assert "torch" in find_imported_libraries(f"{FIT} --model mlp --hidden 2", directory)
