"""Where a function's products run, and what they would cost."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence

from sneppx_jax.photonic.costs import Costs, Estimate, Work, estimate_of, total
from sneppx_jax.photonic.device import IDEAL, Device
from sneppx_kernels.photonic.tiling import tile_terms


@dataclasses.dataclass(frozen=True)
class Product:
    """One place in a function that multiplies `batch` pairs of matrices, `rows` x `inner` by `inner` x `columns`.

    Attributes:
        operation: The name of the JAX primitive, such as "dot_general" or "conv_general_dilated".
        scope: The modules, `jax.named_scope`s, jitted functions and kernels around it, joined by "/".
        batch: How many pairs of matrices a call has.
        rows: Of the left matrix.
        inner: The length of each sum.
        columns: Of the right matrix.
        calls: How often it runs, from the lengths of the scans around it.
        conditional: Whether it lies in a `cond` or `while_loop`, which counts as running it once.
        digital_because: Why it stays off the chip, or None if it goes there.
        layer: The name of its layer or stack of layers, which is the path of the weights.
        indices: Which layers of a stack it runs.
        weights: Which operand holds stored weights: "left", "right", or None if both are computed.
        converts_products: Whether an ADC converts each product, and not only their sums.
        device: The device that `offload` gives it.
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
    layer: str = ""
    indices: tuple[int, ...] = ()
    weights: str | None = "right"
    converts_products: bool = False
    device: Device | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def macs(self) -> int:
        """Multiply-accumulates over all its calls."""
        return self.calls * self.batch * self.rows * self.inner * self.columns

    def estimate(self, costs: Costs) -> Estimate:
        """The conversions, time and energy of all its calls.

        Args:
            costs: Your figures for the hardware.
        """
        _check_costs(costs)
        if self.digital_because:
            return estimate_of(Work(digital_macs=self.macs), costs, IDEAL)
        device = self.device or IDEAL
        vectors, outputs = (self.columns, self.rows) if self.weights == "left" else (self.rows, self.columns)
        pairs = self.calls * self.batch if self.macs else 0
        passes = 1 if costs.tile_columns is None else math.ceil(outputs / costs.tile_columns)
        stays = costs.weights_stay and self.weights is not None

        sums = 0
        if not self.converts_products or device.output_bits is not None:
            sums = pairs * vectors * outputs * len(tile_terms(self.inner, device.tile_size))
        work = Work(
            calls=self.calls,
            npu_macs=self.macs,
            inputs=pairs * vectors * self.inner * passes,
            weights=0 if stays else pairs * outputs * self.inner,
            products=self.macs if self.converts_products else 0,
            sums=sums,
        )
        return estimate_of(work, costs, device)


@dataclasses.dataclass(frozen=True)
class Report:
    """Where a function's products run.

    Attributes:
        products: In the order of the program. A stack whose layers have several devices has one for each.
        uncounted: The digital operations that hide their products, such as solvers.
    """

    products: tuple[Product, ...]
    uncounted: tuple[str, ...]

    @property
    def npu_macs(self) -> int:
        return sum(product.macs for product in self.products if not product.digital_because)

    @property
    def digital_macs(self) -> int:
        return sum(product.macs for product in self.products if product.digital_because)

    @property
    def layers(self) -> list[str]:
        """The names of the layers and stacks."""
        return list(dict.fromkeys(product.layer for product in self.products if product.layer))

    def estimate(self, costs: Costs) -> Estimate:
        """The conversions, time and energy of the products, which run one after another. Nothing else is counted.

        Args:
            costs: Your figures for the hardware.
        """
        _check_costs(costs)
        return total([product.estimate(costs) for product in self.products])

    def __repr__(self) -> str:
        lines = [f"{self.npu_macs:,} multiply-accumulates on the NPU, {self.digital_macs:,} digital"]
        lines += [_describe(product) for product in self.products]
        lines += [f"{'not counted':>16}  digital: {name}" for name in self.uncounted]
        return "\n".join(lines)


def _check_costs(costs: Costs) -> None:
    if not isinstance(costs, Costs):
        raise TypeError(f"costs must be a Costs, such as Costs(adc_joules=1e-12); got {costs!r}")


def _describe(product: Product) -> str:
    place = f"digital ({product.digital_because})" if product.digital_because else "NPU"
    layer = f"{product.layer}{_runs(product.indices)}, " if product.layer else ""
    sizes = f"{product.calls * product.batch} of {product.rows} x {product.inner} x {product.columns}"
    note = ", each time its branch or loop runs" if product.conditional else ""
    return f"{product.macs:>16,}  {place}: {layer}{sizes}{note}, in {scoped_name(product.scope, product.operation)}"


def _runs(indices: Sequence[int]) -> str:
    """Such as "[0-10, 12]"."""
    runs = []
    for _, pairs in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        first, *rest = (index for _, index in pairs)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"[{', '.join(runs)}]" if runs else ""


def scoped_name(scope: str, name: str) -> str:
    return f"{scope}/{name}" if scope else name
