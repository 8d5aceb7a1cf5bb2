"""`train`: a training loop for any module that returns logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn, optim

from torchlogit.common.errors import InputError, validate_integer
from torchlogit.common.progress import ProgressCallback, show_progress
from torchlogit.fitting import validate_alpha
from torchlogit.nn.batches import BatchIterator, Shard, create_batches, create_shard
from torchlogit.nn.criterion import Criterion, LossFunction, validate_loss_value
from torchlogit.nn.inputs import ROW_CHUNK_SIZE, count_rows, unwrap_module
from torchlogit.nn.introspection import StateSnapshot, evaluation_mode, training_mode
from torchlogit.nn.modules import Classifier, Logistic
from torchlogit.nn.optimality import Gap, optimality_gap, validate_linear_module
lazy from torchlogit.report import draw_losses

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type OptimizerChoice = str | optim.Optimizer | Callable[..., optim.Optimizer]

# The default learning rates, for standardized columns.
_ADAM_LEARNING_RATE, _SGD_LEARNING_RATE = 0.02, 0.1
# Full-batch training of a `Logistic` is convex and deterministic, so it tolerates a larger rate,
# which it needs to converge within the default `epochs`.
_CONVEX_ADAM_LEARNING_RATE = 0.1
# Adam changes every weight by about `lr`, so a step's effect on the logits grows with the number of
# features. Above this number, the convex rate decreases as 1 / sqrt(features).
_MAX_FULL_RATE_FEATURES = 64
_MAX_LISTED_PARAMETERS = 3  # In an error message.


@dataclass(frozen=True, repr=False)
class History:
    """The record of a training run.

    Attributes
    ----------
    loss : tuple of float
        Each epoch's mean training loss, measured before each step. It includes any penalty.
    validation_loss : tuple of float
        The mean validation loss after each epoch. It is empty without validation data.
    best_epoch : int
        The index of the epoch with the lowest validation loss, or of the last without validation.
    gap : Gap or None
        With `check_optimum`, the result of `optimality_gap`.
    """

    loss: tuple[float, ...]
    validation_loss: tuple[float, ...]
    best_epoch: int
    gap: Gap | None

    def plot(self, ax: Axes | None = None, label: str | None = None) -> Axes:
        """Draw the losses. To compare runs, give each a `label` and the same `ax`."""
        return draw_losses(self.loss, self.validation_loss, self.best_epoch, ax, label)

    def __repr__(self) -> str:
        parts = [f"{len(self.loss)} epochs", f"loss {self.loss[0]:.4g} to {self.loss[-1]:.4g}"]
        if self.validation_loss:
            best_loss = self.validation_loss[self.best_epoch]
            parts.append(f"best validation loss {best_loss:.4g} in epoch {self.best_epoch}")
        if self.gap:
            parts.append(f"{self.gap.excess:.2g} (relative) above the optimum")
        return f"History({', '.join(parts)})"


def train(
    module: nn.Module,
    data: Any,
    *,
    validation: Any = None,
    epochs: int = 200,
    batch_size: int | None = None,
    optimizer: OptimizerChoice = "adam",
    lr: float | None = None,
    momentum: float | None = None,
    loss: LossFunction | None = None,
    alpha: float = 0.0,
    patience: int | None = None,
    seed: int = 0,
    progress: bool = False,
    check_optimum: bool = False,
) -> History:
    """Train, in place, any module that returns logits.

    Parameters
    ----------
    data, validation : a pair (X, y) of tensors or arrays, or a DataLoader of such pairs
        With `validation`, the module ends in the state that had the lowest loss on it.
    batch_size : int or None
        By default each epoch is one step on all rows.
    optimizer : "adam", "sgd", an optimizer, or an optimizer class
    lr, momentum : float or None
        `lr` is 0.1 for "sgd". For "adam" it is 0.02, or up to 0.1 on a `Logistic` in full batches.
    loss : a function of logits and labels, or None
        By default the mean log loss.
    alpha : float
        The L2 penalty of `LogisticRegression`, on every weight matrix and on no bias: the term
        alpha / (2 * rows) * sum(weight**2) is added to the mean loss. Under
        `DistributedDataParallel`, rows is the total over all ranks.
    patience : int or None
        Stop after this many epochs without a lower validation loss.
    seed : int
        The seed for shuffling a pair. PyTorch's global random number generator is not used.
    progress : bool
        Show a progress bar on standard error.
    check_optimum : bool
        Store the `optimality_gap` of a `Logistic` in `History.gap`.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"train takes an nn.Module, not {type(module).__name__}.")
    alpha = validate_alpha(alpha)
    validate_integer("epochs", epochs, 1)
    validate_integer("seed", seed, 0)
    if batch_size is not None:
        validate_integer("batch_size", batch_size, 1)
    if patience is not None:
        validate_integer("patience", patience, 1)
        if validation is None:
            raise InputError("patience needs validation data, since it counts epochs by its loss.")
    if check_optimum:
        validate_linear_module(module)
        if loss is not None:
            raise InputError("check_optimum=True supports only the default loss, so omit loss.")

    with torch.inference_mode(False), torch.enable_grad():
        criterion = Criterion(module, loss)
        batches = create_batches(data, "data", criterion, batch_size, int(seed))
        validation_batches = None
        if validation is not None:
            # An unknown module may need far more memory for each row than a Classifier does.
            size = (
                ROW_CHUNK_SIZE if isinstance(module, Classifier) else batch_size or ROW_CHUNK_SIZE
            )
            validation_batches = create_batches(validation, "validation", criterion, size, None)
        shard = create_shard(module, data, batches)
        is_full_batch = isinstance(batches, list) and (shard is None or shard.step_count == 1)
        optimizer = _create_optimizer(module, optimizer, lr, momentum, is_full_batch)
        l2_weight = alpha and alpha / (count_rows(data) if shard is None else shard.total_row_count)
        trainer = Trainer(criterion, optimizer, l2_weight, shard)
        with training_mode(module), show_progress(epochs, progress) as report_progress:
            try:
                history = trainer.run(
                    batches, validation_batches, epochs, patience, report_progress
                )
            finally:  # An interrupted run has changed the parameters too.
                criterion.update_module()
    if check_optimum:
        return replace(history, gap=optimality_gap(cast(Logistic, module), data, alpha=alpha))
    return history


