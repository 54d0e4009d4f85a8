"""The linear recurrence h[t] = a[t] * h[t - 1] + b[t]."""

from sneppx_kernels.scan.rules import linear_scan

__all__ = ["linear_scan"]
