"""Small programs for the tests, and random ones."""

import numpy as np

from sneppx_jax.npe import Instruction, Program


def assemble(*lines, weights=None, output=0):
    """A program of `(opcode, dst, srcs, imm)` tuples, followed by HALT."""
    return Program([*(Instruction(*line) for line in lines), Instruction("HALT")], weights or {}, output)


def growth(rate=2.0):
    """Multiply by a weight until the first element reaches 10, which never happens from 0 or below."""
    lines = ("LOAD", 1, (), 10), ("LOAD", 3, (), "rate"), ("MUL", 0, (0, 3)), ("SUB", 2, (1, 0)), ("BRANCH", None, 2, 2)
    return assemble(*lines, weights={"rate": np.float32(rate)})


def random_program(seed, length=12):
    """Bounded operations on 3 x 3 matrices in r0 to r4, with forward branches and counted loops around them.

    r5 and r6 count a loop, and r7 keeps the input's sign for branches.
    """
    rng = np.random.default_rng(seed)
    weights = {name: rng.normal(size=(3, 3)).astype(np.float32) for name in "uvw"}

    def register():
        return int(rng.integers(5))

    def load(dst):
        source = rng.choice(["u", "v", "w", "constant", "constant"]).item()
        return "LOAD", dst, (), rng.normal(size=(3, 3)).astype(np.float32) if source == "constant" else source

    def statement():
        a, b, c, d = (register() for _ in range(4))
        activation = rng.choice(["TANH", "SIGMOID", "RELU", "GELU", "SILU"]).item()
        choices = [
            [load(a)],
            [("NOP",)],
            [("LOAD", a, (), rng.normal(size=(3, 3))), ("COS", b, a), ("MUL", c, (b, a))],
            [("STORE", None, a, "cell")],
            [("LOAD", a, (), "cell")],
            [("DROPOUT", a, b, 0.3)],
            [(rng.choice(["SIN", "COS", "NEG", "SOFTMAX"]).item(), a, b)],
            [(rng.choice(["ADD", "SUB"]).item(), a, (b, c))],
            [("MATMUL", a, (b, c)), ("TANH", d, a), ("SIN", a, a)],
            [("MATMUL", a, (b, c)), load(register()), ("ADD", a, (d, a)), (activation, a, a), ("SIN", a, a)],
            [("MATMUL", a, (b, c)), ("ADD", a, (a, d)), ("TANH", a, a)],
        ]
        return choices[rng.integers(len(choices))]

    def body(count):
        """Branches land anywhere further on, even inside a statement."""
        lines = [line for _ in range(count) for line in statement()]
        for _ in range(rng.integers(1, 3)):
            at = int(rng.integers(len(lines)))
            lines.insert(at, ("BRANCH", None, int(rng.choice([7, register()])), None))
        return lines

    code = [("NEG", 1, 0), ("SIN", 2, 0), load(3), load(4), ("NEG", 7, 0), ("STORE", None, register(), "cell")]
    for looped in rng.random(2) < 0.5:
        code += [("LOAD", 5, (), 2), ("LOAD", 6, (), 1)] if looped else []
        start, lines = len(code), body(length // 2)
        for at, line in enumerate(lines, start):
            code.append((*line[:3], int(rng.integers(at, start + len(lines))) + 1) if line[0] == "BRANCH" else line)
        code += [("SUB", 5, (5, 6)), ("BRANCH", None, 5, start)] if looped else []
    return assemble(*code, *(("ADD", 0, (0, r)) for r in (1, 2, 3)), weights=weights)
