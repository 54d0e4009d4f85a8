"""NPE, the neural program executor: differentiable programs over tensor registers.

>>> import jax.numpy as jnp
>>> double_until_ten = Program([
...     Instruction(Opcode.LOAD, 1, imm=10.0),
...     Instruction(Opcode.ADD, 0, (0, 0)),
...     Instruction(Opcode.SUB, 2, (1, 0)),
...     Instruction(Opcode.BRANCH, srcs=2, imm=1),
...     Instruction(Opcode.HALT),
... ])
>>> VM().load(double_until_ten).run(jnp.array(3.0)).item()
12.0
"""

from sneppx_jax.npe.compilers import compile_attention, compile_mlp
from sneppx_jax.npe.config import NPEConfig, NPEOptions, config_default
from sneppx_jax.npe.execution import Result, run
from sneppx_jax.npe.instruction import Instruction, Opcode
from sneppx_jax.npe.layer import NPE, NPELayer
from sneppx_jax.npe.passes import jit_constant_fold, jit_dce, jit_fuse, jit_pipeline_compose
from sneppx_jax.npe.program import Program, load
from sneppx_jax.npe.verification import verify_program
from sneppx_jax.npe.vm import VM, Snapshot

__all__ = [
    "NPE", "VM", "Instruction", "NPEConfig", "NPELayer", "NPEOptions", "Opcode", "Program", "Result", "Snapshot",
    "compile_attention", "compile_mlp", "config_default", "jit_constant_fold", "jit_dce", "jit_fuse",
    "jit_pipeline_compose", "load", "run", "verify_program",
]  # fmt: skip
