"""Run GPU and TPU kernels from the public functions: on the hardware if JAX has it, and else interpreted."""

import functools
import importlib
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import jaxpr_as_fun

from sneppx_kernels.runtime import dispatch, machine
from sneppx_kernels.runtime.kernel import Kernel

INTERPRETER = "tests.accelerators.interpreter"
collect_ignore = ["interpreter.py"]  # Importing it to look for doctests would turn Triton's compiler off.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On real hardware, an old card may lack what a case needs."""
    try:
        return (yield)
    except ValueError as error:
        if dispatch.default_platform() == "cuda" and re.search("has no bfloat16|channels on this card", str(error)):
            pytest.skip(str(error))
        raise


@pytest.fixture(autouse=True)
def quick_compilation():
    """Each program runs once, so XLA's optimisations would take far longer than they save."""
    name = "jax_disable_most_optimizations"
    jax.config.update(name, dispatch.default_platform() == "cpu")
    yield
    jax.config.update(name, False)


def interpret(*launch):
    return importlib.import_module(INTERPRETER).run(*launch)


@pytest.fixture(scope="session")
def interpreter():
    """It imports the interpreter before it unpickles a launch, which would import Triton as a compiler."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), importlib.import_module, [INTERPRETER]
    ) as process:
        yield process


@pytest.fixture
def card(monkeypatch):
    """A function that sets the compute capability which kernels are compiled for."""

    def use(capability):
        monkeypatch.setattr(dispatch, "compute_capability", lambda: capability)
        jax.clear_caches()

    yield use
    jax.clear_caches()


@pytest.fixture
def cudnn(card, monkeypatch):
    """A function that sets the card and the version of cuDNN, also for JAX's binding, which is otherwise real."""

    def use(capability, version=91200):
        card(capability)
        binding = "jax._src.cudnn.fused_attention_stablehlo"
        monkeypatch.setattr(machine, "cudnn_version", lambda: version)
        monkeypatch.setattr(f"{binding}.check_cudnn_version", lambda: version)
        monkeypatch.setattr(f"{binding}.check_compute_capability", lambda least: float(least) <= capability / 10)
        monkeypatch.setattr(f"{binding}.is_cuda_compute_capability_equal", lambda x: float(x) == capability / 10)

    return use


@pytest.fixture
def triton(monkeypatch, interpreter):
    """`backend="triton"` works. Without a GPU, only jax-triton's call is replaced, by one to the interpreter."""
    jax_triton = importlib.import_module("jax_triton")

    def call(*operands, kernel, out_shape, grid, name, num_warps, num_stages, compute_capability, **constants):
        def on_host(*arrays):
            where, results = (kernel.fn.__module__, kernel.__name__), [(x.shape, x.dtype) for x in out_shape]
            return interpreter.submit(interpret, *where, grid, [*map(np.asarray, arrays)], results, constants).result()

        return jax.pure_callback(on_host, out_shape, *operands)

    if dispatch.default_platform() != "cuda":
        monkeypatch.setattr(jax_triton, "triton_call", call)
        monkeypatch.setattr(dispatch, "compute_capability", lambda: 90)
        monkeypatch.setitem(dispatch.PLATFORMS, "triton", "cpu")
    return jax.jit


@pytest.fixture
def pallas(monkeypatch):
    """A `jit` under which `backend="pallas"` works.

    Interpret mode has side effects, which a lowering rule cannot have, so kernels are expanded while tracing.
    """
    if dispatch.default_platform() == "tpu":
        return jax.jit
    mode = pltpu.InterpretParams(uninitialized_memory="nan", random_seed=0)
    monkeypatch.setattr(pl, "pallas_call", functools.partial(pl.pallas_call, interpret=mode))

    def expand(kernel, *operands, backend, **params):
        return kernel.run_on(kernel.choose(operands, "tpu", backend, **params).backend, *operands, **params)

    def run(function, *args):
        program, results = jax.make_jaxpr(function, return_shape=True)(*args)
        with monkeypatch.context() as patch:
            patch.setattr(Kernel, "bind", expand)
            # The interpreter's callbacks use JAX themselves, so no other program may take its threads meanwhile.
            leaves = jax.block_until_ready(jax.jit(jaxpr_as_fun(program))(*jax.tree.leaves(args)))
        return jax.tree.structure(results).unflatten(leaves)

    return lambda function: functools.partial(run, function)


@pytest.fixture
def jit(backend, request):
    return request.getfixturevalue(backend)
