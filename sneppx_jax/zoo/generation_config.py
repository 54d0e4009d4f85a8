"""Hugging Face's `generation_config.json`: how a model's makers want it decoded."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sneppx_jax._checks import check_choice, check_int, check_range
from sneppx_jax._sampling import Sampler, check_top_p
from sneppx_jax.zoo.config import LLMConfig
from sneppx_jax.zoo.config_file import read_json, token_ids

FILE = "generation_config.json"

_TRANSFORMERS_TOP_K = 50
"""A file that asks for sampling and gives no `top_k` means this one."""

# Settings that would change the tokens and are not implemented, each with the value that switches it off.
_UNSUPPORTED: dict[str, Any] = {
    "bad_words_ids": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "token_healing": False,
    "watermarking_config": None,
}
_UNSUPPORTED_IF_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}
_UNSUPPORTED_IF_GREEDY = {"penalty_alpha": 0}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings that are implemented, with Transformers' names and meanings. The defaults change nothing."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int | None = None
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()

    def __post_init__(self) -> None:
        check_range(0, temperature=self.temperature)
        check_int(0, top_k=self.top_k, no_repeat_ngram_size=self.no_repeat_ngram_size)
        check_top_p(self.top_p)
        if self.min_p != 1:
            check_range(0, 1, min_p=self.min_p)
        check_range(0, open_low=True, repetition_penalty=self.repetition_penalty)
        check_int(0, min_length=self.min_length, min_new_tokens=self.min_new_tokens or 0)
        for name in ("suppress_tokens", "begin_suppress_tokens"):
            for token in getattr(self, name):
                check_int(0, **{name: token})

    def sampler(self, vocab_size: int) -> Sampler:
        if self.temperature == 0:
            return Sampler()
        return Sampler(
            temperature=float(self.temperature),
            top_k=self.top_k if 0 < self.top_k < vocab_size else None,
            top_p=float(self.top_p) if self.top_p < 1 else None,
            min_p=float(self.min_p) or None,
        )


_SUPPORTED = [field.name for field in dataclasses.fields(Settings)]
_SAMPLING = ["temperature", "top_k", "top_p", "min_p"]
_DECODING = ["do_sample", *_SUPPORTED, *_UNSUPPORTED, *_UNSUPPORTED_IF_SAMPLING, *_UNSUPPORTED_IF_GREEDY]
_LENGTHS = ["max_new_tokens", "max_length"]


def _without_none(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def read(folder: str | None) -> str:
    """A folder's settings as JSON, which a pytree can hold as static data. Older folders keep them in the config."""
    if folder is None:
        return "{}"
    if Path(folder, FILE).exists():
        settings = read_json(Path(folder, FILE))
    else:
        config = read_json(Path(folder, "config.json"))
        settings = {name: config[name] for name in (*_DECODING, *_LENGTHS) if name in config}
    return json.dumps(_without_none(settings), sort_keys=True)


def has_decoding_settings(text: str) -> bool:
    """Many files hold only the ids of special tokens."""
    return any(name in _DECODING for name in json.loads(text))


def end_tokens(config: LLMConfig, text: str) -> list[int]:
    """Those of the config and of the file, which differ if the caller of `load` replaced the config."""
    stated = token_ids(json.loads(text).get("eos_token_id"))
    return list(dict.fromkeys([*config.eos_token_id, *stated]))


def max_new_tokens(text: str, prompt_length: int) -> int | None:
    """The file's limit, if it has one."""
    stated = json.loads(text)
    try:
        if "max_new_tokens" in stated:
            check_int(1, max_new_tokens=stated["max_new_tokens"])
            return stated["max_new_tokens"]
        if "max_length" in stated:
            check_int(prompt_length + 1, max_length=stated["max_length"])
            return stated["max_length"] - prompt_length
    except (TypeError, ValueError) as error:
        raise ValueError(f"in the model's {FILE}, {error}; give max_new_tokens (--length)") from None
    return None


def resolve(text: str, given: dict[str, Any]) -> Settings:
    """The caller's settings, and the file's where the caller gives none. Giving a setting of sampling asks for it."""
    if unknown := [name for name in given if name not in _SUPPORTED]:
        raise TypeError(f"{unknown[0]} is not a generation setting; choose from {', '.join(_SUPPORTED)}")
    given, stated = _without_none(given), json.loads(text)
    Settings(**given)  # The caller's mistakes are not the file's.
    try:
        return _merge(stated, given)
    except (TypeError, ValueError) as error:
        remedy = "to do without that file, pass generation_config=False (--no-generation-config)"
        raise ValueError(f"in the model's {FILE}, {error}; {remedy}") from None


def _merge(stated: dict[str, Any], given: dict[str, Any]) -> Settings:
    do_sample = stated.get("do_sample", False)
    check_choice((False, True), do_sample=do_sample)
    defaults = {name: stated[name] for name in _SUPPORTED if name in stated}
    if do_sample:
        defaults.setdefault("top_k", _TRANSFORMERS_TOP_K)

    asks_to_sample = any(name in given for name in _SAMPLING)
    if asks_to_sample and defaults.get("temperature") == 0:
        del defaults["temperature"]
    if given.get("temperature") == 0 or not (do_sample or asks_to_sample):
        defaults = {name: value for name, value in defaults.items() if name not in _SAMPLING}
        defaults["temperature"] = 0
    settings = Settings(**defaults | given)

    unsupported = _UNSUPPORTED | (_UNSUPPORTED_IF_SAMPLING if settings.temperature else _UNSUPPORTED_IF_GREEDY)
    for name, off in unsupported.items():
        if stated.get(name, off) != off:
            raise ValueError(f"{name}={stated[name]!r:.60} is not supported")
    return settings
