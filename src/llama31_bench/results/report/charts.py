"""The report's charts, as inline SVG. They hold numbers only: names from a log stay in the page, which escapes them."""

import io
from collections.abc import Sequence

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, ScalarFormatter

from llama31_bench.results.report.series import Curve

COLORS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#ca8a04", "#475569")
_MOST_POINTS = 400
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "llama31-bench",
    "font.size": 9,
    "text.color": "#475569",
    "axes.labelcolor": "#475569",
    "axes.edgecolor": "#cbd5e1",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "xtick.color": "#cbd5e1",
    "xtick.labelcolor": "#64748b",
    "ytick.labelcolor": "#64748b",
    "ytick.left": False,
}


def line_chart(
    curves: Sequence[tuple[str, Curve]],
    from_zero: bool = False,
    targets: Sequence[float] = (),
    bands: Sequence[tuple[str, float, float]] = (),
) -> Markup | None:
    """Each curve and band comes with its colour. None if there is nothing to draw."""
    curves = [(color, curve) for color, curve in curves if curve]
    if not curves:
        return None
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(6, 3.1))
        axes = figure.add_axes((0.1, 0.17, 0.87, 0.8))
        axes.grid(axis="y", color="#eef2f6")
        for color, low, high in bands:
            axes.axvspan(low, high, facecolor=color, edgecolor=color, alpha=0.12)
        for target in targets:
            axes.axhline(target, color="#0f172a", linestyle=(0, (4, 3)), linewidth=0.9)
            axes.annotate(
                f"target {target:g}",
                (0.01, target),
                (0, 4),
                xycoords=("axes fraction", "data"),
                textcoords="offset points",
            )
        for color, curve in curves:
            samples, values = _averaged(curve)
            marker = "o" if len(curve) < 40 else ""
            axes.plot(samples, values, color=color, linewidth=1.4, alpha=0.85, marker=marker, markersize=3)
        axes.set_xlim(left=0)
        if from_zero:
            axes.set_ylim(0, 1.25 * max(_usual_high(curve) for _, curve in curves) or 1)
        axes.set_xlabel("samples")
        axes.xaxis.set_major_locator(MaxNLocator(6))
        axes.yaxis.set_major_locator(MaxNLocator(5))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_formatter(
            EngFormatter(sep="") if axes.get_ylim()[1] > 2000 else ScalarFormatter(useOffset=False)
        )
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def _usual_high(curve: Curve) -> float:
    """The slow first step, or one after a resume, goes off the chart and does not flatten the rest."""
    values = [value for _, value in curve[1:] or curve]
    return float(min(np.percentile(values, 98), 1.5 * np.median(values)))


def _averaged(curve: Curve) -> np.ndarray:
    parts = np.array_split(np.array(curve, dtype=float), min(len(curve), _MOST_POINTS))
    return np.array([part.mean(axis=0) for part in parts]).T
