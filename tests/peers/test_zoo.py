import copy
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from sneppx_jax import zoo
from tests.zoo import tiny

pytestmark = pytest.mark.peers
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "Why is the sky blue? Répondez en une phrase."}]


def their_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model.eval()(torch.tensor(tokens)).logits.numpy()


def randomized(model):
    for name, weights in model.state_dict().items():
        weights.normal_(any(word in name for word in ("norm", "ln_", "scal")), 0.2)
    return model


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_tiny_model_goes_from_transformers_and_back(family, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(tiny.SIZES | tiny.FAMILIES[family]), pad_token_id=0)
    theirs = randomized(transformers.AutoModelForCausalLM.from_config(config))
    theirs.save_pretrained(tmp_path / "theirs")
    expected = their_logits(theirs, tiny.TOKENS)

    ours = zoo.load(tmp_path / "theirs")
    np.testing.assert_allclose(ours(tiny.TOKENS), expected, rtol=0, atol=2e-4)
    zoo.save(ours, tmp_path / "ours", max_shard_bytes=100_000)
    returned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    np.testing.assert_allclose(their_logits(returned, tiny.TOKENS), expected, rtol=0, atol=1e-5)


def test_longrope_switches_with_the_length(tmp_path):
    import transformers

    model = tiny.with_random_weights(tiny.config("phi3", original_max_position_embeddings=19))
    zoo.save(model, tmp_path)
    expected = their_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tiny.TOKENS)
    np.testing.assert_allclose(model(tiny.TOKENS), expected, rtol=0, atol=2e-4)


def their_multimodal(family, folder):
    """A model with a tiny image encoder, which is also saved."""
    import torch
    import transformers

    torch.manual_seed(0)
    text = copy.deepcopy(tiny.SIZES | tiny.FAMILIES[family])
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"depth": 1, "num_heads": 1, "out_hidden_size": 48, "num_key_value_heads": 1, "head_dim": 8}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5"])
def test_a_multimodal_checkpoint_gives_its_text_model_and_says_so(family, tmp_path, caplog):
    expected = their_logits(their_multimodal(family, tmp_path), tiny.TOKENS)
    np.testing.assert_allclose(zoo.load(tmp_path)(tiny.TOKENS), expected, rtol=0, atol=2e-4)
    assert "only its text model is loaded" in caplog.text


def test_a_saved_text_model_keeps_its_tokenizer(tmp_path):
    their_multimodal("qwen3_5", tmp_path)
    tiny.add_byte_level_tokenizer(tmp_path, tokenizer_class="Qwen2Tokenizer")
    zoo.save(zoo.load(tmp_path), tmp_path / "text")
    assert type(zoo.Tokenizer(tmp_path / "text")._tokenizer) is type(zoo.Tokenizer(tmp_path)._tokenizer)


def test_gpt2_gives_the_same_logits_and_greedy_text():
    import torch
    import transformers

    name = "openai-community/gpt2"
    tokens = zoo.Tokenizer(name).encode("The sky is blue because")
    assert tokens == transformers.AutoTokenizer.from_pretrained(name).encode("The sky is blue because")
    ours, theirs = zoo.load(name), transformers.AutoModelForCausalLM.from_pretrained(name)
    expected = theirs.generate(torch.tensor([tokens]), max_new_tokens=8, do_sample=False).tolist()
    logits, _ = ours.extend(expected, ours.init_cache(1, 16))
    reference = their_logits(theirs, expected)
    # A token's logits share an offset near -85, whose rounding depends on the processor and cancels in the softmax.
    np.testing.assert_allclose(logits, reference, rtol=3e-5, atol=1e-3)
    np.testing.assert_allclose(jax.nn.log_softmax(logits), jax.nn.log_softmax(reference), rtol=0, atol=1e-3)
    assert logits[0, len(tokens) - 1 : -1].argmax(-1).tolist() == expected[0][len(tokens) :]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7, "temperature": 5.0},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 3, "suppress_tokens": list(range(6, 99)), "begin_suppress_tokens": [0, 1, 2, 3, 4]},
        {"eos_token_id": list(range(60)), "min_new_tokens": 7, "min_length": 30},
        {"eos_token_id": list(range(60)), "min_length": 9},
        {"do_sample": True, "min_p": 1.0, "repetition_penalty": 0.8},
    ],
)
def test_generation_settings_give_the_same_tokens(settings, tmp_path):
    import torch
    import transformers

    zoo.save(tiny.model("llama"), tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 98} | settings))
    theirs, prompts = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), [[3, 4, 5, 3, 4], [7]]
    expected = [theirs.generate(torch.tensor([ids]), max_new_tokens=30)[0, len(ids) :].tolist() for ids in prompts]
    assert zoo.generate(zoo.load(tmp_path), prompts, 30) == expected


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "deepseek", "phi3"])
@pytest.mark.parametrize("add_tokenizer", [tiny.add_sentencepiece_tokenizer, tiny.add_byte_level_tokenizer])
def test_the_tokenizer_is_of_the_class_that_transformers_picks(family, add_tokenizer, tmp_path):
    import transformers

    (tmp_path / "config.json").write_text(zoo.config_to_json(tiny.config(family)))
    for declared in (
        None,
        "LlamaTokenizerFast",
        "PreTrainedTokenizerFast",
        "Qwen2Tokenizer",
        "GPT2Tokenizer",
        "MyTokenizer",
    ):
        add_tokenizer(tmp_path, tokenizer_class=declared)
        expected = type(transformers.AutoTokenizer.from_pretrained(tmp_path))
        assert type(zoo.Tokenizer(tmp_path)._tokenizer) is expected, declared


@pytest.mark.parametrize("name", [SMOL, "HuggingFaceTB/SmolLM3-3B"])
def test_published_tokenizers_and_templates(name):
    import transformers

    ours, theirs = zoo.Tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    chat = [*MESSAGES, {"role": "assistant", "content": " 1234 🙂\n"}, *MESSAGES]
    tokens = ours.encode_chat(chat, enable_thinking=False)
    assert tokens == theirs.apply_chat_template(chat, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    assert "".join(ours.pieces(tokens)) == theirs.decode(tokens, skip_special_tokens=True)


def test_real_weights_give_the_same_prompt_logits_and_greedy_text():
    import torch
    import transformers

    tokens = zoo.Tokenizer(SMOL).encode_chat(MESSAGES)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    assert tokens == their_tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    ours, theirs = zoo.load(SMOL), transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    np.testing.assert_allclose(ours([tokens]), their_logits(theirs, [tokens]), rtol=0, atol=1e-3)
    expected = theirs.generate(torch.tensor([tokens]), max_new_tokens=40, do_sample=False)
    assert zoo.generate(ours, [tokens], 40) == expected[:, len(tokens) :].tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("precision", [None, "int8"])
def test_loading_needs_little_more_memory_than_the_model_and_no_pytorch(precision):
    script = f"""
import re, sys, pathlib, jax
from sneppx_jax import zoo
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
zoo.Tokenizer({SMOL!r}), (jax.numpy.ones(2) + 1).block_until_ready()
before = peak()
model = jax.block_until_ready(zoo.load({SMOL!r}, quantize={precision!r}))
assert "torch" not in sys.modules
print((peak() - before) / model.nbytes)
"""
    assert 0.5 < float(subprocess.check_output([sys.executable, "-c", script])) < 1.3
