"""Models that have only logits, or leaves that are not arrays, generate and score."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sneppx_jax as sx


class RunningSum(eqx.Module):
    """For one sequence, as Equinox's models are. It has a function, a float and an integer among its leaves."""

    embedding: jax.Array
    positions: jax.Array
    drop: eqx.nn.Dropout
    activation: object = jnp.sin
    context: int = 12

    def __call__(self, tokens):
        x = self.embedding[tokens] + self.positions[: len(tokens)]
        return self.activation(self.drop(3 * x.cumsum(0)))


EMBEDDING, POSITIONS = (np.random.default_rng(0).normal(size=(rows, 7)).astype(np.float32) for rows in (7, 12))
MODEL = RunningSum(jnp.asarray(EMBEDDING), jnp.asarray(POSITIONS), eqx.nn.Dropout(0.5))


def logits(tokens):
    return np.sin(3 * (EMBEDDING[tokens] + POSITIONS[: len(tokens)]).cumsum(0))


class WithCache(RunningSum):
    """The protocol's members. Its cache is each row's sum and length."""

    vocab_size: int = 7

    def __call__(self, tokens):
        return self.extend(tokens, self.init_cache(*tokens.shape))[0]

    def init_cache(self, batch, capacity):
        return jnp.zeros((batch, 1, 7)), jnp.zeros((batch, 1), int)

    def extend(self, tokens, cache, counts=None):
        total, length = cache
        offsets = jnp.arange(tokens.shape[1])[None]
        is_real = offsets < (tokens.shape[1] if counts is None else counts[:, None])
        x = (self.embedding[tokens] + self.positions[length + offsets]) * is_real[..., None]
        sums = total + x.cumsum(1)
        return self.activation(self.drop(3 * sums)), (sums[:, -1:], length + is_real.sum(1, keepdims=True))


@pytest.mark.parametrize("has_cache", [False, True])
def test_an_equinox_model_continues_and_scores_as_its_logits_say(has_cache):
    if has_cache:
        model = WithCache(MODEL.embedding, MODEL.positions, MODEL.drop)
    else:
        model = sx.lm.from_logits(MODEL, lambda model, tokens: jax.vmap(model)(tokens), context=12)
    prompts = [[1, 2, 3, 4, 5], [6]]
    for prompt, new in zip(prompts, sx.lm.generate(model, prompts, 7), strict=True):
        assert new == logits(prompt + new)[len(prompt) - 1 : -1].argmax(-1).tolist()
    assert sx.model.generate(model, np.array([prompt]), 7).tolist() == [new]
    expected = jax.nn.log_softmax(logits([1, 2]))[np.array([0, 1]), np.array([2, 3])]
    np.testing.assert_allclose(sx.lm.log_probs(model, [[1, 2, 3]])[0], expected, atol=1e-5)


def test_logits_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"for tokens of \(1, 12\), got \(12, 7\)"):
        sx.lm.from_logits(MODEL, lambda model, tokens: model(tokens[0]), context=12)
