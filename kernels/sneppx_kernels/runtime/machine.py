"""What a kernel's verdict depends on: the card, its driver, the libraries and the kernels' sources.

Only `card` and `identity` open the device. The rest may be asked before a child process needs it.
"""

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import os
import re
import subprocess
from pathlib import Path

import jax

_CUDA_PLUGINS = ("jax_cuda13_plugin", "jax_cuda12_plugin")
_LIBRARIES = re.compile(r"jax|jaxlib|jax-cuda\d+-.*|jax-triton|triton|libtpu.*|nvidia-(cudnn|cublas|cuda-nvcc).*")
_DETERMINISM_FLAG = re.compile(r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(=true|=1)?(\s|$)", re.I)
_GOOGLE_PCI_VENDOR = "0x1ae0"


def accelerator() -> str | None:
    """The platform that JAX will take here, "cuda" or "tpu". None if that is neither."""
    asked, *_ = (jax.config.values["jax_platforms"] or "").split(",")
    if asked in ("", "tpu") and importlib.util.find_spec("libtpu") and _tpu_chips():
        return "tpu"
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if asked in ("", "cuda", "gpu") and not is_hidden and any(map(importlib.util.find_spec, _CUDA_PLUGINS)):
        return "cuda" if asked or _nvidia_cards() else None
    return None


@functools.cache
def _nvidia_cards() -> list[str]:
    """Each kind of card, with its driver's version."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return sorted(set(listing.splitlines()))


def _tpu_chips() -> list[str]:
    """The PCI ids, which tell the generations apart. A TPU's driver is the package libtpu."""
    if not [*Path("/dev").glob("accel*"), *Path("/dev/vfio").glob("[0-9]*")]:
        return []
    vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
    googles = [vendor for vendor in vendors if vendor.read_text().strip() == _GOOGLE_PCI_VENDOR]
    return sorted({vendor.with_name("device").read_text().strip() for vendor in googles})


def cudnn_version() -> int:
    """That of the library which JAX loads, as 91002 for 9.10.2, or 0 without one."""
    for plugin in _CUDA_PLUGINS:
        with contextlib.suppress(ImportError, RuntimeError):
            return importlib.import_module(f"{plugin}._versions").cudnn_get_version()
    return 0


def is_deterministic() -> bool:
    """Whether `XLA_FLAGS` asks XLA and cuDNN for results that repeat bit for bit."""
    return _DETERMINISM_FLAG.search(os.environ.get("XLA_FLAGS", "")) is not None


@functools.cache
def _libraries() -> str:
    found = {(x.name or "").lower().replace("_", "-"): x for x in importlib.metadata.distributions()}
    return ", ".join(f"{name} {found[name].version}" for name in sorted(found) if _LIBRARIES.fullmatch(name))


@functools.cache
def _sources() -> str:
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def installation() -> dict[str, str]:
    return {
        "drivers": "; ".join(_nvidia_cards() + _tpu_chips()),
        "libraries": _libraries(),
        "sources": _sources(),
        "deterministic": str(is_deterministic()),
    }


def card() -> str:
    return jax.local_devices()[0].device_kind


def identity() -> dict[str, str]:
    """A verdict holds only where all of this is the same."""
    runtime = jax.local_devices()[0].client.platform_version
    return installation() | {"card": card(), "runtime": runtime, "cudnn": str(cudnn_version())}
