"""The publishers' numbers for the base models of each family.

Args:
    family: A `ModelFamily` or its name.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from sneppx_jax._core.checks import check_choice
from sneppx_jax.lm.rope import RopeScaling
from sneppx_jax.zoo.config import LLMConfig, ModelFamily


def _preset(width: int, hidden: int, layers: int, heads: int, kv_heads: int, **fields: Any) -> LLMConfig:
    return LLMConfig(
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        **fields,
    )


_llama_2 = functools.partial(
    _preset, vocab_size=32000, max_position_embeddings=4096, rms_norm_eps=1e-5, bos_token_id=1, eos_token_id=(2,)
)
_llama_3 = functools.partial(
    _preset,
    vocab_size=128256,
    max_position_embeddings=8192,
    rope_theta=5e5,
    rms_norm_eps=1e-5,
    bos_token_id=128000,
    eos_token_id=(128001,),
)
_mistral = functools.partial(_llama_2, model_type="mistral", max_position_embeddings=32768, sliding_window=4096)
_qwen_2 = functools.partial(
    _preset,
    model_type="qwen2",
    vocab_size=152064,
    max_position_embeddings=131072,
    rope_theta=1e6,
    bos_token_id=151643,
    eos_token_id=(151643,),
)
_deepseek = functools.partial(
    _preset,
    model_type="deepseek_v2",
    vocab_size=102400,
    max_position_embeddings=163840,
    bos_token_id=100000,
    eos_token_id=(100001,),
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    first_k_dense_replace=1,
    n_shared_experts=2,
    num_experts_per_tok=6,
    rope_scaling=RopeScaling(
        rope_type="yarn",
        factor=40,
        original_max_position_embeddings=4096,
        beta_fast=32,
        beta_slow=1,
        mscale=0.707,
        mscale_all_dim=0.707,
    ),
)
_deepseek_lite = functools.partial(_deepseek, n_routed_experts=64, moe_intermediate_size=1408, n_group=1, topk_group=1)
_deepseek_full = functools.partial(
    _deepseek,
    q_lora_rank=1536,
    n_routed_experts=160,
    moe_intermediate_size=1536,
    routed_scaling_factor=16.0,
    topk_method="group_limited_greedy",
    n_group=8,
    topk_group=3,
)

PRESETS: dict[str, dict[str, LLMConfig]] = {
    "llama2": {
        "7B": _llama_2(width=4096, hidden=11008, layers=32, heads=32, kv_heads=32),
        "13B": _llama_2(width=5120, hidden=13824, layers=40, heads=40, kv_heads=40),
        "70B": _llama_2(width=8192, hidden=28672, layers=80, heads=64, kv_heads=8),
    },
    "llama3": {
        "8B": _llama_3(width=4096, hidden=14336, layers=32, heads=32, kv_heads=8),
        "70B": _llama_3(width=8192, hidden=28672, layers=80, heads=64, kv_heads=8),
    },
    "mistral": {"7B": _mistral(width=4096, hidden=14336, layers=32, heads=32, kv_heads=8)},
    "qwen2": {
        "7B": _qwen_2(width=3584, hidden=18944, layers=28, heads=28, kv_heads=4),
        "72B": _qwen_2(width=8192, hidden=29568, layers=80, heads=64, kv_heads=8, rms_norm_eps=1e-5),
    },
    "deepseek_v2": {
        "lite": _deepseek_lite(width=2048, hidden=10944, layers=27, heads=16, kv_heads=16),
        "236B": _deepseek_full(width=5120, hidden=12288, layers=60, heads=128, kv_heads=128),
    },
}


def _sizes_of(family: ModelFamily | str) -> dict[str, LLMConfig]:
    check_choice(tuple(PRESETS), family=str(family).lower())
    return PRESETS[family.lower()]


def _smallest(family: ModelFamily | str) -> LLMConfig:
    return next(iter(_sizes_of(family).values()))


def config_from_name(family: ModelFamily | str, size: str) -> LLMConfig:
    """A published model's config. Letter case does not matter.

    Args:
        size: For "llama2", "7B", "13B" or "70B". For "llama3", "8B" or "70B". For "mistral", "7B". For "qwen2", "7B" or
            "72B". For "deepseek_v2", "lite" or "236B".
    """
    sizes = _sizes_of(family)
    spellings = {name.lower(): name for name in sizes}
    size = spellings.get(str(size).lower(), size)
    check_choice(tuple(sizes), size=size)
    return sizes[size]


def weight_prefix(family: ModelFamily | str) -> str:
    """What the names of a layer's tensors start with, before its number."""
    return _smallest(family).architecture.layer_prefix


def num_weight_tensors(family: ModelFamily | str, num_layers: int, **fields: Any) -> int:
    """The tensors in a checkpoint of the family's smallest preset with this depth, and any other changed fields.

    Args:
        num_layers: The depth.
        **fields: Other fields of `LLMConfig` to change.

    >>> num_weight_tensors("llama3", 32), num_weight_tensors("deepseek_v2", 27)
    (291, 5291)
    """
    config = dataclasses.replace(_smallest(family), num_hidden_layers=num_layers, **fields)
    return len(config.architecture.tensor_shapes())
