"""An LSTM layer: a `scan` whose carry is a hidden and a cell state, with its gates in any order."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sneppx_jax.rewrite.custom_rules import Rewrite
from sneppx_jax.rewrite.graph import Graph, Node, ancestors, compute, descendants
from sneppx_jax.rewrite.hoisting import MOST_GROWTH
from sneppx_jax.rewrite.matching import require, require_plain_product
from sneppx_jax.rewrite.programs import bodies, is_sharded, split_scan_operands
from sneppx_jax.rewrite.views import Factors, Values, View, among, leaves, new_axis, size_of
from sneppx_kernels.lstm import rules

WIDEST, FEWEST_ROWS = 768, 16
"""The kernel's threads share out the rows. A wider layer with fewer rows is faster with the weights shared out."""


class Term(NamedTuple):
    """A summand of a gate: its columns from `start` on."""

    view: View
    columns: Factors
    start: int


class Part(NamedTuple):
    """A piece of an array that is cut along one axis."""

    whole: Node
    axis: int
    start: int


def match(scan: Node, body: Graph, rewrite: Rewrite) -> Callable[..., list[Array]] | None:
    """What gives the scan's results from its operands. `rewrite` speeds up the work that leaves the loop."""
    assert scan.equation is not None
    _, carries, _ = split_scan_operands(scan.equation, body.inputs)
    if len(carries) != 2 or not all(x.type.ndim and x.type.size for x in carries) or not scan.params["length"]:
        return None
    for h, c in ((0, 1), (1, 0)):
        state = View.whole(carries[c])
        if carries[h].type.shape != carries[c].type.shape or not state.layout[-1]:
            return None
        new_h, new_c = (View.through(body.outputs[place], state.layout) for place in (h, c))
        gates = _gates_of(new_h, new_c, state)
        if gates is not None:
            layer = _Layer(scan, body, View.through(carries[h], state.layout), state, gates, (new_h, new_c))
            return functools.partial(layer.compute, rewrite)
    return None


def _gated(view: View) -> Iterator[tuple[View, View]]:
    """`gate` and `x`, if the view is `sigmoid(gate) * x`."""
    for gate, x in view.pairs("mul"):
        if gate.op == "logistic":
            yield gate.operands[0], x


def _gates_of(new_h: View, new_c: View, c: View) -> list[View] | None:
    """What goes into the input, forget, candidate and output gates, if this is a step of an LSTM."""
    for output_gate, squashed in _gated(new_h):
        if squashed.op != "tanh" or not squashed.operands[0].equals(new_c):
            continue
        for kept, added in new_c.pairs("add"):
            for (forget_gate, cell), (input_gate, candidate) in itertools.product(_gated(kept), _gated(added)):
                if cell.equals(c) and candidate.op == "tanh":
                    return [input_gate, forget_gate, candidate.operands[0], output_gate]
    return None


def _terms(view: View, columns: Factors, start: int = 0) -> list[Term]:
    if view.op == "add":
        return [term for operand in view.operands for term in _terms(operand, columns, start)]
    part = _part_of(view.node)
    if part is None or leaves(view.layout[part.axis]) != leaves(columns):
        return [Term(view, columns, start)]
    whole, axis, offset = part
    wider = new_axis(whole.type.shape[axis])
    return _terms(View.through(whole, (*view.layout[:axis], wider, *view.layout[axis + 1 :])), wider, start + offset)


def _part_of(node: Node) -> Part | None:
    if node.op == "result" and node.operands[0].op == "split":
        (split,) = node.operands
        earlier_sizes = split.params["sizes"][: node.params["index"]]
        return Part(split.operands[0], int(split.params["axis"]), int(sum(earlier_sizes)))
    if node.op == "slice" and set(node.params["strides"] or [1]) == {1}:
        (whole,) = node.operands
        cut = [axis for axis, size in enumerate(node.type.shape) if size != whole.type.shape[axis]]
        return Part(whole, cut[0], node.params["start_indices"][cut[0]]) if len(cut) == 1 else None
    return None


