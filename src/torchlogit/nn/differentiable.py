"""`solve`: an exact fit as a differentiable function of its inputs.

At the minimizer w, the objective's gradient g(w, inputs) is zero for all inputs. By the implicit
function theorem, dw/d(inputs) = -inverse(H) @ dg/d(inputs), where H is the Hessian. So for the
caller's scalar loss L, the backward pass solves H @ v = dL/dw for the *adjoint* v, and returns
-v @ dg/d(inputs). See Blondel et al. (2022), "Efficient and modular implicit differentiation".
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogit.common.errors import InputError, validate_integer
from torchlogit.fitting import validate_alphas
from torchlogit.losses import create_log_loss
from torchlogit.nn.inputs import as_class_indices, as_tensor, clone_if_inference
from torchlogit.nn.problem_batch import (
    BatchFit,
    ProblemBatch,
    find_unsolved,
    fit_batch,
    solve_chunk_hessians,
    solve_one_hessian,
)

_MAX_CLASS_COUNT = 100_000  # Without `classes`, a larger label is a mistake that exhausts memory.


def solve(
    X: Any, y: Any, *, alpha: Any, sample_weight: Any = None, classes: int | None = None
) -> tuple[Tensor, Tensor]:
    """Fit an L2-penalized logistic regression, differentiably in `X`, `alpha` and `sample_weight`.

    The objective is that of `LogisticRegression`. `X` is (..., rows, features), `y` and
    `sample_weight` are (..., rows), and `alpha` is a number or (...). The leading dimensions
    broadcast, and each index in them is a separate problem. Labels run from 0 to `classes` - 1,
    and `classes` is by default the largest label plus one.

    Returns the weight (..., outputs, features) and the bias (..., outputs), in the dtype of `X`.
    There is one output for two classes, and otherwise one for each class.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_solve)(X, y, alpha, sample_weight, classes)
    return _solve(X, y, alpha, sample_weight, classes)


def _solve(
    X: Any, y: Any, alpha: Any, sample_weight: Any, classes: int | None
) -> tuple[Tensor, Tensor]:
    """Validate the arguments, and flatten their leading dimensions into one batch dimension."""
    X = _read_matrix(X)
    if classes is not None:
        validate_integer("classes", classes, 2)
    row_count, feature_count = X.shape[-2:]
    labels = as_class_indices(as_tensor(y, "y").to(X.device), classes or _MAX_CLASS_COUNT)
    _validate_row_count(labels, "y", row_count)
    alpha = as_tensor(alpha, "alpha")
    validate_alphas(alpha)
    alpha = alpha.to(X.device, torch.float64)
    weights = _read_sample_weight(sample_weight, X)
    batch_shape = _broadcast(X.shape[:-2], labels.shape[:-1], alpha.shape, weights.shape[:-1])
    problem_count = math.prod(batch_shape)

    if not torch.is_grad_enabled():
        X, alpha, weights = X.detach(), alpha.detach(), weights.detach()
    elif X.requires_grad or alpha.requires_grad or weights.requires_grad:
        X, labels, alpha, weights = map(clone_if_inference, (X, labels, alpha, weights))
    if math.prod(X.shape[:-2]) > 1:
        X = X.expand(*batch_shape, -1, -1).flatten(0, -3)
    elif X.ndim > 2:  # All problems share one matrix.
        X = X.reshape(row_count, feature_count)
    weight, bias = _fit_present_classes(
        X,
        labels.expand(*batch_shape, row_count).reshape(problem_count, row_count),
        weights.expand(*batch_shape, row_count).reshape(problem_count, row_count),
        alpha.expand(batch_shape).reshape(problem_count),
        classes or max(int(labels.max()) + 1, 2),
        torch.arange(problem_count, device=X.device) if batch_shape else None,
    )
    return weight.reshape(*batch_shape, -1, feature_count), bias.reshape(*batch_shape, -1)


