"""Benchmarks against peers. Run one from the repository root: `python -m experiments.benchmarks.attention`."""

import os

# PyTorch's best settings, which it reads on import.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
