"""Draw the manual's pictures into docs/pictures/. It needs matplotlib.

    python scripts/draw_pictures.py

Run it after changing the table of docs/int8-accuracy.md: a test fails while the picture shows other figures.
"""

import itertools
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

DOCS = Path(__file__).resolve().parent.parent / "docs"
BLUE, ORANGE, GREY = "#1764ab", "#c55a11", "#666666"


def accuracy_table() -> tuple[list[str], dict[str, list[str]]]:
    """The models, and each method's divergences as the page writes them."""
    page = (DOCS / "int8-accuracy.md").read_text(encoding="utf-8").replace("`", "")
    lines = page[page.index("| Mean KL") :].partition("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return header[1:], {method: [cell.split()[0] for cell in cells] for method, *cells in rows}


def colour_of(method: str) -> str:
    if "products in float" in method or "no quantization" in method:
        return GREY
    return BLUE if method.startswith("precision_kit") else ORANGE


def accuracy() -> Figure:
    models, methods = accuracy_table()
    figure = Figure(figsize=(10.5, 4), layout="constrained")
    panels = figure.subplots(1, len(models), sharey=True)
    for column, (panel, model) in enumerate(zip(panels, models, strict=True)):
        for row, (method, cells) in enumerate(methods.items()):
            value = float(cells[column])
            side = -1 if value > 0.02 else 1
            panel.plot(value, row, "o", color=colour_of(method))
            place = {"textcoords": "offset points", "ha": "left" if side > 0 else "right", "va": "center"}
            panel.annotate(cells[column], (value, row), (6 * side, 0), size=9, **place)
        panel.set(xscale="log", xlim=(8e-5, 0.4))
        panel.set_title(model.partition(" (")[0], size=11)
        panel.set_xticks([0.001, 0.01, 0.1], ["0.001", "0.01", "0.1"])
        panel.minorticks_off()
        panel.tick_params(left=False)
        panel.spines[["top", "right"]].set_visible(False)
        for row in range(0, len(methods), 2):
            panel.axhspan(row - 0.5, row + 0.5, color="#f2f2f2", zorder=0)
    panels[0].set_yticks(range(len(methods)), methods)
    panels[0].set_ylim(len(methods) - 0.5, -0.5)
    for label in panels[0].get_yticklabels():
        label.set_color(colour_of(label.get_text()))
    figure.supxlabel(
        "KL divergence from fp32, on a log scale. Left is better. Grey methods multiply in float.", size=10
    )
    return figure


def step() -> Figure:
    figure = Figure(figsize=(10.5, 3.1))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 105), ylim=(0, 31))
    axes.set_axis_off()

    def box(x: float, y: float, title: str, text: str, colour: str = BLUE) -> None:
        axes.add_patch(
            FancyBboxPatch((x + 0.5, y - 5), 20, 10, "round,pad=0.5", fc="white", ec=colour, lw=1.5)
        )
        axes.text(x + 10.5, y + 3.5, title, ha="center", va="center", weight="bold", color=colour)
        axes.text(x + 10.5, y - 1.5, text, ha="center", va="center", size=9.5)

    def arrow(start: tuple[float, float], end: tuple[float, float]) -> None:
        axes.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": GREY})

    box(1, 14, "Forward", "Products run in fp16.\nThe weights are\nfp32 or half.")
    box(26, 14, "Backward", "The loss is multiplied\nby the loss scale, and\nso are the gradients.")
    box(52, 14, "Measure", "One read of the gradients\ngives their norm, and\nfinds any inf or NaN.")
    box(82, 20.5, "Update", "Unscale, clip and update.\nMasters are rounded\ninto half weights.")
    box(82, 7.5, "Skip", "The weights stay as\nthey are, and the\nloss scale is halved.", ORANGE)
    for start, end in itertools.pairwise((1, 26, 52)):
        arrow((start + 21, 14), (end, 14))
    arrow((73, 15), (82, 20.5))
    arrow((73, 13), (82, 7.5))
    axes.text(76.5, 19.5, "finite", ha="center", size=9.5, color=BLUE)
    axes.text(77, 7, "overflow", ha="center", size=9.5, color=ORANGE)
    for left, right, call in (
        (1, 22, "optimizer.autocast()"),
        (26, 47, "optimizer.backward(loss)"),
        (52, 103, "optimizer.step()"),
    ):
        axes.plot([left, right], [27.5, 27.5], color=GREY, lw=1)
        axes.text((left + right) / 2, 28.5, call, ha="center", family="monospace")
    return figure


def draw(folder: Path) -> None:
    # Text stays text, and ids and dates are fixed, so that an unchanged picture gives an unchanged file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "precision_kit"}):
        for picture in (accuracy, step):
            picture().savefig(folder / f"{picture.__name__}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(DOCS / "pictures")
