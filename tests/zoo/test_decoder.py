import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from sneppx_jax import tensor, zoo
from sneppx_jax.lm import generation, sequences
from sneppx_jax.lm.sampling import Sampler
from tests.zoo import tiny
from tests.zoo.tiny import TOKENS


@pytest.mark.parametrize("family", ["qwen2", "deepseek"])
def test_cached_decoding_equals_the_full_pass(family):
    model = tiny.model(family)
    expected = np.asarray(model(TOKENS))
    logits, cache = model.extend(TOKENS[:, :12], model.init_cache(2, 16), np.array([12, 7]))
    np.testing.assert_allclose(logits[0], expected[0, :12], atol=2e-4)
    for step in range(4):
        place = [0, 1], [12 + step, 7 + step]
        logits, cache = model.extend(TOKENS[place][:, None], cache)
        np.testing.assert_allclose(logits[:, 0], expected[place], atol=2e-4)
    with pytest.raises(ValueError, match="cache is full"):
        model.extend(TOKENS[:, :1], cache)
    traced, _ = jax.jit(zoo.Decoder.extend)(model, TOKENS[:, :1], cache)
    assert np.isnan(traced).all((1, 2)).tolist() == [True, False]


def test_packed_sequences_do_not_see_each_other():
    model = tiny.model("qwen2")
    segment_ids = np.tile(np.arange(20) >= 8, (2, 1)).astype(np.int32)
    positions = np.tile(np.r_[:8, :12], (2, 1))
    packed = model(embeddings=model.embed(TOKENS), segment_ids=segment_ids, positions=positions)
    np.testing.assert_allclose(packed[:, :8], model(TOKENS)[:, :8], atol=2e-4)
    np.testing.assert_allclose(packed[:, 8:], model(np.roll(TOKENS, -8, 1))[:, :12], atol=2e-4)
    spread = model(embeddings=model.embed(TOKENS), segment_ids=segment_ids, positions=2 * positions)
    assert np.abs(spread - packed).max() > 0.1


def greedy(model, prompt, new):
    """What the full pass would choose after the prompt and each of the new tokens."""
    tokens = np.pad(prompt + new, (0, 640 - len(prompt + new)))
    return np.asarray(model(tokens[None]))[0].argmax(-1)[len(prompt) - 1 :][: len(new)].tolist()


def test_generation_is_greedy_for_unequal_prompts_of_several_chunks():
    model, prompts = tiny.model("llama"), [np.resize(TOKENS, 530).tolist(), [5, 6]]
    results = zoo.generate(model, prompts, 40, stop_tokens=())
    assert [len(new) for new in results] == [40, 40]
    assert results == [greedy(model, prompt, new) for prompt, new in zip(prompts, results, strict=True)]
    stop = results[1][3]
    stopped = [new[: new.index(stop) + 1] if stop in new else new for new in results]
    assert zoo.generate(model, prompts, 40, stop_tokens=[stop]) == stopped
    streamed = list(zoo.stream(model, prompts, 40, stop_tokens=()))
    assert np.array(streamed).T.tolist() == results

    compiled = [function._cache_size() for function in (sequences._prefill, sequences._decode)]
    zoo.generate(model, [[1] * 541, [2] * 9], 77)
    assert [function._cache_size() for function in (sequences._prefill, sequences._decode)] == compiled


def test_chunks_cover_a_prompt_with_little_padding():
    for length in range(1300):
        chunks = list(sequences._chunks(0, length, 2048))
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.stop)]
        assert positions == list(range(len(positions)))
        assert 0 <= len(positions) - length <= 64
        assert {chunk.stop - chunk.start for chunk in chunks} <= {32, 64, 128, 256, 512}


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (Sampler(None, None, None), [0, 1, 0, 0]),
        (Sampler(0.5, None, None), [0.04, 0.16, 0.01, 0.09]),
        (Sampler(1.0, 2, None), [0, 4, 0, 3]),
        (Sampler(1.0, None, 0.75), [2, 4, 0, 3]),
        (Sampler(1.0, 3, 0.75), [0, 4, 0, 3]),
        (Sampler(1.0, min_p=0.4), [2, 4, 0, 3]),
        (Sampler(0.0), [0, 1, 0, 0]),
    ],
)
def test_samples_follow_the_narrowed_distribution(sampler, expected):
    logits = np.tile(np.log([0.2, 0.4, 0.1, 0.3]), (20000, 1))
    shares = np.bincount(jax.jit(Sampler.__call__)(sampler, logits, jax.random.key(0)), minlength=4) / len(logits)
    np.testing.assert_allclose(shares, np.array(expected) / sum(expected), rtol=0.15)


def test_decoding_makes_no_float32_copy_of_a_bfloat16_embedding():
    config = dataclasses.replace(tiny.model("llama").config, vocab_size=50_000)
    model = jax.eval_shape(lambda: zoo.Decoder(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))

    def follow(model, tokens, steps):
        return jax.lax.fori_loop(0, steps, lambda _, tokens: model.hidden(tokens, "xla").argmax(-1), tokens)

    program = jax.jit(follow).lower(model, TOKENS[:, :1].astype(np.int32), 3).compile()
    assert program.memory_analysis().temp_size_in_bytes < config.vocab_size * config.hidden_size


def test_the_program_does_not_grow_with_depth():
    def length(layers):
        config = dataclasses.replace(tiny.config("llama"), num_hidden_layers=layers)
        model = jax.eval_shape(lambda: zoo.Decoder(config, rngs=nnx.Rngs(0)))
        both = jax.make_jaxpr(lambda m: (m(TOKENS), m.extend(TOKENS, m.init_cache(2, 32))))
        return str(both(model)).count("\n")

    assert length(11) == length(99)


