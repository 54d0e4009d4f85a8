"""Find the matrix products in a traced function, and decide where each runs."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend import core

from sneppx_jax.photonic.products import PRODUCT_PRIMITIVES, dot_axes, matrix_shape
from sneppx_jax.rewrite.control_flow import can_rebuild
from sneppx_jax.rewrite.programs import Program, operand_types, result_type
from sneppx_jax.rewrite.sites import Site, walk
from sneppx_kernels.photonic import rules

_MAY_MULTIPLY = re.compile(
    "dot|matmul|matvec|spmv|spmm|sparse|solve|cholesky|^(lu|qr|svd|eigh?|fft)$|ffi_call|callback|pallas"
)
"""The names of primitives that may compute products which a jaxpr does not show."""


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
        lines += [_describe(product) for product in self.products]
        lines += [f"{'not counted':>16}  digital: {name}" for name in self.uncounted]
        return "\n".join(lines)


def _describe(product: Product) -> str:
    place = f"digital ({product.digital_because})" if product.digital_because else "NPU"
    name = _scoped_name(product.scope, product.operation)
    sizes = f"{product.calls * product.batch} of {product.rows} x {product.inner} x {product.columns}"
    note = ", each time its branch or loop runs" if product.conditional else ""
    return f"{product.macs:>16,}  {place}: {name}, {sizes}{note}"


def _scoped_name(scope: str, name: str) -> str:
    return f"{scope}/{name}" if scope else name


Filter = Callable[[Product], bool]
"""Says whether a product goes to the chip."""


def sites_to_offload(program: Program, where: Filter | None) -> list[Site]:
    """The products that are to move to the chip."""
    candidates = [site for site in _sites(program) if site.name in PRODUCT_PRIMITIVES]
    return [site for site in candidates if _product(site, where).digital_because is None]


def report(program: Program, where: Filter | None) -> Report:
    """Every product of the program, and the operations that may hide more."""
    products = []
    suspects = []
    for site in _sites(program):
        if site.name in PRODUCT_PRIMITIVES or _is_on_chip(site.equation):
            products.append(site)
        elif _MAY_MULTIPLY.search(site.name):
            suspects.append(site)

    # An operation is accounted for by whatever was found inside it.
    found = products + suspects
    uncounted = [site for site in suspects if not any(map(site.encloses, found))]
    return Report(
        products=tuple(_product(site, where) for site in products),
        uncounted=tuple(_scoped_name(site.scope, site.name) for site in uncounted),
    )


def _sites(program: Program) -> list[Site]:
    return list(walk(program, enter=lambda equation: not _is_on_chip(equation)))


def _is_on_chip(equation: core.JaxprEqn) -> bool:
    """Whether the function itself has put this product on the chip, as `PhotonicLinear` does."""
    return equation.primitive is rules.linear


def _product(site: Site, where: Filter | None) -> Product:
    batch, rows, inner, columns = _sizes(site.equation)
    product = Product(site.name, site.scope, batch, rows, inner, columns, site.calls, site.conditional)
    if _is_on_chip(site.equation):
        return product
    reason = _obstacle(site)
    if reason is None and where is not None and not where(product):
        reason = "filtered out"
    return dataclasses.replace(product, digital_because=reason)


def _obstacle(site: Site) -> str | None:
    """Why a product cannot go to the chip, if it cannot."""
    for outer in site.enclosing:
        # The devices of a `shard_map` would all draw the same noise.
        if not can_rebuild(outer) or outer.primitive.name == "shard_map":
            return f"inside {outer.primitive.name}"
    for operand in operand_types(site.equation):
        if not jnp.issubdtype(operand.dtype, jnp.floating):
            return operand.dtype.name
    return None


class _Sizes(NamedTuple):
    batch: int
    rows: int
    inner: int
    columns: int


def _sizes(equation: core.JaxprEqn) -> _Sizes:
    params = equation.params
    lhs, rhs = operand_types(equation)
    if _is_on_chip(equation):
        batch = math.prod(rules.linear.batch_shape([lhs, rhs]))
        rows, inner = lhs.shape[-2:]
        columns = rhs.shape[-2] if params["transposed"] else rhs.shape[-1]
    elif equation.primitive.name == "dot_general":
        batch, rows, inner = matrix_shape(lhs.shape, dot_axes(params["dimension_numbers"], 0, lhs.ndim))
        _, columns, _ = matrix_shape(rhs.shape, dot_axes(params["dimension_numbers"], 1, rhs.ndim))
    else:
        features = rhs.shape[params["dimension_numbers"].rhs_spec[0]]
        batch = params["feature_group_count"] * params["batch_group_count"]
        rows = result_type(equation).size // max(1, features)
        inner = rhs.size // max(1, features)
        columns = features // batch
    return _Sizes(batch, rows, inner, columns)
