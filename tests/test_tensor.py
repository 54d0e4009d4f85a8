import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sneppx_jax import tensor
from sneppx_jax.tensor import DType

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
A, B = RNG.uniform(0.5, 2, (2, 2, 3, 4))
X = RNG.normal(size=(2, 3, 4))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("dtype", DType)
def test_every_constructor_in_every_dtype(dtype):
    with jax.enable_x64(True):
        for got, expected in [
            (tensor.create((2,), dtype), [0, 0]),
            (tensor.ones(2, dtype), [1, 1]),
            (tensor.full((2,), dtype, 1.0), [1, 1]),
            (tensor.arange(1, -1, 2, dtype), [1, 0]),
            (tensor.identity(2, dtype), [[1, 0], [0, 1]]),
            (tensor.from_buffer(np.array([0, 1], dtype).tobytes(), (2, 1), dtype), [[0], [1]]),
        ]:
            assert got.dtype == np.dtype(dtype)
            assert got.tolist() == expected


@pytest.mark.parametrize("dtype", [DType.FLOAT64, DType.COMPLEX128, "int64", np.float64, jnp.int64])
def test_64_bits_are_never_narrowed_in_silence(dtype):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        tensor.zeros((1,), dtype)


def test_dtype_spellings():
    assert len(DType) == 13
    assert tensor.as_dtype(float) == np.float32
    assert tensor.as_dtype("float8") == jnp.float8_e4m3fn
    assert jnp.zeros(1, DType.BFLOAT16).dtype == jnp.bfloat16


def test_arange_rounds_each_value_once():
    assert_array_equal(tensor.arange(2**24 + 1, 2, 2, "int32"), [2**24 + 1, 2**24 + 3])
    assert_array_equal(tensor.arange(0, 0.1, 999, "float16"), (np.arange(999) * 0.1).astype(np.float16))


def test_constructors_take_traced_values():
    assert_array_equal(jax.jacfwd(lambda step: tensor.arange(1, step, 3))(0.5), [0, 1, 2])
    assert jax.grad(lambda value: tensor.full((2, 3), "float32", value).sum())(1.0) == 6


def test_from_buffer_converts_arrays_and_owns_its_data():
    source = np.arange(4, dtype=np.float32)
    same, converted = tensor.from_buffer(source, (2, 2)), tensor.from_buffer(source, 4, "int32")
    source[:] = 9
    assert same.tolist() == [[0, 1], [2, 3]]
    assert converted.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.BFLOAT16, DType.FLOAT8])
def test_randn_is_standard_normal(dtype):
    samples = np.asarray(tensor.randn((100_000,), dtype, key=KEY), np.float64)
    assert_allclose([samples.mean(), samples.std()], [0, 1], atol=0.01)
    assert samples.max() > 3.5


