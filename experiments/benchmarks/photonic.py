"""The photonic product against exact plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from experiments.benchmarks.harness import jitted, normal, race, report
from sneppx_jax import photonic

KEY = jax.random.key(0)


def plain(x: Array, w: Array, unroll: int) -> Array:
    """The fastest exact form that we found: an unrolled loop, which XLA fuses into one pass over the sums."""

    def add(total: Array, factors: tuple[Array, Array]) -> tuple[Array, None]:
        return total + lax.reduce_precision(jnp.outer(*factors), 8, 7), None

    factors = x.T.astype(jnp.float32), w.T.astype(jnp.float32)
    return lax.scan(add, jnp.zeros((len(x), len(w))), factors, unroll=unroll)[0].astype(jnp.bfloat16)


def products(rows: int, inner: int, columns: int) -> dict[str, float]:
    x, w = normal(rows, inner), normal(columns, inner, seed=1)
    operands = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)
    exact = {f"scan by {unroll}": jitted(functools.partial(plain, unroll=unroll), *operands) for unroll in (8, 16, 32)}
    ours = jitted(photonic.linear_fprop, *operands)
    for contender in exact.values():
        np.testing.assert_array_equal(contender().view(jnp.uint16), ours().view(jnp.uint16))
    others = {
        "float32 product": jitted(jnp.inner, x, w),
        "assumed device": jitted(
            lambda x, w, key: photonic.linear_fprop(x, w, device=photonic.ASSUMED, key=key), *operands, KEY
        ),
    }
    contenders = {"ours": ours, **exact, **others}
    return race(contenders, unchecked=list(contenders), rounds=3)


def main() -> None:
    for shape in (256, 1024, 1024), (1, 2048, 2048), (1000, 77, 10), (32, 64, 64):
        report("linear_fprop {} x {} x {}".format(*shape), products(*shape))


if __name__ == "__main__":
    main()
