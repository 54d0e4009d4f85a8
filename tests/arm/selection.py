"""The cases that both the compiling and the emulated process go through."""

import fnmatch

from tests.kernels.cases import EDGES, SMALL, TYPICAL
from tests.kernels.test_conformance import with_derivatives

TRANSFORMS = {"values": lambda function: function, "derivatives": with_derivatives}


def matching(patterns):
    cases = {case.name: case for case in SMALL + TYPICAL + EDGES}
    chosen = {}
    for pattern in patterns:
        names = (
            cases.keys() & {case.name for case in TYPICAL} if pattern == "typical" else fnmatch.filter(cases, pattern)
        )
        if not names:
            raise SystemExit(f"no case matches {pattern!r}; they are in tests/kernels/cases/")
        chosen |= {name: cases[name] for name in sorted(names)}
    return list(chosen.values())
