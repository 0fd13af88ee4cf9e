"""Draws the charts, each as an SVG image inside the page."""

import base64
import io
import math
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import matplotlib
from matplotlib import dates, rcsetup, ticker
from matplotlib.figure import Figure

from tilewright.db.summary import BudgetSummary
from tilewright.formatting import printable, seconds
from tilewright.nightly.report.series import Point
from tilewright.nightly.report.tables import TaskRow

BLUE, GREY, RED, SOFT = "#2563b0", "#b6bfcc", "#c22d23", "#5b6575"
LINES = (BLUE, "#e08a1e", "#2e9560", "#8a56b8", "#2aa7b8", "#7a6a4f")
BARS, LONGEST_LABEL = 8, 58
# Of the named mixes. They may coincide, so their sizes differ and only the first is filled.
MARKERS = (("o", 6), ("s", 9), ("D", 9), ("^", 8))
ERROR_DECADES = 4  # that the axis spreads out on either side of a budget
SMALLEST_ERROR, LONGEST_SECONDS = 1e-12, 1e6  # that can be drawn
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # the browser has the fonts for every script
    "svg.hashsalt": "tilewright",  # the same log gives the same bytes
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.prop_cycle": rcsetup.cycler(color=LINES),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), SOFT),
}


@dataclass(frozen=True)
class Chart:
    """A chart's title and caption, with its image if there was anything to draw."""

    title: str
    caption: str
    image: str | None = None  # a data URL


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE)
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


def times(operators: Sequence[TaskRow]) -> Chart:
    shown = [op for op in operators if op.seconds][:BARS]
    title = "Fallback and tuned time" if any(op.tuned for op in shown) else "Fallback time"
    if not shown:
        return Chart(title, "No operator has a winner yet.")
    axes, rows = _axes(left=0.03, bottom=0.14), range(len(shown))
    tuned = [(op.seconds or 0) * max(1, op.count) if op.tuned else 0 for op in shown]
    untuned = [(op.fallback_seconds or 0) * max(1, op.count) for op in shown]
    axes.barh([row + 0.08 for row in rows], untuned, 0.24, color=GREY, label="fallback")
    if any(tuned):
        axes.barh([row + 0.32 for row in rows], tuned, 0.24, color=BLUE, label="tuned")
    for row, op in enumerate(shown):
        axes.text(0, row - 0.13, "\u00a0" + _label(f"{max(1, op.count)} x {op.title}"), size=8)
    axes.set(yticks=[], ylim=(max(len(shown), 4) - 0.3, -0.6))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5))
    axes.xaxis.set_major_formatter(lambda x, _: seconds(x) if x else "0")
    axes.figure.legend(loc="lower center", ncols=2, borderpad=0, borderaxespad=0.1)
    return Chart(
        title, "The heaviest operators, each with all the layers that run it.", _image(axes)
    )


def progress(lines: Sequence[tuple[TaskRow, Sequence[tuple[int, float]]]]) -> Chart:
    title = "Best time against trials"
    if not (lines := [(operator, points) for operator, points in lines if points]):
        return Chart(title, "No operator has a winner yet.")
    axes = _axes()
    drawn = [axes.step(*zip(*points, strict=True), where="post")[0] for _, points in lines]
    axes.set(xscale="log", xlabel="trials of the operator", ylabel="time, of the fallback's")
    axes.set_xlim(1, max(10, *(points[-1][0] for _, points in lines)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    _percent(axes)
    _legend(axes, drawn, [operator.title for operator, _ in lines])
    caption = "The heaviest operators, timed outside their models. Each step is a won race."
    return Chart(title, caption, _image(axes))


def predictions(pairs: Sequence[tuple[float, float]]) -> Chart:
    title = "Predicted against measured time"
    if not pairs:
        return Chart(title, "The cost model chose none of the latest trials.")
    axes, span = _axes(left=0.17), (min(map(min, pairs)) / 2, max(map(max, pairs)) * 2)
    axes.plot(span, span, color=GREY, linewidth=1)
    axes.plot(*zip(*pairs, strict=True), ".", color=BLUE, alpha=0.4, markeredgewidth=0)
    axes.set(
        xscale="log", yscale="log", xlim=span, ylim=span, xlabel="measured", ylabel="predicted"
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.LogLocator(subs=(1, 3) if span[1] < 300 * span[0] else (1,)))
        axis.set_major_formatter(lambda x, _: seconds(x).replace(".00 ", " ").replace(".0 ", " "))
        axis.set_minor_locator(ticker.NullLocator())
    error = statistics.median(abs(predicted / measured - 1) for measured, predicted in pairs)
    caption = (
        f"The latest {len(pairs):,} trials that the cost model chose. Half of its guesses were"
    )
    return Chart(title, f"{caption} within {error:.0%}.", _image(axes))


def trend(lines: Mapping[str, Sequence[Point]], what: str) -> Chart:
    title = "Trend over nights"
    if not lines:
        return Chart(title, "No model has a winner for each of its layers yet.")
    axes, drawn = _axes(), []
    names = sorted(lines, key=lambda name: lines[name][-1].moment)[-len(LINES) :]
    for points in (lines[name] for name in names):
        moments, first = [point.moment for point in points], points[0].seconds
        (line,) = axes.step(moments, [point.level for point in points], where="post")
        timed = [point.seconds / first for point in points]
        axes.plot(moments, timed, ".", color=line.get_color(), alpha=0.5, markeredgewidth=0)
        drawn.append(line)
        rejected = [(p.moment, p.rejected_level) for p in points if p.rejected_level]
        if rejected:
            axes.plot(*zip(*rejected, strict=True), "x", color=RED)
    start, end = min(lines[n][0].moment for n in names), lines[names[-1]][-1].moment
    margin = max((end - start) / 20, timedelta(minutes=1))
    axes.set(xlim=(start - margin, end + margin), ylabel="time, of the first night's")
    axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=2, maxticks=6))
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    _percent(axes)
    _legend(axes, drawn, [f"{seconds(lines[name][-1].seconds)}: {name}" for name in names])
    more = f" These are {len(names)} of {len(lines)}." if len(lines) > len(names) else ""
    return Chart(title, f"{what}{more} Dates are in UTC.", _image(axes))


