"""Inspect an arbitrary module, and change its mode or state temporarily."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from torchlogit.common.errors import InputError
from torchlogit.nn.inputs import RowIndexer, clone_if_inference, unwrap_module
from torchlogit.nn.modules import MLP, Classifier, Logistic, LogitConvention

_PROBE_ROW_COUNT = 7  # The test batch's size: small, and unlikely to equal the class count.
# Autograd nodes that change only the shape or the dtype, by the prefixes of their names.
_SHAPE_OPERATIONS = (
    "Squeeze",
    "Unsqueeze",
    "View",
    "UnsafeView",
    "Select",
    "Slice",
    "ToCopy",
    "Clone",
)
_SOFTMAX_SUM_TOLERANCE = 1e-5  # Above the rounding error of a float32 softmax.
_MULTILABEL_ATTRIBUTE = "_torchlogit_multilabel"  # For a module that holds no `Classifier`.


def infer_convention(module: nn.Module, X: Tensor, needs_logits: bool) -> LogitConvention:
    """Run `module` on the first rows of `X`, and infer its `LogitConvention` from the output.

    The module's state and the random number generators do not change. With `needs_logits`, a module
    that returns probabilities is an error.
    """
    if isinstance(module, Logistic | MLP):
        if X.ndim != 2 or X.shape[1] != module.in_features:
            raise InputError(
                f"The module takes rows of {module.in_features} features, but X has shape "
                f"{tuple(X.shape)}."
            )
        if type(module) in (Logistic, MLP):  # A subclass may return something else.
            return module.convention
    rows = RowIndexer(X)[:_PROBE_ROW_COUNT]
    # Compiled code would hide its last operation, and be compiled again for this shape.
    eager_mode = torch.compiler.set_stance("force_eager")
    is_inference = any(p.is_inference() for p in module.parameters() if not nn.parameter.is_lazy(p))
    with (
        evaluation_mode(module),
        eager_mode,
        torch.inference_mode(is_inference),
        torch.enable_grad(),
    ):
        rows = clone_if_inference(rows)
        is_frozen = not any(p.requires_grad for p in module.parameters())
        if is_frozen and rows.is_floating_point() and rows.layout == torch.strided:
            # `_find_final_activation` needs an autograd graph, which frozen parameters do not give.
            rows = rows.detach().requires_grad_().clone()
        try:
            logits = module(rows)
        except (RuntimeError, IndexError) as error:
            raise InputError(
                f"The module fails on X, of shape {tuple(X.shape)} and {X.dtype}: {error}"
            ) from error
    output_count = _count_outputs(logits, len(rows))
    if needs_logits and (activation := _find_final_activation(logits)):
        raise InputError(
            f"The module ends in a {activation}, so it returns probabilities where logits are "
            f"needed. Remove that {activation}: it would be applied twice."
        )
    return LogitConvention(output_count, is_multilabel(module, output_count))


def _count_outputs(logits: object, row_count: int) -> int:
    """Check a module's output for `row_count` rows, and return the number of logits in a row."""
    if not (isinstance(logits, Tensor) and logits.is_floating_point()):
        actual = logits.dtype if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"The module must return a tensor of logits, but it returned {actual}.")
    if logits.ndim > 2 or (len(logits) if logits.ndim else 1) != row_count:
        raise InputError(
            f"For {row_count} rows the module must return logits of shape ({row_count},) or "
            f"({row_count}, classes), but they are {tuple(logits.shape)}."
        )
    return logits.numel() // row_count


def _find_final_activation(output: Tensor) -> str | None:
    """Return "sigmoid" or "softmax" if the autograd graph or the row sums show that activation.

    A log-softmax gives None: it is idempotent, so its output is valid as logits.
    """
    node: Any = output.grad_fn
    while node is not None and node.name().startswith(_SHAPE_OPERATIONS):
        node = node.next_functions[0][0]
    for activation in "Sigmoid", "Softmax":
        if node is not None and node.name().startswith(activation):
            return activation.lower()
    if output.ndim == 2 and output.shape[1] > 1 and len(output) > 1 and (output >= 0).all():
        return "softmax" if ((output.sum(1) - 1).abs() < _SOFTMAX_SUM_TOLERANCE).all() else None
    return None


def is_multilabel(module: nn.Module, output_count: int) -> bool:
    """Return whether each of the module's `output_count` logits is an independent binary label."""
    if classifiers := _find_classifiers(module, output_count):
        return classifiers[0].multilabel
    return bool(getattr(unwrap_module(module), _MULTILABEL_ATTRIBUTE, False))


def set_multilabel(module: nn.Module, output_count: int, multilabel: bool) -> None:
    """Record on `module` the value that `is_multilabel` returns."""
    classifiers = _find_classifiers(module, output_count)
    for classifier in classifiers:
        classifier.multilabel = multilabel
    if not classifiers and multilabel != is_multilabel(module, output_count):
        setattr(unwrap_module(module), _MULTILABEL_ATTRIBUTE, multilabel)


def _find_classifiers(module: nn.Module, output_count: int) -> list[Classifier]:
    """Return the submodules that may produce the logits: `module` itself, its head, or both."""
    return [
        submodule
        for submodule in module.modules()
        if isinstance(submodule, Classifier) and submodule.convention.output_count == output_count
    ]


@contextmanager
def training_mode(module: nn.Module) -> Iterator[None]:
    """Put `module` in training mode. If it already is, each submodule keeps its own mode."""
    was_training = module.training
    if not was_training:
        module.train()
    try:
        yield
    finally:
        if not was_training:
            module.eval()


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Put `module` in evaluation mode, and afterwards restore the mode of each submodule."""
    training_submodules = [submodule for submodule in module.modules() if submodule.training]
    with suppress(NotImplementedError):  # An exported module has only one mode.
        module.eval()
    try:
        yield
    finally:
        for submodule in training_submodules:
            submodule.training = True


class StateSnapshot:
    """A copy of a module's parameters and buffers."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.update()

    def update(self) -> None:
        state = self._module.state_dict()
        for name, value in state.items():
            state[name] = value.clone() if isinstance(value, Tensor) else deepcopy(value)
        self._state = state

    def restore(self) -> None:
        self._module.load_state_dict(self._state)
        torch.clear_autocast_cache()  # It holds low-precision copies of the replaced weights.
