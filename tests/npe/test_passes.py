"""What each pass does, and that none changes the outputs or the gradients of random programs."""

import chex
import jax
import numpy as np
import pytest

from sneppx_jax import npe
from tests.npe.programs import assemble, random_program

PASSES = [npe.jit_dce, npe.jit_constant_fold, npe.jit_fuse, npe.jit_pipeline_compose]
W = {"w": np.eye(2, dtype=np.float32)}
KEY = jax.random.key(1)


def listing(program):
    return [str(instruction) for instruction in program.instructions]


def test_dead_code_goes_and_targets_follow():
    program = assemble(
        ("LOAD", 2, (), 1),
        ("NOP",),
        ("ADD", 2, (2, 2)),  # It feeds only itself.
        ("STORE", None, 0, "unread"),
        ("SIN", 0, 0),
        ("BRANCH", None, 0, 1),
        ("BRANCH", None, 2, 8),
        ("NEG", 3, 0),
        ("HALT",),
        ("NEG", 0, 0),
    )
    assert listing(npe.jit_dce(program)) == ["r0 = SIN r0", "BRANCH r0, to 0", "HALT"]


def test_constants_fold_and_weights_do_not():
    lines = ("LOAD", 1, (), 3), ("POW", 1, 1, 2), ("BRANCH", None, 1, 4), ("NEG", 1, 1), ("LOAD", 2, (), "w")
    program = assemble(*lines, ("EXP", 2, 2), ("MUL", 0, (1, 2)), weights=W)
    expected = ["r1 = LOAD 9", "r2 = LOAD 'w'", "r2 = EXP r2", "r0 = MUL r1, r2", "HALT"]
    assert listing(npe.VM().load(program).optimize().program) == expected


@pytest.mark.parametrize(
    ("rest", "merges"),
    [
        ([("ADD", 2, (1, 2)), ("GELU", 0, 2)], 2),
        ([("TANH", 2, 2), ("ADD", 0, (2, 1))], 1),
        ([("ADD", 0, (2, 2))], 0),
        ([("ADD", 0, (2, 1)), ("MUL", 0, (0, 2))], 0),
        ([("NEG", 1, 1), ("ADD", 0, (2, 1))], 0),
        ([("ADD", 2, (2, 1)), ("BRANCH", None, 2, 2)], 0),
    ],
    ids=["both", "activation-first", "used-twice", "used-later", "source-overwritten", "branch-target"],
)
def test_what_fuses(rest, merges):
    program = assemble(("LOAD", 1, (), "w"), ("MATMUL", 2, (0, 1)), *rest, weights=W)
    assert len(program) - len(npe.jit_fuse(program)) == merges


def stepped(program, x):
    """The output and its gradients, by the machine that takes one instruction at a time."""
    output, pullback = jax.vjp(lambda program, x: npe.VM().load(program).trace(x, key=KEY)[-1].output, program, x)
    by_weights, by_x = pullback(np.arange(9, dtype=np.float32).reshape(3, 3))
    return output, by_weights.weights, by_x


def inputs(seed, *batch):
    return np.random.default_rng(seed).normal(size=(*batch, 3, 3)).astype(np.float32)


def test_passes_keep_outputs_and_gradients():
    changed = dict.fromkeys(PASSES, 0)
    for seed in range(12):
        program, x = random_program(seed), inputs(seed)
        expected = stepped(program, x)
        for optimize in PASSES:
            if (optimized := optimize(program)).instructions != program.instructions:
                changed[optimize] += 1
                chex.assert_trees_all_close(stepped(optimized, x), expected, rtol=1e-4, atol=1e-4)
    assert min(changed.values()) >= 6


def test_a_compiled_random_program_equals_the_stepped_one():
    program, xs = random_program(11), inputs(0, 3)
    assert len({tuple(step.pc for step in npe.VM().load(program).trace(x, key=KEY)) for x in xs}) > 1

    def compiled(program, x):
        output, pullback = jax.vjp(lambda program, x: npe.run(program, x, key=KEY).output, program, x)
        by_weights, by_x = pullback(np.arange(9, dtype=np.float32).reshape(3, 3))
        return output, by_weights.weights, by_x

    actual = jax.jit(jax.vmap(compiled, (None, 0)))(npe.jit_pipeline_compose(program), xs)
    expected = jax.tree.map(lambda *each: np.stack(each), *(stepped(program, x) for x in xs))
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-4)
