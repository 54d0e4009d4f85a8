"""Choose which matches of a program to replace, in it and in the bodies of its loops, branches and calls."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core, source_info_util
from jaxtyping import PyTree

from sneppx_jax.rewrite import custom_rules
from sneppx_jax.rewrite.backward import BackwardFinder
from sneppx_jax.rewrite.control_flow import can_rebuild, invariant_operands, rebuild
from sneppx_jax.rewrite.evaluation import evaluate
from sneppx_jax.rewrite.graph import Graph, Node, between, reachable, step
from sneppx_jax.rewrite.hoisting import hoistable
from sneppx_jax.rewrite.layouts import assign_orders, in_stored_order
from sneppx_jax.rewrite.matching import Declined, Match, Pattern, require, require_same_types
from sneppx_jax.rewrite.patterns import GROUPS, SINGLES, lstm, near_misses, patterns_for_platform
from sneppx_jax.rewrite.programs import CUSTOM_DERIVATIVES, RECTIFIERS, Program, bodies, is_kernel, operand_types
from sneppx_jax.rewrite.recomputation import with_recomputation
from sneppx_jax.rewrite.report import Finding
from sneppx_jax.rewrite.tracing import Function, trace_call

Found = tuple[str, Node, str, str | None]
"""A finding's kind, node, detail and reason."""


class Speedup:
    """A program with our kernels in place of what they compute faster.

    Args:
        program: The program.
        outer: As for `Graph`.
        scope: As for `Graph`.
        linear_only: Replace only products and convolutions, so that a program which is linear in some inputs can still
            be transposed.
    """

    def __init__(
        self, program: Program, outer: Sequence[Node | None] = (), scope: str = "", linear_only: bool = False
    ) -> None:
        self.graph = Graph(program, outer, scope)
        if not linear_only and (changed := with_recomputation(self.graph)):
            self.graph = Graph(changed, outer, scope)
        self.replacements: dict[Node, Node] = {}
        self._linear_only = linear_only
        self._found: list[Found] = []
        self._bodies: list[Speedup] = []
        self._backward = BackwardFinder(self.graph)
        self._patterns = patterns_for_platform(linear_only)
        if jax.default_backend() == "cpu":
            assign_orders(self.graph.nodes)

        # From the end, so that the largest group is tried first: attention before its softmax.
        # Its result need not be used: `jax.grad` drops a loss, but not the backward pass that reads its intermediates.
        absorbed: set[Node] = set()
        for node in reversed(self.graph.traced):
            if node not in absorbed:
                absorbed.update(self._try(GROUPS, node))
        needed = self.graph.needed(self.replacements)
        for node in self.graph.nodes:
            if node in needed and node not in self.replacements:
                self._try(SINGLES, node)
                self._enter(node)
                if node.order and node.op != "conv_general_dilated":
                    self.replacements[node] = step(node, node.operands, functools.partial(in_stored_order, node))

    def __call__(self, *args: Array) -> list[Array]:
        return self.graph.run(self.replacements, *args)

    def findings(self) -> list[Finding]:
        findings = []
        for kind, node, detail, reason in (*self._found, *self._near_misses()):
            assert node.equation is not None
            shape = f"{node.type.dtype}{list(node.type.shape)}" if len(node.equation.outvars) == 1 else ""
            where = f"{node.scope} {source_info_util.summarize(node.equation.source_info)}".strip()
            findings.append(Finding(kind, ", ".join(filter(None, [shape, detail])), where, reason))
        return findings

    def _near_misses(self) -> Iterator[Found]:
        """These are looked for only when a report is asked for."""
        needed = self.graph.needed(self.replacements)
        reported = {node for _, node, _, _ in self._found}
        for node in self.graph.nodes:
            if node in needed and (found := near_misses.find(node, reported)):
                kind, result, reason = found
                yield kind, result, "", reason
        for body in self._bodies:
            yield from body._near_misses()

    def _try(self, patterns: Sequence[Pattern], node: Node) -> list[Node]:
        """Replace the node by the first pattern that takes it. Returns the nodes that this absorbs."""
        declines: dict[str, Found] = {}  # Of two patterns of one kind, the later has the last word.
        for pattern in patterns:
            if node.op not in pattern.roots or not node.type.size:
                continue
            try:
                match = pattern.match(node)
                if match is None or (match.core and not self._is_used(match.core)):
                    continue
                require(not any(x.call for x in match.inputs), "it would bypass a custom derivative rule")
                require(pattern in self._patterns, "only attention is replaced on a GPU or TPU")
                group = between(match.inputs, node)
                require_same_types(pattern, match, group)
                replacements = self._replacements(node, match)
            except Declined as declined:
                declines[pattern.kind] = pattern.kind, node, "", str(declined)
            else:
                self.replacements.update(replacements)
                for replaced in replacements:
                    replaced.is_replaced = True
                declines.pop(pattern.kind, None)
                self._found += [*declines.values(), (pattern.kind, node, match.detail, None)]
                return group
        if self._is_used(node):
            self._found += declines.values()
        return []

    def _is_used(self, node: Node) -> bool:
        return bool(node.users) or node in self.graph.roots

    def _replacements(self, node: Node, match: Match) -> dict[Node, Node]:
        inputs = list(dict.fromkeys(match.inputs))
        results = step(node, inputs, lambda *values: match.compute(dict(zip(inputs, values, strict=True))))
        replacements = _picks(results, [node, *match.byproducts])
        if match.core is None or not self._is_needed(match.core, inputs, replacements):
            return replacements
        replacements = self._with_backward(node, match, inputs)
        needs_core = self._is_needed(match.core, inputs, replacements)
        require(not needs_core, "an intermediate is also used elsewhere, or by a backward pass that was not recognised")
        return replacements

    def _with_backward(self, node: Node, match: Match, inputs: Sequence[Node]) -> dict[Node, Node]:
        """Replacements for the group, and for the gradients that the program takes of it."""
        passes = list(self._backward.find([x for x in inputs if x.is_differentiable], node))
        variables = list(dict.fromkeys(x for backward in passes for x in backward.gradients))

        def results_and_pullback(*values: Array) -> list[Array | Callable]:
            known = dict(zip(inputs, values, strict=True))

            def forward(*varied: Array) -> tuple[Array, list[Array]]:
                result, *byproducts = match.compute(known | dict(zip(variables, varied, strict=True)))
                return result, byproducts

            result, pullback, byproducts = jax.vjp(forward, *(jnp.asarray(known[x]) for x in variables), has_aux=True)
            return [result, *byproducts, pullback]

        results = step(node, inputs, results_and_pullback)
        replacements = _picks(results, [node, *match.byproducts])
        for backward in passes:
            gradients = step(node, [results, backward.cotangent], lambda results, dy: results[-1](dy))
            for variable, (total, others, moves) in backward.gradients.items():
                gradient = step(total, [gradients], operator.itemgetter(variables.index(variable)))
                for move in moves:
                    gradient = step(move, [gradient], move.compute)
                replacements[total] = step(total, [gradient, *others], _add)
        return replacements

    def _is_needed(self, core_node: Node, inputs: Sequence[Node], replacements: dict[Node, Node]) -> bool:
        """Whether a path leads from the node to a result of the program, past all replacements."""
        ends = {*self.graph.roots, *inputs, *self.replacements}
        reached = reachable([core_node], lambda node: () if node in ends else node.users, replacements)
        return not reached.isdisjoint(ends)

    def _enter(self, node: Node) -> None:
        """Speed up the programs inside an equation. A call of one of our kernels stays as its caller chose it."""
        equation = node.equation
        if equation is None or not equation.primitive.multiple_results or is_kernel(equation):
            return
        if node.definition or node.op in RECTIFIERS:  # The patterns have read it already.
            return
        if not can_rebuild(equation):
            if bodies(equation):
                self._found.append((node.op, node, "", "the code inside it is not rewritten"))
            return
        inner = []
        for body, outer in zip(bodies(equation), invariant_operands(equation, node.operands), strict=True):
            plan = functools.partial(Speedup, body, outer, node.scope, self._linear_only)
            inner.append(_inside_shard_map(equation, plan) if node.op == "shard_map" else plan())
        if node.op == "scan" and self._try_lstm(node, inner[0].graph):
            return
        self._bodies += inner
        self._found += [found for body in inner for found in body._found]
        if not any(body.replacements for body in inner):
            return
        hoisted = hoistable(equation, inner[0].graph, inner[0].replacements) if node.op == "scan" else []
        for product in hoisted:  # Each becomes one more array that the loop scans over.
            inner[0].graph.inputs.append(product.node)

        def compute(*operands: Array) -> list[Array]:
            return _rebuilt(equation, inner, *operands, *(product.for_all_steps(operands) for product in hoisted))

        self.replacements[node] = step(node, node.operands, compute)

    def _try_lstm(self, scan: Node, body: Graph) -> bool:
        if self._linear_only or jax.default_backend() != "cpu":
            return False
        try:
            compute = lstm.match(scan, body, _call_faster)
        except Declined as declined:
            self._found.append(("LSTM", scan, "", str(declined)))
            return False
        if compute is not None:
            self.replacements[scan] = step(scan, scan.operands, compute)
            self._found.append(("LSTM", scan, f"{scan.params['length']} steps", None))
        return compute is not None


