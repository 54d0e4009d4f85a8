"""The SNEPPX language model, its attention layer, and sampling from it."""

from sneppx_jax._settings.model import STAGES, SneppxConfig
from sneppx_jax.lm import KVCache
from sneppx_jax.model.attention import AttentionLayer, AttentionOptions
from sneppx_jax.model.block import Block
from sneppx_jax.model.generation import continue_text, generate
from sneppx_jax.model.ngrams import NgramOptions
from sneppx_jax.model.sneppx import Output, Seen, Sneppx

__all__ = [
    "STAGES",
    "AttentionLayer",
    "AttentionOptions",
    "Block",
    "KVCache",
    "NgramOptions",
    "Output",
    "Seen",
    "Sneppx",
    "SneppxConfig",
    "continue_text",
    "generate",
]
