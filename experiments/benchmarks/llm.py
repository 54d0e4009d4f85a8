"""Greedy decoding and prefill of SmolLM2 beside llama.cpp and Transformers.

Each contender counts up from a prompt of numbers, so that, whatever its rounding, it must give the same tokens.
"""

import functools
from typing import Any

import jax
import torch
import transformers
import tyro

from experiments.benchmarks import llamacpp
from experiments.benchmarks.harness import race, report
from sneppx_jax import zoo

PEER_KINDS = {"int8": "Q8_0", "int4": "Q4_0"}


def _ours(model: zoo.Decoder, prompt: list[int], count: int) -> list[int]:
    return zoo.generate(model, [prompt], count, temperature=0, stop_tokens=())[0]


def _transformers(model: Any, prompt: list[int], count: int) -> list[int]:
    with torch.inference_mode():
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return tokens[0, len(prompt) :].tolist()


def _contenders(name: str, precision: str) -> dict[str, Any]:
    contenders: dict[str, Any] = {}
    if precision in PEER_KINDS:
        contenders["ours"] = functools.partial(_ours, zoo.load(name, quantize=precision))  # type: ignore[arg-type]
        path = llamacpp.convert(name, PEER_KINDS[precision])
        contenders["llama.cpp"] = llamacpp.Model(path).generate
        contenders["llama.cpp, flash"] = llamacpp.Model(path, flash=True).generate
    else:
        contenders["ours"] = functools.partial(_ours, zoo.load(name, dtype=precision))
    # Transformers has no integer weights here, and which float is faster depends on the processor and the work.
    for dtype in ("bfloat16", "float32") if precision in PEER_KINDS else (precision,):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        contenders[f"Transformers, {dtype}"] = functools.partial(_transformers, theirs)
    return contenders


def main(
    sizes: tuple[str, ...] = ("135M", "360M"),
    precisions: tuple[str, ...] = ("int8", "int4", "bfloat16", "float32"),
    rounds: int = 3,
) -> None:
    for size in sizes:
        name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        numbers = zoo.Tokenizer(name).encode(", ".join(map(str, range(1, 200))))
        for precision in precisions:
            contenders = _contenders(name, precision)
            for work, length, count in (("decode 128 after 32", 32, 128), ("prefill 512", 512, 1)):
                calls = {key: functools.partial(run, numbers[:length], count) for key, run in contenders.items()}
                seconds = race(calls, rounds=rounds)
                rate = (count if count > 1 else length) / seconds["ours"]
                fastest = min(seconds.keys() - {"ours"}, key=seconds.__getitem__)
                note = f"{rate:.0f} tokens/s, {seconds[fastest] / seconds['ours']:.2f}x the fastest peer ({fastest})"
                report(f"{size} {precision}, {work}", seconds, note)
            jax.clear_caches()


if __name__ == "__main__":
    tyro.cli(main)
