"""Compile conformance cases for each Arm processor on the host, and check them under QEMU."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.arm import system
from tests.arm.processors import PROCESSORS

REPOSITORY = Path(__file__).parents[2]
QUICK = {
    "i8mm": ["stored-extreme-int8", "stored-extreme-int4"],
    "dotprod": ["stored-extreme-int8", "stored-extreme-int4", "linear-few-rows"],
}


def passes(name, transform, patterns):
    processor = PROCESSORS[name]
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "NUMBA_CPU_NAME": processor.llvm_cpu,
        "NUMBA_CPU_FEATURES": processor.features,
        "PYTHONDONTWRITEBYTECODE": "",  # The emulated Python reads what the host's has compiled.
        "SNEPPX_CACHE_DIR": str(system.ROOT / "kernels" / name),
        "XLA_FLAGS": "--xla_backend_optimization_level=0",
    }
    arguments = [name, transform, *patterns]
    if subprocess.run([sys.executable, "-m", "tests.arm.cross_compile", *arguments], env=environment).returncode:
        return False
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [REPOSITORY, REPOSITORY / "kernels", *system.PACKAGES]))
    qemu = ["qemu-aarch64", "-L", system.ROOT, "-cpu", processor.qemu_cpu]
    result = subprocess.run([*qemu, system.PYTHON, "-m", "tests.arm.emulated", *arguments], env=environment)
    return result.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["typical", "stored-*"], help="names, with wildcards")
    parser.add_argument("--processor", choices=PROCESSORS, action="append", help="by default all")
    parser.add_argument("--values", action="store_true", help="leave the derivatives out")
    parser.add_argument("--quick", action="store_true", help="only the values of a few products")
    options = parser.parse_args()
    if not shutil.which("qemu-aarch64"):
        parser.error("qemu-aarch64 is missing; install Debian's qemu-user")

    system.prepare()
    plan = QUICK if options.quick else dict.fromkeys(options.processor or PROCESSORS, options.cases)
    transform = "values" if options.values or options.quick else "derivatives"
    failed = [name for name, patterns in plan.items() if not passes(name, transform, patterns)]
    if failed:
        sys.exit(f"Failed on {', '.join(failed)}")


if __name__ == "__main__":
    main()
