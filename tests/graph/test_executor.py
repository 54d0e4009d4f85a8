import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import sneppx_jax as sx
from sneppx_jax.graph import ComputeBackend, ConvGeometry, Executor, GraphBuilder, Lifetime, Precision

NPU = ComputeBackend.NPU


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def executed(g, data, **options):
    executor = Executor(g, **options)
    for leaf, array in data.items():
        executor.set_input(leaf, array)
    executor.execute()
    return executor


def chain():
    """`hidden = x * w` and `y = hidden + 1`."""
    g = GraphBuilder()
    hidden = g.mul(g.input(2, "x"), g.parameter(2, "w"))
    return g, hidden, g.scalar_add(hidden, 1.0)


@pytest.fixture
def compilations():
    seen = []

    def listen(event, *_, **__):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def test_the_cactus_matrix_product():
    graph = GraphBuilder()
    a, b = graph.input((128, 512), Precision.FP16), graph.input((512, 256), Precision.FP16)
    c = graph.matmul(a, b, False, ComputeBackend.CPU)
    a_data, b_data, executor = np.float16(normal(128, 512)), np.float16(normal(512, 256, seed=1)), Executor(graph)
    executor.set_input(a, a_data, Precision.FP16)
    executor.set_input(b, b_data.tobytes(), Precision.FP16)
    executor.execute()
    assert executor.get_output(c).dtype == np.float16
    np.testing.assert_allclose(executor.get_output(c), np.float64(a_data) @ np.float64(b_data), rtol=1e-3, atol=1e-3)


def test_integer_precisions_multiply_without_overflow():
    g = GraphBuilder()
    wide, narrow = g.input((1, 3), Precision.INT8), g.input((1, 3), Precision.INT4)
    products = [g.matmul(x, x, pretransposed_rhs=True) for x in (wide, narrow)]
    executor = executed(g, {wide: [[127, -128, 1]], narrow: bytes([0x87, 0x0F])})
    assert executor.get_output(narrow).tolist() == [[7, -8, -1]]
    assert [executor.get_output(x).item() for x in products] == [127**2 + 128**2 + 1, 49 + 64 + 1]
    with pytest.raises(ValueError, match="has 8, which int4 cannot hold"):
        executor.set_input(narrow, [[8, 0, 0]])
    with pytest.raises(ValueError, match="nothing reads as plain integers"):
        executor.set_grouped_scales(wide, 32, 1, [[1.0]])


def buffer_at(offset, size):
    raw = np.zeros(4 * size + 128, np.uint8)
    return raw[-raw.ctypes.data % 64 + offset :][: 4 * size].view(np.float32)


@pytest.mark.parametrize(("offset", "step"), [(0, 1), (4, 1), (0, 2)])
def test_external_memory_is_read_by_each_execute_and_set_input_copies(offset, step):
    g, hidden, y = chain()
    z, x, w, executor = g.relu(y), buffer_at(offset, 2 * step)[::step], buffer_at(0, 2), Executor(g)
    x[:], w[:] = 1, 2
    assert executor.set_external_input("x", x) == ((offset, step) == (0, 1))
    executor.set_input("w", w)
    w[:] = 99
    for number in (3, 5):
        x[:] = number
        executor.execute()
        seen = executor.get_output("x")
        x[:] = -1
        assert [executor.get_output(value)[1] for value in (hidden, y, z)] == [2 * number, *[2 * number + 1] * 2]
        assert seen[1] == number


def test_any_value_reads_as_it_was_at_the_last_execute():
    g, hidden, y = chain()
    executor = executed(g, {"x": [1, 2], "w": [3, 4]})
    executor.set_input("x", [0, 0])
    assert executor.get_output(hidden).tolist() == [3, 8]
    later = g.scale(y, 2.0)
    with pytest.raises(ValueError, match="added after the last execute"):
        executor.get_output(later)
    executor.execute()
    assert executor.get_output(later).tolist() == [2, 2]


def test_named_outputs_need_only_their_own_leaves():
    g, hidden, y = chain()
    g.add(y, g.input(2, "target"))
    executor = executed(g, {"x": [1, 2], "w": [3, 4]}, outputs=[y])
    assert executor.get_output(y).tolist() == [4, 9]
    with pytest.raises(ValueError, match="not among this executor's outputs"):
        executor.get_output(hidden)


