"""XLA's own GPU compiler, for a card that need not be present.

JAX would try to start the CUDA plugin in every process that finds it, so the Makefile installs it in `FOLDER`, off the
path. `compile_for` works in a process that has that folder on its path, and `JAX_PLATFORMS=cpu`.
"""

import functools
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from tests.accelerators.hlo import Program

FOLDER = Path(sys.prefix, "xla-gpu")


class Card(NamedTuple):
    capability: int
    multiprocessors: int
    float32_units: int  # This and the next two are of one multiprocessor.
    threads: int
    shared_kib: int
    task_shared_kib: int  # The most that one block of threads can have.
    clock_ghz: float
    l2_mib: int
    memory_gb: int
    bandwidth_gb: int


# NVIDIA's published figures for the Tesla T4, the A100 SXM with 40 GB, and the H100 SXM.
CARDS = {
    "T4": Card(75, 40, 64, 1024, 64, 64, 1.59, 4, 16, 320),
    "A100": Card(80, 108, 64, 2048, 164, 163, 1.41, 40, 40, 1555),
    "H100": Card(90, 132, 128, 2048, 228, 227, 1.98, 50, 80, 3350),
}


@functools.cache
def device(name):
    """A device that programs can be compiled for, from the text form of XLA's `GpuTargetConfigProto`."""
    card = CARDS[name]
    major, minor = divmod(card.capability, 10)
    description = f"""
        platform_name: "CUDA"
        device_description_str: "{name}"
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            core_count: {card.multiprocessors}
            fpus_per_core: {card.float32_units}
            clock_rate_ghz: {card.clock_ghz}
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: {card.threads}
            block_dim_limit_x: {2**31 - 1}
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
            registers_per_block_limit: 65536
            registers_per_core_limit: 65536
            shared_memory_per_block: {48 << 10}
            shared_memory_per_block_optin: {card.task_shared_kib << 10}
            shared_memory_per_core: {card.shared_kib << 10}
            l2_cache_size: {card.l2_mib << 20}
            device_memory_size: {card.memory_gb * 10**9}
            memory_bandwidth: {card.bandwidth_gb * 10**9}
        }}
    """
    return topologies.get_topology_desc(name, "cuda", target_config=description, topology="1x1x1").devices[0]


def compile_for(card, function, *args):
    """The optimised program of `function(*args)`. Only the shapes and dtypes of the arguments are read."""
    sharding = jax.sharding.SingleDeviceSharding(device(card))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with mock.patch.object(jax, "default_backend", return_value="gpu"):  # The zoo computes in float32 on a CPU.
        lowered = jax.jit(function).lower(*shapes)
    compiled = lowered.compile({"xla_gpu_autotune_level": 0})  # Autotuning times kernels on the card.
    return Program(compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes)
