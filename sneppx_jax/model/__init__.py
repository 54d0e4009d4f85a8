"""The SNEPPX language model, its attention layer, and sampling from it."""

from sneppx_jax.model.attention import AttentionLayer, AttentionOptions, KVCache
from sneppx_jax.model.sampling import continue_text, generate
from sneppx_jax.model.sneppx import Block, Output, Sneppx, SneppxConfig

__all__ = [
    "AttentionLayer",
    "AttentionOptions",
    "Block",
    "KVCache",
    "Output",
    "Sneppx",
    "SneppxConfig",
    "continue_text",
    "generate",
]
