"""Train a multilayer perceptron on a table, and compare it with a logistic regression.

This is the only part of a table fit that imports PyTorch.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torchlogit.common.arrays import Array, or_ones
from torchlogit.common.errors import InputError
from torchlogit.common.progress import ProgressCallback
from torchlogit.metrics import assign_blocks, compute_jackknife_error
from torchlogit.model import Comparison, Layer, LossCurve, Predictor
from torchlogit.nn import MLP, History, train
from torchlogit.tables import Matrix
from torchlogit.workflow.settings import FitSettings
from torchlogit.workflow.splitting import FoldRows
from torchlogit.workflow.stores import EncodedRows, HeldOutLosses, Sample, TrainingRows

_DEFAULT_ALPHA = 1.0  # As in LogisticRegression. The epoch count is tuned instead of alpha.
_LEARNING_RATE = 0.003  # For standardized inputs.
_MAX_EPOCHS = 200
_MAX_FIRST_LAYER_WEIGHTS = 100_000_000  # They take 1.6 GB with their gradient and optimizer state.
_SUFFICIENT_HELD_OUT_ROWS = 5_000  # More folds would cost time, and barely change the epoch count.
# The batch size gives this many steps per epoch, within these limits.
_BATCHES_PER_EPOCH, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 16, 32, 1024
# Early stopping waits this many steps for an improvement, within these limits in epochs.
_PATIENCE_STEPS, _MIN_PATIENCE, _MAX_PATIENCE = 250, 3, 30
# Training uses one thread if the batch size times the parameter count is below this.
_MIN_PARALLEL_WORK = 2**24
_MAX_INPUT_MAGNITUDE = 1e6  # Inputs are clipped, so that an outlier cannot overflow float32.
_JACKKNIFE_BLOCK_COUNT = 50
_MIN_WINNING_Z_SCORE = 2  # The MLP counts as better only if its loss is significantly lower.


class EpochSearch(NamedTuple):
    """The folds' median best epoch count, that fold's loss curve, and all held-out losses."""

    epoch_count: int
    loss_curve: LossCurve
    held_out: HeldOutLosses


def get_mlp_alpha(settings: FitSettings) -> float:
    """Return the strength of the MLP's L2 penalty."""
    return _DEFAULT_ALPHA if settings.alpha is None else settings.alpha


