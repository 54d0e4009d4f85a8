"""Saving, loading and exporting. `tests/test_sealed_files.py` damages the bytes of a file."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import special

import sneppx_jax as sx
from sneppx_jax.graph import ComputeBackend, ConvGeometry, Executor, GraphBuilder, Lifetime, Precision
from sneppx_jax.graph.saving import FORMAT

INTEGERS = np.arange(96).reshape(3, 32) % 16 - 8
BIAS = [0.5, 0.0, -0.5]


def classifier():
    g = GraphBuilder()
    weights = g.input((3, 32), Precision.INT4)  # As in Cactus, which has no parameters.
    logits = g.bias_add(g.matmul(g.input((None, 32), "x"), weights, True, ComputeBackend.CPU), g.parameter(3, "bias"))
    g.label(g.softmax(g.dropout(logits, 0.5)), "probabilities")
    executor = Executor(g)
    executor.set_input(weights, INTEGERS)
    executor.set_grouped_scales(weights, 32, 1, np.full((3, 1), 0.25))
    executor.set_input("bias", BIAS)
    executor.set_input("x", np.ones((1, 32)))
    return executor


def probabilities(size):
    """Of the first rows of the identity matrix."""
    return special.softmax(INTEGERS.T[:size] / 4 + BIAS, axis=1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph.safetensors"


def test_a_file_of_version_1_opens():
    """It holds `classifier`, and a node of every operation of that version. It is never written again."""
    g = sx.graph.load(Path(__file__).with_name("version_1.safetensors"))
    assert len({node.op for node in g.graph().nodes}) == 79
    executor = Executor(g, ["probabilities"])
    executor.set_input("x", np.eye(2, 32))
    executor.execute()
    np.testing.assert_allclose(executor.get_output("probabilities"), probabilities(2), rtol=1e-5)


def test_a_loaded_graph_is_exported_and_runs_in_a_process_without_sneppx(path):
    classifier().save(path)
    g = sx.graph.load(path)
    assert set(g.weights) == {"%0", "bias"}
    function = g.compile("probabilities")
    model = jax.jit(lambda x: function(g.weights, {**g.weights, "x": x}))
    _, inputs = g.argument_types("probabilities")
    path.write_bytes(jax.export.export(model)(inputs["x"]).serialize())
    script = f"""
