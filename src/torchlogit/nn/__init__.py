"""Logistic regression inside PyTorch: modules, their training, and a differentiable fit."""

from torchlogit.nn.differentiable import solve
from torchlogit.nn.evaluation import Evaluation, MultilabelEvaluation, evaluate, plot_regions
from torchlogit.nn.modules import MLP, Logistic
from torchlogit.nn.optimality import Gap, optimality_gap
from torchlogit.nn.ordinal import OrdinalLogistic
from torchlogit.nn.training import History, train

__all__ = [
    "MLP",
    "Evaluation",
    "Gap",
    "History",
    "Logistic",
    "MultilabelEvaluation",
    "OrdinalLogistic",
    "evaluate",
    "optimality_gap",
    "plot_regions",
    "solve",
    "train",
]
