"""Fits on three processes, with gloo on the loopback interface, match those of one process."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import ranks
from commands import LOOPBACK
from ordinal_oracle import HOUSING_COEF, HOUSING_THRESHOLDS
from problems import make_table

from torchlogit import InputError, LogisticRegression, RankError, distributed, infer

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="it uses Linux's loopback interface"
)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    commands = (
        [sys.executable, ranks.__file__, directory, str(x)] for x in range(ranks.RANK_COUNT)
    )
    processes = [subprocess.Popen(command, env=LOOPBACK) for command in commands]
    try:
        for process in processes:
            process.wait(300)
    finally:
        for process in processes:
            process.kill()
    by_rank = [pickle.loads((directory / str(x)).read_bytes()) for x in range(ranks.RANK_COUNT)]
    return {
        name: [rank_results[name] for rank_results in by_rank if name in rank_results]
        for name in ranks.CASES
    }


@pytest.mark.parametrize("case", [*ranks.FITS, "chunks"])
def test_every_rank_has_the_model_of_one_process(results, case):
    name = case.replace("chunks", "binary")
    expected = LogisticRegression(**ranks.FITS[name][1]).fit(*ranks.make_rows(name))
    assert [type(x) for x in results[case]] == [LogisticRegression] * ranks.RANK_COUNT, results[
        case
    ]
    for model in results[case]:
        np.testing.assert_array_equal(model.coef_, results[case][0].coef_)
        assert model.solution_.objective == pytest.approx(expected.solution_.objective, rel=1e-6)
    if "sparse" not in name:
        np.testing.assert_allclose(
            model.coef_, expected.coef_, atol=1e-4 if name == "tall" else 1e-7
        )


@pytest.mark.parametrize("case", ["ordinal", "ordinal chunks"])
def test_every_rank_has_the_ordinal_estimates_of_polr(results, case):
    assert len(results[case]) == ranks.RANK_COUNT
    for model in results[case]:
        np.testing.assert_allclose(model.coef_, HOUSING_COEF, atol=1e-7)
        np.testing.assert_allclose(model.thresholds_, HOUSING_THRESHOLDS, atol=1e-7)


@pytest.mark.parametrize(
    ("case", "tolerance"),
    [
        ("uneven shards", 1e-5),
        ("L-BFGS", 1e-4),
        ("uneven batch counts", 0.02),
        ("DistributedSampler", 0.02),
    ],
)
def test_ddp_training_reaches_the_estimators_fit(results, case, tolerance):
    expected = LogisticRegression(alpha=ranks.DDP_ALPHA).fit(*ranks.get_ddp_rows())
    for weight, history in results[case]:
        np.testing.assert_allclose(weight, expected.coef_, atol=tolerance)
        assert history.loss[-1] == pytest.approx(expected.solution_.objective / 301, rel=tolerance)


def test_ddp_ranks_stop_in_the_epoch_of_one_process(results):
    expected_weight, expected = ranks.train_module("early stopping", ranks.get_ddp_rows())
    assert len(expected.loss) < 300
    for weight, history in results["early stopping"]:
        np.testing.assert_allclose(history.validation_loss, expected.validation_loss)
        np.testing.assert_allclose(weight, expected_weight)


def test_a_callback_on_one_rank_stops_every_rank(results):
    assert results["callbacks"] == [1] * ranks.RANK_COUNT


def test_inference_is_that_of_one_process(results):
    X, y, weights = ranks.make_rows("multinomial")
    model = LogisticRegression(alpha=0).fit(X, y, weights)
    options = {"sample_weight": weights, "weight_kind": "frequency"}
    expected = ranks.summarize(infer(model, X, y, cov="HC3", **options))
    for rank_summary in results["infer"]:
        for actual_value, expected_value in zip(rank_summary, expected, strict=True):
            np.testing.assert_allclose(actual_value, expected_value, rtol=1e-5)
    clustered = infer(model, X, y, cluster=np.arange(300) % 20, **options)
    np.testing.assert_allclose([se for se, _ in results["clusters"]], [clustered.se] * 3, rtol=1e-6)
    assert results["clusters"][0][1] == str(clustered)


def test_every_rank_warns_of_collinearity_and_separation(results):
    for collinearity, separation in results["no estimate"]:
        assert "columns 0, 1, 4, so column 4" in collinearity
        assert "rows by column 5," in separation


@pytest.mark.parametrize(
    ("error_case", "message"),
    [
        ("NaN", "Rank 2: X contains NaN in column 2, row 7"),
        ("columns", "Rank 2: X has 3 columns, and 4 elsewhere"),
        ("labels", "Rank 2: y has 199 labels"),
        ("alpha", "Rank 1 has alpha=2, but rank 0 has 1"),
        ("source", "Rank 2: The source changed"),
    ],
)
def test_invalid_input_on_one_rank_raises_the_same_error_on_all(results, error_case, message):
    [(error_type, text)] = {(type(error), str(error)) for error in results[error_case]}
    assert (error_type, text[: len(message)]) == (InputError, message)


def test_one_all_reduce_for_each_pass_and_one_for_the_sizes(results):
    assert all(count == pass_count + 1 for count, pass_count in results["all-reduces"])


def test_the_other_ranks_raise_when_one_dies(results):
    assert [type(error) for error in results["rank failure"]] == [RankError] * 2


def test_a_process_group_is_required():
    with pytest.raises(InputError, match="torchrun"):
        distributed.fit(LogisticRegression(), *make_table())
