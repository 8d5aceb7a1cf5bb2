"""A seeded table for the tests of hypotheses, contrasts and validation."""

import numpy as np
import pandas as pd
from scipy.special import expit


def make_patients(row_count=400, seed=0):
    """Return a frame with a binary `y`, a three-class `grade`, predictors and design variables."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.normal(50, 10, row_count),
            "dose": rng.normal(size=row_count),
            "smoke": rng.integers(2, size=row_count),
            "arm": rng.choice(["a", "b-1", "c, d"], row_count),
            "clinic": rng.integers(25, size=row_count),
            "month": rng.integers(12, size=row_count),
            "count": rng.integers(1, 5, size=row_count),
        },
        np.arange(row_count) * 2 + 100,
    )
    logits = 0.04 * (frame.age - 50) + frame.dose * 0.7 + frame.smoke * 0.5 - (frame.arm == "a")
    frame["y"] = (rng.random(row_count) < expit(logits)).astype(int)
    frame["grade"] = np.digitize(logits + rng.logistic(size=row_count), [-0.7, 0.7])
    return frame
