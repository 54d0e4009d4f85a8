"""cuDNN through JAX's real binding: lowered anywhere, and run on a card."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import sneppx_jax as sx
from sneppx_jax._tuning.calls import calls_in
from sneppx_kernels.runtime import dispatch, store
from sneppx_kernels.runtime.trials import XLA, Trial
from tests.kernels.cases.attention import attention
from tests.kernels.test_conformance import check, grad

pytestmark = pytest.mark.accelerators

FORWARD, BACKWARD = "fmhaSoftmax", "fmhaSoftmaxBackward"
OPTIONS = [{}, {"causal": True, "scale": 0.4}, {"causal": True, "window": np.int32(5)}]


@pytest.fixture
def lower(cudnn, monkeypatch):
    """Lower for an H100 that has not been tuned, and give each cuDNN call's line by its name."""
    cudnn(90)
    monkeypatch.setattr(store, "current", frozenset)

    def calls(function, *args):
        text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
        return dict(re.findall(r"@\"?__cudnn\$(\w+)(.*)", text))

    return calls


def settings_of(call):
    config = re.search(r'backend_config = "(.*?)"', call)[1].replace("\\22", '"')
    return json.loads(config)["cudnn_fmha_backend_config"]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_lowers_for_one_gpu_with_its_gradient(lower, options):
    case = attention("cudnn", 64, 64, heads=4, dim=16, **options)
    function, args = functools.partial(case.function, backend=None), case.arrays(jnp.bfloat16)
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
    function = functools.partial(sx.ops.attention, causal=True)
    if mode == "manual":
        function = jax.shard_map(function, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    with jax.set_mesh(mesh):
        calls = lower(grad(function), q, q, q)
    assert set(calls) == {FORWARD, BACKWARD}
    assert all(f"(tensor<{6 // devices}x64x2x16xbf16>" in call for call in calls.values())


def test_it_lowers_under_vmap_scan_and_checkpointing(lower):
    attention = jax.checkpoint(jax.vmap(lambda q: sx.ops.attention(q, q, q)))
    layers = jax.ShapeDtypeStruct((2, 3, 1, 64, 2, 16), "float16")
    assert set(lower(grad(lambda qs: jax.lax.map(attention, qs)), layers)) == {FORWARD, BACKWARD}


def arrays(queries=64, keys=64, dim=16, value_dim=None, batch=2, dtype="bfloat16"):
    shapes = (queries, 4, dim), (keys, 2, dim), (keys, 2, value_dim or dim)
    return [jax.ShapeDtypeStruct((batch, *shape), dtype) for shape in shapes]


def first_choice(*args, **options):
    return sx.ops.which_backend(functools.partial(sx.ops.attention, **options), *args, platform="cuda")[0]


@pytest.mark.parametrize(
    ("shapes", "options", "reason"),
    [
        ({"dtype": "float32"}, {}, "not float32"),
        ({"dim": 264}, {}, "up to 256"),
        ({"value_dim": 32}, {}, "heads of one size"),
        ({"queries": 1, "keys": 1}, {}, "at least two"),
        ({"keys": 0}, {}, "no empty"),
        ({"batch": 2**16}, {}, "up to 65535"),
        ({"queries": 80}, {"causal": True}, "as many queries"),  # The first rows see no key.
        ({}, {"mask": np.zeros(64, bool)}, "no mask"),
        ({}, {"segment_ids": np.zeros((2, 64), np.int32)}, "no segment_ids"),
        ({}, {"scale": -1.0}, "positive"),
        ({}, {"softcap": 30.0}, "no softcap"),
        ({}, {"bias": np.zeros(64, np.float32)}, "no bias"),
        ({}, {"sinks": np.zeros(4, np.float32)}, "no log-sum-exp"),
    ],
)
def test_a_call_that_it_declines_falls_back(lower, shapes, options, reason):
    assert reason in first_choice(*arrays(**shapes), **options).reason
    assert not lower(grad(functools.partial(sx.ops.attention, **options)), *arrays(**shapes))


@pytest.mark.parametrize(
    ("capability", "version", "dim", "backend"),
    [
        (75, 91200, 64, "xla"),
        (80, 90800, 128, "cudnn"),
        (80, 91200, 256, "xla"),
        (90, 91200, 256, "cudnn"),
        (90, 0, 64, "xla"),
        (90, 91001, 64, "xla"),
        (100, 91200, 256, "xla"),
        (103, 91002, 64, "xla"),
        (103, 91100, 64, "cudnn"),
        (130, 99900, 64, "xla"),
    ],
)
def test_cards_and_versions(lower, cudnn, capability, version, dim, backend):
    cudnn(capability, version)
    assert first_choice(*arrays(dim=dim)).backend == backend


def test_a_refusal_by_jax_is_a_reason_and_no_error(lower, monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError("a new condition")

    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_is_flash_attention", refuse)
    assert "a new condition" in first_choice(*arrays()).reason
    assert not lower(sx.ops.attention, *arrays())


def test_forward_mode_and_second_derivatives_lower(lower):
    def attention(q):
        return sx.ops.attention(q, q, q, causal=True)

    q, *_ = arrays()
    assert set(lower(lambda q: jax.jvp(attention, (q,), (q,)), q)) == {FORWARD}
    assert FORWARD in lower(lambda q: jax.jvp(grad(attention), (q,), (q,)), q)
    assert FORWARD in lower(grad(lambda q: grad(attention)(q)[0]), q)


def test_a_batch_that_the_devices_cannot_share_and_an_exported_program_take_xla(lower):
    mesh = jax.make_mesh((2,), ("heads",), (AxisType.Auto,))
    q = jax.ShapeDtypeStruct((1, 64, 2, 16), "bfloat16", sharding=NamedSharding(mesh, jax.P(None, None, "heads")))
    assert not lower(grad(sx.ops.attention), q, q, q)
    exported = jax.export.export(jax.jit(sx.ops.attention), platforms=["cuda"])(*arrays())
    assert "fmha" not in exported.mlir_module()


def test_a_backward_pass_never_gets_another_backends_statistics(lower, monkeypatch):
    """cuDNN declines the larger batch of a Jacobian's backward pass. Triton would take it, and read zeros."""
    (call,) = calls_in(sx.ops.attention, *arrays())
    (by_cudnn,), (by_triton, *_) = call.challengers("cuda")
    trials = {Trial(call.case, True, x, "passed", time) for time, x in enumerate([by_cudnn, by_triton, XLA])}
    monkeypatch.setattr(store, "current", lambda: trials)
    monkeypatch.setattr(dispatch, "default_platform", lambda: "cuda")

    def pull_back_many(count, *args):
        out, pullback = jax.vjp(sx.ops.attention, *args)
        return jax.vmap(pullback)(jnp.broadcast_to(out, (count, *out.shape)))

    for count, backward in (3, "cudnn"), (2**16, "xla"):
        choices = sx.ops.which_backend(functools.partial(pull_back_many, count), *arrays())
        assert [choice.backend for choice in choices] == ["cudnn", backward]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_on_a_card(options):
    if dispatch.compute_capability() < 80:
        pytest.skip("cuDNN's attention runs on sm_80 or later")
    case = attention("cudnn", 64, 64, heads=4, dim=32, **options)
    check(lambda f: lambda *args: (f(*args), grad(f)(*args)), case, "cudnn", case.arrays(jnp.bfloat16))
