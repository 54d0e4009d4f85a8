"""Fill the kernel cache with Arm code, on the host. Under emulation each kernel would take minutes to compile.

This process passes for an Arm one, so the project's own compiler makes the code and its cache keys. It runs none of it.
"""

import functools
import platform
import sys
from pathlib import Path
from unittest import mock

import jax
import llvmlite.binding as llvm

from tests.arm.processors import PROCESSORS

TRIPLE = "aarch64-unknown-linux-gnu"


def _pass_for_arm():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = lambda: TRIPLE
    platform.machine = lambda: "aarch64"


def main(processor, transform, *patterns):
    _pass_for_arm()
    from sneppx_kernels.runtime import cache, codegen, loader
    from tests.arm import selection

    def load_task(name, entry, task):
        """Beside each object file goes its assembly."""
        path = cache.path_of(name, Path(task.__code__.co_filename))
        listing = path.with_suffix(".s")
        if not listing.exists():
            source = loader.source_of(entry)
            module = codegen.optimized(source)
            machine = codegen.machine(source.cpu, source.features)
            cache.write(path, machine.emit_object(module.clone()))
            listing.write_text(machine.emit_assembly(module))
        listings.append(listing)
        return loader.Slot()

    listings = []
    with (
        mock.patch.multiple(loader, load_task=load_task, link=mock.Mock(return_value=1)),
        mock.patch.multiple(
            jax.ffi, register_ffi_target=mock.DEFAULT, register_ffi_target_as_batch_partitionable=mock.DEFAULT
        ),
    ):
        for case in selection.matching(patterns):
            kernel = functools.partial(case.function, backend="cpu")
            jax.jit(selection.TRANSFORMS[transform](kernel)).lower(*case.arrays())

    instruction = PROCESSORS[processor].byte_product
    products = [path.read_text() for path in listings if "quant_matmul" in path.name]
    if products:
        assert any(f"\t{instruction}\t" in text for text in products), f"no integer product uses {instruction}"


if __name__ == "__main__":
    main(*sys.argv[1:])
