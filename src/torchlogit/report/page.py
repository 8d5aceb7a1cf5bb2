"""The report: one self-contained HTML page without scripts."""

import base64
import io
import threading
from typing import TYPE_CHECKING

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

from torchlogit.common.atomic import FilePath, open_atomic
from torchlogit.common.errors import InputError
from torchlogit.common.warning_filters import lock_warning_filters
from torchlogit.report import formatting, summary
from torchlogit.report.formatting import TextTable
from torchlogit.report.model_plots import MODEL_PLOTS, draw_plot

if TYPE_CHECKING:
    from torchlogit.model import Misclassification, Model

_STYLE = {
    "svg.fonttype": "none",  # The browser has fonts for more scripts than Matplotlib.
    "svg.hashsalt": "torchlogit",  # A fixed salt makes the output reproducible.
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    # Named explicitly, Matplotlib's fallback font measures any glyph without a warning.
    "font.family": ["sans-serif", "Last Resort High-Efficiency"],
    "font.size": 9.5,
    "axes.edgecolor": "0.6",
    "axes.labelcolor": "0.25",
    "xtick.color": "0.25",
    "ytick.color": "0.25",
    "legend.edgecolor": "none",
}
# A style context replaces Matplotlib's global settings, so overlapping ones would corrupt them.
_STYLE_LOCK = threading.Lock()


def write_report(model: Model, path: FilePath, show_rows: bool) -> None:
    """Write the report to `path`. With `show_rows`, it includes values of individual test rows."""
    if show_rows and model.row_contents is None:
        raise InputError(
            "A model file holds no rows, so show_rows=True needs the model that fit returned."
        )
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchlogit.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    plot_names = [name for name, plot in MODEL_PLOTS.items() if plot.is_available(model)]
    page = environment.get_template("page.html.jinja").render(
        model=model,
        summary=summary,
        formatting=formatting,
        images={name: _render_plot(model, name) for name in plot_names},
        misclassifications=_tabulate_misclassifications(model),
        show_rows=show_rows,
    )
    with open_atomic(path) as file:
        file.write(page.encode(errors="replace"))


@lock_warning_filters
def _render_plot(model: Model, name: str) -> str:
    """Return the plot `name` as the data URL of an SVG image."""
    with _STYLE_LOCK, matplotlib.style.context(["default", _STYLE]):
        figure = Figure(MODEL_PLOTS[name].get_figure_size(model), layout="constrained")
        draw_plot(model, name, figure.subplots())
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _tabulate_misclassifications(model: Model) -> TextTable:
    header = ["row", "actual class", "predicted class", "predicted probability"]
    rows = [
        [_format_location(x), x.actual, x.predicted, formatting.format_score(x.probability)]
        for x in model.report_data.misclassifications
    ]
    if model.row_contents:
        header += model.schema.column_types
        for row, values in zip(rows, model.row_contents.misclassified_rows, strict=True):
            row += values.values()
    return TextTable(header, rows, len(header))


def _format_location(misclassification: Misclassification) -> str:
    """Return the row's number, and the name or the number of its file if there are several."""
    row, file_number = misclassification.row, misclassification.file_number
    file = misclassification.file or (file_number and f"file {file_number}")
    return f"{row} of {file}" if file else str(row)
