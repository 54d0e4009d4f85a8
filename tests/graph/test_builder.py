"""Every operation against NumPy or `ops`, each mistake, and the compiled function under JAX's transforms."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import sneppx_jax as sx
from sneppx_jax import ops
from sneppx_jax.graph import ComputeBackend, ConvGeometry, GraphBuilder, Lifetime, Precision, TensorLayout

G = ConvGeometry(2, 3, 2, 1, 1, 1, 1, 1)
SHAPES = {
    **dict.fromkeys(["a", "b"], (3, 4)),
    **dict.fromkeys(["x", "dx"], (2, 4, 5, 3)),
    **dict.fromkeys(["gamma", "beta"], (3,)),
    **{"row": (4,), "one": (1,), "w": (3, 2, 3, 3), "cols": (30, 18), "dy": (2, 3, 5, 3), "means": (2, 3)},
    **{"q": (1, 3, 2, 4), "kv": (1, 3, 1, 4)},
}
RNG = np.random.default_rng(0)
DATA = {name: RNG.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
DATA |= {"positive": np.abs(DATA["a"]), "mask": np.float32(DATA["a"] > 0), "ids": np.int32([2, 0])}
DATA |= {"indices": RNG.integers(120, size=SHAPES["dy"], dtype=np.int32), "inv_std": np.float32([0.5, 0.6, 0.7])}


def gelu(a):
    return a * (1 + np.tanh((2 / np.pi) ** 0.5 * (a + 0.044715 * a**3))) / 2


def standardized(a, epsilon):
    return (a - a.mean(-1, keepdims=True)) / np.sqrt(a.var(-1, keepdims=True) + epsilon)


# A method's arguments, in which a string from DATA stands for that input, and its definition. None: the same of `ops`.
OPERATIONS = {
    **dict.fromkeys(["add", "accumulate"], (("a", "b"), np.add)),
    **dict.fromkeys(["sub", "subtract"], (("a", "b"), np.subtract)),
    **dict.fromkeys(["mul", "multiply"], (("a", "b"), np.multiply)),
    **dict.fromkeys(["div", "divide"], (("a", "b"), np.divide)),
    **dict.fromkeys(["scale", "scalar_multiply"], (("a", 2.5), np.multiply)),
    **dict.fromkeys(["exp", "scalar_exp"], (("a",), np.exp)),
    "minimum": (("a", "b"), np.minimum),
    "maximum": (("a", "b"), np.maximum),
    "less_equal": (("a", "b"), np.less_equal),
    "select": (("mask", "a", "b"), np.where),
    "dynamic_scale": (("a", "one"), np.multiply),
    "scalar_add": (("a", 2.5), np.add),
    "scalar_sqrt": (("positive",), np.sqrt),
    "scalar_log": (("positive",), np.log),
    "abs": (("a",), np.abs),
    "atan": (("a",), np.arctan),
    "softplus": (("a",), lambda a: np.logaddexp(a, 0)),
    "relu": (("a",), lambda a: a * (a > 0)),
    "gelu": (("a",), gelu),
    "sigmoid": (("a",), special.expit),
    "tanh": (("a",), np.tanh),
    "silu": (("a",), lambda a: a * special.expit(a)),
    "leaky_relu": (("a", 0.2), lambda a, slope: np.maximum(a, slope * a)),
    "glu": (("a",), lambda a: a[:, :2] * special.expit(a[:, 2:])),
    "activation_backward": (("leaky_relu", "b", "a", {"slope": 0.2}), lambda _, b, a, __: np.where(a > 0, b, 0.2 * b)),
    "zeros": (((2, 3),), np.zeros),
    "zeros_like": (("a", (5,)), lambda _, shape: np.zeros(shape)),
    "constant": (([1.0, 2.0],), np.array),
    "cast": (("a", Precision.FP16), lambda a, _: np.float16(a)),
    "matmul": (("a", "b", True, False), lambda a, b, *_: a.T @ b),
    "transpose": (("a",), np.transpose),
    "permute": (("x", (2, 0, -1, 1)), np.transpose),
    "softmax": (("x", 1), special.softmax),
    "dropout": (("a", 0.5), lambda a, _: a),
    "layer_norm": (("a", None, "row", 0.1), lambda a, _, beta, eps: standardized(a, eps) + beta),
    "reshape": (("a", (2, 6)), np.reshape),
    "broadcast": (("row", (2, 4)), np.broadcast_to),
    "slice": (("a", -1, 1, 2), lambda a, *_: a[:, 1:3]),
    "concat": (("a", "b"), lambda *parts: np.concatenate(parts)),
    "sum": (("a", 0), np.sum),
    "mean": (("a", -1), np.mean),
    "max": (("a", 1), np.max),
    "bias_add": (("a", "row"), np.add),
    "sum_rows": (("a",), lambda a: a.sum(0)),
    "log_softmax": (("a",), lambda a: special.log_softmax(a, 1)),
    "nll_loss": (("a", "mask"), lambda a, mask: -(a * mask).sum() / 3),
    "embedding": (("ids", "a"), lambda ids, a: a[ids]),
    "rms_norm": (("a", "row", 0.1), lambda a, w, eps: a * w / np.sqrt((a * a).mean(1, keepdims=True) + eps)),
    "rope": (("q", 100.0, 7), None),
    "attention": (
        ("q", "kv", "kv", 0.3),
        lambda *qkv: jax.nn.dot_product_attention(*qkv[:3], scale=0.3, is_causal=True),
    ),
    "layout_convert": (("x", TensorLayout.NCHW), lambda x, _: x.transpose(0, 3, 1, 2)),
    "im2col": (("x", G), None),
    "im2col_with_extents": (("x", G, 2, 6), None),
    "col2im": (("cols", SHAPES["x"], G), None),
    "col2im_with_extents": (("cols", SHAPES["x"], G, 5, 3), None),
    "conv2d": (("x", "w", "beta", G), None),
    "maxpool2d": (("x", G), None),
    "maxpool2d_with_extents": (("x", G, 2, 6), None),
    "maxpool2d_backward": (("dy", "indices", SHAPES["x"], G), None),
    "avgpool2d": (("x", G), None),
    "avgpool2d_backward": (("dy", SHAPES["x"], G), None),
    "upsample2d": (("x", 2, 3), lambda x, h, w: x.repeat(h, 1).repeat(w, 2)),
    "upsample2d_backward": (("x", (2, 2, 1, 3), 2, 5), lambda x, *_: x.reshape(2, 2, 1, 10, 3).sum(3)),
    "spatial_mean": (("x",), lambda x: x.mean((1, 2))),
    "spatial_mean_backward": (("means", SHAPES["x"]), lambda dy, shape: np.broadcast_to(dy[:, None, None] / 20, shape)),
    "concat_channels": ((["x", "dx"],), lambda parts: np.concatenate(parts, -1)),
    "slice_channels": (("x", 1, 2), lambda x, *_: x[..., 1:]),
    "channel_affine": (("x", "gamma", "beta"), lambda x, gamma, beta: x * gamma + beta),
    "sum_channels": (("x",), lambda x: x.sum((0, 1, 2))),
    "batchnorm2d": (("x", "gamma", "beta", 0.01), None),
    "batchnorm2d_backward": (("dx", "x", "gamma", "beta", "inv_std"), None),
}
TESTED_BY_NAME = """
    graph compile argument_types save value to_dot input parameter like declare_like cast_into label dequantize
    attention_int8_hybrid
