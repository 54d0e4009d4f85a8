"""Find the matrix products in a traced function, and decide where each runs."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.extend import core

from sneppx_jax.photonic.products import AS_MATRICES
from sneppx_kernels.photonic import rules
from sneppx_kernels.runtime.kernel import Kernel

_ENTERED = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call", "scan", "while", "cond"}
_MAY_MULTIPLY = re.compile(
    "dot|matmul|matvec|spmv|spmm|sparse|solve|cholesky|^(lu|qr|svd|eigh?|fft)$|ffi_call|callback|pallas"
)


@dataclasses.dataclass(frozen=True)
class Product:
    """One place in a function that multiplies `batch` pairs of matrices, `rows` x `inner` by `inner` x `columns`.

    Attributes:
        operation: The name of the JAX primitive, such as "dot_general" or "conv_general_dilated".
        scope: The modules, `jax.named_scope`s, jitted functions and kernels around it, joined by "/".
        calls: How often it runs, from the lengths of the scans around it.
        conditional: Whether it lies in a `cond` or `while_loop`, which counts as running it once.
        digital_because: Why it stays off the chip, or None if it goes there.
    """

    operation: str
    scope: str
    batch: int
    rows: int
    inner: int
    columns: int
    calls: int = 1
    conditional: bool = False
    digital_because: str | None = None

    @property
    def macs(self) -> int:
        """Multiply-accumulates over all its calls."""
        return self.calls * self.batch * self.rows * self.inner * self.columns


@dataclasses.dataclass(frozen=True)
class Report:
    """Where a function's products run. `uncounted` names the digital operations that hide theirs, such as solvers."""

    products: tuple[Product, ...]
    uncounted: tuple[str, ...]

    @property
    def npu_macs(self) -> int:
        return sum(product.macs for product in self.products if not product.digital_because)

    @property
    def digital_macs(self) -> int:
        return sum(product.macs for product in self.products if product.digital_because)

    def __str__(self) -> str:
        lines = [f"{self.npu_macs:,} multiply-accumulates on the NPU, {self.digital_macs:,} digital"]
        for p in self.products:
            place = f"digital ({p.digital_because})" if p.digital_because else "NPU"
            sizes = f"{p.calls * p.batch} of {p.rows} x {p.inner} x {p.columns}"
            note = ", each time its branch or loop runs" * p.conditional
            lines.append(f"{p.macs:>16,}  {place}: {_join(p.scope, p.operation)}, {sizes}{note}")
        return "\n".join(lines + [f"{'not counted':>16}  digital: {name}" for name in self.uncounted])


def _join(*names: object) -> str:
    return "/".join(filter(None, map(str, names)))


def _arguments(equation: core.JaxprEqn) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]  # type: ignore[attr-defined]


@functools.lru_cache(256)
def _definition(kernel: Kernel, params: tuple[tuple[str, Any], ...], *arguments: Any) -> core.ClosedJaxpr:
    return jax.make_jaxpr(functools.partial(kernel.definition, **dict(params)))(*arguments)


def bodies(equation: core.JaxprEqn) -> list[Any]:
    """The jaxprs inside an equation. That of one of our kernels is its definition."""
    if isinstance(equation.primitive, Kernel):
        params = tuple(item for item in equation.params.items() if item[0] != "backend")
        return [_definition(equation.primitive, params, *_arguments(equation))]
    values = jax.tree.leaves(equation.params, is_leaf=lambda x: isinstance(x, core.Jaxpr | core.ClosedJaxpr))
    return [x for x in values if isinstance(x, core.Jaxpr | core.ClosedJaxpr)]


def _sizes(equation: core.JaxprEqn) -> tuple[int, ...] | None:
    """The batch, rows, inner size and columns of a product; None for anything else."""
    name, shapes, params = equation.primitive.name, [x.shape for x in _arguments(equation)], equation.params
    if equation.primitive is rules.linear:
        return (
            math.prod(rules.linear.batch_shape(_arguments(equation))),
            *shapes[0][-2:],
            shapes[1][-2 if params["transposed"] else -1],
        )
    if name == "dot_general":
        (inner, _), (batch, _) = params["dimension_numbers"]
        batch, inner = (math.prod(shapes[0][axis] for axis in axes) for axes in (batch, inner))
        rows, columns = (math.prod(shape) // max(1, batch * inner) for shape in shapes[:2])
        return batch, rows, inner, columns
    if name == "conv_general_dilated":
        groups = params["feature_group_count"] * params["batch_group_count"]
        features = shapes[1][params["dimension_numbers"].rhs_spec[0]]
        rows, inner = (math.prod(shape) // max(1, features) for shape in (equation.outvars[0].aval.shape, shapes[1]))  # type: ignore[attr-defined]
        return groups, rows, inner, features // groups
    return None


class Place(NamedTuple):
    """A position in a traced function, with the filter that chooses among its products."""

    where: Callable[[Product], bool] | None
    scope: str = ""
    calls: int = 1
    conditional: bool = False
    barrier: str | None = None

    def inside(self, equation: core.JaxprEqn) -> Self:
        name, is_kernel = equation.primitive.name, isinstance(equation.primitive, Kernel)
        label = name if is_kernel else equation.params.get("name", "")
        return self._replace(
            scope=_join(self.scope, equation.source_info.name_stack, label),
            calls=self.calls * (equation.params["length"] if name == "scan" else 1),
            conditional=self.conditional or name in ("cond", "while"),
            barrier=self.barrier or (None if is_kernel or name in _ENTERED else f"inside {name}"),
        )

    def survey(self, *equations: core.JaxprEqn) -> Iterator[Product | str]:
        """Every product in the equations, and the name of each operation that may hide some."""
        for equation in equations:
            name, scope = equation.primitive.name, _join(self.scope, equation.source_info.name_stack)
            if sizes := _sizes(equation):
                yield self._decide(equation, Product(name, scope, *sizes, self.calls, self.conditional))  # type: ignore[call-arg, arg-type]
                continue
            inner = self.inside(equation)
            found = [item for body in bodies(equation) for item in inner.survey(*body.eqns)]
            yield from found or [_join(scope, name)] * bool(_MAY_MULTIPLY.search(name))

    def _decide(self, equation: core.JaxprEqn, product: Product) -> Product:
        if product.operation not in AS_MATRICES:
            return product
        unreal = [x.dtype.name for x in _arguments(equation) if not jnp.issubdtype(x.dtype, jnp.floating)]
        reason = self.barrier or next(iter(unreal), None)
        if reason is None and self.where is not None and not self.where(product):
            reason = "filtered out"
        return dataclasses.replace(product, digital_because=reason)

    def offloads(self, equation: core.JaxprEqn) -> bool:
        """Whether the equation is, or holds, a product that is to move to the chip."""
        return any(
            isinstance(item, Product) and item.operation in AS_MATRICES and not item.digital_because
            for item in self.survey(equation)
        )
