"""The Triton kernels of the grouped product, the linear scan and the products with stored weights, against float64."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sneppx_jax as sx
from tests.accelerators.test_conformance import with_gradients
from tests.kernels import cases
from tests.kernels.cases.products import grouped, stored
from tests.kernels.cases.recurrences import scan
from tests.kernels.test_conformance import assert_close, check, grad, over, with_derivatives

pytestmark = pytest.mark.accelerators

KERNELS = "grouped", "scan", "stored"
SMALL = [case for case in cases.SMALL if case.name.startswith(KERNELS)]
LISTED = [case for case in cases.TYPICAL + cases.EDGES if case.name.startswith(KERNELS) and case.name != "scan-wide"]

GROUPED = grouped("whole-tiles", 200, 128, 256, [130, 0, 60])
SEGMENTS = scan("segments", 1, 2100, 5)
DECODE = stored("int4-decode", 3, 2100, 40, "int4")
BATCH = stored("int4-split", 9, 1000, 70, "int4")
PROMPT = stored("int8-prompt", 140, 100, 70, "int8", [135, 2])
MORE = [
    SEGMENTS,
    DECODE,
    BATCH,
    PROMPT,
    grouped("two-bands", 1200, 9, 70, [500, 0, 650]),
    stored("int8-decode-experts", 7, 70, 33, "int8", [0, 5, 0, 1]),
    stored("floats-of-one-matrix", 3, 70, 33, None),
]


@over(LISTED + MORE)
def test_values_and_gradients(case, triton):
    check(with_gradients, case, "triton", case.arrays(), triton)


@pytest.mark.parametrize(
    ("case", "package", "choice", "dtype"),
    [
        *((GROUPED, "grouped_matmul", *x) for x in enumerate(["bfloat16", "float16", "bfloat16"])),
        *((cases.NAMED["scan-ragged"], "scan", *x) for x in enumerate(["bfloat16", "float16", "float32"])),
        *((DECODE, "quant_matmul", *x) for x in enumerate(["bfloat16", "float16", "float32"])),
        *((BATCH, "quant_matmul", *x) for x in enumerate(["bfloat16", "float16"])),
        *((PROMPT, "quant_matmul", *x) for x in enumerate(["bfloat16", "float16", "bfloat16"])),
    ],
    ids=lambda x: getattr(x, "name", None),
)
def test_each_choice_of_blocks(case, package, choice, dtype, triton, monkeypatch):
    module = importlib.import_module(f"sneppx_kernels.{package}.triton")
    offered = module.block_sizes

    def only_the_choice(*operands, **params):
        sizes = offered(*operands, **params)
        return [sizes[min(choice, len(sizes) - 1)]]

    monkeypatch.setattr(module, "block_sizes", only_the_choice)
    check(with_gradients, case, "triton", case.arrays(jnp.dtype(dtype)), triton)


@over(SMALL)
def test_nested_vmap_of_grad_with_shared_operands(case, triton):
    first, *rest = case.arrays(batch=(2,))
    inner, outer = (None,) + (0,) * len(rest), (0,) + (None,) * len(rest)
    check(lambda f: jax.vmap(jax.vmap(grad(f), inner), outer), case, "triton", (first, *rest), triton)


@over(SMALL)
def test_forward_mode(case, triton):
    check(with_derivatives, case, "triton", case.arrays(), triton)


def test_a_state_lasts_through_the_segments_of_a_scan(triton):
    """Random decays forget within a few steps, and would hide a wrong start of a segment."""
    _, b, h0 = SEGMENTS.arrays()
    a = jnp.asarray(np.random.default_rng(0).uniform(0.998, 1, b.shape), jnp.float32)
    check(with_gradients, SEGMENTS, "triton", (a, b, h0), triton)


@pytest.mark.parametrize(("precision", "rows"), [("int4", 1), ("int8", 20), (None, 2)])
def test_a_layer_of_a_stack_is_read_in_place(precision, rows, triton):
    rng = np.random.default_rng(0)
    floats = jnp.asarray(rng.normal(size=(3, 2, 40, 64)), jnp.float32)
    stack = sx.quant.quantize(floats, precision) if precision else floats
    x = jnp.asarray(rng.normal(size=(rows, 64)), jnp.float32)

    def run(backend, index):
        return sx.quant.matmul(x, stack, index=index, group_sizes=np.int32([rows // 2, rows]), backend=backend)

    actual, expected = (triton(functools.partial(run, backend))(1) for backend in ("triton", "xla"))
    assert_close(actual, expected)


def test_an_infinity_stays_in_its_group(triton):
    x = jnp.ones((6, 3)).at[2].set(jnp.inf).at[5].set(jnp.nan)
    function = functools.partial(sx.ops.grouped_matmul, group_sizes=np.int32([2, 1, 2]), backend="triton")
    y, (dx, dw) = triton(with_gradients(function))(x, jnp.ones((3, 3, 4)))
    assert y[:, 0].tolist() == [3, 3, np.inf, 3, 3, 0]
    assert np.isfinite(dx).all()
    assert np.isfinite(dw).all(axis=(1, 2)).tolist() == [True, False, True]
