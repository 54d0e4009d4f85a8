"""INT8 and INT4 weights, the product with them, and attention over an INT8 cache."""

from sneppx_jax.quant.cache import attention_int8_hybrid, dequantize_cache, quantize_cache
from sneppx_jax.quant.weights import QuantizedWeights, matmul, quantize

__all__ = ["QuantizedWeights", "attention_int8_hybrid", "dequantize_cache", "matmul", "quantize", "quantize_cache"]
