"""Generation settings: the caller's, laid over those of the model's `generation_config.json`."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from sneppx_jax._core.checks import check_choice, check_int, check_range, check_share
from sneppx_jax.lm.penalties import Penalties
from sneppx_jax.lm.sampling import Sampler

FILE = "generation_config.json"

Setting = float | Sequence[int] | None

_TRANSFORMERS_TOP_K = 50
"""A file that asks for sampling and gives no `top_k` means this one."""

# Settings that would change the tokens and are not implemented, each with the value that switches it off.
_UNSUPPORTED: dict[str, object] = {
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
        check_share(open_low=True, top_p=self.top_p)
        check_share(min_p=self.min_p)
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

    def penalties(self, vocab_size: int, context: int, prompt_lengths: Sequence[int]) -> Penalties:
        def optional_mask(tokens: Sequence[int]) -> Array | None:
            return jnp.asarray(token_mask(tokens, vocab_size)) if len(tokens) else None

        def min_length(prompt_length: int) -> int:
            length = self.min_length if self.min_new_tokens is None else prompt_length + self.min_new_tokens
            return min(length, context)

        min_lengths = None
        if self.min_length or self.min_new_tokens:
            min_lengths = jnp.array([min_length(length) for length in prompt_lengths], jnp.int32)
        return Penalties(
            repetition_penalty=None if self.repetition_penalty == 1 else float(self.repetition_penalty),
            no_repeat_ngram_size=min(self.no_repeat_ngram_size, context) or None,
            suppress_tokens=optional_mask(self.suppress_tokens),
            begin_suppress_tokens=optional_mask(self.begin_suppress_tokens),
            min_lengths=min_lengths,
        )


def token_mask(tokens: Sequence[int], vocab_size: int) -> Bool[np.ndarray, " vocabulary"]:
    """Marks the tokens in the vocabulary. A model's files may name others, which it cannot choose anyway."""
    mask = np.zeros(vocab_size, bool)
    mask[[token for token in tokens if token < vocab_size]] = True
    return mask


_SUPPORTED = [field.name for field in dataclasses.fields(Settings)]
_SAMPLING = ["temperature", "top_k", "top_p", "min_p"]
DECODING = ["do_sample", *_SUPPORTED, *_UNSUPPORTED, *_UNSUPPORTED_IF_SAMPLING, *_UNSUPPORTED_IF_GREEDY]


def stated_settings(model: object, generation_config: bool | Mapping[str, object]) -> str:
    """As JSON: the model's own, none, or those that the caller puts in their place."""
    if isinstance(generation_config, Mapping):
        return json.dumps(dict(generation_config))
    return getattr(model, "generation_json", "{}") if generation_config else "{}"


def has_decoding_settings(text: str) -> bool:
    """Many files hold only the ids of special tokens."""
    return any(name in DECODING for name in json.loads(text))


def asks_to_sample(options: Mapping[str, Setting]) -> bool:
    return any(options.get(name) is not None for name in _SAMPLING)


def resolve(text: str, options: Mapping[str, Setting]) -> Settings:
    """The caller's settings, and the file's where the caller gives none. Giving a setting of sampling asks for it."""
    if "stop_strings" in options:
        raise TypeError("stop_strings need a tokenizer, so use sx.zoo.reply or sx.zoo.Chat, or give stop_tokens")
    if unknown := [name for name in options if name not in _SUPPORTED]:
        raise TypeError(f"{unknown[0]} is not a generation setting; choose from {', '.join(_SUPPORTED)}")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    Settings(**given)  # The caller's mistakes are not the file's.
    try:
        stated = {name: value for name, value in json.loads(text).items() if value is not None}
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

    if asks_to_sample(given) and defaults.get("temperature") == 0:
        del defaults["temperature"]
    if given.get("temperature") == 0 or not (do_sample or asks_to_sample(given)):
        defaults = {name: value for name, value in defaults.items() if name not in _SAMPLING}
        defaults["temperature"] = 0
    settings = Settings(**defaults | given)

    unsupported = _UNSUPPORTED | (_UNSUPPORTED_IF_SAMPLING if settings.temperature else _UNSUPPORTED_IF_GREEDY)
    for name, off in unsupported.items():
        if stated.get(name, off) != off:
            raise ValueError(f"{name}={stated[name]!r:.60} is not supported")
    return settings
