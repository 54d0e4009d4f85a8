"""Llama 2 and 3, Mistral, Qwen2 and DeepSeek-V2: load, quantise, run, adapt and save Hugging Face weights."""

from sneppx_jax.zoo.cache import Cache
from sneppx_jax.zoo.config import LLMConfig, ModelFamily, extend_context
from sneppx_jax.zoo.config_file import config_from_json, config_to_json
from sneppx_jax.zoo.decoder import Decoder
from sneppx_jax.zoo.generation import generate, stream
from sneppx_jax.zoo.loading import load
from sneppx_jax.zoo.lora import init_lora
from sneppx_jax.zoo.presets import config_from_name, num_weight_tensors, weight_prefix
from sneppx_jax.zoo.rope import RopeScaling
from sneppx_jax.zoo.saving import save
from sneppx_jax.zoo.text import reply
from sneppx_jax.zoo.tokenizer import Tokenizer

__all__ = [
    "Cache",
    "Decoder",
    "LLMConfig",
    "ModelFamily",
    "RopeScaling",
    "Tokenizer",
    "config_from_json",
    "config_from_name",
    "config_to_json",
    "extend_context",
    "generate",
    "init_lora",
    "load",
    "num_weight_tensors",
    "reply",
    "save",
    "stream",
    "weight_prefix",
]
