"""The keys of the model file and of `to_dict()`, which no rename in Python may change."""

import json

import pytest
import safetensors
from tabular import make_mixed_loans

import torchlogit

ASSESSMENT = (
    "rows accuracy baseline_accuracy auc log_loss confusion average_precision brier "
    "calibration_slope intervals class_intervals subgroups"
)
METADATA = (
    "model seed folds group time weights separate_test threshold_from_costs refitted "
    "streamed_rows tuning_rows duplicate_rows"
)
SCALAR_SCORES = (
    "accuracy auc average_precision log_loss brier calibration_slope macro_precision "
    "weighted_precision macro_recall weighted_recall macro_f1 weighted_f1"
)
SCORES = f"rows baseline_accuracy {SCALAR_SCORES} precision recall f1 support confusion"
COMPARISON = "logistic_loss mlp_loss standard_error worth_it"
EFFECT = "column change label versus odds_ratio low high"

FILE_KEYS = {
    "": "version sha256 model",
    "model": (
        "target classes label_type positive threshold majority schema predictor excluded flagged "
        "blank_targets zero_weights procedure tuning comparison train validation test baseline "
        "findings row_contents input_paths"
    ),
    "model.schema": (
        "kinds notations lenient ranges units na_values sentinel_bounds first_years "
        "case_sensitive sentinel_counts target_na_values"
    ),
    "model.predictor": "design layers means thresholds",
    "model.predictor.design": "numbers categories splines pairs texts",
    "model.predictor.design.numbers": (
        "column mean scale indicator bounds missing_fraction max_deviation"
    ),
    "model.predictor.design.categories": "column levels missing_fraction pooled_fraction",
    "model.predictor.design.splines": "column knots",
    "model.predictor.design.texts": "column bag vocabulary idf missing_fraction",
    "model.predictor.design.texts.vocabulary": "words terms",
    "model.predictor.layers": "weight bias",
    "model.procedure": METADATA,
    "model.tuning": "alpha l1_ratio alphas losses errors",
    "model.comparison": COMPARISON,
    "model.train": ASSESSMENT,
    "model.validation": ASSESSMENT,
    "model.test": ASSESSMENT,
    "model.test.intervals": SCALAR_SCORES,
    "model.test.class_intervals": "precision recall f1",
    "model.test.subgroups.*.*": ASSESSMENT,
    "model.test.subgroups.*.*.intervals": SCALAR_SCORES,
    "model.test.subgroups.*.*.class_intervals": "precision recall f1",
    "model.baseline": ASSESSMENT,
    "model.findings": "loss rankings calibration trade_off effects words mistakes plane",
    "model.findings.loss": "training validation best_epoch",
    "model.findings.rankings": "code false_alarms recall precision",
    "model.findings.calibration": "claimed observed",
    "model.findings.trade_off": "thresholds precision recall macro_f1",
    "model.findings.effects": EFFECT,
    "model.findings.words": "column label terms weights",
    "model.findings.mistakes": "row actual predicted probability file file_number",
    "model.findings.plane": "ranges typical",
}
JSON_KEYS = {
    "": (
        "target classes positive threshold columns excluded flagged blank_targets zero_weights "
        f"sentinels {METADATA} alpha l1_ratio comparison train validation test baseline effects"
    ),
    "comparison": COMPARISON,
    "train": SCORES,
    "validation": SCORES,
    "test": f"{SCORES} intervals subgroups",
    "test.intervals": f"{SCALAR_SCORES} precision recall f1",
    "test.subgroups.*.*": f"{SCORES} intervals",
    "test.subgroups.*.*.intervals": f"{SCALAR_SCORES} precision recall f1",
    "baseline": SCORES,
    "effects": EFFECT,
}


def collect_keys(value, data_keys, path=()):
    """Yield (path, keys) for each JSON object. A key in `data_keys` becomes "*" in a path."""
    if isinstance(value, list):
        for item in value:
            yield from collect_keys(item, data_keys, path)
    elif isinstance(value, dict):
        if keys := value.keys() - data_keys:
            yield ".".join(path), frozenset(keys)
        for key, item in value.items():
            yield from collect_keys(item, data_keys, (*path, "*" if key in data_keys else key))


def assert_keys(value, expected):
    frame = make_mixed_loans()
    actual = set(collect_keys(value, {*frame.columns, *frame.region}))
    assert actual == {(path, frozenset(keys.split())) for path, keys in expected.items()}


@pytest.fixture(scope="module")
def model():
    """A model in which no optional part is absent."""
    options = {"splines": "age", "interactions": ["income:region"], "by": "region", "hidden": [3]}
    return torchlogit.fit(make_mixed_loans(), "outcome", compare="mlp", split="60/20/20", **options)


def test_keys_of_a_saved_file(model, tmp_path):
    model.save(path := tmp_path / "model.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        assert_keys(json.loads(file.metadata()["torchlogit"]), FILE_KEYS)


def test_keys_of_to_dict(model):
    assert_keys(model.to_dict(), JSON_KEYS)
