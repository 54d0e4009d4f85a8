"""Hugging Face's `config.json`, both ways."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from sneppx_jax._core.checks import check_choice, check_int, check_range
from sneppx_jax.lm.rope import ROPE_TYPES, RopeScaling
from sneppx_jax.zoo import families
from sneppx_jax.zoo.config import MAX_LAYERS, SIZES, LLMConfig
from sneppx_jax.zoo.families import Family, Fixed, Json

# Fields that would change the result, with the only values that are implemented, unless the family reads the field.
_FIXED: Fixed = {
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
    "clip_qkv": (),
    "use_bidirectional_attention": (False,),
    "per_layer_config": ({},),
}


def parse_object(text: str | bytes, name: str | Path) -> Json:
    try:
        data = json.loads(text.encode() if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ValueError(f"{name} must hold a JSON object, got {type(data).__name__}")
    return data


def read_json(path: Path) -> Json:
    """A folder's optional JSON file."""
    return parse_object(path.read_bytes(), path) if path.exists() else {}


def without_none(data: Json) -> Json:
    return {name: value for name, value in data.items() if value is not None}


def token_ids(value: int | list[int] | None) -> tuple[int, ...]:
    """These files give no id, one, or a list."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list) else (value,)


def config_from_json(text: str | bytes) -> LLMConfig:
    """Read the contents of a `config.json`. What the decoder cannot reproduce is refused by name.

    Args:
        text: The file's contents.
    """
    try:
        return _read(parse_object(text, "the config"))
    except TypeError as error:
        raise ValueError(f"in the config, {error}") from None


def _read(stated: Json) -> LLMConfig:
    stated = _text_model(stated)
    model_type: Any = stated.get("model_type")
    family = families.find(model_type)
    data = {**family.defaults, **stated}
    if missing := [name for name in SIZES if name not in data]:
        raise ValueError(f"the config lacks {', '.join(missing)}")
    check_int(1, num_hidden_layers=data["num_hidden_layers"])
    check_range(1, MAX_LAYERS + 1, num_hidden_layers=data["num_hidden_layers"])
    data |= family.read(data)
    _check_supported(data, family)
    fields = {name: data[name] for name in (*SIZES, *family.defaults)}
    fields["eos_token_id"] = token_ids(data["eos_token_id"])
    fields |= _read_ropes(data, family)
    config_class = family.config_class or LLMConfig
    return config_class(model_type=model_type, **_as_fields(fields))


def _as_fields(data: Json) -> Json:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in without_none(data).items()}


def _object(data: Json, name: str) -> Json:
    """A field that is a JSON object or is absent."""
    value = data.get(name) or {}
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be an object, got {value!r}")
    return value


def _text_model(data: Json) -> Json:
    """Of a multimodal model's config, the text model's. Any other stays as it is."""
    model_type = f"{data.get('model_type')}_text"
    if model_type not in families.model_types():
        return data
    class_name = families.find(model_type).class_name
    _check_class(data, class_name.replace("CausalLM", "ConditionalGeneration"))
    text = _object(data, "text_config")
    shared = {name: data.get(name) for name in ("bos_token_id", "eos_token_id", "quantization_config")}
    if data.get("tie_word_embeddings"):
        shared["tie_word_embeddings"] = True
    return text | without_none(shared) | {"model_type": model_type, "architectures": None}


def _check_class(data: Json, class_name: str) -> None:
    classes = data.get("architectures")
    if classes and str(classes).lower() != str([class_name]).lower():
        raise ValueError(f"architectures must be [{class_name!r}], got {classes}")


def _check_supported(data: Json, family: Family) -> None:
    _check_class(data, family.class_name)
    for name, allowed in {**_FIXED, **family.fixed}.items():
        value = data.get(name)
        if value is not None and value not in allowed and name not in family.defaults:
            remedy = f"; only {allowed[0]!r} is" if allowed else ""
            raise ValueError(f"{name}={value!r} is not supported{remedy}")


def _read_ropes(data: Json, family: Family) -> Json:
    """The older spelling has `rope_theta` beside `rope_scaling`; the current one has all in `rope_parameters`."""
    if "rope_local_base_freq" not in family.defaults:
        return _read_rope(_object(data, "rope_scaling") or _object(data, "rope_parameters"), data)
    by_layer_type = _object(data, "rope_parameters")
    if unknown := by_layer_type.keys() - set(family.layer_types):
        raise ValueError(f"rope_parameters must have the settings of each layer type, got the field {min(unknown)}")
    sliding = without_none(_object(by_layer_type, "sliding_attention"))
    local_theta = sliding.pop("rope_theta", data["rope_local_base_freq"] or family.defaults["rope_local_base_freq"])
    for name, value in sliding.items():
        if value != "default":
            raise ValueError(f"{name}={value!r} is not supported in the rope of sliding_attention")
    full = _object(by_layer_type, "full_attention") | _object(data, "rope_scaling")
    return _read_rope(full, data) | {"rope_local_base_freq": local_theta}


def _read_rope(settings: Json, data: Json) -> Json:
    rope = _as_fields(settings)
    fields = {
        "rope_theta": rope.pop("rope_theta", data.get("rope_theta") or 10000.0),
        "partial_rotary_factor": rope.pop("partial_rotary_factor", data.get("partial_rotary_factor")),
    }
    older_type = rope.pop("type", "default")
    rope_type = rope.pop("rope_type", older_type)
    check_choice(("default", *ROPE_TYPES), rope_type=rope_type)
    rope.pop("finetuned", None)
    if unknown := rope.keys() - {field.name for field in dataclasses.fields(RopeScaling)}:
        raise ValueError(f"the rope settings have the unsupported field {min(unknown)}")
    if rope_type == "default":
        return fields

    default_factor = None
    if rope_type != "linear":
        context = data["max_position_embeddings"]
        original = data.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings", context)
        check_int(1, original_max_position_embeddings=original)
        rope["original_max_position_embeddings"] = original
        if rope_type != "llama3":
            default_factor = context / original
    rope.setdefault("factor", default_factor)
    return fields | {"rope_scaling": RopeScaling(rope_type=rope_type, **rope)}


def config_to_json(config: LLMConfig) -> str:
    """A `config.json`, with the rope settings in the spelling that every release of Transformers reads.

    Args:
        config: The architecture to describe.
    """
    family = families.find(config.model_type)
    values = dataclasses.asdict(config)
    data: Json = {"architectures": [family.class_name]}
    data["pad_token_id"] = None  # Transformers' default may lie outside the vocabulary.
    data |= {name: allowed[0] for name, allowed in family.fixed.items()}
    data |= {name: values[name] for name in ("model_type", *SIZES, *family.defaults, "rope_theta")}
    ends = config.eos_token_id
    data["eos_token_id"] = ends[0] if len(ends) == 1 else ends or None
    data["rope_scaling"] = config.rope_scaling and without_none(values["rope_scaling"])
    if config.rope_local_base_freq is not None:
        data["rope_parameters"] = {
            "full_attention": {"rope_type": "default", "rope_theta": config.rope_theta} | (data["rope_scaling"] or {}),
            "sliding_attention": {"rope_type": "default", "rope_theta": config.rope_local_base_freq},
        }
    data |= family.write(config)
    written = {name: value for name, value in data.items() if name not in family.unwritten}
    return json.dumps(written, indent=2, sort_keys=True) + "\n"
