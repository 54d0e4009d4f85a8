"""Benchmarks against peers. Run one from the repository root: `python -m experiments.benchmarks.attention`."""

import os

# PyTorch's best settings, which it reads on import.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# MKL's threads keep spinning between its own calls, but not into the next contender's.
os.environ.setdefault("KMP_BLOCKTIME", "20")
