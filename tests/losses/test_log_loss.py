"""The reference formulas of the log loss, against autograd, on tensors and on NumPy arrays."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from torchlogit.losses import ParameterLayout, create_log_loss

pytestmark = pytest.mark.parametrize("convert", [np.array, torch.tensor], ids=["numpy", "torch"])


def add_reference_class(logits):
    return torch.cat([0 * logits, logits], 1) if logits.shape[1] == 1 else logits


@pytest.mark.parametrize("class_count", [2, 4])
def test_derivatives_equal_autograd_over_a_batch(convert, class_count):
    loss, rng = create_log_loss(class_count), np.random.default_rng(0)
    logits, change = rng.normal(size=(2, 3, loss.output_count, 50)) * 4
    labels = rng.integers(class_count, size=(3, 50))

    def compute_losses(logits):
        targets = torch.tensor(labels)
        return torch.nn.functional.cross_entropy(
            add_reference_class(logits), targets, reduction="none"
        )

    compute_gradient = torch.func.grad(lambda logits: compute_losses(logits).sum())
    gradient, multiply = torch.func.vjp(compute_gradient, torch.tensor(logits))
    losses, residuals, cached_logits = loss.differentiate(convert(logits), convert(labels))
    product = loss.create_hessian_product(cached_logits, convert(labels))(convert(change))
    assert_allclose(losses, compute_losses(torch.tensor(logits)), atol=1e-12)
    assert_allclose(residuals, gradient, atol=1e-12)
    assert_allclose(product, multiply(torch.tensor(change))[0], atol=1e-12)
    probabilities = add_reference_class(torch.tensor(logits)).softmax(1)
    assert_allclose(loss.predict_probabilities(convert(logits)), probabilities, rtol=1e-12)


@pytest.mark.parametrize("class_count", [2, 4])
def test_null_parameters_reproduce_the_class_frequencies(convert, class_count):
    loss, totals = create_log_loss(class_count), np.arange(1.0, class_count + 1)
    offsets = np.arange(loss.output_count) + 0.5
    parameters = loss.create_null_parameters(loss.create_layout(3, True), totals, offsets)
    probabilities = loss.predict_probabilities(convert(parameters[:, -1:] + offsets[:, None]))
    assert_allclose(probabilities[:, 0], totals / totals.sum())
    assert not parameters[:, :-1].any()


def test_layout_keeps_the_intercept_last(convert):
    layout = ParameterLayout(feature_count=2, has_intercept=True, class_count=4, extra_count=2)
    linear, extra = layout.split(convert([[1.0, 2, 3, 4, 5]]))
    assert (linear.tolist(), extra.tolist()) == ([[1, 2, 5]], [3, 4])
    assert layout.join(linear, extra).tolist() == [[1, 2, 3, 4, 5]]
