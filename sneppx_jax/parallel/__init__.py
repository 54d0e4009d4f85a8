"""Divide a model's weights or a sparse matrix among the devices of a mesh, and then call it as before."""

from sneppx_jax.parallel.decoder import ShardedDecoder
from sneppx_jax.parallel.placement import gather, shard

__all__ = ["ShardedDecoder", "gather", "shard"]
