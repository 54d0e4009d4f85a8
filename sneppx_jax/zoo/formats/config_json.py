"""Hugging Face's `config.json`, both ways."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from sneppx_jax._core.checks import check_choice, check_int
from sneppx_jax.lm.rope import ROPE_TYPES, RopeScaling
from sneppx_jax.zoo import families
from sneppx_jax.zoo.config import SIZES, LLMConfig
from sneppx_jax.zoo.families import Family, Json

# Fields that would change the result, with the only values that are implemented, unless the family reads the field.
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
    """Read the contents of a `config.json`. What the decoder cannot reproduce is refused by name."""
    try:
        return _read(parse_object(text, "the config"))
    except TypeError as error:
        raise ValueError(f"in the config, {error}") from None


def _read(stated: Json) -> LLMConfig:
    model_type: Any = stated.get("model_type")
    family = families.find(model_type)
    _check_supported(stated, family)
    data = {**family.defaults, **stated}
    fields = {name: data[name] for name in (*SIZES, *family.defaults)}
    fields["eos_token_id"] = token_ids(data["eos_token_id"])
    fields |= _read_rope(data)
    fields |= family.read(data)
    config_class = family.config_class or LLMConfig
    return config_class(model_type=model_type, **without_none(fields))


def _check_supported(data: Json, family: Family) -> None:
    classes = data.get("architectures")
    if classes and str(classes).lower() != str([family.class_name]).lower():
        raise ValueError(f"architectures must be [{family.class_name!r}], got {classes}")
    for name, allowed in _FIXED.items():
        value = data.get(name)
        if value is not None and value not in allowed and name not in family.defaults:
            remedy = f"; only {allowed[0]!r} is" if allowed else ""
            raise ValueError(f"{name}={value!r} is not supported{remedy}")
    if missing := [name for name in SIZES if name not in data]:
        raise ValueError(f"the config lacks {', '.join(missing)}")


def _read_rope(data: Json) -> Json:
    """The older spelling has `rope_theta` beside `rope_scaling`; the current one has all in `rope_parameters`."""
    rope = data.get("rope_scaling") or data.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise ValueError(f"rope_scaling or rope_parameters must be an object, got {rope!r}")
    rope = without_none(rope)
    theta = rope.pop("rope_theta", data.get("rope_theta") or 10000.0)
    older_type = rope.pop("type", "default")
    rope_type = rope.pop("rope_type", older_type)
    check_choice(("default", *ROPE_TYPES), rope_type=rope_type)
    check_choice((1,), partial_rotary_factor=rope.pop("partial_rotary_factor", 1))
    rope.pop("finetuned", None)
    if unknown := rope.keys() - {field.name for field in dataclasses.fields(RopeScaling)}:
        raise ValueError(f"the rope settings have the unsupported field {min(unknown)}")
    if rope_type == "default":
        return {"rope_theta": theta}

    default_factor = None
    if rope_type != "linear":
        context = data["max_position_embeddings"]
        original = data.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings", context)
        check_int(1, original_max_position_embeddings=original)
        rope["original_max_position_embeddings"] = original
        if rope_type == "yarn":
            default_factor = context / original
    rope.setdefault("factor", default_factor)
    return {"rope_theta": theta, "rope_scaling": RopeScaling(rope_type=rope_type, **rope)}


def config_to_json(config: LLMConfig) -> str:
    """A `config.json`, with the rope settings in the spelling that every release of Transformers reads."""
    family = families.find(config.model_type)
    values = dataclasses.asdict(config)
    data: Json = {"architectures": [family.class_name], "hidden_act": "silu"}
    data |= {name: values[name] for name in ("model_type", *SIZES, *family.defaults, "rope_theta")}
    ends = config.eos_token_id
    data["eos_token_id"] = ends[0] if len(ends) == 1 else ends or None
    data["rope_scaling"] = config.rope_scaling and without_none(values["rope_scaling"])
    data |= family.write(config)
    return json.dumps(data, indent=2, sort_keys=True) + "\n"
