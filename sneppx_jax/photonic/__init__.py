"""An emulated photonic NPU: its primitives, a model of its imperfections, and a transform that uses them."""

from sneppx_jax.photonic.cells import Drift
from sneppx_jax.photonic.device import ASSUMED, IDEAL, Device, PerTile
from sneppx_jax.photonic.emulation import matmul
from sneppx_jax.photonic.layers import FourierLayer, PhotonicLinear
from sneppx_jax.photonic.primitives import (
    calc_scaled_periodic_nl_fprop,
    dft,
    linear_fprop,
    mul_npu,
    mul_npu_f32,
    mul_npu_i16,
)
from sneppx_jax.photonic.survey import Product, Report
from sneppx_jax.photonic.tcos import Tcos
from sneppx_jax.photonic.transform import Offloaded, offload

__all__ = [
    "ASSUMED",
    "IDEAL",
    "Device",
    "Drift",
    "FourierLayer",
    "Offloaded",
    "PerTile",
    "PhotonicLinear",
    "Product",
    "Report",
    "Tcos",
    "calc_scaled_periodic_nl_fprop",
    "dft",
    "linear_fprop",
    "matmul",
    "mul_npu",
    "mul_npu_f32",
    "mul_npu_i16",
    "offload",
]