"""


def filled(arguments, table):
    return jax.tree.map(lambda x: table.get(x, x) if isinstance(x, str) else x, arguments)


def declared():
    g = GraphBuilder()
    return g, {name: g.input(x.shape, name, x.dtype) for name, x in DATA.items()}


def test_every_operation_has_its_definition_and_its_stated_type():
    g, inputs = declared()
    values = {name: getattr(g, name)(*filled(arguments, inputs)) for name, (arguments, _) in OPERATIONS.items()}
    results = g.compile(values)({}, DATA)
    of_ops = jax.jit(
        lambda data: {name: getattr(ops, name)(*filled(args, data)) for name, (args, f) in OPERATIONS.items() if not f}
    )(DATA)
    for name, (arguments, definition) in OPERATIONS.items():
        expected = definition(*filled(arguments, DATA)) if definition else of_ops[name]
        for value, result, right in zip(*map(jax.tree.leaves, (values[name], results[name], expected)), strict=True):
            assert (value.shape, value.dtype) == (result.shape, result.dtype) == (right.shape, result.dtype), name
            np.testing.assert_allclose(result, right, rtol=1e-5, atol=1e-5, err_msg=name)


def test_every_operation_is_loaded_as_it_was_built(tmp_path):
    g, inputs = declared()
    for name, (arguments, _) in OPERATIONS.items():
        getattr(g, name)(*filled(arguments, inputs))
    g.save(tmp_path / "graph")
    loaded = sx.graph.load(tmp_path / "graph")
    assert [(x.shape, x.dtype, x.layout) for x in loaded.graph().values] == [
        (x.shape, x.dtype, x.layout) for x in g.graph().values
    ]
    for node, original in zip(loaded.graph().nodes, g.graph().nodes, strict=True):
        assert (str(node), node.function, node.options) == (str(original), original.function, original.options)


def test_every_method_is_real_typed_and_covered():
    methods = dict(inspect.getmembers(GraphBuilder, lambda x: inspect.isfunction(x) and x.__name__[0] != "_"))
    assert set(methods) == {*OPERATIONS, *TESTED_BY_NAME.split()}
    assert all(method.__doc__ and "return" in method.__annotations__ for method in methods.values())


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("add", ("a", "row"), r"add\(a=a: float32\[3, 4\], b=row: float32\[4\]\): b must have the shape of a"),
        ("mul", ("a", "half"), "dtype of a"),
        ("add", ("a", 1.0), "b must be a Value"),
        ("add", ("a", "foreign"), "another graph"),
        ("add", ("x", "planar"), "layout"),
        ("select", ("row", "a", "b"), "condition must have the shape"),
        ("matmul", ("a", "b"), r"\(3, 4\) and \(3, 4\)"),
        ("matmul", ("a", "foreign"), "another graph"),
        ("matmul", ("a", "codes"), "pretransposed_rhs=True"),
        ("matmul", ("codes", "codes", True, ComputeBackend.NPU), "floating"),
        ("dequantize", ("a",), "INT8 or INT4 matrix"),
        ("bias_add", ("a", "gamma"), "columns=4"),
        ("bias_add", ("x", "gamma"), "rows, columns"),
        ("sum_rows", ("x",), "rows, columns"),
        ("log_softmax", ("x",), "rows, columns"),
        ("nll_loss", ("a", "half"), "dtype"),
        ("nll_loss", ("a", "means"), "shape"),
        ("accumulate", ("a", "half"), "dtype"),
        ("dynamic_scale", ("a", "row"), "one element"),
        ("dynamic_scale", ("half", "one"), "dtype"),
        ("scale", ("a", "one"), "known while the graph is built"),
        ("leaky_relu", ("a", 0.0), "slope"),
        ("leaky_relu", ("a", 1.0), "slope"),
        ("activation_backward", ("softmax", "a", "b"), "op must be one of"),
        ("glu", ("a", 0), "even"),
        ("layout_convert", ("a", TensorLayout.NCHW), "must have shape"),
        ("cast", ("ids", "float32"), "floating"),
        ("cast", ("a", Precision.INT8), "floating"),
        ("cast", ("a", "float64"), "64-bit mode"),
        ("cast_into", ("a", "row"), "same shape"),
        ("cast_into", ("a", "codes"), "floating"),
        ("cast_into", ("a", "computed"), "already has a producer"),
        ("permute", ("a", (0, 0)), "each of the 2 axes of x once"),
        ("permute", ("a", 1), "sequence"),
        ("softmax", ("a", 2), "out of bounds"),
        ("softmax", ("ids",), "floating"),
        ("dropout", ("a", 1.0), "rate must be in"),
        ("dropout", ("ids", 0.5), "floating"),
        ("layer_norm", ("a", "gamma"), "gamma must have shape"),
        ("reshape", ("a", (5, 2)), "12 elements"),
        ("slice", ("a", 1, 3, 2), "at most 4"),
        ("sum", ("a", 2), "out of bounds"),
        ("concat", ("a", "means"), "differ only"),
        ("im2col", ("a", G), "must have shape"),
        ("im2col", ("planar", G), "layout NHWC"),
        ("im2col", ("x", ConvGeometry.square(9)), "does not fit"),
        ("im2col_with_extents", ("x", G, 0, 1), "out_h"),
        ("col2im", ("a", SHAPES["x"], G), "cols must have shape"),
        ("col2im", ("cols", (4, 5, 3), G), "image_shape"),
        ("conv2d", ("x", "w", None, ConvGeometry.square(3)), "kernel_h=3"),
        ("conv2d", ("x", "w", "row", G), "bias"),
        ("maxpool2d", ("planar", G), "layout NHWC"),
        ("maxpool2d", ("x", ConvGeometry.square(9)), "does not fit"),
        ("avgpool2d", ("x", ConvGeometry.square(9)), "does not fit"),
        ("avgpool2d_backward", ("planar", SHAPES["x"], G), "layout NHWC"),
        ("upsample2d", ("x", 0, 1), "scale_h"),
        ("spatial_mean", ("planar",), "layout NHWC"),
        ("spatial_mean_backward", ("x", SHAPES["x"]), "batch, channels"),
        ("spatial_mean_backward", ("means", (2, 3)), "input_shape"),
        ("concat_channels", ([],), "at least one"),
        ("concat_channels", (["x", "dy"],), "differ only"),
        ("slice_channels", ("x", 2, 2), "3 channels"),
        ("channel_affine", ("x", "row", "beta"), "gamma"),
        ("sum_channels", ("a",), "must have shape"),
        ("batchnorm2d", ("x", "gamma", "beta", 0.0), "epsilon"),
        ("rms_norm", ("a", "gamma"), "weight"),
        ("rope", ("a", 100.0, 3), "batch, time, heads, dim"),
        ("rope", ("q", 100.0, -1), "position_offset must be at least 0"),
        ("attention", ("kv", "q", "q", 1.0), "must divide"),
        ("input", ((2, -1),), "at least 0"),
        ("parameter", ((2,), 3), "must be a string"),
    ],
)
def test_a_mistake_names_the_operation_and_adds_nothing(name, arguments, message):
    g, values = declared()
    values |= {"half": g.input((3, 4), Precision.FP16), "codes": g.input((3, 4), Precision.INT8)}
    values |= {"planar": g.input(SHAPES["x"], layout=TensorLayout.NCHW), "foreign": GraphBuilder().input((3, 4))}
    values["computed"] = g.relu(values["b"])
    before = repr(g), len(g.graph().constants)
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        getattr(g, name)(*filled(arguments, values))
    assert str(caught.value).startswith(f"{name}(")
    assert (repr(g), len(g.graph().constants)) == before


def test_declared_values_inherit_layout_and_lifetime():
    g = GraphBuilder()
    planar = g.layout_convert(g.input((1, 2, 3, 4), "x"), TensorLayout.NCHW)
    assert g.relu(planar).layout == g.zeros_like(planar).layout == g.like(planar).layout == TensorLayout.NCHW
    half = g.declare_like(planar, planar.shape, "float16", Lifetime.SCRATCH, "half")
    assert (half.name, half.lifetime, g.like(g.parameter(3)).lifetime) == ("half", "scratch", "parameter")
    g.cast_into(planar, half)
    x = np.linspace(0, 1, 24, dtype=np.float32).reshape(1, 2, 3, 4)
    np.testing.assert_array_equal(g.compile(g.layout_convert(half, TensorLayout.NHWC))({}, {"x": x}), np.float16(x))
    with pytest.raises(ValueError, match="each leaf needs its own"):
        g.parameter(3, "x")


def test_matmul_takes_the_arguments_of_either_api():
    g = GraphBuilder()
    a, b = g.input((2, 2)), g.input((5, 2))
    cactus = g.matmul(a, b, True, ComputeBackend.CPU), g.matmul(a, b, pretransposed_rhs=True)
    assert {x.shape for x in (*cactus, g.matmul(a, b, False, True))} == {(2, 5)}


@pytest.fixture(scope="module")
def squared_error():
    g = GraphBuilder()
    error = g.sub(g.sum(g.mul(g.input(4, "x"), g.parameter(4, "w")), 0), g.input((), "y"))
    g.input(9, "unused")
    return g.compile(g.mul(error, error))


def test_the_compiled_function_trains_under_jit_grad_and_vmap(squared_error):
    batch, optimizer = {"x": DATA["a"], "y": DATA["gamma"]}, sx.optim.adam(0.1)

    @jax.jit
    def step(parameters, state):
        loss, grads = jax.value_and_grad(lambda p: jax.vmap(squared_error, (None, 0))(p, batch).sum())(parameters)
        return *sx.optim.step(optimizer, parameters, grads, state), loss, grads

    carry = [start := {"w": jnp.zeros(4)}, optimizer.init(start)]
    np.testing.assert_allclose(step(*carry)[3]["w"], -2 * batch["y"] @ batch["x"], rtol=1e-5)
    for _ in range(400):
        *carry, loss, _ = step(*carry)
    assert loss < 1e-4


def test_the_compiled_function_leaves_no_trace_of_the_graph(squared_error):
    arguments = {"w": DATA["row"]}, {"x": DATA["row"], "y": np.float32(1)}
    operations = re.findall(r"stablehlo\.(\w+)", squared_error.lower(*arguments).as_text())
    assert operations == ["multiply", "constant", "reduce", "add", "subtract", "multiply"]


def test_the_compiled_function_checks_its_arguments(squared_error):
    row = DATA["row"]
    assert squared_error({"w": 0 * row}, {"x": row, "y": 3}) == 9
    for inputs, message in [
        ({"x": row}, "inputs must have an entry for y: float32[]"),
        ({"x": row[:1], "y": 0.0}, "x: float32[4] was given data of shape [1]"),
        ({"x": np.int32(row), "y": 0.0}, "was given an array of int32"),
        ({"x": [1.0] * 4, "y": 0.0}, "must be given an array"),
        (row, "must be a dict"),
    ]:
        with pytest.raises((TypeError, ValueError), match=re.escape(message)):
            squared_error({"w": row}, inputs)
    with pytest.raises(ValueError, match="another graph"):
        GraphBuilder().compile(GraphBuilder().input(1))


def test_a_long_chain_infers_each_type_once(monkeypatch):
    calls, eval_shape = [], jax.eval_shape
    monkeypatch.setattr(jax, "eval_shape", lambda *args: calls.append(args) or eval_shape(*args))
    g = GraphBuilder()
    x = g.input(2)
    for _ in range(5000):
        x = g.tanh(g.add(x, x))
    assert len(calls) == 2
