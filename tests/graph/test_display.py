"""A graph as a table, as DOT text, and as Graphviz draws that."""

import re
import shutil
from xml.etree import ElementTree

import pytest

from sneppx_jax.graph import ConvGeometry, GraphBuilder
from sneppx_jax.graph.ir import MAX_NODES_DRAWN

needs_graphviz = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz is not installed")

# Each name, and how it is shown.
NAMES = {
    name: name
    for name in [
        "<script>&",
        "<b>bold</b>",
        'a" URL="x',
        "ends in \\",
        r"\N\G\l\\n",
        "&lt;&#65;",
        "{a|b}",
        "größe 重み",
    ]
}
NAMES["two\nlines\x1b"] = r"two\nlines\x1b"


def drawn(g):
    return ElementTree.fromstring(g._repr_svg_())


def texts(svg):
    return [element.text for element in svg.findall(".//{*}text")]


def test_names_stay_text_in_the_table():
    g = GraphBuilder()
    g.label(g.relu(g.input((2, 3), "<script>&\n")), "hidden")
    assert repr(g).splitlines()[2].split() == ["1", "hidden", "float32[2,", "3]", "activation", r"relu(<script>&\n)"]


def test_dot_has_a_box_for_each_node_and_leaf_and_an_arrow_for_each_operand():
    g = GraphBuilder()
    x = g.input((1, 2, 2, 1), 'a "quoted" & \\N')
    g.input(1, "unread")
    geometry = ConvGeometry.square(2)
    pooled, indices = g.maxpool2d(x, geometry)
    g.maxpool2d_backward(pooled, indices, x.shape, geometry)
    dot = g.to_dot()
    assert dict(re.findall(r'(\d+) \[label="(.*)", tooltip', dot)) == {
        "0": r"a \"quoted\" &amp; \\N\nfloat32[1, 2, 2, 1]",
        "1": r"unread\nfloat32[1]",
        "2": r"%2 = maxpool2d\nfloat32[1, 1, 1, 1]",
        "4": r"%4 = maxpool2d_backward\nfloat32[1, 2, 2, 1]",
    }
    assert re.findall(r"\d+ -> \d+", dot) == ["0 -> 2", "2 -> 4", "2 -> 4"]


def test_without_graphviz_a_notebook_is_left_with_the_table(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    g = GraphBuilder()
    g.relu(g.input(2, "x"))
    assert g._repr_svg_() is None
    assert "relu(x)" in repr(g)


@needs_graphviz
@pytest.mark.parametrize(("name", "shown"), NAMES.items())
def test_names_stay_text_in_the_drawing(name, shown):
    g = GraphBuilder()
    g.label(g.relu(g.input(2, name)), name)
    svg = drawn(g)
    assert texts(svg) == [shown, "float32[2]", f"{shown} = relu", "float32[2]"]
    attributes = [link.attrib for link in svg.findall(".//{*}a")]
    title = "{http://www.w3.org/1999/xlink}title"
    assert attributes == [{title: "input, given"}, {title: "activation, cpu"}]


@needs_graphviz
def test_a_long_name_is_cut():
    g = GraphBuilder()
    g.relu(g.input(2, "&" * 20000))
    assert texts(drawn(g))[0] == "&" * 59 + "…"


@needs_graphviz
def test_a_notebook_draws_the_start_of_a_long_graph():
    g = GraphBuilder()
    x = g.input(2)
    for _ in range(MAX_NODES_DRAWN + 7):
        x = g.tanh(x)
    shown = texts(drawn(g))
    assert "and 7 more nodes" in shown
    assert sum(text.endswith("= tanh") for text in shown) == MAX_NODES_DRAWN
    assert g.to_dot().count("= tanh") == MAX_NODES_DRAWN + 7
