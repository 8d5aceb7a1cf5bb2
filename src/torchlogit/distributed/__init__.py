"""Fit on every rank of a `torch.distributed` group, each with its own rows."""

from torchlogit.distributed.fits import fit, fit_table, infer

__all__ = ["fit", "fit_table", "infer"]
