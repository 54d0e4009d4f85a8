import functools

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


@functools.partial(jax.jit, static_argnames="window")
def read_in_two_chunks(q, k, v, window):
    cache = KVCache.empty(1, 300, 2, 41, jnp.float16)
    first, cache = cache.attend(q[:, :150], k[:, :150], v[:, :150], window=window)
    second, _ = cache.advanced(150).attend(q[:, 150:], k[:, 150:], v[:, 150:], window=window)
    return jnp.concatenate([first, second], axis=1)


def prompt():
    """Float16 holds these keys and values exactly."""
    q, k, v = normal(1, 300, 6, 41), normal(1, 300, 2, 41, seed=1), normal(1, 300, 2, 41, seed=2)
    return [np.array(x, np.float16).astype(np.float32) for x in (q, k, v)]


@pytest.mark.parametrize("window", [None, 77])
@pytest.mark.parametrize("kind", ["normal", "largest sums", "one channel", "unlike sizes", "zeros"])
def test_a_prompt_attends_to_a_float16_cache_about_as_exactly_as_it_is_stored(kind, window):
    q, k, v = prompt()
    if kind == "largest sums":
        q, k, v = np.ones_like(q), np.ones_like(k), np.full_like(v, -60000)
    elif kind == "one channel":
        q[..., 1:] = k[..., 1:] = v[..., 1:] = 0
    elif kind == "unlike sizes":
        q[:, ::2] *= 2**-20
        v[:, ::3] *= 2**10
    elif kind == "zeros":
        q[:, ::2] = k[:, ::3] = v[:, 1::4] = 0
    expected = reference_attention(q[0], k[0], v[0], window or 300)
    errors = abs(read_in_two_chunks(q, k, v, window)[0] - expected)
    assert errors.max() < 1e-3 * abs(expected).max()


@pytest.mark.parametrize("filler", [1e30, np.inf, np.nan])
def test_later_tokens_change_no_bit_of_a_prompts_attention(filler):
    q, k, v = prompt()
    before = read_in_two_chunks(q, k, v, None)
    q[:, 201:] = k[:, 201:] = v[:, 201:] = filler
    after = read_in_two_chunks(q, k, v, None)
    np.testing.assert_array_equal(after[:, :201], before[:, :201])
    assert not np.isfinite(after[:, 201:]).any()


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
