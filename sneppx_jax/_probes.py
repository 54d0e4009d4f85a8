"""One small call of each kernel, for `devices.check_kernels`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_jax import ops, photonic, quant, sparse
from sneppx_kernels.lstm.rules import lstm
from sneppx_kernels.nearest.rules import nearest
from sneppx_kernels.pointwise.rules import swiglu
from sneppx_kernels.runtime.dispatch import BackendName

Backend = BackendName | None

_IMAGE_SHAPE = (2, 9, 9, 8)
_WINDOW = ops.ConvGeometry(kernel_h=3, kernel_w=3)


class Probe(NamedTuple):
    """A function that reaches one kernel, and the arrays to call it with."""

    function: Callable[..., Array]  # Takes the arrays and `backend=`.
    shapes: tuple[tuple[int, ...], ...]
    dtype: str = "float32"
    differentiable: bool = True
    package: str | None = None  # In `sneppx_kernels`, if that is not the name of the probe.

    def arrays(self) -> list[Array]:
        rng = np.random.default_rng(0)
        return [jnp.asarray(rng.uniform(-1, 1, shape).astype(jnp.dtype(self.dtype))) for shape in self.shapes]

    def run(self, backend: str, *arrays: Array) -> list[Array]:
        """The result, then its gradients."""
        if not self.differentiable:
            return [self.function(*arrays, backend=backend)]
        out, pullback = jax.vjp(lambda *arrays: self.function(*arrays, backend=backend), *arrays)
        cotangent = jnp.sin(3 * out)  # Any that varies from element to element.
        return [out, *pullback(cotangent)]


def probes(platform: str) -> dict[str, Probe]:
    """By the name of the kernel's folder."""
    matrix = sparse.CSR.from_dense(np.tri(150, dtype=np.float32))

    def spmv(values: Array, x: Array, backend: Backend) -> Array:
        return sparse.spmv(matrix.with_values(values), x, backend=backend)

    def edges(x: Array, backend: Backend) -> Array:
        weights = sparse.softmax(sparse.sddmm(matrix, x, x, backend=backend), backend=backend)
        return sparse.aggregate(weights, x, backend=backend)

    # cuDNN has no float32, and sm_75 no bfloat16.
    attention_dtype = "float16" if platform == "cuda" else "float32"
    return {
        "attention": Probe(_attention, ((1, 200, 2, 64), (1, 200, 1, 64), (1, 200, 1, 64)), attention_dtype),
        "cached_attention": Probe(
            _cached_attention,
            ((1, 1, 2, 64), (1, 1, 1, 64), (1, 1, 1, 64), (1, 600, 1, 64)),
            differentiable=False,
            package="attention.cached",
        ),
        "channels": Probe(_batch_norm, (_IMAGE_SHAPE, (8,), (8,))),
        "convolution": Probe(_convolution, (_IMAGE_SHAPE, (5, 3, 3, 8))),
        "delta_rule": Probe(_delta_rule, ((1, 9, 2, 8), (1, 9, 2, 20), (1, 9, 2))),
        "edges": Probe(edges, ((150, 2, 8),), package="spmv.edges"),
        "random_numbers": Probe(_dropout, ((40, 70),)),
        "grouped_matmul": Probe(_grouped_matmul, ((40, 20), (3, 20, 33))),
        "lstm": Probe(_lstm, ((5, 7, 80), (20, 80), (80,), (7, 20))),
        "pooling": Probe(_pooling, (_IMAGE_SHAPE,)),
        "nearest": Probe(_nearest, ((9, 16), (50, 16)), differentiable=False),
        "photonic": Probe(photonic.linear_fprop, ((5, 40), (33, 40)), "bfloat16", differentiable=False),
        "photonic_tiles": Probe(_tiles, ((5, 40), (33, 40)), package="photonic.tiles"),
        "pointwise": Probe(swiglu, ((130, 510),)),  # A smaller one is left to XLA.
        "quant_matmul": Probe(_quant_matmul, ((1, 64), (40, 64)), differentiable=False),
        "rows": Probe(_norm_softmax_and_loss, ((40, 70), (70,), (70,))),
        "scan": Probe(ops.linear_scan, ((2, 30, 20), (2, 30, 20))),
        "spmv": Probe(spmv, ((matrix.nnz,), (150,))),
    }


def _delta_rule(keys: Array, values: Array, rates: Array, backend: Backend) -> Array:
    beta = jax.nn.sigmoid(rates)
    outputs, _ = ops.gated_delta_rule(keys, keys / 4, values, -beta, beta, backend=backend)
    return outputs


def _attention(q: Array, k: Array, v: Array, backend: Backend) -> Array:
    return ops.attention(q, k, v, causal=True, backend=backend)


def _cached_attention(q: Array, k: Array, v: Array, cache: Array, backend: Backend) -> Array:
    integers, scales = quant.quantize_cache(cache)
    return quant.attention_int8_hybrid(q, k, v, integers, integers, scales, scales, cache_len=555, backend=backend)


def _batch_norm(x: Array, gamma: Array, beta: Array, backend: Backend) -> Array:
    return ops.batchnorm2d(x, gamma, beta, backend=backend).output


def _convolution(x: Array, weight: Array, backend: Backend) -> Array:
    return ops.conv2d(x, weight, None, _WINDOW, backend=backend)


def _dropout(x: Array, backend: Backend) -> Array:
    return ops.dropout(x, 0.5, jax.random.key(0), backend=backend)


def _grouped_matmul(x: Array, weights: Array, backend: Backend) -> Array:
    group_sizes = jnp.array([30, 0, 9])
    return ops.grouped_matmul(x, weights, group_sizes, backend=backend)


def _lstm(drive: Array, weights: Array, bias: Array, state: Array, backend: Backend) -> Array:
    hidden, _ = lstm(drive, weights / 4, bias, state, state, backend=backend)
    return hidden


def _pooling(x: Array, backend: Backend) -> Array:
    maxima = ops.maxpool2d(x, _WINDOW, backend=backend).output
    return ops.avgpool2d(maxima, _WINDOW, backend=backend)


def _nearest(queries: Array, keys: Array, backend: Backend) -> Array:
    return nearest(queries, keys, jnp.ones(len(keys), bool), backend=backend)


def _tiles(x: Array, weights: Array, backend: Backend) -> Array:
    device = photonic.Device(tile_size=16, dac_bits=6, output_bits=8)
    return photonic.matmul(x, weights, device=device, backend=backend)


def _quant_matmul(x: Array, weights: Array, backend: Backend) -> Array:
    return quant.matmul(x, quant.quantize(weights, "int8"), backend=backend)


def _norm_softmax_and_loss(x: Array, gamma: Array, beta: Array, backend: Backend) -> Array:
    normalized = ops.layer_norm(x, gamma, beta, backend=backend)
    scores = ops.softmax(normalized, backend=backend)
    return ops.cross_entropy(9 * scores, labels=jnp.arange(len(x)), backend=backend)
