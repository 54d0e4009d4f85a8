"""Every opcode against NumPy, and control flow under JAX's transforms."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from scipy.special import expit, log_softmax, softmax

from sneppx_jax import npe, ops
from sneppx_jax.npe import VM, Instruction, NPEConfig, Opcode
from tests.npe.programs import assemble, growth

rng = np.random.default_rng(0)
X, Y = rng.uniform(0.5, 2, (2, 4, 4)).astype(np.float32)
ROW, IDS = Y[0], np.array([3, 0, 2, 2], np.int32)
IMAGE, FILTERS = X.reshape(1, 4, 4, 1), Y[:2].reshape(2, 2, 2, 1)
WINDOWS = sliding_window_view(X, (2, 2))


def standardized(x, axis, eps=1e-5):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


# The opcode, its operands, its immediate and the result.
CASES = [
    ("ADD", (X, ROW), None, X + ROW),
    ("SUB", (X, Y), None, X - Y),
    ("MUL", (X, IDS), None, X * IDS),
    ("DIV", (ROW, X), None, ROW / X),
    ("MATMUL", (X, Y), None, X @ Y),
    ("MATMUL", (ROW, Y, -4 * ROW), "relu", np.maximum(ROW @ Y - 4 * ROW, 0)),
    ("RELU", (X - 1,), None, np.maximum(X - 1, 0)),
    ("SOFTMAX", (X,), 0, softmax(X, 0)),
    ("LAYERNORM", (X, ROW, Y[1]), 0.1, standardized(X, 1, 0.1) * ROW + Y[1]),
    ("ATTENTION", (X, Y, Y[:, :2]), None, softmax(X @ Y.T / 2, 1) @ Y[:, :2]),
    ("ATTENTION", (X, Y, X), (1.0, True), softmax(np.where(np.tri(4), X @ Y.T, -np.inf), 1) @ X),
    *((name.upper(), (X,), None, getattr(np, name)(X)) for name in ("exp", "log", "sqrt", "sin", "cos", "tanh")),
    ("NEG", (X,), None, -X),
    ("POW", (-X,), 3, -(X**3)),
    ("POW", (X, ROW), None, X**ROW),
    ("SIGMOID", (X,), None, expit(X)),
    ("GELU", (X,), None, X / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (X + 0.044715 * X**3)))),
    ("SILU", (X,), None, X * expit(X)),
    ("DROPOUT", (X,), 0.5, X),
    ("CONV2D", (IMAGE, FILTERS, ROW[:2]), None, np.einsum("yxij,oijc->cyxo", WINDOWS, FILTERS) + ROW[:2]),
    ("POOL2D", (IMAGE,), ops.ConvGeometry.square(2), WINDOWS.max((2, 3))[None, ..., None]),
    ("POOL2D", (IMAGE,), (ops.ConvGeometry.square(2), "avg"), WINDOWS.mean((2, 3))[None, ..., None]),
    ("BATCHNORM", (X, ROW, Y[1]), None, standardized(X, 0) * ROW + Y[1]),
    ("EMBEDDING", (IDS, X), None, X[IDS]),
    ("CROSSENTROPY", (X, IDS), None, -log_softmax(X, 1)[range(4), IDS].mean()),
    ("MSE", (X, Y), None, np.mean((X - Y) ** 2)),
    ("CONCAT", (X, Y, X), 0, np.vstack([X, Y, X])),
    ("SPLIT", (X,), (2, 1), X[:, 2:]),
]


def test_every_opcode_computes_its_formula():
    assert len(Opcode) == 34
    assert {case[0] for case in CASES} | {"NOP", "LOAD", "STORE", "BRANCH", "HALT"} == set(Opcode.__members__)

    def result(opcode, operands, imm):
        loads = [("LOAD", n, (), str(n - 1)) for n in range(1, len(operands))]
        program = assemble(*loads, (opcode, 0, range(len(operands)), imm), weights=operands[1:])
        return npe.run(program, operands[0]).output

    results = jax.jit(lambda: [result(*case[:3]) for case in CASES])()
    for actual, (opcode, *_, expected) in zip(results, CASES, strict=True):
        assert actual.shape == expected.shape, opcode
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, err_msg=opcode)


def test_ready_made_programs():
    mlp = jax.tree.map(lambda w: w + 0.1, npe.compile_mlp(4, 6))
    w = jax.device_get(mlp.weights)
    assert_allclose(VM().load(mlp).run(X), np.maximum(X @ w["w1"] + w["b1"], 0) @ w["w2"] + w["b2"], rtol=1e-5)
    assert_allclose(VM().load(npe.compile_attention(4)).run(X), softmax(X @ X.T / 2, 1) @ X, rtol=1e-5)


def test_a_straight_program_leaves_no_trace_of_the_machine():
    program = assemble(("NOP",), ("STORE", None, 0, "x"), ("SIN", 0, 0), ("LOAD", 1, (), "x"), ("MUL", 0, (0, 1)))
    code = jax.jit(VM().load(program).run).lower(X).as_text()
    assert re.findall(r"stablehlo\.(\w+)", code) == ["sine", "multiply"]


def test_a_loop_under_jit_vmap_and_grad():
    x, doublings = np.float32([3, 0.4, 20, -1]), np.array([2, 5, 1])

    def output(program, x):
        result = npe.run(program, x)
        return result.output, result

    (by_weight, by_x), result = jax.jit(jax.vmap(jax.grad(output, (0, 1), has_aux=True), (None, 0)))(growth(), x)
    assert_allclose(result.output, [*(x[:3] * 2**doublings), np.nan])
    assert result.steps.tolist() == [*(3 + 3 * doublings), 1024]
    assert result.halted.tolist() == [True, True, True, False]
    assert_allclose(by_x, [*(2**doublings), np.nan])
    assert_allclose(by_weight.weights["rate"], [*(x[:3] * doublings * 2 ** (doublings - 1)), np.nan], rtol=1e-6)


def test_an_untaken_branch_cannot_spoil_a_gradient():
    """`w * log(x)` for a positive x and `-x` otherwise, through registers of other shapes and two HALTs."""
    program = assemble(
        ("BRANCH", None, 0, 4),
        ("NEG", 1, 0),
        ("HALT",),
        ("NOP",),
        ("CONCAT", 1, (0, 0)),
        ("BRANCH", None, (), 6),
        ("SPLIT", 1, 1),
        ("LOG", 1, 1),
        ("LOAD", 2, (), "w/0"),
        ("MUL", 1, (1, 2)),
        weights={"w": [np.float32(3)]},
        output=1,
    )

    def total(program, x):
        return jax.vmap(lambda x: npe.run(program, x).output)(x).sum()

    by_weight, by_x = jax.jit(jax.grad(total, (0, 1)))(program, np.float32([[2], [0], [-1]]))
    assert_allclose(by_x.ravel(), [1.5, -1, -1])
    assert_allclose(by_weight.weights["w"], [np.log(2)], rtol=1e-6)


def test_the_step_limit_is_exact_and_never_a_result():
    x = np.float32(3)
    assert VM(NPEConfig(max_steps=9)).load(growth()).run(x) == 12
    short = VM(NPEConfig(max_steps=8)).load(growth())
    straight = VM(NPEConfig(max_steps=1)).load(assemble(("NOP",)))
    for attempt in (short.run, short.trace, straight.run, jax.jit(straight.run)):
        with pytest.raises(ValueError, match=r"did not halt within max_steps=[18]"):
            attempt(x)
    assert short.run(np.float32(6)) == 12


def test_stepping_and_tracing():
    vm, x = VM().load(growth()), jnp.float32(3)
    trace = vm.trace(x)
    assert [snapshot.pc for snapshot in trace] == [0, 1, 2, 3, 4, 2, 3, 4, 5]
    assert [snapshot.registers[0] for snapshot in trace] == [3, 3, 6, 6, 6, 12, 12, 12, 12]
    assert [snapshot.halted for snapshot in trace] == [False] * 8 + [True]
    assert (trace[-1].output, trace[-1].steps, trace[0].output, trace[0].memory) == (12, 9, None, {"rate": 2})
    assert [vm.step(x).pc for _ in range(11)] == [0, 1, 2, 3, 4, 2, 3, 4, 5, 0, 1]
    assert vm.step().pc == 2
    vm.reset()
    with pytest.raises(ValueError, match="x must be given"):
        vm.step()


def test_dropout_draws_anew_in_each_instruction_and_each_round():
    lines = ("LOAD", 1, (), 2), ("LOAD", 2, (), 1), ("DROPOUT", 0, 0, 0.5), ("SUB", 1, (1, 2)), ("BRANCH", None, 1, 2)
    vm, x, key = VM().load(assemble(*lines, ("DROPOUT", 0, 0, 0.5))), jnp.ones(4000), jax.random.key(0)
    y = np.asarray(vm.run(x, key=key))
    assert set(y.tolist()) == {0, 8}
    assert_allclose((y > 0).mean(), 1 / 8, atol=0.02)
    assert_allclose(vm.trace(x, key=key)[-1].output, y)


MALFORMED = [
    (npe.Program(), "empty, and so has no HALT"),
    (npe.Program([Instruction("NOP")]), r"instruction 0 \(NOP\).*end the program with HALT"),
    (assemble(("NOP",), ("BRANCH", None, (), 0)), "instruction 1 .*never halts"),
    (assemble(("BRANCH", None, 0, 7)), r"instruction 0 \(BRANCH r0, to 7\): target must be in \[0, 2\)"),
    (assemble(("BRANCH", None, 0, -1)), "instruction 0 .*target must be at least 0"),
    (assemble(("BRANCH", None, 0)), "instruction 0 .*imm must be target"),
    (assemble(("ADD", 0, (0, 1))), r"instruction 0 \(r0 = ADD r0, r1\): it can read r1 before"),
    (assemble(("BRANCH", None, 0, 2), ("NEG", 1, 0), output=1), r"instruction 2 \(HALT\): it can read r1 before"),
    (assemble(("LOAD", 0, (), "v"), weights={"w": X}), r"instruction 0 .*'v'.*none of the weights \['w'\]"),
    (assemble(("STORE", None, 0, "w"), weights={"w": X}), "instruction 0 .*memory cell"),
    (assemble(("NEG", 16, 0)), "instruction 0 .*no r16"),
    (assemble(("ADD", 0, 0)), "instruction 0 .*takes 2 sources, got 1"),
    (assemble(("NEG", None, 0)), "instruction 0 .*needs a dst"),
    (assemble(("NEG", 0, 0, 3)), "instruction 0 .*imm must be None"),
    (assemble(("DROPOUT", 0, 0, 1.0)), "instruction 0 .*rate must be in"),
    (assemble(("LOAD", 1, (), X[:3]), ("MATMUL", 0, (1, 1))), r"instruction 1 .*r1: float32\[3, 4\]"),
    (assemble(("LOAD", 1, (), []), ("BRANCH", None, 1, 2)), "instruction 1 .*no first element"),
    (assemble(("LOAD", 0, (), IDS)), "instruction 1 .*must be floating"),
]
MISSHAPEN = [
    (assemble(("LOAD", 1, (), ROW[:3]), ("ADD", 0, (0, 1))), r"instruction 1 .*r0: float32\[4, 4\], r1: float32\[3\]"),
    (assemble(("CONCAT", 0, (0, 0)), ("BRANCH", None, 0, 0)), r"instruction 1 .*float32\[4, 8\].*float32\[4, 4\]"),
    (assemble(("BRANCH", None, 0, 2), ("HALT",), ("SPLIT", 0, 0)), "at another HALT"),
    (assemble(("SOFTMAX", 0, 0, 2)), "instruction 0 .*out of bounds"),
    (assemble(("POW", 0, 0)), "instruction 0 .*exponent"),
]


@pytest.mark.parametrize(("program", "message"), MALFORMED)
def test_loading_refuses_a_malformed_program_and_keeps_the_last(program, message):
    vm = VM().load(good := growth())
    with pytest.raises(ValueError, match=message):
        vm.load(program)
    assert vm.program is good


@pytest.mark.parametrize(("program", "message"), MISSHAPEN)
def test_shape_conflicts_with_the_input(program, message):
    vm = VM().load(program)
    for attempt in (vm.run, vm.step, lambda x: npe.verify_program(program, x)):
        with pytest.raises(ValueError, match=message):
            attempt(X)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: VM().run(X), "no program is loaded"),
        (lambda: VM().load("HALT"), "must be a Program"),
        (lambda: VM(NPEConfig(max_instructions=2)).load(growth()), "6 instructions exceed"),
        (lambda: VM().load(growth()).run([1.0]), "x must be an array"),
        (lambda: npe.Program(max_instructions=1).append(Instruction("NOP")).append(Instruction("NOP")), "exceed"),
        (lambda: npe.Program(["HALT"]), r"instructions\[0\] must be an Instruction"),
        (lambda: Instruction("JUMP"), "opcode must be one of"),
        (lambda: Instruction("NEG", -1, 0), "dst must be at least 0"),
        (lambda: Instruction("POW", 0, 0, X), "imm of POW"),
        (lambda: Instruction("LOAD", 0, imm=["w"]), "imm of LOAD"),
        (lambda: NPEConfig(max_steps=2**31), "max_steps"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
