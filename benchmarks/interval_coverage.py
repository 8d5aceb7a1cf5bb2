"""Coverage of the 95% intervals of the test scores, by seeded simulation.

python -m benchmarks.interval_coverage [REPETITIONS [SCENARIO ...]]

The true value of a score is its value on a population of a million rows. Each cell is the
percentage of defined intervals that contain it, and in parentheses the percentage that is defined.
"""

import sys
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from benchmarks.harness import format_table, log_progress
from torchlogit.metrics import Predictions, compute_assessment

POPULATION_ROWS = 1_000_000
# A smaller jackknife than the default, as for subgroups, keeps the simulation short.
BLOCK_COUNT = 30
MIN_DEFINED_FRACTION = 0.2


@dataclass(frozen=True)
class Scenario:
    """Each class is normal with variance 1, and its mean is `separation` from the others'."""

    row_count: int
    class_fractions: tuple[float, ...] = (0.5, 0.5)
    separation: float = 1.2
    overconfidence: float = 1.0
    group_size: int = 1
    group_shares_class: bool = False
    log_weight_std: float = 0.0

    def draw_predictions(self, rng, row_count=None):
        row_count, class_count = row_count or self.row_count, len(self.class_fractions)
        groups = np.arange(row_count) // self.group_size
        codes = rng.choice(class_count, row_count, p=self.class_fractions)
        codes = codes[groups] if self.group_shares_class else codes
        noise, group_noise = rng.normal(size=(2, row_count, class_count))
        if self.group_size > 1:
            noise = (noise + group_noise[groups]) / np.sqrt(2)
        mean = self.separation / np.sqrt(2)
        # Without separation, the model has fitted noise.
        logits = (mean or 0.5) * (noise + mean * np.eye(class_count)[codes])
        logits = self.overconfidence * (logits + np.log(self.class_fractions))
        weights = rng.lognormal(0, self.log_weight_std, row_count) if self.log_weight_std else None
        return Predictions(
            codes,
            log_softmax(logits, 1),
            logits.argmax(1),
            majority_code=0,
            weights=weights,
            groups=groups if self.group_size > 1 else None,
        )


SCENARIOS = {
    "1,000 rows": Scenario(1000),
    "100 rows": Scenario(100),
    "15 rows": Scenario(15),
    "2 positives in 80": Scenario(80, (0.975, 0.025), 2),
    "6 positives in 300": Scenario(300, (0.98, 0.02), 2),
    "6 positives, no signal": Scenario(300, (0.98, 0.02), 0),
    "20 positives in 1,000": Scenario(1000, (0.98, 0.02), 2.5),
    "AUC 0.998, 60 rows": Scenario(60, separation=4),
    "AUC 0.98, overconfident": Scenario(100, separation=3, overconfidence=3),
    "6 groups of 20": Scenario(120, group_size=20),
    "20 one-class groups": Scenario(200, (0.7, 0.3), 2, group_size=10, group_shares_class=True),
    "60 groups of 5": Scenario(300, group_size=5),
    "Log-normal weights": Scenario(200, (0.8, 0.2), 2, log_weight_std=1.5),
    "4 classes, one rare": Scenario(150, (0.5, 0.3, 0.17, 0.03), 2),
}


def list_scores(assessment):
    """Return each score with its interval. The scores by class are those of the last class."""
    scores = {
        name: (value, assessment.intervals.get(name))
        for name, value in assessment.measures().items()
    }
    for name in "precision", "recall", "f1":
        scores[name] = (
            getattr(assessment, name)[-1],
            assessment.class_intervals.get(name, [None])[-1],
        )
    return scores


def measure_coverage(scenario, repetitions, population_rows=POPULATION_ROWS):
    """Return, by score, the fraction of defined intervals that cover and the fraction defined."""
    rng = np.random.default_rng(0)
    truth = list_scores(
        compute_assessment(scenario.draw_predictions(rng, population_rows), with_intervals=False)
    )
    samples = [
        list_scores(
            compute_assessment(
                scenario.draw_predictions(rng), with_intervals=True, max_blocks=BLOCK_COUNT
            )
        )
        for _ in range(repetitions)
    ]
    coverage = {}
    for name, (expected, _) in truth.items():
        low, high = np.transpose([sample[name][1] for sample in samples])
        defined_count = np.isfinite(low).sum()
        covered_count = ((low <= expected) & (expected <= high)).sum()
        coverage[name] = covered_count / max(defined_count, 1), defined_count / repetitions
    return coverage


def format_coverage(covered, defined):
    if defined < MIN_DEFINED_FRACTION:
        return f"- ({defined * 100:.0f})"
    return f"{covered * 100:.0f}" + f" ({defined * 100:.0f})" * bool(defined < 0.995)


def main(repetitions="1000", *names):
    rows = []
    for name in names or SCENARIOS:
        log_progress(name)
        coverage = measure_coverage(SCENARIOS[name], int(repetitions))
        rows.append({"Test rows": name} | {x: format_coverage(*coverage[x]) for x in coverage})
    print(format_table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
