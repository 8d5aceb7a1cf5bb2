"""Seeded classification problems, both ordinary and ill-conditioned."""

import numpy as np
import scipy.sparse


def draw_labels(rng, logits):
    """Draw one class for each row from softmax(logits)."""
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def make_table(rows=200, columns=4, classes=2, seed=0):
    """Return dense, correlated features and labels that include every class."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) + 0.5 * rng.normal(size=(rows, 1))
    y = draw_labels(rng, X @ rng.normal(size=(columns, classes)) / columns**0.5)
    y[:classes] = np.arange(classes)
    return X, y


def make_documents(rows, word_count, classes=2, seed=0):
    """Return sparse rows of 30 terms with Zipf frequencies, and their labels."""
    rng = np.random.default_rng(seed)
    entries = np.repeat(np.arange(rows), 30), (word_count ** rng.random(30 * rows)).astype(int) - 1
    X = scipy.sparse.csr_array((rng.random(30 * rows) / 3, entries), shape=(rows, word_count))
    return X, draw_labels(rng, X @ rng.normal(size=(word_count, classes)) * 2)


def draw_hard_problem(seed, rows=(60, 300, 1500), columns=(1, 3, 8, 20)):
    """Return X, y, and the arguments of the estimator and of `fit`.

    Each seed combines some of: heavy tails, collinearity, a rare flag, rare classes, offsets,
    outliers, large means, extreme units, extreme weights, float32 and sparse storage.
    """
    rng = np.random.default_rng(seed)
    n, p, classes = rng.choice(rows), rng.choice(columns), rng.choice([2, 2, 3, 5])
    draw_flag = lambda probability=0.25: rng.random() < probability  # noqa: E731
    X = rng.standard_t(1.5, (n, p)) if draw_flag() else rng.normal(size=(n, p))
    if draw_flag():
        X = X[:, :1] + X * 10 ** rng.uniform(-5, 0)
    if draw_flag():
        X[:, -1] = rng.random(n) < max(12 / n, 0.001)
    logits = X @ rng.normal(size=(p, classes)) * rng.choice([0.3, 1, 3]) / p**0.5
    logits[:, 0] += draw_flag() * np.log(n / 40)
    fit = {}
    if draw_flag():
        offset = rng.normal(size=(n, classes)) * rng.choice([1, 30]) + rng.choice([0, 100])
        logits += offset * draw_flag(0.5)
        fit["offset"] = offset[:, 1] - offset[:, 0] if classes == 2 else offset
    y = draw_labels(rng, logits)
    y[: 2 * classes] = np.arange(2 * classes) % classes
    if draw_flag():
        X[rng.integers(n, size=2), rng.integers(p)] *= 10 ** rng.uniform(2, 15)
    if draw_flag():
        X += 10 ** rng.uniform(0, 9, p) * (rng.random(p) < 0.5)
    if draw_flag(0.4):
        X *= 10 ** rng.uniform(-12, 12, p)
    if draw_flag(0.4):
        weights = rng.lognormal(0, rng.choice([0.5, 3]), n) * 10.0 ** rng.choice([0, 0, -9, 9])
        weights[2 * classes :] *= rng.random(n - 2 * classes) > 0.1
        fit["sample_weight"] = weights
    if draw_flag():
        X = X.astype(np.float32)
    if draw_flag():
        X = scipy.sparse.csr_array(X)
    model = {"alpha": rng.choice([0, 1e-4, 1, 1, 100]), "fit_intercept": not draw_flag(0.15)}
    return X, y, model, fit


def draw_penalty_options(seed, columns):
    """Return a random combination of `l1_ratio`, `penalty_factor` and `bounds`."""
    rng = np.random.default_rng([seed, 1])
    options = {"l1_ratio": rng.choice([0, 0.1, 0.5, 1, 1])}
    if rng.random() < 0.4:
        options["penalty_factor"] = rng.choice([0, 0.1, 1, 1, 10], columns)
    if rng.random() < 0.4:
        low = rng.choice([-np.inf, -np.inf, -0.3, 0, 0.1], columns)
        options["bounds"] = (
            low,
            np.maximum(low, rng.choice([np.inf, np.inf, 0.3, 0, -0.1], columns)),
        )
    return options
