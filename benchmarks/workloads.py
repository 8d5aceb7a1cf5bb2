"""The estimator's workloads, and the independent check of the accuracy of a fit."""

import math
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
from scipy import sparse
from scipy.special import logsumexp
from sklearn import linear_model
from sklearn.model_selection import StratifiedKFold

from benchmarks import datasets
from benchmarks.harness import load_or_compute
from benchmarks.worker import build_torchlogit_fit
lazy from torchlogit import LogisticRegression, LogisticRegressionCV, path

# Up to this many parameters, the peers that factorize the Hessian are tried.
MAX_CHOLESKY_PARAMETERS = 2_000
# Limits a random workload's elements times logits, so that the peers converge within seconds.
MAX_RANDOM_WORKLOAD_SIZE = 2e7
TABLE_CV_ALPHAS = tuple(np.geomspace(1e4, 1e-4, 20).tolist())
PROBE_CV_ALPHAS = tuple(np.geomspace(100, 0.01, 9).tolist())
MAX_REFERENCE_ITER = 2  # Newton steps from a nearly exact start.


@dataclass(frozen=True)
class Workload:
    load: Callable
    """Maps a seed to `X` and the labels 0, 1, ..."""
    target_speedup: float = 1.0
    alpha: float = 1.0
    l1_ratio: float = 0.0
    path_min_ratio: float | None = None
    """If set, fit a path of 100 alphas, of which the last is this fraction of the first."""
    cv_alphas: tuple[float, ...] = ()
    """If given, fit these alphas on each of 5 folds."""

    @property
    def is_cross_validated(self):
        return bool(self.cv_alphas)

    def get_fit_options(self, X, y):
        """Return the keyword arguments of the `build_*_fit` functions."""
        options = {"l1_ratio": self.l1_ratio} if self.l1_ratio else {}
        if self.is_cross_validated:
            return options | {"cv_alphas": list(self.cv_alphas)}
        if self.path_min_ratio:
            max_alpha = abs((y - y.mean()) @ X.astype(np.float64, copy=False)).max() / self.l1_ratio
            alphas = max_alpha * np.geomspace(1, self.path_min_ratio, 100)
            return options | {"alphas": [float(f"{alpha:.9g}") for alpha in alphas]}
        return options | {"alpha": self.alpha}


def simulate(generator, row_count, column_count, **options):
    """Return a `Workload.load`. A seed other than 0 also changes each dimension by up to 25%."""

    def load(seed):
        factors = np.random.default_rng(seed).uniform(0.75, 1.25, 2) if seed else (1, 1)
        shape = np.multiply(factors, (row_count, column_count)).round().astype(int).tolist()
        return generator(seed, *shape, **options)

    return load


def subsample(load_all):
    """Return a `Workload.load` of real data. A seed other than 0 omits up to 25% of the rows."""

    def load(seed):
        (X, y), rng = load_all(), np.random.default_rng(seed)
        is_kept = rng.random(len(y)) < (rng.uniform(0.75, 1) if seed else 1)
        return X[is_kept], y[is_kept]

    return load


def make_table_as(seed, *shape, dtype=np.float64, order="C"):
    X, y = datasets.make_table(seed, *shape)
    return np.asarray(X, dtype=dtype, order=order), y


def make_raw_table(seed, *shape, **options):
    return datasets.to_raw_units(seed, *datasets.make_table(seed, *shape, **options))


table = partial(simulate, datasets.make_table)
embeddings = partial(simulate, datasets.make_embeddings)
documents = partial(simulate, datasets.make_documents)
breast_cancer = subsample(datasets.load_breast_cancer)
mnist, reviews = subsample(datasets.load_mnist), subsample(datasets.load_reviews)
lasso = partial(Workload, l1_ratio=1)

