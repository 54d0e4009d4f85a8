"""A model's architecture, and Hugging Face's `config.json`."""

import dataclasses
import enum
import json
from dataclasses import dataclass
from typing import Any, Literal

from sneppx_jax._checks import check_choice, check_int, check_range
from sneppx_jax.zoo.rope import ROPE_TYPES, RopeScaling


class ModelFamily(enum.StrEnum):
    """The families that have presets."""

    LLAMA_2 = "llama2"
    LLAMA_3 = "llama3"
    MISTRAL = "mistral"
    QWEN_2 = "qwen2"
    DEEPSEEK_V2 = "deepseek_v2"


_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "deepseek_v2": "DeepseekV2ForCausalLM",
}

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")

# The further fields that each architecture reads, with the values that Transformers takes when one is absent.
_SHARED = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2, "head_dim": None}
_PLAIN = {"max_position_embeddings": 2048, "num_key_value_heads": None, "attention_bias": False, "mlp_bias": False}
_FIELDS: dict[str, dict[str, Any]] = {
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

# Fields that would change the result, with the only values that the decoder implements.
_FIXED = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "norm_topk_prob": (False,),
    "scoring_func": ("softmax",),
    "moe_layer_freq": (1,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
}
_LAYER_TYPES = ("full_attention", "sliding_attention")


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
        check_choice(_ARCHITECTURES, model_type=self.model_type)
        check_int(1, **self._pick(*_SIZES, "max_position_embeddings"))
        check_int(0, **self._pick("head_dim", "num_key_value_heads"))
        check_range(0, rms_norm_eps=self.rms_norm_eps)
        check_range(1, open_low=True, rope_theta=self.rope_theta)
        check_choice((False, True), **self._pick("tie_word_embeddings", "attention_bias", "mlp_bias"))
        for name, value in (vars(self) | (vars(self.rope_scaling) if self.rope_scaling else {})).items():
            if isinstance(value, list | dict):
                raise TypeError(f"{name} cannot be a {type(value).__name__}, got {value}")
        for field in dataclasses.fields(self):
            shared = field.name in (*_SIZES, "model_type", "rope_theta", "rope_scaling")
            if not shared and field.name not in _FIELDS[self.model_type] and getattr(self, field.name) != field.default:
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
            len(self.layer_types) != self.num_hidden_layers or any(x not in _LAYER_TYPES for x in self.layer_types)
        ):
            raise ValueError(f"layer_types must name one of {_LAYER_TYPES} for each layer, got {self.layer_types}")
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


def _read_rope(data: dict[str, Any], stated: int) -> dict[str, Any]:
    """The older spelling has `rope_theta` beside `rope_scaling`; the current one has all in `rope_parameters`."""
    rope = data.get("rope_scaling") or data.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise ValueError(f"rope_scaling or rope_parameters must be an object, got {rope!r}")
    rope = {name: value for name, value in rope.items() if value is not None}
    theta, older_kind = rope.pop("rope_theta", data.get("rope_theta") or 10000.0), rope.pop("type", "default")
    kind = rope.pop("rope_type", older_kind)
    check_choice(("default", *ROPE_TYPES), rope_type=kind)
    check_choice((1,), partial_rotary_factor=rope.pop("partial_rotary_factor", 1))
    rope.pop("finetuned", None)
    if unknown := rope.keys() - {field.name for field in dataclasses.fields(RopeScaling)}:
        raise ValueError(f"the rope settings have the unsupported field {min(unknown)}")
    if kind == "default":
        return {"rope_theta": theta}
    if kind != "linear":
        name = "original_max_position_embeddings"
        rope[name] = data.get(name) or rope.get(name, stated)
        check_int(1, **{name: rope[name]})
    rope.setdefault("factor", stated / rope[name] if kind == "yarn" else None)
    return {"rope_theta": theta, "rope_scaling": RopeScaling(rope_type=kind, **rope)}


def _read_windows(data: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Qwen2 gives its window only to some layers, and only when it is switched on."""
    if not data.get("use_sliding_window") or fields["sliding_window"] is None:
        return {"sliding_window": None, "layer_types": None}
    full = data.get("max_window_layers", 28)
    check_int(0, max_window_layers=full, num_hidden_layers=fields["num_hidden_layers"])
    kinds = fields["layer_types"] or [_LAYER_TYPES[layer >= full] for layer in range(fields["num_hidden_layers"])]
    return {"layer_types": None if "full_attention" not in kinds else tuple(kinds)}


def token_ids(value: Any) -> tuple[int, ...]:
    return () if value is None else tuple(value) if isinstance(value, list) else (value,)


def parse_object(text: str | bytes, name: object) -> dict[str, Any]:
    try:
        data = json.loads(text.encode() if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ValueError(f"{name} must hold a JSON object, got {type(data).__name__}")
    return data


def config_from_json(text: str | bytes) -> LLMConfig:
    """Read the contents of a `config.json`. What the decoder cannot reproduce is refused by name."""
    try:
        return _read(parse_object(text, "the config"))
    except TypeError as error:
        raise ValueError(f"in the config, {error}") from None


def _read(data: dict[str, Any]) -> LLMConfig:
    kind: Any = data.get("model_type")
    check_choice(tuple(_ARCHITECTURES), model_type=kind)
    if data.get("architectures") and str(data["architectures"]).lower() != str([_ARCHITECTURES[kind].lower()]):
        raise ValueError(f"architectures must be [{_ARCHITECTURES[kind]!r}], got {data['architectures']}")
    for name, allowed in _FIXED.items():
        if data.get(name) is not None and data[name] not in allowed:
            raise ValueError(f"{name}={data[name]!r} is not supported{f'; only {allowed[0]!r} is' if allowed else ''}")
    if missing := [name for name in _SIZES if name not in data]:
        raise ValueError(f"the config lacks {', '.join(missing)}")
    if kind == "mistral" and data.get("sliding_window") and "full_attention" in (data.get("layer_types") or ()):
        raise ValueError("layer_types with full_attention beside a sliding_window is not supported for mistral")

    fields = {name: data[name] for name in _SIZES} | {name: data.get(name, x) for name, x in _FIELDS[kind].items()}
    fields |= _read_rope(data, fields["max_position_embeddings"]) | {"eos_token_id": token_ids(fields["eos_token_id"])}
    if kind == "qwen2":
        fields |= _read_windows(data, fields)
    return LLMConfig(model_type=kind, **{name: value for name, value in fields.items() if value is not None})


def config_to_json(config: LLMConfig) -> str:
    """A `config.json`, with the rope settings in the spelling that every release of Transformers reads."""
    values = dataclasses.asdict(config)
    data = {name: values[name] for name in ("model_type", *_SIZES, *_FIELDS[config.model_type], "rope_theta")}
    data |= {"architectures": [_ARCHITECTURES[config.model_type]], "hidden_act": "silu"}
    data["eos_token_id"] = config.eos_token_id[0] if len(config.eos_token_id) == 1 else config.eos_token_id or None
    data["rope_scaling"] = config.rope_scaling and {k: x for k, x in values["rope_scaling"].items() if x is not None}
    if config.model_type == "qwen2":
        data |= {"use_sliding_window": config.sliding_window is not None, "max_window_layers": 0}
    if config.latent:
        data["num_experts_per_tok"] = config.num_experts_per_tok or None
    return json.dumps(data, indent=2, sort_keys=True) + "\n"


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
