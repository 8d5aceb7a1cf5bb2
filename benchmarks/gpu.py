"""Compare fits on a GPU with torch.optim.LBFGS and scikit-learn: `python -m benchmarks.gpu`.

Each peer's time is that at which it first comes within 1e-6 of the minimum.
"""

import argparse
import os
import statistics
import time
import warnings

os.environ["SCIPY_ARRAY_API"] = "1"

import sklearn
import torch
from sklearn import linear_model
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize

from benchmarks.harness import MAX_SUBOPTIMALITY, format_duration, format_table, log_progress
from torchlogit import LogisticRegression

PEER_TIMEOUT_SECONDS = 25  # For each dtype.


def draw_normal(*shape):
    return torch.randn(shape, device="cuda")


def make_table(row_count=10_000_000, column_count=100):
    """Return X, y and alpha on the GPU, with data like that of `datasets.make_table`."""
    loadings = normalize(
        draw_normal(10, column_count) / torch.arange(1, 11).cuda()[:, None] ** 0.5, dim=0
    )
    communality = 0.3 + 0.6 * torch.rand(column_count, device="cuda")
    X = (
        draw_normal(row_count, 10) @ (loadings * communality.sqrt())
        + draw_normal(row_count, column_count) * (1 - communality).sqrt()
    )
    X[:, 0::5] = (0.8 * X[:, 0::5]).exp()
    X[:, 1::5] = X[:, 1::5] > torch.linspace(0, 2.3, column_count // 5).cuda()
    X = (X - X.mean(0)) / X.std(0)
    signal = X @ draw_normal(column_count)
    return X, torch.bernoulli((2.4 * signal / signal.std() - 2.5).sigmoid()).long(), 1.0


def make_embeddings(row_count=1_000_000, column_count=768, class_count=1000):
    """Return X, y and alpha on the GPU, with data like that of `datasets.make_embeddings`."""
    y = torch.multinomial(
        torch.arange(1, class_count + 1).cuda() ** -0.5, row_count, replacement=True
    )
    clusters = draw_normal(class_count, column_count)[torch.arange(class_count) // 5]
    centers = 0.35 * clusters + 0.14 * draw_normal(class_count, column_count)
    spectrum = torch.arange(1, column_count + 1).cuda() ** -0.5
    X = (centers[y] + draw_normal(row_count, column_count)) * spectrum
    X += 0.7 * spectrum.norm() * normalize(draw_normal(1, column_count))
    return normalize(X @ torch.linalg.qr(draw_normal(column_count, column_count)).Q), y, 0.1


def compute_summed_loss(X, y, coef, intercept):
    logits = torch.addmm(intercept, X, coef.T)
    if len(coef) == 1:
        return binary_cross_entropy_with_logits(logits[:, 0], y.to(X.dtype), reduction="sum")
    return cross_entropy(logits, y, reduction="sum")


@torch.no_grad()
def compute_objective(X, y, alpha, *parameters):
    coef, intercept = (torch.as_tensor(x, device="cuda").double() for x in parameters)
    chunks = zip(X.split(2**18), y.split(2**18), strict=True)
    loss = sum(
        compute_summed_loss(chunk.double(), labels, coef, intercept) for chunk, labels in chunks
    )
    return (loss + alpha / 2 * coef.square().sum()).item()


def time_cuda_call(task):
    torch.cuda.synchronize()
    start, result = time.perf_counter(), task()
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def run_lbfgs(X, y, alpha, output_count):
    """Yield the elapsed time and the parameters after every 10 iterations."""
    coef = X.new_zeros((output_count, X.shape[1]), requires_grad=True)
    intercept = X.new_zeros(output_count, requires_grad=True)
    options = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS([coef, intercept], max_iter=10, max_eval=99, **options)
    seconds = 0

    def closure():
        optimizer.zero_grad()
        penalty = alpha / 2 * coef.square().sum()
        loss = (compute_summed_loss(X, y, coef, intercept) + penalty) / len(X)
        loss.backward()
        return loss

    closure()
    while True:
        before, seconds = coef.clone(), seconds + time_cuda_call(lambda: optimizer.step(closure))[0]
        yield seconds, coef, intercept
        if torch.equal(before, coef):
            return


def run_newton_cg(X, y, alpha, output_count):
    """Yield the time and the parameters of a fit at each of a series of tighter tolerances."""
    with sklearn.config_context(array_api_dispatch=True), warnings.catch_warnings(action="ignore"):
        for tol in 1, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6, 3e-7, 1e-7, 1e-8:
            model = linear_model.LogisticRegression(alpha=alpha, solver="newton-cg", tol=tol)
            seconds, _ = time_cuda_call(lambda model=model: model.fit(X, y))
            yield seconds, model.coef_, model.intercept_


def time_until_accurate(peer, X, y, alpha, output_count, minimum):
    """Return the peer's time and suboptimality in float32, or in float64 if float32 stalls."""
    for dtype in torch.float32, torch.float64:
        for seconds, *parameters in peer(X.to(dtype), y, alpha, output_count):
            suboptimality = compute_objective(X, y, alpha, *parameters) / minimum - 1
            if suboptimality <= MAX_SUBOPTIMALITY or seconds > PEER_TIMEOUT_SECONDS:
                return seconds, suboptimality
        log_progress(f"Stalled at {suboptimality:.0e} in {dtype}, after {format_duration(seconds)}")
    return seconds, suboptimality


def compare_with_peers(name, make_workload):
    torch.manual_seed(0)
    X, y, alpha = make_workload()
    reference = LogisticRegression(alpha=alpha, tol=1e-9).fit(X, y)
    minimum = compute_objective(X, y, alpha, reference.coef_, reference.intercept_)
    rounds = [time_cuda_call(lambda: LogisticRegression(alpha=alpha).fit(X, y)) for _ in range(3)]
    our_seconds, model = statistics.median(seconds for seconds, _ in rounds), rounds[0][1]
    our_suboptimality = compute_objective(X, y, alpha, model.coef_, model.intercept_) / minimum - 1
    for peer_name, peer in {"torch.optim.LBFGS": run_lbfgs, "newton-cg": run_newton_cg}.items():
        seconds, suboptimality = time_until_accurate(peer, X, y, alpha, len(model.coef_), minimum)
        is_lower_bound = suboptimality > MAX_SUBOPTIMALITY
        yield {
            "Workload": name,
            "torchlogit": format_duration(our_seconds),
            "Suboptimality": f"{our_suboptimality:.0e}",
            "Peer": peer_name,
            "Peer time": format_duration(seconds),
            "Peer suboptimality": f"{suboptimality:.0e}",
            "Speedup": f"{'over ' * is_lower_bound}{seconds / our_seconds:.1f}x",
        }


if __name__ == "__main__":
    workloads = {"tall": make_table, "probe": make_embeddings}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", choices=workloads, help="default: both")
    for name in parser.parse_args().names or workloads:
        print(format_table(list(compare_with_peers(name, workloads[name]))), flush=True)
