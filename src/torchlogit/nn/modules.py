"""`Logistic` and `MLP`: classifiers that return logits, and convert them to predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
lazy from narwhals.dependencies import is_pandas_series

from torchlogit.common.errors import InputError, validate_integer
from torchlogit.nn.inputs import (
    ColumnAligner,
    FeatureNamesMixin,
    as_class_indices,
    as_tensor,
    validate_probabilities,
)
lazy from torchlogit.backends import as_host_array

_MULTILABEL_KEY = "is_multilabel"


@dataclass(frozen=True)
class LogitConvention:
    """The meaning of a module's outputs: one binary logit, softmax logits, or multilabel logits.

    Logits have the shape (...) for one output, and otherwise (..., outputs). Labels have the shape
    (...), or (..., outputs) if each output is an independent binary label.
    """

    output_count: int
    is_multilabel: bool = False

    @property
    def class_count(self) -> int:
        return max(self.output_count, 2)

    @property
    def uses_sigmoid(self) -> bool:
        return self.output_count == 1 or self.is_multilabel

    def convert_labels(self, labels: Tensor, dtype: torch.dtype) -> Tensor:
        """Return `labels` in the dtype that PyTorch's loss expects for logits of `dtype`."""
        return labels.to(dtype) if self.uses_sigmoid else labels.long()

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the mean cross entropy."""
        if self.uses_sigmoid:
            return functional.binary_cross_entropy_with_logits(logits, targets)
        if logits.ndim != 2:
            logits, targets = logits.reshape(-1, self.output_count), targets.reshape(-1)
        return functional.cross_entropy(logits, targets)

    def compute_log_probabilities(self, logits: Tensor) -> Tensor:
        if self.output_count == 1:
            return functional.logsigmoid(torch.stack([-logits, logits], -1))
        return functional.logsigmoid(logits) if self.is_multilabel else logits.log_softmax(-1)

    def predict_labels(self, logits: Tensor) -> Tensor:
        return (logits > 0).long() if self.uses_sigmoid else logits.argmax(-1)


class Classifier(FeatureNamesMixin, nn.Module):
    """The base of modules whose logits are (rows,) for one output, or else (rows, classes)."""

    convention: LogitConvention

    @property
    def classes(self) -> int:
        """The number of classes."""
        return self.convention.class_count

    @property
    def multilabel(self) -> bool:
        """Whether each logit is an independent binary label. `train` sets this from its labels."""
        return self.convention.is_multilabel

    @multilabel.setter
    def multilabel(self, multilabel: bool) -> None:
        self.convention = replace(self.convention, is_multilabel=multilabel)

    def loss(self, logits: Tensor, y: Any) -> Tensor:
        """Return the mean log loss of this module's `logits`, for zero-based class labels `y`."""
        convention = self.convention
        if not isinstance(y, Tensor):
            y = as_tensor(y, "y").to(logits.device)
        expected_shape = y.shape if convention.uses_sigmoid else (*y.shape, convention.output_count)
        if logits.shape != expected_shape:
            expected = "1 logit" if convention.uses_sigmoid else f"{convention.output_count} logits"
            raise InputError(
                f"This module gives {expected} for each label, but logits has shape "
                f"{tuple(logits.shape)} and y has {tuple(y.shape)}."
            )
        if not torch.compiler.is_compiling():  # A compiled graph cannot branch on values.
            if self.multilabel:
                validate_probabilities(y)
            else:
                as_class_indices(y, self.classes)
        return convention.compute_loss(logits, convention.convert_labels(y, logits.dtype))

    def predict_log_proba(self, X: Any) -> Tensor:
        """Return the logarithm of `predict_proba`, which is finite even where that rounds to 0."""
        return self.convention.compute_log_probabilities(self._compute_logits(X))

    def predict_proba(self, X: Any) -> Tensor:
        """Return probabilities of shape (rows, classes). If `multilabel`, each is a sigmoid."""
        return self.predict_log_proba(X).exp()

    def predict(self, X: Any) -> Tensor:
        """Return the most probable class of each row or, if `multilabel`, a matrix of 0 and 1."""
        return self.convention.predict_labels(self._compute_logits(X))

    def _compute_logits(self, X: Any) -> Tensor:
        if self.feature_names and is_pandas_series(X):  # One row, whose index holds the names.
            return self._compute_logits(X.to_frame().T)[0]
        if not isinstance(X, Tensor):
            X = as_tensor(ColumnAligner(self).align(X), "X").to(next(self.parameters()).device)
        return self(X)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Save the column names as metadata, so only a multilabel module has an extra key."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.multilabel:
            destination[prefix + _MULTILABEL_KEY] = torch.ones((), device="cpu")
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        if self.feature_names is not None:
            # Plain values, which torch.load accepts with weights_only=True.
            metadata["feature_names"] = [
                int(name) if isinstance(name, Integral) else str(name)
                for name in self.feature_names
            ]

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        if state.pop(prefix + _MULTILABEL_KEY, None) is not None:  # `state` is PyTorch's copy.
            self.multilabel = True
        self.feature_names = metadata.get("feature_names", self.feature_names)
        super()._load_from_state_dict(state, prefix, metadata, *args)


