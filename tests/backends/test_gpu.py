"""The Triton kernel against the reference formulas, and the synchronizations of a GPU fit."""

import warnings

import numpy as np
import pytest
import torch
from markers import needs_cuda
from oracle import assert_exact
from problems import draw_hard_problem, make_table

from torchlogit import InputError, LogisticRegression
from torchlogit.backends.torch import TorchDense, TritonDense, triton_dense
from torchlogit.losses import create_log_loss
from torchlogit.objective.rows import RawBatch

pytestmark = needs_cuda


@pytest.fixture(autouse=True)
def use_triton_for_any_size(monkeypatch):
    monkeypatch.setattr(triton_dense, "MIN_TRITON_ELEMENTS", 0)


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("class_count", [2, 37])
def test_kernel_equals_the_reference_formulas(class_count, is_weighted, precision):
    X, y = (torch.tensor(x, device="cuda") for x in make_table(1001, 21, class_count))
    loss, options = create_log_loss(class_count), {"dtype": X.dtype, "device": "cuda"}
    parameters = torch.randn(loss.output_count, 22 - is_weighted, **options)
    values, weights, offsets = X.float(), None, None
    if is_weighted:  # Also with offsets, large column-major values and no intercept.
        values, parameters = (X + 1e3).T.contiguous().T, parameters / 1000
        weights = torch.arange(1001, **options) % 4
        offsets = torch.randn(loss.output_count, 1001, **options) * 99

    def compute_sums(matrix_class):
        batch, _ = RawBatch(matrix_class(values), y.int(), weights, offsets).drop_zero_weight_rows()
        scaling = batch.matrix.estimate_scaling(batch.select_typical_rows(), not is_weighted, 0.03)
        rows = batch.standardize(loss, 1, scaling)
        gradient, *scalars = rows.evaluate(parameters, precision)
        gram = rows.compute_pooled_gram(precision)
        return gradient, parameters.new_tensor(scalars), rows.cached_logits, gram

    tolerances = [1e-11, 1e-7, 1e-6, 1e-6] if precision == "float64" else [1e-4] * 3 + [1e-2]
    for actual, expected, tolerance in zip(
        compute_sums(TritonDense), compute_sums(TorchDense), tolerances, strict=True
    ):
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("seed", range(2, 12))
def test_combined_numerical_difficulties(algorithm, seed):
    X, y, params, fit = draw_hard_problem(seed, rows=(60, 200), columns=(3,))
    params["alpha"] = params["alpha"] or 1e-3
    assert_exact(LogisticRegression(**params, device="cuda").fit(X, y, **fit), X, y, **fit)


@pytest.mark.parametrize("class_count", [2, 3])
def test_nan_is_found(class_count):
    X, y = (torch.tensor(x, device="cuda") for x in make_table(classes=class_count))
    X[77, 1] = torch.nan
    with pytest.raises(InputError, match="column 1, row 77"):
        LogisticRegression().fit(X, y)


@pytest.mark.parametrize("label_dtype", [torch.int64, torch.float32, torch.bool])
def test_each_iteration_synchronizes_at_most_eight_times(label_dtype):
    X, y = make_table(2000, 8)
    rows = torch.tensor(X, device="cuda"), torch.tensor(y, device="cuda").to(label_dtype)

    def count_synchronizations(**options):
        with warnings.catch_warnings(record=True, action="always") as records:
            torch.cuda.set_sync_debug_mode("warn")
            model = LogisticRegression(**options).fit(*rows)
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in records), model

    (after_one, _), (after_three, _) = (count_synchronizations(max_iter=x) for x in (1, 3))
    assert (after_three - after_one) / 2 <= 8
    np.testing.assert_allclose(
        count_synchronizations()[1].coef_, LogisticRegression().fit(X, y).coef_, atol=1e-7
    )
