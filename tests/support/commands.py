"""Run the `torchlogit` command, in this process or in several ranks."""

import os

from typer.testing import CliRunner

from torchlogit.cli import app

LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
