import copy
import subprocess
import sys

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


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_tiny_model_goes_from_transformers_and_back(family, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(tiny.SIZES | tiny.FAMILIES[family]))
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    for name, weights in theirs.named_parameters():
        weights.data.normal_("norm" in name, 0.2)
    theirs.save_pretrained(tmp_path / "theirs")
    expected = their_logits(theirs, tiny.TOKENS)

    ours = zoo.load(tmp_path / "theirs")
    np.testing.assert_allclose(ours(tiny.TOKENS), expected, rtol=0, atol=2e-4)
    zoo.save(ours, tmp_path / "ours", max_shard_bytes=100_000)
    returned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    np.testing.assert_allclose(their_logits(returned, tiny.TOKENS), expected, rtol=0, atol=1e-5)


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
