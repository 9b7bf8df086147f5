"""A result's `chart`: the data of a matplotlib figure, in the form that E2B's SDKs define."""

import importlib
import math
import re
from typing import Any, Dict, List, Optional, Tuple

from .chart_axis import Axis
from .chart_boxes import find_boxes
from .values import is_instance

Chart = Dict[str, Any]

POINTS_MAX = 100_000
UNIT = re.compile(r"(?:\s\(([^()]+)\)|\[([^\[\]]+)\])\s*$")
# matplotlib computes a pie's angles in single precision.
ANGLE_DIGITS = 4
DOUBLE_DIGITS = 15


def colour_of(artist: Any) -> Any:
    """In a form that can be compared with that of a legend's sample."""
    colour = artist.get_color() if hasattr(artist, "get_color") else artist.get_facecolor()
    return importlib.import_module("matplotlib.colors").to_rgba_array(colour).tolist()


def name_of(axes: Any, label: Optional[str], sample: Any, otherwise: str) -> str:
    """A series' own label, or else that of the legend's entry in the colour of `sample`."""
    if label and not label.startswith("_"):
        return label
    legend = axes.get_legend()
    # The attribute was renamed in matplotlib 3.7.
    handles = legend and (getattr(legend, "legend_handles", None) or
                          getattr(legend, "legendHandles", None))
    for handle, text in zip(handles, legend.get_texts()) if handles else ():
        if handle is not None and colour_of(handle) == colour_of(sample):
            return str(text.get_text())
    return otherwise


def describe_labels(x: Axis, y: Axis) -> Chart:
    labels: Chart = {}
    for name, axis in ("x", x), ("y", y):
        unit = UNIT.search(axis.label)
        labels[f"{name}_label"] = axis.label or None
        labels[f"{name}_unit"] = unit and (unit[1] or unit[2])
    return labels


def describe_pie(axes: Any) -> Optional[Chart]:
    wedges = [each for each in axes.patches if is_instance(each, "matplotlib.patches", "Wedge")]
    elements = [{"label": name_of(axes, wedge.get_label(), wedge, ""),
                 "angle": round(abs(float(wedge.theta2 - wedge.theta1)), ANGLE_DIGITS),
                 "radius": float(wedge.r)} for wedge in wedges]
    return {"type": "pie", "elements": elements} if wedges else None


def bar_length(value: float, base: float) -> float:
    """matplotlib keeps (base + value) - base. This rounds away the noise that it adds."""
    if not base or not math.isfinite(base):
        return value
    return round(value, DOUBLE_DIGITS - math.ceil(math.log10(abs(base) + abs(value))))


def describe_bars(axes: Any, x: Axis, y: Axis) -> Optional[Chart]:
    groups = [each for each in axes.containers
              if is_instance(each, "matplotlib.container", "BarContainer") and len(each)]
    if not groups:
        return None
    upright = groups[0].orientation != "horizontal"
    names, values = (x, y) if upright else (y, x)
    elements = []
    for index, bars in enumerate(groups):
        # hist() labels its first bar instead of the container.
        label = bars.get_label() if bars[0].get_label().startswith("_") else bars[0].get_label()
        group = name_of(axes, label, bars[0], f"Group {index}")
        for bar, value in zip(bars, bars.datavalues):
            middle = (bar.get_x() + bar.get_width() / 2 if upright else
                      bar.get_y() + bar.get_height() / 2)
            base = bar.get_y() if upright else bar.get_x()
            if math.isfinite(value):
                elements.append({"label": names.name_at(middle), "group": group,
                                 "value": bar_length(float(value), float(base))})
    return {"type": "bar", **describe_labels(names, values), "elements": elements}


def describe_boxes(axes: Any, x: Axis, y: Axis) -> Optional[Chart]:
    for along, names, values in (0, x, y), (1, y, x):
        if boxes := find_boxes(axes.lines, along):
            elements = [{"label": names.name_at(position), **box} for position, box in boxes]
            return {"type": "box_and_whisker", **describe_labels(names, values),
                    "elements": elements}
    return None


def find_series(axes: Any) -> List[Tuple[str, Any, Any]]:
    """Each one's type, artist and points, in the order in which they were plotted."""
    caps = {id(cap) for each in axes.containers
            if is_instance(each, "matplotlib.container", "ErrorbarContainer") for cap in each[1]}
    found = []
    for artist in axes.get_children():
        if is_instance(artist, "matplotlib.collections", "PathCollection"):
            found.append(("scatter", artist, artist.get_offsets()))
        # A line from axhline() or axvline() has other coordinates than the data's.
        elif (is_instance(artist, "matplotlib.lines", "Line2D") and id(artist) not in caps and
              artist.get_transform() == axes.transData):
            kind = "scatter" if artist.get_linestyle() == "None" else "line"
            found.append((kind, artist, artist.get_xydata()))
    return [each for each in found if len(each[2]) and each[1].get_visible()]


def describe_points(axes: Any, x: Axis, y: Axis) -> Optional[Chart]:
    """A chart has one type, so the first series decides which of the others it holds."""
    series = find_series(axes)
    if not series or sum(len(points) for _, _, points in series) > POINTS_MAX:
        return None
    kind = series[0][0]
    chart: Chart = {"type": kind, **describe_labels(x, y), "elements": []}
    for index, (_, artist, points) in enumerate(each for each in series if each[0] == kind):
        unnamed = f"{'Line' if kind == 'line' else 'Group'} {index}"
        chart["elements"].append({
            "label": name_of(axes, artist.get_label(), artist, unnamed),
            # A masked value is None.
            "points": [[x.value(a), y.value(b)] for a, b in points.tolist()
                       if None not in (a, b) and math.isfinite(a) and math.isfinite(b)]})
    for name, axis in ("x", x), ("y", y):
        chart[f"{name}_scale"] = axis.scale
        chart[f"{name}_ticks"] = [axis.tick(position) for position in axis.ticks]
        chart[f"{name}_tick_labels"] = axis.tick_labels
    return chart


def describe_axes(axes: Any) -> Chart:
    chart = None
    if axes.name == "rectilinear":
        x, y = Axis(axes.xaxis), Axis(axes.yaxis)
        chart = (describe_pie(axes) or describe_boxes(axes, x, y) or describe_bars(axes, x, y) or
                 describe_points(axes, x, y))
    title = axes.get_title() or axes.get_title("left") or axes.get_title("right")
    return {"type": "unknown", "title": title or None, "elements": [], **(chart or {})}


def describe_figure(figure: Any) -> Optional[Chart]:
    charts = [describe_axes(axes) for axes in figure.axes
              if axes.get_visible() and axes.get_label() != "<colorbar>"]
    title = figure._suptitle and figure._suptitle.get_text() or None
    if len(charts) > 1:
        return {"type": "superchart", "title": title, "elements": charts}
    return {**charts[0], "title": charts[0]["title"] or title} if charts else None