def _read_matrix(values: Any) -> Tensor:
    X = as_tensor(values, "X")
    if X.ndim < 2 or 0 in X.shape[-2:]:
        raise InputError(f"X must be (..., rows, features), but its shape is {tuple(X.shape)}.")
    if X.layout != torch.strided and (X.ndim > 2 or X.requires_grad):
        raise InputError("A sparse X must be one matrix, and cannot require a gradient.")
    return X if X.is_floating_point() else X.to(torch.get_default_dtype())


def _read_sample_weight(sample_weight: Any, X: Tensor) -> Tensor:
    """Return float64 weights on the device of `X`. None gives a single 1, which broadcasts."""
    if sample_weight is None:
        return torch.ones(1, dtype=torch.float64, device=X.device)
    weights = as_tensor(sample_weight, "sample_weight").to(X.device, torch.float64)
    if not (is_valid := (weights >= 0) & (weights < math.inf)).all():
        raise InputError(
            "sample_weight must be finite and not negative, but it holds "
            f"{weights[~is_valid][0].item()}."
        )
    _validate_row_count(weights, "sample_weight", X.shape[-2])
    return weights


def _validate_row_count(values: Tensor, name: str, row_count: int) -> None:
    if values.shape[-1:] != (row_count,):
        raise InputError(
            f"{name} has shape {tuple(values.shape)}, but X has {row_count} rows, so it must be "
            f"(..., {row_count})."
        )


def _broadcast(*leading_shapes: torch.Size) -> tuple[int, ...]:
    """Return the shape of the batch, from the leading dimensions of the four arguments."""
    try:
        batch_shape = np.broadcast_shapes(*leading_shapes)  # Far faster than PyTorch's.
    except ValueError:
        raise InputError(
            "The leading dimensions of X, y, alpha and sample_weight must broadcast, but they are "
            f"{', '.join(str(tuple(shape)) for shape in leading_shapes)}."
        ) from None
    if 0 in batch_shape:
        raise InputError(f"There is no problem to solve: the batch has shape {batch_shape}.")
    return batch_shape


