"""Read a Hugging Face folder. Only JSON and safetensors are opened, so nothing in it can run."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sneppx_jax import _safetensors, tensor
from sneppx_jax._checks import check_choice
from sneppx_jax._safetensors import Entry
from sneppx_jax.quant.weights import BITS, Precision, QuantizedWeights, round_groups
from sneppx_jax.zoo import inventory
from sneppx_jax.zoo.config import LLMConfig
from sneppx_jax.zoo.config_file import config_from_json, read_json, token_ids
from sneppx_jax.zoo.decoder import Decoder
from sneppx_jax.zoo.hub import INDEX, WEIGHTS, locate
from sneppx_jax.zoo.inventory import Slot
from sneppx_kernels.quant_matmul import layout
from sneppx_kernels.quant_matmul.layout import COLUMNS, GROUP
from sneppx_kernels.runtime.host import aligned_zeros

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_CHUNK = 1 << 18
"""Weights converted at a time, which bounds the memory beyond the model's own."""


def read_config(folder: Path) -> LLMConfig:
    config = config_from_json((folder / "config.json").read_bytes())
    stops = token_ids(read_json(folder / "generation_config.json").get("eos_token_id"))
    try:
        return dataclasses.replace(config, eos_token_id=stops or config.eos_token_id)
    except (TypeError, ValueError) as error:
        raise ValueError(f"in {folder / 'generation_config.json'}, {error}") from None


def _entries(folder: Path) -> dict[str, Entry]:
    if (folder / WEIGHTS).exists():
        return _safetensors.index(folder / WEIGHTS)
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise FileNotFoundError(f"{folder} has neither {WEIGHTS} nor a usable {INDEX}; pickled weights are never read")
    entries: dict[str, Entry] = {}
    for shard in dict.fromkeys(map(str, shards.values())):
        if Path(shard).name != shard:
            raise ValueError(f"{INDEX} names {shard!r}, which is not a file of the model's folder")
        entries |= {
            name: x for name, x in _safetensors.index(folder / shard).items() if shards.get(name, shard) == shard
        }
    return entries


def _check_tensors(config: LLMConfig, entries: dict[str, Entry]) -> None:
    if config.num_hidden_layers * max(1, config.n_routed_experts) > 10 * len(entries) + 100_000:
        raise ValueError(
            f"num_hidden_layers={config.num_hidden_layers} is far more than {len(entries)} tensors can hold"
        )
    shapes = inventory.tensor_shapes(config)
    for name, shape in shapes.items():
        if name not in entries:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        if entries[name].shape != shape:
            raise ValueError(f"the tensor {name} must have shape {shape} by the config, got {entries[name].shape}")
        if not jnp.issubdtype(entries[name].dtype, jnp.floating):
            raise ValueError(f"the tensor {name} must be floating-point, got {entries[name].dtype}")
    for name in entries.keys() - shapes.keys():
        if not name.endswith("rotary_emb.inv_freq") and name != HEAD:
            raise ValueError(f"the checkpoint has the tensor {name}, for which the config has no place")


