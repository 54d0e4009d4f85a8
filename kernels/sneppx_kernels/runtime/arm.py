"""Ask the operating system for an Arm processor's integer products.

LLVM's list of the host's features leaves them out on Linux, and is empty on macOS.
"""

import ctypes
import sys

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_LINUX_BITS = {"dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13)}
_MACOS_NAMES = {"dotprod": b"hw.optional.arm.FEAT_DotProd", "i8mm": b"hw.optional.arm.FEAT_I8MM"}


def _linux_has(feature: str) -> bool:
    entry, bit = _LINUX_BITS[feature]
    flags = ctypes.CDLL(None).getauxval(ctypes.c_ulong(entry))
    return bool(flags >> bit & 1)


def _macos_has(feature: str) -> bool:
    value = ctypes.c_int(0)  # An unknown name leaves it as it is.
    size = ctypes.c_size_t(ctypes.sizeof(value))
    query = ctypes.CDLL(None).sysctlbyname
    query(_MACOS_NAMES[feature], ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return bool(value.value)


def features() -> list[str]:
    """In LLVM's spelling, such as `+dotprod`. Every 64-bit Arm processor has NEON."""
    has = {"linux": _linux_has, "darwin": _macos_has}.get(sys.platform)
    found = [feature for feature in ("dotprod", "i8mm") if has and has(feature)]
    return [f"+{feature}" for feature in ("neon", *found)]
