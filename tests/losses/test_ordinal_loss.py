"""The ordinal loss and its row sums, against autograd on the textbook formula."""

import math

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose

from torchlogit.backends import as_matrix, dispatch, resolve_device
from torchlogit.backends.cpu import base
from torchlogit.common.arrays import to_device
from torchlogit.losses import LossCapability, OrdinalLoss
from torchlogit.matrices import Scaling
from torchlogit.objective.rows import RawBatch

ROW_COUNT, FEATURE_COUNT = 300, 3


@pytest.fixture(params=["kernel", "no kernel", "torch"])
def device(request, monkeypatch):
    if request.param == "no kernel":
        monkeypatch.delitem(base._LOSS_KERNELS, "ordinal")
    if request.param == "torch":
        monkeypatch.setattr(dispatch, "COMPILED_DEVICES", set())
    return resolve_device(None)


def create_row_sums(device, X, labels, class_count, weights=None, offsets=None):
    scaling = Scaling(np.zeros(X.shape[1]), np.ones(X.shape[1]), True).to_device(device)
    arrays = (
        x if x is None else to_device(x, device) for x in (np.int32(labels), weights, offsets)
    )
    return RawBatch(as_matrix(X, device), *arrays).standardize(OrdinalLoss(class_count), 1, scaling)


@pytest.mark.parametrize("container", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize("class_count", [3, 6])
def test_row_sums_equal_autograd(device, class_count, container):
    rng = np.random.default_rng(0)
    X, offsets = rng.normal(size=(ROW_COUNT, FEATURE_COUNT)), rng.normal(size=(1, ROW_COUNT))
    labels, weights = rng.integers(class_count, size=ROW_COUNT), rng.random(ROW_COUNT) + 0.1
    parameters = np.r_[rng.normal(size=FEATURE_COUNT), rng.random(class_count - 2) * 2, 0.7]
    direction = rng.normal(size=len(parameters))

    def compute_loss(parameters):
        coef, gaps, intercept = parameters.split([FEATURE_COUNT, class_count - 2, 1])
        logits = torch.tensor(X) @ coef + intercept + torch.tensor(offsets[0])
        thresholds = torch.nn.functional.pad(gaps.cumsum(0), (1, 0))
        cumulative = (thresholds - logits[:, None]).sigmoid()
        ones = torch.ones(ROW_COUNT, 1)
        probabilities = cumulative.diff(prepend=0 * ones, append=ones)
        return -probabilities[np.arange(ROW_COUNT), labels].log() @ torch.tensor(weights)

    gradient, loss = torch.func.grad_and_value(compute_loss)(torch.tensor(parameters))
    hessian = torch.autograd.functional.hessian(compute_loss, torch.tensor(parameters)).numpy()
    sums = create_row_sums(device, container(X), labels, class_count, weights, offsets)
    actual = sums.evaluate(to_device(parameters[None], device), "float64")
    assert actual.losses == pytest.approx([loss.item()], rel=1e-12)
    assert_allclose(actual.gradient[0], gradient, rtol=1e-9)
    product = sums.hessian_vector_product(to_device(direction[None], device), "float64")
    for curvature, expected in [
        (product[0], hessian @ direction),
        (sums.compute_hessian("float64"), hessian),
        (sums.compute_pooled_gram("float64"), hessian),
        (sums.compute_pooled_diagonal(), hessian.diagonal()),
        (sums.compute_curvature_sums("float64")[0], hessian[-1]),
    ]:
        assert_allclose(curvature, expected, atol=1e-6 * abs(expected).max())


@pytest.mark.parametrize(
    ("logit", "gap", "expected"),
    [
        (150.0, 1.0, 149 - math.log1p(-math.exp(-1))),  # Both cumulative probabilities are near 0.
        (-150.0, 1.0, 150 - math.log1p(-math.exp(-1))),  # Both round to 1.
        (0.0, 1e-30, math.log(4e30)),  # They are equal in float64.
        (50.0, 100.0, 2 * math.exp(-50)),  # The probability rounds to 1.
        (0.0, 0.0, math.inf),
        (0.0, -1.0, math.inf),
    ],
)
def test_loss_of_a_middle_class_does_not_cancel(device, logit, gap, expected):
    sums = create_row_sums(device, np.zeros((1, 1)), [1], class_count=3)
    result = sums.evaluate(to_device(np.array([[0, gap, logit]]), device), "float64")
    assert result.losses == pytest.approx([expected], rel=1e-12, abs=0)
    assert np.isfinite(result.gradient.tolist()).all()


def test_null_parameters_reproduce_the_class_frequencies():
    loss, totals = OrdinalLoss(5), np.array([1e-9, 3, 1e-12, 2, 1e-7])
    layout = loss.create_layout(feature_count=2, has_intercept=True)
    linear, gaps = layout.split(loss.create_null_parameters(layout, totals, [0.5]))
    probabilities = loss.predict_probabilities(linear[:, -1:] + 0.5, gaps)[:, 0]
    assert_allclose(probabilities, totals / totals.sum(), rtol=1e-12)


def test_no_specialized_solver_supports_it():
    assert OrdinalLoss(3).capabilities == LossCapability.NONE