# The arguments are the data, the target speedup and alpha.
WORKLOADS = {
    "small": Workload(breast_cancer, 3),
    "tall": Workload(table(500_000, 100), 15),
    "tall-raw": Workload(simulate(make_raw_table, 500_000, 100), 15),
    "probe": Workload(embeddings(30_000, 384, class_count=50), 15, 0.1),
    "mnist": Workload(mnist, 5),
    "reviews": Workload(reviews, 4, 0.1),
    "documents": Workload(documents(100_000, 200_000), 5, 0.1),
    "elastic-net": Workload(table(200_000, 100), 12, 200, l1_ratio=0.5),
    "l1-reviews": lasso(reviews, 4, 0.1),
    "l1-documents": lasso(documents(100_000, 200_000), 8),
    "l1-mnist": lasso(mnist, 20),
    "path-tall": lasso(table(50_000, 200), 10, path_min_ratio=1e-3),
    "path-wide": lasso(table(1_000, 10_000), 2, path_min_ratio=1e-2),
    "path-documents": lasso(documents(5_000, 30_000), 2, path_min_ratio=1e-2),
    "cv": Workload(table(50_000, 100), 20, cv_alphas=TABLE_CV_ALPHAS),
    "cv-probe": Workload(embeddings(10_000, 384, class_count=20), 15, cv_alphas=PROBE_CV_ALPHAS),
    # For the remaining workloads, the target is to be no slower than the fastest peer.
    "modest": Workload(table(5_000, 20)),
    "medium": Workload(table(50_000, 300)),
    "wide": Workload(table(2_000, 5_000)),
    "documents-5": Workload(documents(20_000, 50_000, class_count=5), alpha=0.1),
    "tall-float32": Workload(simulate(make_table_as, 500_000, 100, dtype=np.float32)),
    "tall-fortran": Workload(simulate(make_table_as, 500_000, 100, order="F")),
    "table-5": Workload(table(100_000, 50, class_count=5)),
    "l1-documents-5": lasso(documents(20_000, 50_000, class_count=5)),
    "l1-small": lasso(breast_cancer),
    "l1-wide": lasso(table(1_000, 10_000), alpha=3),
    "path-small": lasso(breast_cancer, path_min_ratio=1e-3),
    "path-few-rows": lasso(table(150, 8_000), path_min_ratio=1e-2),
    "cv-small": Workload(breast_cancer, cv_alphas=TABLE_CV_ALPHAS),
}

# The growth benchmark runs each call on each dataset at `factor=1` and at `factor=10`.
GROWTH_DATASETS = {
    "20,000 rows": lambda factor: datasets.make_table(0, 20_000 * factor, 50),
    "100 columns": lambda factor: datasets.make_table(0, 10_000, 100 * factor),
    "5 classes": lambda factor: datasets.make_embeddings(0, 10_000, 64, 5 * factor),
    "1,000 levels": lambda factor: datasets.make_one_hot(1_000 * factor),
}
GROWTH_CALLS = {
    "Ridge": lambda X, y: (LogisticRegression().fit(X, y),),
    "Lasso": lambda X, y: (LogisticRegression(l1_ratio=1).fit(X, y),),
    "Path": lambda X, y: (path(X, y, alphas=20, min_ratio=0.01),),
    "Cross-validation": lambda X, y: (LogisticRegressionCV(alphas=[100, 10, 1]).fit(X, y),),
}

DENSE_CONTAINERS = {
    "C": np.asarray,
    "Fortran": np.asfortranarray,
    "pandas": pd.DataFrame,
    "Polars": pl.DataFrame,
}
SPARSE_CONTAINERS = {"CSR": sparse.csr_array, "CSC": sparse.csc_array}


def draw_random_workload(seed):
    """Return a random workload, the kind of its data, and the name of a container."""
    rng = np.random.default_rng(seed)

    def draw_log_uniform(low, high):
        return float(f"{math.exp(rng.uniform(math.log(low), math.log(high))):.2g}")

    generators = {
        "table": datasets.make_table,
        "raw table": datasets.make_table,
        "embeddings": datasets.make_embeddings,
        "documents": datasets.make_documents,
    }
    kind = str(rng.choice(list(generators), p=[0.4, 0.2, 0.2, 0.2]))
    class_count = int(rng.choice([2, 2, 2, 2, 3, 5, 10, 20]))
    dtype = rng.choice(["f4", "f8", "f8"])
    column_range = {"embeddings": (32, 1024), "documents": (1000, 100_000)}.get(kind, (4, 1000))
    column_count = int(draw_log_uniform(*column_range))
    row_length = 100 if kind == "documents" else column_count
    min_rows = 50 * class_count
    max_rows = MAX_RANDOM_WORKLOAD_SIZE / (class_count if class_count > 2 else 1) / row_length
    row_count = int(draw_log_uniform(min_rows, min(max(max_rows, min_rows), 500_000)))

    def load(_):
        X, y = generators[kind].__wrapped__(seed, row_count, column_count, class_count)
        X, y = datasets.to_raw_units(seed, X, y) if kind == "raw table" else (X, y)
        return X.astype(dtype), np.unique(y, return_inverse=True)[1]

    alpha = draw_log_uniform(0.1, 10) if "table" in kind else draw_log_uniform(0.03, 1)
    workload = Workload(load, alpha=alpha, l1_ratio=float(rng.choice([0, 0, 0, 0, 0.5, 1])))
    containers = SPARSE_CONTAINERS if kind == "documents" else DENSE_CONTAINERS
    return workload, kind, str(rng.choice(list(containers)))


