"""Lower the public functions for GPUs and TPUs, and assemble each Triton kernel for each card."""

import functools
import importlib
import re
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct
from jax.sharding import AxisType, NamedSharding

import sneppx_jax as sx
from sneppx_kernels.attention.cached import rules as cached_attention
from sneppx_kernels.attention.operands import Cache
from tests.accelerators import programs
from tests.kernels.cases import NAMED
from tests.kernels.test_conformance import grad, over

pytestmark = pytest.mark.accelerators

PLATFORMS = {"triton": "cuda", "pallas": "tpu"}
PASSES = {"attention", "attention_dq", "attention_dkv"}


def lower(function, *args, backend="triton"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(PLATFORMS[backend],)).as_text()


@pytest.fixture
def assemble(card, monkeypatch, tmp_path):
    """Lower a function for a card, turn the PTX that jax-triton embeds into cubins, and name the kernels."""
    library, gpu = map(importlib.import_module, ("jax_triton.triton_lib", "sneppx_kernels.runtime.gpu"))
    knobs, compile_ = importlib.import_module("triton").knobs.nvidia, library.compile_ttir_inplace
    kernels = []
    monkeypatch.setattr(library, "_COMPILED_KERNEL_CACHE", {})
    monkeypatch.setattr(library, "compile_ttir_inplace", lambda *args: kernels.append(compile_(*args)) or kernels[-1])

    def run(capability, function, *args, optimized=False):
        """Optimising takes ten times as long. It shows whether a kernel's values fit its registers."""
        card(capability)
        kernels.clear()
        assert "@triton_kernel_call" in lower(function, *args)
        ptxas = (knobs.ptxas_blackwell if capability >= 100 else knobs.ptxas).path
        for kernel in kernels:
            assert kernel.shared_mem_bytes <= gpu.SHARED_BYTES[gpu.family()], kernel.name
            assert not re.search(r"\b(atom|red)\.(global|shared|relaxed|acq)", kernel.binary), "an atomic operation"
            source, cubin = tmp_path / "kernel.ptx", tmp_path / "kernel.cubin"
            source.write_text(kernel.binary)
            target = re.search(rf"\.target (sm_{capability}a?)", kernel.binary)[1]
            options = [f"--gpu-name={target}", f"--opt-level={3 if optimized else 0}", "--verbose"]
            log = subprocess.run([ptxas, *options, source, "-o", cubin], check=True, capture_output=True, text=True)
            assert cubin.read_bytes().startswith(b"\x7fELF")
            if optimized:
                check_registers(kernel, log.stderr)
        return {kernel.name for kernel in kernels}

    return run


def check_registers(kernel, log):
    threads = int(re.search(r"\.reqntid (\d+)", kernel.binary)[1])
    assert threads * int(re.search(r"Used (\d+) registers", log)[1]) <= 65536, log
    assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 8, log  # One prefill tiling spills 8 on sm_120.
    assert "Performance Loss" not in log, log  # The tensor cores' instructions would run one by one.


# A row of the table of block sizes each, at its widest heads. The 16-bit rows serve both dtypes.
ROWS = [(75, "float16", 128), (75, "float32", 128)] + [
    (family, *row)
    for family in (80, 90)
    for row in (("bfloat16", 128), ("float16", 256), ("float32", 128), ("float32", 256))
]


def test_every_row_of_the_table_is_compiled():
    table = importlib.import_module("sneppx_kernels.attention.triton").TILINGS
    assert {(family, jnp.dtype(dtype).itemsize, dim) for family, dtype, dim in ROWS} == set(table)


@pytest.mark.parametrize(("family", "dtype", "dim"), ROWS)
def test_attention_compiles(assemble, family, dtype, dim):
    """A mask and segments take the most shared memory. Without them there is a second loop, for inner blocks."""
    q, k = ShapeDtypeStruct((2, 1024, 4, dim), dtype), ShapeDtypeStruct((2, 1024, 2, dim), dtype)
    options = {"mask": ShapeDtypeStruct((1024, 1024), bool), "segment_ids": ShapeDtypeStruct((2, 1024), "int32")}

    def everything(options, q, k, v):
        attention = functools.partial(sx.ops.attention, causal=True, backend="triton")
        plain = grad(attention)(q, k, v) if dim == 128 and dtype != "float32" else ()
        return plain, grad(functools.partial(attention, **options))(q, k, v), attention(q[:, :1], k, v)

    assert assemble(family, everything, options, q, k, k) == {*PASSES, "attention_decode"}


def with_every_option(backend, bias, q, k, v):
    """The gradients with a float32 bias and a mask, which take the most memory in a kernel, and with dropout."""

    def attention(bias, q, k, v):
        options = {"mask": bias < 1, "softcap": 30.0, "dropout_rate": 0.1, "key": jax.random.key(0), "return_lse": True}
        out, lse = sx.ops.attention(q, k, v, bias=bias, causal=True, backend=backend, **options)
        return out + lse[..., None]

    return grad(attention)(bias, q, k, v), attention(bias[:, :1], q[:, :1], k, v)


