"""Qwen3 does all that the other families do. tests/peers compares it with Transformers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from sneppx_jax import zoo
from sneppx_jax.parallel import gather, shard
from sneppx_jax.train import TrainConfig, fit, load_model
from tests.parallel import checks
from tests.train.helpers import losses
from tests.zoo import tiny
from tests.zoo.tiny import TOKENS

MODEL = tiny.model("qwen3")
MESH = jax.make_mesh((2,), ("model",))


def test_the_published_sizes_give_the_published_number_of_weights():
    sizes = {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    config = zoo.LLMConfig(model_type="qwen3", tie_word_embeddings=True, **sizes, **heads)
    shapes = jax.eval_shape(lambda: zoo.Decoder(config, rngs=nnx.Rngs(0)))
    assert sum(x.size for x in jax.tree.leaves(shapes)) == 596_049_920
    assert zoo.config_from_json(zoo.config_to_json(config)) == config


def test_generation_follows_the_logits_whole_or_sharded():
    prompt = TOKENS[0, :8].tolist()
    (new,) = zoo.generate(MODEL, [prompt], 12)
    assert MODEL(np.array([prompt + new] * 2))[0, 7:-1].argmax(-1).tolist() == new
    assert zoo.generate(shard(MODEL, MESH), [prompt], 12) == [new]


def test_sharded_gradients_equal_the_whole_models():
    function = jax.jit(checks.with_gradient(lambda model: model(checks.TOKENS)))
    checks.assert_close(gather(function(shard(MODEL, MESH))), function(MODEL), 1e-4)


def test_int8_weights_stay_near_the_floats(tmp_path):
    zoo.save(MODEL, tmp_path)
    rounded = zoo.load(tmp_path, quantize="int8")
    chex.assert_trees_all_equal(rounded.arrays(), MODEL.quantized("int8").arrays())
    assert 0 < jnp.linalg.norm(rounded(TOKENS) - MODEL(TOKENS)) < 0.08 * jnp.linalg.norm(MODEL(TOKENS))


def test_adapters_learn_and_are_saved(tmp_path):
    base = tmp_path / "base"
    zoo.save(tiny.with_random_weights(tiny.config("qwen3", vocab_size=272)), base)
    tiny.add_byte_level_tokenizer(base)
    (tmp_path / "text.txt").write_text("the quick fox " * 100)
    options = {"lora_rank": 2, "steps": 8, "batch_size": 2, "context": 8, "lr": 0.02, "warmup_steps": 0}
    config = TrainConfig(pretrained=str(base), data=tmp_path / "text.txt", out=tmp_path / "run", **options)
    fit(config, progress=False)
    assert losses(config)[-1] < losses(config)[0] - 1
    tuned = load_model(config.out)
    zoo.save(tuned, tmp_path / "merged")
    np.testing.assert_allclose(zoo.load(tmp_path / "merged")(TOKENS), tuned(TOKENS), atol=1e-3)
