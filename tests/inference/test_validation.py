"""Bootstrap validation and decision curves, against separate fits to the same resamples."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
from inference_data import make_patients
from scipy.special import expit
from scipy.special import logit as to_log_odds
from sklearn.metrics import roc_auc_score

from torchlogit import DataWarning, InputError, LogisticRegression, SeparationWarning, infer, logit
from torchlogit.inference import validation as validation_module
from torchlogit.inference.resampling import Resampler
from torchlogit.solvers import resampled_newton

THRESHOLDS = np.array([0.15, 0.4, 0.7])


@pytest.fixture
def frame():
    yield make_patients()
    plt.close("all")


@pytest.fixture
def drawn_weights(monkeypatch):
    """Record each resample's weights, in the order of the input rows."""
    records, initialize, draw_weights = [], Resampler.__init__, Resampler.draw_weights

    def record_order(self, weights, options, rows):
        self.input_order = np.argsort(rows)
        initialize(self, weights, options, rows)

    def record_weights(self, generator):
        records.append((weights := draw_weights(self, generator))[self.input_order])
        return weights

    monkeypatch.setattr(Resampler, "__init__", record_order)
    monkeypatch.setattr(Resampler, "draw_weights", record_weights)
    return records


def compute_scores(risks, y, weights):
    line = LogisticRegression(alpha=0).fit(to_log_odds(risks)[:, None], y, weights)
    gains = [(risks >= t) * np.where(y, 1, -t / (1 - t)) for t in THRESHOLDS]
    return [
        roc_auc_score(y, risks.round(12), sample_weight=weights),
        line.coef_.item(),
        line.intercept_.item(),
        *np.average([(risks - y) ** 2, *gains], 1, weights),
    ]


def stack_field(validation, field):
    scores = [getattr(validation, x) for x in (*validation_module.MEASURES, "net_benefit")]
    return np.hstack([getattr(score, field) for score in scores])


@pytest.mark.parametrize(
    ("formula", "options", "event"),
    [
        ("y ~ age + dose + arm", {}, None),
        ("y ~ arm + smoke", {}, 0),
        ("y ~ 0 + age + offset(dose)", {"cluster": "clinic"}, None),
        ("y ~ age + dose", {"weights": "count", "weight_kind": "frequency"}, None),
        ("y ~ dose", {"weights": "count", "cluster": "month", "survey_strata": "smoke"}, None),
        ("y ~ age + dose + arm", {"firth": True}, None),
        ("grade ~ age + dose", {}, 2),
        ("grade ~ age + arm + offset(dose)", {"ordinal": True}, 2),
    ],
)
def test_the_batch_matches_separate_fits(frame, drawn_weights, formula, options, event):
    result = logit(formula, frame, **options)
    validation = result.validate(6, thresholds=THRESHOLDS, event=event)
    event = 1 if event is None else event
    y = frame[formula.split()[0]].to_numpy() == event
    original = frame["count"].to_numpy() if "weights" in options else np.ones(len(frame))

    def predict_risks(fit):
        risks = fit.predict(frame)
        return (np.c_[1 - risks, risks] if risks.ndim == 1 else risks)[:, event]

    training, test = [], []
    model_options = {name: options[name] for name in options.keys() & {"firth", "ordinal"}}
    for weights in drawn_weights:
        refit = logit(formula, frame, weights=weights, weight_kind="frequency", **model_options)
        training.append(compute_scores(predict_risks(refit), y, weights))
        test.append(compute_scores(predict_risks(refit), y, original))
    apparent, differences = (
        compute_scores(predict_risks(result), y, original),
        np.subtract(training, test),
    )
    expected = {
        "apparent": apparent,
        "training": np.mean(training, 0),
        "test": np.mean(test, 0),
        "corrected": apparent - differences.mean(0),
        "monte_carlo_se": differences.std(0, ddof=1) / 6**0.5,
    }
    for field, values in expected.items():
        assert stack_field(validation, field) == pytest.approx(values, abs=2e-6)
    curve = result.decision_curve(THRESHOLDS, event=event)
    assert curve.net_benefit == pytest.approx(apparent[4:])
    assert validation.decision_curve().corrected == pytest.approx(
        expected["corrected"][4:], abs=2e-6
    )


def test_whole_clusters_are_drawn_within_their_strata(frame, drawn_weights):
    logit("y ~ dose", frame, cluster="month", survey_strata="smoke").validate(5)
    for weights in drawn_weights:
        by_unit = frame.assign(weight=weights).groupby(["smoke", "month"]).weight
        assert (by_unit.nunique() == 1).all()
        assert by_unit.first().groupby("smoke").sum().tolist() == pytest.approx([12, 12])


def test_duplicated_rows_keep_their_optimism_only_as_clusters(frame):
    frame, formula = frame[:120].reset_index(), "y ~ age + dose + arm + smoke"
    duplicated = frame.loc[frame.index.repeat(5)]
    expected = logit(formula, frame).validate().auc.optimism
    assert logit(formula, duplicated, cluster="index").validate().auc.optimism == pytest.approx(
        expected, rel=0.2
    )
    assert logit(formula, duplicated).validate().auc.optimism < expected / 2


