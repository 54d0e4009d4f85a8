import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx

import sneppx_jax as sx
from sneppx_jax._core.text import harmless
from sneppx_jax.cli import main
from tests.lm import own_model
from tests.zoo import tiny
from tests.zoo.tiny import TOKENS

MODEL = own_model.make()


def test_a_plain_flax_model_generates_what_its_logits_say():
    assert isinstance(MODEL, sx.lm.LanguageModel)
    prompts = [TOKENS[0, :9].tolist(), [5]]
    results = sx.lm.generate(MODEL, prompts, 11)
    for prompt, new in zip(prompts, results, strict=True):
        logits = MODEL(jnp.array([prompt + new]))[0]
        assert logits.argmax(-1)[len(prompt) - 1 : -1].tolist() == new
    assert len(set(results[0])) > 3
    assert sx.model.generate(MODEL, TOKENS[:1, :9], 11).tolist() == results[:1]


def test_the_command_runs_a_model_of_ones_own_with_every_setting(capsys):
    options = "--length 30 --temperature 3 --top-k 40 --min-p 0.01 --repetition-penalty 2 --no-repeat-ngram-size 1"
    assert main(["generate", f"{own_model.__file__}:make", "ab", *options.split()]) == 0
    settings = {"temperature": 3, "top_k": 40, "min_p": 0.01, "repetition_penalty": 2, "no_repeat_ngram_size": 1}
    (new,) = sx.lm.generate(MODEL, [list(b"ab")], 30, **settings)
    assert len(set(new)) == 30
    assert capsys.readouterr().out == harmless("ab" + bytes(new).decode()) + "\n"

    assert main(["generate", f"{own_model.__file__}:absent", "ab"]) == 1
    assert "no function absent" in capsys.readouterr().err


@pytest.mark.parametrize(
    "make",
    [
        own_model.make,
        lambda: tiny.model("llama"),
        lambda: sx.model.Sneppx(sx.model.SneppxConfig(width=16, num_layers=1, stages=("attention",)), rngs=nnx.Rngs(0)),
    ],
)
def test_log_probs(make):
    model = make()
    expected = scipy.special.log_softmax(np.float64(jax.jit(lambda model: model(TOKENS))(model)), -1)
    expected = np.take_along_axis(expected[:, :-1], TOKENS[:, 1:, None], -1)[..., 0]
    np.testing.assert_allclose(sx.zoo.log_probs(model, TOKENS), expected, atol=1e-4)
    assert sx.zoo.log_probs(model, [[3]]).shape == (1, 0)


def test_a_traced_last_token_outside_the_vocabulary_scores_nan():
    scores = jax.jit(sx.lm.log_probs)(MODEL, jnp.array([[1, 2, 128]]))
    assert np.isnan(scores).tolist() == [[False, True]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sx.lm.generate(MODEL.head, [[1]], 1), TypeError, "Linear lacks vocab_size, init_cache, extend"),
        (lambda: sx.lm.log_probs(MODEL, [[1, 128]]), ValueError, "token id 128"),
        (lambda: sx.lm.log_probs(tiny.model("mistral"), np.ones((1, 65), int)), ValueError, "the context"),
        (lambda: sx.lm.log_probs(MODEL, [1, 2]), ValueError, "tokens must have shape"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
