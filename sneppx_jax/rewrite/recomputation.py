"""Bring attention and its backward pass together, where differentiation has put them in two loops or branches.

The gradient of a `scan`, a `cond` or a `shard_map` is two of them, and the first hands the attention weights to the
second. Here the second computes those again, as under `remat`. Each then holds a group that the pattern can replace.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from sneppx_jax.rewrite.control_flow import Key, can_rebuild, invariant_operands, rebuild
from sneppx_jax.rewrite.evaluation import evaluate
from sneppx_jax.rewrite.graph import Graph, Node, ancestors, compute, descendants, step
from sneppx_jax.rewrite.matching import Declined
from sneppx_jax.rewrite.patterns import attention
from sneppx_jax.rewrite.programs import Program, array_type, bodies, split_scan_operands


def with_recomputation(graph: Graph) -> Program | None:
    """The graph's program with each such pair changed, or None if it has none."""
    replacements: dict[Node, Node] = {}
    for second in graph.nodes:
        if second.op not in ("scan", "cond", "shard_map"):
            continue
        producers = dict.fromkeys(x.operands[0] for x in second.operands if x.op == "result")
        for first in producers:
            if first not in replacements and second not in replacements and _run_alike(first, second):
                replacements |= _Pair(graph, first, second).replacements()
    if not replacements:
        return None
    run = functools.partial(graph.run_all, replacements)
    return Program.of(jax.make_jaxpr(run)(*(x.type for x in graph.inputs)))


def _run_alike(first: Node, second: Node) -> bool:
    """Whether each run of the second's body belongs to one run of the first's."""
    if first.op != second.op or not all(x.equation and can_rebuild(x.equation) for x in (first, second)):
        return False
    if first.op == "cond":
        has_same_index = first.operands[0].number == second.operands[0].number
        return has_same_index and len(first.params["branches"]) == len(second.params["branches"])
    same = ["length"] if first.op == "scan" else ["mesh", "newly_manual_axes", "check_vma"]
    return all(first.params[name] == second.params[name] for name in same)


def _arguments(node: Node) -> Sequence[tuple[Node, object]]:
    """The operand behind each argument of a body, and the way in which the body gets it."""
    assert node.equation is not None
    if node.op == "cond":
        return [(x, "whole") for x in node.operands[1:]]
    if node.op == "shard_map":
        return list(zip(node.operands, node.params["in_specs"], strict=True))
    constants, carries, slices = split_scan_operands(node.equation, node.operands)
    return [(x, "whole") for x in constants] + [(x, "carry") for x in carries] + [(x, "slice") for x in slices]


def _way_out(node: Node, index: int) -> object:
    """The way in which a body's output becomes the result with this index."""
    assert node.equation is not None
    if node.op == "scan":
        _, carries, _ = split_scan_operands(node.equation, node.operands)
        return "slice" if index >= len(carries) else None
    return node.params["out_specs"][index] if node.op == "shard_map" else "whole"


