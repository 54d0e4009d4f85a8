"""A graph as a table of text, and as a drawing for notebooks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, SubElement, tostring

from sneppx_jax._text import printable

if TYPE_CHECKING:
    from sneppx_jax.graph.ir import Graph, Node, Value

MOST_DRAWN = 300
"""Nodes in a drawing. The table has them all."""

_WIDTH, _HEIGHT, _GAP, _LETTERS = 190, 38, 22, 27
_FILLS = {"input": "#d6eaf8", "parameter": "#fdebd0", "cpu": "#f2f3f4", "npu": "#e8daef"}


def _call(node: "Node") -> str:
    operands = [printable(value.name) for value in node.inputs if value is not None]
    options = [f"{name}={option}" for name, option in node.options if option is not None and option is not False]
    return f"{node.op}({', '.join(operands + options)}){' on the NPU' * (node.backend == 'npu')}"


def _source(graph: "Graph", value: "Value") -> str:
    if (node := graph.producers.get(value)) is None:
        return "constant" if value in graph.constants else "given"
    return _call(node) + (f"[{node.outputs.index(value)}]" if len(node.outputs) > 1 else "")


def table(graph: "Graph") -> str:
    """One row for each value."""
    rows = [("id", "name", "type", "lifetime", "source")]
    rows += [(str(x.id), printable(x.name), x.type, x.lifetime, _source(graph, x)) for x in graph.values]
    return aligned(rows)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _places(graph: "Graph", nodes: list["Node"]) -> dict["Value", tuple[int, int]]:
    """The corner of each box, under its first value. A node lies below its operands, and a leaf just above its user."""
    depths: dict[Value, int] = {}
    for node in nodes:
        operands = [_box(graph, value) for value in node.inputs if value is not None]
        depths[node.outputs[0]] = depth = 1 + max((depths.get(box, 0) for box in operands), default=0)
        for box in operands:
            depths.setdefault(box, depth - 1)
    for leaf in [leaf for leaf in graph.leaves.values() if leaf not in graph.read][:MOST_DRAWN]:
        depths[leaf] = 0
    filled: dict[int, int] = defaultdict(int)
    places = {}
    for box in sorted(depths, key=lambda box: box not in graph.producers):
        places[box] = 2 * _GAP + filled[depths[box]] * (_WIDTH + _GAP), _GAP + depths[box] * (_HEIGHT + _GAP)
        filled[depths[box]] += 1
    return places


def _box(graph: "Graph", value: "Value") -> "Value":
    return graph.producers[value].outputs[0] if value in graph.producers else value


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    child = SubElement(parent, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()})
    child.text = text
    return child


def drawing(graph: "Graph") -> str:
    """SVG, flowing from the top down. Hovering over a box shows its whole description."""
    nodes = graph.nodes[:MOST_DRAWN]
    places = _places(graph, nodes)
    width = max((x for x, _ in places.values()), default=0) + _WIDTH + _GAP
    height = max((y for _, y in places.values()), default=0) + _HEIGHT + 2 * _GAP
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", width=str(width), height=str(height))
    canvas = _add(svg, "g", font_family="monospace", font_size=11, text_anchor="middle")
    for node in nodes:
        for value in filter(None, node.inputs):
            (x0, y0), (x1, y1) = places[_box(graph, value)], places[node.outputs[0]]
            if y1 - y0 > _HEIGHT + _GAP:  # Around the boxes in between.
                y0, y1, side = y0 + _HEIGHT // 2, y1 + _HEIGHT // 2, min(x0, x1) - 2 * _GAP
                path = f"M{x0} {y0} C{side} {y0} {side} {y1} {x1} {y1}"
            else:
                path = f"M{x0 + _WIDTH // 2} {y0 + _HEIGHT} L{x1 + _WIDTH // 2} {y1}"
            _add(canvas, "path", d=path, fill="none", stroke="#808b96")
    for value, (x, y) in places.items():
        producer, name = graph.producers.get(value), printable(value.name)
        box = _add(canvas, "g")
        _add(box, "title", f"{name}: {value.type}, {value.lifetime}, {_source(graph, value)}")
        fill = _FILLS.get(producer.backend if producer else value.lifetime, "white")
        _add(box, "rect", x=x, y=y, width=_WIDTH, height=_HEIGHT, rx=6, fill=fill, stroke="#808b96")
        for line, text in enumerate([f"{name} = {producer.op}" if producer else name, value.type], 1):
            shown = text if len(text) <= _LETTERS else text[: _LETTERS - 1] + "…"
            _add(box, "text", shown, x=x + _WIDTH // 2, y=y + 15 * line)
    if hidden := len(graph.nodes) - len(nodes):
        _add(canvas, "text", f"and {hidden} more nodes", x=2 * _GAP + _WIDTH // 2, y=height - _GAP, fill="#808b96")
    return tostring(svg, encoding="unicode")
