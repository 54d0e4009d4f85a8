"""A batched query and write of a full bank, beside the matrix product of the queries and the keys alone."""

import functools

import jax.numpy as jnp
import numpy as np

from experiments.benchmarks.harness import Contender, jitted, normal, race, report, to_torch
from sneppx_jax import ops
from sneppx_jax.fm import MemoryBank

SHAPES = (256, 1024, 64), (2048, 1024, 128), (1024, 1024, 512), (1024, 16384, 128)


def main() -> None:
    for rows, capacity, dim in SHAPES:
        keys = normal(capacity, dim)
        bank = MemoryBank.create(capacity, dim).write(keys, keys)
        queries = keys[np.arange(rows) * 7 % capacity] + 0.5 * normal(rows, dim, seed=1)
        contenders: dict[str, Contender] = {
            "query": jitted(MemoryBank.query, bank, queries),
            "query on XLA": jitted(functools.partial(MemoryBank.query, backend="xla"), bank, queries),
            "XLA's product": jitted(jnp.dot, queries, keys.T),
            "our product": jitted(ops.linear, queries, keys.T),
            "PyTorch's product": functools.partial(to_torch(queries).matmul, to_torch(keys).T),
            "write": jitted(MemoryBank.write, bank, queries, queries),
        }
        seconds = race(contenders, unchecked=list(contenders)[2:], rounds=2)
        report(f"{rows} queries, capacity {capacity}, dim {dim}", seconds)


if __name__ == "__main__":
    main()
