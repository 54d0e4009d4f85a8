"""Every backend of every kernel against float64, under every transform."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from tests.kernels import references
from tests.kernels.cases import EDGES, SMALL, TYPICAL
from tests.kernels.cases.attention import attention
from tests.kernels.cases.products import affine

TOLERANCES = {"float32": 2e-5, "bfloat16": 2e-2, "float16": 3e-3}
CANCELLED = 1e-13
"""The most that float64 leaves of terms near 1 whose sum is zero."""

pytestmark = pytest.mark.parametrize("backend", ["xla", "cpu"])


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def assert_close(actual, expected):
    """Each result is right, relative to its own largest value. One whose terms cancel to zero is held to their size."""
    chex.assert_trees_all_equal_shapes(actual, expected)
    for x, y in zip(jax.tree.leaves(actual), map(np.asarray, jax.tree.leaves(expected)), strict=True):
        size = np.abs(y).max(initial=0)
        tolerance = TOLERANCES[x.dtype.name] * (size if size > CANCELLED else 1)
        np.testing.assert_allclose(np.asarray(x, np.float64), y, rtol=0, atol=tolerance, equal_nan=False)


def check(transform, case, backend, args, jit=jax.jit):
    """`transform(kernel)` equals `transform(reference)` in float64."""
    actual = jit(transform(functools.partial(case.function, backend=backend)))(*args)
    with jax.enable_x64(), jax.numpy_rank_promotion("allow"), jax.default_device(jax.devices("cpu")[0]):
        expected = references.result(case.name, transform(case.reference), [np.asarray(x, np.float64) for x in args])
    assert {x.dtype for x in jax.tree.leaves(actual)} == {args[0].dtype}
    assert_close(actual, expected)


def pattern(x):
    """A direction that is exact in every dtype."""
    return ((np.arange(x.size) * 7 % 9 - 4) / 4).astype(x.dtype).reshape(x.shape)


def with_derivatives(f):
    """The plain call comes first, since a kernel without a derivative rule does not run under `jax.vjp`."""

    def run(*args):
        value, pullback = jax.vjp(f, *args)
        return f(*args), value, pullback(pattern(value)), jax.jvp(f, args, tuple(map(pattern, args)))[1]

    return run


def loss(f):
    return lambda *args: jnp.sin(f(*args)).sum()


def grad(f):
    return lambda *args: jax.grad(loss(f), range(len(args)))(*args)


@over(SMALL + TYPICAL + EDGES)
def test_values_and_first_derivatives(case, backend):
    check(with_derivatives, case, backend, case.arrays())


@pytest.mark.parametrize(
    ("case", "dtype"),
    [pytest.param(case, dtype, id=f"{case.name}-{dtype}") for case in TYPICAL for dtype in case.dtypes[1:]],
)
def test_half_precision(case, backend, dtype):
    check(with_derivatives, case, backend, case.arrays(jnp.dtype(dtype)))


def test_a_fused_activation_in_bfloat16(backend):
    case = affine("gelu", 9, 6, columns=19, activation="gelu")
    check(lambda f: f, case, backend, case.arrays(jnp.bfloat16))


TRANSFORMS = {
    "forward-over-reverse": lambda f: lambda *args: jax.hessian(loss(f), range(len(args)))(*args),
    "reverse-over-reverse": lambda f: grad(lambda *args: sum(jnp.sum(g * g) for g in grad(f)(*args))),
    "reverse-over-forward": lambda f: grad(lambda *args: jax.jvp(f, args, args)[1]),
    "jacobians": lambda f: lambda *args: (jax.jacfwd(f, 1)(*args), jax.jacrev(f, 0)(*args)),
    "remat": lambda f: grad(jax.checkpoint(f)),
    "scan": lambda f: grad(lambda x, *rest: jax.lax.map(lambda y: f(y, *rest), jnp.stack([x, 2 * x]))),
    "transposed-pullback": lambda f: (
        lambda *args: jax.linear_transpose(jax.vjp(f, *args)[1], f(*args))(tuple(map(pattern, args)))
    ),
}


@over(SMALL)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_compositions(case, backend, name):
    check(TRANSFORMS[name], case, backend, case.arrays())


@over(SMALL)
@pytest.mark.parametrize("mapped", ["first", "rest", "nested"])
def test_vmap_inside_and_outside_grad(case, backend, mapped):
    plain, stacked = case.arrays(), [jnp.moveaxis(x, 0, 1) for x in case.arrays(batch=(3,))]
    first, rest = (1,) + (None,) * (len(plain) - 1), (None,) + (1,) * (len(plain) - 1)
    axes = {"first": [first], "rest": [rest], "nested": [first, rest]}[mapped]
    args = [many if any(a[i] for a in axes) else one for i, (one, many) in enumerate(zip(plain, stacked, strict=True))]

    def vmap(f):
        return functools.reduce(jax.vmap, axes, f)

    check(lambda f: lambda *args: (vmap(grad(f))(*args), with_derivatives(vmap(f))(*args)), case, backend, args)


@over(SMALL)
def test_numpy_constants(case, backend):
    """A transform hands what it does not trace to the kernel's rules as it is."""
    first, *rest = case.arrays()
    constants = [np.asarray(x) for x in rest]

    def transform(f):
        def of_first(x):
            return f(x, *(constant.astype(x.dtype) for constant in constants))

        return jax.hessian(loss(of_first))

    check(transform, case, backend, [first], jit=lambda f: lambda x: f(np.asarray(x)))


def test_numpy_segment_ids_under_a_hessian(backend):
    case = attention("segments", 4, 4, heads=1, kv_heads=1, dim=2, batch=1, segment_ids=np.array([[0, 0, 1, 1]]))
    check(lambda f: jax.hessian(loss(lambda x: f(x, x, x))), case, backend, case.arrays()[:1])


@over(SMALL)
def test_eager_equals_jit(case, backend):
    f, args = with_derivatives(functools.partial(case.function, backend=backend)), case.arrays()
    assert_close(f(*args), jax.jit(f)(*args))
    with jax.disable_jit():
        assert_close(f(*args)[0], case.function(*args))


@over(SMALL)
@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_a_sharded_batch_stays_sharded(case, backend, mode):
    """Four examples of the first argument over two devices; the other arguments are shared."""
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit if mode == "explicit" else AxisType.Auto,))
    x, (_, *rest) = case.arrays(batch=(4,))[0], case.arrays()
    axes = (0,) + (None,) * len(rest)
    f = sharded = jax.vmap(functools.partial(case.function, backend=backend), axes)
    expected = jax.jit(lambda *args: (f(*args), grad(f)(*args)))(x, *rest)
    if mode == "manual":
        specs = (jax.P("data"),) + (jax.P(),) * len(rest)
        sharded = jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=jax.P("data"))
    args = (jax.device_put(x, NamedSharding(mesh, jax.P("data"))), *jax.device_put(rest, NamedSharding(mesh, jax.P())))
    with jax.set_mesh(mesh):
        program = jax.jit(lambda *args: (sharded(*args), grad(sharded)(*args))).lower(*args).compile()
        actual = program(*args)
    assert "all-gather" not in program.as_text()
    assert ("sneppx_" in program.as_text().replace("sneppx_jax", "").replace("sneppx_kernels", "")) == (
        backend == "cpu"
    )
    assert actual[0].addressable_shards[0].data.shape[0] == 2
    assert_close(actual, expected)
