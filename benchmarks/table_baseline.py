"""An optimized pandas and scikit-learn script that does the work of `fit` and `predict`.

It is told each column's type, encodes each fold once for all alphas, warm-starts along them, and
counts the words of a text once for all folds.

    python table_baseline.py fit FILE TARGET MODEL
    python table_baseline.py predict MODEL FILE OUTPUT
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import metrics
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

TABLE_ALPHAS = np.logspace(3, -1, 9)
TEXT_ALPHAS = np.logspace(0, -2, 5)


class FrequentTerms(TfidfTransformer):
    """TF-IDF of the terms that occur in at least two training rows."""

    def fit(self, X, y=None):
        self.is_frequent_ = np.bincount(X.indices, minlength=X.shape[1]) >= 2
        return super().fit(X[:, self.is_frequent_])

    def transform(self, X):
        return super().transform(X[:, self.is_frequent_])


def read_table(file):
    frame = pd.read_csv(file)
    if "opened" in frame:
        frame["opened"] = (pd.to_datetime(frame["opened"]) - pd.Timestamp(0)).dt.days
    return frame


def build_table_encoder(X):
    numbers = list(X.select_dtypes("number"))
    return make_column_transformer(
        (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), numbers),
        (
            OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=2),
            [name for name in X if name not in numbers],
        ),
    )


def fit_file(file, target, model_file):
    frame = read_table(file).drop(columns="id", errors="ignore")
    y, X = pd.factorize(frame.pop(target), sort=True)[0], frame
    if "text" in frame:
        vectorizer = CountVectorizer(ngram_range=(1, 2), min_df=2)
        X, encoder = vectorizer.fit_transform(frame["text"]), FrequentTerms(sublinear_tf=True)
        alphas, model = TEXT_ALPHAS, LogisticRegression(solver="newton-cg")
    else:
        vectorizer, encoder = None, build_table_encoder(X)
        alphas, model = TABLE_ALPHAS, LogisticRegression(solver="newton-cholesky")
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, stratify=y, random_state=42)
    rows = X if sparse.issparse(X) else X.iloc

    held_out_probabilities = np.empty((len(alphas), len(y)))
    for train, test in StratifiedKFold(shuffle=True, random_state=42).split(y, y):
        X_train, X_held_out = encoder.fit_transform(rows[train]), encoder.transform(rows[test])
        for index, alpha in enumerate(alphas):
            model.set_params(alpha=alpha, warm_start=index > 0).fit(X_train, y[train])
            held_out_probabilities[index, test] = model.predict_proba(X_held_out)[:, 1]
    best = np.argmin(
        [metrics.log_loss(y, probabilities) for probabilities in held_out_probabilities]
    )
    *counts, thresholds = metrics.confusion_matrix_at_thresholds(y, held_out_probabilities[best])
    tn, fp, fn, tp = counts
    threshold = thresholds[np.argmax(tp / (2 * tp + fp + fn) + tn / (2 * tn + fp + fn))]

    model.set_params(alpha=alphas[best], warm_start=False)
    pipeline = make_pipeline(encoder, model).fit(X, y)
    probabilities = pipeline.predict_proba(X_test)[:, 1]
    scores = {
        "auc": metrics.roc_auc_score(y_test, probabilities),
        "log_loss": metrics.log_loss(y_test, probabilities),
        "report": metrics.classification_report(y_test, probabilities > threshold),
    }
    Path(model_file).write_bytes(pickle.dumps((vectorizer, pipeline, threshold)))
    print(json.dumps({"test": scores}))


def predict_file(model_file, file, output):
    vectorizer, pipeline, threshold = pickle.loads(Path(model_file).read_bytes())
    frame = read_table(file)
    probability = pipeline.predict_proba(
        vectorizer.transform(frame["text"]) if vectorizer else frame
    )[:, 1]
    predictions = {"prediction": np.where(probability > threshold, "yes", "no")}
    pd.DataFrame(predictions | {"probability": probability}).to_csv(output, index=False)


if __name__ == "__main__":
    {"fit": fit_file, "predict": predict_file}[sys.argv[1]](*sys.argv[2:])
