"""Results as terminal text, as plots and as an HTML report."""

lazy from torchlogit.report.coefficients import CoefficientTable
lazy from torchlogit.report.documents import (
    Document,
    tabulate_columns,
    to_indexed_frame,
    to_records,
)
lazy from torchlogit.report.inference_plots import (
    draw_contrast,
    draw_decision_curve,
    draw_validation,
)
lazy from torchlogit.report.model_plots import draw_plot
lazy from torchlogit.report.page import write_report
lazy from torchlogit.report.plots import (
    draw_forest,
    draw_losses,
    draw_path,
    draw_regions,
    draw_validation_curve,
)
lazy from torchlogit.report.summary import describe_cautions
lazy from torchlogit.report.terminal import describe_model, describe_scores

__all__ = [
    "CoefficientTable",
    "Document",
    "describe_cautions",
    "describe_model",
    "describe_scores",
    "draw_contrast",
    "draw_decision_curve",
    "draw_forest",
    "draw_losses",
    "draw_path",
    "draw_plot",
    "draw_regions",
    "draw_validation",
    "draw_validation_curve",
    "tabulate_columns",
    "to_indexed_frame",
    "to_records",
    "write_report",
]
