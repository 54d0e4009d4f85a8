"""Write a folder that Transformers loads."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import numpy as np

from sneppx_jax._core.checks import check_int
from sneppx_jax.quant.weights import QuantizedWeights, Weights
from sneppx_jax.zoo.decoder import BaseDecoder, leaves_of
from sneppx_jax.zoo.formats.config_json import config_to_json
from sneppx_jax.zoo.formats.safetensors_folder import write_tensors
from sneppx_jax.zoo.hub import tokenizer_files
from sneppx_jax.zoo.slots import Slot


def _stored_dtype(model: BaseDecoder) -> np.dtype:
    """Dequantised weights, and small updates to 16-bit ones, need float32."""
    for arrays, slots in zip(leaves_of(model), model.config.architecture.slots, strict=True):
        has_adapters = arrays.keys() != slots.keys()
        if has_adapters or any(isinstance(weights, QuantizedWeights) for weights in arrays.values()):
            return np.dtype(np.float32)
    return model.dtype


def _merged(slot: Slot, arrays: Mapping[str, Weights], index: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """One matrix or vector of a slot's stack, as floats and with its adapter added."""

    def floats(name: str) -> np.ndarray:
        weights = jax.tree.map(lambda stack: stack[index], arrays[name])
        return np.asarray(weights.dequantize() if isinstance(weights, QuantizedWeights) else weights, dtype)

    a, b = slot.adapter_names
    return floats(slot.name) + floats(b) @ floats(a) if a in arrays else floats(slot.name)


def _tensors(model: BaseDecoder, dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
    architecture = model.config.architecture
    for slots, arrays in zip(architecture.slots, model.arrays(), strict=True):
        for slot in slots.values():
            for index, parts in slot.tensors(architecture.layer_prefix):
                joined = _merged(slot, arrays, index, dtype)
                start = 0
                for name, rows in parts.items():
                    yield name, joined[start : start + rows]
                    start += rows


def _write_configs(model: BaseDecoder, dtype: np.dtype, folder: Path) -> None:
    config = json.loads(config_to_json(model.config)) | {"dtype": dtype.name}
    generation = {"bos_token_id": config["bos_token_id"]} | json.loads(model.generation_json)
    generation["eos_token_id"] = model.stop_tokens or None
    for name, data in (("config.json", config), ("generation_config.json", generation)):
        (folder / name).write_text(json.dumps(data, indent=2) + "\n")


def _copy_tokenizer(source: Path, folder: Path) -> None:
    for file in tokenizer_files(source):
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / file, folder / file)


def save(model: BaseDecoder, folder: str | Path, *, max_shard_bytes: int = 2 << 30) -> None:
    """Write the config, the weights and the source's tokenizer to a new or empty folder, whole or not at all.

    Adapters are merged and quantised weights are dequantised, both into float32.
    """
    check_int(1, max_shard_bytes=max_shard_bytes)
    folder = Path(folder).resolve()
    dtype = _stored_dtype(model)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is not an empty folder; save to a new one")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as temporary:
        draft = Path(temporary, "model")
        draft.mkdir()
        write_tensors(_tensors(model, dtype), draft, max_shard_bytes)
        _write_configs(model, dtype, draft)
        for shard in draft.glob("*.safetensors"):
            shutil.copymode(draft / "config.json", shard)  # The library makes its files private.
        if model.source:
            _copy_tokenizer(Path(model.source), draft)
        draft.replace(folder)
