"""The command's signals and standard streams."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from reference_data import SAVED_MODELS
from tabular import make_mixed_loans

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and POSIX signals")

MODEL = SAVED_MODELS / "version_1_logistic.safetensors"
FULL_DISK_ERROR = "Error: Standard output cannot be written: No space left on device.\n"
COMPILATION_NOTICE = "Compiling numerical kernels, which can take several seconds.\n"


def run_as_command(body, setup="", **options):
    """Run the statements `body` in place of the command, without its slow imports."""
    script = (
        "import os, signal, sys, tempfile\nfrom torchlogit.cli import process\n"
        f"{setup}\nprocess.app = lambda: exec({body!r})\nprocess.main()"
    )
    options = {"stderr": subprocess.PIPE, "text": True, "timeout": 60} | options
    return subprocess.run([sys.executable, "-c", script], **options)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGTERM", "SIGXCPU", "SIGUSR1"])
def test_repeated_signal_does_not_interrupt_cleanup(tmp_path, name):
    body = f"""
open("rows", "w").close()
try:
    signal.raise_signal(signal.{name})
finally:
    signal.raise_signal(signal.{name})
    os.remove("rows")
"""
    result = run_as_command(body, f"signal.signal(signal.{name}, signal.SIG_DFL)", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (128 + signal.Signals[name], "")
    assert not list(tmp_path.iterdir())


def test_ignored_sighup_stays_ignored():
    body = "signal.raise_signal(signal.SIGHUP); print('finished', file=sys.stderr)"
    result = run_as_command(body, "signal.signal(signal.SIGHUP, signal.SIG_IGN)")
    assert (result.returncode, result.stderr) == (0, "finished\n")


def test_closed_terminal_leaves_no_temporary_data(tmp_path):
    make_mixed_loans().to_csv(table := tmp_path / "loans.csv", index=False)
    (temporary_directory := tmp_path / "temporary").mkdir()
    # The terminal closes, with a progress bar on it, once the rows are on disk.
    script = """
import fcntl, os, signal, termios, time
from torchlogit.cli import main
from torchlogit.workflow import fitting
signal.signal(signal.SIGHUP, signal.SIG_DFL)
controller, terminal = os.openpty()
fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
os.dup2(terminal, 1), os.dup2(terminal, 2)
fitting.build_model = lambda *_: (os.close(controller), time.sleep(60))
main()
"""
    result = subprocess.run(
        [sys.executable, "-c", script, "fit", table, "--target", "outcome", "--stream"],
        env=os.environ | {"TMPDIR": str(temporary_directory)},
        start_new_session=True,
    )
    assert result.returncode == 128 + signal.SIGHUP
    assert not list(temporary_directory.iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        "--help",
        "fit loans.csv --target outcome --alpha 1 -o model",
        "predict MODEL loans.csv",
        "evaluate MODEL loans.csv --json",
        "summary loans.csv --formula outcome~income",
    ],
)
def test_full_standard_output_gives_one_line_of_error(tmp_path, arguments):
    make_mixed_loans(("bad", "fair")).to_csv(tmp_path / "loans.csv", index=False)
    argument_list = [MODEL if word == "MODEL" else word for word in arguments.split()]
    with Path("/dev/full").open("wb") as full:
        result = subprocess.run(
            [sys.executable, "-m", "torchlogit", *argument_list],
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
            cwd=tmp_path,
        )
    assert (result.returncode, result.stderr.removeprefix(COMPILATION_NOTICE)) == (
        1,
        FULL_DISK_ERROR,
    )


@pytest.mark.parametrize("body", ["print('a')", "sys.stdout.buffer.write(bytes(10**6))"])
def test_closed_pipe_ends_quietly(body):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        result = run_as_command(body, stdout=pipe)
    assert (result.returncode, result.stderr) == (1, "")


def test_closed_standard_output_is_an_error():
    result = run_as_command("print('a')", "os.close(1); sys.stdout = sys.__stdout__ = None")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.startswith("Error: Standard output cannot be written")


def test_full_standard_error_does_not_lose_the_results():
    with Path("/dev/full").open("wb") as full:
        body = "print('warning', file=sys.stderr); print('results')"
        result = run_as_command(body, stdout=subprocess.PIPE, stderr=full)
    assert (result.returncode, result.stdout) == (0, "results\n")


def test_sigkill_of_a_python_fit_leaves_no_temporary_data(tmp_path):
    make_mixed_loans().drop(columns="opened").to_json(
        table := tmp_path / "loans.jsonl.gz", orient="records", lines=True
    )
    (temporary_directory := tmp_path / "temporary").mkdir()
    # The fit is killed while its rows are spilled to disk and the reader's copies are open too.
    script = """
import signal, sys, torchlogit
from torchlogit.tables import DiskList
append = DiskList.append
DiskList.append = lambda *args: (append(*args), signal.raise_signal(signal.SIGKILL))
torchlogit.fit(sys.argv[1], "outcome", stream=True)
"""
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    result = subprocess.run([sys.executable, "-c", script, table], env=environment)
    assert result.returncode == -signal.SIGKILL
    assert not list(temporary_directory.iterdir())


def test_compilation_is_announced_once_and_only_on_a_cache_miss(tmp_path):
    make_mixed_loans().to_csv(table := tmp_path / "loans.csv", index=False)
    arguments = ["summary", table, "--formula", "outcome~income", "--firth", "--json"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (
        subprocess.run(
            [sys.executable, "-m", "torchlogit", *arguments],
            env=environment,
            capture_output=True,
            text=True,
        )
        for _ in range(2)
    )
    assert len(list(tmp_path.rglob("*.nbi"))) > 1
    assert (first.stderr, second.stderr) == (COMPILATION_NOTICE, "")
    assert json.loads(first.stdout) == json.loads(second.stdout)
