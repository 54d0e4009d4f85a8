import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from sneppx_jax import autodiff, tensor

X = np.array([1.0, 2.0], np.float32)


class Affine(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.array([3.0, 4.0]))
        self.b = nnx.Param(jnp.array(1.0))
        self.power = nnx.Variable(jnp.array(2))
        self.key = nnx.Variable(jax.random.key(0))

    def __call__(self, x):
        return (self.w[...] @ x + self.b[...]) ** self.power[...]


def call(model, x):
    return model(x)


def vectors(model):
    return jax.tree.map(lambda leaf: leaf.ndim == 1, model)


def test_gradient_ops_are_the_tensor_ops():
    names = "add sub mul div matmul mse_loss relu sigmoid tanh softmax layer_norm dropout concat conv2d"
    for name in names.split():
        assert getattr(autodiff, name) is getattr(tensor, name)


def test_integers_and_keys_are_skipped():
    value, grads = jax.jit(autodiff.value_and_grad(call))(Affine(), x=X)
    assert value == 144
    assert [g.tolist() for g in jax.tree.leaves(grads)] == [24, [24, 48]]
    assert grads.power.get_value() is None


@pytest.mark.parametrize("mask", [vectors, vectors(Affine())], ids=["function", "module"])
def test_requires_grad_freezes_leaves(mask):
    grads = jax.jit(autodiff.grad(call, requires_grad=mask))(Affine(), X)
    assert [g.tolist() for g in jax.tree.leaves(grads)] == [[24, 48]]
    zeros = autodiff.zero_grad(Affine(), mask)
    assert jax.tree.structure(zeros) == jax.tree.structure(grads)
    assert_array_equal(zeros.w[...], [0, 0])


def test_one_bool_covers_a_subtree():
    params = {"body": [2.0, 3.0], "head": 5.0, "name": "net"}
    mask = {"body": False, "head": True, "name": True}

    def loss(p):
        return p["body"][0] * p["body"][1] * p["head"]

    assert autodiff.grad(loss, requires_grad=mask)(params) == {"body": [None, None], "head": 6, "name": None}
    del params["name"], mask["name"]
    assert jax.grad(lambda p: loss(autodiff.set_requires_grad(p, mask)))(params) == {"body": [0, 0], "head": 6}


def test_aux_and_higher_derivatives():
    assert autodiff.grad(lambda x: (x**2, x + 1), has_aux=True)(3.0) == (6, 4)
    assert autodiff.value_and_grad(lambda x: (x**2, x + 1), has_aux=True)(3.0) == ((9, 4), 6)
    assert_allclose(jax.vmap(autodiff.grad(autodiff.grad(lambda x: x**3)))(X), 6 * X)


def test_a_tape_crosses_jit_and_can_be_replayed():
    matrix = np.arange(6, dtype=np.float32).reshape(3, 2)
    out, tape = jax.jit(lambda x: autodiff.record(lambda x, m: m @ x**2, x, matrix))(X)
    assert_allclose(out, matrix @ X**2)
    assert_allclose(jax.vmap(autodiff.backward, (None, 0))(tape, jnp.eye(3)), 2 * matrix * X)
    assert_allclose(jax.jit(autodiff.backward)(tape, jnp.ones(3)), 2 * matrix.sum(0) * X)


def test_detach_and_no_grad_stop_gradients():
    assert autodiff.grad(lambda x: x * autodiff.detach({"x": x})["x"])(3.0) == 3
    assert autodiff.grad(lambda x: x * autodiff.no_grad(lambda: x**2)())(3.0) == 9
    grads = autodiff.grad(lambda m: m.b[...] * autodiff.no_grad(call)(m, X))(Affine())
    assert [g.tolist() for g in jax.tree.leaves(grads)] == [144, [0, 0]]


def test_no_grad_admits_functions_without_a_derivative():
    @autodiff.no_grad
    def on_host(x):
        return jax.pure_callback(np.square, jax.ShapeDtypeStruct((), x.dtype), x)

    assert autodiff.grad(lambda x: x * on_host(x))(3.0) == 9


def test_no_grad_is_not_a_with_block():
    with pytest.raises(TypeError, match="@no_grad"), autodiff.no_grad():
        pass


@pytest.mark.parametrize(
    ("dtype", "value"), [("float16", 300), ("bfloat16", 3), ("float8_e4m3fn", 32), ("complex64", 3 + 4j)]
)
def test_norm_and_clipping_in_any_precision(dtype, value):
    grads = {"a": jnp.full(9_999, value, dtype), "b": jnp.float32(abs(value)), "count": 7, "frozen": None}
    assert_allclose(jax.jit(autodiff.global_norm)(grads), 100 * abs(value), rtol=1e-5)
    clipped = jax.jit(autodiff.clip_grad_norm)(grads, 25.0 * abs(value))
    assert clipped["a"].dtype == dtype
    assert clipped["count"] == 7
    assert_allclose(np.asarray(clipped["a"]).astype(complex), value / 4, rtol=1e-5)


