"""The emulated processors, one for each of Arm's rows in the kernels' table."""

from typing import NamedTuple


class Processor(NamedTuple):
    qemu_cpu: str
    llvm_cpu: str
    features: str
    byte_product: str  # The instruction that its integer products must use.


PROCESSORS = {
    "i8mm": Processor("max,sve=off,sme=off,pauth=off", "neoverse-n1", "+neon,+dotprod,+i8mm", "smmla"),
    "dotprod": Processor("neoverse-n1", "neoverse-n1", "+neon,+dotprod", "sdot"),
    "neon": Processor("cortex-a72", "cortex-a72", "+neon", "smull"),
}
