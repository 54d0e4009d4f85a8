"""The CPU kernels' plans for more cores than this machine has."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sneppx_jax as sx
from sneppx_kernels.runtime import bridge, partition
from sneppx_kernels.scan import cpu as scan
from sneppx_kernels.spmv import cpu as spmv
from sneppx_kernels.spmv.layouts import Rows, Strategy
from tests.kernels.cases import EDGES, TYPICAL
from tests.kernels.test_conformance import check, over, with_derivatives

WINDOW = sx.ops.ConvGeometry.square(3, pad=1)
conv2d = functools.partial(sx.ops.conv2d, bias=None, g=WINDOW)

WORK = {
    "linear": (sx.ops.linear, (4096, 1024), (1024, 1024)),
    "narrow-linear": (sx.ops.linear, (400_000, 24), (24, 144)),
    "convolution": (conv2d, (32, 56, 56, 64), (64, 3, 3, 64)),
    "deep-convolution": (conv2d, (32, 7, 7, 512), (512, 3, 3, 512)),
    "depthwise": (functools.partial(conv2d, groups=144), (32, 56, 56, 144), (144, 3, 3, 1)),
    "maxpool": (lambda x: sx.ops.maxpool2d(x, WINDOW).output, (2, 224, 224, 64)),
    "batchnorm": (lambda *args: sx.ops.batchnorm2d(*args).output, (32, 56, 56, 64), (64,), (64,)),
    "layer-norm": (sx.ops.layer_norm, (4096, 4096), (4096,), (4096,)),
    "scan": (sx.ops.linear_scan, (8, 1024, 1024), (8, 1024, 1024)),
}
TILE_BYTES = 2 << 20


@pytest.fixture
def use_cores(monkeypatch):
    def use(cores):
        for module in (partition, scan, spmv):
            monkeypatch.setattr(module, "CORES", cores)

    return use


@pytest.fixture
def plans(monkeypatch):
    """Lowers a function without compiling any task. Gives each call's tasks, scratch bytes and result bytes."""
    calls = []

    def record(*_, batch, plan, results, **__):
        result_bytes = sum(x.size * x.dtype.itemsize for x in results)
        calls.append((math.prod(batch) * plan[1], plan[3], result_bytes))
        return [jnp.zeros(x.shape, x.dtype) for x in results]

    monkeypatch.setattr(bridge, "_register", lambda *_: "")
    monkeypatch.setattr(bridge._custom_call, "bind", record)

    def lower(function, *args):
        calls.clear()
        jax.jit(lambda *args: function(*args)).lower(*args)
        return np.array(calls).T

    return lower


@pytest.mark.parametrize("cores", [16, 64])
@pytest.mark.parametrize("name", WORK)
def test_every_core_gets_a_task_and_only_a_tile_of_memory(name, cores, use_cores, plans):
    function, *shapes = WORK[name]
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    step = jax.value_and_grad(lambda *args: function(*args).sum(), range(len(args)))
    use_cores(1)
    _, _, alone = plans(step, *args)
    use_cores(cores)
    tasks, scratch, results = plans(step, *args)
    assert tasks.min() >= cores
    assert scratch.max() <= TILE_BYTES
    assert (results - alone).max() <= cores * TILE_BYTES


def test_a_transposed_sparse_product_keeps_few_copies_of_its_result(use_cores, plans):
    size, entries = 10**6, 10**8
    a = Rows(jax.ShapeDtypeStruct((size + 1,), jnp.int32), jax.ShapeDtypeStruct((entries,), jnp.int32))
    product = functools.partial(spmv.product, shape=(size, size), transposed=True, strategy=Strategy(), batch=())
    use_cores(64)
    _, _, (result_bytes,) = plans(product, bridge.floats(entries), bridge.floats(size, 1), a)
    assert result_bytes == 8 * 4 * size


_CUT_FINELY = "linear-many-slabs", "conv2d-many-slabs", "conv2d-wide-depthwise", "maxpool2d-runs-of-rows"


@over([case for case in TYPICAL + EDGES if case.name in _CUT_FINELY])
def test_the_finest_cut_gives_the_same_results(case, use_cores, monkeypatch):
    use_cores(64)
    monkeypatch.setattr(partition, "COST_PER_THREAD", 1)
    check(with_derivatives, case, "cpu", case.arrays())
