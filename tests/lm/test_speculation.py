import jax
import numpy as np
import pytest
from flax import nnx

from sneppx_jax import lm
from sneppx_jax.lm import guessing, sequences
from sneppx_jax.lm.guessing import GUESSES, PromptLookup
from tests.lm import own_model
from tests.zoo import tiny

MODEL = tiny.model("llama")
PROMPT = tiny.TOKENS[0].tolist()
SAMPLING = {"temperature": 0.8, "repetition_penalty": 1.3, "key": jax.random.key(3)}


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens that each pass over guesses gave."""
    counts = []
    verify = sequences.Sequences.verify

    def counting(*arguments):
        chosen = verify(*arguments)
        counts.append(len(chosen))
        return chosen

    monkeypatch.setattr(sequences.Sequences, "verify", counting)
    return counts


def guess_with_mistakes(monkeypatch, expected):
    """The first guess of all is wrong, then the second of the next pass, and so on until none is."""
    wrong = iter(range(10**6))

    def guess(self, text, step):
        guesses = np.resize(expected[step:], GUESSES).astype(np.int32)
        return (guesses + (np.arange(GUESSES) == next(wrong) % (GUESSES + 1))) % 99

    monkeypatch.setattr(PromptLookup, "guess", guess)


def test_any_guesses_give_the_same_sample_and_the_very_same_scores(monkeypatch, passes):
    # XLA normalises a single row of under 64 channels, and rounds otherwise than the kernel.
    model = tiny.with_random_weights(tiny.config("llama", hidden_size=64)).quantized("int8")
    expected, scores = lm.generate_with_log_probs(model, [PROMPT], 40, stop_tokens=(), speculate=False, **SAMPLING)
    assert not passes
    guess_with_mistakes(monkeypatch, expected[0])
    assert lm.generate_with_log_probs(model, [PROMPT], 40, stop_tokens=(), **SAMPLING) == (expected, scores)
    assert passes[:6] == [1, 2, 3, 4, 5, 6]

    stop = expected[0][17]
    until_stop = expected[0][: expected[0].index(stop) + 1]
    assert lm.generate_with_log_probs(model, [PROMPT], 40, stop_tokens=[stop], **SAMPLING)[0] == [until_stop]


def test_log_probs_are_the_model_s_own_whatever_the_sampler():
    model = own_model.make()
    prompts = [[1, 2, 3], [4]]
    tokens, scores = lm.generate_with_log_probs(model, prompts, 5, **SAMPLING)
    assert tokens == lm.generate(model, prompts, 5, **SAMPLING)
    for prompt, new, own in zip(prompts, tokens, scores, strict=True):
        np.testing.assert_allclose(own, lm.log_probs(model, [prompt + new])[0, -5:], rtol=1e-4)


def test_a_draft_model_is_followed_while_it_agrees_and_then_left_out(passes):
    expected = lm.generate(MODEL, [PROMPT], 60, stop_tokens=(), speculate=False, **SAMPLING)
    assert lm.generate(MODEL, [PROMPT], 60, stop_tokens=(), draft_model=MODEL, **SAMPLING) == expected
    assert passes == [GUESSES + 1] * 10

    passes.clear()
    unlike = jax.tree.map(lambda x: -x, MODEL)
    unlike.weights[0] = jax.tree.map(lambda x: x[::-1], MODEL.weights[0])
    assert lm.generate(MODEL, [PROMPT], 60, stop_tokens=(), draft_model=unlike, **SAMPLING) == expected
    assert 0 < len(passes) < 12


def test_lookup_follows_the_longest_match_and_learns_what_to_trust():
    def guess(text):
        guesses = lookup.guess(np.array(text), 0)
        return None if guesses is None else guesses.tolist()

    lookup = PromptLookup()
    long = list(range(10, 10 + guessing.MAX_MATCH))
    assert guess([7]) is None
    assert guess([*long, 1, 2, 3, 4, 5, *long[1:], 6, *long]) == [1, 2, 3, 4, 5]
    assert guess([1, 2] * 8) == [1, 2, 1, 2, 1]
    short = [1, 2, 3, 4, 5, 6, 7, 1, 2]
    assert guess(short) is None
    lookup.record(paid=True)
    assert guess(short) == [3, 4, 5, 6, 7]
    lookup.record(paid=False)
    assert guess(short) is None


def test_a_prompt_cache_reads_only_what_is_new():
    def generate(model, prompt):
        (new,) = lm.generate(model, [prompt], 4, stop_tokens=(), prompt_cache=cache, **SAMPLING)
        assert [new] == lm.generate(model, [prompt], 4, stop_tokens=(), **SAMPLING)
        return new

    cache = lm.PromptCache()
    model = nnx.clone(MODEL)
    first = generate(model, PROMPT)
    assert cache.reused == 0
    generate(model, [*PROMPT, *first, 5, 6])
    assert cache.reused == len(PROMPT) + 3
    generate(model, [*PROMPT[:9], 98, 97])
    assert cache.reused == 9
    nnx.update(model, jax.tree.map(lambda x: 2 * x, nnx.state(model)))
    generate(model, PROMPT)
    assert cache.reused == 0


def test_a_prompt_cache_stays_right_after_ctrl_c(monkeypatch):
    def generate(prompt, **options):
        return lm.generate(MODEL, [prompt], 4, stop_tokens=(), **SAMPLING, **options)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    cache = lm.PromptCache()
    expected = generate(PROMPT, prompt_cache=cache)
    monkeypatch.setattr(sequences.Sequences, "reserve", interrupt)  # It follows the rewinding, and may compile.
    with pytest.raises(KeyboardInterrupt):
        generate([*PROMPT[:9], 98, 97], prompt_cache=cache)
    monkeypatch.undo()
    assert generate(PROMPT, prompt_cache=cache) == expected
    assert cache.reused == 9


def test_a_cache_that_cannot_rewind_serves_only_a_text_that_goes_on():
    model = own_model.make()
    cache = lm.PromptCache()
    (new,) = lm.generate(model, [[1, 2, 3]], 5, prompt_cache=cache)
    for prompt, reused in ([1, 2, 3, *new, 9], 7), ([1, 2, 3, 4], 0):
        assert lm.generate(model, [prompt], 5, prompt_cache=cache) == lm.generate(model, [prompt], 5)
        assert cache.reused == reused


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], [2]], {"draft_model": MODEL}, "one prompt at a time"),
        ([[1], [2]], {"prompt_cache": lm.PromptCache()}, "one prompt at a time"),
        ([[1]], {"draft_model": MODEL, "speculate": False}, "no use"),
        ([[1]], {"draft_model": own_model.make()}, "share the model's tokenizer"),
    ],
)
def test_mistakes_are_named_before_anything_runs(prompts, options, message):
    with pytest.raises(ValueError, match=message):
        lm.stream(MODEL, prompts, 1, **options)
