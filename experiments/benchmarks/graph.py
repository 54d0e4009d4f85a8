"""What the graph and the program executor cost, beside the same function written in JAX."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

import sneppx_jax as sx
from experiments.benchmarks.harness import jitted, normal, race, report, with_backward
from sneppx_jax.graph import Executor, GraphBuilder

Arrays = dict[str, jax.Array]
SIZES = [(1, 16), (64, 128), (512, 512)]


def mlp(product: Callable[..., jax.Array]) -> Callable[[Arrays, Arrays], jax.Array]:
    def forward(weights: Arrays, inputs: Arrays) -> jax.Array:
        hidden = jax.nn.relu(product(inputs["x"], weights["w1"]) + weights["b1"])
        return product(hidden, weights["w2"]) + weights["b2"]

    return forward


def compare(rows: int, width: int) -> None:
    """JAX is written twice: with `ops.linear`, which is the same function, and with XLA's own product."""
    work = f"{rows} x {width}"
    program = sx.npe.compile_mlp(width, 4 * width)
    x = normal(rows, width)

    g = GraphBuilder()
    p = {name: g.parameter(weight.shape, name) for name, weight in program.weights.items()}
    hidden = g.relu(g.bias_add(g.matmul(g.input(x.shape, "x"), p["w1"]), p["b1"]))
    y = g.bias_add(g.matmul(hidden, p["w2"]), p["b2"])
    executor = Executor(g)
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
    arguments: list = [program.weights, {"x": x}]
    both = {name: with_backward(function, x, *arguments) for name, function in functions.items()}
    report(f"MLP, {work}, with backward", race(both, rounds=5))


def many_leaves(count: int = 200) -> None:
    data = {f"w{number}": normal(4, seed=number) for number in range(count)}
    g = GraphBuilder()
    executor = Executor(g)
    total = g.zeros(4)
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
    start = time.perf_counter()
    g = GraphBuilder()
    x = g.input((8, 8))
    for number in range(nodes):
        x = g.scale(x, 2.0 if repeating else 1 + 1 / (number + nodes))
    seconds = time.perf_counter() - start
    kind = "all alike" if repeating else "no two alike"
    print(f"Building {nodes} nodes, {kind}: {seconds:.2f} s")


if __name__ == "__main__":
    for size in SIZES:
        compare(*size)
    many_leaves()
    for count, alike in ((10_000, True), (100_000, True), (1_000, False), (10_000, False)):
        building(count, alike)
