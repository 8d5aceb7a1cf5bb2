"""Compare bootstrap validation with R's rms: `python -m benchmarks.validation`.

Each library fits a data frame and validates the fit. R runs in its own process, which times only
that work, after a small run that loads its code.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks import datasets
from benchmarks.harness import PAUSE_SECONDS, format_duration, format_table, log_progress, time_call
from torchlogit import logit

RESAMPLES = 200
SHAPES = {"medium": (5_000, 20), "small": (500, 10), "large": (20_000, 40)}
# The two libraries draw different resamples, so they agree only within Monte Carlo error.
MAX_MONTE_CARLO_ERRORS = 6

# The script takes the CSV file, the resample count and the round count.
RMS_SCRIPT = """
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(rms))
data <- read.csv(arguments[1])
run <- function(count) validate(lrm(y ~ ., data, x = TRUE, y = TRUE), B = count)
set.seed(0)
invisible(run(2))
seconds <- replicate(
  as.integer(arguments[3]), system.time(result <<- run(as.integer(arguments[2])))[["elapsed"]]
)
corrected <- result[, "index.corrected"]
cat(sprintf(
  "[%f, %.8f, %.8f]", median(seconds), corrected[["Dxy"]] / 2 + 0.5, corrected[["Slope"]]
))
"""


def run_rms(frame, arguments):
    """Return the median seconds of rms, and its corrected AUC and slope."""
    with tempfile.TemporaryDirectory() as directory:
        data_path, script_path = Path(directory, "data.csv"), Path(directory, "script.R")
        frame.to_csv(data_path, index=False)
        script_path.write_text(RMS_SCRIPT)
        command = [arguments.rscript, script_path, data_path, str(RESAMPLES), str(arguments.rounds)]
        return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def compare_with_rms(row_count, column_count, arguments):
    log_progress(
        title := f"Bootstrap validation, {RESAMPLES} resamples of {row_count:,} x {column_count}"
    )
    X, y = datasets.make_table(1, row_count, column_count)
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y)

    def run():
        return logit("y ~ .", frame).validate(RESAMPLES)

    result = run()  # This loads the compiled kernels, and is not timed.
    peer_seconds, *peer_scores = run_rms(frame, arguments)
    for score, peer_score in zip((result.auc, result.slope), peer_scores, strict=True):
        assert abs(score.corrected - peer_score) < MAX_MONTE_CARLO_ERRORS * score.monte_carlo_se
    time.sleep(PAUSE_SECONDS)
    seconds = statistics.median(time_call(run)[0] for _ in range(arguments.rounds))
    return {
        "Workload": title,
        "torchlogit": format_duration(seconds),
        "Peer": "rms",
        "Peer time": format_duration(peer_seconds),
        "Speedup": f"{peer_seconds / seconds:.3g}x",
        "Corrected AUC": f"{result.auc.corrected:.4f}",
        "Peer's": f"{peer_scores[0]:.4f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", choices=SHAPES, help="default: medium")
    parser.add_argument("--rscript", default="Rscript", help="the Rscript that has rms")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds for each library")
    arguments = parser.parse_args()
    shapes = arguments.shapes or ["medium"]
    print(format_table([compare_with_rms(*SHAPES[name], arguments) for name in shapes]))


if __name__ == "__main__":
    main()
