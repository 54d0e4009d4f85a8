"""Functions that are built on `ops` pass `jax.export`. `graph/test_files.py` runs one in another process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sneppx_jax import ops, quant

(BATCH,) = jax.export.symbolic_shape("batch")
WINDOW = ops.ConvGeometry.square(2)


def dense(x, w):
    hidden = ops.layer_norm(ops.linear(x, w, w[0], activation="gelu"))
    return ops.softmax(ops.dropout(hidden, 0.5, jax.random.key(0)))


def classifier(ids, table):
    labels = (ids > 0).astype(jnp.int32)
    return ops.cross_entropy(ops.embedding(labels, table), labels)


def images(x, w):
    features = ops.maxpool2d(ops.conv2d(x, w, w[0, 0, 0], WINDOW), WINDOW).output
    features = ops.upsample2d(ops.avgpool2d(features, WINDOW), 2, 2)
    return ops.batchnorm2d(features, w[0, 0, 0], w[0, 0, 1]).output


CASES = {
    "dense": (dense, (BATCH, 3, 4), (4, 400)),
    "classifier": (classifier, (BATCH, 3), (2, 400)),
    "images": (images, (BATCH, 8, 8, 3), (3, 2, 2, 3)),
    "attention": (lambda q: ops.attention(ops.rope(q), q, q, causal=True), (BATCH, 5, 2, 8)),
    "scan": (ops.linear_scan, (BATCH, 5, 4), (BATCH, 5, 4)),
    "quantised": (lambda x, w: quant.matmul(x, quant.quantize(jax.lax.stop_gradient(w), "int8")), (BATCH, 32), (8, 32)),
}


@pytest.mark.parametrize("batch", [2, BATCH], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_function_and_its_gradient_are_exported_without_our_kernels(name, batch):
    function, *shapes = CASES[name]
    types = [jax.ShapeDtypeStruct([batch if size == BATCH else size for size in shape], np.float32) for shape in shapes]
    if batch == 2:
        assert "cpu" in [choice.backend for choice in ops.which_backend(function, *types)]
    exported = jax.export.export(jax.jit(function))(*types)
    for program in (exported, exported.vjp()):
        assert "custom_call @sneppx" not in program.mlir_module()


def test_exporting_leaves_the_kernels_to_ordinary_calls():
    function = jax.jit(ops.linear)
    x = np.ones((4, 4), np.float32)
    jax.export.export(function)(x, x)
    assert "custom_call @sneppx" in function.lower(x, x).as_text()