class Problem:
    """A workload's data, and the lowest known objective of each fit that it asks for."""

    def __init__(self, name, seed, workload):
        self.name, self.workload, self.l1_ratio = name, workload, workload.l1_ratio
        self.X, self.y = X, y = workload.load(seed)
        self.class_count = int(y.max()) + 1
        self.is_sparse = sparse.issparse(X)
        arrays = (X.data, X.indices, X.indptr) if self.is_sparse else (X,)
        self.byte_count = sum(array.nbytes for array in arrays)
        parameter_count = X.shape[1] * (self.class_count if self.class_count > 2 else 1)
        self.has_small_hessian = parameter_count <= MAX_CHOLESKY_PARAMETERS
        self.options = options = workload.get_fit_options(X, y)
        self._alphas = options.get("cv_alphas") or options.get("alphas") or [workload.alpha]
        self._folds = [slice(None)]
        if workload.is_cross_validated:
            self._folds = [train for train, _ in StratifiedKFold(5).split(X, y)]
        self._X64 = X.astype(np.float64, copy=False)
        # The key depends on the data, so that a changed generator cannot reuse a stale minimum.
        self.cache_key = options, X.shape, f"{abs(self._X64).sum():.9g}", zlib.crc32(y)
        self._minima = load_or_compute(f"minima-{name}", self.cache_key, self._compute_minima)

    def describe(self):
        parts = ["{:,} x {:,} {}".format(*self.X.shape, self.X.dtype)]
        if self.is_sparse:
            parts.append(f"{self.X.nnz / 1e6:.1f}M nonzeros")
        if self.class_count > 2:
            parts.append(f"{self.class_count} classes")
        fit_count = len(self._folds) * len(self._alphas)
        parts.append(f"alpha={self.workload.alpha:g}" if fit_count == 1 else f"{fit_count} fits")
        if self.l1_ratio:
            parts.append(f"l1_ratio={self.l1_ratio:g}")
        return ", ".join(parts)

    def compute_objectives(self, coefs, intercepts):
        """Return the summed log loss plus the penalty for each fold and alpha, in float64."""
        shape = len(self._folds), len(self._alphas), -1
        coefs = np.asarray(coefs, np.float64).reshape(*shape, self.X.shape[1])
        objectives = []
        for rows, coef, bias in zip(self._folds, coefs, np.reshape(intercepts, shape), strict=True):
            logits = (self._X64 @ np.concatenate(coef).T).reshape(-1, *bias.shape) + bias
            if self.class_count == 2:
                losses = np.logaddexp(0, (1 - 2 * self.y)[:, None] * logits[..., 0])
            else:
                losses = logsumexp(logits, axis=2) - logits[np.arange(len(self.y)), :, self.y]
            penalties = self.l1_ratio * abs(coef) + (1 - self.l1_ratio) / 2 * coef**2
            objectives.append(losses[rows].sum(0) + self._alphas * penalties.sum((1, 2)))
        return np.concatenate(objectives)

    def compute_suboptimality(self, fits):
        """Return the largest relative excess of `fits`' objectives over the lowest ones seen."""
        objectives = [self.compute_objectives(fit.coef, fit.intercept) for fit in fits]
        objectives = np.nan_to_num(objectives, nan=np.inf, posinf=np.inf)  # A diverged fit fails.
        self._minima = np.minimum(self._minima, objectives.min(0))
        return (objectives / self._minima).max() - 1

    def _compute_minima(self):
        """Return our objectives at a tight tolerance, or lower ones that scikit-learn finds."""
        fit = build_torchlogit_fit(**self.options, tol=1e-10)
        coefs, intercepts = map(np.array, fit(self._X64, self.y))
        objectives = self.compute_objectives(coefs, intercepts)
        if self.l1_ratio:  # No peer reaches this tolerance in useful time.
            return objectives
        shape = len(self._folds), len(self._alphas), -1
        coefs, intercepts = coefs.reshape(*shape, self.X.shape[1]), intercepts.reshape(shape)
        for fold, rows in enumerate(self._folds):
            X, y = self._X64[rows], self.y[rows]
            for index, alpha in enumerate(self._alphas):
                start = coefs[fold, index], intercepts[fold, index]
                coefs[fold, index], intercepts[fold, index] = refine_ridge(X, y, alpha, *start)
        return np.fmin(objectives, self.compute_objectives(coefs, intercepts))


def refine_ridge(X, y, alpha, coef, intercept):
    """Return the parameters after scikit-learn's Newton steps from the given ones."""
    options = {"solver": "newton-cg", "tol": 1e-8, "max_iter": MAX_REFERENCE_ITER}
    model = linear_model.LogisticRegression(alpha=alpha, warm_start=True, **options)
    model.coef_, model.intercept_ = coef.copy(), intercept.copy()
    with warnings.catch_warnings(action="ignore"):
        model.fit(X, y)
    return model.coef_, model.intercept_