def _inside_shard_map(equation: core.JaxprEqn, plan: Callable[[], Speedup]) -> Speedup:
    """`plan()`, called where the mesh's axes are bound. It differentiates parts of the body, which needs them."""
    (body,) = bodies(equation)
    plans = []

    def plan_and_run(key: Array | None, *args: Array) -> list[Array]:
        plans.append(plan())
        return evaluate(body, {}, key, *args)

    with equation.ctx.manager:
        jax.make_jaxpr(lambda *operands: rebuild(equation, [plan_and_run], None, operands))(*operand_types(equation))
    return plans[0]


def _add(*terms: Array) -> Array:
    return functools.reduce(operator.add, terms)


def _picks(results: Node, nodes: Sequence[Node]) -> dict[Node, Node]:
    return {node: step(node, [results], operator.itemgetter(index)) for index, node in enumerate(nodes)}


def _rebuilt(equation: core.JaxprEqn, inner: Sequence[Speedup], *operands: Array) -> list[Array]:
    if equation.primitive.name in CUSTOM_DERIVATIVES:
        return custom_rules.rebuild(equation, inner[0], _call_faster, operands)
    return rebuild(equation, [functools.partial(_without_key, body) for body in inner], None, operands)


def _without_key(body: Speedup, key: Array | None, *args: Array) -> list[Array]:
    return body(*args)


def _call_faster(function: Function, linear_only: bool) -> PyTree:
    call = trace_call(function, (), {})
    return call.finish(Speedup(call.program, linear_only=linear_only)())
