"""Exchange LoRA adapters with PEFT, whose folder has a config and a safetensors file."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from sneppx_jax._core import tensor_files
from sneppx_jax.zoo import hub
from sneppx_jax.zoo.base_decoder import BaseDecoder, Model, leaves_of
from sneppx_jax.zoo.config import LLMConfig
from sneppx_jax.zoo.formats import multimodal
from sneppx_jax.zoo.formats.peft_config import PeftConfig
from sneppx_jax.zoo.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from sneppx_jax.zoo.lora import adapter_slots, is_named_by
from sneppx_jax.zoo.saving import copy_tokenizer, new_folder
from sneppx_jax.zoo.slots import AdapterSlot

FINGERPRINT = "base_norm_sha256"
"""In the metadata of the weights that `save_adapters` writes."""


class Pair(NamedTuple):
    """One module's adapter."""

    a: np.ndarray  # [rank, columns]
    b: np.ndarray  # [rows, rank]

    def widened(self, rank: int) -> "Pair":
        """The same product at a higher rank."""
        extra = rank - len(self.a)
        return Pair(np.pad(self.a, [(0, extra), (0, 0)]), np.pad(self.b, [(0, 0), (0, extra)]))


def _tensor_names(module: str) -> tuple[str, str]:
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


def _paths(config: LLMConfig, adapter: AdapterSlot, module: str) -> list[str]:
    """The module's whole path in each layer of the adapter's stack."""
    return [f"{config.architecture.layer_prefix}{number}.{module}" for number in adapter.layers]


def _fingerprint(model: BaseDecoder) -> str:
    """Of the final norm, which is never quantised, as 16 bits. Fully tuned relatives of a model differ in it."""
    gain = leaves_of(model)[0][model.config.architecture.norm.gain.name]
    return hashlib.sha256(np.asarray(gain).astype(jnp.bfloat16).tobytes()).hexdigest()


def _pairs(model: BaseDecoder) -> dict[str, Pair]:
    """By each module's path. Modules that share an `a` get a copy each, and a module's several adapters are joined."""
    found: dict[str, list[Pair]] = {}
    for stack, arrays in zip(adapter_slots(model.config), model.arrays()[1:], strict=True):
        for adapter in stack:
            if adapter.a not in arrays:
                continue
            a_by_layer = np.asarray(arrays[adapter.a], np.float32)
            ends = np.cumsum(list(adapter.modules.values()))
            b_by_module = np.split(np.asarray(arrays[adapter.b], np.float32), ends[:-1], axis=1)
            for module, b_by_layer in zip(adapter.modules, b_by_module, strict=True):
                for path, a, b in zip(_paths(model.config, adapter, module), a_by_layer, b_by_layer, strict=True):
                    found.setdefault(path, []).append(Pair(a, b))
    return {
        path: Pair(np.vstack([pair.a for pair in pairs]), np.hstack([pair.b for pair in pairs]))
        for path, pairs in found.items()
    }


def _target_modules(config: LLMConfig, paths: list[str]) -> list[str]:
    """Names such as "q_proj", unless those would also name modules that have no adapter."""
    names = sorted({path.rpartition(".")[2] for path in paths})
    modules = [tensor.removesuffix(".weight") for tensor in config.architecture.tensor_shapes()]
    named = {module for module in modules if module.rpartition(".")[2] in names}
    return names if named == set(paths) else paths


