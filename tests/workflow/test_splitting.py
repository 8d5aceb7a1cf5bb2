"""The split, the folds and the threshold, and that no step is fitted to held-out rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, log_loss
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from tabular import make_loans, make_mixed_loans

import torchlogit
from torchlogit import InputError
from torchlogit.workflow import logistic
from torchlogit.workflow.splitting import draw_stratified_holdout


@pytest.fixture
def fit(fit_with_data):
    """Return a `fit` that returns the model and its split."""

    def fit_with_split(frame, **options):
        model, data = fit_with_data(frame, "outcome", **options)
        return model, data.split

    return fit_with_split


def list_partitions(split):
    return [(split.train, split.test), *split.folds]


@pytest.mark.parametrize("class_count", [2, 3, 7, 49])
@pytest.mark.parametrize("fraction", [0.2, 0.25, 1 / 3, 0.5, 0.07])
def test_stratified_split_draws_the_rows_of_scikit_learn(class_count, fraction):
    rng = np.random.default_rng(0)
    for seed in [*range(30), 2**32 - 1]:
        # Classes of equal size have equal remainders, which are broken at random.
        class_counts = rng.choice(rng.integers(15, 90, 3), class_count)
        codes = rng.permutation(np.arange(class_count).repeat(class_counts))
        _, expected = train_test_split(
            np.arange(len(codes)), test_size=round(fraction, 12), stratify=codes, random_state=seed
        )
        actual = np.flatnonzero(draw_stratified_holdout(codes, fraction, seed))
        assert list(actual) == sorted(expected)


def test_validation_rows_are_a_second_split_of_the_remaining_rows(fit):
    frame = make_loans(("bad", "fair", "good"))
    _, split = fit(frame, split="60/20/20", seed=3, alpha=1)
    rest, test = train_test_split(frame, test_size=0.2, stratify=frame.outcome, random_state=3)
    rest = rest.sort_index()
    _, validation = train_test_split(rest, test_size=0.25, stratify=rest.outcome, random_state=3)
    assert list(split.test) == sorted(test.index)
    assert list(split.validation) == sorted(validation.index)


@pytest.mark.parametrize("has_pilot_fold", [False, True])
def test_cross_validation_fits_the_encoders_in_each_fold(fit, has_pilot_fold, monkeypatch):
    if has_pilot_fold:
        monkeypatch.setattr(logistic, "_MIN_PILOT_NONZEROS", 0)
    frame = make_mixed_loans()[["income", "region", "note", "outcome"]]
    model, split = fit(frame)
    encoder = make_column_transformer(
        (StandardScaler(), ["income"]),
        (OneHotEncoder(), ["region"]),
        (TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True), "note"),
    )
    reference = make_pipeline(
        encoder, LogisticRegression(alpha=model.alpha, solver="newton-cg", tol=1e-9)
    )
    losses = [
        log_loss(
            frame.outcome[held],
            reference.fit(frame.loc[train], frame.outcome[train]).predict_proba(frame.loc[held]),
        )
        for train, held in split.folds
    ]
    assert min(model.tuning.losses) == pytest.approx(np.mean(losses), rel=1e-4)
    assert model.tuning.alphas[0] > model.alpha > model.tuning.alphas[-1]
    assert sorted(np.concatenate([fold.held_out for fold in split.folds])) == list(split.train)


def test_the_test_rows_change_nothing_but_the_test_scores():
    train, test = make_mixed_loans(), make_mixed_loans(seed=1)
    first = torchlogit.fit(train, "outcome", test=test)
    second = torchlogit.fit(
        train, "outcome", test=test.assign(outcome=test.outcome.to_numpy()[::-1])[:99]
    )
    assert (first.train, first.tuning, first.threshold) == (
        second.train,
        second.tuning,
        second.threshold,
    )
    assert (first.train.rows, first.test.rows, second.test.rows) == (300, 300, 99)
    assert first.evaluate(test).to_dict() == first.test.to_dict()


def test_validation_rows_replace_the_folds(fit):
    model, split = fit(make_loans(), split="60/20/20")
    assert (model.train.rows, model.validation.rows, model.test.rows) == (180, 60, 60)
    assert sorted([*split.train, *split.validation, *split.test]) == list(range(300))
    assert model.validation.log_loss == pytest.approx(min(model.tuning.losses), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [("customer_id", {}), ("customer_id", {"drop": "customer_id"}), ("shop", {"group": "Shop"})],
)
def test_groups_stay_together(fit, name, options):
    groups = np.random.default_rng(0).integers(70, size=300)
    model, split = fit(make_loans().assign(**{name: groups}), **options)
    assert (model.procedure.group, list(model.excluded)) == (name, [name])
    assert all(
        set(groups[train]).isdisjoint(groups[held]) for train, held in list_partitions(split)
    )
    assert 45 <= len(split.test) <= 75
    assert len(split.folds) == 5


@pytest.mark.parametrize("sentinel", ["none", "0"])
def test_sentinel_id_does_not_form_a_group(fit, sentinel):
    _, split = fit(
        make_loans().assign(agent_id=[sentinel] * 200 + [f"A{i // 2}" for i in range(100)])
    )
    assert 25 <= (split.test < 200).sum() <= 55


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "150 of 150 test rows share their 'patient_id'"),
        ({"time": "t"}, "149 of 150 .* earlier"),
    ],
)
def test_test_table_that_overlaps(options, message):
    frame = make_loans().assign(patient_id=np.arange(300) // 4, t=np.arange(300))
    with pytest.warns(UserWarning, match=message):
        torchlogit.fit(frame[::2], "outcome", test=frame[1::2], **options)


def test_grouping_can_be_disabled(fit):
    model, split = fit(make_loans().assign(customer_id=np.arange(300) // 3), group=False)
    assert (model.procedure.group, len(split.test)) == (None, 60)


def test_held_out_rows_come_later(fit):
    frame = make_mixed_loans()
    frame["opened"] = frame.opened.dt.floor("30D")
    _, split = fit(frame.assign(opened=frame.opened.dt.strftime("%d %b %Y")), time="opened")
    assert all(frame.opened[a].max() < frame.opened[b].min() for a, b in list_partitions(split))
    assert 50 <= len(split.test) <= 70
    assert len(split.folds) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "age"}, r"row \d+, column 'age': .* is not a time"),
        ({"time": "region"}, "neither dates nor numbers"),
        ({"group": "same"}, "The split by 'same' leaves no test rows"),
        ({"test": make_loans(("bad", "fine"))}, "'fine' is none of the model's classes"),
    ],
)
def test_impossible_split(options, message):
    with pytest.raises(InputError, match=message):
        torchlogit.fit(make_mixed_loans().assign(same=1), "outcome", **options)


@pytest.mark.filterwarnings("ignore:.*copies of training rows")
def test_a_weight_counts_as_that_many_rows():
    frame = make_loans().assign(n=np.random.default_rng(0).integers(4, size=300))
    repeated = frame.loc[frame.index.repeat(frame.n)].drop(columns="n")
    options = {"alpha": 2.0, "cost": "fn=1"}
    weighted = torchlogit.fit(frame, "outcome", weights="n", test=frame, **options)
    plain = torchlogit.fit(repeated, "outcome", test=repeated, **options)
    assert weighted.test.measures() == pytest.approx(plain.test.measures(), rel=1e-6)
    assert weighted.zero_weights == (frame.n == 0).sum()
    assert weighted.test.confusion == plain.test.confusion


@pytest.mark.filterwarnings("ignore:.*copies of training rows")
def test_refit_returns_the_model_of_all_rows_with_the_scores_from_before():
    frame = make_loans()
    original, refitted = (torchlogit.fit(frame, "outcome", refit=refit) for refit in (False, True))
    expected = torchlogit.fit(frame, "outcome", alpha=original.alpha, test=frame)
    assert (refitted.test, refitted.threshold) == (original.test, original.threshold)
    np.testing.assert_allclose(
        refitted.predict(frame).probability, expected.predict(frame).probability
    )


def make_rare_events(rows, seed, rate):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    return pd.DataFrame({"x": x, "outcome": (1.5 * x + rng.logistic(size=rows) > rate).astype(int)})


@pytest.mark.parametrize("positive", [0, 1])
def test_threshold_moves_for_a_rare_class(positive):
    model = torchlogit.fit(make_rare_events(8000, 0, 4), "outcome", positive=positive)
    new = make_rare_events(20_000, 1, 4)
    predictions = model.predict(new)
    assert 0.1 < abs(1 - positive - model.threshold) < 0.35
    assert (
        (predictions.prediction == positive) == (predictions.probability > model.threshold)
    ).all()
    at_half = (predictions.probability > 0.5) == positive
    gain = f1_score(new.outcome, predictions.prediction, average="macro") - f1_score(
        new.outcome, at_half, average="macro"
    )
    assert gain > 0.03


def test_threshold_mostly_stays_for_balanced_classes():
    thresholds = [
        torchlogit.fit(make_rare_events(400, seed, 0), "outcome").threshold for seed in range(20)
    ]
    assert thresholds.count(0.5) >= 15


@pytest.mark.parametrize("cost", ["fn=5,fp=1", " FP=2, FN=10", {"fn": 5}])
def test_costs_set_the_threshold(cost):
    assert torchlogit.fit(make_loans(), "outcome", cost=cost).threshold == pytest.approx(1 / 6)


def test_subgroups_are_scored_as_tables_of_their_own():
    frame, test = make_loans(), make_loans(seed=1)
    model = torchlogit.fit(frame, "outcome", test=test, by=["region", "income"])
    west = model.evaluate(test[test.region == "west"])
    assert model.test.subgroups["region"]["west"].measures() == west.measures()
    assert [part.rows for part in model.test.subgroups["income"].values()] == [75] * 4
