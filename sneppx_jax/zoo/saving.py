"""Write a folder that Transformers loads."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from sneppx_jax._checks import check_int
from sneppx_jax.quant import QuantizedWeights
from sneppx_jax.zoo import generation_config, inventory
from sneppx_jax.zoo.config_file import config_to_json
from sneppx_jax.zoo.decoder import Decoder
from sneppx_jax.zoo.hub import INDEX, WEIGHTS, tokenizer_files


def _stored_dtype(model: Decoder) -> np.dtype:
    """Dequantised weights, and small updates to 16-bit ones, need float32."""
    arrays = [item for group in model.arrays() for item in group.items()]
    changed = any("_lora_" in name or isinstance(x, QuantizedWeights) for name, x in arrays)
    return np.dtype(np.float32) if changed else model.dtype


def _tensors(model: Decoder, dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
    for slots, arrays in zip(inventory.slots(model.config), model.arrays(), strict=True):
        for name, slot in slots.items():
            for index, parts in slot.tensors():
                joined = jax.tree.map(lambda x, index=index: x[index], arrays[name])
                joined = np.asarray(joined.dequantize() if isinstance(joined, QuantizedWeights) else joined, dtype)
                if f"{name}_lora_a" in arrays:
                    a, b = (np.asarray(arrays[f"{name}_lora_{side}"][index], dtype) for side in "ab")
                    joined = joined + b @ a
                yield from zip(parts, np.split(joined, np.cumsum(list(parts.values()))[:-1]), strict=True)


def _write_shards(tensors: Iterator[tuple[str, np.ndarray]], folder: Path, max_bytes: int) -> None:
    shard: dict[str, np.ndarray] = {}
    files: dict[str, str] = {}
    sizes: list[int] = [0]

    def flush(name: str) -> None:
        safetensors.numpy.save_file(shard, folder / name, {"format": "pt"})
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, array in tensors:
        if shard and sizes[-1] + array.nbytes > max_bytes:
            flush(f"model-{len(sizes):05}.safetensors")
            sizes.append(0)
        shard[name] = np.ascontiguousarray(array)
        sizes[-1] += array.nbytes
    flush(f"model-{len(sizes):05}.safetensors" if files else WEIGHTS)
    if len(sizes) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": sum(sizes)}, "weight_map": files}, indent=2))


def _copy_tokenizer(source: Path, folder: Path) -> None:
    for file in tokenizer_files(source):
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / file, folder / file)


def save(model: Decoder, folder: str | Path, *, max_shard_bytes: int = 2 << 30) -> None:
    """Write the config, the weights and the source's tokenizer to a new or empty folder, whole or not at all.

    Adapters are merged and quantised weights are dequantised, both into float32.
    """
    check_int(1, max_shard_bytes=max_shard_bytes)
    folder, dtype = Path(folder).resolve(), _stored_dtype(model)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is not an empty folder; save to a new one")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as temporary:
        (draft := Path(temporary, "model")).mkdir()
        _write_shards(_tensors(model, dtype), draft, max_shard_bytes)
        config = json.loads(config_to_json(model.config)) | {"dtype": dtype.name}
        generation = {"bos_token_id": config["bos_token_id"]} | json.loads(model.generation_json)
        generation["eos_token_id"] = generation_config.end_tokens(model.config, model.generation_json) or None
        for name, data in (("config.json", config), ("generation_config.json", generation)):
            (draft / name).write_text(json.dumps(data, indent=2) + "\n")
        for shard in draft.glob("*.safetensors"):
            shutil.copymode(draft / "config.json", shard)  # The library makes its files private.
        if model.source:
            _copy_tokenizer(Path(model.source), draft)
        draft.replace(folder)
