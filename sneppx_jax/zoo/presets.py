"""The publishers' numbers for the base models of each family."""

import dataclasses
from typing import Any

from sneppx_jax._checks import check_choice
from sneppx_jax.zoo import inventory
from sneppx_jax.zoo.config import LLMConfig, ModelFamily
from sneppx_jax.zoo.rope import RopeScaling

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def _sized(*sizes: int, **fields: Any) -> LLMConfig:
    fields.update(zip(_SIZES, sizes, strict=True))
    return LLMConfig(**fields)


def _family(vocab: int, context: int, theta: float, bos: int, eos: int, **fields: Any) -> dict[str, Any]:
    shared = {"vocab_size": vocab, "max_position_embeddings": context, "rope_theta": theta, "rms_norm_eps": 1e-5}
    return shared | {"bos_token_id": bos, "eos_token_id": (eos,)} | fields


_LLAMA_2 = _family(32000, 4096, 1e4, 1, 2)
_LLAMA_3 = _family(128256, 8192, 5e5, 128000, 128001)
_MISTRAL = _family(32000, 32768, 1e4, 1, 2, model_type="mistral", sliding_window=4096)
_QWEN_2 = _family(152064, 131072, 1e6, 151643, 151643, model_type="qwen2")
_DEEPSEEK = _family(102400, 163840, 1e4, 100000, 100001, model_type="deepseek_v2", rms_norm_eps=1e-6) | {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "rope_scaling": RopeScaling(
        rope_type="yarn",
        factor=40,
        original_max_position_embeddings=4096,
        beta_fast=32,
        beta_slow=1,
        mscale=0.707,
        mscale_all_dim=0.707,
    ),
}
_DEEPSEEK_LITE = _DEEPSEEK | {"n_routed_experts": 64, "moe_intermediate_size": 1408, "n_group": 1, "topk_group": 1}
_DEEPSEEK_FULL = _DEEPSEEK | {"n_routed_experts": 160, "moe_intermediate_size": 1536, "n_group": 8, "topk_group": 3}
_DEEPSEEK_FULL |= {"q_lora_rank": 1536, "routed_scaling_factor": 16.0, "topk_method": "group_limited_greedy"}

PRESETS: dict[str, dict[str, LLMConfig]] = {
    "llama2": {
        "7B": _sized(4096, 11008, 32, 32, 32, **_LLAMA_2),
        "13B": _sized(5120, 13824, 40, 40, 40, **_LLAMA_2),
        "70B": _sized(8192, 28672, 80, 64, 8, **_LLAMA_2),
    },
    "llama3": {"8B": _sized(4096, 14336, 32, 32, 8, **_LLAMA_3), "70B": _sized(8192, 28672, 80, 64, 8, **_LLAMA_3)},
    "mistral": {"7B": _sized(4096, 14336, 32, 32, 8, **_MISTRAL)},
    "qwen2": {
        "7B": _sized(3584, 18944, 28, 28, 4, **_QWEN_2 | {"rms_norm_eps": 1e-6}),
        "72B": _sized(8192, 29568, 80, 64, 8, **_QWEN_2),
    },
    "deepseek_v2": {
        "lite": _sized(2048, 10944, 27, 16, 16, **_DEEPSEEK_LITE),
        "236B": _sized(5120, 12288, 60, 128, 128, **_DEEPSEEK_FULL),
    },
}


def _sizes_of(family: ModelFamily | str) -> dict[str, LLMConfig]:
    check_choice(tuple(PRESETS), family=str(family).lower())
    return PRESETS[family.lower()]


def config_from_name(family: ModelFamily | str, size: str) -> LLMConfig:
    """A published model's config, such as that of ("llama3", "8B"). Letter case does not matter."""
    sizes = _sizes_of(family)
    size = {name.lower(): name for name in sizes}.get(str(size).lower(), size)
    check_choice(tuple(sizes), size=size)
    return sizes[size]


def weight_prefix(family: ModelFamily | str) -> str:
    """What the names of a layer's tensors start with, before its number."""
    _sizes_of(family)
    return inventory.PREFIX


def num_weight_tensors(family: ModelFamily | str, num_layers: int, **fields: Any) -> int:
    """The tensors in a checkpoint of the family's smallest preset with this depth, and any other changed fields.

    >>> num_weight_tensors("llama3", 32), num_weight_tensors("deepseek_v2", 27)
    (291, 5291)
    """
    smallest = next(iter(_sizes_of(family).values()))
    return len(inventory.tensor_shapes(dataclasses.replace(smallest, num_hidden_layers=num_layers, **fields)))
