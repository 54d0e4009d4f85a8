"""What the conformance suite runs: calls of each public kernel, beside a direct formula for the same result."""

from tests.kernels.cases import attention, images, products, recurrences, rows, sparse

_GROUPS = attention, recurrences, products, sparse, images, rows

SMALL = [case for group in _GROUPS for case in group.SMALL]
"""Small enough for Hessians and for every composition of transforms."""

TYPICAL = [case for group in _GROUPS for case in group.TYPICAL]
"""Run in every dtype, and for other processors."""

EDGES = [case for group in _GROUPS for case in group.EDGES]
"""Empty arrays, extreme arguments, and the shapes that take another path through a kernel."""

NAMED = {case.name: case for case in SMALL + TYPICAL}
