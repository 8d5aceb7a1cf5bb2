"""Atomic output files, and the checks that keep an output from overwriting an input."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

from torchlogit.common.errors import InputError
from torchlogit.common.resources import DESCRIPTOR_DIRECTORY

type FilePath = str | PathLike[str]

# In an input directory, a file with such a suffix can be read, or make the reader raise an error.
DATA_SUFFIXES = {
    *(".csv", ".tsv", ".parquet", ".pq", ".json", ".jsonl", ".ndjson", ".libsvm", ".svm"),
    *(".arff", ".txt", ".data", ".dat", ".tab"),
    *(".dta", ".sav", ".zsav", ".por", ".sas7bdat", ".xpt"),
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".bz2", ".gz", ".xz", ".zip", ".zst"),
}

# The first bytes of the files that `Model.save` and `Model.report` write.
_MODEL_HEADER = re.compile(rb'.{8}\{"__metadata__":\{"torchlogit":', re.DOTALL)
_REPORT_HEADER = re.compile(rb"<!doctype html>.*default-src 'none'.*<title>Predicting ", re.DOTALL)
_MAX_HEADER_BYTES = 1024


@contextmanager
def open_atomic(path: FilePath, *, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Yield a binary file whose contents appear at `path` only if the block raises no exception.

    With `overwrite=False`, an existing `path` raises `InputError`, even if it appears meanwhile.
    """
    validate_output_paths([path], [])
    try:
        if not overwrite and os.path.lexists(path):
            raise FileExistsError
        if Path(path).exists() and not Path(path).is_file():  # A pipe or a device.
            with Path(path).open("wb") as file:
                yield file
            return
        target = Path(path).resolve()
        staging_path = target.with_name(f".torchlogit-{token_hex(6)}")
        try:
            with _open_staging_file(staging_path) as file:
                if target.exists():
                    os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
                yield file
            if overwrite:
                staging_path.replace(target)
            else:
                _move_without_overwriting(staging_path, target)
        finally:
            staging_path.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except FileExistsError:
        raise InputError(f"{path} already exists. Delete it, or choose another path.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}.") from None


def _move_without_overwriting(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)  # Unlike a rename, this fails if `target` exists.
    except OSError:  # `target` exists, or the file system has no hard links.
        target.touch(exist_ok=False)
        source.replace(target)


@contextmanager
def _open_staging_file(path: Path) -> Iterator[BinaryIO]:
    """Create `path` for writing.

    On Linux the file has no name until it is complete, so a killed process leaves nothing behind.
    """
    descriptor = None
    if hasattr(os, "O_TMPFILE") and DESCRIPTOR_DIRECTORY.is_dir():
        with suppress(OSError):  # Not every file system supports it.
            descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    with path.open("xb") if descriptor is None else os.fdopen(descriptor, "wb") as file:
        yield file
        if descriptor is not None:
            file.flush()
            os.link(DESCRIPTOR_DIRECTORY / str(descriptor), path, follow_symlinks=True)


def validate_output_paths(
    outputs: Iterable[FilePath | None],
    inputs: Iterable[FilePath | None],
    *,
    model: FilePath | None = None,
    report: FilePath | None = None,
) -> None:
    """Raise `InputError` for an output that cannot be created, or that would change an input.

    `model` and `report` are outputs too. In an input directory, each may replace an earlier file
    of its own kind. No other file there is overwritten.
    """
    used_paths = [Path(path) for path in inputs if path is not None]
    headers = [*((x, None) for x in outputs), (model, _MODEL_HEADER), (report, _REPORT_HEADER)]
    for path, header in ((Path(path), header) for path, header in headers if path is not None):
        if path.is_dir():
            raise InputError(f"{path} cannot be written: it is a directory.")
        if not path.parent.is_dir():
            raise InputError(f"{path} cannot be written: there is no directory {path.parent}.")
        may_replace = not path.is_file() or _has_header(path, header)
        _validate_inputs_unchanged(path, used_paths, may_replace)
        used_paths.append(path)


def validate_output_stream(file: BinaryIO, inputs: Iterable[FilePath | None]) -> None:
    """Raise `InputError` if `file`, such as a redirected standard output, writes to an input."""
    try:
        path = (DESCRIPTOR_DIRECTORY / str(file.fileno())).resolve()
    except AttributeError, OSError:  # An in-memory stream has no descriptor.
        return
    if path.is_file():
        # Opening the file has already created it, so its existence shows nothing.
        input_paths = [Path(x) for x in inputs if x is not None]
        _validate_inputs_unchanged(path, input_paths, may_replace=True)


def _validate_inputs_unchanged(output: Path, inputs: list[Path], may_replace: bool) -> None:
    for input_path in inputs:
        if _is_same_file(output, input_path):
            raise InputError(f"{output} is named twice, so one use would overwrite the other.")
        for alias in _find_aliases(output, input_path) if input_path.is_dir() else ():
            if alias.suffix.lower() in DATA_SUFFIXES:
                raise InputError(
                    f"{output} lies in the directory that is read, and would be part of the table."
                )
            if not may_replace:
                raise InputError(
                    f"{output} would overwrite {alias}, a file of the input directory "
                    f"{input_path}. Choose another output path."
                )


def _find_aliases(output: Path, directory: Path) -> Iterator[Path]:
    """Yield each path under `directory` that refers to `output`, or will once it is written."""
    target, visited = output.resolve(), set[Path]()
    for root, subdirectories, names in directory.walk(follow_symlinks=True):
        if (real_root := root.resolve()) in visited:  # A cycle, or a second link to it.
            subdirectories.clear()
            continue
        visited.add(real_root)
        if _is_same_file(real_root, target.parent):
            yield root / target.name
        yield from (root / name for name in names if _is_link_to(root / name, target))


def _is_link_to(path: Path, target: Path) -> bool:
    with suppress(OSError):
        return (path.is_symlink() or path.stat().st_nlink > 1) and _is_same_file(path, target)
    return False


def _has_header(path: Path, header: re.Pattern[bytes] | None) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(header and header.match(file.read(_MAX_HEADER_BYTES)))
    return False


def _is_same_file(first: Path, second: Path) -> bool:
    both_exist = first.exists() and second.exists()
    return first.samefile(second) if both_exist else first.resolve() == second.resolve()