def _chunks(entries: list[Entry]) -> Iterator[tuple[int, np.ndarray]]:
    """The tensors' rows, one after another, in whole tiles. Each chunk is mapped anew, so its pages do not pile up."""
    starts = np.cumsum([0] + [entry.shape[0] for entry in entries]).tolist()
    height = COLUMNS * max(1, _CHUNK // (COLUMNS * math.prod(entries[0].shape[1:])))
    for top in range(0, starts[-1], height):
        spans = [(entry, top - start) for entry, start in zip(entries, starts, strict=False)]
        parts = [entry.map()[max(0, i) : i + height] for entry, i in spans if -height < i < entry.shape[0]]
        yield top, np.concatenate(parts) if len(parts) > 1 else parts[0]


def _has_own_head(entries: dict[str, Entry]) -> bool:
    """Whether a head is stored that differs from the embedding. Transformers then uses it, whatever the config says."""
    head, embedding = entries.get(HEAD), entries[EMBEDDING]
    if head is None or head.shape != embedding.shape:
        return head is not None
    return any((x != y).any() for (_, x), (_, y) in zip(_chunks([head]), _chunks([embedding]), strict=True))


def survey(folder: Path, config: LLMConfig) -> tuple[LLMConfig, dict[str, Entry]]:
    """The config, checked against the folder's tensors and untied if they have a head, and where those lie."""
    entries = _entries(folder)
    if "embed_tokens.weight" in entries:  # Saved from the model without its head, whose names lack the prefix.
        entries = {name if name == HEAD else f"model.{name}": entry for name, entry in entries.items()}
    if config.tie_word_embeddings and EMBEDDING not in entries and HEAD in entries:
        entries[EMBEDDING] = entries.pop(HEAD)
    _check_tensors(config, entries)
    if config.tie_word_embeddings and _has_own_head(entries):
        config = dataclasses.replace(config, tie_word_embeddings=False)
        _check_tensors(config, entries)
    return config, entries


def _quantize(rows: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Every call to JAX has one shape, so it compiles once."""
    rows = layout.pad(rows, GROUP)
    pieces = layout.pad(rows.ravel(), _CHUNK).reshape(-1, _CHUNK // GROUP, GROUP)
    integers, scales = (
        np.concatenate(x, axis=None) for x in zip(*(round_groups(x, bits) for x in pieces), strict=True)
    )
    return layout.pack(
        integers[: rows.size].reshape(rows.shape), scales[: rows.size // GROUP].reshape(len(rows), -1), bits
    )


def _read(slot: Slot, entries: dict[str, Entry], dtype: np.dtype, bits: int) -> Any:
    bits = slot.bits(bits)
    chunks = (
        (index, *chunk) for index, parts in slot.tensors() for chunk in _chunks([entries[name] for name in parts])
    )
    if bits == 16:
        array = aligned_zeros(slot.shape, dtype)
        for index, top, rows in chunks:
            array[index][top : top + len(rows)] = rows
        return jax.device_put(array, may_alias=True)
    *stack, out, inner = slot.shape
    blocks = *stack, -(-out // COLUMNS), -(-inner // GROUP)
    packed = (
        aligned_zeros((*blocks, COLUMNS * GROUP * bits // 8), np.uint8),
        aligned_zeros((*blocks, COLUMNS), jnp.bfloat16),
    )
    for index, top, rows in chunks:
        for array, tiles in zip(packed, _quantize(rows, bits), strict=True):
            array[index][top // COLUMNS :][: len(tiles)] = tiles
    values, scales = jax.device_put(packed, may_alias=True)
    return QuantizedWeights(values, scales, (out, inner))


def load(
    name_or_folder: str | Path,
    *,
    dtype: DTypeLike | None = None,
    quantize: Precision | None = None,
    config: LLMConfig | None = None,
    revision: str | None = None,
) -> Decoder:
    """A pretrained model, from a folder or by its name on the Hugging Face hub.

    Args:
        dtype: For the float weights; by default the checkpoint's own.
        quantize: "int8" or "int4". The embedding and the head stay INT8, and norms, biases and routers floats.
        config: Replaces the folder's, for example after `extend_context`.
        revision: A branch, tag or commit on the hub. `Tokenizer(model.source)` is that revision's too.
    """
    check_choice((None, *BITS), quantize=quantize)
    if dtype is not None:
        check_choice(("bfloat16", "float16", "float32", "float64"), dtype=(dtype := tensor.as_dtype(dtype)).name)
    folder = locate(name_or_folder, revision, check_config=config is None)
    config, entries = survey(folder, config or read_config(folder))
    stored = jax.dtypes.canonicalize_dtype(entries[EMBEDDING].dtype) if dtype is None else dtype
    bits = BITS[quantize] if quantize else 16
    return Decoder(
        config, make=lambda _, slot: _read(slot, entries, np.dtype(stored), bits), source=str(folder.resolve())
    )