def test_counts_are_resampled_as_observations(frame):
    counts = frame.groupby(["arm", "smoke"], as_index=False).y.agg(["sum", "size"])
    grouped = logit("cbind(sum, size - sum) ~ arm + smoke", counts).validate(1000)
    expected = logit("y ~ arm + smoke", frame).validate(1000)
    assert grouped.apparent == pytest.approx(expected.apparent, abs=1e-8)
    assert (np.abs(grouped.corrected - expected.corrected) < 5 * expected.monte_carlo_se).all()


def test_only_the_seed_changes_the_result(frame, monkeypatch):
    expected = logit("y ~ age + dose", frame).validate(20).corrected
    result = logit("y ~ I(age * 1e6 + 1e9) + I(dose / 1e9)", frame.sample(frac=1, random_state=0))
    monkeypatch.setattr(resampled_newton, "MAX_PRODUCT_ELEMENTS", 0)
    assert result.validate(20).corrected == pytest.approx(expected, abs=1e-6)
    assert result.validate(20, seed=1).corrected != pytest.approx(expected, abs=1e-4)


def test_the_corrected_auc_estimates_that_of_new_rows():
    rng, coef, errors = np.random.default_rng(0), np.r_[1, 0.5, np.zeros(8)], []
    for _ in range(60):
        X = rng.normal(size=(3200, 10))
        y = rng.random(len(X)) < expit(X @ coef)
        model = LogisticRegression(alpha=0).fit(X[:200], y[:200])
        auc = infer(model, X[:200], y[:200]).validate(50).auc
        errors.append(
            np.subtract(
                [auc.apparent, auc.corrected], roc_auc_score(y[200:], X[200:] @ model.coef_[0])
            )
        )
    apparent, corrected = np.mean(errors, 0)
    assert abs(corrected) < 0.015 < 0.035 < apparent


@pytest.mark.parametrize("outcome", ["y", "grade"])
def test_resamples_without_an_estimate_are_counted(frame, drawn_weights, outcome):
    frame["rare"] = frame.index.isin(frame.groupby(outcome).head(1).index)
    with pytest.warns(DataWarning, match="are separated"):
        validation = logit(f"{outcome} ~ dose + rare", frame).validate(60, event=1)
    counts = np.array([frame[outcome][frame.rare & (x > 0)].nunique() for x in drawn_weights])
    assert validation.failed == (counts == 0).sum()
    assert validation.failed + validation.separated == (counts < frame[outcome].nunique()).sum()
    assert f"{validation.separated} of 60 resamples are separated" in repr(validation)


@pytest.mark.parametrize("options", [{}, {"ordinal": True}])
def test_separated_resamples_count_toward_the_optimism(frame, options):
    frame = frame[:40].assign(y=lambda rows: (rows.dose + 0.4 * np.sin(range(40)) > 0).astype(int))
    with pytest.warns(DataWarning, match="are separated"):
        validation = logit("y ~ dose + age + smoke", frame, **options).validate(60)
    assert validation.failed == 0
    assert validation.auc.corrected < validation.auc.apparent < validation.auc.training
    assert np.isfinite(validation.corrected).all()


def test_an_outlier_fails_no_resample(frame):
    frame.loc[frame.index[frame.y.argmax()], "dose"] = 1e9
    assert logit("y ~ dose + age", frame).validate(50).failed == 0


def test_results_print_convert_and_plot(frame):
    frame["y"] = frame.y.map({0: "#", 1: "$<i>^$"})
    validation = pickle.loads(pickle.dumps(logit("y ~ dose", frame).validate(10)))
    curve = validation.decision_curve()
    assert validation.to_pandas().corrected["auc"] == validation.auc.corrected
    assert curve.to_polars().shape == (99, 5)
    assert len(repr(curve).splitlines()) < 30
    for table in validation, curve:
        assert "$&lt;i&gt;^$" in table._repr_html_()
        table.plot().figure.canvas.draw()


def test_invalid_requests_are_explained(frame):
    result = logit("y ~ dose", frame)
    for name, value in [
        ("resamples", 0),
        ("resamples", 10**9),
        ("seed", -1),
        ("thresholds", [20]),
        ("thresholds", "high"),
        ("thresholds", []),
        ("event", 7),
    ]:
        with pytest.raises(InputError, match=name):
            result.validate(**{name: value})
    with pytest.raises(InputError, match="event must name"):
        logit("grade ~ dose", frame).decision_curve()
    with pytest.raises(InputError, match="one cluster variable"):
        logit("y ~ dose", frame, cluster=["clinic", "month"]).validate()
    with pytest.warns(SeparationWarning):
        result = logit("y ~ rare", frame.eval("rare = y * smoke"))
    with pytest.raises(InputError, match="no finite estimate for rare"):
        result.validate()
