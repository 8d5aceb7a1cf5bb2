"""The argument parser, the plotting helpers and the data generator that the examples share."""

from argparse import ArgumentParser
from pathlib import Path

import matplotlib.pyplot as plt
import torch


def create_parser(description):
    parser = ArgumentParser(description=description)
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(__file__).parent / "output",
        help="the output directory (default: %(default)s)",
    )
    return parser


def create_figure(column_count, row_count=1):
    """Return a figure with a grid of plots, and a flat array of its axes."""
    figure, axes = plt.subplots(
        row_count, column_count, figsize=(4.6 * column_count, 3.6 * row_count), layout="constrained"
    )
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes.ravel()


def save_plot(figure, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    plt.close(figure)
    print(f"\nSaved {path}")


def make_gaussian_classes(row_count, column_count, noise):
    """Return X and y for two balanced classes. Every column is the label plus Gaussian noise."""
    y = (torch.arange(row_count) % 2).float()
    return y[:, None] + noise * torch.randn(row_count, column_count), y
