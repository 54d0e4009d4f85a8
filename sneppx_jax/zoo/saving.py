"""Write a folder that Transformers loads, or one that keeps a model's integers."""

from __future__ import annotations

import contextlib
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import numpy as np

from sneppx_jax._core.checks import check_int
from sneppx_jax.quant.weights import QuantizedWeights, Weights
from sneppx_jax.zoo.base_decoder import BaseDecoder, leaves_of
from sneppx_jax.zoo.formats import multimodal, quantized_folder
from sneppx_jax.zoo.formats.config_json import config_to_json
from sneppx_jax.zoo.formats.gguf import tokenizer as gguf_tokenizer
from sneppx_jax.zoo.formats.gguf.header import is_gguf
from sneppx_jax.zoo.formats.safetensors_folder import write_tensors
from sneppx_jax.zoo.hub import tokenizer_files
from sneppx_jax.zoo.slots import Slot


def _has_adapters(model: BaseDecoder) -> bool:
    pairs = zip(leaves_of(model), model.config.architecture.slots, strict=True)
    return any(arrays.keys() != slots.keys() for arrays, slots in pairs)


def _has_integers(model: BaseDecoder) -> bool:
    return any(isinstance(weights, QuantizedWeights) for arrays in leaves_of(model) for weights in arrays.values())


def _stored_dtype(model: BaseDecoder) -> np.dtype:
    """Dequantised weights, and small updates to 16-bit ones, need float32."""
    return np.dtype(np.float32) if _has_adapters(model) or _has_integers(model) else model.dtype


def _check_is_quantized(model: BaseDecoder) -> None:
    if not _has_integers(model):
        raise ValueError('quantized=True needs a quantised model, such as model.quantized("int8")')
    if _has_adapters(model):
        raise ValueError("integers cannot hold adapters; save the model without them, and those with save_adapters")


def _merged(
    slot: Slot, arrays: Mapping[str, Weights], index: tuple[int, ...], dtype: np.dtype, lora_scale: float
) -> np.ndarray:
    """One matrix or vector of a slot's stack, as floats and with its adapters added."""

    def floats(name: str) -> np.ndarray:
        weights = jax.tree.map(lambda stack: stack[index], arrays[name])
        return np.array(weights.dequantize() if isinstance(weights, QuantizedWeights) else weights, dtype)

    merged = floats(slot.name)
    for adapter in slot.adapters:
        if adapter.a in arrays:
            merged[adapter.first_row :][: adapter.rows] += lora_scale * floats(adapter.b) @ floats(adapter.a)
    return merged


def _pieces(
    model: BaseDecoder, slot: Slot, arrays: Mapping[str, Weights], dtype: np.dtype
) -> Iterator[tuple[str, np.ndarray]]:
    """The rows of each part at each index into the slot's stack, with the name of the tensor that holds them."""
    for index, parts in slot.tensors(model.config.architecture.layer_prefix):
        joined = _merged(slot, arrays, index, dtype, model.tuning.lora_scale)
        start = 0
        for name, rows in parts.items():
            yield name, joined[start : start + rows]
            start += rows


def _tensors(model: BaseDecoder, dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
    for slots, arrays in zip(model.config.architecture.slots, model.arrays(), strict=True):
        for slot in slots.values():
            for name, pieces in itertools.groupby(_pieces(model, slot, arrays, dtype), key=lambda piece: piece[0]):
                yield name, slot.to_tensor([rows for _, rows in pieces])


def _write_configs(model: BaseDecoder, dtype: np.dtype, folder: Path) -> None:
    config = json.loads(config_to_json(model.config)) | {"dtype": dtype.name}
    generation = {"bos_token_id": config["bos_token_id"]} | json.loads(model.generation_json)
    generation["eos_token_id"] = model.stop_tokens or None
    for name, data in (("config.json", config), ("generation_config.json", generation)):
        (folder / name).write_text(json.dumps(data, indent=2) + "\n")


def copy_tokenizer(model: BaseDecoder, folder: Path) -> None:
    if not model.source:
        return
    if is_gguf(model.source) and gguf_tokenizer.has_tokenizer(Path(model.source)):
        gguf_tokenizer.write_files(Path(model.source), folder)
    for file in tokenizer_files(Path(model.source)):
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(model.source / file, folder / file)
    multimodal.keep_tokenizer_class(Path(model.source), folder)


def check_is_new(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is not an empty folder; save to a new one")


@contextlib.contextmanager
def new_folder(folder: str | Path) -> Iterator[Path]:
    """A draft to write in, which becomes the folder only if all goes well."""
    folder = Path(folder).expanduser().resolve()
    check_is_new(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as temporary:
        draft = Path(temporary, "model")
        draft.mkdir()
        yield draft
        draft.replace(folder)


def save(model: BaseDecoder, folder: str | Path, *, quantized: bool = False, max_shard_bytes: int = 2 << 30) -> None:
    """Write the config, the weights and the source's tokenizer to a new or empty folder, whole or not at all.

    Adapters are merged and quantised weights are dequantised, both into float32.

    Args:
        model: The model to save.
        folder: Where to write it.
        quantized: Store the integers as they are, in a format that only `load` reads.
        max_shard_bytes: The size at which another safetensors file is begun.
    """
    check_int(1, max_shard_bytes=max_shard_bytes)
    if quantized:
        _check_is_quantized(model)
    dtype = model.dtype if quantized else _stored_dtype(model)
    with new_folder(folder) as draft:
        if quantized:
            quantized_folder.write(model.config.architecture, model.arrays(), draft, max_shard_bytes)
        else:
            write_tensors(_tensors(model, dtype), draft, max_shard_bytes)
        _write_configs(model, dtype, draft)
        for shard in draft.glob("*.safetensors"):
            shutil.copymode(draft / "config.json", shard)  # The library makes its files private.
        copy_tokenizer(model, draft)
