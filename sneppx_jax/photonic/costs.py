"""Time and energy from counts of operations, and from figures that the user supplies. We know none for the chip."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sneppx_jax._core.checks import check_int, check_range
from sneppx_jax.photonic.device import Device
from sneppx_jax.photonic.settings import Integer

Joules = float | Callable[[int], float]
"""The energy of one conversion, or a function that gives it from the converter's bits."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Costs:
    """Your figures for the hardware. One that you leave out costs nothing.

    Attributes:
        dac_joules: For converting one feature or weight. It may be a function of the layer's `dac_bits`.
        adc_joules: For converting one result. It may be a function of the layer's `output_bits` or `adc_bits`.
        mac_joules: For one multiply-accumulate on the chip.
        digital_mac_joules: For one that stays digital.
        static_watts: What is drawn all the time, as by a laser.
        dac_per_second: Conversions of all the DACs together.
        adc_per_second: Likewise for the ADCs.
        macs_per_second: On the chip. A product takes as long as the slowest of these three stages.
        digital_macs_per_second: Off the chip.
        call_seconds: The latency of each call of the chip.
        tile_columns: How many outputs one conversion of a feature serves. By default, all.
        weights_stay: Whether stored weights are already on the chip. Otherwise each call converts them again.
    """

    dac_joules: Joules = 0.0
    adc_joules: Joules = 0.0
    mac_joules: float = 0.0
    digital_mac_joules: float = 0.0
    static_watts: float = 0.0
    dac_per_second: float | None = None
    adc_per_second: float | None = None
    macs_per_second: float | None = None
    digital_macs_per_second: float | None = None
    call_seconds: float = 0.0
    tile_columns: int | None = None
    weights_stay: bool = False

    def __post_init__(self) -> None:
        for name in ("dac_joules", "adc_joules"):
            if not callable(getattr(self, name)):
                check_range(0, open_low=False, **{name: getattr(self, name)})
        for name in ("mac_joules", "digital_mac_joules", "static_watts", "call_seconds"):
            check_range(0, open_low=False, **{name: getattr(self, name)})
        for name in ("dac_per_second", "adc_per_second", "macs_per_second", "digital_macs_per_second"):
            if getattr(self, name) is not None:
                check_range(0, open_low=True, **{name: getattr(self, name)})
        if self.tile_columns is not None:
            check_int(1, tile_columns=self.tile_columns)


class Work(NamedTuple):
    """What a product takes. The last four count conversions."""

    calls: int = 0
    npu_macs: int = 0
    digital_macs: int = 0
    inputs: int = 0
    weights: int = 0
    products: int = 0
    sums: int = 0


class Estimate(NamedTuple):
    """What products would cost, if the figures that it was made from hold.

    Attributes:
        dac_conversions: Of features and weights.
        adc_conversions: Of each tile's sums, and of each product where the device has `adc_bits`.
        seconds: The time.
        joules: The energy.
    """

    dac_conversions: int
    adc_conversions: int
    seconds: float
    joules: float

    def __str__(self) -> str:
        conversions = f"{self.dac_conversions:,} DAC and {self.adc_conversions:,} ADC conversions"
        return f"{conversions}; {self.seconds:.3g} s and {self.joules:.3g} J by the given figures"


def estimate_of(work: Work, costs: Costs, device: Device) -> Estimate:
    dac_conversions = work.inputs + work.weights
    adc_conversions = work.products + work.sums
    slowest_stage = max(
        _seconds(dac_conversions, costs.dac_per_second),
        _seconds(adc_conversions, costs.adc_per_second),
        _seconds(work.npu_macs, costs.macs_per_second),
    )
    seconds = slowest_stage + work.calls * costs.call_seconds
    seconds += _seconds(work.digital_macs, costs.digital_macs_per_second)

    joules = seconds * costs.static_watts
    joules += work.npu_macs * costs.mac_joules + work.digital_macs * costs.digital_mac_joules
    joules += _joules(dac_conversions, costs.dac_joules, device.dac_bits, "dac_bits")
    joules += _joules(work.products, costs.adc_joules, device.adc_bits, "adc_bits")
    joules += _joules(work.sums, costs.adc_joules, device.output_bits, "output_bits")
    return Estimate(dac_conversions, adc_conversions, seconds, joules)


def _seconds(count: int, per_second: float | None) -> float:
    return 0.0 if per_second is None else count / per_second


def _joules(conversions: int, each: Joules, bits: Integer | None, field: str) -> float:
    if not callable(each):
        return conversions * each
    if not conversions:
        return 0.0
    if bits is None:
        raise ValueError(f"a converter's energy is given as a function of its bits, but a layer has no {field}")
    return conversions * each(int(bits))


def total(estimates: Sequence[Estimate]) -> Estimate:
    nothing = Estimate(0, 0, 0.0, 0.0)
    return Estimate._make(map(sum, zip(nothing, *estimates, strict=True)))
