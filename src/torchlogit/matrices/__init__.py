"""The interface of a design matrix, and the standardization of its columns.

The implementations are in `torchlogit.backends`.
"""

lazy from torchlogit.matrices.protocol import Matrix, PassSums, RowData, RowFunction, RowWeights
lazy from torchlogit.matrices.scaling import (
    UNSCALED,
    Scaling,
    create_identity_scaling,
    estimate_dense_scaling,
    estimate_sparse_scaling,
    from_user_units,
    is_well_scaled,
    standardize_gradient,
    to_user_units,
)

__all__ = [
    "UNSCALED",
    "Matrix",
    "PassSums",
    "RowData",
    "RowFunction",
    "RowWeights",
    "Scaling",
    "create_identity_scaling",
    "estimate_dense_scaling",
    "estimate_sparse_scaling",
    "from_user_units",
    "is_well_scaled",
    "standardize_gradient",
    "to_user_units",
]
