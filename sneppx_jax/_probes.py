"""One small call of each kernel, for `devices.check_kernels`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_jax import ops, photonic, quant, sparse
from sneppx_kernels.nearest.rules import nearest


class Probe(NamedTuple):
    function: Callable[..., Array]  # Takes the arrays and `backend=`.
    shapes: tuple[tuple[int, ...], ...]
    dtype: str = "float32"
    differentiable: bool = True

    def arrays(self) -> list[Array]:
        rng = np.random.default_rng(0)
        return [jnp.asarray(rng.uniform(-1, 1, shape).astype(jnp.dtype(self.dtype))) for shape in self.shapes]

    def run(self, backend: Any, *arrays: Array) -> list[Array]:
        """The result, then its gradients."""
        if not self.differentiable:
            return [self.function(*arrays, backend=backend)]
        out, pullback = jax.vjp(lambda *arrays: self.function(*arrays, backend=backend), *arrays)
        return [out, *pullback(jnp.sin(3 * out))]


def probes(platform: str) -> dict[str, Probe]:
    """By the name of the kernel's folder."""
    A, window = sparse.CSR.from_dense(np.tri(150, dtype=np.float32)), ops.ConvGeometry(kernel_h=3, kernel_w=3)
    image = 2, 9, 9, 8

    def cached(q: Array, k: Array, v: Array, old: Array, backend: Any) -> Array:
        integers, scales = quant.quantize_cache(old)
        return quant.attention_int8_hybrid(q, k, v, integers, integers, scales, scales, cache_len=555, backend=backend)

    def classified(*arrays: Array, backend: Any) -> Array:
        scores = ops.softmax(ops.layer_norm(*arrays, backend=backend), backend=backend)
        return ops.cross_entropy(9 * scores, jnp.arange(40), backend=backend)

    return {
        "attention": Probe(
            lambda q, k, v, backend: ops.attention(q, k, v, causal=True, backend=backend),
            ((1, 200, 2, 64), (1, 200, 1, 64), (1, 200, 1, 64)),
            "float16" if platform == "cuda" else "float32",  # cuDNN has no float32, and sm_75 no bfloat16.
        ),
        "cached_attention": Probe(
            cached, ((1, 1, 2, 64), (1, 1, 1, 64), (1, 1, 1, 64), (1, 600, 1, 64)), differentiable=False
        ),
        "channels": Probe(
            lambda *arrays, backend: ops.batchnorm2d(*arrays, backend=backend).output, (image, (8,), (8,))
        ),
        "convolution": Probe(
            lambda x, w, backend: ops.conv2d(x, w, None, window, backend=backend), (image, (5, 3, 3, 8))
        ),
        "draws": Probe(lambda x, backend: ops.dropout(x, 0.5, jax.random.key(0), backend=backend), ((40, 70),)),
        "grouped_matmul": Probe(
            lambda x, w, backend: ops.grouped_matmul(x, w, jnp.array([30, 0, 9]), backend=backend),
            ((40, 20), (3, 20, 33)),
        ),
        "maxpool": Probe(lambda x, backend: ops.maxpool2d(x, window, backend=backend).output, (image,)),
        "nearest": Probe(
            lambda q, keys, backend: nearest(q, keys, jnp.ones(50, bool), backend=backend),
            ((9, 16), (50, 16)),
            differentiable=False,
        ),
        "photonic": Probe(photonic.linear_fprop, ((5, 40), (33, 40)), "bfloat16", differentiable=False),
        "quant_matmul": Probe(
            lambda x, w, backend: quant.matmul(x, quant.quantize(w, "int8"), backend=backend),
            ((1, 64), (40, 64)),
            differentiable=False,
        ),
        "rows": Probe(classified, ((40, 70), (70,), (70,))),
        "scan": Probe(ops.linear_scan, ((2, 30, 20),) * 2),
        "spmv": Probe(
            lambda values, x, backend: sparse.spmv(A.with_values(values), x, backend=backend), ((A.nnz,), (150,))
        ),
    }
