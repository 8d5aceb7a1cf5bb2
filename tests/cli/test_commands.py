"""The commands' options, output and errors."""

import json
import re
import signal
import subprocess
import sys

import polars as pl
import pytest
from commands import run
from reference_data import SAVED_MODELS
from tabular import make_loans, make_mixed_loans

import torchlogit
from torchlogit import datasets


def write_table(tmp_path, header, labels):
    path = tmp_path / "table.csv"
    rows = (f"{i * 7 % 11}.5,{labels[i % len(labels)]}" for i in range(30 * len(labels)))
    path.write_text("\n".join([header, *rows]))
    return path


def test_demo_scores():
    result = json.loads(run("demo", "--json").stdout)
    assert result["positive"] == "malignant"
    assert result["excluded"] == {}
    assert result["test"]["accuracy"] >= 0.95
    assert result["test"]["auc"] >= 0.985
    assert result["test"]["baseline_accuracy"] == 72 / 114


def test_demo_prints_its_results():
    output = run("demo").stdout
    for pattern in [
        "Positive class: malignant",
        r"Accuracy +0\.982",
        r"Accuracy .* 0\.632 ",
        r"AUC +0\.998",
        r"Log loss +0\.077",
        r"malignant +2 +40",
        "mean radius",
    ]:
        assert re.search(pattern, output)


