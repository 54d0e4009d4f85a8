"""The forms of plain JAX that a GPU takes in place of the definitions, run on whatever device there is."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sneppx_jax as sx
from sneppx_kernels.rows import xla as rows
from sneppx_kernels.runtime import kernel
from sneppx_kernels.scatter.fixed_point import fixed_point_sums
from sneppx_kernels.scatter.rows import sum_rows
from tests.accelerators.test_conformance import with_gradients
from tests.kernels import cases
from tests.kernels.cases.case import Case
from tests.kernels.cases.products import grouped, stored
from tests.kernels.test_conformance import check, grad, over, with_derivatives

pytestmark = pytest.mark.accelerators


@pytest.fixture(autouse=True, scope="module")
def as_on_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "GPU_PLATFORMS", (*kernel.GPU_PLATFORMS, "cpu"))
        patch.setattr(rows, "_gather_labels", rows._select_labels)
        jax.clear_caches()
        yield
    jax.clear_caches()


def jit(function):
    """On a CPU, XLA would hand the sums over stored blocks to YNNPACK, which can crash on their seven axes."""
    only_products = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    return jax.jit(function, compiler_options=only_products if jax.default_backend() == "cpu" else None)


def embedding(name, size, ids):
    def reference(table):
        return jax.nn.one_hot(ids, size, dtype=table.dtype) @ table

    return Case(name, lambda table, backend: sx.ops.embedding(ids, table), reference, ((size, 3),))


EMBEDDINGS = [
    embedding("many-ids", 256, np.arange(600).astype(np.uint8).reshape(2, -1) | 129),
    embedding("many-rows", 50, np.int32([7, 49, 7, 0, 7])),
]
KERNELS = "grouped", "stored", "sparse-transposed", "sparse-matrix", "sparse-ell", "sparse-no", "cross_entropy-ragged"
LISTED = [case for case in cases.TYPICAL + cases.EDGES if case.name.startswith(KERNELS)]
DECODING = [
    stored("int4-rows", 5, 70, 40, "int4"),
    stored("int4-experts", 7, 70, 33, "int4", [0, 5, 0, 1]),
    stored("int8-parts", 1, 200, 9000, "int8"),
    stored("float-rows", 3, 70, 33, None),
]


@over(LISTED + DECODING + EMBEDDINGS)
def test_values_and_gradients(case):
    check(with_gradients, case, "xla", case.arrays(), jit)


@over([cases.NAMED["grouped-ragged"], DECODING[0], EMBEDDINGS[0]])
def test_bfloat16(case):
    check(with_gradients, case, "xla", case.arrays(jnp.bfloat16), jit)


@over([cases.NAMED["grouped-small"], cases.NAMED["sparse-small"], EMBEDDINGS[1]])
def test_second_derivatives_under_vmap(case):
    check(lambda f: jax.vmap(with_derivatives(lambda *args: grad(f)(*args)[0])), case, "xla", case.arrays(batch=(2,)))


def test_each_run_of_a_sweep_has_its_own_group_sizes():
    x, w = grouped("", 40, 3, 4, [0] * 5).arrays(batch=(2,))
    sizes = np.int32([[8, 8, 8, 8, 8], [0, 37, 0, 0, 1]])

    def run(backend, x, w, sizes):
        return grad(lambda x, w: sx.ops.grouped_matmul(x, w, sizes, backend=backend))(x, w)

    together = jax.jit(jax.vmap(lambda *args: run("xla", *args)))(x, w, sizes)
    for number in range(2):
        expected = jax.jit(grad(grouped("", 40, 3, 4, sizes[number]).reference))(x[number], w[number])
        for actual, wanted in zip(together, expected, strict=True):
            np.testing.assert_allclose(actual[number], wanted, atol=1e-4)


sums = jax.jit(fixed_point_sums, static_argnums=(2, 3))


@pytest.mark.parametrize(("dtype", "precise"), [("float32", False), ("float32", True), ("float64", False)])
def test_sums_are_accurate_at_any_scale_and_the_same_in_any_order(dtype, precise):
    rng = np.random.default_rng(0)
    info = np.finfo(dtype)
    scales = np.array([info.tiny * 2**30, 1, info.max / 2**12])
    targets = rng.integers(4, size=3000, dtype=np.int32)  # Target 3 is dropped.
    terms = (rng.normal(size=3000) * 2.0 ** rng.integers(-12, 4, 3000) * scales[targets % 3]).astype(dtype)[:, None]
    order = rng.permutation(3000)
    with jax.enable_x64(dtype == "float64"):
        actual = np.asarray(sums(terms, targets, 3, precise))
        assert actual.tobytes() == np.asarray(sums(terms[order], targets[order], 3, precise)).tobytes()
    exact = [math.fsum(terms[targets == target, 0]) for target in range(3)]
    np.testing.assert_allclose(actual[:, 0], exact, rtol=2 * info.eps)


def test_a_precise_sum_keeps_what_is_left_when_large_terms_cancel():
    terms = np.float32([2.0**80, 3, -(2.0**80)])[:, None]
    assert sums(terms, np.zeros(3, np.int32), 1, True).item() == 3


def test_sums_of_the_largest_and_of_non_finite_terms():
    inf, nan, most = np.inf, np.nan, np.finfo(np.float32).max
    pairs = np.float32([[inf, -1], [-inf, -inf], [inf, -inf], [nan, inf], [most, most], [most, -most / 2], [0, 0]])
    with jax.numpy_dtype_promotion("strict"):
        actual = sums(pairs.reshape(-1, 1), np.arange(14, dtype=np.int32) // 2, 7, False)
    np.testing.assert_array_equal(actual[:, 0], np.float32([inf, -inf, nan, nan, inf, most / 2, 0]))


def test_ids_outside_the_result_are_dropped():
    terms = np.complex64([1, 2j, 4, 8, 16])[:, None]
    assert sum_rows(terms, np.int32([1, 1, -1, 2, 2**31 - 1]), 2)[:, 0].tolist() == [0, 1 + 2j]
