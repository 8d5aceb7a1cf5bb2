"""Learn a linear boundary with a linear model, and XOR with a hidden layer or a product feature."""

import torch
from _helpers import create_figure, create_parser, save_plot
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from torchlogit.nn import MLP, Logistic, evaluate, plot_regions, train

SEED, ROW_COUNT = 404, 1000


class AppendProduct(torch.nn.Module):
    """Appends the column x1 * x2."""

    def forward(self, X):
        return torch.cat([X, X.prod(1, keepdim=True)], 1)


def split_and_scale(X, y):
    """Return the standardized (X, y) for training, for validation and for testing."""
    X_train, X_rest, y_train, y_rest = train_test_split(
        X, y, test_size=0.4, stratify=y, random_state=SEED
    )
    X_valid, X_test, y_valid, y_test = train_test_split(
        X_rest, y_rest, test_size=0.5, stratify=y_rest, random_state=SEED
    )
    shapes = (tuple(rows.shape) for rows in (X_train, X_valid, X_test))
    print("Shapes: training {}, validation {}, test {}".format(*shapes))
    scale = StandardScaler().fit(X_train).transform
    return (scale(X_train), y_train), (scale(X_valid), y_valid), (scale(X_test), y_test)


def train_and_evaluate(name, module, splits, ax):
    """Train `module`, print its test scores, and draw its decision regions on `ax`."""
    training, validation, test = splits
    history = train(module, training, validation=validation, epochs=40, batch_size=64, seed=SEED)
    scores = evaluate(module, test, train_labels=training[1])
    print(
        f"\n{name}: baseline {scores.baseline_accuracy:.3f}, accuracy {scores.accuracy:.3f}, "
        f"macro F1 {scores.macro_f1:.3f}\n"
        f"  first training loss {history.loss[0]:.4f}, final training loss {history.loss[-1]:.4f}, "
        f"best validation loss {min(history.validation_loss):.4f}\n"
        f"  confusion matrix (a row for each actual class) {scores.confusion}"
    )
    plot_regions(module, *test, ax=ax)
    ax.set(title=f"{name}: test accuracy {scores.accuracy:.3f}")
    ax.set(xlabel="x1, standardized", ylabel="x2, standardized")
    return history


def run_linear_task(output_directory):
    torch.manual_seed(SEED)
    X = torch.randn(ROW_COUNT, 2)
    y = (1.4 * X[:, 0] - 0.9 * X[:, 1] + 0.2 > 0).long()
    figure, (left, right) = create_figure(2)
    history = train_and_evaluate("Line", Logistic(2), split_and_scale(X, y), right)
    history.plot(left).set(title="Losses, with the best epoch marked")
    save_plot(figure, output_directory / "line.png")


def run_xor_task(output_directory):
    torch.manual_seed(SEED)
    corners = torch.tensor([[-1, -1], [-1, 1], [1, -1], [1, 1]]).repeat(ROW_COUNT // 4, 1)
    y = (corners[:, 0] != corners[:, 1]).long()
    splits = split_and_scale(corners + 0.35 * torch.randn(ROW_COUNT, 2), y)
    modules = {
        "Linear": Logistic(2),
        "ReLU network": MLP(2, hidden=(16, 16), logits=2),
        # Linear layers compose to one linear layer, however many there are.
        "Without ReLU": MLP(2, hidden=(16, 16), logits=2, activation=torch.nn.Identity),
        "Linear with x1*x2": torch.nn.Sequential(AppendProduct(), Logistic(3)),
    }
    figure, axes = create_figure(2, row_count=2)
    for (name, module), ax in zip(modules.items(), axes, strict=True):
        train_and_evaluate(name, module, splits, ax)

    # A network that cannot memorize a few rows has a bug, which no tuning will fix.
    X_train, y_train = splits[0]
    small_batch, network = (X_train[:16], y_train[:16]), MLP(2, hidden=(16, 16), logits=2)
    train(network, small_batch)
    scores = evaluate(network, small_batch)
    print(f"\nOverfitting 16 rows: accuracy {scores.accuracy:.3f}, loss {scores.log_loss:.6f}")
    save_plot(figure, output_directory / "xor.png")


parser = create_parser(__doc__)
parser.add_argument("--task", choices=["logistic", "mlp"], help="the line or XOR (default: both)")
arguments = parser.parse_args()
if arguments.task != "mlp":
    run_linear_task(arguments.output)
if arguments.task != "logistic":
    run_xor_task(arguments.output)
