"""What every kernel shares.

`kernel`, `derivatives`, `dispatch` and `sharding` make a kernel a JAX primitive. The other modules run
Numba code as an XLA custom call; they import Numba, so only a CPU backend imports them.
"""