class _Layer:
    def __init__(
        self, scan: Node, body: Graph, h: View, c: View, gates: Sequence[View], new_states: tuple[View, View]
    ) -> None:
        assert scan.equation is not None
        self.equation = scan.equation
        self.body = body
        self.h = h
        self.c = c
        self.new_states = new_states
        self.rows = leaves(*c.layout[:-1])
        self.width = size_of(c.layout[-1])
        _, carries, slices = split_scan_operands(self.equation, body.inputs)
        self.on_state = descendants(carries)
        self.on_inputs = descendants(slices)

        floats = [x.type for x in body.nodes if x in self.on_state and jnp.issubdtype(x.type.dtype, jnp.inexact)]
        require(all(x.dtype == jnp.float32 and not x.weak_type for x in floats), "its state is not float32")
        require(not self.equation.effects, "its steps have effects")
        require(not any(is_sharded(x.type.sharding) for x in body.nodes), "it is sharded, and XLA divides it better")
        require(self.width <= WIDEST or size_of(self.rows) >= FEWEST_ROWS, "it is wide, and has few rows")
        states = [view.node for view in new_states]
        is_state = [View.through(x, View.whole(x).layout).node in states for x in body.outputs]
        require(all(is_state), "its steps give more than their states, as they do for a backward pass")

        self.blocks = self._joined([_terms(gate, c.layout[-1]) for gate in gates])
        self.weights = [[self._weights(x) for x in block if x.view.node in self.on_state] for block in self.blocks]
        self.others = [[x for x in block if x.view.node not in self.on_state] for block in self.blocks]
        self.sources = [x.view.node for x in itertools.chain(*self.others)]
        self.sources += [x.view.node for x, _ in itertools.chain(*self.weights)]
        self.before = ancestors(self.sources)
        largest = MOST_GROWTH * 4 * c.node.type.size
        for node in self.before:
            is_simple = node.is_repeatable and not (node.equation and bodies(node.equation))
            is_small = node.op == "input" or node not in self.on_inputs or node.type.size <= largest
            require(is_simple and is_small, "its steps do much with their inputs")

    def _joined(self, gates: list[list[Term]]) -> list[list[Term]]:
        """One block of all four gates if they lie side by side in the kernel's order, and else a block for each."""

        def follows(first: Term, term: Term, number: int) -> bool:
            is_in_place = term.start == number * self.width and size_of(term.columns) == 4 * self.width
            return is_in_place and term.view.equals(first.view, along=self.rows)

        for number, terms in enumerate(gates):
            if len(terms) != len(gates[0]) or not all(map(follows, gates[0], terms, itertools.repeat(number))):
                return gates
        return gates[:1]

    def _weights(self, term: Term) -> tuple[Term, Factors]:
        """The weights that the term multiplies the hidden state by, and the factors of their rows."""
        reason = "its gates are not linear in the hidden state"
        require(term.view.op == "dot_general", reason)
        require_plain_product(term.view.node)
        x, w, summed = term.view.multiplied()
        if w.node is self.h.node:
            x, w = w, x
        require(x.node is self.h.node and x.factors == leaves(self.rows, summed), reason)
        require(size_of(summed) == self.width and not among(w.factors, self.rows), reason)
        require(w.node not in self.on_state and w.node not in self.on_inputs, "its weights change from step to step")
        return term._replace(view=w), summed

    def _gate_inputs(self, constants: Sequence[Array], slices: Sequence[Array]) -> tuple[Array, Array, Array]:
        """One step's share of the gates from its inputs, the recurrent weights, and the bias."""
        constant_nodes, _, slice_nodes = split_scan_operands(self.equation, self.body.inputs)
        given = dict(zip([*constant_nodes, *slice_nodes], [*constants, *slices], strict=True))
        values = dict(zip(self.sources, compute(self.before, given, self.sources, {}), strict=True))

        def is_bias(term: Term) -> bool:
            return term.view.node not in self.on_inputs and not among(term.view.factors, self.rows)

        drives = [[(x, self.rows) for x in block if not is_bias(x)] for block in self.others]
        biases = [[(x, ()) for x in block if is_bias(x)] for block in self.others]
        drive = self._side_by_side(values, drives, size_of(self.rows))
        return drive, self._side_by_side(values, self.weights, self.width), self._side_by_side(values, biases, 1)[0]

    def _side_by_side(self, values: Values, blocks: Sequence[Sequence[tuple[Term, Factors]]], height: int) -> Array:
        """The sum of each block's terms, each with the factors of its rows, as a matrix over all four gates."""
        width = 4 * self.width // len(blocks)
        sums = []
        for block in blocks:
            terms = [x.view.read(values, rows, x.columns)[:, x.start : x.start + width] for x, rows in block]
            terms = [x.astype(jnp.float32) for x in terms]
            sums.append(functools.reduce(operator.add, terms) if terms else jnp.zeros((height, width), jnp.float32))
        return jnp.concatenate(sums, axis=1)

    def compute(self, rewrite: Rewrite, *operands: Array) -> list[Array]:
        constants, initial, scanned = split_scan_operands(self.equation, operands)
        _, carries, _ = split_scan_operands(self.equation, self.body.inputs)
        params = self.equation.params

        def in_order(x: Array) -> Array:
            return x[::-1] if params["reverse"] else x

        for_all_steps = jax.vmap(self._gate_inputs, (None, 0), (0, None, None), axis_size=params["length"])
        drive, w, bias = rewrite(lambda: for_all_steps(constants, list(map(in_order, scanned))), linear_only=False)
        axes = self.rows, self.c.layout[-1]
        h0, c0 = (view.read(dict(zip(carries, initial, strict=True)), *axes) for view in (self.h, self.c))
        states = rules.lstm(drive, w, bias, h0, c0, backend=None)

        def outputs(*states: Array) -> list[Array]:
            given = {view.node: view.write(x, *axes) for view, x in zip(self.new_states, states, strict=True)}
            return compute([], given, self.body.outputs, {})

        final = outputs(*(x[-1] for x in states))[:2]
        return final + list(map(in_order, jax.vmap(outputs)(*states)[2:]))
