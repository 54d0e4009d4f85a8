"""The report's estimates, against counts that are worked out here."""

import numpy as np
import pytest
from jax import lax

from sneppx_jax.photonic import Costs, Device, matmul, offload

X, STACK = np.ones((5, 10), np.float32), np.ones((3, 10, 10), np.float32)


def scanned(w, x):
    return lax.scan(lambda x, w: (x @ w, None), x, w)[0]


def test_conversions_time_and_energy():
    device = Device(tile_size=4, dac_bits=8, output_bits=6)
    report = offload(scanned, device, layers={"w[0]": None, "w[1]": {"output_bits": 8}}).report(STACK, X)
    costs = Costs(
        dac_joules=2.0,
        adc_joules=lambda bits: 2.0**bits,
        mac_joules=0.5,
        digital_mac_joules=3.0,
        static_watts=7.0,
        dac_per_second=50,
        adc_per_second=10,
        digital_macs_per_second=100,
        call_seconds=1.0,
    )
    macs, operands, sums = 5 * 10 * 10, 50 + 100, 50 * 3  # Of one layer, whose sums are cut into three tiles.
    seconds = 2 * (sums / 10 + 1) + macs / 100
    joules = 2 * operands * 2 + sums * (256 + 64) + 2 * macs * 0.5 + macs * 3 + 7 * seconds
    assert report.estimate(costs) == pytest.approx((2 * operands, 2 * sums, seconds, joules))


@pytest.mark.parametrize("layer", [lambda w, x: x @ w, lambda w, x: w.T @ x.T], ids=["right", "left"])
def test_stored_weights_stay_and_features_are_converted_for_each_tile_of_columns(layer):
    report = offload(layer, Device(adc_bits=8)).report(STACK[0], X)
    assert report.estimate(Costs(weights_stay=True, tile_columns=4)) == (3 * X.size, 5 * 10 * 10, 0, 0)


def test_computed_operands_are_converted_every_time():
    assert offload(lambda x: x @ x.T).report(X).estimate(Costs(weights_stay=True)).dac_conversions == 2 * X.size


@pytest.mark.parametrize("converter", ["adc_bits", "output_bits"])
def test_a_product_that_is_on_the_chip_already_is_counted_and_left_alone(converter):
    device = Device(tile_size=5, **{converter: 8})
    by_hand = offload(lambda w, x: matmul(x, w, device=device), Device(dac_bits=2)).report(STACK[0], X)
    offloaded = offload(lambda w, x: x @ w, device).report(STACK[0], X)
    assert by_hand.layers == []
    assert by_hand.estimate(Costs()) == offloaded.estimate(Costs())


def test_mistakes_are_named():
    for figures in ({"adc_joules": -1}, {"adc_per_second": 0}, {"call_seconds": np.nan}, {"tile_columns": 0}):
        with pytest.raises(ValueError, match=next(iter(figures))):
            Costs(**figures)
    with pytest.raises(ValueError, match="has no dac_bits"):
        offload(scanned).report(STACK, X).estimate(Costs(dac_joules=lambda bits: bits))
