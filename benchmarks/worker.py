"""The process in which one library is timed. `comparison.Worker` sends it requests.

It also runs in the peers' environments, so it is written for Python 3.12. Each `build_*_fit`
imports its library, and returns a `fit(X, y)` that returns the coefficients and the intercepts.
"""

import copy
import ctypes
import gc
import os
import pickle
import re
import sys
import time
import warnings
from pathlib import Path

import joblib

# Only the tolerance and the timeout should end a peer's fit.
MAX_ITER = 100_000
MAX_REPETITIONS = 50


def build_torchlogit_fit(alpha=None, alphas=None, cv_alphas=None, l1_ratio=0.0, **options):
    from torchlogit import LogisticRegression, LogisticRegressionCV, path

    def fit_path(X, y):
        fits = path(X, y, alphas=alphas, l1_ratio=l1_ratio, **options)
        return fits.coefs, fits.intercepts

    if cv_alphas:
        options |= {"alphas": cv_alphas, "l1_ratios": [l1_ratio]}
        return lambda X, y: _fit_folds(LogisticRegressionCV(**options), X, y)
    if alphas:
        return fit_path
    return lambda X, y: _fit_model(
        LogisticRegression(alpha=alpha, l1_ratio=l1_ratio, **options), X, y
    )


def build_sklearn_fit(alpha=None, alphas=None, cv_alphas=None, l1_ratio=0.0, **options):
    from sklearn.linear_model import LogisticRegression, LogisticRegressionCV

    options |= {"max_iter": MAX_ITER, "random_state": 0}

    def fit_path(X, y):
        model = LogisticRegression(l1_ratio=l1_ratio, warm_start=True, **options)
        fits = [copy.deepcopy(_fit_model(model.set_params(alpha=alpha), X, y)) for alpha in alphas]
        return tuple(zip(*fits, strict=True))

    if cv_alphas:
        options |= {"alphas": cv_alphas, "l1_ratios": [l1_ratio], "scoring": "neg_log_loss"}
        return lambda X, y: _fit_folds(LogisticRegressionCV(**options), X, y)
    if alphas:
        return fit_path
    return lambda X, y: _fit_model(
        LogisticRegression(alpha=alpha, l1_ratio=l1_ratio, **options), X, y
    )


def build_adelie_fit(alphas, l1_ratio, threads, tol):
    import adelie
    import numpy as np

    def fit(X, y):
        state = adelie.grpnet(
            X if isinstance(X, np.ndarray) else adelie.matrix.sparse(X, n_threads=threads),
            adelie.glm.binomial(y.astype(float)),
            alpha=l1_ratio,
            lmda_path=np.array(alphas) / len(y),
            tol=tol,
            irls_tol=tol,
            early_exit=False,
            progress_bar=False,
            n_threads=threads,
        )
        return state.betas.toarray(), state.intercepts

    return fit


def build_skglm_fit(alpha, l1_ratio, tol):
    from skglm import SparseLogisticRegression

    options = {"l1_ratio": l1_ratio, "tol": tol, "max_iter": 1_000}
    return lambda X, y: _fit_model(SparseLogisticRegression(alpha=alpha / len(y), **options), X, y)


def build_snapml_fit(alpha, **options):
    from snapml import LogisticRegression

    options |= {"regularizer": alpha, "max_iter": MAX_ITER, "fit_intercept": True}

    def fit(X, y):
        coef, weight = _fit_model(LogisticRegression(n_jobs=os.cpu_count(), **options), X, y)
        # It reports the weight of its constant column, not the intercept.
        return coef, weight * options["intercept_scaling"]

    return fit


def build_glum_fit(alpha, tol, **options):
    from glum import GeneralizedLinearRegressor

    options |= {"family": "binomial", "gradient_tol": tol, "max_iter": 1_000}
    # Its penalty weighs against the mean loss, not the sum.
    return lambda X, y: _fit_model(
        GeneralizedLinearRegressor(alpha=alpha / len(y), **options), X, y
    )


def _fit_model(model, X, y):
    model.fit(X, y)
    return model.coef_, model.intercept_


def _fit_folds(model, X, y):
    paths = model.fit(X, y).coefs_paths_
    return paths[..., :-1], paths[..., -1]


FIT_BUILDERS = {
    "torchlogit": build_torchlogit_fit,
    "sklearn": build_sklearn_fit,
    "adelie": build_adelie_fit,
    "skglm": build_skglm_fit,
    "snapml": build_snapml_fit,
    "glum": build_glum_fit,
}


def time_fits(fit, X, y, min_seconds):
    """Return (seconds, coef, intercept) for one fit, and for more until `min_seconds` pass."""
    results = []
    while not results or (
        sum(result[0] for result in results) < min_seconds and len(results) < MAX_REPETITIONS
    ):
        start = time.perf_counter()
        solution = fit(X, y)
        results.append((time.perf_counter() - start, *solution))
    return results


def measure_added_memory(fit, X, y):
    """Return the bytes that a fit adds to the peak resident size, or None without glibc."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return None
    fit(X, y)  # This loads the compiled kernels.
    # Release the memory that this fit freed, which the next would reuse. Then reset the peak.
    gc.collect()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    initial_bytes = _read_peak_resident_bytes()
    fit(X, y)
    return _read_peak_resident_bytes() - initial_bytes


def _read_peak_resident_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def open_reply_channel():
    """Return a function that sends a value to the parent process through standard output.

    Whatever a library prints, even from native code, goes to standard error from now on.
    """
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send_reply(value):
        pickle.dump(value, channel)
        channel.flush()

    return send_reply


def serve_requests(library, data_file):
    send_reply = open_reply_channel()
    X, y = joblib.load(data_file)
    # The peers that read by column get that layout without being timed for the conversion.
    if library == "adelie":
        X = X.tocsc() if hasattr(X, "tocsc") else X.copy(order="F")
    elif library == "skglm":
        X = X.tocsc()
        # skglm compiles its kernels in every process.
        build_skglm_fit(alpha=1.0, l1_ratio=1.0, tol=1e-2)(X[:2000], y[:2000])
    while True:
        measurement, options, arguments = pickle.load(sys.stdin.buffer)
        fit = FIT_BUILDERS[library](**options)
        if library != "torchlogit":
            warnings.simplefilter("ignore")  # The peers warn of the extreme tolerances.
        send_reply("ready")
        sys.stdin.buffer.readline()  # Wait for the parent, so that it reads one reply at a time.
        measure = {"time": time_fits, "memory": measure_added_memory}[measurement]
        try:
            send_reply(measure(fit, X, y, *arguments))
        except Warning as error:  # scikit-learn raises one at a tolerance that it cannot reach.
            send_reply(TimeoutError(str(error)))


if __name__ == "__main__":
    serve_requests(*sys.argv[1:])
