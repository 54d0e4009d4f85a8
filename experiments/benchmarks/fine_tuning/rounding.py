"""How far float32 logits and gradients lie from float64 ones, on a real model and text."""

from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import peft
import safetensors.numpy
import torch
import transformers

import sneppx_jax as sx
from experiments.benchmarks.fine_tuning.data import text_batches
from experiments.benchmarks.fine_tuning.races import scratch
from experiments.benchmarks.fine_tuning.work import RANK, SMALL
from sneppx_jax.zoo.lora import Adapters
from sneppx_kernels.grouped_matmul import cpu

Tensors = dict[str, np.ndarray]
"""By their names in Transformers or PEFT."""

Results = dict[str, Tensors]


def _saved(folder: Path) -> Tensors:
    (file,) = folder.glob("*.safetensors")
    return safetensors.numpy.load_file(file)


def _ours(path: Path, adapters: Adapters, batch: sx.data.Batch, dtype: str) -> Results:
    model = sx.zoo.load(path, dtype=dtype).with_gradient_checkpointing(True)  # It compiles soonest.
    adapters = jax.tree.map(lambda x: jnp.asarray(x, dtype), adapters)
    tokens = batch.inputs, batch.targets
    of_weights = jax.jit(jax.grad(lambda model: model.loss(*tokens)))(model)
    of_adapters = jax.jit(jax.grad(lambda adapters, model: model.with_lora(adapters).loss(*tokens)))(adapters, model)
    with scratch() as full, scratch() as lora:
        sx.zoo.save(of_weights, full)
        sx.zoo.save_adapters(model.with_lora(of_adapters), lora)
        return {"logits": {"logits": np.asarray(model(batch.inputs))}, "full": _saved(full), "LoRA": _saved(lora)}


def _theirs(path: Path, adapters: Adapters, batch: sx.data.Batch) -> Results:
    inputs, targets = (torch.tensor(x, dtype=torch.int64) for x in (batch.inputs, batch.targets))

    def gradients(model: torch.nn.Module) -> Tensors:
        model.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten()).backward()
        named = model.named_parameters()
        return {name.replace(".default", ""): x.grad.numpy() for name, x in named if x.grad is not None}

    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    results = {"logits": {"logits": model(inputs).logits.detach().numpy()}, "full": gradients(model)}
    with scratch() as folder:
        sx.zoo.save_adapters(sx.zoo.load(path).with_lora(adapters), folder)
        return results | {"LoRA": gradients(peft.PeftModel.from_pretrained(model, folder, is_trainable=True))}


def rounding(model: str = SMALL, context: int = 256) -> None:
    """Print each side's largest relative error of a tensor, in the Frobenius norm. The reference is ours in float64."""
    path = sx.zoo.hub.locate(model)
    batch = text_batches(path, 1, context)[0]
    first = sx.zoo.init_lora(sx.zoo.load(path), RANK, jax.random.key(0), targets="all-linear")
    generator = np.random.default_rng(0)
    adapters = jax.tree.map(lambda x: np.float32(x + generator.normal(0, 0.005, x.shape)), first)  # No `b` is zero.
    with jax.enable_x64():
        reference = _ours(path, adapters, batch, "float64")

    def show(side: str, results: Results) -> None:
        for kind, tensors in reference.items():
            errors = [np.linalg.norm(results[kind][name] - x) / np.linalg.norm(x) for name, x in tensors.items()]
            print(f"{side}, {kind}: {max(errors):.1e}", flush=True)

    show("Ours", _ours(path, adapters, batch, "float32"))
    jax.clear_caches()
    with mock.patch.object(cpu, "ADDS_BESIDE_MULTIPLYING", False):
        show("Ours with ordinary products", _ours(path, adapters, batch, "float32"))
    show("PyTorch", _theirs(path, adapters, batch))
