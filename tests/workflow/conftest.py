import pytest

import torchlogit
from torchlogit.workflow import fitting


@pytest.fixture
def fit_with_data(monkeypatch):
    """Return a `fit` that returns the model and the `PreparedData` that it was trained on."""
    prepared, prepare_data = [], fitting.prepare_data

    def record_data(*arguments):
        prepared.append(prepare_data(*arguments))
        return prepared[-1]

    monkeypatch.setattr(fitting, "prepare_data", record_data)
    return lambda *arguments, **options: (torchlogit.fit(*arguments, **options), prepared[-1])
