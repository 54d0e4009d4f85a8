"""A program as a layer whose weights train.

Args:
    config: The width, the machine's limits and the scope of a run.
    program: The program to run and its initial weights. By default a two-layer MLP.
    x: Tokens, with their channels last.
    key: The random key, which turns on DROPOUT.

>>> NPE(NPEConfig(width=8), rngs=nnx.Rngs(0))(jnp.ones((2, 5, 8))).shape
(2, 5, 8)
"""

from __future__ import annotations

import math

import chex
import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from sneppx_jax._core.checks import check_array, check_kind
from sneppx_jax._core.module import Module
from sneppx_jax._core.numerics import subkey
from sneppx_jax._core.sharding import automatically_sharded
from sneppx_jax.layers import RMSNorm
from sneppx_jax.npe.compilers import compile_mlp
from sneppx_jax.npe.config import NPEConfig
from sneppx_jax.npe.execution import Result, run
from sneppx_jax.npe.program import Program
from sneppx_jax.npe.verification import verify_program
from sneppx_jax.npe.vm import checked_output
from sneppx_kernels.runtime.dispatch import BackendName

Tokens = Float[Array, "*batch width"]

BRANCHING_RUNS = 64
"""Runs of a branching program that go side by side. Inside a branch, `vmap` gives each its own copy of the weights."""


class NPELayer(Module):
    """`x` plus a program's output on the normalised `x`. The program is `compile_mlp` unless one is given.

    It runs on each token alone, or each sequence if `config.scope` says so, whatever its instructions are.
    """

    def __init__(self, config: NPEConfig, program: Program | None = None, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.is_mlp = program is None
        if program is None:
            hidden_width = config.hidden_width or 2 * config.width
            program = compile_mlp(config.width, hidden_width, key=rngs.params())
        # A sequence's length is not known yet, so its shapes are verified at the call.
        input_type = jax.ShapeDtypeStruct((config.width,), jnp.float32) if config.scope == "token" else None
        verify_program(program, input_type, config)
        weights = {name: jnp.array(weight) for name, weight in program.named_weights().items()}
        for name, weight in weights.items():
            check_kind(f"weight {name!r}", weight, jnp.floating)
        self.instructions = nnx.static(program.instructions)
        self.output = program.output
        self.weights = nnx.data({name: nnx.Param(weight) for name, weight in weights.items()})
        self.norm = RMSNorm(config.width, rngs=rngs)

    @property
    def program(self) -> Program:
        """The program, with its weights as they are now."""
        weights = {name: weight[...] for name, weight in self.weights.items()}
        return Program(self.instructions, weights, self.output, self.config.max_instructions)

    @automatically_sharded
    def __call__(self, x: Tokens, *, key: PRNGKeyArray | None = None, backend: BackendName | None = None) -> Tokens:
        """Run the program. Reaching the step limit raises, or gives NaN if the call is traced."""
        axes = "width" if self.config.scope == "token" else "time width"
        check_array("x", x, f"*batch {axes}", width=self.config.width)
        normalized = self.norm(x, backend).astype(x.dtype)
        program = self.program
        if self.is_mlp:  # It treats each row alone already, and is fastest on all of them at once.
            result = run(program, normalized, self.config, backend=backend)
            return x + checked_output(result, self.config)

        def run_one(input_and_key: tuple[Array, Array | None]) -> Result:
            one_input, one_key = input_and_key
            return run(program, one_input, self.config, key=one_key, backend=backend)

        input_rank = len(axes.split())
        input_shape = x.shape[-input_rank:]
        num_runs = math.prod(x.shape[:-input_rank])
        inputs = normalized.reshape(num_runs, *input_shape)
        keys = None if key is None else jax.random.split(key, num_runs)
        if program.fixed_steps or num_runs <= BRANCHING_RUNS:
            result = jax.vmap(run_one)((inputs, keys))
        else:
            result = jax.lax.map(jax.checkpoint(run_one), (inputs, keys), batch_size=BRANCHING_RUNS)
        chex.assert_axis_dimension(result.output, 0, num_runs)
        output_shape = result.output.shape[1:]
        if output_shape != input_shape:
            raise ValueError(f"the program must map shape {input_shape} to itself, but gives {output_shape}")
        return x + checked_output(result, self.config).reshape(x.shape).astype(x.dtype)


class NPE(Module):
    """A stack of `NPELayer`s. With a `program`, each starts from its weights."""

    def __init__(self, config: NPEConfig, program: Program | None = None, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.layers = nnx.List([NPELayer(config, program, rngs=rngs) for _ in range(config.num_layers)])

    def __call__(self, x: Tokens, *, key: PRNGKeyArray | None = None, backend: BackendName | None = None) -> Tokens:
        """Apply the layers in turn."""
        for number, layer in enumerate(self.layers):
            x = layer(x, key=subkey(key, number), backend=backend)
        return x