@pytest.mark.filterwarnings("always::UserWarning")
def test_warnings_go_to_standard_error(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("id,x,y\n" + "".join(f"{i},{i}.5,{i // 20}\n" for i in range(40)))
    result = run("fit", path, "--target", "y", "--positive", "0", "--json")
    assert result.stderr.startswith("Warning: Column 'x' separates")
    parsed = json.loads(result.stdout)
    assert (parsed["positive"], list(parsed["excluded"])) == ("0", ["id"])


def test_markup_and_control_codes_in_the_data_are_not_interpreted(tmp_path):
    path = write_table(tmp_path, "[/b]:smile:,y", ["[red]a", "\x1b[2Jb"])
    output = run("fit", path, "--target", "y").stdout
    assert "\x1b" not in output
    assert all(text in output for text in ["[/b]:smile:", "[red]a", r"\x1b[2Jb"])


def test_confusion_matrix_of_many_classes_is_summarized(tmp_path):
    path = write_table(tmp_path, "x,y", "abcdefghijklm")
    assert re.search(r"actual +correct +incorrect", run("fit", path, "--target", "y").stdout)


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("absent.csv", "status", "absent.csv cannot be read"),
        ("table.csv", "staus", "table.csv has no column 'staus'. Did you mean 'status'?"),
        ("table.csv", "q", "Its columns are ['x', 'status']"),
        ("table.csv", "x", "table.csv, row 2, column 'x': '0.5' is not an integer"),
    ],
)
def test_invalid_input_prints_an_error_and_exits_with_1(tmp_path, name, target, message):
    write_table(tmp_path, "x,status", "ab")
    result = run("fit", tmp_path / name, "--target", target, "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_sample_data_writes_the_loans(tmp_path):
    assert run("sample-data", path := tmp_path / "loans.csv").exit_code == 0
    assert pl.read_csv(path, try_parse_dates=True).equals(datasets.make_loans())


@pytest.mark.parametrize(
    ("name", "message"),
    [("old.csv", "already exists"), ("new.xlsx", "must end in .csv"), ("a/b.csv", "no directory")],
)
def test_sample_data_writes_only_a_new_csv_file(tmp_path, name, message):
    (old_file := tmp_path / "old.csv").write_text("original")
    result = run("sample-data", tmp_path / name)
    assert (result.exit_code, message in result.stderr) == (1, True)
    assert (list(tmp_path.iterdir()), old_file.read_text()) == ([old_file], "original")


def test_fit_predict_and_evaluate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_mixed_loans().to_csv("loans.csv", index=False)
    make_mixed_loans(seed=1).to_csv("new.csv", index=False)
    arguments = "fit loans.csv --target outcome --test new.csv -o m.safetensors --report r.html"
    fitted = json.loads(run(*arguments.split(), "--json").stdout)
    scored = json.loads(run("evaluate", "m.safetensors", "new.csv", "--json").stdout)
    assert scored["test"] == fitted["test"]
    assert (
        "Test rows by region"
        in run("evaluate", "m.safetensors", "new.csv", "--by", "region").stdout
    )
    assert (tmp_path / "r.html").read_text().startswith("<!doctype html>")

    arguments = ["predict", "m.safetensors", "new.csv", "--keep", "id,outcome", "--explain"]
    assert run(*arguments, "-o", "out.csv").stderr.startswith("Positive class: bad")
    predictions = pl.read_csv("out.csv")
    assert predictions.columns[:5] == ["id", "outcome", "prediction", "probability", "reason_1"]
    assert (predictions["outcome"] == predictions["prediction"]).mean() == fitted["test"][
        "accuracy"
    ]
    assert run(*arguments).stdout == (tmp_path / "out.csv").read_text()


def test_options_reach_the_library(tmp_path):
    frame = make_mixed_loans().assign(n=[1, 2] * 150)
    frame.to_csv(path := tmp_path / "loans.csv", index=False)
    arguments = (
        "--positive good --category age --bag counts --spline income --interaction income:region "
        "--split 50/25/25 --time opened --use opened --weights n --l1-ratio 0.5 --rule 1se "
        "--cost fn=3 --by region --refit --json"
    )
    expected = torchlogit.fit(
        frame, "outcome", positive="good", types={"age": "category"}, bag="counts",
        splines=["income"], interactions=[("income", "region")], split=(0.5, 0.25, 0.25),
        time="opened", use="opened", weights="n", l1_ratio=0.5, rule="1se", cost={"fn": 3},
        by="region", refit=True,
    )  # fmt: skip
    result = run("fit", path, "--target", "outcome", *arguments.split())
    assert json.loads(result.stdout) == expected.to_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o table.csv", "would overwrite"),
        ("-o same --report same", "would overwrite"),
        ("--report absent/r.html", "there is no directory absent"),
    ],
)
def test_output_paths_are_validated_before_the_fit(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    result = run("fit", write_table(tmp_path, "x,y", "ab"), "--target", "absent", *options.split())
    assert (result.exit_code, message in result.stderr) == (1, True)


def test_plain_install_in_an_ascii_terminal(tmp_path, monkeypatch):
    for absent in ("pandas", "pyarrow"):
        (tmp_path / f"{absent}.py").write_text(f"raise ModuleNotFoundError(name={absent!r})")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    path = write_table(tmp_path, "x,y", ["payé", "dû"])
    script = "from torchlogit.cli import main; main()"
    command = [sys.executable, "-c", script, "fit", path, "--target", "y"]
    assert r"pay\xe9" in subprocess.check_output(command, text=True, cwd=tmp_path)


def test_closed_pipe_prints_no_error(tmp_path):
    make_mixed_loans(rows=5000).to_csv(path := tmp_path / "new.csv")
    model = SAVED_MODELS / "version_1_logistic.safetensors"
    command = [
        sys.executable,
        "-c",
        "from torchlogit.cli import main; main()",
        "predict",
        model,
        path,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"prediction,probability\n"
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.skipif(sys.platform == "win32", reason="Its signals cannot be caught.")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SIGINT", "fit new.csv --target outcome --alpha 1 -o old"),
        ("SIGINT", "fit new.csv --target outcome --alpha 1 --report old"),
        ("SIGINT", "predict model new.csv -o old"),
        ("SIGTERM", "predict model new.csv -o old"),
        ("SIGHUP", "predict model new.csv -o old"),
    ],
)
def test_signal_while_saving_leaves_the_old_file_unchanged(tmp_path, name, arguments):
    make_loans().to_csv(tmp_path / "new.csv", index=False)
    torchlogit.fit(make_loans(), "outcome", alpha=1).save(tmp_path / "model")
    (tmp_path / "old").write_text("original")
    # The signal arrives just before the staging file is renamed over the old file.
    script = (
        "import signal, sys; from torchlogit.cli import main\n"
        f"signal.signal(signal.{name}, signal.SIG_DFL)\n"
        "sys.addaudithook(lambda event, paths: event == 'os.rename'"
        f" and str(paths[1]).endswith('old') and signal.raise_signal(signal.{name}))\n"
        "main()"
    )
    command = [sys.executable, "-c", script, *arguments.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert (result.returncode, result.stderr) == (128 + signal.Signals[name], b"")
    assert (tmp_path / "old").read_text() == "original"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "new.csv", "old"]


def test_interrupt_converted_to_another_exception_exits_silently():
    script = """
import signal
from torchlogit.cli import process
def app():
    try:
        signal.raise_signal(signal.SIGTERM)
    except KeyboardInterrupt:
        raise ValueError("Invalid affine transformation matrix") from None
process.app = app
process.main()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (result.returncode, result.stderr) == (143, b"")


def test_help_loads_no_heavy_library():
    script = (
        "import atexit, sys; from torchlogit.cli import main\n"
        "atexit.register(lambda: print({'numpy', 'sklearn', 'torch'} & set(sys.modules)))\n"
        "main()"
    )
    output = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)
    assert "demo" in output
    assert output.endswith("set()\n")


def test_commands_load_neither_pytorch_nor_scikit_learn(tmp_path):
    script = """
import sys
from torchlogit.cli import app
for arguments in [
    "sample-data loans.csv",
    "fit loans.csv --target default --report loans.html -o model",
    "predict model loans.csv --explain -o predictions.csv",
    "evaluate model loans.csv --by region",
    "summary loans.csv --formula default~age+region",
]:
    assert not app(arguments.split(), standalone_mode=False)
    assert not {"sklearn", "torch"} & set(sys.modules), arguments
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
