"""Find the backward pass of a group of equations, in a program that has been differentiated already.

No pattern spells its backward pass out. JAX differentiates the group again, which gives a template, and the graph's
value numbers tell which of its nodes compute just what the template does. A backward pass that a custom rule gave, or
that something else feeds into, differs from the template and is not found.
"""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax import Array

from sneppx_jax.rewrite.graph import MOVES_AND_CASTS, Graph, Node, between, compute
from sneppx_jax.rewrite.programs import Program


class Sum(NamedTuple):
    """A node that is the gradient through a group, plus some others."""

    node: Node
    others: list[Node]
    moves: Sequence[Node] = ()  # The transposes, reshapes and casts that give the gradient this node's type.


class Backward(NamedTuple):
    """A cotangent of the group's result, and where the gradients in some of the group's inputs go."""

    cotangent: Node
    gradients: dict[Node, Sum]


class BackwardFinder:
    """Searches one graph. Its layers are mostly alike, and share their templates."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._templates: dict[Hashable, Graph] = {}

    def find(self, variables: Sequence[Node], result: Node) -> Iterator[Backward]:
        """Each backward pass from `result` to the `variables`."""
        if not variables:
            return
        whole_group = between(variables, result)
        moves = [_moves_before(whole_group, variable) for variable in variables]
        entries = [steps[-1] if steps else variable for variable, steps in zip(variables, moves, strict=True)]
        group = between(entries, result)
        read = dict.fromkeys(x for node in group for x in node.operands if x not in group)
        if any(x not in read for x in entries):
            return
        given = [*entries, *(x for x in read if x not in entries)]
        template = self._template(group, given, len(variables))
        last_input = max(x.position for x in entries)

        *template_given, template_cotangent = template.inputs
        forward = self._instantiate(template, dict(zip(template_given, given, strict=True)))
        for cotangent in self._cotangents(template, forward):
            if (cotangent.type.shape, cotangent.type.dtype) != (result.type.shape, result.type.dtype):
                continue
            copies = self._instantiate(template, forward | {template_cotangent: cotangent})
            gradients = {}
            for variable, steps, gradient in zip(variables, moves, template.outputs, strict=True):
                found = self._sum_holding(copies[gradient])
                if found is None or copies[gradient] is cotangent:
                    continue
                if found.node.position > max(last_input, cotangent.position):
                    gradients[variable] = found._replace(moves=steps)
            if gradients:
                yield Backward(cotangent, gradients)

    def _template(self, group: Sequence[Node], given: Sequence[Node], count: int) -> Graph:
        """The gradients in the first `count` of the given nodes, from all of them and then the cotangent."""
        places = {node: place for place, node in enumerate([*given, *group])}
        steps = tuple((node.op, tuple(node.params.items()), *map(places.get, node.operands)) for node in group)
        key = count, tuple(node.type for node in given), steps

        def gradients(*args: Array) -> Sequence[Array]:
            *values, cotangent = args

            def forward(*variables: Array) -> Array:
                known = dict(zip(given, [*variables, *values[count:]], strict=True))
                return compute(group, known, group[-1:], {})[0]

            _, pullback = jax.vjp(forward, *values[:count])
            return pullback(cotangent)

        if key not in self._templates:
            types = [node.type for node in (*given, group[-1])]
            self._templates[key] = Graph(Program.of(jax.make_jaxpr(gradients)(*types)))
        return self._templates[key]

    def _instantiate(self, template: Graph, known: dict[Node, Node]) -> dict[Node, Node]:
        """A copy, with this graph's value numbers, of each of the template's nodes that follows from the known ones."""
        copies = dict(known)
        for node in template.nodes:
            if node not in copies and node.op != "input" and all(x in copies for x in node.operands):
                copies[node] = dataclasses.replace(node, operands=[copies[x] for x in node.operands])
                self.graph.numbering.assign(copies[node])
        return copies

    def _cotangents(self, template: Graph, forward: dict[Node, Node]) -> list[Node]:
        """Candidates: nodes that meet a value of the forward pass in the way that the template's cotangent does."""
        candidates: dict[int, Node] = {}
        paths: dict[Node, list[int]] = {template.inputs[-1]: []}  # The operands to follow back to the cotangent.
        for node in template.nodes:
            place = next((place for place, x in enumerate(node.operands) if x in paths), None)
            if place is None:
                continue
            path = [place, *paths[node.operands[place]]]
            residuals = [forward[x] for x in node.operands if x in forward and forward[x].scalar is None]
            if not residuals:
                paths[node] = path
                continue
            for residual in self.graph.by_number.get(residuals[0].number, ()):
                ends = [_follow(user, path) for user in residual.users if user.op == node.op]
                candidates.update({end.number: end for end in ends if end})
        return list(candidates.values())

    def _sum_holding(self, gradient: Node) -> Sum | None:
        """The first node that adds up all the terms of this gradient, perhaps among others."""
        terms = self.graph.numbering.terms
        wanted = Counter(terms(gradient))
        pending = [node for number in wanted for node in self.graph.by_number.get(number, ())]
        while pending and gradient.scalar is None:
            node = min(pending, key=lambda node: node.position)
            pending.remove(node)
            if wanted <= Counter(terms(node)):
                return Sum(node, self._other_terms(node, wanted))
            pending += [user for user in node.users if user.op == "add_any" and user not in pending]
        return None

    def _other_terms(self, node: Node, unwanted: Counter[int]) -> list[Node]:
        """Nodes that add up to this one without the unwanted terms, which are ticked off as they are found."""
        if not any(unwanted[term] for term in self.graph.numbering.terms(node)):
            return [node]
        if node.op == "add_any":
            return [other for x in node.operands for other in self._other_terms(x, unwanted)]
        unwanted[node.number] -= 1
        return []


def _moves_before(group: Sequence[Node], variable: Node) -> list[Node]:
    """The transposes, reshapes and casts that a variable goes through first. Others may add to their gradients."""
    users = [node for node in group if variable in node.operands]
    if len(users) != 1:
        return []
    (user,) = users
    is_move = user.op in MOVES_AND_CASTS and user.type.size == variable.type.size and user.is_differentiable
    return [user, *_moves_before(group, user)] if is_move else []


def _follow(node: Node, path: Sequence[int]) -> Node | None:
    for place in path:
        if place >= len(node.operands):
            return None
        node = node.operands[place]
    return node
