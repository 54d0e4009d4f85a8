"""An emulated photonic NPU: its primitives, a model of its imperfections, and a transform that uses them."""

from sneppx_jax.photonic.cells import Drift
from sneppx_jax.photonic.costs import Costs, Estimate
from sneppx_jax.photonic.device import ASSUMED, IDEAL, Device, PerTile
from sneppx_jax.photonic.emulation import matmul
from sneppx_jax.photonic.fitting import fit_device
from sneppx_jax.photonic.layers import FourierLayer, PhotonicLinear
from sneppx_jax.photonic.primitives import (
    calc_scaled_periodic_nl_fprop,
    dft,
    linear_fprop,
    mul_npu,
    mul_npu_f32,
    mul_npu_i16,
)
from sneppx_jax.photonic.ranking import Ranking
from sneppx_jax.photonic.report import Product, Report
from sneppx_jax.photonic.tcos import Tcos
from sneppx_jax.photonic.transform import Offloaded, offload

__all__ = [
    "ASSUMED",
    "IDEAL",
    "Costs",
    "Device",
    "Drift",
    "Estimate",
    "FourierLayer",
    "Offloaded",
    "PerTile",
    "PhotonicLinear",
    "Product",
    "Ranking",
    "Report",
    "Tcos",
    "calc_scaled_periodic_nl_fprop",
    "dft",
    "fit_device",
    "linear_fprop",
    "matmul",
    "mul_npu",
    "mul_npu_f32",
    "mul_npu_i16",
    "offload",
]