class Logistic(Classifier, nn.Linear):
    """Logistic regression, as an `nn.Linear` that accepts dense or sparse rows of any dtype.

    Two classes have one logit, unless `logits=2`. With `multilabel`, each of the `classes` is an
    independent binary label.
    """

    def __init__(
        self,
        in_features: int,
        classes: int = 2,
        *,
        logits: int | None = None,
        multilabel: bool = False,
        bias: bool = True,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        convention = _create_convention(classes, logits, multilabel)
        validate_integer("in_features", in_features, 1)
        super().__init__(in_features, convention.output_count, bias, device, dtype)
        self.convention = convention

    @classmethod
    def from_weights(cls, weight: Any, bias: Any) -> Self:
        """Return a module with copies of `weight` (outputs, features) and `bias` (outputs,)."""
        weight = as_tensor(weight, "weight")
        output_count, feature_count = weight.shape
        module = cls(
            feature_count,
            max(output_count, 2),
            logits=output_count,
            bias=bias is not None,
            device="meta",  # Initialization on this device draws no random numbers.
        )
        module.weight = nn.Parameter(weight.detach().clone())
        if bias is not None:
            module.bias = nn.Parameter(as_tensor(bias, "bias").detach().clone())
        return module

    def forward(self, X: Tensor) -> Tensor:
        weight = self.weight
        logits = _apply_linear(_prepare_input(X, weight), weight, self.bias)
        return logits.squeeze(-1) if self.out_features == 1 else logits


class MLP(Classifier):
    """A multilayer perceptron: layers of the widths in `hidden`, and then a `Logistic` head."""

    def __init__(
        self,
        in_features: int,
        classes: int = 2,
        hidden: Sequence[int] = (16, 16),
        *,
        logits: int | None = None,
        multilabel: bool = False,
        activation: Callable[[], nn.Module] = nn.ReLU,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        validate_integer("in_features", in_features, 1)
        if not _is_module_factory(activation):
            raise InputError(
                "activation must be a class, such as nn.ReLU, or nn.Identity for none, but it is "
                f"{activation!r}."
            )
        widths = [in_features, *([hidden] if isinstance(hidden, Integral) else hidden)]
        self.body = nn.Sequential()
        for input_width, output_width in pairwise(widths):
            validate_integer("Each width in hidden", output_width, 1)
            layer = nn.Linear(input_width, output_width, device=device, dtype=dtype)
            self.body.extend([layer, activation()])
        self.head = Logistic(
            widths[-1], classes, logits=logits, multilabel=multilabel, device=device, dtype=dtype
        )
        self.in_features, self.convention = in_features, self.head.convention

    def forward(self, X: Tensor) -> Tensor:
        first_layer = self.body[0] if self.body else self.head
        X = _prepare_input(X, cast(Tensor, first_layer.weight))
        if X.layout == torch.strided:
            return self.head(self.body(X))
        with _SparseLinearMode():
            hidden = self.body(X)
        return self.head(hidden)


def _create_convention(classes: int, logits: int | None, multilabel: bool) -> LogitConvention:
    validate_integer("classes", classes, 2)
    default_count = 1 if classes == 2 and not multilabel else int(classes)
    if logits not in (None, default_count, classes):
        allowed = "1 or 2" if default_count == 1 else classes
        raise InputError(f"{classes} classes need {allowed} logits, but logits={logits!r}.")
    return LogitConvention(int(logits or default_count), bool(multilabel))


def _is_module_factory(factory: Any) -> bool:
    """Return whether calling `factory` without arguments creates a module."""
    try:
        return not isinstance(factory, nn.Module) and isinstance(factory(), nn.Module)
    except TypeError:
        return False


def _prepare_input(X: Tensor, weight: Tensor) -> Tensor:
    """Check the shape of `X` against a layer's `weight`, and return `X` in its dtype."""
    if not isinstance(X, Tensor):
        raise InputError(
            f"X must be a tensor, not {type(X).__name__}. Only the predict methods take arrays."
        )
    if X.shape[-1:] != weight.shape[1:]:
        raise InputError(
            f"The module takes rows of {weight.shape[1]} features, but X has shape "
            f"{tuple(X.shape)}."
        )
    return X if X.dtype == weight.dtype else X.to(weight.dtype)


def _apply_linear(X: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `functional.linear(X, weight, bias)`, with a faster backward pass for CSR input.

    PyTorch transposes a CSR matrix for every gradient, which takes far longer than the product.
    """
    is_host_csr = X.layout == torch.sparse_csr and X.is_cpu and X.ndim == 2 and not X.requires_grad
    if not (
        is_host_csr
        and X.element_size() >= torch.float32.itemsize  # SciPy has no half precision.
        and weight.requires_grad
        and torch.is_grad_enabled()
    ):
        return functional.linear(X, weight, bias)
    # As a decorator, `disable` would import the compiler together with this module.
    product: Tensor = torch.compiler.disable(_CsrProduct.apply)(X, weight.T, False)
    return product if bias is None else product + bias


class _SparseLinearMode(TorchFunctionMode):
    """Redirects `functional.linear` to `_apply_linear`, so layers can stay plain `nn.Linear`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3:
            return _apply_linear(*args)
        return func(*args, **(kwargs or {}))


class _CsrProduct(torch.autograd.Function):
    """X @ dense or X.T @ dense for a CSR matrix X, computed by SciPy."""

    @staticmethod
    def forward(X: Tensor, dense: Tensor, is_transposed: bool) -> Tensor:
        matrix = as_host_array(X)
        return torch.from_numpy((matrix.T if is_transposed else matrix) @ dense.numpy(force=True))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
        X, _, ctx.is_transposed = inputs
        ctx.save_for_backward(X)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor, None]:
        [X] = ctx.saved_tensors
        return None, _CsrProduct.apply(X, gradients[0], not ctx.is_transposed), None
