"""Backpropagate through an exact fit, to tune alpha and to train a few-shot encoder."""

import torch
from _helpers import create_figure, create_parser, save_plot
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import MinMaxScaler
from torch.nn.functional import cross_entropy

from torchlogit.nn import Logistic, evaluate, solve

WAYS, SHOTS, QUERIES = 5, 1, 10

output_directory = create_parser(__doc__).parse_args().output
torch.manual_seed(42)

X, y = load_digits(return_X_y=True)
X_train, X_rest, y_train, y_rest = train_test_split(
    X, y, test_size=0.6, stratify=y, random_state=42
)
X_valid, X_test, y_valid, y_test = train_test_split(
    X_rest, y_rest, test_size=0.5, stratify=y_rest, random_state=42
)
scale = MinMaxScaler().fit(X_train).transform
X_train, X_valid, X_test = (torch.tensor(scale(X)).float() for X in (X_train, X_valid, X_test))
y_train, y_valid, y_test = map(torch.tensor, (y_train, y_valid, y_test))


# Part 1: the validation loss is a differentiable function of alpha.
def compute_validation_loss(alpha):
    weight, bias = solve(X_train, y_train, alpha=alpha)
    return cross_entropy(X_valid @ weight.T + bias, y_valid)


log_alpha = torch.tensor(10.0).log().requires_grad_()  # The logarithm keeps alpha positive.
optimizer, alphas, losses = torch.optim.Rprop([log_alpha], lr=0.5), [], []
for _ in range(25):
    loss = compute_validation_loss(log_alpha.exp())
    alphas.append(log_alpha.exp().item())
    losses.append(loss.item())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

grid = torch.logspace(-3, 1, 13).tolist()
grid_losses = [compute_validation_loss(alpha).item() for alpha in grid]
choices = {
    "Start": alphas[0],
    "By gradient": alphas[-1],
    "By grid": grid[grid_losses.index(min(grid_losses))],
}
for name, alpha in choices.items():
    module = Logistic.from_weights(*solve(X_train, y_train, alpha=alpha))
    validation = evaluate(module, X_valid, y_valid)
    test = evaluate(module, X_test, y_test, train_labels=y_train)
    print(
        f"{name}: alpha {alpha:.3g}, validation loss {validation.log_loss:.4f}, "
        f"test loss {test.log_loss:.4f}, test accuracy {test.accuracy:.3f}"
    )
print(f"Baseline: accuracy {test.baseline_accuracy:.3f}")


# Part 2: an episode fits a few labeled images (the support set), and classifies others (queries).
def draw_episodes(X, y, digits, count):
    """Return images of shape (count, SHOTS + QUERIES, WAYS, pixels), drawn without replacement."""
    images_by_digit = [X[y == digit] for digit in digits]
    samples = [
        images[torch.rand(count, len(images)).topk(SHOTS + QUERIES).indices]
        for images in images_by_digit
    ]
    return torch.stack(samples, 2)


def run_episodes(encoder, episodes):
    """Return the loss and the accuracy on the queries. One call to `solve` fits every episode."""
    features = encoder(episodes)
    support, queries = features[:, :SHOTS].flatten(1, 2), features[:, SHOTS:].flatten(1, 2)
    weight, bias = solve(support, torch.arange(WAYS).repeat(SHOTS), alpha=0.1)
    logits = (queries @ weight.mT + bias[:, None]).flatten(0, 1)
    labels = torch.arange(WAYS).repeat(len(episodes) * QUERIES)
    return cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean().item()


known_digits, new_digits = range(5), range(5, 10)
test_episodes = {
    "known digits": draw_episodes(X_test, y_test, known_digits, 300),
    "new digits": draw_episodes(X_test, y_test, new_digits, 300),
}


@torch.no_grad()
def compute_accuracies(encoder):
    return [run_episodes(encoder, episodes)[1] for episodes in test_episodes.values()]


encoder = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32))
results = {
    "Pixels": compute_accuracies(torch.nn.Identity()),
    "Untrained encoder": compute_accuracies(encoder),
}
optimizer = torch.optim.Adam(encoder.parameters(), lr=0.003)
for _ in range(100):
    loss, _ = run_episodes(encoder, draw_episodes(X_train, y_train, known_digits, 8))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
results["Trained encoder"] = compute_accuracies(encoder)

print(f"\nAccuracy in {WAYS}-way {SHOTS}-shot episodes of test rows, after training on 0 to 4")
print(f"Chance: accuracy {1 / WAYS:.3f}")
for name, (known_accuracy, new_accuracy) in results.items():
    print(f"{name}: known digits {known_accuracy:.3f}, new digits {new_accuracy:.3f}")

figure, (left, right) = create_figure(2)
left.semilogx(grid, grid_losses, color="0.6", label="grid")
left.plot(alphas, losses, "o", markersize=4, label="gradient steps, from alpha=10")
left.plot(alphas[-1], losses[-1], "*", markersize=13, label=f"last: {alphas[-1]:.3g}")
left.set(title="Tuning alpha by gradient", xlabel="alpha", ylabel="validation loss")
left.legend(fontsize="small")
groups = right.grouped_bar(results, tick_labels=["known digits, 0 to 4", "new digits, 5 to 9"])
for bars in groups.bar_containers:
    right.bar_label(bars, fmt="%.2f")
right.axhline(1 / WAYS, color="0.2", ls=":", label="Chance")
right.set(title=f"{WAYS}-way {SHOTS}-shot episodes", ylabel="test accuracy", ylim=(0, 1.3))
right.set_yticks([0, 0.25, 0.5, 0.75, 1])
right.legend(fontsize="small", ncols=2, loc="upper center")
save_plot(figure, output_directory / "learning_through_solve.png")
