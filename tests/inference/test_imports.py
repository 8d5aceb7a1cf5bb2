"""A formula fit on the CPU imports neither PyTorch nor scikit-learn."""

import subprocess
import sys

from torchlogit.datasets import make_loans

SCRIPT = """
import sys
from typer.testing import CliRunner
import torchlogit
from torchlogit.cli import app

formula = "default ~ age + ns(debt, 2) + region"
result = torchlogit.logit(formula, sys.argv[1])
result.lr_tests(), result.marginal_effects(), result.predict_interval(sys.argv[1])
result.auc(), result.vif(), result.leverage
for options in (
    "--profile --json",
    "--firth --profile",
    "--cov HC3",
    "--cluster age",
    "--weights term --weight-kind sampling",
):
    run = CliRunner().invoke(app, ["summary", sys.argv[1], "--formula", formula, *options.split()])
    assert run.exit_code == 0, run.output
torchlogit.logit("term ~ age", sys.argv[1], ordinal=True).table()
torchlogit.logit("default ~ age + strata(region)", sys.argv[1]).table()
print(sorted({"torch", "sklearn"} & sys.modules.keys()))
"""


def test_logit_and_summary_import_neither_torch_nor_scikit_learn(tmp_path):
    make_loans().write_csv(path := tmp_path / "loans.csv")
    process = subprocess.run([sys.executable, "-c", SCRIPT, path], capture_output=True, text=True)
    assert process.stdout.strip() == "[]", process.stderr
