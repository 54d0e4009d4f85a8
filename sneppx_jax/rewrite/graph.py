"""A program as a graph of values, for patterns to match. Jitted functions, such as `jnp.where`, are inlined."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend import core, source_info_util

from sneppx_jax.rewrite.folding import fold, is_real
from sneppx_jax.rewrite.programs import (
    RECTIFIERS,
    Atom,
    Program,
    array_type,
    bodies,
    has_exact_rule,
    is_plain_call,
    is_sharded,
    name_in_jax,
    run_unchanged,
)

MOVES = "broadcast_in_dim", "reshape", "squeeze", "transpose"
"""The primitives that only rearrange or repeat elements."""

MOVES_AND_CASTS = *MOVES, "convert_element_type"


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One value. An equation with several results is a node for their list, followed by a "result" node for each."""

    op: str  # A primitive's name, a rectifier's, "input", "constant", "result", "defined_call" or "replacement".
    operands: Sequence["Node"]
    compute: Callable[..., Any]  # From the operands' values.
    type: ShapedArray = ShapedArray((), np.dtype(bool))  # noqa: RUF009  (Meaningless for a list.)
    params: Mapping[str, Any] = field(default_factory=dict)
    equation: core.JaxprEqn | None = None
    scope: str = ""
    value: Array | np.ndarray | None = None  # That of a constant, if it is known while tracing.
    scalar: np.ndarray | None = None  # The value of every element, if that is one known number.
    outer: "Node | None" = None  # For an input of a loop's or a branch's body, what is passed to it.
    definition: "Node | None" = None  # For a call with an exact rule, its body's result. That is read, but never run.
    call: "Node | None" = None  # For a node in such a body, the call's result.
    order: tuple[int, ...] = ()  # Its axes as they will lie in memory, if a kernel moves them.
    is_replaced: bool = False  # Then no view looks through it, at what is never computed.
    number: int = -1  # Nodes with equal numbers have equal values.
    position: int = -1
    users: list["Node"] = field(default_factory=list)

    @property
    def has_effects(self) -> bool:
        return self.equation is not None and bool(self.equation.effects)

    @property
    def is_repeatable(self) -> bool:
        """Whether computing it again gives the same value, and does nothing else."""
        return self.op != "rng_uniform" and not self.has_effects

    @property
    def is_differentiable(self) -> bool:
        return self.scalar is None and jnp.issubdtype(self.type.dtype, jnp.floating)


Replacements = Mapping[Node, Node]


