"""What one would write in place of each command. Each imports only what it needs, since that time counts.

python -m experiments.benchmarks.wide.scripts pagerank edges.txt
"""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import networkit
    import numpy as np
    from torch import Tensor
    from transformers import PreTrainedModel

NEW_TOKENS = 20


def float_model(path: Path | str) -> PreTrainedModel:
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype="float32")


def continuation(model: PreTrainedModel, prompt: Tensor, count: int, **options: object) -> Tensor:
    """Exactly so many greedy tokens."""
    mask = prompt.new_ones(prompt.shape)  # Without it, a chat's end tokens would be taken for padding.
    tokens = model.generate(
        prompt, attention_mask=mask, max_new_tokens=count, do_sample=False, eos_token_id=[], **options
    )
    return tokens[:, prompt.shape[1] :]


def log_probs(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    import torch

    with torch.inference_mode():
        logits = model(tokens[:, :-1], use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
    return -losses.view(len(tokens), -1)


def ranks(graph: networkit.Graph, tolerance: float = 1e-6) -> np.ndarray:
    import networkit
    import numpy as np

    sinks = networkit.centrality.SinkHandling.DistributeSinks
    algorithm = networkit.centrality.PageRank(graph, 0.85, tolerance, distributeSinks=sinks)
    algorithm.norm = networkit.centrality.Norm.L1_NORM
    return np.array(algorithm.run().scores())


def generate(model: str, prompt: str) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = continuation(float_model(model), tokenizer(prompt, return_tensors="pt").input_ids, NEW_TOKENS)
    print(tokenizer.decode(tokens[0]))


def evaluate(model: str, ids: str) -> None:
    import numpy as np
    import torch

    loaded = float_model(model)
    rows = torch.tensor(np.load(ids)).long()
    print(f"loss {-torch.cat([log_probs(loaded, batch) for batch in rows.split(2)]).mean():.4f}")


def export(model: Path | str, adapters: Path | str, out: Path | str) -> None:
    import peft

    peft.PeftModel.from_pretrained(float_model(model), adapters).merge_and_unload().save_pretrained(out)


def quantize(floats: Path | str, out: Path | str, kind: str) -> None:
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(Path(floats)), bytes(Path(out)), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantise {floats}")


def pagerank(edges: str) -> None:
    import networkit

    reader = networkit.graphio.EdgeListReader(" ", 0, continuous=False, directed=True)
    scores = ranks(reader.read(edges))
    names = {node: name for name, node in reader.getNodeMap().items()}
    for node in scores.argsort()[:-11:-1]:
        print(f"{names[node]}\t{scores[node]:.6g}")


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    {script.__name__: script for script in (generate, evaluate, export, quantize, pagerank)}[name](*arguments)
