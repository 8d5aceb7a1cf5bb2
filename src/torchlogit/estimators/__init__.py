"""Estimators that follow scikit-learn's conventions, and the regularization path."""

lazy from torchlogit.estimators.base import SingleFitClassifier
lazy from torchlogit.estimators.logistic import LogisticRegression
lazy from torchlogit.estimators.logistic_cv import LogisticRegressionCV
lazy from torchlogit.estimators.ordinal import OrdinalLogisticRegression
lazy from torchlogit.estimators.paths import Path, path

__all__ = [
    "LogisticRegression",
    "LogisticRegressionCV",
    "OrdinalLogisticRegression",
    "Path",
    "SingleFitClassifier",
    "path",
]
