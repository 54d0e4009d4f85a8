"""One quantised Llama layer, built in the graph and run token by token over an INT8 cache, beside the zoo's.

Run `python -m experiments.graph_decoder`.
"""

import tempfile
from typing import Literal

import jax
import numpy as np

import sneppx_jax as sx
from sneppx_jax.graph import Executor, GraphBuilder, Precision, Value

CONFIG = sx.zoo.LLMConfig(
    vocab_size=50,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
)
CACHE = "keys", "values", "key_scales", "value_scales"


def build(c: sx.zoo.LLMConfig, capacity: int, precision: Precision) -> tuple[GraphBuilder, Value, Value, Value]:
    """The graph, and the next hidden state, key and value of one token. Parameters have the zoo's names."""
    g, heads, kv_heads, dim = GraphBuilder(), c.num_attention_heads, c.num_key_value_heads, c.head_dim

    def linear(x: Value, name: str, out: int) -> Value:
        return g.matmul(x, g.parameter((out, x.shape[-1]), name, precision), pretransposed_rhs=True)

    def norm(x: Value, name: str) -> Value:
        return g.rms_norm(x, g.parameter(c.hidden_size, name), c.rms_norm_eps)

    x, position = g.input((1, c.hidden_size), "x"), g.input((), "position", "int32")
    keys, values = (g.input((1, capacity, kv_heads, dim), name, Precision.INT8) for name in CACHE[:2])
    key_scales, value_scales = (g.input((1, capacity, kv_heads, -(-dim // 32)), name) for name in CACHE[2:])

    count = heads + 2 * kv_heads
    qkv = g.reshape(linear(norm(x, "attention_norm"), "qkv", count * dim), (1, 1, count, dim))
    q, k = (g.rope(g.slice(qkv, 2, *part), c.rope_theta, position) for part in ((0, heads), (heads, kv_heads)))
    v = g.slice(qkv, 2, heads + kv_heads, kv_heads)
    mixed = g.attention_int8_hybrid(
        q, k, v, c.softmax_scale, position, keys, values, key_scales, value_scales, position, kv_heads, dim
    )
    x = g.add(x, linear(g.reshape(mixed, (1, heads * dim)), "out", c.hidden_size))

    both = linear(norm(x, "mlp_norm"), "mlp_up", 2 * c.intermediate_size)
    gate, up = (g.slice(both, -1, start, c.intermediate_size) for start in (0, c.intermediate_size))
    return g, g.add(x, linear(g.multiply(g.silu(gate), up), "mlp_down", c.hidden_size)), k, v


def logits_of_the_graph(model: sx.zoo.Decoder, tokens: np.ndarray, precision: Precision) -> np.ndarray:
    """The embedding and the head are the zoo's."""
    (g, y, k, v), (ends, stack) = build(model.config, len(tokens), precision), model.arrays()
    executor, hidden = Executor(g, [y, k, v]), []
    for name, weights in jax.tree.map(lambda x: np.asarray(x)[0], stack).items():
        executor.set_input(name, jax.device_put(weights))
    cache = [np.zeros(g.inputs[name].shape, g.inputs[name].dtype) for name in CACHE]
    for name, array in zip(CACHE, cache, strict=True):
        executor.set_external_input(name, array)

    embedding = ends["embedding"]
    assert isinstance(embedding, sx.quant.QuantizedWeights)
    for position, x in enumerate(np.asarray(embedding.dequantize())[tokens]):
        executor.set_input("x", x[None])
        executor.set_input("position", position)
        executor.execute()
        for integers, scales, new in zip(cache[:2], cache[2:], (k, v), strict=True):
            integers[:, [position]], scales[:, [position]] = sx.quant.quantize_cache(executor.get_output(new))
        hidden.append(executor.get_output(y))
    return np.asarray(jax.jit(sx.zoo.Decoder.logits)(model, np.concatenate(hidden)))


def logits_of_the_zoo(model: sx.zoo.Decoder, tokens: np.ndarray) -> np.ndarray:
    cache, rows = model.init_cache(1, len(tokens), "int8"), []
    (store,) = cache.stores
    assert store.v is not None
    cache = cache._replace(
        stores=(store._replace(k=store.v, k_scales=store.v_scales),)
    )  # The graph's keys are INT8 too.
    for token in tokens:
        logits, cache = model.extend(np.array([[token]]), cache)
        rows.append(np.asarray(logits)[0, 0])
    return np.stack(rows)


def largest_difference(quantize: Literal["int8", "int4"]) -> float:
    """Between the two sets of logits, as a share of the largest one, for a model with random weights."""
    rng = np.random.default_rng(0)
    floats = sx.zoo.Decoder(
        CONFIG, make=lambda _, slot: rng.normal(0, 0.2 if slot.columns else 1, slot.shape).astype("f4")
    )
    with tempfile.TemporaryDirectory() as folder:
        sx.zoo.save(floats, folder)
        model, tokens = sx.zoo.load(folder, quantize=quantize), rng.integers(CONFIG.vocab_size, size=12)
        ours, theirs = logits_of_the_graph(model, tokens, Precision(quantize)), logits_of_the_zoo(model, tokens)
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max())


if __name__ == "__main__":
    for each in ("int8", "int4"):
        print(f"{each}: the logits differ by {largest_difference(each):.1e} of the largest")