class _Body:
    """A body of the first equation, and what the second's body is given of it."""

    def __init__(self, graph: Graph, first: Node, second: Node, number: int) -> None:
        assert first.equation is not None
        assert second.equation is not None
        outer = invariant_operands(first.equation, first.operands)[number]
        self.forward = Graph(bodies(first.equation)[number], outer)
        self.backward = bodies(second.equation)[number]
        self.ways_in = dict(zip(self.forward.inputs, _arguments(first), strict=True))
        self.given: dict[int, Node] = {}  # By the place among the second body's arguments.
        private: set[Node] = set()  # The first's results that only the second reads, and only as `given`.
        unlinked = set(graph.roots)
        for place, (operand, way) in enumerate(_arguments(second)):
            node = self._node_behind(first, operand, way)
            if node is None or node.type != array_type(self.backward.jaxpr.invars[place]):
                unlinked.add(operand)
                continue
            self.given[place] = node
            if first in operand.operands and set(operand.users) == {second}:
                private.add(operand)
        indices = {x.params["index"] for x in private - unlinked}
        self.read_elsewhere = {x for index, x in enumerate(self.forward.outputs) if index not in indices}

        self.results: list[Node] = []
        self.dropped: set[Node] = set()
        for result, scores in _attentions(self.forward):
            if self._drop([result], descendants([scores], avoided=[result])):
                self.results.append(result)
                for node in self.given.values():
                    is_mask = node.type.dtype == bool and node.type.ndim == scores.type.ndim
                    if is_mask or node.scalar is not None:
                        self._drop([], {node})

    def _node_behind(self, first: Node, operand: Node, way: object) -> Node | None:
        """The output or the input of the first body that the second gets from this operand."""
        if first in operand.operands:
            index = operand.params["index"]
            return self.forward.outputs[index] if _way_out(first, index) == way else None
        return next((x for x, way_in in self.ways_in.items() if way_in == (operand, way) and way != "carry"), None)

    def _drop(self, results: Sequence[Node], nodes: set[Node]) -> bool:
        """Compute these nodes again, and the results too, if that can be done."""
        handed_over = nodes & set(self.given.values())
        if not handed_over or nodes & self.read_elsewhere or any(x.op == "input" for x in handed_over):
            return False
        dropped = self.dropped | handed_over
        # Attention's own result may be handed over too. The pattern needs it computed all the same.
        wanted = [*handed_over, *(x for result in results for x in result.operands)]
        needed = ancestors(wanted, known=set(self.given.values()) - dropped)
        if not all(map(self._can_repeat, needed)):
            return False
        self.dropped = dropped
        return True

    def _can_repeat(self, node: Node) -> bool:
        if node.op == "input":
            return self.ways_in[node][1] in ("whole", "slice")
        return node.is_repeatable

    def run_forward(self, key: Key, *args: Array) -> list[Array]:
        outputs = zip(self.forward.outputs, self.forward.run_all({}, *args), strict=True)
        return [jnp.zeros_like(x) if node in self.dropped else x for node, x in outputs]

    def run_backward(self, inputs: Mapping[Node, Array], args: Sequence[Array]) -> list[Array]:
        """`inputs` has those of the first body that the second could be given."""
        known = dict(inputs) | {x: args[place] for place, x in self.given.items() if x not in self.dropped}
        # Nothing reads these copies of attention's results, but the pattern starts its search from them.
        again = [step(x, x.operands, x.compute) for x in self.results]
        needed = ancestors([*self.dropped, *(x for result in self.results for x in result.operands)], known)
        values = compute(needed, known, [*self.given.values(), *again], {})
        changed = dict(zip(self.given, values, strict=False))
        return evaluate(self.backward, {}, None, *(changed.get(place, x) for place, x in enumerate(args)))


class _Pair:
    def __init__(self, graph: Graph, first: Node, second: Node) -> None:
        assert first.equation is not None
        self.first = first
        self.second = second
        self.bodies = [_Body(graph, first, second, number) for number in range(len(bodies(first.equation)))]

    def replacements(self) -> dict[Node, Node]:
        if not any(body.results for body in self.bodies):
            return {}
        first, second = self.first, self.second
        return {
            first: step(first, first.operands, self._run_first),
            second: step(second, [*second.operands, *(x for x, _ in _arguments(first))], self._run_second),
        }

    def _run_first(self, *operands: Array) -> list[Array]:
        assert self.first.equation is not None
        return rebuild(self.first.equation, [body.run_forward for body in self.bodies], None, operands)

    def _run_second(self, *values: Array) -> list[Array]:
        """The second body closes over what the first gets whole, and scans over what the first does."""
        assert self.second.equation is not None
        operands = values[: len(self.second.operands)]
        of_first = list(enumerate(values[len(operands) :]))
        ways = [way for _, way in _arguments(self.first)]
        whole = {place: x for place, x in of_first if ways[place] == "whole"}
        scanned = {place: x for place, x in of_first if ways[place] == "slice"}

        def run(body: _Body, key: Key, *args: Array) -> list[Array]:
            count = len(args) - len(scanned)
            by_place = whole | dict(zip(scanned, args[count:], strict=True))
            return body.run_backward({body.forward.inputs[place]: x for place, x in by_place.items()}, args[:count])

        runs = [functools.partial(run, body) for body in self.bodies]
        return rebuild(self.second.equation, runs, None, [*operands, *scanned.values()])


def _attentions(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """The result and the scores of each attention."""
    for node in graph.traced:
        with contextlib.suppress(Declined):
            match = attention.match(node) if node.op == "dot_general" else None
            if match and match.core:
                yield node, match.core
