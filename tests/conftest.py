import gc
import os

import jax

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(20_000, 20, 100)  # JAX's caches hold millions of objects, which each full collection would visit.


def pytest_configure(config):
    """Most of a test is XLA compiling, and plainer machine code halves that.

    Peers and notebooks keep XLA's defaults, as does any run that sets `XLA_FLAGS`, even to nothing.
    """
    if config.option.markexpr not in ("peers", "notebooks"):
        flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
        flags += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
        os.environ.setdefault("XLA_FLAGS", " ".join(flags))
