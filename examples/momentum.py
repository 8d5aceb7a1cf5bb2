"""Implement gradient descent with momentum from scratch, and check that it matches `train`."""

import torch
from _helpers import create_figure, create_parser, make_gaussian_classes, save_plot

from torchlogit.nn import Logistic, evaluate, plot_regions, train

LEARNING_RATE, STEP_COUNT = 0.1, 500


def compute_loss(w, X, y):
    """Return the mean of log(1 + exp(logit)) - y * logit, in a form that cannot overflow."""
    logits = X @ w
    return (logits.logaddexp(torch.zeros_like(logits)) - y * logits).mean()


def compute_gradient(w, X, y):
    return X.T @ ((X @ w).sigmoid() - y) / len(y)


def run_heavy_ball(X, y, momentum):
    """Return the final weights, of which the last is the bias, and the loss before each step."""
    X = torch.cat([X, X.new_ones(len(X), 1)], 1)
    w = previous_w = X.new_zeros(X.shape[1])
    losses = X.new_empty(STEP_COUNT)
    for step in range(STEP_COUNT):
        losses[step] = compute_loss(w, X, y)
        w, previous_w = (
            w - LEARNING_RATE * compute_gradient(w, X, y) + momentum * (w - previous_w),
            w,
        )
    return w, losses


output_directory = create_parser(__doc__).parse_args().output
torch.manual_seed(42)
X, y = make_gaussian_classes(300, 2, noise=0.3)
X_test, y_test = make_gaussian_classes(300, 2, noise=0.3)
X = X.double()  # In float64, rounding cannot hide a difference between the two loops.

figure, (left, right) = create_figure(2)
for momentum in 0, 0.9:
    module = Logistic.from_weights(X.new_zeros(1, 2), X.new_zeros(1))
    history = train(
        module, (X, y), optimizer="sgd", lr=LEARNING_RATE, momentum=momentum, epochs=STEP_COUNT
    )
    w, losses = run_heavy_ball(X, y, momentum)
    weight_error = (w - torch.cat([module.weight[0], module.bias])).abs().max()
    loss_error = (losses - X.new_tensor(history.loss)).abs().max()
    scores = evaluate(module, X_test, y_test, train_labels=y)
    print(
        f"Momentum {momentum}: first loss {history.loss[0]:.3f}, "
        f"final loss {history.loss[-1]:.3f}, "
        f"test accuracy {scores.accuracy:.3f}, baseline {scores.baseline_accuracy:.3f}\n"
        f"  from scratch against train: weights {weight_error:.1e}, losses {loss_error:.1e}"
    )
    history.plot(left, f"train, momentum {momentum}")
    [dots] = left.plot(range(0, STEP_COUNT, 20), losses[::20], "k.", markersize=4)

# The final loss depends on the sample, so measure how much it varies.
print("\nFinal loss on 20 more samples")
samples = [make_gaussian_classes(300, 2, noise=0.3) for _ in range(20)]
for momentum in 0, 0.9:
    final_losses = torch.stack([run_heavy_ball(*sample, momentum)[1][-1] for sample in samples])
    print(
        f"Samples at {momentum}: mean {final_losses.mean():.3f}, "
        f"standard deviation {final_losses.std():.3f}"
    )

dots.set_label("from scratch")
left.set(title="Momentum speeds up gradient descent", xlabel="step", ylabel="training loss", ylim=0)
left.legend(fontsize="small")
plot_regions(module, X, y, ax=right)
right.set(title="Decision boundary with momentum 0.9", xlabel="x1", ylabel="x2")
save_plot(figure, output_directory / "momentum.png")
