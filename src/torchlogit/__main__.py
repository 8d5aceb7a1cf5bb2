"""`python -m torchlogit`, which is how torchrun starts the command."""

from torchlogit.cli import main

main()
