"""Encode a table manually and train on it, and then let `torchlogit.fit` do the same job."""

import numpy as np
import pandas as pd
from _helpers import create_figure, create_parser, save_plot
from sklearn.model_selection import train_test_split
from torch import zeros

import torchlogit
from torchlogit.nn import Logistic, evaluate, train

parser = create_parser(__doc__)
parser.add_argument("table", help="a CSV file with two classes, and no missing values after --drop")
parser.add_argument("--target", default="status")
parser.add_argument("--drop", nargs="*", default=["salary"], help="columns that leak the target")
arguments = parser.parse_args()

frame = pd.read_csv(arguments.table).drop(columns=arguments.drop)
y = pd.factorize(frame.pop(arguments.target), sort=True)[0]
X = pd.get_dummies(frame, drop_first=True).to_numpy(float)
X, X_rest, y, y_rest = train_test_split(X, y, test_size=0.4, random_state=42)
X_val, X_test, y_val, y_test = train_test_split(X_rest, y_rest, test_size=0.5, random_state=42)
is_indicator = np.isin(X, (0, 1)).all(0)  # Indicator columns are not standardized.
mean, std = np.where(is_indicator, 0, X.mean(0)), np.where(is_indicator, 1, X.std(0))
splits = {"training": (X, y), "validation": (X_val, y_val), "test": (X_test, y_test)}
splits = {name: ((rows - mean) / std, labels) for name, (rows, labels) in splits.items()}


def train_with_sgd(momentum, validation=None):
    module = Logistic.from_weights(zeros(1, X.shape[1]), zeros(1))
    options = {"optimizer": "sgd", "lr": 0.1, "momentum": momentum, "epochs": 500}
    return module, train(module, splits["training"], validation=validation, **options)


def format_accuracies(module):
    return ", ".join(
        f"{name} {evaluate(module, rows).accuracy:.3f}" for name, rows in splits.items()
    )


figure, (left, right) = create_figure(2)
for momentum in 0, 0.9:
    final_module, _ = train_with_sgd(momentum)
    # Given validation rows, `train` restores the parameters with the lowest validation loss.
    best_module, history = train_with_sgd(momentum, splits["validation"])
    history.plot(left, f"momentum {momentum}")
    print(f"Momentum {momentum}: {format_accuracies(final_module)}")
    best_step = history.best_epoch + 1
    print(f"Momentum {momentum}, stopped early: step {best_step}, {format_accuracies(best_module)}")

model = torchlogit.fit(arguments.table, arguments.target)
low, high = model.test.intervals["accuracy"]
print(
    f"\ntorchlogit.fit: test rows {model.test.rows}, accuracy {model.test.accuracy:.3f}, "
    f"from {low:.3f}, to {high:.3f}, baseline {model.test.baseline_accuracy:.3f}"
)
for column, reason in model.excluded.items():
    print(f"Excluded {column}: {reason}")

# Each seed gives another test set. This measures the variance, and selects nothing.
assessments = [
    torchlogit.fit(arguments.table, arguments.target, seed=seed).test for seed in range(20)
]
accuracies = [test.accuracy for test in assessments]
print(f"Over 20 other splits: lowest {min(accuracies):.3f}, highest {max(accuracies):.3f}")
right.vlines(
    range(20), *zip(*(test.intervals["accuracy"] for test in assessments), strict=True), "0.7"
)
right.plot(accuracies, "o")
right.axhline(model.test.baseline_accuracy, color="0.3", linestyle="--", linewidth=1)
right.set(title="Test accuracy, 95% CI and baseline", xlabel="seed", xticks=range(0, 20, 5))
left.set(title="Momentum overfits sooner", xlabel="step", ylim=0)
save_plot(figure, arguments.output / "real_table.png")
