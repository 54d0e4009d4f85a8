"""The table through which a loaded library calls other libraries' functions. The layouts are those of `elf.h`."""

import ctypes
import os
import platform
from ctypes import c_char_p, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path

_DT_PLTRELSZ, _DT_STRTAB, _DT_SYMTAB, _DT_JMPREL = 2, 5, 6, 23
_DT_BIND_NOW, _DT_FLAGS, _DF_BIND_NOW = 24, 30, 8
_SYMBOL_BYTES = 24
_RTLD_DI_LINKMAP = 2


class _Dynamic(ctypes.Structure):
    _fields_ = (("tag", c_int64), ("value", c_uint64))


class _LinkMap(ctypes.Structure):
    _fields_ = (("base", c_uint64), ("name", c_char_p), ("dynamic", ctypes.POINTER(_Dynamic)))


class _Relocation(ctypes.Structure):
    _fields_ = (("offset", c_uint64), ("kind", c_uint32), ("symbol", c_uint32), ("addend", c_int64))


def call_slots(library: Path) -> dict[str, c_void_p]:
    """The word that holds the address of each function that `library` imports.

    There are none unless this is glibc on x86-64 or Arm64, and the library was linked to leave them writable.
    """
    if platform.libc_ver()[0] != "glibc" or platform.machine() not in ("x86_64", "aarch64") or not library.exists():
        return {}
    handle = ctypes.CDLL(str(library), os.RTLD_LAZY)._handle
    link_map = ctypes.POINTER(_LinkMap)()
    if ctypes.CDLL(None).dlinfo(c_void_p(handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map)):
        return {}

    dynamic = {}  # glibc has added the library's base to the addresses among these.
    for entry in link_map.contents.dynamic:
        if entry.tag == 0:
            break
        dynamic[entry.tag] = entry.value
    if _DT_JMPREL not in dynamic or _DT_BIND_NOW in dynamic or dynamic.get(_DT_FLAGS, 0) & _DF_BIND_NOW:
        return {}

    count = dynamic[_DT_PLTRELSZ] // ctypes.sizeof(_Relocation)
    slots = {}
    for relocation in (_Relocation * count).from_address(dynamic[_DT_JMPREL]):
        name_offset = c_uint32.from_address(dynamic[_DT_SYMTAB] + _SYMBOL_BYTES * relocation.symbol).value
        name = ctypes.string_at(dynamic[_DT_STRTAB] + name_offset).decode()
        slots[name] = c_void_p.from_address(link_map.contents.base + relocation.offset)
    return slots
