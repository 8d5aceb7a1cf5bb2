"""`solve`: its fits against the oracle, and its gradients against finite differences."""

import warnings
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch
from markers import needs_cuda
from numpy.testing import assert_allclose
from oracle import Oracle
from problems import draw_hard_problem, make_documents, make_table
from sklearn.datasets import load_breast_cancer, load_wine
from torch.autograd import gradcheck
from torch.testing import assert_close

from torchlogit import InputError, LogisticRegression, SeparationWarning
from torchlogit.backends import dispatch
from torchlogit.nn import problem_batch, solve
from torchlogit.solvers import CostModel, solver_config

both_losses = pytest.mark.parametrize("classes", [2, 3])
both_shapes = pytest.mark.parametrize("shape", [(14, 3), (7, 10)], ids=["tall", "wide"])


@pytest.fixture(params=["compiled", "portable", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    """The device, with the compiled or the PyTorch form of the batched solver."""
    if request.param == "portable":
        monkeypatch.setattr(dispatch, "COMPILED_DEVICES", set())
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def batched_only(monkeypatch):
    """Fail if a problem falls back to the general solver."""
    monkeypatch.delattr(problem_batch.ProblemBatch, "create_dataset")


@pytest.fixture
def set_batching_limits(monkeypatch):
    """A function that overrides fields of every device's `BatchingLimits`."""

    def override(**fields):
        for device_type, limits in list(problem_batch.BATCHING_LIMITS.items()):
            monkeypatch.setitem(
                problem_batch.BATCHING_LIMITS, device_type, replace(limits, **fields)
            )

    return override


def draw_inputs(shape, classes, device="cpu", batch=()):
    """Return X, y, alpha and the sample weights. All but y require gradients."""
    rng, (rows, features) = np.random.default_rng(0), shape
    y = rng.permuted(np.broadcast_to(np.arange(rows) % classes, (*batch, rows)), axis=-1)
    X = rng.normal(size=(*batch, rows, features)) + y[..., None] / 2
    arrays = X, y, rng.uniform(0.3, 2, batch), rng.uniform(0.5, 2, y.shape)
    return [torch.tensor(x, device=device, requires_grad=x is not y) for x in arrays]


def fit(X, y, alpha, weights):
    return solve(X, y, alpha=alpha, sample_weight=weights)


def reduce_fit(weight, bias):
    """Return a scalar that depends on every finite coefficient."""
    values = torch.cat([weight.ravel(), bias.ravel()]).nan_to_num(neginf=0).double()
    return values @ torch.arange(len(values), device=values.device).double().cos()


def compute_gradients(X, y, alpha, weights):
    return torch.autograd.grad(reduce_fit(*fit(X, y, alpha, weights)), (X, alpha, weights))


def assert_optimal(actual, X, y, alpha, weights=None, error=1e-8):
    weight, bias, X, y, alpha, weights = (
        x.numpy(force=True) if torch.is_tensor(x) else x for x in (*actual, X, y, alpha, weights)
    )
    best = Oracle(X, y, alpha, weights).measure_error(
        SimpleNamespace(coef_=weight, intercept_=bias)
    )
    for actual, exact in (weight, best.coef), (bias, best.intercept):
        assert_allclose(actual, exact, rtol=0, atol=error * abs(exact).max())


def assert_gradients_match_differences(X, y, alpha, weights, rtol=1e-5):
    """Compare each input's gradient with a central difference along a random direction."""
    inputs, generator = [X, alpha, weights], torch.Generator().manual_seed(0)
    for index, gradient in enumerate(compute_gradients(X, y, alpha, weights)):
        center = inputs[index].detach()
        scale = center - center.median(-2, keepdim=True).values if index == 0 else center
        step = 1e-4 * scale * torch.randn(center.shape, generator=generator).to(center)
        values = []
        for perturbed in center + step, center - step:
            rows, *others = (perturbed if k == index else x for k, x in enumerate(inputs))
            values.append(reduce_fit(*fit(rows, y, *others)).item())
        assert (gradient * step).sum().item() == pytest.approx((values[0] - values[1]) / 2, rtol)


@both_losses
@both_shapes
def test_each_problem_of_a_batch_is_at_its_optimum(device, batched_only, shape, classes):
    inputs = draw_inputs(shape, classes, device, batch=(3,))
    weight, bias = fit(*inputs)
    outputs = 1 if classes == 2 else classes
    assert (weight.shape, bias.shape) == ((3, outputs, shape[1]), (3, outputs))
    assert weight.device == bias.device == inputs[0].device
    for i in range(3):
        assert_optimal((weight[i], bias[i]), *(x[i] for x in inputs))


@both_losses
@pytest.mark.parametrize("shape", [(6, 2), (4, 5)], ids=["tall", "wide"])
def test_gradcheck(device, batched_only, shape, classes):
    assert gradcheck(fit, draw_inputs(shape, classes, device), atol=1e-6, rtol=1e-5)


@both_losses
@both_shapes
@pytest.mark.parametrize("leading", [(), (1, 1), (2, 1), (2, 3)])
def test_leading_dimensions_broadcast(device, batched_only, shape, classes, leading):
    X = draw_inputs(shape, classes, device, leading)[0]
    _, y, alpha, _ = draw_inputs(shape, classes, device, (3,))
    weights = draw_inputs(shape, classes, device, (2, 1))[3]
    batch = fit(X, y, alpha, weights)
    rows = X.expand(2, 3, -1, -1)
    each = [fit(rows[i, j], y[j], alpha[j], weights[i, 0]) for i, j in np.ndindex(2, 3)]
    loop = [torch.stack(parts).unflatten(0, (2, 3)) for parts in zip(*each, strict=True)]
    assert_close(list(batch), loop)
    derivatives = (torch.autograd.grad(reduce_fit(*x), (X, alpha, weights)) for x in (batch, loop))
    assert_close(*derivatives, rtol=1e-6, atol=1e-6)


@both_losses
@pytest.mark.parametrize("shape", [(30, 3), (20, 25)], ids=["tall", "wide"])
def test_bootstrap_weights_equal_resampled_rows(device, batched_only, shape, classes):
    X, y, alpha, _ = draw_inputs(shape, classes, device)
    samples = torch.tensor(np.random.default_rng(1).integers(len(y), size=(3, len(y)))).to(device)
    counts = torch.stack([rows.bincount(minlength=len(y)) for rows in samples]).double()
    weighted, resampled = fit(X, y, alpha, counts), fit(X[samples], y[samples], alpha, None)
    assert_close(weighted, resampled)
    assert_close(*(torch.autograd.grad(reduce_fit(*x), (X, alpha)) for x in (weighted, resampled)))

    influence = compute_gradients(X, y, alpha, counts.requires_grad_())[2][counts == 0].sum()
    change = reduce_fit(*fit(X, y, alpha, counts + 1e-6 * (counts == 0))) - reduce_fit(*weighted)
    assert influence.item() == pytest.approx(change.item() / 1e-6, 1e-3)


@pytest.mark.parametrize("shared", [True, False])
def test_chunks_and_threads_do_not_change_the_result(device, shared, set_batching_limits):
    X, *rest = draw_inputs((14, 3), 3, device, (11,))
    inputs = X[0] if shared else X, *rest
    expected = fit(*inputs), compute_gradients(*inputs)
    set_batching_limits(chunk_elements=200, nanoseconds_per_element=1e6 * (device == "cpu"))
    assert_close((fit(*inputs), compute_gradients(*inputs)), expected)
    with torch.inference_mode():
        assert_close(fit(*inputs), expected[0])


@both_shapes
def test_an_absent_class_gets_no_probability(device, shape):
    X, y, alpha, weights = draw_inputs(shape, 4, device, (3,))
    y[1] = y[1].clamp(min=1)
    weights = (weights * torch.stack([y[0] >= 0, y[1] >= 0, y[2] % 2 == 1])).detach()
    weight, bias = fit(X, y, alpha, weights)
    assert bias.isneginf().nonzero().tolist() == [[1, 0], [2, 0], [2, 2]]
    assert not weight[bias.isneginf()].any()
    assert_optimal((weight[0], bias[0]), X[0], y[0], alpha[0], weights[0])
    assert_optimal((weight[1, 1:], bias[1, 1:]), X[1], y[1], alpha[1], weights[1])
    pair = weight[2, 1::2].diff(dim=0), bias[2, 1::2].diff()
    assert_optimal(pair, X[2], y[2], alpha[2], weights[2])
    assert_gradients_match_differences(X, y, alpha, weights.requires_grad_())


def test_classes_may_exceed_the_labels():
    X, y = make_table()
    weight, bias = solve(X, y, alpha=1, classes=3)
    probabilities = (torch.tensor(X) @ weight.T + bias).softmax(1)
    assert_allclose(probabilities[:, :2], LogisticRegression().fit(X, y).predict_proba(X))


@both_losses
@pytest.mark.parametrize("copies", [1, 2], ids=["full rank", "dependent"])
def test_no_penalty(device, classes, copies):
    X, y, _, weights = draw_inputs((60, 2), classes, device)

    def logits(X, weights, copies=copies):
        weight, bias = fit(X.tile(copies), y, 0, weights)
        return X[:2].tile(copies) @ weight.T + bias

    assert_optimal(fit(X, y, 0, weights), X, y, 0, weights)
    assert_close(logits(X, weights), logits(X, weights, 1))
    assert gradcheck(logits, (X, weights), fast_mode=True)


@both_losses
@both_shapes
def test_separation_warns_and_does_not_affect_other_problems(device, shape, classes):
    X, y, _, _ = draw_inputs(shape, classes, device)
    X = X + 10 * y[:, None]
    with pytest.warns(SeparationWarning, match="Set alpha above 0"):
        weight, bias = solve(X, y, alpha=[0, 1])
    assert weight.isfinite().all()
    assert_optimal((weight[1], bias[1]), X, y, 1)


@both_losses
@pytest.mark.parametrize("shape", [(40, 3), (9, 12)], ids=["tall", "wide"])
@pytest.mark.parametrize("kind", ["units", "means", "outlier", "tiny weights", "huge weights"])
def test_badly_scaled_data_is_polished_and_differentiable(device, shape, classes, kind):
    X, y, alpha, weights = (x.detach() for x in draw_inputs(shape, classes, device))
    match kind:
        case "units":
            X *= torch.logspace(-3, 4, shape[1], device=device)
        case "means":
            X += 1e5
        case "outlier":
            X[0, 0] = 1e6
        case "tiny weights":
            weights, alpha = weights * 1e-12, alpha * 1e-12
        case "huge weights":
            weights *= 1e9
    error = 1e-7 if kind == "outlier" else 1e-8
    assert_optimal(fit(X, y, alpha, weights), X, y, alpha, weights, error)
    assert_gradients_match_differences(
        X.requires_grad_(), y, alpha.requires_grad_(), weights.requires_grad_(), 1e-3
    )


def test_a_fit_limited_by_rounding_warns():
    X, y, options, row_arguments = draw_hard_problem(65, rows=(20, 60, 300), columns=(1, 3, 8, 16))
    X, weights = scipy.sparse.csr_array(X, dtype=float).toarray(), row_arguments["sample_weight"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        actual = fit(X, y, options["alpha"], weights)
    assert all("Check X for outliers" in str(warning.message) for warning in caught)
    assert_optimal(actual, X, y, options["alpha"], weights, 1e-5 if caught else 1e-8)


@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
def test_real_data_in_raw_units(device, load):
    X, y = load(return_X_y=True)
    assert_optimal(solve(torch.tensor(X, device=device), y, alpha=1), X, y, 1)


@both_losses
@pytest.mark.parametrize("shape", [(60, 5), (12, 30)], ids=["tall", "wide"])
def test_large_problems_are_solved_one_at_a_time(
    device, algorithm, shape, classes, monkeypatch, set_batching_limits
):
    inputs = draw_inputs(shape, classes, device, (2,))
    expected = compute_gradients(*inputs)
    set_batching_limits(max_elements=0)
    monkeypatch.delattr(problem_batch, "minimize_batch")
    assert_optimal([x[1] for x in fit(*inputs)], *(x[1] for x in inputs))
    assert_close(compute_gradients(*inputs), expected, rtol=0, atol=1e-6)
    single = compute_gradients(inputs[0].float(), *inputs[1:])
    for actual, exact in zip(single, expected, strict=True):
        assert (actual - exact).norm() < 0.01 * exact.norm()


@both_losses
@pytest.mark.parametrize("form", ["scipy", "tensor"])
def test_sparse_rows_equal_dense_ones(device, classes, form):
    X, y = make_documents(40, 25, classes)
    dense = torch.tensor(X.toarray(), device=device)
    rows = X if form == "scipy" else dense.to_sparse()
    _, _, alpha, weights = draw_inputs((40, 1), classes, batch=(2,))
    actual, exact = fit(rows, y, alpha, weights), fit(dense, y, alpha, weights)
    assert_close(actual, exact, check_device=False)
    derivatives = (torch.autograd.grad(reduce_fit(*x), (alpha, weights)) for x in (actual, exact))
    assert_close(*derivatives, rtol=0, atol=1e-6)


@both_shapes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_low_precision_only_rounds_the_result(device, shape, dtype):
    X, *rest = draw_inputs(shape, 3, device, (2,))
    X = X.to(dtype)
    assert_close(fit(X, *rest), tuple(x.to(dtype) for x in fit(X.double(), *rest)))
    actual, exact = compute_gradients(X, *rest)[0], compute_gradients(X.double(), *rest)[0]
    assert actual.dtype == dtype
    assert (actual - exact).norm() < max(2 * torch.finfo(dtype).eps, 1e-4) * exact.norm()


@pytest.mark.parametrize("batch", [(), (2,)])
def test_autocast_does_not_change_the_result(device, batch):
    X, *rest = draw_inputs((14, 3), 3, device, batch)
    with torch.autocast(device, torch.bfloat16):
        actual = fit(X.float(), *rest), compute_gradients(X.float(), *rest)
    assert_close(actual, (fit(X.float(), *rest), compute_gradients(X.float(), *rest)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("max_elements", [0, 1000], ids=["large", "small"])
def test_without_gradients(device, mode, max_elements, set_batching_limits):
    set_batching_limits(max_elements=max_elements)
    X, y, alpha, weights = draw_inputs((14, 3), 3, device)
    with mode():
        actual, features, labels = fit(X, y, alpha, weights), X.clone(), y.clone()
    assert not actual[0].requires_grad
    assert_optimal(actual, X, y, alpha, weights)
    [derivative] = torch.autograd.grad(reduce_fit(*fit(features, labels, alpha, weights)), alpha)
    assert_close(derivative, compute_gradients(X, y, alpha, weights)[1])


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_solve_works_under_torch_compile():
    X, y, alpha, _ = draw_inputs((14, 3), 3)

    def outer(X, alpha):
        weight, bias = solve(X.tanh(), y, alpha=alpha.exp())
        return (X @ weight.T + bias).square().sum()

    values = torch.compile(outer, backend="aot_eager")(X, alpha), outer(X, alpha)
    assert_close(*((value, *torch.autograd.grad(value, (X, alpha))) for value in values))


@both_shapes
@pytest.mark.parametrize("max_elements", [0, 1000], ids=["large", "small"])
def test_no_tensor_is_created_on_the_default_device(
    device, shape, max_elements, set_batching_limits
):
    set_batching_limits(max_elements=max_elements)
    inputs = draw_inputs(shape, 3, device, (2,))
    inputs[1][1].clamp_(max=1)
    torch.set_default_device("meta")
    try:
        actual = compute_gradients(*inputs)
    finally:
        torch.set_default_device(None)
    assert_close(actual, compute_gradients(*inputs))


def test_the_result_may_be_modified_in_place():
    X, y, alpha, weights = draw_inputs((14, 3), 2)
    weight, bias = fit(X, y, alpha, weights)
    total = reduce_fit(weight.mul_(2), bias.mul_(2))
    for _ in range(2):
        derivatives = torch.autograd.grad(total / 2, (X, alpha, weights), retain_graph=True)
        assert_close(derivatives, compute_gradients(X, y, alpha, weights))


@pytest.mark.parametrize("max_elements", [0, 1000], ids=["large", "small"])
def test_an_overflow_reaches_only_its_own_problem(device, max_elements, set_batching_limits):
    set_batching_limits(max_elements=max_elements)
    X, *rest = draw_inputs((14, 3), 3, device, (2,))
    (fit(X, *rest)[0][:, 0, 0] * X.new_tensor([torch.inf, 1])).sum().backward()
    assert X.grad[0].isnan().all()
    assert X.grad[1].isfinite().all()


def test_second_derivatives_are_rejected():
    X, *rest = draw_inputs((14, 3), 2)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        torch.autograd.grad(reduce_fit(*fit(X, *rest)), X, create_graph=True)


X, y = make_table(6, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": X[0]}, r"\(..., rows, features\)"),
        ({"X": np.stack([X, X * [1, np.nan]])}, "Problem 1: .*NaN"),
        ({"X": X * np.inf}, "inf"),
        ({"X": X + 1j}, "real numbers"),
        ({"X": np.empty((0, 6, 2))}, "no problem"),
        ({"X": torch.tensor(X).to_sparse().requires_grad_()}, "sparse X"),
        ({"X": scipy.sparse.coo_array(np.stack([X, X]))}, "sparse X"),
        ({"y": y[1:]}, "X has 6 rows"),
        ({"y": y - 1}, "is -1"),
        ({"y": y * 2, "classes": 2}, "from 0 to 1"),
        ({"y": y * 0}, "y has fewer than two classes"),
        ({"sample_weight": [y * 0 + 1, y]}, "Problem 1 has fewer than two classes"),
        ({"sample_weight": -y}, "sample_weight must be finite and not negative"),
        ({"sample_weight": [1, 2]}, "sample_weight has shape"),
        ({"alpha": [torch.ones((), requires_grad=True)]}, "alpha must be an array"),
        ({"alpha": np.nan}, "alpha must be finite"),
        ({"alpha": [1, 2, 3], "y": [y, y]}, "must broadcast"),
        ({"classes": 1}, "classes must"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        solve(**{"X": X, "y": y, "alpha": 1, **arguments})


def test_float32_l_bfgs_keeps_the_classes_summing_to_zero(Model):
    X, y = make_table(600, 20, 5)
    cost_model = CostModel(
        max_small_step_time=0, max_hessian_passes=0, gradient_precision="float32"
    )
    with solver_config(cost_model=cost_model, polish_small_problems=False):
        model = Model().fit(X.astype(np.float32), y)
    assert model.solver_ == "l-bfgs"
    assert_allclose(np.c_[model.coef_, model.intercept_].sum(0), 0, atol=1e-12)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    ("shape", "max_scale"),
    [((500, 320), 1), ((40, 6000), 1), ((300, 170), 1e5)],
    ids=["diagonal preconditioner", "wide", "retry with a Gram matrix"],
)
@pytest.mark.usefixtures("batched_only")
def test_the_batched_solver_takes_problems_with_many_features(shape, max_scale, classes):
    X, y, alpha, weights = draw_inputs(shape, classes)
    X = X.detach() / 10
    X[:, 0] *= max_scale
    weight, bias = fit(X, y, alpha, weights)
    logits = X @ weight.T + bias
    logits = torch.cat([0 * logits, logits], 1) if classes == 2 else logits
    loss = weights @ torch.nn.functional.cross_entropy(logits, y, reduction="none")
    objective = loss + alpha / 2 * weight.square().sum()
    weight_gradient, bias_gradient = torch.autograd.grad(objective, (weight, bias))
    assert (weight_gradient / X.norm(dim=0)).abs().max() < 1e-8
    assert bias_gradient.abs().max() < 1e-7
