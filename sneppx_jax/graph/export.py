"""Lets `jax.export` serialise a function that takes quantised weights, or gives one of the builder's named tuples."""

import json

import jax

from sneppx_jax import ops, quant
from sneppx_kernels.quant_matmul.formats import FORMATS, WeightFormat

StaticFields = tuple[tuple[int, int], WeightFormat]
"""The `features` and the `format` of quantised weights."""


def register_types() -> None:
    """Exported programs store these names, so they may not change."""
    for result in (ops.PoolResult, ops.BatchNormResult, ops.BatchNormGrads):
        jax.export.register_namedtuple_serialization(result, serialized_name=f"sneppx_jax.{result.__name__}")
    jax.export.register_pytree_node_serialization(
        quant.QuantizedWeights,
        serialized_name="sneppx_jax.QuantizedWeights",
        serialize_auxdata=_serialize,
        deserialize_auxdata=_deserialize,
    )


def _serialize(fields: StaticFields) -> bytes:
    features, format = fields
    return json.dumps([features, format.name]).encode()


def _deserialize(stored: bytes) -> StaticFields:
    (rows, inner), name = json.loads(stored)
    return (rows, inner), FORMATS[name]