def test_attention_options_compile(assemble):
    """For sm_80, which has large blocks and little shared memory."""
    q, bias = ShapeDtypeStruct((2, 1024, 4, 128), "bfloat16"), ShapeDtypeStruct((4, 1024, 1024), "float32")
    kernels = assemble(80, functools.partial(with_every_option, "triton"), bias, q, q, q)
    assert kernels == {*PASSES, "attention_dbias", "attention_decode"}


@pytest.mark.parametrize("rows", [1, 1000])
def test_attention_options_lower_for_a_tpu(rows):
    q, bias = ShapeDtypeStruct((2, 1000, 4, 128), "bfloat16"), ShapeDtypeStruct((4, rows, 1000), "bfloat16")
    text = lower(functools.partial(with_every_option, "pallas"), bias, q, q, q, backend="pallas")
    assert set(re.findall(r'kernel_name = "sneppx_(\w+)"', text)) == {*PASSES, "attention_dbias"}


@pytest.mark.parametrize(
    ("family", "dtype", "stored", "dim"),
    [
        (75, "float16", "int8", 128),
        (80, "float32", "int8", 256),
        (90, "bfloat16", "int8", 128),
        (90, "float16", "float32", 256),
    ],
)
def test_decoding_from_a_cache_compiles(assemble, family, dtype, stored, dim):
    q, k = ShapeDtypeStruct((2, 1, 8, dim), dtype), ShapeDtypeStruct((2, 1, 2, dim), dtype)
    cache = ShapeDtypeStruct((2, 3, 32768, 2, dim), stored)
    scales = ShapeDtypeStruct((2, 3, 32768, 2, dim // 32), "float32") if stored == "int8" else None
    number = ShapeDtypeStruct((2,), "int32")
    function = functools.partial(cached_attention.attention, scale=0.1, window=None, backend="triton")
    assert assemble(family, function, q, k, k, Cache(cache, cache, scales, scales, number, number)) == {
        "cached_attention"
    }


@pytest.mark.parametrize(("family", "dtype"), [(75, "float32"), (80, "float64"), (90, "bfloat16")])
def test_sparse_products_compile(assemble, family, dtype):
    def everything(A, ell, x, xs):
        spmv = functools.partial(sx.sparse.spmv, backend="triton")
        vectors = [spmv(A, x, kernel=kernel) for kernel in ("scalar_csr", "vector_csr", "merge_path")]
        gradients = grad(lambda values, xs: spmv(A.with_values(values), xs))(A.values, xs)
        return vectors, spmv(ell, x), gradients

    with jax.enable_x64(dtype == "float64"):
        A = sx.sparse.CSR.from_dense(np.tri(100)).astype(dtype)
        dense = ShapeDtypeStruct((100,), dtype), ShapeDtypeStruct((100, 70), dtype)
        kernels = assemble(family, everything, A, sx.sparse.ELL.from_csr(A), *dense)
    assert kernels == {"spmv_rows", "spmv_sample", "spmv_merge_split", "spmv_merge", "spmv_merge_carries"}


@pytest.fixture
def assemble_all_blocks(assemble, monkeypatch):
    """Like `assemble`, optimised, and with each of the block sizes that a package offers for the call."""

    def run(package, capability, function, *args):
        module = importlib.import_module(f"sneppx_kernels.{package}.triton")
        offered = module.block_sizes
        untried = None

        def next_untried(*operands, **params):
            nonlocal untried
            untried = untried or list(offered(*operands, **params))
            return untried[:1]

        monkeypatch.setattr(module, "block_sizes", next_untried)
        kernels = set()
        while untried != []:
            kernels |= assemble(capability, function, *args, optimized=True)
            untried.pop(0)
        monkeypatch.setattr(module, "block_sizes", offered)
        return kernels

    return run


# Each row of the tables of block sizes, and both designs of Blackwell.
PRODUCT_ROWS = [(75, "float16"), (75, "float32"), (80, "float16"), (80, "float32"), (90, "bfloat16"), (90, "float32")]
PRODUCT_ROWS += [(100, "bfloat16"), (120, "bfloat16")]


@pytest.mark.parametrize(("capability", "dtype"), PRODUCT_ROWS)
def test_the_grouped_product_compiles(assemble_all_blocks, capability, dtype):
    def with_gradient(x, w, sizes):
        y, pullback = jax.vjp(lambda w: sx.ops.grouped_matmul(x, w, sizes, backend="triton"), w)
        return pullback(y)

    _, x, w, sizes = programs.experts(dtype)
    kernels = assemble_all_blocks("grouped_matmul", capability, with_gradient, x, w, sizes)
    assert kernels == {"grouped_product", "grouped_outer"}


@pytest.mark.parametrize(("capability", "dtype"), PRODUCT_ROWS)
def test_products_with_stored_weights_compile(assemble_all_blocks, capability, dtype):
    precision = "int8" if dtype == "float32" else "int4"
    product = functools.partial(sx.quant.matmul, backend="triton")
    expected = {16: "quant_prefill", 4096: "quant_prefill"}
    if capability in (75, 90, 120):  # Decoding has the same blocks on all later cards.
        expected[4] = "quant_decode"
    for rows, kernel in expected.items():
        _, x, weights = programs.quantised_product(dtype, precision, rows)
        assert assemble_all_blocks("quant_matmul", capability, product, x, weights) == {kernel}
    x, floats = ShapeDtypeStruct((1, 4096), dtype), ShapeDtypeStruct((4096, 4096), dtype)
    assert assemble_all_blocks("quant_matmul", capability, product, x, floats) == {"grouped_product"}


@pytest.mark.parametrize(("capability", "dtype"), [(75, "float16"), (90, "float32"), (100, "bfloat16")])
def test_the_scan_compiles(assemble_all_blocks, capability, dtype):
    x = ShapeDtypeStruct((2, 8192, 256), dtype)
    function = programs.with_gradients(functools.partial(sx.ops.linear_scan, backend="triton"), 2)
    assert assemble_all_blocks("scan", capability, function, x, x) == {"scan_segments", "scan_forward", "scan_backward"}


@pytest.mark.parametrize("capability", [100, 120])
def test_attention_and_sparse_products_compile_for_blackwell(assemble, capability):
    q = ShapeDtypeStruct((2, 1024, 4, 128), "bfloat16")
    A = sx.sparse.CSR.from_dense(np.tri(100, dtype=np.float32))

    def everything(q, x):
        attention = functools.partial(sx.ops.attention, causal=True, backend="triton")
        return grad(attention)(q, q, q), attention(q[:, :1], q, q), sx.sparse.spmv(A, x, backend="triton")

    kernels = assemble(capability, everything, q, ShapeDtypeStruct((100,), "float32"))
    assert kernels == {*PASSES, "attention_decode", "spmv_rows"}


def test_a_transposed_sparse_product_is_not_sorted(card):
    card(90)
    A = sx.sparse.CSR.from_dense(np.tri(100, dtype=np.float32))
    text = lower(lambda A, x: sx.sparse.spmv(A.T, x, backend="triton"), A, ShapeDtypeStruct((100,), "float32"))
    assert "stablehlo.sort" not in text


@pytest.mark.parametrize("backend", PLATFORMS)
@over([NAMED["attention-small"], NAMED["sparse-small"]])
def test_gradients_under_vmap_lower_in_x64_mode(card, case, backend):
    card(90)
    first, *rest = case.arrays(jnp.float16)
    function = jax.vmap(grad(functools.partial(case.function, backend=backend)), (0,) + (None,) * len(rest))
    with jax.enable_x64():
        text = lower(function, jnp.stack([first] * 3), *rest, backend=backend)
    passes = 2 if (case.name, backend) == ("sparse-small", "triton") else 3  # Its transposed product is XLA's.
    assert text.count("@triton_kernel_call" if backend == "triton" else "@tpu_custom_call") >= passes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pallas_lowers_at_full_size(dtype):
    q, k = ShapeDtypeStruct((2, 4000, 8, 256), dtype), ShapeDtypeStruct((2, 4000, 2, 256), dtype)
    mask, ids = ShapeDtypeStruct((4000, 4000), bool), ShapeDtypeStruct((2, 4000), "int32")
    A = sx.sparse.CSR.from_dense(np.tri(300, dtype=np.float32)).astype(dtype).optimize("pallas")

    def everything(mask, ids, q, k, A, xs):
        attention = functools.partial(sx.ops.attention, window=999, mask=mask, segment_ids=ids, backend="pallas")
        product = grad(lambda values, xs: sx.sparse.spmv(A.with_values(values), xs, backend="pallas"))
        return grad(attention)(q, k, k), product(A.values, xs)

    text = lower(everything, mask, ids, q, k, A, ShapeDtypeStruct((300, 600), dtype), backend="pallas")
    assert set(re.findall(r'kernel_name = "sneppx_(\w+)"', text)) == {*PASSES, "spmv", "spmv_sample"}


@pytest.mark.parametrize("backend", PLATFORMS)
@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_each_device_gets_a_kernel_for_its_own_share(card, backend, mode):
    card(90)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit if mode == "explicit" else AxisType.Auto,))
    q = ShapeDtypeStruct((6, 128, 1, 128), "bfloat16", sharding=NamedSharding(mesh, jax.P("data")))
    function = functools.partial(sx.ops.attention, backend=backend)
    if mode == "manual":
        function = jax.shard_map(function, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    (call,) = re.findall(r"@(?:triton_kernel_call|tpu_custom_call).*", lower(function, q, q, q, backend=backend))
    assert "tensor<3x" in call
    assert "tensor<6x" not in call
