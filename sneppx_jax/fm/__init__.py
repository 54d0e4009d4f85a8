"""FM, federated memory: key-value banks on several nodes, synced with differential privacy."""

from sneppx_jax.fm.bank import Match, MemoryBank
from sneppx_jax.fm.compression import compress_gradients, compress_with_feedback, top_k_compression
from sneppx_jax.fm.config import FMConfig, FMOptions
from sneppx_jax.fm.controller import Controller, Node
from sneppx_jax.fm.layer import FM, Reads
from sneppx_jax.fm.merging import anchor_sums, sensitivity
from sneppx_jax.fm.privacy import Budget, gaussian_mechanism, noise_multiplier
from sneppx_jax.fm.sync import partition_specs, sync_all_reduce, sync_nccl, tick

__all__ = [
    "FM",
    "Budget",
    "Controller",
    "FMConfig",
    "FMOptions",
    "Match",
    "MemoryBank",
    "Node",
    "Reads",
    "anchor_sums",
    "compress_gradients",
    "compress_with_feedback",
    "gaussian_mechanism",
    "noise_multiplier",
    "partition_specs",
    "sensitivity",
    "sync_all_reduce",
    "sync_nccl",
    "tick",
    "top_k_compression",
]
