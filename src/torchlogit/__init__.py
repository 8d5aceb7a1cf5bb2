"""Exact, fast logistic regression for PyTorch."""

from torchlogit.common.errors import CollinearityWarning, DataWarning, InputError, RankError
lazy from torchlogit import datasets, distributed, nn
lazy from torchlogit.common.fit_warnings import ConvergenceWarning, SeparationWarning
lazy from torchlogit.estimators import (
    LogisticRegression,
    LogisticRegressionCV,
    OrdinalLogisticRegression,
    Path,
    path,
)
lazy from torchlogit.inference import Inference, infer, logit
lazy from torchlogit.model import Model, load
lazy from torchlogit.workflow import fit

__all__ = [
    "CollinearityWarning",
    "ConvergenceWarning",
    "DataWarning",
    "Inference",
    "InputError",
    "LogisticRegression",
    "LogisticRegressionCV",
    "Model",
    "OrdinalLogisticRegression",
    "Path",
    "RankError",
    "SeparationWarning",
    "datasets",
    "distributed",
    "fit",
    "infer",
    "load",
    "logit",
    "nn",
    "path",
]
