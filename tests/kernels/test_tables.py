"""The compiled reader of plain numbers gives Python's own values, or declines."""

import decimal
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sneppx_kernels import tables


def read(text, *kinds, delimiter=" "):
    return tables.columns(text.encode(), 0, delimiter, kinds)


@pytest.mark.parametrize("form", ["{!r}", "{:.18e}", "{:+.8E}", "{:.3g}"])
def test_floats_are_pythons_bit_for_bit(form, monkeypatch):
    monkeypatch.setattr(tables, "PART_BYTES", 100)
    rng = np.random.default_rng(0)
    powers = rng.choice([*range(-200, 10), *range(40, 200)], 20_000)  # Between them lie exact ties, such as 1e23.
    words = [form.format(x) for x in (rng.normal(size=len(powers)) * 10.0**powers).tolist()] + ["0", "-0.0", ".5", "5."]
    numbers, values = read("\r\n".join(f" {i - 9}\t{word} \n" for i, word in enumerate(words)), int, float)
    assert_array_equal(numbers, np.arange(len(words)) - 9)
    assert values.tobytes() == np.array(list(map(float, words))).tobytes()


def test_decimals_beside_a_tie_are_right_or_declined():
    rng, accepted = random.Random(0), 0
    for _ in range(3000):
        x = rng.random() * 10.0 ** rng.randint(-30, 30)
        word = f"{(decimal.Decimal(x) + decimal.Decimal(np.nextafter(x, np.inf))) / 2:.18e}"
        if found := read(word, float):
            assert found[0].tolist() == [float(word)], word
            accepted += 1
    assert 2000 < accepted < 3000


def test_any_bytes_are_read_as_python_would_or_declined():
    rng, accepted = random.Random(0), 0
    for _ in range(20_000):
        delimiter = rng.choice(" \t,;")
        pieces = [rng.choice(["0", "17", "-3"]), delimiter, rng.choice(["2.5", "1e-3", "8", "0.0" + "0" * 20 + "7"])]
        pieces.insert(rng.randrange(4), rng.choice([*"\0\r\n\t ,;+-.eE09xé/:", "9" * 19, "e999", "e+"]))
        text = "".join(pieces)
        if found := read(text, int, float, delimiter=delimiter):
            first, second = text.split(None if delimiter == " " else delimiter)
            assert [str(found[0].item()), found[1].item()] == [first.strip(), float(second)], text
            accepted += 1
    assert 4000 < accepted < 16_000
