"""Backends for the CPU that are fast, slow or bad on purpose. Their block sizes say which."""

import functools
import itertools
import os
import signal
import time

import jax
import jax.numpy as jnp

from sneppx_kernels.runtime import dispatch
from sneppx_kernels.runtime.batch import over_batch
from sneppx_kernels.runtime.derivatives import define_derivatives
from sneppx_kernels.runtime.kernel import Kernel
from sneppx_kernels.scan import rules as scan
from sneppx_kernels.scan import xla as scan_definition

dispatch.PLATFORMS["planted"] = "cpu"
_calls = itertools.count()


def _on_host(plant, x):
    """What happens as the compiled program runs."""
    time.sleep({"slow": 0.03, "slower": 0.09, "hangs": 3600}.get(plant, 0))
    if plant == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    return x * (1 + {"wrong": 0.01, "varies": next(_calls) % 2 * 1e-6}.get(plant, 0))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _planted(plant, x):
    return jax.pure_callback(functools.partial(_on_host, plant), x, x, vmap_method="expand_dims")


_planted.defjvp(lambda plant, primals, tangents: (_planted(plant, *primals), *tangents))


def unsupported(dtype):
    return dispatch.wrong_dtype(dtype, ["float32"])


def block_sizes(*operands, plants=("wrong",), **_):
    return plants


def forward(x, *, xla, plants, batch, blocks):
    if blocks == "raises":
        raise RuntimeError("out of shared memory\nand a second line")
    return [_planted(blocks, x * x)]


def backward(*operands, batch, blocks, **params):
    if not params:
        return _scan_gradients(*operands, batch)
    x, _, dy = operands
    return [dy * x * (jnp.nan if blocks == "bad gradient" else 2)]


def _define(name, default):
    kernel = Kernel(
        name,
        ranks={"x": 1},
        results=lambda x, **_: [x],
        xla=lambda x, xla, plants: [_planted(xla, x * x)],
        tuned={"planted": dispatch.Implementation(__name__, "forward", default=default, has_tangent=False)},
    )
    define_derivatives(kernel, differentiable=["x"], result_ranks={"y": 1})
    return kernel


_KERNELS = {False: _define("square", default=False), True: _define("shipped_square", default=True)}


def square(*plants, xla="slow", default=False):
    """A function whose kernel has these contenders, beside a definition that is as fast as `xla` says."""
    return lambda x: _KERNELS[default](x, xla=xla, plants=plants, backend=None)[0]


def wrong_scan(a, b, h0, *, batch, blocks):
    return [h + 1 for h in over_batch(scan_definition.forward, batch, a, b, h0)]


def _scan_gradients(a, b, h0, h, dh, batch):
    return [jnp.zeros(batch + x.shape[len(batch) :]) for x in (a, b, h0)]


def plant_wrong_scan(set_attribute=setattr):
    """Make it the default of the real linear scan, which the SNEPPX model calls."""
    tangent, gradient = scan._forward.derivatives
    for kernel, function in ((scan._forward, "wrong_scan"), (tangent, ""), (gradient, "backward")):
        set_attribute(kernel, "tuned", {"planted": dispatch.Implementation(__name__, function, default=True)})
