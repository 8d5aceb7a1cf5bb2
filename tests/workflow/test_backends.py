"""A table gives the same model with NumPy, which fits small tables, as with the kernels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from tabular import make_mixed_loans

import torchlogit
from torchlogit.backends.cpu import NumbaSparse, NumpyDense
from torchlogit.data import dataset
from torchlogit.workflow import logistic


@pytest.mark.parametrize("l1_ratio", [0, 0.5])
@pytest.mark.parametrize("classes", [("bad", "good"), ("bad", "fair", "good")])
def test_both_backends_reach_the_minimum(monkeypatch, classes, l1_ratio):
    frame, models, final_rows = make_mixed_loans(classes), [], []

    def record_rows(rows, tuning, options):
        final_rows.append(rows)
        return logistic.fit_logistic(rows, tuning, options=options)

    monkeypatch.setattr("torchlogit.workflow.training.fit_logistic", record_rows)
    for limit, matrix_type in (dataset.MAX_NUMPY_WORK, NumpyDense), (0, NumbaSparse):
        monkeypatch.setattr(dataset, "MAX_NUMPY_WORK", limit)
        models.append(model := torchlogit.fit(frame, "outcome", l1_ratio=l1_ratio))
        rows = final_rows[-1]
        assert isinstance(rows.build_dataset().matrix, matrix_type)

        # The KKT conditions, from the definition of the objective.
        [layer], alpha = model.predictor.layers, model.tuning.alpha
        output_count = len(layer.bias)
        logits = np.pad(
            rows.matrix @ layer.weight + layer.bias, [(0, 0), (int(output_count == 1), 0)]
        )
        residuals = softmax(logits, 1) - np.eye(len(classes))[rows.class_codes]
        gradient = rows.matrix.T @ residuals[:, -output_count:]
        gradient += alpha * (1 - l1_ratio) * layer.weight
        l1_weight = alpha * l1_ratio
        expected = np.where(
            layer.weight, -l1_weight * np.sign(layer.weight), gradient.clip(-l1_weight, l1_weight)
        )
        assert_allclose(gradient, expected, atol=1e-6)
        assert_allclose(residuals.sum(0), 0, atol=1e-6)
    assert models[0].tuning.alpha == models[1].tuning.alpha
    assert_allclose(models[0].tuning.losses, models[1].tuning.losses, rtol=1e-7)
