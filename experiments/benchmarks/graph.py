"""What the graph and the program executor cost, beside the same function written in JAX."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import sneppx_jax as sx
from experiments.benchmarks.harness import jitted, normal, race, report, with_backward
from sneppx_jax.graph import Executor, GraphBuilder

Arrays = dict[str, jax.Array]
SIZES = [(1, 16), (64, 128), (512, 512)]


def mlp(product: Callable[..., jax.Array]) -> Callable[[Arrays, Arrays], jax.Array]:
    return lambda p, inputs: product(jax.nn.relu(product(inputs["x"], p["w1"]) + p["b1"]), p["w2"]) + p["b2"]


def compare(rows: int, width: int) -> None:
    """JAX is written twice: with `ops.linear`, which is the same function, and with XLA's own product."""
    program, x, g = sx.npe.compile_mlp(width, 4 * width), normal(rows, width), GraphBuilder()
    p = {name: g.parameter(weight.shape, name) for name, weight in program.weights.items()}
    hidden = g.relu(g.bias_add(g.matmul(g.input(x.shape, "x"), p["w1"]), p["b1"]))
    y, executor, work = g.bias_add(g.matmul(hidden, p["w2"]), p["b2"]), Executor(g), f"{rows} x {width}"
    for name, data in {**program.weights, "x": x}.items():
        executor.set_input(name, data)

    def execute() -> jax.Array:
        executor.execute()
        return executor.get_output(y)

    functions = {
        "JAX": mlp(sx.ops.linear),
        "graph": g.compile(y),
        "NPE": lambda weights, inputs: sx.npe.run(program.replace(weights=weights), inputs["x"]).output,
        "JAX with @": mlp(jnp.matmul),
    }
    forward = {name: jitted(function, program.weights, {"x": x}) for name, function in functions.items()}
    seconds = race(forward | {"execute": execute}, rounds=5)
    report(f"MLP, {work}", seconds, f"execute adds {1e6 * (seconds['execute'] - seconds['JAX']):.1f} µs")
    arguments: list[Any] = [program.weights, {"x": x}]
    both = {name: with_backward(function, x, *arguments) for name, function in functions.items()}
    report(f"MLP, {work}, with backward", race(both, rounds=5))


def many_leaves(count: int = 200) -> None:
    g, data = GraphBuilder(), {f"w{number}": normal(4, seed=number) for number in range(count)}
    total, executor = g.zeros(4), Executor(g)
    for name, array in data.items():
        total = g.add(total, g.parameter(4, name))
        executor.set_input(name, array)

    def execute() -> jax.Array:
        executor.execute()
        return executor.get_output(total)

    seconds = race({"JAX": jitted(sum, list(data.values())), "execute": execute})
    report(f"A sum of {count} leaves", seconds, f"execute adds {1e6 * (seconds['execute'] - seconds['JAX']):.1f} µs")


def building(nodes: int, repeating: bool) -> None:
    """A node's type is inferred once for each operation, shapes and options."""
    g, start = GraphBuilder(), time.perf_counter()
    x = g.input((8, 8))
    for number in range(nodes):
        x = g.scale(x, 2.0 if repeating else 1 + 1 / (number + nodes))
    print(
        f"Building {nodes} nodes, {'all alike' if repeating else 'no two alike'}: {time.perf_counter() - start:.2f} s"
    )


if __name__ == "__main__":
    for size in SIZES:
        compare(*size)
    many_leaves()
    for count, alike in ((10_000, True), (100_000, True), (1_000, False), (10_000, False)):
        building(count, alike)
