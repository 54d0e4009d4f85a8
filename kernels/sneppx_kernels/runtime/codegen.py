"""Turn LLVM IR into an object file.

llvmlite lets one thread into LLVM at a time, so this file is also a program, which can run on another core. It
imports nothing of the project's, and starts in a moment.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

ENTRY = "sneppx_entry"
"""The one symbol that an object file exports."""


class Source(NamedTuple):
    """A function's symbol, the IR of it and of all that it calls, and the processor to compile it for."""

    symbol: str
    modules: list[str]
    cpu: str
    features: str


def machine(cpu: str, features: str) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=cpu, features=features, opt=3, reloc="pic", codemodel="small")


def _pass_builder(source: Source) -> llvm.PassBuilder:
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = True
    options.slp_vectorization = False
    return llvm.create_pass_builder(machine(source.cpu, source.features), options)


def _inner_definitions(module: llvm.ModuleRef) -> list[llvm.ValueRef]:
    values = *module.functions, *module.global_variables
    return [value for value in values if not value.is_declaration and value.name != ENTRY]


def optimized(source: Source) -> llvm.ModuleRef:
    module, *others = map(llvm.parse_assembly, source.modules)
    for other in others:
        module.link_in(other)
    module.verify()
    module.get_function(source.symbol).name = ENTRY

    # LLVM would inline every internal function that has one caller, and the loops would then compete for registers.
    for value in _inner_definitions(module):
        if value.linkage == llvm.Linkage.external:
            value.linkage = "linkonce_odr"
    builder = _pass_builder(source)
    builder.getModulePassManager().run(module, builder)

    # With one entry point, LLVM sees that nothing raises and drops every reference to Python.
    for value in _inner_definitions(module):
        value.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_dead_arg_elimination_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, _pass_builder(source))
    if any(value.name == "numba_do_raise" for value in module.functions):
        raise TypeError("a kernel must not be able to raise; even a `range` whose step might be 0 can")
    return module


def build(source: Source) -> bytes:
    return machine(source.cpu, source.features).emit_object(optimized(source))


def assembly(source: Source) -> str:
    """What `build` makes, for reading."""
    return machine(source.cpu, source.features).emit_assembly(optimized(source))


def _can_start_python() -> bool:
    """In a frozen or an embedding program, `sys.executable` may be that program, which would then run once more."""
    name = Path(sys.executable or "").name
    return name.lower().startswith("python") and not getattr(sys, "frozen", False)


def build_in_child(source: Source) -> bytes:
    """`build` in a process of its own. If that fails, the build is repeated here, where a real fault then raises."""
    if not _can_start_python():
        return build(source)
    command = [sys.executable, "-P", __file__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        child = subprocess.run(command, input=json.dumps(source).encode(), env=environment, capture_output=True)
    except OSError:
        return build(source)
    _, marker, code = child.stdout.partition(ENTRY.encode())  # A `sitecustomize` may have printed something first.
    return code if marker and child.returncode == 0 else build(source)


if __name__ == "__main__":
    sys.stdout.buffer.write(ENTRY.encode() + build(Source(*json.load(sys.stdin))))
    sys.stdout.flush()
    os._exit(0)
