"""The matrix implementations: `cpu` for NumPy and SciPy data, and `torch` for any other device."""

lazy from torchlogit.backends.cpu.thread_pool import fit_context
lazy from torchlogit.backends.dispatch import (
    as_host_array,
    as_matrix,
    is_compiled,
    resolve_device,
    validate_csr,
)

__all__ = [
    "as_host_array",
    "as_matrix",
    "fit_context",
    "is_compiled",
    "resolve_device",
    "validate_csr",
]