import sys, jax, numpy as np
exported = jax.export.deserialize(open({str(path)!r}, "rb").read())
print(*np.ravel(exported.call(np.eye(5, 32, dtype="float32"))))
assert "sneppx_kernels" not in sys.modules
"""
    printed = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True, text=True).stdout
    np.testing.assert_allclose(np.float32(printed.split()), probabilities(5).ravel(), rtol=1e-5)


def test_quantised_arguments_and_named_results_are_serialised():
    g = GraphBuilder()
    image = g.reshape(g.dequantize(g.parameter((2, 32), "w", Precision.INT8)), (1, 8, 8, 1))
    pooled = g.maxpool2d(image, ConvGeometry.square(2))
    exported = jax.export.export(g.compile(pooled))(*g.argument_types(pooled))
    restored = jax.export.deserialize(exported.serialize())
    assert (restored.in_tree, restored.out_tree) == (exported.in_tree, exported.out_tree)


def test_nodes_on_the_npu_are_exported_for_any_batch_size():
    g = GraphBuilder()
    npu = ComputeBackend.NPU
    images = g.input((None, 2, 2, 4), "x")
    convolved = g.conv2d(images, g.parameter((4, 1, 1, 4), "filters"), None, ConvGeometry(), backend=npu)
    attended = g.attention(convolved, convolved, convolved, backend=npu)
    y = g.matmul(attended, g.parameter((4, 3), "w"), backend=npu)
    function = g.compile(y, device=sx.photonic.Device(weight_noise_std=0.2))
    exported = jax.export.export(function)(*g.argument_types(y))
    rng = np.random.default_rng(0)
    data = jax.tree.map(lambda x: rng.random(x.shape, x.dtype), g.argument_types(y, batch_size=3))
    np.testing.assert_allclose(exported.call(*data), jax.export.export(function)(*data).call(*data), rtol=0.01)


def test_a_sum_over_the_batch_on_the_npu_is_exported_for_one_batch_size():
    g = GraphBuilder()
    x = g.input((None, 4), "x")
    y = g.matmul(x, x, transpose_a=True, backend=ComputeBackend.NPU)
    export = jax.export.export(g.compile(y))
    with pytest.raises(ValueError, match="pass batch_size="):
        export(*g.argument_types(y))
    result = export(*g.argument_types(y, batch_size=2)).call({}, {"x": np.eye(2, 4, dtype=np.float32)})
    np.testing.assert_array_equal(result, np.diag([1, 1, 0, 0]))


def test_state_constants_and_names_come_back(path):
    g = GraphBuilder()
    x = g.input(2, "x")
    half = g.declare_like(x, 2, "bfloat16", Lifetime.SCRATCH, "naïve/half")
    total = g.declare_like(x, 2, "bfloat16", Lifetime.GRADIENT, "total")
    g.cast_into(g.add(x, g.constant([1.0, 2.0])), half)
    g.accumulate(total, half)
    g.save(path, {"total": np.array([10.0, 20.0])})
    for expected in ([12, 23], [14, 26]):
        loaded = sx.graph.load(path)
        assert repr(loaded) == repr(g)
        executor = Executor(loaded)
        executor.set_input("x", [1, 1])
        executor.execute()
        assert executor.get_output("total").tolist() == expected
        executor.save(path)


def test_dropout_keeps_its_masks_and_the_npu_its_nodes(path):
    g = GraphBuilder()
    x = g.input((8, 8), "x")
    g.matmul(x, x, backend=ComputeBackend.NPU)
    g.label(g.dropout(x, 0.5), "y")
    g.save(path)
    loaded = sx.graph.load(path)
    assert loaded.graph().nodes[0].backend is ComputeBackend.NPU
    arguments = {}, {"x": np.ones((8, 8))}, jax.random.key(0)
    np.testing.assert_array_equal(loaded.compile("y")(*arguments), g.compile("y")(*arguments))


def test_a_refused_save_keeps_the_old_file(path):
    g = GraphBuilder()
    g.parameter(2, "w")
    path.write_text("old")
    for weights, message in [({"w": [1.0]}, "shape"), ({"v": [1.0]}, "no leaf"), ([1.0], "must be a dict")]:
        with pytest.raises((TypeError, ValueError), match=message):
            g.save(path, weights)
    g.zeros((2**21, 2**20))
    with pytest.raises(ValueError, match="more than 2"):
        g.save(path)
    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("step", "changes", "message"),
    [
        (0, {"shape": [2**30, 2**30]}, "more than 2"),
        (0, {"shape": [-1]}, "at least 0"),
        (0, {"shape": [3]}, "was given data of shape"),
        (0, {"dtype": "object"}, "dtype"),
        (1, {"op": "broadcast", "options": {"shape": [2**62, 2]}}, "more than 2"),
        (1, {"op": "teleport"}, "'teleport' is not an operation"),
        (1, {"inputs": [1]}, "read before it is computed"),
        (1, {"inputs": [7]}, "no value 7"),
        (1, {"options": {"lifetime": "parameter"}}, "unexpected keyword"),
        (1, {"outputs": [5]}, "but lists"),
    ],
)
def test_a_whole_file_that_describes_no_graph_is_refused(path, step, changes, message):
    g = GraphBuilder()
    g.relu(g.parameter(2, "w"))
    g.save(path, {"w": [1.0, 2.0]})
    with FORMAT.read(path) as (document, arrays):
        document["steps"][step].update(changes)
    FORMAT.write(path, document, arrays)
    with pytest.raises(ValueError, match=f"not a valid file of sx.graph: .*{message}"):
        sx.graph.load(path)
