"""Read and write the model file: safetensors, with one metadata key that holds versioned JSON."""

import hashlib
import json
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl
import safetensors
import safetensors.numpy

from torchlogit.common.arrays import Array
from torchlogit.common.atomic import FilePath, open_atomic
from torchlogit.common.errors import InputError
from torchlogit.metrics import replace_non_finite
from torchlogit.model.records import ModelRecord

FORMAT_VERSION = 3
# Version 3 adds only ordinal thresholds. Other models keep version 2, which older releases open.
_VERSION_WITHOUT_THRESHOLDS = 2
_METADATA_KEY = "torchlogit"


def write_model_file(record: ModelRecord, path: FilePath) -> None:
    """Write `record` atomically. Each array becomes a tensor, which the JSON refers to by name."""
    tensors: dict[str, Array] = {}

    def store_tensor(array: Array | pl.Series) -> str:
        if isinstance(array, pl.Series):
            # safetensors has no string dtype. A Series holds vocabulary words, which must contain
            # no whitespace, because `load_tensor` splits on it.
            array = np.frombuffer("\n".join(array).encode(), np.uint8)
        tensors[name := str(len(tensors))] = np.ascontiguousarray(array)
        return name

    # `store_tensor` fills `tensors`. JSON has no NaN or infinity, so they become "nan" and "inf".
    model = replace_non_finite(msgspec.to_builtins(record, enc_hook=store_tensor), convert=str)
    checksum = _compute_checksum(model, tensors)
    version = _VERSION_WITHOUT_THRESHOLDS if record.predictor.thresholds is None else FORMAT_VERSION
    header = {"version": version, "sha256": checksum, "model": model}
    try:
        content = safetensors.numpy.save(tensors, {_METADATA_KEY: json.dumps(header)})
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} cannot be written: {error}") from None
    with open_atomic(path) as file:
        file.write(content)


def read_model_file(path: FilePath) -> ModelRecord:
    """Read a file of any version up to `FORMAT_VERSION`, or raise an InputError with the cause."""
    try:
        Path(path).open("rb").close()  # This gives a clearer OSError than safetensors does.
        with safetensors.safe_open(Path(path), "numpy") as file:
            if _METADATA_KEY not in (metadata := file.metadata() or {}):
                raise InputError(f"{path} is a safetensors file, but not a torchlogit model.")
            header = json.loads(metadata[_METADATA_KEY])
            if header["version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {header['version']}, and this torchlogit reads up "
                    f"to version {FORMAT_VERSION}. Upgrade torchlogit to open it."
                )
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        if header["sha256"] != _compute_checksum(header["model"], tensors):
            raise create_damaged_file_error(path, "its contents do not match its checksum")

        def load_tensor(expected_type: type, name: str) -> Any:
            if expected_type is pl.Series:
                return pl.Series(tensors[name].tobytes().decode().split(), dtype=pl.String)
            return tensors[name]

        # strict=False converts the strings "nan" and "inf" to floats.
        return msgspec.convert(header["model"], ModelRecord, strict=False, dec_hook=load_tensor)
    except InputError:  # It is a ValueError, which would be reported below as a damaged file.
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise create_damaged_file_error(path, str(error)) from None


def create_damaged_file_error(path: FilePath, cause: str) -> InputError:
    """Return the error for a file that is not a valid model."""
    return InputError(f"{path} is damaged, or is not a torchlogit model: {cause}.")


def _compute_checksum(model: object, tensors: dict[str, Array]) -> str:
    digest = hashlib.sha256(json.dumps(model).encode())
    for name in sorted(tensors):
        digest.update(f"{name}{tensors[name].dtype}{tensors[name].shape}".encode())
        digest.update(tensors[name].tobytes())
    return digest.hexdigest()
