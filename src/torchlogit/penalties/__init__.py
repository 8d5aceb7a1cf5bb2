"""Penalties on the coefficients: two protocols, and one module for each implementation."""

lazy from torchlogit.penalties.elastic_net import BoundedL1, ElasticNet
lazy from torchlogit.penalties.protocol import NonsmoothPenalty, Penalty

__all__ = ["BoundedL1", "ElasticNet", "NonsmoothPenalty", "Penalty"]
