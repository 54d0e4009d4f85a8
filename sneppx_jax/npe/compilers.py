"""Ready-made programs."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from sneppx_jax._core.checks import check_int
from sneppx_jax.npe.instruction import Instruction, Opcode
from sneppx_jax.npe.program import Program


def compile_mlp(input_dim: int, hidden_dim: int, *, key: PRNGKeyArray | None = None) -> Program:
    """`relu(x @ w1 + b1) @ w2 + b2`, back to the width of `x`.

    Args:
        input_dim: The channels of the input and the output.
        hidden_dim: The number of hidden units.
        key: Draws the weights. By default they come from seed 0.

    >>> from sneppx_jax.npe import jit_fuse
    >>> jit_fuse(compile_mlp(4, 8))
    input r0, output r0
    weight 'b1': float32[8]
    weight 'b2': float32[4]
    weight 'w1': float32[4, 8]
    weight 'w2': float32[8, 4]
      0  r1 = LOAD 'w1'
      1  r2 = LOAD 'b1'
      2  r0 = MATMUL r0, r1, r2, 'relu'
      3  r1 = LOAD 'w2'
      4  r2 = LOAD 'b2'
      5  r0 = MATMUL r0, r1, r2
      6  HALT
    """
    check_int(1, input_dim=input_dim, hidden_dim=hidden_dim)
    if key is None:
        key = jax.random.key(0)
    w1_key, w2_key = jax.random.split(key)
    init = jax.nn.initializers.lecun_normal()
    weights = {
        "w1": init(w1_key, (input_dim, hidden_dim), jnp.float32),
        "b1": jnp.zeros(hidden_dim, jnp.float32),
        "w2": init(w2_key, (hidden_dim, input_dim), jnp.float32),
        "b2": jnp.zeros(input_dim, jnp.float32),
    }

    def affine(number: int) -> list[Instruction]:
        return [
            Instruction(Opcode.LOAD, 1, imm=f"w{number}"),
            Instruction(Opcode.LOAD, 2, imm=f"b{number}"),
            Instruction(Opcode.MATMUL, 0, (0, 1)),
            Instruction(Opcode.ADD, 0, (0, 2)),
        ]

    return Program([*affine(1), Instruction(Opcode.RELU, 0, 0), *affine(2), Instruction(Opcode.HALT)], weights)


def compile_attention(dim: int, *, causal: bool = False) -> Program:
    """`softmax(x @ x.T / sqrt(dim)) @ x` for an input of `[..., time, dim]`. It has no weights.

    Args:
        dim: The channels of the input.
        causal: Each token sees only itself and earlier ones.
    """
    check_int(1, dim=dim)
    self_attention = Instruction(Opcode.ATTENTION, dst=0, srcs=(0, 0, 0), imm=(dim**-0.5, causal))
    return Program([self_attention, Instruction(Opcode.HALT)])
