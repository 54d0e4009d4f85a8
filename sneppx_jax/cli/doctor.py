"""`sneppx doctor`"""

import importlib.metadata
import platform
import re
from collections.abc import Sequence

import sneppx_jax as sx
from sneppx_jax._core.text import printable
from sneppx_jax.cli._options import Job, bind
from sneppx_jax.cli.tune import print_verdicts

_PACKAGES = re.compile(r"sneppx-jax|jax|jaxlib|jax-cuda\d+-plugin|jax-triton|triton|libtpu|flax|optax|numpy|numba")
_VERDICTS = {True: "passed", False: "FAILED", None: "cannot run"}


def doctor(check: bool = True) -> None:
    """Show versions, devices, the results of tuning, and the backend that each kernel gets here.

    Args:
        check: Also run each kernel's backends on this machine. The first time, this compiles them.
    """
    _print_versions()
    _print_devices()
    _print_tuning()
    failed = _print_kernels(check)
    if failed:
        raise ValueError(f"these checks failed: {', '.join(failed)}. Pass backend='xla' to do without them.")


def _print_versions() -> None:
    versions = {}
    for distribution in importlib.metadata.distributions():
        name = (distribution.name or "").lower().replace("_", "-")
        if _PACKAGES.fullmatch(name):
            versions[name] = distribution.version
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(", ".join(f"{name} {version}" for name, version in sorted(versions.items())))


def _print_devices() -> None:
    import jax

    print("\nDevices")
    for device in jax.local_devices():
        used, limit = sx.devices.memory(device)
        capability = f", compute capability {device.compute_capability}" if device.platform == "gpu" else ""
        print(f"  {device}: {device.device_kind}{capability}, {used / 2**30:.1f} of {limit / 2**30:.1f} GiB in use")


def _print_tuning() -> None:
    from sneppx_kernels.runtime import dispatch, store

    if trials := store.stored():
        print(f"\nTuning, from {store.own_folder()}")
        print_verdicts(trials)
    elif dispatch.default_platform() != "cpu":
        print("\nNo kernel has been tuned for this device, driver and libraries; `sneppx tune` does that.")


def _print_kernels(check: bool) -> list[str]:
    """Print each kernel's report as it arrives. Returns the checks that failed."""
    print("\nKernels")
    failed = []
    for report in sx.devices.check_kernels(check):
        print(f"  {report.kernel:<18}{report.backend}: {report.reason}", flush=True)
        for backend, passed, detail in report.checks:
            print(f"  {'':<18}{backend} {_VERDICTS[passed]}: {printable(detail)}", flush=True)
            if passed is False:
                failed.append(f"{report.kernel} on {backend}")
    return failed


def parse(arguments: Sequence[str]) -> Job:
    return bind(doctor, arguments)
