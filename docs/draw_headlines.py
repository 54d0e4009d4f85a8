"""Draws the summary of the benchmarks as the README's chart. `make docs` runs it."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent


def main() -> None:
    summary, _, _ = (DOCS / "benchmarks.md").read_text(encoding="utf-8").partition("## Method")
    rows = re.findall(r"^\| \[(.+?)\]\(.+?\) \| (\d.+?) \| (\d.+?) \|", summary, re.MULTILINE)
    works, *columns = zip(*rows, strict=True)
    figure = Figure(figsize=(9, 0.45 * len(rows) + 0.7), layout="constrained")
    axes = figure.subplots()
    for name, offset, cells in zip(("AVX-512", "AVX2"), (-0.2, 0.2), columns, strict=True):
        ratios = [float(cell.partition("x ")[0]) for cell in cells]
        bars = axes.barh([row + offset for row in range(len(rows))], ratios, height=0.4, label=name)
        axes.bar_label(bars, cells, padding=4, fontsize=8)
    axes.set_yticks(range(len(rows)), works)
    axes.invert_yaxis()
    axes.legend(loc="upper right")
    axes.axvline(1, color="black", linewidth=1)
    axes.margins(x=0.45)
    axes.set_xlabel("Times as fast as the best peer")
    figure.savefig(DOCS / "images" / "headlines.png", dpi=90)


if __name__ == "__main__":
    main()
