"""Draws the README's table of ratios as its chart. `make docs` runs it."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent


def main() -> None:
    readme = (DOCS.parent / "README.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| \[(.+?)\]\(.+?\) \| (.+?) \| ([\d.]+)x \|", readme, re.MULTILINE)[::-1]
    figure = Figure(figsize=(8, 0.3 * len(rows) + 0.7), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([work for work, _, _ in rows], [float(ratio) for _, _, ratio in rows])
    axes.bar_label(bars, [f"{ratio}x {peer}" for _, peer, ratio in rows], padding=4)
    axes.axvline(1, color="black", linewidth=1)
    axes.margins(x=0.35)
    axes.set_xlabel("Times as fast as the best peer")
    figure.savefig(DOCS / "images" / "headlines.png", dpi=90)


if __name__ == "__main__":
    main()
