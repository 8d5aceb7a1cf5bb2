"""Benchmarks of torchlogit. `docs/performance.md` lists the commands and their results."""
