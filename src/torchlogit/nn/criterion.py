"""Compute a module's training loss, and check that its logits, loss and labels are compatible."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchlogit.common.errors import InputError
from torchlogit.nn.inputs import (
    ColumnAligner,
    InputPlacement,
    as_class_indices,
    clone_if_inference,
    unwrap_module,
    validate_finite,
    validate_probabilities,
)
from torchlogit.nn.introspection import infer_convention, set_multilabel
from torchlogit.nn.modules import Classifier, LogitConvention

type LossFunction = Callable[[Tensor, Tensor], Tensor]

_ROW_SUM_TOLERANCE = 0.05  # For class probabilities that were rounded, or stored in bfloat16.


class Criterion:
    """Computes a module's loss on a batch, and converts labels to the targets of that loss.

    The first call of `validate_batch` infers the module's `LogitConvention`, so it must precede
    `compute_loss` and `convert_labels`.
    """

    _convention: LogitConvention

    def __init__(self, module: nn.Module, loss: LossFunction | None) -> None:
        """With `loss=None`, the loss is the mean cross entropy that suits the module's logits."""
        if isinstance(loss, type) or not (loss is None or callable(loss)):
            raise InputError(
                f"loss must be a function of logits and labels, such as nn.CrossEntropyLoss(), "
                f"but it is {loss!r}."
            )
        self.module, self._custom_loss = module, loss
        self.placement, self.aligner = InputPlacement(module), ColumnAligner(module)
        self._is_sigmoid_loss = self._has_loss(
            nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits
        )
        self._is_softmax_loss = self._has_loss(nn.CrossEntropyLoss, functional.cross_entropy)
        self._has_convention = False

    def compute_loss(self, X: Tensor, targets: Tensor) -> Tensor:
        logits = self.module(X)
        if logits.ndim != 1 and self._convention.output_count == 1:
            logits = logits.reshape(-1)
        if self._custom_loss is None:
            return self._convention.compute_loss(logits, targets)
        return self._custom_loss(logits, targets)

    def compute_batch_weight(self, targets: Tensor) -> float:
        """Return the mean loss's denominator: the row count, or the rows' summed class weights."""
        loss = self._custom_loss
        if (
            not isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)
            or loss.weight is None
            or targets.is_floating_point()
        ):
            return len(targets)
        return loss.weight[targets[targets != loss.ignore_index]].sum().item()

    def validate_batch(self, X: Tensor, y: Tensor, name: str) -> None:
        """Check a batch against the module and the loss. `name` identifies it in error messages."""
        try:
            validate_finite(X)
            if not self._has_convention:
                self._initialize_convention(X, y)
            self._validate_labels(y)
            if not self._convention.is_multilabel and self._has_multilabel_targets(y):
                self._convention = replace(self._convention, is_multilabel=True)
        except InputError as error:
            raise InputError(f"In {name}: {error}") from error.__cause__

    def convert_labels(self, y: Tensor) -> Tensor:
        """Return `y` in the shape, in the dtype and on the device that the loss expects."""
        y = clone_if_inference(y.squeeze(1) if y.shape[1:] == (1,) else y).to(self.placement.device)
        # A custom loss may take real-valued targets, which must not be truncated to integers.
        are_class_labels = y.ndim == 1 and (self._is_softmax_loss or not y.is_floating_point())
        if self._custom_loss is None or are_class_labels:
            return self._convention.convert_labels(y, self.placement.dtype)
        if self._is_sigmoid_loss or self._is_softmax_loss:
            return y.to(self.placement.dtype)
        return self.placement.move(y)

    def update_module(self) -> None:
        """Store the column names and the multilabel flag on the module, for its predictions."""
        if self._has_convention:
            self.aligner.store_names()
            convention = self._convention
            set_multilabel(self.module, convention.output_count, convention.is_multilabel)

    def _has_loss(self, loss_class: type[nn.Module], loss_function: LossFunction) -> bool:
        return isinstance(self._custom_loss, loss_class) or self._custom_loss is loss_function

    def _initialize_convention(self, X: Tensor, y: Tensor) -> None:
        needs_logits = self._custom_loss is None or self._is_sigmoid_loss or self._is_softmax_loss
        convention = infer_convention(self.module, X, needs_logits)
        if self._is_softmax_loss or y.shape[1:] != (convention.output_count,):
            # The loss or the shape of `y` overrides a multilabel flag from earlier training.
            convention = replace(convention, is_multilabel=False)
        self._convention, self._has_convention = convention, True
        if self._is_softmax_loss and convention.output_count == 1:
            raise InputError(
                "The module gives one logit, whose softmax is always 1, so cross entropy cannot "
                "train it. Omit loss, or give the module two logits."
            )
        if isinstance(unwrap_module(self.module), Classifier) and (
            self._has_loss(nn.NLLLoss, functional.nll_loss)
            or self._has_loss(nn.BCELoss, functional.binary_cross_entropy)
        ):
            raise InputError(
                "This loss takes probabilities or their logarithms, but the module returns logits. "
                "Omit loss, or use CrossEntropyLoss or BCEWithLogitsLoss."
            )

    def _has_multilabel_targets(self, y: Tensor) -> bool:
        output_count = self._convention.output_count
        if self._is_softmax_loss or output_count == 1 or y.shape[1:] != (output_count,):
            return False
        if self._is_sigmoid_loss or self._has_loss(
            nn.MultiLabelSoftMarginLoss, functional.multilabel_soft_margin_loss
        ):
            return True
        # For an unknown loss, `y` is multilabel if it is in [0, 1] and some row does not sum to 1.
        # NaN or a negative integer marks a missing label.
        y = y.float()
        y = y.masked_fill(y.isnan() | ((y < 0) & (y == y.round())), 0)
        are_distributions = ((y.sum(1) - 1).abs() <= _ROW_SUM_TOLERANCE).all()
        return bool(((y >= 0) & (y <= 1)).all() and not are_distributions)

    def _validate_labels(self, y: Tensor) -> None:
        """Check `y` if the loss is a known one. Any other loss may define its own labels."""
        convention, is_default_loss = self._convention, self._custom_loss is None
        has_one_label_per_row = y.shape[1:] in ((), (1,))
        needs_class_labels = is_default_loss and not convention.is_multilabel
        if needs_class_labels and not has_one_label_per_row:
            raise InputError(
                f"y must hold one label for each row, but its shape is {tuple(y.shape)}. "
                "For one-hot labels, pass y.argmax(1). For multi-label targets, pass "
                "loss=nn.BCEWithLogitsLoss(), or a module with multilabel=True."
            )
        if needs_class_labels or (self._is_softmax_loss and has_one_label_per_row):
            ignore_index = getattr(self._custom_loss, "ignore_index", None)
            labels = y if ignore_index is None else y.where(y != ignore_index, 0)
            as_class_indices(labels, convention.class_count)
        elif is_default_loss or self._is_sigmoid_loss or self._is_softmax_loss:
            if y[0].numel() != convention.output_count or y.ndim > 2:
                raise InputError(
                    f"This loss needs a target for each of the module's {convention.output_count} "
                    f"logits, but y has shape {tuple(y.shape)}. For class labels, omit loss."
                )
            validate_probabilities(y)


def validate_loss_value(loss: object) -> None:
    """Check that the result of a loss function is a scalar with a gradient."""
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        actual = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(f"The loss must be a tensor of one number, such as a mean, not {actual}.")
    if torch.is_grad_enabled() and not loss.requires_grad:
        raise InputError(
            "The loss does not depend on any trainable parameter. Check it for an operation "
            "without a gradient, such as detach, argmax or a comparison."
        )
