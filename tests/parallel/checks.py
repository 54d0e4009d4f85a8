"""Comparisons of sharded and whole computations, for any mesh with a "model" axis and perhaps a "data" axis."""

import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from flax import nnx
from jax.sharding import AxisType

from sneppx_jax import sparse, zoo
from sneppx_jax.parallel import gather, shard
from sneppx_jax.ser import SERConfig, SERLayer

SIZES = {"vocab_size": 99, "hidden_size": 40, "intermediate_size": 96, "num_hidden_layers": 2}
FAMILIES = {
    # Three groups of heads, three blocks of hidden units and 99 tokens all need padding on two devices.
    "llama": {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 32, "tie_word_embeddings": True}
    | {"attention_bias": True, "mlp_bias": True},
    "deepseek": {"model_type": "deepseek_v2", "num_attention_heads": 4, "kv_lora_rank": 12, "q_lora_rank": 8}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16, "num_hidden_layers": 1}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1, "moe_intermediate_size": 64},
}
TOKENS = np.random.default_rng(0).integers(0, 99, (2, 5))


def decoder(family):
    rng = np.random.default_rng(1)

    def make(name, slot):
        return jax.device_put(np.float32(name.endswith("norm") + 0.2 * rng.standard_normal(slot.shape)))

    return zoo.Decoder(zoo.LLMConfig(**SIZES | FAMILIES[family]), make=make)


def collectives(program):
    """The kind and the shape of each array that devices exchange."""
    calls = re.findall(
        r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\(", program.as_text()
    )
    return [
        (kind, tuple(map(int, re.findall(r"\d+", shape))))
        for shapes, kind in calls
        for shape in re.findall(r"\[([\d,]*)\]", shapes)
    ]


def share(x):
    return x.addressable_shards[0].data.size / x.size


def batch_on(mesh, x):
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P("data" if "data" in mesh.shape else None)))


def compiled(function, *args):
    program = jax.jit(function).lower(*args).compile()
    return program, program(*args)


def assert_close(actual, expected, tolerance=1e-5):
    """Relative to the largest value of each array."""
    chex.assert_trees_all_equal_structs(actual, expected)
    for got, wanted in zip(*map(jax.tree.leaves, jax.device_get((actual, expected))), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(initial=1e-3))


def with_gradient(function):
    def loss(*args):
        result = function(*args)
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(result)), result

    return jax.grad(loss, has_aux=True)


def assert_only_activations_travel(program, mesh):
    """The matrices' shares have at least 32 rows and 40 columns, or the reverse."""
    moved = collectives(program)
    assert {kind for kind, _ in moved} == {"all-reduce", "all-gather"}
    assert {shape[-1] for kind, shape in moved if kind == "all-gather"} == {128}  # The padded logits.
    if "data" not in mesh.shape:
        assert max(math.prod(shape) for kind, shape in moved if kind == "all-reduce") < 32 * 40


def check_decoder(model, mesh):
    sharded, function = shard(model, mesh, "model"), with_gradient(lambda model, tokens: model(tokens))
    program, (gradient, logits) = compiled(function, sharded, batch_on(mesh, TOKENS))
    assert_close((gather(gradient), logits), jax.jit(function)(model, TOKENS), 1e-4)
    chex.assert_trees_all_equal(shard(gather(gradient), mesh, "model"), gradient)  # The padding gets none.
    assert_only_activations_travel(program, mesh)
    for tree in (sharded, gradient):
        for name in ("out", "mlp_up", "mlp_down"):
            assert share(tree.weights[1][name].get_value()) == 1 / mesh.shape["model"]


def check_generation(model, mesh):
    sharded, prompts = shard(model, mesh, "model"), [[1, 2, 3], [98]]
    steps = zoo.generate(sharded, prompts, 6, stop_tokens=())
    assert steps == zoo.generate(model, prompts, 6, stop_tokens=())
    assert len({*steps[0], *steps[1]}) > 2


def check_experts(mesh, divided, **options):
    """With `divided` false only the batch is sharded."""
    config = SERConfig(width=6, expert_width=14, num_experts=4, noise_std=0.1, **options)
    layer, rng = SERLayer(config, rngs=nnx.Rngs(0)), np.random.default_rng(0)
    x, mask = np.float32(rng.normal(size=(4, 25, 6))), rng.random((4, 25)) < 0.9
    function = with_gradient(lambda pair, mask: pair[0](pair[1], mask=mask, key=jax.random.key(1)))
    placed = shard(layer, mesh, "model") if divided else jax.device_put(layer, jax.NamedSharding(mesh, jax.P()))
    program, actual = compiled(function, (placed, batch_on(mesh, x)), batch_on(mesh, mask))
    assert_close(gather(actual), jax.jit(function)((layer, x), mask))
    assert share(actual[0][0].experts.w_in.get_value()) == (1 / mesh.shape["model"] if divided else 1)
    assert share(actual[1][0]) == 1 / mesh.shape.get("data", 1)
    # Apart from sums, only the counts of tokens that a capacity needs travel.
    moved = collectives(program)
    assert all(math.prod(shape) <= 5 * mesh.size for kind, shape in moved if kind != "all-reduce"), moved
    assert "data" in mesh.shape or not any(14 in shape for _, shape in moved)


def graph():
    """A hub that spans devices, empty rows at both ends, and an odd number of edges."""
    m = scipy.sparse.random_array((41, 41), density=0.1, rng=0, dtype=np.float32).tolil()
    m[17], m[[0, 1, 40]] = 1 + np.arange(41) % 3, 0
    m[20, 20], m = 1, m.tocsr()
    m.data[0] *= m.nnz % 2
    m.eliminate_zeros()
    return m


def check_sparse(mesh):
    whole = sparse.CSR.from_scipy(graph())
    A, x = shard(whole, mesh, "model"), np.float32(np.random.default_rng(0).normal(size=(41, 3)))

    def products(pair, A):
        A, x = A.with_values(pair[0]), pair[1]
        return A @ x[:, 0], A.T @ x, 40 * sparse.pagerank(A).ranks

    function = with_gradient(products)
    program, ((values, dx), results) = compiled(function, (A.values, x), A)
    assert_close(((np.asarray(values)[: A.nnz], dx), results), jax.jit(function)((whole.values, x), whole), 2e-5)
    assert_close(results[:2], (graph() @ x[:, 0], graph().T @ x))
    assert share(values) == share(A.values) == share(A.col_indices) == 1 / mesh.shape["model"]
    assert {kind for kind, _ in collectives(program)} == {"all-reduce"}
    assert {shape for _, shape in collectives(program)} <= {(), (41,), (41, 1), (41, 3)}


if __name__ == "__main__":  # A mesh of two axes takes more devices than the tests' own process has.
    jax.config.update("jax_num_cpu_devices", 4)
    for mode, check in (
        (AxisType.Explicit, lambda mesh: check_decoder(decoder("deepseek"), mesh)),
        (AxisType.Auto, lambda mesh: check_experts(mesh, divided=True)),
    ):
        check(jax.make_mesh((2, 2), ("data", "model"), (mode, mode)))
