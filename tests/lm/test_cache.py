import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sneppx_jax as sx
from sneppx_jax.lm import KVCache, decoding
from sneppx_jax.lm.settings import Settings
from tests.test_quant import normal, reference_attention
from tests.zoo import tiny


@pytest.mark.parametrize(
    ("capacity", "window", "ring", "segments"),
    [(24, None, False, False), (24, 4, False, True), (4, 4, True, False), (4, 4, True, True)],
)
def test_padded_chunks_equal_attention_over_the_whole_rows(capacity, window, ring, segments):
    q, k, v = normal(2, 30, 4, 8), normal(2, 30, 2, 8, seed=1), normal(2, 30, 2, 8, seed=2)
    expected = np.stack([reference_attention(*row, window or 99) for row in zip(q, k, v, strict=True)])

    @jax.jit
    def extend(cache, qkv, counts):
        mixed, cache = cache.attend(*qkv, counts, layer=1, window=window, ring=ring)
        return mixed, cache.advanced(counts)

    cache = KVCache.empty(2, capacity, 2, 8, layers=2, segments=segments)
    for time, *counts in [(7, 7, 2), (1, 1, 0), (7, 0, 6), (1, 1, 1), (7, 3, 1), (1, 1, 1)]:
        place = np.arange(2)[:, None], np.asarray(cache.length)[:, None] + np.arange(time)
        mixed, cache = extend(cache, (q[place], k[place], v[place]), np.array(counts))
        for row, count in enumerate(counts):
            np.testing.assert_allclose(mixed[row, :count], expected[place][row, :count], atol=1e-5)
    assert cache.length.tolist() == [13, 11]


def sneppx(window=None):
    config = sx.model.SneppxConfig(width=32, attention=sx.model.AttentionOptions(window=window))
    return sx.model.Sneppx(config, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    "make",
    [
        sneppx,
        lambda: sneppx(window=2048),
        lambda: sx.zoo.Decoder(tiny.config("llama", max_position_embeddings=4096), rngs=nnx.Rngs(0)),
    ],
    ids=["sneppx", "ring", "zoo"],
)
@pytest.mark.parametrize("batch", [1, 2])  # XLA writes to a single row by another operation.
def test_decoding_makes_no_copy_of_the_cache(make, batch):
    def start(model):
        return decoding.start(
            model.init_cache(batch, 4096), jnp.zeros((batch, 4096), jnp.int32), jnp.ones(batch, jnp.int32)
        )

    model = jax.eval_shape(make)
    state = jax.eval_shape(start, model)
    settings = Settings(temperature=0)
    stops = jnp.zeros(model.vocab_size, bool)
    policy = decoding.Policy(settings.penalties(99, 4096, [1] * batch), settings.sampler(99), stops, jax.random.key(0))
    decode = jax.jit(lambda model, state: decoding.decode(model, state, policy, 8, 8, None), donate_argnums=1)
    memory = decode.lower(model, state).compile().memory_analysis()
    keys_bytes = max(4 * x.size for x in jax.tree.leaves(state.cache))
    assert memory.alias_size_in_bytes >= 2 * keys_bytes
    assert memory.temp_size_in_bytes < keys_bytes / 4


def test_a_grown_cache_continues_as_a_large_one():
    model, tokens = tiny.model("llama"), tiny.TOKENS
    _, small = model.extend(tokens[:, :19], model.init_cache(2, 19))
    logits, _ = model.extend(tokens[:, 19:], small.grown(32))
    np.testing.assert_allclose(logits, model(tokens)[:, 19:], atol=2e-4)