class Trainer:
    """Minimizes the mean loss plus l2_weight / 2 * sum(weight**2), with early stopping."""

    def __init__(
        self,
        criterion: Criterion,
        optimizer: optim.Optimizer,
        l2_weight: float,
        shard: Shard | None,
    ) -> None:
        self._module, self._criterion = criterion.module, criterion
        self._optimizer, self._l2_weight, self._shard = optimizer, l2_weight, shard
        self._parameters = _list_optimized_parameters(optimizer)
        self._weights = [p for p in self._module.parameters() if p.requires_grad and p.ndim > 1]

    def run(
        self,
        batches: BatchIterator,
        validation_batches: BatchIterator | None,
        epochs: int,
        patience: int | None,
        report_progress: ProgressCallback,
    ) -> History:
        """Train for up to `epochs`, and leave the module in its best or its last state."""
        losses: list[float] = []
        validation_losses: list[float] = []
        best_state, best_epoch = StateSnapshot(self._module), 0
        # Only a decrease counts as divergence: a class without rows may start with a bias of -inf.
        finite_count = self._count_finite_parameters()

        def recover_from_divergence(subject: str) -> InputError:
            best_state.restore()
            return InputError(
                f"{subject} not finite in epoch {epoch}. Lower lr, standardize X, or check a "
                "custom loss for a logarithm or a division. The module is back in its best or "
                "first state."
            )

        for epoch in range(epochs):
            losses.append(self._train_epoch(batches))
            if not math.isfinite(losses[-1]):
                raise recover_from_divergence("The loss is")
            if validation_batches is None:
                best_epoch = epoch
                report_progress(f"loss {losses[-1]:.4f}")
                continue
            validation_losses.append(validation_loss := self._validate(validation_batches))
            if not math.isfinite(validation_loss):
                raise recover_from_divergence("The validation loss is")
            if epoch == 0 or validation_loss < validation_losses[best_epoch]:
                best_epoch = epoch
                best_state.update()
            report_progress(f"loss {losses[-1]:.4f}, validation {validation_loss:.4f}")
            if epoch - best_epoch == patience:
                break
        if validation_batches is not None:
            best_state.restore()
        elif self._count_finite_parameters() < finite_count:  # No loss follows the last step.
            raise recover_from_divergence("The parameters are")
        return History(tuple(losses), tuple(validation_losses), best_epoch, None)

    def _train_epoch(self, batches: BatchIterator) -> float:
        """Take one step on each batch, and return the mean loss."""
        if self._shard is None:
            return self._compute_mean_loss(self._take_step, batches)[0]
        losses = [self._take_step(*batch) for batch in self._shard.weight_batches(batches)]
        return math.fsum(torch.stack(losses).ravel().tolist()) / len(losses)

    def _validate(self, batches: BatchIterator) -> float:
        """Return the mean loss over the rows of all ranks, so that all stop in the same epoch."""
        with evaluation_mode(self._module), torch.no_grad():
            mean, weight = self._compute_mean_loss(self._criterion.compute_loss, batches)
        if self._shard is None:
            return mean
        total, weight = self._shard.all_reduce_sum(mean * weight, weight)
        return total / weight

    def _take_step(self, X: Tensor, targets: Tensor, loss_factor: float = 1.0) -> Tensor:
        """Return the loss before the step. An optimizer such as L-BFGS evaluates it many times."""
        evaluated_losses = []

        def closure() -> Any:
            for parameter in self._parameters:
                parameter.grad = None
            torch.clear_autocast_cache()  # Or an enclosing autocast would reuse the old weights.
            loss = self._criterion.compute_loss(X, targets)
            validate_loss_value(loss)
            if loss_factor != 1:
                loss = loss * loss_factor
            if self._l2_weight:
                loss = loss + self._l2_weight / 2 * sum(p.square().sum() for p in self._weights)
            loss.backward()
            torch.clear_autocast_cache()
            shard = self._shard
            evaluated_losses.append(loss.detach() if shard is None else shard.average_loss(loss))
            return evaluated_losses[-1]

        self._optimizer.step(closure)
        return evaluated_losses[0]

    def _compute_mean_loss(
        self, compute_loss: Callable[[Tensor, Tensor], Tensor], batches: BatchIterator
    ) -> tuple[float, float]:
        """Return the mean loss and its total weight. Losses are fetched from a device only once."""
        pairs = ((compute_loss(X, y), self._criterion.compute_batch_weight(y)) for X, y in batches)
        losses, weights = zip(*pairs, strict=True)
        if len(losses) == 1:
            return float(losses[0].item()), weights[0]
        total_weight = sum(weights)
        mean = math.sumprod(torch.stack(losses).ravel().tolist(), weights) / total_weight
        return mean, total_weight

    def _count_finite_parameters(self) -> int:
        return sum(int(parameter.isfinite().sum()) for parameter in self._parameters)


