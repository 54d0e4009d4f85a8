"""cuDNN through JAX's real binding: lowered anywhere, and run on a card."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding

import sneppx_jax as sx
from sneppx_kernels.runtime import dispatch
from tests.kernels import cases
from tests.kernels.test_conformance import check, grad

pytestmark = pytest.mark.accelerators

FORWARD, BACKWARD = "fmhaSoftmax", "fmhaSoftmaxBackward"
OPTIONS = [{}, {"causal": True, "scale": 0.4}, {"causal": True, "window": 5}]


@pytest.fixture
def lower(card, monkeypatch):
    """Lower for an H100, and give each cuDNN call's line by its name. The binding is told only which card it has."""
    card(90)
    binding = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{binding}.check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(f"{binding}.check_compute_capability", lambda least: float(least) <= 9)
    monkeypatch.setattr(f"{binding}.is_cuda_compute_capability_equal", lambda capability: capability == "9.0")

    def calls(function, *args):
        text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
        return dict(re.findall(r"@\"?__cudnn\$(\w+)(.*)", text))

    return calls


def settings_of(call):
    config = re.search(r'backend_config = "(.*?)"', call)[1].replace("\\22", '"')
    return json.loads(config)["cudnn_fmha_backend_config"]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_lowers_for_one_gpu_with_its_gradient(lower, options):
    case = cases.attention("cudnn", 64, 64, heads=4, dim=16, **options)
    function, args = functools.partial(case.function, backend="cudnn"), case.arrays(jnp.bfloat16)
    assert set(lower(function, *args)) == {FORWARD}
    calls = lower(grad(function), *args)
    assert set(calls) == {FORWARD, BACKWARD}
    for settings in map(settings_of, calls.values()):
        assert settings["fmha_scale"] == options.get("scale", 0.25)
        assert settings["mask_type"] == ("CAUSAL" if options.get("causal") else "NO_MASK")
        assert settings["sliding_window_length"] == options.get("window", 0)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_each_device_gets_its_own_share(lower, mode, devices):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((devices,), ("data",), (kind,), devices=jax.devices()[:devices])
    q = jax.ShapeDtypeStruct((6, 64, 2, 16), "bfloat16", sharding=NamedSharding(mesh, jax.P("data")))
    function = functools.partial(sx.ops.attention, causal=True, backend="cudnn")
    if mode == "manual":
        function = jax.shard_map(function, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    with jax.set_mesh(mesh):
        calls = lower(grad(function), q, q, q)
    assert set(calls) == {FORWARD, BACKWARD}
    assert all(f"(tensor<{6 // devices}x64x2x16xbf16>" in call for call in calls.values())


def test_it_lowers_under_vmap_scan_and_checkpointing(lower):
    attention = jax.checkpoint(jax.vmap(lambda q: sx.ops.attention(q, q, q, backend="cudnn")))
    layers = jax.ShapeDtypeStruct((2, 3, 1, 64, 2, 16), "float16")
    assert set(lower(grad(lambda qs: jax.lax.map(attention, qs)), layers)) == {FORWARD, BACKWARD}


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_on_a_card(options):
    if dispatch.compute_capability() < 80:
        pytest.skip("cuDNN's attention runs on sm_80 or later")
    case = cases.attention("cudnn", 64, 64, heads=4, dim=32, **options)
    check(lambda f: lambda *args: (f(*args), grad(f)(*args)), case, "cudnn", case.arrays(jnp.bfloat16))
