"""Draws the summary of the benchmarks as the README's chart. `make docs` runs it."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent
TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)


def main() -> None:
    summary, _, _ = (DOCS / "benchmarks.md").read_text(encoding="utf-8").partition("## Method")
    rows = re.findall(r"^\| \[(.+?)\]\(.+?\) \| (.+?) \| (.+?) \|", summary, re.MULTILINE)
    works, *columns = zip(*rows, strict=True)
    figure = Figure(figsize=(10, 0.42 * len(rows) + 0.7), layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
    axes.minorticks_off()
    every_ratio = []
    for name, offset, cells in zip(("AVX-512", "AVX2"), (-0.2, 0.2), columns, strict=True):
        ratios = [float(cell.partition("x ")[0]) for cell in cells]
        every_ratio += ratios
        # A bar starts at parity, so a loss points to the left.
        lengths = [ratio - 1 for ratio in ratios]
        bars = axes.barh([row + offset for row in range(len(rows))], lengths, left=1, height=0.4, label=name)
        axes.bar_label(bars, cells, padding=4, fontsize=8)
    axes.set_xlim(min(every_ratio) / 2, max(every_ratio) * 3)  # With room for the labels.
    axes.set_yticks(range(len(rows)), works)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.legend(loc="upper right")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Speed-up over the fastest peer")
    figure.savefig(DOCS / "images" / "headlines.png", dpi=90)


if __name__ == "__main__":
    main()
