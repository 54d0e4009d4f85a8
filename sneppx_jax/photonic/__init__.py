"""An emulated photonic NPU: its five primitives, a model of its imperfections, and a transform that uses them."""

from sneppx_jax.photonic.device import ASSUMED, IDEAL, Device, Tcos
from sneppx_jax.photonic.emulation import matmul
from sneppx_jax.photonic.layers import FourierLayer, PhotonicLinear
from sneppx_jax.photonic.primitives import (
    calc_scaled_periodic_nl_fprop,
    linear_fprop,
    mul_npu,
    mul_npu_f32,
    mul_npu_i16,
)
from sneppx_jax.photonic.survey import Product, Report
from sneppx_jax.photonic.transform import Offloaded, offload

__all__ = [
    "ASSUMED",
    "IDEAL",
    "Device",
    "FourierLayer",
    "Offloaded",
    "PhotonicLinear",
    "Product",
    "Report",
    "Tcos",
    "calc_scaled_periodic_nl_fprop",
    "linear_fprop",
    "matmul",
    "mul_npu",
    "mul_npu_f32",
    "mul_npu_i16",
    "offload",
]
