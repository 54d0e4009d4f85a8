"""Which backend a call gets on a GPU."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sneppx_jax as sx
from sneppx_kernels.runtime import store

pytestmark = pytest.mark.accelerators


def choice(dtype="bfloat16", dim=64, **options):
    q = jax.ShapeDtypeStruct((1, 32, 2, dim), dtype)
    return sx.ops.which_backend(functools.partial(sx.ops.attention, **options), q, q, q, platform="cuda")[0]


def test_a_kernel_that_has_not_won_is_not_the_default(card, monkeypatch):
    card(90)
    monkeypatch.setattr(store, "current", frozenset)
    assert choice("float32").backend == "xla"
    assert "backend='triton' has not won on this device" in choice("float32").reason


def test_preferred_backends_are_tried_in_order(cudnn, monkeypatch):
    cudnn(90)
    monkeypatch.setenv("SNEPPX_PREFER", "cudnn,triton")
    assert [choice(**x).backend for x in ({}, {"dtype": "float32"}, {"dim": 512})] == ["cudnn", "triton", "xla"]
    x = jnp.ones((1, 2, 3))
    assert sx.ops.which_backend(sx.ops.softmax, x, platform="cuda")[0].backend == "xla"
    monkeypatch.setenv("SNEPPX_PREFER", "triton, cudnn")
    assert choice().backend == "triton"
    monkeypatch.setenv("SNEPPX_PREFER", "cuda")
    with pytest.raises(ValueError, match="SNEPPX_PREFER must list some of"):
        choice()


@pytest.mark.parametrize(
    ("capability", "options", "reason"),
    [
        (70, {"backend": "triton"}, "the card is sm_70"),
        (75, {"backend": "triton"}, "sm_75 has no bfloat16"),
        (75, {"backend": "triton", "dtype": "float16", "dim": 256}, "may have 128 channels"),
        (75, {"backend": "cudnn"}, "sm_80 or later"),
        (90, {"backend": "cudnn", "mask": np.arange(32) < 9}, "no mask"),
        (90, {"backend": "cudnn", "causal": True, "q_offset": 3}, "no q_offset"),
        (90, {"backend": "cudnn", "window": 3}, "a window needs causal"),
        (90, {"backend": "cudnn", "dim": 20}, "a multiple of 8"),
    ],
)
def test_a_backend_says_what_it_lacks(card, capability, options, reason):
    card(capability)
    with pytest.raises(ValueError, match=reason):
        choice(**options)


def test_without_the_extra_the_choice_is_xla(card, monkeypatch):
    card(90)
    for name in [name for name in sys.modules if name.startswith("sneppx_kernels") and "triton" in name]:
        monkeypatch.delitem(sys.modules, name)
        monkeypatch.delattr(name)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("SNEPPX_PREFER", "triton")
    assert choice("float32").backend == "xla"
    with pytest.raises(ValueError, match="needs the `gpu` extra"):
        choice(backend="triton")
