"""Consecutive groups of rows, each multiplied by its own matrix."""

from sneppx_kernels.grouped_matmul.rules import grouped_matmul

__all__ = ["grouped_matmul"]