def _fit_present_classes(
    X: Tensor,
    labels: Tensor,
    weights: Tensor,
    alpha: Tensor,
    class_count: int,
    problem_ids: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Fit each problem on its classes with positive total weight. The others get a bias of -inf.

    The arguments are the fields of `ProblemBatch`.
    """
    class_totals = weights.new_zeros((len(labels), class_count))
    is_present = class_totals.scatter_add_(1, labels, weights.detach()) > 0
    if is_present.all():
        return _ExactFit.apply(X, labels, weights, alpha, class_count, problem_ids)
    if (is_degenerate := is_present.sum(1) < 2).any():
        subject = "y" if problem_ids is None else f"Problem {problem_ids[is_degenerate][0]}"
        raise InputError(f"{subject} has fewer than two classes among the rows with any weight.")

    weight = weights.new_zeros((len(labels), class_count, X.shape[-1]), dtype=X.dtype)
    bias = weight.new_full((len(labels), class_count), -math.inf)
    # Problems with the same classes form one batch, in which those are renumbered from 0.
    class_masks, mask_indices = is_present.unique(dim=0, return_inverse=True)
    for mask_index, class_mask in enumerate(class_masks):
        group = (mask_indices == mask_index).nonzero()[:, 0]
        group_fit = _ExactFit.apply(
            X if X.ndim == 2 else X[group],
            (class_mask.cumsum(0) - 1).clamp_(min=0)[labels[group]],
            weights[group] * class_mask[labels[group]],
            alpha[group],
            int(class_mask.sum()),
            None if problem_ids is None else problem_ids[group],
        )
        for output, values in zip((weight, bias), group_fit, strict=True):
            if values.shape[1] == 1:  # Split the binary logit z into (-z / 2, z / 2).
                values = torch.cat([-values, values], 1) / 2
            output[group[:, None], class_mask.nonzero()[:, 0]] = values
    return weight, bias


class _ExactFit(torch.autograd.Function):
    """Maps the fields of a `ProblemBatch` to the weights and biases, in the dtype of X."""

    @staticmethod
    def forward(
        ctx: Any, X: Tensor, labels: Tensor, weights: Tensor, alpha: Tensor, *other_fields: Any
    ) -> tuple[Tensor, Tensor]:
        batch = ProblemBatch(X, labels, weights, alpha, *other_fields)
        ctx.other_fields = other_fields
        ctx.save_for_backward(X, labels, weights, alpha)
        with batch.fit_context():
            ctx.fit = fit_batch(batch, keep_chunks=any(ctx.needs_input_grad))
            weight, bias = (
                values.to(X.dtype, copy=True, memory_format=torch.contiguous_format)
                for values in (ctx.fit.coef[..., :-1], ctx.fit.coef[..., -1])
            )
        return weight, bias

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("solve has first derivatives only: leave create_graph off.")
        batch = ProblemBatch(*ctx.saved_tensors, *ctx.other_fields)
        needs_X, _, needs_weights, *_ = ctx.needs_input_grad
        backward = _BackwardPass(batch, ctx.fit, output_gradients, needs_X, needs_weights)
        with batch.fit_context():
            X_gradient, weights_gradient, alpha_gradient = backward.compute_gradients()
        return X_gradient, None, weights_gradient, alpha_gradient, None, None


class _BackwardPass:
    """Computes the gradients of a fit's inputs from those of its weight and bias.

    Let w be the coefficients and v the adjoint, both (outputs, features + 1). For a row x, let s be
    its sample weight, and r and D the gradient and the Hessian of its loss in the logits. Then:

        dL/d(alpha) = -v . w, without the intercepts
        dL/d(s)     = -r . (v @ x)
        dL/d(x)     = -s (r @ v + (D @ v @ x) @ w)
    """

    def __init__(
        self,
        batch: ProblemBatch,
        fit: BatchFit,
        output_gradients: tuple[Tensor, ...],
        needs_X: bool,
        needs_weights: bool,
    ) -> None:
        self._batch, self._fit, self._output_gradients = batch, fit, output_gradients
        self._needs_X, self._needs_weights = needs_X, needs_weights
        self._is_solved = fit.is_batched.clone()
        self._alpha_gradient = torch.empty_like(batch.alpha)
        self._weights_gradient = torch.zeros_like(batch.weights)
        # The gradient of X has a low rank. It is row_factors.mT @ column_factors.
        problem_count, output_count, _ = fit.coef.shape
        self._row_factors, self._column_factors = (
            _allocate((problem_count * needs_X, 2 * output_count, length), batch.X)
            for length in batch.X.shape[-2:]
        )

    def compute_gradients(self) -> tuple[Tensor | None, Tensor, Tensor]:
        """Return (dL/dX, dL/d(sample_weight), dL/d(alpha)). dL/dX is None unless `needs_X`."""
        if self._fit.chunks:
            self._batch.run_parallel(self._process_chunk, list(self._fit.chunks))
        for index in find_unsolved(self._is_solved):  # These overwrite their chunk's values.
            self._process_one_problem(index)
        X_gradient = self._multiply_factors() if self._needs_X else None
        return X_gradient, self._weights_gradient, self._alpha_gradient

    def _process_chunk(self, problems: slice) -> None:
        vectors = self._read_output_gradients(problems)
        adjoint, logits, is_solved = solve_chunk_hessians(
            self._batch, self._fit.chunks[problems], vectors
        )
        # A non-finite dL/dw gives NaN gradients and no error, as `torch.amp.GradScaler` expects.
        if (has_overflowed := ~vectors.sum((1, 2)).isfinite()).any():
            adjoint[has_overflowed] = logits[has_overflowed] = torch.nan
        self._is_solved[problems] = self._is_solved[problems] & is_solved | has_overflowed
        self._store_column_terms(problems, adjoint)
        self._store_row_terms(problems, logits, slice(None))

    def _process_one_problem(self, index: int) -> None:
        batch, problems = self._batch, slice(index, index + 1)
        coef, vectors = self._fit.coef[problems], self._read_output_gradients(problems)
        adjoint = torch.full_like(vectors, torch.nan)
        if vectors.sum().isfinite():
            adjoint[0] = solve_one_hessian(batch, index, coef[0], vectors[0])
        self._store_column_terms(problems, adjoint)
        if self._needs_X or self._needs_weights:
            logits = batch.compute_logits(index, torch.cat([adjoint, coef], 1))
            store_rows = partial(self._store_row_terms, problems, logits)
            batch.run_parallel(store_rows, batch.split_by_thread(logits.shape[2]))

    def _read_output_gradients(self, problems: slice) -> Tensor:
        """Return dL/dw in float64. A multinomial's coefficients sum to zero, so it is centered."""
        weight_gradient, bias_gradient = self._output_gradients
        vectors = torch.cat(
            [weight_gradient[problems], bias_gradient[problems, :, None]], 2
        ).double()
        return vectors.sub_(vectors.mean(1, keepdim=True)) if vectors.shape[1] > 1 else vectors

    def _store_column_terms(self, problems: slice, adjoint: Tensor) -> None:
        adjoint, coef = adjoint[..., :-1], self._fit.coef[problems, :, :-1]
        self._alpha_gradient[problems] = -(adjoint * coef).sum((1, 2))
        if self._needs_X:
            adjoint_factors, coef_factors = self._column_factors[problems].chunk(2, 1)
            adjoint_factors.copy_(adjoint)
            coef_factors.copy_(coef)

    def _store_row_terms(self, problems: slice, stacked_logits: Tensor, rows: slice) -> None:
        """Store dL/d(s) and the row factors of dL/dX, for `rows` of `problems`.

        `stacked_logits` holds v @ X.T and then w @ X.T, along dimension 1.
        """
        loss, labels = create_log_loss(self._batch.class_count), self._batch.labels[problems, rows]
        adjoint_logits, logits = stacked_logits[..., rows].chunk(2, 1)
        _, residuals, cached_logits = loss.differentiate(logits, labels)
        if self._needs_X:
            negated_weights = -self._batch.weights[problems, None, rows]
            adjoint_factors, coef_factors = self._row_factors[problems, :, rows].chunk(2, 1)
            products = loss.create_hessian_product(cached_logits, labels)(adjoint_logits)
            adjoint_factors.copy_(residuals * negated_weights)
            coef_factors.copy_(products.mul_(negated_weights))
        self._weights_gradient[problems, rows] = residuals.mul_(adjoint_logits).sum(1).neg_()

    def _multiply_factors(self) -> Tensor:
        X, row_factors, column_factors = self._batch.X, self._row_factors, self._column_factors
        gradient, is_shared = _allocate(X.shape, X), X.ndim == 2
        if is_shared:  # One product then also sums over the problems.
            row_factors, column_factors = row_factors.flatten(0, 1), column_factors.flatten(0, 1)

        def multiply(indices: slice) -> None:
            right = column_factors if is_shared else column_factors[indices]
            torch.matmul(row_factors.mT[indices], right, out=gradient[indices])

        self._batch.run_parallel(multiply, self._batch.split_by_thread(len(X)))
        return gradient


def _allocate(shape: tuple[int, ...], X: Tensor) -> Tensor:
    """Return an uninitialized tensor on the device of `X`: float64 if `X` is, else float32."""
    is_float64 = X.dtype == torch.float64
    if X.is_cpu:  # NumPy requests huge pages, which makes the first write far faster.
        return torch.from_numpy(np.empty(shape, np.float64 if is_float64 else np.float32))
    return torch.empty(shape, dtype=X.dtype if is_float64 else torch.float32, device=X.device)
