"""What every kernel shares.

`kernel`, `operands`, `derivatives`, `dispatch` and `sharding` make a kernel a JAX primitive. `batch`, `gpu` and `tpu`
launch Triton and Pallas kernels. The other modules run Numba code as an XLA custom call. Only a backend that needs
one of these compilers imports it.
"""

import time

IMPORTED_AT = time.time()
"""A source that has changed since then may differ from the module in memory."""