def test_clipping_leaves_small_gradients_alone():
    model = jax.jit(autodiff.clip_grad_norm)(Affine(), 6.0)
    assert_array_equal(model.w[...], [3, 4])
    assert_allclose(autodiff.global_norm(model), 26**0.5)


def test_zero_gradients_stay_finite_and_nan_stays_visible():
    zeros = jnp.zeros(2)
    assert autodiff.global_norm({}) == 0
    assert_array_equal(autodiff.clip_grad_norm(zeros, 1.0), zeros)
    assert_array_equal(jax.jit(jax.jacrev(autodiff.clip_grad_norm))(zeros, 1.0), np.eye(2))
    assert np.isnan(autodiff.global_norm(jnp.array([1, np.nan])))


def test_variable_helpers():
    model = Affine()
    twin = autodiff.copy(model)
    model.w[...].delete()
    assert twin(X) == 144
    assert autodiff.numel(twin) == 5
    assert type(autodiff.item(twin.b)) is float
    assert autodiff.item(jnp.array([[7]])) == 7


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: autodiff.grad(jnp.sin)(X), TypeError, r"scalar loss, got float32\[2\]"),
        (lambda: autodiff.grad(lambda x: x * 1j)(1.0), TypeError, "real scalar"),
        (lambda: autodiff.grad(jnp.sin, has_aux=True)(X), TypeError, "has_aux"),
        (lambda: autodiff.grad(jnp.sin)(1), ValueError, "no floating-point leaf"),
        (lambda: autodiff.grad(sum, requires_grad=[True])([1.0, 2.0]), ValueError, "requires_grad must have"),
        (lambda: autodiff.grad(jnp.sin, requires_grad="w")(1.0), TypeError, "requires_grad must hold"),
        (lambda: autodiff.clip_grad_norm(X, 0.0), ValueError, "max_norm"),
        (lambda: autodiff.clip_grad_norm(X, X), ValueError, "max_norm must be a scalar"),
        (lambda: autodiff.item(X), ValueError, "one element, got 2"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("unit", [2.0**-120, 2.0**-70, 2.0**-34, 2.0**66, 2.0**125])
def test_norm_and_clipping_at_any_magnitude(unit, dtype):
    grads = [jnp.array([3 * unit], dtype), jnp.array(4 * unit, dtype)]
    assert_allclose(autodiff.global_norm(grads), 5 * unit, rtol=1e-6)
    for max_norm in (1e-30, 1.0, 1e30):
        clipped = np.float64(jnp.hstack(autodiff.clip_grad_norm(grads, max_norm)))
        assert_allclose(clipped, min(5 * unit, max_norm) * np.array([0.6, 0.8]), rtol=float(jnp.finfo(dtype).eps) * 4)


def test_each_example_of_a_batch_has_its_own_magnitude():
    rows = np.float32([[3e20, 4e20], [3e-25, 4e-25], [3, 4], [2.4e38, 3.2e38]])
    clipped = jax.jit(jax.vmap(lambda g: autodiff.clip_grad_norm(g, 1.0)))(rows)
    assert_allclose(clipped, [[0.6, 0.8], rows[1], [0.6, 0.8], [0.6, 0.8]], rtol=1e-6)
    assert_allclose(jax.vmap(jax.grad(autodiff.global_norm))(rows[:3]), [[0.6, 0.8]] * 3, rtol=1e-6)


def test_moments_whose_sums_overflow():
    assert_allclose(tensor.mean(np.float32([[3e38, 1e38], [1e-37, 3e-37]]), 1), [2e38, 2e-37], rtol=1e-6)
    assert_array_equal(tensor.var(np.float32([[1234.567], [3e38]]).repeat(768, 1), 1), [0, 0])
    spike = np.float32([1e20] + [0] * 99)
    assert_allclose(tensor.var(spike), np.float64(spike).var(), rtol=1e-5)
    assert_allclose(jax.vmap(jax.grad(tensor.var))(X[None]), [[-0.5, 0.5]])


def test_running_statistics_and_dropout_advance_as_under_nnx_grad():
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.BatchNorm(4, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def loss(model):
        return (model(5 + np.arange(32, dtype=np.float32).reshape(8, 4)) ** 2).sum()

    ours, theirs = make(), make()
    for _ in range(2):
        grads, expected = autodiff.grad(loss)(ours), nnx.grad(loss)(theirs)
        assert_allclose(jax.tree.leaves(grads), jax.tree.leaves(expected), rtol=1e-5)
    assert_allclose(ours.layers[0].mean[...], 0.75 * np.arange(19, 23))
