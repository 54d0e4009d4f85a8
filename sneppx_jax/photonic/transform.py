"""`offload`: put the matrix products of any JAX function on the chip."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence

from jax import Array
from jaxtyping import PyTree

from sneppx_jax._core.checks import check_choice, check_share
from sneppx_jax._core.display import brief_repr
from sneppx_jax.photonic import calibration, ranking
from sneppx_jax.photonic.assignment import Layers, Ranges, check_layers, check_ranges, check_ranges_fit
from sneppx_jax.photonic.batches import Batches, arguments_of
from sneppx_jax.photonic.device import IDEAL, Device
from sneppx_jax.photonic.ranking import Ranking
from sneppx_jax.photonic.replacements import ProductCall
from sneppx_jax.photonic.report import Report
from sneppx_jax.photonic.survey import Filter, Survey
from sneppx_jax.rewrite.scopes import module_scopes
from sneppx_jax.rewrite.tracing import Function, trace_call


@brief_repr
@dataclasses.dataclass(frozen=True, eq=False)
class Offloaded:
    """The function that `offload` returns.

    Attributes:
        fn: The digital function.
        device: The chip.
        where: Which products go there.
        layers: The layers that have a device of their own.
        ranges: Each layer's fixed ranges.
    """

    fn: Function
    device: Device
    where: Filter | None
    layers: Layers = dataclasses.field(default_factory=dict)
    ranges: Ranges = dataclasses.field(default_factory=dict, repr=False)

    def __call__(self, *args: PyTree, key: Array | None = None, **kwargs: PyTree) -> PyTree:
        """The function's result on the chip.

        Args:
            *args: The function's arguments.
            key: For the noise of a noisy device.
            **kwargs: The function's other arguments.
        """
        survey = self._survey(args, kwargs)
        chips = survey.chips(key)
        is_noisy = any(chip is not None and chip.key is not None for stack in chips.values() for chip in stack)

        def compute(call: ProductCall) -> Array:
            return call.with_own_chip(call.on_chip, chips[call.placement.layer], self.ranges)

        return survey.call.finish(survey.run(survey.call.program, compute, key if is_noisy else None))

    def report(self, *args: PyTree, **kwargs: PyTree) -> Report:
        """Say where each product of a call would run, without running any.

        Args:
            *args: The function's arguments.
            **kwargs: Its other arguments.
        """
        return self._survey(args, kwargs, with_scopes=True).report()

    def calibrate(
        self,
        batches: Batches,
        *,
        fields: Collection[str] | None = None,
        quantile: float | None = None,
        per_tile: bool = True,
    ) -> Ranges:
        """Fixed ranges for each layer, from the values that it meets, to pass to `offload` as `ranges=`.

        A range balances the squared error of clipping against that of the device's rounding and noise. The batches
        run digitally, and change no state of the model.

        Args:
            batches: A list or iterator. Each item is a tuple of the function's arguments, or its only argument.
            fields: Which ranges to fix, of "input_range" and "output_range". The second is set only where sums are
                converted. By default the first is set only where the device has a fixed one already, since a range
                for each row is usually the more accurate.
            quantile: In place of that balance, the share of the nonzero values that is not clipped, such as 0.999 or 1.
            per_tile: Whether each tile has its own range, and not only each layer.
        """
        fields = [fields] if isinstance(fields, str) else fields
        for field in fields or ():
            check_choice(calibration.FIELDS, fields=field)
        if quantile is not None:
            check_share(open_low=True, quantile=quantile)

        return calibration.calibrate(self._surveys(batches), self.ranges, fields, quantile, per_tile)

    def rank(self, batches: Batches, *, key: Array | None = None, whole_stacks: bool = False) -> Ranking:
        """The layers by what each costs when it alone is on the chip. It takes a run for each layer and batch.

        Offload a function that returns the loss or the accuracy to rank them by that.

        Args:
            batches: A list or iterator. Each item is a tuple of the function's arguments, or its only argument.
            key: For the noise of a noisy device.
            whole_stacks: Whether the layers of a stack, such as those under a scan, count as one.
        """
        return ranking.rank(self._surveys(batches), self.ranges, key, whole_stacks)

    def _surveys(self, batches: Batches) -> list[Survey]:
        return [self._survey(args, {}) for args in arguments_of(batches)]

    def _survey(self, args: Sequence[PyTree], kwargs: Mapping[str, PyTree], with_scopes: bool = False) -> Survey:
        # Naming the modules makes JAX trace jitted functions again, so it is done only if the names are read.
        with module_scopes() if with_scopes or self.where else contextlib.nullcontext():
            call = trace_call(self.fn, args, kwargs)
        survey = Survey(call, self.device, self.layers, self.where)
        check_ranges_fit(self.ranges, survey.stack_sizes)
        return survey


def offload(
    fn: Function,
    device: Device = IDEAL,
    *,
    where: Filter | None = None,
    layers: Layers | None = None,
    ranges: Ranges | None = None,
) -> Offloaded:
    """`fn` with its matrix products and convolutions on the chip. The new function also takes `key=`, for the noise.

    Args:
        fn: Any function that JAX can trace, or an NNX module.
        device: The chip.
        where: Gets each `Product` and says whether it goes to the chip. By default all do.
        layers: By the name of a layer, as `report` gives it: its own `Device`, a dict of the fields in which that
            differs, or None to stay digital. `name[3]` is one layer of a stack, and `*` matches any text.
        ranges: What `calibrate` returns. They replace the devices' own, and have gradients.

    >>> import jax.numpy as jnp
    >>> square = offload(lambda x: x @ x)
    >>> square(jnp.array([17.0])).item(), square.report(jnp.ones((8, 8))).npu_macs
    (288.0, 512)
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {fn!r}")
    if not isinstance(device, Device):
        raise TypeError(f"device must be a Device, got {device!r}; for a unit's number, pass Device(npu_id=...)")
    if where is not None and not callable(where):
        raise TypeError(f"where must be callable, got {where!r}")
    layers = {} if layers is None else layers
    ranges = {} if ranges is None else ranges
    check_layers(layers)
    check_ranges(ranges)
    return Offloaded(fn, device, where, layers, ranges)
