"""`offload`: put the matrix products of any JAX function on the chip."""

from __future__ import annotations

import contextlib
import dataclasses

from jax import Array
from jaxtyping import PyTree

from sneppx_jax.photonic import survey
from sneppx_jax.photonic.chip import prepare
from sneppx_jax.photonic.device import IDEAL, Device
from sneppx_jax.photonic.origins import operand_origins
from sneppx_jax.photonic.replacements import on_chip
from sneppx_jax.photonic.survey import Filter, Report
from sneppx_jax.rewrite.evaluation import evaluate
from sneppx_jax.rewrite.scopes import module_scopes
from sneppx_jax.rewrite.tracing import Function, trace_call


@dataclasses.dataclass(frozen=True, eq=False)
class Offloaded:
    """The function that `offload` returns."""

    fn: Function
    device: Device
    where: Filter | None

    def __call__(self, *args: PyTree, key: Array | None = None, **kwargs: PyTree) -> PyTree:
        chip = prepare(self.device, key)
        # Only a filter reads the scopes, and naming the modules makes JAX trace jitted functions again.
        with module_scopes() if self.where else contextlib.nullcontext():
            call = trace_call(self.fn, args, kwargs)
        origins = operand_origins(call)
        sites = survey.sites_to_offload(call.program, self.where)
        plan = {site.path: on_chip(site.equation, origins[site.path], chip) for site in sites}
        return call.finish(evaluate(call.program, plan, chip.key))

    def report(self, *args: PyTree, **kwargs: PyTree) -> Report:
        """Say where each product of a call would run, without running any."""
        with module_scopes():
            call = trace_call(self.fn, args, kwargs)
        return survey.report(call.program, self.where)


def offload(fn: Function, device: Device = IDEAL, *, where: Filter | None = None) -> Offloaded:
    """`fn` with its matrix products and convolutions on the chip. The new function also takes `key=`, for the noise.

    Args:
        fn: Any function that JAX can trace, or an NNX module.
        device: The chip.
        where: Gets each `Product` and says whether it goes to the chip. By default all do.

    >>> import jax.numpy as jnp
    >>> square = offload(lambda x: x @ x)
    >>> square(jnp.array([17.0])).item(), square.report(jnp.ones((8, 8))).npu_macs
    (288.0, 512)
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {fn!r}")
    if where is not None and not callable(where):
        raise TypeError(f"where must be callable, got {where!r}")
    return Offloaded(fn, device, where)
