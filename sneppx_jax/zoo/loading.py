"""Read a Hugging Face folder or a GGUF file. Both hold only data, so nothing in them can run."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from sneppx_jax._core.checks import check_choice
from sneppx_jax.quant.weights import Precision, Weights
from sneppx_jax.zoo.adapter_files import PeftFolder
from sneppx_jax.zoo.config import LLMConfig
from sneppx_jax.zoo.decoder import Decoder, float_dtype
from sneppx_jax.zoo.formats import chunks, quantized_folder
from sneppx_jax.zoo.formats.chunks import Checkpoint
from sneppx_jax.zoo.formats.config_json import config_from_json, read_json, token_ids
from sneppx_jax.zoo.formats.float_folder import FloatCheckpoint
from sneppx_jax.zoo.formats.gguf import config as gguf_config
from sneppx_jax.zoo.formats.gguf.header import is_gguf
from sneppx_jax.zoo.formats.gguf.weights import GgufCheckpoint
from sneppx_jax.zoo.hub import absolute, locate
from sneppx_jax.zoo.slots import Slot
from sneppx_kernels.quant_matmul.formats import FORMATS, WeightFormat


def read_config(source: Path) -> LLMConfig:
    if is_gguf(source):
        return gguf_config.read_config(source)
    config = config_from_json((source / "config.json").read_bytes())
    stops = token_ids(read_json(source / "generation_config.json").get("eos_token_id"))
    try:
        return dataclasses.replace(config, eos_token_id=stops or config.eos_token_id)
    except (TypeError, ValueError) as error:
        raise ValueError(f"in {source / 'generation_config.json'}, {error}") from None


def open_checkpoint(source: Path, config: LLMConfig) -> Checkpoint:
    if is_gguf(source):
        return GgufCheckpoint(source, config)
    if (source / quantized_folder.MARK).exists():
        return quantized_folder.QuantizedCheckpoint(source, config)
    return FloatCheckpoint(source, config)


def _read(
    checkpoint: Checkpoint, slot: Slot, wanted: WeightFormat | None, dtype: np.dtype, dequantize: bool
) -> Weights:
    """Stored integers stay as they are, unless fewer bits are wanted."""
    stored = None if dequantize else checkpoint.format(slot)
    format = slot.format(wanted)
    if stored is not None and (format is None or stored.bits <= format.bits):
        return checkpoint.integers(slot, stored)
    floats = checkpoint.floats(slot)
    if format is None:
        return chunks.to_floats(slot.shape, floats, dtype)
    integers = ((index, first, chunks.rounded(rows, format)) for index, first, rows in floats)
    return chunks.to_quantized(slot.shape, integers, format)


def _say_if_multimodal(folder: Path, name: str | Path) -> None:
    if "text_config" in read_json(folder / "config.json"):
        logging.getLogger(__name__).warning("%s is multimodal; only its text model is loaded.", name)


def load(
    name_or_folder: str | Path,
    *,
    dtype: DTypeLike | None = None,
    compute_dtype: DTypeLike | None = None,
    quantize: Precision | None = None,
    dequantize: bool = False,
    config: LLMConfig | None = None,
    revision: str | None = None,
    adapters: str | Path | None = None,
) -> Decoder:
    """A pretrained model, from a folder or a GGUF file, on this machine or on the Hugging Face hub.

    Args:
        name_or_folder: A GGUF file on the hub is "OWNER/NAME/FILE.gguf", or by its type "OWNER/NAME:Q4_K_M".
        dtype: For the float weights; by default the checkpoint's own.
        compute_dtype: For the activations. By default a CPU computes in float32, and an accelerator in `dtype`.
        quantize: "int8" or "int4". The embedding and the head stay INT8, and norms, biases and routers floats.
        dequantize: Turn stored integers into floats of `dtype`.
        config: Replaces the folder's, for example after `extend_context`.
        revision: A branch, tag or commit on the hub. `Tokenizer(model.source)` is that revision's too.
        adapters: LoRA adapters in PEFT's format, by their folder or their name on the hub.
    """
    check_choice((None, *FORMATS), quantize=quantize)
    if quantize and dequantize:
        raise ValueError("quantize and dequantize exclude each other")
    if dtype is not None:
        dtype = float_dtype("dtype", dtype)
    if compute_dtype is not None:
        compute_dtype = float_dtype("compute_dtype", compute_dtype)
    peft_folder = None if adapters is None else PeftFolder(adapters)
    source = locate(name_or_folder, revision, check_config=config is None)
    checkpoint = open_checkpoint(source, config or read_config(source))
    _say_if_multimodal(source, name_or_folder)
    weights_dtype = np.dtype(checkpoint.dtype if dtype is None else dtype)

    def read(name: str, slot: Slot) -> Weights:
        return _read(checkpoint, slot, FORMATS[quantize] if quantize else None, weights_dtype, dequantize)

    model = Decoder(checkpoint.config, compute_dtype=compute_dtype, make=read, source=str(absolute(source)))
    return model if peft_folder is None else peft_folder.added_to(model)
