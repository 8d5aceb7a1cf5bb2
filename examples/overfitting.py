"""Fit 100 columns to 50 rows, and find out where the test errors come from."""

import torch
from _helpers import create_figure, create_parser, make_gaussian_classes, save_plot

from torchlogit import LogisticRegression
from torchlogit.nn import Logistic, evaluate, train

output_directory = create_parser(__doc__).parse_args().output
torch.manual_seed(42)

training = make_gaussian_classes(50, 100, noise=0.1)
# Many test rows, so that the differences between models are not due to chance.
low_noise_test = make_gaussian_classes(2000, 100, noise=0.1)
high_noise_test = make_gaussian_classes(2000, 100, noise=0.8)
random_weight, zero_weight = torch.randn(1, 100), torch.zeros(1, 100)


def train_with_sgd(initial_weight, alpha):
    module = Logistic.from_weights(initial_weight, torch.zeros(1))
    train(module, training, optimizer="sgd", lr=0.1, momentum=0.9, epochs=500, alpha=alpha)
    return module


modules = {
    "Random initialization, no penalty": train_with_sgd(random_weight, alpha=0),
    "Zero initialization, no penalty": train_with_sgd(zero_weight, alpha=0),
    "Random initialization, alpha=1": train_with_sgd(random_weight, alpha=1),
    "Exact fit, alpha=1": LogisticRegression(alpha=1).fit(*training).to_module(),
}

baseline = evaluate(modules["Exact fit, alpha=1"], high_noise_test, train_labels=training[1])
print(f"Baseline: accuracy {baseline.baseline_accuracy:.3f}")
figure, axes = create_figure(2, row_count=2)
for (name, module), ax in zip(modules.items(), axes, strict=True):
    accuracies = [
        evaluate(module, rows).accuracy for rows in (training, low_noise_test, high_noise_test)
    ]
    training_accuracy, low_noise_accuracy, high_noise_accuracy = accuracies
    weight, bias = module.weight.detach()[0], module.bias.item()
    # The classes differ only along (1, ..., 1). Weight in other directions only amplifies noise.
    orthogonal_norm = (weight - weight.mean()).norm()
    boundary = -bias / weight.sum()  # 0 is the center of class 0, and 1 is that of class 1.
    print(
        f"\n{name}: training accuracy {training_accuracy:.3f}\n"
        f"  low noise test {low_noise_accuracy:.3f}, high noise test {high_noise_accuracy:.3f}\n"
        f"  orthogonal weight {orthogonal_norm:.2f}, boundary {boundary:.2f}"
    )
    X, y = high_noise_test
    logits = module(X).detach()
    for label in 0, 1:
        ax.hist(logits[y == label], bins=30, alpha=0.6, label=f"class {label}")
    ax.axvline(0, color="0.2", ls=":", label="boundary")
    ax.set(
        title=f"{name}\naccuracy {high_noise_accuracy:.3f}",
        xlabel="logit",
        ylabel="test rows at noise 0.8",
    )
    ax.margins(y=0.15)
    ax.legend(fontsize="small", ncols=3, loc="upper center", framealpha=1)
save_plot(figure, output_directory / "overfitting.png")
