"""Fit under a memory limit, and across processes: `python -m benchmarks.scaling [stream] ...`.

The limit is RLIMIT_DATA. The files take about 40 GB of the temporary directory. Each measurement
runs in a child process, which runs one of `JOBS` and prints its result as JSON.
"""

import argparse
import json
import os
import sys
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
lazy from unittest.mock import patch

import numpy as np
import polars as pl
from scipy.special import expit
from sklearn.linear_model import SGDClassifier
from sklearn.preprocessing import scale
lazy import torch.distributed as dist

from benchmarks import datasets
from benchmarks.harness import (
    format_duration,
    format_table,
    log_progress,
    measure_process,
    time_call,
)
from torchlogit import LogisticRegression, load
lazy from torchlogit import distributed

COLUMN_COUNT, CHUNK_SIZE = 100, 20_000
DATA_SIZE_OVER_LIMIT = 5
# Stochastic gradient descent stops after this many epochs, or at this relative suboptimality.
MAX_SGD_EPOCHS, SGD_TOLERANCE = 5, 1e-3
ROUND_COUNT = 5
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"


def generate_chunks():
    """Yield chunks without end: the rows of one table, with new noise and new labels."""
    X, y = datasets.make_table(1, 10 * CHUNK_SIZE, COLUMN_COUNT)
    true_model, rng = LogisticRegression().fit(X, y), np.random.default_rng(0)
    for index in count():
        noise = 0.3 * (rng.random((CHUNK_SIZE, COLUMN_COUNT)) - 0.5)
        chunk = X[index % 10 * CHUNK_SIZE :][:CHUNK_SIZE] + noise
        yield chunk, rng.random(CHUNK_SIZE) < expit(true_model.decision_function(chunk))


