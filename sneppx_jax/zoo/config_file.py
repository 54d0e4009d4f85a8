"""Hugging Face's `config.json`, both ways."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from sneppx_jax._checks import check_choice, check_int, check_range
from sneppx_jax.zoo.config import ARCHITECTURES, FIELDS, LAYER_TYPES, MAX_LAYERS, SIZES, LLMConfig
from sneppx_jax.zoo.rope import ROPE_TYPES, RopeScaling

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
    check_range(1, MAX_LAYERS + 1, num_hidden_layers=fields["num_hidden_layers"])
    kinds = fields["layer_types"] or [LAYER_TYPES[layer >= full] for layer in range(fields["num_hidden_layers"])]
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


def read_json(path: Path) -> dict[str, Any]:
    """A folder's optional JSON file."""
    return parse_object(path.read_bytes(), path) if path.exists() else {}


def config_from_json(text: str | bytes) -> LLMConfig:
    """Read the contents of a `config.json`. What the decoder cannot reproduce is refused by name."""
    try:
        return _read(parse_object(text, "the config"))
    except TypeError as error:
        raise ValueError(f"in the config, {error}") from None


def _read(data: dict[str, Any]) -> LLMConfig:
    kind: Any = data.get("model_type")
    check_choice(tuple(ARCHITECTURES), model_type=kind)
    if data.get("architectures") and str(data["architectures"]).lower() != str([ARCHITECTURES[kind].lower()]):
        raise ValueError(f"architectures must be [{ARCHITECTURES[kind]!r}], got {data['architectures']}")
    for name, allowed in _FIXED.items():
        if data.get(name) is not None and data[name] not in allowed:
            raise ValueError(f"{name}={data[name]!r} is not supported{f'; only {allowed[0]!r} is' if allowed else ''}")
    if missing := [name for name in SIZES if name not in data]:
        raise ValueError(f"the config lacks {', '.join(missing)}")
    if kind == "mistral" and data.get("sliding_window") and "full_attention" in (data.get("layer_types") or ()):
        raise ValueError("layer_types with full_attention beside a sliding_window is not supported for mistral")

    fields = {name: data[name] for name in SIZES} | {name: data.get(name, x) for name, x in FIELDS[kind].items()}
    fields |= _read_rope(data, fields["max_position_embeddings"]) | {"eos_token_id": token_ids(fields["eos_token_id"])}
    if kind == "qwen2":
        fields |= _read_windows(data, fields)
    return LLMConfig(model_type=kind, **{name: value for name, value in fields.items() if value is not None})


def config_to_json(config: LLMConfig) -> str:
    """A `config.json`, with the rope settings in the spelling that every release of Transformers reads."""
    values = dataclasses.asdict(config)
    data = {name: values[name] for name in ("model_type", *SIZES, *FIELDS[config.model_type], "rope_theta")}
    data |= {"architectures": [ARCHITECTURES[config.model_type]], "hidden_act": "silu"}
    data["eos_token_id"] = config.eos_token_id[0] if len(config.eos_token_id) == 1 else config.eos_token_id or None
    data["rope_scaling"] = config.rope_scaling and {k: x for k, x in values["rope_scaling"].items() if x is not None}
    if config.model_type == "qwen2":
        data |= {"use_sliding_window": config.sliding_window is not None, "max_window_layers": 0}
    if config.latent:
        data["num_experts_per_tok"] = config.num_experts_per_tok or None
    return json.dumps(data, indent=2, sort_keys=True) + "\n"
