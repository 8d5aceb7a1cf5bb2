"""Matrices of PyTorch tensors, on any device."""

lazy from torchlogit.backends.torch.matrices import (
    TorchDense,
    TorchSparse,
    discard_csr_beta_warning,
    to_coo_tensor,
)
lazy from torchlogit.backends.torch.triton_dense import TritonDense, supports_triton

__all__ = [
    "TorchDense",
    "TorchSparse",
    "TritonDense",
    "discard_csr_beta_warning",
    "supports_triton",
    "to_coo_tensor",
]
