"""An output never changes an input, and is written completely or not at all."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tabular import make_loans
from typer.testing import CliRunner

import torchlogit
from torchlogit import InputError
from torchlogit.cli import app
from torchlogit.common.atomic import (
    DATA_SUFFIXES,
    open_atomic,
    validate_output_paths,
    validate_output_stream,
)
from torchlogit.tables.io import files

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    """Create `shards`, with links of each kind into `outside` and `linked`."""
    monkeypatch.chdir(tmp_path)
    for name in "shards/nested", "outside", "linked":
        Path(name).mkdir(parents=True)
    for name in "shards/a.csv", "shards/nested/b.csv", "outside/c", "linked/d.csv":
        make_loans(rows=60, seed=len(name)).to_csv(name, index=False)
    for name in "shards/README", "shards/_SUCCESS", "shards/page.html", "linked/notes.txt":
        Path(name).write_text("<!doctype html><title>Notes</title>")
    Path("shards/c.csv").symlink_to("../outside/c")
    Path("shards/more").symlink_to("../linked")
    Path("outside/symbolic").symlink_to("../shards/a.csv")
    Path("outside/hard").hardlink_to("shards/a.csv")
    Path("alias").symlink_to("shards")


def run_command(arguments):
    return CliRunner().invoke(app, arguments.split(), catch_exceptions=False)


@pytest.mark.parametrize("option", ["-o", "--report"])
@pytest.mark.parametrize(
    "output",
    [
        *("shards/a.csv", "shards/nested/b.csv", "alias/a.csv", "outside/../shards/a.csv"),
        *("shards/README", "shards/_SUCCESS", "shards/page.html", "linked/notes.txt"),
        *("shards/c.csv", "outside/c", "outside/symbolic", "outside/hard", "linked/d.csv"),
    ],
)
def test_existing_file_of_input_directory_is_not_overwritten(option, output):
    expected = Path(output).read_bytes()
    result = run_command(f"fit shards --target outcome {option} {output}")
    assert (result.exit_code, output in result.stderr) == (1, True)
    assert Path(output).read_bytes() == expected


@pytest.mark.parametrize(
    "output",
    ["shards/new.PARQUET", "shards/nested/new.csv.gz", "linked/new.jsonl", "alias/new.dta", "new"],
)
def test_new_output_does_not_join_the_table(output):
    Path("shards/dangling.csv").symlink_to("../new")
    Path("linked/cycle").symlink_to("../shards")
    with pytest.raises(InputError, match="part of the table"):
        validate_output_paths([output], ["shards"])
    validate_output_paths(["outside/new.csv", "shards.csv", "shards/model"], ["shards"])


def test_data_suffixes_cover_those_of_the_reader():
    suffixes = files.TABLE_SUFFIXES | files.NON_DELIMITED_SUFFIXES | files.ARCHIVE_SUFFIXES
    assert suffixes | files.AMBIGUOUS_SUFFIXES == DATA_SUFFIXES


def test_model_and_report_replace_only_their_own_kind():
    command = "fit shards --target outcome --alpha {} -o shards/model --report shards/report.html"
    assert [run_command(command.format(alpha)).exit_code for alpha in (1, 2)] == [0, 0]
    assert torchlogit.load("shards/model").alpha == 2
    for outputs, options in [(["shards/model"], {}), ([], {"model": "shards/report.html"})]:
        with pytest.raises(InputError, match="a file of the input directory shards"):
            validate_output_paths(outputs, ["shards"], **options)


def test_write_predictions_does_not_overwrite_file_of_input_directory():
    model = torchlogit.fit(make_loans(), "outcome", alpha=1)
    with pytest.raises(InputError, match="would overwrite shards/README"):
        model.write_predictions("shards", "shards/README")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_open_file_is_validated_by_its_path():
    with Path("linked/new.csv").open("wb") as file, pytest.raises(InputError, match="the table"):
        validate_output_stream(file, ["shards"])
    with Path("shards/log").open("wb") as file:
        validate_output_stream(file, ["shards"])


@pytest.mark.parametrize("has_anonymous_files", [True, False])
def test_replacement_keeps_permissions(monkeypatch, has_anonymous_files):
    if not has_anonymous_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    (path := Path("outside/c")).chmod(0o640)
    with open_atomic(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o640)
    assert not list(Path("outside").glob(".*"))


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_file_that_appears_during_the_write_is_not_overwritten(monkeypatch, has_hard_links):
    def refuse_link(*_):
        raise PermissionError

    def write_file(path, is_created_meanwhile):
        with open_atomic(path, overwrite=False) as file:
            file.write(b"new")
            if is_created_meanwhile:
                path.write_bytes(b"other")

    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse_link)
    write_file(Path("outside/first"), is_created_meanwhile=False)
    with pytest.raises(InputError, match="already exists"):
        write_file(Path("outside/second"), is_created_meanwhile=True)
    assert [Path("outside", x).read_bytes() for x in ("first", "second")] == [b"new", b"other"]
    assert not list(Path("outside").glob(".*"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
def test_sigkill_while_writing_leaves_no_file():
    script = """
import signal
from torchlogit.common.atomic import open_atomic
with open_atomic("empty/output") as file:
    file.write(bytes(100_000))
    signal.raise_signal(signal.SIGKILL)
"""
    Path("empty").mkdir()
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert not list(Path("empty").iterdir())


def test_fitted_model_does_not_overwrite_its_input(monkeypatch):
    model = torchlogit.fit("shards", "outcome", alpha=1)
    monkeypatch.chdir("shards")
    for write, path in (model.save, "model"), (model.report, "report.html"):
        for input_file in "a.csv", "README":
            with pytest.raises(InputError, match=input_file):
                write(input_file)
        write(path)
        write(path)
    assert torchlogit.load("model").input_paths == ()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_predictions_are_not_appended_to_their_input():
    model = torchlogit.fit(make_loans(), "outcome", alpha=1)
    with Path("outside/hard").open("ab") as file, pytest.raises(InputError, match="the table"):
        model.write_predictions("shards", file)
