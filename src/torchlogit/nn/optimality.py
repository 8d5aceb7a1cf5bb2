"""Compare a trained `Logistic` with the exact fit: the minimizer that `fit_model` computes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchlogit.common.arrays import to_device
from torchlogit.common.errors import InputError
from torchlogit.data import Dataset, batch_tensor_loader, build_dataset
from torchlogit.fitting import FitOptions, build_penalty, fit_model, issue_warnings, validate_alpha
from torchlogit.nn.inputs import ColumnAligner, TensorPair, as_class_indices, read_pair, read_source
from torchlogit.nn.modules import Logistic, LogitConvention


@dataclass(frozen=True)
class Gap:
    """A module's objective (the summed loss plus the penalty), and that objective's minimum."""

    objective: float
    minimum: float
    excess: float
    """(objective - minimum) / minimum"""
    largest_probability_error: float
    """The largest absolute difference from the exact fit's probabilities, over rows and classes."""


def validate_linear_module(module: object) -> None:
    if not isinstance(module, Logistic):
        raise InputError(f"Only a Logistic has an exact optimum, not a {type(module).__name__}.")


def optimality_gap(module: Logistic, data: Any, *, alpha: float = 0.0) -> Gap:
    """Compare `module` with the exact fit to `data`, which is a pair (X, y) or a DataLoader.

    `alpha` is the L2 penalty of `LogisticRegression`.
    """
    validate_linear_module(module)
    if module.multilabel:
        raise InputError("The exact fit takes one class for each row, but multilabel is True.")
    alpha = validate_alpha(alpha)
    X, y = _concatenate_batches(data, ColumnAligner(module))
    if X.shape[1:] != (module.in_features,):
        raise InputError(
            f"The module takes rows of {module.in_features} features, but X has shape "
            f"{tuple(X.shape)}."
        )
    labels = as_class_indices(y.reshape(len(y)), module.classes).to(X.device)
    if len(absent_classes := (labels.bincount(minlength=module.classes) == 0).nonzero()):
        raise InputError(
            f"Class {int(absent_classes[0])} has no rows, so there is no finite optimum."
        )

    dataset = build_dataset(X, labels, streaming=False)
    # Two logits can split the binary weight w into -w/2 and w/2, which halves its penalty.
    penalty = build_penalty(dataset, alpha / 2 if module.out_features == 2 else alpha)
    exact = fit_model(dataset, penalty, FitOptions(fit_intercept=module.bias is not None))
    issue_warnings(exact.diagnostics)
    coefficients = exact.coefficients
    optimal = _compute_log_probabilities(dataset, coefficients.coef, coefficients.intercept)

    weight = module.weight.detach().double()
    bias = weight.new_zeros(len(weight)) if module.bias is None else module.bias.detach().double()
    actual = _compute_log_probabilities(dataset, weight, bias)
    loss = -actual.gather(1, labels[:, None].to(actual.device)).sum().item()
    objective = loss + alpha / 2 * weight.square().sum().item()
    minimum = min(exact.solution.objective, objective)
    excess = objective / minimum - 1 if minimum else math.inf
    return Gap(objective, minimum, excess, (actual.exp() - optimal.exp()).abs().max().item())


def _compute_log_probabilities(dataset: Dataset, weight: Any, bias: Any) -> Tensor:
    """Return a linear model's log probabilities in float64, without converting the matrix."""
    logits = dataset.matrix.matmul(dataset.to_device(weight)) + dataset.to_device(bias)
    logits = to_device(logits, torch.device(logits.device))
    return LogitConvention(len(weight)).compute_log_probabilities(logits.squeeze(1))


def _concatenate_batches(data: Any, aligner: ColumnAligner) -> TensorPair:
    source = read_source(data, "data", aligner)
    if isinstance(source, tuple):
        return source
    pairs = [read_pair(x, "Each batch of data", aligner) for x in batch_tensor_loader(source)]
    if not pairs:
        raise InputError("data yielded no batch.")
    inputs, labels = zip(*pairs, strict=True)
    matrices = [X if X.layout == torch.strided else X.to_sparse_coo() for X in inputs]
    return torch.cat(matrices), torch.cat(labels)