def save_adapters(model: BaseDecoder, folder: str | Path, *, base: str | Path | None = None) -> None:
    """Write the model's adapters, in float32, to a new or empty folder that PEFT loads.

    Args:
        model: One that has adapters.
        folder: Where to write them.
        base: The base model's folder, for the config to name. By default it is `model.source`.
    """
    pairs = _pairs(model)
    if not pairs:
        raise ValueError("the model has no adapters; save it whole")
    base = base or model.source
    if base:
        pairs = {multimodal.path_in_transformers(path, Path(base)): pair for path, pair in pairs.items()}
    rank = max(len(pair.a) for pair in pairs.values())
    tensors: dict[str, np.ndarray] = {}
    for path, pair in pairs.items():
        tensors |= dict(zip(_tensor_names(path), pair.widened(rank), strict=True))

    name_on_hub = hub.name_of(Path(base)) if base else None
    alpha = round(model.tuning.lora_scale * rank, 10)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name_on_hub or (base and str(base)),
        "revision": Path(base).name if base and name_on_hub else None,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": model.tuning.lora_dropout,
        "target_modules": _target_modules(model.config, list(pairs)),
        "bias": "none",
        "inference_mode": True,
    }
    with new_folder(folder) as draft:
        (draft / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        metadata = {"format": "pt", FINGERPRINT: _fingerprint(model)}
        safetensors.numpy.save_file(contiguous, draft / ADAPTER_WEIGHTS, metadata)
        shutil.copymode(draft / ADAPTER_CONFIG, draft / ADAPTER_WEIGHTS)  # The library makes its files private.
        copy_tokenizer(model, draft)


class PeftFolder:
    """Adapters that PEFT or `save_adapters` wrote. Only JSON and safetensors are opened."""

    def __init__(self, name_or_folder: str | Path) -> None:
        folder = hub.locate_adapters(name_or_folder)
        self.config = PeftConfig.read(folder / ADAPTER_CONFIG)
        self.file = folder / ADAPTER_WEIGHTS
        self.tensors = multimodal.text_tensors(tensor_files.read(self.file))
        if not self.tensors:
            raise ValueError(f"{self.file} holds no tensors")

    def added_to(self, model: Model) -> Model:
        self._check_names(model.config)
        stacks = [[(adapter, self._layers(model.config, adapter)) for adapter in stack] for stack in _own(model.config)]
        self._check_base(model)
        # One rank and one scale serve all modules. Zeros fill a lower rank, and a layer that has no adapter.
        rank = max(len(pair.a) for stack in stacks for _, layers in stack for pair in layers)
        adapters = []
        for stack in stacks:
            arrays = {}
            for adapter, layers in stack:
                if any(len(pair.a) for pair in layers):
                    widened = [pair.widened(rank) for pair in layers]
                    arrays[adapter.a] = jnp.asarray(np.stack([pair.a for pair in widened]))
                    arrays[adapter.b] = jnp.asarray(np.stack([pair.b for pair in widened]))
            adapters.append(arrays)
        return model.with_lora(adapters, alpha=self.config.scale * rank, dropout=self.config.dropout)

    def _check_names(self, config: LLMConfig) -> None:
        places = {name for path in _every_path(config) for name in _tensor_names(path)}
        if strays := sorted(self.tensors.keys() - places):
            raise ValueError(
                f"{self.file} has the tensor {strays[0]}, for which this model has no place. It is for another base "
                "model, or it adapts more than the layers' attention and dense feed-forward matrices"
            )

    def _layers(self, config: LLMConfig, adapter: AdapterSlot) -> list[Pair]:
        """Each layer's adapter at the common scale. One that the file lacks has rank 0."""
        (module,) = adapter.modules
        return [self._pair(path, adapter) for path in _paths(config, adapter, module)]

    def _pair(self, path: str, adapter: AdapterSlot) -> Pair:
        names = _tensor_names(path)
        is_target = any(is_named_by(target, path) for target in self.config.targets_in_every_layer)
        if not is_target and not any(name in self.tensors for name in names):
            return Pair(np.zeros((0, adapter.columns), np.float32), np.zeros((adapter.rows, 0), np.float32))
        for name, (_, *shape) in zip(names, adapter.shapes(self.config.rank_of(path)), strict=True):
            if name not in self.tensors:
                raise ValueError(f"{self.file} lacks the tensor {name}, so it is damaged or for another base model")
            if list(self.tensors[name].shape) != shape:
                raise ValueError(
                    f"{name} in {self.file} has shape {list(self.tensors[name].shape)}, but this model and the "
                    f"config's rank need {shape}; is the adapter for another base model?"
                )
        a, b = (self.tensors[name].astype(np.float32) for name in names)
        return Pair(a, b * np.float32(self.config.scale_of(path) / self.config.scale))

    def _check_base(self, model: BaseDecoder) -> None:
        """Relatives of a model have its shapes. They differ in our fingerprint, or else in their names on the hub."""
        with safetensors.safe_open(self.file, "numpy") as file:
            fingerprint = (file.metadata() or {}).get(FINGERPRINT)
        stated = self.config.base
        if fingerprint is not None:
            if fingerprint != _fingerprint(model):
                raise ValueError(f"{self.file} is for another base model: {stated} had other weights than this one")
            return
        own = hub.name_of(Path(model.source)) if model.source else None
        if own and stated and hub.is_another_model(stated, own):
            raise ValueError(
                f"{self.file} is for the base model {stated}, not {own}; "
                f"if they are the same, correct base_model_name_or_path in {ADAPTER_CONFIG}"
            )


def _own(config: LLMConfig) -> list[list[AdapterSlot]]:
    """The adapters of single modules."""
    return [[adapter for adapter in stack if not adapter.is_whole] for stack in adapter_slots(config)]


def _every_path(config: LLMConfig) -> Iterator[str]:
    for stack in _own(config):
        for adapter in stack:
            yield from _paths(config, adapter, *adapter.modules)
