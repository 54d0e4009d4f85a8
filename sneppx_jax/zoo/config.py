"""A model's architecture."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any, Literal

from sneppx_jax._checks import check_choice, check_int, check_range
from sneppx_jax.zoo.rope import RopeScaling


class ModelFamily(enum.StrEnum):
    """The families that have presets."""

    LLAMA_2 = "llama2"
    LLAMA_3 = "llama3"
    MISTRAL = "mistral"
    QWEN_2 = "qwen2"
    DEEPSEEK_V2 = "deepseek_v2"


ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "deepseek_v2": "DeepseekV2ForCausalLM",
}

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")

# The further fields that each architecture reads, with the values that Transformers takes when one is absent.
_SHARED = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2, "head_dim": None}
_PLAIN = {"max_position_embeddings": 2048, "num_key_value_heads": None, "attention_bias": False, "mlp_bias": False}
FIELDS: dict[str, dict[str, Any]] = {
    "llama": _SHARED | _PLAIN,
    "mistral": _SHARED | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _SHARED
    | {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "layer_types": None}
    | {"bos_token_id": None, "eos_token_id": None},
    "deepseek_v2": _SHARED
    | _PLAIN
    | {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"first_k_dense_replace": 0, "n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407}
    | {"num_experts_per_tok": None, "routed_scaling_factor": 1.0, "topk_method": "greedy"}
    | {"n_group": None, "topk_group": None},
}

LAYER_TYPES = ("full_attention", "sliding_attention")

MAX_LAYERS = MAX_EXPERTS = 10_000
"""Far beyond any real model. A file that claims more is refused before anything is built for each."""


@dataclass(frozen=True, kw_only=True)
class LLMConfig:
    """The architecture of any of the five families. Fields have Hugging Face's names and meanings."""

    model_type: Literal["llama", "mistral", "qwen2", "deepseek_v2"] = "llama"
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 0  # 0: as many as there are heads
    head_dim: int = 0  # The channels that rotate; 0: hidden_size over the heads
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    layer_types: tuple[str, ...] | None = None  # None: every layer has the window
    bos_token_id: int | None = None
    eos_token_id: tuple[int, ...] = ()
    # DeepSeek-V2 alone
    kv_lora_rank: int = 0
    q_lora_rank: int | None = None
    qk_nope_head_dim: int = 0
    qk_rope_head_dim: int = 0
    v_head_dim: int = 0
    first_k_dense_replace: int = 0
    n_routed_experts: int = 0
    n_shared_experts: int = 0
    moe_intermediate_size: int = 0
    num_experts_per_tok: int = 0
    routed_scaling_factor: float = 1.0
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    n_group: int | None = None
    topk_group: int | None = None

    def __post_init__(self) -> None:
        check_choice(ARCHITECTURES, model_type=self.model_type)
        check_int(1, **self._pick(*SIZES, "max_position_embeddings"))
        check_range(1, MAX_LAYERS + 1, num_hidden_layers=self.num_hidden_layers)
        check_int(0, **self._pick("head_dim", "num_key_value_heads"))
        check_range(0, rms_norm_eps=self.rms_norm_eps)
        check_range(1, open_low=True, rope_theta=self.rope_theta)
        check_choice((False, True), **self._pick("tie_word_embeddings", "attention_bias", "mlp_bias"))
        for name, value in (vars(self) | (vars(self.rope_scaling) if self.rope_scaling else {})).items():
            if isinstance(value, list | dict):
                raise TypeError(f"{name} cannot be a {type(value).__name__}, got {value}")
        for field in dataclasses.fields(self):
            shared = field.name in (*SIZES, "model_type", "rope_theta", "rope_scaling")
            if not shared and field.name not in FIELDS[self.model_type] and getattr(self, field.name) != field.default:
                raise ValueError(f"{field.name} does not apply to model_type={self.model_type!r}")
        if self.latent:
            self._check_deepseek()
        head_dim = self.qk_rope_head_dim or self.head_dim or self.hidden_size // self.num_attention_heads
        vars(self).update(head_dim=head_dim, num_key_value_heads=self.num_key_value_heads or self.num_attention_heads)
        if head_dim % 2 or head_dim == 0:
            raise ValueError(f"head_dim must be even and positive, got {head_dim}")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_key_value_heads={self.num_key_value_heads} must divide {self.num_attention_heads} heads"
            )
        if self.sliding_window is not None:
            check_int(1, sliding_window=self.sliding_window)
        if self.layer_types and (
            len(self.layer_types) != self.num_hidden_layers or any(x not in LAYER_TYPES for x in self.layer_types)
        ):
            raise ValueError(f"layer_types must name one of {LAYER_TYPES} for each layer, got {self.layer_types}")
        for token in self.eos_token_id:
            check_int(0, eos_token_id=token)

    def _pick(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def _check_deepseek(self) -> None:
        check_int(1, **self._pick("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        check_int(0, q_lora_rank=self.q_lora_rank or 0, **self._pick("first_k_dense_replace", "n_shared_experts"))
        if self.first_k_dense_replace >= self.num_hidden_layers:
            return
        check_int(1, **self._pick("n_routed_experts", "moe_intermediate_size", "num_experts_per_tok"))
        check_range(1, MAX_EXPERTS + 1, n_routed_experts=self.n_routed_experts)
        check_range(1, self.n_routed_experts + 1, num_experts_per_tok=self.num_experts_per_tok)
        check_range(0, routed_scaling_factor=self.routed_scaling_factor)
        check_choice(("greedy", "group_limited_greedy"), topk_method=self.topk_method)
        if self.topk_method != "greedy":
            check_int(1, n_group=self.n_group, topk_group=self.topk_group)
            if self.n_routed_experts % (groups := self.n_group or 1) or (self.topk_group or 1) > groups:
                raise ValueError(f"n_group={groups} must divide n_routed_experts and be at least topk_group")

    @property
    def family(self) -> ModelFamily:
        """Llama 3 differs from Llama 2 only in its numbers; its vocabulary tells."""
        if self.model_type == "llama":
            return ModelFamily.LLAMA_3 if self.vocab_size >= 128_000 else ModelFamily.LLAMA_2
        return ModelFamily(self.model_type)

    @property
    def latent(self) -> bool:
        """Whether keys and values come from one compressed vector."""
        return self.model_type == "deepseek_v2"

    @property
    def context(self) -> int:
        """The most tokens in a sequence. Linear and YaRN scaling may stretch it beyond `max_position_embeddings`."""
        scaling, stated = self.rope_scaling, self.max_position_embeddings
        if scaling is None or scaling.rope_type == "llama3":
            return stated
        return max(stated, round(scaling.factor * (scaling.original_max_position_embeddings or stated)))

    @property
    def softmax_scale(self) -> float:
        gain = self.rope_scaling.gain(self.rope_scaling.mscale_all_dim) if self.latent and self.rope_scaling else 1
        return gain**2 * (self.head_dim + self.qk_nope_head_dim) ** -0.5

    def window(self, layer: int) -> int | None:
        return None if self.layer_types and self.layer_types[layer] == "full_attention" else self.sliding_window


def extend_context(config: LLMConfig, target_len: int, method: Literal["yarn", "ntk"] = "yarn") -> LLMConfig:
    """The config with its rotary positions stretched to `target_len` tokens. The weights need no change.

    "ntk" raises the base to theta * s ** (d / (d - 2)). "yarn" (Peng et al. 2023) slows only the slow frequencies and
    sharpens the attention; a config that has YaRN already gets a larger factor.
    """
    check_choice(("yarn", "ntk"), method=method)
    check_int(config.context, target_len=target_len)
    scaling, stretch = config.rope_scaling, target_len / config.context
    if stretch == 1:
        return config
    if method == "ntk" and (scaling is None or scaling.rope_type == "llama3"):
        theta = config.rope_theta * stretch ** (config.head_dim / max(config.head_dim - 2, 1))
        return dataclasses.replace(config, rope_theta=theta, max_position_embeddings=target_len)
    if scaling is not None and scaling.rope_type != method:
        advice = {"llama3": "; pass method='ntk'", "yarn": "; pass method='yarn'"}.get(scaling.rope_type, "")
        raise ValueError(f"method={method!r} cannot be laid over this config's {scaling.rope_type} scaling{advice}")
    scaling = scaling or RopeScaling(rope_type="yarn", factor=1, original_max_position_embeddings=config.context)
    scaling = dataclasses.replace(scaling, factor=target_len / (scaling.original_max_position_embeddings or 1))
    return dataclasses.replace(config, rope_scaling=scaling, max_position_embeddings=target_len)
