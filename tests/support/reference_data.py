"""The locations of the data files that tests read."""

import json
from pathlib import Path

import pandas as pd

TESTS = Path(__file__).parents[1]
CASES, SAVED_MODELS = TESTS / "hard_cases", TESTS / "saved_models"
SHARED = TESTS.parents[1] / "shared"
"""Outside the repository. A test that needs it is skipped where it is absent."""


def load(name):
    case = json.loads((CASES / f"{name}.json").read_text())
    X = pd.read_csv(CASES / f"{name}.csv")
    y, weights = X.pop("y"), X.pop("w") if "w" in X else None
    params = {name: x for name, x in case["params"].items() if name in ("class_weight", "l1_ratio")}
    params["C"] = float(case["params"]["C"])
    return X.astype(case["params"].get("dtype", float)), y, weights, params, case["expect"]
