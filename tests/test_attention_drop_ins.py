"""`dot_product_attention` and `flax_attention` against the functions that they stand in for."""

import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import sneppx_jax as sx

pytestmark = pytest.mark.usefixtures("rank_promotion")
assert_close = functools.partial(chex.assert_trees_all_close, rtol=2e-5, atol=2e-5)


@pytest.fixture
def rank_promotion():
    """The originals use it."""
    with jax.numpy_rank_promotion("allow"):
        yield


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def mask(*shape):
    """Its second query sees no key."""
    shown = normal(*shape) < 0.5
    shown[..., 1, :] = False
    return shown


def with_gradients(function, *args):
    @jax.jit
    def run(*args):
        results, pullback = jax.vjp(function, *args)
        return results, pullback(jax.tree.map(lambda x: normal(*x.shape).astype(x.dtype), results))

    return run(*args)


def test_the_signature_is_jaxs():
    def parameters(function):
        return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]

    assert parameters(sx.ops.dot_product_attention) == parameters(jax.nn.dot_product_attention)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.7},
        {"mask": mask(2, 4, 7, 9), "return_residual": True},
        {"mask": mask(7, 1), "scale": jnp.float32(0.2)},
        {"mask": np.arange(9) > 2, "is_causal": True},
        {"local_window_size": 2},
        {"local_window_size": (3, 0)},
        {"local_window_size": (1, 4), "implementation": "xla"},
        {"local_window_size": (2, 5), "is_causal": True, "key_value_seq_lengths": np.int32([2, 0])},
        {"query_seq_lengths": np.int32([3, 7]), "key_value_seq_lengths": np.int32([9, 4]), "return_residual": True},
    ],
    ids="-".join,
)
def test_dot_product_attention_equals_jaxs(options):
    args = normal(2, 7, 4, 8), normal(2, 9, 2, 8), normal(2, 9, 2, 8)[::-1], normal(4, 7, 9)
    functions = sx.ops.dot_product_attention, jax.nn.dot_product_attention
    assert_close(*(with_gradients(functools.partial(f, **options), *args) for f in functions))


def test_dot_product_attention_takes_one_example_in_half_precision():
    q = jnp.asarray(normal(7, 2, 8), jnp.bfloat16)
    functions = sx.ops.dot_product_attention, jax.nn.dot_product_attention
    options = {"mask": mask(7, 7), "return_residual": True, "implementation": "xla"}
    ours, theirs = (jax.jit(functools.partial(f, **options))(q, q, q) for f in functions)
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
    assert_close(*jax.tree.map(np.float32, (ours, theirs)), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        ((), {"mask": mask(7, 9)}),
        ((2,), {"mask": np.float32(mask(2, 1, 7, 9)), "is_causal": True}),
        ((3, 2), {"mask": mask(3, 1, 1, 7, 9), "broadcast_dropout": False}),
        ((3, 2), {"deterministic": True}),
    ],
)
def test_flax_attention_equals_flaxs(batch, options):
    args = normal(*batch, 7, 4, 8), normal(*batch, 9, 2, 8), normal(*batch, 9, 2, 5), normal(4, 1, 9)
    options = {"dropout_rate": 0.3, "dropout_rng": jax.random.key(3), **options}
    functions = sx.ops.flax_attention, nnx.dot_product_attention
    assert_close(*(with_gradients(functools.partial(f, **options), *args) for f in functions))


X = normal(2, 6, 8)
BOTH_NNX = {"attention_fn": sx.ops.flax_attention}, {}


def nnx_layer(**options):
    return nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0), **options)


def test_an_nnx_layer_drops_and_sows_the_same_weights():
    def run(options):
        layer = nnx_layer(dropout_rate=0.4, deterministic=False, decode=False, **options)
        call = nnx.jit(lambda layer: (layer(X, mask=mask(2, 1, 6, 6)), layer(X, sow_weights=True)))
        return call(layer), layer.attention_weights.get_value()

    assert_close(*map(run, BOTH_NNX))


def test_an_nnx_layer_decodes_from_its_cache():
    layer = nnx_layer(decode=True, attention_fn=sx.ops.flax_attention)
    layer.init_cache(X.shape)
    step = nnx.jit(lambda layer, x: layer(x))
    decoded = np.concatenate([step(layer, X[:, t : t + 1]) for t in range(6)], axis=1)
    assert_close(decoded, nnx.jit(lambda layer: layer(X, is_causal=True))(nnx_layer(decode=False)))


@pytest.mark.parametrize(
    ("options", "sow", "tolerance"),
    [
        ({}, False, 2e-5),
        ({}, True, 2e-5),
        ({"decode": True}, False, 2e-5),
        ({"dtype": jnp.bfloat16, "force_fp32_for_softmax": True}, False, 5e-2),
    ],
)
def test_a_linen_layer_is_unchanged(options, sow, tolerance):
    def run(attention_fn):
        layer = linen.MultiHeadAttention(2, dropout_rate=0.4, deterministic=False, attention_fn=attention_fn, **options)
        inputs = {"inputs_q": X[:, :1]} if layer.decode else {"inputs_q": X, "mask": mask(2, 1, 6, 6)}
        variables = layer.init(jax.random.key(0), X)
        return layer.apply(variables, **inputs, sow_weights=sow, rngs={"dropout": jax.random.key(1)}, mutable=True)

    ours, theirs = (jax.jit(run, static_argnums=0)(f) for f in (sx.ops.flax_attention, linen.dot_product_attention))
    chex.assert_trees_all_equal_dtypes(ours, theirs)
    assert_close(*jax.tree.map(np.float32, (ours, theirs)), rtol=tolerance, atol=tolerance)
    assert ("intermediates" in ours[1]) == sow


def test_linen_cannot_lose_its_dropout():
    layer = linen.MultiHeadAttention(2, dropout_rate=0.1, deterministic=False, attention_fn=sx.ops.attention)
    with pytest.raises(ValueError, match=r"attention_fn=sx\.ops\.flax_attention"):
        jax.eval_shape(layer.init, jax.random.key(0), X)
