"""A model's sizes and options.

Args:
    layer: The layer's number, from 0.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from dataclasses import dataclass
from typing import Literal

from sneppx_jax._core.checks import check_choice, check_int, check_range
from sneppx_jax.lm.rope import Rope, RopeScaling
from sneppx_jax.zoo import families
from sneppx_jax.zoo.architecture import Architecture


class ModelFamily(enum.StrEnum):
    """The families that have presets."""

    LLAMA_2 = "llama2"
    LLAMA_3 = "llama3"
    MISTRAL = "mistral"
    QWEN_2 = "qwen2"
    DEEPSEEK_V2 = "deepseek_v2"


SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")

_EVERY_FAMILY_HAS = ("model_type", *SIZES, "rope_theta", "rope_scaling")

MAX_LAYERS = MAX_EXPERTS = 10_000
"""Far beyond any real model. A file that claims more is refused before anything is built for each."""


@dataclass(frozen=True, kw_only=True)
class LLMConfig:
    """The architecture of a model of any family. Fields have Hugging Face's names and meanings.

    Attributes:
        model_type: The family, as in `config.json`.
        vocab_size: The number of different tokens.
        hidden_size: The width of the residual stream.
        intermediate_size: The hidden units of a feed-forward network.
        num_hidden_layers: The number of layers.
        num_attention_heads: The number of query heads.
        max_position_embeddings: The context, in tokens.
        rms_norm_eps: Added to the mean square in each norm.
        rope_theta: The base of the rotary positions.
        rope_scaling: How those are stretched to a longer context.
        tie_word_embeddings: Use the embedding as the output head.
        attention_bias: Give attention's projections biases.
        mlp_bias: Give the feed-forward networks biases.
        sliding_window: How many tokens a windowed layer sees.
        bos_token_id: The token that starts a text.
        eos_token_id: The tokens that end one.
        kv_lora_rank: In latent attention, the size of the cached vector that keys and values come from.
        q_lora_rank: The size of the vector that queries come from, if they are compressed too.
        qk_nope_head_dim: The channels of a latent head's queries and keys that do not rotate.
        qk_rope_head_dim: Those that do.
        v_head_dim: The channels of its values.
        first_k_dense_replace: How many of the first layers have no experts.
        n_routed_experts: The experts that the router chooses among.
        n_shared_experts: The experts that every token visits.
        moe_intermediate_size: The hidden units of an expert.
        num_experts_per_tok: The routed experts that each token visits.
        routed_scaling_factor: Multiplies their weights.
        topk_method: Choose among all experts, or only within the best groups.
        n_group: The number of those groups.
        topk_group: How many groups a token may use.
    """

    model_type: str = "llama"
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 0  # 0: as many as there are heads
    head_dim: int = 0  # 0: hidden_size over the heads
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    rope_local_base_freq: float | None = None  # The base in windowed layers, where these have an unscaled rope
    partial_rotary_factor: float = 1.0  # The share of a head's channels that rotate
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    layer_types: tuple[str, ...] | None = None  # None: every layer has the window
    bos_token_id: int | None = None
    eos_token_id: tuple[int, ...] = ()
    # Latent attention, and the mixture of experts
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
        family = families.find(self.model_type)
        if family.config_class and not isinstance(self, family.config_class):
            raise TypeError(f"model_type={self.model_type!r} has fields of its own; use config_from_json")
        self._check_values()
        for field in dataclasses.fields(self):
            applies = field.name in _EVERY_FAMILY_HAS or field.name in family.defaults
            if not applies and getattr(self, field.name) != field.default:
                raise ValueError(f"{field.name} does not apply to model_type={self.model_type!r}")
        self._check_windows(family.layer_types)
        family.check(self)
        self._fill_in_heads()
        self._check_rope()

    def _check_values(self) -> None:
        check_int(1, **{name: getattr(self, name) for name in (*SIZES, "max_position_embeddings")})
        check_range(1, MAX_LAYERS + 1, num_hidden_layers=self.num_hidden_layers)
        check_int(0, head_dim=self.head_dim, num_key_value_heads=self.num_key_value_heads)
        check_range(0, rms_norm_eps=self.rms_norm_eps)
        check_range(1, open_low=True, rope_theta=self.rope_theta)
        if self.rope_local_base_freq is not None:
            check_range(1, open_low=True, rope_local_base_freq=self.rope_local_base_freq)
        check_range(0, open_low=True, partial_rotary_factor=self.partial_rotary_factor)
        check_choice((False, True), tie_word_embeddings=self.tie_word_embeddings)
        check_choice((False, True), attention_bias=self.attention_bias, mlp_bias=self.mlp_bias)
        scaling = vars(self.rope_scaling) if self.rope_scaling else {}
        for name, value in (vars(self) | scaling).items():
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, list | dict):  # A config must be hashable, for `jit`.
                    raise TypeError(f"{name} cannot be a {type(item).__name__}, got {item}")
        for token in self.eos_token_id:
            check_int(0, eos_token_id=token)

    def _fill_in_heads(self) -> None:
        head_dim = self.qk_rope_head_dim or self.head_dim or self.hidden_size // self.num_attention_heads
        if head_dim % 2 or head_dim == 0:
            raise ValueError(f"head_dim must be even and positive, got {head_dim}")
        kv_heads = self.num_key_value_heads or self.num_attention_heads
        if self.num_attention_heads % kv_heads:
            raise ValueError(f"num_key_value_heads={kv_heads} must divide {self.num_attention_heads} heads")
        object.__setattr__(self, "head_dim", head_dim)
        object.__setattr__(self, "num_key_value_heads", kv_heads)

    def _check_windows(self, known: tuple[str, ...]) -> None:
        if self.sliding_window is not None:
            check_int(1, sliding_window=self.sliding_window)
        kinds = self.layer_types
        if kinds and (len(kinds) != self.num_hidden_layers or any(kind not in known for kind in kinds)):
            raise ValueError(f"layer_types must name one of {known} for each layer, got {kinds}")

    def _check_rope(self) -> None:
        if self.partial_rotary_factor > 1 or self.rotary_dim % 2 or self.rotary_dim == 0:
            raise ValueError(
                f"partial_rotary_factor={self.partial_rotary_factor} must give an even number "
                f"of the {self.head_dim} channels of a head"
            )
        pairs = self.rotary_dim // 2
        for name in ("short_factor", "long_factor"):
            factors = getattr(self.rope_scaling, name, None)
            if factors is not None and len(factors) != pairs:
                raise ValueError(f"{name} must have {pairs} numbers, one for each frequency; got {len(factors)}")

    @property
    def family(self) -> ModelFamily | str:
        """The `ModelFamily`, or without presets the `model_type`. Llama 3 differs from Llama 2 only in its numbers."""
        if self.model_type == "llama":
            return ModelFamily.LLAMA_3 if self.vocab_size >= 128_000 else ModelFamily.LLAMA_2
        return ModelFamily(self.model_type) if self.model_type in list(ModelFamily) else self.model_type

    @property
    def architecture(self) -> Architecture:
        """The layers and their weights, as the family describes them."""
        return _describe(self)

    @property
    def latent(self) -> bool:
        """Whether keys and values come from one compressed vector."""
        return self.kv_lora_rank > 0

    @property
    def context(self) -> int:
        """The most tokens in a sequence. Linear and YaRN scaling may stretch it beyond `max_position_embeddings`.

        LongRoPE changes every token's frequencies when a sequence passes the original context, so a cache ends there.
        """
        scaling = self.rope_scaling
        if scaling is None or scaling.rope_type == "llama3":
            return self.max_position_embeddings
        original = scaling.original_max_position_embeddings or self.max_position_embeddings
        if scaling.switches:
            return original
        return max(self.max_position_embeddings, round(scaling.factor * original))

    @property
    def softmax_scale(self) -> float:
        scale = (self.head_dim + self.qk_nope_head_dim) ** -0.5
        if self.latent and self.rope_scaling:
            return self.rope_scaling.gain(self.rope_scaling.mscale_all_dim) ** 2 * scale
        return scale

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)

    def layer_type(self, layer: int) -> str:
        """A layer's entry in `layer_types`. Without those it is "sliding_attention", though the window may be None."""
        return self.layer_types[layer] if self.layer_types else "sliding_attention"

    def window(self, layer: int) -> int | None:
        """How many tokens a layer sees, or None for all earlier ones."""
        return self.sliding_window if self.layer_type(layer) == "sliding_attention" else None

    def rope(self, layer: int) -> Rope:
        """A layer's rotary positions."""
        if self.rope_local_base_freq is not None and self.layer_type(layer) == "sliding_attention":
            return Rope(self.head_dim, self.rope_local_base_freq)
        return Rope(self.rotary_dim, self.rope_theta, self.rope_scaling)