def mixes(budget: BudgetSummary) -> Chart:
    title = "Time against error"
    if not (points := [point for point in budget.points if 0 < point.seconds < LONGEST_SECONDS]):
        return Chart(title, "No layer has a choice of format here.")
    axes, drawn, names = _axes(left=0.17), [], []
    # The axis is linear up to the power of ten below the smallest error, to have room for zero.
    errors = [budget.max_error, *(point.error for point in points if point.error)]
    least = max(min(errors), budget.max_error / 10**ERROR_DECADES, SMALLEST_ERROR)
    linear = 10.0 ** math.floor(math.log10(least))
    highest = max(linear, min(max(errors), budget.max_error * 10**ERROR_DECADES))
    axes.set_yscale("symlog", linthresh=linear, linscale=0.5)
    named = [point for point in points if point.label]
    for at, (point, (marker, size)) in enumerate(zip(named, MARKERS, strict=False)):
        style = {"color": LINES[at], "markersize": size, "fillstyle": "none" if at else "full"}
        style |= {"zorder": 3, "clip_on": False}
        drawn += axes.plot(point.seconds, min(point.error, highest), marker, **style)
        names.append(f"{point.label}: {seconds(point.seconds)}, error {point.error:.2g}")
    if others := [(x.seconds, min(x.error, highest)) for x in points if not x.label]:
        drawn += axes.plot(*zip(*others, strict=True), ".", color=SOFT, alpha=0.6, mew=0)
        names.append("other mixes that the search ran")
    drawn.append(axes.axhline(budget.max_error, color=RED, linestyle="--", linewidth=1))
    names.append(f"the budget: {budget.max_error:g}")
    fastest, slowest = min(x.seconds for x in points), max(x.seconds for x in points)
    axes.set(
        xlim=(0.9 * fastest, 1.05 * slowest), ylim=(0, 3 * highest), xlabel="time", ylabel="error"
    )
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda x, _: seconds(x))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(ticker.NullLocator())
    _legend(axes, drawn, names)
    caption = (
        "A time is the sum of a mix's kernels when the formats were chosen. The chosen mix keeps a "
        "margin below the budget. A grey one may have run on only some of the samples."
    )
    return Chart(title, caption, _image(axes))


def _axes(left: float = 0.14, bottom: float = 0.13) -> Any:
    """A new figure's axes, with fixed margins, since fitting them would double the drawing time."""
    return Figure(figsize=(5, 3.7)).add_axes((left, bottom, 0.94 - left, 0.98 - bottom))


def _percent(axes: Any) -> None:
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, 0.95), max(high, 1.02))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))


def _legend(axes: Any, lines: Sequence[Any], names: Sequence[str]) -> None:
    box, room = axes.get_position(), 0.042 * len(lines)
    axes.set_position((box.x0, box.y0 + room, box.width, box.height - room))
    labels = [" " + _label(name) for name in names]  # one that began with _ would be left out
    axes.figure.legend(lines, labels, loc="lower left", borderaxespad=0, labelspacing=0.35)


def _label(text: str) -> str:
    text = printable(text)
    return text if len(text) <= LONGEST_LABEL else text[: LONGEST_LABEL - 1] + "\u2026"


def _image(axes: Any) -> str:
    axes.figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
