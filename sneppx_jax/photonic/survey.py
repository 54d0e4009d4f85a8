"""Find the matrix products in a traced function, and decide where each runs."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from sneppx_jax.photonic import replacements
from sneppx_jax.photonic.assignment import Layers, assign
from sneppx_jax.photonic.chip import Chip, prepare
from sneppx_jax.photonic.device import Device
from sneppx_jax.photonic.origins import Side
from sneppx_jax.photonic.placements import Placement, place, stack_sizes
from sneppx_jax.photonic.products import PRODUCT_PRIMITIVES, dot_axes, matrix_shape
from sneppx_jax.photonic.replacements import ProductCall
from sneppx_jax.photonic.report import Product, Report, scoped_name
from sneppx_jax.rewrite.control_flow import can_rebuild
from sneppx_jax.rewrite.evaluation import evaluate
from sneppx_jax.rewrite.programs import Program, operand_types, result_type
from sneppx_jax.rewrite.sites import Site, walk
from sneppx_jax.rewrite.tracing import TracedCall
from sneppx_kernels.photonic import rules
from sneppx_kernels.photonic.tiles.rules import product_kernel
from sneppx_kernels.runtime.kernel import Kernel

_MAY_MULTIPLY = re.compile(
    "dot|matmul|matvec|spmv|spmm|sparse|solve|cholesky|^(lu|qr|svd|eigh?|fft)$|ffi_call|callback|pallas"
)
"""The names of primitives that may compute products which a jaxpr does not show."""

Filter = Callable[[Product], bool]
"""Says whether a product goes to the chip."""

Chips = dict[str, list[Chip | None]]
"""The chip of each layer of each stack, or None where it stays digital."""


class Survey:
    """The products of one traced call, and the device of each."""

    def __init__(self, call: TracedCall, device: Device, layers: Layers, where: Filter | None) -> None:
        self.call = call
        self.sites = list(walk(call.program, enter=lambda equation: not _is_on_chip(equation)))
        placements = place(call, self.sites)
        self.makes_weights = {path for placement in placements.values() for path in placement.weights_made_by}
        self.placements = {path: each for path, each in placements.items() if path not in self.makes_weights}
        self.stack_sizes = stack_sizes(self.placements.values())
        self.devices = assign(device, layers, self.stack_sizes)
        self.products: list[Product] = []
        self.on_chip: list[Placement] = []
        for site in self.sites:
            if _is_on_chip(site.equation):
                self.products.append(_already_on_chip(site))
            elif site.name in PRODUCT_PRIMITIVES:
                self._add(site, where)

    def _add(self, site: Site, where: Filter | None) -> None:
        product = _product(site)
        placement = self.placements.get(site.path)
        if placement is not None:
            weights = "right" if placement.features_side == Side.LEFT else "left"
            product = dataclasses.replace(
                product,
                layer=placement.layer,
                indices=tuple(placement.indices) if self.stack_sizes[placement.layer] > 1 else (),
                weights=weights if placement.has_stored_weights else None,
            )
        reason = "computes weights" if site.path in self.makes_weights else _obstacle(site)
        if reason is None and where is not None and not where(product):
            reason = "filtered out"
        if reason is not None:
            self.products.append(dataclasses.replace(product, digital_because=reason))
            return
        parts = list(_by_device(product, self.devices[product.layer]))
        self.products += parts
        if any(part.digital_because is None for part in parts):
            _check_fixed_length(product)
            self.on_chip.append(self.placements[site.path])

    def chips(self, key: Array | None) -> Chips:
        """Layers that share a device share its chip."""
        distinct = {id(device): device for devices in self.devices.values() for device in devices}
        chips = {number: None if device is None else prepare(device, key) for number, device in distinct.items()}
        return {stack: [chips[id(device)] for device in devices] for stack, devices in self.devices.items()}

    def run(self, program: Program, compute: Callable[[ProductCall], Array], key: Array | None) -> list[Array]:
        """The outputs of the call's program, perhaps with other constants, with `compute` for the chip's products."""
        return evaluate(program, replacements.plan(self.on_chip, compute), key)

    def report(self) -> Report:
        products = [site for site in self.sites if _is_product(site)]
        suspects = [site for site in self.sites if not _is_product(site) and _MAY_MULTIPLY.search(site.name)]

        # An operation is accounted for by whatever was found inside it.
        found = products + suspects
        uncounted = [site for site in suspects if not any(map(site.encloses, found))]
        return Report(tuple(self.products), tuple(scoped_name(site.scope, site.name) for site in uncounted))


def _is_on_chip(equation: core.JaxprEqn) -> bool:
    """Whether the function itself has put this product on the chip, as `PhotonicLinear` does."""
    return equation.primitive in (rules.linear, product_kernel)


def _is_product(site: Site) -> bool:
    return site.name in PRODUCT_PRIMITIVES or _is_on_chip(site.equation)


def _product(site: Site) -> Product:
    return Product(site.name, site.scope, *_sizes(site.equation), site.calls, site.conditional)


def _already_on_chip(site: Site) -> Product:
    """Its kernel's parameters tell how it is tiled and converted, but not with how many bits."""
    params = site.equation.params
    device = Device(tile_size=params.get("tile_size"))
    return dataclasses.replace(_product(site), device=device, converts_products=params.get("integer", False))


def _by_device(product: Product, devices: list[Device | None]) -> Iterator[Product]:
    """A product for each device among its layers, which are taken to run equally often."""
    indices = product.indices or (0,)
    groups: dict[int, list[int]] = {}
    for index in indices:
        groups.setdefault(id(devices[index]), []).append(index)
    for group in groups.values():
        device = devices[group[0]]
        calls, remainder = divmod(product.calls * len(group), len(indices))
        yield dataclasses.replace(
            product,
            calls=calls + bool(remainder),
            conditional=product.conditional or bool(remainder),
            digital_because="by layers=" if device is None else None,
            indices=tuple(group) if product.indices else (),
            device=device,
            converts_products=device is not None and device.adc_bits is not None,
        )


def _check_fixed_length(product: Product) -> None:
    """The tiles of a sum are laid out while the function is traced."""
    if jax.export.is_symbolic_dim(product.inner):
        raise ValueError(
            f"the chip cannot sum over an axis of symbolic size {product.inner}; export for one size "
            "(for a graph, pass batch_size= to argument_types)"
        )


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
    lhs, rhs, *others = operand_types(equation)
    if isinstance(equation.primitive, Kernel):
        batch = math.prod(equation.primitive.batch_shape([lhs, rhs, *others]))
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