def test_lifetimes_decide_what_a_reset_keeps():
    g, hidden, y = chain()
    gradient, scratch = (g.declare_like(y, 2, "float32", kind, kind) for kind in (Lifetime.GRADIENT, Lifetime.SCRATCH))
    total = g.accumulate(g.accumulate(gradient, y), scratch)
    executor = executed(g, {"x": [1, 2], "w": [3, 4], gradient: [0, 0], scratch: [10, 10]})
    executor.execute()
    executor.soft_reset()
    assert executor.get_output(gradient).tolist() == executor.get_output(total).tolist() == [28, 38]
    for value in (hidden, y):
        with pytest.raises(ValueError, match="after a reset"):
            executor.get_output(value)
    with pytest.raises(ValueError, match=r"no data for scratch: float32\[2\];"):
        executor.execute()
    executor.set_input(scratch, [0, 0])
    executor.execute()
    assert executor.get_output(gradient).tolist() == [32, 47]
    executor.hard_reset()
    for value in (total, y, "w", "x"):
        with pytest.raises(ValueError, match="no data"):
            executor.get_output(value)


def test_bad_calls_leave_the_executor_usable(tmp_path):
    g, hidden, y = chain()
    executor, foreign = Executor(g), GraphBuilder().input(2)
    executor.set_input("w", [3, 4])
    with pytest.raises(ValueError, match="before execute"):
        executor.get_output(y)
    with pytest.raises(ValueError, match=r"no data for x: float32\[2\];"):
        executor.execute()
    executor.set_input("x", [1, 2])
    for call, arguments, message in [
        (executor.set_input, ("x", np.ones((2, 1))), r"x: float32\[2\] was given data of shape \[2, 1\]"),
        (executor.set_input, ("x", b"1234"), "4 bytes"),
        (executor.set_input, ("x", ["1", "2"]), "numbers"),
        (executor.set_input, ("x", [1e60, 0]), "cannot hold"),
        (executor.set_input, ("x", [0, 0], Precision.FP16), "precision"),
        (executor.set_input, ("z", [0, 0]), "no leaf is called 'z'"),
        (executor.set_input, (hidden, [0, 0]), "computed"),
        (executor.set_input, (foreign, [0, 0]), "another graph"),
        (executor.set_external_input, ("x", np.zeros(2)), "float64"),
        (executor.set_external_input, ("x", [0, 0]), "NumPy array"),
        (executor.set_external_input, ("x", bytearray(4)), "4 bytes"),
        (executor.set_grouped_scales, ("w", 32, 1, [1.0]), "INT8 or INT4"),
        (executor.get_output, (foreign,), "another graph"),
        (executor.get_output, (2,), "must be a Value"),
        (executor.execute, (tmp_path / "absent" / "profile.txt",), "absent"),
    ]:
        with pytest.raises((TypeError, ValueError, OSError), match=message):
            call(*arguments)
    executor.execute()
    assert executor.get_output(y).tolist() == [4, 9]


def test_the_profile_has_a_row_for_each_node(tmp_path):
    g, hidden, y = chain()
    g.label(hidden, "two\nlines")
    executor = executed(g, {"x": [1, 2], "w": [3, 4]})
    executor.execute(tmp_path / "profile.txt")
    _, first, second, total = (line.split() for line in (tmp_path / "profile.txt").read_text().splitlines())
    assert [first[:3], second[:3]] == [["0", "mul", "cpu"], ["1", "scalar_add", "cpu"]]
    assert float(total[1]) == pytest.approx(float(first[3]) + float(second[3]), abs=0.2)
    assert executor.get_output(y).tolist() == [4, 9]