@pytest.mark.parametrize(
    ("name", "args", "options", "expected"),
    [
        ("copy", [X], {}, X),
        ("reshape", [X], {"shape": (6, 4)}, X.reshape(6, 4)),
        ("transpose", [X], {}, X.T),
        ("permute", [X], {"axes": (1, 2, 0)}, X.transpose(1, 2, 0)),
        ("expand", [X[:1]], {"shape": (2, 3, 4)}, X[[0, 0]]),
        ("squeeze", [X[:1]], {}, X[0]),
        ("unsqueeze", [X], {"axis": -1}, X[..., None]),
        ("slice", [X], {"dim": -1, "start": 1, "end": 4}, X[..., 1:]),
        ("pad", [np.ones((1, 1))], {"pad_before": (1, 0), "pad_after": (0, 2)}, [[0, 0, 0], [1, 0, 0]]),
        ("concat", [[A, B]], {"dim": 1}, np.hstack([A, B])),
        ("add", [A, B], {}, A + B),
        ("sub", [A, B], {}, A - B),
        ("mul", [A, B], {}, A * B),
        ("div", [A, B], {}, A / B),
        ("pow", [A, B], {}, A**B),
        ("neg", [A], {}, -A),
        ("sqrt", [A], {}, A**0.5),
        ("exp", [A], {}, np.exp(A)),
        ("log", [A], {}, np.log(A)),
        ("matmul", [A[0], B[0].T], {}, A[0] @ B[0].T),
        ("batch_matmul", [A, B.mT], {}, np.einsum("bmk,bnk->bmn", A, B)),
        ("sum", [X], {"dim": 1}, X.sum(1)),
        ("mean", [X], {"dim": -1}, X.mean(-1)),
        ("var", [X], {"dim": 0}, X.var(0)),
        ("max", [X], {}, X.max()),
        ("min", [X], {}, X.min()),
        ("argmax", [X], {}, X.argmax()),
        ("argmin", [X], {}, X.argmin()),
        ("tanh", [X], {}, np.tanh(X)),
        ("sigmoid", [X], {}, 1 / (1 + np.exp(-X))),
        ("relu", [X], {}, X * (X > 0)),
        ("silu", [X], {}, X / (1 + np.exp(-X))),
        ("gelu", [X], {}, X / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (X + 0.044715 * X**3)))),
        ("softmax", [X], {"dim": 1}, softmax(X, 1)),
        ("layer_norm", [X, A[0, 0], B[0, 0]], {}, layer_norm(X) * A[0, 0] + B[0, 0]),
        ("mse_loss", [A, B], {}, ((A - B) ** 2).mean()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_operations_match_numpy_under_jit_and_vmap(name, args, options, expected):
    batched = jax.jit(jax.vmap(lambda *args: getattr(tensor, name)(*args, **options)))
    got = batched(*jax.tree.map(lambda a: a[None], args))[0]
    assert got.shape == np.shape(expected)
    assert_allclose(got, expected, rtol=1e-5, atol=1e-6)


def test_narrow_inputs_do_not_overflow():
    x = np.array([-300, 0, 600], np.float16)
    normalised = tensor.layer_norm(x)
    assert normalised.dtype == np.float16
    assert_allclose(normalised, layer_norm(x.astype(float)), atol=1e-3)
    assert tensor.mse_loss(x, np.zeros_like(x)) == pytest.approx(150_000)
    assert tensor.mse_loss(np.uint8([0]), np.uint8([255])) == 255**2


def test_dropout_keeps_the_mean_and_routes_gradients():
    ones = jnp.ones(20_000)
    out = jax.jit(tensor.dropout)(ones, 0.75, KEY)
    assert set(out.tolist()) == {0, 4}
    assert out.mean() == pytest.approx(1, abs=0.04)
    assert_array_equal(jax.grad(lambda a: tensor.dropout(a, 0.75, KEY).sum())(ones), out)
    assert_array_equal(tensor.dropout(ones, 0, KEY), ones)


@pytest.mark.parametrize(("stride", "pad"), [(1, 0), (2, 1)])
def test_conv2d_matches_sliding_windows(stride, pad):
    image = np.random.default_rng(1).normal(size=(2, 5, 6, 4))
    kernel = np.random.default_rng(2).normal(size=(5, 2, 3, 4))
    padded = np.pad(image, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (1, 2))[:, ::stride, ::stride]
    expected = np.einsum("nyxcij,oijc->nyxo", windows, kernel)
    assert_allclose(tensor.conv2d(image, kernel, stride, pad), expected, atol=1e-5)


def test_cross_entropy_ignores_whatever_is_masked():
    labels = np.array([[0, 3, -100], [2, 99, 1]])
    mask = (labels >= 0) & (labels < 4)
    logits = np.where(mask[..., None], X, np.nan)
    loss_and_grad = jax.jit(jax.value_and_grad(tensor.cross_entropy))
    loss, grad = loss_and_grad(logits, labels, mask)
    chosen = labels[..., None] == np.arange(4)
    assert_allclose(loss, -np.log(softmax(X, -1)[chosen]).mean(), rtol=1e-6)
    assert_allclose(grad, (softmax(X, -1) - chosen) * mask[..., None] / 4, atol=1e-6)
    loss, grad = loss_and_grad(logits, labels, np.zeros_like(mask))
    assert loss == 0
    assert not grad.any()


def test_cross_entropy_takes_byte_labels():
    assert_allclose(jax.jit(tensor.cross_entropy)(np.zeros((1, 256)), np.uint8([255])), np.log(256))


@pytest.mark.parametrize("label", [-1, 4])
def test_a_bad_label_raises_or_poisons_the_loss(label):
    with pytest.raises(ValueError, match=rf"labels must be in \[0, 4\).*got {label}"):
        tensor.cross_entropy(X[0, 0], label)
    loss, grad = jax.jit(jax.value_and_grad(tensor.cross_entropy))(X[0, 0], label)
    assert np.isnan(loss)
    assert np.isnan(grad).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tensor.zeros((2, -1)), ValueError, r"shape\[1\]"),
        (lambda: tensor.zeros(2, "float33"), TypeError, "dtype.*bfloat16.*float33"),
        (lambda: tensor.zeros(2, str), TypeError, "dtype"),
        (lambda: tensor.full(2, "int8", 300), ValueError, "value has 300"),
        (lambda: tensor.full(2, "float16", 1e6), ValueError, "float16 cannot hold"),
        (lambda: tensor.full(2, "float8", -np.inf), ValueError, "value has -inf"),
        (lambda: tensor.full(2, "float32", 1j), TypeError, "value is complex"),
        (lambda: tensor.arange(0, 0.5, 3, "int32"), ValueError, "has 0.5"),
        (lambda: tensor.randn(2, "int32", key=KEY), TypeError, "dtype must be a floating"),
        (lambda: tensor.from_buffer(b"abc", 1), ValueError, "3 bytes.*needs 4"),
        (lambda: tensor.from_buffer([1, 2], 3), ValueError, "2 elements.*needs 3"),
        (lambda: tensor.slice(X, 1, 0, 4), ValueError, "end <= 3"),
        (lambda: tensor.slice(X, 1, 2, 1), ValueError, "start=2, end=1"),
        (lambda: tensor.slice(X, 1, -1, 2), ValueError, "start must be at least 0"),
        (lambda: tensor.sum(X, 3), ValueError, "dim: axis 3"),
        (lambda: tensor.pad(X, [1], [1]), ValueError, "3 entries"),
        (lambda: tensor.concat([]), ValueError, "vars"),
        (lambda: tensor.batch_matmul(A[:1], B.mT), ValueError, r"\(1, 3, 4\) and \(2, 4, 3\)"),
        (lambda: tensor.layer_norm(X, np.ones(1)), ValueError, r"gamma must have shape \(4,\)"),
        (lambda: tensor.layer_norm(np.arange(3)), TypeError, "a must be an array of floating"),
        (lambda: tensor.dropout(X, 1.0, KEY), ValueError, "rate"),
        (lambda: tensor.conv2d(X[None], X[None, ..., :2]), ValueError, "input must be"),
        (lambda: tensor.conv2d(X[None, :1], X[None]), ValueError, "must fit"),
        (lambda: tensor.mse_loss(np.ones((3, 1)), np.ones(3)), ValueError, r"target must have shape \(3, 1\)"),
        (lambda: tensor.cross_entropy(X, np.zeros((2, 1), int)), ValueError, "labels must have shape"),
        (lambda: tensor.cross_entropy(X, np.zeros((2, 3))), TypeError, "labels must be integer"),
        (lambda: tensor.cross_entropy(X[0, 0], 0, np.ones(2, bool)), ValueError, "mask must have shape"),
        (lambda: tensor.cross_entropy(X[0, 0], 0, 0.5), TypeError, "mask must be boolean"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
