"""Dense, grouped, quantised and photonic products, and the search for a nearest key."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import sneppx_jax as sx
from sneppx_kernels.nearest import rules as nearest_rules
from sneppx_kernels.photonic import rules as photonic_rules
from tests.kernels.cases.case import HUGE, Case, random_mask, straight_through, with_gain


def grouped(name, rows, inner, columns, sizes):
    def reference(x, w):
        ends = np.cumsum(np.maximum(np.array(sizes, np.int64), 0))
        member = np.searchsorted(ends, np.arange(rows), side="right")[:, None] == np.arange(len(sizes))
        return jnp.einsum("rg,ri,gic->rc", member.astype(x.dtype), x, w)

    function = functools.partial(sx.ops.grouped_matmul, group_sizes=np.array(sizes, np.int32))
    shapes = (rows, inner), (len(sizes), inner, columns)
    return Case(f"grouped-{name}", function, reference, shapes, (1.0, max(inner, 1) ** -0.5))


def linear(name, *shape, columns):
    return Case(f"linear-{name}", sx.ops.linear, jnp.matmul, (shape, (shape[-1], columns)), (1.0, 0.2))


def affine(name, *shape, columns, activation):
    def reference(x, w, bias):
        z = x @ w + bias
        return {None: z, "relu": jnp.maximum(z, 0), "gelu": jax.nn.gelu(z), "silu": z / (1 + jnp.exp(-z))}[activation]

    function = functools.partial(sx.ops.linear, activation=activation)
    return Case(f"affine-{name}", function, reference, (shape, (shape[-1], columns), (columns,)))


def nearest(name, rows, slots, dim, size=1.0):
    """The nearest key to each query, which is as sure a check as its index."""
    present = random_mask(slots) | (np.arange(slots) == slots - 1)
    first = (np.arange(rows) * 7 % slots).astype(np.int32)

    def reference(queries, keys):
        distances = ((queries[:, None] - keys) ** 2).sum(-1)
        eligible = present & (np.arange(slots) >= first[:, None])
        return jnp.asarray(keys)[jnp.where(eligible, distances, np.inf).argmin(1)]

    def function(queries, keys, backend=None):
        wide = [x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in (queries, keys)]
        index = nearest_rules.nearest(*wide, present, first, backend=backend)
        return (index[:, None] == np.arange(slots)[None]).astype(keys.dtype) @ keys

    return Case(f"nearest-{name}", function, reference, ((rows, dim), (slots, dim)), (size, size))


def photonic(name, *shapes, integer=False):
    """`x @ w.T` for matrices and `x * w` for vectors. Each float32 product is rounded."""

    def reference(x, w):
        x, w = (x[:, None], w[None]) if x.ndim == 2 else (x[:, None], w[:, None])
        products = x.astype(jnp.float32) * w.astype(jnp.float32)
        rounded = jnp.rint(products) if integer else jax.lax.reduce_precision(products, 8, 7)
        return straight_through(x * w, rounded).sum(-1)

    def function(x, w, backend=None):
        kernel = photonic_rules.multiply if x.ndim == 1 else functools.partial(photonic_rules.linear, transposed=True)
        return kernel(x, w, integer=integer, backend=backend)[0]

    scale = 3.0 if integer else 0.7
    return Case(f"photonic-{name}", function, reference, shapes, (scale, scale), ("float32", "bfloat16"))


def _as_int8(x):
    """What symmetric INT8 makes of each 32 channels."""
    groups = jnp.split(x.astype(jnp.float32), list(range(32, x.shape[-1], 32)), axis=-1)
    tops = [abs(group).max(-1, keepdims=True) for group in groups]
    return jnp.hstack([jnp.rint(group * (127 / top)) * (top / 127) for group, top in zip(groups, tops, strict=True)])


def stored(name, rows, inner, columns, precision, sizes=None):
    """The product with quantised weights, or with floats, of one matrix or of one for each group."""
    groups = 1 if sizes is None else len(sizes)
    floats = np.random.default_rng(6).normal(size=(groups, columns, inner)).astype(np.float32) * inner**-0.5
    member = np.searchsorted(np.cumsum(sizes or rows), np.arange(rows), side="right")[:, None] == np.arange(groups)

    @functools.cache
    def weights():
        with jax.ensure_compile_time_eval(), jax.enable_x64(False):
            stack = sx.quant.quantize(floats, precision) if precision else floats
            return stack, np.asarray(stack.dequantize() if precision else stack)

    def reference(x):
        rounded = straight_through(x, _as_int8(x)) if precision else x
        return jnp.einsum("rg,ri,gci->rc", member.astype(x.dtype), rounded, weights()[1].astype(x.dtype))

    def function(x, backend=None):
        where = {"index": np.int32(0)} if sizes is None else {"group_sizes": np.int32(sizes)}
        return sx.quant.matmul(x, weights()[0], **where, backend=backend)

    return Case(f"stored-{name}", function, reference, ((rows, inner),))


def extreme_codes(bits):
    """Every code is at an end of its range, where sums of products in 16 bits would saturate or wrap."""
    rng = np.random.default_rng(8)
    ends = np.int8([-(2 ** (bits - 1)), 2 ** (bits - 1) - 1])
    integers = rng.choice(ends, (40, 2)).repeat(32, axis=1)
    signs = rng.choice(np.float32([-1, 1]), (11, 2)).repeat(32, axis=1)

    def function(x, backend=None):
        weights = sx.quant.QuantizedWeights.from_groups(integers, np.full((40, 2), 2**-7, jnp.bfloat16), bits)
        return sx.quant.matmul(x * signs, weights, backend=backend)

    def reference(x):
        return (x * signs) @ (integers.T * 2**-7).astype(x.dtype)

    return Case(f"stored-extreme-int{bits}", function, reference, ((11, 1),), dtypes=("float32",))


SMALL = [
    grouped("small", 7, 3, 4, [2, 0, 4]),
    linear("small", 2, 3, 4, columns=5),
    affine("small", 2, 3, 4, columns=5, activation="silu"),
    nearest("small", 4, 6, 3),
    photonic("small", (3, 4), (5, 4)),
    with_gain(stored("small", 3, 5, 4, "int8")),
]

TYPICAL = [
    grouped("ragged", 601, 133, 291, [300, 0, 3, 250, 17]),
    linear("few-rows", 3, 70, columns=64),
    nearest("ragged", 77, 301, 19),
    photonic("ragged", (37, 133), (70, 133)),
    stored("int4-groups", 61, 133, 70, "int4", [30, 0, 3, 25]),
    extreme_codes(4),
    extreme_codes(8),
]

EDGES = [
    grouped("many-groups", 9, 32, 32, [1, 0, 0, 2] * 3),
    grouped("one-busy-group", 1100, 16, 7, [0, 1100, 0]),
    grouped("too-many-rows", 40, 5, 9, [30, 30, 30]),
    grouped("hostile-sizes", 40, 5, 9, [-HUGE, 7, -1, HUGE, HUGE]),
    grouped("all-empty", 6, 3, 3, [0, 0]),
    grouped("no-rows", 0, 3, 4, [0, 0]),
    grouped("no-inner", 5, 0, 4, [2, 3]),
    grouped("no-columns", 5, 3, 0, [2, 3]),
    grouped("no-groups", 5, 3, 4, []),
    linear("vector", 9, columns=1),
    linear("no-rows", 2, 0, 3, columns=4),
    linear("many-slabs", 301, 601, columns=300),
    linear("shares-of-rows", 9001, 20, columns=33),
    affine("gelu", 301, 70, columns=290, activation="gelu"),
    affine("relu", 3, 70, columns=19, activation="relu"),
    affine("bias-alone", 5, 0, columns=19, activation=None),
    nearest("large-keys", 9, 40, 5, size=1000.0),
    nearest("one-key", 3, 1, 4),
    photonic("integers", (5, 70), (9, 70), integer=True),
    photonic("vectors", (5003,), (5003,)),
    photonic("no-inner", (3, 0), (4, 0)),
    stored("int8-one-row", 1, 200, 33, "int8"),
    stored("int8-many-rows", 101, 64, 17, "int8"),
    stored("floats", 9, 70, 33, None, [2, 0, 6]),
]
