import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sneppx_jax.zoo.ordered_backward import call_in_order

WIDTH = 64
RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(256, WIDTH)))
W = np.float32(RNG.normal(size=(WIDTH, WIDTH)) / 8)


def loss(call, layers, w, x):
    @jax.checkpoint
    def layer(x, number):
        return {"x": x + jnp.tanh(jnp.sin(x @ w) @ w) / number, "absent": None}

    for number in range(1, layers + 1):
        x = call(layer, x, number)["x"]
    return jnp.square(x).mean()


def plainly(function, *args):
    return function(*args)


TRANSFORMS = {
    "grad": lambda f: jax.grad(f, (0, 1)),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x)),
    "jacfwd": lambda f: lambda w, x: jax.jacfwd(lambda scales: f(scales[0] * w, scales[1] * x))(jnp.ones(2)),
    "jvp of jvp": lambda f: lambda w, x: jax.jvp(lambda w: jax.jvp(f, (w, x), (w, x)), (w,), (w,)),
    "jvp of grad": lambda f: lambda w, x: jax.jvp(jax.grad(f), (w, x), (w, x)),
    "vmap of grad": lambda f: lambda w, x: jax.vmap(jax.grad(f), (None, 0))(w, x[:, None]),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_derivatives_are_those_of_the_plain_call(transform):
    def result(call):
        return jax.jit(transform(lambda w, x: loss(call, 1, w, x)))(W, X[:4])

    chex.assert_trees_all_close(result(call_in_order), result(plainly), rtol=1e-4, atol=1e-6)


def test_only_each_layers_input_is_stored():
    def temporary_bytes(layers):
        gradient = jax.jit(jax.grad(lambda w, x: loss(call_in_order, layers, w, x)))
        return gradient.lower(W, X).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8) - temporary_bytes(4) < 4 * 1.5 * X.nbytes