def write_arrays(directory, min_bytes):
    """Write the raw files X and y, and return their number of rows."""
    chunk_count = -(-min_bytes // (8 * COLUMN_COUNT * CHUNK_SIZE))
    with (directory / "X").open("wb") as X_file, (directory / "y").open("wb") as y_file:
        for X, y in islice(generate_chunks(), chunk_count):
            X.tofile(X_file)
            y.tofile(y_file)
    return chunk_count * CHUNK_SIZE


class ChunkReader:
    """Iterates over the files of `write_arrays`, and counts the passes."""

    def __init__(self, directory):
        self.directory, self.pass_count = directory, 0

    def __iter__(self):
        self.pass_count += 1
        directory = self.directory
        with (directory / "X").open("rb") as X_file, (directory / "y").open("rb") as y_file:
            while len(y := np.fromfile(y_file, bool, CHUNK_SIZE)):
                X = np.fromfile(X_file, float, CHUNK_SIZE * COLUMN_COUNT)
                yield X.reshape(-1, COLUMN_COUNT), y


def compute_objective(model, directory):
    coef, [intercept] = model.coef_[0], model.intercept_
    margins = ((X @ coef + intercept) * (2 * y - 1) for X, y in ChunkReader(directory))
    return sum(np.logaddexp(0, -margin).sum() for margin in margins) + coef @ coef / 2


def time_fit(directory, *data):
    LogisticRegression().fit([next(iter(ChunkReader(directory)))])  # This loads the kernels.
    seconds, model = time_call(lambda: LogisticRegression().fit(*data))
    return {"seconds": seconds, "objective": compute_objective(model, directory)}


def fit_in_memory(directory):
    X = np.fromfile(directory / "X").reshape(-1, COLUMN_COUNT)
    result = time_fit(directory, X, np.fromfile(directory / "y", bool))
    (directory / "optimum").write_text(json.dumps(result))
    return result


def fit_streamed(directory):
    return time_fit(directory, reader := ChunkReader(directory)) | {"passes": reader.pass_count}


def fit_sgd(directory):
    minimum, results = json.loads((directory / "optimum").read_text())["objective"], {}
    alpha = 1 / (directory / "y").stat().st_size

    def run_epoch(model):
        for X, y in ChunkReader(directory):
            model.partial_fit(X, y, [False, True])

    tuned_options = {"learning_rate": "constant", "eta0": 1e-2, "average": True}
    for name, options in {"SGD, defaults": {}, "SGD, averaged and tuned": tuned_options}.items():
        model, seconds = SGDClassifier("log_loss", alpha=alpha, random_state=0, **options), 0
        for epoch in range(1, MAX_SGD_EPOCHS + 1):
            seconds += time_call(lambda model=model: run_epoch(model))[0]
            objective = compute_objective(model, directory)
            results[name] = {"seconds": seconds, "passes": epoch, "objective": objective}
            if objective < minimum * (1 + SGD_TOLERANCE):
                break
    return results


def time_ranks(X, y, **options):
    """Time a fit on one rank, on two, and on two independent halves, which bound the speedup."""
    rank, model = dist.get_rank(), LogisticRegression(**options)
    local_rows = slice(len(y) * rank // 2, len(y) * (rank + 1) // 2)
    shard = X[local_rows].copy(), y[local_rows]
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        distributed.fit(model, *shard)
    fits = {
        "one": lambda: rank or model.fit(X, y),
        "two": lambda: distributed.fit(model, *shard),
        "halves": lambda: model.fit(*shard),
    }
    rounds = [
        [time_call(lambda fit=fit: (fit(), dist.barrier()))[0] for fit in fits.values()]
        for _ in range(ROUND_COUNT)
    ]
    return dict(zip(fits, np.median(rounds, 0), strict=True)) | {
        "all_reduces": all_reduce.call_count,
        "bytes": sum(call.args[0].nbytes for call in all_reduce.call_args_list),
    }


def fit_across_ranks(_):
    dist.init_process_group("gloo")
    table = datasets.make_table(1, 2_000_000, 100)
    results = {
        "2,000,000 x 100": time_ranks(*table),
        "The same, elastic net": time_ranks(*table, alpha=200, l1_ratio=0.5),
        "200,000 x 384, 20 classes": time_ranks(*datasets.make_embeddings(1, 200_000, 384, 20)),
        "400,000 x 50,000, sparse, 5 classes": time_ranks(
            *datasets.make_documents(1, 400_000, 50_000, 5)
        ),
    }
    is_first_rank = dist.get_rank() == 0
    dist.destroy_process_group()
    return results if is_first_rank else None


JOBS = {job.__name__: job for job in (fit_in_memory, fit_streamed, fit_sgd, fit_across_ranks)}


def run_job(job, directory, *, memory_limit=None, launcher=()):
    command = [sys.executable, *launcher, "-m", "benchmarks.scaling"]
    arguments = ["--job", job.__name__, directory]
    return json.loads(measure_process(command + arguments, memory_limit).output)


def measure_streaming(directory, memory_limit):
    row_count = write_arrays(directory, DATA_SIZE_OVER_LIMIT * memory_limit)
    results = {
        "In memory": run_job(fit_in_memory, directory),
        "Under the limit": run_job(fit_streamed, directory, memory_limit=memory_limit),
        **run_job(fit_sgd, directory),
    }
    for name, result in results.items():
        yield {
            f"{row_count:,} x {COLUMN_COUNT}": name,
            "Time": format_duration(result["seconds"]),
            "Passes": str(result.get("passes", "")),
            "Suboptimality": f"{result['objective'] / results['In memory']['objective'] - 1:.0e}",
        }


def measure_commands(directory, memory_limit):
    """Run the commands on a CSV file, and compare with the estimator on the same numbers."""
    chunks, model_file = [], directory / "model.safetensors"
    with (table_file := directory / "table.csv").open("wb") as file:
        for X, y in generate_chunks():
            frame = pl.DataFrame(X).with_columns(y=y)
            frame.write_csv(file, include_header=not chunks)
            chunks.append((X, y))
            if file.tell() > DATA_SIZE_OVER_LIMIT * memory_limit:
                break
    X, y = map(np.concatenate, zip(*chunks, strict=True))
    del chunks
    X = scale(X, copy=False)
    expected = LogisticRegression().fit(X, y).predict_proba(X[-len(frame) :])[:, 1]
    del X
    for name, arguments in {
        "fit --alpha 1 --refit": [table_file, "--target", "y", "-o", model_file],
        "predict": [model_file, table_file, "-o", os.devnull],
    }.items():
        command = [sys.executable, "-m", "torchlogit", *name.split(), *arguments]
        result = measure_process(command, memory_limit)
        errors = np.abs(load(model_file).predict(frame)["probability"].to_numpy() - expected)
        yield {
            f"{table_file.stat().st_size / 1e9:.1f} GB of CSV, {len(y):,} rows": name,
            "Time": format_duration(result.seconds),
            "Resident memory": f"{result.peak_megabytes:,.0f} MB",
            "Largest error in a probability": f"{errors.max():.0e}",
        }


def measure_ranks(directory, _):
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    results = run_job(fit_across_ranks, directory, launcher=[*TORCHRUN, "--nproc-per-node=2"])
    for name, result in results.items():
        yield {
            "Workload": name,
            "One process": format_duration(result["one"]),
            "Two processes": format_duration(result["two"]),
            "Speedup": f"{result['one'] / result['two']:.2f}x",
            "Two independent halves": f"{result['one'] / result['halves']:.2f}x",
            "All-reduces": str(result["all_reduces"]),
            "Bytes from each rank": f"{result['bytes']:,}",
        }


def main():
    benchmarks = {"stream": measure_streaming, "command": measure_commands, "ranks": measure_ranks}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("names", nargs="*", choices=benchmarks, help="default: all")
    parser.add_argument("--memory-limit", type=float, default=2, help="in GB")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        name, directory = arguments.job
        if result := JOBS[name](Path(directory)):
            print(json.dumps(result))
        return
    for name in arguments.names or benchmarks:
        log_progress(name)
        with TemporaryDirectory() as directory:
            rows = benchmarks[name](Path(directory), int(arguments.memory_limit * 1e9))
            print(format_table(list(rows)), flush=True)


if __name__ == "__main__":
    main()