class Numbering:
    """Value numbering: one number for each distinct computation. Sums of gradients are equal in any order."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._terms: dict[int, list[int]] = {}

    def assign(self, node: Node) -> None:
        """Set the node's `number` and `scalar` from those of its operands."""
        if node.operands:
            node.scalar = _scalar_result(node)
        if node.op == "add_any":
            terms = sorted(term for x in node.operands for term in self.terms(x))
            node.number = self._number_of(("sum", *terms))
            self._terms[node.number] = terms
        else:
            node.number = self._number_of(_computation(node))

    def terms(self, node: Node) -> list[int]:
        """The numbers of the gradients that the node adds up, or its own."""
        return self._terms.get(node.number, [node.number])

    def _number_of(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _scalar_result(node: Node) -> np.ndarray | None:
    scalars = [x.scalar for x in node.operands if x.scalar is not None]
    if len(scalars) < len(node.operands):
        return None
    return scalars[0] if node.op in (*MOVES, "slice", "copy") else fold(node.op, scalars, node.type)


def _computation(node: Node) -> Hashable:
    if node.scalar is not None:
        return node.type.shape, node.type.dtype, node.scalar.tobytes()
    if node.op in ("input", "constant") or not node.is_repeatable:
        return node
    return _operation(node), *(x.number for x in node.operands)


def _operation(node: Node) -> Hashable:
    # Under a mesh, JAX spells "not sharded" in several ways.
    return node.op, tuple((name, None if _is_replicated(value) else value) for name, value in node.params.items())


def _is_replicated(param: object) -> bool:
    return isinstance(param, jax.NamedSharding) and not is_sharded(param)


class Graph:
    """A program's nodes, in its order. `nodes` has those that its results and effects need, and `traced` has all.

    Args:
        program: The program.
        outer: For a body, the node that each input always equals, or None where that varies.
        scope: The names of what lies around the program.
    """

    def __init__(self, program: Program, outer: Sequence[Node | None] = (), scope: str = "") -> None:
        self.numbering = Numbering()
        self.traced: list[Node] = []
        self.inputs = []
        for index, variable in enumerate(program.jaxpr.invars):
            source = outer[index] if outer else None
            scalar = source.scalar if source else None
            self.inputs.append(self._add(Node("input", (), _unset, array_type(variable), scalar=scalar, outer=source)))
        self.outputs = self._inline(program, self.inputs, scope)
        effects = [node for node in self.traced if node.has_effects]
        self.roots = {*self.outputs, *effects}

        needed = self.needed({})
        self.nodes = [node for node in self.traced if node in needed]
        self.by_number: dict[int, list[Node]] = defaultdict(list)
        for node in self.nodes:
            self.by_number[node.number].append(node)
            for operand in node.operands:
                operand.users.append(node)

    def needed(self, replacements: Replacements) -> set[Node]:
        """The nodes that still have to be computed, once some are replaced."""
        return reachable(self.roots, lambda node: replacements.get(node, node).operands)

    def run(self, replacements: Replacements, *args: Array) -> list[Array]:
        """The program's results."""
        needed = self.needed(replacements)
        given = dict(zip(self.inputs, args, strict=True))
        return compute([node for node in self.nodes if node in needed], given, self.outputs, replacements)

    def run_all(self, replacements: Replacements, *args: Array) -> list[Array]:
        """Likewise, but with the nodes that no result needs, such as a loss of which only the gradient is returned."""
        return compute(self.traced, dict(zip(self.inputs, args, strict=True)), self.outputs, replacements)

    def _add(self, node: Node) -> Node:
        node.position = len(self.traced)
        self.numbering.assign(node)
        self.traced.append(node)
        return node

    def _constant(self, value: Array, atom: Atom) -> Node:
        node = Node("constant", (), lambda: value, array_type(atom))
        if is_real(node.type) and not isinstance(value, jax.core.Tracer):
            node.value = value
            if node.type.size == 1:
                node.scalar = np.asarray(value, node.type.dtype).reshape(())
        return self._add(node)

    def _inline(self, program: Program, args: Sequence[Node], scope: str) -> list[Node]:
        jaxpr = program.jaxpr
        nodes = dict(zip(jaxpr.invars, args, strict=True))
        for variable, value in zip(jaxpr.constvars, program.constants, strict=True):
            nodes[variable] = self._constant(value, variable)

        def read(atoms: Sequence[Atom]) -> list[Node]:
            return [self._constant(x.val, x) if isinstance(x, core.Literal) else nodes[x] for x in atoms]

        for equation in jaxpr.eqns:
            operands = read(equation.invars)
            names = "/".join(filter(None, [scope, str(equation.source_info.name_stack)]))
            if is_plain_call(equation):
                (body,) = bodies(equation)
                results = self._inline(body, operands, names)
            elif (name := name_in_jax(equation)) in RECTIFIERS:
                result = array_type(equation.outvars[0])
                results = [self._add(Node(name, operands, RECTIFIERS[name], result, equation=equation, scope=names))]
            elif has_exact_rule(equation):
                results = [self._add_defined_call(equation, operands, names)]
            else:
                results = self._add_equation(equation, operands, names)
            nodes.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _add_defined_call(self, equation: core.JaxprEqn, operands: Sequence[Node], scope: str) -> Node:
        """One node, which keeps the call's rule, and whose `definition` shows patterns what it computes."""
        start = len(self.traced)
        (body,) = bodies(equation)
        (definition,) = self._inline(body, operands, scope)
        steps = self.traced[start:]
        del self.traced[start:]  # Patterns read them, but the call runs in their place.

        def run(*values: Array) -> Array:
            return run_unchanged(equation, values)[0]

        # The equation's own parameters are new objects on every trace, so no two calls would get the same number.
        params = {"steps": tuple(map(_operation, steps))}
        node = Node("defined_call", operands, run, definition.type, params, equation, scope, definition=definition)
        for step in steps:
            step.call = node
        return self._add(node)

    def _add_equation(self, equation: core.JaxprEqn, operands: Sequence[Node], scope: str) -> list[Node]:
        run = functools.partial(_run_equation, equation)
        node = Node(equation.primitive.name, operands, run, params=equation.params, equation=equation, scope=scope)
        types = [array_type(x) for x in equation.outvars]
        if not equation.primitive.multiple_results:
            (node.type,) = types
            return [self._add(node)]
        self._add(node)
        results = [Node("result", [node], operator.itemgetter(i), x, {"index": i}) for i, x in enumerate(types)]
        return [self._add(result) for result in results]


def _unset() -> Array:
    raise AssertionError("an input's value is given, not computed")


def _run_equation(equation: core.JaxprEqn, *operands: Array) -> Array | list[Array]:
    results = run_unchanged(equation, operands)
    return results if equation.primitive.multiple_results else results[0]


def compute(
    nodes: Iterable[Node], given: Mapping[Node, Array], results: Sequence[Node], replacements: Replacements
) -> list[Array]:
    """Compute the nodes in their order, each under its equation's settings and source line, and return the results."""
    values = dict(given)
    outer_names = source_info_util.current_name_stack()

    def value_of(node: Node) -> Array:
        if node in values:
            return values[node]
        source = replacements.get(node, node)
        operands = [value_of(x) for x in source.operands]
        if source.equation is None:
            values[node] = source.compute(*operands)
            return values[node]
        origin = source.equation.source_info
        names = outer_names + origin.name_stack
        with source_info_util.user_context(origin.traceback, name_stack=names), source.equation.ctx.manager:
            values[node] = source.compute(*operands)
        return values[node]

    for node in nodes:
        value_of(node)
    return [value_of(node) for node in results]


def step(origin: Node, operands: Sequence[Node], compute: Callable) -> Node:
    """A new node, which runs under the settings of the equation that it stands for."""
    return Node("replacement", operands, compute, equation=origin.equation)


def reachable(
    starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]], avoided: Container[Node] = ()
) -> set[Node]:
    """These nodes, their neighbours, and so on, without passing through any that are avoided."""
    found: set[Node] = set()
    pending = list(starts)
    while pending:
        node = pending.pop()
        if node not in found and node not in avoided:
            found.add(node)
            pending.extend(neighbours(node))
    return found


def descendants(nodes: Iterable[Node], avoided: Container[Node] = ()) -> set[Node]:
    """These nodes, and all that are computed from them other than through the avoided ones."""
    return reachable(nodes, lambda node: node.users, avoided)


def ancestors(nodes: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """In order, these nodes and all that they are computed from, if some are known already."""
    return _in_order(reachable(nodes, lambda node: node.operands, known))


def between(inputs: Sequence[Node], result: Node) -> list[Node]:
    """The nodes on the paths from the inputs to the result, in order and without the inputs."""
    first = min(x.position for x in inputs)
    candidates = reachable([result], lambda node: [x for x in node.operands if x.position > first], inputs)
    reached = dict.fromkeys(inputs)
    for node in _in_order(candidates):
        if any(x in reached for x in node.operands):
            reached[node] = None
    return [node for node in reached if node not in inputs]


def _in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=operator.attrgetter("position"))
