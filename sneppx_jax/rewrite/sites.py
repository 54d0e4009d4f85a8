"""Visit every equation of a program, with what lies around it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jax.extend import core

from sneppx_jax.rewrite.programs import CUSTOM_DERIVATIVES, Path, Program, bodies, is_kernel, is_plain_call


@dataclass(frozen=True)
class Site:
    """An equation at one place in a program. That of a jitted function which is called twice has two sites."""

    equation: core.JaxprEqn
    path: Path
    enclosing: tuple[core.JaxprEqn, ...]  # The equations whose bodies hold it, the outermost first.

    @property
    def name(self) -> str:
        """The name of the equation's primitive."""
        return self.equation.primitive.name

    @property
    def scope(self) -> str:
        """The named scopes, jitted functions and kernels around the equation, joined by "/"."""
        names = []
        for outer in self.enclosing:
            names.append(str(outer.source_info.name_stack))
            names.append(outer.primitive.name if is_kernel(outer) else outer.params.get("name", ""))
        names.append(str(self.equation.source_info.name_stack))
        return "/".join(str(name) for name in names if name)

    @property
    def calls(self) -> int:
        """How often the scans around the equation run it."""
        calls = 1
        for outer in self.enclosing:
            if outer.primitive.name == "scan":
                calls *= outer.params["length"]
        return calls

    @property
    def conditional(self) -> bool:
        """Whether the data decides how often it runs, as in a `cond` or `while_loop`."""
        return any(outer.primitive.name in ("cond", "while") for outer in self.enclosing)

    def encloses(self, other: "Site") -> bool:
        depth = len(self.path)
        return len(other.path) > depth and other.path[:depth] == self.path

    def reaches(self, later: "Site") -> bool:
        """Whether its operands still exist at a later site. They end with a loop, branch or `remat` around it."""
        for depth, outer in enumerate(self.enclosing):
            body = self.path[: 2 * depth + 2]
            is_inlined = is_plain_call(outer) or is_kernel(outer) or outer.primitive.name in CUSTOM_DERIVATIVES
            if not is_inlined and later.path[: len(body)] != body:
                return False
        return True


def walk(program: Program, enter: Callable[[core.JaxprEqn], bool] = lambda equation: True) -> Iterator[Site]:
    """The site of each equation, followed by those in its bodies if `enter(equation)` is true."""

    def visit(body: Program, prefix: Path, enclosing: tuple[core.JaxprEqn, ...]) -> Iterator[Site]:
        for number, equation in enumerate(body.jaxpr.eqns):
            path = (*prefix, number)
            yield Site(equation, path, enclosing)
            if enter(equation):
                for body_number, inner in enumerate(bodies(equation)):
                    yield from visit(inner, (*path, body_number), (*enclosing, equation))

    return visit(program, (), ())
