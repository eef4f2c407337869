"""Results as a picture: one panel for each suite, and one row for each case."""

from pathlib import Path
from typing import Any

from precision_kit._files import atomic_path
from precision_kit.cli.bench.measure import Record
from precision_kit.cli.bench.suites import SUITES
from precision_kit.cli.bench.text import heading

_COLORS = {
    "precision_kit": ["#0b57a4", "#3fa7e0"],
    "torchao": ["#d95f02", "#f2b134"],
    "bitsandbytes": ["#1b9e77"],
    "onnxruntime": ["#7570b3"],
    "torch": ["#666666", "#aaaaaa"],
}


def _draw(axes: Any, cases: list[Record]) -> None:
    from matplotlib import ticker

    points: dict[str, list[tuple[int, Record]]] = {}
    for row, case in enumerate(cases):
        for record in case["contenders"][1:]:
            if record.get("speed"):
                points.setdefault(record["name"], []).append((row, record))
    eager_names: dict[str, list[str]] = {}
    for number, (name, found) in enumerate(points.items()):
        library, eager = found[0][1]["library"], name.removesuffix(" compiled")
        if eager not in (siblings := eager_names.setdefault(library, [])):
            siblings.append(eager)
        lap, shade = divmod(siblings.index(eager), len(_COLORS[library]))
        low, median, high = ([r["speed"][key] for _, r in found] for key in ("low", "median", "high"))
        rows = [row + 0.8 * ((number + 0.5) / len(points) - 0.5) for row, _ in found]
        color = _COLORS[library][shade]
        axes.hlines(rows, low, high, color=color)
        face = color if name == eager else "white"
        axes.plot(median, rows, "os"[lap % 2], color=color, markerfacecolor=face, markersize=5, label=name)
    for row in range(0, len(cases), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    left, right = axes.get_xlim()
    axes.set_xlim(min(left, 0.45), max(right, 2.2))
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:.3g}x"))
    axes.grid(axis="x", linewidth=0.4)
    axes.set_yticks(range(len(cases)), [case["case"] for case in cases], parse_math=False)
    axes.set_ylim(len(cases) - 0.5, -0.5)
    baselines = " or ".join(dict.fromkeys(case["contenders"][0]["name"] for case in cases))
    axes.set_title(f"{SUITES[cases[0]['suite']].title}, against {baselines}", loc="left", fontsize=10)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False, borderpad=0)


def save_plot(results: Record, path: Path) -> bool:
    """Returns whether there was anything to draw. Raises ImportError without matplotlib."""
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    panels: dict[str, list[Record]] = {}
    for case in results["cases"]:
        if any(record.get("speed") for record in case["contenders"][1:]):
            panels.setdefault(case["suite"], []).append(case)
    if not panels:
        return False
    heights = [
        max(0.45 * len(cases), 0.18 * max(len(case["contenders"]) for case in cases))
        for cases in panels.values()
    ]
    size = 11, sum(heights) + 0.65 * len(heights) + 1
    figure = Figure(figsize=size, layout=ConstrainedLayoutEngine(w_pad=0.15))
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, cases in zip(column, panels.values(), strict=True):
        _draw(axes, cases)
    column[-1].set_xlabel("Speed: median and middle half of the rounds. Right of the line is faster.")
    figure.suptitle(heading(results), fontsize=10)
    with atomic_path(path) as temporary:
        figure.savefig(temporary, format="png", dpi=110)
    return True