def _create_optimizer(
    module: nn.Module,
    choice: OptimizerChoice,
    lr: float | None,
    momentum: float | None,
    is_full_batch: bool,
) -> optim.Optimizer:
    """Return the optimizer that `choice` names, is or creates, which must train all of `module`."""
    trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
    if not trainable:
        raise InputError("The module has no parameter that requires a gradient.")
    if lr is not None and not (isinstance(lr, Real) and 0 < lr < math.inf):
        raise InputError(f"lr must be a number above 0, but it is {lr!r}.")
    if momentum is not None and not (isinstance(momentum, Real) and 0 <= momentum < 1):
        raise InputError(f"momentum must be at least 0 and below 1, but it is {momentum!r}.")
    settings = {name: x for name, x in {"lr": lr, "momentum": momentum}.items() if x is not None}
    parameters = list(trainable.values())

    match choice.lower() if isinstance(choice, str) else choice:
        case "adam" if momentum is not None:
            raise InputError('momentum does not apply to Adam: add optimizer="sgd".')
        case "adam":
            can_fuse = all(p.is_floating_point() and (p.is_cpu or p.is_cuda) for p in parameters)
            lr = lr or _get_adam_learning_rate(unwrap_module(module), is_full_batch)
            return optim.Adam(parameters, lr, fused=can_fuse)
        case "sgd":
            return optim.SGD(parameters, lr or _SGD_LEARNING_RATE, momentum or 0)
        case optim.Optimizer() if settings:
            raise InputError(f"Set {' and '.join(settings)} on the optimizer that you pass.")
        case optim.Optimizer() as optimizer:
            pass
        case factory if callable(factory):
            try:
                optimizer = factory(parameters, **settings)
            except TypeError as error:
                raise InputError(f"The optimizer cannot be created: {error}") from error
        case _:
            raise InputError(
                f'optimizer must be "adam", "sgd", an optimizer or its class, but it is {choice!r}.'
            )
    optimized_ids = set(map(id, _list_optimized_parameters(optimizer)))
    if missing := [name for name, p in trainable.items() if id(p) not in optimized_ids]:
        names = ", ".join(missing[:_MAX_LISTED_PARAMETERS])
        if len(missing) > _MAX_LISTED_PARAMETERS:
            names += f" and {len(missing) - _MAX_LISTED_PARAMETERS} more"
        raise InputError(
            f"The optimizer does not own the module's parameters {names}, so they would never "
            "change. Create it from this module's parameters(), or freeze those with "
            "requires_grad_(False)."
        )
    return optimizer


def _list_optimized_parameters(optimizer: optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _get_adam_learning_rate(module: nn.Module, is_full_batch: bool) -> float:
    if not (is_full_batch and isinstance(module, Logistic)):
        return _ADAM_LEARNING_RATE
    reduction = min(1, math.sqrt(_MAX_FULL_RATE_FEATURES / module.in_features))
    return _CONVEX_ADAM_LEARNING_RATE * reduction