def select_epoch_count(
    sample: Sample, folds: Sequence[FoldRows], settings: FitSettings, advance: ProgressCallback
) -> EpochSearch:
    """Select the epoch count by early stopping on each fold, until enough rows were held out.

    The last fold runs first, because in a split by time it has the most training rows.
    """
    histories, rows, losses = list[History](), list[Array](), list[Array]()
    for fold in reversed(folds):
        advance(f"Training the MLP: fold {len(rows) + 1}")
        training, held_out = sample.encode_fold(fold)
        predictor, history = _train_mlp(
            training, held_out, sample.class_count, settings, _MAX_EPOCHS
        )
        logits = predictor.compute_logits(predictor.apply_first_layer(held_out.matrix))
        histories.append(history)
        rows.append(fold.held_out)
        losses.append(held_out.compute_log_losses(logits))
        if sum(map(len, rows)) >= _SUFFICIENT_HELD_OUT_ROWS:
            break
    median = sorted(histories, key=lambda history: history.best_epoch)[len(histories) // 2]
    return EpochSearch(
        median.best_epoch + 1,
        LossCurve(median.loss, median.validation_loss, median.best_epoch),
        HeldOutLosses(np.concatenate(rows), np.concatenate(losses)),
    )


def fit_mlp(
    rows: TrainingRows, class_count: int, settings: FitSettings, search: EpochSearch
) -> tuple[Predictor, LossCurve]:
    """Train on all `rows` for the number of epochs that `search` selected."""
    assert isinstance(rows, EncodedRows)  # `fit` does not stream an MLP.
    predictor, _ = _train_mlp(rows, None, class_count, settings, search.epoch_count)
    return predictor, search.loss_curve


def _train_mlp(
    rows: EncodedRows,
    held_out: EncodedRows | None,
    class_count: int,
    settings: FitSettings,
    epoch_count: int,
) -> tuple[Predictor, History]:
    """Train for `epoch_count` epochs, with early stopping on `held_out` unless it is None."""
    feature_count, row_count = rows.encoder.feature_count, len(rows.class_codes)
    if feature_count * settings.hidden[0] > _MAX_FIRST_LAYER_WEIGHTS:
        raise InputError(
            f"An MLP on {feature_count:,} encoded columns would have over "
            f"{_MAX_FIRST_LAYER_WEIGHTS:,} weights. Pass a narrower first layer as hidden "
            "(--hidden)."
        )
    batch_size = min(max(row_count // _BATCHES_PER_EPOCH, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
    patience = _PATIENCE_STEPS // math.ceil(row_count / batch_size)
    # A model with text columns overfits within a few epochs, so it gets the minimum `patience`.
    patience = min(
        max(patience, _MIN_PATIENCE), _MIN_PATIENCE if rows.encoder.texts else _MAX_PATIENCE
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        module = MLP(feature_count, class_count, settings.hidden, device="cpu", dtype=torch.float32)
    step_work = batch_size * sum(parameter.numel() for parameter in module.parameters())
    with _use_single_thread() if step_work < _MIN_PARALLEL_WORK else nullcontext():
        history = train(
            module,
            _build_inputs_and_targets(rows),
            validation=None if held_out is None else _build_inputs_and_targets(held_out),
            epochs=epoch_count,
            batch_size=batch_size,
            lr=_LEARNING_RATE,
            loss=_compute_weighted_loss,
            alpha=get_mlp_alpha(settings),
            patience=None if held_out is None else patience,
            seed=settings.seed,
        )
    layers = tuple(
        Layer(
            np.ascontiguousarray(linear.weight.detach().double().T),
            linear.bias.detach().double().numpy(),
        )
        for linear in module.modules()
        if isinstance(linear, torch.nn.Linear)
    )
    return Predictor(rows.encoder, layers, rows.compute_feature_means()), history


@contextmanager
def _use_single_thread() -> Iterator[None]:
    """Avoid synchronizing threads at every small step, which is very slow if a core is busy."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def _build_inputs_and_targets(rows: EncodedRows) -> tuple[Matrix, Array]:
    """Return a float32 matrix, and a (class code, relative weight) pair for each row."""
    matrix = rows.matrix.copy()
    values = matrix if isinstance(matrix, np.ndarray) else matrix.data
    values.clip(-_MAX_INPUT_MAGNITUDE, _MAX_INPUT_MAGNITUDE, out=values)
    weights = or_ones(rows.weights, len(rows.class_codes))
    return matrix.astype(np.float32), np.c_[rows.class_codes, weights / weights.mean()]


def _compute_weighted_loss(logits: Tensor, targets: Tensor) -> Tensor:
    labels, weights = targets.unbind(1)
    if logits.ndim == 1:
        return functional.binary_cross_entropy_with_logits(logits, labels, weights)
    return (functional.cross_entropy(logits, labels.long(), reduction="none") * weights).mean()


def compare_models(sample: Sample, logistic: HeldOutLosses, mlp: HeldOutLosses) -> Comparison:
    """Compare the mean log losses on the rows that both held out, with a paired jackknife error."""
    rows, logistic_losses = mlp.rows, np.zeros(len(sample.class_codes))
    logistic_losses[logistic.rows] = logistic.losses
    weights = or_ones(sample.get_weights(rows), len(rows))
    blocks = assign_blocks(len(rows), sample.get_groups(rows), _JACKKNIFE_BLOCK_COUNT)
    block_weights, logistic_sums, mlp_sums = (
        np.bincount(blocks, weights * values) for values in (1, logistic_losses[rows], mlp.losses)
    )
    gains, total_weight = logistic_sums - mlp_sums, block_weights.sum()
    remaining_weights = total_weight - block_weights
    replicates = (gains.sum() - gains) / np.where(remaining_weights, remaining_weights, np.nan)
    error = float(compute_jackknife_error(replicates))
    logistic_loss, mlp_loss = (float(x.sum() / total_weight) for x in (logistic_sums, mlp_sums))
    is_mlp_better = logistic_loss - mlp_loss > _MIN_WINNING_Z_SCORE * error
    return Comparison(logistic_loss, mlp_loss, error, is_mlp_better)