@pytest.mark.parametrize(
    ("precision", "group_size"), [(Precision.INT8, 32), (Precision.INT4, 64), (Precision.INT8, 80)]
)
def test_mapped_integers_with_grouped_scales(tmp_path, precision, group_size):
    rng, groups, x = np.random.default_rng(0), -(-80 // group_size), normal(2, 80)
    integers, scales = rng.integers(-8, 8, (5, 80), np.int8), np.float16(rng.uniform(0.5, 2, (5, groups)))
    save_file({"w": integers, "scales": scales}, path := tmp_path / "weights.safetensors")
    executor = Executor(g := GraphBuilder())
    w = executor.mmap_weights(path, "w", into=g.parameter((5, 80), "w", precision))
    y, floats = g.matmul(g.input(x.shape, "x"), w, pretransposed_rhs=True), g.dequantize(w)
    executor.set_input("x", x)
    with pytest.raises(TypeError, match="set_grouped_scales"):
        executor.execute()
    for size, count, message in [(16, 5, "multiple of 32"), (32, 2, "3 groups of 32"), (96, 1, "must have shape")]:
        with pytest.raises(ValueError, match=message):
            executor.set_grouped_scales(w, size, count, np.ones((2, 2)))
    for factor in (1, 2):
        executor.set_grouped_scales(w, group_size, groups, factor * scales.ravel())
        executor.execute()
        weights = integers * np.float32(factor * scales).repeat(group_size, 1)[:, :80]
        np.testing.assert_array_equal(executor.get_output(floats), weights)
        rounded = np.asarray(sx.quant.dequantize_cache(*sx.quant.quantize_cache(x)))
        np.testing.assert_allclose(executor.get_output(y), rounded @ weights.T, rtol=1e-5, atol=1e-4)
    with pytest.raises(ValueError, match="holds quantised weights"):
        g.transpose(w)


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8"])
@pytest.mark.parametrize("order", "CF")
def test_npy_files_of_any_order_declare_a_parameter(tmp_path, dtype, order):
    np.save(tmp_path / "table.npy", np.asarray(normal(2, 3), dtype, order))
    executor = Executor(g := GraphBuilder())
    table = executor.mmap_weights(tmp_path / "table.npy")
    assert g.parameters == {"table": table}
    np.testing.assert_array_equal(executor.get_output(table), normal(2, 3), strict=True)


def test_a_mapped_file_that_is_rewritten_is_refused_and_changes_no_output(tmp_path):
    path, weights = tmp_path / "w.npy", normal(64, 64)
    np.save(path, weights)
    executor = Executor(g := GraphBuilder())
    doubled = g.scale(executor.mmap_weights(path), 2.0)
    executor.execute()
    read = executor.get_output("w")
    np.save(path, np.zeros(3))
    np.testing.assert_array_equal(read, weights)
    with pytest.raises(ValueError, match="rewritten"):
        executor.execute()
    np.save(path, read + 1)
    executor.mmap_weights(path)
    path.unlink()
    executor.execute()
    np.testing.assert_array_equal(executor.get_output(doubled), 2 * (weights + 1))


def test_bad_weight_files_declare_nothing(tmp_path):
    np.save(tmp_path / "w.npy", normal(2, 3))
    np.save(tmp_path / "huge.npy", np.array([2**40]))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    save_file({"a": normal(2), "b": np.int8([1, 2])}, tmp_path / "two.safetensors")
    for name in ("w.npy", "two.safetensors"):
        (tmp_path / f"cut-{name}").write_bytes((tmp_path / name).read_bytes()[:-1])
        (tmp_path / f"empty-{name}").touch()
    executor = Executor(g := GraphBuilder())
    g.parameter(2, "w"), g.parameter(2, "b")
    for file, name, message in [
        *(
            (f"{fault}-{name}", None, "truncated|damaged")
            for fault in ("cut", "empty")
            for name in ("w.npy", "two.safetensors")
        ),
        ("objects.npy", None, "not a .npy file of numbers"),
        ("huge.npy", None, "cannot hold"),
        ("w.npy", None, r"shape \[2, 3\]"),
        ("two.safetensors", None, "name must be one of"),
        ("two.safetensors", "b", "their scales"),
        ("absent.npy", None, "absent.npy"),
    ]:
        with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
            executor.mmap_weights(tmp_path / file, name)
    assert len(g.graph().values) == 2


def test_the_npu_rounds_each_product_and_draws_noise_for_each_node():
    g, x, w = GraphBuilder(), normal(3, 8), normal(4, 8, seed=1)
    a, b = g.input(x.shape, "x"), g.parameter(w.shape, "w")
    first, second = (g.matmul(a, b, True, NPU) for _ in range(2))
    image, filters = g.reshape(a, (1, 1, 3, 8)), g.reshape(b, (4, 1, 1, 8))
    convolved = g.reshape(g.conv2d(image, filters, None, ConvGeometry(), backend=NPU), (3, 4))
    expected = np.float32(sx.photonic.linear_fprop(jnp.bfloat16(x), jnp.bfloat16(w)))
    executor = executed(g, {a: x, b: w})
    for value in (first, convolved):
        np.testing.assert_array_equal(executor.get_output(value), expected)

    noisy = g.compile([first, second], device=sx.photonic.Device(noise_std=0.01))
    with pytest.raises(ValueError, match="key"):
        noisy({"w": w}, {"x": x})
    one, other = noisy({"w": w}, {"x": x}, jax.random.key(0))
    assert 0 < np.abs(one - other).max() < 1
    executor = Executor(g, [first], device=sx.photonic.Device(noise_std=0.01))
    executor.set_input(a, x), executor.set_input(b, w), executor.execute(key=jax.random.key(0))
    np.testing.assert_array_equal(executor.get_output(first), one)


def test_each_matrix_on_the_npu_has_weight_errors_of_its_own():
    g = GraphBuilder()
    x, u, v = g.input((2, 8), "x"), g.parameter((8, 4), "u"), g.parameter((8, 4), "v")
    device = sx.photonic.Device(weight_noise_std=0.1, tcos=sx.photonic.Tcos((0.9,), (0.0,), 0.0))
    function = g.compile([g.matmul(x, w, backend=NPU) for w in (u, u, v)], device=device)
    first, again, other = function(dict.fromkeys("uv", normal(8, 4)), {"x": normal(2, 8, seed=1)})
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).max() > 0.1


