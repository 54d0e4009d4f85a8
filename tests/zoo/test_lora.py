import json
import re

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.special

from sneppx_jax import zoo
from sneppx_jax.zoo import checkpointing, forward, hub
from tests.zoo import tiny
from tests.zoo.tiny import TOKENS

MODEL = tiny.model("llama")
KEY = jax.random.key(0)


def random_adapters(model, **options):
    rng = np.random.default_rng(2)
    shapes = jax.eval_shape(lambda: zoo.init_lora(model, 2, KEY, **options))
    return jax.tree.map(lambda x: 0.2 * rng.standard_normal(x.shape, np.float32), shapes)


ADAPTERS = random_adapters(MODEL, targets=["k_proj", "mlp.up_proj"])
TUNED = MODEL.with_lora(ADAPTERS, alpha=6, dropout=0.5)


def test_an_adapter_adds_to_its_own_module_alone():
    merged = jax.tree.map(lambda x: x, MODEL)
    for name, module, rows in (("qkv", "k_proj", slice(48, 72)), ("mlp_up", "up_proj", slice(72, 144))):
        weights = np.array(MODEL.arrays()[1][name])
        weights[:, rows] += 3 * ADAPTERS[0][f"{module}_lora_b"] @ ADAPTERS[0][f"{module}_lora_a"]
        merged.weights[1][name].set_value(weights)
    np.testing.assert_allclose(TUNED(TOKENS), merged(TOKENS), atol=2e-4)
    kept = TUNED.with_lora([{name: 0 * x for name, x in ADAPTERS[0].items() if "k_proj" in name}], alpha=2)
    np.testing.assert_allclose(kept.arrays()[1]["up_proj_lora_b"], 3 * ADAPTERS[0]["up_proj_lora_b"])


def test_the_loss_drops_out_only_with_a_key_and_while_training():
    scores = np.take_along_axis(scipy.special.log_softmax(TUNED(TOKENS), -1), TOKENS[..., None], -1)[..., 0]
    mask = TOKENS % 2 == 0
    plain = TUNED.loss(TOKENS, TOKENS, mask)
    assert plain == pytest.approx(-scores[mask].mean(), rel=1e-5)
    first, second = (TUNED.loss(TOKENS, TOKENS, mask, key=key) for key in jax.random.split(KEY))
    assert len({float(plain), float(first), float(second)}) == 3
    switched = jax.tree.map(lambda x: x, TUNED)
    switched.eval()
    assert switched.loss(TOKENS, TOKENS, mask, key=KEY) == plain


def test_layers_are_recomputed_only_if_memory_is_short(monkeypatch):
    def program(memory, enabled=None):
        monkeypatch.setattr(checkpointing, "_device_memory", lambda: memory)
        tokens = np.resize(TOKENS, (1, 30 + memory % 7))  # A new shape is traced anew.
        model = MODEL.with_gradient_checkpointing(enabled)
        gradient = jax.grad(lambda adapters: model.with_lora(adapters, dropout=0.1).loss(tokens, tokens, key=KEY))
        return jax.jit(gradient).trace(ADAPTERS)

    def attention_passes(traced):
        return str(traced.jaxpr).count(" attention[")

    kept, recomputed = program(10**9), program(10**9, enabled=True)
    assert [attention_passes(x) for x in (kept, recomputed, program(MODEL.nbytes + 1001))] == [1, 2, 2]
    chex.assert_trees_all_close(*(x.lower().compile()(ADAPTERS) for x in (kept, recomputed)), atol=1e-5)


@pytest.mark.parametrize(("large_bytes", "time"), [(1 << 20, 7), (0, 8)])  # A new shape is traced anew.
def test_unrolled_layers_read_their_weights_in_place_and_give_the_same_gradient(monkeypatch, large_bytes, time):
    monkeypatch.setattr(forward, "UNROLLED_BYTES", 0)
    monkeypatch.setattr(forward, "LARGE_BYTES", large_bytes)
    tokens = TOKENS[:1, :time]
    program = jax.jit(jax.grad(lambda model: model.loss(tokens, tokens))).lower(MODEL).compile()
    assert not re.search(r"f32\[1,144,48\]\S* (dynamic-)?slice\(", program.as_text())
    assert not re.search(r"f32\[3,144,48\]\S* broadcast\(", program.as_text())

    gradient = program(MODEL).arrays()[1]["mlp_up"]
    step = 1e-2 * gradient / np.linalg.norm(gradient)
    losses = []
    for change in (step, -step):
        moved = jax.tree.map(lambda x: x, MODEL)
        moved.weights[1]["mlp_up"].set_value(MODEL.arrays()[1]["mlp_up"] + change)
        losses.append(-moved.target_log_probs(tokens, tokens).mean())
    assert (losses[0] - losses[1]) / 2e-2 == pytest.approx(np.linalg.norm(gradient), rel=1e-2)


@pytest.fixture
def folders(tmp_path):
    zoo.save(MODEL, tmp_path / "base")
    zoo.save_adapters(TUNED, tmp_path / "adapters")
    return tmp_path / "base", tmp_path / "adapters"


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes, indent=1), "utf-8-sig", newline="\r\n")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora=True is not supported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"bias": "all"}, "bias='all'"),
        ({"a_later_option": 1}, "a_later_option"),
        ({"lora_alpha": "16"}, "adapter_config.json, lora_alpha must be a number"),
        ({"r": 4}, r"has shape \[2, 48\].*need \[4, 48\]"),
        ({"target_modules": ["q_proj"]}, r"lacks the tensor .*layers\.0\.self_attn\.q_proj"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(folders, changes, message):
    base, adapters = folders
    edit_config(adapters, **changes)
    with pytest.raises(ValueError, match=message):
        zoo.load(base, adapters=adapters)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 2}, r"layers\.2\..*no place"),
        ({"num_hidden_layers": 4}, r"lacks the tensor .*layers\.3\."),
        ({"intermediate_size": 64}, "up_proj.lora_B.* another base"),
        ({"vocab_size": 98}, "had other weights"),  # The adapters fit, but the random weights differ.
    ],
)
def test_an_adapter_for_another_base_is_refused(folders, tmp_path, changes, message):
    zoo.save(tiny.with_random_weights(tiny.config("llama", **changes)), tmp_path / "other")
    with pytest.raises(ValueError, match=message):
        zoo.load(tmp_path / "other", adapters=folders[1])


def test_pefts_own_files_are_held_to_the_bases_name(folders, tmp_path):
    base, adapters = folders
    file = adapters / hub.ADAPTER_WEIGHTS
    safetensors.numpy.save_file(safetensors.numpy.load_file(file), file)  # Without the fingerprint.
    cached = tmp_path / "models--owner--Tiny/snapshots/commit"
    cached.parent.mkdir(parents=True)
    base.rename(cached)
    edit_config(adapters, base_model_name_or_path="mirror/tiny")
    chex.assert_trees_all_equal(zoo.load(cached, adapters=adapters).arrays(), TUNED.arrays())
    edit_config(adapters, base_model_name_or_path="owner/Tiny-Instruct")
    with pytest.raises(ValueError, match="owner/Tiny-Instruct, not owner/Tiny"):
        zoo.load(cached, adapters=adapters)
