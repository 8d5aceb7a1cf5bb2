"""Train two logits on the breast cancer data, and compare with exact fits."""

import warnings

import torch
from _helpers import create_figure, create_parser, save_plot
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from torchlogit import LogisticRegression, SeparationWarning
from torchlogit.nn import Logistic, evaluate, train

output_directory = create_parser(__doc__).parse_args().output
torch.manual_seed(42)

X, y = load_breast_cancer(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, random_state=42)
scaler = StandardScaler().fit(X_train)
X_train, X_test = scaler.transform(X_train), scaler.transform(X_test)

module = Logistic(30, classes=2, logits=2)
history = train(module, (X_train, y_train), optimizer="sgd", lr=0.01, epochs=200)
report = evaluate(module, X_test, y_test, train_labels=y_train)
print(f"SGD on the test rows, where 0 is malignant and 1 is benign\n\n{report}\n")

penalized = LogisticRegression(alpha=1).fit(X_train, y_train)
# The training rows are linearly separable, so without a penalty the weights grow without bound.
with warnings.catch_warnings(record=True, action="always", category=SeparationWarning) as caught:
    unpenalized = LogisticRegression(alpha=0).fit(X_train, y_train)

models = {"SGD": module, "Exact, alpha=1": penalized, "No penalty": unpenalized}
test_scores = {name: evaluate(model, X_test, y_test) for name, model in models.items()}
print(f"Baseline: accuracy {report.baseline_accuracy:.3f}")
for name, scores in test_scores.items():
    print(
        f"{name}: accuracy {scores.accuracy:.3f}, log loss {scores.log_loss:.3f}, "
        f"training accuracy {evaluate(models[name], X_train, y_train).accuracy:.3f}"
    )
for warning in caught:
    print(f"\n{warning.category.__name__}: {warning.message}")

figure, (left, right) = create_figure(2)
exact_loss = evaluate(penalized, X_train, y_train).log_loss
left.axhline(exact_loss, color="0.4", ls=":", label="exact, alpha=1")
history.plot(left, "SGD").set(title="SGD has not converged", ylabel="training log loss", ylim=0)
names = [f"{name}\naccuracy {scores.accuracy:.3f}" for name, scores in test_scores.items()]
right.bar_label(right.bar(names, [scores.log_loss for scores in test_scores.values()]), fmt="%.3f")
right.set(title="Without a penalty, errors are confident", ylabel="test log loss", yscale="log")
right.margins(y=0.1)
save_plot(figure, output_directory / "two_logits.png")