def test_attention_and_quantised_products_run_on_the_tuned_kernels_or_the_npu():
    g, data = GraphBuilder(), {"q": normal(1, 3, 1, 4)}
    q, w = g.input((1, 3, 1, 4), "q"), g.parameter((2, 4), "w", Precision.INT8)
    weights = {"w": sx.quant.quantize(normal(2, 4), "int8")}
    cpu, npu = (g.compile([g.attention(q, q, q, 0.5, True, on), g.matmul(q, w, True, on)]) for on in ComputeBackend)
    assert [choice[:2] for choice in sx.ops.which_backend(cpu, weights, data)] == [
        ("attention", "cpu"),
        ("quant_matmul", "cpu"),
    ]
    for exact, emulated in zip(cpu(weights, data), npu(weights, data), strict=True):
        assert 1e-5 < np.abs(exact - emulated).max() < 0.05


def test_a_new_offset_or_cache_length_compiles_nothing(compilations):
    q, k, v = normal(1, 1, 2, 8), *normal(2, 1, 6, 1, 8, seed=1)
    (keys, k_scales), (values, v_scales) = cache = [sx.quant.quantize_cache(x) for x in (k, v)]
    k, v = (np.asarray(sx.quant.dequantize_cache(*x)) for x in cache)

    def build(length=None):
        g = GraphBuilder()
        length = g.input((), "length", "int32") if length is None else length
        query, new = g.rope(g.constant(q), 100.0, length), g.constant(q[:, :, :1])
        tensors = keys, values, k_scales, v_scales
        return g, query, g.attention_int8_hybrid(query, new, new, 0.5, length, *tensors, length, 1, 8, 4)

    g, query, y = build()
    reused = Executor(g, [query, y])
    for step, length in enumerate([2, 0, 5]):
        assert step != 1 or compilations
        compilations.clear()
        reused.set_input("length", length)
        reused.execute()
        anew, _, y_anew = build(length)
        seen_k, seen_v = (np.concatenate([x[0, :length, 0], q[0, :, 0]])[-4:] for x in (k, v))
        weights = np.exp(0.5 * np.asarray(reused.get_output(query))[0, 0] @ seen_k.T)
        for result in (reused.get_output(y), executed(anew, {}).get_output(y_anew)):
            np.testing.assert_allclose(np.asarray(result)[0, 0], weights @ seen_v / weights.sum(1)[:, None], atol=1e-5)
        assert step == 0 or not compilations
    reused.set_input("length", 7)
    reused.execute()
    assert np.isnan(reused.get_output(y)).all()
    with pytest.raises(ValueError, match="cache_len must be at most"):
        build(7)
