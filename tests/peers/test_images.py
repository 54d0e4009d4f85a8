"""Convolution, pooling, batch norm and the other layers against PyTorch, forward and backward."""

import jax
import numpy as np
import pytest

from sneppx_jax import ops

pytestmark = pytest.mark.peers

SHAPE = 2, 9, 8, 5
# The geometry's sizes, and the numbers of windows where the far sides are padded otherwise, or cut.
WINDOWS = {
    "same": ((3, 3, 1, 1, 1, 1, 1, 1), (None, None)),
    "strided-and-dilated": ((3, 2, 2, 3, 2, 1, 2, 1), (None, None)),
    "padded-at-the-end": ((2, 3, 2, 2, 1, 2, 0, 0), (5, 4)),
    "padded-at-the-start": ((3, 2, 3, 1, 2, 2, 2, 1), (2, 5)),
}


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture(params=WINDOWS)
def windows(request, torch):
    """Our arguments, PyTorch's, and a function that pads an image for the latter and puts its channels first."""
    sizes, extents = WINDOWS[request.param]
    kernel, stride, dilation, pad = np.reshape(sizes, (4, 2)).tolist()
    ends = [
        p if count is None else (count - 1) * s + (k - 1) * d + 1 - p - size
        for count, size, k, s, d, p in zip(extents, SHAPE[1:3], kernel, stride, dilation, pad, strict=True)
    ]

    def padded(x, fill=0.0):
        return torch.nn.functional.pad(first(x), (pad[1], ends[1], pad[0], ends[0]), value=fill)

    return (ops.ConvGeometry(*sizes), *extents), {"stride": stride, "dilation": dilation}, kernel, padded


def first(x):
    return x.permute(0, 3, 1, 2)


def last(x):
    return x.permute(0, 2, 3, 1)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_same(torch, ours, theirs, *arrays, backward=None):
    """Values and gradients equal PyTorch's in float64. So does `backward(dy, y)`, which gives the gradients by name."""
    leaves = [torch.tensor(np.float64(x), requires_grad=True) for x in arrays]
    dy = normal(*(y := theirs(*leaves)).shape, seed=9)
    gradients = torch.autograd.grad(y, leaves, torch.tensor(np.float64(dy)))

    @jax.jit
    def both(*arrays):
        y, pullback = jax.vjp(ours, *arrays)
        return y, pullback(dy), backward and backward(dy, y)

    expected = y.detach(), *gradients, *(gradients if backward else ())
    for actual, right in zip(jax.tree.leaves(both(*arrays)), expected, strict=True):
        np.testing.assert_allclose(np.float64(actual), right.numpy(), rtol=1e-5, atol=3e-5, strict=True)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_conv2d(torch, windows, backend):
    geometry, options, kernel, padded = windows
    assert_same(
        torch,
        lambda *arrays: ops.conv2d(*arrays, *geometry, backend=backend),
        lambda x, w, bias: last(torch.conv2d(padded(x), first(w), bias, **options)),
        *(normal(*SHAPE), normal(3, *kernel, 5, seed=1), normal(3, seed=2)),
    )


def test_im2col_and_col2im(torch, windows):
    geometry, options, kernel, padded = windows

    def unfolded(x):
        columns = torch.nn.functional.unfold(padded(x), kernel, **options).unflatten(1, (5, -1))
        return columns.permute(0, 3, 2, 1).flatten(2).flatten(0, 1)

    def col2im(dy, _):
        return ops.col2im(dy, SHAPE, *geometry)

    assert_same(torch, lambda x: ops.im2col(x, *geometry), unfolded, normal(*SHAPE), backward=col2im)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_maxpool2d_with_ties(torch, windows, backend):
    (geometry, options, kernel, padded), x = windows, normal(*SHAPE).round() - 5
    assert_same(
        torch,
        lambda x: ops.maxpool2d(x, *geometry, backend=backend).output,
        lambda x: last(torch.max_pool2d(padded(x, -np.inf), kernel, **options)),
        x,
        backward=lambda dy, _: ops.maxpool2d_backward(
            dy, ops.maxpool2d(x, *geometry, backend=backend).indices, SHAPE, geometry[0]
        ),
    )


def test_avgpool2d(torch, windows):
    geometry, options, kernel, padded = windows

    def pooled(x):
        if options["dilation"] == [1, 1]:
            return last(torch.nn.functional.avg_pool2d(padded(x), kernel, options["stride"]))
        mean = torch.full((5, 1, *kernel), 1 / np.prod(kernel), dtype=x.dtype)  # PyTorch's pooling has no dilation.
        return last(torch.conv2d(padded(x), mean, groups=5, **options))

    def backward(dy, _):
        return ops.avgpool2d_backward(dy, SHAPE, geometry[0])

    assert_same(torch, lambda x: ops.avgpool2d(x, *geometry), pooled, normal(*SHAPE), backward=backward)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("epsilon", [1e-5, 0.3])
def test_batchnorm2d(torch, backend, epsilon):
    arrays = 3 + 2 * normal(*SHAPE), *normal(2, 5, seed=1)

    def theirs(x, gamma, beta):
        return torch.native_batch_norm(first(x), gamma, beta, None, None, True, 0.0, epsilon)

    _, *saved = jax.jit(lambda *arrays: ops.batchnorm2d(*arrays, epsilon, backend=backend))(*arrays)
    np.testing.assert_allclose(saved, np.stack(theirs(*map(torch.tensor, arrays))[1:]), rtol=1e-5)
    assert_same(
        torch,
        lambda *arrays: ops.batchnorm2d(*arrays, epsilon, backend=backend).output,
        lambda *leaves: last(theirs(*leaves)[0]),
        *arrays,
        backward=lambda dy, _: ops.batchnorm2d_backward(dy, *arrays[:2], *saved),
    )


def test_upsampling_and_the_spatial_mean(torch):
    assert_same(
        torch,
        lambda x: ops.upsample2d(x, 2, 3),
        lambda x: last(torch.nn.functional.interpolate(first(x), scale_factor=(2, 3))),
        normal(*SHAPE),
        backward=lambda dy, _: ops.upsample2d_backward(dy, SHAPE, 2, 3),
    )
    assert_same(
        torch,
        ops.spatial_mean,
        lambda x: torch.nn.functional.adaptive_avg_pool2d(first(x), 1).flatten(1),
        normal(*SHAPE),
        backward=lambda dy, _: ops.spatial_mean_backward(dy, SHAPE),
    )


@pytest.mark.parametrize("name", ops.Activation)
def test_activations(torch, name):
    x, slope = np.append(3 * normal(20), np.float32([0, -30, 30])), [0.2] * (name == "leaky_relu")
    options = {"approximate": "tanh"} if name == "gelu" else {}
    assert_same(
        torch,
        lambda x: getattr(ops, name)(x, *slope),
        lambda x: getattr(torch.nn.functional, name)(x, *slope, **options),
        x,
        backward=lambda dy, y: ops.activation_backward(name, dy, x if name in ("gelu", "silu") else y, *slope),
    )


def test_rms_norm_glu_and_the_loss(torch):
    labels, functional = np.array([2, 0, 1, 1]), torch.nn.functional
    assert_same(
        torch,
        lambda x, w: ops.nll_loss(ops.log_softmax(ops.glu(ops.rms_norm(x, w, 0.1))), np.float32(np.eye(3)[labels])),
        lambda x, w: functional.cross_entropy(
            functional.glu(functional.rms_norm(x, [6], w, 0.1)), torch.tensor(labels)
        ),
        normal(4, 6),
        normal(6, seed=1),
    )
