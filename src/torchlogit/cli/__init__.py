"""The `torchlogit` command."""

from torchlogit.cli.process import main
lazy from torchlogit.cli.commands import app

__all__ = ["app", "main"]
