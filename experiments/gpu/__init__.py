"""Conformance and benchmarks on an NVIDIA GPU or a TPU, in one command: `make gpu`."""

import os

# PyTorch and the test processes share the card with JAX, which would otherwise take three quarters of it at once.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