def check_experts(config: LLMConfig, experts: str, active: str, hidden: str) -> None:
    """These are the names of the fields with a layer's experts, with those that a token visits, and with their size."""
    values = {name: getattr(config, name) for name in (experts, active, hidden)}
    check_int(1, **values)
    check_range(1, MAX_EXPERTS + 1, **{experts: values[experts]})
    check_range(1, values[experts] + 1, **{active: values[active]})


@functools.lru_cache(maxsize=64)
def _describe(config: LLMConfig) -> Architecture:
    return families.find(config.model_type).describe(config)


def extend_context(config: LLMConfig, target_len: int, method: Literal["yarn", "ntk"] = "yarn") -> LLMConfig:
    """The config with its rotary positions stretched to `target_len` tokens. The weights need no change.

    "ntk" raises the base to theta * s ** (d / (d - 2)). "yarn" (Peng et al. 2023) slows only the slow frequencies and
    sharpens the attention; a config that has YaRN already gets a larger factor. One with LongRoPE has been trained for
    longer sequences, so it takes its long factors at every length, whatever the method.

    Args:
        config: The model's own. Pass the result to `load` as `config`.
        target_len: The new context, in tokens.
        method: "yarn" or "ntk".
    """
    check_choice(("yarn", "ntk"), method=method)
    check_int(config.context, target_len=target_len)
    scaling = config.rope_scaling
    stretch = target_len / config.context
    if stretch == 1:
        return config
    if config.architecture.position_embedding is not None:
        raise ValueError(f"model_type={config.model_type!r} has learned positions, which cannot be stretched")
    if scaling is not None and scaling.switches:
        check_range(1, config.max_position_embeddings + 1, target_len=target_len)
        return dataclasses.replace(config, rope_scaling=dataclasses.replace(scaling, short_factor=scaling.long_factor))
    if method == "ntk" and (scaling is None or scaling.rope_type == "llama3"):
        theta = config.rope_theta * stretch ** (config.rotary_dim / max(config.rotary_dim - 2, 1))
        return dataclasses.replace(config, rope_theta=theta, max_position_embeddings=target_len)
    if scaling is not None and scaling.rope_type != method:
        advice = {"llama3": "; pass method='ntk'", "yarn": "; pass method='yarn'"}.get(scaling.rope_type, "")
        raise ValueError(f"method={method!r} cannot be laid over this config's {scaling.rope_type} scaling{advice}")
    scaling = scaling or RopeScaling(rope_type="yarn", factor=1, original_max_position_embeddings=config.context)
    scaling = dataclasses.replace(scaling, factor=target_len / (scaling.original_max_position_embeddings or 1))
    return dataclasses.replace(config, rope_scaling=scaling, max_position_embeddings=target_len)
