"""What runs under QEMU: the conformance check of each case, on Arm builds of Python, JAX and LLVM's linker."""

import platform
import sys
import traceback

import tests.conftest  # noqa: F401  # JAX's settings for tests.
from sneppx_kernels.runtime import arm
from tests.arm import selection
from tests.arm.processors import PROCESSORS
from tests.kernels.test_conformance import check


def main(processor, transform, *patterns):
    assert platform.machine() == "aarch64"
    assert ",".join(arm.features()) == PROCESSORS[processor].features, f"the system reports {arm.features()}"
    failed = False
    for case in selection.matching(patterns):
        try:
            check(selection.TRANSFORMS[transform], case, "cpu", case.arrays())
        except AssertionError:
            traceback.print_exc()
            print(f"{processor}: {case.name} FAILED", flush=True)
            failed = True
        else:
            print(f"{processor}: {case.name} passed", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
