"""Train one logit, choose a threshold on validation rows, and save the scaler with the model."""

import torch
from _helpers import create_figure, create_parser, save_plot
from sklearn.datasets import make_classification
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from torchlogit import LogisticRegression
from torchlogit.nn import Logistic, evaluate, train

output_directory = create_parser(__doc__).parse_args().output
torch.manual_seed(42)

X, y = make_classification(320, 6, n_informative=4, n_redundant=0, class_sep=1.4, random_state=42)
X_train, X_test, y_train, y_test = train_test_split(
    X, y, test_size=0.25, stratify=y, random_state=42
)


def fit_scaled(X, y):
    """Fit the scaler and the module to the same rows, so that no test data leaks into either."""
    scaler, module = StandardScaler().fit(X), Logistic(6)
    history = train(module, (scaler.transform(X), y), optimizer="adam", lr=0.05, epochs=200)
    return scaler, module, history


scaler, module, history = fit_scaled(X_train, y_train)
exact = LogisticRegression(alpha=0).fit(scaler.transform(X_train), y_train)
for name, model in {"Adam": module, "Exact fit": exact}.items():
    scores = evaluate(model, scaler.transform(X_test), y_test, train_labels=y_train)
    print(f"{name}: accuracy {scores.accuracy:.4f}, AUC {scores.auc:.3f}")
print(f"Baseline: accuracy {scores.baseline_accuracy:.4f}")

# Suppose that false negatives are costly, so we want the highest threshold with 90% recall.
# The threshold is a hyperparameter, so it needs rows that neither the fit nor the test uses.
X_fit, X_valid, y_fit, y_valid = train_test_split(
    X_train, y_train, test_size=0.25, stratify=y_train, random_state=42
)
scaler, module, _ = fit_scaled(X_fit, y_fit)
thresholds = [percent / 100 for percent in range(5, 100, 5)]
trials = {t: evaluate(module, scaler.transform(X_valid), y_valid, threshold=t) for t in thresholds}
threshold = max(t for t, trial in trials.items() if trial.recall[1] >= 0.9)

print(
    f"\nRefitted on {len(X_fit)} rows, with a threshold for 90% recall on the other {len(X_valid)}"
)
for name, t in {"Default": 0.5, "Chosen": threshold}.items():
    scores = evaluate(module, scaler.transform(X_test), y_test, threshold=t)
    print(
        f"{name}: threshold {t:.2f}, accuracy {scores.accuracy:.4f}, "
        f"precision {scores.precision[1]:.3f}, recall {scores.recall[1]:.3f}"
    )

# The file holds only tensors and numbers, so that loading it runs no code.
output_directory.mkdir(parents=True, exist_ok=True)
checkpoint = {
    "mean": torch.tensor(scaler.mean_),
    "scale": torch.tensor(scaler.scale_),
    "state": module.state_dict(),
    "threshold": threshold,
}
torch.save(checkpoint, output_directory / "one_logit.pt")

saved, restored = torch.load(output_directory / "one_logit.pt", weights_only=True), Logistic(6)
restored.load_state_dict(saved["state"])
X_scaled = (torch.tensor(X_test) - saved["mean"]) / saved["scale"]
predicted = restored.predict_proba(X_scaled)[:, 1] > saved["threshold"]
print(f"Loaded from one_logit.pt: accuracy {(predicted.numpy() == y_test).mean():.4f}")

figure, (left, right) = create_figure(2)
left.axhline(exact.solution_.objective / len(X_train), color="0.4", ls=":", label="exact fit")
history.plot(left, "Adam").set(title="Adam reaches the exact fit", ylabel="training loss")
right.plot(thresholds, [trial.precision[1] for trial in trials.values()], label="precision")
right.plot(thresholds, [trial.recall[1] for trial in trials.values()], label="recall")
right.axhline(0.9, color="0.7", ls="--", label="required recall")
right.axvline(threshold, color="0.4", ls=":", label=f"chosen: {threshold}")
right.set(title="Class 1 on the validation rows", xlabel="threshold", ylabel="score")
right.legend(fontsize="small")
save_plot(figure, output_directory / "one_logit.png")