def test_int8_weights_and_cache_stay_near_the_floats():
    model = tiny.model("llama")
    rounded = model.quantized("int8")
    logits, cache = rounded.extend(TOKENS[:, :19], rounded.init_cache(2, 32, "int8"))
    last, _ = rounded.extend(TOKENS[:, 19:], cache)
    expected = model(TOKENS)
    assert 0 < jnp.linalg.norm(jnp.concatenate([logits, last], 1) - expected) < 0.08 * jnp.linalg.norm(expected)


def test_only_a_quantised_model_generates_with_a_float16_cache(monkeypatch):
    def report(model, batch, capacity, dtype):
        raise LookupError(f"a cache of {dtype}")

    monkeypatch.setattr(sequences, "_empty_cache", report)
    floats = tiny.model("llama")
    integers = jax.eval_shape(lambda: floats.quantized("int8"))
    for model, asked, expected in ((floats, None, "None"), (integers, None, "float16"), (integers, "int8", "int8")):
        with pytest.raises(LookupError, match=expected):
            zoo.generate(model, [[1]], 1, cache_dtype=asked)


def test_the_int8_cache_keeps_keys_with_large_biases():
    """Qwen2's first layer adds hundreds to the channels of its keys that rotate slowest."""
    model = jax.tree.map(lambda x: x, tiny.model("qwen2"))
    bias = np.array(model.arrays()[1]["qkv_bias"]).reshape(1, 8, 12)
    bias[:, 4:6, [5, 11]] = 430, -300
    model.weights[1]["qkv_bias"] = nnx.Param(jnp.asarray(bias.reshape(1, -1)))
    _, cache = model.extend(TOKENS[:, :19], model.init_cache(2, 32, "int8"))
    last, _ = model.extend(TOKENS[:, 19:], cache)
    expected = model(TOKENS)[:, 19:]
    assert jnp.linalg.norm(last - expected) < 0.06 * jnp.linalg.norm(expected)


def test_a_cache_that_grows_gives_the_same_tokens(monkeypatch):
    def run():
        return zoo.generate(tiny.model("llama"), [[1] * 250, [5, 6]], 40, stop_tokens=(), no_repeat_ngram_size=2)

    expected = run()
    monkeypatch.setattr(generation, "RESERVED_TOKENS", 1)
    assert run() == expected


def test_adapters_start_as_no_change_and_learn_over_quantised_weights():
    model = tiny.model("llama").quantized("int4")
    adapters = zoo.init_lora(model, 2, jax.random.key(0))

    @jax.jit
    @jax.value_and_grad
    def loss(adapters):
        return tensor.cross_entropy(model.with_lora(adapters)(TOKENS[:, :-1]), TOKENS[:, 1:])

    before, grads = loss(adapters)
    chex.assert_trees_all_close(before, tensor.cross_entropy(model(TOKENS[:, :-1]), TOKENS[:, 1:]), rtol=1e-3)
    assert np.abs(grads[0]["qkv_lora_b"][0]).max() > 0
    assert loss(jax.tree.map(lambda x, g: x - 0.05 * g, adapters, grads))[0] < before - 0.05


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m([[1, 99]]), ValueError, "token id 99"),
        (lambda m: m(np.array([[2**32 + 1]])), ValueError, "token id 4294967297"),
        (lambda m: m(np.ones((1, 65), int)), ValueError, "the context"),
        (lambda m: m(np.ones((1, 2))), TypeError, "tokens"),
        (lambda m: m(TOKENS, embeddings=np.ones((2, 20, 48))), TypeError, "either tokens or embeddings"),
        (lambda m: m(embeddings=np.ones((2, 20, 47))), ValueError, "embeddings"),
        (lambda m: m(TOKENS, segment_ids=TOKENS[:, 1:]), ValueError, "segment_ids"),
        (lambda m: zoo.generate(m, [[-1]], 1), ValueError, "token id -1"),
        (lambda m: zoo.generate(m, [1, 2], 1), TypeError, "lists of token ids"),
        (lambda m: zoo.generate(m, [[1], []], 1), ValueError, "at least one token"),
        (lambda m: zoo.generate(m, [[1] * 60], 5), ValueError, "context of 64"),
        (lambda m: zoo.generate(m, [[1]], 1, top_p=0), ValueError, r"top_p must be in \(0, 1\], got 0"),
        (lambda m: zoo.generate(m, [[1]], 1, min_p=2), ValueError, r"min_p must be in \[0, 1\], got 2"),
        (lambda m: zoo.generate(m, [[1]], 1, stop_tokens=[100]), ValueError, "stop_tokens"),
        (lambda m: m.init_cache(1, 8, "int32"), ValueError, "dtype"),
        (lambda m: zoo.generate(m, [[1]], 1, top_q=1), TypeError, "top_q is not a generation setting"),
        (lambda m: m.with_lora([{"query_lora_a": np.ones((3, 2, 48))}]), ValueError, "no place for.*query_lora_a"),
        (lambda m: m.with_lora([{"out_lora_b": np.ones((3, 48, 2))}]), ValueError, "both out_lora_a and"),
        (
            lambda m: m.with_lora([dict.fromkeys(["out_lora_a", "out_lora_b"], np.ones((2, 48, 48)))]),
            ValueError,
            "shapes",
        ),
        (lambda m: m.with_lora([{}, {}]), ValueError, "list of 1 dict"),
        (lambda m: m.quantized("int2"), ValueError, "precision"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(tiny.model("mistral"))
