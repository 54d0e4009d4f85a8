"""Splash attention and the ragged product: interpreted or run for their values, and lowered for a TPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention
from jax.sharding import AxisType, NamedSharding

import sneppx_jax as sx
from sneppx_kernels.attention import splash
from sneppx_kernels.runtime import dispatch, machine, store
from tests.kernels.cases.attention import attention
from tests.kernels.cases.case import Case
from tests.kernels.cases.products import grouped
from tests.kernels.test_conformance import check, grad, with_derivatives

pytestmark = pytest.mark.accelerators

SPLASH_CASES = [
    attention("causal-padded", 200, 200, heads=4, dim=24, value_dim=8, batch=1, causal=True, scale=0.4),
    attention("cross", 130, 256, heads=1, kv_heads=1),
    attention("window", 300, 300, heads=1, kv_heads=1, batch=1, causal=True, window=5),
    attention("both-sides", 384, 384, heads=1, kv_heads=1, batch=1, window=70),
]
GROUPED_CASES = [
    grouped("rows-left-over", 40, 20, 33, [30, 0, 7]),
    grouped("too-many", 9, 4, 5, [-1, 6, 8, 2]),
]


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setattr(store, "current", frozenset)


@pytest.fixture
def runnable(monkeypatch):
    """Without a TPU, Splash is interpreted, and JAX expands the ragged product itself."""
    if dispatch.default_platform() != "tpu":
        interpreted = functools.partial(splash_attention.make_splash_mha_single_device, interpret=True)
        monkeypatch.setattr(splash_attention, "make_splash_mha_single_device", interpreted)
        for backend in ("splash", "ragged"):
            monkeypatch.setitem(dispatch.PLATFORMS, backend, dispatch.default_platform())
    with jax.default_matmul_precision("highest"):
        yield
    jax.clear_caches()


def lowered(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("case", SPLASH_CASES, ids=lambda case: case.name)
def test_splash_values_and_first_derivatives(runnable, case):
    check(with_derivatives, case, "splash", case.arrays())


def test_splash_with_a_softcap_in_bfloat16(runnable):
    def reference(q, k, v):
        scores = 2 * jnp.tanh(jnp.einsum("bthd,bshd->bhts", q, k) / 4 / 2)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)

    function = functools.partial(sx.ops.attention, softcap=2.0)
    case = Case("softcap", function, reference, [(1, 128, 1, 16)] * 3)
    check(lambda f: lambda *args: (f(*args), grad(f)(*args)), case, "splash", case.arrays(jnp.bfloat16))


def test_a_backward_pass_that_falls_back_does_not_read_the_statistics_of_splash(runnable, monkeypatch):
    monkeypatch.setitem(dispatch.PLATFORMS, "cpu", "elsewhere")
    monkeypatch.setattr(splash, "uncovered", lambda x, *of_backward, **_: "no" if of_backward else None)
    case = attention("fallback", 128, 128, heads=1, kv_heads=1, batch=1)
    choices = sx.ops.which_backend(grad(case.function), *case.arrays())
    assert [choice.backend for choice in choices] == ["splash", "xla"]
    check(grad, case, None, case.arrays())


@pytest.mark.parametrize("case", GROUPED_CASES, ids=lambda case: case.name)
def test_ragged_values_and_derivatives_also_with_shared_weights(runnable, case):
    x, w = case.arrays()
    check(with_derivatives, case, "ragged", (x, w))
    check(lambda f: grad(jax.vmap(f, (0, None))), case, "ragged", (jnp.stack([x, -2 * x]), w))


def test_rows_after_the_last_group_may_hold_anything(runnable):
    case = GROUPED_CASES[0]
    x, w = case.arrays()
    gradients = jax.jit(grad(functools.partial(case.function, backend="ragged")))
    jax.tree.map(np.testing.assert_array_equal, gradients(jnp.asarray(x).at[37:].set(jnp.nan), w), gradients(x, w))


@pytest.mark.parametrize(("mode", "x64"), [("auto", True), ("explicit", False), ("manual", False)])
def test_both_are_the_default_with_gradients_vmap_and_sharding(mode, x64):
    def layer(q, w):
        attended = sx.ops.attention(q, q, q, causal=True)
        experts = functools.partial(sx.ops.grouped_matmul, w=w, group_sizes=np.int32([100, 156]))
        return jax.vmap(experts)(attended[:, :, 0])

    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])
    q = jax.ShapeDtypeStruct((6, 256, 2, 64), "bfloat16", sharding=NamedSharding(mesh, jax.P("data")))
    w = jax.ShapeDtypeStruct((2, 64, 32), "bfloat16", sharding=NamedSharding(mesh, jax.P()))
    if mode == "manual":
        layer = jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
    with jax.set_mesh(mesh), jax.enable_x64(x64):
        text = lowered(grad(layer), q, w)
    assert all(name in text for name in ("splash_mha_fwd", "splash_mha_dq", "splash_mha_dkv", "ragged_dot"))
    assert "tensor<3x2x256x64xbf16>" in text
    if mode == "manual":  # One for each pass. A nested one would claim that the shards are alike.
        assert text.count("sdy.manual_computation") == 2


def test_forward_mode_second_derivatives_and_loops_lower():
    def attention(q):
        return sx.ops.attention(q, q, q, causal=True)

    q = jax.ShapeDtypeStruct((1, 128, 1, 64), "float32")
    assert "splash_mha_dq" not in lowered(lambda q: jax.jvp(attention, (q,), (q,)), q)
    assert "splash_mha_dq" in lowered(grad(lambda q: grad(attention)(q)[0]), q)
    layers = q.update(shape=(2, 3, *q.shape))
    assert "splash_mha_dq" in lowered(grad(lambda qs: jax.lax.map(jax.checkpoint(jax.vmap(attention)), qs)), layers)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "reason"),
    [
        ((128, 1, 64), "float16", {}, "not float16"),
        ((100, 1, 64), "bfloat16", {"causal": True}, "at least 128"),
        ((200, 1, 64), "bfloat16", {}, "a multiple of 128 keys"),
        ((2**17, 1, 64), "bfloat16", {"causal": True}, "scalar memory"),
        ((128, 1, 512), "bfloat16", {}, "up to 256"),
        ((128, 1, 64), "bfloat16", {"causal": True, "q_offset": -3}, "no q_offset"),  # The first rows see no key.
        ((128, 1, 64), "bfloat16", {"mask": np.zeros(128, bool)}, "no mask"),
        ((128, 1, 64), "bfloat16", {"bias": np.zeros(128, np.float32)}, "no bias"),
        ((128, 1, 64), "bfloat16", {"return_lse": True}, "no log-sum-exp"),
    ],
)
def test_a_call_that_splash_declines_falls_back(shape, dtype, options, reason):
    q = jax.ShapeDtypeStruct((1, *shape), dtype)
    function = functools.partial(sx.ops.attention, **options)
    (choice,) = sx.ops.which_backend(function, q, q, q, platform="tpu")
    assert choice.backend == "xla"
    assert reason in choice.reason
    assert "custom_call" not in lowered(function, q, q, q)


@pytest.mark.parametrize(("chip", "backend"), [("TPU v3", "xla"), ("TPU v4", "splash"), ("TPU v5 lite", "splash")])
def test_splash_needs_a_recent_chip(monkeypatch, chip, backend):
    monkeypatch.setattr(machine, "card", lambda: chip)
    q = jax.ShapeDtypeStruct((1, 128, 1, 64), "bfloat16")
    assert sx.ops.which_backend(sx.ops.attention, q, q, q, platform="tpu")[0].backend == backend


@pytest.mark.parametrize(("rows", "dtype"), [(0, "float32"), (8, "float16"), (8, "complex64")])
def test_a_call_that_the_ragged_product_declines_falls_back(rows, dtype):
    operands = jnp.zeros((rows, 4), dtype), jnp.zeros((2, 4, 4), dtype), jnp.array([3, 4])
    assert "ragged_dot" not in lowered(sx.ops.grouped_matmul, *operands)
