"""`runtime.abi` against the header of the installed JAX, laid out by C's rules."""

import ctypes
import re

import jax.numpy as jnp
import pytest

import sneppx_jax as sx
from sneppx_kernels.runtime import abi

HEADER = re.sub(r"//.*", "", abi.header())
BODIES = dict(re.findall(r"struct (XLA_FFI_\w+) \{(.*?)\}", HEADER, re.DOTALL))
STRUCTS = [x for x in vars(abi).values() if isinstance(x, type) and issubclass(x, ctypes.Structure)]
RENAMED = {"XLA_FFI_Extension_Base": "XLA_FFI_InternalExtension"}


def c_struct(name):
    fields = []
    for declaration in BODIES[name if name in BODIES else RENAMED[name]].split(";")[:-1]:
        if function := re.search(r"_STRUCT_FIELD\((\w+)\)", declaration):
            fields.append((function[1], ctypes.c_void_p))
            continue
        *_, kind, field = declaration.split()
        wide = "*" in declaration or kind in ("size_t", "int64_t")
        fields.append((field, ctypes.c_int64 if wide else c_struct(kind) if kind in BODIES else ctypes.c_int))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


@pytest.mark.parametrize("ours", STRUCTS, ids=lambda struct: struct.__name__)
def test_fields_lie_where_the_header_puts_them(ours):
    theirs = c_struct(f"XLA_FFI_{ours.__name__}")
    for name, _ in ours._fields_:
        if not name.startswith("_"):
            x, y = getattr(ours, name), getattr(theirs, name)
            assert (name, x.offset, x.size) == (name, y.offset, y.size)
    if ours.__name__.endswith("_Args"):
        assert ctypes.sizeof(theirs) == 8 * len(ours._fields_)


def test_constants():
    assert abi.installed_version() in abi.KNOWN_VERSIONS
    assert f"XLA_FFI_Extension_Metadata = {abi.METADATA_EXTENSION}," in HEADER
    assert f"RESOURCE_EXHAUSTED = {abi.RESOURCE_EXHAUSTED}," in HEADER
    sizes = {int(code): int(bits) // 8 for bits, code in re.findall(r"DataType_[A-Z]+(\d+) = (\d+)", HEADER)}
    known = {code: size for code, size in sizes.items() if code < len(abi.ITEM_BYTES)}
    assert len(known) == 13
    assert {code: abi.ITEM_BYTES[code] for code in known} == known


def test_an_unknown_abi_is_refused(monkeypatch):
    monkeypatch.setattr(abi, "installed_version", lambda: (1, 0))
    x = jnp.ones((1, 2, 19))
    assert sx.ops.linear_scan(x, x)[0, :, 0].tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"XLA FFI version \(1, 0\)"):
        sx.ops.linear_scan(x, x, backend="cpu")
