"""Softmax attention in memory linear in the length."""

from sneppx_kernels.attention.rules import attention

__all__ = ["attention"]
