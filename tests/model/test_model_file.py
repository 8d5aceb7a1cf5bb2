"""Saving and loading a model, including older and damaged files."""

import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import safetensors
import safetensors.numpy
from reference_data import SAVED_MODELS
from tabular import make_mixed_loans

import torchlogit
from torchlogit import InputError

OPTIONS = {
    "logistic": ({"splines": "age", "interactions": ["income:region"], "by": "region"}, 2),
    "ordinal": ({"ordinal": ["good", "fair", "bad"], "splines": "age"}, 3),
    "mlp": ({"model": "mlp", "hidden": [3], "compare": "mlp", "split": "60/20/20"}, 3),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_new_process_predicts_the_same_without_pytorch(name, tmp_path):
    options, classes = OPTIONS[name]
    frame = make_mixed_loans(("bad", "fair", "good")[:classes])
    model = torchlogit.fit(frame, "outcome", **options)
    model.save(path := tmp_path / "model.safetensors")
    assert torchlogit.load(path).to_dict() == model.to_dict()
    frame.to_csv(table := tmp_path / "new.csv")
    script = (
        "import sys, torchlogit\n"
        "torchlogit.load(sys.argv[1]).write_predictions(sys.argv[2], sys.stdout.buffer)\n"
        "assert not {'torch', 'sklearn'} & set(sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, path, table])
    assert pl.read_csv(output).equals(model.predict(table))


def drop_new_keys(actual, stored):
    """Return `actual` without the keys that later releases added to `stored`."""
    if isinstance(stored, dict):
        return {key: drop_new_keys(actual[key], value) for key, value in stored.items()}
    return (
        list(map(drop_new_keys, actual, stored, strict=True))
        if isinstance(stored, list)
        else actual
    )


@pytest.mark.parametrize(
    "path", sorted(SAVED_MODELS.glob("*.safetensors")), ids=lambda path: path.stem
)
def test_files_of_every_version_keep_their_predictions_and_results(path, tmp_path):
    model, expected = torchlogit.load(path), pl.read_csv(path.with_suffix(".csv"))
    predictions = model.predict(expected)
    assert predictions["prediction"].equals(expected["prediction"])
    np.testing.assert_allclose(predictions[:, 1:], expected[predictions.columns[1:]], rtol=1e-12)
    stored = json.loads(path.with_suffix(".json").read_text())
    assert drop_new_keys(model.to_dict(), stored) == stored
    model.report(tmp_path / "report.html")


@pytest.fixture
def content():
    return (SAVED_MODELS / "version_1_logistic.safetensors").read_bytes()


def test_the_file_has_one_key_and_no_row(tmp_path):
    frame = make_mixed_loans()
    torchlogit.fit(frame, "outcome").save(path := tmp_path / "model.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        [(key, text)] = file.metadata().items()
    assert (key, json.loads(text, parse_constant=pytest.fail)["version"]) == ("torchlogit", 2)
    assert not any(cell in text for cell in [*frame.note, *frame.id])


def test_a_reader_of_version_2_refuses_an_ordinal_model(tmp_path, monkeypatch):
    frame = make_mixed_loans(classes := ("bad", "fair", "good"))
    torchlogit.fit(frame, "outcome", ordinal=classes).save(path := tmp_path / "model.safetensors")
    monkeypatch.setattr("torchlogit.model.storage.FORMAT_VERSION", 2)
    with pytest.raises(InputError, match=r"has format version 3.*Upgrade"):
        torchlogit.load(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _: b"", "is damaged"),
        (lambda _: b"\x80\x04cos\nsystem\n.", "is damaged"),
        (lambda data: data[:-9], "is damaged"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b"north", b"south"), "checksum"),
        (lambda data: data.replace(b'version\\": 1', b'version\\": 7'), "version 7.*Upgrade"),
        (lambda _: safetensors.numpy.save({"w": np.ones(2)}), "not a torchlogit model"),
        (lambda _: safetensors.numpy.save({}, {"torchlogit": "[1]"}), "is damaged"),
    ],
)
def test_unusable_file(tmp_path, content, damage, message):
    (path := tmp_path / "model.safetensors").write_bytes(damage(content))
    with pytest.raises(InputError, match=rf"model\.safetensors .*{message}"):
        torchlogit.load(path)


def test_random_damage_is_refused_or_harmless(tmp_path, content):
    rng, path = np.random.default_rng(0), tmp_path / "model.safetensors"
    path.write_bytes(content)
    expected, outcomes = torchlogit.load(path).to_dict(), set()
    for _ in range(600):
        # Most of the damage falls in the header, whose start describes the tensors.
        start = int(
            rng.choice([0, len(content) / 4]) * rng.random() + len(content) * rng.random() ** 6
        )
        patch = rng.choice([b"", b"9", b"-", b'"', b"null", b"[", b"I", rng.bytes(3)]).item()
        path.write_bytes(content[:start] + patch + content[start + rng.choice([len(patch), 1]) :])
        try:
            outcomes.add("intact" if torchlogit.load(path).to_dict() == expected else "changed")
        except InputError:
            outcomes.add("refused")
    assert outcomes - {"intact"} == {"refused"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_FSIZE")
def test_a_full_disk_leaves_the_old_file(tmp_path, content):
    (path := tmp_path / "model.safetensors").write_bytes(content)
    script = (
        "import resource, sys, torchlogit\n"
        "model = torchlogit.load(sys.argv[1])\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
        "model.save(sys.argv[1])"
    )
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert "cannot be written: File too large" in result.stderr
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [content]
